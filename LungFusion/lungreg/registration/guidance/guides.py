"""The pairs of points and of contours with which a user corrects a registration."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lungreg.core.errors import InputError, require_range
from lungreg.core.grid import Array, Grid, apply_matrix
from lungreg.core.landmarks import require_inside
from lungreg.core.structures.roles import index_by_name
from lungreg.core.structures.structure import Structure, resample_mask
from lungreg.core.volume import Volume
from lungreg.io.inputs import load_points, load_structures
from lungreg.registration.planar import SlicePair, compute_planar_frame
from lungreg.tasks.alignment import require_some_inside

# These limits keep a correction to seconds.
_MAX_POINTS = 500
_MAX_CONTOURS = 30
_RADIUS_RANGE_MM = 10.0, 200.0
_ROLES = "fixed", "moving"


@dataclass(frozen=True, eq=False)
class Guides:
    """Each tuple is (fixed, moving), with partners in the same order. Points are (n, 3) in LPS mm."""

    points: tuple[Array, Array]
    contours: tuple[Sequence[Structure], Sequence[Structure]]
    support_radius_mm: float | None = None

    def to_planar_frames(self, slices: SlicePair) -> Guides:
        """Transform the guides to the planar frames in which `slices` are registered."""
        points, contours = [], []
        for image, positions, structures in zip(slices, self.points, self.contours, strict=True):
            to_planar, grid = np.linalg.inv(compute_planar_frame(image)), image.grid
            points.append(apply_matrix(to_planar, positions) * (1, 1, 0))
            masks = (Volume(resample_mask(s.mask, grid), grid.transform(to_planar)) for s in structures)
            contours.append([Structure.from_mask(s.name, m) for s, m in zip(structures, masks, strict=True)])
        return Guides((points[0], points[1]), (contours[0], contours[1]), self.support_radius_mm)


def load_guides(
    points: tuple[Any, Any],
    contours: tuple[Any, Any],
    radius_mm: float | None,
    grids: tuple[Grid, Grid],
    *,
    in_2d: bool,
) -> Guides | None:
    """Load and validate the guide arguments of `register`; None if there are none. Each tuple is (fixed, moving)."""
    for arguments, kind in ((points, "points"), (contours, "contours")):
        if (arguments[0] is None) != (arguments[1] is None):
            raise InputError(f"Guide {kind} come in pairs; give the fixed and the moving ones.")
    if points[0] is None and contours[0] is None:
        if radius_mm is not None:
            raise InputError("A reach needs guides; give points or contours, or leave it out.")
        return None
    if radius_mm is not None:
        require_range("The guides' reach", radius_mm, *_RADIUS_RANGE_MM)
    return Guides(
        (np.empty((0, 3)),) * 2 if points[0] is None else _load_point_pairs(points, grids, in_2d),
        ((), ()) if contours[0] is None else _load_contour_pairs(contours, grids),
        radius_mm,
    )


def _load_point_pairs(arguments: tuple[Any, Any], grids: tuple[Grid, Grid], in_2d: bool) -> tuple[Array, Array]:
    sides = []
    for side, grid, role in zip(arguments, grids, _ROLES, strict=True):
        sides.append(load_points(side, f"The {role} guide points", grid, in_2d=in_2d))
        require_inside(sides[-1], grid, role, "guide points")
    fixed, moving = sides
    if len(fixed) != len(moving):
        raise InputError(
            f"There are {len(fixed)} fixed and {len(moving)} moving guide points; "
            "give each its partner, in the same order."
        )
    if len(fixed) > _MAX_POINTS:
        raise InputError(f"There are {len(fixed)} guide points; give at most {_MAX_POINTS}.")
    return fixed, moving


def _load_contour_pairs(
    arguments: tuple[Any, Any], grids: tuple[Grid, Grid]
) -> tuple[list[Structure], list[Structure]]:
    """Pair each contour of the smaller set by name. Two single contours are a pair whatever their names."""
    fixed, moving = (
        index_by_name(load_structures(side, f"The {role} guide segmentation"), f"{role} guide")
        for side, role in zip(arguments, _ROLES, strict=True)
    )
    if len(fixed) == len(moving) == 1:
        moving = dict(zip(fixed, moving.values(), strict=True))
    smaller, larger = sorted((fixed, moving), key=len)
    if unpaired := [structure.name for key, structure in smaller.items() if key not in larger]:
        raise InputError(f"The guide contour {unpaired[0]!r} has no partner; give partners the same name or label.")
    if len(smaller) > _MAX_CONTOURS:
        raise InputError(f"There are {len(smaller)} guide contours; give at most {_MAX_CONTOURS}.")
    pairs = [fixed[key] for key in smaller], [moving[key] for key in smaller]
    for side, grid, role in zip(pairs, grids, _ROLES, strict=True):
        for structure in side:
            require_some_inside([structure], grid, f"the {role} image")
    return pairs
