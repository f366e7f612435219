"""A simulated V/Q study: noisy gamma camera projections in free breathing, their reconstruction, and the truth."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice

import numpy as np
import SimpleITK as sitk
from scipy import fft
from scipy.spatial.transform import Rotation

from lungreg.core.errors import InputError, require_range
from lungreg.core.grid import Array, Grid, apply_matrix, build_affine
from lungreg.core.progress import Progress, ProgressCallback
from lungreg.core.volume import Volume
from lungreg.fusion.camera.projector import Projector
from lungreg.numerics.filters import FWHM_SIGMAS, blur, resample_separable
from lungreg.numerics.interpolation import sample, warp
from lungreg.segmentation.lobe_names import LOBES

from .anatomy import Organ
from .breathing import BreathingState, compute_density_ratio
from .result import SpectStudy
from .settings import Camera, Defect
from .thorax import Thorax

_ORBIT_MM = 250.0
_INTRINSIC_MM = 4.0  # the blur at the collimator's face
_LAYER_COUNT = 5  # of depth, each with its own blur
_BUTTERWORTH_ORDER = 5

_CAMERA_GRID = Grid.from_centre((96, 96, 88), np.eye(3) * 4.418, 0)
_BREATHING_PHASE = 0.7
_LOW_DOSE_SPACING_MM, _LOW_DOSE_NOISE_HU = np.array([2.2, 2.2, 4.4]), 30
_MAX_MISMATCH_MM = 40
_ATTENUATION_PER_MM = 0.0153  # of water at 140 keV
_COUNTS = {"ventilation": 3e6, "perfusion": 9e6}
_GRAVITY_PER_MM = {"ventilation": 0.001, "perfusion": 0.003}
_LOBE_LEVELS = {"ventilation": (1.0, 0.9, 0.95, 1.1, 1.0), "perfusion": (0.9, 1.1, 1.0, 0.85, 1.15)}
_EXTRAPULMONARY_LEVELS = {
    "ventilation": {Organ.AIRWAY: 2.0, Organ.STOMACH: 0.8},
    "perfusion": {Organ.KIDNEY: 0.5, Organ.LIVER: 0.05},
}
_HOT_SPOTS_MM = ((-18, 7, 32), (20, 8, 32), (0, 5, 50))  # in the main bronchi and on the carina
_HOT_SPOT_FRACTION = 0.02
# A right upper lobe with hardly any uptake, and an embolus in the left lower lobe.
EXAMPLE_DEFECTS = Defect("RUL"), Defect((75.0, 35.0, -30.0), tracer="perfusion")


class SpectScanner:
    """Acquires a SPECT on `grid`, whose slices are square. `attenuation` is per mm, and `resolution_mm` a FWHM.

    A reconstruction is corrected with `assumed_attenuation`, by default the true one. `is_pet` counts coincidences.
    """

    def __init__(
        self,
        grid: Grid,
        attenuation: Array | None,
        resolution_mm: float,
        camera: Camera,
        assumed_attenuation: Array | None = None,
        *,
        is_pet: bool = False,
    ) -> None:
        self._grid, self._attenuation, self._camera = grid, attenuation, camera
        y, x = np.indices(grid.shape[1:]) - (grid.size[0] - 1) / 2
        circle = np.hypot(x, y) < grid.size[0] / 2 - 1
        self._projector = Projector(grid, circle, camera.views, full_turn=True)
        self._transmission, self._assumed_transmission = (
            None if each is None else self._projector.compute_transmission(each, is_coincidence=is_pet)
            for each in (attenuation, assumed_attenuation)
        )
        # The voxels blur too. The collimator contributes the remaining variance, at the axis of rotation.
        remaining = resolution_mm**2 - camera.smoothing_mm**2 - 2.2 * grid.spacing[0] ** 2
        self._collimator_mm = np.sqrt(max(remaining, 0))

    def _blur_views(self, views: Array, fwhm_mm: float) -> Array:
        return blur(views, fwhm_mm / FWHM_SIGMAS / self._grid.spacing[[2, 0, 0]] * (1, 1, 0))

    def _project_primary(self, activity: Array) -> Array:
        """The unscattered projections, with depth-dependent blur."""
        projector = self._projector
        layers = projector.project(projector.to_columns(activity), self._transmission, _LAYER_COUNT)
        radius_mm = projector.radius * self._grid.spacing[0]
        distances = 1 + ((np.arange(_LAYER_COUNT) + 0.5) / _LAYER_COUNT * 2 - 1) * radius_mm / _ORBIT_MM
        face_mm = min(_INTRINSIC_MM, self._collimator_mm)
        widths = np.sqrt(face_mm**2 + (self._collimator_mm**2 - face_mm**2) * distances**2)
        pairs = zip(np.split(layers, _LAYER_COUNT, axis=1), widths, strict=True)
        return np.asarray(sum(self._blur_views(*pair) for pair in pairs))

    def _project_with_scatter(self, activity: Array) -> Array:
        projector, camera, views = self._projector, self._camera, self._project_primary(activity)
        if self._attenuation is None or not camera.scatter:
            return views
        # Two widths, since scatter falls off more slowly than a Gaussian.
        widths = camera.scatter_mm * np.array([0.7, 1.4])
        coarse = resample_separable(Volume(activity, self._grid), self._grid.downsample(2))
        flux = sum(blur(coarse.array, w / FWHM_SIGMAS / coarse.grid.spacing) for w in widths)
        source = resample_separable(coarse.with_values(np.asarray(flux)), self._grid).array * self._attenuation
        in_tissue = projector.project(projector.to_columns(source), self._transmission)
        in_tissue = self._blur_views(in_tissue, self._collimator_mm)
        in_views = np.asarray(sum(self._blur_views(views, width) for width in widths))
        scattered = camera.scatter / (1 - camera.scatter) * views.sum()
        for part, fraction in ((in_tissue, camera.tissue_scatter), (in_views, 1 - camera.tissue_scatter)):
            views += part * (fraction * scattered / part.sum())
        return views

    def _reconstruct_views(self, views: Array) -> Array:
        projector, camera = self._projector, self._camera
        if camera.iterations == 0:
            length = 4 * views.shape[1]
            ramp = np.float32(np.pi) * fft.rfftfreq(length)[:, None].astype(np.float32)
            filtered = fft.irfft(fft.rfft(views, length, axis=1) * ramp, axis=1)
            return projector.to_volume(projector.backproject(filtered[:, : views.shape[1]]))
        transmission = self._transmission if self._assumed_transmission is None else self._assumed_transmission
        transmission = transmission if camera.attenuation_corrected else None
        estimates = projector.iterate_osem(views, transmission, camera.subsets)
        return projector.to_volume(next(islice(estimates, camera.iterations * camera.subsets - 1, None)))

    def _filter_image(self, image: Array) -> Array:
        camera, spacing = self._camera, self._grid.spacing
        image = blur(image, camera.smoothing_mm / FWHM_SIGMAS / spacing)
        if camera.butterworth_per_cm is None:
            return image
        z, y = (fft.fftfreq(image.shape[axis], spacing[2 - axis] / 10) for axis in (0, 1))
        x = fft.rfftfreq(image.shape[2], spacing[0] / 10)
        squares = (z[:, None, None] ** 2 + y[:, None] ** 2 + x**2).astype(np.float32)
        gain = (1 + (squares / camera.butterworth_per_cm**2) ** _BUTTERWORTH_ORDER) ** -0.5
        return np.asarray(fft.irfftn(fft.rfftn(image) * gain, image.shape))

    def acquire(self, activity: Array, counts: float, random: np.random.Generator) -> Volume:
        """The reconstruction of `activity`, from a total of `counts` in all views."""
        views = self._project_with_scatter(activity)
        noisy = random.poisson(views * (counts / views.sum())).astype(np.float32)
        image = self._filter_image(self._reconstruct_views(noisy)).clip(0)
        return Volume(image * np.float32(self._camera.views), self._grid)


def _compute_activity(organs: Volume, tracer: str, defects: Sequence[Defect], tracer_outside: bool) -> Array:
    """The relative concentration of `tracer` at full inhale, on the grid of `organs`."""
    levels = np.zeros(max(Organ) + 1, np.float32)
    levels[1:6] = _LOBE_LEVELS[tracer]
    for organ, level in _EXTRAPULMONARY_LEVELS[tracer].items() if tracer_outside else ():
        levels[organ] = level
    points = organs.grid.get_points().astype(np.float32)
    activity = levels[organs.array] * (1 + _GRAVITY_PER_MM[tracer] * points[..., 1])
    for defect in defects:
        if defect.tracer in (tracer, "both"):
            if isinstance(defect.place, str):
                inside = organs.array == Organ[defect.place]
            else:
                inside = np.linalg.norm(points - np.array(defect.place, np.float32), axis=-1) < defect.radius_mm
            activity[inside] *= 1 - defect.depth
    return np.asarray(activity)


def _compute_attenuation_map(thorax: Thorax, phase: float, grid: Grid) -> Array:
    """The linear attenuation coefficient per mm, on `grid`."""
    scan, points = Volume.from_image(thorax.ct(phase)), grid.get_points()
    in_view = scan.grid.contains(points * (1, 1, 0))  # the body extends beyond the scan along z
    density = (sample(scan, points) / 1000 + 1).clip(0)
    density = np.minimum(density, 0.5 + density / 2)  # bone attenuates relatively less than at CT energies
    return density * in_view * np.float32(_ATTENUATION_PER_MM)


def simulate_spect(
    thorax: Thorax,
    *,
    defects: Sequence[Defect] = (),
    resolution_mm: float = 14.0,
    tracer_outside: bool = False,
    hot_spots: bool = False,
    attenuation: bool = False,
    breathing_blur: bool = False,
    aligned: bool = False,
    low_dose_ct: bool = False,
    ct_mismatch_mm: float = 0.0,
    camera: Camera | None = None,
    progress: ProgressCallback | None = None,
) -> SpectStudy:
    """The SPECT is taken at 70% exhale with the patient moved; if `aligned`, exactly as the CT.

    The options are those of `simulate_patient`.

    Examples
    --------
    >>> study = lungreg.simulate_spect(lungreg.Thorax(spacing_mm=6))
    >>> round(sum(study.true_percent["perfusion"].values()))
    100
    """
    require_range("The resolution in mm", resolution_mm, 10, 30)
    if camera is not None and camera.attenuation_corrected and not attenuation:
        raise InputError("Without attenuation there is nothing to correct; set attenuation too.")
    require_range("ct_mismatch_mm", ct_mismatch_mm, -_MAX_MISMATCH_MM, _MAX_MISMATCH_MM)
    if ct_mismatch_mm and not (low_dose_ct and thorax.breath_mm):
        raise InputError("ct_mismatch_mm needs low_dose_ct and a breath; set both, or leave it out.")
    stages, random = Progress(progress), np.random.default_rng([thorax.seed, 1])
    rotation = Rotation.from_rotvec(random.uniform(-0.05, 0.05, 3)).as_matrix()
    pose = np.eye(4) if aligned else build_affine(rotation, random.uniform(-15, 15, 3) - rotation @ (0, 0, 10))
    phase = 0.0 if aligned else _BREATHING_PHASE
    phases = np.clip(phase + np.array([-0.25, 0, 0.25] if breathing_blur else [0]), 0, 1)

    stages(0, "Simulating the breath")
    ct, organs = thorax.ct(0), thorax.inner_organs
    grid = _CAMERA_GRID.transform(np.linalg.inv(pose))
    voxel_centres = grid.get_points().astype(np.float32)
    origins = [BreathingState(thorax.breath_mm * each).map_inner_to_inhale(voxel_centres) for each in phases]
    attenuation_map = _compute_attenuation_map(thorax, phase, grid) if attenuation else None
    ct_phase = phase - (ct_mismatch_mm and ct_mismatch_mm / thorax.breath_mm)
    assumed_map = _compute_attenuation_map(thorax, ct_phase, grid) if attenuation and ct_mismatch_mm else None
    scanner = SpectScanner(_CAMERA_GRID, attenuation_map, resolution_mm, camera or Camera(), assumed_map)

    images, truth = {}, {}
    for index, tracer in enumerate(_COUNTS):
        stages(0.2 + 0.4 * index, f"Simulating the {tracer}")
        activity = _compute_activity(organs, tracer, defects, tracer_outside)
        sums = np.bincount(organs.array.ravel(), activity.ravel(), 6)[1:6]
        if sums.sum() <= 0:
            raise InputError(f"The defects leave no {tracer} in the lungs; make them smaller or shallower.")
        truth[tracer] = dict(zip(LOBES, (100 * sums / sums.sum()).tolist(), strict=True))
        if hot_spots and tracer == "ventilation":
            voxels = organs.grid.index(_HOT_SPOTS_MM).round().astype(int)
            activity[tuple(voxels.T[::-1])] += _HOT_SPOT_FRACTION * sums.sum()
        smooth = organs.with_values(blur(activity, 1.5 / organs.grid.spacing)).pad(1)
        # The tracer moves with the tissue, so its concentration rises where the lung contracts.
        mean_activity = np.mean([sample(smooth, o) * compute_density_ratio(o, grid) for o in origins], axis=0)
        counts = scanner.acquire(mean_activity, _COUNTS[tracer], random)
        images[tracer] = counts.with_values(counts.array.round().clip(0, 65535).astype(np.uint16)).to_image()
    stages(1, "Simulating the perfusion")

    lobes, points = thorax.organs(0), thorax.landmarks()
    moved = apply_matrix(pose, thorax.move(points, phase))
    spect_ct = None
    if low_dose_ct:
        spect_ct = simulate_low_dose_ct(Volume.from_image(thorax.ct(ct_phase, seed=1)).transform(pose), random)
    return SpectStudy(
        ct, sitk.Mask(lobes, lobes <= 5), images["ventilation"], images["perfusion"], truth, points, moved, spect_ct
    )


def simulate_low_dose_ct(ct: Volume, random: np.random.Generator) -> sitk.Image:
    """Return `ct`, in HU on any grid, as a hybrid scanner's CT: axis-aligned, with thick slices and noise."""
    spacing = np.maximum(_LOW_DOSE_SPACING_MM, ct.grid.spacing.min())
    grid = Grid.from_points(ct.grid.corners, np.diag(spacing), -spacing[2])
    smoothed = ct.with_values(blur(ct.array, 0.3 * spacing / ct.grid.spacing))
    values = np.nan_to_num(warp(smoothed, grid).array, nan=-1000)
    values += _LOW_DOSE_NOISE_HU * random.standard_normal(grid.shape, np.float32)
    return Volume(values.round().clip(-1024).astype(np.int16), grid).to_image()


def simulate_example_study(thorax: Thorax, progress: ProgressCallback | None = None) -> SpectStudy:
    """The study of the demo and of the modules' examples."""
    return simulate_spect(thorax, defects=EXAMPLE_DEFECTS, progress=progress)
