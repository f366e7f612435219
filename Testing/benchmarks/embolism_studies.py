"""Simulated V/Q studies with segmental defects of known volume, on the anatomies and breaths of spect_camera."""

import numpy as np
import SimpleITK as sitk
from scipy.cluster.vq import kmeans2
from scipy.interpolate import RBFInterpolator

from lungreg.core.grid import Grid, build_affine
from lungreg.core.volume import Volume
from lungreg.numerics.filters import blur, resample_separable
from lungreg.numerics.interpolation import sample, sample_nearest
from lungreg.phantom.settings import Camera
from lungreg.phantom.study import SpectScanner
from support import read_points

SEGMENT_COUNTS = (5, 4, 3, 2, 5)  # of LUL, LLL, RUL, RML and RLL
SEGMENT_LOBES = np.repeat(np.arange(5), SEGMENT_COUNTS)
_CAMERAS = (  # with the resolution in mm
    (Camera(views=60, iterations=2, smoothing_mm=0, butterworth_per_cm=0.5), 15),
    (Camera(views=60, iterations=4, attenuation_corrected=True), 15),
    (Camera(views=60, iterations=3, scatter=0.33, smoothing_mm=10), 19),
)
_VOXEL_MM, _WATER_PER_MM = 4.8, 0.0153
_COUNTS = {"ventilation": 0.6e6, "perfusion": 2.4e6}


def split_into_segments(lobes):
    """Return labels 1 to 19: each lobe of the label map `lobes` is split into wedges that point to the hilum."""
    segments, lungs = np.zeros(lobes.array.shape, np.uint8), lobes.grid.get_points(lobes.array > 0)
    for lobe, count in enumerate(SEGMENT_COUNTS):
        mask = lobes.array == lobe + 1
        directions = lobes.grid.get_points(mask) - lungs.mean(axis=0) - (35 if lobe < 2 else -35, 0, 10)
        directions /= np.linalg.norm(directions, axis=1, keepdims=True) + 1e-9
        centres = kmeans2(directions[::20], count, minit="++", rng=0)[0]
        segments[mask] = sum(SEGMENT_COUNTS[:lobe]) + 1 + (directions @ centres.T).argmax(axis=1)
    return lobes.with_values(segments)


class SegmentalPatient:
    """A CT with 19 segments, and a camera. `seed` selects the camera, the gravity gradient and the texture.

    `spect_points` and `ct_points` are (n, 3) in LPS mm, and define the breath and the pose.
    """

    def __init__(self, ct, lobes, spect_points, ct_points, seed):
        self.ct, self.lobes, self.seed = ct, lobes, seed
        labels = Volume.from_image(lobes).to_axis_aligned()
        labels = labels.crop(tuple(slice(None, None, max(int(3 // mm), 1)) for mm in labels.grid.spacing[::-1]))
        self.segments, random = split_into_segments(labels), np.random.default_rng(seed)
        self.volumes_ml = np.bincount(self.segments.array.ravel())[1:] * labels.grid.voxel_mm3 / 1000
        self.order = random.permutation(19)  # in which the segments become diseased

        centre = (spect_points.min(axis=0) + spect_points.max(axis=0)) / 2
        grid = Grid.from_centre((88, 88, 64), np.eye(3) * _VOXEL_MM, centre)
        coarse = grid.with_spacing(20)
        spline = RBFInterpolator(spect_points, ct_points - spect_points, smoothing=1000)
        field = spline(coarse.get_points().reshape(-1, 3)).reshape(*coarse.shape, 3).astype(np.float32)
        self._origins = grid.get_points() + resample_separable(Volume(field, coarse), grid).array
        scan = Volume.from_image(ct)
        in_view = scan.grid.contains(self._origins * (1, 1, 0) + scan.grid.centre * (0, 0, 1))
        density = (sample(scan, self._origins) / 1000 + 1).clip(0) * in_view
        attenuation = (np.minimum(density, 0.5 + density / 2) * _WATER_PER_MM).astype(np.float32)
        camera, resolution_mm = _CAMERAS[seed % len(_CAMERAS)]
        self._scanner, self._grid = SpectScanner(grid, attenuation, resolution_mm, camera), grid

        def generate_texture():
            noise_grid = labels.grid.with_spacing(15)
            noise = blur(random.standard_normal(noise_grid.shape, np.float32), 1.0)
            return resample_separable(Volume(noise / noise.std(), noise_grid), labels.grid).array

        shared, y = generate_texture(), (np.arange(labels.grid.size[1]) * labels.grid.spacing[1])[:, None]
        self.gravity_per_mm = random.uniform(0.002, 0.006)
        self._normal = {
            tracer: np.exp(slope * (y - y.mean()) + 0.1 * shared + 0.06 * generate_texture(), dtype=np.float32)
            for tracer, slope in (("ventilation", self.gravity_per_mm / 3), ("perfusion", self.gravity_per_mm))
        }

    @classmethod
    def from_directory(cls, directory, seed):
        images = [sitk.ReadImage(directory / f"{name}.nrrd") for name in ("ct", "lobes")]
        return cls(*images, *(read_points(directory / f"truth_{side}_points.csv") for side in ("spect", "ct")), seed)

    def build_levels(self, count, residual):
        """Return each segment's level, with the first `count` of `order` at `residual`."""
        levels = np.ones(19)
        levels[self.order[:count]] = residual
        return levels

    def compute_activity(self, tracer, levels):
        """Return the activity on the CT, for the `levels` of the 19 segments."""
        return self.segments.with_values(
            np.r_[0, levels].astype(np.float32)[self.segments.array] * self._normal[tracer]
        )

    def acquire(self, tracer, levels, seed=0):
        """Return the reconstructed SPECT, with breathing blur and noise."""
        activity = self.compute_activity(tracer, levels)
        smooth = activity.with_values(blur(activity.array, 1.5 / activity.grid.spacing)).pad(1)
        moved = blur(sample(smooth, self._origins), (0, 0, 3 / _VOXEL_MM))
        random = np.random.default_rng([self.seed, seed, list(_COUNTS).index(tracer)])
        return self._scanner.acquire(moved, _COUNTS[tracer], random).to_image()

    def simulate_later_ct(self):
        """Return a CT and its lobes after a smooth warp of up to 12 mm and a shift, on another grid, with new noise."""
        random, scan = np.random.default_rng([self.seed, 1]), Volume.from_image(self.ct)
        control_grid = scan.grid.with_spacing(90)
        vectors = random.uniform(-7, 7, (*control_grid.shape, 3)).astype(np.float32)
        grid = scan.grid.with_spacing((1.8, 1.8, 2.5))
        points = grid.get_points() + resample_separable(Volume(vectors, control_grid), grid).array
        values = sample(scan, points) + random.normal(0, 15, grid.shape)
        shift = build_affine(np.eye(3), (20, -35, 150))
        volumes = (
            Volume(values.astype(np.int16), grid),
            Volume(sample_nearest(Volume.from_image(self.lobes), points), grid),
        )
        return [volume.transform(shift).to_image() for volume in volumes]

    def compute_true_changes(self, before, after):
        """Return each lobe's change of perfusion between two sets of levels, in points: of function, and of share."""
        lobe_ml = np.bincount(SEGMENT_LOBES, self.volumes_ml)
        function = 100 * np.bincount(SEGMENT_LOBES, self.volumes_ml * (after - before)) / lobe_ml
        amounts = np.bincount(self.segments.array.ravel(), self._normal["perfusion"].ravel())[1:]
        first, second = (
            100 * np.bincount(SEGMENT_LOBES, amounts * each) / (amounts @ each) for each in (before, after)
        )
        return function, second - first

    def compute_dice(self, mask, is_diseased):
        """Return the Dice of `mask`, a `Volume` on the CT, with the segments for which `is_diseased` is true."""
        inside = self.segments.array > 0
        detected = sample_nearest(mask, self.segments.grid.get_points(inside)) > 0
        expected = is_diseased[self.segments.array[inside] - 1]
        return 2 * (detected & expected).sum() / max(detected.sum() + expected.sum(), 1)
