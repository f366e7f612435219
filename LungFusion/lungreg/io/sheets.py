"""Delimited text: tolerant parsing of spreadsheet exports, and CSV output."""

import csv
import io
import math
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from lungreg.core.errors import InputError
from lungreg.core.table import NOT_MEASURED, Cell, Table

from .paths import PathLike, require_existing

type NumberedRow = tuple[int, list[str]]  # the line's number, and its cells

# A spreadsheet's error value in any language, such as #N/A, #NV, #DIV/0!, #NAME? or #¡VALOR!,
# or the ##### of a narrow column.
ERROR_VALUE = r"#(?:[^\sa-z#,;|\"]+[!?]|[^\W\da-z]\.?/[^\W\da-z]\.?|NV|YOK|HIÁNYZIK|NENÍ_K_DISPOZICI|#{2,})"
SEPARATORS = ("\t", ";", "|", ",")

_MAX_TEXT_BYTES = 20_000_000
_NUMBER = re.compile(r"[+-]?(\d+(\.\d*|,\d+)?|[.,]\d+)([eE][+-]?\d+)?")


def read_text(path: PathLike) -> str:
    """Read a UTF-8 file of limited size; raise `InputError` for any other."""
    file = require_existing(path)
    if file.is_dir():
        raise InputError(f"{path} is a directory; give a file.")
    if file.stat().st_size > _MAX_TEXT_BYTES:
        raise InputError(f"{path} is above {_MAX_TEXT_BYTES // 10**6} MB, too large for a list.")
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text; save it as 'CSV UTF-8'.") from error
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error


def _parse_rows(text: str, separator: str | None) -> Iterator[NumberedRow]:
    lines = io.StringIO(text)
    if separator is None:
        yield from ((line, cells) for line, cells in enumerate(map(str.split, lines), 1) if cells)
        return
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    for row in reader:
        if any(cells := [cell.strip() for cell in row]):
            yield reader.line_num, cells


def split_rows(text: str, separator: str | None) -> list[NumberedRow]:
    """The rows that hold anything, with their cells trimmed. No separator means white space.

    There are none if the text cannot be split so.
    """
    try:
        return list(_parse_rows(text, separator))
    except csv.Error:
        return []


def iter_rows(text: str, separator: str | None, path: PathLike) -> Iterator[NumberedRow]:
    """`split_rows` for a file whose separator is known, so that no row may be lost."""
    # A sentinel line detects an unclosed quotation mark, which would consume all later rows.
    last = None
    try:
        for row in _parse_rows(text + "\nend", separator):
            if last:
                yield last
            last = row
    except csv.Error:
        last = None
    if not last or last[1] != ["end"]:
        raise InputError(f"{path} has a quotation mark that is never closed; close or remove it.")


def normalize_heading(text: str) -> str:
    """A heading without case, accents or punctuation: its words joined by underscores."""
    letters = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    return "_".join(re.findall(r"[a-z0-9]+", letters.lower()))


def parse_numeric_cell(cell: str) -> float | None:
    """A number with a decimal point or comma, perhaps with marks between its thousands."""
    if not _NUMBER.fullmatch(cell):
        cell = re.sub(r"(?<=\d)[\s'\u2019](?=\d{3}\b)", "", cell.replace("\u2212", "-"))
        if re.fullmatch(r"[+-]?\d{1,3}(,\d{3})+\.\d*", cell):
            cell = cell.replace(",", "")
        elif re.fullmatch(r"[+-]?\d{1,3}(\.\d{3})+,\d+", cell):
            cell = cell.replace(".", "")
        if not _NUMBER.fullmatch(cell):
            return None
    return float(cell.replace(",", "."))


def _format_csv_cell(cell: Cell) -> Cell:
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return NOT_MEASURED
    if isinstance(cell, str):  # a spreadsheet would run these as formulas
        return "'" + cell if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
    return float(f"{cell:.9g}") if isinstance(cell, float) else cell


def write_table(table: Table, path: Path) -> None:
    """Write `table` as CSV, with nine significant digits and with formula prefixes escaped."""
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([_format_csv_cell(c) for c in row] for row in (table.columns, *table.rows))


def read_sheet(source: PathLike | Table) -> tuple[list[NumberedRow], str]:
    """The rows of a CSV file or of a `Table`, with its header among them, and its name for messages.

    The separator is the one with which most rows agree on a cell count above 1. A tie goes to the
    earlier of `SEPARATORS`, since a comma may be a decimal mark.
    """
    if isinstance(source, Table):
        cells = [["" if c is None else str(c).strip() for c in row] for row in (source.columns, *source.rows)]
        return [(line, row) for line, row in enumerate(cells, 1) if any(row)], "the table"
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"A {type(source).__name__} is not a table; give the path of a CSV file, or a lungreg.Table.")
    text = read_text(source)

    def count_agreeing_rows(separator: str) -> int:
        widths = Counter(len(row) for _, row in split_rows(text, separator) if len(row) > 1)
        return max(widths.values(), default=0)

    return list(iter_rows(text, max(SEPARATORS, key=count_agreeing_rows), source)), os.fspath(source)
