"""Reported files with an unusual encoding or an unexpected label."""

import numpy as np
import pytest

from lungreg import read_dose, read_image, read_structures
from lungreg.cli.main import main
from lungreg.segmentation.lobe_names import LOBES
from support import get_array, read_csv

pytestmark = pytest.mark.real_data


def test_implicit_vr_length_that_resembles_a_vr_is_read(data):
    dose = read_dose(data / "reported/dose_implicit_vr_length_like_letters")
    np.testing.assert_allclose(get_array(dose), 30)


def test_a_big_endian_dose_is_read(data):
    dose = read_dose(data / "reported/dose_big_endian")
    assert dose.EvaluateAtPhysicalPoint((1, 2, 3)) == pytest.approx(21.4, abs=1e-3)


def test_files_without_preamble_or_suffix_are_read(data):
    directory = data / "reported/no_preamble_no_suffix/in"
    assert read_image(directory).GetSize()[2] == 10
    assert {s.name: s.volume_ml for s in read_structures(directory)} == {"Body": pytest.approx(192)}


def test_lobes_with_an_unexpected_label_are_fused(data, tmp_path):
    directory = data / "reported/lungmask_lobes_stray_label"
    files = {"--ct": "ct.nrrd", "--lobes": "lobes.nii.gz", "--perfusion": "q.nrrd"}
    arguments = [word for flag, name in files.items() for word in (flag, str(directory / name))]
    assert main(["fuse", *arguments, "-o", str(tmp_path)]) == 0
    assert {row[0] for row in read_csv(tmp_path / "table.csv")} >= set(LOBES)
