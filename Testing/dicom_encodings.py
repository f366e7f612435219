"""Rewrites DICOM files in other transfer syntaxes, from PS3.5 and without any of lungreg's code."""

import io
import struct
import zlib

import numpy as np
import pydicom
from PIL import Image
from pydicom.dataelem import DataElement
from pydicom.encaps import encapsulate
from pydicom.filebase import DicomBytesIO
from pydicom.filewriter import write_dataset

NATIVE_SYNTAXES = {
    "implicit": "1.2.840.10008.1.2",
    "explicit": "1.2.840.10008.1.2.1",
    "big endian": "1.2.840.10008.1.2.2",
    "deflated": "1.2.840.10008.1.2.1.99",
    "GE big endian": "1.2.840.113619.5.2",
}
ENCAPSULATED_SYNTAXES = {
    "encapsulated uncompressed": "1.2.840.10008.1.2.1.98",
    "deflated frames": "1.2.840.10008.1.2.8.1",
    "RLE": "1.2.840.10008.1.2.5",
    "lossless JPEG": "1.2.840.10008.1.2.4.70",
    "JPEG 2000": "1.2.840.10008.1.2.4.90",
    "JPEG 2000 Part 2": "1.2.840.10008.1.2.4.92",
}
SYNTAXES = NATIVE_SYNTAXES | ENCAPSULATED_SYNTAXES
HEADERS = ("whole", "no preamble", "no preamble or prefix", "no file meta", "none")


def list_headers(syntax):
    """Only the file meta tells some syntaxes from the others."""
    needs_file_meta = "deflated" in syntax or syntax in ("GE big endian", "encapsulated uncompressed")
    return HEADERS[:3] if needs_file_meta else HEADERS


def compress_deflate(data):
    return zlib.compress(data, wbits=-zlib.MAX_WBITS)


def pad_to_even(data):
    return data + bytes(len(data) % 2)


def encode_rle(frame):
    """Annex G, with literal runs of one byte."""
    planes = frame.reshape(-1, 1).view(np.uint8).T[::-1]
    segments = [np.column_stack([0 * plane, plane]).tobytes() for plane in planes]
    offsets = [64 + index * len(segments[0]) for index in range(len(segments))]
    return struct.pack(f"<{1 + len(offsets)}I", len(offsets), *offsets).ljust(64, b"\0") + b"".join(segments)


def encode_lossless_jpeg(frame):
    """ITU T.81 Annex H with predictor 1, and a 5-bit code for each magnitude category."""
    precision, samples = 8 * frame.itemsize, frame.astype(int)
    predictions = np.roll(samples, 1, axis=1)
    predictions[:, 0] = [2 ** (precision - 1), *samples[:-1, 0]]
    bits = ""
    for difference in ((samples - predictions + 2**15) % 2**16 - 2**15).ravel().tolist():
        category = difference.bit_length()
        bits += f"{category:05b}"
        if 0 < category < 16:
            bits += f"{(difference - (difference < 0)) % 2**category:0{category}b}"
    bits += "1" * (-len(bits) % 8)
    scan = int(bits, 2).to_bytes(len(bits) // 8).replace(b"\xff", b"\xff\0")
    start = struct.pack(">3HB2H4B", 0xFFD8, 0xFFC3, 11, precision, *frame.shape, 1, 1, 0x11, 0)
    table = b"\xff\xc4\0\x24\0" + bytes([0, 0, 0, 0, 17, *[0] * 11, *range(17)])
    return start + table + b"\xff\xda\0\x08\1\1\0\1\0\0" + scan + b"\xff\xd9"


def encode_jpeg_2000(frame, is_signed):
    stream = io.BytesIO()
    Image.fromarray(frame).save(stream, "JPEG2000", no_jp2=True, num_resolutions=1, signed=is_signed)
    return stream.getvalue()


def encode_frames(dataset, syntax):
    shape = int(dataset.get("NumberOfFrames", 1)), dataset.Rows, dataset.Columns
    is_binary = dataset.BitsAllocated == 1
    cells = np.frombuffer(dataset.PixelData, f"<u{max(dataset.BitsAllocated // 8, 1)}")
    cells = np.unpackbits(cells, bitorder="little") if is_binary else cells
    for frame in cells[: np.prod(shape)].reshape(shape):
        if syntax == "RLE":
            yield encode_rle(frame)
        elif syntax == "lossless JPEG":
            yield encode_lossless_jpeg(frame)
        elif syntax.startswith("JPEG 2000"):
            yield encode_jpeg_2000(frame, bool(dataset.PixelRepresentation))
        else:
            data = (np.packbits(frame, bitorder="little") if is_binary else frame).tobytes()
            yield compress_deflate(data) if syntax == "deflated frames" else data


def serialize(dataset, is_implicit=False, is_little_endian=True):
    stream = DicomBytesIO()
    stream.is_implicit_VR, stream.is_little_endian = is_implicit, is_little_endian
    write_dataset(stream, dataset)
    return stream.getvalue()


def transcode_file(file, syntax, header="whole", *, swap_size=2, declared_uid=None):
    """Rewrite a little-endian `file`. Big-endian pixel data is swapped in units of `swap_size` bytes."""
    dataset = pydicom.dcmread(file)
    dataset.walk(lambda *_: None)  # converts the raw elements
    if "PixelData" in dataset and syntax in ENCAPSULATED_SYNTAXES:
        data = encapsulate([pad_to_even(frame) for frame in encode_frames(dataset, syntax)])
        dataset.add(DataElement("PixelData", "OB", data, is_undefined_length=True))
    elif "PixelData" in dataset and "big endian" in syntax:
        data = np.frombuffer(dataset.PixelData, f"u{swap_size}").byteswap().tobytes()
        dataset.add_new("PixelData", "OB" if swap_size == 1 else "OW", data)
    body = serialize(dataset, syntax in ("implicit", "GE big endian"), syntax != "big endian")
    meta = pydicom.Dataset()
    meta.MediaStorageSOPClassUID = dataset.SOPClassUID
    meta.TransferSyntaxUID = declared_uid or SYNTAXES[syntax]
    elements = serialize(meta)
    elements = struct.pack("<2H2sHI", 2, 0, b"UL", 4, len(elements)) + elements
    start = {
        "whole": bytes(128) + b"DICM" + elements,
        "no preamble": b"DICM" + elements,
        "no preamble or prefix": elements,
        "no file meta": bytes(128) + b"DICM",
        "none": b"",
    }[header]
    file.write_bytes(start + (pad_to_even(compress_deflate(body)) if syntax == "deflated" else body))
    return file
