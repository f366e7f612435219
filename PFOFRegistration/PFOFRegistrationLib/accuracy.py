"""Accuracy of any transform, and comparison of registration methods."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from slicer.i18n import tr as _

from LungFusionLib.jobs import Steps, blocking
from LungFusionLib.runs import ImportedResult
from LungFusionLib.ui.form import MASK, POINTS, SEQUENCE, TRANSFORM

from .guides import readGuidePositions
from .series import getSceneNames, sortPhases

MASKS_ATTRIBUTE = "LungFusion.Masks"  # of a transform node: the names of its registration's masks, one per line


class AccuracySection:
    """The rows and actions of the tasks `evaluate` and `compare`."""

    def __init__(self, panel: Any) -> None:
        self._panel, self._choices = panel, panel.choices
        form = panel.addTask("evaluate", self._evaluate)
        tooltip = _("Any transform that carries the moving volume onto the fixed one.")
        form.addNode("transform", _("Transform"), TRANSFORM, tooltip, _("From the file below"))
        tooltip = _("One that Slicer cannot load: a DICOM registration, or from elastix or ANTs.")
        form.addFile("transformFile", _("Or its file"), tooltip)
        form.addNode("fixedStructures", _("Fixed contours"), MASK, _("Matched by name."))
        form.addNode("movingStructures", _("Moving contours"), MASK, _("Matched by name."))

        form = panel.addSection(_("More transforms"), command="evaluate")
        tooltip = _("From a registration the other way, for the inverse consistency.")
        form.addNode("inverse", _("Transform back"), TRANSFORM, tooltip, _("Invert the transform"))
        form.addNode("truth", _("True transform"), TRANSFORM)

        form = panel.addSection(_("For the report"), command="evaluate")
        form.addText("purpose", _("Purpose"), "")
        form.addText("madeBy", _("Method"), "", _("The program and method that made the transform."))
        form.addText("target", _("Target"), _("a contour's name"))
        form.addCheckBox("identifiers", _("Name the patient"))

        form = panel.addTask("compare", self._compare)
        tooltip = _("One sequence, or one for each phase, ordered as the phases are.")
        form.addNodes("phaseLandmarks", _("Landmarks"), (*SEQUENCE, *POINTS), tooltip)
        form.addNodes("phaseStructures", _("Contours"), (*SEQUENCE, *MASK), tooltip)

    def _evaluate(self) -> None:
        keys = [role + suffix for role in ("fixed", "moving") for suffix in ("", "Landmarks", "Structures")]
        options = self._choices.getValues(
            *keys, "inverse", "truth", "purpose", "target", "identifiers", "allowMismatch"
        )
        transform = self._choices["transform"] or self._choices["transformFile"] or None
        self._panel.startTask(self._panel.logic.evaluate, transform, method=self._choices["madeBy"], **options)

    def _compare(self) -> None:
        nodeLists = sortPhases(self._choices.getValues("phases", "phaseLandmarks", "phaseStructures"))
        options = dict(zip(("phases", "landmarks", "structures"), nodeLists.values(), strict=True))
        options |= {"reference": max(int(self._choices["reference"]), 0), **self._choices.getValues("allowMismatch")}
        self._panel.startTask(self._panel.logic.compare, **options)


class AccuracyLogic:
    """The part of `PFOFRegistrationLogic` that measures accuracy."""

    @blocking
    def evaluate(
        self,
        transform: Any,
        fixed: Any,
        moving: Any,
        *,
        inverse: Any = None,
        truth: Any = None,
        usedAsMasks: Sequence[str] = (),
        show: bool = True,
        **options: Any,
    ) -> Steps[ImportedResult]:
        """Run `lungreg.evaluate` on a `transform` node or file that moves `moving` onto `fixed`.

        The result's `volume` is the Jacobian determinant.
        """
        from LungFusionLib.scene import inputs, shapes, tasks

        inputNodes = tasks.filterNodes(fixed, moving, *options.values())
        images = inputs.readVolume(fixed, "The fixed image"), inputs.readVolume(moving, "The moving image")
        grids, isFile = (images[0].grid, images[1].grid), isinstance(transform, str | os.PathLike)
        arguments = {"transform": transform, "fixed": images[0], "moving": images[1]}
        if not isFile:
            arguments["transform"] = yield from inputs.readAlignment(transform, grids, "The transform", inputNodes)
        if inverse:
            arguments["inverse"] = yield from inputs.readAlignment(
                inverse, grids[::-1], "The transform back", inputNodes
            )
        if truth:
            arguments["truth"] = yield from inputs.readAlignment(truth, grids, "The true transform", inputNodes)
        contours = filter(None, map(options.get, ("fixedStructures", "movingStructures")))
        contourNames = {name for selection in contours for name in shapes.listStructureNames(selection)}
        maskNames = contourNames & set(((not isFile and transform.GetAttribute(MASKS_ATTRIBUTE)) or "").split("\n"))
        arguments |= {"usedAsMasks": [*usedAsMasks, *maskNames], "usedAsGuides": readGuidePositions(transform)}
        result = yield from tasks.runTask("evaluate", **(arguments | options))
        description = Path(transform).name if isFile else transform.GetName()
        return _importTables(result, _("Accuracy"), description, fixed, show)

    @blocking
    def compare(self, phases: Any, *, show: bool = True, **options: Any) -> Steps[ImportedResult]:
        """Run `lungreg.compare_methods`. Each input with an item per phase is a sequence node or a list of nodes."""
        from LungFusionLib.scene import sequences, tasks

        series = sequences.Series(phases, "The phases")
        result = yield from tasks.runTask("compare", phases=phases, **options)
        return _importTables(result, _("Comparison"), series.name, series.inputNodes[0], show, getSceneNames(series))


def _importTables(
    result: Any, title: str, description: str, fixed: Any, show: bool, names: Any = None
) -> ImportedResult:
    from LungFusionLib.scene.results import importResult

    with importResult(result, title, description, [fixed], show, names) as importer:
        nodes = importer.writeOutputs({"jacobian": _("Jacobian")})
        importer.recordRun("accuracy", fixed=fixed)
    tables = {key: nodes[key] for key in result.tables()}
    return ImportedResult(result, nodes, nodes["summary"], volume=nodes.get("jacobian"), tables=tables)
