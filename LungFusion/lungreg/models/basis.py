"""Maps a model onto a source's anatomy, and builds the prior of its weights."""

import itertools

import numpy as np

from lungreg.core.grid import Array, Grid
from lungreg.core.volume import Volume
from lungreg.numerics.fields import invert_field
from lungreg.numerics.filters import resample_separable
from lungreg.numerics.interpolation import as_float32, sample
from lungreg.segmentation.lungs import LEFT, classify_lung_side
from lungreg.shapes.best_pose import find_best_pose
from lungreg.shapes.shape import Shape

from .breaths import compute_chest_normalization
from .correspondence import compute_correspondence, resample_occupancy
from .fit import DeformationBasis
from .result import DeformationModel
from .settings import ModelSettings

WEIGHT_BOUND = 3.0  # standard deviations
_RESIDUAL_MM = 4.0
_RESIDUAL_LENGTH_MM = 60.0
# Standard deviations, our choice, of what differs between a SPECT and its own CT. The depth is of a forced breath.
_MISMATCH_DEPTH, _MISMATCH_SHIFT_MM, _SHIFT_PER_DEPTH_MM = 0.3, 0.5, 6.0
_MIN_MEAN_FRACTION, _ANCHOR_PERCENTILE = 0.35, 70
_MIN_OCCUPANCY = 0.1  # of a control point's cell, for it to be inside the shape


def _complete_lung_points(shape: Shape) -> Array:
    """Return the points of the lungs. A single lung is completed by its mirror image."""
    points = shape.points
    width, depth, _ = np.ptp(points, axis=0)
    if width > depth:
        return points
    side = classify_lung_side(shape.get_occupancy(shape.radius_mm / 16).to_axis_aligned().array > 0.5)
    midline = points[:, 0].min() if side == LEFT else points[:, 0].max()
    return np.concatenate([points, points * (-1, 1, 1) + (2 * midline, 0, 0)])


def _sample_model(model: DeformationModel, points: Array, to_source: Array) -> tuple[Array, Array]:
    """Return the mean [..., 3] and modes [..., 3, mode] at `points` of the model's space, as source vectors."""
    fields = np.moveaxis(np.concatenate([model.mean[None], model.modes]), 0, -1)
    vectors = as_float32(to_source) @ sample(Volume(fields, model.grid), points)
    return vectors[..., 0], vectors[..., 1:]


def _map_model_to_shape(model: DeformationModel, source: Shape, grid: Grid) -> tuple[Array, Array, Array]:
    """Return the offset and the modes on `grid`, and the weights that represent the undeformed source."""
    if model.kind == "breathing":
        to_model = compute_chest_normalization(_complete_lung_points(source))
        mean, modes = _sample_model(model, grid.transform(to_model).get_points(), np.linalg.inv(to_model[:3, :3]))
        return mean, modes, np.zeros(len(model.modes))

    # The source belongs to the population too. Its weights are subtracted, so that the bounds apply to
    # the deformed shape, and the modes are sampled at its points' positions in the reference.
    reference = model.reference.with_values(model.reference.array / np.float32(255))
    shape = Shape.from_mask(reference.with_values(reference.array > 0.5))
    pose = find_best_pose(shape, source).matrix
    field = compute_correspondence(shape, source, pose)
    root_occupancy = np.sqrt(resample_separable(reference, model.grid).array)[..., None]
    rows = (model.modes * root_occupancy).reshape(len(model.modes), -1).astype(float)
    residual = (resample_separable(field, model.grid).array - model.mean) * root_occupancy
    source_weights = np.linalg.solve(rows @ rows.T, rows @ residual.ravel()).clip(-WEIGHT_BOUND, WEIGHT_BOUND)
    posed_grid = grid.transform(np.linalg.inv(pose))
    points = posed_grid.get_points() + invert_field(model.field(source_weights), posed_grid).array
    _, modes = _sample_model(model, points, pose[:3, :3])
    return -modes @ as_float32(source_weights), modes, source_weights


def _build_cosine_modes(grid: Grid, max_order: int, length_mm: float) -> Array:
    """Return modes [z, y, x, 3, mode] of a random field with a deviation of 1 mm and correlation `length_mm`."""
    orders = np.array([n for n in itertools.product(range(max_order + 1), repeat=3) if any(n)])
    frequencies = np.linalg.norm(orders * np.pi / grid.extent_mm, axis=1)
    lowest = np.argsort(frequencies, kind="stable")[: max_order**3 - 1]
    orders, amplitudes = orders[lowest], 1 / (1 + (frequencies[lowest] * length_mm) ** 2)
    angles = ((np.arange(size) + 0.5) / size * np.pi for size in grid.size)
    x, y, z = (np.cos(np.outer(each, orders[:, axis])) for axis, each in enumerate(angles))
    cosines = z[:, None, None] * y[None, :, None] * x[None, None]
    cosines *= amplitudes / np.linalg.norm(amplitudes) / np.sqrt(np.square(cosines).mean(axis=(0, 1, 2)))
    return as_float32(np.eye(3)[:, :, None] * cosines[..., None, None, :]).reshape(*grid.shape, 3, -1)


def _compute_membrane_energy(modes: Array, grid: Grid, inside: Array) -> Array:
    """Return the quadratic form in the weights that gives the mean squared gradient of u in the mask `inside`."""
    total = np.zeros((modes.shape[-1],) * 2)
    for axis in range(3):
        pairs = np.delete(inside, 0, axis) | np.delete(inside, -1, axis)
        gradients = np.diff(modes, axis=axis)[pairs].reshape(-1, len(total)) / np.float32(grid.spacing[2 - axis])
        total += gradients.T @ gradients / pairs.sum()
    return total


def build_published_basis(
    model: DeformationModel, source: Shape, grid: Grid, settings: ModelSettings
) -> DeformationBasis:
    """Build a basis on `grid`, in the space of `source`, for a cost function of order 1.

    It has one of Cui's priors: bounded (eq. 3.22), penalty (eq. 3.9), or free, which ignores the model.
    """
    if settings.prior == "free":
        modes = 30 * _build_cosine_modes(grid, 5, 0)
        offset, initial = np.zeros_like(modes[..., 0]), np.zeros(modes.shape[-1])
    else:
        offset, modes, initial = _map_model_to_shape(model, source, grid)
    inside = resample_occupancy(source, np.eye(4), grid).array > _MIN_OCCUPANCY
    scale = 2 * settings.alpha / (1 - settings.alpha)
    precision, mean = scale * _compute_membrane_energy(modes, grid, inside), initial
    if settings.prior == "penalty":
        smoothness = (1 - settings.beta) * precision
        precision = smoothness + scale * settings.beta * np.eye(len(initial)) / (2 * len(initial))
        mean = np.linalg.solve(precision, smoothness @ initial)
    bounds = np.full(len(initial), WEIGHT_BOUND if settings.prior == "bounded" else np.inf)
    return DeformationBasis(grid, offset, modes, precision, mean, bounds, is_scalable=model.kind == "people")


def build_likelihood_basis(model: DeformationModel, source: Shape, grid: Grid, prior: str) -> DeformationBasis:
    """Build a basis on `grid`, in the space of `source`, for a cost function that is a negative log likelihood.

    The weights have unit variance. Cosine modes are added for deformation outside the model's span.
    """
    if prior == "free":
        modes = 15 * _build_cosine_modes(grid, 4, _RESIDUAL_LENGTH_MM)
        offset, initial = np.zeros_like(modes[..., 0]), np.zeros(0)
    else:
        offset, modes, initial = _map_model_to_shape(model, source, grid)
        extra = [_RESIDUAL_MM * _build_cosine_modes(grid, 3, _RESIDUAL_LENGTH_MM)]
        if model.kind == "breathing":  # free breathing is shallower than the forced breaths that train a model
            extra.append(0.5 * offset[..., None])
            offset = 0.8 * offset
        modes = np.concatenate([modes, *extra], axis=-1)
    bounds = np.full(modes.shape[-1], WEIGHT_BOUND if prior == "bounded" else np.inf)
    mean = np.pad(initial, (0, len(bounds) - len(initial)))
    return DeformationBasis(grid, offset, modes, np.eye(len(bounds)), mean, bounds, is_scalable=model.kind == "people")


def build_mismatch_basis(model: DeformationModel, source: Shape, breath: Volume, depth: float) -> DeformationBasis:
    """Build a likelihood basis for lungs that may differ from `source` by part of a breath, in either direction.

    The first two weights are those of the patient's own `breath` and of the mean of the breathing `model`.

    Parameters
    ----------
    breath
        Displacements in mm on the control grid, relative to the spine. The smaller they are, the more `model` serves.
    depth
        The expected mismatch, as a fraction of the model's breaths. The breath's shape varies in proportion.
    """
    grid, points = breath.grid, source.points
    mean, modes, _ = _map_model_to_shape(model, source, grid)
    # The model's breaths have no net shift. On a couch, the back of the upper lungs stays in place.
    anchors = points[(points[:, 1:] > np.percentile(points[:, 1:], _ANCHOR_PERCENTILE, axis=0)).all(axis=1)]
    anchors = anchors if len(anchors) else points
    mean, modes = (field - sample(Volume(field, grid), anchors).mean(axis=0) for field in (mean, modes))
    own_mm, mean_mm = (np.linalg.norm(sample(Volume(f, grid), points), axis=1).mean() for f in (breath.array, mean))
    mean_depth = _MISMATCH_DEPTH * max(1 - own_mm / mean_mm, _MIN_MEAN_FRACTION)
    residual = _RESIDUAL_MM * _build_cosine_modes(grid, 3, _RESIDUAL_LENGTH_MM)
    shifts = np.broadcast_to((_MISMATCH_SHIFT_MM + _SHIFT_PER_DEPTH_MM * depth) * np.eye(3), (*mean.shape, 3))
    breaths = np.stack([_MISMATCH_DEPTH * breath.array, mean_depth * mean], axis=-1)
    modes = np.concatenate([breaths, depth * modes, depth * residual, shifts], axis=-1, dtype=np.float32)
    bounds = np.full(modes.shape[-1], 2 * WEIGHT_BOUND)
    return DeformationBasis(grid, np.zeros_like(mean), modes, np.eye(len(bounds)), np.zeros(len(bounds)), bounds)
