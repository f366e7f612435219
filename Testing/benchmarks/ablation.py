"""What each stage of the registration gains: every row switches one off."""

from contextlib import nullcontext
from unittest.mock import patch

import numpy as np
import SimpleITK as sitk

import lungreg
from lungreg.core.grid import Grid, build_affine
from lungreg.core.volume import Volume
from lungreg.numerics.filters import resample_separable
from lungreg.phantom.breathing import BreathingState, compute_cage_depth
from lungreg.registration import methods, pfof, sliding
from lungreg.registration.flow import optical_flow, solver
from lungreg.segmentation.scan import PreparedScan
from support import ImagePair

from . import changes
from .harness import print_table
from .real_breaths import compute_scanned_lung_dice

_BUMP_MM, _BUMP_SIGMA_MM = 55.0, 70.0  # the wider sigma keeps the added deformation free of folds
_START_ERROR_MM = 62.0  # up to 50 mm the flow needs no wide search

VARIANTS = {
    "All stages": nullcontext,
    "No wide search": lambda: patch.object(pfof._ScanPair, "search_flow", lambda _: None),
    "Finest level at half the resolution": lambda: patch.object(
        pfof, "MAX_WORKING_VOXELS", pfof.MAX_WORKING_VOXELS / 8
    ),
    "Quadratic regulariser": lambda: patch.object(optical_flow, "_MIN_STIFFNESS", (1.0,) * 3),
    "No multigrid": lambda: patch.object(solver, "MIN_GRID_CELLS", np.inf),
    "One flow for cavity and wall": lambda: patch.multiple(
        pfof,
        _select_cavity=lambda scan: scan.foreground,
        join_flows=lambda _fixed, _moving, flows, grid: resample_separable(flows[0], grid),
    ),
    "No pose of the wall": lambda: patch.object(
        pfof, "find_wall_pose", lambda _fixed, _moving, _pyramids, pose, _seed: pose
    ),
    "Changed tissue is compared": lambda: patch.object(
        optical_flow,
        "find_non_corresponding_voxels",
        lambda fixed, warped: fixed.with_values(np.zeros(warped.shape, bool)),
    ),
    "The surface beside an effusion is compared": lambda: patch.object(pfof, "find_pleural_fluid", lambda *_: None),
    "No mass moves with the wall": lambda: patch.object(sliding, "_find_wall_masses", lambda *_: ()),
    "CBCT is treated as CT": lambda: patch.object(PreparedScan, "is_sharper_than", lambda *_: False),
}


def add_local_deformation(pair, seed):
    """A real pair whose moving image is deformed further, by a Gaussian bump around one of its landmarks."""
    random = np.random.default_rng(seed)
    centre, direction = random.choice(pair.moving_points), random.normal(size=3)

    def compute_shifts(points):
        weights = np.exp(-np.square(points - centre).sum(axis=-1, keepdims=True) / (2 * _BUMP_SIGMA_MM**2))
        return weights * direction * _BUMP_MM / np.linalg.norm(direction)

    nodes = Grid.from_points(Grid.from_image(pair.moving).corners, 8 * np.eye(3), 8)
    transform = sitk.DisplacementFieldTransform(Volume(compute_shifts(nodes.get_points()), nodes).to_image())
    points = pair.moving_points
    for _ in range(50):
        points = pair.moving_points - compute_shifts(points)
    inside = Grid.from_image(pair.moving).contains(points)
    moving = sitk.Resample(pair.moving, transform, sitk.sitkLinear, -1024)
    return ImagePair(pair.fixed, moving, pair.fixed_points[inside], points[inside])


def add_pleural_tumour(thorax, breath, *, on_the_wall):
    """The phantom with a tumour of 30 mm on the pleura, where the lung slips by 12 mm, and points inside it."""
    line = np.outer(np.arange(200, 50, -0.5), (-1, 0, 0)) - (0, 0, 10)
    fixed_centre = line[np.argmax(compute_cage_depth(line) > (5 if on_the_wall else 11))]
    with_wall, with_lung = fixed_centre.copy(), thorax.move(fixed_centre[None], 1)[0]
    for _ in range(30):
        with_wall += fixed_centre - BreathingState(thorax.breath_mm).map_wall_to_inhale(with_wall)
    assert np.linalg.norm(with_wall - with_lung) > 12
    centres, inside = (
        (fixed_centre, with_wall if on_the_wall else with_lung),
        np.random.default_rng(0).uniform(-8, 8, (50, 3)),
    )
    images = (
        changes.add_spherical_tumour(image, centre, 30)[0] for image, centre in zip(breath, centres, strict=False)
    )
    return ImagePair(*images, *(centre + inside for centre in centres))


def _measure_tre(pair):
    return pair.compute_mean_tre(lungreg.register(pair.fixed, pair.moving).transform)


def _measure_tre_from_distant_start(pair, seed):
    """The error if the pose were `_START_ERROR_MM` off, in a random direction."""
    direction, find_pose = np.random.default_rng(seed).normal(size=3), methods.find_pose
    shift = build_affine(np.eye(3), _START_ERROR_MM * direction / np.linalg.norm(direction))
    with patch.object(methods, "find_pose", lambda *scans, **options: find_pose(*scans, **options) @ shift):
        return _measure_tre(pair)


def run(data, programs):
    directory = data / "ct" / "deep_breaths"
    with_landmarks = [ImagePair.read(directory / f"case_{name}") for name in ("01", "03")]
    deformed = [add_local_deformation(pair, seed) for pair in with_landmarks for seed in range(2)]
    thorax = lungreg.Thorax(spacing_mm=3, breath_mm=25)
    simulated = [changes.read_changed_case(data, name) for name in ("effusion", "consolidation", "cone_beam")]
    simulated.append(add_pleural_tumour(thorax, (thorax.ct(0), thorax.ct(1)), on_the_wall=True))

    def measure_row(name):
        with VARIANTS[name]():
            cases = [directory / f"case_{number}" for number in ("09", "14")]
            results = [lungreg.register(case / "fixed.nrrd", case / "moving.nrrd") for case in cases]
            dice = np.mean([compute_scanned_lung_dice(c, r.transform) for c, r in zip(cases, results, strict=True)])
            return (
                name,
                *(f"{_measure_tre(pair):.2f}" for pair in with_landmarks),
                f"{dice:.3f}",
                f"{np.mean([result.quality.figures['wall_match'] for result in results]):.2f}",
                f"{np.mean([_measure_tre(pair) for pair in deformed]):.2f}",
                f"{np.mean([_measure_tre_from_distant_start(with_landmarks[1], seed) for seed in range(3)]):.2f}",
                *(f"{_measure_tre(pair):.2f}" for pair in simulated),
            )

    columns = ["", "TRE 01", "TRE 03", "Dice 09, 14", "Wall match 09, 14", "01 and 03, deformed further"]
    columns += ["03, from 62 mm off", "Effusion", "Consolidation", "CBCT", "Tumour on the wall"]
    print_table("Ablation: mean landmark error in mm, unless stated", columns, map(measure_row, VARIANTS))
