"""Coded concepts of DICOM and of Slicer's terminology, and the segment tags that keep a role."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple, cast

from .classification import ROLES, UNCLASSIFIED, Anatomy, Classification, FactSource, Role, Side
from .name_parser import parse_structure_name


class Code(NamedTuple):
    """A DICOM coded concept."""

    scheme: str
    value: str
    meaning: str


# PS3.16, CID 9534, 9535 and 9507.
ROLE_CODES: dict[Role, Code] = {
    "GTV": Code("SCT", "228791009", "GTV"),
    "ITV": Code("DCM", "130056", "ITV"),
    "CTV": Code("SCT", "228792002", "CTV"),
    "PTV": Code("SCT", "228793007", "PTV"),
    "organ": Code("DCM", "130060", "Organ At Risk"),
    "external": Code("DCM", "130067", "Patient Anatomy Model"),
    "derived": Code("DCM", "130061", "Radiation Dose Shaping Volume"),
    "other": Code("DCM", "130046", "Non-specific Volume"),
}
ANATOMY_CODES: dict[Anatomy, Code] = {
    "lung": Code("SCT", "39607008", "Lung"),
    "upper lobe": Code("SCT", "45653009", "Upper lobe of lung"),
    "middle lobe": Code("SCT", "72481006", "Middle lobe of right lung"),
    "lower lobe": Code("SCT", "90572001", "Lower lobe of lung"),
}
SIDE_CODES: dict[Side, Code] = {
    "left": Code("SCT", "7771000", "Left"),
    "right": Code("SCT", "24028007", "Right"),
    "both": Code("SCT", "51440002", "Bilateral"),
}
ANATOMICAL_STRUCTURE = Code("SCT", "123037004", "Anatomical Structure")
# By code value. The same concept has an older SRT code, which Slicer 4 and dcmqi wrote.
_ROLES_BY_CODE: dict[str, Role] = {code.value: role for role, code in ROLE_CODES.items()} | {
    "130057": "derived",  # Planning Organ At Risk Volume
    "130058": "derived",  # Avoidance Volume
    "130062": "derived",  # Conformality Shell
    "130068": "external",  # Extended Patient Anatomy Model
    "38266002": "external",  # Entire body
}
_ANATOMY_BY_CODE: dict[str, Anatomy] = {c.value: name for name, c in ANATOMY_CODES.items()} | {
    "T-28000": "lung",
    "T-28820": "upper lobe",
    "T-28830": "lower lobe",
}
_SIDES_BY_CODE: dict[str, Side] = {code.value: side for side, code in SIDE_CODES.items()} | {
    "G-A101": "left",
    "G-A100": "right",
    "G-A102": "both",
}
_SPELLED_OUT_ROLES: dict[str, Role] = {
    "gross tumor volume": "GTV",
    "internal target volume": "ITV",
    "clinical target volume": "CTV",
    "planning target volume": "PTV",
}

TERMINOLOGY_TAG = "TerminologyEntry"
ROLE_TAG = "LungFusion.Role"
_SOURCE_TAG, _TYPE_TAG = "LungFusion.RoleSource", "LungFusion.InterpretedType"
_NO_CODE = "^^"


def classify_code(code: Code, modifier: Code | None, name: str) -> Classification:
    """Classify a structure by its coded type.

    Parameters
    ----------
    code, modifier
        The type and its laterality. A code of another scheme, such as FMA, goes by its meaning.
    name
        The structure's name, which tells which target a general code such as Neoplasm stands for.
    """
    side = _SIDES_BY_CODE.get(modifier.value) if modifier else None
    if anatomy := _ANATOMY_BY_CODE.get(code.value):
        return Classification("organ", anatomy, "right" if anatomy == "middle lobe" else side, "file")
    if role := _ROLES_BY_CODE.get(code.value) or _SPELLED_OUT_ROLES.get(code.meaning.lower()):
        return Classification(role, source="file")
    parsed, from_name = parse_structure_name(code.meaning), parse_structure_name(name)
    if parsed.role is None:
        return UNCLASSIFIED
    if parsed.is_target and from_name.is_target and "TV" not in code.meaning:
        parsed = from_name
    return replace(parsed, side=side or parsed.side, source="file", is_ambiguous=False)


def classify_segment_tags(tags: Mapping[str, str], name: str) -> Classification:
    """Classify a segment of Slicer by its tags: the role that was stored, else its terminology."""
    # Context, category, type, type modifier, and then the anatomic region.
    entry = [part.split("^") for part in tags.get(TERMINOLOGY_TAG, "").split("~")[2:4]]
    codes = [Code(*part) for part in entry if len(part) == len(Code._fields)]
    coded = classify_code(codes[0], codes[-1], name) if codes else UNCLASSIFIED
    if (role := tags.get(ROLE_TAG)) not in ROLES:
        return coded
    source = cast(FactSource, tags.get(_SOURCE_TAG, "user"))
    return replace(coded, role=role, source=source, interpreted_type=tags.get(_TYPE_TAG, ""))


def build_segment_tags(classification: Classification) -> dict[str, str]:
    """The inverse of `classify_segment_tags`. A role parsed from the name follows a renaming."""
    tags = {}
    anatomy, side = classification.anatomy, classification.side
    if anatomy and not classification.is_cropped and side not in ("ipsilateral", "contralateral"):
        modifier = SIDE_CODES.get(side) if side and anatomy != "middle lobe" else None
        tags[TERMINOLOGY_TAG] = "~".join(
            [
                "Segmentation category and type - 3D Slicer General Anatomy list",
                "^".join(ANATOMICAL_STRUCTURE),
                "^".join(ANATOMY_CODES[anatomy]),
                "^".join(modifier) if modifier and side != "both" else _NO_CODE,
                "Anatomic codes - DICOM master list",
                _NO_CODE,
                _NO_CODE,
            ]
        )
    if classification.role and classification.source not in ("name", "default"):
        tags |= {ROLE_TAG: classification.role, _SOURCE_TAG: classification.source}
        if classification.interpreted_type:
            tags[_TYPE_TAG] = classification.interpreted_type
    return tags
