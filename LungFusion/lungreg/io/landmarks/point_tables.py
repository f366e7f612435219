"""Parses points from delimited text. Only the column headings define their frame and unit."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from lungreg.core.errors import InputError
from lungreg.core.grid import Array
from lungreg.io import sheets
from lungreg.io.paths import PathLike
from lungreg.io.sheets import NumberedRow, parse_numeric_cell

MM_PER_UNIT = {"mm": 1.0, "cm": 10.0, "m": 1000.0, "um": 0.001, "inch": 25.4, "inches": 25.4}
VOXEL_FRAME = "voxels"
_MAX_POINT_COUNT = 1_000_000
_SAMPLE_LINES = 200
_SEPARATORS = (*sheets.SEPARATORS, None)
_AXES = {
    ("l", "p", "s"): "LPS",
    ("r", "a", "s"): "RAS",
    ("left", "posterior", "superior"): "LPS",
    ("right", "anterior", "superior"): "RAS",
    ("x", "y", "z"): "",
    ("i", "j", "k"): VOXEL_FRAME,
}
# Words that put a heading on another axis or in the opposite sense: for LPS, then for RAS.
_CONFLICTING_WORDS = (
    ({"r", "right", "ap", "si"}, {"a", "anterior", "lr", "rl", "si"}, {"inferior", "ap", "lr", "rl"}),
    ({"l", "left"}, {"p", "posterior"}, {"inferior"}),
)
_FRAME_WORDS = {"lps": "LPS", "ras": "RAS"} | dict.fromkeys(
    ("voxel", "voxels", "vox", "pixel", "pixels", "px", "index", "indices", "idx", "ijk"), VOXEL_FRAME
)
_FILLERS = {"coordinatesystem", "coordinate", "coordinates", "system", "frame", "space", "in", "are", "unit", "units"}
_STATISTICS = {"total", "totals", "grand total", "subtotal", "sum", "mean", "average", "median", "sd"}
_FRAME_COLUMNS = {"unit", "units", "frame", "space", "coordinate_system", "coordinatesystem"}
_DEFINED_STATES = {"defined": ("1", "1.0", "true"), "position_status": ("2", "2.0")}  # Slicer's columns
_COMMENT = re.compile(r'(?m)^[ \t]*"?#(?![,;|\t]).*|(?<=\d)(?: +#|\t# ).*')
_CELL_BOUNDARY = re.compile(r'[\s,;|"]+')
_NUMBERED = re.compile(r'"?# ?\d+"?[,;|\t]')  # a label, where labels come first
_REMOVE_PAIR = "remove that point from this file and from its partner"
_MAX_HEADING_LENGTH = 5  # characters, as in x(mm)


@dataclass(frozen=True)
class PointTable:
    """Coordinates (n, 3), with the frame and unit that their file declares."""

    values: Array
    frame: str = ""  # LPS, RAS or VOXELS
    has_unit: bool = False
    has_heading: bool = True
    warning: str = ""  # why LPS millimetres cannot be assumed


@dataclass(frozen=True)
class _Layout:
    separator: str | None
    line: int  # the first that may hold a point
    columns: tuple[int, ...]
    width: int
    heading: tuple[str, ...] = ()
    frame: str = ""
    scales: tuple[float, ...] = ()


def parse_point_table(text: str, path: PathLike, prefix: str = "") -> PointTable:
    """Parse delimited `text` from the file `path`. The axis headings must contain `prefix`, as in inhale_x."""
    _reject_error_values(text, path)
    uncommented = _COMMENT.sub("", text)
    layout = _detect_layout(uncommented, prefix, path)
    if layout is None:
        return PointTable(np.empty((0, 3)))
    preceding_lines = text.split("\n", layout.line - 1)[:-1]
    if not layout.heading:
        layout = _validate_headless_layout(layout, preceding_lines, path)
    elif sheets.normalize_heading(layout.heading[0]) in ("label", "name"):
        uncommented = _COMMENT.sub(lambda match: match[0] if _NUMBERED.match(match[0]) else "", text)
    values = _parse_coordinates(layout, uncommented, path) * (layout.scales or 1.0)
    remarks = preceding_lines[: -1 if layout.heading else None]
    remark = next((line for line in remarks if _is_conflicting_remark(line, layout)), "")
    warning = remark and f"says {remark.strip()[:60]!r} in a title or comment, not in its headings"
    return PointTable(values, layout.frame, bool(layout.scales), bool(layout.heading), warning)


def _reject_error_values(text: str, path: PathLike) -> None:
    """Refuse a row of spreadsheet errors. It parses as a comment, and skipping it would shift the pairing."""
    for comment in _COMMENT.finditer(text):
        first, *cells = filter(None, _CELL_BOUNDARY.split(comment[0]))
        if not re.fullmatch(sheets.ERROR_VALUE, first):
            continue
        value_count = sum(parse_numeric_cell(c) is not None or bool(re.fullmatch(sheets.ERROR_VALUE, c)) for c in cells)
        # Hashes, and capitals with a mark such as #TODO!, also start comments.
        if first.startswith("##"):
            is_row = value_count == len(cells) >= 2
        else:
            is_row = value_count >= 2 or (value_count == len(cells) and first[-1] not in "!?")
        if is_row:
            line = text.count("\n", 0, comment.start()) + 1
            raise InputError(f"Line {line} of {path} has the spreadsheet error {first}; correct it, or {_REMOVE_PAIR}.")


def _split_heading(cell: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[XYZ]\b)", " ", re.sub("[\u00b5\u03bc]", "u", cell))
    spelt = re.sub(r"(?i)(milli|centi|)met(?:er|re)s?", lambda m: m[1][:1] + "m", spaced)
    return sheets.normalize_heading(re.sub(r"[(\[]in[)\]]", " inch", spelt)).split("_")


def _attach_units(text: str, separator: str | None) -> str:
    """In space-separated text, join a unit to its heading, so that "x (mm)" is one cell."""
    return text if separator else re.sub(r" +(?=[(\[])", "", text)


def _detect_layout(text: str, prefix: str, path: PathLike) -> _Layout | None:
    """Return the layout of the separator under which most of the first rows parse as points."""
    ends = [line.end() for line in islice(re.finditer(r"\S.*", text), _SAMPLE_LINES)]
    best, best_score = None, (False, 0, False)
    for separator in _SEPARATORS:
        rows = sheets.split_rows(_attach_units(text[: max(ends, default=0)], separator), separator)
        layout = _find_heading_layout(rows, separator, prefix, path)
        if not (layout and _count_point_rows(layout, rows)) and not prefix:
            layout = _find_numeric_layout(rows, separator) or layout
        if layout:
            count = _count_point_rows(layout, rows)
            score = bool(layout.heading and count), count, len(layout.columns) == 3
            if score > best_score:
                best, best_score = layout, score
    return best


def _count_point_rows(layout: _Layout, rows: list[NumberedRow]) -> int:
    return sum(
        all(c < len(cells) and parse_numeric_cell(cells[c]) is not None for c in layout.columns)
        for line, cells in rows
        if line >= layout.line
    )


def _find_heading_layout(rows: list[NumberedRow], separator: str | None, prefix: str, path: PathLike) -> _Layout | None:
    """The last row that names three axes before the numbers begin; earlier ones are titles."""
    layout = None
    for line, cells in rows:
        if layout and _count_point_rows(layout, [(line, cells)]):
            break
        if layout and _is_unit_row(cells, layout):
            units = (cells[c] if c in layout.columns else "" for c in range(layout.width))
            cells = [f"{name} {unit}".strip() for name, unit in zip(layout.heading, units, strict=True)]
        layout = _parse_heading_row(line, cells, separator, prefix, path) or layout
    return layout


def _is_unit_row(cells: Sequence[str], layout: _Layout) -> bool:
    """Whether `cells` continue the headings with a unit or frame for each axis."""
    known = {*MM_PER_UNIT, *_FRAME_WORDS}
    return all(c < len(cells) and set(_split_heading(cells[c])) <= known for c in layout.columns)


def _parse_heading_row(
    line: int, cells: Sequence[str], separator: str | None, prefix: str, path: PathLike
) -> _Layout | None:
    words = [_split_heading(cell) for cell in cells]
    for axes, frame in _AXES.items():
        candidates = [
            [i for i, cell_words in enumerate(words) if axis in cell_words and prefix in (*cell_words, "")]
            for axis in axes
        ]
        columns = tuple(matches[0] for matches in candidates if len(matches) == 1)
        if len(set(columns)) < 3:
            continue
        if any(
            conflicting & set(words[c])
            for conflicting, c in zip(_CONFLICTING_WORDS[frame == "RAS"], columns, strict=True)
        ):
            return None
        frames = {frame, *(_FRAME_WORDS.get(w, "") for c in columns for w in words[c])} - {""}
        units = [next((w for w in words[c] if w in MM_PER_UNIT), None) for c in columns]
        stated = [unit for unit in units if unit]
        has_two_units = any(len(set(words[c]) & set(MM_PER_UNIT)) > 1 for c in columns)
        if len(frames) > 1 or has_two_units or (len(set(stated)) > 1 and None in units):
            raise InputError(
                f"The headings on line {line} of {path} contradict each other; "
                "name them l, p, s or r, a, s, with one unit."
            )
        scales = tuple(MM_PER_UNIT[unit or stated[0]] for unit in units) if stated else ()
        return _Layout(separator, line + 1, columns, len(cells), tuple(cells), "".join(frames), scales)
    return None


def _find_numeric_layout(rows: list[NumberedRow], separator: str | None) -> _Layout | None:
    for line, cells in rows:
        columns = tuple(i for i, cell in enumerate(cells) if parse_numeric_cell(cell) is not None)
        if any(last - first == 2 for first, last in zip(columns, columns[2:], strict=False)):
            return _Layout(separator, line, columns, len(cells))
    return None


def _validate_headless_layout(layout: _Layout, preceding_lines: list[str], path: PathLike) -> _Layout:
    """Return `layout` unless one of `preceding_lines` is an unrecognized heading or an incomplete point."""
    for line, cells in sheets.split_rows(_COMMENT.sub("", "\n".join(preceding_lines)), layout.separator):
        if sum(parse_numeric_cell(cell) is not None for cell in cells) >= 2 and len(cells) <= layout.width:
            raise InputError(f"Line {line} of {path} lacks a coordinate; correct it, or {_REMOVE_PAIR}.")
    line, last = next(((n, t) for n, t in reversed(list(enumerate(preceding_lines, 1))) if t.strip()), (0, ""))
    rows = sheets.split_rows(_attach_units(last.lstrip("# \t"), layout.separator), layout.separator)
    cells = rows[0][1] if rows else []
    if last.lstrip().startswith("#"):  # as numpy and gnuplot write headings
        commented = len(cells) == layout.width and _parse_heading_row(line, cells, layout.separator, "", path)
        if commented:
            is_default = commented.frame in ("", "LPS") and set(commented.scales) <= {1.0}
            first = commented.columns[0]
            if not is_default or commented.columns != (first, first + 1, first + 2):
                raise InputError(
                    f"Line {line} of {path} is a comment that reads like headings; "
                    "remove its # if the columns are as it says, or else the line."
                )
            return _Layout(layout.separator, layout.line, commented.columns, layout.width, (), "", commented.scales)
    elif len(cells) == layout.width and all(cells[c] for c in layout.columns):
        # Between spaces, a title of three words would pass for headings.
        is_terse = all(parse_numeric_cell(cell) is None and len(cell) <= _MAX_HEADING_LENGTH for cell in cells)
        if layout.separator or is_terse:
            raise InputError(
                f"Line {line} of {path} is neither a point nor headings that name the axes; "
                "head the columns x, y, z (LPS mm) or r, a, s."
            )
    if len(layout.columns) != 3:
        raise InputError(
            f"Line {layout.line} of {path} has {len(layout.columns)} numbers; "
            "add a heading that names the x, y and z columns."
        )
    return layout


def _is_conflicting_remark(line: str, layout: _Layout) -> bool:
    """Whether a line above the table declares what the headings leave open. Prose does not."""
    words = set(_split_heading(line)) - _FILLERS
    other = set() if layout.scales else set(MM_PER_UNIT) - {"mm"}
    other |= set() if layout.frame else set(_FRAME_WORDS) - {"lps"}
    if line.lstrip(' \t"').startswith("#"):
        return bool(words & other) and words <= other | {"mm", "points", "landmarks"}
    return bool(words & other & {"ras", "cm", "indices"}) and "lps" not in words


def _iter_point_rows(layout: _Layout, text: str, path: PathLike) -> Iterator[NumberedRow]:
    """Yield the line number and the coordinate cells of each point, after validating its other cells."""
    names = [sheets.normalize_heading(cell) for cell in layout.heading]
    state_columns = [(i, _DEFINED_STATES[name]) for i, name in enumerate(names) if name in _DEFINED_STATES]
    frame_columns = [i for i, name in enumerate(names) if name in _FRAME_COLUMNS]
    conflicting_words = {*MM_PER_UNIT, *_FRAME_WORDS} - {"mm", (layout.frame or "LPS").lower()}
    label_columns = [i for i in range(layout.width) if i not in layout.columns]
    heading, padding = list(layout.heading), [""] * layout.width
    for line, cells in sheets.iter_rows(_attach_units(text, layout.separator), layout.separator, path):
        if line < layout.line or cells == heading:
            continue
        if len(cells) > layout.width and any(parse_numeric_cell(c) is not None for c in cells[layout.width :]):
            raise InputError(f"Line {line} of {path} has more numbers than there are columns; check its separators.")
        cells += padding
        for column in label_columns:
            if cells[column].lower().rstrip(":") in _STATISTICS:
                raise InputError(
                    f"Line {line} of {path} is labelled {cells[column]!r}, like a summary row; remove or rename it."
                )
        for column, states in state_columns:
            if cells[column] and cells[column].lower() not in states:
                raise InputError(f"Line {line} of {path} is a point that has not been placed; place or delete it.")
        for column in frame_columns:
            if cells[column].lower() in conflicting_words:
                raise InputError(
                    f"Line {line} of {path} is in {cells[column]}; say so in the headings of x, y and z instead."
                )
        yield line, [cells[column] for column in layout.columns]


def _parse_coordinates(layout: _Layout, text: str, path: PathLike) -> Array:
    rows = list(islice(_iter_point_rows(layout, text, path), _MAX_POINT_COUNT + 1))
    if len(rows) > _MAX_POINT_COUNT:
        raise InputError(f"{path} holds over a million points; give fewer.")
    cells = [cell for _, row in rows for cell in row]
    values = np.array([math.nan if (value := parse_numeric_cell(cell)) is None else value for cell in cells])
    if (index := _find_invalid_cell(cells, values, layout.separator)) is not None:
        raise InputError(
            f"Line {rows[index // 3][0]} of {path} has {cells[index]!r} where a coordinate belongs; "
            f"write a decimal number such as -1204.5, or {_REMOVE_PAIR}."
        )
    return values.reshape(-1, 3)


def _find_invalid_cell(cells: list[str], values: Array, separator: str | None) -> int | None:
    """Return the index of a cell that is not a number, or whose mark may be a decimal or a thousands separator."""
    if not np.isfinite(values).all():
        return int(np.isfinite(values).argmin())
    commas = [i for i, cell in enumerate(cells) if "," in cell and "." not in cell]
    if not commas and separator in (",", None):
        return None
    dots = [i for i, cell in enumerate(cells) if "." in cell and "," not in cell]
    if commas and dots:
        return min(commas, dots, key=len)[0]
    marked, thousands = commas or dots, re.compile(r"\D?[1-9][.,]\d{3}")
    are_thousands = all(thousands.fullmatch(cells[i]) for i in marked)
    return marked[0] if are_thousands and 0 < len(marked) < len(cells) else None
