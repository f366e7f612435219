"""What a displacement field says about the anatomy: statistics of its Jacobian, and tissue that has changed."""

from collections.abc import Iterator

import numpy as np

from lungreg.core.grid import Array
from lungreg.core.quality import Finding, create_failure, create_warning
from lungreg.core.volume import Volume
from lungreg.numerics.fields import compute_jacobians
from lungreg.numerics.filters import blur, resample_separable
from lungreg.numerics.interpolation import sample, sample_nearest
from lungreg.numerics.mapping import Mapping
from lungreg.registration.flow.non_corresponding import (
    find_aeration_changes,
    find_non_corresponding_voxels,
    is_large_change,
)
from lungreg.segmentation.masks import BONE_HU
from lungreg.segmentation.scan import PreparedScan

from .sliding import find_pleural_fluid

_JACOBIAN_PERCENTILES = {"jacobian_p01": 1, "jacobian_median": 50, "jacobian_p99": 99}  # by key of `Quality.figures`


def assess_deformation(
    fixed: PreparedScan, moving: PreparedScan, mapping: Mapping
) -> tuple[list[Finding], dict[str, float]]:
    """Return the findings and figures of the field of `mapping`, which takes `fixed` points to `moving`.

    The Jacobian determinant is the moving volume over the fixed one. Its percentiles are of the lungs, or without
    lungs of the foreground.
    """
    if mapping.field is None:
        return [], {}
    min_jacobians, mean_jacobians = compute_jacobians(mapping.field)
    scale = 1 if mapping.after is None else np.float32(np.linalg.det(mapping.after))
    jacobians, findings = mapping.field.with_values(scale * mean_jacobians), []
    percentiles = np.percentile(sample(jacobians, fixed.sample_points), list(_JACOBIAN_PERCENTILES.values()))
    figures = dict(zip(_JACOBIAN_PERCENTILES, percentiles, strict=True))
    min_jacobian = figures["smallest_jacobian"] = float(min_jacobians.min())
    if not min_jacobian > 0:
        findings.append(create_failure("folded_field", "The displacement field folds.", min_jacobian=min_jacobian))
    if fixed.lungs.any() and moving.lungs.any():
        findings += [*_check_pleural_fluid(fixed, moving, mapping), *_check_aeration(fixed, moving, mapping)]
    return findings, figures


def _measure_region(voxel_weights: Volume) -> tuple[float, Array]:
    """Return the sum of `voxel_weights` in mL, and the point in LPS mm around which they are densest."""
    density = blur(voxel_weights.array, 4.0) * (voxel_weights.array > 0)
    index = np.unravel_index(density.argmax(), density.shape)[::-1]
    return float(voxel_weights.array.sum() * voxel_weights.grid.voxel_mm3 / 1000), voxel_weights.grid.to_physical(index)


def _compute_rib_mapping(fixed: PreparedScan, mapping: Mapping) -> Mapping:
    """Return the motion of the bones of the chest wall, extrapolated smoothly. Far from any bone it is `mapping`."""
    cells = fixed.downsampled.grid.downsample(2)
    is_bone = (fixed.downsampled.array > BONE_HU) & ~fixed.sliding_region
    weights = resample_separable(fixed.downsampled.with_values(is_bone), cells).array[..., None] + np.float32(1e-4)
    return Mapping(Volume(blur(mapping.compute_displacements(cells) * weights, 2.0) / blur(weights, 2.0), cells))


def _check_pleural_fluid(fixed: PreparedScan, moving: PreparedScan, mapping: Mapping) -> Iterator[Finding]:
    """Detect a layer between the lung and the ribs of one scan that the other lacks."""
    if fluid := find_pleural_fluid(fixed, moving, _compute_rib_mapping(fixed, mapping)):
        volume_ml, location_mm = _measure_region(fluid.with_values(fluid.array != 0))
        template = (
            "{volume_ml:.0f} mL between the lung and the ribs of the {role} image are lung in the other, "
            "as with an effusion; look near {location} (LPS) in the fixed image."
        )
        role = "fixed" if fluid.array.sum() < 0 else "moving"
        yield create_warning("compressed_tissue", template, location_mm, volume_ml=volume_ml, role=role)


def _check_aeration(fixed: PreparedScan, moving: PreparedScan, mapping: Mapping) -> Iterator[Finding]:
    """Detect lung of one scan that is solid in the other."""
    image = fixed.downsampled
    warped = mapping.resample(moving.downsampled, image.grid).array
    changed = find_non_corresponding_voxels(image, warped).array & find_aeration_changes(image.array, warped)
    points = image.grid.get_points(changed)
    moving_lungs = sample_nearest(moving.downsampled.with_values(moving.lungs), mapping.move(points))
    changed[changed] = np.where(image.array[changed] > warped[changed], moving_lungs, fixed.lungs[changed])
    if is_large_change(image.with_values(changed)):
        volume_ml, location_mm = _measure_region(image.with_values(changed))
        template = (
            "{volume_ml:.0f} mL are aerated lung in one scan and solid in the other, so the motion there cannot be "
            "measured; look for changed anatomy near {location} (LPS)."
        )
        yield create_warning("non_corresponding_tissue", template, location_mm, volume_ml=volume_ml)
