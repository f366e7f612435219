"""The verdict of an evaluation."""

import math
from collections.abc import Sequence
from typing import Any

from lungreg.core.quality import Finding, Quality, create_failure, create_warning

from .result import Evaluation

_FIGURE_KEYS = (
    "smallest_jacobian",
    "landmark_error_mm",
    "largest_landmark_error_mm",
    "displacement_error_mm",
    "largest_displacement_error_mm",
)
_COVERAGE_TEMPLATES = {
    "landmarks_outside_field": "{landmark_count} of the landmarks lie outside the transform's field.",
    "image_outside_field": "{fraction:.0%} of the fixed image lies outside the transform's field.",
    "structure_outside_field": "Part of {structure} lies outside the transform's field.",
    "region_outside_truth": "{fraction:.0%} of {region} lies outside the true transform's field, "
    "so its displacement error is not measured.",
    "structure_outside_moving_image": "{fraction:.0%} of {structure} maps outside the moving image "
    "and counts as missed.",
    "structure_unpaired": "{structure} is missing or empty among the {role} structures.",
}


def add_coverage_warning(warnings: list[Finding], code: str, **values: Any) -> None:
    """Append a warning that part of the input could not be measured. `values` fill the template of `code`."""
    warnings.append(create_warning(code, _COVERAGE_TEMPLATES[code], **values))


def assess_evaluation(evaluation: Evaluation, coverage_warnings: Sequence[Finding]) -> Quality:
    """Derive the verdict. `coverage_warnings` may explain a failure, so they are the only warnings kept beside one."""
    checks, landmarks = evaluation.checks(), evaluation.landmarks
    findings = [check.to_finding() for check in checks if check.is_violated]
    for name, structure in evaluation.structures.items():
        if structure.propagated is not None and not structure.propagated.array.any():
            template = "{structure} is propagated to no voxel of the fixed image; check the transform's direction."
            findings.append(create_failure("propagated_structure_empty", template, structure=name))
    has_truth = not math.isnan(evaluation.deformation.displacement_error.mean)
    has_landmarks = landmarks is not None and not landmarks.is_guide.all()
    has_structures = any(each.independent and each.voxels is not None for each in evaluation.structures.values())
    if not (has_truth or has_landmarks or has_structures):
        template = "Accuracy was not measured: give landmarks or structures that did not drive the registration."
        findings.append(create_warning("accuracy_not_measured", template))
    failures = [finding for finding in findings if finding.severity == "failed"]
    values = {check.field.key: check.value for check in checks if not math.isnan(check.value)}
    figures = {"tolerance_mm": evaluation.tolerance_mm} | {key: values[key] for key in _FIGURE_KEYS if key in values}
    return Quality.from_findings([*(failures or findings), *coverage_warnings], figures)
