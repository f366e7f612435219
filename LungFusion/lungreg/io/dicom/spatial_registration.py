"""Spatial Registration and Deformable Spatial Registration objects, as transforms.

Part 3 of the standard, C.20.2 and C.20.3. A rigid item maps its frame of reference to the object's,
and a deformable item the reverse.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from itertools import permutations

import numpy as np
import SimpleITK as sitk
from pydicom.dataset import Dataset
from pydicom.uid import UID, DeformableSpatialRegistrationStorage, ExplicitVRBigEndian, SpatialRegistrationStorage
from scipy import ndimage

from lungreg.core.errors import InputError
from lungreg.core.grid import Array, Grid, build_affine
from lungreg.core.provenance import UNKNOWN, Provenance, attach_provenance
from lungreg.core.validation import require_size
from lungreg.core.volume import Volume, compute_bounding_box
from lungreg.io.dicom.images.volumes import get_common_direction
from lungreg.io.paths import PathLike, split_selector, walk_files
from lungreg.numerics.mapping import Mapping

from . import is_dicom_file
from .catalogue import build_catalogue, format_series_list, require_single_series
from .datasets import get_optional, get_text, list_items, read_dataset, require_numbers, translate_errors

_MATRIX = "FrameOfReferenceTransformationMatrix"
_SEQUENCES = "RegistrationSequence", "DeformableRegistrationSequence"
_SOP_CLASSES = SpatialRegistrationStorage, DeformableSpatialRegistrationStorage


@dataclass(frozen=True, eq=False)
class _End:
    """One of the scans that an object relates, with the mapping from the registered frame to it."""

    frame: str
    images: frozenset[str]
    mapping: Mapping

    @property
    def is_identity(self) -> bool:
        after = self.mapping.after
        return self.mapping.field is None and after is not None and np.allclose(after, np.eye(4))

    def has_images_of(self, scan: Provenance) -> bool:
        return bool(self.images & {uid.partition("/")[0] for uid in scan.images})

    def score_match(self, scan: Provenance) -> int:
        """Return 2 if the image UIDs match, 1 if only the frame of reference does, and otherwise 0."""
        return 2 if self.has_images_of(scan) else int(bool(scan.frame) and scan.frame == self.frame)

    def can_match(self, scan: Provenance, other: _End) -> bool:
        """Whether `scan` can be this end of a pair with `other`. Within one frame of reference, the images decide."""
        if self.frame == other.frame and self.images and scan.images:
            return self.has_images_of(scan)
        return not scan.frame or self.score_match(scan) > 0


def read_dicom_registration(
    path: PathLike, fixed: Provenance = UNKNOWN, moving: Provenance = UNKNOWN
) -> sitk.Transform:
    """Read the transform from `fixed` to `moving` points, in LPS mm.

    If the scans are unknown, the transform starts in the object's registered frame of reference.
    """
    header = _read_header(path)
    with translate_errors(path):
        is_big_endian = header.file_meta.TransferSyntaxUID == ExplicitVRBigEndian
        rigid_items, deformable_items = (get_optional(header, keyword, ()) for keyword in _SEQUENCES)
        ends = [
            *(_read_rigid(item, path) for item in rigid_items),
            *(_read_deformable(i, ">f4" if is_big_endian else "<f4", path) for i in deformable_items),
        ]
        frame = get_text(header, "FrameOfReferenceUID")
    start, end = _select_pair(_order_ends(ends, frame), fixed, moving, path)
    if start.mapping.field is not None:
        if end.mapping.field is not None:
            raise InputError(
                f"{path} deforms a third scan to both the fixed and the moving one; give that scan "
                "as the fixed one, or export a registration between these two."
            )
        raise InputError(
            f"{path} deforms from the moving scan to the fixed one; swap the two, with their landmarks and structures."
        )
    assert start.mapping.after is not None
    before = None if start.is_identity else np.linalg.inv(start.mapping.after)
    mapping = replace(end.mapping, before=before)
    if mapping.field is None and mapping.after is not None and before is not None:
        mapping = Mapping(after=mapping.after @ before)
    patient = get_text(header, "PatientID").strip()
    return attach_provenance(mapping.to_transform(), Provenance(patient, start.frame, modality="REG"))


def _read_header(path: PathLike) -> Dataset:
    root, selector = split_selector(path)
    contents = build_catalogue(root)
    selected = [series for series in contents if selector is None or series.matches_selector(selector)]
    with translate_errors(path):
        registrations = [s for s in selected if any(map(_has_items, s.headers))]
    if registrations:
        headers = list(filter(_has_items, require_single_series(registrations, path).headers))
        if len(headers) > 1:
            raise InputError(f"{path} holds {len(headers)} registrations; give the file of one.")
        return headers[0]
    for header in (series.header for series in selected):
        sop_class = UID(get_text(header, "SOPClassUID"))
        if sop_class in _SOP_CLASSES:
            raise InputError(f"{path} has no item in its Registration Sequence; export it again.")
        if header.Modality == "REG":
            raise InputError(
                f"{path} is a registration of {'the private' if sop_class.is_private else 'the'} "
                f"SOP class {sop_class.name}, which is not supported; export it as a DICOM Spatial "
                "Registration or Deformable Spatial Registration."
            )
    for file in filter(is_dicom_file, walk_files(root)):
        read_dataset(file)  # raises for a truncated file, which the catalogue does not list
    if not selected:
        raise InputError(f"{root} has no series #{selector}; choose among {format_series_list(contents)}.")
    raise InputError(f"{path} holds only {format_series_list(selected)}; give a DICOM registration (REG).")


def _has_items(header: Dataset) -> bool:
    return any(get_optional(header, keyword) for keyword in _SEQUENCES)


def _order_ends(ends: list[_End], frame: str) -> list[_End]:
    """Return `ends` with that of the registered `frame` first; it is created if the object has no item for it."""
    registered = next((end for end in ends if end.is_identity and end.frame in (frame, "")), None)
    in_frame = [end for end in ends if end.frame == frame]
    if registered is None and len(in_frame) == 1 < len(ends):
        # A matrix for the whole registered frame, beside those for other frames.
        is_whole_frame = not in_frame[0].images and in_frame[0].mapping.field is None
        registered = in_frame[0] if is_whole_frame else None
    first = registered or _End(frame, frozenset(), Mapping(after=np.eye(4)))
    return [replace(first, frame=frame), *(end for end in ends if end is not registered)]


def _select_pair(ends: list[_End], fixed: Provenance, moving: Provenance, path: PathLike) -> tuple[_End, _End]:
    for scan, role in ((fixed, "fixed"), (moving, "moving")):
        if scan.frame and not any(end.score_match(scan) for end in ends):
            raise InputError(
                f"{path} does not register the {role} scan's frame of reference; give the scans that it was made from."
            )
    if len(ends) == 1:
        return ends[0], ends[0]
    pairs = [(a, b) for a, b in permutations(ends, 2) if a.can_match(fixed, b) and b.can_match(moving, a)]
    if not pairs:
        frames = {end.frame for end in ends if end.frame}
        cause = (
            "relates the frame of reference that the fixed and the moving scan share to another"
            if fixed.frame == moving.frame and len(frames) == len(ends)
            else "refers to other images than those of the fixed and the moving scan"
        )
        raise InputError(f"{path} {cause}; give the scans that it was made from.")
    # If the scans are ambiguous, the registered frame is the fixed one.
    scores = [2 * (a.score_match(fixed) + b.score_match(moving)) + (a is ends[0]) for a, b in pairs]
    if scores.count(max(scores)) > 1:
        remedy = (
            "it does not identify the fixed and the moving one, so export their registration alone"
            if fixed.frame and moving.frame
            else "give the fixed and the moving one as DICOM, to say which two are meant"
        )
        raise InputError(f"{path} registers {len(ends)} scans; {remedy}.")
    return pairs[int(np.argmax(scores))]


def _multiply_matrices(parent: Dataset, keyword: str, name: str, path: PathLike) -> Array:
    """The (4, 4) product of the sequence `keyword`, in which the first item acts first. `name` is for messages."""
    product = np.eye(4)
    for item in list_items(parent, keyword):
        matrix = require_numbers(item, _MATRIX, 16, path).reshape(4, 4)
        if not np.allclose(matrix[3], (0, 0, 0, 1), atol=1e-6) or abs(np.linalg.det(matrix)) < 1e-6:
            raise InputError(f"{path} has a {name} that is not an invertible affine one, row by row; export it again.")
        product = matrix @ product
    # Patient coordinates are right-handed in every frame, so the standard's equation cannot be
    # what the writer of such a matrix meant.
    if (determinant := np.linalg.det(product)) < 0:
        raise InputError(
            f"{path} has a {name} that mirrors the patient (determinant {determinant:.3g}); export "
            "the registration without a mirroring matrix, or as a displacement field in LPS mm."
        )
    return product


def _make_end(item: Dataset, keyword: str, mapping: Mapping) -> _End:
    images = get_optional(item, "ReferencedImageSequence", ())
    uids = frozenset(str(image.ReferencedSOPInstanceUID) for image in images)
    return _End(get_text(item, keyword), uids, mapping)


def _read_rigid(item: Dataset, path: PathLike) -> _End:
    registrations = get_optional(item, "MatrixRegistrationSequence", [])
    if len(registrations) != 1 or not get_optional(registrations[0], "MatrixSequence"):
        raise InputError(f"{path} has an item without exactly one Matrix Sequence; export it again.")
    matrix = _multiply_matrices(registrations[0], "MatrixSequence", "matrix", path)
    return _make_end(item, "FrameOfReferenceUID", Mapping(after=np.linalg.inv(matrix)))


def _read_deformable(item: Dataset, dtype: str, path: PathLike) -> _End:
    """Post(Pre x + offsets(x)), which is Post Pre (x + Pre⁻¹ offsets(x))."""
    pre = _multiply_matrices(item, "PreDeformationMatrixRegistrationSequence", "pre-deformation matrix", path)
    post = _multiply_matrices(item, "PostDeformationMatrixRegistrationSequence", "post-deformation matrix", path)
    grids = get_optional(item, "DeformableRegistrationGridSequence", [])
    if len(grids) > 1:
        raise InputError(f"{path} has {len(grids)} vector grids in one item, where DICOM allows one; export it again.")
    field = None
    if grids:
        offsets = _read_offsets(grids[0], dtype, path)
        field = offsets.with_values(offsets.array @ np.linalg.inv(pre[:3, :3]).T.astype(np.float32))
    return _make_end(item, "SourceFrameOfReferenceUID", Mapping(field, post @ pre))


def _read_offsets(item: Dataset, dtype: str, path: PathLike) -> Volume:
    size = tuple(require_numbers(item, "GridDimensions", 3, path).astype(int).tolist())
    require_size(size, str(path))
    spacing = require_numbers(item, "GridResolution", 3, path)
    if not spacing.all():
        raise InputError(f"{path} has a GridResolution of 0 mm; export it again.")
    axes = get_common_direction([item], str(path)) * spacing
    grid = Grid(size, build_affine(axes, require_numbers(item, "ImagePositionPatient", 3, path)))
    data = get_optional(item, "VectorGridData", b"")
    expected_bytes = 3 * np.dtype(dtype).itemsize * math.prod(size)
    if len(data) != expected_bytes:
        raise InputError(
            f"{path} has {len(data)} bytes of VectorGridData where its GridDimensions need "
            f"{expected_bytes}; copy or export it again."
        )
    vectors = np.frombuffer(data, dtype).astype(np.float32, copy=False)
    field = Volume(vectors.reshape(*grid.shape, 3), grid)
    defined = np.asarray(np.isfinite(field.array).all(axis=-1))
    if defined.all():
        return field
    if not defined.any():
        raise InputError(f"{path} defines none of its vectors; export it again.")
    # The field ends where its vectors do. Gaps inside its box take the nearest vector.
    box = compute_bounding_box(defined)
    nearest = ndimage.distance_transform_edt(
        ~defined[box], grid.spacing[::-1], return_distances=False, return_indices=True
    )
    return field.crop(box).with_values(field.array[box][tuple(nearest)])
