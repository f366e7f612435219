"""A fissure as a height map with a Gaussian distribution. It imports without numba.

A fissure's frame has the coordinates (u, v, height): u and v index the control points of a plane, and the height is in
mm of an average lung, positive towards the upper lobe. Height maps are arrays [v, u]. They are sums of cosines, and
the coefficients of these are normally distributed.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from scipy import linalg, ndimage

from lungreg.core.grid import Array, apply_matrix
from lungreg.core.volume import Volume

type FissureName = Literal["left_oblique", "right_oblique", "right_horizontal"]

# The labels above and below each fissure. An oblique fissure precedes the horizontal one, which ends on it.
FISSURE_LABELS: dict[FissureName, tuple[tuple[int, ...], int]] = {
    "left_oblique": ((1,), 2),
    "right_oblique": ((3, 4), 5),
    "right_horizontal": ((3,), 4),
}
CONTROL_SPACING_MM = 4.0
MAP_SHAPE = 72, 48  # covers the largest section of a lung, with a margin
COEFFICIENT_SHAPE = 21, 14  # the shortest half wavelength is 14 mm
COEFFICIENT_COUNT = COEFFICIENT_SHAPE[0] * COEFFICIENT_SHAPE[1]
POPULATION_SPREAD_MM = 20.0, 70.0  # deviation and length of a wide prior, which continues a fissure smoothly
_MATERN_EXPONENT = 2.5  # of the spectrum of a surface that is once differentiable
# Of the deformation outside the model's span. They maximise the likelihood of held-out subjects.
_RESIDUAL_MM, _RESIDUAL_LENGTH_MM = 6.0, 40.0


def list_fissures(labels: tuple[int, ...]) -> list[FissureName]:
    """Return the fissures that separate the lobes `labels`."""
    return [name for name, (upper, lower) in FISSURE_LABELS.items() if lower in labels and set(upper) & set(labels)]


def _evaluate_cosines(positions: Array, axis: int) -> Array:
    """Return the basis (n, order) along `axis` of a height map, at continuous indices `positions` (n,)."""
    return np.cos(np.outer((positions + 0.5) * np.pi / MAP_SHAPE[axis], np.arange(COEFFICIENT_SHAPE[axis])))


_V_BASIS, _U_BASIS = (_evaluate_cosines(np.arange(MAP_SHAPE[axis]), axis) for axis in (0, 1))
_V_PRODUCTS, _U_PRODUCTS = ((b[:, :, None] * b[:, None]).reshape(len(b), -1) for b in (_V_BASIS, _U_BASIS))


def evaluate_basis(coordinates: Array) -> Array:
    """Return the matrix (n, coefficient) that gives the heights at frame `coordinates` (n, 2 or 3)."""
    v_basis, u_basis = _evaluate_cosines(coordinates[:, 1], 0), _evaluate_cosines(coordinates[:, 0], 1)
    return np.asarray((v_basis[:, :, None] * u_basis[:, None]).reshape(len(coordinates), COEFFICIENT_COUNT))


def compute_height_map(coefficients: Array) -> Array:
    """Return the heights [..., v, u] in mm of `coefficients` (..., coefficient)."""
    return np.asarray(_V_BASIS @ coefficients.reshape(*coefficients.shape[:-1], *COEFFICIENT_SHAPE) @ _U_BASIS.T)


def compute_variance_map(covariance: Array) -> Array:
    """Return the variance [v, u] in mm² of the heights, from the `covariance` of the coefficients."""
    blocks = covariance.reshape(COEFFICIENT_SHAPE * 2).transpose(0, 2, 1, 3).reshape(_V_PRODUCTS.shape[1], -1)
    return np.asarray(_V_PRODUCTS @ blocks @ _U_PRODUCTS.T)


def build_smoothness_covariance(deviation_mm: float, length_mm: float) -> Array:
    """Return the covariance of the coefficients of a Matérn field with the correlation length `length_mm`."""
    orders = np.indices(COEFFICIENT_SHAPE).reshape(2, -1).T
    frequencies = np.linalg.norm(orders * np.pi / np.multiply(MAP_SHAPE, CONTROL_SPACING_MM), axis=1)
    powers = (1 + (frequencies * length_mm) ** 2) ** -_MATERN_EXPONENT * 0.5 ** (orders == 0).sum(axis=1)
    return np.diag(deviation_mm**2 * powers / compute_variance_map(np.diag(powers)).mean())


def build_normal_equations(heights: Array, weights: Array) -> tuple[Array, Array]:
    """Return the precision matrix and the information vector of observed `heights` [v, u] with `weights` in 1/mm²."""
    blocks = (_V_PRODUCTS.T @ weights @ _U_PRODUCTS).reshape(np.repeat(COEFFICIENT_SHAPE, 2))
    precision = blocks.transpose(0, 2, 1, 3).reshape(COEFFICIENT_COUNT, COEFFICIENT_COUNT)
    return precision, (_V_BASIS.T @ (weights * heights) @ _U_BASIS).ravel()


@dataclass(frozen=True, eq=False)
class Gaussian:
    """The distribution of a height map's coefficients."""

    mean: Array
    covariance: Array

    @cached_property
    def precision(self) -> Array:
        return np.asarray(linalg.inv(self.covariance, check_finite=False))

    def solve_mean(self, heights: Array, weights: Array) -> Array:
        """Return the mean of `condition_on_map`, at a fraction of its cost."""
        precision, information = build_normal_equations(heights - compute_height_map(self.mean), weights)
        factor = linalg.cho_factor(precision + self.precision, overwrite_a=True, check_finite=False)
        return np.asarray(self.mean + linalg.cho_solve(factor, information, check_finite=False))

    def condition_on_map(self, heights: Array, weights: Array) -> Gaussian:
        """Return the posterior, given `heights` [v, u] in mm with the inverse variances `weights`."""
        precision, information = build_normal_equations(heights - compute_height_map(self.mean), weights)
        covariance = linalg.inv(precision + self.precision, check_finite=False)
        return Gaussian(self.mean + covariance @ information, covariance)

    def condition_on_points(self, coordinates: Array, deviation_mm: float) -> Gaussian:
        """Return the posterior, given points of the surface at frame `coordinates` (n, 3)."""
        basis = evaluate_basis(coordinates)
        cross = self.covariance @ basis.T
        gain = linalg.solve(basis @ cross + deviation_mm**2 * np.eye(len(basis)), cross.T).T
        return Gaussian(self.mean + gain @ (coordinates[:, 2] - basis @ self.mean), self.covariance - gain @ cross.T)


@dataclass(frozen=True, eq=False)
class LungPrior:
    """A model fitted to one lung.

    Attributes
    ----------
    labels
        Of its lobes.
    frames
        4 x 4 for each fissure, from its frame to LPS mm.
    mean, modes
        Of the coefficients of all its fissures, in the order of `frames`.
    shape_error
        The root mean square of the occupancy that the model does not explain.
    coverage
        The estimated fraction of the lung that the scan contains.
    """

    labels: tuple[int, ...]
    frames: dict[FissureName, Array]
    mean: Array
    modes: Array
    shape_error: float
    coverage: float

    def get_distribution(self, index: int, previous: Gaussian | None = None) -> Gaussian:
        """Return the prior of the fissure at `index`; of the second, given the first one's posterior `previous`."""
        part, first = slice(index * COEFFICIENT_COUNT, (index + 1) * COEFFICIENT_COUNT), slice(COEFFICIENT_COUNT)
        modes = self.modes[:, part]
        covariance = modes.T @ modes + build_smoothness_covariance(_RESIDUAL_MM, _RESIDUAL_LENGTH_MM)
        if previous is None:
            return Gaussian(self.mean[part], covariance)
        first_covariance = self.get_distribution(0).covariance
        gain = modes.T @ linalg.solve(first_covariance, self.modes[:, first].T, assume_a="pos").T
        covariance -= gain @ (first_covariance - previous.covariance) @ gain.T
        return Gaussian(self.mean[part] + gain @ (previous.mean - self.mean[first]), covariance)


@dataclass(frozen=True, eq=False)
class Surface:
    """A fissure, continued beyond the lung.

    Attributes
    ----------
    to_world
        4 x 4, from the frame's coordinates to LPS mm.
    heights
        Array [v, u].
    """

    to_world: Array
    heights: Array

    def get_points(self, offsets: Array | float = 0.0) -> Array:
        """Return the control points [v, u, 3] in LPS mm, raised by `offsets` in the unit of the heights."""
        v, u = np.indices(MAP_SHAPE)
        return apply_matrix(self.to_world, np.stack([u, v, self.heights + offsets], axis=-1))

    def compute_elevations(self, points: Array) -> Array:
        """Return the height (...) above the surface of `points` (..., 3) in LPS mm."""
        u, v, heights = np.moveaxis(apply_matrix(np.linalg.inv(self.to_world), points), -1, 0)
        return np.asarray(heights - ndimage.map_coordinates(self.heights, [v, u], order=1, mode="nearest"))

    def compute_area_vectors(self) -> Array:
        """Return the normals [v, u, 3] in LPS, whose length is a control point's area in mm²."""
        along_v, along_u = np.gradient(self.get_points(), axis=(0, 1))
        return np.asarray(np.cross(along_u, along_v))


def find_fissure_points(labels: Volume, name: FissureName) -> Array:
    """Return the centres (n, 3), in LPS mm, of the voxel faces between the lobes of `labels` that `name` separates."""
    upper_labels, lower_label = FISSURE_LABELS[name]
    upper = np.logical_or.reduce([labels.array == label for label in upper_labels])
    lower, indices = labels.array == lower_label, []
    for axis in range(3):
        first, second = ((slice(None),) * axis + (part,) for part in (slice(None, -1), slice(1, None)))
        is_face = (upper[first] & lower[second]) | (lower[first] & upper[second])
        indices.append(np.transpose(np.unravel_index(np.flatnonzero(is_face), is_face.shape)) + np.eye(3)[axis] / 2)
    return labels.grid.to_physical(np.concatenate(indices)[:, ::-1])


def bin_heights(coordinates: Array) -> tuple[Array, Array]:
    """Return the mean height [v, u] and the count of the frame `coordinates` (n, 3) nearest to each control point."""
    u, v = coordinates[:, :2].round().astype(int).T
    bins = np.ravel_multi_index((v, u), MAP_SHAPE, mode="clip")
    counts, sums = (np.bincount(bins, w, np.prod(MAP_SHAPE)).reshape(MAP_SHAPE) for w in (None, coordinates[:, 2]))
    return sums / counts.clip(1), counts


def build_frame(points: Array) -> Array:
    """Return the 4 x 4 matrix from a frame to mm, for the plane that fits `points` (n, 3). Its u axis follows x."""
    normal = np.linalg.eigh(np.cov(points.T))[1][:, 0]
    normal *= np.sign(normal @ (0, -1, 2))  # anterior and superior
    v_axis = np.cross(normal, (1, 0, 0))
    v_axis /= np.linalg.norm(v_axis)
    axes = np.column_stack([np.cross(v_axis, normal), v_axis, normal])
    centre = axes @ np.percentile(points @ axes, (1, 99), axis=0).mean(axis=0)
    frame = np.eye(4)
    frame[:3, :3] = axes * (CONTROL_SPACING_MM, CONTROL_SPACING_MM, 1)
    frame[:3, 3] = centre - frame[:3, :2] @ ((np.array(MAP_SHAPE[::-1]) - 1) / 2)
    return frame


def fit_surface_to_points(points: Array) -> tuple[Surface, Array, Array]:
    """Return the surface through `points` (n, 3) in LPS mm, its coefficients, and the mask [v, u] of their extent."""
    frame = build_frame(points)
    heights, counts = bin_heights(apply_matrix(np.linalg.inv(frame), points))
    prior = Gaussian(np.zeros(COEFFICIENT_COUNT), build_smoothness_covariance(*POPULATION_SPREAD_MM))
    coefficients = prior.solve_mean(heights, counts.clip(0, 1))
    # A control point at the rim counts if about half of its cell is covered.
    extent = (counts > np.median(counts[counts > 0]) / 3) | ndimage.binary_erosion(ndimage.binary_closing(counts > 0))
    return Surface(frame, compute_height_map(coefficients)), coefficients, extent
