"""Time and memory against the voxel count, from thorax_warped up to ten times its size."""

import tempfile
from pathlib import Path

import numpy as np
import SimpleITK as sitk

import lungreg
from support import ImagePair

from .harness import print_table, record_time, run_in_subprocess
from .pairs import load_kernels
from .peers import resample_to_spacing


def upsample_pair(source, directory, factor):
    for role in ("fixed", "moving"):
        image = sitk.ReadImage(source / f"{role}.nrrd")
        sitk.WriteImage(
            resample_to_spacing(image, np.divide(image.GetSpacing(), np.cbrt(factor))), directory / f"{role}.nrrd"
        )
        name = f"{role}_landmarks.csv"
        (directory / name).write_bytes((source / name).read_bytes())
    return {}


def measure(directory):
    load_kernels()
    pair, figures = ImagePair.read(directory), {}
    with record_time(figures):
        result = lungreg.register(pair.fixed, pair.moving)
    with record_time(figures, "warping"):
        result.warp(pair.moving)
    return figures | {"voxels": pair.fixed.GetNumberOfPixels() / 1e6, "error": pair.compute_mean_tre(result.transform)}


def run(data, programs):
    def generate_rows():
        for factor in (1, 3, 10):
            with tempfile.TemporaryDirectory() as directory:
                run_in_subprocess(upsample_pair, data / "ct" / "thorax_warped", Path(directory), factor)
                figures = run_in_subprocess(measure, Path(directory))
            yield [figures[key] for key in ("voxels", "error", "seconds", "warping", "peak_gb")]

    columns = ["Million voxels", "Landmark error, mm", "Registering, s", "Warping, s", "Peak GB"]
    print_table("Scaling: thorax_warped on finer grids", columns, generate_rows())
