"""Matches a table's constraints with the structures and the courses of one patient."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from lungreg.core.dose_metadata import DoseQuantity, Quantity
from lungreg.core.errors import InputError
from lungreg.core.quality import Finding, Quality, create_note
from lungreg.core.structures.structure import Structure

from .constraint_syntax import Operator
from .constraint_table import Constraint, ConstraintTable
from .constraints import ConstraintResult, evaluate_constraint, resolve_operator
from .courses import Course
from .dvh import Metric, StructureDose
from .structure_names import NameTable

_MAX_FRACTION_SIZE_RATIO = 1.25  # 2 Gy against 2.5 changes EQD2 by 10% at an alpha/beta of 3 Gy; our choice
# Findings after which the dose may be higher than computed. The second set counts if an input brings it along.
_UNDERSTATING_CODES = {"dose_beams_missing", "dose_too_low", "dose_alpha_beta_differs"}
_INHERITED_UNDERSTATING_CODES = {"dose_total_is_lower_bound", "dose_lower_bound"}


@dataclass(frozen=True)
class MatchedConstraint:
    """A constraint with the quantity in which it is evaluated. Without a `structure`, `metric` is None too."""

    constraint: Constraint
    quantity: DoseQuantity
    operator: Operator
    structure: Structure | None = None
    metric: Metric | None = None


def get_converted_quantity(table: ConstraintTable | None) -> Quantity | None:
    """EQD2 or BED, if a limit is stated in it."""
    stated = (each.limit.quantity for each in table.constraints) if table else ()
    return next((quantity for quantity in stated if quantity in ("EQD2", "BED")), None)


def match_constraints(
    table: ConstraintTable,
    names: NameTable,
    structures: Sequence[Structure],
    courses: Sequence[Course],
    quantity: DoseQuantity,
    requested_quantity: Quantity | None,
    prescription_gy: float | None,
) -> list[MatchedConstraint]:
    """One item for each constraint and each structure that it names.

    `quantity` is that of the result, and `requested_quantity` the user's, in which a limit that states none is taken.
    """
    by_name, matched = {structure.name: structure for structure in structures}, []
    for constraint in _select_schedule(table, courses):
        limit = constraint.limit
        try:
            row_quantity = _resolve_quantity(table, constraint, courses, quantity, requested_quantity)
            for structure in (by_name[name] for name in names.find_matches(constraint.structure, list(by_name))):
                metric = limit.build_metric(prescription_gy, is_target=structure.is_target)
                operator = resolve_operator(limit, metric, is_target=structure.is_target)
                matched.append(MatchedConstraint(constraint, row_quantity, operator, structure, metric))
        except InputError as error:
            raise table.create_error(constraint.line, error) from error
        if not matched or matched[-1].constraint is not constraint:
            default: Operator = ">=" if limit.metric_name.startswith("CV") else "<="
            matched.append(MatchedConstraint(constraint, row_quantity, limit.operator or default))
    if not any(each.structure for each in matched):
        raise InputError(
            f"No constraint in {table.source_name} names one of {', '.join(by_name)}; map them with names (--names).",
            options=["names"],
        )
    return matched


def _select_schedule(table: ConstraintTable, courses: Sequence[Course]) -> list[Constraint]:
    """Without the physical limits for another number of fractions than the course has."""
    counts = {each.fraction_count for each in table.constraints if each.limit.quantity == "physical"} - {None}
    count = courses[0].metadata.fraction_count if len(courses) == 1 else None
    if counts and count not in counts:
        schedules = " or ".join(map(str, sorted(filter(None, counts))))
        raise InputError(
            f"The limits in {table.source_name} are for one course of {schedules} fractions; give such a dose with "
            "its fractions (--fractions), or limits in EQD2.",
            options=["fractions", "constraints"],
        )
    return [c for c in table.constraints if c.limit.quantity != "physical" or c.fraction_count in (None, count)]


def _resolve_quantity(
    table: ConstraintTable,
    constraint: Constraint,
    courses: Sequence[Course],
    quantity: DoseQuantity,
    requested_quantity: Quantity | None,
) -> DoseQuantity:
    limit, stated = constraint.limit, [course.metadata.quantity for course in courses]
    if limit.quantity == "physical":
        if converted := [each for each in stated if each not in ("physical", "RBE-weighted")]:
            raise InputError(f"The limit is a physical dose, but a dose is in {converted[0]}; give the physical doses.")
        return "RBE-weighted" if "RBE-weighted" in stated else "physical"
    if limit.quantity or quantity in ("physical", "RBE-weighted"):
        return limit.quantity or quantity
    # V20 is seldom labelled, but a dose in "Gy" beside one in "Gy EQD2" may well be physical.
    is_contrasted = get_converted_quantity(table) is not None and "Gy" in limit.unit and limit.value is not None
    if is_contrasted or not requested_quantity:
        remedy = f"write physical or {quantity} after it" + ", or choose with quantity (--quantity)" * (
            not is_contrasted
        )
        raise InputError(f"The limit may be a physical dose or in {quantity}; {remedy}.")
    return quantity


def evaluate_constraints(
    matched: Sequence[MatchedConstraint],
    measured: Mapping[tuple[Structure, DoseQuantity], StructureDose],
    quality: Quality,
) -> Iterator[ConstraintResult]:
    """Evaluate each constraint on its structure's statistics in its quantity. `quality` is the verdict on those."""
    is_reliable = not quality.failed and not any(
        finding.code in _UNDERSTATING_CODES or (finding.code in _INHERITED_UNDERSTATING_CODES and finding.context)
        for finding in quality.findings
    )
    for each in matched:
        limit = each.constraint.limit
        if each.structure and each.metric:
            dose = measured[each.structure, each.quantity]
            has_same_ratio = (
                None in (limit.alpha_beta_gy, dose.alpha_beta_gy) or limit.alpha_beta_gy == dose.alpha_beta_gy
            )
            yield evaluate_constraint(
                limit, each.metric, each.operator, dose, each.quantity, is_reliable=is_reliable and has_same_ratio
            )
        else:
            stated = each.constraint.structure, limit.metric_name.removesuffix("[cc]"), each.operator, limit.value
            yield ConstraintResult(*stated, limit.unit, each.quantity, "not measured", "structure")


def assess_table(
    table: ConstraintTable, courses: Sequence[Course], quantity: DoseQuantity, requested_quantity: Quantity | None
) -> Iterator[Finding]:
    """State what was assumed about `table`. The arguments are those of `match_constraints`."""
    if table.ignored_headings:
        template = "These columns of the constraints were not read: {headings}."
        yield create_note("constraint_columns_ignored", template, headings=table.ignored_headings)
    if all(each.limit.quantity for each in table.constraints):
        return
    sizes_gy = [c.max_gy / c.metadata.fraction_count for c in courses if c.metadata.fraction_count]
    differs = bool(sizes_gy) and max(sizes_gy) > _MAX_FRACTION_SIZE_RATIO * min(sizes_gy)
    if differs and quantity not in ("EQD2", "BED") and requested_quantity is None:
        raise InputError(
            f"The courses differ in their dose per fraction, and {table.source_name} does not say whether its limits "
            "are physical or EQD2; choose with quantity (--quantity).",
            options=["quantity"],
        )
    yield create_note(
        "constraint_quantity", "Limits that state no quantity are taken as {quantity}.", quantity=quantity
    )
