"""Progress of a long task, split among its stages."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

type ProgressCallback = Callable[[float, str], object]
"""Called with the fraction done (0 to 1) and the stage's name. It cancels by raising `Cancelled`."""


@dataclass(frozen=True)
class Progress:
    """Maps a stage's progress, from 0 to 1, to the interval `start` to `stop` of the whole task."""

    callback: ProgressCallback | None = None
    start: float = 0.0
    stop: float = 1.0
    stage: str = ""

    def __call__(self, fraction: float, stage: str = "") -> None:
        if self.callback is not None:
            self.callback(self._rescale(fraction), stage or self.stage)

    def start_stage(self, start: float, stop: float, stage: str = "") -> Progress:
        """Report the start of `stage`, which takes `start` to `stop` of this interval, and return its progress."""
        child = Progress(self.callback, self._rescale(start), self._rescale(stop), stage or self.stage)
        if stage:
            child(0.0)
        return child

    def _rescale(self, fraction: float) -> float:
        return self.start + (self.stop - self.start) * min(max(fraction, 0.0), 1.0)


SILENT = Progress()
