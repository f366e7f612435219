"""Dose constraints and their name table, from CSV files or table nodes."""

import os
import re
from pathlib import Path
from typing import Any

import slicer
from slicer.i18n import tr as _

from LungFusionLib.runs import readCells

_TABLE = ("vtkMRMLTableNode",)
_TABLE_KEYS = ("constraints", "names")
PAIR_SEPARATOR = r";|,(?!\d)"  # spares decimal commas


def parsePairs(pairs: list[str] | None) -> dict[str, str] | None:
    """Return the values by name of texts such as "Cord = 2,5", with decimal points; None without any."""
    from lungreg.tasks.kinds import parse_key_values

    values = parse_key_values([re.sub(r"\s*=\s*", "=", pair) for pair in pairs or ()])
    return {name: value.replace(",", ".") for name, value in values.items()} or None


def _readTable(source: Any) -> Any:
    from lungreg.core.table import Field, Table

    if isinstance(source, slicer.vtkMRMLTableNode):
        names = map(source.GetColumnName, range(source.GetNumberOfColumns()))
        return Table.from_fields([Field(str(index), name) for index, name in enumerate(names)], readCells(source))
    return Path(source).absolute() if isinstance(source, str | os.PathLike) else source


def readTableOptions(options: dict[str, Any]) -> dict[str, Any]:
    """Return `options` with `constraints` and `names` as a `lungreg.Table` or an absolute path."""
    return options | {key: _readTable(options[key]) for key in _TABLE_KEYS if key in options}


class ConstraintsSection:
    """The rows that the tasks `dose` and `accumulate` share, and those for re-irradiation."""

    def __init__(self, panel: Any) -> None:
        self._panel, self._choices = panel, panel.choices
        form = self._form = panel.addSection(_("Constraints"), command="dose", tasks=("dose", "accumulate"))
        form.addFile("constraintsFile", _("Limits, CSV"), _("A structure, a metric and a limit in each row."))
        form.addNode("constraints", _("Or a table"), _TABLE)
        form.addFile("namesFile", _("Spellings, CSV"), _("Each row lists the names of one structure."))
        form.addNode("names", _("Or their table"), _TABLE)
        tooltip = _("By organ: the part of each course's EQD2 or BED that no longer counts, in the order of the doses.")
        form.addNames("recovery", _("Recovery"), _("as in Cord=25%/0"), tooltip, PAIR_SEPARATOR)
        form.addNumbers("newFractions", _("New fractions"), _("for the dose still available"))

    def update(self) -> None:
        """Hide the rows that `accumulate` does not have."""
        for key in ("recovery", "newFractions"):
            self._form.showRow(key, self._panel.task == "dose")

    def getTableOptions(self) -> dict[str, Any]:
        """Return `constraints` and `names`: each a table node, a path or None."""
        from lungreg import InputError

        options = {}
        for key in _TABLE_KEYS:
            node, path = self._choices[key], self._choices[key + "File"]
            if node and path:
                text = _('"{row}" and the table {table} are both given; clear one.')
                raise InputError(text.format(row=self._choices.labels[key + "File"], table=node.GetName()))
            options[key] = node or path or None
        return options
