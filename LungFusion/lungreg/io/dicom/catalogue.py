"""Lists the series in a DICOM file or directory, and selects among them."""

import filecmp
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import date
from functools import lru_cache
from pathlib import Path
from typing import Any

from pydicom.config import IGNORE
from pydicom.dataset import Dataset
from pydicom.uid import UID, MediaStorageDirectoryStorage

from lungreg.core.errors import InputError, mark_private
from lungreg.io.dicom.images.dimensions import Dimension, split_into_volumes
from lungreg.io.dicom.images.frames import is_enhanced, split_enhanced_frames, split_indexed_frames
from lungreg.io.dicom.images.phase_labels import PhaseLabel
from lungreg.io.dicom.images.stacks import JoinedBlocks, is_indexed_frame, join_blocks, split_into_stacks
from lungreg.io.paths import PathLike, make_corrupt_file_error, require_existing, split_selector, walk_files

from . import find_sop_class_uid, has_dicom_header, is_dicom_file
from .datasets import (
    get_frame_count,
    get_image_type,
    get_number,
    get_optional,
    get_text,
    list_items,
    read_dataset,
    translate_errors,
)

_KINDS = dict.fromkeys(("CT", "MR", "PT", "NM"), "image")  # by modality
_KINDS |= {"RTDOSE": "dose", "RTSTRUCT": "structures", "SEG": "structures"}
_KIND_DESCRIPTIONS = {
    "image": "a CT, MR, PET or reconstructed SPECT volume",
    "dose": "an RTDOSE",
    "structures": "an RTSTRUCT or a SEG",
}
_STORAGE_CLASS_ROOT = "1.2.840.10008.5.1.4.1.1."
_MODALITY_BY_CLASS = {  # PS3.4 table B.5-1
    _STORAGE_CLASS_ROOT + suffix: modality
    for modality, suffixes in {
        "CT": "2 2.1 2.2",
        "MR": "4 4.1 4.4",
        "NM": "20",
        "PT": "128 128.1 130",
        "RTDOSE": "481.2",
        "RTSTRUCT": "481.3",
        "RTPLAN": "481.5 481.8",
        "REG": "66.1 66.3",
        "SEG": "66.4 66.7",
    }.items()
    for suffix in suffixes.split()
}
_OTHER_MODALITY = "OT"
_STANDARD_MODALITIES = {
    *_MODALITY_BY_CLASS.values(),
    *(_OTHER_MODALITY, "CR", "DOC", "DX", "KO", "PR", "RTIMAGE", "RTRECORD", "SR", "US", "XA"),
}
# By a word in the name of the SOP class, or a value of Image Type.
_NON_VOLUME_TYPES = {
    "Secondary Capture": "screen capture",
    "Spectroscopy": "spectroscopy",
    "SCREEN SAVE": "screen capture",
    "LOCALIZER": "localizer",
}
_DATE_KEYWORDS = "RTPlanDate", "StructureSetDate", "AcquisitionDate", "SeriesDate", "StudyDate"
_MAX_LISTED_SERIES = 40
_TIMESTAMP_RESOLUTION_NS = 2e9  # FAT's; a younger file could change again without a new time
_NUMBER = re.compile(r"\d+(?:\.\d+)*")  # a UID counts as one


@dataclass(frozen=True, eq=False)
class Series:
    """One volume, dose or structure set. A 4D series gives one of these for each volume.

    `headers` has one for each file, or for each frame of an enhanced image.
    """

    path: str  # what selects it: the path as given, with #number if there are others
    number: int
    headers: list[Dataset]
    phase: PhaseLabel | None
    indices: tuple[tuple[Dimension, int], ...] = ()  # in dimensions other than the phase
    blocks: JoinedBlocks = field(default_factory=JoinedBlocks)
    plan_label: str = ""  # of a dose, if its RTPLAN is among the same files

    @property
    def header(self) -> Dataset:
        return self.headers[0]

    @property
    def kind(self) -> str:
        """One of "image", "dose", "structures", "projections" and "other"."""
        if self.header.Modality == "NM" and not _is_reconstructed(self.header):
            return "projections"
        return _get_kind(self.header)

    @property
    def slice_count(self) -> int:
        return sum(map(get_frame_count, self.headers))

    def matches_selector(self, selector: str) -> bool:
        """Whether `selector` is this series' number, its Series Instance UID, or the SOP Instance UID of a file."""
        if selector.isdigit():
            return selector == str(self.number)
        files = (header.get("SOPInstanceUID") for header in (*self.headers, *self.blocks.omitted))
        return selector == self.header.get("SeriesInstanceUID") or selector in files


def get_series_date(header: Dataset) -> date | None:
    """The date on which the object was made or acquired, else that of its study."""
    for keyword in _DATE_KEYWORDS:
        with suppress(ValueError):
            return date.fromisoformat(get_text(header, keyword).strip().replace(".", ""))
    return None


def get_object_label(header: Dataset) -> str:
    """The label of a plan or a structure set. It is free text, which may identify a patient."""
    return " ".join((get_text(header, "RTPlanLabel") or get_text(header, "StructureSetLabel")).split())


def _describe_series(series: Series) -> str:
    """For an error message. Dates and free text from the header are marked as private."""
    with translate_errors(series.path):
        modality = str(series.header.Modality)
        description = " ".join(get_text(series.header, "SeriesDescription").split())
        series_date, label = get_series_date(series.header), get_object_label(series.header)
        private_details = f" of {series_date}" * bool(series_date) + f' labelled "{label}"' * bool(label)
        private_details += f' for plan "{series.plan_label}"' * bool(series.plan_label)
        details = [series.phase.name] if series.phase else []
        details += [f"{name} {number}" for name, number in series.indices]
        if series.kind == "projections":
            details.append("not a reconstructed volume")
        elif series.kind in ("image", "dose"):
            details.append(f"{series.slice_count} slice{'s' * (series.slice_count != 1)}")
        elif series.kind == "other" and modality in _KINDS:
            details.append(_get_non_volume_type(series.header) or "no voxels")
    return (
        f"#{series.number}"
        + (f" {modality}" if modality in _STANDARD_MODALITIES else mark_private(f" {modality}"))
        + (mark_private(f' "{description}"') if description else "")
        + (f" ({', '.join(details)})" if details else "")
        + (mark_private(private_details) if private_details else "")
    )


def _is_reconstructed(header: Dataset) -> bool:
    """Whether an NM image is a reconstructed volume. Without an Image Type, a Slice Vector implies one."""
    stated = get_image_type(header)
    is_untyped = len(stated) < 3 and "SliceVector" in header
    return "RECON TOMO" in stated or is_untyped or is_indexed_frame(header)


def _get_sop_class(header: Dataset) -> UID:
    return UID(str(header.get("SOPClassUID") or header.file_meta.get("MediaStorageSOPClassUID", "")))


def _get_non_volume_type(header: Dataset) -> str | None:
    class_name, stated = _get_sop_class(header).name, get_image_type(header)
    return next((name for key, name in _NON_VOLUME_TYPES.items() if key in class_name or key in stated), None)


def _get_kind(header: Dataset) -> str:
    kind = _KINDS.get(str(header.Modality), "other")
    if kind == "other" or _get_non_volume_type(header):
        return "other"
    if "Rows" in header or "StructureSetROISequence" in header:
        return kind
    # Reports, raw data and meshes carry the modality of their scan, and an RTDOSE may be a DVH alone.
    is_truncated = _MODALITY_BY_CLASS.get(_get_sop_class(header)) in _KINDS and not any(
        keyword in header for keyword in ("DoseUnits", "DVHSequence", "SurfaceSequence")
    )
    if is_truncated:
        raise make_corrupt_file_error(header.filename)
    return "other"


def _get_group_key(header: Dataset) -> tuple[Any, ...]:
    """Return a key that is equal for the slices of one series, and sorts independently of file names."""
    kind, number = _get_kind(header), get_number(header, "SeriesNumber")
    is_multi_frame = kind in ("image", "dose") and (get_frame_count(header) > 1 or is_indexed_frame(header))
    is_whole_file = kind == "structures" or is_multi_frame
    return (
        (*_KIND_DESCRIPTIONS, "other").index(kind),
        number or 0,
        str(header.get("SeriesInstanceUID", "")),
        str(header.get("SOPInstanceUID", header.filename)) if is_whole_file else "",
        str(header.Modality),
        kind == "image" and _is_colour(header),
    )


def _is_colour(header: Dataset) -> bool:
    return bool(get_optional(header, "SamplesPerPixel", 1) != 1)


type _ReadErrors = list[tuple[InputError, set[str]]]  # of unreadable files, with the kinds that they may affect


class Catalogue(list[Series]):
    """The series of a file or directory, numbered from 1."""

    read_errors: _ReadErrors


def read_headers(file: Path) -> Sequence[Dataset]:
    """A file's header, or one for each frame of an enhanced image or a gated SPECT."""
    header = read_dataset(file)
    with translate_errors(file):
        if header.file_meta.get("MediaStorageSOPClassUID") == MediaStorageDirectoryStorage:
            return []
        if not get_optional(header, "Modality"):
            header.Modality = _MODALITY_BY_CLASS.get(_get_sop_class(header), _OTHER_MODALITY)
        if _get_kind(header) != "image":
            return [header]
        return split_enhanced_frames(header) if is_enhanced(header) else split_indexed_frames(header) or [header]


def build_catalogue(root: Path) -> Catalogue:
    """List the series in the file or directory `root`, from the headers alone. Duplicate files count once.

    The result is cached until a file changes, because a task requests it for each phase and export.
    """
    files = tuple(walk_files(require_existing(root).absolute()))
    stamps = tuple((s.st_ino, s.st_size, s.st_ctime_ns, s.st_mtime_ns) for s in map(os.stat, files))
    newest = max((max(stamp[2:]) for stamp in stamps), default=0)
    is_cacheable = time.time_ns() - newest > _TIMESTAMP_RESOLUTION_NS
    parts, unreadable = (_scan_files if is_cacheable else _scan_files.__wrapped__)(root.absolute(), files, stamps)
    catalogue = Catalogue(
        replace(series, path=f"{root}#{number}" if len(parts) > 1 else str(root), number=number)
        for number, series in enumerate(parts, 1)
    )
    catalogue.read_errors = unreadable
    return catalogue


def scan_files(root: Path, files: Sequence[Path]) -> list[Series]:
    """The series in some `files` below `root`, without path and number. Unreadable files are left out."""
    return _scan_files.__wrapped__(root, tuple(files), None)[0]


@lru_cache(4)
def _scan_files(root: Path, files: tuple[Path, ...], _stamps: object) -> tuple[list[Series], _ReadErrors]:
    groups: dict[tuple[Any, ...], list[Dataset]] = {}
    kinds: dict[Path, str] = {}
    originals: dict[tuple[str, ...], Path] = {}
    read_errors: dict[Path, InputError] = {}
    for file in files:
        try:
            if not is_dicom_file(file):
                raise make_corrupt_file_error(file)
            with translate_errors(file):
                parts = [(_get_group_key(header), header) for header in read_headers(file)]
        except InputError as error:
            read_errors[file] = error
            continue
        if parts:
            first = parts[0][1]
            kinds[file] = _get_kind(first)
            identity = str(first.get("SOPInstanceUID")), str(first.get("ImagePositionPatient"))
            original = originals.setdefault(identity, file)
            if original == file or not filecmp.cmp(original, file, shallow=False):
                for group, header in parts:
                    groups.setdefault(group, []).append(header)
    if not groups:
        for file in filter(is_dicom_file, read_errors):
            raise read_errors[file]
        raise InputError(f"{root} holds no DICOM images; give the directory that the scan is in.")
    with translate_errors(root):
        all_series = [series for key in sorted(groups) for series in _split_group(groups[key])]
        all_series = _attach_plan_labels(all_series)
    return all_series, [(error, _infer_affected_kinds(file, kinds)) for file, error in read_errors.items()]


def _attach_plan_labels(all_series: list[Series]) -> list[Series]:
    plans = [header for series in all_series if series.header.Modality == "RTPLAN" for header in series.headers]
    labels = {plan.get("SOPInstanceUID"): get_object_label(plan) for plan in plans}

    def find_label(series: Series) -> str:
        references = list_items(series.header, "ReferencedRTPlanSequence") if labels and series.kind == "dose" else []
        return ", ".join(filter(None, (labels.get(each.get("ReferencedSOPInstanceUID")) for each in references)))

    return [replace(series, plan_label=find_label(series)) for series in all_series]


def _split_group(headers: list[Dataset]) -> Iterator[Series]:
    """The volumes among the headers of one `_get_group_key`, still without path and number."""
    if _get_kind(headers[0]) not in ("image", "dose"):
        yield Series("", 0, headers, None)
        return
    for stack in split_into_stacks(headers):
        for volume in split_into_volumes(stack):
            slices, blocks = join_blocks(volume.headers)
            yield Series("", 0, slices, volume.phase, volume.indices, blocks)


def format_series_list(all_series: Sequence[Series]) -> str:
    """List `all_series` for the message of an `InputError`, with free text marked as private."""
    omitted_count = len(all_series) - _MAX_LISTED_SERIES
    return ", ".join(map(_describe_series, all_series[:_MAX_LISTED_SERIES])) + (
        f" and {omitted_count} more" if omitted_count > 0 else ""
    )


def filter_series(path: PathLike, catalogue: Catalogue, kinds: Sequence[str]) -> list[Series]:
    """Return the series that match the selector of `path` and have the first of `kinds` that occurs."""
    root, selector = split_selector(path)
    selected = [s for s in catalogue if selector is None or s.matches_selector(selector)]
    if not selected:
        raise InputError(f"{root} has no series #{selector}; choose among {format_series_list(catalogue)}.")
    # Projections come last, so that their reader can report why they are unusable.
    for kind in (*kinds, *["projections"] * ("image" in kinds)):
        for error, affected_kinds in catalogue.read_errors:
            if kind in affected_kinds:
                raise error
        if matches := [series for series in selected if series.kind == kind]:
            return _drop_non_volumes(matches) if kind == "image" else matches
    raise InputError(f"{path} holds only {format_series_list(selected)}; give {_KIND_DESCRIPTIONS[kinds[0]]}.")


def _drop_non_volumes(images: list[Series]) -> list[Series]:
    """Omit pictures beside any scan, and lone slices beside a scan of their modality."""
    scans = [series for series in images if not is_picture(series.header)] or images
    modalities = {series.header.Modality for series in scans if series.slice_count > 1}
    return [s for s in scans if s.slice_count > 1 or s.header.Modality not in modalities]


def is_picture(header: Dataset) -> bool:
    """Whether this is a capture or a report page that is stored in a scan's SOP class."""
    has_geometry = header.Modality == "NM" or any(
        get_optional(header, keyword) for keyword in ("ImagePositionPatient", "ImageOrientationPatient")
    )
    return _is_colour(header) or not has_geometry


def describe_dimensions(volumes: Sequence[Series]) -> str:
    """What separates the volumes, if all are parts of one series; otherwise empty."""
    uids = {volume.header.get("SeriesInstanceUID") for volume in volumes}
    if len(uids) > 1 or not all(volume.phase or volume.indices for volume in volumes):
        return ""
    names = dict.fromkeys(name for volume in volumes for name, _ in volume.indices)
    if len({volume.phase for volume in volumes}) > 1:
        names = {Dimension.PHASE: None} | names
    is_gated = Dimension.PHASE in names or Dimension.CARDIAC_PHASE in names
    adjective = "gated " if is_gated else "dynamic " if Dimension.TIME_FRAME in names else ""
    return f"a {adjective}series with one volume for each {' and '.join(names)}" if names else ""


def require_single_series(matches: list[Series], path: PathLike) -> Series:
    """Return the only one of `matches`; otherwise raise an `InputError` that lists them."""
    if len(matches) > 1:
        raise InputError(
            f"{path} holds {describe_dimensions(matches) or 'several series'}: {format_series_list(matches)}; "
            f"choose one by its number, as in {matches[0].path}"
        )
    return matches[0]


def find_series(path: PathLike, kinds: Sequence[str]) -> list[Series]:
    """Read the catalogue of `path`, and apply `filter_series`."""
    return filter_series(path, build_catalogue(split_selector(path)[0]), kinds)


def select_series(path: PathLike, kinds: Sequence[str]) -> Series:
    """Return the only series that `find_series` finds, for `kinds` such as ("image", "dose")."""
    return require_single_series(find_series(path, kinds), path)


def _infer_affected_kinds(file: Path, readable: Mapping[Path, str]) -> set[str]:
    """Return the kinds of series to which an unreadable `file` may belong. `readable` has each other file's kind."""
    if not has_dicom_header(file):
        return _infer_kinds_from_name(file, readable)
    with file.open("rb") as stream:
        sop_class = UID(find_sop_class_uid(stream), IGNORE)
    if "Storage" not in sop_class.name:  # unknown to pydicom, so it may be anything
        return set(_KINDS.values())
    return {_KINDS.get(_MODALITY_BY_CLASS.get(sop_class, ""), "other")}


def _infer_kinds_from_name(file: Path, readable: Mapping[Path, str]) -> set[str]:
    """Return the kinds of the files with the same name pattern. A failed copy leaves an empty file with no header."""
    words = _NUMBER.split(file.name)
    if len(words) == 1:
        return set()
    similar_files = [
        other
        for other in readable
        if other.suffix.lstrip(".0123456789") == file.suffix.lstrip(".0123456789")
        and other.parent == file.parent
        and _NUMBER.split(other.name) == words
    ]
    numbers = sorted(set(map(_parse_last_number, similar_files)))
    is_contiguous = len(numbers) > 1 and numbers[-1] - numbers[0] < len(numbers)
    if is_contiguous and not numbers[0] - 1 <= _parse_last_number(file) <= numbers[-1] + 1:
        return set()
    return {readable[other] for other in similar_files}


def _parse_last_number(file: Path) -> int:
    return int(re.findall(r"\d+", file.name)[-1])
