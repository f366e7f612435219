"""Dose accumulation over the scans of a course."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

import slicer
from slicer.i18n import tr as _

from LungFusionLib.jobs import Steps, blocking, iterWithEvents
from LungFusionLib.runs import ImportedResult, Run
from LungFusionLib.ui.form import MASK, TRANSFORM, VOLUME

from .constraints import readTableOptions
from .dose import METRIC_PLACEHOLDER, METRIC_SEPARATOR, OUTPUT_TITLES
from .series import sortPhases

_ALIGNMENTS = {
    "auto": _("As the files state"),
    "stored": _("Where the scan lies"),
    "bone": _("Matched on bone"),
    "target": _("Matched on the target"),
}
_TITLES = OUTPUT_TITLES | {"comparison": _("plan and accumulation")}
_OPTION_KEYS = (  # of the rows that belong to one patient's course
    *("fractionCount", "deliveredCount", "fractionNumbers", "coursePrescriptionGy"),
    *("positionTransforms", "positionPath", "recalculatedDoses"),
)
_EXAMPLE_FRACTION_COUNT, _EXAMPLE_FRACTION_NUMBERS = 20, [1, 6, 11, 16]


class CourseSection:
    """The rows and action of the task `accumulate`."""

    def __init__(self, panel: Any) -> None:
        self._panel, self._choices = panel, panel.choices
        form = panel.addTask("accumulate", self._accumulate)
        form.addNode("planningCt", _("Planning CT"), VOLUME)
        form.addNodes("plannedDose", _("Planned dose"), VOLUME, _("The dose of the whole plan, or its beams."))
        form.addNode("plannedStructures", _("Contours"), MASK, _("Of the planning CT."))
        tooltip = _("The CBCTs or repeat CTs: in the order of their dates, else of the numbers in their names.")
        form.addNodes("fractionScans", _("Scans"), VOLUME, tooltip)
        form.addNumbers("fractionCount", _("Fractions"), _("the RTPLAN's"), _("The plan's number of fractions."))
        self._choices.attachedKeys["planningCt"] = ["plannedDose", "plannedStructures", "fractionScans", *_OPTION_KEYS]

        form = panel.addSection(_("Treatment positions"), command="accumulate")
        tooltip = _("Each scan's rigid match at the treatment machine, in the order of the numbers in their names.")
        form.addNodes("positionTransforms", _("Transforms"), TRANSFORM, tooltip)
        tooltip = _("A DICOM registration, or a directory of them. Those beside the scans' files are found.")
        form.addFile("positionPath", _("Or DICOM files"), tooltip)
        tooltip = _("How the patient was positioned for a scan that has no registration and no parent transform.")
        form.addChoice("alignment", _("Otherwise"), _ALIGNMENTS, tooltip)

        form = panel.addSection(_("Schedule and dose"), command="accumulate")
        form.addNumbers("fractionNumbers", _("Scans' fractions"), _("by date, or as in 1 6 11"))
        form.addNumbers("deliveredCount", _("Delivered"), _("all"), _("How many fractions have been given so far."))
        form.addNodes("recalculatedDoses", _("Recalculated doses"), VOLUME)
        tooltip = _("Beside mean, minimum and maximum dose.")
        form.addNames("courseMetrics", _("Statistics"), METRIC_PLACEHOLDER, tooltip, METRIC_SEPARATOR)
        tooltip = _("The dose that is 100%, for V95% and the like.")
        form.addNumbers("coursePrescriptionGy", _("Prescription, Gy"), _("the RTPLAN's"), tooltip)
        form.addCheckBox("courseDates", _("Give the scans' dates"), _("Dates can identify a patient."))

    def loadExample(self, **options: Any) -> None:
        """Start simulating a course, which then replaces the inputs. `options` are those of `loadCourseExample`."""

        def onExample(arguments: dict[str, Any]) -> None:
            self._choices.store(
                task="accumulate",
                alignment="auto",
                planningCt=arguments["planningCt"],
                plannedDose=[arguments["dose"]],
                plannedStructures=arguments["structures"],
                fractionScans=arguments["fractionScans"],
                fractionCount=arguments["fractions"],
                fractionNumbers=" ".join(map(str, arguments["fractionNumbers"])),
            )

        self._panel.startJob(onExample, self._panel.logic.loadCourseExample, **options)

    def _accumulate(self) -> None:
        from lungreg import InputError

        choices = self._choices
        nodeLists = choices.getValues("fractionScans", "positionTransforms", "recalculatedDoses")
        # Lists of another length are not matched by index, so their names need not be sortable.
        nodeLists |= sortPhases({k: v for k, v in nodeLists.items() if len(v) == len(nodeLists["fractionScans"])})
        if (path := choices["positionPath"]) and nodeLists["positionTransforms"]:
            raise InputError(_("The treatment positions are given as transforms and as DICOM files; clear one."))
        self._panel.startTask(
            self._panel.logic.accumulate,
            choices["planningCt"],
            nodeLists["fractionScans"],
            dose=choices["plannedDose"],
            structures=choices["plannedStructures"],
            registrations=path or nodeLists["positionTransforms"],
            recalculatedDoses=nodeLists["recalculatedDoses"],
            fractions=choices.getNumber("fractionCount"),
            delivered=choices.getNumber("deliveredCount"),
            prescriptionGy=choices.getNumber("coursePrescriptionGy"),
            metrics=choices["courseMetrics"],
            identifiers=choices["courseDates"],
            **self._panel.constraints.getTableOptions(),
            **choices.getValues("fractionNumbers", "alignment", "allowMismatch", "dicom"),
        )


class CourseLogic:
    """The part of `PFOFRegistrationLogic` that accumulates dose."""

    @blocking
    def accumulate(
        self,
        planningCt: Any,
        fractionScans: Any,
        *,
        dose: Any,
        structures: Any,
        registrations: Any = (),
        recalculatedDoses: Any = (),
        show: bool = True,
        **options: Any,
    ) -> Steps[ImportedResult]:
        """Run `lungreg.accumulate_dose`. `fractionScans` and `recalculatedDoses` are lists of volume nodes.

        `registrations` is a path of DICOM registrations, or for each scan a linear transform node that moves it onto
        `planningCt`. A scan's parent transform counts as one. The result's `volume` is the accumulated dose and its
        `chart` the DVH; `nodes["structures_01"]` has the contours on the first scan in the order of treatment.
        """
        from LungFusionLib.scene import course, display, frames, inputs, results, tasks
        from lungreg import InputError

        inputs.requireNode(planningCt, "vtkMRMLScalarVolumeNode", "The planning CT", "a volume node")
        if frames.listParents(planningCt, ()):
            raise InputError(
                f"{planningCt.GetName()} is under a transform, but the planning CT defines the treatment room; "
                "take it out, and put the scans under their registrations."
            )
        scans, isPath = tasks.filterNodes(fractionScans), isinstance(registrations, str | os.PathLike)
        positions = course.readPositions(planningCt, scans, () if isPath else registrations or ())
        if isPath and any(positions):
            raise InputError("A scan's parent transform is its treatment position; remove it, or the DICOM files.")
        result = yield from tasks.runTask(
            "accumulate",
            planningCt=planningCt,
            fractionScans=[course.readUntransformedVolume(node, f"The scan {node.GetName()}") for node in scans],
            dose=tasks.filterNodes(dose),
            structures=structures,
            registrations=registrations if isPath else positions if any(positions) else None,
            recalculatedDoses=course.readRecalculatedDoses(scans, tasks.filterNodes(recalculatedDoses)),
            **readTableOptions(options),
        )
        inputNodes = tasks.filterNodes(planningCt, scans, dose, structures)
        with results.importResult(result, _("Course"), planningCt.GetName(), inputNodes, show) as importer:
            nodes = importer.writeOutputs(_TITLES)
            _stylePlannedCurves(nodes["dvh"])
            contours = inputs.splitSelection(structures)[0]
            run = importer.recordRun(
                "dose",
                fixed=planningCt,
                shownDose=nodes["accumulated_dose"],
                shownStructures=contours if isinstance(contours, slicer.vtkMRMLSegmentationNode) else None,
                shownTable=nodes.get("dose_constraints", nodes["comparison"]),
            )
            display.maskErrorMap(run)
            nodes |= _addScanContours(run, result, scans)
        return ImportedResult(result, nodes, nodes["summary"], volume=nodes["accumulated_dose"], chart=nodes["dvh"])

    @blocking
    def loadCourseExample(self, spacingMm: float = 3.0) -> Steps[dict[str, Any]]:
        """Add a simulated plan and four CBCTs under their online registrations; return `accumulate`'s arguments."""
        from LungFusionLib.scene import display, outputs, views
        from LungFusionLib.worker import client

        with tempfile.TemporaryDirectory(prefix="LungFusion-", dir=slicer.app.temporaryPath) as name:
            yield from client.call("sample", {"job": "course", "spacing_mm": spacingMm}, output=(Path(name), False))
            with outputs.undoOnError():
                arguments = _loadSample(Path(name))
        display.showScan(arguments["planningCt"])
        views.showOutlines(arguments["structures"])
        return arguments | {"fractions": _EXAMPLE_FRACTION_COUNT, "fractionNumbers": _EXAMPLE_FRACTION_NUMBERS}


def _stylePlannedCurves(chart: Any) -> None:
    """Dash each planned DVH, and give it the colour of the accumulated one that precedes it."""
    series = list(map(chart.GetNthPlotSeriesNode, range(chart.GetNumberOfPlotSeriesNodes())))
    for accumulated, planned in zip(series[::2], series[1::2], strict=True):
        planned.SetColor(*accumulated.GetColor())
        planned.SetLineStyle(planned.LineStyleDash)


def _addScanContours(run: Run, result: Any, scans: list[Any]) -> dict[str, Any]:
    """Add each scan's contours under its parent transform, as outputs of `run`, and return them by output name."""
    from LungFusionLib.scene import course, provenance, shapes

    nodes = {}
    for number, scan in enumerate(result.scans, 1):
        if not (structures := scan.structures):  # its registration failed
            continue
        key, scanNode = f"structures_{number:02}", scans[scan.input_index]
        title = _("fraction {fraction}: {scan}").format(fraction=scan.fraction, scan=scanNode.GetName())
        node = nodes[key] = shapes.writeSegments(structures, f"{run.getText('Name')} {title}", scan.grid)
        node.SetDisplayVisibility(False)
        node.SetAndObserveTransformNodeID(scanNode.GetTransformNodeID())
        provenance.storeQuality(node, scan.quality)
        target = next((each for each in structures if each.name == result.target), structures[0])
        run.addOutput(key, node)
        run[f"{key}.scan"] = scanNode
        run.setText(f"{key}.Position", json.dumps(course.locateStructure(target, scanNode)))
    return nodes


def _loadSample(directory: Path) -> dict[str, Any]:
    from LungFusionLib.scene import outputs, shapes
    from lungreg import read_dose, read_image, read_structures
    from lungreg.core.volume import Volume
    from lungreg.io.inputs import load_transform
    from lungreg.numerics.mapping import Mapping

    plan = directory / "plan"
    ct, dose = Volume.from_image(read_image(plan / "ct")), Volume.from_image(read_dose(plan / "rtdose.dcm"))
    structures = read_structures(plan / "rtstruct.dcm")
    nodes = {
        "planningCt": outputs.writeVolume(ct, "Simulated planning CT"),
        "dose": outputs.writeVolume(dose, "Simulated planned dose"),
        "structures": shapes.writeSegments(structures, "Simulated contours"),
        "fractionScans": [],
    }
    for number, week in iterWithEvents(enumerate(sorted((directory / "cbct").iterdir()), 1)):
        scan = Volume.from_image(read_image(week))
        pose = Mapping.from_transform(load_transform(week / "registration.dcm", ct.provenance, scan.provenance), "")
        node = outputs.writeVolume(scan, f"Simulated CBCT {number}")
        node.SetAndObserveTransformNodeID(outputs.writeTransform(pose, f"Simulated match {number}").GetID())
        nodes["fractionScans"].append(node)
    return nodes
