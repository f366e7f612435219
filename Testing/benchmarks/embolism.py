"""Mismatched volume and follow-up, on simulated V/Q studies with segmental defects."""

import itertools
from functools import cache

import numpy as np

import lungreg

from .embolism_studies import SegmentalPatient
from .fusion import load_fusion_cases
from .harness import print_table, record_time

# The first three were in view when the thresholds were chosen.
ANATOMIES = ("real_ct", "normal", "emboli", "lower_lobe", "patchy", "upper_lobes")
DISEASES = ((0, 1.0), (2, 0.25), (8, 0.25), (16, 0.25), (2, 0.05), (16, 0.05), (2, 0.45), (16, 0.45))
FOLLOW_UPS = {  # the diseased segments before and after, as ranges of `SegmentalPatient.order`
    "No change in 8 segments": (range(8), range(8)),
    "8 segments become 3, and 2 new": (range(8), (0, 1, 2, 17, 18)),
    "16 segments become 4": (range(16), range(4)),
}


@cache
def acquire_normal_ventilation(patient):
    return patient.acquire("ventilation", np.ones(19))


@cache
def fuse_perfusion(patient, segments, seed, has_second_ct):
    """Return the levels with the `segments` of `patient.order` at 25%, and the fusion of their perfusion."""
    levels = np.where(np.isin(np.arange(19), patient.order[list(segments)]), 0.25, 1)
    scans = patient.simulate_later_ct() if has_second_ct else (patient.ct, patient.lobes)
    return levels, lungreg.fuse(*scans, perfusion=patient.acquire("perfusion", levels, seed))


def measure_mismatch(patient, count, residual):
    levels = patient.build_levels(count, residual)
    images = {"ventilation": acquire_normal_ventilation(patient), "perfusion": patient.acquire("perfusion", levels)}
    result = lungreg.fuse(patient.ct, patient.lobes, **images)
    mask = next(structure.mask for structure in result.function if structure.name == "Mismatched")
    defects = [defect for defect in result.defects if defect.kind == "mismatched"]
    return {
        "measured": result.defects.mismatched_ml,
        "true": patient.volumes_ml[levels < 1].sum(),
        "dice": patient.compute_dice(mask, levels < 1),
        "depth": np.average([d.depth_percent for d in defects], weights=[d.volume_ml for d in defects])
        if defects
        else np.nan,
        "other": result.defects.get_volume_ml("matched") + result.defects.get_volume_ml("reverse"),
        "good": result.quality.ok,
    }


def iterate_mismatch_rows(patients):
    for count, residual in DISEASES:
        runs = [measure_mismatch(patient, count, residual) for patient in patients]
        values = {key: np.array([run[key] for run in runs]) for key in runs[0]}
        cells = [f"up to {values['measured'].max():.0f} mL", "", ""]
        if count:
            percents = 100 * values["measured"] / values["true"]
            cells = [
                f"{percents.min():.0f} to {percents.max():.0f}%",
                values["dice"].mean(),
                np.nanmean(values["depth"]),
            ]
        yield f"{count} at {residual:.0%}", *cells, values["other"].max(), int(values["good"].sum())


def measure_follow_up(patient, segments, has_second_ct):
    before, earlier = fuse_perfusion(patient, segments[0], 0, False)
    (after, later), figures = fuse_perfusion(patient, segments[1], 1, has_second_ct), {}
    with record_time(figures):
        result = lungreg.compare_function(earlier, later)
    changes = list(result.changes["perfusion"].values())
    for key, truth in zip(("function", "share"), patient.compute_true_changes(before, after), strict=True):
        figures[key] = np.abs([getattr(change, f"{key}_change") for change in changes[:5]] - truth)
        figures[f"{key}_range"] = np.array([getattr(change, f"{key}_uncertainty") for change in changes[:5]])
    true_ml = patient.volumes_ml[after > before].sum(), patient.volumes_ml[after < before].sum()
    errors_ml = np.abs(np.subtract((changes[-1].recovered_ml, changes[-1].worsened_ml), true_ml))
    return figures | {"ml": errors_ml, "good": result.quality.ok, "dice": result.quality.figures.get("lobe_dice", 1)}


def iterate_follow_up_rows(patients):
    for (name, segments), has_second_ct in itertools.product(FOLLOW_UPS.items(), (False, True)):
        runs = [measure_follow_up(patient, segments, has_second_ct) for patient in patients]
        values, cells = {key: np.array([run[key] for run in runs]) for key in runs[0]}, []
        for key in ("function", "share"):
            errors, ranges = values[key], values[f"{key}_range"]
            cells += [errors.mean(), errors.max(), ranges.mean(), f"{np.mean(errors <= ranges):.0%}"]
        yield (
            name,
            1 + has_second_ct,
            *cells,
            values["ml"].max(),
            int(values["good"].sum()),
            values["dice"].min(),
            values["seconds"].mean(),
        )


def iterate_case_rows(cases, results):
    for case, result in zip(cases, results, strict=True):
        yield case.directory.name, *(result.defects.get_volume_ml(k) for k in ("mismatched", "matched", "reverse"))


def run(data, programs):
    patients = [SegmentalPatient.from_directory(data / "spect_camera" / n, i) for i, n in enumerate(ANATOMIES)]
    columns = ["Segments", "Of the true volume", "Dice", "Depth, %", "Most of other kinds, mL", "Good"]
    print_table(f"Mismatch in {len(patients)} simulated patients", columns, iterate_mismatch_rows(patients))

    columns = [f"{key}: {figure}" for key in ("Function", "Share") for figure in ("error", "worst", "±", "within")]
    columns = ["", "CTs", *columns, "Worst volume error, mL", "Good", "Least lobe Dice", "Seconds"]
    print_table(
        "Follow-up of simulated studies, lobar changes in points", columns, iterate_follow_up_rows(patients[::2])
    )

    cases = load_fusion_cases(data, "spect_camera")
    results = [lungreg.fuse(**case.images) for case in cases]
    columns = ["", "Mismatched, mL", "Matched, mL", "Reverse, mL"]
    print_table("Defects in the simulated studies of another simulator", columns, iterate_case_rows(cases, results))
    pairs = zip(itertools.pairwise(cases), itertools.pairwise(results), strict=True)
    qualities = (
        (a.directory.name, b.directory.name, lungreg.compare_function(*pair).quality) for (a, b), pair in pairs
    )
    rows = ((*names, quality.verdict, quality.figures["lobe_dice"]) for *names, quality in qualities)
    print_table("Comparisons of two different simulated patients", ["Before", "After", "Verdict", "Lobe Dice"], rows)
