"""Conversion of an image, a set of structures or a surface to one binary shape."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import SimpleITK as sitk

from lungreg.core.errors import InputError
from lungreg.core.structures.structure import Structure, as_structures, build_label_map, compute_common_grid
from lungreg.core.validation import ImageLike, as_volume
from lungreg.core.volume import Volume


def as_shape(source: Any, name: str) -> Volume:
    """The non-zero voxels of an image, the union of structures, or the interior of a vtkPolyData.

    `name` starts the message of the `InputError` for an empty or invalid `source`.
    """
    if type(source).__name__ in ("vtkPolyData", "PolyData", "Surface"):
        from .meshes import Surface  # slow to import, and needed only for surfaces

        return (source if isinstance(source, Surface) else Surface.from_polydata(source)).rasterize(name)
    if isinstance(source, list | Mapping):
        structures = as_structures(source, name)
        return build_label_map(structures, [1] * len(structures), compute_common_grid(structures))
    if isinstance(source, sitk.Image) and source.HasMetaDataKey("Segment0_ID"):
        layers = Volume.from_image(source)
        source = layers.with_values(layers.array.reshape(*layers.grid.shape, -1).max(axis=-1))
    volume = as_volume(source, name)
    is_inside = volume.array != 0
    if volume.array.dtype.kind == "f":
        is_inside &= ~np.isnan(volume.array)
    if not is_inside.any():
        raise InputError(f"{name} is empty; give one with non-zero voxels.")
    return volume.with_values(is_inside)


def split_shape(source: ImageLike, name: str) -> list[Structure]:
    """The structures of a label map or a segmentation; of any other image, its non-zero voxels as one."""
    try:
        return as_structures(source, name)
    except InputError:
        return [Structure.from_mask("Shape", as_shape(source, name))]
