"""Tracking of a 4D CT: contours, points and dose through every phase."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from slicer.i18n import tr as _

from LungFusionLib.jobs import Steps, blocking
from LungFusionLib.runs import ImportedResult
from LungFusionLib.ui.form import MASK, POINTS, SEQUENCE, VOLUME

_NUMBER = r"\d+(?:\.\d+)?"
_TITLES = {
    "transform": _("transforms"),
    "structures": _("contours"),
    **{key: key.upper() for key in ("itv", "dvh", "ptv", "mip")},
    "mid_position_transform": _("mid-position transform"),
    "mid_position_structures": _("mid-position contours"),
    "mid_position": _("mid-position"),
    "mid_position_ptv": _("mid-position PTV"),
    "mid_position_margins": _("mid-position margins"),
    "gating": _("gating windows, all"),
    "dose": _("mean dose"),
}
_OUTPUTS_BY_ATTRIBUTE = {  # of `ImportedResult`
    "table": "phases",
    "volume": "mid_position",
    "segmentation": "structures",
    "internalTargets": "itv",
    "chart": "distances",
    **{key: key for key in ("transform", "points", "motion", "ventilation", "dose")},
}
DOSE_UNITS = {"": _("As the dose states"), "cGy": "cGy", "Gy": "Gy"}


def _sortByName(nodes: list[Any]) -> list[Any] | None:
    """Sort by a percentage in each name, or by the numbers in otherwise equal names; None if neither is unique."""
    names = [node.GetName() for node in nodes]
    matches = [re.findall(rf"({_NUMBER}) ?%", name) for name in names]
    if not all(matches):
        if len({re.sub(_NUMBER, "", name) for name in names}) > 1:
            return None
        matches = [re.findall(_NUMBER, name) for name in names]
    nodesByKey = {tuple(map(float, numbers)): node for numbers, node in zip(matches, nodes, strict=True)}
    return [nodesByKey[key] for key in sorted(nodesByKey)] if len(nodesByKey) == len(nodes) else None


def sortPhases(nodeLists: dict[str, Any]) -> dict[str, Any]:
    """Sort all of these corresponding lists by name, or none. The DICOM module loads phases in any order."""
    sortedLists = {key: _sortByName(nodes) for key, nodes in nodeLists.items()}
    return nodeLists if None in sortedLists.values() else sortedLists


def getSceneNames(series: Any, points: Any = None, labels: Sequence[str] = ()) -> dict[str, str]:
    """Return the names of a `Series`' phases and of a point list's `points`, by the core's labels.

    `labels` are those that the task was given; by default, the phases' indices.
    """
    from lungreg.core.phase import format_phase_label, parse_label
    from lungreg.motion.paths import format_point_label

    labels = labels or list(map(format_phase_label, range(len(series.names))))
    # A percentage identifies the phase well enough, and may also occur as another cell.
    names = {label: name for label, name in zip(labels, series.names, strict=True) if not parse_label(label)[1]}
    for index in range(points.GetNumberOfControlPoints() if points else 0):
        names[format_point_label(index)] = points.GetNthControlPointLabel(index)
    return {label: name for label, name in names.items() if name}


class SeriesSection:
    """The rows and action of the task `track`."""

    def __init__(self, panel: Any) -> None:
        from lungreg.motion.settings import DEFAULT_ISODOSE_PERCENT, LUNG_PENUMBRA_MM

        self._panel, self._choices = panel, panel.choices
        form = panel.addInputForm("track", ("track", "compare"))
        tooltip = _("One sequence, or volumes: in the order of the numbers in their names, else the scene's.")
        selector = form.addNodes("phases", _("Phases"), (*SEQUENCE, *VOLUME), tooltip)
        tooltip = _("The phase with the contours, by its index from 0. Its name appears beside it.")
        self._referenceBox = form.addNumber("reference", _("Reference"), -1, (-1, 99), 0, tooltip)
        self._referenceBox.specialValueText = _("from the contours")
        self._referenceBox.connect("valueChanged(double)", self._showReferenceName)
        selector.connect("checkedNodesChanged()", self._showReferenceName)
        form = panel.addTask("track", self._track)
        form.addNode("structures", _("Contours"), MASK)
        form.addNode("points", _("Points"), POINTS)

        form = panel.addSection(_("Planning"), command="track")
        form.addNames("targets", _("Targets"), _("GTVs and CTVs"), separator=",")
        form.addNumbers("marginMm", _("PTV margin (mm)"), _("no PTV"))
        form.addText("gatingWindow", _("Gating window"), _("all phases, or as in 30% to 70%"))
        form.addNode("lobes", _("Lobes"), MASK, noneText=_("Find the lobes"))
        form.addCheckBox("zones", _("Ventilation by zones, not lobes"))
        form.addCheckBox("midPosition", _("Make the mid-position image"))
        form.addCheckBox("average", _("Make the average CT"))
        form.addCheckBox("mip", _("Make the maximum-intensity CT"))

        form = panel.addSection(_("Mid-position margin"), command="track")
        placeholder = _("one SD, or L-R A-P S-I")
        form.addNumbers("systematicErrorMm", _("Systematic error (mm)"), placeholder)
        form.addNumbers("randomErrorMm", _("Random error (mm)"), placeholder)
        form.addNumbers("isodosePercent", _("Isodose (%)"), f"{DEFAULT_ISODOSE_PERCENT:g}")
        form.addNumbers("penumbraMm", _("Penumbra (mm)"), f"{LUNG_PENUMBRA_MM:g}")

        form = panel.addSection(_("Dose over the breath"), command="track")
        form.addNodes("doses", _("Dose"), (*SEQUENCE, *VOLUME), _("One for each phase, or one for all."))
        form.addChoice("doseUnit", _("Unit of the dose"), DOSE_UNITS)
        form.addNumbers("weights", _("Weights"), _("equal"), _("Each phase's share of the time, with spaces between."))

    def _findReference(self) -> tuple[str | None, str]:
        """Return the reference phase's label and its name. The core refuses an index that is another phase's number."""
        if (index := int(self._choices["reference"])) < 0:
            return None, ""
        from LungFusionLib.scene.sequences import Series
        from lungreg import InputError

        with suppress(InputError, IndexError):  # the task reports an invalid selection
            series = Series(sortPhases(self._choices.getValues("phases"))["phases"], "The phases")
            return series.labels[index], series.names[index]
        return str(index), ""

    def _showReferenceName(self, *_signalArguments: Any) -> None:
        name = self._findReference()[1]
        self._referenceBox.suffix = name and f": {name}"

    def loadExample(self) -> None:
        """Start simulating a 4D CT, which then replaces the inputs."""

        def onExample(nodes: dict[str, Any]) -> None:
            self._choices.store(points=None, doses=None, lobes=None, **nodes)
            self._choices.store(task="track", weights="", targets="", gatingWindow="", reference=-1)

        self._panel.startJob(onExample, self._panel.logic.loadSeriesExample)

    def _track(self) -> None:
        from lungreg import FlowSettings

        self._panel.startTask(
            self._panel.logic.track,
            reference=self._findReference()[0],
            doseUnit=self._choices["doseUnit"] or None,
            gatingWindow=self._choices["gatingWindow"].strip() or None,
            isodosePercent=self._choices.getNumber("isodosePercent"),
            penumbraMm=self._choices.getNumber("penumbraMm"),
            flow=None if (flow := self._panel.getFlowSettings()) == FlowSettings() else flow,
            **sortPhases(self._choices.getValues("phases", "doses")),
            **self._choices.getValues("structures", "targets", "marginMm", "lobes", "points", "weights"),
            **self._choices.getValues("systematicErrorMm", "randomErrorMm", "zones"),
            **self._choices.getValues("midPosition", "average", "mip", "method", "allowMismatch", "dicom"),
        )


class SeriesLogic:
    """The part of `PFOFRegistrationLogic` that tracks a 4D series."""

    @blocking
    def track(self, phases: Any, *, doses: Any = (), show: bool = True, **options: Any) -> Steps[ImportedResult]:
        """Run `lungreg.track`. `phases` and `doses` are each a sequence node or a list of volume nodes.

        Each transform moves its phase onto the reference, and is added as soon as it is computed, so a
        cancel keeps it. The result's `transform`, `segmentation` and `points` are sequences of its
        `browser`; its `volume` is the mid-position image.
        """
        from LungFusionLib.scene import outputs, results, sequences, surfaces, tasks
        from lungreg.motion.gating import select_best_windows

        series, options = sequences.Series(phases, "The phases"), {"dose": doses, **options}
        if options.get("reference") is None:
            options["reference"] = series.getSynchronizedLabel(*map(options.get, ("structures", "points", "lobes")))
        writer = sequences.SequenceWriter(series, options.get("points"))
        result = yield from tasks.runTask("track", phases=series.readPhases(), onPhase=writer.addTransform, **options)
        inputNodes = tasks.filterNodes(series.proxy, phases, *options.values())
        names = getSceneNames(series, options.get("points"), series.labels)
        with results.importResult(result, _("4D"), series.name, inputNodes, show, names) as importer:
            importer.earlierNodes = writer.addedNodes
            windowSources = dict.fromkeys(("mid_position", "average", "mip"), writer.currentPhase)
            nodes = importer.writeOutputs(_TITLES, windowSources=windowSources, sequenceWriter=writer)
            run = importer.recordRun("series", "phases", browser=writer.browser)
            run.setText("Reference", str(result.reference))
            if windows := result.outputs.get("gating"):
                bestWindows = results.replaceLabels(select_best_windows(windows, result.gating_window), names)
                nodes["best_gating"] = outputs.writeTable(bestWindows, f"{importer.name} {_('gating windows, best')}")
                run.addOutput("best_gating", nodes["best_gating"])
            if result.lungs.array.any():
                surfaces.addLungModel(run, result.lungs)
            if contours := result.outputs.get("structures"):
                surfaces.addTumourModel(run, writer, [phase.structures for phase in contours.items.values()])
        mainNodes: dict[str, Any] = {attribute: nodes.get(key) for attribute, key in _OUTPUTS_BY_ATTRIBUTE.items()}
        return ImportedResult(result, nodes, browser=writer.browser, **mainNodes)

    @blocking
    def loadSeriesExample(self, spacingMm: float = 3.0) -> Steps[dict[str, Any]]:
        """Add a simulated 4D CT with a tumour in its first phase, and return the arguments of `track`."""
        from LungFusionLib.scene import display, outputs, shapes, views
        from LungFusionLib.worker import client

        volumes, tumour = yield from client.call("simulateSeries", {"spacingMm": spacingMm})
        with outputs.undoOnError():
            names = [f"Simulated {index / len(volumes):.0%}" for index in range(len(volumes))]
            phases = list(map(outputs.writeVolume, volumes, names))
            contours = shapes.writeSegments([tumour], "Simulated tumour", volumes[0].grid)
        display.showScan(phases[0])
        views.showOutlines(contours)
        return {"phases": phases, "structures": contours}
