"""A fissure as users get it: its completeness, where it was seen, its uncertainty and its verdict."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from lungreg.core.grid import Array, Grid
from lungreg.core.quality import Quality, Verdict
from lungreg.core.volume import Volume

from .fissures.fit import FittedSurface
from .fissures.surface import CONTROL_SPACING_MM, FissureName, Surface, build_normal_equations, compute_variance_map
from .quality import MAX_SLICE_SPACING_MM, assess_fissure

_SAMPLES_PER_VOXEL = 2.5  # along a surface, so that a steep one has no holes
_UNCERTAIN_SIGMA = 3.0  # control points: the window in which the least certain position is sought


@dataclass(frozen=True, eq=False)
class Fissure:
    """The boundary between lobes, whether or not the CT shows a sheet of pleura on it.

    Attributes
    ----------
    completeness_percent
        The percentage of its area on which a sheet was seen. NaN if the slices are too thick to show one.
    area_cm2
        Of the whole boundary.
    uncertainty_mm
        The standard deviation of its mean position along its normal, which determines the lobes' volumes.
    local_uncertainty_mm
        The root mean square, over its area, of the standard deviation of each position.
    quality
        Its verdict, with the reasons.
    """

    name: FissureName
    completeness_percent: float
    area_cm2: float
    uncertainty_mm: float
    local_uncertainty_mm: float
    quality: Quality
    surface: Surface
    extent: Array
    is_seen: Array
    grid: Grid

    @classmethod
    def from_fit(
        cls, name: FissureName, fit: FittedSurface, grid: Grid, slice_spacing_mm: float, point_count: int = 0
    ) -> Fissure:
        """Summarise `fit` for a CT on `grid`. `point_count` is the number of points that a user placed on it."""
        vectors = fit.surface.compute_area_vectors()
        areas = np.linalg.norm(vectors, axis=-1) * fit.extent
        volumes = np.abs(vectors @ fit.surface.to_world[:3, 2]) * fit.extent  # swept by a unit of height
        variances = compute_variance_map(fit.covariance) * (volumes / areas.clip(1e-9)) ** 2
        mean_row = build_normal_equations(np.ones_like(areas), volumes / areas.sum())[1]
        local_mm = float(np.sqrt(np.average(variances, weights=areas)))
        seen_percent = float(100 * np.average(fit.is_seen, weights=areas))
        least_certain = np.argmax(ndimage.gaussian_filter(variances, _UNCERTAIN_SIGMA) * fit.extent)
        location_mm = fit.surface.get_points().reshape(-1, 3)[least_certain]
        return cls(
            name,
            seen_percent if slice_spacing_mm <= MAX_SLICE_SPACING_MM else np.nan,
            float(areas.sum() / 100),
            float(np.sqrt(mean_row @ fit.covariance @ mean_row)),
            local_mm,
            assess_fissure(name, seen_percent, local_mm, slice_spacing_mm, point_count, location_mm),
            fit.surface,
            fit.extent,
            fit.is_seen,
            grid,
        )

    @property
    def verdict(self) -> Verdict:
        """`good` only if it was seen, and its position is certain."""
        return self.quality.verdict

    def rasterize(self) -> tuple[Volume, Volume]:
        """Return the masks of the voxels on it where it was not seen, and where it was, on a box of the CT's grid."""
        factor = int(np.ceil(_SAMPLES_PER_VOXEL * CONTROL_SPACING_MM / self.grid.spacing.min()))
        states = (self.extent * (1 + self.is_seen)).repeat(factor, axis=0).repeat(factor, axis=1)
        positions = (np.array(np.nonzero(states)) + 0.5) / factor - 0.5
        corners = np.moveaxis(self.surface.get_points(), -1, 0)
        points = np.column_stack(
            [ndimage.map_coordinates(axis, positions, order=1, mode="nearest") for axis in corners]
        )
        box = self.grid.crop_to_points(points)
        indices = np.rint(box.index(points)).astype(int)
        is_inside = ((indices >= 0) & (indices < box.size)).all(axis=1)
        voxels = np.zeros(box.shape, np.uint8)
        voxels[tuple(indices[is_inside].T[::-1])] = states[states > 0][is_inside]
        return Volume(voxels == 1, box), Volume(voxels == 2, box)

    @property
    def visibility_map(self) -> sitk.Image:
        """An image on the CT's grid: 2 where it was seen, 1 where it was inferred, and 0 off it."""
        unseen, seen = self.rasterize()
        result = Volume(np.zeros(self.grid.shape, np.uint8), self.grid)
        result.crop_to_points(seen.grid.corners).array[:] = unseen.array + np.uint8(2) * seen.array
        return result.to_image()
