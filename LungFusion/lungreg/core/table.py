"""A table of results. Code selects from it by key; front ends show the labels."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from .quality import Quality

type Cell = str | int | float | None
NOT_MEASURED = "not measured"


@dataclass(frozen=True)
class Field:
    """A column of a table, or a row of a summary.

    Attributes
    ----------
    key
        By which code selects it, such as "volume_ml".
    name, unit
        Its label is "name (unit)".
    decimals
        By default a number is shown with about three significant digits.
    """

    key: str
    name: str
    unit: str = ""
    decimals: int | None = None

    @property
    def label(self) -> str:
        return f"{self.name} ({self.unit})" if self.unit else self.name


type Measure = tuple[Field, Cell]


def create_fields(*keys: str, decimals: int | None = None) -> list[Field]:
    """Fields without a unit, whose names are rendered from their keys: "differs_from" gives "Differs from"."""
    return [Field(key, key.replace("_", " ").capitalize(), decimals=decimals) for key in keys]


@dataclass(frozen=True, repr=False)
class Table:
    """`pandas.DataFrame(table)` takes it as it is.

    Attributes
    ----------
    columns, decimals
        The labels, and by label the decimals of the columns that have a fixed number of them.
    rows
        The cells. None and NaN are shown as "not measured".
    fields, row_fields
        The key and unit of each column; and in a summary, of each row.
    """

    columns: tuple[str, ...]
    rows: tuple[tuple[Cell, ...], ...]
    decimals: dict[str, int] = field(default_factory=dict)
    fields: tuple[Field, ...] = field(default=(), kw_only=True)
    row_fields: tuple[Field, ...] = field(default=(), kw_only=True)

    def __post_init__(self) -> None:
        if not self.fields:
            fields = (Field(label, label, "", self.decimals.get(label)) for label in self.columns)
            object.__setattr__(self, "fields", tuple(fields))

    @classmethod
    def from_fields(cls, fields: Sequence[Field], rows: Iterable[Iterable[Cell]]) -> Table:
        """A table whose labels are rendered from `fields`."""
        decimals = {each.label: each.decimals for each in fields if each.decimals is not None}
        labels = tuple(each.label for each in fields)
        return cls(labels, tuple(map(tuple, rows)), decimals, fields=tuple(fields))

    @classmethod
    def from_measures(
        cls, measures: Iterable[Measure], quality: Quality | None = None, decimals: int | None = None
    ) -> Table:
        """A summary: the rows of `quality`, with the keys verdict, reason and note; then `measures`."""
        verdict = [(Field(key, key.capitalize()), text) for key, text in quality.list_entries()] if quality else []
        entries = [*verdict, *measures]
        fields = Field("measure", "Measure"), Field("value", "Value", "", decimals)
        table = cls.from_fields(fields, ((each.label, value) for each, value in entries))
        return replace(table, row_fields=tuple(each for each, _ in entries))

    def column(self, name: str) -> list[Cell]:
        """The cells of the column with this key or label."""
        keys = [each.key for each in self.fields]
        index = keys.index(name) if name in keys else self.columns.index(name)
        return [row[index] for row in self.rows]

    def select_rows(self, *keys: str) -> Table:
        """The rows of a summary with these keys, in that order. An absent key gives no row."""
        indices = [i for key in keys for i, each in enumerate(self.row_fields) if each.key == key]
        return replace(
            self,
            rows=tuple(self.rows[index] for index in indices),
            row_fields=tuple(self.row_fields[index] for index in indices),
        )

    def __iter__(self) -> Iterator[dict[str, Cell]]:
        """Each row by column label. An empty cell is None, so that a column of numbers stays one."""
        for row in self.rows:
            cells = (None if cell == "" else cell for cell in row)
            yield dict(zip(self.columns, cells, strict=True))

    def format_rows(self) -> list[list[str]]:
        decimals = [each.decimals for each in self.fields]
        return [list(map(format_cell, row, decimals)) for row in self.rows]

    def __repr__(self) -> str:
        lines = [self.columns, *self.format_rows()]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def format_cell(cell: Cell, decimals: int | None = None) -> str:
    """A cell for display: about three significant digits, and no silent gaps."""
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return NOT_MEASURED
    if isinstance(cell, float):
        if decimals is not None:
            return f"{cell:.{decimals}f}"
        size = abs(cell)
        if 0 < size < 0.001:
            return f"{cell:.1e}"
        return f"{cell:.{0 if size >= 1000 else 1 if size >= 10 else 2 if size >= 1 else 3}f}"
    return str(cell)
