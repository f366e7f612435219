"""The task on the phantom, with a destroyed right upper lobe that traps air, as does the left lower lobe."""

from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk

import lungreg
from lungreg.cli.main import main
from lungreg.core.quality import Quality, create_warning
from lungreg.emphysema.criteria import assess_lobe, order_candidates
from lungreg.emphysema.quality import assess_segmented_lobes
from lungreg.emphysema.table import EmphysemaRow
from support import get_array, make_image_like, read_csv


def shift_parenchyma(image, labels, level_by_label):
    """Return `image` with the parenchyma of each lobe shifted so that its median is at the level in HU."""
    hu = get_array(image).copy()
    for label, level_hu in level_by_label.items():
        mask = (get_array(labels) == label) & (hu < -700)
        hu[mask] += round(level_hu - np.median(hu[mask]))
    return make_image_like(image, hu.clip(-1024))


@pytest.fixture(scope="module")
def inhale(study):
    return shift_parenchyma(study.ct, study.lobes, {3: -980})


@pytest.fixture(scope="module")
def exhale(thorax, breath):
    return shift_parenchyma(breath.moving, thorax.organs(1), {1: -750, 2: -890, 3: -950, 4: -750, 5: -750})


@pytest.fixture(scope="module")
def result(study, inhale, exhale, fused):
    return lungreg.quantify_emphysema(inhale, study.lobes, exhale, fused)


def test_the_table_matches_plain_counts(study, inhale, result):
    hu, labels = get_array(inhale), get_array(study.lobes)
    for label, row in enumerate(result.rows.values(), 1):
        values = hu[labels == label]
        assert row.volume_ml == pytest.approx(values.size * 0.027)
        assert row.uncorrected_emphysema_percent == pytest.approx(100 * np.mean(values < -950))
        assert row.uncorrected_below_910_percent == pytest.approx(100 * np.mean(values < -910))
        assert row.uncorrected_percentile_15_hu == pytest.approx(np.percentile(values, 15), abs=1)
        assert row.emphysema_percent == pytest.approx(row.uncorrected_emphysema_percent, abs=1)
    assert result.total.uncorrected_emphysema_percent == pytest.approx(100 * np.mean(hu[labels > 0] < -950))
    upper, lower = result.rows["RUL"], result.rows["RLL"]
    assert upper.difference_points == pytest.approx(upper.emphysema_percent - lower.emphysema_percent)
    assert lower.difference_points == pytest.approx(-upper.difference_points)
    assert result.candidates == ("RUL",)
    assert (
        labels[study.lobes.TransformPhysicalPointToIndex([getattr(upper, f"centre_{a}_mm") for a in "lps"])[::-1]] == 3
    )


def test_the_response_map_separates_emphysema_from_small_airways_disease(thorax, study, exhale, result):
    hu, labels = get_array(exhale), get_array(thorax.organs(1))
    for label, row in enumerate(result.rows.values(), 1):
        assert row.air_trapping_percent == pytest.approx(100 * np.mean(hu[labels == label] < -856), abs=4)
    assert result.rows["RUL"].prm_emphysema_percent > 55
    assert result.rows["LLL"].prm_small_airways_percent > 55
    assert result.rows["LUL"].prm_normal_percent > 95
    classes = get_array(result.prm)[get_array(study.lobes) == 2]
    assert 100 * np.mean(classes == 2) == pytest.approx(result.rows["LLL"].prm_small_airways_percent, abs=1)


def test_the_report_cites_its_criteria(result):
    assert "doi:10.2147/COPD.S242210" in result.report
    assert "does not prescribe" in result.report


def test_perfusion_comes_from_a_fusion_or_an_aligned_image(study, fused, result):
    expected = [row.perfusion_percent for row in fused.table.rows.values()]
    assert [row.perfusion_percent for row in result.rows.values()] == expected
    aligned = lungreg.quantify_emphysema(study.ct, study.lobes, function=fused.perfusion_on_ct)
    np.testing.assert_allclose(aligned.table.column("perfusion_percent")[:5], expected, atol=0.5)
    assert aligned.quality.ok
    assert aligned.candidates == ()
    raw = lungreg.quantify_emphysema(study.ct, study.lobes, function=study.perfusion)
    assert "perfusion_not_fused" in raw.quality.codes


def test_without_lobes_they_are_segmented(inhale, result):
    segmented = lungreg.quantify_emphysema(inhale)
    assert list(segmented.rows) == list(result.rows)
    assert segmented.total.emphysema_percent == pytest.approx(result.total.emphysema_percent, abs=1.5)


@pytest.mark.parametrize(
    ("code", "uncertainty_mm", "verdict"),
    [("fissure_uncertain", 3, "good"), ("fissure_uncertain", 6, "check"), ("fissure_not_seen", 3, "check")],
)
def test_only_a_slightly_uncertain_fissure_leaves_the_verdict_good(code, uncertainty_mm, verdict):
    quality = Quality.from_findings([create_warning(code, "", uncertainty_mm=uncertainty_mm)])
    assert assess_segmented_lobes(quality).verdict == verdict


def test_a_truncated_ct_is_reported_with_the_location(study):
    start = np.flatnonzero((get_array(study.lobes) == 5).any(axis=(1, 2)))[20].item()
    quality = lungreg.quantify_emphysema(study.ct[:, :, start:], study.lobes[:, :, start:]).quality
    finding = next(each for each in quality.findings if each.code == "lobe_truncated")
    assert finding.location_mm[2] == pytest.approx(study.ct[:, :, start:].GetOrigin()[2], abs=3)
    assert quality.verdict == "check"


def test_an_exhale_ct_that_is_the_inhale_one_gives_no_air_trapping(study):
    result = lungreg.quantify_emphysema(study.ct, study.lobes, study.ct)
    assert "not_exhaled" in result.quality.codes
    assert result.total.air_trapping_percent is result.total.prm_normal_percent is result.prm is None
    assert result.total.emphysema_percent is not None


def test_inputs_that_do_not_belong_together_are_refused(breath, study):
    distant = sitk.Image(study.perfusion)
    distant.SetOrigin((500, 0, 0))
    swapped = make_image_like(study.lobes, np.array([0, 3, 5, 1, 1, 2], np.uint8)[get_array(study.lobes)])
    for message, arguments in {
        "two are swapped": {"ct": breath.moving, "expiratory_ct": study.ct},
        "Left and right": {"ct": study.ct, "lobes": swapped},
        "run fuse": {"ct": study.ct, "lobes": study.lobes, "function": distant},
        "is a CT": {"ct": study.ct, "function": study.ct},
        "no lungs": {"ct": study.perfusion},
        "need their segmentation": {"ct": study.ct, "lobe_names": {"LUL": 1}},
    }.items():
        with pytest.raises(lungreg.InputError, match=message):
            lungreg.quantify_emphysema(**arguments)


def test_candidates_are_ordered_by_fissure_and_then_by_heterogeneity():
    def create_row(name, below_910_percent, difference, fissure_percent):
        return EmphysemaRow(name, 1000, None, None, below_910_percent, None, difference, fissure_percent)

    values = {"LUL": (70, 10, 96), "LLL": (50, -10, 96), "RUL": (60, 20, 85), "RML": (80, 40, 85), "RLL": (90, 50, 85)}
    rows = {name: create_row(name, *each) for name, each in values.items()}
    assert order_candidates(rows) == ("RUL", "LUL", "RML", "RLL")
    assert assess_lobe(rows["RLL"]) == "fissure_incomplete"
    assert assess_lobe(replace(rows["LUL"], fissure_percent=None)) == "fissure_unknown"
    assert assess_lobe(replace(rows["LUL"], below_910_percent=None)) == "withheld"


def test_the_command_and_a_batch_give_the_same_table(study, inhale, fused, result, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    sitk.WriteImage(inhale, "ct.nrrd")
    sitk.WriteImage(study.lobes, "lobes.nrrd")
    fused.save("fusion")
    main(["emphysema", "ct.nrrd", "--lobes", "lobes.nrrd", "--function", "fusion", "-o", "single"])
    assert "Candidate lobes, in order: RUL" in capsys.readouterr().out
    (tmp_path / "cases.csv").write_text("case,ct,lobes,function\na,ct.nrrd,lobes.nrrd,fusion\n")
    lungreg.run_batch("cases.csv", "cohort", task="emphysema")
    for path in (tmp_path / "single/table.csv", tmp_path / "cohort/a/table.csv"):
        header, *rows = read_csv(path)
        row = dict(zip(header, rows[2], strict=True))
        assert float(row["Below -950 HU (%)"]) == pytest.approx(result.rows["RUL"].emphysema_percent)
        assert float(row["Perfusion (%)"]) == pytest.approx(result.rows["RUL"].perfusion_percent)
