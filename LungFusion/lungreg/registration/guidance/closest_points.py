"""Converts a pair of contours into pairs of points, by iterative closest points (ICP)."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from lungreg.core.grid import Array, Grid
from lungreg.core.volume import Volume
from lungreg.numerics.filters import blur
from lungreg.numerics.interpolation import sample, sample_nearest
from lungreg.numerics.mapping import Mapping
from lungreg.registration.multimodal import is_planar_scan
from lungreg.segmentation.scan import PreparedScan

EDGE_WIDTH_VOXELS = 1.5  # over which downsampling and interpolation spread an edge, in the image and in the field
_MAX_FACES, _MAX_PROBES = 200_000, 6000  # these keep a lung's outline to about a second
# Tuned on the phantom's tumours and lobes.
_ITERATIONS = 14
_INITIAL_SIGMA_MM = 20.0  # over which the residuals are averaged; a tumour then moves rigidly
_FINAL_SIGMA_SPACINGS = 0.7  # in units of the control points' spacing
_SLIDING_STRAIN = 0.4  # above that of a deep breath


@dataclass(frozen=True, eq=False)
class BoundaryPoints:
    """The outline of a structure, as points (n, 3) in LPS mm."""

    points: Array  # the centres of the faces between inside and outside, in a random order
    is_valid: Array  # False where the image truncates the structure
    voxel_mm: float
    anchors: Array  # the positions at which the points' displacements are sampled

    @classmethod
    def from_mask(cls, mask: Volume, scan: PreparedScan) -> BoundaryPoints:
        axes = range(2 if is_planar_scan(scan) else 3)
        faces = []
        for axis in axes:
            steps = np.diff(mask.array, axis=2 - axis, prepend=False, append=False)
            faces.append(np.argwhere(steps)[:, ::-1] - np.eye(3)[axis] / 2)
        indices = np.concatenate(faces)
        points = mask.grid.to_physical(indices[np.random.default_rng(0).permutation(len(indices))[:_MAX_FACES]])
        grid, is_valid = scan.downsampled.grid, np.ones(len(points), bool)
        for step in EDGE_WIDTH_VOXELS * grid.axes.T[axes]:
            for neighbours in (points - step, points + step):
                is_valid &= grid.contains(neighbours) & ~np.isnan(sample(scan.downsampled, neighbours))
        return cls(points, is_valid, float(np.cbrt(mask.grid.voxel_mm3)), points)

    @property
    def radius_mm(self) -> float:
        return float(np.sqrt(self.points.var(axis=0).sum()))

    def propagate(self, mapping: Mapping) -> BoundaryPoints:
        """Map the points into the moving image, each by the displacement at its anchor."""
        assert mapping.field is not None
        displaced = self.points + sample(mapping.field, self.anchors)
        return replace(self, points=Mapping(after=mapping.after).move(displaced))

    def with_anchors(self, mask: Volume, mapping: Mapping) -> BoundaryPoints:
        """Move the anchors inside `mask` where the field slides along the outline.

        A field spreads the sliding over a few voxels. A correction there would also move the chest wall.
        """
        assert mapping.field is not None
        depth = EDGE_WIDTH_VOXELS * mapping.field.grid.spacing.min()
        sides = np.eye(3)[np.greater(mask.grid.size, 1)] @ mask.grid.direction.T
        padded = mask.pad(1) if len(sides) == 3 else mask
        smooth = padded.with_values(blur(padded.array, depth / 2 / mask.grid.spacing))
        inwards = sum(
            np.outer(sample(smooth, self.points + step) - sample(smooth, self.points - step), step)
            for step in sides * depth / 2
        )
        inner = self.points + depth * inwards / (np.linalg.norm(inwards, axis=1)[:, None] + 1e-6)
        shear = sample(mapping.field, inner) - sample(mapping.field, self.points)
        slides = (np.linalg.norm(shear, axis=1) > _SLIDING_STRAIN * depth) & sample_nearest(mask, inner)
        return replace(self, anchors=np.where(slides[:, None], inner, self.points))

    def select_spaced_indices(self, spacing_mm: float) -> Array:
        """Return the indices of valid points, one in each cube with an edge of `spacing_mm`."""
        valid_indices = np.flatnonzero(self.is_valid)
        cubes = np.floor(self.points[valid_indices] / spacing_mm).astype(np.int64) @ [1, 2**20, 2**40]
        return np.asarray(valid_indices[np.unique(cubes, return_index=True)[1]])


def sample_interior_points(mask: Volume, spacing_mm: float) -> Array:
    """Return the points (n, 3) inside `mask` of a grid that is centred on its box."""
    size = 2 * (mask.grid.extent_mm // (2 * spacing_mm)) + 1
    size[np.equal(mask.grid.size, 1)] = 1
    points = Grid.from_centre(size, mask.grid.direction * spacing_mm, mask.grid.centre).get_points()
    return np.asarray(points[sample_nearest(mask, points)])


def _find_offsets(points: Array, is_valid: Array, other: BoundaryPoints, tree: KDTree) -> tuple[Array, Array]:
    """Return the vectors from an outline's first `points` to the closest of `other`, and if both ends are valid."""
    closest = tree.query(points)[1]
    return other.points[closest] - points, is_valid[: len(points)] & other.is_valid[closest]


def compute_mean_boundary_distance(first: BoundaryPoints, second: BoundaryPoints) -> float:
    """Return the symmetric mean distance in mm; NaN if no pair of closest points is valid."""
    lengths = []
    for source, target in ((first, second), (second, first)):
        offsets, is_usable = _find_offsets(source.points[:_MAX_PROBES], source.is_valid, target, KDTree(target.points))
        lengths += np.linalg.norm(offsets[is_usable], axis=1).tolist()
    return float(np.mean(lengths)) if lengths else np.nan


def find_icp_targets(target: BoundaryPoints, source: BoundaryPoints, controls: Array, spacing_mm: float) -> Array:
    """Return the positions (n, 3) to which `controls` must move for `source` to lie on `target`.

    `controls` are points of `source`, `spacing_mm` apart. Closest points are searched in both
    directions, so that a protrusion of either outline is matched. Each probe moves with its nearest control point.
    """
    trees = KDTree(target.points), KDTree(source.points)
    source_probes, target_probes = source.points[:_MAX_PROBES], target.points[:_MAX_PROBES]
    shifts, source_cells = np.zeros_like(controls), KDTree(controls).query(source_probes)[1]
    if target.is_valid.all() and source.is_valid.all():  # the centroid of a truncated outline is biased
        shifts += target.points.mean(axis=0) - source.points.mean(axis=0)
    squares = cdist(controls, controls, "sqeuclidean").astype(np.float32)
    final_sigma = _FINAL_SIGMA_SPACINGS * spacing_mm
    for sigma in np.geomspace(max(_INITIAL_SIGMA_MM, final_sigma), final_sigma, _ITERATIONS):
        target_cells = KDTree(controls + shifts).query(target_probes)[1]
        forward = _find_offsets(source_probes + shifts[source_cells], source.is_valid, target, trees[0])
        backward = _find_offsets(target_probes - shifts[target_cells], target.is_valid, source, trees[1])
        sums = np.zeros((len(controls), 4))  # of each control point's offsets, and their count
        for cells, sign, (offsets, is_usable) in ((source_cells, 1, forward), (target_cells, -1, backward)):
            np.add.at(sums, cells[is_usable], np.c_[sign * offsets, np.ones(len(cells))][is_usable])
        sums = np.exp(np.maximum(squares / np.float32(-2 * sigma**2), -30)) @ np.float32(sums)
        shifts += sums[:, :3] / np.maximum(sums[:, 3:], 1)
    return np.asarray(controls + shifts)
