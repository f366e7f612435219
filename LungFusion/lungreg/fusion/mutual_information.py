"""Cui's fusion: kernel-density mutual information with the CT, summed over the tracers."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from scipy import ndimage

from lungreg.core.grid import Array
from lungreg.core.volume import Volume
from lungreg.fusion.camera.tracer import Tracer
from lungreg.models.fit import ModelFit, compute_normal_equations, optimize_fit
from lungreg.numerics.filters import FWHM_SIGMAS, blur
from lungreg.numerics.interpolation import warp
from lungreg.numerics.thread_pool import map_parallel

_MAX_BIN = 50
_MAX_INTENSITY = 1.25  # of the normalized SPECT
_MAX_DENSITY = 0.5  # relative to water; denser voxels are vessels
_SCHEDULE = ((1, 8), (1, 8), (2, 8), (2, 8), (3, 4))  # upsampling of the control grid, and iterations
_EDGE_FRACTION, _FULL_FRACTION = 0.3, 0.95  # of lung in a voxel
_MARGIN_THRESHOLD = 0.02  # of the blurred lung mask, 2 cm beyond its edge
_CORE_FRACTION = 0.6  # of a lobe's maximum fraction


def maximize_mutual_information(
    fit: ModelFit,
    tracers: Sequence[Tracer],
    density: Volume,
    lobe_fractions: Mapping[int, Volume],
    resolution_mm: float,
    progress: Callable[[float], None],
) -> ModelFit:
    """Optimize `fit` from coarse to fine.

    Parameters
    ----------
    density
        The CT's, relative to water.
    lobe_fractions
        [z, y, x, lobe] on the control grid, by upsampling factor (1 to 3).
    resolution_mm
        The SPECT's FWHM.
    """
    for level, (upsampling, iterations) in enumerate(_SCHEDULE):
        progress(level / len(_SCHEDULE))
        lobes = lobe_fractions[upsampling]
        cost = _MutualInformationCost(tracers, warp(density, lobes.grid).array, lobes, fit, resolution_mm)
        fit = optimize_fit(fit, cost, iterations, compute_cost=False)
    return fit


def _estimate_bandwidth(values: Array, sample_count: int) -> float:
    """Apply Silverman's rule (eq. 5.8) to the lungs' `values`; background voxels would bring it to zero."""
    quartiles = np.percentile(values, [25, 75])
    return max(1.06 * min(values.std(), (quartiles[1] - quartiles[0]) / 1.34) * sample_count**-0.2, 1.0)


class _MutualInformationCost:
    """A cost function for `optimize_fit`. `density` is on the grid of `lobes`, an upsampled control grid.

    The CT's intensity in each lobe is scaled to the tracer's median there. With one intensity for all, a cold
    lobe would have the background's bins, and the fit would gain by moving it onto lung with high uptake.
    """

    def __init__(
        self, tracers: Sequence[Tracer], density: Array, lobes: Volume, fit: ModelFit, resolution_mm: float
    ) -> None:
        self._grid, self._upsampling = lobes.grid, lobes.grid.size[0] // fit.basis.control_grid.size[0]
        lungs, fractions = lobes.array.sum(axis=-1), np.moveaxis(lobes.array, -1, 0)
        self._roi = blur(lungs > _EDGE_FRACTION, 10 / lobes.grid.spacing) > _MARGIN_THRESHOLD
        self._is_lung = lungs[self._roi] > 0.5
        sigma = resolution_mm / FWHM_SIGMAS / lobes.grid.spacing
        # Partial voxels contain chest wall, so only full ones give the lung's density.
        density, is_full = np.nan_to_num(density).clip(0, _MAX_DENSITY), lungs > _FULL_FRACTION
        median_density = (np.median(density[is_full]) if is_full.any() else 0) + np.float32(0.01)
        texture = blur(np.where(is_full, density, median_density), sigma) / median_density
        textured_lobes = fractions * texture.clip(0.5, 1.5)
        cores = [fraction >= _CORE_FRACTION * fraction.max() for fraction in fractions]
        self._pairs = []  # each tracer, with the CT's bins in the region of interest
        for tracer in tracers:
            spect = np.nan_to_num(self._resample_tracer(tracer, fit))
            ct = blur(np.tensordot([np.median(spect[core]) for core in cores], textured_lobes, 1), sigma)[self._roi]
            self._pairs.append((tracer, (ct * (_MAX_BIN / max(ct.max(), 1e-6))).round().astype(int)))

    def __call__(self, fit: ModelFit) -> tuple[float, Array]:
        costs, equations = zip(*map_parallel(lambda pair: self._evaluate_tracer(*pair, fit), self._pairs), strict=True)
        return sum(costs), np.sum(equations, axis=0)

    def _resample_tracer(self, tracer: Tracer, fit: ModelFit) -> Array:
        """Return the image on the lobes' grid, in units of bins."""
        values = fit.resample_target(tracer.get_image(float(self._grid.spacing[0])), self._grid)
        return np.asarray((values * (_MAX_BIN / _MAX_INTENSITY)).clip(0, _MAX_BIN))

    def _evaluate_tracer(self, tracer: Tracer, ct_bins: Array, fit: ModelFit) -> tuple[float, Array]:
        image = self._resample_tracer(tracer, fit)
        values = np.nan_to_num(image[self._roi])
        bandwidths = [_estimate_bandwidth(v[self._is_lung], len(values)) for v in (ct_bins, values)]
        joint_bins = ct_bins * (_MAX_BIN + 1) + values.round().astype(int)
        histogram = np.bincount(joint_bins, minlength=(_MAX_BIN + 1) ** 2).reshape(_MAX_BIN + 1, -1)
        joint = ndimage.gaussian_filter(histogram / len(values), bandwidths) + 1e-9
        information = np.log(joint / joint.sum(axis=0) / joint.sum(axis=1, keepdims=True))
        gradients = np.gradient(ndimage.gaussian_filter(information, bandwidths), axis=1).ravel()[joint_bins]
        curvature = 2 * float(np.mean(gradients**2)) + 1e-9  # twice the Fisher information, as damping
        residual = np.full(image.shape, np.nan, np.float32)
        residual[self._roi] = gradients / curvature
        weights = np.full(fit.basis.control_grid.shape, curvature / len(values))
        return -float((joint * information).sum()), compute_normal_equations(image, residual, weights, self._upsampling)
