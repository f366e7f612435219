"""The series of one DICOM export are told apart by their tags."""

import numpy as np
import pydicom
import pytest

import lungreg
from lungreg.core.grid import Grid
from lungreg.core.volume import Volume
from lungreg.fusion.inputs import FusionSources, load_inputs
from lungreg.fusion.settings import FusionOptions
from lungreg.io.dicom.datasets import build_dataset
from lungreg.phantom.dicom_export import SimulatedDicomStudy


def create_image(width, slice_mm=4.0):
    """An image that is identified by its `width` in voxels: air beside soft tissue."""
    grid = Grid.from_centre((width, 12, 20), np.diag([4, 4, slice_mm]), 0)
    values = np.random.default_rng(width).normal(0, 10, grid.shape)
    values[:, :6] -= 1000
    return Volume(values.astype(np.int16), grid)


def write_spect(study, path, width, description, **tags):
    study.write_spect(create_image(width).with_values(np.abs(create_image(width).array)), description, path)
    dataset = pydicom.dcmread(path)
    dataset.update(build_dataset(**tags))
    dataset.save_as(path)


def load_widths(ct, **paths):
    tracers = {name: paths.get(name) for name in ("perfusion", "ventilation")}
    inputs = load_inputs(FusionSources(ct, paths.get("spect_ct"), tracers, None, None), FusionOptions())
    images = {"ct": inputs.ct, "spect_ct": inputs.spect_ct, **inputs.images}
    return {role: image.grid.size[0] for role, image in images.items() if image}


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    """Three diagnostic CTs, the scanner's CT, two reconstructions of each tracer, and an attenuation map."""
    directory = tmp_path_factory.mktemp("export")
    diagnostic, hybrid = SimulatedDicomStudy("20200101"), SimulatedDicomStudy("20200108")
    diagnostic.write_ct(create_image(10, 5), "Thorax", directory / "a")
    diagnostic.write_ct(create_image(11, 1), "Thorax insp", directory / "b")
    diagnostic.write_ct(create_image(12, 1), "Thorax exp", directory / "c")
    hybrid.write_ct(create_image(13), "Thorax", directory / "d")
    drug = {"RadiopharmaceuticalInformationSequence": [build_dataset(Radiopharmaceutical="Tc-99m MAA")]}
    write_spect(hybrid, directory / "e.dcm", 14, "Lung tomo", **drug)
    write_spect(hybrid, directory / "f.dcm", 15, "Lung tomo", CorrectedImage=["ATTN"], **drug)
    write_spect(hybrid, directory / "g.dcm", 16, "VENT_IRNC", **drug)
    write_spect(hybrid, directory / "h.dcm", 17, "VENT_IRAC", **drug)
    write_spect(
        hybrid, directory / "i.dcm", 18, "Perf mu", ImageType=["DERIVED", "PRIMARY", "RECON TOMO", "TRANSMISSION"]
    )
    return directory


def test_an_export_supplies_every_image(export):
    expected = {"ct": 11, "spect_ct": 13, "perfusion": 15, "ventilation": 17}
    assert load_widths(export) == expected
    assert load_widths(export, spect_ct=export, perfusion=export, ventilation=export) == expected


def test_a_given_image_takes_precedence(export):
    assert load_widths(export, perfusion=export / "e.dcm") == {"ct": 11, "spect_ct": 13, "perfusion": 14}
    assert load_widths(export / "a", ventilation=export, spect_ct=export) == {
        "ct": 10,
        "spect_ct": 13,
        "ventilation": 17,
    }


def test_exchanged_cts_are_refused(export):
    with pytest.raises(lungreg.InputError, match="exchange the two"):
        load_widths(export / "d", spect_ct=export / "b", perfusion=export / "e.dcm")


def test_cts_of_one_session_are_told_apart_and_unnamed_tracers_are_refused(tmp_path):
    study = SimulatedDicomStudy("20200108")
    study.write_ct(create_image(10, 1), "AC CT", tmp_path / "a")
    study.write_ct(create_image(11, 2), "Thorax", tmp_path / "b")
    for width in (12, 13):
        write_spect(study, tmp_path / f"{width}.dcm", width, "Lung tomo")
    assert load_widths(tmp_path, perfusion=tmp_path / "12.dcm") == {"ct": 11, "spect_ct": 10, "perfusion": 12}
    with pytest.raises(lungreg.InputError, match=r"none of #\d NM .* as the perfusion"):
        load_widths(tmp_path)
