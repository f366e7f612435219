"""The parts of a NIfTI-1 or Analyze file that ITK ignores: the sform, label names and truncation."""

from __future__ import annotations

import glob
import gzip
import math
import re
import shutil
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lungreg.core.errors import InputError
from lungreg.core.grid import Array, build_affine
from lungreg.core.validation import MIN_DIRECTION_DETERMINANT

_SUFFIX_PATTERN = re.compile(r"(?i)\.(nii|hdr|img)(\.gz)?$")
_READ_ERRORS = (EOFError, OSError, zlib.error)
_HEADER_BYTES = 348
_MAX_EXTENSION_BYTES = 2**22
# Offsets in nifti1.h
_DIM, _BITPIX, _PIXDIM, _VOX_OFFSET, _UNITS, _CODES, _SROW, _MAGIC = (40, 72, 76, 108, 123, 252, 280, 344)
_MM_PER_UNIT = {1: 1000.0, 3: 0.001}  # metres and micrometres; anything else is millimetres
_LABEL = re.compile(rb'<Label\s[^>]*?Key="(\d+)"[^>]*>\s*(?:<!\[CDATA\[)?([^<\]]*)')
_ORTHOGONALITY_TOLERANCE = 1e-5  # ITK refuses axes that are slightly less orthogonal than this
_ROUNDING_VOXELS = 0.1


def _open_binary(file: Path) -> Any:
    return gzip.open(file) if file.suffix.lower() == ".gz" else file.open("rb")


def _find_pair_file(file: Path, suffix: str) -> Path:
    """The .hdr or .img of a pair; a .nii is both."""
    stem = _SUFFIX_PATTERN.sub("", file.name)
    if file.name[len(stem) :].lower().startswith((".nii", suffix)):
        return file
    names = (stem + suffix).lower(), (stem + suffix + ".gz").lower()
    matches = (sibling for sibling in file.parent.glob(glob.escape(stem) + ".*") if sibling.name.lower() in names)
    return next(matches, file.with_name(stem + suffix))


@dataclass(frozen=True)
class Nifti:
    """The raw header of a NIfTI-1 or Analyze image, and its files."""

    header_file: Path
    voxel_file: Path
    header: bytes  # with its extensions
    byte_order: str  # of the bytes, as struct writes it

    @classmethod
    def from_file(cls, file: Path) -> Nifti | None:
        """Read the header of `file`; return None if its suffix or content is of another format."""
        if not _SUFFIX_PATTERN.search(file.name):
            return None
        header_file = _find_pair_file(file, ".hdr")
        try:
            with _open_binary(header_file) as stream:
                header = stream.read(_HEADER_BYTES)
                order = "<" if header[:4] == struct.pack("<i", _HEADER_BYTES) else ">"
                length, offset = struct.unpack_from(f"{order}i{_VOX_OFFSET - 4}xf", header)
                if length != _HEADER_BYTES or len(header) < length or not math.isfinite(offset):
                    return None
                header += stream.read(min(max(int(offset) - length, 0), _MAX_EXTENSION_BYTES))
        except (*_READ_ERRORS, struct.error):
            return None
        return cls(header_file, _find_pair_file(file, ".img"), header, order)

    def _unpack_fields(self, offset: int, layout: str) -> tuple[Any, ...]:
        return struct.unpack_from(self.byte_order + layout, self.header, offset)

    @property
    def size(self) -> list[int]:
        count, *sizes = self._unpack_fields(_DIM, "8h")
        return sizes[:count]

    @property
    def _codes(self) -> tuple[int, ...]:
        """Of the qform and the sform. Analyze has neither."""
        is_nifti = self.header[_MAGIC : _MAGIC + 3] in (b"n+1", b"ni1")
        return self._unpack_fields(_CODES, "2h") if is_nifti else (0, 0)

    @property
    def is_oriented(self) -> bool:
        return max(self._codes) > 0

    def _read_sform(self) -> Array:
        rows = np.reshape(self._unpack_fields(_SROW, "12f"), (3, 4)) * [[-1], [-1], [1]]
        return np.vstack([rows * _MM_PER_UNIT.get(self.header[_UNITS] & 7, 1.0), (0, 0, 0, 1)])

    def compute_affine(self) -> Array | None:
        """The sform in LPS mm, which nibabel, SPM and FSL follow. ITK may prefer the qform."""
        if self._codes[1] <= 0:
            return None
        matrix = self._read_sform()
        axes, spacing = matrix[:3, :3], np.linalg.norm(matrix[:3, :3], axis=0)
        if not np.isfinite(matrix).all() or abs(np.linalg.det(axes)) <= MIN_DIRECTION_DETERMINANT * spacing.prod():
            raise InputError(f"{self.header_file} has a broken sform; correct its header.")
        is_qform_mirrored = self._unpack_fields(_PIXDIM, "f")[0] < 0
        if self._codes[0] > 0 and is_qform_mirrored != (np.linalg.det(axes) < 0):
            raise InputError(
                f"The sform and the qform of {self.header_file} are mirror images, so left and "
                "right are unknown; convert it from DICOM again, or correct its header."
            )
        left, _, right = np.linalg.svd(axes / spacing)
        orthogonal_axes = left @ right * spacing
        shift = np.abs(np.linalg.solve(axes, orthogonal_axes - axes)) @ self._unpack_fields(_DIM + 2, "3h")
        return build_affine(orthogonal_axes, matrix[:3, 3]) if shift.max() < _ROUNDING_VOXELS else matrix

    def parse_label_names(self) -> dict[int, str]:
        """From a Caret label table, as TotalSegmentator writes it."""
        labels = _LABEL.findall(self.header[_HEADER_BYTES:])
        return {int(key): name.decode(errors="replace").strip() for key, name in labels}

    def is_complete(self) -> bool:
        """Whether all voxel data are present. ITK silently pads a truncated file with zeros."""
        bits = math.prod(self.size) * self._unpack_fields(_BITPIX, "h")[0]
        try:
            with _open_binary(self.voxel_file) as stream:
                stream.seek(int(self._unpack_fields(_VOX_OFFSET, "f")[0]) + bits // 8 - 1)
                return len(stream.read(2**16)) > 0  # reading past the end tests the checksum
        except _READ_ERRORS:
            return False

    @property
    def is_itk_compatible(self) -> bool:
        """Whether ITK can read the file, which excludes an upper-case suffix and a skewed sform."""
        suffixes = (_SUFFIX_PATTERN.findall(f.name)[0] for f in (self.header_file, self.voxel_file))
        if not all("".join(suffix).islower() for suffix in suffixes):
            return False
        axes = self._read_sform()[:3, :3] if self._codes[1] > 0 else np.eye(3)
        products, lengths = axes.T @ axes, np.linalg.norm(axes, axis=0)
        return bool((np.abs(np.triu(products, 1)) <= _ORTHOGONALITY_TOLERANCE * np.outer(lengths, lengths)).all())

    def copy_for_itk(self, directory: Path) -> Path:
        """Copy the image into `directory` with a lower-case name and no sform; return the header's path."""
        is_pair = self.header_file != self.voxel_file
        copy = directory / ("image.hdr" if is_pair else "image.nii")
        for source, target in {self.voxel_file: copy.with_suffix(".img"), self.header_file: copy}.items():
            with _open_binary(source) as stream, target.open("wb") as output:
                shutil.copyfileobj(stream, output)
        if self._codes[1] > 0:
            with copy.open("r+b") as output:
                output.seek(_CODES + 2)
                output.write(bytes(2))
        return copy
