"""DICOM pixel data: decoded from any transfer syntax of PS3.5, and scaled to its unit."""

import math
import struct
import tempfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from PIL.Image import DecompressionBombError
from pydicom import uid
from pydicom.dataelem import DataElement
from pydicom.dataset import Dataset, FileDataset, FileMetaDataset

from lungreg.core.errors import InputError
from lungreg.core.grid import Array
from lungreg.core.validation import require_size
from lungreg.io.dicom import PREAMBLE_LENGTH
from lungreg.io.dicom.datasets import (
    build_dataset,
    get_frame_count,
    get_optional,
    get_text,
    read_pixel_module,
    translate_errors,
)
from lungreg.io.paths import PathLike, make_corrupt_file_error, to_utf8_path

from .frames import Frame

try:
    from pydicom.pixels import apply_modality_lut
except ImportError:  # pydicom 2, in Slicer 5.10
    from pydicom.pixel_data_handlers.util import apply_modality_lut  # type: ignore[no-redef]

UNKNOWN_DOSE_COMMENT = "Dose unknown"  # prefix of the Dose Comment of an export in which 0 encodes NaN
type FrameStackShape = tuple[int, int, int]  # frames, rows, columns

_GE_BIG_ENDIAN = "1.2.840.113619.5.2"  # implicit VR little endian, but for its pixel data
_BIG_ENDIAN_SYNTAXES = uid.ExplicitVRBigEndian, _GE_BIG_ENDIAN
_LITTLE_ENDIAN_SYNTAXES = uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian
_NATIVE_SYNTAXES = _LITTLE_ENDIAN_SYNTAXES + _BIG_ENDIAN_SYNTAXES
_ENCAPSULATED_UNCOMPRESSED = "1.2.840.10008.1.2.1.98"
_DEFLATED_FRAMES = "1.2.840.10008.1.2.8.1"
# OpenJPEG decodes Part 2 and High-Throughput codestreams, but pydicom gives Pillow only Part 1.
_JPEG_2000_EXTENSIONS = {f"1.2.840.10008.1.2.4.{number}" for number in (92, 93, 201, 202, 203)}
_JPEG_2000_SYNTAXES = {uid.JPEG2000Lossless, uid.JPEG2000, *_JPEG_2000_EXTENSIONS}
_CODEC_SYNTAXES = {*uid.JPEGTransferSyntaxes, *uid.JPEGLSTransferSyntaxes, *_JPEG_2000_SYNTAXES, uid.RLELossless}
_JPEG_XL_NAMES = {f"1.2.840.10008.1.2.4.{number}": "JPEG XL" for number in (110, 111, 112)}
_FLOAT_TYPES = {"FloatPixelData": "f4", "DoubleFloatPixelData": "f8"}
_ITEM_TAG = b"\xfe\xff\x00\xe0"

# Heuristic thresholds for rejecting the standard word order of 32-bit values.
_MAX_PLAUSIBLE_DOSE_GY = 1000.0
_MIN_MAGNITUDE_RATIO = 16
_MIN_ROUGHNESS_RATIO = 3
_MIN_DISTINCT_VALUES = 16  # fewer could be smoother in the wrong order by chance


def read_slices(headers: Sequence[Dataset]) -> Iterator[Array]:
    """Each frame's scaled values [row, column], in the smallest type that keeps them."""
    for file, group in groupby(headers, lambda header: header.filename):
        file_headers = list(group)
        read_frame = make_frame_reader(file_headers[0])
        for header in file_headers:
            with translate_errors(file):
                indices = [header.index] if isinstance(header, Frame) else range(get_frame_count(header))
                frames = [_scale_frame(read_frame(i), header) for i in indices]
            yield from frames


def _scale_frame(stored: Array, header: Dataset) -> Array:
    """Scale one frame, through a lookup table if it has fewer possible values than pixels."""
    min_value, max_value = stored.min().item(), stored.max().item()
    if stored.dtype.kind == "f" or max_value - min_value >= stored.size:
        return _cast_to_smallest_type(_scale_values(stored, header))
    table = _cast_to_smallest_type(_scale_values(np.arange(min_value, max_value + 1).astype(stored.dtype), header))
    return table.take(np.subtract(stored, min_value, dtype=np.intp))


def _scale_values(stored: Array, header: Dataset) -> Array:
    """Apply the modality's scale. NM prefers the real-world mapping; in PET that may be an SUV, so the rescale wins."""
    slope = get_optional(header, "DoseGridScaling", get_optional(header, "RescaleSlope"))
    if get_text(header, "DoseComment").startswith(UNKNOWN_DOSE_COMMENT):
        return np.where(stored == 0, np.nan, _apply_rescale(stored, slope, 0))
    mappings = get_optional(header, "RealWorldValueMappingSequence")
    if mappings and (header.Modality == "NM" or slope is None):
        return _apply_real_world_mappings(stored, mappings)
    if get_optional(header, "ModalityLUTSequence"):
        return np.asarray(apply_modality_lut(stored, header))
    return _apply_rescale(stored, 1 if slope is None else slope, get_optional(header, "RescaleIntercept", 0))


def _apply_rescale(stored: Array, slope: float, intercept: float) -> Array:
    # pydicom ignores a slope that comes without an intercept.
    scale = build_dataset(RescaleSlope=slope, RescaleIntercept=intercept)
    return np.asarray(apply_modality_lut(stored, scale))


def _apply_real_world_mappings(stored: Array, mappings: Sequence[Dataset]) -> Array:
    """In the unit of the first mapping. Others in that unit cover further ranges of values."""
    first, *others = mappings
    values = _apply_mapping(stored, first)
    for other in others:
        if other.get("MeasurementUnitsCodeSequence") == first.get("MeasurementUnitsCodeSequence"):
            is_in_other_range = _is_in_range(other, stored) & ~_is_in_range(first, stored)
            values = np.where(is_in_other_range, _apply_mapping(stored, other), values)
    return values


def _is_in_range(mapping: Dataset, stored: Array) -> Array:
    low, high = mapping.RealWorldValueFirstValueMapped, mapping.RealWorldValueLastValueMapped
    return np.asarray((stored >= low) & (stored <= high))


def _apply_mapping(stored: Array, mapping: Dataset) -> Array:
    if table := get_optional(mapping, "RealWorldValueLUTData"):
        rows = stored.astype(int) - mapping.RealWorldValueFirstValueMapped
        return np.asarray(np.take(table, rows, mode="clip"))
    intercept = get_optional(mapping, "RealWorldValueIntercept", 0)
    return _apply_rescale(stored, mapping.RealWorldValueSlope, intercept)


def _cast_to_smallest_type(values: Array) -> Array:
    max_magnitude = np.abs(values).max()
    if max_magnitude > np.iinfo(np.int32).max or (values != np.rint(values)).any():
        return values.astype(np.float32)
    return values.astype(np.int16 if max_magnitude <= np.iinfo(np.int16).max else np.int32)


def make_frame_reader(header: Dataset) -> Callable[[int], Array]:
    """A function from an index to that frame [row, column] of the header's file, unscaled."""
    dataset, file = read_pixel_module(header), header.filename
    with translate_errors(file):
        shape = get_frame_count(dataset), int(dataset.Rows), int(dataset.Columns)
        syntax = dataset.file_meta.TransferSyntaxUID
        for keyword, code in _FLOAT_TYPES.items():
            if keyword in dataset:
                order = ">" if syntax in _BIG_ENDIAN_SYNTAXES else "<"
                return np.frombuffer(dataset[keyword].value, order + code).reshape(shape).__getitem__
        if dataset.BitsAllocated not in (1, 8, 16, 32, 64):
            raise InputError(f"{file} has BitsAllocated {dataset.BitsAllocated}; export it with 8, 16 or 32.")
        if dataset.BitsAllocated > 1:  # single bits are unpacked one frame at a time
            require_size(shape[::-1], str(file))
        has_items = dataset.PixelData.startswith(_ITEM_TAG)
        if dataset["PixelData"].is_undefined_length or (has_items and syntax in _CODEC_SYNTAXES):
            return _read_encapsulated(dataset, shape, file)
        if syntax not in (*_NATIVE_SYNTAXES, *_CODEC_SYNTAXES):
            raise _make_syntax_error(syntax, file)
        return _read_native(dataset, shape, get_optional(header, "DoseGridScaling"), file)


def _make_syntax_error(syntax: uid.UID, file: PathLike) -> InputError:
    return InputError(
        f"{file} has pixel data that cannot be decoded from the transfer syntax "
        f"{_JPEG_XL_NAMES.get(syntax, syntax.name)}; export it uncompressed."
    )


def _read_native(
    dataset: Dataset, shape: FrameStackShape, dose_scaling: float | None, file: PathLike
) -> Callable[[int], Array]:
    """PS3.5 8.1.1: pixel cells are packed from the lowest bit up, and OW swaps 16-bit words."""
    data, bit_count = dataset.PixelData, dataset.BitsAllocated
    if 8 * len(data) < math.prod(shape) * bit_count:
        raise make_corrupt_file_error(file)
    syntax = dataset.file_meta.TransferSyntaxUID
    is_big_endian = syntax in _BIG_ENDIAN_SYNTAXES
    has_words = bit_count > 8 or syntax == _GE_BIG_ENDIAN or dataset["PixelData"].VR == "OW"
    if is_big_endian and has_words:
        data = np.frombuffer(data, np.uint16).byteswap().tobytes()
    if bit_count == 1:
        return lambda index: _unpack_bits(data, index * shape[1] * shape[2], shape[1:])
    cells = _get_cells(data, dataset, shape)
    if is_big_endian and bit_count == 32:
        cells = _resolve_word_order(cells, dose_scaling)
    return _extract_stored_bits(cells, dataset).__getitem__


def _get_cells(data: bytes, dataset: Dataset, shape: tuple[int, ...]) -> Array:
    dtype = f"<{'i' if dataset.PixelRepresentation else 'u'}{dataset.BitsAllocated // 8}"
    return np.frombuffer(data, dtype, math.prod(shape)).reshape(shape)


def _unpack_bits(data: bytes, first_bit: int, shape: tuple[int, int]) -> Array:
    count = math.prod(shape)
    byte, bit = divmod(first_bit, 8)
    packed = np.frombuffer(data[byte : byte + count // 8 + 2], np.uint8)
    return np.unpackbits(packed, bitorder="little")[bit : bit + count].reshape(shape)


def _extract_stored_bits(cells: Array, dataset: Dataset) -> Array:
    """The BitsStored bits that end at HighBit, with the sign extended."""
    allocated, stored = 8 * cells.itemsize, dataset.BitsStored
    if stored >= allocated:
        return cells
    high_bit = get_optional(dataset, "HighBit", 0)
    used = high_bit + 1 if stored <= high_bit < allocated else stored
    return np.asarray(cells << (allocated - used) >> (allocated - stored))


def _resolve_word_order(standard: Array, dose_scaling: float | None) -> Array:
    """Big-endian 32-bit cells [frame, row, column] in the word order that their writer used.

    The standard, and DCMTK, store the low word first. Other writers reverse all four bytes, and no
    tag says so. Exchanged words give huge values or noise, so the standard order is kept unless it
    gives one of these and the other order does not.
    """
    exchanged = standard.view("<u2").reshape(-1, 2)[:, ::-1].copy().view(standard.dtype)
    exchanged = exchanged.reshape(standard.shape)
    standard_max, exchanged_max = (np.abs(v, dtype=float).max() for v in (standard, exchanged))
    if dose_scaling:
        is_too_large = standard_max * float(dose_scaling) > _MAX_PLAUSIBLE_DOSE_GY
    else:
        is_too_large = exchanged_max < 2**16
    if is_too_large and standard_max > _MIN_MAGNITUDE_RATIO * exchanged_max:
        return exchanged
    is_noise = len(np.unique(standard)) >= _MIN_DISTINCT_VALUES and (
        _compute_roughness(standard) > _MIN_ROUGHNESS_RATIO * _compute_roughness(exchanged)
    )
    return exchanged if is_noise else standard


def _compute_roughness(cells: Array) -> float:
    """Total variation, in units of the range of the values."""
    values = cells.astype(float)
    variation = sum(np.abs(np.diff(values, axis=axis)).sum() for axis in range(values.ndim))
    return float(variation / np.ptp(values))


def _read_encapsulated(dataset: Dataset, shape: FrameStackShape, file: PathLike) -> Callable[[int], Array]:
    syntax, is_binary = dataset.file_meta.TransferSyntaxUID, dataset.BitsAllocated == 1
    if syntax in _NATIVE_SYNTAXES:  # the file meta is missing, or was rewritten
        syntax = _identify_codestream(_split_fragments(dataset.PixelData)[0])
    if syntax in _CODEC_SYNTAXES:
        return _decode_codestreams(dataset, syntax, shape, file).__getitem__
    if syntax not in (_ENCAPSULATED_UNCOMPRESSED, _DEFLATED_FRAMES):
        raise _make_syntax_error(syntax, file)
    frame_length = math.ceil(shape[1] * shape[2] * dataset.BitsAllocated / 8)
    fragments = _split_fragments(dataset.PixelData)  # these syntaxes have one for each frame
    if len(fragments) != shape[0]:
        raise make_corrupt_file_error(file)

    def decode_frame(index: int) -> Array:
        data = fragments[index]
        if syntax == _DEFLATED_FRAMES:
            data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, frame_length)
        if is_binary:
            return _unpack_bits(data, 0, shape[1:])
        return _extract_stored_bits(_get_cells(data, dataset, shape[1:]), dataset)

    return decode_frame


def _split_fragments(data: bytes) -> list[bytes]:
    """The values of the items of encapsulated pixel data, without the Basic Offset Table."""
    values, offset = [], 0
    while data.startswith(_ITEM_TAG, offset):
        (length,) = struct.unpack_from("<I", data, offset + 4)
        offset += 8 + length
        values.append(data[offset - length : offset])
    return values[1:]


def _identify_codestream(fragment: bytes) -> uid.UID:
    """A transfer syntax whose decoder reads `fragment`, from its first marker."""
    if fragment.startswith(b"\xff\xd8"):
        is_jpeg_ls = b"\xff\xf7" in fragment.partition(b"\xff\xda")[0]
        return uid.JPEGLSLossless if is_jpeg_ls else uid.JPEGLosslessSV1
    return uid.JPEG2000 if fragment.startswith(b"\xff\x4f") else uid.RLELossless


def _decode_codestreams(dataset: Dataset, syntax: uid.UID, shape: FrameStackShape, file: PathLike) -> Array:
    """Decode compressed frames. The decoder gets no rescale or photometric tags, which ITK would apply."""
    require_size(shape[::-1], str(file))
    is_binary = dataset.BitsAllocated == 1  # these codecs hold such a pixel in a byte
    stored_bit_count = 8 if is_binary else dataset.BitsStored
    module = build_dataset(
        SOPClassUID=uid.NuclearMedicineImageStorage,
        SamplesPerPixel=1,
        PhotometricInterpretation="MONOCHROME2",
        NumberOfFrames=shape[0],
        Rows=shape[1],
        Columns=shape[2],
        BitsAllocated=max(dataset.BitsAllocated, 8),
        BitsStored=stored_bit_count,
        HighBit=stored_bit_count - 1,
        PixelRepresentation=dataset.PixelRepresentation,
    )
    module.add(DataElement("PixelData", "OB", dataset.PixelData, is_undefined_length=True))
    file_meta = FileMetaDataset()
    file_meta.MediaStorageSOPClassUID = module.SOPClassUID
    file_meta.TransferSyntaxUID = uid.JPEG2000 if syntax in _JPEG_2000_EXTENSIONS else syntax
    bare = FileDataset("", module, bytes(PREAMBLE_LENGTH), file_meta, is_implicit_VR=False)
    try:
        frames = bare.pixel_array
    # pydicom lacks a codec for lossless JPEG, and version 2 overflows on signed JPEG 2000.
    except (RuntimeError, OverflowError, OSError, ValueError, DecompressionBombError):
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "pixels.dcm")
            bare.save_as(path)
            try:
                frames = sitk.GetArrayFromImage(sitk.ReadImage(to_utf8_path(path), imageIO="GDCMImageIO"))
            except RuntimeError as error:
                raise _make_syntax_error(syntax, file) from error
    return _extract_stored_bits(frames.reshape(shape), module)
