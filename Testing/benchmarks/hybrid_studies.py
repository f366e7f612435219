"""Simulated SPECT/CT and PET/CT studies of real CTs under real breaths. Each study follows from its number.

The lobes are model-labelled, by `segment_lobes`. The segments are sectors of them around the hilum.
"""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import SimpleITK as sitk
from scipy import ndimage
from scipy.cluster.vq import kmeans2
from scipy.spatial.transform import Rotation

import lungreg
from lungreg.core.grid import Grid, build_affine
from lungreg.core.volume import Volume
from lungreg.models.breaths import STANDARD_CONTROL_GRID, compute_chest_normalization
from lungreg.numerics.fields import invert_field
from lungreg.numerics.filters import blur, resample_separable
from lungreg.numerics.interpolation import sample, sample_nearest
from lungreg.numerics.mapping import Mapping
from lungreg.phantom.settings import Camera
from lungreg.phantom.study import SpectScanner, simulate_low_dose_ct
from lungreg.segmentation.lobe_names import LOBES

from . import cohort

CT_FILES = (
    *(f"ct/deep_breaths/case_{number}/fixed.nrrd" for number in ("01", "03", "09", "14")),
    *(f"ct/patients/{name}.nrrd" for name in ("contrast", "apical_tumour")),
)
SEGMENT_NUMBERS = (1, 2, 3, 4, 5), (6, 8, 9, 10), (1, 2, 3), (4, 5), (6, 7, 8, 9, 10)
SEGMENT_NAMES = [f"{lobe[0]}S{n}" for lobe, numbers in zip(LOBES, SEGMENT_NUMBERS, strict=True) for n in numbers]
SEGMENT_LOBES = np.repeat(np.arange(5), [len(numbers) for numbers in SEGMENT_NUMBERS])
DISEASES = "none", "segments", "lobe", "emboli", "patchy", "segments", "lobes"
_VOXEL_MM = 2.0


@dataclass
class HybridStudy:
    images: dict  # the arguments of `fuse`: ct, lobes and the tracers
    spect_ct: sitk.Image
    segments: list
    truth: dict  # percent, by tracer and lobe
    segment_truth: dict  # percent, by tracer: an array in the order of SEGMENT_NAMES
    fold: int
    protocol: dict


@cache
def load_patient(data, index):
    """Return a CT at 2 mm with a margin of air, and its label map of 19 segments."""
    ct = Volume.from_image(lungreg.read_image(data / CT_FILES[index])).to_axis_aligned()
    lobes = Volume.from_image(lungreg.segment_lobes(ct).label_map).to_axis_aligned()
    box = Grid.from_points(lobes.grid.get_points(lobes.array > 0)[::50], np.eye(3))
    grid = Grid.from_centre(np.array([440, 380, box.extent_mm[2] + 60]) // _VOXEL_MM, np.eye(3) * _VOXEL_MM, box.centre)
    points = grid.get_points().astype(np.float32)
    values = resample_separable(ct.with_values(ct.array.clip(-1000)), grid).array
    values[:, ~ct.grid.contains(points[len(points) // 2])] = -1000
    labels, segments = sample_nearest(lobes, points), np.zeros(grid.shape, np.uint8)
    for index, numbers in enumerate(SEGMENT_NUMBERS):
        offsets = points[labels == index + 1] - box.centre - (30 if index < 2 else -30, 0, 10)
        directions = offsets / np.linalg.norm(offsets, axis=1, keepdims=True).clip(1)
        centres = kmeans2(directions[::100], len(numbers), minit="++", rng=0)[0]
        nearest = (directions @ centres.T - np.square(centres).sum(axis=1) / 2).argmax(axis=1)
        segments[labels == index + 1] = 1 + np.searchsorted(SEGMENT_LOBES, index) + nearest
    grid = grid.transform(build_affine(np.eye(3), -box.centre))
    return Volume(values, grid), Volume(segments, grid)


def add_effusion(ct, segments, is_right, thickness_mm):
    """Return `ct` and the label map `segments` with fluid behind one lung, which it compresses; and its mL.

    The fluid is thickest at the most dependent part of each slice, and thins towards the apex.
    """
    lung = np.isin(segments.array, 1 + np.flatnonzero((SEGMENT_LOBES > 1) == is_right))
    spacing_mm, rows = segments.grid.spacing[1], np.arange(lung.shape[1], dtype=np.float32)[:, None]
    is_covered = lung.any(axis=1, keepdims=True)
    wall = (lung * rows).max(axis=1, keepdims=True)
    slices = np.flatnonzero(is_covered.any(axis=(1, 2)))
    height = ((np.arange(len(lung)) - slices[0]) / len(slices)).clip(0, 1)[:, None, None]
    above_lowest_mm = (wall.max() - wall) * spacing_mm
    thickness = thickness_mm * (1 - 0.7 * height**2) * (1 - above_lowest_mm / (40 + 2 * thickness_mm)).clip(0)
    thickness = ndimage.gaussian_filter(thickness * is_covered, (2, 0, 2)) * is_covered / spacing_mm
    depth = wall - thickness - rows  # in voxels, in front of the fluid
    is_fluid = lung & (depth < 0)
    shift = thickness * np.exp(-depth.clip(0) * spacing_mm / 45) * lung
    source_rows = np.minimum(rows + shift, np.maximum(wall, rows)).round().astype(int)
    values, labels = (np.take_along_axis(volume.array, source_rows, axis=1) for volume in (ct, segments))
    values = np.minimum((values + 1000) * (1 + shift * spacing_mm / 45) - 1000, np.maximum(values, 0))
    values[is_fluid], labels[is_fluid] = 10, 0
    volume_ml = is_fluid.sum() * ct.grid.voxel_mm3 / 1000
    return ct.with_values(values.astype(np.float32)), segments.with_values(labels), volume_ml


def _load_breath(data, index, points):
    """Return a real breath, scaled to the lungs' `points`, in which the back of the upper lungs stays in place."""
    standard = compute_chest_normalization(points)
    vectors = (cohort.compute_breath_field(data, index) / standard.diagonal()[:3]).astype(np.float32)
    field = Volume(vectors, STANDARD_CONTROL_GRID.transform(np.linalg.inv(standard)))
    is_fixed = (points[:, 1] > np.percentile(points[:, 1], 70)) & (points[:, 2] > np.percentile(points[:, 2], 70))
    return field.with_values(field.array - sample(field, points[is_fixed]).mean(axis=0))


def _build_mapping(field, pose, grid):
    """From the scanner's points to the CT's."""
    inverse = invert_field(field, grid.transform(np.linalg.inv(pose)).with_spacing(10))
    return Mapping(inverse, before=np.linalg.inv(pose))


def _deform_ct(ct, lung_mask, mapping, grid):
    """The lungs keep their mass, and the body continues beyond the CT's slices."""
    lungs = np.nan_to_num(mapping.resample(ct.with_values(lung_mask), grid).array)
    padded = Grid.from_centre(np.add(ct.grid.size, (0, 0, 120)), ct.grid.axes, ct.grid.centre)
    extended = Volume(np.pad(ct.array, ((60, 60), (0, 0), (0, 0)), mode="edge"), padded)
    values = np.nan_to_num(mapping.resample(extended, grid).array, nan=-1000)
    ratio = lung_mask.sum() * ct.grid.voxel_mm3 / (lungs.sum() * grid.voxel_mm3)
    return Volume(values + (values + 1000) * lungs * (-values / 800).clip(0, 1) * np.float32(ratio - 1), grid)


def _to_attenuation(ct, grid, water_per_mm):
    density = (resample_separable(ct, grid).array / 1000 + 1).clip(0)
    return np.minimum(density, 0.5 + density / 2) * np.float32(water_per_mm)


def _sample_protocol(random, is_pet):
    if is_pet:
        iterations, smoothing_mm = int(random.choice([3, 4, 6])), random.uniform(4, 7)
        camera = Camera(scatter=random.uniform(0, 0.3), views=112, iterations=iterations, subsets=8)
        camera = replace(camera, smoothing_mm=smoothing_mm, attenuation_corrected=random.random() < 0.25)
        return {"voxel_mm": 4.07, "resolution_mm": np.hypot(smoothing_mm, 7), "camera": camera}
    while (protocol := cohort.sample_protocol(random))["kind"] == "blurred":
        pass
    return protocol


def simulate_hybrid_study(data, number, *, effusion_mm=0.0, is_pet=False, tracers=cohort.TRACERS):
    """In half of the studies the scanner's CT is up to 0.35 of a forced breath from the SPECT's mean state."""
    random = np.random.default_rng([number, 1])
    ct, segments = load_patient(data, number % len(CT_FILES))
    points, protocol = segments.grid.get_points(segments.array > 0)[::20], _sample_protocol(random, is_pet)
    later_ct, later_segments = ct, segments
    if effusion_mm:
        later_ct, later_segments, protocol["effusion_ml"] = add_effusion(ct, segments, number % 3 > 0, effusion_mm)

    index = int(random.integers(len(cohort.load_breaths(data))))
    other_index = (index + cohort.FOLDS) % (len(cohort.load_breaths(data)) // cohort.FOLDS * cohort.FOLDS)
    breath, other_breath = (_load_breath(data, each, points) for each in (index, other_index))
    depth, protocol["mismatch"] = (
        random.uniform(0.4, 0.9),
        random.uniform(-0.15, 0.35) * (number // 6 % 2 == number % 2),
    )
    rotation = Rotation.from_rotvec(random.normal(0, 0.03, 3)).as_matrix()
    pose, voxel_mm = build_affine(rotation, random.uniform(-15, 15, 3)), protocol["voxel_mm"]
    grid = Grid.from_centre(np.array([450, 450, 370]) // voxel_mm, np.eye(3) * voxel_mm, 0)
    ct_grid, lung_mask = grid.with_spacing(2.2), later_segments.array > 0
    # The mismatch is not along the diagnostic CT's breath alone: a third of it is another person's.
    mismatch = np.float32(protocol["mismatch"] / 3) * (2 * breath.array + other_breath.array)
    mappings = [
        _build_mapping(breath.with_values(np.float32(depth) * breath.array - m), pose, grid) for m in (0, mismatch)
    ]
    states = [_deform_ct(later_ct, lung_mask, mapping, ct_grid) for mapping in mappings]
    maps = [_to_attenuation(state, grid, 0.0096 if is_pet else 0.0153) for state in states]
    scanner = SpectScanner(grid, maps[0], protocol["resolution_mm"], protocol["camera"], maps[1], is_pet=is_pet)

    fine_grid = grid.upsample(2)
    labels = sample_nearest(later_segments, mappings[0].move(fine_grid.get_points().astype(np.float32)))
    blocks = labels.reshape(grid.shape[0], 2, grid.shape[1], 2, grid.shape[2], 2).transpose(1, 3, 5, 0, 2, 4)
    parts = np.array([np.sum(blocks.reshape(8, *grid.shape) == n, 0, np.uint8) for n in range(1, 20)]) / np.float32(8)
    lobes = np.array([parts[index == SEGMENT_LOBES].sum(axis=0) for index in range(5)])
    protocol["disease"] = disease = DISEASES[number % len(DISEASES)]
    lobe_labels = segments.with_values(np.append(0, SEGMENT_LOBES + 1).astype(np.uint8)[segments.array])
    images = {"ct": ct.with_values(ct.array.round().astype(np.int16)).to_image(), "lobes": lobe_labels.to_image()}
    truth, segment_truth, lungs = {}, {}, lobes.sum(axis=0)
    heights = grid.to_physical(np.outer(np.arange(grid.size[2]), (0, 0, 1)))[:, 2, None, None]
    basal = ((heights[lungs.any(axis=(1, 2))].max() - heights).clip(0, 250) / 250).astype(np.float32)
    activities = list(cohort.simulate_activities(lobes, grid, disease, random))
    levels = np.where(random.random(19) < random.uniform(0.15, 0.6), random.uniform(0.05, 0.4), 1).astype(np.float32)
    tidal_mm, count = random.uniform(1, 6), random.uniform(0.4e6, 1.5e6) * (10 if is_pet else 1)
    for tracer, by_lobe in zip(cohort.TRACERS, activities, strict=True):
        if tracer not in tracers:
            continue
        by_segment = parts * (by_lobe / lobes.clip(1e-6))[SEGMENT_LOBES]
        if disease == "segments" and tracer == "perfusion":
            by_segment *= levels[:, None, None, None]
        sums, activity = by_segment.sum(axis=(1, 2, 3), dtype=float), by_segment.sum(axis=0)
        segment_truth[tracer] = 100 * sums / sums.sum()
        truth[tracer] = dict(zip(LOBES, np.bincount(SEGMENT_LOBES, segment_truth[tracer]).tolist(), strict=True))
        activity += basal * (blur(activity, np.array([0, 0, tidal_mm]) / grid.spacing) - activity)
        counts = count * (1 if tracer == "ventilation" else 4)
        images[tracer] = scanner.acquire(activity.clip(0), counts, random).to_image()
    masks = {name: segments.with_values(segments.array == n) for n, name in enumerate(SEGMENT_NAMES, 1)}
    regions = [lungreg.Structure.from_mask(name, mask) for name, mask in masks.items()]
    spect_ct = simulate_low_dose_ct(states[1], random)
    return HybridStudy(images, spect_ct, regions, truth, segment_truth, index % cohort.FOLDS, protocol)
