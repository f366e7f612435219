"""The declaration of `compare_function`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from lungreg.core.progress import Progress, ProgressCallback
from lungreg.tasks.declaration import task
from lungreg.tasks.kinds import ArgumentSpec

if TYPE_CHECKING:
    from .result import FunctionComparison

type FusionInput = Annotated[Any, ArgumentSpec("fusion", Path, 1, metavar="DIRECTORY")]


@task(
    "compare-function",
    {"table.csv": "", "transform.h5 changes.seg.nrrd perfusion_chang[e].nrrd ventilation_chang[e].nrrd": ""},
)
def compare_function(
    before: FusionInput, after: FusionInput, *, allow_mismatch: bool = False, progress: ProgressCallback | None = None
) -> FunctionComparison:
    """Tell what recovered and what worsened between two fusions of one patient.

    Parameters
    ----------
    before
        The earlier fusion: a result of `fuse`, or its output directory. Its CT and its regions are the
        anatomy of the comparison.
    after
        The later fusion, on the same CT or on another.
    allow_mismatch
        Run even if the two name different patients.
    progress
        Is called with the fraction done and the stage's name. It cancels by raising `Cancelled`.

    Returns
    -------
    FunctionComparison
        Its `changes` are by tracer and region. Its `transform` takes the earlier CT's points to the later one's.

    Examples
    --------
    >>> fusion = lungreg.fuse("inhale.nrrd", "lobes.seg.nrrd", perfusion="perfusion.nrrd")
    >>> lungreg.compare_function(fusion, fusion).changes["perfusion"]["RUL"].status
    'unchanged'
    """
    from .pipeline import run_function_comparison

    return run_function_comparison(before, after, allow_mismatch, Progress(progress))
