"""Landmark error on the pairs."""

import subprocess
import sys
import tempfile

import numpy as np
import SimpleITK as sitk

import lungreg
from support import ImagePair, compute_landmark_distances, read_points

from .harness import measure_median_run, print_table, record_time
from .peers import REFERENCE_PROGRAMS, dilate_peer_mask, downsample_if_large


def load_kernels():
    """Loads the compiled kernels, on images that are not among the cases."""
    thorax = lungreg.Thorax(spacing_mm=6)
    lungreg.register(thorax.ct(0), thorax.ct(1))


def measure(program, directory):
    pair, figures = ImagePair.read(directory), {}
    if program == "lungreg":
        load_kernels()
        with record_time(figures):
            result = lungreg.register(pair.fixed, pair.moving)
            transform = result.transform
        figures["jacobian"] = result.quality.figures["smallest_jacobian"]
    else:
        mask = directory / "fixed_mask.nrrd"
        inputs = (
            downsample_if_large(pair.fixed),
            downsample_if_large(pair.moving),
            dilate_peer_mask(sitk.ReadImage(mask)) if mask.exists() else None,
        )
        try:
            with record_time(figures):
                transform = REFERENCE_PROGRAMS[program](*inputs)
        except (RuntimeError, subprocess.CalledProcessError) as error:
            print(f"{program} stopped on {directory.name}: {error}", file=sys.stderr)
            return {}
    if (directory / "fixed_bone_landmarks.csv").exists():
        bones = [read_points(directory / f"{role}_bone_landmarks.csv") for role in ("fixed", "moving")]
        figures["bone"] = compute_landmark_distances(transform, *bones).mean()
    return figures | {"error": pair.compute_mean_tre(transform)}


def measure_command(directory):
    with tempfile.TemporaryDirectory() as output, record_time(figures := {}):
        arguments = ["register", directory / "fixed.nrrd", directory / "moving.nrrd", "-q", "-o", output]
        subprocess.run([sys.executable, "-m", "lungreg", *arguments], check=True)
    return figures


def format_runs(runs):
    if any("error" not in figures for figures in runs):
        return "did not run"
    return "{:.3f} / {:.1f}".format(*(np.mean([figures[key] for figures in runs]) for key in ("error", "seconds")))


def run(data, programs, quick=False):
    sets = {name: [data / "ct" / name] for name in ("popi_pair", "followup", "thorax_warped")}
    sets["vessels"] = sorted((data / "vessels").iterdir())

    def generate_rows():
        for program in ["lungreg", *(name for name in REFERENCE_PROGRAMS if name in programs)]:
            runs = {
                name: [measure_median_run(measure, program, case) for case in cases]
                for name, cases in sets.items()
                if not (quick and name == "vessels" and program not in ("lungreg", "greedy"))
            }
            (large,) = runs["thorax_warped"]
            jacobians = [r["jacobian"] for case_runs in runs.values() for r in case_runs if "jacobian" in r]
            yield (
                program,
                *(format_runs(runs[name]) if name in runs else "not run" for name in sets),
                large.get("bone", ""),
                large["peak_gb"],
                min(jacobians, default="not measured"),
            )

    columns = ["", *sets, "Bone points, mm", "Peak GB, thorax_warped", "Smallest Jacobian"]
    print_table("Pairs: mean landmark error in mm / seconds", columns, generate_rows())
    times = [(name, measure_median_run(measure_command, cases[0])["seconds"]) for name, cases in sets.items()]
    print_table("`lungreg register`, from files to files", ["", "Seconds"], times)
