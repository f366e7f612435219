"""Identifies lobes and lungs by the name or label of a segment."""

import itertools
import re
from collections.abc import Collection, Mapping, Sequence

from lungreg.core.errors import InputError
from lungreg.core.structures.classification import Classification
from lungreg.core.structures.name_parser import parse_structure_name

LOBES = ("LUL", "LLL", "RUL", "RML", "RLL")  # labels 1 to 5
LUNGS = ("Left lung", "Right lung")
ZONES = tuple(f"{side} {level} zone" for side in ("Left", "Right") for level in ("upper", "middle", "lower"))
_SKY, _LILAC, _BLUE = (0.55, 0.85, 1.0), (0.6, 0.6, 1.0), (0.15, 0.3, 1.0)
_RIGHT = (0.45, 0.95, 0.35), (0.9, 0.35, 0.95), (0.0, 0.6, 0.55)
REGION_COLOURS = dict(zip((*LOBES, *ZONES), (_SKY, _BLUE, *_RIGHT, _SKY, _LILAC, _BLUE, *_RIGHT), strict=True))


def get_lung_name(region: str) -> str:
    """Return the element of `LUNGS` that contains a lobe, zone or lung."""
    return LUNGS[region[0] == "R"]


def get_region(classification: Classification) -> str | None:
    """Return an element of `LOBES` or `LUNGS`; None for any other structure, and for a part of one."""
    anatomy, side = classification.anatomy, classification.side
    if classification.role != "organ" or classification.is_cropped or not anatomy:
        return None
    if side not in ("left", "right"):
        return None
    return get_lung_name(side[0].upper()) if anatomy == "lung" else f"{side[0]}{anatomy[0]}l".upper()


def parse_region_name(name: str) -> str | None:
    """Return the lobe or lung that `name` denotes; None if it has any further word, such as "nodule"."""
    return get_region(parse_structure_name(name))


def parse_region_names(names: Sequence[str]) -> list[str | None]:
    """Apply `parse_region_name` to each name, ignoring a prefix common to all five lobes, as in exported files."""
    regions = [parse_region_name(name) for name in names]
    common = itertools.takewhile(lambda column: len(set(column)) == 1, zip(*names, strict=False))
    prefix = re.sub(r"[^\W_]*$", "", "".join(column[0] for column in common))
    unprefixed = [parse_region_name(name.removeprefix(prefix)) for name in names]
    return unprefixed if not any(regions) and set(unprefixed) >= set(LOBES) else regions


def infer_lobe_assignment(
    names: Sequence[str], labels: Sequence[int | None], ignored: Collection[int] = ()
) -> dict[str, int]:
    """Return the index of the segment of each lobe, or else of each lung; empty if two denote one region.

    It is also empty for the labels 1 and 2 alone, which are more often lungs than lobes. The segments at the indices
    `ignored` are skipped.
    """
    regions = parse_region_names(names)
    values = {label for index, label in enumerate(labels) if index not in ignored}
    if not any(regions) and values <= {1, 2, 3, 4, 5} and not values <= {1, 2}:
        regions = [LOBES[(label or 0) - 1] if label in values else None for label in labels]
    regions = [None if index in ignored else region for index, region in enumerate(regions)]
    candidates = LOBES if set(regions) & set(LOBES) else LUNGS
    if any(regions.count(region) > 1 for region in candidates):
        return {}
    return {region: regions.index(region) for region in candidates if region in regions}


def assign_lobes(
    names: Sequence[str],
    labels: Sequence[int | None],
    selection: Mapping[str, str | int] | None,
    ignored: Collection[int] = (),
) -> dict[str, int]:
    """Return the index of the segment of each region, or raise `InputError`.

    `selection` gives a segment's name or label for each lobe. Without it, see `infer_lobe_assignment`.
    """
    if not selection:
        if assignment := infer_lobe_assignment(names, labels, ignored):
            return assignment
        raise InputError(
            f"The lobes cannot be told from the segments {', '.join(names[:8])}{' ...' * (len(names) > 8)}; "
            f"say which is which of {', '.join(LOBES)}."
        )
    assignment = {}
    for key, segment in selection.items():
        lobe = parse_region_name(key)
        matches = [i for i, name in enumerate(names) if name == str(segment)]
        matches = matches or [i for i, label in enumerate(labels) if str(label) == str(segment)]
        if lobe not in LOBES:
            raise InputError(f"{key!r} is not a lobe; use {', '.join(LOBES)}.")
        if len(matches) != 1 or matches[0] in assignment.values():
            raise InputError(f"{lobe} needs one segment of its own, which {segment!r} is not; choose again.")
        assignment[lobe] = matches[0]
    return {lobe: assignment[lobe] for lobe in LOBES if lobe in assignment}
