"""The report's slices: V, Q and their ratio side by side over the registered CT, with outlines."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from PIL import Image
from scipy import ndimage

from lungreg.core.grid import Array, Grid
from lungreg.core.structures.structure import Structure
from lungreg.core.volume import Volume
from lungreg.numerics.interpolation import sample
from lungreg.report.charts import ColourBar
from lungreg.report.page import Page
from lungreg.report.slices import (
    Plane,
    WindowedVolume,
    blend_heat_map,
    build_heat_map_bar,
    build_orthogonal_planes,
    to_rgb_image,
)
from lungreg.segmentation.lobe_names import LUNGS, get_lung_name

from .colour_maps import blend_diverging_map, map_diverging_colours
from .quantification.defects import DEFECT_COLOURS
from .result import Fusion

type Figures = list[tuple[str, Image.Image]]

_AXIAL_PERCENTILES = {"Upper": 85, "Middle": 50, "Lower": 15}  # of the lungs' z coordinates
_LARGE_PIXELS, _SMALL_PIXELS = 320, 200
_MAX_LOG2_RATIO = 2.0  # the colours span V/Q from 1/4 to 4
_WINDOW_PERCENTILE, _WINDOW_LEVEL = 98, 0.85  # that percentile of the lungs' counts has this level of the colour map
_SYMBOLS = {"ventilation": "V", "perfusion": "Q"}
_VALUE_UNITS = {"map": "stored value"}  # by `Fusion.modality`; else counts


class FusedSlices:
    """Renders the views of a fusion, in the SPECT's space."""

    def __init__(self, result: Fusion) -> None:
        self._result, self._ct, self._lungs = result, WindowedVolume(result.ct), _sample_lungs(result)
        self._points = np.concatenate([*self._lungs.values()]) if self._lungs else result.fixed_grid.corners
        self._frame = Grid.from_points(self._points, np.eye(3), margin_mm=25)
        self._images = {name: result.align_tracer(name, result.tracers[name]) for name in result.table.tracers}
        self._max_counts = {
            name: max(float(np.percentile(_sample_counts(image, self._points), _WINDOW_PERCENTILE)), 1e-30)
            / _WINDOW_LEVEL
            for name, image in self._images.items()
        }
        self._defects = result.function[-len(DEFECT_COLOURS) :] if result.defects else []

    def add_orthogonal_views(self, page: Page) -> None:
        """Add three planes through the largest defect, a sagittal one through the other lung, and the colour bars."""
        centre = self._find_defect_centre()
        points = {lung: each.mean(axis=0) for lung, each in self._lungs.items()}
        if centre is not None:
            distances = {lung: abs(point[0] - centre[0]) for lung, point in points.items()}
            points[min(distances, key=distances.__getitem__)] = centre
        centre = self._points.mean(axis=0) if centre is None else centre
        axial, coronal, _ = build_orthogonal_planes(centre, self._frame, _LARGE_PIXELS)
        sagittal = [
            Plane(f"{n.split()[0]} sagittal", build_orthogonal_planes(p, self._frame, _SMALL_PIXELS)[2].points)
            for n, p in points.items()
        ]
        rows = [
            self._render(coronal),
            self._render(axial),
            [f for plane in sagittal for f in self._render(plane, is_small=True)],
        ]
        self._add_rows(page, rows)
        unit = _VALUE_UNITS.get(self._result.modality, "counts per voxel, as scanned")
        bars = [build_heat_map_bar(f"{name.title()} ({unit})", top) for name, top in self._max_counts.items()]
        if self._result.ratio is not None:
            label = "V/Q (1 in the best-preserved lung)"
            bars.append(ColourBar(label, 0, 2**_MAX_LOG2_RATIO, lambda v: map_diverging_colours(_scale_ratio(v))))
        page.add_colour_bars(*map(_quantize_bar, [*bars, self._ct.build_colour_bar()]))

    def add_axial_views(self, page: Page) -> None:
        """Add axial planes through the upper, the middle and the lower lungs."""
        heights, rows = np.percentile(self._points[:, 2], [*_AXIAL_PERCENTILES.values()]), []
        for name, z in zip(_AXIAL_PERCENTILES, heights, strict=True):
            plane = build_orthogonal_planes(np.array([*self._frame.centre[:2], z]), self._frame, _SMALL_PIXELS)[0]
            rows.append(self._render(Plane(name, plane.points)))
        self._add_rows(page, rows)

    def _add_rows(self, page: Page, rows: list[Figures]) -> None:
        """Add `rows`; with a single tracer, all on one line."""
        for figures in rows if len(self._images) > 1 else [[figure for row in rows for figure in row]]:
            page.add_images(figures)

    def _find_defect_centre(self) -> Array | None:
        """Return the lung point that maps nearest to the first defect: the largest mismatched one, if there is any."""
        if not (self._lungs and self._result.defects and self._result.defects.items):
            return None
        offsets = self._result.mapping.move(self._points) - self._result.defects.items[0].location_mm
        return np.asarray(self._points[np.square(offsets).sum(axis=1).argmin()])

    def _render(self, plane: Plane, *, is_small: bool = False) -> Figures:
        """Return each tracer with the regions' outlines, then the ratio with the defects'. `is_small` abbreviates."""
        result, figures = self._result, []
        ct_points = result.mapping.move(plane.points)
        background, outlines = self._ct.sample(ct_points), _draw_outlines(result.structures, plane.points, 1)
        for name, image in self._images.items():
            colours = blend_heat_map(background, _sample_counts(image, plane.points) / self._max_counts[name])
            figures.append(
                (
                    f"{plane.name}, {_SYMBOLS[name] if is_small else name}",
                    to_rgb_image(np.where(np.isnan(outlines), colours, outlines)),
                )
            )
        if (ratio := result.ratio) is not None:
            weights = sample(ratio.with_values(ratio.array > 0), plane.points) * ratio.grid.contains(plane.points)
            levels = _scale_ratio(sample(ratio, plane.points) / weights.clip(0.5))
            colours = blend_diverging_map(background, levels, weights > 0.5)
            outlines = _draw_outlines(self._defects, ct_points, 2)
            figures.append((f"{plane.name}, V/Q", to_rgb_image(np.where(np.isnan(outlines), colours, outlines))))
        return figures


def _sample_lungs(result: Fusion) -> dict[str, Array]:
    """Return a sample (n, 3) of each lung's points in the SPECT's space, the right lung first."""
    lungs = {}
    for lung in reversed(LUNGS):
        masks = [s.mask.crop((slice(None, None, 3),) * 3) for s in result.structures if get_lung_name(s.name) == lung]
        if parts := [mask.grid.get_points(mask.array) for mask in masks if mask.array.any()]:
            lungs[lung] = np.concatenate(parts)
    return lungs


def _sample_counts(image: Volume, points: Array) -> Array:
    return np.asarray(np.nan_to_num(sample(image, points), posinf=0) * image.grid.contains(points))


def _scale_ratio(ratios: Array) -> Array:
    return np.asarray(np.log2(ratios.clip(1e-3)) / _MAX_LOG2_RATIO)


def _draw_outlines(structures: Sequence[Structure], points: Array, width_pixels: int) -> Array:
    """Return [row, column, rgb], with NaN off the outlines. The masks are interpolated, since they are coarse."""
    colours = np.full(points.shape, np.nan)
    for structure in structures:
        inside = sample(structure.mask.pad(1), points) > 0.5
        colours[inside & ~ndimage.binary_erosion(inside, iterations=width_pixels)] = structure.colour
    return colours


def _quantize_bar(bar: ColourBar) -> ColourBar:
    """Restrict the colour map to 256 levels."""
    levels = np.linspace(bar.low, bar.high, 256)
    return replace(bar, colour_map=lambda values: bar.colour_map(levels)[np.searchsorted(levels[:-1], values)])
