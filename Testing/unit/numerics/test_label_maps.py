"""Label maps are distinguished from intensity images, for any number of labels."""

import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage

from lungreg import InputError
from lungreg.core.grid import Grid
from lungreg.core.structures.structure import Structure, as_structures, build_label_map
from lungreg.core.volume import Volume
from lungreg.numerics.intensities import is_label_map
from lungreg.numerics.mapping import Mapping
from lungreg.tasks.alignment import Alignment
from support import DIRECTIONS

GRID = Grid.from_centre((48, 48, 48), np.diag([2.0, -2.0, 3.0]), (0, 0, 0))


def make_voronoi_labels(count, dtype=np.int32):
    seeds = np.random.default_rng(0).choice(GRID.voxel_count, count, replace=False)
    marks = np.zeros(GRID.shape, int)
    marks.flat[seeds] = np.arange(1, count + 1)
    nearest = ndimage.distance_transform_edt(marks == 0, return_indices=True)[1]
    return marks[tuple(nearest)].astype(dtype)


def make_blurred_noise(sigma):
    noise = ndimage.gaussian_filter(np.random.default_rng(1).normal(size=GRID.shape), sigma)
    return (noise - noise.min()) / np.ptp(noise)


@pytest.mark.parametrize(
    "labels",
    [
        make_voronoi_labels(31) * 7,
        make_voronoi_labels(117, np.float32),
        make_voronoi_labels(300, np.uint16),
        make_voronoi_labels(40) * 100_003,
    ],
    ids=["31", "117 as floats", "300", "codes"],
)
def test_warping_creates_no_new_label(labels):
    shift = np.eye(4)
    shift[:3, 3] = 0.7, 0.7, 1.0  # under half a voxel
    result = Alignment(Mapping(after=shift), GRID, GRID)
    warped = sitk.GetArrayFromImage(result.warp(Volume(labels, GRID).to_image()))
    assert warped.dtype == labels.dtype
    assert set(np.unique(warped)) <= {0, *np.unique(labels)}
    assert np.mean(warped == labels) > 0.8


@pytest.mark.parametrize(
    "intensities",
    [
        np.random.default_rng(0).poisson(40 * make_blurred_noise(3)),
        (make_blurred_noise(2) * 3000).astype(np.uint16),
        (make_blurred_noise(12) * 35).astype(np.uint8),
        (ndimage.gaussian_filter(make_voronoi_labels(4, float), 0.7) * 200).astype(np.uint16),
        make_voronoi_labels(50) - 25,
    ],
    ids=["counts", "MR", "smooth", "phantom without noise", "signed"],
)
def test_integer_intensity_images_are_not_label_maps(intensities):
    assert not is_label_map(Volume(intensities, GRID))


def test_an_intensity_image_is_rejected_as_structures():
    with pytest.raises(InputError, match="not a label map"):
        as_structures(Volume((make_blurred_noise(2) * 3000).astype(np.uint16), GRID), "It")


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_adjacent_masks_leave_no_gap_on_a_grid_whose_centres_lie_on_their_faces(direction):
    grid = Grid.from_centre((30, 30, 30), DIRECTIONS[direction] * 4.418, (3.3, -41.7, -160.9))
    fine = grid.upsample(2)
    for boundary in range(1, 59, 2):
        is_first = np.indices(fine.shape)[0] < boundary
        parts = [Structure.from_mask(str(i), Volume(mask, fine)) for i, mask in enumerate((is_first, ~is_first))]
        assert build_label_map(parts, [1, 2], grid).array.all()
