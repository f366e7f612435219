"""Fingerprints of the content and the parent transforms of nodes, which are equal after saving and reopening.

A fingerprint is a nested list for JSON. Its floats are coordinates, which files round, so they are compared with a
tolerance. Voxels enter as checksums in a canonical order, because Slicer's readers reverse a left-handed volume and its
writers crop and merge the layers of a segmentation.
"""

import zlib
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import slicer
import vtk
from scipy import ndimage
from vtk.util.numpy_support import vtk_to_numpy

from lungreg.core.grid import Array
from lungreg.core.volume import Volume

from ..jobs import handleEvents
from ..runs import Run, readCells
from . import doses, roles
from .frames import listParents
from .geometry import wrapImage

_TOLERANCE_MM = 2e-3  # above the rounding of the six significant digits in a scene file
_MAX_CACHE_SIZE = 512
_PROBE_POINTS = 200.0 * np.array([[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1], [-1, -1, -1]])  # RAS mm
_cache: dict[tuple[Any, ...], Any] = {}


def _getCached(data: Any, compute: Callable[[], Any], *key: Any) -> Any:
    """Return `compute()`, which is reused until the VTK object `data` is modified or `key` changes."""
    key = (data.GetAddressAsString(""), data.GetMTime(), *key)
    if key not in _cache:
        if len(_cache) >= _MAX_CACHE_SIZE:
            del _cache[next(iter(_cache))]
        _cache[key] = compute()
    return _cache[key]


def _computeChecksum(array: Array) -> int:
    checksum = 0
    for plane in array:
        handleEvents()
        checksum = zlib.crc32(np.ascontiguousarray(plane).data, checksum)
    return checksum


def _describeVolume(volume: Volume) -> list[Any]:
    if np.linalg.det(volume.grid.axes) < 0:
        volume = volume.crop((slice(None, None, -1), slice(None), slice(None)))
    return [_computeChecksum(volume.array), volume.grid.corners.tolist()]


def _hasVoxels(image: Any) -> bool:
    return bool(image and image.GetNumberOfPoints() and image.GetPointData().GetScalars())


def _describeLayer(image: Any) -> dict[int, list[Any]]:
    """Return the fingerprint of each label's mask, cropped to its bounding box."""
    image.GetImageToWorldMatrix(matrix := vtk.vtkMatrix4x4())
    layer = wrapImage(image, slicer.util.arrayFromVTKMatrix(matrix))
    labels = layer.array if layer.array.dtype.kind in "iu" else layer.array.astype(np.int32)
    parts = {label: layer.crop(box) for label, box in enumerate(ndimage.find_objects(labels), 1) if box}
    return {label: _describeVolume(part.with_values(part.array == label)) for label, part in parts.items()}


def _describeMesh(mesh: Any) -> list[Any]:
    if mesh is None or not mesh.GetNumberOfPoints():
        return []
    points = vtk_to_numpy(mesh.GetPoints().GetData()).astype(float)
    return [len(points), points.mean(axis=0).tolist(), points.std(axis=0).tolist()]


def _describeSegment(segment: Any, representation: str) -> list[Any]:
    data, stated = segment.GetRepresentation(representation), roles.classifySegment(segment)
    if not isinstance(data, vtk.vtkImageData):
        shape: Any = _describeMesh(data)
    else:
        shape = _hasVoxels(data) and _getCached(data, lambda: _describeLayer(data)).get(segment.GetLabelValue())
    return [segment.GetName(), stated.role, stated.anatomy, stated.side, shape or []]


def _describeTransform(transform: Any) -> list[Any]:
    linear, parts = vtk.vtkTransform(), vtk.vtkCollection()
    if slicer.vtkMRMLTransformNode.IsGeneralTransformLinear(transform, linear):
        return [list(linear.TransformDoublePoint(point)) for point in _PROBE_POINTS]
    slicer.vtkMRMLTransformNode.FlattenGeneralTransform(parts, transform)
    return list(map(_describeTransformPart, parts))


def _describeTransformPart(part: Any) -> list[Any]:
    part.Update()
    if not part.IsA("vtkGridTransform"):
        return [list(part.TransformDoublePoint(point)) for point in _PROBE_POINTS]
    # By its vectors, since a grid is interpolated differently after reopening. Adding 0 removes negative zeros.
    grid = part.GetDisplacementGrid()
    vectors = vtk_to_numpy(grid.GetPointData().GetScalars()).reshape(grid.GetDimensions()[2], -1)
    checksum = _getCached(grid, lambda: _computeChecksum(vectors.astype(np.float32) + 0))
    return [checksum, bool(part.GetInverseFlag()), list(grid.GetOrigin()), list(grid.GetSpacing())]


def _describeTable(node: Any) -> list[Any]:
    """Without empty rows, quotation marks and white space, which a saved table may lose."""
    rows = [list(map(node.GetColumnName, range(node.GetNumberOfColumns()))), *readCells(node)]
    text = ";".join("|".join(row) for row in rows if any(row))
    return [zlib.crc32("".join(text.replace('"', "").split()).encode())]


def describeContent(node: Any) -> list[Any]:
    """Return the fingerprint of what a task reads from `node` itself. Names and display settings are no part of it."""
    if node.IsA("vtkMRMLSequenceNode"):
        indices = range(node.GetNumberOfDataNodes())
        return [[node.GetNthIndexValue(i), describeContent(node.GetNthDataNode(i))] for i in indices]
    if node.IsA("vtkMRMLVolumeNode") and _hasVoxels(image := node.GetImageData()):
        node.GetIJKToRASMatrix(matrix := vtk.vtkMatrix4x4())
        toRas = slicer.util.arrayFromVTKMatrix(matrix)
        voxels = _getCached(image, lambda: _describeVolume(wrapImage(image, toRas)), toRas.tobytes())
        return [voxels, sorted(map(list, doses.getUserFacts(node).items())), roles.listLabelRoles(node)]
    if node.IsA("vtkMRMLSegmentationNode"):
        segmentation = node.GetSegmentation()
        segments = map(segmentation.GetSegment, segmentation.GetSegmentIDs())
        return [_describeSegment(segment, segmentation.GetSourceRepresentationName()) for segment in segments]
    if node.IsA("vtkMRMLMarkupsNode"):
        indices = range(node.GetNumberOfControlPoints())
        placed = [i for i in indices if node.GetNthControlPointPositionStatus(i) == node.PositionDefined]
        return [list(node.GetNthControlPointPosition(index)) for index in placed]
    if node.IsA("vtkMRMLModelNode"):
        return _describeMesh(node.GetMesh())
    if node.IsA("vtkMRMLTransformNode"):
        return _describeTransform(node.GetTransformFromParent())
    if node.IsA("vtkMRMLTableNode") and not Run(node).getText("Kind"):
        return _describeTable(node)
    if node.IsA("vtkMRMLTextNode"):
        return [zlib.crc32("".join(node.GetText().split()).encode())]
    return []


def describeParents(node: Any, ignoredTransforms: Collection[Any]) -> list[Any]:
    """Return the fingerprint of the transforms from `frames.listParents`."""
    return list(map(describeContent, listParents(node, ignoredTransforms)))


def areEqual(first: Any, second: Any) -> bool:
    """Compare two fingerprints."""
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(areEqual, first, second))
    if isinstance(first, float) and isinstance(second, float):
        return abs(first - second) <= _TOLERANCE_MM
    return bool(first == second)
