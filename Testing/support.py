"""Helpers for tests and benchmarks. SimpleITK is the reference implementation throughout."""

import csv
import os
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

DIRECTIONS = {
    "plain": np.eye(3),
    "flipped": np.diag([-1.0, -1.0, 1.0]),
    "left-handed": np.diag([1.0, 1.0, -1.0]),
    "coronal": np.array([[1.0, 0, 0], [0, 0, 1], [0, -1, 0]]),
    "oblique": Rotation.from_euler("xyz", [12, -9, 20], degrees=True).as_matrix(),
}


class ImagePair(NamedTuple):
    fixed: sitk.Image
    moving: sitk.Image
    fixed_points: np.ndarray
    moving_points: np.ndarray

    @classmethod
    def read(cls, directory):
        images = [sitk.ReadImage(directory / f"{role}.nrrd") for role in ("fixed", "moving")]
        return cls(*images, *(read_points(directory / f"{role}_landmarks.csv") for role in ("fixed", "moving")))

    def compute_mean_tre(self, transform):
        return compute_landmark_distances(transform, self.fixed_points, self.moving_points).mean()


def read_points(path):
    return np.loadtxt(path, delimiter=",", skiprows=1)


def read_csv(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def transform_test_points(transform, points):
    return np.array([transform.TransformPoint(point) for point in np.asarray(points).tolist()])


def compute_landmark_distances(transform, points, expected_points):
    return np.linalg.norm(transform_test_points(transform, points) - expected_points, axis=1)


def get_array(image):
    return sitk.GetArrayFromImage(image)


def make_image_like(image, array):
    result = sitk.GetImageFromArray(array)
    result.CopyInformation(image)
    return result


def get_image_centre(image):
    return np.array(image.TransformContinuousIndexToPhysicalPoint([(n - 1) / 2 for n in image.GetSize()]))


def resample_to_direction(image, direction, spacing, fill=-1000, interpolator=sitk.sitkLinear):
    """The same anatomy at the same position, stored on another grid."""
    direction = DIRECTIONS[direction]
    extent = np.abs(direction.T).round() @ np.multiply(image.GetSize(), image.GetSpacing())
    size = np.round(extent / spacing).astype(int)
    origin = get_image_centre(image) - direction @ ((size - 1) / 2 * spacing)
    geometry = origin.tolist(), list(spacing), direction.ravel().tolist()
    return sitk.Resample(image, size.tolist(), sitk.Transform(), interpolator, *geometry, fill)


def compute_mask_dice(a, b):
    return 2 * np.sum(a & b) / (np.sum(a) + np.sum(b))


def compute_min_field_jacobian(transform):
    """By numpy's central differences, in physical space."""
    field = sitk.DisplacementFieldTransform(transform).GetDisplacementField()
    axes = np.reshape(field.GetDirection(), (3, 3)) * field.GetSpacing()
    gradients = np.stack(np.gradient(get_array(field).astype(np.float32), axis=(2, 1, 0)), axis=-1)
    return (np.linalg.det(gradients + axes.astype(np.float32)) / np.linalg.det(axes)).min()


def get_lobar_percents(table):
    return {t: {lobe: getattr(row, f"{t}_percent") for lobe, row in table.rows.items()} for t in table.tracers}


def compute_percent_errors(table, truth, attribute="percent"):
    """`truth` is by tracer, then by lobe. With another `attribute`, that cell of the same rows."""
    return np.array(
        [
            abs(getattr(table.rows[lobe], f"{tracer}_{attribute}") - percent * attribute.endswith("percent"))
            for tracer in table.tracers
            for lobe, percent in truth[tracer].items()
        ]
    )


def wait_for_job(panel, until=lambda: False):
    import slicer

    deadline = time.monotonic() + 300  # only so that a hang fails
    while panel.job is not None and not until():
        assert time.monotonic() < deadline
        slicer.app.processEvents()
        time.sleep(0.005)


def save_screenshot(picture_or_panel, name):
    """Save to build/screenshots, for visual inspection."""
    import slicer

    path = Path(__file__).parents[1] / "build" / "screenshots" / f"{name}.png"
    os.makedirs(path.parent, exist_ok=True)
    if hasattr(picture_or_panel, "parent"):
        slicer.app.processEvents()
        picture_or_panel.parent.resize(picture_or_panel.parent.width, picture_or_panel.parent.sizeHint().height())
        assert picture_or_panel.parent.grab().save(str(path))
    else:
        picture_or_panel.save(path)


def measure_banding(ventilation):
    """The largest deviation of a slice's mean from a cubic through all slices, as a fraction of the lungs' mean."""
    counts = np.count_nonzero(ventilation, axis=(1, 2))
    slices = np.flatnonzero(counts > 0.25 * counts.max())
    profile = ventilation.sum(axis=(1, 2))[slices] / counts[slices]
    smooth = np.polynomial.Polynomial.fit(slices, profile, 3)(slices)
    return np.abs(profile - smooth).max() / (ventilation.sum() / counts.sum())
