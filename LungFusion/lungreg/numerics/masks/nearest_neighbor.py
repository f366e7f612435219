"""Exact distances to the nearest of many points or triangles, without a distance map."""

import numpy as np

from lungreg.core.grid import Array
from lungreg.numerics.compilation import inlined, kernel
from lungreg.numerics.fields import compute_cross_product, subtract_vectors
from lungreg.numerics.interpolation import Vector, as_float32
from lungreg.numerics.thread_pool import run_parallel

_INFINITY, _TINY, _ZERO = np.float32(1e30), np.float32(1e-20), np.float32(0)
_CELLS_PER_ROOT = 6  # cells per square root of the site count; balances selecting cells against searching them
_MAX_CELLS = 40  # per axis, so that a cell's key fits 16 bits and sorts in linear time

type SpatialCells = tuple[Array, Array, Array, Array]  # points [3, n]; each cell's start, low and high corner


@inlined
def _compute_dot(a: Vector, b: Vector) -> np.float32:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@inlined
def _measure_triangle(point: Array, corners: Array) -> np.float32:
    """Return the squared distance to a triangle: to its plane if the point projects into it, else to an edge."""
    normal = compute_cross_product(subtract_vectors(corners[1], corners[0]), subtract_vectors(corners[2], corners[0]))
    minimum, is_above = _INFINITY, True
    for i in range(3):
        edge, offset = subtract_vectors(corners[(i + 1) % 3], corners[i]), subtract_vectors(point, corners[i])
        is_above &= bool(_compute_dot(compute_cross_product(edge, offset), normal) > 0)
        t = min(max(_compute_dot(edge, offset) / (_compute_dot(edge, edge) + _TINY), _ZERO), np.float32(1))
        gap = offset[0] - t * edge[0], offset[1] - t * edge[1], offset[2] - t * edge[2]
        minimum = min(minimum, _compute_dot(gap, gap))
    if is_above:
        return min(
            minimum, _compute_dot(subtract_vectors(point, corners[0]), normal) ** 2 / _compute_dot(normal, normal)
        )
    return minimum


@inlined
def _measure_boxes(
    low: Vector, high: Vector, lows: Array, highs: Array, first: np.uint64, mm: Vector, out: Array
) -> None:
    """Write the squared distances from one box, or point, to the boxes from index `first` on."""
    for i in range(np.uint64(len(out))):
        index = first + i
        x = max(lows[0, index] - high[0], low[0] - highs[0, index], _ZERO) * mm[0]
        y = max(lows[1, index] - high[1], low[1] - highs[1, index], _ZERO) * mm[1]
        z = max(lows[2, index] - high[2], low[2] - highs[2, index], _ZERO) * mm[2]
        out[i] = x * x + y * y + z * z


@inlined
def _get_column(rows: Array, i: int) -> Vector:
    return rows[0, i], rows[1, i], rows[2, i]


@inlined
def _measure_site(point: Vector, sites: Array, i: int, mm: Vector) -> np.float32:
    x, y = (sites[0, i] - point[0]) * mm[0], (sites[1, i] - point[1]) * mm[1]
    z = (sites[2, i] - point[2]) * mm[2]
    return x * x + y * y + z * z


@inlined
def _discard_distant_cells(bests: Array, ranks: Array, pending: Array, count: np.uint64) -> np.uint64:
    """Keep, of the first `count` cells, those nearer than the largest of `bests`, and return their number."""
    worst, kept = np.int32(0), np.uint64(0)
    for q in range(np.uint64(len(bests))):
        worst = max(worst, np.float32(bests[q]).view(np.int32))
    for i in range(count):
        if ranks[i] < worst:
            ranks[kept], pending[kept] = ranks[i], pending[i]
            kept += np.uint64(1)
    return kept


@kernel
def _search(
    start: int, stop: int, queries: SpatialCells, sites: SpatialCells, mm: Vector, faces: SpatialCells, out: Array
) -> None:
    """Write the squared distances for each cell of `queries`, visiting the cells of `sites` nearest first.

    `faces` holds the triangles whose centres the sites are, if any, each with its bounding box.
    """
    count, corners = len(sites[1]) - 1, faces[0]
    gaps, pending = np.empty(count, np.float32), np.empty(count, np.uint64)
    ranks, position = gaps.view(np.int32), np.empty(3, np.float32)
    to_cell, to_faces = np.empty(len(out), np.float32), np.empty(len(corners), np.float32)
    for group in range(np.uint64(start), np.uint64(stop)):
        begin, end = queries[1][group], queries[1][group + np.uint64(1)]
        bests, bounds = out[begin:end], to_cell[: end - begin]
        low, high = _get_column(queries[2], group), _get_column(queries[3], group)
        _measure_boxes(low, high, sites[2], sites[3], np.uint64(0), mm, gaps)
        for cell in range(np.uint64(count)):
            pending[cell] = cell
        remaining = np.uint64(count)
        while remaining:
            # Non-negative floats keep their order as integers, whose minimum is vectorised.
            minimum = np.int64(ranks[0]) << 32
            for i in range(remaining):
                minimum = min(minimum, np.int64(ranks[i]) << 32 | np.int64(i))
            nearest = minimum & 0xFFFFFFFF
            cell, gaps[nearest] = pending[nearest], _INFINITY
            first, last = sites[1][cell], sites[1][cell + np.uint64(1)]
            low, high = _get_column(sites[2], cell), _get_column(sites[3], cell)
            _measure_boxes(low, high, queries[0], queries[0], begin, mm, bounds)
            for q in range(end - begin):
                if bounds[q] < bests[q]:
                    point, rank = _get_column(queries[0], begin + q), np.float32(bests[q]).view(np.int32)
                    for site in range(first, last):
                        square = np.float32(_measure_site(point, sites[0], site, mm))
                        rank = min(rank, square.view(np.int32))
                    best = np.int32(rank).view(np.float32)
                    if len(corners):
                        position[0], position[1], position[2] = point
                        _measure_boxes(point, point, faces[2], faces[3], first, mm, to_faces[: last - first])
                        for i in range(last - first):
                            if to_faces[i] < best:
                                best = min(best, _measure_triangle(position, corners[first + i]))
                    bests[q] = best
            remaining = _discard_distant_cells(bests, ranks, pending, remaining)


def _sort_into_cells(points: Array, side: Array) -> tuple[Array, Array, Array]:
    """Return the points as [3, n] sorted by cell, the start of each cell, and the sorting permutation."""
    rows = as_float32(points.T)
    rows_from_corner = rows - rows.min(axis=1, keepdims=True)
    side = np.maximum(side, rows_from_corner.max(axis=1) / (_MAX_CELLS - 1))
    x, y, z = (rows_from_corner / as_float32(side)[:, None]).astype(np.uint16)
    keys = (z * _MAX_CELLS + y) * _MAX_CELLS + x
    order, counts = np.argsort(keys, kind="stable"), np.bincount(keys)
    return rows.take(order, axis=1), np.append(0, counts[counts > 0].cumsum()), order


def _build_cells(rows: Array, starts: Array, lows: Array, highs: Array) -> SpatialCells:
    low, high = (np.minimum.reduceat(lows, starts[:-1], 1), np.maximum.reduceat(highs, starts[:-1], 1))
    return rows, starts.astype(np.uint64), as_float32(low), as_float32(high)


class NearestNeighborIndex:
    """A spatial index of `sites`: points (n, 3) in units of `spacing_mm`, or triangles (n, 3, 3) in mm."""

    def __init__(self, sites: Array, spacing_mm: Array | None = None) -> None:
        spacing = np.ones(3) if spacing_mm is None else spacing_mm
        corners = as_float32(sites) if sites.ndim == 3 else None
        centres = sites if corners is None else (corners[:, 0] + corners[:, 1] + corners[:, 2]) / 3
        extent = np.array([np.ptp(along) for along in centres.T]) * spacing + spacing
        face_mm2 = 2 * extent @ np.roll(extent, 1)
        self._side = np.sqrt(face_mm2 / (_CELLS_PER_ROOT * np.sqrt(len(sites)))) / spacing
        self._mm = tuple(as_float32(spacing))
        rows, starts, order = _sort_into_cells(centres, self._side)
        if corners is None:
            corners, lows, highs = np.empty((0, 3, 3), np.float32), rows, rows
        else:
            corners = corners.take(order, axis=0)
            vertices = as_float32(corners.transpose(1, 2, 0))
            lows, highs = vertices.min(axis=0), vertices.max(axis=0)
        self._sites = _build_cells(rows, starts, lows, highs)
        self._faces = corners, self._sites[1], lows, highs

    def query_distances(self, points: Array) -> Array:
        """Return the distance in mm to the nearest site for `points` (n, 3) in the sites' units; n must be positive."""
        rows, starts, order = _sort_into_cells(points, self._side)
        squares, distances = np.full(len(points), _INFINITY), np.empty(len(points), np.float32)
        arguments = _build_cells(rows, starts, rows, rows), self._sites, self._mm, self._faces, squares
        run_parallel(_search, len(starts) - 1, 20 * len(points), *arguments)
        distances[order] = np.sqrt(squares)
        return distances
