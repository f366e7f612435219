"""The rigid match against known set-up errors, and the verdict on correct and incorrect guides."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import SimpleITK as sitk

import lungreg
from lungreg.core.progress import SILENT
from lungreg.core.volume import Volume
from lungreg.numerics.mapping import Mapping
from lungreg.registration.guidance.guides import load_guides
from lungreg.registration.guidance.pipeline import apply_guides
from lungreg.segmentation.scan import PreparedScan
from support import ImagePair, compute_landmark_distances

from .changes import read_changed_case, simulate_cbct, simulate_setup_error
from .harness import print_table

_TRIALS = 20


def generate_rigid_rows(data):
    random, groups = (np.random.default_rng(1), {"POPI": [read_changed_case(data, "cone_beam_set_up")]})
    for path in sorted((data / "ct" / "patients").glob("*.nrrd")):
        ct = sitk.ReadImage(path)
        points = PreparedScan.from_volume(Volume.from_image(ct)).sample_points
        for side, scale, offset in ((-1, 1, 0), (1, 3, 1000)):
            degrees, shift = scale * random.uniform(-3, 3, 3), scale * random.uniform(-10, 10, 3)
            centre = points.mean(axis=0) + side * np.array([60, 10, 20])
            pair = simulate_cbct(simulate_setup_error(ct, points, degrees, shift.tolist()), centre, offset=offset)
            groups.setdefault("Four more patients", []).append(pair)
    for name, pairs in groups.items():
        results = [lungreg.register(*pair[:2], method="rigid") for pair in pairs]
        errors = [compute_landmark_distances(r.transform, *p[2:]).max() for r, p in zip(results, pairs, strict=True)]
        yield name, len(pairs), float(max(errors)), sum(result.quality.ok for result in results)


def measure_guides(name, pair):
    random, result = np.random.default_rng(1), lungreg.register(*pair[:2])
    scans = [PreparedScan.from_volume(Volume.from_image(image)) for image in pair[:2]]
    grids, field = (result.fixed_grid, result.moving_grid), result.mapping.field
    nodes = field.grid.get_points().astype(np.float32)

    def draw_offset(length_mm):
        direction = random.normal(size=3)
        return length_mm * direction / np.linalg.norm(direction)

    def apply_guide(start, fixed_point, moving_point):
        guides = load_guides((fixed_point, moving_point), (None, None), None, grids, in_2d=False)
        return apply_guides(*scans, start, guides, grids, SILENT)

    def compute_errors(mapping, near):
        return np.linalg.norm(mapping.move(pair[2][near]) - pair[3][near], axis=1).tolist()

    good, before, after = np.zeros(3, int), [], []
    inside = np.flatnonzero(grids[1].contains(pair[3][:, None] + [[-10], [10]]).all(axis=1))
    for index in random.permutation(inside)[:_TRIALS]:
        fixed_point, moving_point = pair[2][index], pair[3][index]
        weight = np.exp(-np.square(nodes - np.float32(fixed_point)).sum(axis=-1) / (2 * 15**2))
        perturbed = Mapping(field.with_values(field.array + weight[..., None] * np.float32(draw_offset(10))))
        corrected, _, quality = apply_guide(perturbed, fixed_point, moving_point)
        wrong = (
            apply_guide(start, fixed_point, moving_point + draw_offset(5))[2] for start in (result.mapping, perturbed)
        )
        good += [quality.ok, *(verdict.ok for verdict in wrong)]
        near = np.linalg.norm(pair[2] - fixed_point, axis=1) < 25
        near[index] = False
        before += compute_errors(perturbed, near)
        after += compute_errors(corrected, near)
    return name, float(np.mean(before)), float(np.mean(after)), *good.tolist()


def generate_contour_rows(data: Path) -> Iterator[tuple[str, float, float, float, float, str]]:
    """For each real deep breath with landmarks, its lung masks as a guide: their residual and the TRE, in mm."""
    for path in sorted((data / "ct" / "deep_breaths").glob("*/fixed_landmarks.csv")):
        pair = ImagePair.read(path.parent)
        masks = {f"{role}_guide_contours": path.with_name(f"{role}_mask.nrrd") for role in ("fixed", "moving")}
        results = [lungreg.register(pair.fixed, pair.moving, **options) for options in ({}, masks)]
        (outcome,) = results[1].guidance.outcomes
        before_mm, after_mm = (float(pair.compute_mean_tre(result.transform)) for result in results)
        yield path.parent.name, outcome.before_mm, outcome.after_mm, before_mm, after_mm, results[1].quality.verdict


def run(data, programs):
    columns = ["Simulated cone-beam CT of", "Cases", "Largest error, mm", "Verdict good"]
    print_table("Rigid match", columns, generate_rigid_rows(data))
    pairs = {
        "Simulated cone-beam CT": read_changed_case(data, "cone_beam"),
        "followup": ImagePair.read(data / "ct" / "followup"),
        "popi_pair": ImagePair.read(data / "ct" / "popi_pair"),
    }
    columns = ["", "Neighbours before, mm", "After, mm", "Right guide: good"]
    columns += ["5 mm off: good", "5 mm off, field spoiled: good"]
    print_table(f"Guides, {_TRIALS} trials each", columns, (measure_guides(*item) for item in pairs.items()))
    columns = ["", "Outline's residual before, mm", "After, mm", "TRE before, mm", "After, mm", "Verdict"]
    print_table("Lung masks as guide contours", columns, generate_contour_rows(data))
