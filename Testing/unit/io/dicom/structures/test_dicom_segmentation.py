"""highdicom is the outside writer. Forms that it does not write are built from the standard."""

import highdicom
import numpy as np
import pydicom
import pytest
from pydicom.sr.codedict import codes

from dicom_samples import (
    FRAME_UID,
    format_decimal_strings,
    make_dataset,
    make_random_image,
    write_enhanced,
    write_slices,
)
from lungreg import InputError, read_structures
from lungreg.core.grid import Grid
from lungreg.core.structures.structure import resample_mask
from support import DIRECTIONS

SHAPE = (8, 7, 9)  # 63 bits a frame, so that frames begin within a byte
MASKS = np.zeros((3, *SHAPE), bool)
MASKS[0, 1:4, 1:5, 2:8] = np.random.default_rng(0).random((3, 4, 6)) < 0.7
MASKS[1, [0, 2, 4, 7], 3:, :4] = True  # overlaps the first, and skips slices
BLANKS = ["PatientBirthDate", "PatientSex", "StudyID", "StudyDate", "StudyTime", "AccessionNumber"]


@pytest.fixture(autouse=True)
def _old_highdicom(monkeypatch):
    """The last one for pydicom 2 uses a name that numpy 2 has dropped."""
    monkeypatch.setitem(vars(np), "float_", np.float64)


def assert_masks(structures, masks, image):
    grid = Grid.from_image(image)
    for structure, mask in zip(structures, masks, strict=True):
        assert np.array_equal(resample_mask(structure.mask, grid), mask)
        assert 1000 * structure.volume_ml == pytest.approx(mask.sum() * grid.voxel_mm3, rel=1e-3)


def write_highdicom_seg(directory, image, masks, kind):
    files = write_slices(directory, image, SliceThickness=3, **dict.fromkeys(BLANKS, ""))
    slices = [pydicom.dcmread(file) for file in files]
    descriptions = [
        highdicom.seg.SegmentDescription(number, name, codes.SCT.Organ, codes.SCT.Lung, "MANUAL")
        for number, name in enumerate(["Tumour", "Node", "Unused"], 1)
    ]
    uids = highdicom.UID(), 2, highdicom.UID(), 1
    stacked = np.moveaxis(masks, 0, -1)
    seg = highdicom.seg.Segmentation(slices, stacked, kind, descriptions, *uids, "a", "b", "1", "1")
    seg.SegmentSequence[0].RecommendedDisplayCIELabValue = [34891, 53480, 50167]  # red
    seg.save_as(directory / "seg.dcm")
    return slices


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_binary_segments_keep_names_colours_overlaps_and_positions(tmp_path, direction):
    image = make_random_image(direction, shape=SHAPE)
    slices = write_highdicom_seg(tmp_path, image, MASKS, "BINARY")
    structures = read_structures(tmp_path)
    assert [(s.name, s.colour) for s in structures] == [("Tumour", (1, 0, 0)), ("Node", None)]
    assert_masks(structures, MASKS[:2], image)
    provenance = structures[0].provenance
    assert (provenance.patient, provenance.frame, provenance.modality) == ("P0042", FRAME_UID, "SEG")
    assert provenance.referenced_series == (slices[0].SeriesInstanceUID,)
    assert set(provenance.referenced_images) == {slices[z].SOPInstanceUID for z in (0, 1, 2, 3, 4, 7)}


def test_fractional_segments_are_thresholded_at_one_half(tmp_path):
    image = make_random_image(shape=SHAPE)
    write_highdicom_seg(tmp_path, image, np.where(MASKS, 0.6, 0.4), "FRACTIONAL")
    assert_masks(read_structures(tmp_path), MASKS[:2], image)


def write_label_map(path, image, labels, zs=None, names=("RUL", "RML"), measures=None, **tags):
    planes = [(z, labels[z].astype("<u2"), {}) for z in np.flatnonzero(labels.any(axis=(1, 2)))]
    planes = [(int(z), pixels, frame_groups) for z, pixels, frame_groups in planes]
    for z, _, frame_groups in planes if zs else ():
        frame_groups["PlanePositionSequence"] = make_dataset(ImagePositionPatient=format_decimal_strings((0, 0, zs[z])))
    listed = enumerate(["Background", *names])
    segments = [make_dataset(SegmentNumber=150 * n, SegmentLabel=name) for n, name in listed]
    tags |= {"SegmentationType": "LABELMAP", "SegmentSequence": segments}
    return write_enhanced(path, image, planes, "SEG", measures, **tags)


LABELS = np.where(MASKS[0], 150, 300 * MASKS[1])


@pytest.mark.parametrize("measures", [{"SpacingBetweenSlices": 3}, {"SliceThickness": 5}, {}])
def test_a_label_map_without_its_empty_frames(tmp_path, measures):
    image = make_random_image("oblique", shape=SHAPE)
    structures = read_structures(write_label_map(tmp_path / "s", image, LABELS, measures=measures))
    assert [structure.name for structure in structures] == ["RUL", "RML"]
    assert_masks(structures, [LABELS == 150, LABELS == 300], image)


@pytest.mark.parametrize("slices", [[3], [1, 6], [0, 3, 7], [1, 2, 5, 6]])
@pytest.mark.parametrize("keyword", ["SpacingBetweenSlices", "SliceThickness"])
def test_slices_that_were_left_out_stay_empty(tmp_path, slices, keyword):
    image, labels = make_random_image(shape=SHAPE), np.zeros(SHAPE, int)
    labels[slices, 2:5, 2:5] = 150
    path = write_label_map(tmp_path / "seg", image, labels, measures={keyword: 3})
    assert_masks(read_structures(path), [labels > 0], image)


@pytest.mark.parametrize(("keyword", "mm"), [("SpacingBetweenSlices", 9), ("SliceThickness", 18)])
def test_spacing_between_slices_overrides_even_frame_gaps(tmp_path, keyword, mm):
    labels = np.zeros(SHAPE, int)
    labels[[0, 2, 4]] = 150
    path = write_label_map(tmp_path / "seg", make_random_image(), labels, measures={keyword: 3})
    assert 1000 * read_structures(path)[0].volume_ml == pytest.approx(63 * 3 * mm)


def test_a_segment_on_an_uneven_scan_is_whole(tmp_path):
    zs, labels = [0, 3, 6, 9, 14, 19, 24, 29], np.full(SHAPE, 150)
    path = write_label_map(tmp_path / "s", make_random_image(), labels, zs, measures={"SliceThickness": 3})
    (structure,) = read_structures(path)
    assert 1000 * structure.volume_ml == pytest.approx(63 * 3 * (1.5 + 29 + 2.5))


def test_an_incomplete_seg_is_refused(tmp_path):
    image, path = make_random_image(shape=SHAPE), tmp_path / "seg"
    with pytest.raises(InputError, match="marks segment 300 but does not list it"):
        read_structures(write_label_map(path, image, LABELS, names=["RUL"]))
    with pytest.raises(InputError, match="no usable SliceThickness"):
        read_structures(write_label_map(path, image, LABELS[:1]))
    write_highdicom_seg(tmp_path / "study", image, MASKS, "BINARY")
    whole = (tmp_path / "study/seg.dcm").read_bytes()
    for length in [*range(200, len(whole), 197), len(whole) - 4]:
        path.write_bytes(whole[:length])
        with pytest.raises(InputError, match="truncated or damaged"):
            read_structures(path)
