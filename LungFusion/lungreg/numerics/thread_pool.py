"""The thread pool that kernels, independent jobs and file operations share. It imports without numba.

The calling thread takes part in every job and waits only for workers that have started, so nested calls cannot
deadlock. No result depends on the thread count.
"""

import itertools
import operator
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from typing import Any

from lungreg.core.errors import Cancelled
from lungreg.core.progress import Progress

_MIN_STEPS_PER_THREAD = 30_000
_CHUNKS_PER_THREAD = 3
_MAX_CONCURRENT_JOBS = 4  # each may hold a copy of a volume
_PIPELINE_DEPTH = 2
_SLAB_VOXELS = 2_000_000  # fewer repeat more of the overlap, and more allocate larger temporary arrays


@cache
def get_thread_count() -> int:
    """Return NUMBA_NUM_THREADS if it is set, else the number of cores that this process may use."""
    requested = os.environ.get("NUMBA_NUM_THREADS", "").strip()
    if requested.isdecimal():
        return max(int(requested), 1)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def _get_executor() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(get_thread_count() - 1, 1), thread_name_prefix="lungreg")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_get_executor.cache_clear)  # a forked process inherits no threads


def map_parallel[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], *, max_threads: int | None = None
) -> list[Result]:
    """Return `[function(item) for item in items]`, computed on at most `max_threads` threads.

    The calling thread computes the first item. After an exception or an interrupt no further item starts, and the
    running ones finish. If several items raise, the exception of the first in `items` propagates.
    """
    pending = deque(enumerate(items))
    results: list[Any] = [None] * len(pending)
    errors: dict[int, Exception] = {}

    def process_pending(reserved: list[tuple[int, Item]]) -> None:
        while True:
            try:
                index, item = reserved.pop() if reserved else pending.popleft()
            except IndexError:
                return
            try:
                results[index] = function(item)
            except Exception as error:
                errors[index] = error
                pending.clear()

    thread_count = min(get_thread_count(), len(pending), max_threads or len(pending))
    first = [pending.popleft()] if pending else []
    workers = [_get_executor().submit(process_pending, []) for _ in range(thread_count - 1)]
    try:
        process_pending(first)
    finally:
        pending.clear()
        started = [worker for worker in workers if not worker.cancel()]
        wait(started)
    for worker in started:
        worker.result()
    if errors:
        raise errors.pop(min(errors))
    return results


def run_parallel(function: Callable[..., None], count: int, steps: int, *arguments: Any) -> None:
    """Call the kernel `function(start, stop, *arguments)` on chunks that partition `range(count)`.

    `steps` estimates the total work, normally in voxels; a small job runs on the calling thread alone.
    """
    thread_count = min(get_thread_count(), count, steps // _MIN_STEPS_PER_THREAD)
    if thread_count <= 1:
        function(0, count, *arguments)
        return
    size = -(-count // (thread_count * _CHUNKS_PER_THREAD))
    starts = range(0, count, size)
    map_parallel(lambda start: function(start, min(start + size, count), *arguments), starts, max_threads=thread_count)


def run_on_slabs(function: Callable[[slice], None], layer_count: int, voxel_count: int, min_layers: int = 1) -> None:
    """Call `function` on slices that partition `range(layer_count)`, for a job that reads `voxel_count` voxels.

    Array code then runs on all threads, and allocates no temporary array of the whole volume's size.
    """
    size = max(min_layers, _SLAB_VOXELS * layer_count // max(voxel_count, 1))
    map_parallel(function, [slice(start, min(start + size, layer_count)) for start in range(0, layer_count, size)])


def run_concurrently[Result](jobs: Iterable[Callable[[], Result]]) -> list[Result]:
    """Return the results of memory-intensive jobs, such as file operations, of which at most four run at once."""
    return map_parallel(operator.call, jobs, max_threads=_MAX_CONCURRENT_JOBS)


def run_both[First, Second](first: Callable[[], First], second: Callable[[], Second]) -> tuple[First, Second]:
    """As `run_concurrently`, for two jobs with different result types."""
    results: list[Any] = run_concurrently([first, second])
    return results[0], results[1]


def run_pipelined[Result](jobs: Sequence[Callable[[Progress], Result]]) -> Generator[Result, None, None]:
    """Yield the results in order while two jobs run, so that one computes while the other reads or holds the GIL.

    Job `n + 2` starts only when job `n` has finished. Closing the generator cancels the running jobs through their
    `Progress`. The jobs have dedicated threads: in the shared pool they would displace their own kernels.
    """
    closed = threading.Event()

    def raise_if_closed(*_: object) -> None:
        if closed.is_set():
            raise Cancelled

    with ThreadPoolExecutor(_PIPELINE_DEPTH) as executor:
        try:
            submitted = (executor.submit(job, Progress(raise_if_closed)) for job in jobs)
            running = deque(itertools.islice(submitted, _PIPELINE_DEPTH))
            while running:
                result = running.popleft().result()
                running.extend(itertools.islice(submitted, 1))
                yield result
        finally:
            closed.set()
