"""Starts a registration from a linear transform node, by moving the inputs of the moving image beforehand."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lungreg import InputError
from lungreg.core.grid import Array, apply_matrix
from lungreg.core.structures.structure import Structure
from lungreg.core.volume import Volume

from .frames import listParents
from .inputs import readLinearMapping

_MOVING_ARGUMENTS = ("structures", "dose")  # besides those that start with "moving"


def readInitialMatrix(node: Any, moving: Any) -> Array:
    """Return the 4 x 4 matrix in LPS mm with which the transform `node` moves `moving` onto the fixed image."""
    matrix = np.linalg.inv(readLinearMapping(node, "The initial transform").linear)
    if node in listParents(moving):
        raise InputError(f"{moving.GetName()} is under {node.GetName()} already; choose no initial transform.")
    return matrix


def _transformInput(value: Any, matrix: Array) -> Any:
    match value:
        case Volume():
            return replace(value, grid=value.grid.transform(matrix))
        case Structure():
            return replace(value, mask=value.mask.transform(matrix))
        case np.ndarray():
            return apply_matrix(matrix, value)
        case Sequence() if not isinstance(value, str):
            return [_transformInput(item, matrix) for item in value]
    raise InputError("An initial transform applies to nodes only; load the moving image's files into the scene.")


def transformArguments(arguments: dict[str, Any], matrix: Array) -> dict[str, Any]:
    """Return the `arguments` of `lungreg.register`, with those of the moving image moved by `matrix`."""
    names = [name for name in arguments if name.startswith("moving") or name in _MOVING_ARGUMENTS]
    return arguments | {name: _transformInput(arguments[name], matrix) for name in names}


def composeOutputs(outputs: dict[str, Any], matrix: Array) -> None:
    """Include `matrix` in a registration's transforms, in place, so that they apply to the moving node itself."""
    forward, identity = outputs["transform"], np.eye(4)
    outputs["transform"] = replace(
        forward, after=np.linalg.inv(matrix) @ (identity if forward.after is None else forward.after)
    )
    if inverse := outputs.get("inverse"):
        if inverse.field is None:
            outputs["inverse"] = replace(inverse, after=inverse.linear @ matrix, before=None)
        else:
            outputs["inverse"] = replace(
                inverse, before=(identity if inverse.before is None else inverse.before) @ matrix
            )
