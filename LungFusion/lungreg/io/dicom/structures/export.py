"""Structures as an RTSTRUCT on the slices of a CT."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from pydicom.dataelem import DataElement
from pydicom.dataset import Dataset
from pydicom.uid import ImplicitVRLittleEndian, RTStructureSetStorage
from scipy import ndimage, spatial

from lungreg.core.errors import InputError
from lungreg.core.grid import Array, Grid, build_affine
from lungreg.core.structures.structure import Structure, get_palette_colour, resample_mask
from lungreg.core.volume import Volume
from lungreg.io.dicom import writing
from lungreg.io.dicom.catalogue import Series
from lungreg.io.dicom.datasets import build_dataset, translate_errors
from lungreg.io.dicom.images.volumes import compute_series_layout, get_frame_positions
from lungreg.io.inputs import load_structures
from lungreg.io.paths import PathLike
from lungreg.numerics.masks.voxels import rasterize_mask

from .roles import build_observation

_STUDY_CLASS = "1.2.840.10008.3.1.2.3.1"
_MAX_NAME_LENGTH = 64
_SIDES = np.array([(1, 0), (0, 1), (-1, 0), (0, -1)])  # x, y; an outline runs along the next one
_MAX_OFFSET_PIXELS = 0.25
_MIN_FLAT_WIDTH_SLICES = 2  # a surface that runs so far within half a slice is within 14 degrees of it


def write_dicom_structures(
    structures: Any, path: PathLike, *, reference: PathLike | Series, label: str = "LungFusion", overwrite: bool = False
) -> None:
    """Write structures, masks by name or a label map as an RTSTRUCT on the DICOM CT `reference`.

    Examples
    --------
    >>> lungreg.write_dicom_structures("tumour.seg.nrrd", "tumour.dcm", reference="4dct#2")
    >>> lungreg.read_structures("tumour.dcm").names
    ['GTV']
    """
    structures = load_structures(structures, "The structures")
    scan = writing.resolve_image_series(reference)
    grid, frame = compute_series_layout(scan)[0], writing.get_uid(scan, "FrameOfReferenceUID")
    with translate_errors(scan.path):
        normal = np.cross(*grid.direction.T[:2])
        levels = grid.index(get_frame_positions(scan, normal))[:, 2]
    images = [writing.build_references([header])[0] for header in scan.headers]
    contour_lists = [list(_build_contour_items(structure, grid, levels, images)) for structure in structures]
    if not any(contour_lists):
        raise InputError(f"The structures lie outside {scan.path}; give the CT that they belong to.")

    dataset = writing.create_instance(RTStructureSetStorage, "RTSTRUCT", label, scan)
    dataset.StructureSetDate, dataset.StructureSetTime = dataset.ContentDate, dataset.ContentTime
    del dataset.ContentDate, dataset.ContentTime
    dataset.OperatorsName, dataset.ApprovalStatus = "", "UNAPPROVED"
    dataset.StructureSetLabel = writing.sanitize_text(label, 16)
    dataset.ReferencedFrameOfReferenceSequence = [_build_frame_reference(scan)]
    dataset.StructureSetROISequence, dataset.ROIContourSequence, dataset.RTROIObservationsSequence = [], [], []
    named = zip(structures, _make_unique_names(structures), contour_lists, strict=True)
    for number, (structure, name, contours) in enumerate(named, 1):
        dataset.StructureSetROISequence.append(
            build_dataset(
                ROINumber=number, ReferencedFrameOfReferenceUID=frame, ROIName=name, ROIGenerationAlgorithm="AUTOMATIC"
            )
        )
        colour = [round(255 * part) for part in structure.colour or get_palette_colour(number - 1)]
        dataset.ROIContourSequence.append(build_dataset(ReferencedROINumber=number, ROIDisplayColor=colour))
        if contours:
            dataset.ROIContourSequence[-1].ContourSequence = contours
        dataset.RTROIObservationsSequence.append(build_observation(number, structure.classification))
    # With explicit VR, a contour could not be longer than 64 kB.
    writing.write_dicom_file(dataset, path, overwrite=overwrite, syntax=ImplicitVRLittleEndian)


def _make_unique_names(structures: Sequence[Structure]) -> list[str]:
    """Return names that are unique ignoring case, as planning systems require."""
    names: list[str] = []
    for number, structure in enumerate(structures, 1):
        name = writing.sanitize_text(structure.name, _MAX_NAME_LENGTH)
        if not name or name.casefold() in map(str.casefold, names):
            name = f"{writing.sanitize_text(name, _MAX_NAME_LENGTH - 6)} {number}".strip()
        names.append(name)
    return names


def _build_frame_reference(scan: Series) -> Dataset:
    series = build_dataset(
        SeriesInstanceUID=writing.get_uid(scan, "SeriesInstanceUID"),
        ContourImageSequence=writing.build_references(scan.headers),
    )
    study = build_dataset(
        ReferencedSOPClassUID=_STUDY_CLASS,
        ReferencedSOPInstanceUID=writing.get_uid(scan, "StudyInstanceUID"),
        RTReferencedSeriesSequence=[series],
    )
    return build_dataset(
        FrameOfReferenceUID=writing.get_uid(scan, "FrameOfReferenceUID"), RTReferencedStudySequence=[study]
    )


def _build_contour_items(structure: Structure, grid: Grid, levels: Array, images: list[Dataset]) -> Iterator[Dataset]:
    """`levels` are the indices of the CT's slices in `grid`; fractional if they are uneven."""
    mask, grid = _section_ptv(structure, grid) or (rasterize_mask(structure.mask, grid), grid)
    corner = grid.index(mask.grid.origin).round()
    for index in np.argsort(levels):
        if 0 <= (layer := round(levels[index] - corner[2])) < len(mask.array):
            for polygon in trace_contours(mask.array[layer]):
                heights = np.full(len(polygon), levels[index])
                points = grid.to_physical(np.column_stack([polygon + corner[:2], heights]))
                contour = build_dataset(
                    ContourImageSequence=[images[index]],
                    ContourGeometricType="CLOSED_PLANAR",
                    NumberOfContourPoints=len(points),
                )
                # As one text: pydicom would make an object of every number.
                text = ("\\%.3f" * points.size % tuple(points.ravel().tolist()))[1:]
                contour.add(DataElement("ContourData", "DS", text, already_converted=True))
                yield contour


def _section_ptv(structure: Structure, grid: Grid) -> tuple[Volume, Grid] | None:
    """Return a PTV whose voxels subdivide those of the CT's `grid` on the CT's slices; and `grid` with its pixels.

    Each slice gets the cross-section at its centre. Where the surface is nearly parallel to the slices, the
    projection of the whole slice thickness replaces it, so that the margin is rounded up. None for other structures.
    """
    if structure.role != "PTV":
        return None
    mask = structure.mask.to_axis_aligned(like=grid)
    factors = np.maximum(np.rint(grid.spacing / mask.grid.spacing), 1).astype(int)
    part = grid.crop_to_points(mask.grid.corners)
    fine = Grid.from_centre(part.size * factors, grid.axes / factors, part.centre)
    steps = fine.to_index @ mask.grid.to_world
    if factors.max() == 1 or not np.allclose(steps, build_affine(np.eye(3), steps[:3, 3].round()), 0, 1e-2):
        return None
    slabs = resample_mask(mask, fine).reshape(part.size[2], factors[2], *fine.shape[1:]).astype(bool, copy=False)
    sections, projections = slabs[:, factors[2] // 2].copy(), slabs.any(axis=1)
    for section, projection in zip(sections, projections, strict=True):
        distances_mm = ndimage.distance_transform_edt(~section, fine.spacing[1::-1]) if section.any() else np.inf
        if (is_distant := projection & (distances_mm > _MIN_FLAT_WIDTH_SLICES * grid.spacing[2])).any():
            components, _ = ndimage.label(projection)
            section |= np.isin(components, components[is_distant])
    factors[2] = 1
    part, grid = (Grid.from_centre(each.size * factors, each.axes / factors, each.centre) for each in (part, grid))
    return Volume(sections, part), grid


def trace_contours(mask: Array) -> list[Array]:
    """Return the outlines of `mask` [y, x] as polygons (n, xy) in pixels, with the area of its pixels.

    A hole is joined to its outline by a keyhole, since readers disagree on nested contours.
    """
    mask = np.pad(mask, 1)
    components, _ = ndimage.label(mask)
    outer: dict[int, Array] = {}
    holes: dict[int, list[Array]] = {}
    for pixels, sides in _trace_boundaries(mask):
        component, polygon = int(components[pixels[0, 1], pixels[0, 0]]), _build_polygon(pixels - 1, sides)
        if _compute_signed_area(polygon) > 0:
            outer[component] = polygon
        else:
            holes.setdefault(component, []).append(polygon)
    return [_with_keyholes(polygon, holes.get(component, [])) for component, polygon in outer.items()]


def _trace_boundaries(mask: Array) -> Iterator[tuple[Array, Array]]:
    """The exposed sides of pixels, in order round each border: the pixels and their outward steps."""
    width, flat = mask.shape[1], mask.ravel()
    steps = _SIDES @ (1, width)
    keys = np.flatnonzero(np.stack([flat & ~np.roll(flat, -step) for step in steps], axis=1))
    pixel, side = np.divmod(keys, 4)
    ahead = pixel + steps[(side + 1) % 4]
    across = ahead + steps[side]
    following = np.select(
        [~flat[ahead], flat[across]], [4 * pixel + (side + 1) % 4, 4 * across + (side - 1) % 4], 4 * ahead + side
    )
    successors = dict(enumerate(np.searchsorted(keys, following).tolist()))
    while successors:
        loop = list(successors.popitem())
        while (step := successors.pop(loop[-1])) != loop[0]:
            loop.append(step)
        yield np.column_stack(np.divmod(pixel[loop], width)[::-1]), _SIDES[side[loop]]


def _compute_signed_area(polygon: Array) -> float:
    x, y = polygon.T
    return float(x[:-1] @ y[1:] - y[:-1] @ x[1:] + x[-1] * y[0] - y[-1] * x[0]) / 2


def _build_polygon(pixels: Array, sides: Array) -> Array:
    """Connect the midpoints of the pixel sides, offset so that the polygon keeps the pixels' area."""
    pixel_area = float((pixels * sides).sum() + len(sides) / 2) / 2  # Gauss's theorem
    midpoints = pixels + sides / 2
    steps = np.diff(midpoints, axis=0, prepend=midpoints[-1:], append=midpoints[:1])
    is_corner = (steps[1:] != steps[:-1]).any(axis=1)
    midpoints, sides = midpoints[is_corner], sides[is_corner]
    base_area, offset_area = (
        _compute_signed_area(midpoints),
        _compute_signed_area(midpoints + _MAX_OFFSET_PIXELS * sides),
    )
    return np.asarray(
        midpoints + _MAX_OFFSET_PIXELS * np.clip((pixel_area - base_area) / (offset_area - base_area), -1, 1) * sides
    )


def _with_keyholes(outline: Array, holes: list[Array]) -> Array:
    if not holes:
        return outline
    tree, keyholes = spatial.KDTree(outline), []
    for hole in holes:
        distances, nearest_indices = tree.query(hole)
        start = int(distances.argmin())
        keyholes.append((int(nearest_indices[start]), np.r_[hole[start:], hole[: start + 1]]))
    parts, previous_index = [], 0
    for index, hole in sorted(keyholes, key=lambda keyhole: keyhole[0]):
        parts += [outline[previous_index : index + 1], hole]
        previous_index = index
    return np.concatenate([*parts, outline[previous_index:]])
