"""The files of an ANTs result. ANTs writes one for each stage, and none is complete on its own."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

import SimpleITK as sitk

from lungreg.core.errors import InputError
from lungreg.io.images import compose_stages, read_itk_transform
from lungreg.io.paths import PathLike

# The indexed names of antsRegistration, by kind. A Composite.h5 holds every stage.
_INDEXED_SUFFIXES = {
    "linear": r"(GenericAffine|Affine|Rigid|Similarity|Translation)\.mat",
    "initial_moving": r"DerivedInitialMovingTranslation\.mat",
    "initial_fixed": r"DerivedInitialFixedTranslation\.mat",
    "warp": r"Warp\.nii(\.gz)?|BSpline\.txt",
    "inverse_warp": r"InverseWarp\.nii(\.gz)?",
    "auxiliary": r"VelocityField\.nii(\.gz)?",
    "minc": r"(_inverse)?_((Generic)?Affine|Rigid|Similarity|Translation|NL)\.xfm"
    r"|_BSpline\.txt|(_inverse)?_Warp\.mnc",
}
# CompositeTransformUtil --disassemble puts the index before or after the prefix.
_DISASSEMBLED_SUFFIXES = {
    "linear": r"_((Affine|Translation|(Euler|Similarity)[23]D)Transform|MatrixOffsetTransformBase)\.mat",
    "warp": r"_([A-Za-z]+Field|[A-Za-z]+Diffeomorphic)Transform\.nii\.gz|_BSplineTransform\.mat",
}
_PATTERNS = [
    *((kind, rf"(?P<prefix>.*)(?P<index>\d)({end})") for kind, end in _INDEXED_SUFFIXES.items()),
    *(
        (kind, f"{start}({end})")
        for kind, end in _DISASSEMBLED_SUFFIXES.items()
        for start in (r"(?P<prefix>.*)_(?P<index>\d\d)", r"(?P<index>\d\d)_(?P<prefix>.*)")
    ),
    ("inverse_composite", r"(?P<prefix>.*)InverseComposite\.h5"),
    ("composite", r"(?P<prefix>.*)Composite\.h5"),
]
# The older ANTS program writes no index: its affine stage is 0 and its warp 1.
_LEGACY_AFFINE = "Affine.txt"
_LEGACY_SUFFIXES = {
    ("linear", 0): re.escape(_LEGACY_AFFINE),
    ("warp", 1): r"Warp\.nii(\.gz)?",
    ("inverse_warp", 1): r"InverseWarp\.nii(\.gz)?",
    ("auxiliary", 1): r"(Inverse)?Warp[xyz]vec\.nii(\.gz)?",
}
_LINEAR_KINDS = ("linear", "initial_moving")
_COMPOSITE_KINDS = ("composite", "inverse_composite")


@dataclass(frozen=True)
class _StageFile:
    path: Path
    prefix: str
    index: int  # of the stage
    kind: str


def find_ants_stages(path: Path) -> list[tuple[Path, bool]]:
    """The files of a result in the order of an ITK composite, and whether each is to be inverted.

    Parameters
    ----------
    path
        The output prefix or a directory with one result, for all its stages. The last warp or
        B-spline means the same, and the last inverse warp means the inverse. A linear stage's file
        means the stages up to that one. For any other path the list is empty.
    """
    directory = path if path.is_dir() else path.parent
    files = _list_files(directory) if directory.is_dir() else []
    if not path.is_file():
        files = [file for file in files if path.is_dir() or file.prefix == path.name]
        return _select_result(files, path) if files else []

    selected = next((file for file in files if file.path.name == path.name), None)
    if selected is None or selected.kind in (*_COMPOSITE_KINDS, "auxiliary"):
        return []
    # Any other file for the selected stage is of another run, except the warp's counterpart.
    files = [
        file
        for file in files
        if file.prefix == selected.prefix
        and file.kind not in _COMPOSITE_KINDS
        and (file.index != selected.index or file is selected or file.kind == "initial_fixed")
    ]
    if selected.kind in _LINEAR_KINDS:
        files = [file for file in files if file.index <= selected.index]
    stages = _order_stages(files, path, is_inverse=selected.kind == "inverse_warp")
    for file in files:
        if file.index > selected.index and file.kind == selected.kind:
            raise InputError(
                f"{path} is not the last stage of its ANTs result; give {file.path.name}, or "
                "move the later stages to another directory."
            )
    return stages


def read_ants_stages(stages: list[tuple[Path, bool]], path: PathLike) -> sitk.Transform:
    """Read and compose the `stages` that `find_ants_stages` returned for `path`."""
    transforms = []
    for file, is_inverted in stages:
        transform = read_itk_transform(file)
        try:
            transforms.append(transform.GetInverse() if is_inverted else transform)
        except RuntimeError as error:
            raise InputError(f"{file} has a singular matrix; run ANTs again.") from error
    return compose_stages(transforms, path, "ANTs")


def _list_files(directory: Path) -> list[_StageFile]:
    # macOS leaves a "._" file beside each file that it copies to another file system.
    paths = [p for p in sorted(directory.iterdir()) if not p.name.startswith("._")]
    legacy_prefixes = [
        match[1]
        for path in paths
        if (match := re.fullmatch(r"(.*?)(Inverse)?Warp([xyz]vec)?\.nii(\.gz)?", path.name))
        and (directory / f"{match[1]}{_LEGACY_AFFINE}").is_file()
    ]
    files = [file for path in paths if (file := _parse_name(path, legacy_prefixes))]
    # Digits before the last one belong to the prefix, unless the result has a stage 9.
    long_prefixes = {f"{file.prefix}1" for file in files if file.index == 9}
    return [
        replace(file, prefix=file.prefix[:-1], index=10 + file.index) if file.prefix in long_prefixes else file
        for file in files
    ]


def _parse_name(path: Path, legacy_prefixes: list[str]) -> _StageFile | None:
    for prefix in filter(path.name.startswith, legacy_prefixes):
        for (kind, index), suffix in _LEGACY_SUFFIXES.items():
            if re.fullmatch(suffix, path.name.removeprefix(prefix)):
                return _StageFile(path, prefix, index, kind)
    for kind, pattern in _PATTERNS:
        if match := re.fullmatch(pattern, path.name):
            return _StageFile(path, match["prefix"], int(match.groupdict().get("index", 0)), kind)
    return None


def _select_result(files: list[_StageFile], path: Path) -> list[tuple[Path, bool]]:
    composites = [file for file in files if file.kind in _COMPOSITE_KINDS]
    # One run writes either a composite or its stages, but it writes initial transforms with both.
    stages = [f for f in files if f not in composites and not f.kind.startswith("initial")]
    if len({file.prefix for file in files}) > 1 or (composites and stages):
        raise InputError(f"{path} holds several results of ANTs; give the last stage or the Composite.h5 of one.")
    if not composites:
        return _order_stages(files, path, is_inverse=False)
    _require_supported(files, path)
    if forward := [file for file in composites if file.kind == "composite"]:
        return [(forward[0].path, False)]
    raise InputError(
        f"{path} has only the inverse transform; put {files[0].prefix}Composite.h5 beside it, or "
        f"give {composites[0].path.name} itself for the inverse."
    )


def _require_supported(files: list[_StageFile], path: Path) -> None:
    kinds = {file.kind for file in files}
    if "minc" in kinds:
        raise InputError(f"{path} is an ANTs result in MINC format; run ANTs without --minc.")
    if "initial_fixed" in kinds:
        raise InputError(
            f"{path} is an ANTs result whose stages leave out its --initial-fixed-transform; run "
            "ANTs into an empty directory with --initial-moving-transform instead."
        )


def _order_stages(files: list[_StageFile], path: Path, *, is_inverse: bool) -> list[tuple[Path, bool]]:
    """One file for every index from 0 to the largest that any of `files` has."""
    _require_supported(files, path)
    kinds = (*_LINEAR_KINDS, "inverse_warp" if is_inverse else "warp")
    stages = []
    for index in range(max(file.index for file in files) + 1):
        at_index = [file for file in files if file.index == index]
        usable = [file for file in at_index if file.kind in kinds]
        if not at_index:
            alternative = ", or rename the file if it is the whole transform" * (len(files) == 1)
            raise InputError(
                f"Stage {index} of the ANTs result {path} is missing; put {files[0].prefix}{index}GenericAffine.mat "
                "beside it (or that stage's file of another type, or the initial transform under that "
                f"name){alternative}."
            )
        if not usable and is_inverse:
            raise InputError(
                f"{path} lacks the inverse of stage {index}, {at_index[0].path.name}; put that "
                "stage's InverseWarp file beside it, or register in the opposite direction."
            )
        if not usable:
            raise InputError(
                f"{path} lacks the forward warp of stage {index}, to which "
                f"{at_index[0].path.name} belongs; put that stage's Warp file beside it."
            )
        if len(usable) > 1 or (usable[0].kind in _LINEAR_KINDS and len(at_index) > 1):
            raise InputError(
                f"{path} has files of several ANTs runs for stage {index} "
                f"({', '.join(file.path.name for file in at_index)}); keep each run in a "
                "directory of its own."
            )
        stages.append((usable[0].path, is_inverse and usable[0].kind in _LINEAR_KINDS))
    return stages[::-1] if is_inverse else stages
