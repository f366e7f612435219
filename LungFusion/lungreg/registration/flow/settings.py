"""Settings of the optical flow. The defaults need no tuning."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from lungreg.core.errors import InputError, require_range


@dataclass(frozen=True)
class FlowSettings:
    """The optical flow's controls.

    With `local_contrast` the data term is scaled by the images' contrast and noise, so the
    weights mean the same for every scanner. Without it they are in squared intensity units.
    """

    smoothness: tuple[float, float, float] = (5.0, 5.0, 5.0)
    """λx, λy, λz: the regularisation weights of the motion to the left, back and head."""
    damping: float = 0.01
    """β: the penalty on a step. A larger value converges more slowly and more stably."""
    rounds: int = 5
    """The maximum number of warp-and-solve iterations on the finest level; up to four times that on coarser ones."""
    local_contrast: bool = True
    """Compare local contrast, which is invariant to a change of density, instead of raw intensity."""
    coarse_to_fine: bool = True
    """If off, the images stay at one scale and in one region; `rounds` is then for each cell size."""
    sliding: bool = True
    """Penalise sharp changes of the motion less, so that lobes can slide. It needs both of the above."""

    def __post_init__(self) -> None:
        if len(self.smoothness) != 3:
            raise InputError("The flow's smoothness needs three values, for x, y and z.")
        for weight in self.smoothness:
            require_range("The flow's smoothness", weight, 1e-3)
        require_range("The flow's damping", self.damping, 0)
        require_range("The flow's number of rounds", self.rounds, 1)

    def scaled(self, smoothness: Sequence[float], damping: float = 1.0) -> FlowSettings:
        """With each of the four controls multiplied by a factor."""
        x, y, z = (weight * factor for weight, factor in zip(self.smoothness, smoothness, strict=True))
        return replace(self, smoothness=(x, y, z), damping=self.damping * damping)

    @classmethod
    def published(cls) -> FlowSettings:
        """Mejía Rodríguez's form (2013): Hounsfield units at one scale."""
        return cls((6000.0, 6000.0, 15000.0), 200000.0, 300, False, False)
