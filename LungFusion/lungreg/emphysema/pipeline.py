"""Validates the inputs of `quantify_emphysema`, and runs its stages."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lungreg.core.consistency import check_consistency
from lungreg.core.errors import InputError
from lungreg.core.progress import Progress
from lungreg.core.provenance import derive_provenance
from lungreg.core.quality import Quality
from lungreg.core.structures.structure import Structure, build_label_map, compute_common_grid, subsample_mask_points
from lungreg.core.validation import as_scan
from lungreg.core.volume import Volume
from lungreg.io.inputs import load_image, load_structures
from lungreg.io.segmentations import Structures
from lungreg.registration.task import register
from lungreg.segmentation.lobe_names import LOBES, REGION_COLOURS
from lungreg.segmentation.lobe_validation import require_aerated, validate_lobe_positions
from lungreg.segmentation.lobes import find_lobes, select_lobe_files
from lungreg.segmentation.pipeline import compute_lobes, measure_fissures
from lungreg.segmentation.scan import PreparedScan
from lungreg.tasks.kinds import ImageInput, StructuresInput

from .densitometry import measure_density
from .figures import LobarMeasurements
from .perfusion import load_perfusion, measure_perfusion
from .quality import (
    assess_given_lobes,
    assess_response,
    assess_segmented_lobes,
    describe_fissures,
    find_truncated_lobes,
)
from .report import build_emphysema_report
from .response_map import EMPHYSEMA_COLOUR, PRM_COLOURS, InhaleMap, ResponseMap, build_inhale_map, build_response_map
from .result import Emphysema
from .technique import mask_constant_fill

_SWAPPED_HU = 15.0  # by which the exhale CT's lungs are less dense; more than two calibrations differ
_MIN_EXCLUSIVE_FRACTION = 0.8  # of a segment, that no other segment overlaps


def run_quantification(
    ct_input: ImageInput,
    lobe_input: StructuresInput | None,
    exhale_input: ImageInput | None,
    function: Any,
    lobe_names: Mapping[str, str | int] | None,
    allow_mismatch: bool,
    progress: Progress,
) -> Emphysema:
    """Run the task `quantify_emphysema`, which documents the arguments."""
    if lobe_names and lobe_input is None:
        raise InputError("The names of the lobes need their segmentation; give it.")
    ct, segments = as_scan(load_image(ct_input), "The CT"), None
    exhale = None if exhale_input is None else as_scan(load_image(exhale_input), "The exhale CT")
    perfusion = None if function is None else load_perfusion(function)
    if lobe_input is not None:
        lobe_input = lobe_input if lobe_names else select_lobe_files(lobe_input)
        segments = load_structures(lobe_input, "The segmentation of the lobes")
    attached = [("the lobes", segments, "the CT"), ("the perfusion", perfusion and perfusion.image, "the CT")]
    quality = check_consistency({"the CT": ct, "the exhale CT": exhale}, attached, allow_mismatch=allow_mismatch)
    progress(0, "Finding the lobes")
    scan, hu_offset = _prepare_ct(ct, "The CT")
    exhale_offset = 0.0 if exhale is None else _validate_exhale(scan, exhale)

    if segments is None:
        segmentation = compute_lobes(scan, progress=progress.start_stage(0.05, 0.4))
        lobes, fissures = list(segmentation.structures), segmentation.fissures
        quality = quality.joined(assess_segmented_lobes(segmentation.quality))
        findings = [] if "lung_truncated" in quality.codes else find_truncated_lobes(scan, lobes)
    else:
        lobes, labels = _select_lobes(segments, lobe_names, ct, hu_offset)
        fissures = measure_fissures(scan, labels)
        findings = assess_given_lobes(scan, lobes) + find_truncated_lobes(scan, lobes)
    percents, perfusion_findings = measure_perfusion(perfusion, lobes, ct) if perfusion else (None, [])

    progress(0.4, "Measuring the density")
    masked_ct = mask_constant_fill(ct.to_axis_aligned(), lobes, hu_offset)
    density = measure_density(masked_ct, lobes, hu_offset)
    inhale_map = build_inhale_map(masked_ct, hu_offset, lobes, density)
    findings += [*density.findings, *perfusion_findings, *describe_fissures(fissures)]
    figures = {name: value for name, value in vars(density.technique).items() if not np.isnan(value)}
    quality, response = quality.joined(Quality.from_findings(findings, figures)), None
    if exhale is not None:
        stage = progress.start_stage(0.5, 0.9, "Registering the exhale CT")
        response, exhale_quality = _analyze_exhale(ct, inhale_map, lobes, exhale, exhale_offset, stage)
        quality = quality.joined(exhale_quality)

    rows, lungs = LobarMeasurements(lobes, density, fissures, percents, response).build_rows()
    maps = _build_maps(inhale_map, response, [row.prm_normal_percent is not None for row in rows.values()])
    provenance = derive_provenance(ct.provenance, quality)
    lobe_structures, emphysema, prm = (
        Structures(replace(s, provenance=provenance) for s in each) for each in (lobes, *maps)
    )
    progress(1, "Measuring the density")
    return Emphysema(
        ct.grid,
        rows,
        lungs,
        lobe_structures,
        emphysema,
        prm,
        has_perfusion=perfusion is not None,
        has_exhale=exhale is not None,
        ct=ct,
        quality=quality,
        make_report=build_emphysema_report,
    )


def _prepare_ct(ct: Volume, name: str) -> tuple[PreparedScan, float]:
    """Return the scan with its offset to Hounsfield units; raise `InputError` unless it is a CT with lungs."""
    scan = PreparedScan.from_volume(ct)
    if scan.hu_offset is None or not scan.lungs.any():
        raise InputError(f"{name} shows no lungs in Hounsfield units; give a chest CT.")
    if scan.hu_offset not in (0, -1024):
        raise InputError(f"{name} has soft tissue at {-scan.hu_offset:.0f}, so it is not calibrated; give a CT in HU.")
    return scan, scan.hu_offset


def _validate_exhale(inhale: PreparedScan, exhale: Volume) -> float:
    """Return the offset of `exhale` to Hounsfield units; raise `InputError` if it is the deeper breath."""
    scan, hu_offset = _prepare_ct(exhale, "The exhale CT")
    inhale_hu, exhale_hu = (np.median(each.downsampled.array[each.lungs]) for each in (inhale, scan))
    if exhale_hu < inhale_hu - _SWAPPED_HU:
        raise InputError(
            f"The lungs' median is {exhale_hu:.0f} HU in the exhale CT and {inhale_hu:.0f} HU in the CT, so the two "
            "are swapped; give the inhale scan as ct, with its own lobes, and the other as expiratory_ct."
        )
    return hu_offset


def _select_lobes(
    segments: Sequence[Structure], lobe_names: Mapping[str, str | int] | None, ct: Volume, hu_offset: float
) -> tuple[list[Structure], Volume]:
    """Return the validated, disjoint lobes among `segments`, and their label map with 1 LUL to 5 RLL."""
    selected = {name: s for name, s in find_lobes(segments, lobe_names).items() if s.mask.array.any()}
    if not selected or not selected.keys() <= set(LOBES):
        raise InputError("The segmentation holds no lobes; give the five lobes, or none to have them segmented.")
    values = [LOBES.index(name) + 1 for name in selected]
    labels = build_label_map([*selected.values()], values, compute_common_grid([*selected.values()]))
    lobes = []
    for (name, segment), value in zip(selected.items(), values, strict=True):
        part = labels.crop_to_points(segment.mask.grid.corners)
        lobes.append(Structure.from_mask(name, part.with_values(part.array == value), REGION_COLOURS[name], value))
        if lobes[-1].volume_ml < _MIN_EXCLUSIVE_FRACTION * segment.volume_ml:
            raise InputError(f"The segment {segment.name} overlaps the other lobes; make them disjoint.")
    points = {lobe.name: subsample_mask_points(lobe.mask) for lobe in lobes}
    validate_lobe_positions({name: each.mean(axis=0) for name, each in points.items()})
    require_aerated(np.concatenate([*points.values()]), ct, hu_offset)
    return lobes, labels


def _analyze_exhale(
    ct: Volume, inhale_map: InhaleMap, lobes: Sequence[Structure], exhale: Volume, hu_offset: float, progress: Progress
) -> tuple[ResponseMap | None, Quality]:
    """Register `exhale` and classify the lobes' voxels. There is no map if the registration fails."""
    # Without the provenances, whose findings the caller has already.
    registration = register(ct.with_values(ct.array), exhale.with_values(exhale.array), progress=progress)
    quality = registration.quality.select_reasons().with_context("the registration of the exhale CT")
    if quality.failed:  # the inhale CT's figures remain valid
        return None, Quality.from_findings(replace(finding, severity="check") for finding in quality.findings)
    response = build_response_map(inhale_map, lobes, exhale.to_axis_aligned(), hu_offset, registration.mapping)
    response = assess_response(response, lobes)
    return response, quality.joined(Quality.from_findings(response.findings).with_context("the exhale CT"))


def _build_maps(
    inhale_map: InhaleMap, response: ResponseMap | None, has_prm: Sequence[bool]
) -> tuple[list[Structure], list[Structure]]:
    """Return the emphysema as a structure if there is any, and the PRM's classes in the lobes with `has_prm`."""
    emphysema = Structure.from_mask(
        "Emphysema", inhale_map.hu.with_values(inhale_map.is_emphysema), EMPHYSEMA_COLOUR, 1
    )
    prm = []
    if response is not None and any(has_prm):
        classes = response.classes.array * np.array([False, *has_prm])[inhale_map.labels]
        for label, (name, colour) in enumerate(PRM_COLOURS.items(), 1):
            prm.append(Structure.from_mask(name, inhale_map.hu.with_values(classes == label), colour, label))
    return [emphysema] * bool(inhale_map.is_emphysema.any()), prm
