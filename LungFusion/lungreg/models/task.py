"""Trains a deformation model from many people's shapes, or from breaths."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from lungreg.core.progress import Progress, ProgressCallback
from lungreg.tasks.declaration import task
from lungreg.tasks.kinds import ArgumentSpec

from .settings import MODEL_FILE_SIGNATURE

if TYPE_CHECKING:
    from .result import DeformationModel


@task("train", {"model.npz": ""}, one_file=MODEL_FILE_SIGNATURE)
def train_model(
    shapes: Annotated[Any, ArgumentSpec("subjects", Path, "+", name="subjects", metavar="SHAPE")] = None,
    *,
    breaths: Annotated[Any, ArgumentSpec("subjects", bool, 0)] = None,
    variance: float = 0.95,
    per_axis: bool = False,
    mirror: bool = False,
    screen: Annotated[bool, ArgumentSpec(name="keep_all")] = True,
    credit: str = "",
    progress: ProgressCallback | None = None,
) -> DeformationModel:
    """Train a deformation model from shapes or breaths.

    A shape is what `align_shapes` takes. A breath is an (inhale, exhale) pair of CTs, masks or
    matching points (n, 3) in LPS mm. A dict gives the subjects names.

    Parameters
    ----------
    shapes
        One for each person: files, or directories of them.
    breaths
        The files are breaths: tables of correspondences, or pairs named inhale and exhale. In
        Python, give the breaths here in place of the shapes.
    variance
        The fraction of the variance that the modes keep, from 0 to 1.
    per_axis
        One principal component analysis for each axis, as in the thesis.
    mirror
        Add each breath's mirror image.
    screen
        The screening that leaves out clipped, repeated and outlying subjects.
    credit
        Text that is stored with the model.
    progress
        Is called with the fraction done and the stage's name. It cancels by raising `Cancelled`.

    Examples
    --------
    >>> model = lungreg.train_model("people")
    >>> model.save("people.npz")
    >>> lungreg.load_model("people.npz").kind
    'people'
    """
    from .pipeline import run_training

    return run_training(shapes, breaths, variance, per_axis, mirror, screen, credit, Progress(progress))
