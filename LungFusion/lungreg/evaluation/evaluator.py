"""Measures one transform at landmarks, in regions and on structures."""

import itertools
import math
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from lungreg.core.grid import Array, Grid
from lungreg.core.quality import Finding
from lungreg.core.structures.structure import Structure
from lungreg.core.volume import Volume
from lungreg.numerics.interpolation import sample_nearest
from lungreg.numerics.mapping import Mapping
from lungreg.numerics.masks.propagation import StructurePropagator
from lungreg.numerics.thread_pool import get_thread_count, map_parallel
from lungreg.registration.guidance.result import are_guides, is_guided

from . import contours
from .field_maps import JacobianMaps, compute_error_maps, find_maxima
from .measurements import Deformation, DistanceStatistics, LandmarkAccuracy, StructureAccuracy
from .quality import add_coverage_warning

_SAMPLE_COUNT = 20_000
_MAX_UNCOVERED_FRACTION = 0.02
_STRUCTURES_PER_THREAD = 3  # between two progress reports
_CACHED_GRID_COUNT = 4  # an RTSTRUCT's small and large structures lie on two grids


@dataclass(eq=False)
class TransformEvaluator:
    """Measures one transform, and collects warnings about regions that it cannot measure.

    Attributes
    ----------
    forward, inverse, truth
        `forward` and `truth` map fixed points to moving ones, and `inverse` maps them back.
    search_grid
        The part of the fixed space into which structures are propagated.
    fixed_grid, moving_grid
        The grids of the images, if they are known.
    guide_masks, guide_positions
        Inputs of the registration: its fixed and its moving masks, and fixed points (n, 3) in LPS mm.
    """

    forward: Mapping
    search_grid: Grid
    fixed_grid: Grid | None
    moving_grid: Grid | None
    inverse: Mapping | None = None
    truth: Mapping | None = None
    guide_masks: Sequence[Sequence[Volume]] = ((), ())
    guide_positions: Array = field(default_factory=lambda: np.empty((0, 3)))

    def __post_init__(self) -> None:
        self.warnings: list[Finding] = []
        self._propagators: deque[list[StructurePropagator]] = deque(maxlen=_CACHED_GRID_COUNT)
        self._lock = threading.Lock()

    @cached_property
    def jacobian_maps(self) -> JacobianMaps:
        return JacobianMaps.from_transform(self.forward, self.search_grid)

    @cached_property
    def _error_maps(self) -> list[Volume]:
        return compute_error_maps(self.forward, self.truth) if self.truth else []

    def measure_landmarks(self, fixed: Array, moving: Array) -> LandmarkAccuracy:
        """Measure corresponding points, each (n, 3) in LPS mm."""
        if outside_count := int((~self.forward.contains(fixed)).sum()):
            add_coverage_warning(self.warnings, "landmarks_outside_field", landmark_count=outside_count)
        return LandmarkAccuracy(fixed, moving, self.forward.move(fixed), are_guides(fixed, self.guide_positions))

    def measure_image(self, patient: Volume | None, *, check_coverage: bool) -> Deformation:
        """Measure the whole fixed image. With `check_coverage` the field must cover `patient`, or else the image."""
        grid = self.fixed_grid or self.forward.field_grid or (self.truth and self.truth.field_grid) or self.search_grid
        points = grid.to_physical(np.random.default_rng(0).uniform(size=(_SAMPLE_COUNT, 3)) * np.subtract(grid.size, 1))
        uncovered = ~self.forward.contains(points)
        if patient is not None and uncovered.any() and (inside := sample_nearest(patient, points)).any():
            uncovered = uncovered[inside]
        if check_coverage and uncovered.mean() > _MAX_UNCOVERED_FRACTION:
            add_coverage_warning(self.warnings, "image_outside_field", fraction=uncovered.mean())
        image_mask = Volume(np.ones((1, 1, 1), bool), grid.with_spacing(grid.extent_mm))
        return self._measure_region(image_mask, points, self.forward.move(points))

    def measure_patient(self, patient: Volume) -> Deformation:
        """Measure inside the non-empty mask `patient`."""
        points = contours.sample_mask_points(patient, _SAMPLE_COUNT)
        self._check_truth_coverage(points, "the patient", self.warnings)
        return self._measure_region(patient, points, self.forward.move(points))

    def _check_truth_coverage(self, points: Array, region_name: str, warnings: list[Finding]) -> None:
        if self.truth and (fraction := np.mean(~self.truth.contains(points))) > _MAX_UNCOVERED_FRACTION:
            add_coverage_warning(warnings, "region_outside_truth", fraction=fraction, region=region_name)

    def _measure_region(self, mask: Volume, points: Array, mapped: Array) -> Deformation:
        """Measure inside `mask`, which `points` sample uniformly. The transform maps them to `mapped`."""
        consistency = DistanceStatistics()
        if self.inverse is not None:
            valid = (self.moving_grid or self.inverse).contains(mapped)
            consistency = DistanceStatistics.from_point_pairs(points[valid], self.inverse.move(mapped[valid]))
        jacobian = self.jacobian_maps.compute_statistics(mask, points)
        displacement = DistanceStatistics.from_point_pairs(points, mapped)
        region = Deformation(*jacobian, displacement, consistency, DistanceStatistics())
        if self.truth is None:
            return region
        valid = self.truth.contains(points)
        error = DistanceStatistics.from_point_pairs(mapped[valid], self.truth.move(points[valid]))
        # The maximum may also be at a node of a field or, for a linear transform, on the mask's boundary.
        boundary = contours.sample_mask_points(mask, _SAMPLE_COUNT, boundary_only=True)
        candidates = np.concatenate([points[valid], find_maxima(self._error_maps, mask), boundary])
        candidates = candidates[self.truth.contains(candidates)]
        if len(candidates) == 0:
            return region
        errors_mm = np.linalg.norm(self.forward.move(candidates) - self.truth.move(candidates), axis=1)
        error, position = replace(error, largest=float(errors_mm.max())), candidates[errors_mm.argmax()]
        return replace(region, displacement_error=error, largest_error_position=tuple(position.tolist()))

    def get_propagators(self, fixed_mask: Volume) -> list[StructurePropagator]:
        """Return two cached propagators onto the voxels of `fixed_mask`: the identity's and the transform's."""
        grid = fixed_mask.grid.extend_to_points(self.search_grid.corners)
        with self._lock:
            pair = next((pair for pair in self._propagators if pair[0].grid.matches(grid)), None)
            if pair is None:
                pair = [StructurePropagator(each, grid) for each in (Mapping(), self.forward.align_to_grid(grid))]
                self._propagators.append(pair)
            return pair

    def measure_structures(self, pairs: Sequence[tuple[Any, Any]]) -> Iterator[StructureAccuracy]:
        """Measure each (fixed, moving) pair of structures, in parallel batches. One of a pair may be None."""
        has_moving, batch_size = any(moving for _, moving in pairs), _STRUCTURES_PER_THREAD * get_thread_count()
        _ = self.jacobian_maps, self._error_maps  # fill the caches before the threads read them
        for batch in itertools.batched(pairs, batch_size):
            # Each job has a separate list of warnings, so that their order is deterministic.
            jobs: list[tuple[Any, Any, list[Finding]]] = [(fixed, moving, []) for fixed, moving in batch]
            yield from map_parallel(lambda job: self._measure_structure(*job, has_moving), jobs)
            self.warnings += [warning for *_, warnings in jobs for warning in warnings]

    def _measure_structure(
        self, fixed: Structure | None, moving: Structure | None, warnings: list[Finding], has_moving: bool
    ) -> StructureAccuracy:
        if fixed is None:
            assert moving is not None
            add_coverage_warning(warnings, "structure_unpaired", structure=moving.name, role="fixed")
            return StructureAccuracy(moving.name)
        name, mask = fixed.name, contours.limit_resolution(fixed.mask, self.search_grid)
        points = contours.sample_mask_points(mask, _SAMPLE_COUNT)
        mapped = self.forward.move(points)
        deformation = self._measure_region(mask, points, mapped)
        if not self.forward.contains(points).all():
            add_coverage_warning(warnings, "structure_outside_field", structure=name)
        self._check_truth_coverage(points, name, warnings)
        if moving is None:
            if has_moving:
                add_coverage_warning(warnings, "structure_unpaired", structure=name, role="moving")
            return StructureAccuracy(name, True, mask, deformation)
        if self.moving_grid and (fraction := np.mean(~self.moving_grid.contains(mapped))) > _MAX_UNCOVERED_FRACTION:
            add_coverage_warning(warnings, "structure_outside_moving_image", fraction=fraction, structure=name)
        identity, propagator = self.get_propagators(mask)
        unregistered, propagated = (each.propagate(moving).mask for each in (identity, propagator))
        before, after = contours.compute_overlap_metrics(
            mask, (unregistered, propagated), self.fixed_grid or propagator.grid
        )
        if self.fixed_grid is None:  # these two indices depend on the size of the image
            before, after = (replace(each, accuracy=math.nan, specificity=math.nan) for each in (before, after))
        independent = not self._is_guide(mask, propagated, moving.mask)
        mesh = contours.compute_mesh_metrics(mask, moving.mask, propagator)
        return StructureAccuracy(name, independent, mask, deformation, propagated, before, after, mesh)

    def _is_guide(self, fixed: Volume, propagated: Volume, moving: Volume) -> bool:
        """Return whether the structure with these masks coincides with an input of the registration."""
        fixed_guides, moving_guides = self.guide_masks
        pairs = (fixed, fixed_guides), (propagated, fixed_guides), (moving, moving_guides)
        if any(itertools.starmap(contours.has_common_boundary, pairs)):
            return True
        return len(self.guide_positions) > 0 and is_guided(
            contours.sample_mask_points(fixed, 10 * _SAMPLE_COUNT, boundary_only=True), self.guide_positions
        )
