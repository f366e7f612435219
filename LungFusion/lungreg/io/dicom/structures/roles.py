"""A structure's role in RTSTRUCT and SEG: RT ROI Interpreted Type (PS3.3 C.8.8.8) and coded types."""

from dataclasses import replace

from pydicom.dataset import Dataset

from lungreg.core.structures.classification import UNCLASSIFIED, Classification, Role
from lungreg.core.structures.name_parser import parse_structure_name
from lungreg.core.structures.terminology import ANATOMY_CODES, ROLE_CODES, SIDE_CODES, Code, classify_code
from lungreg.io.dicom.datasets import build_dataset, get_optional, get_text

MANUFACTURER = "LungFusion"
_TYPES_OF_ROLE: dict[Role, str] = {
    "GTV": "GTV",
    "ITV": "ITV",
    "CTV": "CTV",
    "PTV": "PTV",
    "organ": "ORGAN OAR AVOIDANCE CAVITY",
    "external": "EXTERNAL",
    "derived": "CONTROL DOSE_REGION TREATED_VOLUME IRRAD_VOLUME PRV",
    "other": "BOLUS MARKER REGISTRATION ISOCENTER CONTRAST_AGENT SUPPORT FIXATION DEVICE "
    "DOSE_MEASUREMENT BRACHY_CHANNEL BRACHY_ACCESSORY BRACHY_SRC_APP BRACHY_CHNL_SHLD",
}
_ROLES_BY_TYPE = {term: role for role, terms in _TYPES_OF_ROLE.items() for term in terms.split()}
# Exports use the first term of each role. The standard has no term for an ITV, or for "other".
_EXPORTED_TYPES = {role: terms.split()[0] for role, terms in _TYPES_OF_ROLE.items()} | {"ITV": "CTV", "other": ""}
_MODIFIER = "SegmentedPropertyTypeModifierCodeSequence"


def _read_code(dataset: Dataset) -> Code:
    keywords = "CodingSchemeDesignator", "CodeValue", "CodeMeaning"
    return Code(*(get_text(dataset, keyword).strip() for keyword in keywords))


def classify_coded_type(dataset: Dataset, keyword: str, name: str) -> Classification:
    """Classify the structure `name` by the first item of the code sequence `keyword`."""
    for coded in get_optional(dataset, keyword, ()):
        modifiers = get_optional(coded, _MODIFIER) or get_optional(dataset, _MODIFIER)
        return classify_code(_read_code(coded), modifiers and _read_code(modifiers[0]), name)
    return UNCLASSIFIED


def classify_regions(header: Dataset) -> dict[int, Classification]:
    """What an RTSTRUCT states about each of its regions, by ROI Number."""
    names = {int(region.ROINumber): get_text(region, "ROIName") for region in header.StructureSetROISequence}
    stated = dict.fromkeys(names, UNCLASSIFIED)
    is_our_export = get_optional(header, "Manufacturer") == MANUFACTURER
    for observation in get_optional(header, "RTROIObservationsSequence", ()):
        number = get_optional(observation, "ReferencedROINumber")
        if number in names and stated[number].role is None:
            stated[number] = _classify_observation(observation, names[number], is_our_export)
    # Some planning systems call every region an ORGAN. Such a file says nothing about its targets.
    if not (is_our_export or any(classification.is_target for classification in stated.values())):
        for number, name in names.items():
            is_tissue = parse_structure_name(name).role in ("organ", "derived")
            if stated[number].role == "organ" and not is_tissue:
                stated[number] = replace(stated[number], role=None)
    return stated


def _classify_observation(observation: Dataset, name: str, is_our_export: bool) -> Classification:
    term = get_text(observation, "RTROIInterpretedType").strip().upper()
    coded = classify_coded_type(observation, "RTROIIdentificationCodeSequence", name)
    typed = Classification(_ROLES_BY_TYPE.get(term), source="file")
    if is_our_export:  # without a code, our first release guessed the type from the name
        typed = coded
    elif typed.is_target:
        if "ITV" in (coded.role, parse_structure_name(name).role):
            typed = replace(typed, role="ITV")
    elif coded.role and typed.role in (None, "organ"):  # Eclipse codes the EXTERNAL contour as skin
        typed = coded
    return replace(typed, interpreted_type=term if typed.role else "")


def build_code(code: Code) -> Dataset:
    """Return `code` as an item of a code sequence."""
    return build_dataset(CodeValue=code.value, CodingSchemeDesignator=code.scheme, CodeMeaning=code.meaning)


def build_observation(number: int, classification: Classification) -> Dataset:
    """An item of the RT ROI Observations Sequence. A role that is only a default is not stated."""
    observation = build_dataset(
        ObservationNumber=number,
        ReferencedROINumber=number,
        RTROIInterpretedType=classification.interpreted_type,
        ROIInterpreter="",
    )
    role, anatomy, side = classification.role, classification.anatomy, classification.side
    if role is None or classification.source == "default":
        return observation
    if classification.source != "file" or not classification.interpreted_type:
        observation.RTROIInterpretedType = _EXPORTED_TYPES[role]
    coded = build_code(ROLE_CODES[role])
    if anatomy and role == "organ" and not classification.is_cropped:
        coded = build_code(ANATOMY_CODES[anatomy])
        if side in SIDE_CODES:
            setattr(coded, _MODIFIER, [build_code(SIDE_CODES[side])])
    observation.RTROIIdentificationCodeSequence = [coded]
    return observation
