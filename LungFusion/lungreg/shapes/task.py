"""Similarity or rigid alignment of two shapes, from any pose."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lungreg.core.progress import Progress, ProgressCallback
from lungreg.tasks.declaration import task
from lungreg.tasks.kinds import ShapeInput

if TYPE_CHECKING:
    from .result import ShapeAlignment


@task("align", {"transform.h5 aligned.seg.nrrd": ""})
def align_shapes(
    target: ShapeInput, source: ShapeInput, *, rigid: bool = False, progress: ProgressCallback | None = None
) -> ShapeAlignment:
    """Align two shapes from any pose.

    The source is rotated, translated and scaled for the largest overlap, and never mirrored.

    Parameters
    ----------
    target
        The fixed shape: a label map, structures or a closed surface in LPS mm.
    source
        The shape that is moved onto the target.
    rigid
        Keep the source's size.
    progress
        Is called with the completed fraction and the stage's name. It cancels by raising `Cancelled`.

    Returns
    -------
    ShapeAlignment
        Its `transform` takes the target's points to the source's, in LPS mm.

    Examples
    --------
    >>> result = lungreg.align_shapes("people/person_1.seg.nrrd", "people/person_2.seg.nrrd")
    >>> result.indices.overlap > 0.7
    True
    """
    from .pipeline import run_shape_alignment

    return run_shape_alignment(target, source, rigid, Progress(progress))
