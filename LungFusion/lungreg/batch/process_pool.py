"""An executor in which a killed process fails only its current call."""

import multiprocessing
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

from lungreg.core.errors import LungregError


def _run_worker_loop(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the batch passes Ctrl+C on, once
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that partial output is removed
    with suppress(EOFError, OSError, KeyboardInterrupt):
        while True:
            pipe.send(pipe.recv()())


class IsolatedProcessPool(ThreadPoolExecutor):
    """Each thread sends its calls to a dedicated process, and replaces that process if it dies.

    In a ProcessPoolExecutor, one case that is killed for lack of memory would fail all others.
    """

    def __init__(self, worker_count: int) -> None:
        super().__init__(worker_count)
        self._thread_state = threading.local()
        self._processes: list[BaseProcess] = []
        self._lock = threading.Lock()
        self._is_closed = False

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return super().submit(self._call_in_process, partial(function, *args, **kwargs))

    def _start_process(self) -> Any:
        context = multiprocessing.get_context("spawn")
        parent_end, child_end = context.Pipe()
        with self._lock, child_end:
            if self._is_closed:
                raise LungregError("The batch has ended.")
            process = context.Process(target=_run_worker_loop, args=(child_end,), daemon=True)
            process.start()
            self._processes.append(process)
        return parent_end

    def _call_in_process(self, call: Callable[[], Any]) -> Any:
        if getattr(self._thread_state, "pipe", None) is None:
            self._thread_state.pipe = self._start_process()
        try:
            self._thread_state.pipe.send(call)
            return self._thread_state.pipe.recv()
        except (EOFError, OSError) as error:
            self._thread_state.pipe = None
            raise LungregError(
                "Its process was killed, perhaps for lack of memory; crop or resample the images, or lower --jobs."
            ) from error

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._is_closed = True
        for process in self._processes:
            process.terminate()
        self.shutdown(cancel_futures=True)
        for process in self._processes:
            process.join()
