import struct
import subprocess
import sys

import numpy as np
import pytest
import SimpleITK as sitk

from dicom_samples import assert_images_equal, make_random_image
from lungreg import InputError, read_image, read_phases
from lungreg.core.grid import Grid

SUFFIXES = [".nii", ".nii.gz", ".hdr", ".mha", ".mhd", ".nrrd", ".nhdr"]


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_truncated_file_is_refused_wherever_it_was_cut(tmp_path, suffix, compressed):
    image, path = make_random_image("oblique"), tmp_path / f"thorax é#1{suffix}"
    sitk.WriteImage(image, path, compressed)
    assert_images_equal(read_image(path), image)
    voxels = max(tmp_path.iterdir(), key=lambda file: file.stat().st_size)
    content = voxels.read_bytes()
    for length in (0, 100, len(content) * 3 // 4, len(content) - 12):
        voxels.write_bytes(content[:length])
        with pytest.raises(InputError, match=r"truncated|give a whole"):
            read_image(path)


@pytest.mark.parametrize("pixel", [sitk.sitkVectorFloat32, sitk.sitkVectorUInt8, sitk.sitkComplexFloat32])
def test_truncation_of_a_multi_component_nifti_is_detected(tmp_path, pixel):
    path = tmp_path / "field.nii"
    sitk.WriteImage(sitk.Image([4, 5, 6], pixel), path)
    assert read_image(path).GetSize() == (4, 5, 6)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(InputError, match="truncated"):
        read_image(path)


def test_a_truncated_4d_nifti_is_refused_on_opening(tmp_path):
    path = tmp_path / "phases.nii"
    sitk.WriteImage(sitk.JoinSeries([make_random_image()] * 3), path)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(InputError, match="truncated"):
        read_phases(path)


def test_damage_inside_a_compressed_nifti_is_refused(tmp_path):
    path = tmp_path / "ct.nii.gz"
    sitk.WriteImage(make_random_image(shape=(40, 60, 80)), path)
    data = np.fromfile(path, np.uint8)
    data[-2000] ^= 1
    data.tofile(path)
    with pytest.raises(InputError, match=r"damaged|give a whole"):
        read_image(path)


@pytest.mark.parametrize("suffix", [".MHA", ".Mhd", ".NRRD", ".Nii.gz", ".NII", ".nii.GZ", ".HDR"])
def test_a_suffix_may_be_in_any_case(tmp_path, suffix):
    sitk.WriteImage(make_random_image("oblique"), tmp_path / f"ct{suffix.lower()}")
    path = (tmp_path / f"ct{suffix.lower()}").rename(tmp_path / f"ct{suffix}")
    assert_images_equal(read_image(path), make_random_image("oblique"))


def write_nifti(path, image, codes, to_world=None, *, analyze=False):
    """Sets the qform's and sform's codes, and the sform from a matrix in LPS."""
    sitk.WriteImage(image, path)
    data = bytearray(path.read_bytes())
    struct.pack_into("<2h", data, 252, *codes)
    if to_world is not None:
        struct.pack_into("<12f", data, 280, *(to_world[:3] * [[-1], [-1], [1]]).ravel())
    if analyze:
        data[344:348] = bytes(4)
    path.write_bytes(data)
    return path


@pytest.mark.parametrize("skew", [0, 0.001, 0.3])
@pytest.mark.parametrize("codes", [(0, 1), (0, 2), (1, 1), (1, 2), (2, 4)])
def test_the_sform_defines_the_geometry_of_a_nifti(tmp_path, codes, skew):
    image = make_random_image("oblique")
    matrix = Grid.from_image(image).to_world
    matrix[:3, 3] += 25, 0, -40
    matrix[:3, 2] += skew * matrix[:3, 1]
    actual = read_image(write_nifti(tmp_path / "ct.nii", image, codes, matrix))
    expected = Grid(image.GetSize(), matrix)
    np.testing.assert_allclose(Grid.from_image(actual).corners, expected.corners, atol=0.02)
    assert np.array_equal(sitk.GetArrayFromImage(actual), sitk.GetArrayFromImage(image))
    direction = Grid.from_image(actual).direction
    assert np.allclose(direction.T @ direction, np.eye(3)) == (skew < 0.1)


def test_the_sform_defines_the_geometry_of_each_4d_nifti_phase(tmp_path):
    matrix = Grid.from_image(make_random_image()).to_world
    matrix[:3, 3] += 25, 0, -40
    series = sitk.JoinSeries([make_random_image(seed=seed) for seed in range(3)])
    path = write_nifti(tmp_path / "4d.nii", series, (1, 2), matrix).rename(tmp_path / "4d.Nii")
    expected = make_random_image(seed=2)
    expected.SetOrigin(matrix[:3, 3].tolist())
    assert_images_equal(read_phases(path)[2], expected)


def test_forms_that_mirror_each_other_are_refused(tmp_path):
    matrix = Grid.from_image(make_random_image()).to_world * (-1, 1, 1, 1)
    with pytest.raises(InputError, match=r"sform and the qform .* mirror"):
        read_image(write_nifti(tmp_path / "ct.nii", make_random_image(), (1, 1), matrix))


@pytest.mark.parametrize("name", ["ct.nii", "pair.hdr", "analyze.hdr", "ct.nrrd"])
def test_an_image_without_orientation_is_refused_until_the_path_gives_it(tmp_path, name):
    image, path = make_random_image(), tmp_path / name
    voxels = sitk.GetArrayFromImage(image)
    if name.endswith("nrrd"):
        header = "NRRD0004\ntype: int\ndimension: 3\nsizes: 8 7 6\nspacings: 1.5 2 3\nendian: little"
        path.write_bytes(f"{header}\nencoding: raw\n\n".encode() + voxels.tobytes())
    else:
        write_nifti(path, image, (0, 0), analyze=name.startswith("analyze"))
    for unknown in (path, f"{path}#LRS"):
        with pytest.raises(InputError, match="left and right are unknown"):
            read_image(unknown)
    actual = read_image(f"{path}#RAS")
    assert actual.TransformIndexToPhysicalPoint((1, 1, 1)) == (-1.5, -2, 3)
    assert np.array_equal(sitk.GetArrayFromImage(actual), voxels)
    assert read_image(f"{path}#ilp").TransformIndexToPhysicalPoint((1, 1, 1)) == (2, 3, -1.5)


def test_a_stored_orientation_cannot_be_overruled(tmp_path):
    sitk.WriteImage(make_random_image(), tmp_path / "ct.nii")
    with pytest.raises(InputError, match="leave out #RAS"):
        read_image(tmp_path / "ct.nii#RAS")


def test_the_size_limit_is_applied_to_the_header(tmp_path):
    header = "NRRD0004\ntype: short\ndimension: 3\nsizes: 2000 2000 2000\nendian: little\nencoding: raw\n\n"
    (tmp_path / "huge.nrrd").write_text(header)
    with pytest.raises(InputError, match="above the limit"):
        read_image(tmp_path / "huge.nrrd")


def test_pydicom_loads_only_for_dicom_and_numba_never(tmp_path):
    sitk.WriteImage(make_random_image(), tmp_path / "ct.nrrd")
    code = """
import sys, lungreg
lungreg.read_image("ct.nrrd")
assert "pydicom" not in sys.modules
lungreg.write_dicom_dose, lungreg.write_dicom_registration, lungreg.run_batch
import lungreg.io.dicom.images.cycle, lungreg.io.dicom.structures.rtstruct
assert "numba" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
