"""From the regions' counts to maps of function, and to the defects in them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from lungreg.core.grid import Array, Grid
from lungreg.core.quality import Quality, create_warning
from lungreg.core.structures.structure import Structure, build_label_map
from lungreg.core.volume import Volume
from lungreg.fusion.camera.tracer import Tracer
from lungreg.models.fit import ModelFit
from lungreg.numerics.filters import blur, resample_separable
from lungreg.numerics.interpolation import sample
from lungreg.numerics.thread_pool import map_parallel

from .counting import RegionCounts
from .defects import DEFECT_COLOURS, DEFECT_NAMES, DefectKind, VqDefect, VqDefects
from .preserved_lung import PRESERVED_LEVEL, LungVoxels, delineate_defects, delineate_deficit, normalize_activity

_MAX_VQ_RATIO = 5.0
_MIN_RELATIVE_PERCENT = 0.01  # inside the lungs, since 0 marks the voxels outside them
_MIN_PART_ML = 50.0  # half a subsegment; a smaller part beyond a fissure counts towards the rest of its defect
_MIN_PRESERVED_FRACTION = 0.05  # of the lungs: one segment, and more than a hot spot
_CORE_PERCENTILE = 20  # of a defect's levels; blur raises those near its edge
_FUNCTIONAL_STYLES = {
    "ventilation": ("Well ventilated", (0.3, 0.6, 1.0)),
    "perfusion": ("Well perfused", (1.0, 0.35, 0.3)),
}


@dataclass(frozen=True, eq=False)
class FunctionMaps:
    """Ventilation and perfusion in the CT's space. What needs both tracers is None with one.

    Attributes
    ----------
    counts
        By tracer: corrected counts per voxel.
    images
        By output name, in percent: each `{tracer}_relative` to the best-preserved lung, and the `mismatch`.
    structures
        Well ventilated and well perfused lung, then each kind of defect.
    quality
        The verdict on the reference.
    mismatched_fractions
        Of each region's volume, that its mismatched `defects` have.
    reference_points
        (n, 3) in the SPECT's space: a sample of the lung that is best preserved in both tracers.
    """

    counts: dict[str, Volume]
    images: dict[str, Volume]
    structures: list[Structure]
    quality: Quality
    defects: VqDefects | None = None
    mismatch_mask: Volume | None = None
    mismatched_fractions: Array | None = None
    reference_points: Array | None = None


def compute_function_maps(
    fit: ModelFit, regions: Volume, counts: Mapping[str, RegionCounts], leftover: float, names: Sequence[str]
) -> FunctionMaps:
    """Map each tracer's `counts` onto the grid of `regions`, which are fractions [z, y, x, region] in the CT's space.

    `leftover` is the multiple of the ventilation to subtract from the perfusion. `names` are those of the regions.
    """
    grid, lung_fraction = regions.grid, regions.array @ np.ones(regions.array.shape[-1], np.float32)
    inside = lung_fraction > 0
    fractions, lungs = regions.array[inside], LungVoxels(grid, inside, lung_fraction[inside])
    jacobian = resample_separable(Volume(fit.jacobian_determinant.clip(0.05), fit.basis.control_grid), grid).array
    gains = {name: np.nan_to_num(fit.resample_target(c.gain, grid)[inside]) for name, c in counts.items()}
    scale = max(float(c.levels.max()) for c in counts.values())
    activities = {n: fractions * (c.levels / scale).astype(np.float32) * gains[n][:, None] for n, c in counts.items()}
    totals = {name: float(c.uncorrected.sum()) for name, c in counts.items()}
    if leftover:
        activities["perfusion"] = (activities["perfusion"] - np.float32(leftover) * activities["ventilation"]).clip(0)
        totals["perfusion"] = max(totals["perfusion"] - leftover * totals["ventilation"], 0)

    def map_tracer(name: str) -> tuple[Volume, Array, Array]:
        amounts = (activities[name] + np.float32(1e-12) * fractions) * jacobian[inside][:, None]
        scales = totals[name] * counts[name].percents / 100 / amounts.sum(axis=0, dtype=float).clip(1e-30)
        level = normalize_activity(lungs, np.einsum("nr->n", activities[name]) / lungs.fractions, name)
        return lungs.to_volume((amounts @ scales).astype(np.float32)), level, ~delineate_defects(lungs, level)

    maps, images, levels, structures, is_lung = {}, {}, {}, [], lungs.fractions > 0.5
    for name, (volume, level, is_functional) in zip(counts, map_parallel(map_tracer, counts), strict=True):
        maps[name], levels[name], (title, colour) = volume, level, _FUNCTIONAL_STYLES[name]
        images[f"{name}_relative"] = lungs.to_volume((100 * level).clip(_MIN_RELATIVE_PERCENT) * is_lung)
        structures.append(Structure.from_mask(title, lungs.to_volume(is_functional & is_lung), colour))
    quality = assess_reference(lungs, levels)
    if len(levels) == 1:
        return FunctionMaps(maps, images, structures, quality)

    kinds, items = classify_defects(lungs, levels["ventilation"], levels["perfusion"]), []
    for kind, (level, mask) in kinds.items():
        items += sorted(_list_defects(lungs, kind, level, mask, fractions, names), key=lambda each: -each.volume_ml)
        colour = DEFECT_COLOURS[kind]
        structures.append(Structure.from_mask(DEFECT_NAMES[kind], lungs.to_volume(mask & is_lung), colour))
    ratio, is_mismatched = kinds["mismatched"]
    images["mismatch"] = lungs.to_volume(100 * (1 - ratio).clip(0) * is_lung)
    mismatched_ml = [sum(d.volume_ml for d in items if (d.kind, d.region) == ("mismatched", n)) for n in names]
    lowest = np.minimum(*levels.values())
    is_affected = np.logical_or.reduce([mask for _, mask in kinds.values()])
    preserved_ml = float(lungs.volumes_ml @ ((lowest > PRESERVED_LEVEL) & ~is_affected))
    return FunctionMaps(
        maps,
        images,
        structures,
        quality,
        VqDefects(tuple(items), float(lungs.volumes_ml.sum(dtype=float)), preserved_ml),
        lungs.to_volume(is_mismatched),
        np.array(mismatched_ml) / (fractions.sum(axis=0, dtype=float) * grid.voxel_mm3 / 1000).clip(1e-9),
        fit.forward.move(lungs.points[lungs.select_preserved(lowest)]),
    )


def assess_reference(lungs: LungVoxels, levels: Mapping[str, Array]) -> Quality:
    """Warn of each tracer whose reference is so small that it may be a hot spot, or diseased itself."""
    template = (
        "Only {fraction:.0%} of the lungs, near {location}, have the highest {tracer}, against which defects are "
        "measured; check that this is healthy lung and no hot spot."
    )
    findings = []
    for tracer, level in levels.items():
        if (fraction := np.mean(level[lungs.sample_indices] > PRESERVED_LEVEL)) < _MIN_PRESERVED_FRACTION:
            location = lungs.locate_centre(lungs.select_preserved(level))
            findings.append(
                create_warning("reference_lung_small", template, location, tracer=tracer, fraction=fraction)
            )
    return Quality.from_findings(findings)


def classify_defects(lungs: LungVoxels, ventilation: Array, perfusion: Array) -> dict[DefectKind, tuple[Array, Array]]:
    """Return, by kind, the level (n,) that defines it and its mask (n,). The masks are disjoint.

    `ventilation` and `perfusion` are from `normalize_activity`.
    """
    pairs = (perfusion, ventilation), (ventilation, perfusion)
    mismatched, (ratio, is_reverse) = map_parallel(lambda pair: delineate_deficit(lungs, *pair), pairs)
    is_reverse = is_reverse & ~mismatched[1]
    mean = np.sqrt(ventilation.clip(0, 1) * perfusion.clip(0, 1))
    is_matched = delineate_defects(lungs, np.where(mismatched[1] | is_reverse, np.float32(1), mean))
    return {"mismatched": mismatched, "matched": (mean, is_matched), "reverse": (ratio, is_reverse)}


def _list_defects(
    lungs: LungVoxels, kind: DefectKind, level: Array, mask: Array, fractions: Array, names: Sequence[str]
) -> Iterator[VqDefect]:
    """Split `mask` (n,) into its connected components, and those at the borders of the regions' `fractions`."""
    if not mask.any():
        return
    voxels = np.flatnonzero(mask)
    components, regions = lungs.label_components(mask)[voxels], fractions[voxels].argmax(axis=1)
    for component in np.unique(components):
        members, owners = voxels[components == component], regions[components == component]
        volumes_ml = np.bincount(owners, lungs.volumes_ml[members])
        owners = np.where(volumes_ml[owners] < _MIN_PART_ML, volumes_ml.argmax(), owners)
        for region in np.unique(owners):
            part = members[owners == region]
            depth = 100 * (1 - float(np.percentile(level[part], _CORE_PERCENTILE)))
            yield VqDefect(kind, names[region], float(lungs.volumes_ml[part].sum()), depth, lungs.locate_centre(part))


def compute_vq_ratio(
    tracers: Sequence[Tracer], structures: Sequence[Structure], leftover: float, reference_points: Array | None
) -> Volume:
    """Return V/Q as scanned, on the perfusion's grid; 0 outside `structures`.

    Each tracer is relative to its mean at `reference_points`, (n, 3) in that space; if None, in the whole lungs.
    The perfusion is first in `tracers`. A small addend regularizes the ratio towards 1 where both are low.
    """
    grid = tracers[0].counts.grid
    lungs = build_label_map(structures, [1] * len(structures), grid).array > 0
    lung_points = grid.get_points(lungs)
    reference_points = lung_points if reference_points is None else reference_points

    def sample_density(tracer: Tracer) -> Array:
        points = np.concatenate([lung_points, reference_points]) - tracer.shift
        counts = tracer.counts.crop_to_points(Grid.from_points(points, tracer.counts.grid.axes, 15).corners)
        scale = float(counts.array.max()) or 1.0
        smoothed = counts.with_values(blur(counts.array / scale, 3 / counts.grid.spacing))
        return np.asarray(sample(smoothed, points) * np.float64(scale / counts.grid.voxel_mm3))

    q, v = map_parallel(sample_density, tracers)
    q, count = (q - leftover * v).clip(0), len(lung_points)
    v, q = (density[:count] / max(density[count:].mean(), 1e-300) + 0.02 for density in (v, q))
    ratio = np.zeros(grid.shape, np.float32)
    ratio[lungs] = np.minimum(v / q, _MAX_VQ_RATIO)
    return Volume(ratio, grid)
