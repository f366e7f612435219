"""A cohort's list of cases: one row a case, and one column for each option of its task."""

import difflib
import glob
import os
import re
import unicodedata
import zlib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lungreg.core.errors import InputError
from lungreg.io.paths import PathLike, get_natural_sort_key, split_selector
from lungreg.io.sheets import NumberedRow, iter_rows, normalize_heading, parse_numeric_cell, read_text, split_rows
from lungreg.tasks.declaration import Option, Task

_RESERVED_HEADINGS = {
    **dict.fromkeys(("case", "case_id", "name", "id"), "case"),
    **dict.fromkeys(("task", "command"), "task"),
    **dict.fromkeys(("note", "notes", "comment", "comments", "remarks"), "notes"),
}
_MAX_HEADER_LINE = 200
_COMMENT = re.compile(r"(?m)^ *#(?!\d).*")  # but #12 may name a case
_WINDOWS_DEVICE_NAME = re.compile(r"(?i)CON|PRN|AUX|NUL|(COM|LPT)\d")
_TRUE_WORDS = ("yes", "y", "true", "1", "x", "on", "wahr", "vrai")
_FALSE_WORDS = ("no", "n", "false", "0", "off", "falsch", "faux")


@dataclass(frozen=True)
class BatchCase:
    """One row of the list. `line` counts from 1, and `task` is empty if the row names none."""

    name: str
    line: int
    task: str
    cells: dict[str, list[str]]  # those that are filled, by heading; a heading may be repeated
    error_message: str = ""  # what is wrong with the row

    @property
    def directory_name(self) -> str:
        """An ASCII name that stays inside the output directory, and differs between names.

        Windows neither reserves nor alters it: it has no dot or space, and is no device name.
        """
        is_safe = re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}", self.name)
        if is_safe and not _WINDOWS_DEVICE_NAME.fullmatch(self.name):
            return self.name
        return f"{normalize_heading(self.name)[:48] or 'case'}-{zlib.crc32(self.name.encode()):08x}"


def read_cases(path: PathLike, options: Collection[str]) -> tuple[list[str], list[BatchCase]]:
    """Read the CSV file `path`. Returns the headings that are among `options`, and the cases."""
    known = _RESERVED_HEADINGS | {option: option for option in options}
    (_, titles), *rows = _read_rows_from_header(path, known)
    headings = [_resolve_heading(title, known, path) for title in titles]
    for heading in ("case", "task"):
        if headings.count(heading) > 1:
            raise InputError(f"{path} has two columns for the {heading}; remove one.")
    rows = [row for row in rows if _is_case(row[1], titles)]
    cases = [_parse_case(number, row, headings) for number, row in enumerate(rows, 1)]
    if not cases:
        raise InputError(f"{path} holds no cases; add one row a case under the headings.")
    by_directory: dict[str, BatchCase] = {}
    for case in cases:
        if (other := by_directory.setdefault(case.directory_name.lower(), case)) is not case:
            conflict = (
                f"both named {case.name!r}"
                if other.name == case.name
                else f"named {other.name!r} and {case.name!r}, which give one directory where letter case is ignored"
            )
            raise InputError(
                f"Lines {other.line} and {case.line} of {path} are {conflict}; give each case a unique name."
            )
    return [heading for heading in headings if heading in options], cases


def _read_rows_from_header(path: PathLike, known: Collection[str]) -> list[NumberedRow]:
    """The header is the line that, with some separator, has the most known headings. Earlier lines are skipped."""
    text = read_text(path)
    best, best_score = None, (False, 0)
    for separator in ",;\t|":
        for line, title in enumerate(text.split("\n", _MAX_HEADER_LINE)[:_MAX_HEADER_LINE], 1):
            for _, cells in split_rows(title, separator):
                count = sum(normalize_heading(c) in known for c in cells if not c.startswith("#"))
                # A row that begins with # is taken only where no other names two columns.
                score = count > 1 and not cells[0].startswith("#"), count
                if score > best_score:
                    best, best_score = (line, separator), score
    if best is None:
        raise InputError(f"{path} has no headings; begin it with a row such as case,fixed,moving.")
    line, separator = best
    titles, _, rest = text.split("\n", line - 1)[-1].partition("\n")
    table = "\n" * (line - 1) + titles + "\n" + _COMMENT.sub("", rest)
    return list(iter_rows(table, separator, path))


def _resolve_heading(title: str, known: dict[str, str], path: PathLike) -> str:
    """An unknown heading is refused, since a misspelt option would silently not apply."""
    name = normalize_heading(title)
    if not title or title.startswith("#"):
        return "notes" if title else ""
    if name in known:
        return known[name]
    close = difflib.get_close_matches(name, known, 1, 0.75)
    remedy = f"rename it to {close[0]}" if close else "name it after an argument of the task"
    raise InputError(f"{path} has an unknown column {title!r}; {remedy}, or put # before it to have it ignored.")


def _is_case(cells: list[str], titles: list[str]) -> bool:
    is_comment = cells[0].startswith("#") and not any(cells[1:])
    return not is_comment and cells != titles


def _parse_case(number: int, row: NumberedRow, headings: list[str]) -> BatchCase:
    line, values = row
    cells: dict[str, list[str]] = {}
    for index, value in enumerate(values):
        heading = headings[index] if index < len(headings) else ""
        is_row_number = index == 0 and not heading and value.isdigit()
        if value and heading != "notes" and not is_row_number:
            cells.setdefault(heading, []).append(value)
    (name,), (task,) = cells.pop("case", [f"case_{number}"]), cells.pop("task", [""])
    unheaded_cells = cells.pop("", None)
    error_message = (
        f"{unheaded_cells[0]!r} stands under no heading; check the row's separators." if unheaded_cells else ""
    )
    return BatchCase(unicodedata.normalize("NFC", name), line, normalize_heading(task), cells, error_message)


def _resolve_path(text: str, directory: Path) -> Path:
    """A path in a list that lies in `directory`. Windows slashes and either form of an accent work."""
    slashed = text.replace("\\", "/").replace("\N{NO-BREAK SPACE}", " ")
    spellings = text, unicodedata.normalize("NFC", slashed), unicodedata.normalize("NFD", slashed)
    paths = [directory / os.path.expanduser(spelling) for spelling in spellings]
    return next((path for path in paths if os.path.exists(split_selector(path)[0])), paths[0])


def _path_exists(text: str, directory: Path) -> bool:
    return os.path.exists(split_selector(_resolve_path(text, directory))[0])


def _expand_paths(text: str, directory: Path) -> list[Path]:
    """`_resolve_path`, where * and ? stand for any letters. Matches come in natural order."""
    path = _resolve_path(text, directory)
    if _path_exists(text, directory) or not re.search(r"[*?]", text):
        return [path]
    pattern = os.path.expanduser(text.replace("\\", "/")).replace("[", "[[]")
    matches = sorted(glob.glob(pattern, root_dir=directory), key=get_natural_sort_key)
    if not matches:
        raise InputError(f"No file matches {path}; check the pattern.")
    return [directory / match for match in matches]


def matches_columns(task: Task, headings: Collection[str]) -> bool:
    """Whether `headings` are options of `task`, and include its required ones."""
    return not _list_missing_options(task, headings) and set(headings) <= set(task.options)


def _list_missing_options(task: Task, headings: Collection[str]) -> list[str]:
    return [name for name, option in task.options.items() if option.required and name not in headings]


def parse_row_values(task: Task, cells: dict[str, list[str]], directory: Path) -> dict[str, Any]:
    """The values for `Task.build_arguments`, from a row's cells by heading. Paths are relative to `directory`."""
    for heading in cells:
        if heading not in task.options:
            raise InputError(f"{task.name} takes no {heading}; leave that cell empty.")
    if missing := _list_missing_options(task, cells):
        raise InputError(f"{task.name} needs {' and '.join(missing)}; fill that in.")
    return {name: _parse_cells(task.options[name], texts, directory) for name, texts in cells.items()}


def _parse_cells(option: Option, cells: list[str], directory: Path) -> Any:
    spec = option.spec
    if spec.nargs in (0, 1):
        if len(cells) > 1:
            raise InputError(f"{option.name} is given twice; keep one.")
        return _parse_value(option, cells[0], directory) if spec.nargs else _parse_boolean(option.name, cells[0])
    parts = [part.strip() for cell in cells for part in re.split(r"[|\n]", cell)]
    # A semicolon separates values too, unless it is in the name of an existing path.
    pieces = ([p] if option.is_path and _path_exists(p, directory) else p.split(";") for p in parts)
    parts = [piece.strip() for each in pieces for piece in each if piece.strip()]
    if spec.is_repeatable:
        return [_parse_values(option, [part], directory) for part in parts]
    return _parse_values(option, parts, directory)


def _parse_values(option: Option, parts: list[str], directory: Path) -> list[Any]:
    if option.is_path:
        values = [path for part in parts for path in _expand_paths(part, directory)]
    else:
        words = [word.rstrip(",") for word in parts[0].split()] if len(parts) == 1 else parts
        values = [_parse_value(option, word, directory) for word in words]
    count = option.spec.nargs
    if not values or count not in ("+", len(values)):
        raise InputError(
            f"{option.name} takes {'one or more' if count == '+' else count} values, "
            f"not {len(values)}; put | between them."
        )
    return values


def _parse_boolean(column: str, text: str) -> bool:
    if text.lower() not in (*_TRUE_WORDS, *_FALSE_WORDS):
        raise InputError(f"{column} is {text!r}; write yes or no.")
    return text.lower() in _TRUE_WORDS


def _parse_value(option: Option, text: str, directory: Path) -> Any:
    if option.is_path:
        return _resolve_path(text, directory)
    if option.spec.value_type in (int, float):
        return _parse_number(option.name, text, is_integer=option.spec.value_type is int)
    choices = {normalize_heading(choice): choice for choice in option.choices}
    if choices and normalize_heading(text) not in choices:
        raise InputError(f"{option.name} is {text!r}; choose among {', '.join(option.choices)}.")
    return choices.get(normalize_heading(text), text)


def _parse_number(column: str, text: str, *, is_integer: bool) -> float:
    value = parse_numeric_cell(text)
    if re.fullmatch(rf"[+-]?[1-9]\d{{0,2}}[{',.' if is_integer else ','}]\d{{3}}", text):
        raise InputError(
            f"{column} is {text!r}, where the mark may stand for decimals or for thousands; "
            "write it without one, or with another number of decimals."
        )
    if value is None or (is_integer and not value.is_integer()):
        raise InputError(f"{column} is {text!r}; give a {'whole ' * is_integer}number.")
    return int(value) if is_integer else value
