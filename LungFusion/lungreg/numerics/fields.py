"""Displacement fields in mm: Jacobian determinants, inversion and removal of folds."""

import numpy as np

from lungreg.core.grid import Array, Grid
from lungreg.core.volume import Volume, compute_bounding_box

from .compilation import HALF, ONE, inlined, kernel
from .filters import blur, resample_separable
from .interpolation import (
    FlatVolume,
    Vector,
    apply_affine,
    as_component_array,
    as_float32,
    flatten_volume,
    interpolate_component,
    interpolate_with_gradient,
    transform_vectors,
)
from .thread_pool import run_parallel

type NodeIndex = tuple[int, int, int]  # z, y, x
type Edges = tuple[tuple[Vector, Vector], tuple[Vector, Vector], tuple[Vector, Vector]]

_TOLERANCE_VOXELS = 2e-3  # of the inversion; near the resolution of float32 on a large grid

MIN_JACOBIAN = 0.1
_TARGET_JACOBIAN = 0.25
_MAX_STEP_VOXELS = 0.3
_SLAB_LAYERS = 6  # a correction reaches two layers beyond its slab
_PASS_COUNT, _CORRECTIONS_PER_NODE = 8, 6  # over all slabs, before the remaining folds are smoothed
_ACCEPTED_JACOBIAN = 1.05 * MIN_JACOBIAN  # with a margin for rounding


def compute_affine_field(matrix: Array, grid: Grid) -> Array:
    """Return the float32 displacements [z, y, x, 3] in mm that a 4 x 4 matrix gives the voxels of `grid`."""
    per_index = as_float32((matrix - np.eye(4)) @ grid.to_world)[:3]
    z, y, x = np.indices(grid.shape, np.float32, sparse=True)
    in_plane = (x[..., None] * per_index[:, 0] + y[..., None] * per_index[:, 1]).reshape(1, grid.size[1], -1)
    z_term = np.tile(z * per_index[:, 2] + per_index[:, 3], grid.size[0])  # whole rows add much faster
    return np.asarray((in_plane + z_term).reshape(*grid.shape, 3))


def compose_affine_with_field(matrix: Array, field: Volume, grid: Grid) -> Volume:
    """Return the displacements of x -> matrix(x + field(x)), in mm, on a `grid` parallel to the field's."""
    composed = compute_affine_field(matrix, grid)
    composed += resample_separable(field.with_values(transform_vectors(field.array, matrix[:3, :3])), grid).array
    return Volume(composed, grid)


@inlined
def compute_cross_product(a: Vector, b: Vector) -> Vector:
    """Return a x b, for kernels."""
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@inlined
def _compute_determinant(a: Vector, b: Vector, c: Vector) -> np.float32:
    normal = compute_cross_product(b, c)
    return a[0] * normal[0] + a[1] * normal[1] + a[2] * normal[2]


@inlined
def _compute_edge(field: Array, low: NodeIndex, high: NodeIndex, steps: Array, axis: int) -> Vector:
    """Return the deformed edge between two nodes. An edge beyond the border is not deformed."""
    z0, y0, x0 = np.uint64(max(low[0], 0)), np.uint64(max(low[1], 0)), np.uint64(max(low[2], 0))
    z1 = np.uint64(min(high[0], field.shape[0] - 1))
    y1 = np.uint64(min(high[1], field.shape[1] - 1))
    x1 = np.uint64(min(high[2], field.shape[2] - 1))
    return (
        steps[axis, 0] + field[z1, y1, x1, 0] - field[z0, y0, x0, 0],
        steps[axis, 1] + field[z1, y1, x1, 1] - field[z0, y0, x0, 1],
        steps[axis, 2] + field[z1, y1, x1, 2] - field[z0, y0, x0, 2],
    )


@inlined
def _compute_node_edges(field: Array, steps: Array, node: NodeIndex) -> Edges:
    """Return the incoming and the outgoing edge of `node` along x, y and z."""
    z, y, x = node
    return (
        (_compute_edge(field, (z, y, x - 1), node, steps, 0), _compute_edge(field, node, (z, y, x + 1), steps, 0)),
        (_compute_edge(field, (z, y - 1, x), node, steps, 1), _compute_edge(field, node, (z, y + 1, x), steps, 1)),
        (_compute_edge(field, (z - 1, y, x), node, steps, 2), _compute_edge(field, node, (z + 1, y, x), steps, 2)),
    )


@inlined
def _add_difference(step: Array, high: Array, low: Array, out: Array) -> None:
    for i in range(len(out)):
        out[i] = step[i] + high[i] - low[i]


@inlined
def _get_vector(rows: Array, row: int, x: int) -> Vector:
    return (rows[row, np.uint64(3 * x)], rows[row, np.uint64(3 * x + 1)], rows[row, np.uint64(3 * x + 2)])


@kernel
def _compute_corner_jacobians(
    start: int, stop: int, field: Array, steps: Array, scale: np.float32, minimum: Array, mean: Array
) -> None:
    """Reduce the determinants in the corners of the eight cells that meet at each node."""
    depth, height, width = field.shape[:3]
    rows = field.reshape(depth, height, width * 3)
    # [incoming x, outgoing x, incoming y, ...][x * component], so that whole rows are vectorised.
    edges, starts = np.empty((6, width * 3), np.float32), np.empty((3, width * 3), np.float32)
    for axis in range(3):
        for i in range(width * 3):
            starts[axis, i] = steps[axis, i % 3]
    for z in range(start, stop):
        for y in range(height):
            row = rows[z, y]
            edges[0, :3], edges[1, -3:] = steps[0], steps[0]
            _add_difference(starts[0], row[3:], row, edges[0, 3:])
            _add_difference(starts[0], row[3:], row, edges[1, :-3])
            _add_difference(starts[1], row, rows[z, max(y - 1, 0)], edges[2])
            _add_difference(starts[1], rows[z, min(y + 1, height - 1)], row, edges[3])
            _add_difference(starts[2], row, rows[max(z - 1, 0), y], edges[4])
            _add_difference(starts[2], rows[min(z + 1, depth - 1), y], row, edges[5])
            for x in range(width):
                lowest, total = np.float32(np.inf), np.float32(0)
                for i in range(2):
                    for j in range(2, 4):
                        for k in range(4, 6):
                            a, b, c = _get_vector(edges, i, x), _get_vector(edges, j, x), _get_vector(edges, k, x)
                            value = scale * _compute_determinant(a, b, c)
                            lowest, total = (value if value < lowest else lowest), total + value
                minimum[z, y, x], mean[z, y, x] = lowest, total / np.float32(8)


def _get_cell_edges(grid: Grid) -> tuple[Array, np.float32]:
    """Return the grid's three axis vectors as rows, and the reciprocal of their determinant."""
    return as_float32(grid.axes.T), np.float32(1 / np.linalg.det(grid.axes))


def compute_jacobians(field: Volume) -> tuple[Array, Array]:
    """Return the Jacobian determinants (moving volume / fixed volume) of a displacement field.

    Returns
    -------
    minimum, mean
        Arrays [z, y, x], over the eight cell corners at each node. The field folds where `minimum` is 0 or less. `mean`
        equals the determinant by central differences.
    """
    minimum, mean = np.empty((2, *field.grid.shape), np.float32)
    array = as_component_array(field.array)
    run_parallel(_compute_corner_jacobians, len(array), mean.size, array, *_get_cell_edges(field.grid), minimum, mean)
    return minimum, mean


@inlined
def _apply_field(field: FlatVolume, x: np.float32, y: np.float32, z: np.float32) -> Vector:
    return (
        x + interpolate_component(field, x, y, z, 0),
        y + interpolate_component(field, x, y, z, 1),
        z + interpolate_component(field, x, y, z, 2),
    )


@inlined
def subtract_vectors(a: Vector | Array, b: Vector | Array) -> Vector:
    """Return a - b, for kernels."""
    return a[0] - b[0], a[1] - b[1], a[2] - b[2]


@inlined
def _compute_l1_norm(a: Vector) -> np.float32:
    return abs(a[0]) + abs(a[1]) + abs(a[2])


@inlined
def _compute_gradient(field: FlatVolume, x: np.float32, y: np.float32, z: np.float32) -> tuple[Vector, Vector, Vector]:
    """Return the derivatives of `_apply_field` along x, y and z. Beyond its border a field is constant."""
    _, ux, uy, uz = interpolate_with_gradient(field, x, y, z, 0)
    _, vx, vy, vz = interpolate_with_gradient(field, x, y, z, 1)
    _, wx, wy, wz = interpolate_with_gradient(field, x, y, z, 2)
    a = np.float32((x >= 0) & (x <= field[4] - 1))
    b = np.float32((y >= 0) & (y <= field[5] - 1))
    c = np.float32((z >= 0) & (z <= field[6] - 1))
    return ((ONE + a * ux, a * vx, a * wx), (b * uy, ONE + b * vy, b * wy), (c * uz, c * vz, ONE + c * wz))


@inlined
def _find_preimage(field: FlatVolume, target: Vector, guess: Vector) -> Vector:
    """Return the index that a field in voxel units maps to `target`, by damped Newton iteration."""
    x, y, z = guess
    mapped = _apply_field(field, x, y, z)
    for _ in range(40):
        residual = subtract_vectors(target, mapped)
        if _compute_l1_norm(residual) < _TOLERANCE_VOXELS:
            break
        a, b, c = _compute_gradient(field, x, y, z)
        scale = ONE / _compute_determinant(a, b, c)
        dx, dy = _compute_determinant(residual, b, c), _compute_determinant(a, residual, c)
        dz = _compute_determinant(a, b, residual)  # Cramer's rule
        for _ in range(5):
            trial = x + scale * dx, y + scale * dy, z + scale * dz
            mapped = _apply_field(field, trial[0], trial[1], trial[2])
            if _compute_l1_norm(subtract_vectors(target, mapped)) < _compute_l1_norm(residual):
                break
            scale *= HALF
        x, y, z = trial
    return x, y, z


@kernel
def _invert_slices(start: int, stop: int, vectors: Array, to_field: Array, out: Array) -> None:
    field = flatten_volume(vectors)
    for z in range(start, stop):
        for y in range(out.shape[1]):
            for x in range(out.shape[2]):
                target = apply_affine(to_field, np.float32(x), np.float32(y), np.float32(z))
                # Extrapolate without node x - 1, so that the processor can overlap consecutive nodes.
                guess = target
                if y > 0 and x > 1:
                    guess = (
                        target[0] + out[z, y - 1, x, 0] + out[z, y, x - 2, 0] - out[z, y - 1, x - 2, 0],
                        target[1] + out[z, y - 1, x, 1] + out[z, y, x - 2, 1] - out[z, y - 1, x - 2, 1],
                        target[2] + out[z, y - 1, x, 2] + out[z, y, x - 2, 2] - out[z, y - 1, x - 2, 2],
                    )
                elif x > 0 or y > 0:
                    j, i = (y - 1, x) if y > 0 else (y, x - 1)
                    guess = (target[0] + out[z, j, i, 0], target[1] + out[z, j, i, 1], target[2] + out[z, j, i, 2])
                preimage = _find_preimage(field, target, guess)
                out[z, y, x, 0], out[z, y, x, 1], out[z, y, x, 2] = subtract_vectors(preimage, target)


def invert_field(field: Volume, grid: Grid) -> Volume:
    """Return, on `grid`, the inverse of a displacement field without folds. Both are in mm."""
    in_voxels = transform_vectors(as_float32(field.array), field.grid.to_index[:3, :3])
    out = np.empty((*grid.shape, 3), np.float32)
    to_field = as_float32(field.grid.to_index @ grid.to_world)
    run_parallel(_invert_slices, len(out), out.size, in_voxels, to_field, out)
    return Volume(transform_vectors(out, field.grid.axes), grid)


@inlined
def _find_worst_corner(edges: Edges, scale: np.float32) -> tuple[np.float32, tuple[int, int, int]]:
    """Return the smallest determinant at a node, and which edge along x, y and z spans that corner."""
    minimum, worst = np.float32(np.inf), (0, 0, 0)
    for i in range(2):
        for j in range(2):
            for k in range(2):
                value = scale * _compute_determinant(edges[0][i], edges[1][j], edges[2][k])
                if value < minimum:
                    minimum, worst = value, (i, j, k)
    return minimum, worst


@inlined
def _open_corner(
    field: Array,
    node: NodeIndex,
    edges: Edges,
    worst: NodeIndex,
    minimum: np.float32,
    scale: np.float32,
    max_step: np.float32,
) -> tuple[NodeIndex, NodeIndex, NodeIndex]:
    """Move `node` and the ends of its three `worst` edges up the gradient of their determinant. Return those ends."""
    (z, y, x), (xs, ys, zs), (depth, height, width) = node, edges, field.shape[:3]
    a, b, c = xs[worst[0]], ys[worst[1]], zs[worst[2]]
    gradients = compute_cross_product(b, c), compute_cross_product(c, a), compute_cross_product(a, b)  # per edge
    signs = 2 * worst[0] - 1, 2 * worst[1] - 1, 2 * worst[2] - 1
    ends = (
        (z, y, min(max(x + signs[0], 0), width - 1)),
        (z, min(max(y + signs[1], 0), height - 1), x),
        (min(max(z + signs[2], 0), depth - 1), y, x),
    )
    squared_norm = np.float32(1e-12)
    for component in range(3):
        at_node = np.float32(0)
        for axis in range(3):
            squared_norm += (scale * gradients[axis][component]) ** 2
            at_node += scale * signs[axis] * gradients[axis][component]
        squared_norm += at_node**2
    step = scale * min((_TARGET_JACOBIAN - minimum) / squared_norm, max_step / np.sqrt(squared_norm))
    for axis in range(3):
        end_z, end_y, end_x = ends[axis]
        for component in range(3):
            field[end_z, end_y, end_x, component] += step * signs[axis] * gradients[axis][component]
            field[z, y, x, component] -= step * signs[axis] * gradients[axis][component]
    return ends


@kernel
def _correct_slabs(
    start: int, stop: int, parity: int, field: Array, steps: Array, scale: np.float32, is_queued: Array
) -> None:
    """Correct the slabs with one `parity`, which are too far apart to conflict. `start:stop` counts pairs of slabs."""
    queue = np.empty((_SLAB_LAYERS * is_queued[0].size + 1, 3), np.int16)
    for first in range((2 * start + parity) * _SLAB_LAYERS, 2 * stop * _SLAB_LAYERS, 2 * _SLAB_LAYERS):
        _correct_corners(field, steps, scale, is_queued, queue, first)


@inlined
def _correct_corners(field: Array, steps: Array, scale: np.float32, is_queued: Array, queue: Array, first: int) -> None:
    """Raise the smallest determinant of each node of the mask `is_queued` in the slab from layer `first`.

    The neighbours of a corrected node are queued too. `queue` is a ring buffer for the slab's indices.
    """
    depth, height, width = is_queued.shape
    head = tail = 0
    for z in range(first, min(first + _SLAB_LAYERS, depth)):
        for y, x in np.ndindex(height, width):
            queue[tail, 0], queue[tail, 1], queue[tail, 2] = z, y, x
            tail += is_queued[z, y, x]
    budget, max_step = _CORRECTIONS_PER_NODE * (tail + 200), np.float32(_MAX_STEP_VOXELS / abs(scale) ** (1 / 3))
    while head != tail and budget > 0:
        z, y, x = queue[head, 0] + 0, queue[head, 1] + 0, queue[head, 2] + 0  # as int64
        head = head + 1 if head < len(queue) - 1 else 0
        is_queued[z, y, x] = False
        edges = _compute_node_edges(field, steps, (z, y, x))
        minimum, worst = _find_worst_corner(edges, scale)
        if minimum >= _ACCEPTED_JACOBIAN:
            continue
        budget -= 1
        ends = _open_corner(field, (z, y, x), edges, worst, minimum, scale, max_step)
        for near_z, near_y, near_x in ends + ((z, y, x),):  # noqa: RUF005 (numba cannot unpack here)
            for dz, dy, dx in ((0, 0, 0), (0, 0, 1), (0, 0, -1), (0, 1, 0), (0, -1, 0), (1, 0, 0), (-1, 0, 0)):
                k, j, i = near_z + dz, near_y + dy, near_x + dx
                if 0 <= k < depth and 0 <= j < height and 0 <= i < width and not is_queued[k, j, i]:
                    is_queued[k, j, i] = True
                    if first <= k < first + _SLAB_LAYERS:
                        queue[tail, 0], queue[tail, 1], queue[tail, 2] = k, j, i
                        tail = tail + 1 if tail < len(queue) - 1 else 0


def remove_folds(field: Volume, min_jacobian: float = MIN_JACOBIAN) -> None:
    """Modify a float32 displacement field in place until no Jacobian determinant is below `min_jacobian`.

    Smoothing would remove the shear where a lung slides. So each degenerate cell corner is corrected by the smallest
    displacement of its four nodes, and only regions where that does not converge are smoothed.
    """
    sigma, previous_count = 0.8, 0
    steps, scale = _get_cell_edges(field.grid)
    scale *= np.float32(MIN_JACOBIAN / min_jacobian)  # scales all the kernel's limits
    for attempt in range(40):
        folded = compute_jacobians(field)[0] < min_jacobian
        if not (count := int(np.count_nonzero(folded))):
            return
        if attempt > 0:
            # Sigma grows only when progress stalls, so that a few persistent folds do not blur their surroundings
            # far. In the limit the field is a translation, which cannot fold.
            sigma *= 1.3 if count > 0.7 * previous_count else 1
            box = compute_bounding_box(folded, margin=round(6 * sigma) + 2)
            weight = np.minimum(blur(folded[box], sigma) * np.float32(30 * sigma**3), 1)
            part = field.array[box]
            part += weight[..., None] * (blur(part, sigma) - part)
            folded[box] = blur(weight > 0, 0.5) > 0
        previous_count = count
        for parity in (0, 1) * _PASS_COUNT:
            if not folded.any():
                break
            arguments = parity, field.array, steps, scale, folded
            run_parallel(
                _correct_slabs, -(-len(folded) // (2 * _SLAB_LAYERS)), 100 * int(np.count_nonzero(folded)), *arguments
            )
