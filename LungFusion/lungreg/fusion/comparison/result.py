"""The result of `compare_function`."""

from dataclasses import dataclass
from typing import Literal

import SimpleITK as sitk

from lungreg.core.table import Field, Measure, Table
from lungreg.core.volume import Volume
from lungreg.io.segmentations import Structures
from lungreg.tasks.alignment import Alignment
from lungreg.tasks.outputs import Output, Segmentation
from lungreg.tasks.result import make_local_field

type ChangeStatus = Literal["recovered", "worsened", "mixed", "unchanged"]

# The outputs of `fuse` that are read, if it has them. A dict of them also needs the `LobarTable`, as "table".
FUSION_OUTPUT_NAMES = (
    "transform",
    "ct_on_spect",
    "lobes",
    "regions",
    "perfusion_on_ct",
    "perfusion_relative",
    "ventilation_on_ct",
    "ventilation_relative",
)
BOTH_LUNGS = "Both lungs"
MIN_CHANGED_ML = 50.0  # half a subsegment; less may be the edge of a change beyond a fissure
_FIELDS = (  # the keys are attributes of `RegionChange`
    Field("tracer", "Tracer"),
    Field("name", "Region"),
    Field("status", "Status"),
    Field("function_before", "Function before", "%", 0),
    Field("function_after", "Function after", "%", 0),
    Field("function_change", "Function change", "points", 0),
    Field("function_uncertainty", "Function change \u00b1", decimals=0),
    Field("share_before", "Share before", "%", 1),
    Field("share_after", "Share after", "%", 1),
    Field("share_change", "Share change", "points", 1),
    Field("share_uncertainty", "Share change \u00b1", decimals=1),
    Field("recovered_ml", "Recovered", "mL", 0),
    Field("worsened_ml", "Worsened", "mL", 0),
    Field("persistent_ml", "Persistent", "mL", 0),
)


@dataclass(frozen=True)
class RegionChange:
    """One tracer's change in one region of the earlier CT. Each uncertainty is a change's 95% half-width, in points.

    Attributes
    ----------
    function_before, function_after
        The region's mean uptake, in percent of the best-preserved lung's. It is independent of the other regions.
    share_before, share_after
        In percent of both lungs' uptake. A share falls when other regions recover.
    recovered_ml, worsened_ml, persistent_ml
        The volume in which a defect resolved or became much shallower, arose or deepened, or remained.
    """

    tracer: str
    name: str
    function_before: float
    function_after: float
    function_uncertainty: float
    share_before: float
    share_after: float
    share_uncertainty: float
    recovered_ml: float
    worsened_ml: float
    persistent_ml: float

    @property
    def function_change(self) -> float:
        """After minus before, in points."""
        return self.function_after - self.function_before

    @property
    def share_change(self) -> float:
        """After minus before, in points."""
        return self.share_after - self.share_before

    @property
    def status(self) -> ChangeStatus:
        """From the changed volumes, and from a change of function beyond its range."""
        recovered = self.recovered_ml >= MIN_CHANGED_ML or self.function_change > self.function_uncertainty
        worsened = self.worsened_ml >= MIN_CHANGED_ML or self.function_change < -self.function_uncertainty
        if recovered:
            return "mixed" if worsened else "recovered"
        return "worsened" if worsened else "unchanged"


@dataclass(frozen=True, eq=False, repr=False)
class FunctionComparison(Alignment):
    """The fixed image is the earlier CT, and the moving one the later CT. A failed comparison has no changes."""

    is_same_ct: bool  # so that `transform` is the identity
    changes: dict[str, dict[str, RegionChange]]  # by tracer, then by region, lung and "Both lungs"
    change_maps: dict[str, Volume]  # by tracer: function after minus before, in points; 0 outside the lungs
    structures: Structures  # for each tracer: the recovered, the worsened and the persistent lung
    mismatched_ml: tuple[float, float] | None = None  # before and after, in the earlier CT; needs both tracers
    ct: Volume = make_local_field()
    function_maps: dict[str, tuple[Volume, Volume]] = make_local_field()  # by tracer: before and after, in percent

    @property
    def table(self) -> Table:
        """One row for each tracer and region."""
        changes = [change for regions in self.changes.values() for change in regions.values()]
        return Table.from_fields(_FIELDS, [[getattr(change, field.key) for field in _FIELDS] for change in changes])

    @property
    def perfusion_change(self) -> sitk.Image | None:
        """On the earlier CT, in points of the best-preserved lung's perfusion: above 0 where it recovered."""
        return volume.to_image() if (volume := self.change_maps.get("perfusion")) else None

    @property
    def ventilation_change(self) -> sitk.Image | None:
        """Like `perfusion_change`."""
        return volume.to_image() if (volume := self.change_maps.get("ventilation")) else None

    def list_totals(self) -> list[Measure]:
        """Return the changed volumes of both lungs for each tracer, and the mismatched volumes."""
        measures: list[Measure] = [
            (Field(f"{tracer}_{key}_ml", f"{tracer.title()} {name}", "mL"), getattr(regions[BOTH_LUNGS], f"{key}_ml"))
            for tracer, regions in self.changes.items()
            for key, name in (("recovered", "recovered"), ("worsened", "worsened"), ("persistent", "defect persists"))
        ]
        for time, volume_ml in zip(("before", "after"), self.mismatched_ml or (), strict=False):
            measures.append((Field(f"mismatched_{time}_ml", f"Mismatched {time}", "mL"), volume_ml))
        return measures

    @property
    def headline_keys(self) -> tuple[str, ...]:
        """The keys of `list_totals`."""
        return tuple(field.key for field, _ in self.list_totals())

    def summary(self) -> Table:
        """The verdict, the changed volumes, and each region's change of function."""
        measures = self.list_totals()
        for tracer, regions in self.changes.items():
            for name, change in regions.items():
                field = Field(f"{tracer}_change:{name}", f"{tracer.title()} change, {name}", "points")
                measures.append((field, change.function_change))
        return Table.from_measures(measures, self.quality)

    def format_text(self) -> str:
        """Return the verdict, the changed volumes and the table."""
        return "\n".join(map(str, [Table.from_measures(self.list_totals(), self.quality), self.table]))

    def _build_outputs(self) -> dict[str, Output]:
        outputs: dict[str, Output] = {"table": self.table, "transform": self.mapping}
        for tracer, volume in self.change_maps.items():
            outputs[f"{tracer}_change"] = volume
            outputs["changes"] = Segmentation(self.structures, volume.grid)
        return outputs
