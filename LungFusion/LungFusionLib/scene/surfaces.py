"""Models for the 3D view: lobes coloured by their function, a fitted shape, a moving tumour and the lungs."""

import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import slicer
import vtk
from slicer.i18n import tr as _
from vtk.util import numpy_support

from lungreg.core.structures.structure import Structure

from ..runs import Run
from . import outputs, shapes, views
from .anatomy import buildSurface
from .geometry import flipLpsRas

_PERCENT_COLOURS = "vtkMRMLColorTableNodeFileViridis.txt"
_LABEL_SPACING_MM = 30.0
_TUMOUR_DIAMETER_VOXELS = 30  # a finer surface makes the playback stutter
_TUMOUR = re.compile("gtv|tumou?r|lesion|nodule", re.IGNORECASE)


def _separateLabels(centres: Any) -> Any:
    """Return `centres` [n, 3], with those that would overlap in the anterior view moved inferiorly."""
    positions = centres[order := np.argsort(-centres[:, 2])]
    for index, position in enumerate(positions):
        for above in positions[:index]:
            if abs(position[0] - above[0]) < 2 * _LABEL_SPACING_MM:
                position[2] = min(position[2], above[2] - _LABEL_SPACING_MM)
    return positions[np.argsort(order)]


def _writeLabels(name: str, centres: Any, texts: Sequence[str]) -> Any:
    node = outputs.writePoints(_separateLabels(centres), name, texts)
    node.SetLocked(True)
    display = node.GetDisplayNode()
    with slicer.util.NodeModify(display):
        display.SetVisibility(False)  # until the run is shown
        display.SetVisibility2D(False)
        display.SetOccludedVisibility(True)  # they lie inside the lobes
        display.SetOccludedOpacity(1.0)
        display.SetSelectedColor(1, 1, 1)
        display.SetGlyphScale(0.5)
        display.SetTextScale(3.0)
        display.GetTextProperty().SetBackgroundColor(0, 0, 0)
        display.GetTextProperty().SetBackgroundOpacity(0.6)
    return node


def _writeColouredModel(name: str, title: str, meshes: Sequence[Any], percents: Sequence[float]) -> Any:
    appendFilter = vtk.vtkAppendPolyData()
    for mesh, percent in zip(meshes, percents, strict=True):
        (part := vtk.vtkPolyData()).ShallowCopy(mesh)
        values = numpy_support.numpy_to_vtk(np.full(mesh.GetNumberOfPoints(), percent), deep=True)
        values.SetName("Share")
        part.GetPointData().SetScalars(values)
        appendFilter.AddInputData(part)
    appendFilter.Update()
    node = outputs.createNode("vtkMRMLModelNode", name)
    node.SetAndObservePolyData(appendFilter.GetOutput())
    node.CreateDefaultDisplayNodes()
    display = node.GetDisplayNode()
    display.SetVisibility(False)
    display.SetActiveScalar("Share", vtk.vtkAssignAttribute.POINT_DATA)
    display.SetAndObserveColorNodeID(_PERCENT_COLOURS)
    display.SetScalarRangeFlag(display.UseManualScalarRange)
    display.SetScalarRange(0, 20 * np.ceil(max(*percents, 1) / 20))  # so that the legend's ticks are integers
    display.SetScalarVisibility(True)
    display.SetAmbient(0.3)  # so that shading is not mistaken for a lower value
    display.SetDiffuse(0.7)
    views.addLegend(node, title, "%.0f")
    return node


def addLobeModels(run: Run, lobes: Sequence[Structure], table: Any) -> None:
    """Add a model and labels for each tracer of the `LobarTable` `table`, and store where the slice views cut."""
    surfaces = {lobe.name: buildSurface([lobe]) for lobe in lobes if lobe.name in table.rows}
    surfaces = {name: surface for name, surface in surfaces.items() if len(surface.points)}
    if not surfaces:
        return
    centres = np.array([surface.compute_mass_properties()[1] for surface in surfaces.values()])
    meshes, rows = list(map(shapes.toMesh, surfaces.values())), [table.rows[n] for n in surfaces]
    titles = {"ventilation": _("Ventilation (%)"), "perfusion": _("Perfusion (%)")}
    minDensityIndex = 0
    for tracer in table.tracers:
        percents = [getattr(row, f"{tracer}_percent") for row in rows]
        if None in percents:  # a failed fit has none
            continue
        name = f"{run.getText('Name')} {tracer}"
        texts = [f"{row.name} {percent:.0f}%" for row, percent in zip(rows, percents, strict=True)]
        run[f"{tracer}.shares"] = _writeColouredModel(f"{name} 3D", titles[tracer], meshes, percents)
        run[f"{tracer}.labels"] = _writeLabels(f"{name} labels", centres, texts)
        minDensityIndex = int(np.argmin(np.divide(percents, [row.volume_ml or np.inf for row in rows])))
    # Through the lobe with the least function per volume, moved halfway to the lungs' mid-coronal plane.
    lungs = flipLpsRas(np.vstack([surface.points for surface in surfaces.values()]))
    cutPoint = flipLpsRas(centres[minDensityIndex])
    cutPoint[1] = (cutPoint[1] + lungs[:, 1].mean()) / 2
    box = lungs.min(axis=0) - 20, lungs.max(axis=0) + 20
    run.setText("Place", json.dumps(np.array([*box, cutPoint]).tolist()))


def addFitModels(run: Run, target: Any, result: Any) -> None:
    """Add surfaces of `target` in magenta and `result` in green. Each is a label map, a surface or structures."""
    shapesByRole = {"target": (target, (0.9, 0.35, 0.9)), "result": (result, (0.3, 0.85, 0.35))}
    for role, (shape, colour) in shapesByRole.items():
        node = shapes.writeSurface(buildSurface(shape), f"{run.getText('Name')} {role} 3D")
        node.GetDisplayNode().SetColor(*colour)
        node.GetDisplayNode().SetVisibility2D(True)
        run[f"{role}.surface"] = node
    legend = [[_("Target in 3D"), _("magenta")], [_("Result in 3D"), _("green")]]
    run.setText("Figures", json.dumps(run.figures + legend))


def addTumourModel(run: Run, sequenceWriter: Any, phases: Sequence[Sequence[Structure]]) -> None:
    """Add a surface sequence of the structure that is named like a tumour, or else of the smallest."""
    candidates = [(not _TUMOUR.search(s.name), s.volume_ml, i) for i, s in enumerate(phases[0])]
    if not (candidates := [entry for entry in candidates if entry[1] > 0]):
        return
    index, items = min(candidates)[2], [slicer.vtkMRMLModelNode() for _phase in phases]
    tumour = phases[0][index]
    spacingMm = np.cbrt(1000 * tumour.volume_ml) / _TUMOUR_DIAMETER_VOXELS
    for item, structures in zip(items, phases, strict=True):
        item.SetAndObservePolyData(shapes.toMesh(buildSurface([structures[index]], spacingMm)))
    run["tumour"] = sequenceWriter.addSequence(f"{run.getText('Name')} {tumour.name} 3D", items)
    proxy = sequenceWriter.browser.GetProxyNode(run["tumour"])
    proxy.CreateDefaultDisplayNodes()
    proxy.GetDisplayNode().SetColor(*(tumour.colour or (0.9, 0.2, 0.2)))


def addLungModel(run: Run, lungs: Any) -> None:
    """Add a translucent surface of the mask `lungs`, as a spatial reference."""
    node = run["lungs"] = shapes.writeSurface(buildSurface(lungs), f"{run.getText('Name')} lungs 3D")
    node.GetDisplayNode().SetOpacity(0.2)
