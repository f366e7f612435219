"""The report of a comparison of methods."""

from collections.abc import Sequence

import numpy as np

from lungreg.core.grid import Array
from lungreg.core.table import format_cell
from lungreg.report.charts import COLOURS, Chart
from lungreg.report.page import Page

from .result import SIGNIFICANCE_LEVEL, Comparison

_BOX_HALF_WIDTH = 0.25


def draw_box_plot(names: Sequence[str], values: Array, title: str) -> Chart:
    """Draw Tukey's box plot of `values` [name, sample], with whiskers of at most 1.5 interquartile ranges."""
    chart = Chart(list(names), values, ("", title), (900, 240))
    for x, row in enumerate(values):
        row = row[~np.isnan(row)]
        if len(row) == 0:
            continue
        low, median, high = np.percentile(row, [25, 50, 75])
        is_inlier = (row >= low - 1.5 * (high - low)) & (row <= high + 1.5 * (high - low))
        colour, x_range = COLOURS[(x - 1) % len(COLOURS)], (x - _BOX_HALF_WIDTH, x + _BOX_HALF_WIDTH)
        chart.draw_line((x, x), (row[is_inlier].min(), row[is_inlier].max()), colour, 1.5)
        chart.draw_rectangle(x_range, (low, high), colour)
        chart.draw_line(x_range, (median, median), "#111", 2)
        chart.draw_points(np.full((~is_inlier).sum(), x), row[~is_inlier], colour)
    return chart


def build_comparison_report(comparison: Comparison) -> str:
    """Return the report as one HTML page."""
    page = Page("Comparison of methods", comparison.quality)
    page.add_heading(f"Means over {len(comparison.phases)} pairs")
    page.add_table(comparison.summary())
    page.add_note(
        f"Two methods differ if Kruskal-Wallis and then Wilcoxon's rank sum give p < {SIGNIFICANCE_LEVEL}, "
        "without a correction for many tests. The pairs share one patient and one reference, so "
        "this says nothing of other patients. Correlation and automatic lungs are not independent: "
        "the methods optimise the one or are guided by the other."
    )
    for measure, values in comparison.measures.items():
        page.add_heading(measure.label)
        if not np.isnan(values).all():
            page.add_charts([draw_box_plot(comparison.methods, values, measure.label)])
        page.add_table(comparison.statistics(measure.key))
        page.add_note(f"Kruskal-Wallis p: {format_cell(comparison.p_value(measure.key))}")
    return page.html()
