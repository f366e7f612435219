"""The report of `commission`: the cases with instructions, or the scores to sign."""

import numpy as np

from lungreg.core.table import Table
from lungreg.report.overlays import add_map
from lungreg.report.page import Page

from .deformations import deform_ct
from .result import Commissioning

_INSTRUCTIONS = (
    "Import the directory dicom into the system under test. It holds one test patient with the original CT and a "
    "series for each case. Register each case with the original, in either direction, and export the registrations. "
    "Then run the same command with --registrations. Do not import the directory truth, which holds the answers."
)
_LIMITS = (
    "Errors are distances from the true displacement, in the tissue that both images show. The limits are those of "
    "AAPM TG-132 as Latifi et al. quote them (JACMP 19(4), 2018): 2 mm on average and 5 mm at worst for a deformable "
    "registration, and half a voxel for a rigid one. The deformations are smooth, without sliding, so a pass does not "
    "replace tests on patients' own pairs of scans."
)


def render_commissioning_report(result: Commissioning) -> str:
    """The report as one HTML page."""
    assert result.ct is not None
    if not result.scores:
        page = Page("Commissioning: the cases")
        page.add_note(_INSTRUCTIONS)
        page.add_table(result.case_table())
        for case in result.cases[-2:]:
            field = case.mapping.field
            assert field is not None
            lengths = field.with_values(np.linalg.norm(field.array, axis=-1))
            page.add_heading(f"Case {case.name}")
            add_map(page, lengths, "True displacement (mm)", result.ct)
        return page.html()

    page, table = Page("Commissioning of a registration system", result.quality, compact=True), result.score_table()
    page.add_fields({"System and settings": result.system})
    page.add_table(Table.from_fields(table.fields[:10], (row[:10] for row in table.rows)))
    page.add_note(_LIMITS)
    page.add_table(result.case_table())
    page.add_fields({"Physicist": "", "Date": "", "Signature": ""})
    page.end_printed_part("Where the errors are")
    for score in result.scores:
        assert score.error_map is not None
        image = deform_ct(result.ct, result[score.case]) if score.fixed == "deformed" else result.ct
        page.add_heading(f"Case {score.case}, through its largest error")
        position = np.array(score.regions["Patient"].largest_error_position)
        add_map(page, score.error_map, "Error (mm)", image, top=score.max_limit_mm, through=position)
    return page.html()
