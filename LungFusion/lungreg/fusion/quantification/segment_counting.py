"""The postoperative estimate by counting unobstructed segments. It imports without numba."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from lungreg.core.errors import InputError
from lungreg.segmentation.lobe_names import LOBES, get_lung_name, parse_region_name

_SEGMENT_COUNTS = {"LUL": 5, "LLL": 4, "RUL": 3, "RML": 2, "RLL": 5}  # the conventional 19
_SEGMENT_NAME = re.compile(r"(?i)(?<![a-z0-9])[lr]?[sb][ _]?(10|[1-9])((?:[+/][sb]?(?:10|[1-9]))*)(?![a-z0-9])")
_FUSED_LEFT_BASAL = "7", "8"  # one segment among the left lower lobe's four
_FULL_SET_SIZES = range(18, 21)  # the usual numbers of segments in a segmentation of both lungs
_TILING_TOLERANCE = 0.15  # of a lobe's volume


class RegionAnatomy(NamedTuple):
    """Where one of the user's regions lies."""

    lobe: str  # the lobe or zone with most of its volume
    lobe_fraction: float  # of that lobe's volume


def _count_region_segments(regions: Mapping[str, RegionAnatomy]) -> dict[str, int]:
    """Return the number of segments of each region that is known to consist of segments.

    That is known from a name such as RS6 or "LB1+2", or because the regions tile the lobes as 18 to 20 parts.
    """
    counts = {}
    for name, (lobe, _) in regions.items():
        coverage = sum(other.lobe_fraction for other in regions.values() if other.lobe == lobe)
        if match := _SEGMENT_NAME.search(name):
            numbers = re.findall(r"\d+", match[0])
            counts[name] = len(numbers) - (lobe == "LLL" and set(_FUSED_LEFT_BASAL) <= set(numbers))
        elif len(regions) in _FULL_SET_SIZES and abs(coverage - 1) < _TILING_TOLERANCE:
            counts[name] = 1
    return {name: count for name, count in counts.items() if regions[name].lobe in LOBES}


def parse_obstructed(
    obstructed: Iterable[str], lobes: Sequence[str], regions: Mapping[str, RegionAnatomy]
) -> tuple[dict[str, int], set[str]]:
    """Return the number of obstructed segments in each of `lobes`, and the names of the obstructed `regions`."""
    segment_counts, counts, named = _count_region_segments(regions), dict.fromkeys(lobes, 0), set()
    for item in dict.fromkeys([obstructed] if isinstance(obstructed, str) else obstructed):
        matches = [region for region in segment_counts if region.casefold() == item.strip().casefold()]
        name, separator, number = (part.strip() for part in item.partition("="))
        canonical = parse_region_name(name)
        selected = [lobe for lobe in lobes if canonical in (lobe, get_lung_name(lobe))]
        if matches:
            counts[regions[matches[0]].lobe] += segment_counts[matches[0]] * (matches[0] not in named)
            named.add(matches[0])
        elif selected and not separator:
            counts |= {lobe: _SEGMENT_COUNTS[lobe] for lobe in selected}
        elif selected == [canonical] and number.isdecimal() and int(number) <= _SEGMENT_COUNTS[selected[0]]:
            counts[selected[0]] += int(number)
        else:
            examples = ", ".join(f"{lobe}={_SEGMENT_COUNTS[lobe]}" for lobe in lobes)
            raise InputError(
                f"obstructed cannot be {item!r}; give a lobe, a region that is a segment, "
                f"or a lobe's number of obstructed segments, at most {examples}."
            )
    counts = {lobe: min(count, _SEGMENT_COUNTS[lobe]) for lobe, count in counts.items()}
    if all(count == _SEGMENT_COUNTS[lobe] for lobe, count in counts.items()):
        raise InputError("obstructed names every segment; name only those that do not function.")
    return counts, named


def list_counted_lobes(rows: Sequence[str]) -> list[str]:
    """Return the lobes among `rows`; for zones, all lobes of their lungs."""
    lungs = {get_lung_name(row) for row in rows if row not in LOBES}
    return [lobe for lobe in LOBES if lobe in rows or get_lung_name(lobe) in lungs]


def compute_remaining_segment_fraction(
    removed: Sequence[str], obstructed: Iterable[str], present: Sequence[str], regions: Mapping[str, RegionAnatomy]
) -> float | None:
    """Return the fraction of the unobstructed segments that remains; None if a removed region is no segment.

    Parameters
    ----------
    removed
        Lobes, all zones of a lung, and names in `regions`.
    obstructed
        As for `fuse`. Segments given by their number alone are taken to lie outside the removed `regions`.
    present
        The lobes or zones that the patient has.
    """
    lobes, segment_counts = list_counted_lobes(present), _count_region_segments(regions)
    obstructed_counts, obstructed_regions = parse_obstructed(obstructed, lobes, regions)
    functional = {lobe: _SEGMENT_COUNTS[lobe] - obstructed_counts[lobe] for lobe in lobes}
    removed_lobes = list_counted_lobes([name for name in removed if name not in regions])
    remaining = {lobe: 0 if lobe in removed_lobes else count for lobe, count in functional.items()}
    for name in set(removed) & set(regions):
        if name not in segment_counts:
            return None
        remaining[regions[name].lobe] -= segment_counts[name] * (name not in obstructed_regions)
    return sum(max(count, 0) for count in remaining.values()) / sum(functional.values())
