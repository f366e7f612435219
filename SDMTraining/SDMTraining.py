"""Trains and inspects statistical deformation models, and registers under them."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import qt
from slicer.i18n import tr as _
from slicer.ScriptedLoadableModule import ScriptedLoadableModule, ScriptedLoadableModuleLogic

from LungFusionLib.jobs import Steps, blocking
from LungFusionLib.runs import ImportedResult
from LungFusionLib.ui.form import MASK, SHAPE, VOLUME, Form
from LungFusionLib.ui.model_viewer import ModelViewer
from LungFusionLib.ui.module import SelfTest, initializeModule
from LungFusionLib.ui.panel import TaskPanel

_TASKS = {"train": _("Train a model"), "register": _("Register under a model")}
_SOURCES = {
    "scene": _("People's shapes in the scene"),
    "shapes": _("People's shapes in a folder"),
    "breaths": _("Breaths in a folder"),
}
_PRIORS = {"bounded": _("Within 3 standard deviations"), "penalty": _("Penalty"), "free": _("No model")}
_MODEL_FILES = "Deformation model (*.npz)"


class SDMTraining(ScriptedLoadableModule):
    def __init__(self, parent: Any) -> None:
        ScriptedLoadableModule.__init__(self, parent)
        summary = _("Learns how lungs differ between people or move in a breath, and registers under such a model.")
        thesis = "Z. Cui (University of Southampton, 2018)"
        examples = {_("Simulated lungs of eight people"): TaskPanel.loadExample}
        initializeModule(self, _("SDM Training"), summary, thesis, "models.md", examples)


class SDMTrainingWidget(TaskPanel):
    command = "train"
    taskTitles = _TASKS
    exampleTooltip = _("The lungs of eight simulated people.")

    def createLogic(self) -> Any:
        return SDMTrainingLogic()

    def addInputs(self, form: Form) -> None:
        form.addChoice("source", _("Train from"), _SOURCES, _("Where the subjects are, and what they show."))
        form.addNodes("subjects", _("Shapes"), SHAPE, _("One for each person."))
        tooltip = _("Breaths are tables of correspondences, or pairs with inhale and exhale in their names.")
        form.addDirectory("folder", _("Folder"), tooltip)

    def addSections(self) -> None:
        form = self.addSection(_("Training options"))
        form.addNumber("variance", _("Variance (%)"), 95, (1, 100), 0)
        form.addCheckBox("perAxis", _("A PCA for each axis, as published"))
        form.addCheckBox("mirror", _("Add mirror images"))
        form.addCheckBox("screen", _("Leave out unfit subjects"))

        form = self.addSection(_("Model"), False, tasks=("train", "register"))
        form.addModel("model", _("Model"))
        self.loadButton = form.addButton(_("Load from a file..."), self.reportErrors(self._loadModel))
        form.addButton(_("Add the built-in model"), self.reportErrors(lambda: self.showResult(self.logic.loadModel())))
        self.saveButton = form.addButton(_("Save to a file..."), self.reportErrors(self._saveModel))
        self.viewer = ModelViewer(form, self)

        form = self.addTask("register", self._register)
        form.addSegments("fixed", _("Fixed"), (*MASK, *VOLUME), _("Lungs, which may lack a lobe, or an image."))
        form.addSegments("moving", _("Moving"), (*MASK, *VOLUME), _("The lungs or the image that the model deforms."))
        form.addChoice("prior", _("Hold the weights"), _PRIORS)

    def _getSubjects(self) -> Any:
        return self.choices["subjects" if self.choices["source"] == "scene" else "folder"]

    def canApply(self) -> bool:
        if self.task == "register":
            return None not in self.choices.getValues("model", "fixed", "moving").values()
        return bool(self._getSubjects())

    def refresh(self) -> None:
        TaskPanel.refresh(self)
        self.choices.widgets["subjects"].enabled = self.choices["source"] == "scene"
        self.choices.widgets["folder"].enabled = self.choices["source"] != "scene"
        self.saveButton.enabled = self.choices["model"] is not None
        self.viewer.update()

    def apply(self) -> None:
        options = self.choices.getValues("perAxis", "mirror", "screen")
        options |= {"breaths": self.choices["source"] == "breaths", "variance": self.choices["variance"] / 100}
        self.startTask(self.logic.train, self._getSubjects(), **options)

    def showResult(self, imported: ImportedResult) -> None:
        """Also select a new model."""
        if imported.model is not None:
            self.choices.store(model=imported.model)
        TaskPanel.showResult(self, imported)

    def onExample(self, nodes: list[Any]) -> None:
        self.choices.store(source="scene", subjects=nodes, fixedNode=nodes[0], movingNode=nodes[1])

    def _register(self) -> None:
        self.startTask(self.logic.register, **self.choices.getValues("fixed", "moving", "model", "prior"))

    def _loadModel(self) -> None:
        if path := qt.QFileDialog.getOpenFileName(self.parent, _("Load model"), "", _MODEL_FILES):
            self.showResult(self.logic.loadModel(path))

    def _saveModel(self) -> None:
        if path := qt.QFileDialog.getSaveFileName(self.parent, _("Save model"), "model.npz", _MODEL_FILES):
            from lungreg.io.output import stage_file

            with stage_file(Path(path), overwrite=True) as stagedPath:  # the dialog has confirmed overwriting
                stagedPath.write_bytes(self.logic.model(self.choices["model"]).to_bytes())


class SDMTrainingLogic(ScriptedLoadableModuleLogic):
    """Each task blocks until it has finished, and takes `progress=`.

    done = slicer.util.getModuleLogic("SDMTraining").train(segmentations)
    done.result.save("people.npz")
    """

    @blocking
    def train(
        self, subjects: Any, *, breaths: bool = False, show: bool = True, **options: Any
    ) -> Steps[ImportedResult]:
        """Train from a directory or a list of shape nodes. With `breaths`, the list holds (inhale, exhale) pairs."""
        from LungFusionLib.scene import models, tasks

        if not isinstance(subjects, str | os.PathLike):
            subjects = models.readSubjects(subjects, breaths)
        model = yield from tasks.runTask("train", shapes=subjects, breaths=breaths, **options)
        return models.importModel(model, f"{model.kind.title()} model", model.report, show=show)

    def loadModel(self, path: str | None = None) -> ImportedResult:
        """Add the model file at `path` to the scene; by default, the built-in breathing model."""
        from LungFusionLib.scene import models
        from lungreg import load_model

        return models.importModel(load_model(path), Path(path).stem if path else "Built-in breathing model")

    def model(self, node: Any) -> Any:
        """Return the `lungreg.DeformationModel` in `node`."""
        from LungFusionLib.scene import models

        return models.readModel(node)

    def showSurface(self, node: Any, weights: Sequence[float] = ()) -> Any:
        """Show the model's surface at `weights`, in standard deviations, and return its node."""
        from LungFusionLib.scene import models

        return models.showSurface(node, weights)

    def showPlot(self, node: Any, plot: str = "variance", firstMode: int = 1) -> Any:
        """Show and return the chart of "variance", "unseen" (leave-one-out), or the "normality" of three modes."""
        from LungFusionLib.scene import models

        return models.showPlot(node, plot, firstMode)

    @blocking
    def register(
        self, fixed: Any, moving: Any, model: Any, *, show: bool = True, **options: Any
    ) -> Steps[ImportedResult]:
        """Register `moving` to `fixed` under `model`. Each is a volume, a label map or a segmentation."""
        from LungFusionLib.scene import inputs, results, shapes, surfaces, tasks

        target, source = shapes.readShape(fixed, "The fixed image"), shapes.readShape(moving, "The moving image")
        for role, shape in (("fixed", target), ("moving", source)):
            options[role] = shapes.toLabelMap(shape, f"The {role} image") if isinstance(shape, list) else shape
        structures = source if isinstance(source, list) else None
        result = yield from tasks.runTask("register", model=model, structures=structures, **options)
        if structures and "structures" in result.outputs:  # the label map was only their substitute
            result.outputs["warped"] = result.outputs.pop("structures")
        fixed, moving = (inputs.splitSelection(selection)[0] for selection in (fixed, moving))
        description = f"{moving.GetName()} to {fixed.GetName()}"
        with results.importResult(result, _("Model fit"), description, [fixed, moving], show) as importer:
            nodes = importer.writeOutputs({"summary": _("quality")}, (fixed, moving), windowSources={"warped": moving})
            isShape = not any(node.GetClassName() in VOLUME for node in (fixed, moving))
            run = importer.recordRun("shapes" if isShape else "registration", fixed=fixed, moving=moving)
            if isShape:
                warped = result.outputs["warped"]
                surfaces.addFitModels(run, target, getattr(warped, "structures", warped))
        attribute = "segmentation" if nodes["warped"].IsA("vtkMRMLSegmentationNode") else "volume"
        return ImportedResult(result, nodes, run.table, nodes["transform"], **{attribute: nodes["warped"]})

    @blocking
    def loadExample(self, count: int = 8) -> Steps[list[Any]]:
        """Add the lungs of `count` simulated people, and return them as the subjects for `train`."""
        from LungFusionLib.scene import display, outputs, shapes
        from LungFusionLib.worker import client

        people = yield from client.call("simulateLungs", {"count": count, "isRotated": False})
        with outputs.undoOnError():
            nodes = [shapes.writeSegments(lobes, f"Simulated person {i}") for i, lobes in enumerate(people, 1)]
        display.showSurfaces(nodes[0])
        return nodes


class SDMTrainingTest(SelfTest):
    def test_trainedModelRegistersTwoSubjects(self) -> None:
        logic = SDMTrainingLogic()
        people = logic.loadExample(5)
        node = logic.train(people).model
        assert min(subject.dice for subject in logic.model(node).subjects) > 0.97
        assert logic.showSurface(node, [2]).GetPolyData().GetNumberOfPoints() > 1000
        assert logic.showPlot(node).GetNumberOfPlotSeriesNodes() == 1
        figures = logic.register(people[0], people[1], node).quality.figures
        assert figures["inner_product"] > 0.95, figures
