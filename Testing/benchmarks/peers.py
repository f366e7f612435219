"""Other registration programs. Each takes images in memory and returns a SimpleITK transform."""

import subprocess
import tempfile
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import SimpleITK as sitk

_DEEDS_GRID_VOXELS = 4  # deedsBCV's default spacing of control points on its last level


def downsample_if_large(image, interpolator=sitk.sitkLinear):
    """Peers get large images at 1.5 mm, outside the timed part."""
    image = sitk.Cast(image, sitk.sitkFloat32)
    return image if image.GetNumberOfPixels() <= 1e7 else resample_to_spacing(image, [1.5] * 3, interpolator)


def dilate_peer_mask(mask):
    distance = sitk.SignedMaurerDistanceMap(downsample_if_large(mask, sitk.sitkNearestNeighbor) > 0, False, False, True)
    return sitk.Cast(distance <= 8, sitk.sitkFloat32)


def resample_to_spacing(image, spacing, interpolator=sitk.sitkLinear):
    ratio = np.divide(spacing, image.GetSpacing())
    size = np.maximum(np.round(image.GetSize() / ratio), 1).astype(int).tolist()
    origin = image.TransformContinuousIndexToPhysicalPoint(((ratio - 1) / 2).tolist())
    geometry = origin, list(spacing), image.GetDirection()
    return sitk.Resample(image, size, sitk.Transform(), interpolator, *geometry, useNearestNeighborExtrapolator=True)


def _to_field_transform(field):
    return sitk.DisplacementFieldTransform(sitk.Cast(field, sitk.sitkVectorFloat64))


def run_greedy(fixed, moving, mask):
    from picsl_greedy import Greedy3D

    program, masks = Greedy3D(), {} if mask is None else {"mask": mask}
    common = "-V 0 -float -m NCC 2x2x2 -i fixed moving" + (" -gm mask" if masks else "")
    program.execute(f"{common} -a -ia-image-centers -n 50x30x0 -o pose", fixed=fixed, moving=moving, pose=None, **masks)
    program.execute(f"{common} -it pose -n 100x100x50x10 -s 3vox 0.5vox -o warp", warp=None)
    flip = np.diag([-1.0, -1, 1, 1])  # greedy's matrices are RAS
    pose = flip @ program["pose"] @ flip
    affine = sitk.AffineTransform(pose[:3, :3].ravel().tolist(), pose[:3, 3].tolist())
    return sitk.CompositeTransform([affine, _to_field_transform(program["warp"])])


def run_sitk_demons(fixed, moving, mask):
    """Diffeomorphic Demons on six levels, from matched centres."""
    geometry = sitk.CenteredTransformInitializerFilter.GEOMETRY
    shift = sitk.CenteredTransformInitializer(fixed, moving, sitk.Euler3DTransform(), geometry)
    moving = sitk.Resample(moving, fixed, shift, useNearestNeighborExtrapolator=True)
    solver, field = sitk.DiffeomorphicDemonsRegistrationFilter(), None
    solver.SetNumberOfIterations(20)
    solver.SetStandardDeviations(2.0)
    for factor in (32, 16, 8, 4, 2, 1):
        spacing = np.multiply(fixed.GetSpacing(), np.minimum(factor, np.divide(fixed.GetSize(), 4)))
        pair = [
            image
            if factor == 1
            else resample_to_spacing(sitk.SmoothingRecursiveGaussian(image, spacing / 2.4), spacing)
            for image in (fixed, moving)
        ]
        start = [] if field is None else [sitk.Resample(field, pair[0], useNearestNeighborExtrapolator=True)]
        field = solver.Execute(*pair, *start)
    return sitk.CompositeTransform([shift, _to_field_transform(field)])


def run_niftyreg(fixed, moving, mask, options=("--lncc", "-3", "-ln", "4")):
    """`reg_aladin`, then `reg_f3d`, from the PATH. Its files are uncompressed, and count as its time."""
    with tempfile.TemporaryDirectory() as directory:

        def call(*arguments):
            subprocess.run([*arguments], cwd=directory, check=True, capture_output=True)

        for name, image in (("fixed", fixed), ("moving", moving), ("mask", mask)):
            if image is not None:
                sitk.WriteImage(image, f"{directory}/{name}.nii")
        common = ["-ref", "fixed.nii", "-flo", "moving.nii", "-res", "warped.nii", "-voff"]
        common += [] if mask is None else ["-rmask", "mask.nii"]
        call("reg_aladin", *common, "-aff", "pose.txt")
        call("reg_f3d", *common, "-aff", "pose.txt", "-cpp", "spline.nii", *options)
        call("reg_transform", "-ref", "fixed.nii", "-disp", "spline.nii", "field.nii")
        shifts = sitk.GetArrayFromImage(sitk.ReadImage(f"{directory}/field.nii"))
    field = sitk.GetImageFromArray(shifts * (-1, -1, 1), isVector=True)  # from RAS
    field.CopyInformation(fixed)
    return _to_field_transform(field)


def _to_itk_image(image: sitk.Image, dtype: type = np.float32) -> Any:
    import itk

    copy = itk.image_from_array(sitk.GetArrayFromImage(image).astype(dtype))
    copy.SetOrigin(image.GetOrigin())
    copy.SetSpacing(image.GetSpacing())
    copy.SetDirection(itk.matrix_from_array(np.reshape(image.GetDirection(), (3, 3))))
    return copy


def _execute_elastix(fixed: sitk.Image, moving: sitk.Image, maps: Any, **masks: sitk.Image) -> sitk.Transform:
    """Register with the parameter object `maps`. `masks` are `fixed_mask` and `moving_mask`, each optional."""
    import itk

    source, itk_masks = _to_itk_image(moving), {name: _to_itk_image(mask, np.uint8) for name, mask in masks.items()}
    _, transform_parameters = itk.elastix_registration_method(
        _to_itk_image(fixed), source, parameter_object=maps, **itk_masks
    )
    with tempfile.TemporaryDirectory() as directory:
        shifts = itk.transformix_deformation_field(source, transform_parameters, output_directory=directory)
    field = sitk.GetImageFromArray(itk.array_from_image(shifts), isVector=True)
    field.CopyInformation(fixed)
    return _to_field_transform(field)


def run_elastix(fixed, moving, mask):
    """Affine, then 10 mm B-splines with settings for lungs: correlation and a bending energy penalty."""
    import itk

    maps = itk.ParameterObject.New()
    affine = maps.GetDefaultParameterMap("affine")
    affine["AutomaticTransformInitialization"] = ["true"]
    splines = maps.GetDefaultParameterMap("bspline", 4, 10.0)
    splines["Metric"] = ["AdvancedNormalizedCorrelation", "TransformBendingEnergyPenalty"]
    splines["Metric1Weight"], splines["MaximumNumberOfIterations"] = ["0.05"], ["1000"]
    for parameters in (affine, splines):
        parameters["ImageSampler"] = ["RandomCoordinate" if mask is None else "RandomSparseMask"]
        parameters["RequiredRatioOfValidSamples"] = ["0.05"]
        maps.AddParameterMap(parameters)
    return _execute_elastix(fixed, moving, maps, **({} if mask is None else {"fixed_mask": mask}))


def run_deeds(fixed: sitk.Image, moving: sitk.Image) -> sitk.Transform:
    """`deedsBCV` from the PATH, with its defaults, on two images of one grid. Its files count as its time."""
    with tempfile.TemporaryDirectory() as directory:
        for name, image in (("fixed", fixed), ("moving", moving)):
            sitk.WriteImage(sitk.Cast(image, sitk.sitkFloat32), f"{directory}/{name}.nii.gz", compressionLevel=1)
        command = ["deedsBCV", "-F", "fixed.nii.gz", "-M", "moving.nii.gz", "-O", f"{directory}/result"]
        subprocess.run(command, cwd=directory, check=True, capture_output=True)
        values = np.fromfile(f"{directory}/result_displacements.dat", np.float32)
    # The file holds the y, x and z components in voxels, on control points that start at the first voxel.
    size = np.array(fixed.GetSize()) // _DEEDS_GRID_VOXELS
    voxels = np.stack(values.reshape(3, *size[::-1])[[1, 0, 2]], axis=-1)
    axes = np.reshape(fixed.GetDirection(), (3, 3)) * fixed.GetSpacing()
    field = sitk.GetImageFromArray(voxels @ axes.T, isVector=True)
    field.SetOrigin(fixed.GetOrigin())
    field.SetDirection(fixed.GetDirection())
    field.SetSpacing((np.multiply(fixed.GetSpacing(), fixed.GetSize()) / size).tolist())
    return _to_field_transform(sitk.Resample(field, fixed, useNearestNeighborExtrapolator=True))


REFERENCE_PROGRAMS = {"greedy": run_greedy, "elastix": run_elastix, "niftyreg": run_niftyreg, "demons": run_sitk_demons}


class MaskedPair(NamedTuple):
    """Two CTs (float32, HU) and their binary masks, all on one grid. The moving CT is cut off and padded."""

    fixed: sitk.Image
    moving: sitk.Image
    fixed_lungs: sitk.Image
    moving_lungs: sitk.Image
    fixed_region: sitk.Image  # the lungs, dilated by 8 mm
    moving_region: sitk.Image  # the scanned voxels, without the outermost, which are blended with the padding

    @classmethod
    def from_images(
        cls,
        fixed: sitk.Image,
        moving: sitk.Image,
        fixed_mask: sitk.Image,
        moving_mask: sitk.Image,
        scanned_mask: sitk.Image,
    ) -> Self:
        """Prepare a pair, outside the timed part. `scanned_mask` is 1 where `moving` has data."""
        images = [sitk.Cast(image, sitk.sitkFloat32) for image in (fixed, moving)]
        regions = dilate_peer_mask(fixed_mask) > 0, sitk.BinaryErode(scanned_mask, [1] * 3)
        return cls(images[0], images[1], fixed_mask > 0, moving_mask > 0, *regions)

    def extract_lungs(self, background_hu: float) -> tuple[sitk.Image, sitk.Image]:
        """The fixed and the moving CT with `background_hu` outside the lungs, which lets the pleura slide."""
        return (
            sitk.Mask(self.fixed, self.fixed_lungs, background_hu),
            sitk.Mask(self.moving, self.moving_lungs, background_hu),
        )


def _extend_over_padding(image: sitk.Image, scanned_mask: sitk.Image) -> sitk.Image:
    """Repeat each column's first and last scanned voxel along the third axis, so that the cut is no edge."""
    scanned = sitk.GetArrayFromImage(scanned_mask) > 0
    first, last = scanned.argmax(axis=0), len(scanned) - 1 - scanned[::-1].argmax(axis=0)
    indices = np.clip(np.arange(len(scanned))[:, None, None], first, last)
    extended = sitk.GetImageFromArray(np.take_along_axis(sitk.GetArrayFromImage(image), indices, axis=0))
    extended.CopyInformation(image)
    return extended


def run_greedy_truncated(pair: MaskedPair) -> sitk.Transform:
    """greedy with weighted NCC, which leaves the padding out, and no affine stage, as the scans are pre-aligned.

    It gets both CTs with 0 HU outside their lung masks, the dilated fixed mask, and the mask of the scanned voxels.
    """
    from picsl_greedy import Greedy3D

    program, (fixed, moving) = Greedy3D(), pair.extract_lungs(0)
    masks = {name: sitk.Cast(getattr(pair, name), sitk.sitkFloat32) for name in ("fixed_region", "moving_region")}
    inputs = "-V 0 -float -i fixed moving -gm fixed_region -mm moving_region"
    settings = "-m WNCC 2x2x2 -n 100x100x50x10 -s 3vox 0.5vox -wp 0"
    program.execute(f"{inputs} {settings} -o warp", fixed=fixed, moving=moving, warp=None, **masks)
    return _to_field_transform(program["warp"])


def run_elastix_truncated(pair: MaskedPair) -> sitk.Transform:
    """elastix's B-splines with the metric and weights of its model zoo's lung entry Par0011, and no affine stage.

    It gets what greedy gets. The moving image is also extended over its padding, which the pyramid's smoothing
    would otherwise spread into the scanned voxels. The control points' spacing falls from 80 to 5 mm.
    """
    import itk

    maps, shrink_factors, grid_factors = itk.ParameterObject.New(), [8, 4, 2, 1, 1], [16, 8, 4, 2, 1]
    splines = maps.GetDefaultParameterMap("bspline", len(grid_factors), 5.0)
    settings: dict[str, Sequence[object]] = {
        "FixedImagePyramid": ["FixedRecursiveImagePyramid"],
        "MovingImagePyramid": ["MovingRecursiveImagePyramid"],
        "ImagePyramidSchedule": np.repeat(shrink_factors, 3).tolist(),
        "GridSpacingSchedule": grid_factors,
        "Metric": ["AdvancedNormalizedCorrelation", "TransformBendingEnergyPenalty"],
        "UseRelativeWeights": ["true"],
        "Metric0RelativeWeight": [1],
        "Metric1RelativeWeight": [0.05],
        "MaximumNumberOfIterations": [1000],
        "ImageSampler": ["RandomCoordinate"],
        "MaximumNumberOfSamplingAttempts": [50],
        "RequiredRatioOfValidSamples": [0.05],
        "ErodeMask": ["false"],
        "FinalBSplineInterpolationOrder": [1],
    }
    for name, values in settings.items():
        splines[name] = [str(value) for value in values]
    maps.AddParameterMap(splines)
    fixed, moving = pair.extract_lungs(0)
    moving = _extend_over_padding(moving, pair.moving_region)
    return _execute_elastix(fixed, moving, maps, fixed_mask=pair.fixed_region, moving_mask=pair.moving_region)


def run_deeds_truncated(pair: MaskedPair) -> sitk.Transform:
    """deedsBCV with its defaults and no affine stage.

    It takes no masks, so it gets both CTs with -1024 HU outside their lung masks, which hides the padding too.
    """
    return run_deeds(*pair.extract_lungs(-1024))


TRUNCATED_SCAN_PROGRAMS = {
    "greedy": run_greedy_truncated,
    "elastix": run_elastix_truncated,
    "deeds": run_deeds_truncated,
}
