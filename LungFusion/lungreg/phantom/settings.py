"""The settings of the simulated SPECT."""

from dataclasses import dataclass

from lungreg.core.errors import InputError, require_choice, require_range
from lungreg.segmentation.lobe_names import LOBES


@dataclass(frozen=True)
class Defect:
    """A cold region of the phantom's lungs."""

    place: str | tuple[float, float, float]
    """A lobe, or the centre of a sphere in LPS mm."""
    radius_mm: float = 30.0
    depth: float = 0.9
    """The fraction of the tracer that is missing."""
    tracer: str = "both"

    def __post_init__(self) -> None:
        if isinstance(self.place, str):
            require_choice("A defect's lobe", self.place, LOBES)
        require_range("A defect's radius", self.radius_mm, 0)
        require_range("A defect's depth", self.depth, 0, 1)
        require_choice("A defect's tracer", self.tracer, ("ventilation", "perfusion", "both"))


@dataclass(frozen=True)
class Camera:
    """How the phantom's SPECT is acquired and reconstructed."""

    scatter: float = 0.25
    """The fraction of the counts that were scattered. Scatter needs `attenuation`."""
    scatter_mm: float = 80.0
    """The FWHM of the scatter."""
    tissue_scatter: float = 0.7
    """The fraction of the scatter that is proportional to tissue density; the rest blurs the views."""
    views: int = 120
    iterations: int = 4
    """Of OSEM; 0 gives filtered back projection."""
    subsets: int = 10
    attenuation_corrected: bool = False
    smoothing_mm: float = 7.0
    """The FWHM of a Gaussian filter after the reconstruction."""
    butterworth_per_cm: float | None = None
    """The cutoff of a Butterworth filter after the reconstruction."""

    def __post_init__(self) -> None:
        require_range("The fraction of scatter", self.scatter, 0, 0.6)
        require_range("The scatter's width in mm", self.scatter_mm, 20, 200)
        require_range("The fraction of scatter from tissue", self.tissue_scatter, 0, 1)
        require_range("The number of views", self.views, 16, 256)
        require_range("The number of iterations", self.iterations, 0, 50)
        require_range("The number of subsets", self.subsets, 1, self.views // 2)
        require_range("The smoothing in mm", self.smoothing_mm, 0, 30)
        if self.butterworth_per_cm is not None:
            require_range("The Butterworth cutoff", self.butterworth_per_cm, 0.1, 2)
        if self.views % 2:
            raise InputError(f"The views come in opposite pairs; give an even number, not {self.views}.")
        if self.attenuation_corrected and not self.iterations:
            raise InputError("Only OSEM corrects for attenuation; give at least one iteration.")
