"""Output directories of version 1 open whole."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import lungreg


@pytest.fixture
def outputs(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[2] / "released/output_directories.zip", tmp_path)
    return tmp_path


def test_a_registration_keeps_its_transform_structures_verdict_and_error_bound(outputs):
    directory = outputs / "register"
    record = json.loads((directory / "run.json").read_text("utf-8"))
    assert lungreg.read_transform(directory).GetDimension() == 3
    result = lungreg.dose_statistics(directory / "dose.nrrd", directory / "structures.seg.nrrd")
    assert (result["GTV"].mean_gy, result["GTV"].range("mean")) == (pytest.approx(50), pytest.approx((50, 50)))
    assert result.has_ranges
    assert result.quality.verdict == record["verdict"] == "check"
    assert any(reason.endswith(record["reasons"][0]) for reason in result.quality.reasons)


def test_a_total_is_known_as_eqd2_and_can_be_overwritten(outputs):
    total = lungreg.read_dose(outputs / "dose/total_dose.nrrd")
    assert (total.quantity, np.nanmax(total.array)) == ("EQD2", pytest.approx(130))
    result = lungreg.dose_statistics(total, outputs / "register/structures.seg.nrrd")
    result.save(outputs / "dose", overwrite=True)
    assert json.loads((outputs / "dose/run.json").read_text("utf-8"))["format"] == 2
    assert not (outputs / "dose/total_dose.nrrd").exists()
