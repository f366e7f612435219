"""From the doses that a user gives to doses in Gy, with the beams of each plan added up."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lungreg.core.dose_metadata import MAX_PLAUSIBLE_GY, DoseMetadata, DoseUnits
from lungreg.core.errors import InputError
from lungreg.core.grid import Grid
from lungreg.core.quality import Finding, create_note
from lungreg.core.validation import ImageLike, as_volume
from lungreg.core.volume import Volume
from lungreg.numerics.mapping import Mapping

IRRADIATED_FRACTION = 0.1  # of the maximum dose: the customary threshold of a gamma analysis
# 60 Gy prescribed to the 60% isodose, the highest common lung SBRT dose. One fraction in cGy is above it.
_MAX_ASSUMED_GY = 100.0
# In cGy, a dose up to that limit is at most 1 Gy, less than any plan or whole fraction. It can only be a part of one:
_MAX_ASSUMED_PART_GY = 10.0  # of a lone beam or a session; in cGy, one of 18 beams of a 1.8 Gy fraction
_MAX_ASSUMED_SUM_GY = 180.0  # of the maxima of several doses; in cGy, the beams of a 1.8 Gy fraction
_MAX_PRESCRIPTION_RATIO = 20.0  # above a course's ratio to one of its hypofractions, below the 100 of cGy
_MAX_RATIO_IN_ONE_UNIT = 10.0  # the geometric middle between equal units and Gy beside cGy


def get_metadata(dose: Volume) -> DoseMetadata:
    """The dose's metadata, or the defaults if it has none."""
    return dose.provenance.dose or DoseMetadata()


def with_metadata(dose: Volume, metadata: DoseMetadata) -> Volume:
    """`dose` with other metadata."""
    return replace(dose, provenance=replace(dose.provenance, dose=metadata))


def format_dose_name(index: int, count: int) -> str:
    """The name, at the start of a message, of the dose at `index` among `count`."""
    return f"Dose {index + 1}" if count > 1 else "The dose"


def as_list(value: Any) -> list[Any]:
    """The values of an option that takes one or several."""
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple | np.ndarray) else [value]


def load_doses(
    images: Sequence[ImageLike], units: DoseUnits | None, **facts: Sequence[str] | str | None
) -> list[Volume]:
    """Validate doses and convert them to float32 Gy. NaN stands for an unknown dose.

    Parameters
    ----------
    images
        As the user gives them.
    units
        One for each dose, or one for all that state none.
    facts
        The user's `quantity` and `scope`, one for each dose. They replace what its file states.
    """
    if units is not None and not images:
        raise InputError("The unit of a dose needs a dose; give one.")
    names = [format_dose_name(index, len(images)) for index in range(len(images))]
    doses = [as_volume(image, name) for image, name in zip(images, names, strict=True)]
    maxima = [float(np.fmax.reduce(dose.array, None)) for dose in doses]
    for dose, name, maximum in zip(doses, names, maxima, strict=True):
        if not (np.isfinite(maximum) and np.fmin.reduce(dose.array, None) >= 0):
            raise InputError(f"{name} has negative or infinite values, or none; give a dose.")

    metadata = _apply_units(list(map(get_metadata, doses)), maxima, as_list(units))
    is_one_plan = len({m.plans for m in metadata}) == 1 and (
        all(m.beams for m in metadata) or "beam" in as_list(facts.get("scope"))
    )
    for fact, stated in facts.items():
        if not (values := as_list(stated)):
            continue
        if len(values) != len(doses) and not (len(values) == 1 and is_one_plan):
            raise InputError(
                f"There are {len(values)} values of dose_{fact} for {len(doses)} doses; give one for each.",
                options=[f"dose_{fact}"],
            )
        pairs = zip(metadata, itertools.cycle(values))
        metadata = [each.with_facts("user", **{fact: value}) for each, value in pairs]

    _require_unit_of_parts(metadata, maxima)

    converted = []
    for index, (dose, each) in enumerate(zip(doses, metadata, strict=True)):
        array = dose.array
        if each.unit == "cGy":
            array, each = array / np.float32(100), each.with_facts("computed", unit="Gy")
        if each.scope != "session":  # a scope that the user states decides whether the dose is added to others
            each = replace(each, beams=each.beams or (f"dose {index}",) if each.scope == "beam" else ())
        gray = replace(dose, array=np.require(array, np.float32, ["C", "W"]))
        converted.append(with_metadata(gray, replace(each, unit="Gy")))
    return converted


def _require_unit_of_parts(metadata: list[DoseMetadata], maxima: list[float]) -> None:
    """Refuse beams and sessions without a unit whose values make sense in cGy too."""
    for scope in ("session", "beam"):
        parts = [peak for each, peak in zip(metadata, maxima, strict=True) if (each.unit, each.scope) == (None, scope)]
        if scope == "beam" and len(parts) > 1:  # together they stand for a plan
            if sum(parts) > _MAX_ASSUMED_GY:
                raise _create_unit_error(f"The maxima of {len(parts)} beams add up to {sum(parts):.0f}")
        elif max(parts, default=0) > _MAX_ASSUMED_PART_GY:
            raise _create_unit_error(f"The dose of one {scope} reaches {max(parts):.3g}")


def _apply_units(metadata: list[DoseMetadata], maxima: list[float], units: list[str]) -> list[DoseMetadata]:
    """A dose that states no unit and is given none is in Gy, if its maximum allows no other."""
    count = len(metadata)
    unstated = [index for index, each in enumerate(metadata) if each.unit is None]
    likely_units = [
        each.unit or ("cGy" if maximum > _MAX_ASSUMED_GY else "Gy")
        for each, maximum in zip(metadata, maxima, strict=True)
    ]
    example = f"--dose-unit {' '.join(likely_units)}"
    if not units:
        for index in unstated:
            name, maximum = format_dose_name(index, count), maxima[index]
            subject = "the unit of each dose" if count > 1 else "its unit"
            if maximum > MAX_PLAUSIBLE_GY:
                raise InputError(
                    f"{name} reaches {maximum:.0f}, too much for Gy; give {subject} with dose_unit, as in {example}.",
                    options=["dose_unit"],
                )
            if maximum > _MAX_ASSUMED_GY:
                raise InputError(
                    f"{name} reaches {maximum:.0f} and states no unit, so it may be in Gy or in "
                    f"cGy; give {subject} with dose_unit (--dose-unit).",
                    options=["dose_unit"],
                )
        return metadata

    indices = list(range(count)) if len(units) == count or not unstated else unstated
    if len(units) not in (1, len(indices)):
        raise InputError(f"There are {len(units)} units for {count} doses; give one for each.")
    low, high = (extreme(maxima[index] for index in indices) for extreme in (min, max))
    if len(units) < len(indices) and unstated and high > _MAX_RATIO_IN_ONE_UNIT * low:
        raise InputError(
            f"The doses reach {low:.3g} and {high:.0f}, so their units may differ; give one for each, as in {example}.",
            options=["dose_unit"],
        )
    metadata = list(metadata)
    for index, unit in zip(indices, itertools.cycle(units)):
        if (stated := metadata[index].unit) is None or metadata[index].sources.get("unit") == "name":
            metadata[index] = metadata[index].with_facts("user", unit=unit)
        elif stated != unit:
            raise InputError(
                f"{format_dose_name(index, count)} states that it is in {stated}; give that unit for it, or none."
            )
    return metadata


def is_unit_inferred(metadata: DoseMetadata) -> bool:
    """Whether Gy follows from the values of a loaded dose, since neither the user nor a file stated a unit."""
    return "unit" not in metadata.sources


def _create_unit_error(subject: str) -> InputError:
    return InputError(
        f"{subject} and no unit is stated, so it may be Gy or cGy; give each dose's unit with dose_unit (--dose-unit).",
        options=["dose_unit"],
    )


def require_plausible_units(doses: Sequence[Volume], prescription_gy: float | None) -> None:
    """Refuse loaded doses that are to be added, if those without a unit make sense in cGy too."""
    physical = [dose for dose in doses if not get_metadata(dose).is_converted]
    maxima = [float(np.nanmax(dose.array)) for dose in physical if is_unit_inferred(get_metadata(dose))]
    if sum(maxima) >= _MAX_ASSUMED_SUM_GY:
        raise _create_unit_error(f"The maxima of {len(maxima)} doses add up to {sum(maxima):.0f}")
    if maxima and prescription_gy and max(maxima) > _MAX_PRESCRIPTION_RATIO * prescription_gy:
        raise _create_unit_error(f"A dose reaches {max(maxima):.3g} for a prescription of {prescription_gy:g} Gy,")


def assess_unit(metadata: DoseMetadata, name: str) -> list[Finding]:
    """A note if the unit of the loaded dose `name` was inferred."""
    template = "{dose} states no unit. It is read as Gy, since in cGy it would be less than one fraction."
    note = create_note("dose_unit_assumed", template, dose=name, options=["dose_unit"])
    return [note] if is_unit_inferred(metadata) else []


def require_overlap(doses: Sequence[Volume], patient: Grid) -> None:
    """Refuse doses of which none reaches the patient."""
    if not any((dose.crop_to_points(patient.corners).array > 0).any() for dose in doses):
        raise InputError("The dose is zero or absent wherever its scan lies; give that scan's dose.")


def is_same_fraction_group(first: DoseMetadata, second: DoseMetadata) -> bool:
    """Whether two doses belong to one fraction group of one plan."""
    groups = {first.fraction_group, second.fraction_group}
    return not set(first.plans).isdisjoint(second.plans) and (len(groups) == 1 or None in groups)


def merge_beams(doses: Sequence[Volume]) -> list[Volume]:
    """One dose for each fraction group, in the order given.

    A group whose beams all come n times gives n doses: it was computed on n phases or days.
    """
    for first, second in itertools.combinations(map(get_metadata, doses), 2):
        kinds = {(each.scope == "session", bool(each.beams)) for each in (first, second)}
        if len(kinds) > 1 and is_same_fraction_group(first, second):
            raise InputError(
                "The doses are of different kinds for one plan, such as the plan's dose and its "
                "beams or one session, and would count twice; give one kind."
            )
    groups: dict[object, dict[tuple[str, ...], list[Volume]]] = {}
    for index, dose in enumerate(doses):
        metadata = get_metadata(dose)
        key = (metadata.plans, metadata.fraction_group, metadata.scope) if metadata.beams else index
        groups.setdefault(key, {}).setdefault(metadata.beams, []).append(dose)
    merged: list[Volume] = []
    for repeats in groups.values():
        beams = [beam for beams in repeats for beam in beams]
        if len(set(map(len, repeats.values()))) > 1 or len(set(beams)) < len(beams):
            raise InputError("A beam is given more often than others of its plan; give each once.")
        for parts in zip(*repeats.values(), strict=True):
            metadata = replace(get_metadata(parts[0]), beams=tuple(beams))
            merged.append(with_metadata(_add_doses(parts), metadata))
    return merged


def _add_doses(doses: Sequence[Volume]) -> Volume:
    """On the first one's grid, with its provenance."""
    first, *others = doses
    _require_same(doses, "quantity")
    total = first.array.copy() if others else first.array
    for dose in others:
        total += (dose if dose.grid.matches(first.grid) else Mapping().resample(dose, first.grid)).array
    return replace(first, array=total)


def _require_same(doses: Sequence[Volume], fact: str) -> None:
    if len(values := sorted({getattr(get_metadata(dose), fact) for dose in doses})) > 1:
        raise InputError(f"The doses differ in their {fact} ({', '.join(values)}); give doses of one {fact}.")


def _merge_fraction_groups(doses: list[Volume]) -> list[Volume]:
    """The sum of one plan's fraction groups, once for each time that they are all given."""
    groups: dict[int | None, list[Volume]] = {}
    for dose in doses:
        groups.setdefault(get_metadata(dose).fraction_group, []).append(dose)
    metadata = list(map(get_metadata, doses))
    is_one_plan = len({each.plans for each in metadata}) == 1 and None not in groups
    has_sessions = any(each.scope == "session" for each in metadata)
    if not is_one_plan or has_sessions or len(groups) < 2 or len(set(map(len, groups.values()))) > 1:
        return doses
    total = DoseMetadata(plans=metadata[0].plans).with_facts(
        "computed", quantity=metadata[0].quantity, unit="Gy", scope="sum"
    )
    return [with_metadata(_add_doses(parts), total) for parts in zip(*groups.values(), strict=True)]


def load_plan_doses(
    images: Sequence[ImageLike], unit: DoseUnits | None, patient: Grid, *, max_count: int
) -> list[Volume]:
    """Load the dose of one plan in Gy, with its beams and fraction groups added up.

    Parameters
    ----------
    images, unit
        As `load_doses` takes them.
    patient
        A grid that each dose must overlap.
    max_count
        The phase count. The result has no dose, one dose, or one for each phase.
    """
    doses = _merge_fraction_groups(merge_beams(load_doses(images, unit)))
    if len(doses) not in (0, 1, max_count):
        remedy = f" for {max_count} phases; give one for each, or" if max_count > 1 else "; give"
        raise InputError(f"There are {len(doses)} doses{remedy} a single one.")
    _require_same(doses, "quantity")
    _require_same(doses, "scope")
    for dose in doses:
        require_overlap([dose], patient)
    return doses
