"""Correction of a registration with pairs of points and of contours."""

import json
from pathlib import Path
from typing import Any

import slicer
from slicer.i18n import tr as _

from LungFusionLib.runs import Run
from LungFusionLib.ui.form import MASK, POINTS

_GUIDES_ATTRIBUTE = "LungFusion.Guides"  # of a transform node: the guides' positions in LPS mm
_OTHER = {"fixed": "moving", "moving": "fixed"}
_COLOURS = {"fixed": (1.0, 0.4, 1.0), "moving": (0.3, 1.0, 0.3)}  # as in the overlay
NO_GUIDES = dict.fromkeys(f"{role}Guide{kind}" for role in _OTHER for kind in ("Points", "ContoursNode"))


class GuidesSection:
    """The rows and buttons for the guide options of `register`."""

    def __init__(self, panel: Any) -> None:
        self._panel, self._choices = panel, panel.choices
        form = panel.addSection(_("Correct with guides"))
        tooltip = _(
            "Shows both volumes, and the error bound. Click on a feature that you can find in the other one too."
        )
        self.pointButtons = {
            "fixed": form.addButton(_("1. Place a fixed point"), lambda: self._startPlacement("fixed"), tooltip),
            "moving": form.addButton(_("2. Place its moving partner"), lambda: self._startPlacement("moving"), tooltip),
        }
        form.addNode("fixedGuidePoints", _("Fixed points"), POINTS)
        form.addNode("movingGuidePoints", _("Moving points"), POINTS)
        form.addSegments("fixedGuideContours", _("Fixed contours"), MASK)
        form.addSegments("movingGuideContours", _("Moving contours"), MASK)
        tooltip = _("How far from a guide the field may change. At 0, as far as suits the images.")
        form.addNumber("guideReach", _("Reach (mm)"), 0, (0, 200), 0, tooltip)

    def getOptions(self) -> dict[str, Any]:
        """Return the options for `register`. An empty point list counts as none."""
        options: dict[str, Any] = self._choices.getValues("fixedGuideContours", "movingGuideContours")
        options |= {f"{r}GuidePoints": self._getPointList(r) if self._countPoints(r) else None for r in _OTHER}
        radiusMm = self._choices["guideReach"] if any(options.values()) else 0
        return options | {"guideReachMm": radiusMm or None}

    def _getPointList(self, role: str) -> Any:
        return self._choices[f"{role}GuidePoints"]

    def _countPoints(self, role: str) -> int:
        points = self._getPointList(role)
        return int(points.GetNumberOfDefinedControlPoints()) if points else 0

    def _startPlacement(self, role: str) -> None:
        """Let the next click add a point to the "fixed" or "moving" list. The slices and the zoom are kept."""
        from LungFusionLib.scene import outputs, views

        volume, points = self._choices[role], self._getPointList(role)
        if None in (volume, self._choices[_OTHER[role]]):
            self._panel.showStatus(_("Choose the fixed and the moving volume first."), "failed")
            return
        if points is None:
            points = outputs.createNode(POINTS[0], f"{volume.GetName()} guides")
            points.CreateDefaultDisplayNodes()
            points.SetControlPointLabelFormat("%d")
            points.SetAndObserveTransformNodeID(volume.GetTransformNodeID())
            points.GetDisplayNode().SetSelectedColor(*_COLOURS[role])
            self._choices.store(**{f"{role}GuidePoints": points})
        self._showVolume(role)
        if (expected := self._predictPartner(role)) is not None:
            for column in ["Before"] if role == "moving" else ["After", "Error"]:
                views.jumpSlices(expected, views.getComparisonViews(column))
        logic = slicer.app.applicationLogic()
        logic.GetSelectionNode().SetReferenceActivePlaceNodeClassName(POINTS[0])
        logic.GetSelectionNode().SetActivePlaceNodeID(points.GetID())
        logic.GetInteractionNode().SwitchToSinglePlaceMode()

    def _showVolume(self, role: str) -> None:
        """Show the moving volume, the fixed one and its error bound side by side, each with its own points."""
        from LungFusionLib import layouts
        from LungFusionLib.scene import display, views

        fixed, run = self._choices["fixed"], self._panel.resultTable and Run(self._panel.resultTable)
        isShown = run and run["fixed"] is fixed and run["moving"] is self._choices["moving"]
        error = display.findErrorMap(run) if isShown else None
        if layouts.getLayout() != "overlay_error":
            views.resetViews("overlay_error")
            display.fitChest(fixed, views.COMPARISON_VIEWS)
        views.linkViews(views.COMPARISON_VIEWS, False)
        views.removeOverlay()
        views.showLayers(self._choices[role])
        views.showLayers(fixed, error, 0.7, views=views.getComparisonViews("Error"))
        for each, columns in (("moving", ["Before"]), ("fixed", ["After", "Error"])):
            names = [name for column in columns for name in views.getComparisonViews(column)]
            views.showLayers(self._choices[each], views=names[:2])
            if points := self._getPointList(each):
                points.CreateDefaultDisplayNodes()
                points.GetDisplayNode().SetViewNodeIDs([f"vtkMRMLSliceNode{name}" for name in names])
                points.SetDisplayVisibility(True)
        text = (
            _("Click in the left column: the moving volume.")
            if role == "moving"
            else _("Click in the middle or the right column: the fixed volume.")
        )
        self._panel.showStatus(text)

    def _predictPartner(self, role: str) -> Any:
        """Return where the latest registration maps the other volume's first unpaired point, in RAS mm."""
        import numpy as np

        other, transform = _OTHER[role], self._choices["transform"]
        if self._countPoints(other) <= self._countPoints(role):
            return None
        point = self._getPointList(other).GetNthControlPointPositionWorld(self._countPoints(role))
        if transform is not None and self._choices["moving"].GetParentTransformNode() != transform:
            getTransform = transform.GetTransformFromParent if other == "fixed" else transform.GetTransformToParent
            point = getTransform().TransformPoint(point)
        return np.array(point)


def storeGuidePositions(transform: Any, result: Any) -> None:
    """Store the positions of the guides of the registration `result` in its `transform` node."""
    transform.SetAttribute(_GUIDES_ATTRIBUTE, json.dumps(result.guide_positions) if result.guidance else None)


def readGuidePositions(transform: Any) -> Any:
    """Return the guides' positions for `evaluate`, from a transform node or from the run.json beside its file."""
    from lungreg.io.records import read_recorded_guides

    if not isinstance(transform, slicer.vtkMRMLNode):
        return None
    if text := transform.GetAttribute(_GUIDES_ATTRIBUTE):
        return json.loads(text)
    file = transform.GetStorageNode() and transform.GetStorageNode().GetFileName()
    return read_recorded_guides(Path(file)) if file and Path(file).is_file() else None
