"""The same simulated lung by several techniques. The true figure is the count on its thin, quiet slices."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import ndtr

from emphysema_samples import (
    add_noise,
    draw_noise,
    paint_emphysema,
    sharpen_slices,
    split_regions,
    store_as_scanner,
    thicken_slices,
)
from lungreg.core.grid import Grid
from lungreg.core.volume import Volume
from lungreg.emphysema.densitometry import measure_density
from lungreg.emphysema.histograms import LEVELS_HU, accumulate_counts, convert_noise, get_percent_below
from lungreg.numerics.filters import blur


@pytest.fixture(scope="module")
def chest():
    """A slab with a severely and a mildly diseased lung: the CT, the regions and their true percentages."""
    grid, random = Grid.from_centre((220, 150, 50), np.diag([0.75, 0.75, 1.25]), (0, 0, 0)), np.random.default_rng(0)
    spacing = grid.spacing[::-1]
    _, y, x = np.indices(grid.shape)
    labels = ((y > 50) & (y < 135)) * (((x > 12) & (x < 75)) + 2 * ((x > 145) & (x < 208)))
    lung = -865 + 25 * draw_noise(grid.shape, 1.5 / spacing, random)
    lung[draw_noise(grid.shape, 1.2 / spacing, random) > 2.1] = 0
    hu = blur(np.where(labels > 0, lung, np.where(y > 35, 40, -1000)), 0.6 / grid.spacing)
    ct = add_noise(Volume(hu, grid), 10, seed=5)
    ct = paint_emphysema(paint_emphysema(ct, labels == 1, 2.0, 0.6), labels == 2, 2.0, 0.06, seed=1)
    percents = [100 * np.mean(store_as_scanner(ct).array[labels == label] < -950) for label in (1, 2)]
    return ct, split_regions(Volume(labels.astype(np.uint8), grid)), np.array(percents)


def measure(ct, regions):
    return measure_density(store_as_scanner(ct), regions, 0)


def list_codes(density):
    return [finding.code for finding in density.findings]


def test_a_thin_quiet_ct_gets_the_conventional_count(chest):
    ct, regions, expected = chest
    density = measure(ct, regions)
    np.testing.assert_allclose(density.emphysema_percents, expected, atol=1e-6)
    assert 44 < expected[0] < 54
    assert 2 < expected[1] < 5
    assert not density.findings


@pytest.mark.parametrize(
    ("apply_technique", "code"),
    [
        (lambda ct: thicken_slices(ct, 5), "density_thickness_corrected"),
        (lambda ct: add_noise(ct, 45), "density_noise_corrected"),
        (lambda ct: add_noise(ct, 45, 0), "density_noise_corrected"),
        (lambda ct: sharpen_slices(ct, 3), "density_kernel_corrected"),
        (lambda ct: ct.with_values(ct.array + 30), "density_air_corrected"),
    ],
)
def test_another_technique_gives_the_same_figure(chest, apply_technique, code):
    ct, regions, expected = chest
    density = measure(apply_technique(ct), regions)
    assert np.abs(get_percent_below(accumulate_counts(density.counts), -950) - expected).max() > 4
    assert (np.abs(density.emphysema_percents - expected) < (4, 2)).all()
    assert code in list_codes(density)
    assert {finding.severity for finding in density.findings} == {"note"}


@pytest.mark.parametrize(
    ("apply_technique", "code"),
    [
        (lambda ct: thicken_slices(ct, 7), "density_slices_too_thick"),
        (lambda ct: add_noise(ct, 90), "density_too_noisy"),
        (lambda ct: ct.with_values(ct.array + 80), "density_uncalibrated"),
        (
            lambda ct: ct.with_values(ct.array + 250 * (ct.array < -700) * (np.arange(150) > 45)[:, None]),
            "density_not_inhaled",
        ),
    ],
)
def test_a_figure_beyond_the_validated_range_is_withheld_with_the_reason(chest, apply_technique, code):
    density = measure(apply_technique(chest[0]), chest[1])
    assert np.isnan([density.emphysema_percents, density.below_910_percents]).all()
    assert [(finding.code, finding.severity) for finding in density.findings] == [(code, "check")]


def test_lesions_far_smaller_than_the_slices_are_withheld(chest):
    ct, regions, _ = chest
    hu = ct.array.copy()
    lung = hu[:, 52:134, 147:207]
    lung[draw_noise(lung.shape, (0.4, 0.7, 0.7), np.random.default_rng(0)) > -0.2] = -990
    density = measure(thicken_slices(ct.with_values(hu), 5), regions)
    assert np.isnan(density.emphysema_percents).tolist() == [False, True]
    assert density.findings[-1].values["regions"] == ("2",)


def test_noise_in_the_lungs_alone_is_reported(chest):
    ct, regions, _ = chest
    hu = ct.array.copy()
    for box in (np.s_[:, 51:135, 13:75], np.s_[:, 51:135, 146:208]):
        hu[box] = add_noise(ct, 45).array[box]
    assert "density_below_air" in list_codes(measure(ct.with_values(hu), regions))


def test_contrast_agent_is_reported(chest):
    ct, regions, _ = chest
    hu = ct.array.copy()
    hu[:, 45:, 80:140] += 250
    (finding,) = measure(ct.with_values(hu), regions).findings
    assert (finding.code, finding.values["blood_hu"]) == ("density_contrast", pytest.approx(290, abs=10))


def test_a_constant_fill_within_a_region_is_not_emphysema(chest):
    ct, regions, expected = chest
    hu = ct.array.copy()
    hu[:, :, 190:] = -1024
    assert measure(ct.with_values(hu), regions).emphysema_percents[1] == pytest.approx(expected[1], abs=0.7)


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (2, 1, 0)])
def test_the_figure_does_not_depend_on_the_storage_or_the_plane_of_thick_slices(chest, order):
    ct, regions, _ = chest
    thick = store_as_scanner(thicken_slices(ct, 3))
    matrix = np.diag([-1.0, 1, -1, 1])[[*order, 3]]
    moved = transform_regions(regions, matrix)
    density = measure_density(thick.with_values(thick.array + 1024).transform(matrix), moved, -1024)
    np.testing.assert_allclose(density.emphysema_percents, measure(thick, regions).emphysema_percents, atol=1)


def transform_regions(regions, matrix):
    return [replace(region, mask=region.mask.transform(matrix)) for region in regions]


@pytest.mark.parametrize("seed", range(3))
def test_noise_conversion_matches_gaussian_mixtures(seed):
    random = np.random.default_rng(seed)
    means, weights = random.uniform(-960, -800, 3), random.dirichlet(np.ones(3))
    noisy, quiet = (weights @ ndtr((LEVELS_HU - means[:, None]) / np.hypot(20, noise)) for noise in (40, 15))
    np.testing.assert_allclose(convert_noise(noisy[None], 40, 15, -1011, -1024)[0], quiet, atol=0.02)
