"""Which items of a DICOM registration apply to two scans, and why an object is refused."""

import numpy as np
import pydicom
import pytest
from pydicom.uid import (
    DeflatedExplicitVRLittleEndian,
    ExplicitVRBigEndian,
    ExplicitVRLittleEndian,
    ImplicitVRLittleEndian,
)

from dicom_samples import (
    FRAME_UID,
    format_decimal_strings,
    make_dataset,
    make_random_image,
    write_slices,
    write_test_dicom,
)
from lungreg import InputError, evaluate
from lungreg.core.grid import Grid, apply_matrix, build_affine
from lungreg.core.provenance import Provenance
from lungreg.io.inputs import load_transform
from support import DIRECTIONS, transform_test_points
from unit.io.transforms.test_other_programs import (
    FIELD_GRID,
    OTHER_FRAME_UID,
    POINTS,
    ROTATION,
    SCALING,
    compute_linear_displacements,
    make_matrix_item,
    make_rigid_item,
    write_registration_file,
)

MIRROR = build_affine(np.diag([1.0, 1, -1]), (0, 0, 60))


def make_grid_item(grid=FIELD_GRID, dtype="<f4", **changes):
    values = {
        "ImagePositionPatient": format_decimal_strings(grid.origin),
        "ImageOrientationPatient": format_decimal_strings(grid.direction.T[:2]),
        "GridDimensions": list(grid.size),
        "GridResolution": grid.spacing.tolist(),
        "VectorGridData": compute_linear_displacements(grid.get_points()).astype(dtype).tobytes(),
    }
    return make_dataset(**values | changes)


def make_deformable_item(frame=OTHER_FRAME_UID, **changes):
    values = {"DeformableRegistrationGridSequence": [make_grid_item()]}
    return make_dataset(SourceFrameOfReferenceUID=frame, **values | changes)


def make_scan(frame, image_uid):
    return Provenance(frame=frame, images=(image_uid,))


def add_image_references(item, scan):
    item.ReferencedImageSequence = [make_dataset(ReferencedSOPInstanceUID=uid) for uid in scan.images]
    return item


def assert_applies_matrix(transform, expected):
    np.testing.assert_allclose(transform_test_points(transform, POINTS), apply_matrix(expected, POINTS), atol=1e-5)


@pytest.mark.parametrize("frame", [FRAME_UID, OTHER_FRAME_UID])
@pytest.mark.parametrize("kind", ["rigid", "rigid with identity", "deformable"])
def test_two_scans_of_one_frame_do_not_take_a_registration_to_another(tmp_path, kind, frame):
    items = [make_rigid_item(OTHER_FRAME_UID, ROTATION), make_rigid_item(FRAME_UID, np.eye(4))]
    sequence = {
        "rigid": {"RegistrationSequence": items[:1]},
        "rigid with identity": {"RegistrationSequence": items},
        "deformable": {"DeformableRegistrationSequence": [make_deformable_item()]},
    }[kind]
    file = write_registration_file(tmp_path / "reg.dcm", **sequence)
    for name in ("fixed", "moving"):
        write_slices(tmp_path / name, make_random_image(), FrameOfReferenceUID=frame)
    with pytest.raises(InputError, match=r"frame of reference that .* share to another"):
        evaluate(file, fixed=tmp_path / "fixed", moving=tmp_path / "moving")


def test_within_one_frame_the_referenced_images_select_the_items(tmp_path):
    first, second, unrelated = (make_scan(OTHER_FRAME_UID, f"2.25.1{index}") for index in range(3))
    items = [
        add_image_references(make_rigid_item(OTHER_FRAME_UID, ROTATION), first),
        add_image_references(make_rigid_item(OTHER_FRAME_UID, SCALING), second),
    ]
    file = write_registration_file(tmp_path / "reg.dcm", RegistrationSequence=items)
    assert_applies_matrix(load_transform(file, first, second), np.linalg.inv(SCALING) @ ROTATION)
    assert_applies_matrix(load_transform(file, second, first), np.linalg.inv(ROTATION) @ SCALING)
    with pytest.raises(InputError, match="refers to other images"):
        load_transform(file, first, unrelated)


def test_a_registration_within_one_frame_that_names_no_images_applies(tmp_path):
    file = write_registration_file(tmp_path / "reg.dcm", RegistrationSequence=[make_rigid_item(FRAME_UID, ROTATION)])
    scans = make_scan(FRAME_UID, "2.25.10"), make_scan(FRAME_UID, "2.25.11")
    assert_applies_matrix(load_transform(file, *scans), np.linalg.inv(ROTATION))


def test_an_item_may_name_images_and_no_frame(tmp_path):
    fixed, moving = make_scan(FRAME_UID, "2.25.10"), make_scan(OTHER_FRAME_UID, "2.25.11")
    items = [
        add_image_references(make_rigid_item("", np.eye(4)), fixed),
        add_image_references(make_rigid_item("", ROTATION), moving),
    ]
    file = write_registration_file(tmp_path / "reg.dcm", RegistrationSequence=items)
    assert_applies_matrix(load_transform(file, moving, fixed), ROTATION)
    assert_applies_matrix(load_transform(file, make_scan(FRAME_UID, "2.25.12"), moving), np.linalg.inv(ROTATION))


def test_the_matrix_of_the_registered_frame_is_applied(tmp_path):
    items = [make_rigid_item(FRAME_UID, ROTATION), make_rigid_item(OTHER_FRAME_UID, np.eye(4))]
    file = write_registration_file(tmp_path / "reg.dcm", RegistrationSequence=items)
    scans = make_scan(FRAME_UID, "2.25.10"), make_scan(OTHER_FRAME_UID, "2.25.11")
    assert_applies_matrix(load_transform(file, *scans), ROTATION)
    assert_applies_matrix(load_transform(file, *scans[::-1]), np.linalg.inv(ROTATION))


def test_two_deformed_scans_are_refused_with_their_cause(tmp_path):
    items = [make_deformable_item(OTHER_FRAME_UID), make_deformable_item("2.25.7")]
    file = write_registration_file(tmp_path / "reg.dcm", DeformableRegistrationSequence=items)
    with pytest.raises(InputError, match="a third scan"):
        load_transform(file, make_scan(OTHER_FRAME_UID, "2.25.10"), make_scan("2.25.7", "2.25.11"))


@pytest.mark.parametrize("direction", ["plain", "flipped", "coronal", "oblique"])
@pytest.mark.parametrize(
    "syntax",
    [ExplicitVRLittleEndian, ImplicitVRLittleEndian, ExplicitVRBigEndian, DeflatedExplicitVRLittleEndian],
    ids=lambda syntax: syntax.name,
)
def test_a_vector_grid_is_read_in_any_transfer_syntax(tmp_path, syntax, direction):
    size = np.random.default_rng(len(direction)).integers(2, 9, 3)
    grid = Grid.from_centre(tuple(size.tolist()), DIRECTIONS[direction] * 120 / (size - 1), (0, 0, 0))
    item = make_deformable_item(
        PreDeformationMatrixRegistrationSequence=[make_matrix_item(ROTATION)],
        DeformableRegistrationGridSequence=[make_grid_item(grid, "<f4" if syntax.is_little_endian else ">f4")],
    )
    template = pydicom.dcmread(write_registration_file(tmp_path / "reg.dcm"))
    dataset = make_dataset(**{element.keyword: element.value for element in template})
    dataset.preamble, dataset.file_meta = template.preamble, template.file_meta
    dataset.DeformableRegistrationSequence = [item]
    dataset.file_meta.TransferSyntaxUID = syntax
    pydicom.dcmwrite(tmp_path / "reg.dcm", dataset)
    expected = apply_matrix(ROTATION, POINTS) + compute_linear_displacements(POINTS)
    np.testing.assert_allclose(transform_test_points(load_transform(tmp_path), POINTS), expected, atol=1e-3)


@pytest.mark.parametrize(
    ("keyword", "items", "message"),
    [
        ("PreDeformationMatrixRegistrationSequence", [make_matrix_item(MIRROR)], "pre-deformation.* mirrors"),
        ("PostDeformationMatrixRegistrationSequence", [make_matrix_item(MIRROR @ ROTATION)], "post-.* mirrors"),
        ("DeformableRegistrationGridSequence", [make_grid_item()] * 2, "2 vector grids"),
        ("DeformableRegistrationGridSequence", [make_grid_item(GridDimensions=[2, 2, 2])], "GridDimensions need 96"),
        ("DeformableRegistrationGridSequence", [make_grid_item(GridResolution=[1.0, 1.0, 0.0])], "GridResolution of 0"),
    ],
)
def test_an_invalid_deformable_item_is_refused_with_its_cause(tmp_path, keyword, items, message):
    sequence = [make_deformable_item(**{keyword: items})]
    with pytest.raises(InputError, match=message):
        load_transform(write_registration_file(tmp_path / "r", DeformableRegistrationSequence=sequence))


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ([make_rigid_item(OTHER_FRAME_UID, ROTATION, MIRROR)], "matrix that mirrors"),
        ([make_rigid_item(OTHER_FRAME_UID)], "Matrix Sequence"),
        ([], "no item in its Registration Sequence"),
    ],
)
def test_an_invalid_rigid_object_is_refused_with_its_cause(tmp_path, items, message):
    with pytest.raises(InputError, match=message):
        load_transform(write_registration_file(tmp_path / "reg.dcm", RegistrationSequence=items))


def test_a_private_registration_is_named_and_yields_to_a_standard_one(tmp_path):
    write_test_dicom(tmp_path / "private.dcm", "CT", Modality="REG", SOPClassUID="1.3.12.2.1107.5.9.1")
    with pytest.raises(InputError, match=r"private SOP class 1\.3\.12.* not supported"):
        load_transform(tmp_path)
    write_registration_file(tmp_path / "reg.dcm", RegistrationSequence=[make_rigid_item(OTHER_FRAME_UID, ROTATION)])
    assert_applies_matrix(load_transform(tmp_path), np.linalg.inv(ROTATION))


def test_a_truncated_registration_beside_a_scan_is_called_truncated(tmp_path):
    write_slices(tmp_path, make_random_image())
    sequence = [make_deformable_item()]
    file = write_registration_file(tmp_path / "reg.dcm", DeformableRegistrationSequence=sequence)
    file.write_bytes(file.read_bytes()[:-1000])
    with pytest.raises(InputError, match=r"reg\.dcm is truncated"):
        load_transform(tmp_path)
