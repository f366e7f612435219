"""Keeps the scans of recent registrations in the worker, since Slicer's own Python cannot import their classes."""

import uuid
from typing import Any

from lungreg import LungregError

_MAX_REQUEST_COUNT = 3  # a pair of downsampled scans takes tens of megabytes
_objectsByRequest: dict[str, dict[str, Any]] = {}  # by key; the oldest request is first


class NotInProcessError(LungregError):
    """A `Handle` was used in place of its object."""


class Handle:
    """Refers to a retained object that this process does not have. Reading any attribute but `key` raises."""

    def __init__(self, key: str) -> None:
        self.key = key

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise NotInProcessError(
            "The worker no longer has this registration's scans, which the verdict and the error bound need; "
            "repeat the task, or pass the structures and the dose to it."
        )


def retainObject(value: Any, request: str) -> str:
    """Return the key of `value`, which is retained until `_MAX_REQUEST_COUNT` later requests have retained objects."""
    if isinstance(value, Handle):
        return value.key
    for objects in _objectsByRequest.values():
        if key := next((key for key, each in objects.items() if each is value), None):
            return key
    _objectsByRequest.setdefault(request, {})[key := uuid.uuid4().hex] = value
    if len(_objectsByRequest) > _MAX_REQUEST_COUNT:
        del _objectsByRequest[next(iter(_objectsByRequest))]
    return key


def findObject(key: str) -> Any:
    """Return the object with `key` if this process retains it, else a `Handle`."""
    return next((objects[key] for objects in _objectsByRequest.values() if key in objects), Handle(key))
