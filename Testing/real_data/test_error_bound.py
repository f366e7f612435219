"""The width and the coverage of the error bound at real landmarks."""

import numpy as np
import pytest

from benchmarks.error_bound import measure_landmarks
from lungreg.registration.flow.settings import FlowSettings
from lungreg.registration.uncertainty.error_bound import INDICATOR_WEIGHTS
from support import ImagePair

pytestmark = pytest.mark.real_data


def measure_bounds_and_errors(directory, **options):
    landmarks = measure_landmarks(directory.name, "CT", [ImagePair.read(directory)], **options)
    assert landmarks.indicators.min() >= 0
    return landmarks.indicators @ list(INDICATOR_WEIGHTS.values()), landmarks.errors


@pytest.mark.parametrize("name", ["popi_pair", "followup"])
def test_the_bound_is_tight_on_unchanged_anatomy(data, name):
    bounds, errors = measure_bounds_and_errors(data / "ct" / name)
    assert np.median(bounds) < 2.7
    assert np.mean(errors <= bounds) >= 0.95


def test_the_bound_covers_the_motion_that_a_stiff_flow_leaves(data):
    bounds, errors = measure_bounds_and_errors(data / "ct" / "popi_pair", flow=FlowSettings().scaled((40, 40, 40)))
    assert errors.mean() > 1.4  # the default flow leaves 1.1 mm
    assert np.mean(errors <= bounds) >= 0.85
