"""Fusion on the simulated V/Q studies."""

import json
from functools import cached_property

import numpy as np
import SimpleITK as sitk

import lungreg
from lungreg.core.volume import compute_bounding_box
from support import (
    compute_landmark_distances,
    compute_mask_dice,
    compute_percent_errors,
    get_array,
    make_image_like,
    read_points,
)

from .harness import print_table, record_time
from .peers import resample_to_spacing, run_niftyreg

TRACERS = ("ventilation", "perfusion")
COLUMNS = {
    "displacement": "Displacement error, mm",
    "product": "Lung inner product",
    "dice": "Lobe Dice",
    "shares": "Share error, points",
    "worst": "Worst share",
    "covered": "Within the 95% range",
    "range": "Mean half-width",
    "seconds": "Seconds",
}


class FusionCase:
    def __init__(self, directory):
        self.directory = directory
        self.images = {name: sitk.ReadImage(directory / f"{name}.nrrd") for name in ("ct", "lobes", *TRACERS)}
        truth = json.loads((directory / "truth.json").read_text())
        self.truth = {tracer: truth[f"{tracer}_percent"] for tracer in TRACERS}

    @cached_property
    def true_lobes(self):
        """Cropped to the lungs, with a margin beyond any program's error."""
        labels = sitk.ReadImage(self.directory / "truth_lobes.nrrd")
        return labels[compute_bounding_box(get_array(labels) > 0, round(40 / min(labels.GetSpacing())))[::-1]]

    def resample_lobes(self, grid, transform):
        return get_array(sitk.Resample(self.images["lobes"], grid, transform, sitk.sitkNearestNeighbor))

    def measure_geometry(self, transform):
        points = [read_points(self.directory / f"truth_{side}_points.csv") for side in ("spect", "ct")]
        labels, true = self.resample_lobes(self.true_lobes, transform), get_array(self.true_lobes)
        return {
            "displacement": compute_landmark_distances(transform, *points).mean(),
            "product": np.sum((labels > 0) & (true > 0)) / np.sqrt(np.sum(labels > 0) * np.sum(true > 0)),
            "dice": np.mean([compute_mask_dice(labels == label, true == label) for label in range(1, 6)]),
        }

    def measure_lungreg(self, **options):
        figures = {}
        with record_time(figures):
            result = lungreg.fuse(**self.images | options)
            transform = result.transform
        figures |= self.measure_geometry(transform) | {
            "verdict": result.quality.verdict,
            "corrected": result.attenuation_corrected,
        }
        if not result.quality.failed:
            errors = compute_percent_errors(result.table, self.truth)
            ranges = compute_percent_errors(result.table, self.truth, "uncertainty")
            figures |= {"shares": errors.mean(), "worst": errors.max()}
            figures |= {"covered": np.mean(errors <= ranges), "range": ranges.mean()}
        return figures

    def measure_niftyreg(self):
        """The blurred lung mask onto 3 V + Q, then uncorrected sums. Cropping and resampling are not timed."""
        v, q = (sitk.Cast(self.images[tracer], sitk.sitkFloat32) for tracer in TRACERS)
        counts = 3 * get_array(v) + get_array(q)
        box = compute_bounding_box(counts > 0.15 * counts.max(), margin=8)
        lungs = sitk.Cast(self.images["lobes"] > 0, sitk.sitkFloat32)
        lungs = resample_to_spacing(sitk.SmoothingRecursiveGaussian(lungs, 6), q.GetSpacing())
        figures = {}
        with record_time(figures):
            transform = run_niftyreg(make_image_like(q, counts)[box[::-1]], lungs, None, options=())
        # Beyond its field ITK would not displace points, where they might hit a lobe.
        field = sitk.Resample(transform.GetDisplacementField(), q, useNearestNeighborExtrapolator=True)
        transform = sitk.DisplacementFieldTransform(field)
        labels, errors = self.resample_lobes(q, transform).ravel(), []
        for tracer, truth in self.truth.items():
            sums = np.bincount(labels, get_array(self.images[tracer]).ravel(), 6)[1:]
            errors += np.abs(100 * sums / sums.sum() - list(truth.values())).tolist()
        return figures | self.measure_geometry(transform) | {"shares": np.mean(errors), "worst": max(errors)}


def load_fusion_cases(data, kind="spect"):
    return [FusionCase(directory) for directory in sorted((data / kind).iterdir()) if directory.is_dir()]


def aggregate_runs(runs):
    values = {key: [run[key] for run in runs if key in run] for key in COLUMNS}
    return {key: float((np.max if key == "worst" else np.mean)(v)) for key, v in values.items() if v}


def print_variant_table(title, variants):
    def iterate_rows():
        for name, measure in variants.items():
            runs = measure()
            means = aggregate_runs(runs)
            yield (name, *(means.get(key, "") for key in COLUMNS), sum(r.get("verdict") == "failed" for r in runs))

    print_table(title, ["", *COLUMNS.values(), "Failed"], iterate_rows())


def run(data, programs):
    load_fusion_cases(data)[0].measure_lungreg()
    for kind, title in (("spect_camera", "projected and reconstructed"), ("spect", "blurred")):
        studies = load_fusion_cases(data, kind)
        variants = {"lungreg": lambda studies=studies: [case.measure_lungreg() for case in studies]}
        if "niftyreg" in programs:
            variants["NiftyReg"] = lambda studies=studies: [case.measure_niftyreg() for case in studies]
        print_variant_table(f"Fusion: means over {len(studies)} simulated studies, {title}", variants)
