"""One case of a batch, as a worker runs it, and the record by which a batch resumes."""

import functools
import glob
import hashlib
import json
import math
import os
import re
import traceback
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

from lungreg import __version__
from lungreg.commands import TASKS
from lungreg.core.errors import InputError, LungregError
from lungreg.core.table import Cell, Table
from lungreg.inventory.references import ResolvedReference
from lungreg.io.output import stage_file
from lungreg.io.paths import PathLike, escape_undecodable, split_selector, walk_files
from lungreg.io.records import RUN_RECORD_NAME, compute_sha256, read_record
from lungreg.tasks.declaration import Task
from lungreg.tasks.execution import run_to_files
from lungreg.tasks.result import COMMON_OUTPUT_FILES, Result

from .patient_directory import link_patient_files, substitute_paths
from .tidy_table import Record, extract_records

DONE, FAILED, ERROR, NOT_RUN = "done", "failed", "error", "not run"
_CASE_RECORD_NAME, _RECORD_KEY = "case.json", "lungreg_case"
_CHANGED_DIRECTORY = "changed"


@dataclass(frozen=True)
class CaseJob:
    """What a worker needs to run one case. It is picklable."""

    task: str
    option_values: dict[str, Any]  # the row's values, by column
    directory: Path
    overwrite: bool
    references: dict[str, str] = field(default_factory=dict)  # by path: the inventory's reference that hides it
    shared_inputs: tuple[ResolvedReference, ...] = ()  # those whose directory holds other patients too
    # Defeats Dask's caching of identical calls.
    token: str = field(default_factory=lambda: uuid.uuid4().hex)


@dataclass(frozen=True)
class CaseOutcome:
    """One row of the batch's summary."""

    status: str
    message: str = ""
    measures: dict[str, Cell] = field(default_factory=dict)  # by column label, as case.json stores them
    records: Sequence[Record] = ()  # its rows of the tidy table


def format_case_error(error: BaseException) -> str:
    """The message for the summary, without text from a file's header."""
    if isinstance(error, LungregError):
        return escape_undecodable(error.public_message)
    if isinstance(error, MemoryError):
        return "There is not enough memory; crop or resample the images, or run fewer at a time."
    # A library's message may quote any value that it has read.
    frames = traceback.extract_tb(error.__traceback__)
    location = f" in {Path(frames[-1].filename).name}, line {frames[-1].lineno}" if frames else ""
    return f"{type(error).__name__}{location}; run the case as a single command to see the cause."


def run_case(job: CaseJob) -> CaseOutcome:
    """Run a case, unless its recorded result is current. Any exception becomes an outcome."""
    linked_job = job
    with ExitStack() as stack:
        try:
            links = stack.enter_context(link_patient_files(job.shared_inputs))
            linked_job = replace(
                job,
                option_values={column: substitute_paths(value, links) for column, value in job.option_values.items()},
                references={str(substitute_paths(Path(path), links)): each for path, each in job.references.items()},
            )
            return _run_unless_finished(linked_job, job.option_values, set(links.values()))
        except Exception as error:
            return CaseOutcome(ERROR, _remove_file_names(format_case_error(error), linked_job))


def _find_paths(value: object) -> Iterator[Path]:
    if isinstance(value, Path):
        yield split_selector(value)[0]
    elif isinstance(value, list):
        for item in value:
            yield from _find_paths(item)


def _remove_file_names(message: str, job: CaseJob) -> str:
    """Hide the names of files inside the row's directories: scanners name them after the patient."""
    listed = {str(path): str(path) for path in _find_paths([*job.option_values.values()])}
    for path, reference in job.references.items():
        listed |= {str(split_selector(path)[0]): reference, path: reference}
    replacements = {
        str(file): f"(a file in {shown})"
        for directory, shown in listed.items()
        for file in walk_files(Path(directory))
        if str(file) in message and not file.is_relative_to(job.directory)
    } | listed
    if not replacements:
        return message
    pattern = "|".join(map(re.escape, sorted(replacements, key=len, reverse=True)))
    message = re.sub(pattern, lambda match: replacements[match[0]], message)
    if any(f"{split_selector(reference)[0]}{os.sep}" in message for reference in job.references.values()):
        return "A file beside an input cannot be used; run the case as a single command to see which."
    return message


def _with_hidden_paths(task: Task, references: dict[str, str]) -> Task:
    """`task`, whose results record `references` in place of the paths that they stand for."""

    def hide(value: Any) -> Any:
        return list(map(hide, value)) if isinstance(value, list) else references.get(value, value)

    @functools.wraps(task.function)
    def run_task(**arguments: Any) -> Result:
        result: Result = task.function(**arguments)
        inputs = {name: hide(value) for name, value in result.call.inputs.items()}
        return replace(result, call=replace(result.call, inputs=inputs))

    return replace(task, function=run_task) if references else task


def _run_unless_finished(job: CaseJob, row_values: dict[str, Any], links: set[Path]) -> CaseOutcome:
    """`row_values` are the job's options before the temporary paths `links` were substituted."""
    task, directory = TASKS[job.task], job.directory
    arguments, record = task.build_arguments(job.option_values), _read_case_record(directory)
    input_paths = task.describe_call((), arguments).input_paths
    sources: list[PathLike] = [path for path in input_paths if Path(path) not in links]
    sources += dict.fromkeys(file for each in job.shared_inputs for file in each.patient_files)
    fingerprint = compute_fingerprint([job.task, row_values], sources, directory.parent)
    if not job.overwrite and record.get("inputs") == fingerprint and _is_intact(directory, record):
        stored = CaseOutcome(**record["outcome"])
        return replace(stored, records=[Record(*cells) for cells in stored.records])
    moved_count = 0
    if record:
        remove_empty_files(
            directory, [_CASE_RECORD_NAME, RUN_RECORD_NAME, *task.list_output_patterns(arguments), *COMMON_OUTPUT_FILES]
        )
        moved_count = _move_changed_files(directory, record, input_paths)
    elif (directory / RUN_RECORD_NAME).exists() and not job.overwrite:
        raise InputError(
            f"{directory} holds results that no batch wrote; rename the case, change the output or pass --overwrite."
        )
    if not (record and (directory / _CASE_RECORD_NAME).exists()):
        _write_case_record(directory)
    result = run_to_files(_with_hidden_paths(task, job.references), arguments, directory, overwrite=True)
    status = FAILED if result.quality.failed else DONE
    messages = [*result.quality.reasons]
    if moved_count:
        messages.append(f"Earlier files that were damaged or edited are in {_CHANGED_DIRECTORY}/.")
    records, structure_labels = extract_records(result)
    measures = {k: v for k, v in _extract_measures(result.summary()).items() if k not in structure_labels}
    outcome = CaseOutcome(status, _remove_file_names(" ".join(messages), job) if messages else "", measures, records)
    _write_case_record(
        directory,
        inputs=fingerprint,
        run=compute_sha256(directory / RUN_RECORD_NAME),
        files=[RUN_RECORD_NAME, *read_record(directory / RUN_RECORD_NAME).get("files", ())],
        outcome=asdict(outcome),
    )
    return outcome


def remove_empty_files(directory: Path, patterns: Iterable[str]) -> None:
    """Remove outputs of 0 bytes, as a power failure or a full disk leaves, so they can be rewritten."""
    for file in [file for pattern in patterns for file in directory.glob(pattern)]:
        if _is_inside(file, directory) and file.stat().st_size == 0:
            file.unlink()


def _is_inside(file: Path, directory: Path) -> bool:
    """Whether `file` is a regular file whose resolved path is inside `directory`."""
    return file.is_file() and file.resolve().is_relative_to(directory.resolve()) and not file.is_symlink()


def _find_changed_files(directory: Path, run: dict[str, Any]) -> list[str]:
    """The files in the record `run` that are absent or differ from their checksums."""
    return [
        name
        for name, entry in run["files"].items()
        if not (directory / name).is_file() or compute_sha256(directory / name) != entry["sha256"]
    ]


def _move_changed_files(directory: Path, case: dict[str, Any], input_paths: Iterable[str]) -> int:
    """Move aside the outputs that no checksum verifies, and return their count.

    Damage cannot be told from a user's edit, so the content is kept. Inputs stay where they are.
    """
    run = read_record(directory / RUN_RECORD_NAME)
    inputs = {split_selector(path)[0].resolve() for path in input_paths}
    moved_count = 0
    for name in _find_changed_files(directory, run) if run else case.get("files", ()):
        file = directory / name
        is_input = file.resolve() in inputs or (file.parent != directory and file.parent in inputs)
        if _is_inside(file, directory) and not is_input:
            target = directory / _CHANGED_DIRECTORY / f"{compute_sha256(file)[:8]}-{file.name}"
            target.parent.mkdir(exist_ok=True)
            file.replace(target)
            moved_count += 1
    return moved_count


def compute_fingerprint(row: object, inputs: Iterable[PathLike], output: Path) -> str:
    """A hash of `row` and of the size and modification time of each input file outside `output`."""
    file_states = []
    for path in (split_selector(path)[0].resolve() for path in inputs):
        files = set(walk_files(path))
        if path.suffix.lower() in (".nhdr", ".mhd", ".hdr"):  # their voxels lie beside them
            files.update(path.parent.glob(glob.escape(path.stem) + ".*"))
        if output.is_relative_to(path):
            files = {file for file in files if not file.is_relative_to(output)}
        file_states += [(file, file.stat().st_size, file.stat().st_mtime_ns) for file in sorted(files)]
    text = json.dumps([__version__, row, file_states], default=str, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


def _read_case_record(directory: Path) -> dict[str, Any]:
    """The case's record. One that was truncated still marks the directory as a batch's."""
    try:
        content = (directory / _CASE_RECORD_NAME).read_bytes()
    except OSError:
        return {}
    try:
        record = json.loads(content)
    except ValueError:
        return {_RECORD_KEY: None} if not content or _RECORD_KEY.encode() in content else {}
    return record if isinstance(record, dict) and _RECORD_KEY in record else {}


def _write_case_record(directory: Path, **record: Any) -> None:
    with stage_file(directory / _CASE_RECORD_NAME, overwrite=True, mark=_RECORD_KEY.encode()) as scratch:
        scratch.write_text(json.dumps({_RECORD_KEY: 2, **record}, default=float), "utf-8")


def _is_intact(directory: Path, case: dict[str, Any]) -> bool:
    """Whether `directory` still holds, unchanged, the run that the record `case` describes."""
    run = read_record(directory / RUN_RECORD_NAME)
    return (
        bool(run)
        and compute_sha256(directory / RUN_RECORD_NAME) == case.get("run")
        and not _find_changed_files(directory, run)
    )


def _extract_measures(summary: Table) -> dict[str, Cell]:
    """The cells of a result's summary by their column label in the batch's, without the verdict's reasons.

    A summary without a column keyed "value", such as one with a column for each method, gives a measure for each cell.
    """
    value_fields = [each for each in summary.fields if each.key == "value"]
    measures: dict[str, Cell] = {}
    for (label, *cells), row_field in zip_longest(summary.rows, summary.row_fields):
        if row_field and row_field.key == "reason":
            continue
        for column, cell in zip(summary.fields[1:], cells, strict=True):
            if column in value_fields or (cell != "" and not value_fields):
                name = str(label) if value_fields else f"{label}: {column.label}"
                cell = None if isinstance(cell, float) and math.isnan(cell) else cell
                measures[name] = f"{measures[name]} {cell}" if name in measures else cell
    return measures
