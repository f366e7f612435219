"""Runs a list of cases, each as one command, and gathers their summaries."""

import time
from collections.abc import Generator
from concurrent.futures import Executor, as_completed
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from lungreg import __version__
from lungreg.commands import TASKS
from lungreg.core.errors import InputError, LungregError
from lungreg.core.progress import Progress, ProgressCallback
from lungreg.core.table import Field, Table, create_fields
from lungreg.dose.structure_names import read_name_table
from lungreg.inventory.references import is_reference, resolve_references
from lungreg.io.output import OutputDirectory
from lungreg.io.paths import PathLike
from lungreg.io.sheets import normalize_heading, write_table
from lungreg.tasks.declaration import Task

from .case import DONE, ERROR, FAILED, NOT_RUN, CaseJob, CaseOutcome, format_case_error, remove_empty_files, run_case
from .case_list import BatchCase, matches_columns, parse_row_values, read_cases
from .patient_directory import substitute_paths
from .tidy_table import build_tidy_table

_BATCH_RECORD_NAME, _SUMMARY_NAME, _RESULTS_NAME = "batch.json", "summary.csv", "results.csv"
_MAX_WRITING_FRACTION = 0.02  # of the elapsed time, for the tables' updates between cases


def run_batch(
    cases: PathLike,
    output: PathLike,
    *,
    executor: Executor | None = None,
    task: str | None = None,
    names: PathLike | None = None,
    overwrite: bool = False,
    progress: ProgressCallback | None = None,
) -> Table:
    """Run every row of a CSV list into a separate directory, and return the summary.

    results.csv gets every number, in a row for each case, structure and metric.
    A case that fails is reported in its row. One that has finished is run again only if its row, its
    input files or its results have changed.

    Parameters
    ----------
    cases
        The list: one row a case, one column an option.
    output
        The directory for the summary and each case's results.
    executor
        Runs the cases; its workers must see the same files. Without one they run serially in this process.
    task
        The command for rows that name none; by default the one that the columns fit.
    names
        A table whose rows list the spellings of one structure, for results.csv and for constraints.
    overwrite
        Run every case again.
    progress
        Is called with the fraction done and a count of the cases.

    Examples
    --------
    >>> lungreg.run_batch("cases.csv", "cohort").column("Status")
    ['done']
    """
    directory, source = Path(output).resolve(), Path(cases).resolve()
    headings, rows = read_cases(cases, {name for t in TASKS.values() for name in t.options})
    default_task = _infer_default_task(task, headings, rows, cases)
    commands = {normalize_heading(name): name for name in TASKS}
    task_names = [commands.get(case.task, case.task) or default_task for case in rows]
    name_table = read_name_table(names)

    outcomes, row_values = [CaseOutcome(NOT_RUN)] * len(rows), {}
    for index, (case, name) in enumerate(zip(rows, task_names, strict=True)):
        try:
            if case.error_message:
                raise InputError(case.error_message)
            row_values[index] = parse_row_values(_get_task(name), case.cells, Path(cases).parent.resolve())
        except InputError as error:
            outcomes[index] = CaseOutcome(ERROR, f"Line {case.line}: {error}")
    resolved = resolve_references(path for values in row_values.values() for path in _list_references(values))
    paths = {reference: each.path for reference, each in resolved.items()}
    jobs = {}
    for index, values in row_values.items():
        case, references = rows[index], _list_references(values)
        if absent := [reference for reference in references if reference not in paths]:
            outcomes[index] = CaseOutcome(ERROR, f"Line {case.line}: {absent[0]} is not found; run inventory again.")
            continue
        values = {column: substitute_paths(value, paths) for column, value in values.items()}
        if names is not None and "constraints" in values:
            values.setdefault("names", Path(names).resolve())
        hidden = {str(paths[reference]): str(reference) for reference in references}
        shared = tuple(resolved[reference] for reference in references if resolved[reference].patient_files)
        jobs[index] = CaseJob(task_names[index], values, directory / case.directory_name, overwrite, hidden, shared)

    def write_tables() -> Table:
        summary = _build_summary(rows, task_names, outcomes)
        parts = zip(rows, task_names, outcomes, strict=True)
        results = ((case.name, name, each.measures.get("Verdict", ""), each.records) for case, name, each in parts)
        record = {"cases": source, "versions": {"lungreg": __version__}}
        with OutputDirectory(directory, True, [source], [_BATCH_RECORD_NAME]).stage_files(
            record, _BATCH_RECORD_NAME
        ) as scratch:
            write_table(summary, scratch / _SUMMARY_NAME)
            write_table(build_tidy_table(results, name_table), scratch / _RESULTS_NAME)
        return summary

    remove_empty_files(directory, [_BATCH_RECORD_NAME, _SUMMARY_NAME, _RESULTS_NAME])
    write_tables()
    report_progress, next_write_s = Progress(progress), 0.0
    try:
        report_progress(0, f"0 of {len(jobs)} cases")
        with closing(_iter_outcomes(jobs, executor)) as completed:
            for count, (index, outcome) in enumerate(completed, 1):
                outcomes[index] = outcome
                # The tables grow with the cases, so writing them after each would take quadratic time.
                if (started_s := time.monotonic()) >= next_write_s and count < len(jobs):
                    with suppress(LungregError):  # as while a spreadsheet has one open; the last write reports it
                        write_tables()
                    next_write_s = started_s + (time.monotonic() - started_s) / _MAX_WRITING_FRACTION
                report_progress(count / len(jobs), f"{count} of {len(jobs)} cases")
    finally:
        table = write_tables()
    return table


def _list_references(values: dict[str, Any]) -> list[Path]:
    items = (item for value in values.values() for item in (value if isinstance(value, list) else [value]))
    return [item for item in items if isinstance(item, Path) and is_reference(item)]


def _get_task(name: str) -> Task:
    tasks = {normalize_heading(each): task for each, task in TASKS.items()}
    if (key := normalize_heading(name)) not in tasks:
        what = f"There is no task {name!r}" if name else "No task is named"
        raise InputError(f"{what}; choose among {', '.join(TASKS)}.")
    return tasks[key]


def _infer_default_task(requested: str | None, headings: list[str], cases: list[BatchCase], path: PathLike) -> str:
    if requested is not None:
        return _get_task(requested).name
    if any(case.task for case in cases):
        return ""
    matching = [name for name, task in TASKS.items() if headings and matches_columns(task, headings)]
    if len(matching) != 1:
        raise InputError(
            f"The columns of {path} fit {' and '.join(matching) or 'no single task'}; "
            "name the task in a column headed task, or with --task."
        )
    return matching[0]


def _iter_outcomes(
    jobs: dict[int, CaseJob], executor: Executor | None
) -> Generator[tuple[int, CaseOutcome], None, None]:
    if executor is None:
        yield from ((index, run_case(job)) for index, job in jobs.items())
        return
    futures = {}
    try:
        for index, job in jobs.items():
            futures[executor.submit(run_case, job)] = index
        for future in as_completed(futures):
            try:
                outcome = future.result()
            except Exception as error:  # the worker was lost, since `run_case` raises nothing
                outcome = CaseOutcome(ERROR, format_case_error(error))
            yield futures[future], outcome
    finally:
        for future in futures:
            future.cancel()


def _build_summary(cases: list[BatchCase], tasks: list[str], outcomes: list[CaseOutcome]) -> Table:
    measures = list({measure: None for outcome in outcomes for measure in outcome.measures})
    rows = []
    for case, task, outcome in zip(cases, tasks, outcomes, strict=True):
        # Without a result of this row, the directory may still hold an earlier row's.
        directory = case.directory_name if outcome.status in (DONE, FAILED) else ""
        values = (outcome.measures.get(name, "" if outcome.measures else None) for name in measures)
        rows.append((case.name, task, outcome.status, outcome.message, directory, *values))
    fields = create_fields("case", "task", "status", "message")
    return Table.from_fields([*fields, Field("directory", "Folder"), *(Field(name, name) for name in measures)], rows)
