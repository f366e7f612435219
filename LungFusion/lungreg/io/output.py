"""Atomic output, which replaces only unmodified files of an earlier run.

Files are written to a scratch directory beside the results. It holds the staged files in `new`, the files that
they replace in `old`, and a journal while any is in transit. If the process is killed, the next writer rolls back.
"""

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

from lungreg.core.errors import InputError, LungregError
from lungreg.numerics.thread_pool import run_concurrently

from .paths import escape_undecodable, split_selector, to_utf8_path
from .records import PARTIAL_RECORD_NAME, RUN_RECORD_NAME, compute_sha256, get_recorded_files, read_record

_SIGNATURE_SEARCH_BYTES = 4096  # of a file's start or end
_PREFIX, _LOCK, _JOURNAL = ".partial-", ".lungreg-lock", "journal.json"
_STAGED, _BACKUP = "new", "old"
_MAX_ROLLBACK_ATTEMPTS = 100  # one for each KeyboardInterrupt; after the last, the next run recovers


def _is_input(file: Path, inputs: Iterable[Path], output: Path) -> bool:
    """Whether `file` is one of `inputs`, or lies in an input directory that does not contain `output`."""
    for path in (split_selector(input_path)[0] for input_path in inputs):
        if path.is_file() and file.exists() and path.samefile(file):
            return True
        directory = path.resolve()
        if file.resolve().is_relative_to(directory) and not output.resolve().is_relative_to(directory):
            return True
    return False


def _require_replaceable(
    files: list[Path], is_ours: Callable[[Path], bool], inputs: Iterable[Path], output: Path, *, overwrite: bool
) -> None:
    """Raise `InputError` unless the existing `files` are earlier outputs, are not inputs, and `overwrite` is set."""
    for file in files:
        if _is_input(file, inputs, output):
            raise InputError(f"{file} is an input, and a result would replace it; choose another output.")
    for file in files:
        if not is_ours(file):
            raise InputError(
                f"{file} exists already, and is not as an earlier run left it; move it away or choose another output."
            )
    if files and not overwrite:
        raise InputError(f"{files[0]} exists already; choose another output or pass --overwrite.")


@dataclass(frozen=True)
class OutputDirectory:
    """The directory into which a result is saved.

    Attributes
    ----------
    overwrite
        Whether unmodified files of an earlier run may be replaced. No other file ever is.
    inputs
        The paths that the task read, which are never replaced.
    """

    path: Path
    overwrite: bool = False
    inputs: Sequence[Path] = ()
    record_names: Sequence[str] = (RUN_RECORD_NAME, PARTIAL_RECORD_NAME)  # the names that an earlier record may have
    _checksums: dict[tuple[object, ...], str] = field(default_factory=dict, init=False)

    def _read_earlier_entries(self) -> dict[str, list[dict[str, Any]]]:
        """Return the record entries of each file, including those that a killed run left in its scratch directory."""
        directories = [self.path, *(p for s in _find_stale_scratch(self.path) for p in (s, s / _STAGED))]
        entries: dict[str, list[dict[str, Any]]] = {}
        for file in (directory / name for directory in directories for name in self.record_names):
            for name, entry in get_recorded_files(read_record(file)).items():
                entries.setdefault(name, []).append(entry)
        return entries

    def _find_matching_entry(self, name: str, entries: list[dict[str, Any]]) -> dict[str, Any] | None:
        file = self.path / name
        if not entries or not file.is_file() or file.resolve() != self.path.resolve() / name:
            return None
        status = file.stat()
        version = name, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        if version not in self._checksums:
            self._checksums[version] = compute_sha256(file)
        return next((e for e in entries if e["sha256"] == self._checksums[version]), None)

    def _require_names_replaceable(self, names: Iterable[str]) -> None:
        earlier_entries = self._read_earlier_entries()

        def is_earlier_output(file: Path) -> bool:
            name = file.relative_to(self.path).as_posix()
            is_record = name in self.record_names and read_record(file)
            return bool(is_record or self._find_matching_entry(name, earlier_entries.get(name, [])))

        existing = [self.path / name for name in names if os.path.lexists(self.path / name)]
        _require_replaceable(existing, is_earlier_output, self.inputs, self.path, overwrite=self.overwrite)

    def check_writable(self, patterns: Iterable[str]) -> None:
        """Raise `InputError` unless every file that matches the glob `patterns` can be replaced."""
        with open_scratch(self.path):
            matches = (file for p in (*patterns, *self.record_names) for file in self.path.glob(p))
            self._require_names_replaceable([file.relative_to(self.path).as_posix() for file in matches])

    @contextmanager
    def stage_files(
        self, record: dict[str, Any], record_name: str, obsolete_patterns: Sequence[str] = ()
    ) -> Iterator[Path]:
        """Yield a staging directory, whose files are installed when the `with` block succeeds.

        Parameters
        ----------
        record, record_name
            The run record and its file name. It gains the files' checksums, and is installed last.
        obsolete_patterns
            Glob patterns of the earlier run's files to delete, so that two results do not mix.
        """
        with open_scratch(self.path) as scratch:
            if record_name == PARTIAL_RECORD_NAME and (self.path / RUN_RECORD_NAME).exists():
                raise InputError(f"{self.path} holds a finished result; save this part of one elsewhere.")
            yield scratch
            files = sorted(path for path in scratch.rglob("*") if path.is_file())
            digests = run_concurrently(partial(compute_sha256, file) for file in files)
            checksums = dict(zip((file.relative_to(scratch).as_posix() for file in files), digests, strict=True))
            new_entries = {name: {"sha256": checksum} for name, checksum in checksums.items()}
            self._require_names_replaceable([*new_entries, *self.record_names])
            stale, retained_entries = [], {}
            for name, entries in self._read_earlier_entries().items():
                if name not in new_entries and (entry := self._find_matching_entry(name, entries)):
                    is_obsolete = any(fnmatchcase(name, pattern) for pattern in obsolete_patterns)
                    if is_obsolete and not _is_input(self.path / name, self.inputs, self.path):
                        stale.append(name)
                    else:
                        retained_entries[name] = entry
            text = json.dumps(record | {"files": retained_entries | new_entries}, indent=2, default=str)
            (scratch / record_name).write_text(text, encoding="utf-8")
            # Records are removed first and installed last, so an incomplete result has no record.
            replaced = [n for n in (*self.record_names, *stale, *new_entries) if (self.path / n).exists()]
            checksums[record_name] = compute_sha256(scratch / record_name)
            with _install_files(scratch, replaced, checksums, is_final=True):
                pass
            for stale_scratch in _find_stale_scratch(self.path):
                _remove_scratch(stale_scratch)


def is_file_output(output: Path) -> bool:
    """Whether `output` names a file rather than a directory."""
    return bool(output.suffix) and not output.is_dir()


def check_output_file(path: Path, *, overwrite: bool, inputs: Sequence[Path] = (), mark: bytes = b"") -> None:
    """Raise `InputError` unless `path` can be written.

    An existing file requires `overwrite`, must not be one of `inputs`, and must have the signature
    `mark` near its start or end.
    """
    to_utf8_path(path)
    if path.is_dir():
        raise InputError(f"{path} is a directory; give a file name for the output.")
    if path.exists():
        _require_replaceable([path], partial(_has_signature, signature=mark), inputs, path, overwrite=overwrite)


def _has_signature(file: Path, signature: bytes) -> bool:
    with file.open("rb") as stream:
        start = stream.read(_SIGNATURE_SEARCH_BYTES)
        stream.seek(max(file.stat().st_size - _SIGNATURE_SEARCH_BYTES, 0))
        return signature in start + stream.read()


@contextmanager
def stage_file(path: Path, *, overwrite: bool, inputs: Sequence[Path] = (), mark: bytes = b"") -> Iterator[Path]:
    """Yield a scratch path that replaces `path` when the block succeeds. See `check_output_file` for the options."""
    with open_scratch(path.parent) as scratch:
        check_output_file(path, overwrite=overwrite, inputs=inputs, mark=mark)
        yield scratch / path.name
        check_output_file(path, overwrite=overwrite, inputs=inputs, mark=mark)
        os.replace(scratch / path.name, path)
        for stale_scratch in _find_stale_scratch(path.parent):
            if not any(stale_scratch.glob("*.json")):  # a record there still identifies files of an earlier run
                _remove_scratch(stale_scratch)


@contextmanager
def install_text(
    path: Path, text: str, *, overwrite: bool, inputs: Sequence[Path] = (), mark: bytes = b""
) -> Iterator[None]:
    """Writes `text` to `path`, and restores the earlier file if the `with` block fails."""
    with open_scratch(path.parent) as scratch:
        (scratch / path.name).write_text(text, encoding="utf-8")
        check_output_file(path, overwrite=overwrite, inputs=inputs, mark=mark)
        replaced = [path.name] if path.exists() else []
        checksums = {path.name: compute_sha256(scratch / path.name)}
        with _install_files(scratch, replaced, checksums, is_final=False):
            yield


def _try_lock(descriptor: int) -> bool:
    """Take an exclusive lock without blocking. The operating system releases it when the process exits."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def _find_stale_scratch(directory: Path) -> list[Path]:
    """Return the scratch directories in `directory` whose process has exited."""
    stale_directories = []
    for lock in directory.glob(f"{_PREFIX}*/{_LOCK}"):
        with suppress(OSError), lock.open("r+b") as stream:
            if _try_lock(stream.fileno()) and os.fstat(stream.fileno()).st_size:
                stale_directories.append(lock.parent)
    return stale_directories


def _remove_scratch(scratch: Path) -> None:
    """Delete `scratch`, unless it has a journal and so may hold the only copy of an earlier result."""
    if not (scratch / _JOURNAL).exists():
        for name in (_STAGED, _BACKUP, ""):  # the lock last, since it identifies the directory as scratch
            shutil.rmtree(scratch / name, ignore_errors=True)


@contextmanager
def open_scratch(directory: Path) -> Iterator[Path]:
    """An empty staging directory inside `directory`, where killed runs have been rolled back.

    Makes `directory` if need be, and removes it again if nothing is put into it.
    """
    to_utf8_path(directory)
    if os.path.exists(directory) and not directory.is_dir():
        raise InputError(f"{directory} is a file; give a directory for the output.")
    created = [path for path in (directory, *directory.parents) if not os.path.exists(path)]
    scratch = None
    try:
        directory.mkdir(parents=True, exist_ok=True)
        for stale_scratch in _find_stale_scratch(directory):
            _recover_transaction(stale_scratch)
        scratch = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=directory))
        with (scratch / _LOCK).open("wb", buffering=0) as lock:
            _try_lock(lock.fileno())
            lock.write(b"\n")  # until now another run could have had the lock
            (scratch / _STAGED).mkdir()
            yield scratch / _STAGED
    except OSError as error:
        raise LungregError(f"Cannot write to {directory}: {error.strerror or error}.") from error
    except UnicodeEncodeError as error:
        text = escape_undecodable(error.object[max(error.start - 20, 0) : error.end + 20])
        raise InputError(
            f"The output would contain '{text}', which is not valid UTF-8; rename the file or "
            "directory that this text comes from."
        ) from error
    finally:
        if scratch is not None:
            _remove_scratch(scratch)
        for path in created:
            with suppress(OSError):
                path.rmdir()


@contextmanager
def _install_files(
    staging: Path, replaced: Sequence[str], checksums: Mapping[str, str], *, is_final: bool
) -> Iterator[None]:
    """Moves files into the output directory, and back if that or the `with` block fails.

    Parameters
    ----------
    staging
        From `open_scratch`.
    replaced
        The relative names of the files that leave the output directory, in that order. All leave
        before any staged file arrives, so files of two results are never side by side.
    checksums
        The SHA-256 of each staged file by relative name, in the order of arrival.
    is_final
        Whether the files stay if the process is killed once the last has arrived. False if they
        belong with what the `with` block writes.
    """
    scratch = staging.parent
    directory = scratch.parent
    try:
        journal = json.dumps({"replaced": replaced, "installed": checksums, "is_final": is_final})
        (scratch / _JOURNAL).write_text(journal, encoding="utf-8")
        for name in replaced:
            _move_file(name, directory, scratch / _BACKUP, directory)
        for name in checksums:
            _move_file(name, staging, directory, directory)
        yield
        (scratch / _JOURNAL).unlink()
    except BaseException:
        for _ in range(_MAX_ROLLBACK_ATTEMPTS):
            with suppress(KeyboardInterrupt):
                if (scratch / _JOURNAL).exists():
                    _roll_back(scratch, replaced, list(checksums))
                break
        raise


def _move_file(name: str, source: Path, target: Path, output_directory: Path) -> None:
    try:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        os.replace(source / name, target / name)
    except OSError as error:
        raise LungregError(
            f"Cannot write {output_directory / name}: {error.strerror or error}; close any program "
            "that has it open, and run again."
        ) from error
    _remove_empty_parents(source, name)


def _remove_empty_parents(directory: Path, name: str) -> None:
    for parent in Path(name).parents[:-1]:
        with suppress(OSError):
            (directory / parent).rmdir()


def _roll_back(scratch: Path, replaced: Sequence[str], installed: Sequence[str]) -> None:
    """Undoes the moves in reverse order, then removes the journal. Idempotent."""
    directory = scratch.parent
    moves = [(name, directory, scratch / _STAGED) for name in reversed(installed)]
    moves += [(name, scratch / _BACKUP, directory) for name in reversed(replaced)]
    try:
        for name, source, target in moves:
            if (source / name).is_file() and not os.path.lexists(target / name):
                (target / name).parent.mkdir(parents=True, exist_ok=True)
                os.rename(source / name, target / name)
            _remove_empty_parents(source, name)
        (scratch / _JOURNAL).unlink()
    except OSError as error:
        raise LungregError(
            f"Cannot restore the earlier result in {directory}: {error.strerror or error}; its "
            f"files are kept in {scratch / _BACKUP}, so close any program that uses the directory "
            "and run again."
        ) from error


def _recover_transaction(scratch: Path) -> None:
    """Rolls back a killed run, unless it had completed its result."""
    try:
        journal = json.loads((scratch / _JOURNAL).read_bytes())
    except FileNotFoundError:
        return
    except ValueError:  # killed while writing the journal, before any move
        journal = {"replaced": [], "installed": {}, "is_final": True}
    replaced, checksums = journal["replaced"], journal["installed"]
    # The journal is untrusted input: reject file names outside the directory.
    is_inside = not any(Path(n).anchor or ".." in Path(n).parts for n in (*replaced, *checksums))
    has_staged_files = any((scratch / _STAGED / name).exists() for name in checksums)
    if not is_inside or (journal["is_final"] and not has_staged_files):
        (scratch / _JOURNAL).unlink()
        return
    files = {name: scratch.parent / name for name in checksums}
    unedited = [n for n, file in files.items() if not file.is_file() or compute_sha256(file) == checksums[n]]
    _roll_back(scratch, replaced, unedited)
