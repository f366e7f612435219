"""Writes small DICOM files from the standard, without any of lungreg's code."""

import subprocess

import numpy as np
import pydicom
import SimpleITK as sitk
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.uid import ExplicitVRLittleEndian, generate_uid

from support import DIRECTIONS, get_array

_CLASSES = {"CT": "2", "MR": "4", "NM": "20", "PT": "128", "RTDOSE": "481.2", "RTSTRUCT": "481.3"}
_CLASSES |= {"SEG": "66.4", "RTPLAN": "481.5"}
STUDY_UID, FRAME_UID = "2.25.1", "2.25.2"


def make_random_image(direction="plain", seed=0, low=-1000, high=1000, shape=(6, 7, 8)):
    array = np.random.default_rng(seed).integers(low, high, shape)
    image = sitk.GetImageFromArray(array.astype(np.int32))
    image.SetOrigin((-12.5, 30.25, -101.0))
    image.SetSpacing((1.5, 2.0, 3.0))
    image.SetDirection(DIRECTIONS[direction].ravel().tolist())
    return image


def assert_images_equal(image, expected, tolerance=0.0):
    """Every voxel has its value at the same physical position, however the two are stored."""
    assert image.GetNumberOfPixels() == expected.GetNumberOfPixels()
    actual, expected_values = get_array(image), get_array(expected)
    for index in np.ndindex(expected.GetSize()):
        point = expected.TransformIndexToPhysicalPoint(index)
        actual_index = np.array(image.TransformPhysicalPointToContinuousIndex(point))
        assert np.abs(actual_index - actual_index.round()).max() < 1e-3
        assert actual_index.round().min() >= 0
        assert abs(actual[tuple(actual_index.round().astype(int)[::-1])] - expected_values[index[::-1]]) <= tolerance


def run_plastimatch(command, **options):
    words = [w for key, value in options.items() for w in (f"--{key.replace('_', '-')}", value)]
    subprocess.run(["plastimatch", command, *words], check=True, capture_output=True)


def make_dataset(**tags):
    dataset = Dataset()
    for keyword, value in tags.items():
        setattr(dataset, keyword, value)
    return dataset


def format_decimal_strings(numbers):
    return [f"{number:.6f}" for number in np.ravel(numbers)]


def write_test_dicom(path, modality, pixels=None, **tags):
    common = {
        "SpecificCharacterSet": "ISO_IR 100",
        "SOPClassUID": "1.2.840.10008.5.1.4.1.1." + _CLASSES[modality],
        "SOPInstanceUID": generate_uid(),
        "SeriesInstanceUID": generate_uid(),
        "StudyInstanceUID": STUDY_UID,
        "FrameOfReferenceUID": FRAME_UID,
        "Modality": modality,
        "PatientName": "Fantôme^Thorax",
        "PatientID": "P0042",
    }
    if pixels is not None:
        bits = 8 * pixels.itemsize
        common |= {"Rows": pixels.shape[-2], "Columns": pixels.shape[-1], "SamplesPerPixel": 1}
        common |= {"BitsAllocated": bits, "BitsStored": bits, "HighBit": bits - 1}
        common |= {"PixelRepresentation": int(pixels.dtype.kind == "i")}
        common |= {"PhotometricInterpretation": "MONOCHROME2"}
    dataset = make_dataset(**common | tags)
    if pixels is not None:
        dataset.add_new("PixelData", "OW", pixels.tobytes())
    dataset.preamble = bytes(128)
    dataset.file_meta = FileMetaDataset(
        make_dataset(
            FileMetaInformationGroupLength=0,
            FileMetaInformationVersion=b"\0\1",
            MediaStorageSOPClassUID=dataset.SOPClassUID,
            MediaStorageSOPInstanceUID=dataset.SOPInstanceUID,
            TransferSyntaxUID=ExplicitVRLittleEndian,
        )
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    pydicom.dcmwrite(path, dataset)
    return path


def get_plane_tags(image, index=0):
    return {
        "ImagePositionPatient": format_decimal_strings(image.TransformIndexToPhysicalPoint((0, 0, index))),
        "ImageOrientationPatient": format_decimal_strings(np.reshape(image.GetDirection(), (3, 3)).T[:2]),
    }


def _format_pixel_spacing(image):
    return format_decimal_strings(image.GetSpacing()[1::-1])


def _get_signed_spacing(image):
    return image.GetSpacing()[2] * np.linalg.det(np.reshape(image.GetDirection(), (3, 3)))


def write_slices(directory, image, modality="CT", each=lambda index: {}, **tags):
    """One file a slice, named in no useful order. `each` gives a slice's own tags."""
    common = {"SeriesInstanceUID": generate_uid(), "RescaleSlope": 1, "RescaleIntercept": -1024}
    files = []
    for index, plane in enumerate(get_array(image)):
        slice_tags = common | get_plane_tags(image, index) | {"PixelSpacing": _format_pixel_spacing(image)}
        slice_tags |= tags | each(index)
        stored = np.rint((plane - slice_tags["RescaleIntercept"]) / slice_tags["RescaleSlope"]).astype("<u2")
        files.append(write_test_dicom(directory / f"IM{generate_uid()[-12:]}", modality, stored, **slice_tags))
    return files


def write_enhanced(path, image, planes, modality="CT", measures=None, **tags):
    """`planes` has, for each frame, its slice of the image, its stored pixels and its own groups."""
    measures = {"PixelSpacing": _format_pixel_spacing(image)} | (measures or {})
    shared = make_dataset(
        PixelMeasuresSequence=[make_dataset(**measures)],
        PlaneOrientationSequence=[
            make_dataset(ImageOrientationPatient=get_plane_tags(image)["ImageOrientationPatient"])
        ],
    )
    groups = []
    for index, _, frame_groups in planes:
        position = make_dataset(ImagePositionPatient=get_plane_tags(image, index)["ImagePositionPatient"])
        frame_groups = {"PlanePositionSequence": position} | frame_groups
        groups.append(make_dataset(**{keyword: [item] for keyword, item in frame_groups.items()}))
    common = {"SOPClassUID": pydicom.uid.EnhancedCTImageStorage} if modality == "CT" else {}
    return write_test_dicom(
        path,
        modality,
        np.array([pixels for _, pixels, _ in planes]),
        NumberOfFrames=len(planes),
        SharedFunctionalGroupsSequence=[shared],
        PerFrameFunctionalGroupsSequence=groups,
        **common | tags,
    )


def make_ct_frames(image, **groups):
    """For `write_enhanced`, each with a scale of its own."""
    frames = []
    for index, plane in enumerate(get_array(image)):
        slope, intercept = 1 / 2 ** (index % 3), -1024 - index
        scale = make_dataset(RescaleSlope=slope, RescaleIntercept=intercept)
        stored = ((plane - intercept) / slope).astype("<u2")
        frames.append((index, stored, {"PixelValueTransformationSequence": scale} | groups))
    return frames


def write_spect(path, image, kind="RECON TOMO", **tags):
    count = image.GetSize()[2]
    defaults = {
        "ImageType": ["ORIGINAL", "PRIMARY", kind, "EMISSION"],
        "NumberOfFrames": count,
        "PixelSpacing": _format_pixel_spacing(image),
        "DetectorInformationSequence": [make_dataset(**get_plane_tags(image))],
    }
    if kind == "RECON TOMO":
        defaults |= {
            "SpacingBetweenSlices": format_decimal_strings(_get_signed_spacing(image)),
            "NumberOfSlices": count,
        }
        defaults |= {"SliceVector": list(range(1, count + 1)), "FrameIncrementPointer": 0x00540080}
    else:
        defaults |= {"AngularViewVector": list(range(1, count + 1)), "FrameIncrementPointer": 0x00540090}
    return write_test_dicom(path, "NM", get_array(image).astype("<u2"), **defaults | tags)


def write_dose(path, image, **tags):
    """The image's values are taken as milligray."""
    count = image.GetSize()[2]
    defaults = get_plane_tags(image) | {
        "NumberOfFrames": count,
        "PixelSpacing": _format_pixel_spacing(image),
        "FrameIncrementPointer": 0x3004000C,
        "GridFrameOffsetVector": format_decimal_strings(np.arange(count) * _get_signed_spacing(image)),
        "DoseUnits": "GY",
        "DoseType": "PHYSICAL",
        "DoseGridScaling": 0.001,
    }
    return write_test_dicom(path, "RTDOSE", get_array(image).astype("<u4"), **defaults | tags)


def make_square_contours(half, heights, centre=(0, 0)):
    corners = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]) * half + centre
    return [np.column_stack([corners, np.full(4, z)]) for z in heights]


def write_structure_set(path, regions, each=lambda points: {}, **tags):
    """`regions` maps names to contours. Region n is coloured (255, n, 0); one point is a POINT.

    `each` gives a contour's own tags.
    """
    named, drawn = [], []
    for number, (name, contours) in enumerate(regions.items(), 1):
        named.append(make_dataset(ROINumber=number, ROIName=name, ReferencedFrameOfReferenceUID=FRAME_UID))
        items = [
            make_dataset(
                ContourGeometricType="POINT" if len(points) == 1 else "CLOSED_PLANAR",
                NumberOfContourPoints=len(points),
                ContourData=format_decimal_strings(points),
            )
            for points in contours
        ]
        for item, points in zip(items, contours, strict=True):
            item.update(make_dataset(**each(points)))
        drawn.append(make_dataset(ReferencedROINumber=number, ROIDisplayColor=[255, number, 0], ContourSequence=items))
    return write_test_dicom(path, "RTSTRUCT", StructureSetROISequence=named, ROIContourSequence=drawn[::-1], **tags)
