"""Compares a structure's dose with a constraint. It imports without numba."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import ge, gt, le, lt
from typing import Literal

from lungreg.core.dose_metadata import DoseQuantity, format_unit
from lungreg.core.errors import InputError
from lungreg.core.quality import Finding, create_warning
from lungreg.core.table import Cell, Field, Table, create_fields

from .constraint_syntax import Limit, Operator
from .dvh import DVH, Metric, StructureDose

type Status = Literal["pass", "fail", "uncertain", "not measured", "no limit"]
type Cause = Literal["range", "incomplete", "input", "structure", "volume"]

MIN_GAP_PERCENT = 0.05  # of a structure; less is within the sampling error of its boundary
_COMPARISONS = {"<": lt, "<=": le, ">": gt, ">=": ge}
_RELATIVE_TOLERANCE = 1e-5  # so that a float32 dose of 45 Gy equals a limit of 45
_MIN_COVERAGE_PERCENT, _MAX_HOT_SPOT_PERCENT = 50, 10  # of a target's volume
_LOCATION_FIELDS = tuple(Field(f"location_{axis.lower()}_mm", f"Location, {axis}", "mm", 0) for axis in "LPS")
_CAUSES: dict[Cause, str] = {
    "range": "its range reaches beyond the limit",
    "incomplete": "a dose is not known in all of it",
    "input": "an input is incomplete or unreliable",
    "structure": "no structure has this name",
    "volume": "the dose is not known in that much of it",
}


@dataclass(frozen=True)
class ConstraintResult:
    """One constraint on one structure.

    Attributes
    ----------
    limit, value, lowest, highest
        In `unit`. The last two are the range that the registrations' error bounds imply.
    status, cause
        `pass` holds over the whole range, with every dose known throughout the structure. `cause`
        says why a status is `uncertain` or `not measured`.
    available_gy, min_available_gy
        The uniform dose, as `quantity`, that would bring `value` or the worse end of its range to the
        limit. Negative is an excess. NaN for a limit on coverage, and the second where a dose is missing.
    location_mm
        Unless it passes: the structure's hottest point in LPS, or for a limit on coverage its coldest.
    """

    structure: str
    metric: str
    operator: Operator
    limit: float | None
    unit: str
    quantity: DoseQuantity
    status: Status
    cause: Cause | None = None
    value: float = math.nan
    lowest: float = math.nan
    highest: float = math.nan
    available_gy: float = math.nan
    min_available_gy: float = math.nan
    alpha_beta_gy: float | None = None
    location_mm: tuple[float, ...] | None = None

    @property
    def passed(self) -> bool:
        return self.status == "pass"

    @property
    def unit_label(self) -> str:
        """The unit, with the quantity if it is a dose."""
        return self.unit.replace("Gy", format_unit(self.quantity))

    @property
    def limit_label(self) -> str:
        return "" if self.limit is None else f"{self.operator} {self.limit:g}"

    def compute_available_physical_gy(self, fraction_count: int) -> float:
        """The physical dose in `fraction_count` equal fractions whose EQD2 or BED is `min_available_gy`."""
        if self.alpha_beta_gy is None or math.isnan(self.min_available_gy):
            return math.nan
        bed_gy = max(self.min_available_gy, 0) * (1 + 2 / self.alpha_beta_gy if self.quantity == "EQD2" else 1)
        scale_gy = fraction_count * self.alpha_beta_gy
        return scale_gy / 2 * (math.sqrt(1 + 4 * bed_gy / scale_gy) - 1)


def resolve_operator(limit: Limit, metric: Metric, *, is_target: bool) -> Operator:
    """The stated operator. Otherwise a limit is a maximum, but for a spared volume and a target's coverage."""
    if limit.operator or limit.value is None:
        return limit.operator or "<="
    if metric.kind == "CV" or (is_target and metric.kind == "min"):
        return ">="
    if not is_target or metric.kind == "max" or (metric.kind == "D" and metric.in_ml):
        return "<="
    percent = {"D": metric.number, "V": limit.value}.get(metric.kind, math.nan)
    if metric.in_ml or not (percent > _MIN_COVERAGE_PERCENT or percent <= _MAX_HOT_SPOT_PERCENT):
        raise InputError(f"{metric.name} of a target may have a minimum or a maximum; write < or > before the limit.")
    return ">=" if percent > _MIN_COVERAGE_PERCENT else "<="


def evaluate_constraint(
    limit: Limit, metric: Metric, operator: Operator, dose: StructureDose, quantity: DoseQuantity, *, is_reliable: bool
) -> ConstraintResult:
    """Compare `dose`, which is in `quantity`, with `limit`. Without `is_reliable`, nothing passes."""
    # From the metric's unit to the limit's.
    is_relative_dose = metric.unit == "Gy" and limit.unit == "%"
    scale = 100 / (dose.prescription_gy or math.nan) if is_relative_dose else 100 if limit.unit == "cGy" else 1
    value, lowest, highest = (scale * each for each in (dose[metric], *dose.range(metric)))
    restricts_dose = (operator[0] == "<") != (metric.kind == "CV")
    has_gap = dose.unknown_percent + dose.lower_bound_percent >= MIN_GAP_PERCENT
    has_gap |= metric.functional and dose.unknown_function_percent >= MIN_GAP_PERCENT

    def is_met(each: float) -> bool:
        assert limit.value is not None
        is_equal = math.isclose(each, limit.value, rel_tol=_RELATIVE_TOLERANCE)
        return bool(_COMPARISONS[operator](limit.value if is_equal else each, limit.value))

    status: Status
    cause: Cause | None = None
    if math.isnan(value):
        status, cause = "not measured", "volume"
    elif limit.value is None:
        status = "no limit"
    elif not is_met(value):
        # More dose cannot cure an excess, but a part without any known dose can lower a mean or a percentage.
        is_absolute = metric.kind == "max" or (metric.kind in ("D", "V") and metric.in_ml)
        is_certain = not has_gap or (restricts_dose and (is_absolute or dose.unknown_percent < MIN_GAP_PERCENT))
        status, cause = ("fail", None) if is_certain else ("uncertain", "incomplete")
    elif has_gap or not is_reliable:
        status, cause = "uncertain", "incomplete" if has_gap else "input"
    else:
        status, cause = ("pass", None) if is_met(lowest) and is_met(highest) else ("uncertain", "range")

    available_gy = [math.nan, math.nan]
    if restricts_dose and limit.value is not None:
        for index, each in enumerate([dose] if has_gap or not is_reliable else [dose, (dose.bounds or (dose,))[-1]]):
            if dvh := each.functional if metric.functional else each.dvh:
                available_gy[index] = _compute_available_gy(metric, limit.value / scale, dvh)
    location_mm = dose.max_location_mm if restricts_dose else dose.min_location_mm
    return ConstraintResult(
        dose.name,
        metric.name.removesuffix("[cc]"),
        operator,
        limit.value,
        limit.unit,
        quantity,
        status,
        cause,
        value,
        lowest,
        highest,
        available_gy[0],
        available_gy[1],
        dose.alpha_beta_gy,
        location_mm if status in ("fail", "uncertain") else None,
    )


def _compute_available_gy(metric: Metric, limit: float, dvh: DVH) -> float:
    """The shift of `dvh` along its dose axis at which `metric` reaches `limit`, which is in the metric's unit."""
    if metric.unit == "Gy":
        return limit - metric.evaluate(dvh)
    percent = 100 * limit / (dvh.volume_ml or math.nan) if metric.in_ml else limit
    percent = 100 - percent if metric.kind == "CV" else percent
    return metric.number - dvh.get_dose_at_percent(percent) if percent >= 0 else math.nan


def assess_constraints(results: Sequence[ConstraintResult]) -> Iterator[Finding]:
    """A warning for each constraint that does not pass. The absent structures share one."""
    for each in results:
        values = {"structure": each.structure, "metric": each.metric, "unit": each.unit_label, "cause": each.cause}
        values |= {"limit": each.limit_label}
        if each.status == "fail":
            template = "{structure} fails {metric} {limit} {unit} with {value:.4g}, near {location}."
            yield create_warning("constraint_failed", template, each.location_mm, value=each.value, **values)
        elif each.cause and each.cause != "structure":
            template = f"{{structure}} may fail {{metric}} {{limit}} {{unit}}: {_CAUSES[each.cause]}."
            yield create_warning("constraint_uncertain", template, each.location_mm, **values)
    if absent := tuple(dict.fromkeys(each.structure for each in results if each.cause == "structure")):
        template = "No structure matches the constraints on {structures}; map other spellings with names (--names)."
        yield create_warning("constraint_structure_absent", template, structures=absent, options=["names"])


def build_constraint_table(results: Sequence[ConstraintResult], new_fraction_count: int | None) -> Table:
    """One row for each constraint. `new_fraction_count` adds the available dose as a physical dose."""
    has_range = any(each.lowest < each.highest for each in results)
    fields = [*create_fields("structure", "metric", "limit", "unit"), *create_fields("value", decimals=2)]
    fields += [*create_fields("lowest", "highest", decimals=2), *create_fields("status")]
    fields += [Field("available_gy", "Available", "Gy", 2)]
    fields += [Field("min_available_gy", "Available, worst case", "Gy", 2)] * has_range
    if new_fraction_count:
        fields.append(Field("available_physical_gy", f"Physical, in {new_fraction_count} fractions", "Gy", 2))
    fields += [*create_fields("quantity"), *_LOCATION_FIELDS, *create_fields("reason")]
    rows: list[list[Cell]] = []
    for each in results:
        available = [each.available_gy, *[each.min_available_gy] * has_range]
        available += [each.compute_available_physical_gy(new_fraction_count)] if new_fraction_count else []
        rows.append(
            [
                *(each.structure, each.metric, each.limit_label, each.unit_label),
                *("" if math.isnan(value) else value for value in (each.value, each.lowest, each.highest)),
                each.status,
                *("" if math.isnan(gray) else gray for gray in available),
                each.quantity,
                *(each.location_mm or ("", "", "")),
                _CAUSES[each.cause] if each.cause else "",
            ]
        )
    return Table.from_fields(fields, rows)
