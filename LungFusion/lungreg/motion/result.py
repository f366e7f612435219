"""The result of `track`: its target volumes, ventilation, outputs and summary.

The modules with kernels are imported on use, so that this one imports without numba.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import SimpleITK as sitk

from lungreg.core.dose import Dose
from lungreg.core.errors import InputError
from lungreg.core.grid import Array
from lungreg.core.quality import Quality
from lungreg.core.table import Field, Measure, Table
from lungreg.core.volume import Volume
from lungreg.io.inputs import load_structures
from lungreg.io.segmentations import Structures
from lungreg.motion.ventilation.result import Ventilation
from lungreg.tasks.kinds import StructuresInput
from lungreg.tasks.outputs import Output, PerPhase
from lungreg.tasks.result import make_local_field

from .cycle_means import WeightedSeries
from .gating import DUTY_CYCLE_FIELD, WINDOW_FIELD, select_best_windows
from .margins import MarginRecipe, parse_margins
from .paths import Motion

OPTIONAL_OUTPUTS = ("mid_position", "average", "mip", "dicom")


@dataclass(frozen=True, eq=False, repr=False)
class Tracking(WeightedSeries):
    """`tracking[i]` maps points of the reference to phase i. Structures and points are the reference's.

    `structures`, `itv`, `ptv`, `mid_position_ptv`, `points`, `paths` and `dose` are derived from the inputs of
    `track`. The methods derive the same from other inputs, with the same gating window.
    """

    structures: list[Structures] = field(default_factory=list)  # for each phase
    itv: Structures = field(default_factory=Structures)  # for each structure
    targets: tuple[int, ...] = ()  # the indices of the tumours among the structures
    margins_mm: Array | None = None  # [xyz, (negative direction, positive direction)]
    ptv: Structures = field(default_factory=Structures)  # for each target
    gating_table: Table | None = None  # for each target and each possible window
    margin_recipe: MarginRecipe | None = None
    mid_position_margins: Table | None = None  # for each target and axis
    mid_position_ptv: Structures = field(default_factory=Structures)  # for each target
    points: Array | None = None  # [phase, point, xyz]
    paths: Motion | None = None
    dose_volume: Volume | None = None  # `dose`, as the outputs hold it
    ventilation_map: Ventilation | None = None
    lung_structures: Structures = field(default_factory=Structures)  # the left and the right lung
    given_regions: Structures | None = None  # the user's lobes, or zones; None if the lobes are to be segmented
    optional_outputs: tuple[str, ...] = ()  # those of OPTIONAL_OUTPUTS that were requested
    target_crops: tuple[tuple[Volume, ...], ...] = make_local_field(())  # for each phase, around each target
    make_outputs: Callable[[Tracking], dict[str, Output]] = make_local_field(lambda _: {})

    def __repr__(self) -> str:
        return f"<Tracking of {len(self)} phases: {self.quality}>"

    @cached_property
    def dose(self) -> Dose | None:
        """The dose to the reference's tissue over the breathing cycle, in Gy."""
        return Dose.from_image(self.dose_volume.to_image()) if self.dose_volume else None

    def internal_target_volumes(self, structures: StructuresInput, *, allow_mismatch: bool = False) -> Structures:
        """For each structure, its union over the phases of the gating window; by default over all."""
        from .target_volumes import build_itvs

        by_phase = self.align_structures(self.carry(structures, allow_mismatch=allow_mismatch))
        return build_itvs(by_phase, self._get_weights(), self.grid)

    def planning_target_volumes(
        self, structures: StructuresInput, margin_mm: float | Sequence[float], *, allow_mismatch: bool = False
    ) -> Structures:
        """Each structure's ITV, expanded by one, three or six margins, as for `track`."""
        from .target_volumes import build_ptvs

        margins_mm = parse_margins(margin_mm)
        itvs = self.internal_target_volumes(structures, allow_mismatch=allow_mismatch)
        return build_ptvs(itvs, [margins_mm] * len(itvs), self.grid)

    @property
    def planned_itv(self) -> Structures:
        """The ITVs of the targets; of every structure if there is no target."""
        return Structures([self.itv[index] for index in self.targets if self.itv] or self.itv)

    def target_volumes_ml(self) -> list[tuple[str, float]]:
        """The name and volume of each target, then of its ITV and its PTVs."""
        targets = [self.structures[self.reference][index] for index in self.targets if self.structures]
        return [
            (s.name, s.volume_ml) for s in (*targets, *self.planned_itv, *self.ptv, *self.mid_position_ptv) if targets
        ]

    def _get_ventilation(self) -> Ventilation:
        self._get_phase_mappings()  # raises if the series failed or is incomplete
        if self.ventilation_map is None:
            raise InputError("No lungs were found in the reference phase; give a chest CT in Hounsfield units.")
        return self.ventilation_map

    def ventilation(self) -> sitk.Image:
        """In the reference's lungs: the volume gained from exhale to inhale, over the exhale volume."""
        return self._to_image(self._get_ventilation().specific_ventilation, self._get_ventilation().quality)

    def unreliable_ventilation(self) -> sitk.Image:
        """1 in the slabs whose ventilation could not be corrected for sorting artefacts."""
        return self._to_image(self._get_ventilation().unreliable)

    @cached_property
    def assessed_regions(self) -> tuple[Structures, Quality | None]:
        """`regions`, and the verdict on their segmentation; None unless they are segmented here, on first use."""
        if self.given_regions is not None or self.ventilation_map is None:
            return self.given_regions or Structures(), None
        from .ventilation.regions import segment_regions

        return segment_regions(self.reference_scan)

    @property
    def regions(self) -> Structures:
        """The lobes that were given, or the zones if requested, else the lobes of `segment_lobes`."""
        return self.assessed_regions[0]

    def ventilation_table(self, regions: StructuresInput | None = None) -> Table:
        """For any structures of the reference, such as `lung_structures`; by default for `regions`."""
        ventilation = self._get_ventilation()
        if regions is None:
            return ventilation.to_table(*self.assessed_regions)
        loaded = load_structures(regions, "The regions")
        self._check_input("the regions", loaded, False)
        return ventilation.to_table(loaded)

    def _build_outputs(self) -> dict[str, Output]:
        transforms = PerPhase({index: each.mapping for index, each in self.finished.items()})
        derived = self.make_outputs(self) if self.is_whole else {}
        return {"transform": transforms, "phases": self.phase_table(), **derived}

    def get_resolved_settings(self) -> dict[str, Any]:
        return {
            "reference": self.reference,
            "reference_label": self.names[self.reference],
            "reference_source": self.reference_source,
            "phase_order": self.names,
            "phase_weights": self._get_weights().tolist(),
            "flow": asdict(self[self.reference].flow),
        }

    def format_text(self) -> str:
        volumes = "\n".join(f"{name}: {volume_ml:.1f} mL" for name, volume_ml in self.target_volumes_ml())
        reference = f"Reference: {self.names[self.reference]} (source: {self.reference_source})"
        gating = self.gating_table and select_best_windows(self.gating_table, self.gating_window)
        window = self.gating_window and f"Gating window: {self.gating_window.label}"
        tables = self.phase_table(), self.paths, gating, window, self.mid_position_margins
        parts = self.quality, reference, *tables, volumes or None
        return "\n".join(str(part) for part in parts if part is not None)

    def _list_measures(self) -> list[Measure]:
        motion_mm = max(each.quality.figures.get("mean_motion_mm", 0.0) for each in self.finished.values())
        measures: list[Measure] = [
            (Field("phase_count", "Phases"), len(self)),
            (Field("reference", "Reference"), self.names[self.reference]),
            (Field("reference_source", "Reference source"), self.reference_source),
            (Field("max_mean_motion_mm", "Mean displacement in the farthest phase", "mm"), motion_mm),
        ]
        if window := self.gating_window:
            measures += [(WINDOW_FIELD, window.label), (DUTY_CYCLE_FIELD, window.duty_cycle_percent)]
        for index, (name, volume_ml) in enumerate(self.target_volumes_ml()):
            measures.append((Field(f"target_{index}_volume_ml", name, "mL"), volume_ml))
        if self.ventilation_map is not None:
            row_field = Field("unreliable_ventilation_percent", "Lung with unreliable ventilation", "%")
            measures.append((row_field, self.ventilation_map.unreliable_percent))
        return measures

    @property
    def headline_keys(self) -> tuple[str, ...]:
        return tuple(row_field.key for row_field, _ in self._list_measures() if row_field.key != "reference_source")

    def summary(self) -> Table:
        duration = Field("seconds", "Time", "s"), self.seconds
        return Table.from_measures([*self._list_measures(), duration], self.quality)
