"""2D registration. A slice is moved to the plane z = 0, its planar frame, and repeated along z for the 3D methods."""

import numpy as np

from lungreg.core.grid import Array, Grid, build_affine
from lungreg.core.structures.structure import resample_mask
from lungreg.core.volume import Volume
from lungreg.numerics.fields import compose_affine_with_field, remove_folds
from lungreg.numerics.filters import resample_separable
from lungreg.numerics.intensities import build_working_volume, estimate_hu_offset
from lungreg.numerics.interpolation import transform_vectors
from lungreg.numerics.mapping import Mapping, get_separate_affine
from lungreg.segmentation.scan import PreparedScan, compute_downsampled_spacing

from .multimodal import GenericScan

# Tuned on the slices of docs/other-images.md.
_LAYER_COUNT = 4

type SlicePair = tuple[Volume, Volume]  # fixed and moving, each from `to_slice`


def to_slice(image: Volume) -> Volume:
    """Reorder the axes of a single slice so that the third has size 1. Its position is unchanged."""
    aligned = image.to_axis_aligned()
    order = np.argsort(np.equal(aligned.grid.size, 1), kind="stable").tolist()
    grid = Grid(tuple(aligned.grid.size[axis] for axis in order), aligned.grid.to_world[:, [*order, 3]])
    return Volume(aligned.array.reshape(grid.shape), grid)


def compute_planar_frame(image: Volume) -> Array:
    """Return the rigid 4 x 4 matrix from the planar frame of a slice to LPS."""
    row_axis, column_axis = image.grid.direction.T[:2]
    normal = np.cross(row_axis, column_axis) / np.linalg.norm(np.cross(row_axis, column_axis))
    axes = np.column_stack([row_axis, np.cross(normal, row_axis), normal])
    return build_affine(axes, normal * (normal @ image.grid.origin))


def build_planar_scans(slices: SlicePair, masks: tuple[Volume | None, Volume | None]) -> list[PreparedScan]:
    """Return the two scans in their planar frames, with one thickness so that they overlap fully along z."""
    layer_mm = max(compute_downsampled_spacing(Grid(s.grid.size, s.grid.to_world[:, [0, 1, 0, 3]])) for s in slices)
    scans: list[PreparedScan] = []
    for image, mask in zip(slices, masks, strict=True):
        plane = image.grid.transform(np.linalg.inv(compute_planar_frame(image)))
        axes = np.column_stack([plane.axes[:, :2], (0, 0, layer_mm)])
        grid = Grid.from_centre((*plane.size[:2], _LAYER_COUNT), axes, plane.centre)
        source, offset = Volume(np.repeat(image.array, _LAYER_COUNT, axis=0), grid), estimate_hu_offset(image)
        if mask is not None:
            mask = source.with_values(np.repeat(resample_mask(mask, image.grid), _LAYER_COUNT, axis=0))
        scans.append(GenericScan(source, build_working_volume(source, layer_mm, offset), offset, mask, is_planar=True))
    return scans


def project_mapping_to_plane(mapping: Mapping) -> Mapping:
    """Repeat the field's layer at z = 0 along z, without its z component and without folds."""
    if mapping.field is None:
        return mapping
    grid = mapping.field.grid
    layer = Grid.from_centre((*grid.size[:2], 1), grid.axes, grid.centre * (1, 1, 0))
    field = resample_separable(mapping.field, layer)
    field.array[..., 2] = 0
    remove_folds(field)
    return Mapping(Volume(np.repeat(field.array, grid.size[2], axis=0), grid), mapping.after)


def to_physical_mapping(mapping: Mapping, slices: SlicePair) -> Mapping:
    """Convert a mapping between the planar frames of `slices` to one in LPS."""
    fixed_frame, moving_frame = map(compute_planar_frame, slices)
    matrix = moving_frame @ (np.eye(4) if mapping.after is None else mapping.after) @ np.linalg.inv(fixed_frame)
    if mapping.field is None:
        return Mapping(after=matrix)
    flow = mapping.field.with_values(transform_vectors(mapping.field.array, fixed_frame[:3, :3])).transform(fixed_frame)
    # The field must cover the thickness of the slice.
    depth = max(flow.grid.size[2], int(slices[0].grid.spacing[2] / flow.grid.spacing[2]) + 7)
    grid = Grid.from_centre((*flow.grid.size[:2], depth), flow.grid.axes, flow.grid.centre)
    affine = get_separate_affine(matrix)
    return Mapping(compose_affine_with_field(matrix if affine is None else np.eye(4), flow, grid), affine)
