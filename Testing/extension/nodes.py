"""Gets test data into the scene through files, so that Slicer's own readers are the referee."""

import tempfile
from pathlib import Path

import numpy as np
import SimpleITK as sitk
import slicer
import vtk

RAS = np.array([-1, -1, 1])


def add_volume(image, name, labels=False):
    with tempfile.TemporaryDirectory() as directory:
        sitk.WriteImage(image, f"{directory}/image.nrrd")
        node = slicer.modules.volumes.logic().AddArchetypeVolume(f"{directory}/image.nrrd", name, int(labels))
    node.SetName(name)
    slicer.mrmlScene.RemoveNode(node.GetStorageNode())
    return node


def add_segmentation(image, name, segment_names=()):
    labels = add_volume(image, "labels", labels=True)
    node = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLSegmentationNode", name)
    node.CreateDefaultDisplayNodes()
    slicer.modules.segmentations.logic().ImportLabelmapToSegmentationNode(labels, node)
    slicer.mrmlScene.RemoveNode(labels)
    for index, segment_name in enumerate(segment_names):
        node.GetSegmentation().GetNthSegment(index).SetName(segment_name)
    return node


def add_points(points, name):
    node = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLMarkupsFiducialNode", name)
    slicer.util.updateMarkupsControlPointsFromArray(node, points * RAS)
    return node


def add_transform(transform):
    """A node that resamples as the SimpleITK transform does."""
    with tempfile.TemporaryDirectory() as directory:
        sitk.WriteTransform(transform, f"{directory}/transform.h5")
        return slicer.modules.transforms.logic().AddTransform(f"{directory}/transform.h5", slicer.mrmlScene)


def save_node(node, path):
    storage = node.CreateDefaultStorageNode()
    storage.SetFileName(str(path))
    assert storage.WriteData(node) == 1
    return str(path)


def export_image(node):
    with tempfile.TemporaryDirectory() as directory:
        return sitk.ReadImage(save_node(node, Path(directory) / "image.nrrd"))


def to_moving(node, points):
    transform = node.GetTransformFromParent()
    return np.array([transform.TransformPoint(point) for point in points * RAS]) * RAS


def to_fixed(node, points):
    transform = vtk.vtkGeneralTransform()
    node.GetTransformToWorld(transform)
    return np.array([transform.TransformPoint(point) for point in points * RAS]) * RAS


def save_and_reload(directory):
    scene, path = slicer.mrmlScene, str(directory / "scene.mrb")
    assert scene.WriteToMRB(path)
    scene.Clear()
    assert scene.ReadFromMRB(path, True)


def get_cells(table):
    columns = range(table.GetNumberOfColumns())
    return [[table.GetCellText(row, column) for column in columns] for row in range(table.GetNumberOfRows())]


def get_layer(view, which="Foreground"):
    layers = slicer.app.layoutManager().sliceWidget(view).sliceLogic().GetSliceCompositeNode()
    return slicer.mrmlScene.GetNodeByID(getattr(layers, f"Get{which}VolumeID")() or "")


def get_visible_nodes(kind):
    candidates = slicer.util.getNodesByClass(f"vtkMRML{kind}Node")
    return {node for node in candidates if node.GetDisplayVisibility() and not node.GetHideFromEditors()}


def get_displayed_table():
    return slicer.mrmlScene.GetSingletonNode("TableView1", "vtkMRMLTableViewNode").GetTableNode()


def show_output(panel, title):
    panel.resultView.outputBox.setCurrentText(title)
    assert panel.resultView.outputBox.currentText == title
    panel.resultView.outputBox.activated.emit(panel.resultView.outputBox.currentIndex)


def apply_task(panel, task):
    box = panel.choices.widgets["task"]
    box.currentIndex = list(panel.taskTitles).index(task)
    panel.applyButton.click()
