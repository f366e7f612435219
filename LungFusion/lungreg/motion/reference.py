"""Selects the reference phase: from the user, else from the files, else from the images.

Each phase is sampled along a contour's surface normals. A phase is excluded if, where its edges
differ from those of the best-fitting phase, they lie clearly farther from the surface. A uniform margin
is fitted for each phase, so that a CTV or an oversized contour favours none of them.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from lungreg.core.consistency import find_referenced_scans, list_provenances
from lungreg.core.errors import InputError
from lungreg.core.grid import Array
from lungreg.core.progress import Progress
from lungreg.core.quality import GOOD, Quality, create_warning
from lungreg.core.structures.structure import Structure, subsample_mask_points
from lungreg.core.volume import Volume
from lungreg.io.phases import Phases
from lungreg.numerics.intensities import build_working_volume, mask_padding, sample_finite_values
from lungreg.numerics.interpolation import sample
from lungreg.registration.flow.settings import FlowSettings
from lungreg.registration.methods import prepare_scan

from .phase_registration import PhaseTracker, read_scan
from .registered_series import ReferenceSource

_SURFACE_POINT_COUNT = 1000
_MAX_MASK_SIZE = 100  # voxels along the longest axis, after resampling
_STEP_MM = 0.5
_OFFSETS_MM = np.arange(-16, 10 + _STEP_MM, _STEP_MM)  # along the outward normal
_MARGIN_RANGE_MM = (-3.0, 10.0)  # from a tight contour to a lung CTV (6 to 8 mm) with drawing error
_SMOOTHING_MM = 1.5
# The limits below are ours, set with Testing/benchmarks/reference_phase.py.
_MIN_GRADIENT_PER_MM = 0.015  # of the intensity range: a step of about 130 HU in a CT
_MIN_RELATIVE_GRADIENT = 0.4  # of the contour's typical edge; vessels and noise are weaker
_MAX_RESIDUAL_MM = 6.0  # also stands for a missing edge
_INLIER_MM = 2.0  # AAPM TG-132's tolerance for a contour
_MIN_INLIER_FRACTION = 0.4  # of the surface; the rest may abut tissue of equal density
_MIN_EDGE_SHIFT_MM = 1.5  # between two phases, for a point to discriminate between them
_MIN_DISCRIMINATING_FRACTION = 0.05  # of the surface
_MIN_RESIDUAL_RATIO = 2.0

EQUIVALENT_MM = 2.0  # AAPM TG-132's tolerance for a mean registration error
# The images contradict the user or a file only at twice that, and only by a contour that fits another phase
# closely. An ITV fits none closely.
_CONTRADICTION_MM, _CLOSE_FIT_MM = 4.0, 2.5
_SAMPLE_COUNT = 2000


@dataclass(frozen=True, eq=False)
class EdgeFit:
    """How one structure with a visible edge fits each phase. Arrays are indexed by phase."""

    name: str
    residuals_mm: Array  # mean distance from the surface to the nearest edge
    # The same on the points that discriminate from the best phase; 0 unless the phase is excluded.
    mismatches_mm: Array


def fit_edges(structures: Sequence[Structure], phases: Iterable[Volume]) -> list[EdgeFit]:
    """The fits of the structures that follow an edge in some phase. Each phase is read once."""
    surfaces = [(s.name, rays) for s in structures if (rays := _create_rays(s.mask)) is not None]
    if not surfaces:
        return []
    gradients: list[list[Array]] = [[] for _ in surfaces]
    for phase in phases:
        image = mask_padding(phase)
        low, high = np.percentile(sample_finite_values(image.array), (1, 99))
        for by_phase, (_, rays) in zip(gradients, surfaces, strict=True):
            by_phase.append(_sample_gradients(image, rays) / (high - low or 1))
    fits = (_fit_structure(name, np.array(by_phase)) for (name, _), by_phase in zip(surfaces, gradients, strict=True))
    return [fit for fit in fits if fit is not None]


def _create_rays(mask: Volume) -> tuple[Array, Array] | None:
    """Points [n, xyz] on the smoothed surface in mm, and their outward unit normals."""
    spacing = max(1.0, float(mask.grid.extent_mm.max()) / _MAX_MASK_SIZE)
    padded = mask.with_values(mask.array.astype(np.uint8)).pad(3).to_axis_aligned()
    resampled = build_working_volume(padded, spacing)
    sigma = max(_SMOOTHING_MM / spacing, 1.0)
    values = ndimage.gaussian_filter(np.nan_to_num(resampled.array), sigma, mode="constant")
    inside = values > 0.5
    boundary = np.flatnonzero(inside & ~ndimage.binary_erosion(inside))
    if not boundary.size:
        return None
    selected = np.random.default_rng(0).permutation(boundary)[:_SURFACE_POINT_COUNT]
    indices, grid = np.unravel_index(selected, values.shape), resampled.grid
    slopes = np.column_stack([np.gradient(values, axis=axis)[indices] for axis in (2, 1, 0)])
    slopes = slopes @ grid.to_index[:3, :3]
    lengths = np.linalg.norm(slopes, axis=1, keepdims=True).clip(1e-6)
    depths = ((values[indices][:, None] - 0.5) / lengths).clip(max=spacing)
    normals = -slopes / lengths
    return grid.to_physical(np.column_stack(indices[::-1])) + depths * normals, normals


def _sample_gradients(image: Volume, rays: tuple[Array, Array]) -> Array:
    """[point, offset]: the outward derivative per mm, averaged across each ray; 0 without data."""
    points, normals = rays
    tangents = np.cross(normals, np.eye(3)[np.abs(normals).argmin(axis=1)])
    centres = points[:, None] + _OFFSETS_MM[:, None] * normals[:, None]
    directions = tangents, np.cross(normals, tangents)
    shifts = [mm * direction[:, None] for direction in directions for mm in (-_SMOOTHING_MM, _SMOOTHING_MM)]
    profiles = np.mean([sample(image, centres + shift) for shift in shifts], axis=0)
    slopes = ndimage.gaussian_filter1d(profiles, _SMOOTHING_MM / _STEP_MM, order=1, mode="nearest")
    return np.asarray(np.nan_to_num(slopes) / _STEP_MM)


def _fit_structure(name: str, gradients: Array) -> EdgeFit | None:
    """From `gradients` [phase, point, offset]. None if the surface follows no edge in any phase."""
    low, high = _MARGIN_RANGE_MM
    columns = np.flatnonzero((low <= -_OFFSETS_MM) & (high >= -_OFFSETS_MM))
    means = gradients[..., columns].mean(axis=1)
    peak_phase, peak_column = np.unravel_index(np.abs(means).argmax(), means.shape)
    polarity = np.sign(means[peak_phase, peak_column])  # a lesion is denser inside, a lung outside
    gradients = polarity * gradients
    typical = np.percentile(gradients[peak_phase, :, columns[peak_column]], 75)
    threshold = max(_MIN_GRADIENT_PER_MM, _MIN_RELATIVE_GRADIENT * typical)
    starts_mm = _OFFSETS_MM[columns[(polarity * means).argmax(axis=1)]]
    signed = np.array([_compute_residuals(each, threshold, mm) for each, mm in zip(gradients, starts_mm, strict=True)])
    residuals = np.nan_to_num(np.abs(signed), nan=_MAX_RESIDUAL_MM)
    best = int(residuals.mean(axis=1).argmin())
    if np.mean(residuals[best] <= _INLIER_MM) < _MIN_INLIER_FRACTION:
        return None
    mismatches = np.zeros(len(signed))
    for index, other in enumerate(signed):
        differs = np.abs(other - signed[best]) > _MIN_EDGE_SHIFT_MM
        differs |= np.isnan(other) & ~np.isnan(signed[best])
        # Where the structure abuts tissue of equal density, an edge off the surface means nothing.
        differs |= np.isnan(signed[best]) & (residuals[index] <= _INLIER_MM)
        if differs.mean() >= _MIN_DISCRIMINATING_FRACTION:
            best_mm, other_mm = (residuals[i, differs].mean() for i in (best, index))
            if best_mm <= _INLIER_MM and other_mm >= _MIN_RESIDUAL_RATIO * best_mm:
                mismatches[index] = other_mm
    return EdgeFit(name, residuals.mean(axis=1), mismatches)


def _compute_residuals(gradients: Array, threshold: float, start_mm: float) -> Array:
    """[point]: signed mm from the fitted margin to the nearest edge; NaN if there is none."""
    before, centre, after = gradients[:, :-2], gradients[:, 1:-1], gradients[:, 2:]
    is_edge = (centre > before) & (centre >= after) & (centre > threshold)
    curvature = np.where(is_edge, before - 2 * centre + after, -1)
    positions = _OFFSETS_MM[1:-1] + _STEP_MM * (before - after) / (2 * curvature)
    offsets = np.where(is_edge, positions - start_mm, np.inf)
    nearest = offsets[np.arange(len(offsets)), np.abs(offsets).argmin(axis=1)]
    if (is_inlier := np.abs(nearest) <= _INLIER_MM).any():
        nearest = nearest - np.median(nearest[is_inlier])
    return np.where(np.abs(nearest) < _MAX_RESIDUAL_MM, nearest, np.nan)


@dataclass(frozen=True)
class ReferenceSelection:
    """The index of the reference phase, what determined it, and the findings that contradict it."""

    index: int
    source: ReferenceSource
    quality: Quality = GOOD


def list_named_phases(phases: Phases, inputs: Sequence[object]) -> list[int]:
    """The indices that the DICOM references of `inputs` allow: by image, series or frame of reference."""
    indices, scans = list(range(len(phases))), phases.get_provenance_by_label()
    for value in inputs:
        labels, frames = find_referenced_scans(value, scans), {p.frame for p in list_provenances(value)} - {""}
        indices = [i for i in indices if phases.items[i].label in labels] or indices
        indices = [i for i in indices if phases.items[i].frame_of_reference in frames] or indices
    return indices


def select_reference(
    phases: Phases,
    user_index: int | None,
    named_indices: Sequence[int],
    structures: Sequence[Structure],
    points: Array | None,
    progress: Progress,
) -> ReferenceSelection:
    """The phase that `structures` and `points` [n, xyz], in LPS mm, belong to.

    `named_indices` is the result of `list_named_phases`. Raises `InputError` if the phase is unknown and
    the choice matters.
    """
    structures = [structure for structure in structures if structure.mask.array.any()]
    unnamed = [s for s in structures if len(list_named_phases(phases, [s])) > 1]
    fits = fit_edges(unnamed, _read_scans(phases, progress))
    if user_index is not None:
        return ReferenceSelection(user_index, "user", _assess_edge_fits(phases, user_index, fits))
    if len(named_indices) == 1:
        return ReferenceSelection(named_indices[0], "file", _assess_edge_fits(phases, named_indices[0], fits))
    if not structures and points is None:
        return ReferenceSelection(named_indices[0], "default")
    candidates = rank_candidates(named_indices, fits)
    regions = [subsample_mask_points(structure.mask, _SAMPLE_COUNT) for structure in structures]
    regions += [] if points is None else list(points[:, None])
    if candidates and _are_equivalent(phases, candidates, regions, progress):
        return ReferenceSelection(candidates[0], "images")
    cause = "the images do not show it clearly" if candidates else "they fit different phases"
    raise InputError(
        f"The {'contours' if structures else 'points'} do not name the phase that they were drawn "
        f"on, and {cause}; give that phase as reference (--reference), one of "
        f"{phases.format_labels(named_indices)}."
    )


def rank_candidates(indices: Sequence[int], fits: Sequence[EdgeFit]) -> list[int]:
    """The phase indices that no structure excludes, the best fit first."""
    candidates = [i for i in indices if not any(fit.mismatches_mm[i] for fit in fits)]
    return sorted(candidates, key=lambda index: sum(fit.residuals_mm[index] for fit in fits))


def _assess_edge_fits(phases: Phases, index: int, fits: Sequence[EdgeFit]) -> Quality:
    """A warning for the first structure whose edges contradict the reference `index`."""
    for fit in fits:
        if fit.mismatches_mm[index] > _CONTRADICTION_MM and fit.residuals_mm.min() <= _CLOSE_FIT_MM:
            template = (
                "{structure} fits the image of {phase}, not that of the reference, {reference}; "
                "check on which phase it was drawn."
            )
            best, actual = phases.names[int(fit.residuals_mm.argmin())], phases.names[index]
            warning = create_warning("reference_mismatch", template, structure=fit.name, phase=best, reference=actual)
            return Quality.from_findings([warning])
    return GOOD


def _read_scans(phases: Phases, progress: Progress) -> Iterator[Volume]:
    for index in range(len(phases)):
        progress(0, "Finding the contours' phase")
        yield read_scan(phases, index)


def _are_equivalent(phases: Phases, candidates: Sequence[int], regions: Sequence[Array], progress: Progress) -> bool:
    """Whether no region's mean displacement from the first candidate exceeds `EQUIVALENT_MM`."""
    first, *others = candidates
    if not others:
        return True
    fixed = prepare_scan(read_scan(phases, first), phases.names[first])
    tracker, count = PhaseTracker.from_scan(fixed, "pfof", FlowSettings(), 0), len(phases)
    # The opposite phase comes first, since it usually decides.
    for index in sorted(others, key=lambda index: abs((index - first) % count - count / 2)):
        moving = prepare_scan(read_scan(phases, index), phases.names[index])
        stage = progress.start_stage(0, 0, "Finding the contours' phase")
        mapping, quality = tracker.register_phase(moving, tracker.start_chain(), stage)
        motions_mm = (np.linalg.norm(mapping.move(region) - region, axis=1).mean() for region in regions)
        if quality.failed or any(motion_mm > EQUIVALENT_MM for motion_mm in motions_mm):
            return False
    return True
