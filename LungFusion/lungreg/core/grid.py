"""Voxel geometry in patient space. Arrays are indexed [z, y, x]; everything else is in x, y, z order."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import SimpleITK as sitk
from numpy.typing import ArrayLike, NDArray

type Array = NDArray[Any]


def apply_matrix(matrix: Array, points: ArrayLike) -> Array:
    """Move points (..., 3) by a 4 x 4 matrix."""
    return np.asarray(points, float) @ matrix[:3, :3].T + matrix[:3, 3]


def build_affine(linear: ArrayLike, shift: ArrayLike) -> Array:
    """The 4 x 4 matrix of a `linear` part (3, 3) followed by a `shift` (3,)."""
    matrix = np.eye(4)
    matrix[:3, :3] = linear
    matrix[:3, 3] = shift
    return matrix


@dataclass(frozen=True, eq=False)
class Grid:
    """A regular grid of voxel centres in LPS mm, with `size` voxels along x, y and z."""

    size: tuple[int, ...]
    to_world: Array  # 4 x 4, from an index

    @classmethod
    def from_image(cls, image: sitk.Image) -> Grid:
        """The geometry of a 3D image."""
        axes = np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()
        return cls(image.GetSize(), build_affine(axes, image.GetOrigin()))

    @classmethod
    def from_centre(cls, size: ArrayLike, axes: Array, centre: ArrayLike) -> Grid:
        """A grid around `centre` (3,), in LPS mm. Each column of `axes` (3, 3) is one voxel step in mm."""
        counts = np.asarray(size).astype(int)
        origin = np.asarray(centre) - axes @ ((counts - 1) / 2)
        return cls(tuple(counts.tolist()), build_affine(axes, origin))

    @classmethod
    def from_points(cls, points: Array, axes: Array, margin_mm: float = 0.0) -> Grid:
        """The smallest grid with these axes whose voxel centres enclose the points."""
        steps = points @ np.linalg.inv(axes).T
        low, high = steps.min(axis=0), steps.max(axis=0)
        span = high - low + 2 * margin_mm / np.linalg.norm(axes, axis=0)
        return cls.from_centre(np.ceil(span - 1e-6) + 1, axes, axes @ ((low + high) / 2))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.size[::-1]

    @property
    def voxel_count(self) -> int:
        return self.size[0] * self.size[1] * self.size[2]

    @property
    def axes(self) -> Array:
        return self.to_world[:3, :3]

    @property
    def origin(self) -> Array:
        return self.to_world[:3, 3]

    @cached_property
    def to_index(self) -> Array:
        return np.linalg.inv(self.to_world)

    @property
    def spacing(self) -> Array:
        return np.linalg.norm(self.axes, axis=0)

    @property
    def direction(self) -> Array:
        return self.axes / self.spacing

    @property
    def voxel_mm3(self) -> float:
        return abs(float(np.linalg.det(self.axes)))

    @property
    def extent_mm(self) -> Array:
        return self.spacing * self.size

    @property
    def centre(self) -> Array:
        return self.to_physical((np.array(self.size) - 1) / 2)

    @property
    def corners(self) -> Array:
        """The eight outer corners of the outermost voxels."""
        return self.to_physical(list(itertools.product(*[(-0.5, n - 0.5) for n in self.size])))

    def to_physical(self, indices: ArrayLike) -> Array:
        """LPS mm (..., 3) of continuous x, y, z `indices` (..., 3)."""
        return apply_matrix(self.to_world, indices)

    def index(self, points: ArrayLike) -> Array:
        """Continuous x, y, z indices (..., 3) of `points` (..., 3) in LPS mm."""
        return apply_matrix(self.to_index, points)

    def contains(self, points: ArrayLike) -> Array:
        """Whether each of `points` (..., 3), in LPS mm, lies in a voxel."""
        indices = self.index(points)
        return np.asarray(((indices >= -0.5) & (indices <= np.array(self.size) - 0.5)).all(axis=-1))

    def get_points(self, mask: Array | None = None) -> Array:
        """Voxel centres: (z, y, x, 3) for all, or (n, 3) for those in a mask."""
        if mask is None:
            return self.to_physical(np.moveaxis(np.indices(self.shape)[::-1], 0, -1))
        return self.to_physical(np.argwhere(mask)[:, ::-1])

    def with_spacing(self, spacing_mm: ArrayLike) -> Grid:
        """The same box, axes and centre, in voxels of another size."""
        size = np.maximum(np.round(self.extent_mm / spacing_mm), 1)
        return Grid.from_centre(size, self.direction * spacing_mm, self.centre)

    def downsample(self, factor: int) -> Grid:
        """One voxel at the centre of each block of `factor` cubed, counted from the first corner."""
        size = tuple(-(-n // factor) for n in self.size)
        return Grid(size, self.to_world @ build_affine(np.eye(3) * factor, (factor - 1) / 2))

    def upsample(self, factor: int) -> Grid:
        """Each voxel split into `factor` cubed."""
        return Grid.from_centre(np.multiply(self.size, factor), self.axes / factor, self.centre)

    def crop(self, box: tuple[slice, ...]) -> Grid:
        """The grid of `array[box]`."""
        spans = [range(*part.indices(n)) for part, n in zip(box[::-1], self.size, strict=True)]
        steps = build_affine(np.diag([s.step for s in spans]), [s.start for s in spans])
        return Grid(tuple(len(s) for s in spans), self.to_world @ steps)

    def get_bounding_box(self, points: Array) -> tuple[slice, ...]:
        """The z, y, x slices of the smallest box that contains `points` (n, 3), clipped to the grid."""
        indices = self.index(points)
        low = np.floor(indices.min(axis=0) + 0.501).clip(0)
        high = np.floor(indices.max(axis=0) + 1.499).clip(0)
        return tuple(slice(int(a), int(b)) for a, b in zip(low[::-1], high[::-1], strict=True))

    def crop_to_points(self, points: Array) -> Grid:
        """The grid of `get_bounding_box(points)`."""
        return self.crop(self.get_bounding_box(points))

    def extend_to_points(self, points: Array) -> Grid:
        """The grid extended by whole voxels until it contains `points` (n, 3), in LPS mm."""
        indices = self.index(points)
        low = np.minimum(np.floor(indices.min(axis=0) + 0.501), 0)
        high = np.maximum(np.ceil(indices.max(axis=0) - 0.501), np.array(self.size) - 1)
        return Grid(tuple((high - low + 1).astype(int).tolist()), build_affine(self.axes, self.to_physical(low)))

    def transform(self, matrix: Array) -> Grid:
        """The grid moved by a 4 x 4 `matrix`."""
        return Grid(self.size, matrix @ self.to_world)

    def matches(self, other: Grid) -> bool:
        """Whether the sizes are equal and the corners agree within 0.001 mm."""
        return self.size == other.size and np.allclose(self.corners, other.corners, 0, 1e-3)
