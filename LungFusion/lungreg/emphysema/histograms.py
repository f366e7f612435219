"""Cumulative histograms of lung density, and their conversion to another noise level or slice thickness.

A distribution is an array (..., len(LEVELS_HU)): the fraction of the voxels below each level.
"""

import numpy as np
from scipy.special import ndtr, ndtri

from lungreg.core.grid import Array

LEVELS_HU = np.arange(-1100, -399)
_BIN_HU = 4
_EM_ITERATIONS = 400
_MIN_NOISE_HU = 3.0  # so that a Gaussian spans a bin
_MIN_FRACTION = 1e-5  # about one of a lobe's sampled voxels


def count_levels(hu: Array, labels: Array, region_count: int) -> Array:
    """Return the counts (region, len(LEVELS_HU) + 1) below, between and above the levels. NaN is not counted."""
    is_counted = (labels > 0) & ~np.isnan(hu)
    bin_count = len(LEVELS_HU) + 1
    bins = (hu[is_counted] - np.float32(LEVELS_HU[0] - 1)).clip(0, bin_count - 1).astype(np.intp)
    bins += (labels[is_counted].astype(np.intp) - 1) * bin_count
    return np.bincount(bins, minlength=region_count * bin_count).reshape(region_count, bin_count)


def accumulate_counts(counts: Array) -> Array:
    """Return the distributions of the counts from `count_levels`; zeros for an empty region."""
    return np.asarray(counts.cumsum(axis=-1)[..., :-1] / np.maximum(counts.sum(axis=-1, keepdims=True), 1))


def get_percent_below(distributions: Array, level_hu: float) -> Array:
    """Return the percentage of each of `distributions` (region, level) below `level_hu`."""
    return np.array([100 * np.interp(level_hu, LEVELS_HU, each) for each in distributions])


def compute_percentile(distributions: Array, percent: float) -> Array:
    """Return the HU below which `percent` of each of `distributions` (region, level) lies; NaN if above all."""
    increasing = np.maximum.accumulate(distributions, axis=-1) + 1e-12 * np.arange(len(LEVELS_HU))
    return np.array([np.interp(percent / 100, each, LEVELS_HU - 0.5, right=np.nan) for each in increasing])


def convert_noise(distributions: Array, noise_hu: float, target_hu: float, air_hu: float, floor_hu: float) -> Array:
    """Return `distributions` (region, level) as if their Gaussian noise had the standard deviation `target_hu`.

    Noise convolves a histogram whatever its spatial correlation. The noise-free histogram is estimated by expectation
    maximisation, with no lung below `air_hu`. Values at or below `floor_hu` may have been clipped, and form one bin.
    """
    noise_hu, target_hu = max(noise_hu, _MIN_NOISE_HU), max(target_hu, _MIN_NOISE_HU)
    if np.isclose(noise_hu, target_hu):
        return distributions
    means = np.arange(air_hu, LEVELS_HU[-1] + 4 * noise_hu, _BIN_HU)
    source, target = (ndtr((LEVELS_HU - means[:, None]) / sigma) for sigma in (noise_hu, target_hu))
    edges = slice(int(np.searchsorted(LEVELS_HU, floor_hu, "right")), None, _BIN_HU)
    kernel, observed = (np.diff(each[:, edges], prepend=0, append=1).clip(0) for each in (source, distributions))
    weights = observed @ kernel.T + 1e-9
    for _ in range(_EM_ITERATIONS):
        weights *= (observed / (weights @ kernel + 1e-12)) @ kernel.T
    # What the model does not explain is kept where the noise is hardly changed, so that the result is continuous.
    residual = (distributions - weights @ source) * (floor_hu < LEVELS_HU)
    similarity = (min(noise_hu, target_hu) / max(noise_hu, target_hu)) ** 2
    return np.asarray((weights @ target + similarity * residual).clip(0, 1))


def extrapolate_blur(observed: Array, blurred: Array, gain: float) -> Array:
    """Return `observed` (region, level) moved away from `blurred` by `gain` times their difference, as probits."""
    first, second = (ndtri(each.clip(_MIN_FRACTION, 1 - _MIN_FRACTION)) for each in (observed, blurred))
    return np.asarray(np.maximum.accumulate(ndtr(first + gain * (first - second)), axis=-1))
