"""Detects one acquisition that is given as both tracers, by the correlation of the two images' noise."""

import numpy as np

from lungreg.core.errors import InputError
from lungreg.core.grid import Array, build_affine
from lungreg.core.volume import Volume, compute_bounding_box
from lungreg.numerics.correlation import compute_ncc
from lungreg.numerics.filters import blur
from lungreg.numerics.interpolation import sample_nearest, warp

# Our choices, from the simulated studies of docs/methods/fusion.md.
_MAX_NOISE_CORRELATION = 0.7  # two acquisitions reach 0.07, and resampled copies 0.84
_MIN_SMOOTHED_CORRELATION = 0.95  # below it two images differ in more than noise
_FOREGROUND_FRACTION = 0.3  # of the 99th percentile above the background
_MIN_VOXEL_COUNT = 1000  # fewer correlate by chance


def require_separate_acquisitions(perfusion: Volume, ventilation: Volume) -> None:
    """Raise `InputError` if one image is a rescaled, offset, shifted or resampled copy of the other."""
    correlation = compute_noise_correlation(perfusion, ventilation)
    if correlation > _MAX_NOISE_CORRELATION:
        raise InputError(
            f"The ventilation and the perfusion are one image, or copies of it (their noise has a "
            f"correlation of {correlation:.2f}); give each tracer's own acquisition, or one tracer alone."
        )


def compute_noise_correlation(first: Volume, second: Volume) -> float:
    """Return the correlation of two images' finest detail, on the coarser grid; 0 if they have none.

    It is the largest value with the images unshifted or with their centroids aligned, under
    linear or nearest-neighbour interpolation. It is 0 too if they still differ when smoothed.
    """
    coarse, fine = sorted(map(_normalize, (first, second)), key=lambda v: -v.grid.voxel_mm3)
    if not (coarse.array.any() and fine.array.any()):
        return 0.0
    offset = _compute_centroid(coarse) - _compute_centroid(fine)
    coarse = coarse.crop(compute_bounding_box(coarse.array > _FOREGROUND_FRACTION, margin=4))
    candidates = []
    for aligned in (fine, fine.transform(build_affine(np.eye(3), offset))):
        candidates += [warp(aligned, coarse.grid).array, sample_nearest(aligned, coarse.grid.get_points())]
    return max(_correlate_detail(coarse.array, values) for values in candidates)


def _normalize(image: Volume) -> Volume:
    """Return float32 values with the background at 0 and the 99th percentile above it at 1."""
    image = image.to_axis_aligned()
    values = np.nan_to_num(image.array.astype(np.float64), posinf=0, neginf=0)
    values = (values - np.median(values)).clip(0)
    if values.any():
        values /= np.percentile(values[values > values.mean()], 99)
    return image.with_values(values.astype(np.float32))


def _compute_centroid(image: Volume) -> Array:
    weights = image.array - _FOREGROUND_FRACTION
    return np.asarray(np.average(image.grid.get_points(weights > 0), 0, weights[weights > 0]))


def _correlate_detail(first: Array, second: Array) -> float:
    """Correlate the signs of the high-pass values, so that edges and hot spots count no more than noise."""
    details = []
    for values in (first, second):
        for _ in range(3):
            values = values - blur(values, 1.0)
        details.append(values)
    product = details[0] * details[1]
    valid_mask = np.isfinite(product) & (np.fmax(first, second) > _FOREGROUND_FRACTION)
    if valid_mask.sum() < _MIN_VOXEL_COUNT or 1 in first.shape:
        return 0.0
    smoothed = [blur(values, 1.0)[valid_mask] for values in (first, second)]
    if not compute_ncc(*smoothed) >= _MIN_SMOOTHED_CORRELATION:  # NaN for a constant
        return 0.0
    # Two acquisitions have the same edges, so only the voxels farthest from any edge count.
    edge_energy = blur(np.square(np.gradient(blur(first, 1.0))).sum(axis=0), 1.5)
    product = product[valid_mask & (edge_energy <= np.percentile(edge_energy[valid_mask], 25))]
    # For Gaussian noise this is Pearson's correlation.
    return float(np.sin(np.pi / 2 * np.sign(product).mean()))
