"""The stages of `accumulate_dose`, and the validation of its arguments."""

import math
from collections.abc import Sequence
from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from lungreg.core.consistency import check_consistency
from lungreg.core.errors import InputError
from lungreg.core.progress import Progress
from lungreg.core.provenance import UNKNOWN, derive_provenance
from lungreg.core.quality import GOOD, Quality
from lungreg.core.validation import as_scan
from lungreg.core.volume import Volume
from lungreg.dose.courses import build_courses
from lungreg.dose.loading import get_metadata, load_plan_doses, with_metadata
from lungreg.dose.quality import assess_courses
from lungreg.dose.result import DoseStatistics
from lungreg.dose.task import dose_statistics
from lungreg.io.inputs import load_dose_inputs, load_image, load_structures
from lungreg.tasks.alignment import require_some_inside
from lungreg.tasks.outputs import DicomReference

from .analysis import ScanDose, analyze_scan
from .plan import Plan
from .quality import assess_accumulation, assess_scans, state_assumptions
from .report import render_course_report
from .result import Course, FractionScan
from .scans import ScanInput, attach_recalculated_doses, attach_registrations, list_scans, sort_scans
from .schedule import Schedule, build_schedule, parse_fraction_numbers


class _Accumulator:
    """The running weighted sums of the attributes of `ScanDose`."""

    def __init__(self, plan: Plan) -> None:
        self.dose = np.zeros(plan.dose.grid.shape, np.float32)
        self.point_values = np.zeros((3, len(plan.points)))
        self.error_bound = Volume(np.zeros((1, 1, 1), np.float32), plan.ct.grid.with_spacing(plan.ct.grid.extent_mm))

    def add(self, dose: ScanDose, weight: float) -> None:
        """`weight` is a fraction of the delivered course. All error bounds lie on one grid of the planning CT."""
        self.dose += np.float32(weight) * dose.array
        self.point_values += weight * np.stack([dose.at_points, dose.alternative_at_points, dose.is_off_grid])
        if bound := dose.error_bound:
            self.error_bound = bound.with_values(self.error_bound.array + np.float32(weight) * bound.array)


def run_accumulation(args: SimpleNamespace) -> Course:
    """Run `accumulate_dose`. `args` has an attribute for each of its parameters."""
    progress = Progress(args.progress)
    progress(0, "Reading the plan")
    plan, plan_quality = _load_plan(args)
    scans, scan_quality = _load_scans(args, plan)
    numbers = None if args.fraction_numbers is None else [scan.fraction_number or 0 for scan in scans]
    schedule = build_schedule([scan.acquired and scan.acquired.date() for scan in scans], numbers, plan.delivered_count)
    planned = _compute_statistics(args, plan, plan.dose, 0)

    total, records = _Accumulator(plan), _create_records(scans, schedule, args)
    for index, scan in enumerate(scans):
        ends = (0.05 + 0.85 * i / len(scans) for i in (index, index + 1))
        report = progress.start_stage(next(ends), next(ends), f"Scan {index + 1} of {len(scans)}")
        stage = Progress(lambda fraction, _, report=report: report(fraction))  # type: ignore[misc]
        records[index], dose = analyze_scan(plan, scan, records[index], args.alignment, stage)
        total.add(dose, schedule.weights[index] / plan.delivered_count)
    total.add(ScanDose.from_plan(plan), max(1 - schedule.weights.sum() / plan.delivered_count, 0))

    progress(0.9, "Computing the DVHs")
    findings = [*assess_scans(records), *assess_accumulation(plan, *total.point_values)]
    quality = Quality.from_findings([*findings, *state_assumptions(plan, records, schedule)])
    dose_volume = replace(plan.dose, array=total.dose)
    statistics = _compute_statistics(args, plan, dose_volume, total.error_bound)
    quality = quality.joined(plan_quality, scan_quality, statistics.quality)
    provenance = derive_provenance(plan.ct.provenance, quality)
    progress(1)
    return Course(
        replace(statistics, quality=quality),
        planned,
        tuple(records),
        plan.fraction_count,
        plan.delivered_count,
        replace(
            dose_volume, provenance=replace(provenance, dose=get_metadata(plan.dose), error_bound_mm=total.error_bound)
        ),
        total.error_bound,
        plan.structures[plan.target_index or 0].name,
        DicomReference(plan.ct.grid, plan.ct.provenance.path) if args.dicom else None,
        quality=quality,
        ct=plan.ct,
        make_report=render_course_report,
    )


def _load_plan(args: SimpleNamespace) -> tuple[Plan, Quality]:
    ct = as_scan(load_image(args.planning_ct), "The planning CT")
    structures, beams = load_structures(args.structures, "The structures", args.roles), load_dose_inputs(args.dose)
    attached = [("the structures", structures, "the planning CT"), ("the dose", beams, "the planning CT")]
    consistency = check_consistency({"the planning CT": ct}, attached, allow_mismatch=args.allow_mismatch)
    require_some_inside(structures, ct.grid, "the planning CT")
    if not beams:
        raise InputError("There is no dose; give the plan's.")
    (dose,) = load_plan_doses(beams, args.dose_unit, ct.grid, max_count=1)
    metadata = get_metadata(dose)
    if metadata.is_converted:
        raise InputError(f"The dose is {metadata.quantity}, which does not add over fractions; give the physical dose.")
    if args.fractions is None and not metadata.fraction_count:
        raise InputError(
            "The dose states no number of fractions; give fractions (--fractions), or put the RTPLAN beside it.",
            options=["fractions"],
        )
    (course,) = build_courses([dose], metadata.quantity, args.fractions, args.delivered)
    metadata = course.metadata
    assert metadata.fraction_count is not None
    fraction_count, delivered_count = metadata.fraction_count, course.delivered_count or metadata.fraction_count
    dose = replace(course.dose, array=course.dose.array * np.float32(course.delivered_fraction))
    if delivered_count < fraction_count:
        if args.constraints is not None:
            raise InputError("Constraints concern the whole course; leave delivered out, to project the last scan.")
        prescription_gy = metadata.prescription_gy and metadata.prescription_gy * course.delivered_fraction
        metadata = replace(metadata, prescription_gy=prescription_gy).with_facts(
            "computed", fraction_count=delivered_count
        )
    names = [structure.name for structure in structures]
    unique = [
        replace(each, name=f"{each.name} ({index + 1})", stated=each.classification)
        if each.name in names[:index]
        else each
        for index, each in enumerate(structures)
    ]
    plan = Plan(ct, with_metadata(dose, metadata), unique, fraction_count, delivered_count, args.dose_unit)
    return plan, consistency.joined(Quality.from_findings(assess_courses([course], metadata.quantity)))


def _load_scans(args: SimpleNamespace, plan: Plan) -> tuple[list[ScanInput], Quality]:
    """The scans in the order of treatment. Each recalculated dose is validated here, and read again later."""
    scans, quality = list_scans(args.fraction_scans, plan.ct.provenance), GOOD
    if args.dicom and not (plan.ct.provenance.path and all(scan.provenance.path for scan in scans)):
        raise InputError("DICOM output needs a planning CT and scans that are read from DICOM; leave it out.")
    if args.alignment == "target" and plan.target_index is None:
        raise InputError(
            "A match on the target needs a GTV, ITV, CTV or PTV; name one with roles (--roles).", options=["roles"]
        )
    if args.fraction_numbers is not None:
        numbers = parse_fraction_numbers(args.fraction_numbers, len(scans), plan.delivered_count)
        scans = [replace(scan, fraction_number=number) for scan, number in zip(scans, numbers, strict=True)]
    if args.registrations is not None or args.alignment == "auto":
        scans = attach_registrations(scans, args.registrations, plan.ct)
    if args.alignment != "auto" and all(scan.pose is not None for scan in scans):
        raise InputError("The alignment has no effect, since every scan has a registration; leave one of them out.")
    scans = attach_recalculated_doses(scans, args.recalculated_doses)
    for scan in scans:
        attached = [(f"the recalculated dose of {scan.name}", plan.load_recalculated_dose(scan), scan.name)]
        images = {"the planning CT": plan.ct, scan.name: scan.provenance}
        quality = quality.joined(check_consistency(images, attached, allow_mismatch=args.allow_mismatch))
    return sort_scans(scans), quality


def _create_records(scans: Sequence[ScanInput], schedule: Schedule, args: SimpleNamespace) -> list[FractionScan]:
    """What is known of each scan before it is registered."""
    dates = [scan.acquired.date() for scan in scans if scan.acquired]
    is_dated = len(dates) == len(scans)
    return [
        FractionScan(
            schedule.numbers[index],
            float(schedule.weights[index]),
            (dates[index] - min(dates)).days if is_dated else None,
            dates[index].isoformat() if is_dated and args.identifiers else "",
            "",
            (math.nan,) * 3,
            scan.recalculated_dose is not None,
            GOOD,
            {},
            scan.grid,
            (),
            scan.provenance.path if args.dicom else "",
            scan.input_index,
        )
        for index, scan in enumerate(scans)
    ]


def _compute_statistics(args: SimpleNamespace, plan: Plan, dose: Volume, error_bound: Volume | float) -> DoseStatistics:
    """Without identifiers and inherited verdicts, which `_load_plan` has checked."""
    dose = replace(dose, provenance=replace(UNKNOWN, dose=get_metadata(dose)))
    return dose_statistics(
        dose,
        [replace(structure, provenance=UNKNOWN) for structure in plan.structures],
        metrics=args.metrics,
        prescription_gy=args.prescription_gy,
        error_bound_mm=error_bound,
        constraints=args.constraints,
        names=args.names,
        ct=replace(plan.ct, provenance=UNKNOWN),
    )
