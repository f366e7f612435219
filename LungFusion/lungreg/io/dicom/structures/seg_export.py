"""Lungs and lobes as a binary DICOM SEG on the slices of a CT (PS3.3 A.51)."""

from collections.abc import Sequence

import numpy as np
from pydicom.dataset import Dataset
from pydicom.tag import Tag
from pydicom.uid import SegmentationStorage, generate_uid

from lungreg.core.errors import InputError
from lungreg.core.grid import Array
from lungreg.core.structures.structure import Colour, Structure, get_palette_colour
from lungreg.core.structures.terminology import ANATOMICAL_STRUCTURE, ANATOMY_CODES, SIDE_CODES, Code
from lungreg.io.dicom import writing
from lungreg.io.dicom.catalogue import Series
from lungreg.io.dicom.datasets import build_dataset, get_optional, translate_errors
from lungreg.io.dicom.images.volumes import compute_series_layout, get_frame_positions
from lungreg.io.paths import PathLike
from lungreg.numerics.masks.voxels import rasterize_mask

from .roles import MANUFACTURER, build_code
from .seg import WHITE_XYZ, XYZ_TO_RGB

_SOURCE_IMAGE = Code("DCM", "121322", "Source Image for Image Processing Operation")
_SEGMENTATION = Code("DCM", "113076", "Segmentation")
_DIMENSIONS = (
    ("ReferencedSegmentNumber", "SegmentIdentificationSequence"),
    ("ImagePositionPatient", "PlanePositionSequence"),
)


def _convert_srgb_to_cielab(colour: Colour) -> list[int]:
    encoded = np.array(colour)
    linear = np.where(encoded > 0.04045, ((encoded + 0.055) / 1.055) ** 2.4, encoded / 12.92)
    xyz = np.linalg.solve(XYZ_TO_RGB, linear) / WHITE_XYZ
    x, y, z = np.where(xyz > (6 / 29) ** 3, np.cbrt(xyz), xyz / (3 * (6 / 29) ** 2) + 4 / 29)
    lab = np.array([116 * y - 16, 500 * (x - y) + 128, 200 * (y - z) + 128]) / (100, 255, 255)
    return [round(0xFFFF * value) for value in lab.clip(0, 1).tolist()]


def _build_segment(number: int, structure: Structure) -> Dataset:
    anatomy, side = structure.anatomy, structure.side
    if anatomy is None:
        raise ValueError(f"The structure {structure.name} has no coded anatomy.")
    coded_type = build_code(ANATOMY_CODES[anatomy])
    if side in SIDE_CODES and anatomy != "middle lobe":
        coded_type.SegmentedPropertyTypeModifierCodeSequence = [build_code(SIDE_CODES[side])]
    return build_dataset(
        SegmentNumber=number,
        SegmentLabel=writing.sanitize_text(structure.name, 64),
        SegmentAlgorithmType="AUTOMATIC",
        SegmentAlgorithmName=MANUFACTURER,
        SegmentedPropertyCategoryCodeSequence=[build_code(ANATOMICAL_STRUCTURE)],
        SegmentedPropertyTypeCodeSequence=[coded_type],
        RecommendedDisplayCIELabValue=_convert_srgb_to_cielab(structure.colour or get_palette_colour(number - 1)),
    )


def _build_frame(number: int, position_index: int, position: Array, source: Dataset) -> Dataset:
    (image,) = writing.build_references([source])
    image.SpatialLocationsPreserved = "YES"
    image.PurposeOfReferenceCodeSequence = [build_code(_SOURCE_IMAGE)]
    derivation = build_dataset(SourceImageSequence=[image], DerivationCodeSequence=[build_code(_SEGMENTATION)])
    return build_dataset(
        DerivationImageSequence=[derivation],
        FrameContentSequence=[build_dataset(DimensionIndexValues=[number, position_index])],
        PlanePositionSequence=[build_dataset(ImagePositionPatient=writing.format_decimals(position))],
        SegmentIdentificationSequence=[build_dataset(ReferencedSegmentNumber=number)],
    )


def _pack_frames(frames: Sequence[tuple[Array, Array]], shape: tuple[int, ...]) -> bytes:
    """Return one bit for each pixel of `frames`, each a mask and the row and column of its first pixel in `shape`."""
    chunks = []
    for start in range(0, len(frames), 8):  # a frame need not end on a byte, but eight do
        pixels = np.zeros((len(frames[start : start + 8]), *shape), bool)
        for plane, (mask, corner) in zip(pixels, frames[start : start + 8], strict=True):
            plane[tuple(map(slice, corner, corner + mask.shape))] = mask
        chunks.append(np.packbits(pixels, bitorder="little").tobytes())
    data = b"".join(chunks)
    return data + bytes(len(data) % 2)


def write_dicom_seg(
    structures: Sequence[Structure], path: PathLike, *, reference: PathLike | Series, label: str
) -> None:
    """Write lungs or lobes that do not overlap as a SEG on the DICOM CT `reference`, described by `label`."""
    scan = writing.resolve_image_series(reference)
    grid = compute_series_layout(scan)[0]
    with translate_errors(scan.path):
        positions = get_frame_positions(scan, np.cross(*grid.direction.T[:2]))
    levels = grid.index(positions)[:, 2]  # fractional if the slices are uneven
    frames, items = [], []
    for number, structure in enumerate(structures, 1):
        mask = rasterize_mask(structure.mask, grid).crop_to_points(grid.corners)
        corner = grid.index(mask.grid.origin).round().astype(int)[::-1]
        for position_index, index in enumerate(np.argsort(levels), 1):
            if 0 <= (layer := round(levels[index] - corner[0])) < len(mask.array) and mask.array[layer].any():
                frames.append((mask.array[layer], corner[1:]))
                items.append(_build_frame(number, position_index, positions[index], scan.headers[index]))
    if not frames:
        raise InputError(f"The structures lie outside {scan.path}; give the CT that they belong to.")

    organization, matrix = generate_uid(None), writing.build_matrix_tags(grid)
    spacing = writing.format_decimals(grid.spacing[2])
    measures = build_dataset(
        PixelSpacing=matrix.pop("PixelSpacing"), SliceThickness=spacing, SpacingBetweenSlices=spacing
    )
    orientation = build_dataset(ImageOrientationPatient=writing.build_plane_tags(grid)["ImageOrientationPatient"])
    series = build_dataset(
        SeriesInstanceUID=writing.get_uid(scan, "SeriesInstanceUID"),
        ReferencedInstanceSequence=writing.build_references(scan.headers),
    )
    for instance in series.ReferencedInstanceSequence:
        instance.pop("ReferencedFrameNumber", None)
    dataset = writing.create_instance(SegmentationStorage, "SEG", label, scan)
    dataset.update(
        build_dataset(
            **matrix,
            **writing.build_pixel_tags(signed=False) | {"BitsAllocated": 1, "BitsStored": 1, "HighBit": 0},
            SeriesNumber=1,
            ImageType=["DERIVED", "PRIMARY"],
            ContentLabel="SEGMENTATION",
            ContentDescription=writing.sanitize_text(label, 64),
            ContentCreatorName="",
            LossyImageCompression=get_optional(scan.header, "LossyImageCompression", "00"),
            SegmentationType="BINARY",
            SegmentsOverlap="NO",
            SegmentSequence=[_build_segment(number, each) for number, each in enumerate(structures, 1)],
            ReferencedSeriesSequence=[series],
            DimensionOrganizationSequence=[build_dataset(DimensionOrganizationUID=organization)],
            DimensionIndexSequence=[
                build_dataset(
                    DimensionOrganizationUID=organization,
                    DimensionIndexPointer=Tag(index),
                    FunctionalGroupPointer=Tag(group),
                )
                for index, group in _DIMENSIONS
            ],
            SharedFunctionalGroupsSequence=[
                build_dataset(PixelMeasuresSequence=[measures], PlaneOrientationSequence=[orientation])
            ],
            PerFrameFunctionalGroupsSequence=items,
            NumberOfFrames=len(frames),
        )
    )
    dataset.add_new("PixelData", "OB", _pack_frames(frames, grid.shape[1:]))
    writing.write_dicom_file(dataset, path, overwrite=False)
