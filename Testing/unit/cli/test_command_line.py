import json
import os

import numpy as np
import pytest
import SimpleITK as sitk

from lungreg.cli.main import main
from support import compute_landmark_distances, get_array, read_csv


@pytest.fixture
def files(breath, tmp_path, monkeypatch):
    directory = tmp_path / "Müller Jörg"
    directory.mkdir()
    monkeypatch.chdir(directory)
    for name, image, points in (("f", breath.fixed, breath.fixed_points), ("m", breath.moving, breath.moving_points)):
        sitk.WriteImage(image, f"{name}.nii.gz")
        np.savetxt(f"{name}.txt", points)
    return directory


def test_register_writes_its_documented_outputs(breath, files, capsys):
    argv = ["register", str(files / "f.nii.gz"), "m.nii.gz", "-o", "out", "--inverse"]
    assert main([*argv, "--fixed-landmarks", "f.txt", "--moving-landmarks", "m.txt"]) == 0
    transform = sitk.ReadTransform("out/transform.h5")
    summary = dict(read_csv("out/summary.csv"))
    assert float(summary["Landmark error, mean (mm)"]) == pytest.approx(breath.compute_mean_tre(transform), abs=1e-3)
    assert (
        compute_landmark_distances(
            sitk.ReadTransform("out/inverse.h5"), breath.moving_points, breath.fixed_points
        ).mean()
        < 1
    )
    expected = sitk.Resample(breath.moving, breath.fixed, transform, sitk.sitkLinear, -1000)
    assert np.percentile(np.abs(get_array(sitk.ReadImage("out/warped.nrrd")) - get_array(expected)), 99.9) <= 1
    assert json.loads((files / "out/run.json").read_text())["verdict"] == "good"
    report = (files / "out/report.html").read_text(encoding="utf-8")
    assert report.count("data:image/png") == 9
    assert "Müller" not in report
    printed = capsys.readouterr()
    assert "Landmark error, mean" in printed.out
    assert "100%" in printed.err


def test_earlier_results_are_replaced_only_when_asked(files, capsys):
    argv = ["register", "f.nii.gz", "m.nii.gz", "-o", "out"]
    assert main([*argv, "--inverse"]) == 0
    (files / "out/notes.txt").write_text("mine")
    assert main(argv) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert main([*argv, "--overwrite"]) == 0
    assert {"notes.txt", "inverse.h5"} & set(os.listdir("out")) == {"notes.txt"}


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["absent.nrrd", "m.nii.gz"], "absent.nrrd does not exist"),
        (["f.txt", "m.nii.gz"], "not a readable image"),
        (["f.nii.gz", "m.nii.gz", "--fixed-landmarks", "f.txt"], "give both"),
        (["f.nii.gz", "m.nii.gz", "--damping", "-1"], "damping must be at least 0"),
    ],
)
def test_bad_input_exits_2_with_one_line_and_no_output(files, capsys, argv, message):
    assert main(["register", *argv, "-o", "out", "-q"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (files / "out").exists()


def test_a_failed_verdict_exits_1_and_is_in_the_report(breath, files):
    sitk.WriteImage(sitk.AdditiveGaussianNoise(breath.moving[:40, :40, :40] * 0, 50, 0, 1), "noise.nrrd")
    assert main(["register", "f.nii.gz", "noise.nrrd", "-o", "out"]) == 1
    assert "verdict failed" in (files / "out/report.html").read_text(encoding="utf-8")


def test_the_demo_recovers_the_simulated_motion_and_perfusion(tmp_path):
    assert main(["demo", str(tmp_path)]) == 0
    assert float(dict(read_csv(tmp_path / "registration/summary.csv"))["Landmark error, mean (mm)"]) < 0.8
    truth = json.loads((tmp_path / "input/truth.json").read_text())["perfusion_percent"]
    summary = dict(read_csv(tmp_path / "fusion/summary.csv"))
    errors = [float(summary[f"Perfusion, {lobe} (%)"]) - percent for lobe, percent in truth.items()]
    assert np.abs(errors).mean() < 0.25
    assert np.abs(errors).max() < 1
