"""Detects training subjects that would degrade a model.

An exclusion is a `Finding`. It is stored in the model file, so it identifies a subject by number only.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from lungreg.core.errors import InputError
from lungreg.core.grid import Array
from lungreg.core.quality import Finding, create_note
from lungreg.core.volume import Volume

MIN_SUBJECT_COUNT = 3
_SIDE_NAMES = (("right", "left"), ("front", "back"), ("bottom", "top"))
# By axis, the last slice's area over that of a slice further inside. A lung's lateral faces are nearly flat.
_MAX_AREA_RATIOS = (0.6, 0.6, 0.3)
_MIN_CUT_FRACTION = 0.005  # of the largest slice; a smaller face is a tip of a few voxels
# Among 30 people's lungs, rotated or subsampled copies were within 0.017 radii, and others beyond 0.039.
_IDENTICAL_DISTANCE, RESAMPLED_DISTANCE, _DISTINCT_DISTANCE = 0.001, 0.02, 0.026
_SIGMAS_PER_MAD = 1.48  # of a normal distribution
_OUTLIER_SIGMAS, _MIN_OUTLIER_SAMPLE_SIZE = 6, 6  # set so that only shapes other than lungs are excluded
_TEMPLATES = {
    "subject_clipped": "clipped at the {side}",
    "subject_repeated": "a repeat of subject {number}",
    "subject_outlier": "an outlier: far from the mean shape",
    "subject_matched_poorly": "matches the reference poorly (Dice {dice:.3f})",
    "breath_implausible": "its exhale has {volume_ratio:.0%} of its inhale's volume; are they swapped?",
    "breath_motionless": "its exhale repeats its inhale",
    "breath_registration_failed": "its registration failed",
}


def create_exclusion(code: str, **values: Any) -> Finding:
    """Return the reason for excluding a subject. `values` fill the template of `code`."""
    return create_note(code, _TEMPLATES[code], **values)


def require_subject_count(count: int, reasons: Iterable[Finding] = ()) -> None:
    """Raise `InputError` if `count` subjects are too few. The message quotes the first of the exclusion `reasons`."""
    if count < MIN_SUBJECT_COUNT:
        detail = "".join(f" (left out: {reason.message})" for reason in list(reasons)[:1])
        raise InputError(f"A model needs at least {MIN_SUBJECT_COUNT} usable subjects, not {count}{detail}.")


def detect_clipping(mask: Volume) -> Finding | None:
    """Return the reason for an exclusion if `mask` ends in a flat face rather than a taper."""
    array = mask.to_axis_aligned().array
    for axis, names in enumerate(_SIDE_NAMES):
        areas = np.trim_zeros(np.count_nonzero(array, axis=tuple(other for other in range(3) if other != 2 - axis)))
        depth, min_area = max(3, round(len(areas) / 40)), _MIN_CUT_FRACTION * areas.max(initial=0)
        for name, profile in zip(names, (areas, areas[::-1]), strict=True):
            if len(profile) > depth and profile[0] > max(min_area, _MAX_AREA_RATIOS[axis] * profile[depth]):
                return create_exclusion("subject_clipped", side=name)
    return None


def _find_duplicates(distances: Array, max_distance: float, indices: Sequence[int]) -> dict[int, Finding]:
    matches = np.tril(distances <= max_distance, -1)
    rows = np.flatnonzero(matches.any(axis=1)).tolist()
    return {
        indices[row]: create_exclusion("subject_repeated", number=indices[matches[row].argmax()] + 1) for row in rows
    }


def find_duplicate_shapes(distances: Array, indices: Sequence[int]) -> dict[int, Finding]:
    """Return the reason for the exclusion of each subject that repeats an earlier one, by its index.

    `distances` (n, n) are between the aligned surfaces of the subjects `indices`, in radii of gyration.
    A resampled copy is detected only if the other subjects are well separated, since synthetic
    shapes may differ by arbitrarily little.
    """
    distinct = distances[distances > RESAMPLED_DISTANCE]
    is_separated = distinct.size and distinct.min() > _DISTINCT_DISTANCE
    return _find_duplicates(distances, RESAMPLED_DISTANCE if is_separated else _IDENTICAL_DISTANCE, indices)


def find_duplicate_breaths(breaths: dict[int, tuple[Array, Array]]) -> dict[int, Finding]:
    """As `find_duplicate_shapes`, for (inhale, exhale) points by subject index, in any order and from any origin."""
    moments = np.array([np.cov(np.hstack([start, end - start]).T)[:, 3:].ravel() for start, end in breaths.values()])
    distances = np.linalg.norm(moments[:, None] - moments, axis=-1) / np.linalg.norm(moments, axis=1).clip(1e-9)
    return _find_duplicates(distances, _IDENTICAL_DISTANCE, list(breaths))


def find_outlier_subjects(distances: Array) -> Array:
    """Return a mask of the `distances` from the mean shape that are far above their median."""
    median = np.median(distances)
    sigma = max(_SIGMAS_PER_MAD * np.median(np.abs(distances - median)), 0.1 * median)
    return np.asarray((distances > median + _OUTLIER_SIGMAS * sigma) & (len(distances) >= _MIN_OUTLIER_SAMPLE_SIZE))
