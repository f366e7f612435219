"""The SIMD kernels against numpy and scipy, at image widths around the SIMD width."""

import numpy as np
import pytest
from scipy import ndimage

from lungreg.core.grid import Grid
from lungreg.core.volume import Volume
from lungreg.numerics.filters import blur
from lungreg.numerics.interpolation import sample, warp
from lungreg.registration.flow.kernels import sum_moments, sum_normal_equations

pytestmark = pytest.mark.parametrize("shape", [(1, 1, 1), (3, 20, 1), (2, 3, 15), (5, 17, 16), (4, 5, 17), (7, 35, 50)])


def make_random_images(shape, missing=0.0):
    random = np.random.default_rng(0)
    pair = random.random((2, *shape), np.float32)
    pair[random.random(pair.shape) < missing] = np.nan
    return pair


def sum_per_cell(quantities, cell):
    sums = np.nan_to_num(np.stack(quantities, axis=-1))
    for axis in range(3):
        sums = np.add.reduceat(sums, range(0, sums.shape[axis], cell), axis)
    return sums


def compute_derivative(image, axis):
    steps = np.diff(image, axis=axis, prepend=image.take([0], axis), append=image.take([-1], axis))
    both = np.stack([np.delete(steps, end, axis) for end in (0, -1)])
    result = np.nansum(both, axis=0) / np.maximum((~np.isnan(both)).sum(axis=0), 1)
    if axis == 2:
        result[..., [0, -1]] = 0
    return result


@pytest.mark.parametrize("cell", [1, 3, 20])
def test_cell_sums_match_numpy(shape, cell):
    f, w = make_random_images(shape, missing=0.2)
    valid = 0 * (f + w) + 1
    moments = sum_per_cell([valid * q for q in (1, f, w, f * f, w * w, f * w)], cell)
    sum_moments(0, len(moments), f, w, cell, actual := np.empty_like(moments))
    assert actual == pytest.approx(moments, rel=1e-4)

    gains = np.random.default_rng(1).random((*moments.shape[:3], 3), np.float32)
    fixed_gain, warped_gain, offset = np.moveaxis(gains[tuple(np.indices(shape) // cell)], -1, 0)
    x, y, z = (
        valid * (0.7 * fixed_gain * compute_derivative(f, a) + 0.3 * warped_gain * compute_derivative(w, a))
        for a in (2, 1, 0)
    )
    r = fixed_gain * f - warped_gain * w - offset
    equations = sum_per_cell([x * x, x * y, x * z, y * y, y * z, z * z, x * r, y * r, z * r], cell)
    actual = np.empty(equations.shape, np.float32)
    sum_normal_equations(0, len(actual), f, w, cell, gains, np.float32(0.3), actual)
    assert actual == pytest.approx(equations, rel=1e-4, abs=1e-4)


def test_a_vector_blur_matches_scipy(shape):
    vectors = np.stack(make_random_images(shape), axis=-1)
    expected = ndimage.gaussian_filter(vectors, (1.2, 1.2, 1.2, 0), mode="nearest", radius=3)
    assert blur(vectors, 1.2) == pytest.approx(expected, abs=1e-5)


def test_a_warp_matches_scipy(shape):
    image = Volume(make_random_images(shape)[0], grid := Grid(shape[::-1], np.eye(4)))
    field_grid = grid.downsample(3)
    field = Volume(np.random.default_rng(2).uniform(-1, 1, (*field_grid.shape, 3)), field_grid)
    positions = grid.get_points() + sample(field, grid.get_points())
    indices = np.moveaxis(positions[..., ::-1], -1, 0)
    expected = ndimage.map_coordinates(image.array, indices, order=1, mode="nearest")
    expected[~grid.contains(positions)] = np.nan
    assert warp(image, grid, field).array == pytest.approx(expected, abs=1e-4, nan_ok=True)
