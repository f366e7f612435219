"""The pose search on real scans with a simulated pose, field of view and noise, for each kind in the benchmark."""

import pytest

from benchmarks.poses import KINDS, measure_guess_error_mm, measure_search_error_mm, simulate_trial

pytestmark = pytest.mark.real_data
# Rotations of up to 30° per axis on a breath with an effusion, a follow-up, a deep breath and a single scan.
CT_SEEDS = (11, 15, 21, 7)
VESSEL_SEEDS = (1, 17)  # one pair, since it is slow to read


@pytest.mark.parametrize("kind", KINDS)
def test_the_search_finds_poses_that_the_starting_guesses_miss(data, kind):
    guess_failure_count = 0
    for seed in VESSEL_SEEDS if kind == "Vessel map" else CT_SEEDS:
        trial = simulate_trial(data, kind, seed)
        assert measure_search_error_mm(trial, seed) < trial.error_limit_mm, seed
        guess_failure_count += measure_guess_error_mm(trial) > trial.error_limit_mm
    assert guess_failure_count > 0
