"""The Jacobian determinant and the displacement error at every node of a transform's field.

A random sample of points would miss an extreme that is confined to a few nodes.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from lungreg.core.grid import Array, Grid, apply_matrix
from lungreg.core.structures.structure import resample_mask
from lungreg.core.volume import Volume
from lungreg.numerics.fields import compute_jacobians
from lungreg.numerics.interpolation import sample, sample_nearest
from lungreg.numerics.mapping import Mapping


@dataclass(frozen=True, eq=False)
class JacobianMaps:
    """Volume in the moving image over volume in the fixed image, at the field's nodes."""

    central: Volume  # by central differences
    minimum: Volume  # over the corners of a cell, which shows folds that central differences miss

    @classmethod
    def from_transform(cls, forward: Mapping, extent: Grid) -> JacobianMaps:
        """Compute both maps. Those of a linear transform have one voxel, which covers `extent`."""
        scale, field, grid = np.linalg.det(forward.linear), forward.field, forward.field_grid
        if field is None or grid is None:
            constant = Volume(np.full((1, 1, 1), scale, np.float32), extent.with_spacing(extent.extent_mm))
            return cls(constant, constant)
        # Linear extrapolation gives the border nodes one-sided differences.
        array = np.pad(field.array, [(1, 1)] * 3 + [(0, 0)], "reflect", reflect_type="odd")
        padded = Volume(array, Grid.from_centre(array.shape[2::-1], field.grid.axes, field.grid.centre))
        minimum, central = (each[1:-1, 1:-1, 1:-1] * np.float32(scale) for each in compute_jacobians(padded))
        return cls(Volume(central, grid), Volume(np.minimum(minimum, central), grid))

    def compute_statistics(self, mask: Volume, points: Array) -> tuple[float, float, float, float]:
        """Return the minimum, mean, maximum and folded percentage in `mask`, which `points` sample uniformly."""
        points = points[self.central.grid.contains(points)]
        if len(points) == 0:
            return np.nan, np.nan, np.nan, np.nan
        minimum, central = (each.crop_to_points(mask.grid.corners) for each in (self.minimum, self.central))
        inside, samples = resample_mask(mask, minimum.grid), sample(self.central, points)
        minima, maximum = minimum.array[inside], central.array[inside].max(initial=samples.max())
        if len(minima) < 8:  # the mask lies between the nodes
            minima = np.concatenate([minima, sample_nearest(self.minimum, points)])
        folded_percent = float(100 * np.mean(minima <= 0))
        return float(min(minima.min(), samples.min())), float(samples.mean()), float(maximum), folded_percent


def compute_error_maps(forward: Mapping, truth: Mapping) -> list[Volume]:
    """Return the displacement error in mm on the grid of each transform's field; 0 where `truth` is undefined."""
    grids = [grid for grid in (forward.field_grid, truth.field_grid) if grid is not None]
    if len(grids) == 2 and grids[0].matches(grids[1]):
        grids.pop()
    error_maps = [Volume(np.empty(grid.shape, np.float32), grid) for grid in grids]
    for error_map in error_maps:
        for z, layer in enumerate(error_map.array):
            points = error_map.grid.crop((slice(z, z + 1), slice(None), slice(None))).get_points().reshape(-1, 3)
            mapped = forward.move_by_interpolation(points)
            if forward.original is not None:  # ITK applies no displacement outside a field
                outside = ~forward.contains(points)
                mapped[outside] = apply_matrix(forward.linear, points[outside])
            layer.flat = np.linalg.norm(mapped - truth.move_by_interpolation(points), axis=1) * truth.contains(points)
    return error_maps


def find_maxima(error_maps: list[Volume], mask: Volume) -> Array:
    """Return each map's node with the largest error inside `mask`, as (n, 3) in LPS mm."""
    positions = []
    for error_map in error_maps:
        cropped = error_map.crop_to_points(mask.grid.corners)
        if cropped.array.size and (inside := resample_mask(mask, cropped.grid)).any():
            index = np.unravel_index(np.where(inside, cropped.array, -1).argmax(), inside.shape)
            positions.append(cropped.grid.to_physical(index[::-1]))
    return np.reshape(positions, (-1, 3))
