"""Plastimatch is the outside reader. It writes registration objects but cannot read them, so ours
is compared with the one that it writes for the same transform."""

import os
from types import SimpleNamespace

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

from dicom_samples import (
    FRAME_UID,
    STUDY_UID,
    assert_images_equal,
    make_dataset,
    make_random_image,
    run_plastimatch,
    write_dose,
    write_slices,
)
from lungreg import InputError, read_image, write_dicom_dose, write_dicom_registration
from lungreg.core.grid import Grid, build_affine
from lungreg.core.volume import Volume
from lungreg.numerics.mapping import Mapping, build_field_grid
from referees import list_dciodvfy_errors
from support import DIRECTIONS, get_array, make_image_like, transform_test_points

ROTATION = build_affine(DIRECTIONS["oblique"] * 1.1, (4, -7, 2))
QUANTIZATION_ERROR_GY = 5.5e-4  # of 70 Gy in 16 bits


def make_dose(direction="plain"):
    image = make_random_image(direction, seed=3, low=0, high=70000)
    return make_image_like(image, (get_array(image) / 1000).astype(np.float32))


@pytest.fixture
def ct(tmp_path):
    write_slices(tmp_path / "ct", make_random_image())
    return tmp_path / "ct"


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_a_dose_reads_back(tmp_path, ct, direction):
    write_dicom_dose(make_dose(direction), tmp_path / "rd.dcm", reference=ct)
    assert_images_equal(read_image(tmp_path / "rd.dcm"), make_dose(direction), QUANTIZATION_ERROR_GY)
    stored = sitk.ReadImage(tmp_path / "rd.dcm")  # ITK places a dose, but does not scale it
    assert Grid.from_image(stored).matches(Grid.from_image(read_image(tmp_path / "rd.dcm")))


@pytest.mark.parametrize("direction", ["plain", "flipped", "left-handed", "coronal"])
@pytest.mark.outside_program
def test_plastimatch_reads_the_dose(tmp_path, ct, direction):
    write_dicom_dose(make_dose(direction), tmp_path / "out/rd.dcm", reference=ct)
    run_plastimatch("convert", input=tmp_path / "out", output_dose_img=tmp_path / "dose.mha")
    assert_images_equal(sitk.ReadImage(tmp_path / "dose.mha"), make_dose(direction), QUANTIZATION_ERROR_GY)


def test_a_dose_joins_the_patient_study_and_frame_but_not_the_plan(tmp_path, ct):
    write_slices(ct, make_random_image(seed=1))  # another phase
    plan = make_dataset(ReferencedSOPClassUID=pydicom.uid.RTPlanStorage, ReferencedSOPInstanceUID="2.25.5")
    source = write_dose(tmp_path / "planned", make_random_image(low=0), ReferencedRTPlanSequence=[plan])
    write_dicom_dose(make_dose(), tmp_path / "rd.dcm", reference=ct, sources=[source, source])
    dose = pydicom.dcmread(tmp_path / "rd.dcm")
    assert (dose.PatientName, dose.PatientID) == ("Fantôme^Thorax", "P0042")
    assert (dose.StudyInstanceUID, dose.FrameOfReferenceUID) == (STUDY_UID, FRAME_UID)
    assert plan not in dose.ReferencedRTPlanSequence


def test_an_invalid_dose_is_not_written(tmp_path, ct):
    far, path = make_dose(), tmp_path / "rd.dcm"
    far.SetOrigin((500, 0, 0))
    for image, message in ((make_dose() - 1, "negative"), (make_dose() * np.nan, "missing"), (far, "outside")):
        with pytest.raises(InputError, match=message):
            write_dicom_dose(image, path, reference=ct)
    sitk.WriteImage(make_random_image(), ct / "ct.nrrd")
    with pytest.raises(InputError, match="no DICOM images"):
        write_dicom_dose(make_dose(), path, reference=ct / "ct.nrrd")
    assert os.listdir(tmp_path) == ["ct"]
    path.write_text("mine")
    with pytest.raises(InputError, match="exists already"):
        write_dicom_dose(make_dose(), path, reference=ct)
    write_dicom_dose(make_dose() * 0, path, reference=ct, overwrite=True)
    assert not get_array(read_image(path)).any()


def export_registration(tmp_path, direction="plain", deformed=True, **linear):
    fixed, moving = make_random_image(direction), make_random_image(seed=1, shape=(5, 7, 8))
    write_slices(tmp_path / "fixed", fixed)
    write_slices(tmp_path / "moving", moving, FrameOfReferenceUID="2.25.3", StudyInstanceUID="2.25.4")
    grid = build_field_grid(Grid.from_image(fixed).transform(linear.get("before", np.eye(4))), 3.0)
    field = Volume(np.sin(grid.get_points()[..., ::-1] / 25).astype(np.float32) * (2, -3, 4), grid)
    result = SimpleNamespace(
        mapping=Mapping(field if deformed else None, **linear),
        fixed_grid=Grid.from_image(fixed),
        moving_grid=Grid.from_image(moving),
    )
    scans = {role: tmp_path / role for role in ("fixed", "moving")}
    write_dicom_registration(result, tmp_path / "reg.dcm", **scans)
    return result, pydicom.dcmread(tmp_path / "reg.dcm")


def read_vector_field(dataset):
    """As part 3 of the standard, section C.20.3, defines it when the matrices do nothing."""
    deformed = dataset.DeformableRegistrationSequence[-1]
    for stage in ("Pre", "Post"):
        (matrix,) = getattr(deformed, f"{stage}DeformationMatrixRegistrationSequence")
        assert list(matrix.FrameOfReferenceTransformationMatrix) == np.eye(4).ravel().tolist()
    (grid,) = deformed.DeformableRegistrationGridSequence
    vectors = np.frombuffer(grid.VectorGridData, "<f4").reshape(*grid.GridDimensions[::-1], 3)
    field = sitk.GetImageFromArray(vectors.astype(float), isVector=True)
    row, column = np.reshape(grid.ImageOrientationPatient, (2, 3)).astype(float)
    field.SetDirection(np.column_stack([row, column, np.cross(row, column)]).ravel().tolist())
    field.SetOrigin(list(map(float, grid.ImagePositionPatient)))
    field.SetSpacing(list(grid.GridResolution))
    return field


@pytest.mark.parametrize(
    ("direction", "parts", "tolerance"),
    [
        *[(direction, {}, 1e-4) for direction in DIRECTIONS],
        ("left-handed", {"after": ROTATION}, 1e-4),
        ("plain", {"after": ROTATION, "deformed": False}, 1e-4),
        ("plain", {"before": ROTATION}, 0.02),
    ],
)
def test_the_exported_registration_maps_fixed_to_moving(tmp_path, direction, parts, tolerance):
    result, dataset = export_registration(tmp_path, direction, **parts)
    points = result.fixed_grid.get_points().reshape(-1, 3)
    np.testing.assert_allclose(
        transform_test_points(sitk.DisplacementFieldTransform(read_vector_field(dataset)), points),
        transform_test_points(result.mapping.to_transform(), points),
        atol=tolerance,
    )


@pytest.mark.outside_program
def test_plastimatch_writes_the_same_object_for_the_same_field(tmp_path):
    result, our_object = export_registration(tmp_path)
    field = result.mapping.field
    sitk.WriteImage(field.with_values(field.array.astype(np.float32)).to_image(), tmp_path / "vf.mha")
    scans = {f"{role}_rcs": tmp_path / role for role in ("fixed", "moving")}
    run_plastimatch("xf-convert", input=tmp_path / "vf.mha", output_dicom=tmp_path / "theirs", **scans)
    (plastimatch_object,) = map(pydicom.dcmread, (tmp_path / "theirs").rglob("*.dcm"))
    for keyword in ("SOPClassUID", "Modality", "FrameOfReferenceUID", "StudyInstanceUID"):
        assert our_object[keyword].value == plastimatch_object[keyword].value
    sources = [d.DeformableRegistrationSequence[-1].SourceFrameOfReferenceUID for d in (our_object, plastimatch_object)]
    assert sources == ["2.25.3"] * 2
    assert Grid.from_image(read_vector_field(our_object)).matches(
        Grid.from_image(read_vector_field(plastimatch_object))
    )
    np.testing.assert_allclose(
        get_array(read_vector_field(our_object)), get_array(read_vector_field(plastimatch_object)), atol=1e-5
    )


def test_the_object_names_its_images_and_refuses_others(tmp_path):
    result, dataset = export_registration(tmp_path)
    (other,) = dataset.StudiesContainingOtherReferencedInstancesSequence
    assert other.StudyInstanceUID == "2.25.4"
    for role, item, study in zip(
        ("fixed", "moving"), dataset.DeformableRegistrationSequence, (dataset, other), strict=True
    ):
        uids = {pydicom.dcmread(file).SOPInstanceUID for file in (tmp_path / role).iterdir()}
        (series,) = study.ReferencedSeriesSequence
        for images in (item.ReferencedImageSequence, series.ReferencedInstanceSequence):
            assert {image.ReferencedSOPInstanceUID for image in images} == uids
    with pytest.raises(InputError, match="does not lie where the registration's fixed image"):
        write_dicom_registration(result, tmp_path / "swapped.dcm", fixed=tmp_path / "moving", moving=tmp_path / "fixed")


@pytest.mark.outside_program
def test_dciodvfy_finds_no_error(tmp_path, ct):
    plan = make_dataset(ReferencedSOPClassUID=pydicom.uid.RTPlanStorage, ReferencedSOPInstanceUID="2.25.5")
    source = write_dose(tmp_path / "planned", make_random_image(low=0), ReferencedRTPlanSequence=[plan])
    write_dicom_dose(make_dose(), tmp_path / "of a plan.dcm", reference=ct, sources=[source])
    write_dicom_dose(make_dose(), tmp_path / "of no plan.dcm", reference=ct)
    export_registration(tmp_path)
    for name in ("of a plan", "of no plan", "reg"):
        assert list_dciodvfy_errors(tmp_path / f"{name}.dcm") == []
