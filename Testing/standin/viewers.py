"""Slicer's own layout and slice logics, without their windows."""

import types

import slicer
from PIL import Image
from PyQt5 import QtWidgets
from vtk.util.numpy_support import vtk_to_numpy

from .pythonqt import make_strict

SIZE = 300


class TableView(make_strict(QtWidgets.QTableView)):
    def mrmlTableNode(self):
        return slicer.mrmlScene.GetSingletonNode("TableView1", "vtkMRMLTableViewNode").GetTableNode()


class LayoutManager:
    """Like the real one, it gives each slice node of a layout a logic, but not during a batch process."""

    tableViewCount = plotViewCount = 1

    def __init__(self, scene, application_logic):
        self._scene, self._application = scene, application_logic
        self._logic = slicer.vtkMRMLLayoutLogic()
        self._logic.SetMRMLScene(scene)
        self._logic.GetLayoutNode().AddObserver("ModifiedEvent", self._make_views, -1.0)
        scene.AddObserver(scene.EndBatchProcessEvent, self._make_views)
        self._table_view = TableView()
        self._make_views()

    def tableWidget(self, index):
        return types.SimpleNamespace(tableView=lambda: self._table_view)

    def plotWidget(self, index):
        return types.SimpleNamespace(width=2 * SIZE)

    def _make_views(self, *_):
        if self._scene.IsBatchProcessing():
            return
        for node in slicer.util.getNodesByClass("vtkMRMLSliceNode"):
            if self._application.GetSliceLogic(node) is None:
                logic = slicer.vtkMRMLSliceLogic()
                logic.SetMRMLApplicationLogic(self._application)
                logic.SetMRMLScene(self._scene)
                logic.SetSliceNode(node)
                self._application.GetSliceLogics().AddItem(logic)
            self._application.GetSliceLogic(node).ResizeSliceNode(SIZE, SIZE)

    def layoutLogic(self):
        return self._logic

    @property
    def layout(self):
        return self._logic.GetLayoutNode().GetViewArrangement()

    def threeDWidget(self, index):
        return types.SimpleNamespace(width=SIZE, height=SIZE)

    def sliceWidget(self, name):
        logic = self._application.GetSliceLogicByLayoutName(name)
        return types.SimpleNamespace(sliceLogic=lambda: logic)


def capture_view(name):
    """A slice view's layers, as Slicer blends them."""
    logic = slicer.app.layoutManager().sliceWidget(name).sliceLogic()
    blend = logic.GetImageDataConnection().GetProducer()
    blend.Update()
    image = blend.GetOutputDataObject(0)
    pixels = vtk_to_numpy(image.GetPointData().GetScalars())
    return Image.fromarray(pixels.reshape(*image.GetDimensions()[1::-1], -1)[::-1, :, :3].copy())
