"""The result of `segment_lobes`. It is computed from the lungs' measurements without numba, and so is a correction."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import SimpleITK as sitk

from lungreg.core.errors import InputError
from lungreg.core.grid import Array, Grid
from lungreg.core.quality import Finding, Quality
from lungreg.core.structures.classification import Classification
from lungreg.core.structures.name_parser import parse_structure_name
from lungreg.core.structures.structure import Structure, build_label_map
from lungreg.core.table import Cell, Field, Table
from lungreg.core.volume import Volume
from lungreg.io.inputs import load_points
from lungreg.io.segmentations import Structures
from lungreg.numerics.thread_pool import map_parallel
from lungreg.tasks.outputs import DicomFiles, DicomReference, FileOutput, Output, Segmentation
from lungreg.tasks.result import Result

from .completeness import Fissure
from .fissures.band import Band
from .fissures.fit import fit_fissures
from .fissures.surface import FissureName, LungPrior
from .lobe_names import LOBES, REGION_COLOURS
from .partition import divide_lung
from .quality import FISSURE_TITLES, assess_lobe_volumes

SEEN_COLOUR, UNSEEN_COLOUR = (1.0, 0.9, 0.2), (1.0, 0.2, 0.2)
_MAX_POINT_COUNT = 200
_MAX_POINT_DISTANCE_MM = 10.0  # from the lung: a fissure's end may be marked on the pleura or at the hilum


@dataclass(frozen=True, eq=False)
class LungMeasurements:
    """What a lung's lobes are computed from: its mask on a box of the CT's grid, its prior and its fissures' bands."""

    mask: Volume
    prior: LungPrior
    bands: dict[FissureName, Band]


def load_fissure_points(points: Mapping[str, Any], grid: Grid) -> dict[str, Array]:
    """Read a user's `points` by fissure, to LPS mm. None or an empty array means no points."""
    loaded = {}
    for name, source in points.items():
        if source is not None and not (isinstance(source, list | tuple | np.ndarray) and len(source) == 0):
            title = f"The points on the {FISSURE_TITLES[name]} fissure"
            loaded[name] = load_points(source, title, grid)
            if len(loaded[name]) > _MAX_POINT_COUNT:
                raise InputError(f"{title} number {len(loaded[name])}; give at most {_MAX_POINT_COUNT}.")
    return loaded


def _require_points_in_lungs(points: Mapping[str, Array], lungs: Sequence[LungMeasurements]) -> None:
    masks = {str(name): lung.mask for lung in lungs for name in lung.bands}
    for name, positions in points.items():
        if name not in masks:
            raise InputError(
                f"There is no {FISSURE_TITLES[name]} fissure, since a lobe beside it is absent; leave out its points."
            )
        for point in positions:
            if (
                not masks[name]
                .crop_to_points(point + _MAX_POINT_DISTANCE_MM * np.r_[np.eye(3), -np.eye(3)])
                .array.any()
            ):
                raise InputError(
                    f"The point ({', '.join(f'{mm:z.0f}' for mm in point)}) mm on the {FISSURE_TITLES[name]} fissure "
                    f"lies outside the {name.partition('_')[0]} lung; give points on that fissure, in LPS mm."
                )


def _build_lobe(label: int, mask: Volume) -> Structure:
    name = LOBES[label - 1]
    parsed = parse_structure_name(name)
    stated = Classification("organ", parsed.anatomy, parsed.side, "computed")
    return replace(Structure.from_mask(name, mask, REGION_COLOURS[name], label), stated=stated)


@dataclass(frozen=True, eq=False, repr=False)
class LobeSegmentation(Result):
    """The lobes of a CT, and its fissures.

    Attributes
    ----------
    structures
        The lobes that are present, named LUL, LLL, RUL, RML and RLL.
    fissures
        By the keys "left_oblique", "right_oblique" and "right_horizontal". One beside an absent lobe has no key.
    grid
        The CT's.
    """

    structures: Structures
    fissures: dict[str, Fissure]
    grid: Grid
    lungs: tuple[LungMeasurements, ...]
    lung_findings: tuple[Finding, ...]  # those that no correction changes
    slice_spacing_mm: float
    dicom_scan: DicomReference | None = None  # the CT, if DICOM is to be written

    @classmethod
    def from_lungs(
        cls,
        lungs: Sequence[LungMeasurements],
        points: Mapping[str, Array],
        grid: Grid,
        lung_findings: Sequence[Finding],
        slice_spacing_mm: float,
    ) -> Self:
        """Fit the fissures of `lungs` through `points` (n, 3), in LPS mm by fissure, and divide the lungs."""
        _require_points_in_lungs(points, lungs)

        def segment_lung(lung: LungMeasurements) -> tuple[list[Structure], list[Fissure]]:
            fits = fit_fissures(lung.prior, lung.bands, points)
            masks = divide_lung(lung.mask, lung.prior.labels, {name: fit.surface for name, fit in fits.items()})
            return (
                [_build_lobe(label, mask) for label, mask in masks.items() if mask.array.any()],
                [
                    Fissure.from_fit(name, fit, grid, slice_spacing_mm, len(points.get(name, ())))
                    for name, fit in fits.items()
                    if fit.extent.any()
                ],
            )

        parts = map_parallel(segment_lung, lungs)
        structures = Structures(structure for lobes, _ in parts for structure in lobes)
        fissures = {str(fissure.name): fissure for _, each in parts for fissure in each}
        findings = [*lung_findings, *assess_lobe_volumes(structures, [lung.prior for lung in lungs])]
        quality = Quality.from_findings(findings).joined(*(fissure.quality for fissure in fissures.values()))
        return cls(structures, fissures, grid, tuple(lungs), tuple(lung_findings), slice_spacing_mm, quality=quality)

    def correct(self, *, left_oblique: Any = None, right_oblique: Any = None, right_horizontal: Any = None) -> Self:
        """Return the segmentation whose fissures pass through these points, without measuring the CT again.

        The arguments are those of `segment_lobes`, and so is the result. They replace any earlier points.
        """
        sources = {"left_oblique": left_oblique, "right_oblique": right_oblique, "right_horizontal": right_horizontal}
        points = load_fissure_points(sources, self.grid)
        new = self.from_lungs(self.lungs, points, self.grid, self.lung_findings, self.slice_spacing_mm)
        return replace(self, structures=new.structures, fissures=new.fissures, quality=new.quality)

    @property
    def absent(self) -> tuple[str, ...]:
        """The names of the lobes that are resected, collapsed or outside the scan."""
        return tuple(name for name in LOBES if name not in self.structures)

    @cached_property
    def labels(self) -> Volume:
        """`label_map` as a `Volume`."""
        return build_label_map(self.structures, [structure.label or 0 for structure in self.structures], self.grid)

    @property
    def label_map(self) -> sitk.Image:
        """An image on the CT's grid: 1 LUL, 2 LLL, 3 RUL, 4 RML, 5 RLL."""
        return self.labels.to_image()

    @cached_property
    def lobe_table(self) -> Table:
        """Each lobe's volume, and its percentage of both lungs."""
        volumes = dict.fromkeys(LOBES, 0.0) | {structure.name: structure.volume_ml for structure in self.structures}
        fields = Field("lobe", "Lobe"), Field("volume_ml", "Volume", "mL", 0), Field("percent", "Of the lungs", "%", 1)
        return Table.from_fields(fields, ((name, ml, 100 * ml / sum(volumes.values())) for name, ml in volumes.items()))

    @cached_property
    def fissure_table(self) -> Table:
        """Each fissure's completeness, area, uncertainty and verdict."""
        fields = (
            Field("fissure", "Fissure"),
            Field("completeness_percent", "Completeness", "%", 0),
            Field("area_cm2", "Area", "cm²", 0),
            Field("local_uncertainty_mm", "Uncertainty", "mm", 1),
            Field("verdict", "Verdict"),
        )
        rows = (
            (FISSURE_TITLES[name].capitalize(), *(getattr(fissure, field.key) for field in fields[1:]))
            for name, fissure in self.fissures.items()
        )
        return Table.from_fields(fields, rows)

    @property
    def headline_keys(self) -> tuple[str, ...]:
        return *(f"{name}_completeness_percent" for name in self.fissures), *(f"{name.lower()}_ml" for name in LOBES)

    def summary(self) -> Table:
        measures: list[tuple[Field, Cell]] = [
            (Field(f"{name.lower()}_ml", name, "mL"), volume_ml)
            for name, volume_ml in zip(LOBES, self.lobe_table.column("volume_ml"), strict=True)
        ]
        for name, title in FISSURE_TITLES.items():
            field = Field(f"{name}_completeness_percent", f"Completeness of the {title} fissure", "%")
            measures.append((field, self.fissures[name].completeness_percent if name in self.fissures else None))
        return Table.from_measures([*measures, (Field("seconds", "Time", "s"), self.seconds)], self.quality)

    def _build_outputs(self) -> dict[str, Output]:
        outputs: dict[str, Output] = {
            "lobes": Segmentation(list(self.structures), self.grid),
            "lobe_volumes": self.lobe_table,
            "fissure_completeness": self.fissure_table,
        }
        parts = [
            Structure.from_mask(f"{FISSURE_TITLES[name].capitalize()} fissure, {state}", mask, colour).with_role(
                "other", "computed"
            )
            for name, fissure in self.fissures.items()
            for mask, state, colour in zip(
                fissure.rasterize(), ("not seen", "seen"), (UNSEEN_COLOUR, SEEN_COLOUR), strict=True
            )
            if mask.array.any()
        ]
        if parts:
            outputs["fissures"] = Segmentation(parts, self.grid, cropped=True)
        if (scan := self.dicom_scan) and not self.quality.failed:

            def write_seg(path: Any) -> None:
                from lungreg.io.dicom.structures.seg_export import write_dicom_seg

                write_dicom_seg(self.structures, path, reference=scan.path, label="Lobes")

            outputs["lobes_seg.dcm"] = FileOutput(write_seg)
            outputs["lobes_rtstruct.dcm"] = DicomFiles().export_structures(self.structures, scan, "Lobes")
        return outputs
