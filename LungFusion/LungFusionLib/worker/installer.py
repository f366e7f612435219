"""Slicer's Python as a child process, and the installation of numba for it.

numba goes into a private directory that only the worker reads, so Slicer's packages are unchanged.
That directory has its own numpy, no newer than Slicer's, because the last numba for Intel Macs
rejects the numpy of Slicer 5.12.
"""

import contextlib
import importlib.metadata
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import slicer
from packaging.requirements import Requirement
from packaging.version import Version
from slicer.i18n import tr as _

from lungreg import LungregError

from ..jobs import Steps

MIN_NUMBA_VERSION = "0.62"
_OLDEST_BUNDLED_NUMPY = Version("2.0.2")  # in Slicer 5.10; other extensions may downgrade Slicer's to 1.x
_NO_WINDOW = getattr(subprocess, "CREATE_NO_WINDOW", 0)


def _hasUsableNumba() -> bool:
    try:
        numba = importlib.metadata.distribution("numba")
    except importlib.metadata.PackageNotFoundError:
        return False
    requirements = [Requirement(line) for line in numba.requires or []]
    acceptsNumpy = all(each.specifier.contains(np.__version__) for each in requirements if each.name == "numpy")
    return acceptsNumpy and Version(numba.version) >= Version(MIN_NUMBA_VERSION)


def getPackageDirectory() -> Path | None:
    """Return the private directory, which may not exist yet; None if Slicer has a usable numba."""
    if _hasUsableNumba():
        return None
    # Not in Slicer's cache, which deletes single files.
    home = Path(slicer.app.slicerUserSettingsFilePath).parent
    if sys.platform == "win32":  # the settings roam, and 300 MB would be copied at each log-in
        home = Path(os.environ["LOCALAPPDATA"])
    return home / "LungFusion" / f"{sys.implementation.cache_tag}-numpy-{np.__version__}"


def isInstalled() -> bool:
    """Return whether the worker can import numba."""
    directory = getPackageDirectory()
    return directory is None or directory.is_dir()


def ensureNumba() -> Steps[None]:
    """Install numba if it is missing, after asking the user."""
    directory = getPackageDirectory()
    if directory is None or directory.is_dir():
        return
    question = _(
        "LungFusion needs the Python package numba. Download it now (under 100 MB, 300 MB on disk)?\n\n"
        "It goes into a folder of its own; Slicer's packages are not changed."
    )
    # With --testing, the dialog would return False without being shown.
    if not (slicer.app.testingEnabled() or slicer.util.confirmOkCancelDisplay(question, "LungFusion")):
        raise LungregError(_("LungFusion cannot run without numba; press Apply again to install it."))
    try:
        directory.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=directory.parent, ignore_cleanup_errors=True) as stagingDirectory:
            yield from _install(Path(stagingDirectory))
            if not directory.is_dir():  # another Slicer process may have installed it meanwhile
                (Path(stagingDirectory) / "packages").rename(directory)
    except OSError as error:
        raise LungregError(
            f"numba cannot be installed in {directory.parent} ({error.strerror}); make that directory writable."
        ) from error


def _install(stagingDirectory: Path) -> Steps[None]:
    with (stagingDirectory / "log").open("w+b") as log:
        # --no-user overrides the user's pip configuration, which would conflict with --target.
        arguments = ["-m", "pip", "install", "--only-binary=:all:", "--retries=1", "--no-user", "--target"]
        arguments += [
            str(stagingDirectory / "packages"),
            f"numba>={MIN_NUMBA_VERSION}",
            f"numpy>=2.0,<={max(Version(np.__version__), _OLDEST_BUNDLED_NUMPY)}",
        ]
        # pip downloads into the staging directory, so that a cancel leaves no files.
        environment = os.environ | {"TMPDIR": str(stagingDirectory)}
        pip = startPython(arguments, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            while pip.poll() is None:
                yield 0.0, _("Installing numba")
        finally:
            stopPython(pip)
        log.seek(0)
        errors = [line for line in log.read().decode(errors="replace").splitlines() if "ERROR" in line]
    if pip.returncode != 0:
        cause = errors[-1] if errors else f"status {pip.returncode}"
        isConflict = any("ResolutionImpossible" in line for line in errors)
        remedy = (
            f"no release suits numpy {np.__version__} here"
            if isConflict
            else "check the internet connection and the disk space"
        )
        raise LungregError(f"numba could not be installed; {remedy} (pip: {cause}).")


def startPython(arguments: list[str], **options: Any) -> "subprocess.Popen[bytes]":
    """Start PythonSlicer, a launcher whose child is Python. `options` are those of `subprocess.Popen`."""
    interpreter = shutil.which("PythonSlicer")
    if interpreter is None:
        raise LungregError("PythonSlicer was not found; start Slicer through its launcher.")
    return subprocess.Popen([interpreter, *arguments], creationflags=_NO_WINDOW, start_new_session=True, **options)


def stopPython(launcher: "subprocess.Popen[bytes]") -> None:
    """Kill the process group, since killing only the `launcher` would leave Python running."""
    if launcher.poll() is None:
        with contextlib.suppress(OSError):
            if sys.platform == "win32":
                command = ["taskkill", "/F", "/T", "/PID", str(launcher.pid)]
                subprocess.run(command, capture_output=True, creationflags=_NO_WINDOW)
            else:
                os.killpg(launcher.pid, signal.SIGKILL)
        launcher.kill()
    with contextlib.suppress(OSError):
        launcher.communicate()
