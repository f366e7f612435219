"""The stages of `register`: load and validate, register, assess, propagate."""

from dataclasses import dataclass, replace

from lungreg.core.consistency import check_consistency
from lungreg.core.errors import InputError
from lungreg.core.grid import Array
from lungreg.core.progress import Progress, ProgressCallback
from lungreg.core.quality import Quality
from lungreg.core.structures.structure import Structure
from lungreg.core.validation import as_scan_or_slice, is_2d
from lungreg.core.volume import Volume
from lungreg.dose.accumulation import compute_weighted_dose
from lungreg.dose.loading import load_plan_doses
from lungreg.io.inputs import load_dose_inputs, load_image, load_landmark_pairs, load_mask, load_optional_structures
from lungreg.io.segmentations import Structures
from lungreg.models.file import load_optional_model
from lungreg.models.result import DeformationModel
from lungreg.numerics.thread_pool import map_parallel
from lungreg.registration.guidance.guides import Guides, load_guides
from lungreg.registration.guidance.pipeline import apply_guides
from lungreg.registration.uncertainty.retained_scans import DownsampledPair
from lungreg.segmentation.scan import PreparedScan
from lungreg.tasks.alignment import require_some_inside

from . import methods, pfof, planar
from .multimodal import to_multimodal_scans
from .quality import assess_landmark_errors, assess_registration
from .report import build_registration_report
from .result import Registration
from .settings import RegistrationRequest


@dataclass(frozen=True, eq=False)
class _Inputs:
    """The loaded and validated inputs. Each pair is (fixed, moving)."""

    images: tuple[Volume, Volume]
    dimension: int
    masks: tuple[Volume | None, Volume | None]
    landmarks: tuple[Array, Array] | None
    guides: Guides | None
    structures: Structures | None
    doses: list[Volume]
    model: DeformationModel | None
    consistency: Quality


def run_registration(request: RegistrationRequest, progress: ProgressCallback | None) -> Registration:
    """Run the task `register`, which documents the arguments."""
    inputs = _load_inputs(request)
    result = _register_pair(request, inputs, Progress(progress))
    landmarks = result.select_independent_landmarks(inputs.landmarks)
    landmark_quality = assess_landmark_errors(result.mapping, landmarks, (result.fixed_grid, result.moving_grid))
    result = replace(result, quality=result.quality.joined(landmark_quality, inputs.consistency))
    if inputs.structures is not None and not result.quality.failed:
        structures, quality = result.propagate_structures(inputs.structures)
        result = replace(result, structures=structures, quality=result.quality.joined(quality))
    if inputs.doses and not result.quality.failed:
        body = result.downsampled_pair.body_mask if result.downsampled_pair else None
        dose, quality = compute_weighted_dose(inputs.doses, [result.mapping], [1], result.fixed_grid, body)
        dose = result.with_error_bound(result.attach_provenance(dose))
        result = replace(result, dose_volume=dose, quality=result.quality.joined(quality))
    return result


def _load_inputs(request: RegistrationRequest) -> _Inputs:
    model, images = load_optional_model(request.model), [load_image(image) for image in request.images]
    fixed, moving = as_scan_or_slice(images[0], "The fixed image"), as_scan_or_slice(images[1], "The moving image")
    in_2d, grids = all(map(is_2d, images)), (fixed.grid, moving.grid)
    if "dicom" in request.optional_outputs and not (fixed.provenance.path and moving.provenance.path):
        raise InputError("DICOM output needs two images that are read from DICOM; leave it out.")
    landmarks = load_landmark_pairs(*request.landmarks, grids, in_2d=in_2d)
    guides = load_guides(request.guide_points, request.guide_contours, request.guide_radius_mm, grids, in_2d=in_2d)
    if guides is not None and (model is not None or request.method in ("pf", "rigid")):
        raise InputError("Guides correct a displacement field; choose a deformable method, without a model.")
    fixed_mask = None if request.masks[0] is None else load_mask(request.masks[0], "The fixed mask")
    moving_mask = None if request.masks[1] is None else load_mask(request.masks[1], "The moving mask")
    structures, beams = load_optional_structures(request.structures, request.roles), load_dose_inputs(request.dose)
    consistency = check_consistency(
        {"the fixed image": fixed, "the moving image": moving},
        [
            ("the fixed mask's contours", fixed_mask, "the fixed image"),
            ("the moving mask's contours", moving_mask, "the moving image"),
            ("the fixed guide contours", guides and guides.contours[0], "the fixed image"),
            ("the moving guide contours", guides and guides.contours[1], "the moving image"),
            ("the structures", structures, "the moving image"),
            ("the dose", beams, "the moving image"),
        ],
        allow_mismatch=request.allow_mismatch,
        one_patient=model is None or model.kind != "people",
    )
    require_some_inside(structures, moving.grid, "the moving image")
    doses = load_plan_doses(beams, request.dose_unit, moving.grid, max_count=1)
    if (1 in fixed.grid.size) != (1 in moving.grid.size):
        raise InputError("One image is a single slice and the other a volume; give two slices or two volumes.")
    if model is not None and (1 in fixed.grid.size or request.modality == "different"):
        raise InputError("A model needs two 3D images of one modality; leave it out, or use fuse for SPECT.")
    masks, dimension = (fixed_mask, moving_mask), 2 if in_2d else 3
    return _Inputs((fixed, moving), dimension, masks, landmarks, guides, structures, doses, model, consistency)


def _prepare_scans(inputs: _Inputs, slices: planar.SlicePair | None) -> tuple[PreparedScan, PreparedScan]:
    if slices:
        fixed, moving = planar.build_planar_scans(slices, inputs.masks)
    else:
        scans = map_parallel(
            lambda pair: PreparedScan.from_volume(*pair), zip(inputs.images, inputs.masks, strict=True)
        )
        fixed, moving = map_parallel(lambda pair: pfof.with_lung_prior(*pair).compute_masks(), [scans, scans[::-1]])
    return methods.validate_scan(fixed, "fixed"), methods.validate_scan(moving, "moving")


def _register_pair(request: RegistrationRequest, inputs: _Inputs, progress: Progress) -> Registration:
    """Register the images and apply the guides. Single slices are registered in their planar frames."""
    (fixed, moving), guides, guidance, weights = inputs.images, inputs.guides, None, None
    grids, method = (fixed.grid, moving.grid), str(request.method)
    slices = (planar.to_slice(fixed), planar.to_slice(moving)) if 1 in fixed.grid.size else None
    progress(0, "Finding the lungs")
    scans, stage = _prepare_scans(inputs, slices), progress.start_stage(0.1, 0.8 if guides else 1)
    if inputs.model is None:
        mapping, quality, is_monomodal = methods.register_by_modality(*scans, request, stage)
    else:
        from .model_based import register_with_model  # slow to import

        method, is_monomodal = f"{inputs.model.kind} model, {request.prior.prior}", True
        mapping, quality, weights = register_with_model(*scans, inputs.model, request.prior, stage)
    downsampled_pair = DownsampledPair.from_scans(*scans, is_monomodal)
    if guides is not None:
        scans = scans if is_monomodal else to_multimodal_scans(*scans, request.variability)
        guides = guides.to_planar_frames(slices) if slices else guides
        stage = progress.start_stage(0.8, 1, "Following the guides")
        mapping, guidance, quality = apply_guides(*scans, mapping, guides, grids, stage)
        quality = quality.joined(assess_registration(*scans, mapping))
    if slices:
        frames = [planar.compute_planar_frame(image) for image in slices]
        mapping = planar.to_physical_mapping(mapping, slices)
        guidance, downsampled_pair = guidance and guidance.transform(frames[0]), downsampled_pair.transform(*frames)
    progress(1, "Checking the result")
    fixed_mask, moving_mask = (None if mask is None else Structure.from_mask("", mask).mask for mask in inputs.masks)
    return Registration(
        mapping,
        *grids,
        method,
        request.flow,
        weights,
        masks=(fixed_mask, moving_mask),
        variability=None if is_monomodal else request.variability,
        dimension=inputs.dimension,
        landmarks=inputs.landmarks,
        guidance=guidance,
        optional_outputs=request.optional_outputs,
        quality=quality,
        provenances=(fixed.provenance, moving.provenance),
        images=inputs.images,
        downsampled_pair=downsampled_pair,
        make_report=build_registration_report,
    )
