"""The cases of `commission`, checked with other programs, and the scores of transforms with known errors."""

import shutil

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

import lungreg
from dicom_samples import run_plastimatch
from lungreg.core.grid import build_affine
from lungreg.core.volume import Volume
from lungreg.io.dicom.catalogue import select_series
from lungreg.io.dicom.registration_export import write_rigid_registration
from lungreg.numerics.mapping import Mapping
from lungreg.phantom.dicom_export import SimulatedDicomStudy
from referees import list_dciodvfy_errors, read_plastimatch_image
from support import get_array, resample_to_direction


@pytest.fixture(scope="module")
def ct():
    return resample_to_direction(lungreg.Thorax(spacing_mm=5).ct(), "flipped", (5, 5, 6))


@pytest.fixture(scope="module")
def cases(ct):
    return lungreg.commission(ct)


@pytest.fixture(scope="module")
def exported(ct, tmp_path_factory):
    directory = tmp_path_factory.mktemp("commissioning")
    SimulatedDicomStudy("20200106").write_ct(Volume.from_image(ct), "Patient", directory / "ct")
    lungreg.commission(directory / "ct").save(directory / "cases")
    return directory


def add_error(case, error_mm, sigma_mm):
    """The truth with a Gaussian error of `error_mm` along x, at a node in the right lung."""
    field = case.mapping.field
    centre = field.grid.to_physical(field.grid.index((-70, 20, 0)).round())
    weights = np.exp(-((field.grid.get_points() - centre) ** 2).sum(axis=-1, keepdims=True) / (2 * sigma_mm**2))
    return Mapping(field.with_values(np.float32(field.array + weights * (error_mm, 0, 0)))), centre


@pytest.mark.parametrize(
    ("error_mm", "sigma_mm", "codes"),
    [(4.5, 20, set()), (6, 20, {"largest_error"}), (2.5, 1e4, {"mean_error"})],
    ids=["within the limits", "a local error", "a uniform error"],
)
def test_both_limits_decide(ct, cases, error_mm, sigma_mm, codes):
    transform, centre = add_error(cases["breath"], error_mm, sigma_mm)
    result = lungreg.commission(ct, registrations={"breath": transform})
    assert result.scores[0].max_error_mm == pytest.approx(error_mm, abs=0.01)
    assert set(result.quality.codes) == codes | {"cases_missing"}
    assert result.scores[0].passed == (not codes)
    if "largest_error" in codes:
        assert result.quality.findings[0].location_mm == pytest.approx(centre, abs=0.1)


def test_a_field_in_the_opposite_direction_fails_until_that_is_stated(ct, cases, tmp_path):
    shift = cases["translation"].transform.TransformPoint((0, 0, 0))
    sitk.WriteTransform(sitk.TranslationTransform(3, shift).GetInverse(), str(tmp_path / "Translation_v2.tfm"))
    assert {"mean_error", "direction_reversed"} <= set(lungreg.commission(ct, registrations=tmp_path).quality.codes)
    assert lungreg.commission(ct, registrations=tmp_path, fixed="original").scores[0].max_error_mm < 0.02


def test_a_rigid_dicom_registration_is_matched_by_frame_and_gets_the_rigid_limit(exported, cases, tmp_path):
    original, case = (
        select_series(exported / "cases/dicom" / name, ("image",)) for name in ("original", "translation")
    )
    shift = np.array(cases["translation"].transform.TransformPoint((0, 0, 0)))
    write_rigid_registration(
        build_affine(np.eye(3), (0, 0, 2.5) - shift), tmp_path / "RE.1.dcm", fixed=original, moving=case
    )
    shutil.copytree(exported / "cases/truth", tmp_path / "truth")
    result = lungreg.commission(exported / "ct", registrations=tmp_path)
    (score,) = result.scores
    assert (score.case, score.is_deformable, score.passed) == ("translation", False, False)
    assert (score.mean_error_mm, score.max_limit_mm) == pytest.approx((2.5, 2), abs=0.01)
    with pytest.raises(lungreg.InputError, match="does not register a case of this CT"):
        lungreg.commission(lungreg.read_image(exported / "ct")[:, :, 1:], registrations=tmp_path)


def test_the_true_registrations_pass(exported):
    result = lungreg.commission(exported / "cases/dicom/original", registrations=exported / "cases/truth")
    assert result.quality.ok
    assert [score.max_error_mm for score in result.scores] == pytest.approx([0] * 4, abs=0.001)
    assert [score.is_deformable for score in result.scores] == [False, False, True, True]


def test_the_cases_belong_to_a_test_patient_in_separate_frames(exported):
    source = pydicom.dcmread(exported / "ct/ct_0001.dcm")
    headers = [pydicom.dcmread(file) for file in (exported / "cases/dicom").glob("*/ct_0001.dcm")]
    assert len({header.FrameOfReferenceUID for header in (source, *headers)}) == 6
    for keyword in ("PatientID", "PatientName", "StudyInstanceUID", "StudyDate"):
        (value,) = {str(header.get(keyword)) for header in headers}
        assert value != source.get(keyword)


@pytest.mark.outside_program
def test_dciodvfy_accepts_the_images_and_the_true_registrations(exported):
    files = [
        exported / "cases" / name for name in ("truth/rotation.dcm", "truth/breath.dcm", "dicom/local/ct_0001.dcm")
    ]
    assert [list_dciodvfy_errors(file) for file in files] == [[]] * 3


@pytest.mark.outside_program
def test_plastimatch_reproduces_a_case_and_its_export_is_scored(exported, cases, tmp_path):
    deformed, original = exported / "cases/dicom/breath", exported / "cases/dicom/original"
    sitk.WriteImage(cases["breath"].mapping.field.to_image(), field := tmp_path / "field.mha")
    expected = get_array(read_plastimatch_image(deformed, tmp_path / "deformed.mha"))
    run_plastimatch("warp", input=original, xf=field, fixed=tmp_path / "deformed.mha", output_img=tmp_path / "out.mha")
    warped = get_array(sitk.ReadImage(tmp_path / "out.mha"))
    assert np.std((expected - warped)[warped > -200]) == pytest.approx(10, abs=0.5)  # the added noise
    run_plastimatch("xf-convert", input=field, output_dicom=tmp_path / "reg", fixed_rcs=deformed, moving_rcs=original)
    (score,) = lungreg.commission(exported / "ct", registrations=tmp_path / "reg").scores
    assert (score.case, score.max_error_mm) == ("breath", pytest.approx(0, abs=0.01))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"system": "A"}, "describe registrations"),
        ({"registrations": {"exhale": sitk.Transform()}}, "No case is named"),
        ({"registrations": sitk.Transform()}, "names no case"),
        ({"registrations": []}, "empty"),
    ],
)
def test_bad_input_is_refused(ct, options, message):
    with pytest.raises(lungreg.InputError, match=message):
        lungreg.commission(ct, **options)


def test_a_scan_without_lungs_is_refused(ct):
    with pytest.raises(lungreg.InputError, match="chest CT"):
        lungreg.commission(sitk.Maximum(ct, 0))
