"""Aligns one shape to another, from any pose."""

from typing import Any

from slicer.i18n import tr as _
from slicer.ScriptedLoadableModule import ScriptedLoadableModule, ScriptedLoadableModuleLogic

from LungFusionLib.jobs import Steps, blocking
from LungFusionLib.runs import ImportedResult
from LungFusionLib.ui.form import SHAPE, Form
from LungFusionLib.ui.module import SelfTest, initializeModule
from LungFusionLib.ui.panel import TaskPanel


class ShapeSimilarity(ScriptedLoadableModule):
    def __init__(self, parent: Any) -> None:
        ScriptedLoadableModule.__init__(self, parent)
        summary = _("Turns, shifts and scales a segment, label map or surface model onto another, from any pose.")
        thesis = "Z. Cui (University of Southampton, 2018)"
        examples = {_("Simulated pair of lungs"): TaskPanel.loadExample}
        initializeModule(self, _("Shape Similarity"), summary, thesis, "shapes.md", examples)


class ShapeSimilarityWidget(TaskPanel):
    command = "align"
    exampleTooltip = _("The lungs of two simulated people, in random poses.")

    def createLogic(self) -> Any:
        return ShapeSimilarityLogic()

    def addInputs(self, form: Form) -> None:
        form.addSegments("target", _("Target shape"), SHAPE)
        form.addSegments("source", _("Source shape"), SHAPE)
        form.addCheckBox("rigid", _("Rigid: keep the size"))

    def canApply(self) -> bool:
        return None not in (self.choices["target"], self.choices["source"])

    def apply(self) -> None:
        self.startTask(self.logic.align, **self.choices.getValues("target", "source", "rigid"))

    def onExample(self, nodes: dict[str, Any]) -> None:
        self.choices.store(**{f"{key}Node": node for key, node in nodes.items()})


class ShapeSimilarityLogic(ScriptedLoadableModuleLogic):
    """Each task blocks until it has finished, and takes `progress=`.

    done = slicer.util.getModuleLogic("ShapeSimilarity").align(target, source)
    print(done.quality, done.result.indices.overlap)
    """

    @blocking
    def align(self, target: Any, source: Any, *, show: bool = True, **options: Any) -> Steps[ImportedResult]:
        """Run `lungreg.align_shapes` on label maps, surface models, segmentations or (segmentation, segment, ...).

        The result's `transform` moves `source` onto `target`; its `segmentation` is the aligned source.
        """
        from LungFusionLib.scene import inputs, results, shapes, surfaces, tasks

        targetShape = shapes.readShape(target, "The target")
        result = yield from tasks.runTask("align", target=targetShape, source=source, **options)
        fixed, moving = (inputs.splitSelection(selection)[0] for selection in (target, source))
        description = f"{moving.GetName()} to {fixed.GetName()}"
        with results.importResult(result, _("Alignment"), description, [fixed, moving], show) as importer:
            nodes = importer.writeOutputs({"summary": _("overlap")}, (fixed, moving))
            surfaces.addFitModels(importer.recordRun("shapes"), targetShape, result.outputs["aligned"].structures)
        return ImportedResult(result, nodes, nodes["summary"], nodes["transform"], segmentation=nodes["aligned"])

    @blocking
    def loadExample(self) -> Steps[dict[str, Any]]:
        """Add the lungs of two simulated people, and return the arguments of `align`."""
        from LungFusionLib.scene import display, outputs, shapes
        from LungFusionLib.worker import client

        people = yield from client.call("simulateLungs", {"count": 2, "isRotated": True})
        with outputs.undoOnError():
            nodes = {
                role: shapes.writeSegments(lobes, f"Simulated {role} lungs")
                for role, lobes in zip(("target", "source"), people, strict=True)
            }
        display.showSurfaces(*nodes.values())
        return nodes


class ShapeSimilarityTest(SelfTest):
    def test_correspondingLobesAreAligned(self) -> None:
        import numpy as np

        logic = ShapeSimilarityLogic()
        example = logic.loadExample()
        imported = logic.align(**example)
        assert imported.result.indices.overlap > 0.7, imported.result.indices
        for key in example["target"].GetSegmentation().GetSegmentIDs():
            centres = [node.GetSegmentCenterRAS(key) for node in (example["target"], imported.segmentation)]
            assert np.linalg.norm(np.subtract(*centres)) < 25, key
