"""Limits the OpenBLAS of numpy and scipy to one thread for the duration of a task. It imports without numba.

A threaded product sums in another order, which an iterative fit amplifies, and its threads spin beside those of the
thread pool. Another BLAS, such as Apple's Accelerate, is left as it is.
"""

import ctypes
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import numpy as np
import scipy

_PREFIXES, _SUFFIXES = ("scipy_openblas", "openblas"), ("64_", "")
_lock = threading.Lock()
_original_counts: list[list[int]] = []  # one entry for each open context


@cache
def _find_thread_controls() -> list[tuple[Callable[[], int], Callable[[int], None]]]:
    """Return the getter and the setter of the thread count of each OpenBLAS that the wheels bundle."""
    controls: list[tuple[Callable[[], int], Callable[[int], None]]] = []
    for package in (Path(np.__file__).parent, Path(scipy.__file__).parent):
        for path in (*package.with_suffix(".libs").glob("*openblas*"), *package.glob(".dylibs/*openblas*")):
            with suppress(OSError):
                library = ctypes.CDLL(str(path))
                names = [f"{prefix}_{{}}_num_threads{suffix}" for prefix in _PREFIXES for suffix in _SUFFIXES]
                names = [name for name in names if hasattr(library, name.format("set"))]
                controls += [(library[name.format("get")], library[name.format("set")]) for name in names[:1]]
    return controls


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Set one thread, and restore the counts when the last of any concurrent contexts ends."""
    controls = _find_thread_controls()
    with _lock:
        _original_counts.append([get_count() for get_count, _ in controls])
        for _, set_count in controls:
            set_count(1)
    try:
        yield
    finally:
        with _lock:
            for (_, set_count), count in zip(controls, _original_counts.pop(), strict=True):
                set_count(count)
