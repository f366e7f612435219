"""The registrations of a 4D series, and the propagation of structures and points through them.

The modules with kernels are imported on use, so that this one imports without numba.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Self

import numpy as np
import SimpleITK as sitk

from lungreg.core.consistency import check_consistency
from lungreg.core.errors import InputError
from lungreg.core.grid import Array, Grid, apply_matrix
from lungreg.core.provenance import derive_provenance
from lungreg.core.quality import GOOD, Quality, create_warning
from lungreg.core.structures.structure import Structure
from lungreg.core.table import Cell, Field, Table
from lungreg.core.validation import as_scan
from lungreg.core.volume import Volume
from lungreg.io.inputs import load_structures
from lungreg.io.phases import Phases, load_phases
from lungreg.io.segmentations import Structures
from lungreg.numerics.mapping import Mapping
from lungreg.registration.result import Registration
from lungreg.tasks.alignment import assess_propagation
from lungreg.tasks.kinds import PhasesInput, PointsInput, StructuresInput
from lungreg.tasks.result import Result, make_local_field

from .paths import PHASE_FIELD, Motion, format_point_label

# "default" is the first phase, where no input belongs to a phase.
type ReferenceSource = Literal["user", "file", "images", "default"]

_FIGURE_FIELDS = (  # each key is that of a figure in a phase's quality
    Field("moving_lungs_ml", "Air-filled lung", "mL"),
    Field("mean_motion_mm", "Mean displacement", "mm"),
    Field("largest_motion_mm", "Largest", "mm"),
    Field("match", "Match"),
    Field("smallest_jacobian", "Smallest Jacobian"),
    Field("jacobian_median", "Median Jacobian in the lungs"),
)


@dataclass(frozen=True, eq=False, repr=False)
class RegisteredSeries(Result):
    """`series[i]` maps points of the reference to phase i. Structures and points are the reference's."""

    registrations: tuple[Registration | None, ...]  # None for a phase that a cancellation preceded
    reference: int
    names: tuple[str, ...]
    lungs: Volume  # of the reference, without the trachea
    is_ct: bool = True
    reference_source: ReferenceSource = "default"
    cycle_percents: tuple[float, ...] = ()  # for each phase, if the series states them
    frame_matrices: tuple[Array | None, ...] = ()  # 4 x 4 from each phase's frame to the reference's; None if equal
    phases: Phases = make_local_field()

    def __len__(self) -> int:
        return len(self.registrations)

    def __getitem__(self, index: int) -> Registration:
        if (registration := self.registrations[index]) is None:
            raise InputError(f"The run was cancelled before {self.names[index]}; track the series again.")
        return registration

    def __iter__(self) -> Iterator[Registration]:
        return map(self.__getitem__, range(len(self)))

    @property
    def finished(self) -> dict[int, Registration]:
        """The registrations that are complete, by phase index."""
        return {index: each for index, each in enumerate(self.registrations) if each is not None}

    @property
    def grid(self) -> Grid:
        return self[self.reference].fixed_grid

    def with_registration(self, index: int, registration: Registration) -> Self:
        """With phase `index` complete. The verdict is the worst of the phases' verdicts."""
        finished, count = self.finished | {index: registration}, len(self)
        template = "Only {finished_count} of the {phase_count} phases are done."
        warning = create_warning("phases_unfinished", template, finished_count=len(finished), phase_count=count)
        quality = Quality.from_findings([warning] if len(finished) < count else []).joined(
            *(finished[i].quality.with_context(self.names[i]) for i in sorted(finished))
        )
        registrations = tuple(map(finished.get, range(count)))
        return replace(self, registrations=registrations, quality=quality, is_whole=len(finished) == count)

    def get_partial_result(self) -> Self:
        return replace(self, is_whole=False)

    def _get_phase_mappings(self) -> list[Mapping]:
        """From the reference to each phase, in that phase's frame of reference."""
        if self.quality.failed:
            raise InputError(f"Nothing can be derived from a failed series. {self.quality.reasons[0]}")
        return [registration.mapping for registration in self]

    def _get_aligned_mappings(self) -> list[Mapping]:
        """The breathing motion alone: to each phase, in the reference's frame of reference."""
        from .phase_registration import compose_alignment

        return list(map(compose_alignment, self._get_phase_mappings(), self.frame_matrices))

    def align_volume(self, volume: Volume, index: int) -> Volume:
        """A volume of phase `index` in the reference's frame of reference, without resampling."""
        matrix = self.frame_matrices[index]
        return volume if matrix is None else replace(volume, grid=volume.grid.transform(matrix))

    def align_structures(self, by_phase: Sequence[Sequence[Structure]]) -> list[list[Structure]]:
        """Each phase's structures in the reference's frame of reference."""
        return [[replace(s, mask=self.align_volume(s.mask, i)) for s in phase] for i, phase in enumerate(by_phase)]

    def read_aligned_scans(self) -> Iterator[Volume]:
        """Each phase's image in the reference's frame of reference, read one at a time."""
        return map(self.align_volume, self._read_scans(), range(len(self)))

    def _read_scans(self, phases: PhasesInput | None = None) -> Iterator[Volume]:
        images = self.phases if phases is None else load_phases(phases)
        if len(images) != len(self):
            raise InputError(f"phases has {len(images)} images; give the {len(self)} phases that were tracked.")
        return (as_scan(phase, "A phase") for phase in images)

    @cached_property
    def reference_scan(self) -> Volume:
        return as_scan(self.phases[self.reference], "The reference phase")

    def _check_input(self, name: str, value: object, allow_mismatch: bool) -> Quality:
        """Whether the input `value` is consistent with the reference phase."""
        scans = {label: each.provenances[1] for label, each in zip(self.names, self, strict=True)}
        attached = [(name, value, self.names[self.reference])]
        return check_consistency(scans, attached, allow_mismatch=allow_mismatch, one_patient=False)

    def _to_image(self, volume: Volume, *qualities: Quality) -> sitk.Image:
        return self[self.reference].attach_provenance(volume, self.quality, *qualities).to_image()

    def move_points(self, points: PointsInput) -> Array:
        """Points of the reference in every phase: [phase, point, xyz] in LPS mm."""
        return np.array([registration.move_points(points) for registration in self])

    def carry(self, structures: StructuresInput, *, allow_mismatch: bool = False) -> list[Structures]:
        """For each phase, the structures on its grid, with their names, colours and overlaps."""
        loaded = load_structures(structures, "The structures")
        return self.propagate_structures(loaded, self._check_input("the structures", loaded, allow_mismatch))[0]

    def propagate_structures(
        self, structures: Sequence[Structure], input_quality: Quality = GOOD
    ) -> tuple[list[Structures], Quality]:
        """The structures on each phase, and the findings of the phase whose propagation has the most."""
        from .target_volumes import propagate_to_phase

        results = [
            assess_propagation(
                structures,
                propagate_to_phase(structures, mapping, registration.moving_grid),
                (self.grid, registration.moving_grid),
                mapping.move,
                derive_provenance(registration.provenances[1], self.quality.joined(input_quality)),
                registration.assess_structure,
            )
            for mapping, registration in zip(self._get_phase_mappings(), self, strict=True)
        ]
        by_phase, qualities = zip(*results, strict=True)
        return list(by_phase), max(qualities, key=lambda quality: len(quality.reasons))

    def motion(
        self,
        structures: StructuresInput | None = None,
        points: PointsInput | None = None,
        *,
        allow_mismatch: bool = False,
    ) -> Motion:
        """The trajectories of the structures' centroids and of the points, in LPS mm of the reference's frame."""
        from .target_volumes import compute_centroid_and_volume

        paths: dict[str, Array] = {}
        volumes_ml, mappings = {}, self._get_aligned_mappings()
        loaded = [] if structures is None else load_structures(structures, "The structures")
        self._check_input("the structures", loaded, allow_mismatch)
        for number, structure in enumerate(loaded, 1):
            if structure.mask.crop_to_points(self.grid.corners).array.any():
                name = f"{structure.name} ({number})" if structure.name in paths else structure.name
                rows = np.array([compute_centroid_and_volume(structure, mapping) for mapping in mappings])
                paths[name], volumes_ml[name] = rows[:, :3], rows[:, 3]
        if points is not None:
            pairs = zip(self.move_points(points), self.frame_matrices, strict=True)
            aligned = [moved if matrix is None else apply_matrix(matrix, moved) for moved, matrix in pairs]
            paths |= {format_point_label(index): path for index, path in enumerate(np.stack(aligned, axis=1))}
        return Motion(self.names, self.reference, paths, volumes_ml, self.cycle_percents)

    def phase_table(self) -> Table:
        """One row for each phase, with its verdict and figures."""
        rows: list[tuple[Cell, ...]] = []
        for index, (name, each) in enumerate(zip(self.names, self.registrations, strict=True)):
            verdict, figures = ("not done", {}) if each is None else (each.quality.verdict, each.quality.figures)
            cells = (figures.get(column.key, "" if index == self.reference else None) for column in _FIGURE_FIELDS)
            rows.append((name, "reference" if index == self.reference else verdict, *cells))
        return Table.from_fields((PHASE_FIELD, Field("verdict", "Verdict"), *_FIGURE_FIELDS), rows)
