"""Reductions over the phases: the mean mapping, and the mid-position, average and maximum-intensity images."""

from collections.abc import Iterable, Sequence

import numpy as np

from lungreg.core.grid import Array, Grid
from lungreg.core.volume import Volume
from lungreg.numerics.compilation import kernel
from lungreg.numerics.fields import invert_field, remove_folds
from lungreg.numerics.intensities import get_background_value, iter_warped_slabs, mask_padding, warp_intensities
from lungreg.numerics.mapping import Mapping, build_field_grid
from lungreg.numerics.thread_pool import run_parallel

_MID_POSITION_SPACE = "mid-position"
_MIN_WEIGHT = 1e-4  # a smaller sum of weights is rounding error


def compute_mean_mappings(mappings: Sequence[Mapping], weights: Array, grid: Grid) -> tuple[Mapping, Mapping]:
    """The mapping from the reference to the mid-position, and its inverse.

    `mappings` lead from the reference, on `grid`, to each phase. `weights` sum to 1.
    """
    grids = [mapping.field.grid for mapping in mappings if mapping.field is not None]
    grids = grids or [build_field_grid(grid, min(3.0, grid.extent_mm.max() / 48))]
    field_grid = max(grids, key=lambda each: each.voxel_count)  # the mean has no more detail than its terms
    mean = Volume(np.zeros((*field_grid.shape, 3), np.float32), field_grid)
    reference = mappings[0].source_space
    for mapping, weight in zip(mappings, weights, strict=True):
        mapping.require_source_space(reference)
        mean.array[:] += np.float32(weight) * mapping.compute_displacements(field_grid)
    remove_folds(mean)
    inverse = Mapping(invert_field(mean, field_grid)).with_spaces(_MID_POSITION_SPACE, reference)
    return Mapping(mean).with_spaces(reference, _MID_POSITION_SPACE), inverse


def compute_projections(phases: Iterable[Volume], weights: Array, grid: Grid) -> dict[str, Volume]:
    """The weighted mean ("average") and the maximum ("mip") on `grid` of the phases with a weight above 0."""
    mean, maximum = np.zeros(grid.shape, np.float32), np.full(grid.shape, -np.inf, np.float32)
    for phase, weight in zip(phases, weights, strict=True):
        if weight == 0:
            continue
        if not phase.grid.matches(grid):
            phase = warp_intensities(phase, Mapping(), grid, get_background_value(phase))
        for z, values in enumerate(phase.array):
            mean[z] += np.float32(weight) * values
            np.fmax(maximum[z], values, out=maximum[z])
    return {"average": Volume(mean, grid), "mip": Volume(maximum, grid)}


def compute_mid_position(
    phases: Iterable[Volume], mappings: Sequence[Mapping], weights: Array, inverse: Mapping, reference: Volume
) -> Volume:
    """The weighted mean of the phases, each resampled once into the mid-position.

    Parameters
    ----------
    mappings, weights
        For each phase, the mapping to it from the reference, and its weight. The weights sum to 1.
    inverse
        From the mid-position to the reference.
    reference
        Supplies the grid, and the air and the couch beyond the field of `inverse`.
    """
    assert inverse.field is not None
    image, air = mask_padding(reference), np.float32(get_background_value(reference))
    box = image.grid.get_bounding_box(inverse.field.grid.corners)
    patient, corner = image.crop(box), np.array([side.start for side in box], np.uint64)
    patient.array[:] = 0
    missing_weights = np.zeros(patient.grid.shape, np.float32)  # seldom written, so few pages are allocated
    for phase, mapping, weight in zip(phases, mappings, weights, strict=True):
        if weight == 0:
            continue
        for slab, values in iter_warped_slabs(phase, inverse.compose_with(mapping), patient.grid):
            arguments = values, np.float32(weight), image.array[box[0]][slab], corner, missing_weights[slab]
            run_parallel(_add_weighted, len(values), values.size // 8, *arguments)
    for total, missing in zip(patient.array, missing_weights, strict=True):
        if missing.any():
            coverage = 1 - missing
            total[:] = np.where(coverage > _MIN_WEIGHT, total / coverage.clip(_MIN_WEIGHT), air)
    for plane in image.array:
        plane[np.isnan(plane)] = air
    return image


@kernel
def _add_weighted(
    start: int, stop: int, values: Array, weight: np.float32, total: Array, corner: Array, missing_weights: Array
) -> None:
    """Add `weight * values` to `total` at the row and column of `corner`; for a NaN, `weight` to `missing_weights`."""
    for z in range(start, stop):
        for y in range(np.uint64(values.shape[1])):
            row, sums, nan_count = values[z, y], total[z, corner[1] + y, corner[2] :], 0
            for x in range(np.uint64(len(row))):
                nan_count += np.isnan(row[x])
                sums[x] += np.float32(0) if np.isnan(row[x]) else weight * row[x]
            if nan_count:
                for x in range(np.uint64(len(row))):
                    missing_weights[z, y, x] += weight if np.isnan(row[x]) else np.float32(0)
