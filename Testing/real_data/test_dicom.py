import tarfile
from pathlib import Path

import highdicom
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

from dicom_samples import run_plastimatch
from lungreg import read_image, read_structures, write_dicom_dose
from lungreg.core.grid import Grid
from lungreg.core.provenance import get_provenance
from lungreg.core.structures.structure import resample_mask
from support import compute_mask_dice, get_array

pytestmark = pytest.mark.real_data


def extract_dicom_archive(data, name, directory):
    with tarfile.open(data / "dicom" / f"{name}.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    return directory / name


@pytest.fixture(scope="module")
def lung(data, tmp_path_factory):
    return extract_dicom_archive(data, "lung_ct_rtstruct", tmp_path_factory.mktemp("lung"))


@pytest.fixture(scope="module")
def breast(data, tmp_path_factory):
    return extract_dicom_archive(data, "breast_dose_rtstruct", tmp_path_factory.mktemp("breast"))


def test_ge_spect_slices_run_in_the_inferior_direction(data):
    image = read_image(data / "dicom/spect_ge.dcm")
    assert [image.TransformIndexToPhysicalPoint((0, 0, k))[2] for k in (0, 49)] == [553.5, 357.5]
    assert get_array(image).sum() == 489_837_782


def test_siemens_spect_is_oblique(data):
    image = read_image(data / "dicom/spect_siemens.dcm")
    assert Grid.from_image(image).matches(Grid.from_image(sitk.ReadImage(data / "dicom/spect_siemens.dcm")))
    assert image.GetDirection()[1] == pytest.approx(0.004081, abs=1e-6)
    assert get_array(image).sum() == 31_066_152


@pytest.mark.outside_program
def test_ct_and_contours_agree_with_plastimatch(lung, tmp_path):
    run_plastimatch("convert", input=lung / "rtstruct.dcm", referenced_ct=lung / "ct", output_prefix=tmp_path / "masks")
    ct = read_image(lung)
    expected = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(lung / "ct")))
    assert Grid.from_image(ct).matches(Grid.from_image(expected))
    assert np.array_equal(get_array(ct), get_array(expected))
    structures = read_structures(lung)
    assert [s.name for s in structures] == ["Tumor_c40", "LN_c40", "Carina_c40", "Vertebra_c40"]
    for structure in structures:
        mask = sitk.ReadImage(tmp_path / f"masks/{structure.name}.mha")
        inside = get_array(mask) > 0
        # These outlines run through the CT's voxel centres, which either program may include.
        assert compute_mask_dice(resample_mask(structure.mask, Grid.from_image(mask)), inside) > 0.93
        assert structure.volume_ml == pytest.approx(inside.sum() * Grid.from_image(mask).voxel_mm3 / 1000, rel=0.015)


def test_contours_have_the_centroids_of_their_polygons(lung):
    contour_sequence = pydicom.dcmread(lung / "rtstruct.dcm").ROIContourSequence
    for structure, item in zip(read_structures(lung / "rtstruct.dcm"), contour_sequence, strict=True):
        moments, areas = [], []
        for contour in item.ContourSequence:
            points = np.reshape(contour.ContourData, (-1, 3)).astype(float)
            fan = np.cross(points[1:-1] - points[0], points[2:] - points[0])[:, 2]
            fan *= np.sign(fan.sum())
            moments.append(fan @ (points[0] + points[1:-1] + points[2:]) / 3)
            areas.append(fan.sum())
        centroid = structure.mask.grid.get_points(structure.mask.array).mean(axis=0)
        np.testing.assert_allclose(centroid, np.sum(moments, axis=0) / sum(areas), atol=0.25)


@pytest.mark.outside_program
def test_dose_agrees_with_plastimatch_before_and_after_export(breast, lung, tmp_path):
    dose = read_image(breast)
    moved = sitk.Image(dose)
    moved.SetOrigin((-228.5, -150.25, -1100))  # into the only real CT
    write_dicom_dose(moved, tmp_path / "rd.dcm", reference=lung, sources=[breast])
    # An export is rounded to 16 bits, so it may differ by half a step, and by float32's rounding.
    export_limit_gy = get_array(dose).max() / 65535 / 2 + 2e-6
    for path, actual, limit_gy in ((breast / "rtdose.dcm", dose, 1e-4), (tmp_path / "rd.dcm", moved, export_limit_gy)):
        run_plastimatch("convert", input=path, output_dose_img=tmp_path / "dose.mha")
        expected = sitk.ReadImage(tmp_path / "dose.mha")
        assert Grid.from_image(expected).matches(Grid.from_image(actual))
        assert np.abs(get_array(expected) - get_array(actual)).max() < limit_gy


def test_contours_without_a_ct_lie_in_their_dose(breast):
    structures = {structure.name: structure for structure in read_structures(breast)}
    dose = read_image(breast)
    mean = {
        name: get_array(dose)[resample_mask(structures[name].mask, Grid.from_image(dose))].mean()
        for name in ("Tumor Bed", "Heart")
    }
    assert mean["Tumor Bed"] > 0.9 * get_array(dose).max() > 10 * mean["Heart"]
    assert len(structures) == 9  # Areola has no contours


@pytest.fixture(scope="module")
def enhanced(data, tmp_path_factory):
    return extract_dicom_archive(data, "seg_enhanced", tmp_path_factory.mktemp("enhanced"))


def test_signed_jpeg_2000_agrees_with_itk(data, tmp_path):
    directory = extract_dicom_archive(data, "breast_ct_plan", tmp_path) / "ct"
    files = sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(directory))
    for file in files[4:]:
        Path(file).unlink()
    ct, expected = read_image(directory), sitk.ReadImage(files[:4])
    assert Grid.from_image(ct).matches(Grid.from_image(expected))
    assert np.array_equal(get_array(ct), get_array(expected))


@pytest.mark.parametrize("name", ["eCT_Supplemental.dcm", "mf.dcm"])
def test_enhanced_ct_has_each_frame_at_its_position(enhanced, name):
    ct, dataset = read_image(enhanced / name), pydicom.dcmread(enhanced / name)
    (scale,) = dataset.SharedFunctionalGroupsSequence[0].PixelValueTransformationSequence
    frames = dataset.pixel_array * scale.RescaleSlope + scale.RescaleIntercept
    assert ct.GetDepth() == len(frames)
    for frame, group in zip(frames, dataset.PerFrameFunctionalGroupsSequence, strict=True):
        position = list(map(float, group.PlanePositionSequence[0].ImagePositionPatient))
        index = np.array(ct.TransformPhysicalPointToContinuousIndex(position))
        np.testing.assert_allclose(index, (0, 0, round(index[2])), atol=1e-3)
        assert np.array_equal(get_array(ct)[round(index[2])], frame)


@pytest.mark.parametrize(("name", "count"), [("liver.dcm", 1), ("partial_overlaps.dcm", 5)])
def test_segments_agree_with_highdicom(enhanced, name, count):
    ct = read_image(enhanced / "ct-3slice")
    files = sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(enhanced / "ct-3slice"))
    expected = highdicom.seg.segread(enhanced / name).get_pixels_by_source_instance(
        [pydicom.dcmread(file).SOPInstanceUID for file in files], ignore_spatial_locations=True
    )
    structures = read_structures(enhanced / name)
    assert len(structures) == count
    for structure, mask in zip(structures, np.moveaxis(expected, -1, 0), strict=True):
        assert np.array_equal(resample_mask(structure.mask, Grid.from_image(ct)), mask > 0)
        assert structure.provenance.referenced_series == (get_provenance(ct).series,)
