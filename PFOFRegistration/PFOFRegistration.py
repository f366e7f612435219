"""Deformable registration of breathing CT."""

import functools
from pathlib import Path
from typing import Any

import qt
import slicer
from PFOFRegistrationLib.accuracy import MASKS_ATTRIBUTE, AccuracyLogic, AccuracySection
from PFOFRegistrationLib.commissioning import CommissioningLogic, CommissioningSection
from PFOFRegistrationLib.constraints import ConstraintsSection
from PFOFRegistrationLib.course import CourseLogic, CourseSection
from PFOFRegistrationLib.dose import ROWS_BY_OPTION, DoseLogic, DoseSection
from PFOFRegistrationLib.guides import NO_GUIDES, GuidesSection, storeGuidePositions
from PFOFRegistrationLib.inventory import InventoryLogic, InventorySection
from PFOFRegistrationLib.series import DOSE_UNITS, SeriesLogic, SeriesSection
from slicer.i18n import tr as _
from slicer.ScriptedLoadableModule import ScriptedLoadableModule, ScriptedLoadableModuleLogic

from LungFusionLib.jobs import Steps, blocking
from LungFusionLib.runs import ImportedResult, Run
from LungFusionLib.ui.controls import createTextLabel
from LungFusionLib.ui.facts import DoseTable, RoleTable
from LungFusionLib.ui.form import MASK, MISMATCH, POINTS, TRANSFORM, VOLUME, Form
from LungFusionLib.ui.module import SelfTest, initializeModule
from LungFusionLib.ui.panel import TaskPanel

_TASKS = {
    "register": _("Register two images"),
    "track": _("Track a 4D series"),
    "dose": _("Dose statistics"),
    "accumulate": _("Accumulate a course's dose"),
    "evaluate": _("Measure a transform's accuracy"),
    "compare": _("Compare methods in 4D"),
    "commission": _("Commission another system"),
    "inventory": _("List a cohort's DICOM export"),
}
_METHODS = {
    "pfof": _("Particle filter, then optical flow"),
    "pf": _("Particle filter alone (affine)"),
    "of": _("Optical flow alone"),
    "rigid": _("Rigid: shifts and angles"),
    "demons": _("Demons"),
    "diffeomorphic-demons": _("Diffeomorphic Demons"),
}
_MODALITIES = {"auto": _("Find out"), "same": _("The same"), "different": _("Different, such as CT and MR")}
_VARIABILITIES = {
    "entropy": _("Local entropy"),
    "variance": _("Local variance"),
    "euclidean": _("Their Euclidean norm"),
    "maximum": _("Their maximum"),
}
_TITLES = {"summary": _("quality"), "structures": _("contours"), "dvh": "DVH"}
# By task: the keys of the rows that select its structures and its doses.
_STRUCTURE_KEYS = {
    "register": "carriedNode",
    "track": "structures",
    "dose": "dosedStructures",
    "accumulate": "plannedStructures",
}
_DOSE_KEYS = {
    "register": ["carriedDose"],
    "track": ["doses"],
    "dose": ["courses"],
    "accumulate": ["plannedDose", "recalculatedDoses"],
}
_REQUIRED_KEYS = {  # by task: the rows without which Apply is disabled
    "register": ("fixed", "moving"),
    "accumulate": ("planningCt", "plannedDose", "plannedStructures", "fractionScans"),
    "commission": ("commissioningCt",),
    "inventory": ("export",),
}
_FILE_TASKS = ("commission", "inventory")  # their purpose is to write files
_ROWS_BY_OPTION = ROWS_BY_OPTION | {
    "gating_window": _("Gating window, under Planning"),
    "registrations": _("Treatment positions"),
    "fraction_numbers": _("Scans' fractions, under Schedule and dose"),
    "recalculated_doses": _("Recalculated doses, under Schedule and dose"),
    "fixed": _("Fixed image, under Transforms in the scene"),
    "folder": _("Write into"),
}
_KEYS_BY_ARGUMENT = {
    ("register", "structures"): "carried",
    ("register", "dose"): "carriedDose",
    ("dose", "doses"): "courses",
    ("dose", "structures"): "dosedStructures",
    ("accumulate", "dose"): "plannedDose",
    ("accumulate", "structures"): "plannedStructures",
    ("accumulate", "registrations"): "positionTransforms",
    ("commission", "ct"): "commissioningCt",
    ("compare", "landmarks"): "phaseLandmarks",
    ("compare", "structures"): "phaseStructures",
}


class PFOFRegistration(ScriptedLoadableModule):
    def __init__(self, parent: Any) -> None:
        ScriptedLoadableModule.__init__(self, parent)
        summary = _("Registers two images of a patient or a whole 4D CT, and measures the accuracy.")
        thesis = "A. R. Mejia Rodriguez (Politecnico di Milano, 2013)"
        examples = {
            _("Simulated inhale and exhale"): TaskPanel.loadExample,
            _("Simulated 4D CT"): lambda panel: panel.series.loadExample(),
        }
        initializeModule(self, _("PF+OF Registration"), summary, thesis, "registration.md", examples)


class PFOFRegistrationWidget(TaskPanel):
    command = "register"
    taskTitles = _TASKS
    inputTasks = ("register", "evaluate")
    exampleTooltip = _("Simulated: an inhale and an exhale, a 4D CT for a series, or a plan with CBCTs for a course.")
    keysByArgument = _KEYS_BY_ARGUMENT

    @property
    def rowsByOption(self) -> dict[str, str]:  # type: ignore[override]
        return _ROWS_BY_OPTION | ({"fractions": _("Fractions")} if self.task == "accumulate" else {})

    @property
    def filesParent(self) -> Path | str:
        """Also the directory of the row "Write into", for the tasks that have it."""
        directory = self.choices["outputDirectory"] if self.task in _FILE_TASKS else ""
        return self._exportParent or directory or super().filesParent

    def createLogic(self) -> Any:
        return PFOFRegistrationLogic()

    def addInputs(self, form: Form) -> None:
        form.addNode("fixed", _("Fixed volume"), VOLUME)
        form.addNode("moving", _("Moving volume"), VOLUME)
        for role, keys in (("fixed", ()), ("moving", ("carriedNode", "carriedDose"))):
            suffixes = ("MaskNode", "Landmarks", "Structures")
            self.choices.attachedKeys[role] = [
                *NO_GUIDES,
                "initialTransform",
                *keys,
                *(role + suffix for suffix in suffixes),
            ]

    def addSections(self) -> None:
        form = self.addSection(_("Masks"))
        form.addSegments("fixedMask", _("Fixed mask"), MASK, noneText=_("Find the lungs"))
        form.addSegments("movingMask", _("Moving mask"), MASK, noneText=_("Find the lungs"))
        form = self.addSection(_("Landmarks"), tasks=("register", "evaluate"))
        form.addNode("fixedLandmarks", _("Fixed landmarks"), POINTS)
        form.addNode("movingLandmarks", _("Moving landmarks"), POINTS)

        form = self.addSection(_("Carry contours and dose over"))
        form.addSegments("carried", _("Contours"), MASK, _("Of the moving volume, to be carried onto the fixed one."))
        form.addNodes("carriedDose", _("Dose"), VOLUME, _("On the moving volume: one dose, or its beams."))
        form.addChoice("carriedUnit", _("Unit of the dose"), DOSE_UNITS, _("Of a dose that states none."))

        self.guides = GuidesSection(self)
        self.series = SeriesSection(self)
        self.course = CourseSection(self)
        self.constraints = ConstraintsSection(self)
        self.dose = DoseSection(self)
        self.doseTable = DoseTable(self.addSection(_("Dose properties"), tasks=list(_DOSE_KEYS)))
        self.roleTable = RoleTable(self.addSection(_("Structure roles"), tasks=list(_STRUCTURE_KEYS)))
        self.accuracy = AccuracySection(self)
        self.commissioning = CommissioningSection(self)
        self.inventory = InventorySection(self)
        form = self.addInputForm(tasks=_FILE_TASKS)
        form.isPassive = True
        form.addDirectory("outputDirectory", _("Write into"), _("Each run writes a new directory in this one."))
        self.directoryLabel = form.addRow("", createTextLabel())
        self.directoryLabel.textInteractionFlags = qt.Qt.TextSelectableByMouse
        self.directoryLabel.setSizePolicy(qt.QSizePolicy.Ignored, qt.QSizePolicy.Preferred)

        form = self._methodForm = self.addSection(_("Method"), tasks=("register", "track"))
        form.addChoice("method", _("Method"), _METHODS)
        tooltip = _("A linear transform that moves the moving volume near the fixed one. The result includes it.")
        form.addNode("initialTransform", _("Start from"), TRANSFORM, tooltip, _("The volumes as shown"))
        form.addChoice("modality", _("Modalities"), _MODALITIES)
        form.addChoice("variability", _("If different, use"), _VARIABILITIES)
        form.addCheckBox("published", _("Flow as published"), _("Raw intensity, and one scale."))
        tooltip = _("Relative to the default. Larger is smoother, or for damping, slower and steadier.")
        labels = _("Smoothness, L-R"), _("Smoothness, A-P"), _("Smoothness, S-I")
        for axis, label in zip("XYZ", labels, strict=True):
            form.addNumber(f"smoothness{axis}", label, 1, (0.01, 100), tooltip=tooltip)
        form.addNumber("damping", _("Damping"), 1, (0, 1000), tooltip=tooltip)
        form = self.addSection(_("Checks"), tasks=[task for task in _TASKS if task not in _FILE_TASKS])
        form.addCheckBox("allowMismatch", MISMATCH)

        form, noneText = self.addSection(_("Outputs")), _("Create new")
        form.isPassive = True
        tooltip = _("A node that Apply replaces, in place of adding one.")
        form.addNode("outputTransform", _("Transform"), TRANSFORM, tooltip, noneText)
        form.addNode("outputVolume", _("Warped volume"), VOLUME, tooltip, noneText)
        form.addNode("outputTable", _("Table"), ["vtkMRMLTableNode"], tooltip, noneText)
        form.isPassive = False
        tooltip = _("It carries the fixed volume onto the moving one.")
        form.addCheckBox("makeInverse", _("The transform back too"), tooltip)

    def addFileOptions(self, form: Form) -> None:
        form.addCheckBox("dicom", _("Write DICOM too"))

    def loadExample(self) -> None:
        if self.task == "track":
            self.series.loadExample()
        elif self.task == "accumulate":
            self.course.loadExample()
        else:
            TaskPanel.loadExample(self)

    def onExample(self, nodes: Any) -> None:
        """Also clear the inputs that belong to the previous patient."""
        cleared = dict.fromkeys(("fixedMaskNode", "movingMaskNode", "carriedNode", "carriedDose"))
        self.choices.store(**NO_GUIDES, **cleared, **nodes)
        if self.task == "commission":
            self.choices.store(commissioningCt=nodes["fixed"])
        else:
            self.choices.store(task="register")

    def refresh(self) -> None:
        TaskPanel.refresh(self)
        for key in ("initialTransform", "modality", "variability"):  # `track` has no such options
            self._methodForm.showRow(key, self.task == "register")
        for section in (self.dose, self.constraints, self.commissioning):
            section.update()
        directory = self.task in _FILE_TASKS and (run := self.currentRun) and run.getText("Directory")
        self.directoryLabel.text = _("The files are in {directory}.").format(directory=directory) if directory else ""
        self.directoryLabel.visible = bool(directory)
        if self.task in _DOSE_KEYS:
            self.doseTable.update([node for key in _DOSE_KEYS[self.task] for node in self.choices[key]])
            self.roleTable.update(self.choices[_STRUCTURE_KEYS[self.task]])

    def showResult(self, imported: ImportedResult) -> None:
        """Also select a registration's transform for `evaluate`."""
        if Run(imported.table).getText("Kind") == "registration":
            self.choices.store(transform=imported.transform)
        TaskPanel.showResult(self, imported)

    def canApply(self) -> bool:
        return all(self.choices[key] for key in _REQUIRED_KEYS.get(self.task, ()))

    def getFlowSettings(self) -> Any:
        """Return the `lungreg.FlowSettings` from the Method section."""
        from lungreg import FlowSettings

        flow = FlowSettings.published() if self.choices["published"] else FlowSettings()
        return flow.scaled([self.choices[f"smoothness{axis}"] for axis in "XYZ"], self.choices["damping"])

    def apply(self) -> None:
        self.startTask(
            self.logic.register,
            flow=self.getFlowSettings(),
            structures=self.choices["carried"],
            dose=self.choices["carriedDose"],
            doseUnit=self.choices["carriedUnit"] or None,
            inverse=self.choices["makeInverse"],
            **self.guides.getOptions(),
            **self.choices.getValues("fixed", "moving", "fixedMask", "movingMask", "fixedLandmarks", "movingLandmarks"),
            **self.choices.getValues("initialTransform", "method", "modality", "variability", "allowMismatch", "dicom"),
            **self.choices.getValues("outputTransform", "outputVolume", "outputTable"),
        )


class PFOFRegistrationLogic(
    ScriptedLoadableModuleLogic, SeriesLogic, AccuracyLogic, DoseLogic, CourseLogic, CommissioningLogic, InventoryLogic
):
    """Each task blocks until it has finished, and takes `progress=`.

    done = slicer.util.getModuleLogic("PFOFRegistration").register(inhale, exhale)
    print(done.quality, done.transform.GetName())
    """

    @blocking
    def register(
        self,
        fixed: Any,
        moving: Any,
        *,
        initialTransform: Any = None,
        outputTransform: Any = None,
        outputVolume: Any = None,
        outputTable: Any = None,
        show: bool = True,
        **options: Any,
    ) -> Steps[ImportedResult]:
        """Run `lungreg.register` on nodes in world space, with options such as `fixedMask`.

        A mask is a label map, a segmentation, or (segmentation, segment). The result's `transform`
        moves the moving volume onto the fixed one; its `volume` is the warped one, on the fixed grid.
        It starts from the linear `initialTransform`, if that is given, and includes it.
        """
        from LungFusionLib.scene import display, initial_transform, outputs, results, shapes, tasks
        from lungreg import InputError

        inputNodes = tasks.filterNodes(fixed, moving, initialTransform, *options.values())
        outputs.checkOutput(outputTransform, "vtkMRMLTransformNode", "The output transform", inputNodes)
        outputs.checkOutput(outputVolume, "vtkMRMLScalarVolumeNode", "The output volume", inputNodes)
        outputs.checkOutput(outputTable, "vtkMRMLTableNode", "The output table", inputNodes)
        if initialTransform is None:
            result = yield from tasks.runTask("register", fixed=fixed, moving=moving, **options)
        elif options.get("folder") or options.get("method") == "rigid":  # both would omit the initial transform
            raise InputError(
                "Files and the rigid match take no initial transform; choose none, or harden it on the moving volume "
                "and on its contours, points and dose."
            )
        else:
            matrix = initial_transform.readInitialMatrix(initialTransform, moving)
            prepare = functools.partial(initial_transform.transformArguments, matrix=matrix)
            result = yield from tasks.runTask("register", prepare=prepare, fixed=fixed, moving=moving, **options)
            initial_transform.composeOutputs(result.outputs, matrix)

        reused = {"transform": outputTransform, "warped": outputVolume, "summary": outputTable}
        description, requiredNodes = f"{moving.GetName()} to {fixed.GetName()}", [*inputNodes, *reused.values()]
        with results.importResult(result, _("Registration"), description, requiredNodes, show) as importer:
            nodes = importer.writeOutputs(_TITLES, (fixed, moving), reused, windowSources={"warped": moving})
            masks = filter(None, map(options.get, ("fixedMask", "movingMask")))
            maskNames = [name for mask in masks for name in shapes.listStructureNames(mask)]
            nodes["transform"].SetAttribute(MASKS_ATTRIBUTE, "\n".join(maskNames) or None)
            storeGuidePositions(nodes["transform"], result)
            display.maskErrorMap(importer.recordRun("registration", fixed=fixed, moving=moving))
        table, transform, warped, contours = map(nodes.get, ("summary", "transform", "warped", "structures"))
        return ImportedResult(result, nodes, table, transform, warped, contours)

    @blocking
    def loadExample(self, spacingMm: float = 2.0) -> Steps[dict[str, Any]]:
        """Add a simulated inhale and exhale with true landmarks, and return the arguments of `register`."""
        from LungFusionLib.scene import display, outputs
        from LungFusionLib.worker import client

        phases = yield from client.call("simulatePair", {"spacingMm": spacingMm})
        nodes = {}
        with outputs.undoOnError():
            for role, (name, (volume, points)) in zip(("fixed", "moving"), phases.items(), strict=True):
                nodes[role] = outputs.writeVolume(volume, f"Simulated {name}")
                nodes[f"{role}Landmarks"] = outputs.writePoints(points, f"Simulated {name} landmarks")
        display.showScan(nodes["fixed"])
        return nodes


class PFOFRegistrationTest(SelfTest):
    def test_transformAlignsTheLandmarks(self) -> None:
        import numpy as np

        logic = PFOFRegistrationLogic()
        example = logic.loadExample(3.0)
        imported = logic.register(**example)
        example["movingLandmarks"].SetAndObserveTransformNodeID(imported.transform.GetID())
        fixed, moved = (
            slicer.util.arrayFromMarkupsControlPoints(example[key], world=True)
            for key in ("fixedLandmarks", "movingLandmarks")
        )
        assert imported.quality.ok, imported.quality
        assert np.linalg.norm(fixed - moved, axis=1).mean() < 1.5
