"""Dose accumulation over the scans of a course of radiotherapy."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Annotated, Any, Literal

from lungreg.core.dose_metadata import DoseUnits
from lungreg.core.progress import ProgressCallback
from lungreg.dose.task import CONSTRAINTS_FILE, DEFAULT_METRICS, TableInput
from lungreg.tasks.declaration import task
from lungreg.tasks.kinds import ArgumentSpec, DosesInput, ImageInput, PhasesInput, RolesInput, StructuresInput

if TYPE_CHECKING:
    from .result import Course

type AlignmentChoice = Literal["auto", "stored", "bone", "target"]
_Count = Annotated[int | None, ArgumentSpec(metavar="N")]


@task(
    "accumulate",
    {
        "accumulated_dose.nrrd error_bound.nrrd comparison.csv scans.csv trends.csv": "",
        "dose_statistics.csv dvh.csv structures_[0-9]*.seg.nrrd": "",
        CONSTRAINTS_FILE: "constraints",
        "accumulated_dose.dcm structures_[0-9]*.dcm": "dicom",
    },
)
def accumulate_dose(
    planning_ct: ImageInput,
    fraction_scans: PhasesInput,
    *,
    dose: DosesInput,
    structures: StructuresInput,
    fractions: _Count = None,
    delivered: _Count = None,
    fraction_numbers: Annotated[Sequence[int] | None, ArgumentSpec(metavar="N")] = None,
    registrations: Annotated[Any, ArgumentSpec("transforms", Path, "+", metavar="FILE")] = None,
    alignment: AlignmentChoice = "auto",
    recalculated_doses: DosesInput | None = None,
    metrics: Annotated[Sequence[str], ArgumentSpec(metavar="NAME")] = DEFAULT_METRICS,
    prescription_gy: Annotated[float | None, ArgumentSpec(name="prescription", metavar="GY")] = None,
    constraints: TableInput | None = None,
    names: TableInput | None = None,
    roles: RolesInput | None = None,
    dose_unit: DoseUnits | None = None,
    identifiers: bool = False,
    dicom: bool = False,
    allow_mismatch: bool = False,
    progress: ProgressCallback | None = None,
) -> Course:
    """Accumulate the dose of a course over its CBCTs or repeat CTs.

    The planned dose stays fixed in the treatment room while the anatomy of each scan moves in it.
    It is not recalculated.

    Parameters
    ----------
    planning_ct
        The CT of the plan, on which the accumulated dose lies.
    fraction_scans
        The CBCTs or repeat CTs, or a DICOM directory of them. They are sorted by date if all have one.
    dose
        The dose of the whole plan, or its beams.
    structures
        The contours of the planning CT.
    fractions
        The plan's number of fractions. By default the RTPLAN's.
    delivered
        How many fractions have been given so far. By default all.
    fraction_numbers
        For each scan, its fraction, from 1. By default estimated from the dates, or evenly spaced.
    registrations
        The rigid matches at the treatment machine: DICOM registrations or their directories; or one
        transform for each scan, from planning CT to scan. DICOM ones beside the scans are found.
    alignment
        How the patient was positioned, if no registration is given: as the scan's coordinates are
        stored, matched on bone, or matched on the target. Auto uses what the files state.
    recalculated_doses
        The plan recalculated on each scan, for one fraction or for all. DICOM doses are matched to
        their scans by frame of reference, so some scans may have none.
    metrics
        Beside mean, minimum and maximum dose: such as D95, D2cc, V20 or V95%.
    prescription_gy
        The dose that is 100%, for V95% and the like. By default the RTPLAN's.
    constraints
        A table with a structure, a metric and a limit in each row, to check the accumulated dose against.
    names
        A table whose rows list the spellings of one structure, to match the constraints' names.
    roles
        By structure name: GTV, ITV, CTV, PTV, organ, external, derived or other. By default the
        type in its file, else what its name says.
    dose_unit
        Of the doses whose files state none. It is asked for unless the values allow only Gy.
    identifiers
        Give each scan's date in the tables and the report, beside its day in the course.
    dicom
        Also write the accumulated dose as RTDOSE, and each scan's contours as RTSTRUCT. All scans
        must come from DICOM.
    allow_mismatch
        Run even if the inputs name different patients or frames of reference.
    progress
        Is called with the fraction done and the stage's name. It cancels by raising `Cancelled`.

    Returns
    -------
    Course
        `statistics` and `planned` are the dose statistics of the accumulated and the planned dose.

    Examples
    --------
    >>> course = lungreg.accumulate_dose(
    ...     "exhale.nrrd", ["inhale.nrrd"], dose="dose.nrrd", structures="tumour.seg.nrrd", fractions=1
    ... )
    >>> round(course.statistics["GTV"].mean_gy, 3)
    2.0
    """
    arguments = SimpleNamespace(**locals())
    from .pipeline import run_accumulation

    return run_accumulation(arguments)
