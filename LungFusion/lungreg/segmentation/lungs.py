"""Labels the left and the right lung of a CT, without the trachea and main bronchi."""

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from lungreg.core.errors import InputError
from lungreg.core.grid import Array, Grid
from lungreg.core.validation import as_scan
from lungreg.core.volume import Volume, compute_bounding_box
from lungreg.io.inputs import load_image
from lungreg.numerics.filters import blur, resample_separable
from lungreg.numerics.intensities import AIR_HU
from lungreg.numerics.masks.distance_map import compute_depth_mm
from lungreg.tasks.kinds import ImageInput

from .masks import AXIAL_CONNECTIVITY, label_components
from .scan import PreparedScan

LEFT, RIGHT = 1, 2
_LUMEN_HU = -600  # the wall between trachea and lung stays above it in voxels of 3 mm
_MIN_TRACHEA_MM = 25.0  # a quarter of a whole one
_MAX_AIRWAY_MM = 36.0  # a trachea is up to 27 mm across, and its slices are oblique
# The rest are empirical, from the benchmark's CTs and the phantom.
_CORE_MM = 12  # more than the radius of a trachea
_PROTRUSION_MM, _PENETRATION_MM = 5, 2
_VESSEL_MM = 6  # the radius of the largest that count as lung
_AIRWAY_HU = -850
_DENSE_LUNG_HU, _LUMEN_BELOW_DENSE_LUNG_HU = -700, 150
_APEX_MM = 20  # from the top of the air: a trachea reaches into it
_AIRWAY_WALL_VOXELS = 1.8
_OFF_CENTRE_FRACTION, _RETROSTERNAL_FRACTION = 0.2, 0.3  # of the lungs' width, and of their depth
_TUBE_FRACTION, _SECOND_LUNG_FRACTION, _FRAGMENT_FRACTION = 0.3, 0.04, 0.002  # of the largest component
_EROSIONS_MM = -0.1, 0.1, 3, 6, 9, 12
_MIN_SEPARATION = 1.5  # the distance between two lungs, in standard deviations of either's width
_BOX_MARGIN_MM = 15
_AIR_MM, _TUBE_MARGIN_VOXELS = 2.5, 0.7  # Gaussian sigmas
_MIN_ROW_COUNT = 5  # for a quadratic fit
_TUBE_LEVEL = 0.02  # dilates the blurred tubes by about one voxel


def _find_components(mask: Array, min_fraction: float) -> list[Array]:
    """Return the connected components with over `min_fraction` of the largest one's size, largest first."""
    components, _, sizes = label_components(mask)
    return [components == i for i in np.argsort(-sizes) if sizes[i] > min_fraction * sizes.max()]


def _is_narrow(tube: Array, spacing: Array) -> bool:
    """Return whether the median width of the upper half of `tube` is that of a trachea."""
    slices = tube[tube.any(axis=(1, 2))]
    slices = slices[len(slices) // 2 :]
    widths = np.maximum(slices.any(1).sum(1) * spacing[0], slices.any(2).sum(1) * spacing[1])
    return bool(np.median(widths) < _MAX_AIRWAY_MM)


def _is_central(box: tuple[slice, ...], lungs: tuple[slice, ...]) -> bool:
    """Return whether `box` is near the midline and extends behind the anterior junction of the lungs."""
    (_, rows, columns), (_, depth, width) = box, lungs
    off_centre = abs(columns.start + columns.stop - width.start - width.stop) / 2
    is_deep = rows.stop - depth.start > _RETROSTERNAL_FRACTION * (depth.stop - depth.start)
    return bool(is_deep and off_centre < _OFF_CENTRE_FRACTION * (width.stop - width.start))


def _segment_airways(ct: Volume, air: Array) -> Array:
    """Return the trachea and main bronchi: narrow tubes of nearly pure air that protrude from the lungs."""
    spacing, airways = ct.grid.spacing, np.zeros_like(air)
    core = compute_depth_mm((blur(air, _AIR_MM / spacing) > 0.5) | air, ct.grid) > _CORE_MM
    if not core.any():
        return airways
    distance_mm = -compute_depth_mm(core, ct.grid) - _CORE_MM - spacing.max()
    core_box, top = (compute_bounding_box(core), compute_bounding_box(air)[0].stop - _APEX_MM / spacing[2])
    median_hu = np.median(ct.array[core])
    threshold = min(_AIRWAY_HU, (median_hu + AIR_HU) / 2)
    for tube in _find_components((ct.array < threshold) & air & (distance_mm > 0), _TUBE_FRACTION):
        box = compute_bounding_box(tube)
        high = 2 * box[0].stop > core_box[0].start + top
        is_candidate = (_is_central(box, core_box) and high) or box[0].stop >= top
        if is_candidate and distance_mm[tube].max() > _PROTRUSION_MM and _is_narrow(tube, spacing):
            airways |= tube
    near = airways
    if airways.any():
        near = (compute_depth_mm(airways, ct.grid) > -_AIRWAY_WALL_VOXELS * spacing.max()) & (
            distance_mm > -_PENETRATION_MM
        )

    # With thick slices or scatter there is no pure air, but each slice still separates trachea and lungs.
    # For dense lung the threshold follows its median, or the lung would split into small sections.
    lumen = air & (ct.array < (_LUMEN_HU if median_hu < _DENSE_LUNG_HU else median_hu - _LUMEN_BELOW_DENSE_LUNG_HU))
    sections, _, sizes = label_components(lumen, AXIAL_CONNECTIVITY)
    areas = sizes * spacing[:2].prod()
    runs, _ = ndimage.label(lumen & (areas < _MAX_AIRWAY_MM**2 / 2)[sections])
    tracheas = [
        label
        for label, box in enumerate(ndimage.find_objects(runs), 1)
        if (box[0].stop - box[0].start) * spacing[2] > _MIN_TRACHEA_MM
        and box[0].stop >= top
        and _is_central(box, core_box)
    ]
    tubes = (runs > 0) & np.isin(runs, [*tracheas, *np.unique(runs[airways])])
    return np.asarray(near | tubes | ((blur(tubes, _TUBE_MARGIN_VOXELS) > _TUBE_LEVEL) & ~lumen))


def classify_lung_side(lung: Array) -> int:
    """Return LEFT or RIGHT for the axis-aligned mask of one lung, whose axial sections are convex laterally."""
    counts = lung.sum(axis=2)
    centres = (lung * np.arange(lung.shape[2])).sum(axis=2) / np.maximum(counts, 1)
    curvature = 0.0
    for row_counts, row_centres in zip(counts, centres, strict=True):
        rows = np.flatnonzero(row_counts)
        if len(rows) > _MIN_ROW_COUNT:
            curvature -= np.polyfit(np.linspace(-1, 1, len(rows)), row_centres[rows], 2)[0] * len(rows)
    return LEFT if curvature > 0 else RIGHT


def label_lung_sides(ct: Volume, air: Array) -> Array:
    """Return labels LEFT and RIGHT for the mask `air`, with vessels and without trachea and main bronchi."""
    labels = np.zeros(air.shape, np.uint8)
    box = compute_bounding_box(air, margin=round(_BOX_MARGIN_MM / ct.grid.spacing.min()))
    ct, air = ct.crop(box), air[box]
    airways = _segment_airways(ct, air)
    lungs = np.any(_find_components(air & ~airways, _FRAGMENT_FRACTION), axis=0)

    # Erode touching lungs until they separate; a watershed then divides them along the densest surface.
    depth, cores = compute_depth_mm(lungs, ct.grid), [lungs]
    for erosion_mm in _EROSIONS_MM:
        components = _find_components(depth > erosion_mm, _SECOND_LUNG_FRACTION)[:2]
        if len(components) == 2:
            voxels = [ct.grid.get_points(component) for component in components]
            dx, *dyz = voxels[0].mean(axis=0) - voxels[1].mean(axis=0)
            # Two lungs are separated along x; the remnants of one eroded lung are not.
            if abs(dx) > max(np.hypot(*dyz), *(_MIN_SEPARATION * v[:, 0].std() for v in voxels)):
                cores = components if dx > 0 else components[::-1]
                break
    if len(cores) == 1:
        sides = lungs * np.uint8(classify_lung_side(lungs))
    else:
        markers = ct.with_values((LEFT * cores[0] + RIGHT * cores[1]).astype(np.uint8)).to_image()
        elevation = ct.with_values(np.where(lungs, ct.array, np.float32(0)).round(-1)).to_image()
        flooded = sitk.MorphologicalWatershedFromMarkers(elevation, markers, markWatershedLine=False)
        sides = sitk.GetArrayFromImage(flooded) * lungs

    labels[box] = sides
    for side in np.unique(sides[lungs]):
        closed = compute_depth_mm(compute_depth_mm(sides == side, ct.grid) >= -_VESSEL_MM, ct.grid) >= _VESSEL_MM
        labels[box][closed & (sides == 0) & ~airways] = side
    return labels


def compute_lung_labels(scan: PreparedScan, grid: Grid | None = None) -> Volume:
    """Return labels LEFT and RIGHT on `grid`, which must be parallel to the scan's; by default on its downsampled
    grid.
    """
    if not scan.lungs.any():
        raise InputError("No lungs were found in the CT; give a chest CT in Hounsfield units.")
    coarse = scan.downsampled.with_values(label_lung_sides(scan.downsampled, scan.lungs))
    if grid is None:
        return coarse
    labels = Volume(np.zeros(grid.shape, np.uint8), grid)
    for side in (LEFT, RIGHT):
        inside = coarse.array == side
        if inside.any():
            corners = coarse.grid.crop(compute_bounding_box(inside, margin=1)).corners
            part = labels.to_axis_aligned().crop_to_points(corners)
            part.array[resample_separable(coarse.with_values(inside), part.grid).array > 0.5] = side
    return labels


def segment_lungs(ct: ImageInput) -> sitk.Image:
    """A label map on the CT's grid: 1 for the left lung, 2 for the right, without the trachea.

    Examples
    --------
    >>> lungreg.segment_lungs("inhale.nrrd").GetSize() == lungreg.read_image("inhale.nrrd").GetSize()
    True
    """
    volume = as_scan(load_image(ct), "The CT")
    return compute_lung_labels(PreparedScan.from_volume(volume), volume.grid).to_image()
