"""Spurious labels and isolated voxels in lobe and lung label maps."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lungreg import InputError
from lungreg.core.grid import Grid
from lungreg.core.structures.structure import as_structures, resample_mask
from lungreg.core.volume import Volume
from lungreg.segmentation.lobe_names import LOBES, LUNGS
from lungreg.segmentation.lobes import find_lobes
from support import DIRECTIONS

ALL_LOBES = {lobe: [value] for value, lobe in enumerate(LOBES, 1)}
BOTH_LUNGS = dict(zip(LUNGS, ([1, 2], [3, 4, 5]), strict=True))


def make_lobes(direction="plain"):
    """Box-shaped lobes with the labels 1 to 5, in 2.5 x 3 x 4 mm voxels."""
    grid = Grid.from_centre((70, 40, 50), DIRECTIONS[direction] * (2.5, 3, 4), (0, 0, 0))
    array = np.zeros(grid.shape, np.uint8)
    array[25:45, 5:35, 40:65], array[5:25, 5:35, 40:65] = 1, 2
    array[30:45, 5:35, 5:30], array[22:30, 5:35, 5:30], array[5:22, 5:35, 5:30] = 3, 4, 5
    return Volume(array[..., ::-1] if direction == "flipped" else array, grid)


def map_labels(lobes, labels):
    return lobes.with_values(np.uint8([0, *labels])[lobes.array])


def assert_regions(regions, lobes, expected):
    assert list(regions) == list(expected)
    for name, labels in expected.items():
        assert np.array_equal(resample_mask(regions[name].mask, lobes.grid), np.isin(lobes.array, labels))


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ((1, 2, 3, 4, 5), ALL_LOBES),
        ((10, 11, 12, 13, 14), ALL_LOBES),
        ((2, 2, 1, 1, 1), BOTH_LUNGS),
        ((1, 1, 1, 1, 1), BOTH_LUNGS),
        ((1, 2, 0, 0, 0), {"LUL": [1], "LLL": [2]}),
    ],
)
@given(st.sets(st.integers(1, 18), min_size=1, max_size=4), st.sampled_from(list(DIRECTIONS)))
def test_spurious_labels_are_ignored(labels, expected, spurious_labels, direction):
    lobes = make_lobes(direction)
    label_map = map_labels(lobes, labels)
    for index, label in enumerate(spurious_labels):
        label_map.array[0, 0, 10 * index : 10 * index + 3] = label
    assert_regions(find_lobes(as_structures(label_map, "It")), lobes, expected)


def test_a_speck_named_as_a_lobe_does_not_replace_the_lungs():
    lobes = make_lobes()
    label_map = map_labels(lobes, (1, 1, 2, 2, 2))
    label_map.array[0, 0, :3] = 3
    named = zip(as_structures(label_map, "It"), (*LUNGS, "RML"), strict=True)
    assert_regions(find_lobes([replace(s, name=name) for s, name in named]), lobes, BOTH_LUNGS)


def test_a_large_sixth_label_requires_a_selection():
    lobes = make_lobes()
    label_map = map_labels(lobes, range(1, 6))
    label_map.array[:5] = 6
    structures = as_structures(label_map, "It")
    with pytest.raises(InputError, match="say which is which"):
        find_lobes(structures)
    assert_regions(find_lobes(structures, dict(zip(LOBES, range(1, 6), strict=True))), lobes, ALL_LOBES)


def test_scattered_voxels_that_leave_no_slice_empty_are_removed():
    lobes = make_lobes("oblique")
    label_map = map_labels(lobes, range(1, 6))
    label_map.array[np.arange(0, 25, 2), 0, np.arange(0, 39, 3)[::-1]] = 1
    label_map.array[0, 0, 30:42] = 1
    assert_regions(find_lobes(as_structures(label_map, "It")), lobes, ALL_LOBES)


def test_a_small_part_close_to_its_lobe_is_kept():
    lobes = make_lobes()
    lobes.array[47, 10, 50] = 1  # 8 mm above the lobe
    assert_regions(find_lobes(as_structures(lobes, "It")), lobes, ALL_LOBES)
