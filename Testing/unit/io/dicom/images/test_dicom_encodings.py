"""Values do not depend on the transfer syntax, the byte order or the file header."""

import errno
import struct

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from hypothesis import example, given, settings
from hypothesis import strategies as st

from dicom_encodings import SYNTAXES, list_headers, transcode_file
from dicom_samples import (
    assert_images_equal,
    make_dataset,
    make_random_image,
    make_square_contours,
    write_dose,
    write_enhanced,
    write_slices,
    write_spect,
    write_structure_set,
    write_test_dicom,
)
from lungreg import InputError, read_dose, read_image, read_structures
from lungreg.core.grid import Grid
from lungreg.core.structures.structure import resample_mask
from lungreg.io.dicom import datasets, is_dicom
from support import DIRECTIONS, get_array, make_image_like

SYNTAXES_FOR_32_BITS = [syntax for syntax in SYNTAXES if "JPEG" not in syntax]
shapes = st.tuples(st.integers(2, 4), st.integers(1, 9), st.integers(1, 9))
directions = st.sampled_from(list(DIRECTIONS))
seeds = st.integers(0, 999)


def make_cells(dtype, shape, seed):
    limits = np.iinfo(dtype)
    return np.random.default_rng(seed).integers(limits.min, limits.max, shape, dtype, True)


def replace_pixels(file, cells, **attributes):
    dataset = pydicom.dcmread(file)
    bit_count = 8 * cells.itemsize
    dataset.update(make_dataset(BitsAllocated=bit_count, BitsStored=bit_count, HighBit=bit_count - 1))
    dataset.update(make_dataset(PixelRepresentation=int(cells.dtype.kind == "i"), **attributes))
    dataset.add_new("PixelData", "OW", cells.tobytes() + bytes(cells.nbytes % 2))
    dataset.save_as(file)
    return file


def write_dose_cells(file, cells, scaling, direction="oblique"):
    """Returns the expected dose in Gy."""
    image = make_random_image(direction, shape=cells.shape)
    replace_pixels(write_dose(file, image), cells, DoseGridScaling=scaling)
    return make_image_like(image, cells * scaling)


@pytest.mark.parametrize("syntax", SYNTAXES)
@settings(max_examples=10)
@given(shapes, directions, st.sampled_from(["u1", "i1", "u2", "i2"]), seeds, st.sampled_from(["CT", "PT", "NM"]))
@example((3, 1, 1), "oblique", "i1", 0, "NM")
@example((2, 5, 1), "flipped", "i2", 4, "CT")
def test_images_round_trip(tmp_path_factory, syntax, shape, direction, dtype, seed, modality):
    directory, cells = tmp_path_factory.mktemp("image"), make_cells(dtype, shape, seed)
    image = make_image_like(make_random_image(direction, shape=shape), cells.astype(np.int32))
    if modality == "NM":
        parts = {write_spect(directory / "nm", image): cells}
    else:
        parts = dict(zip(write_slices(directory, image, modality, RescaleIntercept=0), cells, strict=True))
    headers = list_headers(syntax)
    for file, part in parts.items():
        transcode_file(replace_pixels(file, part), syntax, headers[seed % len(headers)])
    assert_images_equal(read_image(directory), image)


@pytest.mark.parametrize("syntax", SYNTAXES)
@settings(max_examples=10)
@given(shapes, directions, st.sampled_from(["u4", "u2"]), seeds)
@example((2, 1, 1), "left-handed", "u4", 4)
def test_doses_round_trip(tmp_path_factory, syntax, shape, direction, dtype, seed):
    file, headers = tmp_path_factory.mktemp("dose") / "dose", list_headers(syntax)
    dtype = dtype if syntax in SYNTAXES_FOR_32_BITS else "u2"
    scaling = {"u2": 1e-3, "u4": 2e-8}[dtype]
    expected = write_dose_cells(file, make_cells(dtype, shape, seed), scaling, direction)
    transcode_file(file, syntax, headers[seed % len(headers)])
    assert_images_equal(read_dose(file), expected, 1e-5)


@pytest.mark.parametrize("syntax", SYNTAXES_FOR_32_BITS)
def test_signed_32_bit_values(tmp_path, syntax):
    image = make_random_image("coronal", low=-(2**31) + 1, high=2**31)
    transcode_file(replace_pixels(write_spect(tmp_path / "nm", image), get_array(image)), syntax)
    assert_images_equal(read_image(tmp_path), image)


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_structure_sets_round_trip(tmp_path, syntax):
    for header in list_headers(syntax):
        file = write_structure_set(tmp_path / "rs", {"Körper": make_square_contours(10, [0, 3, 6])})
        (structure,) = read_structures(transcode_file(file, syntax, header))
        assert (structure.name, structure.volume_ml) == ("Körper", pytest.approx(3.6))


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_binary_segmentations_with_frames_that_end_inside_a_byte(tmp_path, syntax):
    image = make_random_image("oblique", low=0, high=2, shape=(3, 5, 7))
    mask = get_array(image).astype(np.uint8)
    segment = {"SegmentIdentificationSequence": make_dataset(ReferencedSegmentNumber=1)}
    file = write_enhanced(
        tmp_path / "seg",
        image,
        [(index, plane, segment) for index, plane in enumerate(mask)],
        "SEG",
        {"SpacingBetweenSlices": 3},
        SegmentationType="BINARY",
        SegmentSequence=[make_dataset(SegmentNumber=1, SegmentLabel="Tumour")],
    )
    packed = np.packbits(mask, bitorder="little")
    replace_pixels(file, packed, BitsAllocated=1, BitsStored=1, HighBit=0)
    (structure,) = read_structures(transcode_file(file, syntax))
    assert np.array_equal(resample_mask(structure.mask, Grid.from_image(image)), mask)


def test_big_endian_bytes_in_ob_are_not_swapped(tmp_path):
    image = make_random_image(low=0, high=256)
    file = replace_pixels(write_spect(tmp_path / "nm", image), get_array(image).astype("u1"))
    assert_images_equal(read_image(transcode_file(file, "big endian", swap_size=1)), image)


def make_dose(kind):
    """In Gy."""
    z, y, x = np.indices((9, 10, 11))
    return {
        "gradient": 14.2 + 0.3 * x + 1.2 * y + 1.5 * z,
        "peak": 70 * np.exp(-((x - 5.2) ** 2 + (y - 4.1) ** 2 + (z - 3.7) ** 2) / 18),
        "uniform": np.full(x.shape, 2.0),
        "steps": 20.0 * (x > 2) + 41.3 * (x > 7) * (y > 7),
    }[kind]


@pytest.mark.parametrize("scaling", [1e-3, 6e-5, 1e-6, 2e-8, 2**-16 / 1000 * 1.25])
@pytest.mark.parametrize("kind", ["gradient", "peak", "uniform", "steps"])
def test_32_bit_big_endian_dose_has_its_low_word_first(tmp_path, kind, scaling):
    cells = np.rint(make_dose(kind) / scaling).astype("<u4")
    expected = write_dose_cells(tmp_path / "rd", cells, float(f"{scaling:.8g}"))
    dose = read_dose(transcode_file(tmp_path / "rd", "big endian"))
    np.testing.assert_allclose(get_array(dose), get_array(expected), 1e-6)


@pytest.mark.parametrize(
    ("kind", "scaling"),
    [("uniform", 1e-3), ("steps", 6e-5)]
    + [(kind, scaling) for kind in ("gradient", "peak") for scaling in (1e-3, 6e-5, 1e-6, 1.7e-8)],
)
def test_32_bit_big_endian_dose_with_all_four_bytes_reversed(tmp_path, kind, scaling):
    cells = np.rint(make_dose(kind) / scaling).astype("<u4")
    expected = write_dose_cells(tmp_path / "rd", cells, scaling)
    dose = read_dose(transcode_file(tmp_path / "rd", "big endian", swap_size=4))
    np.testing.assert_allclose(get_array(dose), get_array(expected), 1e-6)


@pytest.mark.parametrize("letters", [b"ZH", b"DS", b"OW"])
def test_implicit_vr_length_that_reads_as_a_vr(tmp_path, letters):
    length = int.from_bytes(letters, "little")
    length += length % 2  # keeps both bytes capital letters
    frame_count = next(n for n in range(2, length) if length // 2 % n == 0)
    cells = np.full((frame_count, 1, length // 2 // frame_count), 15_000, "<u2")
    write_dose_cells(tmp_path / "rd", cells, 0.002)
    assert (get_array(read_dose(transcode_file(tmp_path / "rd", "implicit"))) == 30).all()


@pytest.mark.parametrize(
    ("syntax", "declared"),
    [("implicit", "explicit"), ("explicit", "implicit"), ("explicit", "RLE"), ("RLE", "explicit")],
)
def test_file_meta_that_misstates_the_syntax(tmp_path, syntax, declared):
    image = make_random_image(low=0)
    file = transcode_file(write_spect(tmp_path / "nm", image), syntax, declared_uid=SYNTAXES[declared])
    assert_images_equal(read_image(file), image)


@pytest.mark.parametrize("is_signed", [False, True])
def test_stored_bits_end_at_the_high_bit(tmp_path, is_signed):
    image = make_random_image(low=-2048 * is_signed, high=2048)
    cells = (get_array(image) * 4 + 3).astype("<i2" if is_signed else "<u2")
    file = replace_pixels(write_spect(tmp_path / "nm", image), cells, BitsStored=12, HighBit=13)
    assert_images_equal(read_image(file), image)


@pytest.mark.parametrize("syntax", ["implicit", "explicit", "big endian"])
@pytest.mark.parametrize(
    "first_element",
    [
        {},
        {"LanguageCodeSequence": [make_dataset(CodeValue="en")]},
        {"ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"]},
        {"InstanceCreationDate": "20200101"},
        {"LengthToEnd": 0},
    ],
    ids=lambda element: next(iter(element), "SOPClassUID"),
)
def test_files_without_header_or_suffix_may_start_with_any_tag(tmp_path, syntax, first_element):
    ct = make_random_image("flipped")
    for file in write_slices(tmp_path, ct, **first_element):
        dataset = pydicom.dcmread(file)
        del dataset.SpecificCharacterSet
        dataset.save_as(file)
        transcode_file(file, syntax, "none")
    assert_images_equal(read_image(tmp_path), ct)


def test_a_command_set_may_precede_the_data_set(tmp_path):
    image = make_random_image(low=0)
    file = transcode_file(write_spect(tmp_path / "nm", image), "implicit", "none")
    file.write_bytes(struct.pack("<2H2I2HIH", 0, 0, 4, 10, 0, 0x100, 2, 1) + file.read_bytes())
    assert_images_equal(read_image(file), image)


@pytest.mark.parametrize("start", [(0, 0, 0, 0), (8, 0, 4, 0), (8, 5, 10, 0), (2, 0, 4, 0)])
def test_raw_voxels_are_not_dicom(tmp_path, start):
    (tmp_path / "labels.raw").write_bytes(np.tile(np.array(start, "<u2"), 100).tobytes())
    assert not is_dicom(tmp_path)


def test_a_truncated_headerless_file_blocks_only_its_kind(tmp_path):
    write_slices(tmp_path, make_random_image())
    file = write_structure_set(tmp_path / "rs", {"Box": make_square_contours(5, [0, 3])})
    file.write_bytes(transcode_file(file, "implicit", "none").read_bytes()[:-30])
    assert_images_equal(read_image(tmp_path), make_random_image())
    with pytest.raises(InputError, match="rs is truncated"):
        read_structures(tmp_path)


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_truncated_pixel_data_is_refused_as_such(tmp_path, syntax):
    file = transcode_file(write_spect(tmp_path / "nm", make_random_image(low=0)), syntax)
    file.write_bytes(file.read_bytes()[:-40])
    with pytest.raises(InputError, match="truncated"):
        read_image(file)


@pytest.mark.parametrize(
    ("syntax", "uid", "cause"),
    [
        ("RLE", "1.2.840.10008.1.2.4.110", "JPEG XL; export it uncompressed"),
        ("RLE", "1.2.840.10008.1.2.4.107", "HEVC"),
        ("explicit", "1.2.3.4", "transfer syntax 1.2.3.4"),
        ("explicit", "1.2.840.10008.1.2.4.94", "JPIP server"),
        ("deflated", "1.2.840.10008.1.2.4.95", "JPIP server"),
    ],
)
def test_an_unsupported_syntax_is_named(tmp_path, syntax, uid, cause):
    file = transcode_file(write_spect(tmp_path / "nm", make_random_image(low=0)), syntax, declared_uid=uid)
    with pytest.raises(InputError, match=cause):
        read_image(file)


@pytest.mark.parametrize("syntax", ["explicit", "deflated"])
@pytest.mark.parametrize("keyword", ["PixelData", "BitsStored", "Columns"])
def test_a_missing_tag_is_named(tmp_path, keyword, syntax):
    dataset = pydicom.dcmread(file := write_spect(tmp_path / "nm", make_random_image(low=0)))
    delattr(dataset, keyword)
    dataset.save_as(file)
    with pytest.raises(InputError, match=f"(no usable|ends before its) {keyword}"):
        read_image(transcode_file(file, syntax))


def test_another_format_named_dcm_is_not_called_damaged(tmp_path):
    sitk.WriteImage(make_random_image(), tmp_path / "ct.nrrd")
    file = (tmp_path / "ct.nrrd").rename(tmp_path / "ct.dcm")
    with pytest.raises(InputError, match=r"no DICOM header.*suffix of its format"):
        read_image(file)
    assert_images_equal(read_image(file.rename(tmp_path / "ct.nrrd")), make_random_image())


def test_an_io_error_is_not_called_damage(tmp_path, monkeypatch):
    def raise_io_error(*_, **__):
        raise OSError(errno.EIO, "Input/output error")

    file = write_test_dicom(tmp_path / "ct", "CT")
    monkeypatch.setattr(datasets.pydicom, "dcmread", raise_io_error)
    with pytest.raises(InputError, match="cannot be read: Input/output error"):
        read_image(file)
