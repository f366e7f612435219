"""Drive a real 3D Slicer as a user would: python Testing/application/run.py PATH/TO/Slicer

It needs Python 3.12 or later and no package. The modules come from a freshly built archive. Slicer
runs with --testing, so your settings and DICOM database stay as they are; numba is downloaded if
LungFusion has none yet.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

SCRIPT_DIRECTORY = Path(__file__).resolve().parent
ROOT = SCRIPT_DIRECTORY.parents[1]


def install_modules(scratch):
    subprocess.run([sys.executable, ROOT / "Resources/build_archive.py", "-o", scratch], check=True)
    with zipfile.ZipFile(next(scratch.glob("*.zip"))) as archive:
        archive.extractall(scratch)
    return next(scratch.glob("*/lib/*/qt-scripted-modules"))


def drive(slicer, suites, pictures, **config):
    """Run the test modules `suites` of this directory inside Slicer. Return its log, and whether all passed."""
    pictures.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        scratch = Path(name)
        config |= {"suites": suites, "pictures": str(pictures.resolve()), "scratch": name}
        import_paths = [str(SCRIPT_DIRECTORY), str(SCRIPT_DIRECTORY.parent)]
        start = f"import sys; sys.path[:0] = {import_paths}; import user; user.main()"
        launcher = os.path.abspath(shutil.which(slicer) or slicer)
        command = [launcher, "--no-splash", "--testing", "--python-code", start]
        command += ["--additional-module-paths", install_modules(scratch)]
        environment = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
        # The DICOM module leaves a cache in the working directory.
        subprocess.run(command, cwd=scratch, env=environment | {"LUNGFUSION_TESTS": json.dumps(config)})
        # Slicer on Windows has no console, so the outcome comes in files.
        log = scratch / "log"
        return log.read_text("utf-8") if log.exists() else "", (scratch / "passed").exists()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("slicer", help="the launcher; on macOS, Slicer.app/Contents/MacOS/Slicer")
    parser.add_argument("-k", nargs="+", default=[""], metavar="WORD", help="only tests named so")
    parser.add_argument("--pictures", type=Path, default=ROOT / "build" / "application")
    options = parser.parse_args()
    log, passed = drive(options.slicer, ["scenarios", "tutorials"], options.pictures, words=options.k)
    print(log)
    if not passed:
        sys.exit("Not every test passed.")
    print(f"The pictures are in {options.pictures}.")


if __name__ == "__main__":
    main()
