"""Tasks as generators that yield their progress, for scripts and panels alike.

A script's call runs the generator to its end; a panel advances it from a timer. Closing it cancels
the task. Long work on nodes must stay in the main thread, and calls `handleEvents` periodically.
"""

import functools
import inspect
import re
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path
from typing import Any, ClassVar

import slicer

type Status = tuple[float, str]  # the completed fraction, and the stage's name
type Steps[Result] = Generator[Status, None, Result]

_POLL_SECONDS = 0.01
_STATUS_MILLISECONDS = 500
_EVENT_INTERVAL_SECONDS = 0.08  # below the threshold of perceptible delay


def _iterNodes(value: Any) -> Iterator[Any]:
    if isinstance(value, slicer.vtkMRMLNode):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iterNodes(item)


class Exported(Exception):
    """Ends a job with an `exportDirectory` once its files are written, before it adds any node."""


class Job[Result]:
    """A running task. Closing the scene cancels it."""

    current: ClassVar[Any] = None  # the job whose generator is executing

    def __init__(self, steps: Steps[Result], arguments: dict[str, Any] | None = None) -> None:
        self.arguments = arguments or {}  # of the logic's method, by name
        self.command = ""  # the core's task, once it has been started
        self.inputRecords: list[Any] = []  # the state of the input nodes when the task read them
        self.exportDirectory: Path | None = None  # if it is set, the job only writes the task's files there
        self.status: Status = (0.0, "Starting")
        self.result: Result | None = None
        self.isImporting = False  # its result, which Cancel no longer interrupts
        self.userNodes: set[Any] = set()  # added to the scene while this job handled events
        self._steps = steps
        self._nextEventTime = 0.0
        self._isCancelled = False
        self._scene = slicer.mrmlScene
        self._observer = self._scene.AddObserver(self._scene.StartCloseEvent, lambda *_: self.cancel())

    def listInputNodes(self) -> list[tuple[str, Any]]:
        """Return each node among the arguments, with its argument's name. Those named "output..." are no inputs."""
        inputs = {name: value for name, value in self.arguments.items() if not name.startswith("output")}
        return [(name, node) for name, value in inputs.items() for node in _iterNodes(value)]

    def advance(self) -> bool:
        """Run the generator to its next yield, and return whether it continues. Raises the task's error."""
        self._raiseIfCancelled()
        outerJob, Job.current = Job.current, self
        self._nextEventTime = time.monotonic() + _EVENT_INTERVAL_SECONDS
        try:
            self.status = next(self._steps)
            return True
        except StopIteration as stop:
            self.result = stop.value
        except BaseException:
            self.cancel()
            raise
        finally:
            Job.current = outerJob
        self._scene.RemoveObserver(self._observer)
        return False

    def _raiseIfCancelled(self) -> None:
        if self._isCancelled:
            from lungreg import Cancelled

            self.cancel()
            raise Cancelled("The task was cancelled.")

    def handleEvents(self) -> None:
        """Process pending GUI events, at most once per interval. Raises `Cancelled` if one cancels the job."""
        if time.monotonic() < self._nextEventTime:
            return
        initialNodes, Job.current = set(self._scene.GetNodes()), None
        slicer.app.processEvents()
        Job.current = self
        self.userNodes |= set(self._scene.GetNodes()) - initialNodes
        self._raiseIfCancelled()
        self._nextEventTime = time.monotonic() + _EVENT_INTERVAL_SECONDS

    def cancel(self) -> None:
        """Close the generator; if it is executing, it stops at its next `handleEvents` or yield."""
        self._isCancelled = True
        self._scene.RemoveObserver(self._observer)
        if not self._steps.gi_running:  # type: ignore[attr-defined]
            self._steps.close()


def handleEvents() -> None:
    """Call `Job.handleEvents` of the executing job, if there is one."""
    if Job.current is not None:
        Job.current.handleEvents()


def iterWithEvents[Item](items: Iterable[Item]) -> Iterator[Item]:
    """Yield `items`, with a call of `handleEvents` before each."""
    for item in items:
        handleEvents()
        yield item


def _createJob(task: Callable[..., Steps[Any]], data: tuple[Any, ...], options: dict[str, Any]) -> Job[Any]:
    return Job(task(*data, **options), dict(zip(inspect.signature(task).parameters, data, strict=False)) | options)


def blocking[Result](task: Callable[..., Steps[Result]]) -> Callable[..., Result]:
    """Turn a logic's generator into a blocking call that takes `progress=` and keeps the GUI responsive."""

    @functools.wraps(task)
    def call(*data: Any, progress: Callable[[float, str], object] | None = None, **options: Any) -> Any:
        job = _createJob(task, data, options)
        try:
            while job.advance():
                if progress is not None:
                    progress(*job.status)
                slicer.util.showStatusMessage(f"{job.status[1]} ({job.status[0]:.0%})", _STATUS_MILLISECONDS)
                slicer.app.processEvents()
                time.sleep(_POLL_SECONDS)
        finally:
            job.cancel()
        return job.result

    return call


def startJob(method: Any, /, *data: Any, **options: Any) -> Job[Any]:
    """Start a logic's `blocking` `method` without waiting for it."""
    return _createJob(method.__wrapped__, (method.__self__, *data), options)


def toSnakeCase(name: str) -> str:
    """Convert the name of a task's option from Slicer's form to the core's: fixedMask to fixed_mask."""
    return re.sub(r"(?<=[a-z0-9])([A-Z])", r"_\1", name).lower()
