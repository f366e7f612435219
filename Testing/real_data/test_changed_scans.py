"""Simulated later scans of a real CT, and the lung masks of real patients."""

import tarfile

import numpy as np
import pytest
import SimpleITK as sitk

import lungreg
from benchmarks import changes
from support import ImagePair, get_array

pytestmark = pytest.mark.real_data


@pytest.mark.parametrize(
    ("name", "mean_mm", "percentile_95_mm", "verdict", "max_mm"),
    [
        ("effusion", 0.5, 2, "check", None),
        ("consolidation", 0.7, 3, "check", 3.6),
        ("cone_beam", 0.4, 1, "good", 2),
        ("cone_beam_offset", 0.4, 1, "good", 2),
    ],
)
def test_the_error_and_its_bound_on_a_changed_scan(data, name, mean_mm, percentile_95_mm, verdict, max_mm):
    result, errors, bounds = changes.measure_errors_and_bounds(changes.read_changed_case(data, name))
    assert errors.mean() <= mean_mm
    assert np.percentile(errors, 95) <= percentile_95_mm
    assert result.quality.verdict == verdict
    assert np.mean(errors <= bounds) >= 0.95
    assert np.median(bounds) <= 2
    if max_mm is None:  # some points are over 5 mm off, and the bound must show them
        assert errors.max() > 5
        assert np.mean(bounds[errors > 5] > 3) >= 0.8
    else:
        assert errors.max() <= max_mm  # measured: 3.0 mm beside the consolidation and 1.9 mm in the CBCT


def test_a_set_up_error_alone_causes_no_deformation(data):
    result, errors, _ = changes.measure_errors_and_bounds(changes.read_changed_case(data, "cone_beam_set_up"))
    assert result.quality.ok
    assert errors.max() <= 1.5


@pytest.mark.parametrize(("name", "verdict"), [("unchanged", "good"), ("tumour_grown", "check")])
def test_the_tumour_gets_check_if_it_has_grown(data, name, verdict):
    result = lungreg.register(*changes.read_changed_case(data, name)[:2])
    (tumour,) = result.carry(data / "ct" / "changed" / "plan_tumour.nrrd")
    assert tumour.quality.verdict == verdict


@pytest.mark.parametrize("name", ["popi_pair", "followup"])
def test_the_bound_holds_at_real_landmarks(data, name):
    _, errors, bounds = changes.measure_errors_and_bounds(ImagePair.read(data / "ct" / name))
    assert np.mean(errors <= bounds) >= 0.95
    assert np.median(bounds) < 4


def test_the_trachea_is_not_segmented_as_lung_in_slices_of_8_mm(data):
    ct = sitk.ReadImage(data / "ct" / "patients" / "thick_slices.nrrd")
    for top in (-1, -5, -8):
        # Of the air inside the body, the trachea is the component nearest to the centre.
        hu, lung_mask = get_array(ct)[top], get_array(lungreg.segment_lungs(ct))[top]
        components = get_array(sitk.ConnectedComponent(sitk.GetImageFromArray(np.uint8(hu < -700))))
        sizes = np.bincount(components.ravel())
        central = components[60:100, 72:95]
        trachea = np.isin(components, central[(sizes[central] > 10) & (sizes[central] < 150)])
        assert trachea.any()
        assert not lung_mask[trachea].any()


def test_the_stomach_is_not_segmented_as_lung_in_the_breast_ct(data, tmp_path):
    with tarfile.open(data / "dicom" / "breast_ct_plan.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    ct = lungreg.read_image(tmp_path)
    inferior_hu = get_array(sitk.DICOMOrient(ct, "LPS"))[:10]
    lung_mask = get_array(sitk.DICOMOrient(lungreg.segment_lungs(ct), "LPS"))[:10] == 1
    assert lung_mask.any()
    assert np.mean(inferior_hu[lung_mask] < -970) < 0.03
