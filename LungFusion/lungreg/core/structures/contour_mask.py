"""A mask that keeps the exact geometry of the planar contours that it was rasterised from."""

from dataclasses import dataclass, field

import numpy as np

from lungreg.core.grid import Array
from lungreg.core.volume import Volume

# An end contour with at most this fraction of its neighbour's area marks a tip of the solid.
_MAX_TIP_AREA_FRACTION = 0.05
# Near a tip the area grows as distance ** exponent: 1/2 for a cylinder's side, 1 for a sphere,
# 2 for a cone. A fit outside this range indicates a step, not a taper.
_TIP_EXPONENT_RANGE = 1 / 3, 3.0
_TIP_FIT_PLANE_COUNT = 3


@dataclass(frozen=True, eq=False)
class ContourGeometry:
    """Regions in parallel planes. All lengths are in mm, along the columns of `frame`.

    The cross-sectional area is linear between connected planes, and constant from an end plane to
    the end of its slab, so the volume is the sum of the slabs (the Cavalieri estimate). Next to a
    tip, where that estimate has its largest bias, the area follows a power law.
    """

    frame: Array  # (3, 3); columns: the x and y axes of the planes and their normal, in LPS
    slabs: Array  # (planes, 3): the bottom of each slab, its plane's height, and its top
    areas_mm2: Array  # (planes,)
    trapezoids: Array  # (n, 6) float32, plane after plane; see the module `trapezoids`
    trapezoid_counts: Array  # (planes,)
    sides: Array  # (m, 2 ends, xy) float32: the boundary segments that are not horizontal
    side_counts: Array  # (planes,)

    @property
    def is_connected(self) -> Array:
        """(planes + 1,): whether plane i adjoins plane i - 1. False at both ends."""
        is_adjacent = np.isclose(self.slabs[1:, 0], self.slabs[:-1, 2], rtol=0, atol=1e-6)
        return np.asarray(np.r_[False, is_adjacent, False])

    def fit_tip_exponents(self) -> Array:
        """(planes, 2): the area's exponent in the gap below and above each plane; 1 is linear."""
        heights, areas, is_connected = self.slabs[:, 1], self.areas_mm2, self.is_connected
        exponents = np.ones((len(areas), 2))
        for side, step in enumerate((1, -1)):
            for tip in np.flatnonzero(~is_connected[side:][: len(areas)]):
                planes = tip + step * np.arange(1, _TIP_FIT_PLANE_COUNT + 1)
                if (
                    not 0 <= planes[-1] < len(areas)
                    or not is_connected[planes + side].all()
                    or areas[tip] > _MAX_TIP_AREA_FRACTION * areas[planes].min()
                ):
                    continue
                # area = c * distance ** power * exp(rate * distance)
                distances = (heights[planes] - heights[tip]) / (heights[planes[0]] - heights[tip])
                design = np.column_stack([np.ones(len(planes)), np.log(distances), distances])
                _, power, rate = np.linalg.solve(design, np.log(areas[planes] - areas[tip]))
                exponent = power + rate / 2  # the log-log slope in the middle of the gap
                if _TIP_EXPONENT_RANGE[0] <= exponent <= _TIP_EXPONENT_RANGE[1]:
                    exponents[planes[0], side] = exponent
        return exponents

    def compute_volume_mm3(self) -> float:
        """The integral of the cross-sectional area."""
        padded = np.pad(self.areas_mm2, 1)
        excess_areas = self.areas_mm2[:, None] - np.column_stack([padded[:-2], padded[2:]])
        tip_areas = excess_areas * (2 / (1 + self.fit_tip_exponents()) - 1)
        return float(((self.areas_mm2[:, None] + tip_areas) * np.diff(self.slabs)).sum())


@dataclass(frozen=True, eq=False)
class ContourMask(Volume):
    """`Volume`'s methods return a base `Volume`, so a derived mask never has stale geometry."""

    geometry: ContourGeometry = field(kw_only=True, repr=False)


def compute_mask_volume_mm3(mask: Volume) -> float:
    """From the contours of `mask` if it has them, otherwise from its non-zero voxels."""
    if isinstance(mask, ContourMask):
        return mask.geometry.compute_volume_mm3()
    return int(np.count_nonzero(mask.array)) * mask.grid.voxel_mm3
