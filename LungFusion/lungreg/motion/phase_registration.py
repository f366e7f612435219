"""Registers one phase to a reference that is prepared once.

A change of the frame of reference is separated from breathing by a rigid fit to the spine.
"""

from __future__ import annotations

import zlib
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from lungreg.core.grid import Array, Grid, apply_matrix, build_affine
from lungreg.core.progress import Progress
from lungreg.core.quality import GOOD, Quality, create_note, create_warning
from lungreg.core.structures.structure import resample_mask
from lungreg.core.validation import as_scan
from lungreg.core.volume import Volume
from lungreg.io.phases import Phases
from lungreg.numerics.mapping import Mapping
from lungreg.registration import pfof
from lungreg.registration.flow.settings import FlowSettings
from lungreg.registration.methods import register_scans
from lungreg.registration.quality import assess_registration
from lungreg.segmentation.scan import PreparedScan

# Of the lungs in two phases. Adjacent phases of ten differ by about 4% in volume, with a Dice coefficient of 0.97.
_MAX_ADJACENT_VOLUME_CHANGE, _MIN_ADJACENT_DICE = 0.08, 0.9
_MIN_UNMOVED_DICE = 0.8  # the extremes of a tidal breath have 0.85 to 0.92; a couch shift of 10 mm leaves about 0.8
# Relative to the field of a pair: 4 mm for 3. It costs 1% of the accuracy in the lungs, and halves the size.
_FIELD_SPACING_FACTOR = 4 / 3

_BONE_HU = 150  # trabecular bone
_HALF_WIDTH_MM = 50.0  # the vertebrae with their transverse processes and the heads of the ribs
_POSTERIOR_PERCENTILE = 60  # of the lungs' voxels; the heart and the sternum lie anterior to it
_MIN_SPINE_ML = 20.0  # about one thoracic vertebra
_INLIER_PERCENTILE = 70  # the rest may be a contrast-filled aorta, or border on sliding lung
_FIT_ITERATIONS = 3
# AAPM TG-132's tolerances for the mean and the maximum registration error.
_MEAN_TOLERANCE_MM, _MAX_TOLERANCE_MM = 2.0, 5.0


def read_scan(phases: Phases, index: int) -> Volume:
    """The validated image of a phase."""
    return as_scan(phases[index], f"The image of {phases.names[index]}")


@dataclass(frozen=True, eq=False)
class _CachedScan(PreparedScan):
    """A scan that caches its image pyramids."""

    pyramid_cache: dict[Any, list[Volume]] = field(default_factory=dict)

    def build_pyramid(self, region: Array, *options: Any) -> list[Volume]:  # type: ignore[override]
        key = zlib.crc32(np.packbits(region).tobytes()), options
        if key not in self.pyramid_cache:
            self.pyramid_cache[key] = super().build_pyramid(region, *options)
        return [level.with_values(level.array.copy()) for level in self.pyramid_cache[key]]


@dataclass(eq=False)
class TrackingChain:
    """One direction through the cycle: the state after the phase that was last registered in it."""

    warm_start: pfof.WarmStart
    lungs: Volume  # boolean


@dataclass(frozen=True, eq=False)
class PhaseTracker:
    """Registers phases to `fixed`, with displacement fields on `field_grid` and the options of `track`."""

    fixed: PreparedScan
    field_grid: Grid
    method: str
    flow: FlowSettings
    seed: int

    @classmethod
    def from_scan(cls, scan: PreparedScan, method: str, flow: FlowSettings, seed: int) -> PhaseTracker:
        fixed = _CachedScan(scan.source, scan.downsampled, scan.hu_offset)
        vars(fixed).update(vars(scan))  # with the masks that are cached already
        field_grid = pfof.build_patient_grid(fixed, np.eye(4), _FIELD_SPACING_FACTOR * fixed.field_spacing_mm)
        return cls(fixed, field_grid, method, flow, seed)

    def create_identity_mapping(self) -> Mapping:
        """Of the same kind as the other phases' mappings, as a sequence in Slicer needs."""
        if self.method in ("pf", "rigid"):
            return Mapping(after=np.eye(4))
        return Mapping(self._create_zero_field())

    def _create_zero_field(self) -> Volume:
        grid = Grid.from_points(self.field_grid.corners, self.field_grid.direction * self.field_grid.extent_mm / 4)
        return Volume(np.zeros((*grid.shape, 3), np.float32), grid)

    def start_chain(self) -> TrackingChain:
        """A chain that starts at the reference, with the identity transform."""
        identity = self._create_zero_field()
        return TrackingChain(pfof.WarmStart(self.field_grid, [identity, identity]), _get_lung_mask(self.fixed))

    def register_phase(self, moving: PreparedScan, chain: TrackingChain, progress: Progress) -> tuple[Mapping, Quality]:
        """The mapping from the reference to `moving`, and its verdict. Updates `chain`.

        The start follows from the lung masks: the previous phase's flows if it is adjacent, the identity if the
        patient has not moved, and otherwise the pose search of a pairwise registration.
        """
        fixed, previous, lungs = self.fixed, chain.lungs, _get_lung_mask(moving)
        chain.lungs = lungs
        is_one_acquisition = self.method == "pfof" and fixed.source.grid.matches(moving.source.grid)
        if not is_one_acquisition or _compare_masks(_get_lung_mask(fixed), lungs)[0] < _MIN_UNMOVED_DICE:
            chain.warm_start.flows = ()
            return register_scans(fixed, moving, self.method, self.flow, self.seed, progress)
        dice, volume_change = _compare_masks(previous, lungs)
        if dice < _MIN_ADJACENT_DICE or volume_change >= _MAX_ADJACENT_VOLUME_CHANGE:
            chain.warm_start.flows = ()
        mapping = pfof.register_deformable(
            fixed, moving, np.eye(4), self.flow, seed=self.seed, progress=progress, warm_start=chain.warm_start
        )
        return mapping, assess_registration(fixed, moving, mapping)


def _get_lung_mask(scan: PreparedScan) -> Volume:
    return scan.downsampled.with_values(scan.lungs)


def _compare_masks(first: Volume, second: Volume) -> tuple[float, float]:
    """The Dice coefficient, which is 0 for empty masks, and the difference in volume relative to `second`."""
    first_mm3, second_mm3 = (int(np.count_nonzero(mask.array)) * mask.grid.voxel_mm3 for mask in (first, second))
    shared_mm3 = int(np.count_nonzero(resample_mask(first, second.grid) & second.array)) * second.grid.voxel_mm3
    return 2 * shared_mm3 / max(first_mm3 + second_mm3, 1), abs(first_mm3 - second_mm3) / max(second_mm3, 1)


def find_spine_points(scan: PreparedScan) -> Array:
    """[n, xyz] in LPS mm: bone near the midline, behind the heart and at the lungs' height."""
    if not scan.lungs.any():
        return np.empty((0, 3))
    grid, lungs = scan.downsampled.grid, scan.sample_points
    points = grid.get_points(scan.foreground & (scan.downsampled.array > _BONE_HU))
    midline = np.median(grid.get_points(scan.foreground)[:, 0])  # also after a pneumonectomy
    points = points[
        (np.abs(points[:, 0] - midline) < _HALF_WIDTH_MM)
        & (points[:, 1] > np.percentile(lungs[:, 1], _POSTERIOR_PERCENTILE))
        & (points[:, 2] > lungs[:, 2].min())
        & (points[:, 2] < lungs[:, 2].max())
    ]
    return points if len(points) * grid.voxel_mm3 >= 1000 * _MIN_SPINE_ML else points[:0]


def align_frames(
    spine: Array, moving: PreparedScan, mapping: Mapping, frames: tuple[str, str], *, has_same_grid: bool
) -> tuple[Array | None, Quality]:
    """The 4 x 4 matrix from the frame of `moving` to the reference's, or None if they are one; and the findings.

    It is fitted to the displacement of `spine` [n, xyz] under `mapping`, which leads from the reference to
    `moving`. `frames` are the two Frame of Reference UIDs, each empty if unknown.
    """
    is_same_frame = all(frames) and frames[0] == frames[1]
    is_one_acquisition = is_same_frame or (has_same_grid and not all(frames))
    displaced = mapping.move(spine) if len(spine) else spine
    is_visible = moving.source.grid.contains(displaced)
    # A linear mapping is a compromise between the spine and the lungs.
    if mapping.field is None or is_visible.sum() <= len(spine) / 4:
        template = (
            "It may lie in another frame of reference, and the spine could not be aligned, so the "
            "motion may include a set-up shift; use method pfof on CTs that show the spine."
        )
        warning = create_warning("frame_unaligned", template)
        return None, Quality.from_findings([] if is_one_acquisition else [warning])
    spine, displaced = spine[is_visible], displaced[is_visible]
    matrix, residual_mm = _fit_rigid(displaced, spine)
    shift_mm = np.linalg.norm(apply_matrix(matrix, displaced) - displaced, axis=1).mean()
    if shift_mm <= (_MAX_TOLERANCE_MM if is_one_acquisition else _MEAN_TOLERANCE_MM):
        return None, GOOD
    if is_same_frame:
        template = (
            "The spine moved by {shift_mm:.0f} mm within one frame of reference, and the motion "
            "and the ITV include that; check whether the patient or the couch moved."
        )
        return None, Quality.from_findings([create_warning("spine_moved", template, shift_mm=shift_mm)])
    template = (
        "Its frame of reference was aligned on the spine, which leaves {residual_mm:.1f} mm of "
        "deformation there; the motion is uncertain by at least as much."
    )
    note = "The phases' frames of reference differ, so motion is measured relative to the spine."
    findings = [create_note("frames_aligned", note)]
    if residual_mm > _MEAN_TOLERANCE_MM:
        findings.append(create_warning("frame_alignment_residual", template, residual_mm=residual_mm))
    return matrix, Quality.from_findings(findings, {"frame_shift_mm": shift_mm})


def compose_alignment(mapping: Mapping, matrix: Array | None) -> Mapping:
    """`mapping`, then the 4 x 4 `matrix`: breathing alone, within the reference's frame."""
    if matrix is None:
        return mapping
    return replace(mapping, after=matrix if mapping.after is None else matrix @ mapping.after)


def _fit_rigid(source: Array, target: Array) -> tuple[Array, float]:
    """The trimmed least-squares 4 x 4 matrix between points [n, xyz], and its mean residual in mm."""
    is_inlier = np.ones(len(source), bool)
    for _ in range(_FIT_ITERATIONS):
        source_centre, target_centre = (p[is_inlier].mean(axis=0) for p in (source, target))
        centred = target[is_inlier] - target_centre, source[is_inlier] - source_centre
        rotation = Rotation.align_vectors(*centred)[0].as_matrix()
        matrix = build_affine(rotation, target_centre - rotation @ source_centre)
        residuals = np.linalg.norm(apply_matrix(matrix, source) - target, axis=1)
        is_inlier = residuals <= np.percentile(residuals, _INLIER_PERCENTILE)
    return matrix, float(residuals.mean())
