"""Trilinear and nearest-neighbour interpolation of volumes and displacement fields."""

import numpy as np

from lungreg.core.grid import Array, Grid
from lungreg.core.volume import Volume

from .compilation import HALF, ZERO, inlined, kernel
from .simd import SIMD_WIDTH, SimdVector, gather_pairs, load_simd, prefetch, store_simd
from .thread_pool import run_parallel

_NAN = np.float32(np.nan)
_PREFETCH_ROWS = np.uint64(3)  # the hardware prefetcher cannot predict the addresses along a deformed row

type Vector = tuple[np.float32, np.float32, np.float32]
type FlatVolume = tuple[Array, np.uint64, np.uint64, np.uint64, int, int, int]


@inlined
def flatten_volume(array: Array) -> FlatVolume:
    """Return an array [z, y, x, component] as flat values, its x, y and z strides, and its x, y and z sizes."""
    depth, height, width, components = array.shape
    return (
        array.reshape(array.size),
        np.uint64(components if width > 1 else 0),
        np.uint64(components * width if height > 1 else 0),
        np.uint64(components * width * height if depth > 1 else 0),
        width,
        height,
        depth,
    )


@inlined
def _locate(position: np.float32, length: int) -> tuple[np.int32, np.float32]:
    """Return the index of the voxel before `position`, clamped to the axis, and the weight of the next voxel."""
    last, last_cell = np.float32(length - 1), np.float32(max(length - 2, 0))
    position = position if position > ZERO else ZERO
    position = position if position < last else last
    low = np.int32(position if position < last_cell else last_cell)
    return low, position - np.float32(low)


@inlined
def _blend(low: np.float32, high: np.float32, weight: np.float32) -> np.float32:
    return low + weight * (high - low)


@inlined
def _blend_cell(volume: FlatVolume, index: np.uint64, fx: np.float32, fy: np.float32, fz: np.float32) -> np.float32:
    flat, dx, dy, dz = volume[:4]
    upper = index + dz
    below = _blend(_blend(flat[index], flat[index + dx], fx), _blend(flat[index + dy], flat[index + dy + dx], fx), fy)
    above = _blend(_blend(flat[upper], flat[upper + dx], fx), _blend(flat[upper + dy], flat[upper + dy + dx], fx), fy)
    return _blend(below, above, fz)


@inlined
def _locate_cell(
    volume: FlatVolume, x: np.float32, y: np.float32, z: np.float32
) -> tuple[np.uint64, np.float32, np.float32, np.float32]:
    (i, fx), (j, fy), (k, fz) = (_locate(x, volume[4]), _locate(y, volume[5]), _locate(z, volume[6]))
    return (np.uint64(i) * volume[1] + np.uint64(j) * volume[2] + np.uint64(k) * volume[3], fx, fy, fz)


@inlined
def interpolate_component(volume: FlatVolume, x: np.float32, y: np.float32, z: np.float32, c: int) -> np.float32:
    """Return component `c` at a continuous index. Beyond the border the outermost values repeat."""
    index, fx, fy, fz = _locate_cell(volume, x, y, z)
    return _blend_cell(volume, index + np.uint64(c), fx, fy, fz)


@inlined
def interpolate_with_gradient(
    volume: FlatVolume, x: np.float32, y: np.float32, z: np.float32, c: int
) -> tuple[np.float32, np.float32, np.float32, np.float32]:
    """Return component `c` at a continuous index, and its derivatives per voxel along x, y and z."""
    index, fx, fy, fz = _locate_cell(volume, x, y, z)
    index, one = index + np.uint64(c), np.float32(1)
    return (
        _blend_cell(volume, index, fx, fy, fz),
        _blend_cell(volume, index, one, fy, fz) - _blend_cell(volume, index, ZERO, fy, fz),
        _blend_cell(volume, index, fx, one, fz) - _blend_cell(volume, index, fx, ZERO, fz),
        _blend_cell(volume, index, fx, fy, one) - _blend_cell(volume, index, fx, fy, ZERO),
    )


@inlined
def _blend_plane(
    volume: FlatVolume, z_offset: np.uint64, cells: Array, i: int, fx: SimdVector, fy: SimdVector
) -> SimdVector:
    flat, dy = volume[0], volume[2]
    prefetch(flat, cells[i] + z_offset + _PREFETCH_ROWS * dy)
    front, back = gather_pairs(flat, z_offset, cells, i), gather_pairs(flat, z_offset + dy, cells, i)
    return _blend(_blend(front[0], front[1], fx), _blend(back[0], back[1], fx), fy)


@kernel
def interpolate_row(volume: FlatVolume, indices: Array, cells: Array, out: Array) -> None:
    """Write the values at `indices` [3, n] to `out` [n]; NaN outside the volume.

    `indices` and the uint64 buffer `cells` [n] are overwritten. The two passes are vectorised differently.
    """
    xs, ys, zs = indices[0], indices[1], indices[2]
    right, back, top = (np.float32(volume[4]) - HALF, np.float32(volume[5]) - HALF, np.float32(volume[6]) - HALF)
    for i in range(len(out)):
        x, y, z = xs[i], ys[i], zs[i]
        inside = (x >= -HALF) & (y >= -HALF) & (z >= -HALF) & (x <= right) & (y <= back) & (z <= top)
        cells[i], fx, ys[i], zs[i] = _locate_cell(volume, x, y, z)
        xs[i] = fx if inside else _NAN
    if len(out) < SIMD_WIDTH or volume[1] != 1:
        for i in range(len(out)):
            out[i] = _blend_cell(volume, cells[i], xs[i], ys[i], zs[i])
        return
    for block in range(0, len(out), SIMD_WIDTH):
        i = min(block, len(out) - SIMD_WIDTH)
        fx_vector, fy_vector = load_simd(xs, i), load_simd(ys, i)
        below = _blend_plane(volume, np.uint64(0), cells, i, fx_vector, fy_vector)
        above = _blend_plane(volume, volume[3], cells, i, fx_vector, fy_vector)
        store_simd(out, i, _blend(below, above, load_simd(zs, i)))


@inlined
def apply_affine(matrix: Array, x: np.float32, y: np.float32, z: np.float32) -> Vector:
    """Return a point transformed by a 4 x 4 matrix."""
    return (
        matrix[0, 0] * x + matrix[0, 1] * y + matrix[0, 2] * z + matrix[0, 3],
        matrix[1, 0] * x + matrix[1, 1] * y + matrix[1, 2] * z + matrix[1, 3],
        matrix[2, 0] * x + matrix[2, 1] * y + matrix[2, 2] * z + matrix[2, 3],
    )


def as_component_array(array: Array) -> Array:
    """Return the array in the kernels' layout: contiguous, writable float32 [z, y, x, component]."""
    return np.require(array, np.float32, ["C", "W"]).reshape(*array.shape[:3], -1)


def as_float32(array: Array) -> Array:
    """Return the array as contiguous float32, without a copy if possible."""
    return np.ascontiguousarray(array, np.float32)


@kernel
def _transform_vectors(start: int, stop: int, vectors: Array, matrix: Array, out: Array) -> None:
    (xx, xy, xz), (yx, yy, yz), (zx, zy, zz) = matrix[0], matrix[1], matrix[2]
    for i in range(np.uint64(start), np.uint64(stop)):
        x, y, z = vectors[i, 0], vectors[i, 1], vectors[i, 2]
        out[i, 0] = xx * x + xy * y + xz * z
        out[i, 1] = yx * x + yy * y + yz * z
        out[i, 2] = zx * x + zy * y + zz * z


def transform_vectors(vectors: Array, matrix: Array) -> Array:
    """Multiply vectors (..., 3) by a 3 x 3 matrix, in float32. BLAS is slower, and would start more threads."""
    flat = np.require(vectors, np.float32, ["C", "W"]).reshape(-1, 3)
    out = np.empty_like(flat)
    run_parallel(_transform_vectors, len(flat), len(flat) // 8, flat, np.array(matrix, np.float32, order="C"), out)
    return out.reshape(vectors.shape)


@kernel
def _sample_points(start: int, stop: int, array: Array, to_index: Array, points: Array, out: Array) -> None:
    volume = flatten_volume(array)
    for i in range(start, stop):
        x, y, z = apply_affine(to_index, points[i, 0], points[i, 1], points[i, 2])
        for c in range(out.shape[1]):
            out[i, c] = interpolate_component(volume, x, y, z, c)


def sample(volume: Volume, points: Array) -> Array:
    """Return float32 values or vectors at LPS points (..., 3). Beyond the border the outermost values repeat."""
    if volume.array.dtype != np.float32 and points.size > 3:  # convert only what is read
        indices = volume.grid.index(points.reshape(-1, 3))
        ends = np.array([indices.min(axis=0) - 1, indices.max(axis=0) + 1])
        volume = volume.crop_to_points(volume.grid.to_physical(ends.clip(0, np.array(volume.grid.size) - 1)))
    array, flat = as_component_array(volume.array), as_float32(points).reshape(-1, 3)
    out = np.empty((len(flat), array.shape[3]), np.float32)
    run_parallel(_sample_points, len(flat), out.size, array, as_float32(volume.grid.to_index), flat, out)
    return out.reshape(points.shape[:-1] + volume.array.shape[3:])


@inlined
def _find_true_span(row: Array) -> tuple[np.uint64, np.uint64]:
    """Return the start and stop of the smallest slice of `row` that contains every true value."""
    first, last = 0, len(row)
    while first < last and not row[np.uint64(first)]:
        first += 1
    while first < last and not row[np.uint64(last - 1)]:
        last -= 1
    return np.uint64(first), np.uint64(last)


@inlined
def _expand_layer(layer: Array, columns: Array, weights: Array, out: Array) -> None:
    """Interpolate a field's layer [y, x, 3] along x into `out` [y + 1, 3, x], repeating its last row."""
    step = np.uint64(layer.shape[1] > 1)
    for row in range(len(out)):
        line, plane = layer[min(row, len(layer) - 1)], out[row]
        for x in range(len(columns)):
            for c in range(3):
                plane[c, x] = _blend(line[columns[x], c], line[columns[x] + step, c], weights[x])


@kernel
def _warp_slices(
    start: int, stop: int, source: Array, to_source: Array, shifts: Array, to_field: Array, mask: Array, out: Array
) -> None:
    """`shifts` are in source voxels, on a grid parallel to `out`, so they are interpolated separably."""
    height, width = out.shape[1:]
    volume, (layers, lines, nodes, _) = flatten_volume(source), shifts.shape
    # Two layers of the field, expanded to the width of `out`, and the slice interpolated between them.
    planes, cached = np.empty((2, lines + 1, 3, width), np.float32), np.full(2, -1)
    rows = np.empty((lines + 1, 3, width), np.float32)
    indices, cells = np.empty((3, width), np.float32), np.empty(width, np.uint64)
    columns, weights = np.empty(width, np.uint64), np.empty(width, np.float32)
    for x in range(width):
        columns[x], weights[x] = _locate(to_field[0, 0] * np.float32(x) + to_field[0, 3], nodes)
    for z in range(start, stop):
        low, fz = _locate(to_field[2, 2] * np.float32(z) + to_field[2, 3], layers)
        for layer in range(low, low + 2):
            if cached[layer % 2] != layer:
                cached[layer % 2] = layer
                _expand_layer(shifts[min(layer, layers - 1)], columns, weights, planes[layer % 2])
        for row in range(lines + 1):
            for c in range(3):
                origin, step = to_source[c, 2] * np.float32(z) + to_source[c, 3], to_source[c, 0]
                below, above = planes[low % 2, row, c], planes[(low + 1) % 2, row, c]
                for x in range(width):
                    rows[row, c, x] = origin + step * np.float32(np.int32(x)) + _blend(below[x], above[x], fz)
        for y in range(height):
            first, last = _find_true_span(mask[z, y])
            out[z, y, :first] = _NAN
            out[z, y, last:] = _NAN
            before, fy = _locate(to_field[1, 1] * np.float32(y) + to_field[1, 3], lines)
            for c in range(3):
                y_term = to_source[c, 1] * np.float32(y)
                for x in range(first, last):
                    position = _blend(rows[before, c, x], rows[before + 1, c, x], fy) + y_term
                    indices[c, x - first] = position if mask[z, y, x] else _NAN
            interpolate_row(volume, indices, cells, out[z, y, first:last])


def warp(
    source: Volume, grid: Grid, field: Volume | None = None, mask: Array | None = None, out: Array | None = None
) -> Volume:
    """Return the scalar `source` at x + field(x) for each voxel x of `grid`; NaN outside `source`.

    Parameters
    ----------
    field
        Displacements in mm, on a grid parallel to `grid`. For an affine transform, transform the source's grid instead.
    mask
        Boolean, of the grid's shape: the voxels to compute. The others are NaN.
    out
        A float32 array of the grid's shape that receives the values.
    """
    if field is None:
        field = Volume(np.zeros((1, 1, 1, 3), np.float32), Grid((1, 1, 1), grid.to_world))
    if out is None:
        out = np.empty(grid.shape, np.float32)
    mask = np.ones(grid.shape, bool) if mask is None else np.require(mask, bool, ["C", "W"])
    to_source, to_field = (as_float32(volume.grid.to_index @ grid.to_world) for volume in (source, field))
    array, shifts = as_component_array(source.array), transform_vectors(field.array, source.grid.to_index[:3, :3])
    run_parallel(_warp_slices, len(out), out.size, array, to_source, shifts, to_field, mask, out)
    return Volume(out, grid)


def sample_nearest(volume: Volume, points: Array) -> Array:
    """Return the value of the voxel that contains each LPS point (..., 3); 0 outside the volume."""
    indices = np.floor(volume.grid.index(points) + 0.5).astype(np.int32)
    inside = ((indices >= 0) & (indices < volume.grid.size)).all(axis=-1)
    indices[~inside] = 0
    return np.asarray(volume.array[indices[..., 2], indices[..., 1], indices[..., 0]] * inside)
