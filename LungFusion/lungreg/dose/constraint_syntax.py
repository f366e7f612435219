"""Parses one dose constraint, such as "D0.03cc < 45 Gy" or "CV13.5Gy[cc] >= 1000".

The metrics are those of Mayo et al. (Pract Radiat Oncol, 2016) and AAPM TG-263, with the spellings of clinics' tables.
"""

import re
import unicodedata
from dataclasses import dataclass, replace
from typing import Literal

from lungreg.core.dose_metadata import MAX_PLAUSIBLE_GY, Quantity
from lungreg.core.errors import InputError
from lungreg.io.sheets import parse_numeric_cell

from .dvh import Metric

type Operator = Literal["<", "<=", ">", ">="]

_NUMBER = r"\d[\d.,']*|[.,]\d+"
_UNIT = r"cgy|gy|cc|%"
_OPERATOR = re.compile(r"(<=|>=|<|>)")
_REPLACEMENTS = {
    r"≤|≦|⩽|=<|at most|not? more than": "<=",
    r"≥|≧|⩾|=>|at least|not? less than": ">=",
    r"less than|below": "<",
    r"(more|greater) than|above": ">",
    r"cm\^?3|ccm|ml\b": "cc",
    r"gray": "gy",
    rf"d\s*max\s*\(\s*((?:{_NUMBER})\s*cc)\s*\)": r"d\1",
    r"(?<=gy)\s*\(?rbe\)?|(?<=gy)e\b": "",
}
# NFKC would turn a footnote's superscript into a digit of the limit.
_FOOTNOTE_MARK = re.compile(r"(?i)(?:(?<=[\d%)³])|(?<=gy|cc|ml))\s*[⁰¹²³⁴-⁹ᵃᵇᶜᵈᵉ*†‡]+(?!\s*\d)")
_ALPHA_BETA = re.compile(rf"(?:α\s*/\s*β|a\s*/\s*b|alpha\s*/?\s*beta)\s*[=:]?\s*({_NUMBER})(?:\s*gy)?")
_QUANTITY_WORDS: dict[Quantity, str] = {
    "EQD2": r"eqd\s?2(?:[_/](\d+(?:\.\d+)?))?",
    "BED": r"(?:(?<![a-z])|(?<=gy))bed(?![a-fh-z])_?(\d+(?:\.\d+)?)?",
    "physical": r"(?<![a-z])phys(?:ical|ikalisch[a-z]*)(?: dose)?()|(?<=gy)[ _(]*phys\b\)?",
}
_STATISTICS = {
    "max": r"d?max(imum|imal)?(point)?(dose|dosis)?|point(max)?(dose)?",
    "mean": r"d?(mean|average|avg|mittel)(lung|heart)?(dose|dosis)?|m[lh]d",
    "min": r"d?min(imum|imal)?(dose|dosis)?",
    "D50%": r"d?median(dose)?",
}
_METRIC = re.compile(rf"(?P<functional>f?)(?P<kind>dc|cv|d|v)(?P<number>{_NUMBER})(?P<unit>{_UNIT})?")
_SPARED_WORDS = r"(volume)?spared(volume)?(from|at)?|criticalvolume"
_LIMIT = re.compile(rf"(?P<number>{_NUMBER})(?P<unit>{_UNIT})?(?P=unit)?")
_NO_LIMIT = re.compile(r"|-+|–|n/?a|none|alara|report\w*|record\w*")
_TARGET_PERCENT_RANGE = 80, 150  # a target's V95 or Dmax of 107 is usually in percent of the prescription
_MIN_CRITICAL_VOLUME_ML = 200  # SBRT tables give a parallel organ's spared volume, from the kidneys' 200 cc up


@dataclass(frozen=True)
class Statement:
    """What a header or a title says about the limits below it, or a row about its own."""

    units: frozenset[str] = frozenset()  # among "gy", "cgy", "cc" and "%"
    quantity: Quantity | None = None
    alpha_beta_gy: float | None = None


@dataclass(frozen=True)
class Limit:
    """A constraint without its structure, in the units in which it was written."""

    metric_name: str  # as `Metric.from_name` takes it
    operator: Operator | None
    value: float | None  # None if the metric is only to be reported
    unit: str  # "Gy", "cGy", "mL" or "%"
    quantity: Quantity | None
    alpha_beta_gy: float | None
    is_threshold_unit_assumed: bool = False  # as in V20
    is_unit_assumed: bool = False

    def build_metric(self, prescription_gy: float | None, *, is_target: bool) -> Metric:
        """Raise `InputError` if a percentage lacks `prescription_gy`, or a target's dose its unit."""
        metric = Metric.from_name(self.metric_name, prescription_gy)
        low, high = _TARGET_PERCENT_RANGE
        if is_target and self.is_threshold_unit_assumed and low <= metric.number <= high:
            raise InputError(f"V{metric.number:g} of a target may be in Gy or in percent; write its unit.")
        if is_target and self.is_unit_assumed and self.unit == "Gy" and low <= (self.value or 0) <= high:
            raise InputError(f"The limit {self.value:g} of a target may be in Gy or in percent; write its unit.")
        if self.unit == "%" and metric.unit == "Gy" and prescription_gy is None:
            raise InputError(
                f"The limit of {metric.name} is a percentage of the prescribed dose; give the prescription."
            )
        return metric


def _normalize(text: str) -> str:
    text = unicodedata.normalize("NFKC", _FOOTNOTE_MARK.sub("", text)).casefold()
    for pattern, replacement in _REPLACEMENTS.items():
        text = re.sub(pattern, replacement, text)
    return text


def _extract_quantity(text: str) -> tuple[str, list[Quantity], float | None]:
    """The normalized `text` without its quantities and alpha/beta, and those."""
    ratio = match[1].rstrip(".,") if (match := _ALPHA_BETA.search(text)) else ""
    text, quantities = _ALPHA_BETA.sub(" ", text), []
    for quantity, pattern in _QUANTITY_WORDS.items():
        if match := re.search(pattern, text):
            text, ratio = re.sub(pattern, " ", text), ratio or match[1]
            quantities.append(quantity)
    return text, quantities, parse_numeric_cell(ratio or "")


def parse_statement(text: str) -> Statement:
    """The units, quantity and alpha/beta in a heading or a title. One that names two quantities states none."""
    rest, quantities, alpha_beta_gy = _extract_quantity(_normalize(text))
    units = frozenset(re.findall(r"(?<![a-z])(?:cgy|gy|cc)(?![a-z])|%", rest))
    return Statement(units, quantities[0] if len(quantities) == 1 else None, alpha_beta_gy)


def contains_limit(text: str) -> bool:
    """Whether `text` holds a comparison, or a metric with a number after it."""
    return bool(re.search(r"[<>]|\b(d?(max|mean|min)|(d|c?v)[\d.]+[a-z%]*)[\s,;|:=]+\d", _normalize(text)))


def is_metric(text: str) -> bool:
    """Whether `text` is a metric alone, as the heading of a column of its limits is."""
    try:
        return parse_limit(text, "", Statement()).value is None
    except InputError:
        return False


def _parse_number(text: str, unit: str | None, metric_name: str) -> float:
    """A mark before three digits separates thousands in cGy and in a spared volume, which are never so small."""
    marks = ",." if unit in ("cgy", "cc") else ","
    if re.fullmatch(rf"[1-9]\d{{0,2}}[{marks}]\d{{3}}", text):
        if len(text) == len("1,500") and (unit == "cgy" or (unit == "cc" and metric_name.startswith(("CV", "DC")))):
            return float(text[0] + text[2:])
        raise InputError(f"The mark in {text} may stand for decimals or for thousands; write the number without it.")
    if (number := parse_numeric_cell(text)) is None:
        raise InputError(f"{text!r} is not a number; correct it.")
    return number


def _expand_volume(text: str) -> str:
    """A volume alone, as in "<0.35 cc" beside a dose, means the dose to that volume. Other `text` is unchanged."""
    if not (match := re.fullmatch(rf"(?P<operator><?)=?\s*(?P<number>{_NUMBER})\s*(?P<unit>cc|%)", text)):
        return text
    number = match["number"]
    if match["unit"] == "cc" and not match["operator"] and _parse_number(number, "cc", "DC") >= _MIN_CRITICAL_VOLUME_ML:
        raise InputError(f"{text} may be the volume to spare or the hottest one; write DC{number}cc or D{number}cc.")
    return f"d{number}{match['unit']}"


def parse_limit(metric_text: str, limit_text: str, header: Statement) -> Limit:
    """Parse a row's cells. The operator and the limit may stand in either text; `header` gives the defaults."""
    metric_text = _expand_volume(_normalize(metric_text))
    text, quantities, alpha_beta_gy = _extract_quantity(f"{metric_text}\0{_normalize(limit_text)}")
    if len(quantities) > 1:
        raise InputError(f"The limit is called both {' and '.join(quantities)}; keep one.")
    text = re.sub(r"[\s_]|[(\[][\s,;]*[)\]]", "", text)
    metric_part, *operators, limit_part = _OPERATOR.split(text) if _OPERATOR.search(text) else text.split("\0")
    if len(operators) > 1:
        raise InputError("The constraint has several comparisons; write one limit in each row.")
    metric_part, limit_part = metric_part.strip("\0"), re.sub(r"[\0()\[\]]", "", limit_part)
    bracket = re.fullmatch(rf"(.+?)[(\[]({_UNIT})[)\]]", metric_part)
    metric_part, result_unit = bracket.groups() if bracket else (metric_part, None)
    name, is_threshold_unit_assumed = _parse_metric_name(re.sub(r"[()]", "", metric_part))
    is_volume = bool(re.match(r"f?C?V", name))

    value, unit = None, result_unit
    if not _NO_LIMIT.fullmatch(re.sub(rf"(?:{_UNIT})$", "", limit_part)):
        if not (match := _LIMIT.fullmatch(limit_part)):
            raise InputError(f"The limit {limit_text or limit_part!r} is not understood; write it as in < 45 Gy.")
        if len({match["unit"], result_unit} - {None}) > 1:
            raise InputError(f"The metric is in {result_unit} and its limit in {match['unit']}; give one unit.")
        unit = match["unit"] or result_unit or _select_header_unit(header, is_volume)
        value = _parse_number(match["number"], unit, name)
    is_unit_assumed = unit is None and not (quantities or header.quantity)
    unit = _resolve_unit(name, unit, value, is_volume)
    return Limit(
        name + "[cc]" * (unit == "mL"),
        operators[0] if operators else None,  # type: ignore[arg-type]
        value,
        unit,
        quantities[0] if quantities else header.quantity,
        alpha_beta_gy or header.alpha_beta_gy,
        is_threshold_unit_assumed,
        is_unit_assumed,
    )


def _parse_metric_name(text: str) -> tuple[str, bool]:
    """The name for `Metric.from_name`, and whether its dose threshold states no unit."""
    for name, pattern in _STATISTICS.items():
        if match := re.fullmatch(rf"(f?)(?:{pattern})", text):
            return match[1] + (name if name[0] == "D" else f"D{name}"), False
    if not (match := _METRIC.fullmatch(re.sub(_SPARED_WORDS, "cv", text))):
        raise InputError(f"The metric {text!r} is not known; write Dmax, Dmean, D95%, D0.03cc, V20Gy or CV13Gy.")
    kind, unit = match["kind"].upper(), match["unit"]
    number = _parse_number(match["number"], unit, kind)
    is_threshold_unit_assumed = unit is None and "V" in kind
    if is_threshold_unit_assumed:
        unit = "cgy" if number > MAX_PLAUSIBLE_GY else "gy"
    elif unit is None and number < 1:
        raise InputError(f"{kind}{number:g} may be of a volume in cc or in percent; write its unit.")
    name = f"{match['functional']}{kind}{number:g}{(unit or '%').replace('gy', 'Gy')}"
    Metric.from_name(name, 1.0)
    return name, is_threshold_unit_assumed


def _select_header_unit(header: Statement, is_volume: bool) -> str | None:
    """A header's dose unit does not apply to a volume, nor cc to a dose. % alone applies to both."""
    units = header.units & ({"cc", "%"} if is_volume else {"gy", "cgy"})
    if len(units) > 1:
        raise InputError(f"The header allows both {' and '.join(sorted(units))}; write the unit after the limit.")
    return next(iter(units), "%" if header.units == {"%"} else None)


def _resolve_unit(name: str, unit: str | None, value: float | None, is_volume: bool) -> str:
    """Without a unit, a dose is in Gy and a volume in percent, if `value` allows no other."""
    if unit in (("gy", "cgy") if is_volume else ("cc",)):
        raise InputError(f"{name} is a {'volume' if is_volume else 'dose'}, but its limit is in {unit}; correct one.")
    if value is not None and is_volume and unit != "cc" and (value > 100 or (unit is None and 0 < value <= 1)):
        raise InputError(f"The limit {value:g} of {name} is not clearly a percentage; write % or cc after it.")
    if value is not None and not is_volume and unit in (None, "gy") and value > MAX_PLAUSIBLE_GY:
        raise InputError(f"The limit {value:g} of {name} is too high for Gy; write cGy after it, or in the header.")
    return {"gy": "Gy", "cgy": "cGy", "cc": "mL", "%": "%", None: "%" if is_volume else "Gy"}[unit]


def merge_statements(first: Statement, second: Statement) -> Statement:
    """`first`, with what it leaves open taken from `second`."""
    return replace(
        first,
        units=first.units or second.units,
        quantity=first.quantity or second.quantity,
        alpha_beta_gy=first.alpha_beta_gy or second.alpha_beta_gy,
    )
