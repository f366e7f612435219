"""The optimised splitting, propagation and comparison of masks, each against a naive implementation."""

import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage
from scipy.spatial import KDTree

import lungreg
from lungreg.core.grid import Grid, build_affine
from lungreg.core.structures import structure as structures
from lungreg.core.structures.structure import Structure, as_structures, resample_mask
from lungreg.core.volume import Volume
from lungreg.evaluation.contours import sample_mask_points
from lungreg.evaluation.correlation import compute_image_correlation
from lungreg.numerics.intensities import warp_intensities
from lungreg.numerics.mapping import Mapping, build_field_grid
from lungreg.numerics.masks import propagation
from lungreg.numerics.masks.meshes import Surface
from lungreg.numerics.masks.propagation import StructurePropagator, propagate_structures
from lungreg.shapes.indices import OverlapIndices
from lungreg.shapes.mesh_comparison import compare_meshes
from support import DIRECTIONS

SIZES = [(53, 41, 37), (64, 48, 1), (1, 40, 33), (9, 70, 8)]


def make_grid(size, direction="plain", spacing=(0.8, 1.1, 1.7)):
    return Grid.from_centre(size, DIRECTIONS[direction] * spacing, (10, -20, 30))


def make_smooth_noise(grid, seed, sigma=5, components=()):
    noise = np.random.default_rng(seed).normal(size=grid.shape + components)
    smooth = ndimage.gaussian_filter(noise, sigma, axes=(0, 1, 2))
    return ((smooth - smooth.mean()) / smooth.std()).astype(np.float32)


def make_random_field(grid, seed, node_mm=4.0):
    nodes = build_field_grid(grid, node_mm)
    return Volume(3 * make_smooth_noise(nodes, seed, 8 / node_mm, (3,)), nodes)


def assert_distances_are_exact(target, other):
    grid, thick = target.grid, tuple(np.flatnonzero(np.greater(other.shape, 1)))
    boundaries = [grid.get_points(mask & ~ndimage.binary_erosion(mask, axes=thick)) for mask in (target.array, other)]
    distances = np.concatenate([KDTree(a).query(b)[0] for a, b in (boundaries, boundaries[::-1])])
    filled = max(
        ndimage.distance_transform_edt(~a, grid.spacing[::-1])[b].max()
        for a, b in ((target.array, other), (other, target.array))
    )
    actual = OverlapIndices.from_masks(target, other)
    assert (actual.mean_distance_mm, actual.distance_95_mm) == pytest.approx(
        (distances.mean(), np.percentile(distances, 95)), 1e-5
    )
    assert (actual.largest_distance_mm, actual.hausdorff_mm) == pytest.approx((distances.max(), filled))
    assert actual.overlap == (target.array & other).sum() / (target.array | other).sum()
    return actual


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(("seed", "level"), [(0, 0), (1, 1.3), (2, -1.3)])
def test_distances_are_exact(size, seed, level):
    grid = make_grid(size, "oblique")
    assert_distances_are_exact(Volume(make_smooth_noise(grid, seed) > level, grid), make_smooth_noise(grid, 9) > level)


def test_hausdorff_distance_includes_the_interior_of_a_cavity():
    grid = make_grid(SIZES[0])
    radius = np.linalg.norm(grid.get_points() - grid.centre - (1.3, 0, 2), axis=-1)
    actual = assert_distances_are_exact(Volume(radius < 19, grid), (radius < 18) & (radius > 15))
    assert actual.hausdorff_mm > 3 * actual.largest_distance_mm


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(("direction", "node_mm"), [("oblique", 9), ("left-handed", 1.3)])
def test_blockwise_propagation_equals_voxelwise_interpolation(size, direction, node_mm):
    grid, source_grid = make_grid(size, direction), make_grid((90, 80, 30), "coronal", (0.7, 0.9, 2))
    shift = build_affine(np.eye(3), (2, -1, 3))
    mapping = Mapping(make_random_field(grid, 1, node_mm), build_affine(np.diag([1.1, 0.9, 1]), 1), shift)
    mask = Volume(make_smooth_noise(source_grid, 2, 9) > 0, source_grid)
    occupancy = np.nan_to_num(mapping.resample(mask.pad(1), grid).array)
    expected = occupancy >= np.sort(occupancy, None)[-round(occupancy.sum(dtype=float))]
    actual = resample_mask(StructurePropagator(mapping, grid).propagate(Structure("", mask)).mask, grid)
    assert expected.sum() > 100
    assert (actual != expected).sum() <= 2


def test_a_structure_mapped_outside_the_grid_is_empty():
    grid = make_grid(SIZES[0])
    far = Volume(np.ones(grid.shape, bool), grid).transform(build_affine(np.eye(3), (800, 0, 0)))
    for mapping in (Mapping(), Mapping(make_random_field(grid, 0))):
        for actual in propagate_structures([Structure("", far)] * 2, mapping, grid):
            assert not actual.mask.array.any()


def test_only_neighbours_are_compared_and_disjoint_structures_stay_disjoint(monkeypatch):
    grid, compared, has_overlap = make_grid((60, 60, 60), spacing=(2, 2, 2)), [], propagation._has_overlap
    monkeypatch.setattr(propagation, "_has_overlap", lambda *pair: compared.append(1) or has_overlap(*pair))
    tiles = np.arange(1, 126).reshape(5, 5, 5).repeat(12, 0).repeat(12, 1).repeat(12, 2)
    radius = np.linalg.norm(grid.get_points() - grid.centre, axis=-1)
    shells = [Structure.from_mask("", Volume(radius < r, grid)) for r in range(20, 50)]
    mapping = Mapping(make_random_field(grid, 3))

    actual = propagate_structures(shells, mapping, grid)
    assert not compared
    alone = StructurePropagator(mapping, grid).propagate(shells[-1])
    assert actual[-1].volume_ml == alone.volume_ml

    actual = propagate_structures(as_structures(Volume(tiles, grid), "It"), mapping, grid)
    assert sum(resample_mask(part.mask, grid).astype(int) for part in actual).max() == 1
    assert 0 < len(compared) < 13 * len(actual)


@pytest.mark.parametrize("dtype", [np.uint8, np.int64, np.float32])
def test_labels_are_split_across_slabs(monkeypatch, dtype):
    monkeypatch.setattr(structures, "_SLAB_VOXELS", 5000)
    grid = make_grid(SIZES[0])
    labels = (3 * make_smooth_noise(grid, 4)).clip(0).astype(dtype) // 1 * (1 if dtype is np.uint8 else 100_000)
    actual = as_structures(Volume(labels, grid), "It")
    assert [part.label for part in actual] == np.unique(labels)[1:].tolist()
    for part in actual:
        mask = Volume(labels == part.label, grid)
        assert part.mask.grid.matches(Structure.from_mask("", mask).mask.grid)
        assert np.array_equal(resample_mask(part.mask, grid), mask.array)


def test_sampled_points_are_a_uniform_sample_of_the_voxels():
    grid = make_grid(SIZES[0], "oblique")
    mask = Volume(make_smooth_noise(grid, 5) > 0, grid)
    points = grid.get_points(mask.array)
    assert np.allclose(sample_mask_points(mask, 10**6), points)
    indices = np.sort(np.random.default_rng(0).choice(len(points), 500, replace=False))
    assert np.allclose(sample_mask_points(mask, 500), points[indices])


def test_mesh_dice_of_boxes_whose_vertices_lie_on_the_samples():
    grid, first = make_grid((30, 30, 30), spacing=(1, 1, 1)), np.zeros((30, 30, 30), bool)
    first[2:22, 5:25, 5:25] = True
    boxes = [Surface.from_mask(Volume(mask, grid)) for mask in (first, np.roll(first, 5, 0))]
    assert compare_meshes(boxes[0], boxes[0]).dice == pytest.approx(1)
    assert compare_meshes(*boxes).dice == pytest.approx(0.75, abs=0.01)


def test_correlation_excludes_padding_and_voxels_outside_the_moving_image(breath):
    padded = sitk.ConstantPad(breath.moving[:, :, 10:], (5, 5, 0), (5, 5, 0), -3024)
    fixed, moving = Volume.from_image(breath.fixed), Volume.from_image(padded[:-20])
    mapping = Mapping(make_random_field(fixed.grid, 6, 12))
    warped = warp_intensities(moving, mapping, fixed.grid, np.nan).array
    valid_mask = ~np.isnan(warped)
    expected = np.corrcoef(fixed.array[valid_mask], warped[valid_mask])[0, 1]
    assert compute_image_correlation(fixed, moving, mapping) == pytest.approx(expected, abs=1e-3)


def test_the_field_must_cover_the_body_but_not_the_couch():
    grid = make_grid((120, 120, 40), spacing=(3, 3, 3))
    x, y, z = np.moveaxis(grid.get_points() - grid.centre, -1, 0)
    ct = np.where(np.hypot(x, 1.5 * y) < 140, 30, -1000)
    ct[np.hypot(np.abs(x) - 60, y) < 50] = -920
    ct[(y > 125) & (y < 140) & (np.abs(x) < 150)] = 100
    image = Volume(ct.astype(np.int16), grid).to_image()

    def assess_coverage(covered):
        nodes = Grid.from_points(grid.get_points(covered), np.eye(3) * 6)
        identity = Mapping(Volume(np.zeros((*nodes.shape, 3), np.float32), nodes))
        return str(lungreg.evaluate(identity, fixed=image).quality)

    assert "outside the transform's field" not in assess_coverage(np.abs(y) < 100)
    assert "outside the transform's field" in assess_coverage((np.abs(y) < 100) & (z < 45))


def test_three_hundred_overlapping_structures_are_written_in_few_layers_of_bytes(tmp_path):
    grid, expected = make_grid((40, 40, 40)), []
    for number, corner in enumerate(np.random.default_rng(7).integers(0, 34, (300, 3))):
        box = grid.crop(tuple(slice(start, start + 6) for start in corner))
        expected.append(Structure(f"Part {number}", Volume(make_smooth_noise(box, number, 2) > 0, box)))
    lungreg.write_structures(expected, path := tmp_path / "many.seg.nrrd")
    stored = sitk.ReadImage(path)
    assert stored.GetPixelID() == sitk.sitkVectorUInt8
    assert 1 < stored.GetNumberOfComponentsPerPixel() < 12
    for before, after in zip(expected, lungreg.read_structures(path), strict=True):
        assert np.array_equal(resample_mask(before.mask, grid), resample_mask(after.mask, grid))
