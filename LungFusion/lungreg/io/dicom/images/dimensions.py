"""Splits a series that covers its positions more than once into volumes, by the tags of PS3.3."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import partial
from typing import Any

import numpy as np
from pydicom.dataset import Dataset
from pydicom.tag import Tag

from lungreg.core.grid import Array
from lungreg.io.dicom.datasets import get_image_type, get_number, get_text, get_vector, group_by, list_items

from .frames import Frame
from .phase_labels import PHASE_PARSERS, RESPIRATORY_PARSERS, PhaseLabel
from .stacks import MAX_BLOCK_OVERLAP, get_slice_coordinates, has_repeated_positions, index_positions


class Dimension(StrEnum):
    """What distinguishes the volumes of a series. A value is its name in messages."""

    PHASE = "phase"
    TIME_SLOT = "time slot"
    CARDIAC_PHASE = "cardiac phase"
    TIME_FRAME = "time frame"
    RR_INTERVAL = "R-R interval"
    ENERGY_WINDOW = "energy window"
    ECHO = "echo"
    B_VALUE = "b-value"
    IMAGE_TYPE = "image type"
    KERNEL = "kernel"
    ACQUISITION = "acquisition"
    STACK = "stack"
    FILE = "file"


@dataclass(frozen=True)
class VolumeSlices:
    """The slices of one volume, and its index in each dimension of its series."""

    headers: list[Dataset]
    phase: PhaseLabel | None = None
    indices: tuple[tuple[Dimension, int], ...] = ()  # in the other dimensions, such as (Dimension.ECHO, 2)


@dataclass(frozen=True)
class _DimensionReader:
    key: Dimension
    get_value: Callable[[Dataset], Any]  # sortable; None where the header lacks the tag
    is_index: bool = False  # the value is the volume's number; otherwise its rank is
    is_time: bool = False  # the value may differ among one volume's slices, so only its order counts


def _get_dimension_value(keyword: str, header: Dataset) -> float | None:
    """The tag's value, else an enhanced frame's index in the dimension of that tag (C.7.6.17)."""
    if (value := get_number(header, keyword)) is not None:
        return value
    pointers = [item.get("DimensionIndexPointer") for item in list_items(header, "DimensionIndexSequence")]
    if not pointers or Tag(keyword) not in pointers:
        return None
    indices = get_vector(header, "DimensionIndexValues", len(pointers))
    return None if indices is None else float(indices[pointers.index(Tag(keyword))])


def _is_dynamic_pet(header: Dataset) -> bool:
    stated = get_text(header, "SeriesType").upper()
    return header.Modality == "PT" and ("DYNAMIC" in stated or "DYNAMIC" in get_image_type(header))


def _get_pet_volume_index(header: Dataset) -> int | None:
    """From 0. Image Index runs over R-R intervals, time slots or slices, then slices (C.8.9.4.1.9)."""
    index, count = _get_dimension_value("ImageIndex", header), _get_dimension_value("NumberOfSlices", header)
    return int((index - 1) // count) if index and count else None


def _get_pet_interval(header: Dataset) -> int | None:
    index, count = _get_pet_volume_index(header), _get_dimension_value("NumberOfTimeSlots", header)
    return int(index // count) + 1 if index is not None and count else None


def _get_pet_time_slot(header: Dataset) -> int | None:
    index, count = _get_pet_volume_index(header), _get_dimension_value("NumberOfTimeSlots", header)
    return int(index % count) + 1 if index is not None and count else None


def _get_pet_time_frame(header: Dataset) -> float | None:
    if not _is_dynamic_pet(header):
        return None
    index = _get_pet_volume_index(header)
    return _get_dimension_value("TemporalPositionIndex", header) if index is None else index + 1


def _get_cardiac_trigger_time(header: Dataset) -> float | None:
    """Trigger Time also serves respiratory gates, unless the MR Image module counts cardiac ones."""
    is_cardiac = (_get_dimension_value("CardiacNumberOfImages", header) or 0) > 1
    return _get_dimension_value("TriggerTime", header) if is_cardiac else None


def _get_file_uid(header: Dataset) -> str | None:
    return get_text(header, "SOPInstanceUID") if isinstance(header, Frame) else None


def _make_tag_reader(key: Dimension, keyword: str, **options: bool) -> _DimensionReader:
    return _DimensionReader(key, partial(_get_dimension_value, keyword), **options)


# In order of precedence: a tag that states its meaning precedes one that only correlates with it.
_READERS = (
    _make_tag_reader(Dimension.PHASE, "NominalRespiratoryTriggerDelayTime", is_time=True),
    _make_tag_reader(Dimension.ENERGY_WINDOW, "EnergyWindowVector", is_index=True),
    _make_tag_reader(Dimension.ECHO, "EchoNumbers", is_index=True),
    _make_tag_reader(Dimension.ECHO, "EffectiveEchoTime"),
    _make_tag_reader(Dimension.ECHO, "EchoTime"),
    _make_tag_reader(Dimension.B_VALUE, "DiffusionBValue"),
    _DimensionReader(Dimension.IMAGE_TYPE, partial(get_text, keyword="ImageType")),
    _DimensionReader(Dimension.KERNEL, partial(get_text, keyword="ConvolutionKernel")),
    _make_tag_reader(Dimension.CARDIAC_PHASE, "NominalPercentageOfCardiacPhase"),
    _make_tag_reader(Dimension.CARDIAC_PHASE, "NominalCardiacTriggerDelayTime", is_time=True),
    _DimensionReader(Dimension.CARDIAC_PHASE, _get_cardiac_trigger_time, is_time=True),
    _DimensionReader(Dimension.TIME_FRAME, _get_pet_time_frame, is_index=True),
    _make_tag_reader(Dimension.TIME_FRAME, "TimeSliceVector", is_index=True),
    _make_tag_reader(Dimension.RR_INTERVAL, "RRIntervalVector", is_index=True),
    _DimensionReader(Dimension.RR_INTERVAL, _get_pet_interval, is_index=True),
    _make_tag_reader(Dimension.RR_INTERVAL, "LowRRValue"),
    _make_tag_reader(Dimension.PHASE, "TimeSlotVector", is_index=True),
    _DimensionReader(Dimension.PHASE, _get_pet_time_slot, is_index=True),
    _make_tag_reader(Dimension.PHASE, "TemporalPositionIdentifier", is_index=True),
    _make_tag_reader(Dimension.PHASE, "TemporalPositionIndex", is_index=True),
    _make_tag_reader(Dimension.PHASE, "TriggerTime", is_time=True),
    _make_tag_reader(Dimension.TIME_FRAME, "FrameReferenceTime", is_time=True),
    _make_tag_reader(Dimension.TIME_FRAME, "TemporalPositionTimeOffset", is_time=True),
    _make_tag_reader(Dimension.ACQUISITION, "AcquisitionNumber"),
    _make_tag_reader(Dimension.ACQUISITION, "FrameAcquisitionNumber"),
    _DimensionReader(Dimension.STACK, partial(get_text, keyword="StackID")),
    _DimensionReader(Dimension.FILE, _get_file_uid),
)


def split_into_volumes(headers: list[Dataset]) -> list[VolumeSlices]:
    """The volumes in one stack of parallel slices. Slices that no tag separates stay together."""
    volumes = _split_by_respiratory_label(headers)
    for reader in _READERS:
        if not any(_has_repeats(volume.headers) for volume in volumes):
            break
        volumes = [part for volume in volumes for part in _split_along(volume, reader)]
    if len(volumes) > 1:
        return volumes
    labels = ({parse_label(header) for header in headers} for parse_label in PHASE_PARSERS)
    phase = next((label for label in labels if len(label) == 1 and None not in label), {None}).pop()
    # Unseparated repeats are no phase, so that they cannot be taken for a part of another scan.
    return [VolumeSlices(headers, None if _has_repeats(headers) else phase)]


def _has_repeats(headers: list[Dataset]) -> bool:
    coordinates = get_slice_coordinates(headers)
    return coordinates is not None and has_repeated_positions(coordinates)


def _group_indices[Key: Hashable](keys: Sequence[Key]) -> dict[Key, list[int]]:
    return group_by(range(len(keys)), lambda index: keys[index])


def _are_repeated_volumes(coordinates: Array, groups: Sequence[list[int]]) -> bool:
    """Whether the groups are repeats of one volume, as opposed to blocks or single slices of it."""
    bottoms = np.array([coordinates[group].min() for group in groups])
    tops = np.array([coordinates[group].max() for group in groups])
    min_extent = (tops - bottoms).min()
    return bool(len(groups) > 1 and min_extent > 0 and tops.min() - bottoms.max() > MAX_BLOCK_OVERLAP * min_extent)


def _split_by_respiratory_label(headers: list[Dataset]) -> list[VolumeSlices]:
    coordinates = get_slice_coordinates(headers)
    if coordinates is None:
        return [VolumeSlices(headers)]
    has_repeats = has_repeated_positions(coordinates)
    for parse_label in RESPIRATORY_PARSERS:
        if parse_label(headers[0]) is None:
            continue
        groups = _group_indices([parse_label(header) for header in headers])
        if None in groups or len(groups) < 2:
            continue
        # Phases may also be reconstructed at positions that are offset from each other.
        has_equal_counts = len(set(map(len, groups.values()))) == 1
        if has_repeats or (has_equal_counts and _are_repeated_volumes(coordinates, [*groups.values()])):
            return [
                VolumeSlices([headers[index] for index in groups[phase]], phase)
                for phase in sorted(filter(None, groups))
            ]
    return [VolumeSlices(headers)]


def _split_along(volume: VolumeSlices, reader: _DimensionReader) -> list[VolumeSlices]:
    headers = volume.headers
    if reader.get_value(headers[0]) is None:
        return [volume]
    values, coordinates = [reader.get_value(h) for h in headers], get_slice_coordinates(headers)
    if None in values or coordinates is None or not has_repeated_positions(coordinates):
        return [volume]
    groups = _group_indices((reader.is_time and _rank_by_position(values, coordinates)) or values)
    if not _are_repeated_volumes(coordinates, [*groups.values()]):
        return [volume]
    parts = []
    for rank, value in enumerate(sorted(groups), 1):
        number = int(value) if reader.is_index else rank
        part = replace(volume, headers=[headers[index] for index in groups[value]])
        if reader.key == Dimension.PHASE and volume.phase is None:
            parts.append(replace(part, phase=PhaseLabel(number)))
        else:
            key = Dimension.TIME_SLOT if reader.key == Dimension.PHASE else reader.key
            parts.append(replace(part, indices=(*volume.indices, (key, number))))
    return parts


def _rank_by_position(times: list[float], coordinates: Array) -> list[int]:
    """Each slice's rank in time at its position. Empty unless every position has every rank."""
    positions = _group_indices(index_positions(coordinates).tolist()).values()
    distinct_times = [sorted({times[index] for index in indices}) for indices in positions]
    if len(set(map(len, distinct_times))) > 1:
        return []
    ranks = [0] * len(times)
    for indices, ordered in zip(positions, distinct_times, strict=True):
        for index in indices:
            ranks[index] = ordered.index(times[index])
    return ranks
