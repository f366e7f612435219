"""Finds the most probable surfaces of a lung's fissures, given their prior and their bands. It imports without numba.

The posterior has many modes, so samples of the prior are ranked on a blurred likelihood, and the best are refined by
Newton steps on ever sharper ones. The two right fissures are ranked together, since the horizontal one can continue
the upper half of the oblique one.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import linalg, ndimage

from lungreg.core.grid import Array, apply_matrix

from .band import Band
from .surface import (
    CONTROL_SPACING_MM,
    MAP_SHAPE,
    FissureName,
    Gaussian,
    LungPrior,
    Surface,
    build_smoothness_covariance,
    compute_height_map,
    compute_variance_map,
)

_TEMPERING = 0.25  # neighbouring control points share their patches, so they are not independent
_SAMPLE_COUNT, _SAMPLED_MODE_COUNT, _SAMPLE_INFLATION = 1500, 10, 1.4
_RANKED_COUNT, _START_COUNT, _START_SEPARATION_MM = 200, 10, 8.0
_STAGES = (5.0, 2, 6), (3.0, 3, 4), (1.6, 4, 3), (0.8, 3, 3)  # blur in mm, iterations, and candidates kept
_SEPARATION_MM = 2.5  # root mean square, between candidates that count as different
_MIN_WEIGHT = 1e-4
_JUNCTION_RANGE_MM = 3.0, 8.0  # above the oblique fissure, its own sheet and gap still respond
_POINT_DEVIATION_MM = 0.3
# Near a user's point, a sheet that lies further from the surface that the points predict is not this fissure.
_POINT_RADIUS_MM, _POINT_TOLERANCE_MM, _POINT_DEVIATIONS = 50.0, 1.5, 1.5
# Of the height at one control point, in 1/mm², where a sheet or only a gap between the vessels marks it.
_SHEET_PRECISION, _GAP_PRECISION = 0.05, 0.0015
_GAP_RANGE, _WINDOW_SIGMA = (0.6, 1.2), 3.0  # standard deviations, in a Gaussian window of control points
_SHEET_RANGE = 0.3, 0.7  # the seen fraction of that window
_MIN_SHEET_FRACTION = 0.15  # of a surface in a lung without vessels: the search finds nearly as much in noise
_SPREAD_FACTOR = 1.25  # the training subjects lean towards normal shapes; eight others spread this much more
_RANKING_TEMPERATURE = 8.0  # of the log posterior: closer candidates are both plausible
_LABELLED_SPREAD_MM = 2.0, 25.0  # deviation and correlation length of a labeller's error
_CONDITIONING_PRECISION = 0.02  # 1/mm², with which the oblique fissure predicts the horizontal one


class _Candidate(NamedTuple):
    log_posterior: float
    coefficients: Array


@dataclass(frozen=True, eq=False)
class FittedSurface:
    """A fissure's surface, and maps [v, u] of what supports it.

    Attributes
    ----------
    extent
        Where it separates its lobes.
    is_seen
        Where the CT shows a sheet on it.
    covariance
        Of its coefficients.
    """

    surface: Surface
    extent: Array
    is_seen: Array
    covariance: Array


class _Search:
    """The search for one fissure with the distribution `prior`, in `log_likelihoods` [v, u, level] above `floor`."""

    def __init__(self, prior: Gaussian, floor: Array, log_likelihoods: Array) -> None:
        self.prior, self._is_active = prior, log_likelihoods.any(axis=2)
        self._floor, self._level_count = floor[self._is_active], log_likelihoods.shape[2]
        self._starts = np.arange(len(self._floor)) * self._level_count
        likelihoods = np.exp(log_likelihoods[self._is_active])
        self._blurred = {
            sigma: _TEMPERING * np.log(likelihoods @ self._build_blur_matrix(sigma)).ravel() for sigma, *_ in _STAGES
        }

    def _build_blur_matrix(self, sigma: float) -> Array:
        return np.asarray(ndimage.gaussian_filter1d(np.eye(self._level_count, dtype=np.float32), sigma))

    def _evaluate(self, heights: Array, sigma: float) -> tuple[Array, Array, Array]:
        """Return the blurred log likelihood at `heights` [v, u], and its first and second derivatives."""
        levels = (heights[self._is_active] - self._floor).clip(1, self._level_count - 2)
        nearest = np.rint(levels).astype(int)
        below, centre, above = (self._blurred[sigma][self._starts + nearest + step] for step in (-1, 0, 1))
        slope, curvature, offset = (above - below) / 2, above + below - 2 * centre, levels - nearest
        return centre + (slope + curvature * offset / 2) * offset, slope + curvature * offset, curvature

    def _refine(self, coefficients: Array, sigma: float, iterations: int) -> _Candidate:
        weights = np.zeros(MAP_SHAPE)
        for _ in range(iterations):
            heights = compute_height_map(coefficients)
            _, slope, curvature = self._evaluate(heights, sigma)
            weights[self._is_active] = np.maximum(-curvature, np.abs(slope) / sigma) + _MIN_WEIGHT  # steps up to sigma
            heights[self._is_active] += slope / weights[self._is_active]
            coefficients = self.prior.solve_mean(heights, weights)
        deviation = coefficients - self.prior.mean
        log_likelihood = self._evaluate(compute_height_map(coefficients), sigma)[0].sum()
        return _Candidate(log_likelihood - deviation @ self.prior.precision @ deviation / 2, coefficients)

    def select_distinct(self, candidates: list[_Candidate], count: int, separation_mm: float) -> list[_Candidate]:
        selected: list[tuple[_Candidate, Array]] = []
        for candidate in sorted(candidates, key=lambda each: -each.log_posterior):
            heights = compute_height_map(candidate.coefficients)[self._is_active]
            if all(np.mean((heights - other) ** 2) > separation_mm**2 for _, other in selected):
                selected.append((candidate, heights))
                if len(selected) == count:
                    break
        return [candidate for candidate, _ in selected]

    def _sample_prior(self) -> list[_Candidate]:
        size = len(self.prior.mean)
        variances, vectors = linalg.eigh(self.prior.covariance, subset_by_index=(size - _SAMPLED_MODE_COUNT, size - 1))
        modes = (vectors * np.sqrt(variances) * np.sign(vectors.sum(axis=0))).T  # LAPACK's signs are arbitrary
        weights = np.random.default_rng(0).normal(0, _SAMPLE_INFLATION, (_SAMPLE_COUNT, len(modes)))
        weights[0], step = 0, 3
        mean_levels = (compute_height_map(self.prior.mean)[self._is_active] - self._floor)[::step]
        levels = mean_levels + weights @ compute_height_map(modes)[:, self._is_active][:, ::step]
        indices = np.rint(levels).astype(int).clip(0, self._level_count - 1) + self._starts[::step]
        scores = step * self._blurred[_STAGES[0][0]][indices].sum(axis=1) - np.square(weights).sum(axis=1) / 2
        return [
            _Candidate(scores[i], self.prior.mean + weights[i] @ modes) for i in np.argsort(-scores)[:_RANKED_COUNT]
        ]

    def find_candidates(self, starts: Sequence[_Candidate] = ()) -> list[_Candidate]:
        """Return up to three local maxima of the posterior, the highest first; from `starts`, only nearby ones."""
        if not self._is_active.any():
            return [_Candidate(0.0, self.prior.mean)]
        candidates = list(starts) or self.select_distinct(self._sample_prior(), _START_COUNT, _START_SEPARATION_MM)
        for sigma, iterations, count in _STAGES[-1:] if starts else _STAGES:
            refined = [self._refine(candidate.coefficients, sigma, iterations) for candidate in candidates]
            candidates = self.select_distinct(refined, count, _SEPARATION_MM)
        return candidates


def _apply_point_constraints(prior: Gaussian, band: Band, coordinates: Array) -> tuple[Gaussian, Array]:
    """Return `prior` and the log likelihoods of `band`, given a user's points at the frame's `coordinates` (n, 3)."""
    if not len(coordinates):
        return prior, band.log_likelihoods
    posterior = prior.condition_on_points(coordinates, _POINT_DEVIATION_MM)
    offsets = np.moveaxis(np.indices(MAP_SHAPE)[::-1], 0, -1)[:, :, None] - coordinates[:, :2]
    distances = CONTROL_SPACING_MM * np.linalg.norm(offsets, axis=-1).min(axis=-1, keepdims=True)
    elevations = band.compute_elevations(compute_height_map(posterior.mean))
    tolerances = _POINT_TOLERANCE_MM + _POINT_DEVIATIONS * np.sqrt(compute_variance_map(posterior.covariance))
    is_excluded = (distances < _POINT_RADIUS_MM) & (np.abs(elevations) > tolerances[..., None])
    return posterior, np.where(is_excluded, band.log_likelihoods.clip(max=0), band.log_likelihoods)


def _assess_surface(
    prior: Gaussian, band: Band, surface: Surface, extent: Array, candidates: list[_Candidate]
) -> FittedSurface:
    """Measure the support of `surface`, whose uncertainty includes the plausible `candidates`, given best first."""
    is_measured, is_seen = band.detect_sheet(surface.heights, extent)
    gaps = np.where(extent, band.sample(band.gaps, surface.heights), np.nan)
    has_gap = np.isfinite(gaps)
    local_gaps = ndimage.gaussian_filter(np.nan_to_num(gaps), _WINDOW_SIGMA) / ndimage.gaussian_filter(
        has_gap + 1e-6, _WINDOW_SIGMA
    )
    # The search finds small sheets in any texture, so only extended ones fix the position.
    sheet_weights = is_measured * np.interp(
        ndimage.gaussian_filter(is_measured * 1.0, _WINDOW_SIGMA), _SHEET_RANGE, (0, 1)
    )
    weights = _SHEET_PRECISION * sheet_weights + _GAP_PRECISION * has_gap * np.interp(local_gaps, _GAP_RANGE, (0, 1))
    covariance = _SPREAD_FACTOR**2 * prior.condition_on_map(surface.heights, weights).covariance
    probabilities = np.exp(
        [(each.log_posterior - candidates[0].log_posterior) / _RANKING_TEMPERATURE for each in candidates]
    )
    differences = np.array([each.coefficients - candidates[0].coefficients for each in candidates])
    covariance += (differences.T * probabilities / probabilities.sum()) @ differences
    return FittedSurface(surface, extent, is_seen, covariance)


@dataclass(frozen=True, eq=False)
class _FissureProblem:
    """One fissure's frame, band, and a user's points (n, 3) on it in LPS mm."""

    to_world: Array
    band: Band
    points: Array

    def build_search(self, prior: Gaussian, weights: Array | float = 1.0) -> _Search:
        """Return the search through the points, with the log likelihoods multiplied by `weights` [v, u, level]."""
        prior, log_likelihoods = _apply_point_constraints(
            prior, self.band, apply_matrix(np.linalg.inv(self.to_world), self.points)
        )
        return _Search(prior, self.band.floor, (log_likelihoods * weights).astype(np.float32))

    def find_candidates(self, search: _Search) -> list[_Candidate]:
        """Return the candidates of `search`; only its prior's mean if the CT shows neither vessels nor a sheet."""
        candidates = search.find_candidates()
        if not np.nan_to_num(self.band.gaps).any():
            heights = compute_height_map(candidates[0].coefficients)
            extent = self.band.sample(self.band.in_lung, heights)
            if self.band.detect_sheet(heights, extent)[0].sum() < _MIN_SHEET_FRACTION * extent.sum():
                return [_Candidate(0.0, search.prior.mean)]
        return candidates

    def build_surface(self, candidate: _Candidate) -> Surface:
        return Surface(self.to_world, compute_height_map(candidate.coefficients))

    def assess(self, prior: Gaussian, candidates: list[_Candidate], lower: Surface | None = None) -> FittedSurface:
        """Return the first of `candidates`, as far as it lies in the lung and above the surface `lower`."""
        surface = self.build_surface(candidates[0])
        extent = self.band.sample(self.band.in_lung, surface.heights)
        if lower is not None:
            extent = extent & (lower.compute_elevations(surface.get_points()) > 0)
        return _assess_surface(prior, self.band, surface, extent, candidates)


def _find_lower_branch(problem: _FissureProblem, prior: Gaussian, best: _Candidate) -> list[_Candidate]:
    """Return the best oblique fissure whose anterior half lies below that of `best`, which may be mistaken."""
    band, heights = problem.band, compute_height_map(best.coefficients)
    rows = np.nonzero(band.sample(band.in_lung, heights))[0]
    is_anterior = np.arange(MAP_SHAPE[0])[:, None, None] < rows.sum() / max(len(rows), 1)
    is_below = band.compute_elevations(heights) < -np.mean(_JUNCTION_RANGE_MM)
    return problem.build_search(prior, is_below | ~is_anterior).find_candidates()[:1]


def _fit_right_fissures(prior: LungPrior, oblique: _FissureProblem, horizontal: _FissureProblem) -> list[FittedSurface]:
    """Return the pair of fissures with the highest joint posterior."""
    search = oblique.build_search(prior.get_distribution(0))
    candidates = oblique.find_candidates(search)[:2]
    if candidates[0].log_posterior:
        candidates += search.find_candidates(_find_lower_branch(oblique, prior.get_distribution(0), candidates[0]))
    band_points, pairs = horizontal.band.get_points(horizontal.to_world), []
    weights = _CONDITIONING_PRECISION * oblique.band.in_lung.any(axis=2)
    for candidate in search.select_distinct(candidates, len(candidates), _SEPARATION_MM):
        surface = oblique.build_surface(candidate)
        second = horizontal.build_search(
            prior.get_distribution(1, search.prior.condition_on_map(surface.heights, weights)),
            np.interp(surface.compute_elevations(band_points), _JUNCTION_RANGE_MM, (0, 1)),
        )
        totals = [
            _Candidate(each.log_posterior + candidate.log_posterior, each.coefficients)
            for each in horizontal.find_candidates(second)
        ]
        pairs.append((_Candidate(totals[0].log_posterior, candidate.coefficients), second.prior, totals))
    pairs.sort(key=lambda pair: -pair[0].log_posterior)
    first = oblique.assess(search.prior, [pair[0] for pair in pairs])
    return [first, horizontal.assess(pairs[0][1], [each for pair in pairs for each in pair[2]], first.surface)]


def fit_fissures(
    prior: LungPrior, bands: Mapping[FissureName, Band], points: Mapping[str, Array]
) -> dict[FissureName, FittedSurface]:
    """Fit the fissures of one lung to their `bands`, through a user's `points` (n, 3) in LPS mm, by fissure."""
    problems = [
        _FissureProblem(frame, bands[name], points.get(name, np.zeros((0, 3)))) for name, frame in prior.frames.items()
    ]
    if len(problems) == 2:
        fits = _fit_right_fissures(prior, *problems)
    else:
        searches = [(problem, problem.build_search(prior.get_distribution(0))) for problem in problems]
        fits = [problem.assess(search.prior, problem.find_candidates(search)) for problem, search in searches]
    return dict(zip(prior.frames, fits, strict=True))


def fit_labelled_fissure(surface: Surface, coefficients: Array, extent: Array, band: Band) -> FittedSurface:
    """Measure the part `extent` [v, u] of a given `surface`, which may lie a few mm beside the fissure's sheet."""
    prior = Gaussian(coefficients, build_smoothness_covariance(*_LABELLED_SPREAD_MM))
    best = _Search(prior, band.floor, band.log_likelihoods * extent[..., None]).find_candidates()[0]
    return _assess_surface(
        prior, band, Surface(surface.to_world, compute_height_map(best.coefficients)), extent, [best]
    )
