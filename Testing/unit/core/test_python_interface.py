"""The public interface, as used from a notebook or an editor."""

import doctest
import inspect
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from mypy import api as mypy

import lungreg
from lungreg.commands import TASKS

FUNCTIONS = [name for name in lungreg.__all__ if inspect.isfunction(getattr(lungreg, name))]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_public_function_has_an_example_that_runs(name, examples, monkeypatch):
    monkeypatch.chdir(examples)
    text = inspect.getdoc(getattr(lungreg, name))
    example = doctest.DocTestParser().get_doctest(text, {"lungreg": lungreg}, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted
    assert not failed


def test_a_result_has_a_short_repr_and_scoped_html(registered, fused):
    for result in (registered, fused, lungreg.load_model()):
        assert len(repr(result)) < 200
        assert "<table" in result._repr_html_()
        style = result._repr_html_().partition("<style>")[2].partition("</style>")[0]
        rules = style.replace("@media print{", "").replace("\n", "").split("}")
        assert all(rule.startswith((".lungfusion", "@page")) for rule in rules if rule)


def test_tables_go_into_pandas_in_one_call(registered, fused):
    frame = pd.DataFrame(fused.table).set_index("Region")
    assert frame.loc["RUL", "Q (%)"] == fused.table.rows["RUL"].perfusion_percent
    assert frame["Q (%)"].dtype == float
    assert list(pd.DataFrame(registered.summary()).columns) == ["Measure", "Value"]


def test_structures_are_indexed_by_name(examples):
    lobes = lungreg.read_structures(examples / "lobes.seg.nrrd")
    assert lobes["rul"] is lobes["RUL"] is lobes[2]
    assert ("RML" in lobes, "Heart" in lobes) == (True, False)
    with pytest.raises(KeyError, match="choose among LUL, LLL"):
        lobes["Heart"]


def test_a_result_is_picklable(registered):
    assert pickle.loads(pickle.dumps(registered)).summary() == registered.summary()


def test_a_type_checker_sees_the_real_signatures(tmp_path):
    (tmp_path / "script.py").write_text(
        "import lungreg\n"
        'result = lungreg.register("a", "b", method="best")\n'
        "reveal_type(result.quality.ok)\n"
        "lungreg.regster\n"
    )
    output = mypy.run([str(tmp_path / "script.py"), "--follow-imports=silent"])[0].splitlines()
    assert 'script.py:2: error: Argument "method"' in output[0]
    assert output[1].endswith('bool"')
    assert 'script.py:4: error: Module has no attribute "regster"' in output[2]


@pytest.mark.parametrize("command", TASKS)
def test_help_imports_no_numerical_library(command):
    code = (
        "import sys; sys.modules.update(numpy=None, numba=None, SimpleITK=None);"
        f"from lungreg.cli.main import main; main([{command!r}, '--help'])"
    )
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert TASKS[command].summary in output.stdout


def test_the_manuals_example_runs(examples, monkeypatch, capsys):
    page = (Path(__file__).parents[3] / "docs/python.md").read_text("utf-8")
    monkeypatch.chdir(examples)
    exec(page.partition("```python")[2].partition("```")[0], {})
    assert capsys.readouterr().out.startswith("Good.")
    assert lungreg.read_structures("tumour_at_inhale.seg.nrrd").names == ["GTV"]


def test_the_data_model_imports_no_higher_layer():
    for file in (Path(lungreg.__file__).parent / "core").rglob("*.py"):
        assert not re.findall(r"(?:from|import) lungreg\.(?!core\b)\w+", file.read_text("utf-8")), file
