"""Densitometry of simulated emphysema in real CTs, by simulated techniques; and air trapping in real deep breaths.

LUNGREG_THIN_CT lists whole chest CTs with thin slices, separated as in PATH. The manual's are LIDC-IDRI-0002 and 0004.
"""

import os
from collections import defaultdict

import numpy as np

import lungreg
from emphysema_samples import (
    add_noise,
    paint_emphysema,
    sharpen_slices,
    split_regions,
    store_as_scanner,
    thicken_slices,
)
from lungreg.core.volume import Volume, compute_bounding_box
from lungreg.emphysema.densitometry import measure_density
from lungreg.emphysema.histograms import accumulate_counts, get_percent_below

from .harness import print_table

SLAB_SLICE_COUNT = 50
# The lesions' correlation length in mm, their fraction of the lung, and whether the loss is diffuse.
PATTERNS = (
    (0.5, 0.35, False),
    (1.0, 0.1, False),
    (1.0, 0.6, False),
    (2.0, 0.3, False),
    (5.0, 0.7, False),
    (2.0, 0.4, True),
    (3.0, 0.65, True),
)
TECHNIQUES = {
    "As scanned": lambda ct: ct,
    "2.5 mm slices": lambda ct: thicken_slices(ct, 2),
    "5 mm slices": lambda ct: thicken_slices(ct, 4),
    "6.25 mm slices": lambda ct: thicken_slices(ct, 5),
    "5 mm slices, every 1.25 mm": lambda ct: thicken_slices(ct, 4, overlap=True),
    "25 HU of correlated noise": lambda ct: add_noise(ct, 25, 1.0),
    "45 HU of correlated noise": lambda ct: add_noise(ct, 45),
    "45 HU of white noise": lambda ct: add_noise(ct, 45, 0),
    "3.75 mm slices, 30 HU of noise": lambda ct: add_noise(thicken_slices(ct, 3), 30),
    "Sharp kernel": lambda ct: sharpen_slices(ct, 1.5),
    "Very sharp kernel, 2.5 mm slices": lambda ct: sharpen_slices(thicken_slices(ct, 2), 3.0),
    "Calibration 25 HU high": lambda ct: ct.with_values(ct.array + 25),
}


def read_slab(path):
    """Return the middle slices of a CT with the air in front of the chest, and the lungs' labels."""
    image = lungreg.read_image(path)
    ct, lungs = (Volume.from_image(each).to_axis_aligned() for each in (image, lungreg.segment_lungs(image)))
    z_range, y_range, x_range = compute_bounding_box(lungs.array > 0, margin=10)
    start = (z_range.start + z_range.stop - SLAB_SLICE_COUNT) // 2
    box = slice(start, start + SLAB_SLICE_COUNT), slice(y_range.stop), x_range
    return ct.crop(box), lungs.crop(box)


def measure_errors(ct, lungs, errors):
    """Append to `errors`, by technique, each lung's (uncorrected, corrected, half-width, corrected at -910 HU)."""
    regions = split_regions(lungs)
    for size_mm, fraction, diffuse in ((0, 0, False), *PATTERNS):
        painted = paint_emphysema(ct, lungs.array > 0, size_mm, fraction, diffuse=diffuse) if fraction else ct
        stored = store_as_scanner(painted).array
        true_950, true_910 = (
            np.array([100 * np.mean(stored[lungs.array == side] < level) for side in (1, 2)]) for level in (-950, -910)
        )
        for name, apply_technique in TECHNIQUES.items():
            density = measure_density(store_as_scanner(apply_technique(painted)), regions, 0)
            uncorrected = get_percent_below(accumulate_counts(density.counts), -950)
            corrected = (
                density.emphysema_percents - true_950,
                density.half_widths,
                density.below_910_percents - true_910,
            )
            errors[name] += zip(uncorrected - true_950, *corrected, strict=True)


def describe_errors(errors):
    """Return the mean and the largest magnitude of those that are not withheld."""
    magnitudes = np.abs(errors[np.isfinite(errors)])
    return f"{magnitudes.mean():.1f}, {magnitudes.max():.1f}" if magnitudes.size else ""


def run(data, _peers):
    errors, rows = defaultdict(list), []
    for path in filter(None, os.environ.get("LUNGREG_THIN_CT", "").split(os.pathsep)):
        measure_errors(*read_slab(path), errors)
    for name, values in errors.items():
        uncorrected, corrected, _, below_910 = np.transpose(values)
        withheld = (f"{np.isnan(each).sum()} of {len(each)}" for each in (corrected, below_910))
        rows.append((name, *map(describe_errors, (uncorrected, corrected, below_910)), *withheld))
    columns = ["Technique", "Uncorrected", "-950 HU", "-910 HU", "Withheld, -950 HU", "Withheld, -910 HU"]
    print_table("Error of a lung's share: mean and largest, in points", columns, rows)
    rows = []
    for case in sorted((data / "ct/deep_breaths").glob("case_*")):
        result = lungreg.quantify_emphysema(case / "fixed.nrrd", expiratory_ct=case / "moving.nrrd")
        keys = "exhale_coverage_percent", "emphysema_percent", "air_trapping_percent", "prm_small_airways_percent"
        rows.append((case.name, *(getattr(result.total, key) for key in keys), result.quality.verdict))
    columns = ["", "Within the exhale CT, %", "Emphysema, %", "Air trapping, %", "Small airways disease, %", "Verdict"]
    print_table("Real deep breaths", columns, rows)
