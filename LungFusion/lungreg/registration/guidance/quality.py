"""The verdict on guides: whether they are met, confirmed by the images, and consistent with each other."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist

from lungreg.core.grid import Array
from lungreg.core.landmarks import get_voxel_size_mm
from lungreg.core.quality import Finding, create_failure, create_warning
from lungreg.core.structures.structure import Structure
from lungreg.numerics.mapping import Mapping
from lungreg.registration.multimodal import is_planar_scan
from lungreg.registration.quality import get_min_region_ncc
from lungreg.registration.uncertainty.similarity import SimilarityMetric
from lungreg.segmentation.scan import PreparedScan

from .closest_points import BoundaryPoints, compute_mean_boundary_distance
from .correction import PointConstraints
from .result import GuideOutcome, ImageSupport

_DISCRETIZATION_VOXELS = 0.6  # the error of a contour from rasterisation, in units of its largest voxel side
_MAX_VOLUME_RATIO = 1.5  # above that of two delineations of one tumour
# The rest are tuned on the trials of docs/correcting.md.
_NCC_TOLERANCE = 0.03  # below the best NCC of the search
_PEAK_RADIUS_FRACTION = 0.8  # of the tolerance
_MAX_STRAIN = 2.0  # between the corrections that two points require
_PATCH_RADIUS, _SEARCH_RADIUS = 4.5, 2.0  # in voxels of the field


@dataclass(frozen=True, eq=False)
class GuideAssessor:
    """Assesses guides by the mappings before and after their correction. `tolerance_mm` limits a residual."""

    fixed: PreparedScan
    similarity: SimilarityMetric
    uncorrected: Mapping
    corrected: Mapping
    tolerance_mm: float

    def assess_point(self, number: int, pair: PointConstraints, radius_mm: float) -> tuple[GuideOutcome, list[Finding]]:
        """Assess one pair of points. `number` counts from 1, and `radius_mm` is its correction's support radius."""
        before_mm, after_mm = (float(pair.compute_residuals(m)[0]) for m in (self.uncorrected, self.corrected))
        support: ImageSupport = "redundant"
        if before_mm > self.tolerance_mm:
            support = "confirmed" if self._is_confirmed(pair.fixed[0], pair.moving[0]) else "unconfirmed"
        outcome = GuideOutcome(f"point {number}", before_mm, after_mm, radius_mm, support)
        return outcome, list(_check_outcome(outcome, self.tolerance_mm, before_mm))

    def assess_contour(
        self,
        contours: tuple[Structure, Structure],
        outlines: tuple[BoundaryPoints, BoundaryPoints],
        constraints: PointConstraints,
        radius_mm: float,
    ) -> tuple[GuideOutcome, list[Finding]]:
        """Assess one (fixed, moving) pair of contours, from which `outlines` and `constraints` were derived."""
        errors_mm = (_DISCRETIZATION_VOXELS * get_voxel_size_mm(contour.mask.grid) for contour in contours)
        tolerance_mm = max(self.tolerance_mm, *errors_mm)
        moved = constraints[constraints.compute_residuals(self.uncorrected) > tolerance_mm]
        unconfirmed_mm = self._measure_unconfirmed_mm(moved)
        support: ImageSupport = "unconfirmed" if unconfirmed_mm else "confirmed" if len(moved.fixed) else "redundant"
        propagated = [outlines[0].propagate(mapping) for mapping in (self.uncorrected, self.corrected)]
        before_mm, after_mm = (compute_mean_boundary_distance(outline, outlines[1]) for outline in propagated)
        outcome = GuideOutcome(contours[0].name, before_mm, after_mm, radius_mm, support)
        findings = list(_check_outcome(outcome, tolerance_mm, unconfirmed_mm))
        if len(moved.fixed) and all(outline.is_valid.all() for outline in outlines):
            # A lung changes its volume too, but the uncorrected field accounts for that change.
            imposed_ratio = (propagated[0].radius_mm / outlines[1].radius_mm) ** (3 - is_planar_scan(self.fixed))
            ratio = contours[0].volume_ml / contours[1].volume_ml
            if min(abs(np.log([imposed_ratio, ratio]))) > np.log(_MAX_VOLUME_RATIO):
                template = (
                    "The guide {name} is {volume_ratio:.2g} times as large in the fixed image, so "
                    "the field distorts the tissue around it; do not use dose or contours near it."
                )
                findings.append(create_warning("guide_volume_change", template, name=outcome.name, volume_ratio=ratio))
        return outcome, findings

    def check_contradictions(self, points: PointConstraints) -> Iterator[Finding]:
        """Yield a failure for the first two guide points whose corrections no deformation can combine."""
        corrections = points.moving - self.uncorrected.move(points.fixed)
        allowed_mm = 2 * self.tolerance_mm + _MAX_STRAIN * cdist(points.fixed, points.fixed)
        for first, second in np.argwhere(cdist(corrections, corrections) > allowed_mm)[:1] + 1:
            template = "The guides {first} and {second} contradict each other; check their partners and order."
            yield create_failure("contradictory_guides", template, first=f"point {first}", second=f"point {second}")

    def _sample_ball(self, radius_voxels: float, steps: int) -> Array:
        """Return offsets (n, 3) in mm on a grid with `steps` along the radius; twice as many in a slice."""
        is_planar = is_planar_scan(self.fixed)
        line = np.linspace(-1, 1, 2 * steps * (1 + is_planar) + 1)
        offsets = np.array(list(itertools.product(line, line, [0.0] if is_planar else line)))
        inside = offsets[np.linalg.norm(offsets, axis=1) <= 1.001]
        return np.asarray(radius_voxels * self.fixed.field_spacing_mm * inside)

    def _is_confirmed(self, point: Array, partner: Array) -> bool:
        """Whether the NCC of the patch at `point` peaks at `partner`, and exceeds that at its uncorrected position."""
        patch, shifts = self._sample_ball(_PATCH_RADIUS, 4), self._sample_ball(_SEARCH_RADIUS, 4)
        mapped = self.uncorrected.move(point + patch)
        deformed = patch @ np.linalg.lstsq(patch, mapped - mapped.mean(axis=0), rcond=None)[0]
        centres = np.concatenate([partner + shifts, self.uncorrected.move(point[None])])
        scores = np.nan_to_num([self.similarity.compute_ncc(point + patch, centre + deformed) for centre in centres])
        near_scores = scores[:-1][np.linalg.norm(shifts, axis=1) <= _PEAK_RADIUS_FRACTION * self.tolerance_mm]
        return bool(near_scores.max() > max(get_min_region_ncc(self.fixed), scores.max() - _NCC_TOLERANCE, scores[-1]))

    def _measure_unconfirmed_mm(self, moved: PointConstraints) -> float:
        """Return the largest correction among the patches of an outline where it did not raise the NCC."""
        count, labels = connected_components(cdist(moved.fixed, moved.fixed) < 2 * moved.spacing_mm)
        max_mm, offsets = 0.0, self._sample_ball(_SEARCH_RADIUS, 2)
        for patch in (moved[labels == label] for label in range(count)):
            points = (patch.fixed[:, None] + offsets).reshape(-1, 3)
            scores = [self.similarity.compute_ncc(points, m.move(points)) for m in (self.uncorrected, self.corrected)]
            if not scores[1] > max(np.nan_to_num(scores[0]), get_min_region_ncc(self.fixed)):
                max_mm = max(max_mm, patch.compute_residuals(self.uncorrected).max())
        return max_mm


def _check_outcome(outcome: GuideOutcome, tolerance_mm: float, correction_mm: float) -> Iterator[Finding]:
    if not outcome.after_mm <= tolerance_mm:
        template = (
            "The guide {name} is still missed by {residual_mm:.1f} mm; "
            "look for a wrong partner, or a guide that contradicts it."
        )
        yield create_failure("guide_not_met", template, name=outcome.name, residual_mm=outcome.after_mm)
    elif outcome.image_support == "unconfirmed":
        template = (
            "The guide {name} moves the field by {correction_mm:.1f} mm, and the images do not "
            "confirm that; check that both of the pair mark the same anatomy."
        )
        yield create_warning("guide_unconfirmed", template, name=outcome.name, correction_mm=correction_mm)
