"""The first Apply without numba. pip is real, and sees only a directory of synthetic wheels."""

import os
import sys
import sysconfig
import tarfile
import time
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import slicer

from support import wait_for_job

_PATH_REPORTING_CODE = "raise ImportError(f'numba was read from {__file__}')"


def add_wheel(directory, name, version, code=None, requires=None):
    info = f"{name}-{version}.dist-info"
    needs = f"Requires-Dist: {requires}\n" if requires else ""
    with zipfile.ZipFile(directory / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        if code:
            wheel.writestr(f"{name}/__init__.py", code)
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}"
        wheel.writestr(f"{info}/METADATA", metadata)
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")


@pytest.fixture
def wheels(tmp_path, monkeypatch):
    directory = tmp_path / "wheels"
    directory.mkdir()
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(directory))
    return directory


@pytest.fixture
def questions(monkeypatch):
    asked = []
    monkeypatch.setattr(slicer.util, "confirmOkCancelDisplay", lambda *q: asked.append(q) or True)
    return asked


@pytest.fixture
def settings(tmp_path):
    (tmp_path / "réglages x").mkdir()
    return tmp_path / "réglages x"


@pytest.fixture
def panel(open_panel, wheels, questions, settings, monkeypatch):
    """In a Slicer whose own numba is too old."""
    from LungFusionLib.worker import client, installer

    client.worker.stop()
    monkeypatch.setattr(installer, "MIN_NUMBA_VERSION", "50")
    monkeypatch.setattr(slicer.app, "testingEnabled", lambda: False)
    monkeypatch.setattr(slicer.app, "slicerUserSettingsFilePath", str(settings / "Slicer.ini"))
    yield open_panel("ShapeSimilarity")
    client.worker.stop()


def run_example(panel):
    panel.exampleButton.click()
    wait_for_job(panel)
    return panel.statusLabel.text


@pytest.mark.parametrize(
    ("requires", "numpy_version"),
    [("numpy", np.__version__), ("numpy<2.0.2", "2.0.1")],
    ids=["default", "as on an Intel Mac"],
)
def test_it_asks_once_installs_wheels_privately_and_the_worker_uses_them(
    panel, wheels, questions, settings, monkeypatch, requires, numpy_version
):
    add_wheel(wheels, "numba", "50", _PATH_REPORTING_CODE, requires)
    for version in ("2.0.1", np.__version__, "99"):
        add_wheel(wheels, "numpy", version)
    tarfile.open(wheels / "numba-51.tar.gz", "w:gz").close()  # newer, but not a wheel
    monkeypatch.setenv("PIP_USER", "1")
    bundled = Path(sysconfig.get_path("purelib"))
    before = set(bundled.glob("*.dist-info"))
    assert not questions

    for _ in range(2):
        assert f"numba was read from {settings}" in run_example(panel)
    assert len(questions) == 1
    (private,) = (settings / "LungFusion").iterdir()
    installed = {path.stem for path in private.glob("*.dist-info")}
    assert installed == {"numba-50", f"numpy-{numpy_version}"}
    assert set(bundled.glob("*.dist-info")) == before


def test_it_installs_after_another_extension_has_downgraded_numpy(panel, wheels, settings, monkeypatch):
    from LungFusionLib.worker import installer

    monkeypatch.setattr(installer, "np", SimpleNamespace(__version__="1.26.4"))
    add_wheel(wheels, "numba", "50", _PATH_REPORTING_CODE, "numpy")
    add_wheel(wheels, "numpy", "2.0.2")
    assert f"numba was read from {settings}" in run_example(panel)


def test_a_usable_numba_is_taken_without_asking(open_panel, questions):
    from LungFusionLib.worker import installer

    assert list(installer.ensureNumba()) == questions == []


def test_testing_mode_installs_without_confirmation(panel, wheels, questions, settings, monkeypatch):
    add_wheel(wheels, "numba", "50", _PATH_REPORTING_CODE)
    add_wheel(wheels, "numpy", np.__version__)
    monkeypatch.setattr(slicer.app, "testingEnabled", lambda: True)
    assert f"numba was read from {settings}" in run_example(panel)
    assert not questions


def test_on_windows_it_stays_out_of_the_roaming_profile(panel, tmp_path, monkeypatch):
    from LungFusionLib.worker import installer

    windows = SimpleNamespace(platform="win32", implementation=sys.implementation)
    monkeypatch.setattr(installer, "sys", windows)
    monkeypatch.setenv("LOCALAPPDATA", str(tmp_path / "Local"))
    assert installer.getPackageDirectory().parent == tmp_path / "Local" / "LungFusion"


def test_declining_installs_nothing(panel, settings, monkeypatch):
    monkeypatch.setattr(slicer.util, "confirmOkCancelDisplay", lambda *_: False)
    assert "cannot run without numba" in run_example(panel)
    assert not list(settings.iterdir())


def test_with_nothing_to_download_it_names_the_connection_and_asks_again(panel, questions, settings):
    for _ in range(2):
        text = run_example(panel)
        assert "internet connection" in text
        assert "No matching distribution" in text
    assert len(questions) == 2
    assert not list((settings / "LungFusion").iterdir())


def test_an_unwritable_directory_is_named_in_the_error(panel, settings):
    (settings / "LungFusion").touch()  # permissions would not stop root
    assert f"cannot be installed in {settings / 'LungFusion'}" in run_example(panel)


def is_running(process_id):
    try:
        return ") Z " not in Path(f"/proc/{process_id}/stat").read_text()
    except OSError:
        return False


def test_cancel_stops_pip_itself_and_leaves_nothing(panel, settings, tmp_path, monkeypatch):
    note = tmp_path / "pip.txt"
    (tmp_path / "pip.py").write_text(
        "import os, pathlib, tempfile, time\n"
        f"pathlib.Path({str(note)!r}).write_text(f'{{os.getpid()}} {{tempfile.mkdtemp()}}', 'utf-8')\n"
        "time.sleep(120)"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    panel.exampleButton.click()
    wait_for_job(panel, until=lambda: note.exists() and note.read_bytes())
    assert panel.statusLabel.text == "Installing numba"
    process_id, downloads = note.read_text("utf-8").split(" ", 1)
    assert is_running(process_id)
    panel.cancelButton.click()
    deadline = time.monotonic() + 30
    while is_running(process_id):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert not Path(downloads).exists()
    assert not list((settings / "LungFusion").iterdir())
