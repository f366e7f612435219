"""Dose metadata from the tags of an RTDOSE (PS3.3 C.8.8.3) and of its RT Plan or RT Ion Plan (C.8.8.10, C.8.8.13)."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pydicom.datadict import DicomDictionary, add_dict_entry
from pydicom.dataset import Dataset
from pydicom.filereader import read_partial
from pydicom.tag import Tag
from pydicom.uid import RTIonPlanStorage

from lungreg.core.dose_metadata import DoseMetadata, DoseQuantity, DoseScope
from lungreg.core.errors import InputError
from lungreg.core.structures.classification import FactSource
from lungreg.io.dicom import is_dicom_file
from lungreg.io.dicom.datasets import get_optional, get_text, list_items, read_dataset, translate_errors
from lungreg.io.dicom.structures.roles import MANUFACTURER

PRIVATE_GROUP, PRIVATE_ELEMENT = 0x3005, 0x01  # of the JSON in which our exports keep their facts

# Newer than pydicom's dictionary, without which implicit VR would hide that they are sequences.
_NEW_SEQUENCES = {
    0x30040021: "RTDoseInterpretedTypeCodeSequence",
    0x30040023: "DoseRadiobiologicalInterpretationSequence",
}
for _tag, _keyword in _NEW_SEQUENCES.items():
    if _tag not in DicomDictionary:
        add_dict_entry(_tag, "SQ", _keyword, _keyword)
_RADIATION_DOSE_CODE = "131400"
_QUANTITIES_BY_METHOD: dict[str, DoseQuantity] = {  # PS3.16, CID 9537 to 9539; the first match wins
    "130130": "EQD2",
    "130131": "BED",
    "130126": "RBE-weighted",
    "130128": "RBE-weighted",
    "130129": "RBE-weighted",
}
_QUANTITIES_BY_WORD: dict[str, DoseQuantity] = {
    r"EQD ?2": "EQD2",
    r"(?<![A-Za-z])BED(?![A-Za-z])": "BED",
    r"(?<![A-Za-z])RBE(?![A-Za-z])": "RBE-weighted",
}
_SUMMATION_TYPES: dict[DoseScope, tuple[str, ...]] = {
    # FRACTION is a whole fraction group, and RECORD as many sessions as it has treatment records.
    "plan": ("PLAN", "PLAN_OVERVIEW", "FRACTION", "RECORD"),
    "sum": ("MULTI_PLAN",),
    "beam": ("BEAM", "BRACHY"),
    "session": ("FRACTION_SESSION", "BEAM_SESSION", "BRACHY_SESSION", "CONTROL_POINT"),
}
_SCOPES = {term: scope for scope, terms in _SUMMATION_TYPES.items() for term in terms}
_PARTS_OF_A_GROUP = ("BEAM", "BRACHY", "BEAM_SESSION", "BRACHY_SESSION", "CONTROL_POINT")
_KEY_LENGTH = 16
_INSTANCE_UID = Tag("SOPInstanceUID")
_POINT_REFERENCES = ("POINT", "COORDINATES")


def hash_uid(uid: object) -> str:
    """A key that is equal for equal UIDs, and does not reveal them."""
    return hashlib.sha256(str(uid).strip().encode()).hexdigest()[:_KEY_LENGTH]


def _get_term(dataset: Dataset, keyword: str) -> str:
    return get_text(dataset, keyword).strip().upper()


def require_dose(header: Dataset, path: str) -> None:
    """Refuse an RTDOSE that holds something else, such as a dose difference or an uncertainty."""
    dose_type = _get_term(header, "DoseType")
    codes = get_optional(header, "RTDoseInterpretedTypeCodeSequence", ())
    if other := [code for code in codes if code.get("CodeValue") != _RADIATION_DOSE_CODE]:
        content = f"values of the type {other[0].get('CodeMeaning')!r}"
    elif dose_type == "ERROR":
        content = "the difference between two doses (Dose Type ERROR)"
    elif dose_type not in ("", "PHYSICAL", "EFFECTIVE") and not codes:
        content = f"values of the Dose Type {dose_type}, with no code that makes them a dose"
    else:
        return
    raise InputError(f"{path} holds {content}; export the dose itself.")


def read_private_record(header: Dataset) -> str | bytes:
    """Return the JSON in the private tag of a lungreg export; empty for any other file."""
    if MANUFACTURER not in header.private_creators(PRIVATE_GROUP):
        return ""
    block = header.private_block(PRIVATE_GROUP, MANUFACTURER)
    return block[PRIVATE_ELEMENT].value or "" if PRIVATE_ELEMENT in block else ""


def read_dose_metadata(header: Dataset) -> DoseMetadata:
    """Read the quantity, scope, plans and beams of an RTDOSE. A fact whose tag is absent keeps its default."""
    quantity, source = _read_quantity(header)
    metadata = DoseMetadata().with_facts(source, quantity=quantity)
    summation = _get_term(header, "DoseSummationType")
    plans = get_optional(header, "ReferencedRTPlanSequence", ())
    records = get_optional(header, "ReferencedTreatmentRecordSequence", ()) if summation == "RECORD" else ()
    overviews = get_optional(header, "PlanOverviewSequence", ())
    groups = list_items(header, "ReferencedRTPlanSequence", "ReferencedFractionGroupSequence")
    keys = (hash_uid(each.get("ReferencedSOPInstanceUID")) for each in records or plans)
    metadata = replace(metadata, plans=tuple(dict.fromkeys(keys)))

    scope = _SCOPES.get(summation, "sum" if summation else None)
    is_whole_plan = summation in ("PLAN", "MULTI_PLAN", "")
    if max(len(plans), len(overviews), len(groups)) > 1:
        scope = "sum"
    elif groups and not is_whole_plan:
        number = int(get_optional(groups[0], "ReferencedFractionGroupNumber", 1))
        metadata = replace(metadata, fraction_group=number)
    if scope != "sum":
        beams = tuple(dict.fromkeys(b for each in (*records, *groups) for b in _list_beams(each)))
        if summation == "CONTROL_POINT" or (summation in _PARTS_OF_A_GROUP and not beams):
            beams = (hash_uid(header.get("SOPInstanceUID")),)
        if summation in (*_PARTS_OF_A_GROUP, "RECORD") and beams:
            metadata, scope = (replace(metadata, beams=beams), scope if scope == "session" else "beam")
        metadata = metadata.with_facts("file", fraction_count=len(records) or None)
        for overview in overviews:
            prescriptions = get_optional(overview, "PrescriptionOverviewSequence", ())
            levels = {float(each.TotalPrescriptionDose) for each in prescriptions}
            count = None if scope == "session" else get_optional(overview, "NumberOfFractionsIncluded")
            metadata = metadata.with_facts(
                "file", fraction_count=count or None, prescription_gy=levels.pop() if len(levels) == 1 else None
            )
    return metadata.with_facts("file", unit="Gy", scope=scope)


def _list_beams(group: Dataset) -> list[str]:
    """The beams and brachytherapy setups that a fraction group or a treatment record lists."""
    beams = get_optional(group, "ReferencedBeamSequence", ())
    setups = get_optional(group, "ReferencedBrachyApplicationSetupSequence", ())
    return [
        *(str(int(beam.ReferencedBeamNumber)) for beam in beams),
        *(f"setup {int(setup.ReferencedBrachyApplicationSetupNumber)}" for setup in setups),
    ]


def _read_quantity(header: Dataset) -> tuple[DoseQuantity | None, FactSource]:
    """Return the dose quantity and its source. Dose Type EFFECTIVE names no model, so other tags decide."""
    for interpretation in get_optional(header, "DoseRadiobiologicalInterpretationSequence", ()):
        if _get_term(interpretation, "RadiobiologicalDoseEffectFlag") == "NO":
            return "physical", "file"
        methods = {str(element.value) for element in interpretation.iterall() if element.keyword == "CodeValue"}
        for method, quantity in _QUANTITIES_BY_METHOD.items():
            if method in methods:
                return quantity, "file"
    text = " ".join(get_text(header, key) for key in ("DoseComment", "SeriesDescription"))
    named = [q for word, q in _QUANTITIES_BY_WORD.items() if re.search(word, text.replace("eqd", "EQD"))]
    dose_type = _get_term(header, "DoseType")
    if dose_type in ("", "PHYSICAL"):
        # Programs that convert a dose often leave its type as it was. Then it is not known.
        return ("effective", "name") if "EQD2" in named else ("physical" if dose_type else None, "file")
    if named:
        return named[0], "name"
    plans = get_optional(header, "ReferencedRTPlanSequence", ())
    is_ion_plan = any(plan.get("ReferencedSOPClassUID") == RTIonPlanStorage for plan in plans)
    is_ours = get_optional(header, "Manufacturer") == MANUFACTURER  # its first release named no model
    return "RBE-weighted" if is_ion_plan and not is_ours else "effective", "file"


def read_instance_key(file: Path) -> str | None:
    """The hash of a DICOM file's SOP Instance UID, from its first few tags; None for other files."""
    if is_dicom_file(file):
        with suppress(InputError), translate_errors(file), file.open("rb") as stream:
            start = read_partial(stream, lambda tag, *_: tag > _INSTANCE_UID, force=True)
            return hash_uid(start.SOPInstanceUID)
    return None


def complete_from_plan(metadata: DoseMetadata, files: Iterable[Path]) -> DoseMetadata:
    """Fill the unknown facts of `metadata` from the plan that it refers to, if that is among `files`."""
    if len(metadata.plans) != 1 or metadata.scope == "sum" or metadata.planned_beams:
        return metadata
    file = next((file for file in files if read_instance_key(file) in metadata.plans), None)
    if file is None:
        return metadata
    plan = read_dataset(file)
    with translate_errors(file):
        groups = list_items(plan, "FractionGroupSequence")
        groups = [group for group in groups if get_optional(group, "NumberOfFractionsPlanned") != 0]
        is_only_group = len(groups) == 1
        if metadata.fraction_group is not None:
            groups = [g for g in groups if g.FractionGroupNumber == metadata.fraction_group]
        if len(groups) > 1 and metadata.scope == "plan":
            total_gy = _read_prescription(plan, ())
            return metadata.with_facts("RTPLAN", scope="sum", prescription_gy=total_gy)
        if len(groups) != 1:
            return metadata
        (group,) = groups
        count = get_optional(group, "NumberOfFractionsPlanned")
        overrides = get_optional(group, "ReferencedDoseReferenceSequence", ())
        facts = {
            "fraction_count": count and int(count),
            "prescription_gy": _read_prescription(plan, overrides, inherits=is_only_group),
        }
        unknown = {name: value for name, value in facts.items() if getattr(metadata, name) is None}
        planned_beams = tuple(_list_treatment_beams(plan, group))
    return replace(metadata.with_facts("RTPLAN", **unknown), planned_beams=planned_beams)


def _list_treatment_beams(plan: Dataset, group: Dataset) -> list[str]:
    """Return the beams of the fraction `group`, without set-up and imaging fields."""
    beams = list_items(plan, "BeamSequence") + list_items(plan, "IonBeamSequence")
    numbers = [b.BeamNumber for b in beams if get_optional(b, "TreatmentDeliveryType", "TREATMENT") != "TREATMENT"]
    references = list_items(group, "ReferencedBeamSequence")
    numbers += [beam.ReferencedBeamNumber for beam in references if get_optional(beam, "BeamMeterset") == 0]
    without_dose = {str(int(number)) for number in numbers}
    return [beam for beam in _list_beams(group) if beam not in without_dose]


def _read_prescription(plan: Dataset, overrides: Sequence[Dataset], *, inherits: bool = True) -> float | None:
    """Return the prescription in Gy, if it is unique. A volume or site has precedence over a point.

    `overrides` are a fraction group's dose references. With `inherits`, the plan's values are their defaults.
    """
    by_number = {each.get("ReferencedDoseReferenceNumber"): each for each in overrides}
    levels: dict[bool, set[float]] = {False: set(), True: set()}
    for reference in get_optional(plan, "DoseReferenceSequence", ()):
        level = get_optional(reference, "TargetPrescriptionDose") if inherits else None
        override = by_number.get(reference.get("DoseReferenceNumber"), Dataset())
        level = get_optional(override, "TargetPrescriptionDose", level)
        if level and get_optional(reference, "DoseReferenceType", "TARGET") == "TARGET":
            is_point = reference.get("DoseReferenceStructureType") in _POINT_REFERENCES
            levels[is_point].add(float(level))
    candidates = levels[False] or levels[True]
    return candidates.pop() if len(candidates) == 1 else None
