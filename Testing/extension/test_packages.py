"""The archive for Slicer and the wheel for pip, used as they are shipped."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import slicer
from numba.core.caching import UserProvidedCacheLocator

import lungreg
from extension import nodes
from standin.application import MODULES, ROOT, SOURCE_DIRECTORIES
from support import wait_for_job

CORE = ROOT / "LungFusion" / "lungreg"


def run_python(*arguments, cwd=ROOT, **variables):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {name: str(value) for name, value in variables.items()},
        capture_output=True,
        text=True,
    )


def run_checked(*arguments, **options):
    process = run_python(*arguments, **options)
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()


def read_files(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file() and not any(p == "__pycache__" or p.endswith(".egg-info") for p in path.parts)
    }


def build_and_unpack_archive(directory, *options):
    """Its names and its top directory, by the reader that the Extensions Manager uses."""
    path, names = run_checked("Resources/build_archive.py", "-o", directory / "dist", *options), []
    assert slicer.vtkArchive.ListArchive(path, names)
    (directory / "unpacked").mkdir()
    assert slicer.vtkArchive.UnZip(path, str(directory / "unpacked"))
    (top,) = (directory / "unpacked").iterdir()
    return names, top


@pytest.fixture
def checkout(tmp_path):
    """A copy, to be changed or built in."""
    copy = tmp_path / "checkout"
    for name in (*MODULES, "Resources"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("*.egg-info"))
    for name in ("CMakeLists.txt", "LICENSE.txt", "README.md", "pyproject.toml"):
        shutil.copy(ROOT / name, copy)
    return copy


@pytest.mark.parametrize(
    ("options", "inside"),
    [((), "."), (("--macos-revision", 34567), "Slicer.app/Contents/Extensions-34567/LungFusion")],
    ids=["linux and windows", "macos"],
)
def test_the_archive_holds_every_file_where_slicer_looks(tmp_path, options, inside):
    names, top = build_and_unpack_archive(tmp_path, *options)
    assert (top.parent / names[0]).is_file()
    assert Path(next(name for name in names if name.endswith(".s4ext"))).stem == "LungFusion"
    sources = [item for directory in SOURCE_DIRECTORIES for item in read_files(directory).items()]
    sources = [
        item for item in sources if item[0] not in ("CMakeLists.txt", "lungreg/py.typed", "lungreg/__init__.pyi")
    ]
    for version in ("5.10", "5.12"):
        modules = top / inside / f"lib/Slicer-{version}/qt-scripted-modules"
        pages = read_files(ROOT / "docs").items()
        guide = [(f"LungFusionGuide/{name}", text) for name, text in pages if name.endswith((".md", ".png", ".jpg"))]
        assert sorted(read_files(modules).items()) == sorted([*sources, *guide])
        assert {path.stem for path in modules.glob("*.py")} == set(MODULES)
        share = top / inside / f"share/Slicer-{version}"
        assert (share / "LungFusion/LICENSE.txt").read_text() == (ROOT / "LICENSE.txt").read_text()
        lines = (share / "LungFusion.s4ext").read_text().splitlines()
        fields = dict(line.split(" ", 1) for line in lines)
        assert (fields["depends"], fields["category"]) == ("NA", "Registration")
        assert fields["iconurl"].endswith("Resources/LungFusion.png")
        assert "V/Q SPECT" in fields["description"]


def test_a_stale_cmake_list_is_refused_until_it_is_updated(checkout):
    (checkout / "LungFusion/lungreg/added.py").touch()
    refused = run_python("Resources/build_archive.py", cwd=checkout)
    assert refused.returncode == 1
    assert "lungreg/added.py; run Resources/update_cmake_lists.py" in refused.stderr
    assert not list((checkout / "dist").iterdir())
    run_checked("Resources/update_cmake_lists.py", cwd=checkout)
    with zipfile.ZipFile(run_checked("Resources/build_archive.py", cwd=checkout)) as archive:
        assert sum(name.endswith("lungreg/added.py") for name in archive.namelist()) == 2


def test_the_catalog_entry_and_cmake_name_the_same_project():
    entry = json.loads((ROOT / "Resources/LungFusion.json").read_text())
    cmake = (ROOT / "CMakeLists.txt").read_text()
    assert "project(LungFusion)" in cmake
    assert f'EXTENSION_HOMEPAGE "{entry["scm_url"].removesuffix(".git")}' in cmake


def link_kernel_cache(package, cache):
    """Give the copy `package` the cache directories of the checkout, so that a kernel compiles once for all tests.

    numba still compares the hash of each source file with that of the file from which it compiled.
    """
    get_subpath = UserProvidedCacheLocator.get_suitable_cache_subpath
    cache.mkdir()
    for source in CORE.rglob("__init__.py"):
        compiled = Path(os.environ["NUMBA_CACHE_DIR"], get_subpath(source)).absolute()
        compiled.mkdir(parents=True, exist_ok=True)
        (cache / get_subpath(package / source.relative_to(CORE))).symlink_to(compiled)


def test_the_self_tests_pass_from_the_archive(tmp_path):
    modules = build_and_unpack_archive(tmp_path)[1] / "lib/Slicer-5.12/qt-scripted-modules"
    link_kernel_cache(modules / "lungreg", tmp_path / "numba")
    variables = {"NUMBA_CACHE_DIR": tmp_path / "numba", "PYTHONDONTWRITEBYTECODE": ""}
    stdout = run_checked(
        "-m", "extension.fresh_process", "self-tests", tmp_path, modules, cwd=ROOT / "Testing", **variables
    )
    assert stdout.count("Test passed") == len(MODULES)
    assert list(modules.glob("lungreg/fusion/__pycache__/task.*.pyc"))  # so the worker ran this copy


def test_a_saved_registration_opens_and_results_work_in_a_fresh_process_without_numba(open_panel, scene, tmp_path):
    panel, thorax = open_panel("PFOFRegistration"), lungreg.Thorax(spacing_mm=6)
    fixed, moving = (nodes.add_volume(thorax.ct(phase), f"CT {phase}") for phase in (0, 1))
    panel.choices.store(fixed=fixed, moving=moving, carriedNode=nodes.add_segmentation(thorax.organs(1) == 5, "lobe"))
    panel.applyButton.click()
    wait_for_job(panel)
    assert scene.WriteToMRB(str(tmp_path / "scene.mrb"))
    stdout = run_checked("-m", "extension.fresh_process", "reopen", tmp_path, *SOURCE_DIRECTORIES, cwd=ROOT / "Testing")
    assert stdout.splitlines()[-1] == panel.statusLabel.text


def test_the_wheel_holds_the_whole_package_and_its_model(checkout, tmp_path):
    site = tmp_path / "site"
    run_checked("-m", "pip", "wheel", "--no-deps", "-w", tmp_path, checkout)
    run_checked("-m", "pip", "install", "--no-deps", "--target", site, *tmp_path.glob("*.whl"))
    assert read_files(site / "lungreg") == read_files(checkout / "LungFusion/lungreg")
    assert {path.name for path in site.iterdir() if not path.suffix} == {"bin", "lungreg"}
    code = "import lungreg; print(lungreg.load_model().kind, lungreg.__file__)"
    assert run_checked("-c", code, cwd=tmp_path, PYTHONPATH=site).startswith(f"breathing {site}")
    assert "demo" in run_checked(site / "bin/lungreg", "--help", cwd=tmp_path, PYTHONPATH=site)
