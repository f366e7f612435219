"""Runs each measurement in a separate process, to isolate its peak memory."""

import multiprocessing
import os
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

_REPEATS = 3
_LONG_SECONDS = 40


def _run_with_peak_memory(function, arguments):
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # some peers cannot be silenced
    result = function(*arguments)
    usages = (resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return result | {"peak_gb": max(usage.ru_maxrss for usage in usages) * 1024 / 1e9}


def run_in_subprocess(function, *arguments):
    """The function's dict of figures, plus `peak_gb`."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(_run_with_peak_memory, function, arguments).result()


def measure_median_run(function, *arguments):
    """Of several runs in subprocesses, the one with the median time. A long one is not repeated."""
    runs = [run_in_subprocess(function, *arguments)]
    if runs[0].get("seconds", _LONG_SECONDS) < _LONG_SECONDS:
        runs += [run_in_subprocess(function, *arguments) for _ in range(_REPEATS - 1)]
    return sorted(runs, key=lambda figures: figures.get("seconds", 0))[len(runs) // 2]


@contextmanager
def record_time(figures, name="seconds"):
    started = time.perf_counter()
    yield
    figures[name] = figures.get(name, 0.0) + time.perf_counter() - started


def print_table(title, columns, rows):
    print(f"\n### {title}\n")
    for row in (columns, ["---"] * len(columns)):
        print("|", " | ".join(row), "|")
    for row in rows:
        print("|", " | ".join(f"{c:.3g}" if isinstance(c, float) else str(c) for c in row), "|", flush=True)
