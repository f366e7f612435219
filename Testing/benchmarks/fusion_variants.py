"""The comparisons of Cui's thesis, and the phantom with all artefacts. All simulated."""

import itertools

import numpy as np

import lungreg
from support import compute_landmark_distances, compute_percent_errors

from .fusion import TRACERS, load_fusion_cases, print_variant_table
from .harness import print_table

DEFECTS = {"sphere_v": "Defect in V", "sphere_q": "Defect in Q", "sphere_both": "Defect in both"}


def iterate_phantom_rows():
    options = dict.fromkeys(("tracer_outside", "hot_spots", "attenuation", "breathing_blur"), True)
    for resolution in (10, 14, 20):
        errors, ranges, distances = [], [], []
        for seed, lobe in enumerate(("RUL", "LLL", "RML"), 1):
            thorax, defects = lungreg.Thorax(spacing_mm=3, seed=seed), [lungreg.Defect(lobe)]
            study = lungreg.simulate_spect(thorax, defects=defects, resolution_mm=resolution, **options)
            result = lungreg.fuse(study.ct, study.lobes, ventilation=study.ventilation, perfusion=study.perfusion)
            errors.append(compute_percent_errors(result.table, study.true_percent))
            ranges.append(compute_percent_errors(result.table, study.true_percent, "uncertainty"))
            distances.append(compute_landmark_distances(result.transform, study.spect_points, study.ct_points))
        yield (resolution, np.mean(distances), np.mean(errors), np.max(errors), np.mean(np.less_equal(errors, ranges)))


def print_mismatch_verdicts(studies):
    verdicts = [
        lungreg.fuse(**first.images | {name: second.images[name] for name in TRACERS}).quality.verdict
        for first, second in itertools.permutations(studies, 2)
    ]
    names = ("failed", "check", "good")
    print_table("One patient's CT with another's SPECT", names, [map(verdicts.count, names)])


def run(data, programs):
    studies = load_fusion_cases(data)
    print_mismatch_verdicts(studies)
    population_model = lungreg.train_model(sorted((data / "lobes").glob("*.nrrd")))
    changes = {
        "V and Q, bounded, breathing model": {},
        "V alone": {"perfusion": None},
        "Q alone": {"ventilation": None},
        "Penalty": {"prior": "penalty"},
        "Free": {"prior": "free"},
        "Model of people": {"model": population_model},
    }
    for method in ("predicted", "mutual-information"):
        variants = {name: (studies, options) for name, options in changes.items()}
        variants |= {DEFECTS[c.directory.name]: ([c], {}) for c in studies if c.directory.name in DEFECTS}
        print_variant_table(
            f"Fusion by the method {method!r}, on simulated studies",
            {
                name: lambda cases=cases, options=options | {"method": method}: [
                    c.measure_lungreg(**options) for c in cases
                ]
                for name, (cases, options) in variants.items()
            },
        )
    columns = ["Resolution, mm", "Displacement error, mm", "Share error, points", "Worst share", "Within the 95% range"]
    print_table("The phantom with every option on, three patients each", columns, iterate_phantom_rows())
