"""The sum of squared differences as a `CostFunction`, for shapes and for images of one modality."""

from collections.abc import Sequence

import numpy as np

from lungreg.core.grid import Array, Grid
from lungreg.core.volume import Volume
from lungreg.numerics.filters import blur, resample_separable

from .fit import ModelFit, compute_normal_equations

_SIGMA_VOXELS, _REGION_SIGMA_NODES = 0.8, 1.4
_FULL_PRESENCE = 0.7  # a region with this relative intensity in the target gets the full weight


def _resample_smoothed(image: Volume, grid: Grid) -> Volume:
    return Volume(blur(resample_separable(image.pad(1), grid).array, _SIGMA_VOXELS), grid)


class SquaredDifferences:
    """Compares images that are about 1 inside the shape and 0 outside, relative to the shape's volume.

    The source is attenuated where a whole part or region is missing from the target. Otherwise the
    fit would use the model's whole range to collapse that part.

    Parameters
    ----------
    target, parts
        The target, and the images, such as lobes, whose sum is the source.
    control_grid, cell_size
        The images are compared on `control_grid`, upsampled by `cell_size`.
    """

    def __init__(self, target: Volume, parts: Sequence[Volume], control_grid: Grid, cell_size: int) -> None:
        self._grid, self._cell_size = control_grid.upsample(cell_size), cell_size
        spacing = self._grid.spacing[0]
        target_grid = Grid.from_points(target.grid.corners, target.grid.direction * spacing, 3 * spacing)
        self._target = _resample_smoothed(target, target_grid)
        self._parts = np.array([_resample_smoothed(part, self._grid).array for part in parts])
        self._source = self._parts.sum(axis=0)
        self._weight = 2 / float(np.square(self._source).sum())

    def compute_inner_product(self, fit: ModelFit) -> float:
        """Return the normalized inner product of the deformed source and the target, in the target's space."""
        warped = np.nan_to_num(fit.resample_target(self._target, self._grid))
        jacobian = Volume(np.linalg.det(fit.deformation_gradient) * np.linalg.det(fit.pose), fit.basis.control_grid)
        source = self._source * resample_separable(jacobian, self._grid).array.clip(0) * self._grid.voxel_mm3
        target_energy = np.square(self._target.array).sum() * self._target.grid.voxel_mm3
        return float((source * warped).sum() / np.sqrt(target_energy * (source * self._source).sum()))

    def __call__(self, fit: ModelFit) -> tuple[float, Array]:
        warped, source = np.nan_to_num(fit.resample_target(self._target, self._grid)), self._source
        if len(self._parts) > 1:
            intensities = np.tensordot(self._parts, warped, 3) / (np.tensordot(self._parts, source, 3) + 1e-6)
            source = np.tensordot(np.minimum(intensities / _FULL_PRESENCE, 1) ** 2, self._parts, 1)
        nodes = fit.basis.control_grid
        products = (resample_separable(Volume(source * image, self._grid), nodes) for image in (warped, source))
        observed, expected = (blur(product.array, _REGION_SIGMA_NODES) + 1e-3 for product in products)
        presence = (observed / expected / _FULL_PRESENCE).clip(0, 1)
        source = source * resample_separable(Volume(presence, nodes), self._grid).array
        residual = source - warped
        equations = compute_normal_equations((source + warped) / 2, residual, self._weight * presence, self._cell_size)
        return 0.5 * self._weight * float(np.square(residual).sum()), equations
