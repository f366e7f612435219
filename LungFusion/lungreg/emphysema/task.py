"""The declaration of `quantify_emphysema`."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from lungreg.core.progress import Progress, ProgressCallback
from lungreg.tasks.declaration import task
from lungreg.tasks.kinds import ArgumentSpec, ImageInput, StructuresInput, parse_key_values

if TYPE_CHECKING:
    from .result import Emphysema

_FLAG = ArgumentSpec(is_flag=True)
_LOBE_NAME_PAIRS = ArgumentSpec(value_type=str, nargs="+", gather=parse_key_values, metavar="LOBE=SEGMENT")
type FunctionInput = Annotated[Any, ArgumentSpec("image", Path, 1, metavar="FILE")]  # or a `Fusion`


@task(
    "emphysema",
    {"table.csv candidates.csv lobes.seg.nrrd emphysema.seg.nrrd": "", "prm.seg.nrrd": "expiratory_ct"},
)
def quantify_emphysema(
    ct: ImageInput,
    lobes: Annotated[StructuresInput | None, _FLAG] = None,
    expiratory_ct: Annotated[ImageInput | None, _FLAG] = None,
    function: Annotated[FunctionInput | None, _FLAG] = None,
    *,
    lobe_names: Annotated[Mapping[str, str | int] | None, _LOBE_NAME_PAIRS] = None,
    allow_mismatch: bool = False,
    progress: ProgressCallback | None = None,
) -> Emphysema:
    """Measure each lobe's emphysema, and order the candidates for volume reduction.

    The figures are corrected for slice thickness, noise, kernel and calibration, or withheld with the reason.

    Parameters
    ----------
    ct
        A chest CT at full inhalation; best with thin slices, a standard kernel and no contrast agent.
    lobes
        Named structures, or a label map with 1 LUL, 2 LLL, 3 RUL, 4 RML and 5 RLL. Without it, they are
        segmented in the CT.
    expiratory_ct
        A CT after exhalation, for air trapping and the parametric response map. It is registered to the CT.
    function
        The perfusion: a result of fuse on this CT, its output directory, or an image that is aligned with the CT.
    lobe_names
        Which name or label is which lobe, as in LUL=10, where that is not found by itself.
    allow_mismatch
        Run even if the inputs name different patients or frames of reference.
    progress
        Is called with the fraction done and the stage's name. It cancels by raising `Cancelled`.

    Returns
    -------
    Emphysema
        Its `rows` hold each lobe's figures, with None for what is withheld. Check its `quality` first.

    Examples
    --------
    >>> result = lungreg.quantify_emphysema("inhale.nrrd", "lobes.seg.nrrd")
    >>> result.rows["RUL"].emphysema_percent < 1, result.candidates  # this simulated lung is healthy
    (True, ())
    """
    from .pipeline import run_quantification

    return run_quantification(ct, lobes, expiratory_ct, function, lobe_names, allow_mismatch, Progress(progress))
