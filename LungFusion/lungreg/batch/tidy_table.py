"""The results of all cases as one table, with a row for each case, structure and metric."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

from lungreg.core.table import NOT_MEASURED, Cell, Field, Table, create_fields
from lungreg.dose.structure_names import NameTable, get_name_key
from lungreg.tasks.result import Result

_STRUCTURE_KEYS = "structure", "region", "lobe", "name"  # of a column; the user names only the first kind
_ITEM_KEYS = "phase", "fraction", "scan", "day", "date", "mesh", "limit"  # what tells a structure's rows apart
_METRIC_KEYS = "metric", "statistic"  # of a table that has one metric in each row
_SUMMARY = "summary"


class Record(NamedTuple):
    """One number of a result. `structure` is empty for one of the whole case. case.json stores it as a list."""

    table: str
    structure: str
    metric: str
    unit: str
    value: float | None
    lowest: float | None = None
    highest: float | None = None
    status: str = ""


def _as_number(cell: Cell) -> float | None:
    return None if cell is None or isinstance(cell, str) or math.isnan(cell) else cell


def _iter_table_records(name: str, table: Table) -> Iterator[Record]:
    fields = {each.key: each for each in table.fields}
    for row in table.rows:
        cells = dict(zip((each.key for each in table.fields), row, strict=True))
        structure = str(next(cells[key] for key in _STRUCTURE_KEYS if key in cells))
        items = [f"{fields[key].name.lower()} {cells[key]}" for key in _ITEM_KEYS if cells.get(key, "") != ""]
        metric = next((str(cells[key]) for key in _METRIC_KEYS if key in cells), None)
        unit = str(cells.get("unit") or "")
        if metric and not unit and (match := re.fullmatch(r"(.+) \((.+)\)", metric)):  # a `Field.label`
            metric, unit = match.groups()
        skipped_keys: tuple[str, ...] = _ITEM_KEYS
        if metric and "value" in cells:
            skipped_keys += "value", "lowest", "highest"
            value, lowest, highest = (_as_number(cells.get(key)) for key in ("value", "lowest", "highest"))
            status = str(cells.get("status") or "")
            yield Record(name, structure, ", ".join([metric, *items]), unit, value, lowest, highest, status)
        for each in table.fields:
            if each.key not in skipped_keys and not isinstance(cells[each.key], str):
                label = ", ".join(filter(None, [metric, each.name, *items]))
                yield Record(name, structure, label, each.unit or unit, _as_number(cells[each.key]))


def extract_records(result: Result) -> tuple[list[Record], set[str]]:
    """The numbers in the result's summary and in its tables by structure.

    Also returns the labels of the summary's rows that name one of the user's structures.
    """
    records: dict[tuple[str, str], Record] = {}
    user_names: set[str] = set()
    for name, table in result.outputs.items():
        if not isinstance(table, Table) or not any(each.key in _STRUCTURE_KEYS for each in table.fields):
            continue
        if any(each.key == "structure" for each in table.fields):
            user_names.update(map(str, table.column("structure")))
        for record in _iter_table_records(name, table):
            _add_record(records, record)
    summary, structure_labels = result.summary(), set()
    values = {(each.structure, each.value) for each in records.values()}
    value_index = next((i for i, each in enumerate(summary.fields) if each.key == "value"), None)
    for row, row_field in zip_longest(summary.rows, summary.row_fields):
        row_field = row_field or Field("", str(row[0]))
        structure, metric = _split_structure(row_field.name, user_names)
        structure_labels |= {str(row[0])} if structure else set()
        for index in range(1, len(row)) if value_index is None else [value_index]:
            value = _as_number(row[index])
            if not isinstance(row[index], str) and not (structure and (structure, value) in values):
                label = metric if value_index else f"{metric}: {summary.fields[index].name}"
                _add_record(records, Record(_SUMMARY, structure, label, row_field.unit, value))
    return list(records.values()), structure_labels


def _add_record(records: dict[tuple[str, str], Record], record: Record) -> None:
    """A metric that an earlier table gave with the same value counts once, and gains this one's range."""
    key = record.structure, Field("", record.metric, record.unit).label
    if (earlier := records.get(key)) is None:
        records[key] = record
    elif earlier.value != record.value:
        records[key[0], f"{len(records)}"] = record
    elif record.lowest is not None:
        records[key] = earlier._replace(lowest=record.lowest, highest=record.highest)


def _split_structure(label: str, names: Iterable[str]) -> tuple[str, str]:
    """The longest of `names` with which `label` begins or ends, or "", and the rest of `label`."""
    for name in sorted(names, key=len, reverse=True):
        if label == name:
            return name, label
        for separator in (": ", ", ", " "):
            if label.startswith(name + separator) or label.endswith(separator + name):
                rest = label.removeprefix(name + separator)
                return name, rest if rest != label else label.removesuffix(separator + name)
    return "", label


def build_tidy_table(cases: Iterable[tuple[str, str, Cell, Sequence[Record]]], names: NameTable) -> Table:
    """From each case's name, task, verdict and records. Structures get their standard names.

    If two structures of one case would share one, each keeps its own, so that no row is ambiguous.
    """
    spellings: dict[str, str] = {}
    rows: list[tuple[Cell, ...]] = []
    for case, task, verdict, records in cases:
        standard = {name: names.get_standard_name(name) for name in dict.fromkeys(r.structure for r in records)}
        counts = Counter(map(get_name_key, standard.values()))
        for name, each in standard.items():
            key = get_name_key(each)
            standard[name] = name if counts[key] > 1 else spellings.setdefault(key, each)
        for record in records:
            numbers = ("" if number is None else number for number in (record.value, record.lowest, record.highest))
            status = record.status or (NOT_MEASURED if record.value is None else "")
            cells = record.metric, record.unit, *numbers, status, verdict, record.table, record.structure
            rows.append((case, task, standard[record.structure], *cells))
    keys = "case task structure metric unit value lowest highest status verdict table name_in_file"
    return Table.from_fields(create_fields(*keys.split()), rows)
