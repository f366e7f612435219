"""The base of every result with a transform, and the assessment of the structures that it propagates."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import SimpleITK as sitk

from lungreg.core.consistency import check_consistency
from lungreg.core.errors import InputError
from lungreg.core.grid import Array, Grid
from lungreg.core.landmarks import require_inside
from lungreg.core.provenance import UNKNOWN, Provenance, attach_provenance, derive_provenance
from lungreg.core.quality import GOOD, Quality, create_warning
from lungreg.core.structures.structure import Structure, build_label_map, subsample_mask_points
from lungreg.core.validation import as_point_pairs, as_volume, expand_to_3d
from lungreg.core.volume import Volume
from lungreg.io.inputs import is_path, load_image, load_points, load_structures
from lungreg.io.segmentations import Structures
from lungreg.numerics.mapping import Mapping
from lungreg.numerics.masks.shapes import split_shape

from .kinds import ImageInput, PointsInput, StructuresInput
from .result import Result

# Our choice: above the fraction of a body or a cord that breathing moves out of a scan.
_MAX_TRUNCATED_FRACTION = 0.05


@dataclass(frozen=True, eq=False, repr=False)
class Alignment(Result):
    """A result with a transform. What is warped or propagated with it inherits its verdict."""

    mapping: Mapping
    fixed_grid: Grid
    moving_grid: Grid
    provenances: tuple[Provenance, Provenance] = field(default=(UNKNOWN, UNKNOWN), kw_only=True)

    @property
    def is_2d(self) -> bool:
        """Whether the images were 2D, so that the transforms are too. `mapping` is always 3D."""
        return False

    def _as_transform(self, mapping: Mapping) -> sitk.Transform:
        transform = mapping.to_transform(2 if self.is_2d else 3)
        return attach_provenance(transform, derive_provenance(UNKNOWN, self.quality))

    @cached_property
    def transform(self) -> sitk.Transform:
        """Takes a point of the fixed image to the moving one, in LPS mm, as `sitk.Resample` expects."""
        return self._as_transform(self.mapping)

    @cached_property
    def inverse_mapping(self) -> Mapping:
        return self.mapping.invert(self.moving_grid)

    @cached_property
    def inverse(self) -> sitk.Transform:
        """Takes a point of the moving image to the fixed one. Computed on first use."""
        return self._as_transform(self.inverse_mapping)

    def _check_consistency(self, name: str, source: object, allow_mismatch: bool) -> Quality:
        scans = dict(zip(("the fixed image", "the moving image"), self.provenances, strict=True))
        attached = [(name, source, "the moving image")]
        return check_consistency(scans, attached, allow_mismatch=allow_mismatch, one_patient=False)

    def attach_provenance(self, volume: Volume, *others: Quality) -> Volume:
        """A volume that was brought into the fixed space. A dose keeps its metadata."""
        provenance = derive_provenance(self.provenances[0], self.quality.joined(*others))
        return replace(volume, provenance=replace(provenance, dose=volume.provenance.dose))

    def warp(self, image: ImageInput, *, fill: float | None = None, allow_mismatch: bool = False) -> sitk.Image:
        """An image in the moving space on the fixed image's grid, interpolated linearly.

        Parameters
        ----------
        image
            Or its path. A label map is propagated label by label.
        fill
            For what it does not cover. By default air for CT, NaN for a dose, and else 0.
        allow_mismatch
            Take an image that names another patient or frame of reference than the moving one.
        """
        volume = as_volume(expand_to_3d(load_image(image)), "The image to warp")
        consistency = self._check_consistency("the image to warp", volume, allow_mismatch)
        if fill is None and volume.provenance.dose:
            fill = math.nan
        warped = replace(self.warp_volume(volume, fill), provenance=volume.provenance)
        result = self.attach_provenance(warped, consistency).to_image()
        return attach_provenance(result[:, :, 0], result.provenance) if self.is_2d else result

    def warp_volume(self, volume: Volume, fill: float | None = None) -> Volume:
        """`volume` resampled from the moving space to the fixed grid, with `fill` where it is undefined."""
        from lungreg.numerics.intensities import is_label_map, warp_intensities
        from lungreg.numerics.masks.propagation import propagate_structures

        if is_label_map(volume) and volume.array.any():
            parts = propagate_structures(split_shape(volume, "The image"), self.mapping, self.output_grid)
            labels = build_label_map(parts, [part.label or 1 for part in parts], self.fixed_grid)
            return labels.with_values(labels.array.astype(volume.array.dtype))
        return warp_intensities(volume, self.mapping, self.fixed_grid, fill)

    @property
    def output_grid(self) -> Grid:
        return self.fixed_grid

    def carry(self, structures: StructuresInput, *, allow_mismatch: bool = False) -> Structures:
        """Structures of the moving image on the fixed one, with their names, colours and overlaps.

        Each has a `quality`, which names the fraction of it that lies outside either image. After
        `register` it also says if the structure has changed, or lies where the error may be large.
        """
        loaded = load_structures(structures, "The structures")
        return self.propagate_structures(loaded, self._check_consistency("the structures", loaded, allow_mismatch))[0]

    def propagate_structures(self, structures: Sequence[Structure], *others: Quality) -> tuple[Structures, Quality]:
        """Moving `structures` in the fixed space, with `others` joined to their verdicts; and the new warnings."""
        from lungreg.numerics.masks.propagation import propagate_structures

        return assess_propagation(
            structures,
            propagate_structures(structures, self.mapping, self.output_grid),
            (self.moving_grid, self.output_grid),
            lambda points: self.inverse_mapping.move(points),
            derive_provenance(self.provenances[0], self.quality.joined(*others)),
            lambda before, after: self.assess_structure(after, before),
        )

    def assess_structure(self, fixed: Structure, moving: Structure) -> Quality:
        """The verdict on one structure, from its versions in the fixed and the moving image."""
        return GOOD

    def move_points(self, points: PointsInput) -> Array:
        """Points (n, 3) of the fixed image, where they lie in the moving one, in LPS mm."""
        fixed_points = load_points(points, "The points", self.fixed_grid, in_2d=self.is_2d)
        require_inside(fixed_points, self.fixed_grid, "fixed")
        axis_count = 3 if is_path(points) else np.asarray(points).shape[-1]
        return self.mapping.move(fixed_points)[:, :axis_count]

    def landmark_errors(self, fixed_points: PointsInput, moving_points: PointsInput) -> Array:
        """The distance in mm by which each fixed landmark misses its partner."""
        fixed, moving = as_point_pairs(
            load_points(fixed_points, "The fixed landmarks", self.fixed_grid, in_2d=self.is_2d),
            load_points(moving_points, "The moving landmarks", self.moving_grid, in_2d=self.is_2d),
        )
        return np.asarray(np.linalg.norm(self.move_points(fixed) - moving, axis=1))


def require_some_inside(structures: Sequence[Structure] | None, grid: Grid, image: str) -> None:
    """Raise `InputError` if no structure overlaps `grid`. `image` names the grid in the message."""
    if structures and not any(s.mask.crop_to_points(grid.corners).array.any() for s in structures):
        name = next(s.name for s in structures if s.mask.array.any())
        raise InputError(f"The structure {name} lies outside {image}; give the structures of that image.")


def _is_clear_of_boundary(mask: Volume, grid: Grid) -> bool:
    """A structure's box has a margin of one empty voxel, except where the image ends."""
    array, axes = mask.array, np.flatnonzero(np.greater(grid.shape, 1))
    return bool(array.any()) and not any(array.take((0, -1), axis).any() for axis in axes)


def assess_propagation(
    sources: Sequence[Structure],
    propagated: Sequence[Structure],
    grids: tuple[Grid, Grid],
    move: Callable[[Array], Array],
    provenance: Provenance,
    assess: Callable[[Structure, Structure], Quality] = lambda *_: GOOD,
) -> tuple[Structures, Quality]:
    """Give each propagated structure its verdict, with a warning if either image truncates it.

    Parameters
    ----------
    sources, propagated
        The structures before and after propagation, in the same order.
    grids, move
        The source and target grids, and the function that takes points (n, 3) from the first to the second.
    provenance
        Of the target image, with the verdict that each structure inherits.
    assess
        Returns a further verdict on a structure, from its source and its propagated version.

    Returns
    -------
    structures, quality
        `propagated` with their provenances, and the warnings on all of them.
    """
    structures, all_warnings = Structures(), []
    for before, after in zip(sources, propagated, strict=True):
        warnings = []
        if before.mask.array.any():
            points = subsample_mask_points(before.mask)
            is_covered = grids[0].contains(points)
            if is_covered.any() and not _is_clear_of_boundary(after.mask, grids[1]):
                is_covered &= grids[1].contains(move(points))
            if not is_covered.any():  # its displacement is unknown
                after = replace(after, mask=after.mask.with_values(np.zeros_like(after.mask.array)))
            if (fraction := 1 - is_covered.mean()) > _MAX_TRUNCATED_FRACTION:
                template = "{fraction:.0%} of {structure} lies outside an image, and is not known."
                warnings = [create_warning("structure_truncated", template, fraction=fraction, structure=before.name)]
        assessed = GOOD if warnings else assess(before, after)
        warnings += [replace(finding, severity="check") for finding in assessed.select_reasons().findings]
        quality = Quality.from_findings(warnings).joined(provenance.quality or GOOD, before.quality)
        derived = derive_provenance(provenance, quality)
        if assessed.figures:
            derived = replace(derived, quality=replace(quality.select_reasons(), figures=assessed.figures))
        structures.append(replace(after, provenance=derived))
        all_warnings += warnings
    return structures, Quality.from_findings(all_warnings)
