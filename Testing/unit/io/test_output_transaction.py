"""A fault at any file system call leaves one whole result, and never a mixture of two."""

import errno
import itertools
import json
import os
import shutil
import signal
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import pytest

from lungreg import InputError
from lungreg.core.errors import LungregError
from lungreg.io.output import OutputDirectory, stage_file
from lungreg.io.records import PARTIAL_RECORD_NAME, RUN_RECORD_NAME, compute_sha256
from lungreg.tasks.execution import run_to_files

RECORD = {"versions": {"lungreg": "1"}}
EARLIER_NAMES = ("summary.csv", "stale.nrrd", "carried/dose.nrrd", "stale/slice.dcm")
LATER_NAMES = ("summary.csv", "added.nrrd", "carried/dose.nrrd", "added/slice.dcm")


@pytest.fixture(autouse=True)
def interrupt_handler():
    """A shell starts a background job with SIGINT ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def save_result(directory, names=LATER_NAMES, content="later", record_name=RUN_RECORD_NAME):
    with OutputDirectory(directory, overwrite=True).stage_files(RECORD, record_name, ["*"]) as staging:
        for name in names:
            (staging / name).parent.mkdir(exist_ok=True)
            (staging / name).write_text(f"{content} {name}")


def read_tree(directory):
    """The content of each visible file, and None for each visible directory."""
    names = {path.relative_to(directory).as_posix(): path for path in directory.rglob("*")}
    return {
        name: path.read_text() if path.is_file() else None for name, path in names.items() if not name.startswith(".")
    }


@pytest.fixture
def trees(tmp_path):
    """The expected trees before and after the overwrite, each with a file of the user's."""
    save_result(tmp_path / "earlier", EARLIER_NAMES, "earlier")
    (tmp_path / "earlier/notes.txt").write_text("the user's")
    save_result(shutil.copytree(tmp_path / "earlier", tmp_path / "later"))
    return read_tree(tmp_path / "earlier"), read_tree(tmp_path / "later")


def inject_faults(patch, faults, functions=("replace", "rename", "mkdir", "unlink", "rmdir")):
    """Calls `faults[n]` before the nth call of these `os` functions. Returns the call counter."""
    counter = itertools.count()

    def call(function, *args, **kwargs):
        faults.get(next(counter), lambda: None)()
        return function(*args, **kwargs)

    for name in functions:
        patch.setattr(os, name, partial(call, getattr(os, name)))
    return counter


def raise_permission_error():
    raise PermissionError(errno.EACCES, "The file is in use")


def send_interrupt():
    signal.raise_signal(signal.SIGINT)


def run_until_killed(function, faults):
    """Runs `function` in a child process. Returns whether a fault ended it."""
    if (child := os.fork()) == 0:
        try:
            inject_faults(pytest.MonkeyPatch(), faults)
            function()
        finally:
            os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9


kill_process = partial(os._exit, 9)


@pytest.mark.parametrize(
    ("fault", "later_interrupts"), [(raise_permission_error, ()), (send_interrupt, ()), (send_interrupt, (1, 2, 6))]
)
def test_a_fault_at_any_call_leaves_one_whole_result(tmp_path, trees, fault, later_interrupts):
    outcomes = []
    for index in itertools.count():
        directory = shutil.copytree(tmp_path / "earlier", tmp_path / str(index))
        faults = {index: fault} | {index + delay: send_interrupt for delay in later_interrupts}
        with pytest.MonkeyPatch.context() as patch, suppress(LungregError, KeyboardInterrupt):
            counter = inject_faults(patch, faults)
            save_result(directory)
        # A fault in the removal of an empty directory leaves only that directory.
        tree, *expected = (
            {name: text for name, text in each.items() if text} for each in (read_tree(directory), *trees)
        )
        outcomes.append(expected.index(tree))
        save_result(directory)
        assert read_tree(directory).items() >= trees[1].items()
        if next(counter) <= index:
            break
    assert outcomes.count(0) > 15


@pytest.mark.parametrize("index", range(10))
def test_any_failed_rename_restores_the_earlier_result_exactly(tmp_path, trees, index):
    directory = tmp_path / "earlier"
    with pytest.MonkeyPatch.context() as patch:
        inject_faults(patch, {index: raise_permission_error}, ["replace"])
        with pytest.raises(LungregError, match=r"earlier.\S+: The file is in use; close"):
            save_result(directory)
    assert read_tree(directory) == trees[0]
    assert not list(directory.glob(".*"))


def test_a_failed_rollback_keeps_the_earlier_files_for_the_next_run(tmp_path, trees):
    directory = tmp_path / "earlier"
    with pytest.MonkeyPatch.context() as patch:
        faults = dict.fromkeys(range(7, 99), raise_permission_error)
        inject_faults(patch, faults, ["replace", "rename"])
        with pytest.raises(LungregError, match="its files are kept in"):
            save_result(directory)
    # A cancelled task then saves its unfinished result, which must not replace the finished one.
    with pytest.raises(InputError, match="holds a finished result"):
        save_result(directory, record_name=PARTIAL_RECORD_NAME)
    assert read_tree(directory) == trees[0]


@pytest.mark.parametrize("recovery_kill_index", [None, 4])
def test_after_a_kill_at_any_call_even_a_refused_run_restores_a_whole_result(tmp_path, trees, recovery_kill_index):
    outcomes = []
    for index in itertools.count():
        directory = shutil.copytree(tmp_path / "earlier", tmp_path / str(index))
        if not run_until_killed(partial(save_result, directory), {index: kill_process}):
            break
        tree = read_tree(directory)
        assert any({name: text for name, text in tree.items() if text}.items() <= each.items() for each in trees)
        assert RUN_RECORD_NAME not in tree or tree in trees
        check_output = partial(OutputDirectory(directory).check_writable, ["summary.csv"])
        if recovery_kill_index:
            run_until_killed(check_output, {recovery_kill_index: kill_process})
        with pytest.raises(InputError, match="pass --overwrite"):
            check_output()
        outcomes.append(trees.index(read_tree(directory)))
    assert outcomes == sorted(outcomes)
    assert set(outcomes) == {0, 1}


def test_recovery_keeps_a_file_that_was_edited_after_the_kill(tmp_path, trees):
    for index in itertools.count():
        directory = shutil.copytree(tmp_path / "earlier", tmp_path / str(index))
        assert run_until_killed(partial(save_result, directory), {index: kill_process})
        if (directory / "added.nrrd").exists():
            break
    (directory / "added.nrrd").write_text("edited")
    with pytest.raises(InputError, match="not as an earlier run left it"):
        save_result(directory)
    assert read_tree(directory) == trees[0] | {"added.nrrd": "edited"}


def test_a_directory_that_the_previous_release_left_in_a_kill_is_overwritten(tmp_path, trees):
    """That release moved the record into its scratch directory, and wrote no journal."""
    directory = tmp_path / "earlier"
    (scratch := directory / ".partial-x").mkdir()
    (scratch / ".lungreg-lock").write_text("\n")
    (directory / RUN_RECORD_NAME).rename(scratch / RUN_RECORD_NAME)
    (directory / "summary.csv").write_text("killed")
    (scratch / "new").mkdir()
    files = {"summary.csv": {"sha256": compute_sha256(directory / "summary.csv")}}
    (scratch / "new" / RUN_RECORD_NAME).write_text(json.dumps(RECORD | {"files": files}))
    save_result(directory)
    assert read_tree(directory) == trees[1]
    assert not scratch.exists()


def save_with_report(directory, content):
    """Runs a task with one output file, and a report beside it."""

    def save_file(path, overwrite):
        with stage_file(path, overwrite=overwrite) as staged:
            staged.write_text(f"model {content}")

    result = SimpleNamespace(save=save_file, report=f"{content}<footer>LungFusion")
    result.get_partial_result = lambda: None
    task = SimpleNamespace(
        single_file_signature=b"model",
        describe_call=lambda *_: SimpleNamespace(input_paths=()),
        function=lambda progress: result,
    )
    run_to_files(task, {}, directory / "m.npz", overwrite=True, report=directory / "m.html")


@pytest.mark.parametrize("index", range(3))
@pytest.mark.parametrize("fault", [raise_permission_error, send_interrupt])
def test_a_single_file_and_its_report_are_replaced_atomically(tmp_path, fault, index):
    save_with_report(tmp_path, "earlier")
    expected = read_tree(tmp_path)
    with pytest.MonkeyPatch.context() as patch:
        inject_faults(patch, {index: fault}, ["replace"])
        with pytest.raises((LungregError, KeyboardInterrupt)):
            save_with_report(tmp_path, "later")
    assert read_tree(tmp_path) == expected
    save_with_report(tmp_path, "later")
    assert all("later" in text for text in read_tree(tmp_path).values())
