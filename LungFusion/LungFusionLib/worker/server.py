"""The worker's main loop. Each line of its standard input names a directory that holds a request.

Replies are lines appended to a file in that directory, which Slicer can poll without a thread.
"""

import contextlib
import importlib
import json
import os
import queue
import shutil
import threading
import traceback
from pathlib import Path
from typing import Any

from lungreg import InputError, LungregError
from lungreg.commands import TASKS
from lungreg.core.progress import Progress
from lungreg.tasks.execution import run_to_files

from .exchange import MEMBER_REQUEST, Exchange

_COMPUTATION_FRACTION = 0.55  # of the progress bar; a registration's outputs and report take the rest of its time


def _run(name: str, arguments: dict[str, Any], output: Any, progress: Progress) -> Any:
    """Run the command `name`, or a function of `examples`. `output` is that of `client.call`."""
    if name == MEMBER_REQUEST:
        member = getattr(arguments["result"], arguments["name"])
        return member(*call[0], **call[1]) if (call := arguments["arguments"]) else member
    if name not in TASKS:
        from . import examples

        return getattr(examples, name)(**arguments, progress=progress)
    task = TASKS[name]
    if output:
        result = run_to_files(task, arguments, output[0], overwrite=output[1], progress=progress)
    else:
        result = task.function(**arguments, progress=progress.start_stage(0, _COMPUTATION_FRACTION))
    for index, attribute in enumerate(result.COMPUTED):
        if not output:
            fraction = _COMPUTATION_FRACTION + (1 - _COMPUTATION_FRACTION) * index / len(result.COMPUTED)
            progress(fraction, "Making the report" if attribute == "report" else "Making the outputs")
        getattr(result, attribute)
    return result


def _handleRequest(directory: Path) -> None:
    exchange = Exchange(directory)
    with (directory / "replies").open("a", encoding="ascii", buffering=1) as replies:

        def sendReply(kind: str, value: Any, options: tuple[str, ...] = ()) -> None:
            replies.write(json.dumps([kind, exchange.pack(value), options]) + "\n")

        try:
            from lungreg.numerics.compilation import report_compilation

            request = exchange.unpack(json.loads((directory / "request").read_text("ascii")))
            name, arguments, callbacks, output = request
            for callback in callbacks:
                arguments[callback] = lambda *values, key=callback: sendReply("callback", (key, values))
            with report_compilation(lambda *status: sendReply("progress", status)) as progress:
                result = _run(name, arguments, output, Progress(progress))
            sendReply("result", result)
        except LungregError as error:
            sendReply("input_error" if isinstance(error, InputError) else "error", str(error), error.options)
        except MemoryError:
            sendReply("error", "There is not enough memory; crop or resample the images.")
        except OSError as error:
            for file in directory.glob("*.npy"):  # frees disk space for the reply
                file.unlink()
            sendReply("error", f"The worker cannot use its temporary directory: {error.strerror or error}.")
        except Exception as error:
            sendReply("log", traceback.format_exc())
            sendReply("error", f"The task stopped on {type(error).__name__}: {error}")


def serve() -> None:
    """Handle requests until the standard input closes."""
    directories: queue.Queue[Path] = queue.Queue()

    # On Windows, loading a library stalls while a thread waits on the standard input; so wait on a copy.
    requests = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def readRequests() -> None:
        directory, pending = None, b""
        while chunk := os.read(requests, 4096):
            *lines, pending = (pending + chunk).split(b"\n")
            for line in lines:
                directories.put(directory := Path(json.loads(line)))
        # The input closes when Slicer quits or crashes: leave no images behind.
        if directory is not None:
            shutil.rmtree(directory, ignore_errors=True)
        os._exit(0)

    threading.Thread(target=readRequests, daemon=True).start()
    with contextlib.suppress(ImportError):  # the first task will report it
        for module in ("registration.pipeline", "fusion.pipeline"):  # preload while the user selects inputs
            importlib.import_module(f"lungreg.{module}")
    while True:
        _handleRequest(directories.get())
