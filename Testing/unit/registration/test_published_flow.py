"""The thesis's flow, with its published weights, must converge on a whole breath."""

import numpy as np
import pytest
import SimpleITK as sitk

import lungreg
from support import ImagePair, compute_min_field_jacobian, resample_to_direction

PUBLISHED = lungreg.FlowSettings.published()


@pytest.mark.parametrize("direction", ["plain", "coronal"])
def test_the_published_flow_more_than_halves_the_tre_of_a_breath(direction):
    thorax = lungreg.Thorax(spacing_mm=4)
    points = thorax.landmarks(count=200)
    fixed = resample_to_direction(thorax.ct(0), direction, (4.0, 3.5, 4.5))
    pair = ImagePair(fixed, thorax.ct(1), points, thorax.move(points, 1))
    result = lungreg.register(pair.fixed, pair.moving, method="of", flow=PUBLISHED)
    assert pair.compute_mean_tre(result.transform) < 0.4 * pair.compute_mean_tre(sitk.Transform())
    assert compute_min_field_jacobian(result.transform) > 0


def test_the_published_flow_is_zero_for_identical_images():
    ct = lungreg.Thorax(spacing_mm=6).ct(0)
    result = lungreg.register(ct, ct, method="of", flow=PUBLISHED)
    assert np.abs(result.mapping.field.array).max() < 0.01


@pytest.mark.real_data
@pytest.mark.parametrize("name", ["popi_pair", "followup"])
def test_the_published_flow_has_a_tre_of_about_1_5_mm_on_real_pairs(data, name):
    pair = ImagePair.read(data / "ct" / name)
    result = lungreg.register(pair.fixed, pair.moving, flow=PUBLISHED)
    assert pair.compute_mean_tre(result.transform) < 1.55
    assert not result.quality.failed
