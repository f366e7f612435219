"""The structure verdict and the propagated CTV, on simulated spherical tumours in real lungs."""

import itertools
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk

import lungreg
from lungreg.core.grid import Grid
from lungreg.core.structures.structure import Structure
from lungreg.core.volume import Volume
from lungreg.numerics.interpolation import sample
from lungreg.numerics.masks.distance_map import compute_depth_mm
from support import ImagePair, get_array

from . import changes, deep_breaths
from .harness import print_table

CTV_MARGIN_MM = 7
_DIAMETERS_MM = 14, 40, 20, 28, 24
_DIAMETER_RATIOS = 1, 0.8, 1, 1.2, 1, 0.6, 1.4  # later over earlier
_MIN_SEPARATION_MM = 65


class Tumour(NamedTuple):
    """Centres are in LPS mm. The fixed image is the later one."""

    fixed_centre: np.ndarray
    moving_centre: np.ndarray
    diameter_mm: float
    diameter_ratio: float


def compute_sphere_depth(grid, centre, diameter_mm):
    """The depth in mm below a sphere's surface, in a box of `grid` around it."""
    box = grid.crop_to_points(centre + np.outer([-1, 1], np.full(3, diameter_mm / 2 + 6)))
    return Volume(diameter_mm / 2 - np.linalg.norm(box.get_points() - centre, axis=-1), box)


def create_sphere(name, grid, centre, diameter_mm):
    depth = compute_sphere_depth(grid, centre, diameter_mm)
    return Structure.from_mask(name, depth.with_values(depth.array > 0))


def insert_tumours(image, spheres):
    """A copy of `image` with a solid sphere for each (centre, diameter in mm)."""
    ct = Volume(get_array(image).astype(np.float32), Grid.from_image(image))
    for centre, diameter_mm in spheres:
        depth = compute_sphere_depth(ct.grid, centre, diameter_mm)
        hu = ct.crop_to_points(depth.grid.corners).array
        hu += np.clip(0.5 + depth.array / ct.grid.spacing.mean(), 0, 1) * (np.maximum(hu, 35) - hu)
    return ct.to_image()


def add_tumours(pair, seed):
    """The pair with tumours at landmarks, some of which touch the pleura; and those tumours."""
    depths = []
    for image, points in zip(pair[:2], pair[2:], strict=True):
        lungs = Volume.from_image(lungreg.segment_lungs(image))
        depths.append(sample(lungs.with_values(compute_depth_mm(lungs.array > 0, lungs.grid)), points))
    tumours, depths_mm = [], np.minimum(*depths)
    for index in np.random.default_rng(seed).permutation(len(depths_mm)):
        number, centre = len(tumours) + 3 * seed, pair.fixed_points[index]
        diameter_mm, ratio = (values[number % len(values)] for values in (_DIAMETERS_MM, _DIAMETER_RATIOS))
        is_apart = all(np.linalg.norm(centre - each.fixed_centre) > _MIN_SEPARATION_MM for each in tumours)
        if is_apart and depths_mm[index] > 0.35 * diameter_mm:
            tumours.append(Tumour(centre, pair.moving_points[index], diameter_mm, ratio))
    fixed = insert_tumours(pair.fixed, [(t.fixed_centre, t.diameter_mm * t.diameter_ratio) for t in tumours])
    moving = insert_tumours(pair.moving, [(t.moving_centre, t.diameter_mm) for t in tumours])
    return ImagePair(fixed, moving, *pair[2:]), tumours


def generate_pairs(data, seeds):
    """(name, pair, tumours) for each seed and each kind of pair."""
    ct = sitk.ReadImage(data / "ct" / "patients" / "contrast.nrrd")
    breath = deep_breaths.read_breath(sorted((data / "breaths").glob("*.csv"))[3])
    pairs = {
        "Simulated breath": changes.read_changed_case(data, "unchanged"),
        "Simulated deep breath": deep_breaths.simulate_breath_pair(ct, *breath),
        "Real follow-up": ImagePair.read(data / "ct" / "followup"),
        "Real deep breath": ImagePair.read(data / "ct" / "deep_breaths" / "case_01"),
    }
    for seed, (name, original) in itertools.product(seeds, pairs.items()):
        pair, tumours = add_tumours(original, seed)
        yield name, pair, tumours
        if name == "Simulated breath":
            cbct = changes.simulate_cbct(pair, centre := np.median(pair.fixed_points, axis=0), 140, 200)
            offsets = np.array([each.fixed_centre - centre for each in tumours])
            is_seen = (np.hypot(*offsets.T[:2]) < 110) & (np.abs(offsets[:, 2]) < 70)
            yield "Simulated CBCT", cbct, list(itertools.compress(tumours, is_seen))


def measure_tumours(result, tumours):
    """For each tumour: whether it changed, whether its GTV and its CTV are named, and the CTV's volume ratio."""
    for each in tumours:
        sizes = {"GTV": each.diameter_mm, "CTV": each.diameter_mm + 2 * CTV_MARGIN_MM}
        sources = [create_sphere(name, result.moving_grid, each.moving_centre, mm) for name, mm in sizes.items()]
        gtv, ctv = result.carry(sources)
        names = [{f.values["name"] for f in s.quality.findings if f.code == "structure_changed"} for s in (gtv, ctv)]
        yield each.diameter_ratio != 1, "GTV" in names[0], "CTV" in names[1], ctv.volume_ml / sources[1].volume_ml


def run(data, programs):
    measurements = {}
    for name, pair, tumours in generate_pairs(data, seeds=(2, 3)):  # the thresholds were set on seeds 0 and 1
        measurements.setdefault(name, []).extend(measure_tumours(lungreg.register(*pair[:2]), tumours))
    rows = []
    for name, values in measurements.items():
        is_changed, *are_named, _ = np.array(values).T.astype(bool)
        groups = itertools.product(are_named, (is_changed, ~is_changed))
        rows.append((name, *(f"{is_named[group].sum()} of {group.sum()}" for is_named, group in groups)))
    columns = ["", "GTV: changed and named", "Unchanged and named", "CTV: changed and named", "Unchanged and named"]
    print_table("Simulated tumours whose diameter changes by 20 to 40%", columns, rows)
