"""A simulated 4D CT against its truth."""

from contextlib import nullcontext

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

import lungreg
from dicom_samples import write_dose, write_slices
from lungreg import Organ
from lungreg.cli import terminal
from lungreg.cli.main import main
from lungreg.core.structures.structure import resample_mask
from lungreg.core.volume import Volume
from lungreg.numerics.interpolation import sample_nearest
from registration_cache import cached_phase_registration  # noqa: F401
from shapes import get_voxel_points
from support import (
    compute_landmark_distances,
    compute_mask_dice,
    get_array,
    make_image_like,
    read_csv,
    read_points,
    resample_to_direction,
)

pytestmark = pytest.mark.usefixtures("cached_phase_registration")

PHASES = (0.5, 0.0, 1.0)  # the reference is the second


@pytest.fixture(scope="module")
def phases(thorax, breath):
    return [resample_to_direction(thorax.ct(0.5), "flipped", (3, 2.5, 3)), breath.fixed, breath.moving]


@pytest.fixture(scope="module")
def tracked(phases):
    return lungreg.track(phases, reference=1)


@pytest.fixture(scope="module")
def organs(thorax):
    return [thorax.organs(phase) for phase in PHASES]


@pytest.fixture(scope="module")
def contours(organs):
    masks = {"GTV": organs[1] == Organ.TUMOUR, "Lungs": sitk.BinaryThreshold(organs[1], 1, 6)}
    return [lungreg.Structure.from_mask(name, Volume.from_image(mask), (1.0, 0.5, 0.0)) for name, mask in masks.items()]


def create_linear_dose(image):
    """A dose that is linear in space, on a coarse oblique grid around `image`; and its gradient in Gy/mm."""
    gradient = np.array([0.02, 0.0, 0.1])
    dose = resample_to_direction(sitk.ConstantPad(image, [30] * 3, [30] * 3), "oblique", (6, 7, 8))
    values = 50 + Volume.from_image(dose).grid.get_points() @ gradient
    return make_image_like(dose, values.astype(np.float32)), gradient


def test_the_mean_tre_is_below_a_millimetre_in_every_phase(tracked, thorax, breath):
    assert tracked.quality.ok
    for phase, registration, points in zip(PHASES, tracked, tracked.move_points(breath.fixed_points), strict=True):
        expected = thorax.move(breath.fixed_points, phase)
        assert compute_landmark_distances(registration.transform, breath.fixed_points, expected).mean() < 0.9
        assert np.linalg.norm(points - expected, axis=1).mean() < 0.9


def test_adjacent_structures_stay_disjoint(tracked, organs, thorax):
    for structures in tracked.carry(organs[1]):
        assert sum(resample_mask(s.mask, thorax.grid).astype(int) for s in structures).max() == 1


def test_contours_motion_and_itv_match_the_truth(tracked, contours, organs, thorax):
    tumours = [get_array(labels) == Organ.TUMOUR for labels in organs]
    for (gtv, lungs), tumour, labels in zip(tracked.carry(contours), tumours, organs, strict=True):
        assert (gtv.name, lungs.name, gtv.colour) == ("GTV", "Lungs", (1.0, 0.5, 0.0))
        inner, outer = (resample_mask(s.mask, thorax.grid) for s in (gtv, lungs))
        assert compute_mask_dice(inner, tumour) > 0.82
        assert compute_mask_dice(outer, np.isin(get_array(labels), range(1, 7))) > 0.97
        assert outer[inner].mean() > 0.97
    motion, start = tracked.motion(contours), get_voxel_points(organs[1] == Organ.TUMOUR)
    true_path = [thorax.move(start, phase).mean(axis=0) for phase in PHASES]
    np.testing.assert_allclose(motion.paths["GTV"], true_path, atol=1.3)
    true_ml = [np.isin(get_array(labels), range(1, 7)).sum() * 0.027 for labels in organs]
    np.testing.assert_allclose(motion.volumes_ml["Lungs"], true_ml, rtol=0.025)
    itv = tracked.internal_target_volumes(contours)[0]
    assert itv.name == "GTV ITV"
    assert compute_mask_dice(resample_mask(itv.mask, thorax.grid), np.any(tumours, axis=0)) > 0.87


def test_the_mid_position_image_shows_the_mean_phase(tracked, phases, thorax):
    actual, lungs = (
        get_array(tracked.mid_position(phases, [1, 2, 1])),
        np.isin(get_array(thorax.organs(0.375)), range(1, 6)),
    )
    errors = [np.abs(actual - get_array(thorax.ct(phase, noise_hu=0)))[lungs].mean() for phase in (0.375, 0.25, 0.5)]
    assert errors[0] < min(20, *errors[1:])


def test_ventilation_matches_the_true_expansion(tracked, thorax):
    actual = Volume.from_image(tracked.ventilation())
    inside = actual.array != 0
    measured, expected = actual.array[inside], thorax.ventilation(actual.grid.get_points(inside))
    assert np.mean(sample_nearest(actual, thorax.landmarks(count=2000)) != 0) > 0.9
    assert measured.mean() == pytest.approx(expected.mean(), rel=0.02)
    assert np.corrcoef(measured, expected)[0, 1] > 0.95
    assert not get_array(tracked.unreliable_ventilation()).any()


def test_ventilation_excludes_the_trachea(tracked, organs):
    actual = get_array(sitk.Resample(tracked.ventilation(), organs[1], sitk.Transform(), sitk.sitkNearestNeighbor))
    assert np.mean(actual[get_array(organs[1]) == Organ.AIRWAY] != 0) < 0.3


def test_the_accumulated_dose_matches_the_true_trajectories(tracked, thorax, breath):
    (dose, slope), points, weights = create_linear_dose(breath.fixed), breath.fixed_points, np.array([2, 1, 5])
    received = np.array([50 + thorax.move(points, phase) @ slope for phase in PHASES])
    for actual, expected in (
        (tracked.warp_dose(dose, 2), received[2]),
        (tracked.sum_dose(dose, weights), weights @ received / 8),
        (tracked.sum_dose([dose, dose * 1.5, dose * 0.5], dose_unit="Gy"), np.array([1, 1.5, 0.5]) @ received / 3),
    ):
        at_points = [actual.EvaluateAtPhysicalPoint(point) for point in points.tolist()]
        assert np.abs(at_points - expected).mean() < 0.08  # without registration the error is at least 0.8 Gy


@pytest.mark.parametrize(("quantity", "suffix"), [("physical", "mha"), ("EQD2", "nrrd")])
def test_simpleitk_writes_the_dose_with_its_quantity(tmp_path, quantity, suffix):
    thorax = lungreg.Thorax(spacing_mm=6)
    images = [thorax.ct(0), thorax.ct(1)]
    dose = lungreg.Dose.from_image(create_linear_dose(images[0])[0], unit="Gy", quantity=quantity)
    result = lungreg.track(images, dose=dose, mid_position=False)
    sitk.WriteImage(result.dose, tmp_path / f"dose.{suffix}")
    for read_image in (lungreg.read_image, sitk.ReadImage):
        written = lungreg.Dose.from_image(read_image(tmp_path / f"dose.{suffix}"))
        assert (written.quantity, written.unit) == (result.dose.quantity, "Gy") == (quantity, "Gy")
        np.testing.assert_array_equal(written.array, result.dose.array)


def test_invalid_series_and_doses_raise_input_errors(tracked, phases, breath):
    dose, _ = create_linear_dose(breath.fixed)
    for call, message in (
        (lambda: lungreg.track(phases[:1]), "2 to 100 phases"),
        (lambda: lungreg.track(phases[0]), "list of 3D images"),
        (lambda: lungreg.track(phases, reference=3), "from 0 to 2"),
        (lambda: lungreg.track([phases[1], dose]), "Only one of phase 0 and phase 1 is a CT"),
        (lambda: tracked.sum_dose([dose, dose]), "2 doses for 3 phases"),
        (lambda: tracked.sum_dose(dose, [1, -1, 1]), "none negative"),
        (lambda: tracked.sum_dose(phases[0]), "negative or infinite"),
        (lambda: tracked.sum_dose(dose[:3, :3, :3]), "zero or absent"),
    ):
        with pytest.raises(lungreg.InputError, match=message):
            call()


def test_nothing_is_derived_from_a_series_with_an_unrelated_image(phases):
    noise = np.random.default_rng(0).normal(0, 60, get_array(phases[1]).shape).astype(np.int16)
    unrelated = make_image_like(
        phases[1], np.where(get_array(phases[1]) < -400, -850, 30).astype(np.int16)[::-1] + noise
    )
    series = lungreg.track([phases[1], unrelated])
    assert series.quality.failed
    with pytest.raises(lungreg.InputError, match=r"failed series\. Phase 1"):
        series.ventilation()


@pytest.fixture
def files(phases, organs, breath, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, phase in enumerate((phases[1], phases[2], phases[0])):
        sitk.WriteImage(phase, f"Doe_{number}.nrrd")
    sitk.WriteImage(organs[1] == Organ.TUMOUR, "gtv.nrrd")
    sitk.WriteImage(create_linear_dose(breath.fixed)[0], "dose.mha")
    np.savetxt("points.txt", breath.fixed_points[:4])
    return tmp_path


def test_the_command_writes_all_outputs(files, breath):
    arguments = ["--structures", "gtv.nrrd", "--points", "points.txt", "--dose", "dose.mha", "--weights", "1", "3"]
    assert main(["track", "Doe_0.nrrd", "Doe_1.nrrd", "--zones", "-o", "out", *arguments]) == 0
    assert breath.compute_mean_tre(sitk.ReadTransform("out/transform_01.h5")) < 0.9
    np.testing.assert_allclose(read_points("out/points_01.csv"), breath.moving_points[:4], atol=2.5)
    moved, itv = (lungreg.read_structures(f"out/{name}.seg.nrrd")[0] for name in ("structures_01", "itv"))
    assert itv.volume_ml > 1.3 * moved.volume_ml > 0
    assert len(read_csv("out/motion.csv")) == 1 + 2 * 5
    assert {"mid_position.nrrd", "ventilation.nrrd", "dose.nrrd", "run.json"} < {
        p.name for p in (files / "out").iterdir()
    }
    assert "Doe_" not in (files / "out/report.html").read_text(encoding="utf-8")


def test_finished_phases_survive_a_cancel(files, breath, monkeypatch):
    def raise_interrupt(_done, stage):
        if stage == "Following phase 2":
            raise KeyboardInterrupt

    monkeypatch.setattr(terminal, "open_progress_bar", lambda _quiet: nullcontext(raise_interrupt))
    assert main(["track", "Doe_0.nrrd", "Doe_1.nrrd", "Doe_2.nrrd", "-o", "out"]) == 130
    assert sorted(p.name for p in (files / "out").iterdir()) == [
        "phases.csv",
        "transform_00.h5",
        "transform_01.h5",
        "unfinished.json",
    ]
    assert breath.compute_mean_tre(sitk.ReadTransform("out/transform_01.h5")) < 0.9


def test_a_dicom_4d_ct_gives_dicom_outputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    thorax = lungreg.Thorax(spacing_mm=5)
    for percent in (0, 50):
        write_slices(tmp_path / "ct", thorax.ct(percent / 50), NominalPercentageOfRespiratoryPhase=percent)
    write_dose(tmp_path / "dose.dcm", make_image_like(thorax.ct(0), np.full(thorax.grid.shape, 2000, np.float32)))
    assert main(["track", "ct", "--dose", "dose.dcm", "--dicom", "--no-mid-position", "--zones", "-o", "out"]) == 0
    assert np.nanmedian(get_array(lungreg.read_image("out/dose.dcm"))) == pytest.approx(2, abs=1e-3)
    assert main(["register", *lungreg.read_phases("ct").paths, "--dicom", "-o", "pair"]) == 0
    exported = [pydicom.dcmread(name) for name in ("out/registration_01.dcm", "pair/registration.dcm")]
    assert {dataset.SOPClassUID.name for dataset in exported} == {"Deformable Spatial Registration Storage"}
    assert main(["register", "out/dose.nrrd", "out/dose.nrrd", "--dicom", "-o", "never"]) == 2
