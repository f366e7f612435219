import numpy as np
import pytest
import SimpleITK as sitk
from vtkmodules.vtkFiltersSources import vtkPlaneSource
from vtkmodules.vtkIOGeometry import vtkSTLWriter

import lungreg
from lungreg.cli.main import main
from lungreg.core.volume import Volume
from lungreg.numerics.masks.meshes import Surface
from lungreg.shapes.best_pose import ShapePose
from lungreg.shapes.quality import assess_shape_alignment
from shapes import add_impulse_noise, apply_random_pose, compute_aligned_jaccard, get_voxel_points, make_clock_mask
from support import get_array, get_image_centre, make_image_like, read_csv, resample_to_direction, transform_test_points


def compute_max_error_mm(result, target, pose):
    points = get_voxel_points(target)[::200]
    return np.linalg.norm(
        transform_test_points(result.transform, points) - transform_test_points(pose, points), axis=1
    ).max()


@pytest.mark.parametrize(("seed", "direction"), [(0, "flipped"), (1, "left-handed"), (2, "oblique")])
def test_a_known_pose_is_recovered_with_subvoxel_error(people, seed, direction):
    target = people[seed] > 0
    source, pose = apply_random_pose(target, np.random.default_rng(seed))
    source = resample_to_direction(
        sitk.ConstantPad(source, [12] * 3, [12] * 3), direction, (2, 2.5, 3.5), 0, sitk.sitkNearestNeighbor
    )
    result = lungreg.align_shapes(target, source)
    assert compute_max_error_mm(result, target, pose) < 1.5
    assert result.quality.codes == ()
    headline = result.summary().select_rows(*result.headline_keys)
    assert headline.column("value") == [
        result.indices.overlap,
        result.indices.hausdorff_mm,
        result.scale,
        result.angle_degrees,
    ]
    assert result.indices.overlap == pytest.approx(compute_aligned_jaccard(target, source, result.transform), abs=0.003)


def test_rigid_keeps_the_size_and_a_mirror_image_is_never_returned(people):
    source, _ = apply_random_pose(people[0] > 0, np.random.default_rng(3), scale=1.1)
    assert lungreg.align_shapes(people[0], source, rigid=True).scale == pytest.approx(1)
    mirrored = make_image_like(source, get_array(source)[..., ::-1])
    assert np.linalg.det(lungreg.align_shapes(people[0], mirrored).matrix) > 0


@pytest.mark.parametrize("seed", range(3))
def test_a_rotation_by_180_degrees_is_recovered_under_heavy_noise(seed):
    random, face = np.random.default_rng(seed), make_clock_mask()
    rotated = make_image_like(face, get_array(face)[:, ::-1, ::-1])
    matrix = lungreg.align_shapes(add_impulse_noise(face, -5, random), add_impulse_noise(rotated, -5, random)).matrix
    residual = matrix[:3, :3] / np.cbrt(np.linalg.det(matrix)) @ np.diag([-1, -1, 1])
    assert np.degrees(np.arccos(min(1, (np.trace(residual) - 1) / 2))) < 1


def test_spheres_are_aligned_in_scale_and_centre():
    radii = np.linalg.norm(np.indices((50,) * 3) - 24.5, axis=0)
    target, source = (sitk.GetImageFromArray((radii < r).astype(np.uint8)) for r in (20, 15))
    result = lungreg.align_shapes(target, source)
    assert result.scale == pytest.approx(0.75, abs=0.01)
    assert result.quality.codes == ("shape_pose_ambiguous",)
    np.testing.assert_allclose(
        transform_test_points(result.transform, [get_image_centre(target)])[0], get_image_centre(source), atol=0.3
    )


@pytest.mark.parametrize(
    ("overlap", "verdict", "codes"),
    [
        (0.2, "failed", ("shape_overlap_low",)),
        (0.5, "check", ("shape_overlap_low", "shape_pose_ambiguous")),
        (0.6, "check", ("shape_pose_ambiguous",)),
    ],
)
def test_the_verdict_follows_the_overlap_and_a_failure_omits_warnings(overlap, verdict, codes):
    pose = ShapePose(np.eye(4), overlap, coarse_overlap=1.0, ambiguity_degrees=90.0)  # too high for a mirror search
    quality = assess_shape_alignment(None, None, pose, rigid=False)
    assert (quality.verdict, quality.codes) == (verdict, codes)


def test_a_mirrored_source_is_reported():
    mask = np.zeros((48, 48, 48), np.uint8)  # three perpendicular bars in sequence are chiral
    mask[4:12, 4:12, 4:44] = mask[4:12, 4:34, 36:44] = mask[4:30, 26:34, 36:44] = 1
    target, mirrored = map(sitk.GetImageFromArray, (mask, mask[..., ::-1]))
    assert "shape_mirrored" in lungreg.align_shapes(target, mirrored).quality.codes


def test_the_error_names_an_empty_or_open_shape(people):
    with pytest.raises(lungreg.InputError, match="source shape is empty"):
        lungreg.align_shapes(people[0], people[0] * 0)
    plane = vtkPlaneSource()
    plane.Update()
    with pytest.raises(lungreg.InputError, match="target shape is an open surface"):
        lungreg.align_shapes(plane.GetOutput(), people[0])


def test_the_command_aligns_labels_to_a_surface(people, tmp_path):
    target, pose = apply_random_pose(people[0] > 0, np.random.default_rng(5))
    writer = vtkSTLWriter()
    writer.SetInputData(Surface.from_mask(Volume.from_image(target)).to_polydata())
    writer.SetFileTypeToBinary()
    writer.SetFileName(str(tmp_path / "target.stl"))
    writer.Write()
    sitk.WriteImage(people[0], tmp_path / "source.nii.gz")
    assert main(["align", *(str(tmp_path / n) for n in ("target.stl", "source.nii.gz")), "-o", str(tmp_path)]) == 0

    assert compute_aligned_jaccard(target, people[0], sitk.ReadTransform(str(tmp_path / "transform.h5"))) > 0.95
    assert float(dict(read_csv(tmp_path / "summary.csv"))["Overlap (Jaccard)"]) > 0.9
    lobes = lungreg.read_structures(tmp_path / "aligned.seg.nrrd")
    assert [lobe.name for lobe in lobes] == list("12345")
    for label, lobe in enumerate(lobes, 1):
        expected = pose.TransformPoint(get_voxel_points(people[0] == label).mean(axis=0).tolist())
        np.testing.assert_allclose(lobe.mask.grid.get_points(lobe.mask.array).mean(axis=0), expected, atol=1.5)
