"""Detects the vessels and airway walls of a lung. No fissure crosses them."""

import numpy as np

from lungreg.core.grid import Array
from lungreg.core.volume import Volume
from lungreg.numerics.compilation import kernel
from lungreg.numerics.filters import NormalizedConvolution, blur, resample_separable
from lungreg.numerics.interpolation import as_float32
from lungreg.numerics.masks.distance_map import compute_squared_distances
from lungreg.numerics.thread_pool import run_parallel

_PLEURA_MM = 2.5  # within it, the chest wall's partial volume hides the lung's texture
_SAMPLE_STEP = 17
_SHEET_RATIO, _SHEET_SLOPE = 0.2, 1.5  # of the middle to the largest eigenvalue: noise gives a bright sheet up to it
_MIN_TUBE_CONTRAST_HU = 4.0  # below that of any real CT: it keeps a uniform lung free of detections
# The ratio of the tubeness's upper tail to its lower one is 1 in noise, 1.4 on 8 mm slices, and over 2 on thin ones.
_TAIL_RATIO_RANGE = 1.1, 1.6
# The rest are empirical: they separate the visible fissures of six CTs best from the parenchyma.
_VESSEL_FRACTION, _SOLID_ABOVE_LUNG_HU = 0.09, 400
_GAP_SPACING_MM, _GAP_SIGMA_MM = 1.5, 1.4
_MAX_GAP_MM, _MIN_GAP_DEVIATION_MM, _NEIGHBOURHOOD_MM = 9.0, 1.0, 12.0


@kernel
def _compute_middle_eigenvalues(start: int, stop: int, image: Array, mask: Array, scales: Array, out: Array) -> None:
    """Write the middle eigenvalue of the negated Hessian to `out`, in `mask`, suppressed in a sheet.

    `scales` is 1 / spacing along x, y and z.
    """
    sx, sy, sz = scales[0], scales[1], scales[2]
    for z in range(max(start, 1), min(stop, len(image) - 1)):
        for y in range(1, image.shape[1] - 1):
            row, front, back = image[z, y], image[z, y - 1], image[z, y + 1]
            low, high = image[z - 1, y], image[z + 1, y]
            a, b, c, d = image[z - 1, y - 1], image[z - 1, y + 1], image[z + 1, y - 1], image[z + 1, y + 1]
            for x in range(1, len(row) - 1):
                if mask[z, y, x]:
                    xx = (2 * row[x] - row[x - 1] - row[x + 1]) * sx * sx
                    yy = (2 * row[x] - front[x] - back[x]) * sy * sy
                    zz = (2 * row[x] - low[x] - high[x]) * sz * sz
                    xy = (front[x + 1] + back[x - 1] - front[x - 1] - back[x + 1]) * sx * sy / 4
                    xz = (low[x + 1] + high[x - 1] - low[x - 1] - high[x + 1]) * sx * sz / 4
                    yz = (b[x] + c[x] - a[x] - d[x]) * sy * sz / 4
                    mean = (xx + yy + zz) / 3
                    xx, yy, zz = xx - mean, yy - mean, zz - mean
                    variance = (xx * xx + yy * yy + zz * zz + 2 * (xy * xy + xz * xz + yz * yz)) / 6 + 1e-9
                    determinant = xx * (yy * zz - yz * yz) - xy * (xy * zz - yz * xz) + xz * (xy * yz - yy * xz)
                    deviation = np.sqrt(variance)
                    cosine = min(max(determinant / (2 * variance * deviation), -1.0), 1.0)
                    # The middle root of the cubic has the factor 2 sin(asin(cosine) / 3); this is within 0.08 of it.
                    root = -deviation * cosine * (2 / 3 + cosine**4 / 3)
                    middle, largest = mean + root, mean + (np.sqrt(12 * variance - 3 * root * root) - root) / 2
                    out[z, y, x] = min(middle, max(_SHEET_SLOPE * (middle - _SHEET_RATIO * largest), 0.0))


def _compute_tubeness(ct: Volume, mask: Array, sigma_mm: float) -> Array:
    """Return the second largest curvature of the density in HU/mm², in `mask`: high in a tube, and 0 in a sheet."""
    smoothed, out = blur(ct.array, sigma_mm / ct.grid.spacing), np.zeros(mask.shape, np.float32)
    run_parallel(_compute_middle_eigenvalues, len(out), out.size, smoothed, mask, as_float32(1 / ct.grid.spacing), out)
    return out


def detect_vessels(ct: Volume, interior: Array, sigma_mm: float) -> tuple[Array, float]:
    """Return the mask of the tubes with a radius of about `sigma_mm`, and of solid tissue, in the mask `interior`.

    The second value is the confidence that they are vessels: 0 in noise or in a uniform lung, and 1 on thin slices.
    """
    tubeness = _compute_tubeness(ct, interior, sigma_mm)
    indices = np.r_[np.flatnonzero(interior)[::_SAMPLE_STEP], 0]
    low, median, threshold, high = np.quantile(tubeness.ravel()[indices], (0.01, 0.5, 1 - _VESSEL_FRACTION, 0.99))
    min_tubeness = _MIN_TUBE_CONTRAST_HU / sigma_mm**2
    solid = interior & (ct.array > np.median(ct.array.ravel()[indices]) + _SOLID_ABOVE_LUNG_HU)
    confidence = np.interp((high - median) / max(median - low, min_tubeness), _TAIL_RATIO_RANGE, (0, 1))
    return solid | (tubeness > np.float32(max(threshold, min_tubeness))), float(confidence)


def compute_gap_scores(ct: Volume, lung: Volume) -> Volume:
    """Return the distance to the vessels in the mask `lung` of `ct`, in standard deviations from its expected value.

    That depends on the depth below the pleura, and on the neighbourhood: emphysema has few vessels throughout.
    """
    grid = ct.grid.with_spacing(_GAP_SPACING_MM)
    outside = np.pad(resample_separable(lung, grid).array[1:-1, 1:-1, 1:-1] < 0.5, 1, constant_values=True)
    depth_mm = np.sqrt(compute_squared_distances(Volume(outside, grid)))
    interior = depth_mm > _PLEURA_MM
    vessels, confidence = detect_vessels(resample_separable(ct, grid), interior, _GAP_SIGMA_MM)
    scores = np.zeros(grid.shape, np.float32)
    if confidence:
        distances = np.sqrt(compute_squared_distances(Volume(vessels, grid))[interior]).clip(0, _MAX_GAP_MM)
        bins = depth_mm[interior].astype(int)
        scores[interior] = distances - (np.bincount(bins, distances) / np.bincount(bins).clip(1))[bins]
        scores -= NormalizedConvolution(interior, _NEIGHBOURHOOD_MM / _GAP_SPACING_MM).compute_mean(scores)
        scores[~interior] = 0
        scores *= confidence / max(float(scores[interior].std()), _MIN_GAP_DEVIATION_MM)
    return Volume(scores, grid)
