"""Fits the CT's lobes to one or two SPECT images, alternating with the corrections for the camera."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from lungreg.core.grid import Array, build_affine
from lungreg.core.progress import Progress
from lungreg.core.volume import Volume
from lungreg.fusion.camera.attenuation import AttenuationMap
from lungreg.fusion.camera.correction import SpectCorrector
from lungreg.fusion.camera.predicted_spect import Misfit, PredictedSpectCost
from lungreg.fusion.camera.tracer import Tracer
from lungreg.fusion.quantification.regions import LungRegions
from lungreg.models.basis import build_likelihood_basis, build_mismatch_basis, build_published_basis
from lungreg.models.fit import DeformationBasis, ModelFit, build_identity_fit, optimize_fit
from lungreg.models.result import DeformationModel
from lungreg.models.settings import ModelSettings
from lungreg.numerics.thread_pool import map_parallel

from .mutual_information import maximize_mutual_information
from .search import CoarseLungSearch
from .settings import MISMATCH_WEIGHTS

_ALIGNED_DISTANCE_MM, _ALIGNED_SHIFT_MM = 3.5, 2.5  # slightly above the fit's typical error
_MIN_TRACER_SHIFT_MM = 2.0  # below it the tracers were acquired in one position
_MAX_ITERATIONS, _TOLERANCE_MM = 7, 1.0
_AMBIGUOUS_GAINS = -80.0, 160.0  # of a mirror image; uncorrected scatter gave unmirrored simulations up to 110
# The mismatch between a SPECT and its own CT. Depths are fractions of a forced breath.
_SEARCH_BREATH_DEPTH, _MIN_BREATH_DEPTH = 0.3, 0.05
_BREATH_MM = 30.0  # the mean displacement of the lungs in a forced breath
_APEX_PERCENTILE, _MAX_UNMOVED_MM = 75, 12.0  # a breath moves the top quarter of the lungs by less
_EXTRAPOLATION = 0.7  # of the last step; a correction biases the fit towards the pose for which it was made


class MirrorCheck(NamedTuple):
    """The test of whether a tracer's image is mirrored. Flips are keys of `search.FLIPS`."""

    flip: str  # the first tracer's best one
    coarse_gain: float  # the decrease in cost on the coarsest scale
    fine_gain: float | None = None  # the decrease in `compute_mismatch_score`, if `coarse_gain` was ambiguous
    second_flip: str | None = None  # that the second tracer needs after the first is corrected

    @property
    def is_mirrored(self) -> bool:
        """Whether the first tracer is mirrored."""
        return (self.coarse_gain if self.fine_gain is None else self.fine_gain) > 0

    @property
    def flips(self) -> tuple[str | None, str | None]:
        """The flip that each tracer needs, or None."""
        return self.flip if self.is_mirrored else None, self.second_flip


def compute_mismatch_features(fit: ModelFit, misfit: Misfit) -> Array:
    """Return the logs of the prior cost, the number of determined weights and the misfit outside the lungs.

    A sharp image determines more weights than a noisy one, so its expected prior cost is higher.
    """
    prior_cost = fit.basis.compute_prior_cost(fit.weights)
    return np.log((prior_cost + 1, fit.effective_weight_count + 1, misfit.outside_lungs + 1e-3))


def compute_mismatch_score(fit: ModelFit, misfit: Misfit) -> float:
    """Return a score that rises with the probability that CT and SPECT show different patients."""
    return float(np.dot(MISMATCH_WEIGHTS, compute_mismatch_features(fit, misfit)))


@dataclass(frozen=True, eq=False)
class LobeFit:
    """The outcome of `LobeFitter`. A `ModelFit` maps the CT's points to the first tracer's."""

    fit: ModelFit
    posterior: ModelFit  # under the likelihood; its Hessian gives the uncertainty
    is_registered: bool  # False if `fit` is the identity
    misfit: Misfit
    mirror: MirrorCheck
    prior_cost: float | None = None  # of the weights under a breathing model
    discrepancy_mm: float = 0.0  # the mean distance between the fits by mutual information and by predicted SPECT


class LobeFitter:
    """Fits `regions` to `tracers`. The first tracer is the reference; the second gets a shift.

    Parameters
    ----------
    fwhm_mm
        The SPECT's resolution, or None to estimate it.

    Attributes
    ----------
    lobe_fractions
        [z, y, x, lobe] on `control_grid`, by upsampling factor (1 to 3).
    corrector
        Holds each tracer's `ReconstructionEstimate` after a fit.
    """

    def __init__(
        self, regions: LungRegions, tracers: Sequence[Tracer], body: AttenuationMap, fwhm_mm: float | None
    ) -> None:
        self._shape, self._tracers = regions.shape, tracers
        self._search = CoarseLungSearch(regions, fwhm_mm)
        self.control_grid, self.lobe_fractions = self._search.control_grid, {1: self._search.lobe_fractions}
        self.lobe_fractions |= {n: regions.compute_fractions(self.control_grid.upsample(n)) for n in (2, 3)}
        self._create_corrector = partial(SpectCorrector, self.lobe_fractions[2], self._shape.points, body, fwhm_mm)
        self.corrector = self._create_corrector(tracers)

    def fit_identity(self, model: DeformationModel, progress: Progress) -> LobeFit:
        """Do not register. The coarse search serves only the mirror check and the uncertainty."""
        return self._build_identity_fit(*self.initialize_fit(self.build_basis(model), progress, align_second=False))

    def build_basis(self, model: DeformationModel, prior: str = "bounded") -> DeformationBasis:
        """Return `model` on the control grid, for a fit from a breath-hold CT."""
        return build_likelihood_basis(model, self._shape, self.control_grid, prior)

    def fit_own_ct(
        self, model: DeformationModel, breath: Volume, progress: Progress, *, is_registered: bool = True
    ) -> LobeFit:
        """Fit lobes that lie on the scanner's own CT: only the depth of the breath and small shifts may differ.

        `breath` is as for `build_mismatch_basis`. The pose is free only if the coarse search finds that the patient
        has moved. Without `is_registered` nothing moves.
        """
        create_basis = partial(build_mismatch_basis, model, self._shape, breath)
        basis, heights = create_basis(_SEARCH_BREATH_DEPTH), self._shape.points[:, 2]
        fit, mirror = self.initialize_fit(basis, progress, align_second=is_registered)
        if not is_registered:
            self.corrector.is_own_ct = True
            return self._build_identity_fit(fit, mirror)
        upper_shift = self._compute_displacements(fit)[heights > np.percentile(heights, _APEX_PERCENTILE)].mean(axis=0)
        self.corrector.is_own_ct = is_unmoved = bool(np.linalg.norm(upper_shift) < _MAX_UNMOVED_MM)
        if is_unmoved:
            start = ModelFit(replace(create_basis(_MIN_BREATH_DEPTH), is_pose_fixed=True), np.eye(4), basis.prior_mean)
            fit = self._search.refine_fit(start, self._tracers)
            depth = np.hypot(self._compute_distance_mm(fit) / _BREATH_MM, _MIN_BREATH_DEPTH)
            weights = np.pad(fit.weights[:2], (0, len(fit.weights) - 2))
            fit = ModelFit(replace(create_basis(depth), is_pose_fixed=True), fit.pose, weights)
        fit, cost = self._refine_fit(fit, self.corrector, progress.start_stage(0.3, 1, "Fitting the lobes"))
        return LobeFit(fit, fit, True, cost.compute_misfit(fit), mirror)

    def fit_predicted_spect(self, model: DeformationModel, prior: str, progress: Progress) -> LobeFit:
        """Maximize the likelihood of the SPECT. Return the identity if the fit is within its own error of it."""
        fit, mirror = self.initialize_fit(self.build_basis(model, prior), progress)
        fit, cost = self._refine_fit(fit, self.corrector, progress.start_stage(0.3, 1, "Fitting the lobes"))
        if (
            self._compute_distance_mm(fit) < _ALIGNED_DISTANCE_MM
            and np.linalg.norm(self._compute_displacements(fit).mean(axis=0)) < _ALIGNED_SHIFT_MM
            and not any(tracer.shift.any() for tracer in self._tracers)
        ):
            return self._build_identity_fit(fit, mirror)
        has_prior = model.kind == "breathing" and prior != "free"
        prior_cost = fit.basis.compute_prior_cost(fit.weights) if has_prior else None
        return LobeFit(fit, fit, True, cost.compute_misfit(fit), mirror, prior_cost)

    def fit_mutual_information(
        self, density: Volume, model: DeformationModel, settings: ModelSettings, progress: Progress
    ) -> LobeFit:
        """Maximize the mutual information between the tracers and the CT's `density` within the lobes."""
        coarse_fit, mirror = self.initialize_fit(self.build_basis(model), progress)
        basis = build_published_basis(model, self._shape, self.control_grid, settings)
        fit = ModelFit(basis, np.eye(4), basis.prior_mean)
        fit = replace(fit, pose=build_affine(np.eye(3), self._compute_displacements(coarse_fit, fit).mean(axis=0)))
        stage, resolution_mm = progress.start_stage(0.3, 1, "Fitting the lobes"), self.corrector.resolution_mm
        fit = maximize_mutual_information(fit, self._tracers, density, self.lobe_fractions, resolution_mm, stage)
        discrepancy_mm = self._compute_distance_mm(fit, coarse_fit)
        return LobeFit(fit, coarse_fit, True, self._correct_tracers(fit), mirror, discrepancy_mm=discrepancy_mm)

    def initialize_fit(
        self, basis: DeformationBasis, progress: Progress, *, align_second: bool = True
    ) -> tuple[ModelFit, MirrorCheck]:
        """Fit on the coarsest scale, and check for mirroring. `align_second` sets the second tracer's shift."""
        stage = progress.start_stage(0, 0.3, "Finding the lungs in the SPECT")
        stage(0)
        fit = self._search.find_initial_fit(basis, self._tracers[0])
        stage(0.4)
        mirror, reference = self._check_mirroring(fit)
        if len(self._tracers) == 2:
            second_flip, shift = self._search.find_second_flip(*reference, self._tracers[1])
            mirror = mirror._replace(second_flip=second_flip)
            if align_second and mirror.is_mirrored:
                self._search.align_second_tracer(fit, *self._tracers)
            elif align_second:
                self._tracers[1].shift = shift
        return self._search.refine_all_modes(fit, self._tracers), mirror

    def _check_mirroring(self, fit: ModelFit) -> tuple[MirrorCheck, tuple[ModelFit, Tracer]]:
        """Check the first tracer. Also return it with its fit, mirrored if that is better."""

        def compute_score(start: tuple[ModelFit, Tracer]) -> float:
            corrector = self._create_corrector([replace(start[1])])
            coarse_fit = self._search.refine_all_modes(start[0], corrector.tracers)
            fine_fit, cost = self._refine_fit(coarse_fit, corrector, Progress(None))
            return compute_mismatch_score(fine_fit, cost.compute_misfit(fine_fit))

        candidate = self._search.find_best_mirror(fit, self._tracers[0])
        check = MirrorCheck(candidate.flip, candidate.gain)
        original, mirrored = (fit, self._tracers[0]), (candidate.fit, candidate.tracer)
        if _AMBIGUOUS_GAINS[0] <= candidate.gain <= _AMBIGUOUS_GAINS[1]:
            original_score, mirrored_score = map_parallel(compute_score, [original, mirrored])
            check = check._replace(fine_gain=original_score - mirrored_score)
        return check, mirrored if check.is_mirrored else original

    def _refine_fit(
        self, fit: ModelFit, corrector: SpectCorrector, progress: Callable[[float], None]
    ) -> tuple[ModelFit, PredictedSpectCost]:
        """Alternate correction and optimization until convergence. Return the fit and its last cost function."""
        extrapolated, tracers = fit, corrector.tracers
        for iteration in range(_MAX_ITERATIONS):
            progress(min(iteration / 4, 0.8))
            corrector.correct(extrapolated)
            cost, previous = PredictedSpectCost(self.lobe_fractions[2], corrector.resolution_mm, tracers, fit), fit
            fit = optimize_fit(fit, cost, 4, compute_cost=False)
            for second in tracers[1:]:
                self._search.refine_shift(second, fit, cost, 1)
            if iteration and self._compute_distance_mm(fit, previous) < _TOLERANCE_MM:
                break
            pose = fit.pose + _EXTRAPOLATION * (fit.pose - previous.pose)
            extrapolated = ModelFit(fit.basis, pose, fit.weights + _EXTRAPOLATION * (fit.weights - previous.weights))
        for second in tracers[1:]:
            second.shift *= np.linalg.norm(second.shift) >= _MIN_TRACER_SHIFT_MM
        cost = PredictedSpectCost(self.lobe_fractions[3], corrector.resolution_mm, tracers, fit, refit=False)
        return optimize_fit(fit, cost, 3, compute_cost=False), cost

    def _correct_tracers(self, fit: ModelFit) -> Misfit:
        """Correct the tracers under a fixed `fit`, and return its misfit."""
        for _ in range(2):
            self.corrector.correct(fit)
        cost = PredictedSpectCost(self.lobe_fractions[2], self.corrector.resolution_mm, self._tracers, fit)
        return cost.compute_misfit(fit)

    def _build_identity_fit(self, posterior: ModelFit, mirror: MirrorCheck) -> LobeFit:
        identity = build_identity_fit(self.control_grid)
        return LobeFit(identity, posterior, False, self._correct_tracers(identity), mirror)

    def _compute_displacements(self, fit: ModelFit, reference: ModelFit | None = None) -> Array:
        """Return (n, 3) in mm: the lungs' points under `fit`, minus those under `reference` or the identity."""
        points = self._shape.points
        return np.asarray(fit.forward.move(points) - (reference.forward.move(points) if reference else points))

    def _compute_distance_mm(self, fit: ModelFit, reference: ModelFit | None = None) -> float:
        return float(np.linalg.norm(self._compute_displacements(fit, reference), axis=1).mean())
