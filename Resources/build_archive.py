"""Build the archive for "Install from file" in Slicer's Extensions Manager. Needs no Slicer build."""

import argparse
import json
import re
import sys
import tempfile
import zipfile
from pathlib import Path

from update_cmake_lists import ROOT, build_cmake_text, list_module_directories, parse_listed_files, read_cmake_text

NAME = "LungFusion"
SLICER_VERSIONS = ("5.10", "5.12")


def build_description() -> str:
    """The .s4ext, from the top CMakeLists.txt and the catalog entry."""
    settings = re.findall(r'^set\(EXTENSION_([A-Z]+) "(.*)"\)$', read_cmake_text(ROOT), re.MULTILINE)
    entry = json.loads((ROOT / "Resources" / f"{NAME}.json").read_text("utf-8"))
    fields = {
        "scm": "git",
        "scmurl": entry["scm_url"],
        "scmrevision": entry["scm_revision"],
        "build_subdirectory": entry["build_subdirectory"],
        "category": entry["category"],
        "tier": entry["tier"],
        "enabled": 1,
        **{key.lower(): value for key, value in settings},
    }
    return "".join(f"{key} {value}\n" for key, value in fields.items())


def collect_module_files() -> dict[str, Path]:
    """By their path in the directory that the installed modules share."""
    files: dict[str, Path] = {}
    for directory in list_module_directories():
        listed = parse_listed_files(read_cmake_text(directory))
        if differing := set(listed) ^ set(parse_listed_files(build_cmake_text(directory))):
            sys.exit(
                f"{directory.name}/CMakeLists.txt and the directory disagree about {min(differing)}; "
                "run Resources/update_cmake_lists.py."
            )
        files |= {name: directory / name for name in listed}
    # The panels render these as the modules' help.
    pages = sorted(path for path in ROOT.glob("docs/**/*") if path.suffix in (".md", ".png", ".jpg"))
    return files | {f"{NAME}Guide/{p.relative_to(ROOT / 'docs').as_posix()}": p for p in pages}


def write_archive(path: Path, macos_revision: int | None) -> None:
    top, files = NAME, collect_module_files()
    if macos_revision is not None:
        top += f"/Slicer.app/Contents/Extensions-{macos_revision}/{NAME}"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for version in SLICER_VERSIONS:
            for name, source in files.items():
                archive.write(source, f"{top}/lib/Slicer-{version}/qt-scripted-modules/{name}")
            share = f"{top}/share/Slicer-{version}"
            archive.writestr(f"{share}/{NAME}.s4ext", build_description())
            archive.write(ROOT / "LICENSE.txt", f"{share}/{NAME}/LICENSE.txt")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=ROOT / "dist", metavar="DIRECTORY", help="default: dist")
    parser.add_argument(
        "--macos-revision",
        type=int,
        metavar="N",
        help="build for the macOS Slicer whose slicer.app.revision is N, not for Linux and Windows",
    )
    options = parser.parse_args()
    revision = options.macos_revision
    system = "linux-windows" if revision is None else f"macos-{revision}"
    path = options.output / f"{NAME}-{system}.zip"
    try:
        options.output.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=options.output) as scratch:
            write_archive(Path(scratch, path.name), revision)
            Path(scratch, path.name).replace(path)
    except OSError as error:
        sys.exit(f"{path} cannot be built: {error}.")
    print(path)


if __name__ == "__main__":
    main()
