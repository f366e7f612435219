"""The outputs of TotalSegmentator and lungmask, remade from the phantom's lobes."""

import gzip
import struct

import numpy as np
import pytest
import SimpleITK as sitk

from lungreg import InputError, read_structures
from lungreg.core.structures.structure import as_structures, build_label_map, compute_common_grid, resample_mask
from lungreg.io.segmentations import read_structure_files
from lungreg.phantom.thorax import simulate_example_lungs
from lungreg.segmentation.lobe_names import LOBES, LUNGS
from lungreg.segmentation.lobes import find_lobes, select_lobe_files

NAMES = [
    f"lung_{level}_lobe_{side}"
    for level, side in zip(["upper", "lower", "upper", "middle", "lower"], ["left"] * 2 + ["right"] * 3, strict=True)
]


@pytest.fixture(scope="module")
def lobes():
    """Labels 1 to 5, with a margin, stored as NIfTI files often are."""
    (structures,) = simulate_example_lungs(1)
    labels = build_label_map(structures, range(1, 6), compute_common_grid(structures)).pad(14)
    return labels.crop((slice(None), slice(None, None, -1), slice(None, None, -1)))


def map_labels(lobes, values, others=()):
    """`others` are small organs beside the lungs."""
    array = np.array([0, *values], np.uint8)[lobes.array]
    for index, value in enumerate(others):
        array[1:7, 1:7, 6 * index : 6 * index + 6] = value
    return lobes.with_values(array)


def assert_regions(regions, lobes, expected):
    assert list(regions) == list(expected)
    for region, values in expected.items():
        assert np.array_equal(resample_mask(regions[region].mask, lobes.grid), np.isin(lobes.array, values))


ALL = dict(zip(LOBES, range(1, 6), strict=True))
LEFT, RIGHT = dict(list(ALL.items())[:2]), dict(list(ALL.items())[2:])
SIDES = dict(zip(LUNGS, [(1, 2), (3, 4, 5)], strict=True))


@pytest.mark.parametrize(
    ("values", "others", "expected"),
    [
        ((10, 11, 12, 13, 14), (1, 2, 3, 4, 5, 15, 16, 17, 51), ALL),
        ((10, 11, 12, 13, 14), (), ALL),
        ((13, 14, 15, 16, 17), (1, 5, 10, 11, 12, 42, 43), ALL),
        ((13, 14, 0, 0, 0), (10, 11, 12), LEFT),
        ((13, 14, 0, 0, 0), (), LEFT),
        ((0, 0, 12, 13, 14), (15, 16, 17), RIGHT),
        ((1, 2, 3, 4, 5), (), ALL),
        ((1, 2, 0, 0, 0), (), LEFT),
        ((2, 2, 1, 1, 1), (), SIDES),
        ((1, 1, 2, 2, 2), (), SIDES),
        ((255,) * 5, (), SIDES),
    ],
)
def test_label_schemes_are_recognised_without_names(lobes, values, others, expected):
    structures = as_structures(map_labels(lobes, values, others), "It")
    assert_regions(find_lobes(structures), lobes, expected)


@pytest.mark.parametrize("values", [(0, 0, 1, 1, 1), (21, 22, 23, 24, 25), (0, 0, 0, 13, 0)])
def test_ambiguous_labels_are_rejected(lobes, values):
    with pytest.raises(InputError, match=r"name it|say which is which"):
        find_lobes(as_structures(map_labels(lobes, values), "It"))


@pytest.mark.parametrize("values", [(10, 11, 12, 0, 14), (1, 2, 3, 0, 5)])
def test_specks_are_neither_lobes_nor_parts_of_them(lobes, values):
    labels = map_labels(lobes, values)
    labels.array[0, 0, 0], labels.array[-1, -1, -2:] = values[0], values[4]
    labels.array[tuple(np.argwhere(lobes.array == 4)[:2].T)] = values[2] + 1  # of a resected RML
    expected = {lobe: value for lobe, value in ALL.items() if lobe != "RML"}
    assert_regions(find_lobes(as_structures(labels, "It")), lobes, expected)


@pytest.mark.parametrize("prefix", ["", "patient 7_"])
def test_lobes_are_read_from_a_directory_of_masks(lobes, tmp_path, prefix):
    masks = {name: lobes.array == value for value, name in enumerate(NAMES, 1)}
    masks |= {"brain": lobes.array > 9, "liver": map_labels(lobes, [0] * 5, [1]).array}
    masks["ct"] = np.random.default_rng(0).integers(-1000, 500, lobes.grid.shape, np.int16)
    for name, mask in masks.items():
        sitk.WriteImage(lobes.with_values(mask).to_image(), tmp_path / f"{prefix}{name}.nii.gz")
    (tmp_path / "statistics.json").write_text("{}")
    (tmp_path / "._liver.nii.gz").write_text("Finder")
    structures = read_structures(tmp_path)
    assert {s.name for s in structures} == {prefix + name for name in (*NAMES, "liver")}
    assert_regions(find_lobes(structures), lobes, ALL)


def test_only_the_lobe_files_of_a_directory_are_read_and_one_may_be_empty(lobes, tmp_path):
    for value, name in zip((1, 2, 3, 9, 5), NAMES, strict=True):
        sitk.WriteImage(lobes.with_values(lobes.array == value).to_image(), tmp_path / f"{name}.nii")
    (tmp_path / "liver.nii").write_text("never opened")
    regions = find_lobes(read_structure_files(select_lobe_files(tmp_path)))
    assert_regions(regions, lobes, {lobe: value for lobe, value in ALL.items() if lobe != "RML"})


def test_names_in_a_nifti_extension_override_label_values(lobes, tmp_path):
    values = (5, 4, 3, 2, 1)
    sitk.WriteImage(map_labels(lobes, values, [9]).to_image(), tmp_path / "plain.nii")
    entries = "".join(
        f'<Label Key="{key}" Red="1.0" Green="0.0" Blue="0.0" Alpha="1"><![CDATA[{name}]]></Label>\n'
        for key, name in zip((*values, 8, 9), (*NAMES, "brain", "liver"), strict=True)
    )
    xml = f"<CaretExtension><LabelTable>{entries}</LabelTable></CaretExtension>".encode().ljust(1016)
    data = bytearray((tmp_path / "plain.nii").read_bytes())
    data[348:352] = struct.pack("<3i", 1, 1024, 0) + xml
    struct.pack_into("<f", data, 108, 352 + 1024)
    (tmp_path / "named.nii.gz").write_bytes(gzip.compress(data))
    structures = read_structures(tmp_path / "named.nii.gz")
    assert [s.name for s in structures] == [*NAMES[::-1], "liver"]
    assert_regions(find_lobes(structures), lobes, ALL)


@pytest.mark.parametrize("suffix", [".nii.gz", ".mha", ".nrrd", ".dcm"])
def test_two_lungs_in_the_formats_of_itk(lobes, tmp_path, suffix):
    sitk.WriteImage(map_labels(lobes, (2, 2, 1, 1, 1)).to_image(), tmp_path / f"lungs{suffix}")
    assert_regions(find_lobes(read_structures(tmp_path / f"lungs{suffix}")), lobes, SIDES)
