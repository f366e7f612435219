"""Two more patients' real CT, each with other people's real breaths simulated on it."""

import itertools
import tarfile
import tempfile

import numpy as np
import SimpleITK as sitk
from scipy.interpolate import RBFInterpolator

import lungreg
from lungreg.core.grid import Grid
from lungreg.core.volume import Volume
from lungreg.numerics.interpolation import sample_nearest
from support import ImagePair, get_array, make_image_like, transform_test_points

from .harness import print_table

_DEEP_MM = 9  # a breath's mean motion, less its shift


def read_diseased_ct(data):
    with (
        tempfile.TemporaryDirectory() as directory,
        tarfile.open(data / "dicom" / "lung_ct_rtstruct.tar.xz") as archive,
    ):
        archive.extractall(directory, filter="data")
        return lungreg.read_image(directory)


def read_breath(file):
    """Inhale and exhale points, without the shift between the two scans."""
    phases = np.split(np.loadtxt(file, delimiter=",", skiprows=1), 2, axis=1)
    return [points - points.mean(axis=0) for points in phases]


def simulate_breath_pair(ct, fixed_points, moving_points):
    """A pair whose moving image is the CT, at `moving_points`. The lung's mass is conserved."""
    random, grid = np.random.default_rng(1), Grid.from_image(ct)
    lungs = Volume.from_image(lungreg.segment_lungs(ct))
    (low, high), (first, last) = (
        np.percentile(p, [0.5, 99.5], axis=0) for p in (lungs.grid.get_points(lungs.array > 0), moving_points)
    )
    fixed_points, moving_points = (
        (p[::4] - first) * (high - low) / (last - first) + low for p in (fixed_points, moving_points)
    )
    fixed_points[:, 2] += 0.7 * (
        np.percentile(moving_points[:, 2], 99) - np.percentile(fixed_points[:, 2], 99)
    )  # the apex
    nodes = Grid.from_points(grid.corners, np.eye(3) * 8, 20)
    spline = RBFInterpolator(fixed_points, moving_points - fixed_points, smoothing=60, kernel="linear", degree=0)
    field = Volume(spline(nodes.get_points().reshape(-1, 3)).reshape(*nodes.shape, 3), nodes).to_image()
    jacobian = get_array(sitk.Resample(sitk.DisplacementFieldJacobianDeterminant(field), ct))
    truth = sitk.DisplacementFieldTransform(field)

    hu = get_array(sitk.Resample(sitk.Maximum(ct, -1024), truth, sitk.sitkLinear, -1024))
    gain = 1 + (jacobian.clip(0.4, 2.5) - 1) * np.clip(-hu / 700, 0, 1)
    hu = np.minimum((hu + 1000) * gain - 1000, np.maximum(hu, 0))
    fixed = make_image_like(ct, (hu + random.normal(0, 25, hu.shape)).astype(np.int16))
    points = random.uniform(low - 40, high + 40, (30_000, 3))
    points = points[grid.contains(points) & (sample_nearest(lungs, transform_test_points(truth, points)) > 0)]
    return ImagePair(fixed, ct, points, transform_test_points(truth, points))


def run(data, programs):
    breaths = map(read_breath, sorted((data / "breaths").glob("*.csv")))
    deep = [phases for phases in breaths if np.linalg.norm(np.subtract(*phases), axis=1).mean() > _DEEP_MM]
    patients = {
        "LIDC-IDRI-0001": sitk.ReadImage(data / "spect" / "real_ct" / "ct.nrrd"),
        "4D-Lung 113": read_diseased_ct(data),
    }

    def generate_rows():
        for name, ct in patients.items():
            before, after, good = [], [], 0
            for phases, order in itertools.product(deep, (1, -1)):
                pair = simulate_breath_pair(ct, *phases[::order])
                result = lungreg.register(pair.fixed, pair.moving)
                before.append(pair.compute_mean_tre(sitk.Transform()))
                after.append(pair.compute_mean_tre(result.transform))
                good += result.quality.ok
            yield name, len(after), np.mean(before), np.mean(after), max(after), good

    columns = ["", "Pairs", "Before, mm", "After, mm", "Worst pair, mm", "Verdict good"]
    print_table("Simulated deep breaths on real CT", columns, generate_rows())
