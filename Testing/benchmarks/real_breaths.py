"""Real pairs of full inhalation (fixed) and exhalation (moving), whose exhale scans are cut off and padded."""

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import SimpleITK as sitk

import lungreg
from support import compute_landmark_distances, read_points

from .harness import measure_median_run, print_table, record_time
from .pairs import load_kernels
from .peers import TRUNCATED_SCAN_PROGRAMS, MaskedPair

_PADDING_HU = -1024  # the value that the data set has outside the exhale scan's field of view


def compute_scanned_mask(image: sitk.Image) -> sitk.Image:
    """The voxels of a padded CT `image` (HU) that hold data, as a uint8 mask on its grid.

    Air that was clipped to the padding's value counts as data where the scan encloses it, as in the trachea.
    """
    return sitk.BinaryFillhole(image > _PADDING_HU)


def compute_scanned_lung_dice(directory: Path, transform: sitk.Transform) -> float:
    """The Dice coefficient of a case's two lung masks, over the fixed voxels that map to scanned moving voxels.

    Args:
        directory: Holds `moving.nrrd`, `fixed_mask.nrrd` and `moving_mask.nrrd`.
        transform: Maps fixed points to moving points, in LPS mm.
    """
    fixed_mask, moving_mask, moving = (
        sitk.ReadImage(directory / f"{name}.nrrd") for name in ("fixed_mask", "moving_mask", "moving")
    )
    labels = compute_scanned_mask(moving) * (1 + (moving_mask > 0))  # 0 padding, 1 scanned, 2 scanned lung
    warped = sitk.GetArrayFromImage(sitk.Resample(labels, fixed_mask, transform, sitk.sitkNearestNeighbor))
    fixed_lung, moving_lung = (sitk.GetArrayFromImage(fixed_mask) > 0) & (warped > 0), warped == 2
    return float(2 * np.sum(fixed_lung & moving_lung) / (fixed_lung.sum() + moving_lung.sum()))


def compute_folded_fraction(mask: sitk.Image, transform: sitk.Transform) -> float:
    """The fraction of the voxels in the fixed `mask` where `transform` has a Jacobian determinant of zero or less.

    The derivatives are central differences on the grid of `mask`, for every program.
    """
    geometry = mask.GetSize(), mask.GetOrigin(), mask.GetSpacing(), mask.GetDirection()
    field = sitk.GetArrayFromImage(sitk.TransformToDisplacementField(transform, sitk.sitkVectorFloat32, *geometry))
    inside = sitk.GetArrayViewFromImage(mask) > 0
    axes = np.reshape(mask.GetDirection(), (3, 3)) * mask.GetSpacing()
    derivatives = np.stack([np.gradient(field, axis=axis)[inside] for axis in (2, 1, 0)], axis=-1)
    return float(np.mean(np.linalg.det(axes + derivatives) / np.linalg.det(axes) <= 0))


def measure_case(program: str, directory: Path) -> dict[str, float]:
    """Register one case: `seconds`, `dice`, `folded_fraction` and, with landmarks, `tre_mm`; empty on failure."""
    fixed, moving, fixed_mask, moving_mask = (
        sitk.ReadImage(directory / f"{name}.nrrd") for name in ("fixed", "moving", "fixed_mask", "moving_mask")
    )
    figures: dict[str, float] = {}
    if program == "lungreg":
        load_kernels()
        with record_time(figures):
            transform = lungreg.register(fixed, moving).transform
    else:
        pair = MaskedPair.from_images(fixed, moving, fixed_mask, moving_mask, compute_scanned_mask(moving))
        try:
            with record_time(figures):
                transform = TRUNCATED_SCAN_PROGRAMS[program](pair)
        except (RuntimeError, FileNotFoundError, subprocess.CalledProcessError) as error:
            print(f"{program} stopped on {directory.name}: {error}", file=sys.stderr)
            return {}
    if (directory / "fixed_landmarks.csv").exists():
        landmarks = (read_points(directory / f"{role}_landmarks.csv") for role in ("fixed", "moving"))
        figures["tre_mm"] = float(compute_landmark_distances(transform, *landmarks).mean())
    figures["dice"] = compute_scanned_lung_dice(directory, transform)
    figures["folded_fraction"] = compute_folded_fraction(fixed_mask, transform)
    return figures


def run(data: Path, programs: Sequence[str]) -> None:
    """Print one row for lungreg, with its defaults and no masks, and one for each peer among `programs`."""
    cases = {path.name.removeprefix("case_"): path for path in sorted((data / "ct" / "deep_breaths").glob("case_*"))}
    with_landmarks = [name for name, path in cases.items() if (path / "fixed_landmarks.csv").exists()]
    columns = ["", *(f"TRE {name}, mm" for name in with_landmarks), *(f"Dice {name}" for name in cases)]
    columns += ["Lung with Jacobian ≤ 0, worst case", "Seconds, mean"]

    def measure_row(program: str) -> list[str]:
        runs = {name: measure_median_run(measure_case, program, path) for name, path in cases.items()}
        if any("dice" not in figures for figures in runs.values()):
            return [program, *["did not run"] * (len(columns) - 1)]
        return [
            program,
            *(f"{runs[name]['tre_mm']:.2f}" for name in with_landmarks),
            *(f"{figures['dice']:.3f}" for figures in runs.values()),
            f"{max(figures['folded_fraction'] for figures in runs.values()):.3%}",
            f"{np.mean([figures['seconds'] for figures in runs.values()]):.1f}",
        ]

    selected = ["lungreg", *(name for name in TRUNCATED_SCAN_PROGRAMS if name in programs)]
    print_table("Real deep breaths", columns, map(measure_row, selected))
