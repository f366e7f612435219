"""The result of `fuse`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import SimpleITK as sitk

from lungreg.core.grid import Grid, build_affine
from lungreg.core.quality import Finding
from lungreg.core.structures.structure import Structure, build_label_map, compute_common_grid
from lungreg.core.table import Field, Measure, Table
from lungreg.core.volume import Volume
from lungreg.fusion.quantification.defects import VqDefects
from lungreg.fusion.quantification.surgery import format_prediction_table
from lungreg.fusion.quantification.table import LobarTable
from lungreg.io.segmentations import Structures
from lungreg.report.page import Page
from lungreg.tasks.alignment import Alignment
from lungreg.tasks.outputs import FileOutput, Output, Segmentation
from lungreg.tasks.result import make_local_field

_CHEST_WALL_MM = 40.0
_FIGURE_FIELDS = (
    Field("counts_in_lungs", "Fraction of the counts that came from the lungs, with their blur and scatter"),
    Field("misfit", "Misfit of the predicted image (0 is perfect; a doubt above 0.2)"),
    Field("resolution_mm", "Resolution, FWHM", "mm"),
    Field("volume_ratio", "Lung volume in the SPECT over that in the CT"),
    Field("shape_difference", "Difference in the lungs' shape (0 is a typical breath; a doubt above 1)"),
    Field("ct_match", "LNCC of the two CTs (1 is perfect)"),
    Field("diaphragm_mismatch_mm", "Diaphragm in the SPECT, above that in its own CT", "mm"),
    Field("ventilation_shift_mm", "Shift of V against Q", "mm"),
)


@dataclass(frozen=True, eq=False, repr=False)
class Fusion(Alignment):
    """The fixed image is the SPECT (the perfusion, if there are two); the moving one is the CT."""

    method: str
    modality: str  # of the function images: "spect", "pet" or "map"
    table: LobarTable
    segments: dict[str, str]  # the name of the input segment for each lobe
    structures: Structures  # the lobes or zones, in the SPECT's space
    ventilation_shift: tuple[float, ...]  # in mm, from the ventilation's points to the perfusion's
    ratio: Volume | None
    attenuation_corrected: dict[str, bool | None]  # as assumed, by tracer; None if it is undetermined
    leftover: float  # the multiple of the ventilation's counts that was subtracted from the perfusion
    correction_notes: tuple[Finding, ...]  # each assumption and correction, with its code and values
    counts_on_ct: dict[str, Volume]  # by tracer; empty if the fusion failed
    function: Structures  # on the CT: well ventilated, well perfused and mismatched lung
    defects: VqDefects | None  # None with one tracer, or if the fusion failed
    function_images: dict[str, Volume]  # on the CT, in percent: each `{tracer}_relative`, and the `mismatch`
    surgery: Table | None = None  # the postoperative prediction, if one was requested
    ct: Volume = make_local_field()
    ct_regions: list[Structure] | None = make_local_field()  # the user's regions, in the CT's space
    tracers: dict[str, Volume] = make_local_field()
    build_page: Callable[[Any], Page] = make_local_field()

    COMPUTED = (*Alignment.COMPUTED, "page_json")

    @cached_property
    def page_json(self) -> str:
        """The report's parts, for `Page.from_json`. Slicer stores them, to replace the prediction later."""
        return self.build_page(self).to_json()

    @cached_property
    def report(self) -> str:
        """One self-contained HTML page. It names no patient and no file."""
        return Page.from_json(self.page_json).html()

    @property
    def corrections(self) -> tuple[str, ...]:
        """A sentence on each assumption and correction."""
        return tuple(note.message for note in self.correction_notes)

    @cached_property
    def lobes(self) -> sitk.Image:
        """A label map on the SPECT's grid: 1 LUL to 5 RLL, or the six zones in the table's order."""
        labels = [list(self.table.rows).index(structure.name) + 1 for structure in self.structures]
        return self.attach_provenance(build_label_map(self.structures, labels, self.fixed_grid)).to_image()

    @cached_property
    def vq_ratio(self) -> sitk.Image | None:
        """Ventilation over perfusion as scanned, 1 in the best-preserved lung; 0 outside the lungs."""
        return None if self.ratio is None else self.attach_provenance(self.ratio).to_image()

    @property
    def ventilation_on_ct(self) -> sitk.Image | None:
        """Corrected counts per voxel, in the CT's space. They add up to the lobes' counts in the table."""
        return counts.to_image() if (counts := self.counts_on_ct.get("ventilation")) else None

    @property
    def perfusion_on_ct(self) -> sitk.Image | None:
        """Like `ventilation_on_ct`, and less any leftover."""
        return counts.to_image() if (counts := self.counts_on_ct.get("perfusion")) else None

    @property
    def mismatch_map(self) -> sitk.Image | None:
        """Percent of the expected perfusion that is missing in ventilated lung, on the CT."""
        return image.to_image() if (image := self.function_images.get("mismatch")) else None

    def align_tracer(self, tracer: str, image: Volume) -> Volume:
        """Return `image` in the fixed space: shifted by `ventilation_shift` if `tracer` is the ventilation."""
        return image.transform(build_affine(np.eye(3), self.ventilation_shift if tracer == "ventilation" else 0))

    def get_fit_measures(self) -> list[Measure]:
        """Return the figures of the fit, the method and the run time."""
        figures = self.quality.figures
        measures: list[Measure] = [(field, figures[field.key]) for field in _FIGURE_FIELDS if field.key in figures]
        return [*measures, (Field("method", "Method"), self.method), (Field("seconds", "Time", "s"), self.seconds)]

    def _get_percent_measures(self) -> list[Measure]:
        return [
            (Field(f"{tracer}_percent:{name}", f"{tracer.title()}, {name}", "%"), row.get_value(tracer, "percent"))
            for tracer in self.table.tracers
            for name, row in (self.table.rows | self.table.lungs | self.table.regions).items()
        ]

    @property
    def headline_keys(self) -> tuple[str, ...]:
        """The keys of the regions' and the lungs' percentages, and of the mismatch."""
        keys = tuple(field.key for field, _ in self._get_percent_measures())
        return (*keys, "mismatched_ml", "mismatched_percent") if self.defects else keys

    def summary(self) -> Table:
        """The verdict, the percentages, the segment of each lobe, the corrections and the figures of the fit."""
        measures = self._get_percent_measures() + (self.defects.list_measures() if self.defects else [])
        measures += [(Field(f"segment:{lobe}", f"Segment taken as {lobe}"), s) for lobe, s in self.segments.items()]
        measures += [(Field("correction", "Correction"), message) for message in self.corrections]
        return Table.from_measures([*measures, *self.get_fit_measures()], self.quality)

    def format_text(self) -> str:
        """Return the verdict, the lobar table, the corrections and the prediction."""
        segments = ", ".join(f"{lobe} = {name}" for lobe, name in self.segments.items())
        sections = self.quality, segments and f"Segments: {segments}", self.table, self.defects, *self.corrections
        return "\n".join(map(str, filter(None, (*sections, self.surgery and format_prediction_table(self.surgery)))))

    def get_resolved_settings(self) -> dict[str, Any]:
        """Return the options that the tags or the images may have determined."""
        return {
            "modality": self.modality,
            "attenuation_corrected": self.attenuation_corrected,
            "leftover": self.leftover,
        }

    def _build_outputs(self) -> dict[str, Output]:
        from lungreg.numerics.intensities import warp_intensities
        from lungreg.numerics.masks.propagation import propagate_structures

        lung_grid = compute_common_grid(self.structures)
        grid = lung_grid.extend_to_points(Grid.from_points(lung_grid.corners, lung_grid.axes, _CHEST_WALL_MM).corners)
        outputs: dict[str, Output | None] = {
            "transform": self.mapping,
            "lobes": Segmentation(self.structures, grid),
            "ct_on_spect": warp_intensities(self.ct, self.mapping, grid),
            "vq_ratio": self.ratio,
            "table": self.table.to_table(),
            "table.json": FileOutput(lambda path: path.write_text(self.table.to_json(), encoding="utf-8")),
            "defects": self.defects.to_table() if self.defects else None,
            "surgery": self.surgery,
            **self.function_images,
        }
        if self.ct_regions:
            outputs["regions"] = Segmentation(propagate_structures(self.ct_regions, self.mapping, grid), grid)
        for tracer, counts in self.counts_on_ct.items():
            outputs[f"{tracer}_on_ct"] = counts
            outputs["function_on_ct"] = Segmentation(self.function, counts.grid)
        return {name: output for name, output in outputs.items() if output is not None}
