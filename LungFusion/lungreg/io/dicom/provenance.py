"""The provenance of a DICOM object: its patient, the objects that it refers to, and its acquisition (PS3.3 C.8.4)."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import numpy as np
from pydicom.dataset import Dataset
from pydicom.valuerep import DA, TM

from lungreg.core.provenance import KRYPTON, TECHNETIUM, UNKNOWN, XENON, Acquisition, Provenance, decode_facts
from lungreg.io.dicom.dose.tags import read_dose_metadata, read_private_record
from lungreg.io.dicom.images.frames import Frame
from lungreg.io.paths import PathLike

from .catalogue import Series, read_headers, select_series
from .datasets import get_optional, get_text, list_items, translate_errors

_IDENTIFIER_TAGS = {
    "patient": "PatientName",
    "id": "PatientID",
    "born": "PatientBirthDate",
    "study_date": "StudyDate",
    "series": "SeriesDescription",
}
_PHOTOPEAKS_KEV = {TECHNETIUM: 140.5, KRYPTON: 190.4, XENON: 81.0}
_NUCLIDE_NAMES = {
    TECHNETIUM: r"technetium|99m?\W*tc|tc\W*99",
    KRYPTON: r"krypton|81m?\W*kr|kr\W*81",
    XENON: r"133\W*xe|xe(non)?\W*133",
}
# Workstations often state attenuation correction only in the image's name: IRNC and IRACSC, NoAC and CTAC.
_NAMED_UNCORRECTED = re.compile(r"(?<![A-Z])((NON?|NOT|W/?O|WITHOUT)[ _-]*AC|NAC|IRNC[A-Z]*)(?![A-Z])")
_NAMED_CORRECTED = re.compile(r"(?<![A-Z])(IR|CT)?AC(SC|RR)*(?![A-Z])")


def get_series_provenance(series: Series) -> Provenance:
    """Return the provenance in the headers of `series`."""
    with translate_errors(series.path):
        return _build_provenance(series.headers, os.path.abspath(series.path))


def read_files_provenance(paths: Iterable[PathLike]) -> Provenance:
    """Read the provenance of the files of one series, without their pixel data."""
    headers = [header for path in paths for header in read_headers(Path(path))]
    if not headers:
        return UNKNOWN
    path = os.path.commonpath([os.path.abspath(header.filename) for header in headers])
    with translate_errors(path):
        # Selected by a SOP Instance UID, since one series may hold every phase.
        selector = f"#{headers[0].SOPInstanceUID}" if os.path.isdir(path) else ""
        return _build_provenance(headers, path + selector)


def _build_provenance(headers: list[Dataset], path: str) -> Provenance:
    header = headers[0]
    rt_series = "ReferencedFrameOfReferenceSequence", "RTReferencedStudySequence", "RTReferencedSeriesSequence"
    scans = list_items(header, *rt_series) + list_items(header, "ReferencedSeriesSequence")
    provenance = Provenance(
        path=path,
        patient=get_text(header, "PatientID").strip(),
        frame=_get_frame_of_reference(header),
        series=get_text(header, "SeriesInstanceUID").strip(),
        images=_list_image_uids(headers),
        referenced_series=_collect_values(scans, "SeriesInstanceUID"),
        referenced_images=_list_referenced_uids(_list_source_images(header, scans)),
        modality=get_text(header, "Modality").strip(),
        acquisition=read_acquisition(header),
    )
    if provenance.modality != "RTDOSE":
        return provenance
    return decode_facts(read_private_record(header), replace(provenance, dose=read_dose_metadata(header)))


def _get_frame_of_reference(header: Dataset) -> str:
    """Return the Frame of Reference UID. In a structure set, that of the regions has precedence."""
    regions = list_items(header, "StructureSetROISequence")
    listed = list_items(header, "ReferencedFrameOfReferenceSequence")
    uids = _collect_values(regions, "ReferencedFrameOfReferenceUID")
    return next(iter(uids or _collect_values([header, *listed], "FrameOfReferenceUID")), "")


def _list_source_images(header: Dataset, scans: list[Dataset]) -> list[Dataset]:
    """Return the images that contours or frames refer to; if there are none, all images listed in `scans`."""
    derived = "PerFrameFunctionalGroupsSequence", "DerivationImageSequence", "SourceImageSequence"
    contoured = "ROIContourSequence", "ContourSequence", "ContourImageSequence"
    listed = "ContourImageSequence", "ReferencedInstanceSequence"
    images = list_items(header, *contoured) + list_items(header, *derived)
    return images or [item for scan in scans for keyword in listed for item in list_items(scan, keyword)]


def _collect_values(items: Iterable[Dataset], keyword: str) -> tuple[str, ...]:
    values = (get_optional(item, keyword) for item in items)
    return tuple(dict.fromkeys(str(value).strip() for value in values if value is not None))


def _list_image_uids(headers: list[Dataset]) -> tuple[str, ...]:
    """Return the SOP Instance UIDs; for frames also "UID/number", and the UIDs of their source slices."""
    frames = [header for header in headers if isinstance(header, Frame)]
    sources = [item for f in frames for item in list_items(f, "ConversionSourceAttributesSequence")]
    return (
        *_collect_values(headers, "SOPInstanceUID"),
        *(f"{frame.SOPInstanceUID}/{frame.index + 1}" for frame in frames),
        *_collect_values(sources, "ReferencedSOPInstanceUID"),
    )


def _list_referenced_uids(items: Iterable[Dataset]) -> tuple[str, ...]:
    """Return the referenced UIDs, as "UID/number" for frames, since one file may hold every phase."""
    frames: dict[str, set[int]] = {}
    for item in items:
        for uid in _collect_values([item], "ReferencedSOPInstanceUID"):
            frame_numbers = np.atleast_1d(get_optional(item, "ReferencedFrameNumber", []))
            frames.setdefault(uid, set()).update(map(int, frame_numbers))
    # Some programs name frame 1 of a classic slice.
    return tuple(
        name
        for uid, frame_numbers in frames.items()
        for name in ([uid] if frame_numbers <= {1} else [f"{uid}/{number}" for number in sorted(frame_numbers)])
    )


def read_identifiers(path: PathLike) -> dict[str, str]:
    """Return the patient identifiers of the scan at `path` by key, for a report that requests them."""
    header = select_series(path, ("image", "dose")).header
    with translate_errors(path):
        identifiers = {key: get_text(header, keyword) for key, keyword in _IDENTIFIER_TAGS.items()}
    for key in ("born", "study_date"):
        if len(date := identifiers[key]) == 8:
            identifiers[key] = f"{date[:4]}-{date[4:6]}-{date[6:]}"
    return identifiers | {"patient": ", ".join(filter(None, identifiers["patient"].split("^")))}


def read_acquisition(header: Dataset) -> Acquisition:
    """Read the acquisition tags of an NM or PET `header`. A malformed tag counts as absent."""
    if get_optional(header, "Modality") not in ("NM", "PT"):
        return Acquisition()
    corrections = {str(w).strip().upper() for w in np.ravel(get_optional(header, "CorrectedImage", []))}
    drug = get_optional(header, "RadiopharmaceuticalInformationSequence", [Dataset()])[0]
    agents = get_optional(drug, "Radiopharmaceutical", ""), _get_code_meaning(drug, "Radiopharmaceutical")
    return Acquisition(
        _is_attenuation_corrected(header, corrections),
        _identify_nuclide(header, f"{_get_code_meaning(drug, 'Radionuclide')} {' '.join(agents)}".lower()),
        " ".join(agents).strip().lower(),
        _read_start_time_s(header),
        _read_duration_s(header),
        "DECY" in corrections or _is_activity(header),
    )


def _get_code_meaning(drug: Dataset, concept: str) -> str:
    return str(get_optional(get_optional(drug, f"{concept}CodeSequence", [Dataset()])[0], "CodeMeaning", ""))


def _is_attenuation_corrected(header: Dataset, corrections: set[str]) -> bool | None:
    if "ATTN" in corrections:
        return True
    name = f"{get_optional(header, 'ImageID', '')} {get_optional(header, 'SeriesDescription', '')}".upper()
    if _NAMED_UNCORRECTED.search(name):
        return False
    if _NAMED_CORRECTED.search(name):
        return True
    return False if corrections else None


def _identify_nuclide(header: Dataset, stated: str) -> str:
    """The energy window comes first: a study with two isotopes lists both in either image."""
    windows = get_optional(header, "EnergyWindowInformationSequence", [])
    number = get_optional(header, "EnergyWindowVector", 1) if isinstance(header, Frame) else 1
    for window in windows[number - 1 : number]:
        for limits in get_optional(window, "EnergyWindowRangeSequence", []):
            with suppress(TypeError, ValueError):
                low, high = (float(get_optional(limits, f"EnergyWindow{end}Limit")) for end in ("Lower", "Upper"))
                for nuclide, peak in _PHOTOPEAKS_KEV.items():
                    if low < peak < high:
                        return nuclide
        stated += f" {get_optional(window, 'EnergyWindowName', '')}".lower()
    named = [nuclide for nuclide, pattern in _NUCLIDE_NAMES.items() if re.search(pattern, stated)]
    return named[0] if len(named) == 1 else ""


def _read_start_time_s(header: Dataset) -> float | None:
    """Return seconds since 2000. Series Time is not a fallback, since it is often that of the reconstruction."""
    with suppress(TypeError, ValueError):
        date_time = get_text(header, "AcquisitionDateTime")
        day = get_optional(header, "AcquisitionDate", date_time[:8] or get_optional(header, "StudyDate", ""))
        time = str(get_optional(header, "AcquisitionTime", date_time[8:14])).replace(":", "")
        return (datetime.combine(DA(str(day)), TM(time)) - datetime(2000, 1, 1)).total_seconds()
    return None


def _read_duration_s(header: Dataset) -> float | None:
    with suppress(TypeError, ValueError):
        milliseconds = sum(
            float(get_optional(item, "ActualFrameDuration")) * float(get_optional(item, "NumberOfFramesInRotation"))
            for item in get_optional(header, "RotationInformationSequence", [])
        )
        return milliseconds / 1000 if milliseconds > 0 else None
    return None


def _is_activity(header: Dataset) -> bool:
    codes = list_items(header, "RealWorldValueMappingSequence", "MeasurementUnitsCodeSequence")
    units = [get_text(code, "CodeValue") for code in codes]
    return any("bq" in unit.lower() for unit in (*units, get_text(header, "Units")))
