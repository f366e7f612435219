"""Sliding at the pleura: where the flows of the chest cavity and of the wall disagree, and how they are joined."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy import ndimage

from lungreg.core.grid import Array, Grid
from lungreg.core.structures.structure import resample_mask
from lungreg.core.volume import Volume, compute_bounding_box
from lungreg.numerics.filters import NormalizedConvolution, blur, resample_separable
from lungreg.numerics.interpolation import sample, warp
from lungreg.numerics.mapping import Mapping
from lungreg.numerics.masks.distance_map import compute_squared_distances
from lungreg.numerics.thread_pool import run_both, run_on_slabs
from lungreg.registration.flow.non_corresponding import CHANGED_HU, find_thick_regions, is_large_change
from lungreg.segmentation.masks import SOLID_HU
from lungreg.segmentation.scan import ONE_SIGMA_LEVEL, TISSUE_HU, PreparedScan

# Set on real deep breaths, and on simulated effusions and pleural tumours in real CTs and the phantom.
_SHEAR_SIGMA_VOXELS = 0.6  # of the thinnest transition, in the downsampled scan
_THICKNESS_FACTOR = 1.2  # a transition that is this much thicker than its compression does not fold
_MAX_THIN_SLIP_MM = 55.0  # a longer slip along a curved wall folds the thinnest transition
_MAX_LAYER_MM = 36.0  # for an effusion of 30 mm
_PROTRUSION_SIGMA_MM, _PROTRUSION_LUNG_FRACTION = 7.5, 0.43  # around solid tissue; in a flat wall it is below 0.4
_MASS_DEPTH_MM = 22.0  # behind the tip that protrudes
_MIN_OUTLINE_GAIN = 0.3  # of a tip's outline: the fraction by which the wall's flow must match it better


def find_pleural_fluid(fixed: PreparedScan, moving: PreparedScan, wall: Mapping) -> Volume | None:
    """Return a thick layer beside one scan's lung that the mapping of the chest `wall` takes into the other's lung.

    It is -1 where the fluid is in `fixed` and 1 where it is in `moving`; None if there is no such layer.
    """
    fixed_sides, moving_sides = (  # 1 in the lungs, and -1 in the wall
        scan.downsampled.with_values(scan.lungs.view(np.int8) - scan.dependent_tissue) for scan in (fixed, moving)
    )
    fixed_sides = fixed_sides.crop(compute_bounding_box(fixed_sides.array != 0))
    is_opposite = fixed_sides.array * wall.resample(moving_sides, fixed_sides.grid).array < -0.5
    fluid = fixed_sides.with_values(find_thick_regions(fixed_sides.with_values(is_opposite)))
    return fluid.with_values(fluid.array * fixed_sides.array) if is_large_change(fluid) else None


def exclude_lung_surface(scan: PreparedScan, level: Volume) -> Volume:
    """Return a pyramid `level` of `scan` with NaN for the solid tissue around its lungs, and for that tissue's edge.

    An effusion pushes the lung past its neighbours, so that only the vessels correspond.
    """
    is_near = scan.downsampled.with_values(scan.dilate_by_distance(scan.lungs, _MASS_DEPTH_MM))
    is_solid = blur(~(level.array < TISSUE_HU), 1.0) > ONE_SIGMA_LEVEL
    is_excluded = is_solid & (resample_separable(is_near, level.grid).array > 0.5)
    return level.with_values(np.where(is_excluded, np.float32(np.nan), level.array))


def _find_wall_masses(
    fixed: PreparedScan, moving: PreparedScan, flows: Sequence[Volume]
) -> Iterator[tuple[Array, float]]:
    """Yield each mass that protrudes into the lung but moves with the wall, and the lung's slip past it in mm."""
    if not fixed.lungs.any():
        return
    box = compute_bounding_box(fixed.lungs)
    lungs = fixed.downsampled.with_values(fixed.lungs).crop(box)
    lung_fraction = blur(fixed.lungs, _PROTRUSION_SIGMA_MM / lungs.grid.spacing)[box]
    components, _ = ndimage.label(fixed.tissue[box] & (lung_fraction > _PROTRUSION_LUNG_FRACTION))
    for label, tip_box in enumerate(ndimage.find_objects(components), 1):
        tip = Volume(components[tip_box] == label, lungs.grid.crop(tip_box))
        if min(tip.grid.size) <= 2:  # a vessel, or the partial volume of a flat wall
            continue
        padded = tip.pad(2)
        points = padded.grid.get_points(ndimage.binary_dilation(padded.array, iterations=2))
        values, mapped = sample(fixed.downsampled, points), [points + sample(flow, points) for flow in flows]
        cavity_error, wall_error = (
            np.mean(np.abs(sample(moving.downsampled, p) - values) > CHANGED_HU) for p in mapped
        )
        if cavity_error - 2 * wall_error > _MIN_OUTLINE_GAIN:
            mass = fixed.tissue & fixed.dilate_by_distance(resample_mask(tip, fixed.downsampled.grid), _MASS_DEPTH_MM)
            # A mass that is all inside the cavity does not touch the wall; one inside an input mask slides.
            if (mass & ~fixed.sliding_region).any() and not (mass & fixed.mask & ~fixed.lungs).any():
                yield mass, float(np.linalg.norm(np.subtract(*mapped), axis=1).mean())


def _extend_cavity(fixed: PreparedScan, moving: PreparedScan, cavity_flow: Volume) -> Volume:
    """Return the sliding region in a box around it, with what its segmentation cannot show.

    That is lung which is solid in `fixed` but aerated in `moving`, and the cavity beyond the field of view.
    """
    voxel_mm = float(fixed.downsampled.grid.spacing[0])
    box = compute_bounding_box(fixed.sliding_region, margin=round(_MAX_LAYER_MM / voxel_mm))
    image, region = fixed.downsampled.crop(box), fixed.sliding_region[box]
    is_lung = warp(moving.downsampled.with_values(moving.lungs), image.grid, cavity_flow).array > 0.5
    region = region | find_thick_regions(image.with_values(is_lung & (image.array > SOLID_HU)))
    if (missing := np.isnan(image.array)).any():
        known = NormalizedConvolution(~missing, _PROTRUSION_SIGMA_MM / voxel_mm, 1e-9)
        region |= missing & (known.compute_mean(region) > 0.5)
    return image.with_values(region)


def _compute_layer_weight(fixed: PreparedScan, moving: PreparedScan, cavity_flow: Volume, wall_flow: Volume) -> Volume:
    """Return the weight of `cavity_flow` around the sliding region; above 1 counts as 1."""
    region, voxel_mm = _extend_cavity(fixed, moving, cavity_flow), float(fixed.downsampled.grid.spacing[0])
    distances = region.with_values(np.sqrt(compute_squared_distances(region)) - np.float32(voxel_mm / 2))
    # The transition's thickness is smooth, so it is computed on a coarse grid.
    coarse = resample_separable(distances, region.grid.downsample(2))
    slip = resample_separable(cavity_flow, coarse.grid).array - resample_separable(wall_flow, coarse.grid).array
    normals = (
        np.stack([*np.gradient(coarse.array, *coarse.grid.spacing[::-1])][::-1], axis=-1) @ coarse.grid.direction.T
    )
    compression = (slip * normals).sum(axis=-1).clip(0)
    compression += (np.linalg.norm(slip, axis=-1) - _MAX_THIN_SLIP_MM).clip(0) / 2
    thickness = resample_separable(coarse.with_values(_THICKNESS_FACTOR * blur(compression, 1.0)), region.grid).array
    weight = (1 - blur(distances.array, 1.0) / thickness.clip(1, _MAX_LAYER_MM)).clip(0, 1)
    # This is above 1 at the pleura, so that all the shear is in the wall.
    weight = np.maximum(weight, 2 * _THICKNESS_FACTOR * blur(region.array, _SHEAR_SIGMA_VOXELS))
    return region.with_values(weight)


def _compute_cavity_weight(fixed: PreparedScan, moving: PreparedScan, flows: Sequence[Volume]) -> Volume:
    """Return the weight of the cavity's flow, which is 0 in masses that move with the wall."""
    weight, masses = run_both(
        lambda: _compute_layer_weight(fixed, moving, *flows), lambda: list(_find_wall_masses(fixed, moving, flows))
    )
    voxel_mm = float(weight.grid.spacing[0])
    for mass, slip_mm in masses:
        # The shear is put into the lung, over a distance greater than the slip.
        cropped = fixed.downsampled.with_values(mass).crop_to_points(weight.grid.corners)
        distances = (np.sqrt(compute_squared_distances(cropped)) - voxel_mm / 2).clip(0)
        np.minimum(weight.array, distances / (_THICKNESS_FACTOR * slip_mm + voxel_mm), out=weight.array)
    return weight


def join_flows(fixed: PreparedScan, moving: PreparedScan, flows: Sequence[Volume], grid: Grid) -> Volume:
    """Return, on `grid`, the flow that is the cavity's in the sliding region of `fixed` and the wall's around it.

    The transition lies in the wall. It is thicker than the distance by which the cavity moves into the wall, as where
    a lung fills the space of an effusion, so that it does not fold.

    Parameters
    ----------
    moving
        The moving scan, in the space that both flows lead to.
    flows
        Of the cavity and of the wall, in mm.
    """
    weight, joined = _compute_cavity_weight(fixed, moving, flows), np.empty((*grid.shape, 3), np.float32)

    def blend_flows(layers: slice) -> None:
        part = grid.crop((layers, slice(None), slice(None)))
        slip, wall = (resample_separable(flow, part).array for flow in flows)
        slip -= wall
        slip *= np.repeat(np.minimum(resample_separable(weight, part).array, 1), 3).reshape(slip.shape)
        np.add(wall, slip, out=joined[layers])

    run_on_slabs(blend_flows, len(joined), 2 * joined.size)
    return Volume(joined, grid)
