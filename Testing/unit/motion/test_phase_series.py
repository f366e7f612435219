"""The `Phase` type, the coverage of the breathing cycle, and phases in different frames."""

import numpy as np
import pytest
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

import lungreg
from dicom_samples import write_slices
from lungreg import InputError, Organ, Phase
from lungreg.core.grid import build_affine
from lungreg.core.phase import create_labels
from lungreg.core.provenance import Provenance
from lungreg.core.structures.structure import resample_mask
from lungreg.core.volume import Volume
from lungreg.io.phases import load_phases
from lungreg.motion.quality import assess_coverage
from support import get_array, make_image_like, resample_to_direction

SHIFT = build_affine(np.eye(3), (30, 0, 40))
SHIFT_AND_ROTATION = build_affine(Rotation.from_rotvec((0.02, 0, 0.05)).as_matrix(), (30, 0, 40))


@pytest.fixture(scope="module")
def chest():
    return lungreg.Thorax(spacing_mm=4, breath_mm=12)


@pytest.fixture(scope="module")
def pair(chest):
    return chest.ct(0), chest.ct(1)


def test_a_phase_is_read_lazily_and_has_its_percentage_and_frame(pair, tmp_path):
    for percent, image in zip((0, 50), pair, strict=True):
        tags = {"NominalPercentageOfRespiratoryPhase": percent, "FrameOfReferenceUID": "2.25.7"}
        write_slices(tmp_path, image, **tags)
    phase = lungreg.read_phases(tmp_path).items[1]
    assert (phase.label, phase.percent, phase.frame_of_reference) == ("50%", 50, "2.25.7")
    assert np.array_equal(get_array(phase.read_image()), get_array(pair[1]))
    listed = lungreg.read_phases(lungreg.read_phases(tmp_path).paths)
    assert [item.percent for item in listed.items] == [0, 50]
    unread = [Phase(lambda: pytest.fail("The image was read."), percent=p) for p in (0, 50)]
    assert load_phases(unread).names == ["0%", "50%"]
    with pytest.raises(InputError, match="own label"):
        load_phases([unread[0]] * 2)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["5: Doe Gated, 0.0%", "6: Doe Gated, 50.0%"], ["0%", "50%"]),
        (["0-90% T=0%", "0-90% T=12.5%"], ["0%", "12.5%"]),
        (["25% In", "25% Ex"], ["25% in", "25% ex"]),
        (["Doe7_1.nrrd", "Doe7_2.nrrd"], ["phase 1", "phase 2"]),
        (["20240101", "20240102"], ["phase 0", "phase 1"]),
        (["ct_1", "ct_01"], ["phase 0", "phase 1"]),
    ],
)
def test_labels_hold_only_the_number_that_varies(names, expected):
    assert create_labels(names) == expected


def test_a_sequence_file_keeps_its_percentages(tmp_path):
    header = (
        "NRRD0005\ntype: uchar\ndimension: 4\nspace: left-posterior-superior\nsizes: 2 4 4 4\n"
        "kinds: list domain domain domain\nspace directions: none (1,0,0) (0,1,0) (0,0,1)\n"
        "encoding: raw\nspace origin: (0,0,0)\naxis 0 index values:=0%25 50%25\n\n"
    )
    (tmp_path / "ct.seq.nrrd").write_bytes(header.encode() + bytes(128))
    assert lungreg.read_phases(tmp_path / "ct.seq.nrrd").names == ["0%", "50%"]


def assess_labels(labels, volumes_ml=()):
    return assess_coverage(load_phases([Phase(object, x) for x in labels]).items, volumes_ml)


@pytest.mark.parametrize("count", [2, 4, 5, 6, 7, 8, 10, 12, 16, 20])
@pytest.mark.parametrize("template", ["{}%", "phase {}"])
def test_evenly_spaced_phases_are_complete(count, template):
    assert assess_labels([template.format(100 * i // count) for i in range(count)]).ok


@pytest.mark.parametrize(
    ("labels", "expected_code"),
    [
        ("0%,10%,20%,30%,80%,90%", "cycle_extreme_missing"),
        ("90%,0%,10%", "cycle_extreme_missing"),
        ("0%,10%", "cycle_extreme_missing"),
        ("30%,40%,50%,60%,70%", "cycle_extreme_missing"),
        ("10%,20%,30%,40%,50%,60%,70%,80%,90%", "cycle_extreme_missing"),
        ("0%,10%,40%,50%,60%,70%,80%,90%", "cycle_percent_gap"),
        ("phase 00,phase 10,phase 20", "cycle_extreme_missing"),
        ("phase 0,phase 1,phase 2,phase 3,phase 8,phase 9", "cycle_number_gap"),
        ("75% in,100% in,75% ex", "cycle_amplitude_missing"),
        ("0% in,25% in,50% in,75% in,100% in,75% ex,50% ex,25% ex", None),
        ("100% in,0% ex", None),
        ("0%,20%,40%,60%,80%,100%", None),
        ("5%,15%,25%,35%,45%,55%,65%,75%,85%,95%", None),
        ("0%,25%,50%", None),
        ("10%,60%", None),
        ("phase 0,phase 5", None),
        ("phase 1,phase 2,phase 3", None),
    ],
)
def test_an_incomplete_cycle_gives_a_warning(labels, expected_code):
    quality = assess_labels(labels.split(","))
    assert (quality.verdict, quality.codes) == (("check", (expected_code,)) if expected_code else ("good", ()))


@pytest.mark.parametrize(
    ("percents", "code"), [((0, 10, 90), "cycle_extreme_missing"), ((None,) * 3, "small_tidal_volume")]
)
def test_three_inhale_phases_give_a_warning_with_or_without_labels(chest, percents, code):
    images = [chest.ct(depth, seed=seed) for seed, depth in enumerate((0, 0.1, 0.1))]
    quality = lungreg.track([Phase(image, percent=p) for image, p in zip(images, percents, strict=True)]).quality
    assert quality.verdict == "check"
    assert quality.codes[0] == code


def move_image(image, matrix):
    return Volume.from_image(image).transform(matrix).to_image()


@pytest.mark.parametrize(("matrix", "direction"), [(SHIFT, ""), (SHIFT_AND_ROTATION, "flipped")])
def test_breath_holds_in_different_frames_give_the_breathing_motion(chest, pair, matrix, direction):
    exhale = resample_to_direction(pair[1], direction, (4, 3.5, 4)) if direction else pair[1]
    tumours = [chest.organs(depth) == Organ.TUMOUR for depth in (0, 1)]
    start = chest.grid.get_points(get_array(tumours[0]) > 0).mean(axis=0, keepdims=True)
    end = chest.move(start, 1)
    dose = make_image_like(pair[0], (40 + 0.2 * chest.grid.get_points()[..., 2]).astype(np.float32))
    result = lungreg.track([pair[0], move_image(exhale, matrix)], structures={"GTV": tumours[0]}, points=start)
    assert result.quality.ok, result.quality
    assert "frames_aligned" in result.quality.codes
    for name in ("GTV", "Point 1"):
        assert np.linalg.norm(result.paths.shifts(name)[1] - (end - start)) < 2
    assert result[1].quality.figures["largest_motion_mm"] < 20
    # The transform and the points still lead into the phase's own frame.
    assert np.linalg.norm(result.points[1] - (end @ matrix[:3, :3].T + matrix[:3, 3])) < 2
    itv, expected = (resample_mask(result.itv[0].mask, chest.grid), get_array(tumours[0] | tumours[1]) > 0)
    assert (itv & expected).sum() > 0.8 * max(itv.sum(), expected.sum())
    for image, expected_values in (
        (result.average(), (get_array(pair[0]) + get_array(pair[1])) / 2),
        (result.mid_position(), get_array(chest.ct(0.5))),
    ):
        assert np.abs(get_array(image) - expected_values)[5:-5].mean() < 25
    for doses in (dose, [dose, move_image(dose, matrix)]):
        total = sitk.Cast(result.sum_dose(doses), sitk.sitkFloat32)
        expected_gy = 40 + 0.1 * (start + end)[0, 2]
        assert total.EvaluateAtPhysicalPoint(start[0].tolist()) == pytest.approx(expected_gy, abs=0.3)


def test_a_shift_that_cannot_be_separated_from_breathing_gives_a_warning(pair):
    images = [pair[0], move_image(pair[1], SHIFT)]
    one_frame = [Phase(image, provenance=Provenance(frame="2.25.7")) for image in images]
    assert "spine_moved" in lungreg.track(one_frame).quality.codes
    boneless = [sitk.Clamp(image, upperBound=100) for image in images]
    assert "frame_unaligned" in lungreg.track(boneless).quality.codes
    with pytest.raises(InputError, match="the dose names none of them"):
        lungreg.track(images, dose=make_image_like(pair[0], np.full(get_array(pair[0]).shape, 2, np.float32)))


def test_a_large_shift_within_one_grid_gets_a_pose_search():
    thorax = lungreg.Thorax(spacing_mm=6)
    inhale, exhale = (sitk.ConstantPad(thorax.ct(phase), [0, 0, 0], [12, 0, 0], -1000) for phase in (0, 0.2))
    series, points = lungreg.track([inhale, sitk.CyclicShift(exhale, [12, 0, 0])]), thorax.landmarks()
    errors_mm = np.linalg.norm(series.move_points(points)[1] - thorax.move(points, 0.2) - (72, 0, 0), axis=1)
    assert errors_mm.mean() < 2
