"""Duplicate subjects, and shapes of opposite sides."""

import numpy as np
import pytest

import lungreg
from lungreg.models.quality import find_duplicate_shapes
from shapes import apply_random_pose
from support import get_array, make_image_like


def test_duplicate_shapes_are_excluded_and_do_not_affect_the_model(people):
    rotated, _ = apply_random_pose(people[1] > 0, np.random.default_rng(0))
    model = lungreg.train_model([*people[:3], people[0], rotated, people[2][::2, ::2, ::2]])
    assert model.left_out == {f"subject {i + 3}": f"a repeat of subject {i}" for i in (1, 2, 3)}
    without_duplicates = lungreg.train_model(people[:3])
    assert model.leave_one_out_mm[-1] == pytest.approx(without_duplicates.leave_one_out_mm[-1], rel=0.2)


def test_three_copies_of_one_shape_are_refused(people):
    with pytest.raises(lungreg.InputError, match=r"not 1 .*a repeat of subject 1"):
        lungreg.train_model([people[0]] * 3)


def test_a_family_of_finely_graded_shapes_has_no_duplicates():
    positions = np.arange(20) * 0.006
    assert find_duplicate_shapes(np.abs(positions[:, None] - positions), range(20)) == {}


def test_duplicate_breaths_and_phases_are_excluded():
    points = np.random.default_rng(0).uniform(-100, 100, (300, 3))
    breaths = [(points, points * (1, 0.97, scale)) for scale in (0.8, 0.85, 0.86)]
    duplicate = breaths[1][0][::-1] + 5, breaths[1][1][::-1] + 5
    model = lungreg.train_model(breaths=[*breaths, duplicate, (points, points)])
    assert model.left_out == {"subject 4": "a repeat of subject 2", "subject 5": "its exhale repeats its inhale"}


def test_a_mirror_image_gives_check(people):
    left, right = (people[0] > 0) & (people[0] < 3), people[0] > 2
    for target, source in ((left, right), (right, make_image_like(right, get_array(right)[..., ::-1]))):
        quality = lungreg.align_shapes(target, source).quality
        assert quality.verdict == "check"
        assert "mirror image" in str(quality)
    assert lungreg.align_shapes(right, people[1] > 2).quality.ok
