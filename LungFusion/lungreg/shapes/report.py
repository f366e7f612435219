"""The report of a shape alignment."""

from lungreg.report.overlays import add_overlays
from lungreg.report.page import Page

from .result import ShapeAlignment


def build_alignment_report(result: ShapeAlignment) -> str:
    """Return the HTML report: overlays of the two shapes, and the summary."""
    page = Page("Shape alignment", result.quality)
    add_overlays(page, result.target.pad(6), result.source.pad(1), result.mapping)
    page.add_heading("Figures")
    page.add_table(result.summary())
    return page.html()
