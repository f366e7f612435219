"""The best similarity between two shapes: Cui's spectral search from several starts, then gradient ascent.

The search takes the scale from radial moments, rotations from circular correlation and the translation from an FFT. A
pose is a 4 x 4 similarity from the target's points to the source's.
"""

import itertools
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy import fft, optimize
from scipy.spatial.transform import Rotation

from lungreg.core.grid import Array, Grid, build_affine
from lungreg.core.volume import Volume
from lungreg.numerics.compilation import kernel
from lungreg.numerics.correlation import CrossCorrelator
from lungreg.numerics.interpolation import (
    apply_affine,
    as_component_array,
    as_float32,
    flatten_volume,
    interpolate_with_gradient,
    sample,
    warp,
)
from lungreg.numerics.thread_pool import run_parallel

from .shape import Shape

_MOMENTS = np.arange(5)
_ANGLE_COUNT = 48
_MAX_ITERATIONS = 4
# Empirical, from pairs of real lungs.
_DISTINCT_AXIS_RATIO = 0.85  # the shorter axis over the longer
_MIN_IMPROVEMENT = 1.02  # ratio of the inner products of consecutive iterations

_BATCH_SIZE = 4096  # points are summed in fixed batches, so that the thread count changes nothing
_SEARCHED_STARTS = 6
# Empirical. Solidity is the mean occupancy of a shape's voxels, weighted by occupancy.
_THIN_SOLIDITY, _HIGH_SOLIDITY = 0.6, 0.8
_SIMILAR_OVERLAP = 0.92
_TIED_OVERLAP = 0.005  # two poses within this fit equally well
_FIRST_MARGIN = 0.12
_SAME_POSE_DEGREES = 12
# Per level: voxels per radius of gyration, and how far below the best overlap a pose may be and continue.
_LEVELS = ((8, 0.05), (16, 0.015), (32, 0.0))
_MIN_OCCUPANCY = 0.02  # emptier voxels cost time and hardly change the overlap


def _estimate_scale(target: Shape, source: Shape) -> float:
    """Return the source's size over the target's, from radial moments in units of the target's radius."""
    target_moments, source_moments = (
        shape.weights @ (shape.radii[:, None] / target.radius_mm) ** _MOMENTS for shape in (target, source)
    )
    estimates = (source_moments / target_moments) ** (1 / (_MOMENTS + 3))
    best = optimize.minimize_scalar(
        lambda scale: (((source_moments - scale ** (_MOMENTS + 3) * target_moments) / source_moments[0]) ** 2).sum(),
        bounds=(0.99 * estimates.min(), 1.01 * estimates.max()),
        options={"xatol": 1e-3 * estimates.min()},
    )
    return float(best.x)


@cache
def _list_axis_rotations() -> Array:
    """Return the 24 proper rotations that permute and flip the axes."""
    pairs = itertools.product(itertools.permutations(range(3)), itertools.product((1, -1), repeat=3))
    signed = [np.eye(3)[:, order] * signs for order, signs in pairs]
    return np.array([rotation for rotation in signed if np.linalg.det(rotation) > 0])


def _list_initial_poses(target: Shape, source: Shape, scale: float) -> list[Array]:
    """Return a pose without rotation, and one for each pairing of the principal axes in any order and sign."""
    orders = [_list_axis_rotations()]
    for axis, (a, b) in ((0, (1, 2)), (2, (0, 1))):
        if all(d[b] < _DISTINCT_AXIS_RATIO * d[a] for d in (target.standard_deviations, source.standard_deviations)):
            continue
        # Two axes of similar length have an arbitrary orientation in their plane.
        offsets = Rotation.from_rotvec(np.outer([np.pi / 6, np.pi / 3], np.eye(3)[axis])).as_matrix()
        orders += [orders[0][orders[0][:, axis, axis] != 0] @ offset for offset in offsets]
    rotations = [np.eye(3), *(source.axes @ np.concatenate(orders) @ target.axes.T)]
    return [build_affine(scale * rotation, source.centre - scale * rotation @ target.centre) for rotation in rotations]


def _interpolate_peak(values: Array, index: int) -> float:
    """Return the vertex of the parabola through a maximum and its circular neighbours, as a signed lag."""
    before, top, after = values[index - 1], values[index], values[(index + 1) % len(values)]
    vertex = index + 0.5 * (before - after) / min(before - 2 * top + after, -1e-12)
    return float((vertex + len(values) / 2) % len(values) - len(values) / 2)


class _SpectralPoseSearch:
    """Improves a pose of the source by circular correlation with the target's precomputed spectra."""

    def __init__(self, target: Shape, coarse_target: Volume, coarse_source: Volume) -> None:
        self._source, self._centre, self._axes = coarse_source, target.centre, target.axes.T
        # Start with the rotation that the principal axes constrain least, or a flip could compensate for it.
        long, middle, short = target.standard_deviations
        self._order = (2, 1, 0) if middle**2 > long * short else (0, 1, 2)
        max_radius = min(target.radii.max(), 2.5 * target.radius_mm)
        radius = (np.arange(7)[:, None, None] + 0.5) / 7 * max_radius
        polar, angle = (np.arange(9)[:, None] + 0.5) / 9 * np.pi, np.arange(_ANGLE_COUNT) / _ANGLE_COUNT * 2 * np.pi
        radius, polar, angle = np.broadcast_arrays(radius, polar, angle)
        ring = radius * np.sin(polar)
        ball = np.stack([radius * np.cos(polar), ring * np.cos(angle), ring * np.sin(angle)], axis=-1)
        self._balls = [target.centre + ball @ np.roll(self._axes, -axis, axis=0) for axis in range(3)]
        self._rings = [np.conj(fft.rfft(sample(coarse_target, points) * radius * ring)) for points in self._balls]
        size = [fft.next_fast_len(n, real=True) for n in coarse_target.grid.size]
        self._box = Grid(tuple(size), coarse_target.grid.to_world)
        self._correlator = CrossCorrelator(np.nan_to_num(warp(coarse_target, self._box).array), self._box.shape)

    def _apply_pose(self, pose: Array) -> Volume:
        return self._source.transform(np.linalg.inv(pose))

    def _optimize_rotation(self, pose: Array, axis: int) -> Array:
        rings = fft.rfft(sample(self._apply_pose(pose), self._balls[axis]))
        correlation = fft.irfft((rings * self._rings[axis]).sum(axis=(0, 1)), _ANGLE_COUNT)
        angle = _interpolate_peak(correlation, int(correlation.argmax())) / _ANGLE_COUNT * 2 * np.pi
        rotation = Rotation.from_rotvec(angle * self._axes[axis]).as_matrix()
        return np.asarray(pose @ build_affine(rotation, self._centre - rotation @ self._centre))

    def _optimize_translation(self, pose: Array) -> tuple[float, Array]:
        values = warp(self._apply_pose(pose), self._box).array
        values[np.isnan(values)] = 0
        correlation = self._correlator.correlate(values)
        z, y, x = map(int, np.unravel_index(correlation.argmax(), correlation.shape))
        lag = list(map(_interpolate_peak, (correlation[z, y], correlation[z, :, x], correlation[:, y, x]), (x, y, z)))
        return float(correlation[z, y, x]), pose @ build_affine(np.eye(3), self._box.axes @ lag)

    def refine_pose(self, pose: Array) -> Array:
        """Alternate three rotations and a translation until the inner product converges, and return the best pose."""
        best = 0.0, pose
        for _ in range(_MAX_ITERATIONS):
            for axis in self._order:
                pose = self._optimize_rotation(pose, axis)
            product, pose = self._optimize_translation(pose)
            has_improved = product > _MIN_IMPROVEMENT * best[0]
            best = max(best, (product, pose), key=lambda scored: scored[0])
            if not has_improved:
                break
        return best[1]


def compute_angle_between(pose: Array, other: Array) -> Array:
    """Return the angle in degrees between the rotations of two similarity matrices; stacks broadcast."""
    a, b = (m[..., :3, :3] / np.linalg.norm(m[..., :3, :1], axis=-2, keepdims=True) for m in (pose, other))
    return np.asarray(np.degrees(np.arccos(np.clip(((a * b).sum(axis=(-2, -1)) - 1) / 2, -1, 1))))


@kernel
def _sum_products(
    start: int, stop: int, source: Array, matrix: Array, points: Array, weights: Array, out: Array
) -> None:
    """Per batch, sum the source's gradient times (x, y, z, 1) into rows 0 to 2, and its value into [3, 3]."""
    volume = flatten_volume(source)
    sums = np.empty((4, 4), np.float32)
    for batch in range(start, stop):
        sums[:] = 0
        for i in range(batch * _BATCH_SIZE, min(batch * _BATCH_SIZE + _BATCH_SIZE, len(points))):
            x, y, z = apply_affine(matrix, points[i, 0], points[i, 1], points[i, 2])
            value, dx, dy, dz = interpolate_with_gradient(volume, x, y, z, 0)
            sums[3, 3] += weights[i] * value
            if dx != 0 or dy != 0 or dz != 0:
                for column in range(4):
                    factor = weights[i] * (points[i, column] if column < 3 else np.float32(1))
                    sums[0, column] += dx * factor
                    sums[1, column] += dy * factor
                    sums[2, column] += dz * factor
        for row in range(4):
            for column in range(4):
                out[batch, row, column] = sums[row, column]


class _Overlap:
    """The Jaccard index of two partial-volume maps, as a smooth function of the pose."""

    def __init__(self, target: Shape, fixed: Volume, moving: Volume) -> None:
        filled = fixed.array > _MIN_OCCUPANCY
        self._frame = build_affine(np.eye(3) * target.radius_mm, target.centre)
        self._points = as_float32(fixed.grid.transform(np.linalg.inv(self._frame)).get_points(filled))
        self._weights = fixed.array[filled]
        self._source, self._to_source = as_component_array(moving.array), moving.grid.to_index
        self._target_energy = float(self._weights @ self._weights)
        self.solidity = self._target_energy / float(self._weights.sum())  # low for thin shapes
        self._source_energy = float(np.square(moving.array).sum()) * moving.grid.voxel_mm3 / fixed.grid.voxel_mm3

    def measure(self, pose: Array) -> tuple[float, Array]:
        """Return the overlap, and its gradient with respect to a 3 x 4 change of the target's frame."""
        matrix, batches = self._to_source @ pose @ self._frame, -(-len(self._points) // _BATCH_SIZE)
        parts = np.empty((batches, 4, 4))
        arguments = self._source, as_float32(matrix), self._points, self._weights, parts
        run_parallel(_sum_products, batches, len(self._points), *arguments)
        sums = parts.sum(axis=0)
        intersection, energy = sums[3, 3], self._source_energy / np.linalg.det(pose)
        union = self._target_energy + energy - intersection
        gradient = matrix[:3, :3].T @ sums[:3] * (union + intersection) + np.eye(3, 4) * intersection * energy
        return intersection / union, gradient / union**2

    def optimize_pose(self, start: Array, rigid: bool, tolerance: float) -> tuple[float, Array]:
        def build_change(parameters: Array) -> Array:
            linear = np.exp(parameters[6]) * Rotation.from_rotvec(parameters[3:6]).as_matrix()
            return build_affine(linear, parameters[:3])

        def compute_loss(scaled: Array) -> tuple[float, Array]:
            change = build_change(scaled * unit)
            overlap, gradient = self.measure(start @ self._frame @ change @ to_frame)
            torque = gradient[[2, 0, 1], [1, 2, 0]] - gradient[[1, 2, 0], [2, 0, 1]]
            torque += 0.5 * np.cross(scaled[3:6] * unit, torque)
            shift = np.linalg.inv(change[:3, :3]).T @ gradient[:, 3]
            return -overlap, -unit * np.array([*shift, *torque, 0 if rigid else np.trace(gradient[:, :3])])

        unit, to_frame = 0.03, np.linalg.inv(self._frame)
        options = {"ftol": tolerance, "gtol": 0, "maxfun": 30, "maxls": 5}
        best = optimize.minimize(compute_loss, np.zeros(7), jac=True, method="L-BFGS-B", options=options)
        return -float(best.fun), start @ self._frame @ build_change(best.x * unit) @ to_frame


@dataclass(frozen=True, eq=False)
class ShapePose:
    """The result of `find_best_pose`. Overlaps are Jaccard indices."""

    matrix: Array  # from the target's points to the source's
    overlap: float  # of the blurred shapes
    coarse_overlap: float  # at the coarsest level
    ambiguity_degrees: float | None  # the angle to another pose that fits equally well, if any


def _deduplicate_poses(scored: list[tuple[float, Array]]) -> list[tuple[float, Array]]:
    """Sort (score, pose) pairs best first, and drop those whose rotation is close to a better one's."""
    scored = sorted(scored, key=lambda entry: -entry[0])
    poses = np.array([pose for _, pose in scored])
    is_duplicate = compute_angle_between(poses[:, None], poses) < _SAME_POSE_DEGREES
    return [entry for i, entry in enumerate(scored) if not is_duplicate[i, :i].any()]


def find_best_pose(target: Shape, source: Shape, *, rigid: bool = False, rough: bool = False) -> ShapePose:
    """Return the similarity, from the target's points to the source's, with the largest overlap.

    Parameters
    ----------
    rigid
        Fix the scale at 1.
    rough
        Stop after the coarsest level.
    """
    # Each shape is sampled in proportion to its size, so that both are blurred alike.
    sizes = target.radius_mm, max(source.radius_mm, target.radius_mm * rigid)

    def sample_shapes(count: int) -> tuple[Volume, Volume]:
        return target.get_occupancy(sizes[0] / count), source.get_occupancy(sizes[1] / count)

    sample_shapes(_LEVELS[1][0])  # caches the level from which the coarsest is downsampled
    overlap = _Overlap(target, *sample_shapes(_LEVELS[0][0]))
    scale = 1.0 if rigid else _estimate_scale(target, source)
    starts = _deduplicate_poses([(overlap.measure(p)[0], p) for p in _list_initial_poses(target, source, scale)])
    search = _SpectralPoseSearch(target, *sample_shapes(_LEVELS[0][0]))
    # A thin shape overlaps little until it is nearly aligned, so its initial poses cannot be ranked.
    selected = starts[:_SEARCHED_STARTS] if overlap.solidity > _THIN_SOLIDITY else starts
    searched = [search.refine_pose(pose) for _, pose in selected]
    ranked = _deduplicate_poses([(overlap.measure(pose)[0], pose) for pose in searched] + starts)

    ambiguity, margin, overlaps = None, _FIRST_MARGIN, []
    for level, (count, next_margin) in enumerate(_LEVELS[:1] if rough else _LEVELS):
        if level > 0:
            overlap = _Overlap(target, *sample_shapes(count))
        candidates = [pose for score, pose in ranked if score >= ranked[0][0] - margin][: 5 - level]
        ranked = _deduplicate_poses([overlap.optimize_pose(pose, rigid, 1e-3 / 6**level) for pose in candidates])
        overlaps.append(ranked[0][0])
        lead, margin = ranked[0][0] - (ranked[1][0] if len(ranked) > 1 else 0), next_margin
        ambiguity = (
            float(compute_angle_between(ranked[0][1], ranked[1][1])) if lead < _TIED_OVERLAP < ranked[0][0] else None
        )
        # A finer level does not help two solid shapes that differ by far more than a voxel.
        if level > 0 and overlap.solidity > _HIGH_SOLIDITY and ranked[0][0] < _SIMILAR_OVERLAP and lead > margin:
            break
    return ShapePose(ranked[0][1], overlaps[-1], overlaps[0], ambiguity)
