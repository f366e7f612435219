"""The patient's position in the treatment room during one fraction.

A pose is a rigid 4 x 4 matrix that takes a point of the room, in the planning CT's coordinates, to the scan.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.spatial.transform import Rotation

from lungreg.core.grid import Array, apply_matrix, build_affine
from lungreg.numerics.interpolation import sample
from lungreg.numerics.mapping import Mapping
from lungreg.registration.uncertainty.retained_scans import DownsampledPair

type PositionSource = Literal["registration", "stored", "bone", "target"]

# Our choice: above any set-up error that goes untreated, and any baseline shift of a tumour.
MAX_SET_UP_ERROR_MM = 30.0
_BONE_HU = 150  # above muscle, and below a vertebral body at 3 mm
_MIN_POINT_COUNT, _MAX_POINT_COUNT = 100, 5000
_OUTLIER_SCALE_MM = 2.0  # of the Cauchy weight: ribs and shoulders that move more count less than the spine
_SPINE_PERCENTILE = 10  # of the bones' displacements: the spine is a larger part of them
_ITERATION_COUNT = 20


@dataclass(frozen=True, eq=False)
class TreatmentPosition:
    """The pose that is used, and that of the other plausible alignment if nothing states which is true."""

    pose: Array
    source: PositionSource
    alternative: Array | None = None


@dataclass(frozen=True, eq=False)
class BoneMatch:
    """The pose that aligns the skeleton. A set-up error displaces all of it, whereas a breath leaves the spine."""

    pose: Array
    has_set_up_error: bool


def is_in_view(pair: DownsampledPair, scan_points: Array) -> Array:
    """Whether the moving scan has data at each of its points (..., 3)."""
    image = pair.moving.downsampled
    return np.asarray(image.grid.contains(scan_points) & ~np.isnan(sample(image, scan_points)))


def match_bones(pair: DownsampledPair, mapping: Mapping) -> BoneMatch:
    """The robust rigid fit to `mapping` at the bones that both scans show; without bones, at the whole body."""
    planning = pair.fixed
    for region in (planning.foreground & (planning.downsampled.array > _BONE_HU), planning.foreground):
        points = planning.downsampled.grid.get_points(region)
        points = points[:: 1 + len(points) // _MAX_POINT_COUNT]
        moved = mapping.move(points)
        weights = is_in_view(pair, moved).astype(float)
        if weights.sum() >= _MIN_POINT_COUNT:
            break
    is_seen, pose = weights > 0, np.eye(4)
    for _ in range(_ITERATION_COUNT):
        centre, moved_centre = (np.average(each, 0, weights) for each in (points, moved))
        rotation = Rotation.align_vectors(moved - moved_centre, points - centre, weights)[0].as_matrix()
        pose = build_affine(rotation, moved_centre - rotation @ centre)
        weights = is_seen / (1 + ((apply_matrix(pose, points) - moved) ** 2).sum(axis=1) / _OUTLIER_SCALE_MM**2)
    displacements_mm = np.linalg.norm(moved - points, axis=1)[is_seen]
    return BoneMatch(pose, bool(np.percentile(displacements_mm, _SPINE_PERCENTILE) > _OUTLIER_SCALE_MM))


def compute_offset_mm(pose: Array, bone_pose: Array, point: Array) -> Array:
    """The displacement (3,) of the skeleton from its planned position in the room, at `point`."""
    return np.asarray(apply_matrix(np.linalg.inv(pose) @ bone_pose, point) - point)


def resolve_position(
    registered: Array | None, alignment: str, may_share_frame: bool, bones: BoneMatch, target: tuple[Array, Array]
) -> TreatmentPosition:
    """Choose the pose of one fraction.

    Parameters
    ----------
    registered
        The pose of the scan's online registration, if it has one.
    alignment
        The option of `accumulate_dose`.
    may_share_frame
        False if the scan and the planning CT state different frames of reference.
    bones
        From `match_bones`.
    target
        The target's centroid (3,) in the planning CT and in the scan.
    """
    if registered is not None:
        return TreatmentPosition(registered, "registration")
    bone_pose = bones.pose
    target_pose = build_affine(np.eye(3), target[1] - apply_matrix(bone_pose, target[0])) @ bone_pose
    poses: dict[PositionSource, Array] = {"stored": np.eye(4), "bone": bone_pose, "target": target_pose}
    for source, pose in poses.items():
        if source == alignment:
            return TreatmentPosition(pose, source)
    if may_share_frame and np.linalg.norm(compute_offset_mm(np.eye(4), bone_pose, target[0])) < MAX_SET_UP_ERROR_MM:
        return TreatmentPosition(np.eye(4), "stored", bone_pose if bones.has_set_up_error else None)
    return TreatmentPosition(bone_pose, "bone", target_pose)
