"""Registration across modalities by local variability, which is high at tissue boundaries in any contrast."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from lungreg.core.grid import Array
from lungreg.core.volume import Volume
from lungreg.numerics.filters import NormalizedConvolution
from lungreg.numerics.intensities import build_working_volume, sample_finite_values
from lungreg.registration.flow.settings import FlowSettings
from lungreg.segmentation.scan import PreparedScan

MAX_INTENSITY_LEVEL = 255.0
# Tuned on the simulated pairs of docs/other-images.md.
_RANGE_PERCENTILES = 0.1, 99.9  # wider than elsewhere, since the equalisation limits the effect of outliers
_ENTROPY_BINS = 16
_CLIP_LIMIT = 4.0  # of the equalisation's slope, so that it does not amplify the noise of a flat background
_WINDOW_SIGMA_VOXELS = 0.7
_MIN_SPACING_VOXELS = 0.7  # of the input image
_FLOW_FACTOR = 2  # of the smoothness and of the iteration count, which a stiffer flow needs


def normalize_contrast(values: Array) -> Array:
    """Equalise the histogram of `values` to [0, 1], with a clip limit. NaN is preserved."""
    finite, bin_count = sample_finite_values(values), int(MAX_INTENSITY_LEVEL) + 1
    low, high = np.percentile(finite, _RANGE_PERCENTILES) if finite.size else (0, 0)
    if not high > low:
        return np.asarray(values * np.float32(0))
    counts = np.histogram(finite.clip(low, high), bin_count, (low, high))[0]
    counts = np.minimum(counts, _CLIP_LIMIT * counts.mean())
    cdf = np.cumsum([0, *counts], dtype=np.float32) / np.float32(counts.sum())
    positions = (values - np.float32(low)) * np.float32(bin_count / (high - low))
    positions = positions.clip(0, bin_count - 1e-3)
    bins = np.nan_to_num(positions).astype(np.int16)
    return np.asarray(cdf[bins] + (positions - bins) * np.diff(cdf)[bins])


def compute_local_statistic(levels: Array, kind: str) -> Array:
    """Return the "variance" or the normalised "entropy" of `levels`, in [0, 1], in a Gaussian window."""
    window, gaps = NormalizedConvolution(~np.isnan(levels), _WINDOW_SIGMA_VOXELS), levels * np.float32(0)
    if kind == "variance":
        return np.asarray(np.maximum(window.compute_mean(levels**2) - window.compute_mean(levels) ** 2, 0) + gaps)
    entropy, positions = gaps, levels * np.float32(_ENTROPY_BINS - 1)
    for centre in range(_ENTROPY_BINS):
        # Linear binning keeps the entropy continuous under sub-voxel shifts.
        probability = window.compute_mean(np.maximum(1 - np.abs(positions - centre), 0))
        entropy -= probability * np.log(probability + np.float32(1e-12))
    return np.asarray(entropy / np.float32(np.log(_ENTROPY_BINS)))


def compute_variability(levels: Array, kind: str) -> Array:
    """Return the measure `kind` of `settings.VARIABILITIES` for `levels` in [0, 1], equalised to [0, 255]."""
    if kind in ("entropy", "variance"):
        measure = compute_local_statistic(levels, kind)
        measure = np.sqrt(measure) if kind == "variance" else measure
    else:
        components = [compute_variability(levels, component) for component in ("entropy", "variance")]
        measure = np.hypot(*components) if kind == "euclidean" else np.maximum(*components)
    return normalize_contrast(measure) * np.float32(MAX_INTENSITY_LEVEL)


@dataclass(frozen=True, eq=False)
class GenericScan(PreparedScan):
    """A scan without lung segmentation: a single slice, or one of a multimodal pair."""

    is_planar: bool = False  # one slice, repeated along z
    variability_measure: str | None = None  # the flow compares this local measure instead of intensities

    @cached_property
    def lungs(self) -> Array:
        return np.zeros(self.downsampled.grid.shape, bool)

    def _compute_features(self, volume: Volume) -> Volume:
        if self.variability_measure is None:
            return volume
        levels = (volume.array / np.float32(MAX_INTENSITY_LEVEL)).clip(0, 1)
        return volume.with_values(compute_variability(levels, self.variability_measure))

    def select_spacing(self, region: Array, voxel_budget: float) -> float:
        if self.variability_measure is None:
            return super().select_spacing(region, voxel_budget)
        # A variability map has a lower resolution than its image.
        min_spacing_mm = _MIN_SPACING_VOXELS * self.voxel_mm
        return float(max(super().select_spacing(region, voxel_budget / 2), min_spacing_mm))

    def build_pyramid(self, region: Array, spacing_mm: float, count: int, sharp: bool = True) -> list[Volume]:
        """Compute the variability of each level, since downsampling a variability map would blur its edges."""
        return [self._compute_features(level) for level in super().build_pyramid(region, spacing_mm, count, sharp)]

    def to_feature_scan(self) -> GenericScan:
        """Return a scan whose `source` is the variability map, for the methods that build no pyramid from it."""
        return replace(self, source=self._compute_features(self.source), variability_measure=None)


def to_multimodal_scans(fixed: PreparedScan, moving: PreparedScan, measure: str) -> tuple[GenericScan, GenericScan]:
    """Equalise both scans, to be compared by the local variability `measure`."""

    def convert_scan(scan: PreparedScan) -> GenericScan:
        # An MR image can be mistaken for an unsigned CT, and its high intensities must not be clipped.
        source = build_working_volume(scan.source, scan.max_resolution_mm, 0.0 if scan.hu_offset == 0 else None)
        source = source.with_values(normalize_contrast(source.array) * np.float32(MAX_INTENSITY_LEVEL))
        downsampled = build_working_volume(source, scan.downsampled.grid.spacing)
        return GenericScan(source, downsampled, None, scan.input_mask, is_planar_scan(scan), measure)

    return convert_scan(fixed), convert_scan(moving)


def adjust_flow_settings(scan: PreparedScan, flow: FlowSettings) -> FlowSettings:
    """Raise the smoothness and the iteration count for variability maps, which correlate less than images."""
    if not is_multimodal(scan) or not flow.coarse_to_fine:
        return flow
    return replace(flow.scaled((_FLOW_FACTOR,) * 3), rounds=_FLOW_FACTOR * flow.rounds)


def is_planar_scan(scan: PreparedScan) -> bool:
    """Whether `scan` is a single slice, repeated along z."""
    return isinstance(scan, GenericScan) and scan.is_planar


def is_multimodal(scan: PreparedScan) -> bool:
    """Whether `scan` is compared by its local variability."""
    return isinstance(scan, GenericScan) and scan.variability_measure is not None


def is_known_monomodal(fixed: PreparedScan, moving: PreparedScan) -> bool:
    """Whether both are label maps or signed CTs. An unsigned CT may be an MR image."""
    return fixed.hu_offset == moving.hu_offset == 0 or (fixed.has_labels and moving.has_labels)


def is_ct_with_non_ct(fixed: PreparedScan, moving: PreparedScan) -> bool:
    """Whether one is a signed CT, and the other no CT and without negative values, as MR, PET and SPECT are."""
    return any(
        ct.hu_offset == 0 and not other.is_ct and bool((sample_finite_values(other.source.array) >= 0).all())
        for ct, other in ((fixed, moving), (moving, fixed))
    )
