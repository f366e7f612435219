"""DVHs of contours and masks against analytic values, including the minimum and maximum dose."""

from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage

from benchmarks import dvh as benchmark
from dicom_samples import format_decimal_strings, make_square_contours, write_dose, write_structure_set
from LungFusionLib.worker.exchange import Exchange
from lungreg import Structure, dose_statistics, read_dose, read_structures
from lungreg.core.grid import Grid, build_affine
from lungreg.core.structures.trapezoids import TrapezoidIndex, compute_areas, quantize_trapezoids
from lungreg.core.volume import Volume
from lungreg.io.dicom.structures.polygons import decompose_plane
from lungreg.numerics.interpolation import sample
from support import DIRECTIONS


def create_linear_dose(gradient, direction="plain"):
    """100 Gy at the origin; `gradient` is in Gy/mm."""
    grid = Grid.from_centre((45, 37, 31), DIRECTIONS[direction] * (2.0, 2.5, 3.0), (0, 0, 0))
    return Volume((100 + grid.get_points() @ gradient).clip(0).astype(np.float32), grid).to_image()


def create_circle(radius, z, centre=(0, 0)):
    angles = np.linspace(0, 2 * np.pi, 180, endpoint=False)
    xy = centre + radius * np.column_stack([np.cos(angles), np.sin(angles)])
    return np.column_stack([xy, np.full(len(xy), z)])


def read_contours(directory, contours):
    return read_structures(write_structure_set(directory / "rs.dcm", {"Part": contours}))[0]


def measure_dose(dose, structure):
    return dose_statistics(dose, [structure], dose_unit="Gy")[structure.name]


@pytest.mark.parametrize(
    ("shape", "contour_mm", "dose_mm", "axis", "shift"),
    [
        ("cylinder", 0.2, 2, 1, 0),
        ("rotated cone", 0.2, 0.4, 2, 0),
        *((shape, 1, 1, 1, 0) for shape in benchmark.SHAPES),
        *((shape, 3, 3, 2, 0.5) for shape in benchmark.SHAPES),
    ],
)
def test_analytic_solids(tmp_path, shape, contour_mm, dose_mm, axis, shift):
    case = benchmark.DvhCase(shape, contour_mm, dose_mm, axis, (shift,) * 3)
    errors = dict(zip(benchmark.METRICS, np.abs(benchmark.measure_errors(case, tmp_path)), strict=True))
    assert max(errors.values()) < 2, errors
    assert max(errors["Dmin"], errors["Dmax"]) < 0.01


@pytest.mark.parametrize("shape", ["sphere", "cone", "rotated cylinder"])
@pytest.mark.parametrize("tip_width_mm", [0, 0.3])
def test_tips_of_zero_or_subpixel_width(tmp_path, shape, tip_width_mm):
    case = benchmark.DvhCase(shape, 3, 3, benchmark.SUPERIOR_INFERIOR, tip_width_mm=tip_width_mm)
    assert np.abs(benchmark.measure_errors(case, tmp_path)).max() < benchmark.TOLERANCE_PERCENT


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_a_thin_end_contour_sets_the_maximum_dose(tmp_path, direction):
    rotation = DIRECTIONS[direction]
    contours = [*make_square_contours(5, range(-9, 10, 3)), make_square_contours(5, [12])[0] * (0.03, 1, 1)]
    structure = read_contours(tmp_path, [contour @ rotation.T for contour in contours])
    result = measure_dose(create_linear_dose(rotation[:, 2], "oblique"), structure)
    assert (result.min_gy, result.max_gy) == pytest.approx((89.5, 113.5), abs=0.005)
    assert result.volume_ml == pytest.approx(2.109, rel=1e-3)
    heights = structure.mask.grid.get_points(structure.mask.array) @ rotation[:, 2]
    assert heights.max() == pytest.approx(12, abs=0.005)


def test_a_tiny_island_stays_in_the_mask_and_sets_the_maximum_dose(tmp_path):
    structure = read_contours(
        tmp_path, make_square_contours(5, [0, 3, 6, 9]) + make_square_contours(0.05, [3], (20, 0))
    )
    assert ndimage.label(structure.mask.array)[1] == 2
    result = measure_dose(create_linear_dose([1, 0, 0.5]), structure)
    assert result.max_gy == pytest.approx(100 + 20.05 + 0.5 * 4.5, abs=0.005)


def test_a_thin_slab_among_thick_ones_stays_in_the_mask(tmp_path):
    heights = [0, 5, 10, 15, 15.2, 15.4, 20.4, 25.4, 30.4]
    contours = [make_square_contours(2, [z], (10 * (z == 15.2), 0))[0] for z in heights]
    mask = read_contours(tmp_path, contours).mask
    assert mask.grid.get_points(mask.array)[:, 0].max() > 10


def test_an_isolated_point_contour_is_ignored(tmp_path):
    point_contours = make_square_contours(0, [9], (30, 0)) + make_square_contours(0, [15])
    structure = read_contours(tmp_path, make_square_contours(5, [0, 3, 6]) + point_contours)
    assert measure_dose(create_linear_dose([0, 0, 1]), structure).max_gy == pytest.approx(107.5)


@pytest.mark.parametrize("spacing_mm", [0.05, 0.1, 0.2])
def test_close_planes_stay_distinct(tmp_path, spacing_mm):
    heights = np.arange(spacing_mm / 2 - 2, 2, spacing_mm)
    structure = read_contours(tmp_path, [create_circle(np.sqrt(4 - z**2), z) for z in heights])
    assert 1000 * structure.volume_ml == pytest.approx(4 / 3 * np.pi * 8, rel=0.005)


def test_an_oblique_gradient_sees_no_slab_corners(tmp_path):
    """A frustum with radii of 12 and 3 mm; the dose is constant along one line of its side."""
    structure = read_contours(tmp_path, [create_circle(12 - z, z) for z in (0, 3, 6, 9)])
    result = measure_dose(create_linear_dose([1, 0, 1.0]), structure)
    assert result.max_gy == pytest.approx(113.5, abs=0.01)  # the edge of the upper cap
    assert result.dvh.get_volume_percent(112.2) < 0.2  # slabs would have 1%


def test_islands_and_holes_without_a_neighbour_keep_their_slabs(tmp_path):
    heights = [0, 3, 6, 9, 12]
    contours = make_square_contours(10, heights) + make_square_contours(6, [3]) + make_square_contours(6, [9], (20, 0))
    result = measure_dose(create_linear_dose([0, 0, 1]), read_contours(tmp_path, contours))
    areas = np.array([400, 256, 400, 544, 400])
    expected = 100 * np.cumsum(areas[::-1])[::-1] / areas.sum()
    np.testing.assert_allclose(result.dvh.get_volume_percents(np.add(heights, 98.5)), expected, atol=0.3)


@pytest.mark.parametrize("seed", range(4))
def test_mask_extremes_are_at_voxel_corners(seed):
    random = np.random.default_rng(seed)
    direction = list(DIRECTIONS.values())[seed % len(DIRECTIONS)]
    grid = Grid.from_centre((90, 80, 70), direction * (0.4, 0.5, 0.6), (0, 0, 0))
    array = np.linalg.norm(grid.get_points(), axis=-1) < 17
    array[tuple(random.integers(0, 70, (3, 20)))] = True  # isolated voxels
    gradient = random.uniform(-1, 1, 3)
    result = measure_dose(create_linear_dose(gradient), Structure("Mask", Volume(array, grid)))
    doses, margin = 100 + grid.get_points(array) @ gradient, np.abs(gradient @ grid.axes).sum() / 2
    expected = doses.min() - margin, doses.max() + margin
    assert (result.min_gy, result.max_gy) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("has_contours", [True, False])
@pytest.mark.parametrize("seed", range(3))
def test_extremes_of_a_noisy_dose(tmp_path, has_contours, seed):
    """In a box along the dose's axes, extremes lie where its faces and the grid's planes meet."""
    grid = Grid.from_centre((40, 40, 40), np.diag([2.0, 2.5, 3.0]), (0.3, 0.4, 0.2))
    dose = Volume(np.random.default_rng(seed).normal(50, 5, grid.shape).astype(np.float32), grid)
    structure = read_contours(tmp_path, make_square_contours(30, np.arange(-28.5, 30, 3)))
    if not has_contours:
        structure = replace(structure, mask=structure.mask.with_values(structure.mask.array))
    nodes = sample(dose, grid.get_points().clip(-30, 30))
    result = measure_dose(dose.to_image(), structure)
    assert (result.min_gy, result.max_gy) == pytest.approx((nodes.min(), nodes.max()), abs=0.1)


def test_geometry_crosses_to_the_worker_but_not_to_a_derived_mask(tmp_path):
    structure = read_contours(tmp_path, make_square_contours(0.6, [0, 3]))
    received = Exchange(tmp_path).unpack(Exchange(tmp_path).pack(structure))
    assert 1000 * received.volume_ml == pytest.approx(1.2**2 * 6)
    assert measure_dose(create_linear_dose([1, 0, 0]), received).max_gy == pytest.approx(100.6)
    enlarged = replace(structure, mask=structure.mask.transform(np.diag([2.0, 1, 1, 1])))
    assert 1000 * enlarged.volume_ml == pytest.approx(2 * 1.0**2 * 6)


@pytest.mark.parametrize("seed", range(20))
def test_trapezoids_follow_the_even_odd_rule(seed):
    """Self-intersecting polygons. Odd seeds have coincident edges, up to rounding errors."""
    random = np.random.default_rng(seed)
    polygons = [random.uniform(-5, 5, (random.integers(3, 12), 2)) for _ in range(3)]
    if seed % 2:
        polygons = [each.round() + random.normal(0, 1e-15, each.shape) for each in polygons]
    points = random.uniform(-5, 5, (20_000, 2))
    expected = np.zeros(len(points), bool)
    x, y = points.T
    for polygon in polygons:
        for (x0, y0), (x1, y1) in zip(polygon, np.roll(polygon, 1, axis=0), strict=True):
            is_left = ((x - x0) * (y1 - y0) < (y - y0) * (x1 - x0)) == (y1 > y0)
            expected ^= ((y0 <= y) != (y1 <= y)) & is_left
    trapezoids = quantize_trapezoids(decompose_plane(polygons, exclusive=True)[0])
    index = TrapezoidIndex(trapezoids, np.full(len(trapezoids), 7))
    assert (index.contains(np.full(len(points), 7), points) != expected).sum() <= 2
    assert compute_areas(trapezoids).sum() == pytest.approx(100 * expected.mean(), abs=1.5)


@pytest.mark.parametrize(("spacing_mm", "decimals"), [(0.05, 2), (0.1, 1), (0.2, 1), (0.4, 1), (1.25, 1), (1 / 3, 2)])
@pytest.mark.parametrize("frame_count", [2, 151])
def test_fine_or_rounded_frame_offsets(tmp_path, spacing_mm, decimals, frame_count):
    grid = Grid((3, 4, frame_count), build_affine(np.eye(3) * spacing_mm, (1, 2, -30)))
    milligray = np.arange(grid.voxel_count).reshape(grid.shape)
    offsets = format_decimal_strings((np.arange(frame_count) * spacing_mm).round(decimals))
    image = Volume(milligray, grid).to_image()
    dose = read_dose(write_dose(tmp_path / "rd.dcm", image, GridFrameOffsetVector=offsets))
    np.testing.assert_allclose(1000 * sitk.GetArrayFromImage(dose), milligray, atol=0.01)
    np.testing.assert_allclose(Grid.from_image(dose).corners, grid.corners, atol=10.0**-decimals)
