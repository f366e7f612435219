"""The report of a comparison of two fusions."""

from collections.abc import Iterable

import numpy as np

from lungreg.core.grid import Array, Grid
from lungreg.core.structures.structure import Structure, subsample_mask_points
from lungreg.core.table import Field, Table
from lungreg.core.volume import Volume
from lungreg.fusion.colour_maps import blend_diverging_map, map_diverging_colours
from lungreg.numerics.interpolation import sample
from lungreg.report.charts import ColourBar
from lungreg.report.overlays import draw_outlines
from lungreg.report.page import RESEARCH_NOTICE, Page
from lungreg.report.slices import (
    WindowedVolume,
    blend_heat_map,
    build_heat_map_bar,
    build_orthogonal_planes,
    to_rgb_image,
)

from .result import FunctionComparison, RegionChange

CHANGE_COLOURS = {"recovered": (0.1, 0.8, 0.3), "worsened": (1.0, 0.85, 0.1), "persistent": (0.2, 0.2, 0.2)}
_MAX_FUNCTION_PERCENT = 150.0
_VIEW_PIXELS = 300
_FIELDS = (
    Field("name", "Region"),
    Field("status", "Status"),
    Field("function", "Function", "%"),
    Field("function_change", "Change", "points"),
    Field("share", "Share", "%"),
    Field("share_change", "Share change", "points"),
    *(Field(f"{key}_ml", key.title(), "mL", 0) for key in CHANGE_COLOURS),
)
_DEFINITIONS = (
    "Function is a region's mean uptake in percent of the best-preserved lung's, without the gradient of gravity; "
    "it does not change when other regions do. Share is its percentage of both lungs' uptake, which falls when "
    "other regions recover. \u00b1 is the half-width of a change's 95% range, from simulated studies. "
    "Recovered and worsened lung differ by a factor of 1.8 or more; a persistent defect is in both studies. "
    "Volumes are in the earlier CT. A change that is equal in all of the lungs cannot be seen. "
    "In the coronal and axial views the patient's right is on the left."
)


def render_comparison_report(result: FunctionComparison) -> str:
    """Return the HTML page: the totals, and for each tracer the maps and the regions' table."""
    page = Page("Change in lung function", result.quality, compact=True)
    page.add_note(RESEARCH_NOTICE)
    if not result.changes:
        return page.html()
    page.add_fields({field.name: f"{volume_ml:.0f} mL" for field, volume_ml in result.list_totals()[:3]})
    if result.mismatched_ml:
        page.add_fields({"Mismatched": "{:.0f} mL before, {:.0f} mL after".format(*result.mismatched_ml)})
    for index, tracer in enumerate(result.changes):
        page.add_heading(tracer.title())
        count = len(CHANGE_COLOURS)
        _add_slices(page, result, tracer, result.structures[count * index : count * (index + 1)])
        page.add_table(_format_changes(result.changes[tracer].values()))
    page.add_note(_DEFINITIONS)
    return page.html()


def _format_changes(changes: Iterable[RegionChange]) -> Table:
    """Return a table that fits the page: each pair of values, and each change with its range, in one cell."""
    rows = [
        (
            each.name,
            each.status,
            f"{each.function_before:.0f} \u2192 {each.function_after:.0f}",
            f"{each.function_change:+z.0f} \u00b1 {each.function_uncertainty:.0f}",
            f"{each.share_before:.1f} \u2192 {each.share_after:.1f}",
            f"{each.share_change:+z.1f} \u00b1 {each.share_uncertainty:.1f}",
            each.recovered_ml,
            each.worsened_ml,
            each.persistent_ml,
        )
        for each in changes
    ]
    return Table.from_fields(_FIELDS, rows)


def _find_view_centre(structures: list[Structure], lungs: Volume) -> Array:
    """Return a point in the largest of `structures`; without any, in the right lung."""
    largest = max(structures, key=lambda structure: np.count_nonzero(structure.mask.array))
    points = subsample_mask_points(largest.mask if largest.mask.array.any() else lungs)
    is_right = points[:, 0] < lungs.grid.centre[0]
    points = points[is_right] if is_right.mean() > 0.4 else points[~is_right]
    return np.asarray(points[np.square(points - points.mean(axis=0)).sum(axis=1).argmin()])


def _add_slices(page: Page, result: FunctionComparison, tracer: str, structures: list[Structure]) -> None:
    """Add a row for each plane: function before, function after, and the change with the outlines of `structures`."""
    before, after = result.function_maps[tracer]
    lungs, ct = before.with_values(before.array > 0), WindowedVolume(result.ct)
    frame = Grid.from_points(subsample_mask_points(lungs), np.eye(3), margin_mm=15)
    outlines = [(structure.mask, structure.colour) for structure in structures if structure.colour]
    rows = []
    for plane in build_orthogonal_planes(_find_view_centre(structures, lungs), frame, _VIEW_PIXELS):
        background, weights = ct.sample(plane.points), sample(lungs.pad(1), plane.points)
        first, second = (sample(v, plane.points) / weights.clip(0.5) * (weights > 0.5) for v in (before, after))
        change = blend_diverging_map(background, (first - second) / 100, weights > 0.5)
        images = {
            "before": blend_heat_map(background, first / _MAX_FUNCTION_PERCENT),
            "after": blend_heat_map(background, second / _MAX_FUNCTION_PERCENT),
            "change": draw_outlines(change, plane, outlines, 2),
        }
        rows.append([(f"{plane.name}, {name}", to_rgb_image(colours)) for name, colours in images.items()])
    page.add_images(rows[1])
    page.add_images(rows[0] + rows[2])
    page.add_colour_bars(
        build_heat_map_bar("Function (% of the best-preserved lung)", _MAX_FUNCTION_PERCENT),
        ColourBar("Change (points)", -100, 100, lambda values: map_diverging_colours(-values / 100)),
    )
    page.add_legend({key.title(): colour for key, colour in CHANGE_COLOURS.items()})
