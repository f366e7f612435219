"""A breath with a known ventilation defect, simulated on any chest CT."""

import numpy as np
from scipy.special import expit

from lungreg.core.volume import Volume
from lungreg.registration.methods import prepare_scan
from lungreg.segmentation.lungs import RIGHT, compute_lung_labels

EXPANSION, DEFECT_THICKNESS_MM = 0.2, 50.0


class SlabDefect:
    """The CT `exhale` stretches from the apex by `EXPANSION`, except in a slab of the right lung or of both."""

    def __init__(self, exhale, *, is_bilateral=False):
        volume = Volume.from_image(exhale).to_axis_aligned()
        labels = compute_lung_labels(prepare_scan(volume, "exhale"))
        lungs = labels.grid.get_points(labels.array > 0)
        self.exhale, self.apex_mm, self.is_bilateral = volume, lungs[:, 2].max(), is_bilateral
        self.centre_mm = np.median(labels.grid.get_points(labels.array == RIGHT)[:, 2])
        self.midline_mm = np.mean(np.percentile(lungs[:, 0], [1, 99]))

    def simulate_phase(self, inhale_fraction):
        """The CT at 0 (exhale) to 1 (inhale). Lung keeps its mass, and the grid stays that of `exhale`."""
        grid, hounsfield = self.exhale.grid, self.exhale.array.astype(np.float32).clip(-1024)
        x, z = (grid.origin[i] + grid.spacing[i] * np.arange(grid.size[i]) for i in (0, 2))
        side = np.ones_like(x) if self.is_bilateral else expit((self.midline_mm - x) / 4)
        is_in_slab = np.abs(z - self.centre_mm) < DEFECT_THICKNESS_MM / 2
        strain = inhale_fraction * EXPANSION * (1 - np.outer(is_in_slab, side)) * (z < self.apex_mm)[:, None]
        moved = z[:, None] - (np.cumsum(strain[::-1], axis=0)[::-1] - strain / 2) * grid.spacing[2]
        diluted = (hounsfield + 1000) / (1 + strain[:, None] * np.clip(-hounsfield / 500, 0, 1)) - 1000
        result = np.empty_like(hounsfield)
        for column in range(len(x)):
            positions = np.interp(z, moved[:, column], np.arange(len(z)))
            lower = np.minimum(positions.astype(int), len(z) - 2)
            weight = (positions - lower)[:, None]
            result[..., column] = (1 - weight) * diluted[lower, :, column] + weight * diluted[lower + 1, :, column]
        return Volume(result, grid).to_image()

    def measure_regions(self, ventilation):
        """The mean of the `Volume` in the slab's central 20 mm: right lung, left lung; and 20 mm clear of the slab."""
        points, values = ventilation.grid.get_points(ventilation.array != 0), ventilation.array[ventilation.array != 0]
        distances_mm, lateral_mm = np.abs(points[:, 2] - self.centre_mm), points[:, 0] - self.midline_mm
        regions = (distances_mm < 10) & (lateral_mm < -25), (distances_mm < 10) & (lateral_mm > 25), distances_mm > 45
        return [float(values[region].mean()) for region in regions]
