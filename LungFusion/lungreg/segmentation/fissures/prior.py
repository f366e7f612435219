"""The statistical model of a lung's shape and of the deformation of its fissures, and its fit to a lung mask.

A lung is normalised by its centroid and its standard deviation along each LPS axis. The principal components of its
occupancy then predict its fissures by linear regression, and those of the residuals give their covariance. There is
one model for each set of lobes that a resection can leave.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
from scipy import ndimage, optimize

from lungreg.core.grid import Array, Grid, build_affine
from lungreg.core.volume import Volume
from lungreg.numerics.filters import NormalizedConvolution

from .surface import LungPrior, list_fissures

PRIOR_PATH = Path(__file__).with_name("lobe_prior.npz")
# The labels of the lobes in each model, the complete lung first.
LEFT_LOBE_SETS = (1, 2), (1,), (2,)
RIGHT_LOBE_SETS = (3, 4, 5), (4, 5), (3, 5), (3, 4), (3,), (4,), (5,)
TEMPLATE_GRID = Grid.from_centre((18, 18, 18), 0.32 * np.eye(3), np.zeros(3))  # in standard deviations
_TEMPLATE_POINTS = TEMPLATE_GRID.get_points().reshape(-1, 3)
_OCCUPANCY_SIGMA_MM = 6.0  # half a voxel of the template
_POSE_ITERATIONS, _PROPORTION_WEIGHT = 8, 10.0  # a lung's proportions vary by 10%
_TRUNCATED_FRACTION = 0.005  # of a lung, within two voxels of the scan's edge
_OCCUPANCY_NOISE = 0.5  # per template voxel; above the residual, since neighbouring residuals are correlated


@dataclass(frozen=True, eq=False)
class LungModel:
    """The model of a lung with the lobes `labels`.

    Attributes
    ----------
    mean_occupancy, occupancy_modes
        (voxel,) and (mode, voxel), on `TEMPLATE_GRID`. The modes' weights have unit variance.
    mean_size_mm
        (3,): the standard deviations of an average lung along x, y and z.
    frames
        (fissure, 4, 4): from each fissure's frame to the template.
    regression
        (feature, fissure * coefficient): from `build_features` to the coefficients of the height maps.
    fissure_modes
        (mode, fissure * coefficient): of the regression's residuals, with weights of unit variance.
    """

    labels: tuple[int, ...]
    mean_occupancy: Array
    occupancy_modes: Array
    mean_size_mm: Array
    frames: Array
    regression: Array
    fissure_modes: Array


def compute_occupancy(mask: Volume, has_data: Array | None = None) -> Volume:
    """Return `mask`, blurred to the resolution of the template, from the voxels of the mask `has_data` alone."""
    occupancy = NormalizedConvolution(
        np.ones_like(mask.array) if has_data is None else has_data, _OCCUPANCY_SIGMA_MM / mask.grid.spacing
    )
    return mask.with_values(occupancy.compute_mean(mask.array))


def estimate_pose(mask: Volume) -> Array:
    """Return the 4 x 4 matrix from the template to LPS mm, for a lung that is whole in `mask`."""
    points = mask.grid.get_points(mask.array)
    return build_affine(np.diag(np.maximum(points.std(axis=0), mask.grid.spacing.min())), points.mean(axis=0))


def sample_template(volume: Volume, pose: Array) -> Array:
    """Return the values (voxel,) of `volume` at the template's voxels; 0 outside it."""
    indices = volume.grid.transform(np.linalg.inv(pose)).index(_TEMPLATE_POINTS)
    return np.asarray(ndimage.map_coordinates(volume.array, indices.T[::-1], np.float32, order=1, mode="grid-constant"))


def build_features(weights: Array, pose: Array, mean_size_mm: Array) -> Array:
    """Return the regression's input: 1, the shape's `weights`, and the lung's size along each axis."""
    return np.r_[1, weights, 10 * np.log(pose.diagonal()[:3] / mean_size_mm)]  # sizes vary by about 10%


def _compute_template_moments(occupancy: Array) -> Array:
    centre = np.average(_TEMPLATE_POINTS, axis=0, weights=occupancy)
    return build_affine(np.diag(np.sqrt(np.average((_TEMPLATE_POINTS - centre) ** 2, 0, occupancy))), centre)


def _complete_pose(model: LungModel, occupancy: Volume, pose: Array, known: Volume) -> Array:
    """Return the pose of a truncated lung, which the best fit of the average one completes where `known` is 0."""

    def build_pose(parameters: Array) -> Array:
        return np.asarray(pose @ build_affine(np.diag(np.exp(parameters[:3])), parameters[3:]))

    def compute_residuals(parameters: Array) -> Array:
        trial = build_pose(parameters)
        # Scaled to a fixed volume of the scan, so that leaving the scan gains nothing.
        weights = sample_template(known, trial) * np.exp(parameters[:3].sum() / 2)
        log_sizes = np.log(trial.diagonal()[:3] / model.mean_size_mm)
        proportions = _PROPORTION_WEIGHT * (log_sizes - log_sizes.mean())
        return np.r_[weights * (sample_template(occupancy, trial) - model.mean_occupancy), proportions]

    fitted = build_pose(
        optimize.least_squares(
            compute_residuals,
            np.zeros(6),
            jac=partial(optimize.approx_fprime, f=compute_residuals, epsilon=0.02),
            max_nfev=_POSE_ITERATIONS,
            ftol=1e-3,
        ).x
    )
    completed = np.where(sample_template(known, fitted) > 0.5, sample_template(occupancy, fitted), model.mean_occupancy)
    return np.asarray(
        fitted @ _compute_template_moments(completed) @ np.linalg.inv(_compute_template_moments(model.mean_occupancy))
    )


def fit_lung_model(model: LungModel, occupancy: Volume, pose: Array, known: Volume | None = None) -> LungPrior:
    """Fit `model` to a lung.

    Parameters
    ----------
    occupancy, pose
        From `compute_occupancy` and `estimate_pose`.
    known
        For a lung that the scan truncates: 1 where the scan has data, else 0.
    """
    is_known = np.ones(TEMPLATE_GRID.voxel_count, bool)
    if known is not None:
        pose = _complete_pose(model, occupancy, pose, known)
        is_known = sample_template(known, pose) > 0.5
    modes = model.occupancy_modes[:, is_known]
    difference = (sample_template(occupancy, pose) - model.mean_occupancy)[is_known]
    weights = np.linalg.solve(modes @ modes.T + _OCCUPANCY_NOISE**2 * np.eye(len(modes)), modes @ difference)
    known_volume = model.mean_occupancy[is_known].sum()
    return LungPrior(
        model.labels,
        dict(zip(list_fissures(model.labels), pose @ model.frames, strict=True)),
        build_features(weights, pose, model.mean_size_mm) @ model.regression,
        model.fissure_modes,
        float(np.sqrt(difference @ (difference - weights @ modes) / known_volume)),
        float(known_volume / model.mean_occupancy.sum()),
    )


def fit_lung_models(lung: Volume, has_data: Array, lobe_sets: Sequence[tuple[int, ...]]) -> list[LungPrior]:
    """Fit the model of each of `lobe_sets` to the mask `lung`, whose grid has voxels of about 3 mm.

    `has_data` is the mask, on that grid, of the voxels that were scanned.
    """
    edge = ~ndimage.binary_erosion(has_data, iterations=2)
    is_truncated = (lung.array & edge).sum() > _TRUNCATED_FRACTION * lung.array.sum()
    known = lung.with_values(has_data.astype(np.float32)) if is_truncated else None
    occupancy, pose = compute_occupancy(lung, has_data), estimate_pose(lung)
    return [fit_lung_model(load_model(labels), occupancy, pose, known) for labels in lobe_sets]


def save_models(models: list[LungModel], credit: str, path: Path = PRIOR_PATH) -> None:
    """Write `models` and the `credit` for their training data. Occupancies are rounded, so that they compress."""
    arrays = {"credit": np.array(credit)}
    for model in models:
        for name, value in vars(model).items():
            stored = (
                (np.round(value * 256) / 256).astype(np.float16)
                if "occupancy" in name
                else np.asarray(value, np.float32)
            )
            arrays[f"{name}_{''.join(map(str, model.labels))}"] = stored
    np.savez_compressed(path, allow_pickle=False, **arrays)


@cache
def load_model(labels: tuple[int, ...]) -> LungModel:
    """Return the built-in model of a lung with the lobes `labels`."""
    suffix = "".join(map(str, labels))
    with np.load(PRIOR_PATH) as arrays:
        return LungModel(labels, *(arrays[f"{name}_{suffix}"].astype(float) for name in LungModel.__match_args__[1:]))
