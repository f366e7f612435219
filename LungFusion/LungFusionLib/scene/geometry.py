"""Conversion between Slicer's RAS space and the core's LPS. No other module flips coordinates."""

from typing import Any

import numpy as np
import slicer
import vtk
from vtk.util import numpy_support

from lungreg.core.grid import Array, Grid, build_affine
from lungreg.core.volume import Volume
from lungreg.numerics.mapping import Mapping

from ..jobs import iterWithEvents
from .frames import listParents

_SIGNS = np.array([-1, -1, 1], np.float32)
_FLIP = np.diag([-1.0, -1.0, 1.0, 1.0])
_LINEAR_GRID = "LungFusion.LinearGrid"


def flipLpsRas(points: Array) -> Array:
    """Convert points or vectors [..., 3] from LPS to RAS, or back."""
    return np.asarray(points * _SIGNS)


def toRas(grid: Grid) -> Any:
    """Return the IJK-to-RAS vtkMatrix4x4 of `grid`."""
    return slicer.util.vtkMatrixFromArray(_FLIP @ grid.to_world)


def getWorldTransform(node: Any) -> Any:
    """Return the transform from the space of `node` to the world, through the parents from `listParents`."""
    transform = vtk.vtkGeneralTransform()
    if parents := listParents(node):
        slicer.vtkMRMLTransformNode.GetTransformBetweenNodes(
            parents[0], parents[-1].GetParentTransformNode(), transform
        )
    return transform


def wrapImage(image: Any, toWorld: Array) -> Volume:
    """Return a view of a vtkImageData, whose IJK-to-RAS matrix is `toWorld`."""
    size = image.GetDimensions()
    values = numpy_support.vtk_to_numpy(image.GetPointData().GetScalars())
    firstVoxel = build_affine(np.eye(3), image.GetExtent()[::2])
    grid = Grid(size, _FLIP @ toWorld @ firstVoxel)
    return Volume(values.reshape(size[::-1] + values.shape[1:]), grid)


def transformToWorld(image: Any, indexToRas: Any, node: Any, *, labels: bool) -> Volume:
    """Return the `image` of `node` in world space: repositioned by linear parents, resampled under others.

    With `labels`, it is resampled by nearest neighbour and padded with 0.
    """
    toWorld, linear, matrix = getWorldTransform(node), vtk.vtkTransform(), vtk.vtkMatrix4x4()
    if slicer.vtkMRMLTransformNode.IsGeneralTransformLinear(toWorld, linear):
        vtk.vtkMatrix4x4.Multiply4x4(linear.GetMatrix(), indexToRas, matrix)
        return wrapImage(image, slicer.util.arrayFromVTKMatrix(matrix))
    resampled = slicer.vtkOrientedImageData()
    resampled.DeepCopy(image)
    resampled.SetImageToWorldMatrix(indexToRas)
    background = [0 if labels else image.GetScalarRange()[0]] * 4
    slicer.vtkOrientedImageDataResample.TransformOrientedImage(resampled, toWorld, False, True, not labels, background)
    resampled.GetImageToWorldMatrix(matrix)
    return wrapImage(resampled, slicer.util.arrayFromVTKMatrix(matrix))


def readWorldVoxels(node: Any) -> Volume:
    """Return the voxels of a volume node in world space, without a copy if its parents are linear."""
    node.GetIJKToRASMatrix(indexToRas := vtk.vtkMatrix4x4())
    isLabels = node.IsA("vtkMRMLLabelMapVolumeNode")
    return transformToWorld(node.GetImageData(), indexToRas, node, labels=isLabels)


def fillImage(image: Any, array: Array) -> Any:
    """Copy `array` [z, y, x] or [z, y, x, component] into a vtkImageData, and return that."""
    image.SetDimensions(array.shape[2::-1])
    image.AllocateScalars(numpy_support.get_vtk_array_type(array.dtype), array[0, 0, 0].size)
    voxels = numpy_support.vtk_to_numpy(image.GetPointData().GetScalars()).reshape(array.shape)
    for plane, values in iterWithEvents(zip(voxels, array, strict=True)):
        plane[:] = values
    return image


def _createLinearTransform(matrix: Array) -> Any:
    transform = vtk.vtkTransform()
    transform.SetMatrix(slicer.util.vtkMatrixFromArray(_FLIP @ matrix @ _FLIP))
    return transform


def _createGridTransform(field: Volume) -> Any:
    vectors = field.array.astype(np.float64)
    vectors[..., :2] *= -1
    image = fillImage(vtk.vtkImageData(), vectors)
    image.SetSpacing(field.grid.spacing)
    image.SetOrigin(flipLpsRas(field.grid.origin))
    transform = slicer.vtkOrientedGridTransform()
    transform.SetDisplacementGridData(image)
    direction = _FLIP @ build_affine(field.grid.direction, 0)
    transform.SetGridDirectionMatrix(slicer.util.vtkMatrixFromArray(direction))
    transform.SetInterpolationModeToLinear()
    return transform


def setMapping(node: Any, mapping: Mapping) -> None:
    """Set the FromParent transform of `node` to `mapping`, which takes fixed points to moving points."""
    parts = [] if mapping.before is None else [_createLinearTransform(mapping.before)]
    parts += [] if mapping.field is None else [_createGridTransform(mapping.field)]
    parts += [] if mapping.after is None else [_createLinearTransform(mapping.after)]
    if len(parts) == 1:
        node.SetAndObserveTransformFromParent(parts[0])
        return
    chain = vtk.vtkGeneralTransform()
    chain.PostMultiply()
    for part in parts:
        chain.Concatenate(part)
    node.SetAndObserveTransformFromParent(chain)


def markLinearGrid(node: Any) -> None:
    """Mark a transform node, or a sequence of them, for `restoreLinearGrids`."""
    node.SetAttribute(_LINEAR_GRID, "true")


def restoreLinearGrids() -> None:
    """Set the marked transforms of a loaded scene back to linear interpolation.

    Slicer reads every grid as cubic, which overshoots where a lung slides. The core computes, checks
    for folds and exports its fields with linear interpolation, as ITK does.
    """
    # The scene's own GetNodesByClass leaks its list in Python, and with it every node.
    nodes = [node for node in slicer.util.getNodesByClass("vtkMRMLTransformNode") if node.GetAttribute(_LINEAR_GRID)]
    for sequence in slicer.util.getNodesByClass("vtkMRMLSequenceNode"):
        if sequence.GetAttribute(_LINEAR_GRID):
            nodes += map(sequence.GetNthDataNode, range(sequence.GetNumberOfDataNodes()))
    for node in nodes:
        slicer.vtkMRMLTransformNode.FlattenGeneralTransform(parts := vtk.vtkCollection(), node.GetTransformFromParent())
        for part in parts:
            if part.IsA("vtkGridTransform"):
                part.SetInterpolationModeToLinear()


def extractExactMapping(transform: Any) -> Mapping | None:
    """Convert a linear transform or a linearly interpolated grid transform; return None for any other."""
    linear, parts = vtk.vtkTransform(), vtk.vtkCollection()
    if slicer.vtkMRMLTransformNode.IsGeneralTransformLinear(transform, linear):
        return Mapping(after=_FLIP @ slicer.util.arrayFromVTKMatrix(linear.GetMatrix()) @ _FLIP)
    slicer.vtkMRMLTransformNode.FlattenGeneralTransform(parts, transform)
    grid, *others = parts
    if others or not grid.IsA("vtkOrientedGridTransform"):
        return None
    grid.Update()
    if grid.GetInverseFlag() or grid.GetInterpolationModeAsString() != "Linear":
        return None
    image, direction = grid.GetDisplacementGrid(), grid.GetGridDirectionMatrix()
    axes = slicer.util.arrayFromVTKMatrix(direction)[:3, :3] if direction else np.eye(3)
    field = wrapImage(image, build_affine(axes * image.GetSpacing(), image.GetOrigin()))
    vectors = field.array.astype(np.float32) * grid.GetDisplacementScale() + grid.GetDisplacementShift()
    return Mapping(field.with_values(flipLpsRas(vectors)))


def transformPoints(transform: Any, points: Array) -> Array:
    """Apply a VTK `transform`, which acts in RAS, to `points` [n, 3] in LPS mm."""
    sourcePoints, targetPoints = vtk.vtkPoints(), vtk.vtkPoints()
    targetPoints.SetDataTypeToDouble()
    sourcePoints.SetData(numpy_support.numpy_to_vtk(flipLpsRas(points), deep=True))
    transform.TransformPoints(sourcePoints, targetPoints)
    return flipLpsRas(numpy_support.vtk_to_numpy(targetPoints.GetData()))
