"""The findings on dose statistics."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from lungreg.core.consistency import check_consistency, get_inherited_quality, list_provenances
from lungreg.core.dose_metadata import DoseQuantity
from lungreg.core.errors import InputError
from lungreg.core.provenance import Provenance
from lungreg.core.quality import Finding, Quality, create_note, create_warning
from lungreg.core.structures.roles import assess_role_conflicts
from lungreg.core.structures.structure import Structure
from lungreg.core.volume import Volume
from lungreg.tasks.result import Result

from .courses import Course
from .dvh import StructureDose
from .loading import assess_unit, format_dose_name, is_same_fraction_group

# A plan's hottest point is near or above its prescription; one of three fractions is below this.
_MIN_PRESCRIPTION_FRACTION = 0.6
MAX_UNKNOWN_PERCENT = 1.0  # of a structure; less moves no Vx by a whole point
_FUNCTION_NAME = "the function image"
_MAX_LISTED_NAMES = 8


def check_dose_consistency(
    structures: Sequence[Structure],
    doses: Sequence[Any],
    function: Volume | None,
    transform: Any,
    ct: Volume | None,
    allow_mismatch: bool,
) -> Quality:
    """All must share one frame of reference, but for a function image that has its transform."""

    inputs: dict[str, object] = {"the structures": list(structures), "the CT": ct}
    inputs |= {f"dose {n}" if len(doses) > 1 else "the dose": d for n, d in enumerate(doses, 1)}
    inputs[_FUNCTION_NAME] = function
    inherited = get_inherited_quality({**inputs, "the function's transform": transform})
    if isinstance(transform, Result):
        inherited = inherited.joined(transform.quality.with_context("the fusion", "input"))
    identities = dict.fromkeys(
        (name, Provenance(patient=each.patient, frame=each.frame))
        for name, source in inputs.items()
        for each in list_provenances(source)
        if each.patient or each.frame
    )
    if not identities:
        return inherited
    (first_name, first), *others = identities
    scans = {first_name: first}
    scans.update(item for item in others if transform is not None and item[0] == _FUNCTION_NAME)
    attached = [("some others" if name == first_name else name, each, first_name) for name, each in others]
    return inherited.joined(check_consistency(scans, attached, allow_mismatch=allow_mismatch))


def _join_names(names: Sequence[str]) -> str:
    surplus = len(names) - _MAX_LISTED_NAMES
    return ", ".join(names[:_MAX_LISTED_NAMES]) + f" and {surplus} more" * (surplus > 0)


def assess_coverage(statistics: Sequence[StructureDose]) -> Iterator[Finding]:
    """Warn of the parts of structures that lie outside a dose or the function image."""
    if all(np.isnan(each.mean_gy) for each in statistics):
        raise InputError("No structure lies where the dose is known; give the dose of their scan.")
    weighted = [each.functional for each in statistics if each.functional is not None]
    if weighted and all(np.isnan(dvh.mean_gy) for dvh in weighted):
        raise InputError("The function image is zero or absent in the lungs; fuse it with their CT first.")
    templates = {
        "unknown": "The dose is not known in {parts}; the statistics are those of the rest.",
        "lower_bound": "One of the doses is not known in {parts}; the others count there, so "
        "the statistics are lower bounds.",
        "unknown_function": "The function is not known in {parts}; the statistics are those of the rest.",
    }
    for kind, template in templates.items():
        percents = {s.name: p for s in statistics if (p := getattr(s, f"{kind}_percent")) > MAX_UNKNOWN_PERCENT}
        if parts := _join_names([f"{percent:.0f}% of {name}" for name, percent in percents.items()]):
            yield create_warning(
                f"dose_{kind}", template, parts=parts, structures=tuple(percents), max_percent=max(percents.values())
            )


def assess_courses(courses: Sequence[Course], quantity: DoseQuantity) -> Iterator[Finding]:
    """Compare the doses with each other and with their plans. `quantity` is that of the result."""
    whole_plans = [
        course.metadata
        for course in courses
        if not (course.is_session or course.delivered_count)
        and course.metadata.sources.get("fraction_count") != "computed"
    ]
    if any(itertools.starmap(is_same_fraction_group, itertools.combinations(whole_plans, 2))):
        yield create_warning(
            "dose_plan_repeated",
            "Several doses belong to one plan, and were added in full. Say how many fractions of "
            "each were delivered; or, if they are the phases of a breath, average them with track.",
        )
    for index, course in enumerate(courses):
        name, metadata = format_dose_name(index, len(courses)), course.metadata
        values: dict[str, Any] = {"dose": name, "fraction_count": metadata.fraction_count}
        yield from assess_unit(metadata, name)
        if course.contradicted_count:
            template = (
                "{dose} was given {fraction_count} fractions, but its files state {planned_count}. "
                "For a course that was cut short, give delivered."
            )
            yield create_warning("dose_fractions_differ", template, planned_count=course.contradicted_count, **values)
        if course.is_session:
            template = "{dose} is of one session, and counts {fraction_count} times."
            yield create_note("dose_session_multiplied", template, **values)
        if count := len(metadata.missing_beams):
            is_single_beam = len(metadata.beams) == len(courses) == 1 and quantity == metadata.quantity
            create = create_note if is_single_beam else create_warning
            template = "{dose} lacks {count} of its plan's {planned_count} beams."
            yield create(
                "dose_beams_missing", template, dose=name, count=count, planned_count=len(metadata.planned_beams)
            )
        elif metadata.beams and not metadata.planned_beams:
            template = "{dose} is that of {count} of a plan's beams."
            yield create_note("dose_of_beams", template, dose=name, count=len(metadata.beams))
        elif (prescription_gy := metadata.prescription_gy) and not course.is_session:
            max_gy = float(np.max(course.dose.array))  # NaN if a part of it is unknown
            if max_gy < _MIN_PRESCRIPTION_FRACTION * prescription_gy:
                template = (
                    "{dose} reaches only {max_gy:.3g} Gy of a prescribed {prescription_gy:.3g}. "
                    "If it is that of one fraction, give it the dose_scope session."
                )
                yield create_warning(
                    "dose_too_low",
                    template,
                    dose=name,
                    max_gy=max_gy,
                    prescription_gy=prescription_gy,
                    options=["dose_scope"],
                )


def assess_alpha_betas(
    courses: Sequence[Course], alpha_betas: Sequence[tuple[Structure, float]], is_explicit: bool
) -> Iterator[Finding]:
    """Warn where a dose that was converted earlier has another ratio than this conversion.

    `is_explicit` means that the user set `alpha_betas`, which then also apply to a dose that states none.
    """
    for index, course in enumerate(courses):
        name, stored = format_dose_name(index, len(courses)), course.metadata.alpha_beta_gy
        if not course.metadata.is_converted or (is_explicit and not stored):
            continue
        uniform = next(iter(stored.values())) if len(set(stored.values())) == 1 else None
        if differing := _join_names([s.name for s, ratio in alpha_betas if stored.get(s.name, uniform) != ratio]):
            template = (
                "{dose} is in {quantity} with another or an unknown alpha/beta in {names}. "
                "Give its physical doses instead."
            )
            quantity = course.metadata.quantity
            yield create_warning("dose_alpha_beta_differs", template, dose=name, quantity=quantity, names=differing)


def assess_roles(structures: Sequence[Structure], lung_names: Sequence[str], is_converting: bool) -> Iterator[Finding]:
    """Roles affect the result only through alpha/beta and the row for both lungs."""
    if is_converting or lung_names:
        yield from assess_role_conflicts(structures)
    if not lung_names and any(structure.is_target or structure.anatomy for structure in structures):
        yield create_note(
            "dose_lungs_not_identified",
            "No structures were recognised as both lungs, so there is no row for the lungs less the "
            "target; name them with lungs (--lungs).",
            options=["lungs"],
        )
