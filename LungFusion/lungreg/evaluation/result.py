"""The result of `evaluate`."""

from __future__ import annotations

import math
from dataclasses import astuple, dataclass, replace

import numpy as np

from lungreg.core.table import Cell, Field, Table, create_fields
from lungreg.core.volume import Volume
from lungreg.numerics.mapping import Mapping
from lungreg.registration.guidance.result import add_independence_column
from lungreg.tasks.outputs import Output
from lungreg.tasks.result import Result, make_local_field

from . import tolerances
from .measurements import Deformation, LandmarkAccuracy, StructureAccuracy
from .tolerances import ToleranceCheck

CHECK_FIELDS = create_fields("measure", "value", "tolerance", "result")
STRUCTURE_FIELD = Field("structure", "Structure")
# The keys are attributes of `OverlapIndices` and of `MeshIndices`.
VOXEL_FIELDS = (
    Field("dice", "Dice"),
    Field("mean_distance_mm", "Mean distance", "mm"),
    Field("distance_95_mm", "95th percentile distance", "mm"),
    Field("largest_distance_mm", "Largest distance", "mm"),
    Field("distances_above_voxel_percent", "Distances above a voxel", "%"),
    Field("volume_difference_percent", "Volume difference", "%"),
    Field("inner_product", "Inner product"),
    Field("overlap", "Overlap (Jaccard)"),
    *create_fields("accuracy", "sensitivity", "specificity"),
)
_MESH_FIELDS = (
    *VOXEL_FIELDS[:4],
    Field("centroid_distance_mm", "Centroid distance", "mm"),
    Field("area_difference_percent", "Area difference", "%"),
    Field("volume_difference_percent", "Volume difference", "%"),
)
_STATISTIC_NAMES = {"mean": "mean", "percentile_95": "95th percentile", "largest": "largest"}


def _create_position_fields(key: str, name_prefix: str) -> list[Field]:
    return [Field(f"{key}_{axis.lower()}_mm", name_prefix + axis, "mm") for axis in "LPS"]


@dataclass(frozen=True)
class ReportMetadata:
    """What the report states about the registration besides the measurements."""

    purpose: str = ""
    method: str = ""
    scans: Table | None = None
    target: str = ""  # the structure on which the report's slices are centred


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation(Result):
    """The accuracy of one transform. Distances are in mm."""

    mapping: Mapping
    jacobian: Volume  # volume in the moving image over volume in the fixed one
    tolerance_mm: float
    deformation: Deformation  # over the whole image
    landmarks: LandmarkAccuracy | None
    structures: dict[str, StructureAccuracy]
    correlation_before: float
    correlation: float
    inverse_is_derived: bool  # from the transform itself, not by a second registration
    metadata: ReportMetadata
    patient: Deformation | None = None  # without air and couch; needs the truth and the fixed image
    images: tuple[Volume | None, Volume | None] = make_local_field((None, None))  # fixed and moving

    @property
    def headline_keys(self) -> tuple[str, ...]:
        return tuple(check.field.key for check in self.checks())

    def checks(self) -> list[ToleranceCheck]:
        """Each value of the summary with its tolerance."""
        checks = self.build_overall_checks()
        for structure in self.structures.values() or [StructureAccuracy("Structures")]:
            checks += [replace(check, structure=structure.name) for check in self.build_structure_checks(structure)]
        return checks

    def build_overall_checks(self) -> list[ToleranceCheck]:
        """The checks that concern no single structure."""
        region, region_name = (self.patient, "the patient") if self.patient else (self.deformation, "the whole image")
        name, includes_air = "Displacement error against the truth", self.patient is None
        return [
            *tolerances.build_landmark_checks(self.landmarks, self.tolerance_mm),
            *tolerances.build_field_checks(self.deformation, self.tolerance_mm, self.inverse_is_derived),
            ToleranceCheck("folded_percent", "Folded share of the image", "%", self.deformation.folded_percent),
            *tolerances.build_truth_checks(region, region_name, self.tolerance_mm, name, includes_air=includes_air),
            ToleranceCheck("correlation_before", "Correlation before", "", self.correlation_before),
            ToleranceCheck("correlation", "Correlation", "", self.correlation, independent=False),
        ]

    def build_structure_checks(self, structure: StructureAccuracy) -> list[ToleranceCheck]:
        """The checks of one structure, without its name in their keys and labels."""
        checks = tolerances.build_overlap_checks(structure, self.tolerance_mm)
        if region := structure.deformation:
            checks += tolerances.build_field_checks(region, self.tolerance_mm, self.inverse_is_derived)
            if not math.isnan(region.displacement_error.largest):
                checks += tolerances.build_truth_checks(region, structure.name, self.tolerance_mm, "displacement error")
        return checks

    def summary(self) -> Table:
        """The verdict, then each value beside its tolerance."""
        verdict, checks = Table.from_measures((), self.quality), self.checks()
        rows = [*((*row, "", "") for row in verdict.rows), *(check.to_row() for check in checks)]
        row_fields = (*verdict.row_fields, *(check.field for check in checks))
        return replace(Table.from_fields(CHECK_FIELDS, rows), row_fields=row_fields)

    def tables(self) -> dict[str, Table]:
        """Every index, in the tables that have any rows."""
        tables = {
            "structures": self._build_index_table("voxels", VOXEL_FIELDS),
            "structures_before": self._build_index_table("before", VOXEL_FIELDS),
            "meshes": self._build_index_table("mesh", _MESH_FIELDS),
            "mesh_geometry": self._build_geometry_table(),
            "deformation": self._build_deformation_table(),
            "landmarks": self.landmarks and _build_landmark_table(self.landmarks),
        }
        return {name: table for name, table in tables.items() if table and table.rows}

    def _build_outputs(self) -> dict[str, Output]:
        return {"jacobian": self.jacobian, **self.tables()}

    def _build_index_table(self, attribute: str, fields: tuple[Field, ...]) -> Table:
        rows: list[tuple[Cell, ...]] = []
        for name, structure in self.structures.items():
            values = (getattr(getattr(structure, attribute), each.key, None) for each in fields)
            rows.append((name, "yes" if structure.independent else "no", *values))
        return Table.from_fields((STRUCTURE_FIELD, Field("independent", "Independent"), *fields), rows)

    def _build_geometry_table(self) -> Table:
        fields = [STRUCTURE_FIELD, Field("mesh", "Mesh"), *_create_position_fields("centroid", "Centroid ")]
        rows: list[tuple[Cell, ...]] = [
            (name, role, *mesh.centroids[index], mesh.areas_cm2[index], mesh.volumes_ml[index])
            for name, structure in self.structures.items()
            if (mesh := structure.mesh) is not None
            for index, role in enumerate(("fixed", "carried"))
        ]
        return Table.from_fields([*fields, Field("area_cm2", "Area", "cm²"), Field("volume_ml", "Volume", "mL")], rows)

    def _build_deformation_table(self) -> Table:
        fields = [Field("region", "Region")]
        fields += [Field(f"{key}_jacobian", f"{key.title()} Jacobian") for key in ("smallest", "mean", "largest")]
        fields.append(Field("folded_percent", "Folded", "%"))
        for quantity in ("displacement", "inverse_consistency", "displacement_error"):
            prefix = quantity.replace("_", " ").capitalize()
            fields += [Field(f"{quantity}_{key}_mm", f"{prefix}, {n}", "mm") for key, n in _STATISTIC_NAMES.items()]
        fields += _create_position_fields("largest_error", "Position of the largest error, ")
        regions = [("Whole image", self.deformation), ("Patient", self.patient)]
        regions += [(name, structure.deformation) for name, structure in self.structures.items()]
        return Table.from_fields(fields, ((name, *np.hstack(astuple(each)).tolist()) for name, each in regions if each))


def _build_landmark_table(landmarks: LandmarkAccuracy) -> Table:
    fields = [Field("landmark", "Landmark"), *_create_position_fields("position", "")]
    fields += [Field("distance_before_mm", "Distance before", "mm"), Field("error_mm", "Error", "mm")]
    distances_mm = np.linalg.norm(landmarks.moving - landmarks.fixed, axis=1)
    rows = np.column_stack([landmarks.fixed, distances_mm, landmarks.errors]).tolist()
    table = Table.from_fields(fields, ((number, *row) for number, row in enumerate(rows, 1)))
    return add_independence_column(table, "Independent", landmarks.is_guide)
