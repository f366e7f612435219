"""The command line's arguments, which follow from the tasks' declarations."""

from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lungreg import __version__
from lungreg.commands import TASKS
from lungreg.core.errors import InputError
from lungreg.io.paths import escape_undecodable, to_utf8_path
from lungreg.tasks.declaration import Option, Task


def _parse_text(token: str) -> str:
    """Text may reach a report or an image's metadata, which hold only UTF-8."""
    try:
        token.encode()
    except UnicodeEncodeError as error:
        raise ArgumentTypeError(
            f"{escape_undecodable(token)} is not valid UTF-8; retype it in a UTF-8 terminal."
        ) from error
    return token


def _parse_case_list_path(token: str) -> Path:
    """The cases' paths are relative to it, so if it is not UTF-8 every case would fail."""
    try:
        to_utf8_path(token)
    except InputError as error:
        raise ArgumentTypeError(str(error)) from error
    return Path(token)


def _add_option(command: ArgumentParser, option: Option) -> None:
    spec, text = option.spec, option.help.replace("%", "%%")
    if spec.nargs == 0 and option.default:
        text = f"Do without {text[0].lower()}{text[1:]}"
    elif spec.nargs == 1 and not option.required and option.default not in (None, ""):
        text += f" Default: {option.default}."
    details: dict[str, Any] = {"action": "store_true"}
    if spec.nargs != 0:
        details = {
            "action": "append" if spec.is_repeatable else "store",
            "type": _parse_text if spec.value_type is str else spec.value_type,
            "nargs": None if spec.nargs == 1 else spec.nargs,
            "choices": option.choices or None,
            "metavar": None if option.positional else spec.metavar or None,
        }
    if option.positional:
        command.add_argument(option.name, help=text, **details)
    else:
        flag = "--" + option.name.replace("_", "-")
        command.add_argument(flag, help=text, required=option.required, default=SUPPRESS, **details)


def _add_output(command: ArgumentParser, help_text: str) -> None:
    command.add_argument("-o", "--output", type=Path, required=True, metavar="OUT", help=help_text)
    command.add_argument("--overwrite", action="store_true", help="Replace what an earlier run wrote there.")
    command.add_argument("-q", "--quiet", action="store_true", help="Print only errors.")


def _add_task(command: ArgumentParser, task: Task) -> None:
    suffix_help = " A name with a suffix gets the main file alone." * bool(task.single_file_signature)
    _add_output(command, f"The directory for the results.{suffix_help}")
    for option in task.options.values():
        _add_option(command, option)
    if task.single_file_signature:
        command.add_argument("--report", type=Path, metavar="HTML", help="Write the report here.")


def parse_arguments(argv: Sequence[str]) -> Namespace:
    """Parse a command line. Only the options of tasks named in `argv` are built, since building all is slow."""
    parser = ArgumentParser(prog="lungreg", description="Registration and fusion of lung images.")
    parser.add_argument("--version", action="version", version=f"lungreg {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, summary: str) -> ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    demo = add_command("demo", "Simulate a patient, then register and fuse the images.")
    demo.add_argument("output", type=Path, metavar="OUT", help="The directory for all inputs and results.")
    demo.add_argument("--overwrite", action="store_true", help="Replace an earlier demo.")

    for name, task in TASKS.items():
        command = add_command(name, task.summary)
        if name in argv:
            _add_task(command, task)

    batch = add_command("batch", "Run any task on a list of cases.")
    batch.add_argument(
        "cases", type=_parse_case_list_path, metavar="CASES.csv", help="One row a case, one column an argument."
    )
    _add_output(batch, "The directory for the summary and each case's results.")
    batch.add_argument("--task", help="The command for rows that name none; by default the one that the columns fit.")
    batch.add_argument(
        "--names", type=Path, metavar="CSV", help="A table whose rows list the spellings of one structure."
    )
    batch.add_argument("--jobs", type=int, default=1, metavar="N", help="Cases at a time.")
    return parser.parse_args(argv)
