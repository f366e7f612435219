"""A local bound on a mapping's error, from the two images and the mapping alone.

The bound is a weighted sum of non-negative error indicators. The benchmark table `error_bound` fits the weights
to real landmarks by quantile regression (docs/methods/registration.md).
"""

from collections.abc import Sequence

import numpy as np

from lungreg.core.grid import Array, Grid
from lungreg.core.volume import Volume
from lungreg.numerics.filters import NormalizedConvolution, blur, build_pyramid, resample_separable, upsample_twice
from lungreg.numerics.mapping import Mapping
from lungreg.numerics.masks.distance_map import compute_squared_distances
from lungreg.registration.flow.optical_flow import build_flow_equations, compute_optical_flow
from lungreg.registration.flow.settings import FlowSettings
from lungreg.registration.multimodal import MAX_INTENSITY_LEVEL, compute_variability, normalize_contrast
from lungreg.segmentation.scan import DOWNSAMPLED_MM, NOISE_FRACTION

from .retained_scans import DownsampledPair
from .similarity import HALF_WEIGHT_VARIANCE, MIN_LNCC, DetailStatistics

# In mm of bound per unit of each indicator, as the benchmark table `error_bound` prints them.
INDICATOR_WEIGHTS = {
    "floor": 0.7,
    "non_ct_floor": 2.99,
    "multimodal_floor": 3.16,
    "curvature_mm": 0.65,
    "median_curvature_mm": 4.26,
    "flow_step_mm": 3.6,
    "unmatched_fraction": 16.64,
    "distance_mm": 0.25,
}
_MULTIMODAL_RESIDUAL_WEIGHT = 1.6  # a coarse flow on entropy underestimates the motion that a linear map leaves
_CONVERGED_STEP_MM = 0.3  # noise alone causes flow steps of up to about this length

_LOCAL_SIGMA, _WIDE_SIGMA = 0.8, 1.4  # of Gaussian windows, in voxels of the blurred array
_LUNG_LEVEL = 0.2  # of a blurred lung mask: the pleura lies between this level and its complement
_MIN_DETAIL_WEIGHT = 0.2  # of a cell, and of a window
_RELIABLE_LNCC_FRACTION = 0.75  # of the lungs' median, for matched detail
_NOISE_QUANTILE, _NOISE_FACTOR = 0.2, 3  # that quantile of the wall's variance is noise; detail exceeds it


def _downsample_mask(image: Volume, mask: Array) -> Volume:
    return resample_separable(image.with_values(mask), image.grid.downsample(2))


def _list_regions(pair: DownsampledPair, mapping: Mapping, cells: Grid) -> list[tuple[Array, Array]]:
    """Return each region's mask of compared voxels and its mask of `cells`, the lungs first.

    The order matters: matched lung bounds the error of the heart and the liver, but matched ribs do
    not bound that of the adjacent lung, which slides. The pleura is not compared, since it always matches.
    """
    fixed, moving = pair.fixed, pair.moving
    if not (fixed.lungs.any() and moving.lungs.any()):
        return [(fixed.foreground, np.ones(cells.shape, bool))]
    warped_lungs = mapping.resample(_downsample_mask(moving.downsampled, moving.lungs), cells)
    lung = np.fmax(_downsample_mask(fixed.downsampled, fixed.lungs).array, warped_lungs.array) > _LUNG_LEVEL
    blurred = blur(fixed.lungs, _LOCAL_SIGMA)
    return [(blurred > 1 - _LUNG_LEVEL, lung), (fixed.foreground & (blurred < _LUNG_LEVEL), ~lung)]


def _match_detail(pair: DownsampledPair, warped: Volume, region: Array, is_wall: bool) -> tuple[Array, Array]:
    """Return the mask of cells that have detail in `region`, and the mask of those among them with a high LNCC."""
    image, noise = pair.fixed.downsampled, (pair.fixed.noise, pair.moving.noise)
    detail = DetailStatistics.from_arrays(image.array, warped.array, noise, region)
    lncc = detail.compute_lncc() if pair.is_monomodal else np.sqrt(np.abs(detail.compute_lncc()))
    compared = detail.voxel_count / max(detail.voxel_count.max(), 1)  # the cells of a slice have fewer voxels
    variance, noise_floor = detail.fixed_variance, HALF_WEIGHT_VARIANCE
    if is_wall and (compared > 0.5).any():  # its homogeneous part measures the noise
        noise_floor = max(noise_floor, _NOISE_FACTOR * np.quantile(variance[compared > 0.5], _NOISE_QUANTILE))
    weights = compared * variance / (variance + noise_floor)
    mismatch = NormalizedConvolution(weights, _LOCAL_SIGMA, _MIN_DETAIL_WEIGHT).compute_mean(1 - lncc)
    has_detail, threshold = weights > _MIN_DETAIL_WEIGHT, MIN_LNCC
    if has_detail.any() and not is_wall:  # heart and liver cannot match as well as the ribs, which set the median
        threshold = max(threshold, _RELIABLE_LNCC_FRACTION * float(np.median(lncc[has_detail])))
    return has_detail, has_detail & (1 - mismatch > threshold)


def _compute_distances_mm(matched: Volume) -> Array:
    """Return each cell's distance to the surface of the mask `matched`; the grid's diagonal if that is empty."""
    grid = matched.grid
    if not matched.array.any():
        return np.full(grid.shape, np.linalg.norm(grid.spacing * grid.size), np.float32)
    return np.asarray(np.maximum(np.sqrt(compute_squared_distances(matched)) - grid.spacing[0] / 2, 0))


def _compute_curvature_mm(mapping: Mapping, cells: Grid) -> Array:
    """Return the deviation of the displacements from their local mean: high at sliding and at wrong matches."""
    displacements = mapping.compute_displacements(cells)
    high_pass = displacements - blur(displacements, _LOCAL_SIGMA)
    return blur(np.sqrt(np.einsum("...i,...i", high_pass, high_pass)), _LOCAL_SIGMA)


def _compute_flow_step_mm(pair: DownsampledPair, warped: Volume) -> Array:
    """Return the length of one unregularised flow step on each cell: the motion that a stiff mapping leaves.

    The step is computed on cells of twice the size, from the diagonal of the normal equations.
    """
    noise = pair.fixed.noise, pair.moving.noise
    equations = blur(build_flow_equations(pair.fixed.downsampled.array, warped.array, 4, noise), _LOCAL_SIGMA)
    xx, _, _, yy, _, zz, *right_sides = np.moveaxis(equations, -1, 0)
    axes = zip(right_sides, (xx, yy, zz), warped.grid.spacing.tolist(), strict=True)
    damping = FlowSettings().damping
    squares = sum((mm * right_side / (diagonal + damping)) ** 2 for right_side, diagonal, mm in axes)
    return upsample_twice(np.sqrt(squares), warped.grid.downsample(2).shape)


def compute_error_indicators(pair: DownsampledPair, mapping: Mapping) -> dict[str, Volume]:
    """Compute the non-negative indicators of a deformable `mapping` from fixed to moving points.

    Returns
    -------
    indicators
        By key of `INDICATOR_WEIGHTS`, on `pair.fixed.downsampled.grid.downsample(2)`. A key ends
        in its unit, if it has one.
    """
    image = pair.fixed.downsampled
    warped, cells = mapping.resample(pair.moving.downsampled, image.grid), image.grid.downsample(2)
    values = {name: np.zeros(cells.shape, np.float32) for name in INDICATOR_WEIGHTS}
    values["curvature_mm"] = _compute_curvature_mm(mapping, cells)
    all_matched = np.zeros(cells.shape, bool)
    for index, (region, cell_mask) in enumerate(_list_regions(pair, mapping, cells)):
        has_detail, matched = _match_detail(pair, warped, region, is_wall=index > 0)
        all_matched |= matched
        # A cell without detail is neither matched nor unmatched; the distance covers it.
        window = NormalizedConvolution(has_detail, _WIDE_SIGMA, _MIN_DETAIL_WEIGHT)
        np.copyto(values["unmatched_fraction"], window.compute_mean(has_detail & ~matched), where=cell_mask)
        np.copyto(values["distance_mm"], _compute_distances_mm(Volume(all_matched, cells)), where=cell_mask)
        if index == 0 and matched.any():  # a high median indicates motion on scales that the flow does not resolve
            values["median_curvature_mm"][:] = np.median(values["curvature_mm"][matched])

    body_scale = pair.fixed.field_spacing_mm / DOWNSAMPLED_MM  # below 1 for a mouse
    values["floor"][:] = body_scale
    if not pair.is_monomodal:
        values["multimodal_floor"] = values["floor"]
    else:
        step_mm = _compute_flow_step_mm(pair, warped)
        values["flow_step_mm"] = np.maximum(step_mm - _CONVERGED_STEP_MM * body_scale, 0)
        if not (pair.fixed.is_ct and pair.moving.is_ct):
            values["non_ct_floor"] = values["floor"]
    return {name: Volume(array, cells) for name, array in values.items()}


def _sum_error_indicators(pair: DownsampledPair, mapping: Mapping) -> Volume:
    indicators = compute_error_indicators(pair, mapping)
    bound = sum(weight * indicators[name].array for name, weight in INDICATOR_WEIGHTS.items())
    return indicators["floor"].with_values(np.asarray(bound, np.float32))


def _compute_coarse_flow(pair: DownsampledPair, pose: Array, regions: Sequence[Array]) -> Mapping:
    """Compute a flow from `pose`, within one region of each downsampled scan."""
    pyramids, noise = [], (pair.fixed.noise, pair.moving.noise)
    for scan, region in zip((pair.fixed, pair.moving), regions, strict=True):
        levels = build_pyramid(scan.downsampled.with_values(np.where(region, scan.downsampled.array, np.nan)), 3)
        if not pair.is_monomodal:
            levels = [v.with_values(compute_variability(normalize_contrast(v.array), "entropy")) for v in levels]
            noise = NOISE_FRACTION * MAX_INTENSITY_LEVEL, NOISE_FRACTION * MAX_INTENSITY_LEVEL
        pyramids.append(levels)
    posed = [level.transform(np.linalg.inv(pose)) for level in pyramids[1]]
    return Mapping(compute_optical_flow(pyramids[0], posed, FlowSettings(), noise=noise), pose)


def estimate_error_bound(pair: DownsampledPair, mapping: Mapping) -> Volume:
    """Return the bound in mm on `pair.fixed.downsampled.grid.downsample(2)`, whose cells are about 6 mm."""
    if mapping.field is not None or mapping.after is None:
        return _sum_error_indicators(pair, mapping)
    # The indicators detect the error of a linear map but not its size. A flow measures it, up to its own bound.
    scans = pair.fixed, pair.moving
    deformable = _compute_coarse_flow(pair, mapping.after, [scan.foreground for scan in scans])
    bound = _sum_error_indicators(pair, deformable)

    def compute_residuals(flow: Mapping) -> Array:
        differences = flow.compute_displacements(bound.grid) - mapping.compute_displacements(bound.grid)
        return np.asarray(np.linalg.norm(differences, axis=-1), np.float32)

    residuals = compute_residuals(deformable)
    if all(scan.lungs.any() for scan in scans):  # they slide further than that flow can recover
        lungs = [blur(s.lungs, _LOCAL_SIGMA) > _LUNG_LEVEL for s in scans]
        inside = _downsample_mask(pair.fixed.downsampled, lungs[0]).array > 0
        residuals = np.maximum(residuals, inside * compute_residuals(_compute_coarse_flow(pair, mapping.after, lungs)))
    weight = 1 if pair.is_monomodal else _MULTIMODAL_RESIDUAL_WEIGHT
    return bound.with_values(bound.array + weight * residuals)
