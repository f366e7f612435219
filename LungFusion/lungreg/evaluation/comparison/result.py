"""The result of `compare_methods`, with its tests: Kruskal-Wallis over all methods, Wilcoxon for each two."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np
from scipy import stats

from lungreg.core.grid import Array
from lungreg.core.table import Cell, Field, Table, create_fields
from lungreg.tasks.outputs import Output
from lungreg.tasks.result import Result

SIGNIFICANCE_LEVEL = 0.05
_MIN_SAMPLE_SIZE = 4  # with three values, no rank sum can give p < 0.05
_MAX_EXACT_SAMPLE_SIZE = 25
_MEASURE_FIELD = Field("measure", "Measure")
_FAILURE_FIELD = Field("failure_count", "Failed registrations")
_TIME_FIELD = Field("seconds", "Time a pair", "s")
_STATISTICS_FIELDS = create_fields("method", "mean", "standard_deviation", "median", "differs_from")


def compute_kruskal_wallis_p(values: Array) -> float:
    """Return the p value of `values` [method, pair]. NaN if there are too few values, or any is NaN."""
    if len(values) < 2 or values.shape[1] < _MIN_SAMPLE_SIZE or np.isnan(values).any():
        return math.nan
    return float(stats.kruskal(*values).pvalue) if np.ptp(values) else 1.0


def compute_rank_sum_p(first: Array, second: Array) -> float:
    """Return the two-sided p value, which is exact for small samples without ties. NaN as above."""
    pooled = np.concatenate([first, second])
    if min(len(first), len(second)) < _MIN_SAMPLE_SIZE or np.isnan(pooled).any():
        return math.nan
    method = "exact" if len(np.unique(pooled)) == len(pooled) <= 2 * _MAX_EXACT_SAMPLE_SIZE else "asymptotic"
    return float(stats.mannwhitneyu(first, second, method=method).pvalue) if np.ptp(pooled) else 1.0


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Result):
    """The accuracy of several registration methods on the phases of one series."""

    methods: tuple[str, ...]  # the first is "Before"
    phases: tuple[int, ...]  # each was the moving image of one pair
    measures: dict[Field, Array]  # [method, pair], with keys such as "landmark_error_mm" and "GTV.dice"
    verdicts: tuple[tuple[str, ...], ...]  # [method, pair]; empty for "Before"
    times: Array  # of each registration in seconds, [method, pair]

    def __repr__(self) -> str:
        return f"<Comparison of {', '.join(self.methods)}: {self.quality}>"

    @property
    def values(self) -> dict[str, Array]:
        """Each measure's values [method, pair], by its label."""
        return {field.label: values for field, values in self.measures.items()}

    def _get_values(self, measure: str) -> Array:
        """The values [method, pair] of the measure with this key or label."""
        return (self.values | {field.key: values for field, values in self.measures.items()})[measure]

    @property
    def _method_fields(self) -> list[Field]:
        return [Field(method, method) for method in self.methods]

    def p_value(self, measure: str, first: str | None = None, second: str | None = None) -> float:
        """Kruskal-Wallis over all methods, or Wilcoxon's rank sum between two. `measure` is a key or a label."""
        values = self._get_values(measure)
        if first is None or second is None:
            return compute_kruskal_wallis_p(values)
        return compute_rank_sum_p(values[self.methods.index(first)], values[self.methods.index(second)])

    def summary(self) -> Table:
        """Each method's mean over the pairs."""
        cells: dict[Field, tuple[Cell, ...]] = {
            field: (*values.mean(axis=1).tolist(), self.p_value(field.key)) for field, values in self.measures.items()
        }
        cells[_FAILURE_FIELD] = "", *(verdicts.count("failed") for verdicts in self.verdicts[1:]), ""
        cells[_TIME_FIELD] = "", *self.times[1:].mean(axis=1).tolist(), ""
        fields = _MEASURE_FIELD, *self._method_fields, Field("p_value", "Kruskal-Wallis p")
        table = Table.from_fields(fields, ((field.label, *row) for field, row in cells.items()))
        return replace(table, row_fields=tuple(cells))

    def statistics(self, measure: str) -> Table:
        """Pairs of methods are said to differ only if Kruskal-Wallis finds any difference."""
        rows, overall_p = [], self.p_value(measure)
        for method, values in zip(self.methods, self._get_values(measure), strict=True):
            others = [other for other in self.methods if self.p_value(measure, method, other) < SIGNIFICANCE_LEVEL]
            differs_from = ", ".join(others) if others and overall_p < SIGNIFICANCE_LEVEL else "none"
            deviation = float(values.std(ddof=1)) if len(values) > 1 else None
            statistics = float(values.mean()), deviation, float(np.median(values))
            rows.append((method, *statistics, None if np.isnan(overall_p) else differs_from))
        return Table.from_fields(_STATISTICS_FIELDS, rows)

    def _build_outputs(self) -> dict[str, Output]:
        return {**self.tables()}

    def tables(self) -> dict[str, Table]:
        """The statistics of each method, the p value of each two methods, and the values of each pair."""
        statistics: list[tuple[Cell, ...]] = []
        tests: list[tuple[Cell, ...]] = []
        pairs: list[tuple[Cell, ...]] = []
        for field, values in self.measures.items():
            label, key = field.label, field.key
            statistics += [(label, *row) for row in self.statistics(key).rows]
            tests += [(label, *two, self.p_value(key, *two)) for two in itertools.combinations(self.methods, 2)]
            pairs += [(label, phase, *values[:, index].tolist()) for index, phase in enumerate(self.phases)]
        pairs += [("Verdict", phase, "", *cells) for phase, *cells in zip(self.phases, *self.verdicts[1:], strict=True)]
        test_fields = [_MEASURE_FIELD, Field("first", "First"), Field("second", "Second"), Field("p_value", "p")]
        return {
            "statistics": Table.from_fields([_MEASURE_FIELD, *_STATISTICS_FIELDS], statistics),
            "wilcoxon": Table.from_fields(test_fields, tests),
            "pairs": Table.from_fields([_MEASURE_FIELD, Field("phase", "Phase"), *self._method_fields], pairs),
        }
