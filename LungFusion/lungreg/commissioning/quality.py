"""The verdict on a system's registrations."""

from collections.abc import Iterator, Sequence

from lungreg.core.quality import Finding, Quality, create_failure, create_warning

from .result import Case, Score


def assess_direction(score: Score, opposite: Score) -> list[Finding]:
    """Warn if a transform that states no direction has under half of its error as `opposite` reads it."""
    template = (
        "The transform fits far better with the {fixed} image as the fixed one (mean error {error_mm:.1f} mm); "
        "if it was made so, set fixed (--fixed {fixed})."
    )
    values = {"fixed": opposite.fixed, "error_mm": opposite.mean_error_mm, "options": ["fixed"]}
    is_reversed = opposite.mean_error_mm < score.mean_error_mm / 2
    return [create_warning("direction_reversed", template, **values)] * is_reversed


def _assess_score(score: Score) -> Iterator[Finding]:
    """One failure for each limit that is exceeded, in the region where it is exceeded most."""
    regions = score.regions.items()
    name, region = max(regions, key=lambda item: item[1].displacement_error.mean)
    if not (error_mm := region.displacement_error.mean) <= score.mean_limit_mm:
        template = "The mean error in the {region} is {error_mm:.2f} mm; it should be at most {limit_mm:.3g} mm."
        yield create_failure(
            "mean_error", template, region=name.lower(), error_mm=error_mm, limit_mm=score.mean_limit_mm
        )
    name, region = max(regions, key=lambda item: item[1].displacement_error.largest)
    if not (error_mm := region.displacement_error.largest) <= score.max_limit_mm:
        template = (
            "The largest error is {error_mm:.2f} mm, at {location} (LPS); it should be at most {limit_mm:.3g} mm."
        )
        yield create_failure(
            "largest_error", template, region.largest_error_position, error_mm=error_mm, limit_mm=score.max_limit_mm
        )
    if any(region.smallest_jacobian <= 0 for _, region in regions):
        yield create_failure("folded_field", "The displacement field folds inside the patient.")


def assess_commissioning(cases: Sequence[Case], scores: Sequence[Score], warnings: Sequence[list[Finding]]) -> Quality:
    """Good if every case has a registration within its limits. `warnings` has a list for each of `scores`."""
    missing = [case.name for case in cases if all(score.case != case.name for score in scores)]
    findings = [create_warning("cases_missing", "No registration was given for: {cases}.", cases=missing)] * bool(
        missing
    )
    parts = (
        Quality.from_findings([*_assess_score(score), *others]).with_context(f"case {score.case}")
        for score, others in zip(scores, warnings, strict=True)
    )
    return Quality.from_findings(findings).joined(*parts)
