"""Structure files (segmentations, label maps, directories of masks, DICOM, surfaces) and the `Structures` list."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import SimpleITK as sitk

from lungreg.core.errors import InputError
from lungreg.core.grid import Grid
from lungreg.core.provenance import Provenance
from lungreg.core.quality import GOOD
from lungreg.core.structures.structure import (
    Colour,
    Structure,
    as_structures,
    build_label_layers,
    compute_common_grid,
    get_palette_colour,
    is_label_array,
)
from lungreg.core.structures.terminology import build_segment_tags
from lungreg.core.table import Field, Table
from lungreg.core.validation import expand_to_3d
from lungreg.core.volume import Volume
from lungreg.numerics.masks.shapes import as_shape, split_shape
from lungreg.numerics.thread_pool import map_parallel

from . import sheets
from .dicom import is_dicom
from .images import IMAGE_SUFFIXES, read_image_file, write_image
from .output import stage_file
from .paths import PathLike, get_natural_sort_key, make_corrupt_file_error, split_selector, to_utf8_path

MESH_SUFFIXES = (".stl", ".obj", ".ply", ".vtk", ".vtp", ".vtm")
SHAPE_SUFFIXES = MESH_SUFFIXES + IMAGE_SUFFIXES
_MAX_CONCURRENT_MASKS = 8  # each is as large as its scan until it is cropped
_MULTI_FRAME_CAPTURES = ("1.2.840.10008.5.1.4.1.1.7.2", "1.2.840.10008.5.1.4.1.1.7.3")
_STRUCTURE_FIELDS = (
    Field("structure", "Structure"),
    Field("volume_ml", "Volume", "mL"),
    Field("reasons", "Doubts"),
    Field("role", "Role"),
    Field("role_source", "Role from"),
)
type LabelEntries = dict[int | None, tuple[str, Colour | None]]  # name and colour by label value

# Slicer's headings in its order, without case or punctuation.
_LABEL_HEADINGS = ("labelvalue", "name", "colorr", "colorg", "colorb")


def _get_stem(file: Path) -> str:
    return Path(file.stem if file.suffix.lower() == ".gz" else file.name).stem.removesuffix(".seg")


def _is_mesh(path: PathLike) -> bool:
    return split_selector(path)[0].suffix.lower() in MESH_SUFFIXES


def _read_non_raster(path: PathLike) -> list[Structure] | None:
    """Read the structures of DICOM, a directory or a surface; return None for an image file."""
    if is_dicom(path):
        return _read_dicom_structures(path)
    if split_selector(path)[0].is_dir():
        # One file for each structure, as TotalSegmentator and Slicer export them.
        if structures := _read_mask_files(list(list_mask_files(path).values()), skip_scans=True):
            return structures
        raise InputError(f"{path} holds no masks, surfaces or DICOM; give a segmentation.")
    if _is_mesh(path):
        from .meshes import read_surfaces

        return read_surfaces(path)
    return None


def _read_dicom_structures(path: PathLike) -> list[Structure]:
    from lungreg.io.dicom.catalogue import select_series
    from lungreg.io.dicom.datasets import read_dataset
    from lungreg.io.dicom.structures import rtstruct, seg

    header = read_dataset(Path(path)) if os.path.isfile(path) else None
    if header is None or header.get("SOPClassUID") not in _MULTI_FRAME_CAPTURES:
        series = select_series(path, ("structures",))
        return seg.read_dicom_seg(series) if series.header.Modality == "SEG" else rtstruct.read_structure_set(series)
    # A label map that ITK saved as .dcm, as lungmask does.
    if "PerFrameFunctionalGroupsSequence" not in header:
        raise InputError(f"{path} does not say where its slices lie; save it as NRRD or NIfTI.")
    try:
        return as_structures(sitk.ReadImage(to_utf8_path(path), imageIO="GDCMImageIO"), str(path))
    except RuntimeError as error:
        raise make_corrupt_file_error(Path(path)) from error


def list_mask_files(path: PathLike) -> dict[str, Path]:
    """Return the image and surface files of the directory `path`, by structure name."""
    directory, selector = split_selector(path)
    files = sorted(directory.iterdir(), key=get_natural_sort_key)
    files = [f for f in files if f.name.lower().endswith(SHAPE_SUFFIXES) and f.name[0] != "."]
    stems = [_get_stem(file) for file in files]
    return {
        stem if stems.count(stem) == 1 else file.name: Path(f"{file}#{selector}" if selector else file)
        for stem, file in zip(stems, files, strict=True)
    }


def _read_mask_files(paths: Sequence[Path], *, skip_scans: bool) -> list[Structure]:
    per_file = map_parallel(partial(_read_mask_file, skip_scans=skip_scans), paths, max_threads=_MAX_CONCURRENT_MASKS)
    return [structure for structures in per_file for structure in structures]


def _read_mask_file(path: Path, *, skip_scans: bool) -> list[Structure]:
    """Read one of several files. An empty mask, such as that of a resected organ, gives no structure."""
    file, structures = split_selector(path)[0], _read_non_raster(path)
    if not structures:
        image = expand_to_3d(read_image_file(path))
        values = sitk.GetArrayViewFromImage(image)
        if not image.HasMetaDataKey("Segment0_ID"):
            max_value = values.max()
            is_scan = skip_scans and (values.ndim > 3 or (max_value > 1 and not is_label_array(values)))
            if is_scan or (max_value == 0 and not values.any()):
                return []
        structures = _from_image(image, file)
    # A binary mask takes its file's name. Its label value is not unique among the files.
    if len(structures) == 1 and structures[0].name.isdigit():
        return [replace(structures[0], name=_get_stem(file), label=None)]
    return structures


def _from_image(image: sitk.Image, file: Path) -> list[Structure]:
    return _apply_label_table(as_structures(image, str(file)), file.parent, _get_stem(file))


def read_structure_list(path: PathLike) -> list[Structure]:
    """Read `path` with its names, colours and overlaps. The labels of a label map are named by value."""
    if structures := _read_non_raster(path):
        return as_structures(structures, str(path))
    return _from_image(expand_to_3d(read_image_file(path)), split_selector(path)[0])


def read_structure_files(paths: Sequence[Path] | None) -> list[Structure] | None:
    """Read `paths`; return None if there are none.

    Among several files, a binary mask is named after its file. A single unnamed surface is named "1".
    """
    if not paths:
        return None
    if len(paths) > 1:
        return as_structures(_read_mask_files(paths, skip_scans=False), f"{paths[0]}, like the others,")
    structures = read_structure_list(paths[0])
    is_unnamed = _is_mesh(paths[0]) and structures[0].name == split_selector(paths[0])[0].stem
    return [replace(structures[0], name="1")] if is_unnamed and len(structures) == 1 else structures


def read_shape(path: PathLike) -> Volume:
    """Read the union of all structures or non-zero voxels of `path` as one mask."""
    return as_shape(_read_non_raster(path) or expand_to_3d(read_image_file(path)), str(path))


def read_shape_parts(path: PathLike) -> list[Structure]:
    """The structures of a shape; one for all its non-zero voxels if they are not labels."""
    file = split_selector(path)[0]
    return _read_non_raster(path) or _apply_label_table(
        split_shape(read_image_file(path), str(path)), file.parent, _get_stem(file)
    )


def write_seg_nrrd(structures: Sequence[Structure], path: Path, grid: Grid | None = None) -> None:
    """Write Slicer's .seg.nrrd on `grid`, by default the structures' common one. Overlaps use further layers."""
    grid = grid or compute_common_grid(structures)
    layers, layer_labels = build_label_layers(structures, grid)
    provenance = Provenance(quality=GOOD.joined(*(structure.quality for structure in structures)))
    image = Volume(layers[..., 0] if layers.shape[3] == 1 else layers, grid, provenance).to_image()
    image.SetMetaData("Segmentation_MasterRepresentation", "Binary labelmap")
    image.SetMetaData("Segmentation_ContainedRepresentationNames", "Binary labelmap|")
    for index, (structure, (layer, label)) in enumerate(zip(structures, layer_labels, strict=True)):
        box = grid.get_bounding_box(structure.mask.grid.corners)
        extents = [range(*side.indices(n)) for side, n in zip(box[::-1], grid.size, strict=True)]
        fields = {
            "ID": f"Segment_{index + 1}",
            "Name": " ".join(structure.name.splitlines()),
            "Color": " ".join(f"{part:.6g}" for part in structure.colour or get_palette_colour(index)),
            "Layer": layer,
            "LabelValue": label,
            "Extent": " ".join(f"{side.start} {side.stop - 1}" for side in extents),
        }
        if tags := build_segment_tags(structure.classification):
            fields["Tags"] = "".join(f"{tag}:{value}|" for tag, value in tags.items())
        for key, value in fields.items():
            image.SetMetaData(f"Segment{index}_{key}", str(value))
    write_image(image, path, compress=True)
    if layers.shape[3] > 1:  # ITK calls the first axis a vector, and has no way to be told otherwise
        path.write_bytes(path.read_bytes().replace(b"\nkinds: vector ", b"\nkinds: list ", 1))


class NoSuchStructure(InputError, KeyError):
    """No structure, or more than one, has the requested name."""

    __str__ = InputError.__str__


class Structures(list[Structure]):
    """A list that also answers to a structure's name, as in `structures["GTV"]`."""

    def _find_by_name(self, name: str) -> list[Structure]:
        exact = [structure for structure in self if structure.name == name]
        return exact or [s for s in self if s.name.casefold() == name.casefold()]

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            return Structures(super().__getitem__(key))
        if not isinstance(key, str):
            return super().__getitem__(key)
        if len(matches := self._find_by_name(key)) != 1:
            raise NoSuchStructure(
                f"{len(matches) or 'No'} structures are named {key!r}; "
                f"choose among {', '.join(self.names)}, or by position."
            )
        return matches[0]

    def __contains__(self, key: object) -> bool:
        return bool(self._find_by_name(key)) if isinstance(key, str) else super().__contains__(key)

    @property
    def names(self) -> list[str]:
        return [structure.name for structure in self]

    def table(self) -> Table:
        rows = [(s.name, s.volume_ml, " ".join(s.quality.reasons), s.role, s.role_source) for s in self]
        return Table.from_fields(_STRUCTURE_FIELDS, rows)

    def __repr__(self) -> str:
        return str(self.table())

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write one .seg.nrrd, with names, roles, colours and overlaps."""
        if not str(path).lower().endswith(".nrrd"):
            raise InputError(f"{path} is no name for a segmentation; end it in .seg.nrrd.")
        if not self:
            raise InputError("There are no structures to write; give at least one.")
        with stage_file(Path(path), overwrite=overwrite) as scratch:
            write_seg_nrrd(self, scratch)


def _apply_label_table(structures: list[Structure], directory: Path, stem: str) -> list[Structure]:
    """Name and colour `structures` from Slicer's STEM.labels.csv or STEM_ColorTable.ctbl, if either exists."""
    files = directory / f"{stem}.labels.csv", directory / f"{stem}_ColorTable.ctbl"
    file = next(filter(Path.is_file, files), None)
    if file is None:
        return structures
    entries = _read_label_table(file)
    return [
        replace(s, name=entries[s.label][0] or s.name, colour=entries[s.label][1])
        if s.label in entries and s.name == str(s.label)
        else s
        for s in structures
    ]


def _read_label_table(file: Path) -> LabelEntries:
    text = sheets.read_text(file)
    if file.suffix == ".ctbl":
        rows, headings = sheets.split_rows(text, None), list(_LABEL_HEADINGS)
    else:
        rows, headings = _split_label_csv(text, file)
    entries: LabelEntries = {}
    for line, cells in rows:
        row = dict(zip(headings, cells, strict=False))
        value, name, *channels = (row.get(heading, "") for heading in _LABEL_HEADINGS)
        label, levels = (sheets.parse_numeric_cell(value), [sheets.parse_numeric_cell(channel) for channel in channels])
        is_comment = cells[0].startswith("#") and not re.fullmatch(sheets.ERROR_VALUE, cells[0])
        # Titles, notes, totals and repeated headings lack a label value, and a name or a colour.
        if is_comment or (label is None and not (name and None not in levels)):
            continue
        if label is None or not label.is_integer():
            raise InputError(f"Line {line} of {file} has the label value {value!r}; write a whole number.")
        colour = tuple(level / 255 for level in levels if level is not None and 0 <= level <= 255)
        if any(channels) and len(colour) < 3:
            raise InputError(
                f"Line {line} of {file} has the colour {', '.join(channels)}; "
                "write three numbers from 0 to 255 after a name without separators."
            )
        if entries.setdefault(int(label), (name, colour or None))[0] != name:
            raise InputError(f"Line {line} of {file} gives label {label:.0f} a second name; keep one of them.")
    if not entries:
        raise InputError(f"{file} lists no labels; export it again with the columns LabelValue and Name.")
    return entries


def _split_label_csv(text: str, file: Path) -> tuple[list[sheets.NumberedRow], list[str]]:
    """The rows under the headings, and those headings. Without any, the order is Slicer's."""
    for separator in sheets.SEPARATORS:
        for heading_line, cells in sheets.split_rows(text, separator):
            headings = [sheets.normalize_heading(cell).replace("_", "") for cell in cells]
            if "labelvalue" in headings:
                if "name" not in headings:
                    raise InputError(f"{file} has no Name column; add it, or export it again.")
                rows = sheets.iter_rows(text, separator, file)
                return [row for row in rows if row[0] > heading_line], headings
    separator = max(sheets.SEPARATORS, key=text.count)
    return list(sheets.iter_rows(text, separator, file)), list(_LABEL_HEADINGS)
