"""Guides and the rigid match in the panel."""

import numpy as np
import pytest
import SimpleITK as sitk
import slicer

from extension import nodes
from support import wait_for_job

TO_RAS = np.array([-1, -1, 1])


@pytest.fixture
def panel(open_panel, breath):
    panel = open_panel("PFOFRegistration")
    for key, image in zip(("fixed", "moving"), breath[:2], strict=True):
        panel.choices.widgets[key].setCurrentNode(nodes.add_volume(image, key))
    return panel


def add_guide_point(panel, role, point):
    """The button, and then what Slicer does on a click in a view."""
    panel.guides.pointButtons[role].click()
    logic = slicer.app.applicationLogic()
    assert logic.GetInteractionNode().GetCurrentInteractionMode() == logic.GetInteractionNode().Place
    layers = logic.GetSliceLogicByLayoutName("Red").GetSliceCompositeNode()
    assert layers.GetBackgroundVolumeID() == panel.choices[role].GetID()
    points = slicer.mrmlScene.GetNodeByID(logic.GetSelectionNode().GetActivePlaceNodeID())
    points.AddControlPoint((point * TO_RAS).tolist())
    return points


def test_a_guide_pair_corrects_the_field_and_is_excluded_from_evaluation(panel, breath, tmp_path):
    fixed_point, moving_point = breath.fixed_points[0], np.add(breath.moving_points[0], (0, 0, 8))
    lists = add_guide_point(panel, "fixed", fixed_point), add_guide_point(panel, "moving", moving_point)
    panel.applyButton.click()
    wait_for_job(panel)
    assert "The guide point 1 moves the field by" in panel.statusLabel.text
    assert np.linalg.norm(nodes.to_moving(panel.choices["transform"], [fixed_point]) - moving_point) < 0.3

    for role, points in zip(("fixed", "moving"), lists, strict=True):
        panel.choices.widgets[f"{role}Landmarks"].setCurrentNode(points)
    nodes.save_and_reload(tmp_path)
    nodes.apply_task(panel, "evaluate")
    wait_for_job(panel)
    assert "Accuracy was not measured" in panel.statusLabel.text


def test_a_point_without_its_partner_is_refused(panel, breath):
    add_guide_point(panel, "fixed", breath.fixed_points[0])
    panel.guides.pointButtons["moving"].click()
    panel.applyButton.click()
    wait_for_job(panel)
    assert "Guide points come in pairs" in panel.statusLabel.text


def test_a_rigid_match_shows_its_shifts(panel, breath):
    moved = sitk.Image(breath.fixed)
    moved.SetOrigin(np.add(moved.GetOrigin(), (4, -6, 8)).tolist())
    panel.choices.store(moving=nodes.add_volume(moved, "moved"), method="rigid")
    panel.applyButton.click()
    wait_for_job(panel)
    assert panel.choices["transform"].IsLinear()
    rows = dict(nodes.get_cells(slicer.util.getNode("Registration quality")))
    assert float(rows["Shift to the back (mm)"]) == pytest.approx(-6, abs=0.1)
    assert float(rows["Yaw, head to the left (degrees)"]) == pytest.approx(0, abs=0.1)
