"""Fits the lobes to the SPECT images, and counts the activity of each region."""

from dataclasses import dataclass, replace

import numpy as np

from lungreg.core.grid import Array, Grid
from lungreg.core.progress import Progress
from lungreg.core.structures.structure import Structure
from lungreg.core.volume import Volume
from lungreg.fusion.anatomy.ct_anatomy import CtAnatomy
from lungreg.fusion.anatomy.hybrid import HybridAnatomy
from lungreg.fusion.camera.attenuation import AttenuationMap
from lungreg.fusion.camera.correction import ReconstructionEstimate
from lungreg.fusion.camera.tracer import Tracer
from lungreg.fusion.camera.uptake import UptakeModel
from lungreg.fusion.quantification.counting import (
    FitUncertainty,
    RegionCounts,
    compute_boundary_range,
    compute_cell_counts,
    compute_fissure_covariances,
    compute_region_counts,
)
from lungreg.fusion.quantification.regions import LungRegions
from lungreg.fusion.quantification.residual_activity import ResidualActivity, estimate_residual_activity
from lungreg.models.fit import ModelFit
from lungreg.models.result import DeformationModel
from lungreg.numerics.mapping import Mapping
from lungreg.numerics.thread_pool import map_parallel
from lungreg.segmentation.lobe_names import LUNGS, REGION_COLOURS, get_lung_name

from .fitting import LobeFit, LobeFitter
from .search import build_control_grid
from .settings import FusionOptions

_FIELD_SPACING_MM = 6.0  # the fit is smooth, and a SPECT is half a metre wide
_TYPICAL_FIT_ERROR_MM = 3.0


@dataclass(frozen=True, eq=False, kw_only=True)
class RegionAnalysis:
    """The regions' counts. Dictionaries are by tracer; the first, the reference, is the perfusion if given."""

    regions: LungRegions  # in the diagnostic CT's space
    region_fractions: Volume  # [z, y, x, region], on a fine grid in that space
    fit: ModelFit  # from that space to the reference tracer's
    mapping: Mapping  # from the reference tracer's points to the diagnostic CT's
    structures: list[Structure]  # `regions` in the reference tracer's space
    resolution_mm: float
    tracers: dict[str, Tracer]
    counts: dict[str, RegionCounts]
    cell_counts: dict[str, RegionCounts]  # of the cells of a `RegionPartition`; empty without one
    leftover: ResidualActivity


@dataclass(frozen=True, eq=False, kw_only=True)
class FusionAnalysis(RegionAnalysis):
    """The analysis of a camera's images. `anatomy` and `lobe_fit` are on the scanner's own CT, if there is one."""

    anatomy: CtAnatomy
    attenuation_map: AttenuationMap
    lobe_fit: LobeFit
    reconstructions: dict[str, ReconstructionEstimate]
    hybrid: HybridAnatomy | None = None


def analyze_hybrid(
    anatomy: CtAnatomy,
    hybrid: HybridAnatomy,
    images: dict[str, Volume],
    model: DeformationModel,
    options: FusionOptions,
    progress: Progress,
) -> FusionAnalysis:
    """Run `analyze_spect` on the scanner's own CT, and refer the result to `anatomy`, that of the diagnostic CT."""
    analysis = analyze_spect(hybrid.propagate_anatomy(anatomy), images, model, options, progress)
    control_grid, spect_grid = build_control_grid(anatomy.regions), next(iter(images.values())).grid
    return replace(
        analysis,
        regions=anatomy.regions,
        region_fractions=anatomy.regions.compute_fractions(control_grid.upsample(4)),
        fit=hybrid.compose_fit(analysis.fit, control_grid.upsample(2)),
        mapping=hybrid.compose_mapping(analysis.mapping, spect_grid, _FIELD_SPACING_MM),
        hybrid=hybrid,
    )


def analyze_spect(
    anatomy: CtAnatomy,
    images: dict[str, Volume],
    model: DeformationModel,
    options: FusionOptions,
    progress: Progress,
) -> FusionAnalysis:
    """Fit the lobes of `anatomy` to `images` with `model`, and count the activity in its regions.

    `images` are the SPECT or PET by tracer, perfusion first.
    """
    lobes, regions, is_pet = anatomy.lobes, anatomy.regions, options.modality == "pet"
    lungs_mm3, corrected = regions.shape.weights.sum(), options.attenuation_corrected
    tracers = map_parallel(lambda n: Tracer.from_volume(images[n], n, lungs_mm3, corrected, is_pet=is_pet), images)
    attenuation_map = AttenuationMap.from_ct(anatomy.ct, anatomy.hu_offset, lobes.shape.points)
    fitter, stage = LobeFitter(lobes, tracers, attenuation_map, options.resolution_mm), progress.start_stage(0, 0.85)
    if anatomy.breath is not None:
        lobe_fit = fitter.fit_own_ct(model, anatomy.breath, stage, is_registered=options.method != "none")
    elif options.method == "none":
        lobe_fit = fitter.fit_identity(model, stage)
    elif options.method == "predicted":
        lobe_fit = fitter.fit_predicted_spect(model, options.prior.prior, stage)
    else:
        lobe_fit = fitter.fit_mutual_information(attenuation_map.density, model, options.prior, stage)

    progress(0.85, "Counting")
    fit, reconstructions, spect_grid = lobe_fit.fit, fitter.corrector.reconstructions, images[tracers[0].name].grid
    fractions = fitter.lobe_fractions if regions is lobes else {}
    fractions = {n: fractions.get(n) or regions.compute_fractions(fitter.control_grid.upsample(n)) for n in (2, 4)}
    lobe_indices = [lobes.names.index(name if regions is lobes else get_lung_name(name)) for name in regions.names]
    fitter.corrector.finalize_activities(fit, fractions[2], lobe_indices)
    mapping, lung_points = Mapping(after=np.eye(4)), fit.forward.move(regions.shape.points)
    if lobe_fit.is_registered:
        mapping = fit.compute_inverse_mapping(spect_grid, _FIELD_SPACING_MM)
    uptakes, extrapolated = [each.uptake for each in reconstructions], attenuation_map.extrapolated_fraction
    uncertainties = _estimate_uncertainties(lobe_fit, uptakes, anatomy, regions, extrapolated)
    occupancies = regions.compute_occupancies(fractions[4].grid)
    counts = map_parallel(
        lambda i: compute_region_counts(
            tracers[i], reconstructions[i], occupancies, mapping, lung_points, uncertainties[i]
        ),
        range(len(tracers)),
    )
    cell_counts = []
    if partition := anatomy.partition:
        cell_model = fitter.corrector.build_projection_model(fit, partition.cells.compute_fractions(fractions[2].grid))
        uncertainties = _estimate_uncertainties(lobe_fit, uptakes, anatomy, partition.cells, extrapolated)
        cell_counts = map_parallel(
            lambda i: compute_cell_counts(
                counts[i], tracers[i], uptakes[i], partition, cell_model, mapping, lung_points, uncertainties[i]
            ),
            range(len(tracers)),
        )
    leftover = estimate_residual_activity(tracers, reconstructions, options.leftover)
    if leftover.factor:
        counts[0] = leftover.subtract_from(*counts)
        if partition:
            cell_counts[0] = leftover.subtract_from(*cell_counts)
            percents = partition.distribute_percents(counts[0].percents, cell_counts[0].percents)[1]
            cell_counts[0] = replace(cell_counts[0], percents=percents)
    return FusionAnalysis(
        regions=regions,
        region_fractions=fractions[4],
        fit=fit,
        mapping=mapping,
        structures=propagate_regions(regions, fractions[4], fit.forward, mapping, tracers[0].counts.grid),
        resolution_mm=options.resolution_mm or uptakes[0].response.resolution_mm,
        tracers=dict(zip(images, tracers, strict=True)),
        counts=dict(zip(images, counts, strict=True)),
        cell_counts=dict(zip(images, cell_counts, strict=False)),
        leftover=leftover,
        anatomy=anatomy,
        attenuation_map=attenuation_map,
        lobe_fit=lobe_fit,
        reconstructions=dict(zip(images, reconstructions, strict=True)),
    )


def propagate_regions(
    regions: LungRegions, fractions: Volume, forward: Mapping, mapping: Mapping, grid: Grid
) -> list[Structure]:
    """Return `regions` on a tracer's `grid`, upsampled by 2 if its spacing is over 3 mm.

    Each voxel is assigned to the region with the largest of `fractions` [z, y, x, region]. `forward` takes the
    regions' points to the tracer's, and `mapping` is its inverse.
    """
    box = grid.crop_to_points(Grid.from_points(forward.move(regions.shape.points), grid.axes, 12).corners)
    box = box if box.voxel_count else grid.crop((slice(0, 1),) * 3)
    fine = box.upsample(2 if box.spacing.min() > 3 else 1)
    if mapping.field is not None and mapping.before is None:  # most of the field is far from the lungs
        corners = Grid.from_points(fine.corners, fine.axes, 12).corners
        mapping = replace(mapping, field=mapping.field.crop_to_points(corners))
    total, max_fraction = np.zeros((2, *fine.shape), np.float32)
    labels = np.zeros(fine.shape, np.uint8)
    for index, name in enumerate(regions.names):
        roi = fine.get_bounding_box(Grid.from_points(forward.move(regions.points[name]), fine.axes, 20).corners)
        if total[roi].size:
            region = fractions.with_values(fractions.array[..., index])
            fraction = np.fmax(mapping.resample(region, fine.crop(roi)).array, 0)
            np.putmask(labels[roi], fraction > max_fraction[roi], index + 1)
            np.maximum(max_fraction[roi], fraction, out=max_fraction[roi])
            total[roi] += fraction
    labels *= total > 0.5
    masks = {name: Volume(labels == label, fine) for label, name in enumerate(regions.names, 1)}
    return [Structure.from_mask(name, mask, REGION_COLOURS[name]) for name, mask in masks.items()]


def _estimate_uncertainties(
    lobe_fit: LobeFit, uptakes: list[UptakeModel], anatomy: CtAnatomy, regions: LungRegions, extrapolated: float
) -> list[FitUncertainty]:
    """Return one for each tracer, for `regions`: those of `anatomy`, or the cells of its partition.

    `extrapolated` is `AttenuationMap.extrapolated_fraction`.
    """
    posterior, densities = lobe_fit.posterior, list[Array]()
    grid = posterior.basis.control_grid
    lobe_fractions = anatomy.regions.compute_fractions(grid).array
    for uptake in uptakes:
        gain = np.nan_to_num(lobe_fit.fit.resample_target(uptake.gain_volume, grid))
        densities.append(gain * (lobe_fractions @ uptake.levels) / lobe_fractions.sum(axis=-1).clip(1e-3))
    inflation = 1 + (lobe_fit.discrepancy_mm / _TYPICAL_FIT_ERROR_MM) ** 2
    prior_cost = posterior.basis.compute_prior_cost(posterior.weights)
    is_left = np.array([get_lung_name(name) == LUNGS[0] for name in regions.names])
    covariances = compute_fissure_covariances(posterior, regions.compute_fractions(grid), densities)
    return [
        FitUncertainty(
            inflation * covariance,
            prior_cost,
            lobe_fit.misfit.overall,
            extrapolated,
            is_left,
            compute_boundary_range(regions, grid, density, anatomy.fissure_errors_mm),
        )
        for covariance, density in zip(covariances, densities, strict=True)
    ]
