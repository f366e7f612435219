"""Multi-start search for the lungs in an uncorrected SPECT and in its mirror images, on the coarsest scale."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from lungreg.core.grid import Array, Grid, build_affine
from lungreg.core.volume import Volume, compute_bounding_box
from lungreg.fusion.camera.correction import DEFAULT_RESOLUTION_MM
from lungreg.fusion.camera.predicted_spect import PredictedSpectCost
from lungreg.fusion.camera.tracer import Tracer
from lungreg.fusion.quantification.regions import LungRegions
from lungreg.models.fit import SYMMETRIC_INDICES, DeformationBasis, ModelFit, optimize_fit
from lungreg.numerics.correlation import find_correlation_shift
from lungreg.numerics.filters import blur
from lungreg.numerics.interpolation import warp
from lungreg.numerics.thread_pool import map_parallel
from lungreg.segmentation.lobe_names import LUNGS, get_lung_name

_CONTROL_SPACING_MM = 13.5
_MIN_START_DISTANCE_MM = 1.5 * _CONTROL_SPACING_MM  # closer starts converge to the same fit
_MAIN_MODE_COUNT = 30
_FIRST_ITERATIONS, _LATER_ITERATIONS = 4, 3
_SHIFT_ITERATIONS = 2, 3
_PRUNING_MARGIN = 80.0  # a start whose cost exceeds the best by more is abandoned after the first iterations
_UNEXPLAINED_COUNTS_WEIGHT = 1500.0  # the cost if all counts lie outside the lungs
_NEAR_LUNG_THRESHOLD = 0.05  # of the lung fraction blurred by one control point; the lungs' counts extend so far
_LUNG_SUBSETS = (LUNGS, LUNGS[:1], LUNGS[1:])  # each lung alone too, in case the other has no uptake
FLIPS = {
    "left to right": (-1, 1, 1),
    "front to back": (1, -1, 1),
    "head to foot": (1, 1, -1),
    "left to right and front to back": (-1, -1, 1),
}
_ALL_FLIPS = FLIPS | {
    "left to right and head to foot": (-1, 1, -1),
    "front to back and head to foot": (1, -1, -1),
    "along all three axes": (-1, -1, -1),
}


class MirrorCandidate(NamedTuple):
    """A mirror image of a tracer, with its fit."""

    flip: str  # a key of `FLIPS`
    gain: float  # the unmirrored image's cost minus this one's
    tracer: Tracer
    fit: ModelFit


def build_control_grid(regions: LungRegions) -> Grid:
    """Return the grid of the fit's control points, which covers `regions` with a margin."""
    mask_grid = regions.shape.mask.grid
    return Grid.from_points(mask_grid.corners, mask_grid.direction * _CONTROL_SPACING_MM, 18)


class CoarseLungSearch:
    """Fits `regions` at the control points. Call `find_initial_fit` first. `resolution_mm` is the SPECT's FWHM."""

    def __init__(self, regions: LungRegions, resolution_mm: float | None) -> None:
        self.control_grid = build_control_grid(regions)
        self.lobe_fractions, self._names = regions.compute_fractions(self.control_grid), regions.names
        self._create_cost = partial(PredictedSpectCost, self.lobe_fractions, resolution_mm or DEFAULT_RESOLUTION_MM)
        self._near_lung_mask = blur(self.lobe_fractions.array.sum(axis=-1), 1.0) > _NEAR_LUNG_THRESHOLD
        self._templates: dict[Sequence[str], Volume] = {}

    def find_initial_fit(self, basis: DeformationBasis, tracer: Tracer) -> ModelFit:
        """Return the best fit with the modes of `basis` that displace the lungs most."""
        energies = np.square(basis.modes[self.lobe_fractions.array.sum(axis=-1) > 0.5]).sum(axis=(0, 1))
        self._basis, self._main_modes = basis, np.argsort(-energies)[:_MAIN_MODE_COUNT]
        starts = self._find_starts(basis.select_modes(self._main_modes), tracer, _LUNG_SUBSETS)
        return self._optimize_starts(starts, tracer)

    def refine_all_modes(self, fit: ModelFit, tracers: Sequence[Tracer]) -> ModelFit:
        """Continue a fit of the main modes with the full basis."""
        weights = self._basis.prior_mean.copy()
        weights[self._main_modes] = fit.weights
        return self.refine_fit(ModelFit(self._basis, fit.pose, weights), tracers)

    def refine_fit(self, fit: ModelFit, tracers: Sequence[Tracer]) -> ModelFit:
        """Continue `fit`, in any basis on the control grid."""
        return optimize_fit(fit, self._create_cost(tracers, fit), _FIRST_ITERATIONS, compute_cost=False)

    def find_best_mirror(self, fit: ModelFit, tracer: Tracer) -> MirrorCandidate:
        """Return the flip of `tracer` that gains most over `fit`.

        A mirrored SPECT still fits some pair of lungs, and would give a plausible but wrong table.
        """
        centre, penalty = fit.forward.move(self.control_grid.centre), self._compute_penalty(fit, tracer)

        def evaluate_flip(flip: str) -> MirrorCandidate:
            mirrored = tracer.flip(np.array(FLIPS[flip]), centre)
            mirror_fit = self._optimize_starts(self._find_starts(fit.basis, mirrored, [LUNGS]), mirrored, fit.cost)
            # A lower penalty is no gain: the additional counts may be the stomach's.
            decrease = penalty - self._compute_penalty(mirror_fit, mirrored)
            return MirrorCandidate(flip, fit.cost - mirror_fit.cost - max(decrease, 0), mirrored, mirror_fit)

        return max(map_parallel(evaluate_flip, FLIPS), key=lambda candidate: candidate.gain)

    def refine_shift(self, second: Tracer, fit: ModelFit, cost_function: PredictedSpectCost, iterations: int) -> float:
        """Update `second.shift` by Gauss-Newton steps, and return the cost before the last one."""
        for _ in range(iterations):
            cost, equations = cost_function.evaluate_tracer(second, fit)
            sums = equations.sum(axis=(0, 1, 2), dtype=float)
            step = np.linalg.solve(sums[SYMMETRIC_INDICES] + 1e-6 * np.eye(3), sums[6:])
            second.shift = second.shift - fit.pose[:3, :3] @ self.control_grid.axes @ step.clip(-1, 1)
        return cost

    def align_second_tracer(self, fit: ModelFit, first: Tracer, second: Tracer) -> float:
        """Set the second tracer's shift under the first one's `fit`, and return its cost."""
        return self._align_tracer(fit, self._create_cost([], fit), self._compress_range(first), second)

    def find_second_flip(self, fit: ModelFit, first: Tracer, second: Tracer) -> tuple[str | None, Array]:
        """Return the flip with which `second` best matches the first tracer's `fit`, and its shift without one.

        The flip is None if it matches best unflipped. Only a shift is fitted, so no deformation hides a flip.
        """
        centre, unflipped = fit.forward.move(self.control_grid.centre), replace(second)
        align = partial(self._align_tracer, fit, self._create_cost([], fit), self._compress_range(first))
        unflipped_cost = align(unflipped)
        flipped = [second.flip(np.array(signs), centre) for signs in _ALL_FLIPS.values()]
        costs = map_parallel(partial(align, best_cost=unflipped_cost), flipped)
        return [None, *_ALL_FLIPS][int(np.argmin([unflipped_cost, *costs]))], unflipped.shift

    def _align_tracer(
        self,
        fit: ModelFit,
        cost_function: PredictedSpectCost,
        reference: Volume,
        tracer: Tracer,
        best_cost: float = np.inf,
    ) -> float:
        """Set the shift of `tracer` and return its cost. `reference` is the first tracer's `_compress_range`."""
        cost_function, centre, candidates = cost_function.copy(), self.control_grid.centre, []
        shifts = [np.zeros(3), find_correlation_shift(self._compress_range(tracer), reference)]
        starts = self._find_starts(fit.basis, tracer, _LUNG_SUBSETS)
        shifts += [fit.forward.move(centre) - start.forward.move(centre) for start in starts]
        for shift in _deduplicate_shifts(shifts):
            tracer.shift, tracer.activities = shift, None
            for iterations in _SHIFT_ITERATIONS:
                cost = self.refine_shift(tracer, fit, cost_function, iterations) + self._compute_penalty(fit, tracer)
                if cost > best_cost + _PRUNING_MARGIN:
                    break
            candidates.append((cost, tracer.shift))
            best_cost = min(best_cost, cost)
        cost, tracer.shift = min(candidates, key=lambda candidate: candidate[0])
        tracer.activities = None
        return cost

    def _compress_range(self, tracer: Tracer) -> Volume:
        """Return the clipped square root of the image, so that weak lobes count and hot spots do not dominate."""
        coarse = tracer.get_image(_CONTROL_SPACING_MM)
        image = warp(coarse, Grid.from_points(coarse.grid.corners, self.control_grid.axes))
        image = image.with_values(np.sqrt((np.nan_to_num(image.array) - 0.03).clip(0, 0.7)))
        return image.crop(compute_bounding_box(image.array > 0)) if image.array.any() else image

    def _find_starts(self, basis: DeformationBasis, tracer: Tracer, subsets: Sequence[Sequence[str]]) -> list[ModelFit]:
        """Return the mean deformation, shifted so that each subset of the lungs correlates best with the SPECT."""
        mean_fit, image = ModelFit(basis, np.eye(4), basis.prior_mean), self._compress_range(tracer)
        if not self._templates:
            inverse = mean_fit.compute_inverse_mapping(self.control_grid, _CONTROL_SPACING_MM)
            for subset in _LUNG_SUBSETS:
                if any(is_member := [get_lung_name(name) in subset for name in self._names]):
                    lungs = self.lobe_fractions.with_values(self.lobe_fractions.array[..., is_member].sum(axis=-1))
                    template = np.nan_to_num(inverse.resample(lungs, self.control_grid).array)
                    self._templates[subset] = lungs.with_values(template - 0.6 * blur(template, 1.5))
        shifts = [find_correlation_shift(self._templates[s], image) for s in subsets if s in self._templates]
        return [replace(mean_fit, pose=build_affine(np.eye(3), shift)) for shift in _deduplicate_shifts(shifts)]

    def _compute_penalty(self, fit: ModelFit, tracer: Tracer) -> float:
        """Return the cost of the counts outside the lungs, without which empty space would fit best."""
        weights, image = self._near_lung_mask * fit.jacobian_determinant, tracer.get_image(_CONTROL_SPACING_MM)
        inside = np.nansum(np.square(fit.resample_target(image, self.control_grid).clip(0, 1)) * weights)
        total = np.nansum(np.square(image.array.clip(0, 1))) * image.grid.voxel_mm3
        return _UNEXPLAINED_COUNTS_WEIGHT * max(0.0, float(1 - inside * self.control_grid.voxel_mm3 / total))

    def _optimize_starts(self, starts: Sequence[ModelFit], tracer: Tracer, best_cost: float = np.inf) -> ModelFit:
        cost_function, fits = self._create_cost([tracer], starts[0]), []
        for fit in starts:
            tracer.activities = None
            for iterations in (_FIRST_ITERATIONS, _LATER_ITERATIONS):
                fit = optimize_fit(fit, cost_function, iterations)
                fit = replace(fit, cost=fit.cost + self._compute_penalty(fit, tracer))
                if fit.cost > best_cost + _PRUNING_MARGIN:
                    break
            fits.append(fit)
            best_cost = min(best_cost, fit.cost)
        tracer.activities = None
        return min(fits, key=lambda fit: fit.cost)


def _deduplicate_shifts(shifts: Sequence[Array]) -> list[Array]:
    unique: list[Array] = []
    for shift in shifts:
        if all(np.linalg.norm(shift - other) > _MIN_START_DISTANCE_MM for other in unique):
            unique.append(shift)
    return unique
