"""Splits an enhanced or NM multi-frame header into frames, each with the tags of a classic slice."""

from collections.abc import Iterator

from pydicom.dataelem import DataElement
from pydicom.dataset import Dataset
from pydicom.tag import Tag

from lungreg.io.dicom.datasets import get_frame_count, get_image_type, get_optional, get_vector
from lungreg.io.paths import make_corrupt_file_error

_PER_FRAME = "PerFrameFunctionalGroupsSequence"
_SHARED = "SharedFunctionalGroupsSequence"
_OMITTED_TAGS = {Tag(keyword) for keyword in (_PER_FRAME, _SHARED, "NumberOfFrames")}
_FLATTENED_SEQUENCES = [
    Tag(f"{name}Sequence")
    for name in (
        "UnassignedSharedConvertedAttributes",
        "UnassignedPerFrameConvertedAttributes",
        "FrameContent",
        "PixelMeasures",
        "PlanePosition",
        "PlaneOrientation",
        "PixelValueTransformation",
        "RespiratorySynchronization",
        "CardiacSynchronization",
        "MREcho",
        "MRDiffusion",
        "TemporalPosition",
        "SegmentIdentification",
    )
]
_VOLUME_VECTORS = ("EnergyWindowVector", "RRIntervalVector", "TimeSlotVector", "TimeSliceVector")
_RETAINED_SEQUENCES = [Tag(f"{name}Sequence") for name in ("RealWorldValueMapping", "ConversionSourceAttributes")]


class Frame(Dataset):
    """The header of one frame of a multi-frame file."""

    filename: str
    index: int  # in its file, from 0


def is_enhanced(header: Dataset) -> bool:
    """Whether `header` has per-frame functional groups."""
    return bool(get_optional(header, _PER_FRAME))


def split_enhanced_frames(header: Dataset) -> list[Frame]:
    """Return one header for each frame, with its shared and per-frame groups flattened."""
    groups = header[_PER_FRAME].value
    if len(groups) != get_frame_count(header):
        raise make_corrupt_file_error(header.filename)
    shared = [element for element in _list_public_elements(header) if element.tag not in _OMITTED_TAGS]
    shared += [element for group in get_optional(header, _SHARED, ()) for element in _flatten_group(group)]
    return [_create_frame(header, index, [*shared, *_flatten_group(group)]) for index, group in enumerate(groups)]


def _list_public_elements(dataset: Dataset) -> list[DataElement]:
    """Return the public elements. Private ones are numerous and sometimes malformed, so they stay unparsed."""
    return [dataset[tag] for tag in list(dataset.keys()) if not tag.is_private]


def _flatten_group(group: Dataset) -> Iterator[DataElement]:
    for tag in _FLATTENED_SEQUENCES:
        if tag in group and group[tag].value:
            yield from _list_public_elements(group[tag].value[0])
    yield from (group[tag] for tag in _RETAINED_SEQUENCES if tag in group)


def split_indexed_frames(header: Dataset) -> list[Frame]:
    """One header for each frame of a reconstruction that is gated or holds several volumes.

    In each, the indexing vectors (PS3.3 C.8.4.8) hold that frame's value alone. The list is empty
    for any other NM image.
    """
    count = get_frame_count(header)
    vectors = {
        keyword: vector
        for keyword in ("SliceVector", *_VOLUME_VECTORS)
        if (vector := get_vector(header, keyword, count)) is not None
    }
    if "SliceVector" not in vectors or len(vectors) == 1:
        return []
    if len(set(vectors["SliceVector"])) == count and "RECON GATED TOMO" not in get_image_type(header):
        return []
    shared = [element for element in _list_public_elements(header) if element.keyword != "NumberOfFrames"]
    return [
        _create_frame(header, index, [*shared, *(DataElement(k, "US", int(v[index])) for k, v in vectors.items())])
        for index in range(count)
    ]


def _create_frame(header: Dataset, index: int, elements: list[DataElement]) -> Frame:
    """Create frame `index` of the file of `header`. Among `elements`, the last with each tag is used."""
    frame = Frame({element.tag: element for element in elements})
    frame.filename, frame.file_meta, frame.index = header.filename, header.file_meta, index
    return frame
