import shutil

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

from dicom_samples import (
    assert_images_equal,
    format_decimal_strings,
    get_plane_tags,
    make_dataset,
    make_random_image,
    make_square_contours,
    write_dose,
    write_slices,
    write_spect,
    write_structure_set,
    write_test_dicom,
)
from lungreg import InputError, read_image
from lungreg.io.dicom import is_dicom
from lungreg.io.inputs import read_dose
from support import DIRECTIONS, get_array, make_image_like


def convert_to_gy(image):
    return make_image_like(image, get_array(image) / 1000)


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_ct_geometry_comes_from_slice_positions_only(tmp_path, direction):
    ct = make_random_image(direction)
    write_slices(
        tmp_path / "é t", ct, each=lambda z: {"InstanceNumber": z * 5 % 6}, SpacingBetweenSlices=-5, SliceThickness=7
    )
    image = read_image(tmp_path / "é t")
    assert_images_equal(image, ct)
    assert image.GetPixelID() == sitk.sitkInt16
    assert image.GetMetaDataKeys() == ()


def test_pet_is_rescaled_slice_by_slice(tmp_path):
    stored, slopes = make_random_image(low=0, high=60000), np.array([1, 0.25, 3, 0.001, 40, 7.5])
    pet = make_image_like(stored, get_array(stored) * slopes[:, None, None])
    files = write_slices(
        tmp_path, pet, "PT", lambda z: {"RescaleSlope": slopes[z]}, RescaleIntercept=0, NumberOfSlices=6
    )
    np.testing.assert_allclose(get_array(read_image(tmp_path)), get_array(pet), rtol=1e-6)
    files[-1].unlink()
    with pytest.raises(InputError, match="missing slices, with 5 of 6"):
        read_image(tmp_path)


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_spect_geometry_comes_from_the_detector_sequence(tmp_path, direction):
    spect = make_random_image(direction, low=0, high=65536)
    assert_images_equal(read_image(write_spect(tmp_path / "nm", spect)), spect)
    assert_images_equal(read_image(tmp_path), spect)


def test_spect_frames_follow_their_slice_vector(tmp_path):
    spect, order = make_random_image("left-handed", low=0), np.array([0, 2, 1, 5, 4, 3])
    shuffled = make_image_like(spect, get_array(spect)[order])
    write_spect(tmp_path / "nm", shuffled, SliceVector=(order + 1).tolist())
    assert_images_equal(read_image(tmp_path), spect)


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_dose_is_in_gray(tmp_path, direction):
    dose = make_random_image(direction, low=0, high=70000)
    assert_images_equal(read_image(write_dose(tmp_path / "rd.dcm", dose)), convert_to_gy(dose), 1e-5)


def test_dose_offsets_may_be_z_coordinates(tmp_path):
    dose = make_random_image(low=0)
    write_dose(tmp_path / "rd.dcm", dose, GridFrameOffsetVector=format_decimal_strings(-101 + 3 * np.arange(6)))
    assert_images_equal(read_image(tmp_path), convert_to_gy(dose), 1e-6)


def compress(file, compressor, scratch):
    """Only the pixels come from ITK's encoder."""
    dataset = pydicom.dcmread(file)
    writer = sitk.ImageFileWriter()
    writer.SetCompressor(compressor)
    writer.Execute(sitk.GetImageFromArray(dataset.pixel_array), str(scratch), True, -1)
    encoded = pydicom.dcmread(scratch)
    assert encoded.file_meta.TransferSyntaxUID.is_compressed
    dataset.file_meta.TransferSyntaxUID = encoded.file_meta.TransferSyntaxUID
    dataset["PixelData"] = encoded["PixelData"]
    dataset.save_as(file)


@pytest.mark.parametrize("compressor", ["JPEG", "JPEG2000"])
def test_compressed_files_give_the_same_values(tmp_path, compressor):
    image = make_random_image("oblique", low=0, shape=(3, 32, 32))
    for name, files in {
        "ct": write_slices(tmp_path / "ct", image),
        "mr": write_slices(tmp_path / "mr", image, "MR", RescaleIntercept=0),
        "pet": write_slices(tmp_path / "pet", image, "PT", lambda z: {"RescaleSlope": 1 / 2**z}),
        "nm": [write_spect(tmp_path / "nm/1", image)],
    }.items():
        for file in files:
            compress(file, compressor, tmp_path / "scratch.dcm")
        assert np.array_equal(get_array(read_image(tmp_path / name)), get_array(image))


@pytest.mark.parametrize("compressor", ["JPEG", "JPEG2000"])
def test_compressed_values_are_scaled_once_and_never_inverted(tmp_path, compressor):
    spect = make_random_image(low=0, shape=(3, 32, 32))
    tags = {"RescaleSlope": 0.5, "PhotometricInterpretation": "MONOCHROME1"}
    compress(write_spect(tmp_path / "nm", spect, **tags), compressor, tmp_path / "scratch.dcm")
    assert np.array_equal(get_array(read_image(tmp_path / "nm")), get_array(spect) / 2)


@pytest.mark.parametrize("compressor", ["JPEG", "JPEG2000"])
def test_signed_compressed_ct(tmp_path, compressor):
    ct = make_random_image(low=-3024, high=5000, shape=(3, 32, 32))
    signed = {"RescaleIntercept": 0, "PixelRepresentation": 1}
    for file in write_slices(tmp_path / "ct", ct, **signed):
        compress(file, compressor, tmp_path / "scratch.dcm")
    assert np.array_equal(get_array(read_image(tmp_path / "ct")), get_array(ct))


@pytest.mark.parametrize("signed", [0, 1])
def test_unused_high_bits_are_no_part_of_a_value(tmp_path, signed):
    ct = make_random_image()
    tags = {"BitsStored": 12, "HighBit": 11, "PixelRepresentation": signed}
    for file in write_slices(tmp_path, ct, RescaleIntercept=0 if signed else -1024, **tags):
        dataset = pydicom.dcmread(file)
        dataset.PixelData = (np.frombuffer(dataset.PixelData, "<u2") & 0x0FFF | 0x2000).tobytes()
        dataset.save_as(file)
    assert_images_equal(read_image(tmp_path), ct)


def make_mapping(first, last, unit="{counts}", **tags):
    item = make_dataset(MeasurementUnitsCodeSequence=[make_dataset(CodeValue=unit)], **tags)
    item.add_new("RealWorldValueFirstValueMapped", "US", first)
    item.add_new("RealWorldValueLastValueMapped", "US", last)
    return item


def make_linear_mapping(first, last, slope, intercept=0, **tags):
    return make_mapping(first, last, RealWorldValueSlope=slope, RealWorldValueIntercept=intercept, **tags)


@pytest.mark.parametrize(
    ("mappings", "others", "get_expected"),
    [
        ([make_linear_mapping(0, 999, 0.0125)], {}, lambda v: v * 0.0125),
        ([make_linear_mapping(0, 999, 2, 5)], {"RescaleSlope": 1, "RescaleIntercept": 0}, lambda v: 2 * v + 5),
        ([make_linear_mapping(0, 999, 3)], {"RescaleSlope": 3, "RescaleIntercept": 0}, lambda v: 3 * v),
        ([make_linear_mapping(0, 999, 3), make_linear_mapping(0, 999, 7, unit="g/ml")], {}, lambda v: 3 * v),
        (
            [make_linear_mapping(0, 99, 1), make_linear_mapping(100, 999, 2, -100)],
            {},
            lambda v: np.maximum(v, 2 * v - 100),
        ),
        ([make_mapping(0, 999, RealWorldValueLUTData=[n**0.5 for n in range(1000)])], {}, np.sqrt),
    ],
)
def test_spect_takes_its_real_world_values(tmp_path, mappings, others, get_expected):
    stored = make_random_image(low=0)
    write_spect(tmp_path / "nm", stored, RealWorldValueMappingSequence=mappings, **others)
    np.testing.assert_allclose(get_array(read_image(tmp_path)), get_expected(get_array(stored)), rtol=1e-6)


def test_pet_keeps_its_activity_beside_an_suv_mapping(tmp_path):
    pet, suv = make_random_image(low=0), [make_linear_mapping(0, 65535, 0.001, unit="g/ml")]
    write_slices(tmp_path, pet, "PT", RescaleSlope=0.5, RealWorldValueMappingSequence=suv)
    assert_images_equal(read_image(tmp_path), pet)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("listed", ["['DERIVED', 'PRIMARY', 'RECON TOMO', 'EMISSION']", ["DERIVED", "PRIMARY"], None])
def test_spect_from_research_software(tmp_path, listed):
    spect = make_random_image(low=0)
    assert_images_equal(read_image(write_spect(tmp_path / "nm", spect, ImageType=listed)), spect)


def make_position_tags(*positions):
    return lambda z: {"ImagePositionPatient": format_decimal_strings(positions[z])}


def make_height_tags(*zs):
    return make_position_tags(*[(0, 0, z) for z in zs])


def write_ramp(directory, zs, numbers):
    """Each voxel holds ten times its height."""
    ramp = make_image_like(make_random_image(), np.ones((6, 7, 8)) * 10 * np.reshape(zs, (-1, 1, 1)))
    write_slices(directory, ramp, each=lambda z: make_height_tags(*zs)(z) | {"InstanceNumber": numbers[z]})


@pytest.mark.parametrize("numbers", [range(1, 7), range(20, 14, -1), range(0, 60, 10)])
@pytest.mark.parametrize(
    "zs", [(0, 3, 6, 12, 18, 24), (0, 5, 7, 9, 11, 16), (0, 3, 6, 9, 11, 13), (0, 3, 6, 7, 10, 13)]
)
def test_a_whole_ct_with_mixed_gaps_has_every_value_at_its_height(tmp_path, zs, numbers):
    write_ramp(tmp_path, zs, numbers)
    image = read_image(tmp_path)
    heights_mm = image.GetOrigin()[2] + image.GetSpacing()[2] * np.arange(image.GetDepth())
    assert (heights_mm[0], heights_mm[-1]) == pytest.approx((zs[0], zs[-1]))
    assert image.GetSpacing()[2] < 1.1 * min(np.diff(zs))
    np.testing.assert_allclose(get_array(image)[:, 0, 0], 10 * heights_mm, atol=0.5)


@pytest.mark.parametrize(
    ("zs", "numbers"),
    [
        ((0, 3, 6, 12, 15, 18), (1, 2, 3, 5, 6, 7)),
        ((0, 3, 9, 15, 21, 27), (1, 2, 4, 6, 8, 10)),
        ((0, 3, 6, 12, 15, 18), (1,) * 6),
        ((0, 3, 6, 66, 69, 72), range(6)),  # two scans, numbered as one
    ],
)
def test_missing_slices_are_refused_not_interpolated(tmp_path, zs, numbers):
    write_ramp(tmp_path, zs, numbers)
    with pytest.raises(InputError, match="missing slices"):
        read_image(tmp_path)


def test_a_dose_with_mixed_gaps(tmp_path):
    offsets = np.array([0, 2, 4, 8, 12, 14])
    dose = make_image_like(make_random_image(), np.ones((6, 7, 8)) * 1000 * offsets[:, None, None] + 500)
    image = read_image(write_dose(tmp_path / "rd", dose, GridFrameOffsetVector=format_decimal_strings(offsets)))
    assert image.GetSpacing()[2] == 2
    np.testing.assert_allclose(get_array(image)[:, 0, 0], np.arange(0, 16, 2) + 0.5, rtol=1e-6)


def test_positions_rounded_to_one_decimal_are_even_enough(tmp_path):
    write_slices(tmp_path, make_random_image(), each=make_height_tags(0, 0.6, 1.3, 1.9, 2.5, 3.1))
    assert read_image(tmp_path).GetSpacing()[2] == pytest.approx(0.625, abs=0.01)


@pytest.mark.parametrize(
    ("each", "message"),
    [
        (make_height_tags(0, 3, 6, 12, 15, 18), "missing slices between 6.0 and 12.0 mm"),
        (make_height_tags(0, 3, 6, 6, 9, 12), "duplicate slices at 6.0 mm"),
        (make_position_tags(*[(0, 0.529 * z, 3 * z) for z in range(6)]), "gantry tilt of 10°"),
        (lambda z: {"PixelSpacing": [1, 1 + (z == 2)]}, "different sizes"),
        (lambda z: {"ImagePositionPatient": None} if z == 2 else {}, "no usable ImagePosition"),
        (lambda z: {"ImageOrientationPatient": [0] * 6}, "broken ImageOrientation"),
        (lambda z: {"Rows": 40000, "Columns": 40000}, "above the limit"),
        (lambda z: {"SeriesType": ["STATIC", "REPROJECTION"]}, "PET projections"),
    ],
)
def test_a_broken_stack_is_refused_by_name(tmp_path, each, message):
    write_slices(tmp_path, make_random_image(), each=each)
    with pytest.raises(InputError, match=message):
        read_image(tmp_path)


@pytest.mark.parametrize(
    ("writer", "tags", "message"),
    [
        (write_spect, {"kind": "TOMO"}, "raw SPECT projections"),
        (write_spect, {"kind": "RECON GATED TOMO"}, "gated SPECT"),
        (write_spect, {"kind": "WHOLE BODY"}, "planar"),
        (write_spect, {"SpacingBetweenSlices": None}, "no usable SpacingBetweenSlices"),
        (write_spect, {"DetectorInformationSequence": []}, "no usable ImageOrientation"),
        (write_spect, {"SliceVector": [1, 2, 3, 5, 6, 7]}, "missing slices"),
        (write_spect, {"Modality": "CT"}, "does not say where its frames lie"),
        (write_dose, {"DoseUnits": "RELATIVE"}, "relative dose"),
        (write_dose, {"DoseUnits": "CGY"}, "a dose in CGY"),
        (write_dose, {"DoseGridScaling": None}, "no usable DoseGridScaling"),
        (write_dose, {"GridFrameOffsetVector": [5, 8, 11, 14, 17, 20]}, "contradict"),
    ],
)
def test_an_invalid_spect_or_dose_is_refused_with_its_cause(tmp_path, writer, tags, message):
    with pytest.raises(InputError, match=message):
        read_image(writer(tmp_path / "file", make_random_image(low=0), **tags))


def test_a_truncated_slice_is_refused_wherever_it_was_cut(tmp_path):
    last = write_slices(tmp_path, make_random_image(shape=(3, 4, 4)))[-1]
    content = last.read_bytes()
    for length in range(132, len(content), 7):
        last.write_bytes(content[:length])
        with pytest.raises(InputError, match=r"truncated or damaged|no usable"):
            read_image(tmp_path)


def test_a_lone_slice_is_named_and_a_copy_counts_once(tmp_path):
    first = write_slices(tmp_path, make_random_image())[0]
    with pytest.raises(InputError, match="single slice; give the directory"):
        read_image(first)
    shutil.copy(first, tmp_path / "copy")
    assert_images_equal(read_image(tmp_path), make_random_image())
    (tmp_path / "copy").write_bytes(first.read_bytes()[:-2] + b"\xff\x0f")
    with pytest.raises(InputError, match="duplicate slices"):
        read_image(tmp_path)


def test_one_scan_among_other_objects_needs_no_selector(tmp_path):
    ct, dose = make_random_image(), make_random_image(seed=1, low=0)
    write_slices(tmp_path / "ct", ct)
    write_dose(tmp_path / "rd.dcm", dose)
    write_structure_set(tmp_path / "rs.dcm", {"Box": make_square_contours(5, [0, 3])})
    write_spect(tmp_path / "raw", dose, "TOMO")
    scout = {"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"], **get_plane_tags(ct)}
    write_test_dicom(tmp_path / "scout", "CT", np.zeros((4, 4), "<u2"), **scout)
    (tmp_path / "README.txt").write_text("Exported for research")
    (tmp_path / "._rd.dcm").write_text("macOS")
    assert_images_equal(read_image(tmp_path), ct)
    assert_images_equal(read_dose(tmp_path), convert_to_gy(dose), 1e-6)
    with pytest.raises(InputError, match=r"holds only #1 CT.*give an RTDOSE"):
        read_dose(tmp_path / "ct")
    with pytest.raises(InputError, match="holds only #1 RTSTRUCT"):
        read_image(tmp_path / "rs.dcm")


def test_a_mixed_directory_lists_its_series_to_choose_from(tmp_path):
    ct, spect = make_random_image(), make_random_image(seed=1, low=0)
    write_slices(tmp_path, ct, SeriesNumber=2, SeriesDescription="Thorax")
    write_spect(tmp_path / "nm", spect, SeriesNumber=10, SeriesInstanceUID="2.25.8")
    with pytest.raises(InputError) as error:
        read_image(tmp_path)
    assert '#1 CT "Thorax" (6 slices), #2 NM (6 slices)' in str(error.value)
    assert_images_equal(read_image(str(error.value).rpartition("as in ")[2]), ct)
    for choice in (2, "2.25.8"):
        assert_images_equal(read_image(tmp_path, series=choice), spect)
    assert_images_equal(read_image(tmp_path / "#2"), spect)
    with pytest.raises(InputError, match="no series #3"):
        read_image(tmp_path, series=3)
    with pytest.raises(InputError, match="not a directory"):
        read_image(tmp_path / "nm", series=1)


def test_is_dicom_accepts_files_directories_and_selectors(tmp_path):
    sitk.WriteImage(make_random_image(), tmp_path / "ct.nrrd")
    assert not any(map(is_dicom, [tmp_path, tmp_path / "ct.nrrd", tmp_path / "absent"]))
    with pytest.raises(InputError, match="directory without DICOM"):
        read_image(tmp_path)
    first = write_slices(tmp_path / "deep/ct", make_random_image())[0]
    assert all(map(is_dicom, [tmp_path, first, f"{tmp_path}#1"]))
