"""Real lobes, and simulated SPECT of them, at the project's targets."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import lungreg
from benchmarks import fusion, models, perturbed, shapes
from shapes import align_with_powell, compute_aligned_jaccard

pytestmark = pytest.mark.real_data


def test_lungs_align_as_well_as_from_the_anatomical_pose(data):
    for target, unposed, posed in shapes.generate_shape_cases(data, 6):
        best = compute_aligned_jaccard(target, unposed, align_with_powell(target, unposed))
        assert compute_aligned_jaccard(target, posed, lungreg.align_shapes(target, posed).transform) >= best - 0.005


def test_a_model_of_people_preserves_a_missing_lobe(data):
    files, unseen = models.split_subjects(data)
    model = lungreg.train_model(files)
    assert [subject.name for subject in model.subjects if subject.left_out] == []
    assert min(subject.dice for subject in model.subjects) >= 0.97
    assert models.compute_mean_lobe_overlap(unseen[:8], model=model) > 0.5


def test_the_script_makes_the_built_in_model(data):
    script = runpy.run_path(Path(__file__).parents[2] / "Resources" / "train_breathing_model.py")
    model, built_in = script["train_breathing_model"](data / "breaths"), lungreg.load_model()
    np.testing.assert_allclose(model.mean, built_in.mean, atol=0.05)
    np.testing.assert_allclose(model.variance_shares, built_in.variance_shares, atol=1e-3)


def test_fusion_targets(data):
    runs = [case.measure_lungreg() for case in fusion.load_fusion_cases(data)]
    assert {run["verdict"] for run in runs} == {"good"}
    means = fusion.aggregate_runs(runs)
    assert means["displacement"] <= 4.0
    assert means["product"] >= 0.955
    assert means["dice"] >= 0.935
    assert means["shares"] <= 0.40
    assert means["worst"] <= 1.5
    assert means["covered"] >= 0.9


def test_fusion_of_reconstructed_spect(data):
    studies = fusion.load_fusion_cases(data, "spect_camera")
    runs = [case.measure_lungreg() for case in studies]
    for case, run in zip(studies, runs, strict=True):
        assert run["verdict"] == "good"
        assert set(run["corrected"].values()) == {case.directory.name.endswith("corrected")}
    means = fusion.aggregate_runs(runs)
    # Regression limits, not requirements: 7 to 11% above the results in docs/benchmark.md,
    # which are 3.35 mm, 0.53 points and 1.63 points.
    assert means["displacement"] <= 3.6
    assert means["shares"] <= 0.59
    assert means["worst"] <= 1.8
    assert means["covered"] >= 0.9


def test_mutual_information_preserves_lobes_without_uptake(data):
    for name in ("upper_lobes", "one_lung"):
        figures = fusion.FusionCase(data / "spect" / name).measure_lungreg(method="mutual-information")
        assert figures["verdict"] != "failed"
        assert figures["displacement"] < 7


def test_another_patients_spect_does_not_get_the_verdict_good(data):
    first, second = (fusion.FusionCase(data / "spect" / name).images for name in ("none", "patchy"))
    assert not lungreg.fuse(**first | {name: second[name] for name in fusion.TRACERS}).quality.ok


def test_stomach_activity_is_not_classified_as_a_mirror_image(data):
    case = fusion.FusionCase(data / "spect" / "one_lung")
    ventilation = perturbed.add_stomach_activity(case.images["ventilation"], case)
    figures = case.measure_lungreg(ventilation=ventilation, perfusion=None)
    assert figures["verdict"] != "failed"
    assert figures["worst"] < 1.5
