"""CT ventilation from all phases, by two estimators with different failure modes.

Lung mass is conserved, so expansion equals both the registration's Jacobian determinant and the
density ratio. At the boundary of two slabs of a 4D CT, tissue is duplicated or missing: that corrupts
the Jacobian but not the density. Streaks and changes of blood volume do the opposite.

Unless stated otherwise, arrays have one value for each point of a `LungSampleGrid`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from lungreg.core.grid import Array
from lungreg.core.volume import Volume
from lungreg.numerics.filters import resample_separable

from .result import Ventilation
from .sampling import LungSampleGrid, PhaseSamples
from .sorting_artefacts import BandModel, split_lung_profiles

VENTILATION_SMOOTHING_MM = 8.0  # a Gaussian's sigma: about the resolution of a ventilation SPECT
_FINE_SIGMA_MM, _MEDIUM_SIGMA_MM, _COARSE_SIGMA_MM = 3.0, 5.0, 20.0
_MAX_LUNG_DENSITY = 0.65  # relative to water
_VESSEL_EXCESS_DENSITY = 0.1  # above the local mean; a point with that much counts as vessel
# Lung has no correspondence where this fraction of it has a density ratio of this multiple of the median.
_UNMATCHED_RATIO, _UNMATCHED_FRACTION = 1.5, 0.15
_MIN_DENSITY, _MIN_JACOBIAN = 0.01, 0.1
# Contrast agent or another calibration shifts all densities; beyond this fraction the Jacobian sets the mean.
_MEAN_TOLERANCE_FRACTION = 0.15
_MAX_ERROR_FRACTION = 0.7  # of the ventilation; a larger band or difference of the estimators is unreliable
_MIN_BAND_AMPLITUDE = 0.02  # a smaller band is noise, even if the tidal volume is small
_MIN_LOG_CHANGE = 1e-4
_MAX_BAND_GAIN = 2.0  # of the density's ventilation: it corrects a breath of half the usual depth
_SLICE_SAMPLE_COUNT = 10  # independent regions in a slice of one lung, at a sigma of 5 mm


class _Estimate(NamedTuple):
    """The logarithm of inhale over exhale volume, by one estimator."""

    values: Array  # without the bands
    bands: Array
    raw_variance: float  # about the coarse mean; true detail adds the same to both estimators
    residual_variance: float  # the same without the bands


def estimate_ct_ventilation(grid: LungSampleGrid, phases: Sequence[PhaseSamples]) -> Ventilation:
    """From two or more `phases`, sampled on `grid`. The first is the reference; the others may be in any order."""
    lungs, densities = grid.lungs, np.array([phase.density for phase in phases])
    unknown = Ventilation(lungs.with_values(np.zeros(lungs.grid.shape, np.float32)), lungs, lungs, 0.0)
    is_matched = _find_matched_points(densities, grid)
    if not (valid := grid.is_interior & is_matched).any():
        return unknown
    by_density = _compute_density_log_volumes(densities, valid, grid)
    jacobians = [grid.compute_local_mean(phase.jacobian, valid, _FINE_SIGMA_MM) for phase in phases]
    by_jacobian = np.log(np.clip(jacobians, _MIN_JACOBIAN, None))

    # Each point's volume is regressed on that of the whole lung.
    jacobian_means, density_means = (volumes[:, valid].mean(axis=1) for volumes in (by_jacobian, by_density))
    curve = jacobian_means + density_means if np.cov(jacobian_means, density_means)[0, 1] > 0 else jacobian_means
    if np.ptp(curve) < _MIN_LOG_CHANGE:
        return unknown
    inhale_fractions = (curve - curve.min()) / np.ptp(curve)
    slope = (inhale_fractions - inhale_fractions.mean()) / (len(phases) * inhale_fractions.var())
    model = BandModel.from_phases(grid, valid, phases, by_jacobian, slope)
    jacobian, density = (_remove_bands(slope @ volumes, model) for volumes in (by_jacobian, by_density))

    values, error = _combine_estimates(jacobian, density, valid, grid)
    signal = np.maximum(grid.compute_local_mean(values, valid, _COARSE_SIGMA_MM), values[valid].mean())
    is_unreliable = (error > np.maximum(_MAX_ERROR_FRACTION * signal, _MIN_BAND_AMPLITUDE)) | ~is_matched
    log_ratio = resample_separable(grid.smooth_to_volume(values, valid, VENTILATION_SMOOTHING_MM), lungs.grid)
    ventilation = lungs.with_values(np.expm1(log_ratio.array) * lungs.array)
    return Ventilation(ventilation, lungs, _mark_unreliable_slabs(is_unreliable, grid), float(inhale_fractions[0]))


def _find_matched_points(densities: Array, grid: LungSampleGrid) -> Array:
    """Whether a point is lung inside the scan in all phases. Duplicated tissue is mapped into the diaphragm."""
    is_visible, max_density = np.isfinite(densities).all(axis=0), densities.max(axis=0)
    ratios = np.where(is_visible, max_density / densities.min(axis=0).clip(_MIN_DENSITY), 1)
    is_solid = (ratios > _UNMATCHED_RATIO * np.median(ratios)) & (max_density > _MAX_LUNG_DENSITY)
    solid_fraction = grid.compute_local_mean(is_solid, np.ones_like(ratios), _MEDIUM_SIGMA_MM)
    return np.asarray(is_visible & (solid_fraction < _UNMATCHED_FRACTION))


def _compute_density_log_volumes(densities: Array, valid: Array, grid: LungSampleGrid) -> Array:
    """[phase, point]: the logarithm of the specific volume of the parenchyma between the vessels."""
    mean = np.nan_to_num(densities.mean(axis=0), nan=1)
    is_aerated = valid & (mean < _MAX_LUNG_DENSITY)
    is_aerated = is_aerated if is_aerated.any() else valid
    excess = mean - grid.compute_local_mean(mean, is_aerated, VENTILATION_SMOOTHING_MM)
    weights = is_aerated * np.clip(1 - excess / _VESSEL_EXCESS_DENSITY, 0, 1)
    smoothed = [grid.compute_local_mean(density, weights, _FINE_SIGMA_MM) for density in densities]
    return np.asarray(-np.log(np.clip(smoothed, _MIN_DENSITY, None)))


def _remove_bands(raw: Array, model: BandModel) -> _Estimate:
    grid, valid, bands = model.grid, model.valid, model.fit_bands(raw)
    coarse = grid.compute_local_mean(raw - bands, valid, _COARSE_SIGMA_MM)
    details = (grid.compute_local_mean(each, valid, _MEDIUM_SIGMA_MM) - coarse for each in (raw, raw - bands))
    return _Estimate(raw - bands, bands, *(float(np.mean(each[valid] ** 2)) + _MIN_LOG_CHANGE**2 for each in details))


def _combine_estimates(
    jacobian: _Estimate, density: _Estimate, valid: Array, grid: LungSampleGrid
) -> tuple[Array, Array]:
    """The inverse-variance weighted mean, and the largest correction or remaining difference."""
    weight = density.raw_variance / (jacobian.raw_variance + density.raw_variance)
    # A shallow breath scales a slab's ventilation, so lung that neither estimator finds ventilated gains nothing.
    local_means = [grid.compute_local_mean(e.values + e.bands, valid, _MEDIUM_SIGMA_MM) for e in (jacobian, density)]
    max_gain = (_MAX_BAND_GAIN - 1) * np.abs(local_means).max(axis=0)
    by_density = density.values + np.minimum(density.bands + max_gain, 0)
    # Duplicated or missing tissue changes the Jacobian alone, and a true defect both. So each lung's axial profile
    # of the density replaces the Jacobian's, to the extent that the latter's bands exceed the density's noise.
    profiles = split_lung_profiles(jacobian.values - by_density, valid, grid.points[:, 2], grid)
    trend, detail, _ = np.where(grid.is_left, *profiles)
    band_variance = jacobian.bands[valid].var()
    fraction = band_variance / (band_variance + density.residual_variance / _SLICE_SAMPLE_COUNT)
    values = weight * (jacobian.values - fraction * (trend + detail)) + (1 - weight) * by_density

    # The Jacobian's mean is sensitive to submillimetre errors at the pleura.
    mean = jacobian.values[valid].mean()
    tolerance = _MEAN_TOLERANCE_FRACTION * abs(mean) + np.sqrt(band_variance) / 2
    values += np.clip(by_density[valid].mean(), mean - tolerance, mean + tolerance) - values[valid].mean()
    bands, residual = weight * jacobian.bands + (1 - weight) * density.bands, (1 - fraction) * trend
    # A slab that was acquired without breathing shows in the density, while regularisation may hide it in the field.
    return values, np.abs([bands, density.bands, residual - residual.mean()]).max(axis=0)


def _mark_unreliable_slabs(is_unreliable: Array, grid: LungSampleGrid) -> Volume:
    """The lung slices with over a third of their points unreliable, and the adjacent ones, which smoothing affects."""
    lungs, min_z = grid.lungs, grid.points[:, 2].min()
    slices = np.rint((grid.points[:, 2] - min_z) / grid.step_mm).astype(int)
    is_marked = ndimage.binary_dilation(3 * np.bincount(slices, is_unreliable) > np.bincount(slices))
    voxel_slices = np.rint((lungs.grid.get_points(lungs.array)[:, 2] - min_z) / grid.step_mm).astype(int)
    mask = np.zeros(lungs.grid.shape, bool)
    mask[lungs.array] = is_marked[voxel_slices.clip(0, len(is_marked) - 1)]
    return lungs.with_values(mask)
