"""The findings on a course, and on each of its scans."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from lungreg.core.grid import Array
from lungreg.core.quality import GOOD, Finding, Quality, create_failure, create_note, create_warning
from lungreg.core.structures.structure import Structure
from lungreg.numerics.fields import compute_jacobians
from lungreg.numerics.mapping import Mapping
from lungreg.registration.uncertainty.retained_scans import DownsampledPair
from lungreg.segmentation.scan import TISSUE_HU

from .plan import Plan
from .position import MAX_SET_UP_ERROR_MM
from .result import CHANGE_CODES, FractionScan
from .schedule import Schedule

MIN_SEEN_FRACTION = 0.95  # as for a structure that `register` propagates
_DOSE_TOLERANCE = 0.03  # of the maximum dose: the customary criterion of a gamma analysis
# Our choice: about 3 mm of a wall of 35 mm, and a margin for swelling that the registration has not matched.
_MAX_WALL_CHANGE, _SKIN_MARGIN_MM = 0.08, 9.0
_POSITION_TEMPLATES = {
    "registration": "{count} of {scan_count} scans are positioned by their online registration.",
    "stored": "{count} of {scan_count} scans have no registration, and are taken as treated where their coordinates "
    "put them: their set-up errors count as delivered.",
    "bone": "{count} of {scan_count} scans have no registration, and are taken as treated after a match on bone: their "
    "set-up errors count as corrected.",
    "target": "{count} of {scan_count} scans have no registration, and are taken as treated after a match on the "
    "target: their set-up errors and its baseline shifts count as corrected.",
}
_SCHEDULE_TEMPLATES = {
    "user": "Each of the {delivered_count} fractions is represented by the nearest scan.",
    "dates": "The scans' fractions are estimated from their dates, as weekdays from the first scan. Each of the "
    "{delivered_count} fractions is represented by the nearest scan.",
    "even": "The {scan_count} scans have no dates that tell their fractions, so each stands for an equal part of the "
    "{delivered_count} fractions.",
}


def assess_visibility(structure: Structure, seen_fraction: float) -> Quality:
    """Warn if a scan shows only `seen_fraction` of a structure of the plan."""
    if seen_fraction >= MIN_SEEN_FRACTION or not structure.mask.array.any():
        return GOOD
    template = "{fraction:.0%} of {structure} lies outside the field of view, so its position there is extrapolated."
    values = {"fraction": 1 - seen_fraction, "structure": structure.name}
    return Quality.from_findings(
        [create_warning("structure_truncated", template, structure.mask.grid.centre, **values)]
    )


def assess_position(offset_mm: Array, centre: Array) -> Iterator[Finding]:
    """Fail a treatment position that leaves the skeleton implausibly far, `offset_mm` (3,), from the plan's."""
    if (distance_mm := float(np.linalg.norm(offset_mm))) > MAX_SET_UP_ERROR_MM:
        template = (
            "The treatment position leaves the bones {distance_mm:.0f} mm from their planned position; check the "
            "scan's registration and its direction, or choose another alignment."
        )
        options = ["registrations", "alignment"]
        yield create_failure("implausible_position", template, centre, distance_mm=distance_mm, options=options)


def assess_wall_volume(pair: DownsampledPair, mapping: Mapping) -> Iterator[Finding]:
    """Detect weight loss or swelling, by the volume of the chest wall that both scans show.

    A change that goes with that of the chest cavity is attributed to the breath.
    """
    planning, image = pair.fixed, pair.fixed.downsampled
    if not (pair.is_monomodal and planning.is_ct and pair.moving.is_ct):
        yield create_warning(
            "change_not_assessed", "Changes of anatomy are detected only between two CTs; look for them."
        )
        return
    if not (planning.lungs.any() and mapping.field):
        return
    warped = mapping.resample(pair.moving.downsampled, image.grid).array
    jacobians = Mapping().resample(mapping.field.with_values(compute_jacobians(mapping.field)[1]), image.grid).array
    is_seen = planning.lungs.any(axis=(1, 2))[:, None, None] & ~np.isnan(warped + image.array + jacobians)
    cavity = is_seen & planning.sliding_region
    wall = is_seen & ~cavity & planning.dilate_by_distance(planning.foreground, _SKIN_MARGIN_MM)
    if not (cavity.any() and (planned_count := np.count_nonzero(image.array[wall] > TISSUE_HU))):
        return
    change = jacobians[wall][warped[wall] > TISSUE_HU].sum(dtype=float) / planned_count - 1
    low, high = sorted((0, jacobians[cavity].mean() - 1))
    if not low - _MAX_WALL_CHANGE < change < high + _MAX_WALL_CHANGE:
        template = "The chest wall's volume differs from the plan's by {change:+.0%}, as with weight loss or swelling."
        yield create_warning("body_volume_changed", template, change=change)


def assess_scans(scans: Sequence[FractionScan]) -> Iterator[Finding]:
    """Each kind of finding once, from the first scan that has it; and the first fraction with changed anatomy."""
    if first := next((scan for scan in scans if scan.has_changed), None):
        location_mm = next(f.location_mm for f in first.quality.findings if f.code in CHANGE_CODES)
        template = "The anatomy first differs from the plan's at fraction {fraction}"
        template += "; {count} of {scan_count} scans show a change."
        counts = {"count": sum(scan.has_changed for scan in scans), "scan_count": len(scans)}
        yield create_warning("anatomy_changed", template, location_mm, fraction=first.fraction, **counts)
    reported_keys = set()
    for number, scan in enumerate(scans, 1):
        subject = "subject", f"fraction {scan.fraction} (scan {number})"
        for finding in scan.quality.select_reasons().findings:
            key = finding.code, finding.values.get("name"), finding.values.get("structure")
            if key not in reported_keys or finding.severity == "failed":
                yield replace(finding, context=(subject, *finding.context))
            reported_keys.add(key)


def state_assumptions(plan: Plan, scans: Sequence[FractionScan], schedule: Schedule) -> Iterator[Finding]:
    """Notes on the dose model, the treatment positions, the schedule and the field of view."""
    counts = {"scan_count": len(scans), "delivered_count": plan.delivered_count}
    if static_count := sum(not scan.is_recalculated for scan in scans):
        template = (
            "The dose is not recalculated on {count} of {scan_count} scans: the planned dose stays fixed in the room, "
            "so changes of density and outline do not affect it."
        )
        yield create_note(
            "dose_not_recalculated", template, count=static_count, options=["recalculated_doses"], **counts
        )
    for source, template in _POSITION_TEMPLATES.items():
        if count := sum(scan.position == source for scan in scans):
            yield create_note(f"position_{source}", template, count=count, **counts)
    if schedule.source != "one_each" and (schedule.weights != 1).any():
        template = _SCHEDULE_TEMPLATES[schedule.source]
        yield create_note(f"schedule_{schedule.source}", template, options=["fraction_numbers"], **counts)
    if (planned_count := plan.delivered_count - schedule.weights.sum()) > 1e-6:
        template = "{count:g} fractions are nearer to the planning CT than to any scan, and count as planned."
        yield create_note("fractions_as_planned", template, count=planned_count)
    trends = (item for scan in scans for item in scan.trends.items())
    if names := tuple(dict.fromkeys(name for name, trend in trends if trend.seen_percent < 100 * MIN_SEEN_FRACTION)):
        template = "The field of view cuts {structures}; outside it, motion is extrapolated and less certain."
        yield create_note("outside_field_of_view", template, structures=names)


def assess_accumulation(
    plan: Plan, doses: Array, alternative_doses: Array, off_grid_weights: Array
) -> Iterator[Finding]:
    """Warn if the assumed treatment position, or the end of the dose's grid, affects a structure.

    The arrays have one value for each of `plan.points`: the accumulated dose in Gy, that in the alternative
    positions, and the fraction of the course that the point spent outside the dose's grid.
    """
    tolerance_gy, differences = _DOSE_TOLERANCE * float(np.nanmax(plan.dose.array)), []
    parts = (plan.split(each) for each in (doses, alternative_doses, off_grid_weights))
    for structure, nominal, alternative, off_grid in zip(plan.structures, *parts, strict=True):
        if np.isnan(nominal).all():
            continue
        label, percentile = ("D95", 5) if structure.is_target else ("D2", 98)
        used_gy, other_gy = (float(np.nanpercentile(each, percentile)) for each in (nominal, alternative))
        differences.append((abs(used_gy - other_gy), f"{structure.name}'s {label}", used_gy, other_gy, structure))
        if (fraction := off_grid.mean()) > 1 - MIN_SEEN_FRACTION:
            create = create_warning if structure.is_target else create_note
            template = "On average {fraction:.0%} of {structure} leaves the dose's grid, and keeps its planned dose."
            yield create(
                "dose_grid_left", template, structure.mask.grid.centre, fraction=fraction, structure=structure.name
            )
    difference_gy, statistic, used_gy, other_gy, structure = max(differences, key=lambda each: each[0])
    if difference_gy > tolerance_gy:
        yield create_warning(
            "position_assumed",
            "Nothing states how the patient was positioned: {statistic} is {used_gy:.1f} Gy as assumed, "
            "but {other_gy:.1f} Gy if image guidance corrected more. Give the registrations, or the alignment.",
            structure.mask.grid.centre,
            statistic=statistic,
            used_gy=used_gy,
            other_gy=other_gy,
            options=["registrations", "alignment"],
        )
