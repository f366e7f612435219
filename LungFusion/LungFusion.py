"""Lobes and emphysema from a CT, and lobar ventilation and perfusion from a V/Q SPECT."""

import json
from typing import Any

from slicer.i18n import tr as _
from slicer.ScriptedLoadableModule import ScriptedLoadableModule, ScriptedLoadableModuleLogic

from LungFusionLib.jobs import Steps, blocking
from LungFusionLib.loaders import RadiotherapyFileReader, registerDicomPlugin
from LungFusionLib.runs import ImportedResult, Run
from LungFusionLib.ui.fissures import FissureSection, storePointChoices
from LungFusionLib.ui.form import MASK, MISMATCH, VOLUME, Form
from LungFusionLib.ui.fusion import Corrections, LobeNames, Surgery
from LungFusionLib.ui.module import SelfTest, initializeModule
from LungFusionLib.ui.panel import TaskPanel

_TASKS = {
    "fuse": _("Lobar function from SPECT"),
    "lobes": _("Segment the lobes"),
    "emphysema": _("Emphysema by lobe"),
    "compare-function": _("Compare two fusions"),
}
_MODALITIES = {
    "auto": _("From tags or image"),
    "spect": _("SPECT"),
    "pet": _("PET"),
    "map": _("A map on the CT, such as iodine"),
}
_METHODS = {
    "predicted": _("Fit a predicted SPECT"),
    "mutual-information": _("Mutual information (the thesis)"),
    "none": _("No registration: the scans are aligned"),
}
_TITLES = {
    "ct_on_spect": _("CT"),
    "vq_ratio": _("V/Q ratio"),
    "table": _("lobar function"),
    "ventilation_on_ct": _("ventilation on the CT"),
    "perfusion_on_ct": _("perfusion on the CT"),
    "function_on_ct": _("functional lung"),
    "mismatch": _("mismatch map"),
    "ventilation_relative": _("ventilation, % of the best lung"),
    "perfusion_relative": _("perfusion, % of the best lung"),
}
_LOBE_TITLES = {"lobes": ""}  # the node has the name of its run
_EMPHYSEMA_TITLES = {"table": _("by lobe"), "emphysema": _("below -950 HU"), "prm": _("parametric response map")}
_COMPARISON_TITLES = {"table": _("by region"), "changes": _("recovered and worsened lung")}
_MARGIN_PIXELS, _LABEL_PIXELS = 6, 120
_FIGURE_KEYS = ("name", "ventilation_percent", "perfusion_percent")  # columns of the lobar table


class LungFusion(ScriptedLoadableModule):
    def __init__(self, parent: Any) -> None:
        ScriptedLoadableModule.__init__(self, parent)
        summary = _("Tells each lobe's share of ventilation and perfusion. Choose a CT and the SPECT.")
        thesis = (
            "Z. Cui (University of Southampton, 2018). The built-in breathing model is trained on "
            "Lung250M-4B (University of Luebeck, CC BY)"
        )
        examples = {_("Simulated V/Q SPECT"): TaskPanel.loadExample}
        initializeModule(self, _("Lung Fusion"), summary, thesis, "fusion.md", examples)
        registerDicomPlugin()


class LungFusionFileReader(RadiotherapyFileReader):
    """Slicer finds this class by its name."""


class LungFusionWidget(TaskPanel):
    command = "fuse"
    taskTitles = _TASKS
    inputTasks = ("fuse", "lobes", "emphysema")
    exampleTooltip = _("A simulated patient whose right upper lobe is cold.")

    def createLogic(self) -> Any:
        return LungFusionLogic()

    def addInputs(self, form: Form) -> None:
        form.addNode("ct", _("CT"), VOLUME, _("The diagnostic chest CT, best with thin slices at full inhalation."))
        form = self.addInputForm(tasks=("fuse", "emphysema"))
        form.addNode("lobes", _("Lobes"), MASK, noneText=_("None: segment them"))
        form = self.addInputForm()
        form.addNode("ventilation", _("Ventilation"), VOLUME)
        form.addNode("perfusion", _("Perfusion"), VOLUME)
        form.addNode("spectCt", _("SPECT's CT"), VOLUME)
        self.addTask("lobes", self._segmentLobes)
        form = self.addTask("emphysema", self._quantifyEmphysema)
        form.addNode("expiratoryCt", _("Exhale CT"), VOLUME)
        _addFusionSelector(form, "function", _("Perfusion"), _("A fusion of this CT with a perfusion image."))
        form = self.addTask("compare-function", self._compareFunction)
        _addFusionSelector(form, "before", _("Earlier fusion"), _("Its CT and regions are those of the comparison."))
        _addFusionSelector(form, "after", _("Later fusion"), _("Of the same patient, on the same CT or on another."))
        self._alignInputForms()

    def _alignInputForms(self) -> None:
        """Make the forms above the result look like one, since a task shows several of them."""
        for form in self._inputForms:
            form.layout.setContentsMargins(_MARGIN_PIXELS, 0, _MARGIN_PIXELS, 0)
            for key in form.keys:
                form.layout.labelForField(self.choices.widgets[key]).setMinimumWidth(_LABEL_PIXELS)

    def addSections(self) -> None:
        form = self.addSection(_("Segments and zones"))
        form.addSegments("regions", _("Regions"), MASK)
        form.addCheckBox("zones", _("Zones instead of lobes"))
        self.choices.attachedKeys["ct"] = ["regionsNode", "regionsSegment", "expiratoryCt", "function"]
        self.surgery = Surgery(self.addSection(_("After surgery")))
        self.fissures = FissureSection(self)
        self.lobeNames = LobeNames(self.addSection(_("Which segment is which lobe"), tasks=("fuse", "emphysema")))
        form = self.addSection(_("Method"))
        form.addChoice("modality", _("Modality"), _MODALITIES)
        form.addChoice("method", _("Method"), _METHODS)
        form.addModel("model", _("Model"), _("Built-in breathing model"))
        form.addNumber("resolution", _("Resolution (mm)"), 0, (0, 30), 1).specialValueText = _("estimate it")
        self.corrections = Corrections(form)
        form = self.addSection(_("Input checks"), tasks=("fuse", "emphysema", "compare-function"))
        form.addCheckBox("allowMismatch", MISMATCH)

    def addFileOptions(self, form: Form) -> None:
        tooltip = _("Also writes the lobes as a DICOM SEG and an RTSTRUCT. The CT must have been loaded from DICOM.")
        self.dicomBox = form.addCheckBox("dicom", _("Write DICOM too"), tooltip)

    def canApply(self) -> bool:
        if self.task == "compare-function":
            return bool(self.choices["before"] and self.choices["after"])
        hasTracer = self.choices["ventilation"] or self.choices["perfusion"]
        return bool(self.choices["ct"] and (hasTracer or self.task != "fuse"))

    def apply(self) -> None:
        self.startTask(
            self.logic.fuse,
            lobeNames=self.lobeNames.getLobeNames(),
            resolutionMm=self.choices["resolution"] or None,
            **self.choices.getValues("ct", "lobes", "ventilation", "perfusion", "method", "model", "allowMismatch"),
            **self.choices.getValues("spectCt", "regions", "zones", "modality"),
            **self.corrections.getOptions(),
            **(self.surgery.getOptions() if self.filesParent else {}),  # the panel predicts by itself
        )

    def _segmentLobes(self) -> None:
        self.startTask(self.logic.segmentLobes, **self.choices.getValues("ct", "dicom"), **self.fissures.getOptions())

    def _quantifyEmphysema(self) -> None:
        inputs = self.choices.getValues("ct", "lobes", "expiratoryCt", "function", "allowMismatch")
        self.startTask(self.logic.quantifyEmphysema, lobeNames=self.lobeNames.getLobeNames(), **inputs)

    def _compareFunction(self) -> None:
        self.startTask(self.logic.compareFunction, **self.choices.getValues("before", "after", "allowMismatch"))

    def onExample(self, nodes: Any) -> None:
        task = self.task if self.task in self.inputTasks else self.command
        self.choices.store(**{"task": task, "lobes": None, "spectCt": None} | nodes)

    def showResult(self, imported: ImportedResult) -> None:
        """Also select segmented lobes for the other tasks."""
        TaskPanel.showResult(self, imported)
        run = Run(imported.table)
        if run.getText("Kind") == "lobes" and run["fixed"] is self.choices["ct"] and not imported.quality.failed:
            self.choices.store(lobes=imported.segmentation)

    def refresh(self) -> None:
        TaskPanel.refresh(self)
        self.dicomBox.visible = self.task == "lobes"
        self.surgery.update(self.logic.lobarTable(run.table) if (run := self.currentRun) else None)
        self.fissures.update()

    def cleanup(self) -> None:
        self.fissures.timer.stop()
        TaskPanel.cleanup(self)

    def renderReport(self) -> str:
        """Return the stored report, with the panel's current prediction, or with pictures of corrected lobes."""
        if (run := Run(self.resultTable)).getText("BriefReport"):
            points = {name: node for name, node in run.listInputs() if name != "ct"}
            return str(self.logic.correctLobes(run.table, withReport=True, **points).report)
        from LungFusionLib.scene.migration import parseFusionReport
        from lungreg.fusion.report import PREDICTION_PART, render_prediction_part
        from lungreg.report.page import Page

        report, parts = TaskPanel.renderReport(self), run.readDocument("reportParts")
        if self.surgery.table is None or not report:
            return report
        page = Page.from_json(parts) if parts else parseFusionReport(report, PREDICTION_PART)
        page.replace_part(PREDICTION_PART, render_prediction_part(self.surgery.table))
        return page.html()


def _addFusionSelector(form: Form, key: str, label: str, tooltip: str) -> None:
    selector = form.addNode(key, label, ["vtkMRMLTableNode"], tooltip)
    selector.addAttribute("vtkMRMLTableNode", "LungFusion.LobarTable")


def _selectLobarFigures(lobarTable: Any) -> list[list[str]]:
    """Return a header row, and the tracers' percentages for each region and lung."""
    table = lobarTable.to_table()
    indices = [index for index, field in enumerate(table.fields) if field.key in _FIGURE_KEYS]
    rows = [table.columns, *table.format_rows()[: len(lobarTable.rows) + len(lobarTable.lungs)]]
    return [[row[index] for index in indices] for row in rows]


class LungFusionLogic(ScriptedLoadableModuleLogic):
    """Each task blocks until it has finished, and takes `progress=`.

    done = slicer.util.getModuleLogic("LungFusion").fuse(ct, lobes, ventilation=v, perfusion=q)
    print(done.quality, done.result.table.rows["RUL"].perfusion_percent)
    """

    @blocking
    def fuse(self, ct: Any, lobes: Any = None, *, show: bool = True, **options: Any) -> Steps[ImportedResult]:
        """Run `lungreg.fuse` on nodes in world space.

        The result's `transform` moves the CT onto the SPECT. Its `volume` is the CT and its
        `segmentation` the lobes, both in the SPECT's space.
        """
        from LungFusionLib.scene import display, fusions, inputs, outputs, results, surfaces, tasks, views

        result = yield from tasks.runTask("fuse", ct=ct, lobes=lobes, **options)
        spect = options[result.table.tracers[-1]]
        inputNodes = tasks.filterNodes(spect, ct, lobes, *options.values())
        description = f"{ct.GetName()} to {spect.GetName()}"
        with results.importResult(result, _("Fusion"), description, inputNodes, show) as importer:
            nodes = importer.writeOutputs(_TITLES, (spect, ct))
            layers = {}  # copies, so that their display can change without affecting the inputs
            for tracer in result.table.tracers:
                aligned = result.align_tracer(tracer, inputs.readVolume(options[tracer], tracer))
                layers[tracer] = outputs.writeVolume(aligned, f"{importer.name} {tracer}")
                display.setMapDisplay(tracer, layers[tracer])
            importer.nodes = layers | nodes
            views.setWindow(volume := importer.nodes.pop("ct_on_spect"), *views.CT_WINDOW)
            run = importer.recordRun("fusion", "table", _selectLobarFigures(result.table), ct=volume, moving=ct)
            run.storeDocument("reportParts", "report parts", result.page_json)
            if not result.quality.failed:  # unrounded, for predictions in a reopened scene
                run.setText("LobarTable", result.table.to_json())
            run.setText("MovingTables", "defects")
            fusions.storePatient(run, result)
            surfaces.addLobeModels(run, result.structures, result.table)
        transform, ratio = nodes["transform"], nodes.get("vq_ratio")
        return ImportedResult(result, nodes, run.table, transform, volume, nodes["lobes"], ratio=ratio)

    @blocking
    def segmentLobes(self, ct: Any, *, show: bool = True, **options: Any) -> Steps[ImportedResult]:
        """Run `lungreg.segment_lobes` on nodes. The result's `segmentation` is the lobes, its `table` the fissures."""
        from LungFusionLib.scene import lobes, results, tasks

        result = yield from tasks.runTask("lobes", ct=ct, **options)
        with results.importResult(result, _("Lobes"), ct.GetName(), [ct], show) as importer:
            nodes = importer.writeOutputs(_LOBE_TITLES)
            run = importer.recordRun("lobes", "fissure_completeness", lobes.listFigures(result), fixed=ct)
            run.setText("Absent", json.dumps(options.get("absent")))
            lobes.recordResult(run, result)
        return ImportedResult(result, nodes, run.table, segmentation=nodes["lobes"])

    @blocking
    def correctLobes(self, table: Any, *, withReport: bool = False, **points: Any) -> Steps[ImportedResult]:
        """Fit the fissures of the `segmentLobes` run with the node `table` through points, and overwrite its nodes.

        `points` are the point lists `leftOblique`, `rightOblique` and `rightHorizontal`, which replace all earlier
        ones. The report has pictures only with `withReport`, which measures the CT again.
        """
        from LungFusionLib.scene import lobes

        result = yield from lobes.correctRun(run := Run(table), points, withReport)
        storePointChoices(run, self.getParameterNode())
        nodes = {key: run[key] for key in run.getText("Outputs").split()} | {"fissure_completeness": table}
        return ImportedResult(result, nodes, table, segmentation=run["lobes"])

    @blocking
    def quantifyEmphysema(
        self, ct: Any, lobes: Any = None, *, function: Any = None, show: bool = True, **options: Any
    ) -> Steps[ImportedResult]:
        """Run `lungreg.quantify_emphysema` on nodes. `function` is a fusion's table, or a volume aligned with `ct`.

        The result's `segmentation` is the emphysema; None if it is withheld.
        """
        from LungFusionLib.scene import fusions, inputs, results, tasks

        inputs.requireNode(ct, "vtkMRMLScalarVolumeNode", "The CT", "a volume node")
        perfusion = fusions.readPerfusion(function, ct)
        result = yield from tasks.runTask("emphysema", ct=ct, lobes=lobes, function=perfusion, **options)
        inputNodes = tasks.filterNodes(ct, lobes, function, *options.values())
        with results.importResult(result, _("Emphysema"), ct.GetName(), inputNodes, show) as importer:
            nodes = importer.writeOutputs(_EMPHYSEMA_TITLES)
            run = importer.recordRun("emphysema", "table", fixed=ct)
        return ImportedResult(result, nodes, run.table, segmentation=nodes.get("emphysema"))

    @blocking
    def compareFunction(self, before: Any, after: Any, *, show: bool = True, **options: Any) -> Steps[ImportedResult]:
        """Run `lungreg.compare_function` on the `table` nodes of two fusions.

        The result's `volume` is the change of the perfusion, or else of the ventilation, and its `segmentation` the
        recovered and worsened lung. Its `transform` moves the later CT onto the earlier one, on which all these lie.
        """
        from LungFusionLib.scene import fusions, results, tasks

        earlier = yield from fusions.readFusion(before, "before", "The earlier fusion")
        later = yield from fusions.readFusion(after, "after", "The later fusion")
        result = yield from tasks.runTask("compare-function", before=earlier, after=later, **options)
        description = f"{Run(before).getText('Name')} to {Run(after).getText('Name')}"
        with results.importResult(result, _("Change"), description, [before, after], show) as importer:
            nodes = importer.writeOutputs(_COMPARISON_TITLES)
            run = importer.recordRun("function change", "table", fixed=Run(before)["moving"])
        change = run.findNode("perfusion_change", "ventilation_change")
        return ImportedResult(result, nodes, run.table, nodes["transform"], change, nodes.get("changes"))

    def lobarTable(self, table: Any) -> Any:
        """Return the `LobarTable` of a fusion's `table` node; None if the fusion failed."""
        if not (text := table and Run(table).getText("LobarTable")):
            return None
        from lungreg.fusion.quantification.table import LobarTable

        return LobarTable.from_json(text)

    @blocking
    def loadExample(self, spacingMm: float = 2.0, *, withLobes: bool = False) -> Steps[dict[str, Any]]:
        """Add a simulated study, and return the arguments of `fuse`. `exampleTruth` gets the true percentages.

        `withLobes` adds the true lobes. Without them, a `spacingMm` above 2.5 does not show the fissures.
        """
        from LungFusionLib.scene import display, outputs, shapes
        from LungFusionLib.worker import client

        images, lobes, self.exampleTruth = yield from client.call("simulateStudy", {"spacingMm": spacingMm})
        with outputs.undoOnError():
            nodes = {
                key: outputs.writeVolume(image, f"Simulated {'CT' if key == 'ct' else key}")
                for key, image in images.items()
            }
            if withLobes:
                nodes["lobes"] = shapes.writeSegments(lobes, "Simulated lobes", images["ct"].grid)
        display.showScan(nodes["ct"])
        return nodes


class LungFusionTest(SelfTest):
    def test_lobarPercentagesMatchTheSimulation(self) -> None:
        logic = LungFusionLogic()
        imported = logic.fuse(**logic.loadExample(3.0, withLobes=True))
        assert imported.quality.ok, imported.quality
        rows, truth = imported.result.table.rows, logic.exampleTruth["perfusion"]
        errors = [abs(rows[lobe].perfusion_percent - percent) for lobe, percent in truth.items()]
        assert sum(errors) / len(errors) < 1, errors
        assert max(errors) < 2, errors
        assert imported.segmentation.GetSegmentation().GetNumberOfSegments() == 5
