"""Writes volumes, transforms, tables, points and charts into the scene.

Each writer returns its node: a new one called `name`, or the `node` that it was given to overwrite.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import slicer
import vtk

from lungreg import InputError, LungregError
from lungreg.core.grid import Array
from lungreg.core.structures.structure import get_palette_colour
from lungreg.core.table import NOT_MEASURED, Cell, Table, format_cell
from lungreg.core.volume import Volume
from lungreg.numerics.mapping import Mapping

from ..jobs import Job, handleEvents
from .doses import writeDoseMetadata
from .geometry import fillImage, flipLpsRas, markLinearGrid, setMapping, toRas
from .inputs import requireNode, splitSelection
from .provenance import markAsOutput

_MAX_MARKER_COUNT = 50
_MAX_LABEL_COUNT = 12  # more point labels would cover the 3D view


def listNodes() -> set[Any]:
    """Return the scene's nodes, except those that the user added while the current job handled events."""
    return set(slicer.mrmlScene.GetNodes()) - (Job.current.userNodes if Job.current else set())


@contextmanager
def undoOnError(*inputs: Any) -> Iterator[None]:
    """Remove the nodes that the block added if it raises. Raises LungregError if one of `inputs` has been deleted."""
    for node, _ in map(splitSelection, inputs):
        if node is not None and not slicer.mrmlScene.IsNodePresent(node):
            raise LungregError(f"{node.GetName()} was deleted during the run, so the result was dropped.")
    initialNodes = listNodes()
    try:
        yield
    except BaseException:
        for node in listNodes() - initialNodes:
            if slicer.mrmlScene.IsNodePresent(node):
                slicer.mrmlScene.RemoveNode(node)
        raise


def checkOutput(node: Any, className: str, name: str, inputs: Sequence[Any]) -> None:
    """Raise InputError if overwriting `node` would change or move one of the nodes `inputs`."""
    if node is None:
        return
    requireNode(node, className, name, f"a {className}")
    for source, _ in map(splitSelection, inputs):
        ancestor = source
        while ancestor is not None:
            if ancestor is node:
                relation = "is also an input" if source is node else f"moves the input {source.GetName()}"
                raise InputError(f"{name} {relation}; choose another output.")
            ancestor = ancestor.GetParentTransformNode()


def createNode(className: str, name: str) -> Any:
    """Add a node with a unique name to the scene."""
    handleEvents()
    return slicer.mrmlScene.AddNewNodeByClass(className, slicer.mrmlScene.GenerateUniqueName(name))


def fillVolume(node: Any, volume: Volume) -> Any:
    """Copy `volume` into `node`, and detach that from its parent transform."""
    image = fillImage(vtk.vtkImageData(), volume.array)
    node.SetAndObserveTransformNodeID(None)
    node.SetIJKToRASMatrix(toRas(volume.grid))
    node.SetAndObserveImageData(image)
    return node


def createVolumeNode(name: str, windowSource: Any, node: Any = None) -> Any:
    """Return a volume node with the window of the node `windowSource`, which avoids Slicer's slow automatic window."""
    node = node or createNode("vtkMRMLScalarVolumeNode", name)
    node.CreateDefaultDisplayNodes()
    source, display = windowSource and windowSource.GetDisplayNode(), node.GetDisplayNode()
    if all(isinstance(d, slicer.vtkMRMLScalarVolumeDisplayNode) for d in (source, display)):
        display.SetAutoWindowLevel(False)
        display.SetWindowLevel(source.GetWindow(), source.GetLevel())
    return node


def writeVolume(volume: Volume, name: str, node: Any = None, *, windowSource: Any = None) -> Any:
    """Write `volume` with its dose metadata. An overwritten `node` loses all facts of its earlier content."""
    node = createVolumeNode(name, windowSource, node)
    markAsOutput(node)
    writeDoseMetadata(fillVolume(node, volume), volume.provenance.dose)
    return node


def writeTransform(mapping: Mapping, name: str, node: Any = None, fixed: Any = None, moving: Any = None) -> Any:
    """Write `mapping` as the FromParent transform, with references to the `fixed` and `moving` nodes."""
    kind = "Linear" if mapping.field is None else "Grid" if mapping.after is None and mapping.before is None else ""
    node = node or createNode(f"vtkMRML{kind}TransformNode", name)
    node.SetAndObserveTransformNodeID(None)
    setMapping(node, mapping)
    markLinearGrid(node)
    # Other modules, such as SlicerRT's DICOM export, look for these two.
    for role, imageNode in ((node.GetFixedNodeReferenceRole(), fixed), (node.GetMovingNodeReferenceRole(), moving)):
        node.SetNodeReferenceID(role, imageNode.GetID() if imageNode else None)
    return node


def _createColumn(cells: Sequence[Cell], decimals: int | None, rounded: bool) -> Any:
    """Return a numeric array, which plots need, if all `cells` are numbers; else a string array."""
    texts = [format_cell(cell, decimals) for cell in cells]
    column, values = vtk.vtkStringArray(), list[Any](texts)
    if all(isinstance(cell, int | float) for cell in cells):
        if not rounded:
            column, values = vtk.vtkDoubleArray(), list(cells)
        elif all(re.fullmatch(r"-?\d{1,9}", text) for text in texts):  # Slicer would show 2e+06
            column, values = vtk.vtkIntArray(), list(map(int, texts))
        elif NOT_MEASURED not in texts:
            column, values = vtk.vtkDoubleArray(), list(map(float, texts))
    for value in values:
        column.InsertNextValue(value)
    return column


def writeTable(table: Table, name: str, node: Any = None, *, rounded: bool = True) -> Any:
    """Write a locked table, so that no click can edit a result. `rounded` gives the precision of the reports."""
    content = vtk.vtkTable()
    for index, field in enumerate(table.fields):
        column = _createColumn([row[index] for row in table.rows], field.decimals, rounded)
        column.SetName(field.label)
        content.AddColumn(column)
    node = node or createNode("vtkMRMLTableNode", name)
    node.SetAndObserveTable(content)
    node.SetUseColumnTitleAsColumnHeader(True)
    node.SetLocked(True)
    return node


def writePoints(points: Array, name: str, labels: Sequence[str] = ()) -> Any:
    """Write `points` [n, 3] in LPS mm as a point list, numbered from 1 unless there are `labels`."""
    node = createNode("vtkMRMLMarkupsFiducialNode", name)
    node.CreateDefaultDisplayNodes()
    slicer.util.updateMarkupsControlPointsFromArray(node, flipLpsRas(points))
    for index in range(len(points)):
        node.SetNthControlPointLabel(index, labels[index] if labels else str(index + 1))
    limitPointLabels(node)
    return node


def limitPointLabels(node: Any) -> None:
    """Hide the labels of a point list `node` that has too many for them to be legible."""
    node.GetDisplayNode().SetPointLabelsVisibility(node.GetNumberOfControlPoints() <= _MAX_LABEL_COUNT)


def writeChart(table: Any, name: str, title: str, yTitle: str, *, isScatter: bool = False) -> Any:
    """Plot each column of the node `table` against its first: as lines, or with `isScatter` as markers only."""
    xColumn, *yColumns = (table.GetColumnName(i) for i in range(table.GetNumberOfColumns()))
    chart = createNode("vtkMRMLPlotChartNode", name)
    chart.SetTitle(title)
    chart.SetTitleFontSize(14)
    chart.SetAxisTitleFontSize(12)
    chart.SetLegendFontSize(12)
    chart.SetXAxisTitle(xColumn)
    chart.SetYAxisTitle(yTitle)
    for index, column in enumerate(yColumns):
        series = createNode("vtkMRMLPlotSeriesNode", column)
        series.SetName(column)  # the legend shows it
        series.SetAndObserveTableNodeID(table.GetID())
        series.SetPlotType(series.PlotTypeScatter)
        series.SetXColumnName(xColumn)
        series.SetYColumnName(column)
        series.SetLineStyle(series.LineStyleNone if isScatter else series.LineStyleSolid)
        if not isScatter and table.GetNumberOfRows() > _MAX_MARKER_COUNT:
            series.SetMarkerStyle(series.MarkerStyleNone)
        series.SetColor(*get_palette_colour(index))
        chart.AddAndObservePlotSeriesNodeID(series.GetID())
    return chart


def setSeriesColours(chart: Any, table: Table, colours: dict[str, tuple[float, ...]]) -> None:
    """Colour each curve of `chart` whose column in `table` is named like a key of `colours`."""
    for index, field in enumerate(table.fields[1:]):
        if field.name in colours:
            chart.GetNthPlotSeriesNode(index).SetColor(*colours[field.name])
