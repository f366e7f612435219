"""`evaluate` against analytic shapes and fields, SimpleITK and VTK."""

import json
import subprocess
import sys

import numpy as np
import pytest
import SimpleITK as sitk
from vtkmodules.vtkFiltersCore import vtkImplicitPolyDataDistance, vtkMassProperties

import lungreg
from LungFusionLib.worker.exchange import Exchange
from lungreg import InputError
from lungreg.cli.main import main
from lungreg.core.grid import Grid
from lungreg.core.volume import Volume
from lungreg.numerics.mapping import Mapping
from lungreg.numerics.masks.meshes import Surface
from lungreg.shapes.mesh_comparison import compute_distances_to_surface
from support import DIRECTIONS, compute_landmark_distances, get_array, make_image_like, read_csv, transform_test_points

CENTRE = np.array([40.0, -25.0, 300.0])
POINTS = CENTRE + np.random.default_rng(0).uniform(-20, 20, (30, 3))


def create_grid(direction="plain", spacing=(1.0, 1.2, 1.6), extent=76):
    return Grid.from_centre(np.divide(extent, spacing), DIRECTIONS[direction] * spacing, CENTRE)


def create_sphere(grid, radius=20, shift=(0, 0, 0)):
    inside = np.linalg.norm(grid.get_points() - CENTRE - shift, axis=-1) < radius
    return Volume(inside, grid).to_image()


def create_field(grid, displacement):
    return sitk.DisplacementFieldTransform(Volume(displacement(grid.get_points() - CENTRE), grid).to_image())


def create_bspline(image, seed=0):
    transform = sitk.BSplineTransformInitializer(image, [3] * image.GetDimension())
    count = transform.GetNumberOfParameters()
    transform.SetParameters(np.random.default_rng(seed).normal(0, 4, count).tolist())
    return transform


def get_row(evaluation, key):
    """The value, tolerance and result in the summary."""
    (row,) = evaluation.summary().select_rows(key).rows
    return row[1:]


@pytest.mark.parametrize("direction", ["left-handed", "oblique"])
def test_two_offset_spheres_have_their_analytic_indices(direction):
    radius, offset, target = 20, 6, create_sphere(create_grid(direction))
    evaluation = lungreg.evaluate(
        sitk.TranslationTransform(3, (0, 2.3, 0)),
        fixed=target * 100.5,
        fixed_structures={"Ball": target},
        moving_structures={"ball ": create_sphere(create_grid("coronal"), shift=(offset, 2.3, 0))},
    ).structures["Ball"]
    dice = 1 - 3 * offset / (4 * radius) + offset**3 / (16 * radius**3)
    volume, image = 4 / 3 * np.pi * radius**3, np.prod(create_grid(direction).extent_mm)
    for indices in (evaluation.voxels, evaluation.mesh):
        assert indices.dice == pytest.approx(dice, abs=0.006)
        assert indices.mean_distance_mm == pytest.approx(offset / 2, abs=0.5)
        assert indices.largest_distance_mm == pytest.approx(offset, abs=1)
        assert indices.volume_difference_percent == pytest.approx(0, abs=1.5)
    assert evaluation.voxels.overlap == pytest.approx(dice / (2 - dice), abs=0.01)
    assert evaluation.voxels.accuracy == pytest.approx(1 - 2 * volume * (1 - dice) / image, abs=0.002)
    assert evaluation.voxels.specificity == pytest.approx(1 - volume * (1 - dice) / (image - volume), abs=0.002)
    assert evaluation.mesh.mean_distance_mm == pytest.approx(offset / 2, abs=0.1)
    assert evaluation.mesh.distance_95_mm == pytest.approx(0.95 * offset, abs=0.2)
    assert evaluation.mesh.centroid_distance_mm == pytest.approx(offset, abs=0.1)
    assert evaluation.mesh.centroids[0] == pytest.approx(CENTRE, abs=0.05)
    assert evaluation.mesh.areas_cm2 == pytest.approx([4 * np.pi * radius**2 / 100] * 2, rel=0.02)
    assert evaluation.mesh.volumes_ml == pytest.approx([volume / 1000] * 2, rel=0.015)
    assert evaluation.before.dice < evaluation.voxels.dice - 0.01


def test_voxel_indices_match_simpleitk():
    target, source = create_sphere(create_grid("oblique")), create_sphere(create_grid("oblique"), 16, (7, 1, -3))
    evaluation = lungreg.evaluate(sitk.Transform(), fixed_structures=target, moving_structures=source)
    indices, overlap = evaluation.structures["1"].voxels, sitk.LabelOverlapMeasuresImageFilter()
    overlap.Execute(source, target)
    assert indices.dice == pytest.approx(overlap.GetDiceCoefficient())
    assert indices.overlap == pytest.approx(overlap.GetJaccardCoefficient())
    assert indices.sensitivity == pytest.approx(1 - overlap.GetFalseNegativeError())
    hausdorff = sitk.HausdorffDistanceImageFilter()
    hausdorff.Execute(source, target)
    assert indices.hausdorff_mm == pytest.approx(hausdorff.GetHausdorffDistance())
    outlines = [
        create_grid("oblique").get_points(get_array(sitk.BinaryContour(mask, False)) > 0) for mask in (target, source)
    ]
    pair_distances = np.linalg.norm(np.float32(outlines[0][:, None]) - np.float32(outlines[1]), axis=-1)
    distances = np.concatenate([pair_distances.min(axis=0), pair_distances.min(axis=1)])
    assert indices.mean_distance_mm == pytest.approx(distances.mean(), abs=1e-3)
    assert indices.distance_95_mm == pytest.approx(np.percentile(distances, 95), abs=1e-3)
    assert indices.distances_above_voxel_percent == pytest.approx(100 * np.mean(distances > 1.601), abs=0.1)
    assert np.isnan(indices.specificity)  # without the image there is no background to count


def test_mesh_measures_match_vtk():
    surface = Surface.from_mask(Volume.from_image(create_sphere(create_grid("left-handed", (1, 1, 3))))).smooth()
    mesh, mass, distance = surface.to_polydata(), vtkMassProperties(), vtkImplicitPolyDataDistance()
    mass.SetInputData(mesh)
    distance.SetInput(mesh)
    assert surface.compute_vertex_areas().sum() == pytest.approx(mass.GetSurfaceArea())
    assert surface.compute_mass_properties()[0] == pytest.approx(mass.GetVolume())
    points = CENTRE + np.random.default_rng(1).uniform(-20, 20, (500, 3))
    errors = compute_distances_to_surface(surface, points) - [abs(distance.EvaluateFunction(p)) for p in points]
    assert np.abs(errors).max() < 1e-3


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_jacobian_of_an_analytic_field_on_any_grid(direction):
    grid = create_grid(direction, (2, 2.5, 3))
    quadratic = create_field(grid, lambda p: p * (0.1, 0, 0) + p**2 * (0, 0, 0.004))
    scale = sitk.ScaleTransform(3, (1, 0.8, 1))
    evaluation = lungreg.evaluate(
        sitk.CompositeTransform([scale, quadratic]),
        fixed_structures={"Up": create_sphere(create_grid(), 10, (0, 0, 15))},
    )
    expected = 0.8 * 1.1 * (1 + 0.008 * (grid.get_points()[..., 2] - CENTRE[2]))
    assert evaluation.jacobian.array == pytest.approx(expected, abs=0.015)
    inside = evaluation.structures["Up"].deformation
    assert inside.mean_jacobian == pytest.approx(0.88 * 1.12, abs=0.002)
    assert inside.smallest_jacobian == pytest.approx(0.88 * 1.04, abs=0.025)
    assert inside.largest_jacobian == pytest.approx(0.88 * 1.2, abs=0.025)


def test_a_fold_of_one_voxel_fails_in_the_structure_that_contains_it():
    grid = create_grid(spacing=(2, 2, 2))
    vectors = np.zeros((*grid.shape, 3), np.float32)
    vectors[19, 19, 26, 0] = 2.5  # central differences miss this fold
    structures = {"Folded": create_sphere(grid, 8, (15, 0, 0)), "Intact": create_sphere(grid, 8, (-15, 0, 0))}
    evaluation = lungreg.evaluate(Mapping(Volume(vectors, grid)), fixed_structures=structures)
    assert evaluation.quality.failed
    assert get_row(evaluation, "Folded/smallest_jacobian") == (-0.25, "above 0", "outside")
    assert get_row(evaluation, "Intact/smallest_jacobian") == (1, "above 0", "within")


def test_a_reflection_fails():
    mirror = sitk.ScaleTransform(3, (-1, 1, 1))
    evaluation = lungreg.evaluate(
        mirror, fixed_landmarks=POINTS, moving_landmarks=transform_test_points(mirror, POINTS)
    )
    assert evaluation.quality.failed
    assert [finding.values["key"] for finding in evaluation.quality.findings] == ["smallest_jacobian"]
    assert evaluation.quality.reasons == ("Smallest Jacobian is -1.00; it should be above 0.",)


def create_itk_transforms():
    image, rotation = create_sphere(create_grid()), sitk.Euler3DTransform(CENTRE.tolist(), 0.2, -0.1, 0.3, (2, -1, 3))
    wave = create_field(create_grid("oblique", (3, 3, 3), 130), lambda p: 2 * np.sin(p[..., ::-1] / 12))
    return {
        "spline": create_bspline(image),
        "rotation, then spline": sitk.CompositeTransform(
            [create_bspline(create_sphere(create_grid(extent=120))), rotation]
        ),
        "oblique field, then rotation": sitk.CompositeTransform([rotation, wave]),
        "nested": sitk.CompositeTransform([wave, sitk.CompositeTransform([rotation, create_bspline(image)])]),
    }


@pytest.mark.parametrize("name", ["spline", "rotation, then spline", "oblique field, then rotation", "nested"])
def test_any_transform_maps_points_and_masks_as_simpleitk_does(name):
    transform, source = create_itk_transforms()[name], create_sphere(create_grid("flipped"), 14, (3, 0, 0))
    target = sitk.Resample(sitk.Cast(source, sitk.sitkFloat32), create_sphere(create_grid()), transform) > 0.5
    moving_points = transform_test_points(transform, POINTS) + np.array([0, 0.3, 0.4])
    evaluation = lungreg.evaluate(
        transform,
        fixed=target,
        moving=source,
        fixed_landmarks=POINTS,
        moving_landmarks=moving_points,
        fixed_structures=target,
        moving_structures=source,
    )
    structure = evaluation.structures["1"]
    assert evaluation.landmarks.errors == pytest.approx(0.5)
    assert structure.voxels.dice > 0.99 > 0.92 > structure.before.dice
    assert structure.deformation.mean_jacobian == pytest.approx(
        get_array(source).sum() / get_array(target).sum(), rel=0.015
    )
    assert evaluation.correlation > 0.97 > evaluation.correlation_before
    assert not structure.independent  # the images are the masks themselves


def test_inverse_consistency_and_displacement_error_are_per_structure():
    grid = create_grid("oblique", (3, 3, 3))
    evaluation = lungreg.evaluate(
        sitk.TranslationTransform(3, (1, 0, 0)),
        fixed_structures={
            "Low": create_sphere(create_grid(), 8, (0, 0, -15)),
            "High": create_sphere(create_grid(), 8, (0, 0, 15)),
        },
        inverse=create_field(grid, lambda p: (p[..., 2:] > 0) * np.array([0, 4.0, 0]) - (1, 0, 0)),
        truth=create_field(grid, lambda p: (p[..., 2:] < 0) * np.array([0, 0, 2.0]) + (1, 0, 0)),
    )
    low, high = (structure.deformation for structure in evaluation.structures.values())
    assert (low.inverse_consistency.largest, high.inverse_consistency.mean) == pytest.approx((0, 4))
    assert (low.displacement_error.mean, high.displacement_error.largest) == pytest.approx((2, 0))
    assert low.displacement.mean == pytest.approx(1)
    assert get_row(evaluation, "High/inverse_consistency_mm")[1:] == ("at most 2", "outside")


def test_missing_measurements_are_reported_and_give_check():
    evaluation = lungreg.evaluate(create_bspline(create_sphere(create_grid())))
    assert evaluation.quality.verdict == "check"
    assert evaluation.quality.codes == ("accuracy_not_measured",)
    for key in ("landmark_error_mm", "inverse_consistency_mm", "Structures/dice"):
        assert get_row(evaluation, key)[::2] == (None, "")
    assert ">not measured</td>" in evaluation.report


def test_uncovered_and_unpaired_inputs_give_warnings():
    small_field = create_field(create_grid(extent=20), lambda p: 0 * p + 3)
    structures = {"Ball": create_sphere(create_grid()), "Unpaired": create_sphere(create_grid(), 5)}
    evaluation = lungreg.evaluate(
        small_field,
        fixed_landmarks=POINTS,
        moving_landmarks=transform_test_points(small_field, POINTS),
        fixed_structures=structures,
        moving_structures={
            "Ball": structures["Ball"],
            "Unpaired": structures["Ball"] * 0,
            "Extra": structures["Unpaired"],
        },
    )
    assert evaluation.structures["Ball"].voxels.dice > 0.999  # ITK applies no displacement outside its field
    assert evaluation.quality.verdict == "check"
    assert {(finding.code, finding.values.get("structure")) for finding in evaluation.quality.findings} >= {
        ("structure_outside_field", "Ball"),
        ("structure_unpaired", "Unpaired"),
        ("structure_unpaired", "Extra"),
        ("landmarks_outside_field", None),
    }


def test_a_structure_propagated_outside_the_image_fails():
    image = create_sphere(create_grid())
    translation = sitk.TranslationTransform(3, (500, 0, 0))
    evaluation = lungreg.evaluate(translation, fixed=image, fixed_structures=image, moving_structures=image)
    assert evaluation.quality.failed
    assert evaluation.structures["1"].voxels.dice == 0
    assert "propagated_structure_empty" in evaluation.quality.codes
    assert 'class="verdict failed"' in evaluation.report


def test_the_headline_keys_select_every_measure_of_the_summary():
    image = create_sphere(create_grid())
    evaluation = lungreg.evaluate(sitk.Transform(), fixed_structures=image, moving_structures=image)
    assert evaluation.summary().select_rows(*evaluation.headline_keys).rows == evaluation.summary().rows[1:]
    assert evaluation.summary().select_rows("verdict").column("value") == ["good"]


def test_thick_slices_do_not_widen_the_tolerance():
    evaluation = lungreg.evaluate(
        sitk.Transform(),
        fixed=create_sphere(create_grid(spacing=(2, 2, 6))),
        fixed_landmarks=POINTS,
        moving_landmarks=POINTS + np.array([0, 0, 4]),
    )
    assert get_row(evaluation, "landmark_error_mm") == (4, "at most 3", "outside")
    assert evaluation.quality.failed


def test_2d_structures_are_measured_in_their_plane():
    y, x = np.indices((60, 60))
    discs = [sitk.GetImageFromArray(np.uint8(np.hypot(x - 30, y - 30) < r)) for r in (20, 15)]
    transform = create_bspline(discs[0])
    evaluation = lungreg.evaluate(
        transform,
        fixed_structures=discs[0],
        moving_structures=discs[1],
        fixed_landmarks=[[20, 31]],
        moving_landmarks=[transform.TransformPoint((20, 31))],
    )
    assert evaluation.structures["1"].before.mean_distance_mm == pytest.approx(5, abs=0.5)
    assert evaluation.structures["1"].mesh is None
    assert evaluation.landmarks.errors == pytest.approx(0)
    resampled_area = get_array(sitk.Resample(sitk.Cast(discs[1], sitk.sitkFloat32), transform)).sum()
    assert evaluation.structures["1"].propagated.array.sum() == pytest.approx(resampled_area, rel=0.01)
    assert "Slice" in evaluation.report


def test_masks_used_by_the_registration_are_not_independent(thorax, breath, tmp_path):
    labels = [thorax.organs(phase) for phase in (0, 1)]
    lungs = [make_image_like(image, np.isin(get_array(image), range(1, 6)).astype(np.uint8)) for image in labels]
    result = lungreg.register(breath.fixed, breath.moving, fixed_mask=lungs[0], moving_mask=lungs[1])
    fixed, moving = ({"Lobe": image == 2, "<b>Bone</b>": image == int(lungreg.Organ.BONE)} for image in labels)
    evaluation = lungreg.evaluate(result, fixed_structures=fixed, moving_structures=moving)
    assert [structure.independent for structure in evaluation.structures.values()] == [False, True]
    assert get_row(evaluation, "Lobe/dice")[2] == "within, not independent"
    assert get_row(evaluation, "inverse_consistency_mm")[2] == "within, not independent"
    assert evaluation.structures["Lobe"].deformation.mean_jacobian == pytest.approx(
        get_array(moving["Lobe"]).sum() / get_array(fixed["Lobe"]).sum(), rel=0.04
    )
    assert "<b>" not in evaluation.report

    (tmp_path / "packed.json").write_text(json.dumps(Exchange(tmp_path).pack(evaluation)))
    code = (
        "import sys, json, pathlib; sys.modules['numba'] = None;"
        "from LungFusionLib.worker.exchange import Exchange;"
        "evaluation = Exchange(pathlib.Path()).unpack(json.load(open('packed.json')));"
        "print(ascii([str(t) for t in (evaluation.summary(), *evaluation.tables().values())]))"
    )
    process = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert process.stdout.strip() == ascii([str(t) for t in (evaluation.summary(), *evaluation.tables().values())])


def test_structures_used_as_masks_do_not_measure_accuracy():
    structures = {"Left lung": create_sphere(create_grid())}
    options = {"fixed_structures": structures, "moving_structures": structures}
    assert lungreg.evaluate(sitk.Transform(), **options).quality.ok
    evaluation = lungreg.evaluate(sitk.Transform(), **options, used_as_masks=["left_lung"])
    assert (evaluation.quality.verdict, evaluation.quality.codes) == ("check", ("accuracy_not_measured",))


@pytest.mark.parametrize(
    ("make_options", "message"),
    [
        (lambda mask: {"transform": mask}, "must be a SimpleITK transform"),
        (lambda mask: {"transform": create_field(create_grid(), lambda p: p * np.nan)}, "not finite"),
        (lambda mask: {"transform": sitk.ScaleTransform(3, (1, 0, 1))}, "flattens"),
        (lambda mask: {}, "nothing to measure"),
        (lambda mask: {"fixed_landmarks": POINTS}, "come in pairs"),
        (
            lambda mask: {"fixed": mask, "fixed_landmarks": -POINTS, "moving_landmarks": POINTS},
            "outside the fixed image",
        ),
        (lambda mask: {"moving_structures": mask}, "give the fixed ones"),
        (lambda mask: {"fixed_structures": mask, "moving_structures": mask * 2}, "share no name"),
        (lambda mask: {"fixed_structures": {"a": mask, "A": mask}}, "Two fixed structures"),
        (lambda mask: {"fixed_structures": mask, "used_as_masks": ["lung"]}, "No structure is named"),
        (lambda mask: {"fixed": mask[:25], "fixed_structures": create_sphere(create_grid(), 4)}, "'1' lies outside"),
    ],
)
def test_invalid_input_raises_input_error(make_options, message):
    with pytest.raises(InputError, match=message):
        lungreg.evaluate(**{"transform": sitk.Transform()} | make_options(create_sphere(create_grid())))


@pytest.mark.parametrize("suffix", [".h5", ".tfm", ".mat", ".nii.gz", ".nrrd"])
def test_transforms_are_read_from_every_format(tmp_path, suffix):
    rotation = sitk.Euler3DTransform(CENTRE.tolist(), 0.1, 0.2, 0.3, (1, 2, 3))
    path, grid = tmp_path / f"é{suffix}", create_grid("oblique", (4, 4, 4), 100)
    if suffix.startswith(".n"):
        geometry = grid.size, grid.origin, grid.spacing, grid.direction.ravel()
        sitk.WriteImage(sitk.TransformToDisplacementField(rotation, sitk.sitkVectorFloat32, *geometry), path)
    else:
        sitk.WriteTransform(rotation, str(path))
    assert (
        compute_landmark_distances(lungreg.read_transform(path), POINTS, transform_test_points(rotation, POINTS)).max()
        < 1e-3
    )


def test_the_command_writes_outputs_and_sets_the_exit_status(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    sitk.WriteTransform(sitk.TranslationTransform(3, (5, 0, 0)), "right.tfm")
    sitk.WriteTransform(sitk.TranslationTransform(3, (-5, 0, 0)), "back.tfm")
    for role, shift in (("Müller-f", (0, 0, 0)), ("Müller-m", (5, 0, 0))):
        sitk.WriteImage(create_sphere(create_grid(), shift=shift), f"{role}.nrrd")
        np.savetxt(f"{role}.txt", POINTS + shift)
    arguments = ["--fixed-structures", "Müller-f.nrrd", "--moving-structures", "Müller-m.nrrd"]
    arguments += ["--fixed-landmarks", "Müller-f.txt", "--moving-landmarks", "Müller-m.txt"]
    assert main(["evaluate", "right.tfm", *arguments, "--inverse", "back.tfm", "-o", "good"]) == 0
    assert read_csv("good/structures.csv")[1][:3] == ["1", "yes", "1.0"]
    assert ["Inverse consistency, mean (mm)", "within"] in [row[::3] for row in read_csv("good/summary.csv")]
    assert "Müller" not in (tmp_path / "good/report.html").read_text("utf-8")
    assert main(["evaluate", "back.tfm", *arguments, "-o", "bad"]) == 1
    capsys.readouterr()
    for name, message in (("Müller-f.txt", "not a readable transform"), ("Müller-f.nrrd", "not a displacement field")):
        assert main(["evaluate", name, "-o", "none", "-q"]) == 2
        assert message in capsys.readouterr().err
