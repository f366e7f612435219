"""Planar regions as disjoint trapezoids, which give exact areas, boundaries and point tests.

A trapezoid is a row (y0, y1, left x at y0, left x at y1, right x at y0, right x at y1) in mm.
Those of one plane are sorted by y, then by x. Any two have the same y range or disjoint ones.
"""

import numpy as np

from lungreg.core.grid import Array

_GOLDEN_RATIO_FRACTION = (np.sqrt(5) - 1) / 2
PLANE_KEY_STRIDE_MM = 1e4  # exceeds any structure's width, so that planes' search keys are disjoint
_QUANTUM_MM = 2.0**-16
_MIN_SEGMENT_MM = 1e-4  # above the float32 resolution of patient coordinates


def expand_ranges(starts: Array, counts: Array) -> tuple[Array, Array]:
    """For the concatenated integer ranges, each element's range index and its value."""
    range_indices = np.repeat(np.arange(len(counts)), counts)
    offsets = starts - (np.cumsum(counts) - counts)
    return range_indices, np.arange(len(range_indices)) + offsets[range_indices]


def quantize_trapezoids(trapezoids: Array) -> Array:
    """As float32, with y values that stay distinct in search keys. Drops those of zero height."""
    quantised = (np.rint(trapezoids / _QUANTUM_MM) * _QUANTUM_MM).astype(np.float32)
    return np.asarray(quantised[quantised[:, 0] < quantised[:, 1]])


def compute_areas(trapezoids: Array) -> Array:
    """(n,) in mm², of trapezoids (n, 6)."""
    y0, y1, left0, left1, right0, right1 = trapezoids.T
    return np.asarray((y1 - y0) * (right0 - left0 + right1 - left1) / 2, float).clip(0)


def sample_strata(measures: Array, item_counts: Array, sample_counts: Array) -> tuple[Array, Array]:
    """Systematic samples of consecutive groups of items, in proportion to the items' `measures`.

    Group i has `item_counts[i]` items and gets `sample_counts[i]` samples. Returns each sample's
    item index, and its position within that item from 0 to 1.
    """
    cumulative, ends = np.r_[0, np.cumsum(measures)], np.cumsum(item_counts)
    groups, ranks = expand_ranges(np.zeros_like(sample_counts), sample_counts)
    low, high = cumulative[ends - item_counts], cumulative[ends]
    # Equal phases would put the samples of congruent planes on the same few rows.
    phases = (0.5 + np.arange(len(ends)) * np.sqrt(2)) % 1
    positions = low[groups] + (ranks + phases[groups]) * ((high - low) / sample_counts.clip(1))[groups]
    items = np.minimum(np.searchsorted(cumulative, positions, "right"), ends[groups]) - 1
    return items, ((positions - cumulative[items]) / measures[items].clip(1e-30)).clip(0, 1)


def sample_trapezoids(trapezoids: Array, trapezoid_counts: Array, sample_counts: Array) -> Array:
    """Points (n, 2) of equal area within each plane, on a Fibonacci lattice."""
    indices, area_fractions = sample_strata(compute_areas(trapezoids), trapezoid_counts, sample_counts)
    y0, y1, left0, left1, right0, right1 = trapezoids[indices].T.astype(float)
    width0, width1 = right0 - left0, right1 - left1
    width = np.sqrt(width0**2 + area_fractions * (width1**2 - width0**2))
    y_fractions = (area_fractions * (width0 + width1) / (width0 + width).clip(1e-30)).clip(0, 1)
    x_fractions = (0.5 + np.arange(len(indices)) * _GOLDEN_RATIO_FRACTION) % 1
    return np.column_stack([left0 + y_fractions * (left1 - left0) + x_fractions * width, y0 + y_fractions * (y1 - y0)])


def close_boundary(sides: Array, side_planes: Array) -> tuple[Array, Array]:
    """Add the horizontal segments to the other boundary segments, `sides` (n, 2 ends, xy).

    Returns all segments and their plane indices, sorted by plane.
    """
    # At one y, the boundary is the symmetric difference of the intervals below and above it.
    corners, corner_planes = sides.reshape(-1, 2), np.repeat(side_planes, 2)
    pairs = np.lexsort((*corners.T, corner_planes)).reshape(-1, 2)
    pairs = pairs[corners[pairs[:, 1], 0] - corners[pairs[:, 0], 0] > _MIN_SEGMENT_MM]
    planes = np.r_[side_planes, corner_planes[pairs[:, 0]]]
    order = np.argsort(planes, kind="stable")
    return np.concatenate([sides, corners[pairs]])[order], planes[order]


class TrapezoidIndex:
    """Point location in the trapezoids (n, 6) of several planes; `planes` (n,) is ascending."""

    def __init__(self, trapezoids: Array, planes: Array) -> None:
        self._trapezoids, self._planes = trapezoids, planes
        keys = trapezoids[:, 0] + PLANE_KEY_STRIDE_MM * planes
        self._band_starts = np.flatnonzero(np.diff(keys, prepend=-np.inf))
        self._band_keys = keys[self._band_starts]
        self._band_ends = np.r_[self._band_starts[1:], len(keys)]

    def contains(self, planes: Array, points: Array) -> Array:
        """Whether each of `points` (n, 2) lies in the region of its entry in `planes` (n,)."""
        x, y = points.T
        bands = np.searchsorted(self._band_keys, y + PLANE_KEY_STRIDE_MM * planes, "right") - 1
        low, high = self._band_starts[bands], self._band_ends[bands]
        y0, y1 = self._trapezoids[low, 0], self._trapezoids[low, 1]
        active = np.flatnonzero((self._planes[low] == planes) & (y0 <= y) & (y < y1))
        x, low, high = x[active], low[active], high[active]
        y_fractions = (y - y0)[active] / (y1 - y0)[active]
        is_inside = np.zeros(len(points), bool)
        while len(active):  # binary search along x
            middle = (low + high) // 2
            _, _, left0, left1, right0, right1 = self._trapezoids.take(middle, axis=0).T
            is_left = x < left0 + y_fractions * (left1 - left0)
            is_right = x > right0 + y_fractions * (right1 - right0)
            is_inside[active] = ~(is_left | is_right)
            low, high = np.where(is_left, low, middle + 1), np.where(is_right, high, middle)
            pending = np.flatnonzero(low < high)
            active, x, y_fractions, low, high = (array[pending] for array in (active, x, y_fractions, low, high))
        return is_inside
