"""The lobes, zones and user's regions on one CT, and where they come from."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from lungreg.core.errors import InputError
from lungreg.core.grid import Array
from lungreg.core.progress import Progress
from lungreg.core.quality import GOOD, Finding, Quality
from lungreg.core.volume import Volume
from lungreg.emphysema.densitometry import measure_density
from lungreg.fusion.inputs import FusionInputs
from lungreg.fusion.quantification.partition import RegionPartition
from lungreg.fusion.quantification.regions import LungRegions, find_regions
from lungreg.fusion.settings import FusionOptions
from lungreg.segmentation.lobe_validation import require_aerated
from lungreg.segmentation.pipeline import compute_lobes
from lungreg.segmentation.scan import PreparedScan


@dataclass(frozen=True, eq=False)
class CtAnatomy:
    """What a fusion fits and reports, in the space of `ct`."""

    ct: Volume
    hu_offset: float  # added to the values of `ct`, it gives Hounsfield units
    lobes: LungRegions  # what is fitted: the lobes, or the two lungs
    regions: LungRegions  # what is reported: the same object, or the lungs' zones
    partition: RegionPartition | None = None  # of `regions`, by the user's regions
    fissure_errors_mm: Mapping[str, float] = field(default_factory=dict)  # standard deviations, by `FissureName`
    segment_names: dict[str, str] = field(default_factory=dict)  # of the input segment for each lobe
    segmentation_quality: Quality | None = None  # None unless the lobes were segmented here
    breath: Volume | None = None  # of a scanner's own CT: the motion from the diagnostic CT, on the control grid

    @classmethod
    def from_inputs(cls, scan: PreparedScan, inputs: FusionInputs, options: FusionOptions, progress: Progress) -> Self:
        """Take the given lobes, or else segment the lobes or the lungs of `scan`, the prepared `inputs.ct`."""
        if scan.hu_offset is None:
            raise InputError("The CT is not in Hounsfield units; check that the right image was given.")
        names: dict[str, str] = {}
        errors_mm, quality = {}, None
        if inputs.lobes is None and not options.zones:
            segmentation = compute_lobes(scan, progress=progress)
            lobes = LungRegions.from_structures({lobe.name: lobe for lobe in segmentation.structures})
            errors_mm = {str(name): fissure.uncertainty_mm for name, fissure in segmentation.fissures.items()}
            quality = GOOD.joined(segmentation.quality)
        else:
            lobes, names = find_regions(scan, inputs.lobes, options.lobe_names)
            require_aerated(lobes.shape.points, inputs.ct, scan.hu_offset)
        if options.zones and lobes.are_lobes:
            raise InputError("Given lobes are always used; leave out either zones or the lobes.")
        regions = lobes if lobes.are_lobes else lobes.split_into_zones()
        partition = None if inputs.regions is None else RegionPartition.from_structures(regions, inputs.regions)
        return cls(inputs.ct, scan.hu_offset, lobes, regions, partition, errors_mm, names, quality)

    def measure_emphysema(self) -> tuple[Array, tuple[Finding, ...]]:
        """Return the percentage of each of `regions` and then of the user's regions, NaN if withheld; and notes."""
        density = measure_density(self.ct, self.regions.structures, self.hu_offset)
        percents = [density.emphysema_percents]
        if self.partition:
            percents.append(measure_density(self.ct, self.partition.structures, self.hu_offset).emphysema_percents)
        return np.concatenate(percents), tuple(replace(finding, severity="note") for finding in density.findings)
