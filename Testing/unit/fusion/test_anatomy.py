"""The scanner's own CT, changed anatomy, the user's regions, PET and function maps. All images are simulated."""

import numpy as np
import pytest
import SimpleITK as sitk

import lungreg
from benchmarks.hybrid_studies import SEGMENT_LOBES, add_effusion
from lungreg.core.grid import Grid, build_affine
from lungreg.core.provenance import Provenance, attach_provenance
from lungreg.core.volume import Volume
from lungreg.fusion.quantification.counting import compute_boundary_range
from lungreg.fusion.quantification.regions import LungRegions
from lungreg.fusion.quantification.table import LobarTable
from lungreg.numerics import blas
from lungreg.numerics.filters import blur, resample_separable
from lungreg.phantom.study import SpectScanner, simulate_low_dose_ct
from lungreg.segmentation.lobe_names import LOBES
from support import (
    compute_landmark_distances,
    compute_min_field_jacobian,
    compute_percent_errors,
    get_array,
    make_image_like,
    resample_to_direction,
)

CAMERA = lungreg.Camera(views=48, iterations=3, subsets=6)
LEVELS = np.array([0, 0.9, 1.1, 0.5, 0.85, 1.15], np.float32)  # by label


def get_finding(result, code):
    return next(each for each in (*result.quality.findings, *result.correction_notes) if each.code == code)


def acquire_scan(ct, lobes, *, is_pet=False):
    """Return an uncorrected scan of the volumes `ct` and `lobes` as they lie, and the true percentages."""
    grid = Grid.from_centre((80, 80, 56), np.eye(3) * 5.0, (0, 0, 15))
    activity = lobes.with_values(LEVELS[lobes.array])
    density = resample_separable(ct.with_values((ct.array / 1000 + 1).clip(0)).pad(1), grid).array
    attenuation = np.minimum(density, 0.5 + density / 2) * np.float32(0.0096 if is_pet else 0.0153)
    scanner = SpectScanner(grid, attenuation, 10 if is_pet else 15, CAMERA, is_pet=is_pet)
    scan = scanner.acquire(resample_separable(activity, grid).array, 5e6, np.random.default_rng(0))
    sums = np.bincount(lobes.array.ravel(), activity.array.ravel())[1:]
    return scan.to_image(), {"perfusion": dict(zip(LOBES, 100 * sums / sums.sum(), strict=True))}


@pytest.fixture(scope="module")
def volumes(study):
    return Volume.from_image(study.ct), Volume.from_image(study.lobes)


@pytest.fixture(scope="module")
def effusion(volumes):
    """A SPECT, its truth and its own CT, with fluid behind the right lung that the diagnostic CT lacks."""
    ct, lobes = volumes
    segments = lobes.with_values(np.append(0, 1 + np.searchsorted(SEGMENT_LOBES, range(5)))[lobes.array])
    ct, segments, volume_ml = add_effusion(ct, segments, is_right=True, thickness_mm=30)
    assert 300 < volume_ml < 500
    lobes = lobes.with_values(np.append(0, 1 + SEGMENT_LOBES)[segments.array])
    return *acquire_scan(ct, lobes), simulate_low_dose_ct(ct, np.random.default_rng(0))


def test_a_new_effusion_gives_a_warning_with_its_location(study, effusion):
    result = lungreg.fuse(study.ct, study.lobes, perfusion=effusion[0])
    finding = get_finding(result, "anatomy_changed")
    assert result.quality.verdict == "check"
    assert finding.values["lung"] == "right lung"
    assert finding.location_mm[0] < -30 < 30 < finding.location_mm[1]


def test_a_new_effusion_is_quantified_with_the_scanners_ct(study, effusion):
    perfusion, truth, spect_ct = effusion
    spect_ct = resample_to_direction(spect_ct, "left-handed", (3, 3, 4.4), -1000)
    result = lungreg.fuse(study.ct, study.lobes, perfusion=perfusion, spect_ct=spect_ct)
    assert result.quality.ok
    assert compute_percent_errors(result.table, truth).max() < 1
    assert result.table.rows["RLL"].volume_ml == pytest.approx((get_array(study.lobes) == 5).sum() * 0.027)


def test_a_cold_lobe_and_an_embolus_are_no_change_of_anatomy(fused):
    assert abs(fused.quality.figures["pleural_layer_mm"]) < 3


@pytest.fixture(scope="module")
def hybrid(thorax):
    """The scanner corrected the attenuation with a CT whose diaphragm lies 12 mm too low."""
    camera = lungreg.Camera(views=48, iterations=3, subsets=6, attenuation_corrected=True)
    defects = [lungreg.Defect((75.0, 35.0, -10.0), 40, 0.8, "perfusion")]
    study = lungreg.simulate_spect(
        thorax, defects=defects, attenuation=True, camera=camera, low_dose_ct=True, ct_mismatch_mm=12
    )
    lobes = Volume.from_image(study.lobes)
    points = lobes.grid.get_points()
    masks = {
        "Embolus": np.linalg.norm(points - defects[0].place, axis=-1) < 40,  # it crosses the fissure and the pleura
        "RS6": (lobes.array == 5) & (points[..., 2] > 0),
        "Right base": (lobes.array == 5) & (points[..., 2] <= 0),
        "Back": (lobes.array == 5) & (points[..., 1] > 50),
    }
    regions = {name: make_image_like(study.lobes, mask.astype(np.uint8)) for name, mask in masks.items()}
    options = {"remove": ["rs6"], "obstructed": ["RUL"], "fev1": 1.6}
    result = lungreg.fuse(
        study.ct, study.lobes, perfusion=study.perfusion, spect_ct=study.spect_ct, regions=regions, **options
    )
    activity = np.take([0, 0.9, 1.1, 1.0, 0.85, 1.15], lobes.array) * (1 + 0.003 * points[..., 1])
    activity[masks["Embolus"]] *= 0.2
    masks["Union"] = masks["RS6"] | masks["Back"]
    return study, result, {name: 100 * activity[mask].sum() / activity.sum() for name, mask in masks.items()}


def test_the_mismatch_at_the_diaphragm_is_measured_and_corrected(hybrid):
    study, result, _ = hybrid
    assert result.quality.ok
    assert result.quality.figures["diaphragm_mismatch_mm"] == pytest.approx(12, abs=2.5)
    assert compute_percent_errors(result.table, study.true_percent).max() < 1
    assert compute_landmark_distances(result.transform, study.spect_points, study.ct_points).mean() < 2
    assert compute_min_field_jacobian(result.transform) > 0
    labels = get_array(sitk.Resample(study.lobes, result.perfusion_on_ct, interpolator=sitk.sitkNearestNeighbor))
    sums = np.bincount(labels.ravel(), get_array(result.perfusion_on_ct).ravel())[1:]
    assert 100 * sums / sums.sum() == pytest.approx(list(study.true_percent["perfusion"].values()), abs=1.2)


def test_regions_have_their_true_percentages_and_add_up_to_their_lobe(hybrid):
    _, result, truth = hybrid
    table = LobarTable.from_json(result.table.to_json())
    for name, row in table.regions.items():
        assert abs(row.perfusion_percent - truth[name]) < row.perfusion_uncertainty < 1.5
    parts, lobe = [table.regions[name] for name in ("RS6", "Right base")], table.rows["RLL"]
    for key in ("perfusion_percent", "perfusion_counts", "volume_ml"):
        assert sum(getattr(part, key) for part in parts) == pytest.approx(getattr(lobe, key))
    joint = table.compute_joint_uncertainty(["RS6", "Right base"], "perfusion")
    assert joint == pytest.approx(lobe.perfusion_uncertainty, rel=0.01)
    assert table.after_surgery(100, ["RS6", "Back"]) == pytest.approx(100 - truth["Union"], abs=1)
    assert [structure.name for structure in result.outputs["regions"].structures] == list(table.regions)


def test_a_segmentectomy_is_predicted_from_the_spect_and_by_counting(hybrid):
    _, result, truth = hybrid
    assert result.surgery.column("perfusion_prediction") == pytest.approx([1.6 - 0.016 * truth["RS6"]], abs=0.015)
    assert result.surgery.column("segment_count_prediction") == pytest.approx([1.5])


def test_a_ct_that_is_not_the_scanners_gives_a_warning(study):
    perfusion = Volume.from_image(study.perfusion).transform(build_affine(np.eye(3), (40, 0, 30)))
    result = lungreg.fuse(study.ct, study.lobes, perfusion=perfusion, spect_ct=study.ct[::2, ::2, ::2])
    assert "own_ct_displaced" in result.quality.codes


def test_uncorrected_pet_has_its_own_attenuation_model(study, volumes):
    perfusion, truth = acquire_scan(*volumes, is_pet=True)
    result = lungreg.fuse(study.ct, study.lobes, perfusion=attach_provenance(perfusion, Provenance(modality="PT")))
    assert result.quality.ok
    assert (result.modality, result.attenuation_corrected) == ("pet", {"perfusion": False})
    errors, ranges = (compute_percent_errors(result.table, truth, key) for key in ("percent", "uncertainty"))
    assert (errors < ranges).all()
    assert errors.mean() < 0.5 * compute_percent_errors(result.table, truth, "plain_percent").mean()


@pytest.fixture(scope="module")
def iodine(volumes):
    """A map in HU of enhancement, with noise, a bright blood pool and padding; and its true percentages."""
    ct, lobes = volumes
    values = np.where(lobes.array > 0, 30 * LEVELS[lobes.array], np.where(ct.array > -200, 150, -1024))
    sums = np.bincount(lobes.array.ravel(), values.ravel())[1:]
    values = values + np.random.default_rng(0).normal(0, 15, values.shape)
    return ct.with_values(values.astype(np.float32)).to_image(), 100 * sums / sums.sum()


@pytest.mark.parametrize("options", [{"method": "none"}, {"modality": "map"}])
def test_an_iodine_map_gives_a_table(study, iodine, options):
    image = iodine[0] if "method" in options else sitk.Flip(sitk.PermuteAxes(iodine[0], (2, 0, 1)), (True, False, True))
    result = lungreg.fuse(study.ct, study.lobes, perfusion=image, **options)
    assert (result.quality.verdict, result.modality) == ("good", "map")
    assert [row.perfusion_percent for row in result.table.rows.values()] == pytest.approx(iodine[1], abs=0.3)
    assert "function map" in result.report


def test_a_spect_on_the_cts_grid_is_not_taken_for_a_map(study, volumes):
    perfusion = volumes[1].with_values(blur(LEVELS[volumes[1].array], 2.0))
    assert lungreg.fuse(study.ct, study.lobes, perfusion=perfusion, method="none").modality == "spect"


def test_without_lobes_they_are_segmented_and_widen_the_range():
    thorax = lungreg.Thorax(spacing_mm=2.5, fissures=True)
    lobes = sitk.Mask(thorax.organs(), thorax.organs() <= 5)
    result = lungreg.fuse(thorax.ct(), perfusion=make_image_like(lobes, LEVELS[get_array(lobes)]), modality="map")
    sums = np.bincount(get_array(lobes).ravel(), minlength=6)[1:] * LEVELS[1:]
    assert [row.perfusion_percent for row in result.table.rows.values()] == pytest.approx(
        100 * sums / sums.sum(), abs=1
    )
    assert get_finding(result, "lobes_segmented")


def test_a_shifted_fissure_moves_the_activity_of_its_area():
    grid = Grid.from_centre((40, 40, 40), np.diag([3.0, 3.0, 2.0]), 0)
    is_upper = grid.get_points()[..., 2] > 10
    masks = {"LUL": is_upper, "LLL": ~is_upper}
    regions = LungRegions.from_structures(
        {n: lungreg.Structure.from_mask(n, Volume(m, grid)) for n, m in masks.items()}
    )
    coarse = Grid.from_centre((14, 14, 10), np.eye(3) * 13.5, 0)
    squared_range = compute_boundary_range(regions, coarse, np.ones(coarse.shape), {"left_oblique": 2.0})
    assert np.sqrt(squared_range[0, 0]) == pytest.approx(1.96 * 2 / 80 * 100, rel=0.1)
    assert squared_range.sum() == pytest.approx(0, abs=1e-3)


def test_a_ct_without_the_lung_bases_is_named(study):
    first_slice = study.ct.TransformPhysicalPointToIndex((0.0, 0.0, -45.0))[2]
    result = lungreg.fuse(study.ct[:, :, first_slice:], study.lobes[:, :, first_slice:], perfusion=study.perfusion)
    assert not result.quality.ok
    assert result.quality.findings[0].code == "ct_lungs_truncated"
    assert result.quality.findings[0].location_mm[2] == pytest.approx(-45, abs=3)
    assert "same patient" not in str(result.quality)


def test_a_pneumonectomy_is_named(study, volumes):
    ct, lobes = volumes
    is_left = (lobes.array == 1) | (lobes.array == 2)
    ct = ct.with_values(np.where(blur(is_left, 1.0) > 0.1, np.int16(20), ct.array))
    lobes = lobes.with_values(lobes.array * ~is_left)
    result = lungreg.fuse(ct, lobes.to_image(), perfusion=lobes.with_values(LEVELS[lobes.array]), modality="map")
    assert result.quality.ok
    assert "pneumonectomy" in get_finding(result, "single_lung").message


def split_into_segments(study):
    """Return a label map of 19 slabs of the lobes."""
    lobes, segments = get_array(study.lobes), np.zeros_like(get_array(study.lobes))
    for index in range(5):
        labels = 1 + np.flatnonzero(index == SEGMENT_LOBES)
        voxel_count = np.count_nonzero(lobes == index + 1)
        segments[lobes == index + 1] = labels[np.arange(voxel_count) * len(labels) // voxel_count]
    return make_image_like(study.lobes, segments)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: {"lobes": split_into_segments(s)}, "19 parts, so these are segments"),
        (lambda s: {"regions": {"Liver": s.ct > 50}}, "of the region Liver lies in the lungs"),
        (lambda s: {"zones": True}, "Given lobes are always used"),
        (lambda s: {"spect_ct": s.ventilation}, "spect_ct shows no lungs"),
        (lambda s: {"spect_ct": s.ct, "method": "mutual-information"}, "leave out prior"),
        (lambda s: {"spect_ct": s.ct, "modality": "map"}, "no effect on a function map"),
        (lambda s: {"modality": "map", "resolution_mm": 12}, "no effect on a function map"),
        (lambda s: {"obstructed": ["RUL"]}, "only a prediction"),
        (lambda s: {"obstructed": ["RS1"], "remove": ["RUL"], "fev1": 2}, "obstructed cannot be"),
    ],
)
def test_invalid_input_is_refused_with_its_cause(study, change, message):
    with pytest.raises(lungreg.InputError, match=message):
        lungreg.fuse(**{"ct": study.ct, "lobes": study.lobes, "perfusion": study.perfusion} | change(study))


def test_blas_has_one_thread_during_a_task_and_its_own_count_afterwards(monkeypatch):
    assert blas._find_thread_controls()
    counts = [4]
    monkeypatch.setattr(blas, "_find_thread_controls", lambda: [(lambda: counts[-1], counts.append)])
    with blas.limit_blas_threads():
        with blas.limit_blas_threads():
            assert counts[-1] == 1
        assert counts[-1] == 1
    assert counts[-1] == 4
