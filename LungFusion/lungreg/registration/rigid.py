"""Rigid registration: the particle filter finds the pose, and Gauss-Newton iterations refine it."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial.transform import Rotation

from lungreg.core.grid import Array, apply_matrix, build_affine
from lungreg.core.progress import Progress
from lungreg.core.quality import Quality, create_failure, create_warning
from lungreg.core.volume import Volume
from lungreg.numerics.intensities import sample_finite_values
from lungreg.numerics.interpolation import as_float32, sample, warp
from lungreg.numerics.mapping import Mapping
from lungreg.numerics.thread_pool import run_parallel
from lungreg.registration.flow.kernels import sum_normal_equations
from lungreg.registration.flow.optical_flow import LocalStatistics, NoiseLevels, compute_optical_flow
from lungreg.registration.flow.settings import FlowSettings
from lungreg.registration.uncertainty.similarity import SimilarityMetric
from lungreg.segmentation.scan import MAX_WORKING_VOXELS, PreparedScan

from .multimodal import adjust_flow_settings
from .particle_filter import COARSE_TOLERANCE_VOXELS, FINE_TOLERANCE_VOXELS, find_affine
from .pose import BREATH_SPREAD, find_pose, select_free_parameters
from .quality import MIN_TOLERANCE_MM, build_quality, get_min_region_ncc

# Tuned on simulated set-up errors of real CTs.
_MARGIN_MM, _MIN_RADIUS_MM = 5.0, 13.0  # a region is dilated to include its edge, a small one to that radius
_CELL_VOXELS = 4
_MAX_ITERATIONS = 30
# A spherical tumour does not determine the angles, so a rotation is penalised like the shift at this radius.
_ROTATION_RADIUS_MM = 2.0
_MIN_VISIBLE_FRACTION, _SUFFICIENT_VISIBLE_ML = 0.5, 100.0
_REGION_OUTSIDE = Quality.from_findings(
    [create_failure("rigid_region_outside", "The region lies outside one of the images; mark one that both show.")]
)


def _build_normal_equations(fixed: Volume, warped: Array, noise: NoiseLevels, centre: Array) -> Array:
    """Return the flow's equations (6, 7), summed for a shift in mm and a rotation vector about `centre`."""
    grid, values = fixed.grid.downsample(_CELL_VOXELS), as_float32(fixed.array)
    local, sums = LocalStatistics.from_arrays(values, warped, _CELL_VOXELS), np.empty((*grid.shape, 9), np.float32)
    arguments = values, warped, _CELL_VOXELS, local.compute_gains(noise, _CELL_VOXELS), np.float32(0.5), sums
    run_parallel(sum_normal_equations, len(sums), values.size, *arguments)
    is_valid = local.voxel_count > 0
    rotational = np.cross(np.eye(3), (grid.get_points(is_valid) - centre)[:, None]).transpose(0, 2, 1)
    jacobian = fixed.grid.to_index[:3, :3] @ np.dstack([np.broadcast_to(np.eye(3), rotational.shape), rotational])
    cells = sums[is_valid]
    augmented = np.dstack([cells[:, [[0, 1, 2], [1, 3, 4], [2, 4, 5]]] @ jacobian, cells[:, 6:]])
    return np.asarray(jacobian.reshape(-1, 6).T @ augmented.reshape(-1, 7))


def _refine_pose(
    pyramids: Sequence[Sequence[Volume]], pose: Array, prior_pose: Array, noise: NoiseLevels, free: Array
) -> Array:
    """Refine `pose` by Gauss-Newton on local contrast, with its rotation regularised towards `prior_pose`."""
    free = np.r_[free[:3], free[6:]]  # the shifts and the angles
    for fixed, moving in zip(pyramids[0][::-1], pyramids[1][::-1], strict=True):
        centre, valid_mask = fixed.grid.centre, ~np.isnan(fixed.array)
        radius_mm = float(np.linalg.norm(fixed.grid.extent_mm)) / 2
        for _ in range(_MAX_ITERATIONS):
            warped = warp(moving.transform(np.linalg.inv(pose)), fixed.grid, None, valid_mask).array
            equations = _build_normal_equations(fixed, warped, noise, centre)
            curvature = np.trace(equations[:3, :3]) / 3
            if not curvature > 0:  # the images do not overlap
                break
            penalty = curvature * np.repeat([1e-4, _ROTATION_RADIUS_MM**2], 3)
            deviation = Rotation.from_matrix(prior_pose[:3, :3].T @ pose[:3, :3]).as_rotvec()
            right_side = equations[:, 6] - penalty * np.r_[0, 0, 0, deviation]
            step = np.zeros(6)
            step[free] = np.linalg.solve((equations[:, :6] + np.diag(penalty))[np.ix_(free, free)], right_side[free])
            rotation = Rotation.from_rotvec(step[3:]).as_matrix()
            pose = pose @ build_affine(rotation, centre + step[:3] - rotation @ centre)
            step_mm = np.linalg.norm(step[:3]) + radius_mm * np.linalg.norm(step[3:])
            if step_mm < FINE_TOLERANCE_VOXELS * fixed.grid.spacing.min():
                break
    return pose


def find_global_pose(fixed: PreparedScan, moving: PreparedScan, seed: int, progress: Progress) -> Array:
    """Return the rigid 4 x 4 matrix from fixed to moving points that best matches the whole scans."""
    pose = find_pose(fixed, moving, exact=False, seed=seed, progress=progress, is_rigid=True)
    spacing = max(scan.select_spacing(scan.foreground, MAX_WORKING_VOXELS / 4) for scan in (fixed, moving))
    pyramids = [scan.build_pyramid(scan.foreground, spacing, 2) for scan in (fixed, moving)]
    return _refine_pose(pyramids, pose, pose, (fixed.noise, moving.noise), select_free_parameters(fixed, is_rigid=True))


def find_region_pose(
    fixed: PreparedScan, moving: PreparedScan, global_pose: Array, mapping: Mapping, seed: int
) -> tuple[Array, Quality]:
    """Match the region that the mask of one scan, or of both, marks.

    Parameters
    ----------
    global_pose, mapping
        The rigid 4 x 4 matrix of the whole scans and a possibly deformable mapping, both from
        fixed to moving points. The search starts from each.

    Returns
    -------
    pose, quality
        The region's matrix from fixed to moving points; its similarity and residual deformation.
    """
    points = fixed.downsampled.grid.crop((slice(None, None, 2),) * 3).get_points().reshape(-1, 3)
    point_pairs = points, mapping.move(points)
    if fixed.input_mask is not None:
        return _match_fixed_region(fixed, moving, global_pose, point_pairs, seed)
    pose, quality = _match_fixed_region(moving, fixed, np.linalg.inv(global_pose), point_pairs[::-1], seed)
    return np.linalg.inv(pose), quality


def _match_fixed_region(
    fixed: PreparedScan, moving: PreparedScan, global_pose: Array, point_pairs: tuple[Array, Array], seed: int
) -> tuple[Array, Quality]:
    grid, moving_grid = fixed.downsampled.grid, moving.downsampled.grid
    points, noise = grid.get_points(fixed.mask), (fixed.noise, moving.noise)
    free = select_free_parameters(fixed, is_rigid=True)
    margin_mm = max(_MARGIN_MM, _MIN_RADIUS_MM - np.cbrt(len(points) * grid.voxel_mm3 * 3 / 4 / np.pi))
    fixed_region, centre = fixed.dilate_by_distance(fixed.mask, margin_mm), points.mean(axis=0)
    nearest = np.linalg.norm(point_pairs[0] - centre, axis=1).argmin()
    shifts = [np.zeros(3), point_pairs[1][nearest] - apply_matrix(global_pose, point_pairs[0][nearest])]
    if moving.input_mask is None:
        moving_region = np.zeros_like(moving.foreground)
        corners = apply_matrix(global_pose, grid.crop_to_points(points).corners)
        margins = [shift + sign * 3 * BREATH_SPREAD[:3] for shift in shifts for sign in (-1, 1)]
        moving_region[moving_grid.get_bounding_box((corners[:, None] + margins).reshape(-1, 3))] = True
    else:
        moving_region = moving.dilate_by_distance(moving.mask, margin_mm + _MARGIN_MM)
        shifts.append(moving_grid.get_points(moving.mask).mean(axis=0) - apply_matrix(global_pose, centre))
    if not moving_region.any():
        return global_pose, _REGION_OUTSIDE
    regions = (fixed, fixed_region), (moving, moving_region)
    spacing = max(scan.select_spacing(region, MAX_WORKING_VOXELS / 4) for scan, region in regions)
    targets, sources = fixed.build_pyramid(fixed_region, spacing, 3), moving.build_pyramid(moving_region, spacing, 3)
    if not all(sample_finite_values(levels[1].array, 30_000).size for levels in (targets, sources)):
        return global_pose, _REGION_OUTSIDE

    starts = [build_affine(np.eye(3), shift * free[:3]) @ global_pose for shift in shifts]
    images = targets[1:2], sources[1:2], fixed.downsampled.with_values(fixed_region)
    starts.insert(0, find_affine(*images, starts, COARSE_TOLERANCE_VOXELS, seed, spread=BREATH_SPREAD, free=free))
    metric, samples = SimilarityMetric.from_volumes(targets[1], sources[1], noise), grid.get_points(fixed_region)
    pose = max(
        (_refine_pose([targets[:2], sources[:2]], start, global_pose, noise, free) for start in starts),
        key=lambda pose: np.nan_to_num(metric.compute_ncc(samples, apply_matrix(pose, samples)), nan=-1),
    )

    # A coarse flow can diverge in a small region, so the mapping with the highest NCC gives the residual.
    posed = [level.transform(np.linalg.inv(pose)) for level in sources]
    settings = adjust_flow_settings(fixed, FlowSettings())
    flows = [compute_optical_flow(targets[:n], posed[:n], settings, noise=noise, finest=1) for n in (2, 3)]
    mappings = [Mapping(flow, pose) for flow in (None, *flows)]
    scores = np.nan_to_num([metric.compute_ncc(samples, mapping.move(samples)) for mapping in mappings])
    mapped = apply_matrix(pose, points)
    is_visible = ~np.isnan(sample(moving.downsampled, mapped)) & moving_grid.contains(mapped)
    is_visible &= ~np.isnan(sample(fixed.downsampled, points))
    if not is_visible.any():
        return global_pose, _REGION_OUTSIDE
    residual_mm = np.linalg.norm(mappings[scores.argmax()].move(points) - mapped, axis=1)[is_visible].mean()
    return pose, _assess_region(fixed, is_visible, scores.max(), residual_mm)


def _assess_region(fixed: PreparedScan, is_visible: Array, ncc: float, residual_mm: float) -> Quality:
    """`is_visible` tells for each voxel of `fixed.mask` whether both scans have data there."""
    findings, visible_mm3 = [], is_visible.sum() * fixed.downsampled.grid.voxel_mm3
    if is_visible.mean() < _MIN_VISIBLE_FRACTION and visible_mm3 < 1000 * _SUFFICIENT_VISIBLE_ML:
        template = "Only {visible_fraction:.0%} of the region is seen in both images."
        findings.append(create_warning("rigid_region_truncated", template, visible_fraction=is_visible.mean()))
    if ncc < (min_ncc := get_min_region_ncc(fixed)):
        create = create_failure if ncc < min_ncc / 2 else create_warning
        template = (
            "Detail in the region does not line up (match {ncc:.2f}); "
            "mark a larger region, or one that has not changed."
        )
        findings.append(create("low_region_similarity", template, ncc=ncc))
    if residual_mm > MIN_TOLERANCE_MM:
        template = (
            "A rigid map leaves {residual_mm:.1f} mm of deformation in the region on average; "
            "mark a smaller region, or use pfof to recover it."
        )
        findings.append(create_warning("residual_region_deformation", template, residual_mm=residual_mm))
    return build_quality(findings, {"region_match": ncc, "deformation_left_mm": residual_mm})
