"""The findings that make the verdict of a lobe segmentation, and of each fissure."""

from collections.abc import Collection, Mapping, Sequence

from lungreg.core.grid import Array
from lungreg.core.quality import Finding, Quality, create_failure, create_note, create_warning
from lungreg.core.structures.structure import Structure, subsample_mask_points

from .fissures.surface import LungPrior
from .lobe_names import LOBES

FISSURE_TITLES = {
    "left_oblique": "left oblique",
    "right_oblique": "right oblique",
    "right_horizontal": "right horizontal",
}
MAX_SLICE_SPACING_MM = 2.6  # on thicker slices only the gap between the vessel trees shows
_THIN_SLICE_MM = 2.0
# Empirical, from the benchmark's CTs. A surface that is fitted to a lung without fissures has up to 20% seen.
_MIN_SEEN_PERCENT = 40.0
_MAX_UNCERTAINTY_MM = 5.0
MAX_SHAPE_ERROR = 0.3  # 99% of held-out lungs are below 0.27
_MIN_COVERAGE, _MIN_USABLE_COVERAGE = 0.95, 0.35  # of a lung
_MIN_LOBE_FRACTION = 0.03  # of its lung


def assess_fissure(
    name: str, seen_percent: float, uncertainty_mm: float, slice_spacing_mm: float, point_count: int, location_mm: Array
) -> Quality:
    """Return the verdict on the fissure `name`. `location_mm` is its least certain position."""
    findings, values = [], {"fissure": FISSURE_TITLES[name], "uncertainty_mm": uncertainty_mm, "options": (name,)}
    if slice_spacing_mm > MAX_SLICE_SPACING_MM:
        template = (
            "The {fissure} fissure cannot be seen on slices of {slice_mm:.1f} mm, and was placed to about "
            "{uncertainty_mm:.0f} mm; use thinner slices, or check it near {location}."
        )
        findings.append(create_warning("fissure_not_seen", template, location_mm, slice_mm=slice_spacing_mm, **values))
    elif seen_percent < _MIN_SEEN_PERCENT:
        template = (
            "The {fissure} fissure was seen on only {seen_percent:.0f}% of its area, and was placed to about "
            "{uncertainty_mm:.0f} mm; check it near {location}. If a lobe beside it was resected, segment the lobes "
            "with that one as absent."
        )
        findings.append(create_warning("fissure_not_seen", template, location_mm, seen_percent=seen_percent, **values))
    elif uncertainty_mm > _MAX_UNCERTAINTY_MM:
        template = "The {fissure} fissure is uncertain by {uncertainty_mm:.0f} mm; check it near {location}."
        findings.append(create_warning("fissure_uncertain", template, location_mm, **values))
    if _THIN_SLICE_MM < slice_spacing_mm <= MAX_SLICE_SPACING_MM:
        template = "Slices of {slice_mm:.1f} mm hide parts of a fissure, so each completeness is a lower bound."
        findings.append(create_note("completeness_lower_bound", template, slice_mm=slice_spacing_mm))
    if point_count:
        template = "The {fissure} fissure was fitted to given points ({count})."
        findings.append(create_note("fissure_corrected", template, fissure=values["fissure"], count=point_count))
    return Quality.from_findings(findings)


def assess_lung(
    side: str, labels: Sequence[int], prior: LungPrior | None, stated_absent: Collection[str], location_mm: Array | None
) -> list[Finding]:
    """Return the findings on the lung of `side`, whose lobes are `labels`. `prior` is None if it was not found."""
    absent = tuple(LOBES[label - 1] for label in labels if prior is None or label not in prior.labels)
    findings = []
    if absent and set(absent) <= set(stated_absent):
        findings.append(create_note("lobe_stated_absent", "Absent, as stated: {lobes}.", lobes=absent))
    elif prior is None:
        template = (
            "No aerated {side} lung was found, so {lobes} are left out: it is resected, collapsed or outside the scan. "
            "Name them as absent to confirm it."
        )
        findings.append(create_warning("lung_absent", template, side=side, lobes=absent, options=("absent",)))
    elif absent:
        template = (
            "The {side} lung has the shape of one without {lobes}, which is left out as resected or collapsed; "
            "check it, and name the absent lobes, or none."
        )
        findings.append(
            create_warning("lobe_absent", template, location_mm, side=side, lobes=absent, options=("absent",))
        )
    if prior is not None and prior.shape_error > MAX_SHAPE_ERROR:
        template = (
            "The {side} lung has an unusual shape, as with a mass, an effusion, a collapse or a resection; check its "
            "outline, and name any absent lobe."
        )
        findings.append(
            create_warning("lung_shape_unusual", template, location_mm, side=side, shape_error=prior.shape_error)
        )
    if prior is not None and prior.coverage < _MIN_COVERAGE:
        template = "The scan holds about {percent:.0f}% of the {side} lung, so its lobes' volumes are too small."
        create = create_failure if prior.coverage < _MIN_USABLE_COVERAGE else create_warning
        findings.append(create("lung_truncated", template, location_mm, side=side, percent=100 * prior.coverage))
    return findings


def assess_lobe_volumes(structures: Sequence[Structure], priors: Sequence[LungPrior]) -> list[Finding]:
    """Return a finding for each lobe of `priors` that is nearly or wholly missing from `structures`."""
    by_label: Mapping[int | None, Structure] = {structure.label: structure for structure in structures}
    findings = []
    for prior in priors:
        volumes = {label: by_label[label].volume_ml if label in by_label else 0.0 for label in prior.labels}
        for label, volume_ml in volumes.items():
            if volume_ml < _MIN_LOBE_FRACTION * sum(volumes.values()):
                location_mm = subsample_mask_points(by_label[label].mask).mean(axis=0) if volume_ml else None
                template = (
                    "{lobe} has only {volume_ml:.0f} mL; check whether it is collapsed, resected or outside the scan."
                )
                findings.append(
                    create_warning("lobe_small", template, location_mm, lobe=LOBES[label - 1], volume_ml=volume_ml)
                )
    return findings
