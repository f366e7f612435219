"""The particle filter against known affine maps."""

import numpy as np
import pytest
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

import lungreg
from lungreg.core.grid import Grid, apply_matrix, build_affine
from lungreg.core.progress import SILENT
from lungreg.core.volume import Volume
from lungreg.numerics import thread_pool
from lungreg.numerics.interpolation import warp
from lungreg.registration import particle_filter
from lungreg.registration.pose import find_pose
from lungreg.segmentation.scan import PreparedScan
from support import compute_landmark_distances, get_image_centre, transform_test_points


def apply_random_pose(image, seed):
    """The image under a random nine-parameter map, and that map."""
    random = np.random.default_rng(seed)
    rotation = Rotation.from_euler("XYZ", random.uniform(-30, 30, 3), degrees=True).as_matrix()
    linear = np.diag(np.exp(random.uniform(np.log(0.8), np.log(1.25), 3))) @ rotation
    truth = sitk.AffineTransform(
        linear.ravel().tolist(), random.uniform(-50, 50, 3).tolist(), get_image_centre(image).tolist()
    )
    return sitk.Resample(image, truth.GetInverse(), sitk.sitkLinear, -1000), truth


def test_recovers_large_poses_within_a_voxel_in_49_of_50_trials(breath):
    fixed, points, success_count = (PreparedScan.from_volume(Volume.from_image(breath.fixed)), breath.fixed_points, 0)
    for seed in range(50):
        moving, truth = apply_random_pose(breath.fixed, seed)
        pose = find_pose(
            fixed, PreparedScan.from_volume(Volume.from_image(moving)), exact=True, seed=seed, progress=SILENT
        )
        success_count += compute_landmark_distances(truth, points, points @ pose[:3, :3].T + pose[:3, 3]).max() < 3
    assert success_count >= 49


def test_method_pf_gives_an_affine_transform_even_for_distant_origins(breath):
    moving, truth = apply_random_pose(breath.fixed, 100)
    origin_shift = np.array([900.0, -2000, 1500])
    moving.SetOrigin((moving.GetOrigin() + origin_shift).tolist())
    result = lungreg.register(breath.fixed, moving, method="pf")
    partners = transform_test_points(truth, breath.fixed_points) + origin_shift
    assert isinstance(result.transform, sitk.AffineTransform)
    assert result.quality.ok
    assert compute_landmark_distances(result.transform, breath.fixed_points, partners).max() < 1.5
    assert compute_landmark_distances(result.inverse, partners, breath.fixed_points).max() < 1.5


def test_method_pf_reports_the_residual_deformation_of_a_breath(breath):
    quality = lungreg.register(breath.fixed, breath.moving, method="pf").quality
    assert quality.verdict == "check"
    assert quality.codes == ("residual_deformation",)


@pytest.fixture(scope="module")
def scan(breath):
    return PreparedScan.from_volume(Volume.from_image(breath.fixed))


def search_from_starts(scan, starts, seed, **options):
    """Register `scan` with itself."""
    region, tolerance = scan.downsampled.with_values(scan.foreground), particle_filter.COARSE_TOLERANCE_VOXELS
    return particle_filter.find_affine(*[scan.coarse_levels] * 2, region, starts, tolerance, seed, **options)


@pytest.mark.parametrize("seed", range(3))
def test_a_correct_start_survives_distant_starts_and_a_diverging_search(scan, seed):
    starts = [build_affine(np.eye(3), (0, 300, 100)), np.eye(4), build_affine(np.eye(3), (-900, 0, 0))]
    pose = search_from_starts(scan, starts, seed, spread=100 * particle_filter._POSE_SPREAD, particle_count=32)
    np.testing.assert_allclose(pose, np.eye(4), atol=1e-9)


@pytest.mark.parametrize("is_scaled_first", [False, True])
def test_the_result_scores_at_least_as_high_as_every_start(scan, monkeypatch, is_scaled_first):
    calls, build_likelihood = [], particle_filter._build_likelihood

    def record_call(*arguments):
        calls.append(arguments)
        return build_likelihood(*arguments)

    monkeypatch.setattr(particle_filter, "_build_likelihood", record_call)
    random = np.random.default_rng(0)
    for seed, scale in enumerate(np.geomspace(0.1, 30, 12)):
        rotations = Rotation.from_rotvec(random.normal(0, 0.02, (3, 3))).as_matrix()
        starts = [build_affine(rotation, random.normal(0, 3, 3)) for rotation in rotations]
        pose = search_from_starts(
            scan,
            starts,
            seed,
            spread=scale * particle_filter._POSE_SPREAD,
            particle_count=32,
            is_scaled_first=is_scaled_first,
        )
        centre, scores = calls[-1][3], np.empty(4)
        particles = np.array([particle_filter._decompose_matrix(m, centre, is_scaled_first) for m in (pose, *starts)])
        particle_filter._score_particles(0, len(scores), build_likelihood(*calls[-1]), particles, scores)
        assert scores[0] >= scores[1:].max() > 0


@pytest.mark.parametrize("noise_hu", [30, 60, 150])
def test_a_noisy_scan_with_a_large_field_of_view_is_matched_in_both_directions(breath, scan, noise_hu):
    truth = build_affine(np.eye(3), (20, -130, 260))
    grid = Grid.from_centre((128, 128, 96), 4.418 * np.eye(3), apply_matrix(truth, scan.downsampled.grid.centre))
    hu = np.nan_to_num(warp(scan.downsampled.transform(truth), grid).array, nan=-1000)
    hu += noise_hu * np.random.default_rng(noise_hu).standard_normal(grid.shape, np.float32)
    low_dose = PreparedScan.from_volume(Volume(hu, grid))
    for seed in range(2):
        forward = find_pose(scan, low_dose, exact=False, seed=seed, progress=SILENT)
        backward = find_pose(low_dose, scan, exact=False, seed=seed + 2, progress=SILENT)
        for pose in (forward, np.linalg.inv(backward)):
            errors_mm = np.linalg.norm(apply_matrix(pose - truth, breath.fixed_points), axis=1)
            assert errors_mm.max() < grid.spacing.min()


def test_the_pose_is_independent_of_the_thread_count(breath, scan, monkeypatch):
    moving, poses = PreparedScan.from_volume(Volume.from_image(breath.moving)), []
    for thread_count in (1, 3):
        monkeypatch.setattr(thread_pool, "get_thread_count", lambda count=thread_count: count)
        poses.append(find_pose(scan, moving, exact=False, seed=0, progress=SILENT))
    np.testing.assert_array_equal(*poses)
