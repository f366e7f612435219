"""Courses of treatment: their fractionation, their conversion to EQD2 or BED, and their sum.

Two courses of 30 Gy give 60 Gy. The mean over the phases of a breath is in `accumulation`.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lungreg.core.dose_metadata import DoseMetadata, DoseQuantity, Quantity
from lungreg.core.errors import InputError
from lungreg.core.grid import Array, Grid
from lungreg.core.structures.structure import Structure
from lungreg.core.table import Cell, Field, Table, create_fields
from lungreg.core.validation import parse_number
from lungreg.core.volume import Volume
from lungreg.numerics.interpolation import sample

from .loading import as_list, format_dose_name, get_metadata, is_same_fraction_group, is_unit_inferred, with_metadata

# To the faces and corners of a cube. The gradient direction is added, which is exact for a linear dose.
_CORNERS = np.array(list(itertools.product((-1, 1), repeat=3))) / np.sqrt(3)
_DIRECTIONS = np.concatenate([np.eye(3), -np.eye(3), _CORNERS]).astype(np.float32)
MAX_FRACTION_COUNT = 100
# 34 Gy prescribed to the 60% isodose: the largest single fraction in use for lung (RTOG 0915).
_MAX_ASSUMED_FRACTION_GY = 60.0
_DOSE_FACTS = {
    "quantity": "Quantity",
    "unit": "Unit",
    "scope": "Scope",
    "fraction_count": "Fractions",
    "prescription_gy": "Prescription (Gy)",
}


@dataclass(frozen=True, eq=False)
class Course:
    """The dose of one course of treatment, with its fractionation and its registration error."""

    dose: Volume  # float32 Gy over all fractions, in the structures' frame; NaN where it is unknown
    delivered_count: int | None = None  # of its fractions, if the user gave it
    is_session: bool = False  # the dose of one session was given, and has been multiplied
    contradicted_count: int | None = None  # the file's fraction count, if the user gave another
    error_bound_mm: Volume | float = 0.0  # of the registration that warped it

    @property
    def metadata(self) -> DoseMetadata:
        return get_metadata(self.dose)

    @property
    def delivered_fraction(self) -> float:
        count = self.metadata.fraction_count
        return self.delivered_count / count if self.delivered_count and count else 1.0

    @property
    def max_gy(self) -> float:
        return float(np.nanmax(self.dose.array))

    @property
    def is_exact(self) -> bool:
        return not isinstance(self.error_bound_mm, Volume) and self.error_bound_mm == 0

    def sample(self, points: Array) -> Array:
        """At points (n, 3); NaN outside the dose's voxels."""
        return np.where(self.dose.grid.contains(points), sample(self.dose, points), np.nan)

    def compute_dose_bounds(self, points: Array, doses: Array) -> tuple[Array, Array]:
        """The minimum and maximum dose within the error bound of each point, which has `doses`."""
        if self.is_exact:
            return doses, doses
        bound = self.error_bound_mm
        radius = sample(bound, points) if isinstance(bound, Volume) else np.full(len(points), bound)
        radius = np.nan_to_num(radius, nan=np.nanmax(radius, initial=0)).astype(np.float32)[:, None]
        samples = [sample(self.dose, points + radius * direction) for direction in _DIRECTIONS]
        gradient = np.nan_to_num(np.stack([samples[i] - samples[i + 3] for i in range(3)], axis=-1))
        gradient *= radius / (np.linalg.norm(gradient, axis=1, keepdims=True) + np.float32(1e-12))
        samples += [sample(self.dose, points + step * gradient) for step in (-1, -0.5, 0.5, 1)]
        return np.fmin.reduce([doses, *samples]), np.fmax.reduce([doses, *samples])

    def convert_dose(self, doses: Array, quantity: DoseQuantity, alpha_beta_gy: float | Array) -> Array:
        """By the linear-quadratic model, with full repair between fractions and no regrowth."""
        source, delivered = self.metadata.quantity, doses * np.float32(self.delivered_fraction)
        if quantity == source or quantity not in ("EQD2", "BED"):
            return delivered
        bed_per_eqd2 = 1 + 2 / alpha_beta_gy
        if self.metadata.is_converted:
            bed = delivered * bed_per_eqd2 if source == "EQD2" else delivered
        else:
            assert self.metadata.fraction_count is not None
            bed = delivered * (1 + doses / (self.metadata.fraction_count * alpha_beta_gy))
        return np.asarray(bed if quantity == "BED" else bed / bed_per_eqd2, np.float32)


def get_finest_grid(courses: Sequence[Course]) -> Grid:
    """The grid of the dose with the smallest voxels."""
    return min((course.dose.grid for course in courses), key=lambda grid: grid.voxel_mm3)


def sum_courses(
    courses: Sequence[Course],
    doses: Iterable[Array],
    quantity: DoseQuantity,
    alpha_beta_gy: float | Array,
    recovery: Iterable[float | Array] = (),
) -> tuple[Array, Array]:
    """Convert each course with its own dose per fraction, and only then add them.

    `recovery` has for each course the fraction of its converted dose that is not counted.

    Returns
    -------
    total, is_incomplete
        The sum of the courses that are known, which is NaN where none is; and the mask of where it
        is only a lower bound, as some are known and others are not.
    """
    parts = zip(courses, doses, itertools.chain(recovery, itertools.repeat(0.0)), strict=False)
    effects = (course.convert_dose(each, quantity, alpha_beta_gy) * (1 - factor) for course, each, factor in parts)
    total = next(effects)
    has_gap = np.isnan(total)
    for effect in effects:
        is_unknown = np.isnan(effect)
        has_gap |= is_unknown
        total = np.where(is_unknown, total, np.nan_to_num(total) + effect)
    return total, has_gap & ~np.isnan(total)


def resolve_quantity(doses: Sequence[Volume], requested: Quantity | None) -> DoseQuantity:
    """The quantity of the result: the `requested` one, else that which the doses share."""
    stated = [get_metadata(dose).quantity for dose in doses]
    if "effective" in stated and (requested or len(doses) > 1):
        raise InputError(
            f"{format_dose_name(stated.index('effective'), len(doses))} is, or is described as, a "
            "biological dose, and its tags do not say which; state each dose's quantity with "
            "dose_quantity (--dose-quantity): physical, RBE-weighted, EQD2 or BED.",
            options=["dose_quantity"],
        )
    if requested in ("EQD2", "BED"):
        return requested
    converted = [quantity for quantity in stated if quantity in ("EQD2", "BED")]
    if converted and (requested or len(set(stated)) > 1):
        raise InputError(
            f"{format_dose_name(stated.index(converted[0]), len(doses))} is in {converted[0]}, "
            f"which cannot be turned back into a physical dose; choose quantity={converted[0]!r} "
            f"(--quantity {converted[0]}).",
            options=["quantity"],
        )
    # Photons are the reference radiation, with an RBE of 1.
    return "RBE-weighted" if "RBE-weighted" in stated else stated[0]


def parse_count(value: Any, name: str, maximum: int) -> int:
    """A whole number from 1 to `maximum`. `name` starts the error message."""
    if (number := parse_number(value, name, 1, maximum)) % 1:
        raise InputError(f"{name} must be a whole number, not {value}.")
    return int(number)


def _assign_fraction_counts(
    values: list[Any], metadata: Sequence[DoseMetadata], is_missing: Sequence[bool]
) -> list[Any]:
    """The user's fraction count for each course, or None. No count serves two plans."""
    if len(values) == len(metadata):
        return values
    if len(values) in (0, sum(is_missing)):
        remaining = iter(values)
        return [next(remaining, None) if missing else None for missing in is_missing]
    is_one_plan = all(is_same_fraction_group(metadata[0], each) and each.scope != "session" for each in metadata)
    is_daily = values == [1] and all(m.scope == "session" or not m.fraction_count for m in metadata)
    if len(values) == 1 and (is_one_plan or is_daily):
        return values * len(metadata)
    raise InputError(f"There are {len(values)} numbers of fractions for {len(metadata)} doses; give one for each.")


def build_courses(doses: Sequence[Volume], quantity: DoseQuantity, fractions: Any, delivered: Any) -> list[Course]:
    """A course for each dose. The dose of one session is multiplied by its number of fractions.

    Parameters
    ----------
    doses
        In Gy, with their beams added up.
    quantity
        Of the result. EQD2 and BED need the fraction size of each dose that is not yet converted.
    fractions, delivered
        As `dose_statistics` takes them.
    """
    metadata, count = list(map(get_metadata, doses)), len(doses)
    # Several sessions of one plan are its fractions, each given once.
    for first, second in itertools.permutations(range(count), 2):
        if metadata[first].scope == "session" and is_same_fraction_group(metadata[first], metadata[second]):
            metadata[first] = metadata[first].with_facts("data", fraction_count=1)
    delivered_counts = as_list(delivered) or [None] * count
    if len(delivered_counts) != count:
        raise InputError(f"There are {len(delivered_counts)} delivered numbers for {count} doses; give one for each.")
    is_converting = [quantity in ("EQD2", "BED") and not each.is_converted for each in metadata]
    is_missing = [
        (converting or each.scope == "session" or delivered_count is not None) and not each.fraction_count
        for each, converting, delivered_count in zip(metadata, is_converting, delivered_counts, strict=True)
    ]
    for index, each in enumerate(metadata):
        if each.scope == "sum" and is_converting[index]:
            raise InputError(
                f"{format_dose_name(index, count)} is a sum of plans or fraction groups, so it has "
                f"no one dose per fraction; give the dose of each for {quantity}."
            )
    user_counts = _assign_fraction_counts(as_list(fractions), metadata, is_missing)

    courses = []
    for index, (dose, each) in enumerate(zip(doses, metadata, strict=True)):
        name, planned_count = format_dose_name(index, count), each.fraction_count
        if (user_count := user_counts[index]) is not None:
            user_count = parse_count(user_count, "The number of fractions", MAX_FRACTION_COUNT)
        elif is_missing[index]:
            raise InputError(_describe_missing_count(name, each), options=["fractions", "plans"])
        each = each.with_facts("user", fraction_count=user_count)
        course = _build_course(dose, each, delivered_counts[index], name)
        is_contradicted = user_count not in (None, planned_count) and each.scope != "session"
        courses.append(replace(course, contradicted_count=planned_count) if is_contradicted else course)
    return courses


def _describe_missing_count(name: str, metadata: DoseMetadata) -> str:
    remedy = "with fractions (--fractions), or its RTPLAN with plans (--plans)"
    if metadata.scope == "session":
        return (
            f"{name} is that of a single session; give the number of fractions that it stands for, "
            f"which is 1 for that session alone, {remedy}."
        )
    return f"{name} states no number of fractions, which EQD2, BED and delivered need; give it {remedy}."


def _build_course(dose: Volume, metadata: DoseMetadata, delivered: Any, name: str) -> Course:
    count, is_session = metadata.fraction_count, metadata.scope == "session"
    if count is None:
        return Course(with_metadata(dose, metadata))
    fraction_gy = float(np.nanmax(dose.array)) / (1 if is_session else count)
    if is_unit_inferred(metadata) and fraction_gy > _MAX_ASSUMED_FRACTION_GY:
        raise InputError(
            f"{name} reaches {fraction_gy:.0f} in one fraction and states no unit, so it may be in "
            "Gy or in cGy; give its unit with dose_unit (--dose-unit).",
            options=["dose_unit"],
        )
    if is_session:
        dose = replace(dose, array=dose.array * np.float32(count))
        metadata = replace(metadata, scope="beam" if metadata.beams else "plan")
    if delivered is not None:
        delivered = parse_count(delivered, f"The delivered fractions of {name.lower()}", count)
        if metadata.scope == "sum" and delivered != count:
            raise InputError(
                f"{name} is a sum of plans or fraction groups, so its fractions are not alike; "
                "give the dose of each, with its delivered number."
            )
    return Course(with_metadata(dose, metadata), delivered, is_session)


def build_fact_table(
    courses: Sequence[Course], structures: Sequence[Structure], recovery: Mapping[str, Sequence[float]] | None = None
) -> Table:
    """One row for each fact of each dose, for each structure's role, and for its `recovery` factors."""
    rows: list[tuple[Cell, ...]] = []
    for index, course in enumerate(courses):
        for name, label in _DOSE_FACTS.items():
            value = "session" if course.is_session and name == "scope" else vars(course.metadata)[name]
            if value is not None:
                source = course.metadata.sources.get(name, "data" if name == "unit" else "default")
                rows.append((format_dose_name(index, len(courses)), label, value, source))
    rows += [(s.name, "Role", s.role, s.role_source) for s in structures]
    for name, factors in (recovery or {}).items():
        rows.append((name, "Recovery", " / ".join(f"{100 * factor:g}%" for factor in factors), "user"))
    return Table.from_fields(create_fields("subject", "fact", "value", "source"), rows)


def build_course_table(courses: Sequence[Course]) -> Table:
    """One row for each course."""
    fields = [Field("course", "Course"), Field("max_gy", "Largest dose", "Gy"), Field("fraction_count", "Fractions")]
    fields += [Field("delivered_count", "Delivered"), Field("error_bound_mm", "Error bound", "mm")]
    rows: list[list[Cell]] = []
    for number, course in enumerate(courses, 1):
        bound, count = course.error_bound_mm, course.metadata.fraction_count
        bound_cell = "from the registration" if isinstance(bound, Volume) else bound or "none"
        max_gy, delivered = course.max_gy, course.delivered_count or count or ""
        rows.append([number, max_gy, count or "", delivered, bound_cell, course.metadata.quantity])
    return Table.from_fields([*fields, Field("quantity", "Quantity")], rows)
