"""Gated, dynamic and other series that hold several volumes."""

import numpy as np
import pytest
import SimpleITK as sitk
from pydicom.tag import Tag

from dicom_samples import (
    assert_images_equal,
    make_ct_frames,
    make_dataset,
    make_random_image,
    write_enhanced,
    write_slices,
    write_spect,
)
from lungreg import InputError, read_image, read_phases
from lungreg.core.provenance import KRYPTON, TECHNETIUM, get_provenance
from support import DIRECTIONS, get_array

SLICE_COUNT = 4
PHASE_NAMES = ["phase 1", "phase 2", "phase 3"]
GATED = {"SeriesType": ["GATED", "IMAGE"], "NumberOfSlices": SLICE_COUNT, "NumberOfTimeSlots": 3}
DYNAMIC = {"SeriesType": ["DYNAMIC", "IMAGE"], "NumberOfSlices": SLICE_COUNT}


def create_volumes(count=3, direction="oblique"):
    return [make_random_image(direction, seed, low=0, shape=(SLICE_COUNT, 2, 3)) for seed in range(count)]


def write_series(directory, volumes, modality, get_tags, uid="2.25.7"):
    """`get_tags` takes the indices of a volume and a slice. Returns each volume's files."""
    return [
        write_slices(directory, image, modality, lambda z, t=t: get_tags(t, z), SeriesInstanceUID=uid)
        for t, image in enumerate(volumes)
    ]


def get_gated_pet_tags(t, z):
    return GATED | {"ImageIndex": t * SLICE_COUNT + z + 1}


def assert_volumes(actual, expected):
    for image, expected_image in zip(actual, expected, strict=True):
        assert_images_equal(image, expected_image)


@pytest.mark.parametrize(
    ("modality", "get_tags"),
    [
        ("PT", get_gated_pet_tags),
        ("PT", lambda t, z: GATED | {"TriggerTime": 900 * t, "ImageIndex": z + 1}),
        ("PT", lambda t, z: GATED | {"TriggerTime": 900 * t + z // 2, "FrameReferenceTime": 9 - t}),
        ("MR", lambda t, z: {"TriggerTime": 400 * t + 130 * z}),
        ("CT", lambda t, z: {"NominalRespiratoryTriggerDelayTime": 800.0 * t + z}),
    ],
)
def test_gates_in_one_series_are_phases(tmp_path, modality, get_tags):
    volumes = create_volumes()
    write_series(tmp_path, volumes, modality, get_tags)
    phases = read_phases(tmp_path)
    assert phases.names == PHASE_NAMES
    assert_volumes(phases, volumes)
    with pytest.raises(InputError, match="a gated series") as error:
        read_image(tmp_path)
    assert_images_equal(read_image(str(error.value).rpartition("as in ")[2]), volumes[0])


def test_amplitude_bins_are_in_respiratory_order(tmp_path):
    bins = [(0.0, "MINIMUM"), (50.0, "INSPIRATION"), (100.0, "MAXIMUM"), (50.0, "EXPIRATION")]
    keywords, volumes = (("StartingRespiratoryAmplitude", "StartingRespiratoryPhase"), create_volumes(4))
    write_series(tmp_path, volumes, "CT", lambda t, z: dict(zip(keywords, bins[t], strict=True)))
    phases = read_phases(tmp_path)
    assert phases.names == ["0% in", "50% in", "100% ex", "50% ex"]
    assert_volumes(phases, volumes)


def test_phases_at_offset_positions_are_not_interleaved(tmp_path):
    volumes = create_volumes(2, "plain")
    volumes[1].SetOrigin(np.add(volumes[0].GetOrigin(), (0, 0, 1.5)))
    write_series(tmp_path, volumes, "CT", lambda t, z: {"ImageComments": f"{50 * t}%"})
    assert_volumes(read_phases(tmp_path), volumes)


@pytest.mark.parametrize(
    ("modality", "name", "get_tags"),
    [
        ("PT", "time frame", lambda t, z: DYNAMIC | {"ImageIndex": t * SLICE_COUNT + z + 1}),
        ("PT", "time frame", lambda t, z: DYNAMIC | {"TemporalPositionIndex": t + 1}),
        ("PT", "time frame", lambda t, z: DYNAMIC | {"FrameReferenceTime": 100 * t + z}),
        ("CT", "cardiac phase", lambda t, z: {"NominalPercentageOfCardiacPhase": 30.0 * t}),
        ("MR", "cardiac phase", lambda t, z: {"TriggerTime": t, "CardiacNumberOfImages": 3}),
        ("MR", "echo", lambda t, z: {"EchoNumbers": t + 1, "TriggerTime": t}),
        ("MR", "echo", lambda t, z: {"EchoTime": 2.3 * (t + 1)}),
        ("MR", "b-value", lambda t, z: {"DiffusionBValue": 400.0 * t}),
        ("MR", "image type", lambda t, z: {"ImageType": ["ORIGINAL", "PRIMARY", "FMW"[t]]}),
        ("CT", "kernel", lambda t, z: {"ConvolutionKernel": f"B{t}0f"}),
        ("CT", "acquisition", lambda t, z: {"AcquisitionNumber": 5 + t}),
    ],
)
def test_other_dimensions_are_selectable_but_no_phases(tmp_path, modality, name, get_tags):
    volumes = create_volumes()
    write_series(tmp_path, volumes, modality, get_tags)
    with pytest.raises(InputError, match=f"one volume for each {name}.*list them in order"):
        read_phases(tmp_path)
    assert_volumes(read_phases([f"{tmp_path}#{number}" for number in (1, 2, 3)]), volumes)


@pytest.mark.parametrize(
    "get_tags",
    [
        lambda t, z: {"AcquisitionNumber": z % 2, "TriggerTime": 10 * z},
        lambda t, z: {"FrameReferenceTime": z // 2, "ImageIndex": z + 1, "NumberOfSlices": 4},
    ],
)
def test_interleaved_slices_and_bed_positions_are_one_volume(tmp_path, get_tags):
    write_series(tmp_path, create_volumes(1), "PT", get_tags)
    assert_images_equal(read_image(tmp_path), create_volumes(1)[0])


def test_each_rr_interval_is_a_scan(tmp_path):
    volumes = create_volumes(6)
    write_series(tmp_path, volumes, "PT", get_gated_pet_tags)
    with pytest.raises(InputError, match=r"several 4D scans.*#4 PT \(phase 1, R-R interval 2"):
        read_phases(tmp_path)
    assert_volumes(read_phases(f"{tmp_path}#4"), volumes[3:])


def test_each_gated_reconstruction_is_a_scan(tmp_path):
    volumes = create_volumes(6)
    write_series(tmp_path, volumes[:3], "PT", get_gated_pet_tags)
    write_series(tmp_path, volumes[3:], "PT", get_gated_pet_tags, "2.25.8")
    assert_volumes(read_phases(f"{tmp_path}#4"), volumes[3:])


@pytest.mark.parametrize(("lost", "message"), [(slice(1, 2), "missing slices"), (slice(None), "2 of the 3 time slots")])
def test_an_incomplete_gated_series_is_refused(tmp_path, lost, message):
    for file in write_series(tmp_path, create_volumes(), "PT", get_gated_pet_tags)[1][lost]:
        file.unlink()
    with pytest.raises(InputError, match=message):
        read_phases(tmp_path)


def test_an_unsorted_cine_scan_is_refused(tmp_path):
    write_series(tmp_path, create_volumes(), "CT", lambda t, z: {"AcquisitionNumber": z // 2})
    with pytest.raises(InputError, match="at every position, as in a cine"):
        read_phases(tmp_path)


def write_indexed_spect(path, volumes, keyword, **extra_tags):
    """One NM file, with its frames in a random order."""
    order = np.random.default_rng(0).permutation(len(volumes) * SLICE_COUNT)
    frames = np.concatenate([get_array(image) for image in volumes])[order]
    vectors = {keyword: order // SLICE_COUNT + 1, "SliceVector": order % SLICE_COUNT + 1}
    extra_tags |= {key: vector.tolist() for key, vector in vectors.items()}
    image = sitk.GetImageFromArray(frames)
    image.SetOrigin(volumes[0].GetOrigin())
    image.SetSpacing(volumes[0].GetSpacing())
    image.SetDirection(volumes[0].GetDirection())
    write_spect(path, image, NumberOfSlices=SLICE_COUNT, **extra_tags)


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_gated_spect_is_read_by_its_vectors(tmp_path, direction):
    volumes = create_volumes(3, direction)
    image_type = ["ORIGINAL", "PRIMARY", "RECON GATED TOMO", "EMISSION"]
    gating = {"ImageType": image_type, "RRIntervalVector": [1] * 12, "NumberOfTimeSlots": 3}
    write_indexed_spect(tmp_path / "nm", volumes, "TimeSlotVector", **gating)
    phases = read_phases(tmp_path / "nm")
    assert phases.names == PHASE_NAMES
    assert_volumes(phases, volumes)


def test_the_nuclide_is_read_for_each_energy_window(tmp_path):
    volumes = create_volumes(2)
    windows = [make_dataset(EnergyWindowName=name) for name in ("Tc99m", "Kr81m")]
    write_indexed_spect(tmp_path / "nm", volumes, "EnergyWindowVector", EnergyWindowInformationSequence=windows)
    images = [read_image(tmp_path, series=number) for number in (1, 2)]
    assert_volumes(images, volumes)
    assert [get_provenance(image).acquisition.nuclide for image in images] == [TECHNETIUM, KRYPTON]


def test_an_enhanced_file_is_split_by_its_dimension_index(tmp_path):
    volumes = create_volumes(2)
    frames = [
        frame
        for index, image in enumerate(volumes, 1)
        for frame in make_ct_frames(image, FrameContentSequence=make_dataset(DimensionIndexValues=[1, index]))
    ]
    keywords = "StackID", "NominalCardiacTriggerDelayTime"
    dimensions = [make_dataset(DimensionIndexPointer=Tag(keyword)) for keyword in keywords]
    write_enhanced(tmp_path / "ct", volumes[0], frames, DimensionIndexSequence=dimensions)
    with pytest.raises(InputError, match="cardiac phase 2"):
        read_image(tmp_path)
    assert_images_equal(read_image(tmp_path, series=2), volumes[1])


def test_enhanced_files_of_one_series_may_each_hold_a_volume(tmp_path):
    volumes = create_volumes(2)
    for index, image in enumerate(volumes):
        uids = {"SeriesInstanceUID": "2.25.7", "SOPInstanceUID": f"2.25.1{index}"}
        write_enhanced(tmp_path / str(index), image, make_ct_frames(image), **uids)
    assert_images_equal(read_image(tmp_path, series=2), volumes[1])
