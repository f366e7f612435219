"""The error bound and the verdict of each propagated structure, on simulated scans."""

import numpy as np
import pytest
import SimpleITK as sitk

import lungreg
from benchmarks import changes
from benchmarks.error_bound import fit_quantile_regression
from contrasts import simulate_mr_contrast
from lungreg.core.grid import Grid
from support import compute_landmark_distances, get_array, resample_to_direction

IN_THE_LUNG = np.array([-70.0, 20, 20])


def sample_bounds_and_errors(result, pair):
    bound = result.error_bound_mm
    bounds = [bound.EvaluateAtPhysicalPoint(point) for point in pair.fixed_points.tolist()]
    return np.array(bounds), compute_landmark_distances(result.transform, pair.fixed_points, pair.moving_points)


def test_the_bound_holds_and_is_small_for_unchanged_anatomy(breath, registered):
    bounds, errors = sample_bounds_and_errors(registered, breath)
    assert Grid.from_image(registered.error_bound_mm).matches(Grid.from_image(breath.fixed))
    assert np.mean(errors <= bounds) >= 0.95
    (median_mm,) = registered.summary().select_rows("median_error_bound_mm").column("value")
    assert median_mm == pytest.approx(np.median(bounds), rel=0.2)
    assert np.median(bounds) < 2.5  # the phantom's voxels are 3 mm


def test_the_bound_rises_where_the_lung_has_changed_on_any_grid(breath):
    pair = changes.add_consolidation(breath)
    gained = sitk.Subtract(pair.fixed, breath.fixed)
    is_consolidated = np.array([gained.EvaluateAtPhysicalPoint(p) for p in pair.fixed_points.tolist()]) > 600
    fixed = resample_to_direction(pair.fixed, "coronal", (3, 2.6, 3.2))
    result = lungreg.register(fixed, pair.moving)
    bounds, errors = sample_bounds_and_errors(result, pair)
    assert Grid.from_image(result.error_bound_mm).matches(Grid.from_image(fixed))
    assert np.mean(errors <= bounds) >= 0.95
    assert bounds[is_consolidated].min() > 3
    assert np.median(bounds[pair.fixed_points[:, 0] > 0]) < 2.5
    assert "Where it is unsure" in result.report


def test_quantile_regression_recovers_known_weights_within_their_limits():
    random = np.random.default_rng(0)
    indicators = np.column_stack([np.ones(4000), random.uniform(0, 1, (4000, 2))])
    errors = indicators @ (1, 3, 0) * random.uniform(0, 1, 4000)
    weights = fit_quantile_regression(indicators, errors, np.ones(4000), np.zeros(3), quantile=0.9)
    assert weights == pytest.approx((0.9, 2.7, 0), abs=0.15)
    weights = fit_quantile_regression(indicators, errors, np.ones(4000), np.array([0, 0, 0.5]), quantile=0.9)
    assert weights[2] == pytest.approx(0.5)
    assert np.mean(errors <= indicators @ weights) == pytest.approx(0.9, abs=0.01)


def test_the_bound_covers_the_residual_of_an_affine_map(breath):
    bounds, errors = sample_bounds_and_errors(lungreg.register(*breath[:2], method="pf"), breath)
    assert (errors > 5).sum() > 10
    assert np.mean(errors <= bounds) >= 0.95
    assert np.median(bounds - errors) < 4
    assert np.mean(bounds[errors > 5] > 3) >= 0.8


def test_the_bound_covers_the_residual_of_a_multimodal_rigid_map(breath):
    result = lungreg.register(simulate_mr_contrast(breath.fixed), breath.moving, method="rigid")
    bounds, errors = sample_bounds_and_errors(result, breath)
    assert result.modality == "different"
    assert (errors > 15).sum() > 10
    assert np.mean(errors <= bounds) >= 0.95


def test_two_slices_get_a_bound_in_their_plane(breath):
    fixed, moving = (image[:, 50, :] for image in breath[:2])
    bound = lungreg.register(fixed, moving).error_bound_mm
    assert bound.GetSize() == fixed.GetSize()
    assert 1 < get_array(bound).min() < 4


@pytest.mark.parametrize(
    ("diameter_mm", "shift_mm", "verdict"),
    [(20, 0, "good"), (30, 0, "check"), (14, 0, "check"), (20, 25, "check")],
    ids=["the same", "grown", "shrunk", "moved away"],
)
def test_only_the_changed_structure_gets_a_warning(thorax, breath, diameter_mm, shift_mm, verdict):
    fixed, _ = changes.add_spherical_tumour(breath.fixed, np.add(IN_THE_LUNG, (0, shift_mm, 0)), diameter_mm)
    moving, tumour = changes.add_spherical_tumour(breath.moving, thorax.move(IN_THE_LUNG[None], 1)[0], 20)
    lobe = thorax.organs(1) == int(lungreg.Organ.LUL)
    result = lungreg.register(fixed, moving, structures={"GTV": tumour, "LUL": lobe})
    assert result.structures["GTV"].quality.verdict == result.quality.verdict == verdict
    changed = [each.values["name"] for each in result.quality.findings if each.code == "structure_changed"]
    assert changed == (["GTV"] if verdict == "check" else [])
    assert result.structures["LUL"].quality.ok
    assert [row[:2] for row in result.outputs["structure_verdicts"].rows] == [("GTV", verdict), ("LUL", "good")]
