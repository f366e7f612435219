"""The inventory of a DICOM export, and its list for a batch."""

import os
from pathlib import Path
from typing import Any

from slicer.i18n import tr as _

from LungFusionLib.jobs import Steps, blocking
from LungFusionLib.runs import ImportedResult

_CASE_TASKS = {
    "": _("Every task that the data allow"),
    "dose": _("Dose statistics"),
    "accumulate": _("Dose accumulation"),
    "register": _("Registration"),
    "track": _("4D tracking"),
    "fuse": _("SPECT fusion"),
}


class InventorySection:
    """The rows and action of the task `inventory`."""

    def __init__(self, panel: Any) -> None:
        self._panel, self._choices = panel, panel.choices
        panel.addTask("inventory", self._buildInventory).addDirectory("export", _("DICOM export"))
        form = panel.addSection(_("What to list"), command="inventory")
        form.addChoice("caseTask", _("Cases for"), _CASE_TASKS, _("The task of the batch's cases."))
        tooltip = _("Names, IDs, dates, descriptions, plan labels and paths. A saved scene then has them too.")
        form.addCheckBox("inventoryIdentifiers", _("Name the patients"), tooltip)

    def _buildInventory(self) -> None:
        self._panel.startTask(
            self._panel.logic.inventory,
            self._choices["export"],
            tasks=[task] if (task := self._choices["caseTask"]) else None,
            identifiers=self._choices["inventoryIdentifiers"],
        )


class InventoryLogic:
    """The part of `PFOFRegistrationLogic` that lists a DICOM export."""

    @blocking
    def inventory(self, export: str | os.PathLike[str], *, show: bool = True, **options: Any) -> Steps[ImportedResult]:
        """Run `lungreg.build_inventory` on the directory `export`. With `folder`, cases.csv is written there.

        The result's `tables` are patients, series, cases and names.
        """
        from LungFusionLib.scene import results, tasks

        result = yield from tasks.runTask("inventory", export=Path(export).absolute(), **options)
        with results.importResult(result, _("Inventory"), _("DICOM export"), [], show) as importer:
            nodes = importer.writeOutputs({})
            importer.recordRun("accuracy", shownTable=nodes["series"])
        tables = {key: node for key, node in nodes.items() if key != "summary"}
        return ImportedResult(result, nodes, nodes["summary"], tables=tables)
