"""Reads volumes, segments, points and transforms from nodes, in world space.

Each reader takes the `name` by which its `InputError` calls the input.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import slicer
import vtk

from lungreg import InputError
from lungreg.core.grid import Array, Grid
from lungreg.core.quality import GOOD
from lungreg.core.structures.structure import Structure, split_label_map
from lungreg.core.validation import require_size
from lungreg.core.volume import Volume
from lungreg.numerics.mapping import Mapping
from lungreg.tasks.alignment import Alignment

from ..jobs import Steps, handleEvents
from .doses import applyDoseMetadata
from .geometry import (
    extractExactMapping,
    flipLpsRas,
    getWorldTransform,
    readWorldVoxels,
    transformPoints,
    transformToWorld,
)
from .provenance import correctNuclearImage, readProvenance, readQuality, requireOriented
from .roles import captureRoles, classifySegment

LABELMAP = "Binary labelmap"
_MAX_CONTROL_POINTS = 4e6


def requireNode(node: Any, className: str, name: str, kind: str) -> None:
    """Raise InputError unless `node` is a `className`, which the message calls `kind`."""
    if not (isinstance(node, slicer.vtkMRMLNode) and node.IsA(className)):
        raise InputError(f"{name} must be {kind}; choose one.")


def readVolume(node: Any, name: str) -> Volume:
    """Return a volume node's voxels with their provenance. An RTDOSE is converted to Gy."""
    handleEvents()
    requireNode(node, "vtkMRMLScalarVolumeNode", name, "a volume node")
    image = node.GetImageData()
    if image is None or image.GetPointData().GetScalars() is None:
        raise InputError(f"{name} has no voxels; choose a loaded volume.")
    require_size(image.GetDimensions(), name)
    if min(image.GetDimensions()) > 1:
        requireOriented(node, name)
    loaded = replace(readWorldVoxels(node), provenance=readProvenance(node))
    return applyDoseMetadata(correctNuclearImage(loaded, node, name), node, name)


def _getSegmentLabels(segmentation: Any) -> list[int | None]:
    """Return each segment's label value; None for all of them if layers repeat a value."""
    values = [segmentation.GetSegment(key).GetLabelValue() for key in segmentation.GetSegmentIDs()]
    return values if len(set(values)) == len(values) else [None] * len(values)


def readSegments(node: Any, name: str, segmentIds: Sequence[str] = ()) -> list[Structure]:
    """Return the segments with these IDs or names, by default all, as separate masks that may overlap."""
    requireNode(node, "vtkMRMLSegmentationNode", name, "a segmentation node")
    captureRoles(node)
    segmentation = node.GetSegmentation()
    if segmentation.GetNumberOfSegments() and not segmentation.ContainsRepresentation(LABELMAP):
        segmentation = slicer.vtkSegmentation()
        segmentation.DeepCopy(node.GetSegmentation())
        if not segmentation.CreateRepresentation(LABELMAP):
            raise InputError(f"{name} cannot be turned into voxels; give it a binary labelmap.")
    structures, layers, provenance = [], {}, readProvenance(node)
    labels = _getSegmentLabels(segmentation)
    for key in segmentIds or segmentation.GetSegmentIDs():
        segment = segmentation.GetSegment(key) or segmentation.GetSegment(segmentation.GetSegmentIdBySegmentName(key))
        if segment is None:
            raise InputError(f"{name} has no segment {key!r}; choose one of its segments.")
        image = segment.GetRepresentation(LABELMAP)
        if image not in layers:
            handleEvents()
            layers[image] = _readLayer(image, node, name)
        mask = layers[image].get(segment.GetLabelValue(), layers[image][0])
        label = labels[segmentation.GetSegmentIndex(segmentation.GetSegmentIdBySegment(segment))]
        colour, stated = tuple(segment.GetColor()), classifySegment(segment)
        structures.append(Structure(segment.GetName(), mask, colour, label, provenance, stated))
    return structures


def _readLayer(image: Any, node: Any, name: str) -> dict[int, Volume]:
    layer = Volume(np.zeros((1, 1, 1), np.uint8), Grid((1, 1, 1), np.eye(4)))
    if not (image is None or image.IsEmpty() or image.GetPointData().GetScalars() is None):
        image.GetImageToWorldMatrix(indexToRas := vtk.vtkMatrix4x4())
        layer = transformToWorld(image, indexToRas, node, labels=True)
    return split_label_map(layer, name)


def splitSelection(selection: Any) -> tuple[Any, list[str]]:
    """Split a node or (segmentation node, segment, ...) into the node and the list of segments."""
    return (selection[0], list(selection[1:])) if isinstance(selection, tuple) else (selection, [])


def readMask(selection: Any, name: str) -> Volume | list[Structure]:
    """Read a label map, a whole segmentation, or (segmentation, segment, ...)."""
    node, segmentIds = splitSelection(selection)
    if isinstance(node, slicer.vtkMRMLSegmentationNode):
        return readSegments(node, name, segmentIds)
    return readVolume(node, name)


def readPointList(node: Any, name: str) -> Array:
    """Return a markups node's control points [n, 3] in LPS mm."""
    requireNode(node, "vtkMRMLMarkupsNode", name, "a point list")
    for index in range(node.GetNumberOfControlPoints()):
        if node.GetNthControlPointPositionStatus(index) != node.PositionDefined:
            raise InputError(f"Point {index + 1} of {name.lower()} has not been placed; place or delete it.")
    points = flipLpsRas(slicer.util.arrayFromMarkupsControlPoints(node))
    return transformPoints(getWorldTransform(node), points) if len(points) and node.GetParentTransformNode() else points


def readAlignment(node: Any, grids: tuple[Grid, Grid], name: str, inputs: Sequence[Any]) -> Steps[Alignment]:
    """Read any transform `node` between the (fixed, moving) `grids`, with its stored quality.

    It must not be applied to one of the nodes `inputs`, which would then be moved twice.
    """
    requireNode(node, "vtkMRMLTransformNode", name, "a transform node")
    mapping = yield from _readMapping(node, grids[0], name, inputs)
    return Alignment(mapping, *grids, quality=readQuality(node) or GOOD)


def readLinearMapping(node: Any, name: str) -> Mapping:
    """Read a linear transform `node` that moves the moving image onto the fixed one, with its parents."""
    requireNode(node, "vtkMRMLTransformNode", name, "a transform node")
    slicer.vtkMRMLTransformNode.GetTransformBetweenNodes(None, node, transform := vtk.vtkGeneralTransform())
    if not node.IsTransformToWorldLinear() or (mapping := extractExactMapping(transform)) is None:
        raise InputError(f"{name} {node.GetName()} is deformable; choose a linear one.")
    return mapping


def _readMapping(node: Any, grid: Grid, name: str, inputs: Sequence[Any]) -> Steps[Mapping]:
    """Return the fixed-to-moving mapping, with the node's parents. One with no exact form is sampled on `grid`."""
    for source, _ in map(splitSelection, inputs):
        parent = source and source.GetParentTransformNode()
        if parent and (parent is node or parent.IsTransformNodeMyParent(node)):
            raise InputError(f"{name} is applied to {source.GetName()}; take that out from under it first.")
    transform = vtk.vtkGeneralTransform()
    slicer.vtkMRMLTransformNode.GetTransformBetweenNodes(None, node, transform)
    if (mapping := extractExactMapping(transform)) is not None:
        return mapping
    spacing = np.maximum(grid.spacing, np.cbrt(np.prod(grid.extent_mm) / _MAX_CONTROL_POINTS))
    fieldGrid = Grid.from_points(grid.corners, grid.direction * spacing)
    field = np.empty((*fieldGrid.shape, 3), np.float32)
    for z, plane in enumerate(field):
        points = fieldGrid.crop((slice(z, z + 1), slice(None), slice(None))).get_points().reshape(-1, 3)
        plane[:] = (transformPoints(transform, points) - points).reshape(plane.shape)
        if z % 4 == 0:
            yield 0.0, "Reading the transform"
    return Mapping(Volume(field, fieldGrid))
