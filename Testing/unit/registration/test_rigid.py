"""`method="rigid"`: shifts and angles against known set-up errors. SimpleITK is the reference."""

import numpy as np
import pytest
import SimpleITK as sitk

import lungreg
from benchmarks.changes import simulate_cbct, simulate_setup_error
from contrasts import simulate_mr_contrast
from lungreg.cli.main import main
from lungreg.core.grid import Grid
from lungreg.registration.result import SetUp
from support import (
    ImagePair,
    compute_landmark_distances,
    get_array,
    get_image_centre,
    make_image_like,
    read_csv,
    read_points,
    resample_to_direction,
    transform_test_points,
)

DEGREES, SHIFT_MM = (2.0, -3.0, 4.0), (5.0, -8.0, 11.0)


@pytest.fixture(scope="module")
def thorax():
    return lungreg.Thorax(spacing_mm=4, breath_mm=25)


@pytest.fixture(scope="module")
def breath(thorax):
    points = thorax.landmarks(count=100)
    return ImagePair(thorax.ct(0), thorax.ct(1), points, thorax.move(points, 1))


@pytest.fixture(scope="module")
def set_up_pair(breath):
    return simulate_setup_error(breath.fixed, breath.fixed_points, DEGREES, SHIFT_MM)


def register_rigid(pair, **options):
    result = lungreg.register(pair.fixed, pair.moving, method="rigid", **options)
    return result, compute_landmark_distances(result.transform, *pair[2:])


def get_tumour_mask(thorax, phase):
    return thorax.organs(phase) == lungreg.Organ.TUMOUR


def compute_centroid(mask):
    return Grid.from_image(mask).get_points(get_array(mask) > 0).mean(axis=0)


@pytest.mark.parametrize("direction", ["left-handed", "coronal", "oblique"])
def test_shifts_and_angles_are_independent_of_the_grid(set_up_pair, direction):
    fixed = resample_to_direction(set_up_pair.fixed, direction, (4.0, 3.5, 4.5))
    result, errors = register_rigid(set_up_pair._replace(fixed=fixed))
    assert result.quality.ok, result.quality
    assert errors.max() < 0.5
    set_up = result.set_up
    assert set_up.angles_degrees == pytest.approx(DEGREES, abs=0.15)
    assert set_up.centre_mm == pytest.approx(get_image_centre(fixed))
    headline = result.summary().select_rows(*result.headline_keys).column("value")
    assert headline[:6] == pytest.approx([*set_up.shift_mm, *set_up.angles_degrees], abs=1e-3)
    rebuilt = sitk.Euler3DTransform(set_up.centre_mm, *np.radians(set_up.angles_degrees), set_up.shift_mm)
    mapped = transform_test_points(result.transform, set_up_pair.fixed_points)
    assert compute_landmark_distances(rebuilt, set_up_pair.fixed_points, mapped).max() < 1e-6


def test_the_summary_labels_give_the_direction_of_each_rotation():
    grid, head, left = Grid.from_centre((3, 3, 3), np.eye(3), (0, 0, 0)), (0, 0, 1), (1, 0, 0)
    rotations = {"Pitch, head to the front": (head, (0, -1, 0)), "Yaw, head to the left": (head, left)}
    rotations["Roll, left side to the back"] = left, (0, 1, 0)
    for name, (axis, direction) in rotations.items():
        pose = np.eye(4)
        rotation = sitk.VersorTransform(np.cross(axis, direction).tolist(), np.radians(5))
        pose[:3, :3] = np.reshape(rotation.GetMatrix(), (3, 3))
        measures = SetUp.from_pose(pose, grid, (None, None)).to_measures()
        assert {field.label: value for field, value in measures if value} == {f"{name} (degrees)": 5}


@pytest.mark.parametrize("offset", [0, 1000])
def test_a_truncated_cbct_is_matched(set_up_pair, offset):
    centre = np.add(set_up_pair.fixed_points.mean(axis=0), (50, 0, 10))
    result, errors = register_rigid(simulate_cbct(set_up_pair, centre, offset=offset))
    assert result.quality.ok, result.quality
    assert errors.max() < 0.5


@pytest.mark.parametrize("centre", [(-70, 20, 70), (70, 30, -60)])
def test_a_small_field_of_view_with_an_unrelated_origin_is_matched(set_up_pair, centre):
    pair = simulate_cbct(set_up_pair, np.array(centre), radius_mm=90, length_mm=90)
    shift = (300, -200, 100) - get_image_centre(pair.fixed)
    pair.fixed.SetOrigin((pair.fixed.GetOrigin() + shift).tolist())
    result, errors = register_rigid(pair._replace(fixed_points=pair.fixed_points + shift))
    assert result.quality.ok, result.quality
    assert errors.max() < 0.5


def test_a_region_that_a_cbct_truncates_is_matched(set_up_pair):
    pair = simulate_cbct(set_up_pair, np.array([-70, 0, 0]), radius_mm=100, length_mm=100)
    result, errors = register_rigid(pair, moving_mask=lungreg.segment_lungs(pair.moving))
    assert result.quality.ok, result.quality
    assert errors.max() < 0.5


def test_a_multimodal_pair_is_matched(set_up_pair):
    result, errors = register_rigid(set_up_pair._replace(moving=simulate_mr_contrast(set_up_pair.moving)))
    assert (result.modality, result.quality.verdict) == ("different", "good")
    assert errors.max() < 1.5


def test_a_slice_rotates_within_its_plane(breath):
    moving = breath.fixed[:, 38, :]
    truth = sitk.Euler2DTransform(get_image_centre(moving).tolist(), np.radians(6), (7.0, -4.0))
    fixed = sitk.Resample(moving, truth, sitk.sitkBSpline, -1000)
    result = lungreg.register(fixed, moving, method="rigid")
    assert result.quality.ok, result.quality
    assert result.set_up.shift_mm == pytest.approx((7, -4, 0), abs=0.3)
    assert result.set_up.angles_degrees == pytest.approx((0, 0, 6), abs=0.1)


def test_a_breath_gives_a_residual_deformation_warning(breath):
    result, _ = register_rigid(breath)
    assert result.quality.verdict == "check"
    assert result.quality.codes == ("residual_deformation",)


@pytest.mark.parametrize("sides", ["fixed", "moving", "fixed moving"])
def test_a_region_match_recovers_the_tumour_displacement(thorax, breath, sides):
    masks = {"fixed": get_tumour_mask(thorax, 0), "moving": get_tumour_mask(thorax, 1)}
    result, _ = register_rigid(breath, **{f"{side}_mask": masks[side] for side in sides.split()})
    fixed_centre = compute_centroid(masks["fixed"])
    moving_centre = thorax.move(fixed_centre[None], 1)[0]
    assert result.quality.ok, result.quality
    assert np.linalg.norm(moving_centre - fixed_centre) > 8
    assert result.set_up.shift_mm == pytest.approx(moving_centre - fixed_centre, abs=1)
    # A moving mask's centroid is 1.92 mm off, from its voxels of 4 mm; the limit is half a voxel.
    assert result.set_up.centre_mm == pytest.approx(fixed_centre, abs=1e-6 if "fixed" in sides else 2)


def test_a_deforming_region_gives_a_warning(breath):
    result, _ = register_rigid(breath, fixed_mask=lungreg.segment_lungs(breath.fixed))
    assert "residual_region_deformation" in result.quality.codes


def test_a_region_in_the_air_is_not_good(set_up_pair):
    air = np.zeros(get_array(set_up_pair.fixed).shape, np.uint8)
    air[30:38, 2:6, 2:6] = 1
    assert not register_rigid(set_up_pair, fixed_mask=make_image_like(set_up_pair.fixed, air))[0].quality.ok


def test_a_region_match_of_another_patient_is_not_good(thorax, breath):
    other_patient = breath._replace(moving=lungreg.Thorax(spacing_mm=4, seed=9).ct(0))
    assert not register_rigid(other_patient, fixed_mask=get_tumour_mask(thorax, 0))[0].quality.ok


def test_flow_settings_are_refused(breath):
    with pytest.raises(lungreg.InputError, match="has no effect with method rigid"):
        register_rigid(breath, flow=lungreg.FlowSettings.published())


def test_the_command_writes_the_shifts(set_up_pair, tmp_path):
    paths = [str(tmp_path / name) for name in ("today.nrrd", "plan.nrrd")]
    for image, path in zip(set_up_pair[:2], paths, strict=True):
        sitk.WriteImage(image, path)
    assert main(["register", *paths, "--method", "rigid", "-q", "-o", str(tmp_path / "out")]) == 0
    rows = dict(read_csv(tmp_path / "out" / "summary.csv"))
    transform = sitk.ReadTransform(tmp_path / "out" / "transform.h5")
    centre = get_image_centre(set_up_pair.fixed)
    shifts = [float(rows[f"Shift to the {side} (mm)"]) for side in ("left", "back", "head")]
    assert shifts == pytest.approx(transform.TransformPoint(centre.tolist()) - centre, abs=0.01)


@pytest.mark.real_data
def test_the_set_up_error_of_a_simulated_cbct_is_recovered(data):
    directory = data / "ct" / "changed"
    points = read_points(directory / "cone_beam_set_up_points.csv")
    images = directory / "cone_beam_set_up.nrrd", directory / "plan.nrrd"
    result, errors = register_rigid(ImagePair(*images, points[:, 3:], points[:, :3]))
    assert result.quality.ok
    assert errors.max() < 0.5
    assert result.set_up.angles_degrees == pytest.approx((1, -1.5, 2), abs=0.05)
