"""`fuse` and its command, on simulated SPECT."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk

import lungreg
from lungreg.cli.main import main
from lungreg.fusion.report import PREDICTION_PART, render_prediction_part
from lungreg.report.page import Page
from lungreg.segmentation.lobe_names import parse_region_name
from support import (
    DIRECTIONS,
    compute_landmark_distances,
    compute_mask_dice,
    compute_min_field_jacobian,
    compute_percent_errors,
    get_array,
    get_lobar_percents,
    make_image_like,
    read_csv,
    resample_to_direction,
)


def transform_grid(image, linear=None, shift=0):
    """Return the same voxels with their positions transformed by `linear`, and then shifted by `shift` mm."""
    linear, copy = np.eye(3) if linear is None else linear, sitk.Image(image)
    copy.SetOrigin((linear @ image.GetOrigin() + shift).tolist())
    copy.SetDirection((linear @ np.reshape(image.GetDirection(), (3, 3))).ravel().tolist())
    return copy


def relabel_lobes(lobes, labels):
    return make_image_like(lobes, np.array([0, *labels], np.uint8)[get_array(lobes)])


def test_percentages_and_transform_match_the_ground_truth(study, fused):
    errors = compute_percent_errors(fused.table, study.true_percent)
    assert fused.quality.ok
    assert errors.mean() < min(1, compute_percent_errors(fused.table, study.true_percent, "plain_percent").mean())
    assert compute_landmark_distances(fused.transform, study.spect_points, study.ct_points).mean() < 4
    assert compute_min_field_jacobian(fused.transform) > 0
    expected_labels = get_array(sitk.Resample(study.lobes, study.perfusion, fused.transform, sitk.sitkNearestNeighbor))
    assert all(
        compute_mask_dice(get_array(fused.lobes) == label, expected_labels == label) > 0.93 for label in range(1, 6)
    )


def test_counts_sum_to_the_total_and_volumes_match_the_ct(study, fused):
    table = fused.table
    for tracer in table.tracers:
        parts = [getattr(row, f"{tracer}_counts") for row in (*table.rows.values(), table.remainder)]
        assert sum(parts) == pytest.approx(get_array(getattr(study, tracer)).sum(), rel=1e-9)
        assert 0.75 < sum(parts[:5]) / sum(parts) < 0.95
        assert sum(getattr(row, f"{tracer}_percent") for row in table.lungs.values()) == pytest.approx(100)
    for label, row in enumerate(table.rows.values(), 1):
        assert row.volume_ml == pytest.approx((get_array(study.lobes) == label).sum() * 0.027)


def test_vq_ratio_is_elevated_in_the_embolus(fused):
    def sample_ratio(point):
        index = fused.vq_ratio.TransformPhysicalPointToIndex(fused.inverse.TransformPoint(point))
        return fused.vq_ratio[index]

    assert sample_ratio((75.0, 35.0, -30.0)) > 3
    assert 0.6 < sample_ratio((-75.0, 35.0, -20.0)) < 1.2


def test_prediction_scales_by_the_remaining_percentage(fused):
    table = fused.table
    removed_percent = table.rows["RML"].perfusion_percent + table.rows["RLL"].perfusion_percent
    assert table.after_surgery(2.0, ["rml", "Right lower lobe", "RLL"]) == pytest.approx(2 - removed_percent / 50)
    assert table.after_surgery(100, "left lung", tracer="ventilation") == pytest.approx(
        table.lungs["Right lung"].ventilation_percent
    )
    with pytest.raises(lungreg.InputError, match="cannot be removed"):
        table.after_surgery(2.0, ["LML"])


def test_result_is_invariant_to_pose_grids_and_a_shift_between_tracers(study, fused):
    rotation, offset = DIRECTIONS["oblique"], np.array([400, -250, 900])
    ventilation = resample_to_direction(study.ventilation, "left-handed", (5, 5, 3.5), 0)
    ct = get_array(study.ct)
    ct[(get_array(study.lobes) == 4) & (np.indices(ct.shape)[0] % 4 == 0)] = -990
    result = lungreg.fuse(
        make_image_like(study.ct, ct),
        resample_to_direction(study.lobes, "coronal", (2, 2, 2), 0, sitk.sitkNearestNeighbor),
        ventilation=transform_grid(ventilation, rotation, offset + np.array([12, -8, 25])),
        perfusion=transform_grid(study.perfusion, rotation, offset),
    )
    assert result.quality.ok
    assert compute_percent_errors(result.table, get_lobar_percents(fused.table)).max() < 0.3
    np.testing.assert_allclose(result.ventilation_shift, (-12, 8, -25), atol=1.5)
    assert result.table.rows["RML"].emphysema_percent == pytest.approx(25, abs=3)
    assert result.table.rows["LUL"].emphysema_percent < 1


@pytest.mark.parametrize("resolution_mm", [10, 20])
def test_percentages_are_accurate_with_all_simulated_artefacts(thorax, resolution_mm):
    options = dict.fromkeys(("tracer_outside", "hot_spots", "attenuation", "breathing_blur"), True)
    study = lungreg.simulate_spect(thorax, defects=[lungreg.Defect("LUL")], resolution_mm=resolution_mm, **options)
    result = lungreg.fuse(study.ct, study.lobes, ventilation=study.ventilation, perfusion=study.perfusion)
    errors = compute_percent_errors(result.table, study.true_percent)
    assert errors.mean() < 0.5
    assert errors.max() < 1.1
    ranges = compute_percent_errors(result.table, study.true_percent, "uncertainty")
    assert (errors < ranges).all()
    assert compute_landmark_distances(result.transform, study.spect_points, study.ct_points).mean() < 3
    assert result.attenuation_corrected == {"perfusion": False, "ventilation": False}
    assert result.quality.ok
    assert "hot_spots_excluded" in [note.code for note in result.correction_notes]


def test_aligned_scans_get_the_identity_transform_despite_attenuation(thorax):
    study = lungreg.simulate_spect(thorax, aligned=True, attenuation=True)
    for method in ("predicted", "none"):
        result = lungreg.fuse(
            study.ct, study.lobes, ventilation=study.ventilation, perfusion=study.perfusion, method=method
        )
        assert compute_landmark_distances(result.transform, study.spect_points, study.ct_points).max() < 1e-6
        assert compute_percent_errors(result.table, study.true_percent).mean() < 0.35


@pytest.mark.parametrize(("method", "limit"), [("mutual-information", 1.2), ("predicted", 1.0)])
def test_one_tracer_suffices_for_mutual_information_and_a_population_model(study, people_model, method, limit):
    model = people_model if method == "predicted" else None
    result = lungreg.fuse(study.ct, study.lobes, ventilation=study.ventilation, method=method, model=model)
    assert compute_percent_errors(result.table, study.true_percent).mean() < limit
    assert result.table.rows["RUL"].perfusion_percent is None
    assert result.vq_ratio is None


def test_with_zones_each_lung_has_three_zones_and_negative_counts_give_a_warning(study):
    counts = get_array(study.perfusion).astype(np.float32)
    counts[:, :4], counts[:, -4:] = np.nan, -20
    result = lungreg.fuse(study.ct, perfusion=make_image_like(study.perfusion, counts), zones=True)
    truth = study.true_percent["perfusion"]
    assert len(result.table.rows) == 6
    assert result.table.lungs["Left lung"].perfusion_percent == pytest.approx(truth["LUL"] + truth["LLL"], abs=1)
    percents = {name: row.perfusion_percent for name, row in result.table.rows.items()}
    assert percents["Right upper zone"] < 2 < percents["Left upper zone"]
    assert result.table.removable_names == ["Left lung", "Right lung"]
    assert result.table.build_surgery_table(["left lung"], fev1=1.9).column(
        "segment_count_prediction"
    ) == pytest.approx([1])
    for name in ("RLL", "Right lower", "Right lower zone"):
        with pytest.raises(lungreg.InputError, match="a zone is no lobe"):
            result.table.after_surgery(2, [name])
    assert "spect_negative" in result.quality.codes


def test_a_lobe_merged_into_its_neighbour_gives_a_warning(study):
    lobes = relabel_lobes(study.lobes, (1, 2, 3, 3, 5))
    result = lungreg.fuse(study.ct, lobes, perfusion=study.perfusion)
    assert result.quality.verdict == "check"
    assert [(f.code, f.values) for f in result.quality.findings] == [("lobe_missing", {"lobe": "RML"})]


def test_a_resected_lobe_gets_zero_percent_without_a_failure(study):
    resected = get_array(study.lobes) == 3  # the cold lobe
    ct = make_image_like(study.ct, np.where(resected, np.int16(20), get_array(study.ct)))
    lobes = {
        name: study.lobes == label for label, name in enumerate(("LUL", "LLL", "RUL", "RML", "RLL"), 1) if label != 3
    }
    result = lungreg.fuse(ct, lobes, perfusion=study.perfusion)
    assert not result.quality.failed
    assert result.table.rows["RUL"].perfusion_percent == 0
    assert compute_percent_errors(result.table, study.true_percent).mean() < 1.5


@pytest.mark.parametrize(
    ("corrupt", "method", "code", "flip"),
    [
        (lambda q: transform_grid(q, np.diag([1, 1, -1])), "predicted", "spect_mirrored", "head to foot"),
        (lambda q: transform_grid(q, np.diag([-1, 1, 1])), "predicted", "spect_mirrored", "left to right"),
        (lambda q: transform_grid(q, np.diag([-1, 1, 1])), "none", "spect_mirrored", "left to right"),
        (lambda q: transform_grid(q, shift=(0, 0, 150)), "none", "spect_counts_outside_lungs", None),
        (lambda q: q * 0 + 5 + sitk.ShotNoise(q * 0 + 20, 1, 1), "predicted", "spect_counts_outside_lungs", None),
    ],
)
def test_a_failed_fit_gives_no_percentages(study, corrupt, method, code, flip):
    result = lungreg.fuse(study.ct, study.lobes, perfusion=corrupt(study.perfusion), method=method)
    assert result.quality.failed
    assert (code, flip) in [(finding.code, finding.values.get("flip")) for finding in result.quality.findings]
    assert {finding.severity for finding in result.quality.findings} == {"failed"}
    assert {row.perfusion_percent for row in result.table.rows.values()} == {None}
    with pytest.raises(lungreg.InputError, match="fusion failed"):
        result.table.after_surgery(2, ["RUL"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: {"lobes": relabel_lobes(s.lobes, (3, 5, 1, 1, 2))}, "swapped"),
        (lambda s: {"lobes": relabel_lobes(s.lobes, (2, 1, 3, 4, 5))}, "LUL lies below LLL"),
        (lambda s: {"lobes": relabel_lobes(s.lobes, (41, 43, 45, 47, 49))}, "say which is which"),
        (lambda s: {"lobes": transform_grid(s.lobes, shift=(0, 0, -150))}, "lie on lung"),
        (lambda s: {"lobes": s.lobes * 0}, "empty"),
        (lambda s: {"perfusion": s.perfusion * 0}, "same value everywhere"),
        (lambda s: {"perfusion": sitk.Cast(s.perfusion, sitk.sitkFloat32) * -1}, "negative"),
        (lambda s: {"perfusion": s.ct}, "looks like a CT"),
        (lambda s: {"perfusion": None}, "at least one"),
        (lambda s: {"ct": s.ventilation}, "Hounsfield"),
    ],
)
def test_invalid_input_raises_an_error_with_its_cause(study, change, message):
    with pytest.raises(lungreg.InputError, match=message):
        lungreg.fuse(**{"ct": study.ct, "lobes": study.lobes, "perfusion": study.perfusion} | change(study))


@pytest.mark.parametrize(
    ("name", "lobe"),
    [
        ("lung_upper_lobe_left", "LUL"),
        ("superior lobe of left lung", "LUL"),
        ("middle lobe of right lung", "RML"),
        ("right lower lobe", "RLL"),
        ("LeftLowerLobe", "LLL"),
        ("rul", "RUL"),
        ("right lung", "Right lung"),
        ("right upper lobe nodule", None),
        ("left middle lobe", None),
        ("kidney_left", None),
    ],
)
def test_segment_names_are_parsed_as_regions(name, lobe):
    assert parse_region_name(name) == lobe


def test_the_commands_simulate_and_fuse(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    defect = ["--defect", "place=lll", "depth=1", "tracer=ventilation"]
    assert main(["phantom", "-o", ".", "--spacing", "4", "--frames", "2", *defect]) == 0
    truth = json.loads((tmp_path / "truth.json").read_text())
    assert truth["ventilation_percent"]["LLL"] == 0 < truth["perfusion_percent"]["LLL"]
    assert (tmp_path / "frame_01.nrrd").exists()
    sitk.WriteImage(relabel_lobes(sitk.ReadImage("lobes.nrrd"), (14, 13, 12, 11, 10)), "Doe-Jane.nii.gz")
    arguments = ["fuse", "--ct", "ct.nrrd", "--lobes", "Doe-Jane.nii.gz", "-o", "out"]
    arguments += ["--remove", "LLL", "--dlco-percent", "80"]
    arguments += ["--ventilation", "ventilation.nrrd", "--perfusion", "perfusion.nrrd"]
    assert main([*arguments, "--lobe-names", "LUL=14", "LLL=13", "RUL=12", "RML=11", "rll=10"]) == 0

    header, *rows = read_csv("out/table.csv")
    percents = {row[0]: float(row[header.index("Q (%)")]) for row in rows[:5]}
    assert percents == pytest.approx(truth["perfusion_percent"], abs=1.2)
    assert float(read_csv("out/surgery.csv")[1][-1]) == pytest.approx(80 - 0.8 * percents["LLL"])
    assert [lobe.name for lobe in lungreg.read_structures("out/lobes.seg.nrrd")] == list(percents)
    report = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert "Research software" in report
    assert "Doe-Jane" not in report


def test_percentages_are_formatted_with_one_decimal(fused):
    table = fused.table.to_table()
    for row in table.format_rows()[:7]:
        cells = [cell for field, cell in zip(table.fields, row, strict=True) if field.unit == "%"]
        assert {len(cell.split(".")[1]) for cell in cells} == {1}


def test_headline_keys_select_the_percentages_from_the_summary(fused):
    rows = dict(fused.summary().select_rows(*fused.headline_keys).rows)
    assert len(rows) == 16  # five lobes and two lungs for each tracer, and the mismatch
    assert rows["Perfusion, RUL (%)"] == fused.table.rows["RUL"].perfusion_percent


def test_replacing_the_prediction_part_gives_the_report_of_a_run_with_that_prediction(fused):
    page = Page.from_json(fused.page_json)
    assert page.html() == fused.report
    prediction = fused.table.build_surgery_table(["RLL"], fev1=2.1)
    page.replace_part(PREDICTION_PART, render_prediction_part(prediction))
    assert "ppoFEV1" in page.parts[PREDICTION_PART]
    assert page.html() == replace(fused, surgery=prediction).report


def test_the_report_module_and_the_result_import_without_numba():
    code = "import sys, lungreg.fusion.report; sys.exit('numba' in sys.modules)"
    environment = os.environ | {"PYTHONPATH": str(Path(lungreg.__file__).parents[1])}
    assert subprocess.run([sys.executable, "-c", code], env=environment, check=False).returncode == 0
