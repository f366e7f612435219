"""Each task gives the same outputs, options and verdict in Python, as a command and in Slicer."""

import json
from pathlib import Path

import pytest
import SimpleITK as sitk

import lungreg
from lungreg.cli.main import main
from lungreg.commands import TASKS
from lungreg.io.sheets import parse_numeric_cell
from lungreg.tasks.outputs import FileOutput
from support import read_csv, read_points

from . import nodes

LANDMARKS = {"fixed_landmarks": "inhale.csv", "moving_landmarks": "exhale.csv"}
PAIR = {"fixed": "inhale.nrrd", "moving": "exhale.nrrd"}
PEOPLE = [f"people/person_{n}.seg.nrrd" for n in range(1, 5)]
CASES = {
    "register": PAIR | LANDMARKS | {"structures": "tumour.seg.nrrd", "inverse": True, "seed": 3},
    "track": {
        "phases": ["inhale.nrrd", "exhale.nrrd"],
        "reference": "1",
        "structures": "tumour.seg.nrrd",
        "points": "exhale.csv",
        "dose": ["dose.nrrd"],
        "weights": [1.0, 3.0],
    },
    "dose": {
        "dose": ["dose.nrrd"] * 2,
        "structures": "lobes.seg.nrrd",
        "quantity": "EQD2",
        "fractions": [1, 2],
        "function": "perfusion.nrrd",
    },
    "evaluate": {"transform": "shift.tfm"} | PAIR | LANDMARKS,
    "compare": {"phases": ["inhale.nrrd", "exhale.nrrd"], "landmarks": ["inhale.csv", "exhale.csv"], "methods": ["of"]},
    "accumulate": {
        "planning_ct": "exhale.nrrd",
        "fraction_scans": ["inhale.nrrd"],
        "dose": "dose.nrrd",
        "structures": "tumour.seg.nrrd",
        "fractions": 2,
        "registrations": ["shift.tfm"],
    },
    "commission": {"ct": "inhale.nrrd", "registrations": "translation.tfm"},
    "inventory": {"export": "4dct"},
    "align": {"target": PEOPLE[0], "source": PEOPLE[1], "rigid": True},
    "train": {"shapes": PEOPLE, "variance": 0.8},
    "lobes": {"ct": "inhale.nrrd", "absent": ["none"]},
    "emphysema": {"ct": "inhale.nrrd", "lobes": "lobes.seg.nrrd"},
    "fuse": {
        "ct": "inhale.nrrd",
        "lobes": "lobes.seg.nrrd",
        "perfusion": "perfusion.nrrd",
        "ventilation": "ventilation.nrrd",
        "resolution_mm": 14.0,
        "remove": ["RUL"],
        "fev1": 2.1,
    },
}
MODULES = {"align": "ShapeSimilarity", "train": "SDMTraining", "fuse": "LungFusion"}
MODULES |= dict.fromkeys(("lobes", "emphysema"), "LungFusion")
METHODS = {"lobes": "segmentLobes", "emphysema": "quantifyEmphysema"}  # of the logic, where not named as the command
NO_PANEL = {"phantom", "sample"}
TESTED_ELSEWHERE = {"compare-function"}  # it reads two runs; see test_fusion_tasks.py
# Slicer measures a transform against its own inverse too.
IGNORED_LABELS = ("Time", "Inverse consistency")


def build_command_line(task, arguments):
    words = [task.name]
    for name, value in arguments.items():
        option = task.get_option(name)
        words += [] if option.positional else ["--" + option.name.replace("_", "-")]
        words += [] if value is True else map(str, value if isinstance(value, list) else [value])
    return words


def as_node(value):
    import slicer

    if isinstance(value, list):
        return list(map(as_node, value))
    if not (isinstance(value, str) and Path(value).is_file()):
        return value
    if value.endswith(".seg.nrrd"):
        return slicer.modules.segmentations.logic().LoadSegmentationFromFile(str(Path(value).absolute()))
    if value.endswith(".nrrd"):
        return nodes.add_volume(sitk.ReadImage(value), value)
    if value.endswith(".csv"):
        return nodes.add_points(read_points(value), value)
    return nodes.add_transform(sitk.ReadTransform(value))


def read_summary_cells(directory):
    """The summary's cells, as numbers where they are."""
    rows = [row for row in read_csv(directory / "summary.csv") if not row[0].startswith(IGNORED_LABELS)]
    return [cell if parse_numeric_cell(cell) is None else parse_numeric_cell(cell) for row in rows for cell in row]


def test_every_task_is_among_the_cases():
    assert set(CASES) | NO_PANEL | TESTED_ELSEWHERE == set(TASKS)


@pytest.mark.parametrize("command", CASES)
def test_python_command_line_and_slicer_give_the_same_result(
    command, application, scene, examples, tmp_path, monkeypatch
):
    monkeypatch.chdir(examples)
    task, arguments = TASKS[command], CASES[command]
    directories = [tmp_path / way for way in ("python", "command", "slicer")]

    result = getattr(lungreg, task.function.__name__)(**arguments)
    result.save(directories[0])
    assert main([*build_command_line(task, arguments), "-q", "-o", str(directories[1])]) == result.quality.failed
    module = MODULES.get(command, "PFOFRegistration")
    logic = getattr(application.load_module(module), f"{module}Logic")()
    node_arguments = {task.get_option(name).name: as_node(value) for name, value in arguments.items()}
    if command == "commission":
        node_arguments["registrations"] = {"translation": node_arguments["registrations"]}
    data = [node_arguments.pop(o.name) for o in task.options.values() if o.positional]
    options = {task.options[name].parameter: value for name, value in node_arguments.items()}
    imported = getattr(logic, METHODS.get(command, command))(*data, folder=directories[2], **options)

    records = [json.loads((directory / "run.json").read_text("utf-8")) for directory in directories]
    for directory, record in zip(directories[1:], records[1:], strict=True):
        assert record["files"].keys() == records[0]["files"].keys()
        for key in ("command", "settings", "verdict", "reasons"):
            assert record[key] == records[0][key]
        assert read_summary_cells(directory) == [
            cell if isinstance(cell, str) else pytest.approx(cell, rel=0.02, abs=0.02)
            for cell in read_summary_cells(directories[0])
        ]
    for name, entry in records[0]["files"].items():
        if name.endswith(".nrrd"):
            assert records[1]["files"][name] == entry
    assert imported.quality.verdict == result.quality.verdict
    figures = json.loads(imported.table.GetAttribute("LungFusion.Figures"))
    assert bool(figures) == (command != "compare")  # a comparison has a value for each method
    assert set(imported.nodes) >= {k for k, v in result.outputs.items() if not isinstance(v, FileOutput)}
