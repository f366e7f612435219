"""Parallel-beam projection of a volume, OSEM reconstruction, and the filters that model the camera's blur.

The camera rotates about the grid's z axis. Volumes are held as columns [pixel, z], and views as
[view, bin, z], so that every inner loop runs along z.
"""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from lungreg.core.grid import Array, Grid, build_affine
from lungreg.core.volume import Volume
from lungreg.numerics.compilation import kernel
from lungreg.numerics.filters import blur, resample_separable
from lungreg.numerics.interpolation import as_float32

_ONE = np.float32(1)
_FLOOR = np.float32(1e-9)  # avoids denormal numbers, which are slow


@kernel
def _project_columns(columns: Array, weights: Array, bins: Array, views: Array, out: Array) -> None:
    """Add each column to the two bins beside its position `bins` [view, pixel]. `weights` may be empty."""
    for view in views:
        for pixel in range(len(columns)):
            index = np.uint64(bins[view, pixel])
            fraction = bins[view, pixel] - np.float32(index)
            column, first, second = columns[pixel], out[view, index], out[view, index + np.uint64(1)]
            if len(weights):
                weight = weights[view, pixel]
                for z in range(len(column)):
                    value = column[z] * weight[z]
                    first[z] += (_ONE - fraction) * value
                    second[z] += fraction * value
            else:
                for z in range(len(column)):
                    value = column[z]
                    first[z] += (_ONE - fraction) * value
                    second[z] += fraction * value


@kernel
def _scale_by_views(columns: Array, weights: Array, bins: Array, views: Array, factors: Array) -> None:
    """Multiply each column by the weighted mean of `factors` [view, bin, z] at its `bins`."""
    total, norm = np.empty(columns.shape[1], np.float32), np.empty(columns.shape[1], np.float32)
    for pixel in range(len(columns)):
        column = columns[pixel]
        for z in range(len(column)):
            total[z], norm[z] = 0, _FLOOR if len(weights) else np.float32(len(views))
        for view in views:
            index = np.uint64(bins[view, pixel])
            fraction = bins[view, pixel] - np.float32(index)
            first, second = factors[view, index], factors[view, index + np.uint64(1)]
            if len(weights):
                weight = weights[view, pixel]
                for z in range(len(column)):
                    total[z] += weight[z] * (first[z] + fraction * (second[z] - first[z]))
                    norm[z] += weight[z]
            else:
                for z in range(len(column)):
                    total[z] += first[z] + fraction * (second[z] - first[z])
        for z in range(len(column)):
            column[z] = column[z] * total[z] / norm[z] + _FLOOR


@kernel
def _integrate_attenuation(columns: Array, bins: Array, depths: Array, rotated: Array, out: Array) -> None:
    """Write one view's negative line integrals to `out` [2, pixel, z]: to the camera, and to the opposite one.

    `rotated` [depth, bin, z] is a zeroed buffer.
    """
    for pixel in range(len(columns)):
        index, row = int(bins[pixel]), int(depths[pixel])
        bin_fraction, depth_fraction = bins[pixel] - np.float32(index), depths[pixel] - np.float32(row)
        column = columns[pixel]
        for step in range(2):
            weight = depth_fraction if step else _ONE - depth_fraction
            first, second = rotated[row + step, index], rotated[row + step, index + 1]
            for z in range(len(column)):
                value = weight * column[z]
                first[z] += (_ONE - bin_fraction) * value
                second[z] += bin_fraction * value
    flat = rotated.reshape(len(rotated), -1)
    total = np.zeros(flat.shape[1], np.float32)
    for line in flat:
        for i in range(len(total)):
            total[i] += line[i]
            line[i] = total[i] - np.float32(0.5) * line[i]
    totals = total.reshape(rotated.shape[1], -1)
    for pixel in range(len(columns)):
        index, row = int(bins[pixel] + 0.5), int(depths[pixel])
        depth_fraction = depths[pixel] - np.float32(row)
        first, second, ray_total = rotated[row, index], rotated[row + 1, index], totals[index]
        near, far = out[0, pixel], out[1, pixel]
        for z in range(len(near)):
            integral = first[z] + depth_fraction * (second[z] - first[z])
            near[z], far[z] = -integral, integral - ray_total[z]


class Projector:
    """Projects the pixels of `support` [y, x] on `grid`, whose x and y spacings must be equal.

    Parameters
    ----------
    view_count, full_turn
        The views are evenly spaced over 360° if `full_turn`, else over 180°.

    Attributes
    ----------
    radius
        In pixels. A view has `2 * radius + 1` bins.
    depths
        [view, pixel]: the distance from the camera, in pixels.
    """

    def __init__(self, grid: Grid, support: Array, view_count: int, *, full_turn: bool) -> None:
        self.grid, self.support, self._full_turn = grid, support, full_turn
        y, x = np.argwhere(support).T - (np.array(support.shape)[:, None] - 1) / 2
        # The offset of half a step avoids 45°, where pixels and bins alias.
        angles = ((np.arange(view_count) + 0.5) / view_count * np.pi * (1 + full_turn))[:, None]
        self.radius = int(np.hypot(x, y).max()) + 2
        self._bins = as_float32(x * np.cos(angles) + y * np.sin(angles) + self.radius)
        self.depths = as_float32(y * np.cos(angles) - x * np.sin(angles) + self.radius)
        self._unweighted = np.empty((0, 0, 0), np.float32)

    def to_columns(self, array: Array) -> Array:
        """Convert [z, y, x] to float32 [pixel, z]."""
        return as_float32(array[:, self.support].T)

    def to_volume(self, columns: Array) -> Array:
        """Convert [pixel, z] to [z, y, x], with 0 outside the support."""
        array = np.zeros((columns.shape[1], *self.support.shape), np.float32)
        array[:, self.support] = columns.T
        return array

    def compute_transmission(self, attenuation_per_mm: Array, *, is_coincidence: bool = False) -> Array:
        """Return [view, pixel, z]: the fraction of the photons that leave the body.

        Over 180° it is the mean of two opposite cameras, whose views then count as one. With `is_coincidence`, as in
        PET, both of two opposite photons must leave.
        """
        columns = self.to_columns(attenuation_per_mm * np.float32(self.grid.spacing[0]))
        half_count, bin_count = len(self._bins) // (1 + self._full_turn), 2 * self.radius + 1
        out = np.empty((len(self._bins), *columns.shape), np.float32)
        opposed = np.empty((2, *columns.shape), np.float32)
        for view in range(half_count):
            rotated = np.zeros((bin_count, bin_count, columns.shape[1]), np.float32)
            _integrate_attenuation(columns, self._bins[view], self.depths[view], rotated, opposed)
            if is_coincidence:
                opposed[:] = opposed[0] + opposed[1]
            np.exp(opposed, out=opposed)
            if self._full_turn:
                out[view], out[view + half_count] = opposed
            else:
                np.add(opposed[0], opposed[1], out=out[view])
                out[view] *= np.float32(0.5)
        return out

    def project(self, columns: Array, transmission: Array | None, layers: int = 1) -> Array:
        """Return [view, bin, z]. The bins are repeated for each of `layers` depth ranges, the nearest first."""
        bin_count = 2 * self.radius + 1
        bins = as_float32(self._bins + bin_count * np.floor(self.depths * (layers / bin_count)))
        out = np.zeros((len(bins), layers * bin_count, columns.shape[1]), np.float32)
        weights = self._unweighted if transmission is None else transmission
        _project_columns(columns, weights, bins, np.arange(len(bins)), out)
        return out

    def backproject(self, views: Array) -> Array:
        """Return [pixel, z]: the mean of `views` [view, bin, z] at each pixel."""
        columns = np.ones((self._bins.shape[1], views.shape[2]), np.float32)
        _scale_by_views(columns, self._unweighted, self._bins, np.arange(len(views)), as_float32(views))
        return columns

    def iterate_osem(self, views: Array, transmission: Array | None, subset_count: int) -> Iterator[Array]:
        """Yield the estimate [pixel, z] after each subset, in one reused array. `transmission` corrects attenuation."""
        columns = np.ones((self._bins.shape[1], views.shape[2]), np.float32)
        weights, ratios = self._unweighted if transmission is None else transmission, np.empty_like(views)
        # Golden-ratio ordering keeps consecutive subsets far apart in angle.
        order = np.argsort(np.argsort(np.arange(subset_count) * 0.618 % 1))
        while True:
            for subset in order:
                indices, subset_ratios = np.arange(subset, len(views), subset_count), ratios[subset::subset_count]
                subset_ratios[:] = _FLOOR
                _project_columns(columns, weights, self._bins, indices, ratios)
                np.divide(views[subset::subset_count], subset_ratios, out=subset_ratios)
                _scale_by_views(columns, weights, self._bins, indices, ratios)
                yield columns


@lru_cache(256)
def _build_filter_matrix(length: int, sigma: float, block_size: int) -> Array:
    """Return the weights [voxel, block] along one axis."""
    blocks = Grid((length // block_size, length, 1), np.diag([block_size, 1.0, 1.0, 1.0]))
    voxels = Grid((length, length, 1), build_affine(np.eye(3), [(1 - block_size) / 2, 0, 0]))
    means = resample_separable(Volume(np.eye(length, dtype=np.float32)[None], voxels), blocks).array
    return np.asarray(blur(means, (sigma, 0, 0))[0])


@np.errstate(invalid="ignore")  # OpenBLAS raises the flag on the unused SIMD elements of narrow rows
def compute_gaussian_mean(values: Array, sigma: float, block_size: int = 1) -> Array:
    """Average finite `values` [..., z, y, x] over cubes of `block_size` voxels, and blur by `sigma` cubes.

    It multiplies by one small matrix for each axis. For a window that is wide relative to the volume, that is
    several times as fast as `blur`. Slice by slice, the products are too small for BLAS to start threads,
    which would compete with the thread pool.
    """
    z, y, x = (_build_filter_matrix(length, float(sigma), block_size) for length in values.shape[-3:])
    planes = y.T @ (as_float32(values) @ x)
    out = np.empty((*values.shape[:-3], z.shape[1], *planes.shape[-2:]), np.float32)
    np.matmul(z.T, planes.swapaxes(-3, -2), out=out.swapaxes(-3, -2))
    return out


def compute_laplacian(values: Array, axes: tuple[int, ...]) -> Array:
    """Sum the second differences along `axes`: the derivative of a Gaussian blur by half its variance."""
    out = np.zeros_like(values)
    for axis in axes:
        rows, target = values.swapaxes(0, axis), out.swapaxes(0, axis)
        differences = rows[1:] - rows[:-1]
        target[:-1] += differences
        target[1:] -= differences
    return out
