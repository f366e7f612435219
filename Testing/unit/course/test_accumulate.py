"""Dose accumulation on the simulated thorax, against an analytic dose at the true positions of its tissue."""

import gc
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage

import lungreg
from benchmarks import changes
from lungreg.core.grid import Grid, build_affine
from lungreg.core.volume import Volume
from lungreg.course import analysis
from lungreg.phantom.course import insert_tumour
from support import DIRECTIONS, ImagePair, get_array, make_image_like, resample_to_direction

CENTRE = np.array([72.0, 25.0, -10.0])
SET_UP_ERROR_MM = np.array([4.0, -6.0, 8.0])


def compute_dose_gy(points):
    return 1 + 59 / (1 + np.exp((np.linalg.norm(points - CENTRE, axis=-1) - 28) / 5))


def create_dose(grid, scale=1.0):
    return lungreg.Dose.from_image(
        Volume(np.float32(scale * compute_dose_gy(grid.get_points())), grid).to_image(), unit="Gy"
    )


def shift_image(image, shift_mm):
    return Volume.from_image(image).transform(build_affine(np.eye(3), shift_mm)).to_image()


@pytest.fixture(scope="module")
def patient():
    thorax = lungreg.Thorax(spacing_mm=4)
    distances = np.linalg.norm(thorax.grid.get_points() - CENTRE, axis=-1)
    masks = {"GTV": distances < 20, "CTV": distances < 27, "Heart": get_array(thorax.organs()) == lungreg.Organ.HEART}

    def create_scan(phase=0.0, radius_mm=20):
        centre = thorax.move(CENTRE[None], phase)[0]
        return insert_tumour(Volume.from_image(thorax.ct(phase, seed=1)), centre, radius_mm).to_image()

    ct = insert_tumour(Volume.from_image(thorax.ct()), CENTRE, 20).to_image()
    structures = {name: Volume(mask, thorax.grid).to_image() for name, mask in masks.items()}
    dose_grid = Grid.from_centre((90, 80, 60), DIRECTIONS["oblique"] * (3, 3, 4), (40, 10, -10))

    def accumulate(scans, **options):
        defaults = {"dose": create_dose(dose_grid), "structures": structures, "fractions": len(scans)}
        return lungreg.accumulate_dose(ct, scans, **defaults | options)

    points = {name: thorax.grid.get_points(mask) for name, mask in masks.items()}
    return SimpleNamespace(
        thorax=thorax,
        ct=ct,
        structures=structures,
        points=points,
        unchanged=create_scan(),
        create_scan=create_scan,
        accumulate=accumulate,
    )


@pytest.fixture
def cached_registration(monkeypatch, registration_cache):
    """Registers each scan once, for the tests that vary only what follows the registration."""

    def register(fixed, moving, **options):
        key = moving.grid.to_world.tobytes(), float(moving.array.sum())
        if key not in registration_cache:
            registration_cache[key] = lungreg.register(fixed, moving, **options)
        return registration_cache[key]

    monkeypatch.setattr(analysis, "register", register)


@pytest.fixture(scope="module")
def registration_cache():
    return {}


def test_the_accumulated_dose_is_that_at_the_true_positions(patient):
    phases = 0.2, 0.7
    scans = [patient.create_scan(phase) for phase in phases]
    scans = [resample_to_direction(scans[0], "oblique", (3.5, 3.5, 4)), sitk.Flip(scans[1], (True, False, True))]
    course = patient.accumulate(scans, fractions=30, alignment="stored")
    assert course.quality.ok
    assert course.first_changed_fraction is None
    assert [(scan.fraction, scan.weight, scan.day) for scan in course.scans] == [(1, 15, None), (16, 15, None)]
    assert {"dose_not_recalculated", "position_stored", "schedule_even"} <= set(course.quality.codes)
    shifts = [patient.thorax.move(CENTRE[None], phase)[0] - CENTRE for phase in phases]
    expected = np.mean([compute_dose_gy(patient.points["GTV"] + shift) for shift in shifts], axis=0)
    gtv = course.statistics["GTV"]
    assert gtv.mean_gy == pytest.approx(expected.mean(), abs=0.7)
    assert gtv.d(95) == pytest.approx(np.percentile(expected, 5), abs=1.5)
    assert gtv.range("D95")[0] < np.percentile(expected, 5) < gtv.range("D95")[1]
    assert course.planned["GTV"].mean_gy == pytest.approx(compute_dose_gy(patient.points["GTV"]).mean(), abs=0.5)
    assert course.planned["GTV"].d(95) > gtv.d(95) + 5
    for scan, shift in zip(course.scans, shifts, strict=True):
        trend, mask = scan.trends["GTV"], scan.structures["GTV"].mask
        assert (trend.shift_left_mm, trend.shift_back_mm, trend.shift_head_mm) == pytest.approx(shift, abs=1)
        assert trend.mean_gy == pytest.approx(compute_dose_gy(patient.points["GTV"] + shift).mean(), abs=0.8)
        assert mask.grid.get_points(mask.array).mean(axis=0) == pytest.approx(CENTRE + shift, abs=1)


@pytest.mark.usefixtures("cached_registration")
@pytest.mark.parametrize(
    ("options", "delivered_mm", "position", "verdict"),
    [
        ({}, SET_UP_ERROR_MM, "stored", "check"),
        ({"alignment": "stored"}, SET_UP_ERROR_MM, "stored", "good"),
        ({"alignment": "bone"}, 0, "bone", "good"),
        ({"alignment": "target"}, 0, "target", "good"),
        ({"registrations": [sitk.TranslationTransform(3, (4, -6, 0))]}, (0, 0, 8), "registration", "good"),
    ],
)
def test_a_set_up_error_is_delivered_unless_it_was_corrected(patient, options, delivered_mm, position, verdict):
    course = patient.accumulate([shift_image(patient.unchanged, SET_UP_ERROR_MM)], **options)
    expected = compute_dose_gy(patient.points["GTV"] + delivered_mm).mean()
    assert course.statistics["GTV"].mean_gy == pytest.approx(expected, abs=0.8)  # trilinear doses lose 0.3 Gy twice
    assert (course.scans[0].position, course.quality.verdict) == (position, verdict)
    assert ("position_assumed" in course.quality.codes) == (verdict == "check")
    assert course.scans[0].set_up_error_mm == pytest.approx(np.zeros(3) + delivered_mm, abs=0.3)


@pytest.mark.usefixtures("cached_registration")
def test_a_cbct_in_unrelated_coordinates_is_matched_on_bone(patient):
    pair = changes.simulate_cbct(ImagePair(patient.unchanged, None, CENTRE[None], CENTRE[None]), CENTRE, 80, 140)
    scan = shift_image(pair.fixed, (-72, 140, 300))
    course = patient.accumulate([scan])
    assert course.quality.ok
    assert course.scans[0].position == "bone"
    for name in ("GTV", "Heart"):
        assert course.statistics[name].mean_gy == pytest.approx(course.planned[name].mean_gy, abs=0.4)
    heart = course.scans[0].trends["Heart"]
    assert heart.seen_percent < 60
    assert np.isnan(heart.volume_ml)
    assert "structure_truncated" in course.scans[0].structures["Heart"].quality.codes
    assert "outside_field_of_view" in course.quality.codes
    assert "implausible_position" in patient.accumulate([scan], alignment="stored").quality.codes


@pytest.mark.usefixtures("cached_registration")
@pytest.mark.parametrize("scale", [0.9, 0.9 / 30], ids=["of the course", "of one fraction"])
def test_a_recalculated_dose_replaces_the_planned_one(patient, scale):
    scan = shift_image(patient.unchanged, SET_UP_ERROR_MM)
    recalculated = shift_image(create_dose(patient.thorax.grid, scale), SET_UP_ERROR_MM)
    course = patient.accumulate([scan], fractions=30, delivered=10, recalculated_doses=[recalculated])
    assert course.statistics["GTV"].mean_gy == pytest.approx(0.9 * course.planned["GTV"].mean_gy, rel=0.01)
    assert course.planned["GTV"].mean_gy == pytest.approx(compute_dose_gy(patient.points["GTV"]).mean() / 3, rel=0.01)
    assert course.quality.ok
    assert "dose_not_recalculated" not in course.quality.codes


@pytest.mark.usefixtures("cached_registration")
def test_a_ctv_keeps_to_the_tissue_around_an_eroding_tumour(patient):
    eroded = patient.create_scan(radius_mm=14)
    scans = [eroded, shift_image(patient.unchanged, SET_UP_ERROR_MM)]
    course = patient.accumulate(scans, fractions=30, fraction_numbers=[21, 8], alignment="bone")
    assert [(scan.fraction, scan.weight) for scan in course.scans] == [(8, 10.5), (21, 16)]
    assert course.first_changed_fraction == 21
    assert course.quality.verdict == "check"
    trends = course.scans[1].trends
    assert trends["GTV"].volume_change_percent == pytest.approx(100 * (0.7**3 - 1), abs=6)
    assert trends["CTV"].volume_change_percent == pytest.approx(0, abs=3)
    assert course.scans[1].structures["CTV"].volume_ml == pytest.approx(course.planned["CTV"].volume_ml, rel=0.03)
    assert course.statistics["GTV"].mean_gy == pytest.approx(course.planned["GTV"].mean_gy, abs=0.3)

    result = lungreg.register(eroded, patient.ct)
    planned_ml = len(patient.points["CTV"]) * patient.thorax.grid.voxel_mm3 / 1000
    for names in (["GTV", "CTV"], ["CTV"]):
        ctv = result.carry({name: patient.structures[name] for name in names})["CTV"]
        assert ctv.volume_ml == pytest.approx(planned_ml, rel=0.03)
        assert "structure_changed" in ctv.quality.codes


def test_weight_loss_is_a_change_of_anatomy(patient):
    values = get_array(patient.unchanged)
    body = np.array([ndimage.binary_fill_holes(plane) for plane in values > -500])
    thinner = ndimage.binary_erosion(body, np.ones((1, 3, 3)))
    course = patient.accumulate([make_image_like(patient.unchanged, np.where(body & ~thinner, -1000, values))])
    assert course.first_changed_fraction == 1
    assert "body_volume_changed" in course.quality.codes


def test_a_scan_of_another_patient_fails_the_course(patient):
    values = get_array(patient.unchanged)[::-1, ::-1]
    course = patient.accumulate([sitk.Shrink(make_image_like(patient.unchanged, values), (2, 2, 2))])
    assert course.quality.failed
    assert course.quality.findings[0].context == (("subject", "fraction 1 (scan 1)"),)
    assert "Failed" in course.report


def test_memory_does_not_grow_with_the_number_of_scans(patient, tmp_path):
    sitk.WriteImage(sitk.Shrink(patient.unchanged, (2, 2, 2)), tmp_path / "scan.nrrd")
    sizes = {}

    def record_memory(fraction, stage):
        if stage not in sizes:
            gc.collect()
            sizes[stage] = tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        patient.accumulate([tmp_path / "scan.nrrd"] * 3, progress=record_memory)
    finally:
        tracemalloc.stop()
    assert sizes["Scan 3 of 3"] - sizes["Scan 2 of 3"] < 100_000  # the dose takes 1.7 MB, and the scan 0.2 MB


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fractions": None}, "no number of fractions"),
        ({"fractions": 2}, "3 scans for 2 fractions"),
        ({"fraction_numbers": [1, 2]}, "2 values for 3 scans"),
        ({"fraction_numbers": [1, 2, 4]}, "between 1 and 3"),
        ({"registrations": [sitk.Transform()]}, "1 registrations for 3 scans"),
        ({"registrations": [sitk.ScaleTransform(3, (1.1, 1, 1))] * 3}, "not rigid"),
        ({"registrations": [sitk.Transform()] * 3, "alignment": "bone"}, "no effect"),
        ({"alignment": "target", "roles": {"GTV": "organ", "CTV": "organ"}}, "needs a GTV"),
        ({"dicom": True}, "read from DICOM"),
        ({"metrics": ["D200"]}, "not a dose statistic"),
    ],
)
def test_bad_input_is_refused_before_any_registration(patient, monkeypatch, options, message):
    monkeypatch.delattr(analysis, "register")
    with pytest.raises(lungreg.InputError, match=message):
        patient.accumulate([patient.unchanged] * 3, **options)


def test_a_recalculated_dose_of_another_size_is_refused(patient):
    with pytest.raises(lungreg.InputError, match="all beams"):
        patient.accumulate([patient.unchanged], fractions=30, recalculated_doses=create_dose(patient.thorax.grid, 0.3))
