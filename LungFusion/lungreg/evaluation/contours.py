"""Masks: their sampling, the patient's outline, and the comparison of a structure with a propagated one."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from lungreg.core.grid import Array, Grid
from lungreg.core.structures.structure import resample_mask
from lungreg.core.volume import Volume
from lungreg.numerics.filters import resample_separable
from lungreg.numerics.intensities import estimate_hu_offset
from lungreg.numerics.interpolation import sample_nearest
from lungreg.numerics.masks.meshes import Surface
from lungreg.numerics.masks.propagation import StructurePropagator
from lungreg.numerics.masks.voxels import encode_runs, extract_boundary_bits, pack_mask
from lungreg.numerics.thread_pool import map_parallel
from lungreg.segmentation.masks import segment_aerated_lungs, segment_solid_tissue
from lungreg.shapes.indices import MeshIndices, OverlapIndices, PackedMask
from lungreg.shapes.mesh_comparison import compare_meshes

_PATIENT_SPACING_MM = 3.0
_MIN_COMPONENT_FRACTION = 0.25  # of the largest connected component; a solid couch is smaller
_MIN_TISSUE_FRACTION = 0.1  # of the 99th percentile of an image that is not a CT
_MIN_COMMON_BOUNDARY_FRACTION = 0.25  # more than this of a lobe's boundary lies on that of the lungs
_SEARCH_MARGIN_MM = 50.0  # approximately what propagation adds to a structure's bounding box
_MAX_VOXEL_COUNT = 30e6
_MIN_MESH_VOXEL_COUNT, _MAX_MESH_VOXEL_COUNT = 30, 1e6
_MIN_DOWNSAMPLING_FACTOR = 1.2  # below it, downsampling takes more time than it saves


def sample_mask_points(mask: Volume, max_count: int, *, boundary_only: bool = False) -> Array:
    """Return the voxel centres of `mask`, or a seeded sample of `max_count` of them, as (n, 3) in LPS mm."""
    bits = pack_mask(mask.array)
    run_starts, lengths = encode_runs(extract_boundary_bits(bits, mask.grid.shape) if boundary_only else bits)
    run_ends, count = lengths.cumsum(), int(lengths.sum())
    ranks = np.arange(min(count, max_count))
    if count > max_count:
        ranks = np.sort(np.random.default_rng(0).choice(count, max_count, replace=False))
    runs = np.searchsorted(run_ends, ranks, "right")
    indices = run_starts[runs]
    indices[:, 0] += ranks - run_ends[runs] + lengths[runs]
    return mask.grid.to_physical(indices)


def segment_patient(image: Volume) -> Volume:
    """Return a boolean mask of the patient with the lungs, subsampled to about 3 mm.

    In a CT it excludes air, padding and the couch; in other images, the dark background.
    """
    offset = estimate_hu_offset(image)
    steps = np.round(_PATIENT_SPACING_MM / image.grid.spacing).clip(1, image.grid.size)
    coarse = image.crop(tuple(slice(n // 2, None, n) for n in map(int, steps[::-1]))).to_axis_aligned()
    is_slice = 1 in coarse.grid.size
    if offset is None:
        values = np.nan_to_num(coarse.array.astype(float), posinf=0)
        body = values > _MIN_TISSUE_FRACTION * np.percentile(values, 99)
    else:
        coarse = coarse.with_values(coarse.array + np.float32(offset))
        tissue = segment_solid_tissue(coarse)
        components, _ = ndimage.label(tissue)
        sizes = np.bincount(components.ravel())
        sizes[0] = 0
        body = (sizes > _MIN_COMPONENT_FRACTION * sizes.max())[components]
        if not is_slice:  # a lung that the field of view truncates is not a hole in the body
            body |= segment_aerated_lungs(coarse, tissue)
    planes = [body.squeeze()] if is_slice else body
    return coarse.with_values(np.reshape([*map(ndimage.binary_fill_holes, planes)], body.shape))


def has_common_boundary(mask: Volume, guides: Sequence[Volume]) -> bool:
    """Return whether over a quarter of the boundary of `mask` lies within a voxel of one guide mask's boundary."""
    if not guides:
        return False
    is_spatial_axis = np.greater(mask.grid.size, 1)
    boundary = sample_mask_points(mask, 2000, boundary_only=True)
    for guide in guides:
        steps = (mask.grid.direction * np.maximum(mask.grid.spacing, guide.grid.spacing.min())).T
        padded_corners = np.concatenate(mask.grid.corners + 2 * np.r_[steps, -steps][:, None])
        if guide.grid.crop_to_points(padded_corners).voxel_count:
            inside = sample_nearest(guide, boundary + np.r_[steps[is_spatial_axis], -steps[is_spatial_axis]][:, None])
            if np.mean(inside.any(axis=0) & ~inside.all(axis=0)) > _MIN_COMMON_BOUNDARY_FRACTION:
                return True
    return False


def limit_resolution(mask: Volume, image_grid: Grid) -> Volume:
    """Return `mask`, downsampled if propagating onto its grid needs too many voxels, as for a rasterized mesh."""
    search_mm3 = np.minimum(mask.grid.extent_mm + _SEARCH_MARGIN_MM, image_grid.extent_mm.max()).prod()
    factor = np.cbrt(search_mm3 / mask.grid.voxel_mm3 / _MAX_VOXEL_COUNT)
    if factor <= 1 or 1 in mask.grid.size or mask.grid.voxel_mm3 > 0.99 * image_grid.voxel_mm3:
        return mask
    grid = mask.grid.with_spacing(mask.grid.spacing * factor)
    downsampled = Volume(resample_mask(mask, grid), grid)
    return downsampled if downsampled.array.any() else mask


def compute_overlap_metrics(fixed: Volume, masks: Sequence[Volume], image_grid: Grid) -> list[OverlapIndices]:
    """Compare `fixed` with each of `masks`, whose voxels align with its own. `image_grid` bounds the background."""
    corners = [fixed.grid.corners, *(mask.grid.corners for mask in masks if mask.array.any())]
    grid = fixed.grid.extend_to_points(np.concatenate(corners))
    reference, *others = map_parallel(lambda mask: PackedMask(Volume(resample_mask(mask, grid), grid)), [fixed, *masks])
    return map_parallel(lambda other: OverlapIndices.from_packed_masks(reference, other, image_grid), others)


def _downsample_occupancy(mask: Volume, spacing_mm: float) -> Volume:
    axes = mask.grid.direction * np.maximum(mask.grid.spacing, spacing_mm)
    return resample_separable(mask.pad(1), Grid.from_points(mask.grid.corners, axes, 2 * spacing_mm))


def compute_mesh_metrics(fixed: Volume, moving: Volume, propagator: StructurePropagator) -> MeshIndices | None:
    """Compare the surfaces of `fixed` and of the propagated `moving` mask. None if either is 2D or too small."""
    # Partial volumes locate a surface with subvoxel accuracy, so a large mask can be downsampled.
    grid, factor = propagator.grid, np.cbrt(fixed.grid.voxel_count / _MAX_MESH_VOXEL_COUNT)
    if factor > _MIN_DOWNSAMPLING_FACTOR and 1 not in grid.size:
        spacing_mm = factor * np.cbrt(grid.voxel_mm3)
        fixed, moving = (_downsample_occupancy(mask, spacing_mm) for mask in (fixed, moving))
        grid = grid.with_spacing(np.maximum(grid.spacing, spacing_mm))
    occupancies = fixed, propagator.compute_partial_volume(moving, grid.spacing)
    if 1 in grid.size or min(np.count_nonzero(each.array > 0.5) for each in occupancies) < _MIN_MESH_VOXEL_COUNT:
        return None
    return compare_meshes(*map_parallel(lambda occupancy: Surface.from_mask(occupancy).smooth(), occupancies))
