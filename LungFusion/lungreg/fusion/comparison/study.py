"""Reads a fusion's outputs, from a result, a directory or a scene, into the space of its CT."""

from collections import abc
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from scipy.spatial import KDTree

from lungreg.core.errors import InputError
from lungreg.core.grid import Array, Grid
from lungreg.core.provenance import Provenance, derive_provenance
from lungreg.core.quality import Quality
from lungreg.core.structures.structure import Structure
from lungreg.core.validation import as_volume
from lungreg.core.volume import Volume
from lungreg.fusion.quantification.preserved_lung import LungVoxels
from lungreg.fusion.quantification.table import TRACERS, LobarRow, LobarTable
from lungreg.fusion.result import Fusion
from lungreg.io.inputs import is_path, load_image, load_structures, load_transform
from lungreg.io.records import RUN_RECORD_NAME, compute_sha256, read_record
from lungreg.numerics.intensities import warp_intensities
from lungreg.numerics.interpolation import sample_nearest
from lungreg.numerics.mapping import Mapping
from lungreg.tasks.outputs import Segmentation

from .result import FUSION_OUTPUT_NAMES

TABLE_FILE_NAME = "table.json"
_CHEST_WALL_MM = 25.0  # of the CT around the lungs
_MAX_SOURCE_COUNT = 10_000  # of the points from which a region extends to those that resampling left without one


@dataclass(frozen=True, eq=False)
class FunctionStudy:
    """One fusion. `mapping` takes the points of `ct_on_spect` and `structures` to the CT's.

    Attributes
    ----------
    counts, relative
        By tracer, in the CT's space: counts per voxel, and percent of the best-preserved lung.
    structures
        The lobes or zones, then the user's regions.
    """

    table: LobarTable
    counts: dict[str, Volume]
    relative: dict[str, Volume]
    mapping: Mapping
    ct_on_spect: Volume
    structures: list[Structure]
    provenance: Provenance  # of the CT, with the fusion's verdict

    @classmethod
    def from_input(cls, source: Any, name: str) -> Self:
        """Read a `Fusion`, its output directory, or a dict of its outputs. `name` starts the error messages."""
        provenance = None
        if isinstance(source, Fusion):
            _require_success(source.quality, name)
            provenance = derive_provenance(source.provenances[1], source.quality)
            provenance = replace(provenance, patient=provenance.patient or source.provenances[0].patient)
            source = source.outputs | {"table": source.table}
        elif is_path(source):
            source = _list_directory(Path(source), name)
        if not (isinstance(source, abc.Mapping) and isinstance(source.get("table"), LobarTable)):
            raise InputError(
                f"{name} has the type {type(source).__name__}; give a result of fuse, or its output directory."
            )
        tracers = [tracer for tracer in reversed(TRACERS) if tracer in source["table"].tracers]
        required = ["transform", "ct_on_spect", "lobes", *(f"{t}_{s}" for t in tracers for s in ("on_ct", "relative"))]
        if missing := [key for key in required if source.get(key) is None]:
            raise InputError(f"{name} lacks the output {missing[0]}; run fuse again.")

        def load_volume(key: str) -> Volume:
            return as_volume(load_image(source[key]), f"{name} ({key})")

        structures: list[Structure] = []
        for key in filter(source.get, ("lobes", "regions")):
            is_loaded = isinstance(source[key], Segmentation)
            structures += source[key].structures if is_loaded else load_structures(source[key], f"{name} ({key})")
        counts, relative = ({t: load_volume(f"{t}_{suffix}") for t in tracers} for suffix in ("on_ct", "relative"))
        mapping = Mapping.from_transform(load_transform(source["transform"]), f"{name} (transform)")
        provenance = provenance or relative[tracers[0]].provenance
        _require_success(provenance.quality, name)
        return cls(source["table"], counts, relative, mapping, load_volume("ct_on_spect"), structures, provenance)

    @property
    def rows(self) -> dict[str, LobarRow]:
        """The lobes or zones, then the user's regions."""
        return self.table.rows | self.table.regions

    @cached_property
    def lungs(self) -> LungVoxels:
        """The voxels of the maps that are mostly lung."""
        relative = next(iter(self.relative.values()))
        mask = relative.array > 0
        return LungVoxels(relative.grid, mask, np.ones(np.count_nonzero(mask), np.float32))

    @cached_property
    def _ct_grid(self) -> Grid:
        axes = self.lungs.grid.direction * self.ct_on_spect.grid.spacing.min()
        return Grid.from_points(self.lungs.points, axes, _CHEST_WALL_MM)

    @cached_property
    def _to_spect(self) -> Mapping:
        return self.mapping.invert(self._ct_grid)

    @cached_property
    def ct(self) -> Volume:
        """The CT around the lungs, resampled back into its own space. The fusion's errors cancel in that."""
        return warp_intensities(self.ct_on_spect, self._to_spect, self._ct_grid)

    def find_memberships(self, points: Array) -> dict[str, Array]:
        """Return, by region, whether each of `points` (n, 3) of the CT is in it. Each is in one lobe or zone."""
        points = self._to_spect.move(points)
        masks = {s.name: sample_nearest(s.mask, points) > 0 for s in self.structures if s.name in self.rows}
        lobes = [name for name in self.table.rows if name in masks]
        is_labelled = np.logical_or.reduce([masks[name] for name in lobes])
        if is_labelled.any() and not is_labelled.all():
            sources = np.flatnonzero(is_labelled)[:: 1 + int(is_labelled.sum()) // _MAX_SOURCE_COUNT]
            nearest = sources[KDTree(points[sources]).query(points[~is_labelled])[1]]
            for mask in masks.values():
                mask[~is_labelled] = mask[nearest]
        return masks


def _require_success(quality: Quality | None, name: str) -> None:
    if quality is not None and quality.failed:
        raise InputError(f"{name} failed, so it cannot be compared; see its reasons, and run fuse again.")


def _list_directory(directory: Path, name: str) -> dict[str, Any]:
    """Return the paths of the outputs in `directory` by name, and its `LobarTable`."""
    directory = directory.parent if directory.name == RUN_RECORD_NAME else directory
    record = read_record(directory / RUN_RECORD_NAME)
    if record.get("command") != "fuse":
        raise InputError(f"{name} has no {RUN_RECORD_NAME} of fuse in {directory}; give an output directory of fuse.")
    _require_success(Quality.from_record(record), name)
    if TABLE_FILE_NAME not in record["files"]:
        raise InputError(f"{name} was written by an earlier version, without {TABLE_FILE_NAME}; run fuse again.")
    files = [f for f in record["files"] if f == TABLE_FILE_NAME or f.partition(".")[0] in FUSION_OUTPUT_NAMES]
    for file in files:
        if not (directory / file).is_file() or compute_sha256(directory / file) != record["files"][file]["sha256"]:
            raise InputError(f"{name} has a missing or modified {file} in {directory}; run fuse again.")
    table = LobarTable.from_json((directory / TABLE_FILE_NAME).read_text(encoding="utf-8"))
    return {file.partition(".")[0]: directory / file for file in files} | {"table": table}
