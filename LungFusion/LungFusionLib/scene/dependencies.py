"""Records the inputs of each run, and finds the runs that a change of an input has made out of date."""

import json
from collections.abc import Collection, Sequence
from typing import Any

import slicer
from slicer.i18n import tr as _

from lungreg import InputError

from ..runs import Run, findProducingRun
from .fingerprints import areEqual, describeContent, describeParents
from .frames import findPreviewTransforms
from .roles import captureRoles

type InputRecord = tuple[str, Any, list[Any], list[Any]]  # argument name, node, fingerprints of content and parents


def _resolveProxy(node: Any, nodes: Sequence[Any]) -> Any:
    """Return the sequence of `node` if it plays along with a sequence among `nodes`; else `node`."""
    for browser in slicer.util.getNodesByClass("vtkMRMLSequenceBrowserNode"):
        if (sequence := browser.GetSequenceNode(node)) and browser.GetMasterSequenceNode() in nodes:
            return sequence
    return node


def describeInputs(inputNodes: Sequence[tuple[str, Any]]) -> list[InputRecord]:
    """Return the current state of these (argument name, node) pairs."""
    nodes = [node for _name, node in inputNodes]
    previewTransforms, records = findPreviewTransforms(nodes), []
    for name, node in inputNodes:
        if node.IsA("vtkMRMLSegmentationNode"):
            captureRoles(node)
        node = _resolveProxy(node, nodes)
        records.append((name, node, describeContent(node), describeParents(node, previewTransforms)))
    return records


def storeInputs(run: Run, records: Sequence[InputRecord]) -> None:
    """Store the result of `describeInputs` in `run`."""
    for index, (_name, node, *_fingerprints) in enumerate(records):
        run[f"input.{index}"] = node
    run.setText("Inputs", json.dumps([[name, *fingerprints] for name, _node, *fingerprints in records]))


def findChange(
    run: Run,
    output: Any = None,
    ignoredTransforms: Collection[Any] = (),
    path: Sequence[Run] = (),
    ignoredArguments: Collection[str] = (),
) -> str:
    """Return a clause that says why `run` is out of date; empty if it is not. A deleted input is no change.

    Parameters
    ----------
    output
        One output node to assess. It stays valid if it has been moved together with an input.
    ignoredTransforms
        The preview transforms of the run that uses `output`.
    path
        The dependent runs that are being assessed. Reused output nodes can form a cycle.
    ignoredArguments
        The names of the inputs of `run` that may have changed.
    """
    if name := run.getText("Overwritten"):
        return str(_("a later run has overwritten {node}").format(node=name))
    ignoredTransforms = {*ignoredTransforms, *findPreviewTransforms(run.listInputNodes())}
    outputParents = output and describeParents(output, ignoredTransforms)
    for index, (argument, content, parents) in enumerate(json.loads(run.getText("Inputs") or "[]")):
        if (node := run[f"input.{index}"]) is None or argument in ignoredArguments:
            continue
        if not areEqual(content, describeContent(node)):
            return str(_("{node} has changed").format(node=node.GetName()))
        currentParents = describeParents(node, ignoredTransforms)
        if not (areEqual(parents, currentParents) or (output and areEqual(parents + outputParents, currentParents))):
            return str(_("the transform of {node} has changed").format(node=node.GetName()))
        source = findProducingRun(node)
        if (
            source
            and source not in (run, *path)
            and (cause := findChange(source, node, ignoredTransforms, (run, *path)))
        ):
            return cause
    return ""


def listDependencies(run: Run) -> set[Any]:
    """Return the input nodes of `run`, and of the runs that produced them."""
    nodes, pendingNodes = set[Any](), run.listInputNodes()
    while pendingNodes:
        if (node := pendingNodes.pop()) not in nodes:
            nodes.add(node)
            pendingNodes += source.listInputNodes() if (source := findProducingRun(node)) else []
    return nodes


def requireUpToDate(nodes: Sequence[Any]) -> None:
    """Raise InputError if one of a task's input `nodes` is the output of a run that is out of date."""
    previewTransforms = findPreviewTransforms(nodes)
    for node in nodes:
        if (run := findProducingRun(node)) and (cause := findChange(run, node, previewTransforms)):
            raise InputError(
                f"{node.GetName()} is out of date, because {cause}; undo that change, or repeat the run "
                f"{run.getText('Name')} and choose its new output."
            )
