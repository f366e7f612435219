"""The verdict on a comparison of two fusions."""

from collections.abc import Iterator

import numpy as np

from lungreg.core.grid import Array
from lungreg.core.quality import Finding, Quality, create_failure, create_note, create_warning
from lungreg.fusion.quantification.preserved_lung import LungVoxels

_MAX_UNMATCHED_FRACTIONS = 0.03, 0.5  # of the earlier lungs: half a typical middle lobe, and a whole lung
_MIN_LOBE_DICE = 0.95  # in simulated studies, two CTs of one patient give 0.98, and two patients up to 0.92
_TEMPLATES = {
    "lobes_differ": "The lobes of the two CTs do not coincide (Dice {dice:.2f}); check that both show one patient.",
    "one_ct": "Both studies were fused with one CT.",
    "two_cts": "The later CT was registered to the earlier one, whose regions are used for both.",
    "tracer_not_compared": "Only one study has a {tracer} image, so it is not compared.",
    "lung_unmatched": "{fraction:.0%} of the earlier lungs, around {location}, are no lung in the later study, and "
    "count as without function; check for a resection, a collapse or another patient.",
}


def assess_anatomy(
    registration: Quality | None, lobe_dice: float | None, lungs: LungVoxels, is_matched: Array
) -> Quality:
    """Return the verdict on the correspondence. `registration` is None for one CT.

    `is_matched` (n,) is whether each of the earlier `lungs`' voxels is lung in the later study. `lobe_dice` is from
    `compute_lobe_overlap`.
    """
    code = "one_ct" if registration is None else "two_cts"
    quality = Quality.from_findings([create_note(code, _TEMPLATES[code]), *_check_coverage(lungs, is_matched)])
    if registration is None:
        return quality
    if lobe_dice is not None:
        # Vessels identify a patient, and then lobes that differ are only segmented differently.
        is_foreign = "textureless_lungs" in registration.codes and lobe_dice < _MIN_LOBE_DICE
        findings = [create_failure("lobes_differ", _TEMPLATES["lobes_differ"], dice=lobe_dice)] if is_foreign else []
        quality = quality.joined(Quality.from_findings(findings, {"lobe_dice": lobe_dice}))
    return registration.select_reasons().with_context("the registration of the two CTs").joined(quality)


def _check_coverage(lungs: LungVoxels, is_matched: Array) -> Iterator[Finding]:
    if (fraction := 1 - float(is_matched.mean())) > _MAX_UNMATCHED_FRACTIONS[0]:
        create = create_failure if fraction > _MAX_UNMATCHED_FRACTIONS[1] else create_warning
        location = lungs.locate_centre(np.flatnonzero(~is_matched))
        yield create("lung_unmatched", _TEMPLATES["lung_unmatched"], location, fraction=fraction)


def describe_unpaired_tracers(tracers: set[str]) -> Quality:
    """Return a note on each of `tracers`, which only one study has."""
    template = _TEMPLATES["tracer_not_compared"]
    return Quality.from_findings(create_note("tracer_not_compared", template, tracer=t) for t in sorted(tracers))
