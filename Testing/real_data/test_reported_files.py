"""Files that other programs wrote, or that are modelled on their bug reports."""

import numpy as np
import pytest

import lungreg
from lungreg.cli.main import main
from lungreg.segmentation.lobe_names import LOBES, LUNGS, ZONES
from lungreg.segmentation.lobes import find_lobes
from support import read_csv

pytestmark = pytest.mark.real_data


@pytest.fixture
def reported(data):
    return data / "reported"


@pytest.mark.parametrize("case", ["fcsv_slicer5", "fcsv_plastimatch_ras"])
def test_fcsv_points_are_read_in_lps(reported, case):
    points = lungreg.read_landmarks(reported / case / "points.fcsv")
    assert points.tolist() == [[10.5, 20.25, 30], [-40, -15.5, -60.75], [70, 5, 12]]


def test_dirlab_voxel_indices_need_a_selector(reported):
    directory = reported / "dirlab_voxel_landmarks"
    image, files = lungreg.read_image(directory / "image.nrrd"), sorted(directory.glob("*.txt"))
    with pytest.raises(lungreg.InputError, match="voxel indices"):
        lungreg.read_landmarks(files[0], image)
    inhale, exhale = (lungreg.read_landmarks(f"{file}#voxels-from-1", image) for file in files)
    np.testing.assert_allclose(np.linalg.norm(inhale - exhale, axis=1), 5)
    np.testing.assert_allclose(inhale[0], (24 * 0.97, 6 * 0.97, 5 * 2.5))


@pytest.mark.parametrize(
    ("case", "position"),
    [("nifti_sform_differs_from_qform", (-45.5, -29.4, 1.5)), ("nifti_slightly_skewed", (-20.5, -29.4, 41.5))],
)
def test_nifti_geometry_is_read_from_inconsistent_forms(reported, case, position):
    image = lungreg.read_image(reported / case / "ct.nii.gz")
    assert image.TransformIndexToPhysicalPoint((7, 7, 7)) == pytest.approx(position, abs=0.02)


@pytest.mark.parametrize(
    ("case", "lobes", "regions"),
    [("totalsegmentator_folder", "masks", LOBES), ("lungmask_two_lungs", "lungs.nii.gz", ZONES)],
)
def test_fuse_takes_a_segmenters_output(reported, tmp_path, case, lobes, regions):
    ct, lobes, perfusion = (str(reported / case / name) for name in ("ct.nrrd", lobes, "q.nrrd"))
    assert main(["fuse", "--ct", ct, "--lobes", lobes, "--perfusion", perfusion, "-o", str(tmp_path)]) == 0
    assert {row[0] for row in read_csv(tmp_path / "table.csv")} >= set(regions)


def test_lungmask_numbers_the_right_lung_first(reported):
    lungs = find_lobes(lungreg.read_structures(reported / "lungmask_two_lungs/lungs.nii.gz"))
    assert [lungs[lung].label for lung in LUNGS] == [2, 1]


def test_a_left_lung_on_a_right_one_gives_check(data):
    first, second = (lungreg.read_image(data / f"lobes/subject_0{n}.nrrd") for n in (1, 2))
    left = (first > 0) & (first < 3)
    assert "mirror image" in str(lungreg.align_shapes(first > 2, left).quality)
    assert lungreg.align_shapes(first > 2, second > 2).quality.ok
