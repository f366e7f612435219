"""One bounded Gauss-Newton optimiser for every registration under a model.

It moves the source: y goes to pose(y + u(y)), with u linear in the weights. The basis can therefore
be sampled once, on control points that are fixed to the source. The target is resampled onto the source's
voxels, where a `CostFunction` compares the two.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import linalg, optimize
from scipy.spatial.transform import Rotation

from lungreg.core.grid import Array, Grid, build_affine
from lungreg.core.volume import Volume
from lungreg.numerics.fields import compute_affine_field, invert_field, remove_folds
from lungreg.numerics.filters import resample_separable
from lungreg.numerics.interpolation import as_float32, sample, transform_vectors, warp
from lungreg.numerics.mapping import Mapping, build_field_grid, get_separate_affine
from lungreg.numerics.thread_pool import run_parallel
from lungreg.registration.flow.kernels import sum_normal_equations

POSE_PARAMETER_COUNT = 7  # translation, rotation and scale
SYMMETRIC_INDICES = np.array([[0, 1, 2], [1, 3, 4], [2, 4, 5]])
_MOMENTUM = 0.5
_MIN_RELATIVE_TRACE = 0.03  # of the mean over the control points; those below it hardly affect a step
_MIN_DETERMINANT = 0.1  # below it, the identity replaces the inverse of a deformation gradient


@dataclass(frozen=True, eq=False)
class DeformationBasis:
    """The displacement u = offset + modes @ weights in mm, on `control_grid` in the source's space.

    The weights have a Gaussian prior with `prior_mean` and the matrix `precision`, and lie within ±`bounds`.
    """

    control_grid: Grid
    offset: Array  # [z, y, x, 3]
    modes: Array  # [z, y, x, 3, mode]
    precision: Array
    prior_mean: Array
    bounds: Array
    is_scalable: bool = False  # whether the pose may change the size
    is_pose_fixed: bool = False

    def compute_prior_cost(self, weights: Array) -> float:
        """Return the negative log prior of `weights`, up to a constant."""
        return 0.5 * float((weights - self.prior_mean) @ self.precision @ (weights - self.prior_mean))

    def select_modes(self, modes: Array) -> DeformationBasis:
        """Keep the modes with these indices, and fix the other weights at their prior mean."""
        fixed_weights = as_float32(self.prior_mean).copy()
        fixed_weights[modes] = 0
        return replace(
            self,
            offset=self.offset + self.modes @ fixed_weights if fixed_weights.any() else self.offset,
            modes=self.modes.take(modes, axis=-1),
            precision=self.precision[np.ix_(modes, modes)],
            prior_mean=self.prior_mean[modes],
            bounds=self.bounds[modes],
        )


@dataclass(frozen=True, eq=False)
class ModelFit:
    """A deformation by `weights` of `basis`, then the 4 x 4 matrix `pose` from the source to the target."""

    basis: DeformationBasis
    pose: Array
    weights: Array
    cost: float = np.inf
    hessian: Array | None = None  # of the cost, by pose and weights

    @cached_property
    def field(self) -> Volume:
        """The displacement u in mm, before the pose."""
        vectors = self.basis.modes.reshape(self.basis.offset.size, -1) @ as_float32(self.weights)
        return Volume(self.basis.offset + vectors.reshape(self.basis.offset.shape), self.basis.control_grid)

    @property
    def forward(self) -> Mapping:
        """From the source's points to the target's."""
        return Mapping(self.field, self.pose)

    @cached_property
    def deformation_gradient(self) -> Array:
        """The derivative of y + u(y) at each node, [z, y, x, 3, 3]."""
        per_index = np.stack([np.gradient(self.field.array, axis=axis) for axis in (2, 1, 0)], axis=-1)
        per_mm = transform_vectors(per_index, self.basis.control_grid.to_index[:3, :3].T)
        return np.asarray(per_mm + np.eye(3, dtype=np.float32))

    @cached_property
    def jacobian_determinant(self) -> Array:
        """At each node, the target's volume over the source's."""
        x, y, z = np.moveaxis(self.deformation_gradient, (-2, -1), (0, 1))
        determinants = sum(x[a] * (y[a - 2] * z[a - 1] - y[a - 1] * z[a - 2]) for a in range(3))
        return np.asarray(determinants * np.float32(np.linalg.det(self.pose)))

    def compute_volume_ratio(self, points: Array) -> float:
        """Return the mean Jacobian determinant at the source's `points`, (n, 3) in LPS mm."""
        return float(sample(Volume(self.jacobian_determinant, self.basis.control_grid), points).mean())

    def resample_target(self, target: Volume, grid: Grid) -> Array:
        """Resample `target` onto `grid` in the source's space; NaN outside the target."""
        return warp(target.transform(np.linalg.inv(self.pose)), grid, self.field).array

    def compute_index_jacobians(self, node_mask: Array) -> Array:
        """Return the derivative of the control grid's index by u, [node, 3, 3], where `node_mask` is true."""
        columns = self.deformation_gradient[node_mask].transpose(2, 0, 1)
        cofactors = np.cross(columns[[1, 2, 0]], columns[[2, 0, 1]]).transpose(1, 0, 2)
        determinants = (cofactors[:, 0] * columns[0]).sum(axis=1)[:, None, None]
        inverses = cofactors / determinants.clip(_MIN_DETERMINANT)
        inverses = np.where(determinants > _MIN_DETERMINANT, inverses, np.eye(3, dtype=np.float32))
        return np.asarray(as_float32(self.basis.control_grid.to_index[:3, :3]) @ inverses)

    def compute_parameter_jacobians(self, node_mask: Array) -> Array:
        """Return the derivative of u by the pose and the weights, [node, 3, parameter], where `node_mask` is true."""
        grid = self.basis.control_grid
        offsets = grid.get_points(node_mask) + self.field.array[node_mask] - grid.centre
        rotations = np.cross(np.eye(3), offsets[:, None]).transpose(0, 2, 1)
        translations = np.broadcast_to(np.eye(3), rotations.shape)
        columns = [translations, rotations, offsets[..., None], self.basis.modes[node_mask]]
        return np.concatenate(columns, axis=2, dtype=np.float32)

    def propagate_covariance(self, jacobian: Array) -> Array:
        """Return the covariance of quantities with `jacobian` [quantity, parameter], if the cost is a likelihood."""
        if self.hessian is None:  # the images do not overlap
            return np.zeros((len(jacobian),) * 2)
        free = np.arange(jacobian.shape[1]) != (POSE_PARAMETER_COUNT - 1 if not self.basis.is_scalable else -1)
        free[:POSE_PARAMETER_COUNT] &= not self.basis.is_pose_fixed
        hessian = self.hessian[np.ix_(free, free)] + 1e-9 * np.eye(free.sum())
        return np.asarray(jacobian[:, free] @ np.linalg.solve(hessian, jacobian[:, free].T))

    @property
    def effective_weight_count(self) -> float:
        """The number of weights that the images determine rather than the prior, if the cost is a likelihood."""
        jacobian = np.eye(POSE_PARAMETER_COUNT + len(self.weights))[POSE_PARAMETER_COUNT:]
        return len(jacobian) - float(np.sum(self.propagate_covariance(jacobian) * self.basis.precision))

    def apply_step(self, step: Array) -> ModelFit:
        """Add `step`: a translation in mm, a rotation vector, a log scale, and then the weights."""
        linear, centre = np.exp(step[6]) * Rotation.from_rotvec(step[3:6]).as_matrix(), self.basis.control_grid.centre
        change = build_affine(linear, centre + step[:3] - linear @ centre)
        weights = (self.weights + step[POSE_PARAMETER_COUNT:]).clip(-self.basis.bounds, self.basis.bounds)
        return ModelFit(self.basis, self.pose @ change, weights)

    def compute_inverse_mapping(self, target: Grid, spacing_mm: float) -> Mapping:
        """Return a fold-free mapping from `target`'s points to the source's, with nodes `spacing_mm` apart."""
        forward, inverse_pose = self.field.with_values(self.field.array.copy()), np.linalg.inv(self.pose)
        remove_folds(forward)
        grid = build_field_grid(target, spacing_mm)
        coarse = build_field_grid(grid, max(spacing_mm, forward.grid.spacing.min() / 2))
        # Outside the control grid the field repeats its border, so it is inverted only within that support.
        support = Grid.from_points(self.forward.move(forward.grid.corners), coarse.axes, np.abs(forward.array).max())
        cropped = coarse.crop_to_points(support.corners)
        cropped = cropped if cropped.voxel_count else coarse
        inverse = Volume(invert_field(forward, cropped.transform(inverse_pose)).array, cropped)
        vectors = (inverse if cropped.size == coarse.size else resample_separable(inverse, coarse)).array
        if (affine := get_separate_affine(inverse_pose)) is None:
            vectors = vectors + compute_affine_field(inverse_pose, coarse)
        else:
            vectors = transform_vectors(vectors, self.pose[:3, :3])
        field = resample_separable(Volume(vectors, coarse), grid)
        remove_folds(field)
        return Mapping(field, affine)


type CostFunction = Callable[[ModelFit], tuple[float, Array]]  # the cost, and its `compute_normal_equations`


def build_fixed_fit(field: Volume, pose: Array) -> ModelFit:
    """Return the fit without free weights that applies the displacements `field` in mm, and then the 4 x 4 `pose`."""
    modes = np.zeros((*field.array.shape, 1), np.float32)
    basis = DeformationBasis(field.grid, field.array, modes, np.eye(1), np.zeros(1), np.ones(1))
    return ModelFit(basis, pose, np.zeros(1))


def build_identity_fit(grid: Grid) -> ModelFit:
    """Return the fit that moves no point, with control points on `grid`."""
    return build_fixed_fit(Volume(np.zeros((*grid.shape, 3), np.float32), grid), np.eye(4))


def compute_normal_equations(image: Array, residual: Array, weights: Array, cell_size: int) -> Array:
    """Linearize the cost sum(weight * residual²) / 2 in a translation of each node, in units of the node spacing.

    Parameters
    ----------
    image, residual
        [z, y, x]. The residual is the prediction minus the resampled target, and NaN outside the
        target. Its derivative is taken from the gradient of `image`.
    weights, cell_size
        One weight for each node, whose cell has `cell_size` cubed voxels.

    Returns
    -------
    Array
        [z, y, x, 9] for the nodes: a symmetric matrix (see `SYMMETRIC_INDICES`), then the right-hand side.
    """
    gains, out = np.sqrt(as_float32(weights)), np.empty((*weights.shape, 9), np.float32)
    node_weights = np.stack([gains, gains, np.zeros_like(gains)], axis=-1)
    arguments = as_float32(image), as_float32(image - residual), cell_size, node_weights, np.float32(0), out
    run_parallel(sum_normal_equations, len(out), image.size, *arguments)
    return np.asarray(out * np.array([cell_size**2] * 6 + [cell_size] * 3, np.float32))


def solve_bounded_step(hessian: Array, rhs: Array, low: Array, high: Array) -> Array:
    """Minimize x' `hessian` x / 2 - `rhs`' x in a box that contains 0. A parameter with `low` = `high` stays 0.

    After whitening this is a least-distance problem, which Lawson and Hanson
    reduce to non-negative least squares. That is four times as fast as scipy's `lsq_linear`.
    """
    step, free = np.zeros(len(rhs)), low < high
    factor = linalg.cholesky(hessian[np.ix_(free, free)], check_finite=False)
    optimum = linalg.cho_solve((factor, False), rhs[free], check_finite=False)
    excess = np.concatenate([low[free] - optimum, optimum - high[free]])
    if (excess > 0).any():
        inverse, scale = linalg.lapack.dtrtri(factor)[0], np.linalg.norm(factor @ optimum)
        columns = np.column_stack([np.concatenate([inverse, -inverse]), excess / scale])[np.isfinite(excess)].T
        unit_vector = np.eye(len(columns))[-1]
        residual = columns @ optimize.nnls(columns, unit_vector)[0] - unit_vector
        optimum -= inverse @ residual[:-1] * (scale / residual[-1])
    step[free] = optimum
    return step.clip(low, high)


def optimize_fit(fit: ModelFit, cost_function: CostFunction, iterations: int, *, compute_cost: bool = True) -> ModelFit:
    """Run `iterations` damped Gauss-Newton steps from `fit`.

    There is no line search, since `cost_function` may re-estimate its parameters at each call.
    Without `compute_cost` the final cost is not evaluated, and is infinite.
    """
    basis, step, hessian = fit.basis, np.zeros(POSE_PARAMETER_COUNT + len(fit.weights)), None
    pose_limits = np.array([1.5 * basis.control_grid.spacing[0]] * 3 + [0.15] * 3 + [0.1 * basis.is_scalable])
    pose_limits *= not basis.is_pose_fixed
    for iteration in range(iterations):
        _, equations = cost_function(fit)
        if iteration % 4 == 0 or hessian is None:  # the Hessian changes slowly, and dominates the time
            traces = equations[..., [0, 3, 5]].sum(axis=-1)
            active = traces > _MIN_RELATIVE_TRACE * traces.mean()
            if not active.any():
                break
            jacobians, to_index = fit.compute_parameter_jacobians(active), fit.compute_index_jacobians(active)
            stacked = jacobians.reshape(-1, len(step))
            node_hessians = to_index.transpose(0, 2, 1) @ equations[active][:, SYMMETRIC_INDICES] @ to_index
            hessian = (stacked.T @ (node_hessians @ jacobians).reshape(stacked.shape)).astype(float)
            hessian[POSE_PARAMETER_COUNT:, POSE_PARAMETER_COUNT:] += basis.precision
        rhs = (np.einsum("nij,ni->nj", to_index, equations[active][:, 6:]).ravel() @ stacked).astype(float)
        rhs[POSE_PARAMETER_COUNT:] -= basis.precision @ (fit.weights - basis.prior_mean)
        low, high = (np.concatenate([sign * pose_limits, sign * basis.bounds - fit.weights]) for sign in (-1, 1))
        update = solve_bounded_step(hessian + np.diag(2e-3 * hessian.diagonal() + 1e-12), rhs, low, high)
        step = update + _MOMENTUM * step * (update @ hessian @ step > 0)
        fit = fit.apply_step(step)
    cost = cost_function(fit)[0] if compute_cost else np.inf
    return replace(fit, cost=cost + basis.compute_prior_cost(fit.weights), hessian=hessian)
