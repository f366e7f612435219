import tracemalloc

import numpy as np
import pydicom
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydicom.filebase import DicomBytesIO
from pydicom.filewriter import write_dataset
from scipy import ndimage

from dicom_samples import make_random_image, make_square_contours, write_slices, write_structure_set
from lungreg import InputError, read_structures
from lungreg.io.segmentations import read_shape, read_shape_parts, write_seg_nrrd
from lungreg.models.training.subjects import collect_shape_files
from support import DIRECTIONS

HEIGHTS = [-3, 0, 3, 6]
REGIONS = {
    "Tube": make_square_contours(10, HEIGHTS)
    + [hole[::-1] for hole in make_square_contours(4, HEIGHTS[:2])]
    + make_square_contours(4, HEIGHTS[2:]),
    "Isocentre": [np.zeros((1, 3))],
    "Côté": make_square_contours(5, [0, 3], (10, 2)),
    "Clip": make_square_contours(2, [6], (-20, 7)),
    "Unused": [],
}
VOLUMES_MM3 = {"Tube": (400 - 64) * 12, "Côté": 100 * 6, "Clip": 16 * 3}


def get_volumes_mm3(structures):
    return {structure.name: 1000 * structure.volume_ml for structure in structures}


def compute_centroid(structure):
    return structure.mask.grid.get_points(structure.mask.array).mean(axis=0)


@pytest.mark.parametrize("direction", ["plain", "coronal", "oblique"])
def test_contours_keep_names_colours_holes_and_positions(tmp_path, direction):
    rotation = DIRECTIONS[direction]
    rotated = {name: [points @ rotation.T for points in contours] for name, contours in REGIONS.items()}
    structures = read_structures(write_structure_set(tmp_path / "rs", rotated))
    assert get_volumes_mm3(structures) == pytest.approx(VOLUMES_MM3, rel=0.02)
    assert [s.colour for s in structures] == [(1, n / 255, 0) for n in (1, 3, 4)]
    for structure, centre in zip(structures, [(0, 0, 1.5), (10, 2, 1.5), (-20, 7, 6)], strict=True):
        np.testing.assert_allclose(compute_centroid(structure), rotation @ centre, atol=0.05)


def test_overlaps_are_preserved_in_seg_nrrd(tmp_path):
    write_slices(tmp_path / "study", make_random_image())
    write_structure_set(tmp_path / "study/rs", REGIONS)
    write_seg_nrrd(read_shape_parts(tmp_path / "study"), tmp_path / "out.seg.nrrd")
    assert get_volumes_mm3(read_structures(tmp_path / "out.seg.nrrd")) == pytest.approx(VOLUMES_MM3)
    shape = read_shape(*collect_shape_files([tmp_path / "study"]).values())
    union = sum(VOLUMES_MM3.values()) - 50 * 6
    assert shape.array.sum() * shape.grid.voxel_mm3 == pytest.approx(union)


@pytest.mark.parametrize(
    ("heights", "thickness"),
    [
        ([0, 2, 20, 22], 8),  # two separate nodes
        ([0, 4, 8, 12], 16),  # drawn on every other slice
        ([0, 2, 4, 9, 14], 17.5),  # a scan with two slice spacings
        ([0, 0.5, 1, 1.5], 2),  # finer than the rest
        ([0, 0, 2, 2], 4),  # stored twice
    ],
)
def test_contour_thickness_is_inferred_from_plane_gaps(tmp_path, heights, thickness):
    regions = {"Body": make_square_contours(60, np.arange(0, 30, 2)), "Part": make_square_contours(5, heights)}
    volumes_mm3 = get_volumes_mm3(read_structures(write_structure_set(tmp_path / "rs", regions)))
    assert volumes_mm3 == pytest.approx({"Body": 14400 * 30, "Part": 100 * thickness})


@pytest.mark.parametrize(
    ("scan", "drawn", "thickness"),
    [
        ([0, 3, 6, 9, 15, 21, 27, 30, 33, 36], slice(2, 8), 27),
        ([0, 3, 6, 9, 15, 18, 21, 24], slice(2, 6), 15),  # one long gap
        ([0, 3, 9, 12, 18, 21, 27, 30, 36], slice(2, 6), 18),  # gaps by turns
        ([0, 2, 4, 6, 8, 10, 15, 20, 25], slice(6, 8), 10),
    ],
)
def test_contours_on_every_slice_of_an_uneven_scan_are_one_piece(tmp_path, scan, drawn, thickness):
    regions = {"Body": make_square_contours(60, scan), "GTV": make_square_contours(5, scan[drawn])}
    _, gtv = read_structures(write_structure_set(tmp_path / "rs", regions))
    assert 1000 * gtv.volume_ml == pytest.approx(100 * thickness)
    assert ndimage.label(gtv.mask.array)[1] == 1


@pytest.mark.filterwarnings("ignore:The value length")
def test_interpolated_contours_count(tmp_path):
    def get_contour_tags(points):
        return {"ContourGeometricType": "INTERPOLATED_PLANAR"} if points[0, 2] % 6 else {}

    regions = {"GTV": make_square_contours(5, [0, 3, 6, 9, 12]), "Node": make_square_contours(5, [3])}
    structures = read_structures(write_structure_set(tmp_path / "rs", regions, get_contour_tags))
    assert get_volumes_mm3(structures) == pytest.approx({"GTV": 1500, "Node": 300})


def measure_area(path, shapes, kind="CLOSED_PLANAR"):
    """Of squares, each given by half its side and its centre."""
    contours = [contour for half, centre in shapes for contour in make_square_contours(half, [0, 1], centre)]
    write_structure_set(path, {"Part": contours}, lambda _: {"ContourGeometricType": kind})
    return 1000 * read_structures(path)[0].volume_ml / 2


@pytest.mark.parametrize(
    ("shapes", "joined", "exclusive"),
    [
        ([(10, (0, 0)), (10, (10, 0))], 600, 400),
        ([(10, (0, 0)), (2, (10, 0))], 408, 400),
        ([(10, (0, 0)), (5, (0, 0)), (2, (0, 0))], 316, 316),  # an island in a hole
        ([(10, (0, 0)), (5, (5, 0))], 300, 300),  # a hole that touches the outline
        ([(10, (0, 0)), (10, (10, 0)), (2, (-5, 0))], 584, 384),
        ([(10, (0, 0)), (10, (10, 0)), (2, (5, 0))], 584, 416),  # a hole in both
        ([(10, (0, 0)), (3, (0, 0)), (3, (3, 0))], 346, 364),  # holes that overlap
    ],
)
def test_overlaps_join_and_nested_contours_are_holes(tmp_path, shapes, joined, exclusive):
    assert measure_area(tmp_path / "rs", shapes) == pytest.approx(joined)
    assert measure_area(tmp_path / "rs", shapes[::-1]) == pytest.approx(joined)
    assert measure_area(tmp_path / "rs", shapes, "CLOSEDPLANAR_XOR") == pytest.approx(exclusive)


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(0, 20)), min_size=1, max_size=6))
def test_equal_squares_give_their_union(tmp_path_factory, centres):
    union = np.zeros((30, 30), bool)
    for x, y in centres:
        union[y : y + 10, x : x + 10] = True
    path = tmp_path_factory.getbasetemp() / "union"
    assert measure_area(path, [(5, centre) for centre in centres]) == pytest.approx(union.sum())


@pytest.mark.parametrize(
    ("regions", "message"),
    [
        ({"GTV": make_square_contours(9, [0, 3, 6, 14000])}, r"GTV in .* stray contour at .*14000\) mm, 14.0 m"),
        (
            {"GTV": make_square_contours(9, [0, 3]) + make_square_contours(2, [3], (-1500, 0))},
            "GTV in .* stray .* 1.5 m",
        ),
        ({"GTV": [*make_square_contours(9, [0, 3]), [(0, 0, 6), (9, 0, 6), (0, 14000, 6)]]}, "stray .* 14.0 m"),
        (
            {"Dot": make_square_contours(2, [14000]), "GTV": make_square_contours(9, [0, 3])},
            "Dot in .* 14.0 m from GTV",
        ),
    ],
)
def test_an_outlier_contour_is_refused_before_rasterization(tmp_path, regions, message):
    read_structures(write_structure_set(tmp_path / "warm", REGIONS))
    path = write_structure_set(tmp_path / "rs", regions)
    tracemalloc.start()
    with pytest.raises(InputError, match=message):
        read_structures(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1e6


def test_distant_parts_of_one_patient_are_not_outliers(tmp_path):
    regions = {"Metastases": make_square_contours(5, [0, 3, 600, 603]), "Foot": make_square_contours(5, [-1200, -1197])}
    volumes_mm3 = get_volumes_mm3(read_structures(write_structure_set(tmp_path / "rs", regions)))
    assert volumes_mm3 == pytest.approx({"Metastases": 1200, "Foot": 600})


def test_an_old_file_without_preamble(tmp_path):
    bare = DicomBytesIO()
    bare.is_little_endian = bare.is_implicit_VR = True
    write_dataset(bare, pydicom.dcmread(write_structure_set(tmp_path / "rs", REGIONS)))
    (tmp_path / "rs").write_bytes(bare.getvalue())
    assert get_volumes_mm3(read_structures(tmp_path / "rs")) == pytest.approx(VOLUMES_MM3)


@pytest.mark.parametrize("undefined_lengths", [False, True])
def test_a_truncated_set_never_gives_fewer_contours(tmp_path, undefined_lengths):
    path = write_structure_set(
        tmp_path / "rs", {"A": make_square_contours(5, [0, 3]), "B": make_square_contours(3, [0, 3])}
    )
    dataset = pydicom.dcmread(path)
    for element in dataset.iterall():
        if element.VR == "SQ":
            element.is_undefined_length = undefined_lengths
            for item in element.value:
                item.is_undefined_length_sequence_item = undefined_lengths
    dataset.save_as(path)
    content = path.read_bytes()
    assert len(read_structures(path)) == 2
    for length in range(len(content) // 3, len(content), 3):
        path.write_bytes(content[:length])
        with pytest.raises(InputError, match="truncated or damaged"):
            read_structures(path)


@pytest.mark.parametrize(
    ("contours", "message"),
    [
        ([np.zeros((1, 3))], "no closed contours"),
        (make_square_contours(5, [0]), "thickness is unknown"),
        ([*make_square_contours(5, [0, 3]), make_square_contours(5, [0])[0][:, ::-1]], "not in parallel planes"),
        (make_square_contours(50000, [0, 3]), "stray contour"),
    ],
)
def test_contours_that_enclose_no_volume_are_refused(tmp_path, contours, message):
    with pytest.raises(InputError, match=message):
        read_structures(write_structure_set(tmp_path / "rs", {"Part": contours}))


def test_two_structure_sets_require_a_selector(tmp_path):
    for number, name in enumerate("AB"):
        write_structure_set(tmp_path / name, {name: make_square_contours(5, [0, 3])}, SeriesNumber=number)
    with pytest.raises(InputError, match="#1 RTSTRUCT, #2 RTSTRUCT"):
        read_structures(tmp_path)
    assert list(get_volumes_mm3(read_structures(tmp_path, series=2))) == ["B"]
