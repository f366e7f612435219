"""One displacement field for each training subject: from a reference shape to its shape, or from inhale to exhale."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.spatial import distance

from lungreg.core.errors import InputError
from lungreg.core.grid import Array, Grid, apply_matrix, build_affine
from lungreg.core.progress import Progress
from lungreg.core.quality import Finding
from lungreg.core.validation import as_point_pairs, as_scan, as_volume
from lungreg.core.volume import Volume
from lungreg.models import quality
from lungreg.models.breaths import STANDARD_CONTROL_GRID, compute_breath_fields
from lungreg.models.correspondence import (
    compute_correspondence,
    compute_warped_dice,
    create_shape_grid,
    resample_occupancy,
)
from lungreg.models.quality import RESAMPLED_DISTANCE, create_exclusion, require_subject_count
from lungreg.numerics.filters import resample_separable
from lungreg.numerics.intensities import is_label_map
from lungreg.numerics.interpolation import sample
from lungreg.numerics.masks.distance_map import compute_signed_distance
from lungreg.registration.flow.settings import FlowSettings
from lungreg.registration.methods import prepare_scan, register_scans
from lungreg.shapes.best_pose import find_best_pose
from lungreg.shapes.shape import Shape

from .subjects import load_phase, load_training_shape

_MIN_DICE = 0.97  # of a correspondence
_DICE_MARGIN = 0.005  # for the field's resampling onto the model's grid
_VOXELS_PER_RADIUS = 14
_MAX_CLIPPED_FRACTION = 0.7  # of the subjects; well above the fraction of real lungs that are clipped
_MIN_POINT_COUNT = 30
_MIN_MOTION_MM = 0.1
_MIN_VOLUME_RATIO, _MAX_VOLUME_RATIO = 0.2, 1.05  # exhale over inhale: from the residual volume to no breath


@dataclass(frozen=True, eq=False)
class TrainingSamples:
    """The input of the PCA. The dicts are by subject index."""

    grid: Grid
    fields: dict[int, Array]  # [z, y, x, 3] in mm on `grid`
    reference: Volume  # the reference shape's occupancy of each voxel
    dices: dict[int, float]
    exclusions: dict[int, Finding]  # the reasons


def build_shape_samples(names: list[str], items: list[Any], screen: bool, progress: Progress) -> TrainingSamples:
    """Align the shapes `items`, select a reference and register it to each, as Cui describes.

    `names` are for error messages. With `screen`, unsuitable subjects are excluded.
    """
    stage, shapes = progress.start_stage(0, 0.15, "Reading the shapes"), {}
    for index, (name, item) in enumerate(zip(names, items, strict=True)):
        stage(index / len(items))
        shapes[index] = load_training_shape(item, name)
    progress = progress.start_stage(0.15, 0.95)
    reference, exclusions = _select_reference(shapes, screen, progress.start_stage(0, 0.3, "Aligning the shapes"))
    grid = create_shape_grid(reference.points, reference.radius_mm)
    control_grid, stage = grid.downsample(3), progress.start_stage(0.3, 1, "Matching the shapes")
    fields: dict[int, Array] = {}
    dices: dict[int, float] = {}
    for index, shape in _drop_excluded(shapes, exclusions).items():
        stage(index / len(shapes))
        pose = find_best_pose(reference, shape).matrix
        for relaxed in (False, True):
            field = compute_correspondence(reference, shape, pose, relaxed=relaxed)
            dice = compute_warped_dice(reference, shape, pose, field)
            if dice > dices.get(index, -1):
                dices[index], fields[index] = dice, resample_separable(field, control_grid).array
            if dice >= _MIN_DICE + _DICE_MARGIN:
                break
    if screen:
        # Thin or coarse shapes never reach a high Dice coefficient, so the limit depends on the median.
        limit = min(_MIN_DICE, 1 - 2 * (1 - float(np.median(list(dices.values())))))
        exclusions |= {i: create_exclusion("subject_matched_poorly", dice=d) for i, d in dices.items() if d < limit}
    fields, centring = _drop_excluded(fields, exclusions), build_affine(np.eye(3), -reference.centre)
    occupancy = resample_occupancy(reference, np.eye(4), grid)
    return TrainingSamples(control_grid.transform(centring), fields, occupancy.transform(centring), dices, exclusions)


def _drop_excluded[T](subjects: dict[int, T], exclusions: dict[int, Finding]) -> dict[int, T]:
    """Return the subjects that are not excluded, or raise `InputError` if they are too few."""
    remaining = {index: subject for index, subject in subjects.items() if index not in exclusions}
    require_subject_count(len(remaining), exclusions.values())
    return remaining


def _select_reference(shapes: dict[int, Shape], screen: bool, progress: Progress) -> tuple[Shape, dict[int, Finding]]:
    """Return the shape nearest to the mean, and the reasons for excluding clipped, duplicate and outlying shapes."""
    exclusions = {
        i: reason for i, shape in shapes.items() if screen and (reason := quality.detect_clipping(shape.mask))
    }
    if len(exclusions) > _MAX_CLIPPED_FRACTION * len(shapes):  # flat faces are then a feature of the shapes
        exclusions = {}
    shapes = _drop_excluded(shapes, exclusions)
    # The anchor has the proportions nearest to the median, so that it is not an outlier itself.
    proportions = np.array([shape.standard_deviations / np.cbrt(shape.weights.sum()) for shape in shapes.values()])
    anchor = list(shapes.values())[np.abs(proportions - np.median(proportions, axis=0)).sum(axis=1).argmin()]
    maps, pair_distances = _compute_distance_maps(list(shapes.values()), anchor, progress)
    if screen:
        exclusions |= quality.find_duplicate_shapes(pair_distances, list(shapes))
        maps, shapes = maps[[index not in exclusions for index in shapes]], _drop_excluded(shapes, exclusions)
    distances, indices = np.sqrt(np.square(maps - maps.mean(axis=0)).mean(axis=1)), list(shapes)
    outliers = np.flatnonzero(quality.find_outlier_subjects(distances) & screen)
    exclusions |= {indices[row]: create_exclusion("subject_outlier") for row in outliers}
    return shapes[indices[distances.argmin()]], exclusions


def _compute_distance_maps(shapes: Sequence[Shape], anchor: Shape, progress: Progress) -> tuple[Array, Array]:
    """Align the shapes with `anchor`, and compare them.

    Returns
    -------
    maps, pair_distances
        (shape, voxel): signed distances near the mean's surface; and (shape, shape): their root
        mean square difference at that surface. Both are in radii of the anchor.
    """
    grid = create_shape_grid(anchor.points, anchor.radius_mm, _VOXELS_PER_RADIUS)

    def compute_map(shape: Shape, pose: Array) -> Array:
        return compute_signed_distance(resample_occupancy(shape, pose, grid)).array / anchor.radius_mm

    poses, maps = [], []
    for index, shape in enumerate(shapes):
        progress(index / len(shapes))
        poses.append(find_best_pose(anchor, shape).matrix)
        maps.append(compute_map(shape, poses[-1]))
    mean = np.mean(maps, axis=0)
    is_near = mean > -2 * grid.spacing[0] / anchor.radius_mm
    is_surface = is_near & (np.abs(mean) < 2 / _VOXELS_PER_RADIUS)
    surfaces = np.array([each[is_surface] for each in maps])
    pair_distances = distance.squareform(distance.pdist(surfaces)) / np.sqrt(surfaces.shape[1])
    # The overlap with another person has a flat optimum, so two copies can end a voxel apart.
    for later in range(1, len(shapes)):
        nearest = int(pair_distances[later, :later].argmin())
        if RESAMPLED_DISTANCE < pair_distances[later, nearest] < 2 * RESAMPLED_DISTANCE:
            pose = find_best_pose(shapes[nearest], shapes[later]).matrix @ poses[nearest]
            difference = compute_map(shapes[later], pose)[is_surface] - surfaces[nearest]
            # Voxels of size h move a surface by h / sqrt(12), which is no difference in shape.
            pair = shapes[nearest], shapes[later]
            voxel_size = max(np.cbrt(s.mask.grid.voxel_mm3) / s.radius_mm for s in pair)
            direct = np.sqrt(max(np.mean(difference**2) - voxel_size**2 / 12, 0))
            if direct <= RESAMPLED_DISTANCE:
                pair_distances[later, nearest] = pair_distances[nearest, later] = RESAMPLED_DISTANCE
    return np.array([each[is_near] for each in maps]), pair_distances


def build_breath_samples(names: list[str], items: list[Any], screen: bool, progress: Progress) -> TrainingSamples:
    """Compute the field of each of `items`, which are (inhale, exhale) pairs of points, images or masks.

    `names` are for error messages. With `screen`, unsuitable subjects are excluded.
    """
    breaths, dices, exclusions = {}, {}, {}
    progress = progress.start_stage(0, 0.95, "Following the breaths")
    for index, (name, item) in enumerate(zip(names, items, strict=True)):
        stage = progress.start_stage(0.8 * index / len(items), 0.8 * (index + 1) / len(items), progress.stage)
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise InputError(f"The breath of {name} must be a pair: inhale, then exhale.")
        inhale, exhale = map(load_phase, item)
        if isinstance(inhale, np.ndarray):
            points, reason = as_point_pairs(inhale, exhale), None
        elif _is_intensity_image(inhale, name):
            points, reason = _register_images(inhale, exhale, name, stage)
        else:
            shapes = load_training_shape(inhale, name), load_training_shape(exhale, name)
            points, dices[index] = _register_masks(*shapes)
            reason = next(filter(None, (quality.detect_clipping(shape.mask) for shape in shapes if screen)), None)
        if len(points[0]) < _MIN_POINT_COUNT or np.linalg.svd(np.cov(points[0].T))[1].min() < 1:
            raise InputError(f"The breath of {name} needs at least {_MIN_POINT_COUNT} points spread through the lungs.")
        if reason := reason or (_detect_implausible_motion(*points) if screen else None):
            exclusions[index] = reason
        else:
            breaths[index] = points
    if screen and breaths:
        exclusions |= quality.find_duplicate_breaths(breaths)
    breaths = _drop_excluded(breaths, exclusions)
    fields, reference = compute_breath_fields(list(breaths.values()), progress.start_stage(0.8, 1))
    return TrainingSamples(STANDARD_CONTROL_GRID, dict(zip(breaths, fields, strict=True)), reference, dices, exclusions)


def _detect_implausible_motion(inhale: Array, exhale: Array) -> Finding | None:
    volume_ratio = np.linalg.det(np.linalg.lstsq(inhale - inhale.mean(axis=0), exhale, rcond=None)[0])
    if not _MIN_VOLUME_RATIO < volume_ratio < _MAX_VOLUME_RATIO:
        return create_exclusion("breath_implausible", volume_ratio=volume_ratio)
    return create_exclusion("breath_motionless") if np.std(exhale - inhale, axis=0).max() < _MIN_MOTION_MM else None


def _is_intensity_image(phase: Any, name: str) -> bool:
    is_image = hasattr(phase, "GetSize") or hasattr(phase, "grid")
    return is_image and not is_label_map(as_volume(phase, f"An image of {name}"))


def _register_images(
    inhale: Any, exhale: Any, name: str, progress: Progress
) -> tuple[tuple[Array, Array], Finding | None]:
    """Return corresponding points, and the reason for an exclusion if any."""
    fixed, moving = (prepare_scan(as_scan(image, f"An image of {name}"), name) for image in (inhale, exhale))
    mapping, verdict = register_scans(fixed, moving, "pfof", FlowSettings(), 0, progress)
    reason = create_exclusion("breath_registration_failed") if verdict.failed else None
    return (fixed.sample_points, mapping.move(fixed.sample_points)), reason


def _register_masks(inhale: Shape, exhale: Shape) -> tuple[tuple[Array, Array], float]:
    """Return corresponding points, and the Dice coefficient of the correspondence."""
    # A boundary does not constrain the interior, which therefore starts from a uniform scaling of each axis.
    scales = exhale.points.std(axis=0) / inhale.points.std(axis=0)
    pose = build_affine(np.diag(scales), exhale.centre - scales * inhale.centre)
    field, points = compute_correspondence(inhale, exhale, pose), inhale.points
    mapped = apply_matrix(pose, points + sample(field, points))
    return (points, mapped), compute_warped_dice(inhale, exhale, pose, field)
