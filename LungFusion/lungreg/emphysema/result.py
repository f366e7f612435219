"""The result of `quantify_emphysema`."""

from dataclasses import dataclass
from functools import cached_property

import SimpleITK as sitk

from lungreg.core.grid import Grid
from lungreg.core.structures.structure import build_label_map, compute_common_grid
from lungreg.core.table import NOT_MEASURED, Field, Measure, Table
from lungreg.core.volume import Volume
from lungreg.io.segmentations import Structures
from lungreg.tasks.outputs import Output, Segmentation
from lungreg.tasks.result import Result, make_local_field

from .criteria import ASSESSMENT_TEXTS, NEIGHBOURS, assess_lobe, order_candidates
from .table import CENTRE_FIELDS, EXPIRATORY_FIELDS, FIELDS, LOBE_ONLY_KEYS, PERFUSION_FIELDS, EmphysemaRow, build_table

BOTH_LUNGS = "Both lungs"
_TECHNIQUE_FIELDS = (  # the keys are those of `Quality.figures`
    Field("thickness_mm", "Slice thickness", "mm"),
    Field("noise_hu", "Noise in the lungs", "HU"),
    Field("ambient_air_hu", "Air in front of the chest", "HU"),
    Field("tracheal_air_hu", "Air in the trachea", "HU"),
    Field("blood_hu", "Blood", "HU"),
)
_CANDIDATE_KEYS = "name", "below_910_percent", "difference_points", "fissure_percent", "perfusion_percent"
_TOTAL_KEYS = "volume_ml", "emphysema_percent", "uncorrected_emphysema_percent", "percentile_15_hu"


@dataclass(frozen=True, eq=False, repr=False)
class Emphysema(Result):
    """Emphysema by lobe. Everything lies in the space of the inhale CT."""

    grid: Grid
    rows: dict[str, EmphysemaRow]  # LUL, LLL, RUL, RML and RLL, if present
    lungs: dict[str, EmphysemaRow]  # "Left lung", "Right lung" and "Both lungs"
    structures: Structures  # the lobes
    emphysema: Structures  # one structure, the lung that counts as below -950 HU; empty if that is withheld
    prm_classes: Structures  # of the parametric response map; empty without one
    has_perfusion: bool = False
    has_exhale: bool = False
    ct: Volume = make_local_field()

    @property
    def total(self) -> EmphysemaRow:
        """The figures of both lungs together."""
        return self.lungs[BOTH_LUNGS]

    @property
    def candidates(self) -> tuple[str, ...]:
        """The lobes with enough emphysema for volume reduction, in the order of the published criteria."""
        return order_candidates(self.rows)

    @property
    def fields(self) -> tuple[Field, ...]:
        """The columns of `table` that hold figures."""
        return FIELDS + PERFUSION_FIELDS * self.has_perfusion + EXPIRATORY_FIELDS * self.has_exhale

    @property
    def table(self) -> Table:
        """A row for each lobe, for each lung and for both."""
        return build_table(self.fields + CENTRE_FIELDS, self.rows.values(), self.lungs.values())

    @property
    def candidate_table(self) -> Table:
        """Each lobe against the criteria: the candidates in their order, then the others by their emphysema."""
        candidates = self.candidates
        others = sorted(self.rows.keys() - candidates, key=lambda n: (-(self.rows[n].below_910_percent or 0), n))
        figures = [field for field in self.fields if field.key in _CANDIDATE_KEYS]
        fields = [Field("order", "Order"), *figures]
        fields += [Field("neighbour_perfusion_percent", "Neighbour's perfusion", "%", 1)] * self.has_perfusion
        rows = []
        for order, name in enumerate((*candidates, *others), 1):
            row = self.rows[name]
            cells = [order if name in candidates else "", *(getattr(row, field.key) for field in figures)]
            perfusion = [self.rows[each].perfusion_percent for each in NEIGHBOURS[name] if each in self.rows]
            cells += [
                sum(filter(None, perfusion)) if perfusion and None not in perfusion else None
            ] * self.has_perfusion
            rows.append([*cells, ASSESSMENT_TEXTS[assess_lobe(row)]])
        return Table.from_fields([*fields, Field("assessment", "Assessment")], rows)

    @cached_property
    def prm(self) -> sitk.Image | None:
        """The parametric response map on the CT's grid: 1 normal, 2 small airways disease, 3 emphysema, 4 unclassified.

        It is 0 outside the lobes, where the exhale CT has no data, and in a lobe whose figures are withheld.
        """
        labels = [structure.label or 0 for structure in self.prm_classes]
        return build_label_map(self.prm_classes, labels, self.grid).to_image() if labels else None

    def get_technique_measures(self) -> list[Measure]:
        """Return what was measured of the CT's technique."""
        return [(field, self.quality.figures.get(field.key)) for field in _TECHNIQUE_FIELDS]

    def _get_headline_measures(self) -> list[Measure]:
        measures: list[Measure] = [(Field("candidates", "Candidate lobes, in order"), self._format_candidates())]
        keys = *_TOTAL_KEYS, "air_trapping_percent", "prm_small_airways_percent"
        measures += [(field, getattr(self.total, field.key)) for field in self.fields if field.key in keys]
        return measures + [
            (Field(f"emphysema_percent:{name}", f"Below -950 HU, {name}", "%"), row.emphysema_percent)
            for name, row in self.rows.items()
        ]

    def _format_candidates(self) -> str:
        withheld = [name for name, row in self.rows.items() if assess_lobe(row) == "withheld"]
        if len(withheld) == len(self.rows):
            return "not assessed"
        return (", ".join(self.candidates) or "none") + f" ({', '.join(withheld)} not assessed)" * bool(withheld)

    @property
    def headline_keys(self) -> tuple[str, ...]:
        """The keys of the candidates, of both lungs' figures and of each lobe's emphysema."""
        return tuple(field.key for field, _ in self._get_headline_measures())

    def summary(self) -> Table:
        """The verdict, the candidates, the figures of both lungs, each lobe's emphysema and the technique."""
        return Table.from_measures([*self._get_headline_measures(), *self.get_technique_measures()], self.quality)

    def build_overview(self) -> Table:
        """Return `table` with a column for each region, which fits a page or a terminal."""
        table = build_table(self.fields, self.rows.values(), self.lungs.values())
        names, *columns = zip(*table.format_rows(), strict=True)
        rows = [
            [field.label, *("withheld" if c == NOT_MEASURED and field.key not in LOBE_ONLY_KEYS else c for c in cells)]
            for field, cells in zip(table.fields[1:], columns, strict=True)
        ]
        return Table.from_fields([Field("measure", ""), *(Field(name, name) for name in names)], rows)

    def format_text(self) -> str:
        """Return the verdict, the table and the candidates."""
        return f"{self.quality}\n{self.build_overview()}\nCandidate lobes, in order: {self._format_candidates()}"

    def _build_outputs(self) -> dict[str, Output]:
        outputs: dict[str, Output] = {"table": self.table, "candidates": self.candidate_table}
        for name, structures in (("lobes", self.structures), ("emphysema", self.emphysema), ("prm", self.prm_classes)):
            if structures:
                outputs[name] = Segmentation(list(structures), compute_common_grid(structures))
        return outputs
