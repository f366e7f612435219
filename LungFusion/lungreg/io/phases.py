"""A 4D series on disk, read one phase at a time."""

import math
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import SimpleITK as sitk

from lungreg.core.errors import InputError
from lungreg.core.phase import Phase, create_labels, format_phase_label, infer_percents, normalize_label, parse_label
from lungreg.core.provenance import UNKNOWN, Provenance

from .dicom import is_dicom
from .images import IMAGE_SUFFIXES, open_image, read_voxels
from .inputs import is_path, load_image, read_image
from .paths import PathLike, get_natural_sort_key, require_existing, split_selector
from .records import read_recorded_quality

MAX_PHASE_COUNT = 100
_MAX_CACHE_BYTES = 1e9  # twice the size of a typical 4D CT
_NOT_A_PHASE = re.compile(r"(?i)mask|label|(?<!low)(?<!low[-_ ])dose|(?<![a-z])seg")


@dataclass(frozen=True, eq=False, repr=False)
class Phases(Sequence[sitk.Image]):
    """Volumes that are read when indexed, and not kept. `items` holds each one's `Phase`."""

    items: tuple[Phase, ...]

    @classmethod
    def from_items(cls, items: Sequence[Phase]) -> "Phases":
        """Complete `items`: the default label is "phase <index>", and percentages are inferred from the labels."""
        labels = [item.label or format_phase_label(index) for index, item in enumerate(items)]
        if len(set(map(normalize_label, labels))) < len(labels):
            raise InputError(f"The phases' labels {', '.join(labels)} repeat; give each phase its own label.")
        percents: Sequence[float | None] = infer_percents(labels) or (None,) * len(items)
        completed = (
            replace(item, label=label, percent=percent if item.percent is None else item.percent)
            for item, label, percent in zip(items, labels, percents, strict=True)
        )
        return cls(tuple(completed))

    @property
    def names(self) -> list[str]:
        """The labels, such as "40%" or "phase 3"; never text from a file or its name."""
        return [item.label for item in self.items]

    @property
    def paths(self) -> list[str]:
        """The path of each phase; for DICOM, with the selector of its series."""
        return [item.path for item in self.items]

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Phases(self.items[index])
        return self.items[index].read_volume()

    def with_cache(self) -> "Phases":
        """Return a copy that caches each phase on first access, up to `_MAX_CACHE_BYTES` in total."""
        cache: dict[int, sitk.Image] = {}

        def read_cached(index: int) -> Any:
            image = cache[index] if index in cache else self[index]
            if isinstance(image, sitk.Image) and _count_bytes(image, *cache.values()) < _MAX_CACHE_BYTES:
                cache[index] = image
            return image

        return Phases(tuple(replace(item, source=partial(read_cached, index)) for index, item in enumerate(self.items)))

    def get_provenance_by_label(self) -> dict[str, Provenance]:
        """Return each phase's provenance by its label, without reading voxels."""
        return {item.label: item.provenance for item in self.items}

    def format_labels(self, indices: Iterable[int]) -> str:
        """Join the labels at `indices` as `reference` accepts them, with underscores for spaces."""
        return ", ".join(self.items[index].label.replace(" ", "_") for index in indices)

    def find_index(self, phase: int | str) -> int:
        """Of a phase given by its label, such as "40%", or by a number with one meaning.

        A number may be an index from 0 or the number in a label.
        """
        key, labels = normalize_label(phase), list(map(normalize_label, self.names))
        if key in labels:
            return labels.index(key)
        number = float(key) if re.fullmatch(r"\d+(\.\d+)?", key) else math.nan
        matches = [i for i, label in enumerate(labels) if number in (i, parse_label(label)[0])]
        if len(matches) > 1:
            raise InputError(
                f"The reference {phase} is ambiguous, as an index from 0 or the number in a label; "
                f"give the label, one of {self.format_labels(matches)}."
            )
        if not matches:
            raise InputError(
                f"The reference must be a phase from 0 to {len(self) - 1}, or one of "
                f"{self.format_labels(range(len(self)))}; not {phase}."
            )
        return matches[0]

    def __repr__(self) -> str:
        return f"<Phases: {', '.join(self.names)}>"


def read_phases(paths: PathLike | Iterable[PathLike]) -> Phases:
    """Open a 4D series. Each phase is read when it is indexed.

    Parameters
    ----------
    paths
        Volumes in the order of the breath, a directory of numbered ones, a 4D file or a DICOM 4D CT.

    Examples
    --------
    >>> lungreg.read_phases(["inhale.nrrd", "exhale.nrrd"])
    <Phases: phase 0, phase 1>
    """
    path_list = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    if not path_list:
        raise InputError("No phases were given; give a 4D series, or two or more volumes.")
    for path in path_list:
        require_existing(split_selector(path)[0])
    if len(path_list) > 1:
        return _from_volumes(path_list)
    (path,) = path_list
    volumes = _list_volume_files(Path(path))
    if is_dicom(path):
        if len(volumes) < 2:
            return _from_dicom(path)
        _reject_dicom_images(Path(path))
    if len(volumes) > 1:
        return _from_volumes(_require_numbered(volumes))
    if Path(path).is_dir() and not volumes:
        raise InputError(f"{path} holds no volumes and no DICOM files; choose another directory.")
    return _from_one_file(volumes[0] if volumes else path)


def load_phases(source: Any) -> Phases:
    """Convert the argument or result of `read_phases`, or a sequence of images or `Phase` objects, to `Phases`."""
    if hasattr(source, "GetSize") or not (is_path(source) or isinstance(source, Sequence)):
        raise InputError("The phases must be a list of 3D images, or the path of a 4D series.")
    if is_path(source) or (isinstance(source, list | tuple) and source and all(map(is_path, source))):
        source = read_phases(source)
    if not 2 <= (count := len(source)) <= MAX_PHASE_COUNT:
        raise InputError(f"A series needs 2 to {MAX_PHASE_COUNT} phases, not {count}.")
    if isinstance(source, Phases):
        return source
    if isinstance(source, list | tuple):
        return Phases.from_items(list(map(_create_phase, source)))
    # Any other sequence may read when it is indexed.
    return Phases.from_items([Phase(partial(_load_item, source, index)) for index in range(count)])


def _create_phase(source: Any, label: str = "") -> Phase:
    """From a `Phase`, an image or a path, without reading any voxels."""
    if isinstance(source, Phase):
        return source
    if not is_path(source):
        return Phase(source, label)
    provenance, percent = UNKNOWN, None
    if is_dicom(source):
        from lungreg.io.dicom.catalogue import select_series
        from lungreg.io.dicom.provenance import get_series_provenance

        series = select_series(source, ("image", "dose"))
        provenance = get_series_provenance(series)
        if series.phase and series.phase.kind == "percent" and 0 <= series.phase.number <= 100:
            percent = series.phase.number
    provenance = replace(provenance, quality=read_recorded_quality(split_selector(source)[0]))
    reader = partial(read_image, source)
    return Phase(reader, label, percent, path=os.fspath(source), provenance=provenance)


def _count_bytes(*images: sitk.Image) -> int:
    return sum(image.GetNumberOfPixels() * image.GetSizeOfPixelComponent() for image in images)


def _list_volume_files(directory: Path) -> list[Path]:
    files = sorted(directory.iterdir(), key=get_natural_sort_key) if directory.is_dir() else []
    volumes = [f for f in files if f.name.lower().endswith(IMAGE_SUFFIXES) and f.name[0] != "."]
    # A name such as "segmented_0" excludes a file only if other volumes remain.
    return [file for file in volumes if not _NOT_A_PHASE.search(file.name)] or volumes


def _reject_dicom_images(directory: Path) -> None:
    from lungreg.io.dicom.catalogue import build_catalogue

    if numbers := [series.number for series in build_catalogue(directory) if series.kind == "image"]:
        raise InputError(
            f"{directory} holds both volume files and DICOM images; list the files, "
            f"or choose the DICOM as {directory}#{numbers[0]}"
        )


def _require_numbered(files: list[Path]) -> list[Path]:
    """Return `files` if their names differ only in numbers; other names define no order."""
    for file in files:
        if get_natural_sort_key(file.name)[::2] != get_natural_sort_key(files[0].name)[::2]:
            raise InputError(
                f"{file.parent} holds {files[0].name} and {file.name}, whose names differ by more "
                "than a number; list the phases in order."
            )
    return files


def _from_volumes(paths: Sequence[PathLike]) -> Phases:
    # The number after "#" selects a DICOM series, and is not that of a phase.
    names = ["" if split_selector(path)[1] else os.fspath(path) for path in paths]
    return Phases.from_items(list(map(_create_phase, paths, create_labels(names))))


def _from_dicom(path: PathLike) -> Phases:
    from lungreg.io.dicom.images.cycle import find_phase_series
    from lungreg.io.dicom.images.volumes import read_volume
    from lungreg.io.dicom.provenance import get_series_provenance

    phases = [
        Phase(partial(read_volume, series), label, path=series.path, provenance=get_series_provenance(series))
        for label, series in find_phase_series(path).items()
    ]
    return Phases.from_items(phases)


def _from_one_file(path: PathLike) -> Phases:
    reader = open_image(path)
    size, components = reader.GetSize(), reader.GetNumberOfComponents()
    keys = " ".join(reader.GetMetaDataKeys())
    if "Segment0_ID" in keys:
        raise InputError(f"{path} is a segmentation; give the 4D series of images.")
    is_field = components == 3 and not re.search(r"axis \d index", keys)
    if len(size) == 4 and size[3] > 1 and components == 1:
        count = size[3]
    elif len(size) == 3 and components > 1 and not is_field:  # how ITK presents a sequence
        count = components
    else:
        description = f"one {min(len(size), 3)}D image" if components == 1 else "a vector or colour image"
        raise InputError(f"{path} is {description}; give a 4D series, or two or more volumes.")
    file, labels = os.fspath(path), create_labels(_read_index_values(reader, count))
    phases = [Phase(partial(_read_phase, file, size, index), label, path=file) for index, label in enumerate(labels)]
    return Phases.from_items(phases)


def _read_index_values(reader: sitk.ImageFileReader, count: int) -> list[str]:
    """Those of a Slicer sequence file, each with its unit; empty strings for any other file."""
    for axis in range(4):
        if reader.HasMetaDataKey(key := f"axis {axis} index values"):
            values = list(map(unquote, reader.GetMetaData(key).split()))
            unit_key = f"NRRD_units[{axis}]"
            unit = reader.GetMetaData(unit_key) if reader.HasMetaDataKey(unit_key) else ""
            if len(values) == count:
                return [value + unit for value in values]
    return [""] * count


def _read_phase(path: str, size: tuple[int, ...], index: int) -> sitk.Image:
    reader = open_image(path, is_checked=True)
    if len(size) == 3:
        return sitk.VectorIndexSelectionCast(read_voxels(reader), index)
    reader.SetExtractIndex((0, 0, 0, index))
    reader.SetExtractSize((*size[:3], 0))
    return read_voxels(reader)


def _load_item(images: Sequence[Any], index: int) -> Any:
    return load_image(images[index])
