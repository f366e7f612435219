"""A task is its public function. Flags, batch columns and tooltips follow from its signature and docstring."""

from __future__ import annotations

import functools
import inspect
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, is_dataclass, replace
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, TypeAliasType, Union, cast, get_args, get_origin

from lungreg.core.errors import Cancelled, require_choice

from .kinds import ArgumentSpec

_CALLBACK_NAME = re.compile(r"progress|on_\w+")


@dataclass(frozen=True)
class Option:
    """One flag of a command, and one column of a batch."""

    parameter: str
    help: str
    default: Any
    spec: ArgumentSpec  # with `name`, `value_type` and `nargs` resolved
    choices: tuple[str, ...] = ()
    positional: bool = False
    parent: tuple[str, Callable[..., Any]] | None = None  # the argument of which it is a field, and its factory

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def required(self) -> bool:
        return self.positional or self.default is inspect.Parameter.empty

    @property
    def is_path(self) -> bool:
        return self.spec.value_type is Path

    def build_value(self, tokens: Any) -> Any:
        """The argument, from its converted command-line tokens. A switch that is set inverts the default."""
        if self.spec.nargs == 0:
            return (not self.default) if tokens else self.default
        gather = self.spec.gather or (lambda value: value)
        return list(map(gather, tokens)) if self.spec.is_repeatable else gather(tokens)


def parse_parameter_docs(function: Callable[..., Any]) -> dict[str, str]:
    """The description of each parameter, from the Parameters section of a numpydoc docstring."""
    section = (inspect.getdoc(function) or "").partition("Parameters\n----------\n")[2]
    entries = re.findall(r"(?m)^(\w.*)\n((?:    .*\n?)+)", section.partition("\n\n")[0])
    return {name: " ".join(text.split()) for names, text in entries for name in names.split(", ")}


def _flatten_annotation(annotation: Any) -> Iterator[Any]:
    """Argument specs and types, outermost first, without the unions around them."""
    if isinstance(annotation, TypeAliasType):
        yield from _flatten_annotation(annotation.__value__)
    elif get_origin(annotation) is Annotated:
        yield from reversed(annotation.__metadata__)
        # An input kind's types are imported only by type checkers, and its spec is complete.
        is_input_kind = any(spec.kind for spec in annotation.__metadata__)
        yield from [Path] if is_input_kind else _flatten_annotation(annotation.__origin__)
    elif get_origin(annotation) in (Union, UnionType):
        for member in get_args(annotation):
            yield from _flatten_annotation(member)
    else:
        yield annotation


def _infer_spec(annotation: Any) -> tuple[ArgumentSpec, tuple[str, ...]]:
    """The spec and the choices of a switch, a number, a string, a literal, or a sequence of those."""
    origin, members = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return ArgumentSpec(value_type=str, nargs=1), members
    if origin in (Sequence, tuple):
        spec, choices = _infer_spec(next(_flatten_annotation(members[0])))
        return replace(spec, nargs=len(members) if origin is tuple else "+"), choices
    return ArgumentSpec(value_type=annotation, nargs=int(annotation is not bool)), ()


def _iter_options(function: Callable[..., Any]) -> Iterator[Option]:
    descriptions = parse_parameter_docs(function)
    for name, parameter in inspect.signature(function).parameters.items():
        if _CALLBACK_NAME.fullmatch(name):
            continue
        # One by one, since the return type and the callbacks' types are imported only by type checkers.
        items = list(_flatten_annotation(eval(parameter.annotation, function.__globals__)))
        spec, choices = _infer_spec(next(item for item in items if not isinstance(item, ArgumentSpec)))
        for override in reversed([item for item in items if isinstance(item, ArgumentSpec)]):
            spec = replace(spec, **{k: v for k, v in vars(override).items() if v != getattr(ArgumentSpec, k)})
        if spec.factory is not None:
            yield from (replace(part, parent=(name, spec.factory)) for part in _iter_options(spec.factory))
            continue
        # A switch that is on by default is offered as --no-..., and a unit goes into the metavar.
        flag = f"no_{name}" if parameter.default is True else name.removesuffix("_mm")
        metavar = spec.metavar or ("MM" if name.endswith("_mm") else "")
        yield Option(
            name,
            descriptions[name],
            parameter.default,
            replace(spec, name=spec.name or flag, metavar=metavar),
            choices,
            parameter.kind is not parameter.KEYWORD_ONLY and not spec.is_flag,
        )


@dataclass(frozen=True)
class Call:
    """How a result came about, for its run.json."""

    command: str = ""
    inputs: dict[str, Any] = field(default_factory=dict)  # those given as paths
    settings: dict[str, Any] = field(default_factory=dict)
    input_paths: tuple[str, ...] = ()  # the inputs' absolute paths, which no output may replace
    output_patterns: tuple[str, ...] = ()  # patterns for every file that the task can write


@dataclass(frozen=True)
class Task:
    """The declaration of a task. See `task` for the attributes."""

    name: str  # of its command
    function: Callable[..., Any]
    output_patterns: Mapping[str, str]
    single_file_signature: bytes

    @property
    def summary(self) -> str:
        return (inspect.getdoc(self.function) or "").partition("\n")[0]

    @functools.cached_property
    def options(self) -> dict[str, Option]:
        """By the name of the flag."""
        return {option.name: option for option in _iter_options(inspect.unwrap(self.function))}

    def get_option(self, parameter: str) -> Option:
        """The option for a parameter of the function."""
        return next(option for option in self.options.values() if option.parameter == parameter)

    def build_arguments(self, flag_values: Mapping[str, Any]) -> dict[str, Any]:
        """The function's keyword arguments, from the converted values by flag name."""
        arguments: dict[str, Any] = {}
        nested: dict[tuple[str, Any], dict[str, Any]] = {}
        for option in map(self.options.__getitem__, flag_values):
            target = nested.setdefault(option.parent, {}) if option.parent else arguments
            target[option.parameter] = option.build_value(flag_values[option.name])
        return arguments | {name: factory(**values) for (name, factory), values in nested.items()}

    def list_output_patterns(self, arguments: Mapping[str, Any]) -> list[str]:
        """Patterns for what the task writes with these arguments."""
        values = self._bind_arguments((), arguments)
        return [
            pattern
            for patterns, required_arguments in self.output_patterns.items()
            if all(_is_set(values[name]) for name in required_arguments.split())
            for pattern in patterns.split()
        ]

    def _bind_arguments(self, data: tuple[Any, ...], options: Mapping[str, Any]) -> dict[str, Any]:
        bound = inspect.signature(self.function).bind(*data, **options)
        bound.apply_defaults()
        return bound.arguments

    def describe_call(self, data: tuple[Any, ...], options: Mapping[str, Any]) -> Call:
        """The record of a call with positional `data` and keyword `options`. Raises for an invalid choice."""
        values, inputs, settings = self._bind_arguments(data, options), {}, {}
        input_paths: list[str] = []
        for option in self.options.values():
            name = option.parent[0] if option.parent else option.parameter
            value = values[name]
            if option.is_path or option.spec.kind:
                if paths := _list_paths(value):
                    inputs[name] = paths[0] if isinstance(value, str | os.PathLike) else paths
                    input_paths += map(os.path.abspath, paths)
            elif value is not None:
                settings[name] = _as_json(value)
            if option.choices and not (is_dataclass(value) or isinstance(value, Mapping)):
                is_list = option.spec.nargs == "+" and isinstance(value, list | tuple)
                for choice in value if is_list else [value] * (value is not option.default):
                    title = "Each method" if is_list else f"The {name.replace('_', ' ')}"
                    require_choice(title, choice, option.choices)
        patterns = tuple(pattern for patterns in self.output_patterns for pattern in patterns.split())
        return Call(self.name, inputs, settings, tuple(input_paths), patterns)


def _is_set(value: Any) -> bool:
    return bool(value) if isinstance(value, bool | list | tuple) else value is not None


def _list_paths(value: Any) -> list[str]:
    if isinstance(value, str | os.PathLike):
        return [os.fspath(value)]
    items = value.values() if isinstance(value, Mapping) else getattr(value, "paths", value)
    is_collection = isinstance(value, Mapping) or isinstance(items, list | tuple)
    return [path for item in items for path in _list_paths(item) if path] if is_collection else []


def _as_json(value: Any) -> Any:
    if is_dataclass(value) and not isinstance(value, type):
        return asdict(value)
    if isinstance(value, Mapping):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def task[Function: Callable[..., Any]](
    name: str, writes: Mapping[str, str], *, one_file: bytes = b""
) -> Callable[[Function], Function]:
    """Declare a public function as a command. `get_task(function)` returns the declaration.

    Parameters
    ----------
    name
        Of the command.
    writes
        Maps glob patterns of output files to the arguments without which they are not written, both
        separated by spaces, so that a name conflict is detected before the computation.
    one_file
        If an output path with a suffix means a single file: bytes that identify such a file.
    """

    def declare(function: Function) -> Function:
        @functools.wraps(function)
        def run_and_record(*data: Any, **options: Any) -> Any:
            call, started = declaration.describe_call(data, options), time.perf_counter()
            try:
                result = function(*data, **options)
            except (Cancelled, KeyboardInterrupt) as interruption:
                if (finished := getattr(interruption, "finished", None)) is not None:
                    interruption.finished = replace(finished, call=call)  # type: ignore[union-attr]
                raise
            return replace(result, call=call, seconds=time.perf_counter() - started)

        declaration = run_and_record.declaration = Task(name, run_and_record, writes, one_file)  # type: ignore[attr-defined]
        return cast(Function, run_and_record)

    return declare


def get_task(function: Callable[..., Any]) -> Task:
    """The declaration of a function that is decorated with `task`."""
    return cast(Task, function.declaration)  # type: ignore[attr-defined]
