"""The results of the simulations."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import SimpleITK as sitk

from lungreg.core.grid import Array
from lungreg.core.table import Field, Measure, Table
from lungreg.core.volume import Volume
from lungreg.io.images import write_image
from lungreg.tasks.outputs import FileOutput, Output, PointsOutput
from lungreg.tasks.result import Result

if TYPE_CHECKING:
    from .thorax import Thorax

STUDY_IMAGES = ("ct", "lobes", "ventilation", "perfusion")


def compute_frame_phase(index: int, count: int) -> float:
    """The phase, from 0 at inhale to 1 at exhale, of frame `index` among `count` over one breath."""
    return math.sin(math.pi * index / count) ** 2


@dataclass(frozen=True, eq=False)
class SpectStudy:
    """A simulated CT at inhale with its lobe label map, a V/Q SPECT, and the ground truth."""

    ct: sitk.Image
    lobes: sitk.Image
    ventilation: sitk.Image
    perfusion: sitk.Image
    true_percent: dict[str, dict[str, float]]  # by tracer, then by lobe
    ct_points: Array  # [n, xyz] in LPS mm
    spect_points: Array  # their true positions in the SPECT
    spect_ct: sitk.Image | None = None  # the scanner's own low-dose CT

    def list_true_measures(self) -> list[Measure]:
        """`true_percent` as rows of a summary."""
        return [
            (Field(f"{tracer}_{lobe.lower()}_percent", f"True {tracer}, {lobe}", "%"), percent)
            for tracer, percents in self.true_percent.items()
            for lobe, percent in percents.items()
        ]


@dataclass(frozen=True, eq=False, repr=False)
class Sample(Result):
    """A simulated patient's files, with the ground truth as its summary."""

    files: dict[str, Output]
    truth: list[Measure]

    def summary(self) -> Table:
        return Table.from_measures(self.truth)

    def _build_outputs(self) -> dict[str, Output]:
        return self.files


@dataclass(frozen=True, eq=False, repr=False)
class SimulatedPatient(Result):
    """A phantom and its V/Q study. `frames` is the number of CT frames that `save` writes."""

    thorax: Thorax
    study: SpectStudy
    frames: int

    def summary(self) -> Table:
        return Table.from_measures(self.study.list_true_measures())

    def _write_truth(self, path: Path) -> None:
        truth = {f"{tracer}_percent": percents for tracer, percents in self.study.true_percent.items()}
        path.write_text(json.dumps(truth, indent=2), encoding="utf-8")

    def _write_frame(self, phase: float, frame: int, path: Path) -> None:
        write_image(self.thorax.ct(phase, seed=frame), path)

    def _build_outputs(self) -> dict[str, Output]:
        study = self.study
        outputs: dict[str, Output] = {n: Volume.from_image(getattr(study, n)) for n in STUDY_IMAGES}
        if study.spect_ct is not None:
            outputs["spect_ct"] = Volume.from_image(study.spect_ct)
        outputs["truth_ct_points"] = PointsOutput(study.ct_points)
        outputs["truth_spect_points"] = PointsOutput(study.spect_points)
        outputs["truth.json"] = FileOutput(self._write_truth)
        for frame in range(self.frames):  # each is computed when it is written, to limit memory
            phase, name = compute_frame_phase(frame, self.frames), f"frame_{frame:02}"
            outputs[f"{name}.nrrd"] = FileOutput(partial(self._write_frame, phase, frame))
            outputs[f"{name}_landmarks"] = PointsOutput(self.thorax.move(study.ct_points, phase))
        return outputs
