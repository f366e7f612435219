"""The phantom at full inhale, in two layers that slide on each other: the wall and what it encloses."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import ArrayLike

from lungreg.core.grid import Array, Grid
from lungreg.core.volume import Volume
from lungreg.numerics.filters import blur

from .breathing import APEX_Z, DOME_Z, compute_cage_depth, compute_cage_width

TUMOUR_CENTRE = (-122.0, 34.0, -35.0)  # against the ribs, in the right lower lobe
TUMOUR_RADIUS_MM = 14.0
_AIR, _LUNG, _FAT, _MUSCLE, _BLOOD, _LIVER, _BONE = -1000, -870, -100, 40, 45, 65, 600
_FISSURE_THICKNESS_MM, _AVASCULAR_MM = 0.35, 4.0  # of soft tissue; and on either side


class Organ(IntEnum):
    LUL = 1
    LLL = 2
    RUL = 3
    RML = 4
    RLL = 5
    TUMOUR = 6
    AIRWAY = 7
    HEART = 8
    LIVER = 9
    STOMACH = 10
    KIDNEY = 11
    BONE = 12


@dataclass(frozen=True)
class TissueLayer:
    """The CT values and the `Organ` labels of one layer, on one grid."""

    hounsfield: Volume
    organs: Volume

    @classmethod
    def create_uniform(cls, grid: Grid, value: float) -> "TissueLayer":
        values, organs = np.full(grid.shape, value, np.float32), np.zeros(grid.shape, np.uint8)
        return cls(Volume(values, grid), Volume(organs, grid))

    def fill_region(self, depth_mm: Array, value: float | Array, organ: int | Array = 0) -> None:
        """Fill where the depth is positive, with partial volume at the edge."""
        values = self.hounsfield.array
        values += np.clip(0.5 + depth_mm / self.organs.grid.spacing[0], 0, 1) * (value - values)
        np.copyto(self.organs.array, organ, "unsafe", where=depth_mm > 0)


class _ShapeRenderer:
    """Depth below the surface of simple solids, at every voxel of an axis-aligned grid."""

    def __init__(self, grid: Grid) -> None:
        self.grid = grid
        self.z, self.y, self.x = (
            (grid.origin[2 - axis] + grid.spacing[2 - axis] * index).astype(np.float32)
            for axis, index in enumerate(np.indices(grid.shape, sparse=True))
        )
        self.cage = compute_cage_depth(np.stack(np.broadcast_arrays(self.x, self.y, self.z), axis=-1))

    def compute_ellipsoid(self, centre: tuple[float, ...], radii: tuple[float, ...]) -> Array:
        offsets = zip((self.x, self.y, self.z), centre, radii, strict=True)
        return np.asarray((1 - np.sqrt(sum(((p - c) / r) ** 2 for p, c, r in offsets))) * min(radii))

    def compute_tube(self, start: tuple[float, ...], end: tuple[float, ...], radius: float) -> Array:
        offsets = [p - s for p, s in zip((self.x, self.y, self.z), start, strict=True)]
        pairs = list(zip(offsets, np.subtract(end, start).tolist(), strict=True))
        coordinate = np.clip(sum(o * d for o, d in pairs) / sum(d * d for _, d in pairs), 0, 1)
        return np.asarray(radius - np.sqrt(sum((o - coordinate * d) ** 2 for o, d in pairs)))

    def generate_texture(self, sigma_mm: float, random: np.random.Generator) -> Array:
        noise = blur(random.standard_normal(self.grid.shape, np.float32), sigma_mm / self.grid.spacing)
        return np.asarray(noise / noise.std())


def _generate_vessel_tree(grid: Grid, organ: Array, root: ArrayLike, random: np.random.Generator) -> Array:
    """The vessel fraction of each voxel, for a tree that bisects the mask `organ` recursively."""
    targets = grid.get_points(organ)
    branches = [(np.asarray(root, float), targets[random.choice(len(targets), 2000)])]
    fraction = np.zeros(grid.shape, np.float32)
    for radius, generations in ((3.0, 3), (1.9, 3), (1.2, 4)):
        lines = np.zeros(grid.shape, np.float32)
        for _ in range(generations):
            children = []
            for start, territory in branches:
                end = start + 0.75 * (territory.mean(axis=0) - start)
                length = float(np.linalg.norm(end - start))
                steps = np.linspace(start, end, int(length * 2) + 2)
                np.add.at(lines, tuple(grid.index(steps).round().astype(int).T[::-1]), length / len(steps))
                coordinate = territory[:, np.argmax(territory.std(axis=0) * random.uniform(0.7, 1.3, 3))]
                children += [(end, half) for half in np.array_split(territory[coordinate.argsort()], 2)]
            branches = children
        fraction += blur(lines, 0.7 * radius / grid.spacing) * (np.pi * radius**2 / grid.voxel_mm3)
    return np.asarray(np.minimum(fraction, 1))


def _label_lobes(shapes: _ShapeRenderer) -> Array:
    lower = shapes.z < 0.95 * shapes.y - 5
    right = np.where(lower, Organ.RLL, np.where(shapes.z < 12, Organ.RML, Organ.RUL))
    return np.where(shapes.x < 0, right, np.where(lower, Organ.LLL, Organ.LUL))


def _compute_fissure_distance_mm(shapes: _ShapeRenderer) -> Array:
    """Return the distance from the nearest of the planes that `_label_lobes` uses."""
    oblique = (shapes.z - 0.95 * shapes.y + 5) / np.hypot(1, 0.95)
    horizontal = np.where((shapes.x < 0) & (oblique > 0), np.abs(shapes.z - 12), np.inf)
    return np.asarray(np.minimum(np.abs(oblique), horizontal), np.float32)


def build_inner_layer(grid: Grid, random: np.random.Generator, *, fissures: bool) -> TissueLayer:
    """Lungs, mediastinum and abdomen. They extend beyond the rib cage, which clips them.

    With `fissures` the lobes are separated by thin sheets, which no vessel crosses.
    """
    shapes, layer = _ShapeRenderer(grid), TissueLayer.create_uniform(grid, _FAT)
    x, y, z = shapes.x, shapes.y, shapes.z
    layer.fill_region(3 * shapes.generate_texture(4, random), _MUSCLE)
    dome = DOME_Z + np.where(x < 0, 8, -6) - ((np.abs(x) - 55) ** 2 + (y + 15) ** 2) / 210
    below_dome = 0.8 * (dome - z)

    liver = np.minimum(shapes.compute_ellipsoid((-65, -5, -95), (105, 105, 85)), below_dome + 2)
    liver_vessels = _generate_vessel_tree(grid, (liver > 0) & (shapes.cage > 0), (-30, 0, -120), random)
    layer.fill_region(liver + 4, _FAT)
    layer.fill_region(liver, _LIVER + 70 * liver_vessels, Organ.LIVER)
    layer.fill_region(shapes.compute_ellipsoid((70, -20, -115), (36, 36, 36)), 20, Organ.STOMACH)
    layer.fill_region(shapes.compute_ellipsoid((70, -30, -106), (22, 18, 16)), _AIR, Organ.STOMACH)
    for side in (-1, 1):
        kidney = shapes.compute_ellipsoid((side * 65, 52, -185), (28, 24, 50))
        layer.fill_region(kidney + 5, _FAT)
        layer.fill_region(kidney, 35, Organ.KIDNEY)

    heart = shapes.compute_ellipsoid((18, -35, -35), (58, 46, 55))
    below_apex = APEX_Z - z - ((np.abs(x) - 45) ** 2 + y**2) / 70
    lungs = np.minimum(np.minimum(-below_dome, below_apex), np.minimum(np.abs(x) - 17, -heart - 2))
    layer.fill_region(lungs + 4, _MUSCLE)
    layer.fill_region(heart, _BLOOD, Organ.HEART)
    vessels = sum(
        _generate_vessel_tree(grid, (lungs > 0) & (shapes.cage > 0) & (side * x > 0), (side * 22, 5, 20), random)
        for side in (-1, 1)
    )
    tissue = _LUNG + 0.3 * y + 12 * shapes.generate_texture(2, random)
    if fissures:
        fissure_mm, voxel_mm = _compute_fissure_distance_mm(shapes), np.float32(grid.spacing[0])
        sheets = (1 - fissure_mm / voxel_mm).clip(0) * _FISSURE_THICKNESS_MM / voxel_mm
        vessels = vessels * (fissure_mm / _AVASCULAR_MM - 0.5).clip(0, 1) + sheets
    layer.fill_region(lungs, tissue + vessels * (_BLOOD - tissue), _label_lobes(shapes))

    carina = (0.0, 5.0, 48.0)
    for end, radius in (((0, -5, 400), 8.5), ((-30, 8, 22), 6.0), ((34, 10, 20), 5.5)):
        layer.fill_region(shapes.compute_tube(carina, end, radius), _AIR, Organ.AIRWAY)
    layer.fill_region(shapes.compute_ellipsoid(TUMOUR_CENTRE, (TUMOUR_RADIUS_MM,) * 3), 30, Organ.TUMOUR)
    return layer


def build_wall_layer(grid: Grid, random: np.random.Generator) -> TissueLayer:
    """Fat, muscle, ribs, sternum and spine."""
    shapes, layer = _ShapeRenderer(grid), TissueLayer.create_uniform(grid, _AIR)
    x, y, z = shapes.x, shapes.y, shapes.z
    width = compute_cage_width(z)
    girth = 0.7 + 0.3 * width
    skin = (1 - (np.abs(x / 172 / girth) ** 2.5 + np.abs(y / 124 / girth) ** 2.5) ** 0.4) * 140
    layer.fill_region(skin, _FAT)
    muscle = np.maximum(shapes.cage + 14, 3 * shapes.generate_texture(5, random))
    layer.fill_region(np.minimum(skin - 9, muscle), _MUSCLE)

    marrow = _BONE + 90 * shapes.generate_texture(2.5, random)
    ribs = np.full(grid.shape, -np.inf, np.float32)
    for height in np.cumsum(random.uniform(23, 29, 11)) - 155:
        np.maximum(ribs, -np.abs(z - height - 0.3 * y), out=ribs)
    ribs = (1 - np.hypot(ribs / 6.5, (shapes.cage + 7.5) / 4.5)) * 4.5
    layer.fill_region(np.minimum(ribs, np.abs(x) - 34 * width), marrow, Organ.BONE)
    sternum = np.minimum(np.minimum(14 - np.abs(x), 5 - np.abs(shapes.cage + 8)), 75 - np.abs(z - 30))
    layer.fill_region(np.minimum(sternum, -y), marrow, Organ.BONE)
    vertebrae = np.minimum(21 * width - np.hypot(x, y - 60 * width), 10.5 - np.abs(z % 26 - 13))
    layer.fill_region(vertebrae, 0.6 * marrow, Organ.BONE)
    return layer
