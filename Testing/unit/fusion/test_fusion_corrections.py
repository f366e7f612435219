"""Attenuation, scatter and leftover tracer, function maps and postoperative predictions, on simulated SPECT."""

from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk

import lungreg
from lungreg.core.provenance import Acquisition, Provenance, attach_provenance
from lungreg.core.volume import Volume
from lungreg.fusion import settings
from lungreg.fusion.quantification.residual_activity import ResidualActivity
from lungreg.fusion.quantification.table import LobarTable, resolve_region_names
from support import compute_landmark_distances, compute_percent_errors, get_array, get_lobar_percents, make_image_like

CLINIC = lungreg.Camera(scatter=0.3, views=60, iterations=2, smoothing_mm=0, butterworth_per_cm=0.5)
TECHNEGAS = Acquisition(nuclide="Tc-99m", started_s=0, duration_s=1200)
MAA = Acquisition(nuclide="Tc-99m", started_s=1800, duration_s=600)


def attach_tags(image, acquisition):
    return attach_provenance(sitk.Image(image), Provenance(acquisition=acquisition))


def compute_errors(result, study, quantity="percent"):
    return compute_percent_errors(result.table, study.true_percent, quantity)


def get_notes(result):
    """Return the values of the correction notes, by code."""
    return {note.code: note.values for note in result.correction_notes}


@pytest.fixture(scope="module")
def clinic(thorax):
    return lungreg.simulate_spect(thorax, attenuation=True, camera=CLINIC, resolution_mm=16)


@pytest.fixture(scope="module")
def clinic_fused(clinic):
    return lungreg.fuse(clinic.ct, clinic.lobes, perfusion=clinic.perfusion)


def test_an_uncorrected_scan_is_detected_from_the_image_and_corrected(clinic, clinic_fused):
    result = clinic_fused
    assert result.quality.ok
    assert result.attenuation_corrected == {"perfusion": False}
    assert compute_errors(result, clinic).mean() < 0.35 < compute_errors(result, clinic, "plain_percent").mean()
    assert compute_landmark_distances(result.transform, clinic.spect_points, clinic.ct_points).mean() < 3.5
    assert "not corrected for attenuation (by the image)" in result.report
    assert "Scatter, fitted as" in result.report


def test_a_corrected_scan_is_not_corrected_twice(thorax):
    camera = replace(CLINIC, attenuation_corrected=True)
    study = lungreg.simulate_spect(thorax, attenuation=True, camera=camera)
    result = lungreg.fuse(study.ct, study.lobes, perfusion=study.perfusion)
    assert result.quality.ok
    assert result.attenuation_corrected == {"perfusion": True}
    assert compute_errors(result, study).mean() < compute_errors(result, study, "plain_percent").mean()


@pytest.mark.parametrize("corrected", [False, True])
def test_a_scatter_free_scan_is_classified_from_the_image(thorax, corrected):
    camera = replace(CLINIC, scatter=0, attenuation_corrected=corrected)
    study = lungreg.simulate_spect(thorax, attenuation=True, camera=camera, resolution_mm=18)
    result = lungreg.fuse(study.ct, study.lobes, perfusion=study.perfusion)
    assert result.attenuation_corrected == {"perfusion": corrected}
    assert compute_errors(result, study).mean() < 0.5


def test_tags_override_the_image_and_the_option_overrides_the_tags(clinic):
    perfusion = attach_tags(clinic.perfusion, Acquisition(attenuation_corrected=True))
    by_tags = lungreg.fuse(clinic.ct, clinic.lobes, perfusion=perfusion)
    assert get_notes(by_tags)["attenuation_already_corrected"]["source"] == "by its DICOM tags"
    assert "attenuation_tag_conflict" in by_tags.quality.codes
    by_option = lungreg.fuse(clinic.ct, clinic.lobes, perfusion=perfusion, attenuation_corrected=False)
    assert by_option.quality.ok
    assert get_notes(by_option)["attenuation_corrected_from_ct"]["source"] == "as given"
    assert compute_errors(by_option, clinic).mean() < compute_errors(by_tags, clinic).mean()


def test_the_range_covers_both_cases_if_attenuation_correction_is_undetermined(clinic, clinic_fused, monkeypatch):
    monkeypatch.setattr(settings, "UNCORRECTED_LOG_ODDS", [(0, 0, 0, 0, 0, 1)] * 2)
    images = {"ct": clinic.ct, "lobes": clinic.lobes, "perfusion": clinic.perfusion}
    result = lungreg.fuse(**images)
    assert result.attenuation_corrected == {"perfusion": None}
    assert "attenuation_undetermined" in get_notes(result)
    for reference in (clinic_fused, lungreg.fuse(**images, attenuation_corrected=True)):
        differences = compute_percent_errors(result.table, get_lobar_percents(reference.table))
        assert (differences < compute_errors(result, clinic, "uncertainty")).all()


@pytest.mark.parametrize("padding", [None, -1024, -3024])
def test_a_truncated_ct_keeps_the_accuracy(clinic, clinic_fused, padding):
    if padding is None:
        ct = clinic.ct[12:-12, 11:-11, 8:]
    else:  # a round field of view of 290 mm
        ct = clinic.ct[12:-12]
        y, x = np.indices(get_array(ct).shape[1:]) - (np.array(get_array(ct).shape[1:])[:, None, None] - 1) / 2
        ct = make_image_like(ct, np.where(np.hypot(x, y) < 48, get_array(ct), np.int16(padding)))
    result = lungreg.fuse(ct, clinic.lobes, perfusion=clinic.perfusion)
    assert result.quality.ok
    assert compute_errors(result, clinic).max() < compute_errors(clinic_fused, clinic).max() + 0.1
    # Measured: 0.37 points for the cropped CT, and 0.27 for the whole one. The limit leaves a margin of 0.03.
    assert compute_errors(result, clinic).mean() < 0.4
    assert "body_extrapolated" in get_notes(result)


@pytest.fixture(scope="module")
def same_day(thorax):
    """An unperfused left lower lobe, and a perfusion scan that holds ventilation counts."""
    study = lungreg.simulate_spect(thorax, defects=[lungreg.Defect("LLL", depth=1, tracer="perfusion")])
    factor = 0.5 * 0.5 ** (0.5 / 6.01)
    counts = get_array(study.perfusion) + np.float32(factor) * get_array(study.ventilation)
    return study, make_image_like(study.perfusion, counts), factor


@pytest.mark.parametrize("source", ["tags", "request"])
def test_leftover_ventilation_is_subtracted(same_day, source):
    study, perfusion, factor = same_day
    images = {"ventilation": study.ventilation, "perfusion": perfusion, "leftover": factor}
    if source == "tags":
        images = {"ventilation": attach_tags(study.ventilation, TECHNEGAS), "perfusion": attach_tags(perfusion, MAA)}
    result = lungreg.fuse(study.ct, study.lobes, **images)
    lobe = result.table.rows["LLL"]
    assert result.leftover == pytest.approx(factor)
    assert lobe.perfusion_percent < 0.7 < 3 < lobe.perfusion_plain_percent
    assert compute_errors(result, study).mean() < 0.6
    assert lobe.mismatched_ml == pytest.approx(lobe.volume_ml, rel=0.1)
    assert "0.47 times the ventilation" in result.report


def test_a_leftover_above_the_perfusion_counts_is_not_subtracted(same_day):
    study = same_day[0]
    images = {"ventilation": attach_tags(study.ventilation, TECHNEGAS), "perfusion": attach_tags(study.perfusion, MAA)}
    result = lungreg.fuse(study.ct, study.lobes, **images)
    assert result.leftover == 0
    assert "leftover_exceeds_counts" in get_notes(result)
    with pytest.raises(lungreg.InputError, match="smaller leftover"):
        lungreg.fuse(study.ct, study.lobes, **images, leftover=5)


@pytest.mark.parametrize(
    ("ventilation", "perfusion", "factor", "code"),
    [
        ({}, {"started_s": 6.01 * 3600}, 0.25, "leftover_from_tags"),
        ({"agent": "tc-99m dtpa"}, {"started_s": 4200}, 0.25 * 0.874, "leftover_from_tags"),
        ({"duration_s": None}, {}, 0.944, "leftover_durations_assumed"),
        ({"nuclide": "Kr-81m"}, {}, 0, None),
        ({}, {"started_s": 2 * 86400}, 0, None),
        ({}, {"started_s": -1800}, 0, "leftover_perfusion_first"),
        ({}, {"started_s": 0}, 0, "leftover_times_equal"),
        ({"started_s": None}, {}, 0, "leftover_times_missing"),
        ({}, {"calibrated": True}, 0, "leftover_not_counts"),
    ],
)
def test_the_leftover_follows_from_times_and_isotopes(ventilation, perfusion, factor, code):
    residual = ResidualActivity.from_tags(replace(TECHNEGAS, **ventilation), replace(MAA, **perfusion))
    assert residual.factor == pytest.approx(factor, rel=0.002)
    assert (residual.note and residual.note.code) == code
    if factor:
        assert f"{perfusion.get('started_s', 1800) / 60:.0f} minutes apart" in residual.note.message


def test_mismatch_is_the_embolus_and_not_the_matched_defect(study, fused):
    lobes = Volume.from_image(study.lobes)
    embolus = np.linalg.norm(lobes.grid.get_points(lobes.array == 2) - (75, 35, -30), axis=1) < 30
    rows = fused.table.rows
    assert rows["LLL"].mismatched_ml == pytest.approx(embolus.sum() * 0.027, rel=0.4)  # blur shrinks it
    assert max(rows[lobe].mismatched_ml for lobe in ("LUL", "RUL", "RML", "RLL")) < 15


def test_counts_on_the_ct_sum_to_those_of_the_table(study, fused):
    for tracer in fused.table.tracers:
        image = getattr(fused, f"{tracer}_on_ct")
        counts = get_array(image).astype(float)
        total = sum(getattr(row, f"{tracer}_counts") for row in fused.table.rows.values())
        assert counts.sum() == pytest.approx(total, rel=1e-5)
        labels = get_array(sitk.Resample(study.lobes, image, interpolator=sitk.sitkNearestNeighbor))
        sums = np.bincount(labels.ravel(), counts.ravel())[1:]
        assert 100 * sums / sums.sum() == pytest.approx(list(get_lobar_percents(fused.table)[tracer].values()), abs=0.3)
    functional_ml = sum(row.volume_ml for name, row in fused.table.rows.items() if name != "RUL")
    volumes = {structure.name: structure.volume_ml for structure in fused.function}
    assert volumes["Well ventilated"] == pytest.approx(functional_ml, rel=0.05)
    assert volumes["Well perfused"] == pytest.approx(functional_ml - volumes["Mismatched"], rel=0.1)


@pytest.mark.parametrize(("removed", "segments"), [(["RLL"], 14), (["RML", "RLL"], 12), (["left lung"], 10)])
def test_the_prediction_has_a_range_and_the_count_of_segments(study, fused, removed, segments):
    table = LobarTable.from_json(fused.table.to_json())
    prediction = table.build_surgery_table(removed, fev1=1.9)
    row = {field.key: cell for field, cell in zip(prediction.fields, *prediction.rows, strict=True)}
    regions = resolve_region_names(removed, list(table.rows))
    expected = 1.9 - 0.019 * sum(study.true_percent["perfusion"][name] for name in regions)
    assert row["segment_count_prediction"] == pytest.approx(segments / 10)
    assert abs(row["perfusion_prediction"] - expected) < row["perfusion_uncertainty"] < 0.05


def test_fissures_between_removed_lobes_do_not_widen_the_range(fused):
    table = fused.table
    joint = table.compute_joint_uncertainty(["LUL", "LLL"], "perfusion")
    assert joint == pytest.approx(table.lungs["Right lung"].perfusion_uncertainty)
    assert joint < min(table.rows[lobe].perfusion_uncertainty for lobe in ("LUL", "LLL"))
    earlier = replace(table, squared_ranges={})
    assert earlier.compute_joint_uncertainty(["LUL", "LLL"], "perfusion") > joint


def test_the_report_has_colour_bars_and_axial_slices(fused):
    for text in ("Perfusion (counts per voxel", "CT (HU)", "Lower, ventilation", "Mismatched (mL)"):
        assert text in fused.report
