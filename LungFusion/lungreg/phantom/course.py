"""The sample of a course: a plan, and weekly CBCTs with their online registrations."""

from pathlib import Path

import numpy as np

from lungreg.core.dose_metadata import DoseMetadata
from lungreg.core.grid import Array, Grid, build_affine
from lungreg.core.progress import Progress
from lungreg.core.provenance import Provenance
from lungreg.core.table import Field
from lungreg.core.volume import Volume
from lungreg.io.dicom.dose.export import write_dicom_dose
from lungreg.io.dicom.registration_export import write_rigid_registration
from lungreg.io.dicom.structures.export import write_dicom_structures
from lungreg.numerics.interpolation import sample
from lungreg.tasks.outputs import FileOutput, Output

from .anatomy import Organ
from .arc_dose import compute_arc_dose
from .dicom_export import SimulatedDicomStudy
from .result import Sample
from .thorax import Thorax

_PLAN_PHASE, _PLAN_GY = 0.5, 55.0
_TUMOUR_CENTRE, _TUMOUR_HU = (72.0, 25.0, -10.0), 30.0  # at inhale, in the left lung
_GTV_RADIUS_MM, _CTV_RADIUS_MM, _FIELD_RADIUS_MM = 16.0, 21.0, 29.0
_FIELD_OF_VIEW_MM = 260.0, 180.0  # the CBCT's diameter and length
# For each week: the date, the depth of breath, the tumour's radius in mm, and the set-up error in mm that the couch
# corrected. Then the number of the 20 fractions to which its scan is the nearest.
_WEEKS = (
    ("20200113", 0.5, 16.0, (3.0, -2.0, 5.0), 3),
    ("20200120", 0.6, 16.0, (-4.0, 1.0, -3.0), 5),
    ("20200127", 0.75, 13.0, (2.0, 4.0, 6.0), 5),
    ("20200203", 0.9, 11.0, (-1.0, -5.0, 2.0), 7),
)
_FIRST_CHANGED_FRACTION = 11


def insert_tumour(ct: Volume, centre: Array, radius_mm: float) -> Volume:
    """A float32 copy of `ct` with a solid sphere at `centre`, in LPS mm."""
    depth_mm = radius_mm - np.linalg.norm(ct.grid.get_points() - centre, axis=-1)
    occupancy = np.clip(0.5 + depth_mm / ct.grid.spacing[0], 0, 1)
    return ct.with_values((ct.array + occupancy * (_TUMOUR_HU - ct.array)).astype(np.float32))


def _crop_to_field_of_view(ct: Volume, centre: Array) -> Volume:
    diameter_mm, length_mm = _FIELD_OF_VIEW_MM
    cropped = ct.crop_to_points(centre + np.outer((-0.5, 0.5), (diameter_mm, diameter_mm, length_mm)))
    is_inside = np.linalg.norm((cropped.grid.get_points() - centre)[..., :2], axis=-1) < diameter_mm / 2
    return cropped.with_values(np.where(is_inside, cropped.array, -1000))


def _create_sphere(grid: Grid, centre: Array, radius_mm: float) -> Volume:
    return Volume(np.linalg.norm(grid.get_points() - centre, axis=-1) < radius_mm, grid)


def simulate_course(thorax: Thorax, progress: Progress) -> Sample:
    """55 Gy in 20 fractions, matched on bone, to a tumour that drifts towards the head and erodes."""
    grid, organs = thorax.grid, Volume.from_image(thorax.organs(_PLAN_PHASE))
    centre = thorax.move(np.array([_TUMOUR_CENTRE]), _PLAN_PHASE)[0]
    ct = insert_tumour(Volume.from_image(thorax.ct(_PLAN_PHASE)), centre, _GTV_RADIUS_MM)
    dose = Volume(
        compute_arc_dose(grid, centre, _FIELD_RADIUS_MM, _PLAN_GY),
        grid,
        Provenance(dose=DoseMetadata().with_facts("computed", unit="Gy")),
    )
    masks = {"GTV": _create_sphere(grid, centre, _GTV_RADIUS_MM), "CTV": _create_sphere(grid, centre, _CTV_RADIUS_MM)}
    labels = {"Lung_L": (Organ.LUL, Organ.LLL), "Lung_R": (Organ.RUL, Organ.RML, Organ.RLL), "Heart": (Organ.HEART,)}
    masks |= {name: organs.with_values(np.isin(organs.array, values)) for name, values in labels.items()}

    gtv_offsets, scans, true_gy = grid.get_points(masks["GTV"].array) - centre, [], 0.0
    for index, (date, phase, radius_mm, error_mm, weight) in enumerate(_WEEKS):
        progress(index / len(_WEEKS), "Simulating the CBCTs")
        moved_centre = thorax.move(np.array([_TUMOUR_CENTRE]), phase)[0]
        scan = insert_tumour(Volume.from_image(thorax.ct(phase, noise_hu=30, seed=index + 1)), moved_centre, radius_mm)
        pose = build_affine(np.eye(3), error_mm - centre)  # a CBCT has its origin at the isocentre
        scans.append((date, _crop_to_field_of_view(scan, centre * (0.5, 1, 1)).transform(pose), pose))
        true_gy += weight * float(sample(dose, moved_centre + gtv_offsets).mean()) / sum(week[-1] for week in _WEEKS)

    def write_files(directory: Path) -> None:
        planning = SimulatedDicomStudy("20200106").write_ct(ct, "Simulated planning CT", directory / "ct")
        write_dicom_structures(masks, directory / "rtstruct.dcm", reference=planning, label="Simulated")
        write_dicom_dose(dose, directory / "rtdose.dcm", reference=planning)
        for number, (date, scan, pose) in enumerate(scans, 1):
            week = directory.parent / "cbct" / f"week_{number}"
            series = SimulatedDicomStudy(date).write_ct(scan, "Simulated CBCT", week)
            write_rigid_registration(pose, week / "registration.dcm", fixed=planning, moving=series)

    files: dict[str, Output] = {"plan": FileOutput(write_files)}
    return Sample(
        files,
        [
            (Field("gtv_mean_gy", "True mean dose of the GTV", "Gy"), true_gy),
            (Field("first_changed_fraction", "True first fraction with changed anatomy"), _FIRST_CHANGED_FRACTION),
        ],
    )
