"""A node's origin: its DICOM or image files, or the task that wrote it, with that task's quality."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import slicer

from lungreg import InputError, Quality, read_image
from lungreg.core.dose_metadata import parse_dose_name
from lungreg.core.grid import Array
from lungreg.core.provenance import FACTS_KEY, UNKNOWN, Acquisition, Provenance, decode_facts
from lungreg.core.volume import Volume
from lungreg.io.dicom import is_dicom_file
from lungreg.io.dicom.provenance import read_files_provenance
from lungreg.io.images import IMAGE_SUFFIXES, is_orientation_missing, open_image
from lungreg.io.records import read_recorded_dose, read_recorded_quality

from ..jobs import iterWithEvents
from .frames import listParents

INSTANCES = "DICOM.instanceUIDs"
PROXY = "LungFusion.Proxy"  # from the copy of a sequence's item to the node that shows it
VERDICT = "LungFusion.Verdict"
IDENTIFIED_INSTANCE = "LungFusion.InstanceUID"  # of the file whose voxels the node was found to have
_DICOM_FACTS = "LungFusion.DicomFacts"  # JSON: the fields of a `Provenance` that are named in the next line
_IDENTIFIER_FIELDS = ("patient", "frame", "series", "images", "referenced_series", "referenced_images", "modality")
_IS_OUTPUT = "LungFusion.IsOutput"  # the node's content no longer comes from any file
_REFERENCED_SERIES = "DicomRtImport.RoiReferencedSeriesUid"  # SlicerRT's
RELATIVE_TOLERANCE = 1e-4  # of the maximum; above the quantization error of 16 bits
_SPACING_TOLERANCE = 0.02  # relative; above the rounding error of stored spacings


def storeQuality(node: Any, quality: Quality) -> None:
    """Store `quality`, without its figures, in an attribute of `node`."""
    node.SetAttribute(VERDICT, json.dumps(replace(quality, figures={}).to_record()))


def markAsOutput(node: Any) -> None:
    """Detach a node that a task has filled from the files and the verdict of its earlier content."""
    for attribute in (INSTANCES, IDENTIFIED_INSTANCE, VERDICT, _DICOM_FACTS):
        node.SetAttribute(attribute, None)
    node.SetAttribute(_IS_OUTPUT, "true")


def _listStorageFiles(node: Any) -> list[str]:
    storage = node.GetStorageNode() if node.IsA("vtkMRMLStorableNode") else None
    if storage is None or node.GetAttribute(_IS_OUTPUT):
        return []
    names = [storage.GetNthFileName(i) for i in range(storage.GetNumberOfFileNames())]
    return [name for name in names or [storage.GetFileName()] if name and os.path.isfile(name)]


def findImageFile(node: Any) -> str | None:
    """The NRRD, MetaImage or NIfTI file of the node's storage node."""
    file = node.GetStorageNode().GetFileName() if _listStorageFiles(node) else None
    return file if file and file.lower().endswith(IMAGE_SUFFIXES) else None


def readFileFacts(file: str) -> Provenance:
    """The verdict and dose metadata in an image's header, or in its directory's run.json."""
    text = ""
    with suppress(InputError):  # Slicer has read what our reader does not
        reader = open_image(file, is_checked=True)
        text = reader.GetMetaData(FACTS_KEY) if reader.HasMetaDataKey(FACTS_KEY) else ""
    return decode_facts(text, Provenance(dose=read_recorded_dose(Path(file)) or parse_dose_name(Path(file).name)))


def captureQuality(node: Any) -> None:
    """Copy the verdict in the header of the node's file, and that of the run which wrote it."""
    if node.GetAttribute(VERDICT):
        return
    qualities = [read_recorded_quality(Path(file)) for file in _listStorageFiles(node)[:1]]
    if file := findImageFile(node):
        qualities.append(readFileFacts(file).quality)
    if stated := [quality for quality in qualities if quality]:
        storeQuality(node, Quality.joined(*stated))


def readQuality(node: Any) -> Quality | None:
    """Return the quality from the task that wrote `node`, or from its file; None if there is none."""
    captureQuality(node)
    text = node.GetAttribute(VERDICT)
    return Quality.from_record(json.loads(text)) if text else None


def requireOriented(node: Any, name: str) -> None:
    """Raise InputError if the node's file stores no orientation, unless the user has given it a parent transform."""
    for file in _listStorageFiles(node)[:1] if not listParents(node) else ():
        if not is_dicom_file(Path(file)) and is_orientation_missing(Path(file)):
            raise InputError(
                f"{name} comes from a file that stores no orientation, so left and right are unknown; "
                "convert it from DICOM again, or check its sides and save it as NRRD."
            )


def _findHierarchyItem(node: Any) -> tuple[Any, int]:
    """Return the subject hierarchy and the node's item in it. An item of a sequence has its proxy's."""
    hierarchy = slicer.mrmlScene.GetFirstNodeByClass("vtkMRMLSubjectHierarchyNode")
    listedNode = node.GetNodeReference(PROXY) or node
    return hierarchy, hierarchy.GetItemByDataNode(listedNode) if hierarchy else 0


def _getItemUid(node: Any, kind: str) -> str:
    """Empty for an item of a sequence, whose proxy lists the UIDs of every phase."""
    hierarchy, item = _findHierarchyItem(node)
    hasUids = item and not (node.GetNodeReference(PROXY) or node.GetAttribute(_IS_OUTPUT))
    return str(hierarchy.GetItemUID(item, kind)) if hasUids else ""


def getSeriesUid(node: Any) -> str:
    """Return the Series Instance UID of the node's subject hierarchy item; empty without one."""
    return _getItemUid(node, "DICOM")


def getItemAttribute(node: Any, name: str) -> str:
    """An attribute of the node's subject hierarchy item; empty without one."""
    hierarchy, item = _findHierarchyItem(node)
    return str(hierarchy.GetItemAttribute(item, name)) if item else ""


def _getInstanceUids(node: Any) -> tuple[str, ...]:
    """Return the SOP Instance UIDs, which the DICOM module stores on the node and SlicerRT in the hierarchy."""
    uids = node.GetAttribute(IDENTIFIED_INSTANCE) or node.GetAttribute(INSTANCES)
    return tuple((uids or _getItemUid(node, "DICOMInstanceUID")).split())


def _filterExisting(files: Iterable[str]) -> list[str]:
    return [file for file in dict.fromkeys(files) if file and os.path.isfile(file)]


def findInstanceFiles(uids: Iterable[str]) -> list[str]:
    """The DICOM database's files for these SOP Instance UIDs."""
    database = getattr(slicer, "dicomDatabase", None)
    return _filterExisting(map(database.fileForInstance, uids)) if database else []


def findSeriesFiles(node: Any) -> list[str]:
    """The DICOM database's entries for the node's series, including files that have been deleted."""
    database, uid = getattr(slicer, "dicomDatabase", None), getSeriesUid(node)
    return list(database.filesForSeries(uid)) if database and uid else []


def findDicomFiles(node: Any) -> list[str]:
    """Return the node's files in the DICOM database, or else the DICOM files of its storage node."""
    files = findInstanceFiles(iterWithEvents(_getInstanceUids(node)))
    return files or [file for file in _listStorageFiles(node) if is_dicom_file(Path(file))]


def findSingleDicomFile(node: Any) -> str | None:
    """The DICOM file of a node that was loaded from exactly one."""
    if max(len(_getInstanceUids(node)), len(_listStorageFiles(node))) > 1:
        return None
    files = findDicomFiles(node) or _filterExisting(findSeriesFiles(node))
    return files[0] if len(files) == 1 else None


def _readHierarchyProvenance(node: Any) -> Provenance:
    """Return the identifiers that the scene stores, which outlast the files."""
    hierarchy, item = _findHierarchyItem(node)
    if not item:
        return replace(UNKNOWN, images=_getInstanceUids(node))
    patient = hierarchy.GetAttributeFromItemAncestor(item, "DICOM.PatientID", "Patient")
    if node.GetAttribute(_IS_OUTPUT):  # its item may describe the node's earlier content
        return Provenance(patient=patient)
    referencedSeries = hierarchy.GetItemAttribute(item, _REFERENCED_SERIES)
    return Provenance(
        patient=patient,
        frame=hierarchy.GetItemAttribute(item, "DICOM.FrameOfReferenceUID"),
        series=hierarchy.GetItemUID(item, "DICOM"),
        images=_getInstanceUids(node),
        referenced_series=(referencedSeries,) if referencedSeries else (),
        referenced_images=tuple(hierarchy.GetItemAttribute(item, "DICOM.ReferencedInstanceUIDs").split()),
    )


def storeDicomFacts(node: Any, provenance: Provenance) -> None:
    """Store the identifiers and the acquisition of `provenance` in `node`, so that they outlast its files."""
    record = {name: getattr(provenance, name) for name in _IDENTIFIER_FIELDS}
    node.SetAttribute(_DICOM_FACTS, json.dumps(record | {"acquisition": asdict(provenance.acquisition)}))


def captureDicomFacts(node: Any) -> None:
    """Call `storeDicomFacts` with the header of the first DICOM file of a newly loaded volume `node`."""
    if node.GetAttribute(_DICOM_FACTS):
        return
    files = findInstanceFiles(_getInstanceUids(node)[:1]) or _listStorageFiles(node)[:1]
    if files and is_dicom_file(Path(files[0])):
        storeDicomFacts(node, replace(read_files_provenance(files), images=()))


def _readStoredProvenance(node: Any) -> Provenance:
    """Return what `storeDicomFacts` stored, completed from the subject hierarchy."""
    record = json.loads(node.GetAttribute(_DICOM_FACTS) or "{}")
    facts: dict[str, Any] = {name: tuple(v) if isinstance(v, list) else v for name, v in record.items() if v}
    facts["acquisition"] = Acquisition(**record.get("acquisition", {}))
    return replace(_readHierarchyProvenance(node), **facts)


def readProvenance(node: Any) -> Provenance:
    """Return the DICOM identifiers of `node`, with its quality unless that is good."""
    provenance = _readStoredProvenance(node)
    if files := findDicomFiles(node):
        with suppress(InputError):  # Slicer has read what our reader does not
            provenance = read_files_provenance(iterWithEvents(files))
    if listParents(node):  # the user has moved it into another frame
        provenance = replace(provenance, frame="", referenced_series=(), referenced_images=(), path="")
    quality = readQuality(node)
    return provenance if quality is None or quality.ok else replace(provenance, quality=quality)


def _normalize(volume: Volume) -> Array:
    values = np.nan_to_num(volume.array)
    return np.asarray(values / (values.max() or 1))


def _areClose(first: Array, second: Array) -> bool:
    return first.shape == second.shape and np.allclose(first, second, atol=RELATIVE_TOLERANCE)


def correctGeometry(loaded: Volume, original: Volume, node: Any, name: str) -> Volume:
    """Return `original`, the file's volume, if `loaded` is a mirrored or stretched copy of it; else `loaded`.

    Slicer's general readers often get the geometry of a multi-frame SPECT or dose wrong.
    """
    original = original.to_axis_aligned(loaded.grid)
    actual, expected = _normalize(loaded), _normalize(original)
    if _areClose(actual, expected):
        isMisplaced = not np.allclose(loaded.grid.spacing, original.grid.spacing, rtol=_SPACING_TOLERANCE)
    else:
        isMisplaced = _areClose(np.sort(actual, axis=None), np.sort(expected, axis=None))
    if not isMisplaced:
        return loaded
    if listParents(node):
        raise InputError(
            f"{name} was loaded mirrored or stretched against its DICOM file, so its transform "
            "cannot be right; take it out from under that."
        )
    return Volume(np.ascontiguousarray(original.array), original.grid, loaded.provenance)


def correctNuclearImage(loaded: Volume, node: Any, name: str) -> Volume:
    """Apply `correctGeometry` to a SPECT or PET from one file. Slicer loads a series of slices correctly."""
    if loaded.provenance.modality not in ("NM", "PT") or len(files := findDicomFiles(node)) != 1:
        return loaded
    original = Volume.from_image(read_image(files[0]))  # refuses projections
    return correctGeometry(loaded, original, node, name)
