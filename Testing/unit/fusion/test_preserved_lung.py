"""Properties of the normalization and of the defects, on blurred maps of 19 segments without a fit."""

import numpy as np
import pytest

from lungreg.core.grid import Grid
from lungreg.fusion.comparison.changes import compare_tracer
from lungreg.fusion.quantification.function_maps import classify_defects
from lungreg.fusion.quantification.preserved_lung import LungVoxels, normalize_activity

NORMAL = np.ones(19)


class SyntheticLungs:
    """Two ellipsoids of 19 cells, on a flipped and anisotropic grid, with gravity, texture and a camera's blur."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        grid = Grid.from_centre((56, 32, 36), np.diag([-5.0, 6.0, -7.0]), (0, 0, 0))
        points = grid.get_points()
        mask = np.square((np.abs(points) - (72, 0, 0)) / (58, 88, 115)).sum(axis=-1) < 1
        self.voxels = LungVoxels(grid, mask, np.ones(mask.sum(), np.float32))
        centres = self.random.choice(self.voxels.points, 19, replace=False)
        for _ in range(5):  # Lloyd's iterations even out the volumes
            self.labels = np.linalg.norm(self.voxels.points[:, None] - centres, axis=-1).argmin(axis=1)
            centres = np.array([self.voxels.points[self.labels == index].mean(axis=0) for index in range(19)])
        self.volumes_ml = np.bincount(self.labels, self.voxels.volumes_ml)
        self.gravity = self.random.uniform(-0.006, 0.006) * self.voxels.points[:, 1]

    def generate_texture(self):
        noise = self.voxels.blur(self.random.standard_normal(len(self.labels)), 12)
        return noise / noise.std()

    def measure_level(self, tracer, levels, log_gain=0):
        gravity = self.gravity if tracer == "perfusion" else self.gravity / 3
        activity = levels[self.labels] * np.exp(gravity + 0.06 * self.generate_texture() + log_gain)
        blurred = self.voxels.blur(activity, 6) / self.voxels.blur(self.voxels.fractions, 6)
        return normalize_activity(self.voxels, blurred * self.random.uniform(1e-3, 1e3), tracer)

    def measure_volumes(self, ventilation, perfusion, log_gain=0):
        pairs = ("ventilation", ventilation), ("perfusion", perfusion)
        kinds = classify_defects(self.voxels, *(self.measure_level(*pair, log_gain) for pair in pairs))
        assert sum(mask.astype(int) for _, mask in kinds.values()).max() <= 1
        return {kind: float(self.voxels.volumes_ml @ mask) for kind, (_, mask) in kinds.items()}


def build_levels(segments, residual):
    return np.where(np.isin(np.arange(19), list(segments)), residual, 1.0)


@pytest.mark.parametrize(("seed", "residual"), [(0, 0.0), (1, 0.25), (2, 0.25), (3, 0.4)])
def test_more_segments_never_read_as_less(seed, residual):
    lungs, counts = SyntheticLungs(seed), (0, 1, 2, 4, 7, 10, 13, 15, 16, 17, 18)
    measured = [lungs.measure_volumes(NORMAL, build_levels(range(count), residual))["mismatched"] for count in counts]
    assert measured[0] == 0
    assert np.all(np.diff(measured) > 0)
    assert measured[2:] == pytest.approx([lungs.volumes_ml[:count].sum() for count in counts[2:]], rel=0.2)


@pytest.mark.parametrize("count", [3, 16])
def test_deeper_defects_never_read_as_less(count):
    lungs, residuals = SyntheticLungs(4), (1, 0.8, 0.6, 0.5, 0.4, 0.25, 0.1, 0)
    measured = [lungs.measure_volumes(NORMAL, build_levels(range(count), r))["mismatched"] for r in residuals]
    expected = lungs.volumes_ml[:count].sum()
    assert np.all(measured > np.maximum.accumulate(measured) - 0.05 * expected)  # within the noise
    assert measured[:2] == [0, 0]
    assert measured[-1] == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize("sign", [-1, 1])
def test_disease_of_the_front_or_the_back_is_not_taken_for_gravity(sign):
    lungs = SyntheticLungs(5)
    order = np.argsort(sign * np.bincount(lungs.labels, lungs.voxels.points[:, 1]) / np.bincount(lungs.labels))
    volumes = lungs.measure_volumes(NORMAL, build_levels(order[:10], 0.3))
    assert volumes["mismatched"] == pytest.approx(lungs.volumes_ml[order[:10]].sum(), rel=0.1)


@pytest.mark.parametrize(
    ("mismatched", "matched", "reverse"), [(3, 3, 3), (0, 14, 0), (0, 0, 14), (9, 0, 10), (6, 10, 0)]
)
def test_the_three_kinds_are_told_apart(mismatched, matched, reverse):
    lungs, kinds = SyntheticLungs(6), np.repeat(["mismatched", "matched", "reverse"], [mismatched, matched, reverse])
    levels = [build_levels(np.flatnonzero(kinds != preserved), 0.15) for preserved in ("mismatched", "reverse")]
    for kind, volume_ml in lungs.measure_volumes(*levels).items():
        assert volume_ml == pytest.approx(lungs.volumes_ml[np.flatnonzero(kinds == kind)].sum(), rel=0.2)


@pytest.mark.parametrize("seed", [7, 8])
def test_patchiness_of_both_tracers_is_no_mismatch(seed):
    lungs = SyntheticLungs(seed)
    volumes = lungs.measure_volumes(NORMAL, NORMAL, 0.7 * lungs.generate_texture())
    assert volumes["mismatched"] == volumes["reverse"] == 0
    assert volumes["matched"] > 300


@pytest.mark.parametrize(("before", "after"), [(range(16), range(4)), (range(2), range(16)), (range(9), range(9, 19))])
def test_a_change_is_found_whichever_lung_is_the_reference(before, after):
    lungs = SyntheticLungs(9)
    levels = [lungs.measure_level("perfusion", build_levels(each, 0.25)) for each in (before, after)]
    masks = compare_tracer(lungs.voxels, *levels).masks
    expected = {"recovered": {*before} - {*after}, "worsened": {*after} - {*before}, "persistent": {*before} & {*after}}
    for key, segments in expected.items():
        assert lungs.voxels.volumes_ml @ masks[key] == pytest.approx(lungs.volumes_ml[[*segments]].sum(), rel=0.2)
