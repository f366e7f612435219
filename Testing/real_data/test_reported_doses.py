"""Other programs' doses and structure sets, each with its right result."""

import pytest

from lungreg import dose_statistics

pytestmark = pytest.mark.real_data


@pytest.fixture
def compute(data):
    def compute_statistics(case, doses=("rd.dcm",), **options):
        directory = data / "reported" / case
        result = dose_statistics([directory / d for d in doses], directory / "rs.dcm", **options)
        assert result.quality.verdict == "good", result.quality
        return result

    return compute_statistics


def test_an_organ_minus_a_target_is_an_organ(compute):
    result = compute("organ_minus_target_alpha_beta", quantity="EQD2", fractions=3)
    assert [each.mean_gy for each in result] == pytest.approx([78] * 5 + [50])


@pytest.mark.parametrize("case", ["lung_minus_gtv_taken_as_target", "lungs_named_llung_rlung"])
def test_the_lungs_less_the_gtv(compute, case):
    lungs = compute(case).structures[-1]
    assert lungs.name.startswith("Lungs - GTV")
    assert lungs.volume_ml == pytest.approx(17.0, abs=0.05)


def test_beams_of_one_session(compute):
    result = compute("dose_single_session_as_course", ["b1.dcm", "b2.dcm"], fractions=30)
    assert result["Cord"].mean_gy == pytest.approx(60)


def test_beams_of_two_fraction_groups(compute):
    options = {"quantity": "EQD2", "fractions": [20, 2]}
    result = compute("dose_beams_of_two_fraction_groups", ["main.dcm", "boost.dcm"], **options)
    assert result["Cord"].mean_gy == pytest.approx(92)


def test_a_proton_dose_adds_to_a_photon_dose(compute):
    result = compute("proton_effective_plus_photon", ["photon.dcm", "proton.dcm"])
    assert (result["Cord"].mean_gy, result.quantity) == (pytest.approx(52), "RBE-weighted")
