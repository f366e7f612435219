"""The regions that a fusion reports: lobes, validated against their positions, or zones of the lungs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from lungreg.core.errors import InputError
from lungreg.core.grid import Array, Grid
from lungreg.core.structures.structure import (
    Structure,
    build_label_map,
    compute_common_grid,
    subsample_mask_points,
)
from lungreg.core.volume import Volume
from lungreg.numerics.filters import resample_separable
from lungreg.numerics.interpolation import sample_nearest
from lungreg.segmentation.lobe_names import LOBES, LUNGS, ZONES, get_lung_name, get_region, parse_region_names
from lungreg.segmentation.lobe_validation import POSITION_REMEDY, validate_lobe_positions
from lungreg.segmentation.lobes import find_lobes
from lungreg.segmentation.lungs import LEFT, RIGHT, classify_lung_side, compute_lung_labels
from lungreg.segmentation.scan import TISSUE_HU, PreparedScan
from lungreg.shapes.shape import Shape

_MIN_AERATED_FRACTION = 0.6  # of a segment that is lung
_MIN_EXCLUSIVE_FRACTION = 0.8  # of a segment, that no other segment overlaps
_MAX_LUNG_ASPECT_RATIO = 1.25  # width over depth; one lung is deeper than it is wide
_MIN_SEGMENT_COUNT, _MIN_SEGMENT_ML = 9, 20.0  # five lobes, the trachea, the stomach and the colon make eight


@dataclass(frozen=True, eq=False)
class LungRegions:
    """Disjoint masks on one axis-aligned grid in a CT's space. `shape` is their union."""

    structures: list[Structure]
    shape: Shape
    occupancies: list[Volume] | None = None  # partial volumes with an empty border, if the masks are rounded from them

    @classmethod
    def from_structures(cls, segments: Mapping[str, Structure]) -> Self:
        """`segments` are by region name, on any grids. Empty ones are dropped."""
        segments = {name: segment for name, segment in segments.items() if segment.mask.array.any()}
        if not segments:
            raise InputError("The lobes are empty; give a segmentation with non-zero voxels.")
        inputs = list(segments.values())
        labels = build_label_map(inputs, range(1, len(inputs) + 1), compute_common_grid(inputs)).to_axis_aligned()
        structures = [Structure.from_mask(n, labels.with_values(labels.array == i)) for i, n in enumerate(segments, 1)]
        for segment, structure in zip(inputs, structures, strict=True):
            if structure.volume_ml < _MIN_EXCLUSIVE_FRACTION * segment.volume_ml:
                raise InputError(f"The segment {segment.name} overlaps the other lobes; make them disjoint.")
        return cls(structures, Shape.from_mask(labels.with_values(labels.array > 0)))

    @property
    def names(self) -> list[str]:
        """Members of `LOBES`, `LUNGS` or `ZONES`."""
        return [structure.name for structure in self.structures]

    @property
    def are_lobes(self) -> bool:
        """False for whole lungs and for zones."""
        return self.names[0] in LOBES

    @property
    def missing_lobes(self) -> list[str]:
        """The lobes that are absent from a lung that has other lobes."""
        lungs = {get_lung_name(name) for name in self.names if name in LOBES}
        return [lobe for lobe in LOBES if get_lung_name(lobe) in lungs and lobe not in self.names]

    @cached_property
    def points(self) -> dict[str, Array]:
        """A sample (n, 3) of each region's voxels, in LPS mm."""
        points = {}
        for structure in self.structures:
            subsampled = structure.mask.crop((slice(None, None, 1 + len(structure.mask.array) // 25),) * 3)
            mask = subsampled if subsampled.array.any() else structure.mask
            points[structure.name] = mask.grid.get_points(mask.array)
        return points

    @cached_property
    def volumes_ml(self) -> Array:
        """The volume of each region."""
        return np.array([structure.volume_ml for structure in self.structures])

    def compute_occupancies(self, grid: Grid) -> list[Volume]:
        """Return each region's fraction of each voxel, on a crop of `grid`, which must have the masks' axes."""
        sources = self.occupancies or [structure.mask.pad(1) for structure in self.structures]
        return [resample_separable(source, grid.crop_to_points(source.grid.corners)) for source in sources]

    def compute_fractions(self, grid: Grid) -> Volume:
        """Return `compute_occupancies` as one array [z, y, x, region] on the whole `grid`."""
        fractions = Volume(np.zeros((*grid.shape, len(self.structures)), np.float32), grid)
        for index, occupancy in enumerate(self.compute_occupancies(grid)):
            if occupancy.array.size:
                fractions.crop_to_points(occupancy.grid.corners).array[..., index] = occupancy.array
        return fractions

    def split_into_zones(self) -> Self:
        """Split each whole lung into three zones of equal height."""
        zones = []
        for lung in self.structures:
            mask, slices = lung.mask, np.flatnonzero(lung.mask.array.any(axis=(1, 2)))
            thirds = (slices[-1] - np.arange(len(mask.array))) * 3 // (slices[-1] + 1 - slices[0])
            for third, name in enumerate(zone for zone in ZONES if get_lung_name(zone) == lung.name):
                zones.append(Structure.from_mask(name, mask.with_values(mask.array & (thirds == third)[:, None, None])))
        return replace(self, structures=[zone for zone in zones if zone.mask.array.any()])


def find_regions(
    scan: PreparedScan, segments: Sequence[Structure] | None, lobe_names: Mapping[str, str | int] | None
) -> tuple[LungRegions, dict[str, str]]:
    """Return the lobes among `segments`, and each one's segment name. Without `segments`, segment the two lungs."""
    if segments is None:
        labels = compute_lung_labels(scan)
        masks = {name: labels.with_values(labels.array == i) for name, i in zip(LUNGS, (LEFT, RIGHT), strict=True)}
        return LungRegions.from_structures({name: Structure.from_mask(name, mask) for name, mask in masks.items()}), {}
    if not lobe_names:
        _reject_pulmonary_segments(scan, segments)
    lobes = find_lobes(segments, lobe_names)
    regions = LungRegions.from_structures(lobes)
    _validate_positions(regions)
    return regions, {region: structure.name for region, structure in lobes.items()}


def _reject_pulmonary_segments(scan: PreparedScan, segments: Sequence[Structure]) -> None:
    """Raise `InputError` if `segments` divide the lungs into more parts than there are lobes, and name no lobes."""
    if len(segments) < _MIN_SEGMENT_COUNT:
        return
    parsed = parse_region_names([get_region(s.classification) or s.name for s in segments])
    if any(parsed) and all(parsed.count(name) == 1 for name in parsed if name):
        return
    large = [segment for segment in segments if segment.volume_ml > _MIN_SEGMENT_ML]
    points = [subsample_mask_points(segment.mask, 200) for segment in large]
    count = sum(np.mean(sample_nearest(scan.downsampled, each) < TISSUE_HU) > _MIN_AERATED_FRACTION for each in points)
    if count >= _MIN_SEGMENT_COUNT:
        raise InputError(
            f"The segmentation divides the lungs into {count} parts, so these are segments and not lobes; "
            "give it as regions, with or without the five lobes."
        )


def _validate_positions(regions: LungRegions) -> None:
    """Raise `InputError` if the regions' names contradict their positions."""
    centres = {name: points.mean(axis=0) for name, points in regions.points.items()}
    sides = [[name for name in centres if get_lung_name(name) == lung] for lung in LUNGS]
    if not all(sides):
        width, depth, _ = np.ptp(regions.shape.points, axis=0)
        if width > _MAX_LUNG_ASPECT_RATIO * depth:
            raise InputError(f"{' and '.join(centres)} span both lungs; {POSITION_REMEDY}.")
        mask = regions.shape.get_occupancy(regions.shape.radius_mm / 16).array > 0.5
        is_whole_lung = len(centres) > 1 or set(centres) < set(LUNGS)
        if is_whole_lung and (classify_lung_side(mask) == LEFT) != bool(sides[0]):
            raise InputError(f"Left and right are swapped in the lobes; {POSITION_REMEDY}.")
    validate_lobe_positions(centres)
