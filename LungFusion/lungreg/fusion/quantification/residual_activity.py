"""The ventilation tracer that is still in the lungs when the perfusion is scanned: the `leftover` of `fuse`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from lungreg.core.errors import InputError
from lungreg.core.provenance import TECHNETIUM, Acquisition
from lungreg.core.quality import Finding, create_note
from lungreg.fusion.camera.attenuation import FULL_LUNG_FRACTION
from lungreg.fusion.camera.correction import ReconstructionEstimate
from lungreg.fusion.camera.tracer import Tracer
from lungreg.numerics.filters import blur

from .counting import RegionCounts, to_percents

_HALF_LIFE_S = 6.01 * 3600
_DTPA_CLEARANCE_S = 70 * 60.0  # its typical half-time in the lungs; Technegas does not clear
_MIN_DELAY_S, _MAX_DELAY_S = 60.0, 24 * 3600.0  # closer times are one acquisition's, or were anonymised
_NOISE_TOLERANCE = 2.0  # the factor may exceed the minimum of Q/V by this ratio, since that minimum is noisy
_SUBTRACTED = "{factor:.2f} times the ventilation's counts were subtracted from the perfusion"


@dataclass(frozen=True)
class ResidualActivity:
    """The ventilation's contribution to the perfusion image."""

    factor: float = 0.0  # the perfusion contains this multiple of the ventilation's counts
    relative_error: float = 0.0  # the 95% half-width of `factor`, relative to it
    note: Finding | None = None

    @classmethod
    def from_tags(cls, ventilation: Acquisition, perfusion: Acquisition) -> Self:
        """Compute the factor from the nuclides, start times and durations. Perfusion is technetium by default."""
        if ventilation.nuclide != TECHNETIUM or perfusion.nuclide not in (TECHNETIUM, ""):
            return cls()
        if ventilation.started_s is None or perfusion.started_s is None:
            return cls.create_unknown("leftover_times_missing", "the scans' times are not stated")
        delay_s = perfusion.started_s - ventilation.started_s
        if abs(delay_s) > _MAX_DELAY_S:
            return cls()
        if abs(delay_s) < _MIN_DELAY_S:
            return cls.create_unknown("leftover_times_equal", "the scans state the same time")
        if delay_s < 0:
            template = "The perfusion was scanned first; its counts in the ventilation were not subtracted."
            return cls(note=create_note("leftover_perfusion_first", template))
        if ventilation.calibrated or perfusion.calibrated:
            return cls.create_unknown("leftover_not_counts", "the values are not plain counts")

        factor, error, code = 0.5 ** (delay_s / _HALF_LIFE_S), 0.1, "leftover_from_tags"
        template = _SUBTRACTED + " ({nuclide}, {delay_min:.0f} minutes apart)."
        if "dtpa" in ventilation.agent or "pentetate" in ventilation.agent:
            factor, error = factor * 0.5 ** (delay_s / _DTPA_CLEARANCE_S), 0.3
        if ventilation.duration_s and perfusion.duration_s:
            factor *= perfusion.duration_s / ventilation.duration_s
        else:
            error, code = 0.6, "leftover_durations_assumed"
            template = _SUBTRACTED + " ({nuclide}, {delay_min:.0f} minutes apart, taken to last equally long)."
        note = create_note(code, template, factor=factor, nuclide=TECHNETIUM, delay_min=delay_s / 60)
        return cls(factor, error, note)

    @classmethod
    def create_unknown(cls, code: str, cause: str) -> Self:
        """Return a factor of 0, with a note that gives `cause`."""
        template = "Ventilation tracer may be left in the perfusion, but {cause}; give `leftover` to subtract it."
        return cls(note=create_note(code, template, cause=cause))

    def subtract_from(self, perfusion: RegionCounts, ventilation: RegionCounts) -> RegionCounts:
        """Return the corrected `perfusion`. The subtraction is by region, where the noise has averaged out."""
        fraction = self.factor * ventilation.lung_activity / perfusion.lung_activity
        percents = to_percents((perfusion.percents - fraction * ventilation.percents).clip(0))
        squared = (perfusion.squared_range + fraction**2 * ventilation.squared_range) / max(1 - fraction, 0.1) ** 2
        change = self.relative_error * (percents - perfusion.percents)
        return replace(perfusion, percents=percents, squared_range=squared + np.outer(change, change))


def estimate_residual_activity(
    tracers: Sequence[Tracer], reconstructions: Sequence[ReconstructionEstimate], leftover: float | None
) -> ResidualActivity:
    """Return the user's `leftover`, or else the tags', after checking it against the minimum of Q/V.

    The perfusion is first in `tracers` and `reconstructions`. With one tracer the factor is 0.
    """
    if len(tracers) == 1 or leftover == 0:
        return ResidualActivity(0.0 if leftover is None else leftover)
    if leftover is None:
        residual = ResidualActivity.from_tags(tracers[1].acquisition, tracers[0].acquisition)
    else:
        note = create_note("leftover_specified", _SUBTRACTED + ", as asked.", factor=leftover)
        residual = ResidualActivity(leftover, note=note)
    if not residual.factor:
        return residual
    q, v = (blur(each.uptake.activity, 1.0) for each in reconstructions)
    lungs = reconstructions[0].uptake.projection_model.lung_fraction > FULL_LUNG_FRACTION
    if not lungs.any():
        return ResidualActivity()
    ventilated = lungs & (v >= 0.5 * np.percentile(v[lungs], 75))
    ratios = (q / (v + np.float32(1e-9)))[ventilated] * (tracers[0].counts_per_mm3 / tracers[1].counts_per_mm3)
    if residual.factor > min(_NOISE_TOLERANCE * np.percentile(ratios, 2), 0.8 * np.percentile(ratios, 90)):
        if leftover is not None:
            raise InputError(
                f"The perfusion holds less than {leftover:g} times the ventilation's counts; "
                "give a smaller leftover, or none if it was subtracted already."
            )
        template = (
            "The times suggest ventilation tracer in the perfusion, but it holds "
            "too few counts for that; nothing was subtracted."
        )
        return ResidualActivity(note=create_note("leftover_exceeds_counts", template))
    if leftover is None and reconstructions[0].is_corrected != reconstructions[1].is_corrected:
        return residual.create_unknown("leftover_reconstructions_differ", "the two were reconstructed differently")
    return residual
