"""A deformation model kept in a text node, so that it stays with the saved scene."""

import base64
import functools
import io
from collections.abc import Sequence
from typing import Any

import slicer
from slicer.i18n import tr as _

from lungreg import DeformationModel, InputError
from lungreg.core.errors import require_choice, require_range
from lungreg.core.table import Field, Table
from lungreg.models.file import read_model

from .. import runs
from ..runs import MODEL_ATTRIBUTE, MODEL_PLOTS, ImportedResult
from . import shapes, views
from .inputs import requireNode, splitSelection
from .outputs import writeChart, writeTable
from .provenance import storeQuality
from .results import importResult, selectFigures


def _writeModel(model: DeformationModel, name: str) -> Any:
    node = slicer.vtkMRMLTextNode()
    node.SetName(slicer.mrmlScene.GenerateUniqueName(name))
    node.SetAttribute(MODEL_ATTRIBUTE, "npz-base64")  # before it is added, since the selectors filter by it
    node.SetAttribute("LungFusion.Modes", str(len(model.modes)))
    node.SetText(base64.encodebytes(model.to_bytes()).decode("ascii"))
    node.SetForceCreateStorageNode(node.CreateStorageNodeAlways)
    return slicer.mrmlScene.AddNode(node)


@functools.lru_cache(1)  # each slider step reads the same model
def _decodeModel(text: str, name: str) -> DeformationModel:
    try:
        content = base64.b64decode(text)
    except ValueError as error:
        raise InputError(f"{name} is not a LungFusion model; choose another.") from error
    return read_model(io.BytesIO(content), name)


def readModel(model: Any) -> DeformationModel:
    """Return the model in a text node. A `lungreg.DeformationModel` is returned as it is."""
    if isinstance(model, DeformationModel):
        return model
    requireNode(model, "vtkMRMLTextNode", "The model", "a deformation model's node")
    return _decodeModel(model.GetText(), f"The model {model.GetName()}")


def importModel(model: DeformationModel, name: str, report: str = "", *, show: bool = True) -> ImportedResult:
    """Add `model` as a node called `name`, with its summary, mean surface, variance plot and the HTML `report`."""
    with importResult(model, _("Model"), name, [], show) as importer:
        node, summary = _writeModel(model, name), model.summary()
        table = writeTable(summary, f"{importer.name} summary")
        storeQuality(table, model.quality)
        importer.nodes = {"model": node, "summary": table}
        figures = selectFigures(summary, model.headline_keys)
        importer.recordRun("model", "summary", figures, report, variance=_getChart(node, "variance", 1))
        writeModelSurface(node, ())
    return ImportedResult(model, importer.nodes, table, model=node)


def readSubjects(subjects: Sequence[Any], breaths: bool) -> dict[str, Any]:
    """Return the shapes by node name, for `lungreg.train_model`. With `breaths`, each subject is a tuple of phases."""
    subjectsByName: dict[str, Any] = {}
    for number, subject in enumerate(subjects, 1):
        phases = subject if breaths and isinstance(subject, tuple | list) else [subject]
        phaseShapes = tuple(shapes.readShape(phase, f"Subject {number}") for phase in phases)
        name = splitSelection(phases[0])[0].GetName()
        subjectsByName[f"{name} ({number})" if name in subjectsByName else name] = (
            phaseShapes if breaths else phaseShapes[0]
        )
    return subjectsByName


def writeModelSurface(node: Any, weights: Sequence[float]) -> Any:
    """Write and return the surface node of the model `node` at `weights`, in standard deviations."""
    role, surface = "LungFusion.surface", readModel(node).surface(weights)
    surfaceNode = shapes.writeSurface(surface, f"{node.GetName()} surface", node.GetNodeReference(role))
    node.SetNodeReferenceID(role, surfaceNode.GetID())
    node.SetAttribute(runs.MODEL_WEIGHTS, " ".join(map(str, weights)) or "0")
    return surfaceNode


def showSurface(node: Any, weights: Sequence[float]) -> Any:
    """Update and return the model's surface node. The camera moves only if the surface was hidden."""
    previous = node.GetNodeReference("LungFusion.surface")
    isShown, surface = previous and previous.GetDisplayVisibility(), writeModelSurface(node, weights)
    if not isShown:
        runs.moveToSibling(node, surface)
        views.resetViews("model")
        surface.SetDisplayVisibility(True)
        views.fitCamera(views.computeBounds(surface))
    return surface


def _computePlotColumns(model: DeformationModel, plot: str, firstMode: int) -> tuple[str, dict[str, Any]]:
    """Return the title of the y axis, and the columns by label, with x first."""
    counts = list(range(len(model.modes) + 1))
    if plot == "normality":
        require_range("The first mode", firstMode, 1, len(model.modes))
        columns = {
            f"Mode {mode + 1}, p = {model.normality[mode]:.2g}": model.normal_plot(mode)[1]
            for mode in counts[:-1][firstMode - 1 : firstMode + 2]
        }
        return "Weight", {"Normal quantile": model.normal_plot(0)[0], **columns}
    if plot == "variance":
        title, values = "Cumulative variance (%)", [0, *100 * model.cumulative_variance]
    else:
        title, values = "Leave-one-out error (mm)", [*model.leave_one_out_mm]
    return title, {"Modes": counts, title: values}


def _getChart(node: Any, plot: str, firstMode: int) -> Any:
    require_choice("The plot", plot, tuple(MODEL_PLOTS))
    role = f"LungFusion.{plot}{firstMode if plot == 'normality' else ''}"
    if node.GetNodeReference(role) is None:
        title, columns = _computePlotColumns(readModel(node), plot, firstMode)
        rows = tuple(tuple(map(float, row)) for row in zip(*columns.values(), strict=True))
        name = f"{node.GetName()} {MODEL_PLOTS[plot].lower()}"
        fields = [Field(f"column_{index}", label) for index, label in enumerate(columns)]
        table = writeTable(Table.from_fields(fields, rows), name + " values", rounded=False)
        chart = writeChart(table, name, MODEL_PLOTS[plot], title, isScatter=plot == "normality")
        chart.SetLegendVisibility(plot == "normality")
        node.SetNodeReferenceID(role, chart.GetID())
        runs.moveToSibling(node, table, chart)
    return node.GetNodeReference(role)


def showPlot(node: Any, plot: str, firstMode: int) -> Any:
    """Show and return the chart with the key `plot`. `firstMode` counts from 1."""
    views.showChart(chart := _getChart(node, plot, firstMode), "model")
    return chart
