"""The effect of guides on a registration, and which measurements are not independent of them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial import KDTree

from lungreg.core.grid import Array, apply_matrix
from lungreg.core.table import Field, Measure, Table

type ImageSupport = Literal["redundant", "confirmed", "unconfirmed"]

SAMPLES_PER_CONTOUR = 200
_COINCIDENCE_MM = 5.0  # at this distance from a guide, the field still gets two thirds of its correction or more
_INFLUENCE_RADIUS_MM, _MAX_INFLUENCED_FRACTION = 15.0, 0.25
_MIN_COINCIDENT_SAMPLES = 20  # a lobe has more of a guiding lung's samples on its outline
_SUPPORT_LABELS = {"redundant": "led there anyway", "confirmed": "confirm it", "unconfirmed": "do not confirm it"}
GUIDE_SUMMARY_FIELDS = (
    Field("guide_count", "Guides, not independent"),
    Field("max_initial_guide_residual_mm", "Guide miss before, largest", "mm"),
    Field("max_guide_residual_mm", "Guide miss, largest, not independent", "mm"),
)
_OUTCOME_FIELDS = (
    Field("guide", "Guide"),
    Field("initial_residual_mm", "Miss before", "mm"),
    Field("residual_mm", "Miss", "mm"),
    Field("support_radius_mm", "Reach", "mm"),
    Field("image_support", "The images"),
    Field("independent", "Independent"),
)


@dataclass(frozen=True)
class GuideOutcome:
    """One guide's residual before and after the correction. For a contour it is the mean surface distance."""

    name: str
    before_mm: float
    after_mm: float
    support_radius_mm: float
    image_support: ImageSupport  # "redundant" if the uncorrected field already met the guide


@dataclass(frozen=True, eq=False)
class GuideSummary:
    """The outcomes of all guides of a registration."""

    outcomes: tuple[GuideOutcome, ...]
    positions: Array  # (n, 3) in the fixed image: the guide points, and samples of the guide contours

    def transform(self, matrix: Array) -> GuideSummary:
        return replace(self, positions=apply_matrix(matrix, self.positions))

    def to_measures(self) -> list[Measure]:
        """Return the rows for the registration's summary."""
        values = len(self.outcomes), max(o.before_mm for o in self.outcomes), max(o.after_mm for o in self.outcomes)
        return list(zip(GUIDE_SUMMARY_FIELDS, values, strict=True))

    def to_table(self) -> Table:
        """Return one row for each guide."""
        rows = [
            (o.name, o.before_mm, o.after_mm, o.support_radius_mm, _SUPPORT_LABELS[o.image_support], "no")
            for o in self.outcomes
        ]
        return Table.from_fields(_OUTCOME_FIELDS, rows)


def are_guides(landmarks: ArrayLike, guide_positions: ArrayLike) -> Array:
    """Return for each landmark whether it coincides with a guide. Both are (n, 3) in the fixed image."""
    return np.asarray(KDTree(np.reshape(guide_positions, (-1, 3))).query(landmarks)[0] <= _COINCIDENCE_MM)


def is_guided(outline: Array, guide_positions: ArrayLike) -> bool:
    """Whether guides influenced much of an `outline`. Both are points (n, 3) in the fixed image."""
    if not (len(outline) and np.size(guide_positions)):
        return False
    is_near = KDTree(guide_positions).query(outline, distance_upper_bound=_INFLUENCE_RADIUS_MM)[0] < np.inf
    coincident_count = are_guides(guide_positions, outline[is_near]).sum()
    return bool(is_near.mean() > _MAX_INFLUENCED_FRACTION or coincident_count >= _MIN_COINCIDENT_SAMPLES)


def add_independence_column(table: Table, label: str, is_guide: Array) -> Table:
    """Append the column with the key "independent" to a table of landmarks, if any of them is a guide."""
    if not is_guide.any():
        return table
    rows = ((*row, "no" if flag else "yes") for row, flag in zip(table.rows, is_guide, strict=True))
    return Table.from_fields((*table.fields, Field("independent", label)), rows)
