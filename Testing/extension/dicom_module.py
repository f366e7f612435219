"""The DICOM database, and the nodes and hierarchy items that SlicerRT's importer creates."""

import numpy as np
import pydicom
import SimpleITK as sitk
import slicer

import lungreg
from extension import nodes


class Database:
    """The members of ctkDICOMDatabase that the extension calls."""

    def __init__(self):
        self.headers = {}

    def insert(self, *files):
        self.headers |= {str(file): pydicom.dcmread(file) for file in files}

    def fileForInstance(self, uid):
        return next((f for f, header in self.headers.items() if header.SOPInstanceUID == uid), "")

    def fileValue(self, file, tag):
        return str(self.headers[file][tag.replace(",", "")].value)

    def filesForSeries(self, uid):
        return tuple(f for f, header in self.headers.items() if header.SeriesInstanceUID == uid)


def insert_series(node, file):
    """The instance UID goes to the series' first item, whichever node was loaded."""
    header, hierarchy = pydicom.dcmread(file), slicer.mrmlScene.GetSubjectHierarchyNode()
    item = hierarchy.GetItemByDataNode(node)
    hierarchy.SetItemUID(item, "DICOM", header.SeriesInstanceUID)
    for plan in header.get("ReferencedRTPlanSequence", ()):
        uid = plan.ReferencedSOPInstanceUID
        hierarchy.SetItemAttribute(item, "DICOM.ReferencedInstanceUIDs", uid)
    first_item = hierarchy.GetItemByUID("DICOM", header.SeriesInstanceUID)
    hierarchy.SetItemAttribute(first_item, "DICOM.Modality", header.Modality)
    hierarchy.SetItemUID(first_item, "DICOMInstanceUID", header.SOPInstanceUID)
    return node


def load_with_slicer_rt(file):
    """An RTDOSE as float32 Gy, with no storage node."""
    image = lungreg.read_dose(file)
    gray_image = sitk.GetImageFromArray(image.array.astype(np.float32))
    gray_image.CopyInformation(image)
    node = nodes.add_volume(gray_image, file.stem)
    node.SetAttribute("DicomRtImport.DoseVolume", "1")
    return insert_series(node, file)


def add_data(file):
    return slicer.modules.volumes.logic().AddArchetypeVolume(str(file), file.stem)
