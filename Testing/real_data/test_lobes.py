"""`segment_lobes` on real CTs."""

import numpy as np
import pytest
import SimpleITK as sitk

import lungreg
from benchmarks.lobes import compare_breaths, compute_lobe_dice
from support import get_array

pytestmark = pytest.mark.real_data


def test_lobes_agree_with_another_programs(data):
    result = lungreg.segment_lobes(data / "spect/real_ct/ct.nrrd")
    dice = compute_lobe_dice(result.labels.array, get_array(sitk.ReadImage(data / "spect/real_ct/lobes.nrrd")))
    assert min(dice[0], dice[1], dice[4]) > 0.96
    # On these 2.5 mm slices the horizontal fissure does not show, and the verdict says so.
    assert min(dice[2], dice[3]) > 0.8
    assert [fissure.verdict for fissure in result.fissures.values()] == ["good", "good", "check"]


def test_inhale_and_exhale_give_the_same_lobes(data):
    assert np.mean(compare_breaths(data / "ct/deep_breaths/case_14")) > 0.93
