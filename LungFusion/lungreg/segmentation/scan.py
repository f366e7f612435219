"""An image prepared for registration: a downsampled copy, with masks that are computed on first use."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from lungreg.core.grid import Array, Grid
from lungreg.core.volume import Volume, compute_bounding_box
from lungreg.numerics.filters import blur, build_pyramid, shrink
from lungreg.numerics.intensities import (
    build_working_volume,
    compute_intensity_range,
    estimate_hu_offset,
    find_border_value,
    is_label_map,
    sample_finite_values,
    trim_blank_slices,
)
from lungreg.numerics.interpolation import warp
from lungreg.numerics.masks.distance_map import compute_squared_distances

from .cone_beam import correct_scatter_offset, mask_outside_field_of_view
from .masks import (
    segment_aerated_lungs,
    segment_body,
    segment_chest_cavity,
    segment_dependent_tissue,
    segment_lungs_with_prior,
    segment_solid_tissue,
)

DOWNSAMPLED_MM = 3.0  # still separates the lung from the ribs and the trachea
_MIN_VOXEL_COUNT = 48  # along the longest axis of the downsampled image
TISSUE_HU = -300  # between lung and fat
ONE_SIGMA_LEVEL = 0.16  # the value of a blurred edge one sigma outside it
_CT_NOISE_HU = 15.0  # of a diagnostic CT
_TRUNCATED_FRACTION = 0.2  # of the ends of rows; a diagnostic CT truncates at most the arms and shoulders
# Empirical, from the benchmark's pairs.
NOISE_FRACTION, _BRIGHT_FRACTION = 0.05, 0.3  # of the range of an image that is no CT
_MASK_LEVEL = 0.45  # of the highest occupancy
_LUNG_MASK_COVERAGE = 0.6  # of the segmented lungs: more than one lung of two
_MIN_SPACING_RATIO = 0.5  # to the source's spacing
_SAMPLE_COUNT = 5000
MAX_WORKING_VOXELS = 8e6  # the lungs at about 1 mm; a quarter of that resolves the ribs


def compute_downsampled_spacing(grid: Grid) -> float:
    """Return 3 mm; more if the image is coarser, and less if it is as small as a mouse."""
    return float(max(min(DOWNSAMPLED_MM, grid.extent_mm.max() / _MIN_VOXEL_COUNT), grid.spacing.min()))


@dataclass(frozen=True, eq=False)
class PreparedScan:
    """An image with the masks and statistics that registration uses. Every mask is on the grid of `downsampled`.

    Attributes
    ----------
    source
        The axis-aligned image at full resolution, without blank slices.
    downsampled
        Float32 at about 3 mm, in Hounsfield units for a CT, with NaN for padding.
    hu_offset
        Converts `source` to Hounsfield units; None if it is not a CT.
    input_mask
        The user's mask, on any grid.
    lung_prior
        The approximate lung occupancy, 0 to 1, from another scan of the patient.
    """

    source: Volume
    downsampled: Volume
    hu_offset: float | None
    input_mask: Volume | None = None
    lung_prior: Array | None = field(default=None, kw_only=True)

    @classmethod
    def from_volume(cls, volume: Volume, mask: Volume | None = None) -> PreparedScan:
        """Prepare an image on any grid, correcting the scatter and field of view of a cone-beam CT."""
        source = trim_blank_slices(volume).to_axis_aligned()
        offset = estimate_hu_offset(source)
        corrected = correct_scatter_offset(source, offset)
        if corrected:
            scan = cls._from_source(*corrected, mask)
            if scan.is_cone_beam or (find_border_value(source.array) is None and scan.lungs.any()):
                return scan
        return cls._from_source(source, offset, mask)

    @classmethod
    def _from_source(cls, source: Volume, offset: float | None, mask: Volume | None) -> PreparedScan:
        if offset is not None:
            source = mask_outside_field_of_view(source, offset)
        return cls(source, build_working_volume(source, compute_downsampled_spacing(source.grid), offset), offset, mask)

    def compute_masks(self) -> PreparedScan:
        """Compute now what a registration would on first use, so that two scans can do it concurrently."""
        _ = self.foreground, self.dependent_tissue, self.coarse_levels, self.sample_points
        return self

    def discard_source(self) -> PreparedScan:
        """Return a copy for a result to retain: without the voxels of `source`, which may be 100 times as many."""
        blank = Volume(np.broadcast_to(np.float32(0), self.source.grid.shape), self.source.grid)
        return self._copy_with(source=blank, input_mask=None)

    def transform(self, matrix: Array) -> PreparedScan:
        """Return the scan with its masks, moved by a 4 x 4 `matrix`."""
        return self._copy_with(source=self.source.transform(matrix), downsampled=self.downsampled.transform(matrix))

    def _copy_with(self, **fields: Volume | None) -> PreparedScan:
        """As `dataclasses.replace`, but the masks and the noise level are kept."""
        scan = PreparedScan(self.source, self.downsampled, self.hu_offset)
        vars(scan).update({name: getattr(self, name) for name in ("mask", "lungs", "foreground", "noise")} | fields)
        return scan

    @property
    def voxel_mm(self) -> float:
        """The edge of a cube with the volume of a voxel of `source`."""
        return float(np.cbrt(self.source.grid.voxel_mm3))

    @property
    def max_resolution_mm(self) -> Array:
        """The spacing (3,) of `source`, but no finer than gives the whole image `MAX_WORKING_VOXELS`."""
        grid = self.source.grid
        return np.asarray(np.maximum(grid.spacing, np.cbrt(grid.extent_mm.prod() / MAX_WORKING_VOXELS)))

    @property
    def is_ct(self) -> bool:
        return self.hu_offset is not None

    @cached_property
    def has_labels(self) -> bool:
        return not self.is_ct and is_label_map(self.source)

    @property
    def field_spacing_mm(self) -> float:
        """The node spacing of a displacement field for this scan."""
        return min(float(self.downsampled.grid.spacing[0]), DOWNSAMPLED_MM)

    @cached_property
    def noise(self) -> float:
        """The intensity difference below which contrast is treated as noise."""
        if self.is_ct:
            return _CT_NOISE_HU
        low, high = compute_intensity_range(self.downsampled.array)
        return NOISE_FRACTION * float(high - low or np.ptp(sample_finite_values(self.downsampled.array)))

    @cached_property
    def tissue(self) -> Array:
        return segment_solid_tissue(self.downsampled)

    @cached_property
    def is_cone_beam(self) -> bool:
        """Whether much of the boundary of the field of view passes through the patient."""
        rows = self.downsampled.array[::3, ::2]
        edge = np.isnan(rows[..., :-1]) != np.isnan(rows[..., 1:])
        inside = np.fmax(rows[..., :-1][edge], rows[..., 1:][edge])
        in_body = np.count_nonzero(inside > TISSUE_HU)
        return bool(self.is_ct and in_body > _TRUNCATED_FRACTION * max(inside.size, 2 * rows[..., 0].size))

    def is_sharper_than(self, other: PreparedScan) -> bool:
        """Return whether `other` is a cone-beam CT and this scan is not."""
        return other.is_cone_beam and not self.is_cone_beam

    @cached_property
    def mask(self) -> Array:
        """`input_mask` on the downsampled grid; empty without one."""
        if self.input_mask is None:
            return np.zeros(self.downsampled.grid.shape, bool)
        inside = self.input_mask.crop(compute_bounding_box(self.input_mask.array, margin=4)).to_axis_aligned()
        spacing = np.maximum(inside.grid.spacing, self.downsampled.grid.spacing / 2)
        resampled = build_working_volume(inside, spacing)
        occupancy = np.nan_to_num(warp(resampled, self.downsampled.grid).array)
        return np.asarray(occupancy > _MASK_LEVEL * occupancy.max())  # so that a tiny mask does not vanish

    @cached_property
    def lungs(self) -> Array:
        """`mask` if it covers the lungs, else the segmented lungs; empty if there are none."""
        if not self.is_ct:
            return np.zeros_like(self.mask)
        if self.lung_prior is None:
            segmented = segment_aerated_lungs(self.downsampled, self.tissue)
        else:
            segmented = segment_lungs_with_prior(self.downsampled, self.lung_prior)
        if segmented.any():
            return self.mask if (self.mask & segmented).sum() > _LUNG_MASK_COVERAGE * segmented.sum() else segmented
        is_aerated = self.mask.any() and np.mean(self.downsampled.array[self.mask] < TISSUE_HU) > 0.5
        return self.mask if is_aerated else segmented

    @cached_property
    def sliding_region(self) -> Array:
        """The region that may slide against the rest: the chest cavity and `mask`."""
        return self.mask | segment_chest_cavity(self.downsampled, self.lungs) if self.lungs.any() else self.mask

    @cached_property
    def dependent_tissue(self) -> Array:
        """Solid tissue behind the lungs and in front of them: the chest wall, and a pleural effusion."""
        return segment_dependent_tissue(self.downsampled, self.lungs, self.sliding_region)

    @cached_property
    def foreground(self) -> Array:
        """The voxels to compare: the body for a CT, else the bounding box of the content."""
        valid_mask = ~np.isnan(self.downsampled.array)
        if self.is_ct and self.tissue.any():
            return np.asarray(valid_mask & (segment_body(self.downsampled, self.tissue) | self.sliding_region))
        near = np.zeros_like(valid_mask)
        background = np.median(sample_finite_values(self.downsampled.array[:, [0, -1]]))
        has_contrast = np.abs(self.downsampled.array - background) > self.noise
        near[compute_bounding_box(has_contrast, margin=3) if has_contrast.any() else ...] = True
        return np.asarray(valid_mask & near)

    @cached_property
    def bright_region(self) -> Array:
        """The part of `foreground` that takes up the tracer in an emission scan."""
        low, high = compute_intensity_range(self.downsampled.array[self.foreground])
        return np.asarray(self.foreground & (self.downsampled.array >= low + _BRIGHT_FRACTION * (high - low)))

    @cached_property
    def sample_points(self) -> Array:
        """About 5,000 points (n, 3) in LPS mm, spread over the lungs or else the foreground."""
        return self.sample_region(self.lungs if self.lungs.any() else self.foreground)

    def sample_region(self, region: Array) -> Array:
        """Return at most 5,000 points (n, 3) in LPS mm, spread over the mask `region`."""
        voxels = np.flatnonzero(region)
        indices = np.unravel_index(voxels[:: 1 + len(voxels) // _SAMPLE_COUNT], self.downsampled.grid.shape)
        return self.downsampled.grid.to_physical(np.column_stack(indices[::-1]))

    def dilate_by_blur(self, region: Array, margin_mm: float) -> Array:
        """Return the mask `region`, dilated by about `margin_mm` and smoothed."""
        return np.asarray(blur(region, margin_mm / self.downsampled.grid.spacing) > ONE_SIGMA_LEVEL)

    def dilate_by_distance(self, region: Array, radius_mm: float) -> Array:
        """Return the voxels within `radius_mm` of the mask `region`."""
        near = np.zeros_like(region)
        if region.any():
            box = compute_bounding_box(region, margin=int(radius_mm / self.downsampled.grid.spacing.min()))
            part = self.downsampled.with_values(region).crop(box)
            near[box] = compute_squared_distances(part) <= radius_mm**2
        return near

    @cached_property
    def coarse_levels(self) -> list[Volume]:
        """Two pyramid levels for the particle filter, finest first."""
        spacing = 2 * self.field_spacing_mm
        grid = self.downsampled.grid.with_spacing(np.maximum(spacing, self.downsampled.grid.spacing))
        return build_pyramid(shrink(self.downsampled, grid), 2)

    def select_spacing(self, region: Array, voxel_budget: float) -> float:
        """Return the finest spacing in mm that the source supports, with `voxel_budget` voxels in the region's box."""
        box_mm3 = region[compute_bounding_box(region)].size * self.downsampled.grid.voxel_mm3
        spacing_mm = min((box_mm3 / voxel_budget) ** (1 / 3), DOWNSAMPLED_MM)
        return float(max(spacing_mm, _MIN_SPACING_RATIO * self.voxel_mm))

    def build_pyramid(self, region: Array, spacing_mm: float, count: int, sharp: bool = True) -> list[Volume]:
        """Return `count` levels of the mask `region`, from `spacing_mm` upwards, with NaN outside it."""
        corners = self.downsampled.grid.crop(compute_bounding_box(region)).corners
        source, mask = self.source.crop_to_points(corners), self.downsampled.with_values(region)
        return build_pyramid(build_working_volume(source, spacing_mm, self.hu_offset, sharp, mask), count)
