"""Upgrades scenes that earlier releases saved. No other module reads English labels or a report's HTML."""

import html
import json
import re
from typing import Any

import slicer

from lungreg import Quality
from lungreg.core.dose_metadata import DoseMetadata, DoseQuantity, format_unit
from lungreg.report.page import Page

from ..runs import MODEL_ATTRIBUTE, MODEL_WEIGHTS, Run, listRuns, readCells
from . import display, doses, models
from .provenance import VERDICT, storeQuality

_V01_LAYER_STYLES = {"perfusion": "perfusion", "ventilation": "ventilation", "ratio": "vq_ratio"}


def parseFusionReport(report: str, predictionKey: str) -> Page:
    """Split the HTML of a fusion that was saved without its parts. The part `predictionKey` is left empty."""
    title = html.unescape(re.findall("<title>(.*?)</title>", report)[0])
    body = re.findall("<body><div .*?>(.*)<footer>", report, re.DOTALL)[0]
    body = re.sub("<h2>Predicted after surgery.*?</table>", "", body, flags=re.DOTALL)
    head, tableEnd, tail = body.partition("</table>")  # the prediction follows the lobar table
    parts = [("body", head + tableEnd), (predictionKey, ""), ("corrections", tail)]
    return Page.from_json(json.dumps({"title": title, "compact": True, "parts": parts}))


def _upgradeV01Run(run: Run) -> None:
    """Version 0.1 stored no kind, a verdict only as table rows, and node references only for a fusion."""
    run.setText("Kind", "fusion" if run["ct"] else "accuracy")
    rows = [row for row in readCells(run.table) if len(row) > 1]
    if verdicts := [row[1] for row in rows if row[0] == "Verdict"]:
        reasons = [row[1] for row in rows if row[0] == "Reason"]
        storeQuality(run.table, run.quality or Quality.from_record({"verdict": verdicts[0], "reasons": reasons}))
    if run["ct"]:
        run.setText("Outputs", " ".join(_V01_LAYER_STYLES))
        for key, style in _V01_LAYER_STYLES.items():
            if run[key] and run[key].GetNumberOfDisplayNodes() == 1:  # it has no legend yet
                display.setMapDisplay(style, run[key])
        lobesName = run.table.GetName().replace(" lobar function", " lobes")
        run["lobes"] = slicer.mrmlScene.GetFirstNode(lobesName, "vtkMRMLSegmentationNode")


def _readQuantity(run: Run) -> DoseQuantity:
    """Parse the unit in the summary's labels, such as "Heart: Mean (Gy EQD2)"."""
    units = {unit for row in readCells(run.table) for unit in re.findall(r": Mean \((Gy.*)\)$", row[0])}
    quantities: tuple[DoseQuantity, ...] = ("physical", "EQD2", "BED")
    return next((each for each in quantities if units == {format_unit(each)}), "effective")


def _getLegend(node: Any) -> Any:
    return node.GetDisplayNode() and slicer.vtkSlicerColorLogic.GetColorLegendDisplayNode(node)


def _upgradeDoseNode(node: Any, **facts: str | None) -> None:
    metadata = DoseMetadata().with_facts("computed", unit="Gy", **facts)
    doses.writeDoseMetadata(node, metadata)
    if legend := _getLegend(node):
        legend.SetTitleText(format_unit(metadata.quantity))


def _upgradeDoseNodes() -> None:
    """Give each dose that a task wrote its metadata. An unknown quantity becomes "effective"."""
    totals = {run["total_dose"]: _readQuantity(run) for run in listRuns() if run["total_dose"]}
    propagated = {run["dose"] for run in listRuns()}
    # No run recorded which dose it propagated, so that may have been a converted total.
    propagatedQuantity = "effective" if set(totals.values()) - {"physical"} else None
    for node in slicer.util.getNodesByClass("vtkMRMLScalarVolumeNode"):
        if node.GetAttribute(doses.FACTS) or not node.GetAttribute(VERDICT):
            continue
        if node in totals:
            _upgradeDoseNode(node, quantity=totals[node], scope="sum")
        elif node in propagated:
            _upgradeDoseNode(node, quantity=propagatedQuantity)
        elif (legend := _getLegend(node)) and legend.GetTitleText() == "Gy":  # its run was deleted
            _upgradeDoseNode(node, quantity="effective")


def upgradeScene() -> None:
    """Convert the runs, doses and panel parameters of a newly loaded scene to the current format."""
    _upgradeDoseNodes()
    for node in slicer.util.getNodesByClass("vtkMRMLTextNode"):
        hasSurface = node.GetAttribute(MODEL_ATTRIBUTE) and node.GetNodeReference("LungFusion.surface")
        if hasSurface and not node.GetAttribute(MODEL_WEIGHTS):  # the weights of its surface were not saved
            models.writeModelSurface(node, [0.0])
    for module in ("LungFusion", "PFOFRegistration", "ShapeSimilarity", "SDMTraining"):
        if (parameters := slicer.mrmlScene.GetSingletonNode(module, "vtkMRMLScriptedModuleNode")) is None:
            continue
        if (table := parameters.GetNodeReference("resultTable")) and not Run(table).getText("Kind"):
            _upgradeV01Run(Run(table))
        if unit := parameters.GetParameter("courseUnit"):  # the dose panel had one unit for all its doses
            for index in range(parameters.GetNumberOfNodeReferences("courses")):
                if node := parameters.GetNthNodeReference("courses", index):
                    doses.setUserFacts(node, unit=unit)
            parameters.UnsetParameter("courseUnit")
