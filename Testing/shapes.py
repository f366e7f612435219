"""Shapes for tests and benchmarks, and independent measures of their alignment."""

import numpy as np
import SimpleITK as sitk
from scipy import ndimage, optimize
from scipy.spatial.transform import Rotation

from support import get_array, get_image_centre, make_image_like


def make_3mm_mask(labels, label_values=(1, 2, 3, 4, 5)):
    mask = make_image_like(labels, np.isin(get_array(labels), label_values).astype(np.uint8))
    return sitk.ConstantPad(mask[::2, ::2, ::2], [8] * 3, [8] * 3)


def apply_random_pose(mask, random, scale=None):
    """Return the mask under a random similarity, on an axis-aligned grid, and the transform to that copy."""
    linear = (scale or random.uniform(0.8, 1.25)) * Rotation.random(random_state=random).as_matrix()
    pose = sitk.AffineTransform(
        linear.ravel().tolist(), random.uniform(-60, 60, 3).tolist(), get_image_centre(mask).tolist()
    )
    points = (get_voxel_points(mask) - get_image_centre(mask)) @ linear.T + pose.TransformPoint(
        get_image_centre(mask).tolist()
    )
    low, spacing = points.min(axis=0) - 15, mask.GetSpacing()
    size = np.ceil((points.max(axis=0) + 15 - low) / spacing).astype(int).tolist()
    occupancy = sitk.Resample(
        sitk.Cast(mask, sitk.sitkFloat32), size, pose.GetInverse(), sitk.sitkLinear, low.tolist(), spacing
    )
    return occupancy > 0.5, pose


def get_voxel_points(mask):
    axes = np.reshape(mask.GetDirection(), (3, 3)) * mask.GetSpacing()
    return np.argwhere(get_array(mask))[:, ::-1] @ axes.T + mask.GetOrigin()


def compute_jaccard(a, b):
    return np.sum(a & b) / np.sum(a | b)


def compute_aligned_jaccard(target, source, transform):
    return compute_jaccard(
        get_array(target) > 0, get_array(sitk.Resample(source, target, transform, sitk.sitkNearestNeighbor)) > 0
    )


def align_with_powell(target, source):
    """Maximise the overlap by Powell's method, from matched centroids and volumes. Grids must be axis-aligned."""
    target_points, source_points, inside = (
        get_voxel_points(target),
        get_voxel_points(source),
        get_array(source).astype(np.float32),
    )
    scale, centroid = np.cbrt(len(source_points) / len(target_points)), target_points.mean(axis=0)
    probes = (
        target_points[
            np.random.default_rng(0).choice(len(target_points), min(len(target_points), 20_000), replace=False)
        ]
        - centroid
    )

    def build_similarity(parameters):
        return scale * np.exp(parameters[6] / 100) * Rotation.from_rotvec(
            parameters[3:6] / 100
        ).as_matrix(), source_points.mean(axis=0) + parameters[:3]

    def compute_loss(parameters):
        linear, shift = build_similarity(parameters)
        indices = (probes @ linear.T + shift - source.GetOrigin()) / source.GetSpacing()
        intersection = ndimage.map_coordinates(inside, indices.T[::-1], order=1).mean() * len(target_points)
        return -intersection / (len(target_points) + len(source_points) / np.linalg.det(linear) - intersection)

    linear, shift = build_similarity(
        optimize.minimize(compute_loss, np.zeros(7), method="Powell", options={"xtol": 0.01, "ftol": 1e-4}).x
    )
    return sitk.AffineTransform(linear.ravel().tolist(), (shift - linear @ centroid).tolist())


def make_clock_mask(size=96):
    """Return a clock face of many components: a dashed ring, four different marks and two hands."""
    z, y, x = np.indices((size // 3, size, size)) - (np.array([size // 3, size, size]) - 1)[:, None, None, None] / 2
    radius, angle = np.hypot(x, y) / size, np.arctan2(y, x)
    face = (np.abs(radius - 0.43) < 0.02) & (np.cos(12 * angle) > -0.3)
    for quarter, (length, width) in enumerate(((0.06, 0.02), (0.03, 0.05), (0.05, 0.04), (0.02, 0.02))):
        along, across = (radius * f(angle - quarter * np.pi / 2) for f in (np.cos, np.sin))
        face |= (np.abs(along - 0.32) < length) & (np.abs(across) < width)
    for heading, length in ((0.9, 0.27), (3.0, 0.17)):
        along, across = (radius * f(angle - heading) for f in (np.cos, np.sin))
        face |= (along > 0) & (along < length) & (np.abs(across) < 0.017)
    return sitk.GetImageFromArray((face & (np.abs(z) < size / 24)).astype(np.uint8))


def add_impulse_noise(mask, decibels, random):
    array = get_array(mask)
    flips = random.choice(array.size, round(array.sum() * 10 ** (-decibels / 10)), replace=False)
    array.flat[flips] ^= 1
    return make_image_like(mask, array)
