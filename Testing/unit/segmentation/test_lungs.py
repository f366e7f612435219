import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage

import lungreg
from lungreg.core.grid import Grid
from support import compute_mask_dice, get_array, make_image_like, resample_to_direction

SIDES = {1: (1, 2), 2: (3, 4, 5)}


@pytest.fixture(scope="module")
def organs(thorax):
    return thorax.organs()


@pytest.mark.parametrize(
    "view",
    [
        lambda image, _: image,
        lambda image, interpolator: resample_to_direction(
            image, "coronal", (2.5, 3, 4), 0 if interpolator else -1000, interpolator or sitk.sitkLinear
        ),
        lambda image, _: image[25:95, 20:70, 40:80],
        lambda image, _: image[:64],
        lambda image, _: image[56:],
    ],
    ids=["whole", "coronal", "cropped through", "right only", "left only"],
)
def test_finds_each_lung_without_the_trachea(breath, organs, view):
    labels = get_array(lungreg.segment_lungs(view(breath.fixed, None)))
    truth = get_array(view(organs, sitk.sitkNearestNeighbor))
    for side, lobes in SIDES.items():
        if np.isin(truth, lobes).any():
            assert compute_mask_dice(labels == side, np.isin(truth, lobes)) > 0.95
        else:
            assert not (labels == side).any()
    from_lobes = ndimage.distance_transform_edt(~np.isin(truth, (1, 2, 3, 4, 5)))
    assert (labels[(truth == lungreg.Organ.AIRWAY) & (from_lobes > 2)] > 0).mean() < 0.05
    assert not labels[truth == lungreg.Organ.STOMACH].any()


@pytest.mark.parametrize("kept", SIDES)
def test_one_lung_after_pneumonectomy_keeps_its_side(breath, organs, kept):
    truth = get_array(organs)
    removed = (
        get_array(sitk.BinaryDilate(make_image_like(organs, np.isin(truth, SIDES[3 - kept]).astype(np.uint8)))) > 0
    )
    labels = get_array(lungreg.segment_lungs(make_image_like(organs, np.where(removed, 20, get_array(breath.fixed)))))
    assert set(np.unique(labels)) == {0, kept}
    assert compute_mask_dice(labels == kept, np.isin(truth, SIDES[kept])) > 0.95


def test_a_ct_without_lungs_is_rejected(breath):
    with pytest.raises(lungreg.InputError, match="No lungs"):
        lungreg.segment_lungs(breath.fixed[:, :, :12])


def add_gas(image, centre, radius_mm, wall_hu):
    """Return the image with a sphere of air inside a wall of one voxel, and the mask of the air."""
    distance_mm = np.linalg.norm(Grid.from_image(image).get_points() - centre, axis=-1)
    hu = np.where(distance_mm < radius_mm + 3.5, wall_hu, get_array(image))
    return make_image_like(image, np.where(distance_mm < radius_mm, -990, hu)), distance_mm < radius_mm


def get_lobe_points(organs, lobes):
    return Grid.from_image(organs).get_points(np.isin(get_array(organs), lobes))


def test_gas_under_a_thin_diaphragm_is_not_lung(breath, organs):
    lung = get_lobe_points(organs, SIDES[1])
    column = lung[np.hypot(lung[:, 0] - 80, lung[:, 1]) < 4]
    image, gas = add_gas(breath.fixed, column[column[:, 2].argmin()] - (0, 0, 22), 22, -500)
    labels = get_array(lungreg.segment_lungs(image))
    assert labels[gas].mean() < 0.02
    assert compute_mask_dice(labels == 1, np.isin(get_array(organs), SIDES[1])) > 0.95


def test_a_walled_bulla_at_the_apex_is_lung(breath, organs):
    lung = get_lobe_points(organs, SIDES[2])
    apex = lung[lung[:, 2] > lung[:, 2].max() - 30].mean(axis=0)
    image, bulla = add_gas(breath.fixed, apex, 20, 0)
    assert (get_array(lungreg.segment_lungs(image))[bulla] == 2).mean() > 0.9
