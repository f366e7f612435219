"""RTSTRUCT as structures: stacks of closed planar contours, rasterized without the images that they were drawn on."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import compress

import numpy as np
from pydicom.dataset import Dataset
from scipy.spatial import ConvexHull

from lungreg.core.errors import InputError
from lungreg.core.grid import Array, Grid, build_affine
from lungreg.core.structures.contour_mask import ContourGeometry, ContourMask
from lungreg.core.structures.structure import Colour, Structure
from lungreg.core.structures.trapezoids import compute_areas, quantize_trapezoids
from lungreg.core.validation import require_size
from lungreg.core.volume import Volume
from lungreg.io.dicom.catalogue import Series
from lungreg.io.dicom.datasets import get_optional, group_by, list_items, translate_errors
from lungreg.io.dicom.provenance import get_series_provenance
from lungreg.io.paths import make_corrupt_file_error

from . import slice_thickness
from .polygons import decompose_plane, rasterise_plane
from .roles import classify_regions
from .slice_thickness import MISSING_SLICE_RATIO, SliceExtents, SliceSpacing

_EXCLUSIVE = "CLOSEDPLANAR_XOR"
_CLOSED = ("CLOSED_PLANAR", "INTERPOLATED_PLANAR", _EXCLUSIVE)  # the second is vendor-specific
_MIN_AREA_MM2 = 1e-6  # below this a closed contour is a point or a line
_DEGENERATE_HALF_WIDTH_MM = 0.002  # given to such a contour; float32 coordinates resolve it
_FLATNESS_MM = 0.5
_FINE_PIXEL_MM, _COARSE_PIXEL_MM = 0.5, 1.0
_SMALL_STRUCTURE_MM = 100.0  # up to this width the pixels are fine
_MAX_GAP_MM = 1000.0  # between the parts of a structure; exceeds the distance from head to pelvis
_MAX_EXTENT_MM = 3000.0  # more than a patient or a couch


def read_structure_set(series: Series) -> list[Structure]:
    """Read the regions of an RTSTRUCT. Those without a closed contour, such as points, are omitted."""
    header, path = series.header, series.path
    regions: list[tuple[str, Colour | None, ContourStack]] = []
    classifications = []
    frames = set()
    with translate_errors(path):
        stated = classify_regions(header)
        items_by_number = group_by(header.ROIContourSequence, lambda item: int(item.ReferencedROINumber))
        for region in header.StructureSetROISequence:
            name = str(get_optional(region, "ROIName", region.ROINumber))
            items = items_by_number.get(int(region.ROINumber), [])
            contour_items = [each for item in items for each in get_optional(item, "ContourSequence", ())]
            if contours := _read_closed_contours(contour_items, path):
                colour = tuple(int(n) / 255 for n in get_optional(items[0], "ROIDisplayColor", ()))
                exclusive = any(each.ContourGeometricType == _EXCLUSIVE for each in contour_items)
                stack = ContourStack.from_contours(contours, f"{name} in {path}", exclusive=exclusive)
                regions.append((name, colour if len(colour) == 3 else None, stack))
                classifications.append(stated[int(region.ROINumber)])
                frames.add(get_optional(region, "ReferencedFrameOfReferenceUID"))
        if not regions:
            raise InputError(f"{path} holds no closed contours; export it with its structures.")
        if len(frames - {None}) > 1:
            raise InputError(f"{path} has structures in several frames of reference; export one set a scan.")
        _reject_outlier_regions([(name, stack) for name, _, stack in regions], path)
        stacks = [stack for _, _, stack in regions]
        slice_mm = _estimate_slice_spacing(stacks, series)
    provenance = get_series_provenance(series)
    parallel = group_by(stacks, _get_normal_key)
    spacings = {key: SliceSpacing.from_heights([s.heights for s in group], slice_mm) for key, group in parallel.items()}
    structures = []
    for (name, display_colour, stack), classification in zip(regions, classifications, strict=True):
        mask = stack.rasterize(spacings[_get_normal_key(stack)].compute_extents(stack.heights), f"{name} in {path}")
        structures.append(Structure(name, mask, display_colour, None, provenance, classification))
    return structures


def _get_normal_key(stack: ContourStack) -> tuple[float, ...]:
    return tuple(stack.basis[:, 2].round(2))


def _read_closed_contours(contour_items: list[Dataset], path: str) -> list[Array]:
    contours = []
    for contour in contour_items:
        if contour.ContourGeometricType in _CLOSED and contour.get("NumberOfContourPoints") != 0:
            # pydicom would make an object of every number, which takes many times as long.
            text = contour.get_item("ContourData").value.rstrip(b"\0 ")
            points = np.array(text.split(b"\\"), float).reshape(-1, 3)
            stated = get_optional(contour, "NumberOfContourPoints", 0)
            if len(points) < stated or not np.isfinite(points).all():
                raise make_corrupt_file_error(path)
            contours.append(points)
    has_area = any(np.linalg.norm(_compute_area_vector(points)) > _MIN_AREA_MM2 for points in contours)
    return contours if has_area else []


def _estimate_slice_spacing(stacks: list[ContourStack], series: Series) -> float:
    gaps = np.concatenate([np.diff(stack.heights) for stack in stacks])
    if len(gaps) > 0:
        return slice_thickness.compute_median_gap(gaps)
    for contour in list_items(series.header, "ROIContourSequence", "ContourSequence"):
        if (thickness := float(get_optional(contour, "ContourSlabThickness", 0))) > 0:
            return thickness
    raise InputError(
        f"{series.path} has no structure on more than one slice, so their thickness is unknown; "
        "export it with a larger structure too."
    )


@dataclass(frozen=True, eq=False)
class ContourStack:
    """The closed contours of one structure, grouped by parallel plane."""

    basis: Array  # columns: two axes within the planes, and their normal
    heights: Array  # of the planes, ascending
    planes: list[list[Array]]  # each plane's polygons (n, 2)
    is_xor: bool  # whether contours cancel wherever they overlap

    @classmethod
    def from_contours(cls, contours: list[Array], name: str, *, exclusive: bool) -> ContourStack:
        """From `contours`, each (n, 3) in LPS mm, of which at least one has an area."""
        area_vectors = np.array([_compute_area_vector(contour) for contour in contours])
        has_area = np.linalg.norm(area_vectors, axis=1) > _MIN_AREA_MM2
        degenerate = list(compress(contours, ~has_area))
        contours = list(compress(contours, has_area))
        _reject_outlier_contours(contours, name)
        basis = _compute_basis(area_vectors[has_area])
        contours = [contour @ basis for contour in contours]
        contour_heights = np.array([contour[:, 2].mean() for contour in contours])
        tolerance_mm = slice_thickness.compute_plane_tolerance(np.sort(contour_heights))
        heights: list[float] = []
        planes: list[list[Array]] = []
        for index in np.argsort(contour_heights, kind="stable"):
            height, polygon = contour_heights[index], contours[index][:, :2]
            if np.ptp(contours[index][:, 2]) > _FLATNESS_MM:
                raise InputError(
                    f"{name} has contours that are not in parallel planes; export it on the slices of one scan."
                )
            if not heights or height - heights[-1] > tolerance_mm:
                heights.append(height)
                planes.append([])
            # A contour stored twice would cancel itself.
            if not any(np.array_equal(polygon, other) for other in planes[-1]):
                planes[-1].append(polygon)
        _add_degenerate_tips([contour @ basis for contour in degenerate], heights, planes)
        return cls(basis, np.array(heights), planes, exclusive)

    @property
    def centre(self) -> Array:
        middle = len(self.heights) // 2
        return self.basis @ [*self.planes[middle][0].mean(axis=0), self.heights[middle]]

    def rasterize(self, extents: SliceExtents, name: str) -> Volume:
        """A `ContourMask`; an empty `Volume` if the contours cancel in every plane."""
        points = np.concatenate([polygon for plane in self.planes for polygon in plane])
        is_small = np.ptp(points, axis=0).max() <= _SMALL_STRUCTURE_MM
        pixel_mm = _FINE_PIXEL_MM if is_small else _COARSE_PIXEL_MM
        first = (np.floor(points.min(axis=0) / pixel_mm) - 0.5) * pixel_mm
        width, height = (int(n) + 2 for n in (points.max(axis=0) - first) / pixel_mm)
        require_size((width, height, extents.layer_count), name)

        mask = np.zeros((extents.layer_count, height, width), bool)
        regions, boundaries, areas_mm2 = [], [], np.zeros(len(self.planes))
        trapezoid_origin = first[[1, 1, 0, 0, 0, 0]]
        for index, (polygons, layers) in enumerate(zip(self.planes, extents.layers, strict=True)):
            trapezoids, sides = decompose_plane(polygons, exclusive=self.is_xor)
            if len(trapezoids):
                mask[layers] = rasterise_plane(
                    (trapezoids - trapezoid_origin) / pixel_mm,
                    [(polygon - first) / pixel_mm for polygon in polygons],
                    (height, width),
                )
            areas_mm2[index] = compute_areas(trapezoids).sum()
            regions.append(quantize_trapezoids(trapezoids))
            if len(regions[-1]):
                boundaries.append(sides.astype(np.float32))
        origin = self.basis @ [*first, extents.origin_mm]
        axes = self.basis * [pixel_mm, pixel_mm, extents.spacing_mm]
        grid = Grid(mask.shape[::-1], build_affine(axes, origin))
        counts = np.array([len(region) for region in regions])
        if not counts.any():
            return Volume(mask, grid)
        geometry = ContourGeometry(
            self.basis,
            np.column_stack([extents.bottoms_mm, self.heights, extents.tops_mm])[counts > 0],
            areas_mm2[counts > 0],
            np.concatenate(regions),
            counts[counts > 0],
            np.concatenate(boundaries),
            np.array([len(boundary) for boundary in boundaries]),
        )
        return ContourMask(mask, grid, geometry=geometry)


def _add_degenerate_tips(contours: list[Array], heights: list[float], planes: list[list[Array]]) -> None:
    """Extend `heights` and `planes` by a point or line that closes the stack on the next slice.

    `contours` have no area, and are (n, 3) in the stack's frame. Any others among them are ignored.
    """
    if len(heights) < 2 or not contours:
        return
    for end, inner in ((0, 1), (-1, -2)):
        vertices = np.concatenate(planes[end])
        for contour in contours:
            xy, height = contour[:, :2], contour[:, 2].mean()
            gap_count = (height - heights[end]) / (heights[end] - heights[inner])
            is_over_end = (vertices.min(axis=0) <= xy.mean(axis=0)).all() and (
                xy.mean(axis=0) <= vertices.max(axis=0)
            ).all()
            is_flat = np.ptp(contour[:, 2]) <= _FLATNESS_MM
            if is_flat and is_over_end and 1 / MISSING_SLICE_RATIO < gap_count < MISSING_SLICE_RATIO:
                offsets = _DEGENERATE_HALF_WIDTH_MM * np.array([(1, 0), (0, 1), (-1, 0), (0, -1)])
                widened = (xy[:, None] + offsets).reshape(-1, 2)
                index = 0 if end == 0 else len(heights)
                heights.insert(index, height)
                planes.insert(index, [widened[ConvexHull(widened).vertices]])
                break


def _reject_outlier_contours(contours: list[Array], name: str) -> None:
    lows = np.sort([contour.min(axis=0) for contour in contours], axis=0)
    highs = np.sort([contour.max(axis=0) for contour in contours], axis=0)
    max_gap_mm = (lows[1:] - highs[:-1]).max(initial=0)
    if max_gap_mm > _MAX_GAP_MM or (highs[-1] - lows[0]).max() > _MAX_EXTENT_MM:
        points = np.concatenate(contours)
        distances = np.linalg.norm(points - np.median(points, axis=0), axis=1)
        position = ", ".join(f"{mm:.0f}" for mm in points[distances.argmax()])
        raise InputError(
            f"{name} has a stray contour at ({position}) mm, {distances.max() / 1000:.1f} m from "
            "the rest; delete that contour and export the structures again."
        )


def _reject_outlier_regions(regions: list[tuple[str, ContourStack]], path: str) -> None:
    """Raise `InputError` if a region is implausibly far from the others."""
    centres = np.array([stack.centre for _, stack in regions])
    if np.ptp(centres, axis=0).max() > _MAX_EXTENT_MM:
        largest = max(regions, key=lambda region: len(region[1].heights))
        distances = np.linalg.norm(centres - largest[1].centre, axis=1)
        raise InputError(
            f"{regions[distances.argmax()][0]} in {path} is a stray structure, "
            f"{distances.max() / 1000:.1f} m from {largest[0]}; "
            "delete it and export the structures again."
        )


def _compute_area_vector(contour: Array) -> Array:
    """Return the normal of the polygon `contour` (n, 3), scaled to its area in mm²."""
    offsets = contour - contour[0]
    products = offsets[:-1].T @ offsets[1:]  # np.cross takes many times as long
    return np.asarray((products - products.T)[[1, 2, 0], [2, 0, 1]] / 2)


def _compute_basis(areas: Array) -> Array:
    dominant_axis = int(np.abs(areas).sum(axis=0).argmax())
    normal = np.sign(areas[:, dominant_axis]) @ areas  # contours may run either way round
    normal /= np.linalg.norm(normal)
    in_plane_axis = np.eye(3)[(dominant_axis + 1) % 3]
    in_plane_axis = in_plane_axis - normal * (in_plane_axis @ normal)
    in_plane_axis /= np.linalg.norm(in_plane_axis)
    return np.column_stack([in_plane_axis, np.cross(normal, in_plane_axis), normal])
