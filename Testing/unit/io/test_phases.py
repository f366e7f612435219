import numpy as np
import pytest
import SimpleITK as sitk

from dicom_samples import assert_images_equal, make_random_image, write_dose, write_slices
from lungreg import InputError, read_image, read_phases
from support import get_array

PHASES = [make_random_image("oblique", seed) for seed in range(3)]


def assert_phases(phases, names):
    assert phases.names == names
    for actual, expected in zip(phases, PHASES, strict=True):
        assert actual.GetDimension() == 3
        assert_images_equal(actual, expected)


def write_volumes(directory, names):
    for name, image in zip(names, PHASES, strict=False):
        sitk.WriteImage(image, directory / name)
    return [directory / name for name in names]


def test_a_directory_is_read_in_natural_order_without_its_masks(tmp_path):
    write_volumes(tmp_path, [f"P0042_{n}.nrrd" for n in (2, 10, 90)])
    write_volumes(tmp_path, ["P0042_2_mask.nrrd", "tumour.seg.nrrd"])
    write_dose(tmp_path / "rd.dcm", make_random_image(low=0))
    assert_phases(read_phases(tmp_path), ["phase 2", "phase 10", "phase 90"])


def test_a_list_keeps_its_order_and_is_read_only_when_indexed(tmp_path):
    files = write_volumes(tmp_path, [f"ct_{day}.mha" for day in (20240309, 20240302, 20240316)])
    phases = read_phases(files)
    assert_phases(phases, ["phase 0", "phase 1", "phase 2"])
    assert phases[1:].paths == [str(file) for file in files[1:]]
    files[0].unlink()
    assert_images_equal(phases[-1], PHASES[2])
    with pytest.raises(InputError, match="does not exist"):
        phases[0]


@pytest.mark.parametrize("suffix", [".nrrd", ".nii", ".nii.gz", ".mha"])
def test_a_4d_file_is_split_into_phases(tmp_path, suffix):
    sitk.WriteImage(sitk.JoinSeries(PHASES), tmp_path / f"all{suffix}")
    assert_phases(read_phases([tmp_path / f"all{suffix}"]), ["phase 0", "phase 1", "phase 2"])


@pytest.mark.parametrize("axis", [0, 3])
def test_a_slicer_sequence_in_its_old_and_new_layout(tmp_path, axis):
    def join_axes(spatial, other):
        return f"{other} {spatial}" if axis == 0 else f"{spatial} {other}"

    def format_ras(vector):
        return "({},{},{})".format(*np.multiply(vector, (-1, -1, 1)))

    steps = (np.reshape(PHASES[0].GetDirection(), (3, 3)) * PHASES[0].GetSpacing()).T
    header = (
        "NRRD0005\ntype: int\ndimension: 4\nspace: right-anterior-superior\nendian: little\n"
        f"sizes: {join_axes('8 7 6', 3)}\nkinds: {join_axes('domain domain domain', 'list')}\n"
        f"space directions: {join_axes(' '.join(map(format_ras, steps)), 'none')}\nencoding: raw\n"
        f"space origin: {format_ras(PHASES[0].GetOrigin())}\naxis {axis} index values:=0 1 2\n\n"
    )
    voxels = np.stack([get_array(phase) for phase in PHASES], axis=3 - axis)
    (tmp_path / "ct.seq.nrrd").write_bytes(header.encode() + voxels.tobytes())
    assert_phases(read_phases(tmp_path / "ct.seq.nrrd"), ["phase 0", "phase 1", "phase 2"])


def write_4d(directory, keyword, labels, one_series=False, **tags):
    """Series numbers run against the phases, and acquisition times across them, as in a cine scan."""
    files = []
    for phase, (image, label) in enumerate(zip(PHASES, labels, strict=True)):
        shared = {"SeriesInstanceUID": "2.25.7"} if one_series else {"SeriesNumber": 9 - phase}
        files.append(
            write_slices(
                directory,
                image,
                each=lambda z, phase=phase: {"AcquisitionTime": f"10000{(z + phase) % 3}"},
                **{keyword: label} | shared | tags,
            )
        )
    return files


PERCENTS = ["0%", "30%", "60%"]


@pytest.mark.parametrize(
    ("keyword", "labels", "one_series", "names"),
    [
        ("SeriesDescription", [f"P4^P0042, Gated, {n}.0%B" for n in (0, 30, 60)], False, PERCENTS),
        ("SeriesDescription", [f"T={n}%,PR=2% -> 8%" for n in (0, 30, 60)], False, PERCENTS),
        ("ImageComments", ["50% In", "75% Ex", "25% Ex"], True, ["50% in", "75% ex", "25% ex"]),
        ("NominalPercentageOfRespiratoryPhase", [0.0, 30.0, 60.0], True, PERCENTS),
        ("TemporalPositionIdentifier", [1, 2, 10], True, ["phase 1", "phase 2", "phase 10"]),
    ],
)
def test_a_dicom_4d_ct_is_split_by_phase(tmp_path, keyword, labels, one_series, names):
    write_4d(tmp_path, keyword, labels, one_series)
    for description in ("Free breathing", "MIP 50%", "Resp 0 - 90 %"):
        write_slices(tmp_path, make_random_image("oblique", 9), SeriesDescription=description)
    phases = read_phases(tmp_path)
    assert_phases(phases, names)
    assert_images_equal(read_image(phases.paths[1]), PHASES[1])


def test_phases_that_differ_only_in_acquisition_time_are_refused(tmp_path):
    write_4d(tmp_path, "SeriesDescription", ["cine"] * 3, one_series=True)
    with pytest.raises(InputError, match=r"duplicate slices.*no breathing phase"):
        read_phases(tmp_path)


def test_series_without_phases_can_be_listed_by_number(tmp_path):
    write_4d(tmp_path, "SeriesDescription", ["a", "b", "c"])
    with pytest.raises(InputError, match=r'#3 CT "a".*list the phases in order'):
        read_phases(tmp_path)
    phases = read_phases([f"{tmp_path}#{n}" for n in (3, 2, 1)])
    assert_phases(phases, ["phase 0", "phase 1", "phase 2"])


def test_an_unrelated_series_is_not_taken_as_a_phase(tmp_path):
    write_4d(tmp_path, "SeriesDescription", [f"Gated {percent}" for percent in PERCENTS])
    write_slices(tmp_path, PHASES[0], TemporalPositionIdentifier=1)
    assert read_phases(tmp_path).names == PERCENTS
    write_slices(tmp_path, PHASES[0], SeriesDescription="Chest, iterative 45%")
    with pytest.raises(InputError, match="not plainly the phases of one scan"):
        read_phases(tmp_path)


def test_two_4d_scans_require_a_selector(tmp_path):
    write_4d(tmp_path, "SeriesDescription", PERCENTS)
    write_4d(tmp_path, "SeriesDescription", ["10%", "40%", "70%"], StudyInstanceUID="2.25.9")
    with pytest.raises(InputError, match="several 4D scans"):
        read_phases(tmp_path)
    assert {read_phases(f"{tmp_path}#{n}").names[0] for n in (1, 2)} == {"0%", "10%"}


def test_a_phase_that_lost_its_last_slice_is_refused(tmp_path):
    write_4d(tmp_path, "SeriesDescription", PERCENTS)[1][-1].unlink()
    with pytest.raises(InputError, match="missing slices, with 5 where another phase has 6"):
        read_phases(tmp_path)


def test_inputs_that_are_not_a_4d_series_are_refused_with_their_cause(tmp_path):
    with pytest.raises(InputError, match="holds no volumes"):
        read_phases(tmp_path)
    files = write_volumes(tmp_path, ["ct_1.nrrd", "ct_2.nrrd", "average.nrrd"])
    sitk.WriteImage(sitk.Compose(PHASES), tmp_path / "field.mha")
    for path, message in (
        (tmp_path, "differ by more than a number"),
        (files[0], "one 3D image"),
        (tmp_path / "field.mha", "vector or colour image"),
        ([files[0], tmp_path / "absent.nrrd"], "absent.nrrd does not exist"),
        ([], "No phases"),
    ):
        with pytest.raises(InputError, match=message):
            read_phases(path)
    write_slices(tmp_path, PHASES[0])
    with pytest.raises(InputError, match="both volume files and DICOM"):
        read_phases(tmp_path)
