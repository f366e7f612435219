"""The stages of an evaluation."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from lungreg.core.consistency import check_consistency, get_inherited_quality
from lungreg.core.errors import InputError
from lungreg.core.grid import Array, Grid, apply_matrix
from lungreg.core.landmarks import compute_tolerance_mm
from lungreg.core.progress import Progress
from lungreg.core.provenance import UNKNOWN, get_provenance
from lungreg.core.quality import Quality
from lungreg.core.structures import roles
from lungreg.core.structures.roles import index_by_name, normalize_structure_name
from lungreg.core.structures.structure import Structure
from lungreg.core.validation import as_scan_or_slice, is_2d
from lungreg.core.volume import Volume
from lungreg.fusion.result import Fusion
from lungreg.io.inputs import load_image, load_landmark_pairs, load_points, load_structures, load_transform
from lungreg.numerics.intensities import is_label_map
from lungreg.numerics.mapping import Mapping
from lungreg.numerics.masks.shapes import split_shape
from lungreg.numerics.thread_pool import run_concurrently
from lungreg.registration.result import Registration
from lungreg.shapes.result import ShapeAlignment
from lungreg.tasks.alignment import Alignment

from .contours import sample_mask_points, segment_patient
from .correlation import compute_image_correlation
from .evaluator import TransformEvaluator
from .measurements import StructureAccuracy
from .quality import assess_evaluation
from .report import build_evaluation_report, build_scan_table, describe_method
from .result import Evaluation, ReportMetadata

type StructuresByKey = dict[str, Structure]  # by normalized name
type Pair[T] = Sequence[T]  # of the fixed image, then of the moving image
_ROLES = "fixed", "moving"


def run_evaluation(
    transform: Any,
    sources: Pair[Any],
    landmarks: Pair[Any],
    segmentations: Pair[Any],
    *,
    inverse: Any,
    truth: Any,
    used_as_masks: Sequence[str],
    used_as_guides: Any,
    metadata: ReportMetadata,
    identifiers: bool,
    allow_mismatch: bool,
    progress: Progress,
) -> Evaluation:
    """Validate and measure the arguments of `evaluate`. `sources` are its images, or their paths."""
    progress(0, "Reading the transform")
    images = [load_image(source) for source in sources]
    provenances = [get_provenance(image) for image in images]
    transform, truth = (load_transform(each, *provenances) for each in (transform, truth))
    inverse = load_transform(inverse, *provenances[::-1])
    forward = _to_mapping(transform, "The transform")
    alignment = transform if isinstance(transform, Alignment) else None
    fixed, moving = volumes = [_as_optional_scan(image, role) for image, role in zip(images, _ROLES, strict=True)]
    default_grids = (alignment.fixed_grid, alignment.moving_grid) if alignment else (None, None)
    grids = fixed.grid if fixed else default_grids[0], moving.grid if moving else default_grids[1]
    in_2d = is_2d(images[0]) or bool(alignment and alignment.is_2d)
    in_2d |= forward.original is not None and forward.original.GetDimension() == 2
    points = load_landmark_pairs(landmarks[0], landmarks[1], grids, in_2d=in_2d)
    structures = load_structure_pairs(segmentations, grids)
    mask_keys = _resolve_mask_keys(used_as_masks, structures[0] | structures[1])
    guide_positions = _load_guide_positions(transform, used_as_guides, grids[0], in_2d)
    target = _select_target(metadata.target, list(structures[0].values()))
    scans = build_scan_table(sources, volumes, identifiers=identifiers)
    input_quality = _assess_inputs(transform, volumes, structures, allow_mismatch)

    inverse_is_derived = inverse is None and alignment is not None
    inverse = alignment.inverse_mapping if alignment and inverse_is_derived else inverse
    evaluator = TransformEvaluator(
        forward,
        grids[0] or _build_search_grid(forward, structures, points),
        *grids,
        None if inverse is None else _to_mapping(inverse, "The inverse"),
        None if truth is None else _to_mapping(truth, "The true transform"),
        _collect_guide_masks(alignment, volumes),
        guide_positions,
    )
    progress(0.1, "Measuring the deformation")
    accuracies = _measure_structures(evaluator, structures, mask_keys, progress)
    progress(0.9, "Comparing the images")
    mapping = forward.align_to_grid(evaluator.search_grid)
    before, after = run_concurrently(partial(compute_image_correlation, fixed, moving, m) for m in (Mapping(), mapping))
    patient = _segment_patient_if_needed(evaluator, fixed, alignment)
    evaluation = Evaluation(
        mapping,
        evaluator.jacobian_maps.central,
        compute_tolerance_mm(filter(None, grids)),
        evaluator.measure_image(patient, check_coverage=fixed is not None or alignment is None),
        None if points is None else evaluator.measure_landmarks(*points),
        accuracies,
        before,
        after,
        inverse_is_derived,
        replace(metadata, method=describe_method(metadata.method, transform, forward), scans=scans, target=target),
        patient=evaluator.measure_patient(patient) if evaluator.truth and patient and patient.array.any() else None,
        images=(fixed, moving),
        make_report=build_evaluation_report,
    )
    progress(1)
    return replace(evaluation, quality=assess_evaluation(evaluation, evaluator.warnings).joined(input_quality))


def _as_optional_scan(image: Any, role: str) -> Volume | None:
    return None if image is None else as_scan_or_slice(image, f"The {role} image")


def _to_mapping(transform: Any, name: str) -> Mapping:
    return Mapping.from_transform(transform.mapping if isinstance(transform, Alignment) else transform, name)


def load_structure_pairs(segmentations: Pair[Any], grids: Pair[Grid | None]) -> Pair[StructuresByKey]:
    """Load the fixed and the moving structures, which must overlap their image's grid and have a name in common."""
    if segmentations[0] is None and segmentations[1] is not None:
        raise InputError("The moving structures have nothing to be compared with; give the fixed ones too.")
    arguments = zip(segmentations, grids, _ROLES, strict=True)
    fixed, moving = run_concurrently(partial(_load_structures_by_key, *each) for each in arguments)
    if moving and not fixed.keys() & moving.keys():
        fixed_name, moving_name = (next(iter(each.values())).name for each in (fixed, moving))
        raise InputError(
            f"The fixed and moving structures share no name ({fixed_name!r} against {moving_name!r}); "
            "give corresponding structures the same name or label."
        )
    return fixed, moving


def _load_structures_by_key(segmentation: Any, grid: Grid | None, role: str) -> StructuresByKey:
    if segmentation is None:
        return {}
    structures = index_by_name(load_structures(segmentation, f"The {role} segmentation"), role)
    for structure in structures.values():
        if grid is None or grid.contains(structure.mask.grid.corners).all():
            continue
        if not grid.contains(sample_mask_points(structure.mask, 1000)).any():
            raise InputError(
                f"The {role} structure {structure.name!r} lies outside the {role} image; "
                "give that image's own structures."
            )
    return structures


def _resolve_mask_keys(used_as_masks: Sequence[str], structures: StructuresByKey) -> set[str]:
    names = [used_as_masks] if isinstance(used_as_masks, str) else [str(name) for name in used_as_masks]
    for name in names:
        if normalize_structure_name(name) not in structures:
            raise InputError(f"No structure is named {name!r}; check the names of those used as masks.")
    return set(map(normalize_structure_name, names))


def _load_guide_positions(transform: Any, used_as_guides: Any, fixed_grid: Grid | None, in_2d: bool) -> Array:
    """Return the guides that the transform records, then `used_as_guides`, as (n, 3) in LPS mm."""
    recorded = transform.guide_positions if isinstance(transform, Registration) else get_provenance(transform).guides
    stated = () if used_as_guides is None else load_points(used_as_guides, "The guides", fixed_grid, in_2d=in_2d)
    return np.concatenate([np.reshape(points, (-1, 3)) for points in (recorded, stated)])


def _select_target(name: str, structures: list[Structure]) -> str:
    if name and not structures:
        raise InputError("The target is one of the fixed structures; give them.")
    targets = roles.select_by_name(structures, name) if name else roles.select_innermost_targets(structures)
    return targets[0].name if targets else ""


def _assess_inputs(
    transform: Any, volumes: Pair[Volume | None], structures: Pair[StructuresByKey], allow_mismatch: bool
) -> Quality:
    """Return the transform's verdict, joined with that on the patient and frame of reference of the inputs."""
    alignment = transform if isinstance(transform, Alignment) else None
    provenances = alignment.provenances if alignment else (UNKNOWN, UNKNOWN)
    consistency = check_consistency(
        {f"the {role} image": volumes[index] or provenances[index] for index, role in enumerate(_ROLES)},
        [(f"the {role} structures", structures[index], f"the {role} image") for index, role in enumerate(_ROLES)],
        allow_mismatch=allow_mismatch,
        one_patient=alignment is None,  # the task that made an alignment has checked this
    )
    inherited = alignment.quality if alignment else get_inherited_quality({"the transform": transform})
    return replace(inherited, figures={}).joined(consistency)


def _collect_guide_masks(alignment: Alignment | None, volumes: Pair[Volume | None]) -> Pair[list[Volume]]:
    """Return the masks that are known to have been inputs of the registration."""
    candidates: Pair[Sequence[Volume | None]] = (), ()
    if isinstance(alignment, Registration):
        candidates = alignment.masks[:1], alignment.masks[1:]
    elif isinstance(alignment, ShapeAlignment):
        candidates = [alignment.target], [alignment.source]
    elif isinstance(alignment, Fusion):
        candidates = [structure.mask for structure in alignment.structures], ()
    guide_masks = [list(filter(None, masks)) for masks in candidates]
    for volume, masks in zip(volumes, guide_masks, strict=True):
        if volume is not None and is_label_map(volume):
            masks += [structure.mask for structure in split_shape(volume, "The image")]
    return guide_masks


def _build_search_grid(forward: Mapping, structures: Pair[StructuresByKey], landmarks: Pair[Array] | None) -> Grid:
    """Return a substitute for the fixed image's grid, which encloses the field, the structures and the landmarks."""
    inverse_linear = np.linalg.inv(forward.linear)
    grids = [structure.mask.grid for structure in structures[0].values()] + list(filter(None, [forward.field_grid]))
    points = [grid.corners for grid in grids] + ([] if landmarks is None else [landmarks[0]])
    points += [apply_matrix(inverse_linear, structure.mask.grid.corners) for structure in structures[1].values()]
    if not points:
        raise InputError("A linear transform alone has nothing to measure; give images, landmarks or structures.")
    initial_grid = grids[0] if grids else Grid.from_centre((1, 1, 1), np.eye(3), points[0][0])
    return initial_grid.extend_to_points(np.concatenate(points))


def _measure_structures(
    evaluator: TransformEvaluator, structures: Pair[StructuresByKey], mask_keys: set[str], progress: Progress
) -> dict[str, StructureAccuracy]:
    fixed, moving = structures
    accuracies, keys = {}, list(fixed | moving)
    for index, accuracy in enumerate(evaluator.measure_structures([(fixed.get(key), moving.get(key)) for key in keys])):
        progress(0.2 + 0.7 * index / len(keys), "Comparing the structures")
        accuracies[accuracy.name] = replace(accuracy, independent=False) if keys[index] in mask_keys else accuracy
    return accuracies


def _segment_patient_if_needed(evaluator: TransformEvaluator, fixed: Volume | None, alignment: Any) -> Volume | None:
    """The mask is needed for the displacement error, and for checking a field's coverage of the fixed image."""
    if fixed is None and evaluator.truth and isinstance(alignment, Registration) and alignment.images:
        fixed = as_scan_or_slice(alignment.images[0], "The fixed image")
    return segment_patient(fixed) if fixed and (evaluator.truth or evaluator.forward.field_grid) else None
