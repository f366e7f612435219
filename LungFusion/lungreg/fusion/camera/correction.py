"""Classifies each tracer's reconstruction, and corrects the tracers for the camera during the fit."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import get_args

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit

from lungreg.core.grid import Array
from lungreg.core.provenance import KRYPTON, XENON
from lungreg.core.volume import Volume
from lungreg.fusion import settings
from lungreg.models.fit import ModelFit
from lungreg.numerics.thread_pool import map_parallel

from .attenuation import AttenuationMap, Photons, ProjectionModel, create_projector
from .tracer import Tracer
from .uptake import CameraResponse, ReconstructionKind, UptakeModel

DEFAULT_RESOLUTION_MM = 15.0
_MIN_RESOLUTION_MM = 12.0  # the voxels of a `ProjectionModel` represent no narrower blur
_FWHM_RATIOS = {"blurred": 0.9, "uncorrected": 1.1, "corrected": 1.1}  # ideal camera over views; OSEM adds blur
_TECHNETIUM_PHOTONS, _ANNIHILATION_PHOTONS = Photons(0.0153), Photons(0.0096, is_coincidence=True)  # 140, 511 keV
_PHOTONS_BY_NUCLIDE = {KRYPTON: Photons(0.0139), XENON: Photons(0.0183)}  # 190 and 81 keV
_CONFIDENT_LOG_ODDS = 5.0  # below it the classification is repeated under a better fit
_RESIDUAL_SCATTER = 0.1  # of the direct counts; about what an energy-window correction leaves
_PET_LOG_ODDS_SLOPE = 12.0  # in the transmission's exponent, which is 0 with a correction and 1 without
_MIN_PROBABILITY = 0.95
_LOG_RESIDUAL_MARGIN = 0.1  # a coarse fit favours the simpler camera model


def compute_log_odds(features: Array, weights: ArrayLike) -> Array:
    """Return the log odds that a scan is not corrected. The two rows of `weights` give them against each other kind."""
    pairwise = features @ np.transpose(weights)
    return np.asarray(-np.logaddexp(-pairwise[..., 0], -pairwise[..., 1]))


def _compute_features(uncorrected: UptakeModel, corrected: UptakeModel, blurred: UptakeModel) -> Array:
    """Return the classifier's features. The residuals rely on scatter, so they mislead in a scatter-corrected scan."""
    scatter = min(m.response.projection_scatter + m.response.tissue_scatter for m in (uncorrected, corrected, blurred))
    features = [
        corrected.log_residual - uncorrected.log_residual,
        blurred.log_residual - uncorrected.log_residual,
        np.clip(blurred.estimate_transmission_exponent(), -1, 2),
        scatter / (scatter + _RESIDUAL_SCATTER),
        np.log(corrected.compute_nonuniformity() / uncorrected.compute_nonuniformity()),
    ]
    return np.nan_to_num([*features, 1])


@dataclass
class ReconstructionEstimate:
    """Whether one tracer's reconstruction was corrected for attenuation, and its activity under that assumption."""

    stated_corrected: bool | None  # by its tags or by the user
    uptake: UptakeModel = field(init=False)
    alternative_uptake: UptakeModel = field(init=False)  # under the opposite assumption
    feature_vectors: list[Array] = field(default_factory=list)  # one for each classification
    log_odds: float = 0.0  # from the image, that it is not corrected

    @property
    def is_corrected(self) -> bool:
        """The assumption of `uptake`."""
        return self.uptake.kind != "uncorrected"

    @property
    def is_undetermined(self) -> bool:
        """Whether nothing is stated and the image is ambiguous."""
        return self.stated_corrected is None and expit(abs(self.log_odds)) < _MIN_PROBABILITY

    @property
    def resolved_corrected(self) -> bool | None:
        """`is_corrected`, or None if that is undetermined."""
        return None if self.is_undetermined else self.is_corrected

    @property
    def is_contradicted(self) -> bool:
        """Whether the image contradicts `stated_corrected`."""
        log_odds_against = self.log_odds if self.stated_corrected else -self.log_odds
        return self.stated_corrected is not None and log_odds_against > settings.TAG_CONFLICT_LOG_ODDS


class SpectCorrector:
    """Corrects `tracers` for attenuation, scatter and non-uniform blur.

    Parameters
    ----------
    lobes, lung_points
        Fractions [z, y, x, lobe] and points (n, 3), in the CT's space.
    fwhm_mm
        The SPECT's resolution, or None to estimate it. `resolution_mm` holds the value in use.

    Attributes
    ----------
    is_own_ct
        Set it before `correct`, as for `ProjectionModel`.
    """

    def __init__(
        self, lobes: Volume, lung_points: Array, body: AttenuationMap, fwhm_mm: float | None, tracers: Sequence[Tracer]
    ) -> None:
        self.tracers, self._lobes, self._lung_points, self._density = tracers, lobes, lung_points, body.density
        self._fixed_resolution_mm, self.resolution_mm = fwhm_mm, fwhm_mm or DEFAULT_RESOLUTION_MM
        self.reconstructions = [ReconstructionEstimate(tracer.acquisition.attenuation_corrected) for tracer in tracers]
        self._responses: dict[ReconstructionKind, CameraResponse] = {}  # the first tracer's, as initial estimates
        self.is_own_ct = False

    def correct(self, fit: ModelFit) -> None:
        """Update the models under `fit`, and set each tracer's correction to an ideal camera."""
        model, outdated = self.build_projection_model(fit, self._lobes), []
        for index, (tracer, estimate) in enumerate(zip(self.tracers, self.reconstructions, strict=True)):
            previous = estimate.uptake if estimate.feature_vectors else None
            is_uncertain = abs(estimate.log_odds) < _CONFIDENT_LOG_ODDS or estimate.is_contradicted
            if len(estimate.feature_vectors) < 1 + is_uncertain:
                self._classify_reconstruction(index, model)
            if previous is not None and previous.kind == estimate.uptake.kind:
                estimate.uptake = previous  # it has had more iterations
                outdated.append((previous, tracer))
        map_parallel(lambda p: p[0].fit(model, p[1].resample_uncorrected(model.grid), self.resolution_mm), outdated)
        first = self.reconstructions[0].uptake
        estimated_mm = _FWHM_RATIOS[first.kind] * first.response.resolution_mm
        self.resolution_mm = self._fixed_resolution_mm or max(estimated_mm, _MIN_RESOLUTION_MM)
        map_parallel(
            lambda pair: pair[0].set_correction(model.grid, *pair[1].uptake.compute_correction(self.resolution_mm)),
            zip(self.tracers, self.reconstructions, strict=True),
        )

    def finalize_activities(self, fit: ModelFit, regions: Volume, lobe_indices: Sequence[int]) -> None:
        """Estimate the final activities of `regions` [z, y, x, region], which are parts of the lobes `lobe_indices`."""
        model = self.build_projection_model(fit, regions)

        def finalize_uptake(pair: tuple[Tracer, UptakeModel]) -> None:
            tracer, uptake = pair
            assert tracer.activities is not None
            uptake.levels = uptake.levels[lobe_indices]
            uptake.fit(model, tracer.resample_uncorrected(model.grid), self.resolution_mm)
            uptake.finalize_activity(tracer.activities[lobe_indices])
            if self.is_own_ct:
                uptake.refine_levels()

        uptakes = [(each.uptake, each.alternative_uptake)[: 1 + each.is_undetermined] for each in self.reconstructions]
        map_parallel(finalize_uptake, [(tracer, u) for i, tracer in enumerate(self.tracers) for u in uptakes[i]])

    def build_projection_model(self, fit: ModelFit, lobes: Volume) -> ProjectionModel:
        """Resample the fractions `lobes` [z, y, x, lobe] and the density by `fit`. Its grid stays after `correct`."""
        if not self.reconstructions[0].feature_vectors:
            self._projector = create_projector(fit, self._lung_points)
        return ProjectionModel(self._projector, fit, lobes, self._density, is_own_ct=self.is_own_ct)

    def _classify_reconstruction(self, index: int, model: ProjectionModel) -> None:
        """Fit each kind of reconstruction to one tracer. Each tracer's outcome is the other one's prior."""
        tracer, estimate, first = self.tracers[index], self.reconstructions[index], self.reconstructions[0]
        photons = _PHOTONS_BY_NUCLIDE.get(tracer.acquisition.nuclide, _TECHNETIUM_PHOTONS)
        photons = _ANNIHILATION_PHOTONS if tracer.is_pet else photons
        measured = tracer.resample_uncorrected(model.grid)
        model.get_transmission(photons)  # fills the cache before the threads read it
        kinds = get_args(ReconstructionKind.__value__)
        uptakes = [UptakeModel(kind, photons, self._responses.get(kind)) for kind in kinds]
        map_parallel(lambda u: u.fit(model, measured, self.resolution_mm, 1 if self._responses else 2), uptakes)
        if index == 0:
            self._responses = {uptake.kind: uptake.response for uptake in uptakes}
        estimate.feature_vectors.append(_compute_features(*uptakes))
        estimate.log_odds = float(compute_log_odds(estimate.feature_vectors[-1], settings.UNCORRECTED_LOG_ODDS))
        if tracer.is_pet:  # its residuals differ too little, but its attenuation is stronger
            estimate.log_odds = _PET_LOG_ODDS_SLOPE * float(estimate.feature_vectors[-1][2] - 0.5)
        if index and estimate.stated_corrected is None:
            prior = first.log_odds if first.stated_corrected is None else np.inf * (0.5 - first.stated_corrected)
            estimate.log_odds += float(np.clip(prior, -_CONFIDENT_LOG_ODDS, _CONFIDENT_LOG_ODDS))
        elif estimate.is_undetermined and (last := self.reconstructions[-1]) is not estimate and last.feature_vectors:
            estimate.log_odds += float(np.clip(last.log_odds, -_CONFIDENT_LOG_ODDS, _CONFIDENT_LOG_ODDS))
        uncorrected, corrected, blurred = uptakes
        is_ideal = blurred.log_residual < corrected.log_residual - _LOG_RESIDUAL_MARGIN
        pair = uncorrected, blurred if is_ideal else corrected
        is_corrected = estimate.log_odds < 0 if estimate.stated_corrected is None else estimate.stated_corrected
        estimate.uptake, estimate.alternative_uptake = pair[::-1] if is_corrected else pair
