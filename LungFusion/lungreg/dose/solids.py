"""The solid that a structure occupies: interpolated contours if it has them, otherwise voxels."""

import itertools
from collections.abc import Callable

import numpy as np
from scipy.spatial import KDTree

from lungreg.core.grid import Array
from lungreg.core.structures.contour_mask import ContourGeometry, ContourMask
from lungreg.core.structures.trapezoids import (
    PLANE_KEY_STRIDE_MM,
    TrapezoidIndex,
    close_boundary,
    sample_strata,
    sample_trapezoids,
)
from lungreg.core.volume import Volume

# From points (n, 3) in LPS mm to the indices of those with the highest and lowest doses.
type ExtremeSelector = Callable[[Array], Array]

# Multiples of these fill a cube evenly (the R3 sequence), and do not alias with a grid.
_R3_STEPS = 1.2207440846057596 ** -np.arange(1.0, 4.0)
# Not the golden ratio: that positions the columns, and equal steps would bias their selection.
_STRATUM_JITTER_STEP = np.sqrt(2) - 1
_VOXEL_CORNERS = np.array(list(itertools.product((-0.5, 0.5), repeat=3)))
_COLUMN_VOLUME_MM3 = 10.0
_COLUMN_COUNT_RANGE = 10_000, 500_000
_MIN_SAMPLES_PER_PLANE = 16  # of columns, and of boundary points
_BOUNDARY_SPACING_MM = 0.2
_MAX_BOUNDARY_POINT_COUNT = 30_000
_PATH_FRACTIONS = 0.5, 0.9  # where the path from a column to a boundary is tested


def sample_unit_cube(count: int) -> Array:
    """Low-discrepancy points (count, 3) from -0.5 to 0.5."""
    points: Array = np.outer(np.arange(count), _R3_STEPS)
    points -= np.floor(points) + 0.5
    return points


def _sample_unit_interval(count: int) -> Array:
    """One position in each of `count` equal strata from 0 to 1."""
    strata = np.arange(count)
    offsets = strata * _STRATUM_JITTER_STEP
    return np.asarray((strata + offsets - np.floor(offsets)) / count)


class VoxelSolid:
    """The union of a mask's voxels, each a full box. Points are (n, 3) in LPS mm."""

    def __init__(self, mask: Volume) -> None:
        self.grid, self._array = mask.grid, mask.array.astype(bool, copy=False)
        self.volume_mm3 = np.count_nonzero(mask.array) * mask.grid.voxel_mm3

    def sample_interior(self, count: int) -> Array:
        """At most `count` points that stand for equal volumes."""
        voxels = np.flatnonzero(self._array)
        if count >= len(voxels):
            voxels = np.repeat(voxels, count // len(voxels))
        else:
            voxels = voxels[(_sample_unit_interval(count) * len(voxels)).astype(int)]
        indices = sample_unit_cube(len(voxels))
        for axis, coordinates in enumerate(np.unravel_index(voxels, self._array.shape)[::-1]):
            indices[:, axis] += coordinates
        return self.grid.to_physical(indices)

    def contains(self, points: Array) -> Array:
        """(n,) booleans."""
        indices = np.rint(self.grid.index(points)).astype(int)
        clipped = indices.clip(0, np.array(self.grid.size) - 1)
        return np.asarray((indices == clipped).all(axis=1) & self._array[*clipped.T[::-1]])

    def find_surface_extremes(self, select_extremes: ExtremeSelector) -> Array:
        """The corners of the selected surface voxels."""
        is_surface = np.zeros(self._array.shape, bool)
        for axis in range(3):
            mask, surface = (np.moveaxis(array, axis, 0) for array in (self._array, is_surface))
            surface[[0, -1]] = True
            surface[1:-1] |= mask[2:] != mask[:-2]
            surface[1:-1] |= mask[2:] != mask[1:-1]
        np.logical_and(is_surface, self._array, out=is_surface)
        indices = np.unravel_index(np.flatnonzero(is_surface), is_surface.shape)
        centres = self.grid.to_physical(np.column_stack(indices[::-1]))
        corners = centres[select_extremes(centres), None] + _VOXEL_CORNERS @ self.grid.axes.T
        return np.asarray(corners.reshape(-1, 3))


class ContourSolid:
    """Shape-based interpolation between contours, constrained to `ContourGeometry`'s areas.

    The solid is a union of columns along the planes' normal, one through each point of each
    plane's region. A column extends to the end of its slab, unless it lies between the outline of
    its plane and that of the adjacent one. There its length increases with its relative distance
    from its own outline. Points are (n, 3) in LPS mm, unless they are named `xy`.
    """

    def __init__(self, mask: ContourMask) -> None:
        self.grid = mask.grid
        self._geometry: ContourGeometry = mask.geometry
        self.volume_mm3 = mask.geometry.compute_volume_mm3()
        self._is_connected = mask.geometry.is_connected
        self._exponents = mask.geometry.fit_tip_exponents()
        trapezoids, counts = mask.geometry.trapezoids, mask.geometry.trapezoid_counts
        planes = np.repeat(np.arange(len(counts)), counts)
        self._index = TrapezoidIndex(trapezoids, planes)

        side_planes = np.repeat(np.arange(len(counts)), mask.geometry.side_counts)
        self._index_boundary(*close_boundary(mask.geometry.sides, side_planes))

        slab_volumes = mask.geometry.areas_mm2 * np.ptp(mask.geometry.slabs, axis=1)
        column_count = np.clip(self.volume_mm3 / _COLUMN_VOLUME_MM3, *_COLUMN_COUNT_RANGE)
        column_counts = (column_count * slab_volumes / slab_volumes.sum()).astype(int)
        column_counts += _MIN_SAMPLES_PER_PLANE
        planes = np.repeat(np.arange(len(counts)), column_counts)
        self._column_xy = sample_trapezoids(trapezoids, counts, column_counts)
        self._column_areas = (mask.geometry.areas_mm2 / column_counts)[planes]
        ratios = [self._compute_distance_ratios(planes, self._column_xy, side) for side in (0, 1)]
        self._rank_tables = [_build_rank_table(planes, each, len(counts)) for each in ratios]
        self._column_ends = [self._convert_to_ends(planes, ratios[side], side) for side in (0, 1)]

    def _index_boundary(self, segments: Array, segment_planes: Array) -> None:
        """Store evenly spaced points of the outlines in a tree, and those with the vertices."""
        steps = segments[:, 1] - segments[:, 0]
        lengths = np.hypot(*steps.T).astype(float)
        spacing_mm = max(_BOUNDARY_SPACING_MM, lengths.sum() / _MAX_BOUNDARY_POINT_COUNT)
        point_counts = (np.bincount(segment_planes, lengths) / spacing_mm).astype(int)
        point_counts += _MIN_SAMPLES_PER_PLANE
        indices, fractions = sample_strata(lengths, np.bincount(segment_planes), point_counts)
        outline_xy = segments[indices, 0] + fractions[:, None] * steps[indices]
        outline_planes = segment_planes[indices]
        self._outline_tree = KDTree(
            np.column_stack([outline_xy, PLANE_KEY_STRIDE_MM * outline_planes]), leafsize=32, balanced_tree=False
        )
        # Segments have no common direction, so both ends are needed; most occur twice.
        vertices, vertex_planes = segments.reshape(-1, 2), np.repeat(segment_planes, 2)
        is_new = np.ones(len(vertices), bool)
        for lag in (1, 3):
            is_new[lag:] &= (vertices[lag:] != vertices[:-lag]).any(axis=1) | (
                vertex_planes[lag:] != vertex_planes[:-lag]
            )
        self._boundary_xy = np.concatenate([outline_xy, vertices[is_new]])
        self._boundary_planes = np.r_[outline_planes, vertex_planes[is_new]]

    def sample_interior(self, count: int) -> Array:
        """`count` points that stand for equal volumes."""
        bottoms, tops = self._column_ends
        cumulative = np.r_[0, np.cumsum((tops - bottoms) * self._column_areas)]
        positions = np.interp(_sample_unit_interval(count) * cumulative[-1], cumulative, np.arange(len(cumulative)))
        columns = positions.astype(int).clip(max=len(bottoms) - 1)
        heights = bottoms[columns] + (positions - columns) * (tops - bottoms)[columns]
        return self._convert_to_world(self._column_xy.take(columns, axis=0), heights)

    def contains(self, points: Array) -> Array:
        """(n,) booleans."""
        local, heights = points @ self._geometry.frame, self._geometry.slabs[:, 1]
        xy, z = local[:, :2], local[:, 2]
        planes_above, is_inside = np.searchsorted(heights, z), np.zeros(len(points), bool)
        for side, planes in enumerate((planes_above, planes_above - 1)):
            indices = np.flatnonzero(self._index.contains(planes, xy) & ~is_inside)
            if len(indices):
                ends = self._compute_column_ends(planes[indices], xy[indices], side)
                is_inside[indices] = z[indices] <= ends if side else z[indices] >= ends
        return is_inside

    def find_surface_extremes(self, select_extremes: ExtremeSelector) -> Array:
        """The selected points of the contours, and of the ends of the columns through them."""
        xy, planes, slabs = self._boundary_xy, self._boundary_planes, self._geometry.slabs
        points = self._convert_to_world(xy, slabs[planes, 1])
        extremes = [points[select_extremes(points)]]
        for side in (0, 1):
            points = self._convert_to_world(xy, slabs[planes, 2 * side])
            end_cap = points[~self._is_connected[planes + side]]
            indices = select_extremes(points)
            ends = self._compute_column_ends(planes[indices], xy[indices], side)
            extremes += [end_cap[select_extremes(end_cap)], self._convert_to_world(xy[indices], ends)]
        return np.concatenate(extremes)

    def _convert_to_world(self, xy: Array, heights: Array) -> Array:
        return np.asarray(np.column_stack([xy, heights]) @ self._geometry.frame.T)

    def _compute_column_ends(self, planes: Array, xy: Array, side: int) -> Array:
        """The heights (n,) of the lower (`side` 0) or upper (1) ends of the columns at `xy`."""
        return self._convert_to_ends(planes, self._compute_distance_ratios(planes, xy, side), side)

    def _convert_to_ends(self, planes: Array, ratios: Array, side: int) -> Array:
        """Column ends from distance ratios. Ranks are uniform, so the area is linear in height."""
        slabs, indices = self._geometry.slabs, np.flatnonzero(~np.isnan(ratios))
        ends, planes = slabs[planes, 2 * side], planes[indices]
        ranks = np.interp(2 * planes + ratios[indices], *self._rank_tables[side])
        gap_fractions = 1 - (1 - ranks).clip(0) ** (1 / self._exponents[planes, side])
        heights, neighbour_heights = slabs[planes, 1], slabs[planes + 2 * side - 1, 1]
        ends[indices] = heights + gap_fractions * (neighbour_heights - heights)
        return np.asarray(ends)

    def _compute_distance_ratios(self, planes: Array, xy: Array, side: int) -> Array:
        """(n,): 0 on the outline of a point's plane, 1 on that of the adjacent plane on `side`.

        NaN unless the point is between the two outlines: over the adjacent region, at an end of
        the stack, or in an island or hole that only one of the two planes has.
        """
        ratios, neighbours = np.full(len(xy), np.nan), planes + 2 * side - 1
        is_exposed = self._is_connected[planes + side] & ~self._index.contains(neighbours, xy)
        if not is_exposed.any():
            return ratios
        planes, neighbours, xy = planes[is_exposed], neighbours[is_exposed], xy[is_exposed]
        keys = np.column_stack([np.tile(xy, (2, 1)), PLANE_KEY_STRIDE_MM * np.r_[planes, neighbours]])
        distances, nearest = self._outline_tree.query(keys)
        paths = self._outline_tree.data[nearest, :2] - keys[:, :2]
        # The path to either outline must not cross the other one.
        other_planes = np.r_[neighbours, planes]
        is_between = np.ones(len(xy), bool)
        for fraction in _PATH_FRACTIONS:
            is_inside = self._index.contains(other_planes, keys[:, :2] + fraction * paths)
            is_between &= ~is_inside[: len(xy)] & is_inside[len(xy) :]
        inner, outer = distances.reshape(2, -1)
        ratios[is_exposed] = np.where(is_between, inner / (inner + outer).clip(1e-30), np.nan)
        return ratios


def _build_rank_table(planes: Array, ratios: Array, plane_count: int) -> tuple[Array, Array]:
    """Each plane's empirical distribution function of `ratios`, keyed by 2 * plane + ratio."""
    planes, ratios = planes[~np.isnan(ratios)], ratios[~np.isnan(ratios)]
    counts = np.bincount(planes, minlength=plane_count)
    ranks = (np.arange(len(planes)) - (np.cumsum(counts) - counts)[planes] + 0.5) / counts[planes]
    limits = np.arange(2 * plane_count)
    keys = np.r_[limits, np.sort(2 * planes + ratios)]
    order = np.argsort(keys, kind="stable")
    return keys[order], np.r_[limits % 2, ranks][order]


type Solid = VoxelSolid | ContourSolid


def create_solid(mask: Volume) -> Solid:
    """The most exact solid that `mask` describes."""
    return ContourSolid(mask) if isinstance(mask, ContourMask) else VoxelSolid(mask)
