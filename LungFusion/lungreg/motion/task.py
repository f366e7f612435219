"""The declaration of `track`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Annotated

from lungreg.core.dose_metadata import DoseUnits
from lungreg.core.progress import ProgressCallback
from lungreg.dose.task import STATISTICS_FILES
from lungreg.registration.settings import FlowInput, Method
from lungreg.tasks.declaration import task
from lungreg.tasks.kinds import ArgumentSpec, DosesInput, PhasesInput, PointsInput, RolesInput, StructuresInput

from .settings import DEFAULT_ISODOSE_PERCENT, LUNG_PENUMBRA_MM

if TYPE_CHECKING:
    from lungreg.registration.result import Registration

    from .result import Tracking

_INDEX_PATTERN = "[0-9][0-9]"
_IMAGES = ("mid_position", "average", "mip")


@task(
    "track",
    {
        f"transform_{_INDEX_PATTERN}.h5 phases.csv motion.csv motion_range.csv": "",
        "ventilation.nrrd ventilation_regions.csv ventilation_unreliable.seg.nrrd ventilation_lobes.seg.nrrd": "",
        f"structures_{_INDEX_PATTERN}.seg.nrrd itv.seg.nrrd gating.csv": "structures",
        "ptv.seg.nrrd": "margin_mm",
        "mid_position_ptv.seg.nrrd mid_position_margins.csv": "mid_position structures",
        f"points_{_INDEX_PATTERN}.csv": "points",
        "mid_position.nrrd mid_position_transform.h5": "mid_position",
        "mid_position_structures.seg.nrrd": "mid_position structures",
        "average.nrrd": "average",
        "mip.nrrd": "mip",
        "dose.nrrd": "dose",
        STATISTICS_FILES: "dose structures",
        f"registration_{_INDEX_PATTERN}.dcm": "dicom",
        f"itv.dcm structures_{_INDEX_PATTERN}.dcm": "dicom structures",
        "mid_position_registration.dcm": "dicom mid_position",
        **{f"{name}_ct/ct_*.dcm {name}_structures.dcm": f"dicom {name}" for name in _IMAGES},
        "dose.dcm": "dicom dose",
    },
)
def track(
    phases: PhasesInput,
    *,
    reference: Annotated[int | str | None, ArgumentSpec(value_type=str, metavar="PHASE")] = None,
    structures: StructuresInput | None = None,
    roles: RolesInput | None = None,
    targets: Annotated[Sequence[str] | None, ArgumentSpec(metavar="NAME")] = None,
    margin_mm: Sequence[float] | float | None = None,
    gating_window: Annotated[
        Sequence[str | int] | str | None, ArgumentSpec(value_type=str, nargs="+", metavar="PHASE")
    ] = None,
    systematic_error_mm: Sequence[float] | float | None = None,
    random_error_mm: Sequence[float] | float | None = None,
    isodose_percent: float = DEFAULT_ISODOSE_PERCENT,
    penumbra_mm: float = LUNG_PENUMBRA_MM,
    points: PointsInput | None = None,
    lobes: StructuresInput | None = None,
    zones: bool = False,
    dose: DosesInput | None = None,
    dose_unit: DoseUnits | None = None,
    weights: Sequence[float] | None = None,
    mid_position: bool = True,
    average: bool = False,
    mip: bool = False,
    dicom: bool = False,
    method: Method = "pfof",
    flow: FlowInput | None = None,
    seed: int = 0,
    allow_mismatch: bool = False,
    on_phase: Callable[[int, Registration], object] | None = None,
    progress: ProgressCallback | None = None,
) -> Tracking:
    """Register a 4D CT, and propagate its contours, points and dose.

    Phases that are given by path are read one at a time. After a cancel, the exception's
    `finished` is the result so far.

    Parameters
    ----------
    phases
        Volumes in the order of the breathing cycle, a directory of them, a 4D file or a DICOM 4D CT.
    reference
        The phase with the contours: its label, such as 40% or phase_4, or its index from 0. By
        default the one that their file names, else the one whose image they clearly fit.
    structures
        Contours of the reference phase.
    roles
        By structure name: GTV, ITV, CTV, PTV, organ, external, derived or other. By default the
        type in its file, else what its name says.
    targets
        The structures that get a PTV and images in the report. By default the GTVs and CTVs.
    margin_mm
        From ITV to PTV: one number; or left-right, front-back and head-foot; or right, left,
        anterior, posterior, inferior and superior.
    gating_window
        The first and last phase with the beam on, such as 30% 70%, or 80% 20% around inhale. It governs
        the ITV, the PTVs, the mid-position, average and MIP images, and the dose. By default all phases.
    systematic_error_mm
        For the van Herk margin on the mid-position CT: the standard deviation of all systematic errors,
        delineation included. One number; or left-right, front-back and head-foot.
    random_error_mm
        Likewise, of the random errors without breathing, which is measured. Without both, the
        mid-position margin is the PTV margin plus the term for breathing.
    isodose_percent
        The dose at the edge of the mid-position PTV, relative to its centre: 95, or about 80 for SBRT.
    penumbra_mm
        The standard deviation of the beam's penumbra, for the mid-position margin. The default is for lung.
    points
        Points of the reference phase, in LPS mm.
    lobes
        Of the reference phase, for each lobe's ventilation. By default they are segmented.
    zones
        Tabulate the ventilation by three zones of equal height in each lung, instead of lobes.
    dose
        The whole dose on each phase, or one for all, for its mean over the cycle. The beams of a
        plan are summed.
    dose_unit
        For each dose whose file states none. Gy is assumed, up to 100.
    weights
        Each phase's relative duration; equal if omitted. A phase with 0 is outside the gating window.
    mid_position
        The mid-position image among the outputs.
    average
        Also write the average CT.
    mip
        Also write the maximum-intensity CT.
    dicom
        Also write the results as DICOM. The phases must come from DICOM.
    method
        Particle filter and then optical flow (pfof), either half alone, or Demons.
    flow
        The optical flow's controls. The defaults need no tuning.
    seed
        Of the particle filter.
    allow_mismatch
        Run even if the inputs name different patients, frames of reference or phases.
    on_phase
        Is called with each phase's index and registration, as soon as it is done.
    progress
        Is called with the fraction done and the stage's name. It cancels by raising `Cancelled`.

    Returns
    -------
    Tracking
        `result[i]` maps points of the reference to phase i, in LPS mm.

    Examples
    --------
    >>> series = lungreg.track(["exhale.nrrd", "inhale.nrrd"], structures="tumour.seg.nrrd")
    >>> series.reference, series.reference_source
    (0, 'images')
    >>> series.paths.shifts("GTV")[1, 2] < -5  # inferior at inhale
    np.True_
    >>> series.save("tracked")
    """
    arguments = SimpleNamespace(**locals())
    from .pipeline import run_tracking

    return run_tracking(arguments)
