"""Defects in the simulated V/Q studies of another simulator."""

import pytest

import lungreg

pytestmark = pytest.mark.real_data


@pytest.mark.parametrize(("name", "kinds"), [("normal", set()), ("one_lung_corrected", {"matched"})])
def test_a_study_without_emboli_has_no_mismatch(data, name, kinds):
    images = {key: data / "spect_camera" / name / f"{key}.nrrd" for key in ("ct", "lobes", "ventilation", "perfusion")}
    assert {defect.kind for defect in lungreg.fuse(**images).defects} == kinds
