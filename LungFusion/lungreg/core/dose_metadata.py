"""What the values of a dose mean."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, get_args

from lungreg.core.structures.classification import FactSource

from .errors import require_choice

type DoseUnit = Literal["Gy", "cGy"]
type DoseUnits = Sequence[DoseUnit] | DoseUnit
# "effective" is a biological dose whose model is not stated.
type DoseQuantity = Literal["physical", "RBE-weighted", "EQD2", "BED", "effective"]
type Quantity = Literal["physical", "EQD2", "BED"]  # that a user can request
type DoseScope = Literal["session", "beam", "plan", "sum"]

MAX_PLAUSIBLE_GY = 300.0  # above any course of external beams, radiosurgery included
OTHER_TISSUE = "other"  # among the alpha/beta ratios: whatever no structure names


@dataclass(frozen=True)
class DoseMetadata:
    """It holds no identifier, so it can go into every file that holds the dose.

    Attributes
    ----------
    unit
        None until the user or a file states it.
    scope
        `session` is a single fraction; `beam` is some beams over all their fractions; `plan` is a
        plan or one of its fraction groups; `sum` is several of those, with no one fraction size.
    plans
        A one-way hash of the UID of each plan, or treatment record, that it belongs to.
    beams, planned_beams
        The beams or brachytherapy setups that it holds, if it is a part of its fraction group;
        and all of that group's, by the RTPLAN.
    fraction_count
        The equal fractions that it is the total of. For a session, those that are planned.
    alpha_beta_gy
        Of an EQD2 or a BED, by structure and for `OTHER_TISSUE`. None where it varies within one.
    sources
        By attribute name, where each fact comes from. One that is not listed is a default.
    """

    quantity: DoseQuantity = "physical"
    unit: DoseUnit | None = None
    scope: DoseScope = "plan"
    plans: tuple[str, ...] = ()
    fraction_group: int | None = None
    beams: tuple[str, ...] = ()
    planned_beams: tuple[str, ...] = ()
    fraction_count: int | None = None
    prescription_gy: float | None = None
    alpha_beta_gy: dict[str, float | None] = field(default_factory=dict)
    sources: dict[str, FactSource] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require_choice("A dose's quantity", self.quantity, get_args(DoseQuantity.__value__))
        require_choice("A dose's scope", self.scope, get_args(DoseScope.__value__))
        if self.unit is not None:
            require_choice("A dose's unit", self.unit, get_args(DoseUnit.__value__))

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> DoseMetadata:
        """From what `dataclasses.asdict` gave, after a round trip through JSON."""
        values: dict[str, Any] = {f.name: record[f.name] for f in fields(cls) if f.name in record}
        for name in values.keys() & {"plans", "beams", "planned_beams"}:
            values[name] = tuple(values[name])
        return cls(**values)

    def with_facts(self, source: FactSource, **facts: Any) -> DoseMetadata:
        """A copy with these attributes, as `source` states them. None states nothing."""
        stated = {name: value for name, value in facts.items() if value is not None}
        return replace(self, **stated, sources=self.sources | dict.fromkeys(stated, source))

    @property
    def is_converted(self) -> bool:
        """Whether a fractionation model has been applied, or may have been."""
        return self.quantity not in ("physical", "RBE-weighted")

    @property
    def missing_beams(self) -> tuple[str, ...]:
        return tuple(beam for beam in self.planned_beams if self.beams and beam not in self.beams)


def format_unit(quantity: DoseQuantity) -> str:
    """The unit of a dose in gray, as tables and colour bars show it."""
    return "Gy" if quantity == "physical" else f"Gy {quantity.removesuffix('-weighted')}"


def parse_dose_name(name: str) -> DoseMetadata | None:
    """What the name of a dose without metadata says: cGy, or with EQD2 or BED that the quantity must be asked for."""
    is_biological = re.search(r"(?i:eqd.?2)|(?<![A-Za-z])BED(?![A-Za-z])", name)
    is_centigray = re.search(r"(?i)(?<![a-z\d])(?<!\d[ _-])cgy(?![a-z])", name)  # 6000cGy names a prescription
    facts = {"quantity": "effective" if is_biological else None, "unit": "cGy" if is_centigray else None}
    return DoseMetadata().with_facts("name", **facts) if is_biological or is_centigray else None
