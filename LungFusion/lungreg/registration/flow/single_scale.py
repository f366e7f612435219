"""The thesis's optical flow: the images at one scale, and in the end one vector a voxel.

Gauss-Seidel propagates motion by about a voxel a sweep, and β keeps each step short, so a breath
would take thousands of iterations. The same energy is therefore minimised first with one vector for each
large cell of voxels, then with ever smaller cells.
"""

import math

import numpy as np

from lungreg.core.progress import Progress
from lungreg.core.volume import Volume
from lungreg.numerics.filters import resample_separable
from lungreg.numerics.interpolation import as_float32, transform_vectors, warp

from .optical_flow import MOMENTUM, LocalStatistics, NoiseLevels, build_flow_equations
from .settings import FlowSettings
from .solver import MIN_GRID_CELLS, solve_flow_equations

_MAX_CELL_MM = 32.0  # about a deep breath
# The thesis stops when the squared differences fall by less than 1%. One damped step always does.
_MIN_COST_DECREASE = 0.01
_STALL_COUNT = 5  # iterations over which that decrease is measured


def _minimize_energy(
    fixed: Volume,
    moving: Volume,
    start: Volume,
    cell: int,
    settings: FlowSettings,
    noise: NoiseLevels,
    progress: Progress,
) -> Volume:
    """Return the field, in mm, with the smallest squared differences for one cell size. `flow` is in voxels."""
    cell_grid = fixed.grid.downsample(cell)
    flow = transform_vectors(resample_separable(start, cell_grid).array, fixed.grid.to_index[:3, :3])
    # Neighbours' differences and steps are both penalised in units of the cell size.
    controls = [weight / cell**2 for weight in (*settings.smoothness, settings.damping)]
    values, valid_mask = as_float32(fixed.array), ~np.isnan(fixed.array)
    warped, stiffness = np.empty_like(values), np.ones(cell_grid.shape, np.float32)
    momentum = np.float32(MOMENTUM if cell > 1 else 0)  # single voxels would overshoot
    best = previous = flow
    min_costs = [math.inf]  # after each iteration
    for iteration in range(settings.rounds):
        predicted = flow + momentum * (flow - previous) if momentum else flow
        field = Volume(transform_vectors(predicted, fixed.grid.axes), cell_grid)
        warp(moving, fixed.grid, field, valid_mask, warped)
        if settings.local_contrast:
            *variances, covariance = LocalStatistics.from_arrays(values, warped, cell).compute_covariances()
            squares = np.add(*variances) - 2 * covariance
        else:
            squares = np.square(values - warped)[~np.isnan(warped)]
        cost = float(squares.mean()) if squares.size else math.inf
        best = predicted if cost < min_costs[-1] else best
        min_costs.append(min(cost, min_costs[-1]))
        if iteration >= _STALL_COUNT and not min_costs[-1] < (1 - _MIN_COST_DECREASE) * min_costs[-1 - _STALL_COUNT]:
            break
        equations = build_flow_equations(values, warped, cell, noise if settings.local_contrast else None)
        previous, flow = flow, solve_flow_equations(equations, stiffness, predicted, controls)
        progress(iteration / (iteration + 2 * _STALL_COUNT))
    else:
        best = flow
    return Volume(transform_vectors(best, fixed.grid.axes), cell_grid)


def compute_single_scale_flow(
    fixed: Volume, moving: Volume, settings: FlowSettings, noise: NoiseLevels, progress: Progress
) -> Volume:
    """Return the field u, in LPS mm, for which moving(x + u(x)) matches fixed(x)."""
    grid = fixed.grid
    max_cell_voxels = min(_MAX_CELL_MM / np.cbrt(grid.voxel_mm3), max(grid.size) / MIN_GRID_CELLS)
    count = max(round(math.log2(max_cell_voxels)), 0) + 1
    field = Volume(np.zeros((1, 1, 1, 3), np.float32), grid.downsample(max(grid.size)))
    for level in range(count):
        stage = progress.start_stage(level / count, (level + 1) / count)
        field = _minimize_energy(fixed, moving, field, 2 ** (count - 1 - level), settings, noise, stage)
    return field
