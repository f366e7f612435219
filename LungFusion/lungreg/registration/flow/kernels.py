"""The optical flow's inner loops. Voxels are summed into cubic cells, with one vector a cell."""

import numpy as np

from lungreg.core.grid import Array
from lungreg.numerics.compilation import HALF, ONE, ZERO, inlined, kernel
from lungreg.numerics.simd import (
    SIMD_WIDTH,
    SimdVector,
    fill_simd,
    has_non_nan,
    load_simd,
    load_simd_bounded,
    prefetch,
    select_non_nan,
    store_simd,
    transpose_simd,
)


@inlined
def _reduce_row(sums: Array, width: int, cell: int, out: Array) -> None:
    """Add up [x, quantity] over each cell's columns, into [cell, quantity]."""
    for cell_x in range(len(out)):
        total = load_simd(sums, cell_x * cell * SIMD_WIDTH)
        for x in range(cell_x * cell + 1, min(cell_x * cell + cell, width)):
            total = total + load_simd(sums, x * SIMD_WIDTH)
        store_simd(sums, cell_x * SIMD_WIDTH, total)
    for cell_x in range(len(out)):
        for quantity in range(out.shape[1]):
            out[cell_x, quantity] = sums[cell_x, quantity]


@inlined
def _prefetch_images(fixed: Array, warped: Array, index: int) -> None:
    """Prefetch for the next row of cells, since the hardware does not predict this access pattern."""
    prefetch(fixed, index)
    prefetch(warped, index)


@kernel
def sum_moments(start: int, stop: int, fixed: Array, warped: Array, cell: int, out: Array) -> None:
    """Sum n, f, w, ff, ww and fw over the voxels of each cell that have data in both images.

    `fixed` and `warped` are float32 [z, y, x], and `cell` is in voxels. `out` is [z, y, x, 6] on the
    grid of cells, of which the slices from `start` to `stop` are written.
    """
    (depth, height, width), zero = fixed.shape, fill_simd(ZERO)
    tile = np.zeros((SIMD_WIDTH, SIMD_WIDTH), np.float32)
    sums = np.empty((width + SIMD_WIDTH, SIMD_WIDTH), np.float32)
    for cell_z in range(start, stop):
        for cell_y in range(out.shape[1]):
            for x in range(0, width, SIMD_WIDTH):
                count = fs = ws = ff = ww = fw = zero
                for z in range(cell_z * cell, min(cell_z * cell + cell, depth)):
                    for y in range(cell_y * cell, min(cell_y * cell + cell, height)):
                        index = (z * height + y) * width + x
                        _prefetch_images(fixed, warped, index + cell * width)
                        f = load_simd_bounded(fixed, fixed.size, index)
                        w = load_simd_bounded(warped, fixed.size, index)
                        both = f + w
                        f, w = select_non_nan(both, f, zero), select_non_nan(both, w, zero)
                        count = count + select_non_nan(both, fill_simd(ONE), zero)
                        fs, ws, ff, ww, fw = fs + f, ws + w, ff + f * f, ww + w * w, fw + f * w
                for quantity, total in enumerate((count, fs, ws, ff, ww, fw)):
                    store_simd(tile, quantity * SIMD_WIDTH, total)
                transpose_simd(tile, 0, SIMD_WIDTH, sums, x * SIMD_WIDTH, SIMD_WIDTH)
            _reduce_row(sums, width, cell, out[cell_z, cell_y])


@inlined
def _normalize_moments(sums: Array, i: int) -> tuple[np.float32, ...]:
    """Return the two means, the two variances and the covariance from row `i` of `sums` [cell, 6]."""
    scale = ONE / (sums[i, 0] + np.float32(1e-6))
    f, w = sums[i, 1] * scale, sums[i, 2] * scale
    ff, ww = max(sums[i, 3] * scale - f * f, ZERO), max(sums[i, 4] * scale - w * w, ZERO)
    return f, w, ff, ww, sums[i, 5] * scale - f * w


@kernel
def compute_central_moments(start: int, stop: int, sums: Array, out: Array) -> None:
    """Write the fixed and warped variance and the covariance to `out` [3, cell], from `sums` [cell, 6]."""
    for i in range(np.uint64(start), np.uint64(stop)):
        _, _, out[0, i], out[1, i], out[2, i] = _normalize_moments(sums, i)


@kernel
def compute_contrast_gains(start: int, stop: int, sums: Array, controls: Array, out: Array) -> None:
    """Write the `gains` of `sum_normal_equations` to `out` [cell, 3], from `sums` [cell, 6].

    They normalise the local contrast of both images, and weight each cell by the inverse of its mean squared residual.
    `controls` holds the two noise variances, the floor of that residual, and a common factor of the weights.
    """
    fixed_noise, warped_noise, floor, factor = controls
    for i in range(np.uint64(start), np.uint64(stop)):
        f, w, ff, ww, fw = _normalize_moments(sums, i)
        a, b = ONE / np.sqrt(ff + fixed_noise), ONE / np.sqrt(ww + warped_noise)
        mismatch = max(a * a * ff + b * b * ww - (a + a) * b * fw, ZERO)
        confidence = np.sqrt(factor / (mismatch + floor))
        out[i, 0], out[i, 1], out[i, 2] = confidence * a, confidence * b, confidence * (a * f - b * w)


@kernel
def add_zero_prior(start: int, stop: int, flow: Array, weight: np.float32, equations: Array) -> None:
    """Add the penalty `weight` |flow|² to `equations` [cell, 9], which are linearised at `flow` [cell, 3]."""
    for i in range(np.uint64(start), np.uint64(stop)):
        for component, diagonal in enumerate((0, 3, 5)):
            equations[i, diagonal] += weight
            equations[i, 6 + component] -= weight * flow[i, component]


@kernel
def subtract_trend(start: int, stop: int, flow: Array, trend: Array, squares: Array) -> None:
    """Subtract `trend` from `flow` in place, both [cell, 3], and write the squared length of the rest to `squares`."""
    for i in range(np.uint64(start), np.uint64(stop)):
        x, y, z = flow[i, 0] - trend[i, 0], flow[i, 1] - trend[i, 1], flow[i, 2] - trend[i, 2]
        flow[i, 0], flow[i, 1], flow[i, 2], squares[i] = x, y, z, x * x + y * y + z * z


@inlined
def _diff(previous: SimdVector, centre: SimdVector, following: SimdVector) -> SimdVector:
    """Return twice the derivative: a central difference, but one-sided next to missing data."""
    backward, forward = centre - previous, following - centre
    total = select_non_nan(backward, backward, forward) + select_non_nan(forward, forward, backward)
    return select_non_nan(total, total, fill_simd(ZERO))


@inlined
def _compute_gradient(
    image: Array, i: int, centre: SimdVector, steps: tuple[int, ...]
) -> tuple[SimdVector, SimdVector, SimdVector]:
    """Return twice the gradient at flat index `i`. `steps` are the strides to -y, +y, -z and +z."""
    size = image.size
    return (
        _diff(load_simd_bounded(image, size, i - 1), centre, load_simd_bounded(image, size, i + 1)),
        _diff(load_simd_bounded(image, size, i - steps[0]), centre, load_simd_bounded(image, size, i + steps[1])),
        _diff(load_simd_bounded(image, size, i - steps[2]), centre, load_simd_bounded(image, size, i + steps[3])),
    )


@kernel
def sum_normal_equations(
    start: int, stop: int, fixed: Array, warped: Array, cell: int, gains: Array, warped_weight: np.float32, out: Array
) -> None:
    """Sum xx, xy, xz, yy, yz, zz of the gradient, then gradient times residual, over each cell.

    Parameters
    ----------
    start, stop
        The slices of `out` to write.
    fixed, warped
        float32 [z, y, x], with NaN for missing data.
    cell
        The edge of a cell, in voxels.
    gains
        [z, y, x, 3] on the grid of cells: residual = gains[0] fixed - gains[1] warped - gains[2].
    warped_weight
        The weight of the warped image's gradient; the rest is the fixed image's.
    out
        [z, y, x, 9] on the grid of cells, with gradients per voxel.
    """
    (depth, height, width), zero = fixed.shape, fill_simd(ZERO)
    tile = np.zeros((SIMD_WIDTH, SIMD_WIDTH), np.float32)
    sums = np.empty((width + SIMD_WIDTH, SIMD_WIDTH), np.float32)
    stride, plane = width + SIMD_WIDTH + cell, height * width
    factors = np.zeros((4, stride), np.float32)  # `gains`, and 1 where x has two neighbours
    factors[3, 1 : width - 1] = 1
    for cell_z in range(start, stop):
        for cell_y in range(out.shape[1]):
            for term in range(3):
                for cell_x in range(out.shape[2]):
                    value = fill_simd(gains[cell_z, cell_y, cell_x, term])
                    for x in range(cell_x * cell, cell_x * cell + cell, SIMD_WIDTH):
                        store_simd(factors, term * stride + x, value)
            for x in range(0, width, SIMD_WIDTH):
                fixed_gain, warped_gain = load_simd(factors, x), load_simd(factors, stride + x)
                offset = load_simd(factors, 2 * stride + x)
                xx = xy = xz = yy = yz = zz = xr = yr = zr = zero
                for z in range(cell_z * cell, min(cell_z * cell + cell, depth)):
                    for y in range(cell_y * cell, min(cell_y * cell + cell, height)):
                        index = z * plane + y * width + x
                        _prefetch_images(fixed, warped, index + (cell + 1) * width - plane)
                        _prefetch_images(fixed, warped, index + (cell + 1) * width + plane)
                        f = load_simd_bounded(fixed, fixed.size, index)
                        w = load_simd_bounded(warped, fixed.size, index)
                        r = fixed_gain * f - warped_gain * w - offset
                        if not has_non_nan(r):
                            continue
                        a = select_non_nan(r, fixed_gain * fill_simd(HALF * (ONE - warped_weight)), zero)
                        b = select_non_nan(r, warped_gain * fill_simd(HALF * warped_weight), zero)
                        r = select_non_nan(r, r, zero)
                        steps = (width * (y > 0), width * (y < height - 1), plane * (z > 0), plane * (z < depth - 1))
                        fx, fy, fz = _compute_gradient(fixed, index, f, steps)
                        wx, wy, wz = _compute_gradient(warped, index, w, steps)
                        gx = (a * fx + b * wx) * load_simd(factors, 3 * stride + x)
                        gy, gz = a * fy + b * wy, a * fz + b * wz
                        xx, xy, xz = xx + gx * gx, xy + gx * gy, xz + gx * gz
                        yy, yz, zz = yy + gy * gy, yz + gy * gz, zz + gz * gz
                        xr, yr, zr = xr + gx * r, yr + gy * r, zr + gz * r
                for quantity, total in enumerate((xx, xy, xz, yy, yz, zz, xr, yr, zr)):
                    store_simd(tile, quantity * SIMD_WIDTH, total)
                transpose_simd(tile, 0, SIMD_WIDTH, sums, x * SIMD_WIDTH, SIMD_WIDTH)
            _reduce_row(sums, width, cell, out[cell_z, cell_y])
