"""The plan of a course: its CT, its dose, and its structures with their sample points."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lungreg.core.dose_metadata import DoseUnits
from lungreg.core.errors import InputError
from lungreg.core.grid import Array
from lungreg.core.structures.roles import select_innermost_targets
from lungreg.core.structures.structure import Structure
from lungreg.core.volume import Volume
from lungreg.dose.loading import get_metadata, load_plan_doses
from lungreg.dose.solids import create_solid
from lungreg.io.inputs import load_dose_inputs
from lungreg.numerics.interpolation import sample
from lungreg.numerics.mapping import Mapping

from .scans import ScanInput

_POINT_COUNT = 4000  # in each structure: about 0.3% of the volume at D95
_MAX_RECALCULATION_RATIO = 1.4  # of the maxima; under the square root of 2, so that two fractions are unambiguous


@dataclass(frozen=True, eq=False)
class Plan:
    """`dose` is the planned dose in Gy of the `delivered_count` fractions among `fraction_count`."""

    ct: Volume
    dose: Volume
    structures: list[Structure]
    fraction_count: int
    delivered_count: int
    dose_unit: DoseUnits | None  # the user's

    @cached_property
    def _points_by_structure(self) -> list[Array]:
        solids = (create_solid(structure.mask) for structure in self.structures)
        return [solid.sample_interior(_POINT_COUNT) if solid.volume_mm3 else np.zeros((0, 3)) for solid in solids]

    @cached_property
    def points(self) -> Array:
        """(n, 3) in LPS mm: those of each structure in turn, which stand for equal parts of it."""
        return np.concatenate(self._points_by_structure)

    @cached_property
    def point_doses(self) -> Array:
        """The planned dose at `points`; NaN outside its grid."""
        return np.where(self.dose.grid.contains(self.points), sample(self.dose, self.points), np.nan)

    def split(self, values: Array) -> list[Array]:
        """Split `values`, which has one row for each of `points`, by structure."""
        return np.split(values, np.cumsum([len(points) for points in self._points_by_structure])[:-1])

    @cached_property
    def target_index(self) -> int | None:
        """The index of the largest GTV, or failing that of the largest ITV, CTV or PTV."""
        targets = select_innermost_targets(self.structures)
        return self.structures.index(max(targets, key=lambda each: each.volume_ml)) if targets else None

    @cached_property
    def centre(self) -> Array:
        """The target's centroid; without a target, the position of the maximum dose."""
        if self.target_index is None:
            return self.dose.grid.to_physical(
                np.unravel_index(np.nanargmax(self.dose.array), self.dose.grid.shape)[::-1]
            )
        return np.asarray(self._points_by_structure[self.target_index].mean(axis=0))

    def compute_target_centre(self, moved_points: Array, mapping: Mapping) -> Array:
        """`centre` in a scan, to which `mapping` has taken `points` as `moved_points`."""
        if self.target_index is None:
            return np.asarray(mapping.move(self.centre[None])[0])
        return np.asarray(self.split(moved_points)[self.target_index].mean(axis=0))

    def load_recalculated_dose(self, scan: ScanInput) -> Volume | None:
        """The scan's recalculated dose in Gy, scaled to `delivered_count` fractions."""
        if scan.recalculated_dose is None:
            return None
        images = load_dose_inputs(scan.recalculated_dose)
        (dose,) = load_plan_doses(images, self.dose_unit, scan.grid, max_count=1)
        if (quantity := get_metadata(dose).quantity) != (planned := get_metadata(self.dose).quantity):
            raise InputError(
                f"The recalculated dose of {scan.name} is {quantity}; give a {planned} dose, like the plan's."
            )
        max_gy, fraction_gy = float(np.nanmax(dose.array)), float(np.nanmax(self.dose.array)) / self.delivered_count
        # Planning systems label a recalculation of one fraction as a plan's dose too, so the values decide.
        for count in (self.fraction_count, 1):
            if abs(math.log(max_gy / (count * fraction_gy))) < math.log(_MAX_RECALCULATION_RATIO):
                return Volume(dose.array * np.float32(self.delivered_count / count), dose.grid, dose.provenance)
        raise InputError(
            f"The recalculated dose of {scan.name} reaches {max_gy:.3g} Gy, and the plan {fraction_gy:.3g} Gy "
            f"in each of {self.fraction_count} fractions; give the dose of all beams, for one fraction or for all.",
            options=["recalculated_doses"],
        )
