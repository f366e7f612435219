"""References to the series of an export that hold no path below it, since such paths often hold patients' names.

In EXPORT#id-KEY-LEVEL, KEY is a hash of one file's identity, and the series lies in the directory
LEVEL levels above that file. At level 0 it is the file itself, and a further -NUMBER selects one of its volumes.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from lungreg.core.errors import InputError
from lungreg.io.dicom import is_dicom_file
from lungreg.io.paths import split_selector, walk_files

if TYPE_CHECKING:  # pydicom takes long to import, and a batch may have no references
    from pydicom.dataset import Dataset

_SELECTOR = re.compile(r"id-(?P<key>[0-9a-f]+)-(?P<level>\d+)(?:-(?P<number>\d+))?")
_PATIENT_ID_TAG = 0x00100020


def _compute_key(header: "Dataset") -> str:
    """With the patient's ID, since careless anonymizers repeat UIDs."""
    from lungreg.io.dicom.dose.tags import hash_uid

    return hash_uid(f"{header.get('SOPInstanceUID')} {header.get('PatientID')}")


def create_reference(root: Path, headers: Sequence["Dataset"], number: int | None = None) -> str:
    """The reference to the files of `headers` below `root`. `number` selects a volume of a single file."""
    first = min(headers, key=lambda header: str(header.filename))
    common_path = Path(os.path.commonpath([header.filename for header in headers]))
    level = len(Path(first.filename).parts) - len(common_path.parts)
    return f"{root}#id-{_compute_key(first)}-{level}" + (f"-{number}" if number and not level else "")


def is_reference(path: Path) -> bool:
    """Whether `path` is what `create_reference` returns."""
    return bool(_SELECTOR.fullmatch(path.name.rpartition("#")[2])) and "#" in path.name


@dataclass(frozen=True)
class ResolvedReference:
    """The location of a reference's series.

    Attributes
    ----------
    path
        With its selector.
    patient_files
        If `directory` holds several patients: the files below it that may be this patient's. Otherwise empty.
    """

    path: Path
    directory: Path
    patient_files: tuple[Path, ...] = ()


def _read_identity(file: Path) -> "Dataset | None":
    """The tags up to Patient ID, so a file that is truncated after them still has its patient. None if unreadable."""
    from pydicom.filereader import read_partial

    from lungreg.io.dicom.datasets import translate_errors

    if is_dicom_file(file):
        with suppress(InputError), translate_errors(file), file.open("rb") as stream:
            header = read_partial(stream, lambda tag, *_: tag > _PATIENT_ID_TAG, force=True)
            _compute_key(header)  # pydicom decodes, and may raise, on the first access
            return header
    return None


def resolve_references(references: Iterable[Path]) -> dict[Path, ResolvedReference]:
    """The location of each reference that is found. Each export is read once."""
    pending: dict[Path, dict[str, list[tuple[Path, re.Match[str]]]]] = {}
    for reference in dict.fromkeys(references):
        root, selector = split_selector(reference)
        if match := _SELECTOR.fullmatch(selector or ""):
            pending.setdefault(root, {}).setdefault(match["key"], []).append((reference, match))
    resolved = {}
    for root, by_key in pending.items():
        # By directory and Patient ID. A file without an ID, such as a damaged one, may be any patient's.
        files: dict[Path, dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))
        locations = []
        for file in walk_files(root):
            header, directories = _read_identity(file), file.parents[: len(file.relative_to(root).parts)]
            patient_id = str(header.get("PatientID") or "").strip() if header else ""
            for directory in directories:
                files[directory][patient_id].append(file)
            if header is None:
                continue
            for reference, match in by_key.pop(_compute_key(header), ()):
                path = (file, *directories)[min(int(match["level"]), len(directories))]
                selector = match["number"] if path == file else header.SOPInstanceUID
                location = Path(f"{path}#{selector}") if selector else path
                locations.append((reference, location, file.parent if path == file else path, patient_id))
        for reference, location, directory, patient_id in locations:
            by_patient = files[directory]
            is_shared = bool(patient_id) and len(by_patient) - ("" in by_patient) > 1
            patient_files = (*by_patient[patient_id], *by_patient.get("", ())) if is_shared else ()
            resolved[reference] = ResolvedReference(location, directory, patient_files)
    return resolved
