"""Measures the accuracy of any transform."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from lungreg.core.progress import Progress, ProgressCallback
from lungreg.tasks.declaration import task
from lungreg.tasks.kinds import ImageInput, PointsInput, StructuresInput, TransformInput

if TYPE_CHECKING:
    from .result import Evaluation


@task(
    "evaluate",
    {
        "jacobian.nrrd deformation.csv": "",
        "structures.csv structures_before.csv meshes.csv mesh_geometry.csv": "fixed_structures",
        "landmarks.csv": "fixed_landmarks",
    },
)
def evaluate(
    transform: TransformInput,
    *,
    fixed: ImageInput | None = None,
    moving: ImageInput | None = None,
    fixed_landmarks: PointsInput | None = None,
    moving_landmarks: PointsInput | None = None,
    fixed_structures: StructuresInput | None = None,
    moving_structures: StructuresInput | None = None,
    used_as_masks: Sequence[str] = (),
    used_as_guides: PointsInput | None = None,
    inverse: TransformInput | None = None,
    truth: TransformInput | None = None,
    target: str = "",
    purpose: str = "",
    method: str = "",
    identifiers: bool = False,
    allow_mismatch: bool = False,
    progress: ProgressCallback | None = None,
) -> Evaluation:
    """Measure the accuracy of any transform.

    Parameters
    ----------
    transform
        From fixed to moving points, in LPS mm: an ITK transform, a displacement field, a DICOM
        registration, or a result of lungreg, elastix or ANTs.
    fixed, moving
        The image, for the pictures, the correlation, the voxel size and the patient's outline.
    fixed_landmarks, moving_landmarks
        Pairs of points in LPS mm, in the same order.
    fixed_structures, moving_structures
        Segmentations, label maps or surfaces, matched by name.
    used_as_masks
        The names of the structures that drove the registration. A lungreg result knows its own.
    used_as_guides
        Points of the fixed image that guided the registration. A lungreg transform knows its own.
    inverse
        The inverse transform, ideally from a second registration, for the inverse consistency.
    truth
        The true transform, for the mean and largest displacement error in the patient and in each
        fixed structure.
    target
        The fixed structure that the report's pictures go through. By default the GTV, or the like.
    purpose
        For the report: what the registration is to be used for.
    method
        For the report: the program and the settings that made the transform.
    identifiers
        Name the patient and the scans in the report.
    allow_mismatch
        Run even if the inputs name different patients or frames of reference.
    progress
        Is called with the fraction done and the stage's name. It cancels by raising `Cancelled`.

    Returns
    -------
    Evaluation
        Its `summary()` sets each value beside its tolerance. Distances are in mm.

    Examples
    --------
    >>> fixed, moving = [[0, 0, 0], [30, 0, 0]], [[0, 0, 5], [30, 0, 6]]
    >>> lungreg.evaluate("shift.tfm", fixed_landmarks=fixed, moving_landmarks=moving).landmarks.errors
    array([0., 1.])
    """
    from .pipeline import run_evaluation
    from .result import ReportMetadata

    return run_evaluation(
        transform,
        (fixed, moving),
        (fixed_landmarks, moving_landmarks),
        (fixed_structures, moving_structures),
        inverse=inverse,
        truth=truth,
        used_as_masks=used_as_masks,
        used_as_guides=used_as_guides,
        metadata=ReportMetadata(str(purpose), str(method), target=str(target)),
        identifiers=identifiers,
        allow_mismatch=allow_mismatch,
        progress=Progress(progress),
    )
