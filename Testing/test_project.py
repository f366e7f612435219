"""The manual's examples, links and reference, and the direction of imports."""

import ast
import re
from dataclasses import fields, is_dataclass
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path
from pkgutil import resolve_name as resolve_object

import pytest

import lungreg

ROOT = Path(__file__).parents[1]
LAYERS = (  # lowest first
    "core",
    "numerics",
    "io report tasks",
    "registration.flow registration segmentation shapes models models.training dose",
    "fusion motion evaluation phantom emphysema course commissioning inventory",
    "commands batch cli __main__",
)
LAYER_INDICES = {package: index for index, packages in enumerate(LAYERS) for package in packages.split()}


@pytest.mark.parametrize("guide", ["registration", "series", "shapes", "models", "fusion"])
def test_the_console_examples_run(application, scene, monkeypatch, capsys, guide):
    import slicer

    monkeypatch.setattr(
        slicer.util, "getModuleLogic", lambda name: getattr(application.load_module(name), f"{name}Logic")()
    )
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / f"{guide}.md").read_text("utf-8"), re.S)
    console = {"slicer": slicer}
    exec("".join(blocks), console)
    assert console["done"].quality.ok
    assert capsys.readouterr().out


def test_every_link_has_a_target():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8").lower())
                assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], (page.name, anchor)


def test_the_reference_lists_every_public_name_and_only_members_that_exist():
    page = (ROOT / "docs/reference.md").read_text("utf-8")
    entries = re.findall(r"(?m)^::: (\S+)(?:\n.*\n +members: \[(.*)\])?", page)
    assert {f"lungreg.{name}" for name in lungreg.__all__} <= {path for path, _ in entries}
    for path, members in entries:
        value = resolve_object(path)
        names = {*dir(value), *(field.name for field in (fields(value) if is_dataclass(value) else ()))}
        assert set(filter(None, members.split(", "))) <= names, path


def test_the_stub_declares_the_public_names_with_their_modules():
    stub = Path(lungreg.__file__).with_suffix(".pyi").read_text("utf-8")
    declared = {name: f"lungreg{module}" for module, name in re.findall(r"from (\S+) import (\w+) as", stub)}
    assert declared == {name: getattr(lungreg, name).__module__ for name in lungreg.__all__}


def build_import_graph(*packages):
    """For each module of these packages, those that it imports, inside functions and for types too."""
    files = {
        ".".join(file.relative_to(package.parent).with_suffix("").parts): file
        for package in packages
        for file in package.rglob("*.py")
    }
    graph = {name.removesuffix(".__init__"): set() for name in files}
    for module, file in files.items():
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom):
                source = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
                for alias in node.names:
                    imported = [name for name in (f"{source}.{alias.name}", source) if name in graph]
                    graph[module.removesuffix(".__init__")].update(imported[:1])
    return graph


def get_package(module):
    """A registration can use a model, whose training uses the registration; so flow and training count apart."""
    name = module.removeprefix("lungreg.")
    if name.startswith(("models.task", "models.pipeline", "models.training")):
        return "models.training"
    return "registration.flow" if name.startswith("registration.flow") else name.partition(".")[0]


def test_the_core_imports_down_its_layers_without_a_cycle():
    modules, packages = build_import_graph(ROOT / "LungFusion/lungreg"), {}
    assert "lungreg.core.volume" in modules["lungreg.tasks.alignment"]
    for module, imported in modules.items():
        targets = {get_package(other) for other in imported} - {get_package(module), "lungreg"}
        packages.setdefault(get_package(module), set()).update(targets)
    assert [(a, b) for a, targets in packages.items() for b in targets if LAYER_INDICES[b] > LAYER_INDICES[a]] == []
    for graph in (modules, packages):
        TopologicalSorter(graph).prepare()


def test_the_slicer_layer_has_no_import_cycle():
    modules = build_import_graph(*ROOT.glob("*/*Lib"))
    assert any(modules.values())
    TopologicalSorter(modules).prepare()


@pytest.mark.parametrize(
    "subject",
    [
        "segmentation",
        "emphysema",
        "course",
        "commissioning",
        "registration",
        "shapes",
        "models",
        "dose",
        "fusion",
        "motion",
        "evaluation",
    ],
)
def test_each_subject_has_the_same_five_modules(subject):
    modules = {file.stem for file in (ROOT / "LungFusion/lungreg" / subject).glob("*.py")}
    assert modules >= {"task", "pipeline", "result", "quality", "report"}
