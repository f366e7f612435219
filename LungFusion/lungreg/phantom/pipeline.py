"""The stages of `simulate_patient`, and of each job of `simulate_sample`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy import ndimage

from lungreg.core.dose_metadata import DoseMetadata
from lungreg.core.errors import require_range
from lungreg.core.grid import Array, build_affine
from lungreg.core.progress import Progress, ProgressCallback
from lungreg.core.provenance import Provenance
from lungreg.core.table import Field
from lungreg.core.volume import Volume
from lungreg.io.dicom.catalogue import Series
from lungreg.io.dicom.dose.export import write_dicom_dose
from lungreg.io.dicom.structures.export import write_dicom_structures
from lungreg.tasks.outputs import FileOutput, Output, PointsOutput, Segmentation

from .anatomy import TUMOUR_CENTRE, TUMOUR_RADIUS_MM, Organ
from .arc_dose import compute_arc_dose
from .course import simulate_course
from .dicom_export import SimulatedDicomStudy
from .result import Sample, SimulatedPatient, compute_frame_phase
from .settings import Defect
from .study import simulate_spect
from .thorax import Thorax, extract_lobe_structures

_ORGANS_AT_RISK = {
    "Lung_L": (Organ.LUL, Organ.LLL),
    "Lung_R": (Organ.RUL, Organ.RML, Organ.RLL),
    "Heart": (Organ.HEART,),
    "Airways": (Organ.AIRWAY,),
}
_PHASE_COUNT = 10
_SKIN_HU = -500  # a planning system computes no dose outside the body
_FIELD_MARGIN_MM = 14.0  # from the GTV to the beams' 50% edge
_NEW_TUMOUR_CENTRE, _NEW_TUMOUR_RADIUS_MM = (-72.0, 30.0, -27.0), 10.0  # at inhale
_NEW_PHASE = 0.4  # the second course is planned at a deeper breath-hold than the first
_NEW_COUCH_SHIFT_MM = (12.0, -20.0, 45.0)


def run_patient_simulation(
    *, spacing_mm: float, breath_mm: float, frames: int, seed: int, progress: ProgressCallback | None, **options: Any
) -> SimulatedPatient:
    """Run `simulate_patient`. `options` are passed to `simulate_spect`."""
    require_range("The number of frames", frames, 0, 100)
    require_range("The seed", seed, 0)
    stages = Progress(progress)
    stages(0, "Simulating the anatomy")
    thorax = Thorax(spacing_mm=spacing_mm, breath_mm=breath_mm, seed=seed, fissures=True)
    return SimulatedPatient(thorax, simulate_spect(thorax, **options, progress=stages.start_stage(0.2, 1)), frames)


def run_sample_simulation(job: str, spacing_mm: float, progress: ProgressCallback | None) -> Sample:
    """Run `simulate_sample`."""
    stages = Progress(progress)
    stages(0, "Simulating the anatomy")
    jobs = {
        "planning": _simulate_planning,
        "reirradiation": _simulate_reirradiation,
        "surgery": _simulate_surgery,
        "course": simulate_course,
    }
    return jobs[job](Thorax(spacing_mm=spacing_mm, fissures=job == "surgery"), stages.start_stage(0.2, 1))


@dataclass(frozen=True, eq=False)
class _Plan:
    """A planning CT, with `Organ` labels and a dose in Gy on its grid."""

    ct: Volume
    organs: Array
    dose: Array

    def write_rt_objects(self, scan: Series, target_name: str, directory: Path) -> None:
        labels = {target_name: (Organ.TUMOUR,), **_ORGANS_AT_RISK}
        masks = {name: self.ct.with_values(np.isin(self.organs, organs)) for name, organs in labels.items()}
        write_dicom_structures(masks, directory / "rtstruct.dcm", reference=scan, label="Simulated")
        provenance = Provenance(dose=DoseMetadata().with_facts("computed", unit="Gy"))
        write_dicom_dose(Volume(self.dose, self.ct.grid, provenance), directory / "rtdose.dcm", reference=scan)

    def write_course(self, date: str, target_name: str, directory: Path) -> None:
        scan = SimulatedDicomStudy(date).write_ct(self.ct, "Simulated planning CT", directory / "ct")
        self.write_rt_objects(scan, target_name, directory)


def _create_plan(thorax: Thorax, phase: float, centre: Array, radius_mm: float, dose_gy: float) -> _Plan:
    ct, organs = Volume.from_image(thorax.ct(phase)), Volume.from_image(thorax.organs(phase))
    dose = compute_arc_dose(ct.grid, centre, radius_mm + _FIELD_MARGIN_MM, dose_gy)
    dose *= [ndimage.binary_fill_holes(plane > _SKIN_HU) for plane in ct.array]
    return _Plan(ct, organs.array, dose)


def _move_point(thorax: Thorax, point: Sequence[float], phase: float) -> Array:
    return np.asarray(thorax.move(np.array([point]), phase)[0])


def _simulate_planning(thorax: Thorax, progress: Progress) -> Sample:
    """A 4D CT whose contours and dose were made on its exhale phase, without any allowance for motion."""
    centre, study = _move_point(thorax, TUMOUR_CENTRE, 1), SimulatedDicomStudy("20200106")
    plan, exhale_index, scans = _create_plan(thorax, 1, centre, TUMOUR_RADIUS_MM, 54), _PHASE_COUNT // 2, []
    for index in range(_PHASE_COUNT):
        progress(index / _PHASE_COUNT, "Simulating the breath")
        phase = compute_frame_phase(index, _PHASE_COUNT)
        scans.append(plan.ct if index == exhale_index else Volume.from_image(thorax.ct(phase, seed=index)))

    def write_phases(directory: Path) -> None:
        for index, ct in enumerate(scans):
            percent = 100 * index // _PHASE_COUNT
            scan = study.write_ct(ct, f"Simulated 4D CT {percent}%", directory / f"{percent:02}", index)
            if index == exhale_index:
                plan.write_rt_objects(scan, "GTV", directory.parent)

    axes = {"left_right": "left-right", "anterior_posterior": "front-back", "superior_inferior": "head-foot"}
    fields = [Field(f"gtv_{key}_mm", f"True GTV range, {name}", "mm") for key, name in axes.items()]
    truth = zip(fields, np.abs(centre - TUMOUR_CENTRE).tolist(), strict=True)
    return Sample({"4dct": FileOutput(write_phases)}, list(truth))


def _simulate_reirradiation(thorax: Thorax, progress: Progress) -> Sample:
    """60 Gy to a tumour on the pleura; later 50 Gy to a new one nearer the hilum."""
    old = _create_plan(thorax, 1, _move_point(thorax, TUMOUR_CENTRE, 1), TUMOUR_RADIUS_MM, 60)
    progress(0.5, "Simulating the second course")
    centre = _move_point(thorax, _NEW_TUMOUR_CENTRE, _NEW_PHASE)
    new, grid = _create_plan(thorax, _NEW_PHASE, centre, _NEW_TUMOUR_RADIUS_MM, 50), old.ct.grid
    depth = _NEW_TUMOUR_RADIUS_MM - np.linalg.norm(grid.get_points() - centre, axis=-1)
    values = new.ct.array + np.clip(0.5 + depth / grid.spacing[0], 0, 1) * (30 - new.ct.array)
    organs = np.where(new.organs == Organ.TUMOUR, Organ.RLL, new.organs)  # the first tumour has become a scar
    organs[depth > 0] = Organ.TUMOUR
    shifted_grid = grid.transform(build_affine(np.eye(3), _NEW_COUCH_SHIFT_MM))
    new = replace(new, ct=Volume(values.astype(np.float32), shifted_grid), organs=organs)

    points = thorax.landmarks(count=40)
    old_gy = old.dose[tuple(grid.index(_move_point(thorax, _NEW_TUMOUR_CENTRE, 1)).round().astype(int)[::-1])]
    files: dict[str, Output] = {
        "old": FileOutput(partial(old.write_course, "20200106", "GTV_old")),
        "new": FileOutput(partial(new.write_course, "20220103", "GTV_new")),
        "old_points": PointsOutput(thorax.move(points, 1)),
        "new_points": PointsOutput(thorax.move(points, _NEW_PHASE) + _NEW_COUCH_SHIFT_MM),
    }
    return Sample(files, [(Field("old_dose_gy", "True old dose at the new GTV's centre", "Gy"), float(old_gy))])


def _simulate_surgery(thorax: Thorax, progress: Progress) -> Sample:
    """A tumour in the right lower lobe, and a right upper lobe with reduced function."""
    defects = [Defect("RUL", depth=0.6)]
    study = simulate_spect(
        thorax, defects=defects, attenuation=True, low_dose_ct=True, ct_mismatch_mm=8, progress=progress
    )
    assert study.spect_ct is not None
    ct, spect_study = Volume.from_image(study.ct), SimulatedDicomStudy("20200113")
    files: dict[str, Output] = {
        "ct": FileOutput(partial(SimulatedDicomStudy("20200106").write_ct, ct, "Simulated breath-hold CT")),
        "spect_ct": FileOutput(
            partial(spect_study.write_ct, Volume.from_image(study.spect_ct), "Simulated low-dose CT")
        ),
        "lobes": Segmentation(extract_lobe_structures(Volume.from_image(study.lobes)), ct.grid),
    }
    for tracer in study.true_percent:
        counts = Volume.from_image(getattr(study, tracer))
        files[f"{tracer}.dcm"] = FileOutput(partial(spect_study.write_spect, counts, f"Simulated {tracer}"))
    return Sample(files, study.list_true_measures())
