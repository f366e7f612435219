"""Registers two prepared scans by the requested method. Other subjects enter here, below the task's pipeline."""

from dataclasses import replace

import numpy as np
import SimpleITK as sitk

from lungreg.core.errors import InputError
from lungreg.core.grid import Array
from lungreg.core.progress import Progress
from lungreg.core.quality import Quality, create_warning
from lungreg.core.volume import Volume
from lungreg.numerics.filters import resample_separable
from lungreg.numerics.intensities import AIR_HU, build_working_volume
from lungreg.numerics.interpolation import warp
from lungreg.numerics.mapping import Mapping
from lungreg.registration.flow.settings import FlowSettings
from lungreg.segmentation.scan import PreparedScan

from . import multimodal, pfof, planar, rigid
from .multimodal import GenericScan, is_planar_scan
from .pose import find_pose, list_initial_poses
from .quality import MIN_TOLERANCE_MM, assess_registration, has_different_contrast
from .settings import RegistrationRequest

_MIN_UNDEFORMED_LNCC = 0.7  # set-up errors alone give 0.76; a breath of 2 mm gives 0.5
_NEGLIGIBLE_DEFORMATION_MM = 0.7  # the flow finds up to half of this in a set-up error alone
# The settings of the benchmark's Demons.
_DEMONS_LEVELS, _DEMONS_ITERATIONS, _DEMONS_SIGMA_VOXELS = 6, 20, 2.0


def prepare_scan(volume: Volume, role: str) -> PreparedScan:
    """Prepare and validate an image without a mask. `role` names it in an `InputError`."""
    return validate_scan(PreparedScan.from_volume(volume), role)


def validate_scan(scan: PreparedScan, role: str) -> PreparedScan:
    """Return `scan`, or raise an `InputError` that names its `role` if its mask or foreground is empty."""
    if scan.input_mask is not None and not (scan.input_mask.array.any() and scan.mask.any()):
        raise InputError(f"The {role} mask lies outside the {role} image; give that image's own mask.")
    if not scan.foreground.any():
        raise InputError(f"The {role} image is nearly all padding or NaN; check how it was exported.")
    return scan


def register_by_modality(
    fixed: PreparedScan, moving: PreparedScan, request: RegistrationRequest, progress: Progress
) -> tuple[Mapping, Quality, bool]:
    """Return the mapping, its quality, and whether the scans were registered as one modality."""
    options, is_auto = (request.method, request.flow, request.seed), request.modality == "auto"

    def register_multimodal(stage: Progress) -> tuple[Mapping, Quality, bool]:
        target, source = multimodal.to_multimodal_scans(fixed, moving, request.variability)
        return *register_scans(target, source, *options, stage), False

    if request.modality == "different" or (is_auto and multimodal.is_ct_with_non_ct(fixed, moving)):
        return register_multimodal(progress)
    # For other images, a difference in contrast can be detected only after registration.
    may_differ = is_auto and not multimodal.is_known_monomodal(fixed, moving)
    mapping, quality = register_scans(fixed, moving, *options, progress.start_stage(0, 0.5 if may_differ else 1))
    if may_differ and (quality.failed or has_different_contrast(quality)):
        retry = register_multimodal(progress.start_stage(0.5, 1, "Trying as different modalities"))
        if has_different_contrast(quality) or not retry[1].failed:
            return retry
    return mapping, quality, True


def register_scans(
    fixed: PreparedScan, moving: PreparedScan, method: str, flow: FlowSettings, seed: int, progress: Progress
) -> tuple[Mapping, Quality]:
    """Register two scans whose intensities are comparable.

    Parameters
    ----------
    method
        One of `settings.METHODS`.
    flow, seed
        Of the optical flow and of the particle filter, for the methods that use them.

    Returns
    -------
    mapping, quality
        The mapping takes a point of `fixed` to `moving`, in LPS mm.
    """
    if method == "rigid":
        return _register_rigid(fixed, moving, seed, progress)
    if method in ("pf", "pfof"):
        stage = progress.start_stage(0, 0.6 if method == "pf" else 0.1, "Searching for the pose")
        pose = find_pose(fixed, moving, exact=method == "pf", seed=seed, progress=stage)
    elif fixed.source.grid.matches(moving.source.grid):  # phases of one acquisition are aligned already
        pose = np.eye(4)
    else:
        pose = list_initial_poses(fixed, moving)[0]
    if method == "pf":
        return Mapping(after=pose), _assess_linear_pose(fixed, moving, pose, "An affine", seed, progress)[0]
    stage = progress.start_stage(0.1, 0.95, "Following the motion")
    mapping = _compute_deformation(fixed, moving, pose, method, flow, seed, stage)
    progress(0.95, "Checking the result")
    return mapping, assess_registration(fixed, moving, mapping)


def _compute_deformation(
    fixed: PreparedScan,
    moving: PreparedScan,
    pose: Array,
    method: str,
    flow: FlowSettings,
    seed: int,
    progress: Progress,
) -> Mapping:
    is_demons, flow = method.endswith("demons"), multimodal.adjust_flow_settings(fixed, flow)
    if (is_demons or not flow.coarse_to_fine) and isinstance(fixed, GenericScan) and isinstance(moving, GenericScan):
        fixed, moving = fixed.to_feature_scan(), moving.to_feature_scan()
    if is_demons:
        field = _run_demons(fixed, moving, pose, diffeomorphic=method != "demons", progress=progress)
        mapping = pfof.build_mapping(fixed, moving, pose, [field])
    else:
        wall_seed = seed if method == "pfof" else None
        mapping = pfof.register_deformable(fixed, moving, pose, flow, seed=wall_seed, progress=progress)
    return planar.project_mapping_to_plane(mapping) if is_planar_scan(fixed) else mapping


def _run_demons(
    fixed: PreparedScan, moving: PreparedScan, pose: Array, *, diffeomorphic: bool, progress: Progress
) -> Volume:
    """Return the field u, in mm, for which moving(pose(x + u(x))) matches fixed(x), by SimpleITK's Demons."""
    spacing = fixed.max_resolution_mm
    target, source = (build_working_volume(scan.source, spacing, scan.hu_offset) for scan in (fixed, moving))
    source = warp(source.transform(np.linalg.inv(pose)), target.grid)
    # Where only one scan has data, both get the same values, which exert no force.
    filled = np.nan_to_num(target.array, nan=AIR_HU if fixed.is_ct else 0.0)
    pair = filled, np.where(np.isnan(source.array + target.array), filled, source.array)

    field = None
    for level in reversed(range(_DEMONS_LEVELS)):
        grid = target.grid.with_spacing(np.minimum(spacing * 2**level, target.grid.extent_mm / 4))
        solver = sitk.DiffeomorphicDemonsRegistrationFilter() if diffeomorphic else sitk.DemonsRegistrationFilter()
        solver.SetNumberOfIterations(_DEMONS_ITERATIONS)
        solver.SetStandardDeviations(_DEMONS_SIGMA_VOXELS)
        initial = np.zeros((*grid.shape, 3)) if field is None else resample_separable(field, grid).array
        images = [resample_separable(target.with_values(values), grid).to_image() for values in pair]
        field = Volume.from_image(solver.Execute(*images, Volume(initial.astype(float), grid).to_image()))
        progress(4.0**-level)
    assert field is not None
    return field


def _register_rigid(
    fixed: PreparedScan, moving: PreparedScan, seed: int, progress: Progress
) -> tuple[Mapping, Quality]:
    """Match the whole scans, and then the region that a mask of either scan marks."""
    target, source = (scan if scan.input_mask is None else replace(scan, input_mask=None) for scan in (fixed, moving))
    pose = rigid.find_global_pose(target, source, seed, progress.start_stage(0, 0.6, "Searching for the pose"))
    quality, best_mapping = _assess_linear_pose(target, source, pose, "A rigid", seed, progress)
    if not quality.failed and (fixed.input_mask is not None or moving.input_mask is not None):
        pose, quality = rigid.find_region_pose(fixed, moving, pose, best_mapping, seed)
    return Mapping(after=pose), quality


def _assess_linear_pose(
    fixed: PreparedScan, moving: PreparedScan, pose: Array, kind: str, seed: int, progress: Progress
) -> tuple[Quality, Mapping]:
    """Return the quality of `pose`, and the most accurate mapping that was computed to assess it."""
    linear = Mapping(after=pose)
    quality = assess_registration(fixed, moving, linear)
    if quality.ok and quality.figures.get("match", 1) > _MIN_UNDEFORMED_LNCC:
        return quality, linear
    # Both a breath and two different patients give a low LNCC. Only after a breath does the flow raise it.
    stage = progress.start_stage(0.6, 1, "Checking the result")
    deformable = _compute_deformation(fixed, moving, pose, "pfof", FlowSettings(), seed, stage)
    if (deformable_quality := assess_registration(fixed, moving, deformable)).failed:
        return quality, linear
    points = fixed.sample_points
    residual_mm = np.linalg.norm(deformable.move(points) - linear.move(points), axis=1).mean()
    if quality.ok and residual_mm < MIN_TOLERANCE_MM:
        findings = quality.findings
    elif residual_mm < _NEGLIGIBLE_DEFORMATION_MM:
        findings = deformable_quality.findings
    else:
        template = kind + " map leaves {residual_mm:.1f} mm of deformation on average; use pfof to recover it."
        findings = (create_warning("residual_deformation", template, residual_mm=residual_mm),)
    return Quality.from_findings(findings, quality.figures | {"deformation_left_mm": residual_mm}), deformable
