"""`compare_methods` and its statistics."""

import json
import math
import re

import numpy as np
import pytest
import SimpleITK as sitk

import lungreg
from LungFusionLib.worker.exchange import Exchange
from lungreg import InputError
from lungreg.cli.main import main
from lungreg.core.table import Field
from lungreg.evaluation.comparison.report import build_comparison_report, draw_box_plot
from lungreg.evaluation.comparison.result import compute_kruskal_wallis_p, compute_rank_sum_p
from support import read_csv

PHASES = (0.8, 0, 0.9, 1)
ERROR = "Landmark error (mm)"
ERROR_FIELD = Field("landmark_error_mm", "Landmark error", "mm")


@pytest.fixture(scope="module")
def series():
    thorax = lungreg.Thorax(spacing_mm=7)
    points = thorax.landmarks(count=50)
    lobes = [{"LLL": thorax.organs(phase) == 2} for phase in PHASES]
    return [thorax.ct(p) for p in PHASES], [thorax.move(points, p) for p in PHASES], lobes


def test_p_values_match_closed_forms():
    low, middle, high = np.arange(27.0).reshape(3, 9)
    assert compute_rank_sum_p(low, high) == pytest.approx(2 / math.comb(18, 9))
    h = 12 / (27 * 28) * 9 * (9**2 + 0 + 9**2)
    assert compute_kruskal_wallis_p(np.array([low, middle, high])) == pytest.approx(math.exp(-h / 2))
    assert compute_kruskal_wallis_p(np.ones((3, 9))) == compute_rank_sum_p(low * 0, low * 0) == 1
    assert math.isnan(compute_kruskal_wallis_p(np.array([low[:3], high[:3]])))
    assert math.isnan(compute_rank_sum_p(low, high * np.nan))


def test_only_significant_differences_are_listed():
    values = np.arange(9.0) + np.array([[20], [0.5], [0]])
    verdicts = (), ("good",) * 9, ("failed",) * 9
    comparison = lungreg.Comparison(("Before", "A", "<B>"), tuple(range(9)), {ERROR_FIELD: values}, verdicts, values)
    assert comparison.statistics(ERROR).column("differs_from") == ["A, <B>", "Before", "Before"]
    assert comparison.statistics("landmark_error_mm").column("median") == [24, 4.5, 4]
    assert comparison.summary().select_rows("failure_count").rows == (("Failed registrations", "", 0, 9, ""),)
    assert "<B>" not in build_comparison_report(comparison)


def test_a_box_plot_shows_quartiles_and_outliers():
    svg = draw_box_plot(["A"], np.array([[0, 1, 2, 3, 4, 5, 6, 7, 40.0]]), "").to_svg()
    assert svg.count("<circle") == 1
    assert float(re.search(r'<rect .*?height="([\d.]+)"', svg)[1]) == pytest.approx(172 * 4 / 40)


def test_values_match_register_followed_by_evaluate(series, tmp_path):
    (images, points, lobes), fractions = series, []
    comparison = lungreg.compare_methods(
        images,
        reference=1,
        landmarks=points,
        structures=lobes,
        methods=["demons", "pfof"],
        progress=lambda fraction, _: fractions.append(fraction),
    )
    assert (comparison.methods, comparison.phases) == (("Before", "Demons", "PF+OF"), (0, 2, 3))
    evaluation = lungreg.evaluate(
        lungreg.register(images[1], images[3]),
        fixed_landmarks=points[1],
        moving_landmarks=points[3],
        fixed_structures=lobes[1],
        moving_structures=lobes[3],
    )
    before = np.linalg.norm(points[3] - points[1], axis=1).mean()
    assert comparison.values[ERROR][::2, 2] == pytest.approx([before, evaluation.landmarks.errors.mean()])
    lobe = evaluation.structures["LLL"]
    assert comparison.values["LLL: Dice"][::2, 2] == pytest.approx([lobe.before.dice, lobe.voxels.dice])
    labels = comparison.summary().select_rows("landmark_error_mm", "LLL.mean_distance_mm").column("measure")
    assert labels == [ERROR, "LLL: Mean distance (mm)"]
    assert fractions[-1] == 1
    assert (np.diff(fractions) > -1e-9).all()
    unpacked = Exchange(tmp_path).unpack(json.loads(json.dumps(Exchange(tmp_path).pack(comparison))))
    assert unpacked.tables() == comparison.tables()


def test_command_line_without_landmarks_warns_that_accuracy_is_not_measured(series, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for index in (1, 3):
        sitk.WriteImage(series[0][index], f"p{index}.nrrd")
    assert main(["compare", "p1.nrrd", "p3.nrrd", "-o", "out"]) == 0
    heading, dice, *_ = read_csv("out/summary.csv")
    assert heading[1:-1] == ["Before", "PF", "OF", "PF+OF", "Demons", "Diff. Demons"]
    assert (dice[0], dice[-1]) == ("Automatic lungs: Dice", "not measured")
    assert min(map(float, dice[2:-1])) > float(dice[1])
    record = json.loads((tmp_path / "out/run.json").read_text("utf-8"))
    assert "accuracy_not_measured" in [finding["code"] for finding in record["findings"]]


def test_a_missing_structure_is_reported_with_its_phase(series):
    images, _, lobes = series
    structures = [lobes[0] | {"Extra": lobes[0]["LLL"]}, lobes[1]]
    (finding,) = lungreg.compare_methods(images[:2], structures=structures, methods=["pfof"]).quality.findings
    assert (finding.code, finding.values) == ("phase_structure_missing", {"structure": "Extra"})
    assert finding.context == (("subject", "phase 1"),)


@pytest.mark.parametrize(
    ("make_options", "message"),
    [
        (lambda i, p: {"phases": i[:1]}, "2 to 100 phases"),
        (lambda i, p: {"phases": i[0]}, "list of 3D images"),
        (lambda i, p: {"reference": 4}, "from 0 to 3"),
        (lambda i, p: {"landmarks": p[:3]}, "4 sets"),
        (lambda i, p: {"landmarks": [*p[:3], p[3][:9]]}, "Phase 3 has 9 landmarks"),
        (lambda i, p: {"landmarks": [points + 900 for points in p]}, "outside the phase 0 image"),
        (lambda i, p: {"methods": ["best"]}, "must be one of"),
        (lambda i, p: {"methods": []}, "at least one method"),
    ],
)
def test_invalid_input_raises_input_error(series, make_options, message):
    with pytest.raises(InputError, match=message):
        lungreg.compare_methods(**{"phases": series[0]} | make_options(*series[:2]))
