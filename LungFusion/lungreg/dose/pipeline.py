"""The stages of `dose_statistics`, and the validation of its arguments."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Protocol, runtime_checkable

import numpy as np

from lungreg.core.dose_metadata import DoseQuantity
from lungreg.core.errors import InputError, require_range
from lungreg.core.grid import Grid
from lungreg.core.progress import Progress
from lungreg.core.provenance import Provenance, derive_provenance
from lungreg.core.quality import Quality
from lungreg.core.structures.classification import Classification
from lungreg.core.structures.roles import select_both_lungs, select_by_name, select_innermost_targets
from lungreg.core.structures.structure import Structure, build_label_map, compute_common_grid, resample_mask
from lungreg.core.validation import as_volume, parse_number
from lungreg.core.volume import Volume
from lungreg.io.inputs import is_path, load_dose_inputs, load_image, load_structures, load_transform, read_dose
from lungreg.io.records import RUN_RECORD_NAME, compute_sha256, get_recorded_files, read_record
from lungreg.io.segmentations import Structures
from lungreg.numerics.intensities import estimate_hu_offset
from lungreg.numerics.mapping import Mapping
from lungreg.numerics.thread_pool import map_parallel
from lungreg.tasks.alignment import Alignment
from lungreg.tasks.outputs import DicomReference
from lungreg.tasks.result import Result

from .constraint_matching import assess_table, evaluate_constraints, get_converted_quantity, match_constraints
from .constraint_table import ConstraintTable, read_constraints
from .constraints import assess_constraints
from .courses import (
    MAX_FRACTION_COUNT,
    Course,
    build_course_table,
    build_courses,
    build_fact_table,
    parse_count,
    resolve_quantity,
)
from .dvh import Metric, StructureDose
from .loading import as_list, load_doses, merge_beams, require_overlap, require_plausible_units
from .quality import assess_alpha_betas, assess_courses, assess_coverage, assess_roles, check_dose_consistency
from .report import render_dose_report
from .result import DoseStatistics
from .sampling import FunctionWeights, compute_structure_dose
from .structure_names import BOTH_LUNGS, NameTable, read_name_table
from .tissue_parameters import resolve_alpha_betas, resolve_recovery
from .total import compute_total

_LUNGS_COLOUR = (0.1, 0.55, 0.55)
_MAX_ERROR_BOUND_MM = 100.0
_BOUNDING_GRID_SPACING_MM = 4.0


@runtime_checkable
class _VentilationSource(Protocol):
    """The result of `track`, whose package is above this one."""

    def ventilation(self) -> Any: ...


@runtime_checkable
class _CountsSource(Protocol):
    """The result of `fuse`, whose package is above this one."""

    counts_on_ct: dict[str, Volume]  # by tracer
    provenances: tuple[Provenance, Provenance]  # of the SPECT and the CT


def compute_dose_statistics(args: SimpleNamespace) -> DoseStatistics:
    """Run `dose_statistics`. `args` has an attribute for each of its parameters."""
    progress = Progress(args.progress)
    progress(0, "Reading dose and structures")
    table, names = _read_tables(args)
    structures = load_structures(args.structures, "The structures", args.roles)
    ct = None if args.ct is None else as_volume(load_image(args.ct), "The CT")
    if args.dicom and not (ct and ct.provenance.path):
        raise InputError("DICOM output needs the CT, read from DICOM; give it.")
    regions, lung_names = _add_combined_lungs(structures, args.lungs, args.targets, table, names)
    function, transform = _load_function_image(args.function, args.function_transform)
    images = _resolve_dose_inputs(args.dose, args.plans)
    consistency = check_dose_consistency(structures, images, function, transform, ct, args.allow_mismatch)
    doses = merge_beams(load_doses(images, args.dose_unit, quantity=args.dose_quantity, scope=args.dose_scope))
    require_plausible_units(doses, args.prescription_gy)
    require_overlap(doses, _compute_bounding_grid(structures))
    limit_quantity = get_converted_quantity(table)
    quantity = resolve_quantity(doses, args.quantity or limit_quantity)
    courses = build_courses(doses, limit_quantity or quantity, args.fractions, args.delivered)
    courses = _with_error_bounds(courses, args.error_bound_mm)
    prescription_gy = _get_prescription(courses, quantity) if args.prescription_gy is None else args.prescription_gy
    metrics = _parse_metrics(args.metrics, prescription_gy, function is not None)
    matched, findings = [], list(assess_courses(courses, quantity))
    if table:
        matched = match_constraints(table, names, regions, courses, quantity, args.quantity, prescription_gy)
        findings += assess_table(table, courses, quantity, args.quantity)
    converted = {quantity, *(each.quantity for each in matched)} & {"EQD2", "BED"}
    if args.new_fractions is not None and not (matched and converted):
        raise InputError("new_fractions has no effect without constraints in EQD2 or BED; give those, or leave it out.")
    is_converting = any(course.metadata.quantity != each for course in courses for each in converted)
    alpha_betas, other_alpha_beta_gy = resolve_alpha_betas(regions, lung_names, args.alpha_beta, matched, is_converting)
    recovery = resolve_recovery(regions, lung_names, args.recovery, matched, courses, bool(converted))
    lungs = [region for region in regions if region.name in lung_names or region.anatomy]
    weights, ratios = _build_function_weights(function, transform, lungs), dict(alpha_betas)

    def measure_region(item: tuple[Structure, DoseQuantity]) -> StructureDose:
        region, each = item
        factors = recovery.get(region.name, ()) if each in converted else ()
        region_weights = weights if region in lungs else None
        return compute_structure_dose(region, courses, each, ratios[region], region_weights, prescription_gy, factors)

    progress(0.2, "Sampling the dose")
    items = [(region, quantity) for region in regions] + [(m.structure, m.quantity) for m in matched if m.structure]
    items = list(dict.fromkeys(items))
    measured = dict(zip(items, map_parallel(measure_region, items), strict=True))
    statistics = tuple(measured[region, quantity] for region in regions)
    progress(0.9, "Adding the courses")
    findings = [*assess_coverage(statistics), *findings]
    findings += assess_alpha_betas(courses, alpha_betas if is_converting else [], args.alpha_beta is not None)
    findings += assess_roles(structures, lung_names, is_converting)
    quality = Quality.from_findings(findings).joined(consistency)
    total_recovery = recovery if quantity in converted else {}
    total = compute_total(courses, quantity, alpha_betas, other_alpha_beta_gy, quality, total_recovery)
    constraints = tuple(evaluate_constraints(matched, measured, quality))
    is_rescaled = any(c.delivered_count or (c.is_session and c.metadata.fraction_count != 1) for c in courses)
    progress(1)
    return DoseStatistics(
        statistics,
        metrics,
        quantity,
        build_course_table(courses),
        build_fact_table(courses, regions, recovery),
        total,
        is_sum=len(courses) > 1 or is_rescaled or bool(total_recovery) or courses[0].metadata.quantity != quantity,
        dicom_scan=DicomReference(ct.grid, ct.provenance.path) if ct and args.dicom else None,
        constraints=constraints,
        new_fraction_count=args.new_fractions,
        quality=quality.joined(Quality.from_findings(assess_constraints(constraints))),
        outlines=Structures(regions),
        ct=ct,
        make_report=render_dose_report,
    )


def _read_tables(args: SimpleNamespace) -> tuple[ConstraintTable | None, NameTable]:
    """The constraints, and the name table with which they are matched."""
    if args.new_fractions is not None:
        parse_count(args.new_fractions, "new_fractions", MAX_FRACTION_COUNT)
    if args.constraints is None and args.names is not None:
        raise InputError("The name table has no effect without constraints; give those, or leave it out.")
    return None if args.constraints is None else read_constraints(args.constraints), read_name_table(args.names)


def _parse_metrics(names: Sequence[str], prescription_gy: float | None, has_function: bool) -> tuple[Metric, ...]:
    """With a function, each Vx in percent is also given weighted."""
    if prescription_gy is not None:
        require_range("The prescription in Gy", prescription_gy, 0.01)
    names = ["Mean", "Min", "Max", *([names] if isinstance(names, str) else names)]
    metrics = [Metric.from_name(name, prescription_gy) for name in names]
    if has_function:
        weighted = [m for m in metrics if m.kind == "mean" or (m.kind == "V" and not m.in_ml)]
        metrics += [replace(m, name=f"f{m.name}", functional=True) for m in weighted if not m.functional]
    elif functional_names := [metric.name for metric in metrics if metric.functional]:
        raise InputError(f"{functional_names[0]} is weighted by function; give a SPECT or a ventilation map.")
    unique: dict[Metric, Metric] = {}
    for metric in metrics:
        unique.setdefault(replace(metric, name=""), metric)
    return tuple(unique.values())


def _get_prescription(courses: Sequence[Course], quantity: DoseQuantity) -> float | None:
    """That of the RTPLAN, if the result is that plan's whole dose."""
    course, *others = courses
    metadata = course.metadata
    is_whole = course.delivered_fraction == 1 and not (metadata.missing_beams or others)
    is_rescaled = course.is_session and metadata.sources.get("fraction_count") != "RTPLAN"
    is_as_planned = is_whole and not is_rescaled and quantity in ("physical", "RBE-weighted")
    return metadata.prescription_gy if is_as_planned else None


def _add_combined_lungs(
    structures: Sequence[Structure],
    lungs: Sequence[str] | None,
    targets: Sequence[str] | None,
    table: ConstraintTable | None,
    name_table: NameTable,
) -> tuple[list[Structure], list[str]]:
    """The structures, with unique names, then both lungs less the targets; and the lungs' names.

    Both lungs are also combined whole, or less other targets, if a constraint of `table` names them so.
    """
    parts = select_both_lungs(structures) if lungs is None else select_by_name(structures, lungs)
    subtracted = select_innermost_targets(structures) if targets is None else select_by_name(structures, targets)
    if targets and not parts:
        raise InputError("No structures are named as both lungs; say which are the lungs.")
    regions, lung_names = list(structures), [part.name for part in parts]
    if parts and (subtracted or len(parts) > 1):
        regions.append(_subtract_targets(parts, subtracted))
    for name in dict.fromkeys(each.structure for each in table.constraints) if table and parts else ():
        stem, _, role = name_table.get_standard_name(name).partition("-")
        excluded = [s for s in structures if s.role == role and s.mask.array.any()]
        is_derivable = stem == BOTH_LUNGS and (excluded or not role)
        if is_derivable and not name_table.find_matches(name, [region.name for region in regions]):
            regions.append(_subtract_targets(parts, excluded))
    names = [region.name for region in regions]
    for index, name in enumerate(names):
        if name in names[:index]:
            stated = regions[index].classification
            regions[index] = replace(regions[index], name=f"{name} ({index + 1})", stated=stated)
    return regions, lung_names + [region.name for region in regions[len(structures) :]]


def _subtract_targets(lungs: Sequence[Structure], targets: Sequence[Structure]) -> Structure:
    grid = compute_common_grid(lungs)
    inside = build_label_map(lungs, [1] * len(lungs), grid).array > 0
    for target in targets:
        part = Volume(inside, grid).crop_to_points(target.mask.grid.corners)
        part.array[resample_mask(target.mask, part.grid)] = False
    name = " - ".join(["Lungs", *(target.name for target in targets)])
    return replace(
        Structure.from_mask(name, Volume(inside, grid), _LUNGS_COLOUR),
        stated=Classification("derived", "lung", "both", "computed", is_cropped=True),
    )


def _resolve_dose_inputs(sources: Any, plans: Any) -> list[Any]:
    """A result of `register` or `track` stands for its dose."""
    items = list(sources) if isinstance(sources, list | tuple) else [sources]
    for index, item in enumerate(items):
        if isinstance(item, Result):
            if (dose := getattr(item, "dose", None)) is None:
                raise InputError(f"Result {index + 1} holds no dose; run its task with one.")
            items[index] = dose
        elif is_path(item):
            items[index] = _load_with_error_bound(Path(item))
    if not (doses := load_dose_inputs(items, plans)):
        raise InputError("There is no dose; give at least one.")
    return doses


def _load_with_error_bound(file: Path) -> Any:
    """The dose that `register` wrote, with the error bound beside it; any other path as it is."""
    written = get_recorded_files(read_record(file.parent / RUN_RECORD_NAME))
    bound = file.parent / "error_bound.nrrd"
    for path in (file, bound):
        if not (path.is_file() and path.name in written and written[path.name]["sha256"] == compute_sha256(path)):
            return file
    dose = Volume.from_image(read_dose(file))
    return replace(dose, provenance=replace(dose.provenance, error_bound_mm=_load_error_bound(bound, dose)))


def _load_error_bound(source: Any, dose: Volume) -> Volume | float:
    if source is None:
        return dose.provenance.error_bound_mm or 0.0
    if isinstance(source, int | float | np.number) or str(source).replace(".", "").lstrip("-").isdigit():
        return parse_number(source, "The error bound in mm", 0, _MAX_ERROR_BOUND_MM)
    bound = as_volume(load_image(source), "The error bound")
    if not 0 <= np.nanmin(bound.array) <= np.nanmedian(bound.array) <= _MAX_ERROR_BOUND_MM:
        raise InputError("The error bound is not in mm; give the image that register writes.")
    if not bound.crop_to_points(dose.grid.corners).array.size:
        raise InputError("The error bound lies outside its dose; give that of the dose's registration.")
    return bound.with_values(bound.array.astype(np.float32))


def _with_error_bounds(courses: Sequence[Course], bounds: Any) -> list[Course]:
    """One bound serves every course. Without any, a warped dose has its registration's."""
    values = as_list(bounds) or [None]
    if len(values) not in (1, len(courses)):
        raise InputError(f"There are {len(values)} error bounds for {len(courses)} doses; give one for each.")
    pairs = zip(courses, itertools.cycle(values))
    return [replace(course, error_bound_mm=_load_error_bound(value, course.dose)) for course, value in pairs]


def _compute_bounding_grid(structures: Sequence[Structure]) -> Grid:
    corners = np.concatenate([s.mask.grid.corners for s in structures if s.mask.array.any()])
    return Grid.from_points(corners, np.eye(3) * _BOUNDING_GRID_SPACING_MM)


def _load_function_image(function: Any, transform: Any) -> tuple[Volume | None, Any]:
    """The image, and the transform from it to the structures. A fusion gives its perfusion, if it has one."""
    if function is None:
        if transform is not None:
            raise InputError("The function's transform needs the function image; give it.")
        return None, None
    if isinstance(function, Result) and isinstance(function, _VentilationSource):
        function = function.ventilation()
    if isinstance(function, Result):
        if function.quality.failed:
            raise InputError("The fusion failed, so nothing can be weighted by it; see its reasons.")
        if not (isinstance(function, _CountsSource) and function.counts_on_ct) or transform is not None:
            raise InputError("Give the function as a fusion alone, or as an image and its transform.")
        image = function.counts_on_ct.get("perfusion") or function.counts_on_ct["ventilation"]
        return replace(image, provenance=derive_provenance(function.provenances[1], function.quality)), None
    return as_volume(load_image(function), "The function image"), load_transform(transform)


def _build_function_weights(image: Volume | None, transform: Any, lungs: Sequence[Structure]) -> FunctionWeights | None:
    if image is None:
        return None
    if not any(lung.mask.array.any() for lung in lungs):
        raise InputError("Function weights the lungs, and no structure is named as one; say which are.")
    if estimate_hu_offset(image) == 0:
        raise InputError("The function image looks like a CT; give a SPECT or a ventilation map.")
    mapping = transform.mapping if isinstance(transform, Alignment) else transform
    forward = None if transform is None else Mapping.from_transform(mapping, "The function's transform")
    return FunctionWeights.from_volume(image, forward, _compute_bounding_grid(lungs))
