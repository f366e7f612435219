"""Slicer's and CTK's widgets, with only members that the real ones have, over a real scene."""

import types

import vtk
from PyQt5 import QtCore, QtWidgets

from .pythonqt import make_strict

Widget = make_strict(QtWidgets.QWidget)


def make_property(name, default, callback_name=None):
    def write(self, value):
        assert isinstance(value, type(default) if not isinstance(default, tuple) else list | tuple)
        self.__dict__[f"_{name}"] = tuple(value) if isinstance(default, tuple) else value
        if callback_name:
            getattr(self, callback_name)()

    return property(lambda self: self.__dict__.get(f"_{name}", default), write)


def fill(outer, inner):
    layout = QtWidgets.QHBoxLayout(outer)
    layout.setContentsMargins(0, 0, 0, 0)
    layout.addWidget(inner)
    return inner


def observe(widget, scene, events, callback):
    tags = [scene.AddObserver(event, callback) for event in events]
    widget.destroyed.connect(lambda: [scene.RemoveObserver(tag) for tag in tags])


class qMRMLWidget(Widget):
    def setMRMLScene(self, scene):
        self._scene = scene


class qMRMLNodeComboBox(Widget):
    currentNodeChanged = QtCore.pyqtSignal(object)
    _signals = frozenset(["currentNodeChanged(vtkMRMLNode*)"])
    nodeTypes = make_property("nodeTypes", ())
    noneEnabled = make_property("noneEnabled", False)
    noneDisplay = make_property("noneDisplay", "None")
    addEnabled = make_property("addEnabled", True)
    removeEnabled = make_property("removeEnabled", True)
    selectNodeUponCreation = make_property("selectNodeUponCreation", True)
    showChildNodeTypes = make_property("showChildNodeTypes", True)

    def __init__(self):
        super().__init__()
        self._box = fill(self, QtWidgets.QComboBox())
        self._box.activated.connect(lambda index: self.setCurrentNode(self._entries[index]))
        self._box.setSizeAdjustPolicy(QtWidgets.QComboBox.AdjustToContents)  # long names widen it
        self._scene, self._current, self._entries, self._attributes = None, None, [], {}
        self._acceptance = {}  # by node that the attribute filter observes, as qMRMLSortFilterProxyModel does

    def addAttribute(self, node_type, name):
        if node_type in self.nodeTypes:
            self._attributes[node_type] = name
            if self._scene is not None:
                self._list_nodes()

    def setMRMLScene(self, scene):
        self._scene = scene
        observe(self, scene, [scene.NodeAddedEvent, scene.NodeRemovedEvent], self._on_node_event)
        observe(self, scene, [scene.EndBatchProcessEvent], self._list_nodes)
        observe(self, scene, [scene.EndImportEvent], self._reset_nodes)
        self._list_nodes()

    @vtk.calldata_type(vtk.VTK_OBJECT)
    def _on_node_event(self, _scene, _event, node):
        if any(map(node.IsA, self.nodeTypes)):
            self._list_nodes()

    def _reset_nodes(self, *_):
        """After a scene is loaded the real one empties itself, and says so."""
        self._current = None
        self.currentNodeChanged.emit(None)
        self._list_nodes()

    def _on_node_modified(self, node, _event):
        if self._acceptance[node] != (node.GetAttribute(self._attributes[node.GetClassName()]) is not None):
            self._list_nodes()

    def _is_accepted(self, node):
        needed = self._attributes.get(node.GetClassName())
        if needed:
            if node not in self._acceptance:
                observe(self, node, ["ModifiedEvent"], self._on_node_modified)
            self._acceptance[node] = node.GetAttribute(needed) is not None
        if needed and not self._acceptance[node]:
            return False
        if self.showChildNodeTypes:
            return any(map(node.IsA, self.nodeTypes))
        return node.GetClassName() in self.nodeTypes

    def _list_nodes(self, *_):
        node_types = self.nodeTypes
        candidates = (n for n in self._scene.GetNodes() if any(map(n.IsA, node_types)))
        nodes = [n for n in candidates if self._is_accepted(n) and not n.GetHideFromEditors()]
        row = self._box.currentIndex()
        self._entries = [None] * self.noneEnabled + nodes
        self._box.clear()
        self._box.addItems([node.GetName() if node else self.noneDisplay for node in self._entries])
        if self._current is None or self._current in nodes or not nodes:
            self.setCurrentNode(self._current)
        else:  # a QComboBox whose row is removed moves on to a neighbour
            self.setCurrentNode(self._entries[min(row, len(self._entries) - 1)])

    def currentNode(self):
        return self._current

    def setCurrentNode(self, node):
        index = self._entries.index(node) if node in self._entries else 0
        self._box.setCurrentIndex(index)
        node = self._entries[index] if self._entries else None
        if node is not self._current:
            self._current = node
            self.currentNodeChanged.emit(node)


class qMRMLCheckableNodeComboBox(qMRMLNodeComboBox):
    checkedNodesChanged = QtCore.pyqtSignal()
    _signals = frozenset(["checkedNodesChanged()"])
    _checked = frozenset()

    def checkedNodes(self):
        return tuple(node for node in self._entries if node in self._checked)

    def setCheckState(self, node, state):
        self._checked = self._checked | {node} if state else self._checked - {node}
        self.checkedNodesChanged.emit()


class qMRMLSegmentSelectorWidget(Widget):
    """With `multiSelection` only. Like the real one, it keeps IDs that another segmentation has too."""

    segmentSelectionChanged = QtCore.pyqtSignal(list)
    _signals = frozenset(["segmentSelectionChanged(QStringList)"])
    multiSelection = make_property("multiSelection", False)
    noneEnabled = make_property("noneEnabled", False)
    selectNodeUponCreation = make_property("selectNodeUponCreation", True)
    segmentationNodeSelectorVisible = make_property("segmentationNodeSelectorVisible", True)
    horizontalLayout = make_property("horizontalLayout", False)
    _node, _selected = None, ()

    def setMRMLScene(self, scene):
        assert self.multiSelection

    def setCurrentNode(self, node):
        self._node = node if node and node.IsA("vtkMRMLSegmentationNode") else None
        self.setSelectedSegmentIDs(self._selected)

    def selectedSegmentIDs(self):
        return self._selected

    def setSelectedSegmentIDs(self, segment_ids):
        if self._node is not None:
            valid = tuple(filter(self._node.GetSegmentation().GetSegment, segment_ids))
            if valid != self._selected:
                self._selected = valid
                self.segmentSelectionChanged.emit(list(valid))


class ctkPathLineEdit(Widget):
    currentPathChanged = QtCore.pyqtSignal(str)
    _signals = frozenset(["currentPathChanged(QString)"])
    Dirs = 1
    filters = make_property("filters", 0)
    currentPath = property(lambda self: self._edit.text(), lambda self, path: self._edit.setText(path))

    def __init__(self):
        super().__init__()
        self._edit = fill(self, QtWidgets.QLineEdit())
        self._edit.textChanged.connect(self.currentPathChanged)


class ctkSliderWidget(Widget):
    valueChanged = QtCore.pyqtSignal(float)
    _signals = frozenset(["valueChanged(double)"])
    minimum, maximum = make_property("minimum", 0.0, "_show"), make_property("maximum", 99.0, "_show")
    singleStep, value = make_property("singleStep", 1.0), make_property("value", 0.0, "_on_changed")

    def __init__(self):
        super().__init__()
        self._slider = fill(self, QtWidgets.QSlider(QtCore.Qt.Horizontal))

    def _show(self):
        self._slider.setValue(round(99 * (self.value - self.minimum) / (self.maximum - self.minimum)))

    def _on_changed(self):
        self._show()
        self.valueChanged.emit(self.value)


class ctkCollapsibleButton(make_strict(QtWidgets.QGroupBox)):
    text = make_property("text", "", "_update_title")
    collapsed = make_property("collapsed", False, "_update_title")

    def _update_title(self):
        self.setTitle(("> " if self.collapsed else "v ") + self.text)
        self.setMaximumHeight(22 if self.collapsed else 16_777_215)


def create_ctk_module():
    module = types.ModuleType("ctk")
    for widget in (ctkCollapsibleButton, ctkPathLineEdit, ctkSliderWidget):
        setattr(module, widget.__name__, widget)
    return module


SLICER_WIDGETS = (qMRMLWidget, qMRMLNodeComboBox, qMRMLCheckableNodeComboBox, qMRMLSegmentSelectorWidget)
