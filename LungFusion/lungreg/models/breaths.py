"""Displacement fields of breaths: each is scaled to a standard chest, and its mean displacement is subtracted."""

from collections.abc import Sequence

import numpy as np

from lungreg.core.grid import Array, Grid, apply_matrix, build_affine
from lungreg.core.progress import Progress
from lungreg.core.volume import Volume
from lungreg.numerics.filters import blur

STANDARD_LUNGS_MM = np.array([250.0, 160.0, 230.0])
STANDARD_CONTROL_GRID = Grid.from_points(np.outer([-0.5, 0.5], STANDARD_LUNGS_MM), np.eye(3) * 18, margin_mm=25)
_MAX_POINT_COUNT = 1500
_SMOOTHING = 15.0  # correspondences have errors of 1 to 2 mm


def compute_chest_normalization(lung_points: Array) -> Array:
    """Return the 4 x 4 matrix that maps the bounding box of `lung_points` (n, 3) to the standard one."""
    low, high = np.percentile(lung_points, [0.5, 99.5], axis=0)
    scales = STANDARD_LUNGS_MM / (high - low)
    return build_affine(np.diag(scales), -scales * (low + high) / 2)


def _estimate_occupancy(points: Array, grid: Grid) -> Array:
    """Return the fraction of each voxel that is lung, from `points` that sample the lungs uniformly."""
    density = np.zeros(grid.shape, np.float32)
    indices = tuple(grid.index(points).round().astype(int).clip(0, np.array(grid.size) - 1).T[::-1])
    np.add.at(density, indices, 1)
    density = blur(density, 7 / grid.spacing)
    return np.asarray(np.minimum(density / np.median(density[indices]) * 1.3, 1))


def compute_breath_fields(breaths: Sequence[tuple[Array, Array]], progress: Progress) -> tuple[list[Array], Volume]:
    """Return each breath's field on `STANDARD_CONTROL_GRID`, and the mean occupancy of the inhale lungs.

    A breath is a pair of corresponding (inhale, exhale) points, each (n, 3) in LPS mm.
    """
    from scipy.interpolate import RBFInterpolator  # slow to import, and a fusion does not need it

    fields, occupancies, fine_grid = [], [], STANDARD_CONTROL_GRID.upsample(3)
    for index, (inhale, exhale) in enumerate(breaths):
        progress(index / len(breaths))
        normalization = compute_chest_normalization(inhale)
        starts = apply_matrix(normalization, inhale)
        displacements = apply_matrix(normalization, exhale) - starts
        displacements -= displacements.mean(axis=0)
        subset = np.random.default_rng(0).permutation(len(starts))[:_MAX_POINT_COUNT]
        # In 3D the thin-plate spline has the linear kernel.
        spline = RBFInterpolator(starts[subset], displacements[subset], smoothing=_SMOOTHING, kernel="linear", degree=1)
        nodes = STANDARD_CONTROL_GRID.get_points()
        fields.append(spline(nodes.reshape(-1, 3)).reshape(nodes.shape).astype(np.float32))
        occupancies.append(_estimate_occupancy(starts, fine_grid))
    return fields, Volume(np.mean(occupancies, axis=0), fine_grid)


def mirror_field(field: Array) -> Array:
    """Reflect a field [z, y, x, 3] in the midsagittal plane."""
    return np.asarray(field[:, :, ::-1] * np.array([-1, 1, 1], np.float32))
