"""The correction of a lobe segmentation in the scene, which overwrites the nodes of its run."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import slicer

from lungreg import InputError
from lungreg.core.grid import Array
from lungreg.tasks.outputs import Segmentation

from ..jobs import Job, Steps, toSnakeCase
from ..runs import Run
from . import dependencies, frames, inputs, locations, outputs, shapes, tasks
from .fingerprints import areEqual, describeContent, describeParents
from .geometry import flipLpsRas, getWorldTransform, transformPoints
from .provenance import storeQuality

_CLOSED_SURFACE = "Closed surface"
_cache: dict[str, Any] = {}  # the latest `LobeSegmentation` as "result", and the "key" of its measurements


def _describeMeasurements(run: Run) -> list[Any]:
    """Return the fingerprint of all that the lobes of `run` depend on, except the points."""
    return [describeContent(run["fixed"]), describeParents(run["fixed"], ()), run.getText("Absent")]


def hasMeasurements(run: Run) -> bool:
    """Return whether `correctRun` can do without the worker."""
    return bool(run["fixed"] and _cache and areEqual(_cache["key"], _describeMeasurements(run)))


def listFigures(result: Any) -> list[list[str]]:
    """Return a header row, and each lobe's volume."""
    return [list(row) for row in (result.lobe_table.columns, *result.lobe_table.format_rows())]


def recordResult(run: Run, result: Any) -> None:
    """Keep the measurements of the `LobeSegmentation` `result`, and the fingerprint of the lobes as written."""
    _cache.update(key=_describeMeasurements(run), result=result)
    run.setText("WrittenLobes", json.dumps(describeContent(run["lobes"])))


def _readPlacedPoints(node: Any) -> Array:
    """Return the points [n, 3] in LPS mm, without the one that follows the cursor during placement."""
    inputs.requireNode(node, "vtkMRMLMarkupsNode", "A fissure's points", "a point list")
    points = flipLpsRas(np.array(describeContent(node)).reshape(-1, 3))
    return transformPoints(getWorldTransform(node), points) if len(points) else points


def _requireCorrectable(run: Run) -> None:
    if run.getText("Kind") != "lobes":
        raise InputError(f"{run.table.GetName()} is no result of segmentLobes; give the table of one.")
    if not (run["fixed"] and run["lobes"]):
        raise InputError(f"The CT or the lobes of {run.getText('Name')} have been deleted; segment the lobes again.")
    if not areEqual(json.loads(run.getText("WrittenLobes")), describeContent(run["lobes"])):
        raise InputError(
            f"{run['lobes'].GetName()} has been edited, and a correction would overwrite that; undo the change of "
            "the points, or segment the lobes again with them."
        )


def _overwriteSegments(node: Any, output: Segmentation) -> None:
    hadSurface = node.GetSegmentation().ContainsRepresentation(_CLOSED_SURFACE)
    with slicer.util.NodeModify(node):
        node.GetSegmentation().RemoveAllSegments()
        shapes.fillSegmentation(node, output.structures, output.grid, isLayered=True)
        if hadSurface:
            node.CreateClosedSurfaceRepresentation()


def correctRun(run: Run, pointNodes: Mapping[str, Any], withReport: bool) -> Steps[Any]:
    """Fit the fissures of `run` through `pointNodes`, by argument name, and return the `LobeSegmentation`.

    The CT is measured again in the worker if `hasMeasurements` is false, or for the pictures of `withReport`.
    """
    _requireCorrectable(run)
    ct, pointNodes = run["fixed"], {name: node for name, node in pointNodes.items() if node is not None}
    inputNodes = [("ct", ct), *pointNodes.items()]
    dependencies.requireUpToDate([ct])
    frames.requireConsistentFrames(inputNodes)
    records = dependencies.describeInputs(inputNodes)
    points: dict[str, Any] = {toSnakeCase(name): _readPlacedPoints(node) for name, node in pointNodes.items()}
    if isCached := hasMeasurements(run) and not withReport:
        result = _cache["result"].correct(**points)
    else:
        key = _describeMeasurements(run)
        result = yield from tasks.runTask("lobes", ct=ct, absent=json.loads(run.getText("Absent")), **points)
        _requireCorrectable(run)
        if not areEqual(key, _describeMeasurements(run)):
            raise InputError(f"{ct.GetName()} changed during the correction; segment the lobes again.")
    job, Job.current = Job.current, None  # no event may be handled while the nodes disagree with each other
    try:
        for name in ("lobes", "fissures", "lobe_volumes", "fissure_completeness", "summary"):
            node, output = run.table if name == "fissure_completeness" else run[name], result.outputs.get(name)
            if node is None or output is None:
                continue
            if isinstance(output, Segmentation):
                _overwriteSegments(node, output)
            else:
                locations.storeRowLocations(outputs.writeTable(output, "", node), output, result.quality)
            storeQuality(node, result.quality)
        dependencies.storeInputs(run, records)
        run.setText("Figures", json.dumps(listFigures(result)))
        run.setText("BriefReport", "true" if isCached else None)
        if run["report"]:
            run["report"].SetText(result.report)
        recordResult(run, result)
    finally:
        Job.current = job
    return result
