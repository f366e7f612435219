"""Trains the model of a lung and its fissures on five-lobe label maps."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lungreg.core.grid import Array, apply_matrix
from lungreg.core.volume import Volume

from .prior import LungModel, build_features, compute_occupancy, estimate_pose, sample_template
from .surface import (
    COEFFICIENT_COUNT,
    FISSURE_LABELS,
    MAP_SHAPE,
    POPULATION_SPREAD_MM,
    FissureName,
    Gaussian,
    bin_heights,
    build_frame,
    build_smoothness_covariance,
    compute_height_map,
    find_fissure_points,
    list_fissures,
)

# Chosen by cross-validation on the training subjects.
_SHAPE_MODE_COUNT, _FISSURE_MODE_COUNT, _RIDGE_PENALTY = 20, 24, 10.0
_MEAN_ITERATIONS, _BOUND_ITERATIONS = 2, 4
_BOUND_MARGIN_MM = 3.0


@dataclass(frozen=True, eq=False)
class TrainingLung:
    """One subject's lung: its pose, its occupancy on the template, and its labels in the template's space."""

    pose: Array
    occupancy: Array
    labels: Volume

    @classmethod
    def from_label_map(cls, label_map: Volume, labels: tuple[int, ...]) -> "TrainingLung":
        """Extract the lobes `labels` from a five-lobe map with voxels of about 3 mm."""
        mask = label_map.with_values(np.isin(label_map.array, labels))
        pose = estimate_pose(mask)
        normalized = label_map.with_values(label_map.array * mask.array).transform(np.linalg.inv(pose))
        return cls(pose, sample_template(compute_occupancy(mask), pose), normalized)


def _compute_height_bounds(labels: Volume, name: FissureName, to_frame: Array) -> tuple[Array, Array]:
    """Return the heights [v, u] of the top of the lobe below `name`, and of the bottom of the lobes above it."""
    upper_labels, lower_label = FISSURE_LABELS[name]
    bounds = []
    for side_labels, sign in (((lower_label,), 1), (upper_labels, -1)):
        u, v, heights = apply_matrix(to_frame, labels.grid.get_points(np.isin(labels.array, side_labels))).T
        extremes = np.full(np.prod(MAP_SHAPE), -np.inf)
        bins = np.ravel_multi_index((v.round().astype(int), u.round().astype(int)), MAP_SHAPE, mode="clip")
        np.maximum.at(extremes, bins, sign * heights)
        bounds.append(sign * extremes.reshape(MAP_SHAPE))
    return bounds[0], bounds[1]


def fit_training_surfaces(lungs: Sequence[TrainingLung], name: FissureName, size_mm: Array) -> tuple[Array, Array]:
    """Return the frame of the fissure `name` in the template, and its coefficients (subject, coefficient).

    Beyond the fissure each surface is kept outside the lobes that it separates.
    """
    points = [find_fissure_points(lung.labels, name) for lung in lungs]
    frame = np.diag([*1 / size_mm, 1]) @ build_frame(np.concatenate(points) * size_mm)
    to_frame = np.linalg.inv(frame)
    observations = [bin_heights(apply_matrix(to_frame, each)) for each in points]
    bounds = [_compute_height_bounds(lung.labels, name, to_frame) for lung in lungs]
    covariance = build_smoothness_covariance(*POPULATION_SPREAD_MM)
    coefficients = np.zeros((len(lungs), COEFFICIENT_COUNT))
    for _ in range(_MEAN_ITERATIONS):
        prior = Gaussian(coefficients.mean(axis=0), covariance)
        for index, ((heights, counts), (low, high)) in enumerate(zip(observations, bounds, strict=True)):
            targets, weights = heights.copy(), counts.clip(0, 2) / 4
            for _ in range(_BOUND_ITERATIONS):
                coefficients[index] = prior.solve_mean(targets, weights)
                fitted = compute_height_map(coefficients[index])
                for is_violated, bound in (
                    (fitted < low, low + _BOUND_MARGIN_MM),
                    (fitted > high, high - _BOUND_MARGIN_MM),
                ):
                    is_added = is_violated & (counts == 0)
                    targets[is_added], weights[is_added] = bound[is_added], 1 / _BOUND_MARGIN_MM**2
    return frame, coefficients


def _compute_modes(rows: Array, count: int) -> tuple[Array, Array]:
    """Return the weights (subject, mode) of unit variance and the modes (mode, column) of centred `rows`."""
    left, singular_values, right = np.linalg.svd(rows, full_matrices=False)
    return left[:, :count] * np.sqrt(len(rows)), (singular_values[:, None] * right)[:count] / np.sqrt(len(rows))


def build_lung_model(
    labels: tuple[int, ...], lungs: Sequence[TrainingLung], size_mm: Array, frames: Array, coefficients: Array
) -> LungModel:
    """Return the model of `lungs`, whose fissures have `frames` and `coefficients` (subject, fissure * coefficient)."""
    occupancies = np.array([lung.occupancy for lung in lungs])
    weights, modes = _compute_modes(occupancies - occupancies.mean(axis=0), _SHAPE_MODE_COUNT)
    features = np.array([build_features(w, lung.pose, size_mm) for w, lung in zip(weights, lungs, strict=True)])
    penalties = _RIDGE_PENALTY * np.diag(np.arange(features.shape[1]) > 0)
    projection = np.linalg.solve(features.T @ features + penalties, features.T)
    regression = projection @ coefficients
    # Leave-one-out residuals, so that the covariance is that of an unseen lung.
    residuals = (coefficients - features @ regression) / (1 - np.diag(features @ projection))[:, None]
    fissure_modes = _compute_modes(residuals, _FISSURE_MODE_COUNT)[1]
    return LungModel(labels, occupancies.mean(axis=0), modes, size_mm, frames, regression, fissure_modes)


def train_lung_model(label_maps: Sequence[Volume], labels: tuple[int, ...]) -> LungModel:
    """Return the model of a lung with the lobes `labels`, from five-lobe `label_maps` with voxels of about 3 mm."""
    lungs = [TrainingLung.from_label_map(label_map, labels) for label_map in label_maps]
    size_mm = np.mean([lung.pose.diagonal()[:3] for lung in lungs], axis=0)
    fits = [fit_training_surfaces(lungs, name, size_mm) for name in list_fissures(labels)]
    frames = np.reshape([frame for frame, _ in fits], (-1, 4, 4))
    return build_lung_model(
        labels, lungs, size_mm, frames, np.hstack([np.zeros((len(lungs), 0)), *(c for _, c in fits)])
    )
