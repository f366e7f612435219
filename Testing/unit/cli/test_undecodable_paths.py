"""Paths that are not UTF-8, on which SimpleITK aborts the process."""

import os
import shutil

import numpy as np
import pytest
import SimpleITK as sitk

import lungreg
from dicom_samples import assert_images_equal, make_random_image, write_slices
from lungreg.cli.main import main
from lungreg.commands import TASKS
from lungreg.io.output import stage_file
from lungreg.tasks.execution import run_to_files
from unit.io.transforms.test_other_programs import make_field_image, write_two_stage_transform

LATIN_1 = os.fsdecode(b"m\xfcller")
REFUSAL = r"m\\xfcller.* is not valid UTF-8"


@pytest.fixture
def directory(tmp_path):
    """Valid files of each kind, in a directory whose name is not UTF-8."""
    source = tmp_path / "source"
    write_two_stage_transform(source, "shift")
    mask = sitk.Cast(make_random_image() > 0, sitk.sitkUInt8)
    for suffix in ("nrrd", "nii.gz", "mhd", "seg.nrrd"):
        sitk.WriteImage(mask, source / f"image.{suffix}")
    sitk.WriteImage(sitk.JoinSeries([mask, mask]), source / "phases.nrrd")
    sitk.WriteImage(make_field_image(), source / "o_1Warp.nii.gz")
    for name in ("shift.tfm", "shift.h5", "o_0GenericAffine.mat"):
        sitk.WriteTransform(sitk.TranslationTransform(3, (1, 0, 0)), source / name)
    (source / "surface.obj").write_text("v 0 0 0\nv 20 0 0\nv 0 20 0\nv 0 0 20\nf 1 3 2\nf 1 2 4\nf 1 4 3\nf 2 3 4\n")
    np.savetxt(source / "points.txt", np.eye(3) * 20)
    return source.rename(tmp_path / LATIN_1)


@pytest.mark.parametrize(
    ("reader", "name"),
    [
        ("read_image", "image.nrrd"),
        ("read_image", "image.nii.gz"),
        ("read_image", "image.mhd"),
        ("read_dose", "image.nrrd"),
        ("read_phases", "phases.nrrd"),
        ("read_structures", "image.seg.nrrd"),
        ("read_structures", "surface.obj"),
        ("read_transform", "shift.tfm"),
        ("read_transform", "shift.h5"),
        ("read_transform", "o_1Warp.nii.gz"),
    ],
)
def test_readers_refuse_the_path_and_accept_the_working_directory(directory, monkeypatch, reader, name):
    read = getattr(lungreg, reader)
    with pytest.raises(lungreg.InputError, match=REFUSAL):
        read(directory / name)
    monkeypatch.chdir(directory)
    assert type(read(name)) is type(read(directory / name))
    with pytest.raises(lungreg.InputError, match=REFUSAL):
        read(shutil.copy(name, LATIN_1 + name.replace("o_1", "")))
    with open(name, "r+b") as file:
        file.truncate(5)
    with pytest.raises(lungreg.InputError):
        read(name)


def test_readers_without_simpleitk_accept_the_path(directory):
    write_slices(directory / "ct", make_random_image())
    assert_images_equal(lungreg.read_image(directory / "ct"), make_random_image())
    assert lungreg.read_landmarks(directory / "points.txt")[0].tolist() == [20, 0, 0]
    assert lungreg.read_transform(directory).TransformPoint((5, -8, 12)) == pytest.approx((10, -13, 17))


def test_a_command_runs_in_the_working_directory(directory, monkeypatch):
    monkeypatch.chdir(directory)
    for _ in range(2):
        argv = ["align", "surface.obj", "surface.obj", "--rigid", "-o", "out", "--overwrite"]
        assert main([*argv, "-q"]) == 0
    assert lungreg.read_transform("out").TransformPoint((5, 5, 5)) == pytest.approx((5, 5, 5), abs=1)


@pytest.mark.parametrize(
    "command",
    [
        "register IMAGE IMAGE",
        "track IMAGE IMAGE",
        "compare IMAGE IMAGE",
        "dose IMAGE --structures IMAGE",
        "evaluate IMAGE",
        "align IMAGE IMAGE",
        "train IMAGE 2.nrrd 3.nrrd",
        "fuse --ct IMAGE --lobes IMAGE --perfusion IMAGE",
    ],
)
def test_commands_refuse_inputs_and_outputs(directory, tmp_path, monkeypatch, capsys, command):
    monkeypatch.chdir(tmp_path)
    for name in ("2.nrrd", "3.nrrd"):
        shutil.copy(directory / "image.nrrd", name)
    valid_image = shutil.copy(directory / "image.nrrd", tmp_path)
    for image, output in ((directory / "image.nrrd", tmp_path), (valid_image, directory)):
        argv = [str(image) if word == "IMAGE" else word for word in command.split()]
        assert main([*argv, "-o", str(output / "out"), "-q"]) == 2
        assert "is not valid UTF-8" in capsys.readouterr().err
        assert not (output / "out").exists()


def test_an_output_is_refused_before_the_work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def reject_progress(*_):
        pytest.fail("The task started.")

    for command, output, report in (
        ("phantom", LATIN_1, None),
        ("train", f"{LATIN_1}.npz", None),
        ("train", "model.npz", tmp_path / f"{LATIN_1}.html"),
    ):
        arguments = TASKS[command].build_arguments({"subjects": []} if command == "train" else {})
        with pytest.raises(lungreg.InputError, match=REFUSAL):
            run_to_files(TASKS[command], arguments, tmp_path / output, report=report, progress=reject_progress)


@pytest.mark.parametrize("argv", [["evaluate", "shift.tfm", "--purpose", LATIN_1], ["batch", f"{LATIN_1}/cases.csv"]])
def test_text_and_case_lists_are_refused_by_the_parser(argv, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([*argv, "-o", "out"])
    assert "is not valid UTF-8" in capsys.readouterr().err


def test_a_name_that_reaches_an_output_is_refused(tmp_path):
    with pytest.raises(lungreg.InputError, match=REFUSAL), stage_file(tmp_path / "names.csv", overwrite=False) as file:
        file.write_text(LATIN_1, encoding="utf-8")
    assert not os.listdir(tmp_path)
