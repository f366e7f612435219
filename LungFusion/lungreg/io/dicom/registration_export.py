"""A registration as a Deformable Spatial Registration object, or a rigid one as a Spatial Registration."""

from typing import Protocol

import numpy as np
from pydicom.dataset import Dataset
from pydicom.uid import DeformableSpatialRegistrationStorage, SpatialRegistrationStorage

from lungreg.core.errors import InputError
from lungreg.core.grid import Array, Grid
from lungreg.core.volume import Volume
from lungreg.io.dicom.images.volumes import compute_series_layout
from lungreg.io.paths import PathLike
from lungreg.numerics.mapping import Mapping, build_field_grid

from . import writing
from .catalogue import Series
from .datasets import build_dataset

_SPACING_MM = 2.5  # for a mapping without a usable grid


class ExportableRegistration(Protocol):
    """The members of a registration result that the export needs."""

    @property
    def mapping(self) -> Mapping: ...
    @property
    def fixed_grid(self) -> Grid: ...
    @property
    def moving_grid(self) -> Grid: ...


def write_dicom_registration(
    result: ExportableRegistration,
    path: PathLike,
    *,
    fixed: PathLike | Series,
    moving: PathLike | Series,
    overwrite: bool = False,
) -> None:
    """`fixed` and `moving` are the DICOM paths that the two images were read from.

    The vectors lead from the fixed image to the moving one, like `result.transform`. Linear parts
    are folded into them, because readers disagree on how the object's matrices apply.

    Examples
    --------
    >>> inhale, exhale = lungreg.read_phases("4dct").paths
    >>> result = lungreg.register(inhale, exhale)
    >>> lungreg.write_dicom_registration(result, "registration.dcm", fixed=inhale, moving=exhale)
    """
    target = _resolve_matching_series(fixed, result.fixed_grid, "fixed")
    source = _resolve_matching_series(moving, result.moving_grid, "moving")
    identity = _build_matrix_item(np.eye(4))
    deformed = _build_registration_item(source, "125024", "Image Content-based Alignment")
    deformed.PreDeformationMatrixRegistrationSequence = [identity]
    deformed.PostDeformationMatrixRegistrationSequence = [identity]
    deformed.DeformableRegistrationGridSequence = [_build_vector_grid(result)]

    dataset = _create_registration(DeformableSpatialRegistrationStorage, "Deformable", target, source)
    dataset.DeformableRegistrationSequence = [
        _build_registration_item(target, "125021", "Frame of Reference Identity"),
        deformed,
    ]
    writing.write_dicom_file(dataset, path, overwrite=overwrite)


def write_rigid_registration(pose: Array, path: PathLike, *, fixed: Series, moving: Series) -> None:
    """Write the rigid 4 x 4 `pose`, which takes points of `fixed` to `moving`, as a Spatial Registration."""
    dataset = _create_registration(SpatialRegistrationStorage, "Rigid", fixed, moving)
    dataset.RegistrationSequence = [
        build_dataset(
            FrameOfReferenceUID=writing.get_uid(series, "FrameOfReferenceUID"),
            ReferencedImageSequence=writing.build_references(series.headers),
            MatrixRegistrationSequence=[
                build_dataset(MatrixSequence=[_build_matrix_item(matrix)], RegistrationTypeCodeSequence=[])
            ],
        )
        for series, matrix in ((fixed, np.eye(4)), (moving, np.linalg.inv(pose)))
    ]
    writing.write_dicom_file(dataset, path, overwrite=False)


def _create_registration(sop_class: str, kind: str, fixed: Series, moving: Series) -> Dataset:
    dataset = writing.create_instance(sop_class, "REG", "LungFusion registration", fixed)
    dataset.Laterality = ""
    dataset.ContentLabel = "REGISTRATION"
    dataset.ContentDescription = f"{kind} registration by LungFusion"
    dataset.ContentCreatorName = ""
    _add_instance_references(dataset, fixed, moving)
    return dataset


def _build_matrix_item(matrix: Array) -> Dataset:
    return build_dataset(
        FrameOfReferenceTransformationMatrix=writing.format_decimals(matrix),
        FrameOfReferenceTransformationMatrixType="RIGID",
    )


def _align_axes(grid: Grid) -> Grid:
    return Volume(np.broadcast_to(False, grid.shape), grid).to_axis_aligned().grid


def _resolve_matching_series(scan: PathLike | Series, grid: Grid, role: str) -> Series:
    series = writing.resolve_image_series(scan)
    series_grid, registered_grid = _align_axes(compute_series_layout(series)[0]), _align_axes(grid)
    if series_grid.size != registered_grid.size or not np.allclose(
        series_grid.corners, registered_grid.corners, 0, 0.1
    ):
        raise InputError(
            f"{series.path} does not lie where the registration's {role} image does; "
            "give the series that the image was read from."
        )
    return series


def _build_registration_item(series: Series, code: str, meaning: str) -> Dataset:
    # The images are named because the phases of a 4D CT share one frame of reference.
    return build_dataset(
        SourceFrameOfReferenceUID=writing.get_uid(series, "FrameOfReferenceUID"),
        ReferencedImageSequence=writing.build_references(series.headers),
        RegistrationTypeCodeSequence=[build_dataset(CodeValue=code, CodingSchemeDesignator="DCM", CodeMeaning=meaning)],
    )


def _build_vector_grid(result: ExportableRegistration) -> Dataset:
    mapping = result.mapping
    if mapping.field is not None and mapping.before is None and writing.is_rectangular(mapping.field.grid):
        grid = _align_axes(mapping.field.grid)  # sampling at the field's own grid points is exact
    else:
        grid = _align_axes(build_field_grid(result.fixed_grid, _SPACING_MM))
    if mapping.field is not None and mapping.after is None and mapping.before is None:
        mapping = Mapping(mapping.field.to_axis_aligned())
    return build_dataset(
        **writing.build_plane_tags(grid),
        GridDimensions=list(grid.size),
        GridResolution=grid.spacing.tolist(),
        VectorGridData=mapping.compute_displacements(grid).astype("<f4", copy=False).tobytes(),
    )


def _add_instance_references(dataset: Dataset, *scans: Series) -> None:
    """The Common Instance Reference module: every image named, by study and series."""
    studies: dict[str, dict[str, dict[str, Dataset]]] = {}
    for scan in scans:
        study = studies.setdefault(writing.get_uid(scan, "StudyInstanceUID"), {})
        images = study.setdefault(writing.get_uid(scan, "SeriesInstanceUID"), {})
        for image in writing.build_references(scan.headers):
            image.pop("ReferencedFrameNumber", None)  # this module lists whole files
            images[image.ReferencedSOPInstanceUID] = image
    for study_uid, study in studies.items():
        listed = [
            build_dataset(SeriesInstanceUID=uid, ReferencedInstanceSequence=list(images.values()))
            for uid, images in study.items()
        ]
        if study_uid == dataset.StudyInstanceUID:
            dataset.ReferencedSeriesSequence = listed
        else:
            dataset.StudiesContainingOtherReferencedInstancesSequence = [
                build_dataset(StudyInstanceUID=study_uid, ReferencedSeriesSequence=listed)
            ]
