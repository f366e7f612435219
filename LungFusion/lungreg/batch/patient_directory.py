"""Gives a case a temporary directory of its patient's files, where the export has several patients in one.

A reader lists the directory of its input. Without this, each case would read the whole cohort's headers, and could
take another patient's RTPLAN or registration where an anonymizer has repeated UIDs.
"""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lungreg.inventory.references import ResolvedReference


def substitute_paths(value: Any, paths: dict[Path, Path]) -> Any:
    """An option's `value`, with each key of `paths` replaced by its item."""
    if isinstance(value, list):
        return [substitute_paths(item, paths) for item in value]
    return paths.get(value, value)


@contextmanager
def link_patient_files(inputs: Sequence[ResolvedReference]) -> Iterator[dict[Path, Path]]:
    """Yield, by the path of each of `inputs`, its equivalent among temporary links to their `patient_files`."""
    if not inputs:
        yield {}
        return
    directories = list(dict.fromkeys(each.directory for each in inputs))
    with tempfile.TemporaryDirectory(prefix="lungreg-", ignore_cleanup_errors=True) as temporary_directory:

        def get_link_path(path: Path, directory: Path) -> Path:
            stem = Path(temporary_directory, str(directories.index(directory)), "files")
            return Path(f"{stem}{str(path).removeprefix(str(directory))}")  # the suffix may be a selector

        links = {get_link_path(file, each.directory): file for each in inputs for file in each.patient_files}
        for link, file in links.items():
            link.parent.mkdir(parents=True, exist_ok=True)
            try:
                link.symlink_to(file)
            except OSError:  # on Windows a symbolic link needs a privilege
                shutil.copy2(file, link)
        yield {each.path: get_link_path(each.path, each.directory) for each in inputs}
