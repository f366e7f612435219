"""Dose statistics of one dose, or of the sum of several courses."""

from typing import Any

import qt
import slicer
from slicer.i18n import tr as _

from LungFusionLib.jobs import Steps, blocking
from LungFusionLib.runs import ImportedResult, listRuns, readCells
from LungFusionLib.ui.controls import createTextLabel, renderFigures
from LungFusionLib.ui.form import MASK, TRANSFORM, VOLUME, splitText

from .constraints import PAIR_SEPARATOR, parsePairs, readTableOptions

_QUANTITIES = {"": _("That of the doses"), "physical": _("Physical dose"), "EQD2": "EQD2", "BED": "BED"}
METRIC_PLACEHOLDER, METRIC_SEPARATOR = "D98 D95 D50 D2 V5 V20 V30", r"[,;\s]+"
OUTPUT_TITLES = {
    "dose_statistics": _("statistics"),
    "dose_ranges": _("ranges"),
    "dose_facts": _("facts"),
    "dose_constraints": _("constraints"),
    "dvh": "DVH",
}
ROWS_BY_OPTION = {
    "dose_unit": _("Unit, under Dose properties"),
    "dose_quantity": _("Quantity, under Dose properties"),
    "dose_scope": _("Scope, under Dose properties"),
    "roles": _("Structure roles"),
    "quantity": _("Quantity, under What to compute"),
    "fractions": _("Fractions, under What to compute"),
    "plans": _("RTPLAN, under What to compute"),
    "lungs": _("Lungs, under What to compute"),
    "constraints": _("Limits, under Constraints"),
    "names": _("Spellings, under Constraints"),
    "recovery": _("Recovery, under Constraints"),
}


def _formatCount(count: object, source: str | None = None) -> str:
    text = str(_("{count} fractions").format(count=count))
    return f"{text} ({source})" if source else text


class DoseSection:
    """The rows and action of the task `dose`."""

    def __init__(self, panel: Any) -> None:
        self._panel, self._choices = panel, panel.choices
        form = panel.addTask("dose", self._compute)
        tooltip = _("One for each course, on the contours' scan. They are added up, in the scene's order.")
        form.addNodes("courses", _("Doses"), VOLUME, tooltip)
        form.addNode("dosedStructures", _("Contours"), MASK, _("Each gets a histogram."))
        form.addNode("ct", _("CT"), VOLUME)

        form = panel.addSection(_("What to compute"), False, command="dose")
        form.addNames("metrics", _("Statistics"), METRIC_PLACEHOLDER, separator=METRIC_SEPARATOR)
        form.addNumbers("prescriptionGy", _("Prescription, Gy"), _("the RTPLAN's"))
        tooltip = _("Names, with commas between. By default they are recognised.")
        form.addNames("lungNames", _("Lungs"), _("by their codes or names"), tooltip)
        form.addNames("lungTargets", _("Lungs without"), _("the GTV"), tooltip)
        form.addChoice("quantity", _("Quantity"), _QUANTITIES)
        form.addNumbers("fractions", _("Fractions"), _("the RTPLAN's, or as in 30 5"))
        self.coursesLabel = form.addRow("", createTextLabel())
        form.addFile(
            "plans", _("RTPLAN"), _("A file or a directory. One beside its dose or in the DICOM database is found.")
        )
        form.addNumbers("delivered", _("Delivered"), _("all"))
        form.addNames("alphaBeta", _("Alpha/beta, Gy"), _("as in Cord=2, other=3"), separator=PAIR_SEPARATOR)
        tooltip = _("For each dose. One that was carried here by a registration brings its own.")
        form.addNumbers("errorBoundMm", _("Error bound, mm"), _("the registration's"), tooltip)
        tooltip = _("A SPECT or a CT ventilation map, by which the lungs are weighted.")
        form.addNode("function", _("Lung function"), VOLUME, tooltip)
        tooltip = _("For a SPECT: the transform that Lung Fusion made for it.")
        form.addNode("functionTransform", _("Its fusion"), TRANSFORM, tooltip)

        form = panel.addSection(_("Facts used"), False, command="dose")
        self._factsBox, self.factsLabel = form.box, form.addRow("", qt.QLabel())
        self.factsLabel.textFormat = qt.Qt.RichText
        for label in (self.coursesLabel, self.factsLabel):  # long names must not widen the panel
            label.setSizePolicy(qt.QSizePolicy.Ignored, qt.QSizePolicy.Preferred)

    def update(self) -> None:
        """Show the selected courses, and the facts that the shown run used."""
        self.coursesLabel.text = "\n".join(self._describeCourses())
        self.coursesLabel.visible = bool(self.coursesLabel.text)
        table = run["dose_facts"] if (run := self._panel.currentRun) else None
        self._factsBox.visible = table is not None and self._panel.task == "dose"
        if table is not None:
            header = list(map(table.GetColumnName, range(table.GetNumberOfColumns())))
            self.factsLabel.text = renderFigures([header, *readCells(table)])

    def _describeCourses(self) -> list[str]:
        """Return each course with its fraction count, in the scene's order. A plan's beams are one course."""
        if not (doseNodes := self._choices["courses"]):
            return []
        from LungFusionLib.scene.doses import getDoseMetadata
        from lungreg.core.dose_metadata import DoseMetadata

        names: dict[object, list[str]] = {}
        counts: dict[object, str | None] = {}
        for node in doseNodes:
            metadata = getDoseMetadata(node) or DoseMetadata()
            key = (metadata.plans, metadata.fraction_group) if metadata.beams else node
            names.setdefault(key, []).append(node.GetName())
            count, source = metadata.fraction_count, metadata.sources.get("fraction_count")
            counts[key] = _formatCount(count, source) if count else None
            if metadata.is_converted and not count:  # it needs no fraction count
                counts[key] = _("already {quantity}").format(quantity=metadata.quantity)
        # Typed counts are for every course, or else for those that state none.
        typedCounts = splitText(self._choices.widgets["fractions"].text)
        keys = [key for key in counts if len(typedCounts) == len(counts) or not counts[key]]
        if len(typedCounts) == len(keys):
            counts.update(zip(keys, map(_formatCount, typedCounts), strict=True))
        return [f"{' + '.join(names[key])}: {count or _formatCount('?')}" for key, count in counts.items()]

    def _compute(self) -> None:
        self._panel.startTask(
            self._panel.logic.dose,
            self._choices["courses"],
            self._choices["dosedStructures"],
            quantity=self._choices["quantity"] or None,
            plans=self._choices["plans"] or None,
            prescriptionGy=self._choices.getNumber("prescriptionGy"),
            lungs=self._choices["lungNames"],
            targets=self._choices["lungTargets"],
            alphaBeta=parsePairs(self._choices["alphaBeta"]),
            recovery=parsePairs(self._choices["recovery"]),
            newFractions=self._choices.getNumber("newFractions"),
            **self._panel.constraints.getTableOptions(),
            **self._choices.getValues("metrics", "fractions", "delivered", "errorBoundMm"),
            **self._choices.getValues("ct", "function", "functionTransform", "allowMismatch", "dicom"),
        )


class DoseLogic:
    """The part of `PFOFRegistrationLogic` that computes dose statistics."""

    def setDoseFacts(self, doseNode: Any, **facts: str | None) -> None:
        """Store a dose's `unit`, `quantity` or `scope` in its node, as Dose properties does."""
        from LungFusionLib.scene.doses import setUserFacts

        setUserFacts(doseNode, **facts)

    @blocking
    def dose(
        self, doses: Any, structures: Any, *, functionTransform: Any = None, show: bool = True, **options: Any
    ) -> Steps[ImportedResult]:
        """Run `lungreg.dose_statistics` on nodes. `doses` is a volume node, or a list with one for each course.

        `constraints` and `names` are each a table node or a path.
        The result's `chart` is the DVH, and its `volume` the sum of the courses, if there is one.
        """
        from LungFusionLib.scene import display, inputs, results, tasks
        from lungreg import InputError

        if not (courses := tasks.filterNodes(doses)):
            raise InputError("There is no dose; choose at least one.")
        inputNodes = tasks.filterNodes(courses, structures, *options.values())
        # A dose that was propagated or accumulated has that run's error bound; any other has 0 mm.
        errorMaps = {run.findNode("dose", "accumulated_dose"): run[display.ERROR_MAP] for run in listRuns()}
        if options.get("errorBoundMm") is None and any(maps := list(map(errorMaps.get, courses))):
            options["errorBoundMm"] = [inputs.readVolume(node, "The error bound") if node else 0.0 for node in maps]
        if functionTransform is not None:
            grid = inputs.readVolume(options.get("function"), "The function image").grid
            options["functionTransform"] = yield from inputs.readAlignment(
                functionTransform, (grid, grid), "The function's transform", inputNodes
            )
        result = yield from tasks.runTask("dose", dose=courses, structures=structures, **readTableOptions(options))

        description = " + ".join(node.GetName() for node in courses)
        with results.importResult(result, _("Dose"), description, inputNodes, show) as importer:
            # Slicer's own Save writes no metadata, so the quantity goes into the file's name.
            quantity = result.quantity if result.quantity in ("EQD2", "BED") else ""
            nodes = importer.writeOutputs(OUTPUT_TITLES | {"total_dose": f"{_('total dose')} {quantity}"})
            contours = inputs.splitSelection(structures)[0]
            importer.recordRun(
                "dose",
                fixed=options.get("ct"),
                shownTable=nodes.get("dose_constraints"),
                shownDose=courses[0] if len(courses) == 1 else None,
                shownStructures=contours if isinstance(contours, slicer.vtkMRMLSegmentationNode) else None,
            )
        return ImportedResult(result, nodes, nodes["summary"], volume=nodes.get("total_dose"), chart=nodes["dvh"])
