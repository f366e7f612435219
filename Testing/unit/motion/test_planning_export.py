"""CT series and structure sets that are exported to a planning system, and the margins of a PTV."""

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from dicom_samples import FRAME_UID, STUDY_UID, write_slices
from lungreg import InputError, Structure, read_image, read_structures, write_dicom_ct, write_dicom_structures
from lungreg.core.grid import Grid
from lungreg.core.structures.structure import resample_mask
from lungreg.core.volume import Volume
from lungreg.io.dicom.structures.export import trace_contours
from lungreg.io.segmentations import write_seg_nrrd
from lungreg.motion.margins import parse_margins
from lungreg.motion.target_volumes import build_ptvs, expand_by_margins
from referees import list_dciodvfy_errors, read_plastimatch_image, read_plastimatch_masks
from support import DIRECTIONS, compute_mask_dice, get_array


def create_grid(direction="plain", spacing=(0.98, 1.17, 2.5)):
    return Grid.from_centre((90, 80, 30), DIRECTIONS[direction] * spacing, (3, -4, -100))


def create_ct(grid):
    noise = np.random.default_rng(0).normal(0, 10, grid.shape)
    return Volume((np.where(compute_radii(grid) < 35, 30, -980) + noise).astype(np.int16), grid).to_image()


def compute_radii(grid, centre=(3.3, -4.1, -100.4)):
    return np.linalg.norm(grid.get_points() - centre, axis=-1)


def create_structures(grid):
    """A small ball, a shell with an island inside, and a ball that was drawn on another grid."""
    other, radii = create_grid("oblique", (0.7, 0.7, 1.0)), compute_radii(grid)
    return [
        Structure.from_mask("GTV", Volume(radii < 4.5, grid), (1.0, 0.0, 0.0)),
        Structure.from_mask("Shell", Volume((radii < 30) & ((radii > 20) | (radii < 8)), grid)),
        Structure.from_mask("Node", Volume(compute_radii(other) < 7, other)),
    ]


@pytest.fixture(params=["plain", "flipped"])
def scan(request, tmp_path):
    grid = create_grid(request.param)
    write_slices(tmp_path / "ct", create_ct(grid), PatientPosition="HFS")
    return tmp_path / "ct", grid


@given(st.integers(0, 1000))
def test_outlines_hold_exactly_the_pixels_and_their_area(seed):
    mask = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(24, 30)), 1) > -0.05
    y, x = np.indices(mask.shape) + 1e-4 * np.array([1, 0.37])[:, None, None]
    inside, area = np.zeros_like(mask), 0.0
    for polygon in trace_contours(mask):
        for (x0, y0), (x1, y1) in zip(polygon, np.roll(polygon, -1, axis=0), strict=True):
            area += (x0 * y1 - x1 * y0) / 2
            if y0 != y1:
                inside ^= ((y0 <= y) != (y1 <= y)) & (x < x0 + (y - y0) / (y1 - y0) * (x1 - x0))
    assert np.array_equal(inside, mask)
    assert area == pytest.approx(mask.sum(), rel=0.003)


def test_exported_structures_keep_their_volume_and_reference_their_slices(scan, tmp_path):
    ct, grid = scan
    write_dicom_structures(create_structures(grid), tmp_path / "rs.dcm", reference=ct)
    for actual, expected in zip(read_structures(tmp_path / "rs.dcm"), create_structures(grid), strict=True):
        assert actual.name == expected.name
        assert actual.volume_ml == pytest.approx(expected.volume_ml, rel=0.02)
    written = pydicom.dcmread(tmp_path / "rs.dcm")
    assert (written.PatientName, written.StudyInstanceUID) == ("Fantôme^Thorax", STUDY_UID)
    assert {roi.ReferencedFrameOfReferenceUID for roi in written.StructureSetROISequence} == {FRAME_UID}
    assert written.ROIContourSequence[0].ROIDisplayColor == [255, 0, 0]
    slices = {d.SOPInstanceUID: d.ImagePositionPatient[2] for d in map(pydicom.dcmread, ct.iterdir())}
    for contour in written.ROIContourSequence[1].ContourSequence:
        height = slices[contour.ContourImageSequence[0].ReferencedSOPInstanceUID]
        np.testing.assert_allclose(contour.ContourData[2::3], height, atol=1e-3)


def test_invalid_names_are_sanitized_and_structures_outside_the_scan_rejected(scan, tmp_path):
    ct, grid = scan
    mask = create_structures(grid)[0].mask
    names = ["a\\b", "PTV", "ptv", "é" * 40]
    write_dicom_structures([Structure(n, mask) for n in names], tmp_path / "rs.dcm", reference=ct)
    actual = [structure.name for structure in read_structures(tmp_path / "rs.dcm")]
    assert actual == ["a b", "PTV", "ptv 3", "é" * 32]
    distant = Structure("Far", Volume(mask.array, Grid.from_centre(mask.grid.size, grid.axes, (0, 0, 900))))
    with pytest.raises(InputError, match="lie outside"):
        write_dicom_structures([distant], tmp_path / "far.dcm", reference=ct)


@pytest.mark.outside_program
def test_dciodvfy_and_plastimatch_accept_an_exported_series_with_contours(scan, tmp_path):
    ct, grid = scan
    image = Volume(get_array(create_ct(grid))[::-1] + 0.2, grid).to_axis_aligned()
    series = write_dicom_ct(image, tmp_path / "new", reference=ct)
    write_dicom_structures(create_structures(grid), tmp_path / "rs.dcm", reference=series)
    assert list_dciodvfy_errors(tmp_path / "new/ct_0003.dcm") == list_dciodvfy_errors(tmp_path / "rs.dcm") == []
    for actual in (read_plastimatch_image(tmp_path / "new", tmp_path / "ct.mha"), read_image(tmp_path / "new")):
        assert Grid.from_image(actual).matches(grid)
        assert np.array_equal(get_array(actual), get_array(create_ct(grid))[::-1])
    masks = read_plastimatch_masks(tmp_path / "rs.dcm", tmp_path / "new", tmp_path / "masks")
    for expected in create_structures(grid):
        exported = Volume.from_image(masks[expected.name])
        inside = exported.array > 0
        assert inside.sum() * grid.voxel_mm3 / 1000 == pytest.approx(expected.volume_ml, rel=0.02)
        assert compute_mask_dice(inside, resample_mask(expected.mask, exported.grid)) > (
            0.93 if expected.name == "Node" else 0.999
        )


def test_export_rejects_an_existing_series_and_non_ct_values(scan, tmp_path):
    ct, grid = scan
    write_dicom_ct(create_ct(grid), tmp_path / "new", reference=ct)
    with pytest.raises(InputError, match="exists already"):
        write_dicom_ct(create_ct(grid)[:, :, 5:25], tmp_path / "new", reference=ct, overwrite=True)
    with pytest.raises(InputError, match="Hounsfield"):
        write_dicom_ct(sitk.Abs(create_ct(grid)) * 9, tmp_path / "other", reference=ct)


@pytest.mark.parametrize("direction", ["plain", "coronal", "oblique"])
@pytest.mark.parametrize("margin", [3, 5, 10])
def test_a_margin_adds_to_the_radius_of_a_sphere(direction, margin):
    grid = create_grid(direction)
    actual = resample_mask(expand_by_margins(Volume(compute_radii(grid) < 14, grid), parse_margins(margin), grid), grid)
    radius = np.cbrt(actual.sum() * grid.voxel_mm3 * 3 / (4 * np.pi))
    assert radius == pytest.approx(14 + margin, abs=1 / 3)  # a third of a pixel
    assert actual[compute_radii(grid) < 13.5 + margin].mean() > 0.999


@pytest.mark.parametrize("direction", ["flipped", "coronal"])
def test_six_margins_apply_to_the_six_patient_directions(direction):
    grid = create_grid(direction)
    ball, margins = compute_radii(grid) < 12, [0, 3, 6, 9, 12, 15]
    actual = expand_by_margins(Volume(ball, grid), parse_margins(margins), grid)
    before, after = grid.get_points(ball), actual.grid.get_points(actual.array)
    expansion_mm = np.column_stack([before.min(0) - after.min(0), after.max(0) - before.max(0)])
    assert (0.75 * np.abs(grid.axes).max(1) >= np.abs(expansion_mm - np.reshape(margins, (3, 2))).T).all()
    for invalid in ([1, 2], -1, np.nan):
        with pytest.raises(InputError, match="margin"):
            parse_margins(invalid)


def measure_faces(mask):
    """[xyz, (low, high)]: the outer faces of the voxels of an axis-aligned `mask`, in LPS mm."""
    points, half_steps = mask.grid.get_points(mask.array > 0), np.abs(mask.grid.axes).max(axis=1) / 2
    return np.column_stack([points.min(axis=0) - half_steps, points.max(axis=0) + half_steps])


@given(st.lists(st.floats(0, 8), min_size=6, max_size=6), st.sampled_from(["plain", "flipped", "coronal"]))
def test_each_margin_is_met_to_a_third_of_a_voxel_and_never_less(margins, direction):
    grid = Grid.from_centre((21, 21, 15), DIRECTIONS[direction] * (1.5, 1.7, 3), (3, -4, -100))
    ball = Volume(compute_radii(grid) < 4, grid)
    actual = expand_by_margins(ball, parse_margins(margins), grid)
    excess_mm = (measure_faces(actual) - measure_faces(ball)) * [-1, 1] - parse_margins(margins)
    assert ((excess_mm > -1e-3) & (excess_mm < np.abs(grid.axes).max(axis=1)[:, None] / 3)).all()


def test_unequal_margins_follow_the_patient_axes_on_an_oblique_grid():
    grid, margins_mm = create_grid("oblique", (1.5, 1.5, 1.5)), parse_margins([0, 2, 4, 4, 9, 3])
    actual = expand_by_margins(Volume(compute_radii(grid) < 9, grid), margins_mm, grid)
    offsets = actual.grid.get_points(actual.array) - (3.3, -4.1, -100.4)
    excess_mm = np.column_stack([-offsets.min(axis=0), offsets.max(axis=0)]) - 9 - margins_mm
    assert ((excess_mm > -0.25) & (excess_mm < 0.75)).all()


@pytest.mark.parametrize(("margin", "exported_z_mm"), [(1, 3), (4, 6), (6, 6), (7, 9)])
@pytest.mark.parametrize("direction", ["plain", "flipped"])
def test_margins_on_3_mm_slices_survive_the_file_and_the_structure_set(tmp_path, direction, margin, exported_z_mm):
    grid = Grid.from_centre((36, 36, 16), DIRECTIONS[direction] * (1.5, 1.5, 3), (3, -4, -100))
    write_slices(tmp_path / "ct", create_ct(grid), PatientPosition="HFS")
    itv = Structure.from_mask("GTV ITV", Volume(compute_radii(grid) < 12, grid))
    write_seg_nrrd(build_ptvs([itv], [parse_margins(margin)], grid), tmp_path / "ptv.seg.nrrd")
    ptv, faces_mm = read_structures(tmp_path / "ptv.seg.nrrd")[0], measure_faces(itv.mask)
    np.testing.assert_allclose((measure_faces(ptv.mask) - faces_mm) * [-1, 1], margin + 0.15, atol=0.151)

    write_dicom_structures(tmp_path / "ptv.seg.nrrd", tmp_path / "rs.dcm", reference=tmp_path / "ct")
    contours = pydicom.dcmread(tmp_path / "rs.dcm").ROIContourSequence[0].ContourSequence
    points = np.concatenate([np.reshape(contour.ContourData, (-1, 3)) for contour in contours])
    exported_mm = np.column_stack([faces_mm[:, 0] - points.min(axis=0), points.max(axis=0) - faces_mm[:, 1]])
    np.testing.assert_allclose(exported_mm[:2], margin + 0.05, atol=0.052)
    np.testing.assert_allclose(exported_mm[2] + 1.5, exported_z_mm, atol=1e-3)  # to the face of the last slice
    assert 1 <= read_structures(tmp_path / "rs.dcm")[0].volume_ml / ptv.volume_ml < 1.15


def test_an_exported_margin_covers_a_step_between_two_contours(tmp_path):
    grid = Grid.from_centre((36, 36, 16), np.diag([1.5, 1.5, 3]), (0, 0, 0))
    write_slices(tmp_path / "ct", create_ct(grid), PatientPosition="HFS")
    mask = np.zeros(grid.shape, bool)
    mask[4:8, 8:28, 8:28] = mask[8:12, 15:21, 15:21] = True
    ptvs = build_ptvs([Structure.from_mask("GTV", Volume(mask, grid))], [parse_margins(1)], grid)
    write_dicom_structures(ptvs, tmp_path / "rs.dcm", reference=tmp_path / "ct")
    assert resample_mask(read_structures(tmp_path / "rs.dcm")[0].mask, grid)[8, 8:28, 8:28].all()
