"""Runs the tutorials' commands, and checks the results that their text states."""

import functools
import re
import shlex
from pathlib import Path

import pytest

import lungreg
from lungreg.cli.main import main
from registration_cache import cached_phase_registration  # noqa: F401
from support import read_csv

pytestmark = pytest.mark.usefixtures("cached_phase_registration")

TUTORIALS = Path(__file__).parents[1] / "docs" / "tutorials"
_SPACING_MM = "5"  # of the samples; the tutorials' own 3 mm take three times as long


@functools.cache
def simulate_sample(name, base_directory):
    """The directory of a sample, which several tutorials share."""
    directory = base_directory / f"sample_{name}"
    assert main(["sample", name, "-o", str(directory), "--spacing", _SPACING_MM, "-q"]) == 0
    return directory


@pytest.fixture
def run_tutorial(tmp_path, tmp_path_factory, monkeypatch):
    """Runs a page's commands in an empty directory, and asserts that each file in its tables exists."""
    monkeypatch.chdir(tmp_path)

    def run_commands(name, *extra_options):
        text = (TUTORIALS / f"{name}.md").read_text("utf-8")
        for line in re.findall(r"(?m)^    lungreg (.*)", text.replace("\\\n", "")):
            match shlex.split(line):
                case ["sample", sample_name, "-o", output_directory]:
                    Path(output_directory).symlink_to(simulate_sample(sample_name, tmp_path_factory.getbasetemp()))
                case arguments:
                    assert main([*arguments, "-q", *extra_options]) == 0
        cells = re.findall(r"(?m)^\| (`.*?`) \|", text)
        files = [file for cell in cells for file in re.findall(r"`(.*?)`", cell)]
        assert files
        assert [file for file in files if not Path(file).exists()] == []

    return run_commands


def read_summary(directory):
    return {row[0]: row[1] for row in read_csv(Path(directory, "summary.csv"))}


def read_table(path):
    header, *rows = read_csv(Path(path))
    return {row[0]: dict(zip(header, row, strict=True)) for row in rows}


def test_planning_tutorial_measures_the_true_motion_and_the_dose_loss(run_tutorial):
    run_tutorial("planning")
    assert read_summary("tracked")["Verdict"] == "good"
    true_mm = float(read_summary("clinic")["True GTV range, head-foot (mm)"])
    measured_mm = float(read_table("tracked/motion_range.csv")["GTV"]["Head-foot (mm)"])
    assert measured_mm == pytest.approx(true_mm, abs=float(_SPACING_MM) / 2)
    planned = lungreg.read_structures("tracked/average_structures.dcm")
    assert planned["GTV PTV"].volume_ml > planned["GTV ITV"].volume_ml > 20
    static, moving = (read_table(f"{name}/dose_statistics.csv")["GTV"] for name in ("static", "tracked"))
    assert float(static["D95 (Gy)"]) > 53 > 45 > float(moving["D95 (Gy)"])


def test_gating_tutorial_shrinks_the_itv_and_gates_the_dose_alike(run_tutorial):
    run_tutorial("gating", "--zones")  # the planning tutorial covers the segmented lobes
    free, gated = read_summary("free"), read_summary("gated")
    assert (gated["Verdict"], gated["Gating window"], float(gated["Duty cycle (%)"])) == ("good", "30% to 70%", 50)
    row = next(row for row in read_csv(Path("free/gating.csv")) if row[1] == "30% to 70%")
    assert float(row[-1]) == pytest.approx(float(gated["GTV ITV (mL)"]), abs=0.06)
    assert float(gated["GTV ITV (mL)"]) < 0.75 * float(free["GTV ITV (mL)"])
    assert float(free["GTV MidP PTV (mL)"]) < 0.75 * float(free["GTV PTV (mL)"])
    exported = lungreg.read_structures("gated/average_structures.dcm")["GTV ITV"]
    assert exported.volume_ml == pytest.approx(float(gated["GTV ITV (mL)"]), rel=0.02)
    assert float(read_table("gated/dose_statistics.csv")["GTV"]["D95 (Gy)"]) > 48  # ungated: below 45


def test_reirradiation_tutorial_accumulates_the_expected_eqd2(run_tutorial):
    run_tutorial("reirradiation")
    assert read_summary("carried")["Verdict"] == "good"
    assert read_summary("checked")["Verdict"] == "check"
    assert float(read_summary("checked")["Landmark error, mean (mm)"]) < 1.5
    old_gy = float(read_summary("clinic")["True old dose at the new GTV's centre (Gy)"])
    expected = old_gy * (old_gy / 30 + 10) / 12 + 50 * (50 / 5 + 10) / 12
    total = read_table("total/dose_statistics.csv")["GTV_new"]
    assert float(total["Mean (Gy EQD2)"]) == pytest.approx(expected, abs=3)


def test_surgery_tutorial_predicts_the_true_fev1(run_tutorial):
    run_tutorial("surgery")
    assert read_summary("fused")["Verdict"] == "good"
    removed = float(read_summary("clinic")["True perfusion, RLL (%)"]) / 100
    predicted = float(read_table("fused/surgery.csv")["FEV1"]["Predicted from perfusion"])
    assert predicted == pytest.approx(1.9 * (1 - removed), abs=0.03)
