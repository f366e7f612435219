"""Solves the flow's linear system by Gauss-Seidel sweeps, with multigrid corrections.

For each cell, (H + β)(u - u0) - b = λ Σ w (u' - u), where u' are the six neighbours and w is the mean stiffness of the
two cells. The coarse grids carry a step across cells that have no data.
"""

from collections.abc import Sequence

import numpy as np

from lungreg.core.grid import Array
from lungreg.numerics.compilation import inlined, kernel
from lungreg.numerics.filters import upsample_twice
from lungreg.numerics.thread_pool import run_parallel

_RELAXATION = 1.2  # over-relaxation; near the best for smoothing in a multigrid cycle
MIN_GRID_CELLS = 4  # along the shortest axis of a grid that is coarsened further

type _System = tuple[Array, Array, Array]  # equations [z, y, x, 9], stiffness [z, y, x] and u0 [z, y, x, 3]


@inlined
def _compute_residual(
    system: _System, flow: Array, controls: Array, z: np.uint64, y: np.uint64, x: np.uint64
) -> tuple[np.float32, np.float32, np.float32, np.float32]:
    """Return the three residuals of a cell, and the sum of its six edge weights."""
    (terms, stiffness, initial), one = system, np.uint64(1)
    depth, height, width = stiffness.shape
    u, v, w = flow[z, y, x, 0], flow[z, y, x, 1], flow[z, y, x, 2]
    total = su = sv = sw = np.float32(0)
    for k, j, i in (
        (z - one if z else z, y, x),
        (min(z + one, np.uint64(depth - 1)), y, x),
        (z, y - one if y else y, x),
        (z, min(y + one, np.uint64(height - 1)), x),
        (z, y, x - one if x else x),
        (z, y, min(x + one, np.uint64(width - 1))),
    ):
        weight = np.float32(0.5) * (stiffness[k, j, i] + stiffness[z, y, x])
        total += weight
        su += weight * (flow[k, j, i, 0] - u)
        sv += weight * (flow[k, j, i, 1] - v)
        sw += weight * (flow[k, j, i, 2] - w)
    u, v, w = u - initial[z, y, x, 0], v - initial[z, y, x, 1], w - initial[z, y, x, 2]
    xx, yy, zz = terms[z, y, x, 0] + controls[3], terms[z, y, x, 3] + controls[3], terms[z, y, x, 5] + controls[3]
    xy, xz, yz = terms[z, y, x, 1], terms[z, y, x, 2], terms[z, y, x, 4]
    return (
        terms[z, y, x, 6] - xx * u - xy * v - xz * w + controls[0] * su,
        terms[z, y, x, 7] - xy * u - yy * v - yz * w + controls[1] * sv,
        terms[z, y, x, 8] - xz * u - yz * v - zz * w + controls[2] * sw,
        total,
    )


@kernel
def _relax_slices(start: int, stop: int, parity: int, system: _System, flow: Array, controls: Array) -> None:
    """Update the slices of `flow` with one `parity`, so that threads do not conflict. `start:stop` counts pairs."""
    terms, (depth, height, width) = system[0], system[1].shape
    for layer in range(2 * start + parity, min(2 * stop, depth), 2):
        for row in range(height):
            for colour in range(2):
                for column in range(colour, width, 2):
                    z, y, x = np.uint64(layer), np.uint64(row), np.uint64(column)
                    rx, ry, rz, total = _compute_residual(system, flow, controls, z, y, x)
                    xx = terms[z, y, x, 0] + controls[3] + total * controls[0]
                    yy = terms[z, y, x, 3] + controls[3] + total * controls[1]
                    zz = terms[z, y, x, 5] + controls[3] + total * controls[2]
                    xy, xz, yz = terms[z, y, x, 1], terms[z, y, x, 2], terms[z, y, x, 4]
                    # Solve the 3 x 3 system by its cofactors.
                    a, b, c = yy * zz - yz * yz, xz * yz - xy * zz, xy * yz - xz * yy
                    d, e, f = xx * zz - xz * xz, xy * xz - xx * yz, xx * yy - xy * xy
                    scale = controls[4] / (xx * a + xy * b + xz * c)
                    flow[z, y, x, 0] += scale * (a * rx + b * ry + c * rz)
                    flow[z, y, x, 1] += scale * (b * rx + d * ry + e * rz)
                    flow[z, y, x, 2] += scale * (c * rx + e * ry + f * rz)


@kernel
def _restrict_system(start: int, stop: int, system: _System, flow: Array, controls: Array, coarse: _System) -> None:
    """Add each block of 2 x 2 x 2 cells to one cell of `coarse`, whose unknown is the correction of `flow`."""
    (terms, stiffness, _), (sums, coarse_stiffness, _) = system, coarse
    depth, height, width = stiffness.shape
    for layer in range(2 * start, min(2 * stop, depth)):
        for row in range(height):
            for column in range(width):
                z, y, x = np.uint64(layer), np.uint64(row), np.uint64(column)
                k, j, i = np.uint64(layer // 2), np.uint64(row // 2), np.uint64(column // 2)
                residual = _compute_residual(system, flow, controls, z, y, x)
                for term in range(6):
                    sums[k, j, i, term] += terms[z, y, x, term]
                for component in range(3):
                    sums[k, j, i, 6 + component] += residual[component]
                coarse_stiffness[k, j, i] += np.float32(0.25) * stiffness[z, y, x]  # twice the block's mean


def _run_sweep(system: _System, flow: Array, controls: Array) -> None:
    for parity in (0, 1):
        run_parallel(_relax_slices, (len(flow) + 1) // 2, flow.size, parity, system, flow, controls)


def _run_v_cycle(system: _System, flow: Array, controls: Array) -> None:
    _run_sweep(system, flow, controls)
    if min(flow.shape[:3]) >= MIN_GRID_CELLS:
        shape = tuple((n + 1) // 2 for n in flow.shape[:3])
        coarse = np.zeros((*shape, 9), np.float32), np.zeros(shape, np.float32), np.zeros((*shape, 3), np.float32)
        run_parallel(_restrict_system, shape[0], flow.size, system, flow, controls, coarse)
        correction = np.zeros_like(coarse[2])
        _run_v_cycle(coarse, correction, controls * np.array([1, 1, 1, 8, 1], np.float32))  # β is summed like H
        flow += upsample_twice(correction, flow.shape[:3])
    _run_sweep(system, flow, controls)


def solve_flow_equations(equations: Array, stiffness: Array, initial: Array, weights: Sequence[float]) -> Array:
    """Return the flow [z, y, x, 3], in voxels, after one multigrid cycle. All arrays are float32.

    Parameters
    ----------
    equations
        [z, y, x, 9], from `sum_normal_equations`.
    stiffness
        [z, y, x]: a factor of the three λ in each cell.
    initial
        [z, y, x, 3]: the flow at which the equations were linearised.
    weights
        λx, λy, λz and β.
    """
    flow = initial.copy()
    _run_v_cycle((equations, stiffness, initial), flow, np.array([*weights, _RELAXATION], np.float32))
    return flow
