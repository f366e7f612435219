"""Surface models on disk."""

from pathlib import Path
from typing import Any

import numpy as np

from lungreg.core.errors import InputError
from lungreg.core.structures.structure import Structure
from lungreg.numerics.masks.meshes import Surface

from .paths import PathLike, require_existing, split_selector, to_utf8_path


def read_surfaces(path: PathLike) -> list[Structure]:
    """What a surface encloses, or each segment of Slicer's .seg.vtm.

    A surface is in LPS unless its file says SPACE=RAS or its path ends in #RAS.
    """
    file, selector = split_selector(path)
    data = _read_vtk_object(require_existing(file))
    meshes = [data]
    if file.suffix.lower() == ".vtm":  # Slicer stores these in RAS without declaring it
        blocks = [data.GetBlock(index) for index in range(data.GetNumberOfBlocks())]
        meshes = [block for block in blocks if block and block.IsA("vtkPolyData")]
    with file.open("rb") as stream:
        header = stream.read(512)
    header_frame = next((frame for frame in ("LPS", "RAS") if f"SPACE={frame}".encode() in header), None)
    structures = []
    for mesh in meshes:
        surface, segment = Surface.from_polydata(mesh), _get_field_text(mesh, "Segment_Name")
        stated_frame = header_frame or _get_field_text(mesh, "SPACE") or ("RAS" if segment else None)
        if selector and selector.upper() not in ([stated_frame] if stated_frame else ["LPS", "RAS"]):
            raise InputError(f"#{selector} is not the frame of {file}; leave it out.")
        if (stated_frame or selector or "").upper() == "RAS":
            surface = Surface(surface.points * np.array([-1, -1, 1]), surface.triangles)
        if len(surface.triangles):
            colours = mesh.GetFieldData().GetArray("Segment_Color")
            mask = surface.rasterize(f"{segment} in {file}" if segment else str(file))
            structures.append(Structure.from_mask(segment or file.stem, mask, colours.GetTuple(0) if colours else None))
    if not structures:
        raise _make_unreadable_error(file)
    return structures


def _get_field_text(mesh: Any, name: str) -> str | None:
    values = mesh.GetFieldData().GetAbstractArray(name)
    return str(values.GetValue(0)) if values and values.GetNumberOfValues() else None


def _make_unreadable_error(file: Path) -> InputError:
    return InputError(f"{file} holds no readable surface; export it again.")


def _read_vtk_object(file: Path) -> Any:
    from vtkmodules import vtkIOGeometry, vtkIOLegacy, vtkIOPLY, vtkIOXML

    reader: Any = {
        ".stl": vtkIOGeometry.vtkSTLReader,
        ".obj": vtkIOGeometry.vtkOBJReader,
        ".ply": vtkIOPLY.vtkPLYReader,
        ".vtk": vtkIOLegacy.vtkPolyDataReader,
        ".vtp": vtkIOXML.vtkXMLPolyDataReader,
        ".vtm": vtkIOXML.vtkXMLMultiBlockDataReader,
    }[file.suffix.lower()]()
    errors: list[str] = []
    reader.AddObserver("ErrorEvent", lambda _, event: errors.append(event))
    reader.GetExecutive().AddObserver("ErrorEvent", lambda _, event: errors.append(event))
    reader.SetFileName(to_utf8_path(file))
    reader.Update()
    if errors:
        raise _make_unreadable_error(file)
    return reader.GetOutputDataObject(0)
