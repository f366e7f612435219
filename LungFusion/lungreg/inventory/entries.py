"""One patient's series, each with what it is and what it refers to."""

import datetime
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from pydicom.dataset import Dataset

from lungreg.core.errors import InputError
from lungreg.core.provenance import KRYPTON, UNKNOWN, XENON, Provenance
from lungreg.io.dicom.catalogue import Series, get_object_label, get_series_date, is_picture, scan_files
from lungreg.io.dicom.datasets import get_optional, get_text, group_by, list_items, translate_errors
from lungreg.io.dicom.dose.tags import hash_uid
from lungreg.io.dicom.images.cycle import group_by_scan
from lungreg.io.dicom.images.phase_labels import get_description_stem
from lungreg.io.dicom.images.volumes import compute_series_layout
from lungreg.io.dicom.provenance import get_series_provenance

from .references import create_reference
from .scanning import PatientFiles

type Kind = Literal[
    "CT", "CBCT", "4D CT", "MR", "PET", "SPECT", "perfusion", "ventilation",
    "structures", "plan", "dose", "registration", "other",
]  # fmt: skip

_KINDS_BY_MODALITY: dict[str, Kind] = {"CT": "CT", "MR": "MR", "PT": "PET", "NM": "SPECT"}
_OBJECT_KINDS: dict[str, Kind] = {"RTPLAN": "plan", "REG": "registration"}
_CONE_BEAM = re.compile(r"(?i)cbct|cone.?beam|(?<![a-z])(xvi|obi)(?![a-z])|on.?board|patient verification|halcyon")
_TRACER_WORDS: dict[Kind, str] = {
    "perfusion": r"(?<![a-z])(maa|perf[a-z]*|q)(?![a-z])|macro|albumin",
    "ventilation": r"(?<![a-z])(vent[a-z]*|v)(?![a-z])|technegas|dtpa|pentetate|aerosol",
}
_OTHER_ORGANS = re.compile(r"myo|cardi|heart|stress|brain|cerebr|liver|hepat|mibi|tetrofosmin")


@dataclass(frozen=True, eq=False)
class Entry:
    """A volume, a 4D scan or an RT object. `name`, such as P001-3, and `reference` hold no identifier."""

    kind: Kind
    path: str
    name: str = ""
    reference: str = ""
    is_usable: bool = True
    date: datetime.date | None = None
    description: str = ""
    label: str = ""  # of a plan or a structure set
    device: str = ""
    provenances: tuple[Provenance, ...] = (UNKNOWN,)  # one for each phase
    slice_count: int | None = None
    key: str = ""  # `hash_uid` of an RT object's SOP Instance UID
    linked_keys: frozenset[str] = field(default_factory=frozenset)  # a plan's structure set; a registration's frames
    fraction_count: int | None = None
    structure_names: tuple[str, ...] = ()

    @property
    def provenance(self) -> Provenance:
        return self.provenances[0]


def list_entries(root: Path, patient: PatientFiles, patient_name: str) -> list[Entry]:
    """The patient's entries by date, named `patient_name`-1 and so on. One that cannot be read is not usable."""
    entries: list[Entry] = []
    volumes: list[Series] = []
    for files in patient.series.values():
        try:
            all_series = scan_files(root, files)
            with translate_errors(files[0]):
                entries += [entry for s in all_series if s.kind != "image" for entry in _iter_objects(root, s)]
                for parts in group_by(all_series, lambda series: series.header.filename).values():
                    numbered = (replace(s, number=n * (len(parts) > 1)) for n, s in enumerate(parts, 1))
                    volumes += [series for series in numbered if series.kind == "image"]
        except InputError:
            entries.append(Entry("other", os.path.commonpath(files), is_usable=False))
    phases = [series for series in volumes if series.phase and series.header.Modality == "CT"]
    cycles = [scan for scan in group_by_scan(phases) if _is_cycle(scan)]
    singles = [[series] for series in volumes if not any(series in cycle for cycle in cycles)]
    entries += [_describe_scan(root, scan) for scan in (*cycles, *singles)]
    kinds = list(Kind.__value__.__args__)
    entries.sort(key=lambda entry: (entry.date or datetime.date.max, kinds.index(entry.kind), entry.path))
    return [replace(entry, name=f"{patient_name}-{number}") for number, entry in enumerate(entries, 1)]


def _is_cycle(scan: Sequence[Series]) -> bool:
    stems = {get_description_stem(series.header) for series in scan}
    return len({series.phase for series in scan}) == len(scan) > 1 and len(stems) == 1


def _create_entry(root: Path, kind: Kind, headers: Sequence[Dataset], number: int | None = None) -> Entry:
    header = headers[0]
    return Entry(
        kind,
        os.path.commonpath([each.filename for each in headers]),
        reference=create_reference(root, headers, number),
        date=get_series_date(header),
        description=get_text(header, "SeriesDescription"),
        label=get_object_label(header),
        device=get_text(header, "ManufacturerModelName"),
        key=hash_uid(header.get("SOPInstanceUID")),
    )


def _describe_scan(root: Path, phases: Sequence[Series]) -> Entry:
    """A volume, or the phases of a 4D CT."""
    first, headers = phases[0], [header for series in phases for header in series.headers]
    entry = Entry("other", os.path.commonpath([header.filename for header in headers]))
    try:
        with translate_errors(entry.path):
            provenances = tuple(map(get_series_provenance, phases))
            kind = "4D CT" if len(phases) > 1 else _classify_volume(first, provenances[0])
            entry = _create_entry(root, kind, headers, first.number if len(phases) == 1 else None)
            entry = replace(entry, provenances=provenances, slice_count=first.slice_count)
            slice_counts = {compute_series_layout(series)[0].size[2] for series in phases if kind != "other"}
    except InputError:
        return replace(entry, is_usable=False)
    return replace(entry, is_usable=len(slice_counts) <= 1)


def _classify_volume(series: Series, provenance: Provenance) -> Kind:
    header, acquisition = series.header, provenance.acquisition
    if series.slice_count == 1 or is_picture(header):
        return "other"
    keywords = "SeriesDescription", "ImageID", "ImageType", "ManufacturerModelName", "StationName"
    description, image_id, *others = (get_text(header, keyword).lower() for keyword in keywords)
    kind = _KINDS_BY_MODALITY[header.Modality]
    if kind == "CT" and _CONE_BEAM.search(" ".join([description, *others])):
        return "CBCT"
    if kind != "SPECT" or _OTHER_ORGANS.search(
        f"{description} {acquisition.agent} {get_text(header, 'StudyDescription').lower()}"
    ):
        return kind
    if acquisition.nuclide in (KRYPTON, XENON):
        return "ventilation"
    for text in (acquisition.agent, f"{description} {image_id}"):
        if len(tracers := [tracer for tracer, words in _TRACER_WORDS.items() if re.search(words, text)]) == 1:
            return tracers[0]
    return kind


def _iter_objects(root: Path, series: Series) -> Iterator[Entry]:
    """The entries of a series that is no volume. One series may hold several plans or registrations."""
    if series.kind in ("dose", "structures"):
        entry = _create_entry(root, "dose" if series.kind == "dose" else "structures", series.headers)
        regions = list_items(series.header, "StructureSetROISequence") + list_items(series.header, "SegmentSequence")
        names = tuple(get_text(each, "ROIName") or get_text(each, "SegmentLabel") for each in regions)
        yield replace(entry, provenances=(get_series_provenance(series),), structure_names=names)
    elif kind := _OBJECT_KINDS.get(series.header.Modality):
        for header in series.headers:
            structure_sets = list_items(header, "ReferencedStructureSetSequence")
            keys = [hash_uid(each.get("ReferencedSOPInstanceUID")) for each in structure_sets]
            if matrices := list_items(header, "RegistrationSequence"):
                keys += [get_text(each, "FrameOfReferenceUID") for each in (header, *matrices)]
            groups = list_items(header, "FractionGroupSequence")
            count = sum(int(get_optional(group, "NumberOfFractionsPlanned", 0)) for group in groups)
            entry = _create_entry(root, kind, [header])
            yield replace(entry, linked_keys=frozenset(keys), fraction_count=count or None)
    else:
        yield _create_entry(root, "other", series.headers)
