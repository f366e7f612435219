"""Landmark files: Slicer markups, tables, and voxel indices as DIR-Lab and elastix list them."""

import json
import re
from dataclasses import replace

import numpy as np
import SimpleITK as sitk

from lungreg.core.errors import InputError
from lungreg.core.grid import Array, Grid
from lungreg.core.validation import expand_to_3d
from lungreg.io.paths import PathLike, split_selector
from lungreg.io.sheets import read_text

from .point_tables import MM_PER_UNIT, VOXEL_FRAME, PointTable, parse_point_table

_FIRST_INDEX = {"voxels-from-0": 0, "voxels-from-1": 1}
# From this many points, non-negative integers are likely to be voxel indices rather than typed millimetres.
_MIN_INDEX_ROWS, _MIN_INDEX_ROWS_WITH_HEADING = 4, 20
_ELASTIX = re.compile(r"\s*(index|point)\s*\n\s*\d+\s*\n")
_TO_LPS_SIGNS = {"LPS": (1.0, 1.0, 1.0), "RAS": (-1.0, -1.0, 1.0)}
_FCSV_FRAMES = {"0": "RAS", "1": "LPS", "2": VOXEL_FRAME, "RAS": "RAS", "LPS": "LPS", "IJK": VOXEL_FRAME}
_SIGNATURE = re.compile(r"(?im)^\W*# *(Markups fiducial file version|Fiducial List file)")
_FRAME = re.compile(r"(?im)^\W*# *CoordinateSystem *= *(\w+)\W*$")
_COLUMNS = re.compile(r'(?im)^[ "]*# *columns *= *(.*)$')
_SLICER_COLUMNS = "id,x,y,z,ow,ox,oy,oz,vis,sel,lock,label,desc,associatedNodeID"


def read_landmarks(path: PathLike, image: Grid | sitk.Image | None = None) -> Array:
    """Read points from Slicer's markups, a table or plain text.

    Parameters
    ----------
    path
        Markups state their frame. A table is in LPS mm unless its column headings say otherwise.
        Where the file does not say, end the path with "#LPS", "#RAS", "#voxels-from-0" or
        "#voxels-from-1".
    image
        The image that the points belong to, which voxel indices need.

    Returns
    -------
    numpy.ndarray
        Points (n, 3) in LPS mm.

    Examples
    --------
    >>> _ = open("carina.csv", "w").write("label,r,a,s\\ncarina,1.5,-22,40")
    >>> lungreg.read_landmarks("carina.csv").tolist()
    [[-1.5, 22.0, 40.0]]
    """
    file, selector = split_selector(path)
    text = read_text(file)
    if text.lstrip().startswith("{"):
        points = _parse_json_points(text, file)
    elif _is_fcsv(text):
        points = _parse_fcsv_points(text, file)
    else:
        points = parse_point_table(text, file)
        if elastix := _ELASTIX.match(text):
            is_index = elastix[1] == "index"
            points = replace(points, frame=VOXEL_FRAME if is_index else "LPS")
            selector = selector or ("voxels-from-0" if is_index else None)
    if len(points.values) == 0:
        raise InputError(f"{file} holds no points; give rows of x, y and z in LPS mm, written like -12.5.")
    grid = Grid.from_image(expand_to_3d(image)) if isinstance(image, sitk.Image) else image
    return _convert_to_lps(points, file, selector, grid)


def read_correspondences(path: PathLike) -> tuple[Array, Array]:
    """Read inhale and exhale points, each (n, 3) in LPS mm, from the columns inhale_x to exhale_z."""
    file, selector = split_selector(path)
    text = read_text(file)
    # These headings imply millimetres, even if all values are integers.
    inhale, exhale = (replace(parse_point_table(text, file, phase), has_unit=True) for phase in ("inhale", "exhale"))
    if len(inhale.values) == 0 or len(exhale.values) == 0:
        raise InputError(f"{file} holds no correspondences; head its columns inhale_x to exhale_z.")
    return _convert_to_lps(inhale, file, selector, None), _convert_to_lps(exhale, file, selector, None)


def _convert_to_lps(points: PointTable, file: PathLike, selector: str | None, grid: Grid | None) -> Array:
    if selector is None:
        _require_unambiguous_frame(points, file, grid)
        return points.values * _TO_LPS_SIGNS[points.frame or "LPS"]
    frame = VOXEL_FRAME if selector.lower() in _FIRST_INDEX else selector.upper()
    if frame not in (*_TO_LPS_SIGNS, VOXEL_FRAME):
        raise InputError(
            f"#{selector} does not describe the points of {file}; use #LPS, #RAS, #voxels-from-0 or #voxels-from-1."
        )
    if points.frame not in ("", frame) or (frame == VOXEL_FRAME and points.has_unit and not points.frame):
        raise InputError(f"{file} itself says what its numbers mean; leave out #{selector}.")
    if frame != VOXEL_FRAME:
        return points.values * _TO_LPS_SIGNS[frame]
    if grid is None:
        raise InputError(f"{file} holds voxel indices; give the image that they belong to, or LPS millimetres.")
    values = grid.to_physical(points.values - _FIRST_INDEX[selector.lower()])
    if not (inside := grid.contains(values)).all():
        raise InputError(
            f"Point {inside.argmin() + 1} of {file} is no voxel of an image of "
            f"{' x '.join(map(str, grid.size))}; check the image, and whether indices begin at 0 or 1."
        )
    return values


def _require_unambiguous_frame(points: PointTable, file: PathLike, grid: Grid | None) -> None:
    """Raise `InputError` if the file may not be in the default unit and frame, LPS mm."""
    indices = "#voxels-from-1 (DIR-Lab, MATLAB) or #voxels-from-0"
    if points.frame == VOXEL_FRAME:
        raise InputError(f"{file} holds voxel indices; end its path with {indices}.")
    if points.warning:
        raise InputError(
            f"{file} {points.warning}; head its columns with their frame and unit, or end its path "
            f"with #LPS, #RAS or, for voxel indices, {indices}."
        )
    if not points.frame and not points.has_unit and _can_be_indices(points, grid):
        raise InputError(
            f"{file} holds only whole numbers from 0 up, which may be voxel indices; "
            f"end its path with {indices}, or with #LPS if they are millimetres."
        )


def _can_be_indices(points: PointTable, grid: Grid | None) -> bool:
    values = points.values
    min_count = _MIN_INDEX_ROWS_WITH_HEADING if points.has_heading else _MIN_INDEX_ROWS
    if len(values) < min_count or values.min() < 0 or (values != values.round()).any():
        return False
    if grid is None:
        return True
    return bool((values <= grid.size).all() and not np.allclose(grid.to_physical(values), values))


def _parse_json_points(text: str, path: PathLike) -> PointTable:
    """The control points of all the markups in a file."""
    parts = [np.empty((0, 3))]
    try:
        for markup in json.loads(text)["markups"]:
            signs = _TO_LPS_SIGNS[markup["coordinateSystem"].strip().upper()]
            unit = markup.get("coordinateUnits", "mm")  # a name, or a code that begins with it
            scale = MM_PER_UNIT[unit if isinstance(unit, str) else unit[0]]
            controls = markup.get("controlPoints", [])
            for index, point in enumerate(controls, 1):
                if point.get("positionStatus", "defined") != "defined":
                    raise InputError(f"Point {index} of {path} has not been placed; place or delete it.")
            positions = np.array([point["position"] for point in controls], float)
            parts.append(positions.reshape(len(controls), 3) * signs * scale)
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} is not a whole Slicer markups file; save it again.") from error
    values = np.concatenate(parts)
    if not (is_finite := np.isfinite(values).all(axis=1)).all():
        raise InputError(f"Point {is_finite.argmin() + 1} of {path} lacks a coordinate; place it again or delete it.")
    return PointTable(values, "LPS", has_unit=True)


def _is_fcsv(text: str) -> bool:
    """Its lines that begin with # are fields of the format, where a table's are comments."""
    return bool(_SIGNATURE.search(text) or (_FRAME.search(text) and _COLUMNS.search(text)))


def _parse_fcsv_points(text: str, path: PathLike) -> PointTable:
    frames = {_FCSV_FRAMES.get(name.upper()) for name in _FRAME.findall(text)}
    if None in frames or len(frames) > 1:
        raise InputError(f"{path} does not name one CoordinateSystem, LPS or RAS; save it again.")
    signature, columns = _SIGNATURE.search(text), _COLUMNS.search(text)
    if not frames and signature and "list" in signature[1].lower():
        frames = {"RAS"}  # the only frame of Slicer 3, whose format Plastimatch writes
    names = re.findall(r"\w+", columns[1] if columns else _SLICER_COLUMNS)
    if [name.lower() for name in names[-1:]] == ["associatednodeid"]:
        names += ["position_status", "auto"]  # Slicer 5 writes two more than it lists
    # A spreadsheet may have changed the separator of the rows, and not that of the list.
    heading = max(",;\t|", key=text.rstrip().rpartition("\n")[2].count).join(names)
    line = _COLUMNS if columns else re.compile(_SIGNATURE.pattern + ".*")
    points = parse_point_table(line.sub(lambda _: heading, text), path)
    if not frames:
        return replace(points, has_unit=True, warning="has no CoordinateSystem")
    return replace(points, frame=frames.pop() or "", has_unit=True, warning="")
