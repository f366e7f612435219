"""The points of the reference's lungs at which each phase is sampled for CT ventilation."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lungreg.core.grid import Array
from lungreg.core.structures.structure import Structure
from lungreg.core.volume import Volume
from lungreg.numerics.filters import blur, resample_separable
from lungreg.numerics.interpolation import sample
from lungreg.numerics.mapping import Mapping, compute_jacobian_at
from lungreg.segmentation.lungs import LEFT

# Relative to the scan's spacing, so that the reference is interpolated like every other phase.
_SPACING_FACTOR = 1.3
# Near the pleura, the field includes the shear of sliding, and the CT the density of the chest wall.
_PLEURA_SIGMA_MM = 3.0
_MIN_INTERIOR_FRACTION = 0.86  # of the blurred lung mask: 3.2 mm from a flat boundary


@dataclass(frozen=True, eq=False)
class PhaseSamples:
    """One phase, at each point of a `LungSampleGrid`."""

    density: Array  # relative to water; NaN where the tissue has left the scan
    jacobian: Array  # volume in this phase over volume in the reference
    height_mm: Array  # along the couch, which determines in which slab the tissue was scanned
    seams: Array  # not by point: the sorting artefacts in this phase's image, from `find_seams`


@dataclass(frozen=True, eq=False)
class LungSampleGrid:
    """A regular grid of points inside the lungs. Values and weights have one element for each point."""

    lungs: Volume  # boolean
    mask: Volume  # `lungs` on the sample grid
    is_left: Array  # whether each point is in the left lung

    @classmethod
    def from_labels(cls, labels: Volume) -> LungSampleGrid:
        """From a label map of the lungs, with the values `LEFT` and `RIGHT`."""
        lungs = Structure.from_mask("", labels).mask
        grid = lungs.grid.with_spacing(_SPACING_FACTOR * lungs.grid.spacing)
        fraction = resample_separable(lungs, grid).array
        mask = fraction >= 0.5 * fraction.max()
        left_fraction = resample_separable(labels.with_values(labels.array == LEFT), grid).array
        return cls(lungs, Volume(mask, grid), 2 * left_fraction[mask] > fraction[mask])

    @property
    def step_mm(self) -> float:
        return float(self.mask.grid.spacing.max())

    @cached_property
    def points(self) -> Array:
        return self.mask.grid.get_points(self.mask.array).astype(np.float32)

    @cached_property
    def is_interior(self) -> Array:
        """Whether each point is far enough from the pleura."""
        padded = self.lungs.pad(2)
        blurred = padded.with_values(blur(padded.array, _PLEURA_SIGMA_MM / padded.grid.spacing))
        is_interior = sample(blurred, self.points) > _MIN_INTERIOR_FRACTION
        return is_interior if is_interior.any() else ~is_interior

    def sample_phase(self, hounsfield: Volume, mapping: Mapping, seams: Array) -> PhaseSamples:
        """`hounsfield` is a phase at a few mm, and `mapping` leads to it from the reference."""
        moved = mapping.move(self.points)
        # Vessels are blurred first, so that a small misregistration moves no mass.
        blurred = hounsfield.with_values(blur(hounsfield.array, 0.6))
        density = np.where(hounsfield.grid.contains(moved), 1 + sample(blurred, moved) / 1000, np.nan)
        samples = density, compute_jacobian_at(mapping, self.points), moved[:, 2], seams
        return PhaseSamples(*(values.astype(np.float32) for values in samples))

    def smooth_to_volume(self, values: Array, weights: Array, sigma_mm: float) -> Volume:
        """A weighted local mean, whose kernel widens where the nearby weights are zero."""
        sums = np.zeros((*self.mask.grid.shape, 2), np.float32)
        sums[self.mask.array] = np.column_stack([np.where(weights > 0, values, 0) * weights, weights])
        sigma = sigma_mm / self.mask.grid.spacing
        sums = blur(sums, sigma) + 1e-3 * blur(sums, 3 * sigma) + 1e-6 * sums.mean(axis=(0, 1, 2))
        return self.mask.with_values(sums[..., 0] / sums[..., 1])

    def compute_local_mean(self, values: Array, weights: Array, sigma_mm: float) -> Array:
        """`smooth_to_volume`, at the points."""
        return np.asarray(self.smooth_to_volume(values, weights, sigma_mm).array[self.mask.array])
