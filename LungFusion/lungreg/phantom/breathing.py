"""The phantom's true motion: the chest wall contracts, and the organs inside it slide superiorly."""

from dataclasses import dataclass

import numpy as np

from lungreg.core.grid import Array, Grid

APEX_Z = 120.0
DOME_Z = -55.0
_BACK_Y = 110.0


def compute_cage_width(z: Array) -> Array:
    """The rib cage's cross-section at a height, as a fraction of its maximum."""
    rise = np.clip((z + 40) / (APEX_Z + 60), 0, 1)
    return np.asarray(1 - 0.45 * rise * rise * (3 - 2 * rise))


def compute_cage_depth(points: Array) -> Array:
    """Roughly the distance in mm from the wall's inner face, positive on the lungs' side.

    Its zero depends only on x and y over the cage's width, which sliding preserves.
    """
    width = compute_cage_width(points[..., 2])
    x, y = points[..., 0] / width, points[..., 1] / width
    from_ribs = (1 - (np.abs(x / 138) ** 2.5 + np.abs(y / 92) ** 2.5) ** 0.4) * 110
    from_spine = np.hypot(x, np.minimum(y - 58, 0)) - 27
    return np.asarray(np.minimum(from_ribs, from_spine) * width)


@dataclass(frozen=True)
class BreathingState:
    """The state in which the diaphragm has risen by `rise_mm` from full inhale."""

    rise_mm: float

    def map_wall_to_inhale(self, points: Array) -> Array:
        """`map_to_inhale` for tissue of the chest wall."""
        x, y, z = np.moveaxis(points, -1, 0)
        anterior = (_BACK_Y - y) / 200
        shift = np.stack([x / 1500, -0.2 * anterior, 0.08 * anterior], axis=-1)
        return np.asarray(points + self.rise_mm * shift * (1 - z / 600)[..., None])

    def map_inner_to_inhale(self, points: Array) -> Array:
        """`map_to_inhale` for tissue inside the rib cage."""
        points = self.map_wall_to_inhale(points)
        width = compute_cage_width(points[..., 2])
        x, y, z = points[..., 0] / width, points[..., 1] / width, points[..., 2]
        height = (APEX_Z - z) / (APEX_Z - DOME_Z - self.rise_mm)
        descent = np.tanh(np.maximum(height, 0) ** 1.5 * 1.6) / np.tanh(1.6)
        descent *= 1 + y / 400 + 0.08 * np.sin(x / 45) - 0.25 * np.exp(-((x / 45) ** 2))
        swirl = 0.1 * self.rise_mm * np.tanh(np.maximum(compute_cage_depth(points), 0) / 40)
        z = z - self.rise_mm * descent
        x, y = x + swirl * np.sin(z / 37 + y / 50), y + swirl * np.cos(z / 43 - x / 60)
        return np.stack([x * compute_cage_width(z), y * compute_cage_width(z), z], axis=-1)

    def map_to_inhale(self, points: Array) -> Array:
        """From `points` [..., xyz] in this state to their positions at full inhale, in LPS mm."""
        wall = self.map_wall_to_inhale(points)
        return np.where((compute_cage_depth(wall) > 0)[..., None], self.map_inner_to_inhale(points), wall)

    def map_from_inhale(self, points: Array) -> Array:
        """The inverse of `map_to_inhale`, by fixed-point iteration."""
        inside = (compute_cage_depth(points) > 0)[..., None]
        estimate = np.array(points, float)
        for _ in range(80):
            mapped = np.where(inside, self.map_inner_to_inhale(estimate), self.map_wall_to_inhale(estimate))
            estimate += 0.6 * (points - mapped)
        return estimate


def compute_density_ratio(origins: Array, grid: Grid) -> Array:
    """Density over density at inhale, from `origins` [z, y, x, xyz]: each voxel's position at inhale."""
    gradients = [np.gradient(origins, axis=axis) for axis in (2, 1, 0)]
    return np.asarray((gradients[0] * np.cross(gradients[1], gradients[2])).sum(axis=-1) / np.float32(grid.voxel_mm3))
