"""The report of dose statistics."""

from collections.abc import Sequence

import numpy as np

from lungreg.core.structures.roles import select_innermost_targets
from lungreg.core.structures.structure import Colour, get_palette_colour
from lungreg.core.table import Table
from lungreg.report.charts import Chart, format_css_colour
from lungreg.report.overlays import add_map
from lungreg.report.page import Page

from .dvh import StructureDose
from .result import DoseStatistics


def get_structure_colours(statistics: DoseStatistics) -> dict[str, Colour]:
    """Each structure's colour by name, as in its exported files and in Slicer."""
    return {each.name: each.colour or get_palette_colour(index) for index, each in enumerate(statistics)}


def _build_chart(statistics: DoseStatistics, structures: Sequence[StructureDose], *, by_function: bool) -> Chart:
    levels, colours = statistics.dose_levels, get_structure_colours(statistics)
    y_title = "Function, solid, and volume, dashed (%)" if by_function else "Volume (%)"
    chart = Chart(levels, (0, 100), (f"Dose ({statistics.unit})", y_title), (760, 300))
    for structure in structures:
        curve, *bounds = (
            (each.functional if by_function and each.functional else each.dvh).get_volume_percents(levels)
            for each in (structure, *structure.bounds)
        )
        colour = format_css_colour(colours[structure.name])
        if bounds:
            chart.draw_band(levels, bounds[0], bounds[1], colour)
        chart.draw_line(levels, curve, colour, 1.5)
        if by_function:
            chart.draw_line(levels, structure.dvh.get_volume_percents(levels), colour, 1, dashed=True)
    return chart


def add_constraints(page: Page, statistics: DoseStatistics) -> None:
    """Add the table of constraints, if there are any. The verdict gives their locations and reasons."""
    if not statistics.constraints:
        return
    table = statistics.constraint_table()
    omitted = {"reason", *(f"location_{axis}_mm" for axis in "lps")} | (
        set() if statistics.has_ranges else {"lowest", "highest"}
    )
    indices = [index for index, each in enumerate(table.fields) if each.key not in omitted]
    page.add_heading("Constraints")
    page.add_table(
        Table.from_fields([table.fields[i] for i in indices], ([row[i] for i in indices] for row in table.rows))
    )
    page.add_note(
        "Available: the uniform dose, in the row's quantity, that could be added before the limit is reached. "
        "A negative one is the excess."
    )


def render_dose_report(statistics: DoseStatistics) -> str:
    """The report as one HTML page."""
    page, colours = Page("Dose statistics", statistics.quality, compact=True), get_structure_colours(statistics)
    add_constraints(page, statistics)
    if statistics.is_sum:
        page.add_heading("The sum of these courses" if len(statistics.courses.rows) > 1 else "The course")
        page.add_table(statistics.courses)
    if statistics.is_sum and statistics.quantity in ("EQD2", "BED"):
        has_recovery = any(any(structure.recovery) for structure in statistics)
        page.add_note(
            f"Each course is converted to {statistics.quantity} with its own dose per fraction and "
            "each structure's alpha/beta, and then added. "
            + ("Recovery is deducted as the facts below list it." if has_recovery else "No recovery is assumed.")
        )
    page.add_heading("Dose-volume histograms")
    page.add_charts([_build_chart(statistics, statistics.structures, by_function=False)])
    page.add_legend(colours)
    page.add_table(statistics.table(ranges=True))
    if statistics.has_ranges:
        page.add_note(
            "Lowest, highest and bands: every point takes the least, or the largest, dose within the "
            "registration's error bound."
        )
    if weighted := [structure for structure in statistics if structure.functional]:
        page.add_heading("Dose-function histograms")
        page.add_charts([_build_chart(statistics, weighted, by_function=True)])
        page.add_legend({structure.name: colours[structure.name] for structure in weighted})

    total, targets = statistics.total_volume, select_innermost_targets(statistics.outlines)
    page.add_heading("Total dose" if statistics.is_sum else "Dose")
    max_index = np.unravel_index(np.nanargmax(total.array), total.grid.shape)
    through = targets[0].mask.grid.centre if targets else total.grid.to_physical(max_index[::-1])
    if violation := next((c for c in statistics.constraints if c.status == "fail" and c.location_mm), None):
        page.add_note(f"The views contain the point at which {violation.structure} fails {violation.metric}.")
        through = np.array(violation.location_mm)
    add_map(
        page,
        total,
        f"Dose ({statistics.unit})",
        statistics.ct,
        through=through,
        outlines=[(s.mask, colours[s.name]) for s in statistics.outlines],
    )
    page.add_heading("Facts and their sources")
    page.add_table(statistics.facts)
    return page.html()
