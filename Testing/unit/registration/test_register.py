"""`register` on the simulated thorax, whose motion is known."""

import os
import subprocess
import sys

import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage

import lungreg
from lungreg import FlowSettings, InputError, Organ
from support import (
    ImagePair,
    compute_landmark_distances,
    compute_min_field_jacobian,
    get_array,
    get_image_centre,
    make_image_like,
    resample_to_direction,
    transform_test_points,
)


def test_the_default_method_recovers_a_breath_without_folds(breath, registered):
    assert registered.quality.ok
    assert isinstance(registered.transform, sitk.DisplacementFieldTransform)
    assert breath.compute_mean_tre(registered.transform) < 0.9
    assert compute_min_field_jacobian(registered.transform) > 0


def test_the_headline_selects_summary_rows_by_key(registered):
    assert registered.summary().select_rows(*registered.headline_keys).column("measure") == [
        "Landmark error, mean (mm)",
        "Error bound, median in the lungs (mm)",
        "Mean displacement (mm)",
        "Volume ratio (Jacobian), 1st percentile",
        "Volume ratio (Jacobian), 99th percentile",
    ]


def test_the_jacobian_percentiles_are_those_of_the_true_motion(thorax, registered):
    points = thorax.grid.get_points(np.isin(get_array(thorax.organs()), range(1, 6)))[::40]
    x, y, z = (thorax.move(points + step, 1) - thorax.move(points - step, 1) for step in np.eye(3) / 2)
    expected = np.percentile((x * np.cross(y, z)).sum(axis=1), [1, 50, 99])
    figures = registered.quality.figures
    assert figures["jacobian_median"] == pytest.approx(expected[1], abs=0.02)
    assert [figures["jacobian_p01"], figures["jacobian_p99"]] == pytest.approx(expected[::2], abs=0.15)


def test_the_inverse_is_consistent_with_the_transform(breath, registered):
    mapped = transform_test_points(registered.transform, breath.fixed_points)
    assert compute_landmark_distances(registered.inverse, mapped, breath.fixed_points).mean() < 0.1


def test_a_deep_sliding_breath_is_recovered_inside_and_outside_the_lungs():
    thorax = lungreg.Thorax(spacing_mm=2, breath_mm=45, seed=3)
    result = lungreg.register(thorax.ct(0), thorax.ct(1))
    assert compute_min_field_jacobian(result.transform) > 0
    for organs, limit in (((1, 2, 3, 4, 5), 1.0), ((Organ.TUMOUR,), 2), ((Organ.BONE,), 1.6), ((Organ.LIVER,), 2)):
        points = thorax.landmarks(organs)
        assert compute_landmark_distances(result.transform, points, thorax.move(points, 1)).mean() < limit, organs


@pytest.mark.parametrize(
    ("first", "second"), [("flipped", "oblique"), ("oblique", "coronal"), ("coronal", "left-handed")]
)
def test_any_grids_give_the_same_motion_and_warp(breath, first, second):
    fixed, moving = (
        resample_to_direction(breath.fixed, first, (2.2, 2.6, 3.4)),
        resample_to_direction(breath.moving, second, (3, 2.4, 2.8)),
    )
    result = lungreg.register(fixed, moving)
    assert result.quality.ok
    assert breath.compute_mean_tre(result.transform) < 1.2
    expected = sitk.Resample(moving, fixed, result.transform, sitk.sitkLinear, -1000, sitk.sitkFloat32)
    assert np.percentile(np.abs(get_array(result.warp(moving)) - get_array(expected)), 99.9) < 1


def with_padding(image):
    array = get_array(image)
    y, x = np.indices(array.shape[1:]) - (np.array(array.shape[1:]) / 2)[:, None, None]
    array[:, np.hypot(x, y) > 0.45 * array.shape[2]] = -3024
    return make_image_like(image, array)


def with_non_finite_values(image):
    array = get_array(image).astype(np.float32)
    array[40:44, 30:40, 20:40], array[0, 0, 0] = np.nan, np.inf
    return make_image_like(image, array)


def with_blank_end(image):
    array = get_array(image)
    array[:15] = -1024
    return make_image_like(image, array)


@pytest.mark.parametrize(
    "degrade", [with_padding, with_non_finite_values, with_blank_end, lambda i: sitk.Cast(i + 1024, sitk.sitkUInt16)]
)
def test_padding_gaps_and_unsigned_values_do_not_reduce_accuracy(breath, degrade):
    result = lungreg.register(breath.fixed, degrade(breath.moving))
    assert result.quality.ok
    assert breath.compute_mean_tre(result.transform) < 1.0


def test_padding_is_not_interpolated_into_the_warped_image(breath, registered):
    assert get_array(registered.warp(with_padding(breath.moving))).min() >= -1024


@pytest.mark.parametrize(
    "cut", [(slice(45, None), slice(None)), (slice(None), slice(0, 62)), (slice(30, None), slice(0, 80))]
)
def test_scans_of_different_lengths_are_registered_where_they_overlap(breath, cut):
    fixed, moving = breath.fixed[:, :, cut[0]], breath.moving[:, :, cut[1]]
    result = lungreg.register(fixed, moving)
    in_both = result.fixed_grid.contains(breath.fixed_points) & result.moving_grid.contains(breath.moving_points)
    assert not result.quality.failed
    errors = compute_landmark_distances(result.transform, breath.fixed_points, breath.moving_points)
    assert errors[in_both].mean() < 1.2


def test_a_large_rotation_stays_a_separate_linear_part(breath):
    rotation = sitk.Euler3DTransform(get_image_centre(breath.moving).tolist(), 0.3, 0, 0.55)
    moving = sitk.Image(breath.moving)
    moving.SetOrigin(rotation.TransformPoint(moving.GetOrigin()))
    moving.SetDirection(rotation.GetMatrix())
    result, partners = (lungreg.register(breath.fixed, moving), transform_test_points(rotation, breath.moving_points))
    assert isinstance(result.transform, sitk.CompositeTransform)
    assert compute_landmark_distances(result.transform, breath.fixed_points, partners).mean() < 1
    assert compute_landmark_distances(result.inverse, partners, breath.fixed_points).mean() < 1.2


@pytest.mark.parametrize("organs", [(1, 2, 3, 4, 5), (Organ.TUMOUR,)])
def test_masks_may_have_other_grids(thorax, breath, organs):
    masks = [
        make_image_like(breath.fixed, np.isin(get_array(thorax.organs(p)), organs).astype(np.uint8)) for p in (0, 1)
    ]
    masks = [resample_to_direction(mask, "oblique", (2, 2, 4), 0, sitk.sitkNearestNeighbor) for mask in masks]
    result = lungreg.register(breath.fixed, breath.moving, fixed_mask=masks[0], moving_mask=masks[1])
    assert breath.compute_mean_tre(result.transform) < 0.9


def make_texture(seed, scale=1e-4):
    array = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(48, 48, 48)), 2)
    image = sitk.GetImageFromArray(scale * array)
    image.SetSpacing((3, 3, 3))
    return image


def make_sinusoidal_pair():
    moving = make_texture(0)
    z, y, x = np.indices((48, 48, 48)) / 48 * 2 * np.pi
    truth = sitk.DisplacementFieldTransform(
        make_image_like(moving, 3 * np.stack([np.sin(z), np.cos(x), np.sin(y)], axis=-1))
    )
    points = np.random.default_rng(0).uniform(20, 120, (200, 3))
    return ImagePair(
        sitk.Resample(moving, truth, sitk.sitkBSpline), moving, points, transform_test_points(truth, points)
    )


@pytest.mark.parametrize("method", ["pfof", "of"])
def test_images_without_lungs_register_as_a_whole(method):
    pair = make_sinusoidal_pair()
    result = lungreg.register(pair.fixed, pair.moving, method=method)
    assert result.quality.ok
    assert pair.compute_mean_tre(result.transform) < 0.3


@pytest.mark.parametrize("axis", range(3))
def test_each_smoothness_weight_regularizes_one_component(axis):
    pair, factors = make_sinusoidal_pair(), np.where(np.arange(3) == axis, 1e5, 1)
    result = lungreg.register(pair.fixed, pair.moving, method="of", flow=FlowSettings().scaled(factors))
    spread = (transform_test_points(result.transform, pair.fixed_points) - pair.fixed_points).std(axis=0)
    assert spread[axis] < 0.3 * np.delete(spread, axis).min()


def test_damping_slows_the_flow():
    pair = make_sinusoidal_pair()
    result = lungreg.register(pair.fixed, pair.moving, method="of", flow=FlowSettings(damping=1e4))
    assert compute_landmark_distances(result.transform, pair.fixed_points, pair.fixed_points).mean() < 0.5


def test_published_form_recovers_a_small_motion_on_raw_values():
    pair = make_sinusoidal_pair()
    result = lungreg.register(pair.fixed * 1e8, pair.moving * 1e8, method="of", flow=FlowSettings.published())
    assert pair.compute_mean_tre(result.transform) < 0.35 * pair.compute_mean_tre(sitk.Transform())


@pytest.mark.parametrize("method", ["demons", "diffeomorphic-demons"])
def test_demons_recovers_a_smooth_deformation(method):
    pair = make_sinusoidal_pair()
    assert pair.compute_mean_tre(lungreg.register(pair.fixed * 3e7, pair.moving * 3e7, method=method).transform) < 1


def test_identical_images_do_not_move(breath):
    result = lungreg.register(breath.fixed, breath.fixed)
    assert compute_landmark_distances(result.transform, breath.fixed_points, breath.fixed_points).mean() < 0.1


@pytest.mark.parametrize("method", ["pfof", "pf", "of"])
def test_unrelated_images_fail(method):
    quality = lungreg.register(make_texture(1), make_texture(2), method=method).quality
    assert quality.failed
    assert quality.codes == ("low_edge_similarity",)  # their reversed edges select the multimodal method


def test_another_person_with_the_same_outline_fails(breath):
    assert lungreg.register(breath.fixed, lungreg.Thorax(spacing_mm=3, seed=9).ct(1)).quality.failed


def test_scans_that_share_no_anatomy_fail(breath):
    assert lungreg.register(breath.fixed[:, :, 65:], breath.moving[:, :, :45]).quality.failed


def test_result_is_the_same_on_any_number_of_threads(breath, registered, tmp_path):
    sitk.WriteImage(breath.fixed, tmp_path / "f.nrrd")
    sitk.WriteImage(breath.moving, tmp_path / "m.nrrd")
    command = [sys.executable, "-m", "lungreg", "register", "f.nrrd", "m.nrrd", "-o", "out"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"NUMBA_NUM_THREADS": "7"}, check=True)
    repeated = sitk.ReadTransform(str(tmp_path / "out" / "transform.h5"))
    np.testing.assert_array_equal(
        transform_test_points(repeated, breath.fixed_points),
        transform_test_points(registered.transform, breath.fixed_points),
    )


def test_progress_is_monotonic_and_inputs_are_unchanged(breath):
    fixed, fractions = sitk.Cast(with_padding(breath.fixed), sitk.sitkFloat32), []
    before = sitk.Hash(fixed)
    lungreg.register(fixed, breath.moving, progress=lambda done, _: fractions.append(done))
    assert (np.diff(fractions) > -1e-9).all()
    assert fractions[-1] == 1
    assert sitk.Hash(fixed) == before


def test_progress_can_cancel(breath):
    def stop(done, _):
        if done > 0.3:
            raise lungreg.Cancelled

    with pytest.raises(lungreg.Cancelled):
        lungreg.register(breath.fixed, breath.moving, progress=stop)


def copy_with(image, **setters):
    image = sitk.Image(image)
    for name, value in setters.items():
        getattr(image, name)(value)
    return image


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda i: {"moving": i * 0}, "moving image has the same value everywhere"),
        (lambda i: {"moving": sitk.Cast(i, sitk.sitkFloat32) * np.nan}, "moving image has no finite values"),
        (lambda i: {"fixed": sitk.Compose(i, i)}, "fixed image has several values"),
        (lambda i: {"fixed": sitk.JoinSeries(i, i)}, "fixed image is 4D"),
        (lambda i: {"fixed": get_array(i)}, "must be a SimpleITK image"),
        (lambda i: {"moving": copy_with(i, SetSpacing=[0.003] * 3)}, "probably in metres"),
        (lambda i: {"fixed_mask": i > 9999}, "fixed mask is empty"),
        (lambda i: {"moving_mask": copy_with(i > 0, SetOrigin=[5000] * 3)}, "moving mask lies outside"),
        (lambda i: {"method": "best"}, "method must be one of"),
    ],
)
def test_invalid_input_raises_an_error_that_names_it(breath, make, message):
    with pytest.raises(InputError, match=message):
        lungreg.register(**{"fixed": breath.fixed, "moving": breath.moving} | make(breath.fixed))


def test_settings_and_results_load_without_numba():
    code = (
        "import sys; sys.modules['numba'] = None; import lungreg;"
        "lungreg.FlowSettings(), lungreg.Registration, lungreg.Quality, lungreg.InputError"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_lobe_too_dense_to_be_segmented_is_still_assessed(breath, thorax):
    hounsfield, lobe = get_array(breath.fixed), get_array(thorax.organs(0)) == Organ.RLL
    noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(-250, 100, hounsfield.shape), 0.7)
    hounsfield[lobe] = noise[lobe]
    quality = lungreg.register(make_image_like(breath.fixed, hounsfield), breath.moving).quality
    assert quality.verdict == "check"
    assert {"non_corresponding_tissue", "low_local_similarity"} & set(quality.codes)
