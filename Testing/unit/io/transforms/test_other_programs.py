"""Transforms of elastix, ANTs and DICOM systems. transformix and Plastimatch are the referees."""

import re
import shutil
import subprocess

import numpy as np
import pytest
import SimpleITK as sitk

from dicom_samples import (
    FRAME_UID,
    format_decimal_strings,
    make_dataset,
    make_random_image,
    run_plastimatch,
    write_slices,
    write_test_dicom,
)
from lungreg import InputError, read_image
from lungreg.core.grid import Grid, apply_matrix, build_affine
from lungreg.core.volume import Volume
from lungreg.io.inputs import load_transform
from support import DIRECTIONS, transform_test_points

POINTS = np.random.default_rng(0).uniform(-25, 25, (40, 3))
ROTATION = build_affine(DIRECTIONS["oblique"], (4, -7, 2))
SCALING = build_affine(np.diag([1.1, 0.9, 1.05]), (-3, 1, 6))
FIELD_GRID = Grid.from_centre((30, 28, 26), DIRECTIONS["oblique"] * (4, 5, 6), (0, 0, 0))
OTHER_FRAME_UID = "2.25.3"


def compute_linear_displacements(points):
    """Linear, so that interpolation adds no error."""
    return points @ [[0.02, 0.05, 0], [-0.03, 0, 0.04], [0.01, -0.02, 0.06]] + (1, -2, 3)


def make_field_image():
    return Volume(compute_linear_displacements(FIELD_GRID.get_points()), FIELD_GRID).to_image()


def write_parameter_file(path, kind, parameters, initial="NoInitialTransform", **extra_entries):
    entries = {
        "Transform": kind,
        "NumberOfParameters": len(parameters),
        "TransformParameters": parameters,
        "InitialTransformParametersFileName": str(initial),
        "HowToCombineTransforms": "Compose",
        "FixedImageDimension": 3,
        "MovingImageDimension": 3,
        "Size": [8, 8, 8],
        "Index": [0, 0, 0],
        "Spacing": [1, 1, 1],
        "Origin": [0, 0, 0],
        "Direction": np.eye(3),
        "UseDirectionCosines": "true",
    } | extra_entries
    words = {
        key: f'"{value}"' if isinstance(value, str) else " ".join(map(str, np.ravel(value)))
        for key, value in entries.items()
    }
    path.parent.mkdir(exist_ok=True)
    path.write_text("// written by hand\n" + "".join(f"({k} {v})\n" for k, v in words.items()))
    return path


def run_transformix(file, directory):
    np.savetxt(directory / "points.txt", POINTS, header=f"point\n{len(POINTS)}", comments="")
    words = ["transformix", "-def", directory / "points.txt", "-tp", file, "-out", directory]
    subprocess.run(words, check=True, capture_output=True)
    output_points = re.findall(r"OutputPoint = \[(.*?)\]", (directory / "outputpoints.txt").read_text())
    return np.array([line.split() for line in output_points], float)


CENTRE_PARAMETERS = {"CenterOfRotationPoint": [5, -8, 12]}
SPLINE = {
    "GridSize": [9, 8, 7],
    "GridIndex": [0, 0, 0],
    "GridSpacing": [22, 26, 31],
    "GridOrigin": DIRECTIONS["oblique"] @ [-88, -91, -93],
    "GridDirection": DIRECTIONS["oblique"].T,
}
WEIGHTS = np.random.default_rng(1).normal(0, 4, 3 * 9 * 8 * 7)
STAGES = {
    "shift": ("TranslationTransform", [1, 2, 3], {}),
    "rigid": ("EulerTransform", [0.2, -0.3, 0.4, 1, 2, 3], CENTRE_PARAMETERS),
    "rigid zyx": ("EulerTransform", [0.2, -0.3, 0.4, 1, 2, 3], CENTRE_PARAMETERS | {"ComputeZYX": "true"}),
    "cubic": ("BSplineTransform", WEIGHTS, SPLINE | {"BSplineTransformSplineOrder": 3}),
    "linear": ("BSplineTransform", WEIGHTS, SPLINE | {"BSplineTransformSplineOrder": 1}),
    "recursive": ("RecursiveBSplineTransform", WEIGHTS, SPLINE),
}


def write_two_stage_transform(directory, stage):
    first = [*ROTATION[:3, :3].ravel() * 1.05, 4, -7, 2]
    first = write_parameter_file(directory / "TransformParameters.0.txt", "AffineTransform", first, **CENTRE_PARAMETERS)
    kind, parameters, extra_entries = STAGES[stage]
    return write_parameter_file(directory / "TransformParameters.1.txt", kind, parameters, first, **extra_entries)


@pytest.mark.outside_program
@pytest.mark.parametrize("stage", STAGES)
def test_elastix_stages_move_points_as_transformix_does(tmp_path, stage):
    file = write_two_stage_transform(tmp_path / "run", stage)
    transformix_points = run_transformix(file, tmp_path)
    np.testing.assert_allclose(transform_test_points(load_transform(file), POINTS), transformix_points, atol=1e-4)
    elsewhere = shutil.move(tmp_path / "run", tmp_path / "from a colleague")
    np.testing.assert_allclose(transform_test_points(load_transform(elsewhere), POINTS), transformix_points, atol=1e-4)


def test_an_elastix_similarity_rotates_and_scales_about_its_centre(tmp_path):
    parameters = [0, 0, np.sin(np.pi / 4), 1, 2, 3, 2]
    file = write_parameter_file(tmp_path / "t.txt", "SimilarityTransform", parameters, **CENTRE_PARAMETERS)
    assert load_transform(file).TransformPoint((6, -8, 12)) == pytest.approx((6, -4, 15))


def test_unsupported_or_incomplete_elastix_files_are_refused(tmp_path):
    def shift(name="t.txt", **extra_entries):
        return write_parameter_file(tmp_path / name, "TranslationTransform", [1, 2, 3], **extra_entries)

    shift("first.txt")
    for changes, message in (
        ({"initial": r"C:\runs\TransformParameters.0.txt"}, "which is missing"),
        ({"initial": "first.txt", "HowToCombineTransforms": "Add"}, "adds its stages"),
        ({"UseDirectionCosines": "false"}, "ignores the images' orientation"),
        ({"Transform": "SplineKernelTransform"}, "holds a SplineKernelTransform"),
        ({"Transform": "EulerTransform", **CENTRE_PARAMETERS}, "not a whole elastix transform"),
    ):
        with pytest.raises(InputError, match=message):
            load_transform(shift(**changes))
    shift("first.txt", initial="t.txt")
    with pytest.raises(InputError, match="its own initial transform"):
        load_transform(shift(initial="first.txt"))


def test_an_ants_warp_is_composed_with_its_affine_stage(tmp_path):
    linear = sitk.AffineTransform(ROTATION[:3, :3].ravel().tolist(), ROTATION[:3, 3].tolist())
    sitk.WriteTransform(linear, tmp_path / "case10GenericAffine.mat")
    for name in ("case11Warp.nii.gz", "case11InverseWarp.nii.gz"):
        sitk.WriteImage(make_field_image(), tmp_path / name)
    forward = apply_matrix(ROTATION, POINTS + compute_linear_displacements(POINTS))
    for path in (tmp_path / "case11Warp.nii.gz", tmp_path / "case1", tmp_path):
        np.testing.assert_allclose(transform_test_points(load_transform(path), POINTS), forward, atol=1e-3)
    undone = apply_matrix(np.linalg.inv(ROTATION), POINTS)
    back = load_transform(tmp_path / "case11InverseWarp.nii.gz")
    np.testing.assert_allclose(
        transform_test_points(back, POINTS), undone + compute_linear_displacements(undone), atol=1e-3
    )
    shutil.copy(tmp_path / "case11Warp.nii.gz", tmp_path / "case21Warp.nii.gz")
    with pytest.raises(InputError, match="several results"):
        load_transform(tmp_path)
    with pytest.raises(InputError, match=r"put case20GenericAffine\.mat beside it"):
        load_transform(tmp_path / "case21Warp.nii.gz")


def make_matrix_item(values):
    return make_dataset(FrameOfReferenceTransformationMatrix=[f"{v:.10f}" for v in values.ravel()])


def make_rigid_item(frame, *matrices):
    steps = make_dataset(MatrixSequence=[make_matrix_item(each) for each in matrices])
    return make_dataset(FrameOfReferenceUID=frame, MatrixRegistrationSequence=[steps])


def write_registration_file(path, **sequence):
    return write_test_dicom(path, "CT", Modality="REG", SOPClassUID="1.2.840.10008.5.1.4.1.1.66.1", **sequence)


@pytest.fixture
def scans(tmp_path):
    frames = {"home": FRAME_UID, "other": OTHER_FRAME_UID, "third": "2.25.7"}
    for name, frame in frames.items():
        write_slices(tmp_path / name, make_random_image(), FrameOfReferenceUID=frame)
    return [read_image(tmp_path / name).provenance for name in frames]


def test_a_rigid_object_serves_any_two_of_its_scans_either_way(tmp_path, scans):
    registered, other, third = scans
    items = [make_rigid_item(OTHER_FRAME_UID, ROTATION, SCALING), make_rigid_item(FRAME_UID, np.eye(4))]
    file, to_home = (write_registration_file(tmp_path / "two.dcm", RegistrationSequence=items), SCALING @ ROTATION)
    several = [*items, make_rigid_item(third.frame, SCALING)]
    several = write_registration_file(tmp_path / "three.dcm", RegistrationSequence=several)
    for transform, expected in (
        (load_transform(file), np.linalg.inv(to_home)),
        (load_transform(file, registered, other), np.linalg.inv(to_home)),
        (load_transform(file, other, registered), to_home),
        (load_transform(several, other, third), ROTATION),
    ):
        np.testing.assert_allclose(transform_test_points(transform, POINTS), apply_matrix(expected, POINTS), atol=1e-5)
    with pytest.raises(InputError, match="registers 3 scans"):
        load_transform(several)
    with pytest.raises(InputError, match="does not register the moving scan's frame"):
        load_transform(file, registered, third)
    with pytest.raises(InputError, match="give a DICOM registration"):
        load_transform(tmp_path / "home")


def test_a_deformable_object_applies_its_matrices_as_the_standard_says(tmp_path, scans):
    vectors = compute_linear_displacements(FIELD_GRID.get_points()).astype("<f4")
    vectors[0] = vectors[3, 0, 0] = np.nan  # undefined
    grid = make_dataset(
        ImagePositionPatient=format_decimal_strings(FIELD_GRID.origin),
        ImageOrientationPatient=format_decimal_strings(FIELD_GRID.direction.T[:2]),
        GridDimensions=list(FIELD_GRID.size),
        GridResolution=FIELD_GRID.spacing.tolist(),
        VectorGridData=vectors.tobytes(),
    )
    deformed = make_dataset(
        SourceFrameOfReferenceUID=OTHER_FRAME_UID,
        PreDeformationMatrixRegistrationSequence=[make_matrix_item(ROTATION)],
        PostDeformationMatrixRegistrationSequence=[make_matrix_item(SCALING)],
        DeformableRegistrationGridSequence=[grid],
    )
    file = write_registration_file(tmp_path / "reg.dcm", DeformableRegistrationSequence=[deformed])
    expected = apply_matrix(SCALING, apply_matrix(ROTATION, POINTS) + compute_linear_displacements(POINTS))
    np.testing.assert_allclose(transform_test_points(load_transform(file, *scans[:2]), POINTS), expected, atol=1e-3)
    with pytest.raises(InputError, match="swap the two"):
        load_transform(file, scans[1], scans[0])


@pytest.mark.outside_program
@pytest.mark.parametrize("name", ["rigid.tfm", "field.mha"])
def test_objects_that_plastimatch_writes_give_its_transform_back(tmp_path, scans, name):
    if name == "rigid.tfm":
        expected_transform = sitk.AffineTransform(ROTATION[:3, :3].ravel().tolist(), ROTATION[:3, 3].tolist())
        sitk.WriteTransform(expected_transform, tmp_path / name)
    else:
        sitk.WriteImage(sitk.Cast(make_field_image(), sitk.sitkVectorFloat32), tmp_path / name)
        expected_transform = sitk.DisplacementFieldTransform(make_field_image())
    directories = {"fixed_rcs": tmp_path / "home", "moving_rcs": tmp_path / "other"}
    run_plastimatch("xf-convert", input=tmp_path / name, output_dicom=tmp_path / "theirs", **directories)
    transform = load_transform(tmp_path / "theirs", *scans[:2])
    np.testing.assert_allclose(
        transform_test_points(transform, POINTS), transform_test_points(expected_transform, POINTS), atol=0.01
    )
