"""The map of emphysema, and with a registered exhale CT the parametric response map (PRM) and air trapping."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lungreg.core.grid import Array
from lungreg.core.quality import Finding
from lungreg.core.structures.structure import Structure, build_label_map
from lungreg.core.volume import Volume
from lungreg.numerics.filters import blur
from lungreg.numerics.intensities import PADDING_BELOW_HU
from lungreg.numerics.mapping import Mapping
from lungreg.numerics.masks.propagation import propagate_structures

from .criteria import AIR_TRAPPING_HU
from .densitometry import measure_air_trapping
from .measurements import Densitometry
from .technique import mask_constant_fill

EMPHYSEMA_COLOUR = 0.9, 0.1, 0.1
PRM_COLOURS = {  # labels 1 to 4, in the customary colours
    "Normal": (0.2, 0.7, 0.25),
    "Small airways disease": (1.0, 0.85, 0.1),
    "Emphysema": EMPHYSEMA_COLOUR,
    "Unclassified": (0.55, 0.55, 0.95),
}
_MAP_SPACING_MM = 1.4  # about the registration's error
_SMOOTHING_MM = 0.6  # like the 3 x 3 median filter of the published method


@dataclass(frozen=True, eq=False)
class InhaleMap:
    """The smoothed CT in calibrated HU on a subgrid of its own, with each voxel's lobe from 1 up and its class."""

    hu: Volume
    labels: Array
    is_emphysema: Array


@dataclass(frozen=True, eq=False)
class ResponseMap:
    """The PRM, with figures for each lobe.

    Attributes
    ----------
    classes
        Labels 1 to 4 as in `PRM_COLOURS`; 0 outside the lobes and where either CT has no data.
    class_counts
        Voxels (lobe, class).
    hu_sums
        Over those voxels (lobe, 2): of the inhale and of the exhale CT.
    coverages
        The fraction of each lobe that the exhale CT shows.
    air_trapping_percents, exhale_voxel_counts
        On the exhale CT's own voxels. NaN is withheld, and `findings` say why.
    """

    classes: Volume
    class_counts: Array
    hu_sums: Array
    coverages: Array
    air_trapping_percents: Array
    exhale_voxel_counts: Array
    findings: tuple[Finding, ...]


def _smooth_region(ct: Volume, regions: Sequence[Structure], offset_hu: float) -> Volume:
    """Return the box around `regions` plus `offset_hu`, smoothed, with NaN for padding."""
    cropped = ct.crop_to_points(np.concatenate([region.mask.grid.corners for region in regions]))
    values = cropped.array + np.float32(offset_hu)
    np.putmask(values, ~(values > PADDING_BELOW_HU), np.nan)
    return cropped.with_values(blur(values, _SMOOTHING_MM / cropped.grid.spacing))


def build_inhale_map(ct: Volume, hu_offset: float, lobes: Sequence[Structure], density: Densitometry) -> InhaleMap:
    """Mark the least dense voxels of each lobe, as many as its corrected share below -950 HU; none if it is withheld.

    A fixed threshold would show the noise and the slice thickness, and contradict the table.
    """
    smoothed = _smooth_region(ct, lobes, hu_offset - density.technique.air_offset_hu)
    steps = np.maximum(np.rint(_MAP_SPACING_MM / smoothed.grid.spacing[::-1]), 1).astype(int)
    hu = smoothed.crop(tuple(slice(None, None, step) for step in steps))
    hu = hu.with_values(np.ascontiguousarray(hu.array))
    labels = build_label_map(lobes, range(1, len(lobes) + 1), hu.grid).array * ~np.isnan(hu.array)
    thresholds = np.full(len(lobes) + 1, -np.inf)
    for label, percent in enumerate(density.emphysema_percents, 1):
        values = hu.array[labels == label]
        if values.size * percent >= 100:
            thresholds[label] = np.percentile(values, percent, method="lower")
    return InhaleMap(hu, labels, hu.array <= thresholds.astype(np.float32)[labels])


def build_response_map(
    inhale: InhaleMap, lobes: Sequence[Structure], exhale: Volume, hu_offset: float, mapping: Mapping
) -> ResponseMap:
    """Classify each voxel of `inhale`. `mapping` takes its points to `exhale`, which is axis-aligned."""
    exhaled_lobes = propagate_structures(lobes, mapping.invert(exhale.grid), exhale.grid)
    exhale = mask_constant_fill(exhale, exhaled_lobes, hu_offset)
    percents, density = measure_air_trapping(exhale, exhaled_lobes, hu_offset)
    smoothed = _smooth_region(exhale, exhaled_lobes, hu_offset - density.technique.air_offset_hu)
    exhale_hu = mapping.align_to_grid(inhale.hu.grid).resample(smoothed, inhale.hu.grid).array
    is_valid = (inhale.labels > 0) & ~np.isnan(exhale_hu)
    indices, count = inhale.labels[is_valid].astype(np.intp) - 1, len(lobes)
    is_trapped, is_emphysema = exhale_hu[is_valid] < AIR_TRAPPING_HU, inhale.is_emphysema[is_valid]
    class_indices = np.where(is_emphysema, 3 - is_trapped, is_trapped)
    classes = np.zeros(is_valid.shape, np.uint8)
    classes[is_valid] = class_indices + 1
    class_counts = np.bincount(4 * indices + class_indices, minlength=4 * count).reshape(count, 4)
    return ResponseMap(
        inhale.hu.with_values(classes),
        class_counts,
        np.column_stack([np.bincount(indices, hu[is_valid], count) for hu in (inhale.hu.array, exhale_hu)]),
        class_counts.sum(axis=1) / np.bincount(inhale.labels.ravel(), minlength=count + 1)[1:].clip(1),
        percents,
        density.counts.sum(axis=1),
        density.findings,
    )
