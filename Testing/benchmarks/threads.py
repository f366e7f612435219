"""The time of a registration from memory, on one thread and on two."""

import os
import time
from unittest.mock import patch

import numpy as np
import SimpleITK as sitk

import lungreg
from lungreg.numerics.thread_pool import get_thread_count

from .harness import print_table

_CASES = "deep_breaths/case_01", "deep_breaths/case_09", "thorax_warped"
_REPEAT_COUNT = 5


def measure_seconds(images, thread_count):
    with patch.dict(os.environ, NUMBA_NUM_THREADS=str(thread_count)):
        get_thread_count.cache_clear()
        started = time.perf_counter()
        _ = lungreg.register(*images).transform
        seconds = time.perf_counter() - started
    get_thread_count.cache_clear()
    return seconds


def run(data, programs):
    def measure_row(name):
        images = [sitk.ReadImage(data / "ct" / name / f"{role}.nrrd") for role in ("fixed", "moving")]
        measure_seconds(images, 2)  # loads the kernels
        # The two counts alternate, so that a drift of the machine's speed affects both.
        runs = np.array([[measure_seconds(images, count) for count in (1, 2)] for _ in range(_REPEAT_COUNT)])
        return name, *map(float, np.median(runs, axis=0)), float(np.median(runs[:, 0] / runs[:, 1]))

    print_table("Threads", ["", "One thread, s", "Two threads, s", "Ratio"], map(measure_row, _CASES))
