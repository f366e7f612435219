"""The stages from guides to a corrected mapping, with a verdict on each guide."""

import numpy as np
from scipy.spatial.distance import cdist

from lungreg.core.errors import InputError
from lungreg.core.grid import Grid
from lungreg.core.landmarks import compute_tolerance_mm
from lungreg.core.progress import Progress
from lungreg.core.quality import Quality
from lungreg.core.structures.structure import Structure
from lungreg.numerics.mapping import Mapping
from lungreg.registration.quality import MIN_TOLERANCE_MM
from lungreg.registration.uncertainty.similarity import SimilarityMetric
from lungreg.segmentation.scan import PreparedScan

from .closest_points import (
    EDGE_WIDTH_VOXELS,
    BoundaryPoints,
    compute_mean_boundary_distance,
    find_icp_targets,
    sample_interior_points,
)
from .correction import PointConstraints, correct_mapping
from .guides import Guides
from .quality import GuideAssessor
from .result import SAMPLES_PER_CONTOUR, GuideSummary

_MAX_CONTROL_POINTS = 1500  # of all outlines; keeps the dense linear system of a step well under a second


def _build_contour_constraints(
    outlines: tuple[BoundaryPoints, BoundaryPoints], contour: Structure, mapping: Mapping, spacing_mm: float, limit: int
) -> PointConstraints:
    """Return at most `limit` constraints on the fixed outline, at least `spacing_mm` apart, and some inside it."""
    propagated = outlines[0].propagate(mapping)
    if np.isnan(compute_mean_boundary_distance(propagated, outlines[1])):
        raise InputError(f"The two images do not show the same part of the guide contour {contour.name}; leave it out.")
    while len(indices := outlines[0].select_spaced_indices(spacing_mm)) > limit:
        spacing_mm *= max(1.05, np.sqrt(len(indices) / limit))
    controls = propagated.points[indices]
    shifts = find_icp_targets(outlines[1], propagated, controls, spacing_mm) - controls
    # Within half a voxel, the images are more accurate than a contour.
    shift_voxels = np.linalg.norm(shifts, axis=1) / max(outline.voxel_mm for outline in outlines)
    shifts *= np.clip(2 * shift_voxels - 1, 0, 1)[:, None]
    points = outlines[0].anchors[indices]
    interior = sample_interior_points(contour.mask, max(2 * spacing_mm, outlines[0].radius_mm / 2))
    weights = (cdist(interior, points) + 0.1) ** -3  # approximates a harmonic field
    interior_shifts = weights @ shifts / weights.sum(axis=1, keepdims=True)
    points, shifts = np.concatenate([points, interior]), np.concatenate([shifts, interior_shifts])
    return PointConstraints(points, mapping.move(points) + shifts, np.full(len(points), spacing_mm))


def apply_guides(
    fixed: PreparedScan,
    moving: PreparedScan,
    initial: Mapping,
    guides: Guides,
    grids: tuple[Grid, Grid],
    progress: Progress,
) -> tuple[Mapping, GuideSummary, Quality]:
    """Correct a deformable mapping so that it meets `guides`.

    Parameters
    ----------
    initial
        From fixed to moving points. It must have a field.
    grids
        Of the input images, whose voxel size sets the tolerance of a guide.

    Returns
    -------
    mapping, summary, quality
        The corrected mapping, each guide's outcome, and the verdict on the guides alone.
    """
    points = PointConstraints(*guides.points, np.zeros(len(guides.points[0])))
    point_count, contours, outlines = len(points.fixed), list(zip(*guides.contours, strict=True)), []
    parts = [points[np.array([index])] for index in range(point_count)]  # one for each guide
    for index, (target, source) in enumerate(contours):
        progress(0.3 * index / len(contours))
        outline = BoundaryPoints.from_mask(target.mask, fixed).with_anchors(target.mask, initial)
        outlines.append((outline, BoundaryPoints.from_mask(source.mask, moving)))
        limits = EDGE_WIDTH_VOXELS * fixed.field_spacing_mm, _MAX_CONTROL_POINTS // len(contours)
        parts.append(_build_contour_constraints(outlines[-1], target, initial, *limits))
    images = [scan.build_pyramid(scan.foreground, scan.downsampled.grid.spacing[0], 1)[0] for scan in (fixed, moving)]
    metric = SimilarityMetric.from_volumes(images[0], images[1], (fixed.noise, moving.noise))
    constraints, stage = PointConstraints.concatenate(parts), progress.start_stage(0.3, 0.9)
    corrected, radii = correct_mapping(fixed, initial, constraints, guides.support_radius_mm, metric, stage)

    assessor = GuideAssessor(fixed, metric, initial, corrected, max(compute_tolerance_mm(grids), MIN_TOLERANCE_MM))
    outcomes, findings, start = [], list(assessor.check_contradictions(points)), 0
    for index, part in enumerate(parts):
        progress(0.9 + 0.1 * index / len(parts))
        radius_mm, start = float(radii[start : start + len(part.fixed)].max()), start + len(part.fixed)
        if index < point_count:
            outcome, guide_findings = assessor.assess_point(index + 1, part, radius_mm)
        else:
            pair = contours[index - point_count], outlines[index - point_count]
            outcome, guide_findings = assessor.assess_contour(*pair, part, radius_mm)
        outcomes.append(outcome)
        findings += guide_findings
    samples = [outline.points[outline.is_valid][:SAMPLES_PER_CONTOUR] for outline, _ in outlines]
    summary = GuideSummary(tuple(outcomes), np.concatenate([points.fixed, *samples]))
    return corrected, summary, Quality.from_findings(findings)
