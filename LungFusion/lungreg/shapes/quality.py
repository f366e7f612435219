"""The verdict of a shape alignment."""

import numpy as np

from lungreg.core.quality import Quality, create_failure, create_warning

from .best_pose import ShapePose, compute_angle_between, find_best_pose
from .shape import Shape

_FAILED_OVERLAP = 0.25
_WARNING_OVERLAP = 0.55
# The gain in overlap that a mirror image needs, chosen on 72 people's lungs and lobes. Scans share
# the patient's orientation, so a pose without a large rotation is the more probable one.
_GAIN_IF_ONLY_MIRROR_UNROTATED, _GAIN_IF_ROTATED, _GAIN_IF_UNROTATED = 0.0, 0.025, 0.05
_UNROTATED_DEGREES = 45


def assess_shape_alignment(target: Shape, source: Shape, pose: ShapePose, *, rigid: bool) -> Quality:
    """Return the verdict on `pose`, which `find_best_pose` gave for these arguments. A failure has no warnings."""
    findings, has_failed = [], pose.overlap < _FAILED_OVERLAP
    if pose.overlap < _WARNING_OVERLAP:
        template = "The shapes overlap by only {overlap_fraction:.0%} at best; check that they show the same thing."
        create_finding = create_failure if has_failed else create_warning
        findings.append(create_finding("shape_overlap_low", template, overlap_fraction=pose.overlap))
    if not has_failed and pose.ambiguity_degrees is not None:
        template = "The shape is nearly symmetric: a pose {angle_degrees:.0f} degrees away fits as well."
        findings.append(create_warning("shape_pose_ambiguous", template, angle_degrees=pose.ambiguity_degrees))
    if not has_failed and _is_mirror_better(target, source, pose, rigid):
        template = (
            "The source's mirror image fits better; check that both shapes are of the same side, "
            "and that neither file is flipped."
        )
        findings.append(create_warning("shape_mirrored", template))
    return Quality.from_findings(findings, {"blurred_overlap": pose.overlap})


def _is_unrotated(pose: ShapePose) -> bool:
    return bool(compute_angle_between(pose.matrix, np.eye(4)) < _UNROTATED_DEGREES)


def _is_mirror_better(target: Shape, source: Shape, pose: ShapePose, rigid: bool) -> bool:
    if pose.coarse_overlap > 1 - _GAIN_IF_ROTATED:
        return False
    mirrored = find_best_pose(target, source.mirror(), rigid=rigid, rough=True)
    min_gain = _GAIN_IF_ONLY_MIRROR_UNROTATED if _is_unrotated(mirrored) else _GAIN_IF_ROTATED
    gain = mirrored.coarse_overlap - pose.coarse_overlap
    return gain > (_GAIN_IF_UNROTATED if _is_unrotated(pose) else min_gain)
