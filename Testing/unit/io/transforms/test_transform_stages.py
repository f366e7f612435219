"""ANTs and elastix results of several files: every stage is applied, or the result is refused."""

import shutil
import subprocess

import numpy as np
import pytest
import SimpleITK as sitk

from lungreg import InputError, read_transform
from lungreg.core.grid import Grid
from lungreg.core.volume import Volume
from support import DIRECTIONS, transform_test_points

from .test_other_programs import (
    CENTRE_PARAMETERS,
    POINTS,
    make_field_image,
    run_transformix,
    write_parameter_file,
    write_two_stage_transform,
)

LINEAR_NAMES = ["GenericAffine", "Affine", "Rigid", "Similarity", "Translation"]


def make_affine(rng):
    matrix = np.eye(3) + rng.normal(0, 0.05, (3, 3))
    return sitk.AffineTransform(*(a.ravel().tolist() for a in (matrix, *rng.normal(0, 3, (2, 3)))))


def write_field(path, transform, direction="oblique"):
    """The field of an affine `transform`, which linear interpolation reproduces exactly."""
    grid = Grid.from_centre((5, 6, 4), DIRECTIONS[direction] * (70, 60, 90), (0, 0, 0))
    points = grid.get_points()
    vectors = transform_test_points(transform, points.reshape(-1, 3)).reshape(points.shape) - points
    sitk.WriteImage(Volume(vectors, grid).to_image(), path)


def write_ants_stage(prefix, index, kind, rng):
    """Writes a random stage, with its inverse warp if ANTs would, and returns it."""
    transform = make_affine(rng)
    if kind == "Warp":
        direction = rng.choice(list(DIRECTIONS))
        write_field(f"{prefix}{index}Warp.nii.gz", transform, direction)
        write_field(f"{prefix}{index}InverseWarp.nii.gz", transform.GetInverse(), direction)
    elif kind == "BSpline":
        transform = sitk.BSplineTransform(3)
        transform.SetTransformDomainOrigin((-100, -100, -100))
        transform.SetTransformDomainPhysicalDimensions((200, 210, 220))
        transform.SetParameters(rng.normal(0, 5, transform.GetNumberOfParameters()).tolist())
        sitk.WriteTransform(transform, f"{prefix}{index}BSpline.txt")
    else:
        sitk.WriteTransform(transform, f"{prefix}{index}{kind}.mat")
    return transform


def write_ants_result(directory, kinds, seed=0, prefix="o_"):
    rng = np.random.default_rng(seed)
    return [write_ants_stage(directory / prefix, i, kind, rng) for i, kind in enumerate(kinds)]


def apply_stages(stages):
    points = POINTS
    for stage in reversed(stages):
        points = transform_test_points(stage, points)
    return points


def assert_maps_to(path, expected, points=POINTS):
    np.testing.assert_allclose(transform_test_points(read_transform(path), points), expected, atol=1e-3)


@pytest.mark.parametrize("seed", range(20))
def test_any_ants_result_is_composed_and_any_missing_stage_is_refused(tmp_path, seed):
    rng = np.random.default_rng(seed)
    names = [*LINEAR_NAMES, "Warp", "Warp", "Warp", "BSpline"]
    kinds = ["DerivedInitialMovingTranslation"] * (seed % 2) + [*rng.choice(names, 2 + seed % 3)]
    prefix = ["o_", "case1", "t2 to.t1-"][seed % 3]
    expected = apply_stages(write_ants_result(tmp_path, kinds, seed, prefix))
    last_file = max(tmp_path.iterdir())
    paths = tmp_path, tmp_path / prefix, last_file
    for path in paths:
        assert_maps_to(path, expected)
    if inverse := max(tmp_path.glob("*InverseWarp*"), default=None):
        if "BSpline" in kinds:
            with pytest.raises(InputError, match="lacks the inverse of stage"):
                read_transform(inverse)
        else:
            assert_maps_to(inverse, POINTS, expected)
    index = rng.integers(len(kinds) - 1)
    for file in list(tmp_path.glob(f"{prefix}{index}*")):
        file.unlink()
    for path in paths:
        with pytest.raises(InputError, match=f"Stage {index} .* is missing"):
            read_transform(path)


def test_an_ants_result_may_have_more_than_ten_stages(tmp_path):
    stages = write_ants_result(tmp_path, ["Affine"] * 12)
    assert_maps_to(tmp_path / "o_11Affine.mat", apply_stages(stages))
    assert_maps_to(tmp_path, apply_stages(stages))


def test_a_linear_stage_means_the_stages_up_to_it_and_a_warp_the_whole_result(tmp_path):
    stages = write_ants_result(tmp_path, ["Rigid", "Affine", "Warp", "GenericAffine"])
    assert_maps_to(tmp_path / "o_1Affine.mat", apply_stages(stages[:2]))
    assert_maps_to(tmp_path / "o_2Warp.nii.gz", apply_stages(stages))


def test_a_warp_that_is_missing_in_one_direction_is_refused(tmp_path):
    stages = write_ants_result(tmp_path, ["GenericAffine", "Warp", "Warp"])
    with pytest.raises(InputError, match=r"not the last stage.* give o_2Warp\.nii\.gz"):
        read_transform(tmp_path / "o_1Warp.nii.gz")
    (tmp_path / "o_1InverseWarp.nii.gz").unlink()
    with pytest.raises(InputError, match="lacks the inverse of stage 1"):
        read_transform(tmp_path / "o_2InverseWarp.nii.gz")
    assert_maps_to(tmp_path / "o_2Warp.nii.gz", apply_stages(stages))
    (tmp_path / "o_2Warp.nii.gz").unlink()
    with pytest.raises(InputError, match="lacks the forward warp of stage 2"):
        read_transform(tmp_path)


def test_the_remedy_for_a_missing_initial_transform_gives_the_whole_result(tmp_path):
    stages = write_ants_result(tmp_path, ["Rigid", "Affine", "Warp"])
    (tmp_path / "o_0Rigid.mat").rename(tmp_path / "initial.mat")
    with pytest.raises(InputError, match=r"put o_0GenericAffine\.mat beside it"):
        read_transform(tmp_path)
    (tmp_path / "initial.mat").rename(tmp_path / "o_0GenericAffine.mat")
    assert_maps_to(tmp_path, apply_stages(stages))


def test_a_directory_or_prefix_selects_an_ants_composite(tmp_path):
    stages = write_ants_result(tmp_path, ["DerivedInitialMovingTranslation"])
    composite = sitk.CompositeTransform([*stages, make_affine(np.random.default_rng(5))])
    sitk.WriteTransform(composite, tmp_path / "o_Composite.h5")
    sitk.WriteTransform(composite.GetInverse(), tmp_path / "o_InverseComposite.h5")
    for path in (tmp_path, tmp_path / "o_"):
        assert_maps_to(path, transform_test_points(composite, POINTS))
    (tmp_path / "o_Composite.h5").unlink()
    with pytest.raises(InputError, match="only the inverse"):
        read_transform(tmp_path)
    assert_maps_to(tmp_path / "o_InverseComposite.h5", POINTS, transform_test_points(composite, POINTS))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("o_0Rigid.mat", "several ANTs runs for stage 0"),
        ("o_1Affine.mat", "several ANTs runs for stage 1"),
        ("o_Composite.h5", "several results"),
        ("o_0DerivedInitialFixedTranslation.mat", "--initial-fixed-transform"),
        ("o_2VelocityField.nii.gz", "forward warp of stage 2"),
        ("o_2_NL.xfm", "MINC"),
    ],
)
def test_ants_files_that_change_the_result_are_not_ignored(tmp_path, name, message):
    stages = write_ants_result(tmp_path, ["GenericAffine", "Warp"])
    for unrelated in ("o_Warped.nii.gz", "o_InverseWarped.nii.gz", "._o_1Warp.nii.gz"):
        (tmp_path / unrelated).touch()
    assert_maps_to(tmp_path, apply_stages(stages))
    (tmp_path / name).touch()
    with pytest.raises(InputError, match=message):
        read_transform(tmp_path)


@pytest.mark.parametrize(
    ("affine_name", "warp_name"),
    [
        ("case1Affine.txt", "case1Warp.nii.gz"),
        ("o_00_AffineTransform.mat", "o_01_DisplacementFieldTransform.nii.gz"),
        ("00_o_AffineTransform.mat", "01_o_DisplacementFieldTransform.nii.gz"),
    ],
)
def test_legacy_and_disassembled_ants_results_are_composed(tmp_path, affine_name, warp_name):
    stages = [make_affine(np.random.default_rng(seed)) for seed in (0, 1)]
    sitk.WriteTransform(stages[0], tmp_path / affine_name)
    write_field(tmp_path / warp_name, stages[1])
    for path in (tmp_path, tmp_path / warp_name):
        assert_maps_to(path, apply_stages(stages))


def write_rotation(path, initial="NoInitialTransform", **entries):
    """A quarter turn about the z axis."""
    parameters = [0, 0, np.pi / 2, 0, 0, 0]
    return write_parameter_file(path, "EulerTransform", parameters, initial, CenterOfRotationPoint=[0, 0, 0], **entries)


def write_translation(path, initial="NoInitialTransform", **entries):
    return write_parameter_file(path, "TranslationTransform", [1, 2, 3], initial, **entries)


ROTATED = POINTS[:, [1, 0, 2]] * (-1, 1, 1)
TRANSLATED, BOTH = POINTS + np.array([1, 2, 3]), ROTATED + np.array([1, 2, 3])


@pytest.mark.parametrize("initial", ["", "NoInitialTransform", "0"])
@pytest.mark.parametrize("key", ["InitialTransformParameterFileName", "InitialTransformParametersFileName"])
def test_elastix_maps_that_name_no_initial_file_are_composed_by_index(tmp_path, key, initial):
    first = write_rotation(tmp_path / "TransformParameters.0.txt", "", InitialTransformParameterFileName="")
    last = write_translation(tmp_path / "TransformParameters.1.txt", "", **{key: initial})
    assert_maps_to(first, ROTATED)
    for path in (last, tmp_path):
        assert_maps_to(path, BOTH)
    first.unlink()
    for path in (last, tmp_path):
        with pytest.raises(InputError, match=r"TransformParameters\.0\.txt is missing"):
            read_transform(path)


def test_numbered_elastix_maps_are_refused_only_if_they_resemble_stages(tmp_path):
    first, last = write_translation(tmp_path / "t01.txt"), write_translation(tmp_path / "t02.txt")
    assert_maps_to(last, TRANSLATED)
    write_rotation(first, Size=[9, 9, 9])
    assert_maps_to(last, TRANSLATED)
    write_rotation(first)
    with pytest.raises(InputError, match=r"name the stages TransformParameters\.0\.txt"):
        read_transform(last)
    first.rename(tmp_path / "TransformParameters.0.txt")
    assert_maps_to(last.rename(tmp_path / "TransformParameters.1.txt"), BOTH)


def test_the_current_initial_transform_key_overrides_the_deprecated_one(tmp_path):
    write_rotation(tmp_path / "rigid.txt")
    last = write_translation(tmp_path / "last.txt", InitialTransformParameterFileName="rigid.txt")
    assert_maps_to(last, BOTH)


def test_a_stage_in_itk_format_is_composed_with_earlier_stages(tmp_path):
    first = write_rotation(tmp_path / "TransformParameters.0.txt")
    stage = tmp_path / "TransformParameters.1.tfm"
    sitk.WriteTransform(sitk.TranslationTransform(3, (1, 2, 3)), stage)
    with pytest.raises(InputError, match="stage 1 of an elastix result"):
        read_transform(stage)
    write_parameter_file(stage.with_suffix(".txt"), "File", [], first, TransformFileName=stage.name)
    assert_maps_to(stage, BOTH)


def test_an_initial_itk_transform_in_a_toml_map_is_read(tmp_path):
    euler = sitk.Euler3DTransform((5, -8, 12), 0.2, -0.3, 0.4, (1, 2, 3))
    euler.SetComputeZYX(True)
    file = tmp_path / "initial.toml"
    file.write_text(
        'Transform = "EulerTransform"\nITKTransformType = "Euler3DTransform_double_3_3"\n'
        f"ITKTransformParameters = {list(euler.GetParameters())}\n"
        f"ITKTransformFixedParameters = {list(euler.GetFixedParameters())}\n"
    )
    assert_maps_to(file, transform_test_points(euler, POINTS))


def test_the_initial_transform_of_elastix_stage_0_comes_from_another_run(tmp_path):
    rigid = write_rotation(tmp_path / "rigid/TransformParameters.0.txt")
    first = write_translation(tmp_path / "final/TransformParameters.0.txt", r"D:\runs\rigid\TransformParameters.0.txt")
    assert_maps_to(first, BOTH)
    rigid = rigid.rename(tmp_path / "rigid.txt")
    write_translation(first.with_name("TransformParameters.1.txt"), first)
    write_translation(first, "/runs/rigid/TransformParameters.1.txt")
    with pytest.raises(InputError, match="missing; set InitialTransformParametersFileName"):
        read_transform(first)
    assert_maps_to(write_translation(first, rigid), BOTH)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"NumberOfParameters": 4}, "not a whole elastix transform"),
        ({"FixedImageDimension": 4}, "time series"),
        ({"UseCyclicTransform": "true"}, "time series"),
    ],
)
def test_elastix_keys_that_change_the_transform_are_not_ignored(tmp_path, entries, message):
    with pytest.raises(InputError, match=message):
        read_transform(write_translation(tmp_path / "t.txt", **entries))


@pytest.mark.outside_program
def test_an_elastix_field_stage_moves_points_as_transformix_does(tmp_path):
    sitk.WriteImage(make_field_image(), tmp_path / "field.mha")
    first = write_parameter_file(tmp_path / "a.txt", "EulerTransform", [0.1, 0, 0.2, 1, 2, 3], **CENTRE_PARAMETERS)
    entries = {
        "DeformationFieldFileName": str(tmp_path / "field.mha"),
        "DeformationFieldInterpolationOrder": 1,
        "NumberOfParameters": 0,
    }
    file = write_parameter_file(tmp_path / "b.txt", "DeformationFieldTransform", [0], first, **entries)
    assert_maps_to(file, run_transformix(file, tmp_path))


@pytest.mark.outside_program
def test_an_elastix_directory_must_hold_the_stages_of_its_log(tmp_path):
    for name, mean in (("fixed.mha", (8, 8, 8)), ("moving.mha", (9, 7, 8))):
        image = sitk.GaussianSource(sitk.sitkFloat32, (16, 16, 16), (3, 3, 3), mean)
        sitk.WriteImage(image, tmp_path / name)
    (tmp_path / "parameters.txt").write_text(
        '(Registration "MultiResolutionRegistration")\n(Metric "AdvancedMeanSquares")\n'
        '(Optimizer "RegularStepGradientDescent")\n(Transform "TranslationTransform")\n'
        '(ImageSampler "Full")\n(NumberOfResolutions 1)\n(MaximumNumberOfIterations 2)\n'
        '(MaximumStepLength 0.3)\n(MinimumStepLength 0.01)\n(WriteResultImage "false")\n'
    )
    directory = tmp_path / "out"
    directory.mkdir()
    command = ["elastix", "-f", "fixed.mha", "-m", "moving.mha", "-out", "out", "-threads", "1"]
    subprocess.run(command + ["-p", "parameters.txt"] * 2, cwd=tmp_path, check=True)
    last = directory / "TransformParameters.1.txt"
    words = [line for line in last.read_text().splitlines() if "(TransformParameters " in line]
    offset = np.array(words[0].strip("()").split()[1:], float)
    first = read_transform(directory / "TransformParameters.0.txt")
    assert np.linalg.norm(offset) > 0.1
    assert_maps_to(directory, transform_test_points(first, POINTS) + offset)
    last.rename(directory / "TransformParameters.1.R0.txt")
    with pytest.raises(InputError, match=r"lacks TransformParameters\.1\.txt"):
        read_transform(directory)
    shutil.copy(write_two_stage_transform(tmp_path / "earlier", "shift"), directory / "TransformParameters.2.txt")
    with pytest.raises(InputError, match="several elastix runs"):
        read_transform(directory)
