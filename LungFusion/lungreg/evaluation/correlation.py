"""The correlation of two images under a mapping. The moving image is sampled without a conversion or copy."""

import math
from typing import Any

import numpy as np

from lungreg.core.grid import Array
from lungreg.core.volume import Volume
from lungreg.numerics.compilation import kernel
from lungreg.numerics.correlation import compute_ncc
from lungreg.numerics.fields import compute_affine_field
from lungreg.numerics.intensities import PADDING_BELOW_HU, estimate_hu_offset
from lungreg.numerics.interpolation import apply_affine, as_float32, sample
from lungreg.numerics.mapping import Mapping
from lungreg.numerics.thread_pool import run_parallel

_MAX_VOXEL_COUNT = 2e6
_MIN_VOXEL_COUNT = 10  # fewer correlate by chance


@kernel
def _sample(start: int, stop: int, array: Array, to_index: Array, minimum: float, points: Array, out: Array) -> None:
    """Interpolate trilinearly; NaN outside the array and next to a value below `minimum`."""
    depth, height, width = array.shape
    for n in range(start, stop):
        x, y, z = apply_affine(to_index, points[n, 0], points[n, 1], points[n, 2])
        total: Any = np.nan
        if min(x, y, z) >= -0.5 and max(x - width, y - height, z - depth) <= -0.5:
            total = 0.0
            for k in range(int(np.floor(z)), int(np.floor(z)) + 2):
                for j in range(int(np.floor(y)), int(np.floor(y)) + 2):
                    row = array[min(max(k, 0), depth - 1), min(max(j, 0), height - 1)]
                    weight = (1 - abs(z - k)) * (1 - abs(y - j))
                    for i in range(int(np.floor(x)), int(np.floor(x)) + 2):
                        value = row[min(max(i, 0), width - 1)]
                        total += weight * (1 - abs(x - i)) * (value if value >= minimum else np.nan)
        out[n] = total


def _get_padding_threshold(image: Volume) -> float:
    offset = estimate_hu_offset(image)
    return -math.inf if offset is None else PADDING_BELOW_HU - offset


def compute_image_correlation(fixed: Volume | None, moving: Volume | None, mapping: Mapping) -> float:
    """Return Pearson's r where both images have data, or NaN. `mapping` takes fixed points to moving ones."""
    if fixed is None or moving is None:
        return math.nan
    step = math.ceil((fixed.grid.voxel_count / _MAX_VOXEL_COUNT) ** (1 / 3))
    subsampled = fixed.crop((slice(None, None, step),) * 3)
    fixed_values = subsampled.array.astype(np.float32).ravel()
    # The linear parts go into the grids, so that the points stay in float32.
    grid = subsampled.grid if mapping.before is None else subsampled.grid.transform(mapping.before)
    to_index = moving.grid.to_index @ (np.eye(4) if mapping.after is None else mapping.after)
    points = compute_affine_field(np.diag([2.0, 2, 2, 1]), grid).reshape(-1, 3)
    moving_values = np.empty_like(fixed_values)
    if mapping.field is not None:
        points += sample(mapping.field, points)
    arguments = moving.array, as_float32(to_index), _get_padding_threshold(moving), points, moving_values
    run_parallel(_sample, len(moving_values), moving_values.size, *arguments)
    valid = fixed_values >= _get_padding_threshold(fixed)
    return compute_ncc(fixed_values[valid], moving_values[valid], min_count=_MIN_VOXEL_COUNT)
