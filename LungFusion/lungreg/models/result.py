"""A statistical deformation model. It loads and draws without numba."""

from __future__ import annotations

import io
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.typing import ArrayLike

from lungreg.core.errors import InputError
from lungreg.core.grid import Array, Grid
from lungreg.core.quality import UNCODED, Finding
from lungreg.core.table import Field, Measure, Table
from lungreg.core.volume import Volume
from lungreg.io.output import is_file_output, stage_file
from lungreg.io.paths import PathLike
from lungreg.tasks.outputs import FileOutput, Output
from lungreg.tasks.result import Result

from .settings import MODEL_FILE_SIGNATURE

if TYPE_CHECKING:
    from lungreg.numerics.masks.meshes import Surface

MODEL_FORMAT_VERSION = 1
MODEL_FILE = "model.npz"  # in an output directory
_SIGNIFICANCE_LEVEL = 0.05


@dataclass(frozen=True)
class Subject:
    """One training shape or breath. Its name is not saved with the model, since it may be a patient's."""

    name: str
    dice: float | None = None  # of its correspondence
    exclusion: Finding | None = None  # why it was not used

    @property
    def left_out(self) -> str:
        """The message of `exclusion`; empty if the subject was used."""
        return self.exclusion.message if self.exclusion else ""


@dataclass(frozen=True, eq=False, repr=False)
class DeformationModel(Result):
    """A point q of the reference shape goes to q + mean(q) + sum of weight[k] * modes[k](q).

    Fields are [z, y, x, 3] in mm on `grid`. Each mode is one standard deviation.
    """

    COMPUTED = (*Result.COMPUTED, "normality")  # scipy.stats takes seconds to import

    kind: Literal["people", "breathing"]
    grid: Grid
    mean: Array
    modes: Array
    mode_axes: tuple[str, ...]  # "xyz" for a joint mode, else the one axis that it moves
    reference: Volume  # the shape's occupancy of each voxel, from 0 to 255
    variance_shares: Array  # of each mode
    scores: Array  # [sample, mode]: the training weights
    leave_one_out_mm: Array  # for an unseen sample, with 0, 1, 2 ... modes
    subjects: tuple[Subject, ...]
    credit: str = ""

    def __repr__(self) -> str:
        return f"<DeformationModel: {self.kind}, {len(self.modes)} modes>"

    @property
    def left_out(self) -> dict[str, str]:
        """The reason for each subject that was not used."""
        return {subject.name: subject.left_out for subject in self.subjects if subject.exclusion}

    @property
    def cumulative_variance(self) -> Array:
        return np.cumsum(self.variance_shares)

    @cached_property
    def normality(self) -> Array:
        """Shapiro and Wilk's p for each mode's weights; a small one is evidence against a normal distribution."""
        from scipy import stats

        return np.array([stats.shapiro(column).pvalue if len(column) >= 3 else np.nan for column in self.scores.T])

    def normal_plot(self, mode: int) -> tuple[Array, Array]:
        """Normal quantiles, and the mode's ordered weights; they lie on a line if the distribution is normal."""
        from scipy import special

        count = len(self.scores)
        return special.ndtri((np.arange(count) + 0.625) / (count + 0.25)), np.sort(self.scores[:, mode])

    def field(self, weights: ArrayLike = ()) -> Volume:
        """The displacement for weights of the first modes, in standard deviations."""
        weights = np.array(weights, np.float32, ndmin=1)
        if len(weights) > len(self.modes):
            raise InputError(f"The model has {len(self.modes)} modes; give no more weights than that.")
        return Volume(self.mean + np.tensordot(weights, self.modes[: len(weights)], 1), self.grid)

    @cached_property
    def _reference_surface(self) -> Surface:
        from lungreg.numerics.masks.meshes import Surface

        return Surface.from_mask(self.reference.with_values(self.reference.array / 255))

    def surface(self, weights: ArrayLike = ()) -> Surface:
        """The reference shape's surface, deformed."""
        from scipy import ndimage

        mesh, field = self._reference_surface, self.field(weights).array
        indices = self.grid.index(mesh.points).T[::-1]
        displacements = [ndimage.map_coordinates(field[..., c], indices, order=1, mode="nearest") for c in range(3)]
        return type(mesh)(mesh.points + np.transpose(displacements), mesh.triangles)

    def mode_table(self) -> Table:
        """Each mode's variance, normality and leave-one-out error."""
        columns = {
            Field("mode", "Mode"): range(1, len(self.modes) + 1),
            Field("axes", "Axes"): self.mode_axes,
            Field("variance_percent", "Variance", "%"): (100 * self.variance_shares).tolist(),
            Field("cumulative_percent", "Cumulative", "%"): (100 * self.cumulative_variance).tolist(),
            Field("normality_p", "Normality p"): self.normality.tolist(),
            Field("leave_one_out_mm", "Leave-one-out", "mm"): self.leave_one_out_mm[1:].tolist(),
        }
        return Table.from_fields(list(columns), zip(*columns.values(), strict=True))

    @property
    def headline_keys(self) -> tuple[str, ...]:
        return "subject_count", "mode_count", "non_normal_count", "variance_percent", "mean_only_mm", "all_modes_mm"

    def summary(self) -> Table:
        dices = [subject.dice for subject in self.subjects if subject.dice is not None and not subject.exclusion]
        non_normal_count = int((self.normality < _SIGNIFICANCE_LEVEL).sum())
        measures: list[Measure] = [
            (Field("kind", "Kind"), self.kind),
            (Field("subject_count", "Subjects used"), len(self.subjects) - len(self.left_out)),
            *((Field("left_out", f"Left out: {name}"), reason) for name, reason in self.left_out.items()),
            (Field("min_dice", "Lowest Dice of a correspondence"), min(dices, default=None)),
            (Field("mode_count", "Modes"), len(self.modes)),
            (Field("variance_percent", "Variance kept", "%"), 100 * float(self.cumulative_variance[-1])),
            (Field("non_normal_count", f"Modes not normal (p < {_SIGNIFICANCE_LEVEL})"), non_normal_count),
            (Field("mean_only_mm", "Leave-one-out error, mean only", "mm"), float(self.leave_one_out_mm[0])),
            (Field("all_modes_mm", "Leave-one-out error, all modes", "mm"), float(self.leave_one_out_mm[-1])),
        ]
        return Table.from_measures(measures + [(Field("credit", "Credit"), self.credit)] * bool(self.credit))

    def to_bytes(self) -> bytes:
        """The content of its .npz file."""
        about: dict[str, object] = {
            "kind": self.kind,
            "mode_axes": self.mode_axes,
            "subjects": [{"dice": s.dice, "left_out": s.left_out} for s in self.subjects],
            "credit": self.credit,
        }
        if any(s.exclusion and s.exclusion.code != UNCODED for s in self.subjects):
            about["exclusions"] = [s.exclusion and s.exclusion.to_record() for s in self.subjects]
        file = io.BytesIO()
        np.savez_compressed(
            file,
            format_version=MODEL_FORMAT_VERSION,
            about=json.dumps(about),
            grid_to_world=self.grid.to_world,
            mean=self.mean,
            modes=self.modes.astype(np.float16),  # lossless, since training rounds them to float16
            reference=self.reference.array,
            reference_to_world=self.reference.grid.to_world,
            variance_shares=self.variance_shares,
            scores=self.scores,
            leave_one_out_mm=self.leave_one_out_mm,
        )
        return file.getvalue()

    def _build_outputs(self) -> dict[str, Output]:
        return {MODEL_FILE: FileOutput(lambda path: path.write_bytes(self.to_bytes()))}

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write one .npz file, which `lungreg.load_model` reads.

        A `path` without a suffix is a directory, which also gets the summary and the report.
        """
        if not is_file_output(Path(path)):
            return super().save(path, overwrite=overwrite)
        inputs = list(map(Path, self.call.input_paths))
        with stage_file(Path(path), overwrite=overwrite, inputs=inputs, mark=MODEL_FILE_SIGNATURE) as scratch:
            scratch.write_bytes(self.to_bytes())
