"""The one parser of structure names: AAPM TG-263, and the spellings that clinics use."""

import re
import unicodedata
from dataclasses import replace
from functools import lru_cache

from .classification import TARGET_ROLES, UNCLASSIFIED, Anatomy, Classification, Role, Side


def _index_words[Meaning](spellings: dict[Meaning, str]) -> dict[str, Meaning]:
    return {word: meaning for meaning, words in spellings.items() for word in words.split()}


# English, German, Dutch, French, Spanish, Portuguese, Italian, Scandinavian, Polish and Latin.
_LUNG = r"lungenflugel|lungen?|lung[ao]?r?|longen|poumon|pulmo(?:nes|es|n)?|pulmao|polmon[ei]|pluc[oa]"
_SIDE_SPELLINGS: dict[Side, str] = {
    "left": "left l lt lft li links linke linker g gauche izq izqdo izdo izquierdo esq esquerdo "
    "sin sx sn sinistro sinister venstre vanster lewe",
    "right": "right r rt rgt re rechts rechte rechter d dr dt droit der dcho derecho dir direito "
    "dex dx dxt destro dexter hoyre hojre hoger prawe",
    "both": "both whole total tot bilat bilateral combined comb sum all pair gesamt ges beide bds ambos totale totaal",
    "ipsilateral": "ipsi ipsilat ipsilateral ips homo homolat homolateral",
    "contralateral": "contra contralat contralateral cont controlat controlateral kontra",
}
_LOBE_SPELLINGS: dict[Anatomy, str] = {
    "upper lobe": "upper superior sup oberlappen superieur superiore",
    "middle lobe": "middle mid mittellappen moyen medio",
    "lower lobe": "lower inferior inf unterlappen inferieur inferiore",
}
_SIDES, _LOBES = _index_words(_SIDE_SPELLINGS), _index_words(_LOBE_SPELLINGS)
_LOBE_ABBREVIATIONS = {
    f"{side[0]}{lobe[0]}l": f"{side} {lobe}"
    for side in ("left", "right")
    for lobe in _LOBE_SPELLINGS
    if (side, lobe) != ("left", "middle lobe")
}
# Words that do not change which tissue is meant; "c" is the phase in LLung_c40.
_NEUTRAL_WORDS = frozenset(
    re.findall(r"\w+", "lobe lobo lobulo of the and mask seg segmentation label oar ai auto c ct")
)
_ORGAN = re.compile(
    r"o?esoph|esof|eso$|speiser|heart|herz|coeur|cuore|corazon|hart$|pericard|cord$|spinal|myelon"
    r"|medul|moelle|midollo|ruckenm|canal|chest|cw$|thoraxw|brustw|wall|ribs?$|rippe|liver|leber"
    r"|foie|higado|fegato|kidney|niere|stomach|magen|spleen|bowel|duoden|colon|rectum|bladder"
    r"|trache|bronch|pbt$|airway|carina|brach|plex|aort|vessel|vena|arter|great|skin|haut|breast"
    r"|thyroid|laryn|pharyn|parotid|brain|mediastin|diaphr|vertebr|normal|healthy"
)
_EXTERNAL = re.compile(
    r"(body|external|patient|outer|aussenkontur|korper|corps|cuerpo|externo|contour externe)"
    r"( (contour|outline|roi))?"
)
_DEVICE = re.compile(r"\b(couch|bolus|marker|fiducial|wire|table|tisch)")
_PLANNING_AID = re.compile(r"\b(rings?|shells?|rind|prv|avoid\w*|isodose|^dose(?= \d)|d 2 cm)\b")
_VOLUME_TYPE = re.compile(r"(?<![a-z])i[gc]tv|[gcp]tv|itv")
_LESION = re.compile(
    r"\b(tumou?r(?:s|e)?|tumeur|lesions?|nodules?|mass|neoplasm|metastas[ie]s|carcinoma)\b"
    r"(?! (?:bed|bett|cavity))"
)
_SUBTRACTION = re.compile(
    r"(!|\\|\b(?:minus|sub|less|ex|excl\w*|without|wo|w o|not?(?: in)?|outside|out|ohne|sans|moins"
    r"|menos|meno|min|crop\w*))\W*$"
)
# What clinics put before a target's type with a hyphen, as in PET-GTV.
_TARGET_QUALIFIERS = re.compile(
    r"\w{0,2}|pet|mri?|mip|avg?|ave|sbrt|sabr|sib|boost|new|old|primary|nodal|nodes?|lymph|high"
    r"|low|final|total|sum|opt|eval|test|auto|phase|inhale|exhale|dibh|tumou?r|lesion|target"
)


def _normalize(name: str) -> str:
    """Lower-case words and numbers, separated by spaces, with the operators - + ! and \\ kept."""
    text = re.sub(r"[‐-―−]", "-", name).translate(str.maketrans("łŁøØ", "lLoO"))
    text = re.sub(r"[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text)).replace("ß", "ss")
    text = re.sub(r"(?<=[a-z]{2})(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", " ", text).lower()
    text = _VOLUME_TYPE.sub(r" \g<0> ", text)
    return " ".join(re.findall(r"[^\W\d_]+|\d+|[-+!\\]", text))


def _parse_lung(text: str) -> Classification | None:
    """A lung or a lobe. Any further word, such as "vessels", makes it something else."""
    text = re.sub(r"\b(long)(?= (?:li|re|links|rechts)\b)", "lung", text)
    text, lung_count = re.subn(rf"(?:{_LUNG})(s\b)?", lambda m: " both " if m[1] else " ", text)
    words = " ".join(_LOBE_ABBREVIATIONS.get(word, word) for word in text.split()).split()
    terms = {word for word in words if word.isalpha()} - _NEUTRAL_WORDS
    sides = {_SIDES[word] for word in terms & _SIDES.keys()}
    lobes = {_LOBES[word] for word in terms & _LOBES.keys()}
    if terms - _SIDES.keys() - _LOBES.keys() or len(lobes) > 1:
        return None
    if len(sides) > 1:  # "whole left lung" is one lung, and "lung L+R" both
        sides = sides - {"both"} if len(sides - {"both"}) == 1 else {"both"}
    side = next(iter(sides), None)
    if not lobes:
        return Classification("organ", "lung", side, "name") if lung_count else None
    (lobe,) = lobes
    if lobe == "middle lobe" and side is None and {"lobe", "mittellappen"} & set(words):
        side = "right"
    is_lobe = side == "right" or (side == "left" and lobe != "middle lobe")
    return Classification("organ", lobe, side, "name") if is_lobe else None


def _parse_tissue(text: str) -> Classification:
    """A name without a target's type."""
    if lung := _parse_lung(text):
        return lung
    if _EXTERNAL.fullmatch(" ".join(re.findall(r"[a-z]+", text))):
        return Classification("external", source="name")
    if _DEVICE.search(text):
        return Classification("other", source="name")
    is_organ = any(map(_ORGAN.match, text.split()))
    return Classification("organ", source="name") if is_organ else UNCLASSIFIED


def _get_outermost_role(text: str) -> Role:
    """Of the target types before any subtraction: "GTV PTV" is the PTV of a GTV."""
    first, *others = text.split(" - ")
    types = _VOLUME_TYPE.findall(first) or _VOLUME_TYPE.findall(" ".join(others))[:1] or ["gtv"]
    ranks = (TARGET_ROLES.index("ITV" if t[0] == "i" else t.upper()) for t in types)
    return TARGET_ROLES[max(ranks)]


def get_target_role(name: str) -> Role:
    """The target that a name mentions, whether it is that target or has it subtracted."""
    return _get_outermost_role(_normalize(name))


@lru_cache(4096)
def parse_structure_name(name: str) -> Classification:
    """Classify a structure by its name alone.

    Parameters
    ----------
    name
        Such as GTVp, Lung_L, "Lunge li", Lungs-GTV or Heart!PTV. In TG-263 a target's name begins
        with its type, so an organ before the type means the organ minus that target.

    Returns
    -------
    Classification
        With the source "name", or `UNCLASSIFIED` if the name has no known word.
    """
    text = _normalize(name)
    if _PLANNING_AID.search(text):
        return Classification("derived", source="name")
    mention = min(filter(None, (_VOLUME_TYPE.search(text), _LESION.search(text))), key=re.Match.start, default=None)
    if mention is None:
        is_target = re.fullmatch(r"(target|zielvolumen)( volume)?( \d+)?", text)
        return Classification("PTV", source="name") if is_target else _parse_tissue(text)

    prefix, suffix = text[: mention.start()].strip(), text[mention.start() :]
    if re.search(r"\+ \d", suffix):  # expanded by a margin
        return Classification("derived", source="name")
    target = Classification(_get_outermost_role(suffix), source="name")
    operator = _SUBTRACTION.search(prefix)
    subject = prefix[: operator.start()].strip() if operator else prefix
    tissue = _parse_tissue(subject.rstrip("- "))
    cropped = replace(tissue, role="derived", source="name", is_cropped=True)
    has_hyphen = prefix.endswith("-") and (mention.re is not _LESION or tissue.side == "both")
    if not subject.strip("- "):
        return target
    if tissue.anatomy:
        # "Lung GTV" and "RUL-GTV" name tumours; "Lung-GTV" and "Lungs GTV" name lung tissue.
        is_lung = tissue.anatomy == "lung" and (has_hyphen or tissue.side == "both")
        ambiguous = cropped if is_lung else replace(tissue, role=target.role)
        return cropped if operator else replace(ambiguous, is_ambiguous=True)
    if operator or tissue.role == "external":
        return cropped
    if tissue.role == "organ":
        is_lesion = mention.re is _LESION  # "liver lesion"
        return target if is_lesion else replace(cropped, is_ambiguous=not has_hyphen)
    words = re.findall(r"[a-z]+", subject)
    is_qualifier = all(_TARGET_QUALIFIERS.fullmatch(w) or w in _SIDES for w in words)
    return replace(cropped, is_ambiguous=True) if has_hyphen and not is_qualifier else target
