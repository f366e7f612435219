"""Slicer's side of the worker: one PythonSlicer process, kept alive between tasks."""

import contextlib
import json
import logging
import os
import re
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import slicer

from lungreg import InputError, LungregError

from ..jobs import Status, Steps, blocking, handleEvents
from . import installer
from .exchange import MEMBER_REQUEST, Exchange
from .forwarding import enableForwarding

_BOOTSTRAP = (
    "import json, os, sys; sys.path[:0] = json.loads(os.environ['LUNGFUSION_PATH']); "
    "from LungFusionLib.worker.server import serve; serve()"
)
_STDERR_TAIL_BYTES = 8000
_SIGKILL_STATUSES = (-9, 128 + 9, 1)  # as Python, a shell and Slicer's launcher report it; the last for any signal


class _Worker:
    def __init__(self) -> None:
        self.process: subprocess.Popen[bytes] | None = None
        self.isBusy = False
        self._stderrFile: Any = None

    def start(self) -> None:
        if self.process is not None and self.process.poll() is None:
            return
        self.stop()
        directories = [installer.getPackageDirectory(), Path(__file__).resolve().parents[2]]
        environment = {
            "NUMBA_CACHE_DIR": os.path.join(slicer.app.cachePath, "LungFusion"),
            **os.environ,
            "LUNGFUSION_PATH": json.dumps([str(directory) for directory in directories if directory]),
        }
        self._stderrFile = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = installer.startPython(
            ["-P", "-X", "faulthandler", "-c", _BOOTSTRAP],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=self._stderrFile,
        )

    def stop(self) -> None:
        if self.process is not None:
            installer.stopPython(self.process)
            self._stderrFile.close()
        self.process = None

    def _createExitError(self, status: int) -> LungregError:
        """Describe an early exit. Only SIGKILL, whose usual cause is a memory shortage, leaves no traceback."""
        self._stderrFile.seek(0)
        stderr = self._stderrFile.read()[-_STDERR_TAIL_BYTES:].decode(errors="replace").strip()
        logging.error("LungFusion's worker ended with status %s:\n%s", status, stderr)
        causes = re.findall(r"(?m)^(?:Fatal Python error|[\w.]*(?:Error|Exception))\b.*", stderr)
        if not causes and status in _SIGKILL_STATUSES:
            remedy = "as it does when memory runs out; free some, or crop the images"
            return LungregError(f"The system stopped the worker process, {remedy}.")
        cause = causes[-1].strip() if causes else f"status {status}"
        return LungregError(f"The worker process ended early ({cause}); Slicer's error log has the details.")

    def sendRequest(self, exchange: Exchange, callbacks: dict[str, Callable[..., object]]) -> Steps[Any]:
        """Send the request in the directory of `exchange`, yield its progress, and return its result."""
        process, directory = self.process, exchange.directory
        assert process is not None
        assert process.stdin is not None
        status: Status = (0.0, "Starting")
        pending, isIdle = "", False
        try:
            with (directory / "replies").open("x+", encoding="ascii") as replies:
                with contextlib.suppress(OSError):  # a dead worker is reported below
                    process.stdin.write(json.dumps(str(directory)).encode() + b"\n")
                    process.stdin.flush()
                while True:
                    isAlive = process.poll() is None
                    *lines, pending = (pending + replies.read()).split("\n")
                    for kind, packed, options in map(json.loads, lines):
                        value = exchange.unpack(packed)
                        isIdle = kind in ("result", "input_error", "error")
                        if kind == "result":
                            return value
                        if isIdle:
                            raise (InputError if kind == "input_error" else LungregError)(value, options=options)
                        if kind == "progress":
                            status = value
                        elif kind == "log":
                            logging.error(value)
                        else:
                            callbacks[value[0]](*value[1])
                    if not isAlive:
                        raise self._createExitError(process.returncode)
                    yield status
        finally:
            if not isIdle:
                self.stop()


worker = _Worker()


def startEarly() -> None:
    """Start the worker before its first task, unless numba has yet to be installed."""
    if installer.isInstalled():
        with contextlib.suppress(LungregError, OSError):  # Apply will report it
            worker.start()


@blocking
def _callMember(result: Any, name: str, arguments: Any) -> Steps[Any]:
    """Return a property of `result`, or call its method with the (data, options) `arguments`, in the worker."""
    return (yield from call(MEMBER_REQUEST, {"result": result, "name": name, "arguments": arguments}))


def call(task: str, arguments: dict[str, Any], *, output: tuple[Path, bool] | None = None) -> Steps[Any]:
    """Run the command `task`, or a function of `examples`, in the worker. Callable `arguments` are called in Slicer.

    `output` is the directory for the command's files, and whether to overwrite an earlier run's.
    """
    callbacks = {key: value for key, value in arguments.items() if callable(value)}
    data = {key: value for key, value in arguments.items() if key not in callbacks}
    if worker.isBusy:
        raise LungregError("Another LungFusion task is running; wait for it or cancel it.")
    worker.isBusy = True
    temporaryPath = slicer.app.temporaryPath
    try:
        yield from installer.ensureNumba()
        worker.start()
        with tempfile.TemporaryDirectory(prefix="LungFusion-", dir=temporaryPath, ignore_cleanup_errors=True) as name:
            exchange = Exchange(Path(name), handleEvents, lambda kind: enableForwarding(kind, _callMember))
            request = exchange.pack((task, data, list(callbacks), output))
            (exchange.directory / "request").write_text(json.dumps(request), "ascii")
            return (yield from worker.sendRequest(exchange, callbacks))
    except OSError as error:
        raise LungregError(
            f"Slicer's temporary directory {temporaryPath} cannot be used: {error.strerror or 'the disk is full'}."
        ) from error
    finally:
        worker.isBusy = False
