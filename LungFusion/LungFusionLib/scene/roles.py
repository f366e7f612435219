"""A structure's role: in the tags of its segment, or in an attribute of its label map."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import vtk

from lungreg import InputError
from lungreg.core.structures.classification import UNCLASSIFIED, Classification, Role
from lungreg.core.structures.terminology import TERMINOLOGY_TAG, build_segment_tags, classify_segment_tags
from lungreg.io.dicom.datasets import get_optional, read_dataset, translate_errors
from lungreg.io.dicom.structures.roles import classify_coded_type, classify_regions

from .provenance import IDENTIFIED_INSTANCE, findSeriesFiles, findSingleDicomFile

_CORE_TAGS = tuple(build_segment_tags(Classification("organ", "lung", None, "file", "ORGAN")))
_ROLE_TAGS = tuple(tag for tag in _CORE_TAGS if tag != TERMINOLOGY_TAG)
_BACKUP_SUFFIX = ".Replaced"  # of a tag's copy while the user's role replaces it
_ROI_NUMBER_TAG = "DicomRtImport.RoiNumber"  # SlicerRT's
_IS_CAPTURED = "LungFusion.RolesCaptured"
_LABEL_ROLES = "LungFusion.LabelRoles"  # JSON: the user's role by label value


def _getTag(segment: Any, tag: str) -> str:
    segment.GetTag(tag, value := vtk.reference(""))
    return str(value)


def classifySegment(segment: Any, *, withUserRole: bool = True) -> Classification:
    """What the tags of `segment` state, which excludes what its name says."""
    tags = {tag: _getTag(segment, tag) for tag in _CORE_TAGS if segment.HasTag(tag)}
    stated = classify_segment_tags(tags, segment.GetName())
    if withUserRole or stated.source != "user":
        return stated
    tags |= {tag: _getTag(segment, tag + _BACKUP_SUFFIX) for tag in _ROLE_TAGS}
    return classify_segment_tags(tags, segment.GetName())


def writeSegmentTags(segment: Any, classification: Classification) -> None:
    """Store `classification` in the tags of `segment`."""
    for tag, value in build_segment_tags(classification).items():
        segment.SetTag(tag, value)


def _replaceRoleTags(segment: Any, classification: Classification, suffix: str = "") -> None:
    tags = build_segment_tags(classification)
    for tag in _ROLE_TAGS:
        segment.RemoveTag(tag + suffix)
        if tag in tags:
            segment.SetTag(tag + suffix, tags[tag])


def setSegmentRole(segment: Any, role: Role | None) -> None:
    """Store the user's `role`. None restores the role that it replaced."""
    isReplacing = classifySegment(segment).source != "user"
    hasBackup = segment.HasTag(_ROLE_TAGS[0] + ("" if isReplacing else _BACKUP_SUFFIX))
    original = classifySegment(segment, withUserRole=False) if hasBackup else UNCLASSIFIED
    _replaceRoleTags(segment, Classification(role, source="user") if role else original)
    _replaceRoleTags(segment, original if role else UNCLASSIFIED, _BACKUP_SUFFIX)


def classifyLabel(node: Any, label: int | None) -> Classification:
    """The role that the user gave to the value `label` of a label map node."""
    role = json.loads(node.GetAttribute(_LABEL_ROLES) or "{}").get(str(label))
    return Classification(role, source="user") if role else UNCLASSIFIED


def listLabelRoles(node: Any) -> list[list[str]]:
    """Return each [label value, role] that the user has set in a label map node."""
    return sorted([label, role] for label, role in json.loads(node.GetAttribute(_LABEL_ROLES) or "{}").items() if role)


def setLabelRole(node: Any, label: int, role: Role | None) -> None:
    """Store the user's `role` for the value `label` of a label map node. None removes it."""
    roles = json.loads(node.GetAttribute(_LABEL_ROLES) or "{}") | {str(label): role}
    node.SetAttribute(_LABEL_ROLES, json.dumps(roles))


def _readFileRoles(file: Path) -> list[tuple[str, str, Classification]]:
    """The ROI Number, name and classification of each structure. A SEG has no ROI Numbers."""
    header = read_dataset(file)
    with translate_errors(file):
        if regions := get_optional(header, "StructureSetROISequence"):
            stated = classify_regions(header)
            numbers = [int(region.ROINumber) for region in regions]
            names = [str(get_optional(region, "ROIName", "")) for region in regions]
            return [(str(n), name, stated[n]) for n, name in zip(numbers, names, strict=True)]
        items = get_optional(header, "SegmentSequence", ())
        names = [str(get_optional(item, "SegmentLabel", "")) for item in items]
        return [
            ("", name, classify_coded_type(item, "SegmentedPropertyTypeCodeSequence", name))
            for item, name in zip(items, names, strict=True)
        ]


def _findStructureFile(node: Any, segments: list[Any]) -> str | None:
    """In a series of several files SlicerRT's instance UID is unreliable, so the ROIs identify it."""
    if len(files := findSeriesFiles(node)) <= 1:
        return findSingleDicomFile(node)
    keys = {(_getTag(segment, _ROI_NUMBER_TAG), segment.GetName()) for segment in segments}
    matches = [
        file for file in map(Path, files) if file.is_file() and keys <= {entry[:2] for entry in _readFileRoles(file)}
    ]
    if len(matches) != 1:
        return None
    node.SetAttribute(IDENTIFIED_INSTANCE, str(read_dataset(matches[0]).SOPInstanceUID))
    return str(matches[0])


def captureRoles(node: Any) -> None:
    """Copy the types and codes of a segmentation's RTSTRUCT or SEG into its segments' tags, once."""
    segmentation = node.GetSegmentation()
    if node.GetAttribute(_IS_CAPTURED) or not segmentation.GetNumberOfSegments():
        return
    segments = list(map(segmentation.GetSegment, segmentation.GetSegmentIDs()))
    with suppress(InputError):  # Slicer has read what our reader does not
        if (file := _findStructureFile(node, segments)) is None:
            return
        entries = _readFileRoles(Path(file))
        for segment in segments:
            roiNumber = _getTag(segment, _ROI_NUMBER_TAG)
            matches = [
                stated
                for number, name, stated in entries
                if (number == roiNumber if roiNumber else name == segment.GetName())
            ]
            if len(matches) == 1 and classifySegment(segment, withUserRole=False).role is None:
                current = classifySegment(segment)
                writeSegmentTags(segment, matches[0])
                if current.source == "user":
                    setSegmentRole(segment, current.role)
    node.SetAttribute(_IS_CAPTURED, "true")
