"""From a DICOM 4D CT and its RTSTRUCT to the DICOM objects that a planning system imports."""

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

import lungreg
from dicom_samples import FRAME_UID, STUDY_UID, write_dose, write_slices
from lungreg import Organ, read_image, read_structures
from lungreg.cli.main import main
from lungreg.core.grid import Grid
from lungreg.core.structures.structure import resample_mask
from lungreg.core.volume import Volume
from referees import list_dciodvfy_errors, measure_plastimatch_volume_ml, read_plastimatch_image, read_plastimatch_masks
from registration_cache import cached_phase_registration  # noqa: F401
from support import compute_mask_dice, get_array, make_image_like, read_csv, transform_test_points

pytestmark = pytest.mark.usefixtures("cached_phase_registration")

BREATH = {0: 0.0, 30: 0.6, 60: 1.0}  # by the phase's percentage; the contours are on 30%
MEAN_PHASE = np.mean(list(BREATH.values()))


@pytest.fixture(scope="module")
def thorax():
    return lungreg.Thorax(spacing_mm=4)


@pytest.fixture(scope="module")
def directory(thorax, tmp_path_factory):
    directory = tmp_path_factory.mktemp("planning")
    for percent, phase in BREATH.items():
        tags = {"NominalPercentageOfRespiratoryPhase": percent, "PatientPosition": "HFS"}
        write_slices(directory / f"ct/{percent}", thorax.ct(phase), **tags)
    organs = thorax.organs(BREATH[30])
    masks = {"Lungs": sitk.BinaryThreshold(organs, 1, 6), "GTV": organs == Organ.TUMOUR}
    lungreg.write_dicom_structures(masks, directory / "rs.dcm", reference=directory / "ct/30")
    write_dose(directory / "rd.dcm", make_image_like(organs, 30_000 + 100 * thorax.grid.get_points()[..., 2]))
    arguments = ["track", directory / "ct", "--structures", directory / "rs.dcm", "--dose", directory / "rd.dcm"]
    arguments += ["--margin", 4, 4, 8, "--average", "--mip", "--zones", "--dicom", "-o", directory / "out"]
    assert main(list(map(str, arguments))) == 0
    return directory


def get_tumour_mask(thorax, phase):
    return get_array(thorax.organs(phase)) == Organ.TUMOUR


def read_referenced_uids(file):
    frame = pydicom.dcmread(file).ReferencedFrameOfReferenceSequence[0]
    series = frame.RTReferencedStudySequence[0].RTReferencedSeriesSequence[0]
    return {image.ReferencedSOPInstanceUID for image in series.ContourImageSequence}


def read_instance_uids(directory):
    return {pydicom.dcmread(file).SOPInstanceUID for file in directory.iterdir()}


def test_the_structure_set_holds_the_itv_and_the_ptv(directory, thorax):
    structures = read_structures(directory / "out/itv.dcm")
    assert structures.names == ["Lungs", "GTV", "GTV ITV", "GTV PTV"]
    itv, ptv = (resample_mask(structures[name].mask, thorax.grid) for name in structures.names[2:])
    assert compute_mask_dice(itv, np.any([get_tumour_mask(thorax, phase) for phase in BREATH.values()], axis=0)) > 0.85
    inner, outer = thorax.grid.get_points(itv), thorax.grid.get_points(ptv)
    np.testing.assert_allclose([inner.min(0) - outer.min(0), outer.max(0) - inner.max(0)], [[4, 4, 8]] * 2)
    assert read_referenced_uids(directory / "out/itv.dcm") == read_instance_uids(directory / "ct/30")


def test_the_contours_of_each_phase_reference_its_slices(directory, thorax):
    for index, (percent, phase) in enumerate(BREATH.items()):
        file = directory / f"out/structures_{index:02}.dcm"
        assert read_referenced_uids(file) == read_instance_uids(directory / f"ct/{percent}")
        assert (
            compute_mask_dice(
                resample_mask(read_structures(file)["GTV"].mask, thorax.grid), get_tumour_mask(thorax, phase)
            )
            > 0.8
        )


def test_the_mid_position_ct_comes_with_its_contours_and_transform(directory, thorax):
    output_directory = directory / "out"
    image, reference = read_image(output_directory / "mid_position_ct"), read_image(directory / "ct/30")
    assert np.array_equal(get_array(image), get_array(read_image(output_directory / "mid_position.nrrd")))
    assert read_referenced_uids(output_directory / "mid_position_structures.dcm") == read_instance_uids(
        output_directory / "mid_position_ct"
    )
    gtv = resample_mask(read_structures(output_directory / "mid_position_structures.dcm")["GTV"].mask, thorax.grid)
    assert compute_mask_dice(gtv, get_tumour_mask(thorax, MEAN_PHASE)) > 0.85
    points = thorax.landmarks()
    source_points, expected_points = (thorax.move(points, phase) for phase in (BREATH[30], MEAN_PHASE))
    for name in ("mid_position_transform.h5", "mid_position_registration.dcm"):
        errors = np.linalg.norm(
            transform_test_points(lungreg.read_transform(output_directory / name), source_points) - expected_points,
            axis=1,
        )
        assert errors.mean() < 0.6 * np.linalg.norm(source_points - expected_points, axis=1).mean()
    with pytest.raises(lungreg.InputError, match="swap the two"):
        lungreg.evaluate(output_directory / "mid_position_registration.dcm", fixed=image, moving=reference)


def test_average_and_maximum_are_those_of_the_phases(directory, thorax):
    phases = [get_array(thorax.ct(phase)) for phase in BREATH.values()]
    average, mip = (get_array(read_image(directory / f"out/{name}_ct")) for name in ("average", "mip"))
    np.testing.assert_allclose(average, np.mean(phases, axis=0), atol=0.51)
    assert np.array_equal(mip, np.max(phases, axis=0))
    assert read_structures(directory / "out/average_structures.dcm").names == ["GTV ITV", "GTV PTV"]
    assert read_referenced_uids(directory / "out/average_structures.dcm") == read_instance_uids(
        directory / "out/average_ct"
    )


def test_the_accumulated_dose_has_statistics_with_ranges(directory, thorax):
    points = thorax.landmarks((Organ.TUMOUR,))
    expected_gy = np.mean([30 + thorax.move(points, phase)[:, 2] / 10 for phase in BREATH.values()])
    rows = {tuple(row[:2]): row[2:] for row in read_csv(directory / "out/dose_ranges.csv")}
    value, low, high = map(float, rows["GTV", "Mean (Gy)"])
    assert value - 1 < low < expected_gy < high < value + 1


def test_the_report_shows_the_tumour_on_each_phase_and_the_volumes(directory):
    report = (directory / "out/report.html").read_text("utf-8")
    assert all(f"{percent}%, cor." in report for percent in BREATH)
    assert "GTV: phase (%)" in report
    assert "Fantôme" not in report
    volume_ml = read_structures(directory / "out/itv.seg.nrrd")["GTV ITV"].volume_ml
    assert f">{volume_ml:.1f}<" in report
    assert float(dict(read_csv(directory / "out/summary.csv"))["GTV ITV (mL)"]) == pytest.approx(volume_ml, rel=1e-3)


@pytest.mark.outside_program
def test_every_object_is_valid_and_belongs_to_the_patient(directory):
    files = [*(directory / "out").glob("*.dcm"), *(directory / "out").glob("*/ct_0002.dcm")]
    assert len(files) == 14
    headers = [pydicom.dcmread(file) for file in files]
    assert {(h.PatientID, h.StudyInstanceUID, h.FrameOfReferenceUID) for h in headers} == {
        ("P0042", STUDY_UID, FRAME_UID)
    }
    assert len({header.SeriesInstanceUID for header in headers}) == len(files)
    assert {file.name: errors for file in files if (errors := list_dciodvfy_errors(file))} == {}


@pytest.mark.outside_program
def test_plastimatch_reads_contours_ct_and_dose_back(directory, thorax, tmp_path):
    output_directory = directory / "out"
    for name, ct, files in (
        ("itv", directory / "ct/30", ["structures_01", "itv", "ptv"]),
        (
            "mid_position_structures",
            output_directory / "mid_position_ct",
            ["mid_position_structures", "itv", "mid_position_ptv"],
        ),
    ):
        expected = {s.name: s for file in files for s in read_structures(output_directory / f"{file}.seg.nrrd")}
        masks = read_plastimatch_masks(output_directory / f"{name}.dcm", ct, tmp_path / name)
        assert len(masks) == 4
        for key, mask in masks.items():
            volume_ml = np.count_nonzero(get_array(mask)) * thorax.grid.voxel_mm3 / 1000
            structure = expected[key.replace("_", " ")]
            if structure.role == "PTV":  # its contours are rounded up to whole slices, so they contain the file's mask
                assert get_array(mask)[resample_mask(structure.mask, Grid.from_image(mask))].all()
                structure = read_structures(output_directory / f"{name}.dcm")[structure.name]
                volume_ml = measure_plastimatch_volume_ml(output_directory / f"{name}.dcm", key, mask, tmp_path)
            assert volume_ml == pytest.approx(structure.volume_ml, rel=0.02)
    for source, name, kind in (("mid_position_ct", "mid_position", "img"), ("dose.dcm", "dose", "dose_img")):
        actual, expected = (
            read_plastimatch_image(output_directory / source, tmp_path / "image.mha", kind),
            read_image(output_directory / f"{name}.nrrd"),
        )
        assert Grid.from_image(actual).matches(Grid.from_image(expected))
        np.testing.assert_allclose(get_array(actual), np.nan_to_num(get_array(expected)), atol=1e-3)


def test_register_propagates_contours_and_dose_to_the_fixed_scan(directory, thorax, tmp_path):
    fixed_directory, moving_directory = directory / "ct/0", directory / "ct/30"
    arguments = [
        "register",
        fixed_directory,
        moving_directory,
        "--structures",
        directory / "rs.dcm",
        "--dose",
        directory / "rd.dcm",
    ]
    assert main(list(map(str, [*arguments, "--dicom", "-o", tmp_path]))) == 0
    assert read_referenced_uids(tmp_path / "structures.dcm") == read_instance_uids(fixed_directory)
    propagated = lungreg.dose_statistics(tmp_path / "dose.dcm", tmp_path / "structures.dcm")["GTV"]
    planned = lungreg.dose_statistics(directory / "rd.dcm", directory / "rs.dcm")["GTV"]
    assert propagated.mean_gy == pytest.approx(planned.mean_gy, abs=0.2)  # without registration: 1.4 Gy less
    low, high = propagated.range("mean")  # from the error bound in the dose's directory
    assert propagated.mean_gy - 1 < low < planned.mean_gy < high < propagated.mean_gy + 1
    rows = {row[0]: row for row in read_csv(tmp_path / "dose_statistics.csv")}
    assert float(rows["GTV"][2]) == pytest.approx(propagated.mean_gy, abs=0.05)
    gtv = read_structures(tmp_path / "structures.dcm")["GTV"]
    assert compute_mask_dice(resample_mask(gtv.mask, thorax.grid), get_tumour_mask(thorax, 0)) > 0.8


@pytest.fixture(scope="module")
def pair_directory(tmp_path_factory):
    """A DICOM 4D CT of two phases at 6 mm."""
    directory, thorax = tmp_path_factory.mktemp("pair"), lungreg.Thorax(spacing_mm=6)
    for percent in (0, 50):
        write_slices(directory, thorax.ct(percent / 50), NominalPercentageOfRespiratoryPhase=percent)
    return directory


@pytest.mark.parametrize(
    ("tumour_name", "roles", "expected_roles"),
    [
        ("GTV_Lung-RUL", None, ("derived", "GTV")),
        ("Lung lesion", None, ("derived", "GTV")),
        ("GTV_Lung-RUL", {"Liver-GTV": "GTV"}, ("GTV", "GTV")),
        ("Lung lesion", {"Liver-GTV": "CTV", "Lung lesion": "organ"}, ("CTV", "organ")),
    ],
)
def test_roles_determine_the_ptvs_and_are_exported(pair_directory, tmp_path, tumour_name, roles, expected_roles):
    organs = lungreg.Thorax(spacing_mm=6).organs()
    masks = {"Liver-GTV": organs == Organ.LIVER, tumour_name: organs == Organ.TUMOUR}
    options = {"reference": "0%", "mid_position": False, "zones": True, "dicom": True}
    result = lungreg.track(pair_directory, structures=masks, roles=roles, margin_mm=5, **options)
    expected = dict(zip(masks, expected_roles, strict=True))
    targets = [name for name, role in expected.items() if role in ("GTV", "CTV")]
    assert result.ptv.names == [f"{name} PTV" for name in targets]

    result.save(tmp_path)
    volumes = {f"{name} {role}": role for name in targets for role in ("ITV", "PTV")}
    assert {s.name: s.role for s in read_structures(tmp_path / "itv.dcm")} == expected | volumes
    assert {s.name: s.role for s in read_structures(tmp_path / "structures_01.dcm")} == expected
    dataset = pydicom.dcmread(tmp_path / "itv.dcm")
    types = [observation.RTROIInterpretedType for observation in dataset.RTROIObservationsSequence]
    assert types[:2] == [{"derived": "CONTROL", "organ": "ORGAN"}.get(role, role) for role in expected_roles]


def test_a_margin_needs_a_target(thorax):
    phases, organs = [thorax.ct(0)] * 2, Volume.from_image(thorax.organs())
    for options, message in (
        ({"margin_mm": 5}, "need structures"),
        ({"margin_mm": 5, "structures": organs}, "say which are the targets"),
        ({"targets": ["GTV"], "structures": organs}, "No structure is named"),
        ({"margin_mm": [5, 5], "structures": organs}, "1 number, 3"),
    ):
        with pytest.raises(lungreg.InputError, match=message):
            lungreg.track(phases, **options)
