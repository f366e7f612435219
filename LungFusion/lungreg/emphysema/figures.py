"""Collects the measurements into a row for each lobe, for each lung and for both."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from lungreg.core.grid import Array
from lungreg.core.structures.structure import Structure, subsample_mask_points
from lungreg.segmentation.completeness import Fissure
from lungreg.segmentation.fissures.surface import FISSURE_LABELS
from lungreg.segmentation.lobe_names import LOBES, LUNGS, get_lung_name

from .criteria import DESTRUCTION_HU, EMPHYSEMA_HU, NEIGHBOURS, PERCENTILE
from .histograms import accumulate_counts, compute_percentile, get_percent_below
from .measurements import Densitometry
from .response_map import ResponseMap
from .result import BOTH_LUNGS
from .table import CENTRE_FIELDS, EXPIRATORY_FIELDS, EmphysemaRow

_PRM_KEYS = [field.key for field in EXPIRATORY_FIELDS if field.key.startswith("prm_")]


def _average(values: Array, weights: Array) -> float:
    """Return the weighted mean; NaN if a value is, or if there is no weight."""
    return float(values @ weights / weights.sum()) if weights.sum() else np.nan


@dataclass(frozen=True, eq=False)
class LobarMeasurements:
    """Everything that was measured. Each array is in the order of `lobes`."""

    lobes: Sequence[Structure]
    density: Densitometry
    fissures: Mapping[str, Fissure]
    perfusion_percents: Array | None
    response: ResponseMap | None

    def build_rows(self) -> tuple[dict[str, EmphysemaRow], dict[str, EmphysemaRow]]:
        """Return the rows of the lobes, and those of the lungs. A lung lacks a figure that one of its lobes lacks."""
        names, volumes_ml = [lobe.name for lobe in self.lobes], np.array([lobe.volume_ml for lobe in self.lobes])

        def build_row(name: str, indices: list[int], values: Mapping[str, float]) -> EmphysemaRow:
            figures = self._summarize_density(indices) | self._summarize_function(indices, volumes_ml) | dict(values)
            cells = {key: None if np.isnan(value) else float(value) for key, value in figures.items()}
            return EmphysemaRow(name, float(volumes_ml[indices].sum()), **cells)

        rows = {name: build_row(name, [index], self._describe_lobe(index)) for index, name in enumerate(names)}
        groups = {lung: [i for i, name in enumerate(names) if get_lung_name(name) == lung] for lung in LUNGS}
        groups[BOTH_LUNGS] = list(range(len(names)))
        return rows, {name: build_row(name, indices, {}) for name, indices in groups.items() if indices}

    def _describe_lobe(self, index: int) -> dict[str, float]:
        """Return the figures that only a lobe has."""
        lobe, percents, names = self.lobes[index], self.density.emphysema_percents, [each.name for each in self.lobes]
        neighbours = [names.index(name) for name in NEIGHBOURS[lobe.name] if name in names]
        label = LOBES.index(lobe.name) + 1
        bounding = [name for name, (upper, lower) in FISSURE_LABELS.items() if label in (*upper, lower)]
        completeness = [self.fissures[name].completeness_percent for name in bounding if name in self.fissures]
        difference = percents[index] - _average(percents[neighbours], self.density.counts[neighbours].sum(axis=1))
        centre = subsample_mask_points(lobe.mask).mean(axis=0)
        return {
            "difference_points": 0.0 if abs(difference) < 0.05 else difference,  # never shown as -0.0
            "fissure_percent": np.min(completeness or np.nan),
            **{field.key: mm for field, mm in zip(CENTRE_FIELDS, centre, strict=True)},
        }

    def _summarize_density(self, indices: list[int]) -> dict[str, float]:
        density, weights = self.density, self.density.counts[indices].sum(axis=1)
        if not weights.any():
            return {}
        uncorrected = accumulate_counts(density.counts[indices].sum(axis=0, keepdims=True))
        corrected = (weights @ density.distributions[indices] / weights.sum())[None]
        percent = _average(density.emphysema_percents[indices], weights)
        figures = {
            "emphysema_percent": percent,
            "below_910_percent": _average(density.below_910_percents[indices], weights),
            "uncorrected_emphysema_percent": get_percent_below(uncorrected, EMPHYSEMA_HU)[0],
            "uncorrected_below_910_percent": get_percent_below(uncorrected, DESTRUCTION_HU)[0],
            "uncorrected_percentile_15_hu": compute_percentile(uncorrected, PERCENTILE)[0],
        }
        if not np.isnan(percent):
            figures["emphysema_uncertainty"] = _average(density.half_widths[indices], weights)
            figures["percentile_15_hu"] = compute_percentile(corrected, PERCENTILE)[0] - density.technique.air_offset_hu
        return figures

    def _summarize_function(self, indices: list[int], volumes_ml: Array) -> dict[str, float]:
        figures = (
            {} if self.perfusion_percents is None else {"perfusion_percent": self.perfusion_percents[indices].sum()}
        )
        if (response := self.response) is None:
            return figures
        figures["exhale_coverage_percent"] = 100 * _average(response.coverages[indices], volumes_ml[indices])
        trapping = _average(response.air_trapping_percents[indices], response.exhale_voxel_counts[indices])
        if not np.isnan(trapping):
            inhale_hu, exhale_hu = response.hu_sums[indices].sum(axis=0)
            figures |= {"air_trapping_percent": trapping, "density_ratio": exhale_hu / inhale_hu}
            if not np.isnan(self.density.emphysema_percents[indices]).any():
                counts = response.class_counts[indices].sum(axis=0)
                figures |= dict(zip(_PRM_KEYS, 100 * counts / counts.sum(), strict=True))
        return figures
