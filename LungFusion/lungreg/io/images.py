"""Images and transforms on disk."""

import errno
import itertools
import json
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from lungreg.core.errors import InputError
from lungreg.core.grid import Array, Grid, build_affine
from lungreg.core.structures.structure import LABEL_NAMES
from lungreg.core.validation import require_size

from .dicom import is_dicom
from .nifti import Nifti
from .paths import PathLike, make_corrupt_file_error, require_existing, split_selector, to_utf8_path

IMAGE_SUFFIXES = (".nrrd", ".nhdr", ".nii", ".nii.gz", ".mha", ".mhd")
# ITK finds these by their suffix only if it is in lower case.
_IMAGE_IO_BY_SUFFIX = {".nrrd": "NrrdImageIO", ".nhdr": "NrrdImageIO", ".mha": "MetaImageIO", ".mhd": "MetaImageIO"}
_AXIS_BY_LETTER = dict(zip("LPSRAI", (*np.eye(3), *-np.eye(3)), strict=True))
_HDF5_LOCK = threading.Lock()  # HDF5 is not thread-safe


def read_image_file(path: PathLike, kinds: tuple[str, ...] = ("image", "dose")) -> sitk.Image:
    """Read NRRD, NIfTI, MetaImage or DICOM, ignoring any run record or RTPLAN beside it.

    Parameters
    ----------
    path
        A file or a DICOM directory, optionally with a selector.
    kinds
        The accepted values of `Series.kind` in a DICOM directory, in order of preference.
    """
    if not is_dicom(path):
        return read_voxels(open_image(path))
    from lungreg.io.dicom.catalogue import select_series
    from lungreg.io.dicom.images.volumes import read_volume

    return read_volume(select_series(path, kinds))


class _Reader(sitk.ImageFileReader):  # type: ignore[misc,unused-ignore]
    """An ITK reader that also applies a corrected index-to-LPS matrix and label names."""

    to_world: Array | None = None
    label_names: dict[int, str] | None = None

    def Execute(self) -> sitk.Image:
        image = super().Execute()
        dimension = image.GetDimension()
        if self.to_world is not None and dimension >= 3:
            grid, direction = Grid((1, 1, 1), self.to_world), np.eye(dimension)
            direction[:3, :3] = grid.direction
            image.SetDirection(direction.ravel().tolist())
            image.SetSpacing([*grid.spacing.tolist(), *image.GetSpacing()[3:]])
            image.SetOrigin([*grid.origin.tolist(), *image.GetOrigin()[3:]])
        if self.label_names:
            image.SetMetaData(LABEL_NAMES, json.dumps(self.label_names))
        return image


def open_image(path: PathLike, *, is_checked: bool = False) -> sitk.ImageFileReader:
    """Read the header of an image file, and validate its size and orientation.

    Parameters
    ----------
    path
        The file. One that stores no orientation needs a selector such as "#LPS".
    is_checked
        Skip the test for truncation, because an earlier call made it.
    """
    file, selector = split_selector(path)
    if require_existing(file).is_dir():
        raise InputError(f"{file} is a directory without DICOM files; give one image file.")
    reader, nifti = _Reader(), Nifti.from_file(file)
    reader.SetFileName(to_utf8_path(file))
    reader.SetImageIO("NiftiImageIO" if nifti else _IMAGE_IO_BY_SUFFIX.get(file.suffix.lower(), ""))
    if nifti:
        require_size(nifti.size, str(file))
        if not is_checked and not nifti.is_complete():
            raise make_corrupt_file_error(file)
        reader.to_world, reader.label_names = nifti.compute_affine(), nifti.parse_label_names()
        if not nifti.is_itk_compatible:
            directory = Path(tempfile.mkdtemp(prefix="lungreg-"))
            weakref.finalize(reader, shutil.rmtree, directory, ignore_errors=True)
            reader.SetFileName(to_utf8_path(nifti.copy_for_itk(directory)))
    try:
        reader.ReadImageInformation()
    except RuntimeError as error:
        raise InputError(
            f"{file} is not a readable image; give a whole NRRD, NIfTI, MetaImage or DICOM file."
        ) from error
    require_size((*reader.GetSize(), reader.GetNumberOfComponents()), str(file))
    is_volume = reader.GetDimension() >= 3 and min(reader.GetSize()[:3]) > 1
    if is_volume and is_orientation_missing(file):
        axes = _parse_orientation_code(selector, file) * reader.GetSpacing()[:3]
        reader.to_world = build_affine(axes, 0.0)
    elif selector:
        raise InputError(f"{file} has no series or orientation to choose; leave out #{selector}.")
    return reader


def is_orientation_missing(file: Path) -> bool:
    """Whether a NIfTI, Analyze or NRRD header has no orientation. MetaImage defaults to LPS."""
    if nifti := Nifti.from_file(file):
        return not nifti.is_oriented
    if _IMAGE_IO_BY_SUFFIX.get(file.suffix.lower()) != "NrrdImageIO":
        return False
    with file.open("rb") as stream:
        fields = itertools.takewhile(bytes.strip, stream)
        return not any(line.lower().replace(b" ", b"").startswith(b"spacedirections:") for line in fields)


def _parse_orientation_code(code: str | None, file: Path) -> Array:
    """Return the direction matrix for a code such as "RAS": the side towards which each index increases."""
    axes = np.array([_AXIS_BY_LETTER.get(letter, (0, 0, 0)) for letter in (code or "").upper()], float).T
    if axes.shape != (3, 3) or np.linalg.det(axes) == 0:
        raise InputError(
            f"{file} stores no orientation, so left and right are unknown; convert it from DICOM "
            "again, or end its path with the sides towards which its three indices grow, "
            "such as #LPS, #RAS or #LAS."
        )
    return axes


def read_voxels(reader: sitk.ImageFileReader) -> sitk.Image:
    """Execute a reader from `open_image`."""
    try:
        return reader.Execute()
    except RuntimeError as error:
        raise make_corrupt_file_error(reader.GetFileName()) from error


@contextmanager
def _translate_write_errors(path: Path) -> Iterator[None]:
    """Raise `OSError` for a failed write. ITK omits the cause, and some of its writers ignore a full disk."""
    failure = None
    try:
        yield
    except RuntimeError as error:
        failure = error
    if shutil.disk_usage(path.parent).free == 0:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from failure
    if failure is not None:
        raise OSError(errno.EIO, f"{path.name} could not be written; the disk may be full") from failure


def write_image(image: sitk.Image, path: Path, *, compress: bool = False) -> None:
    """Write `image` in the format of the suffix of `path`. `compress` suits label maps, and is slow for CT."""
    with _translate_write_errors(path):
        sitk.WriteImage(image, to_utf8_path(path), compress, 1)


def read_itk_transform(file: Path) -> sitk.Transform:
    """One file: an ITK transform, or an image of displacements in LPS mm."""
    if file.is_dir():
        raise InputError(f"{file} is a directory without a transform; give the transform's file.")
    if not file.name.lower().endswith(IMAGE_SUFFIXES):
        try:
            with _HDF5_LOCK:
                return sitk.ReadTransform(to_utf8_path(file)).Downcast()
        except RuntimeError as error:
            raise InputError(
                f"{file} is not a readable transform; give an ITK transform (.h5, .tfm, .mat), a "
                "displacement field, a DICOM registration, or a result of elastix or ANTs."
            ) from error
    return read_displacement_field(file)


def read_displacement_field(file: Path) -> sitk.DisplacementFieldTransform:
    """A 2D or 3D image with one vector in LPS mm a voxel."""
    image = read_image_file(file)
    dimension = image.GetDimension()
    if dimension not in (2, 3) or image.GetNumberOfComponentsPerPixel() != dimension:
        raise InputError(f"{file} is not a displacement field; give an image with one vector in LPS mm a voxel.")
    return sitk.DisplacementFieldTransform(sitk.Cast(image, sitk.sitkVectorFloat64))


def _count_parameters(transform: sitk.Transform) -> int:
    if not isinstance(transform, sitk.CompositeTransform):
        return int(transform.GetNumberOfParameters())
    parts = range(transform.GetNumberOfTransforms())
    return sum(_count_parameters(transform.GetNthTransform(index)) for index in parts)


def write_transform(transform: sitk.Transform, path: Path) -> None:
    """Write `transform` in the ITK format of the suffix of `path`."""
    # HDF5 crashes the process once a write has failed, so a trial write checks the free space.
    path.write_bytes(bytes(8 * _count_parameters(transform) + 100_000))
    path.unlink()
    with _translate_write_errors(path), _HDF5_LOCK:
        sitk.WriteTransform(transform, to_utf8_path(path))


def compose_stages(stages: list[sitk.Transform], path: PathLike, program: str) -> sitk.Transform:
    """Compose the `stages` of the result `path` of `program`. The last stage is applied first."""
    if len({stage.GetDimension() for stage in stages}) > 1:
        raise InputError(f"{path} has both 2D and 3D stages; give the files of one {program} run.")
    return stages[0] if len(stages) == 1 else sitk.CompositeTransform(stages)
