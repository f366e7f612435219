"""The locations of findings and of table rows, and the jump of the views to one."""

import json
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import slicer

from lungreg.core.quality import Finding, Quality
from lungreg.core.table import Table

from ..runs import findProducingRun
from .geometry import flipLpsRas, transformPoints

_ROW_LOCATIONS = "LungFusion.RowLocations"  # JSON: for each row, its location in LPS mm or null
_connectedTableViews: list[Any] = []


def listLocatedFindings(quality: Quality | None) -> list[Finding]:
    """Return the findings with a location. An inherited one is omitted: it lies in the space of another run."""
    findings = quality.findings if quality else ()
    return [each for each in findings if each.location_mm and "input" not in dict(each.context)]


def _findLocationColumns(table: Table) -> list[int]:
    """Return the indices of the columns with the keys l, p and s, with any common prefix and an optional "_mm"."""
    keys = [field.key for field in table.fields]
    for match in filter(None, (re.fullmatch(r"(.*_|)l(_mm|)", key) for key in keys)):
        if set(axisKeys := [match[1] + axis + match[2] for axis in "lps"]) <= set(keys):
            return list(map(keys.index, axisKeys))
    return []


def storeRowLocations(node: Any, table: Table, quality: Quality) -> None:
    """Store the location of each row of `table` in its `node`: its coordinates, or those of the finding in it."""
    columns, findings = _findLocationColumns(table), listLocatedFindings(quality)
    locations: list[Any] = []
    for row in table.rows:
        cells = [row[index] for index in columns]
        isLocated = cells and all(isinstance(cell, int | float) and math.isfinite(cell) for cell in cells)
        locations.append(cells if isLocated else next((f.location_mm for f in findings if f.message in row), None))
    node.SetAttribute(_ROW_LOCATIONS, json.dumps(locations) if any(locations) else None)


def jumpTo(locationMm: Sequence[float]) -> None:
    """Centre every slice view, and the crosshair, on `locationMm` in LPS."""
    position = flipLpsRas(np.array([*locationMm, 0.0][:3])).tolist()  # a 2D image lies at z = 0
    for view in slicer.util.getNodesByClass("vtkMRMLSliceNode"):
        view.JumpSliceByCentering(*position)
    if crosshair := slicer.mrmlScene.GetFirstNodeByClass("vtkMRMLCrosshairNode"):
        crosshair.SetCrosshairRAS(position)
        crosshair.SetCrosshairMode(crosshair.ShowSmallBasic)


def _toShownSpace(table: Any, locationMm: Sequence[float]) -> Sequence[float]:
    """Map a location in one of a run's "MovingTables" to the fixed space, unless the views show the moving image."""
    run = findProducingRun(table)
    if not (run and run["transform"] and table in map(run.__getitem__, run.getText("MovingTables").split())):
        return locationMm
    layers = slicer.mrmlScene.GetSingletonNode("Red", "vtkMRMLSliceCompositeNode")
    if layers and run["moving"] and layers.GetBackgroundVolumeID() == run["moving"].GetID():
        return locationMm
    return list(transformPoints(run["transform"].GetTransformToParent(), np.array([locationMm], float))[0])


def jumpToRow(node: Any, rowIndex: int) -> None:
    """Jump to the location of a row of the table `node`, if it has one."""
    locations = json.loads((node and node.GetAttribute(_ROW_LOCATIONS)) or "[]")
    if 0 <= rowIndex < len(locations) and locations[rowIndex]:
        jumpTo(_toShownSpace(node, locations[rowIndex]))


def connectTableViews() -> None:
    """Make a click on a row in any of the layout's table views call `jumpToRow`."""
    manager = slicer.app.layoutManager()
    for index in range(manager.tableViewCount if manager else 0):
        if (view := manager.tableWidget(index).tableView()) not in _connectedTableViews:
            _connectedTableViews.append(view)
            view.connect("clicked(QModelIndex)", lambda cell, view=view: jumpToRow(view.mrmlTableNode(), cell.row()))
