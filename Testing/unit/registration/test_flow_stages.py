"""The flow's solver, its wide search and its weights, against known answers."""

import numpy as np
import pytest
from scipy import ndimage, sparse
from scipy.sparse.linalg import spsolve

from lungreg.core.grid import Grid, build_affine
from lungreg.core.volume import Volume
from lungreg.numerics.filters import build_pyramid, shrink
from lungreg.numerics.interpolation import warp
from lungreg.registration.flow.non_corresponding import find_non_corresponding_voxels
from lungreg.registration.flow.search import search_displacements
from lungreg.registration.flow.solver import solve_flow_equations

_SYMMETRIC = [[0, 1, 2], [1, 3, 4], [2, 4, 5]]


def build_laplacian(stiffness):
    indices, edges = np.arange(stiffness.size).reshape(stiffness.shape), []
    for axis in range(3):
        first, second = (np.delete(indices, end, axis).ravel() for end in (0, -1))
        weights = (stiffness.flat[first] + stiffness.flat[second]) / 2
        edges.append(sparse.coo_array((weights, (first, second)), (stiffness.size,) * 2))
    return sparse.csgraph.laplacian(sum(edges) + sum(edges).T)


@pytest.mark.parametrize("shape", [(1, 1, 5), (3, 4, 2), (12, 11, 13)])
def test_the_multigrid_cycle_converges_to_the_direct_solution_across_a_hole(shape):
    random, weights = np.random.default_rng(0), (1.0, 2.0, 0.5, 0.0)
    gradients = random.normal(size=(*shape, 3, 4))
    gradients[2:10, 2:9, 2:11] = 0
    hessians, target = gradients @ gradients.swapaxes(-1, -2), random.normal(3, 1, (*shape, 3, 1))
    stiffness, flow = random.uniform(0.3, 1, shape).astype(np.float32), np.zeros((*shape, 3), np.float32)
    matrix = sparse.block_diag(hessians.reshape(-1, 3, 3)) + sparse.kron(
        build_laplacian(stiffness), np.diag(weights[:3])
    )
    expected = spsolve(matrix.tocsc(), (hessians @ target).ravel()).reshape(flow.shape)
    for _ in range(8 if min(shape) > 3 else 30):  # a small grid is not coarsened
        equations = np.empty((*shape, 9), np.float32)
        equations[..., _SYMMETRIC], equations[..., 6:] = hessians, (hessians @ (target - flow[..., None]))[..., 0]
        flow = solve_flow_equations(equations, stiffness, flow, weights)
    assert flow == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("axes", [np.diag([6.0, 6, 6]), np.diag([-6.0, 5, 7]), 6 * np.eye(3)[[1, 2, 0]]])
def test_the_search_recovers_opposite_shifts_of_six_voxels_under_a_change_of_density(axes):
    texture = ndimage.gaussian_filter(np.random.default_rng(1).normal(size=(40, 40, 70)), 0.8).astype(np.float32)
    grid = Grid((70, 40, 40), build_affine(axes, (5, -30, 12)))
    shifts = np.where(np.arange(70)[:, None] < 35, (2, -6, 0), (-1, 3, 6)) @ axes.T
    field = Volume(np.broadcast_to(shifts, (*grid.shape, 3)).astype(np.float32), grid)
    result = search_displacements(warp(Volume(texture, grid), grid, field), Volume(2 * texture + 5, grid), (0.01, 0.01))
    assert result.array[2:5, 2:5, 2:4] == pytest.approx(np.broadcast_to(shifts[0], (3, 3, 2, 3)), abs=0.5)
    assert result.array[2:5, 2:5, 10:12] == pytest.approx(np.broadcast_to(shifts[-1], (3, 3, 2, 3)), abs=0.5)


@pytest.mark.parametrize(
    ("hounsfield", "layer_count", "is_excluded"),
    [(20, 10, True), (20, 1, False), (-350, 10, False)],
    ids=["consolidation", "misaligned edge", "exhaled lung"],
)
def test_only_thick_solid_tissue_lacks_correspondence(hounsfield, layer_count, is_excluded):
    lung = Volume(np.full((30, 20, 20), -900, np.float32), Grid((20, 20, 30), np.diag([2.0, 2, 2, 1])))
    changed = lung.array.copy()
    changed[10 : 10 + layer_count] = hounsfield
    for first, second in ((lung.array, changed), (changed, lung.array)):
        excluded = find_non_corresponding_voxels(lung.with_values(first), second).array
        assert excluded[9 : 11 + layer_count].all() == excluded.any() == is_excluded
        assert not excluded[:5].any()


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 5, 1), (7, 8, 33)])
def test_a_pyramid_level_equals_the_general_downsampling(shape):
    random = np.random.default_rng(2)
    values = np.where(random.random(shape) < 0.25, np.nan, random.random(shape)).astype(np.float32)
    volume = Volume(values, Grid(shape[::-1], np.eye(4)))
    expected = shrink(volume, volume.grid.downsample(2))
    assert build_pyramid(volume, 2)[1].array == pytest.approx(expected.array, abs=1e-5, nan_ok=True)
