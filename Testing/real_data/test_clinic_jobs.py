"""Whole commands on other programs' DICOM."""

import zipfile

import numpy as np
import pydicom
import pytest

import lungreg
from lungreg.cli.main import main

from .test_dicom import unpacked

pytestmark = pytest.mark.real_data


@pytest.fixture
def track(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(name, *options, **files):
        case = data / "reported" / name
        with zipfile.ZipFile(case / "4dct.zip") as archive:
            archive.extractall("4dct")
        words = [word for flag, file in files.items() for word in (f"--{flag}", str(case / file))]
        return main(["track", "4dct", *words, *options, "--dicom", "-q", "-o", "out"])

    return run


def test_contours_drawn_on_another_phase(track):
    assert track("track_rtstruct_on_other_phase", structures="rs.dcm") == 0
    index = lungreg.read_phases("4dct").names.index("50%")
    mask = lungreg.read_structures(f"out/structures_{index:02}.seg.nrrd")["GTV"].mask
    assert np.linalg.norm(mask.grid.points(mask.array).mean(axis=0) - (27, 79, -39)) < 3


@pytest.mark.parametrize("files", [{"structures": "rs.dcm"}, {"dose": "rd.dcm"}])
def test_another_frame_of_reference(track, files, capsys):
    assert track("track_other_frame_of_reference", **files) == 2
    assert "frames of reference" in capsys.readouterr().err


def test_a_beam_stays_a_beam(track, data):
    assert track("dose_beam_written_as_plan", dose="beam1.dcm") == 0
    files = "out/dose.dcm", data / "reported/dose_beam_written_as_plan/beam1.dcm"
    ours, theirs = map(pydicom.dcmread, files)
    assert ours.DoseSummationType == "BEAM"
    (our_plan,), (their_plan,) = ours.ReferencedRTPlanSequence, theirs.ReferencedRTPlanSequence
    assert our_plan.ReferencedFractionGroupSequence == their_plan.ReferencedFractionGroupSequence
    assert our_plan.ReferencedSOPInstanceUID != their_plan.ReferencedSOPInstanceUID


def test_overlapping_contours_are_layers_as_slicer_wants(track, tmp_path):
    assert track("seg_nrrd_layers_kind", "--reference", "0%", structures="rs.dcm") == 0
    header = (tmp_path / "out/structures_01.seg.nrrd").read_bytes().partition(b"\n\n")[0]
    assert b"kinds: list domain domain domain" in header


def test_the_breast_plan_runs_though_its_dose_was_anonymised_apart(data, tmp_path):
    ct = unpacked(data, "breast_ct_plan", tmp_path) / "ct"
    plan = unpacked(data, "breast_dose_rtstruct", tmp_path)
    image = lungreg.read_image(ct)
    result = lungreg.register(image, image, structures=plan, dose=plan)
    assert result.quality.ok, result.quality
    assert any("differ in patient ID" in note for note in result.quality.notes)
    given = lungreg.read_structures(plan)["Heart"]
    assert result.structures["Heart"].volume_ml == pytest.approx(given.volume_ml, rel=0.02)
