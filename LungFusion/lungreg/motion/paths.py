"""The trajectories of structures and points over the breathing cycle."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from lungreg.core.grid import Array
from lungreg.core.table import Cell, Field, Table

PHASE_FIELD = Field("phase", "Phase")
STRUCTURE_FIELD = Field("structure", "Structure")
VOLUME_FIELD = Field("volume_ml", "Volume", "mL")
SHIFT_FIELDS = tuple(Field(f"{axis}_mm", axis.title(), "mm") for axis in ("left", "posterior", "superior"))
RANGE_FIELDS = (
    Field("left_right_mm", "Left-right", "mm"),
    Field("anterior_posterior_mm", "Front-back", "mm"),
    Field("superior_inferior_mm", "Head-foot", "mm"),
    Field("distance_mm", "In space", "mm"),
)


def format_point_label(index: int) -> str:
    """The name of the trajectory of the point at `index`, from 0."""
    return f"Point {index + 1}"


def compute_ranges_mm(path: Array) -> list[float]:
    """The peak-to-peak amplitudes of `path` [phase, xyz] in mm, in the order of `RANGE_FIELDS`."""
    return [*np.ptp(path, axis=0).tolist(), float(np.linalg.norm(path[:, None] - path, axis=-1).max())]


@dataclass(frozen=True, eq=False, repr=False)
class Motion:
    """Trajectories by the name of the structure or point. `reference` is an index into the labels, `phases`."""

    phases: tuple[str, ...]
    reference: int
    paths: dict[str, Array]  # [phase, xyz] in LPS mm of the reference's frame: a point, or a centroid
    volumes_ml: dict[str, Array]  # [phase], for structures
    cycle_percents: tuple[float, ...] = ()  # of the cycle's duration, if known

    @property
    def percents(self) -> Array:
        """Each phase's position in the cycle. Phases that do not state it are spaced evenly."""
        return np.array(self.cycle_percents or 100 * np.arange(len(self.phases)) / len(self.phases))

    @property
    def percent_field(self) -> Field:
        return Field("phase_percent", "Phase" if self.cycle_percents else "Phase, evenly spaced", "%")

    def shifts(self, name: str) -> Array:
        """[phase, xyz]: the displacement from the reference phase, in LPS mm."""
        return np.asarray(self.paths[name] - self.paths[name][self.reference])

    def to_table(self) -> Table:
        """One row for each structure in each phase."""
        rows = []
        for name in self.paths:
            volumes_ml = self.volumes_ml[name].tolist() if name in self.volumes_ml else [""] * len(self.phases)
            for phase, shift, volume_ml in zip(self.phases, self.shifts(name), volumes_ml, strict=True):
                rows.append((name, phase, *shift.tolist(), float(np.linalg.norm(shift)), volume_ml))
        fields = STRUCTURE_FIELD, PHASE_FIELD, *SHIFT_FIELDS, Field("distance_mm", "Distance", "mm"), VOLUME_FIELD
        return Table.from_fields(fields, rows)

    def build_distance_table(self) -> Table:
        """For a plot: one column for each structure, with its distance in mm from the reference position."""
        fields = [Field(f"path_{index}_distance_mm", name) for index, name in enumerate(self.paths)]
        columns = [np.linalg.norm(self.shifts(name), axis=1).tolist() for name in self.paths]
        return Table.from_fields(
            [self.percent_field, *fields], sorted(zip(self.percents.tolist(), *columns, strict=True))
        )

    def build_range_table(self) -> Table:
        """The peak-to-peak amplitude, along each axis and in 3D."""
        rows: list[tuple[Cell, ...]] = [(name, *compute_ranges_mm(path)) for name, path in self.paths.items()]
        return Table.from_fields((STRUCTURE_FIELD, *RANGE_FIELDS), rows)

    def __iter__(self) -> Iterator[dict[str, Cell]]:
        return iter(self.to_table())

    def __repr__(self) -> str:
        return str(self.build_range_table())
