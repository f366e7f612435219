"""Each measurement of an evaluation with its tolerance."""

import math
from dataclasses import dataclass, replace

import numpy as np

from lungreg.core.landmarks import MAX_ERROR_MM, MAX_MEAN_ERROR_MM, assess_landmark_outliers
from lungreg.core.quality import Finding, create_failure, create_warning
from lungreg.core.table import Cell, Field, format_cell

from .measurements import Deformation, DistanceStatistics, LandmarkAccuracy, StructureAccuracy

MIN_DICE = 0.8


@dataclass(frozen=True)
class ToleranceCheck:
    """A value with its tolerance. One without a limit is only reported."""

    key: str
    name: str  # of the measure, as it is written after a structure's name
    unit: str
    value: float
    max_value: float | None = None
    lower_bound: float | None = None  # exclusive
    independent: bool = True
    is_critical: bool = True  # a violation gives the verdict `failed`, not `check`
    finding: Finding | None = None  # reported for a violation, in place of the generic finding
    structure: str = ""

    @property
    def field(self) -> Field:
        """Its row in the summary. A structure's key has the form "GTV/dice"."""
        if self.structure:
            return Field(f"{self.structure}/{self.key}", f"{self.structure}: {self.name}", self.unit)
        return Field(self.key, self.name[0].upper() + self.name[1:], self.unit)

    @property
    def measure(self) -> str:
        return self.field.label

    @property
    def tolerance(self) -> str:
        if self.max_value is not None:
            return f"at most {self.max_value:.3g}"
        return "" if self.lower_bound is None else f"above {self.lower_bound:.3g}"

    @property
    def is_violated(self) -> bool:
        exceeds_maximum = self.max_value is not None and self.value > self.max_value
        return exceeds_maximum or (self.lower_bound is not None and self.value <= self.lower_bound)

    def to_row(self) -> tuple[Cell, ...]:
        """Return the measure, value, tolerance and result."""
        if math.isnan(self.value):
            return self.measure, None, self.tolerance, ""
        results = ["outside" if self.is_violated else "within"] * bool(self.tolerance)
        results += ["not independent"] * (not self.independent)
        return self.measure, self.value, self.tolerance, ", ".join(results)

    def to_finding(self) -> Finding:
        """Return the finding that reports a violation of this check."""
        template = "{measure} is {value_text}; it should be {tolerance}."
        values = {"key": self.field.key, "value": float(self.value), "unit": self.unit, "tolerance": self.tolerance}
        create = create_failure if self.is_critical else create_warning
        return self.finding or create(
            "tolerance_violated", template, measure=self.measure, value_text=format_cell(self.value), **values
        )


def build_landmark_checks(landmarks: LandmarkAccuracy | None, tolerance_mm: float) -> list[ToleranceCheck]:
    """Return the checks of the TRE. Landmarks that are guides count only if there are no others."""
    mean_check = ToleranceCheck("landmark_error_mm", "Landmark error, mean", "mm", math.nan, tolerance_mm)
    if landmarks is None:
        return [mean_check]
    subset = landmarks.measured_subset
    before = DistanceStatistics.from_point_pairs(subset.fixed, subset.moving)
    after = DistanceStatistics.from_point_pairs(subset.transformed, subset.moving)
    outliers = assess_landmark_outliers(subset.fixed, subset.errors, np.flatnonzero(landmarks.is_measured) + 1)
    largest = ToleranceCheck("largest_landmark_error_mm", "Landmark error, largest", "mm", after.largest, MAX_ERROR_MM)
    excess_count, guide_count = int((subset.errors > tolerance_mm).sum()), int(landmarks.is_guide.sum())
    checks = [
        ToleranceCheck("landmark_count", "Landmarks", "", len(subset.fixed)),
        ToleranceCheck("landmark_distance_before_mm", "Landmark distance before, mean", "mm", before.mean),
        replace(mean_check, value=after.mean),
        ToleranceCheck("landmark_error_95_mm", "Landmark error, 95th percentile", "mm", after.percentile_95),
        replace(largest, is_critical=False, finding=next(iter(outliers), None)),
        ToleranceCheck("landmarks_beyond_tolerance", "Landmarks beyond the tolerance", "", excess_count),
    ]
    if landmarks.is_guide.all():
        return [replace(check, independent=False) for check in checks]
    guides = ToleranceCheck("landmarks_at_guides", "Landmarks at guides, left out", "", guide_count, independent=False)
    return [*checks, guides] if guide_count else checks


def build_overlap_checks(structure: StructureAccuracy, tolerance_mm: float) -> list[ToleranceCheck]:
    """Return the checks of the Dice coefficient and the mean surface distance."""
    dice, distance_mm = (getattr(structure.voxels, key, math.nan) for key in ("dice", "mean_distance_mm"))
    checks = [
        ToleranceCheck("dice", "Dice", "", dice, lower_bound=MIN_DICE, is_critical=False),
        ToleranceCheck("mean_distance_mm", "mean distance", "mm", distance_mm, tolerance_mm),
    ]
    if structure.mesh is not None:  # overlapping boundary voxels are 0 mm apart, which underestimates the distance
        mesh_mm = structure.mesh.mean_distance_mm
        checks.append(ToleranceCheck("mesh_distance_mm", "mean distance of meshes", "mm", mesh_mm, tolerance_mm))
    return [replace(check, independent=structure.independent) for check in checks]


def build_field_checks(region: Deformation, tolerance_mm: float, inverse_is_derived: bool) -> list[ToleranceCheck]:
    """Return the checks of the Jacobian determinant and the inverse consistency."""
    error_mm = region.inverse_consistency.mean
    consistency = ToleranceCheck("inverse_consistency_mm", "inverse consistency, mean", "mm", error_mm, tolerance_mm)
    return [
        ToleranceCheck("smallest_jacobian", "smallest Jacobian", "", region.smallest_jacobian, lower_bound=0),
        replace(consistency, independent=not inverse_is_derived),
    ]


def build_truth_checks(
    region: Deformation, region_name: str, tolerance_mm: float, name: str, *, includes_air: bool = False
) -> list[ToleranceCheck]:
    """Return the checks of the mean and the largest displacement error, with labels that start with `name`.

    If the region `includes_air`, where motion is not observable, the largest error cannot fail the verdict.
    """
    error, mean_limit_mm = region.displacement_error, min(tolerance_mm, MAX_MEAN_ERROR_MM)
    finding = (create_warning if includes_air else create_failure)(
        "largest_displacement_error",
        "The largest displacement error in {region} is {error_mm:.1f} mm, at {location} (LPS); it should be at most "
        "{limit_mm:g} mm." + " Give the fixed image, so that the air is excluded." * includes_air,
        region.largest_error_position,
        region=region_name,
        error_mm=error.largest,
        limit_mm=MAX_ERROR_MM,
    )
    largest = ToleranceCheck("largest_displacement_error_mm", f"{name}, largest", "mm", error.largest, MAX_ERROR_MM)
    return [
        ToleranceCheck("displacement_error_mm", f"{name}, mean", "mm", error.mean, mean_limit_mm),
        replace(largest, is_critical=not includes_air, finding=finding),
    ]
