"""A dose's metadata in node attributes, which outlast its files and are saved with the scene."""

import itertools
import json
import zlib
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import slicer

from lungreg import InputError, read_dose
from lungreg.core.dose_metadata import MAX_PLAUSIBLE_GY, DoseMetadata
from lungreg.core.grid import Array, Grid
from lungreg.core.provenance import Provenance, decode_facts, encode_facts, get_provenance
from lungreg.core.volume import Volume
from lungreg.io import images
from lungreg.io.dicom.datasets import get_optional, read_dataset
from lungreg.io.dicom.dose.tags import complete_from_plan, hash_uid
from lungreg.io.dicom.provenance import read_files_provenance

from . import provenance

FACTS = "LungFusion.Facts"  # from `encode_facts`
DOSE_VOLUME = "DicomRtImport.DoseVolume"  # SlicerRT lists only volumes with this attribute
# JSON: the `checksum` of the voxels that the facts describe. For an RTDOSE also their `scale` to
# Gy, the `unknownValue`, the file's `toWorld` and `isUnscaled`; or the `error` that refuses it.
_VOXELS = "LungFusion.Voxels"
_USER_FACTS = "LungFusion.UserFacts"  # JSON: unit, quantity, scope, and a checksum for the unit
_UNIDENTIFIED_PLAN = "user"  # the plan of the beams whose files name none


def _loadJson(node: Any, attribute: str) -> dict[str, Any]:
    return dict(json.loads(node.GetAttribute(attribute) or "{}"))


def _getVoxels(node: Any) -> Array | None:
    image = node.GetImageData()
    hasVoxels = image is not None and image.GetPointData().GetScalars() is not None
    return slicer.util.arrayFromVolume(node) if hasVoxels else None


def _computeChecksum(node: Any) -> int | None:
    voxels = _getVoxels(node)
    return None if voxels is None else zlib.crc32(np.ascontiguousarray(voxels).data)


def _storeFacts(node: Any, metadata: DoseMetadata | None, **voxelRecord: Any) -> None:
    node.SetAttribute(_VOXELS, json.dumps(voxelRecord))
    node.SetAttribute(FACTS, encode_facts(Provenance(dose=metadata)) or "{}")


def writeDoseMetadata(node: Any, metadata: DoseMetadata | None) -> None:
    """Replace all facts of `node` by those of its current voxels. None: they are not a dose."""
    _storeFacts(node, metadata, checksum=metadata and _computeChecksum(node))
    node.SetAttribute(_USER_FACTS, None)
    node.SetAttribute(DOSE_VOLUME, "1" if metadata else None)


def _matchVoxels(node: Any, original: Volume) -> dict[str, Any] | None:
    """The voxel record that turns the node's array into `original`; None if there is none.

    Slicer's readers may reverse an axis, and without SlicerRT they omit Dose Grid Scaling.
    """
    voxels = slicer.util.arrayFromVolume(node)
    if voxels.shape != original.array.shape:
        return None
    maximum, scale = float(np.nan_to_num(original.array).max()), 1.0
    if voxels.dtype.kind in "iu" and voxels.max() > 0:
        scale = maximum / float(voxels.max())
    scaled = np.nan_to_num(voxels * np.float32(scale))
    for steps in itertools.product((1, -1), repeat=3):
        mirrored = original.crop(tuple(slice(None, None, step) for step in steps))
        if np.abs(scaled - np.nan_to_num(mirrored.array)).max() <= provenance.RELATIVE_TOLERANCE * maximum:
            unknownValues = voxels[np.isnan(mirrored.array) & ~np.isnan(voxels)]
            return {
                "checksum": _computeChecksum(node),
                "scale": scale,
                "unknownValue": float(unknownValues[0]) if unknownValues.size else None,
                "toWorld": mirrored.grid.to_world.tolist(),
            }
    return None


def _identifyFile(node: Any, files: list[str]) -> str | None:
    """The one of a series' RTDOSE `files` that has the node's voxels."""
    matches = {}
    for file in files:
        with suppress(InputError):
            if _matchVoxels(node, original := Volume.from_image(images.read_image_file(file, ("dose",)))):
                matches[file] = original.provenance
    # Beams of one plan with equal voxels are interchangeable; any other two files are not.
    kinds = {repr(replace(each.dose or DoseMetadata(), beams=())) for each in matches.values()}
    if len(kinds) != 1:
        return None
    volumeNodes = slicer.util.getNodesByClass("vtkMRMLScalarVolumeNode")
    assignedUids = {other.GetAttribute(provenance.IDENTIFIED_INSTANCE) for other in volumeNodes}
    file = min(matches, key=lambda file: matches[file].images[0] in assignedUids)
    node.SetAttribute(provenance.IDENTIFIED_INSTANCE, matches[file].images[0])
    return file


def _findDoseFile(node: Any) -> str | None:
    """SlicerRT stores a series' last instance UID on its first item and none on the others."""
    if node.GetAttribute(DOSE_VOLUME) and len(files := provenance.findSeriesFiles(node)) > 1:
        return _identifyFile(node, files)
    if file := provenance.findSingleDicomFile(node):
        with suppress(InputError):
            return file if read_files_provenance([file]).dose else None
        return None
    file = provenance.findImageFile(node)
    return file if file and provenance.readFileFacts(file).dose else None


def _completeFromDatabase(node: Any) -> None:
    """Add the facts of the dose's RTPLAN, which may have been imported after the dose."""
    metadata = decode_facts(node.GetAttribute(FACTS)).dose
    if not (metadata and metadata.plans) or metadata.planned_beams or metadata.scope == "sum":
        return
    if file := provenance.findSingleDicomFile(node):
        with suppress(InputError):
            references = get_optional(read_dataset(Path(file)), "ReferencedRTPlanSequence", ())
            uids = [str(each.get("ReferencedSOPInstanceUID")) for each in references]
            metadata = complete_from_plan(metadata, map(Path, provenance.findInstanceFiles(uids)))
            node.SetAttribute(FACTS, encode_facts(Provenance(dose=metadata)))


def captureDose(node: Any) -> None:
    """Copy the dose metadata of the node's file, if it has any, into its attributes."""
    if not node.GetAttribute(FACTS) and _getVoxels(node) is not None:
        file = None
        try:
            if (file := _findDoseFile(node)) is None:
                return
            image = read_dose(file)
        except InputError as error:  # such as a relative dose, or a damaged header
            message = str(error).replace(file, "The file") if file else str(error)
            _storeFacts(node, None, error=message)
            return
        facts = get_provenance(image)
        record = _matchVoxels(node, Volume.from_image(image)) or {"checksum": None}
        if facts.modality == "RTDOSE":
            record["isUnscaled"] = record.get("scale") != 1 and not node.GetAttribute(DOSE_VOLUME)
        else:
            record = {"checksum": record["checksum"]}
            node.SetAttribute(DOSE_VOLUME, "1")
        _storeFacts(node, facts.dose, **record)
        if facts.quality and not facts.quality.ok:
            provenance.storeQuality(node, facts.quality)
    _completeFromDatabase(node)


def _isPossiblyUnscaled(voxels: Array) -> bool:
    """Whether these may be an RTDOSE's stored values: whole numbers, or too large for Gy."""
    return bool(np.nanmax(voxels) > MAX_PLAUSIBLE_GY or (voxels == np.round(voxels)).all())


def _isUnidentifiedRtDose(node: Any) -> bool:
    """Whether `node` was loaded from an RTDOSE whose tags can no longer be read."""
    if node.GetAttribute(FACTS):
        return False
    isFromSlicerRt = node.GetAttribute(DOSE_VOLUME) and provenance.getSeriesUid(node)
    return bool(isFromSlicerRt or provenance.getItemAttribute(node, "DICOM.Modality") == "RTDOSE")


def getFileMetadata(node: Any) -> DoseMetadata | None:
    """What the node's file or task states. Edited voxels lose the facts that scaling falsifies."""
    captureDose(node)
    if _isUnidentifiedRtDose(node):
        planUids = provenance.getItemAttribute(node, "DICOM.ReferencedInstanceUIDs").split()
        return DoseMetadata(plans=tuple(map(hash_uid, planUids)))
    metadata = decode_facts(node.GetAttribute(FACTS) or "").dose
    if metadata is None or _loadJson(node, _VOXELS).get("checksum") == _computeChecksum(node):
        return metadata
    invalid: dict[str, Any] = dict.fromkeys(("unit", "fraction_count", "prescription_gy"))
    sources = {name: source for name, source in metadata.sources.items() if name not in invalid}
    return replace(metadata, **invalid, sources=sources)


def getUserFacts(node: Any) -> dict[str, Any]:
    """What `setUserFacts` stored. The unit expires when the voxels change."""
    facts = _loadJson(node, _USER_FACTS)
    checksum = facts.pop("checksum", None)
    if "unit" in facts and checksum != _computeChecksum(node):
        del facts["unit"]
    return facts


def setUserFacts(node: Any, **facts: str | None) -> None:
    """Store the user's `unit`, `quantity` or `scope` of a dose node. None removes a fact."""
    facts = {name: value for name, value in (getUserFacts(node) | facts).items() if value}
    DoseMetadata().with_facts("user", **facts)  # validates the names and values
    node.SetAttribute(_USER_FACTS, json.dumps(facts | {"checksum": _computeChecksum(node)}))


def getDoseMetadata(node: Any) -> DoseMetadata | None:
    """`getFileMetadata` with the user's facts. A unit that the file states is not replaced."""
    metadata, userFacts = getFileMetadata(node), getUserFacts(node)
    if not userFacts:
        return metadata
    metadata = metadata or DoseMetadata()
    if metadata.unit:
        userFacts.pop("unit", None)
    metadata = metadata.with_facts("user", **userFacts)
    if userFacts.get("scope") == "beam" and not metadata.beams:  # the core adds up by these keys
        plans = metadata.plans or (_UNIDENTIFIED_PLAN,)
        return replace(metadata, plans=plans, beams=(node.GetID(),), planned_beams=())
    return replace(metadata, beams=()) if userFacts.get("scope") in ("plan", "sum") else metadata


def applyDoseMetadata(loaded: Volume, node: Any, name: str) -> Volume:
    """`loaded`, the voxels of `node` in world space, with its metadata; an RTDOSE in Gy."""
    metadata, record = getDoseMetadata(node), _loadJson(node, _VOXELS)
    if "error" in record:
        raise InputError(f"{name} cannot be used. {record['error']}")
    loaded = replace(loaded, provenance=replace(loaded.provenance, dose=metadata))
    if metadata is None:
        return loaded
    isUnidentified = _isUnidentifiedRtDose(node)
    if "scale" in record and record["checksum"] == _computeChecksum(node):
        voxels = _convertToGray(slicer.util.arrayFromVolume(node), record)
        original = Volume(voxels, Grid(voxels.shape[::-1], np.array(record["toWorld"])))
        loaded = replace(loaded, array=_convertToGray(loaded.array, record))
        return provenance.correctGeometry(loaded, original, node, name)
    isUnscaled = record.get("isUnscaled", isUnidentified and not node.GetAttribute(DOSE_VOLUME))
    if isUnscaled and _isPossiblyUnscaled(loaded.array):
        raise InputError(
            f"{node.GetName()} holds an RTDOSE's unscaled values, and no DICOM file with these "
            "voxels is available to give their scale; load it from DICOM again."
        )
    if isUnidentified and "scope" not in metadata.sources:
        raise InputError(
            f"No DICOM file with the voxels of {node.GetName()} is available, so it may be the dose "
            "of a beam, a session or a plan; import its file into the DICOM database, or set its "
            "scope under Dose properties (setDoseFacts in a script)."
        )
    return loaded


def _convertToGray(voxels: Array, record: dict[str, Any]) -> Array:
    gray = np.asarray(voxels * record["scale"], np.float32)
    if record["unknownValue"] is not None:
        gray[voxels == record["unknownValue"]] = np.nan
    return gray
