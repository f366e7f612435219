"""The pose search on true pairs with a simulated pose, field of view and noise."""

from contextlib import nullcontext
from functools import cache
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

import lungreg
from lungreg.core.grid import Grid, apply_matrix, build_affine
from lungreg.core.progress import SILENT
from lungreg.core.volume import Volume
from lungreg.numerics.intensities import AIR_HU
from lungreg.numerics.interpolation import sample, warp
from lungreg.registration import particle_filter, pose
from lungreg.segmentation.scan import PreparedScan
from support import ImagePair

from .changes import read_changed_case, simulate_cbct
from .harness import print_table

KINDS = ("Whole scan", "Low-dose CT", "CBCT", "One lung", "Slab", "Vessel map", "Half overlap")
_PATIENTS = ("apical_tumour", "contrast", "dense_apex", "thick_slices")
_CHANGES = ("unchanged", "effusion", "consolidation")
_CT_PAIRS = ("followup", "popi_pair", "deep_breaths/case_01", "deep_breaths/case_03")
CT_SOURCES = (*_PATIENTS, *_CHANGES, *_CT_PAIRS, "phantom")
_VOXEL_MM, _PADDING_HU = 3.0, -2048
_LOW_DOSE_FOV_MM, _LOW_DOSE_VOXEL_MM = 565, 4.418
_MAX_NOISE_HU = 150
_MIN_LANDMARK_COUNT = 8
_ERROR_LIMIT_MM = 10.0  # for a pair without deformation
_SEEDS = range(1000, 1048)  # the search was tuned on seeds below 1000


class Source(NamedTuple):
    """One scan of a true pair, with its landmarks (n, 3) in LPS mm."""

    scan: PreparedScan
    points: np.ndarray


class Trial(NamedTuple):
    """Two scans, the landmarks (n, 3) in LPS mm that both show, and the mean error in mm above which a pose fails."""

    fixed: PreparedScan
    moving: PreparedScan
    fixed_points: np.ndarray
    moving_points: np.ndarray
    error_limit_mm: float

    def compute_error_mm(self, matrix):
        """Return the mean landmark error of a 4 x 4 `matrix` from fixed to moving points."""
        return float(np.linalg.norm(apply_matrix(matrix, self.fixed_points) - self.moving_points, axis=1).mean())


def _prepare_image(image):
    return PreparedScan.from_volume(Volume.from_image(image))


@cache
def read_sources(data, name):
    """Return the two `Source`s of a pair. A patient with one scan is paired with that scan."""
    if name in _PATIENTS:
        scan = _prepare_image(sitk.ReadImage(data / "ct" / "patients" / f"{name}.nrrd"))
        return (Source(scan, scan.sample_points[::10]),) * 2
    if name == "phantom":
        thorax = lungreg.Thorax(spacing_mm=_VOXEL_MM, breath_mm=25)
        pair = ImagePair(thorax.ct(0), thorax.ct(1), thorax.landmarks(), thorax.move(thorax.landmarks(), 1))
    elif name in _CHANGES:
        pair = read_changed_case(data, name)
    else:
        pair = ImagePair.read(data / "ct" / name if name in _CT_PAIRS else data / name)
    return Source(_prepare_image(pair.fixed), pair.fixed_points), Source(
        _prepare_image(pair.moving), pair.moving_points
    )


def _select_grid(kind, scan, points, random):
    """Return the grid of a simulated scan. `scan` is the posed volume, and `points` are its landmarks."""
    low, high = np.percentile(points, [1, 99], axis=0)
    centre, extent_mm, voxel_mm = scan.grid.centre, scan.grid.extent_mm, _VOXEL_MM
    if kind == "Low-dose CT":
        centre = (low + high) / 2 + random.uniform(-40, 40, 3)
        extent_mm, voxel_mm = [_LOW_DOSE_FOV_MM] * 2 + [random.uniform(150, 400)], _LOW_DOSE_VOXEL_MM
    elif kind == "CBCT":
        centre = random.choice(points)
        extent_mm = [random.uniform(180, 270)] * 2 + [random.uniform(90, 160)]
    elif kind == "One lung":
        is_left = points[:, 0] > (low[0] + high[0]) / 2
        lung = points[is_left == random.choice(is_left)]
        centre, extent_mm = (lung.min(axis=0) + lung.max(axis=0)) / 2, [160, 220, 280]
    elif kind == "Slab":
        centre = [*centre[:2], random.choice(points)[2]]
        extent_mm = [*extent_mm[:2], random.uniform(60, 100)]
    return Grid.from_centre(np.divide(extent_mm, voxel_mm).round(), voxel_mm * np.eye(3), centre)


def _add_couch(hu, grid):
    """Add a curved couch, 450 mm wide, behind the patient, and padding outside the circular field of view."""
    x, y = np.moveaxis(grid.crop((slice(1), slice(None), slice(None))).get_points()[0] - grid.centre, -1, 0)[:2]
    back_mm = np.percentile(np.broadcast_to(y, hu.shape)[hu > -300], 99)
    depth_mm = y - back_mm - 30 + (x / 225) ** 2 * 40
    hu[:, (np.abs(x) < 225) & (depth_mm > 0) & (depth_mm < 15)] = 0
    hu[:, np.hypot(x, y) > _LOW_DOSE_FOV_MM / 2] = np.nan


def _simulate_scan(kind, source, matrix, random):
    """Return the scan of `kind` that shows `source` moved by the 4 x 4 `matrix`, and the moved landmarks."""
    posed, points = source.scan.downsampled.transform(matrix), apply_matrix(matrix, source.points)
    grid = _select_grid(kind, posed, points, random)
    values = warp(posed, grid).array
    if kind == "Vessel map":
        return Volume(np.nan_to_num(values), grid), points
    # Air surrounds the source. Beyond its first and last slice there is either padding or air.
    indices = posed.grid.index(grid.get_points())
    is_outside = (indices < -0.5) | (indices > np.subtract(posed.grid.size, 0.5))
    is_air = is_outside.any(axis=-1) if random.random() < 0.5 else is_outside.any(axis=-1) & ~is_outside[..., 2]
    values[is_air] = AIR_HU
    if kind == "Low-dose CT":
        _add_couch(values, grid)
    noise = random.uniform(0, _MAX_NOISE_HU) * random.standard_normal(grid.shape, np.float32)
    volume = Volume(np.nan_to_num(np.maximum(values + noise, -1024), nan=_PADDING_HU).astype(np.int16), grid)
    if kind == "CBCT":
        pair = ImagePair(volume.to_image(), None, points, points)
        cbct = simulate_cbct(pair, grid.centre, grid.extent_mm[0] / 2, offset=random.choice([0, 1000]))
        volume = Volume.from_image(cbct.fixed)
    return volume, points


def _crop_source(source, side):
    """Keep the upper (`side` 1) or lower (-1) two thirds of the scan's length."""
    volume = source.scan.downsampled
    length = volume.grid.size[2] * 2 // 3
    part = volume.crop((slice(-length, None) if side > 0 else slice(length), slice(None), slice(None)))
    return Source(PreparedScan(part, part, source.scan.hu_offset), source.points)


def _compute_rigid_residual_mm(first, second):
    first, second = first - first.mean(axis=0), second - second.mean(axis=0)
    return np.linalg.norm(Rotation.align_vectors(second, first)[0].apply(first) - second, axis=1).mean()


def simulate_trial(data, kind, seed):
    """Return a `Trial` of one of `KINDS`. The rotation is up to 30° per axis for an odd `seed`, else up to 10°."""
    random = np.random.default_rng([KINDS.index(kind), seed])
    names = [f"vessels/{p.name}" for p in sorted((data / "vessels").iterdir())] if kind == "Vessel map" else CT_SOURCES
    sources = read_sources(data, names[seed // 2 % len(names)])
    while True:  # until both scans show enough landmarks to measure the error
        source, other = sources[:: random.choice([1, -1])]
        if kind == "Half overlap":
            side = random.choice([1, -1])
            source, other = _crop_source(source, side), _crop_source(other, -side)
        is_fixed, max_scale = random.random() < 0.5, 1.25 if kind == "Whole scan" else 1.1
        rotation = Rotation.from_euler("XYZ", random.uniform(-1, 1, 3) * (30 if seed % 2 else 10), degrees=True)
        linear = np.diag(max_scale ** random.uniform(-1, 1, 3)) @ rotation.as_matrix()
        linear = np.linalg.inv(linear) if is_fixed else linear
        centre = source.points.mean(axis=0)
        shift = random.uniform(-1, 1, 3) * random.choice([50, 1000])
        volume, points = _simulate_scan(kind, source, build_affine(linear, centre + shift - linear @ centre), random)
        scan = PreparedScan.from_volume(volume)
        is_visible = scan.downsampled.grid.contains(points) & ~np.isnan(sample(scan.downsampled, points))
        if kind == "Half overlap":
            is_visible &= np.all([part.scan.source.grid.contains(part.points) for part in (source, other)], axis=0)
        if is_visible.sum() >= _MIN_LANDMARK_COUNT:
            break
    # In a breath the ribs and the lungs have different poses, and either is a correct result.
    limit_mm = _ERROR_LIMIT_MM + 2 * _compute_rigid_residual_mm(source.points, other.points)
    order = slice(None, None, 1 if is_fixed else -1)
    return Trial(*(scan, other.scan)[order], *(points[is_visible], other.points[is_visible])[order], limit_mm)


def measure_search_error_mm(trial, seed):
    """Return the mean landmark error of the pose that initialises a flow."""
    return trial.compute_error_mm(pose.find_pose(trial.fixed, trial.moving, exact=False, seed=seed, progress=SILENT))


def measure_guess_error_mm(trial):
    """Return the mean landmark error of the starting guess that is nearest to the truth."""
    return min(map(trial.compute_error_mm, pose.list_initial_poses(trial.fixed, trial.moving)))


def _override_search_options(**overrides):
    def find_affine(*arguments, **options):
        return particle_filter.find_affine(*arguments, **options | overrides)

    return patch.object(pose, "find_affine", find_affine)


_VARIANTS = {
    "Search": nullcontext(),
    "Drawn around the guesses only": _override_search_options(search_region=None),
    "One particle set": _override_search_options(particle_count=particle_filter._SET_SIZE),
    "Points always in the fixed scan": patch.object(pose, "_is_larger", return_value=False),
    "No prior": patch.object(particle_filter, "_PRIOR_WEIGHT", 0.0),
}


def _measure_trial(data, kind, seed):
    """Return the error limit, then the errors of the best guess and of each of `_VARIANTS`, in mm."""
    trial = simulate_trial(data, kind, seed)
    errors_mm = [measure_guess_error_mm(trial)]
    for variant in _VARIANTS.values():
        with variant:
            errors_mm.append(measure_search_error_mm(trial, seed))
    return trial.error_limit_mm, *errors_mm


def _summarize_trials(name, measurements):
    limits_mm, errors_mm = measurements[:, :1], measurements[:, 1:]
    failure_counts, search_errors_mm = (errors_mm > limits_mm).sum(axis=0).tolist(), errors_mm[:, 1]
    return name, len(measurements), float(np.median(search_errors_mm)), float(search_errors_mm.max()), *failure_counts


def run(data, programs):
    def generate_rows():
        measurements = []
        for kind in KINDS:
            measurements.append(np.array([_measure_trial(data, kind, seed) for seed in _SEEDS]))
            yield _summarize_trials(kind, measurements[-1])
        for parity, name in enumerate(("All, up to 10°", "All, up to 30°")):
            yield _summarize_trials(name, np.vstack([rows[np.mod(_SEEDS, 2) == parity] for rows in measurements]))

    columns = ["Simulated scan", "Trials", "Median error, mm", "Largest, mm", "Best guess alone", *_VARIANTS]
    print_table("Pose search: errors, and failures of each variant", columns, generate_rows())
