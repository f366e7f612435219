"""Voxel masks without numba: rasterisation on another grid, and boundaries and runs at 64 voxels per word."""

import numpy as np
from scipy import ndimage

from lungreg.core.grid import Array, Grid, build_affine
from lungreg.core.structures.structure import resample_mask
from lungreg.core.volume import Volume, compute_bounding_box

_SUBDIVISIONS = 3
_MAX_SUBDIVIDED_VOXELS = 300_000  # in a larger box, nearest-neighbour sampling preserves the volume


def rasterize_mask(mask: Volume, grid: Grid) -> Volume:
    """Return the mask on the part of `grid` that it touches, with its volume preserved.

    The voxels with the highest occupancy are selected.
    """
    part = grid.crop_to_points(mask.grid.corners)
    steps = grid.to_index @ mask.grid.to_world
    is_aligned = np.allclose(steps, build_affine(np.eye(3), steps[:3, 3].round()), 0, 1e-4)
    if is_aligned or not 0 < part.voxel_count <= _MAX_SUBDIVIDED_VOXELS:
        return Volume(resample_mask(mask, part), part)
    fine = resample_mask(mask, part.upsample(_SUBDIVISIONS))
    blocks = fine.reshape([n for length in part.shape for n in (length, _SUBDIVISIONS)])
    occupancy, inside = blocks.mean(axis=(1, 3, 5), dtype=np.float32), np.zeros(part.shape, bool)
    count = float(occupancy.sum())
    if mask.array.any() and grid.contains(mask.grid.crop(compute_bounding_box(mask.array)).corners).all():
        count = max(1, np.count_nonzero(mask.array) * mask.grid.voxel_mm3 / grid.voxel_mm3)
    # Ties go to the voxels nearer the interior.
    ranks = np.where(occupancy > 0, occupancy + 1e-2 * ndimage.gaussian_filter(occupancy, 1.5), 0)
    inside.flat[np.argsort(-ranks, axis=None)[: min(round(count), np.count_nonzero(occupancy))]] = True
    return Volume(inside, part)


def pack_mask(mask: Array) -> Array:
    """Return a mask as uint64 words [z, y, word]. Each row ends in a zero bit, so that all rows shift as one."""
    rows = np.packbits(mask, axis=2, bitorder="little")
    bits = np.zeros((*rows.shape[:2], mask.shape[2] // 64 + 1), np.uint64)
    bits.view(np.uint8)[..., : rows.shape[2]] = rows
    return bits


def _shift_bits(bits: Array) -> tuple[Array, Array]:
    """Return, for each voxel, the bit of its predecessor and of its successor along x."""
    before, after = bits << 1, bits >> 1
    before.ravel()[1:] |= bits.ravel()[:-1] >> 63
    after.ravel()[:-1] |= bits.ravel()[1:] << 63
    return before, after


def find_set_voxels(bits: Array) -> Array:
    """Return the x, y, z indices (n, 3) of the set bits of a packed mask, in memory order."""
    bits = bits.view(np.uint8)
    filled = np.flatnonzero(bits != 0)
    bit_indices = np.flatnonzero(np.unpackbits(bits.take(filled), bitorder="little").view(bool))
    rows, x = np.divmod(filled.astype(np.uint32), bits.shape[2])
    z, y = np.divmod(rows, bits.shape[1])
    indices = np.stack([8 * x, y, z], axis=1).view(np.int32).take(bit_indices >> 3, axis=0)
    indices[:, 0] += bit_indices & 7
    return np.asarray(indices)


def extract_boundary_bits(bits: Array, shape: tuple[int, ...]) -> Array:
    """Return the packed voxels that have a face on the background, ignoring axes of length 1 in `shape`."""
    interior = bits & np.bitwise_and(*_shift_bits(bits)) if shape[2] > 1 else bits.copy()
    for axis in np.flatnonzero(np.greater(shape[:2], 1)):
        source, view = np.moveaxis(bits, axis, 0), np.moveaxis(interior, axis, 0)
        view[1:-1] &= source[2:] & source[:-2]
        view[[0, -1]] = 0
    return np.asarray(bits ^ interior)


def encode_runs(bits: Array) -> tuple[Array, Array]:
    """Return the first voxel (n, 3) and the length (n) of each run along x of a packed mask."""
    first, last = (find_set_voxels(bits & ~neighbors) for neighbors in _shift_bits(bits))
    return first, last[:, 0] - first[:, 0] + 1
