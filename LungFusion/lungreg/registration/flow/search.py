"""A wide discrete search, which starts the optical flow in the right basin.

Each cell of a coarse image scores 16 x 16 x 16 whole-voxel displacements by the correlation of local contrast.
Neighbours then pool their scores, allowing for one voxel of difference, and every cell takes its best displacement.
"""

import numpy as np

from lungreg.core.grid import Array, Grid, build_affine
from lungreg.core.volume import Volume
from lungreg.numerics.compilation import kernel
from lungreg.numerics.filters import NormalizedConvolution, blur, normalize_local_contrast
from lungreg.numerics.interpolation import transform_vectors, warp
from lungreg.numerics.simd import SIMD_WIDTH, fill_simd, load_simd, store_simd
from lungreg.numerics.thread_pool import run_parallel

from .optical_flow import NoiseLevels

# Set on real deep breaths with an added local deformation of 40 mm.
_CELL_VOXELS = 5
_POOLING_ITERATIONS = 2


@kernel
def _score_displacements(start: int, stop: int, fixed: Array, moving: Array, out: Array) -> None:
    """Write each cell's inner products to `out` [z, y, x, displacement]. `moving` is 15 voxels larger than `fixed`."""
    (depth, height, width), (_, rows, columns) = fixed.shape, moving.shape
    values, indices = np.empty(_CELL_VOXELS**3, np.float32), np.empty(_CELL_VOXELS**3, np.int64)
    for cell_z in range(start, stop):
        for cell_y, cell_x in np.ndindex(out.shape[1:3]):
            count = 0
            for k, j, i in np.ndindex(_CELL_VOXELS, _CELL_VOXELS, _CELL_VOXELS):
                z, y, x = cell_z * _CELL_VOXELS + k, cell_y * _CELL_VOXELS + j, cell_x * _CELL_VOXELS + i
                if z < depth and y < height and x < width and fixed[z, y, x] != 0:
                    values[count], indices[count] = fixed[z, y, x], (z * rows + y) * columns + x
                    count += 1
            scores = out[cell_z, cell_y, cell_x]
            for dz, dy in np.ndindex(SIMD_WIDTH, SIMD_WIDTH):
                total, offset = fill_simd(np.float32(0)), (dz * rows + dy) * columns
                for n in range(np.uint64(count)):
                    total = total + fill_simd(values[n]) * load_simd(moving, indices[n] + offset)
                store_simd(scores, (dz * SIMD_WIDTH + dy) * SIMD_WIDTH, total)


@kernel
def _dilate_scores(start: int, stop: int, scores: Array, out: Array) -> None:
    """Write the maximum of `scores` [cell, displacement] over the displacements within one voxel along each axis."""
    count, margin = scores.shape[1], SIMD_WIDTH**2
    padded = np.zeros(count + 2 * margin, np.float32)
    for cell in range(start, stop):
        source, row = scores[cell], out[cell]
        for stride in (1, SIMD_WIDTH, margin):
            before, centre, after = padded[margin - stride :], padded[margin:], padded[margin + stride :]
            for i in range(count):
                centre[i] = source[i]
            for i in range(count):
                row[i] = max(before[i], centre[i], after[i])
            source = row


def search_displacements(fixed: Volume, moving: Volume, noise: NoiseLevels) -> Volume:
    """Return the field u, in LPS mm, for which moving(x + u(x)) best matches fixed(x), within 8 voxels of `fixed`.

    The images may have any grids, and NaN for missing data. The field is accurate to about one voxel.
    """
    radius, cells = SIMD_WIDTH // 2, fixed.grid.downsample(_CELL_VOXELS)
    size = tuple(n + SIMD_WIDTH - 1 for n in fixed.grid.size)
    padded = warp(moving, Grid(size, fixed.grid.to_world @ build_affine(np.eye(3), -radius)))
    details = [np.nan_to_num(each) for each in map(normalize_local_contrast, (fixed.array, padded.array), noise)]
    scores = np.empty((*cells.shape, SIMD_WIDTH**3), np.float32)
    run_parallel(_score_displacements, len(scores), scores.size, *details, scores)
    pooled, dilated = scores, np.empty_like(scores)
    for _ in range(_POOLING_ITERATIONS):
        rows = [each.reshape(cells.voxel_count, -1) for each in (pooled, dilated)]
        run_parallel(_dilate_scores, cells.voxel_count, scores.size, *rows)
        pooled = blur(dilated, 1.0)
        pooled += pooled  # the neighbours together count twice as much as the cell
        pooled += scores
    best = pooled.argmax(axis=-1)
    confidence = np.take_along_axis(scores, best[..., None], axis=-1)[..., 0].clip(0) ** 2
    window = NormalizedConvolution(confidence, 0.7)
    steps = [window.compute_mean(index - radius) for index in np.unravel_index(best, (SIMD_WIDTH,) * 3)[::-1]]
    return Volume(transform_vectors(np.stack(steps, axis=-1), fixed.grid.axes), cells)
