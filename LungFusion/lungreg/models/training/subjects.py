"""Finds training subjects among files and directories, and loads them."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lungreg.core.errors import InputError
from lungreg.io.dicom import is_dicom
from lungreg.io.images import IMAGE_SUFFIXES
from lungreg.io.inputs import is_path, read_image
from lungreg.io.landmarks.reader import read_correspondences, read_landmarks
from lungreg.io.paths import PathLike, require_existing, split_selector
from lungreg.io.segmentations import SHAPE_SUFFIXES, read_shape
from lungreg.numerics.masks.shapes import as_shape
from lungreg.shapes.shape import Shape, downsample_mask

_TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
_PHASE_PATTERN = re.compile(r"(in|ex)(hale|spiration|piration|sp|p)(?![a-z])", re.IGNORECASE)


def _list_files(paths: Iterable[PathLike], suffixes: tuple[str, ...]) -> list[tuple[str, Path]]:
    """Return each file with its name, or with its path if names repeat. A DICOM directory counts as one file."""
    files = []
    for path in map(Path, paths):
        require_existing(split_selector(path)[0])
        entries = path.iterdir() if path.is_dir() else ()
        matches = sorted(entry for entry in entries if entry.name.lower().endswith(suffixes) and entry.name[0] != ".")
        if path.is_dir() and not matches and not is_dicom(path):
            raise InputError(f"{path} holds no {', '.join(suffixes)} files; choose another directory.")
        files += matches or [path]
    has_unique_names = len({file.name for file in files}) == len(files)
    return [(file.name if has_unique_names else str(file), file) for file in files]


def collect_shape_files(paths: Iterable[PathLike]) -> dict[str, Any]:
    """Return the shape files that `paths` name or contain, by subject name."""
    return dict(_list_files(paths, SHAPE_SUFFIXES))


def collect_breaths(paths: Iterable[PathLike]) -> dict[str, Any]:
    """Return (inhale, exhale) by subject name: the points of a table, or two files paired by their names."""
    breaths: dict[str, Any] = {}
    pairs: dict[str, dict[str, tuple[str, Path]]] = {}
    for name, file in _list_files(paths, (*SHAPE_SUFFIXES, *_TABLE_SUFFIXES, ".mrk.json", ".fcsv")):
        phases = _PHASE_PATTERN.findall(file.name)
        if len(phases) == 1:
            pairs.setdefault(_PHASE_PATTERN.sub("", name).lower(), {})[phases[0][0].lower()] = name, file
        elif split_selector(file)[0].suffix.lower() in _TABLE_SUFFIXES:
            breaths[name] = read_correspondences(file)
        else:
            raise InputError(f"{file} does not say which phase it is; put inhale or exhale in its name.")
    for pair in pairs.values():
        if len(pair) < 2:
            ((_, file),) = pair.values()
            raise InputError(f"{file} has no partner; name the two phases alike but for inhale and exhale.")
        breaths[pair["in"][0]] = pair["in"][1], pair["ex"][1]
    return breaths


def load_training_shape(source: Any, name: str) -> Shape:
    """Load a path or an in-memory shape, and downsample it. `name` is the subject's, for error messages."""
    mask = read_shape(source) if is_path(source) else as_shape(source, f"The shape of {name}")
    return Shape.from_mask(downsample_mask(mask))


def load_phase(source: Any) -> Any:
    """Read a path as an image, a shape or points, by its suffix. Any other `source` is returned unchanged."""
    if not is_path(source):
        return source
    name = split_selector(source)[0].name.lower()
    if (name.endswith(IMAGE_SUFFIXES) and ".seg." not in name) or is_dicom(source):
        return read_image(source)
    return read_shape(source) if name.endswith(SHAPE_SUFFIXES) else read_landmarks(source)
