"""The sum of the courses as one image."""

import itertools
from collections import abc
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from scipy import ndimage

from lungreg.core.dose_metadata import OTHER_TISSUE, DoseMetadata, DoseQuantity
from lungreg.core.grid import Array, Grid
from lungreg.core.provenance import derive_provenance
from lungreg.core.quality import Quality, create_warning
from lungreg.core.structures.structure import Structure, resample_mask, subsample_mask_points
from lungreg.core.validation import require_size
from lungreg.core.volume import Volume
from lungreg.numerics.mapping import Mapping

from .courses import Course, get_finest_grid, sum_courses
from .loading import IRRADIATED_FRACTION
from .quality import MAX_UNKNOWN_PERCENT
from .recovery import RecoveryFactors


def compute_total(
    courses: Sequence[Course],
    quantity: DoseQuantity,
    alpha_betas: Sequence[tuple[Structure, float]],
    other_alpha_beta_gy: float,
    quality: Quality,
    recovery: abc.Mapping[str, RecoveryFactors] | None = None,
) -> Volume:
    """Sum the courses on the finest dose's grid, extended to cover every dose.

    Where only some courses are known, their sum is a lower bound; where none is, the value is NaN.

    Parameters
    ----------
    alpha_betas, other_alpha_beta_gy
        Each structure with its ratio in Gy, and the ratio of the tissue between them.
    quality
        The verdict on the statistics, which the image inherits.
    recovery
        By structure name, and for `OTHER_TISSUE`. Overlaps are resolved as for alpha/beta.
    """
    grid = get_finest_grid(courses)
    grid = grid.extend_to_points(np.concatenate([course.dose.grid.corners for course in courses]))
    require_size(grid.size, "The sum of the doses")
    ratios: Array | float = other_alpha_beta_gy
    metadata = _combine_metadata(courses, quantity)
    if any(course.metadata.quantity != quantity for course in courses) and metadata.is_converted:
        ratio_map = _build_tissue_map(alpha_betas, other_alpha_beta_gy, grid)
        ratios = ratio_map.array
        recorded = {s.name: _measure_alpha_beta(s, ratio, ratio_map, courses) for s, ratio in alpha_betas}
        metadata = replace(metadata, alpha_beta_gy=recorded | {OTHER_TISSUE: other_alpha_beta_gy})
    doses = ((c.dose if c.dose.grid.matches(grid) else Mapping().resample(c.dose, grid)).array for c in courses)
    factors = _iter_recovery_maps([structure for structure, _ in alpha_betas], recovery or {}, grid)
    total, is_incomplete = sum_courses(courses, doses, quantity, ratios, factors)
    if (total[is_incomplete] > IRRADIATED_FRACTION * np.nanmax(total)).any():
        template = "The total is a lower bound where the grid of one of its doses ends."
        quality = quality.joined(Quality.from_findings([create_warning("dose_total_is_lower_bound", template)]))
    provenance = derive_provenance(courses[0].dose.provenance, quality)
    return Volume(total, grid, replace(provenance, dose=metadata))


def _iter_recovery_maps(
    structures: Sequence[Structure], recovery: abc.Mapping[str, RecoveryFactors], grid: Grid
) -> Iterator[Array]:
    """The recovery factor at each voxel, for one course after another."""
    keys = *(structure.name for structure in structures), OTHER_TISSUE
    for *factors, other in itertools.zip_longest(*(recovery.get(key, ()) for key in keys), fillvalue=0.0):
        yield _build_tissue_map(list(zip(structures, factors, strict=True)), other, grid).array


def _combine_metadata(courses: Sequence[Course], quantity: DoseQuantity) -> DoseMetadata:
    first = courses[0].metadata
    if len(courses) > 1:
        ratios = [course.metadata.alpha_beta_gy for course in courses]
        is_unit_stated = all("unit" in course.metadata.sources for course in courses)
        return DoseMetadata(
            unit="Gy",
            plans=tuple(dict.fromkeys(plan for course in courses for plan in course.metadata.plans)),
            alpha_beta_gy={
                name: ratio if all(other.get(name) == ratio for other in ratios) else None
                for name, ratio in first.alpha_beta_gy.items()
            },
        ).with_facts("computed", quantity=quantity, unit="Gy" if is_unit_stated else None, scope="sum")
    if courses[0].delivered_fraction < 1:
        first = first.with_facts("computed", fraction_count=courses[0].delivered_count)
    elif quantity == first.quantity:
        return first
    return replace(first, prescription_gy=None).with_facts("computed", quantity=quantity)


def _build_tissue_map(values: Sequence[tuple[Structure, float]], other_value: float, grid: Grid) -> Volume:
    """A tissue parameter at each voxel, from its value in each structure and between them.

    Organs at risk cover targets, which cover the rest. Within each, the smaller covers the larger.
    An organ also takes the voxels around it, since those enter any interpolation within it.
    """
    ratios = Volume(np.full(grid.shape, other_value, np.float32), grid)
    by_size = sorted(values, key=lambda pair: -pair[0].volume_ml)
    organs = [pair for pair in by_size if _is_organ_at_risk(pair[0])]
    others = sorted((pair for pair in by_size if pair not in organs), key=lambda p: p[0].is_target)
    for pairs, is_dilated in ((others, False), (organs, True), (organs, False)):
        for structure, ratio in pairs:
            box = structure.mask.grid
            region = ratios.crop_to_points(Grid.from_points(box.corners, grid.axes, grid.spacing.max()).corners)
            if not structure.mask.array.any() or (region.array == ratio).all():
                continue
            mask = resample_mask(structure.mask, region.grid)
            if is_dilated:
                mask = mask.copy()
                points = subsample_mask_points(structure.mask)  # it may be thinner than a voxel
                indices = region.grid.index(points).round().astype(int)
                is_inside = ((indices >= 0) & (indices < region.grid.size)).all(axis=1)
                mask[tuple(indices[is_inside].T[::-1])] = True
                mask = ndimage.maximum_filter(mask, 3)
            region.array[mask] = ratio
    return ratios


def _is_organ_at_risk(structure: Structure) -> bool:
    """An organ minus a target is one too, but a body minus a target has no organ's ratio."""
    return structure.role == "organ" or structure.classification.is_cropped


def _measure_alpha_beta(structure: Structure, ratio: float, ratios: Volume, courses: Sequence[Course]) -> float | None:
    """`ratio` if the whole structure was converted with it in every course; else None."""
    converted = [course.metadata for course in courses if course.metadata.is_converted]
    if any(each.alpha_beta_gy.get(structure.name) != ratio for each in converted):
        return None
    region = ratios.crop_to_points(structure.mask.grid.corners)
    differs = region.array[resample_mask(structure.mask, region.grid)] != np.float32(ratio)
    return None if differs.size and 100 * differs.mean() > MAX_UNKNOWN_PERCENT else ratio
