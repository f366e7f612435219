"""Bands are removed only where the scan shows sorting, and true defects stay."""

import numpy as np
import pytest

import lungreg
from lungreg.core.volume import Volume
from lungreg.motion.ventilation.sorting_artefacts import find_seams
from support import get_array, make_image_like, resample_to_direction
from ventilation_samples import EXPANSION, SlabDefect


@pytest.fixture(scope="module")
def exhale():
    return lungreg.Thorax(spacing_mm=4).ct(1)


def shift_slab(image, start, stop):
    """The slices from `start` to `stop` come from one slice higher, as if they were scanned in another breath."""
    array = get_array(image).copy()
    array[start:stop] = get_array(image)[start + 1 : stop + 1, np.r_[1 : array.shape[1], 0]]
    return make_image_like(image, array)


@pytest.mark.parametrize("direction", ["plain", "flipped"])
def test_seams_are_found_at_the_faces_of_a_shifted_slab(exhale, direction):
    grid = Volume.from_image(exhale).grid
    clean, shifted = (
        find_seams(Volume.from_image(resample_to_direction(image, direction, (4, 4, 4))))
        for image in (exhale, shift_slab(exhale, 40, 46))
    )
    assert not (clean[:, 1] >= 1).any()
    expected_mm = grid.to_physical([[0, 0, 39.5], [0, 0, 45.5]])[:, 2]
    np.testing.assert_allclose(shifted[shifted[:, 1] >= 1, 0], expected_mm, atol=0.1)


@pytest.mark.parametrize(
    ("is_bilateral", "inhale_fractions", "is_sorted"),
    [(False, (0, 1), False), (True, (0, 1), False), (True, (0, 0.5, 1), False), (False, (0, 1), True)],
)
def test_a_slab_that_does_not_ventilate_stays_a_defect(exhale, is_bilateral, inhale_fractions, is_sorted):
    defect = SlabDefect(exhale, is_bilateral=is_bilateral)
    phases = list(map(defect.simulate_phase, inhale_fractions))
    if is_sorted:  # a slab boundary of the inhale scan lies within the defect
        index = round(defect.exhale.grid.index([0, 0, defect.centre_mm])[2])
        phases[-1] = shift_slab(phases[-1], 0, index - 4)
        assert find_seams(Volume.from_image(phases[-1]))[:, 1].max() > 1
    measured = defect.measure_regions(Volume.from_image(lungreg.track(phases).ventilation()))
    np.testing.assert_allclose(measured, [0, 0 if is_bilateral else EXPANSION, EXPANSION], atol=0.03)
