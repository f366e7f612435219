"""Reads a fusion in the scene as the input of another task."""

from dataclasses import MISSING, fields
from typing import Any

from lungreg import InputError
from lungreg.core.provenance import Provenance
from lungreg.fusion.comparison.result import FUSION_OUTPUT_NAMES
from lungreg.fusion.quantification.table import LobarTable
from lungreg.fusion.result import Fusion

from ..jobs import Job, Steps
from ..runs import Run, findProducingRun
from . import inputs
from .provenance import storeDicomFacts


def storePatient(run: Run, result: Fusion) -> None:
    """Store the patient in the maps of `run`, so that a task which reads them can refuse another patient."""
    if patient := result.provenances[1].patient or result.provenances[0].patient:
        for node in filter(None, (run[name] for name in FUSION_OUTPUT_NAMES if name.startswith(("perf", "vent")))):
            storeDicomFacts(node, Provenance(patient=patient))


def _loadRun(table: Any, title: str) -> tuple[Run, LobarTable]:
    inputs.requireNode(table, "vtkMRMLTableNode", title, "the table of a fusion")
    if not (text := (run := Run(table)).getText("LobarTable")):
        raise InputError(f"{title}, {table.GetName()}, is no table of a fusion that succeeded; choose one.")
    return run, LobarTable.from_json(text)


def _addInputNodes(argument: str, nodes: list[Any]) -> None:
    """Make a fusion's output `nodes` inputs of the current job. They must be where the fusion put them."""
    for node in nodes:
        if parent := node.GetParentTransformNode():
            raise InputError(f"{node.GetName()} is under the transform {parent.GetName()}; take it out from under it.")
    Job.current.arguments[f"{argument}Outputs"] = nodes


def readFusion(table: Any, argument: str, title: str) -> Steps[Any]:
    """Return the fusion with the node `table` as `compare_function` takes it. `title` starts the error messages."""
    run, lobarTable = _loadRun(table, title)
    nodes = {name: run[name] for name in FUSION_OUTPUT_NAMES} | {"ct_on_spect": run["ct"]}
    nodes = {name: node for name, node in nodes.items() if node}
    if missing := {"transform", "ct_on_spect", *["regions"] * bool(lobarTable.regions)} - nodes.keys():
        raise InputError(f"{title} lacks the output {min(missing)}; run fuse again.")
    _addInputNodes(argument, list(nodes.values()))
    transform, outputs = nodes.pop("transform"), dict[str, Any](table=lobarTable)
    for name, node in nodes.items():
        outputs[name] = (inputs.readSegments if name in ("lobes", "regions") else inputs.readVolume)(node, title)
    alignment = yield from inputs.readAlignment(transform, (outputs["ct_on_spect"].grid,) * 2, title, ())
    return outputs | {"transform": alignment.mapping}


def readPerfusion(node: Any, ct: Any) -> Any:
    """Return the `function` of `quantify_emphysema` for a fusion's table or other output `node`; else `node`."""
    if not hasattr(node, "IsA"):
        return node
    source = Run(node) if node.IsA("vtkMRMLTableNode") else findProducingRun(node)
    if source is None or not (source.table is node or source.getText("Kind") == "fusion"):
        return node
    run, lobarTable = _loadRun(source.table, "The perfusion")
    name = run.getText("Name")
    if run["moving"] is not ct:
        raise InputError(f"{name} was computed on another CT than {ct.GetName()}; fuse the perfusion with this CT.")
    if (counts := run["perfusion_on_ct"]) is None:
        raise InputError(f"{name} has no perfusion on the CT; choose a fusion with a perfusion image.")
    _addInputNodes("function", [counts])
    # The task reads only these two fields. The table gives it the percentages that are corrected for spill-over.
    required: dict[str, Any] = {f.name: None for f in fields(Fusion) if f.default is f.default_factory is MISSING}
    known: dict[str, Any] = {
        "table": lobarTable,
        "counts_on_ct": {"perfusion": inputs.readVolume(counts, "The perfusion")},
    }
    return Fusion(**required | known)
