"""Predicted postoperative (ppo) lung function, from the SPECT and by counting segments. It imports without numba."""

from collections.abc import Iterable, Mapping

from lungreg.core.errors import InputError
from lungreg.core.table import Field, Table

_MEASURE_LABELS = {
    "fev1": "FEV1",
    "fev1_percent": "FEV1 (% of predicted)",
    "dlco": "DLCO",
    "dlco_percent": "DLCO (% of predicted)",
}
_MEASURE_FIELD, _SEGMENTS_FIELD = Field("measure", "Measure"), Field("segment_count_prediction", "By counting segments")

# Chosen to be wider than any patient's values, and narrow enough to distinguish the units.
_MIN_PERCENT, _MAX_PERCENT = 10.0, 200.0
_RANGES_BY_UNIT = {
    "fev1": {"L": (0.2, 8.0), "mL": (200.0, 8000.0)},
    "dlco": {"mL/min/mmHg or mmol/min/kPa": (1.0, 60.0)},
}


def build_measures(
    fev1: float | None, dlco: float | None, fev1_percent: float | None, dlco_percent: float | None
) -> dict[str, float | None]:
    """Return the keyword arguments of `LobarTable.build_surgery_table`, in the order of its rows."""
    return {"fev1": fev1, "fev1_percent": fev1_percent, "dlco": dlco, "dlco_percent": dlco_percent}


def validate_measures(measures: Mapping[str, float | None]) -> None:
    """Raise `InputError` for an FEV1 or DLCO that can only be in another unit. The keys are parameters of `fuse`."""
    for key, ranges in _RANGES_BY_UNIT.items():
        name, absolute, percent = _MEASURE_LABELS[key], measures.get(key), measures.get(f"{key}_percent")
        expected = " or ".join(f"{low:g} to {high:g} {unit}" for unit, (low, high) in ranges.items())
        if percent is not None and not _MIN_PERCENT <= percent <= _MAX_PERCENT:
            raise InputError(
                f"{name} (% of predicted) must be {_MIN_PERCENT:g} to {_MAX_PERCENT:g}, not "
                f"{percent:g}; write 62% as 62, and give a value in {' or '.join(ranges)} as {key}."
            )
        if absolute is None:
            continue
        upper_limits = [high for low, high in ranges.values() if low <= absolute <= high]
        if not upper_limits:
            raise InputError(
                f"{name} must be {expected}, not {absolute:g}; "
                f"give a percentage of predicted as {key}_percent, with 62 for 62%."
            )
        if percent is not None and (normal := 100 * absolute / percent) > upper_limits[0]:
            raise InputError(
                f"{name} of {absolute:g} at {percent:g}% of predicted implies a normal value of {normal:.0f}, "
                f"which is not {expected}; give the measured value as {key} and the percentage as {key}_percent."
            )


def build_prediction_table(
    measures: Mapping[str, float | None],
    removed: Iterable[str],
    segment_fraction: float | None,
    remaining: Mapping[str, tuple[float, float]],
) -> Table:
    """Return a row for each of `measures` that is not None.

    Parameters
    ----------
    segment_fraction
        From `compute_remaining_segment_fraction`.
    remaining
        By tracer: the fraction of the activity that remains, and its 95% half-width.
    """
    factors = {_SEGMENTS_FIELD: segment_fraction}
    factors |= {Field(f"{t}_uncertainty", f"95% half-width, {t}"): pair[1] for t, pair in remaining.items()}
    factors |= {Field(f"{t}_prediction", f"Predicted from {t}"): pair[0] for t, pair in remaining.items()}
    rows = (
        (_MEASURE_LABELS[key], ", ".join(removed), value, *(None if f is None else f * value for f in factors.values()))
        for key, value in measures.items()
        if value is not None
    )
    return Table.from_fields([_MEASURE_FIELD, Field("removed", "Removed"), Field("measured", "Now"), *factors], rows)


def format_prediction_table(table: Table) -> Table:
    """Format a table from `build_prediction_table` for display, with each range beside its value."""
    keys, rows = [field.key for field in table.fields], []
    tracers = [tracer for tracer in ("perfusion", "ventilation") if f"{tracer}_prediction" in keys]
    for row in (dict(zip(keys, cells, strict=True)) for cells in table.rows):
        measured, by_segments = float(row["measured"] or 0), row[_SEGMENTS_FIELD.key]
        spec = ".2f" if measured < 10 else ".1f"
        texts = [f"ppo{row['measure']}", format(measured, spec)]
        for tracer in tracers:
            value, half_width = (float(row[f"{tracer}_{key}"] or 0) for key in ("prediction", "uncertainty"))
            low, high = max(value - half_width, 0), min(value + half_width, measured)
            texts.append(f"{value:{spec}} ({low:{spec}} to {high:{spec}})")
        rows.append((*texts, None if by_segments is None else format(by_segments, spec)))
    tracer_fields = (Field(tracer, f"From {tracer} (95% range)") for tracer in tracers)
    return Table.from_fields([_MEASURE_FIELD, Field("measured", "Before"), *tracer_fields, _SEGMENTS_FIELD], rows)


def format_prediction_lines(table: Table) -> list[str]:
    """Format a table from `build_prediction_table` as one line for each measure."""
    formatted, lines = format_prediction_table(table), []
    tracers = [field.key for field in formatted.fields[2:-1]]
    for name, _, *cells, by_segments in formatted.rows:
        parts = [str(cell).replace(" ", f" from {tracer} ", 1) for tracer, cell in zip(tracers, cells, strict=True)]
        lines.append(f"{name}: {', '.join(parts)}" + (f"; {by_segments} by segments" if by_segments else ""))
    return lines
