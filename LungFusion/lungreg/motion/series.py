"""Registers every phase of a 4D series to the reference phase."""

import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from lungreg.core.errors import InputError
from lungreg.core.grid import Array, Grid
from lungreg.core.progress import Progress
from lungreg.core.quality import Quality, create_warning
from lungreg.core.structures.structure import Structure
from lungreg.core.volume import Volume
from lungreg.io.phases import Phases
from lungreg.io.segmentations import Structures
from lungreg.motion.ventilation.estimation import estimate_ct_ventilation
from lungreg.motion.ventilation.sampling import LungSampleGrid, PhaseSamples
from lungreg.motion.ventilation.sorting_artefacts import find_seams
from lungreg.numerics.mapping import Mapping
from lungreg.numerics.thread_pool import run_pipelined
from lungreg.registration.flow.settings import FlowSettings
from lungreg.registration.methods import prepare_scan
from lungreg.registration.report import build_registration_report
from lungreg.registration.result import Registration
from lungreg.registration.uncertainty.retained_scans import DownsampledPair
from lungreg.segmentation.lobe_names import LUNGS
from lungreg.segmentation.lungs import LEFT, RIGHT, compute_lung_labels
from lungreg.segmentation.scan import PreparedScan

from .gating import sort_into_cycle
from .phase_registration import (
    PhaseTracker,
    TrackingChain,
    align_frames,
    compose_alignment,
    find_spine_points,
    read_scan,
)
from .quality import assess_coverage
from .result import Tracking


class _PhaseResult(NamedTuple):
    """What is retained of a phase once its image is released."""

    registration: Registration
    frame_matrix: Array | None
    checksum: int
    target_crops: tuple[Volume, ...]
    lung_samples: PhaseSamples | None


class SeriesRegistration:
    """Registers two phases at a time, and reads each image once.

    Parameters
    ----------
    reference, scan
        The index of the reference among `phases`, and its image.
    crop_boxes
        Regions, in the reference's frame of reference, that are retained of each phase for the report.
    method, flow, seed
        As for `track`.
    """

    def __init__(
        self,
        phases: Phases,
        reference: int,
        scan: Volume,
        crop_boxes: Sequence[Grid],
        method: str,
        flow: FlowSettings,
        seed: int,
    ) -> None:
        self._phases, self._reference, self._scan, self._crop_boxes = phases, reference, scan, crop_boxes
        self._start_time = time.perf_counter()
        self._fixed = fixed = prepare_scan(scan, phases.names[reference])
        self._labels = compute_lung_labels(fixed) if fixed.lungs.any() else fixed.downsampled.with_values(fixed.lungs)
        self._lungs = Structure.from_mask("", self._labels).mask
        self._lung_grid = LungSampleGrid.from_labels(self._labels) if self._labels.array.any() else None
        self._tracker, self._spine_points = PhaseTracker.from_scan(fixed, method, flow, seed), find_spine_points(fixed)

    def iter_results(self, progress: Progress) -> Iterator[tuple[list[int], Tracking]]:
        """After each registration: the indices of the phases that are new, and the partial result."""
        reference, names, count = self._reference, tuple(self._phases.names), len(self._phases)
        completed = {reference: self._build_reference_result()}
        result = Tracking((None,) * count, reference, names, self._lungs, self._fixed.is_ct)
        result = result.with_registration(reference, completed[reference].registration)
        # Alternate between both directions of the cycle, so that each phase follows an adjacent one.
        order = [(reference + (step + 1) // 2 * (1 if step % 2 else -1)) % count for step in range(1, count)]
        chains = self._tracker.start_chain(), self._tracker.start_chain()
        jobs = [partial(self._register_phase, index, chains[step % 2]) for step, index in enumerate(order)]
        with closing(run_pipelined(jobs)) as phase_results:
            for step, index in enumerate(order):
                progress(step / len(order), f"Following {names[index]}")
                phase = completed[index] = next(phase_results)
                original = next(i for i, other in completed.items() if other.checksum == phase.checksum)
                registration = phase.registration
                if original != index:
                    template = "It is the same image as {phase}; give each phase once."
                    duplicate = create_warning("duplicate_phase", template, phase=names[original])
                    quality = registration.quality.joined(Quality.from_findings([duplicate]))
                    registration = replace(registration, quality=quality)
                result = replace(
                    result.with_registration(index, registration),
                    frame_matrices=tuple(completed[i].frame_matrix if i in completed else None for i in range(count)),
                    seconds=time.perf_counter() - self._start_time,
                )
                if result.is_whole and not result.quality.failed:
                    result = self._finalize_result(result, completed)
                yield [index] if step else [reference, index], result
        progress(1, "Checking the result")

    def _build_reference_result(self) -> _PhaseResult:
        fixed, identity = self._fixed, self._tracker.create_identity_mapping()
        lungs_ml = Structure("", fixed.downsampled.with_values(fixed.lungs)).volume_ml
        quality = Quality.from_findings((), {"moving_lungs_ml": lungs_ml} if lungs_ml else {})
        registration = self._create_registration(self._reference, self._scan.grid, identity, quality)
        return self._build_phase_result(registration, self._scan, fixed, Mapping(), None)

    def _register_phase(self, index: int, chain: TrackingChain, progress: Progress) -> _PhaseResult:
        start_time, scan = time.perf_counter(), read_scan(self._phases, index)
        fixed_phase, phase = self._phases.items[self._reference], self._phases.items[index]
        fixed, moving = self._fixed, prepare_scan(scan, phase.label)
        if moving.is_ct != fixed.is_ct:
            raise InputError(f"Only one of {fixed_phase.label} and {phase.label} is a CT; give phases of one series.")
        mapping, quality = self._tracker.register_phase(moving, chain, progress)
        frames = fixed_phase.frame_of_reference, phase.frame_of_reference
        is_same_grid = scan.grid.matches(self._scan.grid)
        matrix, frame_quality = align_frames(self._spine_points, moving, mapping, frames, has_same_grid=is_same_grid)
        if not quality.failed:
            quality = quality.joined(frame_quality)
        if matrix is not None:
            points = fixed.sample_points
            motion_mm = np.linalg.norm(compose_alignment(mapping, matrix).move(points) - points, axis=1)
            figures = {"mean_motion_mm": motion_mm.mean(), "largest_motion_mm": motion_mm.max()}
            quality = quality.joined(Quality.from_findings((), figures))
        registration = replace(
            self._create_registration(index, scan.grid, mapping, quality),
            seconds=time.perf_counter() - start_time,
            downsampled_pair=DownsampledPair.from_scans(fixed, moving),
        )
        return self._build_phase_result(registration, scan, moving, registration.mapping, matrix)

    def _create_registration(self, index: int, grid: Grid, mapping: Mapping, quality: Quality) -> Registration:
        pair = self._phases.items[self._reference], self._phases.items[index]
        return Registration(
            mapping.with_spaces(pair[0].label, pair[1].label),
            self._scan.grid,
            grid,
            self._tracker.method,
            self._tracker.flow,
            quality=quality,
            provenances=(pair[0].provenance, pair[1].provenance),
            images=Phases(pair),
            make_report=build_registration_report,
        )

    def _build_phase_result(
        self, registration: Registration, scan: Volume, prepared: PreparedScan, mapping: Mapping, matrix: Array | None
    ) -> _PhaseResult:
        checksum = zlib.crc32(scan.array[::2, ::3, ::3].tobytes() + scan.grid.to_world.tobytes())
        aligned = scan if matrix is None else scan.transform(matrix)
        views = (aligned.crop_to_points(box.corners) for box in self._crop_boxes)
        crops = tuple(view.with_values(view.array.copy()) for view in views)
        samples = None
        if self._lung_grid:
            seams = find_seams(scan, prepared.hu_offset or 0)
            samples = self._lung_grid.sample_phase(prepared.downsampled, mapping, seams)
        return _PhaseResult(registration, matrix, checksum, crops, samples)

    def _finalize_result(self, result: Tracking, completed: dict[int, _PhaseResult]) -> Tracking:
        """Add what depends on all phases."""
        volumes_ml = [registration.quality.figures.get("moving_lungs_ml", 0) for registration in result]
        reference_first = sorted(completed, key=lambda index: (index != self._reference, index))
        samples = [each for index in reference_first if (each := completed[index].lung_samples)]
        masks = (self._labels.with_values(self._labels.array == side) for side in (LEFT, RIGHT))
        percents = [p.percent for p in self._phases.items if p.percent is not None and not p.is_amplitude_binned]
        is_ascending = len(percents) == len(result) and all(
            np.diff(np.take(percents, sort_into_cycle(self._phases))) > 0
        )
        return replace(
            result,
            quality=result.quality.joined(assess_coverage(self._phases.items, volumes_ml)),
            cycle_percents=tuple(percents) if is_ascending else (),
            ventilation_map=estimate_ct_ventilation(self._lung_grid, samples) if self._lung_grid else None,
            lung_structures=Structures(map(Structure.from_mask, LUNGS, masks)),
            target_crops=tuple(completed[index].target_crops for index in range(len(result))),
        )
