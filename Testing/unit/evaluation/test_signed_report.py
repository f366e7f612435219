"""The report of `evaluate`, which a physicist prints and signs."""

import re
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk

import lungreg
from dicom_samples import write_slices
from lungreg import Organ
from lungreg.cli.main import main
from lungreg.core.quality import Quality, create_failure, create_note


@pytest.fixture(scope="module")
def inputs(thorax, breath):
    def create_structures(phase):
        labels = thorax.organs(phase)
        return {"Liver": labels == Organ.LIVER, "GTV": labels == Organ.TUMOUR}

    return {
        "fixed": breath.fixed,
        "moving": breath.moving,
        "fixed_structures": create_structures(0),
        "moving_structures": create_structures(1),
    }


def get_printed_part(report):
    return report.partition('<h1 class="screen">')[0]


def test_the_printed_part_has_the_method_scans_values_and_signature_fields(registered, inputs):
    evaluation = lungreg.evaluate(registered, purpose="Re-irradiation <of> the RLL", **inputs)
    page = get_printed_part(evaluation.report)
    assert "Re-irradiation &lt;of&gt; the RLL" in page
    assert "LungFusion register pfof; deformable" in page
    assert "120 x 88 x 103" in page
    assert "Overlays through GTV" in page
    assert f"{evaluation.structures['GTV'].voxels.dice:.3f} (above 0.8)" in page
    empty = re.findall(r'<strong>(\w+):</strong> <span class="empty">', page)
    assert empty == ["Comments", "Reviewer", "Signature", "Date"]
    assert page.count('class="box"') == 5
    assert "Structures, from meshes" in evaluation.report.removeprefix(page)
    for section in page.split("<h2>"):
        assert ("<img" in section) == bool(re.search(r'class="bar".*\((HU|mL/mL)\)', section))


def test_a_value_outside_its_tolerance_is_marked_and_the_target_can_be_selected(inputs):
    page = get_printed_part(lungreg.evaluate(sitk.Transform(), target="liver", method="By eye", **inputs).report)
    assert "Overlays through Liver" in page
    assert "By eye; linear transform" in page
    assert "(above 0.8) OUTSIDE" in page
    with pytest.raises(lungreg.InputError, match="No structure is named 'PTV'"):
        lungreg.evaluate(sitk.Transform(), target="PTV", **inputs)


def test_reasons_that_do_not_fit_are_counted_and_notes_are_kept(inputs):
    findings = [create_failure("example", "Failure {number}.", number=number) for number in range(9)]
    quality = Quality.from_findings([*findings, create_note("assumption", "A note.")])
    evaluation = lungreg.evaluate(sitk.Transform(), fixed_structures=inputs["fixed_structures"])
    assert "Failure 5. 3 more reasons are in summary.csv. A note." in replace(evaluation, quality=quality).report


def test_a_dicom_registration_is_checked_and_names_its_patient_only_on_request(
    registered, breath, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    for role in ("fixed", "moving"):
        write_slices(tmp_path / role, getattr(breath, role), StudyDate="20240229")
        np.savetxt(f"{role}.txt", getattr(breath, f"{role}_points"))
    lungreg.write_dicom_registration(registered, "reg.dcm", fixed="fixed", moving="moving")
    command = "evaluate reg.dcm --fixed fixed --moving moving "
    command += "--fixed-landmarks fixed.txt --moving-landmarks moving.txt -q -o"
    for flags, is_named in ((["anonymous"], False), (["named", "--identifiers"], True)):
        assert main([*command.split(), *flags]) == 0
        report = (tmp_path / flags[0] / "report.html").read_text("utf-8")
        assert [word in report for word in ("Fantôme, Thorax", ">P0042<", "2024-02-29")] == [is_named] * 3
        assert "DICOM registration; deformable" in report
        assert f">{breath.compute_mean_tre(registered.transform):.3f}<" in report
