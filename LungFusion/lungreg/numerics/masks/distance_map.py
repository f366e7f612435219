"""Euclidean distance maps of masks."""

import numpy as np
import SimpleITK as sitk

from lungreg.core.grid import Array, Grid
from lungreg.core.volume import Volume
from lungreg.numerics.compilation import inlined, kernel
from lungreg.numerics.thread_pool import run_parallel

_INFINITY = np.float32(1e12)

_LINEAR_RANGE = 0.42  # empirical: within this of 0.5, occupancy is almost linear in the distance


@inlined
def _copy_plane(source: Array, out: Array) -> None:
    for i in range(source.shape[0]):
        for x in range(source.shape[1]):
            out[i, x] = source[i, x]


@kernel
def _compute_lower_envelopes(start: int, stop: int, squares: Array, step: float) -> None:
    """Along the middle axis, replace each value by the minimum of value + distance² over its line."""
    length, width = squares.shape[1:]
    lines = np.empty((width, length), np.float32)  # transposed, so that a line is contiguous
    vertices, heights, borders = np.empty(length), np.empty(length), np.empty(length + 1)
    for plane in range(start, stop):
        _copy_plane(squares[plane], lines.T)
        for x in range(width):
            count = 0
            for i in range(length):
                if lines[x, i] < _INFINITY:
                    position, border = i * step, -np.inf
                    height = lines[x, i] + position * position
                    while count > 0:
                        border = (height - heights[count - 1]) / (2 * (position - vertices[count - 1]))
                        if border > borders[count - 1]:
                            break
                        count, border = count - 1, -np.inf
                    vertices[count], heights[count], borders[count] = position, height, border
                    count += 1
            borders[count], nearest = np.inf, 0
            for i in range(length if count else 0):
                position = i * step
                while borders[nearest + 1] < position:
                    nearest += 1
                lines[x, i] = heights[nearest] + position * (position - 2 * vertices[nearest])
        _copy_plane(lines.T, squares[plane])


def compute_squared_distances(mask: Volume) -> Array:
    """Return the exact squared distance in mm² from each voxel to a non-empty mask.

    On a fine grid it is several times as fast as ITK.
    """
    squares = np.where(mask.array, np.float32(0), _INFINITY)
    for order, step in zip(((0, 2, 1), (0, 1, 2), (1, 0, 2)), mask.grid.spacing, strict=True):
        view = squares.transpose(order)
        run_parallel(_compute_lower_envelopes, len(view), view.size, view, float(step))
    return np.asarray(np.maximum(squares, 0, out=squares))


def compute_depth_mm(mask: Array, grid: Grid) -> Array:
    """Return the signed distance in mm from the centres of the mask's boundary voxels, positive inside."""
    image = sitk.SignedMaurerDistanceMap(Volume(mask, grid).to_image(), True, False, True)
    return np.asarray(sitk.GetArrayFromImage(image))


def compute_signed_distance(occupancy: Volume) -> Volume:
    """Return the distance in mm from the 0.5 isosurface of a partial-volume map, positive inside.

    Next to the surface it is derived from the occupancy, with subvoxel precision.
    """
    step = np.float32(occupancy.grid.spacing.mean())
    coarse = compute_depth_mm(occupancy.array > 0.5, occupancy.grid) + step * np.float32(0.7)
    near = np.abs(occupancy.array - 0.5) < _LINEAR_RANGE
    return occupancy.with_values(np.where(near, (occupancy.array - 0.5) * 1.9 * step, coarse).astype(np.float32))
