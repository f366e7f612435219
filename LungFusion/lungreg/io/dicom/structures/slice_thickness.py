"""Infers the thickness of a structure's planes, which neither contours nor SEG frames state reliably."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lungreg.core.grid import Array

PLANE_TOLERANCE_MM = 0.1
MAX_SLICE_THICKNESS_MM = 10.0  # that scanners reconstruct
MISSING_SLICE_RATIO = 1.5  # gaps; halfway between none and one left out
_GAP_TOLERANCE = 0.1  # the fraction by which two gaps may differ through rounding
_MAX_LAYERS_PER_SLICE = 4  # to the thinnest slab


@dataclass(frozen=True, eq=False)
class SliceExtents:
    """Planes as runs of even layers of voxels, with an empty layer at either end."""

    origin_mm: float  # the height of the first layer's centre
    spacing_mm: float
    layers: list[slice]  # for each plane
    bottoms_mm: Array  # of each plane's slab, not rounded to layers
    tops_mm: Array

    @classmethod
    def from_bounds(cls, bottoms: Array, tops: Array) -> SliceExtents:
        """Fit even layers to planes that extend from `bottoms` to `tops`, ascending and in mm."""
        ends = np.column_stack([bottoms, tops]) - bottoms[0]
        median_thickness, min_thickness = np.median(tops - bottoms), (tops - bottoms).min()
        for step in (
            median_thickness,
            min_thickness,
            *(min_thickness / n for n in range(2, _MAX_LAYERS_PER_SLICE + 1)),
        ):
            if step < 2 * min_thickness and np.abs(ends / step - np.rint(ends / step)).max() <= _GAP_TOLERANCE:
                break
        step = ends[-1, 1] / round(ends[-1, 1] / step)
        layers = [slice(*pair) for pair in (np.rint(ends / step).astype(int) + 1).tolist()]
        return cls(bottoms[0] - step / 2, step, layers, bottoms, tops)

    @property
    def layer_count(self) -> int:
        return int(self.layers[-1].stop) + 1


@dataclass(frozen=True, eq=False)
class SliceSpacing:
    """The slice positions and gaps of a scan in mm, inferred from the planes of all its structures."""

    nominal_mm: float
    heights: Array
    gaps: Array  # below each height, and above the last; NaN where slices may lie unused

    @classmethod
    def from_heights(cls, structures: Sequence[Array], nominal_mm: float) -> SliceSpacing:
        """`structures` has the ascending heights of each one's planes."""
        heights = deduplicate_heights(np.concatenate(structures))
        gaps = np.diff(heights)
        # A long gap is a slice spacing if it recurs, or if several structures span it.
        midpoints = heights[:-1] + gaps / 2
        span_counts = sum((planes[0] < midpoints) & (midpoints < planes[-1]) for planes in structures)
        recurs = np.isclose(gaps[:, None], gaps, _GAP_TOLERANCE).sum(axis=1) > 1
        is_long_slice = (gaps <= MAX_SLICE_THICKNESS_MM) & (span_counts + recurs > 1)
        gaps = np.where((gaps < MISSING_SLICE_RATIO * nominal_mm) | is_long_slice, gaps, np.nan)
        return cls(nominal_mm, heights, np.r_[_extrapolate_gap(gaps[::-1]), gaps, _extrapolate_gap(gaps)])

    def compute_extents(self, heights: Array) -> SliceExtents:
        """Extend each plane at `heights` (mm) halfway to its neighbours, except across a discontinuity."""
        indices, gaps = find_nearest_planes(self.heights, heights), np.diff(heights)
        below, above = self.gaps[indices], self.gaps[indices + 1]
        is_equal = np.isclose(gaps[1:], gaps[:-1], _GAP_TOLERANCE)
        repeated = (np.r_[is_equal, False] | np.r_[False, is_equal])[: len(gaps)]
        joined = (
            (gaps < MISSING_SLICE_RATIO * self.nominal_mm)
            | (repeated & (gaps <= MAX_SLICE_THICKNESS_MM))
            | ((np.diff(indices) == 1) & ~np.isnan(above[:-1]))
        )
        half_gaps = np.r_[np.nan, np.where(joined, gaps / 2, np.nan), np.nan]
        down, up = half_gaps[:-1], half_gaps[1:]
        free_end = np.nan_to_num(np.fmin(down, up), nan=self.nominal_mm / 2)
        if (self.gaps >= MISSING_SLICE_RATIO * self.nominal_mm).any():  # the scan has mixed gaps
            down = np.where(np.isnan(down), below / 2, down)
            up = np.where(np.isnan(up), above / 2, up)
        return SliceExtents.from_bounds(
            heights - np.where(np.isnan(down), free_end, down), heights + np.where(np.isnan(up), free_end, up)
        )


def _extrapolate_gap(gaps: Array) -> float:
    """Return the gap beyond the last plane if `gaps` are periodic; otherwise NaN."""
    for period in range(1, len(gaps) // 2 + 1):
        if np.allclose(gaps[period:], gaps[:-period], _GAP_TOLERANCE):
            return float(gaps[-period])
    return np.nan


def compute_median_gap(gaps: Array) -> float:
    """Return the lower median of `gaps`, which is always one of them."""
    return float(np.quantile(gaps, 0.5, method="lower"))


def compute_plane_tolerance(heights: Array) -> float:
    """The distance in mm up to which ascending `heights` belong to one plane.

    It is `PLANE_TOLERANCE_MM`, or half the plane spacing if that is smaller. The spacing is the median
    gap weighted by length, which rounding differences within planes do not affect.
    """
    if heights[-1] - heights[0] <= 2 * PLANE_TOLERANCE_MM:
        return PLANE_TOLERANCE_MM
    gaps = np.sort(np.diff(heights))
    spacing_mm = gaps[np.searchsorted(np.cumsum(gaps), gaps.sum() / 2)]
    return min(PLANE_TOLERANCE_MM, float(spacing_mm) / 2)


def deduplicate_heights(heights: Array) -> Array:
    """Ascending, and each plane once."""
    heights = np.sort(heights)
    return np.asarray(heights[np.r_[True, np.diff(heights) > compute_plane_tolerance(heights)]])


def find_nearest_planes(ascending: Array, heights: Array) -> Array:
    """Return the index of the nearest of the `ascending` planes for each of `heights`."""
    return np.searchsorted((ascending[1:] + ascending[:-1]) / 2, heights)
