"""Imports a task's result into the scene: a node for each output, and the record of the run."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from lungreg.core.quality import Finding, Quality
from lungreg.core.table import NOT_MEASURED, Field, Table
from lungreg.core.volume import Volume
from lungreg.numerics.mapping import Mapping
from lungreg.tasks.outputs import Output, PerPhase, Plot, PointsOutput, Segmentation, with_verdict

from ..jobs import Job, handleEvents
from ..runs import Run, groupNodes, listRuns
from . import dependencies, display, locations, outputs, shapes
from .provenance import storeQuality

_MAX_FIGURE_COUNT = 6
_FAILED_PREFIX = "FAILED "  # of node names, so that the warning outlasts the panel's status


def replaceLabels(value: Any, names: dict[str, str]) -> Any:
    """Return `value` with each label that equals a key of `names`, such as "phase 0", replaced by its entry.

    Labels are the cells and field names of a `Table` or `Plot`, and the values and contexts of a
    `Quality`'s findings. Any other `value` is returned as it is.
    """
    match value if names else None:
        case str():
            return names.get(value, value)
        case tuple():
            return tuple(replaceLabels(item, names) for item in value)
        case Field():
            return replace(value, name=replaceLabels(value.name, names))
        case Table():
            fields, rowFields, rows = replaceLabels((value.fields, value.row_fields, value.rows), names)
            rows = [(each.label, *row[1:]) for each, row in zip(rowFields, rows, strict=True)] if rowFields else rows
            return replace(Table.from_fields(fields, rows), row_fields=rowFields)
        case Plot():
            return replace(value, table=replaceLabels(value.table, names))
        case Finding():
            values = {key: replaceLabels(item, names) for key, item in value.values.items()}
            context = tuple((kind, replaceLabels(name, names)) for kind, name in value.context)
            return replace(value, values=values, context=context)
        case Quality() if value.findings:
            return Quality.from_findings(replaceLabels(value.findings, names), value.figures)
    return value


def selectFigures(summary: Table, keys: Sequence[str]) -> list[list[str]]:
    """Return the label and formatted value of the first measured rows with these `keys`."""
    rows = summary.select_rows(*keys).format_rows()
    return [row[:2] for row in rows if row[1] not in ("", NOT_MEASURED)][:_MAX_FIGURE_COUNT]


def _writeOutput(output: Output, name: str, node: Any, imageNodes: tuple[Any, Any], windowSource: Any) -> Any:
    match output:
        case Mapping():
            return outputs.writeTransform(output, name, node, *imageNodes)
        case Volume():
            return outputs.writeVolume(output, name, node, windowSource=windowSource)
        case Segmentation(structures, grid):
            node = shapes.writeSegments(structures, name, grid)
            node.SetDisplayVisibility(False)  # until the run is shown
            return node
        case PointsOutput(positions):
            return outputs.writePoints(positions, name)
        case Table():
            return outputs.writeTable(output, name, node)
        case Plot(table, yTitle):
            return outputs.writeChart(outputs.writeTable(table, f"{name} values", rounded=False), name, "", yTitle)
    raise TypeError(f"No node class holds an output of type {type(output).__name__}.")


def _getQuality(output: Output, runQuality: Quality) -> Quality:
    """Return `runQuality`, joined with any quality that `output` has itself."""
    output = with_verdict(output, runQuality)
    items: Sequence[Any] = output.structures if isinstance(output, Segmentation) else [output]
    provenances = [item.provenance for item in items if hasattr(item, "provenance")]
    return runQuality.joined(*(each.quality for each in provenances if each.quality))


class ResultImporter:
    """Writes one result into the scene. Use it within `importResult`.

    Parameters
    ----------
    result
        The core's result.
    title
        Starts the name of each node, with a number from the second run on: "Fusion", "Fusion 2".
    sceneNames
        Names of the user's phases and points by the core's labels, for `replaceLabels`.
    """

    run: Run  # set by `recordRun`

    def __init__(self, result: Any, title: str, sceneNames: dict[str, str] | None = None) -> None:
        usedNames = {run.getText("Name").removeprefix(_FAILED_PREFIX) for run in listRuns()}
        names = [title, *(f"{title} {number}" for number in range(2, len(usedNames) + 2))]
        self.name = _FAILED_PREFIX * result.quality.failed + next(name for name in names if name not in usedNames)
        self.result, self._sceneNames = result, sceneNames or {}
        self.nodes: dict[str, Any] = {}
        self._inputRecords = Job.current.inputRecords if Job.current else []
        self.earlierNodes: list[Any] = []  # added while the task ran; they go into the run's folder too

    def writeOutputs(
        self,
        titles: dict[str, str],
        imageNodes: tuple[Any, Any] = (None, None),
        reusedNodes: dict[str, Any] | None = None,
        windowSources: dict[str, Any] | None = None,
        sequenceWriter: Any = None,
    ) -> dict[str, Any]:
        """Write a node for each output, with its quality, and return them by output name.

        Parameters
        ----------
        titles
            By output name: the end of the node's name, if it is not the output's name.
        imageNodes
            The fixed and the moving node, to which a transform refers.
        reusedNodes, windowSources
            By output name: a node to overwrite, and a volume node whose window and level to copy.
        sequenceWriter
            Receives the outputs that have an item for each phase.
        """
        for key, output in self.result.outputs.items():
            name = f"{self.name} {titles.get(key, key.replace('_', ' '))}".strip()
            if isinstance(output, PerPhase):
                node = sequenceWriter.addOutput(output, name)
            else:
                node, windowSource = (reusedNodes or {}).get(key), (windowSources or {}).get(key)
                node = _writeOutput(replaceLabels(output, self._sceneNames), name, node, imageNodes, windowSource)
            if isinstance(output, Volume):
                display.setMapDisplay(key, node)
            handleEvents()
            storeQuality(node, replaceLabels(_getQuality(output, self.result.quality), self._sceneNames))
            if isinstance(output, Table):
                locations.storeRowLocations(node, output, self.result.quality)
            self.nodes[key] = node
        colours = shapes.collectColours([*self.nodes.values(), *(record[1] for record in self._inputRecords)])
        for key, output in self.result.outputs.items():
            if isinstance(output, Plot):
                outputs.setSeriesColours(self.nodes[key], replaceLabels(output.table, self._sceneNames), colours)
        return dict(self.nodes)

    def recordRun(
        self, kind: str, tableKey: str = "summary", figures: Any = None, report: str | None = None, **inputs: Any
    ) -> Run:
        """Attach `nodes` to the main table node, in place of any earlier run that it held.

        Parameters
        ----------
        kind
            Selects the views in `display.showRun`.
        tableKey
            The output name of the main table.
        figures, report
            The panel's rows and the HTML report. By default the result's headline rows and report.
        inputs
            Other nodes that the views need, by key.
        """
        run = self.run = Run(self.nodes[tableKey])
        for earlier in listRuns():
            if reusedNodes := [node for node in earlier.listOutputNodes() if node in self.nodes.values()]:
                earlier.setText("Overwritten", reusedNodes[0].GetName())
        for key in ("Overwritten", "Choices", "Task"):
            run.setText(key, None)
        dependencies.storeInputs(run, self._inputRecords)
        run.setText("Command", Job.current.command if Job.current else None)
        run.setText("Module", getattr(Job.current and Job.current.arguments.get("self"), "moduleName", None))
        if figures is None:
            summary = replaceLabels(self.result.outputs["summary"], self._sceneNames)
            figures = selectFigures(summary, self.result.headline_keys)
        for key, node in (dict.fromkeys(run.getText("Outputs").split()) | self.nodes | inputs).items():
            run[key] = None if node is run.table else node
        run.setText("Kind", kind)
        run.setText("Name", self.name)
        run.setText("Outputs", " ".join(self.nodes))
        run.setText("Figures", json.dumps(figures))
        run.storeDocument("report", "report", self.result.report if report is None else report)
        return run


@contextmanager
def importResult(
    result: Any, title: str, description: str, inputs: Sequence[Any], show: bool, sceneNames: Any = None
) -> Iterator[ResultImporter]:
    """Yield an importer; then group the nodes that the block added, and show the run. On an error, remove them.

    Parameters
    ----------
    result, title, sceneNames
        The arguments of `ResultImporter`.
    description
        Ends the name of the run's folder in the subject hierarchy.
    inputs
        The task's nodes, which must still be in the scene. The folder is put under the first one's study.
    """
    importer = ResultImporter(result, title, sceneNames)
    if Job.current:
        Job.current.isImporting = True
    with outputs.undoOnError(*inputs):
        initialNodes = outputs.listNodes()
        yield importer
        addedNodes = outputs.listNodes() - initialNodes | set(importer.earlierNodes)
        groupNodes(f"{importer.name}: {description}", addedNodes, inputs[0] if inputs else None)
    if show:
        display.showRun(importer.run)
