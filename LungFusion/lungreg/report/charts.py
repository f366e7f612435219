"""SVG charts and colour bars for the reports."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from html import escape

import numpy as np
from numpy.typing import ArrayLike

from lungreg.core.grid import Array

type _Pixels = float | Array
COLOURS = ("#2b7bba", "#d9622b", "#3a9a5b", "#9356b3", "#b8860b", "#c2457e", "#4aa6a6", "#666666")
_LEFT, _TOP, _BOTTOM = 52, 28, 40  # a chart's margins, in pixels
_BAR_STEPS, _BAR_LEFT, _BAR_WIDTH = 64, 22, 256


def format_css_colour(colour: Sequence[float]) -> str:
    """Convert red, green and blue between 0 and 1."""
    return f"rgb{tuple(round(255 * channel) for channel in colour)}"


def compute_ticks(low: float, high: float) -> Array:
    """Return about six evenly spaced round values that enclose `low` and `high`."""
    min_step = max(high - low, 1e-9) / 5
    step = min(s for s in 10.0 ** np.floor(np.log10(min_step)) * np.array([1, 2, 5, 10]) if s >= min_step)
    first = np.floor(low / step + 1e-9)
    return np.asarray(np.arange(first, max(np.ceil(high / step - 1e-9), first + 1) + 1) * step)


class Chart:
    """Axes to draw on, in data coordinates.

    Parameters
    ----------
    x, y
        Values that the axes must enclose. `x` may instead name the positions 0, 1, 2 ...
    labels
        Of the x and the y axis.
    size
        Width and height, in pixels.
    """

    def __init__(
        self, x: ArrayLike | Sequence[str], y: ArrayLike, labels: tuple[str, str], size: tuple[int, int] = (460, 250)
    ) -> None:
        self._size = size
        self._elements: list[str] = []
        x_values = np.asarray(x)
        if x_values.dtype.kind == "U":
            x_ticks, self._x_limits = dict(enumerate(x_values.tolist())), (-0.6, len(x_values) - 0.4)
        else:
            values = compute_ticks(x_values.min(), x_values.max())
            x_ticks, self._x_limits = {value: f"{value:.4g}" for value in values}, (values[0], values[-1])
        y_ticks = compute_ticks(np.nanmin(np.asarray(y, float)), np.nanmax(np.asarray(y, float)))
        self._y_limits = y_ticks[0], y_ticks[-1]
        for value in y_ticks:
            self.draw_line(self._x_limits, (value, value), "#dde2e8", 1)
            self._draw_text(_LEFT - 5, self._to_pixels(0, value)[1] + 4, f"{value:.4g}", "end")
        for value, text in x_ticks.items():
            self._draw_text(self._to_pixels(value, 0)[0], size[1] - _BOTTOM + 15, text)
        self._draw_text((size[0] + _LEFT) / 2, size[1] - 6, labels[0])
        self._draw_text(4, 14, labels[1], "start")

    def _to_pixels(self, x: ArrayLike, y: ArrayLike) -> tuple[Array, Array]:
        (width, height), (x0, x1), (y0, y1) = self._size, self._x_limits, self._y_limits
        return (
            _LEFT + (np.asarray(x) - x0) / (x1 - x0) * (width - _LEFT - 12),
            height - _BOTTOM - (np.asarray(y) - y0) / (y1 - y0) * (height - _BOTTOM - _TOP),
        )

    def _draw_text(self, x: _Pixels, y: _Pixels, text: str, anchor: str = "middle", colour: str = "#333") -> None:
        position = f'x="{x:.1f}" y="{y:.1f}"'
        self._elements.append(f'<text {position} text-anchor="{anchor}" fill="{colour}">{escape(text)}</text>')

    def _format_points(self, x: ArrayLike, y: ArrayLike) -> str:
        return " ".join(f"{a:.1f},{b:.1f}" for a, b in zip(*self._to_pixels(x, y), strict=True) if np.isfinite(b))

    def draw_line(
        self, x: ArrayLike, y: ArrayLike, colour: str = COLOURS[0], width: float = 2, *, dashed: bool = False
    ) -> None:
        """Draw a polyline through the points with a finite `y`. `width` is in pixels."""
        stroke = f'stroke="{colour}" stroke-width="{width}"' + ' stroke-dasharray="4 3"' * dashed
        self._elements.append(f'<polyline points="{self._format_points(x, y)}" fill="none" {stroke}/>')

    def draw_band(self, x: Array, low: Array, high: Array, colour: str) -> None:
        """Shade the area between two curves."""
        points = self._format_points(np.r_[x, x[::-1]], np.r_[low, high[::-1]])
        self._elements.append(f'<polygon points="{points}" fill="{colour}" opacity="0.18"/>')

    def draw_points(self, x: ArrayLike, y: ArrayLike, colour: str = COLOURS[0]) -> None:
        """Draw a marker at each point."""
        for a, b in zip(*self._to_pixels(x, y), strict=True):
            self._elements.append(f'<circle cx="{a:.1f}" cy="{b:.1f}" r="2.2" fill="{colour}"/>')

    def draw_rectangle(self, x: tuple[float, float], y: tuple[float, float], colour: str = COLOURS[0]) -> None:
        """Fill the rectangle with these ascending limits."""
        (left, right), (bottom, top) = self._to_pixels(x, y)
        size = f'width="{right - left:.1f}" height="{bottom - top:.1f}"'
        self._elements.append(f'<rect x="{left:.1f}" y="{top:.1f}" {size} fill="{colour}"/>')

    def draw_legend(self, colours: Mapping[str, str]) -> None:
        """Draw the names of `colours` at the top right."""
        right = self._size[0] - 8.0
        for name, colour in reversed(list(colours.items())):
            self._draw_text(right, 14, f"\u25a0 {name}", "end", colour)
            right -= 6.5 * len(name) + 22

    def to_svg(self) -> str:
        """Render the chart as an inline SVG element."""
        return f'<svg viewBox="0 0 {self._size[0]} {self._size[1]}" font-size="11">{"".join(self._elements)}</svg>'


@dataclass(frozen=True)
class ColourBar:
    """The legend of a colour map between `low` and `high`."""

    label: str  # the quantity and its unit, such as "Dose (Gy)"
    low: float
    high: float
    colour_map: Callable[[Array], Array]  # from values [n] to [n, rgb] between 0 and 1
    ticks: Sequence[float] = ()  # by default from `compute_ticks`

    def to_svg(self) -> str:
        """Render the bar as an inline SVG element."""
        span = self.high - self.low or 1.0
        centres = self.low + span * (np.arange(_BAR_STEPS) + 0.5) / _BAR_STEPS
        parts = [f'<text x="{_BAR_LEFT}" y="10">{escape(self.label)}</text>']
        for step, (r, g, b) in enumerate((255 * self.colour_map(centres).clip(0, 1)).round()):
            left = step * _BAR_WIDTH / _BAR_STEPS  # each rectangle extends to the bar's end, which avoids seams
            parts.append(
                f'<rect x="{_BAR_LEFT + left:g}" y="14" width="{_BAR_WIDTH - left:g}" height="9" '
                f'fill="rgb({r:.0f},{g:.0f},{b:.0f})"/>'
            )
        parts.append(f'<path d="M{_BAR_LEFT} 14h{_BAR_WIDTH}v9h-{_BAR_WIDTH}z" fill="none" stroke="#556070"/>')
        for value in self.ticks or compute_ticks(self.low, self.low + span).tolist():
            if -1e-6 <= (fraction := (value - self.low) / span) <= 1 + 1e-6:
                x = _BAR_LEFT + fraction * _BAR_WIDTH
                parts.append(
                    f'<path d="M{x:.1f} 23v3" stroke="#556070"/>'
                    f'<text x="{x:.1f}" y="36" text-anchor="middle">{value:g}</text>'
                )
        return f'<svg class="bar" viewBox="0 0 300 38" font-size="11">{"".join(parts)}</svg>'
