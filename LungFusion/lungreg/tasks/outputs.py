"""The kinds of output that results have, and the one writer that turns them into files."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING

import numpy as np

from lungreg.core.grid import Array, Grid
from lungreg.core.quality import Quality
from lungreg.core.structures.structure import Structure
from lungreg.core.table import Field, Table
from lungreg.core.volume import Volume
from lungreg.io.images import write_image, write_transform
from lungreg.io.segmentations import write_seg_nrrd
from lungreg.io.sheets import write_table
from lungreg.numerics.mapping import Mapping

if TYPE_CHECKING:  # pydicom takes long to import, and most runs write no DICOM
    from lungreg.io.dicom.catalogue import Series


@dataclass(frozen=True, eq=False)
class Segmentation:
    """Structures that are written to one .seg.nrrd, or to one node."""

    structures: list[Structure]
    grid: Grid  # with which their voxels are aligned
    cropped: bool = False  # the file holds only the box that they fill


@dataclass(frozen=True, eq=False)
class PointsOutput:
    """Points that are written to a CSV file, or to a markups node."""

    positions: Array  # (n, 3) in LPS mm


@dataclass(frozen=True, eq=False)
class Plot:
    """A table's other columns against its first. It is a node in Slicer; files have the report."""

    table: Table
    y_title: str


@dataclass(frozen=True, eq=False)
class PerPhase:
    """Files numbered by phase, or a sequence in Slicer."""

    items: dict[int, Output]


@dataclass(frozen=True, eq=False)
class FileOutput:
    """What exists only on disk, such as DICOM. Its output's name is that of its file or directory."""

    write: Callable[[Path], object]
    is_referenced: bool = False  # by other outputs, which are written only once it is there


type Output = Mapping | Volume | Segmentation | PointsOutput | Table | Plot | PerPhase | FileOutput


def with_verdict(output: Output, quality: Quality) -> Output:
    """An image or a segmentation with `quality` joined to its provenance; any other output unchanged."""

    def add_quality[Item: (Volume, Structure)](item: Item) -> Item:
        joined = quality.joined(item.provenance.quality or quality)
        return replace(item, provenance=replace(item.provenance, quality=joined))

    if isinstance(output, Segmentation):
        return replace(output, structures=list(map(add_quality, output.structures)))
    return add_quality(output) if isinstance(output, Volume) else output


def write_output(output: Output, directory: Path, name: str) -> None:
    """Write `output` into `directory` as `name` plus the suffix of its type. A `Plot` has no file."""
    match output:
        case Mapping():
            write_transform(output.to_transform(), directory / f"{name}.h5")
        case Volume():
            # Compression pays for sparse volumes; for a CT it takes longer than the task.
            is_sparse = np.mean(np.nan_to_num(output.array[::7, ::7, ::7]) == 0) > 0.5
            write_image(output.to_image(), directory / f"{name}.nrrd", compress=bool(is_sparse))
        case Segmentation(structures, grid, cropped):
            write_seg_nrrd(structures, directory / f"{name}.seg.nrrd", None if cropped else grid)
        case PointsOutput(positions):
            write_output(Table.from_fields([Field(axis, axis) for axis in "lps"], positions.tolist()), directory, name)
        case Table():
            write_table(output, directory / f"{name}.csv")
        case FileOutput(write):
            write(directory / name)


def flatten_outputs(outputs: dict[str, Output]) -> Iterator[tuple[str, Output]]:
    """Each output with its name. A `PerPhase` yields its items, with the phase index in their names."""
    for name, output in outputs.items():
        if isinstance(output, PerPhase):
            stem, dot, suffix = name.partition(".")
            yield from ((f"{stem}_{i:02}{dot}{suffix}", item) for i, item in output.items.items())
        else:
            yield name, output


@dataclass(frozen=True, eq=False)
class DicomReference:
    """A DICOM input, or without a path a CT that an earlier output writes."""

    grid: Grid
    path: str = ""


class DicomFiles:
    """Creates a result's DICOM outputs. They reference each other and the inputs, whose headers are read once."""

    def __init__(self) -> None:
        self._series: dict[DicomReference, Series] = {}

    def _get_series(self, scan: DicomReference) -> Series:
        from lungreg.io.dicom.catalogue import select_series

        if scan.path and scan not in self._series:
            self._series[scan] = select_series(scan.path, ("image",))
        return self._series[scan]

    def export_ct(self, image: Volume, beside: DicomReference, description: str) -> tuple[FileOutput, DicomReference]:
        """A directory of CT slices in the study of `beside`, and the reference to it for later outputs."""
        scan = DicomReference(image.grid)

        def write(path: Path) -> None:
            from lungreg.io.dicom.images.ct_export import write_dicom_ct

            self._series[scan] = write_dicom_ct(
                image, path, reference=self._get_series(beside), description=description
            )

        return FileOutput(write, is_referenced=True), scan

    def export_structures(self, structures: Sequence[Structure], scan: DicomReference, label: str) -> FileOutput:
        """An RTSTRUCT on `scan`, with the Structure Set Label `label`."""

        def write(path: Path) -> None:
            from lungreg.io.dicom.structures.export import write_dicom_structures

            write_dicom_structures(structures, path, reference=self._get_series(scan), label=label)

        return FileOutput(write)

    def export_dose(self, dose: Volume, scan: DicomReference) -> FileOutput:
        """An RTDOSE on `scan`."""

        def write(path: Path) -> None:
            from lungreg.io.dicom.dose.export import write_dicom_dose

            write_dicom_dose(dose, path, reference=self._get_series(scan))

        return FileOutput(write)

    def export_registration(self, mapping: Mapping, fixed: DicomReference, moving: DicomReference) -> FileOutput:
        """A spatial registration object. `mapping` takes points from `fixed` to `moving`."""

        def write(path: Path) -> None:
            from lungreg.io.dicom.registration_export import write_dicom_registration

            result = SimpleNamespace(mapping=mapping, fixed_grid=fixed.grid, moving_grid=moving.grid)
            write_dicom_registration(result, path, fixed=self._get_series(fixed), moving=self._get_series(moving))

        return FileOutput(write)
