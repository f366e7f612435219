"""The measurements of a CT around a fissure's expected position. It imports without numba."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage

from lungreg.core.grid import Array

from .surface import Surface

# Empirical: inhale against exhale scans, and thickened slices against thin ones, vary little with them.
_SHEET_OFFSET, _MAX_SHEET_SCORE = 1.5, 7.0  # standard deviations
_GAP_WEIGHT, _GAP_RANGE = 0.6, (-2.0, 3.0)
_SEEN_SCORE = 3.0  # standard deviations
_SEEN_TOLERANCE = -1, 0, 1  # levels
_MIN_INTERIOR_FRACTION = 0.8  # of a patch, for the absence of a sheet to be meaningful


@dataclass(frozen=True, eq=False)
class Band:
    """Arrays [v, u, level] in a fissure's frame. Each level is one unit of height above the previous one.

    Attributes
    ----------
    floor
        Array [v, u]: the height of level 0.
    sheets
        The response of the sheet filter, in standard deviations of the lung's own texture.
    gaps
        The distance to the vessels, in standard deviations. NaN outside the lung and next to the pleura.
    in_lung
        Boolean.
    """

    floor: Array
    sheets: Array
    gaps: Array
    in_lung: Array

    @cached_property
    def log_likelihoods(self) -> Array:
        """Of a fissure at each position, against parenchyma. Their mean is 0, so that they favour no size of lobe."""
        scores = np.logaddexp(0, self.sheets.clip(0, _MAX_SHEET_SCORE) - _SHEET_OFFSET)
        scores += _GAP_WEIGHT * np.nan_to_num(self.gaps).clip(*_GAP_RANGE)
        is_interior = np.isfinite(self.gaps)
        return np.asarray((scores - scores[is_interior].sum() / max(is_interior.sum(), 1)) * is_interior, np.float32)

    def get_points(self, to_world: Array) -> Array:
        """Return the positions [v, u, level, 3] in LPS mm, for the frame `to_world`."""
        steps = np.arange(self.sheets.shape[2])[:, None] * to_world[:3, 2]
        return np.asarray(Surface(to_world, self.floor).get_points()[:, :, None] + steps)

    def compute_elevations(self, heights: Array) -> Array:
        """Return the height [v, u, level] of each position above the surface `heights` [v, u]."""
        return np.asarray((self.floor - heights)[..., None] + np.arange(self.sheets.shape[2]))

    def sample(self, values: Array, heights: Array) -> Array:
        """Return `values` [v, u, level] at the levels nearest to `heights` [v, u]."""
        levels = np.rint(heights - self.floor).astype(int).clip(0, values.shape[2] - 1)
        return np.take_along_axis(values, levels[..., None], axis=2)[..., 0]

    def detect_sheet(self, heights: Array, extent: Array) -> tuple[Array, Array]:
        """Return two masks [v, u] for the part `extent` of the surface `heights`.

        The first is where a sheet was measured. The second extends it to the rim, where the pleura hides a sheet.
        """
        scores = np.max([self.sample(self.sheets, heights + offset) for offset in _SEEN_TOLERANCE], axis=0)
        is_interior = extent & np.isfinite(self.sample(self.gaps, heights))
        interior_fractions, seen_fractions = (
            ndimage.uniform_filter(mask * 1.0, 3) for mask in (is_interior, is_interior & (scores > _SEEN_SCORE))
        )
        is_measured = is_interior & (seen_fractions > interior_fractions / 2)  # a majority, against isolated responses
        is_assessed = is_measured | (interior_fractions > _MIN_INTERIOR_FRACTION)
        nearest = ndimage.distance_transform_edt(~is_assessed, return_distances=False, return_indices=True)
        return is_measured, extent & is_measured[tuple(nearest)]
