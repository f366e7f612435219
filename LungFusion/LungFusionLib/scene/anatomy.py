"""Coarse, fast estimates of anatomy: where to centre the views, and surfaces for the 3D view."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import ndimage

from lungreg.core.grid import Array, Grid
from lungreg.core.structures.structure import Structure
from lungreg.core.volume import Volume
from lungreg.numerics.masks.meshes import Surface

from ..jobs import iterWithEvents
from .geometry import flipLpsRas, readWorldVoxels

_BODY_SPACING_MM = 6.0
_TISSUE_THRESHOLD = 0.35  # as a fraction of the range from the minimum to the 99th percentile
_MIN_AIR_FRACTION = 0.05  # of the tissue's volume; below it, the image contains no lungs


def _downsample(volume: Volume, spacingMm: float) -> Volume:
    x, y, z = steps = np.maximum(spacingMm // volume.grid.spacing, 1).astype(int)
    array = volume.array[::z, ::y, ::x]
    return Volume(array, Grid(array.shape[2::-1], volume.grid.to_world @ np.diag([*steps, 1])))


def buildSurface(shape: Volume | Surface | Sequence[Structure], spacingMm: float = 2.5) -> Surface:
    """Return a smoothed surface in LPS mm, from masks that are downsampled to about `spacingMm`."""
    if isinstance(shape, Surface):
        return shape
    masks = [shape] if isinstance(shape, Volume) else [part.mask for part in shape]
    points, triangles = np.empty((0, 3)), np.empty((0, 3), np.int64)
    for mask in (_downsample(mask, spacingMm) for mask in iterWithEvents(masks)):
        if (inside := mask.array > 0).any():
            part = Surface.from_mask(mask.with_values(inside)).smooth()
            triangles = np.vstack([triangles, part.triangles + len(points)])
            points = np.vstack([points, part.points])
    return Surface(points, triangles)


def _segmentBody(node: Any) -> tuple[Volume, Array]:
    """Return the tissue mask of a volume node, and the air that it encloses in each axial slice."""
    volume = _downsample(readWorldVoxels(node), _BODY_SPACING_MM).to_axis_aligned()
    values = np.nan_to_num(volume.array.reshape(*volume.grid.shape, -1)[..., 0])
    low, high = max(values.min(), -1000), np.percentile(values, 99)  # values below -1000 HU are padding
    tissue = values > low + _TISSUE_THRESHOLD * (high - low)
    air = np.array([ndimage.binary_fill_holes(plane) for plane in tissue]) & ~tissue
    return volume.with_values(tissue), air


def locateChest(node: Any) -> tuple[Array, Array]:
    """Return the body's points [n, 3] and the centre of the right lung, or else of the body, in RAS mm."""
    tissue, air = _segmentBody(node)
    if not tissue.array.any():
        return flipLpsRas(tissue.grid.corners), flipLpsRas(tissue.grid.centre)
    outline = flipLpsRas(tissue.grid.get_points(tissue.array))
    if air.sum() < _MIN_AIR_FRACTION * tissue.array.sum():
        return outline, outline.mean(axis=0)
    lungs = flipLpsRas(tissue.grid.get_points(air))
    return outline, np.median(lungs[lungs[:, 0] >= lungs[:, 0].mean()], axis=0)


def maskOutsideBody(values: Volume, node: Any) -> Volume:
    """Return `values`, with 0 outside the body in the volume `node`. A lung that the scan truncates is inside."""
    tissue, _air = _segmentBody(node)
    anterior, posterior = (np.maximum.accumulate(tissue.array[:, ::step], 1) for step in (1, -1))
    inside = anterior & posterior[:, ::-1]  # between two tissue voxels along the y axis
    indices = tissue.grid.index(values.grid.get_points().reshape(-1, 3))[:, ::-1].T
    isInside = ndimage.map_coordinates(inside, indices, order=0).reshape(values.array.shape)
    return values.with_values(np.where(isInside, values.array, 0))
