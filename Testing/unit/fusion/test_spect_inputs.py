"""SPECT images that are copies, mirror images or another person's; lung function in a wrong unit."""

import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage

import lungreg
from lungreg.cli.main import main
from lungreg.core.grid import Grid
from lungreg.core.volume import Volume
from lungreg.fusion.duplicates import require_separate_acquisitions
from lungreg.fusion.quantification.table import LobarRow, LobarTable
from support import DIRECTIONS, get_array, make_image_like, resample_to_direction


def transform_grid(image, scales=(1, 1, 1), shift_mm=0):
    """The same voxels with their positions scaled along L, P and S, and then shifted."""
    linear, result = np.diag(np.array(scales, float)), sitk.Image(image)
    result.SetOrigin((linear @ image.GetOrigin() + shift_mm).tolist())
    result.SetDirection((linear @ np.reshape(image.GetDirection(), (3, 3))).ravel().tolist())
    return result


COPIES = {
    "rescaled": lambda q: q * 2,
    "offset": lambda q: q * 0.001 + 40,
    "shifted": lambda q: transform_grid(q * 3, shift_mm=(13, -7, 22)),
    "cropped": lambda q: q[8:-8, 8:-8, 4:-4],
    "oblique": lambda q: resample_to_direction(q, "oblique", (4, 4, 5), 0),
    "finer": lambda q: resample_to_direction(q, "left-handed", (3.5, 3.5, 3.5), 0),
    "coarser": lambda q: resample_to_direction(q, "coronal", (6, 7, 8), 0, sitk.sitkNearestNeighbor),
    "smoothed": lambda q: sitk.SmoothingRecursiveGaussian(q, 3.0),
}


@pytest.mark.parametrize("kind", COPIES)
def test_a_copy_is_refused_as_either_tracer(study, kind):
    original = sitk.Cast(study.perfusion, sitk.sitkFloat32)
    copy = COPIES[kind](original)
    for ventilation, perfusion in ((copy, original), (original, copy)):
        with pytest.raises(lungreg.InputError, match="one image, or copies"):
            lungreg.fuse(study.ct, study.lobes, ventilation=ventilation, perfusion=perfusion)


@pytest.fixture(scope="module")
def lobes(study):
    """The phantom's lobes at 6 mm."""
    return study.lobes[::2, ::2, ::2]


def simulate_counts(lobes, activities, seed, peak_count=60):
    """A SPECT of a label map's five lobes; without noise if `seed` is None."""
    expected = peak_count * ndimage.gaussian_filter(np.take([0.0, *activities], get_array(lobes)), 1)
    counts = expected if seed is None else np.random.default_rng(seed).poisson(expected)
    return make_image_like(lobes, ndimage.gaussian_filter(counts.astype(np.float32), 0.7))


@pytest.mark.parametrize(("activities", "seeds"), [([1, 1, 1, 1, 1], (0, 1)), ([1, 0.3, 1, 1, 1], (None, None))])
def test_equal_distributions_and_noise_free_images_are_not_copies(lobes, activities, seeds):
    first = simulate_counts(lobes, [1] * 5, seeds[0], 1000)
    second = simulate_counts(lobes, activities, seeds[1], 1000)
    require_separate_acquisitions(Volume.from_image(first), Volume.from_image(second))


@pytest.mark.parametrize(
    ("tracers", "scales", "flip", "method"),
    [
        (["ventilation"], (-1, 1, 1), "left to right", "predicted"),
        (["perfusion"], (1, -1, 1), "front to back", "none"),
        (["perfusion", "ventilation"], (1, 1, -1), "head to foot", "none"),
        (["ventilation"], (-1, -1, -1), "along all three axes", "none"),
    ],
)
def test_each_mirrored_tracer_is_named(study, tracers, scales, flip, method):
    images = {"ventilation": study.ventilation, "perfusion": study.perfusion}
    images |= {name: transform_grid(images[name], scales) for name in tracers}
    quality = lungreg.fuse(study.ct, study.lobes, method=method, **images).quality
    assert quality.failed
    mirrored = [finding.values for finding in quality.findings if finding.code == "spect_mirrored"]
    assert mirrored == [{"flip": flip, "tracer": name} for name in tracers]


def create_lungs(semi_axes_mm):
    """A label map of two ellipsoids on an oblique, anisotropic grid."""
    grid = Grid.from_centre((64, 56, 48), DIRECTIONS["oblique"] * (5, 5, 6), (0, 0, 0))
    offsets = np.abs(grid.get_points()) - (semi_axes_mm[0] + 15, 0, 0)
    mask = np.linalg.norm(offsets / semi_axes_mm, axis=-1) < 1
    return Volume(mask.astype(np.uint8), grid).to_image()


@pytest.mark.parametrize("peak_count", [100, 100_000])
def test_registration_distinguishes_another_person_from_a_repeated_scan(peak_count):
    fixed, repeat, other = (
        simulate_counts(create_lungs(semi_axes_mm), [1], seed, peak_count)
        for seed, semi_axes_mm in enumerate([(55, 75, 110), (55, 75, 110), (45, 90, 85)])
    )
    assert lungreg.register(fixed, transform_grid(repeat, shift_mm=(20, -30, 15))).quality.ok
    quality = lungreg.register(fixed, other).quality
    assert quality.verdict == "check"
    assert "differ in shape" in quality.reasons[0]


def test_shared_detail_confirms_a_large_deformation(lobes):
    fixed = simulate_counts(lobes, [1] * 5, 0, 30)
    moving = sitk.Image(fixed)
    moving.SetSpacing(np.multiply(fixed.GetSpacing(), (0.87, 1.12, 0.85)).tolist())
    assert lungreg.register(fixed, moving).quality.ok


@pytest.fixture
def table():
    names = "LUL", "LLL", "RUL", "RML", "RLL"
    rows = {n: LobarRow(n, 900, perfusion_percent=20, perfusion_uncertainty=1) for n in names}
    return LobarTable(rows, {}, LobarRow("Remainder"), LobarRow("Total", perfusion_counts=1))


@pytest.mark.parametrize(
    ("invalid", "message", "corrected"),
    [
        ({"fev1_percent": 0.62}, "write 62% as 62", {"fev1_percent": 62}),
        ({"dlco_percent": 0.58}, "write 62% as 62", {"dlco_percent": 58}),
        ({"fev1_percent": 2.1}, "in L or mL as fev1", {"fev1": 2.1}),
        ({"fev1_percent": 2100}, "in L or mL as fev1", {"fev1": 2100}),
        ({"dlco_percent": 6.5}, "mmol/min/kPa as dlco", {"dlco": 6.5}),
        ({"fev1": 62}, "as fev1_percent", {"fev1_percent": 62}),
        ({"dlco": 76}, "as dlco_percent", {"dlco_percent": 76}),
        ({"dlco": 0.58}, "as dlco_percent", {"dlco_percent": 58}),
        ({"dlco": 58, "dlco_percent": 18}, "normal value of 322", {"dlco": 18, "dlco_percent": 58}),
        ({"fev1": float("nan")}, "FEV1 must be", {"fev1": 0.45, "fev1_percent": 14}),
    ],
)
def test_lung_function_in_a_wrong_unit_is_refused(table, invalid, message, corrected):
    with pytest.raises(lungreg.InputError, match=message):
        lungreg.fuse("ct.nrrd", perfusion="q.nrrd", remove=["RUL"], **invalid)
    with pytest.raises(lungreg.InputError, match=message):
        table.build_surgery_table(["RUL"], **invalid)
    predicted = table.build_surgery_table(["RUL"], **corrected).column("perfusion_prediction")
    assert predicted == pytest.approx([0.8 * value for value in corrected.values()])


def test_the_command_refuses_a_fraction_as_a_percentage(tmp_path, capsys):
    arguments = ["fuse", "--ct", "ct.nrrd", "--perfusion", "q.nrrd", "-o", str(tmp_path / "out")]
    assert main([*arguments, "--remove", "RUL", "--fev1-percent", "0.62"]) == 2
    assert "must be 10 to 200, not 0.62" in capsys.readouterr().err
