"""Conversion between triangle meshes and voxels, through VTK. Points are in LPS mm."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from vtkmodules.util.numpy_support import numpy_to_vtk, numpy_to_vtkIdTypeArray, vtk_to_numpy
from vtkmodules.vtkCommonCore import vtkPoints
from vtkmodules.vtkCommonDataModel import vtkCellArray, vtkImageData, vtkPolyData
from vtkmodules.vtkFiltersCore import (
    vtkCleanPolyData,
    vtkFlyingEdges3D,
    vtkTriangleFilter,
    vtkWindowedSincPolyDataFilter,
)
from vtkmodules.vtkImagingStencil import vtkImageStencilToImage, vtkPolyDataToImageStencil

from lungreg.core.errors import InputError
from lungreg.core.grid import Array, Grid
from lungreg.core.volume import Volume

_RASTER_SIZE = 160  # voxels along the longest side of a surface


def _run_filter(vtk_filter: Any, data: Any) -> Any:
    vtk_filter.SetInputData(data)
    vtk_filter.Update()
    return vtk_filter.GetOutput()


@dataclass(frozen=True, eq=False)
class Surface:
    """A triangle mesh: `points` (n, 3) in LPS mm, and `triangles` (m, 3) of indices into them."""

    points: Array
    triangles: Array

    @classmethod
    def from_polydata(cls, mesh: Any) -> Surface:
        """Triangulate a vtkPolyData and merge its duplicate points."""
        triangulate = vtkTriangleFilter()
        triangulate.PassLinesOff()
        triangulate.PassVertsOff()
        return cls._from_triangles(_run_filter(vtkCleanPolyData(), _run_filter(triangulate, mesh)))

    @classmethod
    def _from_triangles(cls, mesh: Any) -> Surface:
        if mesh.GetNumberOfPolys() == 0:
            return cls(np.empty((0, 3)), np.empty((0, 3), np.int64))
        triangles = vtk_to_numpy(mesh.GetPolys().GetConnectivityArray()).reshape(-1, 3)
        return cls(vtk_to_numpy(mesh.GetPoints().GetData()).astype(float), triangles.astype(np.int64))

    @classmethod
    def from_mask(cls, occupancy: Volume) -> Surface:
        """Return the closed 0.5 isosurface of a mask or partial-volume map, with outward normals."""
        occupancy, image, contour = occupancy.pad(1), vtkImageData(), vtkFlyingEdges3D()
        image.SetDimensions(occupancy.grid.size)
        image.GetPointData().SetScalars(numpy_to_vtk(occupancy.array.astype(np.float32).ravel(), deep=True))
        contour.SetValue(0, 0.5)
        contour.ComputeNormalsOff()
        surface = cls._from_triangles(_run_filter(contour, image))
        order = -1 if np.linalg.det(occupancy.grid.axes) < 0 else 1  # a left-handed grid reverses the winding
        return cls(occupancy.grid.to_physical(surface.points), surface.triangles[:, ::order])

    def to_polydata(self) -> Any:
        """Return a copy as a vtkPolyData."""
        points, cells, mesh = vtkPoints(), vtkCellArray(), vtkPolyData()
        points.SetData(numpy_to_vtk(np.ascontiguousarray(self.points), deep=True))
        cells.SetData(3, numpy_to_vtkIdTypeArray(self.triangles.flatten(), deep=True))
        mesh.SetPoints(points)
        mesh.SetPolys(cells)
        return mesh

    def smooth(self) -> Surface:
        """Return the surface without staircase artefacts, which would add about 10% to its area."""
        smoother = vtkWindowedSincPolyDataFilter()
        smoother.SetNumberOfIterations(20)
        smoother.SetPassBand(0.1)
        smoother.NormalizeCoordinatesOn()
        points = _run_filter(smoother, self.to_polydata()).GetPoints().GetData()
        return Surface(vtk_to_numpy(points).astype(float), self.triangles)

    def compute_vertex_areas(self) -> Array:
        """Return, for each point, a third of the area of its triangles, in mm²."""
        a, b, c = self.points.take(self.triangles.T, axis=0)
        thirds = np.linalg.norm(np.cross(b - a, c - a), axis=1) / 6
        return np.bincount(self.triangles.ravel(), thirds.repeat(3), len(self.points))

    def compute_mass_properties(self) -> tuple[float, Array]:
        """Return the enclosed volume in mm³, and its centroid."""
        origin = self.points.mean(axis=0)
        a, b, c = (self.points - origin).take(self.triangles.T, axis=0)
        volumes = np.einsum("ij,ij->i", a, np.cross(b, c)) / 6
        return float(abs(volumes.sum())), origin + volumes @ (a + b + c) / 4 / volumes.sum()

    def rasterize(self, name: str) -> Volume:
        """Return the mask of the enclosed voxels. `name` starts the error for an empty or open surface."""
        if len(self.triangles) == 0:
            raise InputError(f"{name} is empty; give a closed surface.")
        edges = np.sort(self.triangles[:, [[0, 1], [1, 2], [2, 0]]].reshape(-1, 2), axis=1)
        _, edge_counts = np.unique(edges[:, 0] * len(self.points) + edges[:, 1], return_counts=True)
        if (edge_counts == 1).mean() > 0.001:
            raise InputError(f"{name} is an open surface, which has no inside; close its holes.")
        spacing = np.ptp(self.points, axis=0).max() / _RASTER_SIZE
        grid = Grid.from_points(self.points, np.eye(3) * spacing, 1.5 * spacing)
        stencil, to_image = vtkPolyDataToImageStencil(), vtkImageStencilToImage()
        stencil.SetOutputOrigin(grid.origin)
        stencil.SetOutputSpacing(grid.spacing)
        stencil.SetOutputWholeExtent([end for n in grid.size for end in (0, n - 1)])
        to_image.SetOutputScalarTypeToUnsignedChar()
        image = _run_filter(to_image, _run_filter(stencil, self.to_polydata()))
        return Volume(vtk_to_numpy(image.GetPointData().GetScalars()).reshape(grid.shape) > 0, grid)
