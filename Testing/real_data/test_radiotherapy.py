import numpy as np
import pydicom
import pytest

import lungreg
from lungreg.core.volume import Volume
from lungreg.motion.ventilation.sorting_artefacts import find_seams
from referees import list_dciodvfy_errors, read_plastimatch_image, read_plastimatch_masks
from support import get_array, measure_banding
from ventilation_samples import EXPANSION, SlabDefect

from .test_dicom import extract_dicom_archive

pytestmark = pytest.mark.real_data
PRESCRIBED_GY = 14.0  # the file gives each DVH's mean and extremes as percentages of this


def test_the_breast_plan_matches_its_planning_systems_dvhs(data, tmp_path):
    directory = extract_dicom_archive(data, "breast_dose_rtstruct", tmp_path)
    statistics = lungreg.dose_statistics(directory, directory)
    regions = pydicom.dcmread(directory / "rtss.dcm").StructureSetROISequence
    names = {region.ROINumber: region.ROIName for region in regions}
    stored = pydicom.dcmread(directory / "rtdose.dcm").DVHSequence
    assert statistics.quality.ok
    assert len(stored) == len(statistics) == 9
    for expected in stored:
        actual = statistics[names[expected.DVHReferencedROISequence[0].ReferencedROINumber]]
        widths, volumes = np.reshape(expected.DVHData, (-1, 2)).astype(float).T
        levels, percents = np.cumsum(widths) - widths, 100 * volumes / volumes[0]
        mean, largest = np.array([expected.DVHMeanDose, expected.DVHMaximumDose]) * PRESCRIBED_GY / 100
        is_large = volumes[0] > 10  # the planning system rounds off the ends of a few contours
        assert actual.mean_gy == pytest.approx(mean, rel=0.015 if is_large else 0.025)
        # Each point of the stored curve has a computed one within 1% of the prescription and 2% of the volume.
        shift, margin = 0.01 * PRESCRIBED_GY, 2
        assert (actual.dvh.get_volume_percents(levels + shift) - margin <= percents).all()
        assert (actual.dvh.get_volume_percents(levels - shift) + margin >= percents).all()
        if is_large:
            assert actual.max_gy == pytest.approx(largest, rel=0.01)


def test_popi_ventilation_has_no_banding(data):
    series = lungreg.track(sorted((data / "ct/popi_4d").glob("phase_[1357]0.nrrd")))
    ventilation = get_array(series.ventilation())
    assert measure_banding(ventilation) < 0.1  # the Jacobian of the two extreme phases has 0.47
    air_ml = series.phase_table().column("Air-filled lung (mL)")
    gained_ml = series.ventilation_table().column("Volume gained (mL)")[-1]
    assert gained_ml == pytest.approx(np.ptp(air_ml), rel=0.25)


@pytest.mark.parametrize("is_bilateral", [False, True])
def test_a_simulated_defect_survives_on_a_real_ct_with_sorting_artefacts(data, is_bilateral):
    defect = SlabDefect(lungreg.read_image(data / "ct/changed/plan.nrrd"), is_bilateral=is_bilateral)
    series = lungreg.track([defect.simulate_phase(0), defect.simulate_phase(1)])
    expected = [0, 0 if is_bilateral else EXPANSION, EXPANSION]
    assert defect.measure_regions(Volume.from_image(series.ventilation())) == pytest.approx(expected, abs=0.03)


def test_real_breath_holds_show_no_clear_seam(data):
    files = [*data.glob("ct/deep_breaths/*/fixed.nrrd"), *data.glob("ct/deep_breaths/*/moving.nrrd")]
    strengths = [find_seams(Volume.from_image(lungreg.read_image(file)))[:, 1].max(initial=0) for file in files]
    assert len(strengths) == 8
    assert max(strengths) < 1


@pytest.mark.outside_program
def test_a_real_ct_and_its_contours_survive_the_round_trip(data, tmp_path):
    directory = extract_dicom_archive(data, "lung_ct_rtstruct", tmp_path)
    ct, structures = lungreg.read_image(directory), lungreg.read_structures(directory)
    lungreg.write_dicom_ct(ct, tmp_path / "ct", reference=directory)
    lungreg.write_dicom_structures(structures, tmp_path / "rs.dcm", reference=tmp_path / "ct")
    assert list_dciodvfy_errors(tmp_path / "ct/ct_0001.dcm") == list_dciodvfy_errors(tmp_path / "rs.dcm") == []
    assert np.array_equal(get_array(read_plastimatch_image(tmp_path / "ct", tmp_path / "ct.mha")), get_array(ct))
    masks = read_plastimatch_masks(tmp_path / "rs.dcm", tmp_path / "ct", tmp_path / "masks")
    for original, reloaded in zip(structures, lungreg.read_structures(tmp_path / "rs.dcm"), strict=True):
        from_plastimatch = lungreg.Structure("", Volume.from_image(masks[original.name]))
        assert [from_plastimatch.volume_ml, reloaded.volume_ml] == pytest.approx([original.volume_ml] * 2, rel=0.02)
