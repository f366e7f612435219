"""Jointly estimates one SPECT's activity and the response of its camera.

The activity is one level for each lobe times a smooth gain. In the forward model, the activity and the
photons that tissue scatters are projected through the body, blurred, and reconstructed by OSEM; few updates
leave a spatially varying blur, as in the scan. The counts around the lungs, where there is no tracer,
mostly determine the response.
"""

from copy import copy
from itertools import islice
from math import log
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from lungreg.core.grid import Array
from lungreg.core.volume import Volume
from lungreg.models.fit import solve_bounded_step
from lungreg.numerics.filters import FWHM_SIGMAS, blur

from .attenuation import FULL_LUNG_FRACTION, PROJECTION_VOXEL_MM, SUBSET_COUNT, Photons, ProjectionModel
from .projector import compute_gaussian_mean, compute_laplacian
from .tracer import MeasuredSpect

type ReconstructionKind = Literal["uncorrected", "corrected", "blurred"]  # "blurred": fully modelled and converged

_POST_FILTER_MM = 10.0  # the FWHM of the blur that follows the reconstruction
_GAIN_SIGMA = 9.0 / PROJECTION_VOXEL_MM
_STEP_SIGMA, _STEP_DAMPING, _STEP_LUNG_THRESHOLD = 12.0 / PROJECTION_VOXEL_MM, 0.1, 0.3  # chosen on simulated studies
_EPSILON = np.float32(1e-6)
_VARIANCE_OFFSET = np.float32(0.05)  # the noise variance is proportional to the intensity plus this
_DAMPING = 0.02  # of a step on the response, relative to the residual variance
_WARM_START_ITERATIONS, _FINAL_ITERATIONS = 3, 12
_BACKGROUND_THRESHOLD = 0.1  # of the blurred lungs; below it there may be background activity
_MIN_RELATIVE_TRANSMISSION = 0.3  # as at the heart
_DEFECT_THRESHOLD = 0.4  # of the median gain; gravity and attenuation alone stay above it


class CameraResponse(NamedTuple):
    """The fitted parameters of a camera. Widths are FWHM."""

    log_transaxial_mm: float
    log_axial_mm: float  # along the patient's long axis, where breathing adds to it
    log_scatter_mm: float
    log_updates: float  # of OSEM
    projection_scatter: float  # scatter that only blurs the views, relative to the direct counts
    tissue_scatter: float  # the scatter source in water, relative to the surrounding activity

    @property
    def resolution_mm(self) -> float:
        """The geometric mean of the transaxial and the axial FWHM."""
        return float(np.exp((self.log_transaxial_mm + self.log_axial_mm) / 2))


_DEFAULT_RESPONSE = CameraResponse(log(14), log(14), log(80), log(24), 0.1, 0.4)
_MIN_RESPONSE = CameraResponse(log(6), log(6), log(45), log(8), 0, 0)
_MAX_RESPONSE = CameraResponse(log(28), log(30), log(150), log(48), 1.0, 2.5)
_MAX_RESPONSE_STEP = np.array(CameraResponse(0.3, 0.3, 0.3, 0.7, 0.4, 0.8))


def _to_sigma(fwhm_mm: ArrayLike) -> Array:
    """Convert to voxels of a `ProjectionModel`, rounded so that cached filter kernels are reused."""
    return np.asarray(np.round(np.divide(fwhm_mm, FWHM_SIGMAS * PROJECTION_VOXEL_MM), 2))


def _compute_width_derivative(values: Array, fwhm_mm: float, axes: tuple[int, ...]) -> Array:
    """Return the derivative of `values`, blurred along `axes`, by the log of the blur's width."""
    return np.asarray(compute_laplacian(values, axes) * np.float32(_to_sigma(fwhm_mm) ** 2))


class UptakeModel:
    """The activity and the camera's response, under one assumption about the reconstruction.

    Parameters
    ----------
    photons
        What the tracer emits.
    response
        The initial estimate; by default that of a typical camera.

    Attributes
    ----------
    levels, gain
        [lobe], and [z, y, x] on the grid of `projection_model`. Available after `fit`.
    additive_term
        The predicted scan minus the blurred, attenuated activity: mainly scatter.
    log_residual
        The log of the mean absolute weighted residual.
    """

    def __init__(self, kind: ReconstructionKind, photons: Photons, response: CameraResponse | None = None) -> None:
        self.kind, self.photons, self.response = kind, photons, response or _DEFAULT_RESPONSE
        if response is None and kind == "blurred":
            self.response = self.response._replace(tissue_scatter=0)
        self.levels = np.zeros(0, np.float32)
        self.additive_term = np.zeros((1, 1, 1), np.float32)
        self.log_residual = np.inf

    @property
    def activity(self) -> Array:
        """[z, y, x], in the tracer's normalized intensity."""
        return np.asarray(np.tensordot(self.levels, self.projection_model.lobe_fractions, 1) * self.gain)

    @property
    def gain_volume(self) -> Volume:
        """`gain` in the reference tracer's space."""
        return Volume(self.gain, self.projection_model.grid)

    def sum_by_lobe(self, *, attenuated: bool = False) -> Array:
        """Sum the activity in each lobe; if `attenuated`, as the scan shows it."""
        lobes = self._attenuated_lobes if attenuated else self.projection_model.lobe_fractions
        return np.asarray(self.levels * (lobes.reshape(len(lobes), -1) @ self.gain.ravel()), float)

    def fit(self, model: ProjectionModel, spect: MeasuredSpect, resolution_mm: float, iterations: int = 1) -> None:
        """Update the activity and the response, starting from the last call's. `spect` is on the grid of `model`."""
        self.projection_model, self._sigma = model, _to_sigma(resolution_mm)
        self._measured, self._unknown, self._hot_spots = np.fmax(spect.scan, 0), np.isnan(spect.scan), spect.hot_spots
        self._attenuation: Array = np.ones((1, 1, 1), np.float32)
        if self.kind == "uncorrected":  # Chang's first-order factors, with a mean of 1 in the lungs
            self._attenuation = model.get_transmission(self.photons).relative
        elif self.kind == "corrected":  # what a correction with a mismatched CT leaves
            actual, assumed = (model.get_transmission(self.photons, as_assumed=each) for each in (False, True))
            if assumed is not actual:
                self._attenuation = (
                    actual.relative / assumed.relative * np.float32(actual.lung_mean / assumed.lung_mean)
                )
        self._attenuated_lobes = model.lobe_fractions * self._attenuation
        self._lungs = blur(model.lung_fraction, self._sigma)
        if not len(self.levels):
            rows = self._attenuated_lobes.reshape(len(self._attenuated_lobes), -1)
            self.levels = (rows @ self._measured.ravel() / (rows.sum(axis=1) + _EPSILON)).clip(1e-3)
            self.gain, self._background = np.ones_like(spect.scan), np.full_like(spect.scan, 0.01)
        for _ in range(iterations):
            self._deconvolve(_WARM_START_ITERATIONS)
            self._fit_response()

    def finalize_activity(self, levels: Array) -> None:
        """Deconvolve from `levels`, the relative activities that the registration found at the fissures.

        A start from the lobes' means would attribute a gradient within the lungs to steps at the fissures.
        """
        trend, floor = self._estimate_trend(), np.float32(1e-4)
        predicted = blur(np.tensordot(levels, self._attenuated_lobes, 1) * trend, self._sigma) * ~self._unknown
        product = compute_gaussian_mean(predicted * np.maximum(self._measured - self.additive_term, 0), 2.0) + floor
        self.levels, self.gain = levels, trend * product / (compute_gaussian_mean(predicted**2, 2.0) + floor)
        self._deconvolve(_FINAL_ITERATIONS)

    def refine_levels(self) -> None:
        """Fit the steps at the fissures again, after `finalize_activity`, and deconvolve from them.

        This needs fissures that anatomy has placed. The deconvolution alone leaves a wrong step to the gain.
        """
        self._fit_response()
        lobes = [
            blur(lobe * level * self.gain, self._sigma)
            for lobe, level in zip(self._attenuated_lobes, self.levels, strict=True)
        ]
        predicted, terms = np.sum(lobes, axis=0), np.array([self._measured - self.additive_term, *lobes], np.float32)
        weights = ((self._lungs > _STEP_LUNG_THRESHOLD) & ~self._unknown) / (
            blur(self._measured, 1.0) + _VARIANCE_OFFSET
        )
        norm = compute_gaussian_mean(weights * predicted**2, _STEP_SIGMA) + np.float32(1e-4)
        for _ in range(2):  # removes the component of each term that a smooth gain would absorb
            terms -= predicted * (compute_gaussian_mean(weights * predicted * terms, _STEP_SIGMA) / norm)
        # A defect's edge leaves a large residual, and must not count as a step.
        squares = weights * terms[0] ** 2
        variance = compute_gaussian_mean(squares, _STEP_SIGMA) / (compute_gaussian_mean(weights, _STEP_SIGMA) + 1e-3)
        weights /= variance * weights.sum() / (squares.sum() + _EPSILON) + np.float32(0.5)
        rows = terms.reshape(len(terms), -1)
        sums = ((rows * weights.ravel()) @ rows.T).astype(float)
        damping = (_STEP_DAMPING * sums.diagonal()[1:].mean() + 1e-9) * np.eye(len(lobes))
        log_steps = np.linalg.solve(sums[1:, 1:] + damping, sums[0, 1:]).clip(-0.5, 0.5)
        self.finalize_activity((self.levels * np.exp(log_steps)).astype(np.float32))

    def sum_by_cell(self, model: ProjectionModel, lobe_indices: Array) -> Array:
        """Return the activity of the regions of `model`, which split the lobes `lobe_indices`, after finalizing.

        Each gets a level of its own before the gain is fitted, so that a defect's edge may lie on its boundary.
        """
        cells = copy(self)
        cells.projection_model, cells.levels = model, self.levels[lobe_indices]
        cells._attenuated_lobes = model.lobe_fractions * self._attenuation
        trend = np.broadcast_to(self._estimate_trend(), self.gain.shape)
        cells.gain = trend * np.float32(np.average(self.gain / trend, weights=self.projection_model.lung_fraction))
        cells._deconvolve(_FINAL_ITERATIONS, fit_gain=False)
        cells._deconvolve(_WARM_START_ITERATIONS)
        return cells.sum_by_lobe()

    def compute_correction(self, resolution_mm: float) -> tuple[Array, Array]:
        """Return the offset and the divisor that convert the scan to an ideal camera's of FWHM `resolution_mm`.

        The gravitational trend is removed too, or the fit would attribute part of it to steps at the fissures.
        """
        activity, sigma, floor = self.activity, _to_sigma(resolution_mm), np.float32(0.02)
        attenuated = blur(activity * self._attenuation, sigma)
        self.additive_term = self.additive_term + blur(activity * self._attenuation, self._sigma) - attenuated
        self._sigma = sigma
        return self.additive_term, (attenuated + floor) / (blur(activity / self._estimate_trend(), sigma) + floor)

    def compute_nonuniformity(self) -> float:
        """Return the standard deviation of the log of the gain, which a wrong attenuation increases."""
        core = self._get_core_mask()
        return float(np.log(self.gain[core] + _EPSILON).std() + _EPSILON) if core.any() else 1.0

    def estimate_transmission_exponent(self) -> float:
        """Return the power of the transmission that remains in the gain: 1 for unmodelled attenuation."""
        transmission = self.projection_model.get_transmission(self.photons).relative
        return float(self._fit_log_gain(np.log(transmission.clip(0.01)))[0][2])

    def _deconvolve(self, iterations: int, *, fit_gain: bool = True) -> None:
        """Run expectation maximization on the levels, the gain, and a background outside the lungs."""
        rows, outside = self._attenuated_lobes.reshape(len(self.levels), -1), self._lungs < _BACKGROUND_THRESHOLD
        measured = self._measured + np.maximum(-self.additive_term, 0)
        offset = np.maximum(self.additive_term, 0) + _EPSILON
        estimate = (self.levels @ rows).reshape(measured.shape) * self.gain
        for _ in range(iterations):
            ratio = measured / (blur(estimate + self._background * outside, self._sigma) + offset)
            ratio[self._unknown] = 1
            update = blur(ratio, self._sigma)
            factors = (rows @ (self.gain * update).ravel()) / (rows @ self.gain.ravel() + _EPSILON)
            self.levels = (self.levels * factors).clip(1e-5)
            lobes = (self.levels @ rows).reshape(measured.shape)
            if fit_gain:
                target, current = (
                    compute_gaussian_mean(v, _GAIN_SIGMA) for v in (estimate * update, lobes * self.gain)
                )
                self.gain *= (target + _EPSILON) / (current + _EPSILON)
            estimate = lobes * self.gain
            self._background = np.maximum(self._background * update, _EPSILON)

    def _fit_response(self) -> None:
        """Predict the scan, and take one Gauss-Newton step on the response."""
        activity = self.activity
        ideal = blur(activity * self._attenuation, self._sigma)
        terms = self._predict_scan(activity, ideal)
        predicted = terms[0].copy()
        terms[0] = self._measured - predicted
        mask = self.projection_model.near_lung_mask & ~self._unknown
        if not mask.any():
            self.additive_term = predicted - ideal
            return
        weights = mask / (blur(self._measured, 1.0) + _VARIANCE_OFFSET)
        # Project out the component of each term that the gain would absorb.
        weighted = predicted * weights * self._lungs
        norm = compute_gaussian_mean(weighted * predicted, _GAIN_SIGMA) + np.float32(1e-4)
        gains = compute_gaussian_mean(weighted * terms, _GAIN_SIGMA) / norm
        voxels = np.flatnonzero(mask)
        rows, absorbed = (array.reshape(len(terms), -1).take(voxels, axis=1) for array in (terms, gains))
        rows -= absorbed * predicted.take(voxels)
        rows *= np.sqrt(weights.take(voxels))

        current = np.array(self.response)
        low = np.maximum(_MIN_RESPONSE - current, -_MAX_RESPONSE_STEP)
        high = np.minimum(_MAX_RESPONSE - current, _MAX_RESPONSE_STEP)
        step = np.zeros(len(current), np.float32)
        for _ in range(2):  # Cauchy weights make the step robust to a stomach or a hot spot
            squares = np.square(rows[0] - step @ rows[1:])
            sums = ((rows / (1 + squares / (4 * squares.mean() + _EPSILON))) @ rows.T).astype(float)
            damping = (_DAMPING * sums[0, 0] + 1e-5 * sums.trace() + 1e-9) * np.eye(len(step))
            step = solve_bounded_step(sums[1:, 1:] + damping, sums[0, 1:], low, high).astype(np.float32)
        self.response = CameraResponse(*np.clip(current + step, _MIN_RESPONSE, _MAX_RESPONSE))
        self.log_residual = float(np.log(np.abs(rows[0] - step @ rows[1:]).mean() + _EPSILON))
        factor = (1 + gains[0] - np.tensordot(step, gains[1:], 1)).clip(0.3, 3)
        self.additive_term = (predicted + np.tensordot(step, terms[1:], 1) - ideal) * factor
        self.gain *= factor

    def _predict_scan(self, activity: Array, ideal: Array) -> Array:
        """Return [7, z, y, x]: the scan, then its approximate derivative by each parameter of the response.

        `ideal` is the attenuated `activity` under a Gaussian blur. Of the hot spots only the scatter is predicted.
        """
        transaxial_mm, axial_mm, scatter_mm, _ = np.exp(self.response[:4])
        projection_scatter, tissue_scatter = np.array(self.response[4:], np.float32)
        density, scatter_sigma = self.projection_model.density, float(_to_sigma(scatter_mm))
        hot_spots = self._hot_spots / self._attenuation.clip(_MIN_RELATIVE_TRANSMISSION)
        flux = compute_gaussian_mean(activity + hot_spots, scatter_sigma)
        source, attenuated_density = activity + tissue_scatter * flux * density, density * self._attenuation
        out = np.zeros((1 + len(self.response), *activity.shape), np.float32)
        if self.kind == "blurred":
            out[0] = blur(source, _to_sigma([transaxial_mm, transaxial_mm, axial_mm])) + projection_scatter * flux
        else:
            out[0], out[4] = self._simulate_osem(source)
            if hot_spots.any():
                out[0] += projection_scatter * compute_gaussian_mean(hot_spots * self._attenuation, scatter_sigma)
        out[1] = _compute_width_derivative(ideal, transaxial_mm, (1, 2))
        out[2] = _compute_width_derivative(ideal, axial_mm, (0,))
        scatter = projection_scatter + tissue_scatter * attenuated_density
        out[3] = scatter * _compute_width_derivative(flux, scatter_mm, (0, 1, 2))
        out[5], out[6] = flux, blur(flux * attenuated_density, _to_sigma(self.response.resolution_mm))
        return out

    def _simulate_osem(self, source: Array) -> tuple[Array, Array]:
        """Project and reconstruct `source`. Return the image, and its derivative by the log of the update count."""
        projector = self.projection_model.projector
        transmission = self.projection_model.get_transmission(self.photons)
        transaxial_mm, axial_mm, scatter_mm, updates = np.exp(self.response[:4])
        views = projector.project(projector.to_columns(source), transmission.by_view)
        collimator_mm = np.sqrt((np.square([axial_mm, transaxial_mm, 0]) - _POST_FILTER_MM**2).clip(0))
        scatter = blur(views, _to_sigma([scatter_mm, scatter_mm, 0]))
        views = blur(views, _to_sigma(collimator_mm)) + np.float32(self.response.projection_scatter) * scatter
        if self.kind == "corrected":
            assumed = self.projection_model.get_transmission(self.photons, as_assumed=True)
            estimates = projector.iterate_osem(views, assumed.by_view, SUBSET_COUNT)
        else:
            estimates = projector.iterate_osem(views / np.float32(transmission.lung_mean), None, SUBSET_COUNT)
        # Uncorrected views are inconsistent, so each subset favours one side. A mean over all subsets does not.
        first_count = round(updates) - SUBSET_COUNT // 2
        early_count = max(first_count - SUBSET_COUNT, first_count // 2)
        early, final = (
            projector.to_volume(sum(islice(estimates, start, start + count), np.zeros(1, "f")) / np.float32(count))
            for start, count in ((early_count, first_count - early_count), (0, SUBSET_COUNT))
        )
        log_ratio = np.log((2 * first_count + SUBSET_COUNT + 1) / (early_count + first_count + 1))
        sigma = _to_sigma(np.minimum([transaxial_mm, transaxial_mm, axial_mm], _POST_FILTER_MM))
        return blur(final, sigma), blur(final - early, sigma) / np.float32(log_ratio)

    def _get_core_mask(self) -> Array:
        """Return the voxels that are entirely lung and are not in a defect."""
        core = (self.projection_model.lung_fraction > FULL_LUNG_FRACTION) & ~self._unknown
        return core & (self.gain >= _DEFECT_THRESHOLD * np.median(self.gain[core])) if core.any() else core

    def _fit_log_gain(self, *covariates: Array) -> tuple[Array, float]:
        """Regress the log of the gain on z, y and `covariates` within the lobes. Return slopes and correlation."""
        core, count = self._get_core_mask(), 2 + len(covariates)
        if not core.any():
            return np.zeros(count), 0.0
        zy, lobes = np.argwhere(core)[:, :2] - np.array(core.shape[:2]) / 2, self.projection_model.lobe_fractions
        design = np.column_stack([zy, *(covariate[core] for covariate in covariates), lobes[:, core].T])
        weighted, log_gain = design.T * self.activity[core], np.log(self.gain[core] + _EPSILON)
        slopes = np.linalg.lstsq(weighted @ design, weighted @ log_gain, rcond=None)[0]
        explained, unexplained = np.var(design[:, :count] @ slopes[:count]), np.var(log_gain - design @ slopes)
        return slopes[:count], float(np.sqrt(explained / (explained + unexplained + _EPSILON)))

    def _estimate_trend(self) -> Array:
        """Return the gravitational gradient of the activity as a factor, for a supine or a seated patient."""
        slopes, correlation = self._fit_log_gain()
        z_slope, y_slope = (correlation * slopes).clip(-0.1, 0.1)  # in patchy lungs a slope may be spurious
        z, y = (np.arange(length) - length / 2 for length in self.gain.shape[:2])
        return np.asarray(np.exp(z_slope * z[:, None, None] + y_slope * y[:, None], dtype=np.float32))
