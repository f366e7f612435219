"""Segments the body, the lungs and the chest cavity in an axis-aligned CT in HU with voxels of about 3 mm.

Every mask is a boolean array on the grid of that CT.
"""

import numpy as np
from scipy import ndimage

from lungreg.core.grid import Array
from lungreg.core.volume import Volume, compute_bounding_box
from lungreg.numerics.filters import blur

AERATED_HU = -400  # the standard threshold for aerated lung
SOLID_HU = -100  # water, less noise and the cupping of a CBCT; exhaled lung stays below it
_PURE_AIR_HU = -960  # just below the -950 that marks emphysema
BONE_HU = 200  # above enhanced muscle, and below a rib's cortex
_MIN_LUNG_MM3 = 100_000  # a lung has over a litre, but a scan may show only its apex
_MAX_GAS_MM3 = 1_000_000  # more than the gas of a stomach
_DIAPHRAGM_HU = -700  # partial-volume value of a 3 mm diaphragm between gas and lung
_BULLA_WALL_MM = 9.0  # three voxels
_ANTERIOR_FRACTION = 0.6  # of the lungs' depth; behind it the spine lies between them
# The rest are empirical, from the benchmark's CTs and the phantom.
_MIN_POCKET_MM3 = 2000
_GAS_HU, _GAS_QUANTILE = -900, 0.25  # this quantile of bowel gas is below that value
_GAS_BELOW_LUNG_HU, _WALL_ABOVE_LUNG_HU = 30, 100  # from the lungs' median
_BASAL_FRACTION = 0.05  # of the lower lungs, at most, is level with gas that lies under them
# Gaussian sigmas: thinner structures are smoothed away.
_THIN_TISSUE_MM, _SKIN_MM, _RIB_MM, _CAVITY_MM, _GAS_MARGIN_MM = 4, 5, 3, 4, 3
# Enclosure: the mean number of in-plane directions in which a component of air meets tissue.
_ONE_SIDE, _TWO_SIDES, _THREE_SIDES, _ALL_SIDES = 0.5, 1.5, 2.9, 3.5
_ENCLOSURE_TOLERANCE = 1.2  # below the enclosure of the best enclosed lung
# Fractions of a component of air: that is pure air; that has lung below it; that is in contact with lung.
_ROOM_PURITY, _MAX_LUNG_PURITY = 0.15, 0.45
_OVER_LUNG_FRACTION, _CONTACT_FRACTION = 0.3, 0.4
# Thresholds of a blurred mask. Above 0.5 it is eroded; the lower ones dilate it by 1.4 to 2 sigmas.
_SOLID_LEVEL = 0.6
_BONE_LEVEL, _GAS_LEVEL, _BODY_LEVEL = 0.08, 0.05, 0.03
AXIAL_CONNECTIVITY = np.pad(ndimage.generate_binary_structure(2, 1)[None], ((1, 1), (0, 0), (0, 0)))


def _accumulate_both_ways(mask: Array, axis: int) -> tuple[Array, Array]:
    """Return whether the mask occurs at or before each voxel along `axis`, and whether at or after it."""
    index: Array = np.indices(mask.shape, np.int16, sparse=True)[axis]
    present = mask.any(axis, keepdims=True)
    first = mask.argmax(axis, keepdims=True).astype(np.int16)
    last = len(index.flat) - 1 - np.flip(mask, axis).argmax(axis, keepdims=True).astype(np.int16)
    return (index >= first) & present, (index <= last) & present


def _fill_spans(mask: Array, axis: int) -> Array:
    return np.asarray(np.logical_and(*_accumulate_both_ways(mask, axis)))


def label_components(mask: Array, connectivity: Array | None = None) -> tuple[Array, Array, Array]:
    """Return the connected components' label array, its values inside `mask`, and the voxel count per label."""
    components = ndimage.label(mask, connectivity)[0]
    labels = components[mask]
    return components, labels, np.bincount(labels, minlength=1)


def _average_by_label(labels: Array, values: Array, sizes: Array) -> Array:
    return np.asarray(np.bincount(labels, values, len(sizes)) / np.maximum(sizes, 1))


def segment_solid_tissue(ct: Volume) -> Array:
    """Return the tissue, without thin structures such as the couch, blankets and small vessels."""
    tissue = ct.array > AERATED_HU
    return np.asarray(tissue & (blur(tissue, _THIN_TISSUE_MM / ct.grid.spacing) > _SOLID_LEVEL))


def segment_aerated_lungs(ct: Volume, tissue: Array) -> Array:
    """Return the air in the lungs and airways; empty if there are none. `tissue` is from `segment_solid_tissue`."""
    air = ct.array < AERATED_HU
    # Enclosure per voxel: four in a whole lung, two or three in a cropped one.
    sides: Array = np.add.reduce(
        [side.view(np.uint8) for axis in (1, 2) for side in _accumulate_both_ways(tissue, axis)], dtype=np.uint8
    )
    pure = ct.array < _PURE_AIR_HU

    # Room air is removed slice by slice, since in 3D it may connect to the lungs through the mouth.
    _, labels, sizes = label_components(air, AXIAL_CONNECTIVITY)
    enclosure = _average_by_label(labels, sides[air], sizes)
    purity = _average_by_label(labels, pure[air], sizes)
    is_room = (
        (enclosure < _ONE_SIDE)
        | ((enclosure < _THREE_SIDES) & (purity > 0.5))
        | ((enclosure < _TWO_SIDES) & (purity > _ROOM_PURITY))
    )
    air[air] = ~is_room[labels]

    components, labels, sizes = label_components(air)
    volumes = sizes * ct.grid.voxel_mm3
    # Bowel gas is pure air, but so is a large lung with emphysema.
    is_lung = (_average_by_label(labels, pure[air], sizes) < _MAX_LUNG_PURITY) | (volumes > _MAX_GAS_MM3)
    is_lung &= volumes > _MIN_LUNG_MM3
    # The foam of a couch is as dense as lung, but far less enclosed.
    enclosure = _average_by_label(labels, sides[air], sizes)
    is_lung &= enclosure >= max(_TWO_SIDES, enclosure[is_lung].max(initial=0) - _ENCLOSURE_TOLERANCE)
    air[air] = is_lung[labels]
    if air.any():
        _remove_bowel_gas(ct, air)
        pockets = ~is_lung & (volumes > _MIN_POCKET_MM3) & (enclosure > _ALL_SIDES)
        if pockets.any():
            _add_bullae(ct, air, components, np.flatnonzero(pockets))
    return np.asarray(air)


def segment_lungs_with_prior(ct: Volume, expected: Array) -> Array:
    """Return the components of air that lie mostly in `expected`, an occupancy from 0 to 1 on the CT's grid.

    It is for scans in which scatter makes room air as dense as lung, and as enclosed.
    """
    air = ct.array < AERATED_HU
    _, labels, sizes = label_components(air)
    is_lung = _average_by_label(labels, expected[air], sizes) > 0.5
    air[air] = (is_lung & (sizes * ct.grid.voxel_mm3 > _MIN_POCKET_MM3))[labels]
    if air.any():
        _remove_bowel_gas(ct, air)
    return np.asarray(air)


def _remove_bowel_gas(ct: Volume, lungs: Array) -> None:
    """Remove from `lungs`, in place, gas below a diaphragm that is too thin to separate it in coarse voxels."""
    z_range, *in_plane = compute_bounding_box(lungs)
    box = (slice(z_range.start, (z_range.start + z_range.stop) // 2 + 1), *in_plane)
    hu, part = ct.array[box], lungs[box]
    median_hu = np.median(hu[part][::7])
    components, _ = ndimage.label(part & (hu < min(_DIAPHRAGM_HU, median_hu + _WALL_ABOVE_LUNG_HU)))
    volumes = np.bincount(components[part]) * ct.grid.voxel_mm3
    for label in 1 + np.flatnonzero(volumes[1:] > _MIN_POCKET_MM3):
        gas = components == label
        if gas[-1].any() or np.quantile(hu[gas], _GAS_QUANTILE) > min(_GAS_HU, median_hu - _GAS_BELOW_LUNG_HU):
            continue
        dilated = blur(gas, _GAS_MARGIN_MM / ct.grid.spacing) > _GAS_LEVEL
        rest = part & ~dilated
        above, below = _accumulate_both_ways(rest, axis=0)[::-1]
        is_lowest = rest[: compute_bounding_box(gas)[0].stop].sum() < _BASAL_FRACTION * rest.sum()
        if (is_lowest or above[gas].mean() > 0.5) and below[gas].mean() < _OVER_LUNG_FRACTION:
            part &= ~(dilated & ((components == 0) | gas))
            # Remove the components that were connected only through the gas.
            remaining, _ = ndimage.label(part)
            part &= ~np.isin(remaining, np.setdiff1d(remaining[dilated], remaining[-1]))


def _add_bullae(ct: Volume, lungs: Array, components: Array, pockets: Array) -> None:
    """Add to `lungs`, in place, the `pockets` of air that lie directly above a lung. Bowel gas lies below."""
    wall_voxels, boxes = round(_BULLA_WALL_MM / ct.grid.spacing[2]) + 1, ndimage.find_objects(components)
    for label in pockets:
        z_range, *in_plane = boxes[label - 1]
        box = (slice(max(z_range.start - wall_voxels, 0), z_range.stop), *in_plane)
        pocket = components[box] == label
        y, x = np.nonzero(pocket.any(axis=0))
        floors = pocket.argmax(axis=0)[y, x] - np.arange(1, wall_voxels + 1)[:, None]
        if lungs[box][floors.clip(0), y, x].any(axis=0).mean() > _CONTACT_FRACTION:
            lungs[box] |= pocket


def segment_chest_cavity(ct: Volume, lungs: Array) -> Array:
    """Return the region that slides along the chest wall: the lungs, the mediastinum and the organs below them."""
    spacing = ct.grid.spacing
    z_range, y_range, _ = compute_bounding_box(lungs)
    bone = blur(ct.array > BONE_HU, _RIB_MM / spacing) > _BONE_LEVEL
    projection = lungs.copy()
    for z in range(z_range.stop - 2, -1, -1):
        projection[z] |= projection[z + 1] & ~bone[z]
    front = slice(0, round(y_range.start + _ANTERIOR_FRACTION * (y_range.stop - y_range.start)))
    cavity = _fill_spans(projection, axis=1)
    cavity[:, front] |= _fill_spans(projection, axis=2)[:, front]
    return np.asarray(lungs | (blur(cavity, _CAVITY_MM / spacing) > 0.5))


def segment_dependent_tissue(ct: Volume, lungs: Array, cavity: Array) -> Array:
    """Return the solid tissue outside `cavity` that is behind or in front of `lungs`, where pleural fluid collects.

    That covers supine and prone patients. The recesses that an exhaled lung has left are lateral, and not part of it.
    """
    return np.asarray(lungs.any(axis=1, keepdims=True) & ~cavity & (ct.array > SOLID_HU))


def segment_body(ct: Volume, tissue: Array) -> Array:
    """Return the patient with a margin of air, without the couch."""
    return np.asarray(blur(tissue, _SKIN_MM / ct.grid.spacing) > _BODY_LEVEL)
