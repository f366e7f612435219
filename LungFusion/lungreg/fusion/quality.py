"""The verdict on a fusion, and the notes on its corrections."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lungreg.core.quality import Finding, Quality, create_failure, create_note, create_warning
from lungreg.fusion.anatomy.ct_anatomy import CtAnatomy
from lungreg.fusion.anatomy.pleural_layer import measure_pleural_layer
from lungreg.fusion.quantification.regions import LungRegions
from lungreg.numerics.filters import shrink
from lungreg.numerics.interpolation import sample
from lungreg.segmentation.lobe_names import LUNGS, get_lung_name
from lungreg.segmentation.scan import PreparedScan

from .analysis import FusionAnalysis, RegionAnalysis
from .fitting import compute_mismatch_score
from .settings import MISMATCH_FAILURE_SCORE, MISMATCH_WARNING_SCORE

# Each pair is the limit for a warning, then the limit for a failure.
_MIN_IN_LUNGS = 0.6, 0.45  # filtered back projection leaves a third of the counts in streaks
_MIN_COVERAGE_FRACTION = 0.98, 0.9
_MAX_MISFIT = 0.2, 0.3  # the noisiest simulated studies reach 0.2
_MAX_DISTANCE_MM = 9.0, 18.0  # two and four times the typical error of either fit
_MIN_VOLUME_RATIO, _MAX_VOLUME_RATIO = (0.4, 0.3), (1.3, 1.6)  # beyond a full breath

_MAX_HOT_SPOT_FRACTION = 0.15  # of the direct counts; up to it the 95% range holds in simulated studies
_MIN_REPORTED_FRACTION = 0.02  # of the tissue or of the counts, for a note on a correction
_COVERAGE_SPACING_MM = 5.0  # fine enough to detect a missing lobe
_MIN_LABELLED_FRACTION = 0.05  # of a coarse voxel
_MAX_UNLABELLED_FRACTION = 0.035  # of the lungs: more than the airways, and under half a typical middle lobe
# Our choices. The lungs' cross-section in the CT's first or last slice, over their largest one.
_MAX_CUT_FRACTION = 0.1, 0.5
_MIN_OWN_CT_COVERAGE = 0.9, 0.4  # of the lungs
_MAX_DIAPHRAGM_MISMATCH_MM = 35.0  # a CT at full inhalation; the benchmark goes no further
_MAX_LAYER_MM = 6.5  # docs/methods/fusion.md gives the values of unchanged lungs and of effusions
_MIN_SPECT_RESOLUTION_MM, _MAX_PET_VOXEL_MM = 9.0, 4.3  # simulated PETs read 7 to 8 mm
_MIN_REPORTED_MISMATCH_MM = 2.0
_MAX_OWN_CT_PRIOR_COST = 35.0  # simulated SPECT reaches 6, and PET 23
_BASE_PERCENTILE = 15  # of the lungs' z coordinates
_TYPICAL_MISMATCH_SCORE = MISMATCH_WARNING_SCORE - 1.04  # the median of true studies, as the two limits imply
_REGISTRATION_DOUBTS = "low_local_similarity", "textureless_lungs"
_SOURCES = {"user": "as given", "tags": "by its DICOM tags", "image": "by the image"}
_EXPLAINED_BY_TRUNCATION = "spect_shape_mismatch", "spect_counts_outside_lungs", "spect_mirrored", "spect_volume_ratio"

_TEMPLATES = {
    "ct_lungs_truncated": "The CT lacks the lungs' {end}: its last slice cuts through {fraction:.0%} of their largest "
    "cross-section, near {location}; give a CT of the whole lungs.",
    "anatomy_changed": "The back of the {lung} lies {distance_mm:.0f} mm further {direction} in the SPECT than the CT "
    "explains, near {location}, as when an effusion has changed; give the scanner's own CT as spect_ct, or a newer CT.",
    "modality_undetermined": "The {tracer} image is as sharp as a PET ({resolution_mm:.0f} mm), but was corrected for "
    "attenuation as a SPECT; set modality to pet or spect.",
    "single_lung": "Only the {lung} is aerated in the CT, as after a pneumonectomy; the shares are of that lung.",
    "lobes_segmented": "The lobes were segmented in the CT, and the range includes the uncertainty of their fissures.",
    "zones_reported": "The rows are zones of equal height, not lobes: a zone's share may be far from its lobe's.",
    "function_map": "The image was taken as a function map on the CT ({source}). Its values were summed over aerated "
    "lung, without registration or correction; the range stands only for the fissures' position.",
    "pet_model": "The image was taken as a PET ({source}), in which a pair of 511 keV photons is attenuated.",
    "own_ct_registered": "The CT was registered to the scanner's own CT, which placed the lobes "
    "and gave the attenuation.",
    "own_ct_mismatch": "The diaphragm lies {distance_mm:.0f} mm {direction} in the SPECT than in its own CT; "
    "the lobes and the attenuation were moved to match.",
    "own_ct_displaced": "The SPECT lies {distance_mm:.0f} mm from its own CT, so the patient moved or they were not "
    "acquired together; check that spect_ct is the scanner's CT.",
    "own_ct_breath": "The diaphragm lies {distance_mm:.0f} mm {direction} in the SPECT than in its own CT, near "
    "{location}; that is a deep breath, so check the lower lobes' outlines.",
    "own_ct_truncated": "The SPECT's own CT shows only {fraction:.0%} of the lungs; beyond it, near {location}, "
    "the lobes are extrapolated.",
    "lung_unlabelled": "The lobes leave out {fraction:.0%} of the lung in the CT; is one missing?",
    "lobe_missing": "The lobes have no {lobe}. Unless it was resected, a neighbour's share includes it; "
    "check the segmentation.",
    "spect_mirrored": "The SPECT fits far better mirrored {flip}; check how the {tracer} image was loaded.",
    "spect_counts_outside_lungs": "{fraction:.0%} of the {tracer} counts do not come from the lungs.",
    "spect_lungs_truncated": "The {tracer} image shows only {fraction:.0%} of the lungs.",
    "spect_hot_spots": "Hot spots or gaps hold {fraction:.0%} of the {tracer} counts; the shares leave them out.",
    "attenuation_tag_conflict": "The {tracer} is said to be {stated} for attenuation, but looks {estimated}; "
    "check its reconstruction, and say which it is.",
    "spect_volume_ratio": "The lungs are {ratio:.1f} times as large in the SPECT as in the CT; "
    "check the patient and the voxel size.",
    "spect_misfit": "The lobes explain the SPECT poorly (misfit {misfit:.2f}); check outlines and patient.",
    "fusion_methods_disagree": "Mutual information puts the lobes {distance_mm:.0f} mm from where a predicted "
    "SPECT does; use the default method.",
    "spect_shape_mismatch": "The lungs' shapes differ more than a breath explains (by {difference:.1f}, where 1 is "
    "the limit); check that CT and SPECT show the same patient.",
    "attenuation_undetermined": "Whether the {tracer} was corrected for attenuation cannot be told. The shares lie "
    "between the two cases and their range covers both; say which it is to narrow it.",
    "attenuation_already_corrected": "The {tracer} was taken as corrected for attenuation already ({source}).",
    "attenuation_corrected_from_ct": "The {tracer} was taken as not corrected for attenuation ({source}). "
    "Correcting it from the CT changed a share by up to {change_points:.1f} points.",
    "body_extrapolated": "The CT cuts the body off; {fraction:.0%} of the chest's tissue was added as a wall of water.",
    "scatter_subtracted": "Scatter, fitted as {} counts, was taken off.",
    "spill_over_corrected": "Spill-over was undone for a resolution of {resolution_mm:.0f} mm.",
    "osem_spill_over_corrected": "Spill-over was undone for a resolution of {resolution_mm:.0f} mm, "
    "and for the uneven blur of an iterative reconstruction.",
    "hot_spots_excluded": "Hot spots or gaps, with {fraction:.0%} of the {tracer} counts, were left out of the shares.",
}


def _create_warning(code: str, **values: Any) -> Finding:
    return create_warning(code, _TEMPLATES[code], **values)


def _create_note(code: str, **values: Any) -> Finding:
    return create_note(code, _TEMPLATES[code], **values)


def _check_limits(
    value: float, limits: tuple[float, float], code: str, location_mm: Any = None, **values: Any
) -> Iterator[Finding]:
    """Yield a warning if `value` is beyond `limits[0]`, or a failure if it is beyond `limits[1]` or NaN."""
    sign = np.sign(limits[1] - limits[0])
    if not sign * value <= sign * limits[0]:
        create = create_warning if sign * value <= sign * limits[1] else create_failure
        yield create(code, _TEMPLATES[code], location_mm, **values)


def check_anatomy(scan: PreparedScan, anatomy: CtAnatomy) -> list[Finding]:
    """Return what the CT `scan` and its lobes show without the SPECT: cut, absent and unlabelled lung."""
    regions, findings = anatomy.regions, list(_check_truncation(scan, anatomy.regions))
    if anatomy.segmentation_quality is None:
        findings += _check_lung_coverage(scan, regions)
        # The outlines cannot tell a resected lobe from one that was merged into its neighbour.
        findings += [_create_warning("lobe_missing", lobe=lobe) for lobe in regions.missing_lobes]
    else:
        repeated = ("lung_truncated",) if findings else ()
        findings += [f for f in anatomy.segmentation_quality.findings if f.code not in repeated]
    lungs = set(map(get_lung_name, regions.names))
    if len(lungs) < len(LUNGS) and not {"lung_unlabelled", "lung_absent"} & {finding.code for finding in findings}:
        findings.append(_create_note("single_lung", lung=lungs.pop().lower()))
    return findings


def _check_truncation(scan: PreparedScan, regions: LungRegions) -> Iterator[Finding]:
    """Detect lungs that reach the first or the last slice of `scan`."""
    mask, slice_count = regions.shape.mask, scan.source.grid.size[2]
    areas = np.count_nonzero(mask.array, axis=(1, 2))
    for end, index, ct_index in (("bases", 0, 0), ("apices", len(areas) - 1, slice_count - 1)):
        location = mask.grid.to_physical([*np.argwhere(mask.array[index]).mean(axis=0)[::-1], index])
        if abs(scan.source.grid.index(location)[2] - ct_index) * scan.source.grid.spacing[2] < mask.grid.spacing[2] + 2:
            fraction = areas[index : index + 2].max() if index == 0 else areas[-2:].max()
            fraction /= areas.max()
            yield from _check_limits(
                fraction, _MAX_CUT_FRACTION, "ct_lungs_truncated", location, end=end, fraction=fraction
            )


def _check_lung_coverage(scan: PreparedScan, regions: LungRegions) -> list[Finding]:
    """Warn if `scan` has lung outside `regions`. An omitted lobe leaves such lung; a resected one does not."""
    grid = scan.downsampled.grid
    coarse_grid = grid.with_spacing(np.maximum(grid.spacing, _COVERAGE_SPACING_MM))
    scan = replace(scan, downsampled=shrink(scan.downsampled, coarse_grid))
    if not scan.lungs.any():
        return []
    labelled = regions.shape.get_occupancy(regions.shape.radius_mm / 16)
    fraction = float(np.mean(sample(labelled, scan.sample_points) < _MIN_LABELLED_FRACTION))
    return [_create_warning("lung_unlabelled", fraction=fraction)] if fraction > _MAX_UNLABELLED_FRACTION else []


def _build_quality(findings: list[Finding], figures: dict[str, float]) -> Quality:
    """Return the failures alone if there are any. A truncated CT takes the place of the findings that it causes."""
    if truncations := [finding for finding in findings if finding.code == "ct_lungs_truncated"]:
        is_failed = any(f.severity == "failed" and f.code in _EXPLAINED_BY_TRUNCATION for f in findings)
        findings = [f for f in findings if f.code not in _EXPLAINED_BY_TRUNCATION and f not in truncations]
        findings = [replace(f, severity="failed") if is_failed else f for f in truncations] + findings
    return Quality.from_findings([f for f in findings if f.severity == "failed"] or findings, figures)


def assess_maps(analysis: RegionAnalysis, input_findings: Sequence[Finding]) -> Quality:
    """Return the verdict on function maps, with `input_findings` first."""
    findings = list(input_findings)
    for name, counts in analysis.counts.items():
        coverage = counts.coverage_fraction
        findings += _check_limits(
            coverage, _MIN_COVERAGE_FRACTION, "spect_lungs_truncated", tracer=name, fraction=coverage
        )
    return _build_quality(findings, {})


def assess_fusion(analysis: FusionAnalysis, input_findings: Sequence[Finding] = ()) -> Quality:
    """Return the verdict, with `input_findings` first. If there is a failure, the warnings are omitted."""
    lobe_fit, misfit, discrepancy_mm = analysis.lobe_fit, analysis.lobe_fit.misfit, analysis.lobe_fit.discrepancy_mm
    findings = [*input_findings, *(warning for tracer in analysis.tracers.values() for warning in tracer.warnings)]
    if analysis.hybrid and analysis.hybrid.quality.failed:  # what follows from it would mislead
        return analysis.hybrid.quality.with_context("the registration of the two CTs")
    for name, flip in zip(analysis.tracers, lobe_fit.mirror.flips, strict=False):
        if flip:
            findings.append(create_failure("spect_mirrored", _TEMPLATES["spect_mirrored"], flip=flip, tracer=name))
    for name in analysis.tracers:
        findings += _check_tracer(analysis, name)
    tracers = list(analysis.tracers.values())
    ratio = analysis.fit.compute_volume_ratio(analysis.regions.shape.points)
    ratio_limits = _MIN_VOLUME_RATIO if ratio < 1 else _MAX_VOLUME_RATIO
    findings += _check_limits(ratio, ratio_limits, "spect_volume_ratio", ratio=ratio)
    findings += _check_limits(misfit.overall, _MAX_MISFIT, "spect_misfit", misfit=misfit.overall)
    findings += _check_limits(discrepancy_mm, _MAX_DISTANCE_MM, "fusion_methods_disagree", distance_mm=discrepancy_mm)
    figures = {
        "counts_in_lungs": min(counts.lung_count_fraction for counts in analysis.counts.values()),
        "misfit": misfit.overall,
        "resolution_mm": analysis.resolution_mm,
        "volume_ratio": ratio,
    }
    if lobe_fit.prior_cost is not None:
        figures["prior_cost"] = lobe_fit.prior_cost
        score, limits = compute_mismatch_score(lobe_fit.fit, misfit), (MISMATCH_WARNING_SCORE, MISMATCH_FAILURE_SCORE)
        difference = (score - _TYPICAL_MISMATCH_SCORE) / (MISMATCH_WARNING_SCORE - _TYPICAL_MISMATCH_SCORE)
        figures["shape_difference"] = difference
        findings += _check_limits(score, limits, "spect_shape_mismatch", difference=difference)
    if analysis.hybrid is None and (
        layer := measure_pleural_layer(analysis.anatomy.lobes, lobe_fit.posterior, tracers)
    ):
        figures["pleural_layer_mm"] = layer.thickness_mm
        if abs(layer.thickness_mm) > _MAX_LAYER_MM:
            direction = "forward" if layer.thickness_mm > 0 else "back"
            values = {"lung": layer.lung.lower(), "distance_mm": abs(layer.thickness_mm), "direction": direction}
            findings.append(_create_warning("anatomy_changed", location_mm=layer.location_mm, **values))
    if analysis.hybrid:
        findings += _check_own_ct(analysis)
        figures["prior_cost"] = prior_cost = lobe_fit.posterior.basis.compute_prior_cost(lobe_fit.posterior.weights)
        figures["shape_difference"] = difference = prior_cost / _MAX_OWN_CT_PRIOR_COST
        if difference > 1 and lobe_fit.fit.basis.is_pose_fixed:
            findings.append(_create_warning("spect_shape_mismatch", difference=difference))
        figures["ct_match"] = analysis.hybrid.quality.figures.get("match", np.nan)
        figures["diaphragm_mismatch_mm"] = _measure_diaphragm_mismatch(analysis)[0]
    if len(analysis.tracers) == 2:
        figures["ventilation_shift_mm"] = float(np.linalg.norm(analysis.tracers["ventilation"].shift))
    return _build_quality(findings, figures)


def _measure_diaphragm_mismatch(analysis: FusionAnalysis) -> tuple[float, Any]:
    """Return how far the lungs' bases lie above those of the scanner's CT in mm, and their centre in the SPECT."""
    points = analysis.anatomy.lobes.shape.points
    bases = points[points[:, 2] < np.percentile(points[:, 2], _BASE_PERCENTILE)]
    moved = analysis.lobe_fit.fit.forward.move(bases)
    return float((moved - bases)[:, 2].mean()), moved.mean(axis=0)


def _check_own_ct(analysis: FusionAnalysis) -> Iterator[Finding]:
    """Assess the registration of the two CTs, and the fit between the scanner's CT and the SPECT."""
    assert analysis.hybrid is not None
    fit, points = analysis.lobe_fit.fit, analysis.anatomy.lobes.shape.points
    # Changed tissue is what the scanner's CT is for, so only a poor match is a doubt.
    doubts = [finding for finding in analysis.hybrid.quality.findings if finding.code in _REGISTRATION_DOUBTS]
    yield from Quality.from_findings(doubts).with_context("the registration of the two CTs").findings
    is_covered = analysis.hybrid.compute_coverage(points)
    if not is_covered.all():
        location, fraction = np.median(points[~is_covered], axis=0), is_covered.mean()
        yield from _check_limits(fraction, _MIN_OWN_CT_COVERAGE, "own_ct_truncated", location, fraction=fraction)
    mismatch_mm, location = _measure_diaphragm_mismatch(analysis)
    if analysis.lobe_fit.is_registered and not fit.basis.is_pose_fixed:
        distance_mm = np.linalg.norm((fit.forward.move(points) - points).mean(axis=0))
        yield _create_warning("own_ct_displaced", distance_mm=distance_mm)
    elif abs(mismatch_mm) > _MAX_DIAPHRAGM_MISMATCH_MM:
        yield _create_warning("own_ct_breath", location_mm=location, **_describe_mismatch(mismatch_mm))


def _describe_mismatch(mismatch_mm: float) -> dict[str, Any]:
    return {"distance_mm": abs(mismatch_mm), "direction": "higher" if mismatch_mm > 0 else "lower"}


def check_assumed_modality(analysis: FusionAnalysis) -> Iterator[Finding]:
    """Warn if an uncorrected image, which was taken as a SPECT by default, may be a PET."""
    name, reconstruction = next(iter(analysis.reconstructions.items()))
    resolution_mm, spacing = reconstruction.uptake.response.resolution_mm, analysis.tracers[name].counts.grid.spacing
    if not reconstruction.is_corrected and resolution_mm < _MIN_SPECT_RESOLUTION_MM and spacing[0] < _MAX_PET_VOXEL_MM:
        yield _create_warning("modality_undetermined", tracer=name, resolution_mm=resolution_mm)


def _check_tracer(analysis: FusionAnalysis, name: str) -> Iterator[Finding]:
    counts, reconstruction = analysis.counts[name], analysis.reconstructions[name]
    inside, coverage = counts.lung_count_fraction, counts.coverage_fraction
    adjusted = inside / max(1 - counts.hot_spot_fraction, 0.5)
    yield from _check_limits(adjusted, _MIN_IN_LUNGS, "spect_counts_outside_lungs", tracer=name, fraction=1 - inside)
    yield from _check_limits(coverage, _MIN_COVERAGE_FRACTION, "spect_lungs_truncated", tracer=name, fraction=coverage)
    if counts.hot_spot_fraction > _MAX_HOT_SPOT_FRACTION:
        yield _create_warning("spect_hot_spots", tracer=name, fraction=counts.hot_spot_fraction)
    if reconstruction.is_contradicted:
        stated, estimated = ("corrected", "not corrected")[:: 1 if reconstruction.is_corrected else -1]
        yield _create_warning("attenuation_tag_conflict", tracer=name, stated=stated, estimated=estimated)


def describe_sources(anatomy: CtAnatomy, modality: str, modality_source: str) -> Iterator[Finding]:
    """Yield a note on what the rows and the images were taken to be. The last two are from `resolve_modality`."""
    if anatomy.segmentation_quality is not None:
        yield _create_note("lobes_segmented")
    if not anatomy.regions.are_lobes:
        yield _create_note("zones_reported")
    if modality != "spect":
        yield _create_note("function_map" if modality == "map" else "pet_model", source=_SOURCES[modality_source])


def describe_corrections(analysis: FusionAnalysis, is_user_specified: bool) -> tuple[Finding, ...]:
    """Return a note on each correction. `is_user_specified` is whether `attenuation_corrected` was passed."""
    counts = {name: analysis.counts[name] for name in sorted(analysis.counts, reverse=True)}  # ventilation first
    notes = [_create_note("own_ct_registered")] if analysis.hybrid else []
    if analysis.hybrid and abs(mismatch_mm := _measure_diaphragm_mismatch(analysis)[0]) > _MIN_REPORTED_MISMATCH_MM:
        notes.append(_create_note("own_ct_mismatch", **_describe_mismatch(mismatch_mm)))
    notes += [_describe_attenuation(analysis, name, is_user_specified) for name in counts]
    if (extrapolated := analysis.attenuation_map.extrapolated_fraction) > _MIN_REPORTED_FRACTION:
        notes.append(_create_note("body_extrapolated", fraction=extrapolated))
    template = " and ".join("{" + name + "_fraction:.0%} of the " + name for name in counts)
    scatter = {f"{name}_fraction": each.scatter_fraction for name, each in counts.items()}
    notes.append(create_note("scatter_subtracted", _TEMPLATES["scatter_subtracted"].format(template), **scatter))
    is_osem = any(each.uptake.kind != "blurred" for each in analysis.reconstructions.values())
    code = "osem_spill_over_corrected" if is_osem else "spill_over_corrected"
    notes.append(_create_note(code, resolution_mm=analysis.resolution_mm))
    for name, each in counts.items():
        if each.hot_spot_fraction > _MIN_REPORTED_FRACTION:
            notes.append(_create_note("hot_spots_excluded", tracer=name, fraction=each.hot_spot_fraction))
    return (*notes, *filter(None, [analysis.leftover.note]))


def _describe_attenuation(analysis: FusionAnalysis, name: str, is_user_specified: bool) -> Finding:
    reconstruction, change = analysis.reconstructions[name], analysis.counts[name].attenuation_change_points
    if reconstruction.is_undetermined:
        return _create_note("attenuation_undetermined", tracer=name)
    source = "by the image" if reconstruction.stated_corrected is None else "by its DICOM tags"
    code = "attenuation_already_corrected" if reconstruction.is_corrected else "attenuation_corrected_from_ct"
    return _create_note(code, tracer=name, source="as given" if is_user_specified else source, change_points=change)
