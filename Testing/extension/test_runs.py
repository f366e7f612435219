"""A result belongs to the inputs that made it: out-of-date runs, frames, the selector of runs, and their views."""

import shutil
import sys
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest
import SimpleITK as sitk
import slicer

import lungreg
from dicom_samples import make_random_image
from dose_samples import make_box, make_dose, write_plan, write_plan_dose, write_typed_structures
from extension import nodes
from extension.dicom_module import Database
from lungreg.core.quality import Quality, create_warning
from lungreg.core.table import Table, create_fields
from support import get_array, make_image_like, save_screenshot, wait_for_job


@pytest.fixture
def panel(open_panel):
    return open_panel("PFOFRegistration")


@pytest.fixture(scope="module")
def chest():
    return lungreg.Thorax(spacing_mm=6)


def add_shift(*shift_mm):
    return nodes.add_transform(sitk.TranslationTransform(3, shift_mm).GetInverse())


def add_ramp(like, name="dose"):
    """From 0 Gy in the lowest slice to 60 Gy in the highest."""
    shape = get_array(like).shape
    ramp = np.linspace(0, 60, shape[0], dtype=np.float32)[:, None, None]
    return nodes.add_volume(make_image_like(like, np.broadcast_to(ramp, shape).copy()), name)


def apply_and_wait(panel):
    panel.applyButton.click()
    wait_for_job(panel)
    return get_status(panel)


def get_status(panel):
    slicer.app.processEvents()
    return panel.statusLabel.text


def get_slice_position():
    view = slicer.util.getNode("vtkMRMLSliceNodeRed")
    return slicer.util.arrayFromVTKMatrix(view.GetSliceToRAS())[:3, 3] * nodes.RAS


@pytest.fixture
def dose_panel(panel):
    from LungFusionLib.scene.shapes import writeSegments

    contours = writeSegments([make_box("Heart"), make_box("Cord", 4, (0, 0, 20))], "contours")
    contours.GetSegmentation().GetNthSegment(1).SetColor(0.1, 0.2, 0.9)
    panel.choices.store(task="dose", courses=[add_ramp(make_dose(0))], dosedStructures=contours)
    assert apply_and_wait(panel).startswith("Good.")
    return panel


@pytest.fixture
def registration_panel(panel, chest):
    fixed, moving = (nodes.add_volume(chest.ct(phase), name) for phase, name in enumerate(("inhale", "exhale")))
    contours = nodes.add_segmentation(chest.organs(1) == 5, "contours", ["RLL"])
    panel.choices.store(fixed=fixed, moving=moving, carriedNode=contours, carriedDose=[add_ramp(chest.ct(1))])
    apply_and_wait(panel)
    return panel


def test_each_kind_of_change_makes_a_run_out_of_date_until_it_is_undone(dose_panel, tmp_path):
    panel, verdict = dose_panel, dose_panel.statusLabel.text

    def check(cause):
        status = get_status(panel)
        assert cause in status if cause else status == verdict
        assert panel.resultView.figures.visible == panel.resultView.reportButton.visible == (not cause)

    for _ in range(2):
        (dose,), contours = panel.choices["courses"], panel.choices["dosedStructures"]
        for factor, cause in ((2, "dose has changed"), (0.5, "")):
            slicer.util.arrayFromVolume(dose)[:] *= factor
            slicer.util.arrayFromVolumeModified(dose)
            check(cause)
        for parent, cause in ((add_shift(0, 0, 5).GetID(), "the transform of contours has changed"), (None, "")):
            contours.SetAndObserveTransformNodeID(parent)
            check(cause)
        for name, cause in (("GTV", "contours has changed"), ("Heart", "")):
            contours.GetSegmentation().GetNthSegment(0).SetName(name)
            check(cause)
        for text, cause in (("D50", '"Statistics"'), ("", "")):
            panel.choices.widgets["metrics"].text = text
            check(cause)
        nodes.save_and_reload(tmp_path)
        check("")


def test_fingerprints_survive_saving_and_detect_an_edit(scene, chest, registered, tmp_path):
    from LungFusionLib.scene.fingerprints import areEqual, describeContent
    from LungFusionLib.scene.outputs import writeTransform, writeVolume
    from lungreg.core.volume import Volume

    writeVolume(Volume.from_image(make_random_image("left-handed")), "left-handed")
    writeVolume(Volume.from_image(make_random_image("oblique")), "oblique")
    nodes.add_segmentation(chest.organs(), "organs")
    nodes.add_points(chest.landmarks(count=5), "points")
    writeTransform(registered.mapping, "field")
    writeTransform(registered.mapping, "inverted").Inverse()
    add_shift(1 / 3, 200, 3).SetName("shift")
    names = "left-handed", "oblique", "organs", "points", "field", "inverted", "shift"
    expected = {name: describeContent(scene.GetFirstNodeByName(name)) for name in names}
    nodes.save_and_reload(tmp_path)
    assert [
        name for name in names if not areEqual(describeContent(scene.GetFirstNodeByName(name)), expected[name])
    ] == []
    assert not areEqual(expected["field"], expected["inverted"])
    organs, reference = scene.GetFirstNodeByName("organs"), nodes.add_volume(chest.ct(0), "CT")
    segment_id = organs.GetSegmentation().GetNthSegmentID(0)
    mask = slicer.util.arrayFromSegmentBinaryLabelmap(organs, segment_id, reference)
    mask[tuple(np.argwhere(mask)[50])] = 0
    slicer.util.updateSegmentBinaryLabelmapFromArray(mask, organs, segment_id, reference)
    assert not areEqual(describeContent(organs), expected["organs"])


def test_a_registration_repeats_under_its_transform_and_its_outputs_expire(registration_panel, chest):
    panel = registration_panel
    first, verdict, (fixed, moving) = (
        panel.imported,
        get_status(panel),
        map(panel.choices.__getitem__, ("fixed", "moving")),
    )
    moving.SetAndObserveTransformNodeID(first.transform.GetID())
    assert get_status(panel) == verdict
    assert apply_and_wait(panel) == verdict
    assert panel.imported is not first
    assert nodes.get_cells(panel.imported.nodes["dose_statistics"]) == nodes.get_cells(first.nodes["dose_statistics"])

    moving.SetAndObserveTransformNodeID(add_shift(0, 0, 29).GetID())
    assert "the transform of exhale has changed" in get_status(panel)
    assert "exhale is under the transform" in apply_and_wait(panel)
    with pytest.raises(lungreg.InputError, match="Registration dose is out of date, because the transform of exhale"):
        panel.logic.dose(first.nodes["dose"], first.segmentation)

    moving.SetAndObserveTransformNodeID(None)
    panel.choices.store(task="dose", courses=[first.nodes["dose"]], dosedStructures=first.segmentation)
    assert "Out of date" not in apply_and_wait(panel)
    fixed.SetOrigin(1, 2, 3)
    assert "inhale has changed" in get_status(panel)


def test_a_registration_starts_from_an_initial_transform_and_includes_it(registration_panel, chest):
    panel, points = registration_panel, chest.landmarks(count=20)
    first, shift_mm = panel.imported, np.array([40.0, -25, 300])
    moved = [panel.choices["moving"], panel.choices["carried"], *panel.choices["carriedDose"]]
    displacement = add_shift(*shift_mm)
    for node in moved:
        node.SetAndObserveTransformNodeID(displacement.GetID())
    panel.choices.store(initialTransform=add_shift(*-shift_mm), makeInverse=True)
    apply_and_wait(panel)
    second, expected = panel.imported, nodes.to_moving(first.transform, points) + shift_mm
    np.testing.assert_allclose(nodes.to_moving(second.transform, points), expected, atol=0.1)
    np.testing.assert_allclose(nodes.to_moving(second.nodes["inverse"], expected), points, atol=1)
    np.testing.assert_allclose(
        *(slicer.util.arrayFromVolume(each.nodes["dose"]) for each in (first, second)), atol=0.05
    )


def test_guides_are_placed_beside_the_error_map_and_belong_to_their_volumes(registration_panel, chest):
    panel, view = registration_panel, slicer.util.getNode("vtkMRMLSliceNodeErrorCoronal")
    error_map, interaction = nodes.get_layer("ErrorCoronal"), slicer.app.applicationLogic().GetInteractionNode()
    view.SetFieldOfView(80, 80, 1)
    offset = view.GetSliceOffset()
    panel.guides.pointButtons["fixed"].click()
    assert (view.GetFieldOfView()[0], view.GetSliceOffset()) == (80, offset)
    panel.choices["fixedGuidePoints"].AddControlPoint([60, 10, -20])
    panel.guides.pointButtons["moving"].click()
    assert nodes.get_layer("ErrorCoronal") is error_map is not None
    assert nodes.get_layer("BeforeCoronal", "Background") is panel.choices["moving"]
    assert panel.choices["fixedGuidePoints"] in nodes.get_visible_nodes("Markups")
    assert "Guide points come in pairs" in apply_and_wait(panel)
    assert interaction.GetCurrentInteractionMode() != interaction.Place
    panel.choices.widgets["moving"].setCurrentNode(nodes.add_volume(chest.ct(0.5), "other"))
    assert panel.choices.getValues("fixedGuidePoints", "carried") == {"fixedGuidePoints": None, "carried": None}


def test_the_selector_restores_a_run_and_a_refusal_keeps_it(dose_panel, tmp_path):
    panel = dose_panel
    figures = panel.resultView.figures.text
    panel.choices.store(courses=[nodes.add_volume(make_dose(2), "uniform")])
    apply_and_wait(panel)
    nodes.save_and_reload(tmp_path)
    assert panel.resultView.figures.text != figures
    panel.choices.store(task="register")
    assert get_status(panel) == ""
    box = panel.resultView.runBox
    box.setCurrentText("Dose")
    box.activated.emit(box.currentIndex)
    assert (panel.task, panel.choices["courses"][0].GetName(), panel.resultView.figures.text) == (
        "dose",
        "dose",
        figures,
    )
    assert nodes.get_displayed_table().GetName() == "Dose statistics"
    panel.applyButton.click()
    panel.applyButton.click()  # a double-click
    assert panel.job is not None
    panel.cancelButton.click()
    assert (get_status(panel), panel.resultView.figures.text) == ("Cancelled.", figures)
    assert panel.resultView.reportButton.visible

    uniform = slicer.util.getNode("uniform")
    panel.logic.dose(uniform, panel.choices["dosedStructures"], show=False)  # as in the Python console
    panel.choices.store(task="register")
    box.activated.emit(box.count - 1)
    assert (box.currentText, panel.task, panel.choices["courses"]) == ("Dose 3", "dose", [uniform])
    assert get_status(panel).startswith("Good.")


def test_export_after_reopening_writes_the_shown_figures_and_adds_no_node(dose_panel, scene, tmp_path, monkeypatch):
    import qt

    nodes.save_and_reload(tmp_path)
    monkeypatch.setattr(qt.QFileDialog, "getExistingDirectory", lambda *_: str(tmp_path))
    node_count = scene.GetNumberOfNodes()
    dose_panel.resultView.exportButton.click()
    wait_for_job(dose_panel)
    assert str(tmp_path / "dose-1") in get_status(dose_panel)
    assert "Heart" in (tmp_path / "dose-1" / "dose_statistics.csv").read_text("utf-8")
    assert scene.GetNumberOfNodes() == node_count


def test_a_dose_run_shows_isodose_lines_and_curves_in_the_contours_colours(dose_panel, tmp_path):
    chart = dose_panel.imported.chart
    assert chart.GetNthPlotSeriesNode(1).GetColor() == pytest.approx((0.1, 0.2, 0.9))
    table = chart.GetNthPlotSeriesNode(0).GetTableNode()
    assert chart.GetXAxisRange()[1] > 1.2 * slicer.util.arrayFromTableColumn(table, table.GetColumnName(0)).max()
    save_screenshot(dose_panel, "dose-done")
    for _ in range(2):
        (model,) = nodes.get_visible_nodes("Model")
        levels, heights = (
            slicer.util.arrayFromModelPointData(model, "Dose"),
            slicer.util.arrayFromModelPoints(model)[:, 2],
        )
        assert set(levels) == {10, 20, 30, 40, 50}
        np.testing.assert_allclose(heights, -46 + 92 * levels / 60, atol=1e-3)
        nodes.save_and_reload(tmp_path)


def test_a_click_on_a_finding_or_a_row_moves_the_views_there(dose_panel, tmp_path):
    from PyQt5.QtGui import QStandardItemModel

    from LungFusionLib.scene import locations, outputs, provenance, views

    finding = create_warning("test", "Look here.", (11, -22, 33))
    provenance.storeQuality(dose_panel.resultTable, quality := Quality.from_findings([finding]))
    rows = ("a", 5.0, 6.0, 7.0), ("b", None, None, None), ("Look here.", "", "", "")
    table = Table.from_fields(create_fields("name", "hot_l_mm", "hot_p_mm", "hot_s_mm"), rows)
    locations.storeRowLocations(outputs.writeTable(table, "defects"), table, quality)
    nodes.save_and_reload(tmp_path)
    assert dose_panel.resultView.findingLinks.visible
    save_screenshot(dose_panel, "finding-link")
    dose_panel.resultView.findingLinks.linkActivated.emit("0")
    np.testing.assert_allclose(get_slice_position(), (11, -22, 33))
    views.showTable(slicer.util.getNode("defects"))
    model, view = QStandardItemModel(3, 1), slicer.app.layoutManager().tableWidget(0).tableView()
    for row_index, expected in enumerate([(5, 6, 7), (5, 6, 7), (11, -22, 33)]):
        view.clicked.emit(model.index(row_index, 0))
        np.testing.assert_allclose(get_slice_position(), expected)


def test_another_patient_or_an_exception_withdraws_the_prediction(open_panel, fused, chest, monkeypatch):
    from LungFusionLib.runs import Run
    from LungFusionLib.scene.outputs import writeTable

    panel, run = open_panel("LungFusion"), Run(writeTable(fused.table.to_table(), "table"))
    first, second = (nodes.add_volume(chest.ct(0), name) for name in "AB")
    run.setText("LobarTable", fused.table.to_json())
    panel.choices.store(ct=first, resultTable=run.table, removeRul=True, FEV1=2.5)
    prediction = panel.surgery.label.text
    with monkeypatch.context() as patch:
        patch.setattr(type(fused.table), "build_surgery_table", lambda *_, **__: 1 / 0)
        panel.choices.widgets["FEV1"].value = 3
    assert "ZeroDivisionError" in get_status(panel)
    assert (panel.surgery.table, panel.surgery.label.text) == (None, "")
    panel.choices.widgets["ct"].setCurrentNode(second)
    assert panel.choices["FEV1"] == 0
    panel.choices.store(removeRul=True, FEV1=2.5)
    assert "Out of date" in get_status(panel)
    assert panel.surgery.table is None
    assert panel.surgery.label.text != prediction


def test_a_tracked_field_is_saved_compressed_with_its_verdict(panel, scene, chest, tmp_path):
    phases = [nodes.add_volume(chest.ct(phase), f"CT {phase}") for phase in (0, 1)]
    imported = panel.logic.track(phases, reference="0", show=False)
    name, field_bytes = imported.transform.GetName(), 2 * imported.result[1].mapping.field.array.nbytes  # as float64
    nodes.save_and_reload(tmp_path)
    sizes = [
        each.file_size for each in zipfile.ZipFile(tmp_path / "scene.mrb").infolist() if ".seq.mrb" in each.filename
    ]
    assert 0 < sum(sizes) < 0.4 * field_bytes
    assert scene.GetFirstNode(name, "vtkMRMLSequenceNode").GetNthDataNode(1).GetAttribute("LungFusion.Verdict")


def test_a_reopened_model_keeps_its_sliders(open_panel, tmp_path):
    panel = open_panel("SDMTraining")
    panel.showResult(panel.logic.loadModel())
    panel.viewer.sliders[1].value = 2.0
    nodes.save_and_reload(tmp_path)
    assert [slider.value for slider in panel.viewer.sliders[:3]] == [0, 2, 0]


def load_with_file_reader(application, file):
    reader = application.load_module("LungFusion").LungFusionFileReader(SimpleNamespace())
    assert reader.canLoadFileConfidence(str(file)) > 0.6
    assert reader.load({"fileName": str(file)})
    return slicer.mrmlScene.GetNodeByID(reader.parent.loadedNodes[0])


def load_with_dicom_plugin(application, file):
    application.load_module("LungFusion")
    plugin = slicer.modules.dicomPlugins["LungFusionRadiotherapyPlugin"]()
    (loadable,) = plugin.examineForImport([[str(file)]])
    return plugin.load(loadable)


@pytest.mark.parametrize("load", [load_with_file_reader, load_with_dicom_plugin])
def test_rt_files_load_with_their_facts_without_slicer_rt(application, scene, tmp_path, monkeypatch, load):
    from LungFusionLib.scene.inputs import readSegments, readVolume

    class Plugin:
        def defaultSeriesNodeName(self, uid):
            return uid

        def addSeriesInSubjectHierarchy(self, loadable, node):
            pass

    monkeypatch.setitem(sys.modules, "DICOMLib", SimpleNamespace(DICOMLoadable=SimpleNamespace, DICOMPlugin=Plugin))
    monkeypatch.setattr(slicer, "dicomDatabase", Database(), raising=False)
    (directory := tmp_path / "source").mkdir()
    files = (
        write_plan_dose(directory / "rd.dcm", 30),
        write_typed_structures(directory / "rs.dcm", {"Boost": "GTV", "Ring": "CONTROL"}),
    )
    slicer.dicomDatabase.insert(*files, write_plan(directory / "rp.dcm", [3]))
    expected = lungreg.read_structures(files[1])
    names = [load(application, file).GetName() for file in files]
    shutil.rmtree(directory)
    nodes.save_and_reload(tmp_path)
    dose, structures = (
        readVolume(scene.GetFirstNodeByName(names[0]), "It"),
        readSegments(scene.GetFirstNodeByName(names[1]), "It"),
    )
    assert (dose.array.max(), dose.provenance.dose.fraction_count) == (pytest.approx(30), 3)
    assert dose.provenance.patient == expected[0].provenance.patient != ""
    for actual, original in zip(structures, expected, strict=True):
        assert (actual.name, actual.role, actual.role_source) == (original.name, original.role, "file")
        assert actual.volume_ml == pytest.approx(original.volume_ml, rel=0.01)
        for field in ("patient", "frame", "referenced_series", "referenced_images"):
            assert getattr(actual.provenance, field) == getattr(original.provenance, field)
