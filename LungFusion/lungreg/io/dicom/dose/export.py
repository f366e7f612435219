"""A dose as RTDOSE."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from pydicom.dataset import Dataset
from pydicom.tag import Tag
from pydicom.uid import RTDoseStorage, RTPlanStorage, generate_uid

from lungreg.core.consistency import check_consistency
from lungreg.core.dose_metadata import MAX_PLAUSIBLE_GY, DoseMetadata
from lungreg.core.errors import InputError
from lungreg.core.provenance import Provenance, encode_facts, get_provenance
from lungreg.core.structures.terminology import Code
from lungreg.core.validation import ImageLike, as_volume
from lungreg.io.dicom import writing
from lungreg.io.dicom.catalogue import Series, find_series, require_single_series
from lungreg.io.dicom.datasets import build_dataset
from lungreg.io.dicom.images.pixels import UNKNOWN_DOSE_COMMENT
from lungreg.io.dicom.images.volumes import compute_series_layout
from lungreg.io.dicom.provenance import get_series_provenance
from lungreg.io.dicom.structures.roles import MANUFACTURER, build_code
from lungreg.io.inputs import is_path, read_dose
from lungreg.io.paths import PathLike

from .tags import PRIVATE_ELEMENT, PRIVATE_GROUP

_MAX_STORED_VALUE = 65_534  # steps of 1 mGy at 65 Gy; not every program reads the 32 bits that RTDOSE allows
# PS3.16, CID 7220.
_COMPOSED = Code("DCM", "121370", "Composed from prior doses")
_RADIOBIOLOGICAL = Code("DCM", "121377", "Composed with radiobiological effects")


def write_dicom_dose(
    image: ImageLike | PathLike,
    path: PathLike,
    *,
    reference: PathLike | Series,
    sources: Iterable[PathLike | ImageLike] = (),
    overwrite: bool = False,
    allow_mismatch: bool = False,
) -> None:
    """Write a dose in Gy, on its own grid, into the study and frame of the DICOM CT `reference`.

    It keeps its quantity and scope, and never refers to a clinical plan. An image without dose metadata takes them
    from `sources`, the doses that it was made from, as paths or images. RTDOSE has no value for NaN, an
    unknown dose: other programs see 0 Gy and a Dose Comment with its percentage, and lungreg reads NaN.
    A dose of another patient or frame of reference is refused, unless `allow_mismatch` is set.

    Examples
    --------
    >>> lungreg.write_dicom_dose("dose.nrrd", "dose.dcm", reference="4dct")
    >>> round(lungreg.read_dose("dose.dcm").GetPixel(0, 0, 0), 3)
    2.0
    """
    image = read_dose(image) if is_path(image) else image
    dose = as_volume(image, "The dose").to_axis_aligned()  # DICOM stacks frames right-handedly
    grid, unknown = dose.grid, np.isnan(dose.array)
    origins = [get_provenance(read_dose(each) if is_path(each) else each) for each in sources]
    provenance = get_provenance(image)
    metadata = _merge_metadata(provenance.dose, origins)
    dose_gy = np.where(unknown, 0, dose.array) / (100 if metadata.unit == "cGy" else 1)
    max_gy = float(dose_gy.max())
    if unknown.all() or dose_gy.min() < 0:
        raise InputError("The dose has negative or only missing values; give a dose in Gy.")
    if max_gy == np.inf or (max_gy > MAX_PLAUSIBLE_GY and metadata.unit is None):
        raise InputError(f"The dose reaches {max_gy:,.0f}, too much to be in Gy; if it is in cGy, divide it by 100.")
    if not writing.is_rectangular(grid):
        raise InputError("The dose is on a sheared grid; resample it to a rectangular one.")
    scan = reference if isinstance(reference, Series) else _select_reference_series(reference)
    attached = [("the dose", [image, *origins], "the CT")]
    check_consistency({"the CT": get_series_provenance(scan)}, attached, allow_mismatch=allow_mismatch)
    if dose.crop_to_points(compute_series_layout(scan)[0].corners).array.size == 0:
        raise InputError(f"The dose lies outside {scan.path}; give the CT that it belongs to.")
    (scaling,) = writing.format_decimals((max_gy or 1) / _MAX_STORED_VALUE)
    stored = np.empty(grid.shape, "<u2")
    for frame, values in zip(stored, dose_gy, strict=True):
        frame[:] = np.rint(values.astype(float) / float(scaling))

    dataset = build_dataset(
        **writing.build_plane_tags(grid),
        OperatorsName="",
        SliceThickness=None,
        **writing.build_matrix_tags(grid),
        NumberOfFrames=grid.size[2],
        FrameIncrementPointer=Tag("GridFrameOffsetVector"),
        GridFrameOffsetVector=writing.format_decimals(np.arange(grid.size[2]) * grid.spacing[2]),
        **writing.build_pixel_tags(signed=False),
        DoseUnits="GY",
        DoseGridScaling=scaling,
    )
    dataset.update(writing.create_instance(RTDoseStorage, "RTDOSE", _describe_dose(metadata), scan))
    dataset.update(_build_scope_tags(metadata))
    facts = encode_facts(replace(provenance, dose=replace(metadata, unit="Gy")))
    dataset.private_block(PRIVATE_GROUP, MANUFACTURER, create=True).add_new(PRIVATE_ELEMENT, "UT", facts)
    if unknown.any():
        stored[(stored == 0) & ~unknown] = 1  # 0 is kept for the unknown
        dataset.DoseComment = f"{UNKNOWN_DOSE_COMMENT} in {100 * unknown.mean():.3g}% of voxels, written as 0"
    dataset.add_new("PixelData", "OW", stored.tobytes())
    writing.write_dicom_file(dataset, path, overwrite=overwrite)


def _select_reference_series(path: PathLike) -> Series:
    """Select the series at `path`. Any phase of a 4D CT serves, since a dose names only the study and frame."""
    scans = find_series(path, ("image",))
    study_frames = {(writing.get_uid(s, "StudyInstanceUID"), writing.get_uid(s, "FrameOfReferenceUID")) for s in scans}
    return scans[0] if len(study_frames) == 1 else require_single_series(scans, path)


def _merge_metadata(stated: DoseMetadata | None, origins: list[Provenance]) -> DoseMetadata:
    """Return `stated` if it has a unit; otherwise the metadata of the sum of the doses in `origins`."""
    sources = [origin.dose for origin in origins if origin.dose]
    if not sources or (stated and stated.unit):
        return stated or DoseMetadata()
    if len(quantities := sorted({source.quantity for source in sources})) > 1:
        raise InputError(f"The sources differ in their quantity ({', '.join(quantities)}); give one quantity.")
    first = replace(sources[0], unit="Gy" if sources[0].unit else None)
    if len({(s.plans, s.fraction_group, s.scope) for s in sources}) == 1:
        beams = tuple(dict.fromkeys(beam for source in sources for beam in source.beams))
        return replace(first, beams=beams)
    plans = tuple(dict.fromkeys(plan for source in sources for plan in source.plans))
    return DoseMetadata(first.quantity, first.unit, "sum", plans)


def _describe_dose(metadata: DoseMetadata) -> str:
    scope = {"plan": "dose", "beam": "beam dose", "session": "session dose", "sum": "dose sum"}
    return f"Not a plan's dose: LungFusion {metadata.quantity} {scope[metadata.scope]}"


def _build_scope_tags(metadata: DoseMetadata) -> Dataset:
    """Build the type, summation and plan tags. The required plan UIDs are new, so none matches a clinical plan."""
    plans = [
        build_dataset(ReferencedSOPClassUID=RTPlanStorage, ReferencedSOPInstanceUID=generate_uid(None))
        for _ in range(max(2, len(metadata.plans)) if metadata.scope == "sum" else 1)
    ]
    summation = "MULTI_PLAN" if metadata.scope == "sum" else "PLAN"
    if metadata.scope in ("beam", "session"):
        group = build_dataset(ReferencedFractionGroupNumber=metadata.fraction_group or 1)
        summation = "FRACTION"
        if metadata.beams or metadata.scope == "beam":
            numbers = [int(beam) for beam in metadata.beams if beam.isdecimal() and len(beam) < 10]
            group.ReferencedBeamSequence = [build_dataset(ReferencedBeamNumber=n) for n in sorted(numbers) or [1]]
            summation = "BEAM"
        summation += "_SESSION" * (metadata.scope == "session")
        plans[0].ReferencedFractionGroupSequence = [group]
    derivations = [_COMPOSED, *[_RADIOBIOLOGICAL] * metadata.is_converted]
    return build_dataset(
        DoseType="PHYSICAL" if metadata.quantity == "physical" else "EFFECTIVE",
        DoseSummationType=summation,
        ReferencedRTPlanSequence=plans,
        DerivationCodeSequence=list(map(build_code, derivations)),
    )
