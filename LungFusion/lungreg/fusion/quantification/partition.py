"""Splits the lobes into cells along the user's regions, which may overlap, cross fissures and leave gaps.

A cell is the set of voxels of one lobe that belong to the same regions. Any lobe, region or union of them is then
a set of cells, so that its percentage and its range are sums.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import ndimage

from lungreg.core.errors import InputError
from lungreg.core.grid import Array
from lungreg.core.structures.structure import Structure, build_label_map, compute_common_grid, resample_mask
from lungreg.core.volume import Volume
from lungreg.segmentation.lobe_names import LUNGS

from .regions import LungRegions

MAX_REGION_COUNT = 64  # the lungs have 42 subsegments
_MAX_CELL_COUNT = 256  # each takes 1.5 MB during the deconvolution
_MIN_INSIDE_FRACTION = 0.05  # of a region, in the lungs


@dataclass(frozen=True, eq=False)
class RegionPartition:
    """The user's regions as sets of disjoint `cells`, which together are the lobes."""

    structures: list[Structure]  # the regions, restricted to the lobes
    cells: LungRegions
    lobe_indices: Array  # [cell]
    membership: Array  # boolean [region, cell]

    @classmethod
    def from_structures(cls, lobes: LungRegions, structures: Sequence[Structure]) -> Self:
        """Intersect `structures`, on any grids in the CT's space, with `lobes`. Empty ones are dropped."""
        structures = [structure for structure in structures if structure.mask.array.any()]
        if not 0 < len(structures) <= MAX_REGION_COUNT:
            raise InputError(f"regions has {len(structures)} non-empty segments; give 1 to {MAX_REGION_COUNT}.")
        lobe_count = len(lobes.structures)
        labels = build_label_map(lobes.structures, range(1, lobe_count + 1), compute_common_grid(lobes.structures))
        labels = labels.with_values(labels.array.astype(np.uint16))
        cell_keys: list[tuple[int, ...]] = [(), *((index,) for index in range(lobe_count))]  # lobe, then regions
        clipped: list[Structure] = []
        for index, structure in enumerate(structures):
            roi = labels.crop_to_points(structure.mask.grid.corners)
            mask = resample_mask(structure.mask, roi.grid) & (roi.array > 0)
            fraction = np.count_nonzero(mask) * roi.grid.voxel_mm3 / 1000 / structure.volume_ml
            if fraction < _MIN_INSIDE_FRACTION:
                raise InputError(
                    f"Only {fraction:.0%} of the region {structure.name} lies in the lungs; "
                    "give regions of the lungs that were drawn on the CT."
                )
            previous = roi.array[mask]
            split_labels = np.flatnonzero(np.bincount(previous))
            new_labels = np.zeros(len(cell_keys), np.uint16)
            new_labels[split_labels] = len(cell_keys) + np.arange(len(split_labels))
            roi.array[mask] = new_labels[previous]
            cell_keys += [(*cell_keys[label], index) for label in split_labels]
            if len(cell_keys) > _MAX_CELL_COUNT * MAX_REGION_COUNT:
                break
            name = structure.name
            while name in (*lobes.names, *LUNGS, *(each.name for each in clipped)):
                name += " (region)"
            clipped.append(Structure.from_mask(name, roi.with_values(mask), structure.colour))
        boxes = {label: box for label, box in enumerate(ndimage.find_objects(labels.array), 1) if box}
        if len(boxes) > _MAX_CELL_COUNT or len(clipped) < len(structures):
            raise InputError(f"The regions overlap in over {_MAX_CELL_COUNT} combinations; give fewer at a time.")
        cells = [
            Structure(lobes.names[cell_keys[label][0]], Volume(labels.array[box] == label, labels.grid.crop(box)))
            for label, box in boxes.items()
        ]
        membership = np.array([[index in cell_keys[label][1:] for label in boxes] for index in range(len(clipped))])
        lobe_indices = np.array([cell_keys[label][0] for label in boxes])
        return cls(clipped, replace(lobes, structures=cells), lobe_indices, membership)

    @property
    def lobe_membership(self) -> Array:
        """Boolean [lobe, cell]."""
        return np.asarray(np.arange(self.lobe_indices.max() + 1)[:, None] == self.lobe_indices)

    def distribute_percents(self, lobe_percents: Array, cell_sums: Array) -> tuple[Array, Array]:
        """Split each lobe's percentage among its cells in proportion to `cell_sums`.

        Returns
        -------
        fractions, percents
            [cell, lobe]: each cell's fraction of its lobe; and [cell].
        """
        weights = self.lobe_membership * (cell_sums + 1e-12 * self.cells.volumes_ml + 1e-30)
        fractions = (weights / weights.sum(axis=1, keepdims=True)).T
        return fractions, fractions @ lobe_percents
