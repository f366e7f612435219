"""Real images of two modalities, real slices, and pairs of different patients."""

import numpy as np
import pytest
import SimpleITK as sitk
from scipy import stats

import lungreg
from contrasts import simulate_mr_contrast
from lungreg.core.volume import Volume
from lungreg.numerics.intensities import estimate_hu_offset
from support import get_array

pytestmark = pytest.mark.real_data


def read_pair(data, name):
    return [sitk.ReadImage(data / name / f"{role}.nrrd") for role in ("fixed", "moving")]


def test_abdominal_ct_and_mr_are_registered_as_different_modalities(data):
    ct, mr = read_pair(data, "other/abdomen_ct_mr")
    result = lungreg.register(ct, mr)
    assert result.modality == "different"
    assert not result.quality.failed
    # This MR image suppresses fat, so it should be dark wherever the CT shows fat and not organs.
    hu, warped = get_array(ct), get_array(result.warp(mr, fill=-1))
    fat, organs = (warped[(np.abs(hu - centre_hu) < 25) & (warped >= 0)] for centre_hu in (-100, 50))
    assert stats.mannwhitneyu(organs, fat).statistic / len(fat) / len(organs) > 0.9


def test_coronal_slices_of_a_breath_are_registered(data):
    fixed, moving = read_pair(data, "other/popi_2d_coronal")
    result = lungreg.register(fixed, moving)
    warped = get_array(result.warp(moving, fill=-3000))
    covered = warped > -3000
    before, after = (np.std((array - get_array(fixed))[covered]) for array in (get_array(moving), warped))
    assert covered.mean() > 0.98
    assert result.quality.ok
    assert after < 0.5 * before


def test_slices_of_two_people_fail(data):
    first = sitk.ReadImage(data / "ct/popi_pair/fixed.nrrd")
    second = sitk.ReadImage(data / "spect/real_ct/ct.nrrd")
    fixed, moving = (image[:, :, image.GetDepth() // 2] for image in (first, second))
    assert lungreg.register(fixed, moving).quality.failed
    assert lungreg.register(fixed, simulate_mr_contrast(moving)).quality.failed


def test_an_mr_image_is_not_classified_as_an_unsigned_ct(data):
    ct, mr = (Volume.from_image(sitk.ReadImage(data / f"other/abdomen_ct_mr/{n}.nrrd")) for n in ("fixed", "moving"))
    assert estimate_hu_offset(mr) is None
    assert estimate_hu_offset(ct.with_values(ct.array + 1024)) == -1024
