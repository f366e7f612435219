"""Nodes know where they came from: their DICOM files, or a result with its verdict."""

from types import SimpleNamespace

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
import slicer

import lungreg
from dicom_samples import FRAME_UID, make_random_image, write_dose, write_slices
from extension import nodes
from support import get_array
from unit.core.test_consistency import OTHER_PATIENT_TAGS, make_uniform_dose, write_beam_dose, write_cube_rtstruct


@pytest.fixture
def logic(application, scene):
    return application.load_module("PFOFRegistration").PFOFRegistrationLogic()


@pytest.fixture(scope="module")
def chest():
    return lungreg.Thorax(spacing_mm=6)


def test_a_failed_registration_stays_failed_when_evaluated(logic, chest):
    fixed_points = chest.landmarks(count=20) * 0.8
    moving_points = chest.move(fixed_points, 1)
    images = [nodes.add_volume(chest.ct(phase), f"CT {phase}") for phase in (0, 1)]
    fixed, true, wrong = (nodes.add_points(p, "points") for p in (fixed_points, moving_points, moving_points + 7))
    imported = logic.register(*images, fixedLandmarks=fixed, movingLandmarks=wrong)
    assert imported.quality.failed
    measured = logic.evaluate(imported.transform, *images, fixedLandmarks=fixed, movingLandmarks=true)
    assert measured.result.landmarks.errors.mean() < measured.result.tolerance_mm
    assert measured.quality.failed


def test_two_patients_scans_are_refused_without_allow_mismatch(logic, scene, chest, tmp_path):
    images = []
    for phase, tags in enumerate(({}, OTHER_PATIENT_TAGS)):
        storage = scene.AddNewNodeByClass("vtkMRMLVolumeArchetypeStorageNode")
        for file in write_slices(tmp_path / str(phase), chest.ct(phase), **tags):
            storage.AddFileName(str(file))
        images.append(nodes.add_volume(chest.ct(phase), f"CT {phase}"))
        images[-1].SetAndObserveStorageNodeID(storage.GetID())
    with pytest.raises(lungreg.InputError, match="different patient IDs"):
        logic.register(*images)
    assert logic.register(*images, allowMismatch=True).quality.verdict == "check"


@pytest.fixture
def database(monkeypatch):
    """The DICOM module's: files by their instance UID."""
    files = {}
    stub = SimpleNamespace(fileForInstance=lambda uid: files.get(uid, ""), filesForSeries=lambda _uid: ())
    monkeypatch.setattr(slicer, "dicomDatabase", stub, raising=False)
    return files


def import_files(database, files):
    uids = {pydicom.dcmread(file).SOPInstanceUID: str(file) for file in files}
    database.update(uids)
    return " ".join(uids)


def add_to_hierarchy(node, instances, patient="P0042", frame=""):
    """In the hierarchy, as the DICOM module leaves a node, or without a frame as SlicerRT does."""
    hierarchy = slicer.mrmlScene.GetSubjectHierarchyNode()
    person = hierarchy.CreateSubjectItem(hierarchy.GetSceneItemID(), "Someone")
    hierarchy.SetItemAttribute(person, "DICOM.PatientID", patient)
    item = hierarchy.CreateItem(hierarchy.CreateStudyItem(person, "Study"), node)
    hierarchy.SetItemUID(item, "DICOMInstanceUID", instances)
    hierarchy.SetItemAttribute(item, "DICOM.FrameOfReferenceUID", frame)
    return node


@pytest.fixture
def four_d(scene, chest, database, tmp_path):
    """A sequence as the DICOM module makes it of two phases in one series, and its proxy."""
    sequence, browser = (scene.AddNewNodeByClass(f"vtkMRMLSequence{kind}Node") for kind in ("", "Browser"))
    for phase in (0, 1):
        tags = {"NominalPercentageOfRespiratoryPhase": 50 * phase, "SeriesInstanceUID": "2.25.10"}
        files = write_slices(tmp_path / "4dct", chest.ct(phase), **tags)
        frame = nodes.add_volume(chest.ct(phase), "frame")
        frame.SetAttribute("DICOM.instanceUIDs", import_files(database, files))
        sequence.SetDataNodeAtValue(frame, str(phase))
        scene.RemoveNode(frame)
    browser.SetAndObserveMasterSequenceNodeID(sequence.GetID())
    slicer.modules.sequences.logic().UpdateProxyNodesFromSequences(browser)
    return sequence, add_to_hierarchy(browser.GetProxyNode(sequence), " ".join(database), frame=FRAME_UID)


@pytest.mark.parametrize("has_files", [True, False])
def test_a_sequence_refuses_another_patients_contours_and_dose(logic, four_d, chest, database, tmp_path, has_files):
    contours = nodes.add_segmentation(chest.organs(0) == 5, "contours")
    file = write_cube_rtstruct(tmp_path / "rs.dcm", chest, "2.25.77", frame="2.25.99", **OTHER_PATIENT_TAGS)
    add_to_hierarchy(contours, import_files(database, [file]), "P0007")
    dose = nodes.add_volume(make_uniform_dose(chest, 30), "dose")
    add_to_hierarchy(
        dose,
        import_files(database, [write_beam_dose(tmp_path / "rd.dcm", chest, 30, 1, **OTHER_PATIENT_TAGS)]),
        "P0007",
    )
    if not has_files:
        database.clear()
    for other_patients_input in ({"structures": contours}, {"doses": [dose]}):
        with pytest.raises(lungreg.InputError, match="different patient IDs"):
            logic.track(four_d[0], **other_patients_input)


def test_a_sequence_takes_beams_and_goes_back_to_dicom(logic, four_d, chest, database, tmp_path):
    sequence, proxy = four_d
    beams = [nodes.add_volume(make_uniform_dose(chest, 30), "beam") for _ in range(2)]
    for number, node in enumerate(beams, 1):
        add_to_hierarchy(node, import_files(database, [write_beam_dose(tmp_path / f"{number}.dcm", chest, 30, number)]))
    imported = logic.track(sequence, doses=beams, dicom=True, folder=tmp_path / "out", show=False)
    assert np.nanmedian(slicer.util.arrayFromVolume(imported.dose)) == pytest.approx(60, rel=0.01)
    _, moved = pydicom.dcmread(tmp_path / "out" / "registration_01.dcm").DeformableRegistrationSequence
    assert {image.ReferencedSOPInstanceUID for image in moved.ReferencedImageSequence} == set(
        sequence.GetNthDataNode(1).GetAttribute("DICOM.instanceUIDs").split()
    )
    hierarchy = slicer.mrmlScene.GetSubjectHierarchyNode()
    items = map(hierarchy.GetItemByDataNode, (imported.table, proxy))
    assert len({hierarchy.GetItemAncestorAtLevel(item, "Study") for item in items}) == 1


@pytest.mark.parametrize("direction", ["plain", "oblique"])
def test_a_dose_that_was_loaded_unscaled_is_read_in_gray(scene, database, tmp_path, direction):
    from LungFusionLib.scene.inputs import readVolume
    from lungreg.dose.loading import load_doses

    def read(image):
        node = add_to_hierarchy(nodes.add_volume(image, "dose"), import_files(database, [file]))
        return load_doses([readVolume(node, "It")], None)[0].array

    stored = make_random_image(direction, low=0, high=60_000)
    file = write_dose(tmp_path / "rd.dcm", stored)
    gray = sitk.Cast(stored, sitk.sitkFloat32) * 0.001
    for image in (stored, gray):
        assert read(image).max() == pytest.approx(get_array(stored).max() / 1000)
    assert read(gray * 1.5).max() == pytest.approx(get_array(stored).max() * 0.0015)
    with pytest.raises(lungreg.InputError, match="load it from DICOM again"):
        read(stored[1:])
    file = write_dose(tmp_path / "relative.dcm", stored, DoseUnits="RELATIVE")
    with pytest.raises(lungreg.InputError, match=r"(?i)relative"):
        read(gray)


def test_inputs_drawn_on_a_sequence_get_their_phase_or_are_refused(logic, scene, four_d, chest):
    from LungFusionLib.scene.sequences import Series

    sequence, proxy = four_d
    contours = nodes.add_segmentation(chest.organs(1) == 5, "contours")
    contours.SetReferenceImageGeometryParameterFromVolumeNode(proxy)
    with pytest.raises(lungreg.InputError, match="give that phase as reference"):
        logic.track(sequence, points=nodes.add_points(chest.landmarks(count=20), "points"))
    result = logic.track(sequence, structures=contours, show=False).result
    assert (result.reference, result.reference_source) == (1, "images")
    series, drawn = Series(sequence, "It"), scene.AddNewNodeByClass("vtkMRMLSequenceNode")
    drawn.SetDataNodeAtValue(contours, "1")
    series.browser.AddProxyNode(contours, drawn, False)
    series.browser.SetSelectedItemNumber(1)
    assert series.getSynchronizedLabel(contours) == series.labels[1]
