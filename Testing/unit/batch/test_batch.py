import itertools
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import SimpleITK as sitk

from lungreg import Cancelled, InputError, LungregError, Table, run_batch
from lungreg.batch import case as batch_case
from lungreg.batch import cohort
from lungreg.batch.process_pool import IsolatedProcessPool
from lungreg.batch.tidy_table import build_tidy_table, extract_records
from lungreg.cli.main import main
from lungreg.core.quality import Quality, create_warning
from lungreg.core.table import Field, create_fields
from lungreg.dose.structure_names import NameTable
from support import read_csv

ERROR_MM = "Landmark error, mean (mm)"
HEADINGS = "case,transform,fixed landmarks,moving landmarks\n"


def write_translation(path, mm):
    sitk.WriteTransform(sitk.TranslationTransform(3, (mm, 0, 0)), str(path))


def format_rows(*names):
    return "".join(f"{name},{name}.tfm,points.txt,points.txt\n" for name in names)


@pytest.fixture
def cases(tmp_path):
    """Transforms that miss their landmarks by 1, 1.5 and 2 mm, which is quick to evaluate."""
    directory = tmp_path / "étude 1"
    directory.mkdir()
    np.savetxt(directory / "points.txt", np.eye(3) * 20)
    for name, mm in (("a", 1), ("b", 1.5), ("c", 2)):
        write_translation(directory / f"{name}.tfm", mm)
    (directory / "cases.csv").write_text(HEADINGS + format_rows("a", "absent", "b", "c"))
    return directory / "cases.csv"


@pytest.fixture
def executed(monkeypatch):
    """The cases that were really run."""
    names, run = [], batch_case.run_to_files

    def record_and_run(task, arguments, directory, **options):
        names.append(directory.name)
        return run(task, arguments, directory, **options)

    monkeypatch.setattr(batch_case, "run_to_files", record_and_run)
    return names


def assert_only_the_missing_case_fails(table):
    assert table.column("Case") == ["a", "absent", "b", "c"]
    assert table.column("Status") == ["done", "error", "done", "done"]
    assert table.column(ERROR_MM) == [1, None, 1.5, 2]
    assert "absent.tfm does not exist" in table.column("Message")[1]


def test_the_command_continues_after_a_failing_case(cases, tmp_path, capsys):
    assert main(["batch", str(cases), "-o", str(tmp_path / "out"), "--jobs", "2"]) == 1
    headings, *lines = read_csv(tmp_path / "out/summary.csv")
    assert [line[headings.index(ERROR_MM)] for line in lines] == ["1.0", "not measured", "1.5", "2.0"]
    assert json.loads((tmp_path / "out/c/run.json").read_text())["command"] == "evaluate"
    assert "1 of 4 cases failed" in capsys.readouterr().err


def test_cases_run_on_a_thread_pool(cases, tmp_path):
    with ThreadPoolExecutor(2) as executor:
        assert_only_the_missing_case_fails(run_batch(cases, tmp_path / "out", executor=executor))


def test_cases_run_on_a_local_dask_cluster(cases, tmp_path):
    from distributed import Client, LocalCluster

    local = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": None}
    local["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=1, threads_per_worker=2, local_directory=tmp_path, **local) as cluster,
        Client(cluster) as client,
    ):
        executor = client.get_executor()
        assert_only_the_missing_case_fails(run_batch(cases, tmp_path / "out", executor=executor))
        write_translation(cases.with_name("a.tfm"), 0.25)
        assert run_batch(cases, tmp_path / "out", executor=executor).column(ERROR_MM)[0] == 0.25


def test_resumes_after_an_interruption(cases, tmp_path, executed):
    def cancel(fraction, stage):
        if fraction >= 0.75:
            raise Cancelled

    with pytest.raises(Cancelled):
        run_batch(cases, tmp_path / "out", progress=cancel)
    statuses = [line[2] for line in read_csv(tmp_path / "out/summary.csv")[1:]]
    assert statuses == ["done", "error", "done", "not run"]
    executed.clear()
    assert_only_the_missing_case_fails(run_batch(cases, tmp_path / "out"))
    assert executed == ["absent", "c"]


def test_what_has_changed_is_run_again(cases, tmp_path, executed):
    def run_again(**options):
        executed.clear()
        return run_batch(cases, tmp_path / "out", **options).column(ERROR_MM), executed

    cases.write_text(HEADINGS + format_rows("a", "b", "c"))
    run_again()
    assert run_again() == ([1, 1.5, 2], [])
    write_translation(cases.with_name("b.tfm"), 0.25)
    assert run_again() == ([1, 0.25, 2], ["b"])
    cases.write_text(HEADINGS + format_rows("c", "b") + "a,c.tfm,points.txt,points.txt")
    assert run_again() == ([2, 0.25, 2], ["a"])
    (tmp_path / "out/c/report.html").unlink()
    assert run_again()[1] == ["c"]
    assert run_again(overwrite=True)[1] == ["c", "b", "a"]


def test_a_case_that_now_fails_loses_no_file_and_reports_no_old_figure(cases, tmp_path):
    run_batch(cases, tmp_path / "out")
    (tmp_path / "out/a/notes.txt").write_text("mine")
    before = {file: file.read_bytes() for file in (tmp_path / "out/a").iterdir()}
    cases.with_name("a.tfm").write_text("damaged")
    table = run_batch(cases, tmp_path / "out")
    assert (table.column(ERROR_MM)[0], table.column("Folder")[0]) == (None, "")
    assert {file: file.read_bytes() for file in (tmp_path / "out/a").iterdir()} == before


def test_files_that_no_batch_wrote_are_not_replaced(cases, tmp_path):
    (tmp_path / "out/a").mkdir(parents=True)
    for name in ("summary.csv", "a/summary.csv"):
        (tmp_path / "out" / name).write_text("mine")
    with pytest.raises(InputError, match="exists already"):
        run_batch(cases, tmp_path / "out")
    (tmp_path / "out/summary.csv").unlink()
    table = run_batch(cases, tmp_path / "out")
    assert table.column("Status") == ["error", "error", "done", "done"]
    assert (tmp_path / "out/a/summary.csv").read_text() == "mine"


def test_a_failed_verdict_and_an_exception_have_different_statuses(cases, tmp_path, monkeypatch):
    def raise_for_case_b(task, arguments, directory, run=batch_case.run_to_files, **options):
        if directory.name == "b":
            raise ZeroDivisionError("by zero")
        return run(task, arguments, directory, **options)

    monkeypatch.setattr(batch_case, "run_to_files", raise_for_case_b)
    write_translation(cases.with_name("a.tfm"), 12)
    for _ in ("run", "resumed"):
        table = run_batch(cases, tmp_path / "out")
        assert (table.column("status")[0], table.column(ERROR_MM)[0]) == ("failed", 12)
        assert "12.0" in table.column("message")[0]
        assert "Reason" not in table.columns
        assert table.rows[2][2] == "error"
        assert table.rows[2][3].startswith("ZeroDivisionError in test_batch.py, line ")


def test_a_summary_with_a_column_for_each_method():
    summary = Table(("Measure", "pfof", "demons"), (("Error", 1.5, 2), ("Failed", "", 0)))
    expected = {"Error: pfof": 1.5, "Error: demons": 2, "Failed: demons": 0}
    assert batch_case._extract_measures(summary) == expected


def test_tables_of_any_layout_become_tidy_rows():
    trends = Table.from_fields(create_fields("scan", "day", "note", "structure", "shift"), [(1, 4, "a", "Herz", 2.5)])
    fields = create_fields("structure", "statistic", "planned")
    comparison = Table.from_fields(fields, [("Herz", "Mean (Gy)", 7.0), ("Heart", "Mean (Gy)", float("nan"))])
    summary = Table.from_measures([(Field("a", "Dice, Herz"), 0.9), (Field("b", "Scans"), 2)])
    result = SimpleNamespace(outputs={"trends": trends, "comparison": comparison}, summary=lambda: summary)
    records, structure_labels = extract_records(result)
    assert structure_labels == {"Dice, Herz"}
    assert [row[2:6] for row in build_tidy_table([("a", "task", "good", records)], NameTable()).rows] == [
        ("Herz", "Shift, scan 1, day 4", "", 2.5),  # not Heart, which this case has too
        ("Herz", "Mean, Planned", "Gy", 7.0),
        ("Heart", "Mean, Planned", "Gy", ""),
        ("Herz", "Dice", "", 0.9),
        ("", "Scans", "", 2),
    ]


def test_measures_are_selected_by_key():
    quality = Quality.from_findings([create_warning("example", "A warning.")])
    summary = Table.from_measures([(Field("motive", "Reason"), "follow-up")], quality)
    assert batch_case._extract_measures(summary) == {"Verdict": "check", "Reason": "follow-up"}


def test_a_case_record_of_release_0_1_resumes(cases, tmp_path, executed):
    cases.write_text(HEADINGS + format_rows("a"))
    run_batch(cases, tmp_path / "out")
    path = tmp_path / "out/a/case.json"
    record = {key: json.loads(path.read_text())[key] for key in ("inputs", "run", "files")}
    outcome = {"status": "done", "message": "", "measures": {"Verdict": "good", ERROR_MM: 0.75}}
    path.write_text(json.dumps({"lungreg_case": 2, **record, "outcome": outcome}))
    assert run_batch(cases, tmp_path / "out").column(ERROR_MM) == [0.75]
    assert executed == ["a"]


def test_the_tables_are_not_rewritten_after_each_case(cases, tmp_path, monkeypatch):
    """That would take quadratic time. Here a case takes one tick of the clock, and so does a write."""
    ticks, written = itertools.count(), []
    monkeypatch.setattr(cohort, "time", SimpleNamespace(monotonic=lambda: next(ticks)))
    monkeypatch.setattr(cohort, "run_case", lambda job: batch_case.CaseOutcome("done"))
    monkeypatch.setattr(cohort, "write_table", lambda table, path: written.append(path.name))
    cases.write_text(HEADINGS + format_rows(*map(str, range(200))))
    assert run_batch(cases, tmp_path / "out").column("Status") == ["done"] * 200
    assert 3 <= written.count("summary.csv") <= 7


def test_names_stay_text_and_inside_the_output(cases, tmp_path):
    names = ["../up", "=1+1", "肺1", "肝1"]
    cases.write_text(HEADINGS + "".join(f"{n},a.tfm,points.txt,points.txt\n" for n in names), "utf-8")
    table = run_batch(cases, tmp_path / "out")
    assert table.column("Status") == ["done"] * 4
    assert set(os.listdir(tmp_path / "out")) == {"batch.json", "summary.csv", "results.csv", *table.column("Folder")}
    assert read_csv(tmp_path / "out/summary.csv")[2][0] == "'=1+1"


def test_a_model_is_trained_into_its_case_directory(tmp_path):
    rng = np.random.default_rng(0)
    for index in range(4):
        inhale = rng.uniform(-1, 1, (60, 3)) * (110, 70, 100)
        np.savetxt(tmp_path / f"{index}_inhale.txt", inhale)
        np.savetxt(tmp_path / f"{index}_exhale.txt", inhale * rng.uniform(0.85, 0.98, 3))
    (tmp_path / "cases.csv").write_text("case,subjects,breaths\nall,*.txt,yes\n")
    table = run_batch(tmp_path / "cases.csv", tmp_path / "out")
    assert (table.column("Message"), table.column("Subjects used")) == ([""], [4])
    assert {"model.npz", "report.html"} < set(os.listdir(tmp_path / "out/all"))


def test_a_killed_worker_fails_only_its_case():
    with IsolatedProcessPool(1) as workers:
        killed, after = workers.submit(os._exit, 9), workers.submit(abs, -2)
        with pytest.raises(LungregError, match="process was killed"):
            killed.result()
        assert after.result() == 2


def is_writing(directory):
    return any(directory.glob(".partial-*/new/*.nrrd"))


def test_ending_the_command_leaves_no_partial_output(tmp_path):
    (tmp_path / "cases.csv").write_text("case,task,spacing,frames\na,phantom,8,40\nb,phantom,8,40\n")
    argv = [sys.executable, "-m", "lungreg", "batch", "cases.csv", "-o", "out", "-q"]
    with subprocess.Popen(argv, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        while not is_writing(tmp_path / "out/a"):
            assert process.poll() is None
            time.sleep(0.01)
        process.send_signal(signal.SIGTERM)
        assert process.communicate()[1] == "lungreg: cancelled.\n"
    assert os.listdir(tmp_path / "out/a") == ["case.json"]
    assert [line[2] for line in read_csv(tmp_path / "out/summary.csv")[1:]] == ["not run"] * 2
