"""Dose warping and accumulation over the phases of a breath, and the statistics that accompany them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from lungreg.core.errors import InputError
from lungreg.core.grid import Array, Grid
from lungreg.core.quality import Quality, create_note, create_warning
from lungreg.core.structures.structure import Structure, resample_mask
from lungreg.core.volume import Volume
from lungreg.numerics.mapping import Mapping
from lungreg.tasks.outputs import Output

from .loading import IRRADIATED_FRACTION, assess_unit, get_metadata
from .task import dose_statistics

_DOSE_SPACING_MM = 2.5  # a typical dose grid; the lower limit for a finer CT
_MAX_UNKNOWN_FRACTION = 0.02  # of the irradiated tissue; our choice


def compute_weighted_dose(
    doses: Sequence[Volume], mappings: Sequence[Mapping], phase_weights: ArrayLike, reference: Grid, body: Volume | None
) -> tuple[Volume, Quality]:
    """The weighted sum of doses that are warped to the reference image.

    Parameters
    ----------
    doses
        In Gy: one for each mapping, or one for all.
    mappings, phase_weights
        For each phase, the mapping from the reference's points to the phase's, and its fraction of the time.
    reference
        The extent of the result. Its spacing is about that of the first dose.
    body
        A mask outside which an unknown dose causes no warning.

    Returns
    -------
    dose, quality
        NaN marks tissue that is outside the dose's grid in any phase with a non-zero weight.
    """
    first, weights = doses[0], np.asarray(phase_weights, np.float32)
    grid = reference.with_spacing(np.maximum(first.grid.spacing.min(), np.minimum(reference.spacing, _DOSE_SPACING_MM)))
    grid = reference if first.grid.matches(reference) else grid
    total, irradiated = np.zeros(grid.shape, np.float32), np.zeros(grid.shape, bool)
    threshold_gy = IRRADIATED_FRACTION * np.nanmax(first.array)
    if np.count_nonzero(weights) < len(mappings):  # else nothing would show what has left the grid
        irradiated |= Mapping().resample(first, grid).array > threshold_gy
    for index in np.flatnonzero(weights).tolist():
        received = mappings[index].resample(doses[index % len(doses)], grid).array
        irradiated |= received > threshold_gy
        total += weights[index] * received
    if body is not None:
        irradiated &= resample_mask(body, grid)
    plans = tuple(dict.fromkeys(plan for dose in doses for plan in get_metadata(dose).plans))
    metadata = replace(get_metadata(first), plans=plans)
    summed = Volume(total, grid, provenance=replace(first.provenance, dose=metadata))
    notes = (note for dose in doses for note in assess_unit(get_metadata(dose), "The dose"))
    return summed, _assess_coverage(np.isnan(total[irradiated])).joined(Quality.from_findings(notes))


def _assess_coverage(is_unknown: Array) -> Quality:
    """`is_unknown` has one element for each irradiated voxel."""
    if not is_unknown.size:
        template = "No tissue reaches the dose's grid, so its dose is not known."
        return Quality.from_findings([create_warning("dose_grid_missed", template)])
    fraction = is_unknown.mean()
    create = create_warning if fraction > _MAX_UNKNOWN_FRACTION else create_note
    template = "{fraction:.1%} of the irradiated tissue leaves the dose's grid; its dose is not known."
    return Quality.from_findings([create("dose_grid_left", template, fraction=fraction)] if fraction >= 0.0005 else [])


def build_statistics_outputs(dose: Volume | None, structures: Sequence[Structure] | None) -> dict[str, Output]:
    """The outputs of `dose_statistics` without its summary. Empty unless `dose` overlaps one of `structures`."""
    if dose is None or not structures:
        return {}
    try:
        fractions = 1 if get_metadata(dose).scope == "session" else None  # as it was warped
        outputs = dose_statistics(dose, list(structures), fractions=fractions, allow_mismatch=True).outputs
    except InputError:
        return {}
    return {name: output for name, output in outputs.items() if name != "summary"}
