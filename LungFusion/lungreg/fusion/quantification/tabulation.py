"""Builds the lobar table from the counts of the lobes and of the user's regions."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from lungreg.core.grid import Array
from lungreg.core.volume import Volume
from lungreg.segmentation.lobe_names import LOBES, LUNGS, ZONES, get_lung_name

from .counting import RegionCounts
from .partition import RegionPartition
from .regions import LungRegions
from .table import CellTable, LobarRow, LobarTable


@dataclass(frozen=True, eq=False)
class Tabulator:
    """Sums disjoint regions into rows. Arrays are by region."""

    volumes_ml: Array
    counts: Mapping[str, RegionCounts]  # by tracer
    mismatched_fractions: Array | None
    has_percents: bool  # False for a failed fusion

    def build_row(self, name: str, mask: Array, emphysema_percent: float) -> LobarRow:
        """Return the row of the regions where `mask` is true. `emphysema_percent` is NaN if it is withheld."""
        cells = {f"{tracer}_counts": float(c.uncorrected[mask].sum()) for tracer, c in self.counts.items()}
        for tracer, c in self.counts.items() if self.has_percents else ():
            cells[f"{tracer}_plain_percent"] = 100 * float(c.uncorrected[mask].sum() / c.uncorrected.sum())
            cells[f"{tracer}_percent"] = float(c.percents[mask].sum())
            cells[f"{tracer}_uncertainty"] = float(np.sqrt(max(c.squared_range[mask][:, mask].sum(), 0)))
        if self.mismatched_fractions is not None:
            cells["mismatched_ml"] = float((self.mismatched_fractions * self.volumes_ml)[mask].sum())
        emphysema = None if np.isnan(emphysema_percent) else float(emphysema_percent)
        return LobarRow(name, float(self.volumes_ml[mask].sum()), emphysema, **cells)


def build_lobar_table(regions: LungRegions, tabulator: Tabulator, emphysema_percents: Array) -> LobarTable:
    """Tabulate the lobes or zones `regions`, which are those of `tabulator`, and the two lungs."""
    volumes, counts = tabulator.volumes_ml, tabulator.counts

    def build_row(name: str, mask: Array) -> LobarRow:
        emphysema = np.average(emphysema_percents[mask], weights=volumes[mask]) if mask.any() else np.nan
        return tabulator.build_row(name, mask, emphysema)

    names = LOBES if regions.are_lobes else ZONES
    membership, sides = np.equal.outer(names, regions.names), np.array([*map(get_lung_name, regions.names)])
    remainders = {f"{tracer}_counts": c.total - float(c.uncorrected.sum()) for tracer, c in counts.items()}
    return LobarTable(
        {name: build_row(name, mask) for name, mask in zip(names, membership, strict=True)},
        {lung: build_row(lung, sides == lung) for lung in LUNGS},
        LobarRow("Outside the lobes" if regions.are_lobes else "Outside the lungs", **remainders),
        LobarRow("Whole image", **{f"{tracer}_counts": c.total for tracer, c in counts.items()}),
        {
            t: (membership @ c.squared_range @ membership.T).tolist()
            for t, c in counts.items()
            if tabulator.has_percents
        },
    )


def add_region_rows(
    table: LobarTable, partition: RegionPartition, tabulator: Tabulator, emphysema_percents: Array
) -> LobarTable:
    """Return `table` with the regions of `partition`, whose cells are the regions of `tabulator`."""
    names = [structure.name for structure in partition.structures]
    rows = map(tabulator.build_row, names, partition.membership, emphysema_percents)
    cells = build_cell_table(partition, tabulator.counts if tabulator.has_percents else {})
    return replace(table, regions=dict(zip(names, rows, strict=True)), cells=cells)


def build_cell_table(partition: RegionPartition, counts: Mapping[str, RegionCounts]) -> CellTable:
    """Return the cells of `partition` with each tracer's `counts`."""
    pairs = zip(partition.structures, partition.membership, strict=True)
    return CellTable(
        partition.cells.names,
        partition.cells.volumes_ml.tolist(),
        {structure.name: np.flatnonzero(mask).tolist() for structure, mask in pairs},
        {tracer: each.percents.tolist() for tracer, each in counts.items()},
        {tracer: each.squared_range.tolist() for tracer, each in counts.items()},
    )


def compute_overlap_fractions(mask: Volume, regions: LungRegions) -> Array:
    """Return the fraction of each of `regions` that lies in `mask`, whose grid has their axes."""
    fractions = []
    for occupancy in regions.compute_occupancies(mask.grid):
        inside = mask.crop_to_points(occupancy.grid.corners).array
        fractions.append((occupancy.array * inside).sum() / max(occupancy.array.sum(), 1e-9))
    return np.array(fractions)
