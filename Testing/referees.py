"""Validates and reads our DICOM exports with independent programs."""

import subprocess

import numpy as np
import SimpleITK as sitk

from dicom_samples import run_plastimatch


def list_dciodvfy_errors(file):
    """Return the errors that dciodvfy reports for `file`."""
    process = subprocess.run(["dciodvfy", file], capture_output=True, text=True, errors="replace")
    lines = (process.stdout + process.stderr).splitlines()
    assert any(line.isalpha() for line in lines), lines  # dciodvfy prints the name of the IOD that it recognized
    return [line for line in lines if line.startswith(("Error", "Abort"))]


def read_plastimatch_masks(structure_set, ct, directory):
    run_plastimatch("convert", input=structure_set, referenced_ct=ct, output_prefix=directory)
    return {file.stem: sitk.ReadImage(file) for file in directory.glob("*.mha")}


def measure_plastimatch_volume_ml(structure_set, name, grid_image, directory):
    """The volume of sub-pixel contours, rasterised on the slices of `grid_image` with a fifth of its pixel size."""
    fixed = sitk.Expand(grid_image, (5, 5, 1), sitk.sitkNearestNeighbor)
    sitk.WriteImage(fixed, directory / "fine.mha")
    run_plastimatch("convert", input=structure_set, fixed=directory / "fine.mha", output_prefix=directory / "fine")
    mask = sitk.ReadImage(directory / "fine" / f"{name}.mha")
    return np.count_nonzero(sitk.GetArrayViewFromImage(mask)) * np.prod(mask.GetSpacing()) / 1000


def read_plastimatch_image(source, file, kind="img"):
    run_plastimatch("convert", input=source, **{f"output_{kind}": file})
    return sitk.ReadImage(file)
