"""Runs those methods of a result in the worker that need numba or its scans, which Slicer's own Python lacks."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

from lungreg.tasks.result import Result

from .retention import NotInProcessError

type RemoteCall = Callable[[Any, str, Any], Any]  # takes the result, a member's name, and (data, options) or None

_patchedClasses: set[type] = set()


def _wrapMember(function: Callable[..., Any], name: str, isMethod: bool, callRemotely: RemoteCall) -> Any:
    @functools.wraps(function)
    def call(self: Any, *data: Any, **options: Any) -> Any:
        try:
            return function(self, *data, **options)
        except ModuleNotFoundError as error:
            if (error.name or "").partition(".")[0] not in ("numba", "llvmlite"):
                raise
        except NotInProcessError:
            pass
        return callRemotely(self, name, (data, options) if isMethod else None)

    return call


def enableForwarding(resultClass: type, callRemotely: RemoteCall) -> None:
    """Make each public method and property of `resultClass` fall back on `callRemotely` if it cannot run here."""
    for base in {each for each in resultClass.__mro__ if issubclass(each, Result)} - _patchedClasses:
        _patchedClasses.add(base)
        for name, member in list(vars(base).items()):
            if name.startswith("_") or name in base.__dataclass_fields__:
                continue
            if isinstance(member, FunctionType):
                setattr(base, name, _wrapMember(member, name, True, callRemotely))
            elif isinstance(member, functools.cached_property):
                member.func = _wrapMember(member.func, name, False, callRemotely)
            elif isinstance(member, property) and member.fget:
                setattr(base, name, member.getter(_wrapMember(member.fget, name, False, callRemotely)))
