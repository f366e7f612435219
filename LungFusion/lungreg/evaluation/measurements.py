"""The measurements that an evaluation consists of."""

from __future__ import annotations

import math
from dataclasses import astuple, dataclass

import numpy as np

from lungreg.core.grid import Array
from lungreg.core.volume import Volume
from lungreg.shapes.indices import MeshIndices, OverlapIndices


@dataclass(frozen=True)
class DistanceStatistics:
    """Statistics of distances, in mm. NaN if they were not measured."""

    mean: float = math.nan
    percentile_95: float = math.nan
    largest: float = math.nan

    @classmethod
    def from_point_pairs(cls, starts: Array, ends: Array) -> DistanceStatistics:
        """Summarize the distances between corresponding rows of two (n, 3) arrays."""
        if len(starts) == 0:
            return cls()
        distances = np.linalg.norm(ends - starts, axis=1)
        return cls(float(distances.mean()), float(np.percentile(distances, 95)), float(distances.max()))


@dataclass(frozen=True)
class Deformation:
    """Statistics of the transform in one region of the fixed image."""

    smallest_jacobian: float
    mean_jacobian: float
    largest_jacobian: float
    folded_percent: float
    displacement: DistanceStatistics
    inverse_consistency: DistanceStatistics
    displacement_error: DistanceStatistics  # against the true transform
    largest_error_position: tuple[float, ...] = (math.nan,) * 3  # of that error, in LPS mm


@dataclass(frozen=True, eq=False)
class StructureAccuracy:
    """The measurements of one structure. It has indices only if both images have the structure."""

    name: str
    independent: bool = True  # False if its contour was an input of the registration
    fixed: Volume | None = None
    deformation: Deformation | None = None
    propagated: Volume | None = None  # the moving structure in the fixed space
    before: OverlapIndices | None = None
    voxels: OverlapIndices | None = None
    mesh: MeshIndices | None = None


@dataclass(frozen=True, eq=False)
class LandmarkAccuracy:
    """Landmark pairs, as (n, 3) arrays in LPS mm."""

    fixed: Array
    moving: Array
    transformed: Array  # the fixed landmarks, mapped to the moving space
    is_guide: Array  # True for a landmark that guided the registration

    @property
    def is_measured(self) -> Array:
        """True for each landmark that is not a guide; for all landmarks, if all are guides."""
        return np.asarray(~self.is_guide | self.is_guide.all())

    @property
    def measured_subset(self) -> LandmarkAccuracy:
        return LandmarkAccuracy(*(array[self.is_measured] for array in astuple(self)))

    @property
    def errors(self) -> Array:
        """The target registration error (TRE) of each pair, in mm."""
        return np.asarray(np.linalg.norm(self.transformed - self.moving, axis=1))
