"""Each region's counts and percentage: uncorrected sums on the SPECT's own grid, and the corrected activity."""

from collections.abc import Mapping as MappingType
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from lungreg.core.grid import Array, Grid, build_affine
from lungreg.core.volume import Volume
from lungreg.fusion.camera.attenuation import ProjectionModel
from lungreg.fusion.camera.correction import ReconstructionEstimate
from lungreg.fusion.camera.tracer import Tracer
from lungreg.fusion.camera.uptake import UptakeModel
from lungreg.fusion.settings import CELL_VARIANCE_WEIGHTS, VARIANCE_TERM_WEIGHTS
from lungreg.models.fit import ModelFit
from lungreg.numerics.filters import resample_separable
from lungreg.numerics.interpolation import as_float32, sample, warp
from lungreg.numerics.mapping import Mapping
from lungreg.segmentation.fissures.surface import FISSURE_LABELS
from lungreg.segmentation.lobe_names import LOBES

from .partition import RegionPartition
from .regions import LungRegions

_RANGE_SIGMAS = 1.96
_TYPICAL_PRIOR_COST = 20.0
_CELL_VOXEL_MM = 3.4
_MIN_LUNG_FRACTION = 0.05  # of a cell of the control grid


@dataclass(frozen=True, eq=False, kw_only=True)
class RegionCounts:
    """One tracer's quantification. Arrays are by region. The defaults are those of a function map."""

    total: float  # the counts of the whole image
    uncorrected: Array  # counts
    percents: Array  # of the corrected activity
    squared_range: Array  # [region, region]; its sum over some regions is their squared joint 95% half-width
    coverage_fraction: float  # of the lungs, inside the image
    levels: Array  # a region's activity, in counts per mm³, is its level times `gain`
    gain: Volume
    lung_activity: float  # the integral of that activity
    variance_terms: Array = field(default_factory=lambda: np.zeros(0))  # [term, region, region], for the calibration
    attenuation_change_points: float = 0.0  # the largest change of a percentage by the attenuation correction
    scatter_fraction: float = 0.0  # of the counts from the lungs
    lung_count_fraction: float = 1.0  # of all counts, that the lungs explain with their blur and scatter
    hot_spot_fraction: float = 0.0  # of the direct counts


@dataclass(frozen=True, eq=False)
class FitUncertainty:
    """What the fit contributes to the uncertainty of one tracer's percentages."""

    fissure_covariance: Array  # [region, region], in points²
    prior_cost: float  # the model is less accurate for an atypical breath
    misfit: float
    extrapolated_fraction: float  # of the attenuating tissue
    is_left: Array  # for each region
    boundary_range: Array  # from `compute_boundary_range`

    def compute_variance_terms(self, percents: Array, attenuated: Array, uncorrected: Array) -> Array:
        """Return [term, region, region] from the percentages with every correction, all but attenuation, and none.

        The last two terms are a bias of one lung against the other, which a wrong chest wall increases.
        """
        is_attenuated = bool((percents != attenuated).any())
        lung_bias = percents * (self.is_left - percents @ self.is_left / 100)
        terms = [
            self.fissure_covariance * self.prior_cost / _TYPICAL_PRIOR_COST,
            _propagate_independent_errors(percents * self.extrapolated_fraction * is_attenuated, percents),
            _propagate_independent_errors(attenuated - uncorrected, percents),
            _propagate_independent_errors(np.sqrt(percents + 1), percents) * self.misfit,
        ]
        return np.array([*terms, np.outer(lung_bias, lung_bias) * is_attenuated, np.outer(lung_bias, lung_bias)])


def _propagate_independent_errors(errors: Array, percents: Array) -> Array:
    """Return the covariance of `percents` that have independent `errors`, in points, and are normalized again."""
    factor = (np.eye(len(errors)) - percents[:, None] / 100) * errors
    return np.asarray(factor @ factor.T)


def compute_fissure_covariances(fit: ModelFit, regions: Volume, densities: list[Array]) -> list[Array]:
    """Return the covariance of the percentages under the posterior of `fit`, in points², for each of `densities`.

    Only the fissures contribute: where the outer boundary is wrong, the deconvolution still finds the counts.

    Parameters
    ----------
    regions, densities
        Fractions [z, y, x, region] and count densities [z, y, x], on the control grid.
    """
    fractions, lungs = regions.array, regions.array.sum(axis=-1, keepdims=True)
    inside = lungs[..., 0] > _MIN_LUNG_FRACTION
    gradients = [lungs * np.gradient(fractions, axis=a) - fractions * np.gradient(lungs, axis=a) for a in (2, 1, 0)]
    normals = np.stack([g[inside] for g in gradients], axis=-1) / np.maximum(lungs[inside], 0.5)[..., None]
    jacobians = normals @ fit.compute_index_jacobians(inside) @ fit.compute_parameter_jacobians(inside)
    weights = [density[inside] * (100 / max((density * lungs[..., 0]).sum(), 1e-9)) for density in densities]
    return [fit.propagate_covariance(np.tensordot(weight, jacobians, 1)) for weight in weights]


def compute_boundary_range(
    regions: LungRegions, grid: Grid, density: Array, errors_mm: MappingType[str, float]
) -> Array:
    """Return the squared range [region, region] of the percentages if each fissure may be shifted as a whole.

    Parameters
    ----------
    regions
        Lobes, or parts of them that have their names.
    density
        The activity [z, y, x] on `grid`.
    errors_mm
        The standard deviation of the shift, by a key of `FISSURE_LABELS`.
    """
    squared_range = np.zeros((len(regions.names),) * 2)
    if not (errors_mm and regions.are_lobes):
        return squared_range
    fractions = regions.compute_fractions(grid).array
    labels = np.array([LOBES.index(name) + 1 for name in regions.names])
    density = density * (100 / max(float((density * fractions.sum(axis=-1)).sum()), 1e-30))
    for name, (upper_labels, lower_label) in FISSURE_LABELS.items():
        sides = np.isin(labels, upper_labels), labels == lower_label
        upper, lower = (fractions[..., side].sum(axis=-1) for side in sides)
        gradients = [np.array(np.gradient(side, *grid.spacing[::-1])) for side in (upper, lower)]
        area = np.linalg.norm(upper * gradients[1] - lower * gradients[0], axis=0) / np.maximum(upper + lower, 0.5)
        flux = area * density * ((upper > 0) & (lower > 0))  # in points for each mm of shift
        scale = float((area * density).sum()) / max(float(flux.sum()), 1e-30)
        change = np.zeros(len(labels))
        for side, total, sign in zip(sides, (upper, lower), (1, -1), strict=True):
            change[side] = sign * scale * np.einsum("zyx,zyxr->r", flux / total.clip(1e-9), fractions[..., side])
        squared_range += np.outer(change, change) * (_RANGE_SIGMAS * errors_mm.get(name, 0)) ** 2
    return squared_range


def to_percents(sums: Array) -> Array:
    """Normalize `sums` to a total of 100."""
    return np.asarray(100 * sums / max(sums.sum(), 1e-30))


def compute_region_counts(
    tracer: Tracer,
    reconstruction: ReconstructionEstimate,
    regions: Sequence[Volume],
    mapping: Mapping,
    lung_points: Array,
    uncertainty: FitUncertainty,
) -> RegionCounts:
    """Quantify one tracer. If its attenuation correction is undetermined, the range covers both cases.

    Parameters
    ----------
    regions
        Each one's occupancy, in the CT's space.
    mapping
        From the reference tracer's space to the CT's.
    lung_points
        (n, 3), in the reference tracer's space.
    """
    uptake, lung_points = reconstruction.uptake, lung_points - tracer.shift
    total = float(tracer.counts.array.sum(dtype=float))
    uncorrected = _sum_uncorrected_counts(tracer, regions, mapping, lung_points, uptake.projection_model)
    sums, attenuated = uptake.sum_by_lobe(), uptake.sum_by_lobe(attenuated=True)
    percents = to_percents(sums)
    terms = uncertainty.compute_variance_terms(percents, to_percents(attenuated), to_percents(uncorrected))
    squared_range = np.tensordot(VARIANCE_TERM_WEIGHTS, terms, 1) + uncertainty.boundary_range
    attenuation_change = float(np.abs(percents - to_percents(attenuated)).max())
    if reconstruction.is_undetermined:
        alternative = to_percents(reconstruction.alternative_uptake.sum_by_lobe())
        offset = (percents - alternative) / 2
        squared_range, percents = 2 * (squared_range + np.outer(offset, offset)), (percents + alternative) / 2
    counts_per_voxel = tracer.counts_per_mm3 * uptake.projection_model.grid.voxel_mm3
    explained = attenuated.sum() + float(uptake.additive_term.sum())
    scatter_fraction = float(np.clip(1 - attenuated.sum() / max(explained, 1e-30), 0, 0.9))
    return RegionCounts(
        total=total,
        uncorrected=uncorrected,
        percents=percents,
        squared_range=squared_range,
        variance_terms=terms,
        attenuation_change_points=attenuation_change,
        scatter_fraction=scatter_fraction,
        lung_count_fraction=min(1.0, explained * counts_per_voxel / total),
        hot_spot_fraction=min(_compute_masked_fraction(tracer, total) / (1 - scatter_fraction), 1.0),
        coverage_fraction=float(tracer.counts.grid.contains(lung_points).mean()),
        levels=uptake.levels * np.float64(tracer.counts_per_mm3),
        gain=uptake.gain_volume,
        lung_activity=sums.sum() * counts_per_voxel,
    )


def compute_cell_counts(
    lobes: RegionCounts,
    tracer: Tracer,
    uptake: UptakeModel,
    partition: RegionPartition,
    model: ProjectionModel,
    mapping: Mapping,
    lung_points: Array,
    uncertainty: FitUncertainty,
) -> RegionCounts:
    """Split `lobes` among the cells of `partition`, which are the regions of `model` and of `uncertainty`.

    The cells of a lobe add up to its percentage and its range. The other parameters are as for
    `compute_region_counts`.
    """
    occupancies = partition.cells.compute_occupancies(partition.cells.shape.mask.grid.with_spacing(_CELL_VOXEL_MM))
    uncorrected = _sum_uncorrected_counts(tracer, occupancies, mapping, lung_points - tracer.shift, model)
    uncorrected = partition.distribute_percents(lobes.uncorrected, uncorrected)[1]
    fractions, percents = partition.distribute_percents(
        lobes.percents, uptake.sum_by_cell(model, partition.lobe_indices)
    )
    plain_percents = partition.distribute_percents(lobes.percents, uncorrected)[1]
    even_percents = partition.distribute_percents(lobes.percents, partition.cells.volumes_ml)[1]
    within_lobes = np.eye(len(percents)) - fractions @ partition.lobe_membership
    terms = [
        uncertainty.fissure_covariance * uncertainty.prior_cost / _TYPICAL_PRIOR_COST,
        np.diag((percents - plain_percents) ** 2),
        np.diag(percents + even_percents),
    ]
    terms = [within_lobes @ term @ within_lobes.T for term in terms]
    lobar_range = (
        lobes.squared_range - partition.lobe_membership @ uncertainty.boundary_range @ partition.lobe_membership.T
    )
    squared_range = fractions @ lobar_range @ fractions.T + np.tensordot(CELL_VARIANCE_WEIGHTS, terms, 1)
    return replace(
        lobes,
        uncorrected=uncorrected,
        percents=percents,
        squared_range=squared_range + uncertainty.boundary_range,
        variance_terms=np.array(terms),
    )


def _sum_uncorrected_counts(
    tracer: Tracer, regions: Sequence[Volume], mapping: Mapping, lung_points: Array, model: ProjectionModel
) -> Array:
    """Sum the counts of each region. The regions' fractions are interpolated; the counts never are."""
    corners = Grid.from_points(lung_points, tracer.image.grid.axes, 15).corners
    counts, grid = tracer.counts.crop_to_points(corners), tracer.image.grid.crop_to_points(corners)
    if grid.voxel_count == 0 or counts.array.size == 0:
        return np.zeros(len(regions))
    shift = build_affine(np.eye(3), tracer.shift)
    mask = warp(Volume(model.lung_fraction, model.grid), grid.transform(shift)).array > 0
    points, sums = as_float32(replace(mapping, before=shift).move(grid.get_points(mask))), []
    for region in regions:
        fraction = Volume(np.zeros(grid.shape, np.float32), grid)
        fraction.array[mask] = sample(region.pad(1), points)
        fraction = fraction if grid.matches(counts.grid) else resample_separable(fraction, counts.grid)
        sums.append(np.einsum("zyx,zyx->", fraction.array, counts.array, dtype=float))
    return np.array(sums)


def _compute_masked_fraction(tracer: Tracer, total: float) -> float:
    """Return the fraction of the `total` counts that lies in hot spots or gaps."""
    mask = np.isnan(tracer.image.array)
    if not mask.any():
        return 0.0
    fractions = resample_separable(tracer.image.with_values(mask), tracer.counts.grid).array
    return float((fractions * tracer.counts.array).sum() / total)
