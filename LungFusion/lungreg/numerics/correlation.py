"""Normalised cross-correlation (NCC) of two images, and searches for their relative shift by FFT."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike
from scipy import fft

from lungreg.core.grid import Array, Grid, build_affine
from lungreg.core.volume import Volume

from .interpolation import warp

_MIN_OVERLAP_FRACTION = 0.6  # of the largest overlap of any shift; set on simulated cone-beam CTs


def compute_ncc(
    first: Array, second: Array, *, min_count: int = 2, epsilon: float = 0.0, dtype: DTypeLike = np.float64
) -> float:
    """Return Pearson's correlation of two arrays of equal shape, over the elements that are finite in both.

    Parameters
    ----------
    min_count
        With fewer valid elements the result is NaN.
    epsilon
        Added to the product of the sums of squares. A constant array gives 0 with it, and NaN without it.
    dtype
        The precision of the arithmetic.
    """
    valid_mask = np.isfinite(first) & np.isfinite(second)
    first, second = (values[valid_mask].astype(dtype, copy=False) for values in (first, second))
    if len(first) < min_count or not (epsilon or (np.ptp(first) and np.ptp(second))):
        return math.nan
    first, second = first - first.mean(), second - second.mean()
    ncc = float(first @ second / np.sqrt((first @ first) * (second @ second) + epsilon))
    return min(max(ncc, -1.0), 1.0)


class CrossCorrelator:
    """Circular cross-correlation by FFT with one template, whose spectrum is computed once.

    `template` and every image are zero-padded to `shape`.
    """

    def __init__(self, template: Array, shape: Sequence[int]) -> None:
        self._shape = shape
        self._spectrum = np.conj(fft.rfftn(template, shape))

    def correlate(self, image: Array) -> Array:
        """Return `sum(template[i] * image[i + lag])` at index `lag`, for every lag modulo the shape."""
        return np.asarray(fft.irfftn(fft.rfftn(image, self._shape) * self._spectrum, self._shape))


def find_correlation_shift(template: Volume, image: Volume) -> Array:
    """Return the translation (x, y, z) in mm that maximises the inner product of `template` with `image`.

    It takes points of the template to the image. The two grids must have the same axes.
    """
    shape = [fft.next_fast_len(a + b, real=True) for a, b in zip(template.grid.shape, image.grid.shape, strict=True)]
    product = CrossCorrelator(template.array, shape).correlate(image.array)
    lag = np.array(np.unravel_index(product.argmax(), shape))
    lag = np.where(lag >= image.grid.shape, lag - shape, lag)
    return np.asarray(image.grid.to_physical(lag[::-1]) - template.grid.origin)


def find_masked_ncc_shift(fixed: Volume, moving: Volume) -> Array:
    """Return the 4 x 4 translation, fixed to moving, with the highest NCC over the voxels that are not NaN in either.

    It locates a small field of view in a large one. Every whole-voxel shift is evaluated, so give coarse images.
    """
    grid = Grid.from_points(moving.grid.corners, fixed.grid.axes)
    arrays = fixed.array.astype(float), warp(moving, grid).array.astype(float)
    fixed_values, moving_values = (np.nan_to_num(array) for array in arrays)
    fixed_mask, moving_mask = (np.isfinite(array).astype(float) for array in arrays)
    shape = [fft.next_fast_len(a + b - 1, real=True) for a, b in zip(fixed.grid.shape, grid.shape, strict=True)]
    lags = [np.arange(1 - a, b) for a, b in zip(fixed.grid.shape, grid.shape, strict=True)]

    def correlate(template: Array, *images: Array) -> list[Array]:
        correlator = CrossCorrelator(template, shape)
        return [correlator.correlate(image)[np.ix_(*lags)] for image in images]

    count, moving_sum, moving_squares = correlate(fixed_mask, moving_mask, moving_values, moving_values**2)
    fixed_sum, products = correlate(fixed_values, moving_mask, moving_values)
    (fixed_squares,) = correlate(fixed_values**2, moving_mask)
    count = np.maximum(count, 1)
    variances = (fixed_squares - fixed_sum**2 / count) * (moving_squares - moving_sum**2 / count)
    # The floor excludes constant overlaps, whose variance is rounding error.
    ncc = (products - fixed_sum * moving_sum / count) / np.sqrt(np.maximum(variances, 1e-6 * variances.max() + 1e-12))
    ncc[count < _MIN_OVERLAP_FRACTION * count.max()] = -1
    last_voxel = np.unravel_index(ncc.argmax(), ncc.shape)[::-1]  # the index in `grid` of the fixed image's last voxel
    shift = grid.to_physical(last_voxel) - fixed.grid.to_physical(np.subtract(fixed.grid.size, 1))
    return build_affine(np.eye(3), shift)
