"""Contours and doses go with the scan that they name, and with no other."""

import json
import re
from contextlib import nullcontext

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

import lungreg
from dicom_samples import make_dataset, make_square_contours, write_dose, write_slices, write_structure_set
from dose_samples import write_plan_dose
from lungreg.cli.main import main
from lungreg.core.consistency import check_consistency
from lungreg.core.provenance import Provenance
from support import get_array, make_image_like, read_csv

EXHALE_FRACTIONS_BY_PERCENT = {0: 0.0, 40: 1.0, 80: 0.4}
OTHER_PATIENT_TAGS = {"PatientID": "P0007", "FrameOfReferenceUID": "2.25.99"}
CENTRE = np.array([-70.0, 20.0, -40.0])


@pytest.fixture(scope="module")
def chest():
    return lungreg.Thorax(spacing_mm=6)


@pytest.fixture(scope="module")
def clinic(tmp_path_factory, chest):
    """A 4D CT, and a cube drawn on its 40% phase."""
    directory, slices = tmp_path_factory.mktemp("clinic"), {}
    for percent, phase in EXHALE_FRACTIONS_BY_PERCENT.items():
        tags = {"NominalPercentageOfRespiratoryPhase": percent, "SeriesInstanceUID": f"2.25.1{percent}"}
        slices[percent] = write_slices(directory / "4dct", chest.ct(phase), **tags)
    write_cube_rtstruct(directory / "rs.dcm", chest, "2.25.140")
    return directory


def write_cube_rtstruct(path, chest, series, frame=None, **tags):
    heights = chest.grid.get_points()[:, 0, 0, 2]
    contours = make_square_contours(15, heights[np.abs(heights - CENTRE[2]) < 15], CENTRE[:2])
    study = make_dataset(RTReferencedSeriesSequence=[make_dataset(SeriesInstanceUID=series)])
    frames = [make_dataset(RTReferencedStudySequence=[study])]
    write_structure_set(path, {"GTV": contours}, ReferencedFrameOfReferenceSequence=frames, **tags)
    if frame:
        dataset = pydicom.dcmread(path)
        dataset.StructureSetROISequence[0].ReferencedFrameOfReferenceUID = frame
        dataset.save_as(path)
    return path


def make_uniform_dose(chest, gray):
    image = sitk.ConstantPad(chest.ct(0), (8,) * 3, (8,) * 3)
    return make_image_like(image, np.full(get_array(image).shape, gray, np.float32))


def write_beam_dose(path, chest, gray, number, plan="2.25.50", **tags):
    group = make_dataset(
        ReferencedFractionGroupNumber=1, ReferencedBeamSequence=[make_dataset(ReferencedBeamNumber=number)]
    )
    plan_reference = make_dataset(
        ReferencedSOPClassUID=pydicom.uid.RTPlanStorage,
        ReferencedSOPInstanceUID=plan,
        ReferencedFractionGroupSequence=[group],
    )
    default_tags = {"DoseSummationType": "BEAM", "ReferencedRTPlanSequence": [plan_reference]}
    return write_dose(path, make_uniform_dose(chest, 1000 * gray), **default_tags | tags)


def compute_centroid(structure):
    return structure.mask.grid.get_points(structure.mask.array).mean(axis=0)


@pytest.fixture(scope="module")
def tracked(clinic):
    return lungreg.track(clinic / "4dct", structures=clinic / "rs.dcm")


def test_the_phase_that_the_contours_name_is_the_reference(tracked, clinic, chest):
    assert tracked.names[tracked.reference] == "40%"
    assert tracked.quality.ok, tracked.quality
    drawn = compute_centroid(lungreg.read_structures(clinic / "rs.dcm")["GTV"])
    inhaled, exhaled = (compute_centroid(tracked.structures[i]["GTV"]) for i in (0, 1))
    assert np.linalg.norm(exhaled - drawn) < 3
    assert np.linalg.norm(chest.move(inhaled[None], 1) - exhaled) < 3
    assert np.linalg.norm(inhaled - exhaled) > 10


def test_another_reference_is_refused_and_a_name_chooses_one(clinic, tmp_path, capsys):
    argv = ["track", str(clinic / "4dct"), "--structures", str(clinic / "rs.dcm"), "-q"]
    argv += ["-o", str(tmp_path), "--no-mid-position", "--reference"]
    assert main([*argv, "0"]) == 2
    assert "refer to 40%, not to 0%" in capsys.readouterr().err
    assert main([*argv, "40%"]) == 0
    assert ["Reference", "40%"] in read_csv(tmp_path / "summary.csv")
    for file in ("run.json", "report.html"):
        assert "P0042" not in (tmp_path / file).read_text("utf-8")
        assert "2.25.1" not in (tmp_path / file).read_text("utf-8")


def test_contours_that_reference_another_series_give_a_warning(tracked, chest, tmp_path):
    (gtv,) = tracked.carry(write_cube_rtstruct(tmp_path / "rs.dcm", chest, "2.25.777"))[0]
    assert gtv.quality.verdict == "check"
    assert gtv.quality.codes == ("reference_to_other_scan",)


def test_files_of_another_patient_are_refused_before_the_computation(tracked, clinic, chest, tmp_path):
    contours = write_cube_rtstruct(tmp_path / "rs.dcm", chest, "2.25.777", "2.25.99", PatientID="P0007")
    dose = write_dose(tmp_path / "rd.dcm", make_uniform_dose(chest, 2000), **OTHER_PATIENT_TAGS)
    write_slices(tmp_path / "ct", chest.ct(0), **OTHER_PATIENT_TAGS)
    series, phase = clinic / "4dct", lungreg.read_phases(clinic / "4dct").paths[0]
    no_progress = {"progress": lambda *_: pytest.fail("The work has begun.")}
    for call in (
        lambda: lungreg.track(series, structures=contours, **no_progress),
        lambda: lungreg.track(series, dose=dose, **no_progress),
        lambda: lungreg.track([phase, tmp_path / "ct"], **no_progress),
        lambda: lungreg.register(phase, tmp_path / "ct", **no_progress),
        lambda: lungreg.register(phase, phase, dose=lungreg.read_dose(dose), **no_progress),
        lambda: lungreg.register(phase, phase, fixed_mask=contours, **no_progress),
        lambda: lungreg.fuse(phase, contours, perfusion=phase, **no_progress),
        lambda: lungreg.fuse(phase, perfusion=tmp_path / "ct", **no_progress),
        lambda: lungreg.compare_methods([phase, tmp_path / "ct"], **no_progress),
        lambda: lungreg.evaluate(sitk.Transform(), fixed=phase, fixed_structures=contours),
        lambda: tracked.carry(lungreg.read_structures(contours)),
        lambda: tracked.motion(contours),
        lambda: tracked.sum_dose(dose),
        lambda: tracked[0].warp(dose),
        lambda: lungreg.write_dicom_dose(lungreg.read_dose(dose), tmp_path / "out.dcm", reference=phase),
    ):
        with pytest.raises(lungreg.InputError, match=r"different patient IDs.*allow_mismatch"):
            call()
    allowed = lungreg.register(phase, tmp_path / "ct", allow_mismatch=True)
    assert (allowed.quality.verdict, allowed.quality.codes) == ("check", ("patient_and_frame_mismatch",))


def test_a_batch_refuses_a_frame_of_reference_mismatch(clinic, chest, tmp_path):
    write_dose(tmp_path / "rd.dcm", make_uniform_dose(chest, 2000), FrameOfReferenceUID="2.25.99")
    (tmp_path / "cases.csv").write_text(f"task,phases,dose\ntrack,{clinic / '4dct'},rd.dcm\n")
    (message,) = lungreg.run_batch(tmp_path / "cases.csv", tmp_path / "out").column("Message")
    assert "different frames of reference" in message


@pytest.mark.parametrize(
    ("other", "as_scan", "verdict", "codes"),
    [
        (Provenance(patient="A", frame="1"), False, "good", ()),
        (Provenance(), False, "good", ()),
        (Provenance(patient="B", frame="1"), False, "good", ("patient_id_differs",)),  # anonymised separately
        (Provenance(patient="A", frame="2"), False, "check", ("frame_mismatch",)),
        (Provenance(patient="A", frame="2"), True, "good", ()),  # another day's scan
        (Provenance(patient="B", frame="2"), True, "check", ("patient_and_frame_mismatch",)),
        (Provenance(patient="B", frame=""), False, "check", ("patient_mismatch",)),
    ],
)
def test_patient_ids_and_frames_of_reference_are_compared(other, as_scan, verdict, codes):
    scans = {"the CT": Provenance(patient="A", frame="1")} | ({"the SPECT": other} if as_scan else {})
    attached = [] if as_scan else [("the dose", other, "the CT")]
    quality = check_consistency(scans, attached, allow_mismatch=True)
    assert (quality.verdict, quality.codes) == (verdict, codes)
    with nullcontext() if quality.ok else pytest.raises(lungreg.InputError, match="allow_mismatch"):
        check_consistency(scans, attached)


def test_beams_add_up_and_the_export_keeps_their_kind(clinic, chest, tmp_path):
    for number, gray in ((1, 30), (2, 20), (3, 10)):  # as many beams as phases
        write_beam_dose(tmp_path / f"beams/{number}.dcm", chest, gray, number)
    argv = ["track", str(clinic / "4dct"), "--dose", str(tmp_path / "beams"), "--dicom", "-q"]
    assert main([*argv, "--no-mid-position", "-o", str(tmp_path / "out")]) == 0
    exported = pydicom.dcmread(tmp_path / "out/dose.dcm")
    np.testing.assert_allclose(exported.pixel_array * float(exported.DoseGridScaling), 60, 1e-5)
    (group,) = exported.ReferencedRTPlanSequence[0].ReferencedFractionGroupSequence
    assert exported.DoseSummationType == "BEAM"
    assert [item.ReferencedBeamNumber for item in group.ReferencedBeamSequence] == [1, 2, 3]
    assert json.loads((tmp_path / "out/run.json").read_text())["verdict"] == "good"


def test_beams_computed_on_each_phase_add_up_within_it(tracked, chest, tmp_path):
    doses = [
        write_beam_dose(tmp_path / f"{phase}_{number}.dcm", chest, gray * number, number, f"2.25.5{phase}")
        for phase, gray in enumerate((1, 2, 6))
        for number in (1, 2)
    ]
    np.testing.assert_allclose(get_array(tracked.sum_dose(doses)), (3 + 6 + 18) / 3, 1e-5)
    plan = write_plan_dose(tmp_path / "plan.dcm", 3, plans=["2.25.50"])  # the plan of the first two beams
    for paths, message in (([plan, *doses[:2]], "different kinds"), ([*doses[:2], doses[0]], "more often")):
        with pytest.raises(lungreg.InputError, match=message):
            tracked.sum_dose(paths)


def test_centigray_needs_its_unit(tracked, chest):
    with pytest.raises(lungreg.InputError, match="reaches 6000, too much for Gy"):
        tracked.sum_dose(make_uniform_dose(chest, 6000))
    np.testing.assert_allclose(get_array(tracked.sum_dose(make_uniform_dose(chest, 6000), dose_unit="cGy")), 60, 1e-5)


def test_dose_outside_its_grid_is_nan_and_its_fraction_is_reported(chest):
    dose = make_uniform_dose(chest, 60)
    corner = np.array(dose.TransformPhysicalPointToIndex(CENTRE.tolist())) - 4
    small = sitk.RegionOfInterest(dose, (8, 8, 8), corner.tolist())
    series = lungreg.track([chest.ct(0), chest.ct(1)], dose=small)
    np.testing.assert_allclose(series.dose.array[~np.isnan(series.dose.array)], 60, 1e-5)
    (warning,) = series.quality.select_reasons().findings
    rise = (chest.move(CENTRE[None], 1) - CENTRE)[0, 2]
    assert warning.code == "dose_grid_left"
    assert warning.values["fraction"] == pytest.approx(2 * rise / (48 + rise), abs=0.12)


def test_a_structure_outside_the_image_is_unknown_not_empty(tracked, chest):
    block = sitk.Image((6, 6, 10), sitk.sitkUInt8) + 1
    block.SetSpacing((6, 6, 6))
    masks, top = {}, chest.grid.corners[:, 2].max()
    for name, height in (("Inside", 0), ("Half", top - 27), ("Beyond", top + 300)):
        masks[name] = sitk.Image(block)
        masks[name].SetOrigin((0, 60, height))
    for carried in (tracked.carry(masks)[0], tracked[0].carry(masks)):
        assert carried["Inside"].quality.ok
        (warning,) = carried["Half"].quality.findings
        assert (warning.code, warning.values) == ("structure_truncated", {"fraction": 0.5, "structure": "Half"})
        assert np.isnan(carried["Beyond"].volume_ml)
    assert list(tracked.motion(masks).paths) == ["Inside", "Half"]


def test_a_duplicate_phase_gives_a_warning(chest):
    series = lungreg.track([chest.ct(0), chest.ct(0)])
    (warning,) = series.quality.select_reasons().findings
    assert warning.severity == "check"
    assert re.match("Phase 1: .*same image as phase 0", warning.message)


@pytest.mark.parametrize("stem", ["lowdose_", "Low-Dose ", "segmented_"])
def test_phase_files_are_read_whatever_their_stem(chest, tmp_path, stem):
    for number in (0, 1):
        sitk.WriteImage(chest.ct(number), tmp_path / f"{stem}{number}.nrrd")
    if "ose" in stem:
        sitk.WriteImage(chest.ct(0), tmp_path / "dose.nrrd")
    assert lungreg.read_phases(tmp_path).names == ["phase 0", "phase 1"]
