"""Scene observers, which restore a loaded scene and copy each loaded file's facts into its node.

A saved scene keeps no file header, and Slicer has no event for the end of a load or for the start
of saving a bundle. A node is therefore examined once its file has been read, and again when control
returns to the event loop. A script may save before that, which first adds a storage node to each
node that lacks one.
"""

from contextlib import suppress
from typing import Any

import qt
import slicer
import vtk

from .runs import listRuns

_NODE_CLASSES = ("vtkMRMLScalarVolumeNode", "vtkMRMLSegmentationNode", "vtkMRMLTransformNode")
_pendingNodes: dict[Any, list[int]] = {}  # with the tags of their observers
_observedScenes: list[Any] = []
_importedScenes: set[Any] = set()  # whose views have yet to be restored


def _captureFacts(node: Any) -> None:
    from lungreg import InputError

    from .scene import doses, provenance, roles

    with suppress(InputError):  # a task that reads the node reports it
        provenance.captureQuality(node)
        if node.IsA("vtkMRMLScalarVolumeNode"):
            provenance.captureDicomFacts(node)
    if node.IsA("vtkMRMLSegmentationNode"):
        roles.captureRoles(node)
    elif node.IsA("vtkMRMLScalarVolumeNode"):
        doses.captureDose(node)


def _removeObservers(node: Any) -> None:
    while tags := _pendingNodes.get(node):
        node.RemoveObserver(tags.pop())


def _onNodeModified(node: Any, _event: str) -> None:
    storage = node.GetStorageNode()
    hasData = not node.IsA("vtkMRMLVolumeNode") or node.GetImageData() is not None
    if storage and storage.GetFileName() and hasData:
        _removeObservers(node)
        _captureFacts(node)


def _capturePendingNodes() -> None:
    nodes = list(_pendingNodes)
    for node in nodes:
        _removeObservers(node)
    _pendingNodes.clear()
    for node in filter(slicer.mrmlScene.IsNodePresent, nodes):
        _captureFacts(node)


@vtk.calldata_type(vtk.VTK_OBJECT)
def _onNodeAdded(scene: Any, _event: str, node: Any) -> None:
    if any(map(node.IsA, _NODE_CLASSES)):
        if not _pendingNodes:
            qt.QTimer.singleShot(0, _capturePendingNodes)
        events = vtk.vtkCommand.ModifiedEvent, slicer.vtkMRMLVolumeNode.ImageDataModifiedEvent
        _removeObservers(node)
        _pendingNodes[node] = [node.AddObserver(event, _onNodeModified) for event in events if not scene.IsImporting()]
    elif node.IsA("vtkMRMLStorageNode") and not scene.IsImporting():
        for pendingNode in list(_pendingNodes):
            if pendingNode.GetScene() and pendingNode.GetStorageNode() is None:
                _captureFacts(pendingNode)


def _onSceneImported(scene: Any, _event: str) -> None:
    from .scene import geometry, migration

    geometry.restoreLinearGrids()
    migration.upgradeScene()
    _importedScenes.add(scene)


def _restoreViews(scene: Any, _event: str) -> None:
    """Recreate what is not saved. The slice views of a loaded scene exist only at the end of its batch process."""
    if scene in _importedScenes:
        _importedScenes.remove(scene)
        if runs := listRuns():
            from .scene.display import restoreViews

            restoreViews(runs)


def observeScene() -> None:
    """Add the observers to the scene, unless it has them."""
    if (scene := slicer.mrmlScene) not in _observedScenes:
        _observedScenes.append(scene)
        scene.AddObserver(scene.NodeAddedEvent, _onNodeAdded)
        scene.AddObserver(scene.EndImportEvent, _onSceneImported)
        scene.AddObserver(scene.EndBatchProcessEvent, _restoreViews, -100.0)  # after the layout manager
