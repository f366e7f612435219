"""Validation of landmarks, and the tolerances for their registration error."""

from collections.abc import Iterable

import numpy as np

from .errors import InputError
from .grid import Array, Grid
from .quality import Finding, create_warning

# AAPM TG-132 allows the largest voxel side. The cap is ours, so that thick slices do not loosen the limit.
_MAX_TOLERANCE_MM = 3.0
_DEFAULT_TOLERANCE_MM = 2.0
# TG-132's limits for a deformable registration, as Latifi et al. quote them (JACMP 19(4), 2018).
MAX_MEAN_ERROR_MM, MAX_ERROR_MM = 2.0, 5.0
_BOUNDARY_MARGIN_MM = 3.0  # a landmark may be placed on the boundary of a scan


def get_voxel_size_mm(grid: Grid) -> float:
    """The largest side of a voxel; of a single slice, the largest within it."""
    return float(grid.spacing[np.greater(grid.size, 1)].max(initial=grid.spacing.min()))


def compute_tolerance_mm(images: Iterable[Grid]) -> float:
    """The tolerance for a mean target registration error (TRE) or surface distance on these grids."""
    voxel_mm = max(map(get_voxel_size_mm, images), default=_DEFAULT_TOLERANCE_MM)
    return min(voxel_mm, _MAX_TOLERANCE_MM)


def assess_landmark_outliers(fixed: Array, errors_mm: Array, numbers: Array | None = None) -> list[Finding]:
    """Return one warning if any TRE exceeds `MAX_ERROR_MM`, else none.

    An outlier is no failure: a misplaced pair and a local registration error are indistinguishable.

    Parameters
    ----------
    fixed, errors_mm
        The fixed landmarks (n, 3) in LPS mm, and their TREs (n,).
    numbers
        Their row numbers (n,), for the message.
    """
    if not (outlier_count := np.count_nonzero(errors_mm > MAX_ERROR_MM)):
        return []
    index = errors_mm.argmax()
    warning = create_warning(
        "landmark_outliers",
        "The landmark error exceeds {limit_mm:g} mm at {outlier_count} of {landmark_count} landmarks, and is "
        + ("{max_error_mm:.1f} mm" if numbers is None else "{max_error_mm:.1f} mm for landmark {number}")
        + " at {location} (LPS); check the landmark pairs and the registration there.",
        fixed[index],
        limit_mm=MAX_ERROR_MM,
        outlier_count=outlier_count,
        landmark_count=len(errors_mm),
        max_error_mm=errors_mm[index],
        number=index + 1 if numbers is None else numbers[index],
    )
    return [warning]


def require_inside(points: Array, grid: Grid, role: str, kind: str = "landmarks") -> None:
    """Raise `InputError` if any of `points` (n, 3), in LPS mm, lies outside `grid`.

    The common causes are RAS coordinates and voxel indices. `role` ("fixed" or "moving") and `kind`
    name the points in the message.
    """
    margin = 0.5 + _BOUNDARY_MARGIN_MM / grid.spacing
    indices = grid.index(points)
    outside = ((indices < -margin) | (indices > np.array(grid.size) - 1 + margin)).any(axis=1)
    if outside.any():
        raise InputError(
            f"{outside.sum()} of the {len(points)} {role} {kind} lie outside the {role} image, "
            f"first number {outside.argmax() + 1}; give them in LPS millimetres."
        )
