"""Nothing that a user made is replaced or deleted, and an interruption leaves the earlier result whole."""

import os
import subprocess
import sys

import numpy as np
import pytest
import SimpleITK as sitk

import lungreg
from lungreg.cli.main import main
from lungreg.io import output
from lungreg.tasks import result as results

EVALUATE = ["evaluate", "shift.tfm", "-q", "--overwrite"]
LANDMARKS = ["--fixed-landmarks", "points.txt", "--moving-landmarks", "points.txt"]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savetxt("points.txt", np.eye(3) * 20)
    sitk.WriteTransform(sitk.TranslationTransform(3, (1, 0, 0)), "shift.tfm")


def read_files(directory):
    return {file: file.read_bytes() for file in directory.rglob("*") if file.is_file()}


@pytest.mark.parametrize("name", ["landmarks.csv", "summary.csv", "run.json", "jacobian.nrrd"])
def test_a_users_file_with_an_outputs_name_stays(tmp_path, capsys, name):
    (tmp_path / name).write_text("mine")
    before = read_files(tmp_path)
    assert main([*EVALUATE, *LANDMARKS, "-o", "."]) == 2
    assert "not as an earlier run left it" in capsys.readouterr().err
    assert read_files(tmp_path) == before


def test_a_users_file_that_this_run_would_not_write_stays(tmp_path):
    (tmp_path / "structures.csv").write_text("mine")
    for _ in range(2):
        assert main([*EVALUATE, *LANDMARKS, "-o", "."]) == 0
    assert (tmp_path / "structures.csv").read_text() == "mine"


def test_a_result_that_the_user_has_edited_stays(tmp_path):
    assert main([*EVALUATE, *LANDMARKS, "-o", "out"]) == 0
    with open("out/landmarks.csv", "a") as file:
        file.write("checked\n")
    before = read_files(tmp_path)
    assert main([*EVALUATE, *LANDMARKS, "-o", "out"]) == 2
    assert read_files(tmp_path) == before


def test_an_earlier_result_that_is_now_an_input_stays(breath, registered, tmp_path, capsys):
    registered.save("out")
    sitk.WriteImage(breath.fixed, "fixed.nrrd")
    os.link("out/warped.nrrd", "linked.nrrd")
    before = read_files(tmp_path)
    for moving in ("out/warped.nrrd", "out/../out/warped.nrrd", "linked.nrrd"):
        assert main(["register", "fixed.nrrd", moving, "-o", "out", "--overwrite", "-q"]) == 2
        assert "is an input" in capsys.readouterr().err
    assert read_files(tmp_path) == before


def test_obsolete_outputs_of_the_earlier_run_are_deleted(tmp_path):
    assert main([*EVALUATE, *LANDMARKS, "-o", "out"]) == 0
    field = sitk.Image((4, 4, 4), sitk.sitkVectorFloat64)
    sitk.WriteImage(field, "field.nrrd")
    assert main(["evaluate", "field.nrrd", "-q", "--overwrite", "-o", "out"]) == 0
    assert not (tmp_path / "out/landmarks.csv").exists()


def test_without_overwrite_nothing_is_replaced(registered):
    registered.save("out")
    with pytest.raises(lungreg.InputError, match="exists already"):
        registered.save("out")


def test_a_model_replaces_only_a_model(tmp_path):
    model = lungreg.load_model()
    for _ in range(2):
        model.save("model.npz", overwrite=True)
    np.savez("mine.npz", x=[1])
    with pytest.raises(lungreg.InputError, match="not as an earlier run left it"):
        model.save("mine.npz", overwrite=True)


@pytest.mark.parametrize("stage", ["Finding the lungs", "Following phase 2", "Writing"])
def test_a_cancelled_track_leaves_the_earlier_result_whole(tmp_path, stage):
    from lungreg.commands import TASKS
    from lungreg.core.progress import Progress
    from lungreg.tasks.execution import run_to_files

    def raise_interrupt(_done, current_stage):
        if current_stage == stage:
            raise KeyboardInterrupt

    chest = lungreg.Thorax(spacing_mm=8)
    phases = [chest.ct(phase) for phase in (0, 0.5, 1)]
    lungreg.track(phases[:2]).save("out")
    before, options = read_files(tmp_path), {"overwrite": True, "progress": Progress(raise_interrupt)}
    with pytest.raises(KeyboardInterrupt):
        run_to_files(TASKS["track"], {"phases": phases}, tmp_path / "out", **options)
    assert read_files(tmp_path) == before


@pytest.mark.parametrize("move_count", range(7))
def test_the_next_run_recovers_from_a_kill_during_installation(tmp_path, move_count):
    """The process ends without any clearing up, after that many files have moved."""
    assert main([*EVALUATE, *LANDMARKS, "-o", "out"]) == 0
    names = sorted(os.listdir("out"))
    sitk.WriteTransform(sitk.TranslationTransform(3, (0, 1.5, 0)), "shift.tfm")
    if (child := os.fork()) == 0:
        moves, replace = iter(range(move_count)), os.replace
        os.replace = lambda *ends: os._exit(9) if next(moves, None) is None else replace(*ends)
        main([*EVALUATE, *LANDMARKS, "-o", "out"])
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9
    assert any(tmp_path.glob("out/.partial-*"))
    assert main([*EVALUATE, *LANDMARKS, "-o", "out"]) == 0
    assert sorted(os.listdir("out")) == names


def test_a_live_runs_scratch_directory_is_not_cleared(tmp_path):
    with output.open_scratch(tmp_path / "out") as scratch:
        command = [sys.executable, "-m", "lungreg", *EVALUATE, *LANDMARKS, "-o", "out"]
        subprocess.run(command, check=True)
        assert scratch.is_dir()


def test_a_failure_while_writing_leaves_nothing(registered, tmp_path, monkeypatch):
    monkeypatch.setattr(results, "write_output", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        registered.save("new/out")
    assert not (tmp_path / "new").exists()
