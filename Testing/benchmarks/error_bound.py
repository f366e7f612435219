"""Fits the weights of the error bound to landmarks, and measures its coverage with each real patient left out."""

from typing import NamedTuple

import numpy as np
import SimpleITK as sitk
from scipy.optimize import linprog

import lungreg
from contrasts import simulate_mr_contrast
from lungreg.core.volume import Volume
from lungreg.numerics.filters import resample_separable
from lungreg.numerics.interpolation import sample
from lungreg.registration.flow.settings import FlowSettings
from lungreg.registration.uncertainty.error_bound import INDICATOR_WEIGHTS, compute_error_indicators
from support import ImagePair, read_points

from . import changes
from .harness import print_table

# Simulated points have no scatter, so a fit at 0.95 covers less than 95% of the left-out real landmarks.
QUANTILE = 0.9575
# Landmarks are placed to about 0.7 mm, and lie on detail, so they cannot show how the error grows far from any.
MIN_WEIGHTS = {"floor": 0.7, "distance_mm": 0.25}
# The weight in the fit of one patient's landmarks of each kind.
KIND_WEIGHTS = {"CT": 1.0, "stiff flow": 0.25, "simulated MR": 0.25, "vessel map": 0.125, "simulated": 0.1}
_STIFF_FLOW = FlowSettings().scaled((40, 40, 40))
_COARSE_VOXEL_MM = 2


class LandmarkSet(NamedTuple):
    """The landmarks of one patient's registrations of one kind."""

    patient: str
    kind: str  # a key of `KIND_WEIGHTS`
    indicators: np.ndarray  # (n, indicator), in the order of `INDICATOR_WEIGHTS`
    errors: np.ndarray  # (n,) in mm


def measure_landmarks(patient, kind, pairs, **options):
    """Register each `ImagePair` with `options`, and sample the indicators at its fixed landmarks."""
    indicators, errors = [], []
    for pair in pairs:
        result = lungreg.register(pair.fixed, pair.moving, **options)
        volumes = compute_error_indicators(result.downsampled_pair, result.mapping)
        indicators.append(np.stack([sample(volumes[name], pair.fixed_points) for name in INDICATOR_WEIGHTS], axis=1))
        errors.append(np.linalg.norm(result.mapping.move(pair.fixed_points) - pair.moving_points, axis=1))
    return LandmarkSet(patient, kind, np.concatenate(indicators), np.concatenate(errors))


def fit_quantile_regression(indicators, errors, point_weights, min_weights, quantile=QUANTILE):
    """Return the weights, each at least its `min_weights`, that minimise the pinball loss of `indicators @ weights`.

    `indicators` is (n, k); `errors` and `point_weights` are (n,). The dual program has only k constraints, and
    their multipliers are the solution.
    """
    limits = np.outer(point_weights / np.mean(point_weights), (quantile - 1, quantile))
    excess = errors - indicators @ min_weights
    solution = linprog(-excess, A_ub=indicators.T, b_ub=np.zeros(len(min_weights)), bounds=limits)
    if not solution.success:
        raise RuntimeError(f"The quantile regression failed: {solution.message}")
    return min_weights - solution.ineqlin.marginals


def fit_weights(landmark_sets, names=tuple(INDICATOR_WEIGHTS)):
    """Return the weights of all indicators, of which only those in `names` are used."""
    is_used = np.isin(list(INDICATOR_WEIGHTS), names)
    return fit_quantile_regression(
        np.concatenate([each.indicators for each in landmark_sets]) * is_used,
        np.concatenate([each.errors for each in landmark_sets]),
        np.concatenate([np.full(len(s.errors), KIND_WEIGHTS[s.kind] / len(s.errors)) for s in landmark_sets]),
        np.array([MIN_WEIGHTS.get(name, 0.0) for name in INDICATOR_WEIGHTS]) * is_used,
    )


def predict_left_out_bounds(landmark_sets, names=tuple(INDICATOR_WEIGHTS)):
    """Yield each real set and its bounds in mm, from a fit without its patient."""
    weights = {}
    for each in landmark_sets:
        if each.kind != "simulated":
            if each.patient not in weights:
                weights[each.patient] = fit_weights([s for s in landmark_sets if s.patient != each.patient], names)
            yield each, each.indicators @ weights[each.patient]


def _reverse_pair(pair):
    return ImagePair(pair.moving, pair.fixed, pair.moving_points, pair.fixed_points)


def _coarsen_pair(pair):
    volumes = map(Volume.from_image, pair[:2])
    coarse = (resample_separable(v, v.grid.with_spacing(np.maximum(v.grid.spacing, _COARSE_VOXEL_MM))) for v in volumes)
    return ImagePair(*(volume.to_image() for volume in coarse), *pair[2:])


def _read_phase_pair(data, phase):
    stems = [data / "ct" / "popi_4d" / f"phase_{number}" for number in (10, phase)]
    images = [sitk.ReadImage(f"{stem}.nrrd") for stem in stems]
    return ImagePair(*images, *(read_points(f"{stem}_landmarks.csv") for stem in stems))


def generate_landmark_sets(data):
    """Yield the calibration data. `ct/changed` is simulated on the POPI patient, and is left out with that patient."""
    for patient in ("deep_breaths/case_01", "deep_breaths/case_03", "followup", "popi_pair"):
        pair = ImagePair.read(data / "ct" / patient)
        pairs = [pair, _reverse_pair(pair)]
        if patient == "popi_pair":
            pairs += [_read_phase_pair(data, phase) for phase in (30, 50, 70, 90)]
        else:
            pairs += [_coarsen_pair(each) for each in pairs]
        yield measure_landmarks(patient, "CT", pairs)
        yield measure_landmarks(patient, "simulated MR", [pair._replace(fixed=simulate_mr_contrast(pair.fixed))])
        if not patient.startswith("deep_breaths"):  # on which a stiff flow gets the verdict `failed`
            yield measure_landmarks(patient, "stiff flow", pairs[:2], flow=_STIFF_FLOW)
    for directory in sorted((data / "vessels").iterdir()):
        yield measure_landmarks(f"vessels/{directory.name}", "vessel map", [ImagePair.read(directory)])
    for name in ("unchanged", "effusion", "consolidation", "cone_beam"):
        yield measure_landmarks("popi_pair", "simulated", [changes.read_changed_case(data, name)])
    for name, pair in changes.generate_simulated_cases(data):
        yield measure_landmarks(name, "simulated", [pair])
    thorax = lungreg.Thorax(spacing_mm=3)
    points = thorax.landmarks()
    breath = ImagePair(thorax.ct(0), thorax.ct(1), points, thorax.move(points, 1))
    for pair in (breath, changes.add_effusion(breath), changes.add_consolidation(breath)):
        yield measure_landmarks("phantom", "simulated", [pair])


def _summarize_bounds(predictions):
    """The median bound and the coverage, each averaged over (set, bounds) pairs."""
    medians, coverages = zip(*((np.median(b), np.mean(s.errors <= b)) for s, b in predictions), strict=True)
    return f"{np.mean(medians):.2f}", f"{np.mean(coverages):.1%}"


def print_tables(landmark_sets):
    """Print the leave-one-out coverage, and the weights with the ablation of each indicator."""
    order = list(KIND_WEIGHTS)
    predictions = sorted(predict_left_out_bounds(landmark_sets), key=lambda each: order.index(each[0].kind))
    rows = [
        (s.patient, s.kind, len(b), s.errors.mean(), np.percentile(s.errors, 95), *_summarize_bounds([(s, b)]))
        for s, b in predictions
    ]
    columns = ["Patient", "Kind", "Landmarks", "Mean error, mm", "95th percentile", "Median bound, mm", "Coverage"]
    print_table("The error bound, with each patient left out of the fit", columns, rows)

    def summarize_ablation(name):
        predictions = list(predict_left_out_bounds(landmark_sets, [each for each in INDICATOR_WEIGHTS if each != name]))
        for kind in order[:-1]:
            yield " / ".join(_summarize_bounds([each for each in predictions if each[0].kind == kind]))

    rows = [("All", "", "", *summarize_ablation(None))]
    for (name, in_use), weight in zip(INDICATOR_WEIGHTS.items(), fit_weights(landmark_sets), strict=True):
        rows.append((name, f"{weight:.2f}", in_use, *summarize_ablation(name)))
    columns = ["Indicator", "Fitted weight", "Weight in use", *order[:-1]]
    print_table("Its weights, and the median bound in mm / coverage without each indicator", columns, rows)


def run(data, programs):
    print_tables(list(generate_landmark_sets(data)))
