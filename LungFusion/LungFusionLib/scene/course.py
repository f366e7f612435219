"""Reads the scans of a course in their own coordinates, with their treatment positions and recalculated doses."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from lungreg import InputError
from lungreg.core.volume import Volume
from lungreg.io.dicom.provenance import read_files_provenance
from lungreg.numerics.mapping import Mapping

from ..jobs import iterWithEvents
from .frames import listParents
from .geometry import flipLpsRas, getWorldTransform
from .inputs import readLinearMapping, readVolume
from .provenance import findDicomFiles


def _readParentMapping(node: Any) -> Mapping | None:
    """Return the linear mapping from the world to the coordinates of `node`; None if it has no parent transform."""
    if not (parents := listParents(node)):
        return None
    return readLinearMapping(parents[0], f"Above {node.GetName()}, the transform")


def readUntransformedVolume(node: Any, name: str) -> Volume:
    """Return a volume without its linear parent transforms, and so with the frame and the date of its DICOM files."""
    mapping, volume = _readParentMapping(node), readVolume(node, name)
    if mapping is None:
        return volume
    provenance = volume.provenance
    if files := findDicomFiles(node):
        with suppress(InputError):  # Slicer has read what our reader does not
            stated = read_files_provenance(iterWithEvents(files))
            provenance = replace(provenance, frame=stated.frame, path=stated.path)
    return replace(volume.transform(mapping.linear), provenance=provenance)


def readPositions(planningCt: Any, scans: Sequence[Any], transforms: Sequence[Any]) -> list[Mapping | None]:
    """Return for each scan node the mapping from the planning CT to it: its item of `transforms`, or its parent.

    `transforms` are matched by their moving volumes if all have one among `scans`, else by index.
    """
    for each in filter(None, transforms):
        if each.GetNodeReference(each.GetFixedNodeReferenceRole()) not in (None, planningCt):
            raise InputError(
                f"The fixed volume of {each.GetName()} is not {planningCt.GetName()}; choose a transform that moves "
                "its scan onto the planning CT."
            )
    byScan = {each.GetNodeReference(each.GetMovingNodeReferenceRole()): each for each in transforms if each}
    if len(byScan) == len(transforms) and byScan.keys() <= set(scans):
        transforms = list(map(byScan.get, scans))
    elif len(transforms) != len(scans):
        raise InputError(
            f"There are {len(transforms)} transforms for {len(scans)} scans; choose one for each, or put each scan "
            "under its own.",
            options=["registrations"],
        )
    positions = []
    for scan, transform in zip(scans, transforms, strict=True):
        if transform is not None and listParents(scan)[:1] not in ([], [transform]):
            raise InputError(
                f"{scan.GetName()} is under another transform than {transform.GetName()}, its treatment position; "
                "remove one of the two."
            )
        positions.append(readLinearMapping(transform, "The position") if transform else _readParentMapping(scan))
    return positions


def readRecalculatedDoses(scans: Sequence[Any], doses: Sequence[Any]) -> list[Any]:
    """Return the core's `recalculated_doses` from the nodes `doses`, each in the coordinates of its scan.

    A dose belongs to the only scan that has its parent transforms. Otherwise the core matches by frame or by index.
    """
    volumes = [readUntransformedVolume(node, f"The recalculated dose {node.GetName()}") for node in doses]
    scanParents, doseParents = ([listParents(node) for node in nodes] for nodes in (scans, doses))
    if not doses or not any(scanParents + doseParents) or scanParents == doseParents:
        return volumes
    for node, parents in zip(doses, doseParents, strict=True):
        if not parents or scanParents.count(parents) != 1:
            raise InputError(
                f"The recalculated dose {node.GetName()} does not have the transform of exactly one scan; put it "
                "under that of its scan.",
                options=["recalculated_doses"],
            )
    pairs = list(zip(volumes, doseParents, strict=True))
    return [[volume for volume, each in pairs if each == parents] or None for parents in scanParents]


def locateStructure(structure: Any, scan: Any) -> list[float]:
    """Return the world position in RAS mm of the centre of `structure`, which is in the coordinates of `scan`."""
    return list(getWorldTransform(scan).TransformDoublePoint(flipLpsRas(structure.mask.grid.centre).tolist()))
