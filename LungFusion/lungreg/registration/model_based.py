"""Registration under a deformation model, with squared differences."""

import numpy as np

from lungreg.core.grid import Array, Grid, build_affine
from lungreg.core.progress import Progress
from lungreg.core.quality import Quality, create_failure, create_warning
from lungreg.core.structures.structure import as_structures
from lungreg.core.volume import Volume
from lungreg.models.basis import build_published_basis
from lungreg.models.correspondence import create_shape_grid, resample_occupancy
from lungreg.models.fit import ModelFit, optimize_fit
from lungreg.models.result import DeformationModel
from lungreg.models.settings import ModelSettings
from lungreg.models.squared_differences import SquaredDifferences
from lungreg.numerics.correlation import find_correlation_shift
from lungreg.numerics.mapping import Mapping
from lungreg.segmentation.masks import AERATED_HU
from lungreg.segmentation.scan import PreparedScan
from lungreg.shapes.best_pose import find_best_pose
from lungreg.shapes.shape import Shape

# Tuned on the real lobe maps of the benchmark.
_CONTROL_POINTS_PER_RADIUS = 8
_ITERATIONS_BY_CELL_VOXELS = {1: 12, 2: 10, 3: 6}
_FAILURE_INNER_PRODUCT, _WARNING_INNER_PRODUCT = 0.65, 0.8


def _extract_lungs(scan: PreparedScan) -> tuple[Shape, list[Volume]]:
    """Return the lungs' shape, and their image, scaled to about 1; for a label map, one image for each label."""
    if scan.input_mask is None and scan.has_labels:
        parts = [part.mask for part in as_structures(scan.source, "The shape")]
        return Shape.from_mask(scan.source.with_values(scan.source.array != 0)), parts
    values = np.nan_to_num(scan.downsampled.array)
    if scan.is_ct:
        values, inside = (-values).clip(0), scan.lungs if scan.lungs.any() else values < AERATED_HU
    else:
        inside = scan.mask if scan.mask.any() else scan.bright_region
    values = values * (inside if scan.is_ct or scan.mask.any() else 1) / np.float32(np.median(values[inside]) or 1)
    shape = Shape.from_mask(scan.downsampled.with_values(inside))
    corners = shape.get_occupancy(shape.radius_mm / _CONTROL_POINTS_PER_RADIUS).grid.corners
    return shape, [scan.downsampled.with_values(values).crop_to_points(corners)]


def _list_initial_poses(target: Shape, source: Shape, is_scalable: bool) -> list[Array]:
    """Return two 4 x 4 poses: the best translation, and that of shape alignment, which a missing lobe can bias."""
    grid = create_shape_grid(source.points, source.radius_mm, _CONTROL_POINTS_PER_RADIUS)
    image = resample_occupancy(target, np.eye(4), Grid.from_points(target.mask.grid.corners, grid.axes))
    shift = find_correlation_shift(resample_occupancy(source, np.eye(4), grid), image)
    return [build_affine(np.eye(3), shift), np.linalg.inv(find_best_pose(target, source, rigid=not is_scalable).matrix)]


def register_with_model(
    fixed: PreparedScan, moving: PreparedScan, model: DeformationModel, settings: ModelSettings, progress: Progress
) -> tuple[Mapping, Quality, Array]:
    """Return the mapping from fixed to moving points, its quality, and the modes' weights in standard deviations."""
    progress(0, "Placing the model")
    (target, target_parts), (source, parts) = _extract_lungs(fixed), _extract_lungs(moving)
    image = target.mask if len(target_parts) > 1 else target_parts[0]
    spacing_mm = source.radius_mm / _CONTROL_POINTS_PER_RADIUS
    control_grid = Grid.from_points(source.mask.grid.corners, source.mask.grid.direction * spacing_mm, 2 * spacing_mm)
    basis = build_published_basis(model, source, control_grid, settings)

    progress(0.4, "Fitting the model")
    fits = [ModelFit(basis, pose, basis.prior_mean) for pose in _list_initial_poses(target, source, basis.is_scalable)]
    for cell_voxels, iterations in _ITERATIONS_BY_CELL_VOXELS.items():
        metric = SquaredDifferences(image, parts, control_grid, cell_voxels)
        fits = [min((optimize_fit(fit, metric, iterations) for fit in fits), key=lambda fit: fit.cost)]
        progress(0.4 + 0.15 * cell_voxels)

    fit, product, findings = fits[0], metric.compute_inner_product(fits[0]), []
    if not product >= _WARNING_INNER_PRODUCT:
        create = create_warning if product >= _FAILURE_INNER_PRODUCT else create_failure
        template = "The fit is poor (inner product {inner_product:.2f}); check that both images show the model's organ."
        findings.append(create("poor_model_registration", template, inner_product=product))
    figures = {"inner_product": product, "weights_at_bounds": int(np.sum(np.abs(fit.weights) >= basis.bounds))}
    mapping = fit.compute_inverse_mapping(fixed.source.grid, fixed.field_spacing_mm)
    return mapping, Quality.from_findings(findings, figures), fit.weights
