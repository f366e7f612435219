"""The report of a lobe segmentation."""

import numpy as np
from PIL import Image
from scipy import ndimage

from lungreg.core.grid import Array, Grid
from lungreg.core.structures.structure import subsample_mask_points
from lungreg.core.volume import Volume
from lungreg.numerics.interpolation import sample, sample_nearest
from lungreg.report.page import Page
from lungreg.report.slices import build_orthogonal_planes, to_rgb_image

from .completeness import Fissure
from .lobe_names import LOBES, REGION_COLOURS, get_lung_name
from .quality import FISSURE_TITLES
from .result import SEEN_COLOUR, UNSEEN_COLOUR, LobeSegmentation

_WINDOW_HU, _GAMMA = (-1000, -200), 0.7  # narrow enough to show a fissure
_TINT_OPACITY = 0.22
_VIEW_PIXELS, _VIEW_MARGIN_MM = 360, 12.0
_SAGITTAL_PERCENTILES = 15, 40, 70  # of a lung's volume, from its lateral side
_MAP_MAGNIFICATION = 4
_PALETTE = np.array([(0, 0, 0), *(REGION_COLOURS[name] for name in LOBES)])


def _render_slice(ct: Volume, hu_offset: float, labels: Volume, points: Array) -> tuple[Image.Image, Image.Image]:
    """Return the CT at `points` [row, column, 3], alone and tinted by lobe."""
    levels = np.interp(np.nan_to_num(sample(ct, points) + hu_offset), _WINDOW_HU, (0, 1)) ** _GAMMA
    grey = np.repeat((levels * ct.grid.contains(points))[..., None], 3, axis=-1)
    lobes = sample_nearest(labels, points)
    opacity = np.where(ndimage.minimum_filter(lobes, 2) != ndimage.maximum_filter(lobes, 2), 0.9, _TINT_OPACITY)
    return to_rgb_image(grey), to_rgb_image(grey + (opacity * (lobes > 0))[..., None] * (_PALETTE[lobes] - grey))


def _render_visibility(fissure: Fissure) -> Image.Image:
    """Return the fissure as seen from above, with the patient's right on the left and its anterior edge at the top."""
    colours = np.array([(0, 0, 0), UNSEEN_COLOUR, SEEN_COLOUR])[fissure.extent * (1 + fissure.is_seen)]
    image = to_rgb_image(colours)
    return image.resize((image.width * _MAP_MAGNIFICATION, image.height * _MAP_MAGNIFICATION), Image.Resampling.NEAREST)


def build_lobe_report(result: LobeSegmentation, ct: Volume, hu_offset: float) -> str:
    """Return the HTML report. `hu_offset` converts `ct` to Hounsfield units."""
    page = Page("Lobes", result.quality)
    page.add_table(result.lobe_table)
    if result.fissures:
        page.add_heading("Fissures")
        page.add_table(result.fissure_table)
        maps = [(FISSURE_TITLES[name].capitalize(), _render_visibility(each)) for name, each in result.fissures.items()]
        page.add_images(maps, columns=6)
        page.add_legend({"Seen": SEEN_COLOUR, "Not seen, and inferred": UNSEEN_COLOUR})
        page.add_note("Each fissure is shown face on, with anterior at the top and the patient's right on the left.")
    for lung in result.lungs:
        name = get_lung_name(LOBES[lung.prior.labels[0] - 1])
        points = subsample_mask_points(lung.mask)
        frame = Grid.from_points(points, np.eye(3), _VIEW_MARGIN_MM)
        medial = 1 if lung.prior.labels[0] > LOBES.index("LLL") + 1 else -1
        centre, planes = points.mean(axis=0), []
        for x in medial * np.percentile(medial * points[:, 0], _SAGITTAL_PERCENTILES):
            sagittal = build_orthogonal_planes(np.r_[x, centre[1:]], frame, _VIEW_PIXELS)[2]
            planes.append((f"Sagittal, x = {x:z.0f} mm", sagittal))
        planes.append((f"Coronal, y = {centre[1]:z.0f} mm", build_orthogonal_planes(centre, frame, _VIEW_PIXELS)[1]))
        page.add_heading(name)
        plain, tinted = zip(*(_render_slice(ct, hu_offset, result.labels, p.points) for _, p in planes), strict=True)
        page.add_images([("", image) for image in plain])
        page.add_images([(caption, image) for (caption, _), image in zip(planes, tinted, strict=True)])
    page.add_legend({structure.name: REGION_COLOURS[structure.name] for structure in result.structures})
    page.add_note(f"The window is {_WINDOW_HU[0]} to {_WINDOW_HU[1]} HU. Positions are in LPS.")
    return page.html()
