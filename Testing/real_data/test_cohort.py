"""The real breast plan, from its two separately anonymized archives to constraints, against its planning system."""

import numpy as np
import pydicom
import pytest

import lungreg
from support import read_csv

from .test_dicom import extract_dicom_archive

pytestmark = pytest.mark.real_data


def test_constraints_in_a_batch_agree_with_the_planning_systems_dvh(data, tmp_path):
    (tmp_path / "export").mkdir()
    extract_dicom_archive(data, "breast_ct_plan", tmp_path / "export")
    directory = extract_dicom_archive(data, "breast_dose_rtstruct", tmp_path / "export")
    lungreg.build_inventory(tmp_path / "export").save(tmp_path)
    header, row = (tmp_path / "cases.csv").read_text().splitlines()
    (tmp_path / "cases.csv").write_text(f"{header},constraints\n{row},limits.csv\n")
    (tmp_path / "limits.csv").write_text(
        "Organ;Metric;Limit\nLunge links;V5;1,5% physical\nLunge links;D10cc;20 Gy EQD2\n"
    )
    assert lungreg.run_batch(tmp_path / "cases.csv", tmp_path / "out").column("Status") == ["done"]

    regions = pydicom.dcmread(directory / "rtss.dcm").StructureSetROISequence
    (number,) = (region.ROINumber for region in regions if region.ROIName == "Lt Lung")
    histograms = pydicom.dcmread(directory / "rtdose.dcm").DVHSequence
    (stored,) = (each for each in histograms if each.DVHReferencedROISequence[0].ReferencedROINumber == number)
    widths, volumes = np.reshape(stored.DVHData, (-1, 2)).astype(float).T
    levels = np.cumsum(widths) - widths
    physical_gy = np.interp(10, volumes[::-1], levels[::-1])
    eqd2_gy = physical_gy * (physical_gy / 7 + 3) / 5  # the RTPLAN has 7 fractions
    expected = [100 * np.interp(5, levels, volumes) / volumes[0], eqd2_gy]
    actual = [float(row[4]) for row in read_csv(tmp_path / "out/P001_dose_1/dose_constraints.csv")[1:]]
    assert actual == pytest.approx(expected, rel=0.01)
