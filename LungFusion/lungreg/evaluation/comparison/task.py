"""Compares registration methods over a series."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated

from lungreg.core.progress import Progress, ProgressCallback
from lungreg.registration.flow.settings import FlowSettings
from lungreg.registration.settings import Method
from lungreg.tasks.declaration import task
from lungreg.tasks.kinds import ArgumentSpec, PhasesInput, PointsByPhase, StructuresByPhase

if TYPE_CHECKING:
    from .result import Comparison

COMPARED_METHODS: tuple[Method, ...] = ("pf", "of", "pfof", "demons", "diffeomorphic-demons")


@task("compare", {"statistics.csv wilcoxon.csv pairs.csv": ""})
def compare_methods(
    phases: PhasesInput,
    *,
    reference: Annotated[int | str, ArgumentSpec(value_type=str, metavar="PHASE")] = 0,
    landmarks: PointsByPhase | None = None,
    structures: StructuresByPhase | None = None,
    methods: Sequence[Method] | Mapping[str, tuple[str, FlowSettings]] = COMPARED_METHODS,
    allow_mismatch: bool = False,
    progress: ProgressCallback | None = None,
) -> Comparison:
    """Compare registration methods over a series.

    Parameters
    ----------
    phases
        Volumes in order, a directory of them, a 4D file or a DICOM 4D CT.
    reference
        The fixed phase: its position from 0, or its name, such as 40%. Each other one is moving.
    landmarks
        One set of points in LPS mm for each phase. They measure and never guide.
    structures
        One set of contours for each phase. By default the lungs are segmented in each CT.
    methods
        Those to compare. In Python also {title: (method, flow)}.
    allow_mismatch
        Run even if the inputs name different patients, frames of reference or phases.
    progress
        Is called with the fraction done and the stage's name. It cancels by raising `Cancelled`.

    Examples
    --------
    >>> lungreg.compare_methods(["inhale.nrrd", "exhale.nrrd"], methods=["of", "pfof"]).methods
    ('Before', 'OF', 'PF+OF')
    """
    from .pipeline import run_comparison

    return run_comparison(phases, reference, landmarks, structures, methods, allow_mismatch, Progress(progress))
