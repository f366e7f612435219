"""Contour propagation, one structure at a time, so that names, colours and overlaps are preserved.

A mask is warped in blocks, of which only those that intersect its surface are interpolated.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lungreg.core.grid import Array, Grid, build_affine
from lungreg.core.structures.structure import MaskBoxes, Structure, are_grids_aligned, resample_mask
from lungreg.core.volume import Volume, compute_bounding_box
from lungreg.numerics.compilation import inlined, kernel
from lungreg.numerics.interpolation import apply_affine, as_float32, flatten_volume, sample_nearest, transform_vectors
from lungreg.numerics.mapping import Mapping
from lungreg.numerics.thread_pool import map_parallel, run_parallel

_PROBE_MM = 8.0
_SAMPLE_COUNT = 200
_FIRST_VOXEL, _EMPTY_MASK = (slice(0, 1),) * 3, np.zeros((1, 1, 1), bool)

_SIDE = 8  # of a block of the result, in voxels
_CELL = 4  # the side of a cell of the mask: its rows are the bytes of a uint32
_EMPTY, _FULL, _MIXED = 1, 2, 3

type BlockGeometry = tuple[Array, Array, Array]  # output to mask index; shifts in mask voxels; output to field index


class StructurePropagator:
    """Resamples masks onto `grid`. `mapping` takes points of `grid` to the masks' space."""

    def __init__(self, mapping: Mapping, grid: Grid) -> None:
        self.mapping, self.grid = mapping, grid
        self._steps = np.maximum(_PROBE_MM // grid.spacing, 1).astype(int)[::-1]
        probes = grid.crop(tuple(slice(None, None, int(step)) for step in self._steps))
        self._radius_mm = 1.5 * probes.spacing.max()
        self._moved_probes = mapping.move(probes.get_points())
        coordinates = np.ascontiguousarray(np.moveaxis(self._moved_probes, -1, 0))
        self._layers = [(coordinates.min(o).T, coordinates.max(o).T) for o in ((2, 3), (1, 3), (1, 2))]

    def _find_target_box(self, source: Grid) -> Grid:
        """Return the part of the grid that maps near `source`, estimated from sparse probe points."""
        radius = self._radius_mm / source.spacing + 2
        corners = Grid.from_centre(source.size + 2 * np.ceil(radius), source.axes, source.centre).corners
        lower, upper = corners.min(axis=0), corners.max(axis=0)
        layers = np.ix_(*(((low < upper) & (high > lower)).all(axis=1) for low, high in self._layers))
        indices = source.index(self._moved_probes[layers])
        near = ((indices > -radius) & (indices < source.size + radius - 1)).all(axis=-1)
        if not near.any():
            return self.grid.crop(_FIRST_VOXEL)
        ranges = [layer.ravel()[side] for layer, side in zip(layers, compute_bounding_box(near), strict=True)]
        box = (slice(max(r[0] - 1, 0) * n, (r[-1] + 2) * n) for r, n in zip(ranges, self._steps, strict=True))
        return self.grid.crop(tuple(box))

    def compute_partial_volume(self, mask: Volume, spacing_mm: Array) -> Volume:
        """Return the warped mask's occupancy, 0 to 1, in voxels of `spacing_mm` around it."""
        coarser, box = self.grid.with_spacing(spacing_mm), self._find_target_box(mask.grid)
        box = coarser.crop_to_points(box.corners)
        occupancy = self.mapping.resample(mask.pad(1), box if box.voxel_count else coarser.crop(_FIRST_VOXEL))
        occupancy.array[np.isnan(occupancy.array)] = 0
        return occupancy

    def propagate(self, structure: Structure) -> Structure:
        """Return the structure with its mask warped and cropped; the mask is empty if it maps outside the grid."""
        mask, mapping = structure.mask, self.mapping
        is_identity = mapping.field is None and mapping.before is None and mapping.after is None
        if is_identity and are_grids_aligned(mask.grid, self.grid):
            warped = mask.crop_to_points(self.grid.corners)
            warped = warped if warped.array.size else Volume(_EMPTY_MASK, self.grid.crop(_FIRST_VOXEL))
        else:
            warped = _warp_mask(mask, mapping, self._find_target_box(mask.grid))
        return replace(structure, mask=Structure.from_mask("", warped).mask)


def _has_overlap(first: Volume, second: Volume) -> bool:
    near = first.crop_to_points(second.grid.corners)
    return bool((near.array & resample_mask(second, near.grid)).any())


def _sample_points(mask: Volume) -> Array:
    """Return the centres of a random sample of the mask's voxels."""
    indices = (np.random.default_rng(0).random((10 * _SAMPLE_COUNT, 3)) * mask.grid.size).astype(int)
    inside = indices[mask.array[tuple(indices.T[::-1])] != 0]
    return mask.grid.to_physical(inside[:_SAMPLE_COUNT])


def propagate_structures(structures: Sequence[Structure], mapping: Mapping, grid: Grid) -> list[Structure]:
    """Return the structures warped onto `grid`. `mapping` takes points of `grid` to the structures' space.

    Disjoint structures stay disjoint: a voxel that two would share goes to the smaller.
    """
    results = map_parallel(StructurePropagator(mapping, grid).propagate, structures)
    if len(results) < 2:
        return results
    by_size = np.argsort([structure.volume_ml for structure in structures], kind="stable")
    sources, targets = ([side[i].mask for i in by_size] for side in (structures, results))
    boxes = MaskBoxes(targets, grid)
    samples = [_sample_points(mask) for mask in sources]
    points = np.concatenate(samples)
    owners = np.repeat(np.arange(len(sources)), list(map(len, samples)))
    for large in range(1, len(sources)):
        candidates = np.zeros(len(sources), bool)
        candidates[boxes.find_earlier_overlaps(large)] = True
        # A few sample points identify the structures that lay inside it, as organs do in the body.
        is_tested = candidates[owners]
        candidates[owners[is_tested][sample_nearest(sources[large], points[is_tested]) != 0]] = False
        for small in np.flatnonzero(candidates).tolist():
            small_mask, large_mask = boxes.get_overlap_views(small, large)
            if (overlap := large_mask & small_mask).any() and not _has_overlap(sources[small], sources[large]):
                large_mask ^= overlap
    return results


@inlined
def _locate_node(to_field: Array, axis: int, index: int, length: int) -> tuple[int, int, np.float32]:
    """Return the field nodes before and after a voxel, and the weight of the second."""
    position = to_field[axis, axis] * np.float32(index) + to_field[axis, 3]
    position = min(max(position, np.float32(0)), np.float32(length - 1))
    return int(position), min(int(position) + 1, length - 1), position - np.float32(int(position))


@inlined
def _get_node_range(to_field: Array, axis: int, block: int, length: int) -> tuple[int, int]:
    first = _locate_node(to_field, axis, _SIDE * block, length)[0]
    return first, _locate_node(to_field, axis, _SIDE * block + _SIDE - 1, length)[1] + 1


@kernel
def _classify_blocks(start: int, stop: int, cells: Array, geometry: BlockGeometry, states: Array) -> None:
    """Mark each block empty, full or mixed, from the mask cells that its extreme shifts can reach."""
    to_mask, shifts, to_field = geometry
    spans = np.empty((3, 2), np.int64)
    for z in range(start, stop):
        z0, z1 = _get_node_range(to_field, 2, z, shifts.shape[0])
        for y in range(states.shape[1]):
            y0, y1 = _get_node_range(to_field, 1, y, shifts.shape[1])
            for x in range(states.shape[2]):
                x0, x1 = _get_node_range(to_field, 0, x, shifts.shape[2])
                half, side = np.float32((_SIDE - 1) / 2), np.float32(_SIDE)
                middle = apply_affine(to_mask, side * x + half, side * y + half, side * z + half)
                for c in range(3):
                    low = high = shifts[z0, y0, x0, c]
                    for k in range(z0, z1):
                        for j in range(y0, y1):
                            for i in range(x0, x1):
                                shift = shifts[k, j, i, c]
                                low, high = min(low, shift), max(high, shift)
                    radius = half * (abs(to_mask[c, 0]) + abs(to_mask[c, 1]) + abs(to_mask[c, 2]))
                    last = cells.shape[2 - c] - 1
                    spans[c, 0] = min(max((middle[c] - radius + low) / _CELL, 0), last)
                    spans[c, 1] = min(max((middle[c] + radius + high + 1) / _CELL, 0), last) + 1
                state = 0
                for k in range(spans[2, 0], spans[2, 1]):
                    for j in range(spans[1, 0], spans[1, 1]):
                        for i in range(spans[0, 0], spans[0, 1]):
                            state |= cells[k, j, i]
                states[z, y, x] = state


@inlined
def _expand_along_x(geometry: BlockGeometry, bx: int, ys: tuple[int, int], zs: tuple[int, int], out: Array) -> None:
    """Interpolate the node rows in the ranges `ys` and `zs` at the voxels of block column `bx`."""
    to_mask, shifts, to_field = geometry
    for x in range(_SIDE):
        a, b, weight = _locate_node(to_field, 0, _SIDE * bx + x, shifts.shape[2])
        for k in range(*zs):
            for j in range(*ys):
                for c in range(3):
                    shift = shifts[k, j, a, c]
                    shift += weight * (shifts[k, j, b, c] - shift)
                    out[k - zs[0], j - ys[0], c, x] = shift + to_mask[c, 0] * (_SIDE * bx + x)


@kernel
def _interpolate_blocks(
    start: int, stop: int, values: Array, geometry: BlockGeometry, blocks: Array, out: Array
) -> None:
    """Write the occupancy of `blocks` to `out` [block, z, y * x]. The field is interpolated separably."""
    to_mask, shifts, to_field = geometry
    flat, _, dy, dz, width, height, depth = flatten_volume(values)
    ends = np.float32(width - 2), np.float32(height - 2), np.float32(depth - 2)
    lines = np.empty((shifts.shape[0], shifts.shape[1], 3, _SIDE), np.float32)
    plane = np.empty((shifts.shape[0], 3, _SIDE**2), np.float32)
    weights, offsets = np.empty((3, _SIDE**2), np.float32), np.empty(_SIDE**2, np.uint64)
    floors = np.empty((3, _SIDE**2), np.uint32)
    for block in range(start, stop):
        bz, by, bx = blocks[block, 0], blocks[block, 1], blocks[block, 2]
        z0, z1 = _get_node_range(to_field, 2, bz, shifts.shape[0])
        y0, y1 = _get_node_range(to_field, 1, by, shifts.shape[1])
        _expand_along_x(geometry, bx, (y0, y1), (z0, z1), lines)
        for y in range(_SIDE):
            a, b, weight = _locate_node(to_field, 1, _SIDE * by + y, shifts.shape[1])
            for k in range(z1 - z0):
                for c in range(3):
                    term = to_mask[c, 1] * np.float32(_SIDE * by + y) + to_mask[c, 3]
                    for x in range(_SIDE):
                        low = lines[k, a - y0, c, x]
                        low += weight * (lines[k, b - y0, c, x] - low)
                        plane[k, c, _SIDE * y + x] = low + term
        for z in range(_SIDE):
            a, b, weight = _locate_node(to_field, 2, _SIDE * bz + z, shifts.shape[0])
            for c in range(3):
                below, above, end = plane[a - z0, c], plane[b - z0, c], ends[c]
                term = to_mask[c, 2] * np.float32(_SIDE * bz + z)
                for i in range(len(offsets)):
                    position = below[i] + weight * (above[i] - below[i]) + term
                    position = position if position > np.float32(0) else np.float32(0)
                    position = position if position < end else end
                    floors[c, i] = np.int32(position)
                    weights[c, i] = position - np.float32(np.int32(position))
            for i in range(len(offsets)):
                offsets[i] = floors[0, i] + dy * floors[1, i] + dz * floors[2, i]
            for i in range(len(offsets)):
                p, q, one = offsets[i], offsets[i] + dz, np.uint64(1)
                left = flat[p], flat[p + dy], flat[q], flat[q + dy]
                right = flat[p + one], flat[p + dy + one], flat[q + one], flat[q + dy + one]
                value = np.float32(left[0])
                total = left[0] + left[1] + left[2] + left[3]
                if (total + right[0] + right[1] + right[2] + right[3]) & 7:  # the eight corners differ
                    fx, fy, fz = weights[0, i], weights[1, i], weights[2, i]
                    value = _blend(
                        _blend(_blend(left[0], right[0], fx), _blend(left[1], right[1], fx), fy),
                        _blend(_blend(left[2], right[2], fx), _blend(left[3], right[3], fx), fy),
                        fz,
                    )
                out[block, z, i] = value


@inlined
def _blend(low: np.float32, high: np.float32, weight: np.float32) -> np.float32:
    return np.float32(low) + weight * (np.float32(high) - np.float32(low))


def _split_into_cells(mask: Volume) -> tuple[Volume, Array]:
    """Return the mask as bytes with a border of empty cells, and the state of each cell."""
    counts = -(-np.array(mask.array.shape) // _CELL) + 2
    values = np.zeros(counts * _CELL, bool)
    values[tuple(slice(_CELL, _CELL + n) for n in mask.array.shape)] = mask.array
    rows = values.view(np.uint32).reshape(counts[0], _CELL, counts[1], _CELL, counts[2])
    any_set, all_set = (ufunc.reduce(ufunc.reduce(rows, 1), 2) for ufunc in (np.bitwise_or, np.bitwise_and))
    grid = Grid(values.shape[::-1], mask.grid.to_world @ build_affine(np.eye(3), -_CELL))
    states = (any_set != 0) * np.uint8(_FULL) + (all_set != 0x01010101) * np.uint8(_EMPTY)
    return Volume(values.view(np.uint8)[..., None], grid), states


def _build_geometry(source: Grid, mapping: Mapping, grid: Grid) -> BlockGeometry:
    to_mask = source.to_index if mapping.after is None else source.to_index @ mapping.after
    field_space = grid if mapping.before is None else grid.transform(mapping.before)
    field = Volume(np.zeros((1, 1, 1, 3), np.float32), field_space.crop((slice(1),) * 3))
    if mapping.field is not None:  # only the nodes that are read
        field = mapping.field.to_axis_aligned(field_space)
        ends = field.grid.index(field_space.corners).clip(0, np.subtract(field.grid.size, 1)).T[::-1]
        field = field.crop(tuple(slice(int(e.min()), int(e.max()) + 2) for e in ends))
    shifts = transform_vectors(field.array, to_mask[:3, :3])
    return (as_float32(to_mask @ field_space.to_world), shifts, as_float32(field.grid.to_index @ field_space.to_world))


def _warp_mask(mask: Volume, mapping: Mapping, grid: Grid) -> Volume:
    """Return the warped mask on the part of `grid` that contains it. `grid` must be parallel to the field's."""
    source, cells = _split_into_cells(mask)
    geometry = _build_geometry(source.grid, mapping, grid)
    states = np.empty(grid.downsample(_SIDE).shape, np.uint8)
    run_parallel(_classify_blocks, len(states), 50 * states.size, cells, geometry, states)
    mixed = np.argwhere(states == _MIXED).copy()
    occupancy = np.empty((len(mixed), _SIDE, _SIDE, _SIDE), np.float32)
    slices = occupancy.reshape(-1, _SIDE, _SIDE**2)
    run_parallel(_interpolate_blocks, len(mixed), occupancy.size, source.array, geometry, mixed, slices)
    for axis, length in enumerate(grid.shape):  # the last blocks extend beyond the grid
        np.moveaxis(occupancy, axis + 1, 1)[mixed[:, axis] == length // _SIDE, length % _SIDE :] = 0

    # Interpolation erodes corners and thin parts, so use the threshold that preserves the volume.
    partial = occupancy[(occupancy > 0) & (occupancy < 1)]
    count = round(float(partial.sum(dtype=np.float64)))
    level = np.partition(partial, -count)[-count] if count else 1

    box = compute_bounding_box(states != _EMPTY, margin=1) if states.max() > _EMPTY else (slice(0, 1),) * 3
    rows = np.where(states[box] == _FULL, np.uint64(0x0101010101010101), np.uint64(0))
    depth, height, width = rows.shape
    rows = np.broadcast_to(rows[:, None, :, None], (depth, _SIDE, height, _SIDE, width)).copy()
    z, y, x = (mixed - [side.start for side in box]).T
    rows[z, :, y, :, x] = (occupancy >= level).view(np.uint64)[..., 0]
    part = grid.crop(tuple(slice(_SIDE * side.start, _SIDE * side.stop) for side in box))
    inside = rows.reshape(depth * _SIDE, height * _SIDE, width).view(bool)
    return Volume(inside[tuple(map(slice, part.shape))], part)
