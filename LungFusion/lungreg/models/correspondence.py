"""Dense, fold-free correspondence between two shapes, by optical flow on their distance maps."""

import numpy as np

from lungreg.core.grid import Array, Grid, apply_matrix
from lungreg.core.volume import Volume
from lungreg.numerics.fields import remove_folds
from lungreg.numerics.filters import build_pyramid
from lungreg.numerics.interpolation import warp
from lungreg.numerics.masks.distance_map import compute_signed_distance
from lungreg.registration.flow.optical_flow import compute_optical_flow
from lungreg.registration.flow.settings import FlowSettings
from lungreg.shapes.shape import Shape, compute_occupancy

VOXELS_PER_RADIUS = 28  # about 4 mm for a pair of lungs
_FLOW = FlowSettings((0.25, 0.25, 0.25), 0.1, 6, local_contrast=False)
_RELAXED_FLOW = FlowSettings((0.08, 0.08, 0.08), 0.3, 8, local_contrast=False)


def resample_occupancy(shape: Shape, pose: Array, grid: Grid) -> Volume:
    """Return the fraction of each voxel of `grid` inside `shape`. `pose` maps the grid's points to the shape's."""
    spacing = 0.7 * float(grid.spacing[0] * np.cbrt(np.linalg.det(pose)))
    occupancy = warp(compute_occupancy(shape.mask, spacing).transform(np.linalg.inv(pose)), grid)
    return occupancy.with_values(np.nan_to_num(occupancy.array))


def _build_distance_pyramid(occupancy: Volume) -> list[Volume]:
    """Return signed distances in voxels, saturated far from the surface, where they carry no information."""
    levels = build_pyramid(compute_signed_distance(occupancy), 3)
    steps = [np.float32(3 * level.grid.spacing[0]) for level in levels]
    unit = np.float32(occupancy.grid.spacing[0])
    return [v.with_values(np.tanh(v.array / step) * step / unit) for v, step in zip(levels, steps, strict=True)]


def create_shape_grid(points: Array, radius_mm: float, voxels_per_radius: float = VOXELS_PER_RADIUS) -> Grid:
    """Return an isotropic grid around the `points` of a shape whose radius of gyration is `radius_mm`."""
    return Grid.from_points(points, np.eye(3) * radius_mm / voxels_per_radius, 0.2 * radius_mm)


def compute_correspondence(reference: Shape, other: Shape, pose: Array, *, relaxed: bool = False) -> Volume:
    """Return the field that, followed by `pose`, maps points of `reference` to `other`. `relaxed` is less smooth."""
    points = np.concatenate([reference.points, apply_matrix(np.linalg.inv(pose), other.points)])
    grid = create_shape_grid(points, reference.radius_mm)
    fixed = _build_distance_pyramid(resample_occupancy(reference, np.eye(4), grid))
    moving = _build_distance_pyramid(resample_occupancy(other, pose, grid))
    field = compute_optical_flow(fixed, moving, _RELAXED_FLOW if relaxed else _FLOW, cells=(2,))
    remove_folds(field)
    return field


def compute_warped_dice(reference: Shape, other: Shape, pose: Array, field: Volume) -> float:
    """Return the Dice coefficient on the voxels of `reference`, which `field` and then `pose` map to `other`."""
    fixed, posed = reference.mask.pad(4), other.mask.pad(1).transform(np.linalg.inv(pose))
    warped = warp(posed, fixed.grid, field.to_axis_aligned(fixed.grid)).array > 0.5
    return 2 * np.count_nonzero(warped & fixed.array) / (np.count_nonzero(warped) + np.count_nonzero(fixed.array))
