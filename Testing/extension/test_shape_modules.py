import numpy as np
import pytest
import SimpleITK as sitk
import slicer
import vtk

import lungreg
from extension import nodes
from lungreg.core.structures.structure import as_structures
from lungreg.io.segmentations import write_seg_nrrd
from shapes import compute_jaccard, get_voxel_points
from support import (
    get_array,
    get_image_centre,
    resample_to_direction,
    save_screenshot,
    transform_test_points,
    wait_for_job,
)


def test_segments_pass_through_our_files_and_slicers_with_their_overlaps(scene, people, tmp_path):
    from LungFusionLib.scene import inputs, shapes

    labels = resample_to_direction(people[0], "oblique", (3, 2, 4), 0, sitk.sitkNearestNeighbor)
    expected = as_structures({"Lungs é": labels > 0, "RUL": labels == 3, "Nothing": labels * 0}, "")
    write_seg_nrrd(expected, tmp_path / "ours.seg.nrrd")
    loaded = slicer.modules.segmentations.logic().LoadSegmentationFromFile(str(tmp_path / "ours.seg.nrrd"))
    saved = nodes.save_node(shapes.writeSegments(expected, "written"), tmp_path / "slicers.seg.nrrd")
    for actual in (inputs.readSegments(loaded, ""), lungreg.read_structures(saved)):
        assert [s.name for s in actual] == [s.name for s in expected]
        for expected_structure, actual_structure in zip(expected, actual, strict=True):
            points = [
                np.sort(s.mask.grid.get_points(s.mask.array), axis=0) for s in (expected_structure, actual_structure)
            ]
            np.testing.assert_allclose(*points, atol=1e-3)


@pytest.mark.parametrize("kind", ["label map", "surface", "segments"])
def test_alignment_recovers_a_parent_transform(application, scene, people, kind):
    logic = application.load_module("ShapeSimilarity").ShapeSimilarityLogic()
    target = nodes.add_volume(people[0], "target", labels=True)
    if kind == "label map":
        source = nodes.add_volume(people[0], "source", labels=True)
    elif kind == "segments":
        source = nodes.add_segmentation(people[0], "source")
    else:
        lungs, surface = nodes.add_segmentation(people[0] > 0, "lungs"), vtk.vtkPolyData()
        lungs.CreateClosedSurfaceRepresentation()
        lungs.GetClosedSurfaceRepresentation(lungs.GetSegmentation().GetNthSegmentID(0), surface)
        source = slicer.modules.models.logic().AddModel(surface)
    rotation = sitk.Euler3DTransform(get_image_centre(people[0]).tolist(), 2.0, -0.7, 1.1, (40, -10, 70))
    source.SetAndObserveTransformNodeID(nodes.add_transform(rotation.GetInverse()).GetID())
    imported = logic.align(target, source)

    points = get_voxel_points(people[0])[::500]
    assert imported.transform.IsLinear()
    np.testing.assert_allclose(
        nodes.to_moving(imported.transform, points), transform_test_points(rotation, points), atol=1.5
    )
    segments = imported.segmentation.GetSegmentation().GetSegmentIDs()
    assert len(segments) == (1 if kind == "surface" else 5)
    aligned = sum(slicer.util.arrayFromSegmentBinaryLabelmap(imported.segmentation, s, target) for s in segments)
    assert compute_jaccard(aligned > 0, get_array(people[0]) > 0) > 0.93


def test_the_panel_aligns_selected_segments_after_reloading(open_panel, tmp_path):
    panel = open_panel("ShapeSimilarity")
    panel.exampleButton.click()
    wait_for_job(panel)
    for key in ("targetSegment", "sourceSegment"):
        panel.choices.widgets[key].setSelectedSegmentIDs(["Segment_1"])
    panel.choices.widgets["rigid"].click()
    nodes.save_and_reload(tmp_path)
    panel.applyButton.click()
    wait_for_job(panel)
    figures = dict(nodes.get_cells(panel.resultTable))
    assert float(figures["Overlap (Jaccard)"]) > 0.65
    assert float(figures["Source's size over the target's"]) == 1
    assert slicer.util.getNode("*aligned").GetSegmentation().GetNthSegment(0).GetName() == "LUL"
    target, result = (slicer.util.arrayFromModelPoints(node) for node in nodes.get_visible_nodes("Model"))
    assert np.linalg.norm(target.mean(axis=0) - result.mean(axis=0)) < 10
    assert not nodes.get_visible_nodes("Segmentation")
    save_screenshot(panel, "shapes-done")


def test_training_panel_from_the_scene_to_a_reopened_model(open_panel, tmp_path, monkeypatch):
    import qt

    panel = open_panel("SDMTraining")
    panel.exampleButton.click()
    wait_for_job(panel)
    for node in panel.choices["subjects"][4:]:
        panel.choices.widgets["subjects"].setCheckState(node, qt.Qt.Unchecked)
    panel.applyButton.click()
    wait_for_job(panel)
    assert dict(nodes.get_cells(panel.resultTable))["Subjects used"] == "4"
    model = panel.logic.model(panel.choices["model"])
    nodes.save_and_reload(tmp_path)
    assert len(panel.choices["subjects"]) == 4

    panel.viewer.sliders[1].value = 2.0
    surface = slicer.util.arrayFromModelPoints(slicer.util.getNode("People model surface"))
    np.testing.assert_allclose(surface * nodes.RAS, model.surface([0, 2]).points, atol=1e-3)
    assert np.abs(surface * nodes.RAS - model.surface().points).max() > 3
    assert not panel.viewer.sliders[3].enabled
    expected = ([0, *100 * model.cumulative_variance], model.normal_plot(0)[1], model.leave_one_out_mm)
    for index, column in enumerate(expected):
        panel.choices.widgets["plot"].currentIndex = index
        panel.viewer.plotButton.click()
        chart = slicer.util.getNodesByClass("vtkMRMLPlotViewNode")[0].GetPlotChartNode()
        assert chart.GetTitle() == panel.choices.widgets["plot"].currentText
        series = chart.GetPlotSeriesNode()
        actual = slicer.util.arrayFromTableColumn(series.GetTableNode(), series.GetYColumnName())
        np.testing.assert_allclose(actual, column, rtol=1e-5)

    for dialog in ("getSaveFileName", "getOpenFileName"):
        monkeypatch.setattr(qt.QFileDialog, dialog, lambda *_: str(tmp_path / "mine.npz"))
    panel.saveButton.click()
    panel.loadButton.click()
    assert panel.choices["model"].GetName() == "mine"
    np.testing.assert_array_equal(panel.logic.model(panel.choices["model"]).modes, model.modes)
    nodes.apply_task(panel, "register")
    wait_for_job(panel)
    assert float(dict(nodes.get_cells(panel.resultTable))["Inner product"]) > 0.95
    save_screenshot(panel, "training-done")
    (tmp_path / "mine.npz").write_text("spoiled")
    panel.loadButton.click()
    assert "damaged" in panel.statusLabel.text


def test_training_panel_reads_breaths_from_a_directory_and_cancels(open_panel, scene, thorax, tmp_path):
    points = thorax.landmarks()
    heading = ",".join(f"{phase}_{axis}" for phase in ("inhale", "exhale") for axis in "xyz")
    for phase in (0.4, 0.7, 1.0):
        pairs = np.hstack([points, thorax.move(points, phase)])
        np.savetxt(tmp_path / f"{phase}.csv", pairs, delimiter=",", header=heading, comments="")
    panel = open_panel("SDMTraining")
    panel.choices.widgets["source"].currentIndex = 2
    assert not panel.applyButton.enabled
    panel.choices.widgets["folder"].currentPath = str(tmp_path)
    panel.applyButton.click()
    panel.cancelButton.click()
    assert scene.GetNumberOfNodesByClass("vtkMRMLTextNode") == 0
    panel.applyButton.click()
    wait_for_job(panel)
    assert panel.logic.model(panel.choices["model"]).kind == "breathing"
