"""Corrects a displacement field near its guides, and leaves the rest unchanged.

A correction is a composition of steps, each too small to fold. A step interpolates the remaining
displacements with Wendland's radial basis function, which is smooth, and zero beyond its support radius.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.linalg import solve
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist

from lungreg.core.grid import Array, Grid, apply_matrix
from lungreg.core.progress import Progress
from lungreg.core.volume import Volume
from lungreg.numerics.compilation import kernel
from lungreg.numerics.fields import MIN_JACOBIAN, remove_folds
from lungreg.numerics.interpolation import as_float32, sample
from lungreg.numerics.mapping import Mapping
from lungreg.numerics.thread_pool import run_parallel
from lungreg.registration.multimodal import is_planar_scan
from lungreg.registration.planar import project_mapping_to_plane
from lungreg.registration.uncertainty.similarity import SimilarityMetric
from lungreg.segmentation.scan import PreparedScan

# The candidate support radii are multiples of a minimum: eight voxels of the field, or three times
# the residual, which halves the volume of the tissue ahead of a guide.
_MIN_RADIUS_VOXELS, _RADIUS_PER_RESIDUAL = 8, 3.0
# The rest are tuned on the trials of docs/correcting.md.
_RADIUS_FACTORS, _MAX_RADIUS_MM = (1.0, 1.5, 2.25), 120.0
_MAX_SAMPLES = 30_000  # of the NCC that selects the radius
_POINT_SMOOTHING, _OUTLINE_SMOOTHING = 0.005, 0.1
_CONVERGENCE_MM, _MAX_PASSES = 0.2, 3
# These give a smooth correction at a bounded cost.
_VOXELS_PER_RADIUS = 10
_MAX_STEP_GRADIENT = 0.3  # of any component along any axis; 1/3 could fold
_MAX_STEPS = 24


def _evaluate_wendland(radii: Array) -> Array:
    return np.asarray(np.square(np.square(np.maximum(1 - radii, 0))) * (4 * radii + 1))


@kernel
def _sum_wendland_functions(
    start: int, stop: int, centres: Array, weights: Array, radius: np.float32, out: Array
) -> None:
    """Add the weighted basis functions to `out`. `centres` and `radius` are in its voxels."""
    one, four = np.float32(1), np.float32(4)
    for point in range(len(centres)):
        cx, cy, cz = centres[point]
        for z in range(max(start, int(cz - radius)), min(stop, int(cz + radius) + 1)):
            for y in range(max(0, int(cy - radius)), min(out.shape[1], int(cy + radius) + 1)):
                yz_squared = np.float32((z - cz) ** 2 + (y - cy) ** 2)
                for x in range(max(0, int(cx - radius)), min(out.shape[2], int(cx + radius) + 1)):
                    r = np.sqrt(yz_squared + (np.float32(x) - cx) ** 2) / radius
                    if r < one:
                        value = (one - r) ** 4 * (four * r + one)
                        for component in range(3):
                            out[z, y, x, component] += value * weights[point, component]


def _build_step_grid(points: Array, radius_mm: float, fixed: PreparedScan) -> Grid:
    """Return a grid that covers the support of `points`, no finer than the field that it corrects."""
    spacing = max(radius_mm / _VOXELS_PER_RADIUS, fixed.field_spacing_mm)
    grid = Grid.from_points(points, np.eye(3) * spacing, radius_mm + spacing)
    return Grid.from_centre((*grid.size[:2], 1), grid.axes, grid.centre) if is_planar_scan(fixed) else grid


@dataclass(frozen=True, eq=False)
class LocalCorrection:
    """Displacement fields in mm, to be applied in order."""

    steps: tuple[Volume, ...]
    has_converged: bool

    @classmethod
    def from_points(
        cls, points: Array, targets: Array, smoothing: Array, radius_mm: float, fixed: PreparedScan
    ) -> Self:
        """Fit to `points` and `targets` (n, 3). Each residual is about the fraction `smoothing` (n,)."""
        steps = []
        for _ in range(_MAX_STEPS):
            gram_matrix = _evaluate_wendland(cdist(points, points) / radius_mm) + np.diag(smoothing)
            weights = solve(gram_matrix, targets - points, assume_a="pos", check_finite=False)
            grid = _build_step_grid(points, radius_mm, fixed)
            vectors, spacing = np.zeros((*grid.shape, 3), np.float32), grid.spacing[0]
            arguments = (as_float32(grid.index(points)), as_float32(weights), np.float32(radius_mm / spacing))
            run_parallel(_sum_wendland_functions, len(vectors), 4000 * len(points), *arguments, vectors)
            gradient = max(np.abs(np.diff(vectors, axis=axis)).max(initial=0) for axis in range(3))
            excess = float(gradient / spacing / _MAX_STEP_GRADIENT)
            steps.append(Volume(vectors / np.float32(max(excess, 1)), grid))
            points = points + sample(steps[-1], points)
            if excess <= 1:
                return cls(tuple(steps), True)
        return cls(tuple(steps), False)

    @property
    def corners(self) -> Array:
        """The corners of the steps' grids, outside which the displacement is zero."""
        return np.concatenate([step.grid.corners for step in self.steps])

    def compute_displacements(self, points: Array) -> Array:
        """Return the displacements (n, 3) in mm at `points`; exactly zero outside the support."""
        total = np.zeros(points.shape, np.float32)
        for step in self.steps:
            total += sample(step, points + total)
        return total


@dataclass(frozen=True, eq=False)
class PointConstraints:
    """Points (n, 3) of the fixed image and their targets in the moving one, in LPS mm."""

    fixed: Array
    moving: Array
    spacing_mm: Array  # between the control points of an outline; 0 for a guide point

    @classmethod
    def concatenate(cls, parts: Sequence[PointConstraints]) -> PointConstraints:
        columns = zip(*((part.fixed, part.moving, part.spacing_mm) for part in parts), strict=True)
        return cls(*map(np.concatenate, columns))

    def __getitem__(self, selection: Array) -> PointConstraints:
        return PointConstraints(self.fixed[selection], self.moving[selection], self.spacing_mm[selection])

    def compute_residuals(self, mapping: Mapping) -> Array:
        """Return the distances (n,) in mm between the mapped points and their targets."""
        return np.asarray(np.linalg.norm(mapping.move(self.fixed) - self.moving, axis=1))


def _is_in_support(mapped: Array, correction: LocalCorrection, is_planar: bool) -> Array:
    inside, corners = np.ones(mapped.shape[:-1], bool), correction.corners.astype(np.float32)
    for axis in range(3 - is_planar):
        values = mapped[..., axis]
        inside &= (values > corners[:, axis].min()) & (values < corners[:, axis].max())
    return inside


def correct_mapping(
    fixed: PreparedScan,
    mapping: Mapping,
    constraints: PointConstraints,
    radius_mm: float | None,
    metric: SimilarityMetric,
    progress: Progress,
) -> tuple[Mapping, Array]:
    """Compose `mapping` with one local correction for each group of overlapping constraints.

    Parameters
    ----------
    radius_mm
        The support radius. If None, each group gets the one that maximises `metric`.

    Returns
    -------
    mapping, radii
        The corrected mapping, and each constraint's support radius (n,) in mm.
    """
    assert mapping.field is not None
    field, is_planar = mapping.field.with_values(mapping.field.array.copy()), is_planar_scan(fixed)
    after = np.eye(4) if mapping.after is None else mapping.after
    constraints = replace(constraints, moving=apply_matrix(np.linalg.inv(after), constraints.moving))
    min_radii = np.maximum(
        _RADIUS_PER_RESIDUAL * np.maximum(constraints.compute_residuals(Mapping(field)), constraints.spacing_mm),
        _MIN_RADIUS_VOXELS * fixed.field_spacing_mm,
    )
    radii = np.minimum(_RADIUS_FACTORS[-1] * min_radii, _MAX_RADIUS_MM)
    radii[:] = radius_mm or radii
    overlaps = cdist(constraints.moving, constraints.moving) < radii + radii[:, None]
    count, groups = connected_components(overlaps)
    grid_points = field.grid.get_points().astype(np.float32)

    def fit_correction(group: PointConstraints, candidates: Array) -> tuple[LocalCorrection, float]:
        """Return the correction with the best NCC among the `candidates` for its radius, and that radius."""
        smoothing = np.where(group.spacing_mm > 0, _OUTLINE_SMOOTHING, _POINT_SMOOTHING)
        arguments = Mapping(field).move(group.fixed), group.moving, smoothing
        corrections = [LocalCorrection.from_points(*arguments, radius, fixed) for radius in candidates]
        if len(corrections) == 1:
            return corrections[0], candidates[0]
        mapped = grid_points + field.array
        inside = np.flatnonzero(_is_in_support(mapped, corrections[-1], is_planar))
        inside = inside[:: 1 + len(inside) // _MAX_SAMPLES]
        samples, mapped = grid_points.reshape(-1, 3)[inside], mapped.reshape(-1, 3)[inside]
        shifts = [correction.compute_displacements(mapped) for correction in corrections]
        moves = shifts[-1].any(axis=1)
        scores = [metric.compute_ncc(samples[moves], apply_matrix(after, (mapped + s)[moves])) for s in shifts]
        best = np.argmax(np.nan_to_num(scores))
        return corrections[best], candidates[best]

    # Sampling on the field's grid and removing folds both leave a residual, which further passes reduce.
    pending = list(range(count))
    for pass_index in range(_MAX_PASSES):
        for group in pending.copy():
            progress(1 - 0.5**pass_index * (1 - group / count / 2))
            in_group = groups == group
            candidates = radii[in_group][:1]
            if pass_index == 0 and radius_mm is None:
                candidates = np.unique((min_radii[in_group].max() * np.array(_RADIUS_FACTORS)).clip(max=_MAX_RADIUS_MM))
            correction, radii[in_group] = fit_correction(constraints[in_group], candidates)
            mapped = grid_points + field.array
            inside = _is_in_support(mapped, correction, is_planar)
            field.array[inside] += correction.compute_displacements(mapped[inside])
            if not correction.has_converged:
                pending.remove(group)
        if is_planar:
            field = project_mapping_to_plane(Mapping(field)).field or field
        else:
            # The pleura is at the usual limit, so a repair to that limit would spread along it.
            remove_folds(field, MIN_JACOBIAN / 2)
        unmet = (constraints.compute_residuals(Mapping(field)) > _CONVERGENCE_MM) & (constraints.spacing_mm == 0)
        if not (pending := [group for group in pending if unmet[groups == group].any()]):
            break
    return replace(mapping, field=field), radii
