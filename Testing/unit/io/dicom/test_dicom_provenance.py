"""What DICOM inputs know of where they came from, and what an exported dose keeps of it."""

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom.uid import RTIonPlanStorage

from dicom_samples import (
    FRAME_UID,
    make_ct_frames,
    make_dataset,
    make_random_image,
    make_square_contours,
    write_dose,
    write_enhanced,
    write_slices,
    write_spect,
    write_structure_set,
)
from lungreg import InputError, read_image, read_phases, read_structures, write_dicom_dose
from lungreg.core.provenance import UNKNOWN, get_provenance
from lungreg.core.volume import Volume
from lungreg.io.dicom.provenance import read_files_provenance
from support import get_array, make_image_like


def test_image_provenance_has_identifiers_that_are_not_written_to_files(tmp_path):
    files = sorted(write_slices(tmp_path / "ct", make_random_image(), SeriesInstanceUID="2.25.7"))
    image = read_image(tmp_path / "ct")
    provenance = get_provenance(image)
    assert (provenance.patient, provenance.frame, provenance.series) == ("P0042", FRAME_UID, "2.25.7")
    assert provenance.images == tuple(pydicom.dcmread(file).SOPInstanceUID for file in files)
    assert read_files_provenance(map(str, files)) == provenance
    assert read_files_provenance([]) == UNKNOWN
    sitk.WriteImage(image, tmp_path / "ct.nrrd")
    assert b"P0042" not in (tmp_path / "ct.nrrd").read_bytes()
    with pytest.raises(InputError, match="cannot be read"):
        read_files_provenance([tmp_path / "gone.dcm"])


def make_frame_references(*uids):
    images = [make_dataset(ReferencedSOPInstanceUID=uid) for uid in uids]
    series = make_dataset(SeriesInstanceUID="2.25.7", ContourImageSequence=images)
    study = make_dataset(RTReferencedSeriesSequence=[series])
    return [make_dataset(FrameOfReferenceUID=FRAME_UID, RTReferencedStudySequence=[study])]


@pytest.mark.parametrize(("contour_uids", "images"), [([], ("2.25.8", "2.25.9")), (["2.25.9"], ("2.25.9",))])
def test_structure_provenance_has_the_referenced_images(tmp_path, contour_uids, images):
    path = write_structure_set(
        tmp_path / "rs",
        {"GTV": make_square_contours(5, [0, 3])},
        lambda _: {"ContourImageSequence": [make_dataset(ReferencedSOPInstanceUID=uid) for uid in contour_uids]},
        ReferencedFrameOfReferenceSequence=make_frame_references("2.25.8", "2.25.9"),
        FrameOfReferenceUID=None,
    )
    provenance = read_structures(path)[0].provenance
    assert (provenance.patient, provenance.frame, provenance.referenced_series) == ("P0042", FRAME_UID, ("2.25.7",))
    assert provenance.referenced_images == images
    assert read_files_provenance([path]) == provenance


@pytest.mark.parametrize(("frames", "phase"), [([8, 9], 1), ([1, 2], 0)])
def test_contours_name_one_phase_of_a_file_that_holds_all(tmp_path, frames, phase):
    planes = [
        plane
        for n in (1, 2)
        for plane in make_ct_frames(make_random_image(), FrameContentSequence=make_dataset(TemporalPositionIndex=n))
    ]
    write_enhanced(tmp_path / "4d", make_random_image(), planes, SOPInstanceUID="2.25.8")

    def get_contour_tags(points):
        frame = frames[int(points[0, 2] > 0)]
        image = make_dataset(ReferencedSOPInstanceUID="2.25.8", ReferencedFrameNumber=frame)
        return {"ContourImageSequence": [image]}

    write_structure_set(tmp_path / "rs", {"GTV": make_square_contours(5, [0, 3])}, get_contour_tags)
    named = set(read_structures(tmp_path)[0].provenance.referenced_images)
    shared = [bool(named & set(get_provenance(image).images)) for image in read_phases(tmp_path)]
    assert shared == [phase == 0, phase == 1]


def test_spect_provenance_has_the_acquisition(tmp_path):
    spect = read_image(write_spect(tmp_path / "nm", make_random_image(low=0), CorrectedImage="ATTN"))
    assert get_provenance(spect).acquisition.attenuation_corrected


def test_its_path_selects_an_input_again_from_anywhere(tmp_path, monkeypatch):
    write_slices(tmp_path, make_random_image(), SeriesNumber=1)
    files = write_slices(tmp_path, make_random_image(seed=1), SeriesNumber=2)
    spect = write_spect(tmp_path / "nm", make_random_image(low=0), SeriesNumber=3)
    monkeypatch.chdir(tmp_path)
    provenances = (get_provenance(read_image(".#2")), read_files_provenance(files), read_files_provenance(["nm"]))
    monkeypatch.chdir(tmp_path.parent)
    for provenance in provenances:
        assert get_provenance(read_image(provenance.path)).series == provenance.series
    assert provenances[2].path == str(spect)


@pytest.fixture
def export(tmp_path):
    write_slices(tmp_path / "ct", make_random_image())

    def export_dose(dose, *sources):
        path = tmp_path / "out.dcm"
        write_dicom_dose(dose, path, reference=tmp_path / "ct", sources=sources, overwrite=True)
        return pydicom.dcmread(path)

    return export_dose


def write_plan_dose(path, kind, beam=None, plan="2.25.5", **tags):
    group = make_dataset(ReferencedFractionGroupNumber=2)
    if beam:
        group.ReferencedBeamSequence = [make_dataset(ReferencedBeamNumber=beam)]
    item = make_dataset(ReferencedSOPClassUID=RTIonPlanStorage, ReferencedSOPInstanceUID=plan)
    if "PLAN" not in kind:
        item.ReferencedFractionGroupSequence = [group]
    tags |= {"DoseSummationType": kind, "ReferencedRTPlanSequence": [item]}
    return write_dose(path, make_random_image(low=0), **tags)


@pytest.mark.parametrize(
    ("kind", "beam", "exported_kind"),
    [
        ("PLAN", None, "PLAN"),
        ("FRACTION", None, "PLAN"),
        ("BEAM", 3, "BEAM"),
        ("BEAM_SESSION", 3, "BEAM_SESSION"),
        ("FRACTION_SESSION", None, "FRACTION_SESSION"),
    ],
)
def test_an_export_has_the_scope_of_its_source(tmp_path, export, kind, beam, exported_kind):
    source = write_plan_dose(tmp_path / "rd", kind, beam, DoseType="EFFECTIVE")
    dose = read_image(source)
    for arguments in ([dose], [Volume.from_image(dose)], [dose * 2, source], [dose * 2, dose]):
        written = export(*arguments)
        assert (written.DoseSummationType, written.DoseType) == (exported_kind, "EFFECTIVE")
        assert written.ReferencedRTPlanSequence[0].ReferencedSOPInstanceUID != "2.25.5"
        assert get_provenance(read_image(tmp_path / "out.dcm")).dose == get_provenance(dose).dose


def test_a_sum_names_all_its_beams_or_plans(tmp_path, export):
    beams = [write_plan_dose(tmp_path / f"beam{n}", "BEAM", n) for n in (10, 2, 2)]
    plans = [write_plan_dose(tmp_path / f"plan{n}", "PLAN", plan=f"2.25.{n}") for n in (5, 6)]
    dose = read_image(beams[0]) * 2
    (plan,) = export(dose, *beams).ReferencedRTPlanSequence
    (group,) = plan.ReferencedFractionGroupSequence
    assert [beam.ReferencedBeamNumber for beam in group.ReferencedBeamSequence] == [2, 10]
    assert export(dose, *plans).DoseSummationType == "MULTI_PLAN"
    assert export(dose, beams[0], plans[1]).DoseSummationType == "MULTI_PLAN"


def test_nan_and_zero_dose_stay_distinct_in_an_export(tmp_path, export):
    gray = np.full((6, 7, 8), 60, np.float32)
    gray[0], gray[3:] = 0, np.nan
    written = export(make_image_like(make_random_image(), gray))
    assert written.DoseComment == "Dose unknown in 50% of voxels, written as 0"
    seen_by_others = written.pixel_array * written.DoseGridScaling
    stored_gy = np.where(gray == 0, 60 / 65535, gray)  # a known zero becomes one step of 16 bits, since 0 is unknown
    np.testing.assert_allclose(seen_by_others, np.nan_to_num(stored_gy), atol=1e-6)
    np.testing.assert_allclose(get_array(read_image(tmp_path / "out.dcm")), stored_gy, atol=1e-6)


def test_a_dose_in_the_thousands_requires_a_declared_unit(tmp_path, export):
    dose = make_image_like(make_random_image(), np.full((6, 7, 8), 6000.0))
    with pytest.raises(InputError, match=r"6,000.*cGy"):
        export(dose)
    written = export(dose, write_plan_dose(tmp_path / "rd", "PLAN"))
    assert written.pixel_array.max() * written.DoseGridScaling == pytest.approx(6000)
