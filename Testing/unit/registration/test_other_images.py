"""`register` across modalities, and on single slices."""

import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage, stats

import lungreg
from contrasts import make_deformed_pair, make_multimodal_pair, simulate_mr_contrast
from lungreg import InputError
from lungreg.cli.main import main
from lungreg.core.grid import build_affine
from lungreg.core.volume import Volume
from lungreg.registration.multimodal import compute_local_statistic
from lungreg.registration.settings import METHODS, VARIABILITIES
from support import (
    DIRECTIONS,
    compute_landmark_distances,
    compute_mask_dice,
    compute_min_field_jacobian,
    get_array,
    get_image_centre,
    make_image_like,
    read_csv,
    transform_test_points,
)


@pytest.fixture(scope="module")
def coronal(breath):
    """A 2D image with pixels of 3 mm."""
    return breath.fixed[:, 50, :]


@pytest.fixture(scope="module")
def cropped_ct(breath):
    return breath.fixed[:64, :, 20:84]


def test_local_measures_follow_their_definitions():
    bins = np.random.default_rng(0).integers(0, 16, (9, 9, 9))
    levels, impulse = np.float32(bins / 15), np.pad([[[1.0]]], 4)
    window = ndimage.gaussian_filter(impulse, 0.7, radius=2).ravel()
    entropy = stats.entropy(np.bincount(bins.ravel(), window)) / np.log(16)
    variance = np.cov(levels.ravel(), aweights=window, ddof=0)
    assert compute_local_statistic(levels, "entropy")[4, 4, 4] == pytest.approx(entropy, rel=1e-3)
    assert compute_local_statistic(levels, "variance")[4, 4, 4] == pytest.approx(variance, rel=1e-3)


def test_a_known_deformation_between_contrasts_is_recovered_in_3d(cropped_ct):
    pair, fractions = make_multimodal_pair(cropped_ct), []
    result = lungreg.register(pair.fixed, pair.moving, progress=lambda done, _: fractions.append(done))
    assert (result.modality, result.variability) == ("different", "entropy")
    assert not result.quality.failed
    assert pair.compute_mean_tre(result.transform) < 3 < pair.compute_mean_tre(sitk.Transform()) / 3
    assert compute_min_field_jacobian(result.transform) > 0
    assert (np.diff(fractions) > -1e-9).all()


@pytest.mark.parametrize("variability", VARIABILITIES)
def test_each_variability_recovers_a_known_deformation_in_2d(coronal, variability):
    pair = make_multimodal_pair(coronal)
    result = lungreg.register(pair.fixed, pair.moving, variability=variability)
    assert not result.quality.failed
    assert pair.compute_mean_tre(result.transform) < 3
    assert variability in result.summary().select_rows("modalities").column("value")[0]


def test_different_non_ct_contrasts_are_detected(coronal):
    pair = make_deformed_pair(coronal)
    rescaled, other = pair.fixed * 0.01 + 11, simulate_mr_contrast(coronal) * 0.01
    result = lungreg.register(rescaled, other)
    assert result.modality == "different"
    assert pair.compute_mean_tre(result.transform) < 3
    assert lungreg.register(rescaled, sitk.Cast(coronal, sitk.sitkFloat32) * 0.02 + 22).modality == "same"
    forced = lungreg.register(rescaled, other, modality="same")
    assert not forced.quality.ok
    assert "different_contrast" in forced.quality.codes


def test_another_person_fails_across_modalities(cropped_ct):
    other_patient = lungreg.Thorax(spacing_mm=3, seed=9).ct(0)[:64, :, 20:84]
    assert lungreg.register(cropped_ct, simulate_mr_contrast(other_patient)).quality.failed


@pytest.mark.parametrize("method", METHODS)
def test_2d_images_give_2d_results(coronal, method):
    pair = make_deformed_pair(coronal)
    result = lungreg.register(pair.fixed, pair.moving, method=method)
    # No linear map recovers the sinusoids: of 10.0 mm, pf leaves 4.56 and rigid 4.73. The margin is 5 to 10%.
    limit = {"pf": 5, "rigid": 5, "pfof": 0.6, "of": 0.6}.get(method, 3)
    assert result.transform.GetDimension() == 2
    assert pair.compute_mean_tre(result.transform) < limit
    assert result.landmark_errors(*pair[2:]).mean() == pytest.approx(pair.compute_mean_tre(result.transform), abs=1e-3)
    moving_points = transform_test_points(result.transform, pair.fixed_points)
    assert compute_landmark_distances(result.inverse, moving_points, pair.fixed_points).mean() < 0.2
    expected = sitk.Resample(coronal, pair.fixed, result.transform, sitk.sitkLinear, -1000)
    assert np.percentile(np.abs(get_array(result.warp(coronal)) - get_array(expected)), 99) <= 1


def test_a_rotated_2d_image_registers_with_masks(coronal):
    pair, rotation = (make_deformed_pair(coronal), sitk.Euler2DTransform(get_image_centre(coronal).tolist(), 0.55))
    moving = sitk.Image(coronal)
    moving.SetOrigin(rotation.TransformPoint(moving.GetOrigin()))
    moving.SetDirection(rotation.GetMatrix())
    masks = [make_image_like(i, np.uint8(get_array(i) < -500)) for i in (pair.fixed, moving)]
    result = lungreg.register(pair.fixed, moving[::-1, :], fixed_mask=masks[0], moving_mask=masks[1])
    expected = transform_test_points(rotation, pair.moving_points)
    assert compute_landmark_distances(result.transform, pair.fixed_points, expected).mean() < 1
    assert compute_mask_dice(get_array(result.warp(masks[1])), get_array(masks[0])) > 0.95


@pytest.mark.parametrize(("direction", "axis"), [("plain", 2), ("coronal", 2), ("oblique", 0), ("flipped", 1)])
def test_single_slices_in_any_pose_give_a_3d_mapping(coronal, direction, axis):
    pair = make_deformed_pair(coronal)
    poses = [build_affine(DIRECTIONS[direction], (10, 20, height)) for height in (30, 75)]
    fixed, moving = (
        Volume.from_image(
            sitk.PermuteAxes(sitk.JoinSeries([image], 0, 5), np.roll([0, 1, 2], axis + 1).tolist())
        ).transform(pose)
        for image, pose in zip(pair[:2], poses, strict=True)
    )
    fixed_points, moving_points = (
        np.pad(points, ((0, 0), (0, 1))) @ pose[:3, :3].T + pose[:3, 3]
        for points, pose in zip(pair[2:], poses, strict=True)
    )
    result = lungreg.register(fixed, moving)
    assert fixed.grid.size[axis] == 1
    assert result.quality.ok
    assert compute_landmark_distances(result.transform, fixed_points, moving_points).mean() < 0.6
    assert compute_landmark_distances(result.inverse, moving_points, fixed_points).mean() < 0.7
    assert compute_min_field_jacobian(result.transform) > 0
    expected = get_array(sitk.Resample(moving.to_image(), fixed.to_image(), result.transform, sitk.sitkLinear, -1000))
    assert np.percentile(np.abs(result.warp_volume(moving).array - expected), 99) <= 1
    quality = lungreg.evaluate(result, fixed_landmarks=fixed_points, moving_landmarks=moving_points).quality
    outlier_count = np.count_nonzero(compute_landmark_distances(result.transform, fixed_points, moving_points) > 5)
    assert outlier_count <= 2  # a known defect: 2 of the 500 points are about 9 mm off. No margin.
    assert len(quality.reasons) == min(outlier_count, 1)
    assert not quality.failed


def test_a_slice_and_a_volume_are_refused(breath, coronal):
    for moving, options, message in (
        (breath.moving, {}, "give two slices or two volumes"),
        (breath.moving[:, :, :2], {}, "under 4 voxels thick"),
        (coronal, {"modality": "mr"}, "modality must be one of"),
        (coronal, {"variability": "std"}, "variability must be one of"),
        (coronal, {"fixed_mask": breath.fixed[:, :, 70:] > 0}, "mask lies outside"),
    ):
        with pytest.raises(InputError, match=message):
            lungreg.register(coronal, moving, **options)


def test_the_command_writes_2d_and_3d_transforms_for_multimodal_slices(coronal, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pair = make_multimodal_pair(coronal)
    sitk.WriteImage(pair.fixed, "f.nrrd")
    sitk.WriteImage(pair.moving, "m.nrrd")
    assert main(["register", "f.nrrd", "m.nrrd", "-o", "out", "--variability", "maximum"]) == 0
    transform_2d, transform_3d = (sitk.ReadTransform(f"out/{name}.h5") for name in ("transform_2d", "transform"))
    assert pair.compute_mean_tre(transform_2d) < 3
    assert transform_3d.TransformPoint((5, 9, 0)) == pytest.approx((*transform_2d.TransformPoint((5, 9)), 0), abs=1e-4)
    assert sitk.ReadImage("out/warped.nrrd").GetSize() == coronal.GetSize()
    assert "maximum" in dict(read_csv("out/summary.csv"))["Modalities"]
    assert (tmp_path / "out/report.html").read_text("utf-8").count("data:image/png") == 4
