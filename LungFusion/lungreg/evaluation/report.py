"""The report of an evaluation: a printed part to sign, and the remaining indices on the screen."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lungreg.core.errors import InputError
from lungreg.core.grid import Array, Grid
from lungreg.core.provenance import get_provenance
from lungreg.core.quality import Quality, create_warning
from lungreg.core.table import Cell, Field, Table, create_fields, format_cell
from lungreg.core.volume import Volume
from lungreg.io.inputs import is_path
from lungreg.numerics.intensities import estimate_hu_offset
from lungreg.numerics.interpolation import sample, sample_nearest
from lungreg.numerics.mapping import Mapping
from lungreg.report.charts import COLOURS, Chart, ColourBar
from lungreg.report.overlays import add_overlays, build_views, draw_outlines
from lungreg.report.page import Page
from lungreg.report.slices import WindowedVolume, to_rgb_image
from lungreg.tasks.alignment import Alignment

from .result import CHECK_FIELDS, STRUCTURE_FIELD, Evaluation
from .tolerances import ToleranceCheck

_COMPRESSION_RGB, _EXPANSION_RGB, _FOLD_RGB = np.array([0.1, 0.35, 0.9]), np.array([0.9, 0.15, 0.1]), (1, 0.9, 0)
_FIXED_RGB, _PROPAGATED_RGB = (1.0, 0.25, 1.0), (0.2, 0.8, 0.2)
_MAX_DRAWN_STRUCTURES, _MAX_PRINTED_STRUCTURES, _MAX_PRINTED_REASONS = 6, 18, 6
_MAX_REGION_COLUMNS = 8
_TABLE_HEADINGS = {
    "structures": "Structures, from voxels",
    "structures_before": "Structures before registration",
    "meshes": "Structures, from meshes",
    "deformation": "Deformation",
}
# After the levels of AAPM TG-132, as a secondary source gives them.
_ACCURACY_LEVELS = (
    "0 whole scan aligned",
    "1 locally aligned",
    "2 usable, with risk of deformation",
    "3 for diagnosis only",
    "4 not acceptable",
)
_IDENTIFIER_FIELDS = (
    Field("patient", "Patient"),
    Field("id", "ID"),
    *create_fields("born", "study_date", "series", "file"),
)


def _format_dimensions(lengths: Array) -> str:
    return " x ".join(f"{length:.3g}" for length in lengths)


def describe_method(description: str, transform: Any, forward: Mapping) -> str:
    """Return the user's `description`, then the origin of `transform` and the resolution of its map `forward`."""
    parts, grid = [description], forward.field_grid
    if isinstance(transform, Alignment):
        parts.append(f"LungFusion {transform.call.command} {getattr(transform, 'method', '')}".strip())
    elif get_provenance(transform).modality == "REG":
        parts.append("DICOM registration")
    kind = f"deformable, measured on nodes of {_format_dimensions(grid.spacing)} mm" if grid else "linear transform"
    text = "; ".join(filter(None, [*parts, kind]))
    return text if description else text[0].upper() + text[1:]


def build_scan_table(sources: Sequence[Any], volumes: Sequence[Volume | None], *, identifiers: bool) -> Table | None:
    """Describe the fixed and the moving volume, loaded from `sources`. With `identifiers`, name the patient."""
    if identifiers and not any(volumes):
        raise InputError("The identifiers are those of the images; give them.")
    rows: list[dict[Field, Cell]] = []
    for role, source, volume in zip(("Fixed", "Moving"), sources, volumes, strict=True):
        if volume is None:
            continue
        provenance, tags = volume.provenance, {}
        if identifiers and provenance.path:
            from lungreg.io.dicom.provenance import read_identifiers

            tags = read_identifiers(provenance.path)
        elif identifiers:
            tags = {"id": provenance.patient, "file": Path(source).name if is_path(source) else ""}
        row: dict[Field, Cell] = {
            Field("scan", "Scan"): role,
            Field("modality", "Modality"): provenance.modality or ("" if estimate_hu_offset(volume) is None else "CT"),
            Field("size", "Voxels"): " x ".join(map(str, volume.grid.size)),
            Field("spacing_mm", "Voxel", "mm"): _format_dimensions(volume.grid.spacing),
        }
        rows.append(row | {field: tags[field.key] for field in _IDENTIFIER_FIELDS if field.key in tags})
    fields = list(dict.fromkeys(field for row in rows for field, cell in row.items() if cell))
    return Table.from_fields(fields, ([row.get(field, "") for field in fields] for row in rows)) if rows else None


def _map_jacobian_to_rgb(determinants: Array) -> Array:
    log_ratios = np.log2(np.maximum(determinants, 1e-3)).clip(-1, 1)[..., None]
    return np.asarray(1 + np.abs(log_ratios) * np.where(log_ratios < 0, _COMPRESSION_RGB - 1, _EXPANSION_RGB - 1))


def _add_jacobian(page: Page, evaluation: Evaluation, background: WindowedVolume | None, centre: Array | None) -> None:
    jacobian, images = evaluation.jacobian, []
    for plane in build_views((evaluation.images[0] or jacobian).grid, centre):
        determinants = sample(jacobian, plane.points)
        colours = _map_jacobian_to_rgb(determinants)
        if background:
            colours *= 0.75 + 0.25 * background.sample(plane.points)[..., None]
        colours[determinants <= 0] = _FOLD_RGB
        images.append((plane.name, to_rgb_image(colours * jacobian.grid.contains(plane.points)[..., None])))
    page.add_heading("Jacobian")
    page.add_images(images)
    page.add_colour_bars(ColourBar("Moving over fixed volume (mL/mL)", 0.5, 2, _map_jacobian_to_rgb, (0.5, 1, 1.5, 2)))
    page.add_note("Yellow: folded. Black: outside the transform's field.")


def _add_outlines(page: Page, evaluation: Evaluation, background: WindowedVolume | None) -> None:
    """Draw the target, then the structures with the lowest Dice coefficients."""
    candidates = [
        (name != evaluation.metadata.target, structure.voxels.dice, name, structure.fixed, structure.propagated)
        for name, structure in evaluation.structures.items()
        if structure.voxels and structure.fixed and structure.propagated
    ]
    if not candidates:
        return
    images = []
    for _, _, name, fixed, propagated in sorted(candidates)[:_MAX_DRAWN_STRUCTURES]:
        box = fixed.grid.extend_to_points(propagated.grid.corners) if propagated.array.any() else fixed.grid
        size = np.where(np.equal(box.size, 1), 1, 1.2 * box.extent_mm.max() / box.spacing)
        planes = build_views(Grid.from_centre(np.ceil(size), box.axes, box.centre), fixed.grid.centre)
        plane = max(planes[1:] or planes, key=lambda plane: sample_nearest(fixed, plane.points).sum())
        pixels = background.sample(plane.points) if background else np.zeros(plane.points.shape[:2])
        pixels = draw_outlines(pixels, plane, [(fixed, _FIXED_RGB)], 7)
        pixels = draw_outlines(pixels, plane, [(propagated, _PROPAGATED_RGB)], 3)
        images.append((f"{name}, {plane.name.lower()}", to_rgb_image(pixels)))
    page.add_heading("Outlines")
    page.add_images(images, _MAX_DRAWN_STRUCTURES)
    page.add_legend({"Fixed structure": _FIXED_RGB, "Carried structure": _PROPAGATED_RGB})
    if background:
        page.add_colour_bars(background.build_colour_bar())


def _format_check(check: ToleranceCheck | None) -> Cell:
    if check is None or np.isnan(check.value):
        return None
    suffix = " OUTSIDE" * check.is_violated + " *" * (not check.independent)
    return f"{format_cell(check.value)} ({check.tolerance}){suffix}"


def _add_checks(page: Page, evaluation: Evaluation) -> None:
    """Tabulate the overall checks, then the structures: first the target, then those with a violation."""
    page.add_heading("Values and tolerances")
    page.add_table(Table.from_fields(CHECK_FIELDS, (check.to_row() for check in evaluation.build_overall_checks())))
    checks = {
        name: {check.field: check for check in evaluation.build_structure_checks(structure)}
        for name, structure in evaluation.structures.items()
    }

    def get_sort_key(name: str) -> tuple[bool, bool]:
        return name != evaluation.metadata.target, not any(check.is_violated for check in checks[name].values())

    if names := sorted(checks, key=get_sort_key)[:_MAX_PRINTED_STRUCTURES]:
        fields = [*max(checks.values(), key=len)]
        rows = [(name, *(_format_check(checks[name].get(field)) for field in fields)) for name in names]
        page.add_table(Table.from_fields([STRUCTURE_FIELD, *fields], rows))
    omitted = f"{len(checks) - len(names)} more structures are in summary.csv. " * (len(checks) > len(names))
    page.add_note(
        f"{omitted}The landmark error is the TRE, and the 95th percentile distance is HD95. "
        "A value that is not independent (*) proves little: the registration saw it or was "
        "built to meet it. The tolerances follow a second-hand summary of AAPM TG-132, not the "
        "report itself. Approval rests with the reviewer."
    )


def _add_transposed_table(page: Page, table: Table) -> None:
    """Add a table with one row for each column of `table`, which is too wide for the page."""
    for start in range(0, len(table.rows), _MAX_REGION_COLUMNS):
        names, *rows = zip(table.columns, *table.rows[start : start + _MAX_REGION_COLUMNS], strict=True)
        page.add_table(Table.from_fields([Field(name, name) for name in map(str, names)], rows))


def _draw_landmark_charts(table: Table, tolerance_mm: float) -> list[Chart]:
    before, errors = (np.array(table.column(key), float) for key in ("distance_before_mm", "error_mm"))
    x_range = 0, max(before.max(), tolerance_mm)
    scatter = Chart(x_range, (0, tolerance_mm, errors.max()), ("Distance before (mm)", "Error (mm)"))
    scatter.draw_line(x_range, (tolerance_mm,) * 2, COLOURS[1], 1)
    scatter.draw_points(before, errors)
    scatter.draw_legend({"tolerance": COLOURS[1]})
    cumulative = Chart((*x_range, errors.max()), (0, 100), ("Distance (mm)", "Landmarks within it (%)"))
    for distances, colour in ((before, COLOURS[-1]), (errors, COLOURS[0])):
        cumulative.draw_line([0, *np.sort(distances)], np.linspace(0, 100, len(distances) + 1), colour)
    cumulative.draw_legend({"before": COLOURS[-1], "after": COLOURS[0]})
    return [scatter, cumulative]


def _truncate_reasons(quality: Quality) -> Quality:
    """Replace the findings that do not fit on the printed page with their count. Notes are kept."""
    reasons = quality.select_reasons().findings
    if (omitted_count := len(reasons) - _MAX_PRINTED_REASONS) <= 1:
        return quality
    remainder = create_warning("reasons_omitted", "{count} more reasons are in summary.csv.", count=omitted_count)
    notes = [finding for finding in quality.findings if finding.severity == "note"]
    return Quality.from_findings([*reasons[:_MAX_PRINTED_REASONS], remainder, *notes])


def build_evaluation_report(evaluation: Evaluation) -> str:
    """Return the report as one HTML page."""
    page = Page("Accuracy of a registration", _truncate_reasons(evaluation.quality), compact=True)
    metadata, tables, (fixed, moving) = evaluation.metadata, evaluation.tables(), evaluation.images
    page.add_fields({"Purpose": metadata.purpose})
    page.add_fields({"Method": metadata.method})
    if metadata.scans is not None:
        page.add_table(metadata.scans)
    target = evaluation.structures[metadata.target].fixed if metadata.target else None
    centre = None if target is None else target.grid.centre
    if fixed and moving:
        page.add_heading(f"Overlays through {metadata.target}" if metadata.target else "Overlays")
        add_overlays(page, fixed, moving, evaluation.mapping, centre)
    background = WindowedVolume(fixed) if fixed else None
    _add_outlines(page, evaluation, background)
    _add_jacobian(page, evaluation, background, centre)
    _add_checks(page, evaluation)
    page.add_heading("Review")
    page.add_checkboxes("Accuracy level", _ACCURACY_LEVELS)
    page.add_fields({"Comments": ""})
    page.add_fields({"Reviewer": "", "Signature": "", "Date": ""})

    page.end_printed_part("Details, which are not printed")
    if "landmarks" in tables:
        page.add_heading("Landmarks")
        page.add_charts(_draw_landmark_charts(tables["landmarks"], evaluation.tolerance_mm))
    for name, heading in _TABLE_HEADINGS.items():
        if name in tables:
            page.add_heading(heading)
            _add_transposed_table(page, tables[name])
    if "mesh_geometry" in tables:
        page.add_heading("Meshes")
        page.add_table(tables["mesh_geometry"])
    return page.html()
