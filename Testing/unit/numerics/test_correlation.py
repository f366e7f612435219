"""Known answers of the correlation, the FFT shift searches and the normalised convolution."""

import math

import numpy as np
import pytest

from lungreg.core.grid import Grid
from lungreg.core.volume import Volume
from lungreg.numerics.correlation import CrossCorrelator, compute_ncc, find_correlation_shift, find_masked_ncc_shift
from lungreg.numerics.filters import NormalizedConvolution


def test_ncc_is_the_pearson_correlation_of_the_finite_pairs():
    first, second = np.array([1, 2, 3, np.nan, 5]), np.array([1, 3, 2, 4, np.inf])
    assert compute_ncc(first, second) == pytest.approx(0.5)
    assert compute_ncc(first, 7 - 2 * first) == pytest.approx(-1)
    assert math.isnan(compute_ncc(first, second, min_count=4))


def test_ncc_of_a_constant_is_nan_unless_regularized():
    ramp, constant = np.arange(3.0), np.full(3, 0.1)
    assert math.isnan(compute_ncc(ramp, constant))
    assert compute_ncc(ramp, constant, epsilon=1e-6) == pytest.approx(0)


def test_cross_correlation_is_indexed_by_lag_modulo_the_shape():
    correlation = CrossCorrelator(np.array([1.0, 2]), [5]).correlate(np.array([3.0, 4, 5]))
    np.testing.assert_allclose(correlation, [11, 14, 5, 0, 6], atol=1e-12)


def test_shift_searches_recover_the_translation_of_a_cropped_image():
    values = np.random.default_rng(0).standard_normal((12, 14, 16), np.float32)
    image = Volume(values, Grid((16, 14, 12), np.diag([2.0, 3, 4, 1])))
    translation = np.eye(4)
    translation[:3, 3] = 10, -6, 8
    cropped = image.crop((slice(1, 9), slice(5, 14), slice(3, 12))).transform(translation)
    np.testing.assert_allclose(find_correlation_shift(image, cropped), translation[:3, 3], atol=1e-9)
    masked = cropped.with_values(np.where(cropped.array < 1.5, 3 * cropped.array + 100, np.nan).astype(np.float32))
    error_mm = find_masked_ncc_shift(image, masked)[:3, 3] - translation[:3, 3]
    assert (np.abs(error_mm) <= image.grid.spacing / 2 + 1e-9).all()  # its resolution is one voxel


def test_normalized_convolution_ignores_masked_values_and_decays_to_zero():
    mask = np.zeros((5, 5, 20), bool)
    mask[..., :5] = True
    mean = NormalizedConvolution(mask, 1.0).compute_mean(np.where(mask, 7.0, np.nan))
    np.testing.assert_allclose(mean[..., :7], 7, rtol=1e-6)
    assert not mean[..., 8:].any()


def test_normalized_convolution_applies_fractional_weights():
    weights, values = np.zeros((2, 1, 1, 9), np.float32)
    weights[..., [3, 5]], values[..., [3, 5]] = (0.25, 0.75), (4, 8)
    assert NormalizedConvolution(weights, 1.0).compute_mean(values)[0, 0, 4] == pytest.approx(7)
