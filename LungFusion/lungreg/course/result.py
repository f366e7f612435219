"""The result of `accumulate_dose`."""

from __future__ import annotations

import math
import zlib
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from lungreg.core.dose import Dose
from lungreg.core.grid import Grid
from lungreg.core.quality import Quality
from lungreg.core.structures.structure import Structure
from lungreg.core.table import Cell, Field, Measure, Table
from lungreg.core.volume import Volume
from lungreg.dose.dvh import Metric
from lungreg.dose.result import DoseStatistics
from lungreg.io.segmentations import Structures, write_seg_nrrd
from lungreg.io.sheets import write_table
from lungreg.tasks.outputs import DicomFiles, DicomReference, FileOutput, Output, Plot
from lungreg.tasks.result import Result, make_local_field

CHANGE_CODES = "structure_changed", "non_corresponding_tissue", "compressed_tissue", "body_volume_changed"
_POSITION_LABELS = {
    "registration": "online registration",
    "stored": "stored coordinates",
    "bone": "bone match",
    "target": "target match",
    "": "not known",
}
_STRUCTURE_FIELD, _SCAN_FIELD = Field("structure", "Structure"), Field("scan", "Scan")
TREND_FIELDS = {  # by attribute of `StructureTrend`
    each.key: each
    for each in (
        Field("volume_ml", "Volume", "mL", 1),
        Field("volume_change_percent", "Volume change", "%", 1),
        Field("shift_left_mm", "Shift to the left", "mm", 1),
        Field("shift_back_mm", "Shift to the back", "mm", 1),
        Field("shift_head_mm", "Shift to the head", "mm", 1),
        Field("shift_mm", "Shift", "mm", 1),
        Field("mean_gy", "Mean", "Gy", 2),
        Field("mean_change_gy", "Mean, less the plan's", "Gy", 2),
        Field("d95_gy", "D95", "Gy", 2),
        Field("d2_gy", "D2", "Gy", 2),
        Field("seen_percent", "In the field of view", "%", 0),
    )
}


def compress_structure(structure: Structure) -> Structure:
    """`structure` with the array of its mask replaced by deflated bits, which take about a thousandth of it."""
    deflated = np.frombuffer(zlib.compress(np.packbits(structure.mask.array).tobytes(), 1), np.uint8)
    return replace(structure, mask=structure.mask.with_values(deflated))


def _decompress_structure(structure: Structure) -> Structure:
    grid, bits = structure.mask.grid, np.frombuffer(zlib.decompress(structure.mask.array.tobytes()), np.uint8)
    return replace(
        structure, mask=Volume(np.unpackbits(bits, count=grid.voxel_count).view(bool).reshape(grid.shape), grid)
    )


@dataclass(frozen=True)
class StructureTrend:
    """One structure on one scan. Volume and shifts are NaN if the field of view cuts it.

    The shifts are of its centroid, from its planned position in the treatment room. The doses are those of
    the delivered course if every fraction were like this one, so that they compare with the plan's.
    """

    volume_ml: float
    volume_change_percent: float
    shift_left_mm: float
    shift_back_mm: float
    shift_head_mm: float
    shift_mm: float
    mean_gy: float
    mean_change_gy: float
    d95_gy: float
    d2_gy: float
    seen_percent: float


@dataclass(frozen=True, eq=False, repr=False)
class FractionScan:
    """What was measured on one scan.

    Attributes
    ----------
    fraction, weight
        Its fraction's number, from 1, and the number of fractions that it stands for.
    day, date
        Days since the first scan, if known. The date is empty unless identifiers were requested.
    position
        The source of the treatment position: registration, stored, bone or target. Empty if the scan failed.
    set_up_error_mm
        The skeleton's displacement from its planned position at the target: left, back, head.
    trends
        By structure name.
    input_index
        Its index in `fraction_scans`, with directories expanded.
    """

    fraction: int
    weight: float
    day: int | None
    date: str
    position: str
    set_up_error_mm: tuple[float, ...]
    is_recalculated: bool
    quality: Quality
    trends: dict[str, StructureTrend]
    grid: Grid
    compressed_structures: tuple[Structure, ...]
    dicom_path: str = ""  # set only if DICOM is to be written
    input_index: int = 0

    @property
    def structures(self) -> Structures:
        """The plan's contours on this scan, in its coordinates. They are decompressed on each access."""
        return Structures(map(_decompress_structure, self.compressed_structures))

    @property
    def has_changed(self) -> bool:
        """Whether the anatomy differs from the plan's by more than motion."""
        return any(code in CHANGE_CODES for code in self.quality.codes)

    def write_segmentation(self, path: Path) -> None:
        """Write `structures` as a .seg.nrrd."""
        write_seg_nrrd(self.structures, path, self.grid)

    def write_structure_set(self, path: Path) -> None:
        """Write `structures` as an RTSTRUCT."""
        scan = DicomReference(self.grid, self.dicom_path)
        DicomFiles().export_structures(self.structures, scan, f"Fraction {self.fraction}").write(path)

    def __repr__(self) -> str:
        return f"<FractionScan of fraction {self.fraction}: {self.quality.verdict}>"


@dataclass(frozen=True, eq=False, repr=False)
class Course(Result):
    """A course as it was delivered, beside its plan.

    Attributes
    ----------
    statistics, planned
        Of the accumulated dose, with ranges, and of the plan's dose over the same number of fractions.
    scans
        In the order of treatment.
    dose_volume, error_bound
        `dose` as the outputs hold it, and the registrations' weighted mean error bound in mm.
    target
        The name of the structure that the summary and the report's pictures show.
    """

    statistics: DoseStatistics
    planned: DoseStatistics
    scans: tuple[FractionScan, ...]
    fraction_count: int
    delivered_count: int
    dose_volume: Volume
    error_bound: Volume
    target: str
    dicom_scan: DicomReference | None = None  # the planning CT, if DICOM is to be written
    ct: Volume | None = make_local_field()

    @cached_property
    def dose(self) -> Dose:
        """The accumulated dose in Gy, on the planned dose's grid."""
        return Dose.from_image(self.dose_volume.to_image())

    @property
    def first_changed_fraction(self) -> int | None:
        """The fraction of the first scan whose anatomy has changed; None if none has."""
        return next((scan.fraction for scan in self.scans if scan.has_changed), None)

    def create_field(self, metric: Metric) -> Field:
        """The column of a statistic, with its unit."""
        return Field(metric.name, metric.name, metric.unit.replace("Gy", self.statistics.unit), 2)

    def comparison_table(self) -> Table:
        """Each statistic of each structure: planned, accumulated with its range, and their difference."""
        rows: list[tuple[Cell, ...]] = []
        for planned, accumulated in zip(self.planned, self.statistics, strict=True):
            for metric in self.statistics.metrics:
                values = planned[metric], accumulated[metric], *accumulated.range(metric)
                rows.append((planned.name, self.create_field(metric).label, *values, values[1] - values[0]))
        fields = [Field(key, key.capitalize(), decimals=2) for key in ("planned", "accumulated", "lowest", "highest")]
        fields.append(Field("difference", "Difference", decimals=2))
        return Table.from_fields([_STRUCTURE_FIELD, Field("statistic", "Statistic"), *fields], rows)

    def _build_time_columns(self) -> dict[Field, list[Cell]]:
        columns: dict[Field, list[Cell]] = {_SCAN_FIELD: list(range(1, len(self.scans) + 1))}
        columns[Field("fraction", "Fraction")] = [scan.fraction for scan in self.scans]
        if self.scans[0].day is not None:
            columns[Field("day", "Day")] = [scan.day for scan in self.scans]
        if self.scans[0].date:
            columns[Field("date", "Date")] = [scan.date for scan in self.scans]
        return columns

    def scan_table(self) -> Table:
        """One row for each scan: its weight, its treatment position and its verdict."""
        columns = self._build_time_columns()
        columns[Field("weight", "Stands for", "fractions", 1)] = [scan.weight for scan in self.scans]
        columns[Field("position", "Position from")] = [_POSITION_LABELS[scan.position] for scan in self.scans]
        for axis, side in enumerate(("left", "back", "head")):
            field = Field(f"bones_{side}_mm", f"Bones to the {side}", "mm", 1)
            columns[field] = [round(scan.set_up_error_mm[axis], 2) + 0.0 for scan in self.scans]
        columns[Field("recalculated", "Recalculated")] = ["yes" if s.is_recalculated else "no" for s in self.scans]
        columns[Field("changed", "Anatomy changed")] = ["yes" if s.has_changed else "no" for s in self.scans]
        columns[Field("verdict", "Verdict")] = [scan.quality.verdict for scan in self.scans]
        columns[Field("reasons", "Reasons")] = [" ".join(scan.quality.reasons) for scan in self.scans]
        return Table.from_fields(list(columns), zip(*columns.values(), strict=True))

    def trend_table(self) -> Table:
        """One row for each scan and structure: volume, position and dose."""
        columns = self._build_time_columns()
        rows = [
            (*times, name, *(getattr(trend, key) for key in TREND_FIELDS))
            for scan, times in zip(self.scans, zip(*columns.values(), strict=True), strict=True)
            for name, trend in scan.trends.items()
        ]
        return Table.from_fields([*columns, _STRUCTURE_FIELD, *TREND_FIELDS.values()], rows)

    def build_trend_curves(self, key: str) -> Table:
        """The day, or else the fraction; then the attribute `key` of `StructureTrend` for each structure."""
        has_days = bool(self.scans[-1].day)
        names = dict.fromkeys(name for scan in self.scans for name in scan.trends)
        rows = [
            (s.day if has_days else s.fraction, *(getattr(s.trends.get(name), key, math.nan) for name in names))
            for s in self.scans
        ]
        time = Field("day", "Day") if has_days else Field("fraction", "Fraction")
        return Table.from_fields([time, *(Field(f"{name}.{key}", name) for name in names)], rows)

    def dvh_table(self) -> Table:
        """Cumulative: each structure's accumulated DVH, then its planned one."""
        levels = max(self.statistics.dose_levels, self.planned.dose_levels, key=lambda each: each[-1])
        curves = {}
        for accumulated, planned in zip(self.statistics, self.planned, strict=True):
            curves[Field(f"{planned.name}.volume", planned.name, "%")] = accumulated.dvh
            curves[Field(f"{planned.name}.planned", f"{planned.name}, planned", "%")] = planned.dvh
        rows = np.column_stack([levels, *(dvh.get_volume_percents(levels) for dvh in curves.values())])
        return Table.from_fields([Field("dose_gy", "Dose", self.statistics.unit), *curves], rows.tolist())

    def summary(self) -> Table:
        """The verdict, the first changed fraction, and statistics with keys like "GTV.D95" and "GTV.D95.planned"."""
        measures: list[Measure] = [
            (Field("fraction_count", "Fractions"), self.fraction_count),
            (Field("delivered_count", "Fractions accumulated"), self.delivered_count),
            (Field("scan_count", "Scans"), len(self.scans)),
            (
                Field("first_changed_fraction", "First fraction with changed anatomy"),
                self.first_changed_fraction or "none",
            ),
        ]
        for accumulated, planned in zip(self.statistics, self.planned, strict=True):
            for metric in self.statistics.metrics:
                key, name, unit = (
                    f"{planned.name}.{metric.name}",
                    f"{planned.name}: {metric.name}",
                    self.create_field(metric).unit,
                )
                measures.append((Field(key, name, unit), accumulated[metric]))
                measures.append((Field(f"{key}.planned", f"{name}, planned", unit), planned[metric]))
        return Table.from_measures(measures, self.quality, decimals=2)

    @property
    def headline_keys(self) -> tuple[str, ...]:
        keys = [f"{self.target}.{metric}{suffix}" for metric in ("D95", "Mean") for suffix in ("", ".planned")]
        return "first_changed_fraction", *keys

    def format_text(self) -> str:
        constraints = [self.statistics.constraint_table()] if self.statistics.constraints else []
        return "\n".join(map(str, (self.quality, self.comparison_table(), *constraints)))

    def _build_outputs(self) -> dict[str, Output]:
        curves = self.dvh_table()
        outputs: dict[str, Output] = {
            "accumulated_dose": self.dose_volume,
            "error_bound": self.error_bound,
            "comparison": self.comparison_table(),
            "dose_statistics": self.statistics.table(),
            "scans": self.scan_table(),
            "trends": self.trend_table(),
            "dvh.csv": FileOutput(partial(write_table, curves)),
            "dvh": Plot(curves, "Volume (%)"),
        }
        for name, key in (("volume", "volume_change_percent"), ("position", "shift_mm"), ("dose", "mean_change_gy")):
            outputs[f"{name}_trend"] = Plot(self.build_trend_curves(key), TREND_FIELDS[key].label)
        if self.statistics.constraints:
            outputs["dose_constraints"] = self.statistics.constraint_table()
        has_dicom = self.dicom_scan is not None and not self.quality.failed
        for number, scan in enumerate(self.scans, 1):
            if scan.compressed_structures:
                outputs[f"structures_{number:02}.seg.nrrd"] = FileOutput(scan.write_segmentation)
                outputs |= {f"structures_{number:02}.dcm": FileOutput(scan.write_structure_set)} if has_dicom else {}
        if self.dicom_scan and has_dicom:
            outputs["accumulated_dose.dcm"] = DicomFiles().export_dose(self.dose_volume, self.dicom_scan)
        return outputs
