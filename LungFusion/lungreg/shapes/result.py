"""The result of `align_shapes`."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from lungreg.core.grid import Array, Grid
from lungreg.core.structures.structure import resample_mask
from lungreg.core.table import Field, Table
from lungreg.core.volume import Volume
from lungreg.numerics.masks.shapes import split_shape
from lungreg.numerics.masks.voxels import encode_runs, pack_mask
from lungreg.tasks.alignment import Alignment
from lungreg.tasks.outputs import Output, Segmentation
from lungreg.tasks.result import make_local_field

from .indices import OverlapIndices


@dataclass(frozen=True, eq=False, repr=False)
class ShapeAlignment(Alignment):
    """The target is the fixed shape, the source the moving one."""

    target: Volume
    source: Volume
    source_parts: Any = make_local_field()  # the source as it was given, with its structures

    COMPUTED = (*Alignment.COMPUTED, "indices")

    @property
    def matrix(self) -> Array:
        """4 x 4, from the target's points to the source's."""
        assert self.mapping.after is not None
        return self.mapping.after

    @property
    def scale(self) -> float:
        """The source's size over the target's."""
        return float(np.cbrt(np.linalg.det(self.matrix)))

    @property
    def angle_degrees(self) -> float:
        """The angle of the rotation."""
        return float(np.degrees(Rotation.from_matrix(self.matrix[:3, :3] / self.scale).magnitude()))

    @cached_property
    def _aligned(self) -> Volume:
        return self.source.transform(np.linalg.inv(self.matrix))

    @cached_property
    def _aligned_ends(self) -> Array:
        """The end points (n, 3) of the aligned source's runs of voxels, whose hull contains it."""
        first, lengths = encode_runs(pack_mask(self.source.array))
        return self._aligned.grid.to_physical(np.r_[first, first + np.outer(lengths - 1, (1, 0, 0))])

    @cached_property
    def output_grid(self) -> Grid:
        """The target's grid, extended to contain the aligned source."""
        return self.fixed_grid.extend_to_points(self._aligned_ends)

    @cached_property
    def indices(self) -> OverlapIndices:
        """Of the aligned source against the target, on `output_grid`. Computed on first use."""
        bounds = Grid.from_points(self._aligned_ends, self.fixed_grid.axes, self._aligned.grid.spacing.sum())
        box = self.output_grid.crop_to_points(np.r_[bounds.corners, self.target.grid.corners])
        target = Volume(resample_mask(self.target, box), box)
        return OverlapIndices.from_masks(target, resample_mask(self._aligned, box), self.output_grid)

    @property
    def headline_keys(self) -> tuple[str, ...]:
        return "overlap", "hausdorff_mm", "scale", "angle_degrees"

    def summary(self) -> Table:
        measures = [
            (Field("inner_product", "Inner product"), self.indices.inner_product),
            (Field("overlap", "Overlap (Jaccard)"), self.indices.overlap),
            (Field("accuracy", "Accuracy"), self.indices.accuracy),
            (Field("sensitivity", "Sensitivity"), self.indices.sensitivity),
            (Field("specificity", "Specificity"), self.indices.specificity),
            (Field("hausdorff_mm", "Hausdorff distance", "mm"), self.indices.hausdorff_mm),
            (Field("scale", "Source's size over the target's"), self.scale),
            (Field("angle_degrees", "Rotation", "degrees"), self.angle_degrees),
            (Field("seconds", "Time", "s"), self.seconds),
        ]
        return Table.from_measures(measures, self.quality)

    def _build_outputs(self) -> dict[str, Output]:
        aligned, _ = self.propagate_structures(split_shape(self.source_parts, "The source shape"))
        return {"transform": self.mapping, "aligned": Segmentation(aligned, self.output_grid)}
