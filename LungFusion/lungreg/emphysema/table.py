"""The rows and columns of the emphysema table. It imports without numba."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from lungreg.core.table import Field, Table

FIELDS = (  # the keys are attributes of `EmphysemaRow`
    Field("name", "Region"),
    Field("volume_ml", "Volume", "mL", 0),
    Field("emphysema_percent", "Below -950 HU", "%", 1),
    Field("emphysema_uncertainty", "Below -950 HU \u00b1", "points", 1),
    Field("below_910_percent", "Below -910 HU", "%", 1),
    Field("percentile_15_hu", "15th percentile", "HU", 0),
    Field("difference_points", "Difference from neighbour", "points", 1),
    Field("fissure_percent", "Fissure completeness", "%", 0),
    Field("uncorrected_emphysema_percent", "Below -950 HU, uncorrected", "%", 1),
    Field("uncorrected_below_910_percent", "Below -910 HU, uncorrected", "%", 1),
    Field("uncorrected_percentile_15_hu", "15th percentile, uncorrected", "HU", 0),
)
PERFUSION_FIELDS = (Field("perfusion_percent", "Perfusion", "%", 1),)
EXPIRATORY_FIELDS = (
    Field("air_trapping_percent", "Air trapping: below -856 HU on exhale", "%", 1),
    Field("density_ratio", "Mean HU, exhale over inhale", decimals=2),
    Field("prm_normal_percent", "PRM normal", "%", 1),
    Field("prm_small_airways_percent", "PRM small airways disease", "%", 1),
    Field("prm_emphysema_percent", "PRM emphysema", "%", 1),
    Field("prm_unclassified_percent", "PRM unclassified", "%", 1),
    Field("exhale_coverage_percent", "Within the exhale CT", "%", 0),
)
CENTRE_FIELDS = tuple(Field(f"centre_{axis.lower()}_mm", f"Centre, {axis}", "mm", 0) for axis in "LPS")
LOBE_ONLY_KEYS = "difference_points", "fissure_percent", *(field.key for field in CENTRE_FIELDS)


@dataclass(frozen=True)
class EmphysemaRow:
    """The figures of a lobe, a lung or both lungs. None is withheld, or lacks its input.

    Attributes
    ----------
    emphysema_percent, below_910_percent, percentile_15_hu
        The shares below -950 and -910 HU and the 15th percentile, corrected for the CT's technique.
    emphysema_uncertainty
        What that correction adds to the error of `emphysema_percent`, in points.
    uncorrected_emphysema_percent, uncorrected_below_910_percent, uncorrected_percentile_15_hu
        The same, counted on the CT's voxels as they are.
    difference_points
        `emphysema_percent` less that of the other large lobe of its lung; for the middle lobe, less that of both.
    fissure_percent
        The completeness of the least complete fissure that bounds the lobe.
    perfusion_percent
        Its share of both lungs' perfusion.
    air_trapping_percent
        The share of the exhaled lobe below -856 HU, corrected for technique.
    prm_normal_percent, prm_small_airways_percent, prm_emphysema_percent, prm_unclassified_percent
        The classes of the parametric response map, as shares of the inhaled volume that the exhale CT shows.
    """

    name: str
    volume_ml: float
    emphysema_percent: float | None = None
    emphysema_uncertainty: float | None = None
    below_910_percent: float | None = None
    percentile_15_hu: float | None = None
    difference_points: float | None = None
    fissure_percent: float | None = None
    uncorrected_emphysema_percent: float | None = None
    uncorrected_below_910_percent: float | None = None
    uncorrected_percentile_15_hu: float | None = None
    perfusion_percent: float | None = None
    air_trapping_percent: float | None = None
    density_ratio: float | None = None
    prm_normal_percent: float | None = None
    prm_small_airways_percent: float | None = None
    prm_emphysema_percent: float | None = None
    prm_unclassified_percent: float | None = None
    exhale_coverage_percent: float | None = None
    centre_l_mm: float | None = None
    centre_p_mm: float | None = None
    centre_s_mm: float | None = None


def build_table(fields: Sequence[Field], lobes: Iterable[EmphysemaRow], totals: Iterable[EmphysemaRow] = ()) -> Table:
    """Return the rows of `lobes`, then those of `totals`, in which what only a lobe has is empty."""
    rows = [[getattr(row, field.key) for field in fields] for row in lobes]
    rows += [["" if f.key in LOBE_ONLY_KEYS else getattr(row, f.key) for f in fields] for row in totals]
    return Table.from_fields(fields, rows)
