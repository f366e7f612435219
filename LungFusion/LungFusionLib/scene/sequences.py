"""Phases from a sequence node or from separate nodes, and result sequences that are synchronized with them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import slicer

from lungreg import InputError
from lungreg.core.grid import Array
from lungreg.core.phase import Phase, create_labels
from lungreg.tasks.outputs import PerPhase, PointsOutput, Segmentation

from ..jobs import handleEvents, iterWithEvents
from .geometry import flipLpsRas, markLinearGrid, readWorldVoxels, setMapping
from .inputs import readVolume
from .outputs import createNode, createVolumeNode, fillVolume, limitPointLabels, listNodes, undoOnError
from .provenance import INSTANCES, PROXY, storeQuality
from .shapes import fillSegmentation

_FIELD_STEPS_PER_MM = 512  # a displacement that is rounded by under 0.001 mm compresses to less than a third


class Series:
    """The items of a `selection`: a sequence node, a list of just one, or a list of other nodes.

    Error messages call it `title`.
    """

    def __init__(self, selection: Any, title: str) -> None:
        self.inputNodes = list(selection) if isinstance(selection, list | tuple) else [selection]
        if not self.inputNodes or not all(isinstance(node, slicer.vtkMRMLNode) for node in self.inputNodes):
            raise InputError(f"{title} must be a sequence or several nodes; choose them.")
        self.sequence: Any = next((node for node in self.inputNodes if node.IsA("vtkMRMLSequenceNode")), None)
        if self.sequence and len(self.inputNodes) > 1:
            raise InputError(f"{title} mix a sequence with other nodes; choose one or the other.")
        self.title, self.name, self.nodes = title, self.inputNodes[0].GetName(), self.inputNodes
        self.browser: Any = None
        if self.sequence:
            self.nodes = [self.sequence.GetNthDataNode(i) for i in range(self.sequence.GetNumberOfDataNodes())]
            self.browser = slicer.modules.sequences.logic().GetFirstBrowserNodeForSequenceNode(self.sequence)

    @property
    def names(self) -> list[str]:
        """Each item's name in the scene: its node's name, or its index value in a sequence."""
        if self.sequence is None:
            return [node.GetName() for node in self.nodes]
        index, unit = self.sequence.GetIndexName(), self.sequence.GetIndexUnit()
        values = map(self.sequence.GetNthIndexValue, range(len(self.nodes)))
        return [f"{index} {value} {unit}".strip() for value in values]

    @property
    def labels(self) -> list[str]:
        """Each item's label in the core, such as "40%" or "phase 3"."""
        if self.sequence is None:
            return create_labels(self.names)
        # A sequence that was built from loaded volumes has the percentages in its items' names.
        byName = create_labels([node.GetName() or "" for node in self.nodes])
        byIndex = create_labels(self.names)
        return byName if "%" in "".join(byName) and "%" not in "".join(byIndex) else byIndex

    @property
    def proxy(self) -> Any:
        """The node that shows the sequence's selected item; None without a browser."""
        return self.browser and self.browser.GetProxyNode(self.sequence)

    def _attachToProxy(self, item: Any) -> Any:
        """Return a shallow copy of `item`, which is outside the scene, with its proxy's transform and patient."""
        if not self.proxy:
            return item
        node = item.NewInstance()
        node.CopyContent(item, False)
        node.SetScene(slicer.mrmlScene)
        node.SetAndObserveTransformNodeID(self.proxy.GetTransformNodeID())
        node.SetNodeReferenceID(PROXY, self.proxy.GetID())
        return node

    def read(self, reader: Callable[[Any, str], Any]) -> list[Any]:
        """Return `reader(node, name)` of each item."""
        return [
            reader(self._attachToProxy(node), f"Item {index} of {self.title.lower()}")
            for index, node in enumerate(self.nodes)
        ]

    def readPhases(self) -> list[Phase]:
        """Return the volumes with their labels."""
        return list(map(Phase, self.read(readVolume), self.labels))

    def getSynchronizedLabel(self, *nodes: Any) -> str | None:
        """The label of the selected phase, if one of `nodes` is a proxy that plays along with it.

        A segmentation's reference geometry is no evidence: it stays that of the first source volume.
        """
        proxies = [node for node in nodes if isinstance(node, slicer.vtkMRMLNode)]
        if self.browser and any(map(self.browser.GetSequenceNode, proxies)):
            return self.labels[self.browser.GetSelectedItemNumber()]
        return None


class SequenceWriter:
    """Adds sequences to the browser of `phases`. Separate volumes are first copied into a sequence."""

    def __init__(self, phases: Series, points: Any = None) -> None:
        """Tracked points take their labels and colour from the node `points`."""
        self._points = points
        self._phases, self._master, self.browser = phases, phases.sequence, phases.browser
        self._transforms: Any = None
        self.addedNodes: list[Any] = []  # while the task ran

    def _createBrowser(self) -> None:
        if self._master is None:
            self._copyPhases()
        elif self.browser is None:
            self.browser = createNode("vtkMRMLSequenceBrowserNode", "4D browser")
            self.browser.SetAndObserveMasterSequenceNodeID(self._master.GetID())

    def _copyPhases(self) -> None:
        """Copy them in world space, since a sequence keeps no parent transforms."""
        master = self._master = createNode("vtkMRMLSequenceNode", "4D phases")
        master.SetIndexName("phase")
        master.SetIndexUnit("")
        for index, node in enumerate(self._phases.nodes):
            copy = fillVolume(slicer.vtkMRMLScalarVolumeNode(), readWorldVoxels(node))
            if node.GetParentTransformNode() is None:
                copy.SetAttribute(INSTANCES, node.GetAttribute(INSTANCES))
            master.SetDataNodeAtValue(slicer.vtkMRMLScalarVolumeNode(), str(index))
            master.UpdateDataNodeAtValue(copy, str(index), True)  # without copying it again
        proxy = createVolumeNode("4D phases", self._phases.nodes[0])
        proxy.SetName(master.GetName())
        self.browser = createNode("vtkMRMLSequenceBrowserNode", "4D browser")
        with slicer.util.NodeModify(self.browser):
            proxy.CopyContent(master.GetNthDataNode(0), False)
            self.browser.SetAndObserveMasterSequenceNodeID(master.GetID())
            self.browser.AddProxyNode(proxy, master, False)
            self.browser.SetSaveChanges(master, True)  # else each step would copy a phase

    def _createSequence(self, name: str) -> Any:
        sequence = createNode("vtkMRMLSequenceNode", name)
        sequence.SetIndexName(self._master.GetIndexName())
        sequence.SetIndexUnit(self._master.GetIndexUnit())
        sequence.SetIndexType(self._master.GetIndexType())
        return sequence

    def _synchronize(self, sequence: Any) -> Any:
        handleEvents()
        with slicer.util.NodeModify(self.browser):  # each change would copy the current phase anew
            self.browser.AddSynchronizedSequenceNode(sequence)
            # A phase that a cancel left out must not show its neighbour's result.
            self.browser.SetMissingItemMode(sequence, self.browser.MissingItemSetToDefault)
        if self.browser.GetProxyNode(sequence) is None:
            slicer.modules.sequences.logic().UpdateProxyNodesFromSequences(self.browser)
        return sequence

    def addSequence(self, name: str, nodes: Sequence[Any]) -> Any:
        """Add and return a synchronized sequence with one of `nodes` for each phase."""
        sequence = self._createSequence(name)
        for index, node in iterWithEvents(enumerate(nodes)):
            sequence.SetDataNodeAtValue(node, self._master.GetNthIndexValue(index))
        return self._synchronize(sequence)

    def addTransform(self, index: int, registration: Any) -> None:
        """Add the transform of the phase `index`. This is the `on_phase` callback of `lungreg.track`."""
        node, mapping = slicer.vtkMRMLTransformNode(), registration.mapping
        if (field := mapping.field) is not None:
            vectors = np.round(field.array * _FIELD_STEPS_PER_MM) / _FIELD_STEPS_PER_MM
            mapping = replace(mapping, field=field.with_values(vectors))
        setMapping(node, mapping)
        storeQuality(node, registration.quality)
        with undoOnError(*self._phases.inputNodes, self._transforms):
            isFirst, initialNodes = self._transforms is None, listNodes()
            if isFirst:
                self._createBrowser()
                self._transforms = self._createSequence("UNFINISHED 4D transforms")
                markLinearGrid(self._transforms)
            item = self._transforms.SetDataNodeAtValue(node, self._master.GetNthIndexValue(index))
            if field is not None and mapping.after is None and mapping.before is None:
                item.AddDefaultStorageNode()
                item.GetStorageNode().SetDefaultWriteFileExtension("nii.gz")  # the only format that Slicer compresses
            if isFirst:
                self._synchronize(self._transforms)
                self.addedNodes += listNodes() - initialNodes

    def addOutput(self, output: PerPhase, name: str) -> Any:
        """Return the sequence for `output`. That of the transforms exists already, and is only renamed."""
        items: list[Any] = list(output.items.values())
        if isinstance(items[0], Segmentation):
            nodes = [fillSegmentation(slicer.vtkMRMLSegmentationNode(), s.structures, s.grid, False) for s in items]
            return self.addSequence(name, nodes)
        if isinstance(items[0], PointsOutput):
            return self._addPoints([item.positions for item in items], name)
        self._transforms.SetName(slicer.mrmlScene.GenerateUniqueName(name))
        self.browser.GetProxyNode(self._transforms).SetName(self._transforms.GetName())
        return self._transforms

    def _addPoints(self, phases: Sequence[Array], name: str) -> Any:
        source, nodes = self._points, [slicer.vtkMRMLMarkupsFiducialNode() for _ in phases]
        for node, points in zip(nodes, phases, strict=True):
            for index, point in enumerate(flipLpsRas(points).tolist()):
                node.AddControlPoint(point, source.GetNthControlPointLabel(index))
        sequence = self.addSequence(name, nodes)
        if source.GetDisplayNode() and (display := self.browser.GetProxyNode(sequence).GetDisplayNode()):
            display.SetSelectedColor(source.GetDisplayNode().GetSelectedColor())
            limitPointLabels(self.browser.GetProxyNode(sequence))
        return sequence

    @property
    def currentPhase(self) -> Any:
        """The proxy node of the phases."""
        return self.browser.GetProxyNode(self._master)
