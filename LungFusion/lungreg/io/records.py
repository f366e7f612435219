"""The run record of an output directory: the checksums of its files, and their quality."""

import hashlib
import json
from pathlib import Path
from typing import Any

from lungreg.core.dose_metadata import DoseMetadata
from lungreg.core.quality import Quality

RUN_RECORD_NAME, PARTIAL_RECORD_NAME = "run.json", "unfinished.json"
GUIDE_POSITIONS_KEY = "guide_places"  # in "settings": positions of the guides in the fixed image
FORMAT_VERSION = 2  # of an output directory. A record without one is of version 1
_MAX_RECORD_BYTES = 20_000_000  # far above the size of any run record


def compute_sha256(file: Path) -> str:
    """Return the hexadecimal SHA-256 digest of `file`."""
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def read_record(file: Path) -> dict[str, Any]:
    """Parse a run record; return an empty dict if `file` is missing, malformed or from another program."""
    try:
        record = json.loads(file.read_bytes()) if file.stat().st_size < _MAX_RECORD_BYTES else {}
        # The record is untrusted input: reject file names outside its directory.
        is_inside = all(
            isinstance(entry["sha256"], str) and not Path(name).anchor and ".." not in name
            for name, entry in record["files"].items()
        )
        return dict(record) if is_inside and "lungreg" in record["versions"] else {}
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return {}


def get_recorded_files(record: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return each file's "sha256", "verdict", "reasons" and "findings", by relative name.

    A file inherits the quality of the run, without its notes, unless it was retained from an earlier run
    and has that run's. Records of format 1 have no findings.
    """
    quality: dict[str, Any] = {key: record[key] for key in ("verdict", "reasons") if key in record}
    if findings := [finding for finding in record.get("findings", ()) if finding["severity"] != "note"]:
        quality["findings"] = findings
    return {name: entry if "verdict" in entry else quality | entry for name, entry in record.get("files", {}).items()}


def _has_checksum(file: Path, entry: dict[str, Any] | None) -> bool:
    return entry is not None and file.is_file() and compute_sha256(file) == entry["sha256"]


def read_recorded_quality(path: Path) -> Quality | None:
    """Return the recorded quality of an unmodified output file or directory of slices; None if good or absent."""
    path = path.resolve()
    for record_name in (RUN_RECORD_NAME, PARTIAL_RECORD_NAME):
        for name, entry in get_recorded_files(read_record(path.parent / record_name)).items():
            file = path.parent / name
            if entry.get("verdict") in ("check", "failed") and file.is_relative_to(path) and _has_checksum(file, entry):
                return Quality.from_record(entry)
    return None


def read_recorded_guides(path: Path) -> tuple[tuple[float, ...], ...]:
    """Return the guide positions (fixed image, LPS mm) of the unmodified output transform at `path`."""
    record = read_record(path.resolve().parent / RUN_RECORD_NAME)
    positions = record.get("settings", {}).get(GUIDE_POSITIONS_KEY, ())
    is_guided = positions and path.stem != "inverse" and _has_checksum(path, record.get("files", {}).get(path.name))
    return tuple(map(tuple, positions)) if is_guided else ()


def read_recorded_dose(path: Path) -> DoseMetadata | None:
    """Return the metadata of a dose in an output directory of format 1, where only the record holds it."""
    if path.stem not in ("dose", "total_dose"):
        return None
    record = read_record(path.resolve().parent / RUN_RECORD_NAME)
    if "format" in record or not _has_checksum(path, record.get("files", {}).get(path.name)):
        return None
    if path.stem == "dose":
        return DoseMetadata().with_facts("file", unit="Gy") if path.suffix == ".nrrd" else None
    doses, settings = record.get("inputs", {}).get("dose"), record.get("settings", {})
    is_one_course = (isinstance(doses, str) or len(doses or ()) == 1) and "delivered" not in settings
    return DoseMetadata().with_facts(
        "file", unit="Gy", quantity=settings.get("quantity"), scope="plan" if is_one_course else "sum"
    )
