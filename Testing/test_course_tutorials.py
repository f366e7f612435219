"""Runs the tutorials of a course and of commissioning, and checks what their text states."""

from pathlib import Path

import pytest

from support import read_csv
from test_tutorials import read_summary, read_table, run_tutorial  # noqa: F401


def test_course_tutorial_finds_the_true_dose_and_the_change(run_tutorial):  # noqa: F811
    run_tutorial("course")
    truth, summary = read_summary("clinic"), read_summary("course")
    assert summary["First fraction with changed anatomy"] == truth["True first fraction with changed anatomy"]
    assert float(summary["GTV: Mean (Gy)"]) == pytest.approx(float(truth["True mean dose of the GTV (Gy)"]), abs=0.3)
    assert float(summary["CTV: D95 (Gy)"]) < float(summary["CTV: D95, planned (Gy)"]) - 1
    rows = read_table("course/scans.csv").values()
    assert [(row["Day"], row["Position from"]) for row in rows] == [
        (str(7 * week), "online registration") for week in range(4)
    ]
    header, *rows = read_csv("course/trends.csv")
    gtv = dict(zip(header, [row for row in rows if "GTV" in row][-1], strict=True))
    assert float(gtv["Volume change (%)"]) == pytest.approx(100 * ((11 / 16) ** 3 - 1), abs=10)
    assert float(gtv["Shift to the head (mm)"]) == pytest.approx(8, abs=1.5)
    for file in (file for file in Path("course").iterdir() if file.suffix in (".csv", ".json")):
        assert not any(text in file.read_text("utf-8") for text in ("SIMULATED", "20200113", "2020-01"))


def test_commissioning_tutorial_passes_its_two_cases(run_tutorial):  # noqa: F811
    run_tutorial("commissioning")
    assert read_summary("scores")["Verdict"] == "check"
    rows = read_csv("scores/scores.csv")[1:]
    assert {(row[0], row[1], row[3]) for row in rows} == {
        ("rotation", "linear", "pass"),
        ("local", "deformable", "pass"),
    }
