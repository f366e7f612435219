"""A DICOM series as a volume: its geometry and its voxel values."""

from collections.abc import Sequence

import numpy as np
import SimpleITK as sitk
from pydicom.dataset import Dataset

from lungreg.core.errors import InputError, mark_private
from lungreg.core.grid import Array, Grid, build_affine
from lungreg.core.validation import require_size
from lungreg.core.volume import Volume
from lungreg.io.dicom.catalogue import Series
from lungreg.io.dicom.datasets import get_frame_count, get_image_type, get_optional, require_numbers, translate_errors
from lungreg.io.dicom.provenance import get_series_provenance
from lungreg.io.dicom.structures.slice_thickness import MAX_SLICE_THICKNESS_MM, MISSING_SLICE_RATIO, compute_median_gap

from . import stacks
from .pixels import read_slices

_MAX_DRIFT_PIXELS = 0.25  # of a pixel, by which the slices may drift sideways
_MIN_SPACING_FRACTION = 0.25  # of the median gap; limits the slice count if two slices nearly coincide
_MIN_AXIAL_COSINE = 0.9999  # PS3.3 C.8.8.3.2 allows absolute offsets for axial frames only


def read_volume(series: Series) -> sitk.Image:
    """Read `series` as an image in LPS mm. Unevenly spaced slices are resampled linearly to even spacing."""
    grid, order, slice_indices = _compute_stacking(series)
    frames = list(read_slices(series.headers))
    types = {frame.dtype for frame in frames}
    dtype = np.float32 if np.dtype(np.float32) in types else np.result_type(*types)
    array = np.empty(grid.shape, dtype)
    for plane, slice_index in zip(array, slice_indices, strict=True):
        lower, weight = int(slice_index), slice_index % 1
        values = frames[order[lower]]
        if weight:
            values = (1 - weight) * values + weight * frames[order[lower + 1]]
        plane[:] = np.rint(values) if weight and array.dtype.kind == "i" else values
    del frames  # before ITK takes its copy
    return Volume(array, grid, provenance=get_series_provenance(series)).to_image()


def compute_series_layout(series: Series) -> tuple[Grid, Array]:
    """The grid, and the frame that is nearest to each of its slices, from the headers alone."""
    grid, order, slice_indices = _compute_stacking(series)
    return grid, order[np.rint(slice_indices).astype(int)]


def _compute_stacking(series: Series) -> tuple[Grid, Array, Array]:
    """Return the grid, the frame order, and each grid slice's fractional index into that order."""
    header, name = series.header, series.path
    with translate_errors(name):
        _require_volume(series)
        size = int(header.Columns), int(header.Rows), series.slice_count
        require_size(size, name)
        if size[2] == 1 and series.kind == "dose":
            raise InputError(f"{name} is a single slice of a dose; export the 3D dose grid.")
        if size[2] == 1:
            raise InputError(f"{name} is a single slice; give the directory with the whole series.")
        pixel_mm = get_pixel_spacing(series.headers, name)
        direction = get_common_direction(series.headers, name)
        positions = get_frame_positions(series, direction[:, 2])
        heights = positions @ direction[:, 2]
        order = np.argsort(heights)
        if len(series.headers) == 1 and order[0] > order[-1]:  # one file keeps its own stacking
            order = order[::-1]
        slice_indices = _get_resampling_indices(series, heights[order], order)
    _require_aligned_slices(positions @ direction[:, :2], heights, pixel_mm, name)
    size = *size[:2], len(slice_indices)
    require_size(size, name)
    step = (heights[order[-1]] - heights[order[0]]) / (len(slice_indices) - 1)
    to_world = build_affine(direction * [*pixel_mm, step], positions[order[0]])
    return Grid(size, to_world), order, slice_indices


def _require_volume(series: Series) -> None:
    header, name = series.header, series.path
    if series.kind == "projections":
        stated = "".join(get_image_type(header)[2:3])
        description = {
            "TOMO": "raw SPECT projections",
            "GATED TOMO": "raw gated SPECT projections",
            "RECON GATED TOMO": "a gated SPECT without SliceVector and TimeSlotVector",
        }.get(stated, "planar nuclear medicine images" + mark_private(f" ({stated or 'no ImageType'})"))
        raise InputError(f"{name} holds {description}; export one reconstructed volume (RECON TOMO).")
    if "REPROJECTION" in get_optional(header, "SeriesType", ()):
        raise InputError(f"{name} holds PET projections; export the reconstructed slices.")
    if get_frame_count(header) > 1 and header.Modality not in ("NM", "RTDOSE"):
        raise InputError(f"{name} does not say where its frames lie; export it with one file a slice.")
    if get_optional(header, "SamplesPerPixel", 1) != 1:
        raise InputError(f"{name} holds colour pictures; export the scan itself.")
    if series.kind == "dose":
        if (unit := str(get_optional(header, "DoseUnits", "no unit")).upper()) != "GY":
            description = "a relative dose" if unit == "RELATIVE" else f"a dose{mark_private(f' in {unit}')}"
            raise InputError(f"{name} holds {description}, not one in Gy; export it in Gy.")
        require_numbers(header, "DoseGridScaling", 1, name)
    slices = series.slice_count + len(series.blocks.omitted)
    if header.Modality in ("PT", "NM") and 1 < slices < (expected := int(get_optional(header, "NumberOfSlices", 0))):
        raise InputError(
            f"{name} has missing slices, with {slices} of {expected} present; copy or export the whole series."
        )


def _get_resampling_indices(series: Series, heights: Array, order: Array) -> Array:
    """Even slices from the first height to the last, as fractional indices into `heights`.

    `heights` (mm) is monotonic, and `order` has the index of the frame at each.
    """
    _require_distinct_positions(heights, series.path)
    gaps, indices = np.abs(np.diff(heights)), np.arange(len(heights))
    if stacks.is_evenly_spaced(heights):
        return indices
    spacing_mm = series.blocks.spacing_mm
    if spacing_mm is None or series.blocks.has_missing_slices:
        _require_complete(series, heights, order)
        spacing_mm = max(gaps.min(), _MIN_SPACING_FRACTION * compute_median_gap(gaps))
    along = np.abs(heights - heights[0])
    count = round(along[-1] / spacing_mm) + 1
    return np.interp(np.linspace(0, along[-1], count), along, indices).round(6)


def _require_distinct_positions(heights: Array, name: str) -> None:
    positions = stacks.index_positions(heights)
    counts = np.bincount(positions)
    if counts.max() == 1:
        return
    location = f"at {heights[positions == counts.argmax()][0]:.1f} mm"
    if counts.min() > 1:
        location = "at every position, as in a cine, gated or dynamic scan"
    raise InputError(
        f"{name} has duplicate slices {location}, and no breathing phase or other tag tells them "
        "apart; remove the copies, or export each volume as its own series."
    )


def _require_complete(series: Series, heights: Array, order: Array) -> None:
    """Refuse uneven `heights` (mm) if a gap may be a lost slice, or acquisitions are interleaved."""
    gaps = np.abs(np.diff(heights))
    if gaps.max() <= MISSING_SLICE_RATIO * gaps.min() + stacks.POSITION_TOLERANCE_MM:
        return
    if gaps.max() <= MAX_SLICE_THICKNESS_MM + stacks.ROUNDING_MM and not series.blocks.has_missing_slices:
        if len(series.headers) == 1 or stacks.is_indexed_frame(series.header):
            if series.kind == "dose":  # NM's positions come from its numbers
                return
        else:
            slice_numbers = stacks.get_slice_numbers([series.headers[index] for index in order])
            if stacks.is_consecutive(slice_numbers):
                return
            has_long_gap = gaps.max() > MISSING_SLICE_RATIO * compute_median_gap(gaps)
            is_numbered = np.ptp(slice_numbers) > 0
            if stacks.is_consecutive(np.unique(slice_numbers)) or not (is_numbered or has_long_gap):
                raise InputError(
                    f"{series.path} has slices from {gaps.min():.3g} to {gaps.max():.3g} mm apart "
                    "and not numbered by position, as where acquisitions overlap; "
                    "export each acquisition as its own series, or reconstruct one volume."
                )
    lower, upper = np.sort(heights[gaps.argmax() :][:2])
    raise InputError(
        f"{series.path} has missing slices between {lower:.1f} and {upper:.1f} mm, where others are "
        f"{gaps.min():.3g} mm apart; export the whole series with one slice spacing."
    )


def _require_aligned_slices(in_plane: Array, heights: Array, pixel_mm: Array, name: str) -> None:
    """`in_plane` [slice, 2] and `heights` [slice] are in-plane and normal coordinates in mm."""
    tolerance_mm = max(2 * stacks.ROUNDING_MM, _MAX_DRIFT_PIXELS * pixel_mm.min())
    slope = np.polyfit(heights - heights.mean(), in_plane, 1)[0]
    # Rounded direction cosines tilt the normal, which appears as a linear drift.
    is_tilted = np.linalg.norm(slope) > stacks.COSINE_ROUNDING
    drift_mm = np.linalg.norm(np.ptp(in_plane, axis=0))
    residual_mm = np.linalg.norm(np.ptp(in_plane - np.outer(heights, slope), axis=0))
    if drift_mm <= tolerance_mm or (residual_mm <= tolerance_mm and not is_tilted):
        return
    if residual_mm > tolerance_mm:
        raise InputError(
            f"{name} has slices shifted sideways by up to {drift_mm:.3g} mm, as with several "
            "reconstruction centres; export one volume with one field of view."
        )
    degrees = np.degrees(np.arctan(np.linalg.norm(slope)))
    raise InputError(
        f"{name} has slices shifted sideways, as by a gantry tilt of {degrees:.2g}°; "
        "export it without tilt, or regularize it in Slicer and save it as NRRD."
    )


def get_pixel_spacing(headers: Sequence[Dataset], name: str) -> Array:
    """Return the common (x, y) spacing in mm, the reverse of the tag's order. `name` is for errors."""
    spacings = [require_numbers(header, "PixelSpacing", 2, header.filename) for header in headers]
    pixel_mm: Array = np.median(spacings, axis=0)
    matrices = {(header.Columns, header.Rows) for header in headers}
    if len(matrices) > 1 or not np.allclose(spacings, pixel_mm, stacks.SPACING_TOLERANCE):
        raise InputError(f"{name} has slices of different sizes; export one volume.")
    if not (pixel_mm > 0).all():
        raise InputError(f"{name} has no usable PixelSpacing; export it again with that tag.")
    return pixel_mm[::-1]


def _get_geometry_dataset(header: Dataset) -> Dataset:
    """Where position and orientation are: NM keeps them with its detector."""
    detectors: Sequence[Dataset] = get_optional(header, "DetectorInformationSequence", [])
    is_slice = get_frame_count(header) == 1 and not stacks.is_indexed_frame(header)
    has_slice_position = is_slice and get_optional(header, "ImagePositionPatient")
    if detectors and get_optional(detectors[0], "ImagePositionPatient") and not has_slice_position:
        return detectors[0]
    return header


def get_common_direction(headers: Sequence[Dataset], name: str) -> Array:
    """The row, column and normal directions of parallel slices, as the columns of a [3, 3] matrix."""
    cosines = np.array([require_numbers(_get_geometry_dataset(h), "ImageOrientationPatient", 6, name) for h in headers])
    median = np.median(cosines, axis=0)
    if np.abs(cosines - median).max() > stacks.ORIENTATION_TOLERANCE:
        raise InputError(f"{name} has slices that are not parallel; export one volume.")
    along_row, along_column = median.reshape(2, 3)
    direction = np.column_stack([along_row, along_column, np.cross(along_row, along_column)])
    if not np.allclose(direction.T @ direction, np.eye(3), atol=0.01):
        raise InputError(f"{name} has a broken ImageOrientationPatient; export it again.")
    return np.asarray(direction / np.linalg.norm(direction, axis=0))


def get_frame_positions(series: Series, normal: Array) -> Array:
    """Return the position (n, 3) in LPS mm of each frame's first pixel, for the unit slice `normal`.

    SpacingBetweenSlices is used for NM only; in CT it is unreliable.
    """
    header, name = series.header, series.path
    starts = np.array(
        [require_numbers(_get_geometry_dataset(h), "ImagePositionPatient", 3, h.filename) for h in series.headers]
    )
    if stacks.is_indexed_frame(header):
        indices = np.array([frame.SliceVector - 1 for frame in series.headers])
        spacing_mm = require_numbers(header, "SpacingBetweenSlices", 1, name)
        return np.asarray(starts + indices[:, None] * spacing_mm * normal)
    count = get_frame_count(header)
    if count == 1:
        return starts
    if header.Modality == "NM":
        has_order = get_optional(header, "SliceVector") is not None
        slices = require_numbers(header, "SliceVector", count, name) - 1 if has_order else np.arange(count)
        offsets = slices * require_numbers(header, "SpacingBetweenSlices", 1, name)
    else:
        offsets = require_numbers(header, "GridFrameOffsetVector", count, name)
        # The offsets are either from the first frame, or the z coordinates themselves.
        if abs(offsets[0]) > stacks.POSITION_TOLERANCE_MM and not (
            abs(offsets[0] - starts[0, 2]) < stacks.ROUNDING_MM and normal[2] > _MIN_AXIAL_COSINE
        ):
            raise InputError(f"{name} has frame offsets that contradict its position; export it again.")
        offsets = offsets - offsets[0]
    return np.asarray((starts[:, None] + offsets[:, None] * normal).reshape(-1, 3))
