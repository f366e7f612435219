"""The thread pool: order, limits, errors, nesting and cancellation."""

import os
import subprocess
import sys
import threading
import time
from contextlib import closing
from functools import partial

import numpy as np
import pytest

from lungreg.core.errors import Cancelled
from lungreg.numerics import thread_pool
from lungreg.numerics.thread_pool import map_parallel, run_concurrently, run_parallel, run_pipelined

TIMEOUT_SECONDS = 60


@pytest.fixture
def eight_threads(monkeypatch):
    with thread_pool.ThreadPoolExecutor(8) as executor:
        monkeypatch.setattr(thread_pool, "get_thread_count", lambda: 8)
        monkeypatch.setattr(thread_pool, "_get_executor", lambda: executor)
        yield


@pytest.mark.parametrize("count", [0, 1, 7, 100])
def test_every_index_is_processed_once_and_results_keep_their_order(eight_threads, count):
    def count_visits(start, stop, array):
        array[start:stop] += 1

    visits = np.zeros(count, int)
    run_parallel(count_visits, count, 10**9, visits)
    assert visits.tolist() == [1] * count
    assert map_parallel(str, range(count)) == list(map(str, range(count)))


def test_four_memory_intensive_jobs_run_at_once(eight_threads):
    barrier = threading.Barrier(4, timeout=TIMEOUT_SECONDS)

    def get_thread_id():
        barrier.wait()
        return threading.get_ident()

    assert len(set(run_concurrently([get_thread_id] * 12))) == 4


def test_the_error_of_the_first_item_propagates_and_no_further_item_starts(eight_threads):
    started, second_started = [], threading.Event()

    def raise_error(index):
        started.append(index)
        if index == 0:
            second_started.wait(TIMEOUT_SECONDS)
            time.sleep(0.02)
        second_started.set()
        raise ValueError(f"item {index}")

    with pytest.raises(ValueError, match="item 0"):
        map_parallel(raise_error, range(10), max_threads=2)
    assert sorted(started) == [0, 1]


@pytest.mark.parametrize("thread_count", [1, 3])
def test_nested_calls_finish_without_importing_numba(thread_count):
    code = f"""
import sys
from lungreg.numerics.thread_pool import get_thread_count, map_parallel
def count_leaves(depth):
    return sum(map_parallel(count_leaves, [depth - 1] * 5)) if depth else 1
assert (count_leaves(4), get_thread_count(), "numba" in sys.modules) == (625, {thread_count}, False)
"""
    environment = os.environ | {"NUMBA_NUM_THREADS": str(thread_count)}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True, timeout=TIMEOUT_SECONDS)


def test_a_pipelined_job_starts_after_the_second_previous_one_has_finished():
    finished = set()

    def run_job(index, progress):
        assert index < 2 or index - 2 in finished
        time.sleep(0.01 * (index % 2))
        finished.add(index)
        return index

    assert list(run_pipelined([partial(run_job, index) for index in range(7)])) == list(range(7))


def test_closing_a_pipeline_cancels_its_running_jobs():
    cancelled = threading.Event()

    def wait_for_cancellation(progress):
        with pytest.raises(Cancelled):  # noqa: PT012
            for _ in range(100 * TIMEOUT_SECONDS):
                progress(0.0)
                time.sleep(0.01)
        cancelled.set()

    with closing(run_pipelined([lambda progress: 1, wait_for_cancellation])) as results:
        assert next(results) == 1
    assert cancelled.is_set()
