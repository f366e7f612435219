"""The deformable stage: an optical flow on each side of the pleura, joined into one field without folds."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from lungreg.core.grid import Array, Grid, apply_matrix
from lungreg.core.progress import Progress
from lungreg.core.volume import Volume, compute_bounding_box
from lungreg.numerics.correlation import find_masked_ncc_shift
from lungreg.numerics.fields import compose_affine_with_field, remove_folds
from lungreg.numerics.filters import shrink
from lungreg.numerics.intensities import build_working_volume
from lungreg.numerics.mapping import Mapping, build_field_grid, get_separate_affine
from lungreg.numerics.thread_pool import run_both, run_concurrently
from lungreg.registration.flow.optical_flow import compute_optical_flow
from lungreg.registration.flow.search import search_displacements
from lungreg.registration.flow.settings import FlowSettings
from lungreg.registration.flow.single_scale import compute_single_scale_flow
from lungreg.segmentation.scan import MAX_WORKING_VOXELS, PreparedScan

from .pose import find_wall_pose
from .sliding import exclude_lung_surface, find_pleural_fluid, join_flows

# Set on the benchmark's pairs.
_VESSEL_FRACTION = 0.3  # of a field's spacing: the size of the smallest vessels that the flow can use
_MARGIN_MM = 6.0  # around a mask: the residual of a shift, and the extent of a field beyond the foreground
_MAX_EDGE_MM = 4.0  # a wider margin of the cavity includes ribs, which do not slide
_WALL_PRIOR_WEIGHT = 0.002  # keeps a wall that a tight crop has left thin near its pose
_WARM_START_ITERATIONS = 2  # on POPI and the phantom, more are no better
_WARM_START_SMOOTHNESS = 0.4  # a factor: about the mean stiffness of a breath under the sliding regulariser


@dataclass(eq=False)
class WarmStart:
    """Initial flows, of the cavity and the wall, for registering the adjacent phase."""

    field_grid: Grid  # of every phase's field
    flows: Sequence[Volume] = ()


def with_lung_prior(scan: PreparedScan, other: PreparedScan) -> PreparedScan:
    """Give a CBCT `scan` a prior for its lung segmentation from the diagnostic CT `other`."""
    if not (other.is_sharper_than(scan) and other.lungs.any()):
        return scan
    shift = find_masked_ncc_shift(scan.coarse_levels[-1], other.coarse_levels[-1])
    lungs = other.downsampled.with_values(other.dilate_by_blur(other.lungs, _MARGIN_MM))
    expected = Mapping(after=shift).resample(lungs, scan.downsampled.grid).array
    # Outside the other scan, the prior is uninformative.
    return replace(scan, lung_prior=np.nan_to_num(expected, nan=0.5))


def _select_cavity(scan: PreparedScan) -> Array:
    """Return the sliding region with a margin that contains the lung's edge but no ribs; without one, everything."""
    if not scan.sliding_region.any():
        return scan.foreground
    margin_mm = max(scan.field_spacing_mm, min(scan.source.grid.spacing.max(), _MAX_EDGE_MM))
    return np.asarray(scan.dilate_by_blur(scan.sliding_region, margin_mm) | scan.sliding_region)


def _select_wall(scan: PreparedScan) -> Array:
    wall = scan.foreground & ~scan.sliding_region
    return np.asarray(wall if wall.any() else scan.foreground)


def _select_cavity_spacing(scan: PreparedScan) -> float:
    """Return the geometric mean of the voxel size and the smallest vessels' size, within the voxel budget.

    Voxels finer than the scan's reduce the blur of interpolation, but with diminishing returns.
    """
    region = scan.lungs | scan.mask if scan.sliding_region.any() else scan.foreground
    useful_mm = math.sqrt(_VESSEL_FRACTION * scan.field_spacing_mm * scan.voxel_mm)
    return max(scan.select_spacing(region, MAX_WORKING_VOXELS), useful_mm)


@dataclass(frozen=True, eq=False)
class _ScanPair:
    """Two scans, and the 4 x 4 `pose` from fixed to moving points. Each flow u stands for x -> pose(x + u(x))."""

    fixed: PreparedScan
    moving: PreparedScan
    pose: Array
    settings: FlowSettings
    seed: int | None

    @property
    def noise(self) -> tuple[float, float]:
        return self.fixed.noise, self.moving.noise

    @property
    def has_lungs(self) -> bool:
        return bool(self.fixed.lungs.any() and self.moving.lungs.any())

    def build_pyramids(self, select_region: Callable[[PreparedScan], Array], spacing_mm: float) -> list[list[Volume]]:
        """Return the fixed and the moving pyramid, whose coarsest voxels are at least three field spacings wide."""
        count = max(2, math.ceil(math.log2(3 * self.fixed.field_spacing_mm / spacing_mm)) + 1)

        def build_pyramid(scan: PreparedScan, other: PreparedScan) -> list[Volume]:
            return scan.build_pyramid(select_region(scan), spacing_mm, count, not scan.is_sharper_than(other))

        scans = self.fixed, self.moving
        return run_concurrently([partial(build_pyramid, *scans), partial(build_pyramid, *scans[::-1])])

    def search_flow(self) -> Volume:
        """Search in the aerated lungs alone, since changed tissue has edges that would match the wrong ones."""
        images = []
        for scan in (self.fixed, self.moving):
            region = scan.lungs if self.has_lungs else _select_cavity(scan)
            image = scan.downsampled.with_values(np.where(region, scan.downsampled.array, np.float32(np.nan)))
            image = image.crop(compute_bounding_box(region))
            images.append(shrink(image, image.grid.with_spacing(2 * self.fixed.field_spacing_mm)))
        return search_displacements(images[0], images[1].transform(np.linalg.inv(self.pose)), self.noise)

    def compute_flow(self, pyramids: Sequence[Sequence[Volume]], start: Volume | None, **options: Any) -> Volume:
        posed = [level.transform(np.linalg.inv(self.pose)) for level in pyramids[1]]
        return compute_optical_flow(pyramids[0], posed, self.settings, noise=self.noise, start=start, **options)

    def compute_wall_flow(self, start: Volume | None) -> Volume:
        """The wall gets a pose of its own: the lungs scale the pair's, and from there one rib can match the next."""
        targets, sources = self.build_pyramids(
            _select_wall, self.fixed.select_spacing(self.fixed.foreground, MAX_WORKING_VOXELS / 4)
        )
        if start is not None or self.seed is None:
            return self.compute_flow((targets, sources), start, prior_weight=_WALL_PRIOR_WEIGHT)
        pose = find_wall_pose(self.fixed, self.moving, (targets[-2:], sources[-2:]), self.pose, self.seed)
        flow = replace(self, pose=pose).compute_flow((targets, sources), None, prior_weight=_WALL_PRIOR_WEIGHT)
        return compose_affine_with_field(np.linalg.inv(self.pose) @ pose, flow, flow.grid)

    def compute_region_flows(self, starts: Sequence[Volume], progress: Progress) -> list[Volume]:
        """Return the cavity's flow and, if the fixed scan has a sliding region, the wall's."""
        cavity_start, wall_start = (*starts, None, None)[:2]
        pyramids = self.build_pyramids(_select_cavity, _select_cavity_spacing(self.fixed))

        def compute_coarse_flow() -> Volume:
            start = cavity_start or (None if self.seed is None else self.search_flow())
            return self.compute_flow(pyramids, start, finest=2, exclude_changes=self.has_lungs, progress=progress)

        # The kernels of both are too short to share among threads.
        has_wall = self.fixed.sliding_region.any()
        cavity, wall = run_both(compute_coarse_flow, lambda: [self.compute_wall_flow(wall_start)] if has_wall else [])
        targets, sources = (levels[:2] for levels in pyramids)
        if self.has_lungs and find_pleural_fluid(self.fixed, self.moving, Mapping(wall[0], self.pose)):
            targets = [exclude_lung_surface(self.fixed, level) for level in targets]
        stage = progress.start_stage(0.25, 1)
        return [self.compute_flow((targets, sources), cavity, exclude_changes=self.has_lungs, progress=stage), *wall]

    def compute_single_scale_flow(self, progress: Progress) -> Volume:
        """The thesis set its weights on voxels of 1 to 2 mm, so larger ones are interpolated to a field's spacing."""
        target, source = (
            build_working_volume(s.source, np.minimum(s.source.grid.spacing, s.field_spacing_mm), s.hu_offset)
            for s in (self.fixed, self.moving)
        )
        posed = source.transform(np.linalg.inv(self.pose))
        return compute_single_scale_flow(target, posed, self.settings, self.noise, progress)


def build_patient_grid(fixed: PreparedScan, pose: Array, spacing_mm: float) -> Grid:
    """Return a field's grid that is cropped to the patient, and no finer than `fixed.downsampled`.

    ITK moves no point outside a field. So the grid also covers the patient transformed by the 4 x 4
    `pose`, who would otherwise appear in the air around the fixed one.
    """
    body = fixed.downsampled.grid.crop(compute_bounding_box(fixed.foreground)).corners
    corners = np.concatenate([body, apply_matrix(pose, body)])
    grid = build_field_grid(fixed.source.grid, max(spacing_mm, fixed.downsampled.grid.spacing.min()))
    return grid.crop_to_points(Grid.from_points(corners, grid.axes, _MARGIN_MM).corners)


def build_mapping(
    fixed: PreparedScan, moving: PreparedScan, pose: Array, flows: Sequence[Volume], grid: Grid | None = None
) -> Mapping:
    """Return x -> pose(x + flow(x)) as one field without folds, with `pose` composed in if Slicer can invert that.

    Parameters
    ----------
    flows
        That of the whole scan, or those of the cavity and the wall.
    grid
        Of the field; by default from `build_patient_grid`.
    """
    affine = get_separate_affine(pose)
    composed = pose if affine is None else np.eye(4)
    grid = grid or build_patient_grid(fixed, composed, fixed.field_spacing_mm)
    posed = moving.transform(np.linalg.inv(pose))
    field = compose_affine_with_field(composed, join_flows(fixed, posed, flows, grid) if flows[1:] else flows[0], grid)
    remove_folds(field)
    return Mapping(field, affine)


def register_deformable(
    fixed: PreparedScan,
    moving: PreparedScan,
    pose: Array,
    settings: FlowSettings,
    *,
    seed: int | None,
    progress: Progress,
    warm_start: WarmStart | None = None,
) -> Mapping:
    """Return the deformable mapping from fixed to moving points, with sliding at the pleura.

    Parameters
    ----------
    pose
        The initial 4 x 4 matrix from fixed to moving points.
    seed
        Of the particle filter that finds the chest wall's pose. None skips that filter and the wide search.
    warm_start
        Supplies the initial flows and the field's grid, and receives the new flows.
    """
    starts = warm_start.flows if warm_start else ()
    if starts:  # of a 4D CT, in which the sharp changes of motion are mostly the boundaries of its slabs
        rounds = min(settings.rounds, _WARM_START_ITERATIONS)
        settings = replace(settings.scaled((_WARM_START_SMOOTHNESS,) * 3), rounds=rounds, sliding=False)
    pair, stage = _ScanPair(fixed, moving, pose, settings, seed), progress.start_stage(0, 0.9)
    flows = (
        pair.compute_region_flows(starts, stage) if settings.coarse_to_fine else [pair.compute_single_scale_flow(stage)]
    )
    progress(0.9, "Removing folds")
    if warm_start is not None:
        warm_start.flows = flows
    return build_mapping(fixed, moving, pose, flows, warm_start.field_grid if warm_start else None)
