"""elastix's TransformParameters files, as the transform that transformix would apply to points."""

import re
import tomllib
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import SimpleITK as sitk

from lungreg.core.errors import InputError
from lungreg.core.grid import Array
from lungreg.core.validation import require_size
from lungreg.io.images import compose_stages, read_displacement_field, read_itk_transform

_ENTRY = re.compile(r"(?m)^[ \t]*\((\w+)([^\n]*?)\)[ \t\r]*(?://.*)?$")
_SIGNATURE = re.compile(rb'(?m)^(\xef\xbb\xbf)?\s*(\(Transform\s+"|Transform\s*=\s*\[?")')
# R and It mark the state after a resolution or an iteration.
_STAGE_NAME = re.compile(r"(?P<prefix>.*TransformParameters\.)(?P<index>\d+)(?P<checkpoint>\.R\d+(\.It\d+)?)?\.\w+")
_NUMBERED_NAME = re.compile(r"(?P<prefix>.*?)(?P<index>\d+)(?P<suffix>\D*)")
_LOGGED_STAGE = re.compile(rb"Running elastix with parameter file (\d+)")
_TEXT_SUFFIXES = (".txt", ".toml")
_INITIAL_KEY, _NO_INITIAL = "InitialTransformParameterFileName", "NoInitialTransform"
_DEPRECATED_INITIAL_KEY = "InitialTransformParametersFileName"
_FIXED_GRID_KEYS = ("Size", "Spacing", "Origin")
_B_SPLINES = ("BSplineTransform", "RecursiveBSplineTransform")
_LINEAR = {
    "TranslationTransform": (lambda: sitk.TranslationTransform(2), lambda: sitk.TranslationTransform(3)),
    "EulerTransform": (sitk.Euler2DTransform, sitk.Euler3DTransform),
    "SimilarityTransform": (sitk.Similarity2DTransform, sitk.Similarity3DTransform),
    "AffineTransform": (lambda: sitk.AffineTransform(2), lambda: sitk.AffineTransform(3)),
}


def find_elastix_file(path: Path) -> Path | None:
    """The parameter file that `path` selects, or None if it is not elastix's.

    An output directory selects its last stage. A stage that elastix also wrote as an ITK transform
    selects its parameter file, which alone names the earlier stages.
    """
    if path.is_dir():
        return _find_last_stage(path)
    if _is_parameter_file(path):
        return path
    name = _STAGE_NAME.fullmatch(path.name)
    if name is None or not path.is_file():
        return None
    file = next(filter(_is_parameter_file, map(path.with_suffix, _TEXT_SUFFIXES)), None)
    if file is None and int(name["index"]) > 0 and path.suffix not in _TEXT_SUFFIXES:
        raise InputError(
            f"{path} is stage {name['index']} of an elastix result, without the earlier stages; "
            "put the TransformParameters text files beside it."
        )
    return file


def _is_parameter_file(path: Path) -> bool:
    is_text = path.suffix.lower() in _TEXT_SUFFIXES and path.is_file()
    return is_text and bool(_SIGNATURE.search(path.read_bytes()))


def _find_last_stage(directory: Path) -> Path | None:
    names = [
        name
        for file in sorted(directory.glob("TransformParameters.*"))
        if file.suffix in _TEXT_SUFFIXES and (name := _STAGE_NAME.fullmatch(file.name))
    ]
    if not names:
        return None
    log = directory / "elastix.log"
    logged = list(map(int, _LOGGED_STAGE.findall(log.read_bytes()))) if log.is_file() else []
    last_index = max(logged + [int(name["index"]) for name in names])
    files = [n[0] for n in names if int(n["index"]) == last_index and not n["checkpoint"]]
    if not files:
        raise InputError(
            f"{directory} lacks TransformParameters.{last_index}.txt, the last stage that elastix "
            "started; put that file there, or run elastix to its end."
        )
    if len(files) > 1 or last_index > max(logged, default=last_index):
        raise InputError(
            f"{directory} holds files of several elastix runs; give the last TransformParameters "
            "file of the latest run."
        )
    return directory / files[0]


def read_elastix(file: Path) -> sitk.Transform:
    """The stage in a parameter file, composed with all earlier stages."""
    stages: dict[Path, sitk.Transform] = {}
    current: Path | None = file
    while current is not None:
        if current.resolve() in stages:
            raise InputError(f"{current} is its own initial transform; give elastix's own files.")
        try:
            entries = _Entries(current)
            stages[current.resolve()] = _build_transform(entries)
            current = _find_initial_file(entries)
        except InputError:
            raise
        except (LookupError, RuntimeError, ValueError) as error:
            raise InputError(
                f"{current} is not a whole elastix transform; give a TransformParameters file "
                "that elastix wrote, not the parameters that it was run with."
            ) from error
    return compose_stages(list(stages.values()), file, "elastix")


class _Entries:
    """The keys and values of one parameter file, in text or TOML format."""

    def __init__(self, file: Path) -> None:
        self.file, text = file, file.read_text("utf-8-sig", "surrogateescape")
        self.values: dict[str, list[Any]]
        if file.suffix.lower() == ".toml":
            items = tomllib.loads(text).items()
            self.values = {key: v if isinstance(v, list) else [v] for key, v in items}
        else:
            self.values = {key: re.findall(r'"([^"]*)"', words) or words.split() for key, words in _ENTRY.findall(text)}

    def get_word(self, key: str, default: str = "") -> str:
        return str((self.values.get(key) or [default])[0])

    def is_set(self, key: str, default: bool = False) -> bool:
        return self.get_word(key, str(default)).lower() == "true"

    def get_numbers(self, key: str, default: Array | None = None) -> Array:
        return np.array(self.values[key] if default is None else self.values.get(key, default), float)

    def find_file(self, key: str) -> Path:
        """The file that `key` names by its path during the run, which may have been moved since."""
        name, file = self.get_word(key), self.file.resolve()
        parts = PureWindowsPath(name).parts
        adjacent, stated = file.parent / parts[-1], file.parent / name
        candidates = [adjacent, stated]
        stage = _STAGE_NAME.fullmatch(file.name)
        if stage and int(stage["index"]) == 0 and key in (_INITIAL_KEY, _DEPRECATED_INITIAL_KEY):
            # Stage 0 continues another run, so this run's own stages are not candidates.
            candidates = [
                path
                for path in (stated, file.parent.parent.joinpath(*parts[-2:]), adjacent)
                if path.resolve().parent != file.parent or not path.name.startswith(stage["prefix"])
            ]
        for path in candidates:
            if path.is_file() and path.resolve() != file:
                return path
        remedy = "put that file beside it, or " * (adjacent in candidates and adjacent != file)
        raise InputError(f"{self.file} needs {name}, which is missing; {remedy}set {key} to that file's path.")


def _find_initial_file(entries: _Entries) -> Path | None:
    key = _INITIAL_KEY if entries.get_word(_INITIAL_KEY) else _DEPRECATED_INITIAL_KEY
    name = entries.get_word(key)
    # Maps saved from ITKElastix or SimpleElastix name no file, or hold an index in their list.
    if name in ("", _NO_INITIAL) or name.isdecimal():
        initial = _find_preceding_stage(entries, is_required=name.isdecimal())
    else:
        initial = entries.find_file(key)
    if initial and entries.get_word("HowToCombineTransforms", "Compose") != "Compose":
        raise InputError(
            f"{entries.file} adds its stages instead of composing them; give the field of transformix -def all."
        )
    return initial


def _find_preceding_stage(entries: _Entries, *, is_required: bool) -> Path | None:
    """By file name, for a map that does not name its initial transform's file."""
    file = entries.file
    stage = _STAGE_NAME.fullmatch(file.name)
    if stage and (index := int(stage["index"])) > 0:
        preceding = file.with_name(f"{stage['prefix']}{index - 1}{file.suffix}")
        if not preceding.is_file():
            raise InputError(
                f"{file} is stage {index} of an elastix result, and {preceding.name} is missing; "
                "put that file beside it, or rename this one if it is the whole transform."
            )
        return preceding
    if is_required or _is_likely_later_stage(entries):
        alternative = ", or move it to its own directory if it is the whole transform"
        raise InputError(
            f"{file} follows another elastix stage but does not name its file; name the stages "
            f"TransformParameters.0.txt, TransformParameters.1.txt and so on"
            f"{'' if is_required else alternative}."
        )
    return None


def _is_likely_later_stage(entries: _Entries) -> bool:
    """Whether the file numbered one less holds another type of transform on the same fixed grid.

    Numbered results of separate registrations have one type, or different fixed images.
    """
    name = _NUMBERED_NAME.fullmatch(entries.file.name)
    if name is None:
        return False
    index = f"{int(name['index']) - 1:0{len(name['index'])}}"
    preceding = entries.file.with_name(name["prefix"] + index + name["suffix"])
    if not _is_parameter_file(preceding):
        return False
    other = _Entries(preceding)
    return other.get_word("Transform") != entries.get_word("Transform") and all(
        other.values.get(key) == entries.values.get(key) for key in _FIXED_GRID_KEYS
    )


def _build_transform(entries: _Entries) -> sitk.Transform:
    kind = entries.get_word("Transform")
    dimension = int(entries.get_word("FixedImageDimension", "0"))
    if not entries.is_set("UseDirectionCosines", True):
        raise InputError(f"{entries.file} ignores the images' orientation; run elastix with UseDirectionCosines true.")
    if dimension > 3 or entries.is_set("UseCyclicTransform"):
        raise InputError(f"{entries.file} registers a time series; give the transform between two 3D images.")
    if kind == "DeformationFieldTransform":
        # Linear at any DeformationFieldInterpolationOrder: SimpleITK's copies keep no other.
        return read_displacement_field(entries.find_file("DeformationFieldFileName"))
    if kind == "File":
        return read_itk_transform(entries.find_file("TransformFileName"))
    if kind not in (*_LINEAR, *_B_SPLINES):
        raise InputError(
            f"{entries.file} holds a {kind}, which cannot be read; give the field of transformix -def all."
        )
    order = int(entries.get_word("BSplineTransformSplineOrder", "3"))
    if "ITKTransformParameters" in entries.values:  # an ITK transform given to ITKElastix
        dimension = int(entries.get_word("ITKTransformType").rpartition("_")[2] or dimension)
        parameters = entries.get_numbers("ITKTransformParameters")
        fixed_parameters = entries.get_numbers("ITKTransformFixedParameters", np.empty(0))
    else:
        parameters = _read_parameters(entries)
        if kind in _B_SPLINES:
            return _build_b_spline(entries, parameters, order)
        is_translation = kind == "TranslationTransform"
        fixed_parameters = np.empty(0) if is_translation else entries.get_numbers("CenterOfRotationPoint")
        dimension = len(parameters if is_translation else fixed_parameters)
    transform: sitk.Transform = (
        sitk.BSplineTransform(dimension, order)
        if kind in _B_SPLINES
        else dict(zip((2, 3), _LINEAR[kind], strict=True))[dimension]()
    )
    if isinstance(transform, sitk.Euler3DTransform) and len(fixed_parameters) == 3:
        fixed_parameters = np.append(fixed_parameters, entries.is_set("ComputeZYX"))
    if len(fixed_parameters) != transform.GetNumberOfFixedParameters():
        raise ValueError(kind)
    transform.SetFixedParameters(fixed_parameters.tolist())
    if len(parameters) != transform.GetNumberOfParameters():
        raise ValueError(kind)
    transform.SetParameters(parameters.tolist())
    return transform


def _read_parameters(entries: _Entries) -> Array:
    if entries.is_set("UseBinaryFormatForTransformationParameters"):
        parameters = np.fromfile(entries.find_file("TransformParameters"), "<f8")
    else:
        parameters = entries.get_numbers("TransformParameters")
    if len(parameters) != int(entries.get_word("NumberOfParameters", str(len(parameters)))):
        raise ValueError("NumberOfParameters")
    return parameters


def _build_b_spline(entries: _Entries, parameters: Array, order: int) -> sitk.Transform:
    size = entries.get_numbers("GridSize").astype(int)
    require_size(size.tolist(), str(entries.file))
    count, spacing = len(size), entries.get_numbers("GridSpacing")
    # elastix lists a direction column by column.
    direction = entries.get_numbers("GridDirection", np.eye(count)).reshape(count, count).T
    first = entries.get_numbers("GridIndex", np.zeros(count))
    origin = entries.get_numbers("GridOrigin") + direction @ (spacing * first)
    coefficients = []
    for component in parameters.reshape(count, *size[::-1]):
        image = sitk.GetImageFromArray(component, isVector=False)
        image.SetOrigin(origin.tolist())
        image.SetSpacing(spacing.tolist())
        image.SetDirection(direction.ravel().tolist())
        coefficients.append(image)
    return sitk.BSplineTransform(coefficients, order)
