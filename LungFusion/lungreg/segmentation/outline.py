"""Refines the lungs' outlines from 3 mm to about 1 mm, as a labeller of lobes draws them.

The lungs keep their vessels and any tumour that they surround, and lose the trachea and the main bronchi.
"""

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from lungreg.core.grid import Array, Grid
from lungreg.core.structures.structure import Structure
from lungreg.core.volume import Volume, compute_bounding_box
from lungreg.numerics.filters import blur, resample_separable
from lungreg.numerics.intensities import AIR_HU, build_working_volume
from lungreg.numerics.masks.distance_map import compute_squared_distances
from lungreg.numerics.thread_pool import map_parallel

from .lungs import LEFT, RIGHT, compute_lung_labels
from .masks import AXIAL_CONNECTIVITY, label_components
from .scan import PreparedScan

_SPACING_RANGE_MM = 1.0, 1.25  # resolves a fissure; finer voxels add only noise and time
_BOX_MARGIN_MM = 9.0
# The rest are empirical, from the benchmark's CTs.
_SEARCH_RADIUS_MM = 6.5  # around the coarse lungs: it reaches into the costophrenic recesses
_CORE_SIGMA_MM, _CORE_LEVEL = 3.0, 0.66  # the coarse lung, smoothed and eroded by 1 mm, supplies the vessels
_SMOOTHING_MM = 1.0
_BRONCHUS_SIGMA_MM, _BRONCHUS_LEVEL, _WALL_LEVEL = 1.6, 0.8, 0.01  # selects lumina over 6 mm wide, and their walls
_LUMEN_RANGE_HU = -930, -800
_MAX_AIRWAY_ML = 120.0  # twice a large trachea with its main bronchi: a larger region has leaked into the lung
_TUMOUR_RADIUS_MM, _MIN_TUMOUR_DEPTH_MM = 18.0, 4.0
_MIN_ENCLOSED_FRACTION = 0.62  # of a tumour's surface; the aorta and the heart are less enclosed
_MAX_HOLE_MM2 = 400.0  # in an axial slice: a vessel or a nodule, but not the diaphragm's dome
_HILUM_MM = 25.0  # from the trachea and the main bronchi
_TUBE_SIGMA_MM, _TUBE_LEVEL = 5.0, 0.38  # a bronchus or the oesophagus stays below this level


def _compute_distances(mask: Array, grid: Grid) -> Array:
    """Return the distance in mm from each voxel to `mask`."""
    return np.asarray(np.sqrt(compute_squared_distances(Volume(mask, grid))))


def _add_tumours(lung: Volume, excluded: Array) -> Volume:
    """Return the coarse mask `lung` with the solid regions that it mostly encloses, outside the mask `excluded`."""
    margin = int(_TUMOUR_RADIUS_MM / lung.grid.spacing.min()) + 1
    box = compute_bounding_box(lung.array, margin=1)
    part, inner = lung.crop(box).pad(margin), (slice(margin, -margin),) * 3
    closed = _compute_distances(_compute_distances(part.array, part.grid) > _TUMOUR_RADIUS_MM, part.grid)
    notches = (closed > _TUMOUR_RADIUS_MM) & ~part.array & ~np.pad(excluded[box], margin)
    cores = _compute_distances(~notches, part.grid) > _MIN_TUMOUR_DEPTH_MM
    components, _ = ndimage.label(notches & (_compute_distances(cores, part.grid) <= 1.5 * _MIN_TUMOUR_DEPTH_MM))
    neighbours = ndimage.maximum_filter(components, 3) * (components == 0)
    surface_counts = np.bincount(neighbours.ravel(), minlength=components.max() + 1)
    is_tumour = (
        np.bincount(neighbours[part.array], minlength=len(surface_counts)) > _MIN_ENCLOSED_FRACTION * surface_counts
    )
    is_tumour[0] = False
    result = lung.array.copy()
    result[box] |= is_tumour[components[inner]]
    holes, _, sizes = label_components(~result[box], AXIAL_CONNECTIVITY)
    result[box] |= (sizes * lung.grid.spacing[:2].prod() < _MAX_HOLE_MM2)[holes]
    return lung.with_values(result)


def _segment_central_airways(ct: Volume, trachea: Volume, lung_hu: float) -> Array:
    """Return the wide lumina of `ct` that are connected to the coarse mask `trachea`, with their walls."""
    airways = np.zeros(ct.grid.shape, bool)
    if not trachea.array.any():
        return airways
    corners = trachea.grid.crop(compute_bounding_box(trachea.array, margin=10)).corners
    box = ct.grid.get_bounding_box(corners)
    part = ct.crop(box)
    sigmas, seeds = _BRONCHUS_SIGMA_MM / part.grid.spacing, resample_separable(trachea, part.grid).array > 0.5
    lumen = part.array < np.clip((lung_hu + AIR_HU) / 2, *_LUMEN_RANGE_HU)
    components, labels, sizes = label_components(cores := blur(lumen, sigmas) > _BRONCHUS_LEVEL)
    is_airway = np.bincount(labels, seeds[cores], len(sizes)) > 0.5 * sizes
    is_airway &= sizes * part.grid.voxel_mm3 < 1000 * _MAX_AIRWAY_ML
    airways[box] = blur(is_airway[components], 1.25 * sigmas) > _WALL_LEVEL
    return airways


def _separate_lungs(ct: Volume, regions: list[Array], cores: list[Array]) -> None:
    """Divide the overlap of the two lungs' `regions` in place, along the densest surface between their `cores`."""
    overlap = regions[0] & regions[1]
    if overlap.any():
        box = compute_bounding_box(overlap, margin=3)
        part, is_shared = ct.crop(box), overlap[box]
        markers = sum(
            side * (core[box] | (region[box] & ~is_shared))
            for side, region, core in zip((LEFT, RIGHT), regions, cores, strict=True)
        )
        images = (
            part.with_values(values).to_image() for values in (part.array.round(-1), np.asarray(markers, np.uint8))
        )
        sides = sitk.GetArrayFromImage(sitk.MorphologicalWatershedFromMarkers(*images, markWatershedLine=False))
        for side, region in zip((LEFT, RIGHT), regions, strict=True):
            region[box] &= ~is_shared | (sides == side)


def build_lung_volume(scan: PreparedScan, points: Array) -> Volume:
    """Return the box of `scan` around `points` (n, 3), in HU at about 1 mm, with NaN where it has no data."""
    source = scan.source.crop_to_points(points)
    # Lanczos interpolation would ring, and so draw a sheet along the pleura.
    return build_working_volume(source, source.grid.spacing.clip(*_SPACING_RANGE_MM), scan.hu_offset, sharp=False)


def outline_lungs(scan: PreparedScan) -> tuple[Volume, dict[int, Volume]]:
    """Return the CT around the lungs in HU at about 1 mm, and by side each lung's mask on a box of that grid."""
    sides = compute_lung_labels(scan)
    margin = round(_BOX_MARGIN_MM / sides.grid.spacing.min())
    box = compute_bounding_box(sides.array > 0, margin)
    sides, trachea = sides.crop(box), sides.with_values(scan.lungs & (sides.array == 0)).crop(box)
    ct = build_lung_volume(scan, sides.grid.corners)
    lung_hu = float(np.nanmedian(scan.downsampled.array[box][sides.array > 0]))
    smoothed = ct.with_values(blur(np.nan_to_num(ct.array), 0.5 * _SMOOTHING_MM / ct.grid.spacing))
    outside = np.isnan(ct.array) | _segment_central_airways(smoothed, trachea, lung_hu)
    air = (smoothed.array < lung_hu / 2) & ~outside  # halfway to soft tissue
    hilum = _compute_distances(trachea.array, sides.grid) < _HILUM_MM

    def find_region(side: int) -> tuple[Array, Array]:
        mask = sides.array == side
        tubes = mask & hilum & (blur(mask, _TUBE_SIGMA_MM / sides.grid.spacing) < _TUBE_LEVEL)
        lung = _add_tumours(sides.with_values(mask & ~tubes), hilum | (sides.array > 0))
        near = (_compute_distances(lung.array, sides.grid) < _SEARCH_RADIUS_MM) & ~trachea.array & ~tubes
        occupancy = sides.with_values(blur(lung.array, _CORE_SIGMA_MM / sides.grid.spacing))
        region, core = np.zeros_like(air), np.zeros_like(air)
        part = ct.grid.get_bounding_box(sides.grid.crop(compute_bounding_box(near, margin=1)).corners)
        core[part] = (resample_separable(occupancy, ct.grid.crop(part)).array > _CORE_LEVEL) & ~outside[part]
        region[part] = core[part] | (
            air[part] & (resample_separable(sides.with_values(near), ct.grid.crop(part)).array > 0.5)
        )
        return region, core

    def smooth_region(region: Array) -> Volume:
        part = Structure.from_mask("", ct.with_values(region)).mask
        components, _, sizes = label_components(blur(part.array, _SMOOTHING_MM / ct.grid.spacing) > 0.5)
        return part.with_values((sizes > 0.02 * sizes.max())[components])

    present = [side for side in (LEFT, RIGHT) if (sides.array == side).any()]
    regions, cores = map(list, zip(*map_parallel(find_region, present), strict=True))
    if len(present) == 2:
        _separate_lungs(smoothed, regions, cores)
    return ct, dict(zip(present, map_parallel(smooth_region, regions), strict=True))
