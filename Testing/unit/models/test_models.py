import io
import json
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk

import lungreg
from lungreg.cli.main import main
from lungreg.models.file import BUILT_IN_MODEL_PATH, read_model
from lungreg.numerics.fields import compute_jacobians
from shapes import compute_jaccard
from support import compute_min_field_jacobian, get_array, make_image_like, read_csv, resample_to_direction

VERSION_1 = Path(__file__).parent / "model_version_1.npz"


def simulate_breaths(count=8):
    """Points of an ellipsoid with two independent random contractions, along y and z."""
    random = np.random.default_rng(0)
    points = random.uniform(-1, 1, (1500, 3))
    points = points[np.linalg.norm(points, axis=1) < 1] * (130, 90, 110)
    return [(points, points * (1, 1 - random.uniform(0.02, 0.1), 1 - random.uniform(0.05, 0.3))) for _ in range(count)]


def test_people_correspond_without_folds_and_weights_have_unit_variance(people_model):
    assert min(subject.dice for subject in people_model.subjects) >= 0.97
    assert len(people_model.modes) == 5
    assert people_model.cumulative_variance[-1] == pytest.approx(1, abs=1e-3)
    np.testing.assert_allclose(np.cov(people_model.scores.T), np.eye(5), atol=0.02)
    assert all(compute_jacobians(people_model.field(weights))[0].min() > 0 for weights in people_model.scores)
    assert people_model.leave_one_out_mm[-1] < people_model.leave_one_out_mm[0]


def test_clipped_and_outlying_subjects_are_excluded(people):
    subjects = {f"person {i}": person for i, person in enumerate(people[:5])}
    subjects |= {"cut off": people[5][:, :, 25:], "one lung": people[6] > 2}
    model = lungreg.train_model(subjects, per_axis=True)
    assert set(model.left_out) == {"cut off", "one lung"}
    assert model.left_out["cut off"] == "clipped at the bottom"  # this text is stored in the file
    stored = read_model(io.BytesIO(model.to_bytes()), "The model").subjects[5].exclusion
    assert (stored.code, stored.values) == ("subject_clipped", {"side": "bottom"})
    assert "cut off" not in model.report
    assert len(model.summary().select_rows(*model.headline_keys).rows) == 6
    assert set(model.mode_axes) == set("xyz")
    for axis, mode in zip(model.mode_axes, model.modes, strict=True):
        assert [bool(mode[..., c].any()) for c in range(3)] == [name == axis for name in "xyz"]


def test_breaths_with_two_factors_give_two_modes_and_a_swapped_one_is_excluded():
    breaths = simulate_breaths()
    model = lungreg.train_model(breaths=[*breaths, breaths[0][::-1]], variance=0.999)
    assert (model.kind, len(model.modes)) == ("breathing", 2)
    assert model.subjects[8].exclusion.code == "breath_implausible"
    assert model.leave_one_out_mm[-1] < 0.05 * model.leave_one_out_mm[0]


def test_breaths_from_images_and_from_masks_agree_with_the_true_points(thorax):
    phases, points = (0.4, 0.7, 1.0), thorax.landmarks(count=2000)
    truth = lungreg.train_model(breaths=[(points, thorax.move(points, p)) for p in phases])
    inside = truth.grid.index(truth.reference.grid.get_points(truth.reference.array > 200)).round().astype(int)

    def compute_axial_strain(model):
        return np.polyfit(inside[:, 2], model.mean[(*inside.T[::-1], 2)], 1)[0]

    for create_image, tolerance in ((thorax.ct, 0.1), (lambda p: sitk.BinaryThreshold(thorax.organs(p), 1, 5), 0.25)):
        inhale = create_image(0)
        model = lungreg.train_model(breaths=[(inhale, create_image(p)) for p in phases])
        assert compute_axial_strain(model) == pytest.approx(compute_axial_strain(truth), rel=tolerance)


def test_too_few_or_too_many_subjects_are_refused(people):
    with pytest.raises(lungreg.InputError, match="at least"):
        lungreg.train_model(people[:2])
    with pytest.raises(lungreg.InputError, match="limit of 300"):
        lungreg.train_model(people[:1] * 301)


def test_a_saved_model_loads_unchanged_and_does_not_overwrite(people_model, tmp_path):
    people_model.save(tmp_path / "modèle.npz")
    loaded = lungreg.load_model(tmp_path / "modèle.npz")
    for name in ("mean", "modes", "scores", "variance_shares", "leave_one_out_mm"):
        np.testing.assert_array_equal(getattr(loaded, name), getattr(people_model, name))
    assert loaded.summary() == people_model.summary()
    with pytest.raises(lungreg.InputError, match="exists already"):
        people_model.save(tmp_path / "modèle.npz")


def test_a_version_1_file_opens():
    """That file was trained from `simulate_breaths`, and must never be written again."""
    model = lungreg.load_model(VERSION_1)
    assert (model.kind, model.mode_axes, model.credit) == ("breathing", ("xyz", "xyz"), "Simulated")
    assert len(model.subjects) == 8
    assert np.abs(model.field([1, -2]).array).mean() == pytest.approx(6.1153, abs=1e-3)


def test_a_file_without_exclusion_codes_keeps_its_reasons():
    about = json.loads(str(np.load(VERSION_1)["about"]))
    about["subjects"][1]["left_out"] = "clipped at the {top}"
    model = read_model(io.BytesIO(rewrite_model_file(about=json.dumps(about))), "The model")
    assert model.left_out == {"subject 2": "clipped at the {top}"}


def rewrite_model_file(**changes):
    file = io.BytesIO()
    np.savez(file, **(dict(np.load(VERSION_1)) | changes))
    return file.getvalue()


@pytest.mark.parametrize(
    ("get_content", "message"),
    [
        (lambda: VERSION_1.read_bytes()[:5000], "damaged"),
        (lambda: b"", "damaged"),
        (lambda: rewrite_model_file(format_version=2), "newer.*update"),
        (lambda: rewrite_model_file(scores=np.zeros((8, 1))), "damaged"),
        (lambda: rewrite_model_file(variance_shares=np.full(2, np.nan)), "damaged"),
        (lambda: rewrite_model_file(about=np.array({}, object)), "damaged"),
    ],
)
def test_an_invalid_model_file_raises_input_error(tmp_path, get_content, message):
    (tmp_path / "m.npz").write_bytes(get_content())
    with pytest.raises(lungreg.InputError, match=message):
        lungreg.load_model(tmp_path / "m.npz")


def test_the_built_in_model_is_small_and_credited():
    assert BUILT_IN_MODEL_PATH.stat().st_size <= 1_000_000
    assert "Lung250M" in lungreg.load_model().credit


@pytest.mark.parametrize("prior", ["bounded", "penalty"])
def test_a_missing_lobe_does_not_collapse_under_the_model(people, people_model, prior):
    all_lobes = resample_to_direction(
        sitk.ConstantPad(people[0], [6] * 3, [6] * 3), "oblique", (3, 2.5, 3.5), 0, sitk.sitkNearestNeighbor
    )
    target = make_image_like(all_lobes, np.isin(get_array(all_lobes), (1, 2, 3, 4)).astype(np.uint8))
    result = lungreg.register(target, people[1], model=people_model, prior=prior)
    assert compute_jaccard(get_array(result.warp(people[1])) == 5, get_array(all_lobes) == 5) > 0.6
    assert compute_min_field_jacobian(result.transform) > 0
    if prior == "bounded":
        assert np.abs(result.weights).max() <= 3


def test_the_built_in_model_registers_a_breath(breath):
    result = lungreg.register(breath.moving, breath.fixed, model=lungreg.load_model())
    assert result.landmark_errors(breath.moving_points, breath.fixed_points).mean() < 5


def test_the_commands_train_from_a_directory_and_register_under_the_model(people, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("shapes").mkdir()
    for number, person in enumerate([*people[:3], people[3][:, :, 25:]]):
        sitk.WriteImage(person, f"shapes/Doe {number}.nii.gz")
    assert main(["train", "shapes", "-o", "m.npz", "--report", "m.html"]) == 0
    assert list(lungreg.load_model("m.npz").left_out) == ["subject 4"]
    assert "Doe " not in Path("m.html").read_text(encoding="utf-8")
    assert main(["register", "shapes/Doe 0.nii.gz", "shapes/Doe 1.nii.gz", "--model", "m.npz", "-o", "out"]) == 0
    assert float(dict(read_csv("out/summary.csv"))["Inner product"]) > 0.95
