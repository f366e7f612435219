"""Corrections for cone-beam CTs: the background outside the field of view, and the scatter offset."""

import numpy as np
from scipy import ndimage

from lungreg.core.grid import Array
from lungreg.core.volume import Volume
from lungreg.numerics.intensities import PADDING_BELOW_HU, find_border_value, sample_finite_values

# Empirical, from simulated cone-beam CTs and the benchmark's real CTs.
_LINE_COUNT = 32  # probed along each side of the image
_MIN_LINE_VOXELS = 4  # so that a voxel exists two steps in from either end
_BODY_HU = -500  # half way from air to water
_ABRUPT_HU = 200  # a step larger than the noise in air
# Fractions of the lines that enter the image from the background.
_MIN_ABRUPT_FRACTION = 0.03
_ALL_SKIN_FRACTION = 0.93
_CIRCLE_TOLERANCE = 0.03  # relative difference between a circle's two diameters
_PADDING = np.iinfo(np.int16).min

# Empirical, from simulated cone-beam CTs. A depth is the difference from soft tissue.
_DARKEST_PERCENTILE, _LUNG_PERCENTILE, _BRIGHT_PERCENTILE = 0.5, 10, 90
_MAX_DEPTH_HU = 800  # every diagnostic chest CT has darker voxels
_MIN_DEPTH_HU = 200  # fat is not that far below muscle
_BACKGROUND_GAP_HU = 100  # below the darkest voxels; an MR image's background has no such gap
_LUNG_DEPTH_HU, _BACKGROUND_DEPTH_HU = 900, 1300  # after the correction
_SAMPLE_COUNT = 30_000


def _find_spans(valid_mask: Array) -> tuple[Array, Array]:
    """Return the start and stop of the true values along the last axis; (length, 0) if there are none."""
    length, present = valid_mask.shape[-1], valid_mask.any(axis=-1)
    first, stop = valid_mask.argmax(axis=-1), length - valid_mask[..., ::-1].argmax(axis=-1)
    return np.where(present, first, length), np.where(present, stop, 0)


def _find_inner_spans(valid_mask: Array) -> tuple[Array, Array]:
    """Return the spans without their outermost voxels, which resampling may have mixed with the background."""
    first, stop = np.empty((2, *valid_mask.shape[:2]), np.int32)
    for z, plane in enumerate(valid_mask):
        is_repeated = z and (plane == valid_mask[z - 1]).all()  # as in a cylindrical field of view
        first[z], stop[z] = (first[z - 1], stop[z - 1]) if is_repeated else _find_spans(plane)
    first, stop = first + (first > 0), stop - (stop < valid_mask.shape[-1])
    return ndimage.maximum_filter(first, 3), ndimage.minimum_filter(stop, 3)


def _is_truncated(ct: Volume, fill: float, offset: float) -> bool:
    """Return whether the background `fill` cuts the patient, as opposed to lying in air or following the skin."""
    entries, widths, noisy = [], [], False
    for axis in range(3):
        lines = np.moveaxis(ct.array, axis, -1)
        lines = lines[:: 1 + lines.shape[0] // _LINE_COUNT, :: 1 + lines.shape[1] // _LINE_COUNT]
        lines = lines.reshape(-1, lines.shape[-1]).astype(np.float32)
        first, stop = _find_spans(lines != fill)
        for index, inwards, ends in ((first, 2, first > 0), (stop - 1, -2, stop < lines.shape[-1])):
            rows = np.flatnonzero(ends & (stop - first > _MIN_LINE_VOXELS))
            entries.append([lines[rows, index[rows]], lines[rows, index[rows] + inwards]])
        widths.append((stop - first).max() * ct.grid.spacing[2 - axis])
        noisy |= 2 * (lines[:, 1:] != lines[:, :-1]).sum() > (lines != fill).sum()
    outermost, deeper = np.concatenate(entries, axis=1)
    abrupt = np.abs(outermost - fill) > _ABRUPT_HU
    if not noisy or abrupt.sum() <= _MIN_ABRUPT_FRACTION * abrupt.size:
        return False
    all_skin = np.mean(deeper + offset > _BODY_HU) > _ALL_SKIN_FRACTION
    return bool(not all_skin or abs(widths[1] / widths[2] - 1) < _CIRCLE_TOLERANCE)


def mask_outside_field_of_view(ct: Volume, offset: float) -> Volume:
    """Return an axis-aligned CT with padding in place of a constant background that truncates the patient.

    `offset` converts its values to Hounsfield units.
    """
    fill = find_border_value(ct.array)
    if fill is None or fill + offset < PADDING_BELOW_HU or not _is_truncated(ct, fill, offset):
        return ct
    is_integer = ct.array.dtype.kind in "iu"
    values = np.empty(ct.grid.shape, np.int16 if is_integer else np.float32)
    valid_mask = ct.array != fill
    rows, columns = _find_inner_spans(valid_mask), _find_inner_spans(valid_mask.transpose(0, 2, 1))
    y, x = np.indices(ct.grid.shape[1:], np.int32, sparse=True)
    ceiling = min(-1 - _PADDING, np.iinfo(ct.array.dtype).max) if is_integer else np.inf
    for z, plane in enumerate(ct.array):
        np.minimum(plane, ceiling, out=values[z], casting="unsafe")
        # A field of view is convex, so a voxel between valid ones in its row or column is real air.
        outside_row = (x < rows[0][z, y]) | (x >= rows[1][z, y])
        values[z][outside_row & ((y < columns[0][z, x]) | (y >= columns[1][z, x]))] = _PADDING
    return ct.with_values(values)


def correct_scatter_offset(image: Volume, offset: float | None) -> tuple[Volume, float] | None:
    """Rescale a cone-beam CT whose air and lung were raised towards water by scatter.

    `offset` is from `estimate_hu_offset`. Returns the image with a diagnostic CT's contrast and its offset to
    Hounsfield units, or None if it needs no correction.
    """
    fill = find_border_value(image.array)
    if fill is None and offset is not None:  # a CT that was cropped within its field of view
        fill = -np.inf
    values = sample_finite_values(image.array, _SAMPLE_COUNT)
    if fill is None or not (inside := values[values > fill]).size:
        return None
    darkest, lung, bright = np.percentile(inside, [_DARKEST_PERCENTILE, _LUNG_PERCENTILE, _BRIGHT_PERCENTILE])
    tissue = float(np.median(inside[inside >= (lung + bright) / 2]))
    if tissue - darkest > _MAX_DEPTH_HU or tissue - lung < _MIN_DEPTH_HU:
        return None
    if offset is None and darkest - fill < _BACKGROUND_GAP_HU:
        return None
    hu = (image.array.astype(np.float32) - tissue) * float(_LUNG_DEPTH_HU / (tissue - lung))
    np.maximum(hu, -_BACKGROUND_DEPTH_HU, out=hu)
    is_padding = fill - tissue < PADDING_BELOW_HU
    hu[image.array <= fill] = np.nan if is_padding else -_BACKGROUND_DEPTH_HU
    offset = -tissue if offset is None else offset
    return image.with_values(hu - offset), offset
