"""Recovery factors: the fraction of an earlier course's EQD2 or BED that an organ no longer counts."""

from collections import abc
from collections.abc import Sequence
from typing import Any

from lungreg.core.dose_metadata import OTHER_TISSUE
from lungreg.core.errors import InputError
from lungreg.io.sheets import parse_numeric_cell

type RecoveryFactors = tuple[float, ...]  # one for each course, from 0 to 1; empty for none


def parse_recovery_factors(value: Any, *, is_percent: bool = False) -> RecoveryFactors:
    """From a number, a sequence, or text such as "25%/0". With `is_percent`, a bare number is a percentage."""
    items = value.split("/") if isinstance(value, str) else value if isinstance(value, abc.Iterable) else [value]
    factors = []
    for text in map(str, items):
        number = parse_numeric_cell(text.replace("%", "").strip())
        if number is None or not 0 <= (factor := number / (100 if is_percent or "%" in text else 1)) <= 1:
            raise InputError(
                f"The recovery {text!r} is not a fraction from 0 to 1; write 0.25 or 25%, with / between courses.",
                options=["recovery"],
            )
        factors.append(factor)
    return tuple(factors)


def parse_recovery(requested: Any) -> dict[str, RecoveryFactors]:
    """The option `recovery` by structure name. Factors without a name are those of `OTHER_TISSUE`."""
    if requested is None:
        return {}
    named = requested if isinstance(requested, abc.Mapping) else {OTHER_TISSUE: requested}
    return {str(name): parse_recovery_factors(value) for name, value in named.items()}


def expand_recovery_factors(factors: RecoveryFactors, is_warped: Sequence[bool], name: str) -> RecoveryFactors:
    """One factor for each course. If the last one's is left out, it is the new course and has none.

    `is_warped` tells for each course whether a registration carried it, which marks an earlier one.
    """
    count = len(is_warped)
    if len(factors) == count:
        return factors
    if len(factors) != count - 1 or (is_warped[-1] and not all(is_warped)):
        cause = "the last dose is a warped one" if len(factors) == count - 1 else f"there are {count} doses"
        raise InputError(
            f"{name} has {len(factors)} recovery factors, but {cause}; give one for each dose in their order, "
            "as in 25%/0.",
            options=["recovery"],
        )
    return (*factors, 0.0)
