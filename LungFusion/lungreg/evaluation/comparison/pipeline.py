"""Registers every phase of a series by several methods, and measures each result."""

import math
import time
from collections import abc, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from lungreg.core.consistency import check_consistency
from lungreg.core.errors import InputError, require_choice
from lungreg.core.grid import Array
from lungreg.core.landmarks import require_inside
from lungreg.core.phase import format_phase_label
from lungreg.core.progress import Progress
from lungreg.core.quality import Finding, Quality, create_warning
from lungreg.core.structures.roles import index_by_name
from lungreg.core.structures.structure import Structure
from lungreg.core.table import Field
from lungreg.core.validation import as_scan
from lungreg.evaluation.contours import compute_overlap_metrics, limit_resolution
from lungreg.evaluation.correlation import compute_image_correlation
from lungreg.evaluation.evaluator import TransformEvaluator
from lungreg.evaluation.measurements import DistanceStatistics
from lungreg.evaluation.pipeline import Pair, StructuresByKey, load_structure_pairs
from lungreg.evaluation.result import VOXEL_FIELDS
from lungreg.io.inputs import load_points, load_structures
from lungreg.io.phases import Phases, load_phases
from lungreg.numerics.mapping import Mapping
from lungreg.registration.flow.settings import FlowSettings
from lungreg.registration.methods import prepare_scan, register_scans
from lungreg.registration.settings import METHODS
from lungreg.segmentation.scan import PreparedScan

from .report import build_comparison_report
from .result import Comparison

type MethodVariants = abc.Mapping[str, tuple[str, FlowSettings]]  # by title

_TITLES = {"pfof": "PF+OF", "pf": "PF", "of": "OF", "demons": "Demons", "diffeomorphic-demons": "Diff. Demons"}
_BASELINE_TITLE = "Before"
_LANDMARK_FIELD = Field("landmark_error_mm", "Landmark error", "mm")
_CORRELATION_FIELD = Field("correlation", "Correlation")
_INDEX_KEYS = ("dice", "mean_distance_mm", "largest_distance_mm", "distances_above_voxel_percent")


def run_comparison(
    source: Any,
    reference: int | str,
    landmarks: Sequence[Any] | None,
    structures: Sequence[Any] | None,
    methods: Sequence[str] | MethodVariants,
    allow_mismatch: bool,
    progress: Progress,
) -> Comparison:
    """Validate the arguments of `compare_methods`, whose `phases` is `source`, and register each pair."""
    phases = load_phases(source)
    reference, variants = phases.find_index(reference), _resolve_variants(methods)
    for name, sets in (("landmarks", landmarks), ("structures", structures)):
        if sets is not None and (isinstance(sets, dict | str) or len(sets) != len(phases)):
            raise InputError(f"The {name} must come as {len(phases)} sets; give one for each phase, in order.")
    points = None if landmarks is None else _load_landmarks(landmarks, reference)
    contours = [load_structures(each, f"The structures of phase {i}") for i, each in enumerate(structures or ())]
    consistency = check_consistency(
        phases.get_provenance_by_label(),
        [(f"the structures of {name}", each, name) for name, each in zip(phases.names, contours, strict=False)],
        allow_mismatch=allow_mismatch,
    )
    progress(0, "Finding the lungs")
    fixed = _prepare_phase(phases, reference, points)
    indices = tuple(index for index in range(len(phases)) if index != reference)
    times = np.zeros((len(variants) + 1, len(indices)))  # row 0 is before the registration
    values: dict[Field, Array] = defaultdict(lambda: np.full(times.shape, np.nan))
    verdicts: list[list[str]] = [[] for _ in times]
    findings: list[Finding] = []
    for column, index in enumerate(indices):
        pair_progress = progress.start_stage(column / len(indices), (column + 1) / len(indices))
        moving = _prepare_phase(phases, index, points)
        structure_pair = _match_structures((fixed, moving), contours and (contours[reference], contours[index]))
        findings += _check_structures(structure_pair, format_phase_label(index)).findings
        for row, variant in enumerate([None, *variants.values()]):
            mapping = Mapping()
            if variant is not None:
                stage = pair_progress.start_stage((row - 1) / len(variants), row / len(variants))
                start_time = time.perf_counter()
                mapping, quality = register_scans(fixed, moving, *variant, 0, stage)
                times[row, column] = time.perf_counter() - start_time
                verdicts[row].append(quality.verdict)
            landmark_pair = points and (points[reference], points[index])
            for measure, value in _measure_pair(fixed, moving, mapping, landmark_pair, structure_pair).items():
                values[measure][row, column] = value
    findings += _check_methods(dict(zip(variants, verdicts[1:], strict=True)), bool(points or contours))
    progress(1, "Comparing")
    quality = Quality.from_findings(findings).joined(consistency)
    arguments = (_BASELINE_TITLE, *variants), indices, dict(values), tuple(map(tuple, verdicts)), times
    return Comparison(*arguments, quality=quality, make_report=build_comparison_report)


def _resolve_variants(methods: Sequence[str] | MethodVariants) -> MethodVariants:
    if not isinstance(methods, abc.Mapping):
        names = [methods] if isinstance(methods, str) else methods
        methods = {_TITLES.get(name, name): (name, FlowSettings()) for name in names}
    if not methods or _BASELINE_TITLE in methods:
        raise InputError(f"Give at least one method to compare, and title none of them {_BASELINE_TITLE}.")
    for method, _ in methods.values():
        require_choice("Each method", method, METHODS)
    return methods


def _load_landmarks(landmarks: Sequence[Any], reference: int) -> list[Array]:
    point_sets = [load_points(each, f"The landmarks of phase {index}") for index, each in enumerate(landmarks)]
    for index, points in enumerate(point_sets):
        if len(points) != len(point_sets[reference]):
            raise InputError(
                f"Phase {index} has {len(points)} landmarks but the reference {len(point_sets[reference])}; "
                "give the same ones, in the same order."
            )
    return point_sets


def _prepare_phase(phases: Phases, index: int, points: list[Array] | None) -> PreparedScan:
    volume = as_scan(phases[index], f"Phase {index}")
    if points is not None:
        require_inside(points[index], volume.grid, format_phase_label(index))
    return prepare_scan(volume, format_phase_label(index))


def _match_structures(scans: Pair[PreparedScan], contours: Pair[Any]) -> Pair[StructuresByKey]:
    """Match `contours` by name. If there are none, the automatic lung masks substitute for them."""
    if contours:
        return load_structure_pairs(contours, [scan.source.grid for scan in scans])
    masks = (scan.downsampled.with_values(scan.lungs) for scan in scans)
    return [index_by_name([Structure.from_mask("Automatic lungs", mask)], "lung") for mask in masks]


def _measure_pair(
    fixed: PreparedScan,
    moving: PreparedScan,
    mapping: Mapping,
    landmarks: Pair[Array] | None,
    structures: Pair[StructuresByKey],
) -> dict[Field, float]:
    """Return each measure of one registration."""
    values, grid = {}, fixed.source.grid
    if landmarks:
        errors = DistanceStatistics.from_point_pairs(mapping.move(landmarks[0]), landmarks[1])
        values[_LANDMARK_FIELD] = errors.mean
    evaluator = TransformEvaluator(mapping, grid, grid, moving.source.grid)
    for key, structure in structures[0].items():
        mask, indices = limit_resolution(structure.mask, grid), None
        if key in structures[1]:
            _, propagator = evaluator.get_propagators(mask)
            (indices,) = compute_overlap_metrics(mask, [propagator.propagate(structures[1][key]).mask], grid)
        for field in (field for field in VOXEL_FIELDS if field.key in _INDEX_KEYS):
            measure = Field(f"{structure.name}.{field.key}", f"{structure.name}: {field.name}", field.unit)
            values[measure] = getattr(indices, field.key, math.nan)
    return values | {_CORRELATION_FIELD: compute_image_correlation(fixed.source, moving.source, mapping)}


def _check_structures(structures: Pair[StructuresByKey], phase_label: str) -> Quality:
    names = [structure.name for key, structure in structures[0].items() if key not in structures[1]]
    warnings = (create_warning("phase_structure_missing", "{structure} is missing.", structure=name) for name in names)
    return Quality.from_findings(warnings).with_context(phase_label)


def _check_methods(verdicts: dict[str, list[str]], has_independent_data: bool) -> list[Finding]:
    template = "{method} failed on {failure_count} of {pair_count} pairs; their values are included."
    findings = [
        create_warning("method_failed", template, method=title, failure_count=count, pair_count=len(each))
        for title, each in verdicts.items()
        if (count := each.count("failed"))
    ]
    if not has_independent_data:
        template = "Nothing independent was measured; give landmarks or structures for each phase."
        findings.append(create_warning("accuracy_not_measured", template))
    return findings
