"""The scans of a course, each with its date, its online registration and its recalculated dose.

No voxels are retained here: a scan or a dose that was given as a path is read again when its turn comes.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np

from lungreg.core.errors import InputError
from lungreg.core.grid import Array, Grid, apply_matrix
from lungreg.core.provenance import Provenance, get_provenance
from lungreg.core.validation import as_scan
from lungreg.core.volume import Volume
from lungreg.dose.loading import as_list
from lungreg.io.dicom import is_dicom, is_dicom_file
from lungreg.io.inputs import is_path, load_dose_inputs, load_image, load_transform
from lungreg.io.paths import require_existing, split_selector, walk_files
from lungreg.numerics.mapping import Mapping

_RIGID_TOLERANCE = 0.01  # of the matrix's orthonormality; DICOM decimal strings are far more exact
_SAME_MATCH_MM = 0.1  # a couch reports its position in these steps
_REGISTRATION_CLASSES = {"1.2.840.10008.5.1.4.1.1.66.1", "1.2.840.10008.5.1.4.1.1.66.3"}  # rigid, deformable


@dataclass(frozen=True, eq=False)
class ScanInput:
    """One scan of a course.

    Attributes
    ----------
    source, recalculated_dose
        As the user gave them: a path or an image.
    input_index
        Its index among the inputs.
    pose
        The 4 x 4 matrix of its online registration, from the planning CT's points to the scan's.
    """

    source: Any
    input_index: int
    grid: Grid
    provenance: Provenance
    acquired: datetime | None = None
    fraction_number: int | None = None
    pose: Array | None = None
    recalculated_dose: Any = None

    @property
    def name(self) -> str:
        """For error messages."""
        return f"scan {self.input_index + 1}"

    def load(self) -> Volume:
        """Read and validate the image."""
        return as_scan(load_image(self.source), self.name.capitalize())


def list_scans(sources: Any, planning: Provenance) -> list[ScanInput]:
    """One item for each image or series in `sources`, in the order given."""
    scans: list[ScanInput] = []
    for source in (each for item in as_list(sources) for each in _expand_directory(item, planning)):
        if is_path(source) and is_dicom(source):
            from lungreg.io.dicom.catalogue import select_series
            from lungreg.io.dicom.images.volumes import compute_series_layout
            from lungreg.io.dicom.provenance import get_series_provenance

            series = select_series(source, ("image",))
            grid, provenance = compute_series_layout(series)[0], get_series_provenance(series)
        else:
            image = as_scan(load_image(source), f"Scan {len(scans) + 1}")
            grid, provenance = image.grid, image.provenance
        scans.append(ScanInput(source, len(scans), grid, provenance, _read_acquisition_time(provenance)))
    if not scans:
        raise InputError("There is no scan but the planning CT; give the CBCTs or repeat CTs of the fractions.")
    return scans


def _expand_directory(source: Any, planning: Provenance) -> list[Any]:
    """The series of a patient's export, without the planning session's and earlier ones. Any other source as it is."""
    if not (is_path(source) and is_dicom(source)):
        return [source]
    from lungreg.io.dicom.catalogue import find_series

    found_series = find_series(source, ("image",))
    if len(found_series) == 1:
        return [found_series[0].path]
    from lungreg.io.dicom.provenance import get_series_provenance

    planned, others = _read_acquisition_time(planning), []
    modality = "CT" if any(series.header.Modality == "CT" for series in found_series) else "MR"
    for series in found_series:
        provenance = get_series_provenance(series)
        acquired = _read_acquisition_time(provenance)
        day_count = (acquired.date() - planned.date()).days if acquired and planned else 1
        is_of_planning = provenance.images == planning.images or (day_count == 0 and provenance.frame == planning.frame)
        if provenance.modality == modality and day_count >= 0 and not is_of_planning:
            others.append(series)
    if sum(series.phase is not None for series in others) > 1:
        raise InputError(f"{source} holds the phases of a 4D scan; give each fraction's average scan, or one phase.")
    return [series.path for series in others]


def _read_acquisition_time(provenance: Provenance) -> datetime | None:
    """Study Date comes last, since the CBCTs of a course often share the plan's study."""
    if not (provenance.path and split_selector(provenance.path)[0].exists()):
        return None
    from lungreg.io.dicom.catalogue import select_series
    from lungreg.io.dicom.datasets import get_text

    header = select_series(provenance.path, ("image",)).header
    stamps = [get_text(header, "AcquisitionDateTime")]
    stamps += [
        day + get_text(header, f"{kind}Time")
        for kind in ("Acquisition", "Series", "Study")
        if (day := get_text(header, f"{kind}Date").replace(".", ""))
    ]
    for stamp in filter(None, stamps):
        with suppress(ValueError):
            return datetime.strptime(stamp.replace(":", "").strip()[:14].ljust(14, "0"), "%Y%m%d%H%M%S")
    return None


def sort_scans(scans: Sequence[ScanInput]) -> list[ScanInput]:
    """By the user's fraction numbers, then by date if every scan has one."""
    is_dated = all(scan.acquired for scan in scans)
    return sorted(scans, key=lambda scan: (scan.fraction_number or 0, scan.acquired if is_dated else 0))


def list_registration_files(files: Iterable[Path]) -> list[Path]:
    """Those of `files` that are DICOM spatial registrations, rigid or deformable."""
    from lungreg.io.dicom import find_sop_class_uid

    registration_files = []
    for file in files:
        with suppress(OSError), file.open("rb") as stream:
            if find_sop_class_uid(stream) in _REGISTRATION_CLASSES and is_dicom_file(file):
                registration_files.append(file)
    return registration_files


def _find_neighboring_files(provenances: Sequence[Provenance]) -> Iterator[Path]:
    """The files in each DICOM input's directory, and those beside that directory."""
    for root in dict.fromkeys(split_selector(each.path)[0] for each in provenances if each.path):
        with suppress(OSError):
            yield from walk_files(root)
            yield from filter(Path.is_file, sorted(root.parent.iterdir()))


def _get_rigid_pose(transform: Any) -> Array | None:
    mapping = Mapping.from_transform(getattr(transform, "mapping", transform), "A registration")
    rotation = mapping.linear[:3, :3]
    is_rigid = np.allclose(rotation.T @ rotation, np.eye(3), 0, _RIGID_TOLERANCE) and np.linalg.det(rotation) > 0
    return mapping.linear if mapping.field is None and is_rigid else None


def attach_registrations(scans: Sequence[ScanInput], sources: Any, planning: Volume) -> list[ScanInput]:
    """Give each scan the pose of its registration in `sources`; if that is None, of a DICOM one beside it."""
    items = as_list(sources)
    has_frames = all(scan.provenance.frame for scan in scans)
    if sources is None:
        nearby = _find_neighboring_files([planning.provenance, *(scan.provenance for scan in scans)])
        return _match_by_frame(scans, list_registration_files(dict.fromkeys(nearby)), planning)[0]
    if has_frames and all(is_path(item) and is_dicom(item) for item in items):
        files = list(map(_list_selected_registrations, items))
        matched, used_files = _match_by_frame(scans, [file for group in files for file in group], planning)
        for item, group in zip(items, files, strict=True):
            if used_files.isdisjoint(group):
                raise InputError(
                    f"{item} has no rigid registration between the planning CT and one of the scans; "
                    "give the matches that were made at the treatment machine."
                )
        return matched
    if len(items) != len(scans):
        raise InputError(f"There are {len(items)} registrations for {len(scans)} scans; give one for each, in order.")
    matched = []
    for scan, item in zip(scans, items, strict=True):
        pose = None if item is None else _get_rigid_pose(load_transform(item, planning.provenance, scan.provenance))
        if item is not None and pose is None:
            raise InputError(f"The registration of {scan.name} is not rigid; give its match at the treatment machine.")
        matched.append(replace(scan, pose=pose))
    return matched


def _list_selected_registrations(path: Any) -> list[Path]:
    from lungreg.io.dicom.catalogue import build_catalogue

    root, selector = split_selector(path)
    if selector is None:
        return list_registration_files(walk_files(require_existing(root)))
    selected = (series for series in build_catalogue(root) if series.matches_selector(selector))
    return list_registration_files(Path(str(header.filename)) for series in selected for header in series.headers)


def find_frames_in_file(file: Path, frames: Iterable[str]) -> set[str]:
    """Those of the UIDs `frames` that occur in `file`. That is far quicker than reading it for each pair of scans."""
    content = file.read_bytes()
    return {frame for frame in frames if frame and frame.encode() in content}


def _match_by_frame(
    scans: Sequence[ScanInput], files: Sequence[Path], planning: Volume
) -> tuple[list[ScanInput], set[Path]]:
    """The scans with the poses of the rigid registrations among `files`, and the files that were used."""
    matched, used_files = [], set[Path]()
    frames = {file: find_frames_in_file(file, (scan.provenance.frame for scan in scans)) for file in files}
    for scan in scans:
        poses: dict[Path, Array] = {}
        for file in (each for each in files if scan.provenance.frame in frames[each]):
            with suppress(InputError):  # it registers other scans
                pose = _get_rigid_pose(load_transform(file, planning.provenance, scan.provenance))
                poses |= {} if pose is None else {file: pose}
        corners = [apply_matrix(pose, planning.grid.corners) for pose in poses.values()]
        if corners and np.ptp(corners, axis=0).max() > _SAME_MATCH_MM:
            raise InputError(
                f"{scan.name.capitalize()} has {len(poses)} different registrations "
                f"({', '.join(file.name for file in poses)}); give those that were treated with registrations "
                "(--registrations).",
                options=["registrations"],
            )
        matched.append(replace(scan, pose=next(iter(poses.values()), None)))
        used_files.update(poses)
    return matched, used_files


def attach_recalculated_doses(scans: Sequence[ScanInput], sources: Any) -> list[ScanInput]:
    """Give each scan its items of `sources`: by frame of reference if that identifies it, else by position."""
    items, frames = as_list(sources), [scan.provenance.frame for scan in scans]
    if not items:
        return list(scans)
    if all(frames) and len(set(frames)) == len(frames):
        doses = [each for item in items if item is not None for each in _list_dose_series(item)]
        dose_frames = [get_provenance(load_dose_inputs(dose)[0]).frame for dose in doses]
        if set(dose_frames) <= set(frames):
            groups = [[dose for dose, each in zip(doses, dose_frames, strict=True) if each == f] for f in frames]
            return [replace(scan, recalculated_dose=group or None) for scan, group in zip(scans, groups, strict=True)]
    if len(items) != len(scans):
        raise InputError(
            f"There are {len(items)} recalculated doses for {len(scans)} scans, and their frames of reference do not "
            "identify the scans; give one for each, in order.",
            options=["recalculated_doses"],
        )
    return [replace(scan, recalculated_dose=item) for scan, item in zip(scans, items, strict=True)]


def _list_dose_series(source: Any) -> list[Any]:
    if not (is_path(source) and is_dicom(source)):
        return as_list(source)
    from lungreg.io.dicom.catalogue import find_series

    return [series.path for series in find_series(source, ("dose",))]
