"""Normalizes a tracer on the best-preserved lung, and delineates where it falls short of that level.

A mean or a median of the lungs falls as disease spreads, which hides the disease. The reference is therefore
the highest level that a part of the lungs shares, once the gradient of gravity is removed.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage

from lungreg.core.grid import Array, Grid
from lungreg.core.volume import Volume, compute_bounding_box
from lungreg.numerics.filters import blur

# Our choices, made on simulated studies; docs/embolism.md has their effect.
DEFECT_LEVEL = 0.55  # of the expected level: a defect's core lies below it
PRESERVED_LEVEL = 0.7  # of the reference: lung above it counts as preserved
_SEARCH_LEVEL = 0.75  # of the reference so far: above the blurred edges of the shallowest defects
MIN_DEFECT_ML = 20.0  # a fifth of a subsegment; noise and errors of the lungs' outline give smaller ones
_ABSENT_LEVEL = 0.3  # a tracer below it is too scarce for a ratio
_TOP_PERCENTILE = 98  # the search for the reference starts inside one preserved segment
_START_PERCENTILES = {"perfusion": _TOP_PERCENTILE, "ventilation": 90}  # an aerosol's highest values may be deposits
_SAMPLE_COUNT, _SLOPE_SAMPLE_COUNT = 4000, 1500
_MIN_RELATIVE_ACTIVITY = 0.03  # of the start level; below it the log is noise
_HISTOGRAM_STEP, _HISTOGRAM_SIGMA = 0.025, 0.05  # of the log of the activity
# The log of the activity per mm along y and z. Gravity acts along y if supine or prone, and along z if seated.
_SLOPE_STEP, _MAX_SLOPE_STEPS, _SLOPE_SD = 0.001, (9, 6), (0.012, 0.006)
_MODE_SIGMA = 0.15  # of the log of the activity, which merges the peaks of patchy lung
_MIN_MODE_LEVEL = 0.6  # of the highest mode: a commoner level above it is normal lung, and becomes the reference
_MIN_JOINT_FRACTION = 0.03  # of the lungs, preserved in both tracers, to normalize their ratio on: half a segment
_ENTROPY_TOLERANCE = 0.005  # slopes whose cost is within it of the lowest are averaged
_EDGE_SIGMA_MM = 12.0  # within which the levels on both sides of an edge are averaged


@dataclass(frozen=True, eq=False)
class LungVoxels:
    """The voxels of `grid` in `mask`. Maps are handled as arrays (n,) of their values."""

    grid: Grid
    mask: Array  # [z, y, x]
    fractions: Array  # (n,): how much of each voxel is lung

    @cached_property
    def points(self) -> Array:
        """(n, 3) in LPS mm."""
        return self.grid.get_points(self.mask)

    @cached_property
    def _flat_indices(self) -> Array:
        return np.flatnonzero(self.mask)

    @cached_property
    def gravity_coordinates(self) -> Array:
        """(2, n): y and z in mm, from the lungs' centroid."""
        coordinates = np.ascontiguousarray(self.points[:, 1:].T, np.float32)
        return np.asarray(coordinates - coordinates.mean(axis=1, keepdims=True))

    @cached_property
    def volumes_ml(self) -> Array:
        """(n,): the lung in each voxel."""
        return np.asarray(self.fractions * np.float32(self.grid.voxel_mm3 / 1000))

    @cached_property
    def sample_indices(self) -> Array:
        """Random voxels that are mostly lung, for statistics."""
        indices = np.flatnonzero(self.fractions >= 0.5 * self.fractions.max())
        return np.random.default_rng(0).choice(indices, min(_SAMPLE_COUNT, len(indices)), replace=False)

    def to_volume(self, values: Array) -> Volume:
        """Return `values` (n,) on the grid, with 0 outside the lungs."""
        array = np.zeros(self.grid.shape, values.dtype)
        array.reshape(-1)[self._flat_indices] = values
        return Volume(array, self.grid)

    def blur(self, values: Array, sigma_mm: float) -> Array:
        """Return the Gaussian blur of `values` (n,), with 0 outside the lungs."""
        array = self.to_volume(np.asarray(values, np.float32)).array
        return blur(array, sigma_mm / self.grid.spacing).take(self._flat_indices)

    def select_preserved(self, level: Array) -> Array:
        """Return those of `sample_indices` at which `level` (n,) is preserved; if few are, those with the highest."""
        values = level[self.sample_indices]
        return np.asarray(self.sample_indices[values >= min(PRESERVED_LEVEL, np.percentile(values, _TOP_PERCENTILE))])

    def locate_centre(self, indices: Array) -> tuple[float, ...]:
        """Return the position, in LPS mm, of the voxel among `indices` that is nearest to their centroid."""
        points = self.points[indices]
        return tuple(points[np.square(points - points.mean(axis=0)).sum(axis=1).argmin()].tolist())

    def label_components(self, selected: Array) -> Array:
        """Return (n,): the connected component of each `selected` voxel, from 1; else 0."""
        labels = np.zeros(len(selected), np.int32)
        if selected.any():
            mask = self.to_volume(selected).array
            cropped = mask[compute_bounding_box(mask)]
            labels[selected] = ndimage.label(cropped)[0][cropped]
        return labels

    def select_components(self, selected: Array, cores: Array) -> Array:
        """Return the components of `selected` that contain at least `MIN_DEFECT_ML` of `cores`."""
        if self.volumes_ml[cores].sum() < MIN_DEFECT_ML:
            return np.zeros_like(selected)
        labels = self.label_components(selected)
        is_large = np.bincount(labels[cores], self.volumes_ml[cores], labels.max() + 1) >= MIN_DEFECT_ML
        return np.asarray(selected & is_large[labels])


def normalize_activity(lungs: LungVoxels, activity: Array, tracer: str) -> Array:
    """Return `activity` (n,) over that which the best-preserved lung would have at each voxel's position."""
    return _normalize_values(lungs, activity, lungs.sample_indices, _START_PERCENTILES[tracer])


def _normalize_values(lungs: LungVoxels, values: Array, indices: Array, percentile: float) -> Array:
    """Divide `values` (n,) by the trend and the reference of those at `indices`, searched from that `percentile`."""
    scale = max(float(np.percentile(values[indices], percentile)), 1e-6 * float(values.max()), 1e-30)
    values, offsets, subset = (
        np.asarray(values / scale, np.float32),
        lungs.gravity_coordinates,
        indices[:_SLOPE_SAMPLE_COUNT],
    )
    level = values * np.exp(-_estimate_slopes(values[subset], offsets[:, subset]).astype(np.float32) @ offsets)
    return np.asarray(level / _find_reference(level[indices], percentile), np.float32)


def _find_reference(values: Array, percentile: float) -> float:
    """Return the highest mode of `values` below their `percentile`; or the commonest level, if it is near that."""
    reference, previous = float(np.percentile(values, percentile)), np.inf
    if not reference > 0:
        return 1.0
    while reference < previous:  # stops at the gap below the mode
        reference, previous = float(np.median(values[values > _SEARCH_LEVEL * reference])), reference
    logs = np.log(values[values > _MIN_RELATIVE_ACTIVITY * reference])
    counts = np.bincount(((logs - logs.min()) / _HISTOGRAM_STEP).astype(int)).astype(float)
    peak = ndimage.gaussian_filter1d(counts, _MODE_SIGMA / _HISTOGRAM_STEP, mode="constant").argmax()
    mode = float(np.exp(logs.min() + (peak + 0.5) * _HISTOGRAM_STEP))
    return min(mode, reference) if mode > _MIN_MODE_LEVEL * reference else reference


def _estimate_slopes(activity: Array, offsets: Array) -> Array:
    """Return the slopes of log `activity` along `offsets` (2, n) whose removal gives the sharpest histogram.

    A regression would take defects for a gradient. Here each level of disease is a peak of its own.
    """
    is_active = activity > _MIN_RELATIVE_ACTIVITY
    if not is_active.any():
        return np.zeros(2)
    y, z = (np.arange(-count, count + 1) * _SLOPE_STEP for count in _MAX_SLOPE_STEPS)
    slopes = np.stack(np.meshgrid(y, z), axis=-1).reshape(-1, 2)
    residuals = np.log(activity[is_active]) - slopes.astype(np.float32) @ offsets[:, is_active]
    bins = ((residuals - residuals.min()) / _HISTOGRAM_STEP).astype(int)
    width = bins.max() + 1
    counts = np.bincount((bins + width * np.arange(len(slopes))[:, None]).ravel(), minlength=width * len(slopes))
    frequencies = counts.reshape(-1, width) / is_active.sum()
    frequencies = ndimage.gaussian_filter1d(frequencies, _HISTOGRAM_SIGMA / _HISTOGRAM_STEP, mode="constant")
    entropies = -(frequencies * np.log(frequencies + 1e-12)).sum(axis=1)
    costs = entropies + 0.5 * np.square(slopes / _SLOPE_SD).sum(axis=1)
    weights = np.exp((costs.min() - costs) / _ENTROPY_TOLERANCE)
    return np.asarray(weights @ slopes / weights.sum())


def delineate_defects(lungs: LungVoxels, level: Array, core_level: float = DEFECT_LEVEL) -> Array:
    """Return the voxels (n,) of the defects that fall below `core_level`. `level` is 1 where there is none.

    An edge lies halfway between a defect's own level and 1, so that blur does not change its volume.
    """
    is_low = level < core_level
    cores = lungs.select_components(is_low, is_low)
    if not cores.any():
        return cores
    weights = cores * np.square(core_level - level)  # the edge itself is not the defect's level
    total = lungs.blur(weights, _EDGE_SIGMA_MM)
    floor = lungs.blur(weights * level, _EDGE_SIGMA_MM) / total.clip(1e-12)
    candidates = (total > 1e-12) & (level < (1 + floor) / 2)
    return lungs.select_components(candidates, cores)


def delineate_deficit(lungs: LungVoxels, level: Array, other: Array) -> tuple[Array, Array]:
    """Find where `level` (n,) falls short both of the preserved lung and of `other`, which is normalized alike.

    Their ratio is normalized again where `other` is preserved, since patchiness that they share cancels in it.

    Returns
    -------
    ratio, mask
        (n,): `level` over its expected value, or 1 where `other` is absent; and the defects in that ratio.
    """
    is_absent = delineate_defects(lungs, other, _ABSENT_LEVEL) | (other < _ABSENT_LEVEL)
    ratio, indices = level / other.clip(_ABSENT_LEVEL), lungs.sample_indices
    indices = indices[other[indices] > PRESERVED_LEVEL]
    if np.count_nonzero(level[indices] > PRESERVED_LEVEL) > _MIN_JOINT_FRACTION * len(lungs.sample_indices):
        ratio = _normalize_values(lungs, ratio, indices, _TOP_PERCENTILE)
    ratio = np.where(is_absent, np.float32(1), np.maximum(level, ratio))
    return ratio, delineate_defects(lungs, ratio)
