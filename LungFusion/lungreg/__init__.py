"""Registration and fusion of lung images.

Images are `SimpleITK.Image`s in LPS millimetres, and a path serves wherever one does. Names load on
first use, so importing the package is instant, and settings, results and errors work without numba.
"""

from importlib import import_module

__version__ = "0.1.0"

_EXPORTS = {
    ".batch.cohort": ["run_batch"],
    ".commissioning.result": ["Commissioning"],
    ".commissioning.task": ["commission"],
    ".core.dose": ["Dose"],
    ".core.errors": ["Cancelled", "InputError", "LungregError"],
    ".core.phase": ["Phase"],
    ".core.quality": ["Finding", "Quality"],
    ".core.structures.structure": ["Structure"],
    ".core.table": ["Table"],
    ".course.result": ["Course"],
    ".course.task": ["accumulate_dose"],
    ".dose.result": ["DoseStatistics"],
    ".dose.task": ["dose_statistics"],
    ".emphysema.result": ["Emphysema"],
    ".emphysema.task": ["quantify_emphysema"],
    ".evaluation.comparison.result": ["Comparison"],
    ".evaluation.comparison.task": ["compare_methods"],
    ".evaluation.result": ["Evaluation"],
    ".evaluation.task": ["evaluate"],
    ".fusion.comparison.result": ["FunctionComparison"],
    ".fusion.comparison.task": ["compare_function"],
    ".fusion.result": ["Fusion"],
    ".fusion.task": ["fuse"],
    ".inventory.result": ["Inventory"],
    ".inventory.task": ["build_inventory"],
    ".io.dicom.dose.export": ["write_dicom_dose"],
    ".io.dicom.images.ct_export": ["write_dicom_ct"],
    ".io.dicom.registration_export": ["write_dicom_registration"],
    ".io.dicom.structures.export": ["write_dicom_structures"],
    ".io.inputs": ["read_dose", "read_image", "read_structures", "read_transform", "write_structures"],
    ".io.landmarks.reader": ["read_landmarks"],
    ".io.phases": ["read_phases"],
    ".io.segmentations": ["Structures"],
    ".models.file": ["load_model"],
    ".models.result": ["DeformationModel"],
    ".models.settings": ["ModelSettings"],
    ".models.task": ["train_model"],
    ".motion.result": ["Tracking"],
    ".motion.task": ["track"],
    ".phantom.anatomy": ["Organ"],
    ".phantom.settings": ["Camera", "Defect"],
    ".phantom.study": ["simulate_spect"],
    ".phantom.task": ["simulate_patient", "simulate_sample"],
    ".phantom.thorax": ["Thorax"],
    ".registration.flow.settings": ["FlowSettings"],
    ".registration.result": ["Registration"],
    ".registration.task": ["register"],
    ".segmentation.lungs": ["segment_lungs"],
    ".segmentation.result": ["LobeSegmentation"],
    ".segmentation.task": ["segment_lobes"],
    ".shapes.result": ["ShapeAlignment"],
    ".shapes.task": ["align_shapes"],
}
_MODULES_BY_NAME = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_MODULES_BY_NAME)


def __getattr__(name: str) -> object:
    """Import a public name's module on first use (PEP 562)."""
    if name not in _MODULES_BY_NAME:
        raise AttributeError(f"module 'lungreg' has no attribute {name!r}")
    return getattr(import_module(_MODULES_BY_NAME[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
