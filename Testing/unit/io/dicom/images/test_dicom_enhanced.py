import pydicom
import pytest
import SimpleITK as sitk

from dicom_samples import assert_images_equal, make_ct_frames, make_dataset, make_random_image, write_enhanced
from lungreg import InputError, read_image, read_phases
from support import DIRECTIONS


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_per_frame_positions_and_rescale_values_are_applied(tmp_path, direction):
    ct = make_random_image(direction)
    frames = [make_ct_frames(ct)[index] for index in (3, 0, 5, 1, 4, 2)]
    image = read_image(write_enhanced(tmp_path / "ct", ct, frames))
    assert_images_equal(image, ct)
    assert image.GetPixelID() == sitk.sitkInt16


def test_a_scan_spread_over_several_files(tmp_path):
    ct = make_random_image("oblique")
    for name, part in {"a": slice(1, 4), "b": slice(0, 1), "c": slice(4, 6)}.items():
        write_enhanced(tmp_path / name, ct, make_ct_frames(ct)[part], SeriesInstanceUID="2.25.7")
    assert_images_equal(read_image(tmp_path), ct)


@pytest.mark.parametrize(
    ("group", "keyword", "labels", "names"),
    [
        ("RespiratorySynchronization", "NominalPercentageOfRespiratoryPhase", [0, 50], ["0%", "50%"]),
        ("FrameContent", "FrameComments", ["10%", "60%"], ["10%", "60%"]),
        ("FrameContent", "TemporalPositionIndex", [1, 2], ["phase 1", "phase 2"]),
    ],
)
def test_one_file_with_every_phase(tmp_path, group, keyword, labels, names):
    scans = [make_random_image(seed=seed) for seed in range(2)]
    frames = [
        frame
        for scan, label in zip(scans, labels, strict=True)
        for frame in make_ct_frames(scan, **{f"{group}Sequence": make_dataset(**{keyword: label})})
    ]
    file = write_enhanced(tmp_path / "4d.dcm", scans[0], sorted(frames, key=lambda f: -f[0]))
    for source in (tmp_path, file):
        phases = read_phases(source)
        assert phases.names == names
        for actual, path, scan in zip(phases, phases.paths, scans, strict=True):
            assert_images_equal(actual, scan)
            assert_images_equal(read_image(path), scan)


def test_lost_frames_are_named(tmp_path):
    ct = make_random_image()
    frames = make_ct_frames(ct)
    with pytest.raises(InputError, match="missing slices"):
        read_image(write_enhanced(tmp_path / "ct", ct, frames[:2] + frames[3:]))
    dataset = pydicom.dcmread(write_enhanced(tmp_path / "ct", ct, frames))
    del dataset.PerFrameFunctionalGroupsSequence[-1]
    dataset.save_as(tmp_path / "ct")
    with pytest.raises(InputError, match="truncated or damaged"):
        read_image(tmp_path)
