"""The tags and file format common to all DICOM exports."""

from collections.abc import Iterable
from datetime import datetime
from pathlib import Path

import numpy as np
import pydicom
from numpy.typing import ArrayLike
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.uid import PYDICOM_IMPLEMENTATION_UID, ExplicitVRLittleEndian, generate_uid

from lungreg import __version__
from lungreg.core.errors import InputError
from lungreg.core.grid import Grid
from lungreg.io.dicom.images.frames import Frame
from lungreg.io.dicom.structures.roles import MANUFACTURER
from lungreg.io.output import stage_file
from lungreg.io.paths import PathLike

from .catalogue import Series, select_series
from .datasets import build_dataset, get_optional, get_text, group_by, translate_errors

# Copied from the reference series, by module of PS3.3.
_PATIENT_TAGS = "PatientName", "PatientID", "PatientBirthDate", "PatientSex"
_STUDY_TAGS = "StudyDate", "StudyTime", "StudyID", "AccessionNumber", "ReferringPhysicianName"
_INHERITED_TAGS = *_PATIENT_TAGS, *_STUDY_TAGS, "PositionReferenceIndicator"


def format_decimals(values: ArrayLike) -> list[str]:
    """Format `values` as Decimal Strings, which have at most 16 characters."""
    return [f"{value + 0.0:.9g}" for value in np.ravel(np.asarray(values, float))]


def build_plane_tags(grid: Grid) -> dict[str, list[str]]:
    """Return the position and orientation tags of the first slice of `grid`."""
    return {
        "ImagePositionPatient": format_decimals(grid.origin),
        "ImageOrientationPatient": format_decimals(grid.direction.T[:2]),
    }


def build_pixel_tags(*, signed: bool) -> dict[str, str | int]:
    """The Image Pixel module for 16 bits."""
    return {
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "MONOCHROME2",
        "BitsAllocated": 16,
        "BitsStored": 16,
        "HighBit": 15,
        "PixelRepresentation": int(signed),
    }


def build_matrix_tags(grid: Grid) -> dict[str, object]:
    """Return the size and the pixel spacing of a slice of `grid`."""
    return {"PixelSpacing": format_decimals(grid.spacing[1::-1]), "Columns": grid.size[0], "Rows": grid.size[1]}


def is_rectangular(grid: Grid) -> bool:
    """Whether the axes of `grid` are orthogonal."""
    return np.allclose(grid.direction.T @ grid.direction, np.eye(3), atol=1e-3)


def sanitize_text(text: str, length: int) -> str:
    """Without control characters or the backslash, which separates values, and cut to `length` bytes."""
    kept = "".join(c if c.isprintable() and c != "\\" else " " for c in text)
    return kept.strip().encode()[:length].decode(errors="ignore").strip()


def resolve_image_series(scan: PathLike | Series) -> Series:
    """Return the image series at the path `scan`, or `scan` itself if it is a series."""
    return scan if isinstance(scan, Series) else select_series(scan, ("image",))


def get_uid(series: Series, keyword: str) -> str:
    """Return the UID `keyword` of `series`; raise `InputError` if it is absent."""
    uid = get_optional(series.header, keyword)
    if uid is None:
        raise InputError(f"{series.path} has no {keyword} to refer to; export it with that tag.")
    return str(uid)


def build_references(headers: Iterable[Dataset]) -> list[Dataset]:
    """Return one reference item for each file of `headers`, with frame numbers for an enhanced image."""
    references = []
    for uid, group in group_by(headers, lambda header: header.SOPInstanceUID).items():
        references.append(build_dataset(ReferencedSOPClassUID=group[0].SOPClassUID, ReferencedSOPInstanceUID=uid))
        if frames := [header.index + 1 for header in group if isinstance(header, Frame)]:
            references[-1].ReferencedFrameNumber = frames
    return references


def create_instance(sop_class: str, modality: str, description: str, reference: Series) -> Dataset:
    """Create the first instance of a new series in the patient, study and frame of reference of `reference`."""
    now = datetime.now()
    with translate_errors(reference.path):
        return build_dataset(
            **{keyword: get_text(reference.header, keyword) for keyword in _INHERITED_TAGS},
            SpecificCharacterSet="ISO_IR 192",
            SOPClassUID=sop_class,
            SOPInstanceUID=generate_uid(None),
            StudyInstanceUID=get_uid(reference, "StudyInstanceUID"),
            FrameOfReferenceUID=get_uid(reference, "FrameOfReferenceUID"),
            SeriesInstanceUID=generate_uid(None),
            SeriesNumber=None,
            SeriesDescription=sanitize_text(description, 64),
            Modality=modality,
            InstanceNumber=1,
            ContentDate=now.strftime("%Y%m%d"),
            ContentTime=now.strftime("%H%M%S"),
            Manufacturer=MANUFACTURER,
            ManufacturerModelName="lungreg",
            DeviceSerialNumber="0",
            SoftwareVersions=__version__,
        )


def write_dicom_file(
    dataset: Dataset, path: PathLike, *, overwrite: bool, syntax: str = ExplicitVRLittleEndian
) -> None:
    """Write `dataset` atomically, with file meta information for the transfer syntax `syntax`."""
    # pydicom 2 and 3 name the option that would fill these in differently.
    dataset.preamble = bytes(128)
    dataset.file_meta = FileMetaDataset(
        build_dataset(
            FileMetaInformationGroupLength=0,
            FileMetaInformationVersion=b"\0\1",
            MediaStorageSOPClassUID=dataset.SOPClassUID,
            MediaStorageSOPInstanceUID=dataset.SOPInstanceUID,
            TransferSyntaxUID=syntax,
            ImplementationClassUID=PYDICOM_IMPLEMENTATION_UID,
        )
    )
    with stage_file(Path(path), overwrite=overwrite) as scratch:
        pydicom.dcmwrite(scratch, dataset)
