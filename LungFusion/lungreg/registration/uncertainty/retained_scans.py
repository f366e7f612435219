"""The part of its two scans that a result retains, to estimate local errors on request. Imports without numba."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from lungreg.core.grid import Array
from lungreg.core.volume import Volume
from lungreg.numerics.mapping import Mapping

if TYPE_CHECKING:
    from lungreg.segmentation.scan import PreparedScan


@dataclass(frozen=True, eq=False)
class DownsampledPair:
    """The retained fixed and moving scan of one registration."""

    fixed: PreparedScan
    moving: PreparedScan
    is_monomodal: bool = True
    # The cache is here because `dataclasses.replace` discards a result's cached properties.
    error_bound_cache: dict[Mapping, Volume] = field(default_factory=dict, init=False)

    @classmethod
    def from_scans(cls, fixed: PreparedScan, moving: PreparedScan, is_monomodal: bool = True) -> DownsampledPair:
        return cls(fixed.discard_source(), moving.discard_source(), is_monomodal)

    @property
    def body_mask(self) -> Volume:
        """The foreground of the fixed scan."""
        return self.fixed.downsampled.with_values(self.fixed.foreground)

    def transform(self, fixed: Array, moving: Array) -> DownsampledPair:
        """Transform each scan by its 4 x 4 matrix."""
        return replace(self, fixed=self.fixed.transform(fixed), moving=self.moving.transform(moving))
