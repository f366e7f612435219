"""A CT as a DICOM series."""

import copy
from pathlib import Path

import numpy as np
from pydicom.dataset import Dataset
from pydicom.uid import CTImageStorage, generate_uid

from lungreg.core.errors import InputError
from lungreg.core.validation import ImageLike, as_volume
from lungreg.io.dicom import writing
from lungreg.io.dicom.catalogue import Series
from lungreg.io.dicom.datasets import build_dataset, get_optional, translate_errors
from lungreg.io.inputs import load_image
from lungreg.io.paths import PathLike
from lungreg.numerics.intensities import AIR_HU, estimate_hu_offset

from .volumes import compute_series_layout

# A planning system needs the first to position the patient, and selects a density curve by the others.
_REQUIRED_TAGS = ("PatientPosition", "KVP")
_OPTIONAL_TAGS = ("ConvolutionKernel", "TableHeight", "ContrastBolusAgent")
_FIRST_SERIES_NUMBER = 9000  # of series, so that derived ones are listed after the scanner's


def write_dicom_ct(
    image: ImageLike | PathLike,
    folder: PathLike,
    *,
    reference: PathLike | Series,
    description: str = "LungFusion CT",
    overwrite: bool = False,
) -> Series:
    """Write a CT as a new series in the study and frame of the DICOM CT `reference`.

    Each slice is a file in `folder`, in whole Hounsfield units. What is returned can be the
    `reference` of contours and doses, as the directory can.

    Examples
    --------
    >>> _ = lungreg.write_dicom_ct("exhale.nrrd", "new_ct", reference="4dct#1")
    >>> lungreg.read_image("new_ct").GetSize() == lungreg.read_image("exhale.nrrd").GetSize()
    True
    """
    scan = writing.resolve_image_series(reference)
    reference_grid = compute_series_layout(scan)[0]
    ct = as_volume(load_image(image), "The CT").to_axis_aligned(reference_grid)
    if scan.header.Modality != "CT" or (offset := estimate_hu_offset(ct)) is None:
        raise InputError("Only a CT in Hounsfield units can be written as a CT series; save it as NRRD.")
    if not writing.is_rectangular(ct.grid):
        raise InputError("The CT is on a sheared grid; resample it to a rectangular one.")
    if ct.crop_to_points(reference_grid.corners).array.size == 0:
        raise InputError(f"The CT lies outside {scan.path}; give the series that it belongs to.")
    files = [Path(folder, f"ct_{index + 1:04}.dcm") for index in range(len(ct.array))]
    if others := sorted(set(Path(folder).glob("ct_*.dcm")) - set(files if overwrite else ())):
        raise InputError(f"{others[0]} exists already; choose another directory.")

    shared = build_dataset(
        ImageType=["DERIVED", "SECONDARY", "AXIAL"],
        DerivationDescription=writing.sanitize_text(description, 64),
        Laterality="",
        AcquisitionNumber=None,
        SliceThickness=writing.format_decimals(ct.grid.spacing[2]),
        **writing.build_matrix_tags(ct.grid),
        **writing.build_pixel_tags(signed=True),
        RescaleIntercept=0,
        RescaleSlope=1,
        RescaleType="HU",
    )
    shared.update(writing.create_instance(CTImageStorage, "CT", description, scan))
    with translate_errors(scan.path):
        for keyword in (*_REQUIRED_TAGS, *(k for k in _OPTIONAL_TAGS if get_optional(scan.header, k) is not None)):
            setattr(shared, keyword, get_optional(scan.header, keyword))
        shared.SeriesNumber = _FIRST_SERIES_NUMBER + int(get_optional(scan.header, "SeriesNumber", 0)) % 1000
    headers = []
    for index, (file, values) in enumerate(zip(files, ct.array, strict=True)):
        dataset = Dataset({element.tag: copy.copy(element) for element in shared})
        plane = ct.grid.crop((slice(index, index + 1), slice(None), slice(None)))
        dataset.update(build_dataset(**writing.build_plane_tags(plane)))
        dataset.SOPInstanceUID, dataset.InstanceNumber = generate_uid(None), index + 1
        values_hu = np.nan_to_num(values + np.float32(offset), nan=AIR_HU).round().clip(-32768, 32767)
        dataset.add_new("PixelData", "OW", values_hu.astype("<i2").tobytes())
        writing.write_dicom_file(dataset, file, overwrite=overwrite)
        del dataset.PixelData
        dataset.filename = str(file)
        headers.append(dataset)
    return Series(str(folder), 1, headers, None)
