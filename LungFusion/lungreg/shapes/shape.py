"""A shape as a characteristic function: speckle removal, moments, and sampling at any resolution."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from scipy import ndimage

from lungreg.core.grid import Array, Grid
from lungreg.core.volume import Volume, compute_bounding_box
from lungreg.numerics.filters import blur, resample_separable

# Empirical, for salt-and-pepper noise as in the experiment of Cui's chapter 2.
_NOISY_ISOLATED_FRACTION = 0.003  # a noise-free shape has almost no isolated voxels
_MAX_NOISE_RATE = 0.42
_THRESHOLD_SIGMAS = 4.5  # above the noise's mean, which noise alone almost never reaches
_MIN_THRESHOLD, _MAX_THRESHOLD = 0.35, 0.48  # below a half, so that the shape does not shrink
_MIN_THICKNESS_VOXELS = 5  # in a thinner image, noise cannot be distinguished from the shape


def _compute_isolated_fraction(mask: Array) -> float:
    """Return the fraction of the mask's voxels that have no neighbour, in a sample of slices."""
    step = 1 + len(mask) // 12
    slices = mask[1:-1:step]
    touching = mask[:-2:step] | mask[2::step]
    touching = touching[:, 1:-1, 1:-1] | slices[:, :-2, 1:-1] | slices[:, 2:, 1:-1]
    touching |= slices[:, 1:-1, :-2] | slices[:, 1:-1, 2:]
    return int(np.count_nonzero(slices[:, 1:-1, 1:-1] & ~touching)) / max(int(np.count_nonzero(slices)), 1)


def _remove_speckle(mask: Array) -> Array:
    """Return the mask without salt-and-pepper noise: the regions that are significantly denser than the noise."""
    if min(mask.shape) < _MIN_THICKNESS_VOXELS or _compute_isolated_fraction(mask) < _NOISY_ISOLATED_FRACTION:
        return mask
    density = blur(mask, 3.0)
    rate = min(float(np.median(density[density > 0])), _MAX_NOISE_RATE)
    for sigma in (0.6, 0.8, 1.0, 1.3, 1.7, 2.2, 3.0):
        window_voxels = (2 * np.sqrt(np.pi) * sigma) ** 3
        threshold = max(rate + _THRESHOLD_SIGMAS * np.sqrt(rate * (1 - rate) / window_voxels), _MIN_THRESHOLD)
        if threshold < _MAX_THRESHOLD:
            break
    margin = round(2 * sigma)  # repeating the border would thicken its noise
    smooth = blur(np.pad(mask, margin), sigma)[(slice(margin, -margin),) * 3]
    components, _ = ndimage.label(smooth > threshold)
    large = np.bincount(components.ravel()) > window_voxels / 2
    large[0] = False
    return np.asarray(large[components]) if large.any() else mask


def compute_occupancy(mask: Volume, spacing_mm: float) -> Volume:
    """Return the fraction of each voxel of `spacing_mm` that the mask fills, with two empty voxels around it."""
    grid = Grid.from_points(mask.grid.corners, mask.grid.direction * spacing_mm, 2 * spacing_mm)
    return resample_separable(mask.pad(1), grid)


def downsample_mask(mask: Volume) -> Volume:
    """Return a copy of the mask's bounding box, subsampled so that hundreds of masks fit in memory."""
    mask = mask.crop(compute_bounding_box(mask.array))
    spacing = np.cbrt(np.prod(mask.grid.extent_mm) / 700_000)
    steps = np.maximum(spacing // mask.grid.spacing, 1).astype(int)[::-1]
    mask = mask.crop(tuple(slice(None, None, int(step)) for step in steps))
    return Volume(mask.array.copy(), mask.grid)


@dataclass(frozen=True, eq=False)
class Shape:
    """A mask with its centroid and principal axes in LPS mm, and a cache of its occupancy at several spacings."""

    mask: Volume
    centre: Array
    axes: Array  # principal axes as columns, longest first, right-handed
    standard_deviations: Array  # in mm, along the axes
    radii: Array  # in mm, from the centre to each sampled voxel
    weights: Array  # the volume of each sampled voxel inside the shape, in mm³
    _levels: dict[float, Volume] = field(default_factory=dict)

    @classmethod
    def from_mask(cls, mask: Volume) -> Shape:
        """Crop a non-empty mask, remove its speckle and compute its moments."""
        mask = mask.crop(compute_bounding_box(mask.array))
        mask = mask.with_values(_remove_speckle(mask.array))
        mask = mask.crop(compute_bounding_box(mask.array))
        occupancy = compute_occupancy(mask, mask.grid.extent_mm.max() / 28)
        filled = occupancy.array > 0
        points, weights = occupancy.grid.get_points(filled), occupancy.array[filled] * occupancy.grid.voxel_mm3
        centre = np.average(points, axis=0, weights=weights)
        offsets = points - centre
        variances, axes = np.linalg.eigh((offsets.T * weights) @ offsets / weights.sum())
        axes, deviations = axes[:, ::-1], np.sqrt(variances[::-1].clip(0))
        radii = np.linalg.norm(offsets, axis=1)
        return cls(mask, centre, axes * np.linalg.det(axes), deviations, radii, weights)

    def mirror(self) -> Shape:
        """Return the shape reflected in the plane x = 0."""
        flip = np.diag([-1.0, 1, 1, 1])
        centre, axes = flip[:3, :3] @ self.centre, -flip[:3, :3] @ self.axes
        levels = {spacing: level.transform(flip) for spacing, level in self._levels.items()}
        return replace(self, mask=self.mask.transform(flip), centre=centre, axes=axes, _levels=levels)

    @property
    def radius_mm(self) -> float:
        """The radius of gyration."""
        return float(np.sqrt(np.average(self.radii**2, weights=self.weights)))

    @cached_property
    def points(self) -> Array:
        """Points (n, 3) in LPS mm, spread evenly through the shape."""
        coarse = self.get_occupancy(self.radius_mm / 16)
        return coarse.grid.get_points(coarse.array >= min(0.5, 0.5 * coarse.array.max()))

    def get_occupancy(self, spacing_mm: float) -> Volume:
        """Return the occupancy at `spacing_mm`, downsampled from a finer cached level if there is one."""
        if spacing_mm not in self._levels:
            finer = [cached for cached in self._levels if cached <= spacing_mm / 2]
            self._levels[spacing_mm] = compute_occupancy(self._levels[max(finer)] if finer else self.mask, spacing_mm)
        return self._levels[spacing_mm]
