"""What else lies in a DICOM directory."""

import pytest

from dicom_samples import (
    assert_images_equal,
    make_random_image,
    make_square_contours,
    write_dose,
    write_slices,
    write_structure_set,
    write_test_dicom,
)
from lungreg import InputError, read_image, read_structures
from lungreg.io.inputs import read_dose

CT = make_random_image()


def write_ct(directory, pattern):
    files = write_slices(directory, CT)
    return [file.rename(directory / pattern.format(n)) for n, file in enumerate(files, 1)]


@pytest.mark.parametrize("pattern", ["{}.dcm", "CT{:03}.DCM", "IM{}", "CT.1.2.840.{}.dcm"])
@pytest.mark.parametrize("content", [b"", bytes(4096), b"<html>Not found</html>"])
def test_unrelated_unreadable_files_beside_a_ct_are_ignored(tmp_path, pattern, content):
    write_ct(tmp_path, pattern)
    for name in ("empty.dcm", "DICOMDIR", "Thumbs.db", "7.txt", "RS1.dcm", pattern.format(999)):
        (tmp_path / name).write_bytes(content)
    assert_images_equal(read_image(tmp_path), CT)


@pytest.mark.parametrize("pattern", ["{}.dcm", "IM{}"])
@pytest.mark.parametrize("lost", [0, 2, -1])
def test_a_slice_that_was_copied_empty_is_named(tmp_path, pattern, lost):
    file = write_ct(tmp_path, pattern)[lost]
    file.write_bytes(b"")
    with pytest.raises(InputError, match=f"{file.name} is truncated or damaged"):
        read_image(tmp_path)


@pytest.mark.parametrize("series", ["2.25.7", "2.25.8"])
def test_a_single_slice_beside_a_scan_needs_no_selector(tmp_path, series):
    write_slices(tmp_path, CT, SeriesInstanceUID="2.25.7")
    write_slices(tmp_path, make_random_image("coronal", shape=(1, 9, 9)), SeriesInstanceUID=series)
    assert_images_equal(read_image(tmp_path), CT)
    write_slices(tmp_path, make_random_image(shape=(1, 9, 9)), "MR")
    with pytest.raises(InputError, match="several series"):
        read_image(tmp_path)


def test_a_corrupt_file_blocks_only_its_kind(tmp_path):
    write_slices(tmp_path, CT)
    write_dose(tmp_path / "rd.dcm", make_random_image(low=0))
    write_test_dicom(tmp_path / "plan.dcm", "CT", SOPClassUID="1.2.840.10008.5.1.4.1.1.481.5", Modality=None)
    cut = write_structure_set(tmp_path / "rs.dcm", {"Box": make_square_contours(5, [0, 3])})
    cut.write_bytes(cut.read_bytes()[:-30])
    assert_images_equal(read_image(tmp_path), CT)
    assert read_dose(tmp_path).GetSize() == CT.GetSize()
    with pytest.raises(InputError, match=r"rs\.dcm is truncated"):
        read_structures(tmp_path)


def test_a_beam_that_was_copied_empty_is_named(tmp_path):
    write_dose(tmp_path / "RD.1.dcm", make_random_image(low=0))
    (tmp_path / "RD.2.dcm").touch()
    with pytest.raises(InputError, match=r"RD\.2\.dcm is truncated"):
        read_dose(tmp_path)
