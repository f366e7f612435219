"""Height maps, their Gaussian distribution, the training of the prior, and the SEG writer."""

import highdicom
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lungreg
from dicom_samples import make_random_image, write_slices
from lungreg.core.grid import Grid, apply_matrix
from lungreg.core.structures.structure import Structure, build_label_map
from lungreg.core.volume import Volume
from lungreg.io.dicom.structures.seg_export import write_dicom_seg
from lungreg.segmentation.fissures import surface as surfaces
from lungreg.segmentation.fissures.prior import PRIOR_PATH, compute_occupancy, estimate_pose, fit_lung_model
from lungreg.segmentation.fissures.training import train_lung_model
from lungreg.segmentation.lobe_names import LOBES, REGION_COLOURS, ZONES, parse_region_name
from lungreg.segmentation.partition import compute_mask_above
from referees import list_dciodvfy_errors
from support import DIRECTIONS


def test_conditioning_on_a_map_equals_conditioning_on_its_points():
    random = np.random.default_rng(0)
    prior = surfaces.Gaussian(
        random.normal(size=surfaces.COEFFICIENT_COUNT), surfaces.build_smoothness_covariance(5, 30)
    )
    heights, is_observed = random.normal(size=surfaces.MAP_SHAPE), random.random(surfaces.MAP_SHAPE) < 0.01
    coordinates = np.column_stack([*np.nonzero(is_observed)[::-1], heights[is_observed]])
    expected, actual = prior.condition_on_points(coordinates, 2), prior.condition_on_map(heights, is_observed / 4)
    assert actual.mean == pytest.approx(expected.mean, abs=1e-6)
    assert prior.solve_mean(heights, is_observed / 4) == pytest.approx(expected.mean, abs=1e-6)
    basis = surfaces.evaluate_basis(coordinates)
    variances = surfaces.compute_variance_map(actual.covariance)[is_observed]
    assert variances == pytest.approx(np.diag(basis @ expected.covariance @ basis.T))


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.sampled_from(sorted(DIRECTIONS)), st.floats(-1, 1), st.floats(0.8, 4))
def test_a_surface_through_a_plane_divides_any_grid_along_it(direction, slope, spacing_mm):
    grid = Grid.from_centre((23, 20, 17), DIRECTIONS[direction] * (spacing_mm, 1.3, 2), (3, -4, 5))
    x, y = np.random.default_rng(0).uniform(-60, 60, (2, 4000))
    surface = surfaces.fit_surface_to_points(np.column_stack([x, y, slope * y]))[0]
    elevations = grid.get_points() @ (0, -slope, 1)
    is_clear = np.abs(elevations) > 0.1
    assert np.array_equal(compute_mask_above(surface, grid)[is_clear], elevations[is_clear] > 0)


def test_training_recovers_the_mean_and_the_spread_of_a_fissure():
    grid, offsets_mm = Grid.from_centre((24, 36, 44), 5 * np.eye(3), (70, 0, 0)), np.array([-15, -5, 5, 15] * 2)
    points = grid.get_points()
    lung = Volume(np.linalg.norm((points - grid.centre) / (50, 80, 100), axis=-1) < 1, grid)
    maps = [lung.with_values(lung.array * np.where(points[..., 2] > 10 + offset, 1, 2)) for offset in offsets_mm]
    prior = fit_lung_model(train_lung_model(maps, (1, 2)), compute_occupancy(lung), estimate_pose(lung))
    coordinates = apply_matrix(np.linalg.inv(prior.frames["left_oblique"]), [(70, 0, 10)])
    basis = surfaces.evaluate_basis(coordinates)[0]
    assert basis @ prior.mean == pytest.approx(coordinates[0, 2], abs=1)
    assert np.linalg.norm(prior.modes @ basis) == pytest.approx(offsets_mm.std(ddof=1), rel=0.15)


def test_the_prior_is_small_and_credits_its_data():
    assert PRIOR_PATH.stat().st_size < 1e6
    with np.load(PRIOR_PATH) as arrays:
        assert "Wasserthal" in str(arrays["credit"])


def test_no_zone_is_parsed_as_a_lobe():
    assert [parse_region_name(zone) for zone in ZONES] == [None] * len(ZONES)


@pytest.mark.outside_program
@pytest.mark.parametrize("direction", sorted(DIRECTIONS))
def test_a_seg_is_valid_and_reads_back(tmp_path, direction):
    files = write_slices(tmp_path / "ct", make_random_image(direction, shape=(6, 7, 9)))  # 63 bits in a frame
    grid = Grid.from_image(lungreg.read_image(tmp_path / "ct"))
    labels = Volume(np.random.default_rng(0).integers(0, 6, grid.shape), grid)
    lobes = [
        Structure.from_mask(name, labels.with_values(labels.array == i), REGION_COLOURS[name])
        for i, name in enumerate(LOBES, 1)
    ]
    write_dicom_seg(lobes, path := tmp_path / "seg.dcm", reference=tmp_path / "ct", label="Lobes")
    assert list_dciodvfy_errors(path) == []

    structures = lungreg.read_structures(path)
    assert np.array_equal(build_label_map(structures, range(1, 6), grid).array, labels.array)
    assert [(s.stated.anatomy, s.stated.side) for s in structures] == [(s.anatomy, s.side) for s in lobes]
    assert np.array([s.colour for s in structures]) == pytest.approx(np.array([s.colour for s in lobes]), abs=0.01)
    headers = sorted(map(highdicom.imread, files), key=lambda header: grid.index(header.ImagePositionPatient)[2])
    uids = [header.SOPInstanceUID for header in headers]
    pixels = highdicom.seg.segread(path).get_pixels_by_source_instance(uids, combine_segments=True)
    assert np.array_equal(pixels, labels.array)
