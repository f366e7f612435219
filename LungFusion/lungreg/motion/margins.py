"""PTV margins: their validation, and the van Herk recipe for a target at its mid-position."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from lungreg.core.errors import InputError, require_range
from lungreg.core.grid import Array
from lungreg.core.table import Cell, Field, Table

from .paths import RANGE_FIELDS, STRUCTURE_FIELD
from .settings import DEFAULT_ISODOSE_PERCENT, LUNG_PENUMBRA_MM

_SYSTEMATIC_FACTOR = 2.5  # the radius that holds 90% of a 3D normal distribution
_MAX_MARGIN_MM, _MAX_ERROR_MM = 50.0, 15.0
_FIELDS = (
    STRUCTURE_FIELD,
    Field("axis", "Axis"),
    Field("motion_sd_mm", "Breathing SD", "mm", 1),
    Field("static_margin_mm", "Margin without breathing", "mm", 1),
    Field("margin_mm", "Margin", "mm", 1),
)
_SIDES = ("Right", "Left"), ("Anterior", "Posterior"), ("Inferior", "Superior")


def parse_margins(margin_mm: float | Sequence[float]) -> Array:
    """From 1, 3 or 6 numbers to [xyz, (negative direction, positive direction)] in LPS mm."""
    values = np.array(margin_mm, float, ndmin=1)
    if values.shape not in ((1,), (3,), (6,)):
        raise InputError(
            "The margin needs 1 number, 3 (left-right, front-back, head-foot) or 6 "
            "(right, left, anterior, posterior, inferior, superior)."
        )
    for value in values:
        require_range("A margin in mm", value, 0, _MAX_MARGIN_MM)
    return np.repeat(values, 6 // len(values)).reshape(3, 2)


def _parse_errors(name: str, error_mm: float | Sequence[float]) -> Array:
    values = np.array(error_mm, float, ndmin=1)
    if values.shape not in ((1,), (3,)):
        raise InputError(f"{name} needs 1 number or 3 (left-right, front-back, head-foot).", options=[name])
    for value in values:
        require_range(name, value, 0, _MAX_ERROR_MM)
    return np.resize(values, 3)


@dataclass(frozen=True, eq=False)
class MarginRecipe:
    """M = 2.5 Σ + β (sqrt(σ² + motion² + penumbra²) - penumbra) along each axis, in mm."""

    linear_mm: Array  # [xyz, direction]: 2.5 Σ, or the user's whole set-up margin
    random_error_mm: Array  # [xyz]; 0 with a set-up margin
    isodose_percent: float
    penumbra_mm: float
    systematic_error_mm: Array | None = None  # [xyz]; None with a set-up margin

    def compute_margins_mm(self, motion_sd_mm: Array) -> Array:
        """[xyz, (negative direction, positive direction)], for a target whose position has the SD [xyz]."""
        beta = NormalDist().inv_cdf(self.isodose_percent / 100)
        blur_mm = np.sqrt(self.random_error_mm**2 + motion_sd_mm**2 + self.penumbra_mm**2)
        return np.asarray(self.linear_mm + beta * (blur_mm - self.penumbra_mm)[:, None])

    def build_table(self, motion_sds_mm: Sequence[tuple[str, Array]]) -> Table:
        """For each target's name and SD [xyz], one row for each axis; two if its directions differ."""
        rows: list[tuple[Cell, ...]] = []
        static_mm = self.compute_margins_mm(np.zeros(3)).tolist()
        for name, sd_mm in motion_sds_mm:
            for axis, margins_mm in enumerate(self.compute_margins_mm(sd_mm).tolist()):
                labels = _SIDES[axis] if margins_mm[0] != margins_mm[1] else (RANGE_FIELDS[axis].name,)
                for side, label in enumerate(labels):
                    rows.append((name, label, float(sd_mm[axis]), static_mm[axis][side], margins_mm[side]))
        return Table.from_fields(_FIELDS, rows)


def resolve_margin_recipe(
    margins_mm: Array | None,
    systematic_error_mm: float | Sequence[float] | None,
    random_error_mm: float | Sequence[float] | None,
    isodose_percent: float,
    penumbra_mm: float,
    *,
    has_mid_position: bool,
) -> MarginRecipe | None:
    """From the arguments of `track`; None if it makes no mid-position PTV.

    Without set-up errors, `margins_mm` from `parse_margins` stands for their terms. The square root is concave,
    so the result is then at least the recipe's for any errors that give `margins_mm` on a static target.
    """
    if (systematic_error_mm is None) != (random_error_mm is None):
        raise InputError("The van Herk margin needs systematic_error_mm and random_error_mm; give both, even if 0.")
    require_range("isodose_percent", isodose_percent, 50, 99)
    require_range("penumbra_mm", penumbra_mm, 1, _MAX_ERROR_MM)
    if systematic_error_mm is not None and random_error_mm is not None:
        if not has_mid_position:
            raise InputError("systematic_error_mm and random_error_mm have no effect without mid_position; omit them.")
        systematic_mm = _parse_errors("systematic_error_mm", systematic_error_mm)
        linear_mm = np.outer(systematic_mm, [_SYSTEMATIC_FACTOR] * 2)
        random_mm = _parse_errors("random_error_mm", random_error_mm)
        return MarginRecipe(linear_mm, random_mm, isodose_percent, penumbra_mm, systematic_mm)
    if margins_mm is not None and has_mid_position:
        return MarginRecipe(margins_mm, np.zeros(3), isodose_percent, penumbra_mm)
    if (isodose_percent, penumbra_mm) != (DEFAULT_ISODOSE_PERCENT, LUNG_PENUMBRA_MM):
        raise InputError(
            "isodose_percent and penumbra_mm have no effect without a mid-position PTV; "
            "give systematic_error_mm and random_error_mm with mid_position, or omit them."
        )
    return None


def compute_motion_sd_mm(path: Array, weights: Array) -> Array:
    """[xyz]: the standard deviation of the positions `path` [phase, xyz], under `weights` that sum to 1."""
    return np.asarray(np.sqrt(weights @ (path - weights @ path) ** 2))
