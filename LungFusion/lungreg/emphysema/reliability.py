"""Decides which densitometric figures are withheld, and names the corrections and the biases that are left."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.special import ndtr

from lungreg.core.grid import Array
from lungreg.core.quality import Finding, create_note, create_warning
from lungreg.core.structures.structure import Structure
from lungreg.numerics.intensities import AIR_HU

from .criteria import AIR_TRAPPING_HU, DESTRUCTION_HU, EMPHYSEMA_HU
from .histograms import LEVELS_HU, accumulate_counts, compute_percentile, get_percent_below
from .measurements import REFERENCE_NOISE_HU, REFERENCE_THICKNESS_MM, Densitometry, Technique

_MAX_THICKNESS_MM, _MAX_NOISE_HU, _MAX_AIR_OFFSET_HU = 6.5, 60.0, 60.0  # the corrections were validated up to these
_MAX_HALF_WIDTH_POINTS = 5.0  # a tenth of the criterion for a target lobe
_SIGNIFICANT_POINTS = 3.0
_CLIPPED_HU = -1023  # the lowest value that most scanners store is -1024
_REMEDY = "give a calibrated thin-slice CT with a standard kernel."
_BLOOD_HU, _ENHANCED_BLOOD_HU, _BLOOD_FRACTION = 45.0, 100.0, 0.5  # blood is about half of a lung's mass
# Empirical, from eight CTs of LIDC-IDRI.
_TRACHEA_HU = -1025.0, -930.0  # scatter puts it between -1007 and -945 in calibrated scans
_SHALLOW_MEDIAN_HU, _EXHALED_MEDIAN_HU = -790.0, -720.0  # held inhalations have -803 to -887


def describe_technique(result: Densitometry, resolution_error: Array) -> list[Finding]:
    """Return a note on each correction, and a warning for each bias that is left."""
    technique, findings = result.technique, []
    level_hu = technique.to_stored_hu(EMPHYSEMA_HU)
    if technique.thickness_mm > 1.01 * max(REFERENCE_THICKNESS_MM, technique.pixel_mm):
        template = "Emphysema is corrected for slices of {thickness_mm:.1f} mm."
        findings.append(create_note("density_thickness_corrected", template, thickness_mm=technique.thickness_mm))
    if technique.kernel_sigma_mm:
        template = "Emphysema is corrected for a sharp kernel."
        findings.append(create_note("density_kernel_corrected", template, sigma_mm=technique.kernel_sigma_mm))
    if technique.noise_hu > REFERENCE_NOISE_HU + 2:
        template = "Emphysema is corrected for {noise_hu:.0f} HU of noise."
        findings.append(create_note("density_noise_corrected", template, noise_hu=technique.noise_hu))
    if np.isnan(technique.noise_hu):
        template = "The CT shows too little soft tissue to measure its noise, so emphysema is not corrected for it."
        findings.append(create_warning("density_noise_unknown", template))
    if technique.air_offset_hu:
        template = "Emphysema is corrected for the calibration: air has {air_hu:.0f} HU."
        findings.append(create_note("density_air_corrected", template, air_hu=technique.air_hu))
    if (trachea_hu := technique.tracheal_air_hu - technique.air_offset_hu) < _TRACHEA_HU[0] or trachea_hu > _TRACHEA_HU[
        1
    ]:
        template = "The air in the trachea has {air_hu:.0f} HU, so emphysema may be biased; check the calibration."
        findings.append(create_warning("density_tracheal_air", template, air_hu=technique.tracheal_air_hu))
    if np.isnan(technique.ambient_air_hu) and technique.tracheal_air_hu <= _CLIPPED_HU:
        template = "The air in the trachea is clipped at {air_hu:.0f} HU, so emphysema may still be overstated."
        findings.append(create_warning("density_air_clipped", template, air_hu=technique.tracheal_air_hu))
    if technique.blood_hu > _ENHANCED_BLOOD_HU:
        shift_hu = (EMPHYSEMA_HU - AIR_HU) * _BLOOD_FRACTION * (technique.blood_hu - _BLOOD_HU) / (_BLOOD_HU - AIR_HU)
        points = np.max(get_percent_below(result.distributions, level_hu + shift_hu) - result.emphysema_percents)
        create = create_warning if points > _SIGNIFICANT_POINTS else create_note
        template = "Contrast agent (blood at {blood_hu:.0f} HU) lowers emphysema by up to about {points:.1f} points."
        findings.append(create("density_contrast", template, blood_hu=technique.blood_hu, points=points))
    if (points := get_percent_below(resolution_error, level_hu).max()) > _SIGNIFICANT_POINTS:
        template = (
            "Pixels of {pixel_mm:.1f} mm hide small lesions, so emphysema may be about {points:.0f} points higher; "
            "give the CT as it was reconstructed."
        )
        findings.append(create_warning("density_coarse_pixels", template, pixel_mm=technique.pixel_mm, points=points))
    return findings + _find_unexplained_noise(result)


def _find_unexplained_noise(result: Densitometry) -> list[Finding]:
    """Return a warning if more of the lungs is below air than the measured noise can explain.

    Adaptive filters smooth the soft tissue, in which the noise is measured, more than the lungs.
    """
    technique, observed = result.technique, accumulate_counts(result.counts.sum(axis=0, keepdims=True))
    if technique.kernel_sigma_mm or not technique.noise_hu > 0:
        return []
    air_hu = min(technique.air_hu, AIR_HU)
    level_hu = max(air_hu - 2 * technique.noise_hu, _CLIPPED_HU)
    percent, emphysema = (get_percent_below(observed, each)[0] for each in (level_hu, EMPHYSEMA_HU))
    max_percent = 1 + 2 * emphysema * ndtr((level_hu - air_hu) / technique.noise_hu)
    template = "{percent:.0f}% of the lungs is less dense than air, so noise in them may overstate emphysema."
    return [create_warning("density_below_air", template, percent=percent)] * bool(percent > max_percent)


def _find_invalid_technique(technique: Technique, figure: str) -> list[Finding]:
    """Return the reasons, if any, for which `figure` can be given for no region."""
    checks = (
        ("density_slices_too_thick", technique.thickness_mm, _MAX_THICKNESS_MM, "slices of {value:.1f} mm"),
        ("density_too_noisy", technique.filtered_noise_hu, _MAX_NOISE_HU, "{value:.0f} HU of noise"),
        ("density_uncalibrated", abs(technique.air_offset_hu), _MAX_AIR_OFFSET_HU, "its air {value:.0f} HU off -1000"),
    )
    template = "{{figure}} is withheld: the CT has {}, and the correction holds up to {{limit:g}}; " + _REMEDY
    return [
        create_warning(code, template.format(text), figure=figure, value=value, limit=limit)
        for code, value, limit, text in checks
        if value > limit
    ]


def _find_uncertain(
    result: Densitometry, half_widths: Array, regions: Sequence[Structure], level_hu: int
) -> tuple[Array, list[Finding]]:
    """Return whether each region's share below `level_hu` must be withheld, and the reason."""
    is_uncertain = half_widths > _MAX_HALF_WIDTH_POINTS
    template = (
        "The share below {level_hu} HU is withheld for {regions}: its correction for {thickness_mm:.1f} mm slices "
        "and {noise_hu:.0f} HU of noise is uncertain by up to {points:.0f} points; " + _REMEDY
    )
    finding = create_warning(
        "density_uncertain",
        template,
        level_hu=level_hu,
        regions=[region.name for region, flag in zip(regions, is_uncertain, strict=True) if flag],
        thickness_mm=result.technique.thickness_mm,
        noise_hu=np.nan_to_num(result.technique.noise_hu),
        points=half_widths.max(),
    )
    return is_uncertain | (result.counts.sum(axis=1) == 0), [finding] * bool(is_uncertain.any())


def withhold_figures(result: Densitometry, regions: Sequence[Structure]) -> Densitometry:
    """Return an inhale CT's `result` with NaN for each figure that cannot be relied on, and with the reasons."""
    reasons, findings = _find_invalid_technique(result.technique, "Emphysema"), list(result.findings)
    median = compute_percentile(accumulate_counts(result.counts.sum(axis=0, keepdims=True)), 50)[0]
    median_hu = np.nan_to_num(median, nan=LEVELS_HU[-1]) - result.technique.air_offset_hu
    if median_hu > _EXHALED_MEDIAN_HU:
        template = (
            "Emphysema is withheld: the lungs' median is {median_hu:.0f} HU, as after exhaling; "
            "give a CT at full inhalation."
        )
        reasons.append(create_warning("density_not_inhaled", template, median_hu=median_hu))
    elif median_hu > _SHALLOW_MEDIAN_HU:
        template = "The lungs' median is {median_hu:.0f} HU, as in a shallow breath, which understates emphysema."
        findings.append(create_warning("density_shallow_breath", template, median_hu=median_hu))
    is_withheld, uncertain = _find_uncertain(result, result.half_widths, regions, EMPHYSEMA_HU)
    is_910_withheld, uncertain_910 = _find_uncertain(result, result.below_910_half_widths, regions, DESTRUCTION_HU)
    return replace(
        result,
        emphysema_percents=np.where(is_withheld | bool(reasons), np.nan, result.emphysema_percents),
        below_910_percents=np.where(is_910_withheld | bool(reasons), np.nan, result.below_910_percents),
        findings=tuple(reasons or findings + uncertain + uncertain_910),
    )


def withhold_air_trapping(result: Densitometry, regions: Sequence[Structure]) -> tuple[Array, list[Finding]]:
    """Return the first percentages of an exhale CT's `result` with NaN where they are unreliable, and the reasons."""
    reasons = _find_invalid_technique(result.technique, "Air trapping")
    is_withheld, uncertain = _find_uncertain(result, result.half_widths, regions, AIR_TRAPPING_HU)
    return np.where(is_withheld | bool(reasons), np.nan, result.emphysema_percents), reasons or uncertain
