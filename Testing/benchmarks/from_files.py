"""From a full-size DICOM 4D CT to the files for the planning system, beside SimpleITK's reading of it.

The series is one real CT with its RTSTRUCT. Its other nine phases and its dose are simulated.
"""

import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pydicom
import SimpleITK as sitk
from pydicom.uid import generate_uid

import lungreg
from dicom_samples import write_dose
from lungreg.core.grid import Grid
from support import get_array, make_image_like

from .deep_breaths import read_breath, simulate_breath_pair
from .harness import measure_median_run, print_table, record_time, run_in_subprocess
from .peers import resample_to_spacing

PHASES = 10
TRACK = "track 4dct --structures rtstruct.dcm --dose rtdose.dcm --dicom -q -o out"


def write_phase(slices, image, percent, directory):
    series = generate_uid()
    directory.mkdir(parents=True)
    for number, (dataset, plane) in enumerate(zip(slices, get_array(image), strict=True)):
        if percent:  # the first phase keeps the UIDs that the contours refer to
            dataset.SeriesInstanceUID, dataset.SOPInstanceUID = series, generate_uid()
        stored = (plane - dataset.RescaleIntercept) / dataset.RescaleSlope
        dataset.PixelData = stored.clip(0).astype(dataset.pixel_array.dtype).tobytes()
        dataset.SeriesDescription = f"Simulated 4D CT, {percent}%"
        dataset.save_as(directory / f"{number:03}.dcm")


def simulate(data, root):
    with tarfile.open(data / "dicom" / "lung_ct_rtstruct.tar.xz") as archive:
        archive.extractall(root, filter="data")
    case_directory = root / "lung_ct_rtstruct"
    (case_directory / "rtstruct.dcm").rename(root / "rtstruct.dcm")
    ct, slices = lungreg.read_image(case_directory), list(map(pydicom.dcmread, case_directory.glob("ct/*")))
    slices.sort(key=lambda dataset: float(dataset.ImagePositionPatient[2]))
    inhale, exhale = read_breath(sorted((data / "breaths").glob("*.csv"))[0])
    shifts = (inhale - exhale) * 6 / np.linalg.norm(inhale - exhale, axis=1).mean()  # a quiet breath
    for phase in range(PHASES):
        depth = np.sin(np.pi * phase / PHASES) ** 2 + 0.01 * phase
        image = simulate_breath_pair(ct, exhale + depth * shifts, exhale).fixed if phase else ct
        write_phase(slices, image, 10 * phase, root / "4dct" / str(phase))

    tumour, dose_image = (lungreg.read_structures(root / "rtstruct.dcm")[0].mask, resample_to_spacing(ct, [2.5] * 3))
    distance = np.linalg.norm(Grid.from_image(dose_image).get_points() - tumour.grid.centre, axis=-1)
    patient = {key: slices[0].get(key) for key in ("PatientID", "StudyInstanceUID", "FrameOfReferenceUID")}
    dose = make_image_like(dose_image, 60_000 / (1 + (distance / 45) ** 4))[30:-30, 50:-30, :]
    write_dose(root / "rtdose.dcm", dose, DoseSummationType="PLAN", **patient)
    return {}


def read_by_simpleitk(root):
    with record_time(figures := {}):
        for directory in (root / "4dct").iterdir():
            sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(directory)))
    return figures


def track(root):
    shutil.rmtree(root / "out", ignore_errors=True)
    with record_time(figures := {}):
        subprocess.run([sys.executable, "-m", "lungreg", *TRACK.split()], cwd=root, check=True)
    return figures | {"mb": sum(file.stat().st_size for file in root.glob("out/**/*.*")) / 1e6}


def run(data, programs):
    with tempfile.TemporaryDirectory() as name:
        run_in_subprocess(simulate, data, root := Path(name))
        reading, tracking = measure_median_run(read_by_simpleitk, root), measure_median_run(track, root)
    ratio = tracking["seconds"] / reading["seconds"]
    print_table(
        "Ten phases of 512 x 512 x 99, with contours and dose",
        ["", "Seconds", "Times the reading", "MB written", "Peak GB"],
        [
            ("SimpleITK reads them", reading["seconds"], "", "", reading["peak_gb"]),
            ("`lungreg track --dicom`", tracking["seconds"], ratio, tracking["mb"], tracking["peak_gb"]),
        ],
    )
