import numpy as np
import pytest
import SimpleITK as sitk
import slicer

from extension import nodes
from standin.viewers import capture_view
from support import (
    compute_mask_dice,
    compute_percent_errors,
    get_array,
    get_lobar_percents,
    save_screenshot,
    transform_test_points,
    wait_for_job,
)

NAMES = [
    f"lung_{lobe}"
    for lobe in ("upper_lobe_left", "lower_lobe_left", "upper_lobe_right", "middle_lobe_right", "lower_lobe_right")
]


@pytest.fixture
def panel(open_panel, study):
    panel = open_panel("LungFusion")
    for key in ("ct", "ventilation", "perfusion"):
        panel.choices.widgets[key].setCurrentNode(nodes.add_volume(getattr(study, key), key))
    return panel


def get_lobe_texts(panel):
    return [panel.choices.widgets[lobe].currentText for lobe in ("LUL", "LLL", "RUL", "RML", "RLL")]


def test_from_named_segments_to_a_prediction_in_a_reopened_scene(panel, scene, study, fused, tmp_path, monkeypatch):
    import qt

    widgets = panel.choices.widgets
    widgets["lobes"].setCurrentNode(nodes.add_segmentation(study.lobes, "lobes", NAMES))
    assert get_lobe_texts(panel) == [f"Automatic: {name}" for name in NAMES]
    shift = sitk.TranslationTransform(3, (30, -50, 200))
    parent = nodes.add_transform(shift.GetInverse())
    for key in ("ventilation", "perfusion"):
        panel.choices[key].SetAndObserveTransformNodeID(parent.GetID())
    hierarchy = scene.GetSubjectHierarchyNode()
    item = hierarchy.CreateStudyItem(hierarchy.CreateSubjectItem(hierarchy.GetSceneItemID(), "P"), "S")
    hierarchy.SetItemParent(hierarchy.GetItemByDataNode(panel.choices["perfusion"]), item)
    panel.applyButton.click()
    wait_for_job(panel)

    imported = panel.imported
    assert panel.statusLabel.text == "Good."
    assert compute_percent_errors(imported.result.table, get_lobar_percents(fused.table)).max() < 0.05
    mapped_points = nodes.to_moving(imported.transform, transform_test_points(shift, study.spect_points))
    assert np.linalg.norm(mapped_points - study.ct_points, axis=1).mean() < 4
    layer = nodes.get_layer("Green")
    assert layer.GetName() == "Fusion perfusion"
    assert layer.GetDisplayNode().GetColorNode() is not None
    lobe = slicer.util.arrayFromSegmentBinaryLabelmap(imported.segmentation, "Segment_3", layer)
    assert compute_mask_dice(lobe > 0, get_array(imported.result.lobes) == 3) > 0.9
    assert nodes.get_visible_nodes("Segmentation") == {imported.segmentation}
    assert nodes.get_displayed_table() is imported.table
    (lobes,) = nodes.get_visible_nodes("Model")
    percents = [row.perfusion_percent for row in imported.result.table.rows.values()]
    assert set(slicer.util.arrayFromModelPointData(lobes, "Share")) == set(percents)
    assert slicer.vtkSlicerColorLogic.GetColorLegendDisplayNode(lobes).GetVisibility()
    sagittal = slicer.util.getNode("vtkMRMLSliceNodeYellow").GetSliceToRAS().GetElement(0, 3)
    assert sagittal == pytest.approx(imported.segmentation.GetSegmentCenterRAS("Segment_3")[0], abs=20)
    assert "Middle lobe of right lung" in imported.segmentation.GetSegmentation().GetNthSegment(3).GetTerminology()
    (parent_item,) = {
        hierarchy.GetItemParent(hierarchy.GetItemByDataNode(node)) for node in (lobes, *imported.nodes.values())
    }
    assert hierarchy.GetItemParent(parent_item) == item
    save_screenshot(capture_view("Green"), "fusion-view")
    nodes.show_output(panel, "V/Q ratio")
    assert nodes.get_layer("Green") is imported.ratio
    nodes.show_output(panel, "Perfusion on the CT")
    assert nodes.get_layer("Green", "Background") is panel.choices["ct"]
    assert nodes.get_visible_nodes("Segmentation") == {imported.nodes["function_on_ct"]}

    widgets["removeRll"].click()
    widgets["FEV1"].value = 2.5
    expected = f"{2.5 * (1 - imported.result.table.rows['RLL'].perfusion_percent / 100):.2f}"
    assert f"{expected} from perfusion" in panel.surgery.label.text
    save_screenshot(panel, "fusion-done")
    monkeypatch.setattr(qt.QFileDialog, "getSaveFileName", lambda *_: str(tmp_path / "r.html"))
    panel.resultView.reportButton.click()
    assert f">{expected} (" in (tmp_path / "r.html").read_text(encoding="utf-8")
    nodes.save_and_reload(tmp_path)
    assert panel.statusLabel.text == "Good."
    assert panel.choices["lobes"].GetName() == "lobes"
    assert panel.renderReport() == (tmp_path / "r.html").read_text(encoding="utf-8")
    assert f"{expected} from perfusion" in panel.surgery.label.text


def test_the_mapping_of_a_label_map_can_be_changed(panel, study, tmp_path):
    labels = sitk.ChangeLabel(study.lobes, {1: 2, 2: 1})
    panel.choices.widgets["lobes"].setCurrentNode(nodes.add_volume(labels, "lobes", labels=True))
    panel.applyButton.click()
    wait_for_job(panel)
    assert "LUL lies below LLL" in panel.statusLabel.text
    for lobe, label in (("LUL", "2"), ("LLL", "1")):
        panel.choices.widgets[lobe].setCurrentText(label)
    assert get_lobe_texts(panel)[:3] == ["2", "1", "Automatic: 3"]
    panel.choices.widgets["ventilation"].setCurrentNode(None)
    panel.choices.store(filesFolder=tmp_path, removeRul=True, FEV1Percent=80)
    panel.applyButton.click()
    wait_for_job(panel)
    assert compute_percent_errors(panel.imported.result.table, study.true_percent).mean() < 1
    assert "RUL" in (tmp_path / "fuse-1" / "surgery.csv").read_text("utf-8")
    assert panel.renderReport() == (tmp_path / "fuse-1" / "report.html").read_text("utf-8")


def test_a_failed_fusion_is_marked_and_predicts_nothing(panel, tmp_path):
    parent = nodes.add_transform(sitk.TranslationTransform(3, (0, 0, 170)))
    panel.choices["ct"].SetAndObserveTransformNodeID(parent.GetID())
    panel.choices.widgets["method"].currentIndex = 2
    panel.choices.widgets["removeRll"].click()
    panel.choices.widgets["DLCO"].value = 70
    panel.applyButton.click()
    wait_for_job(panel)
    nodes.save_and_reload(tmp_path)
    assert panel.statusLabel.text.startswith("Failed.")
    assert panel.resultTable.GetName().startswith("FAILED")
    assert nodes.get_cells(panel.resultTable)[0][2] == "not measured"
    assert panel.surgery.table is None
