"""Defects and follow-up, through a simulated camera and a whole fusion."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk

import lungreg
from benchmarks.embolism_studies import SEGMENT_LOBES, SegmentalPatient
from lungreg.cli.main import main
from lungreg.core.grid import Grid
from lungreg.core.provenance import Provenance
from lungreg.core.quality import Quality, create_failure, create_warning
from lungreg.core.volume import Volume
from lungreg.fusion.comparison.quality import assess_anatomy
from lungreg.fusion.comparison.result import FUSION_OUTPUT_NAMES
from lungreg.fusion.quantification.function_maps import assess_reference
from lungreg.fusion.quantification.preserved_lung import LungVoxels, normalize_activity
from lungreg.numerics.interpolation import sample_nearest
from lungreg.segmentation.lobe_names import LOBES
from support import get_array, read_csv


def build_levels(segments, residual=0.25):
    return np.where(np.isin(np.arange(19), list(segments)), residual, 1.0)


# Segments 0 to 4 are the LUL's, 5 to 8 the LLL's, 9 to 11 the RUL's, 12 and 13 the RML's, and the rest the RLL's.
MASSIVE = build_levels({*range(19)} - {9, 10, 11})
MISMATCHED, MATCHED, REVERSE = (5, 14), (12, 13), (0, 1)
RESOLVED = build_levels((*MISMATCHED, *MATCHED))


@pytest.fixture(scope="module")
def patient(study):
    return SegmentalPatient(study.ct, study.lobes, study.spect_points, study.ct_points, seed=0)


@pytest.fixture(scope="module")
def acute(patient):
    images = {
        "ventilation": patient.acquire("ventilation", np.ones(19)),
        "perfusion": patient.acquire("perfusion", MASSIVE),
    }
    return lungreg.fuse(patient.ct, patient.lobes, **images)


@pytest.fixture(scope="module")
def later_perfusion(patient):
    return patient.acquire("perfusion", RESOLVED, seed=1)


@pytest.fixture(scope="module")
def treated(patient, later_perfusion):
    ventilation = patient.acquire("ventilation", build_levels((*MATCHED, *REVERSE), 0.15), seed=1)
    return lungreg.fuse(patient.ct, patient.lobes, ventilation=ventilation, perfusion=later_perfusion)


@pytest.fixture(scope="module")
def comparison(acute, treated):
    return lungreg.compare_function(acute, treated)


@pytest.fixture(scope="module")
def directories(acute, treated, tmp_path_factory):
    root = tmp_path_factory.mktemp("fusions")
    acute.save(root / "before")
    treated.save(root / "after")
    return root / "before", root / "after"


def test_sixteen_of_nineteen_segments_are_measured(patient, acute):
    expected_ml = np.bincount(SEGMENT_LOBES, patient.volumes_ml * (MASSIVE < 1))
    assert acute.quality.ok
    assert [row.mismatched_ml for row in acute.table.rows.values()] == pytest.approx(expected_ml, rel=0.2, abs=1)
    assert acute.defects.mismatched_ml == pytest.approx(expected_ml.sum(), rel=0.1)
    assert acute.defects.mismatched_percent == pytest.approx(100 * expected_ml.sum() / patient.volumes_ml.sum(), abs=4)
    assert {defect.kind for defect in acute.defects} == {"mismatched"}


def test_the_ratio_and_the_mismatch_map_are_relative_to_the_preserved_lobe(patient, acute):
    def compute_median(image, lobes, lobe):
        labels = get_array(sitk.Resample(lobes, image, interpolator=sitk.sitkNearestNeighbor))
        return np.median(get_array(image)[labels == LOBES.index(lobe) + 1])

    assert compute_median(acute.vq_ratio, acute.lobes, "RUL") == pytest.approx(1, abs=0.1)
    assert compute_median(acute.vq_ratio, acute.lobes, "LUL") > 2.5
    assert compute_median(acute.mismatch_map, patient.lobes, "RUL") < 5
    assert compute_median(acute.mismatch_map, patient.lobes, "LUL") == pytest.approx(75, abs=8)


def test_each_defect_has_its_kind_lobe_volume_depth_and_location(patient, treated):
    expected = {
        ("mismatched", "LLL"): (MISMATCHED[:1], 75),
        ("mismatched", "RLL"): (MISMATCHED[1:], 75),
        ("matched", "RML"): (MATCHED, 80),
        ("reverse", "LUL"): (REVERSE, 85),
    }
    assert treated.quality.ok
    assert {(defect.kind, defect.region) for defect in treated.defects} == set(expected)
    for (kind, lobe), (segments, depth) in expected.items():
        defects = [defect for defect in treated.defects if (defect.kind, defect.region) == (kind, lobe)]
        volume_ml = sum(defect.volume_ml for defect in defects)
        assert volume_ml == pytest.approx(patient.volumes_ml[[*segments]].sum(), rel=0.2)
        assert defects[0].depth_percent == pytest.approx(depth, abs=10)
        assert sample_nearest(patient.segments, np.array([defects[0].location_mm]))[0] - 1 in segments
        assert treated.table.rows[lobe].mismatched_ml == pytest.approx(volume_ml * (kind == "mismatched"), rel=0.01)


def test_the_report_and_the_files_have_the_defects(treated, directories):
    for plane in ("Axial", "Coronal"):
        assert all(f"{plane}, {image}<" in treated.report for image in ("ventilation", "perfusion", "V/Q"))
    assert all(f"{side} sagittal, V/Q<" in treated.report for side in ("Left", "Right"))
    assert f"{treated.defects.mismatched_ml:.0f} mL" in treated.report
    header, *rows = read_csv(directories[1] / "defects.csv")
    assert [row[header.index("Region")] for row in rows] == [defect.region for defect in treated.defects]


def assert_perfusion_changes(patient, comparison):
    changes = comparison.changes["perfusion"]
    for key, truth in zip(("function", "share"), patient.compute_true_changes(MASSIVE, RESOLVED), strict=True):
        for lobe, expected in zip(LOBES, truth, strict=True):
            half_width = getattr(changes[lobe], f"{key}_uncertainty")
            assert (
                abs(getattr(changes[lobe], f"{key}_change") - expected) < half_width < {"function": 20, "share": 5}[key]
            )
    assert [changes[lobe].status for lobe in LOBES] == ["recovered", "recovered", "unchanged", "unchanged", "recovered"]
    assert changes["RUL"].share_change < -15  # although nothing happened to it
    total = changes["Both lungs"]
    assert total.recovered_ml == pytest.approx(patient.volumes_ml[RESOLVED > MASSIVE].sum(), rel=0.1)
    assert total.persistent_ml == pytest.approx(patient.volumes_ml[RESOLVED < 1].sum(), rel=0.2)
    assert total.worsened_ml == 0


def test_a_lobe_whose_share_fell_because_others_recovered_is_unchanged(patient, acute, treated, comparison):
    assert comparison.quality.ok
    assert comparison.is_same_ct
    assert_perfusion_changes(patient, comparison)
    for lobe, change in comparison.changes["perfusion"].items():
        if lobe in LOBES:
            shares = [fusion.table.rows[lobe].perfusion_percent for fusion in (acute, treated)]
            assert [change.share_before, change.share_after] == pytest.approx(shares, abs=0.3)
    statuses = [comparison.changes["ventilation"][lobe].status for lobe in LOBES]
    assert statuses == ["worsened", "unchanged", "unchanged", "worsened", "unchanged"]
    assert comparison.mismatched_ml == pytest.approx([f.defects.mismatched_ml for f in (acute, treated)], rel=0.01)


def test_the_map_shows_what_recovered(patient, comparison):
    change = Volume.from_image(comparison.perfusion_change)
    segments = sample_nearest(patient.segments, change.grid.get_points())
    medians = [np.median(change.array[segments == index + 1]) for index in range(19)]
    assert medians == pytest.approx(100 * (RESOLVED - MASSIVE), abs=18)
    recovered = next(structure for structure in comparison.structures if structure.name == "Perfusion recovered")
    assert patient.compute_dice(recovered.mask, RESOLVED > MASSIVE) > 0.9
    assert "Coronal, change" in comparison.report


def test_a_later_ct_in_another_frame_gives_the_same_changes(patient, acute, later_perfusion):
    ct, lobes = (sitk.DICOMOrient(image, "RAI") for image in patient.simulate_later_ct())
    result = lungreg.compare_function(acute, lungreg.fuse(ct, lobes, perfusion=later_perfusion))
    assert result.quality.ok
    assert result.quality.codes == ("two_cts", "tracer_not_compared")
    assert_perfusion_changes(patient, result)


def test_another_patient_of_the_same_build_fails(patient, acute, later_perfusion, tmp_path):
    other = lungreg.fuse(lungreg.Thorax(spacing_mm=3, seed=1).ct(), patient.lobes, perfusion=later_perfusion)
    result = lungreg.compare_function(acute, other)
    assert result.quality.failed
    assert not result.changes
    result.save(tmp_path / "out")
    assert not list((tmp_path / "out").glob("*.nrrd"))


@pytest.mark.parametrize(
    ("code", "lobe_dice", "missing_count", "expected"),
    [
        ("textureless_lungs", 0.98, 0, set()),
        ("textureless_lungs", 0.9, 0, {"lobes_differ"}),
        ("non_corresponding_tissue", 0.9, 0, set()),
        ("non_corresponding_tissue", 0.98, 100, {"lung_unmatched"}),
    ],
)
def test_lobes_identify_a_patient_only_without_vessels(code, lobe_dice, missing_count, expected):
    lungs = LungVoxels(Grid.from_centre((10, 10, 10), np.eye(3), 0), np.ones((10, 10, 10), bool), np.ones(1000))
    registration = Quality.from_findings([create_warning(code, "A doubt.")])
    quality = assess_anatomy(registration, lobe_dice, lungs, np.arange(1000) >= missing_count)
    assert set(quality.codes) - {code, "two_cts"} == expected
    assert quality.failed == ("lobes_differ" in expected)


def test_a_reference_smaller_than_a_segment_raises_a_doubt_at_its_location():
    grid = Grid.from_centre((30, 30, 30), np.eye(3) * 5, 0)
    lungs, centre = LungVoxels(grid, np.ones(grid.shape, bool), np.ones(30**3, np.float32)), (30, 0, -20)
    distances = np.linalg.norm(lungs.points - centre, axis=1)
    spot, lobe = (normalize_activity(lungs, 1.0 + 3 * (distances < radius), "perfusion") for radius in (29, 45))
    (finding,) = assess_reference(lungs, {"perfusion": spot}).findings
    assert (finding.code, finding.severity) == ("reference_lung_small", "check")
    assert finding.location_mm == pytest.approx(centre, abs=8)
    assert assess_reference(lungs, {"perfusion": lobe}).ok


def test_two_patient_ids_are_refused(acute):
    first, second = (replace(acute, provenances=(Provenance(patient=name),) * 2) for name in "AB")
    with pytest.raises(lungreg.InputError, match="different patient IDs"):
        lungreg.compare_function(first, second)


def test_directories_and_a_dict_of_outputs_give_the_result_of_the_objects(acute, comparison, directories, tmp_path):
    assert main(["compare-function", *map(str, directories), "-o", str(tmp_path / "out")]) == 0
    header, *rows = read_csv(tmp_path / "out/table.csv")
    expected = comparison.table.column("function_change")
    index = header.index("Function change (points)")
    assert [float(row[index]) for row in rows] == pytest.approx(expected, abs=0.6)

    outputs = {name: output for name, output in acute.outputs.items() if name in FUSION_OUTPUT_NAMES}
    doubt = Provenance(quality=Quality.from_findings([create_warning("spect_misfit", "A doubt.")]))
    outputs |= {"perfusion_relative": replace(outputs["perfusion_relative"], provenance=doubt), "table": acute.table}
    result = lungreg.compare_function(outputs, directories[1])
    assert result.table.column("function_change") == pytest.approx(expected, abs=0.1)
    assert (result.quality.verdict, result.quality.codes[0]) == ("check", "spect_misfit")


def test_a_doubtful_comparison_without_any_change_has_a_report(acute):
    doubtful = replace(acute, quality=Quality.from_findings([create_warning("spect_misfit", "A doubt.")]))
    assert "A doubt." in lungreg.compare_function(doubtful, acute).report


def test_what_is_no_usable_fusion_is_refused(acute, directories, tmp_path):
    modified, outdated = (shutil.copytree(directories[0], tmp_path / name) for name in ("modified", "outdated"))
    (modified / "perfusion_relative.nrrd").write_bytes(b"")
    record = json.loads((outdated / "run.json").read_text())
    del record["files"]["table.json"]
    (outdated / "run.json").write_text(json.dumps(record))
    failed = replace(acute, quality=Quality.from_findings([create_failure("spect_misfit", "A failure.")]))
    causes = {
        "has no run.json": tmp_path,
        "modified perfusion_relative": modified,
        "earlier version": outdated,
        "failed, so": failed,
        "has the type Image": acute.lobes,
        "lacks the output transform": {"table": acute.table},
    }
    for cause, source in causes.items():
        with pytest.raises(lungreg.InputError, match=f"The earlier fusion .*{cause}"):
            lungreg.compare_function(source, acute)


def test_the_declaration_and_the_result_import_without_numba():
    code = (
        "import sys, lungreg.fusion.comparison.task, lungreg.fusion.comparison.result; sys.exit('numba' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
