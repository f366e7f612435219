"""A ventilation map, the slabs in which it is unreliable, and its regional table."""

from collections.abc import Sequence
from dataclasses import dataclass

from lungreg.core.grid import Array
from lungreg.core.quality import Quality, create_warning
from lungreg.core.structures.structure import Structure, resample_mask
from lungreg.core.table import Cell, Field, Table
from lungreg.core.volume import Volume

UNRELIABLE_SEGMENT_NAME = "Unreliable ventilation"
_MAX_UNRELIABLE_PERCENT = 10.0  # our choice: about the smallest lobe
_FIELDS = (
    Field("region", "Region"),
    Field("exhale_volume_ml", "Exhale volume", "mL"),
    Field("tidal_volume_ml", "Volume gained", "mL"),
    Field("specific_ventilation", "Ventilation", "mL/mL"),
    Field("ventilation_percent", "Share", "%"),
    Field("unreliable_percent", "Unreliable", "%"),
)
_SEGMENTATION_FIELD = Field("segmentation_verdict", "Lobe segmentation")


@dataclass(frozen=True, eq=False)
class Ventilation:
    """CT ventilation on the reference phase. The three volumes are on one grid."""

    specific_ventilation: Volume  # volume gained from exhale to inhale, over the exhale volume; 0 outside the lungs
    lungs: Volume  # boolean
    unreliable: Volume  # boolean: the slabs that could not be corrected for sorting artefacts
    reference_inhale_fraction: float  # from 0 if the reference is at exhale to 1 at inhale

    @property
    def unreliable_percent(self) -> float:
        return 100 * float(self.unreliable.array[self.lungs.array].mean())

    @property
    def quality(self) -> Quality:
        """The verdict that results computed from the map inherit."""
        template, percent = "The ventilation is unreliable in {percent:.0f}% of the lungs.", self.unreliable_percent
        warning = create_warning("ventilation_unreliable", template, percent=percent)
        return Quality.from_findings([warning] if percent > _MAX_UNRELIABLE_PERCENT else [])

    @property
    def unreliable_structures(self) -> list[Structure]:
        structure = Structure.from_mask(UNRELIABLE_SEGMENT_NAME, self.unreliable, (0.2, 0.8, 1.0))
        return [structure] if self.unreliable.array.any() else []

    def to_table(self, regions: Sequence[Structure], segmentation_quality: Quality | None = None) -> Table:
        """One row for each region, such as a lobe, and one for both lungs.

        With the `segmentation_quality` of automatic lobes, a last column states its verdict.
        """
        ventilation, grid = self.specific_ventilation.array, self.specific_ventilation.grid
        exhale_ml = grid.voxel_mm3 / 1000 * self.lungs.array / (1 + ventilation) ** self.reference_inhale_fraction
        tidal_ml = ventilation * exhale_ml
        total_ml = float(tidal_ml.sum())

        def build_row(name: str, mask: Array) -> tuple[Cell, ...]:
            if not mask.any():
                return name, 0.0, None, None, None, None
            exhale, tidal = float(exhale_ml[mask].sum()), float(tidal_ml[mask].sum())
            percent = 100 * tidal / total_ml if total_ml > 0 else None
            return name, exhale, tidal, tidal / exhale, percent, 100 * float(self.unreliable.array[mask].mean())

        rows = [build_row(region.name, resample_mask(region.mask, grid) & self.lungs.array) for region in regions]
        total = build_row("Both lungs", self.lungs.array)
        if segmentation_quality is None:
            return Table.from_fields(_FIELDS, [*rows, total])
        rows = [(*row, segmentation_quality.verdict) for row in rows]
        return Table.from_fields((*_FIELDS, _SEGMENTATION_FIELD), [*rows, (*total, "")])
