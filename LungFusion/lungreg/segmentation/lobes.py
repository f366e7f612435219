"""The lobes, or else the two lungs, among the structures of a segmentation."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import ndimage

from lungreg.core.errors import InputError
from lungreg.core.grid import Array
from lungreg.core.structures.structure import Structure
from lungreg.core.volume import Volume, compute_bounding_box
from lungreg.io.paths import split_selector
from lungreg.io.segmentations import list_mask_files

from .lobe_names import LOBES, LUNGS, assign_lobes, get_region, parse_region_name, parse_region_names

# The labels of TotalSegmentator's "total" task in its versions 2 and 1, in the order of LOBES.
_TOTALSEGMENTATOR = (range(10, 15), range(13, 18))
# Of the largest lobe. The organs numbered next to the lobes, such as the pancreas, stay below it.
_MIN_LOBE_FRACTION = 0.1
# Of the lungs, about 10 mL: what a network leaves of a lobe that was resected.
_SPECK_FRACTION = 0.002
# Empirical, from the benchmark's real lobe maps.
_ISLAND_FRACTION = 0.02  # of its lobe
_ISLAND_GAP_MM = 10.0
_LATERAL_PERCENTILES = 20, 80  # of a lung's width: two lungs overlap only beyond them
_SAMPLED_ROWS = 30


def select_lobe_files(lobe_input: Any) -> Any:
    """Return the files named as lobes if `lobe_input` is a directory of masks, else `lobe_input` unchanged.

    Reading all 117 masks of TotalSegmentator takes longer than a fusion.
    """
    directory = lobe_input[0] if isinstance(lobe_input, list | tuple) and len(lobe_input) == 1 else lobe_input
    if not (isinstance(directory, str | os.PathLike) and split_selector(directory)[0].is_dir()):
        return lobe_input
    files = list_mask_files(directory)
    lobes = [path for name, path in files.items() if parse_region_name(name) in LOBES]
    return lobes if len(lobes) > 1 else lobe_input


def find_lobes(
    structures: Sequence[Structure], selection: Mapping[str, str | int] | None = None
) -> dict[str, Structure]:
    """Return the structure of each lobe, or of each lung if there are no lobes, without small distant components.

    The keys are from `LOBES` or `LUNGS`; the structures keep their names. `selection` gives a segment's name or label
    for each lobe.
    """
    names, labels = [s.name for s in structures], [s.label for s in structures]
    if not selection:  # a coded type comes before a name
        names = [get_region(s.classification) or s.name for s in structures]
    parsed = parse_region_names(names)
    specks = _find_specks(structures, parsed)
    regions = {}
    if not selection and not any(parsed):
        regions = _assign_by_label([s for index, s in enumerate(structures) if index not in specks])
    if not regions:
        regions = {region: structures[i] for region, i in assign_lobes(names, labels, selection, specks).items()}
    return {region: replace(s, mask=_remove_islands(s.mask)) for region, s in regions.items()}


def _find_specks(structures: Sequence[Structure], parsed: Sequence[str | None]) -> set[int]:
    """Return the indices of the segments that are too small to be a lobe.

    The lungs are not yet identified, so the five largest candidates approximate their volume.
    """
    volumes_ml = np.nan_to_num([structure.volume_ml for structure in structures])
    candidates = volumes_ml[np.array(parsed, bool)] if any(parsed) else volumes_ml
    min_volume_ml = _SPECK_FRACTION * np.sort(candidates)[-len(LOBES) :].sum()
    return set(np.flatnonzero(volumes_ml < min_volume_ml).tolist())


def _assign_by_label(structures: Sequence[Structure]) -> dict[str, Structure]:
    """Recognise the label schemes of other programs; empty if none applies."""
    filled = {s.label: s for s in structures if s.mask.array.any()}
    if len(structures) <= 2 and (len(filled) == 1 or set(filled) == {1, 2}):
        return _assign_two_regions(list(filled.values()))
    schemes = [
        {lobe: filled[label] for lobe, label in zip(LOBES, labels, strict=True) if label in filled}
        for labels in _TOTALSEGMENTATOR
    ]
    min_volume_ml = _MIN_LOBE_FRACTION * max((s.volume_ml for scheme in schemes for s in scheme.values()), default=0)

    def score_scheme(scheme: dict[str, Structure]) -> tuple[int, bool]:
        large = {lobe for lobe, structure in scheme.items() if structure.volume_ml > min_volume_ml}
        return len(large), large >= {"LUL", "LLL"} or large >= {"RUL", "RLL"}

    best = max(schemes, key=score_scheme)
    return best if score_scheme(best)[1] else {}


def _assign_two_regions(structures: list[Structure]) -> dict[str, Structure]:
    """Distinguish two lungs, which are separated along x in either label order, from two lobes of one lung."""
    total = sum(structure.volume_ml for structure in structures)
    large = [structure for structure in structures if structure.volume_ml > _ISLAND_FRACTION * total]
    components = large if len(large) == 2 else _split_components(large[0])
    if len(components) == 2:
        sides = [np.percentile(_sample_x_positions(component.mask), _LATERAL_PERCENTILES) for component in components]
        for left, right in ((0, 1), (1, 0)):
            if sides[left][0] > sides[right][1]:
                return dict(zip(LUNGS, (components[left], components[right]), strict=True))
    if len(large) == 2:
        return {LOBES[(s.label or 0) - 1]: s for s in sorted(large, key=lambda s: s.label or 0)}
    raise InputError(
        f"The segment {large[0].name} may be a lobe, a lung or both lungs; name it, such as "
        '"Right lung", or give no lobes to have the lungs found in the CT.'
    )


def _split_components(structure: Structure) -> list[Structure]:
    components, _ = ndimage.label(structure.mask.array)
    counts = np.bincount(components.ravel())[1:]
    return [
        replace(structure, mask=Structure.from_mask("", structure.mask.with_values(components == i + 1)).mask)
        for i in np.flatnonzero(counts > _ISLAND_FRACTION * counts.sum())
    ]


def _sample_x_positions(mask: Volume) -> Array:
    """Return the LPS x coordinates in mm of a subsample of the mask's voxels."""
    subsampled = mask.crop((slice(None, None, 1 + min(mask.grid.size) // _SAMPLED_ROWS),) * 3)
    sample = subsampled if subsampled.array.any() else mask
    return sample.grid.get_points(sample.array)[:, 0]


def _remove_islands(mask: Volume) -> Volume:
    """Without the small parts that lie over about `_ISLAND_GAP_MM` from the rest, in any direction.

    Components are labelled on blocks of up to half that size, which costs far less than on voxels.
    """
    spacing = mask.grid.spacing[::-1]
    block_shape = np.maximum(_ISLAND_GAP_MM / 2 // spacing, 1).astype(int)
    counts = mask.array
    for axis, step in enumerate(block_shape):
        starts = np.arange(0, counts.shape[axis], step)
        counts = np.add.reduceat(counts, starts, axis, np.int32)
    window = np.ceil(_ISLAND_GAP_MM / (block_shape * spacing)).astype(int)
    components, _ = ndimage.label(ndimage.maximum_filter(counts > 0, window), np.ones((3, 3, 3)))
    sizes = np.bincount(components.ravel(), counts.ravel())
    is_kept = sizes > _ISLAND_FRACTION * sizes.sum()
    if is_kept[1:].all() or not is_kept.any():
        return mask
    blocks = np.ix_(*(np.arange(n) // step for n, step in zip(mask.grid.shape, block_shape, strict=True)))
    kept = mask.with_values(mask.array & is_kept[components][blocks])
    return kept.crop(compute_bounding_box(kept.array, margin=1))
