"""What a structure is: its role in a treatment, its anatomy and its side."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, get_args

type Role = Literal["GTV", "ITV", "CTV", "PTV", "organ", "external", "derived", "other"]
type Anatomy = Literal["lung", "upper lobe", "middle lobe", "lower lobe"]
type Side = Literal["left", "right", "both", "ipsilateral", "contralateral"]
type FactSource = Literal["user", "file", "RTPLAN", "computed", "data", "name", "default"]

ROLES: tuple[Role, ...] = get_args(Role.__value__)
TARGET_ROLES = ROLES[:4]  # innermost first


@dataclass(frozen=True)
class Classification:
    """What one source states about a structure. None is a fact that it does not state.

    Attributes
    ----------
    role
        `derived` is a planning aid, such as a ring or an organ minus a target; `other` is no
        tissue, such as a couch or a bolus.
    anatomy, side
        Of lung tissue only. A tumour in a lung has neither.
    source
        Where `role` comes from.
    interpreted_type
        The RT ROI Interpreted Type that it was read with, which an export repeats.
    is_cropped
        Another structure has been subtracted from it, as in Lung_L-GTV.
    is_ambiguous
        The name can mean both a target and an organ minus that target, as Liver_GTV can.
    """

    role: Role | None = None
    anatomy: Anatomy | None = None
    side: Side | None = None
    source: FactSource = "default"
    interpreted_type: str = ""
    is_cropped: bool = False
    is_ambiguous: bool = False

    @property
    def is_target(self) -> bool:
        return self.role in TARGET_ROLES

    def complete(self, from_name: Classification) -> Classification:
        """Fill the facts that this leaves open with those parsed from the structure's name."""
        origin = self if self.role else from_name
        role = origin.role or "organ"
        if role in (*TARGET_ROLES, "external", "other"):
            return Classification(role, None, None, origin.source, self.interpreted_type)
        return Classification(
            role,
            # Writers give every lobe the general code for a lung.
            (from_name.anatomy or self.anatomy) if self.anatomy in (None, "lung") else self.anatomy,
            self.side or from_name.side,
            origin.source,
            self.interpreted_type,
            self.is_cropped or from_name.is_cropped,
        )


UNCLASSIFIED = Classification()
