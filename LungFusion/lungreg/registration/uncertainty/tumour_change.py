"""Growth and shrinkage of solid tissue between two CTs, and the motion of the tissue around it.

Solid tissue is incompressible, so its volume in corresponding regions is equal, whether or not the flow
has matched a tumour's surface.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage
from scipy.sparse.linalg import LinearOperator, cg

from lungreg.core.grid import Array, Grid
from lungreg.core.structures.classification import TARGET_ROLES
from lungreg.core.structures.structure import Structure
from lungreg.core.volume import Volume
from lungreg.numerics.fields import compute_jacobians, remove_folds
from lungreg.numerics.filters import resample_separable
from lungreg.numerics.intensities import AIR_HU
from lungreg.numerics.interpolation import warp
from lungreg.numerics.mapping import Mapping
from lungreg.numerics.masks.distance_map import compute_squared_distances

from .retained_scans import DownsampledPair

# Set on simulated tumours in real lungs (the benchmark table `structure_changes`).
_AERATED_HU = -400  # at full exhalation the dependent lung approaches it
_INFLUENCE_MM = 20.0  # the distance to which the flow drags the lung along with a tumour's surface
_NOISE_PER_VOXEL = 0.25  # three standard deviations of one voxel's solid fraction
_MIN_TUMOUR_FRACTION = 0.125  # of a CTV: a tumour of half its diameter
_MAX_VOLUME_RATIO = 1.25  # 8% in diameter, about the precision of a contour
_MAX_BREATH_RATIO = 1.3  # of the regional lung volume in a tidal breath


@dataclass(frozen=True)
class SolidVolumeChange:
    """The solid tissue in and next to a structure: its volume in the fixed less that in the moving scan, in mL."""

    difference_ml: float
    is_significant: bool


def _compute_occupancy(mask: Volume, image: Grid, margin_mm: float) -> Volume:
    """Return the fraction of each voxel of `image` that `mask` fills, in a box with a margin around it."""
    grid = image.crop_to_points(Grid.from_points(mask.grid.corners, image.axes, margin_mm).corners)
    padded = mask.pad(2)
    resampled = resample_separable(padded, padded.grid.with_spacing(np.maximum(mask.grid.spacing, grid.spacing.min())))
    return Volume(np.nan_to_num(warp(resampled, grid).array), grid)


def _compute_solid_fraction(hounsfield: Array) -> Array:
    """Return a ramp over the middle half of the range from the local lung to water, so that the breath cancels."""
    aerated = hounsfield[hounsfield < _AERATED_HU]
    lung_hu = np.median(aerated) if aerated.size else AIR_HU
    return np.asarray((1.5 - 2 * hounsfield / lung_hu).clip(0, 1))


def _compute_regional_volume_ratio(mapping: Mapping, region: Grid) -> float:
    """Return the fixed over the moving volume of an affine fit around the box `region`."""
    offsets = (np.ptp(region.corners, axis=0).max() / 2 + _INFLUENCE_MM) * (np.indices((3, 3, 3)).reshape(3, -1).T - 1)
    mapped = mapping.move(region.centre + offsets)
    return 1 / abs(float(np.linalg.det(np.linalg.lstsq(offsets, mapped - mapped.mean(axis=0))[0])))


def measure_solid_volume_change(pair: DownsampledPair, mapping: Mapping, fixed: Structure) -> SolidVolumeChange:
    """Compare two CTs within one voxel of `fixed`, which overlaps the fixed scan, and in changes that adjoin it."""
    image = pair.fixed.downsampled
    inside = _compute_occupancy(fixed.mask, image.grid, _INFLUENCE_MM)
    values = image.crop_to_points(inside.grid.corners).array
    warped = mapping.resample(pair.moving.downsampled, inside.grid).array
    fixed_solid, moving_solid = _compute_solid_fraction(values), _compute_solid_fraction(warped)
    region = inside.array >= inside.array.max() / 2
    if fixed.role == "GTV":  # the opening removes misaligned edges
        is_unmatched = ndimage.binary_opening(np.abs(fixed_solid - moving_solid) > 0.5, np.ones((2, 2, 2)))
        region = ndimage.binary_propagation(region, mask=region | is_unmatched)
    region = ndimage.binary_dilation(region) & ~np.isnan(values + warped)
    jacobians = compute_jacobians(inside.with_values(mapping.compute_displacements(inside.grid)))[1]
    fixed_solid, moving_solid = fixed_solid[region], (moving_solid * jacobians)[region]
    difference, volume = float(fixed_solid.sum() - moving_solid.sum()), inside.array[region] @ jacobians[region]
    reference = max(moving_solid.sum(), volume * (_MIN_TUMOUR_FRACTION if fixed.role in TARGET_ROLES[1:] else 1), 1)
    # Part of a blurred tumour is lung, which expands with the breath.
    breath_ratio = np.clip(
        _compute_regional_volume_ratio(mapping, fixed.mask.grid), 1 / _MAX_BREATH_RATIO, _MAX_BREATH_RATIO
    )
    low, high = sorted((1.0, breath_ratio))
    is_within_limits = low / _MAX_VOLUME_RATIO < 1 + difference / reference < high * _MAX_VOLUME_RATIO
    is_noise = abs(difference) <= _NOISE_PER_VOXEL * np.sqrt(region.sum())
    return SolidVolumeChange(difference * image.grid.voxel_mm3 / 1000, not (is_within_limits or is_noise))


def interpolate_across_tumours(pair: DownsampledPair, mapping: Mapping, changed: Sequence[Structure]) -> Mapping:
    """Return the motion of the tissue around tumours that have grown or shrunk.

    Near the solid part of each structure in `changed`, which lie in the fixed scan, the field is replaced by
    the harmonic interpolation of its surroundings. That preserves any affine motion.
    """
    if mapping.field is None or mapping.field_grid is None or not changed:
        return mapping
    field, nodes = mapping.field.with_values(mapping.field.array.copy()), mapping.field_grid
    for structure in changed:
        inside = _compute_occupancy(structure.mask, nodes, _INFLUENCE_MM + nodes.spacing.max())
        hounsfield = np.fmax(
            warp(pair.fixed.downsampled, inside.grid).array,
            mapping.resample(pair.moving.downsampled, inside.grid).array,
        )
        tumour = (inside.array > 0.5) & (hounsfield > _AERATED_HU)
        if tumour.any():
            is_unknown = compute_squared_distances(inside.with_values(tumour)) <= _INFLUENCE_MM**2
            _solve_laplace(field.array[nodes.get_bounding_box(inside.grid.corners)], is_unknown)
    remove_folds(field)
    return replace(mapping, field=field)


def _solve_laplace(vectors: Array, is_unknown: Array) -> None:
    """Replace `vectors` [z, y, x, 3] in the mask `is_unknown` by the harmonic function of the others, in place."""

    def apply_laplacian(corrections: Array) -> Array:
        values = np.zeros(is_unknown.shape)
        values[is_unknown] = corrections
        return np.asarray(-ndimage.laplace(values, mode="nearest")[is_unknown])

    operator = LinearOperator((int(is_unknown.sum()),) * 2, apply_laplacian, dtype=float)
    for component in np.moveaxis(vectors, -1, 0):
        residuals = ndimage.laplace(component.astype(float), mode="nearest")[is_unknown]
        component[is_unknown] += cg(operator, residuals, rtol=1e-3)[0]
