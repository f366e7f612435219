"""Cumulative dose-volume histograms, the metrics that are read from them, and the statistics of one structure."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from lungreg.core.errors import InputError
from lungreg.core.grid import Array
from lungreg.core.structures.classification import Role
from lungreg.core.structures.structure import Colour

_CURVE_POINT_COUNT = 4000  # points of the curve at even steps of volume, and half as many towards each end
_RELATIVE_TOLERANCE = 1e-6  # so that a float32 dose of 20 Gy counts for V20
_METRIC_NAME = re.compile(
    r"(?P<functional>f)?(?:D?(?P<statistic>mean|min|max)|(?P<mld>MLD)"
    r"|(?P<kind>DC|CV|D|V)(?P<number>\d+\.?\d*|\.\d+)(?P<unit>%|cc|mL|c?Gy)?(?:\[(?P<result_unit>%|cc|mL|Gy)\])?)",
    re.IGNORECASE,
)
_UNITS = {"%": "%", "cc": "mL", "ml": "mL", "gy": "Gy", "cgy": "cGy"}
# For each kind, the units of its number and of its result. The first of each is the default.
_ALLOWED_UNITS = {"D": (("%", "mL"), ("Gy",)), "V": (("Gy", "cGy", "%"), ("%", "mL"))}
_COMPLEMENTED_KINDS = {"DC": "D", "CV": "V"}  # the same from the cold end of the structure


@dataclass(frozen=True, eq=False, repr=False)
class DVH:
    """Of the part of a structure in which the dose is known. All is NaN if there is no such part."""

    doses_gy: Array  # descending
    percents: Array  # ascending: the percentage of the volume that receives at least each dose
    mean_gy: float
    volume_ml: float

    @classmethod
    def from_samples(cls, doses: Array, volume_ml: float, weights: Array | None = None) -> DVH:
        """From `doses` (n,) in Gy that represent equal volumes. `weights` (n,) make it a dose-function histogram."""
        if weights is not None:
            doses, weights = doses[weights > 0], weights[weights > 0]
        if len(doses) == 0:
            return cls(np.full(2, np.nan), np.array([0.0, 100.0]), math.nan, 0.0)
        end_ranks = np.geomspace(1, len(doses), _CURVE_POINT_COUNT // 2) - 1
        ranks = np.r_[np.linspace(0, len(doses) - 1, _CURVE_POINT_COUNT), end_ranks, len(doses) - 1 - end_ranks]
        ranks = np.unique(np.rint(ranks).astype(int))
        if weights is None:
            descending, fractions = np.sort(doses)[::-1][ranks], (ranks + 0.5) / len(doses)
            mean = doses.mean(dtype=float)
        else:
            order = np.argsort(doses)[::-1]
            sums = np.cumsum(weights[order], dtype=float)
            descending, fractions = doses[order[ranks]], (sums - weights[order] / 2)[ranks] / sums[-1]
            mean = (doses * weights).sum(dtype=float) / sums[-1]
        descending = descending.astype(float)
        return cls(
            np.r_[descending[0], descending, descending[-1]], np.r_[0, 100 * fractions, 100], float(mean), volume_ml
        )

    def with_extremes(self, doses: Array) -> DVH:
        """With its ends moved out to these doses, which stand for no volume."""
        ends = (np.fmax.reduce(doses, initial=self.max_gy), np.fmin.reduce(doses, initial=self.min_gy))
        return replace(self, doses_gy=np.r_[ends[0], self.doses_gy[1:-1], ends[1]])

    @property
    def max_gy(self) -> float:
        return float(self.doses_gy[0])

    @property
    def min_gy(self) -> float:
        return float(self.doses_gy[-1])

    def get_dose_at_percent(self, percent: float) -> float:
        """Dx: the minimum dose in the hottest `percent` of the volume. NaN beyond 100."""
        return float(np.interp(percent, self.percents, self.doses_gy, right=np.nan))

    def get_dose_at_ml(self, ml: float) -> float:
        """The minimum dose in Gy in the hottest `ml` of the volume."""
        return self.get_dose_at_percent(100 * ml / self.volume_ml) if self.volume_ml else math.nan

    def get_volume_percents(self, doses_gy: ArrayLike) -> Array:
        """Vx: the percentage of the volume that receives at least each dose."""
        levels = np.asarray(doses_gy, float) * (1 - _RELATIVE_TOLERANCE)
        percents = np.interp(levels, self.doses_gy[::-1], self.percents[::-1], left=100, right=0)
        return np.where(levels <= self.min_gy, 100.0, percents) + 0 * self.mean_gy

    def get_volume_percent(self, dose_gy: float) -> float:
        """`get_volume_percents` for one dose."""
        return float(self.get_volume_percents(dose_gy))

    def __repr__(self) -> str:
        return f"<DVH: {self.min_gy:.3g} to {self.max_gy:.3g} Gy, mean {self.mean_gy:.3g}>"


@dataclass(frozen=True)
class Metric:
    """A dose statistic, such as D95, D0.03cc, V20 or fV20."""

    name: str
    kind: str  # mean, min, max, D, V, DC or CV
    functional: bool = False
    number: float = 0.0  # for V and CV, always in Gy
    in_ml: bool = False  # the volume, whether it is the result or the argument

    @classmethod
    def from_name(cls, name: str, prescription_gy: float | None = None) -> Metric:
        """Parse `name`. `prescription_gy` is needed for a threshold in percent, as in V95%."""
        error = InputError(
            f"{name!r} is not a dose statistic; write, for example, mean, max, D95, D2cc, V20, V20Gy[cc], V95% or fV20."
        )
        if not (match := _METRIC_NAME.fullmatch(name := str(name).replace(" ", ""))):
            raise error
        functional = bool(match["functional"])
        if not match["kind"]:
            return cls(name, (match["statistic"] or "mean").lower(), functional)
        kind, number = match["kind"].upper(), float(match["number"])
        base_kind = _COMPLEMENTED_KINDS.get(kind, kind)
        number_units, result_units = _ALLOWED_UNITS[base_kind]
        unit = _UNITS[(match["unit"] or number_units[0]).lower()]
        result_unit = _UNITS[(match["result_unit"] or result_units[0]).lower()]
        in_ml = "mL" in (unit, result_unit)
        is_out_of_range = (base_kind, unit) == ("D", "%") and number > 100
        if unit not in number_units or result_unit not in result_units or is_out_of_range or (functional and in_ml):
            raise error
        if (base_kind, unit) == ("V", "%"):
            if prescription_gy is None:
                raise InputError(f"{name} is a percentage of the prescribed dose; give the prescription.")
            number *= prescription_gy / 100
        return cls(name, kind, functional, number / 100 if unit == "cGy" else number, in_ml)

    @property
    def unit(self) -> str:
        return "Gy" if self.kind not in ("V", "CV") else "mL" if self.in_ml else "%"

    def evaluate(self, dvh: DVH) -> float:
        """The metric's value, in `unit`."""
        if self.kind == "D":
            return dvh.get_dose_at_ml(self.number) if self.in_ml else dvh.get_dose_at_percent(self.number)
        if self.kind == "DC":
            percent = 100 * self.number / (dvh.volume_ml or math.nan) if self.in_ml else self.number
            return dvh.get_dose_at_percent(100 - percent) if percent <= 100 else math.nan
        if self.kind in ("V", "CV"):
            percent = dvh.get_volume_percent(self.number)
            return (percent if self.kind == "V" else 100 - percent) * (dvh.volume_ml / 100 if self.in_ml else 1)
        return {"mean": dvh.mean_gy, "min": dvh.min_gy, "max": dvh.max_gy}[self.kind]


@dataclass(frozen=True, eq=False, repr=False)
class StructureDose:
    """Of the part in which the dose is known. `["D2cc"]` gives any statistic by its name."""

    name: str
    volume_ml: float  # of the whole structure
    dvh: DVH
    functional: DVH | None  # weighted by function; for lungs, if a function was given
    unknown_percent: float  # of its volume, outside the grid of every dose
    unknown_function_percent: float
    alpha_beta_gy: float | None
    colour: Colour | None
    role: Role
    lower_bound_percent: float  # of its volume, where only some of the courses are known
    bounds: tuple[StructureDose, ...] = ()  # lower and upper, by the error bound
    prescription_gy: float | None = None
    recovery: tuple[float, ...] = ()  # for each course, the fraction of it that is not counted
    min_location_mm: tuple[float, ...] | None = None  # of `min_gy`, in LPS
    max_location_mm: tuple[float, ...] | None = None

    @property
    def mean_gy(self) -> float:
        return self.dvh.mean_gy

    @property
    def min_gy(self) -> float:
        return self.dvh.min_gy

    @property
    def max_gy(self) -> float:
        return self.dvh.max_gy

    @property
    def functional_mean_gy(self) -> float:
        return self["fMean"]

    def d(self, percent: float) -> float:
        """Dx: the minimum dose in Gy in the hottest `percent` of the volume."""
        return self.dvh.get_dose_at_percent(percent)

    def v(self, dose_gy: float) -> float:
        """Vx: the percentage of the volume that receives at least that dose."""
        return self.dvh.get_volume_percent(dose_gy)

    def __getitem__(self, name: str | Metric) -> float:
        metric = name if isinstance(name, Metric) else Metric.from_name(name, self.prescription_gy)
        dvh = self.functional if metric.functional else self.dvh
        return math.nan if dvh is None else metric.evaluate(dvh)

    def range(self, name: str | Metric) -> tuple[float, float]:
        """The lower and upper limit of a statistic, if the error bound holds everywhere."""
        low, high = sorted(each[name] for each in self.bounds or (self, self))  # CV falls as the dose rises
        return low, high

    def __repr__(self) -> str:
        return f"<{self.name}: {self.min_gy:.3g} to {self.max_gy:.3g} Gy, mean {self.mean_gy:.3g}>"
