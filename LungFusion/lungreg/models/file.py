"""A model as one versioned .npz file without pickles. The format is in docs/files.md."""

import json
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from lungreg.core.errors import InputError
from lungreg.core.grid import Grid
from lungreg.core.quality import UNCODED, Finding
from lungreg.core.volume import Volume
from lungreg.io.inputs import is_path
from lungreg.io.paths import PathLike, require_existing

from .report import build_model_report
from .result import MODEL_FILE, MODEL_FORMAT_VERSION, DeformationModel, Subject

BUILT_IN_MODEL_PATH = Path(__file__).with_name("breathing.npz")
_MAX_BYTES = 1_000_000_000  # unpacked
_HALF_OCCUPANCY = 127  # the reference's range is 0 to 255
_FORMAT_ERRORS = zipfile.BadZipFile, zlib.error, EOFError, LookupError, ValueError, TypeError, OSError, RuntimeError


def _is_valid(model: DeformationModel) -> bool:
    count = len(model.modes)
    arrays = model.mean, model.modes, model.scores, model.variance_shares, model.leave_one_out_mm
    matrices = model.grid.to_world, model.reference.grid.to_world
    return (
        model.kind in ("people", "breathing")
        and model.mean.shape[3:] == (3,)
        and model.modes.shape[1:] == model.mean.shape
        and model.reference.array.ndim == 3
        and bool((model.reference.array > _HALF_OCCUPANCY).any())
        and 0 < count == len(model.mode_axes) == len(model.variance_shares) == model.scores.shape[1]
        and model.leave_one_out_mm.shape == (count + 1,)
        and all(np.isfinite(array).all() for array in (*arrays, *matrices))
        and all(matrix.shape == (4, 4) and np.linalg.det(matrix) != 0 for matrix in matrices)
    )


def read_model(file: IO[bytes], name: str) -> DeformationModel:
    """Read and validate a model from a seekable `file`. Error messages call it `name`."""
    damage_error = InputError(f"{name} is damaged or is not a LungFusion model; copy or train it again.")
    try:
        if sum(member.file_size for member in zipfile.ZipFile(file).infolist()) > _MAX_BYTES:
            raise InputError(f"{name} unpacks to more than 1 GB, the limit for a model.")
        file.seek(0)
        stored = np.load(file, allow_pickle=False)
        version = int(stored["format_version"])
        if version > MODEL_FORMAT_VERSION:
            problem = f"has format version {version}, newer than this release's {MODEL_FORMAT_VERSION}"
            raise InputError(f"{name} {problem}; update LungFusion.")
        about, mean, reference = json.loads(str(stored["about"])), stored["mean"], stored["reference"]
        model = DeformationModel(
            about["kind"],
            Grid(mean.shape[2::-1], stored["grid_to_world"]),
            mean.astype(np.float32),
            stored["modes"].astype(np.float32),
            tuple(about["mode_axes"]),
            Volume(reference, Grid(reference.shape[::-1], stored["reference_to_world"])),
            stored["variance_shares"],
            stored["scores"],
            stored["leave_one_out_mm"],
            tuple(_read_subjects(about)),
            about["credit"],
            make_report=build_model_report,
        )
        if version < 1 or not _is_valid(model):
            raise damage_error
    except InputError:
        raise
    except _FORMAT_ERRORS as error:
        raise damage_error from error
    return model


def load_model(path: PathLike | None = None) -> DeformationModel:
    """Read a model that `model.save` wrote; without a path, the built-in breathing model.

    Examples
    --------
    >>> lungreg.load_model().kind
    'breathing'
    """
    file = BUILT_IN_MODEL_PATH if path is None else require_existing(path)
    file = file / MODEL_FILE if (file / MODEL_FILE).is_file() else file
    try:
        with file.open("rb") as opened:
            return read_model(opened, str(file))
    except OSError as error:
        raise InputError(f"{file} cannot be read: {error.strerror}.") from error


def load_optional_model(source: Any) -> DeformationModel | None:
    """Load a model from a path. A model and None are returned unchanged."""
    if source is None or isinstance(source, DeformationModel):
        return source
    if not is_path(source):
        raise InputError("The model must be a DeformationModel, or the path of its file.")
    return load_model(source)


def _read_subjects(about: dict[str, Any]) -> Iterator[Subject]:
    """A file without "exclusions" has only their messages."""
    for index, subject in enumerate(about["subjects"]):
        exclusion = None
        if message := subject.get("left_out"):
            uncoded = {"code": UNCODED, "severity": "note", "message": message}
            exclusion = Finding.from_record(about["exclusions"][index] if "exclusions" in about else uncoded)
        yield Subject(f"subject {index + 1}", subject.get("dice"), exclusion)
