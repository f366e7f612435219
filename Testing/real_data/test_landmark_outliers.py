"""A real landmark set with one pair that every program misses."""

import numpy as np
import pytest

import lungreg
from support import ImagePair, compute_landmark_distances

pytestmark = pytest.mark.real_data


def test_a_misplaced_pair_gives_check_until_it_is_removed(data):
    pair = ImagePair.read(data / "ct" / "followup")
    result = lungreg.register(*pair[:2], fixed_landmarks=pair[2], moving_landmarks=pair[3])
    assert result.quality.verdict == "check"
    (outliers,) = (finding for finding in result.quality.findings if finding.code == "landmark_outliers")
    assert (outliers.values["outlier_count"], outliers.values["landmark_count"]) == (1, 51)
    index = compute_landmark_distances(result.transform, *pair[2:]).argmax()
    fixed, moving = (np.delete(points, index, axis=0) for points in pair[2:])
    assert lungreg.register(*pair[:2], fixed_landmarks=fixed, moving_landmarks=moving).quality.ok
