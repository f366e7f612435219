"""Synthetic DICOM inputs that are modelled on public bug reports and on other programs' files."""

import zipfile

import pydicom
import pytest
from scipy import ndimage

from lungreg import read_image, read_phases, read_structures, write_dicom_dose
from lungreg.core.provenance import get_provenance
from support import get_array

pytestmark = pytest.mark.real_data


@pytest.fixture
def reported(data):
    return data / "reported"


@pytest.mark.parametrize(
    ("case", "volumes_ml"),
    [
        ("rtstruct_mixed_slice_gaps", {"GTV": 19.2}),
        ("rtstruct_interpolated_planar", {"GTV": 12, "Node": 12}),
        ("rtstruct_overlapping_contours", {"GTV": 18}),
    ],
)
def test_contours_give_one_component_of_the_expected_volume(reported, case, volumes_ml):
    structures = {structure.name: structure for structure in read_structures(reported / case)}
    for name, volume_ml in volumes_ml.items():
        assert structures[name].volume_ml == pytest.approx(volume_ml)
        assert ndimage.label(structures[name].mask.array)[1] == 1


def test_a_ct_with_mixed_slice_gaps_is_interpolated(reported):
    ct = read_image(reported / "ct_mixed_slice_gaps")
    assert ct.EvaluateAtPhysicalPoint((3, 3, 15)) == pytest.approx(150)


def test_spect_is_scaled_by_its_real_world_slope(reported):
    spect = read_image(reported / "nm_real_world_value_slope")
    assert get_array(spect).sum() == pytest.approx(209_614, abs=1)


def test_spect_from_pytomography_is_read(reported):
    assert read_image(reported / "nm_pytomography_single_file/nm.dcm").GetSize() == (8, 8, 8)


@pytest.mark.parametrize("case", ["phases_ge_with_prefix", "phases_range_then_phase"])
def test_phases_are_sorted_by_their_labels(reported, case):
    assert [phase[0, 0, 0] for phase in read_phases(reported / case / "scan")] == [0, 1, 2, 3]


def extract_phases(case, directory):
    with zipfile.ZipFile(case / "4dct.zip") as archive:
        archive.extractall(directory)
    return read_phases(directory)


def test_contours_reference_their_phase(reported, tmp_path):
    case = reported / "track_rtstruct_on_other_phase"
    phases, provenance = extract_phases(case, tmp_path), read_structures(case / "rs.dcm")[0].provenance
    series = [get_provenance(phase).series for phase in phases]
    assert [phases.names[series.index(uid)] for uid in provenance.referenced_series] == ["50%"]


def test_provenance_records_another_frame_of_reference(reported, tmp_path):
    case = reported / "track_other_frame_of_reference"
    inputs = extract_phases(case, tmp_path)[0], read_structures(case)[0], read_image(case / "rd.dcm")
    scan, contours, dose = (get_provenance(each).frame for each in inputs)
    assert "" not in (scan, contours, dose)
    assert scan not in (contours, dose)


def test_a_beam_is_exported_as_a_beam(reported, tmp_path):
    case = reported / "dose_beam_written_as_plan"
    reference = extract_phases(case, tmp_path / "ct").paths[0]
    write_dicom_dose(read_image(case / "beam1.dcm"), tmp_path / "rd.dcm", reference=reference)
    exported, source = map(pydicom.dcmread, (tmp_path / "rd.dcm", case / "beam1.dcm"))
    assert exported.DoseSummationType == "BEAM"
    (exported_plan,), (source_plan,) = exported.ReferencedRTPlanSequence, source.ReferencedRTPlanSequence
    assert exported_plan.ReferencedFractionGroupSequence == source_plan.ReferencedFractionGroupSequence
    assert exported_plan.ReferencedSOPInstanceUID != source_plan.ReferencedSOPInstanceUID
