"""The attenuation map from the CT, and the registered lobes and photon transmission in the SPECT's space."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy import ndimage

from lungreg.core.grid import Array, Grid
from lungreg.core.volume import Volume
from lungreg.models.fit import ModelFit
from lungreg.numerics.fields import invert_field, remove_folds
from lungreg.numerics.filters import shrink
from lungreg.numerics.interpolation import warp

from .projector import Projector, compute_gaussian_mean

_CT_SAMPLING_MM, _MAP_VOXEL_MM = 4.0, 7.0
_PADDING_HU, _MAX_HU = -1500, 1500
_TISSUE_HU = -500  # midway between air and water
_MAP_MARGIN_MM = 90.0  # around the lungs
_MIN_WALL_MM, _DEFAULT_WALL_MM = 20.0, 35.0  # from the lungs' convex hull to the skin
_PLEURA_MM = 12.0  # the lungs' surface may appear this far outside their hull
_MIN_SKIN_VOXEL_COUNT = 12  # in a slice
_HULL_DIRECTION_COUNT = 16
_FOV_TOLERANCE_VOXELS = 1.5  # on either side of the boundary of a circular field of view

PROJECTION_VOXEL_MM = 7.5  # half a good camera's FWHM
VIEW_COUNT, SUBSET_COUNT = 24, 8  # over 180°
FULL_LUNG_FRACTION = 0.9  # a voxel with a larger lung fraction counts as entirely lung
_PROJECTION_MARGIN_MM = np.array([55.0, 55.0, 20.0])  # for the chest wall and its scatter
_MAX_EXTENT_MM = 500.0  # a fit that makes the lungs larger fails anyway
_NEAR_LUNG_SIGMA_MM, _NEAR_LUNG_THRESHOLD = 16.0, 0.02  # the SPECT is compared up to two sigmas from the lungs
_MAX_DENSITY_RATIO = 2.0


@dataclass(frozen=True, eq=False)
class AttenuationMap:
    """The CT's density, with the chest wall extrapolated where the field of view truncates it."""

    density: Volume  # attenuation relative to water
    extrapolated_fraction: float  # of the tissue in the lungs' slices

    @classmethod
    def from_ct(cls, ct: Volume, hu_offset: float, lung_points: Array) -> Self:
        """`ct` plus `hu_offset` is in Hounsfield units. `lung_points` are (n, 3) in LPS mm."""
        ct = ct.to_axis_aligned()
        strides = np.maximum(_CT_SAMPLING_MM // ct.grid.spacing[::-1], 1).astype(int)
        subsampled = ct.crop(tuple(slice(None, None, stride) for stride in strides))
        values = subsampled.array.astype(np.float32) + np.float32(hu_offset)
        values[~(values > _PADDING_HU)] = np.nan
        values = _mask_padding(np.minimum(values, _MAX_HU))
        coarse = shrink(subsampled.with_values(values), subsampled.grid.with_spacing(_MAP_VOXEL_MM))
        grid = coarse.grid.extend_to_points(Grid.from_points(lung_points, coarse.grid.axes, _MAP_MARGIN_MM).corners)
        density = (warp(coarse, grid).array / 1000 + 1).clip(0)
        density = np.minimum(density, 0.5 + density / 2)  # bone attenuates more at the CT's lower energy
        scanned_slices = np.flatnonzero(~np.isnan(density).all(axis=(1, 2)))
        density = density[np.arange(len(density)).clip(scanned_slices[0], scanned_slices[-1])]

        hull_distance, unknown, tissue = _compute_hull_distance_mm(grid, lung_points), np.isnan(density), density > 0.5
        skin = tissue & ndimage.binary_dilation(density <= 0.5, np.ones((1, 3, 3))) & (hull_distance > _PLEURA_MM)
        # Only voxels that continue the body are filled, not the air beside a slim patient.
        nearest = ndimage.distance_transform_edt(unknown, (100, 1, 1), False, True)
        is_body = (tissue | (hull_distance < _PLEURA_MM))[tuple(nearest)]
        extrapolated = unknown & is_body & (hull_distance < _estimate_wall_mm(skin, hull_distance)[:, None, None])
        density[unknown] = extrapolated[unknown]
        chest = grid.get_bounding_box(lung_points)[0]
        return cls(Volume(density, grid), float(extrapolated[chest].sum() / max(density[chest].sum(), 1)))


def _estimate_wall_mm(skin: Array, hull_distance: Array) -> Array:
    """Return each slice's distance from the lungs' hull to the skin, interpolated between slices that show skin.

    It is the upper quartile, since the thinnest parts of the wall are the most likely to have been scanned.
    """
    slices = np.flatnonzero(skin.sum(axis=(1, 2)) >= _MIN_SKIN_VOXEL_COUNT)
    if len(slices) == 0:
        return np.full(len(skin), _DEFAULT_WALL_MM)
    thicknesses = [np.percentile(hull_distance[skin[z]], 75) + _MAP_VOXEL_MM / 2 for z in slices]
    return np.asarray(np.interp(np.arange(len(skin)), slices, thicknesses).clip(_MIN_WALL_MM))


def _mask_padding(values: Array) -> Array:
    """Set NaN where air is used as padding: in empty slices, and outside a circular field of view."""
    tissue = values > _TISSUE_HU
    values[~tissue.any(axis=(1, 2))] = np.nan
    y, x = np.indices(values.shape[1:]) - (np.array(values.shape[1:])[:, None, None] - 1) / 2
    fov_distance = np.hypot(x, y) - max(values.shape[1:]) / 2
    if not tissue[:, fov_distance > _FOV_TOLERANCE_VOXELS].any():
        values[:, fov_distance > -_FOV_TOLERANCE_VOXELS] = np.nan
    return values


def _compute_hull_distance_mm(grid: Grid, lung_points: Array) -> Array:
    """Return [y, x]: the approximate signed distance from the convex hull of the lungs' axial projection."""
    angles = np.arange(_HULL_DIRECTION_COUNT) * 2 * np.pi / _HULL_DIRECTION_COUNT
    normals = np.array([np.cos(angles), np.sin(angles)]) * _MAP_VOXEL_MM
    pixels = np.moveaxis(np.indices(grid.shape[1:])[::-1], 0, -1)
    return np.asarray((pixels @ normals - (grid.index(lung_points)[:, :2] @ normals).max(axis=0)).max(axis=-1))


def create_projector(fit: ModelFit, lung_points: Array) -> Projector:
    """Create a projector that rotates about the patient's long axis. `lung_points` are in the CT's space."""
    axes = fit.pose[:3, :3] @ fit.basis.control_grid.axes
    axes = axes / np.linalg.norm(axes, axis=0) * PROJECTION_VOXEL_MM
    box = Grid.from_points(fit.forward.move(lung_points), axes)
    size = np.ceil((np.minimum(box.extent_mm, _MAX_EXTENT_MM) + 2 * _PROJECTION_MARGIN_MM) / PROJECTION_VOXEL_MM)
    size[2] = 8 * np.ceil(size[2] / 8)  # a multiple of the SIMD width
    grid = Grid.from_centre(size, axes, box.centre)
    y, x = (np.abs(np.linspace(-1, 1, length)) for length in grid.shape[1:])
    return Projector(grid, y[:, None] ** 3 + x**3 <= 1, VIEW_COUNT, full_turn=False)


class Photons(NamedTuple):
    """What a tracer emits."""

    water_per_mm: float  # the linear attenuation coefficient of water, in a narrow beam
    is_coincidence: bool = False  # two opposite photons are counted together, as in PET


class Transmission(NamedTuple):
    """The fraction of the photons that leave the body."""

    by_view: Array  # [view, pixel, z]
    lung_mean: float  # over the views and the lungs
    relative: Array  # [z, y, x]: the mean over the views, divided by `lung_mean`


class ProjectionModel:
    """The lobes and the density, resampled by `fit` from the CT's space onto the grid of `projector`.

    Parameters
    ----------
    lobes
        Fractions [z, y, x, lobe].
    density
        Relative to water.
    is_own_ct
        Whether `density` is the scanner's own CT, with which it corrects a reconstruction without any registration.

    Attributes
    ----------
    lobe_fractions
        [lobe, z, y, x]. `lung_fraction`, `density` and `near_lung_mask` are [z, y, x].
    """

    def __init__(
        self, projector: Projector, fit: ModelFit, lobes: Volume, density: Volume, *, is_own_ct: bool = False
    ) -> None:
        self.projector, self.grid = projector, projector.grid
        forward = fit.field.with_values(fit.field.array.copy())
        remove_folds(forward)
        ct_grid = self.grid.transform(np.linalg.inv(fit.pose))
        field = invert_field(forward, ct_grid.downsample(2))

        def resample_volume(volume: Volume) -> Array:
            return np.asarray(np.fmax(warp(volume, ct_grid, field).array, 0))

        self.lobe_fractions = np.array([resample_volume(lobes.with_values(f)) for f in np.moveaxis(lobes.array, -1, 0)])
        self.lung_fraction = self.lobe_fractions.sum(axis=0)
        ct_mm3, spect_mm3 = lobes.array.sum() * lobes.grid.voxel_mm3, self.lung_fraction.sum() * self.grid.voxel_mm3
        ratio = np.float32(min(ct_mm3 / max(spect_mm3, 1), _MAX_DENSITY_RATIO))  # the lungs' mass is conserved
        self.density = resample_volume(density)
        self.density[self.lung_fraction > FULL_LUNG_FRACTION] *= ratio
        blurred = compute_gaussian_mean(self.lung_fraction, _NEAR_LUNG_SIGMA_MM / PROJECTION_VOXEL_MM)
        self.near_lung_mask = (blurred > _NEAR_LUNG_THRESHOLD) & projector.support
        self._scanner_density = np.fmax(warp(density, self.grid).array, 0) if is_own_ct else None
        self._transmissions: dict[tuple[Photons, bool], Transmission] = {}

    def get_transmission(self, photons: Photons, *, as_assumed: bool = False) -> Transmission:
        """Return the transmission during the scan; or, `as_assumed`, in the scanner's correction. It is cached."""
        density = self._scanner_density if as_assumed and self._scanner_density is not None else self.density
        key = photons, density is self.density
        if key not in self._transmissions:
            attenuation = density * np.float32(photons.water_per_mm)
            by_view = self.projector.compute_transmission(attenuation, is_coincidence=photons.is_coincidence)
            mean, lungs = by_view.mean(axis=0), self.projector.to_columns(self.lung_fraction)
            lung_mean = float(np.average(mean, weights=lungs + np.float32(1e-9)))
            relative = 1 + self.projector.to_volume(mean / np.float32(lung_mean) - 1)
            self._transmissions[key] = Transmission(by_view, lung_mean, relative)
        return self._transmissions[key]
