"""The result of `dose_statistics`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from lungreg.core.dose import Dose
from lungreg.core.dose_metadata import DoseQuantity, format_unit
from lungreg.core.grid import Array
from lungreg.core.table import Cell, Field, Measure, Table, create_fields
from lungreg.core.volume import Volume
from lungreg.io.segmentations import NoSuchStructure, Structures
from lungreg.io.sheets import write_table
from lungreg.report.charts import compute_ticks
from lungreg.tasks.outputs import DicomFiles, DicomReference, FileOutput, Output, Plot
from lungreg.tasks.result import Result, make_local_field

from .constraints import ConstraintResult, build_constraint_table
from .dvh import Metric, StructureDose

_BINS_PER_TICK = 100
_MIN_DISPLAYED_PERCENT = 0.05
_STRUCTURE_FIELD = Field("structure", "Structure")


@dataclass(frozen=True, eq=False, repr=False)
class DoseStatistics(Result):
    """`result["Heart"]` is one structure's; iterating gives them all."""

    structures: tuple[StructureDose, ...]
    metrics: tuple[Metric, ...]
    quantity: DoseQuantity
    courses: Table
    facts: Table  # each dose's quantity, unit, scope and fractions, and each role, with their sources
    total_volume: Volume  # `total`, as the outputs hold it
    is_sum: bool  # else `total` is the dose as it was given
    dicom_scan: DicomReference | None = None  # the CT, if DICOM is to be written
    constraints: tuple[ConstraintResult, ...] = ()
    new_fraction_count: int | None = None  # in which the available dose is given as a physical dose
    outlines: Structures = make_local_field()
    ct: Volume | None = make_local_field()

    def __getitem__(self, name: str) -> StructureDose:
        matches = [s for s in self if s.name == name]
        matches = matches or [s for s in self if s.name.casefold() == str(name).casefold()]
        if len(matches) != 1:
            raise NoSuchStructure(f"No structure is named {name!r}; choose among {', '.join(self.names)}.")
        return matches[0]

    def __iter__(self) -> Iterator[StructureDose]:
        return iter(self.structures)

    def __len__(self) -> int:
        return len(self.structures)

    def __contains__(self, name: str) -> bool:
        return name.casefold() in map(str.casefold, self.names)

    @property
    def names(self) -> list[str]:
        return [structure.name for structure in self]

    @property
    def unit(self) -> str:
        return format_unit(self.quantity)

    @cached_property
    def total(self) -> Dose:
        """The sum of the courses, as `quantity`."""
        return Dose.from_image(self.total_volume.to_image())

    @property
    def has_ranges(self) -> bool:
        return any(structure.bounds for structure in self)

    def _create_field(self, metric: Metric) -> Field:
        return Field(metric.name, metric.name, metric.unit.replace("Gy", self.unit), 2)

    def _iter_measured(self) -> Iterator[tuple[StructureDose, Metric]]:
        return ((s, m) for s in self for m in self.metrics if s.functional or not m.functional)

    def table(self, *, ranges: bool = False) -> Table:
        """One row for each structure. With `ranges`, two more below it: the lowest and the highest."""

        def list_cells(structure: StructureDose, end: int | None = None) -> list[Cell]:
            values = {m: structure[m] if end is None else structure.range(m)[end] for m in self.metrics}
            return [values[m] if structure.functional or not m.functional else "" for m in self.metrics]

        columns: dict[Field, list[Cell]] = {Field("volume_ml", "Volume", "mL"): [s.volume_ml for s in self]}
        if self.quantity in ("EQD2", "BED"):
            columns[Field("role", "Role")] = [s.role for s in self]
            columns[Field("alpha_beta_gy", "Alpha/beta", "Gy")] = [s.alpha_beta_gy for s in self]
        for key, name in (("unknown_percent", "Dose unknown"), ("lower_bound_percent", "Only a lower bound")):
            if any(getattr(s, key) >= _MIN_DISPLAYED_PERCENT for s in self):
                columns[Field(key, name, "%")] = [round(getattr(s, key), 1) for s in self]
        rows: list[tuple[Cell, ...]] = []
        for structure, cells in zip(self, zip(*columns.values(), strict=True), strict=True):
            rows.append((structure.name, *cells, *list_cells(structure)))
            for end, label in enumerate(("lowest", "highest") if ranges and structure.bounds else ()):
                rows.append((f"... {label}", *[""] * len(cells), *list_cells(structure, end)))
        return Table.from_fields([_STRUCTURE_FIELD, *columns, *map(self._create_field, self.metrics)], rows)

    def range_table(self) -> Table:
        """Each statistic with the range that the registrations' error bounds imply."""
        rows = [(s.name, self._create_field(m).label, s[m], *s.range(m)) for s, m in self._iter_measured()]
        values = create_fields("value", "lowest", "highest", decimals=2)
        return Table.from_fields([_STRUCTURE_FIELD, Field("statistic", "Statistic"), *values], rows)

    def constraint_table(self) -> Table:
        """One row for each constraint: its value, range and status, and the dose still available."""
        return build_constraint_table(self.constraints, self.new_fraction_count)

    @property
    def dose_levels(self) -> Array:
        """Round doses from 0 to beyond the largest."""
        highest = [(s.bounds or (s,))[-1].max_gy for s in self]
        ticks = compute_ticks(0, 1.001 * float(np.fmax.reduce(highest, initial=1e-3)))
        return np.linspace(0, ticks[-1], _BINS_PER_TICK * (len(ticks) - 1) + 1).round(9)

    def dvh_table(self) -> Table:
        """Cumulative: the percentage of each structure that receives at least each dose."""
        curves = {Field(f"{s.name}.volume", s.name, "%"): s.dvh for s in self}
        curves |= {Field(f"{s.name}.function", f"{s.name}, function", "%"): s.functional for s in self if s.functional}
        levels = self.dose_levels
        rows = np.column_stack([levels, *(dvh.get_volume_percents(levels) for dvh in curves.values())])
        return Table.from_fields([Field("dose_gy", "Dose", self.unit), *curves], rows.tolist())

    def summary(self) -> Table:
        """The verdict, then each statistic of each structure, with keys such as "Heart.Mean"."""
        counts = Counter(each.status for each in self.constraints)
        measures: list[Measure] = [
            (Field(f"constraints_{status}".replace(" ", "_"), f"Constraints: {status}"), counts[status])
            for status in ("pass", "fail", "uncertain", "not measured")
            if counts
        ]
        measures += [
            (Field(f"{s.name}.{m.name}", f"{s.name}: {m.name}", self._create_field(m).unit), s[m])
            for s, m in self._iter_measured()
        ]
        return Table.from_measures(measures, self.quality, decimals=2)

    @property
    def headline_keys(self) -> tuple[str, ...]:
        counts = ("constraints_fail", "constraints_uncertain", "constraints_pass") if self.constraints else ()
        return (*counts, *(f"{name}.Mean" for name in self.names))

    def format_text(self) -> str:
        parts: tuple[object, ...] = self.quality, self.is_sum and self.courses, self.table(ranges=True)
        parts += (self.constraint_table(),) if self.constraints else ()
        return "\n".join(map(str, filter(None, parts)))

    def __repr__(self) -> str:
        return self.format_text()

    def _build_outputs(self) -> dict[str, Output]:
        curves = self.dvh_table()
        outputs: dict[str, Output] = {
            "dose_statistics": self.table(),
            "dose_facts": self.facts,
            "dvh.csv": FileOutput(partial(write_table, curves)),
            "dvh": Plot(curves, "Volume (%)"),
        }
        if self.constraints:
            outputs["dose_constraints"] = self.constraint_table()
        if self.has_ranges:
            outputs["dose_ranges"] = self.range_table()
        if self.is_sum:
            outputs["total_dose"] = self.total_volume
        if self.dicom_scan and not self.quality.failed:
            outputs["total_dose.dcm"] = DicomFiles().export_dose(self.total_volume, self.dicom_scan)
        return outputs
