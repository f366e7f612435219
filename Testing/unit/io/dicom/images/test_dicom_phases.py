"""Breathing phases as scanners and planning systems label them."""

import pytest

from dicom_samples import make_random_image, write_slices
from lungreg import InputError, read_phases

PERCENTS = ["0%", "20%", "50%", "80%"]


def read_phase_names(directory, descriptions, others=()):
    """Write one series for each description, assert that the phases keep that order, and return their names."""
    blank = make_random_image(shape=(2, 2, 2)) * 0
    for index, description in enumerate([*descriptions, *others]):
        number = index * 3 % 4
        write_slices(directory, blank + index, SeriesDescription=description, SeriesNumber=number)
    phases = read_phases(directory)
    assert [image[0, 0, 0] for image in phases] == list(range(len(descriptions)))
    return phases.names


@pytest.mark.parametrize(
    "label",
    [
        "4DCT T={}%,PR=2% -> 8%,AR(cm)=1.1 -> 1.4",
        "PR=92% -> 8%, T={}%",
        "Chest ASIR-V 40% T={}%",
        "Resp 0-90% {}%",
        "4D 0% to 90%, phase {}%",
        "Lung 2.0 B30f 0 - 90 % TRIGGER_DELAY {}%",
        "Thorax 3.0 Qr40 {} %",
        "Thorax 2.0 - {}%",
        "{}.0%A, iDose (4)",
        "Gated, {},0%",
        "4D_{:02}%",
        "4D/{}% ±5%",
    ],
)
def test_percentages_are_parsed_from_series_descriptions(tmp_path, label):
    others = ["Ave-IP(10) 0%_10%_20%", "T=Avg 0-90%", "t-MaxIP 50%", "Resp 0 - 90 %", "Helical"]
    assert read_phase_names(tmp_path, [label.format(n) for n in (0, 20, 50, 80)], others) == PERCENTS


@pytest.mark.parametrize("label", ["CT_{:02}", "CT_RP_{:02}", "T{:02}", "4D Phase {}", "lung_ph{}"])
def test_phase_numbers_are_parsed_from_series_descriptions(tmp_path, label):
    names = read_phase_names(tmp_path, [label.format(n) for n in (0, 20, 50, 80)], ["CT_Average"])
    assert names == [f"phase {n}" for n in (0, 20, 50, 80)]


@pytest.mark.parametrize("label", ["Resp 3.0 B30f {0}% {1}", "4DCT {1}hale {0}%", "{0}%{1}"])
def test_amplitudes_are_ordered_by_inspiration_then_expiration(tmp_path, label):
    depths = [(0, "In"), (50, "In"), (100, "In"), (100, "Ex"), (25, "Ex")]
    names = read_phase_names(tmp_path, [label.format(*depth) for depth in depths])
    assert names == ["0% in", "50% in", "100% in", "100% ex", "25% ex"]


def test_inhale_and_exhale_on_some_labels_do_not_change_the_order(tmp_path):
    descriptions = ["4D 0% inhale", "4D 20%", "4D 50% exhale", "4D 80%"]
    assert read_phase_names(tmp_path, descriptions) == PERCENTS


@pytest.mark.parametrize(
    "descriptions", [["Chest ASIR 30%", "Chest ASIR 50%"], ["4D 0%", "4D 50%", "4D 50%"], ["Lung 1", "Lung 2"]]
)
def test_other_numbers_make_no_phases(tmp_path, descriptions):
    with pytest.raises(InputError, match="not plainly the phases of one scan"):
        read_phase_names(tmp_path, descriptions)
