"""A course from DICOM: dates, online registrations and recalculated doses; and its export, read by other programs."""

import shutil

import numpy as np
import pytest
import SimpleITK as sitk

import lungreg
from dicom_samples import run_plastimatch
from lungreg.core.volume import Volume
from lungreg.course import scans
from lungreg.io.dicom.catalogue import select_series
from lungreg.io.dicom.registration_export import write_rigid_registration
from referees import list_dciodvfy_errors, read_plastimatch_masks
from support import get_array


@pytest.fixture(scope="module")
def clinic(tmp_path_factory):
    directory = tmp_path_factory.mktemp("course") / "clinic"
    lungreg.simulate_sample("course", spacing_mm=6).save(directory)
    return directory


@pytest.fixture(scope="module")
def planning(clinic):
    return Volume.from_image(lungreg.read_image(clinic / "plan/ct"))


def test_a_whole_export_gives_its_cbcts_by_date_with_their_registrations(clinic, planning):
    listed = scans.attach_registrations(scans.list_scans(clinic, planning.provenance), None, planning)
    ordered = scans.sort_scans(listed[::-1])
    assert [scan.acquired.day for scan in ordered] == [13, 20, 27, 3]
    assert ordered[1].pose[:3, 3] - ordered[0].pose[:3, 3] == pytest.approx((-7, 3, -8), abs=1e-4)


def test_two_different_registrations_of_a_scan_are_refused_until_one_is_given(clinic, planning, tmp_path):
    week = shutil.copytree(clinic / "cbct/week_1", tmp_path / "week")
    series = {"fixed": select_series(clinic / "plan/ct", ("image",)), "moving": select_series(week, ("image",))}
    write_rigid_registration(np.eye(4), week / "review.dcm", **series)
    listed = scans.list_scans(week, planning.provenance)
    with pytest.raises(lungreg.InputError, match="2 different registrations"):
        scans.attach_registrations(listed, None, planning)
    assert scans.attach_registrations(listed, week / "review.dcm", planning)[0].pose == pytest.approx(np.eye(4))
    with pytest.raises(lungreg.InputError, match="no rigid registration"):
        scans.attach_registrations(listed, clinic / "cbct/week_2/registration.dcm", planning)


def test_a_recalculated_dose_finds_its_scan_by_frame_of_reference(clinic, planning, tmp_path):
    week = clinic / "cbct/week_3"
    dose = Volume.from_image(lungreg.read_image(week))
    lungreg.write_dicom_dose(dose.with_values(np.full(dose.grid.shape, 2.75)), tmp_path / "dose.dcm", reference=week)
    listed = scans.sort_scans(scans.list_scans(clinic / "cbct", planning.provenance))
    attached = scans.attach_recalculated_doses(listed, tmp_path)
    assert [scan.recalculated_dose is not None for scan in attached] == [False, False, True, False]


@pytest.mark.outside_program
def test_other_programs_read_the_export_and_plastimatch_warps_the_same_dose(clinic, tmp_path):
    week, plan = clinic / "cbct/week_2", clinic / "plan"
    options = {"dose": plan / "rtdose.dcm", "structures": plan / "rtstruct.dcm", "fractions": 20}
    course = lungreg.accumulate_dose(plan / "ct", [week], **options, dicom=True, identifiers=True)
    assert course.scan_table().column("date") == ["2020-01-20"]
    course.save(output := tmp_path / "course")
    for file in (output / "accumulated_dose.dcm", output / "structures_01.dcm", week / "registration.dcm"):
        assert list_dciodvfy_errors(file) == []
    gtv = read_plastimatch_masks(output / "structures_01.dcm", week, tmp_path / "masks")["GTV"]
    assert get_array(gtv).sum() * 6**3 / 1000 == pytest.approx(course.scans[0].structures["GTV"].volume_ml, rel=0.1)

    planned = lungreg.read_dose(plan / "rtdose.dcm").to_image()
    to_room = sitk.CompositeTransform(
        [lungreg.read_transform(week / "registration.dcm").GetInverse(), lungreg.register(plan / "ct", week).transform]
    )
    geometry = planned.GetSize(), planned.GetOrigin(), planned.GetSpacing(), planned.GetDirection()
    sitk.WriteImage(sitk.TransformToDisplacementField(to_room, sitk.sitkVectorFloat32, *geometry), tmp_path / "vf.mha")
    sitk.WriteImage(sitk.Cast(planned, sitk.sitkFloat32), tmp_path / "planned.mha")
    run_plastimatch("warp", input=tmp_path / "planned.mha", xf=tmp_path / "vf.mha", output_img=tmp_path / "warped.mha")
    (tmp_path / "dose").mkdir()
    shutil.copy(output / "accumulated_dose.dcm", tmp_path / "dose")
    run_plastimatch("convert", input=tmp_path / "dose", output_dose_img=tmp_path / "accumulated.mha")
    expected, accumulated = (get_array(sitk.ReadImage(tmp_path / f"{name}.mha")) for name in ("warped", "accumulated"))
    interior = (slice(2, -2),) * 3
    assert np.abs(accumulated - expected)[interior].max() < 0.05 < 5 < np.abs(get_array(planned) - expected).max()
