"""Image intensities: detection of the Hounsfield scale, padding, and resampling that excludes padding."""

from collections.abc import Iterator

import numpy as np

from lungreg.core.grid import Array, Grid
from lungreg.core.structures.structure import is_label_array
from lungreg.core.volume import Volume

from .compilation import kernel
from .filters import resample_by_slabs, resample_separable
from .mapping import Mapping
from .thread_pool import run_parallel

AIR_HU = -1000.0
PADDING_BELOW_HU = -1500.0
_MAX_HU = 1500.0  # metal would cause ringing in the filters
_MAX_MAGNITUDE = 1e15  # its square must fit a float32
# Bands of the Hounsfield scale, wide enough for noise: lung and air, soft tissue, and the gap between.
_BELOW_AIR_HU, _GAP_HU, _AERATED_HU, _DENSE_HU, _SOFT_HU = -1200, -600, -500, -300, 200
_STANDARD_OFFSETS = 0.0, -1024.0
_TISSUE_ABOVE_AIR = 500, 1400  # scatter in a cone-beam CT reduces the 1,000 of a diagnostic CT
_WATER_TOLERANCE_HU = 130  # the median tissue of a diagnostic CT lies between fat and enhanced muscle
_SLAB_VOXELS = 6_000_000
_RANGE_PERCENTILES = 0.5, 99.5  # hot spots and metal are rarer than that
# Empirical, from the benchmark's CT and MR images.
_MIN_CLASS_FRACTION = 0.005  # of the voxels, in air and in soft tissue
_ABRUPT_FRACTION = 0.1  # of the fullest slice; anatomy begins more gradually


def sample_finite_values(array: Array, count: int = 200_000) -> Array:
    """Return the finite values, as float32, among about `count` evenly spaced voxels."""
    step = max(1, round((array.size / count) ** (1 / array.ndim)))
    values = array[(slice(None, None, step),) * array.ndim].astype(np.float32).ravel()
    return np.asarray(values[np.isfinite(values)])


def compute_intensity_range(array: Array, count: int = 200_000) -> tuple[float, float]:
    """Return the lowest and the highest intensity without outliers, from about `count` voxels; zeros if all are NaN."""
    values = sample_finite_values(array, count)
    low, high = np.percentile(values, _RANGE_PERCENTILES) if values.size else (0, 0)
    return float(low), float(high)


def find_border_value(array: Array) -> float | None:
    """Return the value of at least half of the voxels on the four edges along z, or None."""
    edges = np.concatenate([array[:, y, x] for y in (0, -1) for x in (0, -1)])
    values, counts = np.unique(edges, return_counts=True)
    return float(values[counts.argmax()]) if 2 * counts.max() >= len(edges) else None


def estimate_hu_offset(volume: Volume) -> float | None:
    """Return the offset to add to get Hounsfield units; None if the image is not a CT.

    It is 0, or -1024 for a CT stored unsigned. For an uncalibrated cone-beam CT it maps soft tissue to 0 HU.
    """
    values, fill = sample_finite_values(volume.array), find_border_value(volume.array)
    unpadded = values if fill is None else values[values != fill]
    darkest = np.percentile(unpadded[::7], 1) if unpadded.size else 0.0
    tissue = unpadded[(unpadded > darkest + _TISSUE_ABOVE_AIR[0]) & (unpadded < darkest + _TISSUE_ABOVE_AIR[1])]
    if tissue.size:
        tissue_offset = -float(np.median(tissue[::7]).round())
        is_standard = any(abs(tissue_offset - offset) < _WATER_TOLERANCE_HU for offset in _STANDARD_OFFSETS)
        if not is_standard and _is_ct(unpadded + tissue_offset, 0.75):
            return tissue_offset
    for offset in _STANDARD_OFFSETS:
        if _is_ct(values + offset, 0.6 if offset else 0.2) or _is_ct(unpadded + offset, 0.6):
            return offset
    return None


def _is_ct(values: Array, min_soft_fraction: float) -> bool:
    hu = values[values > PADDING_BELOW_HU]
    aerated, soft, dense = ((hu < _AERATED_HU).sum(), (np.abs(hu) < _SOFT_HU).sum(), (hu > _DENSE_HU).sum())
    # An MR image can span the same range, but its tissues do not cluster around water.
    is_ct = soft > min_soft_fraction * dense
    if min_soft_fraction > 0.5:  # nor does its histogram have a gap between fat and air
        is_ct &= ((hu > _GAP_HU) & (hu < _DENSE_HU)).sum() < 0.5 * dense
    return bool(is_ct and min(aerated, soft) > _MIN_CLASS_FRACTION * hu.size > (hu < _BELOW_AIR_HU).sum() / 2)


def is_label_map(volume: Volume) -> bool:
    """Return whether the values are labels rather than intensities."""
    return is_label_array(volume.array)


def trim_blank_slices(volume: Volume) -> Volume:
    """Remove constant slices at each end where the anatomy stops abruptly: they were not scanned."""
    box = []
    for axis in range(3):
        slices = np.moveaxis(volume.array, axis, 0)
        start, skipped = _count_blank_slices(slices), _count_blank_slices(slices[::-1])
        box.append(slice(start, len(slices) - skipped))
    return volume.crop(tuple(box))


def _count_blank_slices(slices: Array) -> int:
    """Return the number of leading constant slices if the content after them begins abruptly, else 0."""
    step = 1 + min(slices.shape[1:]) // 64
    sparse = slices[:, ::step, ::step]
    blank = sparse[0, 0, 0]
    if (sparse[0] != blank).any():
        return 0
    filled = (sparse != blank).mean(axis=(1, 2))
    first = int(np.argmax(filled > 0))
    return first if filled[first : first + 2].max() > _ABRUPT_FRACTION * filled.max() else 0


def build_working_volume(
    volume: Volume,
    spacing_mm: float | Array,
    offset: float | None = None,
    sharp: bool = True,
    region: Volume | None = None,
) -> Volume:
    """Return the volume as float32 at `spacing_mm`, with NaN for padding and for values that are not finite.

    Parameters
    ----------
    offset
        From `estimate_hu_offset`. Unless it is None, the result is in Hounsfield units, capped at 1500.
    sharp
        Interpolate by Lanczos instead of linearly.
    region
        A mask on a parallel grid. Outside it the result is NaN.
    """

    def resample_slab(slab: Volume, part: Grid) -> Array:
        slab = slab.with_values(_normalize_values(slab.array, offset))
        values = resample_separable(slab, part, sharp=sharp).array
        if region is not None:
            if sharp and (missing := np.isnan(values)).any():  # Lanczos widens a gap by three voxels
                np.copyto(values, resample_separable(slab, part).array, where=missing)
            np.putmask(values, resample_separable(region, part).array < 0.5, np.nan)
        return values

    return resample_by_slabs(volume, volume.grid.with_spacing(spacing_mm), resample_slab)


def _normalize_values(array: Array, offset: float | None) -> Array:
    if offset is None:
        return _copy_clamped(array, -_MAX_MAGNITUDE, _MAX_MAGNITUDE)
    values = _copy_clamped(array, PADDING_BELOW_HU - offset, _MAX_HU - offset)
    return values + np.float32(offset) if offset else values


def _copy_clamped(array: Array, floor: float, ceiling: float) -> Array:
    values, limits = np.empty(array.shape, np.float32), (np.float32(floor), np.float32(ceiling))

    def convert(start: int, stop: int) -> None:
        for z in range(start, stop):  # slice by slice stays in the cache
            values[z] = array[z]
            _clamp_values(values[z], *limits)

    run_parallel(convert, len(values), values.size // 8)
    return values


@kernel
def _clamp_values(values: Array, floor: np.float32, ceiling: np.float32) -> None:
    """In place, cap the values at `ceiling`; infinite values and those below `floor` become NaN."""
    for row in range(len(values)):
        for i in range(values.shape[1]):
            value = values[row, i]
            is_valid = (value >= floor) & (value < np.float32(np.inf))
            values[row, i] = (value if value < ceiling else ceiling) if is_valid else np.float32(np.nan)


def mask_padding(volume: Volume) -> Volume:
    """Return a float32 copy in the same units, with NaN for padding."""
    offset = estimate_hu_offset(volume)
    floor = -_MAX_MAGNITUDE if offset is None else PADDING_BELOW_HU - offset
    return volume.with_values(_copy_clamped(volume.array, floor, np.inf))


def iter_warped_slabs(volume: Volume, mapping: Mapping, grid: Grid) -> Iterator[tuple[slice, Array]]:
    """Yield each z slice range of `grid` with the volume resampled onto it; NaN outside it and for padding.

    `mapping` takes points of `grid` to the volume.
    """
    source = mask_padding(volume)
    thickness = max(6, _SLAB_VOXELS * grid.size[2] // grid.voxel_count)
    for start in range(0, grid.size[2], thickness):
        slab = slice(start, start + thickness)
        yield slab, mapping.resample(source, grid.crop((slab, slice(None), slice(None)))).array


def get_background_value(volume: Volume) -> float:
    """Return the stored value of air for a CT, else 0."""
    offset = estimate_hu_offset(volume)
    return 0.0 if offset is None else AIR_HU - offset


def warp_intensities(volume: Volume, mapping: Mapping, grid: Grid, fill: float | None = None) -> Volume:
    """Return the volume resampled onto `grid`, in the same units and, if `fill` fits it, the same integer type.

    `mapping` takes points of `grid` to the volume. Padding and voxels outside the volume become `fill`, by default
    `get_background_value`; padding is not interpolated into tissue.
    """
    fill, dtype = get_background_value(volume) if fill is None else fill, volume.array.dtype
    is_integer = dtype.kind in "iu" and np.iinfo(dtype).min <= fill <= np.iinfo(dtype).max
    out = np.empty(grid.shape, dtype if is_integer else np.float32)

    def store(start: int, stop: int, values: Array, target: Array) -> None:
        for z in range(start, stop):
            values[z][np.isnan(values[z])] = fill
            target[z] = np.rint(values[z], out=values[z]) if is_integer else values[z]

    for slab, values in iter_warped_slabs(volume, mapping, grid):
        run_parallel(store, len(values), values.size // 8, values, out[slab])
    return Volume(out, grid)
