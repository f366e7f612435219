"""Published thresholds, and the order of the lobes as targets for volume reduction. The manual has the sources."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from .table import EmphysemaRow

EMPHYSEMA_HU, AIR_TRAPPING_HU = -950, -856  # on inhale and on exhale [Bhatt; Galbán]
PERCENTILE = 15
DESTRUCTION_HU, MIN_DESTRUCTION_PERCENT = -910, 50.0  # of a target lobe [1]
MIN_FISSURE_PERCENTS = {"LUL": 80.0, "LLL": 80.0, "RUL": 80.0, "RML": 80.0, "RLL": 90.0}  # [2]
# The lobes with which each is compared. The middle lobe is disregarded [3].
NEIGHBOURS = {"LUL": ("LLL",), "LLL": ("LUL",), "RUL": ("RLL",), "RML": ("RUL", "RLL"), "RLL": ("RUL",)}
SOURCES = (
    "[1] Selection criteria for valve therapy, Cleveland Clinic Journal of Medicine (the HU as commonly quoted)",
    "[2] Int J Chron Obstruct Pulmon Dis 2020, doi:10.2147/COPD.S242210",
    "[3] Ibid. 2017, doi:10.2147/COPD.S133348",
    "[4] Thomsen et al., ibid. 2016, doi:10.2147/COPD.S101003",
    "[5] Galbán et al., Nat Med 2012, doi:10.1038/nm.2971",
)

type Assessment = Literal["meets_criteria", "fissure_unknown", "fissure_incomplete", "too_little_emphysema", "withheld"]
ASSESSMENT_TEXTS: dict[Assessment, str] = {
    "meets_criteria": "Meets both CT criteria",
    "fissure_unknown": "Fissure not measured",
    "fissure_incomplete": "Fissure incomplete",
    "too_little_emphysema": "Too little emphysema",
    "withheld": "Emphysema withheld",
}
_TIERS: dict[Assessment, int] = {"meets_criteria": 0, "fissure_unknown": 0, "fissure_incomplete": 1}


def assess_lobe(row: EmphysemaRow) -> Assessment:
    """Compare one lobe with the criteria for destruction and for its fissure."""
    if row.below_910_percent is None:
        return "withheld"
    if row.below_910_percent <= MIN_DESTRUCTION_PERCENT:
        return "too_little_emphysema"
    if row.fissure_percent is None:
        return "fissure_unknown"
    return "meets_criteria" if row.fissure_percent >= MIN_FISSURE_PERCENTS[row.name] else "fissure_incomplete"


def order_candidates(rows: Mapping[str, EmphysemaRow]) -> tuple[str, ...]:
    """Return the lobes with enough emphysema: those with an incomplete fissure last, and by heterogeneity within that.

    The middle lobe, for which the index of heterogeneity was not validated, follows the others of its group.
    """
    tiers = {name: _TIERS[assessment] for name, row in rows.items() if (assessment := assess_lobe(row)) in _TIERS}
    return tuple(sorted(tiers, key=lambda name: (tiers[name], name == "RML", -(rows[name].difference_points or 0))))
