"""Selects the phases of one 4D scan among the series of a directory."""

from collections import Counter
from typing import Any

import numpy as np

from lungreg.core.errors import InputError
from lungreg.io.dicom.catalogue import Series, build_catalogue, describe_dimensions, filter_series, format_series_list
from lungreg.io.dicom.datasets import get_number, get_optional, get_vector, translate_errors
from lungreg.io.paths import PathLike, split_selector

from .phase_labels import get_description_stem, normalize_cycle_labels
from .stacks import POSITION_TOLERANCE_MM, SPACING_TOLERANCE
from .volumes import compute_series_layout


def group_by_scan(volumes: list[Series]) -> list[list[Series]]:
    """The volumes that have a phase, in one list for each scan."""
    phase_counts = Counter((v.header.get("SeriesInstanceUID"), v.indices) for v in volumes)
    keywords = "Modality", "StudyInstanceUID", "FrameOfReferenceUID", "Rows", "Columns"
    scans: list[tuple[tuple[Any, ...], list[Series]]] = []
    for volume in volumes:
        uid = volume.header.get("SeriesInstanceUID")
        key = (
            *(str(get_optional(volume.header, k)) for k in (*keywords, "ConvolutionKernel")),
            volume.phase is not None and volume.phase.kind != "index",
            volume.indices,
            uid if phase_counts[uid, volume.indices] > 1 else None,  # a series with its own phases
        )
        for scan_key, scan in scans:
            if scan_key == key and _has_same_voxel_size(scan[0], volume):
                scan.append(volume)
                break
        else:
            scans.append((key, [volume]))
    return [scan for _, scan in scans]


def _has_same_voxel_size(first: Series, second: Series) -> bool:
    for keyword, length, atol in (("PixelSpacing", 2, 0), ("SliceThickness", 1, POSITION_TOLERANCE_MM)):
        sizes = [get_vector(series.header, keyword, length) for series in (first, second)]
        first_mm, second_mm = (np.zeros(length) if size is None else size for size in sizes)
        if not np.allclose(first_mm, second_mm, SPACING_TOLERANCE, atol):
            return False
    return True


def find_phase_series(path: PathLike) -> dict[str, Series]:
    """Return the phases by label, in respiratory order. "DIRECTORY#2" selects the scan that contains series 2."""
    root = split_selector(path)[0]
    catalogue = build_catalogue(root)
    with translate_errors(path):
        selected = filter_series(path, catalogue, ("image",))
        scans = group_by_scan([s for s in catalogue if s.phase is not None and s.kind == "image"])
    cycles = [scan for scan in scans if len(scan) > 1 and any(series in selected for series in scan)]
    if not cycles and len(selected) == 1:
        compute_series_layout(selected[0])  # raises a more specific error for projections or duplicate slices
        raise InputError(f"{path} is one 3D volume; give a 4D series, or two or more volumes.")
    if not cycles and (dimensions := describe_dimensions(selected)):
        raise InputError(
            f"{root} holds {dimensions}, which no tag ties to the breath: {format_series_list(selected)}; if they "
            f"are breathing phases, list them in order, as in {selected[0].path} {selected[1].path}"
        )
    if len(cycles) > 1:
        raise InputError(
            f"{root} holds several 4D scans, beginning with {format_series_list([c[0] for c in cycles])}; "
            f"choose one by that number, as in {cycles[0][0].path}"
        )
    cycle = cycles[0] if cycles else selected
    labels = normalize_cycle_labels([series.phase for series in cycle if series.phase]) if cycles else []
    phases = dict(zip(labels, cycle, strict=False))
    if len(phases) < len(cycle) or len({get_description_stem(series.header) for series in cycle}) > 1:
        raise InputError(
            f"{root} holds series that are not plainly the phases of one scan: {format_series_list(cycle)}; "
            f"list the phases in order, as in {cycle[0].path} {cycle[1].path}"
        )
    _require_same_slices(cycle)
    _require_all_time_slots(cycle, root)
    return {phase.name: phases[phase] for phase in sorted(phases)}


def _require_all_time_slots(cycle: list[Series], root: PathLike) -> None:
    slot_count = get_number(cycle[0].header, "NumberOfTimeSlots")
    if slot_count is not None and len(cycle) < slot_count:
        raise InputError(
            f"{root} has {len(cycle)} of the {slot_count:g} time slots of a gated series; "
            "copy or export the whole series."
        )


def _require_same_slices(cycle: list[Series]) -> None:
    """Require equal slice counts: only the other phases reveal that one lacks its first or last slices."""
    counts = [compute_series_layout(series)[0].size[2] for series in cycle]
    if min(counts) < max(counts):
        raise InputError(
            f"{cycle[counts.index(min(counts))].path} has missing slices, with {min(counts)} where "
            f"another phase has {max(counts)}; export it again, or list the phases one by one."
        )
