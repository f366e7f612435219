"""How a model constrains a registration."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, get_args

from lungreg.core.errors import require_choice, require_range

type Prior = Literal["bounded", "penalty", "free"]
MODEL_FILE_SIGNATURE = b"leave_one_out_mm.npy"  # in the ZIP directory at the end of every model file


@dataclass(frozen=True)
class ModelSettings:
    """How a model constrains a registration."""

    prior: str = "bounded"
    """With "bounded": weights within ±3σ. "penalty": the older Mahalanobis term. "free": no model."""
    alpha: float = 0.1
    """The weight of smoothness against the images."""
    beta: float = 0.1
    """For the penalty: the weight of the model against smoothness."""

    def __post_init__(self) -> None:
        require_choice("The prior", self.prior, get_args(Prior.__value__))
        require_range("Alpha", self.alpha, 0.001, 0.999)
        require_range("Beta", self.beta, 0, 1)

    @classmethod
    def from_prior(cls, prior: str | ModelSettings) -> ModelSettings:
        """Return the default settings with the prior of this name. Settings are returned unchanged."""
        return cls(prior) if isinstance(prior, str) else prior
