"""What every result offers: a verdict, a summary, a report, named outputs, and `save`."""

from __future__ import annotations

import platform
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, ClassVar, Self

from lungreg import __version__
from lungreg.core.errors import InputError
from lungreg.core.quality import GOOD, Quality
from lungreg.core.table import Table
from lungreg.io.output import OutputDirectory
from lungreg.io.paths import PathLike
from lungreg.io.records import FORMAT_VERSION, PARTIAL_RECORD_NAME, RUN_RECORD_NAME
from lungreg.numerics.thread_pool import run_concurrently
from lungreg.report.page import Page

from .declaration import Call
from .outputs import FileOutput, Output, flatten_outputs, with_verdict, write_output

COMMON_OUTPUT_FILES = ("summary.csv", "report.html")


def make_local_field(default: Any = None) -> Any:
    """A field for what the outputs are made from. Slicer's worker does not send it back."""
    return field(default=default, repr=False, kw_only=True, metadata={"local": True})


def _render_default_report(result: Result) -> str:
    page = Page(result.call.command.capitalize() or "Result", result.quality)
    page.add_table(result.summary())
    return page.html()


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Result:
    """A subject's result supplies `summary` and `_build_outputs`; its task hands it `make_report`."""

    COMPUTED: ClassVar[tuple[str, ...]] = ("outputs", "report")  # by the worker, for Slicer

    quality: Quality = GOOD
    seconds: float = 0.0
    call: Call = field(default_factory=Call)
    is_whole: bool = True  # False for the partial result of a cancelled task
    make_report: Callable[[Any], str] = make_local_field(_render_default_report)

    def summary(self) -> Table:
        """The verdict and the main figures."""
        raise NotImplementedError

    def _build_outputs(self) -> dict[str, Output]:
        raise NotImplementedError

    @property
    def headline_keys(self) -> tuple[str, ...]:
        """The keys of the rows of `summary` that a panel shows, the most important first."""
        return ()

    @cached_property
    def outputs(self) -> dict[str, Output]:
        """What the command writes and Slicer shows, by name. Computed on first use."""
        return self._build_outputs() | ({"summary": self.summary()} if self.is_whole else {})

    @cached_property
    def report(self) -> str:
        """One self-contained HTML page. It names no patient and no file."""
        return self.make_report(self)

    def get_partial_result(self) -> Self | None:
        """The result to save if the task is cancelled while its outputs are written."""
        return None

    def get_resolved_settings(self) -> dict[str, Any]:
        """The settings that the task determined itself, for run.json."""
        return {}

    def format_text(self) -> str:
        """What the command prints."""
        return str(self.summary())

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.quality}>"

    def _repr_html_(self) -> str:
        return self.report

    def save(self, folder: PathLike, *, overwrite: bool = False) -> None:
        """Write the same files as the task's command, all of them or none.

        Parameters
        ----------
        folder
            The output directory. It is created if necessary.
        overwrite
            Replace what an earlier run wrote there. Inputs and your own files are never replaced.
        """
        output = OutputDirectory(Path(folder), overwrite, [Path(p) for p in self.call.input_paths])
        if not self.is_whole and (output.path / RUN_RECORD_NAME).exists():
            raise InputError(f"{folder} holds a finished result; save this part of one elsewhere.")
        record_name = RUN_RECORD_NAME if self.is_whole else PARTIAL_RECORD_NAME
        superseded_patterns = *self.call.output_patterns, *COMMON_OUTPUT_FILES
        with output.stage_files(self._build_record(), record_name, superseded_patterns) as scratch:
            report = FileOutput(lambda path: path.write_text(self.report, encoding="utf-8"))
            outputs = ({"report.html": report} if self.is_whole else {}) | self.outputs
            referenced_jobs: list[Callable[[], None]] = []
            other_jobs: list[Callable[[], None]] = []
            for name, item in flatten_outputs(outputs):
                jobs = referenced_jobs if isinstance(item, FileOutput) and item.is_referenced else other_jobs
                jobs.append(partial(write_output, with_verdict(item, self.quality), scratch, name))
            run_concurrently(referenced_jobs)
            run_concurrently(other_jobs)

    def _build_record(self) -> dict[str, Any]:
        versions = {"lungreg": __version__, "python": platform.python_version()}
        for package in ("numpy", "scipy", "numba", "SimpleITK"):
            with suppress(PackageNotFoundError):  # Slicer's own Python has no numba
                versions[package] = version(package)
        return {
            "format": FORMAT_VERSION,
            "command": self.call.command,
            "inputs": self.call.inputs,
            "settings": self.call.settings | self.get_resolved_settings(),
            "versions": versions,
            "seconds": {"computing": self.seconds},
            **self.quality.to_record(),
        }
