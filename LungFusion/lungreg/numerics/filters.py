"""Separable filters on one kernel: resampling, Gaussian blur, normalised convolution and pyramids."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from lungreg.core.grid import Array, Grid
from lungreg.core.volume import Volume

from .compilation import inlined, kernel
from .simd import SIMD_WIDTH, SimdVector, fill_simd, load_simd, store_simd, transpose_simd
from .thread_pool import run_on_slabs, run_parallel

FWHM_SIGMAS = 2.3548  # a Gaussian's full width at half maximum
_LANCZOS_RADIUS = 3.0
type Taps = tuple[Array, Array]  # input indices and weights, both [tap, output position]
type AxisFilter = tuple[float, float, int, int, float, Callable[[Array], Array]]  # the arguments of `_compute_taps`


@inlined
def _sum_weighted_rows(rows: Array, indices: Array, weights: Array, out: Array) -> None:
    """Sum four rows per pass, since the loop is limited by memory bandwidth."""
    count = len(indices)
    for tap in range(0, count, 4):
        second, third, fourth = (min(tap + 1, count - 1), min(tap + 2, count - 1), min(tap + 3, count - 1))
        a, b, c, d = (rows[indices[tap]], rows[indices[second]], rows[indices[third]], rows[indices[fourth]])
        wa, wb = weights[tap], weights[second] * np.float32(tap + 1 < count)
        wc, wd = (weights[third] * np.float32(tap + 2 < count), weights[fourth] * np.float32(tap + 3 < count))
        if tap == 0:
            for x in range(len(out)):
                out[x] = wa * a[x] + wb * b[x] + wc * c[x] + wd * d[x]
        else:
            for x in range(len(out)):
                out[x] += wa * a[x] + wb * b[x] + wc * c[x] + wd * d[x]


@inlined
def _apply_taps(values: Array, start: int, step: int, taps: Taps, position: int) -> SimdVector:
    """Return the weighted sum of the SIMD vectors that the taps of `position` select."""
    total = fill_simd(np.float32(0))
    for tap in range(len(taps[0])):
        index = start + step * np.int64(taps[0][tap, np.uint64(position)])
        total = total + fill_simd(taps[1][tap, np.uint64(position)]) * load_simd(values, index)
    return total


@kernel
def _filter_slices(start: int, stop: int, source: Array, z_taps: Taps, y_taps: Taps, x_taps: Taps, out: Array) -> None:
    """`source` and `out` are [z, y, x * component]; `x_taps` is [tap, x * component].

    Each band of rows is transposed, so that the x filter also works on whole SIMD vectors.
    """
    width, (height, new_width) = source.shape[2], out.shape[1:]
    slices, stride = source.reshape(len(source), -1), max(width, new_width) + SIMD_WIDTH
    plane = np.zeros(slices.shape[1] + SIMD_WIDTH, np.float32)
    tile, band = (np.zeros((SIMD_WIDTH, SIMD_WIDTH), np.float32), np.empty((SIMD_WIDTH, stride), np.float32))
    columns = np.empty((stride, SIMD_WIDTH), np.float32)
    for z in range(start, stop):
        _sum_weighted_rows(slices, z_taps[0][:, z], z_taps[1][:, z], plane[:-SIMD_WIDTH])
        for first in range(0, height, SIMD_WIDTH):
            rows = min(SIMD_WIDTH, height - first)
            for x in range(0, width, SIMD_WIDTH):
                for row in range(rows):
                    store_simd(tile, row * SIMD_WIDTH, _apply_taps(plane, x, width, y_taps, first + row))
                transpose_simd(tile, 0, SIMD_WIDTH, columns, x * SIMD_WIDTH, SIMD_WIDTH)
            for x in range(0, new_width, SIMD_WIDTH):
                for column in range(min(SIMD_WIDTH, new_width - x)):
                    store_simd(tile, column * SIMD_WIDTH, _apply_taps(columns, 0, SIMD_WIDTH, x_taps, x + column))
                transpose_simd(tile, 0, SIMD_WIDTH, band, x, stride)
            for row in range(rows):
                for x in range(new_width):
                    out[z, first + row, x] = band[row, x]


@lru_cache(256)
def _compute_taps(
    start: float, step: float, count: int, length: int, radius: float, profile: Callable[[Array], Array]
) -> Taps:
    """Return taps that sample an axis of `length` voxels at `count` equidistant positions, repeating its ends."""
    positions = start + step * np.arange(count)
    first = np.floor(positions - radius + 1e-6) + 1
    width = int((np.ceil(positions + radius - 1e-6) - first).max())
    indices = first + np.arange(width)[:, None]
    offsets = (indices - positions) / radius
    weights = np.where(np.abs(offsets) < 1, profile(offsets), 0.0)
    weights /= weights.sum(axis=0)
    return np.clip(indices, 0, length - 1).astype(np.uint32), weights.astype(np.float32)


def _evaluate_tent(offsets: Array) -> Array:
    return 1 - np.abs(offsets)


def _evaluate_lanczos(offsets: Array) -> Array:
    return np.asarray(np.sinc(3 * offsets) * np.sinc(offsets))


def _evaluate_gaussian(offsets: Array) -> Array:
    return np.asarray(np.exp(-0.5 * (3 * offsets) ** 2))


@lru_cache(256)
def _compute_row_taps(axis_filter: AxisFilter, components: int) -> Taps:
    """Return the taps along x for interleaved components."""
    index, weight = _compute_taps(*axis_filter)
    index = index[..., None] * components + np.arange(components, dtype=np.uint32)
    return index.reshape(len(index), -1), np.repeat(weight, components, axis=1)


def _apply_filters(array: Array, filters: Sequence[AxisFilter]) -> Array:
    """Apply one filter per axis, in x, y, z order."""
    components = math.prod(array.shape[3:])
    x_taps = _compute_row_taps(filters[0], components)
    y_taps, z_taps = _compute_taps(*filters[1]), _compute_taps(*filters[2])
    shape = tuple(axis_filter[2] for axis_filter in filters[::-1])
    out = np.empty((shape[0], shape[1], shape[2] * components), np.float32)
    dtype = bool if array.dtype == bool else np.float32  # avoids converting a large mask
    source = np.require(array, dtype, ["C", "W"]).reshape(*array.shape[:2], -1)
    run_parallel(_filter_slices, len(out), source.size + out.size, source, z_taps, y_taps, x_taps, out)
    return out.reshape(shape + array.shape[3:])


def resample_separable(volume: Volume, grid: Grid, *, sharp: bool = False) -> Volume:
    """Return float32 values on a parallel grid: averaged if it is coarser, interpolated if it is finer.

    Interpolation is linear, or Lanczos if `sharp`. Beyond the border the outermost values repeat.
    """
    to_source = volume.grid.to_index @ grid.to_world
    filters: list[AxisFilter] = []
    for axis in range(3):
        start, step = (round(float(value), 9) for value in to_source[axis, [3, axis]])
        radius, profile = (_LANCZOS_RADIUS, _evaluate_lanczos) if sharp and abs(step) < 1.25 else (1.0, _evaluate_tent)
        radius *= max(abs(step), 1.0)
        filters.append((start, step, grid.size[axis], volume.grid.size[axis], radius, profile))
    return Volume(_apply_filters(volume.array, filters), grid)


def resample_by_slabs(volume: Volume, grid: Grid, resample: Callable[[Volume, Grid], Array]) -> Volume:
    """Return float32 values on a parallel `grid`, from `resample` of each slab of `volume` to its part of that grid."""
    out, to_source = np.empty(grid.shape, np.float32), volume.grid.to_index @ grid.to_world
    step, first = to_source[2, 2], to_source[2, 3]
    radius, last = max(_LANCZOS_RADIUS, abs(step)) + 1, len(volume.array) - 1

    def resample_slab(layers: slice) -> None:
        low, high = sorted(first + step * np.array([layers.start, layers.stop - 1]))
        needed = slice(int(np.clip(low - radius, 0, last)), int(np.clip(high + radius, 0, last)) + 1)
        in_plane = slice(None), slice(None)
        out[layers] = resample(volume.crop((needed, *in_plane)), grid.crop((layers, *in_plane)))

    run_on_slabs(resample_slab, len(out), max(volume.array.size, out.size), round(4 * radius / abs(step)) + 1)
    return Volume(out, grid)


def upsample_twice(array: Array, shape: Sequence[int]) -> Array:
    """Interpolate [z, y, x, ...] on `grid.downsample(2)` linearly to a `grid` of this `shape`."""
    sizes = zip(shape[::-1], array.shape[2::-1], strict=True)
    return _apply_filters(array, [(-0.25, 0.5, count, length, 1.0, _evaluate_tent) for count, length in sizes])


def blur(array: Array, sigma_voxels: ArrayLike) -> Array:
    """Return the float32 Gaussian blur of [z, y, x, ...], with one sigma or one each for x, y and z."""
    sigmas = np.maximum(sigma_voxels, np.full(3, 0.1)).tolist()
    filters = [(0, 1, n, n, 3 * s, _evaluate_gaussian) for n, s in zip(array.shape[2::-1], sigmas, strict=True)]
    return _apply_filters(array, filters)


class NormalizedConvolution:
    """Gaussian local means in which each voxel has a weight: `blur(weights * values) / blur(weights)`.

    Parameters
    ----------
    weights
        Array [z, y, x]. If it is boolean, values outside it are ignored and may be NaN.
    sigma_voxels
        As for `blur`.
    min_weight
        The lower bound of the denominator, so that the mean decays to 0 far from any weight.
    """

    def __init__(self, weights: Array, sigma_voxels: ArrayLike, min_weight: float = 1e-3) -> None:
        self._weights, self._sigma_voxels = weights, sigma_voxels
        self._denominator = np.maximum(blur(weights, sigma_voxels), min_weight)

    def compute_mean(self, values: Array) -> Array:
        """Return the local mean of `values` at every voxel, in float32."""
        weights = self._weights
        weighted = np.where(weights, values, np.float32(0)) if weights.dtype == bool else values * weights
        return np.asarray(blur(weighted, self._sigma_voxels) / self._denominator)


def normalize_local_contrast(image: Array, noise: float, sigma_voxels: float = 1.5) -> Array:
    """Return `image` less its local mean, over its local contrast, which is at least `noise`. NaN is preserved."""
    window = NormalizedConvolution(~np.isnan(image), sigma_voxels)
    detail = image - window.compute_mean(image)
    return np.asarray(detail / np.sqrt(window.compute_mean(detail**2) + np.float32(noise**2)))


def shrink(volume: Volume, grid: Grid) -> Volume:
    """Downsample like `resample_separable`, but average only the voxels that are not NaN, so that gaps do not grow."""
    missing = np.isnan(volume.array)
    if not missing.any():
        return resample_separable(volume, grid)
    total = resample_separable(volume.with_values(np.where(missing, np.float32(0), volume.array)), grid).array
    weight = resample_separable(volume.with_values(~missing), grid).array
    weight[weight < 0.5] = np.nan
    return Volume(total / weight, grid)


@kernel
def _halve_slices(start: int, stop: int, source: Array, out: Array) -> None:
    """As `shrink` to half the resolution, without temporary volumes. Each axis has the taps 1, 3, 3, 1."""
    depth, height, width = source.shape
    totals, weights = np.empty(width + 3, np.float32), np.empty(width + 3, np.float32)
    total_row, weight_row, zero, three = totals[1:], weights[1:], np.float32(0), np.float32(3)
    for z in range(start, stop):
        for y in range(out.shape[1]):
            totals[:], weights[:] = 0, 0
            for k, j in np.ndindex(4, 4):
                row = source[min(max(2 * z + k - 1, 0), depth - 1), min(max(2 * y + j - 1, 0), height - 1)]
                tap = np.float32((3 if 0 < k < 3 else 1) * (3 if 0 < j < 3 else 1) / 512)
                for x in range(width):
                    total_row[x] += tap * row[x] if row[x] == row[x] else zero
                    weight_row[x] += tap if row[x] == row[x] else zero
            for sums in (totals, weights):
                sums[0], sums[width + 1], sums[width + 2] = sums[1], sums[width], sums[width]
            for x in range(out.shape[2]):
                total = totals[2 * x] + three * (totals[2 * x + 1] + totals[2 * x + 2]) + totals[2 * x + 3]
                weight = weights[2 * x] + three * (weights[2 * x + 1] + weights[2 * x + 2]) + weights[2 * x + 3]
                out[z, y, x] = total / weight if weight >= 0.5 else np.nan


def build_pyramid(finest: Volume, levels: int) -> list[Volume]:
    """Return `levels` volumes: `finest`, then each with twice the spacing of the previous one."""
    volumes = [finest]
    for _ in range(levels - 1):
        source, grid = np.require(volumes[-1].array, np.float32, ["C", "W"]), volumes[-1].grid.downsample(2)
        volumes.append(Volume(np.empty(grid.shape, np.float32), grid))
        run_parallel(_halve_slices, grid.size[2], source.size, source, volumes[-1].array)
    return volumes
