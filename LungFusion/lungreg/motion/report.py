"""The report of a tracked 4D series."""

import numpy as np
from PIL import Image

from lungreg.core.dose_metadata import format_unit
from lungreg.core.grid import Array
from lungreg.core.structures.structure import get_palette_colour
from lungreg.core.table import Table
from lungreg.core.volume import Volume
from lungreg.dose.loading import get_metadata
from lungreg.report.charts import COLOURS, Chart
from lungreg.report.overlays import add_map, add_overlays, build_view_frame, draw_outlines
from lungreg.report.page import Page
from lungreg.report.slices import WindowedVolume, build_orthogonal_planes, to_rgb_image

from .gating import select_best_windows
from .paths import SHIFT_FIELDS, STRUCTURE_FIELD, VOLUME_FIELD, Motion
from .phase_registration import read_scan
from .result import Tracking

_MAX_CHART_COUNT, _MAX_TARGET_COUNT, _MAX_COLUMN_COUNT = 12, 3, 10
_VIEW_MARGIN_MM, _VIEW_PIXELS = 15.0, 160


def _add_motion(page: Page, motion: Motion, target_names: list[str]) -> None:
    page.add_heading("Motion")
    charts, order = [], np.argsort(motion.percents)
    for name in sorted(motion.paths, key=lambda name: name not in target_names)[:_MAX_CHART_COUNT]:
        shifts, titles = motion.shifts(name), (f"{name}: {motion.percent_field.label.lower()}", "mm")
        chart = Chart([0, 100], [-1, 1, *shifts.ravel()], titles, (310, 200))
        for component, colour in zip(shifts.T, COLOURS, strict=False):
            chart.draw_line(motion.percents[order], component[order], colour)
            chart.draw_points(motion.percents, component, colour)
        chart.draw_legend({axis.name: colour for axis, colour in zip(SHIFT_FIELDS, COLOURS, strict=False)})
        charts.append(chart)
    for start in range(0, len(charts), 3):
        page.add_charts(charts[start : start + 3], columns=3)
    page.add_heading("Motion, peak to peak")
    page.add_table(motion.build_range_table())


def _add_target(page: Page, tracking: Tracking, number: int, window: WindowedVolume) -> None:
    """Target `number` on each phase, in a coronal and a sagittal view with a fixed field of view."""
    index = tracking.targets[number]
    itv, by_phase = tracking.itv[index], [phase[index] for phase in tracking.align_structures(tracking.structures)]
    target_colour = by_phase[0].colour or get_palette_colour(index)
    volumes = [(each, each.colour or target_colour) for each in (itv, *tracking.ptv[number : number + 1])]
    page.add_heading(f"{by_phase[0].name} on each phase")
    frame = build_view_frame(volumes[-1][0].mask.grid, _VIEW_MARGIN_MM)
    rows: list[list[tuple[str, Image.Image]]] = [[], []]
    for name, target, crops in zip(tracking.names, by_phase, tracking.target_crops, strict=True):
        # Each plane moves with the tumour along its normal, so that it always intersects the tumour.
        planes = build_orthogonal_planes(target.mask.grid.centre, frame, _VIEW_PIXELS)[1:]
        outlines = [*((s.mask, colour) for s, colour in volumes), (target.mask, target_colour)]
        for row, plane in zip(rows, planes, strict=True):
            pixels = draw_outlines(window.with_volume(crops[number]).sample(plane.points), plane, outlines, 2)
            row.append((f"{name}, {plane.name[:3].lower()}.", to_rgb_image(pixels)))
    for row in rows:
        for start in range(0, len(row), _MAX_COLUMN_COUNT):
            page.add_images(row[start : start + _MAX_COLUMN_COUNT], columns=min(max(len(row), 6), _MAX_COLUMN_COUNT))
    page.add_legend({by_phase[0].name: target_colour} | {s.name: colour for s, colour in volumes})
    page.add_colour_bars(window.build_colour_bar())


def _format_numbers(values: Array) -> str:
    return ", ".join(f"{value:g}" for value in values)


def _add_motion_management(page: Page, tracking: Tracking) -> None:
    if tracking.gating_table is not None:
        page.add_heading("Gating windows")
        page.add_table(select_best_windows(tracking.gating_table, tracking.gating_window))
        page.add_note(
            "For each length, the window in which the centroid moves least, peak to peak; and the chosen one. "
            "gating.csv has all windows."
        )
    if (recipe := tracking.margin_recipe) is None or tracking.mid_position_margins is None:
        return
    page.add_heading("Margin on the mid-position CT")
    page.add_table(tracking.mid_position_margins)
    inputs = "The PTV margin plus van Herk's term for breathing"
    if recipe.systematic_error_mm is not None:
        systematic, random = map(_format_numbers, (recipe.systematic_error_mm, recipe.random_error_mm))
        inputs = f"Van Herk's recipe, with systematic errors of {systematic} mm and random errors of {random} mm"
    page.add_note(f"{inputs}; for the {recipe.isodose_percent:g}% isodose and a penumbra of {recipe.penumbra_mm:g} mm.")


def _add_ventilation(page: Page, tracking: Tracking, reference: Volume) -> None:
    if (ventilation := tracking.ventilation_map) is None:
        return
    page.add_heading("Ventilation")
    image, label = ventilation.specific_ventilation, "Volume gained over exhale volume (mL/mL)"
    maximum = max(float(np.percentile(image.array[ventilation.lungs.array], 99)), 0.01)
    add_map(page, image, label, reference, top=maximum, hatched=ventilation.unreliable)
    page.add_table(tracking.ventilation_table())
    if (quality := tracking.assessed_regions[1]) is not None:
        page.add_note(" ".join(["The lobes were segmented from the reference phase.", *quality.reasons]))
    if ventilation.unreliable_structures:
        page.add_note(
            f"In {ventilation.unreliable_percent:.0f}% of the lungs the scan's sorting, or its end, left "
            "too little of the breath to measure. The values there are a guess."
        )


def build_tracking_report(tracking: Tracking) -> str:
    """The report as one HTML page."""
    page, reference = Page("4D series", tracking.quality), tracking.reference_scan
    page.add_table(tracking.phase_table())
    label = tracking.names[tracking.reference]
    page.add_note(f"Reference: {label} (source: {tracking.reference_source}).")
    if window := tracking.gating_window:
        duty_cycle = "" if window.duty_cycle_percent is None else f", a duty cycle of {window.duty_cycle_percent:.0f}%"
        page.add_note(
            f"Gating window: {window.label}{duty_cycle}. The ITV, the PTVs, the mid-position, average and "
            "maximum-intensity images and the dose are those of this window."
        )
    names = [tracking.structures[0][index].name for index in tracking.targets if tracking.structures]
    if names:
        page.add_heading("Target volumes")
        page.add_table(Table.from_fields((STRUCTURE_FIELD, VOLUME_FIELD), tracking.target_volumes_ml()))
        if tracking.margins_mm is not None:
            sides = "right", "left", "anterior", "posterior", "inferior", "superior"
            margins = zip(sides, tracking.margins_mm.ravel(), strict=True)
            page.add_note(f"From ITV to PTV, in mm: {', '.join(f'{s} {mm:g}' for s, mm in margins)}.")
    for number in range(min(len(names), _MAX_TARGET_COUNT)):
        _add_target(page, tracking, number, WindowedVolume(reference))
    if tracking.paths is not None:
        _add_motion(page, tracking.paths, names)
    _add_motion_management(page, tracking)
    # The overlay shows a phase that failed, else the one with the largest mean displacement.
    qualities = {index: registration.quality for index, registration in tracking.finished.items()}
    index = max(qualities, key=lambda i: (qualities[i].failed, qualities[i].figures.get("mean_motion_mm", 0)))
    centre = tracking.planned_itv[0].mask.grid.centre if names else None
    page.add_heading(f"The reference and {tracking.names[index]}")
    add_overlays(page, reference, read_scan(tracking.phases, index), tracking[index].mapping, centre)
    _add_ventilation(page, tracking, reference)
    if tracking.dose_volume is not None:
        page.add_heading(f"Dose, as the mean over the {'gating window' if window else 'breath'}")
        unit = format_unit(get_metadata(tracking.dose_volume).quantity)
        add_map(page, tracking.dose_volume, f"Dose ({unit})", reference, through=centre)
    if isinstance(statistics := tracking.outputs.get("dose_statistics"), Table):
        page.add_table(statistics)
    return page.html()
