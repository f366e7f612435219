"""Segmentation of the five lobes of a chest CT."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from lungreg.core.progress import Progress, ProgressCallback
from lungreg.tasks.declaration import task
from lungreg.tasks.kinds import ImageInput, PointsInput

if TYPE_CHECKING:
    from .result import LobeSegmentation


@task(
    "lobes",
    {
        "lobes.seg.nrrd fissures.seg.nrrd lobe_volumes.csv fissure_completeness.csv": "",
        "lobes_seg.dcm lobes_rtstruct.dcm": "dicom",
    },
)
def segment_lobes(
    ct: ImageInput,
    *,
    left_oblique: PointsInput | None = None,
    right_oblique: PointsInput | None = None,
    right_horizontal: PointsInput | None = None,
    absent: Sequence[Literal["LUL", "LLL", "RUL", "RML", "RLL", "none"]] | None = None,
    dicom: bool = False,
    progress: ProgressCallback | None = None,
) -> LobeSegmentation:
    """Segment the lobes of a chest CT, and measure its fissures.

    Parameters
    ----------
    ct
        A chest CT in Hounsfield units. Fissures show best on slices of 1.5 mm or less, at full inhalation.
    left_oblique
        Points on the left oblique fissure, in LPS mm, through which it must pass.
    right_oblique
        Points on the right oblique fissure, in LPS mm, through which it must pass.
    right_horizontal
        Points on the right horizontal fissure, in LPS mm, through which it must pass.
    absent
        The lobes that are resected or collapsed, or none. By default they are inferred from the lungs' shapes.
    dicom
        Also put out the lobes as a DICOM SEG and an RTSTRUCT. The CT must be read from DICOM.
    progress
        Is called with the completed fraction and the stage's name. It cancels by raising `Cancelled`.

    Returns
    -------
    LobeSegmentation
        Its `label_map` has the values 1 LUL, 2 LLL, 3 RUL, 4 RML and 5 RLL.

    Examples
    --------
    >>> lungreg.segment_lobes("inhale.nrrd").structures.names
    ['LUL', 'LLL', 'RUL', 'RML', 'RLL']
    """
    from .pipeline import run_lobe_segmentation

    points = {"left_oblique": left_oblique, "right_oblique": right_oblique, "right_horizontal": right_horizontal}
    return run_lobe_segmentation(ct, points, absent, dicom, Progress(progress))
