"""Transforms that are modelled on other programs' files and bug reports."""

import pytest

import lungreg

pytestmark = pytest.mark.real_data


@pytest.mark.parametrize(
    ("case", "expected"), [("ants_bspline_stage_dropped", (8, 0, 5)), ("ants_composite_folder", (8, 0, 0))]
)
@pytest.mark.parametrize("name", ["ants", "ants/o_"])
def test_an_ants_result_moves_the_origin(data, case, expected, name):
    transform = lungreg.read_transform(data / "reported" / case / name)
    assert transform.TransformPoint((0, 0, 0)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("ants_first_stage_absent/ants", "Stage 0 .* is missing"),
        ("ants_first_stage_absent/ants/o_2Warp.nii.gz", "Stage 0 .* is missing"),
        ("reg_mim_mirrored_pre_matrix/reg.dcm", "pre-deformation matrix that mirrors"),
        ("reg_private_class_called_damaged/reg.dcm", "private SOP class .* not supported"),
    ],
)
def test_a_refusal_names_the_cause(data, name, message):
    with pytest.raises(lungreg.InputError, match=message):
        lungreg.read_transform(data / "reported" / name)
