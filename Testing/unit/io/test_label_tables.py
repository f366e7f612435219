"""Slicer's colour tables, also after a spreadsheet has saved them."""

import numpy as np
import pytest
import SimpleITK as sitk

from lungreg import InputError, read_structures

TABLE = "LabelValue,Name,Color_R,Color_G,Color_B,Color_A\n1,Lung L,255,0,51,255\n5,Herz,0,102,0,255\n"


def read_with_table(directory, text, name="map.labels.csv"):
    labels = sitk.GetImageFromArray(np.resize(np.uint8([0, 1, 5]), (2, 2, 3)))
    sitk.WriteImage(labels, directory / "map.nrrd")
    (directory / name).write_bytes(text.encode())
    return [(s.name, s.colour) for s in read_structures(directory / "map.nrrd")]


@pytest.mark.parametrize(
    "text",
    [
        *(TABLE.replace(",", separator) for separator in ",;\t|"),
        "\ufeffsep=;\r\n" + TABLE.replace(",", ";").replace("\n", "\r\n") + ";;;;;\r\n",
        "2024,Labels of the study\n\n" + TABLE + "Total,,255,102,51,510\n",
        TABLE.partition("\n")[2].replace(",", ";"),
        TABLE.replace("\n5,", "\n# 5,Liver,1,2,3,255\n5.0,"),
        'name;color b;Color G;COLOR R;Label Value\n"Lung L";51;0;255,0;1\nHerz;0;102;0;5\n',
    ],
)
def test_csv_dialects_give_the_same_names_and_colours(tmp_path, text):
    assert read_with_table(tmp_path, text) == [("Lung L", (1, 0, 0.2)), ("Herz", (0, 0.4, 0))]


def test_colours_are_optional(tmp_path):
    assert read_with_table(tmp_path, "LabelValue;Name\n5;Herz") == [("1", None), ("Herz", None)]


def test_a_ctbl_file_gives_names_and_colours(tmp_path):
    text = "# Color table file\n# 2 values\n0 Background 0 0 0 0\n5 Herz 0 102 0 255\n"
    assert read_with_table(tmp_path, text, "map_ColorTable.ctbl")[1] == ("Herz", (0, 0.4, 0))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "lists no labels"),
        (TABLE.replace("Name", "Notes"), "no Name column"),
        (TABLE.replace("\n5,", "\n#REF!,"), "Line 3 .* label value '#REF!'"),
        (TABLE.replace("\n5,", "\n1,"), "Line 3 .* second name"),
        (TABLE.replace("Lung L", "Lung, left"), "Line 2 .* colour"),
    ],
)
def test_a_table_that_would_lose_names_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_with_table(tmp_path, text)
