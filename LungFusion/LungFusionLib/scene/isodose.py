"""Isodose lines: the intersections of the slice views with isosurfaces of a dose."""

from contextlib import suppress
from typing import Any

import numpy as np
import slicer
import vtk

from lungreg import InputError
from lungreg.core.dose_metadata import format_unit
from lungreg.core.grid import Array
from lungreg.core.volume import Volume

from ..runs import Run
from . import views
from .geometry import fillImage, flipLpsRas, toRas
from .inputs import readVolume

_MAX_LEVEL_COUNT = 8
_MAX_VOXEL_COUNT = 4e6  # a larger dose is subsampled, so that its surfaces take under half a second
_COLOURS = "vtkMRMLColorTableNodeFileViridis.txt"  # distinct from the dose's own colour wash


def selectLevels(maximum: float) -> Array:
    """Return the multiples of a round step that lie below `maximum`."""
    decade = 10 ** np.floor(np.log10(maximum / _MAX_LEVEL_COUNT))
    step = next(factor * decade for factor in (1, 2, 5, 10) if maximum / (factor * decade) <= _MAX_LEVEL_COUNT + 1)
    return np.asarray(step * np.arange(1, np.ceil(maximum / step)))


def _buildSurfaces(dose: Volume, levels: Array) -> Any:
    """Return a vtkPolyData in RAS, whose scalars are the levels."""
    contourFilter, transform = vtk.vtkFlyingEdges3D(), vtk.vtkTransform()
    contourFilter.SetInputData(fillImage(vtk.vtkImageData(), dose.array))
    contourFilter.ComputeNormalsOff()
    for index, level in enumerate(levels):
        contourFilter.SetValue(index, level)
    transform.SetMatrix(toRas(dose.grid))
    transformFilter = vtk.vtkTransformPolyDataFilter()
    transformFilter.SetTransform(transform)
    transformFilter.SetInputConnection(contourFilter.GetOutputPort())
    transformFilter.Update()
    transformFilter.GetOutput().GetPointData().GetScalars().SetName("Dose")
    return transformFilter.GetOutput()


def _addModel(dose: Volume, levels: Array, name: str) -> None:
    node, display = slicer.vtkMRMLModelNode(), slicer.vtkMRMLModelDisplayNode()
    node.SetName(name)
    node.SetAttribute(views.ISODOSE, "true")
    node.SetAndObservePolyData(_buildSurfaces(dose, levels))
    for part in (node, display):
        part.SetSaveWithScene(False)
        slicer.mrmlScene.AddNode(part)
    node.SetAndObserveDisplayNodeID(display.GetID())
    with slicer.util.NodeModify(display):
        display.SetVisibility3D(False)
        display.SetVisibility2D(True)
        display.SetSliceIntersectionThickness(2)
        display.SetActiveScalar("Dose", vtk.vtkAssignAttribute.POINT_DATA)
        display.SetAndObserveColorNodeID(_COLOURS)
        display.SetScalarRangeFlag(display.UseManualScalarRange)
        display.SetScalarRange(0, levels[-1])
        display.SetScalarVisibility(True)
    metadata = dose.provenance.dose
    legend = views.addLegend(
        node, format_unit(metadata.quantity) if metadata and metadata.unit else "", isInSlices=True
    )
    legend.SetSaveWithScene(False)
    legend.SetNumberOfLabels(len(levels) + 1)  # one at 0, and one at each level
    legend.SetPosition(0.02, 0.4)  # opposite the legend of the colour wash


def showIsodoseLines(run: Run, node: Any) -> Array:
    """Show the lines of the dose `node` for `run`, and return the position of its maximum in RAS mm.

    They are not saved with the scene, but recreated when it is loaded.
    """
    views.removeIsodoseLines()
    with suppress(InputError):  # the node has been edited since a task accepted it
        dose = readVolume(node, "The dose")
        step = int(np.ceil(np.cbrt(dose.array.size / _MAX_VOXEL_COUNT)))
        part = dose.crop((slice(None, None, step),) * 3)
        dose = Volume(np.nan_to_num(part.array).astype(np.float32), part.grid, dose.provenance)
        if (maximum := float(dose.array.max())) > max(dose.array.min(), 0) and min(dose.grid.size) > 1:
            _addModel(dose, selectLevels(maximum), f"{node.GetName()} isodose lines")
            run["isodoseSource"] = node
            return flipLpsRas(dose.grid.get_points(dose.array == maximum)[0])
    return np.asarray(views.computeBounds(node).mean(axis=0))
