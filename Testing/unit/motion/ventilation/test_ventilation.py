"""CT ventilation on a simulated 4D CT with sorting artefacts, against its truth."""

import shutil
from dataclasses import dataclass

import numpy as np
import pytest
import SimpleITK as sitk
from scipy.stats import spearmanr

import lungreg
from lungreg.core.volume import Volume
from lungreg.phantom.breathing import BreathingState
from lungreg.phantom.thorax import extract_lobe_structures
from support import get_array, make_image_like

TRAPPED_AT, TRAPPED_MM = np.array([75.0, 15.0, 15.0]), 30.0


@dataclass(frozen=True)
class TrappingBreath(BreathingState):
    """Part of the left lung keeps its air."""

    def map_inner_to_inhale(self, points):
        origins = super().map_inner_to_inhale(points)
        offsets = origins - TRAPPED_AT
        weight = np.exp(-((np.linalg.norm(offsets, axis=-1, keepdims=True) / TRAPPED_MM) ** 2) / 2)
        return origins - offsets * weight * self.rise_mm / 220


class TrappingThorax(lungreg.Thorax):
    def _create_breathing_state(self, phase):
        return TrappingBreath(self.breath_mm * phase)


@pytest.fixture(scope="module")
def thorax():
    return TrappingThorax(spacing_mm=4)


@pytest.fixture(scope="module")
def sorted_phases(thorax):
    return thorax.sorted_series(4, seed=1)


@pytest.fixture(scope="module")
def tracked(thorax, sorted_phases):
    return lungreg.track(sorted_phases, lobes=extract_lobe_structures(Volume.from_image(thorax.organs())))


def sample_ventilation(series, thorax):
    volume = Volume.from_image(series.ventilation())
    points = volume.grid.get_points(volume.array != 0)
    return points, volume.array[volume.array != 0], thorax.ventilation(points)


def test_the_map_correlates_with_the_truth_despite_sorting_artefacts(tracked, thorax):
    points, measured, expected = sample_ventilation(tracked, thorax)
    assert spearmanr(measured, expected).statistic > 0.9
    # The artefacts are strong enough to corrupt the registration's Jacobian.
    steps = [tracked[2].mapping.move(np.add(points, (0, 0, dz)))[:, 2] for dz in (-4, 4)]
    assert spearmanr(steps[0] - steps[1], expected).statistic < 0.7


def test_band_removal_preserves_a_defect(tracked, thorax):
    points, measured, expected = sample_ventilation(tracked, thorax)
    inside, mirrored = (np.linalg.norm(points - TRAPPED_AT * (side, 1, 1), axis=1) < 20 for side in (1, -1))
    assert expected[inside].mean() < 0.3 * expected[mirrored].mean()
    assert measured[inside].mean() < 0.4 * measured[mirrored].mean()
    depth = measured.mean() / expected.mean()  # of the breaths that were scanned, which vary by a fifth
    assert measured[mirrored].mean() == pytest.approx(depth * expected[mirrored].mean(), rel=0.1)


def test_lobar_percentages_match_the_truth(tracked, thorax):
    points, measured, expected = sample_ventilation(tracked, thorax)
    gained, lobes = expected / (1 + expected), thorax.organs_at(points)
    rows = {row["Region"]: row for row in tracked.ventilation_table()}
    for lobe in map(lungreg.Organ, range(1, 6)):
        percent = 100 * gained[lobes == lobe].sum() / gained.sum()
        assert rows[lobe.name]["Share (%)"] == pytest.approx(percent, abs=2)
    total_ml = (measured / (1 + measured)).sum() * thorax.grid.voxel_mm3 / 1000
    assert rows["Both lungs"]["Volume gained (mL)"] == pytest.approx(total_ml, rel=1e-3)


def test_either_phase_of_a_pair_can_be_the_reference(sorted_phases, tracked, thorax):
    pair = [sorted_phases[0], sorted_phases[2]]
    assert spearmanr(*sample_ventilation(lungreg.track(pair), thorax)[1:]).statistic > 0.85
    series = lungreg.track(pair, reference=1)
    rows = list(series.ventilation_table(series.lung_structures))
    assert [row["Region"] for row in rows] == ["Left lung", "Right lung", "Both lungs"]
    for column in ("Exhale volume (mL)", "Volume gained (mL)"):
        assert rows[-1][column] == pytest.approx(tracked.ventilation_table().column(column)[-1], rel=0.1)


def test_rank_correlation_stays_high_with_very_irregular_breathing(thorax):
    series = lungreg.track(thorax.sorted_series(2, irregularity=0.35, seed=14))
    assert spearmanr(*sample_ventilation(series, thorax)[1:]).statistic > 0.8


@pytest.fixture(scope="module")
def static_slab_series():
    """A pair whose exhale image has the inhale anatomy from z = 28 to 52 mm."""
    thorax = lungreg.Thorax(spacing_mm=5)
    inhale, exhale = thorax.ct(0), get_array(thorax.ct(1))
    slab = np.abs(thorax.grid.get_points()[..., 2] - 40) < 12
    return lungreg.track([inhale, make_image_like(inhale, np.where(slab, get_array(inhale), exhale))], zones=True)


def test_a_static_slab_is_marked_unreliable(static_slab_series, tmp_path):
    marked = Volume.from_image(static_slab_series.unreliable_ventilation())
    heights = marked.grid.get_points(marked.array > 0)[:, 2]
    # The marked slices span z = 12.5 to 37.5 mm in the reference, where the tissue lies lower than at exhale.
    assert 0 < heights.min() < 30
    assert 35 < heights.max() < 70
    static_slab_series.save(tmp_path)
    assert lungreg.read_structures(tmp_path / "ventilation_unreliable.seg.nrrd")[0].volume_ml > 100
    assert f"In {static_slab_series.ventilation_map.unreliable_percent:.0f}% of the lungs" in static_slab_series.report


def test_dose_statistics_inherit_the_warning_from_the_result_and_from_a_copied_file(static_slab_series, tmp_path):
    series = static_slab_series
    series.save(tmp_path / "tracked")
    copy = shutil.copy(tmp_path / "tracked/ventilation.nrrd", tmp_path / "function.nrrd")
    shutil.rmtree(tmp_path / "tracked")
    dose, lungs = Volume(np.full(series.grid.shape, 2, np.float32), series.grid).to_image(), {"Lungs": series.lungs}
    assert lungreg.dose_statistics(dose, lungs).quality.ok
    for function in (series, copy):
        quality = lungreg.dose_statistics(dose, lungs, function=function).quality
        assert quality.verdict == "check"
        assert "ventilation_unreliable" in quality.codes


def test_contrast_agent_in_one_scan_does_not_bias_the_mean(thorax):
    inhale = sitk.Cast(thorax.ct(0), sitk.sitkFloat32)
    enhanced = make_image_like(
        inhale, get_array(inhale) + 0.25 * (get_array(inhale) + 1000) * (get_array(inhale) < -600)
    )
    _, measured, expected = sample_ventilation(lungreg.track([enhanced, thorax.ct(1)]), thorax)
    assert measured.mean() == pytest.approx(expected.mean(), rel=0.25)  # by density alone: a fifth of it
