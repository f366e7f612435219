"""A cost function for `optimize_fit` that compares a SPECT with its prediction from the lobes.

Each lobe has its own activity, the camera blurs it, and a smooth gain follows gravity, defects and
attenuation. A lobe without tracer is then predicted cold, and the fit gains nothing by compressing it.
The cost is a negative log likelihood, with a locally estimated noise variance.
"""

from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from lungreg.core.grid import Array
from lungreg.core.volume import Volume
from lungreg.models.fit import ModelFit, compute_normal_equations
from lungreg.numerics.filters import FWHM_SIGMAS, blur, resample_separable
from lungreg.numerics.thread_pool import map_parallel

from .projector import compute_gaussian_mean, compute_laplacian
from .tracer import Tracer

_WINDOW_SIGMA, _BACKGROUND_SIGMA = 1.0, 2.0  # in control points
_MAX_BACKGROUND = 0.15
_NOISE_FLOOR = 0.015
_CORRELATION_VOLUME_MM3 = 15_000.0  # residuals within it count as one observation
_SPURIOUS_STEP_RATIO = 0.25  # the variance of spurious steps between patchy lobes, over that of their gain
_BOUNDARY_THRESHOLD, _OUTSIDE_THRESHOLD = 0.3, 0.02  # of the blurred lungs: 0.5 and 2 sigmas beyond their edge

# The standard deviations of the edge errors, chosen on simulated studies.
_EDGE_SHIFT_MM = 0.7
_EDGE_BLUR_MM2 = 15.0  # half the variance of a blur from 14 to 19 mm FWHM
_EDGE_SUPPORT_THRESHOLD = 0.005  # of the blurred lungs


class Misfit(NamedTuple):
    """Norms of the residual, relative to that of the prediction."""

    overall: float  # the maximum over the tracers
    outside_lungs: float  # of excess counts just outside the lungs, which no defect explains; the minimum


class EdgeErrorModel:
    """Nuisance terms for an edge that differs from the prediction although the lobes are aligned.

    The blur never equals the camera's, breathing adds to it towards the base, and the periphery of a lung may
    take up more or less than its core. Each resembles a lung of another size, to which the breathing model
    would respond by moving the fissures. So they are fitted, and removed from the residual.

    Parameters
    ----------
    lungs, activity
        The blurred lung fraction, and the blurred activity [z, y, x] on its grid.
    upsampling
        Of that grid, relative to the control grid.
    project_onto_gain
        Returns the component of an image that the smooth gain would absorb.
    """

    def __init__(
        self, lungs: Volume, activity: Array, upsampling: int, project_onto_gain: Callable[[Array], Array]
    ) -> None:
        spacing = float(lungs.grid.spacing[0])
        gradient_norm = np.sqrt(sum(np.square(component) for component in np.gradient(lungs.array)))
        shift = gradient_norm * activity / (lungs.array + np.float32(0.02)) * (_EDGE_SHIFT_MM / spacing)
        blurs = (compute_laplacian(activity, axes) * (_EDGE_BLUR_MM2 / spacing**2) for axes in ((1, 2), (0,)))
        self._voxels = np.flatnonzero(lungs.array > _EDGE_SUPPORT_THRESHOLD)
        shift, transaxial, axial = ((term - project_onto_gain(term)).take(self._voxels) for term in (shift, *blurs))
        indices = np.array(np.unravel_index(self._voxels, activity.shape))
        heights = np.linspace(-1, 1, len(activity), dtype=np.float32)[indices[0]]
        self._terms = np.array([shift, transaxial, axial, axial * heights])
        self._control_points = np.ravel_multi_index(indices // upsampling, np.array(activity.shape) // upsampling)

    def subtract_from(self, residual: Array, weights: Array) -> None:
        """Subtract the fitted terms in place. `residual` is NaN where unknown; `weights` are on the control grid."""
        values = residual.take(self._voxels)
        is_known = ~np.isnan(values)
        weighted = self._terms * (weights.take(self._control_points) * is_known)
        precision = weighted @ self._terms.T + np.eye(len(weighted))
        coefficients = np.linalg.solve(precision, weighted @ np.where(is_known, values, 0))
        residual.put(self._voxels, values - coefficients.astype(np.float32) @ self._terms)


class PredictedSpectCost:
    """Called with a fit, it returns the cost and the normal equations, summed over `tracers`.

    Parameters
    ----------
    lobes
        Fractions [z, y, x, lobe] on the control grid, or on an upsampling of it.
    resolution_mm
        The SPECT's FWHM. In the CT's space the blur is stretched as the lungs are by `fit`.
    refit
        Update each tracer's `activities`: at every evaluation on the control grid, else at the first.
    """

    def __init__(
        self, lobes: Volume, resolution_mm: float, tracers: Sequence[Tracer], fit: ModelFit, *, refit: bool = True
    ) -> None:
        self._tracers, self._refit, self._grid, self._control_grid = tracers, refit, lobes.grid, fit.basis.control_grid
        self._upsampling = lobes.grid.size[0] // self._control_grid.size[0]
        self._average = partial(compute_gaussian_mean, sigma=_WINDOW_SIGMA, block_size=self._upsampling)
        centre = tuple(slice(n // 4, -(n // 4)) for n in self._control_grid.shape)
        axes = fit.pose[:3, :3] @ fit.deformation_gradient[centre].mean(axis=(0, 1, 2)) @ lobes.grid.axes
        self._sigma = resolution_mm / FWHM_SIGMAS / np.linalg.norm(axes, axis=0)
        self._fractions = np.moveaxis(lobes.array, -1, 0).copy()
        self._lungs = blur(self._fractions.sum(axis=0), self._sigma)
        self._outside = (self._lungs < _OUTSIDE_THRESHOLD).astype(np.float32)
        self._outside_weight = self._average(self._outside, sigma=_BACKGROUND_SIGMA) + 1e-3
        self._edge_models: dict[str, EdgeErrorModel] = {}
        self._activities = {} if refit else {tracer.name: self._render_activity(tracer) for tracer in tracers}
        if refit:
            blurred = self._blurred_lobes = np.array([blur(fraction, self._sigma) for fraction in self._fractions])
            self._near_lung = self._average(self._lungs) > _OUTSIDE_THRESHOLD
            self._gram = np.zeros((self._near_lung.sum(), len(blurred), len(blurred)), np.float32)
            for a, b in zip(*np.triu_indices(len(blurred)), strict=True):
                self._gram[:, a, b] = self._gram[:, b, a] = self._average(blurred[a] * blurred[b])[self._near_lung]

    def copy(self) -> Self:
        """Return a cost function for another thread, which shares the blurred lobes but not the tracers' state."""
        duplicate = copy(self)
        duplicate._activities, duplicate._edge_models = dict(self._activities), dict(self._edge_models)
        return duplicate

    def __call__(self, fit: ModelFit) -> tuple[float, Array]:
        costs, equations = zip(*map_parallel(partial(self.evaluate_tracer, fit=fit), self._tracers), strict=True)
        return sum(costs), np.sum(equations, axis=0)

    def evaluate_tracer(self, tracer: Tracer, fit: ModelFit) -> tuple[float, Array]:
        """Return one tracer's cost, and its normal equations at each control point."""
        activity, gain, residual, unknown = self._predict_image(tracer, fit)
        variance = self._average(residual**2) + _NOISE_FLOOR**2
        voxel_weight = self._grid.voxel_mm3 / _CORRELATION_VOLUME_MM3
        cost = 0.5 * voxel_weight * self._upsampling**3 * float(np.log(variance / _NOISE_FLOOR**2).sum(dtype=float))
        gain = gain.clip(0.05)
        residual /= self._upsample(gain)  # the gain's gradient does not locate the lobes
        residual[unknown] = np.nan
        weights = voxel_weight * gain**2 / variance
        if self._upsampling > 1:  # the control grid is too coarse to tell edge errors from motion
            self._get_edge_model(tracer, activity).subtract_from(residual, weights)
        return cost, compute_normal_equations(activity, residual, weights, self._upsampling)

    def compute_misfit(self, fit: ModelFit) -> Misfit:
        """Measure what the prediction leaves unexplained under `fit`."""
        near_lung = self._lungs > _OUTSIDE_THRESHOLD

        def compute_norms(tracer: Tracer) -> tuple[float, float]:
            activity, gain, residual, _ = self._predict_image(tracer, fit)
            smoothed = blur(residual * near_lung, 5 / self._grid.spacing)  # without most of the noise
            excess = np.minimum(residual, 0) * ((self._lungs < _BOUNDARY_THRESHOLD) & near_lung)
            norm = np.linalg.norm(activity * self._upsample(gain)) + 1e-9
            return float(np.linalg.norm(smoothed) / norm), float(np.linalg.norm(excess) / norm)

        overall, outside = zip(*map_parallel(compute_norms, self._tracers), strict=True)
        return Misfit(max(overall), min(outside))

    def _predict_image(self, tracer: Tracer, fit: ModelFit) -> tuple[Array, Array, Array, Array]:
        """Return the blurred activity, its gain on the control grid, predicted minus measured, and the unknown mask."""
        measured = fit.resample_target(tracer.get_image(float(self._grid.spacing[0])), self._grid)
        unknown = np.isnan(measured)
        measured[unknown] = 0
        background = self._average(measured * self._outside, sigma=_BACKGROUND_SIGMA) / self._outside_weight
        measured -= self._upsample(np.minimum(background, _MAX_BACKGROUND))
        measured[unknown] = 0
        if self._refit and (self._upsampling == 1 or tracer.name not in self._activities):
            tracer.activities = self._fit_activities(measured, tracer.activities)
            self._activities[tracer.name] = self._render_activity(tracer)
        activity, blurred = self._activities[tracer.name]
        gain = self._fit_gain(np.where(unknown, np.float32(0), blurred), measured)
        # The camera blurs the gain too. Ignoring that would shift edges towards the higher intensity.
        predicted = blur(activity * self._upsample(gain), self._sigma)
        predicted[unknown] = 0
        update = self._fit_gain(predicted, measured)
        return blurred, gain * update, predicted * self._upsample(update) - measured, unknown

    @np.errstate(invalid="ignore")  # as in `compute_gaussian_mean`
    def _fit_activities(self, measured: Array, activities: Array | None) -> Array:
        """Alternate least squares for the activities and the gain, so that the steps at the fissures determine them.

        Steps that the gain's variance could explain are shrunk, since they would move a fissure onto a patch.
        """
        products = self._average(self._blurred_lobes * measured)[:, self._near_lung].T
        gram, ridge = self._gram.reshape(len(products), -1), 1e-3 * np.eye(len(self._fractions))
        gain = np.ones(len(products), np.float32)
        for _ in range(8):
            if activities is not None:
                gain = (products @ activities + 1e-4) / (gram @ np.outer(activities, activities).ravel() + 1e-4)
            solution = np.linalg.solve((gain**2 @ gram).reshape(ridge.shape) + ridge, gain @ products)
            activities = (solution / max(solution.max(), 1e-6)).clip(0.01).astype(np.float32)
        assert activities is not None
        weights, log_gain = gram @ np.outer(activities, activities).ravel(), np.log(gain.clip(0.05))
        weights /= weights.sum() + np.float32(1e-9)
        spurious_variance = _SPURIOUS_STEP_RATIO * (weights @ np.square(log_gain - weights @ log_gain))
        steps = np.log(activities)
        steps -= np.average(steps, weights=activities * products.sum(axis=0).clip(1e-6))
        steps *= steps**2 / (steps**2 + spurious_variance + 1e-9)
        return np.asarray(np.exp(steps - steps.max(), dtype=np.float32))

    def _fit_gain(self, predicted: Array, measured: Array) -> Array:
        return np.asarray(((self._average(predicted * measured) + 1e-5) / (self._average(predicted**2) + 1e-5)).clip(0))

    def _render_activity(self, tracer: Tracer) -> tuple[Array, Array]:
        """Return the lobes weighted by `tracer.activities`, before and after the camera's blur."""
        assert tracer.activities is not None
        activity = np.tensordot(tracer.activities, self._fractions, 1)
        return activity, blur(activity, self._sigma)

    def _upsample(self, values: Array) -> Array:
        if self._upsampling == 1:
            return values
        return resample_separable(Volume(values, self._control_grid), self._grid).array

    def _get_edge_model(self, tracer: Tracer, activity: Array) -> EdgeErrorModel:
        if tracer.name not in self._edge_models:
            lungs, norm = Volume(self._lungs, self._grid), self._average(activity**2) + np.float32(1e-5)

            def project_onto_gain(values: Array) -> Array:
                return np.asarray(activity * self._upsample(self._average(activity * values) / norm))

            self._edge_models[tracer.name] = EdgeErrorModel(lungs, activity, self._upsampling, project_onto_gain)
        return self._edge_models[tracer.name]
