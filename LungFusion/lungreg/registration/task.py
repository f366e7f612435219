"""Deformable registration of two images of one patient."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lungreg.core.dose_metadata import DoseUnits
from lungreg.core.progress import ProgressCallback
from lungreg.dose.task import STATISTICS_FILES
from lungreg.models.settings import ModelSettings, Prior
from lungreg.registration.flow.settings import FlowSettings
from lungreg.tasks.declaration import task
from lungreg.tasks.kinds import DosesInput, ImageInput, MaskInput, ModelInput, PointsInput, RolesInput, StructuresInput

from .settings import FlowInput, Method, Modality, RegistrationRequest, Variability

if TYPE_CHECKING:
    from .result import Registration


@task(
    "register",
    {
        "transform.h5 transform_2d.h5 warped.nrrd error_bound.nrrd": "",
        "inverse.h5": "inverse",
        "landmarks.csv": "fixed_landmarks",
        "guides.csv": "fixed_guide_points",
        "structures.seg.nrrd structure_verdicts.csv": "structures",
        "guide[s].csv": "fixed_guide_contours",  # the same file
        "dose.nrrd": "dose",
        STATISTICS_FILES: "dose structures",
        "registration.dcm": "dicom",
        "structures.dcm": "dicom structures",
        "dose.dcm": "dicom dose",
    },
)
def register(
    fixed: ImageInput,
    moving: ImageInput,
    *,
    fixed_mask: MaskInput | None = None,
    moving_mask: MaskInput | None = None,
    fixed_landmarks: PointsInput | None = None,
    moving_landmarks: PointsInput | None = None,
    fixed_guide_points: PointsInput | None = None,
    moving_guide_points: PointsInput | None = None,
    fixed_guide_contours: StructuresInput | None = None,
    moving_guide_contours: StructuresInput | None = None,
    guide_reach_mm: float | None = None,
    structures: StructuresInput | None = None,
    roles: RolesInput | None = None,
    dose: DosesInput | None = None,
    dose_unit: DoseUnits | None = None,
    inverse: bool = False,
    dicom: bool = False,
    method: Method = "pfof",
    flow: FlowInput | None = None,
    modality: Modality = "auto",
    variability: Variability = "entropy",
    model: ModelInput | None = None,
    prior: Prior | ModelSettings = "bounded",
    seed: int = 0,
    allow_mismatch: bool = False,
    progress: ProgressCallback | None = None,
) -> Registration:
    """Register two images of one patient.

    The images may have any grids. Two 2D images or single slices register within their planes.

    Parameters
    ----------
    fixed
        The reference image, on whose grid the results lie.
    moving
        The image that is warped onto the fixed one.
    fixed_mask, moving_mask
        The lungs, or another sliding region, on any grid. In CT they are segmented by default.
        For a rigid match, the region to be matched; one of the two is enough.
    fixed_landmarks, moving_landmarks
        Pairs of points in LPS mm, in the same order. They measure the error and do not guide.
    fixed_guide_points, moving_guide_points
        Pairs of points in LPS mm, in the same order, that the field is corrected to match.
    fixed_guide_contours, moving_guide_contours
        Pairs of contours, matched by name, whose outlines the field is corrected to match.
    guide_reach_mm
        How far from a guide the field may change. By default, chosen by image similarity.
    structures
        Contours of the moving image, to be propagated to the fixed one.
    roles
        By structure name: GTV, ITV, CTV, PTV, organ, external, derived or other. By default the
        type in its file, else what its name says.
    dose
        A dose on the moving image, or its beams, to be propagated to the fixed one.
    dose_unit
        For each dose whose file states none. It is asked for unless the values allow only Gy.
    inverse
        Also write the inverse transform, as inverse.h5.
    dicom
        Also write the results as DICOM. Both images must come from DICOM.
    method
        Particle filter and then optical flow (pfof), either half alone, a rigid match, or Demons.
    flow
        The optical flow's controls. The defaults need no tuning.
    modality
        Whether the two images have the same contrast; auto detects it.
    variability
        The local measure by which different modalities are compared.
    model
        A deformation model: the lungs then deform only as it allows.
    prior
        How the model constrains the fit: within 3 standard deviations, by a penalty, or not at all.
    seed
        Of the particle filter.
    allow_mismatch
        Run even if the inputs name different patients or frames of reference.
    progress
        Is called with the fraction done and the stage's name. It cancels by raising `Cancelled`.

    Returns
    -------
    Registration
        Its `transform` takes a point of the fixed image to the moving one, in LPS mm, as
        `sitk.Resample` expects. Check its `quality` first.

    Examples
    --------
    >>> result = lungreg.register("inhale.nrrd", "exhale.nrrd", structures="tumour.seg.nrrd")
    >>> result.quality.verdict, result.structures.names
    ('good', ['GTV'])
    >>> result.save("registered")
    """
    from .pipeline import run_registration

    request = RegistrationRequest(
        images=(fixed, moving),
        masks=(fixed_mask, moving_mask),
        landmarks=(fixed_landmarks, moving_landmarks),
        guide_points=(fixed_guide_points, moving_guide_points),
        guide_contours=(fixed_guide_contours, moving_guide_contours),
        guide_radius_mm=guide_reach_mm,
        structures=structures,
        roles=roles,
        dose=dose,
        dose_unit=dose_unit,
        optional_outputs=("inverse",) * inverse + ("dicom",) * dicom,
        method=method,
        flow=flow or FlowSettings(),
        modality=modality,
        variability=variability,
        seed=seed,
        model=model,
        prior=ModelSettings.from_prior(prior),
        allow_mismatch=allow_mismatch,
    )
    return run_registration(request, progress)
