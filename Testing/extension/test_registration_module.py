import os
import signal

import numpy as np
import pytest
import SimpleITK as sitk
import slicer

import lungreg
from extension import nodes
from standin.viewers import capture_view
from support import (
    get_array,
    get_image_centre,
    make_image_like,
    resample_to_direction,
    save_screenshot,
    transform_test_points,
    wait_for_job,
)


@pytest.fixture
def logic(application, scene):
    return application.load_module("PFOFRegistration").PFOFRegistrationLogic()


@pytest.fixture
def volumes(scene, breath):
    return nodes.add_volume(breath.fixed, "inhale"), nodes.add_volume(breath.moving, "exhale")


def test_transform_acts_as_in_simpleitk_on_oblique_grids_also_after_reloading(logic, breath, tmp_path):
    fixed = resample_to_direction(breath.fixed, "oblique", (2.5, 3, 3.5))
    moving = resample_to_direction(breath.moving, "left-handed", (3, 2.6, 3))
    imported = logic.register(nodes.add_volume(fixed, "inhale"), nodes.add_volume(moving, "exhale"))
    transform, points = imported.result.transform, breath.fixed_points
    assert imported.transform.IsA("vtkMRMLGridTransformNode")
    assert breath.compute_mean_tre(transform) < 1.2
    written = sitk.ReadTransform(nodes.save_node(imported.transform, tmp_path / "saved.h5"))
    np.testing.assert_allclose(
        transform_test_points(written, points), transform_test_points(transform, points), atol=1e-4
    )
    expected = get_array(sitk.Resample(moving, fixed, transform, sitk.sitkLinear, 9999))
    covered = expected != 9999
    assert np.percentile(np.abs(get_array(nodes.export_image(imported.volume)) - expected)[covered], 99.9) <= 1

    for _ in range(2):
        node, source, target = map(slicer.util.getNode, ("Registration transform", "exhale", "inhale"))
        np.testing.assert_allclose(nodes.to_moving(node, points), transform_test_points(transform, points), atol=1e-3)
        errors = np.linalg.norm(nodes.to_fixed(node, transform_test_points(transform, points)) - points, axis=1)
        assert errors.max() < 0.1
        source.SetAndObserveTransformNodeID(node.GetID())
        resampled = slicer.modules.volumes.logic().ResampleVolumeToReferenceVolume(source, target)
        assert np.percentile(np.abs(slicer.util.arrayFromVolume(resampled) - expected)[covered], 97) <= 1
        nodes.save_and_reload(tmp_path)


def test_a_large_rotation_survives_cloning_inverting_and_saving(logic, volumes, breath, tmp_path):
    rotation = sitk.Euler3DTransform(get_image_centre(breath.moving).tolist(), 0.3, 0, 0.55)
    volumes[1].SetAndObserveTransformNodeID(nodes.add_transform(rotation.GetInverse()).GetID())
    imported = logic.register(*volumes)
    points, expected_points = breath.fixed_points, transform_test_points(rotation, breath.moving_points)
    assert isinstance(imported.result.transform, sitk.CompositeTransform)
    clone = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLTransformNode", "clone")
    clone.CopyContent(imported.transform)
    nodes.save_and_reload(tmp_path)
    for node in map(slicer.util.getNode, ("Registration transform", "clone")):
        assert np.linalg.norm(nodes.to_moving(node, points) - expected_points, axis=1).mean() < 1
        node.Inverse()
        assert np.linalg.norm(nodes.to_moving(node, expected_points) - points, axis=1).mean() < 1.3


@pytest.mark.parametrize("is_deformable", [False, True])
def test_parent_transforms_of_volumes_segments_and_points_count(logic, volumes, thorax, breath, is_deformable):
    parent = sitk.Euler3DTransform(get_image_centre(breath.fixed).tolist(), 0.1, 0, -0.15, (20, -10, 30))
    if is_deformable:
        box = sitk.Image(30, 30, 30, sitk.sitkUInt8)
        box.SetSpacing([25] * 3)
        box.SetOrigin([-360] * 3)
        geometry = box.GetSize(), box.GetOrigin(), box.GetSpacing()
        parent_node = nodes.add_transform(
            sitk.DisplacementFieldTransform(
                sitk.TransformToDisplacementField(parent, sitk.sitkVectorFloat64, *geometry)
            )
        )
    else:
        parent_node = nodes.add_transform(parent)
    lungs = nodes.add_segmentation(thorax.organs(1), "organs")
    landmarks = (nodes.add_points(breath.fixed_points, "a"), nodes.add_points(breath.moving_points, "b"))
    for node in (volumes[1], lungs, landmarks[1]):
        node.SetAndObserveTransformNodeID(parent_node.GetID())
    lobes = (lungs, *lungs.GetSegmentation().GetSegmentIDs()[:5])
    imported = logic.register(*volumes, movingMask=lobes, fixedLandmarks=landmarks[0], movingLandmarks=landmarks[1])

    expected_points = transform_test_points(parent.GetInverse(), breath.moving_points)
    error = np.linalg.norm(nodes.to_moving(imported.transform, breath.fixed_points) - expected_points, axis=1).mean()
    assert error < 1.2
    assert float(dict(nodes.get_cells(imported.table))["Landmark error, mean (mm)"]) == pytest.approx(error, abs=0.02)
    true_ml = np.isin(get_array(thorax.organs(1)), (1, 2, 3, 4, 5)).sum() * 0.027
    assert imported.quality.figures["moving_lungs_ml"] == pytest.approx(true_ml, rel=0.02)
    assert volumes[1].GetParentTransformNode() is parent_node


def test_an_output_may_not_replace_or_move_an_input(logic, volumes):
    parent = nodes.add_transform(sitk.TranslationTransform(3, (1, 2, 3)))
    volumes[1].SetAndObserveTransformNodeID(parent.GetID())
    with pytest.raises(lungreg.InputError, match="also an input"):
        logic.register(*volumes, outputVolume=volumes[1])
    with pytest.raises(lungreg.InputError, match="moves the input exhale"):
        logic.register(*volumes, outputTransform=parent)


def test_bad_input_raises_and_adds_no_node(logic, scene, volumes, breath):
    blank = nodes.add_volume(make_image_like(breath.fixed, get_array(breath.fixed) * 0), "blank")
    count = scene.GetNumberOfNodes()
    with pytest.raises(lungreg.InputError, match="same value everywhere"):
        logic.register(volumes[0], blank)
    with pytest.raises(lungreg.InputError, match="moving image must be a volume"):
        logic.register(volumes[0], None)
    assert scene.GetNumberOfNodes() == count


@pytest.fixture
def panel(open_panel, volumes):
    panel = open_panel("PFOFRegistration")
    assert not panel.applyButton.enabled
    for key, node in zip(("fixed", "moving"), volumes, strict=True):
        panel.choices.widgets[key].setCurrentNode(node)
    return panel


def compute_coloured_fraction(image):
    pixels = np.asarray(image, int)
    return (np.abs(pixels[..., 0] - pixels[..., 1]) > 90).mean()


def test_panel_shows_progress_then_verdict_table_and_overlay(open_panel, scene, tmp_path, monkeypatch):
    panel = open_panel("PFOFRegistration")
    save_screenshot(panel, "registration-empty")
    panel.exampleButton.click()
    wait_for_job(panel)
    panel.applyButton.click()
    wait_for_job(panel, until=lambda: panel.progressBar.value > 20)
    assert panel.cancelButton.visible
    save_screenshot(panel, "registration-running")
    wait_for_job(panel)
    assert panel.statusLabel.text == "Good."
    assert float(dict(nodes.get_cells(nodes.get_displayed_table()))["Landmark error, mean (mm)"]) < 1
    assert "Landmark error, mean (mm)" in panel.resultView.figures.text
    assert nodes.get_layer("Red") is panel.imported.volume
    bound = slicer.util.arrayFromVolume(nodes.get_layer("ErrorCoronal"))
    assert bound[0, 0, 0] == 0 < np.median(bound[bound > 0]) < 3  # air, and the patient
    save_screenshot(panel, "registration-done")
    for _ in range(2):
        for plane in ("Coronal", "Sagittal"):
            before, after = (compute_coloured_fraction(capture_view(when + plane)) for when in ("Before", "After"))
            assert before > 0.015
            assert after < before / 4
        nodes.save_and_reload(tmp_path)
    assert panel.choices["fixed"].GetDisplayNode().GetColorNode().GetName() == "Grey"

    import qt

    monkeypatch.setattr(qt.QFileDialog, "getSaveFileName", lambda *_: str(tmp_path / "r.html"))
    panel.resultView.reportButton.click()
    assert "data:image/png" in (tmp_path / "r.html").read_text(encoding="utf-8")


def send_worker_signal(number):
    from LungFusionLib.worker.client import worker

    os.killpg(worker.process.pid, number)


@pytest.mark.parametrize(
    ("interrupt", "message"),
    [
        (lambda panel: panel.cancelButton.click(), "Cancelled."),
        (lambda panel: slicer.mrmlScene.Clear(), "Cancelled."),
        (lambda panel: slicer.mrmlScene.RemoveNode(panel.choices["moving"]), "exhale was deleted"),
        (lambda panel: send_worker_signal(signal.SIGKILL), "when memory runs out"),
        (lambda panel: send_worker_signal(signal.SIGSEGV), "Fatal Python error: Segmentation fault"),
    ],
    ids=["cancel", "scene closed", "input deleted", "worker killed", "worker crashed"],
)
def test_an_interrupted_run_reports_the_cause_and_leaves_no_node(panel, scene, interrupt, message):
    panel.applyButton.click()
    wait_for_job(panel, until=lambda: panel.progressBar.value > 5)
    interrupt(panel)
    if message == "Cancelled.":
        assert panel.job is None
    wait_for_job(panel)
    assert message in panel.statusLabel.text
    assert not slicer.util.getNodes("Registration*")


def test_choices_survive_saving_the_scene(panel, thorax, tmp_path):
    widgets = panel.choices.widgets
    widgets["fixedMask"].setCurrentNode(nodes.add_segmentation(thorax.organs(), "organs"))
    segment = panel.choices["fixedMask"].GetSegmentation().GetNthSegmentID(1)
    widgets["fixedMaskSegment"].setSelectedSegmentIDs([segment])
    widgets["method"].currentIndex = 2
    widgets["smoothnessZ"].value = 3
    nodes.save_and_reload(tmp_path)
    assert [panel.choices[key].GetName() for key in ("fixed", "moving")] == ["inhale", "exhale"]
    assert panel.choices["fixedMask"] == (slicer.util.getNode("organs"), segment)
    assert panel.choices["method"] == "of"
    assert panel.getFlowSettings().smoothness == (5, 5, 15)
    slicer.mrmlScene.Clear()
    assert (panel.choices["fixed"], panel.choices["method"]) == (None, "pfof")


def test_the_panel_writes_the_commands_files_into_a_new_directory(panel, thorax, tmp_path):
    widgets = panel.choices.widgets
    widgets["dicom"].click()
    panel.applyButton.click()
    assert "DICOM needs a folder" in panel.statusLabel.text
    widgets["dicom"].click()
    (tmp_path / "register-1").mkdir()
    widgets["filesFolder"].currentPath = str(tmp_path)
    widgets["carried"].setCurrentNode(nodes.add_segmentation(thorax.organs(1) == 5, "lobe"))
    widgets["makeInverse"].click()
    panel.applyButton.click()
    wait_for_job(panel)
    written = {path.name for path in (tmp_path / "register-2").iterdir()}
    assert written >= {"transform.h5", "inverse.h5", "structures.seg.nrrd", "report.html"}
    assert nodes.get_visible_nodes("Segmentation") == {panel.imported.segmentation}


def test_a_blocking_call_processes_gui_events(logic):
    import qt

    ticks, timer = [], qt.QTimer()
    timer.connect("timeout()", lambda: ticks.append(len(slicer.util.getNodes("Simulated*"))))
    timer.start(10)
    logic.loadExample(6.0)
    timer.stop()
    assert ticks[0] == 0  # while the example was still being made
