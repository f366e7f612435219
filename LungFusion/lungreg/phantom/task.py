"""The declarations of `simulate_patient` and `simulate_sample`, which create inputs for the other tasks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import fields
from typing import TYPE_CHECKING, Annotated, Any, Literal

from lungreg.core.errors import InputError
from lungreg.core.progress import ProgressCallback
from lungreg.tasks.declaration import task
from lungreg.tasks.kinds import ArgumentSpec, parse_key_values

from .settings import Camera, Defect

if TYPE_CHECKING:
    from .result import Sample, SimulatedPatient

type SampleJob = Literal["planning", "reirradiation", "surgery", "course"]


def _parse_defect(tokens: list[str]) -> Defect:
    values = parse_key_values(tokens)
    try:
        location = values.pop("place")
        options: dict[str, Any] = {"tracer": values.pop("tracer", "both")}
        options["place"] = tuple(map(float, location.split(","))) if "," in location else location.upper()
        for key, value in values.items():
            options[{"radius": "radius_mm", "depth": "depth"}[key]] = float(value)
        if "," in location and len(options["place"]) != 3:
            raise ValueError(location)
    except (KeyError, ValueError) as error:
        raise InputError(
            f"--defect {' '.join(tokens)} is not understood; write it as "
            "place=-70,0,20 radius=30 depth=0.9 tracer=both, or place=RUL."
        ) from error
    return Defect(**options)


def _parse_camera(tokens: list[str]) -> Camera:
    types = {f.name: f.type if f.type in (int, bool) else float for f in fields(Camera)}
    try:
        options: dict[str, Any] = {key: types[key](float(value)) for key, value in parse_key_values(tokens).items()}
    except (KeyError, ValueError, OverflowError) as error:
        raise InputError(
            f"--camera {' '.join(tokens)} is not understood; give numbers for {', '.join(types)}."
        ) from error
    return Camera(**options)


_CAMERA = ArgumentSpec(value_type=str, nargs="+", gather=_parse_camera, metavar="KEY=VALUE")
_DEFECTS = ArgumentSpec(value_type=str, gather=_parse_defect, is_repeatable=True, name="defect", metavar="KEY=VALUE")


@task(
    "phantom",
    {
        "ct.nrrd lobes.nrrd ventilation.nrrd perfusion.nrrd truth.json truth_*_points.csv": "",
        "spect_ct.nrrd": "low_dose_ct",
        "frame_[0-9][0-9].nrrd frame_[0-9][0-9]_landmarks.csv": "",
    },
)
def simulate_patient(
    *,
    spacing_mm: float = 2.0,
    breath_mm: float = 25.0,
    frames: int = 8,
    seed: int = 0,
    resolution_mm: float = 14.0,
    defects: Annotated[Sequence[Defect], _DEFECTS] = (),
    tracer_outside: bool = False,
    hot_spots: bool = False,
    attenuation: bool = False,
    breathing_blur: bool = False,
    aligned: bool = False,
    low_dose_ct: bool = False,
    ct_mismatch_mm: float = 0.0,
    camera: Annotated[Camera | None, _CAMERA] = None,
    progress: ProgressCallback | None = None,
) -> SimulatedPatient:
    """Simulate a breathing thorax with V/Q SPECT, and its truth.

    Parameters
    ----------
    spacing_mm
        Of the CT's voxels.
    breath_mm
        How far the diaphragm rises.
    frames
        The number of CT frames over one breath.
    seed
        Another seed gives other vessels, another pose and other noise.
    resolution_mm
        The SPECT's full width at half maximum.
    defects
        A cold region: place=RUL or place=X,Y,Z in LPS mm; also radius=MM, depth=0..1 and
        tracer=ventilation, perfusion or both.
    tracer_outside
        Tracer in the airways, stomach, liver and kidneys.
    hot_spots
        Aerosol deposits in the central airways.
    attenuation
        Attenuation and scatter, which are not corrected unless the camera says so.
    breathing_blur
        Motion during the acquisition.
    aligned
        The SPECT has the CT's pose and phase.
    low_dose_ct
        Also the low-dose CT of a hybrid scanner, in the SPECT's frame.
    ct_mismatch_mm
        How far the diaphragm in the SPECT lies above that in the low-dose CT.
    camera
        Settings of `lungreg.Camera`, such as scatter=0.3 iterations=2 butterworth_per_cm=0.5
        attenuation_corrected=1.
    progress
        Is called with the fraction done and the stage's name. It cancels by raising `Cancelled`.

    Examples
    --------
    >>> patient = lungreg.simulate_patient(spacing_mm=6, frames=0, defects=[lungreg.Defect("RUL")])
    >>> patient.study.true_percent["perfusion"]["RUL"] < 5
    True
    """
    arguments = dict(locals())
    from .pipeline import run_patient_simulation

    return run_patient_simulation(**arguments)


@task(
    "sample",
    {
        "*/ct_*.dcm */*/ct_*.dcm rtstruct.dcm rtdose.dcm */rtstruct.dcm */rtdose.dcm */*/registration.dcm": "",
        "ventilation.dcm perfusion.dcm lobes.seg.nrrd old_points.csv new_points.csv": "",
    },
)
def simulate_sample(job: SampleJob, *, spacing_mm: float = 3.0, progress: ProgressCallback | None = None) -> Sample:
    """Simulate the DICOM files that a clinic has for a job.

    Parameters
    ----------
    job
        For planning, a 4D CT with contours and a dose. For re-irradiation, two courses with a
        CT, contours and a dose each. For surgery, a CT, its lobes and a V/Q SPECT/CT. For a
        course, a plan and four CBCTs with their registrations.
    spacing_mm
        Of the CT's voxels.
    progress
        Is called with the fraction done and the stage's name. It cancels by raising `Cancelled`.

    Returns
    -------
    Sample
        Its `summary()` is the truth, and `save` writes the files.

    Examples
    --------
    >>> lungreg.simulate_sample("reirradiation", spacing_mm=8).save("clinic")
    >>> lungreg.read_structures("clinic/old/rtstruct.dcm").names
    ['GTV_old', 'Lung_L', 'Lung_R', 'Heart', 'Airways']
    """
    from .pipeline import run_sample_simulation

    return run_sample_simulation(job, spacing_mm, progress)
