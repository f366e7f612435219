"""Rewrite each module's CMakeLists.txt from the files in its directory: python Resources/update_cmake_lists.py"""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
_RESOURCE_SUFFIXES = (".png", ".npz")


def list_module_directories() -> list[Path]:
    names = re.findall(r"^add_subdirectory\((\w+)\)", read_cmake_text(ROOT), re.MULTILINE)
    return [ROOT / name for name in names]


def read_cmake_text(directory: Path) -> str:
    return (directory / "CMakeLists.txt").read_text("utf-8")


def parse_listed_files(text: str) -> list[str]:
    return re.findall(r"^    (\S+)$", text, re.MULTILINE)


def build_cmake_text(directory: Path) -> str:
    def list_entries(*suffixes: str) -> str:
        paths = (path for path in directory.rglob("*") if path.suffix in suffixes)
        return "".join(sorted(f"    {path.relative_to(directory).as_posix()}\n" for path in paths))

    return (
        f"slicerMacroBuildScriptedModule(\n  NAME {directory.name}\n"
        f"  SCRIPTS\n{list_entries('.py')}  RESOURCES\n{list_entries(*_RESOURCE_SUFFIXES)}"
        "  WITH_GENERIC_TESTS\n  )\n\n"
        f"if(BUILD_TESTING)\n  slicer_add_python_unittest(SCRIPT {directory.name}.py)\nendif()\n"
    )


def main() -> None:
    for directory in list_module_directories():
        (directory / "CMakeLists.txt").write_text(build_cmake_text(directory), "utf-8", newline="\n")


if __name__ == "__main__":
    main()
