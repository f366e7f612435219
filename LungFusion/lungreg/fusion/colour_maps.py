"""The diverging colour map of the V/Q ratio and of a change of function."""

import numpy as np

from lungreg.core.grid import Array

_DIVERGING_COLOURS = np.array(
    [(0.1, 0.3, 0.9), (0.55, 0.7, 0.95), (0.85, 0.85, 0.85), (0.95, 0.6, 0.45), (0.8, 0.05, 0.1)]
)


def map_diverging_colours(levels: Array) -> Array:
    """Return [..., rgb] for `levels` from -1 (blue) over 0 (light grey) to 1 (red)."""
    positions = np.linspace(-1, 1, len(_DIVERGING_COLOURS))
    return np.stack([np.interp(levels, positions, channel) for channel in _DIVERGING_COLOURS.T], axis=-1)


def blend_diverging_map(background: Array, levels: Array, mask: Array) -> Array:
    """Return [..., rgb]: `levels` from -1 to 1 inside `mask`, and elsewhere the brightness `background`, dimmed."""
    return np.where(mask[..., None], map_diverging_colours(levels), 0.5 * background[..., None])
