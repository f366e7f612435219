"""Dose statistics against analytic cases."""

import re

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st

import lungreg
from dicom_samples import make_dataset, write_dose, write_slices, write_structure_set
from lungreg import InputError, Structure, dose_statistics
from lungreg.cli.main import main
from lungreg.core.grid import Grid
from lungreg.core.volume import Volume
from lungreg.dose.dvh import DVH
from referees import list_dciodvfy_errors
from support import DIRECTIONS, read_csv

CENTRE = np.array([3.3, -4.1, 7.7])
LEFT = np.array([20, 0, 0])


def create_dose(formula, direction="plain", spacing=(2.5, 2.5, 3.0), size=40):
    grid = Grid.from_centre((size,) * 3, DIRECTIONS[direction] * spacing, (0, 0, 0))
    values = np.broadcast_to(formula(grid.get_points() - CENTRE), grid.shape)
    return Volume(values.astype(np.float32).clip(0), grid).to_image()


def create_linear_dose(slope=(0.0, 0.0, 1.0), level=60, **grid):
    return create_dose(lambda offsets: level + offsets @ slope, **grid)


def create_uniform_dose(gray):
    return create_dose(lambda _: gray)


def create_box(name, half_mm, centre=CENTRE):
    size = np.broadcast_to(half_mm, 3) * 2
    return Structure(name, Volume(np.ones(size[::-1], bool), Grid.from_centre(size, np.eye(3), centre)))


def create_sphere(name, radius):
    grid = Grid.from_centre((45, 45, 45), np.eye(3) * radius / 20, CENTRE)
    return Structure(name, Volume(np.linalg.norm(grid.get_points() - CENTRE, axis=-1) < radius, grid))


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("radius", [2, 12])
def test_the_dvh_of_a_sphere_in_a_steep_gradient_is_analytic(direction, radius):
    """The smaller ball is narrower than two voxels of the dose, which falls by 4 Gy in each mm."""
    slope = 4 * np.array([2, -1, 2]) / 3
    result = dose_statistics(
        create_linear_dose(slope, 90, direction=direction), [create_sphere("GTV", radius)], dose_unit="Gy"
    )
    depths = np.linspace(-0.95, 0.95, 39)
    caps = 100 * (1 - depths) ** 2 * (2 + depths) / 4
    levels, gtv = 90 + 4 * radius * depths, result["GTV"]
    np.testing.assert_allclose([gtv.v(level) for level in levels], caps, atol=0.3)
    np.testing.assert_allclose([gtv.d(cap) for cap in caps], levels, atol=0.025 * radius)
    assert gtv.mean_gy == pytest.approx(90, abs=0.02)
    np.testing.assert_allclose([gtv.min_gy, gtv.max_gy], 90 + 4 * radius * np.array([-1, 1]), atol=0.16 * radius)


def test_contours_on_thick_slices_count_as_slabs(tmp_path):
    angles = np.linspace(0, 2 * np.pi, 90, endpoint=False)
    rings = [np.column_stack([4 * np.cos(angles), 4 * np.sin(angles), 0 * angles + z]) for z in (-3, 0, 3)]
    file = write_structure_set(tmp_path / "rs.dcm", {"Node": [CENTRE + ring for ring in rings]})
    node = dose_statistics(create_linear_dose((0, 0, 2)), file, dose_unit="Gy")["node"]
    assert node.volume_ml == pytest.approx(np.pi * 16 * 9 / 1000, rel=0.02)
    result = [node.min_gy, node.d(95), node.d(50), node.max_gy, node["D0.1cc"]]
    np.testing.assert_allclose(result, [51, 51.9, 60, 69, 69 - 18 * 0.1 / node.volume_ml], atol=0.03)


def test_a_narrow_hot_spot_sets_the_maximum_of_a_large_structure():
    dose = create_uniform_dose(10)
    dose[17, 22, 20] = 70
    body = dose_statistics(dose, [create_box("Body", 40)])["Body"]
    assert (body.min_gy, body.max_gy) == pytest.approx((10, 70), abs=0.01)


def test_metrics_are_parsed_from_their_standard_names():
    names = ["D2cc", "V65Gy[cc]", "V110%", "D90%", "Dmax", "V20"]
    result = dose_statistics(
        create_linear_dose(), [create_box("PTV", 10)], metrics=names, prescription_gy=60, dose_unit="Gy"
    )
    row = next(iter(result.table()))
    expected = {"D2cc (Gy)": 65, "V65Gy[cc] (mL)": 2, "V110% (%)": 20, "D90% (Gy)": 52, "V20 (%)": 100}
    assert {name: row[name] for name in expected} == pytest.approx(expected, abs=0.05)
    assert np.isnan(result["PTV"]["D9cc"])  # it has only 8
    assert dose_statistics(create_uniform_dose(20), [create_box("A", 5)])["A"].v(20) == 100


@given(st.integers(1, 30_000), st.integers(0, 99))
def test_a_histogram_agrees_with_counting(count, seed):
    doses = np.random.default_rng(seed).gamma(2, 8, count).astype(np.float32)
    for weights in (None, doses % 1):
        dvh = DVH.from_samples(doses, 1.0, weights)
        tolerance = 0.1 + 100 * (1 / count if weights is None else weights.max() / weights.sum())
        for level in (0, 5, 20, 50, 500):
            assert abs(dvh.get_volume_percent(level) - 100 * np.average(doses >= level, weights=weights)) <= tolerance
        assert dvh.mean_gy == pytest.approx(np.average(doses, weights=weights), rel=1e-4)
        assert (dvh.get_dose_at_percent(100), dvh.get_dose_at_percent(0)) == (doses.min(), doses.max())


def test_dose_outside_the_grid_is_unknown_and_not_zero():
    parts = [create_box("Half", 10, (50, 0, 0)), create_box("Far", 5, (200, 0, 0)), create_box("Near", 5)]
    result = dose_statistics(create_uniform_dose(30), parts)
    assert (result["Half"].mean_gy, result["Half"].unknown_percent) == pytest.approx((30, 50), abs=0.2)
    assert np.isnan([result["Far"].mean_gy, result["Far"].v(5), result["Far"].d(50)]).all()
    assert result.quality.verdict == "check"
    assert result.quality.codes == ("dose_unknown", "dose_unit_assumed")
    assert "50% of Half, 100% of Far" in result.quality.reasons[0]
    assert "not measured" in result.report


def create_lungs():
    return [
        create_box("Lung_L", (8, 10, 10), CENTRE + LEFT),
        create_box("Lt Kidney", 3),
        create_box("Lung_R", (8, 10, 10), CENTRE - LEFT),
    ]


def test_the_target_is_subtracted_from_the_lungs():
    gtv, ptv = (create_box(name, half, CENTRE + LEFT) for name, half in (("GTV_1", 4), ("PTV", 6)))
    dose = create_dose(lambda offsets: np.where(offsets[..., 0] > 0, 40, 0))
    for options, name, subtracted_ml in (({}, "GTV_1", 0.512), ({"targets": ["ptv"]}, "PTV", 1.728)):
        result = dose_statistics(dose, [*create_lungs(), gtv, ptv], **options)[f"Lungs - {name}"]
        assert result.volume_ml == pytest.approx(12.8 - subtracted_ml)
        assert result.v(20) == pytest.approx(100 * (6.4 - subtracted_ml) / (12.8 - subtracted_ml), abs=0.1)
    assert dose_statistics(dose, [create_lungs()[0], gtv]).names == ["Lung_L", "GTV_1"]


def test_each_course_is_converted_with_its_fraction_count_before_the_sum():
    parts, doses = (
        [create_box("PTV", 5), create_box("Cord", 4), create_box("Heart", 3)],
        [create_uniform_dose(60), create_uniform_dose(50)],
    )
    assert dose_statistics(doses, parts)["Cord"].mean_gy == pytest.approx(110)
    options = {"fractions": [30, 5], "alpha_beta": {"cord": 2}}
    eqd2, bed = (dose_statistics(doses, parts, quantity=q, **options) for q in ("EQD2", "BED"))
    assert [s.mean_gy for s in eqd2] == pytest.approx([60 + 50 * 20 / 12, 60 + 150, 60 + 130])
    assert [s.mean_gy for s in bed] == pytest.approx([72 + 100, 120 + 300, 100 + 50 * 13 / 3])
    assert "Mean (Gy EQD2)" in eqd2.table().columns
    cut_short = dose_statistics(doses, parts, quantity="EQD2", delivered=[10, 5], **options)
    assert cut_short["Cord"].max_gy == pytest.approx(20 + 150)
    total = eqd2.outputs["total_dose"].to_image()
    assert total.EvaluateAtPhysicalPoint((30, 30, 30)) == pytest.approx(190)


def test_the_headline_is_the_mean_of_each_structure():
    result = dose_statistics(create_uniform_dose(20), [create_box("Cord", 4), create_box("Heart", 3)])
    headline = result.summary().select_rows(*result.headline_keys)
    assert headline.format_rows() == [["Cord: Mean (Gy)", "20.00"], ["Heart: Mean (Gy)", "20.00"]]


def test_the_conversion_is_made_point_by_point():
    result = dose_statistics(create_linear_dose(level=20), [create_box("A", 10)], quantity="BED", fractions=2)["A"]
    assert result.mean_gy == pytest.approx(20 + (400 + 100 / 3) / 6, rel=1e-3)


@pytest.mark.parametrize("as_image", [False, True])
def test_an_error_bound_gives_each_statistic_a_range(as_image):
    slope, bounds = np.array([0.6, 0.0, 0.8]), [create_uniform_dose(2) if as_image else 2, 0]
    doses = [create_linear_dose(slope, direction="oblique"), create_linear_dose(-slope / 2, 40)]
    result = dose_statistics(doses, [create_sphere("Cord", 8)], error_bound_mm=bounds, dose_unit="Gy")
    for name in ("mean", "max", "D95"):
        assert result["Cord"].range(name) == pytest.approx(result["Cord"][name] + np.array([-2, 2]), abs=0.02)
    assert result["Cord"].range("V100") == pytest.approx((15.6, 84.4), abs=0.3)
    assert result.table(ranges=True).column("Mean (Gy)") == pytest.approx([100, 98, 102], abs=0.02)
    assert "<polygon" in result.report


def test_function_weights_the_lungs_alone():
    dose = create_dose(lambda offsets: np.where(offsets[..., 0] > 0, 40, 4))
    function = create_dose(lambda offsets: np.where(offsets[..., 0] > 0, 1, 3), "flipped", (4, 4, 4))
    result = dose_statistics(dose, create_lungs(), function=function)
    both = result["Lungs"]
    assert (both.mean_gy, both.v(20)) == pytest.approx((22, 50), abs=0.1)
    assert (both.functional_mean_gy, both["fV20"]) == pytest.approx((13, 25), abs=0.1)
    assert result.table().column("fV20 (%)")[1] == ""
    # The same SPECT, lying 100 mm away; the transform leads from it to the CT.
    function.SetOrigin(np.add(function.GetOrigin(), (100, 0, 0)).tolist())
    translation = sitk.TranslationTransform(3, (-100, 0, 0))
    moved = dose_statistics(dose, create_lungs(), function=function, function_transform=translation)
    assert moved["Lungs"]["fMLD"] == pytest.approx(13, abs=0.1)


def test_a_fusion_gives_the_dose_that_the_perfused_lung_receives(fused, study, thorax):
    lobes = [Structure.from_mask(o.name, Volume.from_image(study.lobes == o)) for o in map(lungreg.Organ, range(1, 6))]
    right = Volume(np.where(thorax.grid.get_points()[..., 0] < 0, 30, 0).astype(np.float32), thorax.grid)
    result = dose_statistics(right, lobes, function=fused)["Lungs"]
    assert result["fV20"] == pytest.approx(fused.table.lungs["Right lung"].perfusion_percent, abs=2)
    assert result["fV20"] < result["V20"] - 5  # the right upper lobe is cold


def test_invalid_options_are_refused():
    for options, message in (
        ({"metrics": ["D105"]}, "not a dose statistic"),
        ({"metrics": ["V95%"]}, "give the prescription"),
        ({"metrics": ["fV20"]}, "give a SPECT"),
        ({"quantity": "EQD2"}, "number of fractions"),
        ({"quantity": "eqd"}, "must be one of"),
        ({"alpha_beta": 3}, "no effect"),
        ({"quantity": "BED", "fractions": 2.5}, "whole number"),
        ({"quantity": "BED", "fractions": [5, 5]}, "2 numbers of fractions for 1 doses"),
        ({"quantity": "BED", "fractions": 5, "alpha_beta": {"Chord": 2}}, "No structure is named"),
        ({"error_bound_mm": -1}, "error bound"),
        ({"function": create_uniform_dose(1)}, "no structure is named as one"),
        ({"targets": ["Cord"]}, "say which are the lungs"),
        ({"dicom": True}, "needs the CT"),
    ):
        with pytest.raises(InputError, match=message):
            dose_statistics(create_uniform_dose(50), [create_box("Cord", 4)], **options)
    with pytest.raises(InputError, match="too much for Gy"):
        dose_statistics(create_uniform_dose(5000), [create_box("Cord", 4)])
    with pytest.raises(InputError, match="zero or absent"):
        dose_statistics(create_uniform_dose(50), [create_box("Cord", 4, (400, 0, 0))])


def write_rtdose(path, gray, plan, beam=None, **tags):
    item = make_dataset(ReferencedSOPClassUID=pydicom.uid.RTPlanStorage, ReferencedSOPInstanceUID=plan)
    if beam:
        beams = [make_dataset(ReferencedBeamNumber=beam)]
        item.ReferencedFractionGroupSequence = [
            make_dataset(ReferencedFractionGroupNumber=1, ReferencedBeamSequence=beams)
        ]
    kind = "BEAM" if beam else "PLAN"
    return write_dose(
        path, create_uniform_dose(1000 * gray), ReferencedRTPlanSequence=[item], DoseSummationType=kind, **tags
    )


def test_beams_are_added_before_they_are_converted(tmp_path):
    beams = [write_rtdose(tmp_path / f"{n}.dcm", 10, "2.25.5", n) for n in (1, 2)]
    whole, cord = write_rtdose(tmp_path / "plan.dcm", 20, "2.25.5"), [create_box("Cord", 4)]
    result = dose_statistics(beams, cord, quantity="BED", fractions=2)
    assert result["Cord"].mean_gy == pytest.approx(20 * (1 + 10 / 3))
    with pytest.raises(InputError, match="different kinds"):
        dose_statistics([whole, *beams], cord)
    assert dose_statistics([whole, whole], cord).quality.codes == ("dose_plan_repeated",)
    other_frame = write_rtdose(tmp_path / "other.dcm", 20, "2.25.6", FrameOfReferenceUID="2.25.9")
    with pytest.raises(InputError, match="different frames of reference"):
        dose_statistics([whole, other_frame], cord)


@pytest.mark.outside_program
def test_the_command_sends_a_sum_back_as_rtdose(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_slices(tmp_path / "ct", create_linear_dose((20, 0, 0), 0) - 1000)
    lungreg.write_structures([create_box("=Cord<b>", 4)], "cord.seg.nrrd")
    write_rtdose(tmp_path / "a.dcm", 60, "2.25.5")
    write_rtdose(tmp_path / "b.dcm", 50, "2.25.6")
    command = "dose a.dcm b.dcm --structures cord.seg.nrrd --quantity EQD2 --fractions 30 5 "
    command += "--alpha-beta other=2 --error-bound 1.5 0 --metrics D1cc --ct ct --dicom -o out"
    assert main(command.split()) == 0
    assert re.search(r"highest +210\.0", capsys.readouterr().out)
    headings, *rows = read_csv("out/dvh.csv")
    assert (headings[0], float(rows[0][1]), float(rows[-1][1])) == ("Dose (Gy EQD2)", 100, 0)
    written = pydicom.dcmread("out/total_dose.dcm")
    assert (written.DoseType, written.DoseSummationType) == ("EFFECTIVE", "MULTI_PLAN")
    assert list_dciodvfy_errors("out/total_dose.dcm") == []
    report = (tmp_path / "out/report.html").read_text("utf-8")
    assert "<b>" not in report
    assert "P0042" not in report
    again = dose_statistics("out/total_dose.dcm", "cord.seg.nrrd", quantity="BED", alpha_beta=2)
    assert (again.structures[0].mean_gy, again.quality.verdict) == (pytest.approx(420), "good")
