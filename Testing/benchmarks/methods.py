"""The thesis's comparison of methods, and of one against four flow controls, on popi_4d."""

from dataclasses import replace

import SimpleITK as sitk

import lungreg
from lungreg import FlowSettings
from lungreg.core.table import format_cell
from support import ImagePair, read_points

from .changes import read_changed_case
from .harness import print_table

REFERENCE = 1  # phase 10
_PUBLISHED = FlowSettings.published()
CONTROLS = {
    "Published, one control": ("pfof", replace(_PUBLISHED, smoothness=(6000.0,) * 3, damping=0.0)),
    "Published, four controls": ("pfof", _PUBLISHED),
    "Default, one control": ("pfof", FlowSettings(damping=0.0)),
    "Default, four controls": ("pfof", FlowSettings().scaled((1, 1, 2.5))),
}


def generate_published_rows(data):
    pairs = {name: ImagePair.read(data / "ct" / name) for name in ("popi_pair", "followup")}
    for name, pair in (pairs | {"simulated, 2 mm": read_changed_case(data, "unchanged")}).items():
        result = lungreg.register(pair.fixed, pair.moving, flow=_PUBLISHED)
        errors = (float(pair.compute_mean_tre(each)) for each in (sitk.Transform(), result.transform))
        yield name, *errors, result.quality.verdict


def run(data, programs):
    columns = ["", "Before, mm", "After, mm", "Verdict"]
    print_table("The published flow on pairs", columns, generate_published_rows(data))
    paths = sorted((data / "ct" / "popi_4d").glob("phase_??.nrrd"))
    phases = [lungreg.read_image(path) for path in paths]
    points = [read_points(path.with_name(f"{path.stem}_landmarks.csv")) for path in paths]
    methods = ["pf", "of", "pfof"] + ["demons", "diffeomorphic-demons"] * ("demons" in programs)
    for title, variants in (("Methods", methods), ("Flow controls", CONTROLS)):
        comparison = lungreg.compare_methods(phases, reference=REFERENCE, landmarks=points, methods=variants)
        for name, table in (
            ("means over nine pairs", comparison.summary()),
            ("landmark error in mm", comparison.statistics("Landmark error (mm)")),
        ):
            rows = ([format_cell(cell) for cell in row] for row in table.rows)
            print_table(f"{title} on popi_4d: {name}", table.columns, rows)
