import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dicom_samples import make_random_image
from lungreg import InputError, read_landmarks
from lungreg.core.table import Field, Table
from lungreg.io.landmarks import point_tables
from lungreg.io.landmarks.reader import read_correspondences
from lungreg.io.sheets import parse_numeric_cell, write_table
from support import read_csv

POINTS = [[1.5, -2.25, -1204.5], [4.0, 5.5, 6.0]]


def format_markups(frame, points, **extra):
    controls = [{"position": point, **extra} for point in points]
    return json.dumps({"markups": [{"coordinateSystem": frame, "controlPoints": controls}]})


def format_fcsv(frame, sign):
    return (
        f"# Markups fiducial file version = 4.11\n# CoordinateSystem = {frame}\n"
        "# columns = id,x,y,z,ow,ox,oy,oz,vis,sel,lock,label,desc,associatedNodeID\n"
    ) + "".join(f'7,{sign * x},{sign * y},{z},0,0,0,1,1,1,0,"a, b",,\n' for x, y, z in POINTS)


@pytest.mark.parametrize(
    "text",
    [
        "x,y,z\n1.5,-2.25,-1204.5\n4,5.5,6\n",
        "\ufeffX;Y;Z\r\n1,5;-2,25;-1204,5\r\n4;5,5;6\r\n;;\r\n",
        'Repères du patient, 2024\n\nNom,X (mm),Y (mm),Z (mm)\né,1.5,-2.25,"-1,204.50"\n,,,\nb,4,5.5,6',
        "n\tz\ty\tx\n1\t-1.204,5\t\u22122,25\t1,5\n2\t6\t5,5\t4\n",
        "point\n2\n1.5 -2.25   -1204.5\n4 5.5 6\n",
        "1,5 -2,25 -1204,5\n4 5,5 6\n",
        "1.5, -2.25, -1204.5\n4, 5.5, 6\n",
        "label,r,a,s\na,-1.5,2.25,-1204.5\nb,-4,-5.5,6\n",
        "x_ras,y_ras,z_ras\n-1.5,2.25,-1204.5\n-4,-5.5,6\n",
        "x (cm),y (cm),z (cm)\n0.15,-0.225,-120.45\n0.4,0.55,0.6\n",
        "carina, 1.5, -2.25, -1204.5\nleft apex, 4, 5.5, 6\n",
        "RUL,bronchus,1.5,-2.25,-1204.5\nLLL,vein,4,5.5,6\n",
        "x (mm) y (mm) z (mm)\n1.5 -2.25 -1204.5 # was 1 2 3\n4 5.5 6\n",
        "# id x y z\n1 1.5 -2.25 -1204.5\n2 4 5.5 6\n",
        "#,PosX,PosY,PosZ\n1,1.5,-2.25,-1204.5\n2,4,5.5,6\n",
        "x (µm),y (µm),z (µm)\n1500,-2250,-1204500\n4000,5500,6000\n",
        "Right,Anterior,Superior\n-1.5,2.25,-1204.5\n-4,-5.5,6\n",
        "# Fiducial List file a.fcsv\n# version = 2\n# columns = label,x,y,z,sel,vis\n"
        "p-000,-1.5,2.25,-1204.5,1,1\np-001,-4,-5.5,6,1,1\n",
        format_markups("LPS", POINTS),
        format_markups("RAS", (np.array(POINTS) * (-1, -1, 1)).tolist()),
        format_fcsv("LPS", 1),
        format_fcsv("RAS", -1),
        format_fcsv("0", -1),
    ],
)
def test_all_formats_give_the_same_points(text, tmp_path):
    (tmp_path / "points").write_bytes(text.encode())
    np.testing.assert_allclose(read_landmarks(tmp_path / "points"), POINTS)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no points"),
        ("1,2,3,4\n2,5,6,7\n", "names the x, y and z"),
        ("x,y,z\n1,2,3\n4,,6\n", "Line 3"),
        ("x,y,z\n1,2,3\n4,nan,6\n", "Line 3"),
        ("x,y,z\n1,5,2,5,3,5\n", "Line 2"),
        ('x,y,z\n1.5,2,"1,204"\n', "1,204"),
        ("label,x,y,z\na,1,2,3\nTotal,1,2,3\n", "Line 3 .* labelled 'Total'"),
        (format_markups("LPS", [[1, None, 3]]), "lacks a coordinate"),
        (format_markups("LPS", [[1]]), "not a whole Slicer markups file"),
        ("index\n1\n10 20 30\n", "voxel indices"),
        ("i,j,k\n1,2,3\n", "voxel indices"),
        ("x (voxel),y (voxel),z (voxel)\n1.5,2,3\n", "voxel indices"),
        ("LR,SI,AP\n1.5,2,3\n", "name the axes"),
        ("1.5,,3\n4,5,6\n", "Line 1 .* lacks a coordinate"),
        ("x;y;z\n1,5;2,5;1.204\n", "1.204"),
        ("x;y;z\n15;25;1,204\n", "1,204"),
        ("x;y;z\n15;25;-1.204\n", "-1.204"),
        ('x,y,z,note\n1,2,3,"open\n4,5,6,\n', "never closed"),
        ("x,y,z,unit\n1,2,3,cm\n", "is in cm"),
        ("Landmarks of the study (RAS)\nx,y,z\n1.5,2,3\n", "#RAS"),
        ("# RAS\n1.5,2,3\n", "#RAS"),
        ("# CoordinateSystem = RAS\nx,y,z\n1.5,2,3\n", "#RAS"),
        ("L-R,A-P,S-I\n1.5,2,3\n", "name the axes"),
        ("X (LR),Y (SI),Z (AP)\n1.5,2,3\n", "name the axes"),
        ("# z y x\n1.5 2 3\n", "remove its #"),
        (format_fcsv("LPS", 1) + format_fcsv("RAS", -1), "one CoordinateSystem"),
        (format_fcsv("LPS", 1).replace("# CoordinateSystem = LPS", ""), "no CoordinateSystem"),
        ('{"markups": [{', "not a whole Slicer markups file"),
        (format_markups("LPS", POINTS, positionStatus="undefined"), "not been placed"),
    ],
)
def test_ambiguous_or_malformed_files_are_refused_with_their_cause(text, message, tmp_path):
    (tmp_path / "points").write_bytes(text.encode())
    with pytest.raises(InputError, match=message):
        read_landmarks(tmp_path / "points")


COMMENTS = [
    "# converted from RAS to LPS",
    "# not RAS!",
    "# voxel size 0.97 x 0.97 x 2.5, slice index checked",
    "# picked along z, y, x in turn, to within 1 cm",
    '# the "left one',
    "# 7,8,9",
    "# CoordinateSystem = RAS was wrong",
]


@pytest.mark.parametrize("comment", COMMENTS)
@pytest.mark.parametrize("heading", [[], ["x,y,z"], ["l,p,s"]])
def test_a_comment_changes_no_coordinate_wherever_it_stands(heading, comment, tmp_path):
    lines = [*heading, "1.5,-2.25,-1204.5", "4,5.5,6"]
    for index in range(len(lines) + 1):
        (tmp_path / "points").write_text("\n".join([*lines[:index], comment, *lines[index:]]))
        np.testing.assert_array_equal(read_landmarks(tmp_path / "points"), POINTS)


def test_a_selector_supplies_a_missing_frame(tmp_path):
    (tmp_path / "bare").write_text("# RAS\n-1.5 2.25 -1204.5\n-4 -5.5 6")
    (tmp_path / "headed").write_text("l,p,s\n1,2,3")
    np.testing.assert_array_equal(read_landmarks(tmp_path / "bare#RAS"), POINTS)
    with pytest.raises(InputError, match="leave out #RAS"):
        read_landmarks(tmp_path / "headed#RAS")
    with pytest.raises(InputError, match="use #LPS, #RAS, #voxels-from-0"):
        read_landmarks(tmp_path / "bare#voxels")


def test_voxel_indices_are_refused_until_they_are_declared(tmp_path):
    image = make_random_image("oblique", shape=(9, 10, 11))
    indices = np.random.default_rng(0).integers(0, 9, (30, 3))
    indices[0] = 0
    expected = [image.TransformIndexToPhysicalPoint(index.tolist()) for index in indices]
    file = tmp_path / "case_xyz.txt"
    np.savetxt(file, indices + 1, "%d", "\t")
    for reference_image in (image, None):
        with pytest.raises(InputError, match=r"voxel indices.*#voxels-from-1"):
            read_landmarks(file, reference_image)
    np.testing.assert_allclose(read_landmarks(f"{file}#voxels-from-1", image), expected)
    np.testing.assert_array_equal(read_landmarks(f"{file}#LPS", image), indices + 1)
    with pytest.raises(InputError, match="give the image"):
        read_landmarks(f"{file}#voxels-from-1")
    np.savetxt(file, indices, "%d", header="index\n30", comments="")  # as for elastix
    np.testing.assert_allclose(read_landmarks(file, image), expected)
    np.savetxt(file, indices, "%d")
    with pytest.raises(InputError, match=r"Point 1 .* is no voxel"):
        read_landmarks(f"{file}#voxels-from-1", image)
    np.savetxt(file, indices + 100, "%d")  # too large to be indices
    np.testing.assert_array_equal(read_landmarks(file, image), indices + 100)


def test_correspondences_in_whole_millimetres(tmp_path):
    rows = np.random.default_rng(0).integers(0, 300, (40, 6))
    heading = ",".join(f"{phase}_{axis}" for phase in ("inhale", "exhale") for axis in "xyz")
    np.savetxt(tmp_path / "breath.csv", rows, "%d", ",", header=heading, comments="")
    assert np.array_equal(np.hstack(read_correspondences(tmp_path / "breath.csv")), rows)


def test_a_long_file_is_parsed_once(tmp_path, monkeypatch):
    points = np.random.default_rng(0).normal(0, 100, (20_000, 3)).round(3)
    np.savetxt(tmp_path / "points", points, "%.3f", ",")
    cells = []
    monkeypatch.setattr(point_tables, "parse_numeric_cell", lambda cell: cells.append(cell) or parse_numeric_cell(cell))
    np.testing.assert_array_equal(read_landmarks(tmp_path / "points"), points)
    assert len(cells) < 1.1 * points.size


@given(st.lists(st.tuples(*[st.floats(-3000, 3000)] * 3), min_size=1, max_size=5))
def test_written_points_read_back(tmp_path_factory, points):
    path = tmp_path_factory.mktemp("points") / "points.csv"
    write_table(Table.from_fields([Field(axis, axis) for axis in "lps"], points), path)
    np.testing.assert_allclose(read_landmarks(path), points, atol=1e-4)


def test_names_never_become_spreadsheet_formulas(tmp_path):
    write_table(
        Table.from_fields([Field("name", "=name"), Field("value", "value")], [("@SUM(A1)", -2.0)]),
        tmp_path / "table.csv",
    )
    assert read_csv(tmp_path / "table.csv") == [["'=name", "value"], ["'@SUM(A1)", "-2.0"]]


@pytest.mark.parametrize("error", ["#N/A", "#NV", "#DIV/0!", "#NAME?", "#¡VALOR!", "#Н/Д", "#####"])
@pytest.mark.parametrize("separator", [",", ";", "\t", " "])
@pytest.mark.parametrize("heading", [[], ["x,y,z"]])
def test_a_row_of_spreadsheet_errors_is_refused(error, separator, heading, tmp_path):
    points = ["1.5,-2.25,-1204.5", "4,5.5,6"]
    for row in (f"{error},{error},{error}", f"{error},7,8"):
        for index in range(len(points) + 1):
            text = "\n".join([*heading, *points[:index], row, *points[index:]])
            (tmp_path / "points").write_bytes(text.replace(",", separator).encode())
            with pytest.raises(InputError, match=f"Line {len(heading) + index + 1} .* error #"):
                read_landmarks(tmp_path / "points")


@pytest.mark.parametrize(
    "comment", ["########", "#####,,", "### Set 1 of 2 ###", "#TODO!", "# N/A,1,2", "#N/A means absent"]
)
def test_a_comment_that_resembles_a_spreadsheet_error_is_skipped(comment, tmp_path):
    (tmp_path / "points").write_text(f"x,y,z\n1.5,-2.25,-1204.5\n{comment}\n4,5.5,6")
    np.testing.assert_array_equal(read_landmarks(tmp_path / "points"), POINTS)


def test_units_may_be_in_a_separate_row(tmp_path):
    rows = "\n-,[cm],[cm],[cm]\na,0.15,-0.225,-120.45\nb,0.4,0.55,0.6"
    (tmp_path / "points").write_text("label,x,y,z" + rows)
    np.testing.assert_allclose(read_landmarks(tmp_path / "points"), POINTS)
    (tmp_path / "points").write_text("label,x (mm),y (mm),z (mm)" + rows)
    with pytest.raises(InputError, match="contradict"):
        read_landmarks(tmp_path / "points")


def test_a_bad_coordinate_in_the_first_row_is_not_taken_for_headings(tmp_path):
    (tmp_path / "points").write_text("NaN,2.5,3\n4,5.5,6")
    with pytest.raises(InputError, match=r"Line 1 .* lacks a coordinate"):
        read_landmarks(tmp_path / "points")
