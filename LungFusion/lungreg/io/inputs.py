"""The public readers, and the loaders through which tasks accept a path in place of an object.

An input that was read from an output directory carries the quality recorded there.
"""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeGuard

import SimpleITK as sitk

from lungreg.core.dose import Dose
from lungreg.core.dose_metadata import parse_dose_name
from lungreg.core.errors import InputError
from lungreg.core.grid import Array, Grid
from lungreg.core.landmarks import require_inside
from lungreg.core.provenance import UNKNOWN, Provenance, attach_provenance, get_provenance
from lungreg.core.structures.roles import assign_roles
from lungreg.core.structures.structure import Structure, as_structures
from lungreg.core.validation import as_point_pairs, as_points, expand_to_3d
from lungreg.core.volume import Volume
from lungreg.io.landmarks.reader import read_landmarks
from lungreg.io.transforms.ants import find_ants_stages, read_ants_stages
from lungreg.io.transforms.elastix import find_elastix_file, read_elastix
from lungreg.numerics.masks.shapes import as_shape

from . import segmentations
from .dicom import is_dicom
from .images import read_image_file, read_itk_transform
from .paths import PathLike, append_selector, require_existing, split_selector, walk_files
from .records import read_recorded_dose, read_recorded_guides, read_recorded_quality
from .segmentations import Structures


def is_path(value: object) -> TypeGuard[PathLike]:
    """Whether `value` is a string or a path object."""
    return isinstance(value, str | os.PathLike)


def _attach_recorded_quality(data: Any, path: PathLike) -> Any:
    if (quality := read_recorded_quality(split_selector(path)[0])) is None:
        return data
    provenance = get_provenance(data)
    provenance = replace(provenance, quality=quality.joined(provenance.quality or quality))
    return replace(data, provenance=provenance) if isinstance(data, Volume) else attach_provenance(data, provenance)


def read_image(path: PathLike, *, series: int | str | None = None) -> sitk.Image:
    """Read NRRD, NIfTI, MetaImage, or DICOM CT, MR, PET, reconstructed NM or RTDOSE.

    Parameters
    ----------
    path
        A file, or a DICOM directory. A directory with several series raises an error that lists them.
    series
        One of those, by its number in that list or by its UID. "DIRECTORY#2" says the same.

    Returns
    -------
    SimpleITK.Image
        In LPS millimetres.

    Examples
    --------
    >>> lungreg.read_image("inhale.nrrd").GetDimension()
    3
    """
    return _attach_dose_metadata(_attach_recorded_quality(read_image_file(append_selector(path, series)), path), path)


def _attach_dose_metadata(image: sitk.Image, path: PathLike) -> sitk.Image:
    """Add the dose metadata from an RTPLAN beside an RTDOSE, from a run record of format 1, or from the file's name."""
    provenance, location = get_provenance(image), split_selector(path)[0]
    if recorded := read_recorded_dose(location):
        image = attach_provenance(image, replace(provenance, dose=recorded))
    elif provenance.dose is None and (named := parse_dose_name(location.name)):
        image = attach_provenance(image, replace(provenance, dose=named))
    if provenance.modality != "RTDOSE":
        return image
    from lungreg.io.dicom.catalogue import select_series
    from lungreg.io.dicom.dose.tags import require_dose

    require_dose(select_series(provenance.path, ("dose",)).header, os.fspath(path))
    if location.is_dir():
        return _attach_plan(image, walk_files(location))
    # Likely plans come first, since a directory may hold thousands of slices.
    siblings = sorted(location.parent.iterdir(), key=lambda file: not re.match(r"(?i)rp|.*plan", file.name))
    return _attach_plan(image, filter(Path.is_file, siblings))


def _attach_plan(dose: Any, files: Iterable[Path]) -> Any:
    from lungreg.io.dicom.dose.tags import complete_from_plan

    provenance = get_provenance(dose)
    if provenance.dose is None:
        return dose
    provenance = replace(provenance, dose=complete_from_plan(provenance.dose, files))
    if isinstance(dose, Volume):
        return replace(dose, provenance=provenance)
    return attach_provenance(sitk.Image(dose), provenance)


def read_dose(path: PathLike) -> Dose:
    """`read_image` that takes the RTDOSE from a DICOM directory, in Gy, and never the CT beside it.

    An RTPLAN in the same directory gives the dose its fraction count and prescription.

    Examples
    --------
    >>> lungreg.read_dose("dose.nrrd").GetPixel(0, 0, 0)
    2.0
    """
    return Dose.from_image(
        _attach_dose_metadata(_attach_recorded_quality(read_image_file(path, ("dose",)), path), path)
    )


def read_structures(path: PathLike, *, series: int | str | None = None) -> Structures:
    """Read segments, contours, labels or a surface, with their names, colours and overlaps.

    Parameters
    ----------
    path
        A segmentation, a label map, a directory of masks, an RTSTRUCT, a DICOM SEG or a surface.
    series
        One of the structure sets of a DICOM directory, as in `read_image`.

    Examples
    --------
    >>> lobes = lungreg.read_structures("lobes.seg.nrrd")
    >>> lobes["RML"].volume_ml < lobes["RLL"].volume_ml
    True
    """
    structures = segmentations.read_structure_list(append_selector(path, series))
    return _attach_structure_quality(assign_roles(structures), path)


def _attach_structure_quality(structures: list[Structure], path: PathLike) -> Structures:
    if (quality := read_recorded_quality(split_selector(path)[0])) is None:
        return Structures(structures)
    return Structures(replace(s, provenance=replace(s.provenance, quality=quality)) for s in structures)


def write_structures(structures: Any, path: PathLike, *, overwrite: bool = False) -> None:
    """Write structures, masks by name or a label map as one .seg.nrrd, which Slicer reads.

    Examples
    --------
    >>> lobes = lungreg.read_structures("lobes.seg.nrrd")
    >>> lungreg.write_structures([lobes["RUL"]], "upper.seg.nrrd")
    >>> lungreg.read_structures("upper.seg.nrrd").names
    ['RUL']
    """
    load_structures(structures, "The structures").save(path, overwrite=overwrite)


def read_transform(path: PathLike) -> sitk.Transform:
    """Read a transform that takes points of the fixed image to the moving one, in LPS mm.

    Examples
    --------
    >>> lungreg.read_transform("shift.tfm").TransformPoint((0, 0, 0))
    (0.0, 0.0, 5.0)
    """
    return load_transform(path)


def load_image(source: Any) -> Any:
    """Read `source` if it is a path; otherwise return it unchanged."""
    return read_image(source) if is_path(source) else source


def load_dose_inputs(source: Any, plans: Any = None) -> list[Any]:
    """Return a task's doses as a list, with paths read.

    Parameters
    ----------
    source
        None, a dose, a path, or a sequence of these. A DICOM directory that holds only the beam doses
        of one plan gives all of them.
    plans
        One or more paths, each an RTPLAN or a directory of them. A dose must refer to a plan in each.
    """
    doses: list[Any] = []
    if source is None:
        return doses
    for item in source if isinstance(source, Sequence) and not is_path(source) else [source]:
        doses += map(read_dose, _list_dose_paths(item)) if is_path(item) else [item]
    for path in [plans] if is_path(plans) else plans or ():
        from lungreg.io.dicom.dose.tags import read_instance_key

        files = {read_instance_key(file): file for file in walk_files(require_existing(path))}
        metadata = filter(None, (get_provenance(dose).dose for dose in doses))
        keys = {key for each in metadata for key in each.plans} & files.keys()
        if not keys:
            raise InputError(f"No dose refers to a plan in {path}; give the doses' own RTPLANs, or their fractions.")
        doses = [_attach_plan(dose, [files[key] for key in keys]) for dose in doses]
    return doses


def _list_dose_paths(path: PathLike) -> list[PathLike]:
    if not (os.path.isdir(path) and is_dicom(path)):
        return [path]
    from lungreg.io.dicom.catalogue import find_series
    from lungreg.io.dicom.provenance import get_series_provenance

    dose_series = find_series(path, ("dose",))
    parts = [
        provenance.dose
        for provenance in map(get_series_provenance, dose_series)
        if provenance.dose and provenance.dose.beams
    ]
    is_one_plan = len(parts) == len(dose_series) and len({(p.plans, p.scope) for p in parts}) == 1
    return [series.path for series in dose_series] if is_one_plan else [path]


def load_transform(source: Any, *ends: Provenance) -> Any:
    """Read `source` if it is a path; otherwise return it unchanged.

    Parameters
    ----------
    source
        An output directory, an ITK transform, a displacement field, a result of elastix or ANTs, or a
        DICOM registration. The transform maps fixed to moving points, in LPS mm.
    *ends
        The provenance of the fixed and the moving scan, which select the items and direction of a DICOM registration.
    """
    if not is_path(source):
        return source
    if os.path.isfile(transform_file := Path(source, "transform.h5")):  # an output directory of lungreg
        source = transform_file
    transform = _attach_recorded_quality(_read_transform_file(source, *ends), source)
    guides = read_recorded_guides(split_selector(source)[0])
    return attach_provenance(transform, replace(get_provenance(transform), guides=guides)) if guides else transform


def _read_transform_file(path: PathLike, fixed: Provenance = UNKNOWN, moving: Provenance = UNKNOWN) -> sitk.Transform:
    try:
        if file := find_elastix_file(Path(path)):
            return read_elastix(file)
        if stages := find_ants_stages(Path(path)):
            return read_ants_stages(stages, path)
    except OSError as error:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}.") from error
    if is_dicom(path):
        from lungreg.io.dicom.spatial_registration import read_dicom_registration

        return read_dicom_registration(path, fixed, moving)
    return read_itk_transform(require_existing(path))


def load_structures(source: Any, name: str, roles: Mapping[str, str] | None = None) -> Structures:
    """Convert `source` to structures with roles.

    Parameters
    ----------
    source
        One or more paths, a label map, masks by name, or structures.
    name
        The input's name in error messages.
    roles
        Roles by structure name, which override those from the file.
    """
    source = [source] if is_path(source) or isinstance(source, Structure) else source
    if isinstance(source, list | tuple) and source and all(map(is_path, source)):
        structures = segmentations.read_structure_files([Path(path) for path in source]) or []
        for path in source:
            structures = _attach_structure_quality(structures, path)
        return Structures(assign_roles(structures, roles))
    if isinstance(source, dict):
        source = {key: expand_to_3d(load_image(mask)) for key, mask in source.items()}
    structures = as_structures(expand_to_3d(source), name)
    if (provenance := get_provenance(source)) != UNKNOWN:
        structures = [replace(structure, provenance=provenance) for structure in structures]
    return Structures(assign_roles(structures, roles))


def load_optional_structures(source: Any, roles: Mapping[str, str] | None) -> Structures | None:
    """Like `load_structures`, but return None if `source` is None."""
    if source is None and roles:
        raise InputError("Roles need structures; give them, or leave the roles out.")
    return None if source is None else load_structures(source, "The structures", roles)


def load_shape_parts(source: Any) -> Any:
    """Return a path or one structure as a list of structures, and any other `source` unchanged."""
    if is_path(source):
        return _attach_structure_quality(segmentations.read_shape_parts(source), source)
    return [source] if isinstance(source, Structure) else source


def load_mask(source: Any, name: str) -> Volume:
    """Return the union of an image's non-zero voxels, structures or a closed surface. `name` is for errors."""
    if is_path(source) and not is_dicom(source):
        source = _attach_recorded_quality(segmentations.read_shape(source), source)
    source = load_shape_parts(source)
    first_part = source[0] if isinstance(source, list) and source else source
    return replace(as_shape(expand_to_3d(source), name), provenance=get_provenance(first_part))


def load_points(source: Any, name: str, image: Grid | None = None, *, in_2d: bool = False) -> Array:
    """Return points (n, 3) in LPS mm from a path or an array.

    `name` is for errors, `image` is the grid to which voxel indices refer, and `in_2d` admits points (n, 2).
    """
    return as_points(read_landmarks(source, image=image) if is_path(source) else source, name, in_2d=in_2d)


def load_landmark_pairs(
    fixed: Any, moving: Any, grids: tuple[Grid | None, Grid | None], *, in_2d: bool = False
) -> tuple[Array, Array] | None:
    """Return the fixed and the moving points (n, 3) in LPS mm, or None if both are None.

    `grids` are those of the fixed and the moving image. The points must lie inside each that is not None.
    """
    if fixed is None and moving is None:
        return None
    if fixed is None or moving is None:
        raise InputError("Landmarks come in pairs; give both the fixed and the moving ones.")
    fixed_points = load_points(fixed, "The fixed landmarks", grids[0], in_2d=in_2d)
    moving_points = load_points(moving, "The moving landmarks", grids[1], in_2d=in_2d)
    pairs = as_point_pairs(fixed_points, moving_points)
    for points, grid, role in zip(pairs, grids, ("fixed", "moving"), strict=True):
        if grid is not None:
            require_inside(points, grid, role)
    return pairs
