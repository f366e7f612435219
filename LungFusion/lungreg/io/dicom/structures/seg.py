"""DICOM SEG as structures: binary, fractional or a label map."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from pydicom.dataset import Dataset
from scipy import ndimage

from lungreg.core.errors import InputError
from lungreg.core.grid import Array, Grid, build_affine
from lungreg.core.structures.structure import Colour, Structure
from lungreg.core.validation import require_size
from lungreg.core.volume import Volume, compute_bounding_box
from lungreg.io.dicom.catalogue import Series
from lungreg.io.dicom.datasets import get_optional, require_numbers, translate_errors
from lungreg.io.dicom.images.frames import Frame, is_enhanced, split_enhanced_frames
from lungreg.io.dicom.images.pixels import make_frame_reader
from lungreg.io.dicom.images.volumes import get_common_direction, get_pixel_spacing
from lungreg.io.dicom.provenance import get_series_provenance
from lungreg.io.paths import make_corrupt_file_error

from . import slice_thickness
from .roles import classify_coded_type
from .slice_thickness import SliceExtents, SliceSpacing

_MIN_OCCUPANCY = 0.5  # from which a voxel of a fractional segment counts
_MAX_SHIFT_PIXELS = 0.25  # pixels by which a frame may be shifted, as through rounding
_SPACING_TOLERANCE = 0.01  # the fraction by which a stated spacing may be off

type SegmentPatch = tuple[int, Array, Array]  # its plane, the row and column of its first pixel, its mask
# White is D65, as dcmqi and highdicom take it. The numbers are those of CIE 15 and IEC 61966-2-1.
WHITE_XYZ = (0.95047, 1.0, 1.08883)
XYZ_TO_RGB = ((3.2406, -1.5372, -0.4986), (-0.9689, 1.8758, 0.0415), (0.0557, -0.2040, 1.0570))


def read_dicom_seg(series: Series) -> list[Structure]:
    """Read the segments of a SEG. Empty segments are omitted."""
    header, path = series.header, series.path
    with translate_errors(path):
        if not is_enhanced(header):
            raise make_corrupt_file_error(path)
        frames = split_enhanced_frames(header)
        direction, pixel_mm = get_common_direction(frames[:1], path), get_pixel_spacing(frames, path)
        distinct_orientations = {tuple(frame.ImageOrientationPatient): frame for frame in frames}.values()
        if any(not np.allclose(get_common_direction([f], path), direction, atol=1e-3) for f in distinct_orientations):
            raise InputError(f"{path} has frames that are not parallel; export it on one scan.")
        starts = np.array([require_numbers(f, "ImagePositionPatient", 3, path) for f in frames])
        starts = np.linalg.solve(direction, starts.T).T
        shifts = (starts[:, :2] - starts[0, :2]) / pixel_mm
        if np.abs(shifts - shifts.round()).max() > _MAX_SHIFT_PIXELS:
            raise InputError(f"{path} has frames shifted sideways, as by a gantry tilt; save it as .seg.nrrd.")
        heights = slice_thickness.deduplicate_heights(starts[:, 2])
        planes, corners = (
            slice_thickness.find_nearest_planes(heights, starts[:, 2]),
            shifts.round().astype(int)[:, ::-1],
        )
        patches: dict[int, list[SegmentPatch]] = defaultdict(list)
        for index, number, corner, patch in _iter_segment_patches(header, frames):
            patches[number].append((planes[index], corners[index] + corner, patch))
        extents = _compute_extents(heights, frames[0], path)
        axes = direction * [*pixel_mm, extents.spacing_mm]
        to_world = build_affine(axes, direction @ [*starts[0, :2], extents.origin_mm])
        provenance = get_series_provenance(series)
        structures = []
        for segment in sorted(header.SegmentSequence, key=lambda s: int(s.SegmentNumber)):
            number = int(segment.SegmentNumber)
            if segment_patches := patches.pop(number, None):
                name = _get_segment_name(segment)
                mask = _stack_patches(segment_patches, extents, to_world, f"{name} in {path}")
                lab = get_optional(segment, "RecommendedDisplayCIELabValue")
                colour = _convert_cielab_to_srgb(lab) if lab else None
                stated = classify_coded_type(segment, "SegmentedPropertyTypeCodeSequence", name)
                structures.append(Structure(name, mask, colour, number, provenance, stated))
    if patches:
        raise InputError(f"{path} marks segment {min(patches)} but does not list it; export it again.")
    if not structures:
        raise InputError(f"{path} is empty; give one with non-zero voxels.")
    return structures


def _iter_segment_patches(header: Dataset, frames: Sequence[Frame]) -> Iterator[tuple[int, int, Array, Array]]:
    """For each segment in each frame: the frame's index, its number, its corner and its mask."""
    stored = make_frame_reader(header)
    for frame in frames:
        values = stored(frame.index)
        if header.SegmentationType == "FRACTIONAL":
            values = values >= _MIN_OCCUPANCY * header.MaximumFractionalValue
        if header.SegmentationType == "LABELMAP":
            values = np.where(values == get_optional(header, "PixelPaddingValue", 0), 0, values)
            for number, box in enumerate(ndimage.find_objects(values), 1):
                if box:
                    yield frame.index, number, _get_box_corner(box), values[box] == number
        elif values.any():
            box = compute_bounding_box(values[None])[1:]
            yield frame.index, int(frame.ReferencedSegmentNumber), _get_box_corner(box), values[box] > 0


def _get_box_corner(box: tuple[slice, ...]) -> Array:
    return np.array([side.start for side in box])


def _compute_extents(heights: Array, frame: Frame, path: str) -> SliceExtents:
    """Return the extent of each plane. Empty frames may be omitted, so the gaps alone do not give the spacing."""
    gaps = np.diff(heights)
    spacing = abs(float(get_optional(frame, "SpacingBetweenSlices", 0)))
    if _are_multiples(gaps, spacing):
        if len(gaps):  # the positions are more exact than the tag
            spacing = gaps.sum() / np.rint(gaps / spacing).sum()
        return SliceExtents.from_bounds(heights - spacing / 2, heights + spacing / 2)
    thickness = float(get_optional(frame, "SliceThickness", 0))
    if _are_multiples(gaps, thickness) or (len(gaps) == 1 and 0 < thickness < gaps[0]):
        return SliceSpacing.from_heights([heights], thickness).compute_extents(heights)
    if len(gaps) == 0:
        raise InputError(f"{path} has no usable SliceThickness; export it again with that tag.")
    return SliceSpacing.from_heights([heights], slice_thickness.compute_median_gap(gaps)).compute_extents(heights)


def _are_multiples(gaps: Array, step_mm: float) -> bool:
    return step_mm > slice_thickness.PLANE_TOLERANCE_MM and np.allclose(
        gaps, np.rint(gaps / step_mm) * step_mm, _SPACING_TOLERANCE, slice_thickness.PLANE_TOLERANCE_MM
    )


def _stack_patches(patches: list[SegmentPatch], extents: SliceExtents, to_world: Array, name: str) -> Volume:
    """Assemble `patches` in their bounding box, with a margin of one voxel."""
    starts = np.array([(extents.layers[plane].start, *corner) for plane, corner, _ in patches])
    stops = np.array([(extents.layers[p].stop, *(corner + m.shape)) for p, corner, m in patches])
    low, high = starts.min(axis=0) - 1, stops.max(axis=0) + 1
    size = tuple((high - low)[::-1].tolist())
    require_size(size, name)
    mask = np.zeros(size[::-1], bool)
    for start, stop, (_, _, patch) in zip(starts - low, stops - low, patches, strict=True):
        mask[tuple(map(slice, start, stop))] |= patch
    return Volume(mask, Grid(size, to_world @ build_affine(np.eye(3), low[::-1])))


def _get_segment_name(segment: Dataset) -> str:
    coded = [code.CodeMeaning for code in get_optional(segment, "SegmentedPropertyTypeCodeSequence", ())]
    return str(get_optional(segment, "SegmentLabel", coded[0] if coded else segment.SegmentNumber))


def _convert_cielab_to_srgb(stored: Sequence[int]) -> Colour:
    lightness, a, b = np.divide(stored, 0xFFFF) * (100, 255, 255) - (0, 128, 128)
    roots = (lightness + 16) / 116 + np.array([a / 500, 0, -b / 200])
    xyz = np.where(roots > 6 / 29, roots**3, 3 * (6 / 29) ** 2 * (roots - 4 / 29)) * WHITE_XYZ
    linear = np.dot(XYZ_TO_RGB, xyz).clip(0, 1)
    encoded = np.where(linear > 0.0031308, 1.055 * linear ** (1 / 2.4) - 0.055, 12.92 * linear)
    return tuple((np.rint(encoded * 255) / 255).tolist())
