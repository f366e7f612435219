"""Markups and segmentations in every format that Slicer's own libraries write."""

import numpy as np
import pytest
import SimpleITK as sitk
import slicer

from lungreg import InputError, read_landmarks, read_structures
from lungreg.core.structures.structure import Structure, resample_mask
from lungreg.core.volume import Volume
from lungreg.io.segmentations import write_seg_nrrd

from .nodes import add_segmentation, add_volume, save_node

POINTS = np.array([[10.5, 20.25, 30], [-40, -15.5, -60.75], [70, 5, 12], [1, 2, 3]])
NAMES = ["left upper", "Tumeur é"]


def make_labels():
    array = np.zeros((16, 18, 24), np.uint8)
    array[2:9, 2:10, 2:11], array[7:14, 6:16, 13:22] = 1, 2
    image = sitk.GetImageFromArray(array)
    image.SetSpacing((2, 3, 4))
    image.SetOrigin((10, 20, 30))
    image.SetDirection((0.8, 0.6, 0, 0.6, -0.8, 0, 0, 0, -1))
    return Volume.from_image(image)


def assert_voxels(structures, masks):
    for structure, mask in zip(structures, masks, strict=True):
        assert np.array_equal(resample_mask(structure.mask, make_labels().grid), mask)


@pytest.mark.parametrize("frame", [0, 1], ids=["RAS", "LPS"])
@pytest.mark.parametrize("suffix", [".mrk.json", ".json", ".fcsv", ".csv", ".tsv"])
@pytest.mark.parametrize("kind", ["Fiducial", "Curve"])
def test_markups(scene, tmp_path, kind, suffix, frame):
    node = scene.AddNewNodeByClass(f"vtkMRMLMarkups{kind}Node")
    slicer.util.updateMarkupsControlPointsFromArray(node, POINTS * (-1, -1, 1))
    for index, label in enumerate(["apex, left", "# 2", "é", "7"]):
        node.SetNthControlPointLabel(index, label)
    node.SetNthControlPointDescription(0, "not RAS; voxel 1, 2, 3")
    path = tmp_path / f"points{suffix}"

    def write():
        if suffix in (".csv", ".tsv"):
            table = scene.AddNewNodeByClass("vtkMRMLTableNode")
            slicer.modules.markups.logic().ExportControlPointsToTable(node, table, frame)
            return save_node(table, path)
        storage = node.CreateDefaultStorageNode()
        if suffix == ".fcsv":
            storage = slicer.vtkMRMLMarkupsFiducialStorageNode()
        storage.SetCoordinateSystem(frame)
        storage.SetFileName(str(path))
        assert storage.WriteData(node)
        return path

    np.testing.assert_allclose(read_landmarks(write()), POINTS)
    node.UnsetNthControlPointPosition(2)
    with pytest.raises(InputError, match="not been placed"):
        read_landmarks(write())


@pytest.mark.parametrize("suffix", [".seg.nrrd", ".seg.nhdr", ".nrrd", ".nhdr"])
def test_segmentations_with_an_overlap_and_an_empty_segment(scene, tmp_path, suffix):
    truth = make_labels()
    node, across = add_segmentation(truth.to_image(), "s", NAMES), np.zeros_like(truth.array)
    across[4:10, 4:10, 5:18] = 1
    segment = node.GetSegmentation().AddEmptySegment("", "across")
    reference = add_volume(truth.to_image(), "reference")
    slicer.util.updateSegmentBinaryLabelmapFromArray(across, node, segment, reference)
    node.GetSegmentation().AddEmptySegment("", "empty")
    structures = read_structures(save_node(node, tmp_path / f"s{suffix}"))
    assert [structure.name for structure in structures] == [*NAMES, "across", "empty"]
    assert_voxels(structures, [truth.array == 1, truth.array == 2, across, 0 * across])


@pytest.mark.parametrize("suffix", ["nrrd", "nii", "nii.gz"])
def test_an_exported_label_map_takes_names_from_its_colour_table(scene, tmp_path, suffix):
    truth = make_labels()
    node = add_segmentation(truth.to_image(), "s", NAMES)
    node.GetSegmentation().GetNthSegment(0).SetColor(1, 0.2, 0)
    logic = slicer.modules.segmentations.logic()
    assert logic.ExportSegmentsBinaryLabelmapRepresentationToFiles(str(tmp_path), node, None, suffix)
    structures = read_structures(tmp_path / f"s.{suffix}")
    assert [structure.name for structure in structures] == NAMES
    assert structures[0].colour == pytest.approx((1, 0.2, 0), abs=0.01)
    assert_voxels(structures, [truth.array == 1, truth.array == 2])


def compute_centroid(mask):
    return mask.grid.get_points(mask.array).mean(axis=0)


@pytest.mark.parametrize("form", ["vtm", "STL in LPS", "STL in RAS", "OBJ in LPS", "OBJ in RAS"])
def test_segments_as_surfaces(scene, tmp_path, form):
    truth = make_labels()
    node = add_segmentation(truth.to_image(), "s", NAMES)
    node.CreateClosedSurfaceRepresentation()
    if form == "vtm":
        node.GetSegmentation().SetSourceRepresentationName("Closed surface")
        storage = node.CreateDefaultStorageNode()
        scene.AddNode(storage)
        node.SetAndObserveStorageNodeID(storage.GetID())
        storage.SetFileName(str(tmp_path / "s.seg.vtm"))
        assert storage.WriteData(node)
    else:
        assert slicer.modules.segmentations.logic().ExportSegmentsClosedSurfaceRepresentationToFiles(
            str(tmp_path), node, None, form[:3], form.endswith("LPS")
        )
    structures = {s.name.removeprefix("s_"): s for s in read_structures(tmp_path)}
    parts = {"s": (1, 2)} if "OBJ" in form else {NAMES[0]: 1, NAMES[1]: 2}
    assert set(structures) == set(parts)
    for name, values in parts.items():
        expected = Structure.from_mask(name, truth.with_values(np.isin(truth.array, values)))
        np.testing.assert_allclose(compute_centroid(structures[name].mask), compute_centroid(expected.mask), atol=0.5)
        assert structures[name].volume_ml == pytest.approx(expected.volume_ml, rel=0.1)


def test_our_layers_are_a_list_that_slicer_reads(scene, tmp_path):
    truth, path = make_labels(), tmp_path / "ours.seg.nrrd"
    masks = [truth.array > 0, truth.array == 1, truth.array == 1]  # three layers are no colours
    write_seg_nrrd([Structure.from_mask("abc"[i], truth.with_values(masks[i])) for i in range(3)], path)
    assert b"\nkinds: list domain domain domain\n" in path.read_bytes()
    assert_voxels(read_structures(path), masks)
    node = slicer.modules.segmentations.logic().LoadSegmentationFromFile(str(path))
    reference = add_volume(truth.to_image(), "reference")
    for segment, mask in zip(node.GetSegmentation().GetSegmentIDs(), masks, strict=True):
        voxels = slicer.util.arrayFromSegmentBinaryLabelmap(node, segment, reference)
        assert np.array_equal(voxels > 0, mask)
