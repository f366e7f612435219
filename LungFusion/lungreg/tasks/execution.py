"""From arguments to files, for the command line and for a batch."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from lungreg.core.errors import Cancelled, InputError, LungregError
from lungreg.core.progress import SILENT, Progress
from lungreg.io.output import OutputDirectory, check_output_file, install_text, is_file_output, open_scratch

from .declaration import Task
from .result import COMMON_OUTPUT_FILES, Result

_COMPUTATION_FRACTION = 0.8  # of the progress bar; the rest is for outputs and report
_REPORT_SIGNATURE = b"<footer>LungFusion"


def run_to_files(
    task: Task,
    arguments: Mapping[str, Any],
    output: Path,
    *,
    overwrite: bool = False,
    report: Path | None = None,
    progress: Progress = SILENT,
) -> Result:
    """Run `task` with keyword `arguments` and save its result. The output paths are checked first.

    Parameters
    ----------
    output
        The output directory; or the output file, for a task that can write a single one.
    overwrite
        Replace the outputs of an earlier run.
    report
        The path of the HTML report, if `output` is a file.
    """
    inputs = [Path(path) for path in task.describe_call((), arguments).input_paths]
    if task.single_file_signature and is_file_output(output):
        with open_scratch(output.parent):
            check_output_file(output, overwrite=overwrite, inputs=inputs, mark=task.single_file_signature)
    else:
        OutputDirectory(output, overwrite, inputs).check_writable(
            [*task.list_output_patterns(arguments), *COMMON_OUTPUT_FILES]
        )
    if report is not None and report.resolve() == (output / "report.html").resolve():
        report = None  # an output directory has it already
    if report is not None:
        if report.resolve() == output.resolve():
            raise InputError(f"The report would replace {output}; give it another name.")
        with open_scratch(report.parent):
            check_output_file(report, overwrite=overwrite, inputs=inputs, mark=_REPORT_SIGNATURE)

    progress(0, "Reading")
    result: Result | None = None
    try:
        result = task.function(**arguments, progress=progress.start_stage(0, _COMPUTATION_FRACTION))
        assert result is not None
        progress(_COMPUTATION_FRACTION, "Writing")
        if report is None:
            result.save(output, overwrite=overwrite)
        else:
            with install_text(report, result.report, overwrite=overwrite, inputs=inputs, mark=_REPORT_SIGNATURE):
                result.save(output, overwrite=overwrite)
    except (Cancelled, KeyboardInterrupt) as interruption:
        finished = getattr(interruption, "finished", None) if result is None else result.get_partial_result()
        if isinstance(finished, Result):
            with suppress(LungregError):  # an earlier finished result stays
                finished.save(output, overwrite=overwrite)
        raise
    progress(1, "Done")
    return result
