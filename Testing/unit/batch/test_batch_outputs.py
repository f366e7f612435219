"""What a batch writes: verified results, no identifiers, and directory names valid on Windows."""

import os
import pickle
from pathlib import PureWindowsPath

import numpy as np
import pytest
import SimpleITK as sitk

from dicom_samples import make_random_image, write_dose, write_slices, write_spect, write_test_dicom
from lungreg import InputError, read_image, run_batch
from lungreg.batch import case as batch_case
from lungreg.batch.case_list import BatchCase, read_cases
from lungreg.cli.main import main
from lungreg.core.errors import mark_private

IDENTIFIER = "ROSSI"


def write_cases(directory, name="a"):
    np.savetxt(directory / "points.txt", np.eye(3) * 20)
    sitk.WriteTransform(sitk.TranslationTransform(3, (1, 0, 0)), str(directory / "shift.tfm"))
    (directory / "cases.csv").write_text(
        f"case,transform,fixed_landmarks,moving_landmarks\n{name},shift.tfm,points.txt,points.txt\n"
    )
    return directory / "cases.csv"


@pytest.mark.parametrize("pattern", ["a/summary.csv", "a/report.html", "a/run.json", "a/case.json", "a/*", "**/*.*"])
def test_empty_outputs_are_written_again(tmp_path, pattern):
    cases, output = write_cases(tmp_path), tmp_path / "out"
    run_batch(cases, output)
    files = list(output.glob(pattern))
    for file in files:
        file.write_bytes(b"")
    assert run_batch(cases, output).column("Status") == ["done"]
    assert min(file.stat().st_size for file in files) > 0


@pytest.mark.parametrize("name", ["summary.csv", "run.json"])
@pytest.mark.parametrize("corrupt", [lambda data: data[:40], lambda data: bytes(len(data))])
def test_changed_outputs_are_written_again_and_kept(tmp_path, name, corrupt):
    cases, file = write_cases(tmp_path), tmp_path / "out/a" / name
    run_batch(cases, tmp_path / "out")
    content = corrupt(file.read_bytes())
    file.write_bytes(content)
    table = run_batch(cases, tmp_path / "out")
    assert table.column("Status") == ["done"]
    assert "changed/" in table.column("Message")[0]
    assert file.read_bytes() != content
    assert content in [kept.read_bytes() for kept in (tmp_path / "out/a/changed").iterdir()]


def test_a_warped_image_of_0_bytes_is_computed_again(tmp_path):
    z, y, x = np.indices((24, 24, 24)) - 12.0
    image = sitk.GetImageFromArray(np.where(x**2 + 2 * y**2 + 3 * z**2 < 90, 0, -1000).astype("i2"))
    image.SetSpacing((4, 4, 4))
    sitk.WriteImage(image, tmp_path / "ct.nrrd")
    (tmp_path / "cases.csv").write_text("case,fixed,moving,method\na,ct.nrrd,ct.nrrd,demons\n")
    run_batch(tmp_path / "cases.csv", tmp_path / "out", task="register")
    warped = tmp_path / "out/a/warped.nrrd"
    expected = warped.read_bytes()
    warped.write_bytes(b"")
    run_batch(tmp_path / "cases.csv", tmp_path / "out", task="register")
    assert warped.read_bytes() == expected


def write_two_series(directory):
    for _ in range(2):
        write_slices(directory, make_random_image(), SeriesDescription=f'Chest "{IDENTIFIER}"')


def write_truncated_slice(directory):
    file = write_slices(directory, make_random_image())[0].rename(directory / f"{IDENTIFIER}.CT.1.IMA")
    file.write_bytes(file.read_bytes()[:-20])


@pytest.mark.parametrize(
    ("write_input", "message"),
    [
        (write_two_series, "#1 CT (6 slices), #2 CT (6 slices); choose one"),
        (write_truncated_slice, "scan) is truncated"),
        (lambda d: write_test_dicom(d / "1", "CT", Modality=IDENTIFIER), "holds only #1;"),
        (lambda d: write_spect(d / "1", make_random_image(low=0), IDENTIFIER), "planar"),
        (lambda d: write_dose(d / "1", make_random_image(low=0), DoseUnits=IDENTIFIER), "export it in Gy"),
    ],
)
def test_no_identifier_reaches_an_output(tmp_path, write_input, message):
    write_input(tmp_path / "scan")
    with pytest.raises(InputError, match=IDENTIFIER):
        read_image(tmp_path / "scan")
    (tmp_path / "cases.csv").write_text("case,task,fixed,moving\na,register,scan,scan\n")
    assert message in run_batch(tmp_path / "cases.csv", tmp_path / "out").column("Message")[0]
    for file in (tmp_path / "out").rglob("*.*"):
        assert IDENTIFIER not in file.read_text("utf-8")


def test_no_identifier_reaches_the_terminal(tmp_path, capfd):
    write_two_series(tmp_path / "scan")
    (tmp_path / "cases.csv").write_text("case,task,fixed,moving\na,register,scan,scan\n")
    assert main(["batch", str(tmp_path / "cases.csv"), "-o", str(tmp_path / "out")]) == 1
    printed = "".join(capfd.readouterr())
    assert "several series" in printed
    assert IDENTIFIER not in printed


def test_the_text_of_an_unexpected_exception_is_omitted(tmp_path, monkeypatch):
    monkeypatch.setattr(batch_case, "run_to_files", lambda *_, **__: float(IDENTIFIER))
    (message,) = run_batch(write_cases(tmp_path), tmp_path / "out").column("Message")
    assert message.startswith("ValueError in ")
    assert IDENTIFIER not in message


def test_private_text_stays_marked_across_processes():
    error = pickle.loads(pickle.dumps(InputError(f"a{mark_private(' b\ufdd1c')}.")))
    assert (str(error), error.public_message) == ("a bc.", "a.")


DEVICES = ["CON", "PRN", "AUX", "NUL", *(f"{p}{n}" for p in ("COM", "LPT") for n in range(10))]


def test_directory_names_are_valid_and_distinct_on_windows():
    names = [*DEVICES, "CONIN$", "CONOUT$", "COM¹", "con.txt", "aux .a", "a", "a.", "a:b", "A~1"]
    directories = [BatchCase(name, 1, "", {}).directory_name for name in names]
    assert len({directory.upper() for directory in directories}) == len(names)
    for directory in [*directories, BatchCase("nul", 1, "", {}).directory_name]:
        assert PureWindowsPath(directory).stem.upper() not in DEVICES
        assert not set(directory) & set('<>:"/\\|?*$~. ')
    assert BatchCase("CONTROL", 1, "", {}).directory_name == "CONTROL"


def test_a_case_named_con_keeps_its_name_in_the_summary(tmp_path):
    table = run_batch(write_cases(tmp_path, "CON"), tmp_path / "out")
    assert (table.column("Case"), table.column("Status")) == (["CON"], ["done"])
    assert "CON" not in os.listdir(tmp_path / "out")


def test_names_that_differ_by_letter_case_are_refused_with_that_cause(tmp_path):
    (tmp_path / "cases.csv").write_text("case,fixed\np1,f\nP1,f\n")
    with pytest.raises(InputError, match=r"'p1' and 'P1'.*letter case"):
        read_cases(tmp_path / "cases.csv", ["fixed"])
