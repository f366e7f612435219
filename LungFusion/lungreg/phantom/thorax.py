"""CT frames, organ maps and true motion of the phantom."""

import numpy as np
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

from lungreg.core.errors import require_range
from lungreg.core.grid import Array, Grid, build_affine
from lungreg.core.structures.structure import Structure
from lungreg.core.volume import Volume
from lungreg.numerics.filters import blur
from lungreg.numerics.interpolation import sample, sample_nearest
from lungreg.numerics.mapping import Mapping
from lungreg.numerics.masks.propagation import propagate_structures
from lungreg.segmentation.lobe_names import LOBES, REGION_COLOURS

from .anatomy import build_inner_layer, build_wall_layer
from .breathing import BreathingState, compute_cage_depth, compute_density_ratio

_FIELD_OF_VIEW_MM = np.array([360.0, 264.0, 310.0])
# The relative variation of a breath's depth, its baseline at exhale and its timing (in cycles).
_BREATH_VARIATION = np.array([1.0, 0.3, 0.15])
_MAX_IRREGULARITY = 0.4


class Thorax:
    """A simulated chest: body, ribs, five lobes, vessels, airways, liver and a tumour on the pleura.

    A `phase` runs from 0 (full inhale) to 1 (full exhale, the diaphragm `breath_mm` higher).
    The lungs grow denser as they shrink, and slide on the chest wall. With `fissures` the CT shows
    the lobes' boundaries, so that they can be segmented.
    """

    def __init__(
        self, *, spacing_mm: float = 2.0, breath_mm: float = 25.0, seed: int = 0, fissures: bool = False
    ) -> None:
        require_range("The phantom's spacing in mm", spacing_mm, 1, 8)
        require_range("The phantom's breath in mm", breath_mm, 0, 60)
        self.breath_mm, self.seed = breath_mm, seed
        axes = np.eye(3) * spacing_mm
        self.grid = Grid.from_centre(_FIELD_OF_VIEW_MM // spacing_mm, axes, (0, 0, -15))
        # The layers extend below the scan, because exhaling lifts the abdomen into view.
        extended = Grid.from_centre((np.add(_FIELD_OF_VIEW_MM, (0, 0, 100))) // spacing_mm, axes, (0, 0, -55))
        random = np.random.default_rng(seed)
        self._inner_layer = build_inner_layer(extended, random, fissures=fissures)
        self._wall_layer = build_wall_layer(extended, random)

    def _create_breathing_state(self, phase: float) -> BreathingState:
        return BreathingState(self.breath_mm * phase)

    def move(self, points: Array, phase: float) -> Array:
        """Where points (n, 3) of the inhale frame truly are at a phase."""
        return self._create_breathing_state(phase).map_from_inhale(points)

    def ct(self, phase: float = 0.0, *, noise_hu: float = 15.0, seed: int = 0) -> sitk.Image:
        """`seed` gives another frame of the same phase its own noise."""
        return self._simulate_scan(self._compute_hounsfield(phase, self.grid), noise_hu, phase, seed)

    def sorted_series(
        self,
        count: int = 10,
        *,
        irregularity: float = 0.2,
        slab_mm: float = 20.0,
        noise_hu: float = 15.0,
        seed: int = 0,
    ) -> list[sitk.Image]:
        """A 4D CT over one cycle from inhale, as a scanner sorts it by phase.

        Each slab is scanned during another breath. `irregularity` is the standard deviation of the
        breaths' depth over their mean depth. Where two slabs meet, tissue is duplicated or missing.
        """
        require_range("The number of phases", count, 2)
        require_range("The irregularity", irregularity, 0, _MAX_IRREGULARITY)
        require_range("The slab's thickness in mm", slab_mm, self.grid.spacing[2])
        slices, thickness = self.grid.size[2], round(slab_mm / self.grid.spacing[2])
        cycle, random = np.arange(count) / count, np.random.default_rng([self.seed, seed])
        frames = np.empty((count, *self.grid.shape), np.float32)
        for start in range(-int(random.integers(thickness)), slices, thickness):
            depth, baseline, delay = irregularity * random.normal(size=3).clip(-2, 2) * _BREATH_VARIATION
            inhaled = baseline + (1 + depth) * np.cos(np.pi * (cycle + delay)) ** 2
            slab = slice(max(start, 0), start + thickness)
            padded = slice(max(start - 1, 0), slab.stop + 1)  # the density needs a gradient along z
            grid = self.grid.crop((padded, slice(None), slice(None)))
            for frame, phase in zip(frames, (1 - inhaled).tolist(), strict=True):
                values = self._compute_hounsfield(phase, grid)
                frame[slab] = values[slab.start - padded.start : slab.stop - padded.start]
        return [self._simulate_scan(frames[i], noise_hu, time, seed) for i, time in enumerate(cycle.tolist())]

    def _compute_hounsfield(self, phase: float, grid: Grid) -> Array:
        breath, points = self._create_breathing_state(phase), grid.get_points().astype(np.float32)
        in_wall, inside = breath.map_wall_to_inhale(points), breath.map_inner_to_inhale(points)
        values = sample(self._inner_layer.hounsfield, inside)
        aeration = np.clip(-values / 800, 0, 1)
        values += (values + 1000) * aeration * (compute_density_ratio(inside, grid) - 1)  # mass is conserved
        wall = sample(self._wall_layer.hounsfield, in_wall)
        return np.asarray(wall + (values - wall) * np.clip(0.5 + compute_cage_depth(in_wall) / grid.spacing[0], 0, 1))

    def _simulate_scan(self, values: Array, noise_hu: float, phase: float, seed: int) -> sitk.Image:
        random = np.random.default_rng([self.seed, round(phase * 1000) + 1001 * seed])
        values = blur(values, 0.4) + noise_hu * random.standard_normal(values.shape, np.float32)
        return Volume(values.round().clip(-1024).astype(np.int16), self.grid).to_image()

    def ventilation(self, points: Array) -> Array:
        """At points (n, 3) of the inhale frame: the true volume gained over the exhale volume."""
        origins = self._create_breathing_state(1).map_inner_to_inhale(self.grid.get_points())
        return sample(Volume(compute_density_ratio(origins, self.grid), self.grid), self.move(points, 1)) - 1

    @property
    def inner_organs(self) -> Volume:
        """The label map of the organs inside the rib cage at full inhale, down to the kidneys."""
        organs = self._inner_layer.organs
        return organs.with_values(organs.array * (compute_cage_depth(organs.grid.get_points().astype(np.float32)) > 0))

    def organs_at(self, points: Array, phase: float = 0.0) -> Array:
        """The `Organ` at each point, or 0."""
        origins = self._create_breathing_state(phase).map_to_inhale(points)
        inner, wall = (sample_nearest(layer.organs, origins) for layer in (self._inner_layer, self._wall_layer))
        return np.where(compute_cage_depth(origins) > 0, inner, wall)

    def organs(self, phase: float = 0.0) -> sitk.Image:
        """A label map of `Organ` values."""
        labels = self.organs_at(self.grid.get_points().astype(np.float32), phase)
        return Volume(labels, self.grid).to_image()

    def landmarks(self, organs: tuple[int, ...] = tuple(range(1, 6)), count: int = 300) -> Array:
        """Random points of the inhale frame in these organs (the lobes by default), away from its ends."""
        random = np.random.default_rng(self.seed)
        candidates = self.grid.centre + random.uniform(-0.5, 0.5, (400_000, 3)) * (self.grid.extent_mm - (0, 0, 20))
        return np.asarray(candidates[np.isin(self.organs_at(candidates), organs)][:count])


def extract_lobe_structures(labels: Volume) -> list[Structure]:
    """The five lobes of a label map of `Organ` values."""
    return [
        Structure.from_mask(name, labels.with_values(labels.array == label), REGION_COLOURS[name], label)
        for label, name in enumerate(LOBES, 1)
    ]


def simulate_example_lungs(count: int, *, turned: bool = False, seed: int = 0) -> list[list[Structure]]:
    """The phantom's lobes at 3 mm under `count` random deformations; if `turned`, with random rotations too."""
    lobes = extract_lobe_structures(Volume.from_image(Thorax(spacing_mm=3).organs()))
    random, subjects = np.random.default_rng(seed), []
    grid = Grid.from_centre((128,) * 3, np.eye(3) * 3, (0, 0, 20))
    field_grid = grid.with_spacing(32)
    for _ in range(count):
        displacements = blur(random.normal(size=(*field_grid.shape, 3)), 2.0)
        rotation = Rotation.random(random_state=random).as_matrix() if turned else np.eye(3)
        linear = np.diag(random.uniform(0.92, 1.1, 3)) @ rotation
        pose = build_affine(linear, grid.centre - linear @ grid.centre)
        mapping = Mapping(Volume(5 * displacements / displacements.std(), field_grid), pose)
        subjects.append(propagate_structures(lobes, mapping, grid))
    return subjects
