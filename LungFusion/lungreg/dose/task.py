"""Dose statistics of one course, or of the sum of several."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Annotated, Any

from lungreg.core.dose_metadata import DoseQuantity, DoseScope, DoseUnits, Quantity
from lungreg.core.progress import ProgressCallback
from lungreg.tasks.declaration import task
from lungreg.tasks.kinds import (
    ArgumentSpec,
    DosesInput,
    ImageInput,
    PlansInput,
    RolesInput,
    StructuresInput,
    TransformInput,
    parse_key_values,
)

if TYPE_CHECKING:
    from .result import DoseStatistics

STATISTICS_FILES = "dose_statistics.csv dose_ranges.csv dose_facts.csv dvh.csv"
CONSTRAINTS_FILE = "dose_constraints.csv"
DEFAULT_METRICS = ("D98", "D95", "D50", "D2", "V5", "V20", "V30")

_Names = Annotated[Sequence[str], ArgumentSpec(metavar="NAME")]
type TableInput = Annotated[Any, ArgumentSpec(value_type=Path, nargs=1, metavar="CSV")]  # a path or a `Table`


@task("dose", {f"{STATISTICS_FILES} total_dose.nrrd": "", CONSTRAINTS_FILE: "constraints", "total_dose.dcm": "dicom"})
def dose_statistics(
    dose: DosesInput,
    structures: Annotated[StructuresInput, ArgumentSpec(is_flag=True)],
    *,
    metrics: _Names = DEFAULT_METRICS,
    prescription_gy: Annotated[float | None, ArgumentSpec(name="prescription", metavar="GY")] = None,
    lungs: _Names | None = None,
    targets: _Names | None = None,
    roles: RolesInput | None = None,
    quantity: Quantity | None = None,
    plans: PlansInput | None = None,
    fractions: Annotated[Sequence[int] | int | None, ArgumentSpec(metavar="N")] = None,
    delivered: Annotated[Sequence[int] | int | None, ArgumentSpec(metavar="N")] = None,
    alpha_beta: Annotated[
        Mapping[str, float] | float | None,
        ArgumentSpec(value_type=str, nargs="+", gather=parse_key_values, metavar="NAME=GY"),
    ] = None,
    recovery: Annotated[
        Any, ArgumentSpec(value_type=str, nargs="+", gather=parse_key_values, metavar="NAME=FACTORS")
    ] = None,
    constraints: TableInput | None = None,
    names: TableInput | None = None,
    new_fractions: Annotated[int | None, ArgumentSpec(metavar="N")] = None,
    error_bound_mm: Annotated[Any, ArgumentSpec(value_type=str, nargs="+", metavar="MM|FILE")] = None,
    function: ImageInput | None = None,
    function_transform: TransformInput | None = None,
    ct: ImageInput | None = None,
    dose_unit: DoseUnits | None = None,
    dose_quantity: Sequence[DoseQuantity] | DoseQuantity | None = None,
    dose_scope: Sequence[DoseScope] | DoseScope | None = None,
    dicom: bool = False,
    allow_mismatch: bool = False,
    progress: ProgressCallback | None = None,
) -> DoseStatistics:
    """Compute DVHs and statistics of a dose, or of a sum of courses.

    Several doses are added up. For the mean over the phases of a breath, use `track`.

    Parameters
    ----------
    dose
        One dose for each course or fraction, all on the structures' scan. Warp an earlier one
        to it with `register` first. The beams of a plan count as one dose.
    structures
        Contours, segments or a label map.
    metrics
        Beside mean, minimum and maximum dose: such as D95, D2cc, V20, V20Gy[cc], V95% or fV20.
    prescription_gy
        The dose that is 100%, for V95% and the like. By default the RTPLAN's.
    lungs
        The structures that make up the lungs. By default they are found by their codes or names.
    targets
        The structures to leave out of the lungs. By default the GTVs, else the ITVs, CTVs or PTVs.
    roles
        By structure name: GTV, ITV, CTV, PTV, organ, external, derived or other. By default the
        type in its file, else what its name says.
    quantity
        Physical dose, or by the linear-quadratic model EQD2 or BED. By default that of the
        constraints, else of the doses.
    plans
        The doses' RTPLAN files or their directories. One that lies beside its dose is found.
    fractions
        For each dose, the number of equal fractions that it is the total of; for the dose of one
        session, the number of times that it counts. By default the RTPLAN's.
    delivered
        For each dose, how many of its fractions were given. By default all.
    alpha_beta
        In Gy, by structure; `other` names the rest. By default 10 for targets and 3 for the rest.
    recovery
        By structure, for each dose, the fraction of its EQD2 or BED that no longer counts, as in
        Cord=0.25/0; `other` names the remaining organs. By default none.
    constraints
        A table with a structure, a metric and a limit in each row. Each gets its value, its
        range, pass or fail, and the dose still available.
    names
        A table whose rows list the spellings of one structure, to match the constraints' names.
    new_fractions
        Also give the dose still available as a physical dose in this number of fractions.
    error_bound_mm
        For each dose, the error of the registration that warped it, as a number or an image;
        0 if it was not warped. By default that stored with a dose from `register`.
    function
        A SPECT or a CT ventilation map, or the result of `fuse` or `track`, to weight the lungs.
    function_transform
        From the function image to the structures' scan, as `fuse` writes it.
    ct
        The structures' scan, for the pictures and for DICOM output.
    dose_unit
        For each dose whose file states none. It is asked for unless the values allow only Gy.
    dose_quantity
        For each dose, what its values are, if its file does not say or is wrong.
    dose_scope
        For each dose, what it is the dose of, if its file does not say or is wrong.
    dicom
        Also put out the total as an RTDOSE. The CT must be given, from DICOM.
    allow_mismatch
        Run even if the inputs name different patients or frames of reference.
    progress
        Is called with the fraction done and the stage's name. It cancels by raising `Cancelled`.

    Returns
    -------
    DoseStatistics
        `result["Heart"]` has `mean_gy`, `min_gy`, `max_gy`, `d(95)`, `v(20)`, `["D2cc"]` and
        `range("V20")`. `result.constraints` has each constraint's `value` and `status`.

    Examples
    --------
    >>> stats = lungreg.dose_statistics("dose.nrrd", "tumour.seg.nrrd")
    >>> round(stats["GTV"].mean_gy, 3), stats["GTV"].v(1.5)
    (2.0, 100.0)
    >>> twice = ["dose.nrrd", "dose.nrrd"]
    >>> total = lungreg.dose_statistics(twice, "tumour.seg.nrrd", fractions=1, quantity="BED")
    >>> round(total["GTV"].mean_gy, 3)
    4.8
    """
    arguments = SimpleNamespace(**locals())
    from .pipeline import compute_dose_statistics

    return compute_dose_statistics(arguments)
