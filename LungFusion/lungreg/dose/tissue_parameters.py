"""Each structure's alpha/beta and recovery: from the options, else from the constraints' table, else by its role."""

from collections import abc
from collections.abc import Iterable, Sequence
from typing import Any

from lungreg.core.dose_metadata import OTHER_TISSUE
from lungreg.core.errors import InputError
from lungreg.core.structures.structure import Structure
from lungreg.core.validation import parse_number

from .constraint_matching import MatchedConstraint
from .courses import Course
from .recovery import RecoveryFactors, expand_recovery_factors, parse_recovery
from .structure_names import NameTable

# The customary values for tumours and for late-reacting tissue.
_TARGET_ALPHA_BETA_GY, _ORGAN_ALPHA_BETA_GY = 10.0, 3.0


def _assign_values[Value](
    regions: Sequence[Structure],
    lung_names: Sequence[str],
    requested: abc.Mapping[str, Value],
    tabulated: Iterable[tuple[str, Value]],
    parameter: str,
) -> dict[str, Value]:
    """By structure name, from the option `requested` and the constraints' `tabulated` pairs, which must agree."""
    region_names, pairs = [region.name for region in regions], list(tabulated)
    for name, value in requested.items():
        if not (matches := NameTable().find_matches(name, region_names)):
            raise InputError(f"No structure is named {name!r}; choose among {', '.join(region_names)}.")
        pairs += [(match, value) for match in matches]
    values: dict[str, Value] = {}
    for name, value in pairs:
        if values.setdefault(name, value) != value:
            raise InputError(f"{name} has the {parameter} {values[name]} and also {value}; give it one.")
    # A lung less its target is the tissue that the lungs are.
    cropped = [region.name for region in regions if region.anatomy and region.classification.is_cropped]
    if len(lung_values := {values.get(name) for name in lung_names if name not in cropped}) == 1:
        values = {name: value for name in cropped for value in lung_values if value} | values
    return values


def resolve_alpha_betas(
    regions: Sequence[Structure],
    lung_names: Sequence[str],
    requested: abc.Mapping[str, float] | float | None,
    constraints: Sequence[MatchedConstraint],
    is_converting: bool,
) -> tuple[list[tuple[Structure, float]], float]:
    """Each region with its ratio in Gy, and the ratio of the remaining tissue."""
    if requested is not None and not is_converting:
        raise InputError("Alpha/beta has no effect unless a dose is converted; choose EQD2 or BED for a physical dose.")
    if not (requested is None or isinstance(requested, abc.Mapping)):
        requested = {OTHER_TISSUE: requested}

    def parse_ratio(value: Any) -> float:
        return parse_number(value, "Alpha/beta in Gy", 0.1, 100)

    by_name = {str(name): parse_ratio(value) for name, value in (requested or {}).items()}
    other_gy = by_name.pop(OTHER_TISSUE, None)
    tabulated = [
        (each.structure.name, parse_ratio(ratio))
        for each in constraints
        if each.structure and (ratio := each.constraint.limit.alpha_beta_gy)
    ]
    ratios = _assign_values(regions, lung_names, by_name, tabulated, "alpha/beta")
    defaults = [_TARGET_ALPHA_BETA_GY if s.is_target else _ORGAN_ALPHA_BETA_GY for s in regions]
    pairs = [(s, ratios.get(s.name, other_gy or ratio)) for s, ratio in zip(regions, defaults, strict=True)]
    return pairs, other_gy or _ORGAN_ALPHA_BETA_GY


def resolve_recovery(
    regions: Sequence[Structure],
    lung_names: Sequence[str],
    requested: Any,
    constraints: Sequence[MatchedConstraint],
    courses: Sequence[Course],
    is_converted: bool,
) -> dict[str, RecoveryFactors]:
    """One factor for each course, by structure name and for `OTHER_TISSUE`, which covers no target."""
    is_warped = [not course.is_exact for course in courses]
    by_name = {name: expand_recovery_factors(f, is_warped, name) for name, f in parse_recovery(requested).items()}
    tabulated = [
        (each.structure.name, expand_recovery_factors(factors, is_warped, each.structure.name))
        for each in constraints
        if each.structure and any(factors := each.constraint.recovery)
    ]
    if (by_name or tabulated) and not is_converted:
        raise InputError(
            "Recovery applies to EQD2 or BED, not to a physical dose; choose one with quantity (--quantity).",
            options=["quantity"],
        )
    other = by_name.pop(OTHER_TISSUE, None)
    defaults = dict.fromkeys([OTHER_TISSUE, *(s.name for s in regions if not s.is_target)], other) if other else {}
    return defaults | _assign_values(regions, lung_names, by_name, tabulated, "recovery")
