"""Runs the tutorials on constraints and on a cohort, and checks the results that their text states."""

import csv
import re
import shlex
from pathlib import Path

import pytest

import lungreg
from lungreg.cli.main import main

TUTORIALS = Path(__file__).parents[1] / "docs" / "tutorials"
_SPACING_MM = "6"  # of the sample; the tutorials' own 3 mm take several times as long


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sample")
    assert main(["sample", "reirradiation", "-o", str(directory), "--spacing", _SPACING_MM, "-q"]) == 0
    return directory


def read_commands(name):
    text = (TUTORIALS / f"{name}.md").read_text("utf-8")
    return text, [shlex.split(line) for line in re.findall(r"(?m)^ *lungreg (.*)", text.replace("\\\n", ""))]


def read_rows(path):
    return list(csv.DictReader(Path(path).read_text("utf-8").splitlines()))


def test_the_reirradiation_tutorial_reaches_its_decision(sample, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("clinic").symlink_to(sample)
    text, commands = read_commands("reirradiation")
    Path("limits.csv").write_text(re.search(r"(?s)```csv\n(.*?)```", text)[1])
    for command in commands:
        if command[-1] in ("carried", "decision"):
            assert main([*command, "-q"]) == 0
    rows = read_rows("decision/dose_constraints.csv")
    assert [row["Status"] for row in rows] == ["pass", "fail", "pass"]
    assert all(float(row["Lowest"]) <= float(row["Value"]) <= float(row["Highest"]) for row in rows)
    assert float(rows[0]["Lowest"]) < float(rows[0]["Highest"])


def test_the_cohort_tutorial_gives_the_doses_of_single_runs(sample, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("export").symlink_to(sample)
    text, (_, inventory, batch) = read_commands("cohort")
    assert main([*inventory, "-q"]) == 0
    names = Path("list/names.csv")
    names.write_text(re.sub(r"(?m)^GTV_\w+,", "GTV,", names.read_text()))
    assert main([*batch, "-q"]) == 0
    assert all(Path(file).exists() for file in re.findall(r"(?m)^\| `(.*?)` \|", text))
    rows = [row for row in read_rows("results/results.csv") if (row["Structure"], row["Metric"]) == ("GTV", "Mean")]
    for row, course in zip(rows, ("old", "new"), strict=True):
        expected = lungreg.dose_statistics(sample / course / "rtdose.dcm", sample / course / "rtstruct.dcm")
        assert float(row["Value"]) == pytest.approx(expected[f"GTV_{course}"].mean_gy)
