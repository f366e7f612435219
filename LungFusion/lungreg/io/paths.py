"""Input paths: validation, selectors after "#", and directory traversal."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from lungreg.core.errors import InputError

type PathLike = str | os.PathLike[str]


def require_existing(path: PathLike) -> Path:
    """Return `path` as a `Path`; raise `InputError` if it does not exist."""
    if not os.path.exists(path):
        raise InputError(f"{path} does not exist; check the path.")
    return Path(path)


def to_utf8_path(path: PathLike) -> str:
    """`path` as SimpleITK and VTK take it. SimpleITK aborts the process on any but UTF-8 text.

    The result is relative if only the name of the working directory is not UTF-8.
    """
    with suppress(UnicodeError):
        return os.fsencode(path).decode()
    directory, name = os.path.split(path)
    try:
        return os.fsencode(os.path.relpath(Path(directory).resolve() / name)).decode()
    except ValueError as error:
        raise InputError(
            f"The path {escape_undecodable(path)} is not valid UTF-8; rename the file or "
            "directory whose name has the \\x bytes."
        ) from error


def escape_undecodable(text: PathLike) -> str:
    """A path or an argument, with each byte that is not UTF-8 written as an escape sequence."""
    return os.fsencode(text).decode(errors="backslashreplace")


def split_selector(path: PathLike) -> tuple[Path, str | None]:
    """Split `path` at its last "#" into a path and a selector, which is None if absent.

    A selector names a DICOM series, an orientation or a coordinate frame. A path that exists with its "#" is not split.
    """
    name, _, selector = os.fspath(path).rpartition("#")
    if selector and os.path.exists(name) and not os.path.exists(path):
        return Path(name), selector
    return Path(path), None


def append_selector(path: PathLike, series: int | str | None) -> PathLike:
    """Return "DIRECTORY#series" for the directory `path`, or `path` itself if `series` is None."""
    if series is None:
        return path
    if not require_existing(path).is_dir():
        raise InputError(f"{path} is not a directory, so it has no series to choose; leave that out.")
    return f"{os.fspath(path)}#{series}"


def get_natural_sort_key(path: PathLike) -> list[str | int]:
    """A sort key that puts 2 before 10."""
    parts = re.split(r"(\d+)", os.fspath(path).casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def walk_files(path: Path) -> Iterator[Path]:
    """Yield `path` if it is a file; otherwise the non-hidden files below it, recursively and sorted."""
    if path.is_file():
        yield path
    for directory, subdirectories, names in os.walk(path):
        subdirectories[:] = sorted(name for name in subdirectories if name[0] != ".")
        files = (Path(directory, name) for name in sorted(names) if name[0] != ".")
        yield from filter(Path.is_file, files)


def make_corrupt_file_error(name: object) -> InputError:
    """Create the error for the file or series `name`, whose content cannot be parsed."""
    return InputError(f"{name} is truncated or damaged; copy or export it again.")
