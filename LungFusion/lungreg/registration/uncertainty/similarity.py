"""The similarity of two registered scans in fine detail, which differs between patients.

For scans other than two CTs, also the sign of their edges, the detail along them, and their shape.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.linalg import orthogonal_procrustes

from lungreg.core.grid import Array, Grid
from lungreg.core.volume import Volume, compute_bounding_box
from lungreg.numerics.correlation import compute_ncc
from lungreg.numerics.filters import NormalizedConvolution, blur, normalize_local_contrast, resample_separable
from lungreg.numerics.interpolation import sample, sample_nearest
from lungreg.numerics.mapping import Mapping
from lungreg.numerics.thread_pool import run_concurrently
from lungreg.registration.flow.optical_flow import LocalStatistics, NoiseLevels
from lungreg.segmentation.scan import PreparedScan

MIN_LNCC = 0.35  # different patients give 0.0 to 0.3; true pairs 0.45 (aliased, 5 mm) to 0.9
# In units of the noise variance: a floor, the variance that gets half weight, and that which counts as texture.
_VARIANCE_FLOOR, HALF_WEIGHT_VARIANCE, _TEXTURE_VARIANCE = 0.04, 0.4, 3
_MIN_TEXTURED_FRACTION = 0.1  # of lungs that show vessels
_INTERIOR_LEVEL = 0.9  # of a blurred mask: 1.3 sigmas inside its edge
_INTERIOR_SIGMA_MM = 4  # excludes the pleura and the skin
_LOW_QUANTILE = 0.05  # about a segment of a lung
_CELL = 2  # voxels along a cell's edge
_MIN_POINT_COUNT = 20  # for a correlation at sample points
# Of the edge and shape measures, tuned on the pairs of docs/other-images.md.
_MIN_PARALLEL_COSINE, _GRADIENT_SIGMA_VOXELS = 0.8, 0.7
_EDGE_CELL, _WINDOW_SIGMA_CELLS = 3, 1.5
_HALF_WEIGHT_ENERGY = 0.4  # the squared gradient along an edge that gets half weight
_MAX_NONRIGID_MM = 7.0  # one study's two tracers differ by up to 6 mm, and two patients by 9 or more
_MIN_INTERIOR_LNCC = 0.3  # separate emission scans give up to 0.15, and noisy MR of one patient 0.45


@dataclass(frozen=True)
class LnccSummary:
    """The local correlation (LNCC) of fine detail over a region, weighted by the detail's variance."""

    mean: float
    low_quantile: float  # the 5th percentile
    textured_fraction: float  # of the region, with contrast well above the noise


@dataclass(frozen=True)
class SimilarityMetrics:
    """The overlap and the LNCC of two registered scans."""

    overlap: float  # the fraction of the smaller anatomy that both scans show
    interior: LnccSummary  # deep in the lungs; without lungs, in the mask or the foreground
    chest_wall: LnccSummary | None = None
    has_textureless_lungs: bool = False  # they show no vessels, so `interior` is of the foreground


@dataclass(frozen=True, eq=False)
class DetailStatistics:
    """Local moments of two images after a high-pass filter, in units of each image's noise.

    All arrays are [z, y, x] on the images' `grid.downsample(2)`, and 0 far from the compared region.
    """

    voxel_count: Array  # of compared voxels in each cell
    fixed_variance: Array
    warped_variance: Array
    covariance: Array

    @classmethod
    def from_arrays(cls, fixed: Array, warped: Array, noise: NoiseLevels, region: Array) -> DetailStatistics:
        """Compare two float32 images, with NaN for missing data, within the mask `region` on the same grid."""
        moments = np.zeros((4, *(-(-length // _CELL) for length in fixed.shape)), np.float32)
        region = region & ~np.isnan(fixed + warped)
        if region.any():
            cells = tuple(slice(s.start // _CELL, -(-s.stop // _CELL)) for s in compute_bounding_box(region))
            box = tuple(slice(s.start * _CELL, s.stop * _CELL) for s in cells)
            window, nan = NormalizedConvolution(region[box], 1.0), np.float32(np.nan)
            first, second = (np.where(region[box], v[box] - window.compute_mean(v[box]), nan) for v in (fixed, warped))
            local = LocalStatistics.from_arrays(first, second, _CELL)
            units = np.array([noise[0] ** 2, noise[1] ** 2, noise[0] * noise[1]], np.float32).reshape(3, 1, 1, 1)
            moments[0][cells], moments[1:, *cells] = local.voxel_count, local.compute_covariances() / units
        return cls(*moments)

    def compute_lncc(self, floor_scale: float = 1.0) -> Array:
        """Return each cell's correlation, which decays to 0 where the variance is below a floor times `floor_scale`."""
        floor = _VARIANCE_FLOOR * floor_scale
        return np.asarray(self.covariance / np.sqrt((self.fixed_variance + floor) * (self.warped_variance + floor)))


def _summarize_lncc(fixed: Array, warped: Array, noise: NoiseLevels, region: Array) -> LnccSummary:
    detail = DetailStatistics.from_arrays(fixed, warped, noise, region)
    is_valid = detail.voxel_count > 0
    if not is_valid.any():
        return LnccSummary(0.0, 0.0, 0.0)
    counts, variance = detail.voxel_count[is_valid], detail.fixed_variance[is_valid]
    scale = min(1.0, float(np.average(variance, weights=counts)) + 1e-9)  # lowers the floor for smooth images
    lncc = detail.compute_lncc(scale)[is_valid]
    weights = counts * variance / (variance + HALF_WEIGHT_VARIANCE * scale) + 1e-9
    order = np.argsort(lncc)
    quantile = lncc[order[np.searchsorted(np.cumsum(weights[order]), _LOW_QUANTILE * weights.sum())]]
    textured_fraction = np.average(variance > _TEXTURE_VARIANCE, weights=counts)
    return LnccSummary(float(np.average(lncc, weights=weights)), float(quantile), float(textured_fraction))


def _find_interior(mask: Array, sigma_mm: float, grid: Grid) -> Array:
    return np.asarray(blur(mask, sigma_mm / grid.spacing) > _INTERIOR_LEVEL)


def measure_similarity(fixed: PreparedScan, moving: PreparedScan, mapping: Mapping) -> SimilarityMetrics:
    """Measure the overlap and the LNCC of the downsampled scans. `mapping` takes fixed points to moving ones."""
    grid, has_lungs = fixed.downsampled.grid, fixed.lungs.any() and moving.lungs.any()
    warped = mapping.resample(moving.downsampled, grid).array
    images = fixed.downsampled.array, warped, (fixed.noise, moving.noise)
    fixed_mask, moving_mask = (scan.lungs if has_lungs else scan.foreground for scan in (fixed, moving))
    min_voxels = min(fixed_mask.sum(), moving_mask.sum() * moving.downsampled.grid.voxel_mm3 / grid.voxel_mm3)
    overlap = min(1.0, float((fixed_mask & ~np.isnan(warped)).sum() / max(min_voxels, 1)))
    if not has_lungs:
        return SimilarityMetrics(overlap, _summarize_lncc(*images, fixed.mask if fixed.mask.any() else fixed_mask))

    def summarize_lungs() -> LnccSummary:
        # Lung that is too dense to be segmented in the fixed scan is the most likely to be misregistered.
        union = fixed_mask | (mapping.resample(moving.downsampled.with_values(moving_mask), grid).array > 0.5)
        return _summarize_lncc(*images, _find_interior(union, _INTERIOR_SIGMA_MM, grid))

    def summarize_wall() -> LnccSummary | None:
        wall = fixed.tissue & ~fixed.sliding_region
        wall &= _find_interior(wall, _INTERIOR_SIGMA_MM, grid)
        return _summarize_lncc(*images, wall) if wall.any() else None

    lungs, chest_wall = run_concurrently([summarize_lungs, summarize_wall])
    if lungs is None or lungs.textured_fraction < _MIN_TEXTURED_FRACTION:
        return SimilarityMetrics(overlap, _summarize_lncc(*images, fixed.foreground), has_textureless_lungs=True)
    return SimilarityMetrics(overlap, lungs, chest_wall)


@dataclass(frozen=True, eq=False)
class SimilarityMetric:
    """The normalised detail of two images, for scoring many candidate mappings at sample points."""

    fixed: Volume
    moving: Volume

    @classmethod
    def from_volumes(cls, fixed: Volume, moving: Volume, noise: NoiseLevels) -> SimilarityMetric:
        """Normalise the local contrast of both images, so that no single edge dominates."""
        images = zip((fixed, moving), noise, strict=True)
        return cls(*(image.with_values(normalize_local_contrast(image.array, level)) for image, level in images))

    def compute_ncc(self, fixed_points: Array, moving_points: Array) -> float:
        """Return the NCC of the detail at pairs of points (n, 3) in LPS mm; NaN if too few have data."""
        inside = self.fixed.grid.contains(fixed_points) & self.moving.grid.contains(moving_points)
        values = sample(self.fixed, fixed_points)[inside], sample(self.moving, moving_points)[inside]
        return compute_ncc(*values, min_count=_MIN_POINT_COUNT, epsilon=1e-6, dtype=np.float32)


def _crop_pair(fixed: PreparedScan, moving: PreparedScan, mapping: Mapping) -> tuple[Volume, Array, Array]:
    """Return the region to assess, and the fixed and warped images in its box, with NaN where either has it."""
    region = fixed.mask if fixed.mask.any() else fixed.foreground
    box = compute_bounding_box(region, margin=3)
    image = fixed.downsampled.crop(box)
    warped = mapping.resample(moving.downsampled, image.grid).array
    gaps = (image.array + warped) * np.float32(0)
    return image.with_values(region[box] & ~np.isnan(gaps)), image.array + gaps, warped + gaps


def _compute_gradients(values: Array) -> Array:
    return np.stack([np.gradient(values, axis=a) if values.shape[a] > 1 else values * 0 for a in range(3)], axis=-1)


def _compute_dot(a: Array, b: Array) -> Array:
    return np.asarray(np.einsum("...i,...i->...", a, b))


def _normalize_gradients(gradients: Array, floor: float) -> Array:
    """Scale those well above `floor` to unit length, so that a few strong edges do not dominate."""
    gradients = np.nan_to_num(gradients)
    return np.asarray(gradients / np.sqrt(_compute_dot(gradients, gradients) + np.float32(floor**2))[..., None])


def compute_reversed_edge_fraction(fixed: PreparedScan, moving: PreparedScan, mapping: Mapping) -> float:
    """Return the fraction of the edges that are parallel in both scans and have opposite signs."""
    region, *images = _crop_pair(fixed, moving, mapping)
    sparse = (slice(None, None, 2),) * 3
    gradients = (_compute_gradients(blur(v, _GRADIENT_SIGMA_VOXELS)[sparse])[region.array[sparse]] for v in images)
    first, second = map(_normalize_gradients, gradients, (fixed.noise, moving.noise))
    products, strengths = _compute_dot(first, second), _compute_dot(first, first) * _compute_dot(second, second)
    parallel = strengths * (products**2 > _MIN_PARALLEL_COSINE**2 * strengths)
    return float(parallel[products < 0].sum() / (parallel.sum() + 1e-9))


def compute_edge_lncc(fixed: PreparedScan, moving: PreparedScan, mapping: Mapping) -> float:
    """Return the mean absolute LNCC of fine detail along the locally dominant edge.

    The direction across that edge is excluded, since a flow can match the outlines of any two patients.
    """
    region, *images = _crop_pair(fixed, moving, mapping)
    details = (gradients - blur(gradients, 1.0) for gradients in map(_compute_gradients, images))
    first, second = map(_normalize_gradients, details, (fixed.noise / 3, moving.noise / 3))
    cells = region.grid.downsample(_EDGE_CELL)
    is_valid = resample_separable(region, cells).array > 0.5

    def compute_structure_tensors(a: Array, b: Array) -> Array:
        rows = [resample_separable(region.with_values(a[..., i, None] * b), cells).array for i in range(3)]
        return np.asarray(blur(np.stack(rows, axis=-2), _WINDOW_SIGMA_CELLS)[is_valid])

    tensors = [compute_structure_tensors(*pair) for pair in ((first, first), (second, second), (first, second))]
    normals = np.linalg.eigh(tensors[0] + tensors[1])[1][..., -1]
    # ff, ww and fw are the products of the fixed and the warped gradients, without their normal components.
    ff, ww, fw = (np.einsum("nii->n", t) - np.einsum("ni,nij,nj->n", normals, t, normals) for t in tensors)
    ff, ww = ff.clip(0), ww.clip(0)
    weights = ff / (ff + _HALF_WEIGHT_ENERGY) * ww / (ww + _HALF_WEIGHT_ENERGY)
    correlations = np.abs(fw) / np.sqrt(ff * ww + 1e-9)
    return float((correlations * weights).sum() / (weights.sum() + 1e-9))


def measure_unconfirmed_deformation_mm(fixed: PreparedScan, moving: PreparedScan, mapping: Mapping) -> float:
    """Return the mean distance of `mapping` from its rigid fit, or 0 if that is small or interior detail confirms it.

    The flow can map any patient's outline onto another's, so matching outlines confirm nothing.
    """
    points = fixed.sample_points[
        sample_nearest(fixed.downsampled.with_values(fixed.bright_region), fixed.sample_points)
    ]
    moved = mapping.move(points)
    points, moved = points - points.mean(axis=0), moved - moved.mean(axis=0)
    nonrigid_mm = float(np.linalg.norm(points @ orthogonal_procrustes(points, moved)[0] - moved, axis=1).mean())
    if nonrigid_mm <= _MAX_NONRIGID_MM:
        return 0.0
    return 0.0 if _compute_interior_lncc(fixed, moving, mapping) >= _MIN_INTERIOR_LNCC else nonrigid_mm


def _compute_interior_lncc(fixed: PreparedScan, moving: PreparedScan, mapping: Mapping) -> float:
    """Return the median LNCC of the finest detail, in the interior of the bright region, or all of a thin one."""
    box = compute_bounding_box(fixed.bright_region, margin=8)
    image, foreground = fixed.downsampled.crop(box), fixed.bright_region[box]
    warped = mapping.resample(moving.downsampled, image.grid).array
    # A second high-pass filter, since one leaves the tail of a blurred outline.
    first, second = (values - blur(values, 1.0) for values in (image.array, warped))
    interior = _find_interior(foreground, 2 * _INTERIOR_SIGMA_MM, image.grid)  # an emission scan is blurred
    region = interior if interior.any() else foreground
    detail = DetailStatistics.from_arrays(first, second, (fixed.noise, moving.noise), region)
    is_valid = detail.voxel_count > 0
    return float(np.median(detail.compute_lncc()[is_valid])) if is_valid.any() else 0.0
