"""Reads a table of dose constraints: finds its header, and gives each row's cells their meaning."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from lungreg.core.errors import InputError
from lungreg.core.table import Table
from lungreg.core.validation import parse_number
from lungreg.io.paths import PathLike
from lungreg.io.sheets import NumberedRow, normalize_heading, parse_numeric_cell, read_sheet

from .constraint_syntax import (
    Limit,
    Statement,
    contains_limit,
    is_metric,
    merge_statements,
    parse_limit,
    parse_statement,
)
from .recovery import parse_recovery_factors

_MAX_ROW_COUNT = 2000
_FRACTION_COUNT = re.compile(r"(?:^|_)(\d+)_?(?:fractions?|fx|fr|fraktionen)(?:_|$)")
_BOUND_HEADING = re.compile(r"(?i)(?:(?P<minimum>min)|max)(?:imum)?\.?(?P<dose>\s*dos(?:e|is))?\s*(?:$|[(\[])")
_CRITICAL_VOLUME_HEADING = re.compile(r"(critical|spared)_vol(ume)?(_(cc|ml|cm3))?")
# Of columns that hold doses but no limits.
_RESULT_HEADING = re.compile(
    r"(.*_)?(achieved|actual|previous|prior|delivered|received|remaining|result|prescri(bed|ption))(_.*)?"
    r"|plan(ned)?_(value|dose)(_.*)?|dose_(per_)?(fraction|fx)(_.*)?"
)
_PER_FRACTION = re.compile(r"(?i)(/|\bper)\s*(fx|fr|fraction)\b")
_HEADINGS = {  # patterns of normalized headings; the first match wins
    "notes": r"(notes?|comments?|remarks?|sources?|references?|end_?points?|priority|toxicity|aliases)(_.*)?|.*_code",
    "alpha_beta": r"(alpha_?beta|a_b|ab)(_ratio)?(_gy)?",
    "recovery": r"(.*_)?(recovery|discount|erholung)(_.*)?",
    "fractions": r"(n_|no_|number_of_|no_of_)?(fractions|fx|fraktionen)",
    "structure": r"(structures?|organs?|oars?|rois?|name|contour|tissue|struktur|risikoorgan|organe)(_.*)?"
    r"|.*_(structures?|organs?|tissue)",
    "operator": r"operator|op|comparison|comparator|relation|sign|direction|condition",
    "unit": r"(limit_)?(units?|einheit|unite)",
    "quantity": r"(dose_)?quantity|dose_type|basis",
    "metric": r"(dvh_|dose_)?(metrics?|parameter|statistic|measure|index|metrik|type)(_.*)?|dvh_objective",
    "limit": r"(.*_)?(limits?|tolerance|threshold|value|evaluator|optimal|mandatory|grenzwert|limite|dose|dosis"
    r"|eqd2|bed|c?gy|max|maximum)(_.*)?|(.*_)?\d+_?(fractions?|fx|fr|fraktionen)(_.*)?",
    "expression": r"(.*_)?(constraints?|objectives?|goals?|criteri(on|a)|volume|vorgabe|contrainte)(_.*)?",
}


@dataclass(frozen=True)
class Constraint:
    """One limit of a table. `line` counts from 1."""

    line: int
    structure: str
    limit: Limit
    recovery: tuple[float, ...] = ()  # as `parse_recovery_factors` gives them
    fraction_count: int | None = None  # of the schedule for which the limit holds


@dataclass(frozen=True)
class ConstraintTable:
    """The constraints of `source_name`, and the headings of the columns that were not understood."""

    source_name: str
    constraints: tuple[Constraint, ...]
    ignored_headings: tuple[str, ...] = ()

    def create_error(self, line: int, cause: object) -> InputError:
        """An error about the row at `line`."""
        return InputError(f"Line {line} of {self.source_name}: {cause}", options=["constraints"])


def read_constraints(source: PathLike | Table) -> ConstraintTable:
    """Read a CSV file or a `Table` with a structure, a metric and a limit in each row."""
    rows, source_name = read_sheet(source)
    table = ConstraintTable(source_name, ())
    if len(rows) > _MAX_ROW_COUNT:
        raise InputError(f"There are {len(rows)} rows in {source_name}; give at most {_MAX_ROW_COUNT} constraints.")
    titles, headings, kinds, rows = _split_at_header(rows, source_name)
    constraints: list[Constraint] = []
    structure, title, fraction_count = "", _parse_title(" ".join(titles)), ""
    for line, cells in rows:
        if cells == headings or cells[0].startswith("#"):
            continue
        if not any(re.search(r"\d", cell) for cell in cells) and (section_kinds := _classify_columns(cells)):
            headings, kinds = cells, section_kinds  # as for the parallel organs below the serial ones
            continue
        filled = [cell for cell in cells if cell]
        if len(filled) == 1 and cells[0] and not contains_limit(cells[0]):  # a section title, or a merged cell
            structure, title = cells[0], merge_statements(_parse_title(cells[0]), title)
            fraction_count = _find_fraction_count(cells[0]) or fraction_count
            continue
        try:
            if surplus := [cell for cell in cells[len(kinds) :] if cell]:
                raise InputError(f"{surplus[0]!r} stands under no heading; put quotes around a decimal comma.")
            cells = cells + [""] * (len(kinds) - len(cells))
            structure = cells[kinds.index("structure")] or structure
            columns = [*zip(kinds, headings, cells, strict=False), ("fractions", "", fraction_count)]
            constraints += _parse_row(line, structure, columns, title)
        except InputError as error:
            raise table.create_error(line, error) from error
    if all(each.limit.value is None for each in constraints):
        raise InputError(f"There are no limits in {source_name}; give it the columns structure, metric and limit.")
    # A footnote applies to the rows above it, unless a title has already stated their quantity.
    if title.quantity and not any(each.limit.quantity for each in constraints):
        facts = {"quantity": title.quantity}
        constraints = [replace(each, limit=replace(each.limit, **facts)) for each in constraints]  # type: ignore[arg-type]
    ignored = tuple(heading for heading, kind in zip(headings, kinds, strict=True) if heading and not kind)
    return ConstraintTable(source_name, tuple(constraints), ignored)


def _find_fraction_count(text: str) -> str:
    """The number in a heading such as "5 fractions"; otherwise empty."""
    return match[1] if (match := _FRACTION_COUNT.search(normalize_heading(text))) else ""


def _parse_title(text: str) -> Statement:
    """A title may name a prescription, as in "60 Gy in 30", so only cGy counts as a unit."""
    statement = parse_statement(re.sub(r"(?i)tumou?r bed|(?-i:\b[Bb]ed\b)", "", text))
    return replace(statement, units=statement.units & {"cgy"} if not re.search(r"(?i)\d\s*cgy", text) else frozenset())


def _classify_heading(cell: str) -> str:
    heading = normalize_heading(cell.replace("α", "alpha").replace("β", "beta"))
    if cell.startswith("#"):
        return "notes"
    kind = next((kind for kind, pattern in _HEADINGS.items() if re.fullmatch(pattern, heading)), "")
    is_result = kind == "limit" and _RESULT_HEADING.fullmatch(heading) and not re.search("limit|toler", heading)
    return "" if is_result else kind


def _classify_columns(headings: list[str]) -> list[str]:
    """The kind of each column; none if `headings` are no header. A "metric_limit" has its metric as its heading."""
    kinds = list(map(_classify_heading, headings))
    if "structure" not in kinds or any(parse_numeric_cell(heading) is not None for heading in headings):
        return []
    if "metric" not in kinds and "expression" in kinds:
        kinds[kinds.index("expression")] = "metric"
    # "Max dose" is the metric Dmax beside another column of limits, and otherwise the limit of the row's metric.
    has_other_limits = any(
        (kind == "limit" or is_metric(heading)) and not _BOUND_HEADING.match(heading)
        for kind, heading in zip(kinds, headings, strict=True)
    )
    for index, heading in enumerate(headings):
        if is_metric(heading):
            bound = _BOUND_HEADING.match(heading)
            is_bound = "metric" in kinds and bound and not (bound["dose"] and has_other_limits)
            kinds[index] = "limit" if is_bound else "metric_limit"
    if "metric" not in kinds and "limit" in kinds:
        kinds[kinds.index("limit")] = "metric"
    elif "metric" in kinds and "limit" not in kinds:
        # The limits are under a heading such as "Constraint" or "Max dose", or stand in the metric's cell.
        for kind in ("expression", "metric_limit"):
            if kinds.count(kind) == 1 and "limit" not in kinds:
                kinds[kinds.index(kind)] = "limit"
    return ["" if kind == "expression" else kind for kind in kinds] if {"metric", "metric_limit"} & set(kinds) else []


def _merge_subheadings(headings: list[str], kinds: list[str], subheadings: list[str]) -> tuple[list[str], list[str]]:
    """The headings and kinds with a second header row, of units or of the columns below a merged heading of limits."""
    merged: list[tuple[str, str]] = []
    previous = "", ""
    for heading, kind, subheading in itertools.zip_longest(headings, kinds, subheadings, fillvalue=""):
        is_continued = not heading and previous[1] == "limit" == _classify_heading(subheading)
        previous = previous if is_continued else (heading, kind)
        merged.append((f"{previous[0]} {subheading}".strip(" -"), previous[1]))
    return [heading for heading, _ in merged], [kind for _, kind in merged]


def _split_at_header(
    rows: list[NumberedRow], source_name: str
) -> tuple[list[str], list[str], list[str], list[NumberedRow]]:
    """The cells above the header, its headings, the kind of each column, and the rows below it."""
    for index, (_, cells) in enumerate(rows):
        if kinds := _classify_columns(cells):
            titles, body = [cell for _, row in rows[:index] for cell in row], rows[index + 1 :]
            if body and not body[0][1][0] and not any(re.search(r"(?<![A-Za-z])\d", cell) for cell in body[0][1]):
                cells, kinds = _merge_subheadings(cells, kinds, body.pop(0)[1])
            return titles, cells, kinds, body
    if not any(re.match(r"(?i)f?(d|v|cv|dc) ?[\d.]|d?(max|mean|min)", row[1]) for _, row in rows if len(row) > 1):
        raise InputError(f"There is no header in {source_name}; begin it with the row structure,metric,limit.")
    return [], ["", "", ""], ["structure", "metric", "limit"], rows


def _parse_row(
    line: int, structure: str, columns: Sequence[tuple[str, str, str]], title: Statement
) -> Iterator[Constraint]:
    """One constraint for each filled limit column. `columns` has each cell's kind, heading and text."""

    def get_cell(kind: str) -> str:
        return next((cell for each, _, cell in columns if each == kind and cell), "")

    bound_cells = [cell for kind, heading, cell in columns if kind == "limit" and is_metric(heading)]
    if not structure or not (get_cell("metric") or get_cell("metric_limit") or any(bound_cells)):
        raise InputError("The row lacks its structure or its metric; fill that in, and check its separators.")
    recovery_columns = [(heading, cell) for kind, heading, cell in columns if kind == "recovery"]
    recovery: tuple[float, ...] = ()
    if any(cell for _, cell in recovery_columns):
        is_percent = "%" in recovery_columns[0][0]
        recovery = parse_recovery_factors("/".join(c or "0" for _, c in recovery_columns), is_percent=is_percent)
    metric_heading = next((heading for kind, heading, _ in columns if kind == "metric"), "")
    title = merge_statements(replace(parse_statement(metric_heading), units=frozenset()), title)
    row_metric = get_cell("metric")
    if _CRITICAL_VOLUME_HEADING.fullmatch(normalize_heading(metric_heading)):
        row_metric = re.sub(r"(?i)^[>≥]?\s*([\d.,]+)\s*(cc|ml|cm[3³])?$", r"DC\1cc", row_metric)
    limits = [(row_metric or heading, heading, cell) for kind, heading, cell in columns if kind == "limit" and cell]
    if not limits and row_metric:
        limits.append((row_metric, metric_heading, ""))
    limits += [(heading, "", cell) for kind, heading, cell in columns if kind == "metric_limit" and cell]
    for metric, heading, cell in limits:
        if _PER_FRACTION.search(heading):
            raise InputError(f"The limits under {heading!r} are for one fraction; give those of the whole course.")
        limit_text = f"{get_cell('operator')} {cell} {get_cell('unit')} {get_cell('quantity')}".strip()
        limit = parse_limit(metric, limit_text, merge_statements(parse_statement(heading), title))
        if (bound := _BOUND_HEADING.match(heading)) and not limit.operator:
            limit = replace(limit, operator=">=" if bound["minimum"] else "<=")
        if text := re.sub(r"(?i)\s*gy$", "", get_cell("alpha_beta")):
            limit = replace(limit, alpha_beta_gy=parse_numeric_cell(text) or parse_number(text, "Alpha/beta", 0.1, 100))
        count = _find_fraction_count(heading) or get_cell("fractions")
        fraction_count = int(parse_number(count, "The number of fractions", 1, 100)) if count else None
        if fraction_count and not limit.quantity:
            limit = replace(limit, quantity="physical")
        yield Constraint(line, structure, limit, recovery, fraction_count)
