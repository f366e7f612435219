"""One tracer's SPECT, prepared for fitting and counting: normalized, with hot spots and gaps masked."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from lungreg.core.errors import InputError
from lungreg.core.grid import Array, Grid, build_affine
from lungreg.core.provenance import Acquisition
from lungreg.core.quality import Finding, create_warning
from lungreg.core.volume import Volume, compute_bounding_box
from lungreg.numerics.filters import FWHM_SIGMAS, blur, resample_separable, shrink
from lungreg.numerics.intensities import estimate_hu_offset
from lungreg.numerics.interpolation import warp

_MIN_SPACING_MM = 3.2
_COARSE_SPACING_MM = 6.75  # as that of the lobes in a `ProjectionModel`
_PET_SMOOTHING_MM = 10.0  # a FWHM that brings a PET to the resolution that a `ProjectionModel` can represent
_MIN_DOWNSAMPLING = 1.3  # a smaller factor gains nothing by averaging
_AIR_HU = -500  # no reconstruction undershoots so far, unless its counts are very large
_MAX_NEGATIVE_FRACTION, _MAX_GAP_FRACTION = 0.02, 0.01  # without a warning: of the counts, and of the lungs' volume
_GAP_VOXEL_FRACTION, _GAP_MIN_INTENSITY = 0.1, 0.15

_MIN_PEAK_INTENSITY = 1.6  # noise stays below it
_MAX_PEAK_COUNT = 100
_SHELL_RADIUS_MM = 22.0  # beyond the point spread function of any camera
_SHELL_PERCENTILE = 85  # a patch of lung continues in some direction; a spot only towards a neighbouring spot
_PEAK_SLOPE, _PEAK_INTERCEPT = 1.5, 1.1  # peaks of simulated patchy lungs stay below this line over their shell
_CORE_FRACTION = 0.3  # of a spot's height above the lung
_DILATION_SIGMA_MM, _DILATION_THRESHOLD = 5.0, 0.02  # dilates the cores by two sigmas


class MeasuredSpect(NamedTuple):
    """An uncorrected image [z, y, x] on the grid of a `ProjectionModel`."""

    scan: Array  # NaN where it is unknown
    hot_spots: Array  # they are masked in `scan`, but their scatter is not


@dataclass
class Tracer:
    """One tracer's images. The fit updates `shift`, `activities` and the correction.

    Intensities are normalized: 1 is the level that a tenth of the lungs' volume exceeds.
    """

    name: str
    counts: Volume  # on the input's grid, with 0 for negative and non-finite values
    image: Volume  # normalized, at about 4 mm, with NaN on hot spots and gaps
    hot_spots: Volume | None  # their intensity above the surrounding lung
    warnings: list[Finding]
    counts_per_mm3: float  # at intensity 1
    acquisition: Acquisition
    is_pet: bool = False
    shift: Array = field(default_factory=lambda: np.zeros(3))  # in mm, to the reference tracer's space
    activities: Array | None = None  # of the lobes, as last fitted
    _correction: tuple[Volume, ...] = field(default=(), init=False)
    _corrected: dict[float, Volume] = field(default_factory=dict, init=False)
    _pyramid: dict[float, Volume] = field(default_factory=dict)

    @classmethod
    def from_volume(
        cls, volume: Volume, name: str, lungs_mm3: float, corrected: bool | None = None, *, is_pet: bool = False
    ) -> Self:
        """Prepare a scan. `lungs_mm3` is the CT's lung volume; `corrected` overrides the tags on attenuation."""
        acquisition = volume.provenance.acquisition
        if corrected is not None:
            acquisition = replace(acquisition, attenuation_corrected=corrected)
        has_air = volume.array.dtype.kind != "u" and volume.array[::2, ::2, ::2].min() < _AIR_HU
        if has_air and estimate_hu_offset(volume) == 0:
            raise InputError(f"The {name} image looks like a CT; give the SPECT, or set modality to map.")
        volume, warnings = volume.to_axis_aligned(), []
        values: Array = volume.array.astype(np.float64 if volume.array.itemsize > 2 else np.float32)
        unknown = ~np.isfinite(values)
        values[unknown] = 0
        negative = -values[values < 0].sum(dtype=float)
        positive = np.maximum(values, 0, out=values).sum(dtype=float)
        if negative >= 0.5 * positive:
            raise InputError(f"The {name} image has no counts, or mostly negative ones; give a reconstructed SPECT.")
        if negative > _MAX_NEGATIVE_FRACTION * positive:
            template = "Negative {tracer} values, {fraction:.0%} of the counts, were set to 0."
            warnings.append(create_warning("spect_negative", template, tracer=name, fraction=negative / positive))

        spacing = volume.grid.spacing * np.ceil(_MIN_SPACING_MM / volume.grid.spacing)
        image = resample_separable(volume.with_values(values / values.max()), volume.grid.with_spacing(spacing))
        if is_pet:
            image = image.with_values(blur(image.array, _PET_SMOOTHING_MM / FWHM_SIGMAS / image.grid.spacing))
        nonzero = np.sort(image.array[image.array > 1e-6])
        scale = nonzero[-1 - min(round(0.1 * lungs_mm3 / image.grid.voxel_mm3), len(nonzero) // 2)]
        image.array[:] /= scale
        hot_spots = None
        if detected := detect_hot_spots(image):
            image.array[detected[0]] = np.nan
            hot_spots = image.with_values(detected[1]).crop(compute_bounding_box(detected[0], margin=3))
        if unknown.any():
            gaps = resample_separable(volume.with_values(unknown), image.grid).array > _GAP_VOXEL_FRACTION
            gaps &= blur(np.nan_to_num(image.array), 1.5) > _GAP_MIN_INTENSITY  # not outside the field of view
            image.array[gaps] = np.nan
            if gaps.sum() * image.grid.voxel_mm3 > _MAX_GAP_FRACTION * lungs_mm3:
                template = "{voxel_count} {tracer} voxels are not finite; those in the lungs were filled in."
                warnings.append(create_warning("spect_not_finite", template, tracer=name, voxel_count=unknown.sum()))
        counts_per_mm3 = float(scale * values.max() / volume.grid.voxel_mm3)
        return cls(name, volume.with_values(values), image, hot_spots, warnings, counts_per_mm3, acquisition, is_pet)

    def get_image(self, spacing_mm: float) -> Volume:
        """Return the image in the reference tracer's space, corrected and at about `spacing_mm` if that is coarser."""
        if spacing_mm not in self._corrected:
            image = self.image
            if spacing_mm >= _MIN_DOWNSAMPLING * image.grid.spacing.max():
                if spacing_mm not in self._pyramid:
                    self._pyramid[spacing_mm] = shrink(image, image.grid.with_spacing(0.88 * spacing_mm))
                image = self._pyramid[spacing_mm]
            if self._correction and (roi := image.crop_to_points(self._correction[0].grid.corners)).array.size:
                offset, divisor = (warp(volume, roi.grid).array for volume in self._correction)
                image = roi.with_values((roi.array - offset) / divisor)
            self._corrected[spacing_mm] = image
        return self._corrected[spacing_mm].transform(build_affine(np.eye(3), self.shift))

    @cached_property
    def _coarse_image(self) -> Volume:
        return shrink(self.image, self.image.grid.with_spacing(np.maximum(self.image.grid.spacing, _COARSE_SPACING_MM)))

    def resample_uncorrected(self, grid: Grid) -> MeasuredSpect:
        """Resample the uncorrected image onto `grid`, which is in the reference tracer's space."""
        shift, hot_spots = build_affine(np.eye(3), self.shift), np.zeros(grid.shape, np.float32)
        if self.hot_spots is not None:
            smoothed = self.hot_spots.with_values(blur(self.hot_spots.array, 0.7))
            hot_spots = np.nan_to_num(warp(smoothed.transform(shift), grid).array)
        return MeasuredSpect(warp(self._coarse_image.transform(shift), grid).array, hot_spots)

    def set_correction(self, grid: Grid, offset: Array, divisor: Array) -> None:
        """Make `get_image` return (image - offset) / divisor within `grid`, in the reference tracer's space."""
        grid = grid.transform(build_affine(np.eye(3), -self.shift))
        self._correction, self._corrected = (Volume(offset, grid), Volume(divisor, grid)), {}

    def flip(self, signs: Array, centre: Array) -> Self:
        """Return an uncorrected copy, mirrored about `centre` along the LPS axes whose sign is -1."""
        mirror = build_affine(np.diag(signs), centre - signs * centre)
        pyramid = {spacing: level.transform(mirror) for spacing, level in self._pyramid.items()}
        image, spots = self.image.transform(mirror), self.hot_spots and self.hot_spots.transform(mirror)
        return replace(self, image=image, hot_spots=spots, shift=self.shift * signs, activities=None, _pyramid=pyramid)


def detect_hot_spots(image: Volume) -> tuple[Array, Array] | None:
    """Detect aerosol in the airways: peaks no wider than the point spread function, far above the lung.

    Returns
    -------
    mask, excess
        [z, y, x]: the spots, and their intensity above the surrounding lung. None if the normalized `image` has none.
    """
    values, spacing = image.array, image.grid.spacing[::-1]
    radius = np.ceil(_SHELL_RADIUS_MM / spacing).astype(int)
    offsets = np.argwhere(np.ones(2 * radius + 1)) - radius
    distances = np.linalg.norm(offsets * spacing, axis=1)
    shell_offsets = offsets[np.abs(distances - _SHELL_RADIUS_MM) < spacing.mean() / 2]
    neighbours = offsets[np.abs(offsets).max(axis=1) == 1]

    def get_indices(voxels: Array, steps: Array) -> tuple[Array, ...]:
        return tuple(np.moveaxis((voxels[..., None, :] + steps).clip(0, np.array(values.shape) - 1), -1, 0))

    peaks = np.argwhere(values > _MIN_PEAK_INTENSITY)
    peaks = peaks[values[tuple(peaks.T)] >= values[get_indices(peaks, neighbours)].max(axis=1)]
    cores, baseline = np.zeros(values.shape, bool), np.zeros_like(values)
    for peak in peaks[np.argsort(-values[tuple(peaks.T)])[:_MAX_PEAK_COUNT]]:
        shell, height = values[get_indices(peak, shell_offsets)], values[tuple(peak)]
        if height > _PEAK_SLOPE * np.percentile(shell, _SHELL_PERCENTILE) + _PEAK_INTERCEPT:
            level, ball = np.median(shell), get_indices(peak, offsets[distances < _SHELL_RADIUS_MM])
            cores[ball] |= values[ball] > level + _CORE_FRACTION * (height - level)
            baseline[ball] = level
    if not cores.any():
        return None
    mask = blur(cores, _DILATION_SIGMA_MM / image.grid.spacing) > _DILATION_THRESHOLD
    return mask, np.maximum(values - baseline, 0) * (mask & (baseline > 0))
