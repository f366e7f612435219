"""The values that a panel's rows had for a run, which are stored with that run."""

import itertools
import json
import re
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import slicer

from ..runs import Run
from .form import Choices

type Snapshot = dict[str, str | list[Any]]  # by key: the value as text, or the selected nodes

_MAX_CHECKSUM_BYTES = 1e6  # a larger file is described by its size and modification time
_MAX_ENTRY_COUNT = 200  # of a directory, which is described again at each refresh


def takeSnapshot(choices: Choices, keys: Iterable[str]) -> Snapshot:
    """Return the current values of the rows with these `keys`, except those that affect no result."""
    boundKeys = [key + suffix for key in keys for suffix in ("", "Node", "Segment")]
    values = {
        key: choices.rawReaders[key]() for key in boundKeys if key in choices.rawReaders.keys() - choices.passiveKeys
    }
    return {key: _normalize(value) for key, value in values.items()}


def _normalize(value: Any) -> str | list[Any]:
    if value is None or isinstance(value, slicer.vtkMRMLNode):
        return [value] if value else []
    return value if isinstance(value, list) else str(value)


def storeSnapshot(run: Run, snapshot: Snapshot) -> None:
    """Store `snapshot` in `run`. Nodes become references, since their IDs can change when a scene is loaded."""
    for key, value in snapshot.items():
        for index, node in enumerate(value if isinstance(value, list) else ()):
            run[f"choice.{key}.{index}"] = node
    run.setText("Choices", json.dumps({k: len(v) if isinstance(v, list) else v for k, v in snapshot.items()}))


def loadSnapshot(run: Run) -> Snapshot:
    """Return what `storeSnapshot` stored, with None for each deleted node."""
    return {
        key: value if isinstance(value, str) else [run[f"choice.{key}.{index}"] for index in range(value)]
        for key, value in json.loads(run.getText("Choices") or "{}").items()
    }


def findChangedKey(choices: Choices, snapshot: Snapshot) -> str | None:
    """Return the key of the first row whose value differs from `snapshot`, or None."""
    current = takeSnapshot(choices, snapshot)
    return next((key for key, value in current.items() if value != snapshot.get(key, value)), None)


def _isRunDirectory(path: Path) -> bool:
    """Return whether `path` is a directory that a panel wrote, such as inventory-1. It may lie among the inputs."""
    from lungreg.io.records import RUN_RECORD_NAME

    return bool(re.fullmatch(r"[A-Za-z]+-\d+", path.name)) and (path / RUN_RECORD_NAME).is_file()


def _describePath(path: Path) -> int | None:
    """Return a checksum of a file, or of the first entries of a directory; None if `path` cannot be read."""
    try:
        if path.is_file() and path.stat().st_size < _MAX_CHECKSUM_BYTES:
            return zlib.crc32(path.read_bytes())
        entries = itertools.filterfalse(_isRunDirectory, path.iterdir() if path.is_dir() else [path])
        statuses = [entry.lstat() for entry in itertools.islice(entries, _MAX_ENTRY_COUNT)]
        return zlib.crc32(repr(sorted((each.st_size, each.st_mtime_ns) for each in statuses)).encode())
    except OSError:
        return None


def describeFiles(choices: Choices, keys: Iterable[str]) -> dict[str, int | None]:
    """Return the checksum of the file or directory that each path edit among the rows `keys` names, by key."""
    paths = {key: getattr(choices.widgets.get(key), "currentPath", "") for key in keys}
    return {key: _describePath(Path(path)) for key, path in paths.items() if path}


def findChangedFile(choices: Choices, run: Run) -> str | None:
    """Return the key of the first row whose file differs from that which `run` read. A deleted file is no change."""
    stored = json.loads(run.getText("Files") or "{}")
    return next(
        (key for key, value in describeFiles(choices, stored).items() if value not in (None, stored[key])), None
    )
