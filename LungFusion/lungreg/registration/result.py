"""The result of `register`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

from lungreg.core.dose import Dose
from lungreg.core.grid import Array, Grid, apply_matrix
from lungreg.core.provenance import attach_provenance, get_provenance
from lungreg.core.quality import GOOD, Quality
from lungreg.core.structures.classification import TARGET_ROLES
from lungreg.core.structures.roles import select_innermost_targets
from lungreg.core.structures.structure import Structure
from lungreg.core.table import Field, Measure, Table
from lungreg.core.validation import ImageLike, as_point_pairs, as_scan_or_slice
from lungreg.core.volume import Volume
from lungreg.dose.accumulation import build_statistics_outputs
from lungreg.io.images import write_image, write_transform
from lungreg.io.records import GUIDE_POSITIONS_KEY
from lungreg.io.segmentations import Structures
from lungreg.numerics.mapping import Mapping
from lungreg.registration.flow.settings import FlowSettings
from lungreg.registration.guidance.result import GUIDE_SUMMARY_FIELDS, GuideSummary, add_independence_column, are_guides
from lungreg.registration.uncertainty.retained_scans import DownsampledPair
from lungreg.tasks.alignment import Alignment
from lungreg.tasks.outputs import DicomFiles, DicomReference, FileOutput, Output, Segmentation
from lungreg.tasks.result import make_local_field

MARGIN_ROLES = TARGET_ROLES[1:]  # all but the GTV
_FIGURE_LABELS = {  # by key of `Quality.figures`: the name, and the unit if there is one
    "inner_product": ("Inner product", ""),
    "weights_at_bounds": ("Weights held at 3 standard deviations", ""),
    "overlap": ("Share of the anatomy in both images", ""),
    "match": ("Match of fine detail (0 to 1)", ""),
    "worst_match": ("Match in the worst twentieth", ""),
    "edge_match": ("Match of detail along edges (0 to 1)", ""),
    "reversed_edges": ("Share of edges with opposite contrast", ""),
    "wall_match": ("Match in the chest wall", ""),
    "region_match": ("Match of fine detail in the region (0 to 1)", ""),
    "deformation_left_mm": ("Deformation left, mean", "mm"),
    "jacobian_p01": ("Volume ratio (Jacobian), 1st percentile", ""),
    "jacobian_median": ("Volume ratio (Jacobian), median", ""),
    "jacobian_p99": ("Volume ratio (Jacobian), 99th percentile", ""),
    "smallest_jacobian": ("Smallest Jacobian (folds at 0)", ""),
    "mean_motion_mm": ("Mean displacement", "mm"),
    "largest_motion_mm": ("Largest displacement", "mm"),
    "fixed_lungs_ml": ("Air-filled lung, fixed", "mL"),
    "moving_lungs_ml": ("Air-filled lung, moving", "mL"),
}
_SET_UP_FIELDS = (
    *(Field(f"shift_{side}_mm", f"Shift to the {side}", "mm") for side in ("left", "back", "head")),
    Field("pitch_degrees", "Pitch, head to the front", "degrees"),
    Field("yaw_degrees", "Yaw, head to the left", "degrees"),
    Field("roll_degrees", "Roll, left side to the back", "degrees"),
)
_CENTRE_FIELDS = tuple(Field(f"centre_{axis.lower()}_mm", f"Centre of rotation, {axis}", "mm") for axis in "LPS")
_STRUCTURE_FIELDS = (
    Field("structure", "Structure"),
    Field("verdict", "Verdict"),
    Field("volume_ml", "Volume", "mL"),
    Field("error_bound_mm", "Error bound at its outline", "mm"),
    Field("reasons", "Reasons"),
    Field("role", "Role"),
)


@dataclass(frozen=True)
class SetUp:
    """The rigid transform from the patient's position in the fixed image to that in the moving one.

    All three are in LPS order: left, back, head. The rotations are right-handed about `centre_mm`, and
    act as in `sitk.Euler3DTransform`: about the back axis, then the left one, then the head one.
    """

    shift_mm: tuple[float, ...]
    angles_degrees: tuple[float, ...]  # pitch, yaw and roll
    centre_mm: tuple[float, ...]  # in the fixed image

    @classmethod
    def from_pose(cls, pose: Array, fixed: Grid, regions: tuple[Volume | None, Volume | None]) -> SetUp:
        """Decompose the 4 x 4 `pose` about the centroid of the fixed region, else the moving one, else `fixed`."""
        centre = fixed.centre
        for region, to_fixed in zip(regions[::-1], (np.linalg.inv(pose), np.eye(4)), strict=True):
            if region is not None:
                centre = apply_matrix(to_fixed, region.grid.get_points(region.array).mean(axis=0))
        yaw, pitch, roll = Rotation.from_matrix(pose[:3, :3]).as_euler("yxz", degrees=True)
        parts = apply_matrix(pose, centre) - centre, (pitch, yaw, roll), centre
        return cls(*(tuple(map(float, part)) for part in parts))

    def to_measures(self) -> list[Measure]:
        """Return the rows of the summary, rounded, and without negative zeros."""
        values = (round(value, 3) + 0.0 for value in (*self.shift_mm, *self.angles_degrees, *self.centre_mm))
        return list(zip(_SET_UP_FIELDS + _CENTRE_FIELDS, values, strict=True))


@dataclass(frozen=True, eq=False, repr=False)
class Registration(Alignment):
    """`structures` and `dose` are the moving image's on the fixed one, if they were given."""

    COMPUTED: ClassVar[tuple[str, ...]] = (*Alignment.COMPUTED, "error_bound")

    method: str
    flow: FlowSettings
    weights: Array | None = None  # of a model's modes, in standard deviations
    masks: tuple[Volume | None, Volume | None] = (None, None)  # the input masks, fixed and moving
    variability: str | None = None  # the local measure, if the modalities differ
    dimension: int = 3  # of the input images
    landmarks: tuple[Array, Array] | None = None  # fixed and moving
    structures: Structures | None = None
    dose_volume: Volume | None = None  # `dose`, as the outputs hold it
    guidance: GuideSummary | None = None
    images: Sequence[ImageLike] = make_local_field(())  # fixed and moving
    downsampled_pair: DownsampledPair | None = make_local_field()  # None for the reference phase of a series
    optional_outputs: tuple[str, ...] = ()  # of the outputs: "inverse" and "dicom"

    @property
    def modality(self) -> str:
        return "same" if self.variability is None else "different"

    @cached_property
    def dose(self) -> Dose | None:
        """The moving image's dose on the fixed one, in Gy."""
        return Dose.from_image(self.dose_volume.to_image()) if self.dose_volume else None

    @property
    def is_2d(self) -> bool:
        return self.dimension == 2

    @property
    def set_up(self) -> SetUp | None:
        """The shifts and angles of a rigid result."""
        if self.method != "rigid" or self.mapping.after is None:
            return None
        return SetUp.from_pose(self.mapping.after, self.fixed_grid, self.masks)

    @property
    def guide_positions(self) -> tuple[tuple[float, ...], ...]:
        """The guide points and samples of the guide contours, in the fixed image, in LPS mm."""
        return () if self.guidance is None else tuple(map(tuple, self.guidance.positions.round(2).tolist()))

    @cached_property
    def transform(self) -> sitk.Transform:
        """Takes a point of the fixed image to the moving one, in LPS mm, as `sitk.Resample` expects."""
        transform = super().transform
        return attach_provenance(transform, replace(get_provenance(transform), guides=self.guide_positions))

    def select_independent_landmarks(self, landmarks: tuple[Array, Array] | None) -> tuple[Array, Array] | None:
        """Return the (fixed, moving) landmarks that do not coincide with a guide, or None if there are none."""
        if landmarks is None or self.guidance is None:
            return landmarks
        fixed, moving = as_point_pairs(*landmarks, in_2d=self.is_2d)
        is_independent = ~are_guides(fixed, self.guide_positions)
        return (fixed[is_independent], moving[is_independent]) if is_independent.any() else None

    @cached_property
    def error_bound(self) -> Volume:
        """`error_bound_mm` on the coarse grid on which it is computed."""
        from lungreg.registration.uncertainty.error_bound import estimate_error_bound

        if (pair := self.downsampled_pair) is None:
            one_cell = Grid.from_centre((1, 1, 1), self.fixed_grid.axes, self.fixed_grid.centre)
            return Volume(np.zeros((1, 1, 1), np.float32), one_cell)
        if self.mapping not in pair.error_bound_cache:
            pair.error_bound_cache[self.mapping] = estimate_error_bound(pair, self.mapping)
        return pair.error_bound_cache[self.mapping]

    @cached_property
    def error_bound_mm(self) -> sitk.Image:
        """An image on the fixed grid: the error is below it at 95% of positions. Computed on first use."""
        from lungreg.numerics.filters import resample_separable

        image = resample_separable(self.error_bound.to_axis_aligned(self.fixed_grid), self.fixed_grid).to_image()
        return image[:, :, 0] if self.is_2d else image

    def assess_structure(self, fixed: Structure, moving: Structure) -> Quality:
        from lungreg.registration.uncertainty.structure_quality import assess_propagated_structure

        if self.downsampled_pair is None:
            return GOOD
        return assess_propagated_structure(self.downsampled_pair, self.mapping, self.error_bound, fixed, moving)

    def propagate_structures(self, structures: Sequence[Structure], *others: Quality) -> tuple[Structures, Quality]:
        """A margin around a tumour that has grown or shrunk follows the surrounding tissue, not the tumour."""
        from lungreg.numerics.masks.propagation import propagate_structures

        propagated, quality = super().propagate_structures(structures, *others)
        indices = [i for i, each in enumerate(propagated) if each.role in MARGIN_ROLES and each.mask.array.any()]
        if indices and (mapping := self.compute_tissue_mapping(propagated, quality)) is not self.mapping:
            margins = propagate_structures([structures[i] for i in indices], mapping, self.output_grid)
            for index, margin in zip(indices, margins, strict=True):
                propagated[index] = replace(propagated[index], mask=margin.mask)
        return propagated, quality

    def compute_tissue_mapping(self, structures: Sequence[Structure], quality: Quality) -> Mapping:
        """`mapping`, interpolated across the targets among the fixed `structures` that `quality` finds changed."""
        from lungreg.registration.uncertainty.tumour_change import interpolate_across_tumours

        names = {finding.values["name"] for finding in quality.findings if finding.code == "structure_changed"}
        changed = select_innermost_targets([structure for structure in structures if structure.name in names])
        if self.downsampled_pair is None or self.guidance is not None:  # the user's guides stay matched
            return self.mapping
        return interpolate_across_tumours(self.downsampled_pair, self.mapping, changed)

    def attach_provenance(self, volume: Volume, *others: Quality) -> Volume:
        """A dose also gets the error bound, from which the ranges of its statistics are computed."""
        volume = super().attach_provenance(volume, *others)
        if volume.provenance.dose is None or self.downsampled_pair is None:
            return volume
        return self.with_error_bound(volume)

    def with_error_bound(self, dose: Volume) -> Volume:
        """Return `dose` with `error_bound` in its provenance."""
        return replace(dose, provenance=replace(dose.provenance, error_bound_mm=self.error_bound))

    def structure_table(self) -> Table:
        """Each propagated structure's verdict."""
        rows = []
        for each in self.structures or ():
            bound_mm, reasons = each.quality.figures.get("error_bound_mm"), " ".join(each.quality.reasons)
            rows.append((each.name, each.quality.verdict, each.volume_ml, bound_mm, reasons, each.role))
        return Table.from_fields(_STRUCTURE_FIELDS, rows)

    @property
    def headline_keys(self) -> tuple[str, ...]:
        if self.weights is not None:
            return "inner_product", "weights_at_bounds", "mean_motion_mm"
        keys = [each.key for each in _SET_UP_FIELDS + GUIDE_SUMMARY_FIELDS]
        keys += "initial_landmark_distance_mm", "landmark_error_mm"
        return *keys, "median_error_bound_mm", "mean_motion_mm", "jacobian_p01", "jacobian_p99"

    def summary(self, landmarks: tuple[Array, Array] | None = None) -> Table:
        """The verdict and its figures; with (fixed, moving) landmarks, their errors too."""
        measures = set_up.to_measures() if (set_up := self.set_up) else []
        measures += self.guidance.to_measures() if self.guidance else ()
        measures += self._iter_landmark_measures(landmarks or self.landmarks)
        measures += [(Field(key, *_FIGURE_LABELS[key]), value) for key, value in self.quality.figures.items()]
        if self.downsampled_pair is not None:
            scan = self.downsampled_pair.fixed
            region, suffix = (scan.lungs, " in the lungs") if scan.lungs.any() else (scan.foreground, "")
            median_mm = float(np.median(self.error_bound.array[region[::2, ::2, ::2]]))
            measures.append((Field("median_error_bound_mm", f"Error bound, median{suffix}", "mm"), median_mm))
        if self.variability is not None:
            text = f"different, compared by local variability ({self.variability})"
            measures.append((Field("modalities", "Modalities"), text))
        measures += [(Field("method", "Method"), self.method), (Field("seconds", "Time", "s"), self.seconds)]
        return Table.from_measures(measures, self.quality)

    def _iter_landmark_measures(self, landmarks: tuple[Array, Array] | None) -> Iterator[Measure]:
        independent = self.select_independent_landmarks(landmarks)
        if landmarks and (count := len(landmarks[0]) - (len(independent[0]) if independent else 0)):
            yield Field("guide_landmark_count", "Landmarks at guides, not independent and left out"), count
        mean_field = Field("landmark_error_mm", "Landmark error, mean", "mm")
        if independent is None:
            yield mean_field, None
            return
        errors = self.landmark_errors(*independent)
        initial_mm = float(np.linalg.norm(np.subtract(*independent), axis=1).mean())
        yield Field("landmark_count", "Landmarks"), len(errors)
        yield Field("initial_landmark_distance_mm", "Landmark distance before, mean", "mm"), initial_mm
        yield mean_field, float(errors.mean())
        yield Field("landmark_error_p95_mm", "Landmark error, 95th percentile", "mm"), float(np.percentile(errors, 95))
        yield Field("max_landmark_error_mm", "Landmark error, largest", "mm"), float(errors.max())

    def get_resolved_settings(self) -> dict[str, Any]:
        guides = {GUIDE_POSITIONS_KEY: self.guide_positions} if self.guidance else {}
        return {"flow": asdict(self.flow), "modality": self.modality} | guides

    def get_image(self, index: int) -> Volume:
        """Return the fixed image for `index` 0, the moving one for 1."""
        return as_scan_or_slice(self.images[index], "The image")

    def _build_outputs(self) -> dict[str, Output]:
        # Slicer reads 3D transforms only, and shows a 2D image as the slice z = 0.
        outputs: dict[str, Output] = {"transform": self.mapping}
        if self.is_2d:
            outputs["transform_2d.h5"] = FileOutput(partial(write_transform, self.transform))
            outputs["warped.nrrd"] = FileOutput(partial(write_image, self.warp(self.get_image(1))))
        else:
            outputs |= {"warped": self.warp_volume(self.get_image(1)), "error_bound": self.error_bound}
        if "inverse" in self.optional_outputs:
            outputs["inverse"] = self.inverse_mapping
        if self.landmarks is not None:
            rows = np.column_stack([self.landmarks[0], self.landmark_errors(*self.landmarks)]).tolist()
            table = Table.from_fields([Field(key, key) for key in ("l", "p", "s", "error_mm")], rows)
            is_guide = are_guides(self.landmarks[0], self.guide_positions)
            outputs["landmarks"] = add_independence_column(table, "independent", is_guide)
        if self.guidance is not None:
            outputs["guides"] = self.guidance.to_table()
        if self.structures is not None:
            outputs["structures"] = Segmentation(self.structures, self.fixed_grid)
            outputs["structure_verdicts"] = self.structure_table()
        if self.dose_volume is not None:
            outputs |= {"dose": self.dose_volume} | build_statistics_outputs(self.dose_volume, self.structures)
        if "dicom" in self.optional_outputs and not self.quality.failed:
            files, paths = DicomFiles(), [provenance.path for provenance in self.provenances]
            fixed, moving = map(DicomReference, (self.fixed_grid, self.moving_grid), paths)
            outputs["registration.dcm"] = files.export_registration(self.mapping, fixed, moving)
            if self.structures is not None:
                outputs["structures.dcm"] = files.export_structures(self.structures, fixed, "Carried")
            if self.dose_volume is not None:
                outputs["dose.dcm"] = files.export_dose(self.dose_volume, fixed)
        return outputs
