"""Simulated V/Q studies of real lobes and real breaths, under cameras of many kinds.

Each study follows from its number. Its breath is left out of the model that it is fused with.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

import lungreg
from lungreg.core.grid import Grid, build_affine
from lungreg.core.progress import Progress
from lungreg.core.volume import Volume
from lungreg.models.breaths import (
    STANDARD_CONTROL_GRID,
    compute_breath_fields,
    compute_chest_normalization,
    mirror_field,
)
from lungreg.numerics.fields import invert_field
from lungreg.numerics.filters import FWHM_SIGMAS, blur, resample_separable
from lungreg.numerics.interpolation import sample
from lungreg.numerics.mapping import Mapping
from lungreg.phantom.settings import Camera
from lungreg.phantom.study import SpectScanner
from lungreg.segmentation.lobe_names import LOBES

FOLDS = 4
TRACERS = ("ventilation", "perfusion")
DISEASES = ("none", "lobe", "lobes", "lung", "sphere", "emboli", "emboli", "patchy", "patchy")
_WATER_PER_MM = 0.0153


@dataclass
class Study:
    images: dict  # the arguments of `fuse`
    truth: dict  # percent, by tracer and lobe
    ct_points: np.ndarray
    spect_points: np.ndarray
    fold: int
    corrected: bool
    protocol: dict


@cache
def load_breaths(data):
    tables = [np.loadtxt(p, delimiter=",", skiprows=1) for p in sorted(data.glob("breaths/*.csv"))]
    return [(table[:, :3], table[:, 3:]) for table in tables]


@cache
def compute_breath_field(data, index):
    return compute_breath_fields(load_breaths(data)[index : index + 1], Progress(None))[0][0]


@cache
def train_fold_model(data, fold):
    """Trained like the built-in one, without this fold's breaths."""
    training = [breath for index, breath in enumerate(load_breaths(data)) if index % FOLDS != fold]
    return lungreg.train_model(breaths=training, variance=0.99, mirror=True)


def _load_lobes(data, number):
    """At 3 mm, with a margin for a trunk and arms."""
    files = sorted(data.glob("lobes/*.nrrd"))
    labels = Volume.from_image(sitk.ReadImage(files[number % len(files)])).to_axis_aligned()
    labels = labels.crop((slice(None, None, 2),) * 3)
    labels = labels.crop_to_points(Grid.from_points(labels.grid.get_points(labels.array > 0), labels.grid.axes).corners)
    margin = (34, 28, 10)
    grid = Grid.from_centre(np.add(labels.grid.size, 2 * np.array(margin)), labels.grid.axes, 0)
    return Volume(np.pad(labels.array, [(n, n) for n in margin[::-1]]), grid)


def _get_coordinates(grid, origin=(0, 0, 0)):
    """x, y and z of an axis-aligned grid, ready to broadcast."""
    indices = np.indices(grid.shape, sparse=True)[::-1]
    return [(grid.origin[a] + grid.spacing[a] * indices[a] - origin[a]).astype(np.float32) for a in range(3)]


def _simulate_trunk(lobes, points, random):
    """Density in the CT, and the arms that only the SPECT may have beside it."""
    x, y, z = _get_coordinates(lobes.grid)
    power, half = random.uniform(2.2, 3.2), np.abs(points).max(axis=0)
    scale = ((np.abs(points[:, :2] / half[:2]) ** power).sum(axis=1) ** (1 / power)).max()
    wall = random.uniform(14, 45)
    across, deep = half[:2] * scale + wall * random.uniform(0.8, 1.2, 2)
    body = (np.abs(x / across) ** power + np.abs(y / deep) ** power < 1) & (z < np.inf)
    if random.random() < 0.4:  # breasts
        size = random.uniform(35, 60)
        body |= (np.abs(x) - 75) ** 2 + (y + deep - 15) ** 2 + (z + 15) ** 2 < size**2
    spine = x**2 + (y - 0.55 * half[1]) ** 2 < 20**2
    density = body * np.float32(random.uniform(0.95, 1.03)) + np.float32(0.25) * spine
    density[lobes.array > 0] = random.uniform(0.1, 0.25)
    arms = ((np.abs(x) - across - 25) ** 2 + y**2 < 42**2) & ~body
    return density, arms * (random.random() < 0.15)


def _simulate_ct(density, lobes, points, random):
    """A quarter have a field of view that cuts the body."""
    ct = lobes.with_values((1000 * density - 1000).astype(np.int16))
    cut = random.choice(["", "square", "circle"], p=[0.75, 0.125, 0.125])
    if cut == "square":
        ct = ct.crop_to_points(Grid.from_points(points, np.eye(3), random.uniform(6, 20)).corners)
    elif cut == "circle":
        radius = np.hypot(*points[:, :2].T).max() + random.uniform(6, 20)
        x, y, _ = _get_coordinates(ct.grid)
        ct.array[:, (x**2 + y**2 > radius**2)[0]] = random.choice([-1024, -3024])
        ct = ct.crop_to_points(np.outer([-1, 1], [radius, radius, 1000]))
    return ct, cut


def _generate_smooth_noise(grid, length_mm, random):
    coarse = grid.with_spacing(length_mm)
    noise = blur(random.standard_normal(coarse.shape, np.float32), 1.0)
    return resample_separable(Volume(noise / noise.std(), coarse), grid).array


def simulate_activities(fractions, grid, disease, random):
    """For each tracer [lobe, z, y, x], in the SPECT's space."""
    lungs = fractions.sum(axis=0)
    points = grid.get_points(lungs > 0.5)
    centroid = points.mean(axis=0)
    x, y, z = _get_coordinates(grid, centroid)
    cold = {"lobe": [random.integers(5)], "lobes": [0, 2], "lung": [[0, 1], [2, 3, 4]][random.integers(2)]}
    spot, radius = random.choice(points) - centroid, random.uniform(25, 55)
    affected = [TRACERS, TRACERS, TRACERS[:1], TRACERS[1:]][random.integers(4)]
    affected = TRACERS[1:] if disease == "emboli" else affected
    shared, levels = _generate_smooth_noise(grid, random.uniform(9, 22), random), random.normal(0, 0.15, 5)
    interior = blur(lungs, 15 / grid.spacing)
    for tracer in TRACERS:
        gravity = random.uniform(0, 0.006 if tracer == "perfusion" else 0.003)
        roughness = random.uniform(0.3, 0.7) if disease == "patchy" else random.uniform(0, 0.2)
        texture = 0.8 * shared + 0.6 * _generate_smooth_noise(grid, 15, random)
        trend = gravity * y + random.normal(-0.0005, 0.001) * z + random.normal(0.05, 0.15) * interior
        gain = np.exp(trend + roughness * texture, dtype=np.float32)
        lobe_levels = np.exp(levels + random.normal(0, 0.1, 5))
        if tracer in affected:
            lobe_levels[cold.get(disease, [])] *= random.uniform(0, 0.2)
            if disease == "sphere":
                gain[(x - spot[0]) ** 2 + (y - spot[1]) ** 2 + (z - spot[2]) ** 2 < radius**2] *= 0.1
            for _ in range(random.integers(2, 7) * (disease == "emboli")):
                tip = random.choice(points) - centroid
                hilum = np.array([35 * np.sign(tip[0]), 0, 10])
                direction = ((tip - hilum) / np.linalg.norm(tip - hilum)).astype(np.float32)
                arms = [p - np.float32(h) for p, h in zip((x, y, z), hilum, strict=True)]
                along = sum(a * w for a, w in zip(arms, direction, strict=True))
                min_cosine = np.cos(random.uniform(0.25, 0.55))
                gain[(along > 15) & (along**2 > min_cosine**2 * sum(a**2 for a in arms))] *= 0.1
        yield fractions * lobe_levels.astype(np.float32)[:, None, None, None] * gain


def _simulate_extrapulmonary_activity(grid, lungs, random):
    """Return activity relative to the lungs' total, in a stomach and in spots on the airways."""
    points, activity = grid.get_points(lungs > 0.5), np.zeros(grid.shape, np.float32)
    centroid = points.mean(axis=0)
    left = points[np.linalg.norm(points[:, :2] - centroid[:2] - (60, -10), axis=1) < 40]
    blobs = []
    if random.random() < 0.3 and len(left):
        centre = [centroid[0] + 50, centroid[1] - 15, np.percentile(left[:, 2], 2) - 35]
        blobs.append((centre, 16, random.uniform(0.01, 0.08)))
    central = points[np.linalg.norm(points - centroid, axis=1) < 65]
    for _ in range(random.integers(1, 7) * (random.random() < 0.35)):
        centre = centroid + random.normal((0, 0, 25), (18, 5, 15))
        if len(central) and random.random() < 0.6:  # in a lobar or segmental bronchus
            centre = random.choice(central)
        blobs.append((centre, random.uniform(2, 6), random.uniform(0.003, 0.025)))
    for centre, sigma, fraction in blobs:
        x, y, z = (np.exp(-0.5 * (axis / sigma) ** 2) for axis in _get_coordinates(grid, centre))
        activity += (fraction * x / x.sum()) * (y / y.sum()) * (z / z.sum())
    return activity


def sample_protocol(random):
    """An eighth are only blurred, as if the reconstruction had modelled all but the scatter."""
    kind = random.choice(["uncorrected", "corrected", "blurred"], p=[0.6, 0.275, 0.125])
    butterworth, voxel_mm = (random.random() < 0.6, random.choice([4.42, 4.8, 6.8], p=[0.4, 0.45, 0.15]))
    back_projected = kind == "uncorrected" and random.random() < 0.1
    camera = Camera(
        scatter=random.uniform(0, 0.08) if random.random() < 0.2 else random.uniform(0.15, 0.38),
        scatter_mm=random.uniform(50, 120),
        tissue_scatter=min(random.uniform(0, 1.5), 1),
        views=60,
        iterations=0 if back_projected else int(random.choice([2, 2, 3, 4, 6])),
        subsets=int(random.choice([6, 10, 10, 15])),
        attenuation_corrected=kind == "corrected",
        smoothing_mm=0.0 if butterworth else random.uniform(6, 13),
        butterworth_per_cm=random.uniform(0.35, 0.7) if butterworth else None,
    )
    resolution_mm = np.sqrt(random.uniform(9, 20) ** 2 + camera.smoothing_mm**2 + voxel_mm**2)
    return {"kind": str(kind), "voxel_mm": voxel_mm, "resolution_mm": resolution_mm, "camera": camera}


def simulate_cohort_study(data, number):
    random = np.random.default_rng(number)
    lobes, protocol = _load_lobes(data, number), sample_protocol(random)
    points = lobes.grid.get_points(lobes.array > 0)[::7]
    density, arms = _simulate_trunk(lobes, points, random)
    ct, protocol["cut"] = _simulate_ct(density, lobes, points, random)

    breath = int(random.integers(len(load_breaths(data))))
    field, standard = compute_breath_field(data, breath), compute_chest_normalization(points)
    field = (mirror_field(field) if random.random() < 0.5 else field) / standard.diagonal()[:3]
    field = Volume(field.astype(np.float32), STANDARD_CONTROL_GRID.transform(np.linalg.inv(standard)))
    depth, tidal = random.uniform(0.4, 1.05), random.uniform(0.05, 0.25)
    rotation = Rotation.from_rotvec(random.normal(0, 0.04, 3)).as_matrix()
    pose = build_affine(rotation, random.uniform(-15, 15, 3))
    grid = Grid.from_centre(np.array([450, 450, 370]) // protocol["voxel_mm"], np.eye(3) * protocol["voxel_mm"], 0)
    field_grid = grid.transform(np.linalg.inv(pose)).with_spacing(12)
    inverse = invert_field(field.with_values(depth * field.array), field_grid)
    mapping = Mapping(inverse, before=np.linalg.inv(pose))

    def resample_values(values):
        return np.nan_to_num(mapping.resample(lobes.with_values(values), grid).array)

    fractions = np.array([resample_values(lobes.array == label) for label in range(1, 6)])
    lungs, is_lung = fractions.sum(axis=0), lobes.array > 0
    # The back stays on the table. The rest of the skin may follow the lungs only in part.
    mean = -depth * sample(field, points[points[:, 1] > np.percentile(points[:, 1], 90)]).mean(axis=0)
    skin = inverse.with_values(mean + np.float32(random.uniform(0.5, 1.1)) * (inverse.array - mean))
    trunk = lobes.with_values(np.where(is_lung, np.float32(1), density + arms))
    attenuation = Mapping(skin, before=mapping.before).resample(trunk, grid).array
    valid_slices = np.flatnonzero(~np.isnan(attenuation[:, grid.size[1] // 2, grid.size[0] // 2]))[3:-3]
    attenuation = np.nan_to_num(attenuation[np.arange(len(attenuation)).clip(valid_slices[0], valid_slices[-1])])
    attenuation = attenuation * (1 - lungs) + np.float32(density[is_lung][0] * random.uniform(1, 1.4)) * lungs
    attenuation *= np.float32(_WATER_PER_MM)
    scanner = SpectScanner(grid, attenuation, protocol["resolution_mm"], protocol["camera"])

    protocol["disease"] = disease = str(random.choice(DISEASES))
    images, truth = {"ct": ct.to_image(), "lobes": lobes.to_image()}, {}
    heights = _get_coordinates(grid)[2]
    low = (heights[lungs.any(axis=(1, 2))].max() - heights).clip(0, 250) / 250
    for tracer, activity in zip(TRACERS, simulate_activities(fractions, grid, disease, random), strict=True):
        sums, activity = activity.sum(axis=(1, 2, 3), dtype=float), activity.sum(axis=0)
        truth[tracer] = dict(zip(LOBES, (100 * sums / sums.sum()).tolist(), strict=True))
        if tracer == "ventilation":
            activity += activity.sum() * _simulate_extrapulmonary_activity(grid, lungs, random)
        # Breathing blurs the bases most.
        activity += low * (blur(activity, np.array([0, 0, 25 * tidal]) / grid.spacing) - activity)
        counts = random.uniform(0.4e6, 1.5e6) * (1 if tracer == "ventilation" else 4)
        if protocol["kind"] == "blurred":
            sigma = protocol["resolution_mm"] / FWHM_SIGMAS / grid.spacing
            camera = protocol["camera"]
            halo = blur(activity, camera.scatter_mm / FWHM_SIGMAS / grid.spacing)
            activity += np.float32(camera.scatter / (1 - camera.scatter)) * halo
            expected = blur(activity * (counts / activity.sum()), 0.85 * sigma)
            image = Volume(blur(random.poisson(expected.clip(0)), 0.53 * sigma), grid)
        else:
            image = scanner.acquire(activity.clip(0), counts, random)
        images[tracer] = image.to_image()
    landmarks = random.choice(points, 300)
    moved = Mapping(after=pose).move(landmarks + depth * sample(field, landmarks))
    return Study(images, truth, landmarks, moved, breath % FOLDS, protocol["kind"] != "uncorrected", protocol)
