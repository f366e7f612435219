"""The kinds of input that tasks take. Each tells the front ends how to ask for it.

Nothing heavy is imported here, so that `--help` and the panels are quick.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from lungreg.core.errors import InputError

if TYPE_CHECKING:
    import SimpleITK as sitk
    from numpy.typing import ArrayLike

    from lungreg.core.structures.structure import Structure
    from lungreg.core.volume import Volume


@dataclass(frozen=True)
class ArgumentSpec:
    """How an argument is typed, where its annotation does not say enough."""

    kind: str = ""  # what Slicer reads from a node, such as "image"
    value_type: Callable[[str], Any] | None = None  # the type of one token
    nargs: int | Literal["+"] | None = None  # of tokens; 0 is a switch
    gather: Callable[[Any], Any] | None = None  # from the tokens to the argument
    is_repeatable: bool = False  # the flag may be given again, for another item of a list
    name: str = ""  # of the flag and the column, if not the parameter's
    is_flag: bool = False  # positional in Python, but not on the command line
    factory: Callable[..., Any] | None = None  # creates the argument; its parameters are the flags
    metavar: str = ""


def parse_key_values(tokens: Sequence[str]) -> dict[str, str]:
    """A dict from tokens of the form KEY=VALUE."""
    pairs = [token.partition("=") for token in tokens]
    if not all(key and value for key, _, value in pairs) or len({p[0] for p in pairs}) < len(pairs):
        raise InputError(f"{' '.join(tokens)} is not understood; write KEY=VALUE, each key once.")
    return {key: value for key, _, value in pairs}


type _Path = str | os.PathLike[str]
type _Image = _Path | sitk.Image | Volume
type _Structures = _Image | Structure | Sequence[Structure] | Sequence[_Path] | Mapping[str, _Image]
type _Points = _Path | ArrayLike

type ImageInput = Annotated[_Image, ArgumentSpec("image", Path, 1, metavar="FILE")]
type PhasesInput = Annotated[_Path | Sequence[_Image], ArgumentSpec("images", Path, "+", metavar="FILE")]
type DosesInput = Annotated[_Image | Sequence[_Image], ArgumentSpec("images", Path, "+", metavar="FILE")]
type MaskInput = Annotated[_Structures, ArgumentSpec("mask", Path, 1, metavar="FILE")]
type StructuresInput = Annotated[_Structures, ArgumentSpec("structures", Path, "+", metavar="FILE")]
type RolesInput = Annotated[
    Mapping[str, str], ArgumentSpec(value_type=str, nargs="+", gather=parse_key_values, metavar="NAME=ROLE")
]
type PlansInput = Annotated[_Path | Sequence[_Path], ArgumentSpec("plans", Path, "+", metavar="FILE")]
type PointsInput = Annotated[_Points, ArgumentSpec("points", Path, 1, metavar="FILE")]
type StructuresByPhase = Annotated[
    Sequence[_Structures], ArgumentSpec("structures by phase", Path, "+", metavar="FILE")
]
type PointsByPhase = Annotated[Sequence[_Points], ArgumentSpec("points by phase", Path, "+", metavar="FILE")]
# These take objects of packages that lie above this one, or of VTK.
type ShapeInput = Annotated[Any, ArgumentSpec("shape", Path, 1, metavar="FILE")]
type TransformInput = Annotated[Any, ArgumentSpec("transform", Path, 1, metavar="FILE")]
type ModelInput = Annotated[Any, ArgumentSpec("model", Path, 1, metavar="NPZ")]
