"""Means of a registered series over the beam-on time: the mid-position, average and MIP images, and the dose.

The modules with kernels are imported on use, so that this one imports without numba.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import SimpleITK as sitk
from numpy.typing import ArrayLike

from lungreg.core.dose import Dose
from lungreg.core.dose_metadata import DoseUnits
from lungreg.core.errors import InputError
from lungreg.core.grid import Array
from lungreg.core.provenance import UNKNOWN, attach_provenance, derive_provenance
from lungreg.core.quality import GOOD, Quality
from lungreg.core.volume import Volume
from lungreg.dose.loading import load_plan_doses
from lungreg.io.inputs import load_dose_inputs, load_structures
from lungreg.io.segmentations import Structures
from lungreg.numerics.mapping import Mapping
from lungreg.tasks.alignment import assess_propagation
from lungreg.tasks.kinds import DosesInput, PhasesInput, StructuresInput
from lungreg.tasks.result import make_local_field

from .gating import GatingWindow, normalize_phase_weights
from .registered_series import RegisteredSeries


@dataclass(frozen=True, eq=False, repr=False)
class WeightedSeries(RegisteredSeries):
    """A series whose phases have weights. A phase outside the gating window has the weight 0."""

    weights: Array | None = None  # each phase's fraction of the beam-on time
    gating_window: GatingWindow | None = None
    mean_mappings: tuple[Mapping, Mapping] | None = make_local_field()  # `mid_position_mappings`, if computed already

    def _get_weights(self, weights: ArrayLike | None = None) -> Array:
        return normalize_phase_weights(self.weights if weights is None else weights, len(self))

    def _compute_mean_mappings(self, weights: ArrayLike | None) -> tuple[Mapping, Mapping]:
        from .temporal_mean import compute_mean_mappings

        return compute_mean_mappings(self._get_aligned_mappings(), self._get_weights(weights), self.grid)

    @cached_property
    def mid_position_mappings(self) -> tuple[Mapping, Mapping]:
        """From the reference to the mid-position, and the inverse."""
        return self.mean_mappings or self._compute_mean_mappings(None)

    @property
    def mid_position_transform(self) -> sitk.Transform:
        """Maps points of the reference to the mid-position image, as each phase's transform does."""
        return attach_provenance(self.mid_position_mappings[0].to_transform(), derive_provenance(UNKNOWN, self.quality))

    def mid_position(self, phases: PhasesInput | None = None, weights: ArrayLike | None = None) -> sitk.Image:
        """The average of the tracked phases, with all tissue at its mean position over the cycle."""
        return self._to_image(self.compute_mid_position_volume(phases, weights))

    def compute_mid_position_volume(self, phases: PhasesInput | None, weights: ArrayLike | None) -> Volume:
        """`mid_position` without provenance."""
        from .temporal_mean import compute_mid_position

        _, inverse = self.mid_position_mappings if weights is None else self._compute_mean_mappings(weights)
        scans, mappings = self._read_scans(phases), self._get_phase_mappings()
        return compute_mid_position(scans, mappings, self._get_weights(weights), inverse, self.reference_scan)

    def mid_position_structures(self, structures: StructuresInput, *, allow_mismatch: bool = False) -> Structures:
        """Structures of the reference on the mid-position image."""
        from lungreg.numerics.masks.propagation import propagate_structures

        loaded, (forward, inverse) = load_structures(structures, "The structures"), self.mid_position_mappings
        quality = self.quality.joined(self._check_input("the structures", loaded, allow_mismatch))
        provenance = derive_provenance(self[self.reference].provenances[0], quality)
        propagated = propagate_structures(loaded, inverse, self.grid)
        return assess_propagation(loaded, propagated, (self.grid, self.grid), forward.move, provenance)[0]

    def average(self) -> sitk.Image:
        """The time-weighted mean of the phases, without registration."""
        return self._to_image(self.compute_projections()["average"])

    def mip(self) -> sitk.Image:
        """The maximum-intensity projection over the phases of the gating window."""
        return self._to_image(self.compute_projections()["mip"])

    def compute_projections(self) -> dict[str, Volume]:
        """The volumes of `average` and `mip`, by those names."""
        from .temporal_mean import compute_projections

        return compute_projections(self.read_aligned_scans(), self._get_weights(), self.grid)

    def warp_dose(self, dose: DosesInput, phase: int, **options: Any) -> Dose:
        """The dose to the reference's tissue in that phase. The options are those of `sum_dose`."""
        return self.sum_dose(dose, np.eye(len(self))[phase], **options)

    def sum_dose(
        self,
        doses: DosesInput,
        weights: ArrayLike | None = None,
        *,
        dose_unit: DoseUnits | None = None,
        allow_mismatch: bool = False,
    ) -> Dose:
        """The dose in Gy to the reference's tissue over the breathing cycle; NaN where it is unknown.

        Give the whole dose as computed on each phase, or one that is static while the patient
        breathes. `weights` are the phases' relative durations, and are normalised to a sum of 1.
        """
        if not (beam_doses := load_dose_inputs(doses)):
            raise InputError("There are 0 doses; give one for each phase, or a single one.")
        input_quality = self._check_input("the dose", beam_doses, allow_mismatch)
        plan_doses = load_plan_doses(beam_doses, dose_unit, self.grid, max_count=len(self))
        return Dose.from_image(self.accumulate_doses(plan_doses, weights, input_quality)[0].to_image())

    def accumulate_doses(
        self, doses: Sequence[Volume], weights: ArrayLike | None = None, input_quality: Quality = GOOD
    ) -> tuple[Volume, Quality]:
        """`sum_dose` of loaded plan doses, and the findings of the accumulation.

        The provenance holds the verdict, and the weighted mean of the phases' error bounds.
        """
        from lungreg.dose.accumulation import compute_weighted_dose
        from lungreg.numerics.filters import resample_separable

        if len(doses) == len(self):  # each lies in its phase's frame of reference
            doses = list(map(self.align_volume, doses, range(len(self))))
        body = next((each.downsampled_pair.body_mask for each in self if each.downsampled_pair), None)
        mappings, fractions = self._get_aligned_mappings(), self._get_weights(weights)
        total, quality = compute_weighted_dose(doses, mappings, fractions, self.grid, body)
        total = self[self.reference].attach_provenance(total, self.quality, quality, input_quality)
        pairs = zip(fractions.tolist(), self, strict=True)
        if bounds := [(weight, each.error_bound) for weight, each in pairs if weight and each.downsampled_pair]:
            grid = bounds[0][1].grid
            mean = np.sum([weight * resample_separable(bound, grid).array for weight, bound in bounds], axis=0)
            total = replace(total, provenance=replace(total.provenance, error_bound_mm=Volume(mean, grid)))
        return total, quality
