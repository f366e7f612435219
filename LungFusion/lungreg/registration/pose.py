"""The pose of the moving scan: initial guesses, and the one search that every method shares."""

from collections.abc import Sequence

import numpy as np

from lungreg.core.grid import Array, build_affine
from lungreg.core.progress import Progress
from lungreg.core.volume import Volume, compute_bounding_box
from lungreg.segmentation.scan import PreparedScan

from .multimodal import is_planar_scan
from .particle_filter import (
    COARSE_TOLERANCE_VOXELS,
    FINE_TOLERANCE_VOXELS,
    PARAMETER_NAMES,
    PARTICLE_COUNT,
    compute_intensity_centroid,
    find_affine,
)

# Standard deviations of a part's pose from the pair's: mm, log scales and radians. A wider z scale mismatches ribs.
BREATH_SPREAD = np.array([6.0, 6.0, 15.0, 0.05, 0.05, 0.08, 0.04, 0.04, 0.04])


def select_free_parameters(scan: PreparedScan, *, is_rigid: bool) -> Array:
    """Return which parameters (9,) of a particle vary: no scales if `is_rigid`, and none that leave a slice's plane."""
    constant_names = ["scale_x", "scale_y", "scale_z"] if is_rigid else []
    if is_planar_scan(scan):
        constant_names += ["shift_z", "scale_z", "angle_x", "angle_y"]
    return np.isin(PARAMETER_NAMES, constant_names, invert=True)


def list_initial_poses(fixed: PreparedScan, moving: PreparedScan) -> list[Array]:
    """Return 4 x 4 translations from fixed to moving points: between the centres of the anatomy, and the identity."""
    if fixed.lungs.any() and moving.lungs.any():
        centres = [scan.downsampled.grid.crop(compute_bounding_box(scan.lungs)).centre for scan in (fixed, moving)]
    else:
        centres = [compute_intensity_centroid(scan.coarse_levels[-1]) for scan in (fixed, moving)]
    shift = (centres[1] - centres[0]) * select_free_parameters(fixed, is_rigid=True)[:3]
    return [build_affine(np.eye(3), shift), np.eye(4)]


def _is_larger(first: PreparedScan, second: PreparedScan) -> bool:
    first_mm3, second_mm3 = (np.count_nonzero(s.foreground) * s.downsampled.grid.voxel_mm3 for s in (first, second))
    return bool(first_mm3 > second_mm3)


def find_pose(
    fixed: PreparedScan, moving: PreparedScan, *, exact: bool, seed: int, progress: Progress, is_rigid: bool = False
) -> Array:
    """Return the affine 4 x 4 matrix from fixed to moving points, in LPS mm. That of two slices stays in their plane.

    Parameters
    ----------
    exact
        Whether the pose is the result. Otherwise it initialises a later stage, and the search ends on a coarser level.
    is_rigid
        Whether the scales stay 1.
    """
    # The smaller scan is located in the larger. In the other direction a pose would gain overlap by shrinking.
    is_reversed = _is_larger(fixed, moving)
    scans = (moving, fixed) if is_reversed else (fixed, moving)
    starts = [np.linalg.inv(pose) if is_reversed else pose for pose in list_initial_poses(fixed, moving)]
    levels = [[scan.downsampled, *scan.coarse_levels] if exact else scan.coarse_levels for scan in scans]
    region, search_region = (scan.downsampled.with_values(scan.foreground) for scan in scans)
    pose = find_affine(
        levels[0],
        levels[1],
        region,
        starts,
        FINE_TOLERANCE_VOXELS if exact else COARSE_TOLERANCE_VOXELS,
        seed,
        free=select_free_parameters(fixed, is_rigid=is_rigid),
        search_region=search_region,
        is_scaled_first=is_reversed,
        progress=progress,
    )
    return np.linalg.inv(pose) if is_reversed else pose


def find_wall_pose(
    fixed: PreparedScan, moving: PreparedScan, pyramids: Sequence[Sequence[Volume]], pose: Array, seed: int
) -> Array:
    """Return the 4 x 4 pose of the chest wall, near the pair's `pose`, from the fixed and moving `pyramids` of it."""
    if any(np.isnan(levels[-1].array).all() for levels in pyramids):
        return pose
    is_reversed = _is_larger(fixed, moving)
    smaller, larger = pyramids[::-1] if is_reversed else pyramids
    wall_pose = find_affine(
        smaller,
        larger,
        smaller[0].with_values(~np.isnan(smaller[0].array)),
        [np.linalg.inv(pose) if is_reversed else pose],
        COARSE_TOLERANCE_VOXELS,
        seed,
        spread=BREATH_SPREAD,
        free=select_free_parameters(fixed, is_rigid=False),
        particle_count=PARTICLE_COUNT // 2,
        is_scaled_first=is_reversed,
    )
    return np.linalg.inv(wall_pose) if is_reversed else wall_pose
