"""Tissue without correspondence: aerated in one CT and solid in the other, like a consolidation or a grown tumour."""

import numpy as np
from scipy import ndimage

from lungreg.core.grid import Array
from lungreg.core.volume import Volume
from lungreg.numerics.compilation import kernel
from lungreg.numerics.filters import blur
from lungreg.numerics.thread_pool import run_parallel

CHANGED_HU = 450  # half way from inhaled lung to soft tissue
_SOLID_HU = -200  # at full exhalation the dependent lung reaches -350
_MIN_CHANGED_ML = 50  # a sphere of 46 mm; in less, the surrounding lung determines the motion
# Set on simulated consolidations of three real CTs and the phantom.
_THICKNESS_SIGMA_MM, _MIN_SIGMA_VOXELS = 2.5, 0.75  # a thinner layer is a slightly misaligned edge
_CORE_LEVEL, _MARGIN_LEVEL = 0.6, 0.01  # of a blurred mask: just inside it, and over two sigmas outside


def _blur_mask(mask: Volume) -> Array:
    return blur(mask.array, np.maximum(_THICKNESS_SIGMA_MM / mask.grid.spacing, _MIN_SIGMA_VOXELS))


def find_thick_regions(mask: Volume, *, dilated: bool = False) -> Array:
    """Return the cores of `mask`, without layers under about 5 mm or two voxels. `dilated` adds a margin."""
    cores = mask.with_values(_blur_mask(mask) > _CORE_LEVEL)
    return np.asarray(_blur_mask(cores) > _MARGIN_LEVEL) if dilated and cores.array.any() else cores.array


def is_large_change(mask: Volume) -> bool:
    """Whether a connected region of `mask` is large enough to matter. Scattered misaligned edges do not add up."""
    min_voxel_count = 1000 * _MIN_CHANGED_ML / mask.grid.voxel_mm3
    if np.count_nonzero(mask.array) <= min_voxel_count:
        return False
    return bool(np.bincount(ndimage.label(mask.array)[0][mask.array]).max() > min_voxel_count)


@kernel
def _compare_aeration(start: int, stop: int, first: Array, second: Array, out: Array) -> None:
    for i in range(np.uint64(start), np.uint64(stop)):
        out[i] = (abs(first[i] - second[i]) > CHANGED_HU) & (max(first[i], second[i]) > _SOLID_HU)


def find_aeration_changes(first: Array, second: Array) -> Array:
    """Return where one of two arrays in HU is solid and the other aerated."""
    changed = np.empty(first.shape, bool)
    run_parallel(_compare_aeration, changed.size, changed.size // 4, first.ravel(), second.ravel(), changed.ravel())
    return changed


def find_non_corresponding_voxels(fixed: Volume, warped: Array) -> Volume:
    """Return the mask of thick regions in which two CTs on one grid, in HU, differ; with a margin for their edges."""
    return fixed.with_values(
        find_thick_regions(fixed.with_values(find_aeration_changes(fixed.array, warped)), dilated=True)
    )
