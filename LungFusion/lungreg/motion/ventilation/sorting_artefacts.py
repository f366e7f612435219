"""Finds the sorting artefacts of a 4D CT, and fits the bands that they cause in a ventilation map.

Each slab is acquired during another breath, so its error is a band: common to both lungs, and discontinuous
along the couch axis. A true defect can look the same, so a band is limited by evidence other than the map:
a seam in a phase's image, or a slab whose volume does not follow the whole lung's over the phases.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from lungreg.core.grid import Array
from lungreg.core.volume import Volume

from .sampling import LungSampleGrid, PhaseSamples

_PIXEL_MM, _PATCH_SIZE = 3.0, 8  # slices are subsampled, and compared in square patches of this many pixels
_HU_RANGE, _AIR_HU, _NOISE_HU = (-1024, 200), -930, 10
_MIN_PATCH_COUNT = 20  # about a neck; the score of a smaller cross-section is scaled down
# Of the log difference between adjacent slices, over that of both neighbours: absolute, and relative to its median
# step, which is large in resampled or thick slices. The breath-hold CTs of the benchmark stay below both.
_MIN_SEAM_SCORE, _MIN_SEAM_RATIO = 0.05, 4.0
_WEAK_SEAM_FRACTION = 0.5  # of that threshold; it suffices in a series that has a clear seam
_MAX_SLAB_MM = 40.0  # the distance from a seam to which its slabs may extend
_SCATTER_SIGMA_MM = 12.0
_MAX_TIDAL_VOLUME_RATIO = 1.4  # of inhale over exhale; 1 L on a functional residual capacity of 2.5 L

_BAND_CUTOFF_MM = 110.0  # the wavelength with a gain of 0.5; slabs are 10 to 40 mm thick, so bands repeat within 80 mm
_MIN_SLICE_FRACTION = 0.25  # of the median lung area; the band of a smaller slice is scaled down
_BAND_ITERATIONS = 5  # of fitting the bands of inhale and exhale alternately
_MAX_LUNG_RATIO = 3.0  # of a band in one lung over that in the other; the lungs' motions differ by less
_MAX_BAND_SIGMAS = 4.0  # of the scatter of the slab over the phases


def find_seams(scan: Volume, hu_offset: float = 0.0) -> Array:
    """[seam, (z, strength)]: the pairs of adjacent slices that differ more than the pairs on both sides.

    z is in LPS mm, and a clear seam has a strength of at least 1. `scan` is a CT at its own slice spacing, stored
    `hu_offset` above Hounsfield units.
    """
    scan = scan.to_axis_aligned()
    step_x, step_y = np.maximum(np.rint(_PIXEL_MM / scan.grid.spacing[:2]), 1).astype(int)
    values = np.nan_to_num(scan.array[:, ::step_y, ::step_x] - np.float32(hu_offset), nan=_HU_RANGE[0]).clip(*_HU_RANGE)
    rows, columns = (size // _PATCH_SIZE for size in values.shape[1:])
    if len(values) < 4 or not rows * columns:
        return np.empty((0, 2))
    patches = values[:, : rows * _PATCH_SIZE, : columns * _PATCH_SIZE]
    patches = patches.reshape(-1, rows, _PATCH_SIZE, columns, _PATCH_SIZE)
    differences = np.log(np.abs(np.diff(patches, axis=0)).mean(axis=(2, 4)) + _NOISE_HU)
    is_body = np.lib.stride_tricks.sliding_window_view(patches.mean(axis=(2, 4)) > _AIR_HU, 4, axis=0).all(axis=-1)
    counts = is_body.sum(axis=(1, 2))
    if not counts.any():
        return np.empty((0, 2))
    below, above = (
        ((differences[1:-1] - neighbours) * is_body).sum(axis=(1, 2)) / counts.clip(_MIN_PATCH_COUNT)
        for neighbours in (differences[:-2], differences[2:])
    )
    threshold = max(_MIN_SEAM_SCORE, _MIN_SEAM_RATIO * float(np.median(np.abs(below[counts > 0]))))
    strengths = np.minimum(below, above) / threshold
    heights_mm = scan.grid.centre[2] + (np.arange(len(strengths)) - (len(strengths) - 1) / 2) * scan.grid.axes[2, 2]
    return np.asarray(np.column_stack([heights_mm, strengths])[strengths >= _WEAK_SEAM_FRACTION])


def _split_axial_profile(values: Array, valid: Array, height: Array, step_mm: float) -> tuple[Array, Array, Array]:
    """At each point: the low- and high-frequency parts of the slice medians, and the slice's weight from 0 to 1."""
    positions = (height - height.min()) / step_mm
    slices = np.rint(positions[valid]).astype(int)
    counts = np.bincount(slices, minlength=int(positions.max()) + 2)
    occupied, profile = np.flatnonzero(counts), np.zeros(len(counts))
    profile[occupied] = ndimage.median(values[valid], slices, occupied)
    weights = np.minimum(counts / np.median(counts[occupied]), 1)
    # A Whittaker smoother of third order, which preserves a parabola.
    differences = np.diff(np.eye(len(weights)), 3, axis=0)
    penalty = (_BAND_CUTOFF_MM / (2 * np.pi * step_mm)) ** 6
    trend = np.linalg.solve(np.diag(weights + 1e-6) + penalty * differences.T @ differences, (weights + 1e-6) * profile)
    coverage, indices = np.minimum(weights / _MIN_SLICE_FRACTION, 1), np.arange(len(counts))
    detail, coverage = (np.interp(positions, indices, each) for each in ((profile - trend) * coverage, coverage))
    return np.interp(positions, occupied, trend[occupied]), detail, coverage


def split_lung_profiles(values: Array, valid: Array, height: Array, grid: LungSampleGrid) -> Array:
    """[(left, right), (trend, detail, coverage), point] from `_split_axial_profile`. A single lung stands for both."""
    sides = (valid & grid.is_left, valid & ~grid.is_left)
    return np.array([_split_axial_profile(values, s if s.any() else valid, height, grid.step_mm) for s in sides])


def _fit_common_band(values: Array, valid: Array, height: Array, grid: LungSampleGrid) -> Array:
    """Each lung's high-frequency profile, as far as the other lung has it too."""
    (_, left, left_coverage), (_, right, right_coverage) = split_lung_profiles(values, valid, height, grid)
    own, other = np.where(grid.is_left, [left, right], [right, left])
    confirmed = np.clip(own, _MAX_LUNG_RATIO * np.minimum(other, 0), _MAX_LUNG_RATIO * np.maximum(other, 0))
    # Beyond its base or apex, the other lung can neither confirm nor refute a band.
    return np.asarray(own + (confirmed - own) * np.where(grid.is_left, right_coverage, left_coverage))


@dataclass(frozen=True, eq=False)
class BandModel:
    """Where a map on `grid` may have bands, and how strong. Arrays have one value for each point."""

    grid: LungSampleGrid
    valid: Array  # whether the point enters the fit
    heights_mm: list[Array]  # z at inhale and at exhale; a band is a function of either
    max_amplitude: Array  # of a band in the log volume ratio

    @classmethod
    def from_phases(
        cls, grid: LungSampleGrid, valid: Array, phases: Sequence[PhaseSamples], log_volumes: Array, slope: Array
    ) -> BandModel:
        """`slope` [phase] are the weights that regress `log_volumes` [phase, point] on the whole lung's volume."""
        heights = [np.average([phase.height_mm for phase in phases], 0, half.clip(0)) for half in (slope, -slope)]
        max_amplitude = np.zeros(len(valid))
        if (freedom_count := len(phases) - 2) > 0:
            residuals = log_volumes - log_volumes.mean(axis=0) - np.outer(slope, slope @ log_volumes) / (slope @ slope)
            height = grid.points[:, 2]
            variance = sum(_fit_common_band(each, valid, height, grid) ** 2 for each in residuals) / freedom_count
            smoothed = grid.compute_local_mean(np.asarray(variance), valid, _SCATTER_SIGMA_MM)
            max_amplitude = _MAX_BAND_SIGMAS * np.sqrt(smoothed.clip(0))
        is_breath_hold = len(phases) == 2 and np.exp((slope @ log_volumes)[valid].mean()) > _MAX_TIDAL_VOLUME_RATIO
        if not is_breath_hold and any((phase.seams[:, 1] >= 1).any() for phase in phases):
            for phase in phases:
                for seam_mm in phase.seams[:, 0]:
                    max_amplitude[np.abs(phase.height_mm - seam_mm) < _MAX_SLAB_MM] = np.inf
        return cls(grid, valid, heights, max_amplitude)

    def fit_bands(self, values: Array) -> Array:
        """The part of `values` that is attributed to sorting."""
        bands = np.zeros_like(values)
        for _ in range(_BAND_ITERATIONS if self.max_amplitude.any() else 0):
            for height in self.heights_mm:
                bands += _fit_common_band(values - bands, self.valid, height, self.grid)
                bands = bands.clip(-self.max_amplitude, self.max_amplitude)
        return bands
