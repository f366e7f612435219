"""The projector, the Gaussian mean and the bounded step, against closed forms and a library."""

from itertools import islice

import numpy as np
import pytest
from scipy.optimize import lsq_linear

from lungreg.core.grid import Grid
from lungreg.core.volume import Volume
from lungreg.fusion.camera.projector import Projector, compute_gaussian_mean
from lungreg.models.fit import POSE_PARAMETER_COUNT, DeformationBasis, ModelFit, solve_bounded_step
from lungreg.numerics.filters import blur, resample_separable

GRID = Grid.from_centre((61, 61, 2), np.eye(3) * 5, 0)
X, Y, _ = np.moveaxis(GRID.get_points(), -1, 0)
WATER = 0.015 * np.clip(0.5 + (120 - np.hypot(X, Y)) / 5, 0, 1)


def create_projector(full_turn):
    return Projector(GRID, np.hypot(X, Y)[0] < 148, 48, full_turn=full_turn)


@pytest.mark.parametrize("full_turn", [True, False])
def test_transmission_in_a_water_cylinder_matches_the_closed_form(full_turn):
    projector = create_projector(full_turn)
    mean = projector.to_volume(projector.compute_transmission(WATER).mean(axis=0))[0]
    angles = np.linspace(0, 2 * np.pi, 720, endpoint=False)
    for steps in (0, 8, 16):
        r = 5 * steps
        paths = np.sqrt(120**2 - (r * np.sin(angles)) ** 2) - r * np.cos(angles)
        expected = np.exp(-0.015 * paths).mean()
        assert [mean[30, 30 + steps], mean[30 - steps, 30]] == pytest.approx([expected] * 2, rel=0.03)


def test_osem_with_attenuation_recovers_the_activity():
    projector, activity = create_projector(True), np.exp(-((X - 40) ** 2 + (Y + 20) ** 2) / 1500)
    columns, transmission = projector.to_columns(activity), projector.compute_transmission(WATER)
    assert projector.project(columns, None).sum(axis=(1, 2)) == pytest.approx(columns.sum(), rel=1e-4)
    estimates = projector.iterate_osem(projector.project(columns, transmission), transmission, 8)
    np.testing.assert_allclose(projector.to_volume(next(islice(estimates, 79, None))), activity, atol=0.03)


@pytest.mark.parametrize("seed", range(8))
def test_the_bounded_step_matches_bounded_least_squares(seed):
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(60, 30)) * 10 ** rng.uniform(-2, 2, 30)
    target, low, high = rng.normal(size=60) * 10, -rng.random(30), rng.random(30)
    low[:3], high[3:5], low[5:8], high[5:8] = 0, 0, -np.inf, np.inf
    expected = lsq_linear(rows[:, :-1], target, (low[:-1], high[:-1]), "bvls", 1e-14).x
    low[-1] = high[-1] = 0
    step = solve_bounded_step(rows.T @ rows, rows.T @ target, low, high)
    np.testing.assert_allclose(step, [*expected, 0], atol=1e-6)


@pytest.mark.parametrize("block_size", [1, 2, 3])
def test_the_gaussian_mean_equals_a_blur_of_the_block_means(block_size):
    stack = np.random.default_rng(0).random((2, 12, 18, 24), np.float32)
    grid = Grid((24, 18, 12), np.eye(4))
    expected = [blur(resample_separable(Volume(v, grid), grid.downsample(block_size)).array, 1.3) for v in stack]
    np.testing.assert_allclose(compute_gaussian_mean(stack, 1.3, block_size), expected, atol=1e-5)


def create_linear_basis(matrices, centre):
    control_grid, count = Grid.from_centre((4, 5, 6), np.diag([3.0, -2, 5]), 0), len(matrices)
    modes = np.einsum("mij,zyxj->zyxim", matrices, control_grid.get_points()).astype(np.float32)
    return DeformationBasis(control_grid, 0 * modes[..., 0], modes, np.eye(count), centre, np.full(count, 3.0))


def test_selected_modes_give_the_jacobian_with_the_other_modes_at_their_mean():
    matrices = np.random.default_rng(0).normal(0, 0.1, (3, 3, 3))
    basis = create_linear_basis(matrices, np.array([0.5, -1, 2]))
    fit = ModelFit(basis.select_modes(np.array([2, 0])), np.diag([1.1, 1, 1, 1]), np.array([-1.0, 1.5]))
    expected = 1.1 * np.linalg.det(np.eye(3) + np.tensordot([1.5, -1, -1], matrices, 1))
    np.testing.assert_allclose(fit.jacobian_determinant, expected, rtol=1e-5)


def test_effective_weight_count_follows_the_ratio_of_data_to_prior_precision():
    curvature = np.diag([1.0] * POSE_PARAMETER_COUNT + [1, 2, 1e6])
    fit = ModelFit(create_linear_basis(np.zeros((3, 3, 3)), np.zeros(3)), np.eye(4), np.zeros(3), 0, curvature)
    assert fit.effective_weight_count == pytest.approx(1.5, abs=1e-3)
