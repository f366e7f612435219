"""The arguments of `register`, and the checks that need no image."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, get_args

from lungreg.core.dose_metadata import DoseUnits
from lungreg.core.errors import InputError, require_range
from lungreg.models.settings import ModelSettings
from lungreg.registration.flow.settings import FlowSettings
from lungreg.tasks.kinds import ArgumentSpec

type Method = Literal["pfof", "pf", "of", "rigid", "demons", "diffeomorphic-demons"]
type Modality = Literal["auto", "same", "different"]
type Variability = Literal["entropy", "variance", "euclidean", "maximum"]
METHODS: tuple[Method, ...] = get_args(Method.__value__)
VARIABILITIES: tuple[Variability, ...] = get_args(Variability.__value__)


@dataclass(frozen=True, eq=False)
class RegistrationRequest:
    """The arguments of `register` before any file is read. Each pair is (fixed, moving)."""

    images: tuple[Any, Any]
    masks: tuple[Any, Any]
    landmarks: tuple[Any, Any]
    guide_points: tuple[Any, Any]
    guide_contours: tuple[Any, Any]
    guide_radius_mm: float | None
    structures: Any
    roles: Any
    dose: Any
    dose_unit: DoseUnits | None
    optional_outputs: tuple[str, ...]
    method: Method
    flow: FlowSettings
    modality: Modality
    variability: Variability
    seed: int
    model: Any
    prior: ModelSettings
    allow_mismatch: bool

    def __post_init__(self) -> None:
        if self.model is not None and (self.method, self.flow) != ("pfof", FlowSettings()):
            raise InputError("A model replaces the method and its flow settings; give one or the other.")
        require_options_in_effect(self.method, self.flow, self.seed)
        if self.model is None and self.prior != ModelSettings():
            raise InputError("A prior needs a model; give one.")
        if self.modality == "same" and self.variability != "entropy":
            raise InputError("The variability serves only for different modalities; leave it out.")


def require_options_in_effect(method: Method, flow: FlowSettings | None, seed: int) -> None:
    """Refuse a `flow` or a `seed` that `method` would ignore."""
    require_range("The seed", seed, 0)
    if flow not in (None, FlowSettings()) and method not in ("pfof", "of"):
        raise InputError(
            f"flow (--published, --smoothness, --damping) has no effect with method {method}; "
            "leave it out, or use pfof or of."
        )
    if seed and method not in ("pfof", "pf", "rigid"):
        raise InputError(f"seed {seed} has no effect with method {method}; leave it out.")


def build_flow_settings(
    *, published: bool = False, smoothness: tuple[float, float, float] | None = None, damping: float | None = None
) -> FlowSettings:
    """Build the flow's settings from command-line flags or batch columns.

    Parameters
    ----------
    published
        The thesis's flow: raw values, one scale.
    smoothness
        The flow's three lambdas, for motion to the left, back and head.
    damping
        The flow's beta: a larger value converges more slowly and more stably.
    """
    flow = FlowSettings.published() if published else FlowSettings()
    if smoothness is not None:
        flow = replace(flow, smoothness=tuple(smoothness))  # type: ignore[arg-type]
    return flow if damping is None else replace(flow, damping=damping)


type FlowInput = Annotated[FlowSettings, ArgumentSpec(factory=build_flow_settings)]
