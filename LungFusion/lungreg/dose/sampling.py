"""Sampling of the dose in one structure: volume samples, extremes, and weights from a function image."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from lungreg.core.dose_metadata import DoseQuantity
from lungreg.core.grid import Array, Grid
from lungreg.core.structures.structure import Structure
from lungreg.core.volume import Volume
from lungreg.numerics.interpolation import sample
from lungreg.numerics.mapping import Mapping, compute_jacobian_at

from .courses import Course, get_finest_grid, sum_courses
from .dvh import DVH, StructureDose
from .solids import Solid, create_solid, sample_unit_cube

_MIN_SAMPLE_COUNT, _MAX_SAMPLE_COUNT = 100_000, 1_000_000
_SAMPLES_PER_DOSE_SPACING = 2
_CANDIDATE_COUNT = 100  # at each end of the dose range
_NODE_CHUNK_SIZE = 100_000
_SEED_COUNT = 3  # of the local search, at each end of the dose range
_SEARCH_OFFSETS = 2 * sample_unit_cube(200)
_SEARCH_RADII = 1, 1 / 4, 1 / 16  # in units of the dose's spacing


@dataclass(frozen=True, eq=False)
class FunctionWeights:
    """Lung function, from a SPECT or from CT ventilation, as weights for dose statistics."""

    image: Volume  # float32
    inverse_mapping: Mapping | None  # from the structures' space to the image's

    @classmethod
    def from_volume(cls, image: Volume, transform: Mapping | None, lungs: Grid) -> FunctionWeights:
        """`transform` leads from the image to the structures, as a fusion's does."""
        values = image.with_values(np.nan_to_num(image.array.astype(np.float32), posinf=0).clip(0))
        return cls(values, transform.align_to_grid(image.grid).invert(lungs) if transform else None)

    def sample(self, points: Array) -> Array:
        """Function per unit of volume at `points` (n, 3) of the structures' space; NaN outside the image."""
        jacobians = np.ones(1)
        if self.inverse_mapping is not None:  # tissue keeps its counts, whatever volume it has in the CT
            jacobians = np.abs(compute_jacobian_at(self.inverse_mapping, points))
            points = self.inverse_mapping.move(points)
        return np.where(self.image.grid.contains(points), sample(self.image, points) * jacobians, np.nan)


def compute_structure_dose(
    structure: Structure,
    courses: Sequence[Course],
    quantity: DoseQuantity,
    alpha_beta_gy: float,
    function: FunctionWeights | None,
    prescription_gy: float | None,
    recovery: tuple[float, ...] = (),
) -> StructureDose:
    """The statistics of the sum of `courses`, as `quantity`, in one structure.

    `alpha_beta_gy` converts the courses to EQD2 or BED. `function` adds a dose-function histogram.
    `recovery` is as `sum_courses` takes it.
    """
    has_range = not all(course.is_exact for course in courses)

    def compute_totals(points: Array, with_bounds: bool = has_range) -> list[Array]:
        """The nominal total, then its lower and upper bound."""
        doses = [course.sample(points) for course in courses]
        bounds = [c.compute_dose_bounds(points, d) for c, d in zip(courses, doses, strict=True) if with_bounds]
        variants = doses, *zip(*bounds, strict=True)
        return [sum_courses(courses, each, quantity, alpha_beta_gy, recovery)[0] for each in variants]

    solid, volumes = create_solid(structure.mask), [course.dose for course in courses]
    points = _sample_interior(solid, float(get_finest_grid(courses).spacing.min()), has_range)
    doses = compute_totals(points) if len(points) else [np.zeros(0, np.float32)] * (1 + 2 * has_range)
    is_known = ~np.isnan(doses[0])
    known_fraction = float(is_known.mean()) if len(points) else 1.0
    lower_bound_percent = 0.0
    if len(courses) > 1 and len(points):
        has_gap = np.any([np.isnan(course.sample(points)) for course in courses], axis=0)
        lower_bound_percent = 100 * float((has_gap & is_known).mean())
    points, doses = points[is_known], [each[is_known] for each in doses]
    histograms = [DVH.from_samples(each, known_fraction * structure.volume_ml) for each in doses]
    weights, min_location_mm, max_location_mm = None, None, None
    if len(points):
        candidates = _find_extreme_points(solid, points, doses[0], volumes, lambda p: compute_totals(p, False)[0])
        extremes = compute_totals(candidates)
        histograms = [dvh.with_extremes(e[~np.isnan(extremes[0])]) for dvh, e in zip(histograms, extremes, strict=True)]
        ranked = candidates[_select_extremes(extremes[0], 1)]
        min_location_mm, max_location_mm = (tuple(point.tolist()) for point in ranked[[0, -1]])
        weights = None if function is None else function.sample(points)
    nominal, *bounds = (
        StructureDose(
            structure.name,
            structure.volume_ml,
            dvh,
            None if weights is None else DVH.from_samples(each, dvh.volume_ml, np.nan_to_num(weights)),
            100 * (1 - known_fraction),
            0.0 if weights is None else 100 * float(np.isnan(weights).mean()),
            _get_alpha_beta(structure, courses, quantity, alpha_beta_gy),
            structure.colour,
            structure.role,
            lower_bound_percent,
            prescription_gy=prescription_gy,
        )
        for dvh, each in zip(histograms, doses, strict=True)
    )
    return replace(
        nominal,
        bounds=tuple(bounds),
        recovery=recovery,
        min_location_mm=min_location_mm,
        max_location_mm=max_location_mm,
    )


def _get_alpha_beta(
    structure: Structure, courses: Sequence[Course], quantity: DoseQuantity, alpha_beta_gy: float
) -> float | None:
    """The ratio behind a structure's values: `alpha_beta_gy` if any course is converted here."""
    if quantity not in ("EQD2", "BED"):
        return None
    if any(course.metadata.quantity != quantity for course in courses):
        return alpha_beta_gy
    stored = {course.metadata.alpha_beta_gy.get(structure.name) for course in courses}
    return stored.pop() if len(stored) == 1 else None


def _sample_interior(solid: Solid, dose_spacing_mm: float, has_range: bool) -> Array:
    """(n, 3) float32 in LPS mm, which stand for equal volumes. `has_range` lowers the limit on n."""
    if solid.volume_mm3 == 0:
        return np.zeros((0, 3), np.float32)
    count = solid.volume_mm3 * (_SAMPLES_PER_DOSE_SPACING / dose_spacing_mm) ** 3
    max_count = 3 * _MIN_SAMPLE_COUNT if has_range else _MAX_SAMPLE_COUNT
    return solid.sample_interior(int(np.clip(count, _MIN_SAMPLE_COUNT, max_count))).astype(np.float32)


def _find_extreme_points(
    solid: Solid,
    points: Array,
    point_doses: Array,
    dose_volumes: Sequence[Volume],
    compute_doses: Callable[[Array], Array],
) -> Array:
    """Points (n, 3) of `solid` in LPS mm, among them those of its minimum and maximum dose.

    `points` and `point_doses` are its volume samples. `compute_doses` gives the total at any points,
    or NaN, and must increase with each of `dose_volumes`. A trilinear dose has its extremes on the
    solid's surface or at a grid node, so both are searched, and the best points are then refined.
    """

    def select_extremes(candidates: Array, count: int = _CANDIDATE_COUNT) -> Array:
        return _select_extremes(compute_doses(candidates), count)

    def keep_extremes(*groups: Array, count: int = _CANDIDATE_COUNT) -> Array:
        candidates = np.concatenate(groups)
        return np.asarray(candidates[select_extremes(candidates, count)])

    sampled = points[_select_extremes(point_doses, _CANDIDATE_COUNT)]
    extremes = keep_extremes(sampled, solid.find_surface_extremes(select_extremes))
    for dose in dose_volumes:
        # A node with a more extreme total is more extreme in at least one of the volumes.
        limits = sample(dose, keep_extremes(extremes, count=1))
        for nodes in _iterate_nodes_beyond(dose.crop_to_points(solid.grid.corners), limits[0], limits[-1]):
            extremes = keep_extremes(extremes, nodes[solid.contains(nodes)])
    spacing_mm = min(dose.grid.spacing.min() for dose in dose_volumes)
    for radius in _SEARCH_RADII:
        seeds = keep_extremes(extremes, count=_SEED_COUNT)
        trials = (seeds[:, None] + radius * spacing_mm * _SEARCH_OFFSETS).reshape(-1, 3)
        doses = compute_doses(np.concatenate([seeds[[0, -1]], trials]))
        trials = trials[(doses[2:] < doses[0]) | (doses[2:] > doses[1])]
        extremes = np.concatenate([extremes, trials[solid.contains(trials)]])
    return np.concatenate([sampled, extremes]).astype(np.float32)


def _select_extremes(doses: Array, count: int) -> Array:
    """The indices of the `count` lowest and highest `doses` that are not NaN, by ascending dose."""
    indices = np.flatnonzero(~np.isnan(doses))
    if len(indices) > 2 * count:
        ranked = np.argpartition(doses[indices], [count, len(indices) - count])
        indices = indices[np.concatenate([ranked[:count], ranked[-count:]])]
    return indices[np.argsort(doses[indices], kind="stable")]


def _iterate_nodes_beyond(dose: Volume, lower_limit: float, upper_limit: float) -> Iterator[Array]:
    """Chunks (n, 3) in LPS mm of the nodes whose dose is below or above the limits."""
    flat_indices = np.flatnonzero((dose.array < lower_limit) | (dose.array > upper_limit))
    for start in range(0, len(flat_indices), _NODE_CHUNK_SIZE):
        indices = np.unravel_index(flat_indices[start : start + _NODE_CHUNK_SIZE], dose.grid.shape)
        yield dose.grid.to_physical(np.column_stack(indices[::-1]))
