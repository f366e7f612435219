"""Overlap and surface-distance indices of two masks on one grid, and of two meshes. It imports without numba."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from lungreg.core.grid import Array, Grid
from lungreg.core.landmarks import get_voxel_size_mm
from lungreg.core.volume import Volume
from lungreg.numerics.masks.voxels import encode_runs, extract_boundary_bits, find_set_voxels, pack_mask

if TYPE_CHECKING:
    from lungreg.numerics.masks.nearest_neighbor import NearestNeighborIndex


class PackedMask:
    """A bit-packed mask with its boundary and spatial index, computed once for any number of comparisons."""

    def __init__(self, mask: Volume) -> None:
        from lungreg.numerics.masks.nearest_neighbor import NearestNeighborIndex

        self.grid, self.bits = mask.grid, pack_mask(mask.array)
        self.boundary = extract_boundary_bits(self.bits, self.grid.shape)
        self.boundary_indices = find_set_voxels(self.boundary)
        if len(self.boundary_indices):
            self.nearest_neighbor = NearestNeighborIndex(self.boundary_indices, self.grid.spacing)


@dataclass(frozen=True)
class OverlapIndices:
    """Indices of a mask against the target. Accuracy and specificity include the grid's background."""

    inner_product: float
    overlap: float  # Jaccard
    dice: float
    accuracy: float
    sensitivity: float
    specificity: float
    volume_difference_percent: float
    hausdorff_mm: float  # between the filled masks
    mean_distance_mm: float  # this and the rest: between surface voxels, both ways together
    distance_95_mm: float
    largest_distance_mm: float
    distances_above_voxel_percent: float

    @classmethod
    def from_masks(cls, target: Volume, other: Array, image: Grid | None = None) -> OverlapIndices:
        """Compare the non-empty `target` with the mask `other` on its grid.

        If they were cropped from the grid `image`, it sets the size of the background and of a voxel.
        """
        return cls.from_packed_masks(PackedMask(target), PackedMask(target.with_values(other)), image)

    @classmethod
    def from_packed_masks(cls, target: PackedMask, other: PackedMask, image: Grid | None) -> OverlapIndices:
        """Like `from_masks`, for two packed masks on one grid."""
        image, bits = image or target.grid, (target.bits, other.bits, target.bits & other.bits)
        target_count, other_count, both = (int(np.bitwise_count(each).sum()) for each in bits)
        total = round(image.voxel_count * image.voxel_mm3 / target.grid.voxel_mm3)
        neither = max(total - target_count - other_count + both, 0)
        return cls(
            both / float(np.sqrt(float(target_count) * max(other_count, 1))),
            both / (target_count + other_count - both),
            2 * both / (target_count + other_count),
            (both + neither) / (target_count + other_count - both + neither),
            both / target_count,
            neither / (neither + other_count - both) if neither + other_count > both else 1.0,
            100 * (other_count - target_count) / target_count,
            *(_compute_distances(target, other, get_voxel_size_mm(image)) if other_count else [np.nan] * 5),
        )


@dataclass(frozen=True)
class MeshIndices:
    """Indices of a closed surface against the target's. Pairs hold the target's value first."""

    centroids: tuple[tuple[float, ...], ...]
    areas_cm2: tuple[float, ...]
    volumes_ml: tuple[float, ...]
    dice: float
    mean_distance_mm: float  # this and the rest: from vertices to triangles, both ways together
    distance_95_mm: float
    largest_distance_mm: float

    @property
    def centroid_distance_mm(self) -> float:
        return math.dist(*self.centroids)

    @property
    def area_difference_percent(self) -> float:
        return 100 * (self.areas_cm2[1] / self.areas_cm2[0] - 1)

    @property
    def volume_difference_percent(self) -> float:
        return 100 * (self.volumes_ml[1] / self.volumes_ml[0] - 1)


def _find_max_distance(region: Array, index: NearestNeighborIndex, step_mm: float, maximum: float) -> float:
    """Return the largest distance from the voxels of the packed `region` to `index`, or `maximum` if larger.

    Each run is bisected; voxels that the triangle inequality bounds by `maximum` are skipped.
    """
    first, lengths = encode_runs(region)
    while len(first):
        halves, midpoints = lengths // 2, first.copy()
        midpoints[:, 0] += halves
        distances = index.query_distances(midpoints)
        maximum = max(maximum, float(distances.max()))
        skipped = ((maximum - distances) / step_mm).astype(np.int32)
        midpoints[:, 0] += skipped + 1
        lengths = np.concatenate([halves - skipped, lengths - halves - skipped - 1])
        first, lengths = np.concatenate([first, midpoints])[lengths > 0], lengths[lengths > 0]
    return maximum


def _compute_distances(first: PackedMask, second: PackedMask, voxel_mm: float) -> list[float]:
    """Return the five distance fields of `OverlapIndices`, in order."""
    parts, hausdorff = [], 0.0
    for mask, other in ((first, second), (second, first)):
        parts.append(other.nearest_neighbor.query_distances(mask.boundary_indices))
        x, y, z = mask.boundary_indices.T
        is_outside = other.bits.view(np.uint8)[z, y, x >> 3] >> (x & 7) & 1 == 0
        hausdorff = float(parts[-1].max(initial=hausdorff, where=is_outside))
        inner = mask.bits & ~(other.bits | mask.boundary)
        hausdorff = _find_max_distance(inner, other.nearest_neighbor, mask.grid.spacing[0], hausdorff)
    distances = np.concatenate(parts)
    above = 100 * np.mean(distances > 1.0001 * voxel_mm)
    return [
        float(value) for value in (hausdorff, distances.mean(), np.percentile(distances, 95), distances.max(), above)
    ]
