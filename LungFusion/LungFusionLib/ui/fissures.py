"""The Lung Fusion panel's section that corrects the fissures of a lobe segmentation with points."""

from collections.abc import Callable
from typing import Any

import qt
import slicer
from slicer.i18n import tr as _

from ..runs import Run
from . import snapshots
from .form import POINTS

_FISSURES = {  # by argument name: the title, and the points' colour
    "leftOblique": (_("Left oblique"), (0.3, 1.0, 1.0)),
    "rightOblique": (_("Right oblique"), (0.3, 1.0, 0.3)),
    "rightHorizontal": (_("Right horizontal"), (1.0, 0.4, 1.0)),
}
_DEBOUNCE_MILLISECONDS = 150  # so that a dragged point is not corrected at each position
_FISSURE_WINDOW_HU = (-1000, -200)  # as in the report


def storePointChoices(run: Run, parameterNode: Any) -> None:
    """Make the point lists of a corrected `run` its stored choices, and the panel's if that shows the run."""
    points = {key: dict(run.listInputs()).get(key) for key in _FISSURES}
    if run.getText("Choices"):
        choices = {key: [node] if node else [] for key, node in points.items()}
        snapshots.storeSnapshot(run, snapshots.loadSnapshot(run) | choices)
    if parameterNode.GetNodeReference("resultTable") is run.table:
        with slicer.util.NodeModify(parameterNode):
            for key, node in points.items():
                parameterNode.SetNodeReferenceID(key, node and node.GetID())


class FissureSection:
    """The points of each fissure. When they change, the shown lobes are corrected in place."""

    def __init__(self, panel: Any) -> None:
        self._panel, self._choices = panel, panel.choices
        self._observedNodes: list[Any] = []
        self._state: Any = None  # the run and the points for which a correction was last scheduled
        self._isCorrecting = False
        self.timer = qt.QTimer()
        self.timer.setSingleShot(True)
        self.timer.connect("timeout()", lambda: panel.reportErrors(self._correctIfChanged)())
        form = panel.addSection(_("Correct a fissure"), False, command="lobes")
        self.buttons = {key: self._addButton(form, key) for key in _FISSURES}
        panel.jobButtons += self.buttons.values()
        form = panel.addSection(_("Points and absent lobes"), command="lobes")
        for key, (title, _colour) in _FISSURES.items():
            form.addNode(key, title, POINTS, _("Points through which this fissure must pass."))
        form.addNames("absent", _("Absent lobes"), _("inferred; or such as RML, or none"), separator=r"[,;\s]")
        self._choices.attachedKeys.setdefault("ct", []).extend(form.keys)

    def _addButton(self, form: Any, key: str) -> Any:
        text = _("{name}: place points").format(name=_FISSURES[key][0])
        tooltip = _("Click on the fissure where the boundary misses it. Drag or delete a point to change it.")
        return form.addButton(text, lambda: self._preparePlacement(key), tooltip)

    def getPointNodes(self) -> dict[str, Any]:
        """Return the point list, or None, by argument name."""
        return dict(self._choices.getValues(*_FISSURES))

    def getOptions(self) -> dict[str, Any]:
        """Return the options for the logic's `segmentLobes`."""
        absent = ["none" if name.lower() == "none" else name.upper() for name in self._choices["absent"] or ()]
        return self.getPointNodes() | {"absent": absent or None}

    def update(self) -> None:
        """Observe the selected point lists, and schedule a correction if they have changed."""
        if (nodes := list(filter(None, self.getPointNodes().values()))) != self._observedNodes:
            self._observedNodes = nodes
            self._panel.removeObservers(self._scheduleCorrection)
            for node in set(nodes):
                for event in (node.PointModifiedEvent, node.PointPositionDefinedEvent, node.PointRemovedEvent):
                    self._panel.addObserver(node, event, self._scheduleCorrection)
        self._scheduleCorrection()

    def _scheduleCorrection(self, *_event: Any) -> None:
        if self._panel.task != "lobes" or self._panel.job or self._isCorrecting:
            return
        from ..scene.fingerprints import describeContent

        points = [node and (node, describeContent(node)) for node in self.getPointNodes().values()]
        if (state := (self._panel.resultTable, points)) != self._state:
            self._state = state
            self.timer.start(_DEBOUNCE_MILLISECONDS)

    def _findCorrectableRun(self) -> Run | None:
        """Return the shown lobes' run, unless a row other than the points differs from its choices."""
        if self._panel.task != "lobes" or self._panel.job or not self._panel.resultTable:
            return None
        run = Run(self._panel.resultTable)
        others = {key: value for key, value in snapshots.loadSnapshot(run).items() if key not in _FISSURES}
        return None if snapshots.findChangedKey(self._choices, others) else run

    def _correctIfChanged(self) -> None:
        if (run := self._findCorrectableRun()) is None or slicer.mrmlScene.IsBatchProcessing():
            return
        from ..scene.dependencies import findChange

        # A changed CT needs Apply, like any other input.
        if self._panel.currentRun is None and not findChange(run, ignoredArguments=_FISSURES):
            self._correct(run)

    def _correct(self, run: Run, onFinished: Callable[[], None] = lambda: None) -> None:
        """Correct `run` at once; or, in a reopened scene, as a job that measures the CT again."""
        from ..scene.lobes import hasMeasurements

        panel, points = self._panel, self.getPointNodes()

        def finish(imported: Any) -> None:
            panel.showResult(imported)
            onFinished()

        panel.refresh()  # so that "Out of date" precedes an error's message, and does not replace it
        if not hasMeasurements(run):
            panel.startJob(finish, panel.logic.correctLobes, run.table, **points)
            return
        self._isCorrecting = True
        try:
            imported = panel.logic.correctLobes(run.table, **points)
        finally:
            self._isCorrecting = False
        finish(imported)

    def _preparePlacement(self, key: str) -> None:
        from lungreg import LungregError

        from ..scene import lobes, outputs
        from ..scene.dependencies import findChange

        if (run := self._findCorrectableRun()) is None or findChange(run, ignoredArguments=_FISSURES):
            raise LungregError(_("The lobes are missing or out of date; press Apply."))
        if self._choices[key] is None:
            ct, (title, colour) = self._choices["ct"], _FISSURES[key]
            points = outputs.createNode(POINTS[0], _("{name} fissure points").format(name=title))
            points.CreateDefaultDisplayNodes()
            points.SetAndObserveTransformNodeID(ct.GetTransformNodeID())
            points.GetDisplayNode().SetSelectedColor(*colour)
            points.GetDisplayNode().SetPointLabelsVisibility(False)
            self._choices.store(**{key: points})
            self._correct(run, lambda: self._startPlacement(key))
        elif lobes.hasMeasurements(run):
            self._startPlacement(key)
        else:
            self._correct(run, lambda: self._startPlacement(key))

    def _startPlacement(self, key: str) -> None:
        """Give the CT a window that shows fissures, and let each click add a point to the list `key`."""
        from ..scene import views

        if (points := self._choices[key]) is None:
            return
        views.setWindow(self._choices["ct"], *_FISSURE_WINDOW_HU)
        points.SetDisplayVisibility(True)
        logic = slicer.app.applicationLogic()
        logic.GetSelectionNode().SetReferenceActivePlaceNodeClassName(POINTS[0])
        logic.GetSelectionNode().SetActivePlaceNodeID(points.GetID())
        logic.GetInteractionNode().SwitchToPersistentPlaceMode()
        self._panel.showStatus(_("Click on the fissure, best in a sagittal view. A right click ends the placing."))
