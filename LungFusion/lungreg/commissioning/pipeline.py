"""The stages of `commission`."""

from dataclasses import replace
from typing import Any

import numpy as np

from lungreg.core.errors import InputError
from lungreg.core.landmarks import MAX_ERROR_MM, MAX_MEAN_ERROR_MM, get_voxel_size_mm
from lungreg.core.progress import Progress
from lungreg.core.quality import Finding
from lungreg.core.structures.structure import Structure
from lungreg.core.validation import as_scan
from lungreg.core.volume import Volume
from lungreg.evaluation.contours import segment_patient
from lungreg.evaluation.task import evaluate
from lungreg.io.inputs import load_image
from lungreg.numerics.intensities import AIR_HU, estimate_hu_offset
from lungreg.numerics.interpolation import sample_nearest
from lungreg.numerics.mapping import Mapping
from lungreg.segmentation.masks import segment_aerated_lungs, segment_solid_tissue
from lungreg.tasks.outputs import FileOutput

from .deformations import create_cases
from .dicom_export import CaseWriter
from .quality import assess_commissioning, assess_direction
from .report import render_commissioning_report
from .result import Case, Commissioning, Score
from .submissions import Submission, load_submissions

_MIN_LENGTH_MM = 80.0  # the rigid cases lose up to 35 mm of it
_MIN_CT_HU = -1024.0
_JACOBIAN_PRECISION = 1e-3  # above the rounding of a float32 field


def run_commissioning(
    source: Any, registrations: Any, fixed: str | None, system: str, progress: Progress
) -> Commissioning:
    """Run the task `commission`, which documents the arguments."""
    if registrations is None and (fixed or system):
        raise InputError("The options fixed and system describe registrations; give those, or leave the options out.")
    progress(0, "Making the cases")
    ct = _load_ct(source)
    regions = _segment_regions(ct)
    original_frame, cases = create_cases(ct, *regions.values())
    result = Commissioning(cases, original_frame, system=system, ct=ct, make_report=render_commissioning_report)
    if registrations is None:
        writer = CaseWriter(ct, original_frame, cases)
        files = {"dicom": FileOutput(writer.write_images, is_referenced=True), "truth": FileOutput(writer.write_truths)}
        progress(1)
        return replace(result, files=files)

    scores, findings, has_unstated_direction = [], [], False
    for index, submission in enumerate(load_submissions(registrations, cases, original_frame)):
        progress(0.2 + 0.8 * index / max(index + 1, len(cases)), f"Scoring {submission.case.name}")
        has_unstated_direction |= submission.fixed is None
        score, coverage = _score_submission(submission, submission.fixed or fixed or "deformed", ct, regions)
        if submission.fixed is None and not score.passed:
            opposite = "deformed" if score.fixed == "original" else "original"
            coverage += assess_direction(score, _score_submission(submission, opposite, ct, regions)[0])
        scores.append(score)
        findings.append(coverage)
    if not scores:
        raise InputError("The list of registrations is empty; give those that the system exported.")
    if fixed and not has_unstated_direction:
        raise InputError(
            "The option fixed has no effect, since DICOM registrations state their direction; leave it out."
        )
    # A system exports the rigid match from which a deformable registration started beside that registration.
    deformed = {score.case for score in scores if score.is_deformable and not result[score.case].is_rigid}
    indices = [
        i
        for case in cases
        for i, s in enumerate(scores)
        if s.case == case.name and (s.is_deformable or s.case not in deformed)
    ]
    scores = [scores[index] for index in indices]
    quality = assess_commissioning(cases, scores, [findings[index] for index in indices])
    progress(1)
    return replace(result, scores=tuple(scores), quality=quality)


def _load_ct(source: Any) -> Volume:
    """As float32 HU on an axis-aligned grid, with air in place of padding."""
    image = as_scan(load_image(source), "The CT")
    ct = image.to_axis_aligned()
    if (offset := estimate_hu_offset(ct)) is None:
        raise InputError("The image is not a CT in Hounsfield units; give a chest CT.")
    if ct.grid.extent_mm[2] < _MIN_LENGTH_MM:
        raise InputError(
            f"The CT is {ct.grid.extent_mm[2]:.0f} mm long; give a chest CT of at least {_MIN_LENGTH_MM:.0f} mm."
        )
    values = np.add(ct.array, offset, dtype=np.float32, order="C")
    values[~(values >= _MIN_CT_HU)] = AIR_HU
    return Volume(values, ct.grid, image.provenance)


def _segment_regions(ct: Volume) -> dict[str, Volume]:
    """The masks in which errors are measured, at about 3 mm."""
    patient = segment_patient(ct)
    coarse = Mapping().resample(ct, patient.grid)
    lungs = segment_aerated_lungs(coarse, segment_solid_tissue(coarse)) & patient.array
    if not lungs.any():
        raise InputError("No lungs are found in the CT; give a chest CT.")
    return {"Patient": patient, "Lungs": patient.with_values(lungs)}


def _get_limits_mm(case: Case, is_deformable: bool) -> tuple[float, float]:
    """The limits on the mean and the largest error. TG-132 allows a rigid registration half a voxel."""
    if case.is_rigid and not is_deformable:
        return (min(get_voxel_size_mm(case.grid) / 2, MAX_MEAN_ERROR_MM),) * 2
    return MAX_MEAN_ERROR_MM, MAX_ERROR_MM


def _score_submission(
    submission: Submission, fixed: str, ct: Volume, regions: dict[str, Volume]
) -> tuple[Score, list[Finding]]:
    """Measure in the tissue that both images show. Also return the warnings on the field's coverage."""
    case, mapping, patient = submission.case, submission.mapping, regions["Patient"]
    grids = (case.grid, ct.grid) if fixed == "deformed" else (ct.grid, case.grid)
    truth = case.mapping if fixed == "deformed" else case.mapping.invert(ct.grid)
    points = patient.grid.get_points()
    moved = truth.move(points)
    is_in_both = grids[0].contains(points) & grids[1].contains(moved)
    masks = {
        name: is_in_both & (sample_nearest(mask, moved) if fixed == "deformed" else mask.array)
        for name, mask in regions.items()
    }
    structures = [Structure.from_mask(name, patient.with_values(mask)) for name, mask in masks.items()]
    evaluation = evaluate(mapping, fixed_structures=structures, truth=truth)
    measured = {name: each.deformation for name, each in evaluation.structures.items() if each.deformation}
    errors_mm = np.linalg.norm(mapping.align_to_grid(patient.grid).move(points) - moved, axis=-1)
    error_map = patient.with_values(np.where(masks["Patient"], errors_mm, 0).astype(np.float32))
    # A rigid registration may have been exported as a field.
    is_deformable = measured["Patient"].largest_jacobian - measured["Patient"].smallest_jacobian > _JACOBIAN_PRECISION
    score = Score(case.name, is_deformable, fixed, measured, *_get_limits_mm(case, is_deformable), error_map=error_map)
    return score, [each for each in evaluation.quality.findings if each.code == "structure_outside_field"]
