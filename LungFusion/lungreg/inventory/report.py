"""The report of an inventory."""

from lungreg.core.table import Table
from lungreg.report.page import Page

from .result import Inventory


def render_inventory_report(inventory: Inventory) -> str:
    """The report as one HTML page."""
    page, series = Page("Inventory", inventory.quality), inventory.series
    sections = {
        "Patients": inventory.patients,
        "Cases": inventory.describe_cases(),
        "Series": Table.from_fields(series.fields[:-1], (row[:-1] for row in series.rows)),  # without references
        "Structure names": inventory.names,
    }
    for heading, table in sections.items():
        if table.rows:
            page.add_heading(heading)
            page.add_table(table)
    return page.html()
