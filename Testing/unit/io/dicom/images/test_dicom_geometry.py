"""Rounded geometry, acquisition blocks and stray objects in a series' directory."""

import numpy as np
import pydicom
import pytest
from scipy.spatial.transform import Rotation

from dicom_samples import (
    assert_images_equal,
    format_decimal_strings,
    get_plane_tags,
    make_random_image,
    write_slices,
    write_test_dicom,
)
from lungreg import InputError, read_image, read_phases, write_dicom_structures
from support import DIRECTIONS, get_array, make_image_like

SERIES_UID = "2.25.7"
CLASS_ROOT = "1.2.840.10008.5.1.4.1.1."


@pytest.mark.parametrize("seed", range(12))
def test_rounding_jitter_neither_splits_nor_moves_a_series(tmp_path, seed):
    rng = np.random.default_rng(seed)
    image = make_random_image(seed=seed, shape=(24, 3, 4))
    image.SetDirection(Rotation.random(random_state=seed).as_matrix().ravel().tolist())
    image.SetSpacing((0.9765, 0.7035, 10))

    def get_rounded_tags(index):
        exact = get_plane_tags(image, index) | {"PixelSpacing": image.GetSpacing()[1::-1]}
        decimals = {"ImagePositionPatient": 1, "ImageOrientationPatient": 3, "PixelSpacing": 3}
        noisy = {
            key: np.array(value, float) + rng.uniform(-0.1, 0.1, len(value)) / 10 ** decimals[key]
            for key, value in exact.items()
        }
        return {key: format_decimal_strings(value.round(decimals[key])) for key, value in noisy.items()}

    write_slices(tmp_path, image, each=get_rounded_tags)
    result = read_image(tmp_path)
    assert np.array_equal(get_array(result), get_array(image))
    corners = [each.TransformIndexToPhysicalPoint((3, 2, 23)) for each in (result, image)]
    np.testing.assert_allclose(*corners, atol=0.3)


@pytest.mark.parametrize("in_one_series", [True, False])
def test_phases_with_jittered_geometry_are_one_scan(tmp_path, in_one_series):
    for phase in range(3):
        image = make_random_image(seed=phase)
        image.SetOrigin((0, 0, 0.1 * (phase % 2)))
        image.SetSpacing((0.976 + 0.0005 * phase, 2, 3))
        uid = SERIES_UID if in_one_series else f"2.25.1{phase}"
        jittered = {"SliceThickness": ("3", "3.0", "2.999")[phase], "SeriesInstanceUID": uid}
        write_slices(tmp_path, image, TemporalPositionIdentifier=phase + 1, **jittered)
    phases = read_phases(tmp_path)
    assert phases.names == ["phase 1", "phase 2", "phase 3"]
    assert np.array_equal(get_array(phases[1]), get_array(make_random_image(seed=1)))


def write_blocks(directory, blocks, direction="plain", numbering="continuous", **tags):
    """Each voxel holds ten times its position along the slice axis. Returns the reference grid."""
    reference, count = make_random_image(direction), 0
    for block_index, positions in enumerate(blocks):
        ramp = np.ones((len(positions), 2, 2)) * 10 * np.reshape(positions, (-1, 1, 1))

        def get_tags(index, positions=positions, count=count, block_index=block_index):
            point = reference.TransformContinuousIndexToPhysicalPoint((0, 0, positions[index] / 3))
            return {"ImagePositionPatient": format_decimal_strings(point)} | {
                "continuous": {"InstanceNumber": count + index + 1},
                "restarting": {"InstanceNumber": index + 1, "AcquisitionNumber": block_index},
                "acquisition": {"AcquisitionNumber": block_index},
                "none": {},
            }[numbering]

        image = make_image_like(make_random_image(direction, shape=ramp.shape), ramp)
        write_slices(directory, image, each=get_tags, SeriesInstanceUID=SERIES_UID, **tags)
        count += len(positions)
    return reference


def assert_ramp(image, reference, blocks):
    points = [image.TransformIndexToPhysicalPoint((0, 0, z)) for z in range(image.GetDepth())]
    positions = np.array([3 * reference.TransformPhysicalPointToContinuousIndex(p)[2] for p in points])
    expected = np.concatenate(blocks)
    assert sorted(positions[[0, -1]]) == pytest.approx([expected.min(), expected.max()], abs=1e-3)
    np.testing.assert_allclose(get_array(image)[:, 0, 0], 10 * positions, atol=1)


@pytest.mark.parametrize("numbering", ["continuous", "restarting", "acquisition"])
@pytest.mark.parametrize(
    ("blocks", "spacing_mm"),
    [
        ([(15, 12.5, 10, 7.5, 5, 2.5), (4, 2.7, 1.5, 0.2)], 1.25),
        ([(0, 3, 6), (6, 9, 12)], 3),
        ([(0, 2, 4, 6, 8), (6, 8, 10, 12, 14), (12, 14, 16, 18)], 2),
        ([(0, 2, 4, 6), (5, 7, 9, 11)], 2),
        ([(10, 5, 0), (15, 14, 13, 12, 11)], 1),
    ],
)
def test_blocks_are_joined(tmp_path, blocks, spacing_mm, numbering):
    reference = write_blocks(tmp_path, blocks, numbering=numbering)
    image = read_image(tmp_path)
    assert_ramp(image, reference, blocks)
    assert image.GetSpacing()[2] == pytest.approx(spacing_mm, rel=0.1)


@pytest.mark.parametrize("seed", range(20))
def test_random_blocks_keep_each_value_at_its_position(tmp_path, seed):
    rng = np.random.default_rng(seed)
    blocks, start = [], 0.0
    for _ in range(rng.integers(2, 4)):
        block = start + rng.choice([1.25, 2, 2.5, 5]) * np.arange(rng.integers(6, 9))
        start = block[-1] + rng.uniform(-3, 1.2)
        blocks.append(block)
    step = rng.choice([-1, 1])
    blocks = [block[::step] for block in blocks[::step]]
    reference = write_blocks(tmp_path, blocks, list(DIRECTIONS)[seed % len(DIRECTIONS)])
    assert_ramp(read_image(tmp_path), reference, blocks)


def test_overlapping_pet_beds_are_one_volume(tmp_path):
    blocks = [(0, 3, 6, 9, 12), (9, 12, 15, 18, 21)]
    reference = write_blocks(tmp_path, blocks, modality="PT", NumberOfSlices=10)
    assert_ramp(read_image(tmp_path), reference, blocks)


def test_an_overlap_gets_one_exported_contour_on_each_plane(tmp_path):
    write_blocks(tmp_path / "ct", [(0, 3, 6, 9), (6, 9, 12, 15)])
    ct = read_image(tmp_path / "ct")
    mask = make_image_like(ct, np.ones(get_array(ct).shape, np.uint8))
    write_dicom_structures({"Body": mask}, tmp_path / "rs.dcm", reference=tmp_path / "ct")
    contours = pydicom.dcmread(tmp_path / "rs.dcm").ROIContourSequence[0].ContourSequence
    assert [contour.ContourData[2] for contour in contours] == [-101 + 3 * z for z in range(6)]


@pytest.mark.parametrize(
    ("blocks", "numbering", "message"),
    [
        ([(0, 3, 6, 9), (1, 4, 7, 10)], "continuous", "acquisitions overlap"),
        ([(0, 5, 10, 15), (6, 7, 8, 9)], "continuous", "acquisitions overlap"),
        ([(0, 3, 6, 9), (8, 11, 14)], "none", "acquisitions overlap"),
        ([(6, 3, 0), (21, 18, 15)], "restarting", "missing slices between 6.0 and 15.0"),
        ([(6, 3, 0), (46, 43, 40)], "continuous", "missing slices between 6.0 and 40.0"),
        ([(0, 3, 9, 12, 15), (14, 17, 20, 23)], "acquisition", "missing slices between 3.0 and 9.0"),
    ],
)
def test_blocks_that_form_no_volume_are_refused_with_the_cause(tmp_path, blocks, numbering, message):
    write_blocks(tmp_path, [np.add(block, 101) for block in blocks], numbering=numbering)
    with pytest.raises(InputError, match=message):
        read_image(tmp_path)


@pytest.mark.parametrize("index", [2, 5])
@pytest.mark.parametrize(
    ("tags", "message"),
    [
        ({"ImageOrientationPatient": [1, 0, 0, 0, 0.9998, 0.02]}, "not parallel"),
        ({"ImageOrientationPatient": None}, "no usable ImageOrientationPatient"),
    ],
)
def test_a_misoriented_slice_is_neither_dropped_nor_called_missing(tmp_path, index, tags, message):
    write_slices(tmp_path, make_random_image(), each=lambda z: tags if z == index else {})
    with pytest.raises(InputError, match=message):
        read_image(tmp_path)


def test_a_shifted_block_is_not_called_a_gantry_tilt(tmp_path):
    write_slices(tmp_path, make_random_image(), each=lambda z: {"ImagePositionPatient": [9 * (z > 2), 0, z]})
    with pytest.raises(InputError, match="several reconstruction centres"):
        read_image(tmp_path)


CT = make_random_image("oblique")
SECONDARY = {"ImageType": ["DERIVED", "SECONDARY"], "PixelSpacing": [2, 1.5], **get_plane_tags(CT, 2)}
NON_VOLUME_OBJECTS = {  # the pixel matrix, and the tags
    "capture without modality": ((4, 4), {"SOPClassUID": CLASS_ROOT + "7", "Modality": None}),
    "colour capture": ((7, 8), {"SamplesPerPixel": 3, **get_plane_tags(CT, 2)}),
    "screen save": ((7, 8), {"ImageType": ["DERIVED", "SECONDARY", "SCREEN SAVE"], **get_plane_tags(CT)}),
    "localizer": ((7, 8), {"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"], **get_plane_tags(CT)}),
    "report page": ((4, 4), {}),
    "report page of another modality": ((4, 4), {"Modality": "PT"}),
    "secondary with own matrix": ((4, 4), SECONDARY),
    "secondary copy of a slice": ((7, 8), SECONDARY),
    "spectroscopy": ((1, 1), {"SOPClassUID": CLASS_ROOT + "4.2", "Modality": "MR", **get_plane_tags(CT)}),
    "dose report": (None, {"SOPClassUID": CLASS_ROOT + "88.67"}),
    "raw data": (None, {"SOPClassUID": CLASS_ROOT + "66"}),
    "private object": (None, {"SOPClassUID": "2.25.99"}),
    "plan": (None, {"SOPClassUID": CLASS_ROOT + "481.5", "Modality": "RTPLAN"}),
    "record": (None, {"SOPClassUID": CLASS_ROOT + "481.4", "Modality": "RTRECORD"}),
    "portal image": ((7, 8), {"SOPClassUID": CLASS_ROOT + "481.1", "Modality": "RTIMAGE"}),
    "directory": (None, {"SOPClassUID": pydicom.uid.MediaStorageDirectoryStorage}),
    "anonymous": (None, {"SOPClassUID": "2.25.99", "Modality": None, "SeriesInstanceUID": None}),
}


@pytest.mark.parametrize("uid", [SERIES_UID, "2.25.8"])
@pytest.mark.parametrize("stray", NON_VOLUME_OBJECTS)
def test_non_volume_objects_are_ignored(tmp_path, stray, uid):
    write_slices(tmp_path, CT, SeriesInstanceUID=SERIES_UID)
    shape, tags = NON_VOLUME_OBJECTS[stray]
    for page in range(1 if "secondary" in stray else 2):
        pixels = np.zeros(shape, "<u2") if shape else None
        file = write_test_dicom(tmp_path / f"stray{page}", "CT", pixels, **{"SeriesInstanceUID": uid} | tags)
        remove_empty_tags(file)
    assert_images_equal(read_image(tmp_path), CT)


def remove_empty_tags(file):
    dataset = pydicom.dcmread(file)
    for element in [element for element in dataset if element.is_empty]:
        del dataset[element.tag]
    dataset.save_as(file)


def test_slices_without_modality_take_it_from_their_class(tmp_path):
    for file in write_slices(tmp_path, CT, each=lambda z: {"Modality": None} if z % 2 else {}):
        remove_empty_tags(file)
    assert_images_equal(read_image(tmp_path), CT)


def test_a_localizer_alone_is_named(tmp_path):
    write_test_dicom(tmp_path / "scout", "CT", np.zeros((4, 4), "<u2"), **NON_VOLUME_OBJECTS["localizer"][1])
    with pytest.raises(InputError, match=r"holds only #1 CT \(localizer\)"):
        read_image(tmp_path)
