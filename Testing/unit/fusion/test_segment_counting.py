"""The postoperative estimate by counting unobstructed segments."""

import pytest

import lungreg
from lungreg.fusion.quantification.segment_counting import RegionAnatomy, compute_remaining_segment_fraction
from lungreg.segmentation.lobe_names import LOBES, ZONES

REGIONS = {
    "RS6": RegionAnatomy("RLL", 0.2),
    "right S10": RegionAnatomy("RLL", 0.3),
    "LB1+2": RegionAnatomy("LUL", 0.4),
    "LS7+8": RegionAnatomy("LLL", 0.3),
    "Wedge": RegionAnatomy("RUL", 0.1),
}


@pytest.mark.parametrize(
    ("removed", "obstructed", "expected"),
    [
        (["RLL"], [], 14 / 19),
        (["RLL"], ["RLL"], 1),
        (["RLL"], ["rll = 2"], 14 / 17),
        (["RLL"], ["Right upper lobe"], 11 / 16),
        (["RLL"], ["RS6", "rs6"], 14 / 18),
        (["RS6"], [], 18 / 19),
        (["RS6", "right S10"], ["RS6"], 17 / 18),
        (["RS6", "RLL"], [], 14 / 19),
        (["RS6"], ["RLL"], 1),
        (["LB1+2"], [], 17 / 19),
        (["LS7+8"], [], 18 / 19),
        (["Wedge"], [], None),
    ],
)
def test_obstructed_segments_count_neither_before_nor_after_surgery(removed, obstructed, expected):
    assert compute_remaining_segment_fraction(removed, obstructed, LOBES, REGIONS) == pytest.approx(expected)


def test_unnamed_regions_are_segments_if_nineteen_tile_the_lobes():
    counts = dict(zip(LOBES, (5, 4, 3, 2, 5), strict=True))
    regions = {f"{lobe}_{i}": RegionAnatomy(lobe, 1 / n) for lobe, n in counts.items() for i in range(n)}
    assert compute_remaining_segment_fraction(["RML_0"], [], LOBES, regions) == pytest.approx(18 / 19)


def test_absent_lobes_have_no_segments_and_zones_count_as_whole_lungs():
    assert compute_remaining_segment_fraction(["RML"], [], LOBES[2:], {}) == pytest.approx(8 / 10)
    assert compute_remaining_segment_fraction(ZONES[:3], ["RUL"], ZONES, {}) == pytest.approx(7 / 16)


@pytest.mark.parametrize("obstructed", [["RML=3"], ["RLL=-1"], ["left lung=2"], ["Wedge"], ["left lung", "right lung"]])
def test_invalid_obstructed_segments_are_refused(obstructed):
    with pytest.raises(lungreg.InputError, match="obstructed"):
        compute_remaining_segment_fraction(["RLL"], obstructed, LOBES, REGIONS)
