"""Runs a parsed command in a terminal, with a progress bar, and prints its result."""

import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

from lungreg.batch.case import DONE
from lungreg.batch.cohort import run_batch
from lungreg.batch.process_pool import IsolatedProcessPool
from lungreg.commands import TASKS
from lungreg.core.errors import InputError
from lungreg.core.progress import Progress, ProgressCallback
from lungreg.core.table import Table
from lungreg.tasks.execution import run_to_files

from .arguments import parse_arguments


@contextmanager
def open_progress_bar(quiet: bool) -> Iterator[ProgressCallback | None]:
    """Redraws one line on a terminal; in a log, prints each stage once."""
    bar_format, last_stage = "[{bar:30}] {percentage:3.0f}% {desc}", ""
    with tqdm(total=1, bar_format=bar_format, leave=False, disable=quiet or None) as bar:

        def show_progress(fraction: float, stage: str) -> None:
            nonlocal last_stage
            if not bar.disable:
                bar.n = fraction
                bar.set_description_str(stage)
            elif stage != last_stage:
                print(f"{fraction:4.0%} {stage}", file=sys.stderr, flush=True)
            last_stage = stage

        yield None if quiet else show_progress


def run_command(arguments: Namespace) -> int:
    """Run the command that `parse_arguments` returned, and return the exit status."""
    return {"batch": _run_batch, "demo": _run_demo}.get(arguments.command, _run_task)(arguments)


def _run_task(arguments: Namespace) -> int:
    from lungreg.numerics.compilation import report_compilation

    task = TASKS[arguments.command]
    flag_values = {name: value for name, value in vars(arguments).items() if name in task.options}
    with open_progress_bar(arguments.quiet) as bar, report_compilation(bar or (lambda *_: None)) as callback:
        result = run_to_files(
            task,
            task.build_arguments(flag_values),
            arguments.output,
            overwrite=arguments.overwrite,
            report=getattr(arguments, "report", None),
            progress=Progress(callback),
        )
    if not arguments.quiet:
        print(result.format_text(), f"Written to {arguments.output}", sep="\n")
    return int(result.quality.failed)


def _run_batch(arguments: Namespace) -> int:
    if arguments.jobs < 1:
        raise InputError(f"--jobs is {arguments.jobs}; give 1 or more.")
    output, overwrite = arguments.output, arguments.overwrite
    with IsolatedProcessPool(arguments.jobs) as pool, open_progress_bar(arguments.quiet) as bar:
        table = run_batch(
            arguments.cases,
            output,
            executor=pool,
            task=arguments.task,
            names=arguments.names,
            overwrite=overwrite,
            progress=bar,
        )
    if not arguments.quiet:
        print(Table.from_fields(table.fields[:4], (row[:4] for row in table.rows)), f"Written to {output}", sep="\n")
    if count := sum(status != DONE for status in table.column("status")):
        print(f"lungreg: {count} of {len(table.rows)} cases failed; see {output / 'summary.csv'}.", file=sys.stderr)
    return 1 if count else 0


def _run_demo(arguments: Namespace) -> int:
    """Simulate a patient, then register and fuse the images with the commands that it prints."""
    from lungreg.core.volume import Volume
    from lungreg.phantom.study import EXAMPLE_DEFECTS
    from lungreg.phantom.task import simulate_patient
    from lungreg.tasks.outputs import PointsOutput

    directory = arguments.output / "input"
    print("Simulating a breathing thorax and its V/Q SPECT/CT")
    patient = simulate_patient(defects=EXAMPLE_DEFECTS, frames=0, low_dose_ct=True)
    patient.outputs["exhale"] = Volume.from_image(patient.thorax.ct(1))
    patient.outputs["exhale_landmarks"] = PointsOutput(patient.thorax.move(patient.study.ct_points, 1))
    patient.save(directory, overwrite=arguments.overwrite)

    register = ["register", directory / "ct.nrrd", directory / "exhale.nrrd"]
    register += ["--fixed-landmarks", directory / "truth_ct_points.csv"]
    register += ["--moving-landmarks", directory / "exhale_landmarks.csv"]
    fuse = ["fuse", "--remove", "RUL", "--fev1", "2.1"]
    for name in ("ct", "spect_ct", "ventilation", "perfusion"):
        fuse += [f"--{name.replace('_', '-')}", directory / f"{name}.nrrd"]
    status = 0
    for name, command in (("registration", register), ("fusion", fuse)):
        argv = list(map(str, [*command, "-o", arguments.output / name, *["--overwrite"] * arguments.overwrite]))
        print("\nlungreg", *argv, flush=True)
        status = max(status, _run_task(parse_arguments(argv)))
    print(f"The true percentages are in {directory / 'truth.json'}")
    return status
