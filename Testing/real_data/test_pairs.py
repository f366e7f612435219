"""The real pairs, without masks, at the project's targets."""

import numpy as np
import pytest
import SimpleITK as sitk

import lungreg
from benchmarks import deep_breaths, series
from lungreg.cli.main import main
from support import (
    ImagePair,
    compute_landmark_distances,
    compute_mask_dice,
    compute_min_field_jacobian,
    get_array,
    read_points,
    transform_test_points,
)

pytestmark = pytest.mark.real_data
TARGETS_MM = {"popi_pair": 1.30, "followup": 1.35, "thorax_warped": 0.35}


@pytest.mark.parametrize("case", TARGETS_MM)
def test_ct_pair_on_the_command_line(data, case, tmp_path):
    directory = data / "ct" / case
    images = [str(directory / f"{role}.nrrd") for role in ("fixed", "moving")]
    assert main(["register", *images, "-o", str(tmp_path), "--inverse"]) == 0
    pair, transform = ImagePair.read(directory), sitk.ReadTransform(str(tmp_path / "transform.h5"))
    assert pair.compute_mean_tre(transform) <= TARGETS_MM[case]
    mapped_points = transform_test_points(transform, pair.fixed_points)
    inverse = sitk.ReadTransform(str(tmp_path / "inverse.h5"))
    assert compute_landmark_distances(inverse, mapped_points, pair.fixed_points).mean() <= 0.1
    if case == "thorax_warped":
        bones = [read_points(directory / f"{role}_bone_landmarks.csv") for role in ("fixed", "moving")]
        assert compute_landmark_distances(transform, *bones).mean() <= 1.0
    assert compute_min_field_jacobian(transform) > 0


def test_every_pair_through_the_modules_logic(application, scene, data):
    from extension import nodes

    logic, errors = application.load_module("PFOFRegistration").PFOFRegistrationLogic(), {}
    for directory in [data / "ct" / case for case in TARGETS_MM] + sorted((data / "vessels").iterdir()):
        pair = ImagePair.read(directory)
        result = logic.register(nodes.add_volume(pair.fixed, "f"), nodes.add_volume(pair.moving, "m"))
        assert result.quality.ok, directory.name
        assert result.quality.figures["smallest_jacobian"] > 0
        mapped_points = nodes.to_moving(result.transform, pair.fixed_points)
        errors[directory.name] = np.linalg.norm(mapped_points - pair.moving_points, axis=1).mean()
        scene.Clear()
    for case, target in TARGETS_MM.items():
        assert errors.pop(case) <= target
    assert len(errors) == 8
    assert np.mean(list(errors.values())) <= 2.45


@pytest.mark.parametrize(
    ("fixed", "moving"),
    [("ct/popi_pair/fixed", "spect/real_ct/ct"), ("vessels/case_114/fixed", "vessels/case_123/moving")],
)
def test_two_patients_fail(data, fixed, moving):
    assert lungreg.register(*(sitk.ReadImage(data / f"{name}.nrrd") for name in (fixed, moving))).quality.failed


def test_lungs_match_an_independent_segmentation(data):
    lungs = get_array(lungreg.segment_lungs(sitk.ReadImage(data / "spect/real_ct/ct.nrrd")))
    lobes = get_array(sitk.ReadImage(data / "spect/real_ct/lobes.nrrd"))
    assert compute_mask_dice(lungs == 1, np.isin(lobes, (1, 2))) > 0.95
    assert compute_mask_dice(lungs == 2, lobes >= 3) > 0.95


def test_a_cropped_right_lung_is_labelled_right(data):
    lungs = get_array(lungreg.segment_lungs(sitk.ReadImage(data / "ct/followup/fixed.nrrd")))
    assert compute_mask_dice(lungs == 2, get_array(sitk.ReadImage(data / "ct/followup/fixed_mask.nrrd")) > 0) > 0.95


def test_the_4d_series_meets_its_target(data):
    figures = series.measure_series("lungreg", data)
    assert figures["verdict"] != "failed"
    assert figures["error"] <= 1.20


def test_a_deep_exhale_of_a_diseased_lung_is_registered(data):
    inhale, exhale = deep_breaths.read_breath(data / "breaths" / "case_070.csv")
    pair = deep_breaths.simulate_breath_pair(deep_breaths.read_diseased_ct(data), exhale, inhale)
    result = lungreg.register(pair.fixed, pair.moving)
    assert result.quality.ok
    assert pair.compute_mean_tre(result.transform) < 0.7
