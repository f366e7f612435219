"""Sorts the files of an export by patient and series. It keeps no header, so its memory is that of the paths."""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from lungreg.core.errors import InputError
from lungreg.core.progress import Progress
from lungreg.io.dicom import is_dicom_file
from lungreg.io.dicom.datasets import get_text, group_by, list_items, read_dataset, translate_errors
from lungreg.io.paths import walk_files


@dataclass(eq=False)
class PatientFiles:
    """One patient's files, by Series Instance UID, and what their headers call the patient."""

    patient_id: str
    birth_date: str
    names: dict[str, None] = field(default_factory=dict)
    series: dict[str, list[Path]] = field(default_factory=dict)
    frames: set[str] = field(default_factory=set)
    has_images: bool = False

    def merge(self, other: "PatientFiles") -> None:
        """Add the files of `other`."""
        self.frames |= other.frames
        self.has_images |= other.has_images
        for uid, files in other.series.items():
            self.series.setdefault(uid, []).extend(files)


@dataclass(frozen=True)
class ExportFiles:
    """The patients in the order of their first files, and the files that belong to none."""

    patients: list[PatientFiles]
    damaged_files: list[Path]
    other_file_count: int


def scan_export(root: Path, progress: Progress) -> ExportFiles:
    """Read the header of each file below `root`."""
    patients: dict[tuple[str, ...], PatientFiles] = {}
    files, damaged_files, other_file_count = list(walk_files(root)), [], 0
    for index, file in enumerate(files):
        progress(index / len(files), "Reading headers")
        if not is_dicom_file(file):
            other_file_count += 1
            continue
        try:
            with translate_errors(file):
                header = read_dataset(file)
                keywords = "PatientID", "PatientBirthDate", "PatientName", "StudyInstanceUID", "SeriesInstanceUID"
                patient_id, birth_date, name, study, series = (get_text(header, k).strip() for k in keywords)
                datasets = header, *list_items(header, "ReferencedFrameOfReferenceSequence")
                frames = {get_text(each, "FrameOfReferenceUID") for each in datasets} - {""}
                is_image = "Rows" in header and get_text(header, "Modality") not in ("RTDOSE", "SEG")
        except InputError:
            damaged_files.append(file)
            continue
        if "SOPInstanceUID" not in header:  # such as a DICOMDIR
            other_file_count += 1
            continue
        key = patient_id or name or study, name, birth_date
        patient = patients.setdefault(key, PatientFiles(patient_id, birth_date))
        patient.names |= {name: None} if name else {}
        patient.merge(PatientFiles("", "", series={series: [file]}, frames=frames, has_images=is_image))
    return ExportFiles(_adopt_by_frame(_merge_by_id(patients)), damaged_files, other_file_count)


def _merge_by_id(patients: dict[tuple[str, ...], PatientFiles]) -> list[PatientFiles]:
    """One ID is one patient, unless birth dates differ or names share no word, as after careless anonymization."""
    merged: list[PatientFiles] = []
    for keys in group_by(patients, lambda key: key[0]).values():
        people: list[PatientFiles] = []
        for patient in (patients[key] for key in keys):
            if same := next((each for each in people if _may_be_same_person(each, patient)), None):
                same.merge(patient)
                same.names, same.birth_date = same.names | patient.names, same.birth_date or patient.birth_date
            else:
                people.append(patient)
        merged += people
    return merged


def _may_be_same_person(first: PatientFiles, second: PatientFiles) -> bool:
    words = [{word for name in each.names for word in split_name(name)} for each in (first, second)]
    has_same_name = not all(words) or not words[0].isdisjoint(words[1])
    return has_same_name and len({first.birth_date, second.birth_date} - {""}) < 2


def split_name(name: str) -> frozenset[str]:
    """The words of a person's name, without case or accents."""
    letters = "".join(each for each in unicodedata.normalize("NFKD", name) if not unicodedata.combining(each))
    return frozenset(re.findall(r"[^\W_]+", letters.casefold()))


def _adopt_by_frame(patients: list[PatientFiles]) -> list[PatientFiles]:
    """RT objects that were anonymized apart from their scan join the only patient with their frame of reference."""
    owner_counts = Counter(frame for patient in patients if patient.has_images for frame in patient.frames)
    owners = {f: patient for patient in patients if patient.has_images for f in patient.frames if owner_counts[f] == 1}
    claim_counts = Counter(frame for patient in patients if not patient.has_images for frame in patient.frames)
    remaining = []
    for patient in patients:
        candidates = {owners.get(frame) if claim_counts[frame] == 1 else None for frame in patient.frames}
        if not patient.has_images and len(candidates) == 1 and (owner := candidates.pop()):
            owner.merge(patient)
        else:
            remaining.append(patient)
    return remaining
