"""Densitometry in real lung texture, and air trapping in a real deep breath whose exhale scan is cut off."""

import numpy as np
import pytest
import SimpleITK as sitk

import lungreg
from emphysema_samples import paint_emphysema, split_regions, store_as_scanner, thicken_slices
from lungreg.core.volume import Volume, compute_bounding_box
from lungreg.emphysema.densitometry import measure_density
from support import get_array

pytestmark = pytest.mark.real_data


def test_the_padding_of_an_exhale_ct_is_not_air_trapping(data):
    case = data / "ct/deep_breaths/case_01"
    result = lungreg.quantify_emphysema(case / "fixed.nrrd", expiratory_ct=case / "moving.nrrd")
    hu, mask = (get_array(sitk.ReadImage(case / f"{name}.nrrd")) for name in ("moving", "moving_mask"))
    expected = 100 * np.mean(hu[(mask > 0) & (hu > -1024)] < -856)
    assert result.total.air_trapping_percent == pytest.approx(expected, abs=1)
    assert result.total.prm_small_airways_percent < 1
    assert 70 < result.total.exhale_coverage_percent < 90
    assert "exhale_truncated" in result.quality.codes


def test_overlapping_thick_slices_are_recognized_by_the_vessels(data):
    image = sitk.ReadImage(data / "ct/thorax_warped/fixed.nrrd")
    ct, lungs = Volume.from_image(image), Volume.from_image(lungreg.segment_lungs(image))
    z_range, *in_plane = compute_bounding_box(lungs.array > 0, margin=8)
    box = slice((z_range.start + z_range.stop) // 2 - 12, (z_range.start + z_range.stop) // 2 + 12), *in_plane
    painted, regions = paint_emphysema(ct.crop(box), lungs.array[box] > 0, 2.0, 0.4), split_regions(lungs.crop(box))
    overlapping, contiguous = (
        measure_density(store_as_scanner(thicken_slices(painted, 3, overlap=flag)), regions, 0)
        for flag in (True, False)
    )
    assert overlapping.technique.thickness_mm == pytest.approx(3 * ct.grid.spacing[2], abs=1)
    np.testing.assert_allclose(overlapping.emphysema_percents, contiguous.emphysema_percents, atol=2)
