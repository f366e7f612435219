"""Whether the phases of a series cover the breathing cycle."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lungreg.core.phase import Phase, parse_label
from lungreg.core.quality import Finding, Quality, create_warning

_EXTREMES = {"end-inhale": 0, "end-exhale": 50}  # percent of the cycle's duration
# Five evenly spaced phases are within this distance of both, which covers 90% of a sinusoid's amplitude.
_MAX_DISTANCE_PERCENT = 10
_ROUNDING_PERCENT = 1  # labels truncate 12.5 to 12
_MAX_GAP_STEPS = 2.5  # two consecutive phases are missing
_MIN_COMPLETE_COUNT = 6  # the minimum bin count that scanners offer for a whole cycle
_MIN_TIDAL_FRACTION = 0.05  # of the lung volume; about the dead space, 150 mL of 3 L


def assess_coverage(phases: Sequence[Phase], lung_volumes_ml: Sequence[float]) -> Quality:
    """`check` if part of the cycle is missing: by the percentages, else by phase numbers and lung volumes."""
    percents = sorted({phase.percent for phase in phases if phase.percent is not None})
    is_amplitude_binned = all(phase.is_amplitude_binned and phase.percent is not None for phase in phases)
    if is_amplitude_binned:
        finding = _find_missing_amplitudes(percents)
    elif len(percents) < len(phases):  # a repeated percentage means something else, such as a filter's strength
        finding = _find_missing_numbers(phases) or _find_small_tidal_volume(lung_volumes_ml)
    elif percents[0] == 0 and percents[-1] == 100:  # of the amplitude, or 100% repeats 0%
        finding = _find_gap(percents)
    else:
        finding = _find_missing_extreme(percents) or _find_gap([*percents, percents[0] + 100])
    return Quality.from_findings([finding] if finding else [])


def _create_coverage_warning(code: str, cause_template: str, **values: Any) -> Finding:
    consequence = ", so the motion, the ITV and every mean over the phases may cover only part of the breathing cycle"
    return create_warning(code, cause_template + consequence + "; give all phases.", **values)


def _find_missing_extreme(percents: Sequence[float]) -> Finding | None:
    step = np.median(np.diff([*percents, percents[0] + 100]))
    tolerance = min(_MAX_DISTANCE_PERCENT, step / 2) + _ROUNDING_PERCENT
    for name, extreme in _EXTREMES.items():
        if min(abs((percent - extreme + 50) % 100 - 50) for percent in percents) > tolerance:
            template = "The series has no phase near {percent}% ({extreme})"
            return _create_coverage_warning("cycle_extreme_missing", template, percent=extreme, extreme=name)
    return None


def _find_missing_amplitudes(percents: Sequence[float]) -> Finding | None:
    low, high, step = percents[0], percents[-1], np.diff(percents).min() if len(percents) > 2 else 0
    if max(low, 100 - high) > max(_MAX_DISTANCE_PERCENT, step / 2):
        template = "The phases span only {low_percent:g}% to {high_percent:g}% of the amplitude"
        return _create_coverage_warning("cycle_amplitude_missing", template, low_percent=low, high_percent=high)
    return None


def _find_gap(percents: Sequence[float]) -> Finding | None:
    steps = np.diff(percents)
    index = int(steps.argmax())
    if steps[index] > _MAX_GAP_STEPS * np.median(steps):
        low, high = percents[index], percents[index + 1] % 100
        template = "The series has no phase between {low_percent:g}% and {high_percent:g}%"
        return _create_coverage_warning("cycle_percent_gap", template, low_percent=low, high_percent=high)
    return None


def _find_missing_numbers(phases: Sequence[Phase]) -> Finding | None:
    """A gap in a numbering such as 0, 1, 2, 3, 8, 9, which does not identify the extremes."""
    numbers = sorted(number for phase in phases if (number := parse_label(phase.label)[0]) is not None)
    steps = np.diff(numbers)
    if len(numbers) == len(phases) and steps.min() == 1 < steps.max():
        low, high = numbers[steps.argmax() :][:2]
        template = "The series has no phase between phase {low_number:g} and phase {high_number:g}"
        return _create_coverage_warning("cycle_number_gap", template, low_number=low, high_number=high)
    return None


def _find_small_tidal_volume(volumes_ml: Sequence[float]) -> Finding | None:
    if 2 < (count := len(volumes_ml)) < _MIN_COMPLETE_COUNT and min(volumes_ml) > 0:
        fraction = np.ptp(volumes_ml) / max(volumes_ml)
        if fraction < _MIN_TIDAL_FRACTION:
            template = "The lung volume varies by only {fraction:.1%} over {phase_count} phases"
            return _create_coverage_warning("small_tidal_volume", template, fraction=fraction, phase_count=count)
    return None
