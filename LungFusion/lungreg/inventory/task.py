"""The inventory of a DICOM export."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Annotated, Any, Literal

from lungreg.core.progress import ProgressCallback
from lungreg.tasks.declaration import task
from lungreg.tasks.kinds import ArgumentSpec

if TYPE_CHECKING:
    from .result import Inventory

type CaseTask = Literal["dose", "accumulate", "register", "track", "fuse"]


@task("inventory", {"patients.csv series.csv cases.csv names.csv": ""})
def build_inventory(
    export: Annotated[Any, ArgumentSpec(value_type=Path, nargs=1, metavar="DIRECTORY")],
    *,
    tasks: Sequence[CaseTask] | None = None,
    identifiers: bool = False,
    progress: ProgressCallback | None = None,
) -> Inventory:
    """List the patients, series and plans of a DICOM export, for a batch.

    Only headers are read. They, and not the directories, decide what belongs together.

    Parameters
    ----------
    export
        A directory with DICOM files at any depth, in any arrangement.
    tasks
        The commands for which cases are listed. By default all that the data allow.
    identifiers
        Also give names, IDs, dates, descriptions, plan labels and paths.
    progress
        Is called with the fraction done and the stage's name. It cancels by raising `Cancelled`.

    Returns
    -------
    Inventory
        With the tables `patients`, `series`, `cases` and `names`. `save` writes them, and
        `run_batch` takes cases.csv as it is.

    Examples
    --------
    >>> lungreg.build_inventory("4dct").cases.column("task")
    ['track']
    """
    arguments = SimpleNamespace(**locals())
    from .pipeline import compile_inventory

    return compile_inventory(arguments)
