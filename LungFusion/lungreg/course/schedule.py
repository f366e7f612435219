"""Which fractions of a course each scan stands for."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from typing import Literal

import numpy as np

from lungreg.core.errors import InputError
from lungreg.core.grid import Array
from lungreg.core.validation import parse_number

type ScheduleSource = Literal["user", "one_each", "dates", "even"]


@dataclass(frozen=True, eq=False)
class Schedule:
    """Each scan's fraction number, from 1, and its weight in fractions. The planning CT has the remaining weight."""

    numbers: tuple[int, ...]
    weights: Array
    source: ScheduleSource


def parse_fraction_numbers(values: Sequence[int], scan_count: int, delivered_count: int) -> list[int]:
    """Validate the user's `fraction_numbers`."""
    numbers = [parse_number(value, "A scan's fraction number", 1, delivered_count) for value in np.ravel(values)]
    if len(numbers) != scan_count or any(number % 1 for number in numbers):
        raise InputError(
            f"fraction_numbers has {len(numbers)} values for {scan_count} scans; give one whole number for each.",
            options=["fraction_numbers"],
        )
    return list(map(int, numbers))


def build_schedule(dates: Sequence[date | None], numbers: Sequence[int] | None, delivered_count: int) -> Schedule:
    """Assign each of `delivered_count` fractions to its nearest scan.

    `dates` and the user's `numbers` have one item for each scan, in ascending order.
    """
    days, scan_count = sorted(set(filter(None, dates))), len(dates)
    if numbers is not None:
        return Schedule(tuple(numbers), _compute_nearest_weights(numbers, delivered_count), "user")
    if None not in dates and 1 < len(days) <= delivered_count and scan_count != delivered_count:
        by_day = dict(zip(days, _estimate_fraction_numbers(days, delivered_count), strict=True))
        numbers = [by_day[day] for day in dates if day]
        return Schedule(tuple(numbers), _compute_nearest_weights(numbers, delivered_count), "dates")
    if scan_count > delivered_count > 1:
        raise InputError(
            f"There are {scan_count} scans for {delivered_count} fractions; give each scan's fraction with "
            "fraction_numbers (--fraction-numbers), or leave some out.",
            options=["fraction_numbers"],
        )
    numbers = [1 + index * delivered_count // scan_count for index in range(scan_count)]
    source: ScheduleSource = "one_each" if scan_count >= delivered_count else "even"
    return Schedule(tuple(numbers), np.full(scan_count, delivered_count / scan_count), source)


def _estimate_fraction_numbers(days: Sequence[date], delivered_count: int) -> list[int]:
    """One fraction on each weekday from the first of `days`, or fewer if the last would exceed `delivered_count`."""
    offsets = np.busday_count(days[0], np.array(days, "datetime64[D]"))
    scaled = np.rint(offsets * min(1, (delivered_count - 1) / max(offsets[-1], 1))).astype(int)
    # Different days are different fractions.
    ranks = np.arange(len(days))
    skipped_counts = np.maximum.accumulate(scaled - ranks).clip(0, delivered_count - len(days))
    return list(map(int, 1 + ranks + skipped_counts))


def _compute_nearest_weights(numbers: Sequence[int], delivered_count: int) -> Array:
    """Ties are split equally. The planning CT competes as a scan at fraction 0."""
    distances = np.abs(np.arange(1, delivered_count + 1)[:, None] - np.r_[0, numbers])
    is_nearest = distances == distances.min(axis=1, keepdims=True)
    return np.asarray((is_nearest / is_nearest.sum(axis=1, keepdims=True)).sum(axis=0)[1:])
