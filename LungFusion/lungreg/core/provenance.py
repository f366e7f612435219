"""Where an input came from. No identifier reaches a report, a repr or a saved image."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from .dose_metadata import DoseMetadata
from .errors import InputError
from .quality import Quality

TECHNETIUM, KRYPTON, XENON = "Tc-99m", "Kr-81m", "Xe-133"
FACTS_KEY = "LungFusion_Facts"  # in an image's metadata, and so in the header of its file


@dataclass(frozen=True, repr=False)
class Acquisition:
    """How a SPECT was acquired and reconstructed, by its tags. None and "" mean not stated."""

    attenuation_corrected: bool | None = None
    nuclide: str = ""
    agent: str = ""  # the radiopharmaceutical, in lower case
    started_s: float | None = None  # on the scanner's clock; only differences mean anything
    duration_s: float | None = None  # of all projections together
    calibrated: bool = False  # the values are an activity or corrected for decay, not counts


@dataclass(frozen=True, repr=False)
class Provenance:
    """What DICOM says of an input, and the verdict on the result that it is part of.

    An empty field is unknown, and contradicts nothing.
    """

    path: str = field(default="", compare=False)  # selects the DICOM object again
    patient: str = ""  # Patient ID
    frame: str = ""  # Frame of Reference UID
    series: str = ""
    images: tuple[str, ...] = ()  # its own SOP Instance UIDs
    referenced_series: tuple[str, ...] = ()  # what contours were drawn on
    referenced_images: tuple[str, ...] = ()
    modality: str = ""
    acquisition: Acquisition = field(default_factory=Acquisition)  # of a SPECT or PET
    dose: DoseMetadata | None = None
    quality: Quality | None = None
    guides: tuple[tuple[float, ...], ...] = ()  # LPS mm: the guide points that constrained a transform
    # Of a warped dose: a Volume with the registration's error bound.
    error_bound_mm: Any = field(default=None, compare=False)

    def __repr__(self) -> str:
        return "<Provenance>"


UNKNOWN = Provenance()


def encode_facts(provenance: Provenance) -> str:
    """The verdict and a dose's metadata as JSON, which holds no identifier. Empty without either."""
    record = {}
    if (quality := provenance.quality) and not quality.ok:
        record["quality"] = quality.select_reasons().to_record()
    if provenance.dose:
        record["dose"] = asdict(provenance.dose)
    return json.dumps(record) if record else ""


def decode_facts(text: str | bytes, provenance: Provenance = UNKNOWN) -> Provenance:
    """`provenance` with the facts that `encode_facts` stored in `text`."""
    try:
        record = json.loads(text or "{}")
        if "quality" in record:
            provenance = replace(provenance, quality=Quality.from_record(record["quality"]))
        if "dose" in record:
            provenance = replace(provenance, dose=DoseMetadata.from_record(record["dose"]))
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"An input has a damaged {FACTS_KEY} entry; copy it again.") from error
    return provenance


def get_provenance(source: object) -> Provenance:
    """Of any input. A copy of an image, or one read from a file, has the facts in its metadata."""
    if isinstance(provenance := getattr(source, "provenance", None), Provenance):
        return provenance
    image: Any = source
    has_facts = hasattr(image, "HasMetaDataKey") and image.HasMetaDataKey(FACTS_KEY)
    return decode_facts(image.GetMetaData(FACTS_KEY)) if has_facts else UNKNOWN


def attach_provenance[Tagged](output: Tagged, provenance: Provenance) -> Tagged:
    """Set the provenance of a SimpleITK image or transform, in place. Identifiers stay out of its metadata."""
    target: Any = output
    target.provenance = provenance
    if hasattr(target, "SetMetaData"):
        target.EraseMetaData(FACTS_KEY)
        if facts := encode_facts(provenance):
            target.SetMetaData(FACTS_KEY, facts)
    return output


def derive_provenance(scan: Provenance, quality: Quality) -> Provenance:
    """The provenance of an output in the frame of reference of `scan`, which inherits the reasons of `quality`."""
    return Provenance(patient=scan.patient, frame=scan.frame, quality=None if quality.ok else quality.select_reasons())
