"""Registers the diagnostic CT to a hybrid scanner's own CT, and propagates the lobes to it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from lungreg.core.errors import InputError
from lungreg.core.grid import Array, Grid
from lungreg.core.progress import Progress
from lungreg.core.quality import Quality
from lungreg.core.structures.structure import Structure
from lungreg.core.volume import Volume
from lungreg.fusion.quantification.regions import LungRegions
from lungreg.fusion.search import build_control_grid
from lungreg.models.fit import ModelFit, build_fixed_fit
from lungreg.numerics.fields import remove_folds
from lungreg.numerics.filters import blur, shrink
from lungreg.numerics.interpolation import as_float32, sample_nearest, warp
from lungreg.numerics.mapping import Mapping, build_field_grid
from lungreg.numerics.thread_pool import map_parallel
from lungreg.registration.flow.non_corresponding import find_thick_regions
from lungreg.registration.flow.settings import FlowSettings
from lungreg.registration.methods import register_scans
from lungreg.segmentation.fissures.surface import FISSURE_LABELS
from lungreg.segmentation.scan import PreparedScan
from lungreg.shapes.shape import Shape

from .ct_anatomy import CtAnatomy

_VOXEL_MM = 2.7  # of the propagated regions: a fifth of the fit's control spacing
_MARGIN_MM = 15.0  # around a region's mapped points, which are sparse
# The standard deviation of a propagated fissure's mean position, and its increase if `scan` covered no lung at all.
_FISSURE_ERROR_MM, _UNCOVERED_ERROR_MM = 0.5, 5.0
_BONE_HU, _SPINE_HALF_WIDTHS_MM, _MIN_SPINE_VOXEL_COUNT = 150, (40.0, 45.0), 500
_PADDING_HU = -1018  # below any lung in voxels of 3 mm
_MIN_ADDED_ML = 30.0  # less is the bronchi's and the edges' misalignment


@dataclass(frozen=True, eq=False)
class HybridAnatomy:
    """The scanner's own CT `scan`, the diagnostic `ct`, and the `mapping` from points of the first to the second."""

    scan: PreparedScan
    ct: PreparedScan
    mapping: Mapping
    quality: Quality

    @classmethod
    def from_scans(cls, spect_ct: Volume, ct: PreparedScan, progress: Progress) -> Self:
        """Register the two CTs."""
        scan = PreparedScan.from_volume(spect_ct)
        if not (scan.is_ct and scan.lungs.any()):
            raise InputError("spect_ct shows no lungs in Hounsfield units; give the scanner's CT, not its mu map.")
        map_parallel(PreparedScan.compute_masks, [scan, ct])
        return cls(scan, ct, *register_scans(scan, ct, "pfof", FlowSettings(), 0, progress))

    @cached_property
    def _forward(self) -> Mapping:
        """From the diagnostic CT's points to those of `scan`, around the lungs."""
        box = Grid.from_points(self.ct.sample_points, self.ct.downsampled.grid.axes, 2 * _MARGIN_MM)
        assert self.mapping.field is not None
        coarse = shrink(self.mapping.field, self.mapping.field.grid.with_spacing(6.0))
        remove_folds(coarse)
        return replace(self.mapping, field=coarse).invert(box)

    def _build_grid(self, ct_points: Array, margin_mm: float) -> Grid:
        axes = self.scan.downsampled.grid.direction * _VOXEL_MM
        return Grid.from_points(self._forward.move(ct_points), axes, margin_mm)

    def propagate_anatomy(self, anatomy: CtAnatomy) -> CtAnatomy:
        """Return the diagnostic CT's `anatomy` in the space of `scan`, with the registration's error added."""
        lobes, partition = self._propagate_regions(anatomy.lobes), anatomy.partition
        regions = lobes if anatomy.regions is anatomy.lobes else self._propagate_regions(anatomy.regions)
        partition = partition and replace(partition, cells=self._propagate_regions(partition.cells))
        uncovered = 1 - self.compute_coverage(lobes.shape.points).mean()
        error_mm = _FISSURE_ERROR_MM + _UNCOVERED_ERROR_MM * uncovered
        errors_mm = {
            str(name): float(np.hypot(anatomy.fissure_errors_mm.get(name, 0), error_mm)) for name in FISSURE_LABELS
        }
        ct, breath = self._build_complete_ct(), self._estimate_breath(lobes)
        return CtAnatomy(ct, 0, lobes, regions, partition, errors_mm, breath=breath)

    def _estimate_breath(self, lobes: LungRegions) -> Volume:
        """Return the lungs' motion from the diagnostic CT to `scan`, relative to the spine, on the control grid."""
        image, points = self.scan.downsampled, lobes.shape.points
        bones = image.grid.get_points(image.array > _BONE_HU)
        (left, _, bottom), (right, back, top) = points.min(axis=0), points.max(axis=0)
        offsets = bones - ((left + right) / 2, back - _SPINE_HALF_WIDTHS_MM[1], (bottom + top) / 2)
        spine = bones[(np.abs(offsets) < (*_SPINE_HALF_WIDTHS_MM, (top - bottom) / 2)).all(axis=1)]
        grid = build_control_grid(lobes)
        if len(spine) < _MIN_SPINE_VOXEL_COUNT:
            return Volume(np.zeros((*grid.shape, 3), np.float32), grid)
        ct_spine, nodes = self.mapping.move(spine), grid.get_points()
        rotation = Rotation.align_vectors(spine - spine.mean(axis=0), ct_spine - ct_spine.mean(axis=0))[0].as_matrix()
        motion = nodes - spine.mean(axis=0) - (self.mapping.move(nodes) - ct_spine.mean(axis=0)) @ rotation.T
        # The lungs slide on the ribs, so their motion is extended beyond them.
        weights = (lobes.compute_fractions(grid).array.sum(axis=-1, keepdims=True) > 0.9) + np.float32(1e-6)
        total, norm = (blur(v, 1.0) + np.float32(0.01) * blur(v, 3.0) for v in (motion * weights, weights))
        return Volume(total / norm, grid)

    def _propagate_regions(self, regions: LungRegions) -> LungRegions:
        """Return `regions` of the diagnostic CT in the space of `scan`, with their partial volumes.

        Lung that only `scan` has, as after an effusion was drained, joins the nearest region. Lung that is solid in
        `scan` stays, since collapsed lung may be perfused.
        """
        grid = self._build_grid(regions.shape.points, 2 * _MARGIN_MM).extend_to_points(self.scan.sample_points)
        mask_grid = regions.shape.mask.grid
        source_grid = Grid.from_points(mask_grid.corners, mask_grid.direction * _VOXEL_MM, 3 * _VOXEL_MM)

        def propagate_occupancy(occupancy: Volume) -> Volume:
            padded = occupancy.pad(1)
            corners = self._build_grid(padded.grid.get_points(padded.array > 0)[::5], _MARGIN_MM).corners
            resampled = self.mapping.resample(padded, grid.crop_to_points(corners))
            return resampled.with_values(np.fmax(resampled.array, 0))

        occupancies = map_parallel(propagate_occupancy, regions.compute_occupancies(source_grid))
        total, largest = (Volume(np.zeros(grid.shape, np.float32), grid) for _ in range(2))
        labels = Volume(np.zeros(grid.shape, np.uint16), grid)
        for label, occupancy in enumerate(occupancies, 1):
            roi = grid.get_bounding_box(occupancy.grid.corners)
            total.array[roi] += occupancy.array
            np.putmask(labels.array[roi], occupancy.array > largest.array[roi], label)
            np.maximum(largest.array[roi], occupancy.array, out=largest.array[roi])
        added = self._find_added_lung(grid) * (1 - total.array).clip(0)
        if added.sum() * grid.voxel_mm3 > 1000 * _MIN_ADDED_ML:
            nearest = labels.array[tuple(ndimage.distance_transform_edt(labels.array == 0, None, False, True))]
            labels, total = labels.with_values(nearest), total.with_values(total.array + added)
            for index, occupancy in enumerate(occupancies):
                extended = Volume(added * (nearest == index + 1), grid)
                extended.crop_to_points(occupancy.grid.corners).array[:] += occupancy.array
                occupancies[index] = extended.crop_to_points(Structure.from_mask("", extended).mask.grid.corners)
        is_lung = total.array > 0.5
        structures = []
        for label, (name, occupancy) in enumerate(zip(regions.names, occupancies, strict=True), 1):
            roi = grid.get_bounding_box(occupancy.grid.corners)
            structures.append(Structure(name, occupancy.with_values(is_lung[roi] & (labels.array[roi] == label))))
        shape = Shape.from_mask(Volume(is_lung, grid))
        return LungRegions(structures, shape, [occupancy.pad(1) for occupancy in occupancies])

    def _find_added_lung(self, grid: Grid) -> Array:
        """Return the thick parts of the lungs of `scan` that no lung of the diagnostic CT maps to, on `grid`."""
        expected = self.mapping.resample(self.ct.downsampled.with_values(self.ct.lungs), grid).array
        present = warp(self.scan.downsampled.with_values(self.scan.lungs), grid).array
        added = (present > 0.5) & ~(expected > 0.5)
        return np.asarray(added & find_thick_regions(Volume(added, grid), dilated=True))

    def _build_complete_ct(self) -> Volume:
        """Return `scan` in HU at about 3 mm. Where it has no data near the lungs, the diagnostic CT fills in."""
        image = self.scan.downsampled
        grid = image.grid.extend_to_points(self._build_grid(self.ct.sample_points, _MARGIN_MM).corners)
        values = warp(image, grid).array
        filled = self.mapping.resample(self.ct.downsampled, grid).array
        return Volume(np.where(values > _PADDING_HU, values, np.where(np.isnan(filled), values, filled)), grid)

    def compute_coverage(self, points: Array) -> Array:
        """Return whether `scan` has data at each of its `points` (n, 3)."""
        image = self.scan.downsampled
        return sample_nearest(image.with_values(image.array > _PADDING_HU), points)

    def compose_fit(self, fit: ModelFit, grid: Grid) -> ModelFit:
        """Return the registration followed by `fit`, from the diagnostic CT to the SPECT, with nodes on `grid`."""
        points = grid.get_points()
        posed = Mapping(fit.field).move(self._forward.move(points))
        return build_fixed_fit(Volume(as_float32(posed - points), grid), fit.pose)

    def compose_mapping(self, to_scan: Mapping, spect_grid: Grid, spacing_mm: float) -> Mapping:
        """Return `to_scan` followed by the registration, as one field without folds that covers `spect_grid`."""
        grid = build_field_grid(spect_grid, spacing_mm)
        points = grid.get_points()
        field = Volume(as_float32(self.mapping.move(to_scan.move(points)) - points), grid)
        remove_folds(field)
        return Mapping(field)
