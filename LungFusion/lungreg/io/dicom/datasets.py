"""Reads one DICOM file and its tags, and translates pydicom's exceptions into `InputError`."""

import io
import os
import re
import struct
import warnings
import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np
import pydicom
from pydicom import uid
from pydicom.datadict import tag_for_keyword
from pydicom.dataelem import RawDataElement
from pydicom.dataset import Dataset, FileDataset
from pydicom.errors import BytesLengthException, InvalidDicomError
from pydicom.filereader import data_element_generator

from lungreg.core.errors import InputError
from lungreg.core.grid import Array
from lungreg.io.paths import PathLike, make_corrupt_file_error

from . import DICOM_PREFIX, PREAMBLE_LENGTH, has_dicom_signature

# pydicom raises any of these for a malformed file.
_PARSER_ERRORS = BytesLengthException, InvalidDicomError, struct.error, zlib.error
_BUILTIN_ERRORS = AttributeError, EOFError, LookupError, OSError, RuntimeError, TypeError, ValueError
_UNDEFINED_LENGTH = 0xFFFFFFFF
_IMAGE_PIXEL_GROUP = 0x0028
_JPIP_SYNTAXES = {f"1.2.840.10008.1.2.4.{number}" for number in (94, 95, 204, 205)}


@contextmanager
def translate_errors(name: object) -> Iterator[None]:
    """Raise an `InputError` about `name` for any parse error. pydicom parses lazily, so any tag access can fail."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="pydicom")
            yield
    except InputError:
        raise
    except (*_PARSER_ERRORS, *_BUILTIN_ERRORS) as error:
        raise _translate_error(error, name) from error


def _translate_error(error: Exception, name: object) -> InputError:
    """A file that is unreadable or lacks a tag gets that as the cause."""
    if isinstance(error, OSError) and error.strerror:
        return InputError(
            f"{error.filename or name} cannot be read: {error.strerror}; check the path, its permissions and its drive."
        )
    if isinstance(error, AttributeError) and (tag := tag_for_keyword(error.name or "")):
        dataset = error.obj
        # A file that was cut between two elements cannot be told from one written without the rest.
        if isinstance(dataset, FileDataset) and all(key < tag for key in list(dataset.keys())):
            return InputError(
                f"{name} ends before its {error.name}, so it is truncated or damaged, or was "
                "written without that tag; copy it again, or export it with that tag."
            )
        return InputError(f"{name} has no usable {error.name}; copy it again, or export it with that tag.")
    return make_corrupt_file_error(name)


def _require_complete(dataset: Dataset, file: PathLike) -> None:
    last = dataset.get_item(max(dataset.keys())) if len(dataset) else None
    is_truncated = isinstance(last, RawDataElement) and len(last.value or b"") < last.length < _UNDEFINED_LENGTH
    if last is None or is_truncated:
        raise make_corrupt_file_error(file)


def _open_dicom(file: PathLike) -> BinaryIO:
    """A stream at the start of `file`. pydicom finds the prefix only after a preamble."""
    with open(file, "rb") as stream:
        if not has_dicom_signature(stream):
            stream.seek(0)
            if not stream.read(PREAMBLE_LENGTH).strip(b"\0"):
                raise make_corrupt_file_error(file)
            raise InputError(f"{file} has no DICOM header; copy it again, or give it the suffix of its format.")
        stream.seek(0)
        start = stream.read(PREAMBLE_LENGTH + len(DICOM_PREFIX))
        if start.startswith(DICOM_PREFIX) and not start.endswith(DICOM_PREFIX):
            return io.BytesIO(bytes(PREAMBLE_LENGTH) + start + stream.read())
    return open(file, "rb")


def _get_encoding(dataset: Dataset) -> tuple[bool, bool]:
    """Whether it was parsed with implicit VR, and as little endian. File meta may misstate the VR."""
    for tag in sorted(dataset.keys(), reverse=True):
        element: object = dataset.get_item(tag)
        if isinstance(element, RawDataElement):
            return element.is_implicit_VR, element.is_little_endian
    return True, True


def read_dataset(file: PathLike, *, pixels: bool = False) -> Dataset:
    """Parse `file`, with or without preamble and file meta, up to its pixel data unless `pixels`.

    The result's `file_meta` always has a TransferSyntaxUID.
    """
    with translate_errors(file), _open_dicom(file) as stream:
        dataset = pydicom.dcmread(stream, stop_before_pixels=not pixels, force=True)
        dataset.filename = os.fspath(file)
        syntax = get_optional(dataset.file_meta, "TransferSyntaxUID")
        if syntax in _JPIP_SYNTAXES:
            raise InputError(f"{file} refers to pixel data on a JPIP server; export it with its pixel data.")
        is_implicit, is_little_endian = encoding = _get_encoding(dataset)
        _require_complete(dataset, file)
        if syntax is None:
            explicit = uid.ExplicitVRLittleEndian if is_little_endian else uid.ExplicitVRBigEndian
            dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if is_implicit else explicit
        if not pixels and syntax != uid.DeflatedExplicitVRLittleEndian:
            dataset.pixel_location = stream.tell(), encoding
        return dataset


def read_pixel_module(header: Dataset) -> Dataset:
    """The pixel data of the file of `header`, with the tags of group 0028 that describe them.

    A slice's header takes longer to parse than its pixels, so parsing resumes where it stopped.
    """
    if not hasattr(header, "pixel_location"):
        return read_dataset(header.filename, pixels=True)
    offset, encoding = header.pixel_location
    with translate_errors(header.filename), _open_dicom(header.filename) as stream:
        stream.seek(offset)
        # pydicom's read_dataset would guess the VR encoding again, from the bytes of a length.
        dataset = Dataset()
        if element := next(data_element_generator(stream, *encoding), None):
            dataset[element.tag] = element
            _require_complete(dataset, header.filename)
        dataset.update(header.group_dataset(_IMAGE_PIXEL_GROUP))
        dataset.file_meta = header.file_meta
        return dataset


def get_optional(dataset: Dataset, keyword: str, default: Any = None) -> Any:
    """Return the tag's value, or `default` if the tag is absent or empty."""
    return default if keyword not in dataset or dataset[keyword].is_empty else dataset[keyword].value


def get_text(dataset: Dataset, keyword: str) -> str:
    """Return the tag's value as a string, which is empty if the tag is absent."""
    return str(get_optional(dataset, keyword, ""))


def get_vector(header: Dataset, keyword: str, length: int) -> Array | None:
    """The tag's `length` finite numbers, or None if it is absent or malformed."""
    try:
        vector = np.array(get_optional(header, keyword, []), float, ndmin=1)
    except ValueError:
        return None
    return vector if vector.shape == (length,) and np.isfinite(vector).all() else None


def get_number(header: Dataset, keyword: str) -> float | None:
    """Return the tag's one finite number, or None if it is absent or malformed."""
    vector = get_vector(header, keyword, 1)
    return None if vector is None else float(vector[0])


def list_items(dataset: Dataset, *sequences: str) -> list[Dataset]:
    """Return the items at the end of a path of nested `sequences`, any of which may be absent."""
    items = [dataset]
    for keyword in sequences:
        items = [child for item in items for child in get_optional(item, keyword, ())]
    return items


def group_by[Item, Key: Hashable](items: Iterable[Item], get_key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """Group `items` by key, in order of first occurrence. Unlike in `itertools.groupby`, they need not be adjacent."""
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(get_key(item), []).append(item)
    return groups


def require_numbers(dataset: Dataset, keyword: str, count: int, name: object) -> Array:
    """Return the tag's `count` finite numbers; otherwise raise an `InputError` about `name`."""
    values = np.array(get_optional(dataset, keyword, []), float, ndmin=1)
    if values.shape != (count,) or not np.isfinite(values).all():
        raise InputError(f"{name} has no usable {keyword}; export it again with that tag.")
    return values


def get_frame_count(dataset: Dataset) -> int:
    """Return Number of Frames, which is 1 if absent."""
    return int(get_optional(dataset, "NumberOfFrames", 1))


def get_image_type(dataset: Dataset) -> list[str]:
    """Return the values of Image Type in upper case. PyTomography writes them as one Python list literal."""
    stated = "\\".join(map(str, np.atleast_1d(get_optional(dataset, "ImageType", []))))
    return [word.strip(" []'\"").upper() for word in re.split(r"[\\,]", stated)]


def build_dataset(**tags: Any) -> Dataset:
    """Create a data set from values by DICOM keyword."""
    dataset = Dataset()
    for keyword, value in tags.items():
        setattr(dataset, keyword, value)
    return dataset
