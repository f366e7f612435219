"""Sets what the slice, 3D, table and plot views show. Of the user's nodes, it changes only the visibility."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import qt
import slicer
import vtk

from lungreg.core.grid import Array

from .. import layouts
from ..jobs import handleEvents, iterWithEvents
from ..runs import listRuns

DEFAULT_VIEWS = ("Red", "Green", "Yellow")
CT_WINDOW = (-1000, 400)  # both the lung's vessels and soft tissue
_MARGIN = 1.15
_LEGEND_FONT = 2  # Slicer enlarges it with the view
_LEGEND_FRACTION = 0.2  # of the 3D view's height
_TINTED = "LungFusion.Tinted"
ISODOSE = "LungFusion.Isodose"  # marks a model node of isodose lines
_LEGEND_CHARACTER_PIXELS, _LEGEND_FRAME_PIXELS, _AXIS_PIXELS = 8, 60, 80  # of a plot, at font size 12
_MAX_LEGEND_FRACTION = 0.5  # of a plot's width
_OVERLAY_CLASSES = ("vtkMRMLSegmentationNode", "vtkMRMLModelNode", "vtkMRMLMarkupsNode")


def getComparisonViews(column: str) -> list[str]:
    """Return the names of the slice views in the `column` "Before", "After" or "Error"."""
    return [column + plane for plane in layouts.COMPARISON_PLANES]


COMPARISON_VIEWS = [*getComparisonViews("Before"), *getComparisonViews("After"), *getComparisonViews("Error")]


def _iterSliceLogics(names: Sequence[str]) -> Iterator[Any]:
    logics = map(slicer.app.applicationLogic().GetSliceLogicByLayoutName, names)
    return iterWithEvents(filter(None, logics))


def removeOverlay() -> None:
    """Remove the tinted volumes from the scene."""
    for node in slicer.util.getNodesByClass("vtkMRMLScalarVolumeNode"):
        if node.GetAttribute(_TINTED):
            slicer.mrmlScene.RemoveNode(node)
    for run in listRuns():
        run.setText("Overlaid", None)


def removeIsodoseLines() -> None:
    """Remove the isodose models from the scene."""
    for node in slicer.util.getNodesByClass("vtkMRMLModelNode"):
        if node.GetAttribute(ISODOSE):
            slicer.mrmlScene.RemoveNode(node)
    for run in listRuns():
        run["isodoseSource"] = None


def linkViews(views: Sequence[str], isLinked: bool) -> None:
    """Link or unlink slice views. Linked views scroll together, but also copy each change of their layers."""
    for logic in _iterSliceLogics(views):
        logic.GetSliceCompositeNode().SetLinkedControl(isLinked)
        logic.GetSliceCompositeNode().SetHotLinkedControl(isLinked)


def resetViews(layout: str) -> None:
    """Stop playback, hide all segmentations, models, markups and layers, and switch to `layout`."""
    handleEvents()
    for browser in slicer.util.getNodesByClass("vtkMRMLSequenceBrowserNode"):
        browser.SetPlaybackActive(False)
    for kind in _OVERLAY_CLASSES:
        for node in slicer.util.getNodesByClass(kind):
            if node.GetDisplayVisibility() and not node.GetHideFromEditors():
                handleEvents()
                node.SetDisplayVisibility(False)
    linkViews(COMPARISON_VIEWS, False)
    showLayers(None, views=[*DEFAULT_VIEWS, *COMPARISON_VIEWS])
    removeOverlay()
    removeIsodoseLines()
    handleEvents()
    layouts.setLayout(layout)
    # The views must have their new sizes before anything is fitted into them.
    slicer.app.processEvents(qt.QEventLoop.ExcludeUserInputEvents)


def showLayers(
    background: Any,
    foreground: Any = None,
    opacity: float = 0.5,
    *,
    views: Sequence[str] = DEFAULT_VIEWS,
    isAdditive: bool = False,
) -> None:
    """Set the volume nodes of the slice `views`. `isAdditive` adds the two in place of blending them."""
    for logic in _iterSliceLogics(views):
        layers = logic.GetSliceCompositeNode()
        with slicer.util.NodeModify(layers):
            layers.SetBackgroundVolumeID(background and background.GetID())
            layers.SetForegroundVolumeID(foreground and foreground.GetID())
            layers.SetLabelVolumeID(None)
            layers.SetForegroundOpacity(1.0 if isAdditive else opacity)
            layers.SetCompositing(layers.Add if isAdditive else layers.Alpha)
    for legend in slicer.util.getNodesByClass("vtkMRMLColorLegendDisplayNode"):
        legend.Modified()  # it updates by itself only after the user's changes


def fitSlices(points: Array, cutPoint: Array, views: Sequence[str] = DEFAULT_VIEWS) -> None:
    """Fit `points` [n, 3] into each slice view, whose plane then contains `cutPoint`. Both are in RAS mm."""
    low, high = points.min(axis=0), points.max(axis=0)
    for logic in iterWithEvents(_iterSliceLogics(views)):
        view = logic.GetSliceNode()
        with slicer.util.NodeModify(view):
            view.SetOrientationToDefault()
            axes = slicer.util.arrayFromVTKMatrix(view.GetSliceToRAS())[:3, :3]
            centre = (low + high) / 2
            centre += axes[:, 2] * (axes[:, 2] @ (cutPoint - centre))
            view.SetXYZOrigin(0, 0, 0)
            view.JumpSliceByCentering(*centre.tolist())
            pixels = np.maximum(view.GetDimensions()[:2], 1)
            extent = np.maximum(np.abs(axes[:, :2].T) @ (high - low), 1) * _MARGIN
            width, height = pixels * (extent / pixels).max()
            view.SetFieldOfView(width, height, view.GetFieldOfView()[2])


def jumpSlices(point: Array, views: Sequence[str]) -> None:
    """Move the plane of each slice view through `point` in RAS mm, without panning or zooming."""
    for logic in _iterSliceLogics(views):
        logic.GetSliceNode().JumpSliceByOffsetting(*point.tolist())


def alignSlices(volume: Any, views: Sequence[str]) -> None:
    """Rotate `views` to the plane of a single-slice `volume`, which any other plane would show as a line."""
    for logic in _iterSliceLogics(views):
        logic.GetSliceNode().RotateToVolumePlane(volume, True)
        logic.FitSliceToAll()


def setWindow(node: Any, low: float, high: float, colours: str = "") -> None:
    """Set a volume's display range, and its colour table if `colours` is a node ID."""
    display = node.GetDisplayNode()
    display.SetAutoWindowLevel(False)
    display.SetWindowLevelMinMax(low, high)
    if colours:
        display.SetAndObserveColorNodeID(colours)


def setThreshold(node: Any, threshold: float) -> None:
    """Make the voxels below `threshold` transparent."""
    node.GetDisplayNode().SetThreshold(threshold, 1e30)
    node.GetDisplayNode().SetApplyThreshold(True)


def createTintedCopy(node: Any, colour: str, window: tuple[float, float]) -> Any:
    """Add a volume node that shares the voxels of `node`, in another colour. It is not saved with the scene."""
    copy, display = slicer.vtkMRMLScalarVolumeNode(), slicer.vtkMRMLScalarVolumeDisplayNode()
    copy.SetName(f"{colour}: {node.GetName()}")
    copy.SetAttribute(_TINTED, colour)
    copy.HideFromEditorsOn()
    for part in (copy, display):
        part.SetSaveWithScene(False)
        slicer.mrmlScene.AddNode(part)
    copy.SetAndObserveDisplayNodeID(display.GetID())
    setWindow(copy, *window, f"vtkMRMLColorTableNode{colour}")
    copy.CopyOrientation(node)
    copy.SetAndObserveTransformNodeID(node.GetTransformNodeID())
    copy.SetAndObserveImageData(node.GetImageData())
    return copy


def addLegend(node: Any, title: str, labelFormat: str = "%.3g", *, isInSlices: bool = False) -> Any:
    """Add and return a colour legend in the coronal views; for a model below it in 3D, unless `isInSlices`."""
    handleEvents()
    if previous := slicer.vtkSlicerColorLogic.GetColorLegendDisplayNode(node):
        slicer.mrmlScene.RemoveNode(previous)
    legend = slicer.vtkSlicerColorLogic.AddDefaultColorLegendDisplayNode(node)
    with slicer.util.NodeModify(legend):
        legend.SetTitleText(title)
        legend.SetLabelFormat(labelFormat)
        if node.IsA("vtkMRMLModelNode") and not isInSlices:
            legend.SetVisibility2D(False)
            legend.SetOrientation(legend.Horizontal)
            legend.SetSize(0.1, 0.55)
            legend.SetPosition(0.4, 0.02)
        else:
            for name in ("Green", "ErrorCoronal"):
                legend.AddViewNodeID(f"vtkMRMLSliceNode{name}")
            legend.SetSize(0.12, 0.5)
            legend.SetPosition(0.98, 0.4)
        for text in (legend.GetTitleTextProperty(), legend.GetLabelTextProperty()):
            text.SetFontSize(_LEGEND_FONT)
    return legend


def showOutlines(segmentation: Any, views: Sequence[str] = ()) -> None:
    """Show the outlines of `segmentation` in the slice `views`, by default in all."""
    segmentation.CreateDefaultDisplayNodes()
    display = segmentation.GetDisplayNode()
    identifiers = [logic.GetSliceNode().GetID() for logic in _iterSliceLogics(views)]
    handleEvents()
    with slicer.util.NodeModify(display):
        display.SetViewNodeIDs(identifiers)
        display.SetVisibility2DFill(False)
        display.SetSliceIntersectionThickness(2)
        display.SetVisibility3D(False)
        display.SetVisibility(True)


def fitCamera(points: Array, *, aboveLegend: bool = False) -> None:
    """Fit `points` [n, 3] in RAS mm into the 3D view, from anterior. `aboveLegend` leaves space for a legend."""
    view = slicer.mrmlScene.GetSingletonNode("1", "vtkMRMLViewNode")
    cameras = slicer.util.getNodesByClass("vtkMRMLCameraNode")
    camera = next((node for node in cameras if node.GetLayoutName() == "1"), None)
    if view is None or camera is None or slicer.app.layoutManager() is None:
        return
    view.SetBoxVisible(False)
    view.SetAxisLabelsVisible(False)
    view.SetOrientationMarkerType(view.OrientationMarkerTypeCube)
    view.SetOrientationMarkerSize(view.OrientationMarkerSizeSmall)
    low, high = points.min(axis=0), points.max(axis=0)
    if aboveLegend:
        low[2] -= (high[2] - low[2]) * _LEGEND_FRACTION
    widget = slicer.app.layoutManager().threeDWidget(0)
    (width, depth, height), centre = high - low, (low + high) / 2
    radius = max(width * widget.height / max(widget.width, 1), 1.2 * height, 40) / 2 * 1.05
    distance = radius / np.tan(np.radians(camera.GetViewAngle() / 2)) + depth / 4
    camera.SetFocalPoint(centre.tolist())
    camera.SetPosition((centre + np.array([0, distance, 0])).tolist())
    camera.SetViewUp(0, 0, 1)
    camera.SetParallelScale(radius)
    camera.ResetClippingRange()


def computeBounds(*nodes: Any) -> Array:
    """Return the lower and upper corner [2, 3] of the bounding box of `nodes`, in RAS mm."""
    box = vtk.vtkBoundingBox()
    for node in nodes:
        node.GetRASBounds(bounds := [0.0] * 6)
        box.AddBounds(bounds)
    return np.array([box.GetMinPoint(), box.GetMaxPoint()])


def showTable(table: Any) -> None:
    """Show a table node in the table view, if the layout has one."""
    if view := slicer.mrmlScene.GetSingletonNode("TableView1", "vtkMRMLTableViewNode"):
        view.SetTableNodeID(table.GetID())
        slicer.app.applicationLogic().GetSelectionNode().SetActiveTableID(table.GetID())


def _reserveLegendSpace(chart: Any) -> None:
    """Extend the x axis beyond the data by the width of the legend, which Slicer draws inside the top right corner."""
    series = list(map(chart.GetNthPlotSeriesNode, range(chart.GetNumberOfPlotSeriesNodes())))
    table, manager = series and series[0].GetTableNode(), slicer.app.layoutManager()
    if not (table and chart.GetLegendVisibility() and manager and manager.plotViewCount):
        return
    column = table.GetTable().GetColumnByName(series[0].GetXColumnName())
    if isinstance(column, vtk.vtkDataArray):
        legendPixels = _LEGEND_FRAME_PIXELS + _LEGEND_CHARACTER_PIXELS * max(len(each.GetName()) for each in series)
        fraction = min(legendPixels / max(manager.plotWidget(0).width - _AXIS_PIXELS, 1), _MAX_LEGEND_FRACTION)
        low, high = column.GetRange()
        chart.SetXAxisRangeAuto(False)
        chart.SetXAxisRange(low, low + ((high - low) or 1) / (1 - fraction))


def showChart(chart: Any, layout: str = "") -> None:
    """Show a chart node in the plot view, after switching to `layout` if that is given."""
    if layout:
        layouts.setLayout(layout)
        slicer.app.processEvents(qt.QEventLoop.ExcludeUserInputEvents)  # gives the view its new width
    _reserveLegendSpace(chart)
    if view := slicer.mrmlScene.GetSingletonNode("PlotView1", "vtkMRMLPlotViewNode"):
        view.SetPlotChartNodeID(chart.GetID())
