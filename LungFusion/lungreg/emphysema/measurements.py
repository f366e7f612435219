"""What densitometry measures: a CT's technique, and each region's density."""

from dataclasses import dataclass

import numpy as np

from lungreg.core.grid import Array
from lungreg.core.quality import Finding
from lungreg.numerics.intensities import AIR_HU

REFERENCE_THICKNESS_MM, REFERENCE_NOISE_HU = 1.25, 15.0  # of a thin-slice CT at a standard dose
# Eight CTs of LIDC-IDRI stay within the first limit. From the second on, the whole offset is corrected.
AIR_TOLERANCE_HU = 11.0, 16.0


@dataclass(frozen=True)
class Technique:
    """What the voxels show of the acquisition. NaN is not measurable.

    Attributes
    ----------
    noise_hu, filtered_noise_hu
        The standard deviation in the lungs, before and after a blur by `kernel_sigma_mm`.
    kernel_sigma_mm
        Of the in-plane Gaussian that removes edge enhancement; 0 for a standard kernel.
    air_offset_hu
        Is subtracted from the lungs' values, since `air_hu` differs from -1000 HU by that much.
    """

    thickness_mm: float
    pixel_mm: float
    noise_hu: float
    filtered_noise_hu: float
    kernel_sigma_mm: float
    ambient_air_hu: float
    tracheal_air_hu: float
    blood_hu: float

    @property
    def air_hu(self) -> float:
        """That in front of the chest. Else the trachea's if it is below -1000, since scatter only raises it."""
        return float(np.fmin(self.tracheal_air_hu, AIR_HU)) if np.isnan(self.ambient_air_hu) else self.ambient_air_hu

    @property
    def air_offset_hu(self) -> float:
        offset_hu = self.air_hu - AIR_HU
        return offset_hu * float(np.interp(abs(offset_hu), AIR_TOLERANCE_HU, (0, 1)))

    def to_stored_hu(self, level_hu: float) -> float:
        """Return the value that this scan has where a calibrated one has `level_hu`."""
        return level_hu + self.air_offset_hu


@dataclass(frozen=True, eq=False)
class Densitometry:
    """Arrays with one value for each region, in the order given. NaN is withheld, and `findings` say why.

    Attributes
    ----------
    emphysema_percents, below_910_percents
        Below -950 HU and below -910 HU, at the reference technique.
    half_widths, below_910_half_widths
        The uncertainty that the corrections add, in points.
    counts, distributions
        Histograms (region, level), for `histograms.py`: of the CT's own voxels, and cumulative and corrected.
    """

    emphysema_percents: Array
    below_910_percents: Array
    half_widths: Array
    below_910_half_widths: Array
    counts: Array
    distributions: Array
    technique: Technique
    findings: tuple[Finding, ...] = ()
