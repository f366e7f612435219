"""Gating windows and the margin on the mid-position CT, against the phantom's truth and independent calculations."""

import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats

import lungreg
from lungreg import InputError, Organ, Structure
from lungreg.cli.main import main
from lungreg.core.grid import Grid
from lungreg.core.structures.structure import get_palette_colour, resample_mask
from lungreg.core.volume import Volume
from lungreg.io.phases import load_phases
from lungreg.motion.gating import PhaseWeighting, build_gating_table, resolve_weighting
from lungreg.motion.margins import compute_motion_sd_mm, parse_margins, resolve_margin_recipe
from lungreg.report.charts import format_css_colour
from support import compute_mask_dice, get_array, make_image_like, read_csv

BREATH = {0: 0.0, 25: 0.5, 50: 1.0, 75: 0.7}  # the phantom's phase, by the percentage of the cycle
DURATIONS, WINDOW = np.array([1, 2, 3, 2]), [2, 3]
GATED_WEIGHTS = np.array([0, 0, 0.6, 0.4])
DOSE_GRADIENT = np.array([0.02, 0.0, 0.1])  # in Gy/mm


@pytest.fixture(scope="module")
def thorax():
    return lungreg.Thorax(spacing_mm=5)


@pytest.fixture(scope="module")
def phases(thorax):
    return [lungreg.Phase(thorax.ct(phase), percent=percent) for percent, phase in BREATH.items()]


@pytest.fixture(scope="module")
def tumours(thorax):
    return [thorax.organs(phase) == Organ.TUMOUR for phase in BREATH.values()]


@pytest.fixture(scope="module")
def true_path(thorax):
    points = thorax.landmarks((Organ.TUMOUR,))
    return np.array([thorax.move(points, phase).mean(axis=0) for phase in BREATH.values()])


@pytest.fixture(scope="module")
def gated(thorax, phases, tumours):
    dose = make_image_like(tumours[0], (50 + thorax.grid.get_points() @ DOSE_GRADIENT).astype(np.float32))
    options = {"margin_mm": 5, "systematic_error_mm": [1, 1, 2], "random_error_mm": 2, "isodose_percent": 80}
    inputs = {"structures": {"GTV": tumours[0]}, "reference": "0%", "dose": dose, "zones": True}
    return lungreg.track(phases, **inputs, **options, gating_window=("50%", "75%"), weights=DURATIONS, mip=True)


def test_the_report_draws_each_volume_in_its_own_colour(gated):
    colours = {get_palette_colour(0), gated.itv[0].colour, gated.ptv[0].colour}
    assert len(colours) == 3
    assert all(format_css_colour(colour) in gated.report for colour in colours)


def test_one_window_governs_the_itv_the_images_and_the_dose(gated, thorax, phases, tumours):
    assert (gated.gating_window.indices, gated.gating_window.duty_cycle_percent) == ((2, 3), 62.5)
    expected = np.any([get_array(tumours[index]) for index in WINDOW], axis=0)
    for itv in (gated.itv[0], gated.internal_target_volumes({"GTV": tumours[0]})[0]):
        assert compute_mask_dice(resample_mask(itv.mask, thorax.grid), expected) > 0.85
    images = np.array([get_array(phase.read_image()) for phase in phases])
    np.testing.assert_allclose(get_array(gated.average()), np.tensordot(GATED_WEIGHTS, images, 1), atol=0.01)
    np.testing.assert_array_equal(get_array(gated.mip()), images[WINDOW].max(axis=0))
    points = thorax.landmarks((Organ.TUMOUR,))
    expected_gy = GATED_WEIGHTS @ [50 + thorax.move(points, phase) @ DOSE_GRADIENT for phase in BREATH.values()]
    actual_gy = [gated.dose.EvaluateAtPhysicalPoint(point) for point in points.tolist()]
    assert np.abs(actual_gy - expected_gy).mean() < 0.15  # the ungated dose differs by 0.5 Gy


def test_the_table_has_every_window_with_its_true_residual_motion(gated, true_path):
    rows = {row["Gating window"]: row for row in gated.gating_table}
    assert len(rows) == 4 * 3 + 1
    for label, indices in (("50% to 75%", WINDOW), ("75% to 0%", [3, 0]), ("25%", [1]), ("all phases", [0, 1, 2, 3])):
        assert rows[label]["Duty cycle (%)"] == 100 * DURATIONS[indices].sum() / DURATIONS.sum()
        assert rows[label]["Residual, head-foot (mm)"] == pytest.approx(np.ptp(true_path[indices, 2]), abs=2)
    assert rows["50% to 75%"]["ITV (mL)"] == pytest.approx(gated.itv[0].volume_ml)
    assert "Gating window: 50% to 75%, a duty cycle of 62%" in gated.report


def test_the_mid_position_ptv_has_the_van_herk_margin_of_the_gated_motion(gated, true_path):
    variances = 0.6 * 0.4 * (true_path[2] - true_path[3]) ** 2
    expected_mm = 2.5 * np.array([1, 1, 2]) + 0.84 * (np.sqrt(2**2 + variances + 6.4**2) - 6.4)
    margins_mm = np.array(gated.mid_position_margins.column("margin_mm"))
    np.testing.assert_allclose(margins_mm, expected_mm, atol=0.25)
    gtv, ptv = gated.outputs["mid_position_structures"].structures[0].mask, gated.mid_position_ptv["GTV MidP PTV"].mask
    inner, outer = (mask.grid.get_points(mask.array) for mask in (gtv, ptv))
    np.testing.assert_allclose(outer.mean(axis=0), GATED_WEIGHTS @ true_path, atol=1.5)
    excess_mm = (np.ptp(outer, axis=0) + ptv.grid.spacing - np.ptp(inner, axis=0) - gtv.grid.spacing) / 2 - margins_mm
    assert ((excess_mm >= 0) & (excess_mm < 0.6)).all()


def test_zones_are_labelled_as_zones_and_partition_the_lungs(gated):
    table = gated.ventilation_table()
    assert [name.endswith(" zone") for name in table.column("region")] == [True] * 6 + [False]
    assert sum(table.column("ventilation_percent")[:-1]) == pytest.approx(100)
    assert gated.regions["Left upper zone"].mask.grid.centre[2] > gated.regions["Left lower zone"].mask.grid.centre[2]


def test_a_batch_row_gates_by_a_window_and_segments_the_lobes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    thorax = lungreg.Thorax(spacing_mm=6)
    for percent, phase in ((0, 0.0), (30, 0.6), (60, 1.0)):
        sitk.WriteImage(thorax.ct(phase), f"ct_{percent:02}.nrrd")
    sitk.WriteImage(thorax.organs(0) == Organ.TUMOUR, "gtv.nrrd")
    header = "case,phases,structures,reference,gating window,systematic error,random error"
    (tmp_path / "cases.csv").write_text(f"{header}\na,ct_*.nrrd,gtv.nrrd,0,30-60,2,3\n")
    assert main(["batch", "cases.csv", "--task", "track", "-o", "out"]) == 0
    assert dict(read_csv("out/a/summary.csv"))["Duty cycle (%)"].startswith("66.6")
    assert float(read_csv("out/a/mid_position_margins.csv")[1][-2]) == pytest.approx(6.1, abs=0.01)
    lobes = ["LUL", "LLL", "RUL", "RML", "RLL"]
    header, *rows = read_csv("out/a/ventilation_regions.csv")
    assert ([row[0] for row in rows], header[-1]) == ([*lobes, "Both lungs"], "Lobe segmentation")
    assert lungreg.read_structures("out/a/ventilation_lobes.seg.nrrd").names == lobes


def create_phases(labels):
    return load_phases([lungreg.Phase(sitk.Image([8] * 3, sitk.sitkInt16), label) for label in labels])


TEN_LABELS = [f"{percent}%" for percent in range(0, 100, 10)]


@pytest.mark.parametrize("window", [("80%", "10%"), [80, 10], "80-10%", ["80%-10%"], "80 % to 10 %", "80%, 10%"])
def test_a_window_wraps_around_inhale_and_equals_weights_of_zero(window):
    phases = create_phases(TEN_LABELS)
    by_window, by_weights = (
        resolve_weighting(phases, None, window),
        resolve_weighting(phases, [1, 1, *[0] * 6, 1, 1], None),
    )
    assert by_window.window == by_weights.window
    assert (by_window.window.label, by_window.window.duty_cycle_percent) == ("80% to 10%", 40)
    np.testing.assert_allclose(by_window.weights, by_weights.weights)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ([f"{percent}%" for percent in (50, 0, 90, 20, 70, 10, 40, 80, 30, 60)], ["40%", "50%", "60%", "70%"]),
        (TEN_LABELS[::-1], ["90%", "0%", "10%"]),
        ([f"phase {number}" for number in (1, 10, *range(2, 10))], ["phase 9", "phase 10", "phase 1", "phase 2"]),
        ([f"phase {number}" for number in (7, 3, 9, 5)], ["phase 3", "phase 9"]),
    ],
    ids=["shuffled", "reversed", "sorted as text", "in the user's order"],
)
def test_a_window_follows_the_cycle_whatever_the_order_of_the_inputs(labels, expected):
    weighting = resolve_weighting(create_phases(labels), None, [expected[0], expected[-1]])
    assert [labels[index] for index in weighting.window.indices] == expected
    grid = Grid.from_centre((2, 2, 2), np.eye(3), (0, 0, 0))
    target = [Structure.from_mask("GTV", Volume(np.ones(grid.shape, bool), grid))] * len(labels)
    table = build_gating_table([(target, np.zeros((len(labels), 3)))], labels, weighting, grid)
    counts = [row["Phases"] for row in table if row["Gating window"] == f"{expected[0]} to {expected[-1]}"]
    assert counts == [len(expected)]


def test_amplitude_bins_have_no_duty_cycle_without_weights():
    phases, window = create_phases(["0% in", "50% in", "100% in", "50% ex"]), ["50%_ex", "0%_in"]
    assert resolve_weighting(phases, None, window).window.duty_cycle_percent is None
    assert resolve_weighting(phases, [5, 2, 1, 2], window).window.duty_cycle_percent == 70


@given(st.integers(3, 12), st.integers(0, 1000))
def test_each_itv_of_the_table_is_the_union_over_its_window(count, seed):
    grid, random = Grid.from_centre((5, 4, 3), np.diag([10.0, -10.0, 10.0]), (1, 2, 3)), np.random.default_rng(seed)
    masks, names = random.random((count, *grid.shape)) < 0.2, list(map(str, range(count)))
    target = [Structure.from_mask("GTV", Volume(mask, grid)) for mask in masks], np.zeros((count, 3))
    for row in build_gating_table(
        [target], names, PhaseWeighting(np.ones(count), None, None, tuple(range(count))), grid
    ):
        first = 0 if row["Phases"] == count else int(row["Gating window"].split()[0])
        assert row["ITV (mL)"] == pytest.approx(np.roll(masks, -first, axis=0)[: row["Phases"]].any(axis=0).sum())


@pytest.mark.parametrize(("amplitude_mm", "isodose_percent"), [(0, 95), (10, 95), (10, 80), (20, 95), (20, 80)])
def test_the_margin_restores_the_isodose_of_an_edge_that_is_blurred_by_breathing(amplitude_mm, isodose_percent):
    path = np.outer(amplitude_mm * np.cos(np.pi * np.arange(10) / 10) ** 2, [0, 0, 1])
    shifts_mm, level = path[:, 2] - path[:, 2].mean(), isodose_percent / 100
    depth_mm = optimize.brentq(lambda mm: stats.norm.cdf(mm + shifts_mm, scale=np.hypot(6.4, 3)).mean() - level, 0, 50)
    expected_mm = 2 * stats.chi.ppf(0.9, 3) + depth_mm - stats.norm.ppf(level, scale=6.4)
    recipe = resolve_margin_recipe(None, 2, 3, isodose_percent, 6.4, has_mid_position=True)
    sd_mm = compute_motion_sd_mm(path, np.full(10, 0.1))
    margins_mm = recipe.compute_margins_mm(sd_mm)
    np.testing.assert_allclose(margins_mm[2], expected_mm, atol=0.5)  # the recipe takes breathing as Gaussian
    static_mm = parse_margins(recipe.compute_margins_mm(np.zeros(3))[:, 0])
    fallback = resolve_margin_recipe(static_mm, None, None, isodose_percent, 6.4, has_mid_position=True)
    assert (fallback.compute_margins_mm(sd_mm) >= margins_mm - 1e-9).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gating_window": ["30%", "75%"]}, "give two of the labels 0%"),
        ({"gating_window": ["0%", "25%", "50%"]}, "first and last phase"),
        ({"gating_window": "50%", "weights": [0, 1, 1, 1]}, "only one of them"),
        ({"gating_window": "50%", "mid_position": False, "structures": None}, "no effect"),
        ({"systematic_error_mm": 2}, "give both"),
        ({"systematic_error_mm": [1, 2], "random_error_mm": 2}, "1 number or 3"),
        ({"systematic_error_mm": 2, "random_error_mm": -1}, "random_error_mm must be between"),
        ({"systematic_error_mm": 2, "random_error_mm": 2, "mid_position": False}, "no effect"),
        ({"systematic_error_mm": 2, "random_error_mm": 2, "structures": None}, "need structures"),
        ({"margin_mm": 5, "isodose_percent": 0.8}, "between 50 and 99"),
        ({"penumbra_mm": 3.2}, "no effect"),
        ({"zones": True, "lobes": "lobes.nrrd"}, "no effect"),
    ],
)
def test_invalid_options_are_refused(phases, tumours, options, message):
    with pytest.raises(InputError, match=message):
        lungreg.track(phases, **{"structures": {"GTV": tumours[0]}} | options)
