import numpy as np
import pytest
import SimpleITK as sitk
import slicer

import lungreg
from extension import nodes
from standin.application import toolbar_browsers
from support import (
    compute_mask_dice,
    get_array,
    get_image_centre,
    make_image_like,
    save_screenshot,
    transform_test_points,
    wait_for_job,
)


@pytest.fixture
def logic(application, scene):
    return application.load_module("PFOFRegistration").PFOFRegistrationLogic()


def test_a_sequence_under_a_transform_plays_with_its_results_also_after_reloading(
    logic, scene, thorax, breath, tmp_path
):
    sequence, browser = (scene.AddNewNodeByClass(f"vtkMRMLSequence{kind}Node", "4D" + kind) for kind in ("", "Browser"))
    for value, image in (("0", breath.fixed), ("50", breath.moving)):
        volume = nodes.add_volume(image, "item")
        sequence.SetDataNodeAtValue(volume, value)
        scene.RemoveNode(volume)
    browser.SetAndObserveMasterSequenceNodeID(sequence.GetID())
    slicer.modules.sequences.logic().UpdateProxyNodesFromSequences(browser)
    shift = sitk.TranslationTransform(3, (30, -20, 60))
    parent = nodes.add_transform(shift.GetInverse())
    contours = nodes.add_segmentation(thorax.organs(0) == 5, "contours", ["RLL"])
    points = nodes.add_points(breath.fixed_points[:20], "points")
    for node in (browser.GetProxyNode(sequence), contours, points):
        node.SetAndObserveTransformNodeID(parent.GetID())
    points.SetNthControlPointLabel(0, "carina")
    imported = logic.track(sequence, structures=contours, points=points)
    assert imported.browser is browser is toolbar_browsers.pop()
    assert imported.chart.GetNumberOfPlotSeriesNodes() == 21
    assert imported.chart.GetNthPlotSeriesNode(1).GetName() == "carina"
    assert browser.GetPlaybackActive()
    tumour = browser.GetProxyNode(imported.table.GetNodeReference("LungFusion.tumour"))
    assert tumour in nodes.get_visible_nodes("Model")
    heights = []
    for item in (0, 1):
        browser.SetSelectedItemNumber(item)
        heights.append(tumour.GetPolyData().GetBounds()[4])
    assert heights[1] - heights[0] > 10
    names = [node.GetName() for node in (imported.transform, imported.segmentation, imported.points)]
    fixed_points, moving_points = (
        transform_test_points(shift, p[:20]) for p in (breath.fixed_points, breath.moving_points)
    )
    exact = imported.result[1].move_points(fixed_points)
    assert np.linalg.norm(exact - moving_points, axis=1).mean() < 1

    for _ in range(2):
        browser = slicer.util.getNode("4DBrowser")
        browser.SetSelectedItemNumber(1)
        transform, lobe, markups = (
            browser.GetProxyNode(scene.GetFirstNode(name, "vtkMRMLSequenceNode")) for name in names
        )
        np.testing.assert_allclose(nodes.to_moving(transform, fixed_points), exact, atol=1e-3)
        np.testing.assert_allclose(slicer.util.arrayFromMarkupsControlPoints(markups) * nodes.RAS, exact, atol=1e-3)
        frame = sitk.Image(breath.moving)
        frame.SetOrigin(shift.TransformPoint(frame.GetOrigin()))
        mask = slicer.util.arrayFromSegmentBinaryLabelmap(lobe, "Segment_1", nodes.add_volume(frame, "frame"))
        assert lobe.GetSegmentation().GetNthSegment(0).GetName() == "RLL"
        assert compute_mask_dice(mask > 0, get_array(thorax.organs(1)) == 5) > 0.95
        browser.SetSelectedItemNumber(0)
        np.testing.assert_allclose(nodes.to_moving(transform, fixed_points), fixed_points, atol=1e-3)
        nodes.save_and_reload(tmp_path)


def test_the_panel_tracks_separate_volumes_and_a_cancel_keeps_the_finished_transforms(
    open_panel, scene, thorax, breath
):
    import qt

    panel = open_panel("PFOFRegistration")
    widgets = panel.choices.widgets
    nodes.apply_task(panel, "track")
    assert "choose them" in panel.statusLabel.text
    for number, image in enumerate((breath.fixed, breath.moving, breath.moving)):
        widgets["phases"].setCheckState(nodes.add_volume(image, f"ct {number}"), qt.Qt.Checked)
    nodes.apply_task(panel, "track")
    wait_for_job(panel, until=lambda: panel.statusLabel.text == "Following phase 2")
    panel.cancelButton.click()
    kept = scene.GetFirstNode("UNFINISHED 4D transforms", "vtkMRMLSequenceNode")
    assert kept.GetNumberOfDataNodes() == 2
    mapped_points = nodes.to_moving(kept.GetNthDataNode(1), breath.fixed_points)
    assert np.linalg.norm(mapped_points - breath.moving_points, axis=1).mean() < 1

    widgets["phases"].setCheckState(panel.choices["phases"][2], qt.Qt.Unchecked)
    dose = make_image_like(breath.fixed, np.full(get_array(breath.fixed).shape, 2.5, np.float32))
    widgets["doses"].setCheckState(nodes.add_volume(dose, "plan"), qt.Qt.Checked)
    widgets["weights"].text = "0,4; 0,6"
    contours = nodes.add_segmentation(thorax.organs(1) == 5, "contours")
    contours.SetReferenceImageGeometryParameterFromVolumeNode(panel.choices["phases"][1])
    widgets["structures"].setCurrentNode(contours)
    nodes.apply_task(panel, "track")
    wait_for_job(panel)
    assert [row[:2] for row in nodes.get_cells(panel.resultTable)] == [["ct 0", "good"], ["ct 1", "reference"]]
    assert np.nanmedian(slicer.util.arrayFromVolume(slicer.util.getNode("*mean dose"))) == pytest.approx(2.5)
    for box in panel.parent.findChildren(qt.QGroupBox.__mro__[2]):
        box.collapsed = False
    save_screenshot(panel, "registration-series")


@pytest.mark.parametrize("kind", ["linear", "spline"])
def test_another_programs_transform_is_measured_as_simpleitk_applies_it(logic, breath, kind, tmp_path):
    if kind == "linear":
        transform = sitk.Euler3DTransform(get_image_centre(breath.fixed).tolist(), 0.05, 0, 0.02, (1, 2, 8))
    else:
        transform = sitk.BSplineTransformInitializer(sitk.ConstantPad(breath.fixed, [9] * 3, [9] * 3), [3] * 3)
        transform.SetParameters(np.random.default_rng(0).normal(0, 6, transform.GetNumberOfParameters()))
    volumes, node = (
        (nodes.add_volume(breath.fixed, "f"), nodes.add_volume(breath.moving, "m")),
        nodes.add_transform(transform),
    )
    imported = logic.evaluate(
        node,
        *volumes,
        fixedLandmarks=nodes.add_points(breath.fixed_points, "a"),
        movingLandmarks=nodes.add_points(breath.moving_points, "b"),
    )
    assert imported.result.landmarks.errors.mean() == pytest.approx(breath.compute_mean_tre(transform), abs=0.02)
    sitk.WriteTransform(transform, tmp_path / "other.tfm")
    again = logic.evaluate(tmp_path / "other.tfm", *volumes)
    from_file, from_node = (np.nanstd(each.result.jacobian.array) for each in (again, imported))
    assert from_file == pytest.approx(from_node, abs=0.01)
    volumes[1].SetAndObserveTransformNodeID(node.GetID())
    with pytest.raises(lungreg.InputError, match="is applied to m"):
        logic.evaluate(node, *volumes)


def test_the_panel_evaluates_its_registration_and_marks_the_masks(open_panel, thorax, breath):
    panel = open_panel("PFOFRegistration")
    widgets = panel.choices.widgets
    for role, image, phase in (("fixed", breath.fixed, 0), ("moving", breath.moving, 1)):
        labels = get_array(thorax.organs(phase))
        labels = make_image_like(
            image, (np.isin(labels, range(1, 6)) + 2 * (labels == lungreg.Organ.TUMOUR)).astype(np.uint8)
        )
        contours = nodes.add_segmentation(labels, f"{role} contours", ["Lungs", "GTV"])
        widgets[role].setCurrentNode(nodes.add_volume(image, role))
        widgets[f"{role}Structures"].setCurrentNode(contours)
        widgets[f"{role}Mask"].setCurrentNode(contours)
        widgets[f"{role}MaskSegment"].setSelectedSegmentIDs(contours.GetSegmentation().GetSegmentIDs()[:1])
    for task in ("register", "evaluate"):
        nodes.apply_task(panel, task)
        wait_for_job(panel)
    rows = {row[0]: row[1:] for row in nodes.get_cells(panel.resultTable)}
    assert float(rows["Lungs: Dice"][0]) > 0.97
    assert "not independent" in rows["Lungs: Dice"][2]
    assert "not independent" not in rows["GTV: Dice"][2]
    assert rows["Landmark error, mean (mm)"][0] == "not measured"
    save_screenshot(panel, "registration-accuracy")
    nodes.show_output(panel, "Jacobian")
    assert nodes.get_layer("Red") is panel.imported.volume


def test_methods_are_compared_on_lists_of_nodes(logic, breath):
    imported = logic.compare(
        [nodes.add_volume(image, "ct") for image in (breath.fixed, breath.moving)],
        landmarks=[nodes.add_points(p[:30], "points") for p in (breath.fixed_points, breath.moving_points)],
        methods=["pfof"],
    )
    assert "PF+OF" in imported.report
    assert imported.table.GetNumberOfRows() > 2
    assert imported.tables


def test_single_slices_of_two_contrasts_register(logic, breath):
    fixed = breath.fixed[:, 50:51, :]
    other = make_image_like(fixed, (1000 - np.abs(get_array(fixed) + 300)).astype(np.float32))
    other.SetOrigin(np.add(other.GetOrigin(), (6, 0, -9)).tolist())
    imported = logic.register(nodes.add_volume(fixed, "ct"), nodes.add_volume(other, "mr"))
    assert imported.result.modality == "different"
    middle = get_image_centre(fixed)[None]
    np.testing.assert_allclose(nodes.to_moving(imported.transform, middle) - middle, [(6, 0, -9)], atol=1.5)


@pytest.mark.parametrize(
    ("phases", "doses", "order"),
    [
        (["7: Gated, 50.0%B", "9: Gated, 0.0%A", "8: Gated, 10.0%A"], ["plan"], [1, 2, 0]),
        (["4D - number 10", "4D - number 1", "4D - number 2"], ["d10", "d1", "d2"], [1, 2, 0]),
        (["ct 3", "ct 1", "ct 2"], ["late", "early", "middle"], [0, 1, 2]),
        (["inhale 2", "exhale 1", "between 3"], [], [0, 1, 2]),
    ],
)
def test_ticked_phases_are_ordered_by_their_names_unless_their_doses_cannot_be(
    application, scene, phases, doses, order
):
    from PFOFRegistrationLib.series import sortPhases

    node_lists = {
        key: [scene.AddNewNodeByClass("vtkMRMLScalarVolumeNode", name) for name in names]
        for key, names in (("phases", phases), ("doses", doses))
    }
    for key, actual in sortPhases(node_lists).items():
        assert actual == ([node_lists[key][i] for i in order] if len(actual) > 1 else node_lists[key])
