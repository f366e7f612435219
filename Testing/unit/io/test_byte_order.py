"""NRRD, MetaImage and NIfTI files, written from their specifications in either byte order."""

import gzip
import struct
import zlib

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from dicom_samples import assert_images_equal, make_random_image
from lungreg import read_image
from support import DIRECTIONS, get_array, make_image_like

# The names of each type in NRRD and MetaImage, and its code in NIfTI.
TYPES = {
    "u1": ("uchar", "MET_UCHAR", 2),
    "i2": ("short", "MET_SHORT", 4),
    "u2": ("ushort", "MET_USHORT", 512),
    "i4": ("int", "MET_INT", 8),
    "u4": ("uint", "MET_UINT", 768),
    "f4": ("float", "MET_FLOAT", 16),
    "f8": ("double", "MET_DOUBLE", 64),
}


def get_axes(image):
    return np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()


def join_numbers(numbers, separator=" "):
    return separator.join(map(str, np.ravel(numbers).tolist()))


def write_nrrd(directory, image, order, dtype, is_compressed):
    vectors = " ".join(f"({join_numbers(axis, ',')})" for axis in get_axes(image).T)
    header = (
        f"NRRD0004\ntype: {TYPES[dtype][0]}\ndimension: 3\nspace: left-posterior-superior\n"
        f"sizes: {join_numbers(image.GetSize())}\nspace directions: {vectors}\n"
        f"endian: {'big' if order == '>' else 'little'}\n"
        f"encoding: {'gzip' if is_compressed else 'raw'}\n"
        f"space origin: ({join_numbers(image.GetOrigin(), ',')})\n\n"
    )
    data, file = get_array(image).astype(order + dtype).tobytes(), directory / "image.nrrd"
    file.write_bytes(header.encode() + (gzip.compress(data) if is_compressed else data))
    return file


def write_metaimage(directory, image, order, dtype, is_compressed):
    data, file = get_array(image).astype(order + dtype).tobytes(), directory / "image.mha"
    data = zlib.compress(data) if is_compressed else data
    header = (
        f"ObjectType = Image\nNDims = 3\nBinaryData = True\nBinaryDataByteOrderMSB = {order == '>'}\n"
        f"CompressedData = {is_compressed}\nCompressedDataSize = {len(data)}\n"
        f"TransformMatrix = {join_numbers(np.reshape(image.GetDirection(), (3, 3)).T)}\n"
        f"Offset = {join_numbers(image.GetOrigin())}\n"
        f"ElementSpacing = {join_numbers(image.GetSpacing())}\n"
        f"DimSize = {join_numbers(image.GetSize())}\n"
        f"ElementType = {TYPES[dtype][1]}\nElementDataFile = LOCAL\n"
    )
    file.write_bytes(header.encode() + data)
    return file


def write_nifti(directory, image, order, dtype, is_compressed):
    sform = np.column_stack([get_axes(image), image.GetOrigin()]) * [[-1], [-1], [1]]
    header = bytearray(352)
    for offset, layout, fields in [
        (0, "i", [348]),
        (40, "8h", [3, *image.GetSize(), 1, 1, 1, 1]),
        (70, "2h", [TYPES[dtype][2], 8 * int(dtype[1])]),
        (76, "4f", [1, *image.GetSpacing()]),
        (108, "f", [352]),
        (254, "h", [1]),
        (280, "12f", sform.ravel()),
        (344, "4s", [b"n+1"]),
    ]:
        struct.pack_into(order + layout, header, offset, *fields)
    data = header + get_array(image).astype(order + dtype).tobytes()
    file = directory / ("image.nii.gz" if is_compressed else "image.nii")
    file.write_bytes(gzip.compress(data) if is_compressed else data)
    return file


@pytest.mark.parametrize("order", ["<", ">"])
@pytest.mark.parametrize("write_file", [write_nrrd, write_metaimage, write_nifti])
@given(
    st.tuples(*[st.integers(1, 5)] * 3), st.sampled_from(list(DIRECTIONS)), st.sampled_from(list(TYPES)), st.booleans()
)
@example((1, 1, 1), "oblique", "f8", False)
@example((1, 4, 3), "left-handed", "u4", True)
def test_images_round_trip(tmp_path_factory, write_file, order, shape, direction, dtype, is_compressed):
    image = make_random_image(direction, low=-30_000, high=30_000, shape=shape)
    image = make_image_like(image, get_array(image).astype(dtype))
    file = write_file(tmp_path_factory.mktemp("image"), image, order, dtype, is_compressed)
    assert_images_equal(read_image(file), image)
