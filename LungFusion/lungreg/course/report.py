"""The report of a course."""

import numpy as np

from lungreg.core.structures.structure import Colour
from lungreg.core.table import Table
from lungreg.dose.report import add_constraints, get_structure_colours
from lungreg.report.charts import Chart, format_css_colour
from lungreg.report.overlays import add_map
from lungreg.report.page import Page

from .result import TREND_FIELDS, Course

_HEADLINE_METRICS = "Mean", "D95", "D2"


def _build_dvh_chart(course: Course, colours: dict[str, Colour]) -> Chart:
    levels = max(course.statistics.dose_levels, course.planned.dose_levels, key=lambda each: each[-1])
    labels = f"Dose ({course.statistics.unit})", "Volume (%): accumulated, solid, with its range; planned, dashed"
    chart = Chart(levels, (0, 100), labels, (760, 300))
    for accumulated, planned in zip(course.statistics, course.planned, strict=True):
        colour = format_css_colour(colours[planned.name])
        curve, *bounds = (each.dvh.get_volume_percents(levels) for each in (accumulated, *accumulated.bounds))
        if bounds:
            chart.draw_band(levels, bounds[0], bounds[1], colour)
        chart.draw_line(levels, curve, colour, 1.5)
        chart.draw_line(levels, planned.dvh.get_volume_percents(levels), colour, 1, dashed=True)
    return chart


def _build_trend_chart(course: Course, key: str, colours: dict[str, Colour]) -> Chart:
    table = course.build_trend_curves(key)
    times, *curves = np.array(table.rows, float).T
    chart = Chart(times, np.r_[0, 1, np.ravel(curves)], (table.columns[0], TREND_FIELDS[key].label), (300, 200))
    for name, curve in zip(table.columns[1:], curves, strict=True):
        colour, is_measured = format_css_colour(colours[name]), ~np.isnan(curve)
        chart.draw_line(times, curve, colour, 2.5 if name == course.target else 1)
        chart.draw_points(times[is_measured], curve[is_measured], colour)
    return chart


def _build_side_by_side_table(course: Course) -> Table:
    """One row for each structure, in which each cell has the planned and the accumulated value with its range."""
    metrics = [metric for metric in course.statistics.metrics if metric.name in _HEADLINE_METRICS]
    rows = []
    for accumulated, planned in zip(course.statistics, course.planned, strict=True):
        values = ((planned[metric], accumulated[metric], *accumulated.range(metric)) for metric in metrics)
        rows.append(
            (planned.name, *("{:.1f} → {:.1f} [{:.1f}, {:.1f}]".format(*each).replace("nan", "?") for each in values))
        )
    return Table(("Structure", *(course.create_field(metric).label for metric in metrics)), tuple(rows))


def render_course_report(course: Course) -> str:
    """The report as one HTML page."""
    page = Page("Dose accumulation over a course", course.quality.select_reasons(), compact=True)
    colours = get_structure_colours(course.statistics)
    for note in course.quality.notes:
        page.add_note(note)
    page.add_heading(
        f"Planned → accumulated [range], over {course.delivered_count} of {course.fraction_count} fractions"
    )
    page.add_table(_build_side_by_side_table(course))
    page.add_charts([_build_dvh_chart(course, colours)])
    page.add_legend(colours)
    page.add_note(
        "Range: every point takes the least, or the largest, dose within the registrations' mean error bound."
    )

    add_constraints(page, course.statistics)
    page.add_heading("Trends")
    page.add_charts(
        [_build_trend_chart(course, key, colours) for key in ("volume_change_percent", "shift_mm", "mean_change_gy")]
    )
    page.add_note(
        "Shift: of the centroid, from its planned position in the room. Mean: if every fraction were like that scan."
    )
    scans = course.scan_table()
    page.add_table(Table.from_fields(scans.fields[:-1], (row[:-1] for row in scans.rows)))

    page.add_heading("Accumulated dose on the planning CT")
    structures = course.statistics.outlines
    add_map(
        page,
        course.dose_volume,
        "Dose (Gy)",
        course.ct,
        through=next(each.mask.grid.centre for each in structures if each.name == course.target),
        outlines=[(each.mask, colours[each.name]) for each in structures],
    )
    page.end_printed_part("All statistics")
    page.add_table(course.comparison_table())
    return page.html()
