"""Whether the defaults generalize to perturbed copies of the pairs and of the SPECT studies."""

from functools import partial

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

import lungreg
from lungreg.core.volume import Volume
from support import ImagePair, get_array, make_image_like

from . import fusion
from .harness import print_table

CASES = ("ct/popi_pair", "ct/followup", "ct/thorax_warped", "vessels/case_054", "vessels/case_121")


def apply_to_both_images(change):
    return lambda pair: ImagePair(change(pair.fixed), change(pair.moving), *pair[2:])


def add_noise(image, random=np.random.default_rng(0)):  # noqa: B008 (each image gets other noise)
    """40 HU, or as many of a vessel map's 255 levels."""
    array = get_array(image)
    return make_image_like(image, array + 40 * random.standard_normal(array.shape, np.float32))


def mirror_pair(pair):
    """Mirror the anatomy, not just the order of the voxels."""
    signs = np.array([-1, 1, 1])

    def mirror_image(image):
        copy = sitk.Image(image)
        copy.SetOrigin((signs * image.GetOrigin()).tolist())
        copy.SetDirection((signs[:, None] * np.reshape(image.GetDirection(), (3, 3))).ravel().tolist())
        return copy

    return ImagePair(
        mirror_image(pair.fixed), mirror_image(pair.moving), pair.fixed_points * signs, pair.moving_points * signs
    )


def crop_pair(pair):
    """The moving image loses a quarter of its slices. Only landmarks still in it count."""
    moving = pair.moving[:, :, pair.moving.GetDepth() // 4 :]
    is_inside = [moving.TransformPhysicalPointToContinuousIndex(p)[2] >= 0 for p in pair.moving_points.tolist()]
    return ImagePair(pair.fixed, moving, pair.fixed_points[is_inside], pair.moving_points[is_inside])


CHANGES = {
    "As given": lambda pair: pair,
    "Noise of 40 HU": apply_to_both_images(add_noise),
    "Slices twice as thick": apply_to_both_images(lambda image: sitk.BinShrink(image, [1, 1, 2])),
    "Mirrored left to right": mirror_pair,
    "A quarter cropped": crop_pair,
    "Roles swapped": lambda pair: ImagePair(pair.moving, pair.fixed, pair.moving_points, pair.fixed_points),
}


def reduce_counts(image, case):
    array = get_array(image).astype(float)
    counts = np.random.default_rng(0).poisson(array * 1e5 / array.sum())
    return make_image_like(image, ndimage.gaussian_filter(counts.astype(np.float32), 0.7))


def add_scatter(image, case):
    array = get_array(image).astype(np.float32)
    return make_image_like(image, array + 0.5 * ndimage.gaussian_filter(array, 44 / image.GetSpacing()[0]))


def add_stomach_activity(image, case):
    """Under the left lung, three times as bright as the brightest lung."""
    spect, lobes = Volume.from_image(image), Volume.from_image(case.true_lobes)
    lungs = lobes.grid.get_points(lobes.array > 0)
    centre = [lungs[:, 0].mean() + 45, lungs[:, 1].mean(), lungs[:, 2].min() - 15]
    blob = np.exp(-0.5 * np.square((spect.grid.get_points() - centre) / 18).sum(axis=-1))
    return make_image_like(image, spect.array + 3.0 * spect.array.max() * blob)


SPECT_CHANGES = {
    "A matrix of 64": lambda image, _: sitk.BinShrink(sitk.Cast(image, sitk.sitkFloat32), [2] * 3),
    "100,000 counts": reduce_counts,
    "A third of the counts scattered": add_scatter,
    "A bright stomach": add_stomach_activity,
}


def run(data, programs):
    def measure_pair(pair):
        result = lungreg.register(pair.fixed, pair.moving)
        return f"{pair.compute_mean_tre(result.transform):.2f}" + f" ({result.quality.verdict})" * (
            not result.quality.ok
        )

    pairs = [ImagePair.read(data / case) for case in CASES]
    rows = ([name, *(measure_pair(change(pair)) for pair in pairs)] for name, change in CHANGES.items())
    print_table("Perturbed pairs: mean landmark error in mm", ["", *(c.split("/")[1] for c in CASES)], rows)

    def measure_fusions(change):
        return [
            case.measure_lungreg(**{name: change(case.images[name], case) for name in fusion.TRACERS})
            for case in fusion.load_fusion_cases(data)
        ]

    variants = {name: partial(measure_fusions, change) for name, change in SPECT_CHANGES.items()}
    fusion.print_variant_table("Perturbed fusion: means over the simulated studies", variants)
