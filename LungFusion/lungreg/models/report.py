"""The report of a trained model."""

from dataclasses import replace

import numpy as np

from lungreg.report.charts import COLOURS, Chart
from lungreg.report.page import Page

from .result import DeformationModel

_PLOTTED_MODE_COUNT = 6


def build_model_report(model: DeformationModel) -> str:
    """Return the report as one HTML page."""
    page, counts = Page("Deformation model"), np.arange(len(model.modes) + 1)
    variance = Chart(counts, (0, 100), ("Modes", "Cumulative variance (%)"))
    variance.draw_line(counts, [0, *100 * model.cumulative_variance])
    error = Chart(counts, (0, model.leave_one_out_mm[0]), ("Modes", "Leave-one-out error (mm)"))
    error.draw_line(counts, model.leave_one_out_mm)
    page.add_charts([variance, error])
    plots = []
    for mode in range(min(_PLOTTED_MODE_COUNT, len(model.modes))):
        quantiles, weights = model.normal_plot(mode)
        title = f"Mode {mode + 1}, p = {model.normality[mode]:.2g}"
        plots.append(Chart((-3, 3), (-3, 3, *weights), ("Normal quantile", title), (300, 220)))
        plots[-1].draw_line((-3, 3), (-3, 3), COLOURS[1], 1)
        plots[-1].draw_points(quantiles, weights)
    page.add_heading("Normal probability plots of the weights")
    for start in range(0, len(plots), 3):
        page.add_charts(plots[start : start + 3])
    page.add_heading("Figures")
    # By number, since a subject's name may be a patient's.
    subjects = tuple(replace(subject, name=f"subject {i}") for i, subject in enumerate(model.subjects, 1))
    page.add_table(replace(model, subjects=subjects).summary())
    page.add_heading("Modes")
    page.add_table(model.mode_table())
    return page.html()
