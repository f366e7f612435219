"""What users wait for: each task through each interface, on a small input and on a 512 x 512 x 600 CT.

The logics and panels are timed in the application, if --slicer names it.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import SimpleITK as sitk

import lungreg
from application.run import ROOT, drive
from lungreg.phantom.study import simulate_example_study

from .harness import print_table, run_in_subprocess
from .peers import resample_to_spacing

SIZES = {"small": (120, 88, 103), "large": (512, 512, 600)}
FUSED = ("ventilation", "perfusion")
COMMANDS = {
    "register": "register inhale.nrrd exhale.nrrd",
    "track": "track inhale.nrrd middle.nrrd exhale.nrrd --structures lobes.nrrd",
    "evaluate": "evaluate register/transform.h5 --fixed inhale.nrrd --moving exhale.nrrd "
    "--fixed-structures lobes.nrrd --moving-structures exhale_lobes.nrrd",
    "dose": "dose dose.nrrd --structures lobes.nrrd",
    "align": "align lobes.nrrd exhale_lobes.nrrd",
    "train": "train lobes.nrrd middle_lobes.nrrd exhale_lobes.nrrd",
    "fuse": "fuse --ct inhale.nrrd --lobes lobes.nrrd --ventilation ventilation.nrrd --perfusion perfusion.nrrd",
}


def measure_seconds(action):
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def simulate(root):
    thorax = lungreg.Thorax(seed=11)
    study = simulate_example_study(thorax)
    dose = 60 * sitk.Cast(thorax.organs(0) == 5, sitk.sitkFloat32)
    dose = sitk.Abs(sitk.SmoothingRecursiveGaussian(dose, 15))
    for size in SIZES:
        (root / size).mkdir()
        sitk.WriteImage(dose, root / size / "dose.nrrd")
        for name in FUSED:
            sitk.WriteImage(getattr(study, name), root / size / f"{name}.nrrd")
    for name, phase in (("inhale", 0), ("middle", 0.5), ("exhale", 1)):
        ct, organs = thorax.ct(phase), thorax.organs(phase)
        for size, counts in SIZES.items():
            spacing = thorax.grid.extent_mm / counts
            sitk.WriteImage(resample_to_spacing(ct, spacing), root / size / f"{name}.nrrd")
            lobes = resample_to_spacing(sitk.Mask(organs, organs <= 5), spacing, sitk.sitkNearestNeighbor)
            sitk.WriteImage(lobes, root / size / f"{name}_lobes.nrrd".removeprefix("inhale_"), True, 1)
    return {}


def measure_command(arguments, directory, **environment):
    line = [sys.executable, "-m", "lungreg", *arguments.split()]
    return measure_seconds(
        lambda: subprocess.run(line, cwd=directory, env=os.environ | environment, check=True, capture_output=True)
    )


def measure_python_calls(directory):
    def build_calls(images):
        lobes, results = [images[f"{name}lobes"] for name in ("", "middle_", "exhale_")], {}
        return {
            "register": lambda: results.update(pair=lungreg.register(images["inhale"], images["exhale"])),
            "track": lambda: lungreg.track(
                [images[name] for name in ("inhale", "middle", "exhale")], structures=lobes[0]
            ),
            "evaluate": lambda: lungreg.evaluate(
                results["pair"],
                fixed=images["inhale"],
                moving=images["exhale"],
                fixed_structures=lobes[0],
                moving_structures=lobes[2],
            ),
            "dose": lambda: lungreg.dose_statistics(images["dose"], lobes[0]),
            "align": lambda: lungreg.align_shapes(lobes[0], lobes[2]),
            "train": lambda: lungreg.train_model(lobes),
            "fuse": lambda: lungreg.fuse(images["inhale"], lobes[0], **{name: images[name] for name in FUSED}),
        }

    for source in (directory.with_name("small"), directory):  # the first pass loads the kernels
        times = {
            task: measure_seconds(call)
            for task, call in build_calls({p.stem: sitk.ReadImage(p) for p in source.glob("*.nrrd")}).items()
        }
    return times


def measure_slicer_calls(slicer, directory):
    """By task: the logic, the panel from Apply to the picture, and its longest freeze."""
    log, passed = drive(slicer, ["timing"], ROOT / "build" / "application", inputs=str(directory))
    assert passed, log
    return json.loads((directory / "slicer.json").read_text())


def run(data, programs, slicer=None):
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        run_in_subprocess(simulate, root)
        for size, counts in SIZES.items():
            directory = root / size
            python = run_in_subprocess(measure_python_calls, directory)
            scene = measure_slicer_calls(slicer, directory) if slicer else {}
            rows = [
                (task, python[task], measure_command(f"{arguments} -o {task}", directory), *scene.get(task, ()))
                for task, arguments in COMMANDS.items()
            ]
            columns = ["", "Python", "Command line"]
            columns += ["Logic", "Panel", "Longest freeze"] * bool(slicer)
            print_table(f"Seconds for a CT of {' x '.join(map(str, counts))}", columns, rows)
        rows = [("lungreg --help", np.median([measure_command("--help", root) for _ in range(5)]))]
        for task in ("register", "fuse"):
            cold = {"NUMBA_CACHE_DIR": str(root / f"cache-{task}")}
            seconds = measure_command(f"{COMMANDS[task]} -o cold-{task}", root / "small", **cold)
            rows.append((f"First-ever `lungreg {task}`", seconds))
        print_table("Starting", ["", "Seconds"], rows)
