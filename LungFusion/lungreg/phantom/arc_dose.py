"""The dose of the phantom's treatment plans."""

import numpy as np
from scipy.special import expit

from lungreg.core.grid import Array, Grid

_BEAM_COUNT, _BEAM_ATTENUATION_PER_MM = 9, 0.003
_PENUMBRA_MM = 2.0  # the scale of the logistic function: 5.5 mm from 80% to 20%


def compute_arc_dose(grid: Grid, centre: Array, radius_mm: float, centre_gy: float) -> Array:
    """A geometric model of circular coplanar beams, whose 50% edges lie `radius_mm` from their axes."""
    x, y, z = np.moveaxis((grid.get_points() - centre).astype(np.float32), -1, 0)
    dose = np.zeros(grid.shape, np.float32)
    for angle in np.linspace(0, 2 * np.pi, _BEAM_COUNT, endpoint=False).tolist():
        cos, sin = float(np.cos(angle)), float(np.sin(angle))
        off_axis, depth = np.hypot(x * cos - y * sin, z), x * sin + y * cos
        dose += expit((radius_mm - off_axis) / _PENUMBRA_MM) * np.exp(-_BEAM_ATTENUATION_PER_MM * depth)
    return dose * np.float32(centre_gy / _BEAM_COUNT)
