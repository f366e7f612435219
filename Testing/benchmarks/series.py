"""The nine other phases of popi_4d against phase 10."""

import numpy as np
import SimpleITK as sitk

import lungreg
from support import compute_landmark_distances, read_points

from .harness import measure_median_run, print_table, record_time
from .pairs import load_kernels
from .peers import downsample_if_large, run_sitk_demons

REFERENCE = 1


def measure_series(program, data):
    files = sorted((data / "ct" / "popi_4d").glob("phase_?0.nrrd"))
    phases, figures = [sitk.ReadImage(file) for file in files], {}
    points = [read_points(file.with_name(f"{file.stem}_landmarks.csv")) for file in files]
    others = [index for index in range(len(files)) if index != REFERENCE]
    if program == "lungreg":
        load_kernels()
        with record_time(figures):
            series = lungreg.track(phases, reference=REFERENCE)
            transforms = [series[index].transform for index in others]
        figures["verdict"] = series.quality.verdict
    else:
        phases = [downsample_if_large(phase) for phase in phases]
        with record_time(figures):
            transforms = [run_sitk_demons(phases[REFERENCE], phases[index], None) for index in others]
    errors = [
        compute_landmark_distances(t, points[REFERENCE], points[i]) for i, t in zip(others, transforms, strict=True)
    ]
    return figures | {"error": np.mean(errors)}


def run(data, programs):
    runs = {name: measure_median_run(measure_series, name, data) for name in ("lungreg", *{"demons"} & set(programs))}
    rows = [(name, figures["error"], figures["seconds"], figures["peak_gb"]) for name, figures in runs.items()]
    print_table("4D: popi_4d", ["", "Landmark error, mm", "Seconds", "Peak GB"], rows)
