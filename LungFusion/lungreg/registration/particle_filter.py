"""Nine-parameter affine registration by a particle filter with an NMI likelihood.

A particle is three shifts (mm), three log scales and three angles (radians), about the centre of the compared region.
The particles form independent sets, so a set at a wrong optimum cannot disturb the others. Each round keeps the best
quarter of the sets, and doubles their points and iterations. See docs/methods/registration.md.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lungreg.core.grid import Array, apply_matrix, build_affine
from lungreg.core.progress import SILENT, Progress
from lungreg.core.volume import Volume
from lungreg.numerics.compilation import inlined, kernel
from lungreg.numerics.intensities import compute_intensity_range
from lungreg.numerics.interpolation import as_component_array, as_float32, flatten_volume, interpolate_row, sample
from lungreg.numerics.thread_pool import map_parallel, run_parallel

PARAMETER_NAMES = np.array([f"{kind}_{axis}" for kind in ("shift", "scale", "angle") for axis in "xyz"])
# Tuned on the trials of Testing/benchmarks/poses.py, with other seeds than those that it reports.
_BINS = 12
_POSE_SPREAD = np.repeat([1.0, 0.05, 0.25], 3)  # standard deviations: coarsest voxels, log scale, radians
_PRIOR_WEIGHT = 0.005  # of the squared log scales and angles, in units of their spread
PARTICLE_COUNT, _SET_SIZE, _SURVIVOR_COUNT = 4096, 32, 6
_STEP_FACTOR = 0.65  # of the survivors' covariance in an iteration, and of the first steps from round to round
_FIRST_POINT_COUNT, _FIRST_ITERATION_COUNT = 128, 6
_COARSE_ROUND_COUNT = 3  # on the coarsest level; each finer level has one round
COARSE_TOLERANCE_VOXELS, FINE_TOLERANCE_VOXELS = 0.1, 0.005  # to initialise a later stage, and for a result


class _Likelihood(NamedTuple):
    """The inputs of a particle's score."""

    moving_bins: Array  # float32 [z, y, x, 1], continuous bin indices
    to_index: Array  # 4 x 4, from mm relative to the centre to voxels of `moving_bins`
    points: Array  # float32 (3, n), in mm relative to the centre
    fixed_bins: Array  # uint8 (n,), at `points`
    entropy_terms: Array  # (n + 1,), c log c for each count c
    prior_weights: Array  # (9,), of the squared parameters
    is_scaled_first: bool


@kernel
def _build_linear_part(particle: Array, is_scaled_first: bool, out: Array) -> None:
    """Write scale x Rx x Ry x Rz to `out` (3, 3), or Rx x Ry x Rz x scale if `is_scaled_first`."""
    for i in range(3):
        for j in range(3):
            out[i, j] = i == j
    for axis in range(3):
        a, b, cosine, sine = (axis + 1) % 3, (axis + 2) % 3, np.cos(particle[6 + axis]), np.sin(particle[6 + axis])
        for i in range(3):
            out[i, a], out[i, b] = cosine * out[i, a] + sine * out[i, b], cosine * out[i, b] - sine * out[i, a]
    for axis in range(3):
        scale = np.exp(particle[3 + axis])
        for i in range(3):
            out[(i, axis) if is_scaled_first else (axis, i)] *= scale


def _decompose_matrix(matrix: Array, centre: Array, is_scaled_first: bool) -> Array:
    """Return the particle (9,) of a 4 x 4 matrix without shear."""
    scales = np.linalg.norm(matrix[:3, :3], axis=0 if is_scaled_first else 1, keepdims=True)
    r = matrix[:3, :3] / scales  # the rotation
    angles = np.arctan2(-r[1, 2], r[2, 2]), np.arcsin(r[0, 2].clip(-1, 1)), np.arctan2(-r[0, 1], r[0, 0])
    return np.concatenate([apply_matrix(matrix, centre) - centre, np.log(scales.ravel()), angles])


@inlined
def _compute_nmi(joint: Array, entropy_terms: Array) -> tuple[float, int]:
    """Return the NMI of the first `_BINS` columns of a joint histogram, and the number of points in them."""
    count, marginal_sum, joint_sum = 0, 0.0, 0.0
    for j in range(_BINS):
        row_count, column_count = 0, 0
        for k in range(_BINS):
            row_count += joint[j, k]
            column_count += joint[k, j]
            joint_sum += entropy_terms[joint[j, k]]
        marginal_sum += entropy_terms[row_count] + entropy_terms[column_count]
        count += row_count
    total = entropy_terms[count]
    return (2 * total - marginal_sum) / (total - joint_sum) if total > joint_sum else 1.0, count


@kernel
def _score_particles(start: int, stop: int, likelihood: _Likelihood, particles: Array, out: Array) -> None:
    """Write (NMI - 1) x the fraction of the points that overlap x prior for each of `particles` (n, 9)."""
    volume, to_index, points = flatten_volume(likelihood.moving_bins), likelihood.to_index, likelihood.points
    fixed_bins, length = likelihood.fixed_bins, len(likelihood.fixed_bins)
    joint = np.empty((_BINS, _BINS + 1), np.int32)  # the last column counts the points outside the moving image
    flat_joint, linear, row = joint.reshape(joint.size), np.empty((3, 3)), np.empty(4, np.float32)
    indices, cells = np.empty((3, length), np.float32), np.empty(length, np.uint64)
    values = np.empty(length, np.float32)
    for index in range(start, stop):
        particle = particles[index]
        _build_linear_part(particle, likelihood.is_scaled_first, linear)
        for axis in range(3):
            x, y, z = to_index[axis, 0], to_index[axis, 1], to_index[axis, 2]
            for j in range(3):
                row[j] = x * linear[0, j] + y * linear[1, j] + z * linear[2, j]
            row[3] = x * particle[0] + y * particle[1] + z * particle[2] + to_index[axis, 3]
            a, b, c, shift = row[0], row[1], row[2], row[3]
            for i in range(length):
                indices[axis, i] = a * points[0, i] + b * points[1, i] + c * points[2, i] + shift
        interpolate_row(volume, indices, cells, values)
        for i in range(length):
            column = np.int32(values[i] + np.float32(0.5) if values[i] >= 0 else np.float32(_BINS))
            cells[i] = fixed_bins[i] * (_BINS + 1) + column
        flat_joint[:] = 0
        for i in range(length):
            flat_joint[cells[i]] += 1
        nmi, count = _compute_nmi(joint, likelihood.entropy_terms)
        penalty = 0.0
        for i in range(len(particle)):
            penalty += likelihood.prior_weights[i] * particle[i] ** 2
        out[index] = max(nmi - 1, 0.0) * count / max(length, 1) * np.exp(-penalty)


@inlined
def _factorize_covariance(covariance: Array, out: Array) -> None:
    """Write the lower Cholesky factor of `covariance`, which is singular if a parameter is not free."""
    for i in range(len(out)):
        for j in range(i + 1):
            total = covariance[i, j]
            for k in range(j):
                total -= out[i, k] * out[j, k]
            if i == j:
                out[i, j] = np.sqrt(max(total, 0.0))
            else:
                out[i, j] = total / out[j, j] if out[j, j] > 0 else 0.0


@inlined
def _resample_particles(survivors: Array, cholesky: Array, noise: Array, particles: Array, mean: Array) -> None:
    """Write the survivors' `mean`, and copy them to `particles` with a random step for all but the first copy."""
    for i in range(len(mean)):
        mean[i] = 0
        for rank in range(_SURVIVOR_COUNT):
            mean[i] += survivors[rank, i] / _SURVIVOR_COUNT
        for p in range(_SET_SIZE):
            particles[p, i] = survivors[p % _SURVIVOR_COUNT, i]
            for k in range(i + 1 if p > 0 else 0):
                particles[p, i] += cholesky[i, k] * noise[p, k]


@inlined
def _select_survivors(particles: Array, scores: Array, survivors: Array) -> float:
    """Write the best particles to `survivors` in order, and return the highest score. `scores` is overwritten."""
    best_score = 0.0
    for rank in range(_SURVIVOR_COUNT):
        top = 0
        for p in range(_SET_SIZE):
            top = p if scores[p] > scores[top] else top
        best_score, scores[top] = max(best_score, scores[top]), -1
        for i in range(particles.shape[1]):
            survivors[rank, i] = particles[top, i]
    return best_score


@inlined
def _update_covariance(survivors: Array, previous_mean: Array, spread: Array, covariance: Array) -> None:
    """Average the steps' lower `covariance` with that of the survivors, for the parameters with a positive `spread`.

    Offsets from `previous_mean` keep the steps large along the direction in which the set moves.
    """
    for i in range(len(spread)):
        for j in range(i + 1):
            total = 0.0
            for rank in range(_SURVIVOR_COUNT if spread[i] * spread[j] > 0 else 0):
                total += (survivors[rank, i] - previous_mean[i]) * (survivors[rank, j] - previous_mean[j])
            covariance[i, j] = (covariance[i, j] + _STEP_FACTOR * total / _SURVIVOR_COUNT) / 2


@kernel
def _run_filters(
    start: int,
    stop: int,
    likelihood: _Likelihood,
    noise: Array,
    spread: Array,
    tolerance_mm: float,
    best: Array,
    best_scores: Array,
) -> None:
    """Run a particle set from each of `best` (n, 9), and replace that by the set's best particle.

    `noise` is standard normal, (iteration, `_SET_SIZE`, 9), and `spread` (9,) is the standard
    deviation of the first steps. The best particle always survives unchanged, so the score never falls.
    """
    size = len(spread)
    particles, scores = np.empty((_SET_SIZE, size)), np.empty(_SET_SIZE)
    survivors, mean = np.empty((_SURVIVOR_COUNT, size)), np.empty(size)
    covariance, cholesky = np.empty((size, size)), np.empty((size, size))
    for index in range(start, stop):
        for i in range(size):
            for j in range(size):
                covariance[i, j] = spread[i] ** 2 if i == j else 0.0
            for rank in range(_SURVIVOR_COUNT):
                survivors[rank, i] = best[index, i]
        for iteration in range(len(noise)):
            _factorize_covariance(covariance, cholesky)
            _resample_particles(survivors, cholesky, noise[iteration], particles, mean)
            # With literal bounds numba would compile a second version of the kernel.
            _score_particles(np.int64(0), np.int64(_SET_SIZE), likelihood, particles, scores)  # type: ignore[arg-type]
            best_scores[index] = _select_survivors(particles, scores, survivors)
            _update_covariance(survivors, mean, spread, covariance)
            if covariance[0, 0] + covariance[1, 1] + covariance[2, 2] < tolerance_mm**2:
                break
        for i in range(size):
            best[index, i] = survivors[0, i]


def _scale_to_bins(volume: Volume) -> Volume:
    low, high = compute_intensity_range(volume.array, 30_000)
    scale = (_BINS - 1) / (high - low) if high > low else 1.0
    return volume.with_values(np.clip((volume.array - low) * scale, 0, _BINS - 1))


def compute_intensity_centroid(volume: Volume) -> Array:
    """Return the centre of mass of the intensities above the background, in LPS mm."""
    mass = np.nan_to_num(_scale_to_bins(volume).array) + 1e-6
    profiles = [mass.sum(axis=axes) for axes in ((0, 1), (0, 2), (1, 2))]
    return volume.grid.to_physical([np.average(np.arange(len(p)), weights=p) for p in profiles])


def _draw_points(region: Volume, count: int, random: np.random.Generator) -> Array:
    """Draw points (`count`, 3) in `region`, jittered within their voxels so that aligned grids cause no bias."""
    voxels = random.choice(np.flatnonzero(region.array), count)
    indices = np.column_stack(np.unravel_index(voxels, region.grid.shape)[::-1])
    return region.grid.to_physical(indices + random.uniform(-0.5, 0.5, indices.shape))


def _build_likelihood(
    fixed: Volume, moving: Volume, points: Array, centre: Array, is_scaled_first: bool, spread: Array
) -> _Likelihood:
    """`fixed` and `moving` are from `_scale_to_bins`; `points` (n, 3) and `centre` (3,) are in LPS mm."""
    values = sample(fixed, points)
    is_valid, counts = ~np.isnan(values), np.arange(len(points) + 1)
    return _Likelihood(
        as_component_array(moving.array),
        moving.grid.to_index @ build_affine(np.eye(3), centre),
        as_float32((points[is_valid] - centre).T),
        values[is_valid].round().astype(np.uint8),
        counts * np.log(counts.clip(1)),
        np.r_[np.zeros(3), _PRIOR_WEIGHT / np.maximum(spread, _POSE_SPREAD)[3:] ** 2],
        is_scaled_first,
    )


def find_affine(
    fixed_levels: Sequence[Volume],
    moving_levels: Sequence[Volume],
    region: Volume,
    starts: Sequence[Array],
    tolerance_voxels: float,
    seed: int,
    *,
    spread: Array | None = None,
    free: Array | bool = True,
    particle_count: int = PARTICLE_COUNT,
    search_region: Volume | None = None,
    is_scaled_first: bool = False,
    progress: Progress = SILENT,
) -> Array:
    """Return the 4 x 4 matrix from fixed to moving points with the highest score, never below that of any of `starts`.

    Parameters
    ----------
    fixed_levels, moving_levels
        Pyramids, finest first.
    region
        The mask in which the fixed image is compared.
    starts
        4 x 4 matrices without shear. The first particles are drawn around them, and they compete in every round.
    tolerance_voxels
        The standard deviation of the steps in shift at which a particle set has converged.
    spread
        The standard deviations (9,) of the first particles. By default a coarsest voxel, 5% and 14 degrees.
    free
        Boolean (9,), in the order of `PARAMETER_NAMES`. The other parameters keep their values in `starts`.
    particle_count
        In the first round.
    search_region
        A mask in the moving image. If given, the first particles map the centre of `region` to points all over it.
    is_scaled_first
        Whether the scales act along the axes of the fixed space instead of the moving one, as in an inverse pose.
    """
    random = np.random.default_rng(seed)
    levels = map_parallel(_scale_to_bins, [*fixed_levels[::-1], *moving_levels[::-1]])
    pairs = list(zip(levels[: len(fixed_levels)], levels[len(fixed_levels) :], strict=True))
    rounds = pairs[:1] * _COARSE_ROUND_COUNT + pairs[1:]
    # The finer levels set the precision, so they get twice the points of the schedule.
    point_counts = [_FIRST_POINT_COUNT * 2 ** (i + (i >= _COARSE_ROUND_COUNT)) for i in range(len(rounds))]
    points = _draw_points(region, point_counts[-1], random)
    centre = points.mean(axis=0)
    if spread is None:
        spread = _POSE_SPREAD * np.r_[fixed_levels[-1].grid.spacing, np.ones(6)]
    spread = spread * free
    guesses = np.array([_decompose_matrix(matrix, centre, is_scaled_first) for matrix in starts])
    particles = np.resize(guesses, (particle_count, len(spread)))
    particles += spread * random.standard_normal(particles.shape)
    if search_region is not None:
        shifts = _draw_points(search_region, particle_count, random) - centre
        np.copyto(particles[:, :3], shifts, where=spread[:3] > 0)

    for index, ((fixed, moving), point_count) in enumerate(zip(rounds, point_counts, strict=True)):
        likelihood = _build_likelihood(fixed, moving, points[:point_count], centre, is_scaled_first, spread)
        particles = np.vstack([guesses, particles])
        scores = np.empty(len(particles))
        run_parallel(_score_particles, len(scores), len(scores) * point_count, likelihood, particles, scores)
        set_count = max(particle_count // _SET_SIZE // 4**index, 1)
        particles, scores = particles[np.argsort(-scores, kind="stable")[:set_count]], scores[:set_count]
        noise = random.standard_normal((_FIRST_ITERATION_COUNT * 2**index, _SET_SIZE, len(spread)))
        tolerance_mm = tolerance_voxels * fixed_levels[0].grid.spacing.min()
        arguments = likelihood, noise, spread * _STEP_FACTOR**index, tolerance_mm, particles, scores
        run_parallel(_run_filters, set_count, set_count * len(noise) * _SET_SIZE * point_count, *arguments)
        progress((index + 1) / len(rounds))
    best, linear = particles[scores.argmax()], np.empty((3, 3))
    _build_linear_part(best, is_scaled_first, linear)
    return build_affine(linear, centre + best[:3] - linear @ centre)
