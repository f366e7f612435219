"""Runs a command. Exit status: 0 done, 1 a failed verdict, 2 bad input or no output, 130 interrupted."""

import gc
import os
import signal
import sys
from collections.abc import Sequence

from lungreg.core.errors import Cancelled, LungregError

from .arguments import parse_arguments


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line `argv`, by default that of the process, and return the exit status."""
    arguments = parse_arguments(sys.argv[1:] if argv is None else argv)
    try:
        from .terminal import run_command  # after parsing, so that --help loads no numerics

        return run_command(arguments)
    except (KeyboardInterrupt, Cancelled):
        print("lungreg: cancelled.", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as under `| head`; the files are written before anything is printed
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except LungregError as error:
        print(f"lungreg: {error}", file=sys.stderr)
    except MemoryError:
        print("lungreg: There is not enough memory; crop or resample the images.", file=sys.stderr)
    return 2


def entry_point() -> None:
    """The console script."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that partial output is removed
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    # Garbage collection among the libraries' objects, while they load and again at exit, costs 0.2 s.
    gc.set_threshold(100_000)
    status = main()
    gc.freeze()
    sys.exit(status)
