"""Serialization between Slicer and its worker: JSON, with arrays in .npy files. It never uses pickle."""

import dataclasses
import importlib
import os
import uuid
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import SimpleITK as sitk

from lungreg.core.provenance import attach_provenance, get_provenance
from lungreg.io.segmentations import Structures
from lungreg.numerics.mapping import Mapping
from lungreg.registration.uncertainty.retained_scans import DownsampledPair
from lungreg.tasks.outputs import FileOutput, PerPhase
from lungreg.tasks.result import Result

from .retention import Handle, findObject, retainObject

MEMBER_REQUEST = "(member)"  # in place of a task's name: a method or property of a result
_MIN_MAPPED_BYTES = 100e6
_RETAINED_TYPES = DownsampledPair, Handle


def _isFileOutput(output: Any) -> bool:
    """Return whether `output` is only a writer of files, which cannot be serialized."""
    items = output.items.values() if isinstance(output, PerPhase) else [output]
    return all(isinstance(item, FileOutput) for item in items)


class Exchange:
    """Packs and unpacks the values of one request. An array is transferred once, however often it occurs."""

    def __init__(
        self,
        directory: Path,
        onChunk: Callable[[], None] = lambda: None,
        onResultClass: Callable[[type], None] = lambda _class: None,
    ) -> None:
        """`directory` holds the arrays' files. The callbacks follow each chunk of an array and each unpacked result."""
        self.directory, self._onChunk, self._onResultClass = directory, onChunk, onResultClass
        self._arrays: dict[str, np.ndarray] = {}  # by file name; the references keep their IDs unique
        self._files: dict[int, str] = {}

    def _cacheArray(self, name: str, array: np.ndarray) -> None:
        self._arrays[name], self._files[id(array)] = array, name

    def _save(self, name: str, array: np.ndarray) -> None:
        with (self.directory / name).open("wb") as file:
            # To an object that is not a real file, numpy writes in chunks of 16 MB.
            stream: Any = SimpleNamespace(write=lambda chunk: (file.write(chunk), self._onChunk()))
            np.save(stream, array, allow_pickle=False)

    def pack(self, value: Any) -> Any:
        """Return `value` in a form for JSON. Dataclass fields that are marked as local are omitted, or retained."""
        if isinstance(value, _RETAINED_TYPES):
            return {"retained": retainObject(value, self.directory.name)}
        if isinstance(value, np.ndarray):
            if id(value) not in self._files:
                self._cacheArray(name := f"{uuid.uuid4().hex}.npy", value)
                self._save(name, value)
            return {"array": self._files[id(value)]}
        if isinstance(value, sitk.Image):
            geometry = value.GetOrigin(), value.GetSpacing(), value.GetDirection()
            return {"image": self.pack((sitk.GetArrayFromImage(value), geometry, get_provenance(value)))}
        if isinstance(value, sitk.Transform):
            mapping = Mapping.from_transform(value, "The transform")
            return {"transform": self.pack((mapping, value.GetDimension(), get_provenance(value)))}
        if dataclasses.is_dataclass(value):
            names = [
                f.name
                for f in dataclasses.fields(value)
                if not f.metadata.get("local") or isinstance(getattr(value, f.name), _RETAINED_TYPES)
            ]
            computed = value.COMPUTED if isinstance(value, Result) else ()
            return {
                "module": type(value).__module__,
                "class": type(value).__name__,
                "fields": {name: self.pack(getattr(value, name)) for name in names},
                "computed": {n: self.pack(vars(value)[n]) for n in computed if n in vars(value)},
            }
        if isinstance(value, dict):
            pairs = [pair for pair in value.items() if not _isFileOutput(pair[1])]
            return {"items": [[self.pack(key), self.pack(item)] for key, item in pairs]}
        if isinstance(value, list | tuple):
            kind = "structures" if isinstance(value, Structures) else type(value).__name__
            return {kind: [self.pack(item) for item in value]}
        if isinstance(value, Path):
            return {"path": str(value)}
        return value.item() if isinstance(value, np.generic) else value

    def _load(self, name: str) -> np.ndarray:
        if name not in self._arrays:
            file = self.directory / name
            # Mapping spares a copy, but Windows cannot delete a file that is mapped.
            isMapped = os.name == "posix" and file.stat().st_size > _MIN_MAPPED_BYTES
            array = np.load(file, "c" if isMapped else None, allow_pickle=False)
            self._cacheArray(name, np.asarray(array))
            file.unlink()
            self._onChunk()
        return self._arrays[name]

    def unpack(self, value: Any) -> Any:
        """The inverse of `pack`. Each array's file is deleted once read."""
        match value:
            case {"array": name}:
                return self._load(name)
            case {"retained": key}:
                return findObject(key)
            case {"module": module, "class": name} if module.startswith("lungreg."):
                kind = getattr(importlib.import_module(module), name)
                instance = kind(**{key: self.unpack(item) for key, item in value["fields"].items()})
                vars(instance).update({key: self.unpack(v) for key, v in value["computed"].items()})
                if isinstance(instance, Result):
                    self._onResultClass(type(instance))
                return instance
            case {"image": parts}:
                array, (origin, spacing, direction), provenance = self.unpack(parts)
                image = sitk.GetImageFromArray(array, isVector=array.ndim > len(origin))
                image.SetOrigin(origin)
                image.SetSpacing(spacing)
                image.SetDirection(direction)
                return attach_provenance(image, provenance)
            case {"transform": parts}:
                mapping, dimension, provenance = self.unpack(parts)
                return attach_provenance(mapping.to_transform(dimension), provenance)
            case {"items": items}:
                return {self.unpack(key): self.unpack(item) for key, item in items}
            case {"structures": items}:
                return Structures(map(self.unpack, items))
            case {"tuple": items}:
                return tuple(map(self.unpack, items))
            case {"list": items}:
                return list(map(self.unpack, items))
            case {"path": path}:
                return Path(path)
        return value
