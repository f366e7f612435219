"""Fits the numbers in lungreg/fusion/settings.py to simulated studies, and prints their performance.

    python Testing/calibrate_fusion.py DATA RECORDS.jsonl [--studies FIRST LAST]

DATA needs only `lobes` and `breaths`. Studies are added to RECORDS, so a run can be split or resumed.
Every rate is cross-validated: a study is assessed with constants fitted without its fifth of the cohort.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from scipy import optimize, special

from benchmarks.harness import print_table
from lungreg.fusion import settings
from lungreg.fusion.camera.correction import compute_log_odds

FOLDS = 5
KINDS = ("uncorrected", "corrected", "blurred")
WARNING_QUANTILE, FAILURE_QUANTILE = 0.95, 0.997  # of the true studies' scores


def _fit_logistic(features, classes, count, ridge):
    """Weights [class - 1, term] of the log odds of class 0 against each other one."""
    scales = np.where(features.std(axis=0) > 0, features.std(axis=0), 1)
    centres = features.mean(axis=0) * (features.std(axis=0) > 0)
    standardized = (features - centres) / scales

    def compute_cost(flat):
        scores = np.column_stack([np.zeros(len(standardized)), -standardized @ flat.reshape(count - 1, -1).T])
        log_likelihoods = special.log_softmax(scores, axis=1)[np.arange(len(standardized)), classes]
        return ridge * flat @ flat - log_likelihoods.sum()

    weights = optimize.minimize(compute_cost, np.zeros((count - 1) * standardized.shape[1])).x
    weights = weights.reshape(count - 1, -1) / scales
    weights[:, -1] -= weights @ centres
    return weights


def _select_true(records):
    return [record for record in records if record["case"] == "true"]


def _select_correctly_classified(records):
    """The range is for a scan whose kind is known; what is not known widens it further."""
    return [t for r in _select_true(records) for t in r["tracers"] if t["taken"] == r["corrected"]]


def fit_odds_weights(records):
    rows = [
        (e, KINDS.index(r["protocol"]["kind"]))
        for r in _select_true(records)
        for t in r["tracers"]
        for e in t["evidence"]
    ]
    return _fit_logistic(*map(np.array, zip(*rows, strict=True)), len(KINDS), 0.02)


def _collect_errors_and_terms(tracers):
    """Of the five lobes and then the left lung, for each tracer."""
    sums = np.vstack([np.eye(5), [1, 1, 0, 0, 0]])
    errors = np.concatenate([sums @ tracer["errors"] for tracer in tracers])
    return errors, np.concatenate([np.einsum("si,tij,sj->st", sums, t["terms"], sums) for t in tracers])


def fit_variance_weights(records):
    """By the likelihood of Student's t, then scaled so that 95% of the errors lie inside.

    The last term, which sets one lung against the other, makes that hold for whole lungs too.
    """
    errors, terms = _collect_errors_and_terms(_select_correctly_classified(records))
    sizes = terms.mean(axis=0) + 1e-12

    def compute_cost(weights):
        variances = terms @ (weights / sizes) + 1e-6
        return np.mean(0.5 * np.log(variances) + 3.5 * np.log1p(errors**2 / variances / 6))

    start = np.full(terms.shape[1], 0.05)
    weights = optimize.minimize(compute_cost, start, bounds=[(0, None)] * len(start)).x / sizes
    is_lung = np.arange(len(errors)) % 6 == 5
    for _ in range(10):
        weights[:-1] *= np.quantile((errors**2 / (terms @ weights))[~is_lung], 0.95)
        deficit = (errors**2 - terms @ weights) / (terms[:, -1] + 1e-12)
        weights[-1] = max(weights[-1] + np.quantile(deficit[is_lung], 0.95), 0)
    return weights


def fit_mismatch_limits(records):
    """The weights, and the scores at which a warning and a failure begin."""
    pairs = [record for record in records if record["case"] != "mirrored"]
    features = np.array([[*record["foreign"], 1] for record in pairs])
    is_true = np.array([record["case"] == "true" for record in pairs])
    weights = _fit_logistic(features, is_true.astype(int), 2, 0.05)[0, :-1]
    weights /= weights[0]
    # Such far quantiles rest on a study or two, so a normal distribution is fitted to the upper half.
    scores = features[is_true, :-1] @ weights
    median = np.median(scores)
    sigma = np.sqrt(np.mean((scores[scores > median] - median) ** 2))
    return weights, *(median + sigma * special.ndtri([WARNING_QUANTILE, FAILURE_QUANTILE]))


def _get_verdict(record, limits):
    if record["is_mirrored"] or record["fails_otherwise"]:
        return "failed"
    score = np.dot(record["foreign"], limits[0])
    if score > limits[2]:
        return "failed"
    return "check" if score > limits[1] or record["other_reasons"] else "good"


def run_cross_validation(records):
    verdicts, log_odds, inside, widths = {"true": [], "mirrored": [], "foreign": []}, [], [], []
    for fold in range(FOLDS):
        held_out = [record for record in records if record["number"] % FOLDS == fold]
        training = [record for record in records if record["number"] % FOLDS != fold]
        limits, weights = fit_mismatch_limits(training), fit_odds_weights(training)
        for record in held_out:
            verdicts[record["case"]].append(_get_verdict(record, limits))
        for record in _select_true(held_out):
            odds = compute_log_odds(np.array(record["tracers"][0]["evidence"][-1]), weights)
            log_odds.append(float(odds) * (-1 if record["corrected"] else 1))
        errors, terms = _collect_errors_and_terms(_select_correctly_classified(held_out))
        widths += np.sqrt(terms @ fit_variance_weights(training)).tolist()
        inside += (np.abs(errors) <= widths[-len(errors) :]).tolist()
    return verdicts, np.array(log_odds), *(np.reshape(v, (-1, 6)) for v in (inside, widths))


def print_report(records):
    weights, warning_score, failure_score = fit_mismatch_limits(records)
    print("UNCORRECTED_LOG_ODDS =", fit_odds_weights(records).round(2).tolist())
    print("VARIANCE_TERM_WEIGHTS =", [float(f"{weight:.3g}") for weight in fit_variance_weights(records)])
    print("MISMATCH_WEIGHTS =", weights.round(3).tolist())
    print(f"MISMATCH_WARNING_SCORE, MISMATCH_FAILURE_SCORE = {warning_score:.3f}, {failure_score:.3f}")

    verdicts, log_odds, inside, width = run_cross_validation(records)
    names, threshold = ("good", "check", "failed"), special.logit(0.95)
    print_table("Verdicts", ["", *names], ([case, *map(outcomes.count, names)] for case, outcomes in verdicts.items()))
    counts = (
        (log_odds > threshold),
        (abs(log_odds) <= threshold),
        (log_odds < -threshold),
        (log_odds < -settings.TAG_CONFLICT_LOG_ODDS),
    )
    columns = ["Right", "Cannot be told", "Wrong", "Would contradict a correct tag"]
    print_table("Corrected or not, from the image", columns, [[int(count.sum()) for count in counts]])
    print_table(
        "The 95% range",
        ["", "Shares inside", "Mean half-width"],
        [(name, inside[:, part].mean(), width[:, part].mean()) for name, part in (("Lobes", slice(5)), ("Lungs", 5))],
    )

    def build_row(name, group):
        errors, uncorrected = (
            np.abs([t[key] for r in group for t in r["tracers"]]) for key in ("errors", "plain_errors")
        )
        moved = np.mean([record["displacement"] for record in group])
        return name, len(group), moved, errors.mean(), np.quantile(errors, 0.95), uncorrected.mean()

    true = _select_true(records)
    groups = {kind: [r for r in true if r["protocol"]["kind"] == kind] for kind in KINDS}
    groups["uncorrected, CT cut"] = [r for r in groups["uncorrected"] if r["protocol"]["cut"]]
    columns = ["", "Studies", "Displacement error, mm", "Share error", "95th percentile", "Of plain sums"]
    print_table("Accuracy", columns, (build_row(*group) for group in (groups | {"all": true}).items()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("records", type=Path)
    parser.add_argument("--studies", type=int, nargs=2, metavar=("FIRST", "LAST"))
    arguments = parser.parse_args()
    if arguments.studies:
        from benchmarks.fusion_trials import run_trials

        first, last = arguments.studies
        with arguments.records.open("a", encoding="utf-8") as file:
            for record in run_trials(arguments.data, range(first, last + 1)):
                print(json.dumps(record), file=file, flush=True)
    print_report([json.loads(line) for line in arguments.records.read_text("utf-8").splitlines()])
