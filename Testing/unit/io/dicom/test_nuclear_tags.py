"""What is read of a SPECT's corrections, time and isotope."""

import pytest

from lungreg.core.provenance import Acquisition
from lungreg.io.dicom.datasets import build_dataset
from lungreg.io.dicom.provenance import read_acquisition


def read(**tags):
    return read_acquisition(build_dataset(Modality="NM", **tags))


@pytest.mark.parametrize(
    ("tags", "corrected"),
    [
        ({}, None),
        ({"CorrectedImage": ""}, None),
        ({"CorrectedImage": "ATTN"}, True),
        ({"CorrectedImage": ["UNIF", "ATTN", "SCAT"]}, True),
        ({"CorrectedImage": ["UNIF", "COR"]}, False),
        ({"CorrectedImage": "UNIF", "ImageID": "PERF_IRACSC"}, True),
        ({"ImageID": "VENT_IRNC"}, False),
        ({"SeriesDescription": "Lung [Recon - NoAC ]"}, False),
        ({"SeriesDescription": "Lung non-AC"}, False),
        ({"SeriesDescription": "Lung [Recon - AC ]"}, True),
        ({"SeriesDescription": "Macroaggregates, acquisition 2"}, None),
    ],
)
def test_attenuation_correction_is_read_from_tags_or_names(tags, corrected):
    assert read(**tags).attenuation_corrected is corrected


def test_the_energy_window_names_the_isotope_of_a_study_with_two():
    drugs = [build_dataset(RadionuclideCodeSequence=[build_dataset(CodeMeaning="^99m^Technetium")])]
    limits = build_dataset(EnergyWindowLowerLimit=171, EnergyWindowUpperLimit=209)
    windows = [build_dataset(EnergyWindowRangeSequence=[limits])]
    assert read(RadiopharmaceuticalInformationSequence=drugs).nuclide == "Tc-99m"
    both = read(RadiopharmaceuticalInformationSequence=drugs, EnergyWindowInformationSequence=windows)
    assert both.nuclide == "Kr-81m"


def test_times_run_over_midnight_and_may_be_absent():
    turns = [build_dataset(ActualFrameDuration=10_000, NumberOfFramesInRotation=60)]
    first = read(AcquisitionDate="20240101", AcquisitionTime="2350", RotationInformationSequence=turns)
    second = read(AcquisitionDateTime="20240102001030.5+0100")
    assert (second.started_s - first.started_s, first.duration_s) == (1230, 600)
    assert read(AcquisitionDate="20240101", RotationInformationSequence=[build_dataset()]) == Acquisition()
