"""Divides the lungs into lobes along their fissures. It imports without numba."""

from collections.abc import Collection, Mapping

import numpy as np

from lungreg.core.grid import Array, Grid, build_affine
from lungreg.core.volume import Volume

from .fissures.surface import FISSURE_LABELS, FissureName, Surface

_SAMPLE_SPACING_MM = 3.0  # a fissure is flat to a fraction of a voxel over this distance
_SLAB_VOXELS = 2_000_000


def _build_interpolation_matrix(length: int, step: int, sample_count: int) -> Array:
    """Return the weights (length, sample_count) that interpolate linearly between samples `step` voxels apart."""
    return np.maximum(1 - np.abs(np.arange(length)[:, None] / step - np.arange(sample_count)), 0).astype(np.float32)


def compute_mask_above(surface: Surface, grid: Grid) -> Array:
    """Return whether each voxel of `grid` lies above `surface`."""
    steps = np.maximum(_SAMPLE_SPACING_MM / grid.spacing, 1).astype(int)
    counts = -(-(np.array(grid.size) - 1) // steps) + 1
    samples = Grid(tuple(counts.tolist()), grid.to_world @ build_affine(np.diag(steps), 0))
    x_weights, y_weights, z_weights = map(_build_interpolation_matrix, grid.size, steps, counts)
    elevations = surface.compute_elevations(samples.get_points()).astype(np.float32)
    layers = np.tensordot(z_weights, elevations, 1)
    is_above = np.empty(grid.shape, bool)
    thickness = 1 + _SLAB_VOXELS * grid.size[2] // grid.voxel_count
    for start in range(0, len(layers), thickness):
        is_above[start : start + thickness] = y_weights @ layers[start : start + thickness] @ x_weights.T > 0
    return is_above


def divide_lung(lung: Volume, labels: Collection[int], surfaces: Mapping[FissureName, Surface]) -> dict[int, Volume]:
    """Return the mask of each lobe of `labels`, on the grid of the mask `lung`, which `surfaces` divide."""
    remainder, masks = lung.array, {}
    for name, surface in surfaces.items():
        is_above = compute_mask_above(surface, lung.grid)
        masks[FISSURE_LABELS[name][1]], remainder = remainder & ~is_above, remainder & is_above
    masks[min(labels)] = remainder
    return {label: lung.with_values(masks[label]) for label in sorted(masks)}
