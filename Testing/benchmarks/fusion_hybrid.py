"""Fusion with and without the scanner's own CT, on simulated SPECT and PET of real CTs under real breaths."""

from functools import partial

import numpy as np

import lungreg
from support import compute_percent_errors

from .cohort import train_fold_model
from .harness import print_table
from .hybrid_studies import simulate_hybrid_study

COLUMNS = "", "Studies", "Share error", "Worst", "Within the 95% range", "Mean half-width", "Good"
EFFUSIONS_MM = {1: 30, 2: 25, 3: 18, 5: 25, 6: 25, 10: 35}  # by the study's number


def measure_study(data, study, **options):
    """Return the errors and ranges of the lobes and of any regions, and the quality.

    The model is trained without the study's breath.
    """
    result = lungreg.fuse(**study.images | options, model=train_fold_model(data, study.fold))
    record = {"quality": result.quality}
    if not result.quality.failed:
        record["lobes"] = [compute_percent_errors(result.table, study.truth, key) for key in ("percent", "uncertainty")]
    if rows := result.table.regions.values():
        percents, ranges = (
            np.array([row.get_value(tracer, key) for tracer in study.truth for row in rows], float)
            for key in ("percent", "uncertainty")
        )
        record["segments"] = np.abs(percents - np.concatenate([*study.segment_truth.values()])), ranges
    return record


def summarize_records(name, records, part="lobes"):
    errors, ranges = np.concatenate([record[part] for record in records if part in record], axis=1)
    good_count = sum(record["quality"].ok for record in records)
    return name, len(records), errors.mean(), errors.max(), np.mean(errors <= ranges), ranges.mean(), good_count


def iterate_rows(data, simulate):
    groups = {
        "SPECT": [simulate(number) for number in range(12)],
        "SPECT, new effusion": [simulate(number, effusion_mm=mm) for number, mm in EFFUSIONS_MM.items()],
        "PET": [simulate(number, is_pet=True) for number in range(20, 26)],
    }
    for name, studies in groups.items():
        modality = "pet" if name == "PET" else "spect"
        for suffix, has_own_ct in ((", own CT", True), ("", False)):
            records = [
                measure_study(
                    data,
                    study,
                    modality=modality,
                    spect_ct=study.spect_ct if has_own_ct else None,
                    regions=study.segments if name == "SPECT" else None,
                )
                for study in studies
            ]
            yield summarize_records(name + suffix, records)
            if name == "SPECT":
                yield summarize_records(f"{name}{suffix}: 19 segments", records, "segments")


def run(data, programs):
    simulate = partial(simulate_hybrid_study, data, tracers=("perfusion",))
    print_table("Simulated perfusion of real CTs", COLUMNS, iterate_rows(data, simulate))
