"""The defects of a V/Q study, as a fusion reports them. It imports without numba."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from lungreg.core.table import Field, Measure, Table

type DefectKind = Literal["mismatched", "matched", "reverse"]

DEFECT_KINDS: tuple[DefectKind, ...] = ("mismatched", "matched", "reverse")
DEFECT_NAMES = {"mismatched": "Mismatched", "matched": "Matched defect", "reverse": "Reverse mismatch"}
DEFECT_COLOURS = {"mismatched": (1.0, 0.85, 0.1), "matched": (0.1, 0.55, 0.2), "reverse": (0.1, 0.95, 0.95)}
_FIELDS = (
    Field("kind", "Kind"),
    Field("region", "Region"),
    Field("volume_ml", "Volume", "mL", 0),
    Field("lung_percent", "Of the lungs", "%", 1),
    Field("depth_percent", "Depth", "%", 0),
    *(Field(f"{axis}_mm", axis.upper(), "mm", 0) for axis in "lps"),
)


@dataclass(frozen=True)
class VqDefect:
    """One connected defect in one lobe or zone.

    Attributes
    ----------
    kind
        "mismatched": ventilated but not perfused. "matched": neither. "reverse": perfused but not ventilated.
    depth_percent
        How much of the expected tracer is missing in its core.
    location_mm
        A point near its centre, in the CT's LPS coordinates.
    """

    kind: DefectKind
    region: str
    volume_ml: float
    depth_percent: float
    location_mm: tuple[float, ...]


@dataclass(frozen=True, repr=False)
class VqDefects:
    """The defects by kind, the largest first. Volumes are in the CT; percentages are of both lungs' volume."""

    items: tuple[VqDefect, ...]
    lungs_ml: float
    preserved_ml: float  # in which both tracers are near the level of the best-preserved lung

    def __iter__(self) -> Iterator[VqDefect]:
        return iter(self.items)

    def get_volume_ml(self, kind: DefectKind) -> float:
        """Return the total volume of the defects of this `kind`."""
        return float(sum(defect.volume_ml for defect in self.items if defect.kind == kind))

    @property
    def mismatched_ml(self) -> float:
        """The volume that is ventilated but not perfused."""
        return self.get_volume_ml("mismatched")

    @property
    def mismatched_percent(self) -> float:
        """`mismatched_ml` as a percentage of the lungs."""
        return 100 * self.mismatched_ml / self.lungs_ml

    def list_measures(self) -> list[Measure]:
        """Return the volume and the percentage of each kind, and the percentage of preserved lung."""
        measures: list[Measure] = []
        for kind in DEFECT_KINDS:
            name, volume_ml = DEFECT_NAMES[kind], self.get_volume_ml(kind)
            measures.append((Field(f"{kind}_ml", name, "mL"), volume_ml))
            measures.append((Field(f"{kind}_percent", name, "% of the lungs"), 100 * volume_ml / self.lungs_ml))
        preserved = Field("preserved_percent", "Preserved in V and Q", "% of the lungs")
        return [*measures, (preserved, 100 * self.preserved_ml / self.lungs_ml)]

    def to_table(self) -> Table:
        """Return one row for each defect."""
        rows: list[tuple[str | float, ...]] = [
            (d.kind, d.region, d.volume_ml, 100 * d.volume_ml / self.lungs_ml, d.depth_percent, *d.location_mm)
            for d in self.items
        ]
        return Table.from_fields(_FIELDS, rows)

    def format_totals(self) -> dict[str, str]:
        """Return each kind's volume and percentage of the lungs as text, by its name."""
        volumes = {DEFECT_NAMES[kind]: self.get_volume_ml(kind) for kind in DEFECT_KINDS}
        return {name: f"{ml:.0f} mL ({ml / self.lungs_ml:.0%})" for name, ml in volumes.items()}

    def __repr__(self) -> str:
        totals = " ".join(f"{name}: {text}." for name, text in self.format_totals().items())
        return f"{totals}\n{self.to_table()}" if self.items else totals
