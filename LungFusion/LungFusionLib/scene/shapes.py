"""Reads and writes segmentations, label maps and surface models."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import slicer
import vtk

from lungreg import InputError
from lungreg.core.grid import Grid
from lungreg.core.structures.structure import (
    Structure,
    as_structures,
    assign_label_values,
    assign_layers,
    build_label_map,
    compute_common_grid,
    get_palette_colour,
    resample_mask,
)
from lungreg.core.volume import Volume
from lungreg.io.inputs import load_structures
from lungreg.numerics.masks.meshes import Surface

from ..jobs import handleEvents, iterWithEvents
from .geometry import fillImage, flipLpsRas, getWorldTransform, toRas
from .inputs import LABELMAP, readSegments, readVolume, splitSelection
from .outputs import createNode
from .roles import classifyLabel, writeSegmentTags

_MARGIN_MM = 100.0  # for a lobe that the shape lacks


def getLabelName(node: Any, label: int) -> str:
    """Return the name of `label` in the label map's own colour table, as after an export; else its number."""
    colours = node.GetDisplayNode() and node.GetDisplayNode().GetColorNode()
    hasNames = colours and not colours.GetSingletonTag() and label < colours.GetNumberOfColors()
    return str(colours.GetColorName(label) or label) if hasNames else str(label)


def collectColours(nodes: Sequence[Any]) -> dict[str, tuple[float, ...]]:
    """Return the colour in which the views draw each structure of `nodes`, by name. Earlier nodes have precedence."""
    colours: dict[str, tuple[float, ...]] = {}
    for node in reversed(nodes):
        node = node.GetNthDataNode(0) if node.IsA("vtkMRMLSequenceNode") else node
        if isinstance(node, slicer.vtkMRMLSegmentationNode):
            segments = map(node.GetSegmentation().GetSegment, node.GetSegmentation().GetSegmentIDs())
            colours |= {segment.GetName(): tuple(segment.GetColor()) for segment in segments}
        elif isinstance(node, slicer.vtkMRMLLabelMapVolumeNode):
            labels = listLabelValues(node)
            colours |= {getLabelName(node, i): colour for i in labels if (colour := _getLabelColour(node, i))}
    return colours


def _getLabelColour(node: Any, label: int) -> tuple[float, ...] | None:
    colours = node.GetDisplayNode() and node.GetDisplayNode().GetColorNode()
    if not colours or label >= colours.GetNumberOfColors():
        return None
    colours.GetColor(label, rgba := [0.0] * 4)
    return tuple(rgba[:3])


def readStructures(selection: Any, name: str) -> list[Structure]:
    """Read a segmentation, (segmentation, segment, ...) or a label map."""
    node, segmentIds = splitSelection(selection)
    if not isinstance(node, slicer.vtkMRMLVolumeNode):
        return readSegments(node, name, segmentIds)
    structures = load_structures(readVolume(node, name), name)
    return [
        replace(
            part,
            name=getLabelName(node, part.label or 0),
            colour=_getLabelColour(node, part.label or 0),
            stated=classifyLabel(node, part.label),
        )
        for part in structures
    ]


def listStructureNames(selection: Any) -> list[str]:
    """Return the names that `readStructures` would give. A label map is subsampled, so a tiny label may be missed."""
    node, segmentIds = splitSelection(selection)
    if isinstance(node, slicer.vtkMRMLVolumeNode):
        return [getLabelName(node, label) for label in listLabelValues(node)]
    segmentation = node.GetSegmentation()
    return [
        segment.GetName() if (segment := segmentation.GetSegment(key)) else key
        for key in segmentIds or segmentation.GetSegmentIDs()
    ]


def listLabelValues(node: Any) -> list[int]:
    """Return up to 255 positive values from a subsample of a label map node."""
    values: Any = np.unique(slicer.util.arrayFromVolume(node)[::2, ::3, ::3]) if node.GetImageData() else []
    return [int(value) for value in values if value > 0][:255]


def readShape(selection: Any, name: str) -> Any:
    """Read a label map, segments or a surface model, as `lungreg.align_shapes` takes them."""
    node, segmentIds = splitSelection(selection)
    if isinstance(node, slicer.vtkMRMLVolumeNode):
        return readVolume(node, name)
    if not isinstance(node, slicer.vtkMRMLModelNode):
        return readSegments(node, name, segmentIds)
    if node.GetPolyData() is None:
        raise InputError(f"{name} has no surface; choose a closed surface model.")
    transformFilter = vtk.vtkTransformPolyDataFilter()
    transformFilter.SetTransform(getWorldTransform(node))
    transformFilter.SetInputData(node.GetPolyData())
    transformFilter.Update()
    surface = Surface.from_polydata(transformFilter.GetOutput())
    return replace(surface, points=flipLpsRas(surface.points))


def toLabelMap(structures: Sequence[Structure], name: str) -> Volume:
    """Return a label map with a margin on all sides, at a spacing of at least 1.5 mm, for a model's fit."""
    boundingGrid = compute_common_grid(as_structures(list(structures), name))
    grid = Grid.from_points(boundingGrid.corners, boundingGrid.direction * boundingGrid.spacing.clip(1.5), _MARGIN_MM)
    return build_label_map(structures, range(1, len(structures) + 1), grid)


def _buildLayerImage(structures: Sequence[Structure], values: Sequence[int], grid: Grid) -> Any:
    """Return one layer. Slicer needs the same origin for all layers, with each one's offset in its extent."""
    box = compute_common_grid(structures)
    labels = build_label_map(structures, values, box)
    image = fillImage(slicer.vtkOrientedImageData(), labels.array)
    first = grid.index(box.origin).round().astype(int).tolist()
    image.SetImageToWorldMatrix(toRas(grid))
    image.SetExtent([e for start, n in zip(first, box.size, strict=True) for e in (start, start + n - 1)])
    return image


def _alignToGrid(structure: Structure, grid: Grid) -> Structure:
    """Return `structure` on voxels that coincide with those of `grid`. An RTSTRUCT's masks differ in their spacing."""
    handleEvents()
    corners = structure.mask.grid.corners
    box = grid.extend_to_points(corners).crop_to_points(corners)
    if box.matches(structure.mask.grid):
        return structure
    return replace(structure, mask=Volume(resample_mask(structure.mask, box).astype(bool, copy=False), box))


def fillSegmentation(node: Any, structures: Sequence[Structure], grid: Grid, isLayered: bool) -> Any:
    """Add `structures` to `node`, on the voxels of `grid`, the reference geometry.

    With `isLayered`, segments share layers: Slicer draws those several times as fast, but plays them more slowly.
    """
    structures = [_alignToGrid(structure, grid) for structure in structures]
    segmentation, converter = node.GetSegmentation(), slicer.vtkSegmentationConverter
    extent = [end for length in grid.size for end in (0, length - 1)]
    segmentation.SetConversionParameter(
        converter.GetReferenceImageGeometryParameterName(), converter.SerializeImageGeometry(toRas(grid), extent)
    )
    layers, images = np.arange(len(structures)), {}
    if isLayered and structures:
        layers = assign_layers([structure.mask for structure in structures], grid)
    values = assign_label_values(layers, structures)
    for layer in iterWithEvents(set(layers)):
        indices = np.flatnonzero(layers == layer).tolist()
        images[layer] = _buildLayerImage([structures[i] for i in indices], [values[i] for i in indices], grid)
    for index, (structure, layer) in enumerate(zip(structures, layers, strict=True)):
        segment = slicer.vtkSegment()
        segment.SetName(structure.name)
        segment.SetColor(*(structure.colour or get_palette_colour(index)))
        segment.NameAutoGeneratedOff()  # else choosing a terminology entry replaces both
        segment.ColorAutoGeneratedOff()
        writeSegmentTags(segment, structure.classification)
        segment.SetLabelValue(values[index])
        segment.AddRepresentation(LABELMAP, images[layer])
        segmentation.AddSegment(segment, f"Segment_{index + 1}")
    return node


def writeSegments(structures: Sequence[Structure], name: str, grid: Grid | None = None) -> Any:
    """Add a segmentation node. It is filled outside the scene, where each segment would redraw the views."""
    node = slicer.vtkMRMLSegmentationNode()
    fillSegmentation(node, structures, grid or compute_common_grid(structures), isLayered=True)
    handleEvents()
    node.SetName(slicer.mrmlScene.GenerateUniqueName(name))
    slicer.mrmlScene.AddNode(node).CreateDefaultDisplayNodes()
    return node


def toMesh(surface: Surface) -> Any:
    """Return a vtkPolyData in RAS, with normals."""
    handleEvents()
    normals = vtk.vtkPolyDataNormals()
    normals.SplittingOff()
    normals.ConsistencyOff()
    normals.SetInputData(replace(surface, points=flipLpsRas(surface.points)).to_polydata())
    normals.Update()
    return normals.GetOutput()


def writeSurface(surface: Surface, name: str, node: Any = None) -> Any:
    """Write `surface` into the model `node`, or a new one."""
    if node is None:
        node = createNode("vtkMRMLModelNode", name)
        node.CreateDefaultDisplayNodes()
        node.GetDisplayNode().SetColor(0.9, 0.6, 0.55)
    node.SetAndObservePolyData(toMesh(surface))
    return node
