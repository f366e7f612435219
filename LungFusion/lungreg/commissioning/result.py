"""The result of `commission`."""

from __future__ import annotations

import math
from dataclasses import dataclass

import SimpleITK as sitk

from lungreg.core.errors import InputError
from lungreg.core.grid import Grid
from lungreg.core.table import Cell, Field, Measure, Table
from lungreg.core.volume import Volume
from lungreg.evaluation.measurements import Deformation
from lungreg.numerics.mapping import Mapping
from lungreg.tasks.outputs import FileOutput, Output
from lungreg.tasks.result import Result, make_local_field

CASE_DESCRIPTIONS = {
    "translation": "A shift along all three axes",
    "rotation": "A rotation about all three axes, and a shift",
    "breath": "An inhalation, in which the lung gets less dense",
    "local": "A local shift in each lung",
}
_CASE_FIELD = Field("case", "Case")


@dataclass(frozen=True, eq=False, repr=False)
class Case:
    """One known deformation. `mapping` takes a point of the deformed image, on `grid`, to the original."""

    name: str
    mapping: Mapping
    grid: Grid
    frame: str  # its Frame of Reference UID
    mean_displacement_mm: float  # in the patient
    max_displacement_mm: float

    @property
    def is_rigid(self) -> bool:
        return self.mapping.field is None

    @property
    def transform(self) -> sitk.Transform:
        """The truth: from a point of the deformed image to the original, in LPS mm."""
        return self.mapping.to_transform()


@dataclass(frozen=True, eq=False)
class Score:
    """The errors of one registration.

    Attributes
    ----------
    fixed
        The image in which the errors are measured: deformed or original.
    regions
        The measurements in "Patient" and in "Lungs".
    mean_limit_mm, max_limit_mm
        On the mean and on the largest displacement error in each region.
    """

    case: str
    is_deformable: bool
    fixed: str
    regions: dict[str, Deformation]
    mean_limit_mm: float
    max_limit_mm: float
    error_map: Volume | None = make_local_field()  # in mm

    def is_within_limits(self, region: str) -> bool:
        """Whether the errors in `region` meet both limits, and the field does not fold there."""
        error, is_folded = self.regions[region].displacement_error, self.regions[region].smallest_jacobian <= 0
        return error.mean <= self.mean_limit_mm and error.largest <= self.max_limit_mm and not is_folded

    @property
    def passed(self) -> bool:
        return all(map(self.is_within_limits, self.regions))

    @property
    def mean_error_mm(self) -> float:
        """In the patient."""
        return self.regions["Patient"].displacement_error.mean

    @property
    def max_error_mm(self) -> float:
        """In the patient."""
        return max(region.displacement_error.largest for region in self.regions.values())


@dataclass(frozen=True, eq=False, repr=False)
class Commissioning(Result):
    """`result["breath"]` is one case. `scores` is empty unless registrations were given."""

    cases: tuple[Case, ...]
    original_frame: str
    scores: tuple[Score, ...] = ()
    system: str = ""
    ct: Volume | None = make_local_field()  # axis-aligned, in HU
    files: dict[str, FileOutput] | None = make_local_field()

    def __getitem__(self, name: str) -> Case:
        for case in self.cases:
            if case.name == name:
                return case
        raise InputError(f"No case is named {name!r}; choose among {', '.join(CASE_DESCRIPTIONS)}.")

    def case_table(self) -> Table:
        """One row for each case, with its displacements in the patient."""
        fields = [_CASE_FIELD, Field("description", "Deformation"), Field("method", "Register it")]
        fields += [Field("mean_mm", "Mean displacement", "mm", 1), Field("max_mm", "Largest displacement", "mm", 1)]
        rows = [
            (
                c.name,
                CASE_DESCRIPTIONS[c.name],
                "rigidly" if c.is_rigid else "deformably",
                c.mean_displacement_mm,
                c.max_displacement_mm,
            )
            for c in self.cases
        ]
        return Table.from_fields(fields, rows)

    def score_table(self) -> Table:
        """One row for each registration and region, with the position of the largest error."""
        fields = [_CASE_FIELD, Field("kind", "Registration"), Field("region", "Region"), Field("result", "Result")]
        labels = {
            "mean": "Mean error",
            "mean_limit": "Mean limit",
            "max": "Largest error",
            "max_limit": "Largest limit",
        }
        fields += [Field(f"{key}_mm", label, "mm", 2) for key, label in (labels | {"p95": "95th percentile"}).items()]
        fields += [Field("smallest_jacobian", "Smallest Jacobian", decimals=2), Field("fixed", "Fixed image")]
        fields += [Field(f"max_{axis.lower()}_mm", f"Largest error at {axis}", "mm", 0) for axis in "LPS"]
        rows: list[tuple[Cell, ...]] = []
        for score in self.scores:
            for name, region in score.regions.items():
                error, kind = region.displacement_error, "deformable" if score.is_deformable else "linear"
                texts = score.case, kind, name, "pass" if score.is_within_limits(name) else "fail"
                errors = error.mean, score.mean_limit_mm, error.largest, score.max_limit_mm, error.percentile_95
                rows.append((*texts, *errors, region.smallest_jacobian, score.fixed, *region.largest_error_position))
        return Table.from_fields(fields, rows)

    def summary(self) -> Table:
        """The verdict; then for each case its worst errors, or without scores its largest displacement."""
        measures: list[Measure] = []
        for case in self.cases:
            if not self.scores:
                field = Field(f"{case.name}.displacement_mm", f"{case.name}: largest displacement", "mm")
                measures.append((field, case.max_displacement_mm))
                continue
            for key, label in (("mean_error_mm", "mean error"), ("max_error_mm", "largest error")):
                worst_mm = max((getattr(s, key) for s in self.scores if s.case == case.name), default=math.nan)
                measures.append((Field(f"{case.name}.{key}", f"{case.name}: {label}", "mm"), worst_mm))
        return Table.from_measures(measures, self.quality, decimals=2)

    @property
    def headline_keys(self) -> tuple[str, ...]:
        keys = ("mean_error_mm", "max_error_mm") if self.scores else ("displacement_mm",)
        return tuple(f"{case.name}.{key}" for case in self.cases for key in keys)

    def _build_outputs(self) -> dict[str, Output]:
        outputs: dict[str, Output] = {"cases": self.case_table(), **(self.files or {})}
        return outputs | ({"scores": self.score_table()} if self.scores else {})
