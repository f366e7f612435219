"""The report of one registration."""

import numpy as np

from lungreg.core.grid import Array
from lungreg.core.structures.structure import subsample_mask_points
from lungreg.core.volume import Volume
from lungreg.numerics.filters import blur
from lungreg.numerics.interpolation import sample
from lungreg.report.charts import ColourBar
from lungreg.report.overlays import add_overlays, build_views
from lungreg.report.page import Page
from lungreg.report.slices import WindowedVolume, blend_heat_map, render_overlay, to_rgb_image

from .multimodal import normalize_contrast
from .result import Registration

_CHECKERBOARD_PIXELS = 40
_BOUND_RANGE_MM = 2.0, 12.0  # of the colour map; a smaller bound is transparent


def _add_checkerboards(page: Page, fixed: Volume, moving: Volume, result: Registration) -> None:
    """For two modalities, whose colour overlay is never grey: aligned edges continue across the squares."""
    target, source, images = WindowedVolume(fixed), WindowedVolume(moving), []
    for plane in build_views(fixed.grid):
        fixed_slice = normalize_contrast(target.sample(plane.points))
        warped_slice = normalize_contrast(source.sample(result.mapping.move(plane.points)))
        shows_fixed = (np.indices(fixed_slice.shape) // _CHECKERBOARD_PIXELS).sum(axis=0) % 2 == 0
        checkerboard = np.where(shows_fixed, fixed_slice, warped_slice)
        images.append((f"{plane.name}, after, in alternate squares", render_overlay(checkerboard, checkerboard)))
    page.add_images(images)
    page.add_colour_bars(ColourBar("Either image (share of its range)", 0, 1, lambda v: v[:, None] * (1, 1, 1)))


def _add_error_bound(page: Page, fixed: Volume, result: Registration) -> None:
    """Add views through the maximum of the error bound in the lungs, or else in the foreground."""
    assert result.downsampled_pair is not None
    bound, scan, background = result.error_bound, result.downsampled_pair.fixed, WindowedVolume(fixed)
    points = subsample_mask_points(scan.downsampled.with_values(scan.lungs if scan.lungs.any() else scan.foreground))
    bounds, body = sample(bound, points), result.downsampled_pair.body_mask
    peak_position = points[sample(bound.with_values(blur(bound.array, 2)), points).argmax()]
    page.add_heading("Where it is unsure")
    page.add_note(
        "The error is below this bound at 95% of places. "
        f"{'In the air-filled lung' if scan.lungs.any() else 'Over the image'} its median is "
        f"{np.median(bounds):.1f} mm, and it is above 3 mm in {np.mean(bounds > 3):.0%}. "
        "The views pass through the least sure part."
    )
    images = []
    for plane in build_views(fixed.grid, peak_position):
        levels = _normalize_bound(sample(bound, plane.points)) * sample(body, plane.points)
        images.append((plane.name, to_rgb_image(blend_heat_map(background.sample(plane.points), levels))))
    page.add_images(images)
    page.add_colour_bars(
        ColourBar("Error bound (mm)", 0, _BOUND_RANGE_MM[1], lambda v: blend_heat_map(np.zeros(1), _normalize_bound(v)))
    )


def _normalize_bound(bound_mm: Array) -> Array:
    return np.asarray(np.interp(bound_mm, _BOUND_RANGE_MM, (0, 1)))


def build_registration_report(result: Registration) -> str:
    """Return the HTML page of `result`, which must still hold its images."""
    page, fixed, moving = Page("Registration", result.quality), result.get_image(0), result.get_image(1)
    add_overlays(page, fixed, moving, result.mapping)
    if result.modality == "different":
        _add_checkerboards(page, fixed, moving, result)
    if result.downsampled_pair is not None:
        _add_error_bound(page, fixed, result)
    if result.structures is not None:
        page.add_heading("Carried structures")
        page.add_table(result.structure_table())
    page.add_heading("Figures")
    page.add_table(result.summary())
    if result.guidance is not None:
        page.add_heading("Guides")
        page.add_table(result.guidance.to_table())
        page.add_note("The field was bent to meet the guides, so their misses prove no accuracy.")
    page.add_note(
        "The match is the local correlation of fine detail. The registration optimises a similar "
        "measure, so only landmarks or contours prove its accuracy."
    )
    return page.html()
