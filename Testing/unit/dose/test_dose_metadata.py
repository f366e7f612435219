"""What a dose means: its unit, quantity, scope and fractions, through every reader and writer."""

import json
import re
import shutil

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from pydicom.uid import RTIonPlanStorage

import lungreg
from dicom_samples import make_dataset, write_slices
from dose_samples import OTHER_PLAN_UID, PLAN_UID, make_box, make_code, make_dose, write_plan, write_plan_dose
from lungreg import Dose, InputError, dose_statistics, read_dose, write_dicom_dose
from lungreg.cli.main import main
from lungreg.io.dicom.dose import tags as dose_tags  # noqa: F401  (adds the newest RT Dose keywords to pydicom)
from lungreg.io.records import compute_sha256
from referees import list_dciodvfy_errors

CORD = [make_box("Cord")]


def compute_cord_gy(doses, *warning_codes, **options):
    result = dose_statistics(doses, CORD, **options)
    assert result.quality.select_reasons().codes == warning_codes, result.quality
    return pytest.approx(result["Cord"].mean_gy, rel=1e-4)


@pytest.fixture(scope="module")
def ct(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ct")
    write_slices(directory, make_dose(0))
    return directory


def test_units_are_resolved_for_each_dose(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    sitk.WriteImage(make_dose(40), "a.nrrd")
    sitk.WriteImage(make_dose(2000), "b.nrrd")
    lungreg.write_structures(CORD, "cord.seg.nrrd")
    command = ["dose", "a.nrrd", "b.nrrd", "--structures", "cord.seg.nrrd", "-o", "out"]
    for options in ([], ["--dose-unit", "cGy"], ["--dose-unit", "Gy"]):
        assert main(command + options) == 2
        advice = re.search(r"as in (.*)\.", capsys.readouterr().err)[1]
    assert main(command + advice.split()) == 0
    assert read_dose("out/total_dose.nrrd").array.mean() == pytest.approx(60)


def test_a_unit_is_assumed_only_where_no_other_is_plausible(tmp_path):
    for value, options in ((140, {}), (90, {"quantity": "BED", "fractions": 1})):
        with pytest.raises(InputError, match="may be in Gy or in cGy"):
            dose_statistics(make_dose(value), CORD, **options)
    assert compute_cord_gy(make_dose(140), dose_unit="cGy") == 1.4
    assert compute_cord_gy([make_dose(4000), make_dose(2000)], dose_unit="cGy") == 60
    rtdose = write_plan_dose(tmp_path / "rd.dcm", 40)
    assert compute_cord_gy([rtdose, make_dose(2000)], dose_unit="cGy") == 60
    with pytest.raises(InputError, match="states that it is in Gy"):
        dose_statistics(rtdose, CORD, dose_unit="cGy")


@pytest.mark.parametrize("name", ["total_dose.nrrd", "total_dose.dcm"])
def test_our_eqd2_is_not_converted_again(tmp_path, ct, name):
    options = {"quantity": "EQD2", "fractions": 5}
    dose_statistics(make_dose(50), CORD, ct=ct, dicom=True, **options).save(tmp_path / "out")
    copy = shutil.copy(tmp_path / "out" / name, tmp_path)
    assert compute_cord_gy(copy, **options) == compute_cord_gy(copy).expected == pytest.approx(130)
    assert dose_statistics(copy, CORD).unit == "Gy EQD2"
    assert compute_cord_gy(copy, quantity="BED") == 130 * 5 / 3
    assert compute_cord_gy([copy, make_dose(60)], quantity="EQD2", fractions=30) == 190
    other_ratio = {"quantity": "EQD2", "fractions": 30, "alpha_beta": 2}
    assert compute_cord_gy([copy, make_dose(60)], "dose_alpha_beta_differs", **other_ratio) == 190
    with pytest.raises(InputError, match="choose quantity='EQD2'"):
        dose_statistics([copy, make_dose(60)], CORD)


def test_an_eqd2_in_an_output_directory_of_version_1_is_known_by_its_record(tmp_path):
    sitk.WriteImage(make_dose(130), path := tmp_path / "total_dose.nrrd")
    record = {
        "command": "dose",
        "inputs": {"dose": ["rd.dcm"]},
        "settings": {"quantity": "EQD2", "fractions": [5]},
        "versions": {"lungreg": "0.1.0"},
        "verdict": "good",
        "files": {path.name: {"sha256": compute_sha256(path)}},
    }
    (tmp_path / "run.json").write_text(json.dumps(record))
    assert compute_cord_gy(path, quantity="EQD2", fractions=5) == 130


def test_no_fraction_count_serves_two_plans(tmp_path):
    doses = [
        write_plan_dose(tmp_path / "a/rd.dcm", 60),
        write_plan_dose(tmp_path / "b/rd.dcm", 50, plans=[OTHER_PLAN_UID]),
    ]
    for options, message in (
        ({"fractions": 30}, "1 numbers of fractions for 2 doses"),
        ({"fractions": [30, 5], "delivered": 12}, "1 delivered numbers for 2 doses"),
        ({"fractions": [30, 5], "delivered": [12, 12]}, "dose 2 must be between 1 and 5"),
        ({}, "states no number of fractions"),
    ):
        with pytest.raises(InputError, match=message):
            dose_statistics(doses, CORD, quantity="EQD2", **options)
    write_plan(tmp_path / "a/unnamed", [30])
    plan = write_plan(tmp_path / "plans/rp.dcm", [5], OTHER_PLAN_UID)
    assert compute_cord_gy(doses, quantity="EQD2", plans=plan) == 190
    assert compute_cord_gy(doses, quantity="EQD2", plans=plan.parent, delivered=[15, 5]) == 160
    assert compute_cord_gy(doses, "dose_fractions_differ", quantity="EQD2", fractions=[5, 5]) == 180 + 130
    with pytest.raises(InputError, match="No dose refers to a plan"):
        dose_statistics(doses[0], CORD, plans=plan)


def test_the_plan_gives_the_prescription_and_each_fact_its_source(tmp_path):
    dose = write_plan_dose(tmp_path / "rd.dcm", 58)
    write_plan(tmp_path / "rp.dcm", [30], prescriptions=[60])
    result = dose_statistics(tmp_path, CORD, metrics=["V95%", "V98%"])
    assert (result["Cord"]["V95%"], result["Cord"]["V98%"]) == (100, 0)
    facts = {row["Fact"]: (row["Value"], row["Source"]) for row in result.facts}
    assert facts["Fractions"] == (30, "RTPLAN")
    assert facts["Unit"] == ("Gy", "file")
    assert facts["Role"] == ("organ", "name")
    write_plan(tmp_path / "rp.dcm", [30], prescriptions=[60, 54])
    with pytest.raises(InputError, match="give the prescription"):
        dose_statistics(dose, CORD, metrics=["V95%"])


def test_a_fraction_labelled_as_the_plan_is_detected_by_the_prescription(tmp_path):
    dose = write_plan_dose(tmp_path / "rd.dcm", 2)
    write_plan(tmp_path / "rp.dcm", [30], prescriptions=[60])
    assert compute_cord_gy(dose, "dose_too_low") == 2
    assert compute_cord_gy(dose, dose_scope="session") == 60


@pytest.mark.parametrize("summation", ["FRACTION_SESSION", "BEAM_SESSION", "BRACHY_SESSION", "CONTROL_POINT"])
def test_the_dose_of_a_session_counts_once_for_each_fraction(tmp_path, summation):
    parts = [()] if summation == "FRACTION_SESSION" else [(1,), (2,)]
    doses = [
        write_plan_dose(tmp_path / f"{index}.dcm", 2 / len(parts), summation, beams=beams)
        for index, beams in enumerate(parts)
    ]
    with pytest.raises(InputError, match="single session"):
        dose_statistics(doses, CORD)
    assert compute_cord_gy(doses, fractions=1) == 2
    assert compute_cord_gy(tmp_path, fractions=30) == 60
    assert compute_cord_gy(doses, fractions=30, delivered=12, quantity="BED") == 40
    assert compute_cord_gy(doses * 3) == 6
    with pytest.raises(InputError, match="give one for each"):
        dose_statistics(doses * 3, CORD, fractions=30)


def test_only_a_single_session_takes_its_count_from_the_plan(tmp_path):
    session = write_plan_dose(tmp_path / "rd.dcm", 2, "FRACTION_SESSION")
    write_plan(tmp_path / "rp.dcm", [30])
    assert (compute_cord_gy(session), compute_cord_gy([session] * 3)) == (60, 6)


def test_a_record_holds_as_many_fractions_as_it_names(tmp_path):
    records = [make_dataset(ReferencedSOPInstanceUID=f"2.25.7{day}") for day in range(3)]
    extra = {"plans": (), "ReferencedTreatmentRecordSequence": records}
    dose = write_plan_dose(tmp_path / "rd.dcm", 30, "RECORD", **extra)
    assert compute_cord_gy(dose, quantity="EQD2") == 78


@pytest.mark.parametrize("summation", ["BEAM", "FRACTION", "BRACHY"])
def test_each_fraction_group_is_a_course(tmp_path, summation):
    doses = [
        write_plan_dose(tmp_path / f"{group}.dcm", gray, summation, group=group, beams=[1])
        for group, gray in ((1, 40), (2, 20))
    ]
    assert compute_cord_gy(doses, quantity="EQD2", fractions=[20, 2]) == 92


def test_a_sum_has_no_dose_per_fraction(tmp_path):
    plans = PLAN_UID, OTHER_PLAN_UID
    multi_plan = write_plan_dose(tmp_path / "a/rd.dcm", 60, "MULTI_PLAN", plans)
    two_groups = write_plan_dose(tmp_path / "b/rd.dcm", 60)
    write_plan(tmp_path / "b/rp.dcm", [20, 2])
    our_sum = dose_statistics([make_dose(40), make_dose(20)], CORD).total
    for dose in (multi_plan, two_groups, our_sum):
        assert compute_cord_gy(dose) == 60
        for options in ({"quantity": "EQD2"}, {"delivered": 10}):
            with pytest.raises(InputError, match="is a sum of plans or fraction groups"):
                dose_statistics(dose, CORD, fractions=22, **options)
    assert compute_cord_gy([multi_plan, two_groups], "dose_plan_repeated") == 120


def test_a_missing_beam_is_detected_by_the_plan(tmp_path):
    beams = [write_plan_dose(tmp_path / f"{n}.dcm", 10, "BEAM", beams=[n]) for n in (1, 2, 3)]
    write_plan(tmp_path / "rp.dcm", [3], beams=(1, 2, 3))
    assert compute_cord_gy(beams, quantity="EQD2") == 78
    assert (compute_cord_gy(beams[:2], "dose_beams_missing"), compute_cord_gy(beams[0])) == (20, 10)
    overlapping = write_plan_dose(tmp_path / "both.dcm", 20, "BEAM", beams=[1, 2])
    with pytest.raises(InputError, match="more often than others"):
        dose_statistics([overlapping, *beams[1:]], CORD)


def test_error_and_uncertainty_dose_types_are_refused(tmp_path):
    uncertainty = [make_code("99TEST", "1", "Dose uncertainty")]
    for extra, message in (
        ({"DoseType": "ERROR"}, "difference between two doses"),
        ({"DoseType": "CODED"}, "Dose Type CODED"),
        ({"DoseType": "CODED", "RTDoseInterpretedTypeCodeSequence": uncertainty}, "uncertainty"),
    ):
        with pytest.raises(InputError, match=message):
            dose_statistics(write_plan_dose(tmp_path / "rd.dcm", 3, **extra), CORD)


def test_an_effective_dose_has_the_quantity_that_its_tags_give(tmp_path):
    def read_quantity(**extra):
        extra = {"DoseType": "EFFECTIVE"} | extra
        return read_dose(write_plan_dose(tmp_path / "rd.dcm", 22, **extra)).quantity

    eqd2_model = make_dataset(
        RadiobiologicalDoseEffectFlag="YES",
        EffectiveDoseCalculationMethodCodeSequence=[make_code("DCM", "130130", "EQD2")],
    )
    assert read_quantity(plan_class=RTIonPlanStorage) == "RBE-weighted"
    assert read_quantity(DoseComment="EQD2 a/b=3") == "EQD2"
    assert read_quantity(DoseType="PHYSICAL", SeriesDescription="TUMOR BED") == "physical"
    assert read_quantity(DoseType="PHYSICAL", SeriesDescription="Sum eqd2") == "effective"
    coded = {
        "DoseType": "CODED",
        "RTDoseInterpretedTypeCodeSequence": [make_code("DCM", "131400", "Radiation Dose")],
        "DoseRadiobiologicalInterpretationSequence": [eqd2_model],
    }
    assert read_quantity(**coded) == "EQD2"
    assert read_quantity() == "effective"
    doses = [tmp_path / "rd.dcm", make_dose(30)]
    with pytest.raises(InputError, match="dose_quantity"):
        dose_statistics(doses, CORD)
    stated = {"dose_quantity": ["RBE-weighted", "physical"]}
    assert compute_cord_gy(doses, **stated) == 52
    assert compute_cord_gy(doses, quantity="EQD2", fractions=[11, 3], **stated) == 22 + 78


def test_a_course_that_stops_short_leaves_a_lower_bound_on_the_whole_grid(tmp_path, ct):
    earlier, new = make_dose(60, (24, 24, 8), (0, 0, -32)), make_dose(50)
    structures = [make_box("GTV", 4, (0, 0, 30)), make_box("Cord", (4, 4, 8), (0, 0, -32))]
    result = dose_statistics([earlier, new], structures, ct=ct, dicom=True)
    assert [each.mean_gy for each in result] == pytest.approx([50, 110])
    assert result.quality.verdict == "check"
    warning = result.quality.findings[0]
    assert (warning.code, warning.values["structures"], warning.values["max_percent"]) == (
        "dose_lower_bound",
        ("GTV",),
        100,
    )
    assert dose_statistics([earlier, new], structures[:1])["GTV"].mean_gy == pytest.approx(50)
    result.save(tmp_path / "out")
    exported = read_dose(shutil.copy(tmp_path / "out/total_dose.dcm", tmp_path))
    assert exported.array[:, 0, 0] == pytest.approx([110] * 8 + [50] * 16, abs=0.01)
    assert "dose_total_is_lower_bound" in dose_statistics(exported, structures[1:]).quality.codes


@pytest.mark.outside_program
def test_no_export_refers_to_a_clinical_plan(tmp_path, ct):
    def write(name, *data, **extra):
        return write_plan_dose(tmp_path / name, 20, *data, **extra)

    plan, records = write("plan"), [make_dataset(ReferencedSOPInstanceUID="2.25.7")]
    beams = [write("a", "BEAM", beams=[1]), write("b", "BEAM", [OTHER_PLAN_UID], beams=[1])]
    cases = [
        ([plan], {}, "PLAN"),
        ([plan], {"fractions": 10, "delivered": 4}, "PLAN"),
        ([plan], {"fractions": 10, "quantity": "BED"}, "PLAN"),
        (beams[:1], {}, "BEAM"),
        (beams, {}, "MULTI_PLAN"),
        ([beams[0], write("c", "BEAM", group=2, beams=[2])], {}, "MULTI_PLAN"),
        ([write("d", "BRACHY", beams=[1])], {}, "BEAM"),
        ([write("e", "RECORD", (), ReferencedTreatmentRecordSequence=records)], {}, "PLAN"),
    ]
    for doses, options, summation in cases:
        total = dose_statistics(doses, CORD, **options).total
        write_dicom_dose(total, path := tmp_path / "out.dcm", reference=ct, overwrite=True)
        exported = pydicom.dcmread(path)
        assert list_dciodvfy_errors(path) == []
        assert exported.DoseSummationType == summation
        assert (exported.DoseType == "EFFECTIVE") == ("quantity" in options)
        assert exported.SeriesDescription.startswith("Not a plan's dose")
        assert {PLAN_UID, OTHER_PLAN_UID}.isdisjoint(str(e.value) for e in exported.iterall())


@given(
    st.sampled_from(["physical", "RBE-weighted", "EQD2", "BED"]),
    st.sampled_from([("Gy", 1), ("cGy", 100)]),
    st.sampled_from(["session", "beam", "plan", "sum"]),
    st.integers(1, 35),
    st.lists(st.sampled_from([".nrrd", ".mha", ".dcm"]), min_size=1, max_size=3),
)
def test_a_dose_means_the_same_after_any_writer_and_reader(
    tmp_path_factory, ct, quantity, unit, scope, fraction_count, suffixes
):
    facts = {"quantity": quantity, "scope": scope, "fraction_count": fraction_count}
    dose = Dose.from_image(make_dose(3 * unit[1], (5, 6, 7)), unit=unit[0], **facts)
    for suffix in suffixes:
        path = tmp_path_factory.mktemp("dose") / f"dose{suffix}"
        if suffix == ".dcm":
            write_dicom_dose(dose, path, reference=ct)
        else:
            sitk.WriteImage(dose, path)
        dose = read_dose(path)
    assert {name: getattr(dose, name) for name in facts} == facts
    result = dose_statistics(dose, CORD)
    expected_gy = 3 * fraction_count if scope == "session" else 3
    assert (result["Cord"].mean_gy, result.quantity) == (pytest.approx(expected_gy, 1e-4), quantity)


def test_an_export_without_its_private_tags_keeps_its_quantity(tmp_path, ct):
    for quantity in ("physical", "RBE-weighted", "EQD2", "BED"):
        dose, path = Dose.from_image(make_dose(30), quantity=quantity), tmp_path / quantity
        write_dicom_dose(dose, path, reference=ct)
        anonymized = pydicom.dcmread(path)
        anonymized.remove_private_tags()
        anonymized.save_as(path)
        assert read_dose(path).quantity == quantity


def test_a_carried_dose_is_an_image_that_keeps_its_facts(tmp_path, breath):
    dose = Dose.from_image(sitk.Cast(breath.moving, sitk.sitkFloat32) * 0 + 130, quantity="EQD2", unit="Gy")
    result = lungreg.register(breath.fixed, breath.moving, dose=dose, method="pf")
    sitk.WriteImage(result.dose, tmp_path / "carried.nrrd")
    carried = read_dose(tmp_path / "carried.nrrd")
    assert (carried.quantity, np.nanmedian(carried.array)) == ("EQD2", pytest.approx(130))


def test_a_verdict_stays_with_a_copied_file_but_not_with_a_filters_output(tmp_path):
    structures = [*CORD, make_box("Far", 4, (200, 0, 0))]
    result = dose_statistics([make_dose(20)] * 2, structures)
    result.save(tmp_path / "out")
    sitk.WriteImage(result.total, tmp_path / "written.nrrd")
    copy = shutil.copy(tmp_path / "out/total_dose.nrrd", tmp_path / "copy.nrrd")
    for dose in (copy, sitk.ReadImage(copy), tmp_path / "written.nrrd", sitk.Image(result.total)):
        assert compute_cord_gy(dose, "dose_unknown") == 40
    assert compute_cord_gy(sitk.Cast(result.total, sitk.sitkFloat64)) == 40


def test_doses_that_the_user_calls_beams_are_added_before_their_conversion():
    assert compute_cord_gy([make_dose(10)] * 3, dose_scope="beam", quantity="EQD2", fractions=3) == 78


def test_a_file_without_metadata_that_is_named_as_eqd2_is_not_converted_unasked(tmp_path):
    sitk.WriteImage(make_dose(78), path := tmp_path / "total_eqd2.nii.gz")
    with pytest.raises(InputError, match="dose_quantity"):
        dose_statistics(path, CORD, quantity="EQD2", fractions=3)
    assert compute_cord_gy(path, quantity="EQD2", dose_quantity="EQD2") == 78
