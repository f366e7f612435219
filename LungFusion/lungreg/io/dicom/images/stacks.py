"""Groups the slices of one series into parallel stacks, and joins their acquisition blocks."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress, pairwise

import numpy as np
from pydicom.dataset import Dataset

from lungreg.core.grid import Array
from lungreg.io.dicom.datasets import get_image_type, get_number, get_optional, get_vector
from lungreg.io.dicom.structures.slice_thickness import MAX_SLICE_THICKNESS_MM, MISSING_SLICE_RATIO, compute_median_gap

from .frames import Frame

POSITION_TOLERANCE_MM = 0.01
ROUNDING_MM = 0.11  # some scanners write positions with one decimal
COSINE_ROUNDING = 1e-3  # and direction cosines with three
ORIENTATION_TOLERANCE = 2 * COSINE_ROUNDING  # between two slices, each of which is rounded
SPACING_TOLERANCE = 2e-3  # relative: the third decimal of a 0.5 mm pixel
MAX_BLOCK_OVERLAP = 0.5  # of the extent; above it, two stacks image the same anatomy twice
_MAX_STACK_TILT = 0.1  # cosine difference (6 degrees); a localizer differs by far more
_EVEN_SPACING_TOLERANCE = 0.05  # of a gap
_MAX_JITTER = 0.25  # of the largest gap, so that slices thinner than ROUNDING_MM stay distinct


def is_indexed_frame(header: Dataset) -> bool:
    """Whether this is one frame of an NM file, positioned by its value in the Slice Vector."""
    return isinstance(header, Frame) and "SliceVector" in header


def get_slice_coordinates(headers: Sequence[Dataset]) -> Array | None:
    """Positions along the normal [slice], in mm (slice indices for NM); None without geometry."""
    if is_indexed_frame(headers[0]):
        return np.array([header.SliceVector for header in headers], float)
    cosines = get_vector(headers[0], "ImageOrientationPatient", 6)
    positions = [get_vector(header, "ImagePositionPatient", 3) for header in headers]
    if cosines is None or any(position is None for position in positions):
        return None
    return np.asarray(np.array(positions) @ np.cross(cosines[:3], cosines[3:]))


def get_position_tolerance(coordinates: Array) -> float:
    """The distance in mm below which two of these slice coordinates are one position."""
    max_gap = np.diff(np.sort(coordinates)).max(initial=0)
    return float(np.clip(_MAX_JITTER * max_gap, POSITION_TOLERANCE_MM, ROUNDING_MM))


def index_positions(coordinates: Array) -> Array:
    """For each slice coordinate, the index of its position among the distinct ones."""
    order = np.argsort(coordinates)
    is_new = np.diff(coordinates[order]) > get_position_tolerance(coordinates)
    indices = np.empty(len(order), int)
    indices[order] = np.r_[0, np.cumsum(is_new)]
    return indices


def has_repeated_positions(coordinates: Array) -> bool:
    """Whether two of the slice `coordinates` (mm) are the same position."""
    return bool(index_positions(coordinates).max() + 1 < len(coordinates))


def is_evenly_spaced(coordinates: Array) -> bool:
    """Whether two or more monotonic slice coordinates (mm) lie on a uniform grid."""
    uniform = np.linspace(coordinates[0], coordinates[-1], len(coordinates))
    deviation = np.abs(coordinates - uniform).max()
    gap = compute_median_gap(np.abs(np.diff(coordinates)))
    return bool(deviation <= max(ROUNDING_MM, _EVEN_SPACING_TOLERANCE * gap))


def get_slice_numbers(headers: Sequence[Dataset]) -> Array:
    """Instance numbers, or the in-stack numbers of one file's frames; 0 where absent."""
    for keyword in ("InstanceNumber", "InStackPositionNumber"):
        slice_numbers = np.array([get_number(header, keyword) or 0.0 for header in headers])
        if np.ptp(slice_numbers):
            break
    return slice_numbers


def is_consecutive(slice_numbers: Array) -> bool:
    """Whether the numbers rise or fall by one constant step."""
    steps = set(np.diff(slice_numbers))
    return len(steps) == 1 and steps != {0}


def split_into_stacks(headers: list[Dataset]) -> list[list[Dataset]]:
    """The slices of one series by orientation, in an order that does not depend on file names.

    A single slice that is slightly tilted, or has a position but no orientation, stays in its
    stack, whose reader then names that fault instead of a missing slice.
    """
    pairs = [(get_vector(header, "ImageOrientationPatient", 6), header) for header in headers]
    oriented = [(cosines, header) for cosines, header in pairs if cosines is not None]
    unoriented = [header for cosines, header in pairs if cosines is None]
    clusters: list[tuple[Array, list[Dataset]]] = []
    for cosines, header in sorted(oriented, key=lambda pair: tuple(pair[0])):
        _add_to_cluster(clusters, cosines, header, ORIENTATION_TOLERANCE)
    stacks = [cluster for cluster in clusters if len(cluster[1]) > 1]
    for cosines, members in clusters:
        if len(members) == 1:
            _add_to_cluster(stacks, cosines, members[0], _MAX_STACK_TILT)
    groups = [members for _, members in sorted(stacks, key=lambda stack: tuple(stack[0]))]
    unpositioned = []
    for header in unoriented:
        if groups and get_optional(header, "ImagePositionPatient"):
            max(groups, key=len).append(header)
        else:
            unpositioned.append(header)
    return [part for group in (unpositioned, *groups) for part in _split_off_pictures(group) if part]


def _add_to_cluster(
    clusters: list[tuple[Array, list[Dataset]]], cosines: Array, header: Dataset, tolerance: float
) -> None:
    for reference, members in clusters:
        if np.abs(cosines - reference).max() <= tolerance:
            members.append(header)
            return
    clusters.append((cosines, [header]))


def _split_off_pictures(headers: list[Dataset]) -> tuple[list[Dataset], list[Dataset]]:
    """Separate the secondary images that have their own matrix, or repeat a primary's position."""
    is_secondary = np.array(["SECONDARY" in get_image_type(header) for header in headers], bool)
    if is_secondary.all() or not is_secondary.any():
        return headers, []
    matrices = [(header.get("Rows"), header.get("Columns")) for header in headers]
    primary_matrices = set(compress(matrices, ~is_secondary))
    is_picture = np.array([matrix not in primary_matrices for matrix in matrices])
    if (coordinates := get_slice_coordinates(headers)) is not None:
        positions = index_positions(coordinates)
        is_picture |= is_secondary & np.isin(positions, positions[~is_secondary])
    return list(compress(headers, ~is_picture)), list(compress(headers, is_picture))


@dataclass(frozen=True)
class JoinedBlocks:
    """The result of `join_blocks` for a stack of several acquisition blocks."""

    omitted: tuple[Dataset, ...] = ()  # slices in a range that another block covers
    spacing_mm: float | None = None  # of the finest block; None if no blocks were joined
    has_missing_slices: bool = False  # inside a block, or between two


def join_blocks(headers: list[Dataset]) -> tuple[list[Dataset], JoinedBlocks]:
    """The slices that form one volume, where acquisition blocks abut or overlap at their ends.

    In an overlap the block with the smaller spacing is kept. Any other stack is returned unchanged.
    """
    unchanged = headers, JoinedBlocks()
    coordinates = get_slice_coordinates(headers)
    if coordinates is None or len(headers) < 2 or is_indexed_frame(headers[0]):
        return unchanged
    order = np.argsort(coordinates)
    if not has_repeated_positions(coordinates) and is_evenly_spaced(coordinates[order]):
        return unchanged
    slice_numbers, tolerance = get_slice_numbers(headers), get_position_tolerance(coordinates)
    if np.diff(coordinates[order]).min() > tolerance and is_consecutive(slice_numbers[order]):
        return unchanged
    blocks = _find_blocks(headers, coordinates, slice_numbers, tolerance)
    if len(blocks) < 2 or any(len(b) < 2 or has_repeated_positions(coordinates[b]) for b in blocks):
        return unchanged

    def get_spacing(block: Array) -> float:
        return float(np.ptp(coordinates[block]) / (len(block) - 1))

    is_complete = all(is_evenly_spaced(coordinates[block]) or is_consecutive(slice_numbers[block]) for block in blocks)
    kept = blocks[0]
    for lower, upper in pairwise(blocks):
        top, bottom = coordinates[lower[-1]], coordinates[upper[0]]
        min_extent = min(np.ptp(coordinates[lower]), np.ptp(coordinates[upper]))
        if top - bottom > MAX_BLOCK_OVERLAP * min_extent + tolerance:
            return unchanged
        is_complete &= bottom - top <= MISSING_SLICE_RATIO * max(get_spacing(lower), get_spacing(upper))
        if get_spacing(upper) < get_spacing(lower) - tolerance:
            kept = np.r_[kept[coordinates[kept] < bottom - tolerance], upper]
        else:
            kept = np.r_[kept, upper[coordinates[upper] > top + tolerance]]
    is_complete &= np.diff(coordinates[kept]).max() <= MAX_SLICE_THICKNESS_MM + ROUNDING_MM
    return [headers[index] for index in kept], JoinedBlocks(
        tuple(headers[index] for index in np.setdiff1d(order, kept)), min(map(get_spacing, blocks)), not is_complete
    )


def _find_blocks(headers: list[Dataset], coordinates: Array, slice_numbers: Array, tolerance: float) -> list[Array]:
    """Indices into `headers` for each block, with blocks and slices in ascending position.

    A block ends where Acquisition Number or Slice Thickness changes, or where the table stops or
    reverses in the order of the slice numbers.
    """
    acquisitions: dict[tuple[float, float], list[int]] = {}
    has_unique_numbers = len(set(slice_numbers)) == len(headers)
    for index in np.argsort(slice_numbers):
        # Some scanners count one acquisition for each rotation, so unique numbers take precedence.
        number = 0 if has_unique_numbers else (get_number(headers[index], "AcquisitionNumber") or 0.0)
        key = number, get_number(headers[index], "SliceThickness") or 0.0
        acquisitions.setdefault(key, []).append(index)
    runs: list[list[int]] = []
    for indices in acquisitions.values():
        if len(set(slice_numbers[indices])) < len(indices):
            runs.append(indices)
            continue
        runs.append(indices[:1])
        for previous, index in pairwise(indices):
            step = coordinates[index] - coordinates[previous]
            if abs(step) <= tolerance or step * (coordinates[previous] - coordinates[runs[-1][0]]) < 0:
                runs.append([])
            runs[-1].append(index)
    blocks = [np.array(sorted(run, key=coordinates.__getitem__)) for run in runs]
    return sorted(blocks, key=lambda block: coordinates[block[0]])
