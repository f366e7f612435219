"""Lung densitometry by region, corrected to a reference technique or withheld. `fuse` uses it too.

The reference is a calibrated CT with a standard kernel, slices of at most 1.25 mm and at most 15 HU of noise in the
lungs. On such a CT the figures are the conventional counts of voxels.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from lungreg.core.errors import InputError
from lungreg.core.grid import Array
from lungreg.core.structures.structure import Structure, build_label_map
from lungreg.core.volume import Volume
from lungreg.numerics.intensities import AIR_HU
from lungreg.numerics.thread_pool import map_parallel, run_both

from .criteria import AIR_TRAPPING_HU, DESTRUCTION_HU, EMPHYSEMA_HU
from .histograms import (
    accumulate_counts,
    convert_noise,
    count_levels,
    extrapolate_blur,
    get_percent_below,
)
from .measurements import AIR_TOLERANCE_HU, REFERENCE_NOISE_HU, REFERENCE_THICKNESS_MM, Densitometry, Technique
from .reliability import describe_technique, withhold_air_trapping, withhold_figures
from .technique import (
    LungSlices,
    NoiseEstimator,
    average_along_rows,
    blur_in_plane,
    find_kernel_sigma,
    mask_constant_fill,
    measure_ambient_air,
    measure_thickness,
    measure_tracheal_air,
)

_WALL_MM = 6.0  # around the lungs, for the edge's profile
_SLAB_SLICE_COUNT = 8
_MAX_PIXEL_MM = 1.0  # a 500 mm field of view in 512 pixels
# Empirical, from eight CTs of LIDC-IDRI and the simulations of the benchmark.
_THICKNESS_GAIN = 1.3
_AIR_ERROR_HU = 4  # of an offset that is corrected
_NOISE_ERROR, _THICKNESS_ERROR, _KERNEL_ERROR = 0.12, 0.35, 0.4  # of the noise, and of the two corrections
_ERROR_SHIFTS_HU = -15, 0, 15  # a correction's size is taken around the threshold, where it may cross zero


def measure_density(ct: Volume, regions: Sequence[Structure], hu_offset: float) -> Densitometry:
    """Measure the disjoint `regions`, on any grids, on the voxels of an inhale `ct`: interpolation would bias them.

    `hu_offset` converts the CT's values to Hounsfield units.
    """
    ct = mask_constant_fill(ct.to_axis_aligned(), regions, hu_offset)
    result, resolution_error = _measure_levels(ct, regions, hu_offset, (EMPHYSEMA_HU, DESTRUCTION_HU))
    return withhold_figures(replace(result, findings=tuple(describe_technique(result, resolution_error))), regions)


def measure_air_trapping(ct: Volume, regions: Sequence[Structure], hu_offset: float) -> tuple[Array, Densitometry]:
    """Return each region's percentage below -856 HU in an axis-aligned exhale `ct`, and the measurement behind it."""
    result, _ = _measure_levels(ct, regions, hu_offset, (AIR_TRAPPING_HU, AIR_TRAPPING_HU))
    percents, findings = withhold_air_trapping(result, regions)
    return percents, replace(result, findings=tuple(findings))


def _measure_levels(
    ct: Volume, regions: Sequence[Structure], hu_offset: float, thresholds_hu: tuple[int, int]
) -> tuple[Densitometry, Array]:
    """Return the figures at two thresholds with nothing withheld, and the error from the pixel size."""
    corners = np.concatenate([region.mask.grid.corners for region in regions if region.mask.array.any()])
    box = ct.grid.get_bounding_box(np.concatenate([corners - _WALL_MM, corners + _WALL_MM]))
    cropped = ct.crop(box)
    labels = build_label_map(regions, range(1, len(regions) + 1), cropped.grid).array
    if not labels.any():
        raise InputError("The lobes lie outside the CT; give the CT that they were drawn on.")
    slices = LungSlices.from_volume(cropped, labels, hu_offset)

    def measure_sample() -> tuple[Technique, Array, list[Array]]:
        hu = slices.read_hu(slices.indices)
        noise, sigma_mm = NoiseEstimator(slices, hu), find_kernel_sigma(slices, hu)
        filtered = blur_in_plane(hu, sigma_mm / slices.spacing[:2])
        technique = Technique(
            measure_thickness(slices),
            float(slices.spacing[:2].max()),
            noise.measure(hu),
            noise.measure(filtered),
            sigma_mm,
            measure_ambient_air(ct, box, hu_offset),
            measure_tracheal_air(cropped, labels, hu_offset),
            noise.measure_blood_hu(),
        )
        return technique, *_compute_correction(slices, hu, filtered, noise, technique, len(regions))

    sample, counts = run_both(measure_sample, partial(_count_voxels, slices, len(regions)))
    technique, correction, errors = sample
    distributions = (accumulate_counts(counts) + correction).clip(0, 1)
    levels_hu = [technique.to_stored_hu(level) for level in thresholds_hu]
    percents = [get_percent_below(distributions, level) for level in levels_hu]
    *correction_errors, resolution_error = errors
    half_widths = [np.linalg.norm([_get_max_near(e, level) for e in correction_errors], axis=0) for level in levels_hu]
    result = Densitometry(percents[0], percents[1], half_widths[0], half_widths[1], counts, distributions, technique)
    return result, resolution_error


def _count_voxels(slices: LungSlices, region_count: int) -> Array:
    """Return the histogram of each region, on all slices."""

    def count_slab(start: int) -> Array:
        indices = np.arange(start, min(start + _SLAB_SLICE_COUNT, len(slices.stored)))
        return count_levels(slices.read_hu(indices), slices.labels[indices], region_count)

    return np.asarray(np.sum(map_parallel(count_slab, range(0, len(slices.stored), _SLAB_SLICE_COUNT)), axis=0))


def _compute_correction(
    slices: LungSlices, hu: Array, filtered: Array, noise: NoiseEstimator, technique: Technique, region_count: int
) -> tuple[Array, list[Array]]:
    """Return what to add to the distributions, and the errors from kernel, noise, air, thickness and pixel size.

    Lung texture is isotropic. So averaging the rows over the slices' thickness shows what that thickness has done.
    """

    def compute_distributions(values: Array) -> Array:
        return accumulate_counts(count_levels(np.rint(values), slices.sampled_labels, region_count))

    observed = compute_distributions(hu)
    smoothed = compute_distributions(filtered) if technique.kernel_sigma_mm else observed
    thickness_ratio = max(1.0, technique.thickness_mm / max(REFERENCE_THICKNESS_MM, technique.pixel_mm))
    noise_hu = float(np.nan_to_num(technique.filtered_noise_hu))
    convert = partial(
        convert_noise,
        target_hu=min(REFERENCE_NOISE_HU, noise_hu * np.sqrt(thickness_ratio)),
        air_hu=technique.to_stored_hu(AIR_HU - AIR_TOLERANCE_HU[0]),
        floor_hu=float(np.nanmin(hu, where=slices.sampled_labels > 0, initial=0).clip(max=AIR_HU)),
    )
    corrected = converted = convert(smoothed, noise_hu)
    noise_error = kernel_error = resolution_error = np.zeros_like(observed)
    if noise_hu > REFERENCE_NOISE_HU:
        noise_error = (
            convert(smoothed, noise_hu - min(_NOISE_ERROR * noise_hu, noise_hu - REFERENCE_NOISE_HU)) - converted
        )
    if technique.kernel_sigma_mm:
        twice = blur_in_plane(filtered, technique.kernel_sigma_mm / slices.spacing[:2])
        kernel_error = _KERNEL_ERROR * (
            convert(compute_distributions(twice), np.nan_to_num(noise.measure(twice))) - converted
        )
    if thickness_ratio > 1.01:
        blurred = average_along_rows(filtered, technique.thickness_mm / slices.spacing[0])
        blurred_distributions = convert(compute_distributions(blurred), np.nan_to_num(noise.measure(blurred)))
        corrected = extrapolate_blur(converted, blurred_distributions, _THICKNESS_GAIN * (1 - 1 / thickness_ratio))
    if technique.pixel_mm > _MAX_PIXEL_MM:
        blurred = average_along_rows(filtered, 2 - _MAX_PIXEL_MM / technique.pixel_mm)
        resolution_error = 3 * (
            converted - convert(compute_distributions(blurred), np.nan_to_num(noise.measure(blurred)))
        )
    air_error = (np.roll(corrected, -_AIR_ERROR_HU, axis=1) - corrected) * bool(technique.air_offset_hu)
    errors = [kernel_error, noise_error, air_error, _THICKNESS_ERROR * (corrected - converted), resolution_error]
    return corrected - observed, errors


def _get_max_near(errors: Array, level_hu: float) -> Array:
    """Return the largest magnitude in points of `errors` (region, level) around `level_hu`."""
    return np.asarray(np.abs([get_percent_below(errors, level_hu + shift) for shift in _ERROR_SHIFTS_HU]).max(axis=0))
