"""Checks given lobes against their names and against the CT."""

import itertools
from collections.abc import Mapping

from lungreg.core.errors import InputError
from lungreg.core.grid import Array
from lungreg.core.volume import Volume
from lungreg.numerics.interpolation import sample_nearest

from .lobe_names import LUNGS, get_lung_name

POSITION_REMEDY = "correct the names or labels, or say which segment is which lobe"
_AERATED_HU = -300  # between lung and fat
_MIN_AERATED_FRACTION = 0.6  # of the lobes, which allows for a collapsed one
_HEIGHT_TOLERANCE_MM = 10.0  # between two lobes' centroids


def require_aerated(points: Array, ct: Volume, hu_offset: float) -> None:
    """Raise `InputError` unless `points` (n, 3), spread over the lobes, lie mostly on aerated voxels of `ct`."""
    aerated = (ct.grid.contains(points) & (sample_nearest(ct, points) < _AERATED_HU - hu_offset)).mean()
    if aerated < _MIN_AERATED_FRACTION:
        raise InputError(f"Only {aerated:.0%} of the lobes lie on lung in the CT; give the CT they were drawn on.")


def validate_lobe_positions(centres: Mapping[str, Array]) -> None:
    """Raise `InputError` if the centroids in LPS mm, by the name of the lobe or lung, contradict those names."""
    sides = [[name for name in centres if get_lung_name(name) == lung] for lung in LUNGS]
    if any(centres[left][0] < centres[right][0] for left, right in itertools.product(*sides)):
        raise InputError(f"Left and right are swapped in the lobes; {POSITION_REMEDY}.")
    for upper, lower in (("LUL", "LLL"), ("RUL", "RLL"), ("RUL", "RML")):
        if {upper, lower} <= set(centres) and centres[upper][2] < centres[lower][2] - _HEIGHT_TOLERANCE_MM:
            raise InputError(f"{upper} lies below {lower}; {POSITION_REMEDY}.")
    if {"RML", "RLL"} <= set(centres) and centres["RML"][1] > centres["RLL"][1]:
        raise InputError(f"RML lies behind RLL; {POSITION_REMEDY}.")
