"""The findings on the lobes and on the exhale CT. Those on the technique are in `reliability.py`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from lungreg.core.quality import Finding, Quality, create_note, create_warning
from lungreg.core.structures.structure import Structure, build_label_map
from lungreg.numerics.intensities import AIR_HU
from lungreg.segmentation.completeness import Fissure
from lungreg.segmentation.lobe_names import LOBES
from lungreg.segmentation.scan import PreparedScan

from .response_map import ResponseMap

_MIN_CUT_AREA_MM2 = 1000.0  # a lobe that ends in a smaller section lacks a few millilitres
_MIN_LABELLED_FRACTION = 0.85  # of the air-filled lungs; the trachea and the main bronchi are about 2%
_MAX_EMPTIED_FRACTION = 0.05  # of the lungs; healthy ones have up to about this much below -950 HU
_MAX_FISSURE_SHIFT_MM = 4.0  # moves under a tenth of the smallest lobe, and so its shares by few points
_MIN_COVERAGE, _FULL_COVERAGE = 0.5, 0.9  # of a lobe, by the exhale CT
# The exhaled volume over the inhaled one. Even in severe emphysema, residual volume is below 0.85 of the capacity.
_SHALLOW_VOLUME_RATIO, _UNCHANGED_VOLUME_RATIO = 0.9, 0.97


def find_truncated_lobes(scan: PreparedScan, lobes: Sequence[Structure]) -> list[Finding]:
    """Return a warning for each lobe that has a section at the end of the scan or of its field of view."""
    grid, findings = scan.downsampled.grid, []
    labels = np.pad(build_label_map(lobes, range(1, len(lobes) + 1), grid).array, 1)
    is_missing = np.pad(np.isnan(scan.downsampled.array), 1, constant_values=True)
    is_cut = np.logical_or.reduce([np.roll(is_missing, step, axis) for axis in range(3) for step in (-1, 1)])
    is_cut &= ~is_missing
    for label, lobe in enumerate(lobes, 1):
        points = grid.get_points((is_cut & (labels == label))[1:-1, 1:-1, 1:-1])
        if len(points) * grid.voxel_mm3 ** (2 / 3) > _MIN_CUT_AREA_MM2:
            template = (
                "{lobe} is cut off near {location}, so its figures are those of a part; give a CT of the whole lungs."
            )
            findings.append(create_warning("lobe_truncated", template, points.mean(axis=0), lobe=lobe.name))
    return findings


def assess_given_lobes(scan: PreparedScan, lobes: Sequence[Structure]) -> list[Finding]:
    """Return a warning if `lobes` leave out much of the lungs, and a note on lobes that are missing."""
    grid, names, findings = scan.downsampled.grid, [lobe.name for lobe in lobes], []
    unlabelled = scan.lungs & (build_label_map(lobes, [1] * len(lobes), grid).array == 0)
    if unlabelled.sum() > (1 - _MIN_LABELLED_FRACTION) * scan.lungs.sum():
        template = "{fraction:.0%} of the lungs, around {location}, is in no lobe; give all lobes, drawn on this CT."
        fraction, centre = unlabelled.sum() / scan.lungs.sum(), grid.get_points(unlabelled).mean(axis=0)
        findings.append(create_warning("lung_unlabelled", template, centre, fraction=fraction))
    if missing := [name for name in LOBES if name not in names]:
        findings.append(create_note("lobes_missing", "The lobes lack {lobes}.", lobes=missing))
    return findings


def assess_segmented_lobes(quality: Quality) -> Quality:
    """Return a lobe segmentation's findings, with a note for a seen fissure that is only slightly uncertain."""
    return Quality.from_findings(
        replace(finding, severity="note")
        if finding.code == "fissure_uncertain" and finding.values["uncertainty_mm"] <= _MAX_FISSURE_SHIFT_MM
        else finding
        for finding in quality.findings
    )


def describe_fissures(fissures: Mapping[str, Fissure]) -> list[Finding]:
    """Return a note if a fissure's completeness could not be measured, or is a lower bound."""
    names = [name.replace("_", " ") for name, fissure in fissures.items() if np.isnan(fissure.completeness_percent)]
    template = "This CT cannot show the completeness of these fissures: {fissures}."
    bounds = [
        f for fissure in fissures.values() for f in fissure.quality.findings if f.code == "completeness_lower_bound"
    ]
    return [create_note("fissure_not_measured", template, fissures=names)] * bool(names) + bounds


def assess_response(response: ResponseMap, lobes: Sequence[Structure]) -> ResponseMap:
    """Return `response` with its findings, and without the lobes whose exhalation was not seen."""
    findings, is_withheld = list(response.findings), response.coverages < _MIN_COVERAGE
    is_partial = (response.coverages < _FULL_COVERAGE) & ~is_withheld
    for code, flags, text in (
        ("exhale_missing", is_withheld, "under half of {lobes}, whose air trapping is withheld."),
        ("exhale_truncated", is_partial, "only part of {lobes}; air trapping and PRM are those of that part."),
    ):
        if names := [lobe.name for lobe, flag in zip(lobes, flags, strict=True) if flag]:
            location = lobes[int(np.argmax(flags))].mask.grid.centre
            findings.append(create_warning(code, "The scan shows " + text, location, lobes=names))
    # From the densities, since mass is conserved: a scan may have been scaled by an earlier alignment.
    inhale_density, exhale_density = response.hu_sums.sum(axis=0) / max(response.class_counts.sum(), 1) - AIR_HU
    ratio = inhale_density / exhale_density
    if ratio > _UNCHANGED_VOLUME_RATIO and not is_withheld.all():
        template = (
            "Air trapping is withheld: the lungs have {ratio:.0%} of their inhaled volume; give a CT after exhalation."
        )
        findings.append(create_warning("not_exhaled", template, ratio=ratio))
        is_withheld[:] = True
    elif ratio > _SHALLOW_VOLUME_RATIO and not is_withheld.all():
        template = "The lungs keep {ratio:.0%} of their volume; an incomplete exhalation overstates air trapping."
        findings.append(create_warning("shallow_exhalation", template, ratio=ratio))
    *_, trapped_count, emptied_count = response.class_counts.sum(axis=0)
    if emptied_count > max(trapped_count, _MAX_EMPTIED_FRACTION * response.class_counts.sum()):
        template = (
            "Most of the lung below -950 HU empties normally, so it may be noise or a deep breath, not emphysema."
        )
        findings.append(create_warning("low_attenuation_empties", template))
    percents = np.where(is_withheld, np.nan, response.air_trapping_percents)
    return replace(response, air_trapping_percents=percents, findings=tuple(findings))
