"""The report of a fusion. It imports without numba, so that a panel can renew the prediction."""

from lungreg.core.table import Table
from lungreg.fusion.quantification.defects import DEFECT_COLOURS, DEFECT_NAMES
from lungreg.fusion.quantification.surgery import format_prediction_table
from lungreg.fusion.quantification.table import LobarTable
from lungreg.report.charts import COLOURS, Chart
from lungreg.report.page import RESEARCH_NOTICE, Page

from .result import Fusion

PREDICTION_PART = "prediction"  # the key in the report's `Page`
_COLUMN_DEFINITIONS = {  # by what follows the first word of a column's key
    "uncertainty": "V and Q are corrected shares of both lungs, and \u00b1 the half-width of their 95% range, "
    "as calibrated on simulated studies.",
    "counts": "Counts and plain shares are sums inside the outlines, without any correction. "
    "The counts outside the lobes include those that the camera's blur and scatter moved there from the lungs.",
    "ratio": "The table's ratio is that of the two shares, so both lungs together have 1. "
    "The V/Q images show the scans' ratio, scaled to 1 in the best-preserved lung.",
}
_DEFECT_DEFINITIONS = (
    "Mismatched lung is ventilated but not perfused, a matched defect is neither, and a reverse mismatch is perfused "
    "but not ventilated, each against the best-preserved lung; their percentages are of the lungs' volume. "
    "Depth is the part of the expected tracer that is "
    "missing in a defect's core. Volumes and L, P, S coordinates are the CT's.",
)
_OTHER_DEFINITIONS = (
    "Emphysema is the share below -950 HU. In the coronal and axial views the patient's right is on the left; "
    "in the sagittal views the front is on the left.",
)


def render_prediction_part(prediction: Table | None) -> str:
    """Return the HTML for a table from `LobarTable.build_surgery_table`; empty without a prediction."""
    page = Page()
    if prediction is not None and prediction.rows:
        page.add_heading(f"Predicted after surgery: without {prediction.column('removed')[0]}")
        page.add_table(format_prediction_table(prediction))
    return page.parts["body"]


def build_fusion_page(result: Fusion) -> Page:
    """Build the report, with the postoperative prediction as a replaceable part."""
    from .slices import FusedSlices  # imports numba

    table, slices = result.table, FusedSlices(result)
    title = f"{' and '.join(table.tracers).capitalize()} by {'zone' if table.has_zones else 'lobe'}"
    page = Page(title, result.quality, compact=True)
    page.add_note(RESEARCH_NOTICE)
    if result.defects:
        page.add_fields(result.defects.format_totals())
    slices.add_orthogonal_views(page)
    defect_colours = {DEFECT_NAMES[kind]: colour for kind, colour in DEFECT_COLOURS.items()} if result.defects else {}
    page.add_legend({s.name: s.colour for s in result.structures if s.colour} | defect_colours)
    page.add_table(table.to_table())
    page.start_part(PREDICTION_PART, render_prediction_part(result.surgery))
    page.start_part("corrections")
    if result.defects and result.defects.items:
        page.add_heading("Defects")
        page.add_table(result.defects.to_table())
    page.add_heading("Corrections")
    page.add_note(" ".join(result.corrections))
    page.add_heading("Definitions")
    page.add_note(" ".join(_list_definitions(result)))

    page.end_printed_part("Details, which are not printed")
    if not result.quality.failed:
        page.add_charts([_build_bar_chart(table)])
    slices.add_axial_views(page)
    page.add_heading("The fit")
    page.add_table(Table.from_measures(result.get_fit_measures()))
    return page


def _list_definitions(result: Fusion) -> list[str]:
    """Return the definition of each figure that the report shows."""
    keys = {field.key.partition("_")[2] for field in result.table.to_table().fields}
    texts = [text for suffix, text in _COLUMN_DEFINITIONS.items() if suffix in keys]
    return [*texts, *(_DEFECT_DEFINITIONS if result.defects else ()), *_OTHER_DEFINITIONS]


def _build_bar_chart(table: LobarTable) -> Chart:
    rows = table.rows.values()
    series = [[(r.get_value(t, "percent"), r.get_value(t, "uncertainty")) for r in rows] for t in table.tracers]
    max_percent = max(percent + half_width for bars in series for percent, half_width in bars)
    chart = Chart(list(table.rows), (0, max_percent), ("", "Share (%), with its 95% range"), (760, 120))
    for index, bars in enumerate(series):
        for position, (percent, half_width) in enumerate(bars):
            left = position + 0.3 * (index - len(series) / 2)
            chart.draw_rectangle((left, left + 0.28), (0, percent), COLOURS[index])
            chart.draw_line([left + 0.14] * 2, (max(percent - half_width, 0), percent + half_width), "#222", 1.5)
    chart.draw_legend({tracer.title(): COLOURS[index] for index, tracer in enumerate(table.tracers)})
    return chart
