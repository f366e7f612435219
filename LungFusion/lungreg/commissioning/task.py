"""Commissioning of another registration system."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from lungreg.core.progress import Progress, ProgressCallback
from lungreg.tasks.declaration import task
from lungreg.tasks.kinds import ArgumentSpec, ImageInput

if TYPE_CHECKING:
    from .result import Commissioning

type FixedImage = Literal["deformed", "original"]


@task("commission", {"cases.csv": "", "scores.csv": "registrations", "dicom/*/ct_*.dcm truth/*.dcm": ""})
def commission(
    ct: ImageInput,
    *,
    registrations: Annotated[Any, ArgumentSpec("transforms", Path, "+", metavar="FILE")] = None,
    fixed: FixedImage | None = None,
    system: str = "",
    progress: ProgressCallback | None = None,
) -> Commissioning:
    """Make known deformations of a CT, or score their registrations.

    Without `registrations` the result holds the cases as DICOM: translation, rotation, breath and
    local. With them it holds their errors beside the limits of AAPM TG-132.

    Parameters
    ----------
    ct
        A chest CT. To score, give the same one as for making the cases.
    registrations
        What the system exported: DICOM registrations or their directories, or transforms and
        displacement fields with the case in their name. In Python, also transforms by case.
    fixed
        Which image was the fixed one, for transforms that are not DICOM. By default the deformed one.
    system
        For the report: the program, version and settings that were tested.
    progress
        Is called with the fraction done and the stage's name. It cancels by raising `Cancelled`.

    Returns
    -------
    Commissioning
        `save` writes the cases, or the scores.

    Examples
    --------
    >>> cases = lungreg.commission("inhale.nrrd")
    >>> scored = lungreg.commission("inhale.nrrd", registrations={"breath": cases["breath"].transform})
    >>> scored.scores[0].passed
    True
    """
    from .pipeline import run_commissioning

    return run_commissioning(ct, registrations, fixed, str(system), Progress(progress))
