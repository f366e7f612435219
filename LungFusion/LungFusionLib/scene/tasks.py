"""Runs any task of the core on nodes. The task's declaration selects the reader for each option."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import slicer

from lungreg.commands import TASKS
from lungreg.tasks.declaration import Task

from ..jobs import Exported, Job, Steps, toSnakeCase
from ..worker import client
from . import dependencies, frames, inputs, models, shapes
from .sequences import Series


def _createSeriesReader(reader: Callable[[Any, str], Any]) -> Callable[[Any, str], Any]:
    return lambda selection, title: Series(selection, title).read(reader)


_READERS: dict[str, Callable[[Any, str], Any]] = {
    "image": inputs.readVolume,
    "images": _createSeriesReader(inputs.readVolume),
    "mask": inputs.readMask,
    "structures": shapes.readStructures,
    "shape": shapes.readShape,
    "points": inputs.readPointList,
    "structures by phase": _createSeriesReader(shapes.readStructures),
    "points by phase": _createSeriesReader(inputs.readPointList),
    "model": lambda node, _title: models.readModel(node),
}


def filterNodes(*values: Any) -> list[Any]:
    """Return the nodes among `values` and within their lists and tuples."""
    items = [item for v in values for item in (v if isinstance(v, list | tuple) else [v])]
    return [item for item in items if isinstance(item, slicer.vtkMRMLNode)]


def _readArgument(task: Task, name: str, value: Any) -> Any:
    """Convert nodes to the core's objects. A path is made absolute, and any other `value` is returned as it is."""
    option = next((o for o in task.options.values() if o.parameter == name), None)
    kind, isMissing = (option.spec.kind if option else "", option and option.required and value is None)
    if kind and isinstance(value, str | os.PathLike):
        return Path(value).absolute()
    if kind in _READERS and (isMissing or filterNodes(value)):
        title = "The CT" if name == "ct" else f"The {name.replace('_', ' ')}" + " image" * (kind == "image")
        return _READERS[kind](value, title)
    return value


def _checkInputNodes(job: Job[Any]) -> None:
    """Refuse input nodes that are out of date or in the wrong frame, and record the state of the others."""
    inputNodes = job.listInputNodes()
    dependencies.requireUpToDate([node for _name, node in inputNodes])
    frames.requireConsistentFrames(inputNodes)
    job.inputRecords = dependencies.describeInputs(inputNodes)


def runTask(command: str, *, prepare: Callable[[Any], Any] | None = None, **options: Any) -> Steps[Any]:
    """Run the task `command` in the worker, and return its result with the outputs and report computed.

    `options` are in camelCase; None and empty lists are omitted. With `folder`, the command's files are
    also written into that directory, and with `overwrite` they replace an earlier run's. `prepare`
    takes the core's keyword arguments once the nodes have been read, and returns those to use.
    """
    directory, overwrite = options.pop("folder", None), options.pop("overwrite", False)
    if (job := Job.current) is not None:
        job.command = command
        _checkInputNodes(job)
        if job.exportDirectory:  # callbacks add nodes
            directory, options = job.exportDirectory, {k: v for k, v in options.items() if not callable(v)}
    arguments = {}
    for key, value in options.items():
        argument = _readArgument(TASKS[command], toSnakeCase(key), value)
        if not (argument is None or (isinstance(argument, list | tuple) and not argument)):
            arguments[toSnakeCase(key)] = argument
    TASKS[command].describe_call((), arguments)  # refuses an unknown option here, not in the worker
    output = directory and (Path(directory).absolute(), overwrite)
    result = yield from client.call(command, prepare(arguments) if prepare else arguments, output=output)
    if job and job.exportDirectory:
        raise Exported
    return result
