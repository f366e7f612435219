"""Selection within a set of structures: by name, and by role for its targets and lungs."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from lungreg.core.errors import InputError
from lungreg.core.quality import Finding, create_warning

from .classification import TARGET_ROLES, Classification
from .name_parser import get_target_role, parse_structure_name
from .structure import Structure

# Of the largest lung's volume. Our choice: a lung minus a tumour keeps far more than the first, and
# a target is far smaller than the second.
_MAX_TARGET_FRACTION, _MIN_LUNG_FRACTION = 0.1, 0.5


def select_by_name(structures: Sequence[Structure], names: Sequence[str] | str) -> list[Structure]:
    """The structures with these names, in any letter case."""
    selected = []
    for name in [names] if isinstance(names, str) else map(str, names):
        if not (matches := [s for s in structures if s.name.casefold() == name.casefold()]):
            raise InputError(f"No structure is named {name!r}; choose among {', '.join(s.name for s in structures)}.")
        selected += matches
    return selected


def assign_roles(structures: Sequence[Structure], roles: Mapping[str, str] | None = None) -> list[Structure]:
    """Apply the user's `roles`, by name, and resolve ambiguous names such as Lung_GTV by their volume."""
    overrides = {
        structure: role for name, role in (roles or {}).items() for structure in select_by_name(structures, name)
    }
    structures = [s.with_role(overrides[s]) if s in overrides else s for s in structures]
    lungs = [s for s in structures if s.anatomy == "lung" and not s.classification.is_cropped]
    return [_resolve_by_volume(structure, lungs) for structure in structures]


def _resolve_by_volume(structure: Structure, lungs: Sequence[Structure]) -> Structure:
    from_name = parse_structure_name(structure.name)
    if structure.stated.role or not (from_name.is_ambiguous and from_name.anatomy):
        return structure
    if not (lung_ml := max((lung.volume_ml for lung in lungs), default=0)):
        return structure
    fraction = structure.volume_ml / lung_ml
    if from_name.is_target and fraction > _MIN_LUNG_FRACTION:
        return replace(structure, stated=Classification("derived", source="data", is_cropped=True))
    if not from_name.is_target and 0 < fraction < _MAX_TARGET_FRACTION:
        return structure.with_role(get_target_role(structure.name), "data")
    return structure


def assess_role_conflicts(structures: Sequence[Structure]) -> list[Finding]:
    """A warning for each structure of which neither file nor name determines whether it is a target."""
    warnings = []
    for structure in structures:
        name, from_name = structure.name, parse_structure_name(structure.name)
        source, role = structure.role_source, structure.role
        if not (from_name.is_target or from_name.is_cropped) or from_name.anatomy:
            continue
        named_role = get_target_role(name)
        has_other_target = any(s.role == named_role for s in structures if s is not structure)
        if source == "name" and from_name.is_ambiguous and not has_other_target:
            code, cause = "role_ambiguous", "{structure} may be a {named_role} or an organ minus one"
        elif source == "file" and structure.is_target and from_name.is_cropped and has_other_target:
            code = "organ_typed_as_target"
            cause = "{structure} is named as an organ minus a target, but its file calls it a {role}"
        elif source == "file" and role == "organ" and name.upper().startswith(named_role):
            code = "target_typed_as_organ"
            cause = "{structure} is named as a {named_role}, but its file calls it an organ"
        else:
            continue
        template = cause + ". It was given the role {role}; set its role with roles (--roles)."
        warnings.append(
            create_warning(code, template, structure=name, role=role, named_role=named_role, options=["roles"])
        )
    return warnings


def select_innermost_targets(structures: Sequence[Structure]) -> list[Structure]:
    """The GTVs, or failing those the ITVs, CTVs or PTVs."""
    targets = [s for s in structures if s.is_target and s.mask.array.any()]
    role = min((s.role for s in targets), key=TARGET_ROLES.index, default=None)
    return [s for s in targets if s.role == role]


def select_both_lungs(structures: Sequence[Structure]) -> list[Structure]:
    """The structures that make up both lungs, with any tumour in them. One lung alone gives none."""
    parts = [s for s in structures if s.anatomy and not s.classification.is_cropped and s.mask.array.any()]
    lungs = [s for s in parts if s.anatomy == "lung"]
    if whole := [s for s in lungs if s.side == "both"]:
        return whole[:1]
    # A side without a lung of its own is made up of its lobes.
    lungs += [s for s in parts if s.side not in {lung.side for lung in lungs}]
    for pair in ({"left", "right"}, {"ipsilateral", "contralateral"}):
        if pair <= {s.side for s in lungs}:
            return [s for s in lungs if s.side in pair]
    return [s for s in lungs if s.side is None and s.anatomy == "lung"]


def normalize_structure_name(name: str) -> str:
    """Names match whatever their case, spaces and underscores."""
    return re.sub(r"[\s_]+", " ", name).strip().casefold()


def index_by_name(structures: Sequence[Structure], role: str) -> dict[str, Structure]:
    """The non-empty structures by normalised name. `role`, such as "fixed", names them in an error."""
    named: dict[str, Structure] = {}
    for structure in structures:
        if structure.mask.array.any():
            if normalize_structure_name(structure.name) in named:
                raise InputError(f"Two {role} structures are named {structure.name!r}; rename one.")
            named[normalize_structure_name(structure.name)] = structure
    return named
