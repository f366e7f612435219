"""What the scene stores of a run: quality, report, figures and nodes, all attached to its main table node."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import slicer
from slicer.i18n import tr as _

MODEL_ATTRIBUTE = "LungFusion.DeformationModel"  # marks a text node that holds a model
MODEL_WEIGHTS = "LungFusion.SurfaceWeights"  # of a model's node: the weights of its surface, separated by spaces
MODEL_PLOTS = {
    "variance": _("Cumulative variance"),
    "normality": _("Normal probability"),
    "unseen": _("Leave-one-out error"),
}
_PREFIX = "LungFusion."
_VIEWABLE_CLASSES = ("vtkMRMLTableNode", "vtkMRMLScalarVolumeNode", "vtkMRMLPlotChartNode")


@dataclass(frozen=True)
class ImportedResult:
    """The return value of a logic's task. A node that the task does not make is None.

    Attributes
    ----------
    result
        The core's result.
    nodes
        All output nodes, by output name.
    table
        The main table node, which stores the run.
    transform, volume, segmentation, model, chart
        The main output of each type. Each task's docstring says what they hold.
    ratio
        Of `fuse`: the V/Q ratio volume.
    tables
        Of `evaluate`, `compare` and `inventory`: the table nodes, by output name.
    browser, points, internalTargets, motion, ventilation, dose
        Of `track`: the sequence browser, tracked points, ITVs, motion table, ventilation map and mean dose.
    """

    result: Any
    nodes: dict[str, Any] = field(repr=False)
    table: Any
    transform: Any = None
    volume: Any = None
    segmentation: Any = None
    model: Any = None
    chart: Any = None
    ratio: Any = None
    tables: dict[str, Any] = field(default_factory=dict)
    browser: Any = None
    points: Any = None
    internalTargets: Any = None
    motion: Any = None
    ventilation: Any = None
    dose: Any = None

    @property
    def quality(self) -> Any:
        return self.result.quality

    @property
    def report(self) -> str:
        """A complete HTML page."""
        return str(self.result.report)


@dataclass(frozen=True)
class Run:
    """Access to the "LungFusion." attributes and node references of a run's main `table` node."""

    table: Any

    def getText(self, key: str) -> str:
        """Return an attribute; empty if it is not set."""
        return str(self.table.GetAttribute(_PREFIX + key) or "")

    def setText(self, key: str, text: str | None) -> None:
        """Set an attribute; None removes it."""
        self.table.SetAttribute(_PREFIX + key, text)

    def __getitem__(self, key: str) -> Any:
        """Return a referenced input or output node; None if it has been deleted."""
        return self.table.GetNodeReference(_PREFIX + key)

    def __setitem__(self, key: str, node: Any) -> None:
        self.table.SetNodeReferenceID(_PREFIX + key, node and node.GetID())

    def findNode(self, *keys: str) -> Any:
        """Return the first of these references that exists, or None."""
        return next(filter(None, map(self.__getitem__, keys)), None)

    def storeDocument(self, key: str, title: str, text: str) -> None:
        """Store `text` in a new text node that is saved as a file. Empty `text` only removes the previous node."""
        if self[key]:
            slicer.mrmlScene.RemoveNode(self[key])
        if text:
            node = self[key] = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLTextNode", f"{self.getText('Name')} {title}")
            node.SetForceCreateStorageNode(node.CreateStorageNodeAlways)
            node.SetText(text)

    def readDocument(self, key: str) -> str:
        """Return the text from `storeDocument`; empty if there is none."""
        return str(node.GetText()) if (node := self[key]) else ""

    @property
    def quality(self) -> Any:
        """The `lungreg.Quality`; None for a fusion or a model of version 0.1."""
        from lungreg import Quality

        return Quality.from_record(json.loads(text)) if (text := self.getText("Verdict")) else None

    @property
    def report(self) -> str:
        """The HTML as the task made it; empty if the run has none."""
        return self.readDocument("report")

    @property
    def figures(self) -> list[list[str]]:
        """The formatted rows that the panel shows."""
        return list(json.loads(self.getText("Figures") or "[]"))

    def listInputs(self) -> list[tuple[str, Any]]:
        """Return the argument name and the node of each recorded input that has not been deleted."""
        names = [record[0] for record in json.loads(self.getText("Inputs") or "[]")]
        return [(name, node) for index, name in enumerate(names) if (node := self[f"input.{index}"])]

    def listInputNodes(self) -> list[Any]:
        """Return the nodes of `listInputs`."""
        return [node for _name, node in self.listInputs()]

    def listOutputNodes(self) -> list[Any]:
        """Return the output nodes that have not been deleted, except `table`."""
        return [node for key in self.getText("Outputs").split() if (node := self[key])]

    def addOutput(self, key: str, node: Any) -> None:
        """Add an output node that is not among the core's outputs."""
        self[key] = node
        self.setText("Outputs", f"{self.getText('Outputs')} {key}")

    def listViewableOutputs(self) -> dict[str, str]:
        """Return the title of each table, volume and plot, and of contours with a scan of their own, by output name."""
        titles = {
            key: node.GetName().removeprefix(self.getText("Name")).strip()
            for key in self.getText("Outputs").split()
            if (node := self[key])
            and node is not self.table
            and (any(map(node.IsA, _VIEWABLE_CLASSES)) or self[f"{key}.scan"])
        }
        return {key: title[:1].upper() + title[1:] for key, title in titles.items()}


def listRuns() -> list[Run]:
    """Return the runs in the scene, oldest first."""
    return [run for run in map(Run, slicer.util.getNodesByClass("vtkMRMLTableNode")) if run.getText("Kind")]


def findProducingRun(node: Any) -> Run | None:
    """Return the latest run that has `node` as an output; None for a user's own node."""
    return next((run for run in reversed(listRuns()) if node in run.listOutputNodes()), None)


def readCells(table: Any) -> list[list[str]]:
    """Return the text of a table node's cells, row by row."""
    columns = range(table.GetNumberOfColumns())
    return [[table.GetCellText(row, column) for column in columns] for row in range(table.GetNumberOfRows())]


def _setParentItem(nodes: Iterable[Any], parentItem: int) -> None:
    hierarchy = slicer.mrmlScene.GetSubjectHierarchyNode()
    for node in sorted(nodes, key=lambda node: node.GetName() or ""):
        if item := hierarchy.GetItemByDataNode(node):  # nodes that the Data module hides have no item
            hierarchy.SetItemParent(item, parentItem)


def groupNodes(title: str, nodes: Iterable[Any], anchor: Any = None) -> None:
    """Move `nodes` into a new subject hierarchy folder, under the study or else the parent of the node `anchor`."""
    hierarchy = slicer.mrmlScene.GetSubjectHierarchyNode()
    item = anchor and hierarchy.GetItemByDataNode(anchor)
    parent = item and (hierarchy.GetItemAncestorAtLevel(item, "Study") or hierarchy.GetItemParent(item))
    _setParentItem(nodes, hierarchy.CreateFolderItem(parent or hierarchy.GetSceneItemID(), title))


def moveToSibling(sibling: Any, *nodes: Any) -> None:
    """Give `nodes` the subject hierarchy parent of the node `sibling`."""
    hierarchy = slicer.mrmlScene.GetSubjectHierarchyNode()
    if item := hierarchy.GetItemByDataNode(sibling):
        _setParentItem(nodes, hierarchy.GetItemParent(item))
