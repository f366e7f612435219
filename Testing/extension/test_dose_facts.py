"""Dose metadata, verdicts and roles survive nodes and saved scenes, and can be set in the panels."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import SimpleITK as sitk
import slicer

import lungreg
from dicom_samples import assert_images_equal, make_dataset, make_random_image, write_dose, write_test_dicom
from dose_samples import make_box, make_code, make_dose, write_plan, write_plan_dose, write_typed_structures
from extension import nodes
from extension.dicom_module import Database, add_data, insert_series, load_with_slicer_rt
from lungreg.core.provenance import Provenance, attach_provenance
from lungreg.core.quality import Quality, create_failure, create_warning
from lungreg.core.table import Field, Table
from lungreg.core.volume import Volume
from lungreg.io.records import compute_sha256
from support import get_array, make_image_like, save_screenshot, wait_for_job

SERIES_UID = "2.25.70"


@pytest.fixture(autouse=True)
def logic(application, scene):
    return application.load_module("PFOFRegistration").PFOFRegistrationLogic()


@pytest.fixture
def panel(open_panel):
    return open_panel("PFOFRegistration")


@pytest.fixture
def database(monkeypatch):
    monkeypatch.setattr(slicer, "dicomDatabase", Database(), raising=False)
    return slicer.dicomDatabase


@pytest.fixture
def source_directory(tmp_path):
    (tmp_path / "source").mkdir()
    return tmp_path / "source"


def reload_without_files(source_directory, *saved_nodes):
    """No event is processed between loading and saving, as in a script."""
    names = [node.GetName() for node in saved_nodes]
    path = str(source_directory.parent / "scene.mrb")
    assert slicer.mrmlScene.WriteToMRB(path)
    slicer.mrmlScene.Clear()
    shutil.rmtree(source_directory)
    assert slicer.mrmlScene.ReadFromMRB(path, True)
    return [slicer.mrmlScene.GetFirstNodeByName(name) for name in names]


def read_volume(node):
    from LungFusionLib.scene.inputs import readVolume

    return readVolume(node, "The dose")


def compute_mean(dose_nodes, **options):
    doses = list(map(read_volume, dose_nodes))
    return lungreg.dose_statistics(doses, [make_box("Heart")], **options)["Heart"].mean_gy


def add_boxes(*names, node_name="contours"):
    from LungFusionLib.scene.shapes import writeSegments

    boxes = [make_box(name, 4, (10 * index - 20, 0, 0)) for index, name in enumerate(names)]
    return writeSegments(boxes, node_name)


def get_roles(node):
    from LungFusionLib.scene.shapes import readStructures

    return [(each.role, each.role_source) for each in readStructures(node, "The structures")]


def select_item(table, row, column, text):
    box = table.table.cellWidget(row, column)
    text = text if "(" in text else f"{text} (user)"
    box.setCurrentText(text)
    assert box.currentText == text
    box.activated.emit(box.currentIndex)


def get_cell_texts(table, column):
    return [table.table.cellWidget(row, column).currentText for row in range(table.table.rowCount)]


def run_dose_task(panel):
    nodes.apply_task(panel, "dose")
    wait_for_job(panel)
    return panel.statusLabel.text


def get_legend_title(node):
    return slicer.vtkSlicerColorLogic.GetColorLegendDisplayNode(node).GetTitleText()


def write_beams(directory, database, beam_doses):
    files = [
        write_plan_dose(directory / f"{n}.dcm", gy, "BEAM", beams=[n], SeriesInstanceUID=SERIES_UID)
        for n, gy in enumerate(beam_doses, 1)
    ]
    database.insert(*files, write_plan(directory / "plans" / "rp.dcm", [3], beams=(1, 2, 3)))
    return files


def test_a_result_node_is_not_converted_again(logic, source_directory):
    dose = nodes.add_volume(make_dose(30), "dose")
    total = logic.dose(dose, add_boxes("Heart"), quantity="EQD2", fractions=3, show=False).volume
    assert total.GetAttribute("DicomRtImport.DoseVolume") == "1"
    assert get_legend_title(total) == "Gy EQD2"
    (total,) = reload_without_files(source_directory, total)
    metadata = read_volume(total).provenance.dose
    assert (metadata.unit, metadata.fraction_count) == ("Gy", 3)
    assert metadata.alpha_beta_gy["Heart"] == 3
    assert compute_mean([total], quantity="EQD2") == pytest.approx(30 * 13 / 5)


@pytest.mark.parametrize("suffix", [".nrrd", ".mha"])
def test_a_file_header_gives_its_dose_and_verdict(source_directory, suffix):
    image = lungreg.Dose.from_image(make_dose(7800), unit="cGy", quantity="EQD2")
    quality = Quality.from_findings([create_warning("folds", "It folds.")])
    file = source_directory / f"dose{suffix}"
    sitk.WriteImage(attach_provenance(image, replace(image.provenance, quality=quality)), file)
    (node,) = reload_without_files(source_directory, add_data(file))
    assert compute_mean([node], quantity="EQD2") == pytest.approx(78)
    assert read_volume(node).provenance.quality == quality


def test_an_old_output_directory_gives_its_quantity(source_directory):
    sitk.WriteImage(make_dose(178), file := source_directory / "total_dose.nrrd")
    record = {
        "versions": {"lungreg": "0.1.0"},
        "settings": {"quantity": "BED"},
        "files": {file.name: {"sha256": compute_sha256(file)}},
    }
    (source_directory / "run.json").write_text(json.dumps(record))
    (node,) = reload_without_files(source_directory, add_data(file))
    assert compute_mean([node], quantity="BED") == pytest.approx(178)


def test_an_rtdose_keeps_its_scaling_and_the_plan_beside_it(source_directory):
    write_plan(source_directory / "rp.dcm", [3])
    node = add_data(write_plan_dose(source_directory / "rd.dcm", 30))
    (node,) = reload_without_files(source_directory, node)
    assert slicer.util.arrayFromVolume(node).max() == 30_000
    assert compute_mean([node]) == pytest.approx(30)
    assert compute_mean([node], quantity="EQD2") == pytest.approx(78)
    slicer.util.arrayFromVolume(node)[0] = 0
    with pytest.raises(lungreg.InputError, match="load it from DICOM again"):
        read_volume(node)


@pytest.mark.parametrize("direction", ["plain", "oblique", "left-handed"])
def test_an_rtdose_keeps_its_files_geometry(source_directory, direction):
    stored = make_random_image(direction, low=0, high=60_000)
    node = add_data(write_dose(source_directory / "rd.dcm", stored))
    (node,) = reload_without_files(source_directory, node)
    actual = read_volume(node).to_axis_aligned(Volume.from_image(stored).grid).to_image()
    assert_images_equal(actual, make_image_like(stored, get_array(stored) / 1000), 1e-3)


@pytest.mark.parametrize("beam_doses", [(5, 10, 15), (10, 10, 10)])
def test_slicer_rts_beams_are_one_course(source_directory, database, beam_doses):
    beams = list(map(load_with_slicer_rt, write_beams(source_directory, database, beam_doses)))
    beams = reload_without_files(source_directory, *beams)
    assert [read_volume(node).provenance.dose.beams for node in beams] == [("1",), ("2",), ("3",)]
    assert compute_mean(beams, quantity="EQD2") == pytest.approx(78)


def test_facts_are_captured_when_control_returns_to_the_event_loop(source_directory, database):
    slicer.app.processEvents()
    beams = list(map(load_with_slicer_rt, write_beams(source_directory, database, (5, 10, 15))))
    slicer.app.processEvents()
    shutil.rmtree(source_directory)
    assert compute_mean(beams, quantity="EQD2") == pytest.approx(78)


def test_a_relative_dose_stays_refused_without_its_file(source_directory):
    node = add_data(write_plan_dose(source_directory / "rd.dcm", 0.09, DoseUnits="RELATIVE"))
    (node,) = reload_without_files(source_directory, node)
    with pytest.raises(lungreg.InputError, match=r"(?i)relative") as refusal:
        read_volume(node)
    assert str(source_directory) not in str(refusal.value)


def test_a_propagated_eqd2_stays_an_eqd2(logic):
    ct = lungreg.Thorax(spacing_mm=6).ct(0)
    dose = nodes.add_volume(make_image_like(ct, np.full(get_array(ct).shape, 5000, np.float32)), "dose")
    logic.setDoseFacts(dose, unit="cGy", quantity="EQD2")
    images = [nodes.add_volume(ct, name) for name in ("fixed", "moving")]
    propagated = logic.register(*images, dose=[dose], method="rigid", show=False).nodes["dose"]
    assert get_legend_title(propagated) == "Gy EQD2"
    assert compute_mean([propagated], quantity="EQD2") == pytest.approx(50)


def test_beams_without_their_files_are_refused_until_their_scope_is_set(panel, tmp_path):
    beams = list(map(load_with_slicer_rt, write_beams(tmp_path, Database(), (5, 10, 15))))
    panel.choices.store(courses=beams, dosedStructures=add_boxes("Heart"), quantity="EQD2")
    assert "set its scope under Dose properties" in run_dose_task(panel)
    for row in range(3):
        select_item(panel.doseTable, row, 3, "beam")
    assert panel.dose.coursesLabel.text == "1 + 2 + 3: ? fractions"
    assert "RTPLAN, under What to compute" in run_dose_task(panel)
    panel.choices.store(plans=tmp_path / "plans")
    run_dose_task(panel)
    assert panel.imported.result["Heart"].mean_gy == pytest.approx(78)


def test_edited_voxels_lose_their_unit_but_not_their_quantity(logic, tmp_path):
    image = lungreg.Dose.from_image(make_dose(60), unit="Gy", quantity="EQD2", fraction_count=30)
    sitk.WriteImage(image, tmp_path / "dose.nrrd")
    node = add_data(tmp_path / "dose.nrrd")
    slicer.util.arrayFromVolume(node)[:] *= 100
    with pytest.raises(lungreg.InputError, match="too much for Gy"):
        compute_mean([node])
    logic.setDoseFacts(node, unit="cGy")
    assert compute_mean([node], quantity="EQD2") == pytest.approx(60)
    slicer.util.arrayFromVolume(node)[:] /= 100
    assert compute_mean([node], quantity="EQD2") == pytest.approx(60)


def test_a_reused_node_loses_its_facts(logic, tmp_path):
    from LungFusionLib.scene.outputs import writeVolume

    node = add_data(write_plan_dose(tmp_path / "rd.dcm", 30))
    logic.setDoseFacts(node, quantity="BED")
    writeVolume(Volume.from_image(make_dose(30_000)), "", node)
    actual = read_volume(node)
    assert (actual.provenance, actual.array.max()) == (Provenance(), 30_000)
    assert node.GetAttribute("DicomRtImport.DoseVolume") is None


@pytest.mark.parametrize(("unit", "expected"), [("Gy EQD2", "EQD2"), ("Gy BED", "BED"), ("Gy", "physical")])
def test_an_earlier_scenes_total_gets_its_quantity(panel, source_directory, unit, expected):
    from LungFusionLib.runs import Run
    from LungFusionLib.scene.outputs import writeTable
    from LungFusionLib.scene.provenance import storeQuality
    from LungFusionLib.scene.views import addLegend

    total, untagged = (nodes.add_volume(make_dose(178), name) for name in ("renamed", "plain"))
    storeQuality(total, Quality.from_findings([]))
    addLegend(total, "Gy")
    run = Run(writeTable(Table.from_measures([(Field("mean", "Heart: Mean", unit), 178)]), "summary"))
    run.setText("Kind", "accuracy")
    run["total_dose"] = total
    panel.choices.store(task="dose", courses=[untagged], courseUnit="cGy", quantity="physical")
    total, untagged = reload_without_files(source_directory, total, untagged)
    assert read_volume(total).provenance.dose.quantity == expected
    assert get_legend_title(total) == unit
    assert compute_mean([total], quantity=expected) == pytest.approx(178)
    assert panel.choices["quantity"] == "physical"
    assert compute_mean([untagged]) == pytest.approx(1.78)


def test_an_earlier_scenes_total_without_its_table_is_not_converted(source_directory):
    from LungFusionLib.scene.provenance import storeQuality
    from LungFusionLib.scene.views import addLegend

    total = nodes.add_volume(make_dose(78), "total")
    storeQuality(total, Quality.from_findings([]))
    addLegend(total, "Gy")
    (total,) = reload_without_files(source_directory, total)
    with pytest.raises(lungreg.InputError, match="biological dose"):
        compute_mean([total], quantity="EQD2", fractions=3)


def test_an_output_node_stores_its_findings_and_the_runs():
    from LungFusionLib.scene.provenance import readQuality
    from LungFusionLib.scene.results import ResultImporter

    untagged = Volume.from_image(make_dose(1))
    output_quality = Quality.from_findings([create_failure("of_output", "Output.")])
    run_quality = Quality.from_findings([create_warning("of_run", "Run.")])
    outputs = {"ventilation": replace(untagged, provenance=Provenance(quality=output_quality)), "average": untagged}
    output_nodes = ResultImporter(SimpleNamespace(quality=run_quality, outputs=outputs), "4D").writeOutputs({})
    assert [readQuality(node).codes for node in output_nodes.values()] == [("of_output", "of_run"), ("of_run",)]


def test_an_rtstructs_types_survive_saving_and_a_reverted_choice(panel, source_directory, database):
    types = {"Boost": "GTV", "Ring": "CONTROL", "Heart": ""}
    database.insert(file := write_typed_structures(source_directory / "rs.dcm", types))
    node = insert_series(add_boxes("Ring", "renamed", "Heart"), file)
    for index, number in enumerate("213"):
        node.GetSegmentation().GetNthSegment(index).SetTag("DicomRtImport.RoiNumber", number)
    (node,) = reload_without_files(source_directory, node)
    expected = [("derived", "file"), ("GTV", "file"), ("organ", "name")]
    assert get_roles(node) == expected
    panel.choices.store(task="track", structures=node)
    for role in ("PTV", "CTV"):
        select_item(panel.roleTable, 1, 1, role)
        assert get_roles(node)[1] == (role, "user")
    select_item(panel.roleTable, 1, 1, "GTV (file)")
    assert get_roles(node) == expected


def test_each_structure_set_of_a_series_gets_its_files_types(tmp_path, database):
    segmentations = []
    for name, term in (("Boost", "GTV"), ("Shell", "CONTROL")):
        file = tmp_path / f"{name}.dcm"
        database.insert(write_typed_structures(file, {name: term}, SeriesInstanceUID=SERIES_UID))
        segmentations.append(insert_series(add_boxes(name), file))
        segmentations[-1].GetSegmentation().GetNthSegment(0).SetTag("DicomRtImport.RoiNumber", "1")
    assert list(map(get_roles, segmentations)) == [[("GTV", "file")], [("derived", "file")]]


def test_a_segmentation_file_gives_its_roles_and_verdict(source_directory):
    from LungFusionLib.scene.provenance import readQuality

    quality = Quality.from_findings([create_warning("folds", "It folds.")])
    box = replace(make_box("Boost").with_role("GTV"), provenance=Provenance(quality=quality))
    lungreg.write_structures([box], file := source_directory / "contours.seg.nrrd")
    node = slicer.modules.segmentations.logic().LoadSegmentationFromFile(str(file))
    (node,) = reload_without_files(source_directory, node)
    assert (get_roles(node), readQuality(node)) == ([("GTV", "user")], quality)


def test_a_sequence_of_doses_keeps_its_facts(scene, source_directory):
    from LungFusionLib.scene.inputs import readVolume
    from LungFusionLib.scene.sequences import Series

    sequence = scene.AddNewNodeByClass("vtkMRMLSequenceNode", "doses")
    for index, gray in enumerate((20, 30)):
        file = write_plan_dose(source_directory / f"{index}.dcm", gray)
        sequence.SetDataNodeAtValue(add_data(file), str(index))
    (sequence,) = reload_without_files(source_directory, sequence)
    doses = Series(sequence, "The doses").read(readVolume)
    assert [dose.array.max() for dose in doses] == pytest.approx([20, 30])


def test_a_segs_codes_choose_the_lobes(open_panel, source_directory, database):
    coded_type = make_code("SCT", "72481006", "Middle lobe of right lung")
    segments = [make_dataset(SegmentLabel="LUL", SegmentedPropertyTypeCodeSequence=[coded_type])]
    database.insert(file := write_test_dicom(source_directory / "seg.dcm", "SEG", SegmentSequence=segments))
    node = insert_series(add_boxes("LUL", "RLL"), file)
    segment = node.GetSegmentation().GetNthSegment(0)
    segment.RemoveTag("TerminologyEntry")
    (node,) = reload_without_files(source_directory, node)
    panel = open_panel("LungFusion")
    panel.choices.store(lobes=node)
    assert panel.choices.widgets["RML"].currentText == "Automatic: LUL"
    assert panel.choices.widgets["LUL"].currentText == "Automatic: none"


@pytest.mark.parametrize(
    ("task", "key"), [("register", "carriedNode"), ("track", "structures"), ("dose", "dosedStructures")]
)
def test_a_role_belongs_to_one_segmentation(panel, source_directory, task, key):
    first, second = (add_boxes("Boost", "PTV", node_name=name) for name in ("first", "second"))
    panel.choices.store(task=task, **{key: first})
    assert panel.roleTable.table.parent().collapsed
    select_item(panel.roleTable, 0, 1, "GTV")
    first, second = reload_without_files(source_directory, first, second)
    assert get_cell_texts(panel.roleTable, 1) == ["GTV (user)", "PTV (name)"]
    assert get_roles(first) == [("GTV", "user"), ("PTV", "name")]
    panel.choices.store(**{key: second})
    assert get_cell_texts(panel.roleTable, 1) == ["organ (default)", "PTV (name)"]


def test_a_label_maps_role_can_be_set(panel):
    node = nodes.add_volume(sitk.Cast(make_dose(2), sitk.sitkUInt8), "labels", labels=True)
    panel.choices.store(task="dose", dosedStructures=node)
    select_item(panel.roleTable, 0, 1, "CTV")
    assert get_roles(node) == [("CTV", "user")]


def test_the_panel_shows_facts_and_its_advice_can_be_followed(panel, tmp_path):
    write_plan(tmp_path / "rp.dcm", [3])
    planned = add_data(write_plan_dose(tmp_path / "SBRT.dcm", 30))
    earlier = nodes.add_volume(make_dose(np.float32(2000)), "Earlier course")
    contours = add_boxes("Heart", "Boost")
    panel.choices.store(task="dose", courses=[planned, earlier], dosedStructures=contours)
    assert panel.choices["quantity"] == ""
    assert panel.dose.coursesLabel.text == "SBRT: 3 fractions (RTPLAN)\nEarlier course: ? fractions"
    assert "Unit, under Dose properties" in run_dose_task(panel)
    select_item(panel.doseTable, 1, 1, "cGy")
    select_item(panel.doseTable, 1, 2, "EQD2")
    assert panel.dose.coursesLabel.text.endswith("Earlier course: already EQD2")
    assert "Quantity, under What to compute" in run_dose_task(panel)
    select_item(panel.roleTable, 1, 1, "GTV")
    panel.choices.store(quantity="EQD2")
    run_dose_task(panel)
    assert panel.imported.result["Heart"].mean_gy == pytest.approx(78 + 20)
    assert panel.imported.result["Boost"].mean_gy == pytest.approx(50 + 20)
    assert "RTPLAN" in panel.dose.factsLabel.text
    for table in (panel.doseTable, panel.roleTable):
        table.table.parent().collapsed = False
    slicer.app.processEvents()
    save_screenshot(panel, "dose_facts")
    panel.controls.area.setMinimumHeight(panel.controls.content.sizeHint().height())
    save_screenshot(panel, "dose_facts_expanded")


def test_an_eqd2_that_slicer_saves_by_itself_is_not_converted_unasked(logic, tmp_path):
    total = logic.dose(
        nodes.add_volume(make_dose(30), "course"), add_boxes("Heart"), quantity="EQD2", fractions=3
    ).volume
    storage = total.CreateDefaultStorageNode()
    storage.SetFileName(path := str(tmp_path / f"{total.GetName()}.nrrd"))
    assert storage.WriteData(total)
    loaded = slicer.modules.volumes.logic().AddArchetypeVolume(path, "loaded")
    with pytest.raises(lungreg.InputError, match="dose_quantity"):
        compute_mean([loaded], quantity="EQD2", fractions=3)
    assert compute_mean([loaded], quantity="EQD2", dose_quantity="EQD2") == pytest.approx(78)
