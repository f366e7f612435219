"""One person's lung onto another's, from a random pose, at 3 mm."""

import itertools

import numpy as np
import SimpleITK as sitk
from vtkmodules.vtkCommonDataModel import vtkIterativeClosestPointTransform

import lungreg
from lungreg.core.volume import Volume
from lungreg.numerics.masks.meshes import Surface
from shapes import align_with_powell, apply_random_pose, compute_aligned_jaccard, make_3mm_mask

from .harness import print_table, record_time

PAIRS = 200
LUNGS = (3, 4, 5), (1, 2)


def generate_shape_cases(data, count):
    """The target, the source in its anatomical pose, and the source in a random pose."""
    files, random = sorted((data / "lobes").glob("*.nrrd")), np.random.default_rng(7)
    for lung in itertools.islice(itertools.cycle(LUNGS), count):
        target, source = (make_3mm_mask(sitk.ReadImage(files[i]), lung) for i in random.choice(len(files), 2, False))
        yield target, source, apply_random_pose(source, random)[0]


def align_with_icp(target, source):
    """VTK's defaults for a similarity, from matched centroids."""
    search = vtkIterativeClosestPointTransform()
    search.SetSource(Surface.from_mask(Volume.from_image(target)).to_polydata())
    search.SetTarget(Surface.from_mask(Volume.from_image(source)).to_polydata())
    search.StartByMatchingCentroidsOn()
    search.Update()
    matrix = np.reshape([search.GetMatrix().GetElement(*divmod(i, 4)) for i in range(16)], (4, 4))
    return sitk.AffineTransform(matrix[:3, :3].ravel().tolist(), matrix[:3, 3].tolist())


def run(data, programs):
    aligners = {"lungreg": lambda *shapes: lungreg.align_shapes(*shapes).transform}
    aligners |= {"VTK's ICP": align_with_icp} if "icp" in programs else {}
    aligners["lungreg"](*next(generate_shape_cases(data, 1))[:2])
    seconds, overlaps = {}, {name: [] for name in (*aligners, "Local search")}
    for target, unposed, posed in generate_shape_cases(data, PAIRS):
        overlaps["Local search"].append(compute_aligned_jaccard(target, unposed, align_with_powell(target, unposed)))
        for name, align in aligners.items():
            with record_time(seconds, name):
                transform = align(target, posed)
            overlaps[name].append(compute_aligned_jaccard(target, posed, transform))
    best = np.array(overlaps["Local search"])
    rows = [
        (
            name,
            np.mean(values),
            np.std(values),
            int(np.sum(values >= best - 0.005)),
            seconds[name] / PAIRS if name in seconds else "",
        )
        for name, values in overlaps.items()
    ]
    columns = ["", "Overlap", "Deviation", "Pairs within 0.005 of the local search", "Seconds"]
    print_table(f"Shapes: {PAIRS} pairs", columns, rows)
