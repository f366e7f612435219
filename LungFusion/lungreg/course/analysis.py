"""The stages for one scan: registration, treatment position, contours, dose and trends."""

import math
from dataclasses import dataclass, replace

import numpy as np

from lungreg.core.grid import Array, apply_matrix
from lungreg.core.progress import Progress
from lungreg.core.provenance import UNKNOWN, derive_provenance
from lungreg.core.quality import GOOD, Quality
from lungreg.core.structures.structure import Structure
from lungreg.core.volume import Volume
from lungreg.dose.dvh import DVH
from lungreg.numerics.interpolation import sample
from lungreg.numerics.mapping import Mapping, compute_jacobian_at
from lungreg.numerics.masks.propagation import propagate_structures
from lungreg.numerics.thread_pool import map_parallel
from lungreg.registration.result import MARGIN_ROLES, Registration
from lungreg.registration.task import register

from .plan import Plan
from .position import TreatmentPosition, compute_offset_mm, is_in_view, match_bones, resolve_position
from .quality import MIN_SEEN_FRACTION, assess_position, assess_visibility, assess_wall_volume
from .result import FractionScan, StructureTrend, compress_structure
from .scans import ScanInput


@dataclass(frozen=True, eq=False)
class ScanDose:
    """The dose that the planning CT's tissue would get if every delivered fraction were like one scan, in Gy.

    Attributes
    ----------
    array, error_bound
        On the planned dose's grid; and the registration's bound in mm, on its coarse grid.
    at_points, alternative_at_points
        At `Plan.points`, in the treatment position and in its alternative.
    is_off_grid
        For each of those points, whether it has left the dose's grid and so keeps its planned dose.
    """

    array: Array
    error_bound: Volume | None
    at_points: Array
    alternative_at_points: Array
    is_off_grid: Array

    @classmethod
    def from_plan(cls, plan: Plan) -> "ScanDose":
        """The dose of an unchanged patient."""
        return cls(plan.dose.array, None, plan.point_doses, plan.point_doses, np.zeros(len(plan.points), bool))


def analyze_scan(
    plan: Plan, scan: ScanInput, record: FractionScan, alignment: str, progress: Progress
) -> tuple[FractionScan, ScanDose]:
    """Complete `record`, which has the scan's position in the schedule, and compute the scan's dose."""
    image = replace(scan.load(), provenance=UNKNOWN)  # the pipeline has compared the identifiers
    registration = register(replace(plan.ct, provenance=UNKNOWN), image, progress=progress.start_stage(0, 0.6))
    pair, record = registration.downsampled_pair, replace(record, grid=image.grid)
    assert pair is not None
    if registration.quality.failed:
        return replace(record, quality=registration.quality), ScanDose.from_plan(plan)

    progress(0.6)
    is_seen = is_in_view(pair, registration.mapping.move(plan.points))
    seen_fractions = [float(part.mean()) if len(part) else 0.0 for part in plan.split(is_seen)]
    contours, qualities, mapping = _propagate_contours(plan, registration, seen_fractions)
    moved, bones = mapping.move(plan.points), match_bones(pair, mapping)
    target = plan.centre, plan.compute_target_centre(moved, mapping)
    frames = {plan.ct.provenance.frame, scan.provenance.frame} - {""}
    position = resolve_position(scan.pose, alignment, len(frames) < 2, bones, target)
    offset_mm = compute_offset_mm(position.pose, bones.pose, plan.centre)

    progress(0.8)
    dose = _compute_scan_dose(plan, registration, mapping, position, plan.load_recalculated_dose(scan))
    shifts = apply_matrix(np.linalg.inv(position.pose), moved) - plan.points
    samples = shifts, compute_jacobian_at(mapping, plan.points), dose.at_points, plan.point_doses
    parts = zip(plan.structures, qualities, seen_fractions, *map(plan.split, samples), strict=True)
    trends = {each[0].name: _measure_trend(*each) for each in parts if len(each[-1])}
    scan_findings = [*assess_position(offset_mm, plan.centre), *assess_wall_volume(pair, registration.mapping)]
    scan_quality = replace(registration.quality, figures={}).joined(Quality.from_findings(scan_findings))
    # An organ that the field of view cuts is normal, and concerns only its own contour.
    relevant = [
        replace(quality, figures={})
        for quality, structure, seen in zip(qualities, plan.structures, seen_fractions, strict=True)
        if structure.is_target or seen >= MIN_SEEN_FRACTION
    ]
    compressed = tuple(
        compress_structure(
            replace(contour, provenance=derive_provenance(scan.provenance, quality.joined(scan_quality)))
        )
        for contour, quality in zip(contours, qualities, strict=True)
    )
    return replace(
        record,
        position=position.source,
        set_up_error_mm=tuple(offset_mm.tolist()),
        quality=scan_quality.joined(*relevant),
        trends=trends,
        compressed_structures=compressed,
    ), dose


def _propagate_contours(
    plan: Plan, registration: Registration, seen_fractions: list[float]
) -> tuple[list[Structure], list[Quality], Mapping]:
    """The plan's structures on the scan, their verdicts, and the mapping of the tissue around changed tumours."""
    grid, _ = registration.moving_grid, registration.error_bound  # fills its cache before the threads read it
    contours = propagate_structures(plan.structures, registration.inverse_mapping, grid)

    def assess_contour(item: tuple[Structure, Structure, float]) -> Quality:
        planned, contour, seen_fraction = item
        visibility = assess_visibility(planned, seen_fraction)
        return registration.assess_structure(planned, contour) if visibility.ok else visibility

    qualities = map_parallel(assess_contour, list(zip(plan.structures, contours, seen_fractions, strict=True)))
    mapping = registration.compute_tissue_mapping(plan.structures, GOOD.joined(*qualities))
    indices = [index for index, each in enumerate(plan.structures) if each.role in MARGIN_ROLES]
    if indices and mapping is not registration.mapping:
        margins = propagate_structures([plan.structures[index] for index in indices], mapping.invert(grid), grid)
        for index, margin in zip(indices, margins, strict=True):
            contours[index] = margin
    return contours, list(qualities), mapping


def _compute_scan_dose(
    plan: Plan, registration: Registration, mapping: Mapping, position: TreatmentPosition, recalculated: Volume | None
) -> ScanDose:
    """Sample the dose in the scan's space at the positions to which `mapping` takes the planning CT's tissue."""
    pair, grid, moved = registration.downsampled_pair, plan.dose.grid, mapping.move(plan.points)
    assert pair is not None
    aligned = mapping.align_to_grid(grid)
    array = aligned.resample(plan.dose.transform(position.pose), grid).array
    alternative = position.pose if position.alternative is None else position.alternative
    doses = np.stack([_sample_inside(plan.dose.transform(pose), moved) for pose in (position.pose, alternative)])
    if recalculated is not None:  # it is valid only where the scan has data
        values = aligned.resample(recalculated, grid).array + 0 * aligned.resample(pair.moving.downsampled, grid).array
        array = np.where(np.isnan(values), array, values)
        values = _sample_inside(recalculated, moved)
        doses = np.where(is_in_view(pair, moved) & ~np.isnan(values), values, doses)
    is_off_grid = np.isnan(doses[0]) & ~np.isnan(plan.point_doses)
    doses = np.where(np.isnan(doses) | np.isnan(plan.point_doses), plan.point_doses, doses)
    np.copyto(array, plan.dose.array, where=np.isnan(array))
    return ScanDose(array, registration.error_bound, doses[0], doses[1], is_off_grid)


def _sample_inside(dose: Volume, points: Array) -> Array:
    return np.where(dose.grid.contains(points), sample(dose, points), np.nan)


def _measure_trend(
    planned: Structure,
    quality: Quality,
    seen_fraction: float,
    shifts: Array,
    jacobians: Array,
    doses: Array,
    planned_doses: Array,
) -> StructureTrend:
    """The arrays have a row for each of the structure's sample points, in mm and Gy."""
    volume_ml, shift = planned.volume_ml * float(jacobians.mean()), shifts.mean(axis=0)
    for finding in quality.findings:
        if finding.code == "structure_changed" and planned.role == "GTV":  # the flow follows only part of a change
            volume_ml = max(planned.volume_ml - finding.values["difference_ml"], 0)
    if seen_fraction < MIN_SEEN_FRACTION:
        volume_ml, shift = math.nan, np.full(3, math.nan)
    dvh, planned_dvh = (DVH.from_samples(each[~np.isnan(each)], planned.volume_ml) for each in (doses, planned_doses))
    values = volume_ml, 100 * (volume_ml / planned.volume_ml - 1), *shift, np.linalg.norm(shift)
    dose_values = (
        dvh.mean_gy,
        dvh.mean_gy - planned_dvh.mean_gy,
        dvh.get_dose_at_percent(95),
        dvh.get_dose_at_percent(2),
    )
    return StructureTrend(*map(float, (*values, *dose_values, 100 * seen_fraction)))
