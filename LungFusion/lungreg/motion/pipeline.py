"""The stages of `track`: validation, reference selection, registration, then propagation."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace

from lungreg.core.consistency import check_consistency
from lungreg.core.errors import Cancelled, InputError
from lungreg.core.grid import Array, Grid
from lungreg.core.landmarks import require_inside
from lungreg.core.progress import Progress
from lungreg.core.quality import Quality
from lungreg.core.structures.roles import assess_role_conflicts
from lungreg.core.volume import Volume
from lungreg.dose.loading import load_plan_doses
from lungreg.io.inputs import load_dose_inputs, load_optional_structures, load_points, load_structures
from lungreg.io.phases import Phases, load_phases
from lungreg.io.segmentations import Structures
from lungreg.numerics.intensities import estimate_hu_offset
from lungreg.registration.flow.settings import FlowSettings
from lungreg.registration.settings import require_options_in_effect
from lungreg.report.overlays import build_view_frame
from lungreg.segmentation.lobes import find_lobes
from lungreg.tasks.alignment import require_some_inside

from .gating import MIN_CYCLE_PHASE_COUNT, PhaseWeighting, build_gating_table, resolve_weighting
from .margins import MarginRecipe, compute_motion_sd_mm, parse_margins, resolve_margin_recipe
from .outputs import build_tracking_outputs
from .phase_registration import read_scan
from .reference import ReferenceSelection, list_named_phases, select_reference
from .report import build_tracking_report
from .result import OPTIONAL_OUTPUTS, Tracking
from .series import SeriesRegistration
from .target_volumes import build_itvs, build_ptvs, select_target_indices
from .ventilation.regions import split_into_zones

_CROP_MARGIN_MM = 50.0  # around a target, for the report: the displacement in a deep breath, and a border


@dataclass(frozen=True, eq=False)
class _Inputs:
    """The inputs that can be loaded before the reference phase is known."""

    phases: Phases
    weighting: PhaseWeighting
    structures: Structures | None
    target_indices: tuple[int, ...]
    margins_mm: Array | None
    margin_recipe: MarginRecipe | None
    lobe_segments: Structures | None  # as loaded
    lobes: Structures | None  # under their standard names
    beam_doses: Sequence[Volume]


def run_tracking(arguments: SimpleNamespace) -> Tracking:
    """Run `track` with its `arguments`. A cancellation is re-raised with the partial result as its `finished`."""
    progress = Progress(arguments.progress)
    inputs = _load_inputs(arguments)
    reference = _resolve_reference(arguments, inputs, progress)
    scan = read_scan(inputs.phases, reference.index)
    _validate_structures(inputs, scan, has_zones=arguments.zones)
    if (points := _load_points(arguments, scan.grid)) is not None:
        require_inside(points, scan.grid, "reference")
    doses = load_plan_doses(inputs.beam_doses, arguments.dose_unit, scan.grid, max_count=len(inputs.phases))

    result = None
    try:
        for partial_result in _register_phases(arguments, inputs, reference, scan, progress.start_stage(0, 0.9)):
            result = partial_result
        assert result is not None
        if not result.quality.failed:
            _require_known_dose_frame(result, inputs, len(doses))
            progress(0.9, "Propagating contours and dose")
            result = _add_structures(result, inputs.structures, inputs.weighting)
            result = _add_motion_management(result, inputs.weighting)
            result = _add_motion(result, inputs.structures, points)
            result = _add_dose(result, doses)
            progress(1, "Propagating contours and dose")
        return result
    except (Cancelled, KeyboardInterrupt) as interruption:
        interruption.finished = result and result.get_partial_result()  # type: ignore[union-attr]
        raise


def _require_options_in_effect(arguments: SimpleNamespace) -> None:
    require_options_in_effect(arguments.method, arguments.flow, arguments.seed)
    if arguments.dose_unit is not None and arguments.dose is None:
        raise InputError(
            f"dose_unit {arguments.dose_unit} has no effect without a dose; omit it.", options=["dose_unit"]
        )
    has_mean = arguments.mid_position or arguments.average or arguments.mip
    if not has_mean and arguments.dose is None and arguments.structures is None:
        for name in ("weights", "gating_window"):
            if getattr(arguments, name) is not None:
                raise InputError(f"{name} has no effect without structures, mid_position, average or dose; omit it.")
    for name in ("targets", "margin_mm", "systematic_error_mm"):
        if arguments.structures is None and getattr(arguments, name) is not None:
            raise InputError("targets, margins and set-up errors need structures; give those of the reference phase.")
    if arguments.zones and arguments.lobes is not None:
        raise InputError("zones has no effect with lobes; omit one of them.", options=["zones"])


def _load_inputs(arguments: SimpleNamespace) -> _Inputs:
    _require_options_in_effect(arguments)
    margins_mm = None if arguments.margin_mm is None else parse_margins(arguments.margin_mm)
    errors_mm = arguments.systematic_error_mm, arguments.random_error_mm
    recipe = resolve_margin_recipe(
        margins_mm,
        *errors_mm,
        arguments.isodose_percent,
        arguments.penumbra_mm,
        has_mid_position=arguments.mid_position,
    )
    phases = load_phases(arguments.phases).with_cache()
    weighting = resolve_weighting(phases, arguments.weights, arguments.gating_window)
    if arguments.dicom and not all(scan.path for scan in phases.get_provenance_by_label().values()):
        raise InputError("DICOM output needs phases that were read from DICOM; omit dicom (--dicom).")
    structures = load_optional_structures(arguments.structures, arguments.roles)
    has_ptv = margins_mm is not None or recipe is not None
    target_indices = select_target_indices(structures or [], arguments.targets, is_required=has_ptv)
    for index in target_indices:
        if structures and not structures[index].is_target:
            structures[index] = structures[index].with_role("GTV", "user" if arguments.targets else "data")
    segments = None if arguments.lobes is None else load_structures(arguments.lobes, "The lobes")
    lobes = segments and Structures(replace(lobe, name=name) for name, lobe in find_lobes(segments).items())
    beam_doses = load_dose_inputs(arguments.dose)
    return _Inputs(phases, weighting, structures, target_indices, margins_mm, recipe, segments, lobes, beam_doses)


def _load_points(arguments: SimpleNamespace, grid: Grid) -> Array | None:
    return None if arguments.points is None else load_points(arguments.points, "The points", grid)


def _resolve_reference(arguments: SimpleNamespace, inputs: _Inputs, progress: Progress) -> ReferenceSelection:
    """The reference phase, with the findings on whether the other inputs are consistent with it."""
    phases, structures = inputs.phases, inputs.structures or Structures()
    attached = {"the structures": inputs.structures, "the lobes": inputs.lobe_segments, "the dose": inputs.beam_doses}

    def check_inputs(index: int) -> Quality:
        on_phase = [(name, value, phases.names[index]) for name, value in attached.items()]
        return check_consistency(phases.get_provenance_by_label(), on_phase, allow_mismatch=arguments.allow_mismatch)

    user_index = None if arguments.reference is None else phases.find_index(arguments.reference)
    initial_index = list_named_phases(phases, list(attached.values()))[0] if user_index is None else user_index
    check_inputs(initial_index)  # rejects another patient's input before the images are searched
    points = None if arguments.points is None else _load_points(arguments, read_scan(phases, initial_index).grid)
    # The phase of a dose says nothing about that of contours or points.
    contours = [inputs.structures, inputs.lobe_segments]
    is_dose_only = all(value is None for value in (*contours, points))
    named_indices = list_named_phases(phases, [inputs.beam_doses] if is_dose_only else contours)
    all_structures = [*structures, *(inputs.lobes or ())]
    selection = select_reference(phases, user_index, named_indices, all_structures, points, progress)
    infers_targets = arguments.targets is None and (inputs.margins_mm is not None or inputs.margin_recipe is not None)
    role_quality = Quality.from_findings(assess_role_conflicts(structures) if infers_targets else [])
    return replace(selection, quality=check_inputs(selection.index).joined(selection.quality, role_quality))


def _validate_structures(inputs: _Inputs, scan: Volume, *, has_zones: bool) -> None:
    require_some_inside(inputs.structures, scan.grid, "the reference phase")
    if (inputs.lobes or has_zones) and estimate_hu_offset(scan) is None:
        name = "zones" if has_zones else "lobes"
        raise InputError(f"The {name} are used for CT ventilation, and the reference phase is no CT; omit {name}.")
    require_some_inside(inputs.lobes, scan.grid, "the reference phase")
    for index in inputs.target_indices:
        require_some_inside([(inputs.structures or [])[index]], scan.grid, "the reference phase")


def _register_phases(
    arguments: SimpleNamespace, inputs: _Inputs, reference: ReferenceSelection, scan: Volume, progress: Progress
) -> Iterator[Tracking]:
    """The partial result after each phase."""
    margin_mm = _CROP_MARGIN_MM + (0 if inputs.margins_mm is None else inputs.margins_mm.max())
    boxes = [build_view_frame((inputs.structures or [])[i].mask.grid, margin_mm) for i in inputs.target_indices]
    progress(0, "Finding the lungs")
    flow = arguments.flow or FlowSettings()
    series = SeriesRegistration(inputs.phases, reference.index, scan, boxes, arguments.method, flow, arguments.seed)
    for new_indices, result in series.iter_results(progress):
        if arguments.on_phase is not None:
            for index in new_indices:
                arguments.on_phase(index, result[index])
        yield replace(
            result,
            quality=result.quality.joined(reference.quality),
            reference_source=reference.source,
            weights=inputs.weighting.weights,
            gating_window=inputs.weighting.window,
            optional_outputs=tuple(name for name in OPTIONAL_OUTPUTS if getattr(arguments, name)),
            targets=inputs.target_indices,
            margins_mm=inputs.margins_mm,
            margin_recipe=inputs.margin_recipe,
            given_regions=split_into_zones(result.lung_structures) if arguments.zones else inputs.lobes,
            phases=inputs.phases,
            make_outputs=build_tracking_outputs,
            make_report=build_tracking_report,
        )


def _require_known_dose_frame(result: Tracking, inputs: _Inputs, dose_count: int) -> None:
    has_several_frames = any(matrix is not None for matrix in result.frame_matrices)
    if has_several_frames and result.reference_source == "default" and dose_count == 1:
        labels = inputs.phases.format_labels(list_named_phases(inputs.phases, [inputs.beam_doses]))
        raise InputError(
            "The phases lie in different frames of reference, and the dose names none of them; "
            f"give its phase as reference (--reference), one of {labels}."
        )


def _add_structures(result: Tracking, structures: Structures | None, weighting: PhaseWeighting) -> Tracking:
    if structures is None:
        return result
    by_phase, quality = result.propagate_structures(structures)
    itv = build_itvs(result.align_structures(by_phase), weighting.weights, result.grid)
    result = replace(result, structures=by_phase, itv=itv, quality=result.quality.joined(quality))
    if result.margins_mm is None:
        return result
    return replace(result, ptv=build_ptvs(result.planned_itv, [result.margins_mm] * len(result.targets), result.grid))


def _add_motion_management(result: Tracking, weighting: PhaseWeighting) -> Tracking:
    """The targets' gating table, and their PTVs on the mid-position image."""
    if not result.targets:
        return result
    targets = [result.structures[result.reference][index] for index in result.targets]
    paths = [result.motion([target], allow_mismatch=True).paths[target.name] for target in targets]
    if len(result) >= MIN_CYCLE_PHASE_COUNT:
        aligned = result.align_structures(result.structures)
        pairs = [([phase[i] for phase in aligned], path) for i, path in zip(result.targets, paths, strict=True)]
        result = replace(result, gating_table=build_gating_table(pairs, result.names, weighting, result.grid))
    if (recipe := result.margin_recipe) is None:
        return result
    sds_mm = [(s.name, compute_motion_sd_mm(path, weighting.weights)) for s, path in zip(targets, paths, strict=True)]
    margins_mm = [recipe.compute_margins_mm(sd_mm) for _, sd_mm in sds_mm]
    # All structures are propagated together, as for the output, so that the PTV surrounds the same contour.
    structures = result.mid_position_structures(result.structures[result.reference], allow_mismatch=True)
    return replace(
        result,
        mean_mappings=result.mid_position_mappings,
        mid_position_margins=recipe.build_table(sds_mm),
        mid_position_ptv=build_ptvs([structures[i] for i in result.targets], margins_mm, result.grid, "MidP PTV"),
    )


def _add_motion(result: Tracking, structures: Structures | None, points: Array | None) -> Tracking:
    if structures is None and points is None:
        return result
    paths = result.motion(structures, points, allow_mismatch=True)
    return replace(result, paths=paths, points=None if points is None else result.move_points(points))


def _add_dose(result: Tracking, doses: Sequence[Volume]) -> Tracking:
    if not doses:
        return result
    dose, quality = result.accumulate_doses(doses)
    return replace(result, dose_volume=dose, quality=result.quality.joined(quality))
