"""Assigns what a system has exported to the cases: DICOM by frame of reference, and other files by name."""

import re
from collections import abc
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lungreg.core.errors import InputError
from lungreg.core.provenance import Provenance
from lungreg.course.scans import find_frames_in_file, list_registration_files
from lungreg.dose.loading import as_list
from lungreg.io.inputs import is_path, load_transform
from lungreg.io.paths import require_existing, walk_files
from lungreg.numerics.mapping import Mapping

from .result import CASE_DESCRIPTIONS, Case

_CASE_NAMES = ", ".join(CASE_DESCRIPTIONS)
_SIDECAR_SUFFIXES = ".raw", ".zraw", ".csv", ".json", ".log", ".html", ".pdf", ".png", ".xlsx"


@dataclass(frozen=True, eq=False)
class Submission:
    """One registration of `case`. `fixed` is deformed or original; None if its file does not state that."""

    case: Case
    mapping: Mapping
    fixed: str | None


def load_submissions(sources: Any, cases: Sequence[Case], original_frame: str) -> Iterator[Submission]:
    """Read the `registrations` of `commission`, one at a time."""
    by_name = {case.name: case for case in cases}
    named = sources.items() if isinstance(sources, abc.Mapping) else [(None, item) for item in as_list(sources)]
    for name, source in named:
        if name is not None and name not in by_name:
            raise InputError(f"No case is named {name!r}; choose among {_CASE_NAMES}.")
        candidates = cases if name is None else [by_name[name]]
        if is_path(source) and (files := _list_exported_registrations(require_existing(source))):
            submissions = (each for file in files for each in _read_dicom(file, candidates, original_frame))
            if (first := next(submissions, None)) is None:
                raise InputError(
                    f"{source} does not register {name or 'a case'} of this CT with its original; give the CT "
                    "from which the cases were made, and the registrations of their series."
                )
            yield first
            yield from submissions
        elif name is not None:
            yield Submission(by_name[name], _load_mapping(source), None)
        else:
            yield from (Submission(by_name[n], _load_mapping(path), None) for n, path in _find_named_files(source))


def _list_exported_registrations(root: Path) -> list[Path]:
    """The DICOM registrations below `root`, without the answers in a subdirectory `truth`."""
    return list_registration_files(file for file in walk_files(root) if "truth" not in file.relative_to(root).parts)


def _load_mapping(source: Any, *ends: Provenance) -> Mapping:
    transform = load_transform(source, *ends)
    return Mapping.from_transform(getattr(transform, "mapping", transform), "A registration")


def _read_dicom(file: Path, cases: Sequence[Case], original_frame: str) -> Iterator[Submission]:
    """A deformable object can be read only in the direction in which it was made."""
    original = Provenance(frame=original_frame)
    frames = find_frames_in_file(file, [original_frame, *(case.frame for case in cases)])
    for case in cases:
        if {case.frame, original_frame} <= frames:
            deformed = Provenance(frame=case.frame)
            with suppress(InputError):
                mapping = _load_mapping(file, deformed, original)
                yield Submission(case, mapping, "deformed")
                continue
            yield Submission(case, _load_mapping(file, original, deformed), "original")


def _parse_case_name(path: Path) -> str | None:
    names = (
        set(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", path.name).lower())) & CASE_DESCRIPTIONS.keys()
    )
    return names.pop() if len(names) == 1 else None


def _find_named_files(source: Any) -> list[tuple[str, Path]]:
    """`source` itself if it or its directory is named after a case, else its children that are."""
    if not is_path(source):
        raise InputError(f"A transform in memory names no case; give a dict by case: {_CASE_NAMES}.")
    path = require_existing(source)
    if name := _parse_case_name(path) or (path.is_file() and _parse_case_name(path.absolute().parent)):
        return [(name, path)]
    children = sorted(path.iterdir()) if path.is_dir() else []
    children = [each for each in children if each.suffix.lower() not in _SIDECAR_SUFFIXES and each.name[0] != "."]
    if not (named := [(name, child) for child in children if (name := _parse_case_name(child))]):
        raise InputError(
            f"{source} holds no DICOM registration and names no case; put one of {_CASE_NAMES} in its name."
        )
    return named
