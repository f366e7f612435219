"""Uniform doses, their plans and box-shaped structures, for tests of what a dose means."""

import numpy as np
from pydicom.uid import RTPlanStorage

from dicom_samples import make_dataset, make_square_contours, write_dose, write_structure_set, write_test_dicom
from lungreg import Structure
from lungreg.core.grid import Grid
from lungreg.core.volume import Volume

PLAN_UID, OTHER_PLAN_UID = "2.25.5", "2.25.6"


def make_dose(value, size=(24, 24, 24), centre=(0, 0, 0)):
    """Uniform, on voxels of 4 mm, with no stated unit."""
    grid = Grid.from_centre(size, 4 * np.eye(3), centre)
    return Volume(np.full(grid.shape, value, np.float32), grid).to_image()


def make_box(name, half_width_mm=4, centre=(0, 0, 0)):
    size = np.broadcast_to(half_width_mm, 3) * 2
    return Structure(name, Volume(np.ones(size[::-1], bool), Grid.from_centre(size, np.eye(3), centre)))


def write_plan_dose(path, gray, summation="PLAN", plans=(PLAN_UID,), group=1, beams=(), **extra):
    """A uniform RTDOSE with the references that PS3.3 C.8.8.3 requires of its summation type."""
    plan_class = extra.pop("plan_class", RTPlanStorage)
    items = [make_dataset(ReferencedSOPClassUID=plan_class, ReferencedSOPInstanceUID=uid) for uid in plans]
    if items and summation not in ("PLAN", "MULTI_PLAN"):
        reference = make_dataset(ReferencedFractionGroupNumber=group)
        if summation.startswith("BRACHY"):
            reference.ReferencedBrachyApplicationSetupSequence = [
                make_dataset(ReferencedBrachyApplicationSetupNumber=number) for number in beams
            ]
        elif beams:
            reference.ReferencedBeamSequence = [make_dataset(ReferencedBeamNumber=n) for n in beams]
        items[0].ReferencedFractionGroupSequence = [reference]
    image = make_dose(1000 * gray)
    return write_dose(path, image, ReferencedRTPlanSequence=items, DoseSummationType=summation, **extra)


def write_plan(path, fraction_counts, uid=PLAN_UID, beams=(1, 2), prescriptions=()):
    """An RTPLAN with a fraction group for each count. Each also has beam 9, a set-up field."""
    groups = [
        make_dataset(
            FractionGroupNumber=number,
            NumberOfFractionsPlanned=count,
            ReferencedBeamSequence=[make_dataset(ReferencedBeamNumber=beam) for beam in (*beams, 9)],
        )
        for number, count in enumerate(fraction_counts, 1)
    ]
    references = [
        make_dataset(
            DoseReferenceNumber=number,
            DoseReferenceStructureType="SITE",
            DoseReferenceType="TARGET",
            TargetPrescriptionDose=gray,
        )
        for number, gray in enumerate(prescriptions, 1)
    ]
    return write_test_dicom(
        path,
        "RTPLAN",
        SOPInstanceUID=uid,
        FractionGroupSequence=groups,
        DoseReferenceSequence=references,
        BeamSequence=[make_dataset(BeamNumber=9, TreatmentDeliveryType="SETUP")],
    )


def write_typed_structures(path, types, codes=None, **extra):
    """An RTSTRUCT of cubes in a row. `types` and `codes` are by structure name."""
    regions = {name: make_square_contours(3, (-2, 0, 2), (8 * i - 20, 0)) for i, name in enumerate(types)}
    observations = []
    for number, (name, term) in enumerate(types.items(), 1):
        observations.append(make_dataset(ReferencedROINumber=number, RTROIInterpretedType=term))
        if code := (codes or {}).get(name):
            observations[-1].RTROIIdentificationCodeSequence = [make_code(*code)]
    return write_structure_set(path, regions, RTROIObservationsSequence=observations, **extra)


def make_code(scheme, value, meaning):
    return make_dataset(CodingSchemeDesignator=scheme, CodeValue=value, CodeMeaning=meaning)
