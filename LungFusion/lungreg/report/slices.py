"""Slices through volumes in radiological orientation, and their colour maps."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import Image

from lungreg.core.grid import Array, Grid
from lungreg.core.volume import Volume
from lungreg.numerics.intensities import estimate_hu_offset, sample_finite_values
from lungreg.numerics.interpolation import sample

from .charts import ColourBar

_VIEW_PIXELS = 400
_GAMMA = 0.75  # brightens the lung
MAGENTA, GREEN = (1, 0, 1), (0, 1, 0)
# For each view, the LPS directions of the image's columns and rows.
_VIEWS = {"Axial": ((1, 0, 0), (0, 1, 0)), "Coronal": ((1, 0, 0), (0, 0, -1)), "Sagittal": ((0, 1, 0), (0, 0, -1))}


@dataclass(frozen=True, eq=False)
class Plane:
    """The positions of a slice's pixels."""

    name: str
    points: Array  # [row, column, xyz], in LPS mm


def build_orthogonal_planes(point: Array, frame: Grid, pixels: int = _VIEW_PIXELS) -> list[Plane]:
    """Return the axial, coronal and sagittal planes through `point` that span `frame`, `pixels` long at most."""
    planes = []
    for name, directions in _VIEWS.items():
        right, down = np.array(directions, float)
        spans = [(frame.corners - point) @ direction for direction in (right, down)]
        step = max(np.ptp(span) for span in spans) / pixels
        columns, rows = (np.arange(span.min() + step / 2, span.max(), step) for span in spans)
        planes.append(Plane(name, point + columns[:, None] * right + rows[:, None, None] * down))
    return planes


class WindowedVolume:
    """A volume with a display window: -1000 to 500 HU for CT, else from its percentiles."""

    def __init__(self, volume: Volume) -> None:
        self._volume = volume
        self._offset = offset = estimate_hu_offset(volume)
        if offset is None:
            values = sample_finite_values(volume.array)
            self._low, self._high = map(float, np.percentile(values if values.size else 0, [0.5, 99.7]))
        else:
            self._low, self._high = -1000 - offset, 500 - offset

    def with_volume(self, volume: Volume) -> Self:
        """Return `volume` in the same window."""
        other = copy.copy(self)
        other._volume = volume
        return other

    def sample(self, points: Array) -> Array:
        """Return the brightness from 0 to 1 at `points` [..., xyz]; 0 outside the volume."""
        return np.asarray(self._apply_window(sample(self._volume, points)) * self._volume.grid.contains(points))

    def build_colour_bar(self, name: str = "", tint: Sequence[float] = (1, 1, 1)) -> ColourBar:
        """Return the window's legend, from black to the RGB colour `tint`."""
        offset = self._offset or 0
        kind, unit = ("Image", "stored value") if self._offset is None else ("CT", "HU")
        label, low, high = f"{name or kind} ({unit})", self._low + offset, self._high + offset
        return ColourBar(label, low, high, lambda values: self._apply_window(values - offset)[:, None] * tint)

    def _apply_window(self, values: Array) -> Array:
        levels = (values - self._low) / (self._high - self._low or 1)
        return np.asarray(np.nan_to_num(levels).clip(0, 1) ** _GAMMA)


def to_rgb_image(colours: Array) -> Image.Image:
    """Convert [row, column, rgb] between 0 and 1."""
    return Image.fromarray((colours.clip(0, 1) * 255).round().astype(np.uint8))


def render_overlay(fixed: Array, moving: Array) -> Image.Image:
    """Show two slices of brightness 0 to 1 in magenta and green, which add up to grey where they are equal."""
    return to_rgb_image(np.stack([fixed, moving, fixed], axis=-1))


def blend_heat_map(background: Array, levels: Array) -> Array:
    """Return [..., rgb]: `levels` in the hot colour map, over the brightness `background`. Both are from 0 to 1."""
    levels = levels.clip(0, 1)[..., None]
    opacity = 0.8 * (3 * levels).clip(0, 1)
    return np.asarray(0.7 * background[..., None] * (1 - opacity) + opacity * (3 * levels - (0, 1, 2)).clip(0, 1))


def build_heat_map_bar(label: str, max_value: float) -> ColourBar:
    """Return the legend for `blend_heat_map(background, values / max_value)`."""
    return ColourBar(label, 0, max_value, lambda values: blend_heat_map(np.zeros(1), values / (max_value or 1)))
