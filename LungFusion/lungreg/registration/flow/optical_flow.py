"""Optical flow: linearise, solve, warp and repeat, from coarse to fine."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from lungreg.core.grid import Array
from lungreg.core.progress import SILENT, Progress
from lungreg.core.volume import Volume
from lungreg.numerics.filters import blur, resample_separable
from lungreg.numerics.interpolation import as_float32, transform_vectors, warp
from lungreg.numerics.thread_pool import run_parallel

from .kernels import (
    add_zero_prior,
    compute_central_moments,
    compute_contrast_gains,
    subtract_trend,
    sum_moments,
    sum_normal_equations,
)
from .non_corresponding import find_non_corresponding_voxels
from .settings import FlowSettings
from .solver import solve_flow_equations

# Set on the benchmark's pairs. Each tuple is for the finest level and the next ones; its last value serves the rest.
_CELLS = 5, 3, 2  # voxels along a cell's edge
_WINDOW_VOXELS = 3.2, 1.6  # a Gaussian's sigma. In a wide window the pleura's edge dominates the adjacent vessels
_MISMATCH_FLOOR = 0.07  # limits the confidence of a perfect match
_REGULARIZATION = 5.0  # for each unit of smoothness, on the finest level
_REGULARIZATION_DECAY = 1.5  # its divisor for each coarser level
_TREND_VOXELS = 3.3  # a Gaussian's sigma
_SLIP_VOXELS = 0.06  # a larger deviation from the trend is penalised linearly, like total variation
_MIN_STIFFNESS = 0.1, 0.1, 0.25  # keeps the iteration stable where tissue slides
MOMENTUM = 0.8
_MOVING_GRADIENT_WEIGHT = 0.3  # the rest is the fixed image's, which has not been interpolated
_COARSE_ITERATION_FACTOR = 4  # a finer level cannot recover a large remaining motion

type NoiseLevels = tuple[float, float]  # the contrast below which detail is ignored, in the fixed and the moving image


@dataclass(frozen=True)
class LocalStatistics:
    """Moments of two images on one grid, in a Gaussian window around each cell."""

    voxel_count: Array  # [z, y, x] in cells
    window_sums: Array  # [z, y, x, 6], as `sum_moments` orders them

    @classmethod
    def from_arrays(cls, fixed: Array, warped: Array, cell: int, window: float = _WINDOW_VOXELS[0]) -> Self:
        """From float32 arrays with NaN for missing data. `cell` and the sigma `window` are in voxels."""
        sums = np.empty((*(-(-n // cell) for n in fixed.shape), 6), np.float32)
        run_parallel(sum_moments, len(sums), fixed.size // 4, fixed, warped, cell, sums)
        return cls(sums[..., 0], blur(sums, window / cell))

    def compute_covariances(self) -> Array:
        """Return [3, z, y, x]: the variance of the fixed image, that of the warped one, and their covariance."""
        count = self.voxel_count.size
        out = np.empty((3, count), np.float32)
        run_parallel(compute_central_moments, count, count, self.window_sums.reshape(count, -1), out)
        return out.reshape(3, *self.voxel_count.shape)

    def compute_gains(self, noise: NoiseLevels, cell: int) -> Array:
        """Return [z, y, x, 3]: two gains and an offset that normalise local contrast, weighted by confidence."""
        count = self.voxel_count.size
        out = np.empty((count, 3), np.float32)
        controls = np.array([*np.square(noise), _MISMATCH_FLOOR, (1 + _MISMATCH_FLOOR) / cell**3], np.float32)
        run_parallel(compute_contrast_gains, count, count, self.window_sums.reshape(count, -1), controls, out)
        return out.reshape(*self.voxel_count.shape, 3)


def build_flow_equations(fixed: Array, warped: Array, cell: int, noise: NoiseLevels | None, level: int = 0) -> Array:
    """Return the data term's normal equations [z, y, x, 9] for cells of `cell` voxels.

    It compares local contrast, or raw intensities if `noise` is None.
    """
    if noise is None:
        gains = np.empty((*(-(-n // cell) for n in fixed.shape), 3), np.float32)
        gains[:] = np.array([1, 1, 0]) / cell**1.5
    else:
        gains = LocalStatistics.from_arrays(fixed, warped, cell, _WINDOW_VOXELS[min(level, 1)]).compute_gains(
            noise, cell
        )
    equations = np.empty((*gains.shape[:3], 9), np.float32)
    warped_weight = np.float32(1 if noise is None else _MOVING_GRADIENT_WEIGHT)
    run_parallel(sum_normal_equations, len(gains), fixed.size, fixed, warped, cell, gains, warped_weight, equations)
    return equations


def _solve_step(equations: Array, flow: Array, cell: int, weights: Sequence[float], min_stiffness: float) -> Array:
    """Return the flow [z, y, x, 3], in voxels, that solves `equations` linearised at `flow`, which is overwritten.

    Only the deviation from the local trend is regularised, so that uniform expansion is not penalised. Its quadratic
    penalty is reweighted to approximate a linear one, so that lobes can slide.
    """
    trend, squares = blur(flow, _TREND_VOXELS / cell), np.empty(flow.shape[:3], np.float32)
    run_parallel(subtract_trend, squares.size, squares.size, flow.reshape(-1, 3), trend.reshape(-1, 3), squares.ravel())
    stiffness = np.maximum(_SLIP_VOXELS / np.sqrt(blur(squares, 1.5) + _SLIP_VOXELS**2), min_stiffness)
    trend += solve_flow_equations(equations, stiffness, flow, weights)
    return trend


@dataclass(frozen=True, eq=False)
class _Level:
    """One level of the pyramids; `index` 0 is the finest, and `cell` is in voxels."""

    fixed: Volume
    moving: Volume
    index: int
    cell: int
    prior_weight: float

    def refine_field(
        self, field: Volume, excluded: Volume | None, settings: FlowSettings, noise: NoiseLevels, progress: Progress
    ) -> tuple[Volume, Volume | None]:
        """Return the field, in mm, and the mask of voxels without correspondence, which is None if it is not sought.

        Each coarse level estimates that mask anew. The finest takes `excluded` from the previous one.
        """
        grid, cell_grid, values = self.fixed.grid, self.fixed.grid.downsample(self.cell), as_float32(self.fixed.array)
        previous = flow = transform_vectors(resample_separable(field, cell_grid).array, grid.to_index[:3, :3])
        regularization = _REGULARIZATION / self.cell**2 / _REGULARIZATION_DECAY**self.index
        weights = [*(regularization * weight for weight in settings.smoothness), settings.damping]
        valid_mask, warped = ~np.isnan(values), np.empty_like(values)
        if excluded is not None and self.index == 0 and excluded.array.any():
            valid_mask &= resample_separable(excluded, grid).array < 0.5
        # With raw intensities the steps are so long that momentum and sliding would make them diverge.
        momentum = MOMENTUM if settings.local_contrast else 0.0
        min_stiffness = _MIN_STIFFNESS[min(self.index, 2)] if settings.local_contrast and settings.sliding else 1.0
        iteration_count = settings.rounds * min(1 + 2 * self.index, _COARSE_ITERATION_FACTOR)
        for iteration in range(iteration_count):
            predicted = flow + np.float32(momentum) * (flow - previous)
            warp(self.moving, grid, Volume(transform_vectors(predicted, grid.axes), cell_grid), valid_mask, warped)
            if excluded is not None and self.index:
                if iteration % settings.rounds == 0:
                    excluded = find_non_corresponding_voxels(self.fixed, warped)
                    excluded_indices = np.flatnonzero(excluded.array)
                warped.put(excluded_indices, np.nan)
            equations = build_flow_equations(
                values, warped, self.cell, noise if settings.local_contrast else None, self.index
            )
            if self.prior_weight:
                rows = equations.reshape(-1, 9)
                run_parallel(
                    add_zero_prior, len(rows), len(rows), predicted.reshape(-1, 3), np.float32(self.prior_weight), rows
                )
            previous, flow = flow, _solve_step(equations, predicted, self.cell, weights, min_stiffness)
            progress((iteration + 1) / iteration_count)
        return Volume(transform_vectors(flow, grid.axes), cell_grid), excluded


def compute_optical_flow(
    fixed_levels: Sequence[Volume],
    moving_levels: Sequence[Volume],
    settings: FlowSettings,
    *,
    noise: NoiseLevels = (1.0, 1.0),
    cells: Sequence[int] = _CELLS,
    start: Volume | None = None,
    finest: int = 0,
    exclude_changes: bool = False,
    prior_weight: float = 0.0,
    progress: Progress = SILENT,
) -> Volume:
    """Return the field u, in LPS mm, for which moving(x + u(x)) matches fixed(x).

    Parameters
    ----------
    fixed_levels, moving_levels
        Pyramids, finest first, with NaN for missing data.
    noise
        The noise level of each image, in its intensity units.
    cells
        The number of voxels along a cell's edge for each level; the last serves all coarser levels.
    start
        The initial field; zero by default.
    finest
        The index of the last level to be solved.
    exclude_changes
        For two CTs: give no weight to tissue that is aerated in one and solid in the other.
    prior_weight
        The penalty on the squared displacement, in voxels, which keeps a field near zero where the images are sparse.
    """
    count, one_cell = len(fixed_levels), fixed_levels[-1].grid.downsample(max(fixed_levels[-1].grid.size))
    field = start or Volume(np.zeros((1, 1, 1, 3), np.float32), one_cell)
    excluded = Volume(np.zeros((1, 1, 1), bool), one_cell) if exclude_changes else None
    for index in reversed(range(finest, count)):
        stage = progress.start_stage(2.0 ** -(index + 1) if index < count - 1 else 0, 2.0**-index)
        level = _Level(
            fixed_levels[index], moving_levels[index], index, cells[min(index, len(cells) - 1)], prior_weight
        )
        field, excluded = level.refine_field(field, excluded, settings, noise, stage)
    return field
