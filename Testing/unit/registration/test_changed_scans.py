"""A later scan that is a cone-beam CT, or whose anatomy has changed. All of it is simulated."""

import numpy as np
import pytest
import SimpleITK as sitk

import lungreg
from benchmarks import changes
from benchmarks.ablation import add_pleural_tumour
from lungreg.core.volume import Volume
from lungreg.segmentation.scan import PreparedScan
from support import (
    ImagePair,
    compute_landmark_distances,
    compute_min_field_jacobian,
    get_array,
    make_image_like,
    resample_to_direction,
)

LEFT_LUNG = np.array([60.0, 0, 10])


@pytest.mark.parametrize(("offset", "fill", "direction"), [(0, -1000, None), (1000, -1000, "flipped"), (450, 0, None)])
def test_cbct_and_ct_register_as_one_modality(breath, offset, fill, direction):
    pair = changes.simulate_cbct(breath, LEFT_LUNG, radius_mm=110, offset=offset, fill=fill)
    fixed = resample_to_direction(pair.fixed, direction, (2.5, 2.5, 3), 0) if direction else pair.fixed
    result = lungreg.register(fixed, pair.moving)
    assert result.quality.ok
    assert result.modality == "same"
    assert pair.compute_mean_tre(result.transform) < 1.5


def compute_missing_fraction(image):
    return np.isnan(PreparedScan.from_volume(Volume.from_image(image)).downsampled.array).mean()


def test_only_padding_that_truncates_the_patient_is_missing_data(breath):
    assert compute_missing_fraction(changes.simulate_cbct(breath, LEFT_LUNG, radius_mm=110).fixed) > 0.3
    air = sitk.MirrorPad(breath.fixed[:, :, 45:56], (6, 6, 0), (6, 6, 0))
    hounsfield = np.random.default_rng(0).normal(-1000, 15, get_array(air).shape)
    hounsfield[:, 6:-6, 6:-6] = get_array(breath.fixed[:, :, 45:56])
    assert compute_missing_fraction(make_image_like(air, hounsfield.clip(-1000))) == 0
    body = get_array(sitk.BinaryFillhole(breath.fixed[:, :, 50] > -500)) > 0
    slab = breath.fixed[:, :, 45:56]
    assert compute_missing_fraction(make_image_like(slab, np.where(body, get_array(slab), -1000))) == 0


def swap_roles(pair):
    return ImagePair(pair.moving, pair.fixed, pair.moving_points, pair.fixed_points)


@pytest.mark.parametrize("roles", [lambda pair: pair, swap_roles], ids=["fixed", "moving"])
@pytest.mark.parametrize("change", [changes.add_effusion, changes.add_prone_effusion, changes.add_consolidation])
def test_motion_is_interpolated_through_changed_tissue(breath, change, roles):
    pair = roles(change(breath))
    result = lungreg.register(pair.fixed, pair.moving)
    errors = compute_landmark_distances(result.transform, pair.fixed_points, pair.moving_points)
    assert errors.mean() < 1.15
    assert np.percentile(errors, 95) < 4
    assert compute_min_field_jacobian(result.transform) > 0
    code = "non_corresponding_tissue" if change is changes.add_consolidation else "compressed_tissue"
    (finding,) = (each for each in result.quality.findings if each.code == code)
    assert finding.location_mm[0] < 0  # in the right lung
    assert (finding.location_mm[1] < 0) == (change is changes.add_prone_effusion)
    if code == "compressed_tissue":
        assert finding.values["role"] == ("moving" if roles is swap_roles else "fixed")


def test_a_consolidation_is_reported_with_its_volume_and_location(breath):
    pair = changes.add_consolidation(breath, fraction=0.08)
    filled = Volume.from_image(pair.fixed).with_values(
        get_array(pair.fixed) - get_array(breath.fixed).astype(int) > 400
    )
    (finding,) = lungreg.register(pair.fixed, pair.moving).quality.findings
    assert finding.code == "non_corresponding_tissue"
    assert finding.values["volume_ml"] == pytest.approx(filled.array.sum() * filled.grid.voxel_mm3 / 1000, rel=0.3)
    assert np.linalg.norm(finding.location_mm - filled.grid.get_points(filled.array).mean(axis=0)) < 15


@pytest.mark.parametrize("on_the_wall", [True, False])
def test_a_pleural_tumour_moves_with_the_tissue_it_is_attached_to(thorax, breath, on_the_wall):
    pair = add_pleural_tumour(thorax, breath, on_the_wall=on_the_wall)
    result = lungreg.register(pair.fixed, pair.moving)
    assert pair.compute_mean_tre(result.transform) < 2
    assert result.quality.ok


def test_a_small_peripheral_field_of_view_with_an_unrelated_origin_is_registered(thorax, breath):
    centre = np.array([110.0, 50, -30])
    pair = changes.simulate_cbct(breath, centre, radius_mm=95, length_mm=100)
    origin = np.array(pair.fixed.GetOrigin())
    pair.fixed.SetOrigin((0, 0, 0))
    pair = pair._replace(fixed_points=pair.fixed_points - origin)
    result = lungreg.register(pair.fixed, pair.moving)
    assert not result.quality.failed
    assert pair.compute_mean_tre(result.transform) < 2
    # Air with a scatter offset beside the patient is not lung.
    x, y, z = (thorax.grid.get_points(np.isin(get_array(thorax.organs()), range(1, 6))) - centre).T
    visible_ml = np.sum((np.hypot(x, y) < 95) & (np.abs(z) < 50)) * thorax.grid.voxel_mm3 / 1000
    assert result.quality.figures["fixed_lungs_ml"] == pytest.approx(visible_ml, rel=0.15)


@pytest.mark.parametrize(("gain", "offset"), [(0.5, 0), (0.4, 700)])
def test_a_scatter_offset_is_corrected(breath, gain, offset):
    pair = changes.simulate_cbct(breath, np.array([-60.0, 0, 0]), gain=gain, offset=offset)
    result = lungreg.register(pair.fixed, pair.moving)
    assert result.quality.ok
    assert result.quality.figures["fixed_lungs_ml"] > 1000
    assert pair.compute_mean_tre(result.transform) < 1.5


@pytest.mark.parametrize(("gain", "x"), [(0.6, -60.0), (None, 60.0)], ids=["CBCT with scatter", "CT"])
def test_a_scan_cropped_to_one_lung_is_registered(breath, gain, x):
    pair = changes.simulate_cbct(breath, np.array([x, 0, 0]), gain=gain) if gain else breath
    corners = np.array([[x - 85, -85, -200], [x + 85, 85, 200]])
    cropped = Volume.from_image(pair.fixed).crop_to_points(corners)
    inside = cropped.grid.contains(pair.fixed_points)
    result = lungreg.register(cropped.to_image(), pair.moving)
    assert result.quality.ok
    errors = compute_landmark_distances(result.transform, pair.fixed_points[inside], pair.moving_points[inside])
    assert errors.mean() < 1.5
