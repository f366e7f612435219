"""Simulated emphysema in a CT, and the same CT by other techniques. Everything is a `Volume`."""

import numpy as np
from scipy import ndimage

from lungreg.core.structures.structure import Structure
from lungreg.core.volume import Volume


def draw_noise(shape, sigma_voxels, random):
    """Return Gaussian noise of unit variance, correlated by `sigma_voxels` along z, y and x."""
    noise = ndimage.gaussian_filter(random.standard_normal(shape, np.float32), sigma_voxels)
    return noise / noise.std()


def paint_emphysema(ct, mask, size_mm, fraction, *, diffuse=False, seed=0):
    """Return `ct` with holes of air in `fraction` of the parenchyma in `mask`, correlated over `size_mm`.

    If `diffuse`, a smoothly varying `fraction` of the tissue is removed everywhere instead.
    """
    random, spacing, hu = np.random.default_rng(seed), ct.grid.spacing[::-1], ct.array.astype(np.float32)
    field = draw_noise(hu.shape, size_mm / spacing, random)
    if diffuse:
        loss = np.clip(fraction + 0.2 * field, 0, 0.95) * mask * np.clip((-500 - hu) / 200, 0, 1)
        return ct.with_values(hu - loss * (ndimage.gaussian_filter(hu.clip(max=-700), 1 / spacing) + 1000))
    holes = (field > np.quantile(field[::2, ::2, ::2], 1 - fraction)) & mask & (hu < -700)
    weight = ndimage.gaussian_filter(holes.astype(np.float32), 0.5 / spacing)
    return ct.with_values(hu + weight * (-985 + 11 * draw_noise(hu.shape, (0, 0.6, 0.6), random) - hu))


def thicken_slices(ct, factor, *, overlap=False):
    """Return the means of `factor` slices; if `overlap`, at the original spacing."""
    means = ct.with_values(ndimage.uniform_filter1d(ct.array.astype(np.float32), factor, axis=0))
    return means if overlap else means.crop((slice(factor // 2, None, factor), slice(None), slice(None)))


def add_noise(ct, noise_hu, sigma_pixels=0.7, seed=1):
    """Return `ct` with noise that is correlated within each slice."""
    noise = draw_noise(ct.array.shape, (0, sigma_pixels, sigma_pixels), np.random.default_rng(seed))
    return ct.with_values(ct.array + noise_hu * noise)


def sharpen_slices(ct, amount, sigma_mm=0.8):
    """Return `ct` with an unsharp mask, as a lung kernel enhances edges and noise."""
    hu = ct.array.astype(np.float32)
    return ct.with_values(hu + amount * (hu - ndimage.gaussian_filter(hu, (0, *sigma_mm / ct.grid.spacing[1::-1]))))


def store_as_scanner(ct):
    """Return `ct` as whole numbers, clipped at -1024."""
    return Volume(ct.array.round().clip(-1024, 3071).astype(np.int16), ct.grid)


def split_regions(labels):
    """Return a structure for each label of the `Volume` from 1 up."""
    values = range(1, int(labels.array.max()) + 1)
    return [Structure.from_mask(str(value), labels.with_values(labels.array == value)) for value in values]
