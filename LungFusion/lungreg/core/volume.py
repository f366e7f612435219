"""An array with its grid, and its conversion to and from SimpleITK."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field

import numpy as np
import SimpleITK as sitk

from .grid import Array, Grid
from .provenance import UNKNOWN, Provenance, attach_provenance, get_provenance


class _Voxels:
    """An image as an array's base. SimpleITK's own view does not keep its memory alive."""

    def __init__(self, image: sitk.Image) -> None:
        self.image = image
        self.__array_interface__ = sitk.GetArrayViewFromImage(image).__array_interface__


@dataclass(frozen=True, eq=False)
class Volume:
    """Values [z, y, x] or vectors [z, y, x, component]. NaN marks voxels without data."""

    array: Array
    grid: Grid
    provenance: Provenance = field(default=UNKNOWN, repr=False)

    @classmethod
    def from_image(cls, image: sitk.Image) -> Volume:
        """A read-only view, without a copy."""
        return cls(np.asarray(_Voxels(image)), Grid.from_image(image), get_provenance(image))

    def to_image(self) -> sitk.Image:
        """A copy as a SimpleITK image, with the provenance. Booleans become uint8."""
        array = self.array.view(np.uint8) if self.array.dtype == bool else self.array
        image = sitk.GetImageFromArray(array, isVector=array.ndim == 4)
        image.SetSpacing(self.grid.spacing.tolist())
        image.SetOrigin(self.grid.origin.tolist())
        image.SetDirection(self.grid.direction.ravel().tolist())
        return attach_provenance(image, self.provenance)

    def transform(self, matrix: Array) -> Volume:
        """The same voxels, moved by a 4 x 4 `matrix`."""
        return Volume(self.array, self.grid.transform(matrix))

    def with_values(self, array: Array) -> Volume:
        """`array` on this grid, without the provenance."""
        return Volume(array, self.grid)

    def crop(self, box: tuple[slice, ...]) -> Volume:
        """A view of the z, y, x slices `box`, without the provenance."""
        return Volume(self.array[box], self.grid.crop(box))

    def pad(self, voxels: int) -> Volume:
        """A copy with a border of zeros."""
        grid = Grid.from_centre(np.add(self.grid.size, 2 * voxels), self.grid.axes, self.grid.centre)
        return Volume(np.pad(self.array, voxels), grid)

    def crop_to_points(self, points: Array) -> Volume:
        """A view of the voxels around the points."""
        return self.crop(self.grid.get_bounding_box(points))

    def to_axis_aligned(self, like: Grid | None = None) -> Volume:
        """A permuted and flipped view whose axes are closest to those of `like`, by default to LPS."""
        frame = np.eye(3) if like is None else np.linalg.inv(like.direction)
        direction = frame @ self.grid.direction
        order = max(itertools.permutations(range(3)), key=lambda o: np.abs(direction[:, o].diagonal()).sum())
        permuted = Volume(
            self.array.transpose(*(2 - axis for axis in order[::-1]), *range(3, self.array.ndim)),
            Grid(tuple(self.grid.size[axis] for axis in order), self.grid.to_world[:, [*order, 3]]),
        )
        signs = (frame @ permuted.grid.axes).diagonal()[::-1]
        return permuted.crop(tuple(slice(None, None, -1 if sign < 0 else 1) for sign in signs))


def compute_bounding_box(mask: Array, margin: int = 0) -> tuple[slice, ...]:
    """The z, y, x slices around a non-empty `mask`, with `margin` voxels on each side."""
    axial_projection = np.asarray(mask.any(axis=0))
    profiles = mask.any(axis=(1, 2)), axial_projection.any(axis=1), axial_projection.any(axis=0)
    spans = [np.flatnonzero(profile) for profile in profiles]
    return tuple(slice(max(int(s[0]) - margin, 0), int(s[-1]) + 1 + margin) for s in spans)
