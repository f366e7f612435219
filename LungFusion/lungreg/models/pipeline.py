"""The stages from shapes or breaths to a model."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lungreg.core.errors import InputError, require_range
from lungreg.core.progress import Progress
from lungreg.io.inputs import is_path
from lungreg.models.training.pca import compute_principal_modes
from lungreg.models.training.samples import build_breath_samples, build_shape_samples
from lungreg.models.training.subjects import collect_breaths, collect_shape_files
from lungreg.numerics.filters import resample_separable

from .breaths import mirror_field
from .quality import require_subject_count
from .report import build_model_report
from .result import DeformationModel, Subject

MAX_SUBJECT_COUNT = 300


def run_training(
    shapes: Any,
    breaths: Any,
    variance: float,
    per_axis: bool,
    mirror: bool,
    screen: bool,
    credit: str,
    progress: Progress,
) -> DeformationModel:
    """Validate the arguments of `train_model`, compute each subject's displacement field, and decompose them."""
    require_range("The fraction of variance", variance, 0.01, 1)
    if isinstance(breaths, bool):  # the command line's flag
        shapes, breaths = (None, shapes) if breaths else (shapes, None)
    if (shapes is None) == (breaths is None):
        raise InputError("A model is trained from shapes or from breaths; give one of the two.")
    if mirror and breaths is None:
        raise InputError("Only breaths can be mirrored; leave that option off for shapes.")
    is_breathing = breaths is not None
    names, items = _list_subjects(breaths if is_breathing else shapes, is_breathing)
    samples = (build_breath_samples if is_breathing else build_shape_samples)(names, items, screen, progress)

    progress(0.95, "Finding the modes")
    fields, groups, occupancy = list(samples.fields.values()), list(samples.fields), samples.reference
    if mirror:
        fields, groups = fields + [mirror_field(field) for field in fields], groups * 2
        occupancy = occupancy.with_values((occupancy.array + occupancy.array[..., ::-1]) / 2)
    weights = resample_separable(occupancy, samples.grid).array
    modes = compute_principal_modes(np.array(fields), weights, np.array(groups), variance=variance, per_axis=per_axis)
    progress(1, "Finding the modes")
    subjects = (Subject(name, samples.dices.get(i), samples.exclusions.get(i)) for i, name in enumerate(names))
    return DeformationModel(
        kind="breathing" if is_breathing else "people",
        grid=samples.grid,
        reference=occupancy.with_values((255 * occupancy.array.clip(0, 1)).round().astype(np.uint8)),
        subjects=tuple(subjects),
        credit=credit,
        make_report=build_model_report,
        **modes,
    )


def _list_subjects(subjects: Any, is_breathing: bool) -> tuple[list[str], list[Any]]:
    """Return the name and the data of each subject. `subjects` are paths, a sequence, or a mapping by name."""
    subjects = [subjects] if is_path(subjects) else subjects
    if isinstance(subjects, list | tuple) and all(map(is_path, subjects)):
        subjects = (collect_breaths if is_breathing else collect_shape_files)(subjects)
    if hasattr(subjects, "GetSize"):
        raise InputError("Training needs several subjects; give a list of them.")
    items = list(subjects.values() if isinstance(subjects, Mapping) else subjects)
    if len(items) > MAX_SUBJECT_COUNT:
        raise InputError(f"There are {len(items)} subjects, above the limit of {MAX_SUBJECT_COUNT}; give fewer.")
    require_subject_count(len(items))
    if isinstance(subjects, Mapping):
        return [str(name) for name in subjects], items
    sources = [item[0] if isinstance(item, tuple) else item for item in items]
    return [str(source) if is_path(source) else f"subject {i}" for i, source in enumerate(sources, 1)], items
