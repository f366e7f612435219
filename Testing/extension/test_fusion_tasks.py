"""Lobes with their correction, emphysema, regions and follow-up in the Lung Fusion panel."""

import json
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest
import SimpleITK as sitk
import slicer

import lungreg
from extension import nodes
from standin.viewers import capture_view
from support import get_array, read_csv, save_screenshot, wait_for_job

LOBES = ["LUL", "LLL", "RUL", "RML", "RLL"]


@pytest.fixture
def panel(open_panel):
    return open_panel("LungFusion")


def apply_task(panel, task, **choices):
    panel.choices.store(**choices)
    nodes.apply_task(panel, task)
    wait_for_job(panel)
    assert panel.currentRun, panel.statusLabel.text
    return panel.imported


def wait_for_correction(panel):
    slicer.app.processEvents()
    while panel.fissures.timer.active:
        time.sleep(0.01)
        slicer.app.processEvents()
    wait_for_job(panel)
    slicer.app.processEvents()


def save_rows(panel, name):
    panel.parent.resize(470, 900)
    slicer.app.processEvents()
    save_screenshot(SimpleNamespace(save=lambda path: panel.parent.grab().save(str(path))), name)


def select_run(panel, name):
    box = panel.resultView.runBox
    box.setCurrentText(name)
    assert box.currentText == name
    box.activated.emit(box.currentIndex)


def export_run(panel, directory):
    panel.exportRun(directory)
    wait_for_job(panel)
    assert panel.statusLabel.text.startswith("The files are in"), panel.statusLabel.text


def read_mask(panel, index):
    lobes = panel.currentRun["lobes"]
    return slicer.util.arrayFromSegmentBinaryLabelmap(lobes, f"Segment_{index + 1}", panel.choices["ct"]) > 0


def locate_boundary(panel, x_index, y_index):
    """Return the point, in RAS mm, where the RUL meets the RML in one column of voxels."""
    z_index = np.flatnonzero(read_mask(panel, 2)[:, y_index, x_index]).min() - 0.5
    return np.array(nodes.export_image(panel.choices["ct"]).TransformContinuousIndexToPhysicalPoint(
        (float(x_index), float(y_index), z_index))) * nodes.RAS  # fmt: skip


def test_the_examples_lobes_follow_points_also_in_a_reopened_scene(panel, scene, tmp_path, monkeypatch):
    from LungFusionLib.scene import lobes as lobe_scene
    from LungFusionLib.worker import client

    panel.onExample(panel.logic.loadExample(2.5))
    assert panel.choices["lobes"] is None
    assert panel.applyButton.enabled
    save_rows(panel, "fusion-example")
    panel.choices.store(task="lobes")
    panel.fissures.buttons["rightHorizontal"].click()
    assert "press Apply" in panel.statusLabel.text
    imported = apply_task(panel, "lobes")
    assert panel.statusLabel.text.startswith("Good.")
    assert panel.choices["lobes"] is imported.segmentation
    assert nodes.get_visible_nodes("Segmentation") == {imported.segmentation, imported.nodes["fissures"]}
    save_rows(panel, "lobes-done")
    save_screenshot(capture_view("Yellow"), "lobes-view")
    column = np.median(np.argwhere(read_mask(panel, 2).any(axis=0) & read_mask(panel, 3).any(axis=0)), axis=0)
    column = column[::-1].astype(int)
    target = locate_boundary(panel, *column) + np.array([0, 0, 12])
    figures, node_count = panel.resultView.figures.text, len(slicer.util.getNodesByClass("vtkMRMLSegmentationNode"))

    with monkeypatch.context() as patch:  # neither the worker nor numba takes part
        patch.setattr(client, "call", None)
        patch.setitem(sys.modules, "numba", None)
        panel.fissures.buttons["rightHorizontal"].click()
        interaction, points = slicer.app.applicationLogic().GetInteractionNode(), panel.choices["rightHorizontal"]
        assert interaction.GetCurrentInteractionMode() == interaction.Place, panel.statusLabel.text
        points.AddControlPoint(0, 0, 900)
        wait_for_correction(panel)
        assert "lies outside the right lung" in panel.statusLabel.text
        assert panel.currentRun is None
        points.SetNthControlPointPosition(0, *target)
        points.SetNthControlPointPosition(points.AddControlPoint(0, 0, 0), 0, 0, 900, points.PositionPreview)
        wait_for_correction(panel)
        assert interaction.GetCurrentInteractionMode() == interaction.Place
    points.RemoveNthControlPoint(1)
    assert locate_boundary(panel, *column) == pytest.approx(target, abs=2.5)
    assert panel.resultView.figures.text not in ("", figures)
    assert len(slicer.util.getNodesByClass("vtkMRMLSegmentationNode")) == node_count
    assert "Middle lobe of right lung" in imported.segmentation.GetSegmentation().GetNthSegment(3).GetTerminology()
    save_screenshot(capture_view("Yellow"), "lobes-corrected")

    emphysema = apply_task(panel, "emphysema")
    assert emphysema.result.rows["RML"].volume_ml == pytest.approx(read_volume_ml(imported.nodes, "RML"), abs=3)
    lobe_scene._cache.clear()  # as in a new session
    nodes.save_and_reload(tmp_path)
    select_run(panel, "Lobes")
    assert panel.currentRun
    panel.choices["rightHorizontal"].SetNthControlPointPosition(0, *(target := target - np.array([0, 0, 20])))
    wait_for_correction(panel)
    assert locate_boundary(panel, *column) == pytest.approx(target, abs=2.5)
    panel.choices["rightHorizontal"].SetNthControlPointPosition(0, *(target + np.array([0, 0, 2])))
    wait_for_correction(panel)
    assert "<img" not in panel.currentRun.report
    assert "<img" in panel.renderReport()
    points = panel.choices["rightHorizontal"]
    for each in (None, points):  # from the console
        panel.logic.correctLobes(panel.resultTable, rightHorizontal=each)
        assert panel.choices["rightHorizontal"] is each
        assert panel.currentRun
    export_run(panel, tmp_path)
    exported = read_csv(tmp_path / "segmentLobes-1" / "lobe_volumes.csv")[1:]
    assert [float(row[1]) for row in exported] == pytest.approx(
        [float(f[1]) for f in panel.currentRun.figures[1:]], abs=1
    )
    select_run(panel, "Emphysema")
    assert panel.statusLabel.text.startswith("Out of date: Lobes has changed")

    select_run(panel, "Lobes")
    segmentation = panel.currentRun["lobes"].GetSegmentation()
    segmentation.RemoveSegment("Segment_1")
    panel.choices["rightHorizontal"].RemoveNthControlPoint(0)
    wait_for_correction(panel)
    assert "has been edited" in panel.statusLabel.text
    assert segmentation.GetNumberOfSegments() == 4


def read_volume_ml(outputs, lobe):
    return next(float(row[1]) for row in nodes.get_cells(outputs["lobe_volumes"]) if row[0] == lobe)


def add_study(panel, study):
    inputs = {key: nodes.add_volume(getattr(study, key), key) for key in ("ct", "ventilation", "perfusion")}
    panel.choices.store(lobes=nodes.add_segmentation(study.lobes, "lobes", LOBES), **inputs)


def add_regions(study):
    """Return a segmentation of the upper and the lower half of the RLL."""
    lobe = get_array(study.lobes) == 5
    is_lower = np.indices(lobe.shape)[0] < np.median(np.nonzero(lobe)[0])
    image = sitk.GetImageFromArray((lobe * (1 + is_lower)).astype(np.uint8))
    image.CopyInformation(study.lobes)
    return nodes.add_segmentation(image, "segments", ["RS6", "Basal part"])


def test_regions_defects_emphysema_and_follow_up_of_a_fusion(panel, scene, thorax, study, tmp_path):
    import qt

    from LungFusionLib.scene import locations
    from lungreg.phantom.study import simulate_spect

    add_study(panel, study)
    first = apply_task(panel, "fuse", regionsNode=add_regions(study))
    assert panel.surgery.regionList.count == 2
    panel.surgery.regionList.item(0).setCheckState(qt.Qt.Checked)
    panel.choices.store(FEV1=2.0, obstructed="RUL")
    expected = first.result.table.build_surgery_table(["RS6"], obstructed=["RUL"], fev1=2.0)
    assert panel.surgery.table.rows == expected.rows
    assert expected.rows != first.result.table.build_surgery_table(["RS6"], fev1=2.0).rows
    save_rows(panel, "fusion-regions")

    nodes.show_output(panel, "Defects")
    assert nodes.get_layer("Green") is first.nodes["mismatch"]
    assert nodes.get_layer("Green", "Background") is panel.choices["ct"]
    locations.jumpToRow(nodes.get_displayed_table(), 0)
    centre = [float(cell) for cell in nodes.get_cells(first.nodes["defects"])[0][-3:]] * nodes.RAS
    matrix = slicer.util.arrayFromVTKMatrix(slicer.util.getNode("vtkMRMLSliceNodeRed").GetSliceToRAS())
    assert matrix[:3, 3] == pytest.approx(centre, abs=0.6)
    save_screenshot(capture_view("Green"), "fusion-mismatch")

    later = simulate_spect(thorax, defects=(), low_dose_ct=True)
    scans = {"perfusion": later.perfusion, "spectCt": later.spect_ct}
    choices = {key: nodes.add_volume(image, f"later {key}") for key, image in scans.items()}
    second = apply_task(panel, "fuse", ventilation=None, regionsNode=None, **choices)
    assert "ct_match" in second.quality.figures
    assert not panel.surgery.regionList.visible
    panel.choices.widgets["after"].setCurrentNode(second.table)
    assert panel.choices["after"] is second.table
    nodes.save_and_reload(tmp_path)
    tables = [run.table for run in panel.listRuns()]
    select_run(panel, "Fusion")
    assert panel.surgery.table.rows == expected.rows

    exhale = nodes.add_volume(thorax.ct(1), "exhale")
    emphysema = apply_task(panel, "emphysema", function=tables[0], expiratoryCt=exhale)
    for lobe in LOBES:
        assert emphysema.result.rows[lobe].perfusion_percent == first.result.table.rows[lobe].perfusion_percent
    assert nodes.get_visible_nodes("Segmentation") == {emphysema.nodes["lobes"], emphysema.nodes["prm"]}
    save_rows(panel, "emphysema-done")
    save_screenshot(capture_view("Green"), "emphysema-view")
    with pytest.raises(lungreg.InputError, match="another CT"):
        panel.logic.quantifyEmphysema(exhale, function=tables[0])

    panel.choices.store(task="compare-function")
    assert not panel.applyButton.enabled
    for key, table in zip(("before", "after"), tables, strict=True):
        panel.choices.widgets[key].setCurrentNode(table)
    change = apply_task(panel, "compare-function")
    reference = lungreg.compare_function(first.result, second.result)
    for name, region in reference.changes["perfusion"].items():
        assert change.result.changes["perfusion"][name].function_change == pytest.approx(
            region.function_change, abs=0.2
        )
    assert change.result.changes["perfusion"]["RUL"].status == "recovered"
    assert nodes.get_layer("Green") is change.volume
    save_rows(panel, "change-done")
    export_run(panel, tmp_path)
    assert json.loads((tmp_path / "compareFunction-1" / "run.json").read_text("utf-8"))["verdict"] == "good"
    nodes.save_and_reload(tmp_path)
    assert panel.statusLabel.text.startswith("Good.")
    save_screenshot(capture_view("Green"), "change-view")
    assert nodes.get_layer("Green").GetDisplayNode().GetColorNode().GetLookupTable().GetTableValue(100)[3] == 0

    perfusion = slicer.util.getNode("perfusion")
    slicer.util.updateVolumeFromArray(perfusion, slicer.util.arrayFromVolume(perfusion)[:, :, ::-1].copy())
    slicer.app.processEvents()
    assert panel.statusLabel.text.startswith("Out of date: perfusion has changed")
    select_run(panel, "Emphysema")
    assert panel.statusLabel.text.startswith("Out of date: perfusion has changed")


def test_maps_are_summed_by_zone_and_two_patients_are_not_compared(panel, study):
    from LungFusionLib.scene.provenance import storeDicomFacts
    from lungreg.core.provenance import Provenance

    iodine = nodes.add_volume(sitk.Cast(study.lobes > 2, sitk.sitkFloat32), "iodine")
    tables = []
    for patient in ("A", "B"):
        storeDicomFacts(ct := nodes.add_volume(study.ct, "ct"), Provenance(patient=patient))
        imported = apply_task(panel, "fuse", ct=ct, perfusion=iodine, zones=True, modality="map")
        tables.append(imported.table)
    assert imported.result.table.has_zones
    assert imported.result.table.lungs["Right lung"].perfusion_percent == pytest.approx(100, abs=1)
    assert [panel.choices.widgets[key].visible for key in ("removeRul", "removeLeftLung")] == [False, True]
    with pytest.raises(lungreg.InputError, match="patient"):
        panel.logic.compareFunction(*tables)
