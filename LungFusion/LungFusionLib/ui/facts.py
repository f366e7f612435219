"""Tables that show, and let the user set, each structure's role and each dose's properties."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import qt
from slicer.i18n import tr as _

from .form import Form

_MAX_VISIBLE_ROWS = 6
_ROW_HEIGHT = 26  # pixels
_DOSE_OPTIONS = {
    "unit": ("Gy", "cGy"),
    "quantity": ("physical", "RBE-weighted", "EQD2", "BED"),
    "scope": ("session", "beam", "plan", "sum"),
}


@dataclass(frozen=True)
class _Cell:
    """A combo box. Its first item, `automaticText`, stands for the value None."""

    automaticText: str
    options: Sequence[str]
    userValue: str | None
    setValue: Callable[[Any], None]


def _formatFact(value: object, source: str) -> str:
    return f"{value} ({source})" if value else str(_("not stated"))


class _ChoiceTable:
    """A name and combo boxes in each row. It is hidden while it has no rows."""

    def __init__(self, form: Form, headers: Sequence[str], tooltip: str) -> None:
        self._choices = form.choices
        self._cells: dict[tuple[int, int], _Cell] = {}
        self.table = form.addRow("", qt.QTableWidget(0, len(headers)), tooltip)
        self.table.setHorizontalHeaderLabels(list(headers))
        self.table.setEditTriggers(qt.QAbstractItemView.NoEditTriggers)
        self.table.setSizePolicy(qt.QSizePolicy.Ignored, qt.QSizePolicy.Fixed)
        self.table.horizontalHeader().setSectionResizeMode(qt.QHeaderView.Stretch)
        self.table.horizontalHeader().setFixedHeight(_ROW_HEIGHT)
        self.table.verticalHeader().setDefaultSectionSize(_ROW_HEIGHT)

    def _setRows(self, rows: Sequence[tuple[str, Sequence[_Cell]]]) -> None:
        self.table.setRowCount(len(rows))
        self.table.setFixedHeight(_ROW_HEIGHT * (min(len(rows), _MAX_VISIBLE_ROWS) + 1) + 4)
        self.table.visible = bool(rows)
        self._cells = {}
        for row, (name, cells) in enumerate(rows):
            item = qt.QTableWidgetItem(name)
            item.setToolTip(name)
            self.table.setItem(row, 0, item)
            for column, cell in enumerate(cells, 1):
                self._cells[row, column] = cell
                # A box is reused, since this also runs within its own signal.
                if (box := self.table.cellWidget(row, column)) is None:
                    box = self._addBox(row, column)
                box.clear()
                box.addItems([cell.automaticText, *(_formatFact(o, "user") for o in cell.options)])
                isSet = cell.userValue in cell.options
                box.setCurrentIndex(cell.options.index(cell.userValue) + 1 if isSet else 0)
                box.setEnabled(bool(cell.options))
                box.setToolTip(cell.automaticText)

    def _addBox(self, row: int, column: int) -> Any:
        def onActivated(index: int) -> None:
            cell = self._cells[row, column]
            cell.setValue([None, *cell.options][index])
            self._choices.load()

        box = qt.QComboBox()
        box.connect("activated(int)", self._choices.reportErrors(onActivated))
        self.table.setCellWidget(row, column, box)
        return box


class RoleTable(_ChoiceTable):
    """Each structure's role, which is stored in its segmentation or label map node."""

    def __init__(self, form: Form) -> None:
        tooltip = _("The first item is the automatic role, with its source. The others are yours.")
        super().__init__(form, (_("Structure"), _("Role (source)")), tooltip)
        self._labelCache: tuple[Any, list[int]] = (None, [])

    def update(self, node: Any) -> None:
        """List the structures of `node`, which may be None."""
        if node is None:
            self._setRows([])
        elif node.IsA("vtkMRMLSegmentationNode"):
            from ..scene.roles import captureRoles

            captureRoles(node)
            segmentIds = node.GetSegmentation().GetSegmentIDs()
            self._setRows([self._buildSegmentRow(node, key) for key in segmentIds])
        else:
            from ..scene.shapes import listLabelValues

            stamp = node.GetID(), node.GetImageData() and node.GetImageData().GetMTime()
            if stamp != self._labelCache[0]:
                self._labelCache = stamp, listLabelValues(node)
            self._setRows([self._buildLabelRow(node, label) for label in self._labelCache[1]])

    def _buildSegmentRow(self, node: Any, segmentId: str) -> tuple[str, list[_Cell]]:
        from ..scene.roles import classifySegment, setSegmentRole

        segment = node.GetSegmentation().GetSegment(segmentId)

        def setRole(role: Any) -> None:
            setSegmentRole(segment, role)
            node.StorableModified()  # the tags are in its file, which must be saved again

        original = classifySegment(segment, withUserRole=False)
        return self._buildRow(segment.GetName(), original, classifySegment(segment), setRole)

    def _buildLabelRow(self, node: Any, label: int) -> tuple[str, list[_Cell]]:
        from lungreg.core.structures.classification import UNCLASSIFIED

        from ..scene.roles import classifyLabel, setLabelRole
        from ..scene.shapes import getLabelName

        name, current = getLabelName(node, label), classifyLabel(node, label)
        return self._buildRow(name, UNCLASSIFIED, current, lambda r: setLabelRole(node, label, r))

    def _buildRow(
        self, name: str, original: Any, current: Any, setRole: Callable[[Any], None]
    ) -> tuple[str, list[_Cell]]:
        from lungreg.core.structures.classification import ROLES
        from lungreg.core.structures.name_parser import parse_structure_name

        automatic = original.complete(parse_structure_name(name))
        userRole = current.role if current.source == "user" else None
        text = _formatFact(automatic.role, automatic.source)
        return name, [_Cell(text, ROLES, userRole, setRole)]


class DoseTable(_ChoiceTable):
    """Each dose's unit, quantity and scope, which are stored in its node."""

    def __init__(self, form: Form) -> None:
        tooltip = _(
            "What each dose's values are. Scope: one session, a beam over all its fractions, a "
            "whole plan, or a sum of plans. Beams are added up."
        )
        super().__init__(form, (_("Dose"), _("Unit"), _("Quantity"), _("Scope")), tooltip)

    def update(self, nodes: Sequence[Any]) -> None:
        """List the volumes among `nodes`."""
        volumeNodes = [node for node in nodes if node.IsA("vtkMRMLVolumeNode")]
        self._setRows([(node.GetName(), self._buildCells(node)) for node in volumeNodes])

    def _buildCells(self, node: Any) -> list[_Cell]:
        from lungreg.core.dose_metadata import DoseMetadata

        from ..scene.doses import getFileMetadata, getUserFacts, setUserFacts

        metadata, userFacts = getFileMetadata(node) or DoseMetadata(), getUserFacts(node)

        def buildCell(fact: str) -> _Cell:
            return _Cell(
                _formatFact(getattr(metadata, fact), metadata.sources.get(fact, "default")),
                () if fact == "unit" and metadata.unit else _DOSE_OPTIONS[fact],
                userFacts.get(fact),
                lambda value: setUserFacts(node, **{fact: value}),
            )

        return list(map(buildCell, _DOSE_OPTIONS))
