"""The one-page report on emphysema."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from lungreg.core.grid import Grid
from lungreg.core.structures.structure import Structure, subsample_mask_points
from lungreg.core.table import format_cell
from lungreg.numerics.interpolation import sample_nearest
from lungreg.report.overlays import draw_outlines
from lungreg.report.page import RESEARCH_NOTICE, Page
from lungreg.report.slices import Plane, WindowedVolume, build_orthogonal_planes, to_rgb_image
from lungreg.segmentation.lobe_names import LUNGS, get_lung_name

from .criteria import DESTRUCTION_HU, MIN_DESTRUCTION_PERCENT, MIN_FISSURE_PERCENTS, SOURCES
from .result import Emphysema

_OPACITY = 0.7


def build_emphysema_report(result: Emphysema) -> str:
    """Render the maps, the table, and the lobes against the published criteria."""
    page = Page("Emphysema by lobe", result.quality, compact=True)
    planes = _build_planes(result.structures)
    images = [(plane.name, _render_view(result, plane, result.emphysema)) for plane in planes]
    if result.prm_classes:
        images.append(("Parametric response map (PRM)", _render_view(result, planes[0], result.prm_classes)))
    page.add_images(images)
    page.add_legend(
        {s.name: s.colour for s in (*result.structures, *result.emphysema, *result.prm_classes) if s.colour}
    )
    page.add_table(result.build_overview())
    page.add_heading("Candidate lobes for volume reduction")
    page.add_table(result.candidate_table)
    page.add_note(
        f"The order informs; it does not prescribe. A candidate has over {MIN_DESTRUCTION_PERCENT:g}% below "
        f"{DESTRUCTION_HU} HU [1]. It comes last if its fissure is under {MIN_FISSURE_PERCENTS['LUL']:g}% complete, or "
        f"{MIN_FISSURE_PERCENTS['RLL']:g}% for RLL [2]; otherwise the greater difference from the neighbouring lobe "
        "below -950 HU comes first [3], and the middle lobe follows the others. A well-perfused neighbour went with a "
        "greater gain in walking distance [4]. The fissure limits were set with another program. Lung function, "
        "symptoms and measured collateral ventilation decide, and are not considered here."
    )
    technique = "; ".join(f"{field.label}: {format_cell(value)}" for field, value in result.get_technique_measures())
    page.add_note(
        "Figures are corrected to thin slices with a standard kernel and little noise; uncorrected ones are plain "
        f"counts of this CT's voxels. {technique}. The PRM follows [5]. The patient's right is on the left."
    )
    page.add_note(f"{'. '.join(SOURCES)}. {RESEARCH_NOTICE}")
    return page.html()


def _build_planes(lobes: Sequence[Structure]) -> list[Plane]:
    """Return a coronal plane, and a sagittal one through each lung."""
    points = {lobe.name: subsample_mask_points(lobe.mask) for lobe in lobes}
    all_points = np.concatenate([*points.values()])
    frame = Grid.from_points(all_points, np.eye(3), margin_mm=15)
    planes = [build_orthogonal_planes(all_points.mean(axis=0) + np.array([0, 15, 0]), frame)[1]]
    for lung in reversed(LUNGS):
        if parts := [each for name, each in points.items() if get_lung_name(name) == lung]:
            planes.append(Plane(lung, build_orthogonal_planes(np.concatenate(parts).mean(axis=0), frame)[2].points))
    return planes


def _render_view(result: Emphysema, plane: Plane, overlays: Sequence[Structure]) -> Image.Image:
    colours = np.repeat(WindowedVolume(result.ct).sample(plane.points)[..., None], 3, axis=-1)
    for structure in overlays:
        inside = sample_nearest(structure.mask, plane.points).astype(bool)
        colours[inside] += _OPACITY * (np.array(structure.colour) - colours[inside])
    return to_rgb_image(draw_outlines(colours, plane, [(s.mask, s.colour) for s in result.structures if s.colour], 2))
