import unicodedata
from types import SimpleNamespace

import pytest

from lungreg import InputError, run_batch
from lungreg.batch import case as batch_case
from lungreg.batch.case import compute_fingerprint
from lungreg.batch.case_list import read_cases
from lungreg.cli.arguments import parse_arguments
from lungreg.commands import TASKS


@pytest.fixture
def parsed(tmp_path, monkeypatch):
    """Runs a list up to each task's options; gives those by column, or the message."""
    jobs_by_name = {}

    def run(job, *_):
        jobs_by_name[job.directory.name] = SimpleNamespace(command=job.task, **job.option_values)
        return batch_case.CaseOutcome(batch_case.DONE)

    def parse(text, **options):
        (tmp_path / "cases.csv").write_bytes(text.encode())
        table = run_batch(tmp_path / "cases.csv", tmp_path / "out", **options)
        return [row[3] or jobs_by_name[row[4]] for row in table.rows]

    monkeypatch.setattr(batch_case, "_run_unless_finished", run)
    (tmp_path / "données").mkdir()
    for name in ("f", "m", "p2", "p10"):
        (tmp_path / f"données/{name}.nrrd").touch()
    return parse


CASE_LIST = "case,fixed,moving,method,damping,smoothness,inverse\na,données/f.nrrd,données/m.nrrd,of,0.5,1 2.5 3,yes\n"


@pytest.mark.parametrize(
    "text",
    [
        CASE_LIST,
        "\ufeff" + CASE_LIST.replace(",", ";").replace("0.5", "0,5").replace("2.5", "2,5"),
        "sep=,\r\nCases, spring\r\n\r\n" + CASE_LIST.replace("\n", "\r\n,,,\r\n") + "# checked\r\n",
        CASE_LIST.replace(",", "\t").replace("1 2.5 3", "1|2.5|3").replace("yes", "TRUE"),
        unicodedata.normalize("NFD", CASE_LIST).replace("/", "\\"),
        ", Name ,Task,FIXED,Moving,Méthod,--damping,Smoothness,Inverse,Notes,#Age\n"
        '0,a,Register, données/f.nrrd ,"données/m.nrrd",OF,"0,5","1, 2.5, 3",x,"a, b",61\n',
    ],
)
def test_every_way_of_saving_gives_the_same_command(parsed, tmp_path, text):
    (values,) = parsed(text)
    assert (values.command, values.method, values.inverse) == ("register", "of", True)
    assert (values.fixed, values.moving) == (tmp_path / "données/f.nrrd", tmp_path / "données/m.nrrd")
    assert (values.damping, values.smoothness) == (0.5, [1, 2.5, 3])


def test_several_values_and_several_tasks(parsed):
    train, fuse, phantom = parsed(
        "task,subjects,subjects,credit,ct,remove,lobe names,defect,aligned\n"
        "train,données/p*.nrrd,données/m.nrrd|données/f.nrrd,--mirror; $(a)\n"
        "fuse,,,,données#2,RUL RML,LUL=left upper|LLL=2\n"
        "phantom,,,,,,,place=RUL depth=0.5|place=LLL,no\n"
    )
    assert [path.stem for path in train.subjects] == ["p2", "p10", "m", "f"]
    assert (train.credit, hasattr(train, "mirror")) == ("--mirror; $(a)", False)
    assert (fuse.ct.name, fuse.remove) == ("données#2", ["RUL", "RML"])
    assert fuse.lobe_names == ["LUL=left upper", "LLL=2"]
    assert (phantom.defect, phantom.aligned) == ([["place=RUL", "depth=0.5"], ["place=LLL"]], False)


@pytest.mark.parametrize("task", TASKS.values(), ids=lambda task: task.name)
def test_every_column_of_every_task_gives_what_its_flag_gives(parsed, tmp_path, task):
    def create_tokens(option):
        if option.spec.nargs == 0:
            return []
        count = 2 if option.spec.nargs == "+" else option.spec.nargs
        if option.choices:
            return list(option.choices[-count:])
        return [str(tmp_path / f"f{n}") if option.is_path else str(7 + n) for n in range(count)]

    for name, option in task.options.items():
        filled = [each for each in task.options.values() if each.required or each is option]
        argv, cells = [task.name], []
        for each in filled:
            flag = [] if each.positional else ["--" + each.name.replace("_", "-")]
            argv += [*flag, *create_tokens(each)]
            cells.append((" " if each.spec.is_repeatable else "|").join(create_tokens(each)) or "yes")
        text = f"{','.join(each.name for each in filled)}\n{','.join(cells)}\n"
        (values,) = parsed(text, task=task.name)
        flagged = vars(parse_arguments([*argv, "-o", "unused"]))
        assert vars(values) == {key: flagged[key] for key in ("command", *(o.name for o in filled))}
        assert option.spec.nargs == 0 or vars(values)[name] != option.default


@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [
        ("method", "best", "choose among pfof"),
        ("damping", "high", "give a number"),
        ("damping", '"1,204"', "decimals or for thousands"),
        ("seed", "1.000", "decimals or for thousands"),
        ("seed", "1.5", "give a whole number"),
        ("inverse", "perhaps", "write yes or no"),
        ("smoothness", "1 2", "takes 3 values, not 2"),
        ("damping", "0,5", "'5' stands under no heading"),
        ("rigid", "yes", "register takes no rigid"),
        ("fixed", "g", "fixed is given twice"),
    ],
)
def test_an_invalid_cell_fails_only_its_row(parsed, column, cell, message):
    bad, good = parsed(f"fixed,moving,{column}\nf,m,{cell}\nf,m\n", task="register")
    assert bad.startswith("Line 2: ")
    assert message in bad
    assert good.command == "register"


def test_a_missing_task_input_or_file_is_reported_in_its_row(parsed):
    messages = parsed("task,ct,remove,subjects\nfuse\nfusion,c\n,c\ntrain,,,x*\n")
    expected = "needs ct", "no task 'fusion'", "No task", "No file matches"
    for message, part in zip(messages, expected, strict=True):
        assert part in message


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no headings"),
        ("f.nrrd,m.nrrd\n", "no headings"),
        ("fixed,moving\n", "no cases"),
        ("fixed,moving,fixed_maks\nf,m,k\n", "rename it to fixed_mask"),
        ("case,fixed,moving\na,f,m\nA,f,m\n", "Lines 2 and 3"),
        ("case,id,fixed,moving\na,1,f,m\n", "two columns for the case"),
        ('fixed,moving,notes\nf,m,"open\nf,m,\n', "never closed"),
        ("fixed,target\nf,t\n", "fit no single task"),
    ],
)
def test_a_bad_list_is_refused_before_anything_is_written(parsed, tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        parsed(text)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("listed", "written", "is_input"),
    [("scan#2", "scan/a/IM1", True), ("ct.mhd", "ct.raw", True), (".", "out/a/run.json", False)],
)
def test_which_files_count_as_a_cases_input(tmp_path, listed, written, is_input):
    (tmp_path / written).parent.mkdir(parents=True, exist_ok=True)
    before = compute_fingerprint([], [tmp_path / listed], tmp_path / "out")
    (tmp_path / written).write_text("new")
    assert (compute_fingerprint([], [tmp_path / listed], tmp_path / "out") != before) == is_input


@pytest.mark.parametrize(
    "text",
    [
        "# columns: case, fixed, moving, method, seed\ncase,fixed,moving\n#12,f,m\n",
        'case,fixed,moving\n# the "first, then\n#12,f,m\n#b,g,n\n# checked by A, B\n',
        "case,fixed,moving,#method\n#12,f,m,demons\n",
        "#seed,case,fixed,moving\n3,#12,f,m\n",
    ],
)
def test_rows_and_columns_that_are_commented_out_are_ignored(text, tmp_path):
    (tmp_path / "cases.csv").write_text(text)
    headings, (case,) = read_cases(tmp_path / "cases.csv", ["fixed", "moving", "method", "seed"])
    assert headings == ["fixed", "moving"]
    assert (case.name, case.cells, case.error_message) == ("#12", {"fixed": ["f"], "moving": ["m"]}, "")
