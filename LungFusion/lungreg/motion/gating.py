"""Gating windows: the phases' weights, and each window's duty cycle, residual motion and ITV."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from lungreg.core.errors import InputError
from lungreg.core.grid import Array, Grid
from lungreg.core.phase import parse_label
from lungreg.core.structures.structure import Structure, resample_mask
from lungreg.core.table import Cell, Field, Table
from lungreg.io.phases import Phases

from .paths import RANGE_FIELDS, STRUCTURE_FIELD, compute_ranges_mm

WINDOW_FIELD = Field("gating_window", "Gating window")
DUTY_CYCLE_FIELD = Field("duty_cycle_percent", "Duty cycle", "%", 0)
_FIELDS = (
    STRUCTURE_FIELD,
    WINDOW_FIELD,
    Field("phase_count", "Phases"),
    DUTY_CYCLE_FIELD,
    *(Field(each.key, f"Residual, {each.name.lower()}", each.unit, 1) for each in RANGE_FIELDS),
    Field("itv_ml", "ITV", "mL", 1),
)
MIN_CYCLE_PHASE_COUNT = 3  # two phases say nothing about the time between them


@dataclass(frozen=True)
class GatingWindow:
    """The phases during which the beam is on."""

    indices: tuple[int, ...]  # in the order of the cycle, from the opening of the window
    label: str  # such as "30% to 70%"
    duty_cycle_percent: float | None  # of the cycle's duration; None if the phases' durations are unknown

    @classmethod
    def from_indices(
        cls, indices: Sequence[int], names: Sequence[str], durations: Array | None, cycle: Sequence[int]
    ) -> "GatingWindow":
        """`names` and `durations`, which sum to 1, are those of all phases. `cycle` is from `sort_into_cycle`."""
        starts = [index for step, index in enumerate(cycle) if index in indices and cycle[step - 1] not in indices]
        label = ", ".join(names[index] for index in indices) if starts else "all phases"
        if len(starts) == 1 < len(indices):
            indices = _rotate_cycle(cycle, starts[0])[: len(indices)]
            label = f"{names[indices[0]]} to {names[indices[-1]]}"
        percent = None if durations is None else round(100 * float(durations[list(indices)].sum()), 9)
        return cls(tuple(indices), label, percent)


@dataclass(frozen=True, eq=False)
class PhaseWeighting:
    """The one weighting of the phases that every result of a series uses. Arrays are indexed by phase."""

    weights: Array  # fractions of the beam-on time; 0 outside the window
    durations: Array | None  # fractions of the cycle's duration, if they are known
    window: GatingWindow | None  # None without gating
    cycle: tuple[int, ...]  # the phases' indices in the order of the breath


def sort_into_cycle(phases: Phases) -> tuple[int, ...]:
    """The indices of `phases` in the order of the breath: by their percentages of the cycle, else as given."""
    keys = [phase.percent for phase in phases.items]
    if any(phase.is_amplitude_binned for phase in phases.items):
        keys = []
    elif None in keys or {0, 100} <= set(keys):  # a count, or percentages that may be of the amplitude
        keys = [parse_label(name)[0] for name in phases.names]
        first_digits = [str(key)[0] for key in keys]
        if first_digits != sorted(first_digits):  # unless they are sorted as text, as a shell lists 1, 10, 2
            keys = []
    if len(set(keys) - {None}) < len(phases):
        return tuple(range(len(phases)))
    return tuple(np.argsort(np.array(keys, float)).tolist())


def _rotate_cycle(cycle: Sequence[int], first: int) -> tuple[int, ...]:
    step = cycle.index(first)
    return (*cycle[step:], *cycle[:step])


def normalize_phase_weights(weights: ArrayLike | None, count: int) -> Array:
    """The fraction of the cycle's duration for each of `count` phases; equal if `weights` is None."""
    values = np.ones(count) if weights is None else np.array(weights, float, ndmin=1)
    if values.shape != (count,) or not (np.isfinite(values).all() and values.min() >= 0 < values.max()):
        raise InputError(f"The weights must be {count} numbers, one for each phase, none negative and not all 0.")
    return np.asarray(values / values.sum())


def resolve_weighting(
    phases: Phases, user_weights: ArrayLike | None, gating_window: str | Sequence[str | int] | None
) -> PhaseWeighting:
    """From the arguments `weights` and `gating_window` of `track`. A weight of 0 gates its phase too."""
    count, cycle = len(phases), sort_into_cycle(phases)
    weights = normalize_phase_weights(user_weights, count)
    durations: Array | None = weights
    if user_weights is None or not weights.all():
        is_time_binned = count >= MIN_CYCLE_PHASE_COUNT and not any(p.is_amplitude_binned for p in phases.items)
        durations = np.full(count, 1 / count) if is_time_binned else None
    indices = np.flatnonzero(weights).tolist()
    if gating_window is not None:
        if len(indices) < count:
            raise InputError("Both gating_window and the weights of 0 select phases; give only one of them.")
        indices = _parse_window(phases, gating_window, cycle)
    window = GatingWindow.from_indices(indices, phases.names, durations, cycle) if len(indices) < count else None
    gated = weights * np.isin(np.arange(count), indices)
    return PhaseWeighting(gated / gated.sum(), durations, window, cycle)


def _parse_window(phases: Phases, window: str | Sequence[str | int], cycle: Sequence[int]) -> list[int]:
    """The indices from the first phase of `window` to its last, through the end of the cycle if necessary."""
    text = " to ".join(map(str, np.ravel(window).tolist()))
    ends = [end for end in re.split("(?i)\\s*(?:\\bto\\b|(?<=[\\w%]) ?[-\N{EN DASH},])\\s*", text.strip()) if end]
    if len(ends) == 2 and re.fullmatch(r"[\d.]+", ends[0]) and ends[1].endswith("%"):  # as in "30-70%"
        ends[0] += "%"
    message = (
        f"gating_window {text} does not identify its first and last phase; "
        f"give two of the labels {phases.format_labels(range(len(phases)))}."
    )
    if len(ends) not in (1, 2):
        raise InputError(message, options=["gating_window"])
    try:
        first, last = phases.find_index(ends[0]), phases.find_index(ends[-1])
    except InputError as error:
        raise InputError(message, options=["gating_window"]) from error
    rotated = _rotate_cycle(cycle, first)
    return list(rotated[: rotated.index(last) + 1])


def _count_memberships(instances: Sequence[Structure], grid: Grid) -> tuple[Array, Array]:
    """The distinct sets of phases in which voxels of `grid` are inside, as [set, phase]; and their voxel counts."""
    box = grid.crop_to_points(np.concatenate([s.mask.grid.corners for s in instances]))
    bits = np.zeros((box.voxel_count, -(-len(instances) // 8)), np.uint8)
    for index, structure in enumerate(instances):
        bits[resample_mask(structure.mask, box).ravel().astype(bool), index // 8] |= np.uint8(128 >> index % 8)
    keys, counts = np.unique(bits[bits.any(axis=1)].view(f"V{bits.shape[1]}"), return_counts=True)
    return np.unpackbits(keys.view(np.uint8).reshape(-1, bits.shape[1]), axis=1, count=len(instances)) > 0, counts


def _iter_windows(names: Sequence[str], weighting: PhaseWeighting) -> Iterator[GatingWindow]:
    """Every run of consecutive phases, the shortest first; and the chosen window, if it is no such run."""
    count, chosen, cycle = len(names), weighting.window, weighting.cycle
    for length in range(1, count + 1):
        runs = [_rotate_cycle(cycle, first)[:length] for first in (cycle if length < count else cycle[:1])]
        if chosen and len(chosen.indices) == length and chosen.indices not in runs:
            runs.append(chosen.indices)
        yield from (GatingWindow.from_indices(run, names, weighting.durations, cycle) for run in runs)


def build_gating_table(
    targets: Sequence[tuple[Sequence[Structure], Array]], names: Sequence[str], weighting: PhaseWeighting, grid: Grid
) -> Table:
    """One row for each target and window.

    Each of `targets` is its structure on each phase and its centroid [phase, xyz] in mm, both in the frame of
    reference of `grid`, on which the ITV is measured. `names` are the phases' labels.
    """
    rows: list[tuple[Cell, ...]] = []
    windows = list(_iter_windows(names, weighting))
    for instances, path in targets:
        memberships, counts = _count_memberships(instances, grid)
        for window in windows:
            indices = list(window.indices)
            itv_ml = float(counts @ memberships[:, indices].any(axis=1)) * grid.voxel_mm3 / 1000
            cells = window.label, len(indices), window.duty_cycle_percent, *compute_ranges_mm(path[indices]), itv_ml
            rows.append((instances[0].name, *cells))
    return Table.from_fields(_FIELDS, rows)


def select_best_windows(table: Table, chosen: GatingWindow | None) -> Table:
    """The rows of a gating table with the smallest residual motion for their length, and those of `chosen`."""
    keys = list(zip(table.column(STRUCTURE_FIELD.key), table.column("phase_count"), strict=True))
    order = np.argsort(np.array(table.column("distance_mm"), float), kind="stable").tolist()
    best_indices = set({keys[index]: index for index in reversed(order)}.values())
    pairs = enumerate(zip(table.rows, table.column(WINDOW_FIELD.key), strict=True))
    rows = [row for index, (row, label) in pairs if index in best_indices or (chosen and label == chosen.label)]
    return Table.from_fields(table.fields, rows)
