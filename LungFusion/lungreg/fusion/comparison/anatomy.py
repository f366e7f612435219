"""Maps the earlier study's CT to the later one's."""

import numpy as np

from lungreg.core.progress import Progress
from lungreg.core.quality import Quality
from lungreg.numerics.filters import blur
from lungreg.numerics.interpolation import sample
from lungreg.numerics.mapping import Mapping
from lungreg.registration.task import register

from .study import FunctionStudy

_SIGMA_MM = 3.0  # evens out the blur of two different resamplings
_MAX_RELATIVE_DIFFERENCE = 0.2  # of the lungs' contrast, between two copies of one CT


def is_same_ct(before: FunctionStudy, after: FunctionStudy) -> bool:
    """Return whether the two CTs have the same values at the same points of the lungs."""
    points = before.lungs.points[before.lungs.sample_indices]
    first, second = (
        sample(ct.with_values(blur(ct.array, _SIGMA_MM / ct.grid.spacing)), points) for ct in (before.ct, after.ct)
    )
    return bool(np.std(first - second) < _MAX_RELATIVE_DIFFERENCE * np.std(first))


def compute_lobe_overlap(before: FunctionStudy, after: FunctionStudy, mapping: Mapping) -> float | None:
    """Return the mean Dice of the lobes that both studies have, through `mapping`; None if there are none."""
    if before.table.has_zones or after.table.has_zones:
        return None
    points = before.lungs.points[before.lungs.sample_indices]
    first, second = before.find_memberships(points), after.find_memberships(mapping.move(points))
    pairs = [(first[name], second[name]) for name in before.table.rows if name in first and name in second]
    scores = [2 * (a & b).sum() / (a.sum() + b.sum()) for a, b in pairs if a.any() and b.any()]
    return float(np.mean(scores)) if scores else None


def register_anatomy(before: FunctionStudy, after: FunctionStudy, progress: Progress) -> tuple[Mapping, Quality | None]:
    """Return the mapping from the CT of `before` to that of `after`, and its verdict; None if they are one CT."""
    if is_same_ct(before, after):
        return Mapping(after=np.eye(4)), None
    registration = register(before.ct, after.ct, progress=progress)
    return registration.mapping, registration.quality
