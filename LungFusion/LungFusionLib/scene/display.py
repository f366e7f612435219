"""Arranges the views for each kind of run. It reads only the scene, so it also works in a reopened one."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import slicer
from slicer.i18n import tr as _

from lungreg.core.dose_metadata import format_unit

from ..jobs import handleEvents
from ..runs import Run
from . import anatomy, doses, frames, inputs, isodose, locations, outputs, views

_HOT = "vtkMRMLColorTableNodeFileInferno.txt"
_DIVERGING = "vtkMRMLColorTableNodeFileDivergingBlueRed.txt"
_MAX_ERROR_MM = 12.0  # as in the report
_BREATH_SECONDS = 4.0
ERROR_MAP = "error_bound"
_MASKED_ERROR_MAP = "error_bound.inside"
_SCANS = ("warped", "mid_position", "average", "mip", "ct_on_spect")  # outputs that are shown in grey
_ON_CT_SUFFIXES = ("_on_ct", "_relative", "mismatch")  # of a fusion's volumes in the CT's space, not the SPECT's
_CHANGE_MAPS = ("perfusion_change", "ventilation_change")
_MAX_CHANGE_POINTS, _MIN_CHANGE_POINTS = 100, 15  # a smaller change is transparent, as is all outside the lungs
_MIN_MISMATCH_PERCENT = 40.0
_AIR_BELOW_HU, _BONE_ABOVE_HU = -900, 100  # every chest CT has both


def _estimateMaximum(node: Any) -> float:
    """Return the 99.8th percentile of the positive values, which ignores an isolated hot spot."""
    values = slicer.util.arrayFromVolume(node)[::2, ::2, ::2]
    values = values[values > 0]
    return float(np.percentile(values, 99.8)) if values.size else 1.0


def _setChangeDisplay(node: Any) -> None:
    """Show a gain in green and a loss in magenta. A threshold could not make the middle of the range transparent."""
    colours = outputs.createNode("vtkMRMLColorTableNode", f"{node.GetName()} colours")
    colours.SetTypeToUser()
    colours.SetNumberOfColors(2 * _MAX_CHANGE_POINTS + 1)
    for index, points in enumerate(range(-_MAX_CHANGE_POINTS, _MAX_CHANGE_POINTS + 1)):
        fullColour = np.array((0.0, 0.8, 0.2) if points > 0 else (0.9, 0.0, 0.7))
        colour = fullColour * np.interp(abs(points), (0, _MAX_CHANGE_POINTS), (0.3, 1))  # dim, as the lung is dark
        colours.SetColor(index, str(points), *colour.tolist(), float(abs(points) >= _MIN_CHANGE_POINTS))
    views.setWindow(node, -_MAX_CHANGE_POINTS, _MAX_CHANGE_POINTS, colours.GetID())
    views.addLegend(node, _("Change"), "%.0f")


def setMapDisplay(key: str, node: Any) -> None:
    """Set the colour table, threshold and legend of the output volume with the name `key`, unless it is a scan."""
    if key in _SCANS:
        return
    if key in _CHANGE_MAPS:
        _setChangeDisplay(node)
        return
    if key == "mismatch":
        title, colours, threshold, maximum = _("Mismatch (%)"), _HOT, _MIN_MISMATCH_PERCENT, 100.0
    elif key in ("perfusion_relative", "ventilation_relative"):
        title, colours, threshold, maximum = _("Q (%)") if key[0] == "p" else _("V (%)"), _HOT, 1e-6, 150.0
    elif key in ("vq_ratio", "jacobian"):
        title = "V/Q" if key == "vq_ratio" else _("Jacobian")
        colours, threshold, maximum = _DIVERGING, 1e-6 if key == "vq_ratio" else -1e30, 2.0
    elif key == ERROR_MAP:
        title, colours, threshold, maximum = _("Error (mm)"), _HOT, 1e-6, _MAX_ERROR_MM
    else:
        metadata = doses.getFileMetadata(node)
        title = format_unit(metadata.quantity) if metadata else key.partition("_")[0].capitalize()
        colours, threshold, maximum = _HOT, 0.05 * (maximum := _estimateMaximum(node)), maximum
    views.setWindow(node, 0, maximum, colours)
    views.setThreshold(node, threshold)
    views.addLegend(node, title, "%.0f" if maximum >= 12 else "%.2f")


def maskErrorMap(run: Run) -> None:
    """Add a copy of the run's error bound for the views, without the large values in the air around the patient."""
    if node := run[ERROR_MAP]:
        inside = anatomy.maskOutsideBody(inputs.readVolume(node, "The error bound"), run["fixed"])
        run[_MASKED_ERROR_MAP] = outputs.writeVolume(inside, f"{node.GetName()} in the body")
        setMapDisplay(ERROR_MAP, run[_MASKED_ERROR_MAP])


def findErrorMap(run: Run) -> Any:
    """Return the node that shows the run's error bound, or None."""
    return run.findNode(_MASKED_ERROR_MAP, ERROR_MAP)


def _isVolume(node: Any) -> bool:
    return bool(node and node.IsA("vtkMRMLScalarVolumeNode") and node.GetImageData())


def _isCt(node: Any) -> bool:
    low, high = node.GetImageData().GetScalarRange()
    return bool(low < _AIR_BELOW_HU and high > _BONE_ABOVE_HU)


def fitChest(volume: Any, viewNames: Any = views.DEFAULT_VIEWS) -> None:
    """Fit the body in the node `volume` into the slice views, which then cut its right lung."""
    views.fitSlices(*anatomy.locateChest(volume), viewNames)


def _showFusion(run: Run, output: str) -> None:
    views.resetViews("anatomy")
    output = "mismatch" if output == "defects" and run["mismatch"] else output
    if output.endswith(_ON_CT_SUFFIXES):
        if not _isVolume(run["moving"]):  # the CT has been deleted
            views.showLayers(run[output])
            return fitChest(run[output])
        views.showLayers(run["moving"], run[output], 0.6)
        if run["function_on_ct"]:
            views.showOutlines(run["function_on_ct"])
        return fitChest(run["moving"])
    output = output if _isVolume(run[output]) else "perfusion" if run["perfusion"] else "ventilation"
    views.showLayers(run["ct"], run[output], 0.6)
    for node in filter(None, (run["lobes"], run["regions"])):
        views.showOutlines(node)
    tracer = "ventilation" if output == "ventilation" or not run["perfusion"] else "perfusion"
    if model := run[f"{tracer}.shares"]:
        model.SetDisplayVisibility(True)
        views.fitCamera(views.computeBounds(model), aboveLegend=True)
        if labels := run[f"{tracer}.labels"]:
            labels.SetDisplayVisibility(True)
    if focus := run.getText("Place"):
        *box, cutPoint = np.array(json.loads(focus))
        views.fitSlices(np.array(box), cutPoint)
    elif _isVolume(run["ct"]):
        fitChest(run["ct"])


def _showOnCt(run: Run, layer: Any = None, outlined: Any = None, filled: Any = None) -> None:
    """Show the run's CT above its table, with a volume `layer` and an `outlined` and a `filled` segmentation."""
    scan = run["fixed"] if _isVolume(run["fixed"]) else layer
    views.resetViews("slices")
    views.showLayers(scan, None if scan is layer else layer, 0.7)
    for node in filter(None, (outlined, filled)):
        views.showOutlines(node)
        node.GetDisplayNode().SetVisibility2DFill(node is filled)
        node.GetDisplayNode().SetVisibility2DOutline(node is outlined)
    if scan:
        fitChest(scan)


def _showLobes(run: Run, _output: str) -> None:
    """Fill the lobes faintly, and draw each fissure in the colours of seen and not seen."""
    _showOnCt(run, filled=run["fissures"])
    if run["fissures"]:
        run["fissures"].GetDisplayNode().SetOpacity2DFill(0.8)
    if lobes := run["lobes"]:
        views.showOutlines(lobes)
        lobes.GetDisplayNode().SetVisibility2DFill(True)
        lobes.GetDisplayNode().SetOpacity2DFill(0.15)
        lobes.GetDisplayNode().SetSliceIntersectionThickness(1)
    for node in run.listInputNodes():
        if node.IsA("vtkMRMLMarkupsNode"):
            node.SetDisplayVisibility(True)


def _showEmphysema(run: Run, output: str) -> None:
    filled = run["emphysema"] if output == "candidates" else run.findNode("prm", "emphysema")
    _showOnCt(run, outlined=run["lobes"], filled=filled)


def _showFunctionChange(run: Run, output: str) -> None:
    _showOnCt(run, run[output] if output in _CHANGE_MAPS else run.findNode(*_CHANGE_MAPS), run["changes"])


def showOverlay(run: Run) -> None:
    """Blend the fixed image in magenta with the moving and the warped one in green; aligned tissue is grey."""
    fixed, moving, warped = scans = [run[key] for key in ("fixed", "moving", "warped")]
    if not all(map(_isVolume, scans)):
        return
    views.removeOverlay()
    windows: list[tuple[float, float]] = [views.CT_WINDOW] * 2
    if not (_isCt(fixed) and _isCt(moving)):
        windows = [(node.GetImageData().GetScalarRange()[0], _estimateMaximum(node)) for node in scans[:2]]
    background = views.createTintedCopy(fixed, "Magenta", windows[0])
    for column, node in (("Before", moving), ("After", warped)):
        foreground = views.createTintedCopy(node, "Green", windows[1])
        if node.GetParentTransformNode() in frames.findPreviewTransforms(scans):  # "Before" must not show the result
            foreground.SetAndObserveTransformNodeID(None)
        views.showLayers(background, foreground, views=views.getComparisonViews(column), isAdditive=True)
    run.setText("Overlaid", "true")


def _showRegistration(run: Run, output: str) -> None:
    fixed, error = run.findNode("fixed", "warped"), findErrorMap(run)
    if not _isVolume(fixed):
        return views.resetViews("table")
    if _isVolume(run[output]):
        return _showMap(run, output)
    isFlat = 1 in fixed.GetImageData().GetDimensions()
    views.resetViews("overlay" if error is None or isFlat else "overlay_error")
    showOverlay(run)
    views.showLayers(fixed, run["warped"])
    if error is not None:
        setMapDisplay(ERROR_MAP, error)  # a view that was created after a legend does not draw it
    views.showLayers(fixed, error, 0.7, views=views.getComparisonViews("Error"))
    afterViews = [*views.DEFAULT_VIEWS, *views.getComparisonViews("After"), *views.getComparisonViews("Error")]
    if run["structures"]:
        views.showOutlines(run["structures"], afterViews)
    fitChest(fixed, [*afterViews, *views.getComparisonViews("Before")])
    if isFlat:
        views.alignSlices(fixed, [*views.getComparisonViews("Before"), *views.getComparisonViews("After")])
    views.linkViews(views.COMPARISON_VIEWS, True)


def _showContours(run: Run) -> None:
    for node in (run["structures"], run["shownStructures"]):
        if isinstance(node, slicer.vtkMRMLSegmentationNode):  # in an evaluation, "structures" is a table
            views.showOutlines(node)


def _showMap(run: Run, output: str) -> None:
    """Show the volume `output` over the fixed image, or alone if it is a scan."""
    views.resetViews("slices")
    scan = run[output] if output in _SCANS else run.findNode("fixed", output)
    layer = run.findNode(_MASKED_ERROR_MAP, output) if output == ERROR_MAP else run[output]
    views.showLayers(scan, None if scan is layer else layer, 0.6)
    _showContours(run)
    if doses.getFileMetadata(layer):
        isodose.showIsodoseLines(run, layer)
    fitChest(scan)


def _showStatistics(run: Run, output: str) -> None:
    """Show contours and isodose lines on the fixed image, or else on the dose, above the table and the DVH."""
    if _isVolume(scan := run[f"{output}.scan"]):  # the contours on one scan of a course
        views.resetViews("slices")
        views.showLayers(scan)
        views.showOutlines(run[output])
        return views.fitSlices(views.computeBounds(scan), np.array(json.loads(run.getText(f"{output}.Position"))))
    if _isVolume(run[output]):
        return _showMap(run, output)
    dose, chart = run.findNode("total_dose", "dose", "shownDose"), run["dvh"]
    scan = next(filter(_isVolume, (run["fixed"], dose)), None)
    views.resetViews(("dose" if chart else "slices") if scan else ("plot" if chart else "table"))
    if scan:
        views.showLayers(scan)
        _showContours(run)
        if _isVolume(dose):
            views.fitSlices(views.computeBounds(scan), isodose.showIsodoseLines(run, dose))
        else:
            fitChest(scan)
    if chart:
        views.showChart(chart)


def _showSeries(run: Run, output: str) -> None:
    browser, chart = run["browser"], run["distances"]
    phase = browser and browser.GetProxyNode(browser.GetMasterSequenceNode())
    if not _isVolume(phase):
        return views.resetViews("table")
    views.resetViews("motion" if chart else "anatomy")
    if chart:
        views.showChart(chart)
    layer = run[output] if _isVolume(run[output]) else None
    if layer:  # it lies on the reference phase
        browser.SetSelectedItemNumber(int(run.getText("Reference")))
    background, foreground = (layer, None) if layer and output in _SCANS else (phase, layer)
    views.showLayers(background, foreground)
    body, cutPoint = anatomy.locateChest(phase)
    contours, points, tumour = (
        run[key] and browser.GetProxyNode(run[key]) for key in ("structures", "points", "tumour")
    )
    for node in filter(None, (points, tumour, run["lungs"])):
        node.SetDisplayVisibility(True)
    if tumour:
        cutPoint = views.computeBounds(tumour).mean(axis=0)
    elif points and points.GetNumberOfControlPoints():
        cutPoint = slicer.util.arrayFromMarkupsControlPoints(points)[0]
    outlineKeys = {
        "mid_position": ("mid_position_structures", "mid_position_ptv"),
        "ventilation": ("ventilation_unreliable", "ventilation_lobes"),
    }
    outlined = [run[key] for key in outlineKeys[output]] if output in outlineKeys else [run.findNode("ptv", "itv")]
    for node in filter(None, outlined + [contours] * (output not in _SCANS)):
        views.showOutlines(node)
    if layer and doses.getFileMetadata(layer):
        isodose.showIsodoseLines(run, layer)
    views.fitSlices(body, cutPoint)
    views.fitCamera(views.computeBounds(run["lungs"]) if run["lungs"] else body)
    handleEvents()
    slicer.modules.sequences.showSequenceBrowser(browser)
    handleEvents()
    with slicer.util.NodeModify(browser):  # each change updates every proxy
        browser.SetPlaybackRateFps(browser.GetNumberOfItems() / _BREATH_SECONDS)
        browser.SetPlaybackActive(layer is None)
    handleEvents()


def _showShapes(run: Run, _output: str) -> None:
    views.resetViews("shapes")
    models = [node for node in (run["target.surface"], run["result.surface"]) if node]
    for node in models:
        node.SetDisplayVisibility(True)
    if models:
        views.fitCamera(views.computeBounds(*models))


def _showModel(run: Run, _output: str) -> None:
    views.resetViews("model")
    if surface := run["model"] and run["model"].GetNodeReference("LungFusion.surface"):
        surface.SetDisplayVisibility(True)
        views.fitCamera(views.computeBounds(surface))
    if run["variance"]:
        views.showChart(run["variance"])


SHOW_BY_KIND: dict[str, Callable[[Run, str], None]] = {  # each takes the run, and an output name or ""
    "dose": _showStatistics,
    "fusion": _showFusion,
    "lobes": _showLobes,
    "emphysema": _showEmphysema,
    "function change": _showFunctionChange,
    "registration": _showRegistration,
    "accuracy": _showStatistics,
    "series": _showSeries,
    "shapes": _showShapes,
    "model": _showModel,
}


def showRun(run: Run, output: str = "") -> None:
    """Show the run's overview, or the table, volume or plot with the name `output`."""
    node = run[output] if output else None
    SHOW_BY_KIND[run.getText("Kind")](run, output)
    isTable = node and node.IsA("vtkMRMLTableNode")
    views.showTable(node if isTable else run.findNode("shownTable", "dose_statistics") or run.table)
    if node and node.IsA("vtkMRMLPlotChartNode"):
        views.showChart(node, "plot")
    locations.connectTableViews()


def restoreViews(runs: Sequence[Run]) -> None:
    """Recreate the tinted volumes and isodose lines of a loaded scene, which are not saved."""
    for run in [run for run in runs if run.getText("Overlaid")][-1:]:
        showOverlay(run)
    for run in [run for run in runs if run["isodoseSource"]][-1:]:
        isodose.showIsodoseLines(run, run["isodoseSource"])
    locations.connectTableViews()


def showScan(volume: Any) -> None:
    """Show an example's volume node in the default layout."""
    views.resetViews("default")
    views.showLayers(volume)
    fitChest(volume)


def showSurfaces(*segmentations: Any) -> None:
    """Show an example's segmentation nodes in the slice views and in 3D."""
    views.resetViews("default")
    for node in segmentations:
        node.CreateClosedSurfaceRepresentation()
        node.SetDisplayVisibility(True)
    box = views.computeBounds(*segmentations)
    views.fitSlices(box, box.mean(axis=0))
    views.fitCamera(box)
