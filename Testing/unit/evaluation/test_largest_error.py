"""The limits on the mean and the largest error, against a true transform and at landmarks."""

import numpy as np
import pytest
import SimpleITK as sitk

import lungreg
from lungreg.core.grid import Grid
from lungreg.core.volume import Volume
from lungreg.numerics.mapping import Mapping
from lungreg.registration.quality import assess_landmark_errors
from support import DIRECTIONS

CENTRE = np.array([40.0, -25.0, 300.0])
LUNG_OFFSET, AIR_OFFSET = (20, 0, 0), (-85, 80, 0)
IDENTITY = sitk.Transform()


def create_grid(direction="plain"):
    return Grid.from_centre((64, 56, 24), DIRECTIONS[direction] * (3.5, 4, 5), CENTRE)


def compute_radii(grid, offset=(0, 0, 0)):
    return np.linalg.norm(grid.get_points() - CENTRE - offset, axis=-1)


def create_scan(grid, intensities=(-1000, 40, -850)):
    """A spherical body of 55 mm radius, with a lung of 28 mm."""
    labels = (compute_radii(grid) < 55).astype(int) + (compute_radii(grid, LUNG_OFFSET) < 28)
    noise = np.random.default_rng(0).normal(0, 2, grid.shape)
    return Volume((np.take(intensities, labels) + noise).astype(np.float32), grid).to_image()


def create_field(grid, lengths_mm):
    return sitk.DisplacementFieldTransform(Volume(lengths_mm[..., None] * np.array([0, 0.6, 0.8]), grid).to_image())


def create_spike(grid, offset):
    """A field of 13.5 mm at the one node nearest to `offset`, and that node's position."""
    radii = compute_radii(grid, offset)
    node_mask = radii == radii.min()
    return create_field(grid, 13.5 * node_mask), grid.get_points(node_mask)[0]


@pytest.mark.parametrize(
    ("direction", "intensities"),
    [("left-handed", (-1000, 40, -850)), ("oblique", (-1000, 40, -850)), ("flipped", (0, 400, 9))],
)
def test_a_local_error_fails_with_its_position(direction, intensities):
    grid = create_grid(direction)
    truth, position = create_spike(grid, (22, 1, 1))
    masks = {"GTV": compute_radii(grid, LUNG_OFFSET) < 12, "Cord": compute_radii(grid, (-30, 0, 0)) < 9}
    result = lungreg.evaluate(
        IDENTITY,
        fixed=create_scan(grid, intensities),
        truth=truth,
        fixed_structures={name: Volume(mask, grid).to_image() for name, mask in masks.items()},
    )
    assert result.quality.failed
    for region in (result.patient, result.structures["GTV"].deformation):
        assert region.displacement_error.largest == pytest.approx(13.5, abs=0.01)
        assert region.largest_error_position == pytest.approx(position, abs=0.01)
    assert [finding.values["region"] for finding in result.quality.findings] == ["the patient", "GTV"]
    for finding in result.quality.findings:
        assert finding.code == "largest_displacement_error"
        assert (finding.values["error_mm"], *finding.location_mm) == pytest.approx((13.5, *position), abs=0.01)
    table = result.tables()["deformation"]
    assert table.column("largest_error_s_mm")[table.column("region").index("Patient")] == pytest.approx(position[2])
    assert "13.5 (at most 5) OUTSIDE" in result.report


@pytest.mark.parametrize("seed", range(4))
def test_the_largest_error_is_detected_at_any_node_of_either_field(seed):
    grid = create_grid("oblique")
    spike, position = create_spike(grid, np.random.default_rng(seed).uniform(-28, 28, 3))
    other_grid = Grid.from_centre((9, 9, 9), np.eye(3) * 40, CENTRE)
    transforms = [spike, create_field(other_grid, np.zeros(other_grid.shape))]
    transform, truth = transforms[:: 1 if seed % 2 else -1]
    patient = lungreg.evaluate(transform, truth=truth, fixed=create_scan(grid)).patient
    assert patient.displacement_error.largest == pytest.approx(13.5, abs=0.01)
    assert patient.largest_error_position == pytest.approx(position, abs=0.01)


def test_air_does_not_dilute_the_mean_and_coarse_voxels_do_not_raise_its_limit():
    grid = create_grid()
    truth = create_field(grid, 2.5 * (compute_radii(grid) < 62))
    result = lungreg.evaluate(IDENTITY, fixed=create_scan(grid), truth=truth)
    assert result.deformation.displacement_error.mean < 1
    assert result.quality.figures["displacement_error_mm"] == pytest.approx(2.5, abs=0.01)
    assert result.quality.failed
    (violation,) = (check for check in result.checks() if check.is_violated)
    assert (violation.key, violation.max_value) == ("displacement_error_mm", 2)


def test_the_limit_on_the_mean_applies_to_each_structure():
    grid = create_grid()
    radii = compute_radii(grid, LUNG_OFFSET)
    result = lungreg.evaluate(
        IDENTITY,
        fixed=create_scan(grid),
        truth=create_field(grid, 4.0 * (radii < 16)),
        fixed_structures={"GTV": Volume(radii < 10, grid).to_image()},
    )
    assert result.quality.failed
    (finding,) = result.quality.findings
    assert (finding.code, finding.values["key"]) == ("tolerance_violated", "GTV/displacement_error_mm")
    assert finding.values["value"] == pytest.approx(4)


def test_an_error_in_the_air_is_excluded_with_the_fixed_image():
    grid = create_grid()
    truth, _ = create_spike(grid, AIR_OFFSET)
    transform = create_field(grid, np.zeros(grid.shape))
    quality = lungreg.evaluate(transform, truth=truth).quality
    assert (quality.verdict, quality.codes) == ("check", ("largest_displacement_error",))
    assert "Give the fixed image" in str(quality)
    assert lungreg.evaluate(transform, truth=truth, fixed=create_scan(grid)).quality.ok


def test_a_lung_that_the_field_of_view_truncates_is_part_of_the_patient(thorax):
    ct = thorax.ct(0)[: thorax.ct(0).GetWidth() * 2 // 3]
    scan = Volume.from_image(ct)
    organs = Volume.from_image(thorax.organs(0)[: ct.GetWidth()]).array
    error_mask = np.zeros(scan.grid.shape, bool)
    indices = np.argwhere((organs == 2) & (scan.array < -700))  # the left lower lobe
    indices = indices[indices[:, 2] == ct.GetWidth() - 2]
    error_mask[tuple(indices[len(indices) // 2])] = True
    result = lungreg.evaluate(IDENTITY, fixed=ct, truth=create_field(scan.grid, 9.0 * error_mask))
    assert result.patient.displacement_error.largest == pytest.approx(9, abs=0.01)


def test_a_truth_that_covers_part_of_the_patient_gives_a_warning():
    small_grid = Grid.from_centre((10, 10, 10), np.eye(3) * 4, CENTRE)
    truth = create_field(small_grid, np.zeros(small_grid.shape))
    quality = lungreg.evaluate(IDENTITY, fixed=create_scan(create_grid()), truth=truth).quality
    assert quality.verdict == "check"
    assert [(each.code, each.values["region"]) for each in quality.findings] == [
        ("region_outside_truth", "the patient")
    ]


def test_the_largest_error_of_a_2d_rotation_is_on_the_outline():
    image = create_scan(create_grid())[:, :, 12]
    truth = sitk.Euler2DTransform(CENTRE[:2].tolist(), 0.1)
    result = lungreg.evaluate(sitk.Euler2DTransform(), fixed=image, truth=truth)
    assert result.patient.displacement_error.largest == pytest.approx(5.5, abs=0.1)
    assert result.patient.displacement_error.mean == pytest.approx(5.5 * 2 / 3, abs=0.1)


@pytest.mark.parametrize(
    ("outlier_mm", "outlier_count", "verdict"), [(4.9, 1, "good"), (13.5, 1, "check"), (13.5, 20, "failed")]
)
def test_landmark_outliers_get_one_verdict_in_evaluate_and_register(outlier_mm, outlier_count, verdict):
    fixed = CENTRE + np.random.default_rng(0).uniform(-30, 30, (50, 3))
    fixed[6] = 41, -20, 310
    moving, grid = fixed.copy(), create_grid()
    moving[6 : 6 + outlier_count, 0] += outlier_mm
    evaluated = lungreg.evaluate(IDENTITY, fixed_landmarks=fixed, moving_landmarks=moving).quality
    registered = assess_landmark_errors(Mapping(), (fixed, moving), (grid, grid))
    assert evaluated.verdict == registered.verdict == verdict
    if verdict == "check":
        (finding,) = evaluated.findings
        assert (finding.code, finding.location_mm) == ("landmark_outliers", (41, -20, 310))
        assert (finding.values["outlier_count"], finding.values["number"]) == (1, 7)
        assert "13.5 mm at (41, -20, 310)" in str(registered)
