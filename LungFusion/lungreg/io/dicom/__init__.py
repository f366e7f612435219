"""DICOM. Only the modules inside import pydicom, so asking whether a path is DICOM is cheap."""

import re
from pathlib import Path
from typing import BinaryIO

from lungreg.io.paths import PathLike, split_selector, walk_files

DICOM_PREFIX = b"DICM"
PREAMBLE_LENGTH = 128
_SEARCH_LENGTH = 2**16  # bytes; the elements before the SOP Class UID take a few hundred
# Tags ascend, so a file without a preamble starts with the command group or a group from 2 to 8.
_FIRST_TAG = re.compile(rb"\0{4}|[\x02-\x08]\0|\0\x08|DICM")
# (0002,0002) or (0008,0016) in either byte order, a length with or without a VR, and the UID.
_SOP_CLASS_ELEMENT = re.compile(rb"(?:\x02\0\x02\0|\x08\0\x16\0|\0\x08\0\x16)(?:UI..|.\0\0\0)(\d\.[\d.]+)", re.DOTALL)


def is_dicom(path: PathLike) -> bool:
    """Whether this is a DICOM file, a directory that holds one, or a selector such as DIRECTORY#2."""
    return any(map(is_dicom_file, walk_files(split_selector(path)[0])))


def is_dicom_file(file: Path) -> bool:
    """Whether `file` has a DICOM header, or a DICOM suffix and any content."""
    has_dicom_suffix = file.suffix.lower() in (".dcm", ".ima")
    return (has_dicom_suffix and file.stat().st_size > 0) or has_dicom_header(file)


def has_dicom_header(file: Path) -> bool:
    """Whether `file` is readable and starts like a DICOM file."""
    try:
        with file.open("rb") as stream:
            return has_dicom_signature(stream)
    except OSError:
        return False


def has_dicom_signature(stream: BinaryIO) -> bool:
    """Whether `stream` has the prefix of PS3.10, or is a bare data set in any VR and byte order."""
    stream.seek(0)
    start = stream.read(PREAMBLE_LENGTH + len(DICOM_PREFIX))
    if start[PREAMBLE_LENGTH:] == DICOM_PREFIX:
        return True
    return bool(_FIRST_TAG.match(start) and find_sop_class_uid(stream))


def find_sop_class_uid(stream: BinaryIO) -> str:
    """The SOP Class UID, or "". It is found without parsing, so the file may be truncated."""
    stream.seek(0)
    match = _SOP_CLASS_ELEMENT.search(stream.read(_SEARCH_LENGTH))
    return match[1].decode() if match and match.end() < len(match.string) else ""
