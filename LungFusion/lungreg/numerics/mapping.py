"""Transforms as matrices and a float32 field, and their conversion to and from SimpleITK.

The kernels are imported on use, so that results can be loaded without numba.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import reduce

import numpy as np
import SimpleITK as sitk

from lungreg.core.errors import InputError
from lungreg.core.grid import Array, Grid, apply_matrix, build_affine
from lungreg.core.validation import expand_to_3d
from lungreg.core.volume import Volume

_MAX_COMPOSED_DEGREES = 30  # Slicer cannot invert a grid transform that includes a larger rotation

_MAX_NODE_COUNT = 4e6
_NODES_BETWEEN_KNOTS = 12
_FINER_VOLUME_RATIO = 0.9  # of voxel volumes; below it a grid is finer by more than rounding


@dataclass(frozen=True, eq=False)
class Mapping:
    """A transform in LPS mm, normally from fixed to moving points: x maps to after(y + field(y)), y = before(x).

    Attributes
    ----------
    field
        Float32 displacements in mm. Beyond its grid the outermost values repeat.
    after, before
        4 x 4 matrices. Any of the three parts may be None.
    source_space, target_space
        The names of the spaces of x and of its image, such as a phase's label. An empty name matches any other.
    original
        The SimpleITK transform that `from_transform` converted. The parts hold its matrices and a single
        displacement field exactly, and only samples of any other kind, so `move` evaluates this instead.
        A mapping that is derived from this one, also by `dataclasses.replace`, has none.
    """

    field: Volume | None = None
    after: Array | None = None
    before: Array | None = None
    _: KW_ONLY
    source_space: str = ""
    target_space: str = ""
    original: sitk.Transform | None = dataclasses.field(default=None, init=False, metadata={"local": True})

    @classmethod
    def from_transform(cls, transform: sitk.Transform | Mapping, name: str) -> Mapping:
        """Validate and convert a user's `transform`. `name` starts the message of an `InputError`."""
        if isinstance(transform, Mapping):
            mapping = transform
        elif isinstance(transform, sitk.Transform):
            mapping = _as_mapping(transform)
            object.__setattr__(mapping, "original", transform)
        else:
            raise InputError(
                f"{name} must be a SimpleITK transform or a result, not {type(transform).__name__}; "
                "read files with lungreg.read_transform."
            )
        field = mapping.field
        if not np.isfinite(mapping.linear).all() or not (field is None or np.isfinite(field.array).all()):
            raise InputError(f"{name} holds values that are not finite; export it again.")
        if abs(np.linalg.det(mapping.linear)) < 1e-9:
            raise InputError(f"{name} flattens space to a plane; check its matrix.")
        return mapping

    @property
    def linear(self) -> Array:
        """The 4 x 4 matrix of the transform without its field."""
        return _to_matrix(self.after) @ _to_matrix(self.before)

    @property
    def field_grid(self) -> Grid | None:
        """The field's grid in the source space."""
        return None if self.field is None else self.field.grid.transform(np.linalg.inv(_to_matrix(self.before)))

    def with_spaces(self, source_space: str, target_space: str) -> Mapping:
        """Return the same parts between spaces of these names."""
        return replace(self, source_space=source_space, target_space=target_space)

    def require_source_space(self, space: str) -> None:
        """Raise `ValueError` if this mapping starts in another space than the one named `space`."""
        if space and self.source_space and space != self.source_space:
            raise ValueError(
                f"The mapping from {self.source_space!r} to {self.target_space!r} was given points of {space!r}."
            )

    def contains(self, points: Array) -> Array:
        """Return whether each point (n, 3) is inside the field; all are if there is none."""
        grid = self.field_grid
        return np.ones(len(points), bool) if grid is None else grid.contains(points)

    def to_transform(self, dimension: int = 3) -> sitk.Transform:
        """Return the SimpleITK transform. For `dimension` 2, every plane of constant z must map to itself alike."""
        parts: list[sitk.Transform] = []
        for part in (self.after, self.field, self.before):
            if isinstance(part, Volume):
                field = part if dimension == 3 else part.crop((slice(0, 1), slice(None), slice(None)))
                image = field.with_values(field.array[..., :dimension].astype(np.float64)).to_image()
                parts.append(sitk.DisplacementFieldTransform(image if dimension == 3 else image[:, :, 0]))
            elif part is not None:
                linear, translation = part[:dimension, :dimension], part[:dimension, 3]
                parts.append(sitk.AffineTransform(linear.ravel().tolist(), translation.tolist()))
        return parts[0] if len(parts) == 1 else sitk.CompositeTransform(parts or dimension)

    def move(self, points: Array) -> Array:
        """Return the transformed points (..., 3). A deformable `original` is evaluated in a Python loop."""
        if self.original is None or self.field is None:
            return self.move_by_interpolation(points)
        moved, dimension = points.astype(float, order="C"), self.original.GetDimension()
        for point in moved.reshape(-1, 3):
            point[:dimension] = self.original.TransformPoint(point[:dimension].tolist())
        return moved

    def move_by_interpolation(self, points: Array) -> Array:
        """Return the points (..., 3) transformed by the three parts, whatever `original` is."""
        from .interpolation import sample

        points = apply_matrix(_to_matrix(self.before), points)
        if self.field is not None:
            points = points + sample(self.field, points)
        return apply_matrix(_to_matrix(self.after), points)

    def align_to_grid(self, grid: Grid) -> Mapping:
        """Return an equivalent mapping without `original` whose field is parallel to `grid`, as `resample` requires."""
        if self.field is None:
            return replace(self)
        field_space = grid.transform(_to_matrix(self.before))
        direction = self.field.to_axis_aligned(field_space).grid.direction
        ends = Grid.from_centre(np.subtract(grid.size, 1), grid.axes, grid.centre).corners
        # Outside its field ITK displaces nothing, whereas `field` repeats the border.
        is_covered = self.original is None or self.contains(ends).all()
        if is_covered and np.allclose(direction, field_space.direction, 0, 1e-5):
            return replace(self)
        nodes = Grid.from_points(ends, grid.direction * _clamp_spacing(grid.spacing, grid.extent_mm))
        if self.original is not None:
            field = _sample_transform(self.original, nodes)
        else:
            points = nodes.get_points().astype(np.float32)
            field = Volume((self.move(points) - points).astype(np.float32), nodes)
        return replace(self, field=field, after=None, before=None)

    def resample(self, source: Volume, grid: Grid) -> Volume:
        """Return `source` at the transformed voxels of `grid`, a grid parallel to the field's; NaN outside it."""
        from .interpolation import warp

        posed = source.transform(np.linalg.inv(_to_matrix(self.after)))
        field_space = grid.transform(_to_matrix(self.before))
        field = None if self.field is None else self.field.to_axis_aligned(field_space)
        if field is not None:  # only the layers of nodes that are read
            z_indices = field.grid.index(field_space.corners)[:, 2].clip(0, field.grid.size[2] - 1)
            layers = slice(int(z_indices.min()), int(z_indices.max()) + 2)
            field = field.crop((layers, slice(None), slice(None)))
        return Volume(warp(posed, field_space, field).array, grid)

    def compute_displacements(self, grid: Grid) -> Array:
        """Return the float32 displacements [z, y, x, 3] in mm at the voxels of any grid."""
        if self.field is not None and self.field.grid.matches(grid) and self.after is None and self.before is None:
            return self.field.array
        points = grid.get_points()
        return (self.move(points) - points).astype(np.float32)

    def compose_with(self, other: Mapping) -> Mapping:
        """Return this mapping followed by `other`, as one field on this one's grid.

        This one must have no matrices. Raises `ValueError` unless `other` starts in its target space.
        """
        from .fields import compute_affine_field
        from .interpolation import sample

        other.require_source_space(self.target_space)
        assert self.field is not None
        grid = self.field.grid
        moved = compute_affine_field(np.diag([2.0, 2, 2, 1]), grid) + self.field.array  # x + u(x), as float32
        if other.field is not None and other.after is None and other.before is None:
            displacements = self.field.array + sample(other.field, moved)
        else:
            displacements = (other.move(moved) - grid.get_points()).astype(np.float32)
        return replace(self, field=Volume(displacements, grid), target_space=other.target_space)

    def invert(self, covering: Grid) -> Mapping:
        """Return the inverse, defined on the grid `covering` in the target space."""
        from .fields import invert_field

        after, before = (None if m is None else np.linalg.inv(m) for m in (self.before, self.after))
        spaces = self.target_space, self.source_space
        if self.field is None:
            return Mapping(after=_to_matrix(after) @ _to_matrix(before)).with_spaces(*spaces)
        # Finer, since a sliding surface falls between this grid's nodes.
        grid = build_field_grid(covering.transform(_to_matrix(before)), 0.75 * self.field.grid.spacing.min())
        return Mapping(invert_field(self.field, grid), after, before).with_spaces(*spaces)


def get_separate_affine(pose: Array) -> Array | None:
    """Return the 4 x 4 `pose` if it rotates by over 30 degrees and so must stay outside the field, else None."""
    left, _, right = np.linalg.svd(pose[:3, :3])
    return pose if np.trace(left @ right) < 1 + 2 * np.cos(np.radians(_MAX_COMPOSED_DEGREES)) else None


def build_field_grid(image: Grid, spacing_mm: float) -> Grid:
    """Return a grid along the axes of `image` that covers it with a margin of three nodes."""
    return Grid.from_points(image.corners, image.direction * spacing_mm, margin_mm=3 * spacing_mm)


def _to_matrix(matrix: Array | None) -> Array:
    """Return `matrix`, or the identity for None."""
    return np.eye(4) if matrix is None else matrix


def compute_jacobian_at(mapping: Mapping, points: Array, step_mm: float = 1.5) -> Array:
    """The Jacobian determinant of `mapping` at `points` [..., xyz] in LPS mm, by central differences."""
    x, y, z = (mapping.move(points + step) - mapping.move(points - step) for step in step_mm * np.eye(3))
    return np.asarray((x * np.cross(y, z)).sum(axis=-1) / (2 * step_mm) ** 3)


def _clamp_spacing(spacing: Array, extent_mm: Array) -> Array:
    """Return `spacing`, increased along its finest axes until `extent_mm` has at most `_MAX_NODE_COUNT` nodes."""
    while np.prod(np.ceil(extent_mm / spacing)) > _MAX_NODE_COUNT:
        spacing = np.maximum(spacing, 1.05 * spacing.min())
    return spacing


def _flatten_composite(transform: sitk.Transform) -> list[sitk.Transform]:
    """Return the component transforms in the order of application."""
    transform = transform.Downcast()
    if not isinstance(transform, sitk.CompositeTransform):
        return [transform]
    indices = reversed(range(transform.GetNumberOfTransforms()))
    return [step for index in indices for step in _flatten_composite(transform.GetNthTransform(index))]


def _extract_matrix(step: sitk.Transform) -> Array:
    dimension, matrix = step.GetDimension(), np.eye(4)
    matrix[:dimension, 3] = step.TransformPoint([0.0] * dimension)
    for axis, unit in enumerate(np.eye(dimension).tolist()):
        matrix[:dimension, axis] = step.TransformPoint(unit) - matrix[:dimension, 3]
    return matrix


def _compose_matrices(steps: Sequence[sitk.Transform]) -> Array | None:
    return reduce(np.matmul, map(_extract_matrix, steps[::-1])) if steps else None


def _convert_field(image: sitk.Image) -> Volume:
    view = Volume.from_image(expand_to_3d(image))
    vectors = np.zeros((*view.grid.shape, 3), np.float32)
    vectors[..., : image.GetDimension()] = view.array
    return view.with_values(vectors)


def _sample_transform(transform: sitk.Transform, grid: Grid) -> Volume:
    dimension = transform.GetDimension()
    size, origin, spacing = grid.size[:dimension], grid.origin[:dimension].tolist(), grid.spacing[:dimension].tolist()
    direction = grid.direction[:dimension, :dimension].ravel().tolist()
    image = sitk.TransformToDisplacementField(transform, sitk.sitkVectorFloat32, size, origin, spacing, direction)
    return _convert_field(image)


def _select_grid(step: sitk.Transform) -> Grid:
    """Return a displacement field's grid, or one that resolves a B-spline over its domain."""
    if isinstance(step, sitk.DisplacementFieldTransform):
        return Grid.from_image(expand_to_3d(step.GetDisplacementField()))
    dimension = step.GetDimension()
    extent = np.array(step.GetTransformDomainPhysicalDimensions())
    fine = extent / step.GetTransformDomainMeshSize() / _NODES_BETWEEN_KNOTS
    size = np.ceil(extent / _clamp_spacing(np.minimum(fine, extent.max() / 100), extent)).astype(int)
    corner = np.eye(4)
    corner[:dimension, :dimension] = np.reshape(step.GetTransformDomainDirection(), (dimension, dimension))
    corner[:dimension, :dimension] *= extent / size
    corner[:dimension, 3] = step.GetTransformDomainOrigin()
    first = build_affine(np.eye(3), [0.5, 0.5, 0.5 if dimension == 3 else 0])
    return Grid((*size.tolist(), 1)[:3], corner @ first)


def _as_mapping(transform: sitk.Transform) -> Mapping:
    steps = _flatten_composite(transform)
    nonlinear = [index for index, step in enumerate(steps) if not step.IsLinear()]
    if not nonlinear:
        return Mapping(after=_compose_matrices(steps))
    first, middle = steps[nonlinear[0]], steps[nonlinear[0] : nonlinear[-1] + 1]
    if len(middle) == 1 and isinstance(first, sitk.DisplacementFieldTransform):
        field = _convert_field(first.GetDisplacementField())
    else:
        grids = [_select_grid(steps[index]) for index in nonlinear]
        nodes, finest = grids[0], min(grid.voxel_mm3 for grid in grids)
        if finest < _FINER_VOLUME_RATIO * nodes.voxel_mm3:
            spacing = np.minimum(nodes.spacing, np.cbrt(finest))
            size = np.round(nodes.extent_mm / _clamp_spacing(spacing, nodes.extent_mm))
            size[np.equal(nodes.size, 1)] = 1
            nodes = nodes.with_spacing(nodes.extent_mm / size)
        field = _sample_transform(sitk.CompositeTransform(middle[::-1]), nodes)
    return Mapping(field, _compose_matrices(steps[nonlinear[-1] + 1 :]), _compose_matrices(steps[: nonlinear[0]]))
