"""Input validation. Each error is one sentence that names the input and the remedy."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import SimpleITK as sitk
from numpy.typing import ArrayLike

from .errors import InputError, require_range
from .grid import Array
from .volume import Volume

MAX_VOXELS = 1_200_000_000
_MIN_EXTENT_MM = 3.0
_MAX_EXTENT_MM = 5000.0
MIN_DIRECTION_DETERMINANT = 0.1  # a gantry tilt of 30 degrees leaves 0.87

type ImageLike = sitk.Image | Volume


def require_size(size: Sequence[int], name: str) -> None:
    """Raise `InputError` if an image of `size` has over `MAX_VOXELS`. `name` starts the message."""
    if math.prod(size) > MAX_VOXELS:
        raise InputError(
            f"{name} has {' x '.join(map(str, size))} voxels, above the limit of "
            f"{MAX_VOXELS / 1e9:g} billion; crop or resample it."
        )


def parse_number(value: Any, name: str, low: float, high: float) -> float:
    """`value` as a number from `low` to `high`. `name` starts the error's sentence."""
    try:
        number = float(value)
    except (TypeError, ValueError):
        raise InputError(f"{name} must be a number, not {value!r}.") from None
    require_range(name, number, low, high)
    return number


def is_2d(image: object) -> bool:
    """Whether `image` is a 2D SimpleITK image."""
    return isinstance(image, sitk.Image) and image.GetDimension() == 2


def expand_to_3d(image: Any) -> Any:
    """A 2D image as the slice z = 0, as thick as its pixels are wide. Anything else as it is."""
    return sitk.JoinSeries([image], 0.0, min(image.GetSpacing())) if is_2d(image) else image


def as_volume(image: ImageLike, name: str) -> Volume:
    """A view of a scalar 3D image with a plausible geometry. `name` starts the message of any `InputError`."""
    if isinstance(image, sitk.Image):
        if image.GetDimension() == 4 and image.GetSize()[3] == 1:
            image = image[:, :, :, 0]
        if image.GetDimension() != 3:
            raise InputError(f"{name} is {image.GetDimension()}D; give one 3D volume.")
        image = Volume.from_image(image)
    if not isinstance(image, Volume):
        raise InputError(
            f"{name} must be a SimpleITK image, not {type(image).__name__}; read files with lungreg.read_image."
        )
    if image.array.ndim != 3 or image.array.dtype.kind == "c":
        raise InputError(f"{name} has several values in each voxel; give one scalar volume.")
    require_size(image.grid.size, name)
    grid = image.grid
    if not np.isfinite(grid.to_world).all() or not abs(np.linalg.det(grid.direction)) > MIN_DIRECTION_DETERMINANT:
        raise InputError(f"{name} has a broken origin, spacing or direction; correct its header.")
    if not _MIN_EXTENT_MM <= grid.extent_mm.max() <= _MAX_EXTENT_MM:
        unit = "metres" if grid.extent_mm.max() < _MIN_EXTENT_MM else "micrometres"
        raise InputError(
            f"{name} is {grid.extent_mm.max():.3g} mm across, so its spacing is probably in {unit}; "
            "give spacing and origin in millimetres."
        )
    return image


def as_scan(image: ImageLike, name: str) -> Volume:
    """`as_volume` for an image that is not constant, and at least 4 voxels long on each axis."""
    volume = as_volume(image, name)
    if min(volume.grid.size) < 4:
        raise InputError(f"{name} is under 4 voxels thick; give a 3D volume.")
    return _require_contrast(volume, name)


def as_scan_or_slice(image: ImageLike, name: str) -> Volume:
    """`as_scan` that also takes a 2D image or a single slice."""
    volume = as_volume(expand_to_3d(image), name)
    thinnest, second, _ = sorted(volume.grid.size)
    if thinnest in (2, 3) or second < 4:
        raise InputError(f"{name} is under 4 voxels thick; give a 3D volume or a single slice.")
    return _require_contrast(volume, name)


def _require_contrast(volume: Volume, name: str) -> Volume:
    for values in (volume.array[::4, ::4, ::4], volume.array):  # the first is nearly always enough
        finite = values[np.isfinite(values)]
        if finite.size and finite.min() != finite.max():
            return volume
    defect = "the same value everywhere" if finite.size else "no finite values"
    raise InputError(f"{name} has {defect}; check that the right image was loaded.")


def as_points(points: ArrayLike, name: str, *, in_2d: bool = False) -> Array:
    """Finite points (n, 3) in LPS mm. With `in_2d`, rows of x and y get z = 0."""
    try:
        array = np.array(points, float, ndmin=2)
    except (TypeError, ValueError):
        array = np.empty(0)
    if in_2d and array.shape[1:] == (2,):
        array = np.pad(array, ((0, 0), (0, 1)))
    if array.size == 0 or array.shape[1:] != (3,) or not np.isfinite(array).all():
        raise InputError(f"{name} must be rows of three finite numbers: x, y and z in LPS mm.")
    return array


def as_point_pairs(fixed: ArrayLike, moving: ArrayLike, *, in_2d: bool = False) -> tuple[Array, Array]:
    """`as_points` for fixed and moving landmarks, whose counts must be equal."""
    fixed_points = as_points(fixed, "The fixed landmarks", in_2d=in_2d)
    moving_points = as_points(moving, "The moving landmarks", in_2d=in_2d)
    if len(fixed_points) != len(moving_points):
        raise InputError(
            f"There are {len(fixed_points)} fixed landmarks but {len(moving_points)} moving ones; "
            "give them in pairs, in the same order."
        )
    return fixed_points, moving_points
