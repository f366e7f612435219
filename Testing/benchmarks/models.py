"""Training, and Cui's missing-lobe experiment on subjects that the model has not seen."""

import numpy as np
import SimpleITK as sitk

import lungreg
from shapes import compute_jaccard
from support import get_array, make_image_like

from .harness import print_table, record_time, run_in_subprocess

UNSEEN = 16
RLL = 5


def split_subjects(data):
    """The training files, and the unseen subjects' lobes at 3 mm."""
    files = sorted((data / "lobes").glob("*.nrrd"))
    return files[UNSEEN:], [sitk.ReadImage(file)[::2, ::2, ::2] for file in files[:UNSEEN]]


def compute_lobe_overlap(target, source, *, with_labels=True, **options):
    """Register the source's lungs to the target's without their right lower lobe; that lobe's Jaccard."""
    lobes = get_array(target)
    result = lungreg.register(
        make_image_like(target, np.isin(lobes, (1, 2, 3, 4)).astype(np.uint8)),
        source if with_labels else source > 0,
        **options,
    )
    return compute_jaccard(
        get_array(sitk.Resample(source, target, result.transform, sitk.sitkNearestNeighbor)) == RLL, lobes == RLL
    )


def compute_mean_lobe_overlap(subjects, **options):
    return float(
        np.mean([compute_lobe_overlap(subjects[i - 1], source, **options) for i, source in enumerate(subjects)])
    )


def measure_training(files):
    lungreg.train_model(files[:3])
    figures = {}
    with record_time(figures):
        model = lungreg.train_model(files)
    dices = [subject.dice for subject in model.subjects if not subject.left_out]
    return figures | {"used": len(dices), "dice": min(dices), "modes": len(model.modes)}


def run(data, programs):
    figures = run_in_subprocess(measure_training, sorted((data / "lobes").glob("*.nrrd")))
    columns = {
        "used": "Subjects used",
        "dice": "Lowest Dice",
        "modes": "Modes",
        "seconds": "Seconds",
        "peak_gb": "Peak GB",
    }
    print_table("Training on people", list(columns.values()), [[figures[key] for key in columns]])

    files, unseen = split_subjects(data)
    joint = lungreg.train_model(files)
    variants = {
        "Bounded weights": {"model": joint},
        "Bounded, one PCA for each axis": {"model": lungreg.train_model(files, per_axis=True)},
        "Penalty": {"model": joint, "prior": "penalty"},
        "Free, on the same optimiser": {"model": joint, "prior": "free"},
    }
    rows = [
        (name, *(compute_mean_lobe_overlap(unseen, with_labels=labels, **options) for labels in (True, False)))
        for name, options in variants.items()
    ]
    rows.append(("Free, PF+OF", "", compute_mean_lobe_overlap(unseen, with_labels=False)))
    title = f"Missing lobe: its mean overlap in {UNSEEN} unseen subjects"
    print_table(title, ["", "Source with lobe labels", "Source as one mask"], rows)
