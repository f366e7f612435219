"""Node states and failures that are known to cause wrong results in other extensions."""

import errno
from types import SimpleNamespace

import numpy as np
import pytest
import SimpleITK as sitk
import slicer

import lungreg
from dicom_samples import assert_images_equal, make_random_image, write_spect
from extension import nodes
from support import compute_mask_dice, get_array, transform_test_points


def load_with_storage_file(path, image):
    node = nodes.add_volume(image, "spect")
    node.AddDefaultStorageNode(str(path))
    return node


def test_a_spect_nodes_geometry_is_checked_against_its_dicom_file(scene, tmp_path):
    from LungFusionLib.scene.inputs import readVolume

    image, path = make_random_image("left-handed", low=0), tmp_path / "spect.dcm"
    write_spect(path, image)
    upside_down, stretched = sitk.Image(image), sitk.Image(image)
    upside_down.SetDirection(np.eye(3).ravel().tolist())
    stretched.SetSpacing((*image.GetSpacing()[:2], 1.0))
    for right in (image, image[:, :, ::-1], sitk.Median(upside_down)):
        assert readVolume(load_with_storage_file(path, right), "It").array.sum() == get_array(right).sum()
    for wrong in (upside_down, stretched):
        assert_images_equal(readVolume(node := load_with_storage_file(path, wrong), "It").to_image(), image)
        node.SetAndObserveTransformNodeID(scene.AddNewNodeByClass("vtkMRMLTransformNode").GetID())
        with pytest.raises(lungreg.InputError, match="mirrored or stretched"):
            readVolume(node, "It")
    write_spect(path, image, kind="TOMO")
    with pytest.raises(lungreg.InputError, match="projections"):
        readVolume(load_with_storage_file(path, image), "It")


def test_a_spect_from_the_dicom_module_is_checked_too(scene, tmp_path, monkeypatch):
    from LungFusionLib.scene.inputs import readVolume

    image = make_random_image(low=0)
    write_spect(tmp_path / "raw.dcm", image, kind="TOMO")
    node = nodes.add_volume(image, "spect")
    node.SetAttribute("DICOM.instanceUIDs", "2.25.7")  # and no storage node
    database = SimpleNamespace(fileForInstance={"2.25.7": str(tmp_path / "raw.dcm")}.get)
    monkeypatch.setattr(slicer, "dicomDatabase", database, raising=False)
    with pytest.raises(lungreg.InputError, match="projections"):
        readVolume(node, "It")


def test_hardening_our_transform_moves_points_as_the_inverse_does(scene, breath, registered):
    from LungFusionLib.scene.outputs import writeTransform

    points = nodes.add_points(breath.moving_points[:30], "points")
    points.SetAndObserveTransformNodeID(writeTransform(registered.mapping, "breath").GetID())
    points.HardenTransform()
    hardened = slicer.util.arrayFromMarkupsControlPoints(points) * nodes.RAS
    np.testing.assert_allclose(
        transform_test_points(registered.transform, hardened), breath.moving_points[:30], atol=0.1
    )


def test_segments_that_have_only_surfaces_are_converted_on_a_copy(scene, thorax):
    from LungFusionLib.scene.inputs import readSegments
    from lungreg.core.structures.structure import resample_mask

    lobe = thorax.organs(0) == 5
    node = nodes.add_segmentation(lobe, "surfaces")
    node.CreateClosedSurfaceRepresentation()
    node.GetSegmentation().SetSourceRepresentationName("Closed surface")
    node.GetSegmentation().RemoveRepresentation("Binary labelmap")
    (structure,) = readSegments(node, "It")
    assert compute_mask_dice(resample_mask(structure.mask, thorax.grid), get_array(lobe) > 0) > 0.97
    assert not node.GetSegmentation().ContainsRepresentation("Binary labelmap")


def test_a_full_temporary_directory_is_reported_and_left_empty(application, scene, breath, monkeypatch):
    def save(file, *_, **__):
        file.write(b"half an image")
        raise OSError(errno.ENOSPC, "No space left on device")

    volumes = nodes.add_volume(breath.fixed, "a"), nodes.add_volume(breath.moving, "b")
    count, logic = (scene.GetNumberOfNodes(), application.load_module("PFOFRegistration").PFOFRegistrationLogic())
    monkeypatch.setattr(np, "save", save)
    with pytest.raises(lungreg.LungregError, match=r"temporary directory.*No space left"):
        logic.register(*volumes)
    assert scene.GetNumberOfNodes() == count


def test_a_mapped_array_outlives_its_file(tmp_path, monkeypatch):
    from LungFusionLib.worker import exchange

    monkeypatch.setattr(exchange, "_MIN_MAPPED_BYTES", 0)
    array = exchange.Exchange(tmp_path).unpack(exchange.Exchange(tmp_path).pack(np.arange(6.0)))
    array += 1
    assert array.tolist() == [1, 2, 3, 4, 5, 6]
    assert not list(tmp_path.iterdir())


def test_a_file_without_orientation_is_refused_as_a_node_too(scene, breath, tmp_path):
    import slicer

    from LungFusionLib.scene.inputs import readVolume

    sitk.WriteImage(breath.fixed, file := tmp_path / "ct.nii")
    load = slicer.modules.volumes.logic().AddArchetypeVolume
    assert readVolume(load(str(file), "ct", 0), "The CT").grid.size == breath.fixed.GetSize()
    with file.open("r+b") as stream:
        stream.seek(252)  # qform_code and sform_code
        stream.write(bytes(4))
    with pytest.raises(lungreg.InputError, match="stores no orientation"):
        readVolume(load(str(file), "ct", 0), "The CT")
