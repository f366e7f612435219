"""Known deformations of a CT for another registration system, and the scores of its registrations."""

from typing import Any

from slicer.i18n import tr as _

from LungFusionLib.jobs import Steps, blocking
from LungFusionLib.runs import ImportedResult
from LungFusionLib.ui.form import TRANSFORM, VOLUME

_STEPS = {"make": _("1. Make the cases"), "score": _("2. Score registrations")}
_FIXED_IMAGES = {"": _("As the files state, else the deformed one"), "original": _("The original")}
_CASE_LABELS = {"translation": _("Translation"), "rotation": _("Rotation"), "breath": _("Breath"), "local": _("Local")}


class CommissioningSection:
    """The rows and action of the task `commission`."""

    def __init__(self, panel: Any) -> None:
        self._panel, self._choices = panel, panel.choices
        form = self._form = panel.addTask("commission", self._commission)
        form.addNode("commissioningCt", _("Chest CT"), VOLUME, _("The same one for both steps."))
        form.addChoice("commissioningStep", _("Step"), _STEPS, _("Between the two, your system registers the cases."))
        tooltip = _("The file or directory that your system exported.")
        form.addFile("registrationsPath", _("Registrations"), tooltip)
        form.addText("system", _("System"), _("name, version and settings"))

        form = self._scoreForm = panel.addSection(_("Transforms in the scene"), command="commission")
        for case, label in _CASE_LABELS.items():
            form.addNode(f"{case}Transform", label, TRANSFORM, _("It moves the moving image onto the fixed one."))
        form.addChoice("fixedImage", _("Fixed image"), _FIXED_IMAGES, _("For transforms that are not DICOM."))
        caseKeys = [f"{case}Transform" for case in _CASE_LABELS]
        self._choices.attachedKeys["commissioningCt"] = ["registrationsPath", *caseKeys]

    @property
    def isScoring(self) -> bool:
        """Whether the second step is selected."""
        return bool(self._choices["commissioningStep"] == "score")

    def update(self) -> None:
        """Show the rows of the selected step."""
        for key in ("registrationsPath", "system"):
            self._form.showRow(key, self.isScoring)
        self._scoreForm.box.visible = self.isScoring and self._panel.task == "commission"

    def _commission(self) -> None:
        from lungreg import InputError

        choices, options = self._choices, {}
        if self.isScoring:
            transforms = {case: node for case in _CASE_LABELS if (node := choices[f"{case}Transform"])}
            if bool(path := choices["registrationsPath"]) == bool(transforms):
                raise InputError(_("Choose either the exported registrations or transforms in the scene."))
            options = {"registrations": path or transforms, "fixed": choices["fixedImage"] or None}
            options["system"] = choices["system"]
        self._panel.startTask(self._panel.logic.commission, choices["commissioningCt"], **options)


class CommissioningLogic:
    """The part of `PFOFRegistrationLogic` that commissions another system."""

    @blocking
    def commission(
        self, ct: Any, *, registrations: Any = None, show: bool = True, **options: Any
    ) -> Steps[ImportedResult]:
        """Run `lungreg.commission`. Without `registrations` it needs `folder`, into which it writes the cases.

        `registrations` is a path, or transform nodes by the case's name.
        """
        from LungFusionLib.scene import inputs, results, tasks
        from lungreg import InputError

        if registrations is None and not options.get("folder"):
            raise InputError("The cases are DICOM files; choose the directory for them.", options=["folder"])
        volume = inputs.readVolume(ct, "The CT")
        if isinstance(registrations, dict):
            registrations, grids = dict(registrations), (volume.grid, volume.grid)
            for case, node in registrations.items():
                registrations[case] = yield from inputs.readAlignment(node, grids, f"The transform of {case}", [ct])
        result = yield from tasks.runTask("commission", ct=volume, registrations=registrations, **options)
        with results.importResult(result, _("Commissioning"), ct.GetName(), [ct], show) as importer:
            nodes = importer.writeOutputs({})
            importer.recordRun("accuracy", fixed=ct, shownTable=nodes.get("scores", nodes["cases"]))
            if result.scores:
                _storeScoreLocations(nodes["scores"], result)
        return ImportedResult(result, nodes, nodes["summary"])


def _storeScoreLocations(node: Any, result: Any) -> None:
    """Make each row of the table `node` jump to its largest error in the original CT, which the views show."""
    from LungFusionLib.scene.locations import storeRowLocations
    from lungreg.core.quality import GOOD
    from lungreg.core.table import Table, create_fields

    positions = []
    for score in result.scores:
        toOriginal = result[score.case].transform.TransformPoint if score.fixed == "deformed" else tuple
        positions += [toOriginal(list(map(float, each.largest_error_position))) for each in score.regions.values()]
    storeRowLocations(node, Table.from_fields(create_fields(*"lps"), positions), GOOD)
