"""The Lung Fusion panel's sections: lobes, SPECT corrections, and the postoperative prediction."""

import json
from contextlib import suppress
from typing import Any

import qt
from slicer.i18n import tr as _

from .controls import createTextLabel
from .form import Form

_LOBE_TITLES = {
    "LUL": _("Left upper"),
    "LLL": _("Left lower"),
    "RUL": _("Right upper"),
    "RML": _("Right middle"),
    "RLL": _("Right lower"),
}
_ABSENT = "(absent)"
_CORRECTED = {"unknown": _("From tags or image"), "yes": _("Corrected"), "no": _("Not corrected")}
_FROM_TAGS = -0.01  # the box's lowest value, one step below "none"
_LUNGS = {"Left lung": _("Whole left lung"), "Right lung": _("Whole right lung")}
_REGION_LIST_HEIGHT = 130  # pixels
_MEASURES = {"FEV1": _("As measured, in L or mL."), "DLCO": _("As measured, in mL/min/mmHg or mmol/min/kPa.")}


class LobeNames:
    """Rows that show which segment or label is taken for each lobe, and let the user override it."""

    def __init__(self, form: Form) -> None:
        self._choices = form.choices
        self._stamp: Any = None  # of the node from which the next two attributes were computed
        self._automaticNames: dict[str, str] = {}
        self._values: list[str] = [""]
        form.choices.dependentKeys["lobes"] = list(_LOBE_TITLES)
        form.choices.attachedKeys.setdefault("ct", []).extend(["lobes", *_LOBE_TITLES])
        for lobe, title in _LOBE_TITLES.items():
            self._addRow(form, lobe, title)

    def _addRow(self, form: Form, lobe: str, title: str) -> None:
        tooltip = _("The segment or label that is the {lobe}.").format(lobe=lobe)
        box = form.addRow(title, qt.QComboBox(), tooltip)

        def load() -> None:
            self._updateLobes()
            box.clear()
            name = self._automaticNames.get(lobe, _("none") if self._automaticNames else "")
            automatic = _("Automatic: {name}").format(name=name) if name else _("Automatic")
            box.addItems([automatic, *self._values[1:]])
            stored = self._choices.getText(lobe)
            box.currentIndex = self._values.index(stored) if stored in self._values else 0

        form.bind(lobe, box, "currentIndexChanged(int)", lambda: self._values[max(box.currentIndex, 0)], load)

    def _getStamp(self, node: Any) -> Any:
        """Return a value that changes with the voxels, names or tags of `node`."""
        if node is None:
            return None
        if node.IsA("vtkMRMLVolumeNode"):
            parts = [node.GetImageData(), node.GetDisplayNode()]
        else:
            from ..scene.roles import captureRoles

            captureRoles(node)
            segmentation = node.GetSegmentation()
            segments = list(map(segmentation.GetSegment, segmentation.GetSegmentIDs()))
            source = segmentation.GetSourceRepresentationName()
            parts = [*segments, *(segment.GetRepresentation(source) for segment in segments)]
        return node.GetID(), [part.GetMTime() for part in parts if part is not None]

    def _updateLobes(self) -> None:
        node = self._choices["lobes"]
        if (stamp := self._getStamp(node)) == self._stamp:
            return
        self._stamp, self._automaticNames, self._values = stamp, {}, [""]
        if node is not None:
            from lungreg import InputError
            from lungreg.segmentation.lobes import find_lobes

            from ..scene.shapes import listStructureNames, readStructures

            self._values += [_ABSENT, *listStructureNames(node)]
            with suppress(InputError):  # Apply reports why no lobes are recognised
                lobes = find_lobes(readStructures(node, "The lobes"))
                self._automaticNames = {lobe: structure.name for lobe, structure in lobes.items()}

    def getLobeNames(self) -> dict[str, str] | None:
        """Return the structure's name by lobe; None while every lobe is automatic."""
        if not any(self._choices[lobe] for lobe in _LOBE_TITLES):
            return None
        names = {lobe: self._choices[lobe] or self._automaticNames.get(lobe, _ABSENT) for lobe in _LOBE_TITLES}
        return {lobe: name for lobe, name in names.items() if name != _ABSENT}


class Corrections:
    """Rows for the properties of a SPECT that its tags may lack."""

    def __init__(self, form: Form) -> None:
        self._choices = form.choices
        tooltip = _("Whether the SPECT was corrected for attenuation. If not, the CT is used to do so.")
        form.addChoice("spectAttenuation", _("Attenuation"), _CORRECTED, tooltip)
        tooltip = _(
            "The multiple of the ventilation's counts to subtract from the perfusion: 1 if both "
            "took equally long and one followed the other at once, 0 for none."
        )
        box = form.addNumber("ventilationLeft", _("V left in Q"), _FROM_TAGS, (_FROM_TAGS, 100), tooltip=tooltip)
        box.specialValueText = _("from the tags")

    def getOptions(self) -> dict[str, Any]:
        """Return the options for the logic's `fuse`."""
        residual = self._choices["ventilationLeft"]
        return {
            "attenuationCorrected": {"yes": True, "no": False}.get(self._choices["spectAttenuation"]),
            "leftover": residual if residual >= 0 else None,
        }


class Surgery:
    """Rows for the regions to remove and for FEV1 or DLCO. `table` is the prediction, or None."""

    def __init__(self, form: Form) -> None:
        self._choices, self._section, form.isPassive = form.choices, form.box, True
        titles = {lobe: _("{lobe} lobe").format(lobe=title) for lobe, title in _LOBE_TITLES.items()}
        titles |= _LUNGS
        self._checkBoxes = {}
        for name, title in titles.items():
            key, label = "remove" + name.title().replace(" ", ""), _("Remove the {region}").format(region=title.lower())
            self._checkBoxes[name] = form.addCheckBox(key, label, _("Its share of the function is taken to be lost."))
        self._lobarTable: Any = None
        self.regionList = self._addRegionList(form)
        percentTooltip = _("In percent of the normal value: 62 for 62%.")
        for name, unitTooltip in _MEASURES.items():
            for key, label, tooltip in (
                (name, _("{measure} now"), unitTooltip),
                (f"{name}Percent", _("{measure} (% pred.)"), percentTooltip),
            ):
                box = form.addNumber(key, label.format(measure=name), 0, (0, 10_000), tooltip=tooltip)
                box.specialValueText = _("not given")
        form.addNames("obstructed", _("Obstructed"), _("such as RML, or RLL=2"))
        form.choices.attachedKeys.setdefault("ct", []).extend(form.keys)  # they describe one patient
        self.label = form.addRow("", createTextLabel())
        self.table: Any = None

    def _addRegionList(self, form: Form) -> Any:
        """Add a checkable list of the user's regions. `update` fills it."""
        regionList = form.addRow("", qt.QListWidget(), _("Tick the segments or other regions to remove."))
        regionList.maximumHeight = _REGION_LIST_HEIGHT

        def read() -> str:
            items = map(regionList.item, range(regionList.count))
            return json.dumps([item.text() for item in items if item.checkState() == qt.Qt.Checked])

        return form.bind("removeRegions", regionList, "itemChanged(QListWidgetItem*)", read, lambda: None)

    def _showRegions(self, names: list[str]) -> None:
        regionList, node = self.regionList, self._choices.node
        checkedNames = json.loads(self._choices.getText("removeRegions", "[]")) if node else []
        regionList.blockSignals(True)
        if [regionList.item(index).text() for index in range(regionList.count)] != names:
            regionList.clear()
            regionList.addItems(names)
        for index, name in enumerate(names):
            regionList.item(index).setCheckState(qt.Qt.Checked if name in checkedNames else qt.Qt.Unchecked)
        regionList.blockSignals(False)
        regionList.visible = bool(names)

    def _listRemovableNames(self) -> list[str]:
        """Return the names in the fusion's table, or without one those that Apply would give."""
        if self._lobarTable:
            return list(self._lobarTable.removable_names)
        names = list(_LUNGS if self._choices["zones"] else self._checkBoxes)
        if regions := self._choices["regions"]:
            from ..scene.shapes import listStructureNames

            names += listStructureNames(regions)
        return names

    def _listRemovedNames(self) -> list[str]:
        checkedNames = [name for name, checkBox in self._checkBoxes.items() if checkBox.checked]
        checkedNames += json.loads(self._choices["removeRegions"])
        return [name for name in self._listRemovableNames() if name in checkedNames]

    def getOptions(self) -> dict[str, Any]:
        """Return the options for the logic's `fuse`; none unless a region and a measure are set."""
        removed, measures = self._listRemovedNames(), self._getMeasures()
        options = {"remove": removed, "obstructed": self._choices["obstructed"], **measures}
        return options if removed and any(measures.values()) else {}

    def _getMeasures(self) -> dict[str, float | None]:
        return {name.lower() + end: self._choices[name + end] or None for end in ("", "Percent") for name in _MEASURES}

    def update(self, lobarTable: Any) -> None:
        """Predict from a `LobarTable`, which is None without a usable fusion."""
        self.table, self.label.text = None, ""  # no earlier value may outlast an exception
        if lobarTable and not self._lobarTable:
            self._section.collapsed = False
        self._lobarTable = lobarTable
        names = self._listRemovableNames()
        for name, checkBox in self._checkBoxes.items():
            checkBox.visible = name in names
        self._showRegions([name for name in names if name not in self._checkBoxes])
        removed, obstructed = self._listRemovedNames(), self._choices["obstructed"] or ()
        values = self._getMeasures().values()
        if not (lobarTable and removed and any(values)):
            self.label.text = _("A prediction needs a current fusion, a tick, and FEV1 or DLCO.")
            return
        from lungreg import InputError
        from lungreg.fusion.quantification.surgery import build_measures, format_prediction_lines

        try:
            self.table = lobarTable.build_surgery_table(removed, obstructed=obstructed, **build_measures(*values))
        except InputError as error:
            self.label.text = str(error)
        else:
            self.label.text = "\n".join(format_prediction_lines(self.table))
