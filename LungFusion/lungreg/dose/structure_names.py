"""One name for each structure, whatever its spelling: the user's name table, else the names of AAPM TG-263."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from lungreg.core.errors import InputError
from lungreg.core.structures.name_parser import get_target_role, parse_structure_name
from lungreg.core.table import Table
from lungreg.io.paths import PathLike
from lungreg.io.sheets import normalize_heading, read_sheet

BOTH_LUNGS = "Lungs"
# Whole names without case, accents or spaces. The spinal canal is not the cord, nor the pericardium the heart.
_SPELLINGS = {
    "Heart": "heart herz coeur cuore corazon coracao hart hjerte hjarta serce",
    "Esophagus": "esophagus oesophagus osophagus esophage oesophage esofago esofagus speiserohre slokdarm",
    "SpinalCord": "spinalcord cord myelon ruckenmark rueckenmark moelle moelleepiniere midollo medula ruggenmerg",
    "SpinalCanal": "spinalcanal spinalkanal canalmedullaire",
    "Trachea": "trachea trachee traquea luftrohre",
    "Airway_Prox": "airwayprox pbt proximalbronchialtree proxbronchtree",
    "BrachialPlex": "brachialplex brachialplexus plexusbrachialis plexusbrachial",
    "Chestwall": "chestwall thoraxwand brustwand",
    "GreatVes": "greatves greatvessel greatvessels",
    "Liver": "liver leber foie fegato higado lever",
    "Stomach": "stomach magen estomac stomaco estomago maag",
    "Kidney": "kidney niere rein rene rinon nier",
    "Breast": "breast mamma sein",
    "Skin": "skin haut peau",
}
_STANDARD_NAMES = {spelling: name for name, spellings in _SPELLINGS.items() for spelling in spellings.split()}
_SIDE_WORDS = {"_L": r"left|links|gauche|lt|li|l", "_R": r"right|rechts|droit|rt|re|r"}
_LUNG_NAMES = {"left": "Lung_L", "right": "Lung_R", "ipsilateral": "Lung_Ipsi", "contralateral": "Lung_Contra"}
_STANDARD_HEADING = re.compile(
    r"standard|canonical|common|unified|preferred|tg_?263|^(new|to|maps?_to|mapped(_to)?|output|target)(_name)?$"
)
_ALIAS_HEADING = re.compile(
    r"alias|synonym|variant|spelling|other|original|^(old|from|local|input|source)(_name)?$|in_file"
)
_NAME_HEADING = re.compile(r"(structure|organ|roi|name)s?(_name)?")


def get_name_key(name: str) -> str:
    """Equal for names that differ in case, accents and word separators. Lung-GTV and Lung_GTV stay apart."""
    text = re.sub(r"[\u0300-\u036f]", "", unicodedata.normalize("NFKD", name)).casefold().replace("œ", "oe")
    if not parse_structure_name(name).is_cropped:
        text = re.sub(r"(?<=[^\W\d])-(?=[^\W\d])", "", text)
    return re.sub(r"[\s_]", "", re.sub(r"(?<=\d)[\s_]+(?=\d)", ".", text))


@lru_cache(4096)
def _find_builtin_name(name: str) -> str | None:
    parsed, key = parse_structure_name(name), get_name_key(name)
    # A number marks a copy or a phase, as in Lung_L_50, which may stand beside the structure itself.
    if parsed.anatomy and not parsed.is_target and (parsed.is_cropped or not re.search(r"\d", name)):
        if parsed.anatomy == "lung":
            stem = _LUNG_NAMES.get(parsed.side or "", BOTH_LUNGS)
        else:
            stem = f"Lung_{(parsed.side or '')[:1].upper()}{parsed.anatomy[0].upper()}L"
        return f"{stem}-{get_target_role(name)}" if parsed.is_cropped else stem
    if key in _STANDARD_NAMES:
        return _STANDARD_NAMES[key]
    for suffix, words in _SIDE_WORDS.items():
        for stem in (re.sub(f"^(?:{words})", "", key), re.sub(f"(?:{words})$", "", key)):
            if stem in _STANDARD_NAMES:
                return _STANDARD_NAMES[stem] + suffix
    return None


@dataclass(frozen=True)
class NameTable:
    """Maps the spellings of a structure to its standard name. `aliases` is by `get_name_key`."""

    aliases: dict[str, str] = field(default_factory=dict)

    def get_standard_name(self, name: str) -> str:
        """The user's name for `name`, else the built-in one, else `name` itself."""
        if (key := get_name_key(name)) in self.aliases:
            return self.aliases[key]
        builtin = _find_builtin_name(name) or name
        return self.aliases.get(get_name_key(builtin), builtin)

    def find_matches(self, name: str, candidates: Sequence[str]) -> list[str]:
        """The `candidates` that `name` stands for. The closest spelling wins; a name without a side takes both."""
        standard = get_name_key(self.get_standard_name(name))
        keys = {candidate: get_name_key(self.get_standard_name(candidate)) for candidate in candidates}
        sided = [standard + side for side in "lr"] if standard in _STANDARD_NAMES else []
        return (
            [c for c in candidates if c.casefold() == name.casefold()]
            or [c for c in candidates if get_name_key(c) == get_name_key(name)]
            or [c for c in candidates if keys[c] == standard]
            or [c for c in candidates if keys[c] in sided]
        )


def read_name_table(source: PathLike | Table | None) -> NameTable:
    """Read a table in which each row lists spellings of one structure. None gives the built-in names alone.

    The standard name is in the column that the header marks so. Without a header it is in the first
    column, or in the second of two if that one has more repeats, or else more names of TG-263.
    """
    if source is None:
        return NameTable()
    numbered_rows, source_name = read_sheet(source)
    rows = [row for _, row in numbered_rows if not row[0].startswith("#")]
    header_index = next((i for i, row in enumerate(rows) if sum(map(_is_heading, row)) > 1), -1)
    headings = [normalize_heading(cell) for cell in rows[header_index]] if header_index >= 0 else []
    rows = [row for row in rows[header_index + 1 :] if sum(map(bool, row)) > 1]
    if not rows and not headings:
        raise InputError(f"There are no names in {source_name}; write rows such as Heart,Herz.")
    standard_index = _find_standard_column(headings, rows)
    aliases: dict[str, str] = {}
    for row in rows:
        if standard_index >= len(row) or not (standard := row[standard_index]):
            continue
        cells = [c for i, c in enumerate(row) if i >= len(headings) or not headings[i] or _is_heading(headings[i])]
        lists = [cell for cell in cells if get_name_key(cell) != get_name_key(standard)]
        parts = [part.strip() for cell in lists for part in re.split(r"[|;\n]|,(?!\d)", cell)]
        _require_one_organ([standard, *parts], source_name)
        for alias in filter(None, (standard, *parts)):
            other = aliases.setdefault(get_name_key(alias), standard)
            if get_name_key(other) != get_name_key(standard):
                raise InputError(f"{alias!r} stands for both {other!r} and {standard!r} in {source_name}; keep one.")
    return NameTable(aliases)


def _require_one_organ(names: Sequence[str], source_name: str) -> None:
    """Refuse a row with two known organs, as a table with a column for each structure has."""
    builtin_names = {name: builtin for name in names if (builtin := _find_builtin_name(name))}
    # Merging the lungs' variants, or the cord with its canal, is the user's choice.
    by_organ = {re.sub(r"(?<=Lung).*|(?<=Spinal).*|_[LR]$", "", each): name for name, each in builtin_names.items()}
    if len(by_organ) > 1:
        first, second, *_ = by_organ.values()
        raise InputError(f"{first!r} and {second!r} share a row of {source_name}; give each structure its own row.")


def _is_heading(cell: str) -> bool:
    heading = normalize_heading(cell)
    return bool(_STANDARD_HEADING.search(heading) or _ALIAS_HEADING.search(heading) or _NAME_HEADING.fullmatch(heading))


def _find_standard_column(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> int:
    for matches in (_STANDARD_HEADING.search, _NAME_HEADING.fullmatch):
        if indices := [index for index, heading in enumerate(headings) if matches(heading)]:
            return indices[-1]
    if all(len(row) == 2 for row in rows):
        first_count, second_count = (len({row[index] for row in rows}) for index in range(2))
        first_standard_count, second_standard_count = (
            sum(_find_builtin_name(row[index]) == row[index] for row in rows) for index in range(2)
        )
        return int((second_count, first_standard_count) < (first_count, second_standard_count))
    return 0
