"""Grids, filters and fields against SimpleITK, scipy and analytic answers."""

import numba
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from lungreg.core.grid import Grid, build_affine
from lungreg.core.structures.structure import resample_mask
from lungreg.core.volume import Volume
from lungreg.numerics.compilation import report_compilation
from lungreg.numerics.fields import MIN_JACOBIAN, compute_affine_field, compute_jacobians, remove_folds
from lungreg.numerics.filters import blur, resample_separable, shrink
from lungreg.numerics.interpolation import sample, sample_nearest
from lungreg.numerics.mapping import Mapping
from lungreg.numerics.masks.distance_map import compute_squared_distances
from support import DIRECTIONS, get_array, transform_test_points

directions = st.sampled_from(sorted(DIRECTIONS))
seeds = st.integers(0, 10_000)


def make_random_volume(direction, seed, components=(), smooth=2.0, scale=1.0):
    random = np.random.default_rng(seed)
    axes = DIRECTIONS[direction] * random.uniform(1, 3, 3)
    grid = Grid.from_centre(random.integers(12, 20, 3), axes, random.uniform(-2, 2, 3))
    noise = random.normal(size=grid.shape + components)
    array = ndimage.gaussian_filter(noise, smooth, axes=(0, 1, 2))
    return Volume((scale * array / array.std()).astype(np.float32), grid)


def sample_interior_points(grid, count=200):
    return grid.to_physical(np.random.default_rng(0).uniform(0, 1, (count, 3)) * (np.array(grid.size) - 1))


@given(directions, seeds)
def test_axis_aligned_view_preserves_voxel_positions(direction, seed):
    volume = make_random_volume(direction, seed)
    aligned, points = volume.to_axis_aligned(), sample_interior_points(volume.grid)
    assert (aligned.grid.direction.diagonal() > 0.7).all()
    np.testing.assert_allclose(sample(aligned, points), sample(volume, points), atol=1e-4)


@given(directions, directions, seeds)
def test_mapping_moves_points_and_voxels_as_simpleitk_does(direction, other, seed):
    source, field = make_random_volume(other, seed + 1), make_random_volume(direction, seed, (3,))
    mapping = Mapping(field, after=build_affine(DIRECTIONS["oblique"] * 1.1, (1, -2, 0.5)))
    points = sample_interior_points(field.grid)
    np.testing.assert_allclose(mapping.move(points), transform_test_points(mapping.to_transform(), points), atol=1e-4)

    grid = field.to_axis_aligned().grid.with_spacing(1.3).crop((slice(2, -2),) * 3)
    reference = Volume(np.zeros(grid.shape, np.float32), grid).to_image()
    expected = get_array(sitk.Resample(source.to_image(), reference, mapping.to_transform(), sitk.sitkLinear, np.nan))
    actual = mapping.resample(source, grid).array
    assert (np.isnan(actual) != np.isnan(expected)).mean() < 0.002
    assert np.nanmax(np.abs(actual - expected)) < 1e-3


@given(seeds, st.floats(0.5, 3))
def test_blur_matches_scipy(seed, sigma):
    array = make_random_volume("plain", seed, smooth=0.5).array
    radius = int(np.ceil(3 * sigma - 1e-6)) - 1  # the kernel of `blur` ends just below three sigmas
    expected = ndimage.gaussian_filter(array, sigma, mode="nearest", radius=radius)
    np.testing.assert_allclose(blur(array, sigma), expected, atol=1e-5)


@given(directions, seeds, st.floats(0.7, 4), st.booleans())
def test_separable_resampling_preserves_a_linear_ramp(direction, seed, spacing, sharp):
    grid = make_random_volume(direction, seed).grid
    grid, slope = Grid.from_centre((40, 40, 40), grid.axes, grid.centre), np.array([1.0, -0.5, 0.3])
    target = Grid.from_centre((3, 3, 3), grid.direction * spacing, grid.centre + 0.4)
    actual = resample_separable(Volume(grid.get_points() @ slope, grid), target, sharp=sharp).array
    np.testing.assert_allclose(actual, target.get_points() @ slope, atol=0.3)


def test_shrinking_neither_spreads_nor_dilutes_missing_data():
    grid, array = Grid.from_centre((16, 16, 16), np.eye(3), 0), np.full((16, 16, 16), 7, np.float32)
    array[8:] = np.nan
    coarse = shrink(Volume(array, grid), grid.downsample(2)).array
    np.testing.assert_allclose(coarse[:4], 7, rtol=1e-6)
    assert np.isnan(coarse[4:]).all()


@given(directions, seeds)
def test_jacobian_of_an_affine_field_is_its_determinant(direction, seed):
    linear = np.eye(3) + np.random.default_rng(seed).uniform(-0.3, 0.3, (3, 3))
    grid = make_random_volume(direction, seed).grid
    for actual in compute_jacobians(Volume(compute_affine_field(build_affine(linear, 5), grid), grid)):
        np.testing.assert_allclose(actual[1:-1, 1:-1, 1:-1], np.linalg.det(linear), atol=1e-4)


@given(directions, seeds, st.floats(1, 30))
def test_unfolding_leaves_no_fold(direction, seed, scale):
    field = make_random_volume(direction, seed, (3,), smooth=1.5, scale=scale)
    remove_folds(field)
    assert compute_jacobians(field)[0].min() >= MIN_JACOBIAN


def test_unfolding_preserves_pure_sliding():
    grid = Grid.from_centre((20, 20, 20), np.eye(3) * 3, 0)
    field = Volume(np.zeros((20, 20, 20, 3), np.float32), grid)
    field.array[:, :, 10:, 2] = 30
    before = field.array.copy()
    remove_folds(field)
    np.testing.assert_array_equal(field.array, before)


@given(directions, seeds)
def test_inverse_undoes_the_mapping(direction, seed):
    field = make_random_volume(direction, seed, (3,), smooth=4, scale=0.7)
    mapping = Mapping(field, after=build_affine(DIRECTIONS["coronal"], (30, 0, 5)))
    points = sample_interior_points(field.grid)
    moved = mapping.move(points)
    restored = transform_test_points(mapping.invert(Grid.from_points(moved, np.eye(3))).to_transform(), moved)
    assert np.linalg.norm(restored - points, axis=1).mean() == pytest.approx(0, abs=0.03)


@given(directions, seeds, st.floats(0.5, 3.5))
def test_distances_match_scipy(direction, seed, level):
    volume = make_random_volume(direction, seed, smooth=0.7)
    mask = volume.with_values(volume.array >= min(level, volume.array.max()))
    expected = ndimage.distance_transform_edt(~mask.array, mask.grid.spacing[::-1])
    np.testing.assert_allclose(compute_squared_distances(mask), expected**2, rtol=1e-5, atol=1e-6)


@given(directions, seeds, st.tuples(*[st.integers(-25, 25)] * 3))
def test_mask_resampling_on_a_shifted_grid_equals_nearest_neighbor_sampling(direction, seed, shift):
    volume = make_random_volume(direction, seed)
    mask = volume.with_values(volume.array > 0)
    grid = Grid((9, 22, 14), mask.grid.to_world @ build_affine(np.eye(3), shift))
    np.testing.assert_array_equal(resample_mask(mask, grid), sample_nearest(mask, grid.get_points()))


def test_progress_annotates_a_stage_that_compiles():
    stages = []
    with report_compilation(lambda _, stage: stages.append(stage)) as progress:
        progress(0, "One")
        assert numba.njit(lambda: 3)() == 3
        progress(0.5, "Two")
    assert stages == ["One", "One (compiling, only this once)", "Two"]


def test_a_view_of_an_image_outlives_the_image():
    array = Volume.from_image(sitk.Image((200, 200, 200), sitk.sitkInt32) + 7).array[::50]
    _overwriting = [sitk.Image((200, 200, 200), sitk.sitkInt32) for _ in range(3)]
    assert (array == 7).all()
