"""What Slicer and PythonQt would refuse, but Python and the stand-in let through."""

import ast
import re
from graphlib import TopologicalSorter
from importlib.util import resolve_name

import pytest
from PyQt5 import QtWidgets

from standin.application import MODULES, ROOT

MODULE_FILES = [ROOT / name / f"{name}.py" for name in MODULES]
SLICER_FILES = MODULE_FILES + sorted(ROOT.glob("*/*Lib/**/*.py"))
QT_METHODS = {
    name
    for kind in ("QFormLayout", "QBoxLayout", "QGridLayout", "QComboBox", "QLabel", "QTableView", "QSlider")
    for name in dir(getattr(QtWidgets, kind))
    if re.match(r"[a-z]+[A-Z]", name)
}


def find_violations(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            if re.search(r"\b(PyQt\d|PySide\d|standin|threading|concurrent|pickle)\b", ast.unparse(node)):
                yield ast.unparse(node)
        elif isinstance(node, ast.Call):
            name = ast.unparse(node.func)
            from_qt = re.match(r"qt\.|ctk\.|slicer\.q", name) or name.rpartition(".")[2] in QT_METHODS
            if from_qt and node.keywords:
                yield f"keyword arguments to {name}"
            if name.endswith(".connect") and ("partial" in ast.unparse(node) or "]." in name[-9:]):
                yield f"a partial or an indexed signal in {name}"
            if name.endswith((".GetNodesByClass", ".GetNodesByName")):
                yield f"{name}, which leaks"
            if name == "bytes":
                yield "bytes() of what may be a QByteArray"


@pytest.mark.parametrize(
    "source",
    [
        "qt.QLabel(text='x')",
        "layout.addWidget(w, stretch=1)",
        "w.clicked.connect(functools.partial(f, 1))",
        "w.activated[int].connect(f)",
        "bytes(process.readAll())",
        "import threading",
        "scene.GetNodesByClass('vtkMRMLNode')",
    ],
)
def test_each_kind_of_violation_is_detected(source):
    assert list(find_violations(source))


def test_the_source_has_no_pythonqt_violation():
    in_slicer = [path for path in SLICER_FILES if path.name != "server.py"]  # that one is the worker
    assert [
        (path.name, violation) for path in in_slicer for violation in find_violations(path.read_text("utf-8"))
    ] == []


def test_the_libraries_have_no_import_cycle_even_inside_functions():
    paths = {".".join(path.relative_to(ROOT).with_suffix("").parts[1:]): path for path in SLICER_FILES}
    graph = {name: set() for name in paths}
    for name, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), name.rpartition(".")[0])
                graph[name] |= {module, *(f"{module}.{alias.name}" for alias in node.names)} & paths.keys()
    assert "LungFusionLib.scene.migration" in graph["LungFusionLib.observers"]
    TopologicalSorter(graph).prepare()  # raises CycleError


@pytest.mark.parametrize("path", MODULE_FILES, ids=MODULES)
def test_slicer_can_discover_the_module(path):
    classes = {n.name: n for n in ast.parse(path.read_text("ascii")).body if isinstance(n, ast.ClassDef)}
    assert set(classes) >= {path.stem + suffix for suffix in ("", "Widget", "Logic", "Test")}
    assert [ast.unparse(base) for base in classes[path.stem].bases] == ["ScriptedLoadableModule"]
    assert list(path.parent.glob("*.py")) == [path]


ROWS = (
    "Node",
    "Nodes",
    "Model",
    "Segments",
    "Choice",
    "Number",
    "Numbers",
    "Names",
    "Text",
    "CheckBox",
    "File",
    "Directory",
)
LABEL_INDICES = {f"add{row}": 1 for row in ROWS} | {"addSection": 0, "addButton": 0}  # among each method's arguments


def find_untranslated_labels(source):
    """Labels of rows, sections and buttons that a translator would not be offered."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Call) and (index := LABEL_INDICES.get(getattr(node.func, "attr", ""))) is not None:
            for label in node.args[index : index + 1]:
                if isinstance(label, ast.JoinedStr) or (isinstance(label, ast.Constant) and label.value):
                    yield ast.unparse(label)


def test_labels_are_marked_for_translation():
    assert list(find_untranslated_labels("form.addNode('key', 'Label'); form.addNode('key', _('Other'))")) == [
        "'Label'"
    ]
    assert [label for path in SLICER_FILES for label in find_untranslated_labels(path.read_text("utf-8"))] == []
