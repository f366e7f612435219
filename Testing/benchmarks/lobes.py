"""`segment_lobes`: against labels, inhale against exhale, thick slices against thin ones, and its speed."""

import time

import numpy as np
import SimpleITK as sitk

import lungreg
from lungreg.core.volume import Volume
from lungreg.numerics.interpolation import sample_nearest
from lungreg.segmentation.fissures.surface import find_fissure_points
from lungreg.segmentation.lobe_names import LOBES
from support import compute_mask_dice, get_array, make_image_like

from .harness import measure_median_run, print_table

_FULL_SIZE = 512, 512, 300
_TISSUE_HU = 40


def compute_lobe_dice(labels, expected):
    """Return the Dice coefficient of each lobe between two label arrays."""
    return [float(compute_mask_dice(labels == label, expected == label)) for label in range(1, len(LOBES) + 1)]


def compare_breaths(directory):
    """Return each lobe's Dice between the inhale scan and the registered exhale scan, where that has data."""
    inhale, exhale = (lungreg.read_image(directory / f"{name}.nrrd") for name in ("fixed", "moving"))
    transform = lungreg.register(inhale, exhale).transform
    fixed, moving = lungreg.segment_lobes(inhale), lungreg.segment_lobes(exhale)
    # The padding is the lowest value, and the only such region that survives an opening.
    has_data = ~sitk.BinaryMorphologicalOpening(exhale == int(get_array(exhale).min()), (2, 2, 2)) & 1
    labels, is_scanned = (
        get_array(sitk.Resample(image, inhale, transform, sitk.sitkNearestNeighbor))
        for image in (moving.label_map, has_data)
    )
    return compute_lobe_dice(fixed.labels.array * is_scanned, labels)


def compare_thick_slices(ct, expected, factor):
    """Return each lobe's Dice between `expected` and the lobes of `ct` with `factor` slices averaged."""
    result = lungreg.segment_lobes(sitk.BinShrink(ct, (1, 1, factor)))
    return compute_lobe_dice(sample_nearest(result.labels, expected.grid.get_points()), expected.labels.array)


def remove_lobe(ct, labels, label):
    """Return `ct` with the lobe `label` of the image `labels` filled with soft tissue."""
    lobe = get_array(sitk.BinaryDilate(labels == label)) > 0
    return make_image_like(ct, np.where(lobe, _TISSUE_HU, get_array(ct)).astype(np.int16))


def measure_mean_offset_mm(fissure, labels):
    """Return the mean distance of the true fissure in the volume `labels` above `fissure`, along its normal."""
    scale = np.linalg.norm(fissure.surface.to_world[:3, 2])
    return float(scale * fissure.surface.compute_elevations(find_fissure_points(labels, fissure.name)).mean())


def _time_full_size(directory):
    def read_full_size(name):
        image = sitk.ReadImage(directory / f"{name}.nrrd")
        spacing = np.multiply(image.GetSpacing(), image.GetSize()) / _FULL_SIZE
        return sitk.Resample(image, _FULL_SIZE, outputOrigin=image.GetOrigin(), outputSpacing=spacing.tolist())

    fixed, moving, figures = read_full_size("fixed"), read_full_size("moving"), {}
    for name, function in (
        ("registration", lambda: lungreg.register(fixed, moving)),
        ("seconds", lambda: lungreg.segment_lobes(fixed)),
    ):
        function()  # loads the kernels
        started = time.perf_counter()
        function()
        figures[name] = time.perf_counter() - started
    return figures


def _print_dice_table(title, rows):
    print_table(title, ["", *LOBES, "Mean"], ((name, *dice, np.mean(dice)) for name, dice in rows))


def _generate_labelled_rows(data):
    for directory in sorted((data / "spect").iterdir()):
        result, labels = (
            lungreg.segment_lobes(directory / "ct.nrrd"),
            Volume.from_image(sitk.ReadImage(directory / "lobes.nrrd")),
        )
        dice = compute_lobe_dice(result.labels.array, labels.array)
        errors = [measure_mean_offset_mm(each, labels) / each.uncertainty_mm for each in result.fissures.values()]
        yield directory.name, *dice, np.mean(dice), ", ".join(f"{error:.1f}" for error in errors)


def run(data, programs):
    columns = ["", *LOBES, "Mean", "Fissures' errors, standard deviations"]
    print_table("Lobes against labels; only real_ct has texture", columns, _generate_labelled_rows(data))
    cases = sorted((data / "ct" / "deep_breaths").glob("case_*"))
    _print_dice_table("Lobes on inhale and exhale", ((case.name, compare_breaths(case)) for case in cases))

    scans = {case.name: lungreg.read_image(case / "fixed.nrrd") for case in cases}
    results = {name: lungreg.segment_lobes(ct) for name, ct in scans.items()}
    rows = ((name, compare_thick_slices(ct, results[name], 3)) for name, ct in scans.items())
    _print_dice_table("Lobes on slices of 5.25 mm against 1.75 mm", rows)

    def list_absent(name, label):
        return (
            " ".join(lungreg.segment_lobes(remove_lobe(scans[name], results[name].label_map, label)).absent) or "none"
        )

    rows = ((name, *(list_absent(name, label) for label in range(1, len(LOBES) + 1))) for name in scans)
    print_table("The lobes named as absent, with one filled with soft tissue", ["", *LOBES], rows)

    figures = measure_median_run(_time_full_size, data / "ct" / "thorax_warped")
    row = figures["seconds"], figures["registration"], figures["seconds"] / figures["registration"], figures["peak_gb"]
    print_table("Lobes on 512 x 512 x 300", ["Seconds", "Registration, seconds", "Ratio", "Peak memory, GB"], [row])
