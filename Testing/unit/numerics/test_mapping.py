"""The named spaces of a `Mapping`, and its conversion from SimpleITK."""

from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk

from lungreg.core.grid import Grid
from lungreg.core.volume import Volume
from lungreg.motion.temporal_mean import compute_mean_mappings
from lungreg.numerics.mapping import Mapping

GRID = Grid.from_centre((8, 8, 8), 5 * np.eye(3), np.zeros(3))
POINTS = np.random.default_rng(0).uniform(-15, 15, (4, 5, 3))


def create_shift(shift_mm, source_space="", target_space=""):
    field = Volume(np.full((*GRID.shape, 3), shift_mm, np.float32), GRID)
    return Mapping(field, source_space=source_space, target_space=target_space)


def test_composition_and_inversion_keep_the_names_of_the_spaces():
    composed = create_shift(1, "0%", "10%").compose_with(create_shift(2, "10%", "20%"))
    assert (composed.source_space, composed.target_space) == ("0%", "20%")
    assert composed.move(POINTS) == pytest.approx(POINTS + 3)
    for mapping in (composed, replace(composed, field=None, after=np.eye(4))):
        inverse = mapping.invert(GRID)
        assert (inverse.source_space, inverse.target_space) == ("20%", "0%")


def test_composition_refuses_mismatched_spaces_unless_one_is_unnamed():
    mapping = create_shift(1, "0%", "10%")
    with pytest.raises(ValueError, match="from '0%' to '10%' was given points of '10%'"):
        mapping.compose_with(mapping)
    assert mapping.compose_with(create_shift(2)).move(POINTS) == pytest.approx(POINTS + 3)


def test_only_the_inverse_of_a_mean_mapping_can_precede_a_phase_mapping():
    mappings, weights = [create_shift(0, "0%", "0%"), create_shift(2, "0%", "50%")], np.full(2, 0.5)
    forward, inverse = compute_mean_mappings(mappings, weights, GRID)
    assert inverse.compose_with(mappings[1]).move(POINTS) == pytest.approx(POINTS + 1, abs=0.01)
    with pytest.raises(ValueError, match="mid-position"):
        forward.compose_with(mappings[1])
    with pytest.raises(ValueError, match="from '50%' to '0%'"):
        compute_mean_mappings([mappings[0], mappings[1].invert(GRID)], weights, GRID)


def test_a_b_spline_is_exact_at_points_and_a_derived_mapping_drops_it():
    spline = sitk.BSplineTransformInitializer(Volume(np.zeros(GRID.shape, np.float32), GRID).to_image(), (2, 2, 2))
    spline.SetParameters(np.random.default_rng(1).normal(0, 3, spline.GetNumberOfParameters()))
    mapping = Mapping.from_transform(spline, "The transform")
    expected = np.apply_along_axis(spline.TransformPoint, -1, POINTS)
    assert np.array_equal(mapping.move(POINTS), expected)
    assert np.array_equal(replace(mapping, field=None).move(POINTS), POINTS)
