"""Simulated pairs of different contrast, with a known deformation."""

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from support import ImagePair, get_array, make_image_like, transform_test_points


def simulate_mr_contrast(ct, seed=0):
    """Return an MR-like image of `ct`: bright fat, dark bone, a bias field and Rician noise."""
    random = np.random.default_rng(seed)
    hounsfield, signals = np.transpose(
        [(-1000, 0), (-750, 80), (-300, 400), (-100, 900), (0, 550), (60, 300), (150, 650), (400, 150), (1000, 80)]
    )
    array = ndimage.gaussian_filter(np.interp(get_array(ct), hounsfield, signals), 0.5)
    y, x = np.indices(array.shape[-2:])
    array *= 1 + 0.25 * np.sin(3 * x / x.max() + 2 * y / y.max())
    noise = random.normal(0, 20, (2, *array.shape))
    return make_image_like(ct, np.hypot(array + noise[0], noise[1]).astype(np.float32))


def make_deformed_pair(ct):
    """Return `ct` as moving image, and as fixed one shifted by 10 mm and deformed by sinusoids of 5 mm."""
    dimension, size = ct.GetDimension(), ct.GetSize()
    geometry = size, ct.GetOrigin(), ct.GetSpacing(), ct.GetDirection()
    points = get_array(sitk.PhysicalPointSource(sitk.sitkVectorFloat64, *geometry))
    offsets = np.roll(points - points.reshape(-1, dimension).mean(axis=0), 1, axis=-1)
    shifts = 5 * np.sin(offsets / 35 + np.arange(dimension)) + np.array([8, -5, 4])[:dimension]
    field = sitk.GetImageFromArray(shifts, isVector=True)
    field.CopyInformation(ct)
    truth = sitk.DisplacementFieldTransform(field)
    fixed = sitk.Resample(ct, truth, sitk.sitkBSpline, np.nan, sitk.sitkFloat32)
    tissue = points[ndimage.binary_erosion(get_array(fixed) > -500, iterations=2)]
    landmarks = tissue[np.random.default_rng(0).choice(len(tissue), 500)]
    return ImagePair(fixed, ct, landmarks, transform_test_points(truth, landmarks))


def make_multimodal_pair(ct):
    """Return the pair of `make_deformed_pair`, with MR contrast in the moving image."""
    return make_deformed_pair(ct)._replace(moving=simulate_mr_contrast(ct))
