"""A correct guide reduces the error, a wrong one is reported, and neither counts as an independent measurement."""

from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk

import lungreg
from contrasts import make_deformed_pair, make_multimodal_pair
from lungreg import InputError
from lungreg.cli.main import main
from lungreg.core.grid import Grid, build_affine
from lungreg.core.progress import SILENT
from lungreg.core.structures.structure import Structure
from lungreg.core.volume import Volume
from lungreg.numerics.fields import compute_jacobians
from lungreg.numerics.mapping import Mapping
from lungreg.registration.guidance.guides import load_guides
from lungreg.registration.guidance.pipeline import apply_guides
from lungreg.segmentation.scan import PreparedScan
from support import (
    ImagePair,
    compute_landmark_distances,
    compute_min_field_jacobian,
    get_image_centre,
    read_csv,
    resample_to_direction,
    transform_test_points,
)

NONE = None, None


@pytest.fixture(scope="module")
def guide(breath):
    """A true pair of points, deep in a lung."""
    right = breath.fixed_points[breath.fixed_points[:, 0] < -40]
    index = np.linalg.norm(breath.fixed_points - right.mean(axis=0), axis=1).argmin()
    return breath.fixed_points[index], breath.moving_points[index]


@pytest.fixture(scope="module")
def tumours(thorax):
    masks = (Volume.from_image(thorax.organs(phase) == lungreg.Organ.TUMOUR) for phase in (0, 1))
    return [Structure.from_mask("GTV", mask) for mask in masks]


@pytest.fixture(scope="module")
def correct(breath, registered):
    """Applies guides to a finished field, so that one registration serves many tests."""
    scans = [PreparedScan.from_volume(Volume.from_image(image)) for image in breath[:2]]
    grids = registered.fixed_grid, registered.moving_grid

    def run(points=NONE, contours=NONE, radius_mm=None, start=registered.mapping):
        guides = load_guides(points, contours, radius_mm, grids, in_2d=False)
        mapping, guidance, quality = apply_guides(*scans, start, guides, grids, SILENT)
        assert compute_jacobians(mapping.field)[0].min() > 0
        return mapping, guidance, quality

    return run


def add_local_error(mapping, position, shift_mm, width_mm=16):
    field = mapping.field
    weight = np.exp(-((field.grid.get_points() - position) ** 2).sum(axis=-1) / 2 / width_mm**2)
    return Mapping(field.with_values(np.float32(field.array + weight[..., None] * shift_mm)))


def get_values(quality, code, name):
    return [finding.values[name] for finding in quality.findings if finding.code == code]


def translate_structure(structure, shift_mm):
    return replace(structure, mask=structure.mask.transform(build_affine(np.eye(3), shift_mm)))


def compute_errors_near(mapping, pair, position, radius_mm=25):
    near = np.linalg.norm(pair.fixed_points - position, axis=1) < radius_mm
    return compute_landmark_distances(mapping.to_transform(), pair.fixed_points[near], pair.moving_points[near])


def test_a_correct_point_reduces_the_error_around_it(correct, breath, registered, guide):
    start = add_local_error(registered.mapping, guide[0], (0, 6, 8))
    mapping, guidance, quality = correct(guide, start=start)
    assert quality.ok, quality
    assert guidance.outcomes[0].image_support == "confirmed"
    assert compute_landmark_distances(mapping.to_transform(), [guide[0]], guide[1]) < 0.3
    before, after = (compute_errors_near(m, breath, guide[0]).mean() for m in (start, mapping))
    assert after < 0.4 * before


@pytest.mark.parametrize("seed", range(4))
def test_a_wrong_point_is_met_locally_without_folds_and_gives_a_warning(correct, registered, guide, seed):
    direction = np.random.default_rng(seed).normal(size=3)
    offset_mm = (5, 8, 14, 22)[seed]
    moving_point = guide[1] + offset_mm * direction / np.linalg.norm(direction)
    mapping, guidance, quality = correct((guide[0], moving_point))
    assert compute_landmark_distances(mapping.to_transform(), [guide[0]], moving_point) < 0.5
    assert get_values(quality, "guide_unconfirmed", "name") == ["point 1"]
    changed = (mapping.field.array != registered.mapping.field.array).any(axis=-1)
    mapped = registered.mapping.move(mapping.field.grid.get_points(changed))
    limit = 1.2 * guidance.outcomes[0].support_radius_mm + offset_mm
    assert np.linalg.norm(mapped - moving_point, axis=1).max() < limit < 6 * offset_mm + 10


def test_an_explicit_support_radius_limits_the_correction(correct, registered, guide):
    mapping, guidance, _ = correct((guide[0], guide[1] + 2), radius_mm=12)
    changed = (mapping.field.array != registered.mapping.field.array).any(axis=-1)
    assert guidance.outcomes[0].support_radius_mm == 12
    assert np.linalg.norm(mapping.field.grid.get_points(changed) - guide[0], axis=1).max() < 20


def test_many_correct_points_give_no_warning(correct, breath):
    placement_noise = np.random.default_rng(0).normal(0, 0.5, (40, 3))
    assert correct((breath.fixed_points[:40], breath.moving_points[:40] + placement_noise))[2].ok


@pytest.mark.parametrize(("distance_mm", "target_distance_mm"), [(0, 12), (2, 15), (15, -15)])
def test_pairs_that_contradict_each_other_fail(correct, guide, distance_mm, target_distance_mm):
    up = np.array([[0, 0, 0], [0, 0, 1]])
    fixed_points, moving_points = (
        guide[0] + distance_mm * up,
        guide[1] + target_distance_mm * (up - (target_distance_mm < 0) * up[1]),
    )
    assert correct((fixed_points, moving_points))[2].failed


def test_correct_contours_realign_a_misregistered_tumour(correct, registered, tumours):
    centroids = [tumour.mask.grid.get_points(tumour.mask.array).mean(axis=0) for tumour in tumours]
    start = add_local_error(registered.mapping, centroids[0], (0, -5, -9), 22)
    mapping, guidance, quality = correct(contours=tumours, start=start)
    assert quality.ok, quality
    assert np.linalg.norm(mapping.move(centroids[0][None]) - centroids[1]) < 2
    assert guidance.outcomes[0].after_mm < 1.5 < guidance.outcomes[0].before_mm / 2


def test_correct_contours_at_the_pleura_do_not_move_the_wall(correct, registered, tumours):
    mapping, _, quality = correct(contours=tumours)
    assert quality.ok, quality
    assert np.abs(mapping.field.array - registered.mapping.field.array).max() < 3


def test_a_displaced_contour_is_met_and_gives_a_warning(correct, tumours):
    _, guidance, quality = correct(contours=(tumours[0], translate_structure(tumours[1], (0, 0, 12))))
    assert guidance.outcomes[0].after_mm < 1.5
    assert get_values(quality, "guide_unconfirmed", "name") == ["GTV"]


def test_a_volume_mismatch_of_contours_is_reported(correct, tumours):
    mask = tumours[0].mask
    grown = mask.transform(build_affine(1.4 * np.eye(3), -0.4 * mask.grid.centre))
    quality = correct(contours=(Structure("GTV", grown), tumours[1]))[2]
    expected = 1.4**3 * tumours[0].volume_ml / tumours[1].volume_ml
    assert get_values(quality, "guide_volume_change", "volume_ratio") == pytest.approx([expected])


def test_a_point_that_contradicts_a_contour_is_not_good(correct, tumours):
    fixed_point, moving_point = (tumour.mask.grid.centre for tumour in tumours)
    assert not correct((fixed_point, np.add(moving_point, (0, -30, 0))), tumours)[2].ok


def test_a_truncated_contour_guides_only_by_its_true_boundary(thorax, breath):
    slab = slice(35, 65)
    lungs = [lungreg.segment_lungs(image) for image in breath[:2]]
    pair = breath._replace(fixed=breath.fixed[:, :, slab])
    result = lungreg.register(*pair[:2], fixed_guide_contours=lungs[0][:, :, slab], moving_guide_contours=lungs[1])
    is_visible = Grid.from_image(pair.fixed[:, :, 3:-3]).contains(pair.fixed_points)
    assert compute_landmark_distances(result.transform, *pair[2:])[is_visible].mean() < 1.5
    assert max(outcome.after_mm for outcome in result.guidance.outcomes) < 2.5


def test_guides_are_met_on_oblique_grids_with_a_large_rotation(breath, guide):
    rotation = sitk.Euler3DTransform(get_image_centre(breath.fixed).tolist(), 0, 0, 0.56)
    moving = resample_to_direction(breath.fixed, "left-handed", (4.0, 4.0, 5.0))
    moving.SetOrigin(rotation.TransformPoint(moving.GetOrigin()))
    axes = np.reshape(rotation.GetMatrix(), (3, 3)) @ np.reshape(moving.GetDirection(), (3, 3))
    moving.SetDirection(axes.ravel().tolist())
    fixed, moving_point = (
        resample_to_direction(breath.fixed, "oblique", (4.0, 5.0, 4.0)),
        transform_test_points(rotation, [guide[0]]) + 5,
    )
    result = lungreg.register(fixed, moving, fixed_guide_points=guide[0], moving_guide_points=moving_point)
    assert result.mapping.after is not None
    assert compute_landmark_distances(result.transform, [guide[0]], moving_point) < 0.3
    assert result.quality.verdict == "check"


@pytest.mark.parametrize("make", [make_deformed_pair, make_multimodal_pair])
def test_guide_points_are_met_in_a_slice(breath, make):
    pair = make(breath.fixed[:, 50, :])
    index = np.linalg.norm(pair.fixed_points - get_image_centre(pair.fixed), axis=1).argmin()
    fixed_point, moving_point = pair.fixed_points[index], pair.moving_points[index] + (6, -8)
    result = lungreg.register(*pair[:2], fixed_guide_points=fixed_point, moving_guide_points=moving_point)
    assert compute_landmark_distances(result.transform, [fixed_point], moving_point) < 0.3
    assert "guide_unconfirmed" in result.quality.codes


def test_guide_contours_are_met_in_a_slice(breath):
    image = breath.fixed[:, 50, :]
    discs = [sitk.Image(image.GetSize(), sitk.sitkUInt8) for _ in range(2)]
    for disc, first in zip(discs, (30, 33), strict=True):
        disc.CopyInformation(image)
        disc[first : first + 8, 40:48] = 1
    result = lungreg.register(image, image, fixed_guide_contours=discs[0], moving_guide_contours=discs[1])
    centre = np.array(image.TransformContinuousIndexToPhysicalPoint((33.5, 43.5)))
    assert result.move_points([centre])[0] - centre == pytest.approx((9, 0), abs=1)


@pytest.fixture(scope="module")
def saved(breath, guide, tumours, tmp_path_factory):
    """The command's output directory, after a run with the first landmark and the tumour as guides."""
    directory, arguments = tmp_path_factory.mktemp("guided"), []
    for side, role in enumerate(("fixed", "moving")):
        sitk.WriteImage(breath[side], directory / f"{role}.nrrd")
        lungreg.write_structures([tumours[side]], directory / f"{role}.seg.nrrd")
        is_distant = np.linalg.norm(breath.fixed_points - tumours[0].mask.grid.centre, axis=1) > 40
        points = np.vstack([guide[side], breath[2 + side][is_distant][:9]])
        for name, rows in (("guide-points", points[:1]), ("landmarks", points)):
            path = directory / f"{role}-{name}.csv"
            np.savetxt(path, rows, "%.3f", ",", header="l,p,s", comments="")
            arguments += [f"--{role}-{name}", path]
        arguments += [f"--{role}-guide-contours", directory / f"{role}.seg.nrrd"]
    arguments = ["register", directory / "fixed.nrrd", directory / "moving.nrrd", *arguments]
    assert main([*map(str, arguments), "-q", "-o", str(directory / "out")]) == 0
    return directory


def test_the_command_marks_guides_as_not_independent(saved):
    summary = dict(read_csv(saved / "out" / "summary.csv"))
    assert (summary["Verdict"], summary["Guides, not independent"]) == ("good", "2")
    assert summary["Landmarks at guides, not independent and left out"] == "1"
    assert summary["Landmarks"] == "9"
    assert [row[-1] for row in read_csv(saved / "out" / "landmarks.csv")][:3] == ["independent", "no", "yes"]
    assert [row[0] for row in read_csv(saved / "out" / "guides.csv")] == ["Guide", "point 1", "GTV"]
    assert "prove no accuracy" in (saved / "out" / "report.html").read_text("utf-8")
    assert compute_min_field_jacobian(sitk.ReadTransform(saved / "out" / "transform.h5")) > 0


def test_evaluate_reads_the_guides_of_a_saved_transform(saved, thorax, tumours):
    hearts = [thorax.organs(phase) == lungreg.Organ.HEART for phase in (0, 1)]
    fixed_structures, moving_structures = (
        [t, Structure.from_mask("Heart", Volume.from_image(h))] for t, h in zip(tumours, hearts, strict=True)
    )
    evaluation = lungreg.evaluate(
        saved / "out" / "transform.h5",
        fixed_landmarks=saved / "fixed-landmarks.csv",
        moving_landmarks=saved / "moving-landmarks.csv",
        fixed_structures=fixed_structures,
        moving_structures=moving_structures,
    )
    assert {n: s.independent for n, s in evaluation.structures.items()} == {"GTV": False, "Heart": True}
    assert evaluation.tables()["landmarks"].column("Independent") == ["no"] + ["yes"] * 9
    assert evaluation.quality.figures["landmark_error_mm"] == pytest.approx(evaluation.landmarks.errors[1:].mean())
    assert "Landmarks at guides, left out" in evaluation.report


def test_landmarks_at_guides_do_not_measure_accuracy(correct, registered, guide):
    mapping, guidance, _ = correct(guide)
    result = replace(registered, mapping=mapping, guidance=guidance)
    landmarks = {"fixed_landmarks": [guide[0]], "moving_landmarks": [guide[1]]}
    declared = {"used_as_guides": [guide[0]]}
    for transform, options in ((result, {}), (result.transform, {}), (mapping.to_transform(), declared)):
        evaluation = lungreg.evaluate(transform, **landmarks, **options)
        assert "Accuracy was not measured" in str(evaluation.quality)
        assert ("Landmark error, mean (mm)", "within, not independent") in [
            (r[0], r[3]) for r in evaluation.summary().rows
        ]
    assert result.summary(tuple(landmarks.values())).select_rows("landmark_error_mm").column("value") == [None]


def test_invalid_guides_are_refused_before_registration(breath, guide, tumours):
    points = {"fixed_guide_points": guide[0], "moving_guide_points": guide[1]}
    others = [replace(tumours[1], name=name) for name in ("CTV", "PTV")]
    for options, message in (
        ({"fixed_guide_points": guide[0]}, "come in pairs"),
        ({"moving_guide_contours": tumours[1]}, "come in pairs"),
        (points | {"moving_guide_points": [guide[1]] * 2}, "1 fixed and 2 moving guide points"),
        (points | {"fixed_guide_points": [900, 0, 0]}, "fixed guide points lie outside"),
        (points | {"method": "rigid"}, "choose a deformable method"),
        (points | {"guide_reach_mm": 2}, "reach"),
        ({"guide_reach_mm": 30}, "needs guides"),
        ({"fixed_guide_contours": tumours[0], "moving_guide_contours": others}, "'GTV' has no partner"),
        (
            {"fixed_guide_contours": translate_structure(tumours[0], (900, 0, 0)), "moving_guide_contours": tumours[1]},
            "lies outside the fixed image",
        ),
    ):
        with pytest.raises(InputError, match=message):
            lungreg.register(*breath[:2], progress=lambda *_: pytest.fail("The registration started."), **options)


@pytest.mark.real_data
def test_real_landmarks_guide_a_real_pair(data):
    pair = ImagePair.read(data / "ct" / "popi_pair")
    result = lungreg.register(*pair[:2], fixed_guide_points=pair[2][::2], moving_guide_points=pair[3][::2])
    errors = compute_landmark_distances(result.transform, *pair[2:])
    assert not result.quality.failed
    assert errors[::2].max() < 0.3
    assert errors[1::2].mean() < 1.5
