"""Overlays for a page: two images before and after a mapping, a map over a scan, and structures' outlines."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from lungreg.core.grid import Array, Grid
from lungreg.core.structures.structure import Colour
from lungreg.core.volume import Volume
from lungreg.numerics.interpolation import sample, sample_nearest
from lungreg.numerics.mapping import Mapping

from .page import Page
from .slices import (
    GREEN,
    MAGENTA,
    Plane,
    WindowedVolume,
    blend_heat_map,
    build_heat_map_bar,
    build_orthogonal_planes,
    render_overlay,
    to_rgb_image,
)

type ColouredMask = tuple[Volume, Colour]
_SLICE_PIXELS = 480
_HATCH_COLOUR, _HATCH_PIXELS = (0.25, 0.35, 0.6), 8


def build_views(grid: Grid, point: Array | None = None) -> list[Plane]:
    """Return the three orthogonal planes through `point`, or the plane of a single-slice `grid`.

    The default point lies in the right lung of most chest scans; their centre lies in the heart.
    """
    if grid.size.count(1) != 1:
        default_point = grid.centre + np.ptp(grid.corners, axis=0) * (-0.17, 0.08, 0.0)
        return build_orthogonal_planes(default_point if point is None else point, grid)
    grid = Volume(np.broadcast_to(0, grid.shape), grid).to_axis_aligned().grid
    pixel_mm = grid.extent_mm.max() / _SLICE_PIXELS
    points = grid.with_spacing(np.where(np.equal(grid.size, 1), grid.spacing, pixel_mm)).get_points()
    return [Plane("Slice", points[::-1].squeeze())]


def add_overlays(page: Page, fixed: Volume, moving: Volume, mapping: Mapping, through: Array | None = None) -> None:
    """Add views through the point `through`, before and after `mapping`, which takes fixed points to moving ones."""
    planes = build_views(fixed.grid, through)
    target, source = WindowedVolume(fixed), WindowedVolume(moving)
    backgrounds = [target.sample(plane.points) for plane in planes]
    page.add_note("Fixed image in magenta, moving image in green: grey where they agree.")
    before, after = (
        [
            (f"{plane.name}, {stage}", render_overlay(background, source.sample(move(plane.points))))
            for plane, background in zip(planes, backgrounds, strict=True)
        ]
        for stage, move in (("before", lambda points: points), ("after", mapping.move))
    )
    for row in [before + after] if len(planes) == 1 else [before, after]:
        page.add_images(row)
    page.add_colour_bars(target.build_colour_bar("Fixed", MAGENTA), source.build_colour_bar("Moving", GREEN))


def draw_outlines(colours: Array, plane: Plane, outlines: Sequence[ColouredMask], width: int = 1) -> Array:
    """Return a copy of `colours`, [row, column, rgb] or [row, column], with outlines of `width` pixels."""
    colours = np.array(np.broadcast_to(np.atleast_3d(colours), plane.points.shape))
    for mask, colour in outlines:
        inside = sample_nearest(mask, plane.points)
        colours[inside & ~ndimage.binary_erosion(inside, iterations=width, border_value=1)] = colour
    return colours


def build_view_frame(grid: Grid, margin_mm: float) -> Grid:
    """Return an axis-aligned cube around `grid` and its margin, for close-ups of one size in every view."""
    side = np.ptp(grid.corners, axis=0).max() + 2 * margin_mm
    return Grid.from_centre((2, 2, 2), np.eye(3) * side / 2, grid.centre)


def add_map(
    page: Page,
    values: Volume,
    label: str,
    scan: Volume | None,
    *,
    top: float | None = None,
    through: Array | None = None,
    outlines: Sequence[ColouredMask] = (),
    hatched: Volume | None = None,
) -> None:
    """Add three views of the map `values` over `scan`, with their colour bars.

    Parameters
    ----------
    label
        The quantity and its unit, such as "Dose (Gy)".
    top
        The upper limit of the colour map; by default the maximum of `values`.
    through
        The point that the views contain, in LPS mm.
    hatched
        A mask of unreliable voxels. By default NaN values are hatched.
    """
    top = float(np.nanmax(values.array)) if top is None else top
    windowed, images, any_hatched = scan and WindowedVolume(scan), [], False
    for plane in build_views((scan or values).grid, through):
        levels = sample(values, plane.points) * values.grid.contains(plane.points) / max(top, 1e-9)
        background = windowed.sample(plane.points) if windowed else np.zeros(levels.shape)
        colours = blend_heat_map(background, np.nan_to_num(levels))
        is_unreliable = np.isnan(levels) if hatched is None else sample_nearest(hatched, plane.points)
        colours[is_unreliable & (np.indices(levels.shape).sum(axis=0) % _HATCH_PIXELS == 0)] = _HATCH_COLOUR
        any_hatched |= bool(is_unreliable.any())
        images.append((plane.name, to_rgb_image(draw_outlines(colours, plane, outlines))))
    page.add_images(images)
    page.add_colour_bars(build_heat_map_bar(label, top), *([windowed.build_colour_bar()] if windowed else []))
    if any_hatched:
        page.add_note("Hatched: not known." if hatched is None else "Hatched: not to be trusted.")
