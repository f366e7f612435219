"""Compares two closed surfaces."""

import numpy as np

from lungreg.core.grid import Array, Grid
from lungreg.numerics.compilation import kernel
from lungreg.numerics.interpolation import as_float32
from lungreg.numerics.masks.meshes import Surface
from lungreg.numerics.masks.nearest_neighbor import NearestNeighborIndex

from .indices import MeshIndices

_DICE_SAMPLES = 3e5


def compute_distances_to_surface(surface: Surface, points: Array) -> Array:
    """Return the distance in mm from each point (n, 3) to the nearest triangle."""
    return NearestNeighborIndex(as_float32(surface.points).take(surface.triangles, axis=0)).query_distances(points)


@kernel
def _mark_crossings(points: Array, triangles: Array, crossed: Array) -> None:
    """Toggle the first voxel above each intersection of a column of voxels with a triangle."""
    depth, height, width = crossed.shape
    for t in range(len(triangles)):
        ys = points[triangles[t, 0], 1], points[triangles[t, 1], 1], points[triangles[t, 2], 1]
        for y in range(max(int(np.ceil(min(ys))), 0), min(int(np.ceil(max(ys))), height)):
            left, right, z_left, z_right = np.inf, -np.inf, 0.0, 0.0
            for side in range(3):
                # Both triangles of an edge traverse it in the same direction, so rounding leaves no gap.
                a, b = triangles[t, side], triangles[t, (side + 1) % 3]
                a, b = min(a, b), max(a, b)
                if (points[a, 1] <= y) != (points[b, 1] <= y):
                    weight = (y - points[a, 1]) / (points[b, 1] - points[a, 1])
                    crossing = points[a, 0] + weight * (points[b, 0] - points[a, 0])
                    z = points[a, 2] + weight * (points[b, 2] - points[a, 2])
                    if crossing < left:
                        left, z_left = crossing, z
                    if crossing > right:
                        right, z_right = crossing, z
            for x in range(max(int(np.ceil(left)), 0), min(int(np.ceil(right)), width)):
                z = np.ceil(z_left + (x - left) / (right - left) * (z_right - z_left))
                if z < depth:
                    crossed[max(int(z), 0), y, x] ^= True


def _rasterize_surface(surface: Surface, grid: Grid) -> Array:
    crossed = np.zeros(grid.shape, bool)
    _mark_crossings(grid.index(surface.points), np.ascontiguousarray(surface.triangles), crossed)
    return np.asarray(np.logical_xor.accumulate(crossed))


def _compute_fraction_inside(target: Surface, other: Surface) -> float:
    """Return the fraction of the target's volume that is inside `other`, sampled on a grid."""
    ends = np.array([(axis.min(), axis.max()) for axis in target.points.T]).T
    grid = Grid.from_points(ends, np.eye(3) * np.cbrt((ends[1] - ends[0]).prod() / _DICE_SAMPLES))
    in_target, in_other = _rasterize_surface(target, grid), _rasterize_surface(other, grid)
    return int(np.count_nonzero(in_target & in_other)) / max(int(np.count_nonzero(in_target)), 1)


def compare_meshes(target: Surface, other: Surface) -> MeshIndices:
    """Return the indices of the closed surface `other` against `target`."""
    target_mm3, target_centre = target.compute_mass_properties()
    other_mm3, other_centre = other.compute_mass_properties()
    pairs = (other, target.points), (target, other.points)
    distances = np.concatenate([compute_distances_to_surface(*pair) for pair in pairs])
    # Vertex density varies with voxel size, so each vertex is weighted by its area.
    areas = target.compute_vertex_areas(), other.compute_vertex_areas()
    weights = np.concatenate(areas)
    return MeshIndices(
        (tuple(target_centre.tolist()), tuple(other_centre.tolist())),
        tuple(float(area.sum()) / 100 for area in areas),
        (target_mm3 / 1000, other_mm3 / 1000),
        2 * min(target_mm3 * _compute_fraction_inside(target, other), other_mm3) / (target_mm3 + other_mm3),
        float(np.average(distances, weights=weights)),
        float(np.percentile(distances, 95, weights=weights, method="inverted_cdf")),
        float(distances.max()),
    )
