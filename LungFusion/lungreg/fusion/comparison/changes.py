"""Measures the change of function on the earlier study's anatomy.

A SPECT has no absolute scale, so each study is relative to its best-preserved lung, and the later one is
then scaled to agree with the earlier one in the lung that is preserved in both.
"""

from dataclasses import dataclass

import numpy as np

from lungreg.core.grid import Array
from lungreg.core.volume import Volume
from lungreg.fusion.quantification.preserved_lung import (
    PRESERVED_LEVEL,
    LungVoxels,
    delineate_defects,
    delineate_deficit,
)
from lungreg.fusion.quantification.table import LobarRow
from lungreg.numerics.filters import blur
from lungreg.numerics.interpolation import sample
from lungreg.numerics.mapping import Mapping
from lungreg.segmentation.lobe_names import LUNGS, get_lung_name

from .result import BOTH_LUNGS, RegionChange
from .study import FunctionStudy

_MIN_STABLE_FRACTION = 0.05  # of the lungs, to scale one study to the other: about one segment
_EXTENSION_SIGMA_MM = 5.0  # of the later map, beyond its lungs
# Terms of the 95% half-width of a change of function, chosen on simulated studies.
_SCALE_ERROR = 0.015  # relative, if the whole lungs are stable; it grows as the stable lung shrinks
_EDGE_ERROR = 0.12  # of the change itself: blur moves some of it across the region's border


@dataclass(frozen=True, eq=False)
class TracerChange:
    """One tracer in two studies. Arrays are (n,), at the earlier study's lung voxels."""

    before: Array  # 1 in the best-preserved lung
    after: Array
    masks: dict[str, Array]  # "recovered", "worsened" and "persistent"
    stable_fraction: float  # of the lungs: preserved in both studies


def sample_relative_map(relative: Volume, points: Array) -> tuple[Array, Array]:
    """Return a map in percent as a fraction at `points` (n, 3), and whether each is in or near its lungs."""
    pair = relative.with_values(np.stack([relative.array / 100, relative.array > 0], axis=-1, dtype=np.float32))
    extended = blur(pair.array, _EXTENSION_SIGMA_MM / relative.grid.spacing)
    values, weights = sample(pair.with_values(pair.array + np.float32(1e-3) * extended), points).T
    return values / weights.clip(1e-12), (weights > 1e-6) & relative.grid.contains(points)


def compare_tracer(lungs: LungVoxels, before: Array, after: Array) -> TracerChange:
    """Scale `after` to `before`, and delineate the changes. Both are (n,), from `normalize_activity`."""
    is_stable = np.minimum(before, after) > PRESERVED_LEVEL
    if is_stable.mean() >= _MIN_STABLE_FRACTION:
        after = after * np.float32(np.median(before[is_stable] / after[is_stable]))
    recovered, worsened = delineate_deficit(lungs, before, after)[1], delineate_deficit(lungs, after, before)[1]
    is_changed = recovered | worsened
    persistent = delineate_defects(lungs, np.where(is_changed, np.float32(1), np.maximum(before, after)))
    masks = {"recovered": recovered, "worsened": worsened & ~recovered, "persistent": persistent}
    return TracerChange(before, after, masks, float(is_stable.mean()))


def add_whole_lungs(study: FunctionStudy, memberships: dict[str, Array]) -> dict[str, Array]:
    """Return `memberships`, from `study.find_memberships`, followed by each lung and both."""
    lobes = [name for name in study.table.rows if name in memberships]
    groups = {lung: [name for name in lobes if get_lung_name(name) == lung] for lung in LUNGS} | {BOTH_LUNGS: lobes}
    unions = {key: np.logical_or.reduce([memberships[n] for n in names]) for key, names in groups.items() if names}
    return {name: mask for name, mask in (memberships | unions).items() if mask.any()}


def _get_rows(study: FunctionStudy, tracer: str) -> dict[str, LobarRow]:
    volume_ml = sum(row.volume_ml or 0 for row in study.table.lungs.values())
    total = LobarRow(BOTH_LUNGS, volume_ml, **{f"{tracer}_percent": 100.0, f"{tracer}_uncertainty": 0.0})
    return study.rows | study.table.lungs | {BOTH_LUNGS: total}


class ShareTransfer:
    """Gives the later study's shares of the earlier study's regions. `to_before` maps the later CT to the earlier."""

    def __init__(self, before: FunctionStudy, after: FunctionStudy, to_before: Mapping) -> None:
        counts = next(iter(after.counts.values()))
        self._after, self._mask = after, counts.array > 0
        points = counts.grid.get_points(self._mask)
        self._own = add_whole_lungs(after, after.find_memberships(points))
        self._transferred = add_whole_lungs(before, before.find_memberships(to_before.move(points)))

    def measure_share(self, tracer: str, name: str) -> tuple[float, float]:
        """Return the percentage and its 95% half-width: the later table's, plus the effect of another outline."""
        counts, rows = self._after.counts[tracer].array[self._mask].astype(float), _get_rows(self._after, tracer)
        percents = 100 * counts / counts.sum()
        share = float(percents[self._transferred[name]].sum()) if name in self._transferred else 0.0
        if name not in self._own:
            return share, max(row.get_value(tracer, "uncertainty") for row in self._after.table.rows.values())
        correction = share - float(percents[self._own[name]].sum())
        share = float(np.clip(rows[name].get_value(tracer, "percent") + correction, 0, 100))
        return share, float(np.hypot(rows[name].get_value(tracer, "uncertainty"), correction))


def tabulate_changes(
    tracer: str, change: TracerChange, before: FunctionStudy, regions: dict[str, Array], transfer: ShareTransfer
) -> dict[str, RegionChange]:
    """Return the change in each of `regions`, which are masks (n,) of the lung voxels of `before`."""
    rows, results = _get_rows(before, tracer), {}
    scale_error = _SCALE_ERROR / np.sqrt(max(change.stable_fraction, _MIN_STABLE_FRACTION / 2))
    for name, mask in regions.items():
        first, second = 100 * float(change.before[mask].mean()), 100 * float(change.after[mask].mean())
        share, share_range = rows[name].get_value(tracer, "percent"), rows[name].get_value(tracer, "uncertainty")
        later_share, later_range = transfer.measure_share(tracer, name)
        # A point of share is worth the lungs' mean function over the region's fraction of their volume.
        errors = np.array([share_range * change.before.mean(), later_range * change.after.mean()]) / mask.mean()
        terms = [*errors, scale_error * 100, _EDGE_ERROR * (second - first)]
        volumes = {
            f"{key}_ml": float(each[mask].mean()) * (rows[name].volume_ml or 0) for key, each in change.masks.items()
        }
        results[name] = RegionChange(
            tracer,
            name,
            function_before=first,
            function_after=second,
            function_uncertainty=float(np.linalg.norm(terms)),
            share_before=share,
            share_after=later_share,
            share_uncertainty=float(np.hypot(share_range, later_range)),
            **volumes,
        )
    return results
