"""The exceptions that front ends show as one sentence, without a traceback."""

import math
import re
from collections.abc import Iterable

# Unicode noncharacters, which are reserved for a program's internal use.
_PRIVATE_START, _PRIVATE_END = "\ufdd0", "\ufdd1"
_DELIMITERS = re.compile(f"[{_PRIVATE_START}{_PRIVATE_END}]")
_PRIVATE_SPAN = re.compile(f"{_PRIVATE_START}[^{_PRIVATE_END}]*{_PRIVATE_END}")


def mark_private(text: str) -> str:
    """Mark `text` from a file's header, for use in the message of a `LungregError`.

    It appears in `str(error)`, and is omitted from `error.public_message`.
    """
    return f"{_PRIVATE_START}{_DELIMITERS.sub('', text)}{_PRIVATE_END}"


class LungregError(Exception):
    """Base of every error that lungreg raises on purpose.

    `public_message` is the message without text from a file's header, which may identify a patient.
    Use it wherever an error is written to a file. `options` are the names of the task's parameters that the
    remedy refers to, for a front end that labels them differently.
    """

    def __init__(self, message: object = "", *, options: Iterable[str] = ()) -> None:
        super().__init__(_DELIMITERS.sub("", str(message)))
        self.options = tuple(options)
        self.public_message = _PRIVATE_SPAN.sub("", str(message))


class InputError(LungregError, ValueError):
    """An input cannot be used. The message names the input and the remedy."""


class Cancelled(LungregError):
    """Raise this from a `progress` callback to stop a task."""

    finished: object = None  # the partial result of a task that works in steps


def require_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    """Raise `InputError` unless `value` is in `choices`. `name` starts the message."""
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")


def require_range(name: str, value: float, low: float, high: float = math.inf) -> None:
    """Raise `InputError` unless `value` is finite and from `low` to `high`. `name` starts the message."""
    if not (low <= value <= high and math.isfinite(value)):
        limits = f"at least {low:g}" if high == math.inf else f"between {low:g} and {high:g}"
        raise InputError(f"{name} must be {limits}, not {value}.")
