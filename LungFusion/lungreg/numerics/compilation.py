"""Compilation of numba kernels, and its progress report.

A kernel is serial, releases the GIL and processes the slices `start:stop`, which `thread_pool.run_parallel`
distributes. This compiles several times faster than `prange` and needs neither TBB nor OpenMP, which can conflict with
Slicer's.
"""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import numba
import numpy as np
from numba.core import event

from lungreg.core.progress import ProgressCallback

ZERO, HALF, ONE = (np.float32(value) for value in (0, 0.5, 1))  # a literal would promote a kernel to float64
# NaN marks missing data, so the fastmath flags that assume finite values are off.
_OPTIONS: dict[str, Any] = {"fastmath": {"contract", "reassoc", "arcp", "nsz"}, "error_model": "numpy", "nogil": True}


# numba invalidates its cache only when a kernel's file changes, so the checksum of these is part of its name.
_HELPER_FILES = ("compilation.py", "simd.py", "interpolation.py", "fields.py")
_HELPERS_CHECKSUM = zlib.crc32(b"".join(Path(__file__).with_name(n).read_bytes() for n in _HELPER_FILES))


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Decorate a function for compilation by numba, with a disk cache and without the GIL."""
    function.__qualname__ += f"_{_HELPERS_CHECKSUM:08x}"
    try:
        return cast(Function, numba.njit(cache=True, **_OPTIONS)(function))
    except RuntimeError:  # no writable cache directory, so it is compiled in every process
        return cast(Function, numba.njit(**_OPTIONS)(function))


def inlined[Function: Callable[..., Any]](function: Function) -> Function:
    """Decorate a helper of kernels, which is compiled into each caller."""
    return cast(Function, numba.njit(forceinline=True, **_OPTIONS)(function))


class _CompilationListener(event.Listener):
    """A progress callback that annotates the stages in which numba compiles."""

    def __init__(self, callback: ProgressCallback) -> None:
        self._callback, self._fraction, self._stage = callback, 0.0, ""
        self._compiling_stages: set[str] = set()

    def __call__(self, fraction: float, stage: str) -> None:
        self._fraction, self._stage = fraction, stage
        self._callback(fraction, stage + " (compiling, only this once)" * (stage in self._compiling_stages))

    def on_start(self, _: Any) -> None:
        if self._stage not in self._compiling_stages:
            self._compiling_stages.add(self._stage)
            self(self._fraction, self._stage)

    def on_end(self, _: Any) -> None:
        pass


@contextmanager
def report_compilation(callback: ProgressCallback) -> Iterator[ProgressCallback]:
    """Yield `callback`, wrapped to annotate each stage in which numba compiles. Any thread may call it."""
    with event.install_listener("numba:compile", listener := _CompilationListener(callback)):
        yield listener
