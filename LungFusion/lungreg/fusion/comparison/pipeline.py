"""Validates the inputs of `compare_function`, and runs its stages."""

from dataclasses import replace
from typing import Any

import numpy as np

from lungreg.core.consistency import check_consistency
from lungreg.core.errors import InputError
from lungreg.core.grid import Array
from lungreg.core.progress import Progress
from lungreg.core.provenance import derive_provenance
from lungreg.core.structures.structure import Structure
from lungreg.core.volume import Volume
from lungreg.fusion.quantification.preserved_lung import delineate_deficit
from lungreg.io.segmentations import Structures
from lungreg.numerics.thread_pool import map_parallel

from .anatomy import compute_lobe_overlap, register_anatomy
from .changes import ShareTransfer, add_whole_lungs, compare_tracer, sample_relative_map, tabulate_changes
from .quality import assess_anatomy, describe_unpaired_tracers
from .report import CHANGE_COLOURS, render_comparison_report
from .result import FunctionComparison
from .study import FunctionStudy


def run_function_comparison(earlier: Any, later: Any, allow_mismatch: bool, progress: Progress) -> FunctionComparison:
    """Put both studies on the earlier one's CT, and measure the changes. The parameters are `compare_function`'s."""
    progress(0, "Reading the fusions")
    before = FunctionStudy.from_input(earlier, "The earlier fusion")
    after = FunctionStudy.from_input(later, "The later fusion")
    tracers = [tracer for tracer in before.relative if tracer in after.relative]
    if not tracers:
        raise InputError("One fusion has only ventilation and the other only perfusion; give two with the same tracer.")
    provenances = {"the earlier fusion": before.provenance, "the later fusion": after.provenance}
    quality = check_consistency(provenances, allow_mismatch=allow_mismatch)

    mapping, registration = register_anatomy(before, after, progress.start_stage(0.1, 0.8))
    lungs, points = before.lungs, mapping.move(before.lungs.points)
    samples = {tracer: sample_relative_map(after.relative[tracer], points) for tracer in tracers}
    unpaired = describe_unpaired_tracers(before.relative.keys() ^ after.relative.keys())
    lobe_dice = None if registration is None else compute_lobe_overlap(before, after, mapping)
    quality = assess_anatomy(registration, lobe_dice, lungs, samples[tracers[0]][1]).joined(quality, unpaired)
    result = FunctionComparison(
        mapping,
        before.ct.grid,
        after.ct.grid,
        is_same_ct=registration is None,
        changes={},
        change_maps={},
        structures=Structures(),
        quality=quality,
        provenances=(before.provenance, after.provenance),
        ct=before.ct,
        function_maps={},
        make_report=render_comparison_report,
    )
    if not quality.failed:
        progress(0.8, "Comparing")
        result = _add_changes(result, before, after, {t: level * matched for t, (level, matched) in samples.items()})
    progress(1, "Comparing")
    return result


def _add_changes(
    result: FunctionComparison, before: FunctionStudy, after: FunctionStudy, later_levels: dict[str, Array]
) -> FunctionComparison:
    """Add the table and the maps. `later_levels` are by tracer, (n,) at the lung voxels of `before`."""
    lungs, provenance = before.lungs, derive_provenance(before.provenance, result.quality)
    levels = {t: (before.relative[t].array[lungs.mask] / np.float32(100), later) for t, later in later_levels.items()}
    changes = dict(zip(levels, map_parallel(lambda pair: compare_tracer(lungs, *pair), levels.values()), strict=True))
    regions = add_whole_lungs(before, before.find_memberships(lungs.points))
    transfer = ShareTransfer(before, after, result.inverse_mapping)

    def to_percent_map(values: Array) -> Volume:
        return replace(lungs.to_volume(np.asarray(100 * values, np.float32)), provenance=provenance)

    structures = [
        Structure.from_mask(f"{tracer.title()} {key}", lungs.to_volume(mask), CHANGE_COLOURS[key])
        for tracer, change in changes.items()
        for key, mask in change.masks.items()
    ]
    mismatched_ml = None
    if len(levels) == 2:
        later_mask = delineate_deficit(lungs, later_levels["perfusion"], later_levels["ventilation"])[1]
        earlier_ml, later_ml = (
            sum(row.mismatched_ml or 0 for row in study.table.lungs.values()) for study in (before, after)
        )
        lungs_ml = sum(row.volume_ml or 0 for row in before.table.lungs.values())
        mismatched_ml = earlier_ml, later_ml if result.is_same_ct else lungs_ml * float(later_mask.mean())
    return replace(
        result,
        changes={t: tabulate_changes(t, change, before, regions, transfer) for t, change in changes.items()},
        change_maps={t: to_percent_map(change.after - change.before) for t, change in changes.items()},
        structures=Structures([replace(structure, provenance=provenance) for structure in structures]),
        mismatched_ml=mismatched_ml,
        function_maps={t: (to_percent_map(c.before), to_percent_map(c.after)) for t, c in changes.items()},
    )
