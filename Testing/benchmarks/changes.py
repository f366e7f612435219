"""Changes between two scans, simulated on any CT. The fixed image of a pair is the one changed."""

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

import lungreg
from lungreg.core.grid import Grid
from lungreg.core.volume import Volume
from lungreg.numerics.interpolation import sample, sample_nearest
from support import (
    ImagePair,
    compute_landmark_distances,
    get_array,
    make_image_like,
    read_points,
    transform_test_points,
)

from . import deep_breaths
from .harness import print_table

_FLUID_HU, _DENSE_LUNG_HU, _TUMOUR_HU = 10, 25, 35


def extract_lung(image, side):
    """One lung as a mask, and its voxels' centres."""
    mask = get_array(lungreg.segment_lungs(image)) == side
    return mask, Grid.from_image(image).get_points(mask)


def _select_landmarks(pair, fixed, keep):
    return ImagePair(fixed, pair.moving, pair.fixed_points[keep], pair.moving_points[keep])


def _create_noise(shape, level):
    return np.random.default_rng(2).normal(0, level, shape)


def add_effusion(pair, side=2, thickness_mm=25):
    """Fluid behind one lung, which is compressed anteriorly. The chest wall does not move."""
    grid, hu = Grid.from_image(pair.fixed), get_array(pair.fixed).astype(np.float32)
    lung, points = extract_lung(pair.fixed, side)
    front, back = np.percentile(points[:, 1], [15, 100])
    depths = grid.to_physical(np.outer(np.arange(grid.size[1]), [0, 1, 0]))[:, 1]
    ends = [front, back - thickness_mm]
    displacements = np.interp(depths, ends, [0, thickness_mm])
    generate_rows = np.arange(len(depths)) + displacements / grid.axes[1, 1]

    def compress(array):
        low = np.floor(generate_rows).astype(int).clip(0, len(generate_rows) - 2)
        weight = (generate_rows - low).clip(0, 1)[:, None]
        return array[:, low] * (1 - weight) + array[:, low + 1] * weight

    aerated = compress(ndimage.gaussian_filter(lung.astype(np.float32), 0.5))
    density_ratio = 1 + thickness_mm / (ends[1] - ends[0])
    air = np.minimum((compress(hu) + 1000) * density_ratio - 1000, np.maximum(compress(hu), 0))
    inside = aerated * air + (1 - aerated) * (_FLUID_HU + _create_noise(hu.shape, 15))
    fixed = make_image_like(pair.fixed, np.where(ndimage.binary_dilation(lung), inside, hu).astype(np.int16))
    fixed_points = pair.fixed_points.copy()
    in_lung = sample_nearest(Volume(lung, grid), fixed_points)
    fixed_points[in_lung, 1] = np.interp(fixed_points[in_lung, 1], depths + displacements, depths)
    # Points beside the mask of the compressed lung have no known position.
    near_lung = sample_nearest(Volume(ndimage.binary_dilation(lung, iterations=8), grid), pair.fixed_points)
    keep = ~near_lung | (in_lung & sample_nearest(Volume(lung & (aerated > 0.5), grid), fixed_points))
    return _select_landmarks(ImagePair(fixed, pair.moving, fixed_points, pair.moving_points), fixed, keep)


def add_prone_effusion(pair, side=2, thickness_mm=25):
    """Fluid in front of one lung, where it collects in a prone patient."""

    def flip_pair(pair):
        fixed = make_image_like(pair.fixed, get_array(pair.fixed)[:, ::-1])
        points = pair.fixed_points * (1, -1, 1) + 2 * Grid.from_image(fixed).centre * (0, 1, 0)
        return ImagePair(fixed, pair.moving, points, pair.moving_points)

    return flip_pair(add_effusion(flip_pair(pair), side, thickness_mm))


def add_consolidation(pair, side=2, position=(50, 80, 25), fraction=0.25):
    """Fill a `fraction` of one lung, around a position in percentiles, so that its vessels are hidden."""
    hu = get_array(pair.fixed).astype(np.float32)
    lung, points = extract_lung(pair.fixed, side)
    distances = np.linalg.norm(points - np.percentile(points, position, axis=0).diagonal(), axis=1)
    filled = np.zeros(lung.shape, bool)
    filled[lung] = distances < np.quantile(distances, fraction)
    weight = ndimage.gaussian_filter(ndimage.binary_dilation(filled).astype(np.float32), 0.6)
    dense = np.maximum(hu, _DENSE_LUNG_HU + _create_noise(hu.shape, 20))
    fixed = make_image_like(pair.fixed, (hu + weight * (dense - hu)).astype(np.int16))
    return ImagePair(fixed, *pair[1:])


def simulate_cbct(pair, centre, radius_mm=125, length_mm=160, offset=0, gain=0.85, fill=-1000):
    """A cylinder of the scan with a scatter offset, cupping, streaks and noise, stored `offset` higher."""
    grid, random = Grid.from_image(pair.fixed), np.random.default_rng(3)
    x, y, z = np.moveaxis(grid.get_points().astype(np.float32) - np.float32(centre), -1, 0)
    radius = np.hypot(x, y) / radius_mm
    hu = get_array(pair.fixed).clip(-1000).astype(np.float32)
    hu = gain * ndimage.gaussian_filter(hu, 1.2 / grid.spacing[::-1])
    hu += 120 * (radius**2 - 0.5) + random.normal(0, 30, hu.shape)
    for angle in random.uniform(0, np.pi, 12):
        across = x * np.cos(angle) + y * np.sin(angle) - random.uniform(-80, 80)
        along = (z - random.uniform(-80, 80)) / 30
        hu += random.choice([-70, 70]) * np.exp(-((across / 2.5) ** 2) - along**2)
    hu = np.where(radius < 1, hu.clip(-1000), fill) + offset
    slice_indices = np.flatnonzero(np.abs(z[:, 0, 0]) < length_mm / 2)
    fixed = make_image_like(pair.fixed, hu.astype(np.int16))[:, :, int(slice_indices[0]) : int(slice_indices[-1]) + 1]
    inside = np.hypot(*(pair.fixed_points - centre)[:, :2].T) < radius_mm - 5
    return _select_landmarks(pair, fixed, inside & Grid.from_image(fixed).contains(pair.fixed_points))


def simulate_setup_error(ct, points, degrees, shift_mm):
    """The CT with a set-up error alone, about the centroid of the points."""
    truth = sitk.Euler3DTransform(points.mean(axis=0).tolist(), *np.radians(degrees), shift_mm)
    fixed = sitk.Resample(sitk.Maximum(ct, -1024), truth, sitk.sitkBSpline, -1000)
    return ImagePair(fixed, ct, points, transform_test_points(truth, points))


def add_spherical_tumour(image, centre, diameter_mm):
    """The image with a round tumour, and that tumour's mask."""
    grid, hu = Grid.from_image(image), get_array(image)
    depth = diameter_mm / 2 - np.linalg.norm(grid.get_points() - centre, axis=-1)
    occupancy = np.clip(0.5 + depth / grid.spacing.min(), 0, 1)
    dense = np.maximum(hu, _TUMOUR_HU + _create_noise(hu.shape, 10))
    mixed = (hu + occupancy * (dense - hu)).astype(hu.dtype)
    return make_image_like(image, mixed), make_image_like(image, (depth > 0).astype(np.uint8))


STORED_CASES = (
    "unchanged",
    "tumour_grown",
    "effusion",
    "consolidation",
    "cone_beam",
    "cone_beam_offset",
    "cone_beam_set_up",
)


def read_changed_case(data, name):
    directory = data / "ct" / "changed"
    points = read_points(directory / f"{name}_points.csv")
    images = (sitk.ReadImage(directory / f"{scan}.nrrd") for scan in (name, "plan"))
    return ImagePair(*images, points[:, 3:], points[:, :3])


def generate_simulated_cases(data):
    """Other patients, with a real breath simulated on each and then changed."""
    breaths = sorted((data / "breaths").glob("*.csv"))
    for patient, breath, order, side, position in (
        ("contrast", 3, 1, 2, (50, 80, 25)),
        ("apical_tumour", 12, -1, 1, (50, 20, 40)),
    ):
        ct = sitk.ReadImage(data / "ct" / "patients" / f"{patient}.nrrd")
        pair = deep_breaths.simulate_breath_pair(ct, *deep_breaths.read_breath(breaths[breath])[::order])
        yield patient, pair
        yield f"{patient}: effusion", add_effusion(pair, side)
        yield f"{patient}: consolidation", add_consolidation(pair, side, position)
        centre = extract_lung(pair.fixed, 3 - side)[1].mean(axis=0)
        yield f"{patient}: cone beam", simulate_cbct(pair, centre, offset=400)


def measure_errors_and_bounds(pair):
    """The result, and the error and its bound at each point."""
    result = lungreg.register(pair.fixed, pair.moving)
    errors = compute_landmark_distances(result.transform, pair.fixed_points, pair.moving_points)
    return result, errors, sample(result.error_bound, pair.fixed_points)


def _measure_row(name, pairs):
    results, errors, bounds = zip(*map(measure_errors_and_bounds, pairs), strict=True)
    errors, bounds = np.concatenate(errors), np.concatenate(bounds)
    return (
        name,
        *(float(f) for f in (errors.mean(), np.percentile(errors, 95), errors.max())),
        ", ".join(sorted({result.quality.verdict for result in results})),
        float(np.median(bounds)),
        f"{np.mean(errors <= bounds):.1%}",
        f"{np.sum(bounds[errors > 5] > 3)} of {np.sum(errors > 5)}",
    )


def run(data, programs):
    def generate_rows():
        for name in STORED_CASES:
            yield _measure_row(name, [read_changed_case(data, name)])
        for name, pair in generate_simulated_cases(data):
            yield _measure_row(name, [pair])
        for name in ("popi_pair", "followup"):
            yield _measure_row(name, [ImagePair.read(data / "ct" / name)])
        yield _measure_row("vessels", map(ImagePair.read, sorted((data / "vessels").iterdir())))

    columns = ["", "Mean, mm", "95th percentile", "Largest", "Verdict", "Median bound, mm"]
    columns += ["Within the bound", "Over 5 mm off, with a bound over 3"]
    print_table("Changed scans, and the error bound", columns, generate_rows())
