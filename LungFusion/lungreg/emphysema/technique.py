"""Measures a CT's technique from its voxels: noise, edge enhancement, slice thickness, air level and contrast.

Tags are not used: most files have none, and a kernel's name does not say how sharp it is.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage

from lungreg.core.grid import Array
from lungreg.core.structures.structure import Structure, subsample_mask_points
from lungreg.core.volume import Volume, compute_bounding_box
from lungreg.numerics.filters import blur
from lungreg.numerics.intensities import PADDING_BELOW_HU
from lungreg.numerics.interpolation import sample_nearest

_SAMPLED_SLICE_COUNT = 32
_REFORMAT_RATIO = 1.2  # of a spacing to that along z, from which the slices are coronal or sagittal
_BLOCK_MM, _MIN_BLOCK_PIXELS = 8.0, 4  # fits into the aorta, and spans the noise's correlation
_MIN_BLOCK_COUNT = 20
_CORRELATION_MM = 2.5  # beyond it the noise of a smooth kernel is uncorrelated
_SOFT_TISSUE_HU = -150, 600  # from fat to enhanced blood
_EDGE_HU, _EDGE_PLATEAU_HU = -450, (-600, -250)  # halfway between lung and wall; limits of the two sides
_AIR_BELOW_HU = -850
_MAX_FILL_HU, _MIN_FILL_FRACTION = -1000, 0.001  # of the lungs; less does not change a figure
_TRACHEA_AREA_MM2, _TRACHEA_WALL_MM = (80.0, 700.0), 3.0  # 10 to 30 mm across
_MAX_THICKNESS_MM = 12.0
# Empirical, from eight CTs of LIDC-IDRI.
_UNIFORM_PERCENTILE = 10  # of the blocks of soft tissue
_BLOOD_PERCENTILE = 80  # of the anterior mediastinum
_STANDARD_UNDERSHOOT_HU = 15.0  # standard kernels have up to 10, a lung kernel 100
_STANDARD_SLOPE_PER_MM = 0.55  # of the chest wall's edge, over its height: 0.49 to 0.61; a lung kernel has 1.1
_UNCLIPPED_HU = -900  # in less dense lung, noise is clipped at -1024
_MAX_OVERLAP_SPACING_MM = 3.0  # vessels are uncorrelated between slices that are further apart
_VESSEL_HU = -750, -200  # between them a voxel's value is set by vessels, not by emphysema or noise
_VESSEL_ANISOTROPY_MM = 2.6  # up to this much thickness, in quadrature, may be the vessels' own elongation
_THICKNESS_TOLERANCE = 1.4  # a smaller ratio of the estimate to the spacing is not significant


def blur_in_plane(slices: Array, sigma_pixels: Array) -> Array:
    """Return [slice, row, column] blurred by a Gaussian with the sigmas along columns and rows."""
    return blur(slices, (*sigma_pixels, 0)) if sigma_pixels.any() else slices


def average_along_rows(slices: Array, width_pixels: float) -> Array:
    """Return [..., column] averaged over a box whose width need not be a whole number of pixels."""
    radius = int(np.ceil(width_pixels / 2 - 0.5))
    weights = np.clip(width_pixels / 2 + 0.5 - np.abs(np.arange(-radius, radius + 1)), 0, 1)
    return np.asarray(ndimage.correlate1d(slices, weights / weights.sum(), axis=-1, mode="nearest"))


@dataclass(frozen=True, eq=False)
class LungSlices:
    """The bounding box of the lungs as [slice, row, column], in the plane in which the CT was reconstructed.

    Attributes
    ----------
    stored, labels
        The CT's values, and each voxel's region from 1 up; 0 outside the lungs.
    spacing
        In mm, between columns, rows and slices.
    hu_offset
        Converts `stored` to Hounsfield units.
    """

    stored: Array
    labels: Array
    spacing: Array
    hu_offset: float

    @classmethod
    def from_volume(cls, ct: Volume, labels: Array, hu_offset: float) -> "LungSlices":
        """`ct` is axis-aligned, and `labels` is on its grid."""
        spacing = ct.grid.spacing[::-1]
        axis = int(np.argmax(spacing * (_REFORMAT_RATIO, 1, 1)))
        order = [axis, *(other for other in range(3) if other != axis)]
        return cls(ct.array.transpose(order), labels.transpose(order), spacing[order][::-1], hu_offset)

    @cached_property
    def indices(self) -> Array:
        """Of the evenly spaced slices on which the technique and its effect are measured."""
        step = max(1, round(len(self.stored) / _SAMPLED_SLICE_COUNT))
        return np.arange(step // 2, len(self.stored), step)

    def read_hu(self, indices: Array) -> Array:
        """Return the slices at `indices` in float32 HU, with NaN for padding."""
        values = self.stored[indices].astype(np.float32) + np.float32(self.hu_offset)
        values[~(values > PADDING_BELOW_HU) | np.isinf(values)] = np.nan
        return np.ascontiguousarray(values)

    @cached_property
    def sampled_labels(self) -> Array:
        return np.asarray(self.labels[self.indices])

    def split_into_blocks(self, slices: Array) -> Array:
        """Return [slice, row, column] as square blocks [slice, block row, block column, row, column]."""
        size = max(_MIN_BLOCK_PIXELS, round(_BLOCK_MM / self.spacing[0]))
        count, rows, columns = len(slices), slices.shape[1] // size, slices.shape[2] // size
        return slices[:, : rows * size, : columns * size].reshape(count, rows, size, columns, size).swapaxes(2, 3)


class NoiseEstimator:
    """Measures noise in the uniform soft tissue between and around the lungs, where nothing is clipped.

    Noise is weaker in the lungs, where their texture hides it. So it is scaled by the ratio of the two tissues' energy
    at the highest frequencies, if that is below one.
    """

    def __init__(self, lung_slices: LungSlices, hu: Array) -> None:
        self._split = lung_slices.split_into_blocks
        self._lag = max(1, round(_CORRELATION_MM / lung_slices.spacing[1]))
        blocks, in_lung = self._split(hu), self._split(lung_slices.sampled_labels) > 0
        means, variances = blocks.mean(axis=(3, 4)), blocks.var(axis=(3, 4))
        self.is_uniform = (means > _SOFT_TISSUE_HU[0]) & (means < _SOFT_TISSUE_HU[1]) & ~in_lung.any(axis=(3, 4))
        self._tissue_means, self._lung_ratio = np.where(self.is_uniform, means, np.nan), 1.0
        if self.is_uniform.sum() < _MIN_BLOCK_COUNT:
            self.is_uniform[:] = False
            return
        is_lung = in_lung.all(axis=(3, 4)) & (means > _UNCLIPPED_HU)
        if is_lung.sum() >= _MIN_BLOCK_COUNT:
            lung, tissue = (self._measure_fine_detail(blocks[mask]) for mask in (is_lung, self.is_uniform))
            self._lung_ratio = min(1.0, lung / tissue) if tissue else 1.0
        # Selected by the neighbours' variance: a block's own would favour those in which the noise happens to be low.
        padded = np.pad(np.where(self.is_uniform, variances, np.inf), ((0, 0), (1, 1), (1, 1)), constant_values=np.inf)
        scores = padded[:, 1:-1, :-2] + padded[:, 1:-1, 2:] + padded[:, :-2, 1:-1] + padded[:, 2:, 1:-1]
        if np.count_nonzero(self.is_uniform & np.isfinite(scores)) < _MIN_BLOCK_COUNT:
            scores = variances
        ranked = np.sort(scores[self.is_uniform & np.isfinite(scores)])
        self.is_uniform &= scores <= ranked[max(len(ranked) * _UNIFORM_PERCENTILE // 100, _MIN_BLOCK_COUNT - 1)]

    @staticmethod
    def _measure_fine_detail(blocks: Array) -> float:
        mixed_differences = np.diff(np.diff(blocks, axis=1), axis=2)
        return float(np.percentile(mixed_differences.std(axis=(1, 2)), _UNIFORM_PERCENTILE))

    def measure(self, hu: Array) -> float:
        """Return the noise's standard deviation in the lungs of `hu`, the same slices after any filter; or NaN."""
        if not self.is_uniform.any():
            return np.nan
        # Differences across the noise's correlation length, less their mean, hold less anatomy than a variance does.
        blocks = self._split(hu)[self.is_uniform]
        differences = (blocks[:, self._lag :] - blocks[:, : -self._lag]).reshape(len(blocks), -1)
        variance = np.nanmedian(differences.var(axis=1, ddof=1)) / 2
        return float(self._lung_ratio * np.sqrt(variance))

    def measure_blood_hu(self) -> float:
        """Return the level of the blood in the heart and great vessels, from axial slices; or NaN."""
        _, rows, columns = self.is_uniform.shape
        box = np.s_[:, rows // 8 : rows * 3 // 5, columns // 3 : columns * 3 // 4]
        means = self._tissue_means[box][np.isfinite(self._tissue_means[box])]
        return float(np.percentile(means, _BLOOD_PERCENTILE)) if means.size >= _MIN_BLOCK_COUNT else np.nan


def find_kernel_sigma(lung_slices: LungSlices, hu: Array) -> float:
    """Return the sigma in mm of the Gaussian that gives the chest wall the edge of a standard kernel; 0 if it has it.

    A sharp kernel shows as a dark rim, which also surrounds every vessel and counts as emphysema there.
    """
    pixel_mm = lung_slices.spacing[0]
    radius = max(4, round(5 / pixel_mm))
    profiles = []
    for slices, labels in ((hu, lung_slices.sampled_labels), (hu[..., ::-1], lung_slices.sampled_labels[..., ::-1])):
        if slices.shape[2] <= 2 * radius:
            return 0.0
        windows = sliding_window_view(slices, 2 * radius, axis=2)
        is_edge = (windows[..., radius - 1] < _EDGE_HU) & (windows[..., radius] >= _EDGE_HU)
        is_edge &= np.roll(is_edge, 2, axis=1) & np.roll(is_edge, -2, axis=1)  # perpendicular to the rows
        rows = windows[is_edge & (labels[..., : is_edge.shape[2]] > 0)]
        is_wall = (rows[:, : radius // 2].max(1) < _EDGE_PLATEAU_HU[0]) & (rows[:, radius:].min(1) > _EDGE_HU)
        profiles.append(rows[is_wall & (rows[:, -1] > _EDGE_PLATEAU_HU[1])])
    rows = np.concatenate(profiles)
    if len(rows) < _MIN_BLOCK_COUNT:
        return 0.0
    profile = np.median(rows, axis=0)
    plateau = profile[: radius // 2].mean()
    if plateau - profile.min() <= _STANDARD_UNDERSHOOT_HU:
        return 0.0
    max_step_hu = _STANDARD_SLOPE_PER_MM * pixel_mm * (profile[-1] - plateau)
    for sigma_pixels in np.arange(0.2, 2, 0.02):
        smoothed = ndimage.gaussian_filter1d(profile, sigma_pixels, mode="nearest")
        if np.diff(smoothed).max() <= max_step_hu or plateau - smoothed.min() <= _STANDARD_UNDERSHOOT_HU:
            break
    return float(pixel_mm * sigma_pixels) if sigma_pixels > 0.2 else 0.0


def measure_thickness(lung_slices: LungSlices) -> float:
    """Return the slices' thickness in mm: their spacing, unless the vessels show that they overlap or were resampled.

    Vessels run in all directions, so they change as much from slice to slice as they do along the rows once these
    are averaged over the slices' thickness.
    """
    pixel_mm, _, spacing_mm = lung_slices.spacing
    if spacing_mm > _MAX_OVERLAP_SPACING_MM:
        return float(spacing_mm)
    step = max(1, round(2 / spacing_mm))
    indices = lung_slices.indices[lung_slices.indices + step < len(lung_slices.stored)][1::2]
    in_lung = (lung_slices.labels[indices] > 0) & (lung_slices.labels[indices + step] > 0)
    margin = 1 + 2 * round(_MAX_THICKNESS_MM / pixel_mm)
    in_lung = ndimage.minimum_filter(in_lung[:, ::3], (1, 1 + margin // 6, margin), mode="constant")
    has_lung = in_lung.any(axis=2)
    in_lung = in_lung[has_lung]
    pair = np.stack([lung_slices.read_hu(indices + shift)[:, ::3][has_lung] for shift in (0, step)])
    lag = step * spacing_mm / pixel_mm

    def compare_directions(thickness_mm: float) -> float:
        """The logarithm of the mean squared difference along the rows over that between the slices."""
        first, second = average_along_rows(pair, thickness_mm / pixel_mm).clip(*_VESSEL_HU)
        energies = [np.nanmean((np.roll(first, n, 1) - first)[in_lung] ** 2) for n in (int(lag), int(lag) + 1)]
        along_rows = np.interp(lag % 1, (0, 1), np.sqrt(energies)) ** 2
        return float(np.log((along_rows + 1) / (np.nanmean((second - first)[in_lung] ** 2) + 1)))

    min_thickness_mm = max(_THICKNESS_TOLERANCE * max(spacing_mm, 2 * pixel_mm), _VESSEL_ANISOTROPY_MM)
    low, high = float(np.hypot(min_thickness_mm, _VESSEL_ANISOTROPY_MM)), _MAX_THICKNESS_MM
    if not in_lung.any() or low >= high or not compare_directions(low) > 0:
        return float(spacing_mm)
    for _ in range(5):
        middle = (low + high) / 2
        low, high = (middle, high) if compare_directions(middle) > 0 else (low, middle)
    return float((low + high) / 2)


def measure_ambient_air(ct: Volume, lungs: tuple[slice, ...], hu_offset: float) -> float:
    """Return the median HU of the air in front of the chest; NaN if it is out of view, clipped or a constant fill.

    `ct` is axis-aligned, and `lungs` is their bounding box in it.
    """
    z_range, y_range, x_range = lungs
    step, quarter = 1 + (z_range.stop - z_range.start) // 16, (x_range.stop - x_range.start) // 4
    hu = ct.array[z_range][::step, : y_range.start, x_range.start + quarter : x_range.stop - quarter] + np.float32(
        hu_offset
    )
    size = max(3, round(2 * _BLOCK_MM / ct.grid.spacing[0]))
    is_air = (ndimage.maximum_filter(hu, (1, size, size)) < _EDGE_PLATEAU_HU[0]) & (hu > PADDING_BELOW_HU)
    # Air behind the first tissue of its column is within the patient.
    values = hu[is_air & ~np.logical_or.accumulate(hu > _EDGE_PLATEAU_HU[1], axis=1)]
    if values.size < _MIN_BLOCK_COUNT**2:
        return np.nan
    median = float(np.median(values))
    return median if median < _AIR_BELOW_HU and np.mean(values == median) < 0.25 else np.nan


def measure_tracheal_air(ct: Volume, labels: Array, hu_offset: float) -> float:
    """Return the median HU in the trachea's lumen; NaN if it is not found. `ct` is axis-aligned, with `labels`."""
    depth, _, width = labels.shape
    box = np.s_[depth * 2 // 3 :: 1 + depth // 48, :, width // 3 : width * 2 // 3]
    hu, spacing = ct.array[box] + np.float32(hu_offset), ct.grid.spacing
    values = []
    for plane, in_lung in zip(hu, labels[box] > 0, strict=True):
        components, _ = ndimage.label((plane < _EDGE_PLATEAU_HU[0]) & (plane > PADDING_BELOW_HU))
        areas = np.bincount(components.ravel()) * spacing[:2].prod()
        is_lumen = (areas > _TRACHEA_AREA_MM2[0]) & (areas < _TRACHEA_AREA_MM2[1])
        is_lumen[0] = is_lumen[components[in_lung]] = is_lumen[components[:, [0, -1]]] = False
        if (lumen := is_lumen[components]).any():
            part = compute_bounding_box(lumen[None], margin=1)[1:]
            depth_mm = ndimage.distance_transform_edt(lumen[part], spacing[1::-1])
            values += plane[part][depth_mm > _TRACHEA_WALL_MM + spacing[0]].tolist()
    return float(np.median(values)) if len(values) >= _MIN_BLOCK_COUNT else np.nan


def mask_constant_fill(ct: Volume, regions: Sequence[Structure], hu_offset: float) -> Volume:
    """Return `ct` with padding in place of a fill such as -1024 that reaches into `regions` from outside.

    It would count as emphysema. Clipped noise has the same value, but forms no solid block that reaches the border.
    """
    box = ct.grid.get_bounding_box(np.concatenate([region.mask.grid.corners for region in regions]))
    sparse = ct.array[box][::2, ::2, ::2] + np.float32(hu_offset)
    fill_hu = sparse.min(where=sparse > PADDING_BELOW_HU, initial=0)
    points = np.concatenate([subsample_mask_points(region.mask) for region in regions])
    if fill_hu > _MAX_FILL_HU or np.mean(sample_nearest(ct, points) + hu_offset == fill_hu) < _MIN_FILL_FRACTION:
        return ct
    components = ndimage.label(ndimage.minimum_filter(ct.array[box] == fill_hu - hu_offset, (1, 3, 3)))[0]
    is_outside = np.zeros(components.max() + 1, bool)
    for axis in range(3):
        is_outside[components.take([0, -1], axis)] = True
    is_outside[0] = False
    values = ct.array.astype(np.float32)
    # Also the voxels next to it, which a resampling has mixed with the fill.
    values[box][ndimage.maximum_filter(is_outside[components], (3, 5, 5))] = np.nan
    return replace(ct, array=values)
