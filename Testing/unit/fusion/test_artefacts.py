"""Artefacts that must not bias the fit or the percentages: hot spots, and a blur that differs from the model's."""

import numpy as np
import pytest

from lungreg.core.grid import Grid
from lungreg.core.volume import Volume
from lungreg.fusion.camera.predicted_spect import EdgeErrorModel
from lungreg.fusion.camera.tracer import detect_hot_spots
from lungreg.numerics.filters import blur


def create_spherical_lung(spacing):
    grid = Grid.from_centre(2 * np.ceil(120 / np.array(spacing)), np.diag(spacing), 0)
    return Volume((np.linalg.norm(grid.get_points(), axis=-1) < 90).astype(np.float32), grid)


def create_gaussian_peak(grid, centre, sigmas_mm):
    return np.exp(-0.5 * np.square((grid.get_points() - centre) / sigmas_mm).sum(axis=-1), dtype="f")


@pytest.mark.parametrize("spacing", [(4.4, 4.4, 4.4), (3.3, 3.3, 6.6)])
def test_a_cluster_of_hot_spots_is_masked_entirely(spacing):
    lung = create_spherical_lung(spacing)
    centres = (0, 0, 0), (14, 0, 8), (-10, 22, 0)
    spots = sum(
        height * create_gaussian_peak(lung.grid, centre, 7) for centre, height in zip(centres, (5, 3, 4), strict=True)
    )
    mask, excess = detect_hot_spots(lung.with_values(0.8 * lung.array + spots))
    assert spots[~mask].sum() < 0.08 * spots.sum()
    assert excess.sum() == pytest.approx(spots.sum(), rel=0.2)


@pytest.mark.parametrize("sigmas_mm", [20, (10, 12, 40)])
def test_a_patch_of_high_uptake_is_not_a_hot_spot(sigmas_mm):
    lung = create_spherical_lung((4.4, 4.4, 4.4))
    patch = 2.5 * create_gaussian_peak(lung.grid, (60, 0, 0), sigmas_mm)
    assert detect_hot_spots(lung.with_values(blur((0.5 + patch) * lung.array, 1.3))) is None


def test_the_edge_model_removes_a_blur_but_not_a_shift():
    lung = create_spherical_lung((6.0, 6.0, 6.0))
    expected = blur(lung.array, 1.0)
    errors = EdgeErrorModel(lung.with_values(expected), expected, 2, np.zeros_like)

    def compute_remaining_fraction(measured):
        residual = expected - measured
        errors.subtract_from(residual, np.full(lung.grid.downsample(2).shape, 10.0, np.float32))
        return np.linalg.norm(residual) / np.linalg.norm(expected - measured)

    assert compute_remaining_fraction(blur(lung.array, (1.1, 1.1, 1.3))) < 0.25
    assert compute_remaining_fraction((expected + np.roll(expected, 1, axis=1)) / 2) > 0.95
