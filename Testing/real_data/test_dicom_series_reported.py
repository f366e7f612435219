"""Series with overlapping blocks, gates and unrelated objects, modelled on public bug reports."""

import pytest

from lungreg import InputError, read_image, read_phases
from support import get_array

pytestmark = pytest.mark.real_data


def test_overlapping_blocks_are_one_volume(data):
    ct = read_image(data / "reported/ct_two_blocks_overlap")
    assert ct.GetSize() == (8, 8, 13)
    assert ct.GetOrigin()[2] == pytest.approx(0.2)
    assert ct.TransformIndexToPhysicalPoint((0, 0, 12))[2] == pytest.approx(15)


def test_gated_pet_has_four_phases(data):
    directory = data / "reported/pet_gated_in_one_series"
    assert [get_array(phase).min() for phase in read_phases(directory)] == [0, 1, 2, 3]
    with pytest.raises(InputError, match="gated"):
        read_image(directory)


def test_a_capture_without_modality_is_ignored(data):
    assert read_image(data / "reported/screen_capture_without_modality").GetDepth() == 10
