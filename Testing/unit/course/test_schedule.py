"""Which fractions each scan stands for."""

from datetime import date, timedelta

import numpy as np
import pytest

from lungreg.course.schedule import build_schedule

MONDAY = date(2020, 1, 13)


@pytest.mark.parametrize(
    ("days", "fraction_count", "numbers", "weights"),
    [
        ((0, 7, 14, 21), 20, (1, 6, 11, 16), (3, 5, 5, 7)),
        ((0, 2, 4), 3, (1, 2, 3), (1, 1, 1)),
        ((0, 4, 9), 5, (1, 3, 5), (1.5, 2, 1.5)),  # every other day
        ((0, 0, 1), 2, (1, 1, 2), (0.5, 0.5, 1)),  # before and after treatment
        ((0, 0, 0), 30, (1, 11, 21), (10, 10, 10)),  # anonymised to one date
    ],
)
def test_fractions_follow_from_dates(days, fraction_count, numbers, weights):
    schedule = build_schedule([MONDAY + timedelta(day) for day in days], None, fraction_count)
    assert (schedule.numbers, tuple(schedule.weights)) == (numbers, weights)


def test_the_planning_ct_stands_for_the_fractions_nearer_to_it():
    assert build_schedule([None], [21], 30).weights.tolist() == [20]


def test_any_dates_give_distinct_fractions_whose_weights_add_up():
    random = np.random.default_rng(0)
    for fraction_count in random.integers(2, 36, 300).tolist():
        days = np.sort(random.choice(60, random.integers(1, fraction_count + 1), replace=False))
        schedule = build_schedule([MONDAY + timedelta(day) for day in days.tolist()], None, fraction_count)
        assert schedule.weights.sum() == pytest.approx(fraction_count)
        assert schedule.weights.min() >= 1
        assert (np.diff([0, *schedule.numbers, fraction_count + 1]) > 0).all()
