"""Each lobe's percentage of the ventilation and of the perfusion. It imports without numba."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from lungreg.core.errors import InputError
from lungreg.core.table import Cell, Field, Table
from lungreg.segmentation.lobe_names import LOBES, LUNGS, get_lung_name, parse_region_name

from .segment_counting import RegionAnatomy, compute_remaining_segment_fraction
from .surgery import build_prediction_table, validate_measures

TRACERS = ("ventilation", "perfusion")
_FIELDS = (  # the keys are attributes of `LobarRow`
    Field("name", "Region"),
    Field("volume_ml", "Volume", "mL", 0),
    Field("ventilation_percent", "V", "%", 1),
    Field("ventilation_uncertainty", "V \u00b1", decimals=1),
    Field("perfusion_percent", "Q", "%", 1),
    Field("perfusion_uncertainty", "Q \u00b1", decimals=1),
    Field("vq_ratio", "V share / Q share", decimals=2),
    Field("mismatched_ml", "Mismatched", "mL", 0),
    Field("emphysema_percent", "Emphysema", "%", 1),
    Field("ventilation_plain_percent", "V plain", "%", 1),
    Field("perfusion_plain_percent", "Q plain", "%", 1),
    Field("ventilation_counts", "V counts"),  # no fixed decimals, since a SPECT's unit is arbitrary
    Field("perfusion_counts", "Q counts"),
)


@dataclass(frozen=True)
class LobarRow:
    """One region's values. None is not measured: a tracer that was not given, or percentages of a failed fit.

    Percentages are of both lungs. `*_percent` has every correction, and `*_uncertainty` is its 95% half-width
    in points. `*_counts` and `*_plain_percent` are uncorrected. The field names are stored in scenes.
    """

    name: str
    volume_ml: float | None = None  # in the CT
    emphysema_percent: float | None = None
    ventilation_counts: float | None = None
    ventilation_plain_percent: float | None = None
    ventilation_percent: float | None = None
    ventilation_uncertainty: float | None = None
    perfusion_counts: float | None = None
    perfusion_plain_percent: float | None = None
    perfusion_percent: float | None = None
    perfusion_uncertainty: float | None = None
    mismatched_ml: float | None = None  # ventilated but not perfused, in the CT

    @property
    def vq_ratio(self) -> float | None:
        """The ratio of the two percentages, so both lungs together have 1."""
        if self.ventilation_percent is None or not self.perfusion_percent:
            return None
        return self.ventilation_percent / self.perfusion_percent

    def get_value(self, tracer: str, quantity: str) -> Any:
        """Return the field `{tracer}_{quantity}`."""
        return getattr(self, f"{tracer}_{quantity}")


@dataclass(frozen=True, repr=False)
class CellTable:
    """The disjoint cells of which the lobes and the user's regions consist. Lists are by cell."""

    lobes: list[str]  # the lobe or zone that contains it
    volumes_ml: list[float]
    members: dict[str, list[int]]  # by region: the indices of its cells
    percents: dict[str, list[float]]  # by tracer
    squared_ranges: dict[str, list[list[float]]]  # by tracer, as in `LobarTable`

    def select_cells(self, names: Iterable[str]) -> list[int]:
        """Return the indices of the cells in any of the lobes, zones and regions `names`."""
        names = set(names)
        selected = {index for name in names for index in self.members.get(name, ())}
        return [index for index, lobe in enumerate(self.lobes) if index in selected or lobe in names]

    def describe_regions(self) -> dict[str, RegionAnatomy]:
        """Return the lobe of each region, and the fraction of that lobe's volume which it has."""
        anatomies = {}
        for name, indices in self.members.items():
            volumes = {lobe: sum(self.volumes_ml[i] for i in indices if self.lobes[i] == lobe) for lobe in self.lobes}
            lobe = max(volumes, key=volumes.__getitem__)
            lobe_ml = sum(self.volumes_ml[index] for index in self.select_cells([lobe]))
            anatomies[name] = RegionAnatomy(lobe, volumes[lobe] / lobe_ml)
        return anatomies


@dataclass(frozen=True, repr=False)
class LobarTable:
    """The rows of a fusion. The counts of `rows` and `remainder` add up to those of `total`.

    Attributes
    ----------
    squared_ranges
        By tracer, [row][row]. Its sum over some rows is the square of their joint 95% half-width.
    regions, cells
        The rows of the user's regions, which may overlap; and the cells from which their unions are summed.
    """

    rows: dict[str, LobarRow]  # LUL, LLL, RUL, RML and RLL; or six zones
    lungs: dict[str, LobarRow]
    remainder: LobarRow
    total: LobarRow
    squared_ranges: dict[str, list[list[float]]] = field(default_factory=dict)
    regions: dict[str, LobarRow] = field(default_factory=dict)
    cells: CellTable | None = None

    def to_json(self) -> str:
        """Serialize the unrounded values. Scenes store this text."""
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        """The inverse of `to_json`. Earlier versions stored no `squared_ranges` and no `regions`."""
        record = json.loads(text)
        rows, lungs, regions = (
            {name: LobarRow(**row) for name, row in record.get(key, {}).items()} for key in ("rows", "lungs", "regions")
        )
        cells = CellTable(**record["cells"]) if record.get("cells") else None
        remainder, total = LobarRow(**record["remainder"]), LobarRow(**record["total"])
        return cls(rows, lungs, remainder, total, record.get("squared_ranges", {}), regions, cells)

    @property
    def has_zones(self) -> bool:
        """Whether `rows` are zones of equal height instead of lobes."""
        return not set(self.rows) <= set(LOBES)

    @property
    def removable_names(self) -> list[str]:
        """The lobes, lungs and regions for which a prediction can be made. Surgery removes no zones."""
        rows = ({} if self.has_zones else self.rows) | self.lungs | self.regions
        return [name for name, row in rows.items() if row.volume_ml]

    @property
    def tracers(self) -> list[str]:
        """The tracers that were given, ventilation first."""
        return [tracer for tracer in TRACERS if self.total.get_value(tracer, "counts") is not None]

    def to_table(self) -> Table:
        """Return the lobes, lungs, regions, remainder and total, without the columns of an absent tracer."""
        absent = tuple(set(TRACERS) - set(self.tracers))
        fields = [f for f in _FIELDS if not (absent and f.key.startswith((*absent, "vq", "mismatched")))]
        rows = [[getattr(row, f.key) for f in fields] for row in (self.rows | self.lungs | self.regions).values()]
        for row in (self.remainder, self.total):  # they have counts only
            rows.append(["" if (cell := getattr(row, f.key)) is None else cell for f in fields])
        return Table.from_fields(fields, rows)

    def __iter__(self) -> Iterator[dict[str, Cell]]:
        return iter(self.to_table())

    def __repr__(self) -> str:
        return str(self.to_table())

    def after_surgery(self, value: float, removed: Iterable[str], *, tracer: str | None = None) -> float:
        """Predict a measured FEV1 or DLCO `value`, in any unit, without the `removed` lobes, lung or regions.

        It is scaled by the remaining fraction of `tracer`: by default the perfusion, if there is one.
        """
        tracer = tracer or self.tracers[-1]
        if tracer not in self.tracers:
            raise InputError(f"There is no {tracer} image; predict from {self.tracers[0]}.")
        if not (math.isfinite(value) and value > 0):
            raise InputError(f"FEV1 and DLCO must be above 0, not {value}.")
        percents = {name: row.get_value(tracer, "percent") for name, row in self.rows.items()}
        if None in percents.values():
            raise InputError("The fusion failed, so nothing can be predicted from it; see its reasons.")
        names = resolve_region_names(removed, [*self.rows], [*self.regions])
        if self.cells and not set(names) <= set(self.rows):
            removed_percent = sum(self.cells.percents[tracer][index] for index in self.cells.select_cells(names))
        else:
            removed_percent = sum(percents[name] for name in names)
        return value * max(0.0, 1 - removed_percent / 100)

    def compute_joint_uncertainty(self, regions: Iterable[str], tracer: str) -> float:
        """Return the 95% half-width of the summed percentage of `regions`, in points. Fissures between them cancel."""
        names = resolve_region_names(regions, [*self.rows], [*self.regions])
        if tracer not in self.squared_ranges:  # a table from an earlier version
            return float(sum(self.rows[name].get_value(tracer, "uncertainty") for name in names))
        if self.cells and not set(names) <= set(self.rows):
            indices, squared_range = self.cells.select_cells(names), self.cells.squared_ranges[tracer]
        else:
            indices, squared_range = [list(self.rows).index(name) for name in names], self.squared_ranges[tracer]
        return math.sqrt(max(sum(squared_range[i][j] for i in indices for j in indices), 0))

    def build_surgery_table(
        self, removed: Iterable[str], *, obstructed: Iterable[str] = (), **measures: float | None
    ) -> Table:
        """Predict lung function without the `removed` regions. The range is that of the percentages alone.

        `obstructed` is as for `fuse`, and `measures` are any of its `fev1`, `fev1_percent`, `dlco` and `dlco_percent`.
        """
        removed = [removed] if isinstance(removed, str) else list(removed)
        names = resolve_region_names(removed, [*self.rows], [*self.regions])
        validate_measures(measures)
        remaining = {
            t: (self.after_surgery(1, removed, tracer=t), self.compute_joint_uncertainty(removed, t) / 100)
            for t in self.tracers
        }
        present = [name for name, row in self.rows.items() if row.volume_ml]
        anatomies = self.cells.describe_regions() if self.cells else {}
        segment_fraction = compute_remaining_segment_fraction(names, obstructed, present, anatomies)
        if self.has_zones:
            names = list(dict.fromkeys(name if name in self.regions else get_lung_name(name) for name in names))
        return build_prediction_table(measures, names, segment_fraction, remaining)


def resolve_region_names(names: Iterable[str], rows: Sequence[str], regions: Sequence[str] = ()) -> list[str]:
    """Return the `rows` and the user's `regions` that `names` of lobes, whole lungs or regions cover.

    `rows` are lobes or zones. A zone is covered only as part of its lung. An unknown name is an `InputError`.
    """
    selected, lobes = set(), [row for row in rows if row in LOBES]
    for name in [names] if isinstance(names, str) else names:
        canonical = parse_region_name(name) or next(
            (row for row in (*lobes, *LUNGS) if row.lower() == name.lower()), ""
        )
        matches = [region for region in regions if region == name]
        matches = matches or [region for region in regions if region.casefold() == name.strip().casefold()]
        matches = matches or [row for row in rows if canonical == get_lung_name(row) or (canonical == row in lobes)]
        if not matches and not lobes:
            raise InputError(
                f"{name!r} cannot be removed, since the table has zones and a zone is no lobe; choose "
                f"{', '.join([*regions, 'a whole lung'])}, or leave out zones and give no lungs in place of lobes."
            )
        if not matches:
            raise InputError(
                f"{name!r} cannot be removed; choose among {', '.join([*lobes, *regions])}, or a whole lung."
            )
        selected.update(matches)
    return [name for name in (*rows, *regions) if name in selected]
