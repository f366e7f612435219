"""The options of a fusion, and constants fitted to simulated studies, which `Testing/calibrate_fusion.py` prints.

Attributes
----------
UNCORRECTED_LOG_ODDS
    Logistic weights of `ReconstructionEstimate.feature_vectors`, for `compute_log_odds`.
VARIANCE_TERM_WEIGHTS
    From the terms of `compute_variance_terms` to the square of a 95% half-width.
CELL_VARIANCE_WEIGHTS
    The same for the terms of `compute_cell_counts`, within a lobe. `Testing/benchmarks/fusion_hybrid.py` tests them.
MISMATCH_WEIGHTS
    From `compute_mismatch_features` to the score that CT and SPECT show different patients.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from lungreg.models.settings import ModelSettings
from lungreg.tasks.kinds import ModelInput

type FusionMethod = Literal["predicted", "mutual-information", "none"]
type FunctionModality = Literal["auto", "spect", "pet", "map"]

UNCORRECTED_LOG_ODDS = ((34.02, -3.33, 0.86, -11.51, 15.65, 7.63), (-11.66, 27.89, 2.01, -5.75, 14.88, 6.41))
TAG_CONFLICT_LOG_ODDS = 5.0  # gives a warning for 1 correct tag in 300
VARIANCE_TERM_WEIGHTS = (24.9, 0.0123, 0.134, 0.127, 0.001, 0.000504)
CELL_VARIANCE_WEIGHTS = (24.9, 0.3, 0.02)
MISMATCH_WEIGHTS = (1.0, -1.617, 0.439)
MISMATCH_WARNING_SCORE, MISMATCH_FAILURE_SCORE = -4.831, -4.138


@dataclass(frozen=True, kw_only=True)
class FusionOptions:
    """The parameters of `fuse` with the same names. `measures` is from `surgery.build_measures`."""

    lobe_names: Mapping[str, str | int] | None = None
    zones: bool = False
    method: FusionMethod = "predicted"
    modality: FunctionModality = "auto"
    attenuation_corrected: bool | None = None
    leftover: float | None = None
    resolution_mm: float | None = None
    model: ModelInput | None = None
    prior: ModelSettings = field(default_factory=ModelSettings)
    remove: Sequence[str] = ()
    obstructed: Sequence[str] = ()
    measures: Mapping[str, float | None] = field(default_factory=dict)
    allow_mismatch: bool = False
