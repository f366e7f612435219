"""The regions of the ventilation table where no lobes are given."""

from collections.abc import Sequence

import numpy as np

from lungreg.core.quality import Quality
from lungreg.core.structures.structure import Structure
from lungreg.core.volume import Volume
from lungreg.io.segmentations import Structures
from lungreg.segmentation.lobe_names import REGION_COLOURS, ZONES, get_lung_name
from lungreg.segmentation.pipeline import compute_lobes
from lungreg.segmentation.scan import PreparedScan


def segment_regions(scan: Volume) -> tuple[Structures, Quality]:
    """The lobes of the CT `scan` on its grid, and the verdict on them."""
    lobes = compute_lobes(PreparedScan.from_volume(scan), scan.grid)
    return lobes.structures, lobes.quality


def split_into_zones(lungs: Sequence[Structure]) -> Structures:
    """Three zones of equal height for each of `lungs`, which are named as in `LUNGS`."""
    zones = Structures()
    for lung in lungs:
        if lung.mask.array.any():
            heights_mm = lung.mask.grid.get_points()[..., 2]
            depths_mm = heights_mm[lung.mask.array].max() - heights_mm + lung.mask.grid.spacing[2] / 2
            thirds = 3 * depths_mm // (np.ptp(heights_mm[lung.mask.array]) + lung.mask.grid.spacing[2])
            for third, name in enumerate(zone for zone in ZONES if get_lung_name(zone) == lung.name):
                mask = lung.mask.with_values(lung.mask.array & (thirds == third))
                zones.append(Structure.from_mask(name, mask, REGION_COLOURS[name]))
    return zones
